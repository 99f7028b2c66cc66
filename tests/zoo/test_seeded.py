import pytest
import torch

from inductor_detops.zoo.agreement import compare_detections
from inductor_detops.zoo.detectors import build_detector, detector_names
from inductor_detops.zoo.seeded import seed_weights
from tests.zoo.tiny import photograph, tiny_mask_rcnn


def _assert_worth_comparing(found):
    scores, sides = found["scores"], found["boxes"][:, 2:] - found["boxes"][:, :2]
    assert len(scores) >= 10
    assert len(scores.unique()) >= 0.98 * len(scores)
    assert scores.max() < 0.999
    assert (sides.amin(dim=1) > 2).float().mean() > 0.9


def test_the_seed_alone_decides_the_weights():
    first, second, other = (seed_weights(tiny_mask_rcnn(), photograph(), seed).state_dict() for seed in (0, 0, 1))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert not torch.equal(first["backbone.0.weight"], other["backbone.0.weight"])


@torch.no_grad()
def test_layers_have_unit_spread_and_scores_are_distinct():
    model = seed_weights(tiny_mask_rcnn(), photograph())
    spreads = []
    for layer in (model.backbone[0], model.roi_heads.box_head.fc7, model.roi_heads.mask_predictor.conv5_mask):
        layer.register_forward_hook(lambda _, __, output: spreads.append(float(output.std())))
    _assert_worth_comparing(model([photograph()])[0])
    assert spreads == pytest.approx([1, 1, 1], abs=1e-3)


def test_mode_hooks_and_random_state_are_left_alone():
    model, image = tiny_mask_rcnn().train(), photograph()
    state = torch.get_rng_state()
    seed_weights(model, image)
    assert torch.equal(state, torch.get_rng_state())
    assert all(module.training and not module._forward_hooks for module in model.modules())


@pytest.mark.zoo
@pytest.mark.parametrize("name", detector_names())
@torch.no_grad()
def test_every_detector_is_well_conditioned(name):
    options = {} if name.startswith("ssd") else {"min_size": 192, "max_size": 256}
    if "rcnn" in name:
        options |= {"rpn_post_nms_top_n_test": 100, "box_detections_per_img": 15}
    image = photograph(192, 256)
    model = seed_weights(build_detector(name, **options), image)
    (found,) = model([image])
    _assert_worth_comparing(found)
    # Channels-last convolutions sum in another order, as compiled ones do.
    agreement = compare_detections(found, model.to(memory_format=torch.channels_last)([image])[0])
    assert agreement.agrees, agreement


@pytest.mark.slow
@torch.no_grad()
def test_full_size_mask_rcnn_has_a_full_load():
    image = photograph(480, 640)
    model = seed_weights(build_detector("maskrcnn_resnet50_fpn"), image)
    proposals = []
    model.rpn.register_forward_hook(lambda _, __, output: proposals.extend(output[0]))
    (found,) = model([image])
    _assert_worth_comparing(found)
    assert (len(proposals[0]), len(found["boxes"])) == (1000, 100)

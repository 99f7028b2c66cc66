"""The training step of each detector family as one graph, forward and backward."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads

import inductor_detops
from tests import detectors
from tests.compiling import graphs_at_most, no_eager_kernels
from tests.detectors import photograph, random_target
from tests.distributed import one_rank
from tests.zoo.tiny import tiny_mask_rcnn

slow = pytest.mark.slow
COUNTS = [(3, 2), (1, 5), (0, 4), (0, 0)]
# Samplers that take every candidate leave nothing to chance.
TAKE_ALL = {
    "rpn_batch_size_per_image": 100_000,
    "box_batch_size_per_image": 10_000,
    "rpn_pre_nms_top_n_train": 100,
    "rpn_post_nms_top_n_train": 60,
}


def trainable(family):
    return getattr(detectors, f"small_{family}")(**(TAKE_ALL if "rcnn" in family else {})).train()


def batch(counts, seed=0, growth=0):
    images = [photograph("astronaut", (120, 150 + growth)), photograph("coffee", (140 + 2 * growth, 100))]
    return images, [random_target(image, count, seed) for image, count in zip(images, counts, strict=True)]


def step(run, model, inputs):
    losses = run(*inputs)
    return losses, torch.autograd.grad(sum(losses.values()), list(model.parameters()))


def assert_same_gradients(actual, expected):
    # The bias in front of the keypoints' softmax has no gradient, so both sides hold only rounding errors there.
    noise = torch.finfo(torch.float32).eps * torch.cat([wanted.flatten() for wanted in expected]).norm()
    for found, wanted in zip(actual, expected, strict=True):
        assert (found - wanted).norm() <= 1e-3 * wanted.norm() + noise


def check_step(compiled, model, inputs):
    (losses, gradients), (expected_losses, expected_gradients) = (
        step(compiled, model, inputs),
        step(model, model, inputs),
    )
    torch.testing.assert_close(losses, expected_losses, rtol=1e-4, atol=1e-6)
    assert_same_gradients(gradients, expected_gradients)


@slow
@pytest.mark.parametrize("family", ["mask_rcnn", "ssd", "faster_rcnn", "keypoint_rcnn", "retinanet", "fcos"])
def test_losses_and_gradients_are_eagers_for_any_number_of_objects(enabled, family):
    model = trainable(family)
    compiled = torch.compile(model, fullgraph=True)
    with graphs_at_most(1):
        for seed, counts in enumerate(COUNTS):
            check_step(compiled, model, batch(counts, seed))
        with no_eager_kernels():
            step(compiled, model, batch(COUNTS[0]))
        images, targets = batch(COUNTS[0])
        targets[1]["boxes"][1, 2] = targets[1]["boxes"][1, 0]
        with pytest.raises(RuntimeError, match="positive height and width, but box 1 of the target at index 1 is"):
            compiled(images, targets)


def test_mask_rcnns_losses_and_gradients_without_inductor(enabled):
    model = trainable("mask_rcnn")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with graphs_at_most(1):
        for seed, counts in enumerate(COUNTS):
            check_step(compiled, model, batch(counts, seed))


@slow
def test_training_on_changing_sizes(enabled):
    model = trainable("mask_rcnn")
    compiled = torch.compile(model, dynamic=True)
    with graphs_at_most(1):
        for seed, counts in enumerate(COUNTS):
            check_step(compiled, model, batch(counts, seed, growth=37 * seed))


@slow
def test_training_under_autocast(enabled):
    model, inputs = trainable("mask_rcnn"), batch(COUNTS[2])
    expected_losses, expected_gradients = step(model, model, inputs)
    with graphs_at_most(1):
        losses, gradients = step(torch.autocast("cpu")(torch.compile(model, fullgraph=True)), model, inputs)
    torch.testing.assert_close(losses, expected_losses, rtol=0.1, atol=0.01, check_dtype=False)
    flat, expected_flat = (torch.cat([tensor.flatten() for tensor in part]) for part in (gradients, expected_gradients))
    assert torch.cosine_similarity(flat, expected_flat, 0) > 0.95


@slow
def test_heads_with_batch_norm_as_in_the_v2_models(enabled):
    heads = {
        "box_head": FastRCNNConvFCHead((detectors.WIDTH, 7, 7), [detectors.WIDTH], [32], torch.nn.BatchNorm2d),
        "mask_head": MaskRCNNHeads(detectors.WIDTH, [detectors.WIDTH], 1, torch.nn.BatchNorm2d),
    }
    model = detectors.small_mask_rcnn(**TAKE_ALL, **heads).train()
    precise, compiled = copy.deepcopy(model).double(), torch.compile(model, fullgraph=True)
    with graphs_at_most(1):
        for seed, counts in enumerate(COUNTS):
            # Against fp64, since eager's own rounding in fp32 tips a ReLU behind the norm.
            inputs = batch(counts, seed)
            exact = step(precise, precise, tree_map(lambda t: t.double() if t.is_floating_point() else t, inputs))
            losses, gradients = step(compiled, model, inputs)
            torch.testing.assert_close(losses, exact[0], rtol=1e-4, atol=1e-6, check_dtype=False)
            assert_same_gradients(gradients, exact[1])


def test_a_head_of_the_users_own_may_branch_on_the_number_of_objects(enabled):
    model = trainable("retinanet")

    class Head(type(model.head)):
        def compute_loss(self, targets, *rest):
            losses = super().compute_loss(targets, *rest)
            return {**losses, "extra": losses["classification"] * (1 if len(targets[0]["boxes"]) else 2)}

    model.head.__class__ = Head
    for counts in (COUNTS[0], COUNTS[2]):
        check_step(torch.compile(model, fullgraph=True, backend="eager"), model, batch(counts))


def test_a_matcher_of_the_users_own_sees_the_real_objects_alone(enabled):
    class BestThree:
        def __call__(self, quality):
            objects = torch.arange(quality.shape[0]).repeat_interleave(3)
            return torch.full(quality.shape[1:], -1).index_put((quality.topk(3).indices.flatten(),), objects)

    model = trainable("retinanet")
    model.proposal_matcher = BestThree()
    check_step(torch.compile(model, fullgraph=True, backend="eager"), model, batch(COUNTS[2]))


def test_one_image_with_fewer_proposals_than_their_limit(enabled):
    model, image = tiny_mask_rcnn(detectors.CLASSES).train(), photograph(size=(96, 128))
    losses = torch.compile(model, fullgraph=True, backend="eager")([image], [random_target(image, 2)])
    assert len(losses) == 5 and all(loss.isfinite() and loss > 0 for loss in losses.values())


def test_each_training_size_is_drawn_in_one_graph(enabled):
    transform = detectors.small_faster_rcnn(min_size=(32, 48, 64)).transform.train()
    compiled = torch.compile(transform, fullgraph=True, backend="aot_eager")
    torch.manual_seed(0)
    with graphs_at_most(1):
        sizes = [compiled([photograph(size=(16, 32))])[0].image_sizes[0] for _ in range(60)]
    assert set(sizes) == {(32, 64), (48, 96), (64, 128)}


@pytest.mark.parametrize(("positives", "negatives", "taken"), [(6, 20, (4, 12)), (2, 20, (2, 14)), (6, 5, (4, 5))])
def test_the_sampler_keeps_torchvisions_distribution(enabled, positives, negatives, taken):
    labels = torch.tensor([2] * positives + [0] * negatives + [-1] * (30 - positives - negatives))
    sampler, draws = BalancedPositiveNegativeSampler(16, 0.25), 3000
    compiled = torch.compile(lambda labels: sampler([labels]), fullgraph=True)
    torch.manual_seed(0)
    masks = torch.stack([torch.stack([mask for (mask,) in compiled(labels)]) for _ in range(draws)]).float()
    for mask, eligible, count in zip(masks.unbind(1), (labels > 0, labels == 0), taken, strict=True):
        assert (mask.sum(1) == count).all() and not mask[:, ~eligible].any()
        # Every candidate, and every pair of them, is taken as often as in a uniform draw, within five deviations.
        total, together = int(eligible.sum()), mask[:, eligible].T @ mask[:, eligible] / draws
        expected = torch.full((total, total), count * (count - 1) / (total * (total - 1))).fill_diagonal_(count / total)
        assert ((together - expected).abs() <= 5 * (expected * (1 - expected) / draws).sqrt()).all()


def test_a_detector_under_ddp_is_cut_at_its_buckets():
    def backend(graph, inputs):
        pieces.append(graph)
        return torch._inductor.compile_fx.compile_fx(graph, inputs)

    torch.compiler.reset()
    model, pieces = trainable("ssd"), []
    with one_rank(), graphs_at_most(1):
        parallel = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        compiled = inductor_detops.compile(parallel, backend=backend)
        for counts in COUNTS[::2]:
            model.zero_grad()
            sum(compiled(*batch(counts)).values()).backward()
            assert_same_gradients([each.grad for each in model.parameters()], step(model, model, batch(counts))[1])
    assert len(pieces) > 1


def _train_in_parallel(rank, store):
    torch.set_num_threads(1)
    inductor_detops.enable()
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    model = trainable("mask_rcnn")
    # Small buckets, so that this model has several, as a full-size one does.
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1024
    compiled = torch.compile(torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.05))
    with graphs_at_most(1):
        for batches in ([batch(COUNTS[0]), batch(COUNTS[2], 1)], [batch(COUNTS[3]), batch(COUNTS[1], 2)]):
            model.zero_grad()
            sum(compiled(*batches[rank]).values()).backward()
            first, second = (step(model, model, inputs)[1] for inputs in batches)
            averaged = [(a + b) / 2 for a, b in zip(first, second, strict=True)]
            assert_same_gradients([parameter.grad for parameter in model.parameters()], averaged)
    dist.destroy_process_group()


@slow
def test_distributed_data_parallel(monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert torch.multiprocessing.spawn(_train_in_parallel, (tmp_path / "store",), nprocs=2) is None

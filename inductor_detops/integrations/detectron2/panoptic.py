"""Panoptic FPN: a graph for its instances and its semantic logits, and then detectron2's own merging of the two.

The merging makes a Python list with as many segments as the data has, which no graph can.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..entries import Compile, compiles, for_one_model
from ..known_code import KnownCode
from ..patches import has_hooks, is_overridden
from .library import MODELING, stand_in

PANOPTIC = f"{MODELING}.meta_arch.panoptic_fpn:PanopticFPN"
_KEEPS = (
    "self.preprocess_image",
    "sem_seg_postprocess",
    "detector_postprocess",
    "combine_semantic_and_instance_outputs",
)
_FORWARD = KnownCode(
    f"{PANOPTIC}.forward", ("f05cd8157641",), ("PanopticFPN.inference",), (*_KEEPS, "ImageList.from_tensors")
)
Records = list[dict[str, Any]]


def unmerged(model: Any, records: Records) -> Records:
    from detectron2.modeling.meta_arch import panoptic_fpn as home

    found = []
    for record, instances, logits in zip(records, *model.inference(records, do_postprocess=False), strict=True):
        size = instances.image_size
        wanted = record.get("height", size[0]), record.get("width", size[1])
        logits = home.sem_seg_postprocess(logits, size, *wanted)
        found.append({"sem_seg": logits, "instances": home.detector_postprocess(instances, *wanted)})
    return found


def is_plain_panoptic(model: Any) -> bool:
    return hasattr(model, "sem_seg_head") and not has_hooks(model) and _FORWARD.watch()(model)


def _merged(model: Any, found: Records) -> Records:
    from detectron2.modeling.meta_arch.panoptic_fpn import combine_semantic_and_instance_outputs as merge

    limits = model.combine_overlap_thresh, model.combine_stuff_area_thresh, model.combine_instances_score_thresh
    # `max` gives the first of equal logits as `argmax` does, and is several times as fast along this axis.
    return [{**each, "panoptic_seg": merge(each["instances"], each["sem_seg"].max(0)[1], *limits)} for each in found]


_merged_in_eager = torch.compiler.disable(_merged)


@stand_in(f"{PANOPTIC}.inference", "171409a2cabf", keeps=_KEEPS)
def inference(original: Callable[..., Any], self: Any, records: Records, do_postprocess: bool) -> Any:
    """A break inside detectron2's loop over the images would make Dynamo give up all of this function."""
    from detectron2.modeling.meta_arch.panoptic_fpn import PanopticFPN

    if not do_postprocess or is_overridden(self, PanopticFPN, "inference"):
        return original(self, records, do_postprocess)
    return _merged_in_eager(self, unmerged(self, records))


@compiles(PANOPTIC)
def compile_panoptic(model: Any, compile: Compile) -> Any:
    """With the merging outside the compiled call there is no break, so ``fullgraph=True`` holds."""
    compiled, first_part, is_known = compile(model), compile(for_one_model(unmerged)), _FORWARD.watch()
    whole = compiled.forward

    def forward(batched_inputs: Records) -> Any:
        if model.training or has_hooks(model) or not is_known(model):
            return whole(batched_inputs)
        return _merged(model, first_part(model, batched_inputs))

    if compiled is not model:
        compiled.forward = forward
    return compiled

"""The ops' implementations by name, as their definitions give them."""

import dataclasses

from inductor_detops.ops.definition import DEFINITIONS
from inductor_detops.ops.inputs import Scene, Size

TINY = Size(image=(64, 96), channels=4, boxes=40, classes=3, rois=6, bins=2, masks=2)


def implementations(stage):
    return {name: op.load(stage) for name, op in DEFINITIONS.items() if getattr(op, stage)}


def redefine(monkeypatch, name, **fields):
    monkeypatch.setitem(DEFINITIONS, name, dataclasses.replace(DEFINITIONS[name], **fields))


def workload(name, size):
    return DEFINITIONS[name].sample(Scene(size))


DECOMPOSITIONS, EXPANSIONS = implementations("decomposition"), implementations("on_gpu")

"""Functions of tensors as ONNX models, which run under ONNX Runtime."""

import os
import re
from pathlib import Path

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from inductor_detops.deploy import onnx_translation_table

# ONNX Runtime reads this when it starts.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


class Call(torch.nn.Module):
    """``function(*args)`` with the tensors among the arguments as inputs, and all else fixed."""

    def __init__(self, function, *args):
        super().__init__()
        self.function = function
        self.leaves, self.spec = tree_flatten(args)
        self.eval()

    @property
    def tensors(self):
        return tuple(leaf.detach().contiguous() for leaf in self.leaves if isinstance(leaf, torch.Tensor))

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        return self.function(*tree_unflatten(leaves, self.spec))


def translate(model, args=(), **options):
    program = torch.onnx.export(
        model, args, dynamo=True, custom_translation_table=onnx_translation_table(), verbose=False, **options
    )
    operators(program)
    return program


def operators(program):
    """The operators of a model, which must all be standard ones."""
    nodes = list(program.model.graph.all_nodes())
    assert {node.domain for node in nodes} == {""}
    return {node.op_type for node in nodes}


def assert_only_listed_operators(program):
    """The manual lists them for those who deploy to another runtime, and promises no cubic ``Resize``."""
    manual = Path(__file__).parents[2].joinpath("docs/onnx.md").read_text("utf-8")
    listed = re.search(r"## Other runtimes.*?```text(.*?)```", manual, re.DOTALL)[1].split()
    assert not (unlisted := operators(program) - set(listed)), unlisted
    resizes = (node for node in program.model.graph.all_nodes() if node.op_type == "Resize")
    assert {node.attributes.get_string("mode", "nearest") for node in resizes} <= {"nearest", "linear"}

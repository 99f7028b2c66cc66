"""Code that stock ``torch.compile`` accepts must still compile once the package is enabled."""

import pytest
import torch
from torch._dynamo.exc import InternalTorchDynamoError
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from tests.diagnostics import corpus


def indexed_by_scalars(boxes, scores, labels):
    best, from_the_end = scores.argmax(), labels[0] - 3
    moved = boxes.clone()
    moved[best].add_(1)  # indexing gives a view, as in eager
    pairs, column = boxes.view(16, 2, 2), labels[1] % 2
    mixed = pairs[None, best, ..., column], pairs[labels, column], pairs[..., column, None, :], pairs[best, 1, column]
    return moved, boxes[best] * scores[best], boxes[best, :2] + boxes[from_the_end, 2], *mixed


@pytest.mark.parametrize(
    ("function", "fault"),
    [(corpus.numel_as_condition, GuardOnDataDependentSymNode), (indexed_by_scalars, InternalTorchDynamoError)],
)
def test_stock_pytorch_still_has_the_fault(function, fault):
    torch.compiler.reset()
    capturing = torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
    with capturing, pytest.raises(fault):
        torch.compile(function, backend="eager")(*corpus.inputs())


def test_a_size_as_a_condition_is_an_ordinary_break(enabled):
    boxes, scores, labels = corpus.inputs()
    compiled = torch.compile(corpus.numel_as_condition, backend="eager")
    for given in (scores, scores * 0):
        torch.testing.assert_close(compiled(boxes, given, labels), corpus.numel_as_condition(boxes, given, labels))


def test_scalar_indices_compile_to_one_graph(enabled):
    boxes, scores, labels = corpus.inputs()
    compiled = torch.compile(indexed_by_scalars, fullgraph=True)
    for given in (scores, 1 - scores):
        torch.testing.assert_close(compiled(boxes, given, labels), indexed_by_scalars(boxes, given, labels))


def test_a_scalar_index_beyond_the_tensor_raises(enabled):
    compiled = torch.compile(lambda rows, index: rows[index] + 1, fullgraph=True)
    rows = torch.rand(10, 4)[:5]
    assert torch.equal(compiled(rows, torch.tensor(-5)), rows[0] + 1)
    for index in (5, -6):
        with pytest.raises(RuntimeError):
            compiled(rows, torch.tensor(index))

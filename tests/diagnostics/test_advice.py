"""Advice that must fit the situation, and not only the line."""

import time
import typing

import numpy as np
import torch

from inductor_detops.diagnostics import explain_inputs

IndexType = typing.Union[int, slice, torch.cuda.BoolTensor, torch.LongTensor, np.ndarray]  # noqa: UP007


def breaks_of(function, *args):
    report = explain_inputs(function, [args], measure=False)
    assert report.error is None
    return report.breaks


def select(rows, item):
    assert isinstance(item, IndexType.__args__)
    if isinstance(item, np.ndarray):
        return rows.numpy()[item]
    return rows[item]


def test_a_type_test_is_not_blamed_on_numpy():
    idioms = [entry.idiom for entry in breaks_of(select, torch.ones(3), torch.tensor([1]))]
    assert idioms == ([] if torch.__version__ < "2.12" else ["type test"])  # Dynamo traces that line in 2.11.


def each_image(batch):
    found = []
    for scores in batch:
        start = time.time()
        scores = scores[scores > 0.5]
        if not len(scores):
            continue
        if len(scores) > 3:
            scores = scores[:3]
        found.append(scores)
        if time.time() - start > 9:
            break
    return found


def test_what_lies_behind_the_break_at_which_dynamo_gives_up(enabled):
    (entry,) = breaks_of(each_image, torch.rand(2, 9))
    ahead = f"{entry.line + 2} (empty check), {entry.line + 4} (count limit), {entry.line + 7} (clock)"
    assert entry.advice.endswith(f"may break too: {ahead}.")
    assert entry.rewrite.text.count("is_compiling()") == 2


def crop(image, box):
    scale = image.max().item()
    return image[box[1] : box[3], box[0] : box[2]] * scale


def test_capturing_is_not_advised_where_it_has_just_failed(enabled):
    report = explain_inputs(crop, [(torch.rand(9, 9), torch.tensor([2, 3, 6, 7]))])
    assert report.breaks
    assert not any("capture_" in entry.fix for entry in report.breaks)
    assert "PyTorch failed on a data-dependent number" in report.breaks[0].advice

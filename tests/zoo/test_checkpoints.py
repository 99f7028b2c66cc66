"""Checkpoints as training scripts save them."""

import argparse
import collections
import dataclasses
import datetime
import functools
import pathlib

import numpy as np
import pytest
import torch
from torch import nn

from inductor_detops.zoo.checkpoints import DetectorError, counts_in, load_state, part_with_heads, read_state


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(2, 3), nn.Sequential(nn.Linear(3, 2)))


def under(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


def load(tmp_path, stored, model=None):
    torch.save(stored, tmp_path / "w.ckpt")
    model = model or network(9)
    load_state(model, read_state(tmp_path / "w.ckpt"), "w.ckpt", "model")
    return model.state_dict()


class Attributes(dict):
    pass


@dataclasses.dataclass(slots=True)
class Slotted:
    epochs: int = 3


class Harmful:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


SETTINGS = {
    "args": argparse.Namespace(lr=np.float64(0.1), data=pathlib.Path("data"), anchors=np.ones((2, 3), np.float32)),
    "hyper_parameters": Attributes(classes=np.int64(3), root=pathlib.PureWindowsPath("C:/data")),
    "history": collections.defaultdict(list, loss=[np.float32(1)]),
    "date": datetime.datetime(2024, 1, 2),
    "optimizer": functools.partial(torch.optim.SGD, lr=0.1),
    "schedule": Slotted(),
    "generator": np.random.default_rng(0),
    "recent": collections.deque([0.5, 0.25], maxlen=20),
}


@pytest.mark.parametrize(
    "stored",
    [
        {"model_state_dict": under("", network(0)), "epoch": 3},
        {"model": under("", network(0)), **SETTINGS},
        {"state_dict": under("model.", network(0)), **SETTINGS},
        {"state_dict": {**under("net.detector._orig_mod.", network(0)), "loss.weight": torch.ones(3)}},
        {"state_dict": {**under("ema.", network(1)), **under("model.", network(0))}},
        {"net": under("", network(0)), **SETTINGS},
    ],
    ids=["PyTorch's tutorial", "settings", "Lightning", "another name", "beside an average", "another key"],
)
def test_the_weights_are_found(tmp_path, stored):
    torch.testing.assert_close(load(tmp_path, stored), network(0).state_dict(), rtol=0, atol=0)


def test_a_models_own_prefix_stays(tmp_path):
    saved, fresh = (nn.ModuleDict({"model": network(seed)}) for seed in (0, 1))
    for prefix in "", "model.":
        torch.testing.assert_close(load(tmp_path, under(prefix, saved), fresh), saved.state_dict(), rtol=0, atol=0)


def test_the_classes_are_counted_behind_a_prefix():
    state = {"model.roi_heads.box_predictor.cls_score.weight": torch.ones(7, 4)}
    assert counts_in(part_with_heads(state, "w.ckpt")) == {"num_classes": 7}


def test_two_models_are_not_guessed_between(tmp_path):
    with pytest.raises(DetectorError, match=r"several such models, under student\. and teacher\.; save one"):
        load(tmp_path, {**under("teacher.", network(0)), **under("student.", network(1))})
    with pytest.raises(DetectorError, match="holds tensors under 'net' and 'ema'; save one"):
        load(tmp_path, {"net": under("", network(0)), "ema": under("", network(1))})


def test_an_average_does_not_stand_in_for_a_pickled_model(tmp_path):
    with pytest.raises(DetectorError, match="not a checkpoint of plain tensors"):
        load(tmp_path, {"model": network(0), "ema": under("", network(1))})


def test_no_code_in_a_checkpoint_runs(tmp_path):
    load(tmp_path, {"model": under("", network(0)), "args": Harmful(tmp_path / "ran")})
    assert not (tmp_path / "ran").exists()

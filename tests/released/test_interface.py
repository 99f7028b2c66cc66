"""The released names, ops, flags and entry points are all still there. More may be added."""

import argparse
import dataclasses
import json
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import inductor_detops
from tests.released import interface
from tests.released.stored import DATA

RELEASED = json.loads((DATA / "interface.json").read_text())


@pytest.mark.parametrize("section", interface.SECTIONS)
def test_nothing_released_has_changed(section):
    assert RELEASED[section]
    assert interface.breaches(RELEASED[section], interface.SECTIONS[section]()) == []


def test_importing_ops_is_enough_to_define_them():
    code = "import inductor_detops.ops, torch; print(*torch._C._dispatch_get_all_op_names())"
    root = Path(inductor_detops.__file__).parents[1]
    defined = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).split()
    assert set(RELEASED["ops"]) <= set(defined)


def test_the_backends_entry_point_loads_and_enables_the_package():
    assert not inductor_detops.is_enabled()
    try:
        assert callable(entry_points(group="torch_dynamo_backends")["detops"].load())
        assert inductor_detops.is_enabled()
    finally:
        inductor_detops.disable()


def breaches_in(section):
    return "\n".join(interface.breaches(RELEASED[section], interface.SECTIONS[section]()))


@pytest.mark.parametrize(
    ("name", "replacement", "breach"),
    [
        ("export", lambda model, pictures: None, "export > images is gone"),
        ("export", lambda images, model: None, "export > model: position was 0, and is 1"),
        ("export", lambda model, *, images: None, "export > images: kind was POSITIONAL_OR_KEYWORD"),
        ("export", lambda model, images, *, strict: None, "export > strict is new and required"),
        ("enable", lambda settings=0: None, "enable > settings: default was None, and is 0"),
        ("enable", lambda settings: None, "enable > settings: required was False"),
        ("Settings", dataclasses.make_dataclass("Settings", []), "Settings.gpu_kernels is gone"),
        ("UnsupportedEnvironmentError", ValueError, "UnsupportedEnvironmentError: bases"),
        ("__all__", ["enable"], "inductor_detops.disable is gone"),
    ],
)
def test_a_changed_name_is_a_breach(monkeypatch, name, replacement, breach):
    monkeypatch.setattr(inductor_detops, name, replacement)
    assert breach in breaches_in("names")


def test_an_added_name_or_optional_parameter_is_no_breach(monkeypatch):
    monkeypatch.setattr(inductor_detops, "__all__", [*inductor_detops.__all__, "added"])
    monkeypatch.setattr(inductor_detops, "added", lambda needed: None, raising=False)
    monkeypatch.setattr(inductor_detops, "disable", lambda optional=1, *, other=2: None)
    assert "inductor_detops.added > needed" in interface.names()
    assert breaches_in("names") == ""


@pytest.mark.parametrize(
    ("flag", "change", "breach"),
    [
        ("--baseline", {"option_strings": ["--known"]}, "detops explain > --baseline is gone"),
        ("--baseline", {"option_strings": ["--baseline", "--known"], "required": True}, "--known is new and required"),
        ("--turns", {"default": 3}, "--turns: default was 5, and is 3"),
        ("--format", {"choices": ["pt2", "onnx"]}, "detops export > --format: choices"),
        ("--contenders", {"choices": ["eager"], "default": ["eager"]}, "--contenders: choices"),
        ("--contenders", {"default": ["eager"]}, "--contenders: default"),
        ("--baseline", {"option_strings": ["--baseline", "-b"]}, None),
        ("--format", {"choices": ["pt2", "portable", "onnx", "added"]}, None),
    ],
)
def test_a_changed_flag_is_a_breach_and_an_added_one_is_not(monkeypatch, flag, change, breach):
    add, changed = argparse.ArgumentParser.add_argument, []

    def add_changed(parser, *args, **kwargs):
        action = add(parser, *args, **kwargs)
        if flag in args:
            vars(action).update(change)
            changed.append(action)
        return action

    monkeypatch.setattr(argparse.ArgumentParser, "add_argument", add_changed)
    found = breaches_in("flags")
    assert changed
    assert breach in found if breach else found == ""

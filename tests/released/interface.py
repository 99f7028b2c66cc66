"""The public names and flags as plain data, and the changes to them that would break a user.

A description maps a path, such as ``inductor_detops.export > images``, to facts about it.
"""

import argparse
import dataclasses
import importlib
import inspect
import runpy
import typing
from functools import partial
from pathlib import Path, PurePath
from unittest import mock

import torch

try:
    import tomllib
except ImportError:  # Python 3.10, where pytest brings this one
    import tomli as tomllib

import inductor_detops.ops
from inductor_detops.cli import main

MODULES = [f"inductor_detops{name}" for name in ("", ".deploy", ".diagnostics", ".ops", ".testing")]
# Facts that are lists, and may grow.
_GROWING = ("choices", "bases")


def names():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            found |= _class(path, value) if isinstance(value, type) else _function(path, value)
    return found


def _function(path, function):
    found = {path: {"callable": callable(function)}}
    parameters = inspect.signature(function).parameters.values() if callable(function) else ()
    for position, parameter in enumerate(parameters):
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        facts = {"kind": parameter.kind.name, "required": parameter.default is parameter.empty and not is_variadic}
        if parameter.kind <= parameter.VAR_POSITIONAL:
            facts["position"] = position
        if parameter.default is not parameter.empty:
            facts["default"] = repr(parameter.default)
        found[f"{path} > {parameter.name}"] = facts
    return found


def _class(path, cls):
    found = {}
    if dataclasses.is_dataclass(cls):
        found = _function(path, cls) | _fields(path, cls)
        for field in dataclasses.fields(cls):
            if field.init and field.default_factory is not dataclasses.MISSING:
                found[f"{path} > {field.name}"]["default"] = repr(field.default_factory())
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("_") or name == "_repr_html_":
            found |= _function(f"{path}.{name}", method)
    return found | {path: {"bases": [base.__name__ for base in cls.__mro__ if base.__module__ == "builtins"]}}


def _fields(path, cls, outer=()):
    """A part is known by the field that leads to it, since its class is not public."""
    found, hints = {}, typing.get_type_hints(cls)
    for field in dataclasses.fields(cls):
        inner, hint = f"{path}.{field.name}", hints[field.name]
        found[inner] = {"choices": list(typing.get_args(hint))} if typing.get_origin(hint) is typing.Literal else {}
        for part in _parts(hint):
            if part not in outer:
                found |= _fields(inner, part, (*outer, cls))
    return found


def _parts(hint):
    if dataclasses.is_dataclass(hint):
        return [hint]
    return [part for argument in typing.get_args(hint) for part in _parts(argument)]


def ops():
    """Those with an underscore are the compiler's own, and no program of a detector in eval mode names them."""
    defined = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("detops::")]
    return {
        schema.name + (schema.overload_name and f".{schema.overload_name}"): {"schema": str(schema)}
        for name in sorted(defined)
        if not name.startswith("detops::_")
        for schema in torch._C._jit_get_schemas_for_operator(name.partition(".")[0])
    }


def flags():
    benchmarks = partial(runpy.run_module, "benchmarks", run_name="__main__")
    return _command("detops", _parser_of(partial(main, []))) | _command("python -m benchmarks", _parser_of(benchmarks))


class _ParserFound(BaseException):
    pass


def _parser_of(program):
    """Stops the program as it starts to parse its arguments."""

    def stop(parser, *args, **kwargs):
        raise _ParserFound(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
            program()
    except _ParserFound as found:
        return found.args[0]
    raise AssertionError(f"{program} parsed no arguments")


def _command(path, parser):
    found = {path: {}}
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if action.nargs == argparse.PARSER:
            for name, subparser in action.choices.items():
                found |= _command(f"{path} {name}", subparser)
            continue
        facts = {
            "action": type(action).__name__.strip("_"),
            "nargs": action.nargs,
            "required": action.required,
            "choices": None if action.choices is None else list(action.choices),
        }
        if action.nargs == "?":
            facts["const"] = _plain(action.const)
        if not action.required:
            # A default of every choice stays that when one is added.
            is_all = action.choices is not None and action.default == facts["choices"]
            facts["default"] = "every choice" if is_all else _plain(action.default)
        for name in action.option_strings or [f"argument {positionals.index(action) + 1}"]:
            found[f"{path} > {name}"] = facts
    return found


def _plain(value):
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.as_posix() if isinstance(value, PurePath) else value


def entry_points():
    """From the project's file, since an editable installation keeps those of the day it was made."""
    text = Path(inductor_detops.__file__).parents[1].joinpath("pyproject.toml").read_text(encoding="utf-8")
    project = tomllib.loads(text)["project"]
    groups = {"console_scripts": project["scripts"], **project["entry-points"]}
    return {f"{group} > {name}": {} for group in groups for name in groups[group]}


SECTIONS = {"names": names, "ops": ops, "flags": flags, "entry_points": entry_points}


def breaches(released, current):
    """A line for each change that is not an addition."""
    found = [f"{path} is gone" for path in released if path not in current]
    for path, facts in current.items():
        if path not in released:
            if facts.get("required") and path.rpartition(" > ")[0] in released:
                found.append(f"{path} is new and required")
            continue
        for fact, old in released[path].items():
            if not _keeps(fact, old, new := facts.get(fact, "absent")):
                found.append(f"{path}: {fact} was {old}, and is {new}")
    return found


def _keeps(fact, old, new):
    if fact in _GROWING and isinstance(old, list):
        return new is None or set(old) <= set(new)
    return new == old or (fact, new) == ("required", False)

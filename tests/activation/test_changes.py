"""Every registered change: that it is made, that ``disable()`` undoes it, and that the docs list it."""

import dataclasses
import inspect
import sys
from types import FunctionType

import pytest
import torch

import inductor_detops
from docs.generate_changes import PAGE, render
from inductor_detops._compat.dispatcher import find_op
from inductor_detops.activation import changes
from inductor_detops.ops.overriding import torchvision_ops
from tests.compiling import run_python


def state_of_torch():
    """Found without the registry's help: what torch's and torchvision's modules, classes and tables hold."""
    state, tables = {}, {}

    def note(place, namespace, depth):
        for name, value in list(namespace.items()):
            if callable(value) or type(value) is property:
                state[place, name if type(name) is str else id(name)] = (
                    id(value),
                    type(value) is FunctionType and id(value.__code__),
                )
            if depth and type(value) is dict and "cache" not in name.lower() and not name.startswith("__"):
                tables[id(value)] = f"{place}.{name}", value
            elif depth and issubclass(type(value), type) and vars(value).get("__module__") == place:
                note(f"{place}.{name}", vars(value), 0)

    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("torch", "torchvision") and inspect.ismodule(module):
            note(name, vars(module), 1)
    for place, table in tables.values():
        note(place, table, 0)
    for op in [*(find_op(op.name) for op in torchvision_ops()), torch.ops.aten.batch_norm.default]:
        state[op.name()] = torch._C._dispatch_dump(op.name()), dict(op.py_kernels)
    return state | torch._dynamo.config.get_config_copy() | torch._inductor.config.get_config_copy()


def differences(first, second):
    return {key for key in first.keys() | second.keys() if first.get(key) != second.get(key)}


def check_every_change():
    with inductor_detops.enable():  # Imports what enabling imports.
        pass
    before = made = state_of_torch()
    registry = changes.Registry()
    for change in filter(lambda change: change.needed(), changes.CHANGES):
        change.apply(registry)
        changes.install_pending()
        earlier, made = made, state_of_torch()
        assert made != earlier or change.apply.__module__.endswith("stale_kernels"), change  # It acts on undoing.
    registry.undo()
    assert not differences(before, state_of_torch())

    inductor_detops.enable()
    inductor_detops.enable()
    with torch._dynamo.config.patch(capture_scalar_outputs=False):
        pass
    assert differences(before, state_of_torch()) == differences(before, made)
    inductor_detops.disable()
    inductor_detops.disable()
    assert not differences(before, state_of_torch())

    for scoped in (True, False):
        missing = changes.Change(lambda registry: registry.wrap(torch, "no_such_name", print), scoped)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(changes, "CHANGES", (*changes.CHANGES, missing))
            with pytest.raises(inductor_detops.UnsupportedEnvironmentError, match=r"cannot make it.*no_such_name"):
                inductor_detops.enable()
        assert not inductor_detops.is_enabled() and not differences(before, state_of_torch())


def test_disable_undoes_every_change_and_one_that_cannot_be_made_is_an_error():
    # In a process of its own: once inductor_detops.compile has been called, the inert hooks stay.
    run_python(f"from {__name__} import check_every_change; check_every_change()")


def test_a_later_patch_by_the_user_outlives_the_undoing_and_ours_beneath_it_goes_inert(enabled):
    table, registry = {"f": lambda: "stock"}, changes.Registry()
    registry.wrap(table, "f", lambda stock: "ours")
    table["f"] = lambda below=table["f"]: f"user's on {below()}"
    assert table["f"]() == "user's on ours"
    registry.undo()
    assert table["f"]() == "user's on stock"


@pytest.mark.parametrize(
    ("version", "needed"), [("2.11.0", False), ("2.12.0a0+git1", True), ("2.13.1+cpu", True), ("2.14.0", False)]
)
def test_a_fix_is_needed_in_the_versions_that_it_names(monkeypatch, version, needed):
    monkeypatch.setattr(torch, "__version__", version)
    assert dataclasses.replace(changes.FIXES[0], since="2.12", until="2.13", probe=None).needed() == needed


def test_the_page_of_changes_is_current():
    assert PAGE.read_text(encoding="utf-8") == render(), "Run: make format"

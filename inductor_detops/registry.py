"""The one place through which the package changes torch and torchvision, so that every change can be undone."""

from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from typing import Any

_MISSING: Any = object()


class Registry:
    def __init__(self) -> None:
        self._undo = ExitStack()

    def on_undo(self, step: Callable[[], object]) -> None:
        self._undo.callback(step)

    def set_item(self, table: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        before = table.get(key, _MISSING)
        table[key] = value
        self.on_undo(lambda: table.pop(key, None) if before is _MISSING else table.update({key: before}))

    def set_attr(self, owner: object, name: str, value: Any) -> None:
        before = getattr(owner, name)
        setattr(owner, name, value)
        self.on_undo(lambda: setattr(owner, name, before))

    def undo(self) -> None:
        """Takes every change back, the last one first."""
        self._undo.close()

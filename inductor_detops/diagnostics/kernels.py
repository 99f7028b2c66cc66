"""Which path each detection op took, from the records that the lowerings and passes log."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..ops.definition import DEFINITIONS
from .findings import OpPath


class KernelLog(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lowered: dict[tuple[str, str, str], None] = {}
        self._casts: dict[str, dict[str, None]] = {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as undo:
            for logger in map(logging.getLogger, ("inductor_detops.lowerings", "inductor_detops.passes")):
                if not logger.isEnabledFor(logging.DEBUG):
                    undo.callback(setattr, logger, "propagate", logger.propagate)
                    undo.callback(logger.setLevel, logger.level)
                    logger.propagate = False
                    logger.setLevel(logging.DEBUG)
                undo.callback(logger.removeHandler, self)
                logger.addHandler(self)
            yield

    def emit(self, record: Any) -> None:
        if hasattr(record, "detops_path"):
            self._lowered[record.detops_op, str(record.detops_device), record.detops_path] = None
        elif hasattr(record, "detops_cast"):
            cast = f"{record.detops_argument}: {record.detops_cast} {record.detops_action}"
            self._casts.setdefault(record.detops_op, {})[cast] = None

    def paths(self, calls: Iterable[tuple[str, str, bool]]) -> tuple[OpPath, ...]:
        """``calls`` are the op, device and whether in a graph, for each op seen to go through the dispatcher."""
        rows = [(op, device, path, True) for op, device, path in self._lowered]
        lowered = {op for op, _, _ in self._lowered}
        for op, device, in_graph in calls:
            if not (in_graph and op in lowered):
                rows.append((op, device, "eager" if DEFINITIONS[op].schema else "torchvision", in_graph))
        return tuple(
            OpPath(op, device, path, in_graph, tuple(self._casts.get(op, ())) if in_graph else ())
            for op, device, path, in_graph in dict.fromkeys(rows)
        )

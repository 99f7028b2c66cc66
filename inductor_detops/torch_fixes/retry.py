"""With data-dependent numbers captured, Dynamo sometimes raises where it would otherwise break the graph.

It does when a slice's bounds are tensors. Code that stock ``torch.compile`` runs, with breaks, has to keep running, so
that frame is compiled again as stock would compile it.
"""

import inspect
import logging
import re
from contextvars import ContextVar
from typing import Any

from torch._dynamo import config, convert_frame
from torch._dynamo.exc import BackendCompilerFailed, InternalTorchDynamoError, TorchRuntimeError

from .fix import Registry, fix

log = logging.getLogger(__name__)

_NAMES_AN_UNBACKED_SYMBOL = re.compile(r"\bz?uf?\d+\b|[Uu]nbacked|DataDependent")
failure: ContextVar[Exception | None] = ContextVar("inductor_detops_retry", default=None)  # During the second try.


@fix(report="https://github.com/pytorch/pytorch/issues/185185")
def apply(registry: Registry) -> None:
    registry.wrap(convert_frame, "_compile", _with_retry)


def _with_retry(stock: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return stock(*args, **kwargs)
    except (InternalTorchDynamoError, TorchRuntimeError, BackendCompilerFailed) as error:
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        if given["one_graph"] or given["export"] or not _NAMES_AN_UNBACKED_SYMBOL.search(str(error)):
            raise
        code, cause = given["code"], str(error).strip().partition("\n")[0]
        token = failure.set(error)
    log.warning(
        "PyTorch failed on a data-dependent number in %s (%s:%d), so the graph breaks at each one there: %s",
        *(code.co_name, code.co_filename, code.co_firstlineno, cause),
    )
    try:
        with config.patch(capture_scalar_outputs=False, capture_dynamic_output_shape_ops=False):
            return stock(*args, **kwargs)
    finally:
        failure.reset(token)

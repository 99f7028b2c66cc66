"""A second try for a frame that fails only because data-dependent numbers were captured.

``enable()`` has Dynamo capture them in all code, as ``fullgraph=True`` does. Where PyTorch cannot handle such a number
it sometimes raises instead of breaking the graph, as when a slice's bounds are tensors. Code that stock
``torch.compile`` runs, with breaks, has to keep running, so that frame is compiled again as stock would compile it.
"""

import functools
import inspect
import logging
import re
from collections.abc import Callable
from typing import Any

from torch._dynamo import config, convert_frame
from torch._dynamo.exc import BackendCompilerFailed, InternalTorchDynamoError, TorchRuntimeError

from ..registry import Registry

log = logging.getLogger(__name__)

_NAMES_AN_UNBACKED_SYMBOL = re.compile(r"\bz?uf?\d+\b|[Uu]nbacked|DataDependent")


def install(registry: Registry) -> None:
    registry.set_attr(convert_frame, "_compile", _with_retry(convert_frame._compile))


def _with_retry(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except (InternalTorchDynamoError, TorchRuntimeError, BackendCompilerFailed) as error:
            given = inspect.signature(stock).bind(*args, **kwargs).arguments
            if given["one_graph"] or given["export"] or not _NAMES_AN_UNBACKED_SYMBOL.search(str(error)):
                raise
            code, cause = given["code"], str(error).strip().partition("\n")[0]
        log.warning(
            "PyTorch failed on a data-dependent number in %s (%s:%d), so the graph breaks at each one there: %s",
            *(code.co_name, code.co_filename, code.co_firstlineno, cause),
        )
        with config.patch(capture_scalar_outputs=False, capture_dynamic_output_shape_ops=False):
            return stock(*args, **kwargs)

    return compile_frame

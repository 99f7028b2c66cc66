"""Object detectors as one ``torch.compile`` graph, on tuned kernels.

Importing this package changes nothing and does not import torch: each name is loaded on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .activation import disable, enable, is_enabled
    from .deploy.exporting import export
    from .deploy.portable import decompose
    from .diagnostics import explain
    from .errors import UnsupportedEnvironmentError
    from .settings import Settings

__version__ = "0.1.0"
__all__ = [
    "Settings",
    "UnsupportedEnvironmentError",
    "decompose",
    "disable",
    "enable",
    "explain",
    "export",
    "is_enabled",
]

_HOMES = {
    "Settings": "settings",
    "UnsupportedEnvironmentError": "errors",
    "decompose": "deploy.portable",
    "disable": "activation",
    "enable": "activation",
    "explain": "diagnostics",
    "export": "deploy.exporting",
    "is_enabled": "activation",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

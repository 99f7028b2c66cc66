"""Object detectors as one ``torch.compile`` graph, on tuned kernels.

Importing this package changes nothing and does not import torch: each name is loaded on first use.
"""

from typing import TYPE_CHECKING

from .lazy import lazy_names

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
__getattr__, __dir__ = lazy_names(__name__, _HOMES)

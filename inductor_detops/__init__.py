"""Object detectors as one ``torch.compile`` graph, on tuned kernels.

Importing this package changes nothing and does not import torch: each name is loaded on first use.
"""

from typing import TYPE_CHECKING

from ._core.lazy import lazy_names

if TYPE_CHECKING:
    from ._core.errors import UnsupportedEnvironmentError
    from ._core.settings import Settings
    from .activation.compiling import compile
    from .activation.switch import disable, enable, is_enabled
    from .deploy.exporting import export
    from .deploy.portable import decompose
    from .diagnostics import explain
    from .integrations.mmcv.extension import provide_mmcv_ops

__version__ = "0.1.0"
__all__ = [
    "Settings",
    "UnsupportedEnvironmentError",
    "compile",
    "decompose",
    "disable",
    "enable",
    "explain",
    "export",
    "is_enabled",
    "provide_mmcv_ops",
]

_HOMES = {
    "Settings": "_core.settings",
    "UnsupportedEnvironmentError": "_core.errors",
    "compile": "activation.compiling",
    "decompose": "deploy.portable",
    "disable": "activation.switch",
    "enable": "activation.switch",
    "explain": "diagnostics",
    "export": "deploy.exporting",
    "is_enabled": "activation.switch",
    "provide_mmcv_ops": "integrations.mmcv.extension",
}
__getattr__, __dir__ = lazy_names(__name__, _HOMES)

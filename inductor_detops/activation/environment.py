"""Whether this installation can run the package. Each check raises one message that names its remedy."""

import re

from .._core.errors import UnsupportedEnvironmentError

# The first minor release that is supported and the first that is not. pyproject.toml states the same range.
TORCH_RANGE = ((2, 11), (2, 17))


def check_torch() -> str:
    """Returns torch's version."""
    import torch

    (first, past) = TORCH_RANGE
    if not first <= tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < past:
        wanted = "torch>={}.{},<{}.{}".format(*first, *past)
        raise UnsupportedEnvironmentError(
            f"inductor_detops needs {wanted}, but torch {torch.__version__} is installed. "
            f"Run: pip install '{wanted}' torchvision"
        )
    return str(torch.__version__)


def check_torchvision() -> str:
    """Returns torchvision's version."""
    import torch

    try:
        import torchvision

        torch.ops.torchvision.nms  # noqa: B018 (a build for another torch can import and yet have no ops)
    except (ImportError, RuntimeError, AttributeError, OSError) as error:
        raise UnsupportedEnvironmentError(
            f"inductor_detops needs the torchvision that was built for torch {torch.__version__}, but it does not load "
            f"({error}). Run: pip install --force-reinstall torch torchvision"
        ) from None
    return str(torchvision.__version__)


def check_compiler() -> str:
    """Returns the command of the C++ compiler that Inductor will use."""
    from .._compat.toolchain import configured_compilers, find_compiler

    compiler = find_compiler()
    if compiler is None:
        raise UnsupportedEnvironmentError(
            f"inductor_detops needs a C++ compiler to build its kernels, but {' or '.join(configured_compilers())} "
            "does not run. Install one (apt install g++, or xcode-select --install), or set CXX to its path."
        )
    return compiler

"""The package's own exceptions. Errors about a tensor's shape or values are ``RuntimeError``s, as PyTorch's are."""


class UnsupportedEnvironmentError(RuntimeError):
    """The installed torch, torchvision or C++ compiler cannot run this package. The message names the remedy."""


class InvalidBoxesError(AssertionError, RuntimeError):
    """For boxes that torchvision's Python refuses in eager, where it asserts."""

"""The size of a pooling's result asks whether the division left a remainder, which an unbacked size cannot say."""

from torch import _meta_registrations

from .fix import Registry, fix


@fix(until="2.12")
def apply(registry: Registry) -> None:
    registry.wrap(_meta_registrations, "div_rtn", lambda _, size, step: size // step)

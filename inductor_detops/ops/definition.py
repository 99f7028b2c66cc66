"""All that the package knows about one op, and the list of ops. Every stage reads these and keeps no table."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from .inputs import Scene

Function = Callable[..., Any]
_FOLDERS = {"decomposition": "decompositions", "cpp": "lowerings", "triton": "kernels.triton", "onnx": "deploy.onnx"}


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The role of each tensor argument in low precision. It looks at dtypes alone, and is the same on every device.

    Attributes:
        geometry: Boxes, RoIs, offsets, and the scores that rank boxes. They are never narrower than fp32.
        features: They are computed in at least fp32 too, but a kernel may read them as they are.
        indices: They are never cast.
        results: For each result, the argument whose dtype it has, or None for an index.
    """

    geometry: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    indices: tuple[str, ...] = ()
    results: tuple[str | None, ...] = (None,)

    @property
    def floating(self) -> tuple[str, ...]:
        return self.features + self.geometry


@dataclass(frozen=True, kw_only=True)
class OpDefinition:
    """An op. docs/extending.md describes each field. Its functions take the arguments of the op's schema."""

    name: str
    schema: str | None = None  # None for an op of torchvision's. Saved programs name these, so it can never change.
    fake: Function
    check: Function = lambda *args: None
    policy: Policy = Policy()
    boxes: tuple[str, ...] = ()
    sample: Callable[[Scene], tuple[Any, ...]] | None = None
    setup_context: Function | None = None
    backward: Function | None = None

    # A string is a file in the stage's folder, with a function of the op's name. It is imported on first use.
    decomposition: Function | str | None = None
    cpp: Function | str | None = None
    triton: Function | str | None = None
    onnx: Function | str | None = None

    # In place of `cpp`: a file in kernels/cpu, whose function of the op's name takes the schema's arguments and then
    # the results. Eager calls run it too.
    header: str | None = None
    onnx_decomposes: bool = False  # In place of `onnx`: the exporter is given the decomposition.

    eager: Function | None = None  # The result from the kernel of the op `built_on`, given inputs of one dtype.
    built_on: str | None = None
    on_gpu: Function | None = None  # The same with no wait for the host, for a graph that does not get `triton`.
    fixed_steps: Function | None = None  # A decomposition for lazy devices, which takes a `runner`.
    triton_is_deterministic: bool = True
    onnxscript_translates: bool = False
    stock_kernel_is_wrong: bool = False
    stock_kernel_checks: Function = lambda *args: False  # Whether torchvision's refuses these, if `check` does.

    @property
    def short_name(self) -> str:
        return self.name.partition("::")[2].lstrip("_")

    @property
    def is_backward(self) -> bool:
        return self.name.endswith("_backward")

    def as_outputs(self, results: list[Any]) -> list[Any]:
        """The last arguments of the function in ``header``. A list of results is one of them."""
        return [results] if str(self.schema).endswith("[]") else results

    def load(self, stage: str) -> Any:
        """The function that the field ``stage`` leads to."""
        found = getattr(self, stage)
        is_file = isinstance(found, str)
        return resolve_name(f"inductor_detops.{_FOLDERS[stage]}.{found}:{self.short_name}") if is_file else found


DEFINITIONS: dict[str, OpDefinition] = {}

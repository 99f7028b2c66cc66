"""With dynamic sizes, a backward graph expects a saved tensor's strides to stay those of the first call.

Inductor reports the strides that it chose as numbers. Another size then compiles again, or fails a stride assertion.
"""

from torch.fx.experimental.symbolic_shapes import ShapeEnv

from .fix import Registry, fix


@fix(probe=lambda: hasattr(ShapeEnv, "evaluate_symexpr"))
def apply(registry: Registry) -> None:
    registry.wrap(ShapeEnv, "evaluate_symexpr", lambda _, shape_env, code: shape_env.deserialize_symexpr(code))

"""After two threads have run ``fullgraph=True`` functions at once, nothing is compiled past a graph break again.

Each call sets a switch that is one for the whole process, and puts back what it found there.
"""

from typing import Any

from torch._dynamo import eval_frame

from .fix import Registry, fix

_frames: Any = eval_frame


@fix(probe=lambda: hasattr(eval_frame, "set_eval_frame_override"))
def apply(registry: Registry) -> None:
    registry.wrap(eval_frame, "_get_eval_frame_override", lambda _: _frames._EvalFrameOverride.NONE)
    registry.wrap(eval_frame.OptimizeContext, "__call__", _leaving_the_switch)


def _leaving_the_switch(stock: Any, context: Any, function: Any) -> Any:
    """A model from ``inductor_detops.compile`` runs outside the scope. Its callback still refuses graph breaks."""
    if getattr(_frames.innermost_backend(context.callback), "compiler_name", None) == "inductor_detops":
        context.fullgraph = False
    return stock(context, function)

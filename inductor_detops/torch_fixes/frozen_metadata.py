"""Under freezing, a oneDNN layer that has been fused with what follows it cannot say what its result is.

If a later pass gives it another input, as happens to an image that is copied into a padded batch, compiling fails with
"FakeTensorUpdater cannot recompute metadata". The result's layout does not depend on the input's, so it stays.
"""

import inspect
from typing import Any

from torch._inductor import fx_utils, pattern_matcher
from torch._inductor.fx_utils import FakeTensorUpdater

from .._compat.inductor import mkldnn_fusion
from .fix import Registry, fix

_RESULT_OF = "_inductor_lowering_output_metadata_fn"


@fix(probe=lambda: _RESULT_OF in inspect.getsource(fx_utils) + inspect.getsource(pattern_matcher))
def apply(registry: Registry) -> None:
    registry.wrap(FakeTensorUpdater, "incremental_update", _knowing_results)


def _knowing_results(stock: Any, updater: FakeTensorUpdater) -> int:
    for node in updater.gm.graph.nodes:
        is_fused = getattr(node.target, "__module__", None) == mkldnn_fusion.__name__
        if is_fused and "val" in node.meta and not getattr(node.target, _RESULT_OF, None):
            setattr(node.target, _RESULT_OF, lambda *args, _value=node.meta["val"], **kwargs: _value)
    return stock(updater)

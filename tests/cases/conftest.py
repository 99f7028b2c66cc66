from tests.cases.eager_paths import implementation  # noqa: F401
from tests.paths import lowering, path  # noqa: F401

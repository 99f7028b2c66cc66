from tests.paths import lowering, path  # noqa: F401

from tests.compat.conftest import aliased  # noqa: F401

"""`isinstance` for the classes of libraries that need not be installed."""

import sys


def is_instance(value: object, module: str, name: str) -> bool:
    """A library that has not been imported has no instances, so this imports nothing."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))

"""activation.py puts this folder on PYTHONPATH, so Python runs this file before the script. Unlike a wrapper around
the script, that also reaches installed commands, and the processes that they start."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec

sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]  # noqa: PTH120


class _WithoutZerofit:
    """A job may run tools that have a Python of their own. But none may train on DeepSpeed itself, unnoticed."""

    def find_spec(self, name: str, *_: object) -> "ModuleSpec | None":  # any Python may run this
        if name != "deepspeed":
            return None
        print(f"zerofit: {sys.executable} looks for deepspeed, but has no zerofit. Install it there.", file=sys.stderr)
        return ModuleSpec(name, self) if PathFinder.find_spec(name) else None  # type: ignore[arg-type]

    def create_module(self, _spec: ModuleSpec) -> None:
        raise ImportError("`zerofit as-deepspeed` does not let this Python import DeepSpeed itself.")

    exec_module = create_module


_is_for_all = "_ZEROFIT_AS_DEEPSPEED_MARK" in os.environ
# Under `zerofit launch`, the launcher's agent has this path too.
if (_is_for_all or "LOCAL_RANK" in os.environ) and find_spec("zerofit"):
    from zerofit.compat import install

    install()
elif _is_for_all:
    sys.meta_path.insert(0, _WithoutZerofit())

if (_hidden := PathFinder.find_spec("sitecustomize")) and _hidden.loader:
    _hidden.loader.exec_module(module_from_spec(_hidden))

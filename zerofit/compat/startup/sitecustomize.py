"""`--as-deepspeed` puts this folder on PYTHONPATH, so Python runs this file before the script. Unlike a wrapper
around the script, that also reaches a program behind `--no-python`, and workers that multiprocessing spawns."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec

sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]  # noqa: PTH120

# The launcher's agent has this path too, and a job may run tools that have a Python of their own.
if "LOCAL_RANK" in os.environ and find_spec("zerofit"):
    from zerofit.compat import install

    install()

if (_hidden := PathFinder.find_spec("sitecustomize")) and _hidden.loader:
    _hidden.loader.exec_module(module_from_spec(_hidden))

"""A model that transformers builds from a config, inside `zero.Init`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_MODELING = "transformers.modeling_utils"

Functions = dict[tuple[Any, str], Any]
"""By their owner and their name there."""


def init_functions_for(caller: FrameType) -> Functions:
    """`from_config` switches these off before it enters the `zero.Init` that it is making, and afterwards runs only a
    part of the model's init code. A value that a constructor sets, or derives as weight_norm does, would be lost.

    `from_pretrained` does the same, and there it saves time and loses nothing.
    """
    switches = sys.modules.get("transformers.initialization")
    is_from_config = (caller.f_globals.get("__name__"), caller.f_code.co_name) == (_MODELING, "_from_config")
    if not (switches and is_from_config):
        return {}
    owners = [sys.modules[name] for name in switches.TORCH_MODULES_TO_PATCH if name in sys.modules]
    names = [(owner, name) for owner in owners for name in switches.TORCH_INIT_FUNCTIONS if hasattr(owner, name)]
    return {
        (owner, name): getattr(owner, name)
        for owner, name in [*names, (caller.f_globals["PreTrainedModel"], "init_weights")]
    }


@contextmanager
def in_place(functions: Functions) -> Iterator[None]:
    found = {place: getattr(*place) for place in functions}
    try:
        for place, function in functions.items():
            setattr(*place, function)
        yield
    finally:
        for place, function in found.items():
            setattr(*place, function)

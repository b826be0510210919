"""Where a pretrained model's first values come from. This module is a `ModelLibrary`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from zerofit.integrations.hugging_face.adapters import initialise_adapter
from zerofit.integrations.hugging_face.plain_model import pretrained_models
from zerofit.integrations.hugging_face.stored_values import StoredValues


def stored_values(model: nn.Module, path: Path, *, may_untie: bool) -> StoredValues:
    """A tied weight that the file has other values for becomes a parameter of its own, as in `from_pretrained`. T5's
    class ties the head, and Flan-T5 has trained it apart. Call it before anything lists the model's parameters."""
    stored = StoredValues(model, path)
    if may_untie and any(getattr(each, "all_tied_weights_keys", None) for each in pretrained_models(model)):
        stored.untie(model)
    return stored


def initialise(module: nn.Module, enclosing: Sequence[Any]) -> None:
    """The innermost pretrained model around a module has the code for it."""
    if initialise_adapter(module, enclosing):
        return
    for model in enclosing:
        if hasattr(model, "base_model_prefix") and hasattr(model, "_init_weights"):
            model._init_weights(module)
            return


def modules_kept_in_fp32(model: nn.Module, *, fp16: bool) -> tuple[str, ...]:
    """Parts of names. A model has one list for both 16-bit types, and one more for fp16."""
    strict = "_keep_in_fp32_modules_strict"
    lists = [strict, "_keep_in_fp32_modules"] if fp16 else [strict]
    owners = [module for module in model.modules() if hasattr(type(module), strict)]
    return tuple(sorted({part for owner in owners for name in lists for part in getattr(owner, name, None) or ()}))

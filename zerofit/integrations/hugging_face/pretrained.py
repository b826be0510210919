"""Finding the Hugging Face models inside whatever the user has wrapped them in."""

from typing import Any

from torch import nn

from zerofit.instances import is_instance


def is_pretrained(module: nn.Module) -> bool:
    return hasattr(type(module), "tp_plan")


def is_cache(value: Any) -> bool:
    return is_instance(value, "transformers.cache_utils", "Cache")


def pretrained_parts(model: nn.Module, prefix: str = "") -> list[tuple[str, Any]]:
    """The outermost ones, with the prefix of their modules' names."""
    if is_pretrained(model):
        return [(prefix, model)]
    return [part for name, child in model.named_children() for part in pretrained_parts(child, f"{prefix}{name}.")]


def by_name(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, given its `parameter_names`."""
    return dict(zip(names, args, strict=False)) | kwargs

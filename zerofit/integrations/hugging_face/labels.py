"""A language model that gets `labels` puts off its logits, for a tiled loss or for that of a split sequence."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from zerofit.config.activations import TilingConfig
from zerofit.integrations.hugging_face.pretrained import by_name, pretrained_parts
from zerofit.tiling import sizes
from zerofit.tiling.deferred import Deferral
from zerofit.zero.hooks import WrappedMethod, parameter_names


def models_with_labels(model: nn.Module) -> list[Any]:
    parts = (part for _, part in pretrained_parts(model) if "labels" in parameter_names(part))
    return [part for part in parts if isinstance(part.get_output_embeddings(), nn.Module)]


def defer_logits(model: Any, section: TilingConfig) -> WrappedMethod:
    names = parameter_names(model)

    def tile_size(features: int, vocabulary: int) -> int | None:
        return (section.loss_tile_size or sizes.of_loss(features, vocabulary)) if section.loss else None

    def refusal(reader: str) -> str | None:
        problem = f"tiling.loss cannot serve {type(model).__name__}, whose forward gives all its logits to {reader}."
        return f"{problem} Set it to false." if section.loss else None

    def forward(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = by_name(names, args, kwargs)
        if given.get("labels") is None:
            return inner(*args, **kwargs)
        with Deferral(model.get_output_embeddings(), tile_size, refusal).entered():
            return inner(*args, **kwargs)

    return WrappedMethod(model, "forward", lambda inner: functools.partial(forward, inner))

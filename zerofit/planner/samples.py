"""The sample that the planner gives its model."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zerofit.autotuning.tracing.fake_pass import Inputs
from zerofit.engine.step.precision import compute_dtype
from zerofit.errors import ZerofitError
from zerofit.integrations.hugging_face.planning import sees_images, takes_labels, with_images
from zerofit.planner.rows import Scenario

_MOST_IMAGES, _LONGEST_SIDE = 256, 8192


class Samples:
    def __init__(self, scenario: Scenario, model: nn.Module, notes: list[str]) -> None:
        self._takes_tokens, self._takes_labels = scenario.takes_tokens, takes_labels(model)
        self._dtype, sizes = compute_dtype(scenario.config) or torch.float32, scenario.images
        self._start: dict[str, Any] = {"input_ids": torch.zeros(1, 0, dtype=torch.int64)}
        if not sizes:
            notes += ["The samples have no images. --images adds some."] * sees_images(model)
            return
        if not (sees_images(model) and scenario.takes_tokens):
            raise ZerofitError(
                "--images is for a vision-language model, with --seq-len. For another, use --input-shape."
            )
        if len(sizes) > _MOST_IMAGES or any(len(size) != 2 or max(size) > _LONGEST_SIDE for size in sizes):
            raise ZerofitError(
                f"--images takes up to {_MOST_IMAGES} sizes such as 1024x768, of up to {_LONGEST_SIDE} a side."
            )
        self._start = with_images(scenario.model, sizes)
        tokens, length = self._start["input_ids"].shape[1], scenario.sample_shape[0]
        if 1 < length < tokens:  # the search for the longest has none yet
            raise ZerofitError(f"The images alone take {tokens:,} tokens. Raise --seq-len, which counts them.")
        notes.append(f"Images take {tokens:,} of a sample's tokens.")

    def of(self, shape: tuple[int, ...]) -> Inputs:
        if not self._takes_tokens:
            return (torch.empty(1, *shape, dtype=self._dtype, device="meta"),), {}
        so_far = self._start["input_ids"].shape

        def filled_up(value: Any) -> Any:
            if isinstance(value, Tensor) and value.is_floating_point():
                return value.to(self._dtype)
            return F.pad(value, (0, max(shape[0] - so_far[1], 0))) if getattr(value, "shape", None) == so_far else value

        keywords = {name: filled_up(value) for name, value in self._start.items()}
        tokens = keywords.pop("input_ids")
        return (tokens,), keywords | ({"labels": tokens} if self._takes_labels else {})

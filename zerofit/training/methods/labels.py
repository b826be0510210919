"""Methods that turn class labels into probabilities, which `torch.nn.functional.cross_entropy` takes as they are."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from zerofit.errors import ZerofitError
from zerofit.training.methods.parts import Key, part_of, with_parts
from zerofit.training.run import Callback, Method, Run, check_share


def _probabilities(targets: Tensor, classes: int) -> Tensor:
    if targets.is_floating_point() and targets.shape[1:] == (classes,):
        return targets
    if targets.is_floating_point() or targets.dim() != 1:
        raise ZerofitError(
            f"The targets are {targets.dtype} of shape {tuple(targets.shape)}, and not one of {classes} classes for "
            "each sample. To smooth labels of tokens or pixels, pass `label_smoothing=` to cross_entropy."
        )
    if ((targets < 0) | (targets >= classes)).any():
        raise ZerofitError(f"A label lies outside 0 to {classes - 1}. Check `classes`, and drop unlabelled samples.")
    return F.one_hot(targets.long(), classes).float()


def smooth_labels(targets: Tensor, classes: int, smoothing: float = 0.1) -> Tensor:
    return _probabilities(targets, classes) * (1 - smoothing) + smoothing / classes


def mix_up(
    inputs: Tensor, targets: Tensor, classes: int, alpha: float = 0.2, rng: np.random.Generator | None = None
) -> tuple[Tensor, Tensor]:
    """Mixes each sample with another (Zhang et al., 2018). Its own share is drawn from Beta(alpha, alpha)."""
    if not inputs.is_floating_point():
        raise ZerofitError(f"MixUp averages inputs, and these are {inputs.dtype}. Token ids cannot be mixed.")
    rng, targets = rng or np.random.default_rng(), _probabilities(targets, classes)
    own, partners = float(rng.beta(alpha, alpha)), torch.from_numpy(rng.permutation(len(inputs))).to(inputs.device)
    return own * inputs + (1 - own) * inputs[partners], own * targets + (1 - own) * targets[partners]


class _OfClasses(Method):
    classes: int

    def conflict_with(self, other: Callback) -> str | None:
        if isinstance(other, _OfClasses) and other.classes != self.classes:
            return f"One has {self.classes} classes and the other {other.classes}. Give both the same."
        return super().conflict_with(other)


class LabelSmoothing(_OfClasses):
    def __init__(self, classes: int, smoothing: float = 0.1, *, targets: Key = 1) -> None:
        self.classes, self._smoothing, self._targets = classes, check_share("smoothing", smoothing), targets

    def on_batch(self, run: Run, batch: Any) -> Any:
        targets = part_of(batch, self._targets, "targets")
        return with_parts(batch, {self._targets: smooth_labels(targets, self.classes, self._smoothing)})


class MixUp(_OfClasses):
    """Within each rank's share. The draws depend on the seed, the step and the rank alone."""

    def __init__(self, classes: int, alpha: float = 0.2, *, inputs: Key = 0, targets: Key = 1, seed: int = 0) -> None:
        if not alpha > 0:
            raise ZerofitError(f"`alpha` is {alpha!r}. Use a number above 0, or leave MixUp out.")
        self.classes, self._alpha, self._inputs, self._targets, self._seed = classes, alpha, inputs, targets, seed

    def on_batch(self, run: Run, batch: Any) -> Any:
        rng = np.random.default_rng([self._seed, run.step, run.engine.data_parallel_rank])
        parts = part_of(batch, self._inputs, "inputs"), part_of(batch, self._targets, "targets")
        inputs, targets = mix_up(*parts, self.classes, self._alpha, rng)
        return with_parts(batch, {self._inputs: inputs, self._targets: targets})

"""Global magnitude pruning, and rewinding, for lottery-ticket experiments (Frankle and Carbin, 2019).

The masked weights are zeros in dense tensors, so this makes nothing faster or smaller.
"""

import os
import weakref
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from zerofit.engine import Engine
from zerofit.errors import CheckpointError, ZerofitError
from zerofit.training.methods.averaging import AVERAGE
from zerofit.training.run import Method, Run, check_share

MASK = "mask"
_DIGIT_BITS = 16
_holding: weakref.WeakSet[Engine] = weakref.WeakSet()


def _zero_masked(engine: Engine, kind: str) -> None:
    engine.for_each_shard(lambda _, mask, values: values.masked_fill_(~mask, 0), MASK, kind, writes=kind)


def _zero_revived(engine: Engine) -> None:
    """Muon and the like move a weight whose gradient is 0. Looking costs less than sending all weights again."""
    revived = torch.zeros((), dtype=torch.int64, device=engine.device)
    engine.for_each_shard(lambda _, mask, values: revived.add_((values.ne(0) & ~mask).any()), MASK, "weight")
    if engine.sum_over_ranks(revived):
        _zero_masked(engine, "weight")


def hold_masks(engine: Engine) -> None:
    """Call it on every rank of a resumed run. From then on pruned weights get no gradient, and stay 0."""
    engine.add_companion(MASK, dtype=torch.bool, fill=1)
    if engine not in _holding:
        _holding.add(engine)
        engine.add_step_observer(lambda engine: _zero_masked(engine, "gradient"), before=True)
        engine.add_step_observer(_zero_revived)


def _prunable(engine: Engine, patterns: Sequence[str] | None) -> dict[str, nn.Parameter]:
    named = {name: p for name, p in engine.module.named_parameters() if p.requires_grad}
    if patterns is None:
        tables = {module.weight for module in engine.module.modules() if isinstance(module, nn.Embedding)}
        chosen = {name: p for name, p in named.items() if p.dim() > 1 and p not in tables}
    else:
        chosen = {name: p for name, p in named.items() if any(fnmatchcase(name, each) for each in patterns)}
    if not chosen:
        raise ZerofitError(f"No trainable parameter matches {patterns or 'the default'}. Name some in `parameters=`.")
    return chosen


def _keys_of(mask: Tensor, weights: Tensor) -> Tensor:
    """Whole numbers in the order of the magnitudes. What is pruned already comes first, so it stays pruned."""
    return weights.abs().double().view(torch.int64).add_(1).mul_(mask)


def _kth_key(engine: Engine, names: Mapping[str, Any], count: int) -> tuple[int, int]:
    """The `count`-th smallest key of all ranks, a digit at a time; and how many with that very key are among them."""
    prefix = 0
    for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        counts = torch.zeros(1 << _DIGIT_BITS, dtype=torch.int64, device=engine.device)

        def add(shard: Any, mask: Tensor, weights: Tensor) -> None:
            if shard.name in names and shard.is_original:
                digits = _keys_of(mask, weights) >> shift  # noqa: B023
                digits = digits[digits >> _DIGIT_BITS == prefix] & (len(counts) - 1)  # noqa: B023
                counts.add_(torch.bincount(digits, minlength=len(counts)))  # noqa: B023

        engine.for_each_shard(add, MASK, "weight")
        totals = engine.sum_over_ranks(counts).cumsum(0)
        digit = int((totals < count).sum())
        prefix, count = prefix << _DIGIT_BITS | digit, count - (int(totals[digit - 1]) if digit else 0)
    return prefix, count


def _share_of_ties(engine: Engine, names: Mapping[str, Any], key: int, count: int) -> dict[tuple[str, int, int], int]:
    """How many to prune in each shard, of the weights at the threshold. The first in the model go first."""
    ties: list[tuple[int, int, int, int]] = []
    order = {name: index for index, name in enumerate(names)}

    def note(shard: Any, mask: Tensor, weights: Tensor) -> None:
        if shard.name in names and shard.is_original and (found := int((_keys_of(mask, weights) == key).sum())):
            ties.append((order[shard.name], shard.part, shard.start, found))

    engine.for_each_shard(note, MASK, "weight")
    shares, listed = {}, list(names)
    for index, part, start, found in sorted(tie for theirs in engine.gather_from_ranks(ties) for tie in theirs):
        shares[listed[index], part, start] = min(found, count)
        count -= min(found, count)
    return shares


def _apply_masks(engine: Engine, parameters: Mapping[str, nn.Parameter]) -> None:
    for kind in ("weight", AVERAGE) if AVERAGE in engine.companions else ("weight",):
        _zero_masked(engine, kind)
    assert engine.optimizer
    for name, parameter in parameters.items():
        state = engine.optimizer.state.get(parameter, {})
        kinds = sorted({kind for theirs in engine.gather_from_ranks(list(state)) for kind in theirs})
        mask = engine.full_tensor(name, MASK) if kinds else None
        for kind in kinds:
            values = engine.full_tensor(name, kind)
            if mask is not None and values is not None and values.dim() and values.numel() == mask.numel():
                engine.set_full_tensor(name, kind, values.masked_fill(~mask.view_as(values), 0))


def prune(engine: Engine, sparsity: float, parameters: Sequence[str] | None = None) -> float:
    """Call it on every rank, between steps. Masks the smallest weights until exactly that share of them is masked.

    `parameters` are name patterns; by default all matrices and kernels but embeddings. Gives the threshold.
    """
    chosen = _prunable(engine, [parameters] if isinstance(parameters, str) else parameters)
    check_share("sparsity", sparsity)
    hold_masks(engine)
    sizes: list[int] = []
    engine.for_each_shard(
        lambda shard, mask: sizes.append(len(mask) * (shard.name in chosen) * shard.is_original), MASK
    )
    if not (count := round(sparsity * int(engine.sum_over_ranks(torch.tensor(sum(sizes)))))):
        return 0.0
    key, tied = _kth_key(engine, chosen, count)
    shares = _share_of_ties(engine, chosen, key, tied)

    def mask_smallest(shard: Any, mask: Tensor, weights: Tensor) -> None:
        if shard.name in chosen:
            keys = _keys_of(mask, weights)
            ties = keys == key
            mask &= ~((keys < key) | (ties & (ties.cumsum(0) <= shares.get((shard.name, shard.part, shard.start), 0))))

    engine.for_each_shard(mask_smallest, MASK, "weight", writes=MASK)
    _apply_masks(engine, chosen)
    return float(torch.tensor(max(key - 1, 0)).view(torch.float64))


def rewind(engine: Engine, directory: str | os.PathLike[str], tag: str | int | None = None) -> None:
    """Call it on every rank. Takes the whole run back to a checkpoint, but keeps today's masks."""
    hold_masks(engine)
    masks: dict[str, Tensor] = {}
    engine.for_each_shard(lambda shard, mask: masks.update({shard.name: mask.to("cpu", copy=True)}), MASK)
    if engine.load_checkpoint(directory, tag)[0] is None:
        raise CheckpointError(f"{directory} has no checkpoint to rewind to. Call engine.save_checkpoint() early on.")
    engine.for_each_shard(lambda shard, mask: mask.copy_(masks[shard.name]), MASK, writes=MASK)
    _apply_masks(engine, _prunable(engine, ["*"]))


class Pruning(Method):
    """Prunes to each sparsity after its step, as in {1000: 0.5, 2000: 0.8}, and holds the masks, a checkpoint's too."""

    def __init__(self, schedule: Mapping[int, float] | None = None, parameters: Sequence[str] | None = None) -> None:
        self._schedule = {step: check_share("sparsity", share) for step, share in (schedule or {}).items()}
        self._parameters = parameters

    def on_start(self, run: Run) -> None:
        hold_masks(run.engine)
        if not run.step:
            self.on_step(run)

    def on_step(self, run: Run) -> None:
        if run.step in self._schedule:
            prune(run.engine, self._schedule[run.step], self._parameters)

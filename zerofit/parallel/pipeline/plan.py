"""Where a model is cut, and which stages have each of its weights. Making a plan changes nothing."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Protocol

from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.comm.mesh import Stages
from zerofit.config import Config
from zerofit.errors import ConfigError, some_of
from zerofit.low_precision import packed
from zerofit.parallel.pipeline.uses import Use, in_order_of_use, uses_of
from zerofit.zero.plan.units import find_units

# A table is only looked up, but its gradient is dense, and must be added up in every pass.
_WORK_OF_A_TABLE = 1 / 20


class ModelLibrary(Protocol):
    """The conventions of the library that a model comes from."""

    def share_in_use(self, model: nn.Module, weight: Tensor) -> float:
        """The part of a weight that each token is multiplied with: less than 1 for a stack of experts."""

    def collected_outputs(self) -> dict[str, list[Any]]:
        """The very lists to which the running call has the blocks add their inner results."""

    def is_cache(self, value: Any) -> bool:
        """Each block writes its own part of one, which no other reads."""

    def is_transposed_linear(self, module: nn.Module) -> bool: ...


@dataclass(frozen=True)
class PipelinePlan:
    """Virtual stage `v` lies on the stage `v % stages`."""

    names: list[str]
    blocks: list[nn.Module]
    starts: list[int]
    """The number of each virtual stage's first block."""
    stages: int
    stages_of: dict[Tensor, Stages]
    """For each parameter."""

    def blocks_of(self, virtual_stage: int) -> range:
        return range(*[*self.starts, len(self.blocks)][virtual_stage : virtual_stage + 2])

    def stage_of(self, block: int) -> int:
        return (bisect.bisect(self.starts, block) - 1) % self.stages

    @property
    def stage_of_buffer(self) -> dict[str, int]:
        """By name, for those of the blocks that are in the state_dict."""
        return {
            f"{self.names[number]}.{name}": self.stage_of(number)
            for number, block in enumerate(self.blocks)
            for name in torch_internals.persistent_buffers(block)
        }


def make_pipeline_plan(model: nn.Module, config: Config, library: ModelLibrary) -> PipelinePlan | None:
    section = config.pipeline
    if section.stages == 1:
        return None
    named, count = _chain_of(model), section.stages * section.per_stage
    names, blocks = list(named), list(named.values())
    if count > len(blocks):
        virtual = f", with {section.per_stage} virtual stages each," * (section.per_stage > 1)
        raise ConfigError(
            f"{config.source}: pipeline.stages ({section.stages}){virtual} needs {count} blocks, and "
            f"{type(model).__name__} has {len(blocks)}{f' ({some_of(names)})' * bool(names)}. Use fewer stages."
        )
    uses = uses_of(model, blocks)
    work = _work_by_block(model, uses, library)
    starts = _chosen(names, work, count) if section.cuts is None else _given(config, names)
    plan = PipelinePlan(names, blocks, starts, section.stages, {})
    users: dict[Tensor, set[int]] = defaultdict(set)
    for thing, block in uses:
        for weight in _weights_of(thing):
            users[weight].add(plan.stage_of(block))
    for weight in _replicated(model, config, blocks):
        users[weight].update(range(section.stages))
    at_both_ends = {0, section.stages - 1}  # for a weight that no `forward` names
    return replace(plan, stages_of={each: tuple(sorted(users[each] or at_both_ends)) for each in model.parameters()})


def _chain_of(model: nn.Module) -> dict[str, nn.Module]:
    """Where a small model's embedding and head are units too, they are still no blocks of the chain."""
    units = {unit.module: unit.name for unit in find_units(model)[1:]}
    lists = (each for each in model.modules() if isinstance(each, nn.ModuleList | nn.Sequential))
    listed = {child for each in lists for child in each.children() if child in units}
    return {units[block]: block for block in in_order_of_use(model, listed or units)}


def _weights_of(thing: nn.Module | Tensor) -> list[Tensor]:
    return [thing] if isinstance(thing, Tensor) else list(thing.parameters())


def _replicated(model: nn.Module, config: Config, blocks: list[nn.Module]) -> Iterator[Tensor]:
    in_blocks = {each for block in blocks for each in _weights_of(block)}
    named: list[tuple[str, Any]] = [*model.named_modules(), *model.named_parameters(remove_duplicate=False)]
    for pattern in config.pipeline.replicated:
        found = {each for name, thing in named if fnmatchcase(name, pattern) for each in _weights_of(thing)}
        if not found - in_blocks:
            outside = [name for name, weight in model.named_parameters() if weight not in in_blocks]
            raise ConfigError(
                f'{config.source}: pipeline.replicated: "{pattern}" matches no weight outside the blocks. A pattern '
                f"must match the whole name of a module or a parameter; those are {some_of(outside) or 'none'}."
            )
        yield from found - in_blocks


def _given(config: Config, names: list[str]) -> list[int]:
    starts = [0]
    for cut in config.pipeline.cuts or ():
        number = names.index(cut) if isinstance(cut, str) and cut in names else cut
        if isinstance(number, str) or not starts[-1] < number < len(names):
            raise ConfigError(
                f"{config.source}: pipeline.cuts has {cut!r}. Give blocks in rising order, by number from 1 to "
                f"{len(names) - 1}, or by name from {names[1]} to {names[-1]}."
            )
        starts.append(number)
    return starts


# Balance


def _work_by_block(model: nn.Module, uses: list[Use], library: ModelLibrary) -> list[float]:
    """A pass takes about as long as its products with the weights. A frozen one needs two of the three."""

    def work(weight: Tensor) -> float:
        return packed.shape_of(weight).numel() * library.share_in_use(model, weight) * (2 + weight.requires_grad)

    total = [0.0] * (1 + max(use.block for use in uses))
    for thing, block in uses:
        if isinstance(thing, nn.Parameter):
            total[block] += work(thing)
        for module in () if isinstance(thing, Tensor) else thing.modules():
            share = _WORK_OF_A_TABLE if isinstance(module, nn.Embedding | nn.EmbeddingBag) else 1
            total[block] += share * sum(map(work, module.parameters(recurse=False)))
    return total


def _chosen(names: list[str], work: list[float], count: int) -> list[int]:
    """If one list has most of the work, all cuts lie in it. What is beside it, such as a vision tower, is no chain
    with it."""
    members: dict[str, list[int]] = defaultdict(list)
    for number, name in enumerate(names):
        members[name.rpartition(".")[0]].append(number)
    main = max(members.values(), key=lambda numbers: sum(work[number] for number in numbers))
    first, last = main[0], main[-1]
    if len(main) < count or 2 * sum(work[first : last + 1]) < sum(work):
        return balanced(work, count)
    merged = [sum(work[: first + 1]), *work[first + 1 : last], sum(work[last:])]
    return [0, *(first + start for start in balanced(merged, count)[1:])]


def balanced(work: Sequence[float], parts: int) -> list[int]:
    """The starts of that many runs, of which the largest is as small as can be, and the others are even."""
    sums = [0, *itertools.accumulate(work)]

    def best(measure: Any) -> tuple[float, list[int]]:
        """`measure(so_far, run)` judges a run that follows others."""
        by_end: dict[int, tuple[float, list[int]]] = {0: (0, [])}
        for _ in range(parts):
            by_end = {
                end: min(
                    (measure(so_far, sums[end] - sums[start]), [*starts, start])
                    for start, (so_far, starts) in by_end.items()
                    if start < end
                )
                for end in range(min(by_end) + 1, len(sums))
            }
        return by_end[len(work)]

    largest, _ = best(max)
    return best(lambda so_far, run: so_far + run**2 if run <= largest else math.inf)[1]

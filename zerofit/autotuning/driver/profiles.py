"""Which candidate to profile where the base could not be: one that is as sure to run as can be."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from zerofit.autotuning.candidates import Candidate
from zerofit.autotuning.findings import Survey
from zerofit.autotuning.space import Space
from zerofit.autotuning.trial import Trial

Test = Callable[[Candidate], bool]
_TILINGS = ("all", "loss", "mlp", "none")


def _extremes(space: Space) -> Iterator[Candidate]:
    """In each group, the candidates that recompute the most or the least."""
    for shardings, passes in space.groups:
        fractions = [each.recomputation for each in passes]
        ends, first = (min(fractions), max(fractions)), passes[0]
        for each in (each for each in passes if each.recomputation in ends and each.compile == first.compile):
            yield from (replace(each, sharding=sharding) for sharding in shardings)


def by_need(space: Space, survey: Survey) -> list[Candidate]:
    """The most frugal first, as far as that can be told without a profile."""
    footprints = dict(survey.footprints)

    def need(candidate: Candidate) -> tuple[float, ...]:
        mesh, load = candidate.mesh, candidate.load
        activations = -candidate.recomputation, _TILINGS.index(candidate.tiling), load.keep != "none", not load.offloads
        split = -mesh.sequence_size * mesh.tensor_size, -mesh.sequence_size
        last = candidate.uses_disk, candidate.accumulation
        return *split, footprints[candidate.sharding].device, load.micro_batch, *activations, *last

    smallest: dict[object, int] = {}
    for group in space.groups:
        key, size = group.passes[0].mesh, group.passes[0].micro_batch or 1
        smallest[key] = min(smallest.get(key, size), size)
    return sorted((each for each in _extremes(space) if each.load.micro_batch == smallest[each.mesh]), key=need)


def profile_tests(survey: Survey, trials: Sequence[Trial]) -> list[Test]:
    """In turn, the most frugal candidate that passes each is to be tried."""
    base = survey.candidate
    home = replace(base.mesh, pipeline_stages=1)

    def is_usual(candidate: Candidate) -> bool:
        return candidate.mesh == home and not candidate.uses_disk

    def is_plain(candidate: Candidate) -> bool:
        is_as_the_base = (candidate.tiling, candidate.load.offloads) == (base.tiling, base.load.offloads)
        return is_usual(candidate) and is_as_the_base

    if any(trial.failed for trial in trials):
        # Some scripts cannot run in tiles, with released weights, or with a forward pass that is repeated.
        return [is_plain, lambda c: is_plain(c) and c.sharding.stage < 3, lambda c: is_plain(c) and not c.recomputation]
    return [is_usual, lambda c: c.mesh == home, lambda _: True]

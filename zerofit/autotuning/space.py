"""The candidates of a search."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from zerofit.autotuning.candidates import Candidate, Sharding
from zerofit.autotuning.findings import Footprint, Survey
from zerofit.config import Config
from zerofit.config.activations import count_recomputed
from zerofit.config.loading import validate
from zerofit.config.tuning import AutotuningConfig, CandidatesConfig
from zerofit.errors import ConfigError

Fixes = Mapping[str, Sequence[Any] | None]
"""By field of CandidatesConfig, the values that `--fix` allows. None keeps the base's."""

_RECOMPUTATION_STEPS = 8


def read_fixes(texts: Sequence[str]) -> dict[str, Any]:
    """From `KEY` or `KEY=VALUE,VALUE`."""
    spellings, fixes = CandidatesConfig.spellings(), {}
    for key, given, values in (text.partition("=") for text in texts):
        if (name := spellings.get(key.replace("-", "_"))) is None:
            raise ConfigError(f"--fix {key}: the tuner does not vary that. Use {', '.join(CandidatesConfig.keys())}.")
        listed = validate({"autotuning": {"candidates": {name: values.split(",")} if given else {}}}, "--fix")
        fixes[name] = getattr(listed.autotuning.candidates, name)
    return fixes


def base_of(survey: Survey) -> Config:
    return validate(survey.settings, survey.source)


def batch_splits(section: AutotuningConfig, base: Candidate, ranks: int) -> list[tuple[int | None, int]]:
    """Each micro-batch size with its accumulation. A range of global batches is covered by doubling and halving."""
    if not base.micro_batch:
        return [(None, base.accumulation)]
    total = base.samples * ranks
    least = section.min_train_batch_size or min(total, section.max_train_batch_size or total)
    most = section.max_train_batch_size or max(total, least)
    totals = {least, most, *(total * 2.0**power for power in range(-20, 21))}
    shares = sorted(int(each) // ranks for each in totals if least <= each <= most and not each % ranks)
    smallest, largest = section.min_train_micro_batch_size_per_gpu, section.max_train_micro_batch_size_per_gpu
    return [
        (micro, share // micro)
        for share in shares
        for micro in range(smallest, min(share, largest or share) + 1)
        if not share % micro
    ]


def _values_of(sharding: Sharding, ranks: int) -> dict[str, Any]:
    return asdict(sharding) | {"shard_size": sharding.shard_size or ranks}


def candidates_of(survey: Survey, fixes: Fixes) -> list[Candidate]:
    """Of those that come to the same thing, only the one that is nearest to the base."""
    base, section = survey.candidate, base_of(survey).autotuning
    own = _values_of(base.sharding, survey.ranks) | {
        "micro_batch": base.micro_batch,
        "recomputation": base.recomputation,
    }
    allowed = {name: values for name in own if (values := getattr(section.candidates, name))}
    allowed |= {name: values or [own[name]] for name, values in fixes.items()}

    def is_allowed(name: str, value: Any) -> bool:
        return value in allowed.get(name, [value])

    shardings: list[tuple[Sharding, Footprint]] = []
    for sharding, footprint in sorted(survey.footprints, key=lambda entry: entry[0] != base.sharding):
        is_new = all(footprint != other for _, other in shardings)
        if is_new and all(itertools.starmap(is_allowed, _values_of(sharding, survey.ranks).items())):
            shardings.append((sharding, footprint))
    splits = [split for split in batch_splits(section, base, survey.ranks) if is_allowed("micro_batch", split[0])]
    steps = min(survey.blocks, _RECOMPUTATION_STEPS)
    fractions = allowed.get("recomputation") or [
        *(step / (steps or 1) for step in range(steps + 1)),
        base.recomputation,
    ]
    by_count = {count_recomputed(fraction, survey.blocks): fraction for fraction in fractions}

    if not shardings:
        raise ConfigError(
            "No stage goes with the offload that is allowed: offload_optimizer needs stage 1 or higher, and "
            f"offload_param stage 3; and a shard_size must divide {survey.ranks}. "
            "Allow more with --fix or autotuning.candidates."
        )
    if not splits:
        raise ConfigError(
            f"No micro-batch size that is allowed divides a rank's {base.samples} samples. Allow one that does, with "
            "--fix or in the autotuning section."
        )
    return [
        Candidate(sharding, micro, accumulation, fraction)
        for (sharding, _), (micro, accumulation), fraction in itertools.product(shardings, splits, by_count.values())
    ]

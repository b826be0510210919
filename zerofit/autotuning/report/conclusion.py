"""What a search has found, in words and as a config."""

import itertools
import math
import statistics
from collections import defaultdict
from typing import Any

from zerofit.autotuning.candidates import Candidate
from zerofit.autotuning.cost_models.time_model import NOISE
from zerofit.autotuning.driver.display import seconds_text
from zerofit.autotuning.driver.loss_check import Comparison, reference_of
from zerofit.autotuning.driver.profiles import by_need
from zerofit.autotuning.driver.search import Search
from zerofit.autotuning.settings import with_candidate
from zerofit.autotuning.space import what_the_script_lacks
from zerofit.autotuning.trial import Trial
from zerofit.config.tuning import MAPPED_KEYS, RECOMPUTES
from zerofit.errors import size_text

_MOST_SHOWN = 1500
_RULED_OUT = {
    "tensor_size": "Tensor parallelism rules out state_dict() and gathered(). Use full_state_dict() or export().",
    "sequence_size": "With a split sequence, all ranks of a group must evaluate, and read logits, together.",
    "expert_size": "With expert parallelism, save with full_state_dict() or export().",
    "pipeline_stages": "In a pipeline the model runs only inside train_batch, eval_batch, fit and evaluate.",
}


def best_settings(search: Search) -> dict[str, Any]:
    assert search.winner and search.winner.candidate
    candidate, survey = search.winner.candidate, search.survey
    return with_candidate(search.base, candidate, survey.batches(candidate.mesh), survey.swap_folder)


def has_other_engines(search: Search) -> bool:
    return any(trial.findings.has_other_engines for trial in search.trials)


def gain(search: Search) -> str:
    base, winner = search.trials[0], search.winner
    assert winner
    if base is winner:
        return "That is the starting config: nothing that was tried beat it."
    if base.result != "ok" or base.peak > search.limit:
        return "The starting config did not fit."
    return f"That is {search.cost(base) / search.cost(winner):.2f}x as fast as the starting config."


def headline(search: Search) -> str:
    winner = search.winner
    assert winner and winner.candidate
    rate = f", {search.throughput(winner.candidate, winner.step_seconds):,.1f} samples/s" * bool(
        winner.candidate.micro_batch
    )
    return (
        f"{seconds_text(winner.step_seconds)} a step{rate}, and a peak of {size_text(winner.peak)} "
        f"under a limit of {size_text(search.limit)}. {gain(search)}"
    )


def _of_the_losses(search: Search, winner: Trial) -> list[str]:
    reference, trials = reference_of(search.trials), search.trials
    if winner is trials[0]:
        return []
    if not (reference and reference.candidate and winner.candidate) or reference is winner:
        return ["Its losses were not compared, since no earlier trial has enough of them."]
    whose = "the starting config's" if reference is trials[0] else f"trial {trials.index(reference) + 1}'s"
    if search.global_batch(winner.candidate) != search.global_batch(reference.candidate):
        return [f"Its losses were not compared with {whose}, since the global batch differs."]
    if (comparison := Comparison(winner, reference)).agrees:
        return [f"Its first losses agree with {whose}: their means differ by {comparison.gap:.2%}."]
    why = "there are too few" if comparison.has_same_weights else "the first weights differ. Seed the script"
    return [f"Its losses could not be checked against {whose}, since {why}."]


def _not_searched(search: Search) -> list[str]:
    survey, choices, by_reason = search.survey, search.candidates.choices, defaultdict(list)
    for axis in vars(survey.candidate.mesh):
        if any(choices.is_the_tuners_idea(axis, getattr(each.mesh, axis)) for each, _ in survey.footprints):
            by_reason[what_the_script_lacks(survey, [trial.findings for trial in search.trials], axis)].append(axis)
    found = [
        f"The model allows another {' or '.join(axes)}, but the script does not seem to: {why}. If it does, list the "
        f"sizes, as in --fix {axes[0]}=1,2."
        for why, axes in by_reason.items()
        if why
    ]
    if survey.script_recomputes and RECOMPUTES not in (search.base.autotuning.arg_mappings or {}):
        found.append("The script turns gradient checkpointing on. Turn that off to let the tuner choose how much.")
    if not (profile := search.profile):
        found.append("No profile could run, so nothing was predicted.")
    elif profile.findings.untraced:
        found.append(f"Some meshes or tilings could not be predicted, such as {profile.findings.untraced[0]}")
    elif (by_reason or len(survey.tilings) > 1) and profile.cause and not profile.findings.variants:
        found.append(f"The profile ended before it had predicted other meshes and tilings. {profile.cause}")
    return found + [f"Left out: {why}" for why in survey.refusals]


def caveats(search: Search) -> list[str]:
    winner, found = search.winner, []
    if winner and winner.candidate:
        found += _of_the_losses(search, winner)
        if winner.candidate.uses_disk:
            found.append(f"It swaps to {search.survey.swap_folder}. --nvme-path chooses the folder.")
        before = vars(search.survey.candidate.mesh)
        found += [_RULED_OUT[axis] for axis, size in vars(winner.candidate.mesh).items() if size > before[axis] == 1]
    found += _not_searched(search)
    paces = [statistics.median(trial.timing.paces) for trial in search.trials if trial.findings.timing]
    if paces and (spread := max(paces) / min(paces) - 1) > NOISE:
        found.append(
            f"The machine's speed varied by {spread:.0%}, so times are scaled to its speed in the first timed trial."
        )
    sizes = {trial.candidate.micro_batch for trial in search.trials if trial.candidate and trial.findings.fed}
    fed = winner and winner.findings.fed
    if fed and len(sizes) == 1 and not sizes & {fed.rows, search.survey.candidate.micro_batch}:
        found.append(f"Check that the script follows the micro-batch size: it gave the model {fed.rows} rows.")
    if has_other_engines(search):
        found.append("The script makes several engines, so the command gives them only the sections that were tuned.")
    if not search.survey.candidate.micro_batch:
        found.append(
            "The config has no batch size, so the micro-batch was not tuned. Add train_micro_batch_size_per_gpu."
        )
    elif (profile := search.profile) and not profile.findings.passes:
        found.append(f"No batch could be replayed at other sizes, so their times were guessed. {profile.cause}".strip())
    if unmapped := [key for key in search.base.autotuning.arg_mappings or () if key not in MAPPED_KEYS]:
        found.append(
            f"arg_mappings: not used, since the tuner passes only batch sizes and {RECOMPUTES}: {', '.join(unmapped)}"
        )
    if hints := [hint for hint in search.base.unused_hints() if hint.startswith("autotuning.")]:
        found.append(f"DeepSpeed tuning hints, not needed here: {', '.join(hints)}")
    return found


def why_nothing_won(search: Search) -> str:
    frugal, last = search.frugal(), search.trials[-1]
    trial = search.tried.get(frugal) if frugal else None
    if (failed := trial or last).failed:
        return f"{failed.output}No candidate ran to its end. {failed.candidate}: {failed.cause}"
    if not frugal:
        leanest = by_need(search.candidates, search.survey)[0]
        return f"Nothing fits: the most frugal candidate {search.obstacles.lacks_room(leanest) or 'was not tried'}."
    if trial and trial.result == "ok":
        need, how = search.obstacles.with_margin(frugal, trial.peak), "with a margin for a long run,"
    elif search.is_calibrated:
        need, how = (
            search.obstacles.with_margin(frugal, max(search.memory.peak(frugal).mean, trial.peak if trial else 0)),
            "about",
        )
    else:
        need, how = max(search.obstacles.least_need(frugal), trial.peak if trial else 0), "at least"
    over = f"{how} {size_text(need)}, which is {size_text(need - search.limit)} over"
    return (
        f"Nothing fits. The most frugal candidate ({frugal}) needs {over if need > search.limit else 'more than'} the "
        f"limit of {size_text(search.limit)}. Raise --memory-limit, use more ranks, or make a sample smaller."
    )


def shown_candidates(search: Search) -> list[Candidate]:
    """All of a small search. Of a large one, those that came closest and an even sample of the rest."""
    sample = itertools.islice(search.candidates, 0, None, math.ceil(len(search.candidates) / _MOST_SHOWN))
    tried = [each for each in search.tried if each and each in search.candidates]
    return list(dict.fromkeys([*tried, *(search.shortlist() if search.is_calibrated else ()), *sample]))

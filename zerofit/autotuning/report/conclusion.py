"""What a search has found, in words and as a config."""

import statistics
from typing import Any

from zerofit.autotuning.candidates import with_candidate
from zerofit.autotuning.cost_models.time_model import NOISE
from zerofit.autotuning.driver.display import seconds_text
from zerofit.autotuning.driver.search import Search
from zerofit.config.batch import BATCH_KEYS
from zerofit.errors import size_text


def best_settings(search: Search) -> dict[str, Any]:
    assert search.winner and search.winner.candidate
    return with_candidate(search.base, search.winner.candidate, search.survey.ranks, search.survey.swap_folder)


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


def caveats(search: Search) -> list[str]:
    winner, found = search.winner, []
    if winner and not search.has_margin(winner):
        found.append("The winner is so close to the limit that a long run may pass it. Nothing leaner fitted.")
    if winner and winner.candidate and winner.candidate.sharding.uses_disk:
        found.append(f"It swaps to {search.survey.swap_folder}. --nvme-path chooses the folder.")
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
    if unmapped := [key for key in search.base.autotuning.arg_mappings or () if key not in BATCH_KEYS]:
        found.append(f"arg_mappings: not used, since they are no batch sizes: {', '.join(unmapped)}")
    if hints := [hint for hint in search.base.unused_hints() if hint.startswith("autotuning.")]:
        found.append(f"DeepSpeed tuning hints, not needed here: {', '.join(hints)}")
    return found


def why_nothing_won(search: Search) -> str:
    frugal, last = search.frugal(), search.trials[-1]
    if not frugal:
        return f"Nothing fits: the most frugal candidate {search.lacks_room(search.candidates[-1])}."
    trial = search.tried.get(frugal)
    if (trial or last).result in ("error", "time-out"):
        failed = trial or last
        return f"{failed.output}No candidate ran to its end. {failed.candidate}: {failed.cause}"
    if search.is_calibrated:
        need, how = max(search.memory.peak(frugal).mean, trial.peak if trial else 0), "about"
    else:
        need, how = max(search.least_need(frugal), trial.peak if trial else 0), "at least"
    over = (
        f"{how} {size_text(need)}, which is {size_text(need - search.limit)} over"
        if need > search.limit
        else "more than"
    )
    return (
        f"Nothing fits. The most frugal candidate ({frugal}) needs {over} the limit of {size_text(search.limit)}. "
        "Raise --memory-limit, use more ranks, or make a sample smaller."
    )

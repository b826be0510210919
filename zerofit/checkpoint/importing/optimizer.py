"""The optimizer's groups and state, by parameter, in the form that torch's optimizers have."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zerofit.checkpoint.importing.optimizer_types import ADAM_OR_ADAMW, UNKNOWN, type_of
from zerofit.checkpoint.importing.partitions import Flat, Joined
from zerofit.checkpoint.importing.pickles import Foreign
from zerofit.checkpoint.importing.source import Source, check_ranks_agree
from zerofit.checkpoint.importing.torch_file import SavedTensor
from zerofit.errors import CheckpointError

POSITION = "#"
"""Before a number, in place of a name. At stage 0 a parameter is known only by its place in the optimizer."""

_ONLY_SETUP = {"params", "param_names", "fused", "foreach", "capturable"}
# State that DeepSpeed's classes keep under another name than torch's, or allocate and never use.
_RENAMED = {("Adagrad", "exp_avg_sq"): "sum", ("Lion", "exp_avg_sq"): None, ("Lion", "step"): None}


@dataclass
class SavedOptimizer:
    type: str
    groups: list[list[str]]
    options: list[dict[str, Any]]
    """For each group."""
    state: dict[str, dict[str, Any]]
    """By parameter. What has a value for each weight is a `Joined`."""


def _cannot_convert(source: Source, problem: str) -> CheckpointError:
    return CheckpointError(
        f"The optimizer's state in {source.folder} cannot be converted: {problem}. Pass --no-optimizer to import the "
        "rest."
    )


def _loaded(value: Any) -> Any:
    return value.load() if isinstance(value, SavedTensor) else value


def _inner_state_dict(zero: dict[str, Any]) -> dict[str, Any]:
    """That of the optimizer which ZeRO wraps. To it, each flat's partition is one parameter."""
    inner = zero["base_optimizer_state"] if "base_optimizer_state" in zero else zero["optimizer_state_dict"]
    if isinstance(inner, dict):
        return inner
    # With `elastic_checkpoint` it is only the state of each group.
    step = {"step": zero["base_optimizer_state_step"]} if "base_optimizer_state_step" in zero else {}
    groups = [{"params": [index]} for index in range(len(inner))]
    return {"state": {index: step | state for index, state in enumerate(inner)}, "param_groups": groups}


def _cut_state(source: Source, flat: Flat, by_rank: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    check_ranks_agree(source.folder, "optimizer's state", [sorted(state) for state in by_rank])
    state: dict[str, dict[str, Any]] = {name: {} for name in flat.shapes}
    for kind, first in by_rank[0].items():
        values = [each[kind] for each in by_rank]
        if flat.is_covered_by(values):
            for name, part in flat.cut(values).items():
                state[name][kind] = part
            continue
        if not (
            first is None or isinstance(first, int | float) or (isinstance(first, SavedTensor) and not first.shape)
        ):
            raise _cannot_convert(source, f"its {kind!r} is neither one number nor one for each weight")
        numbers = [value.load().item() if isinstance(value, SavedTensor) else value for value in values]
        if kind != "step" and len(set(numbers)) > 1:
            raise _cannot_convert(source, f"its {kind!r} belongs to one rank's partition, and not to a parameter")
        check_ranks_agree(source.folder, f"optimizer's {kind}", numbers)
        number = _loaded(first)
        for entries in state.values():
            entries[kind] = number
    return state


def _from_partitions(source: Source, flats: list[Flat]) -> SavedOptimizer:
    by_rank = [_inner_state_dict(zero) for zero in source.optimizers]
    saved_groups = by_rank[0]["param_groups"]
    if any(group.get("use_muon") for group in saved_groups):
        raise _cannot_convert(source, "it is DeepSpeed's Muon, whose groups and momentum are not torch's")
    if [index for group in saved_groups for index in group["params"]] != list(range(len(flats))):
        raise _cannot_convert(source, "its groups are not those of the master weights")
    groups = [[name for index in group["params"] for name in flats[index].shapes] for group in saved_groups]
    state: dict[str, dict[str, Any]] = {}
    for index, flat in enumerate(flats):
        state |= _cut_state(source, flat, [inner["state"].get(index, {}) for inner in by_rank])
    return SavedOptimizer(UNKNOWN, groups, saved_groups, state)


def _from_stage_0(source: Source) -> SavedOptimizer:
    saved = source.model["optimizer"]
    if "optimizer_state_dict" in saved:
        raise _cannot_convert(source, "at stage 0 with bf16 or fp16, DeepSpeed saves the master weights without names")
    entries = (entry for state in saved["state"].values() for entry in state.items())
    # By its kind, since what a parameter with no dimensions has for each weight looks like a count.
    for_each_weight = {kind for kind, value in entries if isinstance(value, SavedTensor) and value.shape}
    state: dict[str, dict[str, Any]] = {}
    for index, values in saved["state"].items():
        state[f"{POSITION}{index}"] = converted = {}
        for kind, value in values.items():
            if isinstance(value, Foreign):
                raise _cannot_convert(source, f"its {kind!r} is a {value.name}")
            is_full = kind in for_each_weight and isinstance(value, SavedTensor)
            converted[kind] = Joined.whole(value) if is_full else _loaded(value)
    groups = [[f"{POSITION}{index}" for index in group["params"]] for group in saved["param_groups"]]
    return SavedOptimizer(UNKNOWN, groups, saved["param_groups"], state)


def _plain_options(group: dict[str, Any]) -> dict[str, Any]:
    options = {
        name: _loaded(value)
        for name, value in group.items()
        if name not in _ONLY_SETUP and not isinstance(value, Foreign)  # the script makes its functions again
    }
    if isinstance(options.get("betas"), list):  # as a config gives them
        options["betas"] = tuple(options["betas"])
    return options


def _as_torch_keeps_it(optimizer: SavedOptimizer) -> None:
    for names, options in zip(optimizer.groups, optimizer.options, strict=True):
        stepped = {name: entries for name in names if (entries := optimizer.state.get(name))}
        # FusedAdam counts for a whole group: in its last parameter's state, or in older versions in the group.
        counts = [options.pop("step", 0), *(entries.get("step", 0) for entries in stepped.values())]
        step_of_group = max(map(float, counts))
        for name, entries in stepped.items():
            if optimizer.type == "Adam" and not entries.get("step"):
                entries["step"] = step_of_group
            if "step" in entries and not isinstance(entries["step"], Tensor):
                entries["step"] = torch.tensor(float(entries["step"]), device="cpu")
            if options.get("amsgrad") and "max_exp_avg_sq" not in entries:  # DeepSpeed's classes ignore it
                options["amsgrad"] = False
            renamed = {_RENAMED.get((optimizer.type, kind), kind): value for kind, value in entries.items()}
            optimizer.state[name] = {kind: value for kind, value in renamed.items() if kind}


def _which_adam(source: Source, groups: list[dict[str, Any]]) -> str:
    """DeepSpeed's classes keep `adam_w_mode` out of their groups. Only a config that made the optimizer shows it."""
    configured = str(source.setting("optimizer", "type")).lower()
    if configured in ("adam", "adamw"):
        decoupled = configured == "adamw" or source.setting("optimizer", "params", "adam_w_mode") is not False
        for options in groups:
            options.setdefault("decoupled_weight_decay", decoupled)
    if not all(options.get("bias_correction", True) for options in groups):
        return "UncorrectedAdam"
    return {True: "AdamW", False: "Adam", None: ADAM_OR_ADAMW}[groups[0].get("decoupled_weight_decay")]


def read_optimizer(source: Source, flats: list[Flat]) -> SavedOptimizer | None:
    if not (flats or source.model["optimizer"]):
        return None
    optimizer = _from_partitions(source, flats) if flats else _from_stage_0(source)
    optimizer.options = [_plain_options(group) for group in optimizer.options]
    kinds = {kind for entries in optimizer.state.values() for kind in entries}
    optimizer.type = type_of(optimizer.options[0].keys(), kinds)
    if flats and optimizer.type == "Adafactor":
        raise _cannot_convert(source, "it is Adafactor, which ZeRO gave flat partitions in place of matrices")
    if optimizer.type != UNKNOWN:
        _as_torch_keeps_it(optimizer)
    if optimizer.type == "Adam":
        optimizer.type = _which_adam(source, optimizer.options)
    return optimizer

"""A rank's record, from the counters, the scheduler's state and the `client_state` in its model file."""

from typing import Any

from zerofit.checkpoint.importing.model import Model, module_of
from zerofit.checkpoint.importing.optimizer import SavedOptimizer
from zerofit.checkpoint.importing.pickles import Foreign, without_foreign
from zerofit.checkpoint.importing.source import Source

# A model file has the keys of `client_state` beside these.
_DEEPSPEEDS_KEYS = """module buffer_names optimizer param_shapes frozen_param_shapes shared_params
    frozen_param_fragments lr_scheduler data_sampler random_ltd sparse_tensor_module_names csr_tensor_module_names
    skipped_steps global_steps global_samples dp_world_size mp_world_size checkpoint_parallel_dimensions
    universal_checkpoint_info ds_config ds_version""".split()


def _loss_scaler(source: Source) -> dict[str, Any]:
    saved = source.optimizers[0].get("loss_scaler") if source.optimizers else None
    scaler = saved.contents if isinstance(saved, Foreign) else None
    if scaler is None or not hasattr(scaler, "cur_hysteresis"):  # a fixed scale is the config's
        return {"dynamic": False, "scale": 1.0, "overflows_left": 0, "good_steps": 0}
    return {
        "dynamic": True,
        "scale": float(scaler.cur_scale),
        "overflows_left": scaler.cur_hysteresis,
        "good_steps": scaler.cur_iter - scaler.last_overflow_iter - 1,
    }


def _progress(source: Source) -> dict[str, Any]:
    """DeepSpeed saves neither the gradients of an unfinished step nor a loader's place."""
    return {
        "global_steps": source.model["global_steps"],
        "global_samples": source.model.get("global_samples"),
        "skipped_steps": source.model["skipped_steps"],
        "micro_steps": 0,
        "accumulation": 1,
        "grad_norm": None,
        "loss_scaler": _loss_scaler(source),
        "loaders": {},
    }


def _at_start(source: Source, options: dict[str, Any]) -> dict[str, Any]:
    """The options that no scheduler has changed. A load warns where its own differ from them."""
    scheduled = set()
    if source.model["lr_scheduler"] or "initial_lr" in options:
        scheduled = {"lr", "betas", "momentum"}  # a cycle moves the momentum too
    return {name: value for name, value in options.items() if name not in scheduled}


def _scheduler(source: Source) -> dict[str, Any] | None:
    saved = source.model["lr_scheduler"]
    if saved is None:
        return None
    # The script makes its functions and objects again.
    return {name: value for name, value in saved.items() if not isinstance(value, Foreign)}


def record_of(
    source: Source, rank: int, model: Model, optimizer: SavedOptimizer | None, foreign: dict[str, str]
) -> dict[str, Any]:
    """`foreign` gets the classes of the objects of which only the contents are kept, by where they are."""
    saved, groups = source.models[rank], optimizer.options if optimizer else []
    module = module_of(saved)
    record: dict[str, Any] = {
        "imported_from": f"DeepSpeed {saved.get('ds_version', '')}".strip(),
        "engine": _progress(source),
        "random": None,
        "param_groups": groups,
        "param_groups_at_start": [_at_start(source, options) for options in groups],
        "optimizers": [{"attributes": {}, "state": {}}] if optimizer else [],
        "scheduler": _scheduler(source) if optimizer else None,
        "extra_state": {name: module[name] for name in model.names_of("extra")},
        "client_state": {key: value for key, value in saved.items() if key not in _DEEPSPEEDS_KEYS},
        "roundings": 0,
    }
    return {name: without_foreign(value, name, foreign) for name, value in record.items()}

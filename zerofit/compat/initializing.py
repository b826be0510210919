"""`deepspeed.initialize`."""

import argparse
import copy
import os
import sys
from collections.abc import Container, Iterable, MutableMapping
from typing import Any

from torch import Tensor, nn

import zerofit.api
from zerofit.autotuning.findings import TrialSpec
from zerofit.autotuning.settings import mesh_in
from zerofit.comm.bootstrap import select_device
from zerofit.compat import activation, lifetime, sequence_groups, utils
from zerofit.compat.comm import get_local_rank, held_world, init_distributed
from zerofit.compat.engine import DeepSpeedEngine
from zerofit.compat.parameters import mark_as_sharded
from zerofit.config import Config, load_config
from zerofit.config.loading import settings_of, validate
from zerofit.config.tuning import RECOMPUTES
from zerofit.engine import OptimizerSource
from zerofit.engine.engine import insides_of
from zerofit.engine.step.stage import refuse_outside_batch
from zerofit.errors import ConfigError, ZerofitError
from zerofit.integrations.hugging_face.sequence_plan import expect_chunks
from zerofit.optim.factory import Groups

_TRAINER_FLAGS = {
    "train_micro_batch_size_per_gpu": "--per_device_train_batch_size",
    "gradient_accumulation_steps": "--gradient_accumulation_steps",
    RECOMPUTES: "--gradient_checkpointing",
}

_THRESHOLD = "param_persistence_threshold"
_TENSOR_SIZE = "_zerofit_tensor_size"


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", action="store_true", help="a switch for the script; zerofit does not read it")
    group.add_argument("--deepspeed_config", help="the config file")
    group.add_argument("--deepscale", action="store_true", help="an older name of --deepspeed")
    group.add_argument("--deepscale_config", help="an older name of --deepspeed_config")
    return parser


def _source_of(args: Any, *given: Any) -> Any:
    flags = (getattr(args, name, None) for name in ("deepspeed_config", "deepscale_config"))
    sources = [source for source in (*given, *flags) if source is not None]
    if not sources:
        raise ConfigError("deepspeed.initialize got no config. Pass `config=`, or give the script --deepspeed_config.")
    if any(source != sources[0] for source in sources):
        raise ConfigError("deepspeed.initialize got two configs. Keep one of `config=` and --deepspeed_config.")
    return sources[0]


def _align_arguments(args: Any) -> None:
    """torchrun and srun pass no --local_rank, so scripts count on `initialize` to fill it in."""
    if hasattr(args, "local_rank") and "LOCAL_RANK" in os.environ:
        args.local_rank = get_local_rank()
    if getattr(args, "deepscale_config", None) is not None:
        args.deepspeed_config, args.deepscale_config = args.deepscale_config, None
    asked, device = getattr(args, "device_rank", None), select_device()
    if device.type == "cuda" and asked not in (None, -1, device.index):
        raise ZerofitError(
            f"args.device_rank is {asked}, but this rank runs on {device}. Leave it out, and choose the GPUs with "
            "CUDA_VISIBLE_DEVICES or `zerofit launch --include`."
        )


def _takes_trainers_flags() -> bool:
    """TRL has a parser of its own, whose flags also count beside a file of arguments."""
    flags = {word.partition("=")[0] for word in sys.argv}
    has_parser = any(name.endswith("hf_argparser") for name in list(sys.modules))
    return has_parser and ("--deepspeed" in flags or ("--config" in flags and "trl.scripts.utils" in sys.modules))


def _for_tuning_a_trainer(config: Config, section: dict[str, Any]) -> dict[str, Any]:
    """Trainer takes its batches' size from its own arguments. If those are no flags, the size cannot be tuned."""
    if config.autotuning.arg_mappings:
        return section
    if _takes_trainers_flags():
        return section | {"arg_mappings": _TRAINER_FLAGS}
    fixed = {} if config.autotuning.candidates.micro_batch else {"micro_batch": config.train_micro_batch_size_per_gpu}
    return section | {"candidates": section["candidates"] | fixed}


def _for_tuning(config: Config, *, trains: bool) -> Config:
    """A DeepSpeed script deals out the batches itself, so the ranks that share one stay as they are."""
    if not (TrialSpec.received() and trains):
        return config
    section, listed = settings_of(config).get("autotuning") or {}, config.autotuning.candidates
    sizes = {axis: size for axis, size in vars(mesh_in(config)).items() if axis != "expert_size"}
    fixed = {axis: size for axis, size in sizes.items() if not getattr(listed, axis)}
    section = section | {"candidates": (section.get("candidates") or {}) | fixed}
    if "transformers.trainer" in sys.modules:
        section = _for_tuning_a_trainer(config, section)
    return validate(settings_of(config) | {"autotuning": section}, config.source)


def _without_idle_scheduler(source: Any, optimizer: Any) -> Any:
    """Trainer evaluates with the training config, less its optimizer, and with a schedule of 0 steps."""
    is_idle = isinstance(source, MutableMapping) and optimizer is None and not source.get("optimizer")
    return {key: value for key, value in source.items() if key != "scheduler"} if is_idle else source


def tp_model_init(model: nn.Module, tp_size: int, dtype: Any = None, config: Any = None) -> nn.Module:
    """`initialize` does the splitting."""
    vars(model)[_TENSOR_SIZE] = tp_size
    return model


def _for_shared_batches(settings: dict[str, Any], config: Config) -> Config:
    """Hugging Face fills in the global batch without knowing how many ranks get the same one."""
    if config.train_micro_batch_size_per_gpu and config.gradient_accumulation_steps:
        settings.pop("train_batch_size", None)
    return validate(settings, config.source)


def _with_tensor_size(config: Config, model: nn.Module) -> Config:
    settings, size = dict(settings_of(config)), config.tensor_parallel.size
    if (asked := vars(model).get(_TENSOR_SIZE, size)) != size:
        if size > 1:
            raise ConfigError(f"{config.source}: autotp_size is {size}, but tp_model_init got {asked}. Use one size.")
        settings["tensor_parallel"] = {"size": asked}
    return _for_shared_batches(settings, config) if asked > 1 else config


def _with_sequence_size(config: Config, mpu: Any) -> Config:
    settings, size = dict(settings_of(config)), config.sequence_parallel_size
    if mpu is sequence_groups:
        asked = settings["sequence_parallel_size"] = mpu.get_sequence_parallel_world_size()
        if size not in (1, asked) or config.tensor_parallel.size > 1:
            raise ConfigError(
                f"{config.source}: the `mpu` splits sequences over {asked} neighbouring ranks, which rules out another "
                "sequence_parallel_size, and tensor_parallel. Remove those."
            )
    elif size == 1:
        return config
    return _for_shared_batches(settings, config)


def _with_persistence(config: Config) -> Config:
    """Scripts count on DeepSpeed's default, by reading small weights on one rank."""
    zero, settings = config.zero_optimization, settings_of(config)
    if "param_persistence_threshold" in zero.model_fields_set or (zero.stage < 3 and "stage" not in zero.unfilled):
        return config
    section = {key: value for key, value in settings["zero_optimization"].items() if not key.endswith(_THRESHOLD)}
    return validate(settings | {"zero_optimization": section | {_THRESHOLD: 100_000}}, config.source)


def _mark(model: nn.Module, persistent: Container[Tensor]) -> None:
    for parameter in model.parameters():
        mark_as_sharded(parameter, is_persistent=parameter in persistent)
    vars(model)["ds_external_parameters"] = tuple  # there are none: a weight is gathered wherever it is read


def _optimizer_source(optimizer: Any, model_parameters: Iterable[Any] | None) -> OptimizerSource:
    if model_parameters is None:
        return optimizer
    if callable(optimizer):
        return lambda _: optimizer(list(model_parameters))
    return Groups.of(model_parameters) if optimizer is None else optimizer


def _refuse_model_parallelism(mpu: Any, mesh_param: Any) -> None:
    sizes = (getattr(mpu, f"get_{kind}_parallel_world_size", lambda: 1)() for kind in ("model", "sequence"))
    if mesh_param or (mpu is not sequence_groups and any(size > 1 for size in sizes)):
        raise ZerofitError(
            f"zerofit does not offer `{'mesh_param' if mesh_param else 'mpu'}`, for a model that splits itself over "
            "ranks. Pass the whole model, and use stage 3, tensor_parallel or sequence_parallel_size."
        )


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Any = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
) -> tuple[DeepSpeedEngine, Any, Any, Any]:
    """Gives the engine, its optimizer, a loader of `training_data`, and its scheduler."""
    if not isinstance(model, nn.Module):
        raise ZerofitError(f"deepspeed.initialize needs `model=`, a torch.nn.Module, but got {type(model).__name__}.")
    _refuse_model_parallelism(mpu, mesh_param)
    source = _source_of(args, config, config_params)
    own = _with_tensor_size(load_config(_without_idle_scheduler(source, optimizer)), model)
    if own.pipeline.stages > 1:
        refuse_outside_batch("deepspeed.initialize, whose callers run backward() and step() themselves,")
    own = _with_sequence_size(own, mpu)
    init_distributed(distributed_port=distributed_port)
    _align_arguments(args)
    held_world(own.communication.timeout_seconds)
    model = model.module if isinstance(model, DeepSpeedEngine) else model
    lifetime.end_engines_of(model)
    expect_chunks(model, in_training=mpu is sequence_groups, in_eval=mpu is sequence_groups and mpu.splits_in_eval)
    if own.sequence_parallel_size > 1:
        sequence_groups.initialize_sequence_parallel(own.sequence_parallel_size, own.tensor_parallel.size)
    inner = zerofit.api.initialize(
        model,
        _for_tuning(_with_persistence(own), trains=optimizer is not None or own.optimizer is not None),
        optimizer=_optimizer_source(optimizer, model_parameters),
        lr_scheduler=lr_scheduler,
    )
    asked, stage = own.zero_optimization, inner.config.zero_optimization.stage
    settings = source if isinstance(source, dict) else copy.deepcopy(settings_of(own))
    if stage != asked.stage or "stage" in asked.unfilled:
        # --config or "auto" chose it, and Accelerate looks into this dict to see whether saving needs a gather.
        settings["zero_optimization"] = {**(settings_of(own).get("zero_optimization") or {}), "stage": stage}
    gathers = asked.stage < 3 or asked.gather_16bit_weights_on_model_save
    engine = DeepSpeedEngine(inner, settings, collate_fn, gathers_on_save=gathers)
    lifetime.keep(engine)
    utils.offload_with(insides_of(inner).changes.offload)
    activation.leave_mark()
    if stage == 3:
        _mark(model, insides_of(inner).model.table.persistent)
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    return engine, inner.optimizer, engine.training_dataloader, inner.lr_scheduler

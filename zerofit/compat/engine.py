"""`DeepSpeedEngine`: DeepSpeed's names for an Engine. What both call the same falls through to it."""

import contextlib
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import IterableDataset

from zerofit.autotuning.findings import TrialSpec
from zerofit.checkpoint.io.failures import checkpoint_error
from zerofit.compat import zero_to_fp32
from zerofit.compat.client_state import packed, unpacked
from zerofit.compat.comm import get_local_rank
from zerofit.compat.data import loader_for
from zerofit.compat.direct_step import allowing_direct_steps
from zerofit.compat.getters import Getters
from zerofit.compat.offloading import OffloadDeviceEnum, kinds_of
from zerofit.compat.optimizer_attributes import OptimizerAttributes
from zerofit.compat.timers import ThroughputTimer
from zerofit.config.compiling import CompileConfig
from zerofit.engine import Engine
from zerofit.engine.blocks.compiling import check_backend
from zerofit.engine.engine import insides_of
from zerofit.errors import ConfigError, ZerofitError
from zerofit.integrations import lightning
from zerofit.integrations.hugging_face.trainer import CallingTrainer
from zerofit.zero.registry import Registry

PathLike = str | os.PathLike[str]

_log = logging.getLogger("zerofit")


class DeepSpeedEngine(nn.Module, Getters):
    """Made by `deepspeed.initialize`."""

    def __init__(self, engine: Engine, config: dict[str, Any], collate_fn: Any, *, gathers_on_save: bool) -> None:
        super().__init__()
        vars(self)["_engine"] = engine  # not a child, or the model would be there twice
        self.module, self.training = engine.module, engine.training
        self.config, self.collate_fn = config, collate_fn
        self.local_rank, self.global_rank = get_local_rank(), engine.rank
        self.dp_world_size = engine.data_parallel_size
        self.training_dataloader: Iterable[Any] | None = None
        self.micro_steps = 0
        self.is_compiled = bool(engine.config.compile and engine.config.compile.is_on)
        self._gathers_on_save, self._step_applied, self._is_destroyed = gathers_on_save, False, False
        self._gets_divided_losses = lightning.divides_the_loss(engine.module)
        self._trainer = CallingTrainer()
        self.tput_timer = ThroughputTimer(engine.train_batch_size)
        self._on_optimizer = OptimizerAttributes(engine) if engine.optimizer else None
        self._direct_steps = contextlib.ExitStack()
        self._direct_steps.enter_context(allowing_direct_steps(engine, self.step))
        # Lightning asks for it with each checkpoint, and then leaves it out.
        insides_of(engine).model.optimizer_dicts.are_lazy = lightning.is_run_by_trainer(engine.module)
        if triggers := insides_of(engine).model.triggers:
            triggers.give_stand_ins()  # PEFT lists a state_dict's names on one rank

    def __getattr__(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        if not name.startswith("__") and "_engine" in vars(self):
            with contextlib.suppress(AttributeError):
                return getattr(self.module if name.startswith("_") else self._engine, name)
        raise AttributeError(f"Neither the model nor zerofit's engine has {name}. docs/migrating.md lists what it has.")

    @property
    def lr_scheduler(self) -> Any:
        return self._engine.lr_scheduler

    @lr_scheduler.setter
    def lr_scheduler(self, scheduler: Any) -> None:
        self._engine.lr_scheduler = scheduler
        if scheduler is None:  # as Lightning does, to step and save it itself
            insides_of(self._engine).checkpoints.leave_out_scheduler()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self.tput_timer.start()
        return self._engine(*args, **kwargs)

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        scale_wrt_gas = scale_wrt_gas and not self._gets_divided_losses
        self._engine.backward(loss, retain_graph, scale_wrt_gas)
        return loss / self.gradient_accumulation_steps() if scale_wrt_gas else loss

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        engine = self._engine
        if lr_kwargs and not isinstance(engine.lr_scheduler, ReduceLROnPlateau):
            raise ZerofitError("`lr_kwargs` is for ReduceLROnPlateau alone. Step any other such scheduler yourself.")
        updates, skipped = engine.is_gradient_accumulation_boundary(), engine.skipped_steps
        engine.step()
        self.micro_steps += 1
        self._step_applied = updates and skipped == engine.skipped_steps
        if updates and self._on_optimizer:
            self.tput_timer.stop()
            self._on_optimizer.note_step(overflow=not self._step_applied)
        if lr_kwargs and self._step_applied:
            engine.lr_scheduler.step(**lr_kwargs)

    def allreduce_gradients(self, bucket_size: int = 0) -> None:
        """Nothing is left to do: whatever reads a gradient gets it reduced."""

    def coalesce_grad_reduction(self) -> contextlib.AbstractContextManager[None]:
        return self._engine.no_sync()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._engine.zero_grad()

    def was_step_applied(self) -> bool:
        return self._step_applied

    @property
    def global_samples(self) -> int:
        return self._engine.global_samples

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """By the number of micro-batches in a step."""
        micro = self._engine.train_micro_batch_size_per_gpu()
        accumulation, rest = divmod(train_batch_size, micro * self.dp_world_size)
        if rest or accumulation < 1:
            raise ConfigError(
                f"The batch size {train_batch_size} is no multiple of micro-batch ({micro}) x ranks "
                f"({self.dp_world_size}). Pass one that is."
            )
        insides_of(self._engine).progress.resize_batch(micro, accumulation)

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        insides_of(self._engine).progress.resize_batch(micro_batch_size, self._engine.gradient_accumulation_steps())

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return self._gathers_on_save

    def offload_states(
        self,
        include: Iterable[Any] | None = None,
        device: Any = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """It is done when it returns, and pins as the config's `offload_optimizer` says."""
        if OffloadDeviceEnum(device) is OffloadDeviceEnum.nvme:
            raise ZerofitError('engine.offload_states() moves state to the host. Pass device="cpu".')
        if OffloadDeviceEnum(device) is OffloadDeviceEnum.cpu:
            self._engine.offload_states(kinds_of(include))

    def reload_states(self, non_blocking: bool = False) -> None:
        self._engine.reload_states()

    def empty_partition_cache(self) -> None:
        insides_of(self._engine).model.weight_sync.reshard_all()

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Any = None,
        num_local_io_workers: int | None = None,
    ) -> Iterable[Any]:
        on_gpu = self.device.type == "cuda"
        workers = 2 * (on_gpu and not isinstance(dataset, IterableDataset))  # each would yield the whole stream
        return loader_for(
            self._engine,
            dataset,
            batch_size or self.train_micro_batch_size_per_gpu(),
            shuffle=route == "train",
            sampler=data_sampler,
            collate_fn=collate_fn or self.collate_fn,
            pin_memory=pin_memory and on_gpu,
            num_workers=workers if num_local_io_workers is None else num_local_io_workers,
        )

    def compile(self, backend: str = "inductor", compile_kwargs: dict[str, Any] | None = None) -> None:
        options = {name: value for name, value in (compile_kwargs or {}).items() if name in ("mode", "dynamic")}
        if others := [name for name, value in (compile_kwargs or {}).items() if value and name not in options]:
            _log.warning("zerofit: each block is compiled by itself, without the options %s.", ", ".join(others))
        if not self.is_compiled:
            check_backend(section := CompileConfig(backend=backend, **options), "engine.compile()")
            insides_of(self._engine).changes.compile(section)
        self.is_compiled = True

    def save_checkpoint(
        self,
        save_dir: PathLike,
        tag: str | int | None = None,
        client_state: Any = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
        **options: Any,
    ) -> bool:
        self._engine.save_checkpoint(
            save_dir, tag, packed(client_state), save_latest, exclude_frozen_parameters, **options
        )
        if not self.global_rank and not TrialSpec.received():
            with contextlib.suppress(OSError):  # the checkpoint is whole without it
                zero_to_fp32.leave_script_in(Path(save_dir).expanduser())
        return True

    def load_checkpoint(self, load_dir: PathLike, *args: Any, **kwargs: Any) -> tuple[str | None, Any]:
        if kwargs.pop("custom_load_fn", None):
            raise ZerofitError("zerofit does not offer `custom_load_fn`. Edit the weights after the load.")
        path, client_state = self._engine.load_checkpoint(load_dir, *args, **kwargs)
        return path, unpacked(client_state)

    def module_state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        state: dict[str, Any] = self.module.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if exclude_frozen_parameters and not parameter.requires_grad:
                state.pop(prefix + name, None)
        return state

    def load_module_state_dict(self, checkpoint: dict[str, Any], strict: bool = True) -> None:
        """Call it on every rank."""
        with self._engine.gathered():
            self.module.load_state_dict(checkpoint["module"], strict=strict)

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        """Call it on every rank. Rank 0 gets the compute weights, at any stage."""
        model = insides_of(self._engine).model
        state = model.state.full_state_dict(rank0_only=True, rounded=True, exclude_frozen=exclude_frozen_parameters)
        if model.triggers:  # sentence-transformers is given this, and saves the model's own state_dict() on rank 0
            named = self.module.named_parameters()
            model.triggers.copies.update({id(parameter): state[name] for name, parameter in named if name in state})
        return None if self.global_rank else state

    _consolidated_16bit_state_dict = _zero3_consolidated_16bit_state_dict

    def save_16bit_model(
        self, save_dir: PathLike, save_filename: str = "pytorch_model.bin", exclude_frozen_parameters: bool = False
    ) -> bool:
        if TrialSpec.received():  # a trial of the tuner saves nothing
            return True
        if not self._gathers_on_save:
            _log.warning("zerofit: no model was saved, since stage3_gather_16bit_weights_on_model_save is false.")
            return False
        control, path = insides_of(self._engine).model.control, Path(save_dir, save_filename)
        state = self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)
        with control.raising_on_all_ranks("engine.save_16bit_model()", checkpoint_error(f"{path} was not saved.")):
            if state is not None:
                zero_to_fp32.save_atomically(state, path)
        return True

    save_fp16_model = save_16bit_model

    def destroy(self) -> None:
        """As in DeepSpeed, the model keeps its weights, sharded, for GatheredParameters or for the next engine."""
        if self._is_destroyed:
            return
        self._is_destroyed, model = True, insides_of(self._engine).model
        self._trainer.let_go_of(self)
        self._direct_steps.close()
        if self._on_optimizer:
            self._on_optimizer.remove()
        with contextlib.ExitStack() as exits:
            if model.triggers and model.mesh.shape.tensor == 1:
                model.weight_sync.reshard_all()
                init_shards, table = Registry.of(model.world).init_shards, model.table
                exits.enter_context(init_shards.inheriting(table.flats, table.packed, model.number))
            self._engine.destroy()

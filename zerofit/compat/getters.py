"""The methods by which scripts ask DeepSpeed's engine about its config."""

from typing import Any

import torch
from torch.optim import Optimizer

from zerofit.config.offload import OffloadConfig
from zerofit.config.zero import ZeroConfig
from zerofit.engine import Engine
from zerofit.engine.step.precision import DTYPES, compute_dtype


class Getters:
    _engine: Engine

    @property
    def _zero(self) -> ZeroConfig:
        return self._engine.config.zero_optimization

    def zero_optimization_stage(self) -> int:
        return self._zero.stage

    def zero_optimization(self) -> bool:
        return self._zero.stage > 0

    def zero_optimization_partition_gradients(self) -> bool:
        return self._zero.stage >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self._zero.stage == 3

    def zero_offload_optimizer(self) -> OffloadConfig | None:
        return None if self._zero.optimizer_offload.device == "none" else self._zero.optimizer_offload

    def zero_offload_param(self) -> OffloadConfig | None:
        return None if self._zero.offload_param.device == "none" else self._zero.offload_param

    def zero_use_cpu_optimizer(self) -> bool:
        return self._zero.optimizer_offload.device != "none"

    def zero_cpu_offload(self) -> bool:
        return self._zero.optimizer_offload.device == "cpu"

    def zero_param_persistence_threshold(self) -> int:
        return self._zero.param_persistence_threshold

    def autotp_size(self) -> int:
        size = self._engine.config.tensor_parallel.size
        return size if size > 1 else 0

    def get_data_parallel_rank(self) -> int:
        return self._engine.data_parallel_rank

    def get_tensor_parallel_rank(self) -> int:
        return self._engine.rank % self._engine.config.tensor_parallel.size

    get_model_parallel_rank = get_tensor_parallel_rank

    @property
    def sequence_parallel_size(self) -> int:
        return self._engine.config.sequence_parallel_size

    # Precision

    def fp16_enabled(self) -> bool:
        return self._engine.config.fp16.enabled

    def bfloat16_enabled(self) -> bool:
        return self._engine.config.bf16.enabled

    def dynamic_loss_scale(self) -> bool:
        return not self._engine.config.fp16.loss_scale

    def torch_autocast_enabled(self) -> bool:
        return self._engine.config.torch_autocast.enabled

    def torch_autocast_dtype(self) -> torch.dtype | None:
        section = self._engine.config.torch_autocast
        return DTYPES[section.dtype] if section.enabled else None

    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]:
        """Of the weights, and of the gradient's sum."""
        return compute_dtype(self._engine.config) or torch.float32, torch.float32

    @property
    def communication_data_type(self) -> torch.dtype:
        name = self._engine.config.communication_data_type
        return DTYPES[name] if name else self.get_data_types()[0]

    # The step

    def gradient_clipping(self) -> float:
        return self._engine.config.gradient_clipping

    def managed_gradient_accumulation(self) -> bool:
        return self._engine.config.managed_gradient_accumulation

    def steps_per_print(self) -> int | None:
        return self._engine.config.steps_per_print

    def wall_clock_breakdown(self) -> bool:
        return self._engine.config.wall_clock_breakdown

    def memory_breakdown(self) -> bool:
        return self._engine.config.memory_breakdown

    def optimizer_name(self) -> str | None:
        section = self._engine.config.optimizer
        return section.type.lower() if section else None

    def scheduler_name(self) -> str | None:
        section = self._engine.config.scheduler
        return section.type if section else None

    @property
    def basic_optimizer(self) -> Optimizer | None:
        return self._engine.optimizer

    def _of_groups(self, *keys: str) -> list[Any]:
        groups = self._engine.optimizer.param_groups if self._engine.optimizer else []
        return [next((group[key] for key in keys if key in group), 0.0) for group in groups]

    def get_lr(self) -> list[float]:
        return self._of_groups("lr")

    def get_mom(self) -> list[Any]:
        return self._of_groups("betas", "momentum")

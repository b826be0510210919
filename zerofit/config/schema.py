"""The top level of the config."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, PrivateAttr, ValidatorFunctionWrapHandler, field_validator, model_validator

from zerofit.config.activations import RecomputationConfig, TilingConfig
from zerofit.config.batch import BatchSizes, resolve_batch
from zerofit.config.checkpoint import CheckpointConfig
from zerofit.config.compiling import CompileConfig
from zerofit.config.idle import IdleKey, set_aside
from zerofit.config.listing import listed
from zerofit.config.mesh import MeshShape, data_parallel_size, shape_of_mesh
from zerofit.config.monitors import FileSinkConfig, FlopsConfig, MonitorConfig, WandbConfig
from zerofit.config.offload import AioConfig
from zerofit.config.older import modernised
from zerofit.config.optimizers import OptimizerConfig, SchedulerConfig
from zerofit.config.parallel import ExpertParallelConfig, PipelineConfig, TensorParallelConfig
from zerofit.config.precision import AutocastConfig, Bf16Config, DataTypesConfig, Dtype, Fp8Config, Fp16Config
from zerofit.config.section import BadKey, Count, Real, Section, any_case, hint, is_off, refused, unmet
from zerofit.config.tuning import AutotuningConfig
from zerofit.config.zero import CommunicationConfig, ZeroConfig
from zerofit.errors import ConfigError

_KNOWN_WHEN_AUTO = (
    "zero_optimization.stage",
    "zero_optimization.param_persistence_threshold",
    "zero_optimization.model_persistence_threshold",
    "zero_optimization.gather_16bit_weights_on_model_save",
    "data_types.keep_in_fp32_modules",
    "activation_checkpointing.cpu_checkpointing",
    "tiling.loss_tile_size",
    "tiling.mlp_tile_size",
    "pipeline.stages",
)
_SCALED_ONCE = "Gradients are averaged once, in fp32, inside the update."
_QUANTISE_FIRST = "Quantise frozen weights with bitsandbytes or torchao, which zerofit shards; or train with `fp8`."
_REMOVE = "Remove the section or disable it."


class Config(Section):
    """A checked config. `zerofit.initialize` also takes a dict, or the path of a JSON or Hjson file."""

    train_batch_size: Count | None = Field(None, description="Samples in one optimizer step, over all ranks.")
    train_micro_batch_size_per_gpu: Count | None = Field(
        None, description='Samples in one forward pass on one rank. With `"auto"`, `train_batch` finds it.'
    )
    gradient_accumulation_steps: Count | None = Field(
        None, description="Micro-batches in one optimizer step; 1 unless the two batch sizes say otherwise."
    )
    gradient_clipping: Real = Field(1.0, description="Largest global norm of the gradient; 0 turns it off.")
    gradient_allreduce_op: Annotated[Literal["mean", "sum"], any_case("mean", "sum")] = Field(
        "mean", description="Whether the ranks' gradients are averaged or added up."
    )
    managed_gradient_accumulation: bool = Field(
        True, description="With false, each `step()` updates, however many backward passes came before it."
    )
    communication_data_type: Dtype | None = Field(
        None, description="The type in which gradients travel; by default that of the weights."
    )
    steps_per_print: Count | None = Field(
        None, description="Rank 0 prints the loss, learning rate, gradient norm and throughput this often."
    )
    wall_clock_breakdown: bool = Field(False, description="Print where a step's time goes, and the slowest rank.")
    memory_breakdown: bool = Field(False, description="Print the memory by kind.")

    dataloader_drop_last: bool | None = Field(
        None,
        description="Leave out an epoch's short last batch. By default `engine.dataloader()` does, and the loader "
        "of `deepspeed.initialize` does not.",
    )
    optimizer: OptimizerConfig | None = Field(
        None, description="Used unless one is passed to `initialize`. With neither, the engine only evaluates."
    )
    scheduler: SchedulerConfig | None = Field(None, description="Used unless one is passed to `initialize`.")
    zero_optimization: ZeroConfig = ZeroConfig()
    tensor_parallel: TensorParallelConfig = TensorParallelConfig()
    expert_parallel: ExpertParallelConfig = ExpertParallelConfig()
    pipeline: PipelineConfig = PipelineConfig()
    sequence_parallel_size: Count = Field(
        1, description="Ranks that get the same batch, and split each of its sequences between them."
    )
    bf16: Bf16Config = Field(Bf16Config(), validation_alias=AliasChoices("bf16", "bfloat16"))
    fp16: Fp16Config = Fp16Config()
    fp8: Fp8Config = Fp8Config()
    torch_autocast: AutocastConfig = AutocastConfig()
    compile: CompileConfig | None = Field(None, description="`true`, or a section: see below.")
    activation_checkpointing: RecomputationConfig = RecomputationConfig()
    tiling: TilingConfig = TilingConfig()
    aio: AioConfig = AioConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    data_types: DataTypesConfig = DataTypesConfig()
    communication: CommunicationConfig = CommunicationConfig()
    monitor: MonitorConfig = MonitorConfig()
    flops_profiler: FlopsConfig = FlopsConfig()
    csv_monitor: FileSinkConfig = FileSinkConfig()
    jsonl_monitor: FileSinkConfig = FileSinkConfig()
    tensorboard: FileSinkConfig = FileSinkConfig()
    wandb: WandbConfig = WandbConfig()
    autotuning: AutotuningConfig = Field(AutotuningConfig(), description="Read by `zerofit autotune` alone: see below.")

    prescale_gradients: Any = hint(_SCALED_ONCE)
    gradient_predivide_factor: Any = hint(_SCALED_ONCE)
    sparse_gradients: Any = hint("Sparse gradients are added to the dense accumulator.")
    zero_allow_untested_optimizer: Any = hint("Any optimizer that needs no closure is allowed.")
    zero_force_ds_cpu_optimizer: Any = hint("Any optimizer that needs no closure is allowed.")
    dump_state: Any = hint("`zerofit config check` prints the resolved settings.")

    log_level: Any = hint('zerofit only warns, through the logger named "zerofit".')
    timers: Any = hint("The `monitor` section says which steps are timed.")
    comms_logger: Any = hint("`zerofit plan` gives the traffic of a step.")
    disable_allgather: Any = hint("Weights are always all-gathered.")
    disable_python_gc: Any = hint("Call gc.disable() in the script.")
    seq_parallel_communication_data_type: Any = hint("communication_data_type sets the type in which gradients travel.")
    use_data_before_expert_parallelism: Any = hint("Neighbouring ranks form an expert-parallel group.")
    vocabulary_size: Any = hint("It is read from the model.")
    allgather_size: Any = hint("Weights travel one block at a time.")
    deterministic_mode: Any = unmet("Call torch.use_deterministic_algorithms(True) in the script.")
    amp: Any = refused("Use bf16, fp16 or torch_autocast.")
    comet: Any = refused("Pass a function that logs to Comet to engine.monitor.add_sink().")
    compression_training: Any = refused(_REMOVE)
    curriculum_learning: Any = refused(_REMOVE)
    data_efficiency: Any = refused(_REMOVE)
    datastates_ckpt: Any = refused("Use checkpoint.background.")
    eigenvalue: Any = refused(_REMOVE)
    elasticity: Any = refused("Every checkpoint loads on any number of ranks. " + _REMOVE)
    graph_harvesting: Any = refused("Use `compile`.")
    hybrid_engine: Any = refused("model.generate() works at every stage. " + _REMOVE)
    nebula: Any = refused("Use checkpoint.background.")
    progressive_layer_drop: Any = refused(_REMOVE)
    quantization: Any = refused(_QUANTISE_FIRST)
    quantize_training: Any = refused(_QUANTISE_FIRST)
    weight_quantization: Any = refused(_QUANTISE_FIRST)
    data_parallel_size: Any = hint("It follows from the number of ranks.")
    sparse_attention: Any = refused("Use torch's flex_attention in the model.")

    _source: str = PrivateAttr("config")
    _leftovers: tuple[str, ...] = PrivateAttr(())
    _idle: tuple[IdleKey, ...] = PrivateAttr(())
    _settings: dict[str, Any] = PrivateAttr(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _without_idle_keys(cls, data: Any, check: ValidatorFunctionWrapHandler) -> Any:
        if not isinstance(data, Mapping):
            return check(data)
        data = modernised(data)
        idle = set_aside(data)
        config = check(data)
        config._idle = tuple(idle)
        return config

    @field_validator("gradient_clipping", mode="before")
    @classmethod
    def _negative_is_off(cls, value: Any) -> Any:
        return 0 if isinstance(value, int | float) and value < 0 else value

    @field_validator("compile", mode="before")
    @classmethod
    def _switch_is_a_section(cls, value: Any) -> Any:
        return {"enabled": value} if isinstance(value, bool | str) else value

    @field_validator("pipeline", mode="before")
    @classmethod
    def _off_is_no_section(cls, value: Any) -> Any:
        return {} if is_off(value) else value

    @field_validator("sequence_parallel_size", mode="before")
    @classmethod
    def _off_is_one(cls, value: Any) -> Any:
        return 1 if is_off(value) else value

    @field_validator("steps_per_print", mode="before")
    @classmethod
    def _infinity_is_never(cls, value: Any) -> Any:
        return None if value in (math.inf, "inf") else value  # Accelerate writes that

    @model_validator(mode="after")
    def _keys_agree(self) -> "Config":
        if self.fp16.enabled and self.bf16.enabled:
            raise BadKey("fp16.enabled", True, "bf16.enabled is true as well. Turn one of the two off.")
        computes_in = "fp16" if self.fp16.enabled else "bf16" if self.bf16.enabled else "fp32"
        is_open = "enabled" in (*self.fp16.unfilled, *self.bf16.unfilled)
        if self.data_types.param_dtype not in (None, computes_in) and not is_open:
            fix = f"bf16.enabled and fp16.enabled make the weights {computes_in}. Change those, or remove the key."
            raise BadKey("data_types.param_dtype", self.data_types.param_dtype, fix)
        if self.splits_batches and not self.communication.exchange_intents:
            fix = 'A micro-batch size of "auto" needs it, to tell the other ranks when one runs out of memory.'
            raise BadKey("communication.exchange_intents", False, fix)
        groups = {
            "tensor_parallel.size": self.tensor_parallel.size,
            "sequence_parallel_size": self.sequence_parallel_size,
            "expert_parallel.size": self.expert_parallel.size,
            "pipeline.stages": self.pipeline.stages,
        }
        for key in (key for key, size in groups.items() if size > 1 and self.splits_batches):
            fix = 'A micro-batch size of "auto" cannot go with it: a group cannot tell that one rank ran out of memory.'
            raise BadKey(key, groups[key], fix)
        others = {
            "tensor_parallel": self.tensor_parallel.size > 1,
            "zero_quantized_gradients": self.zero_optimization.zero_quantized_gradients,
        }
        for key in (key for key, is_on in others.items() if is_on and self.expert_parallel.size > 1):
            raise BadKey("expert_parallel.size", self.expert_parallel.size, f"It cannot go with {key}. Remove one.")
        return self

    @model_validator(mode="after")
    def _fits_a_pipeline(self) -> "Config":
        if self.pipeline.stages > 1 and not self.communication.exchange_intents:
            raise BadKey("communication.exchange_intents", False, "A pipeline needs it. Remove this key.")
        if self.pipeline.stages > 1 and self.pipeline.schedule == "zero_bubble" and self.compile and self.compile.is_on:
            fix = 'A compiled block makes all its gradients at once. Use "interleaved", or turn `compile` off.'
            raise BadKey("pipeline.schedule", "zero_bubble", fix)
        return self

    @property
    def ranks_per_batch(self) -> int:
        """How many get the same batch."""
        return self.tensor_parallel.size * self.sequence_parallel_size * self.pipeline.stages

    @property
    def source(self) -> str:
        """What errors call this config: the path of its file, if it has one."""
        return self._source

    @property
    def splits_batches(self) -> bool:
        """Whether `train_batch` chooses the micro-batch size."""
        return bool(self.train_batch_size) and "train_micro_batch_size_per_gpu" in self.unfilled

    def keys_to_fill(self) -> list[str]:
        """Those that are "auto" and that the engine cannot work out."""
        batch = {"train_micro_batch_size_per_gpu", "gradient_accumulation_steps"} if self.splits_batches else set()
        known = {*_KNOWN_WHEN_AUTO, *batch}
        return [key for key in self.unfilled_keys() if key not in known and not key.startswith("autotuning.")]

    def batch_sizes(self, ranks: int) -> BatchSizes:
        sizes = self.train_batch_size, self.train_micro_batch_size_per_gpu, self.gradient_accumulation_steps
        try:
            groups = self.tensor_parallel.size, self.sequence_parallel_size, self.pipeline.stages
            return resolve_batch(*sizes, data_parallel_size(ranks, *groups))
        except ConfigError as error:
            raise ConfigError(f"{self.source}: {error}") from None

    def check_micro_batches(self, number: int) -> None:
        """For those of one pipeline in a step."""
        if number < (stages := self.pipeline.stages):
            raise ConfigError(
                f'{self.source}: the schedule "{self.pipeline.schedule}" needs at least {stages} micro-batches in a '
                f"step for {stages} pipeline stages, and has {number}. Raise gradient_accumulation_steps or "
                f"train_batch_size, or lower the micro-batch size. With {4 * stages}, stages idle for under a fifth."
            )

    def mesh_shape(self, ranks: int, ranks_per_host: int | None) -> MeshShape:
        try:
            sizes = self.tensor_parallel.size, self.zero_optimization.shard_size
            groups = self.sequence_parallel_size, self.expert_parallel.size, self.pipeline.stages
            return shape_of_mesh(ranks, *sizes, ranks_per_host, *groups)
        except ConfigError as error:
            raise ConfigError(f"{self.source}: {error}") from None

    def notices(self) -> list[str]:
        """They name each key that is accepted but has no effect."""
        lines = []
        if self._leftovers:
            lines.append(listed(f"{self.source}: unknown keys, ignored", self._leftovers))
        if self.autotuning.model_fields_set - {"unfilled"}:
            lines.append(f"{self.source}: `autotuning` is read by `zerofit autotune` alone.")
        if self.optimizer and self.optimizer.type == "AdamW" and not self.optimizer.params.model_dump()["adam_w_mode"]:
            lines.append(f'{self.source}: optimizer.params.adam_w_mode is not used: only "Adam" can turn it off.')
        if "stages" in self.pipeline.unfilled:
            lines.append(f'{self.source}: pipeline.stages is "auto", so there is no pipeline. Write a number for one.')
        by_reason = defaultdict(list)
        for path, why in self._idle:
            by_reason[why].append(path)
        lines += [listed(f"{self.source}: not used, because {why}", paths) for why, paths in by_reason.items()]
        explained = self.unmet_hints()
        lines += [f"{self.source}: {path} is not used. {instead}" for path, instead in explained.items()]
        if hints := [path for path in self.unused_hints() if path not in explained]:
            lines.append(listed(f"{self.source}: DeepSpeed tuning hints, not needed here", hints))
        return lines

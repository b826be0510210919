"""The top level of the config."""

from typing import Any

from pydantic import AliasChoices, Field, PrivateAttr, field_validator, model_validator

from zerofit.config.batch import BatchSizes, resolve_batch
from zerofit.config.checkpoint import CheckpointConfig
from zerofit.config.compiling import CompileConfig
from zerofit.config.offload import AioConfig, RecomputationConfig
from zerofit.config.optimizers import OptimizerConfig, SchedulerConfig
from zerofit.config.precision import AutocastConfig, Bf16Config, DataTypesConfig, Dtype, Fp16Config
from zerofit.config.section import BadKey, Count, Real, Section, hint, refused
from zerofit.config.tuning import AutotuningConfig
from zerofit.config.zero import CommunicationConfig, ZeroConfig
from zerofit.errors import ConfigError

_SCALED_ONCE = "Gradients are averaged once, in fp32, inside the update."
_LOG_IT_YOURSELF = "Log from your training loop, and remove the section or disable it."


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
    communication_data_type: Dtype | None = Field(
        None, description="The type in which gradients travel; by default that of the weights."
    )
    steps_per_print: Count | None = Field(
        None, description="Rank 0 prints the step, learning rate and gradient norm this often."
    )

    optimizer: OptimizerConfig | None = Field(
        None, description="Used unless one is passed to `initialize`. With neither, the engine only evaluates."
    )
    scheduler: SchedulerConfig | None = Field(None, description="Used unless one is passed to `initialize`.")
    zero_optimization: ZeroConfig = ZeroConfig()
    bf16: Bf16Config = Field(Bf16Config(), validation_alias=AliasChoices("bf16", "bfloat16"))
    fp16: Fp16Config = Fp16Config()
    torch_autocast: AutocastConfig = AutocastConfig()
    compile: CompileConfig | None = Field(None, description="`true`, or a section: see below.")
    activation_checkpointing: RecomputationConfig = RecomputationConfig()
    aio: AioConfig = AioConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    data_types: DataTypesConfig = DataTypesConfig()
    communication: CommunicationConfig = CommunicationConfig()
    autotuning: AutotuningConfig = Field(AutotuningConfig(), description="Read by `zerofit autotune` alone: see below.")

    prescale_gradients: Any = hint(_SCALED_ONCE)
    gradient_predivide_factor: Any = hint(_SCALED_ONCE)
    sparse_gradients: Any = hint("Sparse gradients are added to the dense accumulator.")
    zero_allow_untested_optimizer: Any = hint("Every optimizer is allowed.")
    zero_force_ds_cpu_optimizer: Any = hint("Every optimizer is allowed.")
    dump_state: Any = hint("`zerofit config check` prints the resolved settings.")
    memory_breakdown: Any = hint("engine.memory_report() gives the bytes by kind.")
    wall_clock_breakdown: Any = hint("Use torch.profiler to time a step.")

    amp: Any = refused("Use bf16, fp16 or torch_autocast.")
    compression_training: Any = refused("Remove the section or disable it.")
    elasticity: Any = refused("Remove the section or disable it.")
    pipeline: Any = refused("Use stage 3 for a model that does not fit one device.")
    tensor_parallel: Any = refused("Use stage 3 for a model that does not fit one device.")
    flops_profiler: Any = refused("Use torch.utils.flop_counter.")
    csv_monitor: Any = refused(_LOG_IT_YOURSELF)
    tensorboard: Any = refused(_LOG_IT_YOURSELF)
    wandb: Any = refused(_LOG_IT_YOURSELF)

    _source: str = PrivateAttr("config")
    _leftovers: tuple[str, ...] = PrivateAttr(())
    _settings: dict[str, Any] = PrivateAttr(default_factory=dict)

    @field_validator("compile", mode="before")
    @classmethod
    def _switch_is_a_section(cls, value: Any) -> Any:
        return {"enabled": value} if isinstance(value, bool | str) else value

    @model_validator(mode="after")
    def _keys_agree(self) -> "Config":
        if self.fp16.enabled and self.bf16.enabled:
            raise BadKey("fp16.enabled", True, "bf16.enabled is true as well. Turn one of the two off.")
        if self.splits_batches and not self.communication.exchange_intents:
            fix = 'A micro-batch size of "auto" needs it, to tell the other ranks when one runs out of memory.'
            raise BadKey("communication.exchange_intents", False, fix)
        return self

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
        known = {"zero_optimization.stage", *batch}
        return [key for key in self.unfilled_keys() if key not in known and not key.startswith("autotuning.")]

    def batch_sizes(self, ranks: int) -> BatchSizes:
        sizes = self.train_batch_size, self.train_micro_batch_size_per_gpu, self.gradient_accumulation_steps
        try:
            return resolve_batch(*sizes, ranks)
        except ConfigError as error:
            raise ConfigError(f"{self.source}: {error}") from None

    def notices(self) -> list[str]:
        """Lines that name each key that is accepted but has no effect."""
        lines = []
        if self._leftovers:
            lines.append(f"{self.source}: unknown keys, ignored: {', '.join(self._leftovers)}")
        if self.autotuning.model_fields_set - {"unfilled"}:
            lines.append(f"{self.source}: `autotuning` is read by `zerofit autotune` alone.")
        if hints := self.unused_hints():
            lines.append(f"{self.source}: DeepSpeed tuning hints, not needed here: {', '.join(hints)}")
        return lines

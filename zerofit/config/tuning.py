"""The section that `zerofit autotune` reads."""

from typing import Annotated, Any, Literal, get_args

from pydantic import AliasChoices, BeforeValidator, Field, field_validator, model_validator

from zerofit.config.activations import Kept
from zerofit.config.batch import BATCH_KEYS
from zerofit.config.offload import OffloadDevice
from zerofit.config.section import BadKey, Count, Real, Section, Whole, any_case, hint

_PREDICTED = "The tuner ranks all candidates by prediction, and stops when none could win."
_BESIDE_THE_OUTPUT = "The trials are recorded beside the output file."
_MEASURED = "The profile run measures the model."

RECOMPUTES = "activation_checkpointing.enabled"
MAPPED_KEYS = (*BATCH_KEYS, RECOMPUTES)
Tiling = Literal["none", "loss", "mlp", "all"]

_Listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
_Sizes = Annotated[tuple[Count, ...], _Listed] | None
_AnyTiling = Annotated[Tiling, any_case(*get_args(Tiling), true="all", false="none")]


def _candidates(of: str, *spellings: str) -> Any:
    return Field(None, min_length=1, description=f"Values of `{of}`.", validation_alias=AliasChoices(*spellings, of))


class CandidatesConfig(Section):
    stage: Annotated[tuple[Annotated[Whole, Field(le=3)], ...], _Listed] | None = _candidates(
        "zero_optimization.stage", "stage"
    )
    micro_batch: Annotated[tuple[Count, ...], _Listed] | None = _candidates(
        "train_micro_batch_size_per_gpu", "micro_batch"
    )
    recomputation: Annotated[tuple[Annotated[Real, Field(le=1)], ...], _Listed] | None = _candidates(
        "activation_checkpointing.fraction", "recomputation", "activation_checkpointing"
    )
    offload_optimizer: Annotated[tuple[OffloadDevice, ...], _Listed] | None = _candidates(
        "zero_optimization.offload_optimizer.device", "offload_optimizer"
    )
    offload_param: Annotated[tuple[OffloadDevice, ...], _Listed] | None = _candidates(
        "zero_optimization.offload_param.device", "offload_param"
    )
    prefetch_units: Annotated[tuple[Annotated[Whole, Field(le=16)], ...], _Listed] | None = _candidates(
        "zero_optimization.prefetch_units", "prefetch_units"
    )
    shard_size: Annotated[tuple[Count, ...], _Listed] | None = _candidates("zero_optimization.shard_size", "shard_size")
    shared_memory: Annotated[tuple[bool, ...], _Listed] | None = _candidates(
        "communication.shared_memory", "shared_memory"
    )
    unsharded_units: Annotated[tuple[Whole, ...], _Listed] | None = _candidates(
        "zero_optimization.unsharded_units", "unsharded_units"
    )
    keep: Annotated[tuple[Annotated[Kept, any_case(*get_args(Kept))], ...], _Listed] | None = _candidates(
        "activation_checkpointing.keep", "keep"
    )
    offload_activations: Annotated[tuple[OffloadDevice, ...], _Listed] | None = _candidates(
        "activation_checkpointing.offload.device", "offload_activations"
    )
    tiling: Annotated[tuple[_AnyTiling, ...], _Listed] | None = Field(
        None, min_length=1, description="Which parts of `tiling` are on: `none`, `loss`, `mlp` or `all`."
    )
    compile: Annotated[tuple[bool, ...], _Listed] | None = Field(None, min_length=1, description="Values of `compile`.")
    tensor_size: _Sizes = _candidates("tensor_parallel.size", "tensor_size")
    sequence_size: _Sizes = _candidates("sequence_parallel_size", "sequence_size")
    expert_size: _Sizes = _candidates("expert_parallel.size", "expert_size")
    pipeline_stages: _Sizes = _candidates("pipeline.stages", "pipeline_stages")


class AutotuningConfig(Section):
    enabled: Any = hint("The command decides: `zerofit autotune` tunes, and `zerofit launch` trains.")
    candidates: CandidatesConfig = Field(CandidatesConfig(), description="Lists that narrow the search: see below.")
    arg_mappings: dict[str, str] | None = Field(
        None,
        description=f"For each of the three batch keys, and `{RECOMPUTES}`, the script's flag that takes its value.",
    )
    metric: Annotated[Literal["throughput", "latency"], any_case("throughput", "latency", flops="throughput")] = Field(
        "throughput", description="`throughput` or `latency`. They differ only over a range of global batch sizes."
    )
    min_train_batch_size: Count | None = Field(None, description="Lets the global batch shrink to this.")
    max_train_batch_size: Count | None = Field(None, description="Lets the global batch grow to this.")
    min_train_micro_batch_size_per_gpu: Count = Field(1, description="The smallest micro-batch to try.")
    max_train_micro_batch_size_per_gpu: Count | None = Field(None, description="The largest micro-batch to try.")
    start_profile_step: Count = Field(2, description="Optimizer steps before a trial's timing starts.")
    end_profile_step: Count | None = Field(None, description="The last timed step; by default 6 steps later.")
    tuner_num_trials: Count = Field(
        6,
        description="The most launches, the profile included, once one has fitted; with several meshes, 8.",
    )
    results_dir: str | None = Field(None, description="The winner is also written here, as ds_config_optimal.json.")
    overwrite: bool = Field(False, description="Start afresh after an interrupted search, and do not resume it.")

    fast: Any = hint(_PREDICTED)
    tuner_type: Any = hint(_PREDICTED)
    tuner_early_stopping: Any = hint(_PREDICTED)
    num_tuning_micro_batch_sizes: Any = hint(_PREDICTED)
    exps_dir: Any = hint(_BESIDE_THE_OUTPUT)
    metric_path: Any = hint(_BESIDE_THE_OUTPUT)
    model_info: Any = hint(_MEASURED)
    model_info_path: Any = hint(_MEASURED)
    mp_size: Any = hint("candidates.tensor_size lists the sizes to try.")

    @property
    def timed_steps(self) -> int:
        return self.end_profile_step - self.start_profile_step if self.end_profile_step else 6

    @field_validator("arg_mappings")
    @classmethod
    def _maps_to_flags(cls, mappings: dict[str, str]) -> dict[str, str]:
        for key, flag in mappings.items():
            if key in MAPPED_KEYS and not flag.startswith("-"):
                raise BadKey(key, flag, 'Name the script\'s flag, such as "--batch-size".')
        return mappings

    @model_validator(mode="after")
    def _ranges_are_not_empty(self) -> "AutotuningConfig":
        for name in ("train_batch_size", "train_micro_batch_size_per_gpu"):
            least, most = getattr(self, f"min_{name}"), getattr(self, f"max_{name}")
            if least and most and least > most:
                raise BadKey(f"max_{name}", most, f"It must be at least min_{name}, {least}.")
        if self.timed_steps < 1:
            after = f"It must come after start_profile_step, {self.start_profile_step}."
            raise BadKey("end_profile_step", self.end_profile_step, after)
        return self

"""The sections that say what is sharded and how ranks talk."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from zerofit.config.offload import OffloadConfig
from zerofit.config.section import Count, Positive, Section, Whole, hint, refused, unmet

_BY_UNIT = "Weights and gradients travel one block at a time."
_HYBRID = 'Write "shard_size" in its place: that also keeps gathers inside a group, and shards all state there.'
_BY_OFFLOAD = "offload_optimizer says where state lies, and whether it is pinned."
_ANY_LAYOUT = "Every checkpoint loads on any number of ranks, a window at a time."
_BY_PREFETCH = "prefetch_units and unsharded_units say how many blocks are unsharded at once."


def _number_or_node(value: Any, check: ValidatorFunctionWrapHandler) -> Any:
    try:
        return check(value.strip().lower() if isinstance(value, str) else value)
    except ValidationError:
        raise ValueError('Use a whole number from 1 on, or "node".') from None


ShardSize = Annotated[Count | Literal["node"], WrapValidator(_number_or_node)]


def _stage3_hint(name: str, why_unused: str) -> Any:
    return hint(why_unused, f"stage3_{name}", name)


def lowest_stage(offload_optimizer: str, offload_param: str) -> int:
    """That can offload to these devices."""
    return 3 if offload_param != "none" else int(offload_optimizer != "none")


class ZeroConfig(Section):
    stage: Whole = Field(
        0,
        le=3,
        description="0 shards nothing; 1 the optimizer state; 2 gradients too; 3 weights too. "
        '`"auto"` is the lowest that fits.',
    )
    shard_size: ShardSize | None = Field(
        None,
        description='Shard inside groups of this many data-parallel ranks, or each `"node"`, and replicate across '
        "them. By default all ranks are one group.",
    )
    zero_quantized_weights: bool = Field(False, description="At stage 3, gather weights as int8. It is lossy.")
    zero_quantized_gradients: bool = Field(False, description="Reduce gradients as int8 in a group. It is lossy.")
    prefetch_units: Whole = Field(1, le=16, description="At stage 3, blocks gathered ahead of the running one.")
    unsharded_units: Whole = Field(
        0,
        description="At stage 3, this many of the last blocks are gathered once in a step, and stay for backward and "
        "for all micro-batches. Each takes the memory of its full weights.",
    )
    param_persistence_threshold: Whole = Field(
        0,
        description="At stage 3, every rank keeps the parameters of up to this many values in full, so one alone can "
        "use them. Under `deepspeed.initialize` the default is 100,000.",
        validation_alias=AliasChoices("stage3_param_persistence_threshold", "param_persistence_threshold"),
    )
    model_persistence_threshold: Whole | None = Field(
        None,
        description="The most values that those parameters have together.",
        validation_alias=AliasChoices("stage3_model_persistence_threshold", "model_persistence_threshold"),
    )

    offload_optimizer: OffloadConfig = Field(
        OffloadConfig(), description="Where master weights and optimizer state live; from stage 2, gradients too."
    )
    offload_param: OffloadConfig = Field(OffloadConfig(), description="At stage 3, where the weights' shards live.")
    cpu_offload: bool = Field(False, description='The older way to say `"offload_optimizer": {"device": "cpu"}`.')
    cpu_offload_param: bool = Field(
        False,
        description='The older way to say `"offload_param": {"device": "cpu"}`.',
        validation_alias=AliasChoices("cpu_offload_param", "cpu_offload_params"),
    )
    update_chunk_size: Count | None = Field(
        None, description="Elements of offloaded or bf16 state updated at a time: 2^25 with a GPU, else 2^22."
    )

    gather_16bit_weights_on_model_save: bool = Field(
        False,
        description="At stage 3, let Hugging Face and `save_16bit_model` gather the model on rank 0 to save it.",
        validation_alias=AliasChoices(
            "stage3_gather_16bit_weights_on_model_save",
            "gather_16bit_weights_on_model_save",
            "stage3_gather_fp16_weights_on_model_save",
        ),
    )
    overlap_comm: Any = hint("Gathers and reductions overlap with computation wherever they can.")
    contiguous_gradients: Any = hint("Gradients always lie in flat buffers.")
    reduce_scatter: Any = hint("Gradients are always reduced to their owners.")
    allgather_partitions: Any = hint("Weights are always all-gathered.")
    round_robin_gradients: Any = hint("Every block is split evenly over all ranks.")
    reduce_bucket_size: Any = hint(_BY_UNIT)
    allgather_bucket_size: Any = hint(_BY_UNIT)
    sub_group_size: Any = hint("The update works in place.")
    ignore_unused_parameters: Any = hint("Unused parameters are always skipped, as in plain PyTorch.")
    memory_efficient_linear: Any = hint("No layer keeps its weights for backward.")
    prefetch_bucket_size: Any = _stage3_hint("prefetch_bucket_size", _BY_PREFETCH)
    max_live_parameters: Any = _stage3_hint("max_live_parameters", _BY_PREFETCH)
    max_reuse_distance: Any = _stage3_hint("max_reuse_distance", _BY_PREFETCH)
    module_granularity_threshold: Any = _stage3_hint("module_granularity_threshold", _BY_UNIT)
    use_all_reduce_for_fetch_params: Any = _stage3_hint("use_all_reduce_for_fetch_params", _BY_UNIT)
    allgather_sequential: Any = _stage3_hint("allgather_sequential", _BY_UNIT)
    use_multi_rank_bucket_allreduce: Any = hint(_BY_UNIT)
    leaf_module: Any = hint("Ranks may take different paths through any module.")
    log_trace_cache_warnings: Any = hint("A wrong prefetch costs only time.")
    compute_grad_norm: Any = hint("The norm is always computed, since it shows non-finite gradients.")
    enable_sanity_checks: Any = hint("Ranks are always checked for the same model and config.")
    parameter_alignment: Any = hint("Parameters are always aligned.")
    override_module_apply: Any = hint("Under zero.Init, a weight is gathered wherever it is used.")
    legacy_stage1: Any = hint("All stages are one mechanism.")
    elastic_checkpoint: Any = hint(_ANY_LAYOUT)
    pipeline_loading_checkpoint: Any = hint(_ANY_LAYOUT)
    load_from_fp32_weights: Any = hint("A checkpoint holds the master weights alone.")
    retain_gpu_grad_partition_until_step: Any = hint(_BY_OFFLOAD)
    save_muon_momentum_buffer_in_memory: Any = hint(_BY_OFFLOAD)
    cpu_offload_use_pin_memory: Any = hint(_BY_OFFLOAD)
    reflow: Any = hint(_BY_OFFLOAD)
    zenflow: Any = refused("Every step updates all weights. Remove the section.")
    mics_shard_size: Any = refused(_HYBRID, harmless=-1)
    mics_hierarchical_params_gather: Any = hint(_BY_UNIT)
    zeropp_loco_param: Any = refused("Remove the section.")
    zero_quantized_nontrainable_weights: Any = refused("Quantise frozen weights before initialize.")
    zero_hpz_partition_size: Any = unmet(_HYBRID, harmless=1)

    @property
    def optimizer_offload(self) -> OffloadConfig:
        older = self.cpu_offload and self.offload_optimizer.device == "none"
        return OffloadConfig(device="cpu") if older else self.offload_optimizer

    @property
    def swap_folder(self) -> Path | None:
        """The optimizer's, if there are two."""
        return next(iter(self.swap_folders), None)

    @property
    def swap_folders(self) -> list[Path]:
        sections = (self.offload_optimizer, self.offload_param)
        paths = (Path(each.nvme_path).expanduser() for each in sections if each.device == "nvme" and each.nvme_path)
        return list(dict.fromkeys(paths))


class CommunicationConfig(Section):
    timeout_seconds: Positive = Field(1800, description="How long a rank waits for the others before it raises.")
    shared_memory: bool = Field(
        True, description="Let CPU ranks on one Linux host read each other's weights and gradients in place."
    )
    exchange_intents: bool = Field(
        True,
        description="Let ranks take different paths through the model. Turn it off only if all ranks always "
        "run the same blocks in the same order: otherwise the job hangs or mixes up weights.",
    )

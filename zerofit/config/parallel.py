"""The `tensor_parallel`, `expert_parallel` and `pipeline` sections."""

from typing import Annotated, Any, Literal, get_args

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from zerofit.config.section import BadKey, Count, Patterns, Section, Whole, any_case, hint, refused, unmet

Style = Literal[
    "colwise",
    "rowwise",
    "packed_colwise",
    "colwise_gather_output",
    "rowwise_split_input",
    "embedding_rowwise",
    "vocabulary",
    "replicated_with_grad_allreduce",
]
STYLES: tuple[str, ...] = get_args(Style)
OLDER_STYLES = {"colwise_rep": "colwise_gather_output", "rowwise_rep": "rowwise_split_input"}
_OWN_ROUTER = "The model's own router chooses and weighs the experts."
_OWN_EXPERTS = "The model's own experts run; transformers' `experts_implementation` chooses their kernels."
_FOUND = "Hugging Face's experts are found, and `modules` names any others."
_ALL_TO_ALL = "Tokens travel in torch's all-to-all."
Schedule = Literal["1f1b", "interleaved", "zero_bubble"]
_WHOLE_ACTIVATIONS = "Each rank sends what it has of an activation."
_USE_A_PLAN = "Write the modules and their styles in `plan`."


class TensorParallelConfig(Section):
    size: Annotated[Whole, BeforeValidator(lambda value: 1 if value == 0 and value is not False else value)] = Field(
        1, description="Ranks that split each layer between them.", validation_alias=AliasChoices("size", "autotp_size")
    )
    plan: dict[str, Annotated[Style, any_case(*STYLES, **OLDER_STYLES)]] | None = Field(
        None, description="From patterns of module names to styles; by default a Hugging Face model's own."
    )
    sequence_parallel: bool = Field(False, description="Also split the sequence, for the norms and between blocks.")
    vocab_parallel_embedding: bool = Field(True, description="Split a Hugging Face model's embedding by vocabulary.")
    vocab_parallel_lm_head: bool = Field(
        True, description="When a Hugging Face language model trains on `labels`, never gather its logits."
    )
    dtype: Any = hint("bf16.enabled or fp16.enabled sets the type of the weights.")
    tp: Any = hint("`size` is the size, and layers are split evenly.", "tp", "tensor_parallel")
    tp_overlap_comm: Any = hint("A layer waits for its collective.")
    vocab_parallel_ce_backend: Any = hint("The cross-entropy is made of torch's operations.")
    keep_module_on_host: Any = hint("A model is moved to the device one block at a time.")
    preset_model: Any = hint("A Hugging Face model brings its own plan.")
    partition_config: Any = refused(_USE_A_PLAN)
    injection_policy_tuple: Any = refused(_USE_A_PLAN)
    replace_with_kernel_inject: Any = refused("Use `compile`.")
    kernel_inject: Any = refused("Use `compile`.")

    @model_validator(mode="after")
    def _has_a_size(self) -> "TensorParallelConfig":
        if (self.plan or self.sequence_parallel) and not {"size"} & {*self.model_fields_set, *self.unfilled}:
            raise BadKey("size", None, "Add it: the other keys do nothing without it.")
        return self


class ExpertParallelConfig(Section):
    size: Count = Field(
        1,
        description="Ranks that divide each layer's experts between them.",
        validation_alias=AliasChoices("size", "autoep_size"),
    )
    modules: Patterns | None = Field(
        None, description="Name patterns of the modules that hold the experts; by default a Hugging Face model's."
    )
    enabled: bool = Field(True, description="`false` switches the section off.")
    preset_model: Any = hint(_FOUND)
    moe_layer_pattern: Any = hint(_FOUND)
    expert_pattern: Any = hint(_FOUND)
    router_pattern: Any = hint(_FOUND)
    expert_w1: Any = hint(_FOUND)
    expert_w2: Any = hint(_FOUND)
    expert_w3: Any = hint(_FOUND)
    num_experts_attr: Any = hint(_FOUND)
    top_k_attr: Any = hint(_FOUND)
    has_shared_experts: Any = hint(_FOUND)
    shared_experts_pattern: Any = hint(_FOUND)
    shared_experts_gate_pattern: Any = hint(_FOUND)
    use_grouped_mm: Any = hint(_OWN_EXPERTS)
    disable_triton_grouped_mm: Any = hint(_OWN_EXPERTS)
    combine_impl: Any = hint(_OWN_EXPERTS)
    row_weighting_impl: Any = hint(_OWN_EXPERTS)
    gate_up_impl: Any = hint(_OWN_EXPERTS)
    overlap_weight_grad: Any = hint(_OWN_EXPERTS)
    deferred_dw_flush_period: Any = hint(_OWN_EXPERTS)
    deferred_dw_rows_per_expert: Any = hint(_OWN_EXPERTS)
    comm_backend: Any = hint(_ALL_TO_ALL)
    comm_num_sm: Any = hint(_ALL_TO_ALL)
    comm_qp_margin: Any = hint(_ALL_TO_ALL)
    comm_max_tokens_per_rank: Any = hint(_ALL_TO_ALL)
    async_split_plan: Any = hint(_ALL_TO_ALL)
    skip_recompute_combine: Any = hint(_ALL_TO_ALL)
    validate_folding_routing: Any = hint(_ALL_TO_ALL)
    top_k: Any = unmet(_OWN_ROUTER, harmless="auto")
    score_func: Any = unmet(_OWN_ROUTER, harmless="auto")
    score_apply: Any = unmet(_OWN_ROUTER, harmless="auto")
    routed_scaling_factor: Any = unmet(_OWN_ROUTER, harmless="auto")
    route_scale: Any = unmet(_OWN_ROUTER, harmless=1)
    route_norm: Any = unmet(_OWN_ROUTER)
    num_expert_groups: Any = unmet(_OWN_ROUTER)
    num_limited_groups: Any = unmet(_OWN_ROUTER)
    expert_activation: Any = unmet(_OWN_EXPERTS)
    load_balance_coeff: Any = refused("Use the model's own auxiliary loss, as with `output_router_logits`.")
    expert_tensor_parallel_size: Any = refused("Stage 3 shards an expert that outgrows a device.", harmless=1)

    @model_validator(mode="after")
    def _has_a_size(self) -> "ExpertParallelConfig":
        if self.modules and not {"size"} & {*self.model_fields_set, *self.unfilled}:
            raise BadKey("size", None, "Add it: `modules` does nothing without it.")
        return self


class PipelineConfig(Section):
    stages: Count = Field(1, description="Groups of ranks, each of which has a part of the model's blocks.")
    schedule: Annotated[Schedule, any_case(*get_args(Schedule))] = Field(
        "1f1b", description="The order of a step's passes."
    )
    virtual_stages: Count | None = Field(
        None, description='Under `"interleaved"`, the runs of blocks that each stage has; by default 2.'
    )
    cuts: tuple[Whole | str, ...] | None = Field(
        None, description="The first block of each stage but the first, by number or name; by default balanced."
    )
    replicated: Patterns = Field(
        (), description="Name patterns of modules or parameters outside the blocks that every stage has."
    )
    partition: Any = hint("Stages get about equal work, unless `cuts` says otherwise.")
    seed_layers: Any = hint("The first weights do not depend on the stages.")
    dynamic_shape: Any = hint("Shapes may always change.")
    pipe_partitioned: Any = hint(_WHOLE_ACTIVATIONS)
    grad_partitioned: Any = hint(_WHOLE_ACTIVATIONS)
    use_reentrant: Any = hint("Recomputation is never reentrant.")
    activation_checkpoint_interval: Any = unmet("activation_checkpointing.enabled turns recomputation on.")

    @property
    def per_stage(self) -> int:
        """Virtual stages."""
        return (self.virtual_stages or 2) if self.schedule == "interleaved" and self.stages > 1 else 1

    @model_validator(mode="after")
    def _keys_agree(self) -> "PipelineConfig":
        others = self.model_fields_set & {"schedule", "virtual_stages", "cuts", "replicated"}
        if others and "stages" not in self.model_fields_set:
            raise BadKey("stages", None, "Give it a number: the other keys do nothing without one.")
        if self.stages == 1:
            return self
        if self.virtual_stages and (self.virtual_stages > 1) != (self.schedule == "interleaved"):
            fix = 'The schedule "interleaved" needs 2 or more, and the others 1. Change one of the two keys.'
            raise BadKey("virtual_stages", self.virtual_stages, fix)
        if self.cuts is not None and len(self.cuts) != (needed := self.stages * self.per_stage - 1):
            what = f"{needed + 1} {'virtual ' * (self.per_stage > 1)}stages"
            raise BadKey("cuts", list(self.cuts), f"{what} need {needed}. Give the first block of each but the first.")
        return self

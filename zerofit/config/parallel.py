"""The `tensor_parallel` section."""

from typing import Annotated, Any, Literal, get_args

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from zerofit.config.section import BadKey, Section, Whole, any_case, hint, refused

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

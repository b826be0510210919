"""The sections that choose number formats."""

from typing import Annotated, Any, Literal

from pydantic import Field

from zerofit.config.section import Count, Patterns, Positive, Real, Section, Whole, any_case, hint, refused, unmet

_MASTERS_ARE_FP32 = "Master weights and gradients stay fp32, which is more exact and takes more memory."
_DTYPE_NAMES = any_case(
    "fp32", "bf16", "fp16", float32="fp32", float="fp32", bfloat16="bf16", bfp16="bf16", float16="fp16", half="fp16"
)
Dtype = Annotated[Literal["fp32", "bf16", "fp16"], _DTYPE_NAMES]


class Fp16Config(Section):
    enabled: bool = Field(False, description="Compute with fp16 weights, and scale the loss.")
    auto_cast: bool = Field(False, description="Cast floating-point inputs of `engine(...)` to fp16.")
    loss_scale: Real = Field(0, description="A fixed loss scale; 0 makes it dynamic.")
    initial_scale_power: Whole = Field(16, le=127, description="A dynamic scale starts at 2 to this power.")
    loss_scale_window: Count = Field(1000, description="Steps without overflow before the scale doubles.")
    hysteresis: Count = Field(2, description="The overflow, counting from 1, at which the scale first halves.")
    consecutive_hysteresis: bool = Field(False, description="Restart that count at every good step.")
    min_loss_scale: Positive = Field(1, description="The scale never falls below this.")
    fp16_master_weights_and_grads: Any = unmet(_MASTERS_ARE_FP32)


class Bf16Config(Section):
    enabled: bool = Field(False, description="Compute with bf16 weights.")
    auto_cast: bool = Field(False, description="Cast floating-point inputs of `engine(...)` to bf16.")
    immediate_grad_update: Any = hint("Gradients always go straight to the accumulator.")
    check_grad_overflow: Any = hint(
        "Every step is checked for non-finite gradients.", "check_grad_overflow", "check_overflow"
    )
    bf16_master_weights_and_grads: Any = unmet(_MASTERS_ARE_FP32)
    bf16_optimizer_states: bool = Field(
        False,
        description="Keep the moments of Adam, Lion and SGD in bf16, rounded stochastically, even without `enabled`.",
    )


class Fp8Config(Section):
    enabled: bool = Field(False, description="Convert the linear layers to torchao's float8 training.")
    recipe: Literal["tensorwise", "rowwise", "rowwise_with_gw_hp"] = Field(
        "tensorwise", description="torchao's recipe. With `tensorwise`, stage 3 gathers the weights in FP8."
    )
    exclude: Patterns = Field(
        (), description='Name patterns, such as `"*.router"`, of modules to leave as they are. The head always is.'
    )
    emulate: bool = Field(False, description="Round to FP8 but multiply in fp32, on a device that has no FP8.")


class AutocastConfig(Section):
    enabled: bool = Field(False, description="Run `engine(...)` under `torch.autocast`.")
    dtype: Annotated[Literal["bf16", "fp16"], _DTYPE_NAMES] = Field(
        "bf16", description="The autocast type. fp16 scales the loss as the `fp16` section says."
    )
    lower_precision_safe_modules: Any = hint("communication_data_type sets the type in which gradients travel.")


class DataTypesConfig(Section):
    grad_accum_dtype: Dtype = Field(
        "fp32", description="The least precision in which gradients accumulate. zerofit always uses fp32."
    )
    fp32_parameters: Patterns = Field(
        (), description='Name patterns, such as `"*.router.*"`, of parameters that stay fp32 under bf16 or fp16.'
    )
    keep_in_fp32_modules: Patterns | None = Field(
        None,
        description="The same, but a pattern may match anywhere in a name, or nowhere. By default, and with "
        '`"auto"`, those that a Hugging Face model names itself.',
    )
    param_dtype: Dtype | None = Field(None, description="It must agree with `bf16.enabled` and `fp16.enabled`.")
    buffer_dtype: Any = refused("Buffers keep their type. Cast them before initialize.")

"""The `optimizer` and `scheduler` sections: a type, and the parameters of that type."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, Field, SerializeAsAny, ValidationInfo, field_validator, model_validator

from zerofit.config.section import (
    BadKey,
    Count,
    Fraction,
    Patterns,
    PerGroup,
    Positive,
    Real,
    Section,
    Whole,
    any_case,
    hint,
    refused,
)
from zerofit.config.torch_optimizers import MAXIMIZE, TORCH_OPTIMIZERS, BaseParams
from zerofit.config.torch_schedulers import TORCH_SCHEDULERS, from_the_start


class OptimizerParams(BaseParams):
    lr: Real = Field(1e-3, description="Learning rate.")
    weight_decay: Real = Field(0.0, description="Weight decay.")
    set_grad_none: Any = hint("A step always clears the gradients.")
    max_grad_norm: Any = refused("Set the top-level gradient_clipping.")
    maximize: Any = refused("Negate the loss.")
    fp32_optimizer_states: Any = hint("The state is fp32, unless bf16.bf16_optimizer_states is set.")


class AdamParams(OptimizerParams):
    weight_decay: Real = Field(0.0, description="Weight decay. With `torch_adam`, the decoupled one defaults to 0.01.")
    betas: tuple[Fraction, Fraction] = Field((0.9, 0.999), description="Decay rates of the two moments.")
    eps: Real = Field(1e-8, description="Added to the denominator.")
    amsgrad: bool = Field(False, description="Divide by the largest second moment so far.")
    maximize: bool = Field(False, description=MAXIMIZE)
    adam_w_mode: bool = Field(
        True,
        description='Decay the weights in the decoupled way. Only "Adam" can turn this off.',
        validation_alias=AliasChoices("adam_w_mode", "adamw_mode"),
    )
    bias_correction: bool = Field(True, description="Make up for the moments' start at 0.")
    torch_adam: bool = Field(False, description="Take torch's default for `weight_decay`. The update is the same.")

    @model_validator(mode="after")
    def _torchs_options_are_corrected(self) -> "AdamParams":
        for key in ("amsgrad", "maximize"):
            if getattr(self, key) and not self.bias_correction:
                raise BadKey(key, True, "It is torch's option, and torch's Adam needs bias_correction. Change one.")
        return self


class AdamW8bitParams(OptimizerParams):
    """bitsandbytes' own class."""

    betas: tuple[Fraction, Fraction] = Field((0.9, 0.999), description="Decay rates of the two moments.")
    eps: Real = Field(1e-8, description="Added to the denominator.")


class LambParams(OptimizerParams):
    betas: tuple[Fraction, Fraction] = Field((0.9, 0.999), description="Decay rates of the two moments.")
    eps: Real = Field(1e-8, description="Added to the denominator.")
    eps_inside_sqrt: bool = Field(False, description="Add `eps` before the square root is taken.")
    bias_correction: bool = Field(True, description="Scale the rate by Adam's correction of the moments.")
    min_coeff: Real = Field(0.01, description="The least trust ratio: a tensor's norm over that of its update.")
    max_coeff: Positive = Field(10.0, description="The largest trust ratio.")
    amsgrad: Any = refused("Use Adam, or remove the key.")


class SGDParams(OptimizerParams):
    momentum: Real = Field(0.0, description="Momentum factor.")
    dampening: Real = Field(0.0, description="Dampening of the momentum.")
    nesterov: bool = Field(False, description="Use Nesterov momentum.")
    maximize: bool = Field(False, description=MAXIMIZE)

    @model_validator(mode="after")
    def _nesterov_has_momentum(self) -> "SGDParams":
        if self.nesterov and (self.dampening or not (self.momentum or "momentum" in self.unfilled)):
            raise BadKey("nesterov", True, "It needs a momentum above 0 and no dampening.")
        return self


class LionParams(OptimizerParams):
    betas: tuple[Fraction, Fraction] = Field(
        (0.9, 0.999), description="Weight of the momentum in the update, and its decay rate."
    )


class AdagradParams(OptimizerParams):
    lr: Real = Field(1e-2, description="Learning rate.")
    eps: Real = Field(1e-10, description="Added to the denominator.")
    lr_decay: Real = Field(0.0, description="Decay of the learning rate with the step count.")
    initial_accumulator_value: Real = Field(0.0, description="First value of the sum of squares.")
    maximize: bool = Field(False, description=MAXIMIZE)
    amsgrad: Any = refused("Use Adam, or remove the key.")


class MatrixParams(OptimizerParams):
    """An optimizer for the matrices, with AdamW for embeddings, the head and vectors."""

    adam_lr: Real | None = Field(None, description="AdamW's learning rate, if it is not `lr`.")
    betas: tuple[Fraction, Fraction] = Field((0.9, 0.999), description="Decay rates of the two moments.")
    eps: Real = Field(1e-8, description="Added to Adam's denominator.")
    adamw_parameters: Patterns = Field(
        ("*embed*", "*head.*", "*classifier*"),
        description="Name patterns of matrices for AdamW, beside embedding tables and the model's last matrix.",
    )

    @property
    def adam_rate(self) -> float:
        return self.lr if self.adam_lr is None else self.adam_lr


class MuonParams(MatrixParams):
    muon_lr: Real | None = Field(None, description="Muon's learning rate, if it is not `lr`.")
    momentum: Fraction = Field(0.95, description="Muon's momentum.")
    nesterov: bool = Field(True, description="Use Nesterov momentum.")
    ns_steps: Count = Field(5, le=99, description="Newton-Schulz iterations.")
    adjust_lr_fn: Literal["original", "match_rms_adamw"] = Field(
        "original", description="How a matrix's shape scales its rate: `original`, or `match_rms_adamw`."
    )
    expert_parameters: Patterns | None = Field(
        None, description="Name patterns of the 3-D stacks of experts' matrices, in place of those that are found."
    )
    adam_w_mode: bool = Field(True, description="False gives the other parameters Adam's coupled weight decay.")
    torch_adam: Any = hint("The kernel and torch compute the same update.")
    ns_method: Any = hint("The Newton-Schulz iteration is torch's. The Gram form differs from it only in rounding.")
    per_head_muon: Any = refused("Each matrix is orthogonalised whole. Remove the key.")


class ShampooParams(MatrixParams):
    block_size: Count = Field(1024, description="Matrices are cut into blocks of at most this many rows and columns.")
    root_interval: Count = Field(10, description="Steps between two computations of the inverse roots.")
    damping: Positive = Field(1e-4, description="Added to each eigenvalue, as a share of the largest.")
    preconditioners_on_host: bool = Field(
        False, description="Keep the statistics and their roots in host memory, and compute them on the CPU."
    )


class WarmupParams(Section):
    warmup_num_steps: Whole = Field(1000, description="Length of the warm-up; below 2 counts as 2.")
    warmup_type: Annotated[Literal["log", "linear"], any_case("log", "linear")] = Field(
        "log", description="Shape of the warm-up."
    )
    last_batch_iteration: Any = from_the_start()


class WarmupLRParams(WarmupParams):
    warmup_min_lr: PerGroup = Field(0.0, description="First rate: one number, or one for each group.")
    warmup_max_lr: PerGroup | None = Field(None, description="Final rate; by default the optimizer's.")


class DecayParams(Section):
    total_num_steps: Count | None = Field(None, description="Required: the step at which the decay ends.")

    @model_validator(mode="after")
    def _has_length(self) -> "DecayParams":
        self.require("total_num_steps")
        return self


class WarmupDecayLRParams(DecayParams, WarmupLRParams):
    warmup_max_lr: PerGroup | None = Field(1e-3, description="Rate at the end of the warm-up.")


class WarmupCosineLRParams(DecayParams, WarmupParams):
    warmup_min_ratio: Real = Field(0.0, description="Start of the warm-up, as a share of the optimizer's rate.")
    cos_min_ratio: Real = Field(1e-4, description="End of the decay, as a share of the optimizer's rate.")


class OneCycleParams(Section):
    cycle_min_lr: PerGroup | None = Field(None, description="Required: the rate at both ends of the cycle.")
    cycle_max_lr: PerGroup | None = Field(None, description="Required: the rate at its peak.")
    cycle_first_step_size: Count = Field(2000, description="Steps up to the peak.")
    cycle_second_step_size: Whole | None = Field(None, description="Steps down; by default as many as up.")
    cycle_first_stair_count: Whole = Field(0, description="Stairs on the way up; 0 is a smooth ramp.")
    cycle_second_stair_count: Whole | None = Field(None, description="Stairs down; by default as many as up.")
    decay_step_size: Whole = Field(0, description="Steps for one unit of decay after the cycle; 0 is none.")
    decay_lr_rate: Real = Field(0.0, description="Each unit of decay adds this to the rate's divisor.")
    cycle_momentum: bool = Field(True, description="Cycle the first beta against the rate; the second is 0.99.")
    cycle_min_mom: PerGroup = Field(0.8, description="First beta at the peak.")
    cycle_max_mom: PerGroup = Field(0.9, description="First beta at both ends of the cycle.")
    decay_mom_rate: Real = Field(0.0, description="Each unit of decay adds this to the first beta's factor.")
    last_batch_iteration: Any = from_the_start()

    @model_validator(mode="after")
    def _has_rates(self) -> "OneCycleParams":
        self.require("cycle_min_lr", "cycle_max_lr")
        return self


class LRRangeTestParams(Section):
    lr_range_test_min_lr: PerGroup = Field(1e-3, description="First rate.")
    lr_range_test_step_size: Count = Field(2000, description="Steps in one interval.")
    lr_range_test_step_rate: Positive = Field(1.0, description="Growth in one interval, in first rates.")
    lr_range_test_staircase: bool = Field(False, description="Grow only at the end of each interval.")
    last_batch_iteration: Any = from_the_start()


ParamsByType = dict[str, type[Section]]


class TypedSection(Section):
    """A section whose `type` says which keys its `params` may have."""

    TYPES: ClassVar[ParamsByType]
    TORCH_TYPES: ClassVar[ParamsByType]
    """Further classes of torch's, which take their params as they are."""

    type: str
    params: SerializeAsAny[Section] = Field(default_factory=dict, validate_default=True)

    @classmethod
    def all_types(cls) -> ParamsByType:
        return cls.TYPES | cls.TORCH_TYPES

    @field_validator("type", mode="before")
    @classmethod
    def _known_type(cls, value: Any) -> str:
        for name in cls.all_types():
            if str(value).strip().lower() == name.lower():
                return name
        names = ", ".join(cls.all_types())
        raise ValueError(f"zerofit does not offer this. Use one of {names}, or pass your own to zerofit.initialize.")

    @field_validator("params", mode="before")
    @classmethod
    def _params_of_the_type(cls, value: Any, info: ValidationInfo) -> Section:
        if "type" not in info.data:  # the type's own error says it all
            return Section()
        if not isinstance(value, Mapping | Section):
            raise ValueError("Use a section: { ... }.")
        return cls.all_types()[info.data["type"]].model_validate(value)


class OptimizerConfig(TypedSection):
    TYPES: ClassVar[ParamsByType] = {
        "Adam": AdamParams,
        "AdamW": AdamParams,
        "AdamW8bit": AdamW8bitParams,
        "Lamb": LambParams,
        "SGD": SGDParams,
        "Lion": LionParams,
        "Adagrad": AdagradParams,
        "Muon": MuonParams,
        "Shampoo": ShampooParams,
    }
    TORCH_TYPES: ClassVar[ParamsByType] = TORCH_OPTIMIZERS

    legacy_fusion: Any = hint("There is one fused update.")

    @field_validator("params")
    @classmethod
    def _torchs_own_decay(cls, params: Section, info: ValidationInfo) -> Section:
        """DeepSpeed hands `torch_adam`'s params to torch.optim.AdamW, whose default differs from all others'."""
        if not isinstance(params, AdamParams) or "weight_decay" in params.model_fields_set:
            return params
        is_adamw = params.adam_w_mode or info.data["type"] == "AdamW"
        return params.model_copy(update={"weight_decay": 0.01}) if params.torch_adam and is_adamw else params


class SchedulerConfig(TypedSection):
    TYPES: ClassVar[ParamsByType] = {
        "WarmupLR": WarmupLRParams,
        "WarmupDecayLR": WarmupDecayLRParams,
        "WarmupCosineLR": WarmupCosineLRParams,
        "OneCycle": OneCycleParams,
        "LRRangeTest": LRRangeTestParams,
    }
    TORCH_TYPES: ClassVar[ParamsByType] = TORCH_SCHEDULERS

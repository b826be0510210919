"""The params of torch's schedulers, with torch's names and defaults. Those that need Python objects are left out."""

from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator

from zerofit.config.section import BadKey, Count, PerGroup, Positive, Real, Section, Whole, fixed, hint, refused

_CYCLES_MOMENTUM = "Cycle the momentum, or the first beta, against the rate."


def from_the_start() -> Any:
    return fixed(-1, "A schedule starts at its beginning, or where a checkpoint left it. Remove the key.")


class _Params(Section):
    REQUIRED: ClassVar[tuple[str, ...]] = ()

    last_epoch: Any = from_the_start()
    verbose: Any = hint("steps_per_print prints the rate.")

    @model_validator(mode="after")
    def _is_complete(self) -> "_Params":
        self.require(*self.REQUIRED)
        return self


class ConstantLRParams(_Params):
    factor: Real = Field(1 / 3, le=1, description="The share of the optimizer's rate at first.")
    total_iters: Whole = Field(5, description="Steps until the full rate.")


class LinearLRParams(_Params):
    start_factor: Positive = Field(1 / 3, le=1, description="The first share of the optimizer's rate.")
    end_factor: Real = Field(1.0, le=1, description="The last share.")
    total_iters: Whole = Field(5, description="Steps from one to the other.")


class PolynomialLRParams(_Params):
    total_iters: Whole = Field(5, description="Steps until the rate is 0.")
    power: Real = Field(1.0, description="The polynomial's power.")


class ExponentialLRParams(_Params):
    REQUIRED = ("gamma",)

    gamma: Real | None = Field(None, description="Required: the rate's factor at each step.")


class StepLRParams(_Params):
    REQUIRED = ("step_size",)

    step_size: Count | None = Field(None, description="Required: steps from one decay to the next.")
    gamma: Real = Field(0.1, description="The rate's factor at each decay.")


class MultiStepLRParams(_Params):
    REQUIRED = ("milestones",)

    milestones: tuple[Whole, ...] | None = Field(None, description="Required: the steps at which the rate decays.")
    gamma: Real = Field(0.1, description="The rate's factor at each decay.")


class CosineAnnealingLRParams(_Params):
    REQUIRED = ("T_max",)

    T_max: Positive | None = Field(None, description="Required: steps until the least rate.")
    eta_min: Real = Field(0.0, description="The least rate.")


class CosineAnnealingWarmRestartsParams(_Params):
    REQUIRED = ("T_0",)

    T_0: Count | None = Field(None, description="Required: steps until the first restart.")
    T_mult: Count = Field(1, description="Each period is this many times the one before.")
    eta_min: Real = Field(0.0, description="The least rate.")


class CyclicLRParams(_Params):
    REQUIRED = ("base_lr", "max_lr")

    base_lr: PerGroup | None = Field(None, description="Required: the rate at both ends of a cycle.")
    max_lr: PerGroup | None = Field(None, description="Required: the rate at its peak.")
    step_size_up: Positive = Field(2000, description="Steps up to the peak.")
    step_size_down: Real | None = Field(None, description="Steps down; by default as many as up.")
    mode: Literal["triangular", "triangular2", "exp_range"] = Field(
        "triangular", description="Peaks stay (`triangular`), halve (`triangular2`) or decay (`exp_range`)."
    )
    gamma: Real = Field(1.0, description="For `exp_range`: the height's factor at each step.")
    cycle_momentum: bool = Field(True, description=_CYCLES_MOMENTUM)
    base_momentum: PerGroup = Field(0.8, description="The momentum at the peak.")
    max_momentum: PerGroup = Field(0.9, description="The momentum at both ends.")
    scale_fn: Any = refused("Pass the scheduler to zerofit.initialize.")
    scale_mode: Any = hint("It goes with scale_fn alone.")


class OneCycleLRParams(_Params):
    REQUIRED = ("max_lr",)

    max_lr: PerGroup | None = Field(None, description="Required: the rate at the peak.")
    total_steps: Count | None = Field(None, description="The cycle's length. A step beyond it is an error.")
    epochs: Count | None = Field(None, description="With `steps_per_epoch`, in place of `total_steps`.")
    steps_per_epoch: Count | None = Field(None, description="With `epochs`, in place of `total_steps`.")
    pct_start: Real = Field(0.3, le=1, description="The share of the cycle in which the rate rises.")
    anneal_strategy: Literal["cos", "linear"] = Field("cos", description="`cos` or `linear`.")
    cycle_momentum: bool = Field(True, description=_CYCLES_MOMENTUM)
    base_momentum: PerGroup = Field(0.85, description="The momentum at the peak.")
    max_momentum: PerGroup = Field(0.95, description="The momentum at both ends.")
    div_factor: Positive = Field(25.0, description="The peak over the first rate.")
    final_div_factor: Positive = Field(1e4, description="The first rate over the last.")
    three_phase: bool = Field(False, description="Go back to the first rate before the last decay.")

    @model_validator(mode="after")
    def _has_length(self) -> "OneCycleLRParams":
        if not (self.total_steps or (self.epochs and self.steps_per_epoch) or self.unfilled):
            raise BadKey("total_steps", None, "Add it, or both epochs and steps_per_epoch.")
        return self


class ReduceLROnPlateauParams(_Params):
    mode: Literal["min", "max"] = Field("min", description="Whether the metric should fall (`min`) or rise (`max`).")
    factor: Real = Field(0.1, lt=1, description="The rate's factor on a plateau.")
    patience: Whole = Field(10, description="Calls of `engine.lr_scheduler.step(metric)` that may bring no gain.")
    threshold: Real = Field(1e-4, description="The least change that is a gain.")
    threshold_mode: Literal["rel", "abs"] = Field("rel", description="Whether that is a share (`rel`) or not (`abs`).")
    cooldown: Whole = Field(0, description="Calls that are not counted after a decay.")
    min_lr: PerGroup = Field(0.0, description="The least rate.")
    eps: Real = Field(1e-8, description="A smaller decay is left out.")


TORCH_SCHEDULERS: dict[str, type[Section]] = {
    "ConstantLR": ConstantLRParams,
    "CosineAnnealingLR": CosineAnnealingLRParams,
    "CosineAnnealingWarmRestarts": CosineAnnealingWarmRestartsParams,
    "CyclicLR": CyclicLRParams,
    "ExponentialLR": ExponentialLRParams,
    "LinearLR": LinearLRParams,
    "MultiStepLR": MultiStepLRParams,
    "OneCycleLR": OneCycleLRParams,
    "PolynomialLR": PolynomialLRParams,
    "ReduceLROnPlateau": ReduceLROnPlateauParams,
    "StepLR": StepLRParams,
}

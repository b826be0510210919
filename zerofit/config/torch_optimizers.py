"""The params of the optimizers that are torch.optim's as they stand, with torch's names and defaults."""

from typing import Annotated, Any

from pydantic import Field

from zerofit.config.section import Fraction, Positive, Real, Section, hint, refused

MAXIMIZE = "Go up the gradient."
_RATE, _EPS, _BETAS = "Learning rate.", "Added to the denominator.", "Decay rates of the two moments."
_SQUARES = "Decay rate of the mean of squares."


class BaseParams(Section):
    foreach: Any = hint("zerofit chooses how the update runs.")
    fused: Any = hint("zerofit chooses how the update runs.")
    capturable: Any = hint("The update is in no CUDA graph.")
    differentiable: Any = refused("The update is outside autograd. Remove the key.")


class _Params(BaseParams):
    lr: Real = Field(1e-2, description=_RATE)
    maximize: bool = Field(False, description=MAXIMIZE)


class _Decaying(_Params):
    weight_decay: Real = Field(0.0, description="Weight decay.")


class AdadeltaParams(_Decaying):
    lr: Real = Field(1.0, description=_RATE)
    rho: Real = Field(0.9, le=1, description=_SQUARES)
    eps: Real = Field(1e-6, description=_EPS)


class AdafactorParams(_Decaying):
    beta2_decay: float = Field(-0.8, le=0, description="The power of the step count that gives 1 - beta2.")
    eps: tuple[Real | None, Real] = Field((None, 1e-3), description="The least denominator, and the least scale.")
    d: Real = Field(1.0, ge=1, description="The update's root mean square is clipped to this.")


class AdamaxParams(_Decaying):
    lr: Real = Field(2e-3, description=_RATE)
    betas: tuple[Fraction, Fraction] = Field((0.9, 0.999), description=_BETAS)
    eps: Real = Field(1e-8, description=_EPS)


class ASGDParams(_Decaying):
    lambd: Real = Field(1e-4, description="Decay term.")
    alpha: Real = Field(0.75, description="The power with which the rate falls.")
    t0: Real = Field(1e6, description="The step at which averaging starts.")


class RAdamParams(AdamaxParams):
    lr: Real = Field(1e-3, description=_RATE)
    decoupled_weight_decay: bool = Field(False, description="Decay the weights as AdamW does.")


class NAdamParams(RAdamParams):
    lr: Real = Field(2e-3, description=_RATE)
    momentum_decay: Real = Field(4e-3, description="How fast the momentum warms up.")


class RMSpropParams(_Decaying):
    alpha: Real = Field(0.99, description=_SQUARES)
    eps: Real = Field(1e-8, description=_EPS)
    momentum: Real = Field(0.0, description="Momentum factor.")
    centered: bool = Field(False, description="Divide by the gradient's deviation from its mean.")


class RpropParams(_Params):
    etas: tuple[Annotated[Positive, Field(lt=1)], Annotated[Real, Field(gt=1)]] = Field(
        (0.5, 1.2), description="The factors by which a step shrinks and grows."
    )
    step_sizes: tuple[Real, Real] = Field((1e-6, 50), description="The least and the largest step.")


class SparseAdamParams(_Params):
    lr: Positive = Field(1e-3, description=_RATE)
    betas: tuple[Fraction, Fraction] = Field((0.9, 0.999), description=_BETAS)
    eps: Positive = Field(1e-8, description=_EPS)


TORCH_OPTIMIZERS: dict[str, type[Section]] = {
    "Adadelta": AdadeltaParams,
    "Adafactor": AdafactorParams,
    "Adamax": AdamaxParams,
    "ASGD": ASGDParams,
    "NAdam": NAdamParams,
    "RAdam": RAdamParams,
    "RMSprop": RMSpropParams,
    "Rprop": RpropParams,
    "SparseAdam": SparseAdamParams,
}

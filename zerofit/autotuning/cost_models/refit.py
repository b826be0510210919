"""Corrects a model's predictions by the trials so far, and says how sure it is.

A model gives a candidate's prior value, and its *deviations*: by name, how far that value would move if one of the
model's parts were off by one standard deviation. This is Bayesian linear regression on those names. A trial thus
corrects every candidate that shares a part with it, and as far as it shares it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


@dataclass
class Prior:
    value: float = 0.0
    deviations: dict[str, float] = field(default_factory=dict)

    def add(self, name: str, amount: float, deviation: float) -> None:
        """A part, and its relative standard deviation."""
        self.value += amount
        self.add_deviation(name, amount * deviation)

    def add_deviation(self, name: str, amount: float) -> None:
        self.deviations[name] = self.deviations.get(name, 0.0) + amount

    def combined(self, other: "Prior", factor: float = 1.0) -> "Prior":
        deviations = {
            name: self.deviations.get(name, 0.0) + factor * amount for name, amount in other.deviations.items()
        }
        return Prior(self.value + factor * other.value, self.deviations | deviations)


class Observation(NamedTuple):
    prior: Prior
    measured: float
    noise: float


class Estimate(NamedTuple):
    mean: float
    deviation: float


def _covariance(first: Prior, second: Prior) -> float:
    return sum(amount * second.deviations.get(name, 0.0) for name, amount in first.deviations.items())


class Refit:
    def __init__(self, observations: Sequence[Observation]) -> None:
        self._priors = [each.prior for each in observations]
        covariances = np.array([_covariance(a, b) for a in self._priors for b in self._priors])
        noise = np.diag([each.noise**2 for each in observations])
        self._inverse = np.linalg.inv(covariances.reshape(noise.shape) + noise)
        self._weights = self._inverse @ np.array([each.measured - each.prior.value for each in observations])

    def estimate(self, prior: Prior) -> Estimate:
        shared = np.array([_covariance(prior, other) for other in self._priors])
        variance = _covariance(prior, prior) - shared @ self._inverse @ shared
        return Estimate(prior.value + float(shared @ self._weights), float(max(variance, 0.0) ** 0.5))

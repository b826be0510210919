"""Carries what the profile measured over to another mesh or tiling, by comparing the fake passes of both."""

from dataclasses import replace

from zerofit.autotuning.activations import Activations
from zerofit.autotuning.candidates import Candidate
from zerofit.autotuning.findings import Variant
from zerofit.autotuning.trial import Trial

# Where the model did not run on fake tensors: the share of the activations that remains, and of the operations.
_TILED_BYTES = {"none": 1.0, "loss": 0.8, "mlp": 0.7, "all": 0.5}
_TILED_FLOPS = {"none": 1.0, "loss": 1.0, "mlp": 1.15, "all": 1.15}


def _guessed(candidate: Candidate) -> Variant:
    mesh, tiling = candidate.mesh, candidate.tiling
    share = 1 / (mesh.tensor_size * mesh.sequence_size)
    return Variant(
        mesh, tiling, Activations([], []), share * _TILED_FLOPS[tiling], share, 0, 0, 1 / mesh.pipeline_stages
    )


def _guessed_bytes(candidate: Candidate) -> float:
    return _TILED_BYTES[candidate.tiling] / (candidate.mesh.sequence_size * (1 + candidate.mesh.tensor_size) / 2)


def _carried_over(own: float, profiled: float, real: float) -> float:
    """What only the real pass had, such as a loss in the script, is taken to stay as it is."""
    return own + real - profiled if real >= profiled else own * real / profiled


class Variants:
    def __init__(self, profile: Trial) -> None:
        assert profile.candidate and profile.findings.calibration
        self._profiled, self.real = profile.candidate, profile.findings.calibration.activations
        self._traced = {(each.mesh, each.tiling): each for each in profile.findings.variants}

    def is_profiled(self, candidate: Candidate) -> bool:
        return (candidate.mesh, candidate.tiling) == (self._profiled.mesh, self._profiled.tiling)

    def is_traced(self, candidate: Candidate) -> bool:
        return all((each.mesh, each.tiling) in self._traced for each in (candidate, self._profiled))

    def pair(self, candidate: Candidate) -> tuple[Variant, Variant]:
        """The candidate's, and the profile's."""
        if not self.is_traced(candidate):
            return _guessed(candidate), _guessed(self._profiled)
        return self._traced[candidate.mesh, candidate.tiling], self._traced[self._profiled.mesh, self._profiled.tiling]

    def working_set(self, candidate: Candidate) -> float:
        """A mesh has buffers of its own for what it sends, so it is never taken to leave fewer holes."""
        on_the_profiles_mesh = replace(candidate, sharding=self._profiled.sharding)
        return max(map(self._working_set, (candidate, on_the_profiles_mesh)))

    def _working_set(self, candidate: Candidate) -> float:
        load = candidate.load
        if self.is_profiled(candidate) or not self.is_traced(candidate):
            return self.real.working_set(load) * _guessed_bytes(candidate) / _guessed_bytes(self._profiled)
        own, profiled = (each.activations.working_set(load) for each in self.pair(candidate))
        return _carried_over(own, profiled, self.real.working_set(load))

    def peak(self, candidate: Candidate, recomputed: int, *, sharded: bool, freed: int) -> float:
        load = candidate.load
        real = self.real.peak(load, recomputed, sharded=sharded, freed=freed)
        if self.is_profiled(candidate):
            return real
        if not self.is_traced(candidate):
            without_freed = self.real.peak(load, recomputed, sharded=sharded)
            return real + without_freed * (_guessed_bytes(candidate) / _guessed_bytes(self._profiled) - 1)
        own, profiled = (each.activations for each in self.pair(candidate))
        peaks = [each.peak(load, recomputed, sharded=sharded) for each in (own, profiled, self.real)]
        return _carried_over(*peaks) - (peaks[0] - own.peak(load, recomputed, sharded=sharded, freed=freed))

"""The seconds that a candidate's traffic adds to its computation, at the rates that the profile measured."""

from collections import Counter
from collections.abc import Mapping

from zerofit.autotuning.candidates import Candidate
from zerofit.autotuning.cost_models.refit import Prior
from zerofit.autotuning.cost_models.variants import Variants
from zerofit.autotuning.findings import Footprint, Rates, Survey

# How far each measured rate may be from what a step gets. An optimizer may do much more than touch its memory.
_DEVIATIONS = {
    "collectives": 1.0,
    "gather": 0.4,
    "reduce": 0.4,
    "between": 0.6,
    "host": 0.3,
    "disk": 0.3,
    "copy": 0.4,
    "update": 1.0,
    "rebinds": 0.7,
}
_LOCAL = ("copy", "rebinds")
# Ranks that gather in every block wait for the slowest each time. This is that time, as a share of the computation.
_WAITING = {"cpu": 0.08, "cuda": 0.01}


class TrafficTimes:
    def __init__(self, survey: Survey, rates: Rates, variants: Variants) -> None:
        self._survey, self._rates, self._variants = survey, rates, variants
        self._footprints = dict(survey.footprints)

    def _hidden(self, time: Prior, hideable: float, beside: float) -> Prior:
        time.value -= self._rates.overlap * min(hideable, beside)
        time.add_deviation("overlap", 0.25 * min(hideable, beside))
        return time

    def _of_state(self, footprint: Footprint, moves: Mapping[str, int], beside: float) -> Prior:
        rates, time, hideable = self._rates, Prior(), 0.0
        for move, count in moves.items():
            name, rate = move, rates.seconds.get(move, 0.0)
            if footprint.shares_memory and move in rates.shared_seconds:
                name, rate = f"shared {move}", rates.shared_seconds[move]
            elif footprint.inside_a_host and move in rates.near_seconds:
                name, rate = f"near {move}", rates.near_seconds[move]
            elif footprint.updates_on_host and move == "update":
                name, rate = "host update", rates.host_update_seconds
            overlaps = move in ("reduce", "between") or (move in ("gather", "host", "disk") and footprint.prefetches)
            if overlaps and not name.startswith("shared"):
                hideable += count * rate
            time.add(name, count * rate, _DEVIATIONS[move])
        return self._hidden(time, hideable, beside)

    def _gathering(self, group: int) -> tuple[float, float]:
        """The seconds for a collective and for a byte, among this many neighbours."""
        near = self._rates.near_seconds if group <= (self._survey.ranks_per_host or 0) else {}
        rates = self._rates.seconds | near
        return rates.get("collectives", 0.0), rates.get("gather", 0.0)

    def _of_activations(self, candidate: Candidate, recomputed: float, beside: float) -> Prior:
        mesh, size, own, time = candidate.mesh, candidate.micro_batch or 1, self._variants.pair(candidate)[0], Prior()
        latency, rate = self._gathering(mesh.tensor_size * max(mesh.sequence_size, mesh.expert_size))
        share = own.largest_share * (1 + recomputed / 2)  # recomputation repeats forward's half
        time.add("exchanges", share * own.exchanges * latency, 1.0)
        time.add("exchanged bytes", share * size * own.sent * rate, 0.4)
        crossing = size * own.sent_between_stages * self._rates.seconds.get("between", 0.0)
        time.add("between stages", crossing + 2 * latency * bool(crossing), 0.6)
        offloaded = 2 * size * recomputed * own.largest_share * self._variants.real.most("offloaded")
        tiers = {"none": (), "cpu": ("host",), "nvme": ("host", "disk")}[candidate.offload_activations]
        offloading = offloaded * sum(self._rates.seconds.get(tier, 0.0) for tier in tiers)
        time.add("offloading activations", offloading, 0.5)
        time.add_deviation("offloading at all", 0.03 * beside * bool(tiers))
        return self._hidden(time, crossing + offloading, beside / 2)

    def per_pass(self, candidate: Candidate, recomputed: float, beside: float, *, only_local: bool = False) -> Prior:
        """Beside so many seconds of computation. `only_local` leaves out all that a rank waits for."""
        footprint = self._footprints[candidate.sharding]
        if only_local:
            return self._of_state(footprint, {move: footprint.per_pass.get(move, 0) for move in _LOCAL}, beside)
        time = self._of_state(footprint, footprint.per_pass, beside)
        if "collectives" in footprint.per_pass:
            time.add("waiting", _WAITING[self._survey.device] * beside, 1.0)
        return time.combined(self._of_activations(candidate, recomputed, beside))

    def once(self, candidate: Candidate, beside: float) -> Prior:
        """The same computation cannot also hide what each pass moves."""
        footprint = self._footprints[candidate.sharding]
        both = Counter(footprint.per_pass)
        both.update(footprint.once)
        return self._of_state(footprint, both, beside).combined(
            self._of_state(footprint, footprint.per_pass, beside), -1
        )

    def update(self, candidate: Candidate) -> Prior:
        footprint = self._footprints[candidate.sharding]
        return self._of_state(footprint, footprint.update, 0.0)

"""Which settings a failed trial rules out."""

from collections.abc import Sequence

from zerofit.autotuning.candidates import Candidate, MeshSizes
from zerofit.autotuning.trial import Trial

Trait = tuple[str, object]
# These change how the model's own code runs, so they are suspected first, and each by itself.
_INTRUSIVE = {*vars(MeshSizes()), "compile", "tiling", "keep", "offload_activations"}


def _traits(candidate: Candidate) -> set[Trait]:
    """What could make a script fail. A feature that is off cannot."""
    traits = candidate.values | {axis: size > 1 for axis, size in vars(candidate.mesh).items()}
    traits |= {"recomputation": candidate.recomputation > 0, "unsharded_units": candidate.sharding.unsharded_units > 0}
    found = {(name, value) for name, value in traits.items() if value is not False and value != "none"}
    return found - {("tiling", "all")} | (
        {("tiling", "loss"), ("tiling", "mlp")} if candidate.tiling == "all" else set()
    )


class Blame:
    def __init__(self, trials: Sequence[Trial]) -> None:
        proven = set().union(
            *(_traits(t.candidate) for t in trials if t.candidate and t.findings.timing and not t.failed)
        )
        new = {n: _traits(t.candidate) - proven for n, t in enumerate(trials, 1) if t.candidate and t.failed}
        self._suspects: list[tuple[int, set[Trait]]] = []
        for number, traits in new.items():
            is_explained = any(others and others < traits for others in new.values())  # by a failure with fewer
            if traits and not is_explained:
                singly = [{trait} for trait in traits if trait[0] in _INTRUSIVE]
                self._suspects += [(number, each) for each in singly or [traits]]

    def trial_against(self, candidate: Candidate) -> int | None:
        """The number of a failed trial in which something was new that the candidate has too."""
        traits = _traits(candidate) if self._suspects else set()
        return next((number for number, suspects in self._suspects if suspects <= traits), None)

"""By how much a setting must be faster to be worth having: each is more to go wrong, or to explain."""

from zerofit.autotuning.candidates import Candidate

_DEVICES = {"none": 0.0, "cpu": 0.01, "nvme": 0.03}


def handicap(candidate: Candidate) -> float:
    """As a share of a step's time."""
    sharding = candidate.sharding
    devices = sharding.offload_optimizer, sharding.offload_param, candidate.offload_activations
    large = [size > 1 for size in vars(sharding.mesh).values()] + [candidate.compile]
    small = [
        sharding.stage == 3,
        sharding.prefetch_units != 1,
        sharding.shard_size is not None,
        sharding.unsharded_units > 0,
        not sharding.shared_memory,
        candidate.recomputation > 0,
        candidate.keep != "none",
        candidate.tiling != "none",
        candidate.tiling == "all",
    ]
    return sum(_DEVICES[device] for device in devices) + 0.02 * sum(large) + 0.005 * sum(small)

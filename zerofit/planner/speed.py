"""A step's time on GPUs that need not be there. The tuner measures these rates; here they are shares of the peaks."""

from collections.abc import Mapping
from typing import NamedTuple

from zerofit.autotuning.tracing.work import Work
from zerofit.planner.hardware import Family, Hardware
from zerofit.zero.plan.traffic import Move, Traffic

SOURCE = "Speeds are estimates, from a model fitted to other software's published runs on A100s and H100s."


class Constants(NamedTuple):
    products: Mapping[Family, float]
    """The share of the peak that matrix products reach."""
    attention: Mapping[Family, float]
    memory_passes: float
    """How often each byte of a product's result is read or written, by it and by the operators around it."""
    link: float
    """The share of the link between a host's GPUs that collectives reach beside computation."""
    exposed: float
    """The share of a collective's time that the computation beside it does not hide."""
    hop_seconds: float
    """What a collective takes for each further rank."""


# From benchmarks/fit_planner.py.
FITTED = Constants({"a100": 0.864, "h100": 0.743}, {"a100": 0.319, "h100": 0.181}, 6.99, 0.35, 0.492, 6.32e-6)
# The published runs say nothing of these. The last three are bytes in a second, and a host's ranks share the last two.
_NETWORK_SHARE, _PCIE, _HOST_MEMORY, _DISK = 0.8, 25e9, 100e9, 5e9
_BETWEEN_RANKS: tuple[Move, ...] = ("gather", "reduce", "between")


class Demand(NamedTuple):
    """What one rank does in a step."""

    work: Work
    micro_batch: int
    passes: int
    traffic: Traffic
    group: int
    """The ranks in its collectives of weights and gradients."""
    to_other_hosts: int
    """Of those bytes."""
    activations_sent: int
    activations_to_other_hosts: int
    activations_to_host: int
    activations_to_disk: int
    updates_on_host: bool


def _link_seconds(sent: float, leaving: float, hardware: Hardware, constants: Constants) -> float:
    inside = sent / (hardware.gpu.link_gb_per_s * 1e9 * constants.link)
    return max(inside, leaving * hardware.per_host / (hardware.network * _NETWORK_SHARE))


def _offload_seconds(to_host: float, to_disk: float, hardware: Hardware) -> float:
    return max(to_host / _PCIE, to_disk * hardware.per_host / _DISK)


def _computing_seconds(demand: Demand, hardware: Hardware, constants: Constants) -> float:
    """Of one pass."""
    work, gpu = demand.work, hardware.gpu
    products = (work.products / gpu.tflops + work.in_fp32 / gpu.fp32_tflops) / constants.products[gpu.like]
    attention = work.attention / gpu.tflops / constants.attention[gpu.like]
    moved = demand.micro_batch * constants.memory_passes * work.results + work.weights + demand.traffic.per_pass["copy"]
    return demand.micro_batch * (products + attention) / 1e12 + moved / (gpu.memory_gb_per_s * 1e9)


def step_seconds(demand: Demand, hardware: Hardware, constants: Constants = FITTED) -> float:
    traffic, passes, memory = demand.traffic, demand.passes, hardware.gpu.memory_gb_per_s * 1e9
    computing = _computing_seconds(demand, hardware, constants)
    share_leaving = demand.to_other_hosts / (sum(traffic.in_a_step(move, passes) for move in _BETWEEN_RANKS) or 1)

    def moving(moves: Mapping[Move, int], to_host: float = 0, to_disk: float = 0) -> float:
        sent = sum(moves[move] for move in _BETWEEN_RANKS)
        latency = moves["collectives"] * (demand.group - 1) * constants.hop_seconds
        offload = _offload_seconds(moves["host"] + to_host, moves["disk"] + to_disk, hardware)
        return _link_seconds(sent, sent * share_leaving, hardware, constants) + latency + offload

    def one_pass(beside: float) -> float:
        return computing + beside - (1 - constants.exposed) * min(beside, computing)

    each = moving(traffic.per_pass, demand.activations_to_host / passes, demand.activations_to_disk / passes)
    updating = traffic.update["update"] / (_HOST_MEMORY / hardware.per_host if demand.updates_on_host else memory)
    return (
        (passes - 1) * one_pass(each)
        + one_pass(each + moving(traffic.once))
        + _link_seconds(demand.activations_sent, demand.activations_to_other_hosts, hardware, constants)
        + traffic.once["copy"] / memory
        + max(updating, moving(traffic.update))
    )

"""How a candidate is read from a config, and written into one."""

import copy
from typing import Any

from zerofit.autotuning.candidates import Candidate, MeshSizes, Sharding
from zerofit.config import Config
from zerofit.config.batch import BATCH_KEYS
from zerofit.config.loading import settings_of
from zerofit.config.tuning import Tiling

TUNED_KEYS = (
    *BATCH_KEYS,
    *("zero_optimization", "activation_checkpointing", "communication", "tiling", "compile"),
    *("tensor_parallel", "sequence_parallel_size", "expert_parallel", "pipeline"),
)
Settings = dict[str, Any]


def mesh_in(config: Config) -> MeshSizes:
    sizes = config.tensor_parallel.size, config.sequence_parallel_size, config.expert_parallel.size
    return MeshSizes(*sizes, config.pipeline.stages)


def _tiling_in(config: Config) -> Tiling:
    if config.tiling.loss:
        return "all" if config.tiling.mlp else "loss"
    return "mlp" if config.tiling.mlp else "none"


def _compiles(config: Config) -> bool:
    return bool(config.compile and config.compile.is_on)


def candidate_in(config: Config, ranks: int, ranks_per_host: int | None = None) -> Candidate:
    zero, sizes, recomputes = config.zero_optimization, config.batch_sizes(ranks), config.activation_checkpointing
    shape = config.mesh_shape(ranks, ranks_per_host)
    sharding = Sharding(
        stage=zero.stage,
        offload_optimizer=zero.optimizer_offload.device,
        offload_param=zero.offload_param.device,
        prefetch_units=zero.prefetch_units,
        shared_memory=config.communication.shared_memory,
        shard_size=shape.shard if shape.shard < shape.data_parallel else None,
        unsharded_units=zero.unsharded_units,
        mesh=mesh_in(config),
    )
    activations = recomputes.fraction * recomputes.enabled, recomputes.keep, recomputes.offload.device
    return Candidate(sharding, sizes.micro, sizes.accumulation, *activations, _tiling_in(config), _compiles(config))


def _section(parent: Settings, key: str, *, without: str = "") -> Settings:
    """`without` is a key that would contradict what is about to be written."""
    section = parent[key] = parent[key] if isinstance(parent.get(key), dict) else {}
    section.pop(without, None)
    return section


def _set(parent: Settings, name: str, key: str, value: Any, default: Any) -> None:
    """A default that the user did not write stays unwritten."""
    if value != default or key in (parent.get(name) or {}):
        _section(parent, name)[key] = value


def _set_device(parent: Settings, name: str, device: str, swap_folder: str) -> None:
    _set(parent, name, "device", device, "none")
    if device == "nvme":
        parent[name]["nvme_path"] = swap_folder


def with_mesh(base: Config, mesh: MeshSizes) -> Settings:
    settings, before = copy.deepcopy(settings_of(base)), mesh_in(base)
    if mesh.tensor_size != before.tensor_size:
        _section(settings, "tensor_parallel", without="autotp_size")["size"] = mesh.tensor_size
    if mesh.sequence_size != before.sequence_size:
        settings["sequence_parallel_size"] = mesh.sequence_size
    if mesh.expert_size != before.expert_size:
        _section(settings, "expert_parallel", without="enabled").pop("autoep_size", None)
        settings["expert_parallel"]["size"] = mesh.expert_size
    if mesh.pipeline_stages != before.pipeline_stages:
        _section(settings, "pipeline", without="cuts")["stages"] = mesh.pipeline_stages
    return settings


def with_sharding(base: Config, sharding: Sharding, swap_folder: str) -> Settings:
    settings = with_mesh(base, sharding.mesh)
    zero = _section(settings, "zero_optimization", without="cpu_offload")
    zero["stage"] = sharding.stage
    zero.pop("shard_size", None)
    _set(settings, "zero_optimization", "shard_size", sharding.shard_size, None)
    for name in ("offload_optimizer", "offload_param"):
        _set_device(zero, name, getattr(sharding, name), swap_folder)
    _set(settings, "zero_optimization", "prefetch_units", sharding.prefetch_units, 1)
    _set(settings, "zero_optimization", "unsharded_units", sharding.unsharded_units, 0)
    _set(settings, "communication", "shared_memory", sharding.shared_memory, True)
    return settings


def set_tiling(settings: Settings, tiling: Tiling) -> Settings:
    for part in ("loss", "mlp"):
        _set(settings, "tiling", part, tiling in (part, "all"), False)
    return settings


def with_candidate(base: Config, candidate: Candidate, batches: int, swap_folder: str) -> Settings:
    """`batches` is the number of the candidate's data-parallel ranks or groups."""
    settings = with_sharding(base, candidate.sharding, swap_folder) | candidate.batch_settings(batches)
    if base.splits_batches:  # the script's loader gives whole shares, and the accumulation is where splitting starts
        settings["train_micro_batch_size_per_gpu"] = "auto"
    name = "activation_checkpointing"
    _set(settings, name, "enabled", candidate.recomputation > 0, False)
    _set(settings, name, "fraction", candidate.recomputation or 1.0, 1.0)
    _set(settings, name, "keep", candidate.keep, "none")
    if candidate.offload_activations != base.activation_checkpointing.offload.device:
        _section(settings, name, without="cpu_checkpointing")
    if name in settings:
        _set_device(_section(settings, name), "offload", candidate.offload_activations, swap_folder)
    if candidate.compile != _compiles(base):
        _section(settings, "compile", without="disable")["enabled"] = candidate.compile
    settings.pop("autotuning", None)
    return set_tiling(settings, candidate.tiling)

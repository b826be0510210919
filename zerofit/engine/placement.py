"""From the config to a policy, a plan that fits, and the tiers that it needs."""

import contextlib
import socket
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor, nn

from zerofit.comm.world import World
from zerofit.config import Config
from zerofit.config.offload import OffloadConfig
from zerofit.config.zero import ZeroConfig
from zerofit.device import Device, Tier
from zerofit.engine.precision import DTYPES, compute_dtype
from zerofit.errors import ConfigError, ZerofitError
from zerofit.ops.file_io import CompiledQueue, FileQueue, PythonQueue
from zerofit.ops.toolchain import OpUnavailable
from zerofit.optim.kinds import Reach, state_bytes, steps_in_parts
from zerofit.zero import fit
from zerofit.zero.plan import Plan
from zerofit.zero.policy import Policy
from zerofit.zero.stores import Tiers
from zerofit.zero.swap import SwapFile
from zerofit.zero.update import Reaches
from zerofit.zero.whole_update import bytes_for_owning


def _tier(section: OffloadConfig, device: Device) -> Tier:
    if section.device == "nvme":
        return "disk"
    return "host" if section.device == "cpu" and device.has_host_tier else "device"


def policy_for(config: Config, reaches: Reaches, world: World, device: Device) -> Policy:
    """The only place that knows what a stage number means."""
    zero = config.zero_optimization
    has_owners = any(reach is not Reach.ELEMENT for reach in reaches.values())  # one rank holds each tensor's state
    state_tier, weights_tier = _tier(zero.optimizer_offload, device), _tier(zero.offload_param, device)
    can_share = world.device.type == "cpu" and world.size > 1 and weights_tier == "device"
    return Policy(
        shard_optimizer=zero.stage >= 1 or has_owners,
        shard_gradients=zero.stage >= 2,
        shard_weights=zero.stage >= 3,
        shared_memory=config.communication.shared_memory and can_share,
        state_tier=state_tier,
        weights_tier=weights_tier,
        update_tier="host" if state_tier != "device" and device.has_host_tier else "device",
        chunk_size=zero.update_chunk_size,
        bf16_moments=config.bf16.bf16_optimizer_states,
        compute_dtype=compute_dtype(config),
        fp32_parameters=config.data_types.fp32_parameters,
        wire_dtype=DTYPES[config.communication_data_type] if config.communication_data_type else None,
        prefetch=zero.prefetch_units,
    )


def check_optimizers(policy: Policy, reaches: Reaches, source: str) -> None:
    for optimizer in reaches:
        if policy.state_tier == "disk" and not steps_in_parts(optimizer):
            raise ConfigError(
                f"{source}: state on disk is updated a part at a time, and {type(optimizer).__name__} may need to "
                'see each step whole. Set offload_optimizer.device to "cpu", or use an optimizer from torch.optim.'
            )


def _more_frugal(zero: ZeroConfig) -> Iterator[tuple[str, ZeroConfig]]:
    """Settings in the order of what they cost in speed."""
    for stage in range(zero.stage + 1, 4):
        yield f'"stage": {stage}', zero.model_copy(update={"stage": stage})
    for state, weights in (("cpu", "none"), ("cpu", "cpu"), ("nvme", "none"), ("nvme", "cpu"), ("nvme", "nvme")):
        devices = {"offload_optimizer": state, "offload_param": weights}
        sections = {key: OffloadConfig.model_construct(device=device) for key, device in devices.items()}  # type: ignore[arg-type]
        text = "".join(f', "{key}": {{"device": "{device}"}}' for key, device in devices.items() if device != "none")
        yield f'"stage": 3{text}', zero.model_copy(update={"stage": 3, "cpu_offload": False, **sections})


def _room(model: nn.Module, config: Config, reaches: Reaches, world: World, device: Device) -> fit.Room:
    hosts = world.sequencer.meet("zerofit.initialize()", [socket.gethostname(), world.rank]).values()
    neighbours = sum(host == socket.gethostname() for host, _ in hosts)
    # What the model and the optimizer hold already is freed as it is sharded.
    state = (value for optimizer in reaches for entry in optimizer.state.values() for value in entry.values())
    held = [*model.parameters(), *(parameter.grad for parameter in model.parameters()), *state]
    dense = [tensor for tensor in held if isinstance(tensor, Tensor) and not tensor.is_sparse]
    own = {kind: sum(tensor.nbytes for tensor in dense if tensor.device.type == kind) for kind in ("cpu", "cuda")}
    on_device, on_disk = device.free_bytes(), fit.free_disk_bytes(config.zero_optimization.swap_folder)
    return fit.Room(
        on_device and on_device + own["cuda"],
        fit.free_host_bytes() // neighbours + own["cpu"],
        on_disk and on_disk // neighbours,
    )


def check_fit(plan: Plan, config: Config, reaches: Reaches, world: World, device: Device) -> None:
    room = _room(plan.units[0].module, config, reaches, world, device)

    def shortage(policy: Policy) -> str | None:
        need = replace(plan, policy=policy).bytes_by_kind(state_bytes(reaches, policy.bf16_moments))
        return room.shortage(need + bytes_for_owning(reaches, policy, world.rank, world.size))

    with world.failing_together():
        if problem := shortage(plan.policy):
            fitting = (
                f"This would fit, under zero_optimization: {text}."
                for text, zero in _more_frugal(config.zero_optimization)
                if not shortage(
                    policy_for(config.model_copy(update={"zero_optimization": zero}), reaches, world, device)
                )
            )
            advice = next(fitting, "No setting fits on these ranks. Use more of them, or train fewer parameters.")
            raise ZerofitError(
                f"{config.source}: the model does not fit. Without activations, a rank {problem}. {advice}"
            )


def _file_queue(config: Config) -> FileQueue:
    with contextlib.suppress(OpUnavailable):  # the kernels' notice has said why
        return CompiledQueue(config.aio.queue_depth, config.aio.block_size)
    return PythonQueue(config.aio.queue_depth, config.aio.block_size)


def open_tiers(plan: Plan, config: Config, reaches: Reaches, device: Device) -> Tiers:
    zero, swap = config.zero_optimization, None
    if zero.swap_folder:
        swap = SwapFile(zero.swap_folder, _file_queue(config))
        need = plan.bytes_by_kind(state_bytes(reaches, plan.policy.bf16_moments))
        swap.reserve(sum(count for (_, tier), count in need.items() if tier == "disk"))
    return Tiers(device, swap, pinned=zero.offload_optimizer.pin_memory and zero.offload_param.pin_memory)

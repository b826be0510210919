"""Finding a stage that fits, refusing a plan that does not, and opening the tiers that it needs."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from zerofit.comm.world import START_UP, World
from zerofit.config import Config
from zerofit.config.offload import OffloadConfig
from zerofit.config.zero import ZeroConfig, lowest_stage
from zerofit.device import Device
from zerofit.engine.build.capacity import Capacity
from zerofit.engine.build.sizing import Sizing
from zerofit.errors import ConfigError, ZerofitError
from zerofit.ops.file_io import CompiledQueue, FileQueue, PythonQueue
from zerofit.ops.toolchain import OpUnavailable
from zerofit.optim.blockwise import is_of_torchao
from zerofit.optim.kinds import Reach, Reaches, state_bytes, steps_in_parts
from zerofit.zero.plan.memory_plan import Plan
from zerofit.zero.plan.policy import Policy
from zerofit.zero.storage.stores import Tiers
from zerofit.zero.storage.swap import SwapFile


def check_optimizers(policy: Policy, reaches: Reaches, source: str) -> None:
    for optimizer in reaches:
        if policy.state_tier == "disk" and is_of_torchao(optimizer):
            raise ConfigError(
                f"{source}: torchao's {type(optimizer).__name__} keeps its state in tensor subclasses, which cannot "
                'lie on disk. Set offload_optimizer.device to "cpu", or use bitsandbytes\' AdamW8bit.'
            )
        if policy.state_tier == "disk" and not steps_in_parts(optimizer):
            raise ConfigError(
                f"{source}: state on disk is updated a part at a time, and {type(optimizer).__name__} may need to "
                'see each step whole. Set offload_optimizer.device to "cpu", or use an optimizer from torch.optim.'
            )


def check_groups(plan: Plan, reaches: Reaches, source: str) -> None:
    """Two features need all units to be sharded over the usual group."""
    if len(plan.shard_groups) == 1:
        return
    problem = "cannot be used while units are sharded over different groups of ranks"
    if plan.policy.quantises_gradients:
        raise ConfigError(f"{source}: zero_quantized_gradients {problem}. Turn it off.")
    for optimizer, reach in reaches.items():
        if reach is Reach.MODEL:
            name = type(optimizer).__name__
            raise ConfigError(f"{source}: {name} may couple its tensors, so it {problem}. Use another optimizer.")


def _more_frugal(zero: ZeroConfig) -> Iterator[tuple[str, ZeroConfig]]:
    """Settings in the order of what they cost in speed."""
    for stage in range(zero.stage + 1, 4):
        yield f'"stage": {stage}', zero.model_copy(update={"stage": stage})
    for state, weights in (("cpu", "none"), ("cpu", "cpu"), ("nvme", "none"), ("nvme", "cpu"), ("nvme", "nvme")):
        devices = {"offload_optimizer": state, "offload_param": weights}
        sections = {key: OffloadConfig.model_construct(device=device) for key, device in devices.items()}  # type: ignore[arg-type]
        text = "".join(f', "{key}": {{"device": "{device}"}}' for key, device in devices.items() if device != "none")
        yield f'"stage": 3{text}', zero.model_copy(update={"stage": 3, "cpu_offload": False, **sections})


def _with(config: Config, zero: ZeroConfig) -> Config:
    return config.model_copy(update={"zero_optimization": zero})


def with_lowest_stage(config: Config, sizing: Sizing, capacity: Capacity, world: World) -> Config:
    """The lowest that fits on all ranks. If none does it is 3, for which `check_fit` says what to do."""
    zero, plan = config.zero_optimization, sizing.plan(config)
    unfilled = tuple(name for name in zero.unfilled if name != "stage")
    staged = [_with(config, zero.model_copy(update={"stage": stage, "unfilled": unfilled})) for stage in range(4)]
    stages = range(lowest_stage(zero.optimizer_offload.device, zero.offload_param.device), 3)
    fitting = (stage for stage in stages if not capacity.shortage(sizing.bytes_of(sizing.replan(plan, staged[stage]))))
    return staged[max(world.control.all_gather(START_UP, next(fitting, 3)).values())]


def check_fit(plan: Plan, config: Config, sizing: Sizing, capacity: Capacity, world: World) -> None:
    with world.refusing_on_all_ranks():
        if problem := capacity.shortage(sizing.bytes_of(plan)):
            fitting = (
                f"This would fit, under zero_optimization: {text}."
                for text, zero in _more_frugal(config.zero_optimization)
                if not capacity.shortage(sizing.bytes_of(sizing.replan(plan, _with(config, zero))))
            )
            advice = next(fitting, "No setting fits on these ranks. Use more of them, or train fewer parameters.")
            raise ZerofitError(
                f"{config.source}: the model does not fit. Without activations, a rank {problem}. {advice}"
            )


def file_queue(config: Config) -> FileQueue:
    with contextlib.suppress(OpUnavailable):  # the kernels' notice has said why
        return CompiledQueue(config.aio.queue_depth, config.aio.block_size)
    return PythonQueue(config.aio.queue_depth, config.aio.block_size)


def open_tiers(plan: Plan, config: Config, reaches: Reaches, device: Device) -> Tiers:
    zero, need = config.zero_optimization, plan.bytes_by_kind(state_bytes(reaches, plan.policy.bf16_moments))
    swaps = [SwapFile(folder, file_queue(config)) for folder in zero.swap_folders]
    pinned = zero.offload_optimizer.pin_memory and zero.offload_param.pin_memory
    if not swaps:
        return Tiers(device, None, pinned=pinned)
    sizes: Counter[SwapFile] = Counter()
    for (kind, tier), count in need.items():
        sizes[swaps[-1] if kind == "weights" else swaps[0]] += count if tier == "disk" else 0
    for swap, size in sizes.items():
        swap.reserve(size)
    tiers = Tiers(device, swaps[0], pinned=pinned, weights_swap=swaps[-1])
    for purpose, size in plan.rings().items():
        tiers.open_ring(purpose, size)
    return tiers

"""What makes tensor parallelism silently wrong, turned into errors."""

import zlib
from typing import Any

import torch
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.comm.mesh import Mesh
from zerofit.config.mesh import TENSOR_AXES
from zerofit.device import dense
from zerofit.errors import ZerofitError
from zerofit.parallel import randomness
from zerofit.zero.state.sharded_state import ShardedState

# Ranks of a group compute the same gradient for a replicated parameter, but a GPU's atomics may round it differently.
_TOLERANCE = 0.02
_ACTIVITY = "comparing the batches of its tensor-parallel group"


def _checksum(tensor: Tensor, device: torch.device) -> Tensor:
    """It depends on the order of the values. Sums of whole numbers wrap around, alike on every rank."""
    raw = dense(tensor.detach().to(device)).as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    words = raw.view({1: torch.uint8, 2: torch.int16}.get(tensor.element_size(), torch.int32))
    return (words * torch.arange(1, 2 * len(words), 2, device=device, dtype=torch.int32)).sum()


def checksum_of(inputs: Any, device: torch.device) -> Tensor:
    leaves = torch_internals.tree_leaves(inputs)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and torch_internals.is_plain(leaf) and leaf.numel()]
    if not torch.is_grad_enabled():  # beside the tokens there may be a cache of this rank's heads
        tensors = [tensor for tensor in tensors if not tensor.is_floating_point()] or tensors
    shapes = torch.full((), zlib.crc32(str([tensor.shape for tensor in tensors]).encode()), device=device)
    return sum((_checksum(each, device) * (2 * at + 1) for at, each in enumerate(tensors)), shapes)


class SameInputs:
    """A forward pre-hook. The ranks of a group must get one batch, and go on from its first rank's random state."""

    def __init__(self, mesh: Mesh, device: torch.device) -> None:
        self._mesh, self._device = mesh, device
        self.compare(())

    def __call__(self, _module: nn.Module, args: Any, kwargs: Any) -> None:
        self.compare((args, dict(sorted(kwargs.items()))))

    def compare(self, inputs: Any) -> None:
        mesh, device, on_gpu = self._mesh, self._device, self._device.type == "cuda"
        checksum = checksum_of(inputs, device)
        states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if on_gpu else [])]
        mine = torch.cat([checksum.reshape(1).view(torch.uint8), torch.cat(states).to(device)])
        every = mine.new_empty(mesh.shape.tensor, len(mine))
        mesh.tensor.all_gather(every.view(-1), mine, _ACTIVITY)()
        checksums, *states = every.cpu().split([8, *map(len, states)], dim=1)
        if (checksums != checksums[0]).any():
            first = mesh.rank - mesh.index(TENSOR_AXES)
            raise ZerofitError(
                f"Ranks {first} to {first + mesh.shape.tensor - 1} are one tensor-parallel group, but got different "
                "batches. Use engine.dataloader(), or divide the data by engine.data_parallel_rank and seed its "
                "random transforms with that."
            )
        torch.set_rng_state(states[0][0].clone())
        if on_gpu:
            torch.cuda.set_rng_state(states[1][0].clone(), device)
        randomness.leave_own(0, device)  # in case a pass raised inside


def check_replicated_gradients(state: ShardedState) -> None:
    """A replicated parameter that is used on split activations gets only a part of its gradient on each rank."""
    state.flush_gradients("engine.step()", lambda: None)
    norms: dict[str, Tensor] = {}
    for flat in state.table.trainable_flats:
        if state.has_gradient(flat) and not flat.plan.splits:
            mine = state.array(flat, "gradient").load()
            first = mine.clone()
            state.mesh.tensor.broadcast(first, 0, "comparing its tensor-parallel group's gradients")
            for position, _, span in flat.layout.fragments(flat.shard):
                norms[flat.names[position]] = torch.stack([first[span].norm(), first[span].sub_(mine[span]).norm()])
    sizes, gaps = torch.stack([pair.float() for pair in norms.values()]).T if norms else torch.zeros(2, 0)
    are_off = (gaps > _TOLERANCE * sizes + 1e-4 * sizes.norm()).tolist()
    differing = next((name for name, is_off in zip(norms, are_off, strict=True) if is_off), None)
    if name := next(filter(None, state.control.all_gather("engine.step()", differing).values()), None):
        raise ZerofitError(
            f"The ranks of a tensor-parallel group have different gradients for {name}, which all of them hold whole. "
            "If it is applied to split activations, give the module that owns it the style "
            '"replicated_with_grad_allreduce". '
            "Otherwise the ranks compute different losses, as with different labels."
        )


def refuse_state_dict(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    if not keep_vars:
        raise ZerofitError(
            f"{prefix or 'This layer'}weight is split over a tensor-parallel group, so a state_dict would hold only a "
            "part of it. Use engine.full_state_dict() or engine.export(), before engine.destroy()."
        )

"""A running model's full weights under the Hub's names, a block at a time, as a generation server takes them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from zerofit.checkpoint.export.batches import batches_of
from zerofit.checkpoint.export.contents import cast_dtype, check_cast, check_dtype
from zerofit.checkpoint.export.recipes import Rearranged
from zerofit.comm.ordering.control import FirstFailure
from zerofit.errors import RankError, ZerofitError
from zerofit.integrations.hugging_face.plain_weights import Block, PlainWeights
from zerofit.zero.state.sharded_state import ShardedState

CALL = "engine.full_weights()"


def hub_weights(state: ShardedState, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
    """Iterate on every rank. Each gets its own copy of each tensor, on its device, as an export would write it.

    A PEFT model gives its base model's names, with the active adapters merged into the copies. Each block starts with a
    rendezvous, so if a rank stops early, all raise when it comes to its next call.
    """
    asked = state.flush_weights(CALL, repr(dtype))
    if len(set(asked.values())) > 1:
        raise RankError(f"The ranks passed different types to {CALL}: {asked}. Pass the same on all ranks.")
    state.share_buffers()
    with state.control.raising_on_all_ranks(CALL, _refusal):
        check_dtype(dtype)
        plain = PlainWeights(state, CALL, dequantises=False)
        outputs = {name: Rearranged(recipe, plain.specs) for name, recipe in plain.recipes.items()}
        batches = batches_of((plain.items_for(each.sources) for each in outputs.values()), state.table)
    names = iter(outputs)
    for number, batch in enumerate(batches):
        state.control.barrier(f"{CALL} for block {number + 1} of {len(batches)}")
        with Block(plain, batch) as block:
            for _ in range(batch.outputs):
                name = next(names)
                yield name, _copy_of(name, outputs[name], plain, block, dtype)
    state.control.barrier(f"the end of {CALL}")


def _refusal(first: FirstFailure, own: Exception | None) -> Exception:
    return (
        own if isinstance(own, ZerofitError) else ZerofitError(f"{CALL} on rank {first.rank}: {first.failure.reason}")
    )


@torch.no_grad()
def _copy_of(name: str, output: Rearranged, plain: PlainWeights, block: Block, dtype: torch.dtype | None) -> Tensor:
    values = output.whole(block.read, plain.device)
    is_weight = plain.weights[output.sources[0]].kind != "buffer"
    dtype = cast_dtype(output.spec.dtype, dtype if is_weight else None)
    copy = torch.empty(values.shape, dtype=dtype, device=plain.device).copy_(values)
    if copy.dtype is not torch.bfloat16:  # which has fp32's range; the check makes the host wait for the device
        check_cast(name, values, copy)
    return copy

"""How one batch's tokens are divided over a group, and the moves between a chunk and the whole."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from zerofit.comm.transports.base import Transport
from zerofit.errors import ZerofitError
from zerofit.parallel.group import TensorGroup
from zerofit.parallel.lazy import Lazy
from zerofit.zero.hooks import do_nothing

_TAG = 2


class SequenceGroup:
    def __init__(self, transport: Transport, before_collective: Callable[[], None] = do_nothing) -> None:
        self.transport, self.size, self.index = transport, transport.link.size, transport.link.rank
        self._before_collective = before_collective

    def exchange(self, sent: Tensor, sent_sizes: Sequence[int], sizes: Sequence[int]) -> Tensor:
        self._before_collective()
        return self.transport.exchange(sent, sent_sizes, sizes, "moving activations in its sequence-parallel group")

    def check_in_step(self, what: str) -> None:
        """On the host. NCCL would pair a gather that one rank makes alone with whatever the others send next."""
        self._before_collective()
        link, words = self.transport.link, torch.full((self.size, 1), zlib.crc32(what.encode()), device="cpu")
        sends, receives = [(peer, words[self.index]) for peer in link.peers], [(at, words[at]) for at in link.peers]
        link.wait(link.post(sends, receives, _TAG, what), what)
        if (words != words[self.index]).any():
            raise ZerofitError(
                f"This rank is {what}, and another of its sequence-parallel group is not. All of them must run the "
                "model, read its logits or hidden states, and run backward alike."
            )

    def all_to_all(self, sent: Tensor, sent_sizes: Sequence[int], sizes: Sequence[int]) -> Tensor:
        """From flat parts for the ranks to flat parts from them, with a gradient."""
        received: Tensor = _AllToAll.apply(sent.contiguous().view(-1), self, sent_sizes, sizes)
        return received

    @torch.compiler.disable
    def all_gather(self, mine: Tensor, lengths: Sequence[int], what: str) -> Tensor:
        """Along the first dimension."""
        self.check_in_step(f"gathering {what}")
        sizes = [length * math.prod(mine.shape[1:]) for length in lengths]
        every = self.all_to_all(mine.expand(self.size, *mine.shape), [mine.numel()] * self.size, sizes)
        if every.requires_grad:
            every.register_hook(lambda _: self.check_in_step(f"in the backward of {what}"))
        return every.view(sum(lengths), *mine.shape[1:])

    def add_up(self, number: Tensor) -> Tensor:
        return self.all_gather(number.reshape(1), [1] * self.size, "the loss").sum()


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, sent: Tensor, group: Any, sent_sizes: Sequence[int], sizes: Sequence[int]) -> Any:
        context.back = group, sizes, sent_sizes
        return group.exchange(sent, sent_sizes, sizes)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        return _AllToAll.apply(gradient.contiguous(), *context.back), None, None, None


def shares(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


class Split:
    """Tensors are (batch, sequence, ...). Chunks may differ in length, so nothing is padded."""

    def __init__(self, group: SequenceGroup, lengths: list[int]) -> None:
        self.group, self.lengths, self.length = group, lengths, sum(lengths)
        self.start, self.own = sum(lengths[: group.index]), lengths[group.index]

    def cut(self, full: Tensor, dim: int = 1) -> Tensor:
        """A copy, since a view would keep the whole alive."""
        return full.narrow(dim, self.start, self.own).clone(memory_format=torch.contiguous_format)

    def join(self, chunk: Tensor, dim: int = 1) -> Tensor:
        whole = self.group.all_gather(chunk.movedim(dim, 0), self.lengths, "a whole sequence")
        return whole.movedim(0, dim).contiguous()


class Chunked(Lazy):
    """Hidden states between the blocks. To read them is a collective of the group."""

    chunk_of_rank: Tensor
    how_split: Split

    @classmethod
    def of(cls, chunk: Tensor, split: Split) -> "Chunked":
        lazy: Chunked = cls.shaped((chunk.shape[0], split.length, *chunk.shape[2:]), chunk)
        lazy.chunk_of_rank, lazy.how_split = chunk, split
        return lazy

    def make(self, reader: str) -> Tensor:
        chunk: Any = self.chunk_of_rank
        return self.how_split.join(chunk.full_tensor() if TensorGroup.of(chunk) else chunk)

    def defer(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and args[0] is self and _acts_on_each_token(function, args[1:]):
            result = function(self.chunk_of_rank, *args[1:], **kwargs)
            return (
                self
                if result is self.chunk_of_rank or function is Tensor.__getitem__
                else Chunked.of(result, self.how_split)
            )
        if function in (Tensor.view, Tensor.reshape) and _has_shape(function, args[1:], self.shape):
            return self
        return None


def _has_shape(function: Callable[..., Any], rest: tuple[Any, ...], shape: torch.Size) -> bool:
    return bool(function(torch.empty(shape, device="meta"), *rest).shape == shape)


def _acts_on_each_token(function: Callable[..., Any], rest: tuple[Any, ...]) -> bool:
    """What models do between their last block and their head."""
    if function is Tensor.__getitem__:
        parts = rest[0] if isinstance(rest[0], tuple) else rest
        return all(part is ... or (isinstance(part, slice) and _takes_all(part)) for part in parts)
    names = ("to", "float", "contiguous", "mul", "div", "__mul__", "__rmul__", "__truediv__")
    return getattr(function, "__name__", "") in names and not any(isinstance(each, Tensor) for each in rest)


def _takes_all(part: slice) -> bool:
    return not part.start and part.stop is None and part.step in (None, 1)

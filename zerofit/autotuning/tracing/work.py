"""The arithmetic of one traced pass, in the amounts that a GPU's time depends on."""

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.tiling.tiles import tiles_for_each_that_runs
from zerofit.training.monitor.flops import formula_of
from zerofit.zero.hooks import ModuleHook


class Work(NamedTuple):
    """For one sample, but for `weights`."""

    products: float = 0
    attention: float = 0
    in_fp32: float = 0
    """These three are floating-point operations. The last has both kinds, where they are not in 16 bits."""
    results: float = 0
    """The bytes that products give. They stand for all other operators' traffic, however a model's code fuses it."""
    weights: float = 0
    """The bytes that products read, for a micro-batch of any size."""

    @property
    def flops(self) -> float:
        return self.products + self.attention + self.in_fp32

    def plus(self, other: "Work") -> "Work":
        return Work(*map(operator.add, self, other))

    def times(self, factor: float) -> "Work":
        return Work(*(factor * amount for amount in self))


class PassWork(NamedTuple):
    total: Work = Work()
    model_flops: float = 0
    """Without what is computed again, as MFU is defined."""
    forward: Work = Work()
    forward_of_blocks: Work = Work()

    def recomputing(self, share: float) -> "PassWork":
        return self._replace(total=self.total.plus(self.forward_of_blocks.times(share)))

    def share_of_stage(self, share_of_blocks: float, *, is_last: bool) -> float:
        """The last stage of a pipeline has the head."""
        in_blocks = self.forward_of_blocks.flops / (self.forward.flops or 1)
        return in_blocks * share_of_blocks + (1 - in_blocks) * is_last


def _work_of(operation: Any, args: Any, kwargs: Any, result: Any, flops: float) -> Work:
    tensors = [each for each in args if isinstance(each, Tensor)]
    is_attention = "attention" in operation.__name__
    if is_attention and torch_internals.arguments_by_name(operation, args, kwargs).get("is_causal"):
        flops /= 2
    kind = "in_fp32" if tensors[0].dtype is torch.float32 else "attention" if is_attention else "products"
    if is_attention:
        return Work(**{kind: flops})
    weight = [each for each in tensors if each.dim() > 1][:2][-1]  # after the input, and not a bias
    results = sum(each.nbytes for each in torch_internals.tree_leaves(result) if isinstance(each, Tensor))
    return Work(**{kind: flops}, results=results, weights=weight.nbytes)


class WorkCount(torch_internals.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.work, self._depth = PassWork(), 0

    @contextmanager
    def counting(self, blocks: Sequence[nn.Module]) -> Iterator[None]:
        enter, leave = (ModuleHook(functools.partial(self._descend, step), boundary=False) for step in (1, -1))
        with ExitStack() as exits, self:
            for block in blocks:
                exits.enter_context(block.register_forward_pre_hook(enter))
                exits.enter_context(block.register_forward_hook(leave, always_call=True))
            yield

    def _descend(self, step: int, *_: Any) -> None:
        self._depth += step

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        if formula := formula_of(operation):
            flops = formula(*args, **kwargs or {}, out_val=result)
            self._add(_work_of(operation, args, kwargs, result, flops).times(tiles_for_each_that_runs()))
        return result

    def _add(self, work: Work) -> None:
        total, model_flops, forward, of_blocks = self.work
        if not torch_internals.inside_autograd():
            # Backward moves twice as many bytes as forward, whichever weights train.
            total = total.plus(work._replace(results=3 * work.results, weights=3 * work.weights))
            forward, of_blocks = forward.plus(work), of_blocks.plus(work.times(self._depth > 0))
            model_flops += work.flops
        elif torch.is_grad_enabled():  # computed again
            total = total.plus(work)
        else:
            total = total.plus(work._replace(results=0, weights=0))
            model_flops += work.flops
        self.work = PassWork(total, model_flops, forward, of_blocks)

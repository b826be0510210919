"""Saves a function's inputs before it runs, for one whose backward can run it again by itself.

The recomputation of a block stops at the last tensor that the block saves. So it leaves out such a function at the
block's end, which would else run three times.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        context.save_for_backward(*(each.detach() for each in inputs))
        return anchor.new_empty(0)

    @staticmethod
    def backward(_context: Any, _gradient: Tensor) -> tuple[None, None]:
        return None, None


def save_early(inputs: Sequence[Tensor], anchor: Tensor) -> Tensor:
    """An empty tensor, to be one more input of the function. Its `grad_fn.saved_tensors` are the inputs.

    `anchor` is any tensor that needs a gradient. It gets none from here.
    """
    saved: Tensor = _Save.apply(anchor, inputs)
    return saved

"""Block-wise int8: the format, and the PyTorch fallback for csrc/blocks.h.

A block is 32 values, as 32 signed bytes and a bf16 scale. Parameters are aligned to 32, so none shares a block.
"""

from typing import Protocol

import torch
from torch import Tensor

BLOCK, BLOCK_BYTES = 32, 34
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Quantiser(Protocol):
    def quantise(self, values: Tensor, packed: Tensor) -> None:
        """A block with an infinity or a NaN becomes all NaN."""

    def dequantise(self, packed: Tensor, values: Tensor) -> None:
        """If `packed` holds several arrays of that length, `values` gets their sum."""


def packed_bytes(size: int) -> int:
    return size // BLOCK * BLOCK_BYTES


def quantise(values: Tensor, packed: Tensor) -> None:
    blocks, target = values.float().view(-1, BLOCK), packed.view(-1, BLOCK_BYTES)
    largest = blocks.abs().amax(1, keepdim=True)
    # Rounded up, so that the largest value fits. A GPU would multiply by the inverse of a plain number.
    bits = (largest / largest.new_full((1,), 127)).view(torch.int32).add(0xFFFF).bitwise_right_shift(16)
    scale = torch.where(largest.isfinite(), bits, 0x7FC0).short()
    wide = scale.view(torch.bfloat16).float()
    target[:, :BLOCK] = torch.where(wide > 0, (blocks / wide).round().clamp(-127, 127), 0).char().view(torch.uint8)
    target[:, BLOCK:] = scale.view(torch.uint8)


def dequantise(packed: Tensor, values: Tensor) -> None:
    if not len(values):
        return
    total = values.new_zeros((len(values) // BLOCK, BLOCK), dtype=torch.float32)
    for part in packed.view(-1, len(total), BLOCK_BYTES):
        total += part[:, :BLOCK].view(torch.int8) * part[:, BLOCK:].contiguous().view(torch.bfloat16).float()
    values.copy_(total.view(-1))

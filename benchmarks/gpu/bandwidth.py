"""How fast each kernel moves its bytes, beside a plain copy."""

import statistics
from collections.abc import Callable

import torch
from measuring import alternate, synchronize

from zerofit.ops.kernels import load_kernels
from zerofit.ops.quantising import packed_bytes
from zerofit.ops.tables import Rule, Segment

_ADAM = (0.0, 0.999, 0.1, 0.99, 0.01, 1e-4, 1.0, 1e-8)
_CALLS = 5  # between two waits, so that the launches are hidden


def measure(device_type: str, size: int) -> dict[str, float]:
    """Bytes read and written in a second, by name. The copy comes first."""
    device = torch.device(device_type)
    kernels = load_kernels(device)
    master, gradient, mean, square, spare = torch.rand(5, size, device=device)
    copy, wire = master.bfloat16(), gradient.bfloat16()
    packed = torch.empty(packed_bytes(size), dtype=torch.uint8, device=device)
    segments = [Segment(master, gradient, (mean, square), copy, _ADAM)]
    halved = [Segment(master, gradient, (mean.bfloat16(), square.bfloat16()), copy, _ADAM, seed=0)]
    work: dict[str, tuple[int, Callable[[], object]]] = {
        "torch's copy": (8 * size, lambda: spare.copy_(gradient)),
        "AdamW, with the bf16 copy": (32 * size, lambda: kernels.update(Rule.ADAM, segments, 0.5)),
        "the same, with bf16 moments": (24 * size, lambda: kernels.update(Rule.ADAM, halved, 0.5)),
        "the gradient's norm": (4 * size, lambda: kernels.sum_squares([gradient])),
        "bf16 to int8": (2 * size + len(packed), lambda: kernels.quantise(wire, packed)),
        "int8 to bf16": (2 * size + len(packed), lambda: kernels.dequantise(packed, wire)),
    }

    def waited_for(call: Callable[[], object]) -> Callable[[], None]:
        def calls() -> None:
            for _ in range(_CALLS):
                call()
            synchronize(device)

        return calls

    seconds = alternate({name: waited_for(call) for name, (_, call) in work.items()}, repeats=7)
    return {name: _CALLS * count / statistics.median(seconds[name]) for name, (count, _) in work.items()}

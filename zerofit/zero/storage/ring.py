"""Host buffers on the way between the disk and memory that it cannot fill itself."""

from collections import deque
from collections.abc import Callable

from torch import Tensor

from zerofit.device import Transfer


class Ring:
    """Its buffers are used in turn, so one transfer can run while the next is started."""

    def __init__(self, buffers: list[Tensor]) -> None:
        self.buffers, self.size = buffers, buffers[0].nbytes
        self._turns = deque((buffer, Transfer()) for buffer in buffers)

    def lend(self, start: Callable[[Tensor], Transfer]) -> Transfer:
        """`start` gets a buffer, which is its own until the transfer that it gives has been waited for."""
        buffer, earlier = self._turns[0]
        earlier.wait()
        transfer = start(buffer)
        self._turns.popleft()
        self._turns.append((buffer, transfer))
        return transfer

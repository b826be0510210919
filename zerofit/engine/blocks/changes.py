"""The wrappers and hooks that the engine puts on the model's modules."""

from torch import nn

from zerofit.config.compiling import CompileConfig
from zerofit.config.offload import count_recomputed
from zerofit.engine.blocks.compiling import compile_block
from zerofit.engine.blocks.recomputation import Recomputation
from zerofit.zero.hooks import Handle


class ModuleChanges:
    """Owns their handles. Wrappers of one `forward` lie on top of each other, so the newest comes off first."""

    def __init__(self, root: nn.Module, blocks: list[nn.Module]) -> None:
        self._root, self._blocks = root, blocks
        self._handles: list[Handle] = []
        self._recomputing: list[Handle] = []

    def add(self, handle: Handle) -> None:
        self._handles.append(handle)

    def compile(self, section: CompileConfig) -> None:
        for block in self._blocks or [self._root]:
            self.add(compile_block(block, section))

    def recompute(self, fraction: float) -> int:
        """The first blocks, whose activations would be held the longest, in place of any before. Gives how many."""
        for handle in reversed(self._recomputing):
            self._handles.remove(handle)
            handle.remove()
        chosen = self._blocks[: count_recomputed(fraction, len(self._blocks))]
        self._recomputing = [Recomputation(block) for block in chosen]
        self._handles += self._recomputing
        return len(chosen)

    def close(self) -> None:
        self._recomputing.clear()
        while self._handles:
            self._handles.pop().remove()

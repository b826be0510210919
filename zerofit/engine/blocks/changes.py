"""The wrappers and hooks that the engine puts on the model's modules."""

from torch import nn

from zerofit.config.compiling import CompileConfig
from zerofit.config.offload import count_recomputed
from zerofit.engine.blocks.compiling import compiler_for
from zerofit.engine.blocks.recomputation import Recomputation
from zerofit.parallel.layers import SplitLayers
from zerofit.zero.hooks import Handle, WrappedMethod


class ModuleChanges:
    """Owns their handles. Wrappers of one `forward` lie on top of each other, so the newest comes off first."""

    def __init__(self, root: nn.Module, blocks: list[nn.Module]) -> None:
        self._root, self._blocks = root, blocks
        self._handles: list[Handle] = []
        self._recomputing: list[Handle] = []
        self._fraction = 0.0
        self._split_layers: SplitLayers | None = None

    def add(self, handle: Handle) -> None:
        self._handles.append(handle)

    def add_split_layers(self, split_layers: SplitLayers) -> None:
        self._split_layers = split_layers
        self.add(split_layers)

    def compile(self, section: CompileConfig) -> None:
        """Recomputation goes around the compiled code, also if it was there first."""
        fraction = self._fraction
        self.recompute(0)
        for block in self._blocks or [self._root]:
            if self._split_layers:
                self._split_layers.compile(block, compiler_for(section))
            else:
                self.add(WrappedMethod(block, "forward", compiler_for(section)))
        self.recompute(fraction)

    def recompute(self, fraction: float) -> int:
        """The first blocks, whose activations would be held the longest, in place of any before. Gives how many."""
        self._fraction = fraction
        for handle in reversed(self._recomputing):
            self._handles.remove(handle)
            handle.remove()
        chosen = self._blocks[: count_recomputed(fraction, len(self._blocks))]
        self._recomputing = [Recomputation(block) for block in chosen]
        self._handles += self._recomputing
        return len(chosen)

    def close(self) -> None:
        self._recomputing.clear()
        self._split_layers = None
        while self._handles:
            self._handles.pop().remove()

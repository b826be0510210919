"""The wrappers and hooks that the engine puts on the model's modules."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from zerofit.config.activations import Kept, count_recomputed
from zerofit.config.compiling import CompileConfig
from zerofit.engine.blocks.compiling import compiler_for
from zerofit.engine.blocks.recomputation import Recomputation, RecomputationOptions
from zerofit.engine.step.stage import Stage
from zerofit.parallel.expert.layers import ExpertLayers
from zerofit.parallel.group import TensorGroup
from zerofit.parallel.layers import SplitLayers
from zerofit.tiling.modules import TiledModule
from zerofit.zero.hooks import Handle, ModuleHook, WrappedMethod, takes_hooks


class ModuleChanges:
    """Owns their handles. Wrappers of one `forward` lie on top of each other, so the newest comes off first."""

    def __init__(self, root: nn.Module, blocks: list[nn.Module], options: RecomputationOptions) -> None:
        self._root, self._blocks, self._options, self.offload = root, blocks, options, options.offload
        self._handles: list[Handle] = []
        self._recomputing: list[Recomputation] = []
        self._tiled_norms: list[Handle] = []
        self._tiled_mlps: dict[nn.Module, TiledModule] = {}
        self._fraction = 0.0
        self._split_layers: SplitLayers | None = None
        self.experts: ExpertLayers | None = None
        self.stage: Stage | None = None
        if not options.are_usual and takes_hooks(root):
            self.add(root.register_forward_pre_hook(ModuleHook(self._take_over, boundary=True)))

    def _take_over(self, *_: Any) -> None:
        for recomputation in self._recomputing:
            recomputation.take_over()

    def add(self, handle: Handle) -> None:
        self._handles.append(handle)

    def _remove(self, handles: list[Any]) -> None:
        while handles:
            self._handles.remove(handle := handles.pop())
            handle.remove()

    def add_split_layers(self, split_layers: SplitLayers) -> None:
        self._split_layers = split_layers
        self.add(split_layers)

    def add_experts(self, experts: ExpertLayers) -> None:
        self.experts = experts
        self.add(experts)

    def add_stage(self, stage: Stage) -> None:
        self.stage = stage
        self.add(stage)

    @property
    def tensor_group(self) -> TensorGroup | None:
        return self._split_layers.group if self._split_layers else None

    def tile(self, mlps: dict[str, nn.Module], norms: dict[str, nn.Module], size: int | None) -> None:
        def tiled(name: str, module: nn.Module, forward: Callable[..., Any]) -> TiledModule:
            return self._tiled_mlps.setdefault(module, TiledModule(name, module, size, forward))

        for name, module in mlps.items():
            tiler: Any = functools.partial(tiled, name, module)
            tiler = self._split_layers.for_tiles(module, tiler) if self._split_layers else tiler
            self.add(WrappedMethod(module, "forward", tiler))
        in_blocks = {child for block in self._blocks for child in block.children()}
        for name, module in norms.items():
            self.add(norm := WrappedMethod(module, "forward", functools.partial(TiledModule, name, module, size)))
            self._tiled_norms += [norm] * (module in in_blocks)

    def compile(self, section: CompileConfig) -> None:
        """Recomputation goes around the compiled code, also if it was there first."""
        fraction, compiler = self._fraction, compiler_for(section)
        self._remove(self._recomputing)
        self._remove(self._tiled_norms)  # a compiled norm keeps only its input
        experts = self.experts.modules if self.experts else set()
        for block in self._blocks or [self._root]:
            if self._split_layers:
                self._split_layers.compile(block, compiler)
            else:
                inner = [
                    module.forward for module in block.modules() if module in self._tiled_mlps or module in experts
                ]
                self.add(WrappedMethod(block, "forward", functools.partial(_compiled, compiler, inner)))
        for mlp in () if self._split_layers else self._tiled_mlps.values():
            mlp.compile(compiler)
        self.recompute(fraction)

    def recompute(self, fraction: float, kept: Kept | None = None) -> int:
        """The first blocks, whose activations would be held the longest, in place of any before. Gives how many."""
        self._fraction, count = fraction, count_recomputed(fraction, len(self._blocks))
        self._remove(self._recomputing)
        self._options = self._options._replace(kept=kept or self._options.kept)
        wrapped = self._blocks[:count] if self._options.are_usual else self._blocks
        self._recomputing = [Recomputation(block, self._options, chosen=at < count) for at, block in enumerate(wrapped)]
        self._handles += self._recomputing
        if not self._options.are_usual:
            self._take_over()
        return count

    def close(self) -> None:
        for handles in (self._recomputing, self._tiled_norms, self._tiled_mlps):
            handles.clear()
        self._split_layers = self.experts = self.stage = None
        while self._handles:
            self._handles.pop().remove()
        if self.offload:
            self.offload.pages.close()


def _compiled(compiler: Callable[..., Any], wrapped: list[Any], forward: Callable[..., Any]) -> Any:
    compiled = compiler(forward)

    def call(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as exits:
            for method in wrapped:
                exits.enter_context(method.as_function())
            return compiled(*args, **kwargs)

    return call if wrapped else compiled

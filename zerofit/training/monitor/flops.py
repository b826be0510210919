"""The FLOPs of one step, by torch's formulas, and the peak to compare them with."""

import functools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from zerofit import torch_internals
from zerofit.config import Config
from zerofit.config.monitors import FlopsConfig
from zerofit.engine import Engine
from zerofit.parallel.expert.plan import full_shape
from zerofit.phases import Phase

# Dense TFLOPS in 16 bits. The first pattern that is in the device's name counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H[12]00 NVL": 835,
    "H[12]00": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "T4": 65,
}
# bitsandbytes' operators, which torch has no formulas for.
_QUANTISED_PRODUCTS = ("gemm_4bit", "int8_scaled_mm", "int8_mixed_scaled_mm")


def peak_tflops(config: Config, device: torch.device) -> float | None:
    if config.monitor.peak_tflops or device.type != "cuda":
        return config.monitor.peak_tflops
    in_16_bits = config.bf16.enabled or config.fp16.enabled or config.torch_autocast.enabled
    name = torch.cuda.get_device_name(device)
    return next((peak for pattern, peak in _PEAKS.items() if in_16_bits and re.search(rf"\b{pattern}\b", name)), None)


def _attention_flops(formula: Any, query_at: int, *args: Any, **kwargs: Any) -> int:
    """torch 2.11's formulas refuse grouped-query attention. It costs as much as with a key for each query head."""
    query, key, value = args[query_at : query_at + 3]
    shapes = (torch.Size([*query.shape[:-2], *each.shape[-2:]]) for each in (key, value))
    return int(formula(*args[:query_at], query, *shapes, *args[query_at + 3 :], **kwargs))


def formula_of(operation: Any) -> Any:
    name = getattr(operation, "__name__", "").partition(".")[0]
    if name in _QUANTISED_PRODUCTS:
        return lambda first, *_, out_val, **__: 2 * first.shape[-1] * torch_internals.tree_leaves(out_val)[0].numel()
    if name == "_grouped_mm":  # a mixture's experts
        return lambda first, second, *_, **__: 2 * first.numel() * second.shape[-1]
    if not re.match("_scaled_dot_product_.*attention", name):
        return flop_registry.get(getattr(operation, "overloadpacket", operation))
    # torch has none for the CPU's attention, which takes the same tensors as the GPU's.
    formula = flop_registry.get(getattr(torch.ops.aten, name.replace("_for_cpu", "")))
    return formula and functools.partial(_attention_flops, formula, int(name.endswith("backward")))


class FlopCount(torch_internals.TorchDispatchMode):
    """It counts from being made. What backward computes again is left out, as MFU is defined."""

    supports_higher_order_operators = True

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._model, self._phases = engine.module, list[Phase]()
        self._running: list[str] = []
        self.by_phase: Counter[str] = Counter()
        self._by_module: Counter[str] = Counter()
        self._hooks = ExitStack()
        self._hooks.callback(engine.watch_phases(self._watch, "forward", "backward"))
        for name, module in engine.module.named_modules() if engine.config.flops_profiler.enabled else ():
            if name and not torch_internals.is_scripted(module):
                self._hooks.enter_context(module.register_forward_pre_hook(functools.partial(self._enter, name)))
                self._hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
        self.remove = self._hooks.close

    def _enter(self, name: str, *_: Any) -> None:
        self._running.append(name)

    def _leave(self, *_: Any) -> None:
        del self._running[-1:]

    @contextmanager
    def _watch(self, phase: Phase) -> Iterator[None]:
        with ExitStack() as exits:
            if not self._phases and torch.is_grad_enabled():
                exits.enter_context(torch.compiler.set_stance("force_eager"))
                exits.enter_context(self)
            self._phases.append(phase)
            exits.callback(self._phases.pop)
            yield

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        phase = self._phases[-1] if self._phases else None
        if phase and not (phase == "backward" and torch.is_grad_enabled()) and (formula := formula_of(operation)):
            self.by_phase[phase] += (count := formula(*args, **kwargs or {}, out_val=result))
            self._by_module.update(dict.fromkeys(self._running if phase == "forward" else (), count))
        return result

    def report(self, section: FlopsConfig, step: int) -> str:
        parameters = sum(full_shape(parameter).numel() for parameter in self._model.parameters())
        forward, backward = self.by_phase["forward"], self.by_phase["backward"]
        lines = [
            f"FLOPs of step {step} on rank 0: forward {forward:.4g}, backward {backward:.4g}; {parameters:,} parameters"
        ]
        by_depth: dict[int, Counter[str]] = {}
        for name, count in self._by_module.items() if section.detailed else ():
            by_depth.setdefault(name.count(".") + 1, Counter())[type(self._model.get_submodule(name)).__name__] += count
        for depth, classes in sorted(by_depth.items()):
            if section.module_depth < 0 or depth <= section.module_depth:
                listed = (f"{name} {count / forward:.0%}" for name, count in classes.most_common(section.top_modules))
                lines.append(f"  of forward, at depth {depth}: {', '.join(listed)}")
        return "\n".join(lines)

"""A record as the lines that `steps_per_print`, `wall_clock_breakdown` and `memory_breakdown` ask for."""

from zerofit.config import Config
from zerofit.errors import size_text
from zerofit.training.monitor.sinks import Record
from zerofit.training.monitor.stopwatch import PARTS

_FORMATS = {
    "loss": "loss {:.4f}",
    "lr": "lr {:.3g}",
    "gradient_norm": "gradient norm {:.4g}",
    "loss_scale": "loss scale {:g}",
    "skipped_steps": "{:.0f} skipped",
    "samples_per_second": "{:,.1f} samples/s",
    "tokens_per_second": "{:,.0f} tokens/s",
    "tflops_per_device": "{:.3g} TFLOPS per device",
    "mfu": "MFU {:.1%}",
    "experts/imbalance": "busiest expert {:.2f}x the mean",
    "experts/rank_imbalance": "busiest rank {:.2f}x",
}
_UNREMARKABLE = {"loss_scale": 1, "skipped_steps": 0}


def lines_of(config: Config, step: int, record: Record) -> str:
    shown = (name for name in _FORMATS if name in record and record[name] != _UNREMARKABLE.get(name))
    lines = [f"step {step}: {', '.join(_FORMATS[name].format(record[name]) for name in shown)}"]
    if config.wall_clock_breakdown and "time/compute" in record:
        times = ", ".join(f"{part} {1000 * record[f'time/{part}']:,.1f}" for part in PARTS)
        slowest = f"rank {record['slowest_rank']:.0f}, by {1000 * record['time/slowest_rank_lag']:,.1f}"
        lines.append(f"  ms: {times}; the slowest is {slowest}")
    if config.memory_breakdown:
        sizes = ((name.removeprefix("memory/"), size) for name, size in record.items() if name.startswith("memory/"))
        lines.append(f"  memory: {', '.join(f'{kind} {size_text(size)}' for kind, size in sizes)}")
    return "\n".join(lines)

"""Each tool's job from tests/tools under DDP, DeepSpeed and zerofit: how far the losses differ, and the step times.

It fails if a loss under zerofit differs from DDP's by more than 1e-4.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from measuring import publish, removing_deepspeeds_buffers, table

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.tools.jobs import TOOLS, history_in, losses_in
from tests.tools.material import write_all

TOLERANCE = 1e-4


class Result(NamedTuple):
    losses: dict[str, float]
    seconds: float
    """For a step."""


def measure(tool: Any, material: Path, stage: int | None, steps: int, *, as_deepspeed: bool = False) -> Result:
    output = Path(tempfile.mkdtemp(dir=material))
    flags = tool.flags(material, output, stage, False, ["--max_steps", steps, "--save_strategy", "no"])
    needs_help = stage and not as_deepspeed and not torch.cuda.is_available()
    variables = {"PYTHONPATH": str(Path(__file__).absolute().with_name("deepspeed_on_cpus"))} if needs_help else {}
    with removing_deepspeeds_buffers():
        tool.run(flags, as_deepspeed=as_deepspeed, **variables)
    seconds = next(row["train_runtime"] for row in history_in(output) if "train_runtime" in row)
    return Result(losses_in(output), seconds / steps)


def gap(result: Result, plain: Result) -> float:
    return max(abs(result.losses[key] - loss) for key, loss in plain.losses.items())


def version_of(tool: Any) -> str:
    code = f"from importlib.metadata import version; print(version({tool.package!r}))"
    return subprocess.check_output([tool.environment / "bin/python", "-c", code], text=True).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TOOLS, default=list(TOOLS), metavar="TOOL")
    parser.add_argument("--stage", type=int, choices=(2, 3), default=3)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    options, rows, gaps = parser.parse_args(), [], []
    with tempfile.TemporaryDirectory() as folder:
        material = write_all(Path(folder), width=256, layers=4)
        for name in options.only:
            tool = TOOLS[name]
            plain = measure(tool, material, None, options.steps)
            ours = measure(tool, material, options.stage, options.steps, as_deepspeed=True)
            gaps.append(gap(ours, plain))
            try:
                theirs = measure(tool, material, options.stage, options.steps)
                their_gap, their_time = f"{gap(theirs, plain):.0e}", f"{theirs.seconds:.2f}"
            except (RuntimeError, subprocess.TimeoutExpired) as error:
                print(f"{name} under DeepSpeed: {error}", file=sys.stderr)
                their_gap = their_time = "fails"
            rows.append((name, version_of(tool), f"{gaps[-1]:.0e}", their_gap, f"{ours.seconds:.2f}", their_time))
            print(rows[-1], file=sys.stderr)
    header = ("tool", "version", "loss gap, zerofit", "loss gap, DeepSpeed", "zerofit, s", "DeepSpeed, s")
    publish(options.output, "tools.md", table(header, rows))
    if not all(each <= TOLERANCE for each in gaps):
        raise SystemExit(f"A loss differs from DDP's by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()

"""The same two scripts under DeepSpeed and under zerofit: their losses, learning rates and step times.

It fails if a loss or a rate differs by more than 1e-4, the rate as a share of its own size.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from measuring import publish, removing_deepspeeds_buffers, table

EXAMPLES = Path(__file__).parent.parent / "examples"
TOLERANCE, WARM_UP = 1e-4, 3
Steps = list[dict[str, float]]


def commands(folder: Path, stage: int, steps: int) -> dict[str, list[Any]]:
    for name in ("deepspeed_loop.json", "deepspeed_trainer.json"):
        config = json.loads((EXAMPLES / name).read_text())
        config["zero_optimization"]["stage"] = stage
        (folder / name).write_text(json.dumps(config))
    trainer = f"""--max_steps {steps} --per_device_train_batch_size 2 --warmup_steps 4 --weight_decay 0.1
        --logging_steps 1 --save_strategy no --disable_tqdm true --use_cpu {not torch.cuda.is_available()}""".split()
    return {
        "deepspeed_loop.py": ["--deepspeed_config", folder / "deepspeed_loop.json", "--steps", steps],
        "deepspeed_trainer.py": ["--deepspeed", folder / "deepspeed_trainer.json", "--output_dir", folder, *trainer],
    }


def run(script: str, arguments: list[Any], ranks: int, switch: str) -> Steps:
    """Without --as-deepspeed, the script imports DeepSpeed itself."""
    command = [sys.executable, "-m", "zerofit", "launch", "-n", ranks, switch, EXAMPLES / script, *arguments]
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}  # for its ninja
    with removing_deepspeeds_buffers():
        ran = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    if ran.returncode or ("gives zerofit" in ran.stderr) != (switch == "--as-deepspeed"):
        raise SystemExit(f"{script} {switch} failed:\n{ran.stdout[-2000:]}{ran.stderr[-4000:]}")
    return [json.loads(line) for line in re.findall(r'\{"step".*\}', ran.stdout)]


def differences(theirs: Steps, ours: Steps) -> tuple[float, float]:
    pairs = list(zip(theirs, ours, strict=True))
    rates = (abs(a["lr"] - b["lr"]) / max(a["lr"], b["lr"], 1e-30) for a, b in pairs)
    return max(abs(a["loss"] - b["loss"]) for a, b in pairs), max(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--stages", type=int, nargs="+", default=[2, 3])
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    options, rows, worst = parser.parse_args(), [], 0.0
    for stage in options.stages:
        with tempfile.TemporaryDirectory() as folder:
            for script, arguments in commands(Path(folder), stage, options.steps).items():
                runs = [run(script, arguments, options.ranks, flag) for flag in ("--pass-local-rank", "--as-deepspeed")]
                loss, rate = differences(*runs)
                theirs, ours = (statistics.median(step["seconds"] for step in steps[WARM_UP:]) for steps in runs)
                times = f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.2f}x"
                rows.append((script, stage, f"{loss:.1e}", f"{rate:.1e}", *times))
                worst = max(worst, loss, rate)
    header = ("script", "stage", "loss differs by", "rate differs by", "DeepSpeed, s", "zerofit, s", "speed-up")
    publish(options.output, "migration.md", table(header, rows))
    if not worst <= TOLERANCE:
        raise SystemExit(f"A difference of {worst:.1e} is more than {TOLERANCE}.")


if __name__ == "__main__":
    main()

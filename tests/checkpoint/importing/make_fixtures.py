"""Has the real DeepSpeed write the fixtures: python -m tests.checkpoint.importing.make_fixtures"""

import shutil
import tempfile
from pathlib import Path

from safetensors.torch import save_file

from tests.checkpoint.importing import runs
from tests.checkpoint.importing.fixture_runs import MOMENTS, RUNS, TRAINER_SETTINGS, lora_run
from tests.support.ranks import Ranks

# DeepSpeed's scripts, and the files that name this machine's paths.
NOT_KEPT = shutil.ignore_patterns("zero_to_*.py", "training_args.bin", "README.md")


def keep(folder, name):
    shutil.copytree(folder, runs.FIXTURES / name, ignore=NOT_KEPT)


def main(scratch, pools):
    shutil.rmtree(runs.FIXTURES, ignore_errors=True)
    for name, run in RUNS.items():
        kinds = MOMENTS if "fp16" in run.config else ()
        saved, _ = pools[run.ranks].run(lambda _, a=(run, scratch / name, kinds): runs.under_deepspeed(*a))[0]
        keep(scratch / name, name)
        if kinds:
            save_file(saved, runs.FIXTURES / f"{name}-expected.safetensors")
    pools[1].run(lambda _: lora_run(scratch / "trainer", TRAINER_SETTINGS, save_strategy="steps", save_steps=2))
    keep(scratch / "trainer" / "checkpoint-2", "trainer-lora")


if __name__ == "__main__":
    pools = {size: Ranks(size, runs.use_deepspeed, bare=True) for size in (1, 2, 3)}
    try:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch), pools)
    finally:
        for pool in pools.values():
            pool.close()

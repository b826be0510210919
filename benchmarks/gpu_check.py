"""Checks zerofit on one GPU, from a checkout, with the Python that is there. It installs nothing."""

import argparse
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PARTS = {
    "tests": "the demo, the kernels, parity at every stage, offload, checkpoints and the autotuner",
    "race": "a Llama of 1B parameters beside plain PyTorch, FSDP2 and DeepSpeed, and the kernels' bandwidth",
    "offload": "a Llama of 3B parameters on the host and on disk, beside FSDP2's CPU offload",
    "long": "the longest sequence on which a Llama of 1B parameters trains, with tiling and activation offload",
    "quantised": "QLoRA and FP8 on a Llama of 1B parameters, beside plain PyTorch and FSDP2",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS, help="; ".join(f"{name}: {text}" for name, text in PARTS.items()))
    parser.add_argument("--out", type=Path, required=True, help="a folder for report.md and the logs")
    parser.add_argument("--rehearse", action="store_true", help="the same code, small, on the CPU")
    parser.add_argument("--minutes", type=float, default=7.5, help="what has not run by then is listed as such")
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="these jobs; * stands for any text")
    parser.add_argument("--profile", action="store_true", help="also log one step of each contestant, by kernel")
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    sys.path.insert(0, str(ROOT))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # DeepSpeed looks for ninja there
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that an import cannot start CUDA in a process that forks
    if options.rehearse:
        os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    from gpu.check import Check

    check = Check(options)  # its clock runs while torch loads
    from gpu import longest, races, suite

    check.describe_the_machine()
    parts = {
        "tests": suite.run,
        "race": races.race,
        "offload": races.offload,
        "long": longest.run,
        "quantised": races.quantised,
    }
    parts[options.part](check)
    return check.finish()


if __name__ == "__main__":
    sys.exit(main())

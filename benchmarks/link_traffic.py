"""The bytes that cross a link between two hosts in a step, beside the planner's figure. It needs root and iproute2.

The hosts are two network namespaces of 2 ranks each, joined by a veth pair, and the model is the demo's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from measuring import MIB, publish, table

EXAMPLES = Path(__file__).parent.parent / "examples"
sys.path.insert(0, str(EXAMPLES))
import pretrain_gpt as demo  # noqa: E402

from zerofit.config import load_config  # noqa: E402
from zerofit.planner.rows import Scenario  # noqa: E402
from zerofit.planner.table import make_table  # noqa: E402

QUANTISED = {"zero_quantized_weights": True, "zero_quantized_gradients": True}
SETTINGS: dict[str, dict[str, Any]] = {
    "stage 3": {},
    "quantised weights": {"zero_quantized_weights": True},
    "quantised weights and gradients": QUANTISED,
    '`"shard_size": "node"`': {"shard_size": "node"},
}
PER_HOST, ACCUMULATION, WARM_UP, STEPS = 2, 2, 2, 4


def sections_for(name: str) -> dict[str, Any]:
    batch = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": ACCUMULATION}
    return batch | {"zero_optimization": {"stage": 3, **SETTINGS[name]}}


def sent_so_far() -> int:
    dist.barrier()
    count = int(Path("/sys/class/net/wire/statistics/tx_bytes").read_text())
    dist.barrier()
    return count


def count_on_a_rank(result: Path) -> None:
    counted, tokens = {}, torch.randint(256, (ACCUMULATION, demo.CONTEXT))
    for name in SETTINGS:
        engine, marks = demo.start_engine(100, sections_for(name)), []
        for steps in (WARM_UP, STEPS):
            for _ in range(steps):
                engine.train_batch([tokens, tokens], lambda engine, batch: engine(*batch))
            marks.append(sent_so_far())
        counted[name] = (marks[1] - marks[0]) / STEPS
        engine.destroy()
    if dist.get_rank() == 0:
        result.write_text(json.dumps(counted))


def count_between_namespaces() -> dict[str, float]:
    def ip(words: str) -> None:
        subprocess.run(["ip", *words.split()], check=True)

    names = [f"zerofit-bench-{os.getpid()}-{node}" for node in range(2)]
    with ExitStack() as exits:
        result = Path(exits.enter_context(tempfile.TemporaryDirectory()), "result.json")
        for name in names:
            ip(f"netns add {name}")
            exits.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        hosts = []
        for node, name in enumerate(names):
            for words in (f"address add 10.98.0.{node + 1}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {words}")
        for node, name in enumerate(names):
            flags = f"--no-ssh --num-nodes 2 --node-rank {node} --master-addr 10.98.0.1 -n {PER_HOST}".split()
            launch = [sys.executable, "-m", "zerofit", "launch", *flags, __file__, "--result", str(result)]
            hosts.append(exits.enter_context(subprocess.Popen(["ip", "netns", "exec", name, *launch])))
        if any(host.wait() for host in hosts):
            raise SystemExit("The job failed.")
        counted: dict[str, float] = json.loads(result.read_text())
        return counted


def planned(name: str) -> int:
    """For one host, as `zerofit plan --gpus-per-node 2 --backend gloo` has it for a rank."""
    config = load_config(sections_for(name) | {"optimizer": {"type": "AdamW"}})
    model, size = f"{EXAMPLES / 'pretrain_gpt.py'}:build_model", PER_HOST if "shard_size" in SETTINGS[name] else None
    scenario = Scenario(model, 2 * PER_HOST, 2**40, None, (demo.CONTEXT,), True, config, PER_HOST, (), True)
    row = next(row for row in make_table(scenario).rows if (row.stage, row.shard_size) == (3, size))
    return PER_HOST * (row.sent_to_other_hosts or 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), help="a folder")
    parser.add_argument("--result", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.result:
        return count_on_a_rank(options.result)
    pairs = {name: (counted, planned(name)) for name, counted in count_between_namespaces().items()}
    rows = [(name, f"{a / MIB:.2f}", f"{b / MIB:.2f}", f"{a / b - 1:+.1%}") for name, (a, b) in pairs.items()]
    publish(options.output, "link-traffic.md", table(("", "counted, MiB", "planned, MiB", "difference"), rows))


if __name__ == "__main__":
    main()

"""Kills a run with SIGKILL at random moments, and checks each time that its last published checkpoint loads whole."""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from typing import Any


def train_forever(folder: str, tag: str | None, background: bool) -> None:
    import torch
    import xxhash

    import zerofit

    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
    engine = zerofit.initialize(model, {"zero_optimization": {"stage": 3}, "optimizer": {"type": "AdamW"}})

    def report(event: str, *, with_state: bool = False) -> None:
        digest, kinds = xxhash.xxh3_64(), ("weight", "exp_avg", "exp_avg_sq")
        for parameter in model.parameters() if with_state else ():
            for values in (engine.full_tensor(parameter, kind) for kind in kinds):
                assert values is not None
                digest.update(values.cpu().numpy().tobytes())
        print(json.dumps({"event": event, "step": engine.global_steps, "state": digest.hexdigest()}))

    if engine.load_checkpoint(folder)[0]:
        report("loaded", with_state=True)
    print(json.dumps({"event": "started", "pid": os.getpid()}))
    while True:
        engine.backward(engine(torch.randn(4, 512, device=engine.device)).square().mean())
        engine.step()
        report("saving", with_state=True)
        engine.save_checkpoint(folder, tag, keep_last=1, background=background)
        engine.wait_for_checkpoint()
        report("published")


def run_and_kill(folder: str, ranks: int, chance: random.Random) -> list[dict[str, Any]]:
    """What the ranks reported."""
    settings = json.dumps([folder, chance.choice([None, "again"]), chance.random() < 0.5])
    command = [sys.executable, "-m", "zerofit", "launch", "-n", str(ranks), __file__, "--worker", settings]
    lines, pids = [], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as launcher:
        for line in launcher.stdout or ():
            lines.append(line)
            if '{"event": "started"' not in line:
                continue
            pids.append(json.loads(line[line.index("{") :])["pid"])
            if len(pids) == ranks:
                time.sleep(chance.uniform(0.2, 1.2))
                for pid in chance.sample(pids, chance.randint(1, ranks)):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
    if launcher.returncode != 128 + signal.SIGKILL:
        raise SystemExit(f"The run did not end by the kill:\n{''.join(lines[-40:])}")
    return [json.loads(line[line.index("{") :]) for line in lines if '{"event"' in line and line.endswith("}\n")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"kills": 50, "ranks": 2, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return train_forever(*options.worker)

    chance, published, inside_a_save = random.Random(options.seed), 0, 0
    states: dict[int, str] = {}
    with tempfile.TemporaryDirectory() as folder:
        for kills in range(options.kills + 1):  # each run checks what the one before it left
            events = run_and_kill(folder, options.ranks, chance)
            loaded = [event for event in events if event["event"] == "loaded"]
            if published and (not loaded or loaded[0]["step"] < published):
                raise SystemExit(f"Step {published} was published, but after kill {kills} the run began at {loaded}.")
            for event in (event for event in events if event["event"] in ("loaded", "saving")):
                if states.setdefault(event["step"], event["state"]) != event["state"]:
                    raise SystemExit(f"After kill {kills}, step {event['step']} has another state than before.")
            published = max([published, *(event["step"] for event in events if event["event"] == "published")])
            inside_a_save += kills < options.kills and events[-1]["event"] == "saving"
    print(
        f"{options.kills} kills, {inside_a_save} inside a save. Each time the run loaded whole; step {published} last."
    )


if __name__ == "__main__":
    main()

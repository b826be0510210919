"""`zerofit autotune` on real scripts."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.autotuning.conftest import recorded_trials
from zerofit.autotuning.driver import launching
from zerofit.autotuning.driver.search import Search
from zerofit.cli.main import main
from zerofit.config import load_config
from zerofit.launcher.verdict import Outcome

SETUP = """
import argparse, os, torch, zerofit
from torch import nn
parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=1)
parser.add_argument("--name")
options = parser.parse_args()

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(8))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.square().mean()

torch.manual_seed(0)
model, steps = Model(width := 16), 20
config = {"train_batch_size": 16, "train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW"}}
config["autotuning"] = tuning = {"start_profile_step": 1, "end_profile_step": 4, "tuner_num_trials": 3}
"""
START = "engine = zerofit.initialize(model, config)"
LOOP = """
while engine.global_steps < steps:
    engine.backward(engine(torch.ones({size}, width)))
    engine.step()
"""
FOLLOWS = LOOP.format(size="engine.train_micro_batch_size_per_gpu()")
TAKES_A_FLAG = LOOP.format(size="options.batch")
TWO_SIZES = ["--fix=micro_batch=8", "--fix=stage", "--fix=recomputation", "--fix=shared_memory", "--fix=compile"]
ONLY_THAT = [f"--fix={name}" for name in ("compile", "keep", "offload_activations", "unsharded_units")]


@pytest.mark.slow
def test_real_launches_tune_and_then_train_with_the_winner(script, autotune):
    path = script(
        SETUP,
        """
        tuning["arg_mappings"] = {"train_micro_batch_size_per_gpu": "--batch"}
        config["checkpoint"] = {"dir": "saves", "every_steps": 1}
        print("error: none, and no out of memory either")
        """,
        START,
        TAKES_A_FLAG,
        "print(repr(options.name), options.batch, engine.gradient_accumulation_steps(), engine.global_steps)",
    )
    flags = ["-n", 2, "--env", "HF_TOKEN=hush", "--log-dir", "logs", "--run", *TWO_SIZES]
    code, out, err = autotune(*flags, path, "--name", "$(a b)")
    # Checkpoints that a trial had left would have stopped the last run.
    assert code == 0 and "[1] '$(a b)' 8 1 20" in out, err
    assert [(trial["result"], trial["candidate"]["micro_batch"]) for trial in recorded_trials()] == [
        ("ok", 1),
        ("ok", 8),
    ]
    best = load_config("best.json")
    assert (best.batch_sizes(2).micro, best.checkpoint.dir, best.optimizer.type) == (8, "saves", "AdamW")
    command = "launch --num-procs=2 --env=HF_TOKEN --log-dir=logs --config=best.json train.py --name '$(a b)' --batch 8"
    assert command in out and command in Path("best.command.sh").read_text()
    assert not any("hush" in file.read_text() for file in Path().glob("best.*"))
    assert "error: none" in Path("logs/trial2/rank1.log").read_text()


def test_memory_limit_is_enforced_from_start_up_and_the_old_output_stays(script, autotune):
    path = script(
        "import time\nheld = []\nwhile len(held) < 400:\n    held.append(b'x' * 2**21)\n    time.sleep(0.005)"
    )
    Path("best.json").write_text("mine")
    code, _, err = autotune("--memory-limit", "100MiB", path)
    (trial,) = recorded_trials()
    assert (code, trial["result"], Path("best.json").read_text()) == (1, "out of memory", "mine")
    assert 100 * 2**20 < trial["peak"] < 800 * 2**20 and "Nothing fits" in err and "MiB over the limit" in err


@pytest.mark.parametrize(
    ("text", "flags", "result", "says"),
    [
        ("import time; time.sleep(99)", ["--trial-timeout=0.3"], "time-out", "--trial-timeout sets"),
        ("def load(): raise KeyError('data')\nload()", [], "error", "in load\n"),
        ("print('error')", [], "error", "It must call zerofit.initialize"),
    ],
)
def test_first_trial_that_fails_shows_its_cause(script, autotune, text, flags, result, says):
    code, _, err = autotune(*flags, script(text))
    assert (code, recorded_trials()[0]["result"]) == (1, result) and says in err and not Path("best.json").exists()


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--output=."], "is a folder"),
        (["--output=train.py/best.json"], "cannot be written"),
        (["--no-ssh", "--node-rank=0"], "--no-ssh cannot work"),
        (["--time-limit=0.2s"], "No trial had fitted when --time-limit came"),
    ],
)
def test_request_that_cannot_be_served_is_refused(script, autotune, flags, says):
    code, _, err = autotune(*flags, script("import time; time.sleep(99)"))
    assert code == 1 and says in err


@pytest.mark.slow
def test_trials_keep_no_checkpoints_and_one_that_raises_does_not_end_the_search(script, autotune, forked_launches):
    path = script(
        SETUP,
        START,
        """
        assert engine.load_checkpoint("saves") == (None, None) and os.environ["WANDB_MODE"] == "disabled"
        engine.save_checkpoint("saves"), engine.export("exported")
        if os.path.exists("logs/trial2") and not os.path.exists("logs/trial3"):
            raise KeyError("too large for me")
        """,
        FOLLOWS,
    )
    Path("saves").mkdir()
    Path("saves/latest").write_text("absent")
    code, out, _ = autotune("--log-dir=logs", "--fix=micro_batch=2,8", *TWO_SIZES[1:], path)
    assert code == 0 and "Trial 2: KeyError: 'too large for me'" in out
    assert load_config("best.json").train_micro_batch_size_per_gpu == recorded_trials()[2]["candidate"]["micro_batch"]
    assert [trial["result"] for trial in recorded_trials()] == ["ok", "error", "ok"]
    assert "Traceback" in recorded_trials()[1]["output"] and "too large for me" in Path("best.report.html").read_text()
    assert [file.name for file in Path("saves").iterdir()] == ["latest"] and not Path("exported").exists()


@pytest.mark.slow
def test_model_that_fits_only_with_offload_is_found(script, autotune, forked_launches):
    # As on a GPU, the limit is on the engine's device memory, and passing it raises.
    path = script(
        SETUP,
        """
        from zerofit.autotuning.worker.gauge import Gauge
        def held(_gauge):
            rows = engine.memory_report().rows if "engine" in globals() else ()
            return sum(row.measured for row in rows if row.tier == "device") or 2**20
        Gauge.used = Gauge.peak = held
        with torch.device("meta"):
            model = Model(width := 512)
        config["zero_optimization"] = {"update_chunk_size": 8192}
        config["communication"] = {"shared_memory": False}  # the plan counts it twice, as RSS does and `held` does not
        """,
        START,
        FOLLOWS,
    )
    code, out, _ = autotune("--memory-limit=12MiB", "--nvme-path=.", "--fix=micro_batch=8", "--fix=shared_memory", path)
    assert code == 0 and "The starting config did not fit" in out and "It swaps to ." in out
    assert load_config("best.json").zero_optimization.offload_optimizer.device == "nvme"
    assert recorded_trials()[0]["result"] == "out of memory"
    # These activations are smaller than the buffers that would take them to the disk.
    code, _, err = autotune("--memory-limit=3MiB", "--nvme-path=.", "--fix=micro_batch=8", "--fix=shared_memory", path)
    assert code == 1 and "The most frugal candidate" in err and "activations on disk" not in err


WHOLE_SHARES = (
    "for x in engine.dataloader(torch.ones(320, width)):\n    engine.train_batch(x, lambda engine, x: engine(x))"
)


@pytest.mark.parametrize(
    ("parts", "says"),
    [
        (["steps = 3", START, FOLLOWS], "ended after 3 optimizer steps, before the trial was over. Let it train"),
        ([START, TAKES_A_FLAG], "ignores the micro-batch size: asked for 8, it gave the model 1 rows"),
        (
            [START, TAKES_A_FLAG.replace("engine(", "model.blocks[0](").replace(")))", ")).sum())")],
            "asked for 8, it gave",
        ),
        ([START, WHOLE_SHARES], "asked for 8 micro-batches in a step, it made 1 backward"),
    ],
)
def test_script_that_cannot_be_tuned_is_told_the_fix(script, autotune, forked_launches, parts, says):
    code, _, err = autotune(*TWO_SIZES, script(SETUP, *parts))
    assert code == 1 and says in err and not Path("best.json").exists()


@pytest.mark.slow
def test_automatic_micro_batching_stays_automatic_and_starts_from_the_winner(script, autotune, forked_launches):
    path = script(SETUP, 'config["train_micro_batch_size_per_gpu"] = "auto"', START, WHOLE_SHARES)
    assert autotune("--fix=micro_batch=2", *TWO_SIZES[1:], path)[0] == 0
    best = json.loads(Path("best.json").read_text())
    assert (best["train_micro_batch_size_per_gpu"], best["gradient_accumulation_steps"]) == ("auto", 4)


def test_config_whose_losses_differ_does_not_win(script, autotune, forked_launches):
    summed = FOLLOWS.replace("engine(torch", "engine.train_micro_batch_size_per_gpu() * engine(torch")
    assert autotune("--fix=micro_batch=1,8", *TWO_SIZES[1:], script(SETUP, START, summed))[0] == 0
    assert "from the first trial's, from the same weights" in recorded_trials()[1]["cause"]
    assert load_config("best.json").train_micro_batch_size_per_gpu == 1


def test_interrupted_search_resumes_unless_the_script_has_changed(script, autotune, forked_launches, monkeypatch):
    monkeypatch.setattr(Search, "_could_win", lambda *_: True)  # whatever the timings
    launch, stops = launching.launch, [Outcome(1, "", "deadline"), Outcome(130, "", "signal")]
    monkeypatch.setattr(launching, "launch", lambda *each: stops.pop() if forked_launches and stops else launch(*each))
    arguments = ["--fix=micro_batch=1,8", *TWO_SIZES[1:], script(SETUP, START, FOLLOWS)]
    assert autotune(*arguments)[0] == 130 and not Path("best.json").exists()
    code, out, _ = autotune("--time-limit=100", *arguments)
    assert code == 0 and "best so far" in out and load_config("best.json").train_micro_batch_size_per_gpu == 1
    unfinished = Path("best.trials.json").read_text()
    code, out, _ = autotune(*arguments)
    assert code == 0 and "Going on" in out and len(forked_launches) == len(recorded_trials()) == 2

    Path("best.trials.json").write_text(unfinished)
    script(SETUP, "raise KeyError")
    assert "Going on" not in autotune(*arguments)[1] and len(recorded_trials()) == 1


def test_deepspeeds_flag_and_section_are_understood(script, forked_launches, capfd):
    section = {"enabled": True, "fast": False, "metric": "FLOPS", "results_dir": "out", "tuner_type": "gridsearch"}
    section |= {"mp_size": 1, "tuner_num_trials": 1, "start_profile_step": 1, "end_profile_step": 2}
    Path("ds.json").write_text(json.dumps({"autotuning": section}))
    assert main(["launch", "--autotuning", "tune", "--config", "ds.json", script(SETUP, START, FOLLOWS)]) == 0
    assert "not needed here: autotuning.enabled, autotuning.fast, autotuning.tuner_type" in capfd.readouterr().out
    assert (
        load_config("out/ds_config_optimal.json") and len(recorded_trials("autotuning_results/ds_config_optimal")) == 1
    )
    assert subprocess.run(["sh", "-n", "autotuning_results/ds_config_optimal.command.sh"]).returncode == 0


@pytest.mark.slow
def test_size_that_the_model_cannot_take_is_left_out_of_the_replay(script, autotune, forked_launches):
    norm = "model.blocks[0].append(nn.BatchNorm1d(width))\nconfig['train_micro_batch_size_per_gpu'] = 4"
    assert autotune(script(SETUP, norm, "tuning['tuner_num_trials'] = 1", START, FOLLOWS))[0] == 0
    assert {size for size, *_ in recorded_trials()[0]["findings"]["passes"]} == {2, 4, 8}


@pytest.mark.slow
def test_replay_over_its_prediction_rules_out_larger_ones(script, autotune, forked_launches):
    holes = """
    from zerofit.autotuning.worker.gauge import Gauge
    Gauge.peak = lambda gauge: gauge.used() + 2**31
    tuning["tuner_num_trials"] = 1
    """
    assert autotune("--memory-limit=5GiB", script(SETUP, holes, START, FOLLOWS))[0] == 0
    assert {size for size, *_ in recorded_trials()[0]["findings"]["passes"]} == {1}


@pytest.mark.slow
def test_other_engines_get_only_the_tuned_sections(script, autotune, forked_launches):
    reference = 'reference = zerofit.initialize(Model(width).requires_grad_(False), {"train_batch_size": 16})'
    code, out, _ = autotune(*TWO_SIZES, script(SETUP, reference, START, FOLLOWS))
    assert code == 0 and "--config=best.sections.json" in out and load_config("best.json").optimizer
    assert (
        not load_config("best.sections.json").optimizer and load_config("best.sections.json").batch_sizes(2).micro == 8
    )


@pytest.mark.slow
def test_host_offload_is_profiled_and_tried_where_the_host_is_a_tier(script, autotune, forked_launches):
    gpu = "from tests.support.tiers import play_a_gpu\nplay_a_gpu()"
    fp16 = (
        'config["fp16"] = {"enabled": True, "auto_cast": True, "initial_scale_power": 24, "hysteresis": 1}\nsteps = 60'
    )
    flags = "--fix=offload_optimizer=cpu", "--fix=offload_param=cpu", "--fix=micro_batch=8", "--fix=prefetch_units"
    assert autotune(*flags, "--fix=recomputation=1", *ONLY_THAT, script(SETUP, gpu, fp16, START, FOLLOWS))[0] == 0
    profile, trial = recorded_trials()
    assert profile["findings"]["calibration"]["rates"]["seconds"]["host"] > 0 and profile["findings"]["passes"]
    assert trial["result"] == "ok" and load_config("best.json").zero_optimization.offload_param.device == "cpu"


@pytest.mark.slow
def test_the_shard_size_is_searched_and_nothing_lossy_is_turned_on(script, autotune, forked_launches):
    hosts = "import socket; socket.gethostname = lambda: os.environ['LOCAL_RANK']"
    path = script(SETUP, hosts, "config['zero_optimization'] = {'stage': 3}", START, FOLLOWS)
    fixes = ["--fix=shard_size=1", "--fix=micro_batch", "--fix=stage", "--fix=recomputation"]
    code, _, err = autotune("-n", 2, *fixes, path)
    assert code == 0, err
    base, tried, *_ = recorded_trials()
    assert [trial["candidate"]["sharding"]["shard_size"] for trial in (base, tried)] == [None, 1]
    assert base["findings"]["calibration"]["rates"]["seconds"]["between"] > 0
    assert json.loads(Path("best.json").read_text())["zero_optimization"]["shard_size"] == 1
    assert "quantized" not in Path("best.json").read_text()

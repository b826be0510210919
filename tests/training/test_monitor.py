import csv
import io
import json
import re
import threading
from contextlib import redirect_stdout
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.integrations.test_transformers import language, llama
from tests.support.models import TiedLanguageModel, next_token_loss
from tests.support.parity import Case, Turn
from tests.support.ranks import DEVICE, after_task, start
from tests.support.tiers import offloading
from tests.training.kit import Plain, classify, data, engine_for, fit
from zerofit.config import load_config
from zerofit.training.monitor import flops, stopwatch


def by_hand(engine, steps, loss=next_token_loss):
    for step in range(steps):
        for micro in range(engine.gradient_accumulation_steps()):
            engine.backward(loss(engine, Turn(step, micro, engine.rank)))
            engine.step()


def test_files_hold_the_true_loss_and_norm_and_the_evaluations(two, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    sink = {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}

    def train(_rank):
        engine = engine_for(monitor={"every_steps": 2}, csv_monitor=sink, jsonl_monitor=sink, tensorboard=sink)
        run = fit(engine, data(), steps=4, eval_dataset=data(5))
        engine.monitor.log({"=cmd(),\n": torch.tensor(torch.nan)})
        engine.destroy()
        return run.evaluations[0]["loss"], [
            thread.name for thread in threading.enumerate() if re.fullmatch("zerofit .*monitor", thread.name)
        ]

    evaluated, threads = two.run(train)[0]
    plain, expected = Plain(), []

    def loss(model, batch, _step):
        expected.append(value := classify(model, batch))
        return value

    norms = []
    plain.train(
        data(), 4, loss, lambda: norms.append(torch.nn.utils.get_total_norm([p.grad for p in plain.model.parameters()]))
    )
    lines = [json.loads(line) for line in (tmp_path / "job/metrics.jsonl").read_text().splitlines()]
    for line, at in zip(lines, (1, 3), strict=False):
        assert [line["step"], line["loss"], line["gradient_norm"]] == pytest.approx(
            [at + 1, expected[at].item(), norms[at].item()], 1e-5
        )
        assert line["samples_per_second"] == pytest.approx(12 / line["time/step"]) and line["memory/optimizer"] > 0
    assert lines[2:] == [{"step": 4, "eval/loss": evaluated}, {"step": 4, "=cmd(),\n": None}] and not threads
    with (tmp_path / "job/metrics.csv").open(newline="") as file:
        rows = list(csv.reader(file))
    assert (
        rows[:2] == [["step", "metric", "value"], ["2", "loss", str(lines[0]["loss"])]] and rows[-1][1] == "'=cmd(),\n"
    )
    events = EventAccumulator(str(tmp_path / "job")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [
        (line["step"], pytest.approx(line["loss"])) for line in lines[:2]
    ]


@pytest.mark.parametrize("fp16", [False, True])
def test_deepspeeds_tags_are_written_against_samples_and_go_on_after_a_resume(two, tmp_path, fp16):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    sink = {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}
    sections = {"monitor": {"every_steps": 1}, "csv_monitor": sink, "tensorboard": sink, "jsonl_monitor": sink}
    sections["fp16"] = {"enabled": True, "loss_scale": 8} if fp16 else {}
    dtype = torch.float16 if fp16 else torch.float32

    def train(_rank):
        for steps in (2, 3):
            engine = engine_for(**sections)
            engine.load_checkpoint(tmp_path / "saved")
            fit(engine, data(), lambda model, batch: classify(model, (batch[0].to(dtype), batch[1])), steps=steps)
            engine.save_checkpoint(tmp_path / "saved")
            engine.destroy()

    two.run(train)
    lines = [json.loads(line) for line in (tmp_path / "job/metrics.jsonl").read_text().splitlines()]
    expected = {"train_loss": [(12 * at, line["loss"]) for at, line in enumerate(lines)]}
    expected["lr"] = [(samples, lines[0]["lr"]) for samples in (12, 24, 36)]
    expected |= {"loss_scale": [(12, 8), (24, 8), (36, 8)]} if fp16 else {}
    events = EventAccumulator(str(tmp_path / "job"), purge_orphaned_data=False).Reload()
    assert {tag for tag in events.Tags()["scalars"] if "Train" in tag} == {f"Train/Samples/{name}" for name in expected}
    for name, points in expected.items():
        found = sorted((event.step, event.value) for event in events.Scalars(f"Train/Samples/{name}"))
        assert found == [pytest.approx(point) for point in points]
        header, *rows = (tmp_path / f"job/Train_Samples_{name}.csv").read_text().splitlines()
        assert header == f"step,{name}" and [tuple(map(float, row.split(","))) for row in rows] == points
    assert len(lines) == 3 and "Train" not in (tmp_path / "job/metrics.csv").read_text()


def test_a_config_without_a_batch_size_has_no_samples_to_count(one, tmp_path):
    sink = {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}

    def train(_rank):
        config = {"optimizer": {"type": "SGD"}, "monitor": {"every_steps": 1}, "csv_monitor": sink}
        by_hand(start(TiedLanguageModel(), config), 1)

    one.run(train)
    assert [path.name for path in (tmp_path / "job").iterdir()] == ["metrics.csv"]


def test_sinks_that_fail_or_hang_do_not_stop_training(two, tmp_path):
    (tmp_path / "file").touch()
    broken = {"enabled": True, "output_path": str(tmp_path / "file")}

    def train(_rank):
        warning = after_task(mock.patch("zerofit.training.monitor.sinks._log.warning"))
        trace = {"every_steps": 1, "trace_steps": [1, 1], "trace_path": str(tmp_path / "file" / "x")}
        engine, gate, steps = engine_for(monitor=trace, csv_monitor=broken), threading.Event(), []
        for write in (lambda *_: 1 / 0, lambda *_: gate.wait(), lambda step, _: steps.append(step)):
            engine.monitor.add_sink(write)
        fit(engine, data(), steps=3)
        gate.set()
        engine.destroy()
        return steps, warning.call_count

    assert two.run(train) == [([1, 2, 3], 3), ([], 0)]


@pytest.mark.parametrize("recomputes", [False, True])
def test_flops_are_torchs_count_without_recomputation_and_give_mfu(two, tmp_path, recomputes):
    def train(_rank):
        sections = {
            "monitor": {"every_steps": 2, "peak_tflops": 0.5},
            "activation_checkpointing": {"enabled": recomputes},
        }
        profiler = {"enabled": True, "output_file": str(tmp_path / "flops.txt"), "module_depth": 3}
        by_hand(engine := engine_for(llama, flops_profiler=profiler, **sections), 2, language)
        return engine.monitor.latest

    record = two.run(train)[1]
    with FlopCounterMode(display=False) as counter:
        language(Case(lambda: llama(attn_implementation="eager")).build(), Turn(0, 0, 0)).backward()
    # The fused attention's backward computes the scores again: one more product in each of the 3 layers.
    again = 3 * 2 * 2 * 5 * 5 * 12 if DEVICE == "cpu" else 0  # a GPU fuses grouped-query attention only in 16 bits
    assert record["flops_per_step"] == 6 * (counter.get_total_flops() + again)
    assert record["mfu"] == pytest.approx(record["flops_per_step"] / 2 / record["time/step"] / 0.5e12)
    assert record["tokens_per_second"] == pytest.approx(60 / record["time/step"])
    assert re.search(r"depth 3: LlamaDecoderLayer \d+%\n$", (tmp_path / "flops.txt").read_text())


@pytest.mark.parametrize(
    ("name", "peak"), [("NVIDIA H100 PCIe", 756), ("NVIDIA A100-SXM4-80GB", 312), ("NVIDIA L40", None)]
)
def test_the_peak_of_a_known_gpu(monkeypatch, name, peak):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    gpu = torch.device("cuda")
    assert (
        flops.peak_tflops(load_config({"bf16": {"enabled": True}}), gpu),
        flops.peak_tflops(load_config({}), gpu),
    ) == (peak, None)


@pytest.mark.parametrize("on_a_stream", [False, True] if DEVICE == "cpu" else [True])
def test_the_breakdown_charges_each_phase_and_names_the_slowest_rank(three, tmp_path, on_a_stream):
    """On a clock that only the test moves."""

    def train(rank):
        clock = SimpleNamespace(now=0.0)
        after_task(mock.patch.object(stopwatch, "time", SimpleNamespace(perf_counter=lambda: clock.now)))
        if on_a_stream:
            play_a_stream(clock)
        zero = offloading("nvme", "none", tmp_path)["zero_optimization"]
        sections = {"wall_clock_breakdown": True, "memory_breakdown": True, "steps_per_print": 1}
        sections["csv_monitor"] = {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}
        engine = engine_for(TiedLanguageModel, zero=zero, **sections)

        def spend(seconds):
            clock.now += seconds

        engine.module.head.register_forward_hook(lambda *_: spend(3 if rank == 1 else 1))
        engine.add_step_observer(lambda _: spend(0.5), before=True)
        engine.watch_phases(lambda _: mock.MagicMock(__enter__=lambda _: spend(2**-12)), "communication", "offload")
        spend(7)
        with engine.monitor.paused():
            spend(100)
        with redirect_stdout(io.StringIO()) as shown:
            by_hand(engine, 1)
        return engine.monitor.latest, shown.getvalue()

    record, shown = three.run(train)[0]
    parts = [record[f"time/{part}"] for part in ("compute", "optimizer", "data")]
    assert parts == pytest.approx([2 * 5 / 3, 0.5, 7]) and record["time/communication"] > 0 < record["time/offload"]
    assert (record["slowest_rank"], record["time/slowest_rank_lag"]) == (1, pytest.approx(4, abs=0.01))
    assert "the slowest is rank 1" in shown and "optimizer_on_disk" in shown and "tokens/s" in shown
    files = (tmp_path / f"job/Train_Samples_elapsed_time_ms_{name}.csv" for name in ("forward", "backward", "step"))
    assert [float(file.read_text().split(",")[-1]) for file in files] == pytest.approx([2000, 0, 500], abs=50)


def play_a_stream(clock):
    """CUDA's events, on the test's clock."""

    class Event:
        def __init__(self, enable_timing):
            self.at, self.synchronize = clock.now, lambda: None

        def elapsed_time(self, end):
            return 1000 * (end.at - self.at)

    real = stopwatch.Stopwatch.__init__

    def on_a_gpu(self, engine):
        real(self, SimpleNamespace(device=torch.device("cuda"), watch_phases=engine.watch_phases))

    cuda = SimpleNamespace(Event=Event, current_stream=lambda _: SimpleNamespace(record_event=lambda event: event))
    after_task(mock.patch.object(stopwatch, "torch", SimpleNamespace(cuda=cuda)))
    after_task(mock.patch.object(stopwatch.Stopwatch, "__init__", on_a_gpu))


def test_the_trace_has_the_chosen_steps_with_labelled_phases(two, tmp_path):
    two.run(
        lambda _: by_hand(
            engine_for(TiedLanguageModel, monitor={"trace_steps": [2, 3], "trace_path": str(tmp_path)}), 5
        )
    )
    (path,) = tmp_path.iterdir()
    names = [
        event["name"] for event in json.loads(path.read_text())["traceEvents"] if event.get("cat") == "user_annotation"
    ]
    assert (path.name, names.count("zerofit::update"), names.count("zerofit::forward")) == ("steps2-3.rank0.json", 2, 6)
    assert "zerofit::communication" in names and "zerofit::backward" in names


def test_grouped_query_attention_costs_as_much_as_a_key_for_each_head(one):
    def count(_rank):
        engine = engine_for()
        counter = flops.FlopCount(engine)
        query, key = (torch.ones(2, heads, 8, 16, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2))
        with counter._watch("forward"):
            attended = torch.nn.functional.scaled_dot_product_attention(query, key, key, enable_gqa=True)
        with counter._watch("backward"):
            attended.sum().backward()
        return dict(counter.by_phase)

    product = 2 * (2 * 4) * 8 * 8 * 16
    assert one.run(count) == [{"forward": 2 * product, "backward": 5 * product}]

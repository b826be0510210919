import contextlib
import io
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import IterableDataset

import zerofit
from tests.support.models import Block, Stack
from tests.support.parity import Case, assert_same_bits, assert_same_weights, sgd
from tests.support.ranks import DEVICE
from tests.support.sampling import slow
from tests.training.kit import Interrupt, Interrupted, Plain, classify, data, engine_for, fit, weights, with_a_resume
from zerofit import ZerofitError
from zerofit.training import Callback, evaluate


class Stream(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return iter(self.dataset)


@pytest.mark.parametrize(("stage", "wrap"), [(1, None), (3, None), (3, Stream)])
@pytest.mark.parametrize("samples", [25, 29])  # the last batch: one sample on one rank, and 2 + 2 + 1
def test_a_short_or_missing_last_batch_counts_each_sample_once(three, stage, wrap, samples):
    def train(_rank):
        engine = engine_for(stage=stage, optimizer=sgd)
        run = fit(engine, wrap(data(samples)) if wrap else data(samples), epochs=2)
        return run.step, run.total_steps, weights(engine)

    step, total, actual = three.run(train)[2]
    assert (step, total) == (6, None if wrap else 6)
    assert_same_weights(actual, Plain(optimizer=sgd).train(data(samples), 6))


@pytest.mark.parametrize("samples", [1, 13])
def test_evaluation_counts_each_sample_once_and_restores_the_modes(three, samples):
    def metrics(model, batch):
        logits, positive = model(batch[0]), batch[1] > 0
        return {
            "loss": F.cross_entropy(logits, batch[1]),
            "accuracy": (logits.argmax(1) == batch[1]).float().mean().item(),
            "of_some": (logits[positive].mean(), positive.sum()),
        }

    def run(_rank):
        engine = engine_for()
        engine.module.head.eval()
        return evaluate(engine, data(samples, seed=1), metrics), engine.module.training, engine.module.head.training

    expected = metrics(Case().build(), [tensor.to(DEVICE) for tensor in data(samples, seed=1).tensors])
    expected |= {"loss": expected["loss"].item(), "of_some": expected["of_some"][0].item()}
    assert three.run(run) == [(pytest.approx(expected, abs=1e-6, nan_ok=True), True, False)] * 3


class Notes(Callback):
    def __init__(self, stop_at=None):
        self.events, self.stop_at = [], stop_at

    def on_start(self, run):
        self.events.append("start")

    def on_step(self, run):
        self.events.append(run.step)
        if (run.step, run.engine.rank) == (self.stop_at, 1):
            run.stop()

    def on_evaluation(self, run, metrics):
        self.events.append(*metrics)

    def on_end(self, run):
        self.events.append("end")

    def state_dict(self):
        return {"events": self.events}

    def load_state_dict(self, state):
        self.events = state["events"]


def test_events_come_in_order_and_one_rank_can_stop_all(two):
    def train(_rank):
        fit(engine_for(), data(), steps=9, eval_dataset=data(5), eval_every=2, callbacks=[notes := Notes(stop_at=3)])
        return notes.events

    assert two.run(train) == [["start", 1, 2, "loss", 3, "loss", "end"]] * 2


def test_a_run_that_is_resumed_or_continued_has_the_bits_of_one_that_was_not(two, tmp_path):
    def noisy():
        return Stack(block=lambda: nn.Sequential(Block(), nn.Dropout(0.3)))

    def train(name, *durations, **section):
        dataset = data(31)
        engine = engine_for(noisy, checkpoint={"dir": str(tmp_path / name), **section})
        for duration in durations:
            run = fit(engine, dataset, shuffle=True, callbacks=[notes := Notes()], **duration)
        return weights(engine), run.step, notes.events

    whole = two.run(lambda _: train("whole", {"epochs": 3}))[0]
    continued = two.run(lambda _: train("continued", {"steps": 4}, {"epochs": 2}, {"epochs": 3}))[0]
    two.run(lambda _: train("resumed", {"steps": 4}))
    resumed = two.run(lambda _: train("resumed", {"epochs": 3}, auto_resume=True))[0]
    assert_same_bits([continued[:2], resumed[:2]], [whole[:2]] * 2)
    assert resumed[2] == ["start", 1, 2, 3, 4, "end", "start", 5, 6, 7, 8, 9, "end"]


def test_evaluations_survive_a_resume_on_other_ranks(two, three, tmp_path):
    options = {"steps": 5, "eval_dataset": data(5), "eval_every": 2, "read": None}
    evaluations = with_a_resume(three, tmp_path, data(), list, after=2, then=two, **options)
    plain, expected = Plain(), []
    for step in (2, 4, 5):
        plain.train(data(), step)
        loss = classify(plain.model, [tensor.to(DEVICE) for tensor in data(5).tensors]).item()
        expected.append({"step": step, "loss": pytest.approx(loss, abs=1e-5)})
    assert evaluations == expected


def test_the_micro_batch_shrinks_until_it_fits(two):
    def picky(engine, batch):
        if len(batch[0]) > 2 and engine.rank:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return classify(engine, batch)

    def train(_rank):
        fit(engine := engine_for(train_micro_batch_size_per_gpu="auto"), data(), picky, steps=3, eval_dataset=data(9))
        return engine.train_micro_batch_size_per_gpu(), weights(engine)

    size, actual = two.run(train)[0]
    assert size == 2
    assert_same_weights(actual, Plain().train(data(), 3))


@pytest.mark.parametrize("terminal", [False, *slow(True)])
def test_progress_shows_loss_throughput_and_time_left_on_rank_0(two, terminal):
    def train(_rank):
        with contextlib.redirect_stdout(io.StringIO()) as shown, pytest.MonkeyPatch.context() as patch:
            patch.setenv("TTY_COMPATIBLE", str(int(terminal)))
            patch.setenv("COLUMNS", "120")
            patch.setenv("TERM", "xterm")
            fit(engine_for(), data(), steps=20, eval_dataset=data(4), progress=True)
        return shown.getvalue()

    first, second = two.run(train)
    assert re.search(r"20/20.* loss \d\.\d{4}, [\d,.]+ samples/s, 0:00:00 left", first) and not second
    assert "step 20, evaluation: loss" in first and ("\x1b[" in first) == terminal


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"dataset": data(0)}, "The dataset has 0 samples"),
        ({"dataset": Stream([])}, "The dataset gave no batch"),
        ({"eval_dataset": []}, "`eval_dataset` has 0 samples"),
        ({"eval_dataset": Stream([])}, "evaluation dataset gave no samples"),
        ({"loss_fn": lambda engine, batch: engine(batch[0])}, r"one value, but got shape \(2, 3\)"),
        ({"loss_fn": lambda engine, batch: None}, "one value, but got NoneType"),
        ({"loss_fn": lambda engine, batch: (classify(engine, batch), batch[0])}, r"must be \(loss, count\)"),
        ({"epochs": 1}, "one duration"),
        ({"steps": None}, "one duration"),
        ({"steps": 1.5}, "`steps` is 1.5"),
        ({"eval_every": 1}, "Pass `eval_dataset=`"),
        ({"batch_size": 4}, "train_batch_size"),
        ({"callbacks": [Callback]}, "is no callback"),
        ({"callbacks": [type("Mute", (Callback,), {"on_batch": lambda *_: None})()]}, "Mute.on_batch returned None"),
    ],
)
def test_bad_input_names_the_cause(two, options, says):
    def train(_rank):
        with pytest.raises(ZerofitError, match=says):
            zerofit.fit(
                engine_for(), **{"dataset": data(), "loss_fn": classify, "steps": 1, "progress": False} | options
            )
        return True

    assert all(two.run(train))


@pytest.mark.parametrize("after", [2, 5])
def test_a_resume_gives_each_of_two_calls_its_own_state(two, tmp_path, after):
    class Counting(zerofit.training.Callback):
        count = 0

        def on_step(self, run):
            self.count += 1

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    def attempt(*extra):
        engine = engine_for(checkpoint={"dir": str(tmp_path), "every_steps": 1, "auto_resume": True})
        dataset, second = data(), Counting()
        fit(engine, dataset, steps=2, callbacks=[Counting()])
        with contextlib.suppress(Interrupted):
            fit(engine, dataset, steps=7, callbacks=[second, *extra])
        return second.count

    assert two.run(lambda _: attempt(Interrupt(after))) == [after - 2] * 2
    assert two.run(lambda _: attempt()) == [5, 5]


def test_an_error_in_the_last_evaluation_does_not_cost_the_last_steps(one, tmp_path):
    def run(_rank):
        engine = engine_for(checkpoint={"dir": str(tmp_path), "every_steps": 2})
        with pytest.raises(ZeroDivisionError):
            fit(engine, data(), steps=3, eval_dataset=data(), eval_fn=lambda *_: 1 / 0)

    one.run(run)
    assert (tmp_path / "latest").read_text() == "global_step3"


def test_one_rank_can_stop_all_at_the_start(two):
    class Stopping(zerofit.training.Callback):
        def on_start(self, run):
            run.engine.rank and run.stop()

    assert two.run(lambda _: fit(engine_for(), data(), steps=2, callbacks=[Stopping()]).step) == [0, 0]


def test_an_optimizer_can_be_attached_as_a_state(one, tmp_path):
    def resume(_rank):
        engine, optimizers = engine_for(), [torch.optim.Adam([torch.zeros(1)], lr=lr) for lr in (0.5, 0.1)]
        for optimizer, call in zip(optimizers, (engine.save_checkpoint, engine.load_checkpoint), strict=True):
            engine.add_state("own", optimizer)
            call(tmp_path)
        return optimizers[1].param_groups[0]["lr"]

    assert one.run(resume) == [0.5]

"""Ranks and steps that were left half done. The oracle is a plain run that was never interrupted."""

import contextlib
import os
import signal
import sys
import time
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support.models import WIDTH, Block, Stack
from tests.support.parity import (
    Case,
    Turn,
    assert_same_bits,
    assert_same_weights,
    every_stage,
    sgd,
    squares,
    start_case,
    train_engine,
    train_plain,
)
from tests.support.ranks import DEVICE, after_task
from tests.support.saved_runs import collect_warnings, refusal
from tests.support.transports import TRANSPORTS
from zerofit import RankError, ZerofitError

CASE = Case(accumulation=2)


def handling(number, handler):
    after_task(contextlib.ExitStack()).callback(signal.signal, number, signal.signal(number, handler))


def ctrl_c(*_):
    signal.raise_signal(signal.SIGINT)


def fail(*_):
    raise ValueError("a bad sample")


def train_until(engine, case, where, action):
    """In the last micro-batch of the second step, `action` runs at `where`."""
    train_engine(engine, case, [0])
    for micro in range(case.accumulation):
        here = where if micro == case.accumulation - 1 else None
        block = engine.module.blocks[2]
        hooks = {
            "forward": block.register_forward_hook,
            "backward": block.register_full_backward_hook,
            "update": engine.optimizer.register_step_pre_hook,
        }
        with hooks[here](action) if here in hooks else contextlib.nullcontext():
            here == "before forward" and action()
            engine.backward(case.loss(engine, Turn(1, micro, engine.rank)))
            here == "before step" and action()
            engine.step()


def resumed(case, stage, rank, transport, folder):
    (engine := start_case(case, stage, rank, transport)).load_checkpoint(folder)
    return train_engine(engine, case, range(engine.global_steps, case.steps))


@every_stage
@pytest.mark.parametrize(
    "places",
    [
        ("backward", "backward"),
        ("forward", "backward"),
        ("backward", "before forward"),
        ("before step", "before forward"),
        ("before step", "before step"),
        ("update", "update"),
    ],
    ids="-".join,
)
def test_save_after_ctrl_c_resumes_as_if_there_was_none(two, transport, stage, places, tmp_path):
    def run(rank):
        handling(signal.SIGINT, signal.default_int_handler)
        engine = start_case(CASE, stage, rank, transport)
        try:
            train_until(engine, CASE, places[rank], ctrl_c)
        except KeyboardInterrupt:
            engine.save_checkpoint(tmp_path)
        return resumed(CASE, stage, rank, transport, tmp_path)

    assert_same_weights(two.run(run)[0], train_plain(CASE, 2))


@every_stage
@pytest.mark.parametrize("where", ["forward", "backward", "before step"])
@pytest.mark.parametrize("culprits", [{1}, {0, 1}])
def test_save_after_an_error_resumes_as_if_there_was_none(two, transport, stage, where, culprits, tmp_path):
    def run(rank):
        engine = start_case(CASE, stage, rank, transport)
        try:
            train_until(engine, CASE, where if rank in culprits else None, fail)
        except (ValueError, RankError):
            engine.save_checkpoint(tmp_path)
        return resumed(CASE, stage, rank, transport, tmp_path)

    assert_same_weights(two.run(run)[0], train_plain(CASE, 2))


@every_stage
def test_save_after_the_except_clause_while_a_rank_was_already_in_the_step(two, transport, stage, tmp_path):
    def run(rank):
        handling(signal.SIGINT, signal.default_int_handler)
        engine = start_case(Case(), stage, rank, transport)
        if rank == 0:
            engine.add_step_observer(lambda _: engine.global_steps == 1 and ctrl_c(), before=True)
        with contextlib.suppress(KeyboardInterrupt):
            train_until(engine, Case(), "before step" if rank else None, ctrl_c)
        engine.save_checkpoint(tmp_path)
        warnings = collect_warnings()
        weights = resumed(Case(), stage, rank, transport, tmp_path)
        assert rank or "saved between backward() and step()" in warnings[0]
        return weights

    assert_same_weights(two.run(run)[0], train_plain(Case(), 2))


def test_save_between_backward_and_step_serves_a_script_that_steps_first(two, transport, tmp_path):
    def run(rank):
        train_engine(engine := start_case(Case(), 3, rank, transport), Case(), [0])
        engine.backward(squares(engine, Turn(1, 0, rank)))
        engine.save_checkpoint(tmp_path)
        (engine := start_case(Case(), 3, rank, transport)).load_checkpoint(tmp_path)
        engine.step()
        return train_engine(engine, Case(), [2])

    assert_same_weights(two.run(run)[0], train_plain(Case(), 2))


class Dropping(Block):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.3)


def backward_fails(engine, folder):
    engine.module.blocks[1].register_full_backward_hook(fail)


def handler_saves_after(hook):
    def stop(engine, folder):
        def save_and_exit(*_):
            engine.save_checkpoint(folder)
            sys.exit()

        handling(signal.SIGTERM, save_and_exit)
        getattr(engine.module.blocks[1], hook(engine.rank))(lambda *_: signal.raise_signal(signal.SIGTERM))

    return stop


def saves_and_fails_after_resuming(engine, folder):
    engine.save_checkpoint(folder)
    engine.load_checkpoint(folder)
    fail()


STOPS = {
    "an error": backward_fails,
    "a signal in backward": handler_saves_after(lambda rank: "register_full_backward_hook"),
    "a signal at two places": handler_saves_after(
        lambda r: "register_full_backward_hook" if r else "register_forward_hook"
    ),
    "an error in the loaded step": saves_and_fails_after_resuming,
}


@pytest.mark.parametrize("stop", STOPS)
def test_loader_and_dropout_go_back_to_the_last_whole_step(two, tmp_path, stop):
    case = Case(partial(Stack, block=Dropping), accumulation=2, config={"train_micro_batch_size_per_gpu": 2})
    data = Turn(0, 0, 0).floats(24, WIDTH).cpu()

    def train(rank, folder, last_batch=None):
        (engine := start_case(case, 2, rank, TRANSPORTS[0])).load_checkpoint(folder)
        try:
            for index, batch in enumerate(engine.dataloader(data)):
                if index == last_batch:
                    STOPS[stop](engine, folder)
                engine.backward(engine(batch).square().mean())
                engine.step()
        except ValueError:
            engine.save_checkpoint(folder)
        return engine.full_state_dict()

    def run(rank):
        with contextlib.suppress(SystemExit):
            train(rank, tmp_path, last_batch=3)
        return train(rank, tmp_path), train(rank, tmp_path / "none")

    assert_same_bits(*two.run(run)[0])


def leave(*_):
    sys.exit()


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("micro_batch", [2, 3], ids=["between steps", "in mid-step"])
@pytest.mark.parametrize(
    ("where", "action"),
    [("sampling", ctrl_c), ("forward", ctrl_c), ("forward", fail), ("loss", leave), ("evaluation", leave)],
)
def test_random_draws_before_backward_are_made_again(two, transport, tmp_path, stage, micro_batch, where, action):
    case = Case(partial(Stack, block=Dropping), accumulation=2)

    def train(rank, folder, last=None):
        torch.manual_seed(rank)
        _, place = (engine := start_case(case, stage, rank, transport)).load_checkpoint(folder)
        try:
            for index in range(place["next"] if place else 0, 6):
                here = where if index == last else None
                here == "evaluation" and action()
                batch = torch.randn(2, WIDTH, device=engine.device)
                here == "sampling" and action()
                here == "forward" and engine.module.blocks[2].register_forward_hook(action)
                output = engine(batch)
                here == "loss" and action()
                engine.backward(output.square().mean())
                engine.step()
                if where == "evaluation":  # its draws are over, and are not made again
                    with torch.no_grad():
                        engine(batch)
        except (KeyboardInterrupt, SystemExit, ValueError, RankError):
            engine.save_checkpoint(folder, client_state={"next": index})
        return engine.full_state_dict()

    def run(rank):
        handling(signal.SIGINT, signal.default_int_handler)
        train(rank, tmp_path, last=micro_batch)
        return train(rank, tmp_path), train(rank, tmp_path / "none")

    assert_same_weights(*two.run(run)[0])


def test_script_that_notes_its_micro_batch_keeps_the_gradient_so_far(two, tmp_path):
    def run(rank):
        engine = start_case(CASE, 2, rank, TRANSPORTS[0])
        try:
            train_until(engine, CASE, "before forward", fail)
        except ValueError:
            engine.save_checkpoint(tmp_path, client_state={"next": 1})
        _, place = (engine := start_case(CASE, 2, rank, TRANSPORTS[0])).load_checkpoint(tmp_path)
        engine.backward(squares(engine, Turn(1, place["next"], rank)))
        engine.step()
        return train_engine(engine, CASE, [2])

    assert_same_weights(two.run(run)[0], train_plain(CASE, 2))


@every_stage
def test_a_handler_that_saves_runs_only_when_the_update_is_whole(two, transport, stage, tmp_path):
    def run(rank):
        engine = start_case(CASE, stage, rank, transport)
        handling(signal.SIGTERM, lambda *_: engine.save_checkpoint(tmp_path))
        train_until(engine, CASE, "update", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert (tmp_path / "global_step2").exists()
        return resumed(CASE, stage, rank, transport, tmp_path)

    assert_same_weights(two.run(run)[0], train_plain(CASE, 2))


def test_second_ctrl_c_does_not_wait(one):
    where = "backward" if DEVICE == "cpu" else "update"  # Python handles no signal while a GPU's backward pass runs

    def run(rank):
        handling(signal.SIGINT, signal.default_int_handler)
        reached = []
        with pytest.raises(KeyboardInterrupt):
            action = lambda *_: [reached.append(ctrl_c()) for _ in range(3)]  # noqa: E731
            train_until(start_case(CASE, 3, rank, TRANSPORTS[0]), CASE, where, action)
        assert len(reached) == 1 and signal.getsignal(signal.SIGINT) is signal.default_int_handler

    one.run(run)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("optimizer", [torch.optim.RMSprop, torch.optim.Adafactor])
def test_update_that_failed_on_one_rank_does_not_replace_a_checkpoint(two, transport, stage, optimizer, tmp_path):
    def run(rank):
        engine = start_case(Case(optimizer=optimizer), stage, rank, transport)
        engine.save_checkpoint(tmp_path)
        engine.optimizer.param_groups[0]["lr"] = None if rank else 0.1
        try:
            train_engine(engine, Case())
        except (TypeError, RankError):
            assert "on rank 1 an error interrupted an update" in refusal(engine.save_checkpoint, tmp_path)
        engine.load_checkpoint(tmp_path)
        engine.save_checkpoint(tmp_path)
        return engine.full_state_dict()

    assert_same_bits(two.run(run)[0], Case().build().cpu().state_dict())


@every_stage
def test_step_after_a_backward_that_one_rank_cut_short_is_refused(two, transport, stage):
    def run(rank):
        engine = start_case(Case(), stage, rank, transport)
        with pytest.raises((ValueError, RankError)):
            train_until(engine, Case(), "backward" if rank else None, fail)
        with pytest.raises(ZerofitError, match=r"cut a backward pass short.* engine.zero_grad\(\) on every rank"):
            train_engine(engine, Case(), [1])
        engine.optimizer.zero_grad()
        return train_engine(engine, Case(), [1, 2])

    assert_same_weights(two.run(run)[0], train_plain(Case(), 2))


DROPS = {
    "engine": lambda engine: engine.zero_grad(),
    "module": lambda engine: engine.module.zero_grad(set_to_none=False),
    "one gradient": lambda engine: setattr(engine.module.head.bias, "grad", None),
    "assigned": lambda engine: setattr(engine.module.head.bias, "grad", torch.ones(3)),
}


@every_stage
@pytest.mark.parametrize("drop", DROPS)
def test_dropping_a_summed_gradient_on_one_rank_is_refused(two, transport, stage, drop):
    def run(rank):
        engine = start_case(Case(), stage, rank, transport)
        engine.backward(squares(engine, Turn(7, 0, rank)))
        if rank == 1:
            DROPS[drop](engine)
        for call in (partial(engine.full_tensor, "head.bias", "gradient"), engine.step):
            with pytest.raises(ZerofitError, match=r"Rank 0 and rank 1 differ in where they called zero_grad\(\)"):
                call()
        engine.zero_grad()
        return train_engine(engine, Case())

    assert_same_weights(two.run(run)[0], train_plain(Case(), 2))


@pytest.mark.parametrize("stage", [0, 1])
def test_one_rank_may_drop_what_has_not_been_summed(two, transport, stage):
    def run(rank):
        engine = start_case(CASE, stage, rank, transport)
        for micro in range(2):
            engine.backward(squares(engine, Turn(0, micro, rank)))
            if (micro, rank) == (0, 1):
                engine.zero_grad()
            engine.step()
        return engine.full_state_dict()

    without = CASE.but(steps=1, loss=lambda model, turn: [] if turn == Turn(0, 0, 1) else squares(model, turn))
    assert_same_weights(two.run(run)[0], train_plain(without, 2))


def test_groups_that_reduce_differently_may_all_drop(four):
    case = Case(config={"zero_optimization": {"shard_size": 2}})

    def run(rank):
        engine = start_case(case, 2, rank, TRANSPORTS[0])
        engine.backward(squares(engine, Turn(7, 0, rank)) if rank < 2 else engine.module.head(torch.ones(WIDTH)).sum())
        engine.zero_grad()
        return train_engine(engine, case)

    assert_same_weights(four.run(run)[0], train_plain(case, 4))


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 3])
def test_ctrl_c_at_any_moment(three, stage, tmp_path):
    case = Case(optimizer=sgd, steps=12)

    def run(rank):
        handling(signal.SIGINT, signal.default_int_handler)
        handling(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
        engine, results = start_case(case, stage, rank, TRANSPORTS[0]), []
        engine.save_checkpoint(tmp_path, "start")
        for trial in range(12):
            engine.load_checkpoint(tmp_path, "start")
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.002 + 0.0047 * trial + 0.0013 * rank)
                train_engine(engine, case)
                time.sleep(5)
            except (KeyboardInterrupt, RankError):
                signal.setitimer(signal.ITIMER_REAL, 0)
                engine.save_checkpoint(tmp_path, "stopped")
            engine.load_checkpoint(tmp_path, "stopped")
            results.append(train_engine(engine, case, range(engine.global_steps, case.steps)))
        return results

    for weights in three.run(run)[0]:
        assert_same_weights(weights, train_plain(case, 3))

from unittest import mock

import pytest
import torch
from torch import nn

from tests.support.models import Block, Stack
from tests.support.parity import (
    Case,
    Turn,
    assert_same_bits,
    assert_same_weights,
    every_stage,
    start_case,
    train_plain,
    weights_of,
)
from tests.support.ranks import after_task, start
from tests.support.transports import BOTH_KINDS, use_transport
from zerofit import ConfigError, ZerofitError
from zerofit.zero.storage.pool import Pool

SHARE = 7


def automatic(ranks, **more):
    return {"train_batch_size": SHARE * ranks, "train_micro_batch_size_per_gpu": "auto", **more}


def squares(model, x):
    return model(x).square().mean()


def whole_share(model, turn):
    return squares(model, turn.floats(SHARE, 7))


def run_out(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def short_of_memory(place, is_short):
    """A loss function that runs out of memory at that place whenever `is_short(micro_batch)`."""

    def loss_fn(engine, x):
        def in_backward(_block, _args, output):
            output.register_hook(run_out)

        short, block = is_short(x), engine.module.blocks[2]
        if short and place == "before the forward":
            run_out()
        hook = {"in forward": run_out, "in backward": in_backward}.get(place) if short else None
        with block.register_forward_hook(hook or (lambda *_: None)):
            loss = squares(engine, x)
        if short and place == "in the loss":
            torch.empty(2**60, dtype=torch.uint8)  # the allocator's own error
        return loss

    return loss_fn


@every_stage
@pytest.mark.parametrize("place", ["before the forward", "in forward", "in the loss", "in backward"])
def test_update_is_the_undisturbed_one_wherever_a_rank_runs_out(three, stage, transport, place):
    case = Case(loss=whole_share, steps=4, clip=0.5, config=automatic(3))
    # By step, the most that each rank can take. Rank 0 fails in a later micro-batch, when gradients are under way.
    room = {0: [7, 4, 7], 1: [7, 7, 7], 2: [7, 7, 7], 3: [7, 1, 3]}

    def run(rank):
        engine, sizes = start_case(case, stage, rank, transport), []
        for step in range(case.steps):

            def is_short(x, step=step):
                return len(x) > room[step][rank] or (step, rank, len(x)) == (2, 0, 3)

            engine.train_batch(Turn(step, 0, rank).floats(SHARE, 7), short_of_memory(place, is_short))
            sizes.append((engine.train_micro_batch_size_per_gpu(), engine.gradient_accumulation_steps()))
        assert (engine.global_steps, engine.train_batch_size()) == (4, 21)
        return sizes, weights_of(engine.module, engine.full_state_dict())

    for sizes, weights in three.run(run):
        assert sizes == [(4, 2), (4, 2), (2, 4), (1, 7)]
        assert_same_weights(weights, train_plain(case, 3))


@pytest.mark.parametrize("precision", [{}, {"fp16": {"enabled": True, "loss_scale": 4, "auto_cast": True}}])
def test_failed_attempt_leaves_no_trace_in_dropout_or_batch_statistics(two, precision):
    def model():
        return Stack(block=lambda: nn.Sequential(Block(), nn.Dropout(0.3), nn.BatchNorm1d(7)))

    def run(rank, config, room):
        engine = start_case(Case(model, config={**config, **precision}), 3, rank, BOTH_KINDS[0])
        loss_fn = short_of_memory("in backward", lambda x: rank == 1 and len(x) > room)
        engine.train_batch(Turn(0, 0, rank).floats(8, 7), loss_fn)
        return engine.full_state_dict()

    sizes = {"train_batch_size": 16, "gradient_accumulation_steps": 1}
    disturbed = two.run(lambda rank: run(rank, sizes | {"train_micro_batch_size_per_gpu": "auto"}, 4))
    assert_same_bits(disturbed, two.run(lambda rank: run(rank, sizes | {"gradient_accumulation_steps": 2}, 8)))


@pytest.mark.parametrize("stage", [0, 3])
def test_sample_that_does_not_fit_is_an_error_on_all_ranks(two, stage):
    def run(rank):
        engine = start_case(Case(config=automatic(2)), stage, rank, BOTH_KINDS[0])
        with pytest.raises(ZerofitError, match=r"micro-batch of 1 does not fit.*activation_checkpointing.*2.00 GiB"):
            engine.train_batch(torch.ones(SHARE, 7), short_of_memory("in forward", lambda _: rank == 1))
        return engine.global_steps

    assert two.run(run) == [0, 0]


def _assign(model):
    model.head.bias.grad = torch.full_like(model.head.bias, 0.25)


EDITS = {
    "clip": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "add": lambda model: model.first.bias.grad.add_(0.25),
    "assign": _assign,
}


@every_stage
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("stages", [1, 2])
def test_observer_before_the_step_has_the_mean_gradient_and_not_the_weighted_sum(two, stage, edit, stages):
    case = Case(config={"pipeline": {"stages": stages}}, accumulation=2)
    batches = [[Turn(step, 0, rank).floats(4 + 2 * rank, 7) for rank in range(2 // stages)] for step in range(2)]

    def run(rank):
        engine, seen = start_case(case, stage, rank, BOTH_KINDS[0]), []
        engine.add_step_observer(lambda _: EDITS[edit](engine.module), before=True)
        engine.add_step_observer(lambda _: seen.append(engine.full_tensor("first.bias", "gradient").cpu()), before=True)
        for shares in batches:
            engine.train_batch(shares[engine.data_parallel_rank], lambda engine, x: (squares(engine, x), 5 * len(x)))
        return seen, weights_of(engine.module, engine.full_state_dict())

    model, seen = case.build(), []
    optimizer = case.optimizer(model.parameters())
    for shares in batches:
        squares(model, torch.cat(shares)).backward()
        EDITS[edit](model)
        seen.append(model.first.bias.grad.cpu())
        optimizer.step(), optimizer.zero_grad()
    assert_same_weights(two.run(run)[0], (seen, weights_of(model, model.state_dict())))


@every_stage
def test_observer_on_one_rank_alone_reads_the_mean_gradient_of_a_batch(two, stage):
    def run(rank):
        engine, seen = start_case(Case(accumulation=2), stage, rank, BOTH_KINDS[0]), []
        if rank == 1:
            engine.add_step_observer(lambda _: seen.append(engine.module.first.bias.grad.clone().cpu()), before=True)
        engine.train_batch(None if rank else Turn(0, 0, 0).floats(5, 7), squares)
        return seen

    squares(model := Case().build(), Turn(0, 0, 0).floats(5, 7)).backward()
    assert_same_weights(two.run(run)[1], [model.first.bias.grad.cpu()])


def test_other_errors_are_not_retried(two):
    def run(rank):
        engine, calls = start_case(Case(config=automatic(2)), 3, rank, BOTH_KINDS[0]), []
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            engine.train_batch(torch.ones(SHARE, 7 + rank), lambda engine, x: calls.append(x) or squares(engine, x))
        return len(calls)

    assert two.run(run) == [1, 1]


def test_running_out_in_the_middle_of_a_collective_stops_all_ranks_at_once(two):
    def run(rank):
        engine = start_case(Case(config=automatic(2)), 3, rank, "pairwise")
        if rank == 1:
            after_task(mock.patch.object(Pool, "take", run_out))
        engine.train_batch(torch.ones(SHARE, 7), squares)

    first, second = two.attempt(run)
    assert first.type == "RankError" and "Rank 1 stopped after this error: OutOfMemoryError" in first.message
    assert second.type == "OutOfMemoryError"


def test_loader_gives_whole_shares_and_a_loop_of_ones_own_cannot_miscount_them(one):
    def run(rank):
        config = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": 2}
        engine = start(Stack(), config | {"optimizer": {"type": "SGD"}})
        batch, sizes = next(iter(engine.dataloader(torch.ones(16, 7)))), []
        engine.train_batch(batch, lambda engine, x: sizes.append(len(x)) or squares(engine, x))
        with pytest.raises(ConfigError, match=r"is for engine.train_batch\(\)"):
            engine.backward(squares(engine, batch))
        return sizes

    assert one.run(run) == [[4, 4]]


@pytest.mark.parametrize(
    ("free_mib", "zero", "stage"),
    [([40, 40], {}, 0), ([40, 26], {}, 1), ([23, 40], {}, 2), ([40, 21], {}, 3), ([40, 40], {"cpu_offload": True}, 1)],
)
def test_stage_auto_is_the_lowest_that_fits_on_every_rank(two, free_mib, zero, stage):
    def run(rank):
        # 2M parameters take 32, 24, 20 and 16 MiB at the four stages, and the pool a little more.
        after_task(
            mock.patch(
                "zerofit.engine.build.capacity.Capacity.__init__",
                _capacity_of(free_mib[rank] * 2**20 - 2**21 * (stage > 1)),
            )
        )
        layers = nn.ModuleList(nn.Linear(256, 256, bias=False) for _ in range(32))
        config = {"zero_optimization": {"stage": "auto", **zero}, "communication": use_transport(BOTH_KINDS[0])}
        engine = start(nn.ModuleDict({"layers": layers}), config | {"optimizer": {"type": "AdamW"}})
        return engine.config.zero_optimization.stage

    assert two.run(run) == [stage] * 2


def _capacity_of(size):
    def fill(room, *_):
        vars(room).update(device=size, host=2**40, disk=None, neighbours=1)

    return fill

"""Models with collectives of their own, on ranks that take different paths. The oracle has all ranks' batches."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_reduce

from tests.support.models import WIDTH, Stack
from tests.support.parity import (
    Case,
    Turn,
    assert_same_weights,
    every_stage,
    squares,
    start_case,
    train_engine,
    train_plain,
)
from tests.support.ranks import after_task
from tests.support.transports import TRANSPORTS
from zerofit import RankError
from zerofit.comm.ordering import exchange
from zerofit.zero.unit import Unit

pytestmark = pytest.mark.filterwarnings("ignore")


class Sum(torch.autograd.Function):
    """Over a group, by some collective. Its gradient is a sum too."""

    @staticmethod
    def forward(context, tensor, add_up):
        context.add_up = add_up
        return add_up(tensor.cpu().clone()).to(tensor.device)

    @staticmethod
    def backward(context, gradient):
        return Sum.apply(gradient, context.add_up), None


def by_gathering(tensor, group):
    dist.all_gather(parts := [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))], tensor, group)
    return sum(parts)


def by_objects(tensor, group):
    dist.barrier(group)
    dist.all_gather_object(parts := [None] * dist.get_world_size(group), tensor, group)
    return sum(parts)


def without_blocking(tensor, group):
    dist.all_reduce(tensor, group=group, async_op=True).wait()
    return tensor


def functional(tensor, group):
    return dist._functional_collectives.all_reduce(tensor, "sum", group or dist.group.WORLD).wait()


SUMS = {
    "all_reduce": lambda tensor, group: all_reduce(tensor, group=group or dist.group.WORLD),
    **{
        each.__name__: lambda tensor, group, each=each: Sum.apply(tensor, partial(each, group=group))
        for each in (by_gathering, by_objects, without_blocking, functional)
    },
}
PATHS = {
    "skips before": lambda turn: ([0, 1] if turn.rank else [0], [2], [3]),
    "skips after": lambda turn: ([0], [1], [] if turn.rank == 1 else [2, 3]),
    "skips between, by step": lambda turn: ([0], [1, 2][: (turn.rank + turn.step // 2) % 3], [3]),
    "other orders": lambda turn: [[(at + turn.rank) % 4] for at in range(3)],
    "the same": lambda turn: ([0], [1, 2], [3]),
}


def stretch(stack, x, blocks):
    for index in blocks:
        x = stack.blocks[index](x)
    return x


def centred(path, add_up, groups=None, **options):
    """Between stretches of blocks, each rank subtracts the mean of its group. Gives that, and its oracle."""

    def run(stack, x, turn):
        *firsts, last = path(turn)
        for blocks in firsts:
            x = stretch(stack, x, blocks)
            group = groups and made[turn.rank]
            x = x - add_up(x.mean(0), group) / dist.get_world_size(group)
        return stretch(stack, x, last)

    def make_groups(_model, step):
        for ranks in groups if groups and not step else ():
            made.update(dict.fromkeys(ranks, dist.new_group(ranks)))

    def all_batches(model, turn, size):
        turns = [Turn(turn.step, turn.micro, rank) for rank in range(size)]
        hidden = [model.first(each.floats(4, WIDTH)) for each in turns]
        for part in range(3):
            hidden = [stretch(model, x, path(each)[part]) for x, each in zip(hidden, turns, strict=True)]
            for ranks in (groups or [range(size)]) if part < 2 else ():
                mean = sum(hidden[rank].mean(0) for rank in ranks) / len(ranks)
                hidden = [x - mean if rank in ranks else x for rank, x in enumerate(hidden)]
        return sum(model.head(x).square().mean() for x in hidden) / size

    made = {}
    loss = lambda model, turn: model(turn.floats(4, WIDTH), turn).square().mean()  # noqa: E731
    case = Case(partial(Stack, run), loss, before_step=make_groups, steps=5, **options)
    return case, lambda size: train_plain(
        case.but(loss=partial(all_batches, size=size), before_step=Case.before_step), 1
    )


def assert_matches(ranks, case, oracle, stage, transport):
    for weights in ranks.run(lambda rank: train_engine(start_case(case, stage, rank, transport), case)):
        assert_same_weights(weights, oracle(ranks.size))


@every_stage
@pytest.mark.parametrize("path", PATHS)
def test_ranks_that_skip_blocks_around_an_all_reduce_match(three, transport, stage, path):
    assert_matches(three, *centred(PATHS[path], SUMS["all_reduce"], accumulation=2), stage, transport)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("kind", list(SUMS)[1:])
def test_other_collectives_match(two, stage, kind):
    assert_matches(two, *centred(PATHS["skips between, by step"], SUMS[kind]), stage, TRANSPORTS[0])


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("shard_size", [2, 4])
@pytest.mark.parametrize("groups", [[[0, 1], [2, 3]], [[0, 1, 3], [2]], None])
def test_collectives_of_smaller_groups_and_hybrid_sharding_match(four, stage, shard_size, groups):
    config = {"zero_optimization": {"shard_size": shard_size}}
    case, oracle = centred(PATHS["skips between, by step"], SUMS["all_reduce"], groups, config=config)
    assert_matches(four, case, oracle, stage, TRANSPORTS[0])


def test_steady_pass_talks_once_at_a_collective_and_prefetches_across_it(two):
    case, _ = centred(PATHS["the same"], SUMS["all_reduce"])

    def run(rank):
        train_engine(engine := start_case(case, 3, rank, TRANSPORTS[0]), case)
        events, talk, gather = [], exchange.all_gather, Unit.unshard
        after_task(mock.patch.object(exchange, "all_gather", lambda *given: events.append("talk") or talk(*given)))
        after_task(mock.patch.object(Unit, "unshard", lambda unit: events.append(unit.index) or gather(unit)))
        case.loss(engine, Turn(5, 0, rank))
        return events

    assert two.run(run)[0] == ["talk", 0, 1, 2, "talk", 3, 4, "talk", "talk"]


def with_all_reduce(before):
    def run(stack, x, turn):
        x = stack.blocks[0](x)
        if before(turn):
            dist.all_reduce(torch.ones(1, device="cpu"))
        return stack.blocks[1](x)

    return Case(partial(Stack, run), lambda model, turn: model(turn.floats(4, WIDTH), turn).mean())


@pytest.mark.parametrize(
    ("before", "message"),
    [
        (lambda turn: turn.rank, r"Rank 1 is in your own all_reduce while rank 0 is in engine.step"),
        (lambda turn: 1 / turn.rank, "division by zero"),
    ],
)
def test_rank_that_skips_the_collective_or_fails_before_it_is_named_at_once(two, before, message):
    def run(rank):
        engine = start_case(with_all_reduce(before), 3, rank, TRANSPORTS[0])
        with pytest.raises((RankError, ZeroDivisionError), match=message):
            train_engine(engine, with_all_reduce(before))
        engine.full_state_dict()

    two.run(run)


@every_stage
def test_ranks_evaluate_different_numbers_of_batches_and_then_add_up(three, transport, stage):
    def run(rank):
        engine, total = start_case(Case(), stage, rank, transport), torch.zeros((), device="cpu")
        for epoch in range(2):
            with torch.no_grad():
                total += sum(squares(engine, Turn(batch, 0, rank)).cpu() for batch in range((rank + epoch) % 3))
            dist.all_reduce(total)
        return total

    model, expected = Case().build(), 0
    for epoch in range(2):
        turns = [Turn(batch, 0, rank) for rank in range(3) for batch in range((rank + epoch) % 3)]
        expected = 3 * expected + sum(squares(model, turn).detach().cpu() for turn in turns)
    assert_same_weights(three.run(run), [expected] * 3)


@every_stage
def test_contrastive_loss_on_towers_that_the_script_calls_and_one_rank_skips(two, transport, stage):
    def embed(model, turn):
        text = model.blocks[0](turn.floats(4, WIDTH))
        return text + model.blocks[2](model.blocks[1](text)) if turn.rank == turn.step % 2 else text

    def sharded(model, turn):
        mine = embed(model, turn)
        return (mine @ Sum.apply(mine, partial(by_gathering, group=None)).T).tanh().mean()

    def plain(model, turn):
        both = [embed(model, Turn(turn.step, 0, rank)) for rank in range(2)]
        return sum((each @ sum(both).T).tanh().mean() for each in both) / 2

    assert_matches(two, Case(loss=sharded), lambda _: train_plain(Case(loss=plain), 1), stage, transport)


def test_engine_call_on_one_rank_while_the_others_wait_at_a_barrier_is_named_at_once(two):
    def run(rank):
        engine = start_case(Case(), 3, rank, TRANSPORTS[0])
        with pytest.raises(RankError, match=r"Rank 1 is in your own barrier while rank 0 is in engine.full_state_dict"):
            dist.barrier() if rank else engine.full_state_dict()

    two.run(run)


def test_a_barrier_keeps_its_own_deadline_and_other_threads_are_left_alone(two):
    def run(rank):
        link = start_case(Case(), 3, rank, TRANSPORTS[0])._model().world.link
        link.timeout = timedelta(milliseconds=1)
        time.sleep(0.2 * rank)
        dist.barrier()
        talk = after_task(mock.patch.object(exchange, "all_gather"))
        with ThreadPoolExecutor(1) as pool:
            pool.submit(dist.barrier).result()
        talk.assert_not_called()

    two.run(run)


@every_stage
def test_rank_that_fails_can_save_while_the_others_add_up_their_losses(two, transport, stage, tmp_path):
    def run(rank):
        train_engine(engine := start_case(Case(), stage, rank, transport), Case(), [0])
        try:
            dist.all_reduce(torch.tensor(1 / rank, device="cpu"))
        except (ZeroDivisionError, RankError):
            engine.save_checkpoint(tmp_path)

    two.run(run)
    assert (tmp_path / "global_step1/manifest.json").exists()


@pytest.mark.parametrize("stage", [0, 2])
def test_rank_without_a_batch_may_make_the_collective_of_the_others_backward(two, stage):
    def loss(model, turn):
        join = lambda *_: (dist.is_initialized() and dist.all_reduce(torch.ones(1, device="cpu"))) or None  # noqa: E731
        if turn.rank:
            return join() or []
        (own := squares(model, turn)).register_hook(join)
        return own

    assert_matches(two, Case(loss=loss), partial(train_plain, Case(loss=loss)), stage, TRANSPORTS[0])

"""How often stage 3 gathers a unit, and what `unsharded_units` saves."""

from collections import Counter
from unittest import mock

import pytest

from tests.integrations.test_transformers import language, llama
from tests.support.parity import (
    Case,
    Turn,
    assert_matches,
    assert_same_bits,
    assert_same_weights,
    start_case,
    train_engine,
    train_plain,
    train_sharded,
)
from tests.support.ranks import DEVICE, after_task
from tests.support.tiers import offloading, play_a_gpu
from tests.support.transports import LATE
from tests.zero import test_diverging_ranks
from tests.zero.params import test_autograd
from zerofit.zero.plan.traffic import traffic_of
from zerofit.zero.storage.pool import Pool
from zerofit.zero.unit import Unit

RECOMPUTED = {"activation_checkpointing": {"enabled": True}}


def keeping(case, units):
    return case.but(config=case.config | {"zero_optimization": {"unsharded_units": units}})


@pytest.mark.parametrize("config", [{}, RECOMPUTED], ids=["plain", "recomputed"])
@pytest.mark.parametrize(
    ("units", "accumulation", "expected"),
    [
        (0, 1, [1, 2, 2, 1]),
        (0, 3, [1, 4, 6, 3]),
        (1, 1, [1, 2, 1, 1]),
        (1, 3, [1, 4, 3, 1]),
        (2, 3, [1, 1, 1, 1]),
        (99, 3, [1, 1, 1, 1]),
    ],
)
def test_gathers_in_a_step_are_those_of_the_plan(two, units, accumulation, expected, config):
    """Of the root and three blocks."""
    case = keeping(Case(llama, language, accumulation=accumulation, config=config), units)

    def count(rank):
        train_engine(engine := start_case(case, 3, rank, LATE), case)
        unshard = after_task(mock.patch.object(Unit, "unshard", autospec=True, side_effect=Unit.unshard))
        allocate = after_task(mock.patch.object(Pool, "_allocate", autospec=True, side_effect=Pool._allocate))
        for _ in range(accumulation):
            engine.backward(language(engine, Turn(0, 0, rank)))
            engine.step()
        gathered = [call.args[0] for call in unshard.mock_calls]
        planned = traffic_of(engine._model().plan, {}, has_host_tier=False).in_a_step("gather", accumulation)
        assert planned == sum(flat.weights.store.nbytes for unit in gathered for flat in unit.flats)
        if DEVICE == "cpu":
            (pool,) = (row for row in engine.memory_report().rows if row.kind == "pool")
            assert pool.planned == pool.measured and not allocate.called
        return [count for _, count in sorted(Counter(unit.index for unit in gathered).items())]

    assert two.run(count) == [expected] * 2


@pytest.mark.parametrize("units", [1, 3])
def test_blocks_that_stay_do_not_change_a_bit(several, transport, units):
    case = Case(accumulation=2, clip=0.25)
    assert_same_bits(
        train_sharded(several, keeping(case, units), 3, transport), train_sharded(several, case, 3, transport)
    )


UNUSUAL = {
    **{name: test_diverging_ranks.CASES[name] for name in ("each rank another block, by step", "opposite orders")},
    **{
        name: test_autograd.CASES[name]
        for name in (
            "forward clamps through .data",
            "view of a weight kept across steps",
            "two forwards, two backwards in reverse",
            "block used twice under checkpointing, reentrant=True",
        )
    },
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_models_match_with_blocks_that_stay(several, name):
    assert_matches(several, keeping(UNUSUAL[name], 2), 3, LATE)


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_models_match_where_torch_cannot_swap_memory(two, name):
    def train(rank):
        after_task(mock.patch("zerofit.torch_internals.CAN_SWAP_MEMORY", False))
        return train_engine(start_case(UNUSUAL[name], 3, rank, LATE), UNUSUAL[name])

    assert_same_weights(two.run(train)[0], train_plain(UNUSUAL[name], 2))


@pytest.mark.parametrize("tier", ["cpu", "nvme"])
def test_blocks_stay_under_offload_and_through_a_checkpoint(two, tmp_path, tier):
    case = Case(accumulation=2, steps=4)

    def train(rank):
        play_a_gpu()
        staying = case.but(config=offloading(tier, tier, tmp_path, unsharded_units=2))
        train_engine(engine := start_case(staying, 3, rank, LATE), case, [0, 1])
        engine.save_checkpoint(tmp_path / "saved")
        train_engine(engine, case, [0])
        engine(Turn(0, 0, 0).floats(4, 7))  # the blocks that stay now hold other weights than the saved
        engine.load_checkpoint(tmp_path / "saved")
        return train_engine(engine, case, [2, 3])

    assert_same_weights(two.run(train)[0], train_plain(case, 2))

"""The order of a unit's verbs, as the debug log shows it, and the hook around its gather."""

import contextlib
import functools
import io
import os
from unittest import mock

import pytest

from tests.support.models import Stack
from tests.support.parity import Case, assert_same_weights, start_case, train_engine, train_plain
from tests.support.ranks import after_task
from tests.support.transports import BOTH_KINDS
from zerofit.zero.build import ModelBuilder

CASE = Case(functools.partial(Stack, depth=3))


def log_of_third_step(rank, stage, switch="1"):
    after_task(mock.patch.dict(os.environ, ZEROFIT_DEBUG=switch))
    engine = start_case(CASE, stage, rank, BOTH_KINDS[0])
    with contextlib.redirect_stderr(io.StringIO()):
        train_engine(engine, CASE, steps=[0, 1])
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        train_engine(engine, CASE, steps=[2])
    return stderr.getvalue().splitlines()


def events_of(unit, lines):
    return [line.partition(f": {unit}: ")[2] for line in lines if f": {unit}: " in line]


def test_debug_log_shows_each_units_step_on_each_rank(two):
    in_a_pass, reduction = ["gather started", "unsharded"], ["reduction started", "reduced"]
    for rank, lines in enumerate(two.run(lambda rank: log_of_third_step(rank, 3))):
        assert all(line.startswith(f"zerofit debug: rank {rank}, engine 1: ") for line in lines)
        middle = [*in_a_pass, "resharded", *in_a_pass, "reduction started", "resharded", "reduced", "updated"]
        assert events_of("blocks.1", lines) == middle
        assert events_of("blocks.2", lines) == [*in_a_pass, "reduction started", "resharded", "reduced", "updated"]
        assert events_of("the root unit", lines) == [*in_a_pass, *reduction, "resharded", "updated"]
        bare = [line.split(": ", 2)[2] for line in lines]
        assert bare.index("blocks.1: gather started") < bare.index("blocks.0: unsharded")  # a prefetch


def test_debug_log_at_stage_2_has_one_gather_after_the_update(two):
    lines, _ = two.run(lambda rank: log_of_third_step(rank, 2))
    expected = ["reduction started", "reduced", "updated", "gather of the new weights started"]
    assert events_of("blocks.1", lines) == expected


def test_debug_log_is_off_unless_asked_for(one):
    assert one.run(lambda rank: log_of_third_step(rank, 3, switch="0")) == [[]]


class TravelsReversed:
    """A form that is exact, and useless to a rank that skips either half of the hook."""

    def __init__(self):
        self.calls = 0

    def before_gather(self, flat, shard):
        rows = shard.new_empty(flat.layout.ranks, len(shard))
        rows[flat.transport.link.rank] = shard.flip(0)
        return rows

    def after_gather(self, flat, rows, shards):
        self.calls += 1
        shards.copy_(rows.flip(1))


@pytest.mark.parametrize("tier", ["none", "nvme"])
def test_weights_that_travel_through_a_hook_train_like_plain_pytorch(two, tier, tmp_path):
    offload = {"offload_param": {"device": tier, "nvme_path": str(tmp_path)}} if tier == "nvme" else {}
    case = CASE.but(config={"zero_optimization": offload})

    def run(rank):
        after_task(mock.patch.object(ModelBuilder, "gather_hook_for", return_value=(hook := TravelsReversed())))
        return train_engine(start_case(case, 3, rank, BOTH_KINDS[0]), case), hook.calls

    for weights, calls in two.run(run):
        assert_same_weights(weights, train_plain(case, 2))
        assert calls == case.steps * 6  # three blocks and the root in forward, and two blocks again in backward

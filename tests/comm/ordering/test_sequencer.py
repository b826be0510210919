"""The sequencer alone: no model and no processes. Ranks are threads, and a collective is a line in a log."""

import contextlib
import queue
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zerofit import RankError
from zerofit.comm.ordering import exchange
from zerofit.comm.ordering.control import Control
from zerofit.comm.ordering.sequencer import CallKey, Needs, Sequencer

UNITS = 4
PARTITIONS = [[[0]], [[0, 1]], [[0, 1, 2]], [[0, 1], [2, 3]], [[0, 2], [1, 3]], [[0], [1]]]
FAIL = ("fail", 0)


class QueueLink:
    failure = blaming = None

    def __init__(self, rank, size, queues):
        self.rank, self.size, self._queues = rank, size, queues
        self.record_error, self.abort_after = mock.Mock(), mock.Mock()

    def post(self, sends, receives, tag, activity):
        for peer, tensor in sends:
            self._queues[self.rank, peer].put(tensor.clone())
        return list(receives)

    def wait(self, pending, activity):
        for peer, tensor in pending:
            tensor.copy_(self._queues[peer, self.rank].get(timeout=20))  # a hang is queue.Empty


class Collective:
    activity = "a test"

    def __init__(self, name, prefetch_depth, log):
        self.name, self.prefetch_depth, self._log = name, prefetch_depth, log
        self.has_arrived = self.has_gradient = False

    def issue(self, wanted):
        self._log.append(self.name)
        self.has_arrived = True
        self.has_gradient &= not wanted  # a rank that only serves a reduction keeps its gradient

    def is_due(self):
        return self.has_gradient if self.prefetch_depth is None else not self.has_arrived

    def finish(self):
        self.has_arrived = False


class Rank:
    def __init__(self, link, group, prefetch_depth):
        self.rank, self.link, self.log = link.rank, link, []
        self.sequencer = Sequencer(link)
        self.sequencer.set_needs(1, Needs(exchanges_intents=True, group=tuple(group)))
        self.control = Control(self.sequencer)
        names = [(kind, unit) for kind in ("gather", "reduce") for unit in range(UNITS)]
        self._collectives = {n: Collective(n, prefetch_depth if n[0] == "gather" else None, self.log) for n in names}
        self._numbers = {name: self.sequencer.register(each) for name, each in self._collectives.items()}

    def walk(self, path, key="pass"):
        """One call. "have" is a gather that this rank does not need."""
        with self.sequencer.call(CallKey(key, "")):
            for kind, unit in path:
                if kind == "fail":
                    raise ValueError(f"rank {self.rank} gave up")
                name = ("gather" if kind == "have" else kind, unit)
                collective = self._collectives[name]
                collective.has_gradient = kind == "reduce"
                self.sequencer.request(self._numbers[name], needed=kind != "have")
                assert kind == "have" or not collective.is_due(), f"{name} was not issued"
                collective.has_arrived &= kind == "have"


def run(partition, function, prefetch_depth=1):
    """Gives the ranks, and each one's result."""
    size = sum(map(len, partition))
    queues = {(source, target): queue.SimpleQueue() for source in range(size) for target in range(size)}
    groups = {rank: group for group in partition for rank in group}
    ranks = [Rank(QueueLink(rank, size, queues), groups[rank], prefetch_depth) for rank in range(size)]
    with ThreadPoolExecutor(size) as threads:
        results = list(threads.map(function, ranks))
    assert all(each.empty() for each in queues.values()), "a message was never read"
    return ranks, results


def assert_groups_agree(partition, ranks):
    for first, *others in partition:
        assert all(ranks[other].log == ranks[first].log for other in others)


paths = st.lists(st.tuples(st.sampled_from(["gather", "have", "reduce"]), st.integers(0, UNITS - 1)), max_size=7)


@st.composite
def jobs(draw):
    """Calls, each with a path for every rank. Paths repeat, so that schedules are both followed and left."""
    partition, usual = draw(st.sampled_from(PARTITIONS)), draw(paths)
    size = sum(map(len, partition))
    call = st.lists(st.one_of(st.just(usual), st.just(usual), paths), min_size=size, max_size=size)
    return partition, draw(st.lists(st.tuples(st.sampled_from("ab"), call), min_size=1, max_size=5))


@settings(max_examples=150)
@given(jobs(), st.integers(0, 2))
def test_each_group_issues_one_order_that_meets_every_request(job, prefetch_depth):
    partition, calls = job

    def train(rank):
        for key, by_rank in calls:
            rank.walk(by_rank[rank.rank], key)
        return rank.control.all_gather("the step", rank.rank)

    ranks, messages = run(partition, train, prefetch_depth)
    assert_groups_agree(partition, ranks)
    assert all(list(each) == list(range(len(ranks))) for each in messages)


@settings(max_examples=100)
@given(jobs(), st.data())
def test_failure_anywhere_is_raised_by_all_in_that_call_and_they_go_on_in_step(job, data):
    partition, calls = job
    failing_call = data.draw(st.integers(0, len(calls) - 1))
    culprit = data.draw(st.integers(0, len(calls[0][1]) - 1))
    fails_after = data.draw(st.integers(0, 7))

    def train(rank):
        errors = {}
        for index, (key, by_rank) in enumerate([*calls, *calls]):
            path = by_rank[rank.rank]
            try:
                rank.walk([*path[:fails_after], FAIL] if (index, rank.rank) == (failing_call, culprit) else path, key)
            except (ValueError, RankError) as error:
                errors[index] = str(error)
        return errors

    ranks, errors = run(partition, train)
    assert_groups_agree(partition, ranks)
    assert errors.pop(culprit) == {failing_call: f"rank {culprit} gave up"}
    assert errors == [{failing_call: f"Rank {culprit} failed with ValueError: rank {culprit} gave up"}] * len(errors)


@settings(max_examples=50)
@given(paths)
def test_rank_that_waits_at_a_rendezvous_serves_one_that_still_runs(path):
    def train(rank):
        if rank.rank == 1:
            rank.walk(path)
        rank.control.barrier("the step")

    ranks, _ = run([[0, 1, 2]], train)
    assert_groups_agree([[0, 1, 2]], ranks)
    assert {name for name in path if name[0] != "have"} <= set(ranks[0].log)


def test_repeated_call_talks_only_at_its_start_and_end_and_prefetches():
    path = [("gather", 0), ("reduce", 3), ("gather", 1), ("gather", 2)]

    def train(rank):
        rank.walk(path)
        rank.control.barrier("the step")
        rank.log.clear()
        before = [call.args[0] for call in spy.call_args_list].count(rank.link)
        rank.walk(path)
        return [call.args[0] for call in spy.call_args_list].count(rank.link) - before

    with mock.patch.object(exchange, "all_gather", side_effect=exchange.all_gather) as spy:
        ranks, exchanges = run([[0, 1]], train)
    assert exchanges == [2, 2]
    assert ranks[0].log == [("gather", 0), ("gather", 1), ("reduce", 3), ("gather", 2)]


def test_reductions_that_ranks_reach_in_other_orders_go_last_unit_first():
    units = [[3, 1], [2, 1], [3, 2, 0]]
    ranks, _ = run([[0, 1, 2]], lambda rank: rank.walk([("reduce", unit) for unit in units[rank.rank]]))
    assert [unit for _, unit in ranks[0].log] == [3, 2, 1, 0]


def test_a_group_does_not_issue_what_only_another_group_needs():
    ranks, _ = run([[0, 1], [2, 3]], lambda rank: rank.walk([("gather", rank.rank)]))
    assert [[unit for _, unit in rank.log] for rank in ranks] == [[0, 1], [0, 1], [2, 3], [2, 3]]


def test_engines_with_other_groups_share_one_order_only_while_both_live():
    def train(rank):
        rank.sequencer.set_needs(2, Needs(exchanges_intents=True, group=(0, 1)))
        rank.walk([("gather", rank.rank)])
        rank.sequencer.set_needs(2, None)
        rank.walk([("gather", 2 + rank.rank)])

    ranks, _ = run([[0], [1]], train)
    assert [[unit for _, unit in rank.log] for rank in ranks] == [[0, 1, 2], [0, 1, 3]]


def test_failure_ends_the_job_only_while_an_engine_with_its_own_collectives_lives():
    def aborts_after_a_failure(rank):
        rank.link.abort_after.reset_mock()
        with contextlib.suppress(ValueError):
            rank.walk([FAIL])
        return rank.link.abort_after.called

    def train(rank):
        rank.sequencer.set_needs(2, Needs(exchanges_intents=True, has_own_collectives=True))
        during = aborts_after_a_failure(rank)
        rank.sequencer.set_needs(2, None)
        return during, aborts_after_a_failure(rank)

    assert run([[0]], train)[1] == [(True, False)]


@pytest.mark.parametrize(
    ("culprits", "expected"), [({2}, "2 False bad"), ({1, 3}, "1 False bad"), ({0, 1, 2, 3}, "0 True bad")]
)
def test_error_before_a_rendezvous_is_raised_there_by_all_ranks(culprits, expected):
    def wording(first, _own):
        return KeyError(f"{first.rank} {first.is_everywhere} {first.failure.summary.split()[-1]}")

    def train(rank):
        if rank.rank == 0:  # the others serve this first, whether they have failed or not
            rank.walk([("gather", 0)])
        with pytest.raises(KeyError) as caught, rank.control.raising_on_all_ranks("a save", wording):
            if rank.rank in culprits:
                raise ValueError("bad")
        return caught.value.args[0]

    assert run([[0, 1], [2, 3]], train)[1] == [expected] * 4


def test_ranks_at_different_rendezvous_all_get_an_error_that_names_both():
    def train(rank):
        with pytest.raises(RankError, match="Rank 0 is in a step while rank 2 is in a save"):
            rank.control.barrier("a step" if rank.rank < 2 else "a save")

    run([[0, 1], [2, 3]], train)

import pytest

from zerofit.autotuning.cost_models.pass_times import PassTimes
from zerofit.autotuning.findings import Pass


def true_seconds(size, recomputes=False):
    return (0.1 + 0.2 * size) * (1.3 if recomputes else 1)


def times_of(passes):
    return PassTimes(passes, lambda each: each.seconds)


def test_sizes_between_and_beyond_the_replayed_ones_follow_the_line():
    times = times_of([Pass(size, on, true_seconds(size, on)) for size in (2, 4, 8) for on in (False, True)])
    assert [times.plain(size) for size in (0.5, 3, 32)] == pytest.approx([true_seconds(size) for size in (0.5, 3, 32)])


def test_one_noisy_replay_does_not_make_recomputation_look_free():
    passes = [Pass(size, on, true_seconds(size, on)) for size in (1, 2, 4, 8) for on in (False, True)]
    passes[-1] = Pass(8, True, 0.9 * true_seconds(8))
    assert times_of(passes).again("none") == pytest.approx(0.3, abs=0.08)


def test_a_size_that_fitted_only_with_recomputation_is_known_without_it():
    assert times_of([Pass(4, True, true_seconds(4, recomputes=True))]).plain(4) == pytest.approx(true_seconds(4))

import itertools

from tests.support.sampling import sample
from tests.support.transports import BOTH_KINDS

OPTIONS = {"stage": range(4), "transport": [BOTH_KINDS[0], "other"], "ranks": range(3), "half": range(2)}


def matrix(test, **parameters):
    return [(test, dict(zip(parameters, row, strict=True))) for row in itertools.product(*parameters.values())]


def kept_of(rows):
    return [rows[index] for index in sample(rows)]


def test_every_value_of_an_option_runs_and_every_case_runs_in_the_hardest_setting():
    kept = [row for _, row in kept_of(matrix("a", case=range(20), **OPTIONS))]
    assert len(kept) < 25
    assert {row["case"] for row in kept if (row["stage"], row["transport"]) == (3, BOTH_KINDS[0])} == set(range(20))
    for name, values in OPTIONS.items():
        assert {row[name] for row in kept} == set(values)


def test_the_tests_of_a_file_share_the_stages_and_each_runs_at_the_hardest():
    kept = kept_of([row for test in "abc" for row in matrix(test, stage=range(4))])
    assert len(kept) == 3 + 3 and {row["stage"] for _, row in kept} == {0, 1, 2, 3}
    assert {test for test, row in kept if row["stage"] == 3} == {*"abc"}


def test_a_matrix_without_stage_or_transport_runs_whole():
    assert len(kept_of(matrix("a", x=range(3), y=range(3), z=range(3)) + matrix("b"))) == 28

import itertools

from tests.support.sampling import HARDEST, sample


def test_every_pair_of_options_meets_and_every_case_runs_in_the_hardest_setting():
    options = {"stage": range(4), "transport": [HARDEST["transport"], "other"], "ranks": range(3), "half": range(2)}
    rows = [dict(zip(["case", *options], row, strict=True)) for row in itertools.product(range(20), *options.values())]
    kept = [rows[index] for index in sample(rows)]
    assert len(kept) < 40
    assert {row["case"] for row in kept if HARDEST.items() <= row.items()} == set(range(20))
    for a, b in itertools.combinations(options, 2):
        assert {(row[a], row[b]) for row in kept} == set(itertools.product(options[a], options[b]))

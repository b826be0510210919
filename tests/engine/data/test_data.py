import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import IterableDataset, TensorDataset

from tests.support.models import Weights
from tests.support.ranks import DEVICE, start
from zerofit import ZerofitError
from zerofit.engine.data.loader import BatchPartition, ShardedLoader


class Counting(IterableDataset):
    def __iter__(self):
        return iter(range(14))


def loaders(dataset, ranks, batch_size, *, drop_last=True, shuffle=None, **options):
    shares = (BatchPartition(rank, ranks, batch_size, drop_last) for rank in range(ranks))
    return [ShardedLoader(dataset, share, torch.device("cpu"), shuffle=shuffle, seed=0, **options) for share in shares]


def in_turn(group, turns=None):
    """The samples in the order in which the ranks take them."""
    batches = zip(*(itertools.islice(loader, turns) for loader in group), strict=True)
    return [sample for turn in batches for batch in turn for sample in batch.tolist()]


@given(st.integers(1, 40), st.integers(1, 4), st.integers(1, 4))
def test_an_epoch_has_every_sample_and_the_same_number_of_batches_on_each_rank(samples, ranks, batch_size):
    group = loaders(range(samples), ranks, batch_size, drop_last=False)
    seen, rest = in_turn(group), samples % (ranks * batch_size)
    assert set(seen) == set(range(samples))
    assert len(seen) - samples == (max(0, ranks - rest) if rest else 0)
    assert len(group[0]) == len(list(group[0]))


def test_each_pass_has_a_new_order_even_if_the_last_was_left_early():
    (loader,) = group = loaders(range(20), 1, 2)
    orders = [in_turn(group, 5), in_turn(group)[:10], in_turn(group)[:10]]
    assert len({tuple(order) for order in orders}) == 3 and loader.epoch == 3
    assert in_turn(loaders(range(20), 1, 2), 5) == orders[0]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_resumes_mid_epoch_on_another_number_of_ranks(options):
    undisturbed, before, after = (loaders(range(24), ranks, 2, **options) for ranks in (1, 3, 1))
    expected = [*in_turn(undisturbed), *in_turn(undisturbed)]
    seen = in_turn(before, 2)
    after[0].load_state_dict(before[0].state_dict())
    assert [*seen, *in_turn(after), *in_turn(after)] == expected


def test_stream_is_dealt_out_and_resumes():
    before, after = loaders(Counting(), 2, 3), loaders(Counting(), 2, 3)
    assert in_turn(before, 1) == list(range(6))
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    assert in_turn(after) == list(range(6, 12))


def test_loading_draws_nothing_from_the_global_random_state():
    state = torch.get_rng_state()
    assert len(in_turn(loaders(range(8), 2, 2))) == 8
    assert torch.equal(torch.get_rng_state(), state)


def test_dataset_smaller_than_one_batch_is_an_error():
    with pytest.raises(ZerofitError, match="has 5 samples, but one batch on each rank takes 6"):
        loaders(range(5), 2, 3)


def test_engine_delivers_micro_batches_on_its_device(two):
    def run(rank):
        engine = start(Weights(w=1), {"train_batch_size": 12, "gradient_accumulation_steps": 2})
        with torch.device("cpu"):
            batch = next(iter(engine.dataloader([{"x": at, "text": str(at)} for at in range(9)], shuffle=False)))
        assert batch["x"].device == engine.device
        return batch["x"].tolist(), batch["text"]

    assert two.run(run) == [([0, 1, 2], ["0", "1", "2"]), ([3, 4, 5], ["3", "4", "5"])]


@pytest.mark.parametrize("where", sorted({"cpu", DEVICE}))
def test_samples_may_lie_on_the_host_or_on_the_device(one, where):
    def run(_rank):
        engine = start(Weights(w=1), {"train_batch_size": 3})
        (batch,) = next(iter(engine.dataloader(TensorDataset(torch.arange(6, device=where)), shuffle=False)))
        return batch.device == engine.device, batch.tolist()

    assert one.run(run) == [(True, [0, 1, 2])]


def test_default_device_does_not_reach_the_loaders_generator():
    with torch.device("meta"):
        assert len(list(loaders(range(8), 1, 2, collate_fn=list)[0])) == 4

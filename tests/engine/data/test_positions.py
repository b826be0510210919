"""A checkpoint's place goes back to the loader that it was saved from, among others of the same length."""

import itertools
import json
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from zerofit.engine.data.fingerprint import fingerprint_of
from zerofit.engine.data.loader import BatchPartition, ShardedLoader
from zerofit.engine.data.positions import LoaderPositions

A, B = list(range(8)), list(range(100, 108))


class Files(Dataset):
    """Only its folder tells it from another."""

    def __init__(self, samples, folder=None):
        self.read, self.folder = samples.__getitem__, folder or f"data/{samples[0]}"

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.read(index)


def opaque(samples):
    return Files(samples, "data")


class Run:
    """The part of an engine that deals with loaders."""

    def __init__(self, saved=None, *, earlier_release=False):
        self.positions = LoaderPositions()
        if saved:
            state = json.loads(json.dumps(saved.positions.state_dict()))
            for position in state.values() if earlier_release else ():
                del position["data"]
            self.positions.load_state_dict(state)

    def loader(self, dataset):
        partition = BatchPartition(0, 1, 1, drop_last=True)
        return self.positions.add(ShardedLoader(dataset, partition, torch.device("cpu"), shuffle=False, seed=0))

    def train(self, loader, steps=None):
        seen = []
        for batch in itertools.islice(loader, steps):
            self.positions.note_backward()
            seen.append(int(batch))
        return seen


def evaluate(loader):
    with torch.no_grad():
        return [int(batch) for batch in loader]


@pytest.mark.parametrize(
    ("kind", "earlier_release"),
    [(list, False), (Files, False), (opaque, False), (list, True)],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_an_evaluation_that_only_the_first_run_makes(kind, earlier_release):
    first = Run()
    evaluate(held_out := first.loader(kind(B)))
    seen = first.train(first.loader(kind(A)), 3)
    second = Run(first, earlier_release=earlier_release)
    assert seen + second.train(second.loader(kind(A))) == A and evaluate(held_out) == B


@pytest.mark.parametrize("kind", [list, torch.tensor, Files])
@pytest.mark.parametrize("is_kept", [False, True])
def test_an_evaluation_that_only_the_resumed_run_makes(kind, is_kept):
    first = Run()
    seen = first.train(first.loader(kind(A)), 3)
    second = Run(first)
    held_out = second.loader(kind(B))
    assert evaluate(held_out) == B
    if not is_kept:
        del held_out
    assert seen + second.train(second.loader(kind(A))) == A


@pytest.mark.parametrize("earlier_release", [False, True])
def test_loaders_that_nothing_tells_apart_go_by_which_is_trained_on(earlier_release):
    first = Run()
    loader, _held_out = first.loader(opaque(A)), first.loader(opaque(B))
    seen = first.train(loader, 3)
    second = Run(first, earlier_release=earlier_release)
    held_out, loader = second.loader(opaque(B)), second.loader(opaque(A))
    assert seen + second.train(loader) == A and evaluate(held_out) == B


@pytest.mark.parametrize(
    ("kind", "order"),
    [(list, -1), (np.array, -1), (Files, -1), (opaque, 1)],
    ids=lambda value: getattr(value, "__name__", None),
)
@pytest.mark.parametrize("loads_first", [False, True])
def test_two_training_loaders(kind, order, loads_first):
    first = Run()
    a, b = first.loader(kind(A)), first.loader(kind(B))
    seen = first.train(a, 2), first.train(b, 5)
    second = Run(first if loads_first else None)
    a, b = [second.loader(kind(samples)) for samples in (A, B)[::order]][::order]
    if not loads_first:
        second.positions.load_state_dict(first.positions.state_dict())
    assert (seen[0] + second.train(a), seen[1] + second.train(b)) == (A, B)


@pytest.mark.parametrize("kind", [list, opaque])
def test_a_later_loader_does_not_erase_the_place_of_one_that_is_gone(kind):
    first = Run()
    seen = first.train(first.loader(kind(A)), 3)
    evaluate(first.loader(kind(B)))
    second = Run(first)
    assert seen + second.train(second.loader(kind(A))) == A


@pytest.mark.parametrize("kind", [list, Files])
def test_phases_on_equally_long_datasets_each_keep_their_place(kind):
    first = Run()
    first.train(first.loader(kind(A)))
    seen = first.train(first.loader(kind(B)), 3)
    second, third = Run(first), list(range(200, 208))
    assert second.loader(kind(A)).epoch == 1
    assert seen + second.train(second.loader(kind(B))) == B
    assert second.train(second.loader(kind(third))) == third


def test_a_loader_that_is_made_again_for_each_epoch_has_one_place():
    first = Run()
    for steps in (None, None, 3):
        seen = first.train(loader := first.loader(A), steps)
    second = Run(first)
    assert seen + second.train(loader := second.loader(A)) == A == second.train(second.loader(A))
    assert len(first.positions.state_dict()) == 1 and loader.epoch == 1


class Stream(IterableDataset):
    def __iter__(self):
        return iter(A)


def test_a_stream_that_was_saved_at_its_end_starts_again_in_the_next_loader():
    first = Run()
    first.train(first.loader(Stream()), len(A))
    second = Run(first)
    assert [second.train(second.loader(Stream())) for _ in range(2)] == [[], A]


def test_data_that_has_moved_to_another_folder_resumes():
    first = Run()
    seen = first.train(first.loader(Files(A, "job1")), 3)
    second = Run(first)
    assert seen + second.train(second.loader(Files(A, "job2"))) == A


def test_other_data_starts_at_its_beginning_with_a_warning():
    first = Run()
    first.train(first.loader(A), 3)
    second = Run(first)
    with mock.patch("zerofit.engine.data.positions._log") as log:
        assert second.train(second.loader(B)) == B
    assert log.warning.call_count == 1


def test_a_place_survives_a_run_that_saves_before_it_trains():
    first = Run()
    seen = first.train(first.loader(A), 3)
    second = Run(first)
    _unused = second.loader(B), second.loader(A)
    third = Run(second)
    assert seen + third.train(third.loader(A)) == A


class Unreadable(Files):
    def __init__(self, samples):
        self.labels = np.array(samples)

    def __getitem__(self, index):
        raise AssertionError("no sample may be loaded")


@pytest.mark.parametrize(
    "kind",
    [
        lambda samples: TensorDataset(torch.tensor(samples).bfloat16(), torch.zeros(8)),
        lambda samples: Subset(Unreadable(range(200)), samples),
        lambda samples: ConcatDataset([Files(samples)]),
        lambda samples: [{"ids": torch.full((3,), sample), "text": "same"} for sample in samples],
        lambda samples: [f"{sample}.jpg" for sample in samples],
        lambda samples: np.array([f"{sample}.jpg" for sample in samples]),
        lambda samples: tuple((np.float32(sample), None) for sample in samples),
        Unreadable,
    ],
)
def test_common_datasets_are_told_apart_without_loading_a_sample(kind):
    assert fingerprint_of(kind(A), 8) == fingerprint_of(kind(A), 8) != fingerprint_of(kind(B), 8)

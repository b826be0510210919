"""A traced function's recipes give what the function itself does, whatever the windows."""

from unittest import mock

import pytest
import torch

from zerofit.checkpoint.export.recipes import Rearranged
from zerofit.checkpoint.export.tracing import trace
from zerofit.checkpoint.format.tensor_file import Spec

TENSORS = {"a": torch.arange(120.0, device="cpu").view(4, 6, 5), "b": -torch.arange(60.0, device="cpu").view(4, 3, 5)}
SPECS = {name: Spec(tensor.dtype, list(tensor.shape)) for name, tensor in TENSORS.items()}
FUNCTIONS = {
    "same": lambda a, b: a.contiguous(),
    "one element": lambda a, b: a[1, 2, 3],
    "nothing": lambda a, b: a[:0],
    "column": lambda a, b: a[..., 1],
    "one expert's half": lambda a, b: a.chunk(2, dim=1)[1].contiguous().chunk(4)[2].squeeze(0),
    "transposed": lambda a, b: a.transpose(1, 2).contiguous(),
    "interleaved, then split": lambda a, b: a.reshape(4, 3, 2, 5).transpose(1, 2).reshape(4, 6, 5).chunk(2, 1)[1],
    "viewed after a copy": lambda a, b: a.transpose(0, 1).contiguous().view(6, 20),
    "joined": lambda a, b: torch.cat([a, b, a], dim=-2),
    "joined, then transposed": lambda a, b: torch.cat([a[0], b[1]]).t(),
    "stacked": lambda a, b: torch.stack([a[:, :3], b], dim=1),
    "padded": lambda a, b: torch.cat([b, b.new_zeros(2, 3, 5)]),
    "chosen": lambda a, b: a[:, [0, 3]].flatten(0, 1),
}


def made_by(function):
    return Rearranged(trace(lambda tensors: {"result": function(**tensors)}, SPECS)["result"], SPECS)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_recipe_gives_the_functions_result(name):
    expected, tensor, buffer = FUNCTIONS[name](**TENSORS), made_by(FUNCTIONS[name]), torch.empty(120, device="cpu")

    def read(source, start, stop):
        return buffer[: stop - start].copy_(TENSORS[source].view(-1)[start:stop])

    assert torch.equal(tensor.whole(read, buffer.device), expected)
    for window in (1, 4, 7, 33, 1000):
        with mock.patch("zerofit.checkpoint.export.recipes.WINDOW", window):
            assert [x for part in tensor.windows(read) for x in part.tolist()] == expected.flatten().tolist()


@pytest.mark.parametrize(("name", "most"), [("joined", 10), ("one expert's half", 5), ("transposed", 30)])
def test_no_more_is_read_at_once_than_a_window_or_a_transposed_matrix(name, most):
    sizes = []

    def read(source, start, stop):
        sizes.append(stop - start)
        return TENSORS[source].view(-1)[start:stop]

    with mock.patch("zerofit.checkpoint.export.recipes.WINDOW", 5):
        total = sum(len(part) for part in made_by(FUNCTIONS[name]).windows(read))
    assert max(sizes) <= most and sum(sizes) == total


def test_a_function_that_computes_or_writes_is_not_traced():
    for function in (lambda a, b: a * 2, lambda a, b: a.half(), lambda a, b: a.add_(1), lambda a, b: a.flip(0)[0]):
        with pytest.raises(NotImplementedError):
            made_by(function)

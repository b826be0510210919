"""The public functions, in one process and with no engine, against the same computation without tiles."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from zerofit import ZerofitError, tiling


class Gated(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.up, self.drop, self.down = nn.Linear(6, 20), nn.Dropout(dropout), nn.Linear(10, 6)
        self.rows = []

    def forward(self, hidden):
        self.rows.append(hidden.shape[:-1].numel())
        gate, value = self.up(hidden).chunk(2, -1)
        return self.down(self.drop(gate.sigmoid() * value))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def hidden():
    return torch.randn(2, 7, 6, requires_grad=True)


@pytest.fixture
def targets():
    return torch.randint(11, (2, 7)).index_fill(1, torch.tensor([0, 1, 5]), -100)


def assert_same(actual, expected, leaves, **tolerances):
    weights = torch.rand_like(expected)
    gradients = [torch.autograd.grad((each * weights).sum(), leaves) for each in (actual, expected)]
    torch.testing.assert_close((actual, gradients[0]), (expected, gradients[1]), **tolerances)


@pytest.mark.parametrize("size", [1, 4, 14, 99, None])
def test_a_module_gives_the_same_values_and_gradients(hidden, size):
    mlp = Gated()
    actual = tiling.tiled(mlp, hidden, tile_size=size)
    assert max(mlp.rows) == min(size or 14, 14)
    assert_same(actual, mlp(hidden), [hidden, *mlp.parameters()])


def test_further_inputs_are_tiled_too_and_each_tile_may_use_other_weights(hidden):
    experts, shares = nn.ModuleList(nn.Linear(6, 6) for _ in range(3)), torch.rand(2, 7, 1, requires_grad=True)
    chosen = torch.arange(14).view(2, 7) // 5

    def mixture(rows, chosen, shares):
        output = torch.zeros_like(rows)
        for index in chosen.unique():
            output[chosen == index] = experts[index](rows[chosen == index])
        return output * shares

    actual = tiling.tiled(mixture, hidden, chosen, shares, tile_size=3)
    assert_same(actual, mixture(hidden, chosen, shares), [hidden, shares, *experts.parameters()])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_of_a_capped_tied_head(hidden, targets, reduction):
    table = nn.Embedding(11, 6)

    def head(rows):
        return 2 * torch.tanh(rows @ table.weight.T / 2)

    expected = F.cross_entropy(head(hidden).transpose(1, 2), targets, reduction=reduction)
    actual = tiling.cross_entropy(head, hidden, targets, reduction=reduction, tile_size=3)
    assert_same(actual, expected, [hidden, table.weight])


def test_log_probs_are_zero_where_the_target_is_ignored(hidden, targets):
    head = nn.Linear(6, 11)
    expected = head(hidden).log_softmax(-1).gather(-1, targets.clamp(min=0)[..., None])[..., 0] * (targets >= 0)
    assert_same(tiling.log_probs(head, hidden, targets, tile_size=4), expected, [hidden, *head.parameters()])


def test_with_no_target_at_all_the_loss_is_nan_and_the_gradient_zero_as_in_torch(hidden, targets):
    head = nn.Linear(6, 11)
    (loss := tiling.cross_entropy(head, hidden, targets.fill_(-100), tile_size=3)).backward()
    assert loss.isnan() and not hidden.grad.any() and not head.weight.grad.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_tiles_gradients_are_added_up_in_fp32(dtype):
    """1, and then 2048 of 1/4096."""
    weight = torch.ones(1, dtype=dtype, requires_grad=True)
    rows = torch.tensor([1.0] + [1 / 4096] * 2048, dtype=dtype)[:, None]
    tiling.tiled(lambda each: each * weight, rows, tile_size=1).sum().backward()
    assert weight.grad.item() == 1.5


def test_in_fp16_the_loss_scale_reaches_the_heads_gradient(targets):
    """Unscaled, the gradients of the unlikely tokens' logits are below fp16's range."""
    head, hidden = nn.Linear(6, 11).half(), torch.zeros(2, 7, 6, dtype=torch.float16)
    head.bias.data = torch.tensor([20.0] + [0] * 10).half()
    targets = targets.clamp(max=0)
    (tiling.cross_entropy(head, hidden, targets, tile_size=4) * 2**24).backward()
    assert head.bias.grad[1].item() == pytest.approx(2**24 * torch.tensor(-20.0).exp().item(), rel=0.01)


@pytest.mark.parametrize("function", ["tiled", "cross_entropy"])
def test_a_weights_hook_runs_once_on_the_whole_gradient(hidden, targets, function):
    layer, seen = nn.Linear(6, 11), []
    layer.weight.register_hook(lambda gradient: seen.append(gradient) or 2 * gradient)
    getattr(tiling, function)(layer, hidden, *[targets] * (function != "tiled"), tile_size=3).sum().backward()
    assert len(seen) == 1 and torch.equal(layer.weight.grad, 2 * seen[0])


def test_backward_draws_forwards_dropout_and_leaves_the_generator_alone(hidden):
    output = tiling.tiled(nn.Dropout(0.5), hidden, tile_size=3)
    state = torch.rand(1), torch.get_rng_state()
    output.sum().backward()
    assert torch.equal(hidden.grad, 2.0 * (output != 0)) and torch.equal(torch.get_rng_state(), state[1])


def test_under_autocast_after_an_earlier_use_of_the_weights(hidden):
    mlp = Gated()
    with torch.autocast("cpu", torch.bfloat16):
        expected, actual = mlp(hidden), tiling.tiled(mlp, hidden, tile_size=4)
    assert_same(actual, expected, [hidden, *mlp.parameters()], rtol=0.02, atol=0.02)


def test_at_the_end_of_a_recomputed_block_an_mlp_runs_twice_and_not_three_times(hidden):
    mlp = Gated()
    output = checkpoint(lambda x: x + tiling.tiled(mlp, x.sin(), tile_size=4), hidden, use_reentrant=False)
    assert_same(output, hidden + mlp(hidden.sin()), [hidden, *mlp.parameters()])
    assert sum(mlp.rows) == 2 * 14 + 14


def test_a_head_runs_once_for_a_summed_loss_also_in_a_retained_graph(hidden, targets):
    head = Gated()
    loss = tiling.cross_entropy(head, hidden, targets.clamp(max=5), tile_size=4)
    first, second = (torch.autograd.grad(loss, hidden, retain_graph=True)[0] for _ in range(2))
    assert sum(head.rows) == 14 and torch.equal(first, second)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(hidden, targets, mode):
    head = nn.Linear(6, 11)
    with mode():
        loss = tiling.cross_entropy(head, hidden, targets, tile_size=4)
        torch.testing.assert_close(loss, F.cross_entropy(head(hidden).transpose(1, 2), targets))


def loss_from_inside(hidden):
    mlp, inside = Gated(), []
    mlp.up.register_forward_hook(lambda *call: inside.append(call[-1]))
    tiling.tiled(mlp, hidden, tile_size=4)
    inside[0].sum().backward()


def with_a_computed_tensor(hidden):
    scale = torch.ones(6, requires_grad=True) * 2
    tiling.tiled(lambda rows: rows * scale, hidden)


MISUSES = {
    "computed outside it": with_a_computed_tensor,
    "from inside a tiled module": loss_from_inside,
    "differentiate twice": lambda x: torch.autograd.grad(tiling.tiled(torch.sin, x).sum(), x, create_graph=True),
    "a row for each token, but gave a tuple": lambda x: tiling.tiled(lambda rows: (rows, rows), x),
    "a row for each token, but gave shape": lambda x: tiling.tiled(lambda rows: rows.mean(1, True), x),
    r"got \(2, 7, 6\) and \(2, 6\)": lambda x: tiling.cross_entropy(torch.sin, x, torch.zeros(2, 6).long()),
    "Only tensors": lambda x: tiling.tiled(torch.mul, x, 2),
    "tile_size is 0": lambda x: tiling.tiled(torch.sin, x, tile_size=0),
    "reduction is 'avg'": lambda x: tiling.cross_entropy(torch.sin, x, torch.zeros(2, 7).long(), reduction="avg"),
}


@pytest.mark.parametrize("says", MISUSES)
def test_what_tiles_cannot_do_is_an_error(hidden, says):
    with pytest.raises(ZerofitError, match=says):
        MISUSES[says](hidden)

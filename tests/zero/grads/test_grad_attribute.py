"""Reading and editing `p.grad` between backward and step."""

import copy

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, parameters_to_vector, vector_to_parameters

from tests.support.models import Block, Stack, Weights
from tests.support.parity import Case, Turn, assert_same_weights, every_stage, squares, start_case, weights_of
from tests.support.tiers import offloading, play_a_gpu
from zerofit import ZerofitError


def with_a_spare():
    model = Stack(block=lambda: Block(hidden=20))
    model.spare = torch.nn.Linear(2, 2)  # weight decay would show if it came to have a gradient
    return model


def clip_an_assigned_one(model):
    model.head.bias.grad = torch.ones(3, device=model.head.bias.device)
    return clip_grad_norm_(model.parameters(), 0.1)


def through_views(model):
    model.head.weight.grad[1] = 0
    model.first.weight.grad.data.t()[2:4].mul_(3)
    model.blocks[1].up.weight.grad.view(-1)[::2].zero_()
    model.blocks[2].up.bias.grad.detach().clamp_(-0.01, 0.01)


def after_zeroing(model):
    model.head.bias.grad.zero_()
    seen = model.head.bias.grad.norm()
    model.head.bias.grad += 1
    return seen


def reading(model):
    gradient = model.blocks[0].up.weight.grad
    copies = gradient.cpu().clone(), gradient.tolist(), gradient.cpu().numpy().copy()
    return *copies, copy.deepcopy(gradient), gradient[3, 2].item(), gradient.norm(dim=1), gradient.abs().max()


def through_data(model):
    model.head.weight.grad.data = model.head.weight.grad.data.clamp(-0.01, 0.01)
    model.head.bias.grad.data *= 2
    gradients = [parameter.grad for parameter in model.blocks[0].parameters()]
    vector_to_parameters(parameters_to_vector(gradients).flip(0), gradients)
    model.first.weight.grad = model.first.weight.grad.t()


def noise_on_what_has_a_gradient(model):
    for parameter in model.blocks.parameters():
        if parameter.grad is not None:
            parameter.grad.add_(0.1)
    model.blocks[1].requires_grad_(False)


@torch.inference_mode()
def in_inference_mode(model):
    return model.head.weight.grad.view(-1)[:4].sum().item()


USES = {
    "through .data": through_data,
    "noise, and a block that is frozen": noise_on_what_has_a_gradient,
    "in inference mode": in_inference_mode,
    "clip by norm": lambda model: clip_grad_norm_(model.parameters(), 0.1),
    "clip by the largest": lambda model: clip_grad_norm_(model.parameters(), 0.01, float("inf")),
    "clip a part": lambda model: clip_grad_norm_(model.blocks[1].parameters(), 0.01, 1, error_if_nonfinite=True),
    "clip by value": lambda model: clip_grad_value_(model.parameters(), 0.01),
    "clip an assigned one": clip_an_assigned_one,
    "assign a product": lambda model: setattr(model.head.weight, "grad", model.head.weight.grad * 2),
    "views": through_views,
    "after zeroing": after_zeroing,
    "reading": reading,
}
CASE = Case(with_a_spare, accumulation=2)


def train_plain(use, size, case=CASE):
    model, seen = case.build(), []
    optimizer = case.optimizer(model.parameters())
    for step in range(case.steps):
        for turn in (Turn(step, micro, rank) for micro in range(2) for rank in range(size)):
            (squares(model, turn) / (2 * size)).backward()
        seen.append(use(model))
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model, model.state_dict()), seen


def train(engine, use):
    seen = []
    for step in range(CASE.steps):
        for micro in range(2):
            engine.backward(squares(engine, Turn(step, micro, engine.data_parallel_rank)))
            if micro:
                seen.append(use(engine.module))
            engine.step()
    return weights_of(engine.module, engine.full_state_dict()), seen


@every_stage
@pytest.mark.parametrize("name", USES)
def test_it_is_as_in_plain_pytorch(several, transport, stage, name):
    for result in several.run(lambda rank: train(start_case(CASE, stage, rank, transport), USES[name])):
        assert_same_weights(result, train_plain(USES[name], several.size))


@pytest.mark.parametrize("state", ["cpu", "nvme"])
def test_clipping_works_on_offloaded_gradients(two, state, tmp_path):
    def run(rank):
        play_a_gpu()
        case = CASE.but(config=offloading(state, "none", tmp_path))
        return train(start_case(case, 3, rank, "late"), USES["clip by norm"])

    assert_same_weights(two.run(run)[1], train_plain(USES["clip by norm"], 2))


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize(
    ("config", "size"),
    [
        ({"zero_optimization": {"shard_size": 2}}, 4),
        ({"tensor_parallel": {"size": 2, "plan": {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}}}, 2),
    ],
    ids=["hybrid", "tensor parallel"],
)
def test_clipping_works_on_a_mesh(four, stage, config, size):
    case, use = CASE.but(config=config), USES["clip by norm"]
    for result in four.run(lambda rank: train(start_case(case, stage, rank, "late"), use)):
        assert_same_weights(result, train_plain(use, size))


@every_stage
def test_one_rank_alone_may_read_before_the_step(two, transport, stage):
    results = two.run(lambda rank: train(start_case(CASE, stage, rank, transport), reading if rank else id))
    assert_same_weights(results[1], train_plain(reading, 2))


@every_stage
def test_what_cannot_be_right_is_an_error(two, transport, stage):
    case = Case(lambda: Weights(a=70, b=70, c=70, d=70), optimizer=lambda p: torch.optim.SGD(p[:3], lr=1))

    def run(rank):
        engine = start_case(case, stage, rank, transport)
        engine.backward(engine(a=1.0, b=1.0, c=1.0, d=1.0))
        with pytest.raises(ZerofitError, match="gradient of a is changed on some ranks only, or not alike"):
            engine.a.grad.mul_(rank + 2)
        with pytest.raises(ZerofitError, match=r"a.grad is the mean over the ranks already"):
            torch.distributed.all_reduce(engine.a.grad)
        with pytest.raises(ZerofitError, match=r"Use copy_\(\)"):
            engine.a.grad.set_(torch.ones_like(engine.a))
        kept = engine.c.grad, engine.c.grad.detach()
        engine.a.grad = None
        engine.b.grad = torch.full_like(engine.b, 2.0 + 2 * rank)
        engine.step()
        with pytest.raises(ZerofitError, match=r"For a second optimizer|d is sharded"):
            torch.optim.SGD([engine.d]).step()
        engine.backward(engine(c=1.0))
        for gradient in kept:
            with pytest.raises(ZerofitError, match="is gone with its step"):
                gradient.sum()
        engine.module.zero_grad(set_to_none=False)
        engine.step()
        return {name: set(value.tolist()) for name, value in engine.full_state_dict().items()}

    assert two.run(run) == [{"a": {1}, "b": {-2}, "c": {0}, "d": {1}}] * 2


def test_it_has_no_loss_scale_and_an_overflow_survives_clipping(two, transport):
    case = Case(lambda: Weights(a=70), config={"fp16": {"enabled": True, "initial_scale_power": 10}})

    def run(rank):
        engine = start_case(case, 3, rank, transport)
        engine.backward(engine(a=1.0 + rank))
        assert set(engine.a.grad.tolist()) == {1.5} and engine.a.grad.clone().dtype is torch.float16
        engine.backward(engine(a=1000.0))
        assert clip_grad_norm_(engine.parameters(), 1).isinf()
        engine.step()
        return engine.skipped_steps

    assert two.run(run) == [1, 1]


@every_stage
def test_a_gradient_that_is_kept_across_zero_grad_is_not_taken_for_the_next(two, transport, stage):
    def run(rank):
        engine = start_case(Case(lambda: Weights(a=70)), stage, rank, transport)
        engine.backward(engine(a=1.0))
        kept, cloned = engine.a.grad.detach(), engine.a.grad.clone()
        engine.module.zero_grad()
        engine.backward(engine(a=2.0))
        with pytest.raises(ZerofitError, match=r"or a zero_grad\(\)"):
            engine.a.grad.add_(kept)
        return set(engine.a.grad.add_(cloned).tolist())

    assert two.run(run) == [{3}, {3}]


@every_stage
def test_one_rank_that_reads_after_all_have_zeroed_is_told_so(two, transport, stage):
    def run(rank):
        engine = start_case(Case(), stage, rank, transport)
        engine.backward(squares(engine, Turn(0, 0, rank)))
        engine.blocks[0].zero_grad(set_to_none=False)
        with pytest.raises(ZerofitError, match="Read it on every rank"):
            engine.step() if rank else engine.blocks[0].up.weight.grad.sum()

    two.run(run)

"""Hooks that expect whole parameters and gradients. The oracle runs the same hooks in one process."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.optim.swa_utils import AveragedModel

from tests.support.models import Stack
from tests.support.parity import (
    Case,
    Turn,
    adamw,
    assert_matches,
    assert_same_bits,
    assert_same_weights,
    every_stage,
    sgd,
    squares,
    start_case,
    train_engine,
    train_plain,
    weights_of,
)
from tests.support.ranks import after_task
from tests.support.tiers import offloading
from tests.support.transports import TRANSPORTS
from zerofit import ZerofitError


def hooked(before=None, after=None, make=sgd, **options):
    """Each hook gets the optimizer's parameters."""

    def optimizer(parameters):
        made = make(parameters)
        if before:
            made.register_step_pre_hook(lambda *_: before(parameters) and None)
        if after:
            made.register_step_post_hook(lambda *_: after(parameters) and None)
        return made

    return Case(optimizer=optimizer, **options)


def normalise_rows(parameters):
    for weight in (each for each in parameters if each.dim() == 2):
        weight.data.div_(weight.data.norm(dim=1, keepdim=True))


def centralise(parameters):
    for weight in (each for each in parameters if each.dim() == 2):
        weight.grad -= weight.grad.mean(1, keepdim=True)


def clip_by_weight(parameters):
    for each in parameters:
        each.grad = each.grad * (0.1 * each.detach().norm() / each.grad.norm()).clamp(max=1)


def orthogonalise(parameters):
    parameters[0].data = torch.linalg.qr(parameters[0].data).Q


def drop_the_largest(parameters):
    max(parameters, key=lambda each: float(each.grad.norm())).grad = None


def give_unused_a_gradient(parameters):
    for each in parameters:
        if each.grad is None:
            each.grad = each.detach().flip(0)


@torch.no_grad()
def step_again(parameters):
    views = [(each.view(-1), each.grad.view(-1)) for each in parameters]
    for weight, gradient in views:
        weight[:3] -= 0.1 * gradient[-3:]


STEP_HOOKS = {
    "rows of unit length": hooked(after=normalise_rows, make=adamw),
    "weights written before the update": hooked(before=normalise_rows),
    "gradient centralisation, after clipping": hooked(centralise, clip=0.3, accumulation=2),
    "a gradient assigned from its weight's norm": hooked(clip_by_weight),
    "clip_grad_norm_": hooked(lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.2).isfinite()),
    "data assigned": hooked(after=orthogonalise),
    "a gradient set to None": hooked(drop_the_largest, make=adamw),
    "a gradient for an unused weight": hooked(give_unused_a_gradient, model=lambda: Stack(lambda m, x: m.blocks[1](x))),
    "views of all, and gradients after the update": hooked(after=step_again, clip=0.3),
    "an optimizer of whole tensors": hooked(centralise, normalise_rows, lambda p: torch.optim.Adafactor(p, lr=0.01)),
}


@every_stage
@pytest.mark.parametrize("name", STEP_HOOKS)
def test_step_hooks_match_plain_pytorch(several, transport, stage, name):
    assert_matches(several, STEP_HOOKS[name], stage, transport)


@pytest.mark.parametrize("setting", ["offload", "hybrid"])
def test_step_hooks_match_with_offload_and_with_replicas(four, tmp_path, setting):
    config = offloading("nvme", "nvme", tmp_path) if setting == "offload" else {"zero_optimization": {"shard_size": 2}}
    assert_matches(four, hooked(centralise, normalise_rows, adamw, config=config), 3, TRANSPORTS[0])


@every_stage
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.RMSprop])
def test_hook_in_bf16_edits_the_master_weights(two, transport, stage, optimizer):
    def shrink(parameters):
        for each in parameters:
            each.data.mul_(1 - 2**-12)  # which bf16 would round away
            each.grad = each.grad * 2

    def run(rank):
        case = hooked(shrink, make=lambda p: optimizer(p, lr=0), config={"bf16": {"enabled": True}})
        case = case.but(loss=lambda model, turn: model(turn.floats(4, 7).bfloat16()).mean())
        return train_engine(start_case(case, stage, rank, transport), case)

    for weights in two.run(run):
        assert_same_weights(weights, {k: v.cpu() * (1 - 2**-12) ** 3 for k, v in Case().build().state_dict().items()})


@every_stage
def test_global_hook_runs_once_in_a_step_and_one_rank_alone_may_read(two, transport, stage):
    def run(rank):
        engine, norms = start_case(Case(), stage, rank, transport), []
        if rank == 1:
            hook = lambda *_: norms.append(float(engine.module.head.weight.detach().norm()))  # noqa: E731
            after_task(register_optimizer_step_post_hook(hook))
        train_engine(engine, Case())
        return norms

    expected = [float(train_plain(Case(steps=steps), 2)["head.weight"].norm()) for steps in (1, 2, 3)]
    assert two.run(run) == [[], pytest.approx(expected)]


@pytest.mark.usefixtures("new_ranks")
def test_hook_that_goes_through_the_parameters_holds_one_at_a_time(two):
    def run(rank):
        def count(parameters):
            for each in parameters:
                each.grad.norm()
            tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.is_contiguous()]
            sizes = [each.shape for each in tensors if each.untyped_storage().nbytes()]  # a closed window has none
            counts.append(sizes.count((19, 7)))

        counts = []
        train_engine(start_case(case := hooked(count, steps=1), 3, rank, TRANSPORTS[0]), case)
        return counts

    assert two.run(run) == [[0], [0]]


def after_accumulation(hook, *, early):
    def register(model):
        for each in model.parameters():
            each.register_post_accumulate_grad_hook(hook)
        return model

    if early:
        return Case(lambda: register(Stack()))
    return Case(before_step=lambda model, step: step or register(model))


def mask(parameter):
    parameter.grad[:2] = 0


def sign_descent(parameter):
    parameter.sub_(0.01 * parameter.grad / parameter.grad.norm())
    parameter.grad = None


def on_the_whole_batch(case, ranks):
    return train_plain(case.but(loss=lambda m, t: sum(squares(m, Turn(t.step, 0, r)) for r in range(ranks)) / ranks), 1)


@every_stage
@pytest.mark.parametrize("early", [False, True])
def test_hook_that_masks_a_gradient_matches_with_accumulation(several, transport, stage, early):
    assert_matches(several, after_accumulation(mask, early=early).but(accumulation=2, clip=0.3), stage, transport)


@every_stage
@pytest.mark.parametrize("hook", [lambda p: p.grad.clamp_(-0.01, 0.01) is None or None, sign_descent])
def test_post_accumulate_hook_sees_the_gradient_of_the_whole_batch(two, transport, stage, hook):
    case = after_accumulation(hook, early=True).but(clip=0.05)
    trained = two.run(lambda rank: train_engine(start_case(case, stage, rank, transport), case))
    assert_same_weights(trained[1], on_the_whole_batch(case, 2))


def test_post_accumulate_hook_sees_no_loss_scale(two):
    def run(rank):
        seen = []
        case = after_accumulation(lambda p: seen.append(p.grad.norm()), early=False)
        case = case.but(steps=1, config={"fp16": {"enabled": True, "auto_cast": True, "loss_scale": 64}})
        train_engine(engine := start_case(case, 2, rank, TRANSPORTS[0]), case)
        assert float(torch.stack(seen).norm()) == pytest.approx(engine.get_global_grad_norm())

    two.run(run)


def test_gathered_in_a_hook_is_not_needed_and_does_no_harm(two):
    def run(rank):
        def hook(*_):
            with engine.gathered():
                normalise_rows(engine.parameters())

        (engine := start_case(Case(), 3, rank, TRANSPORTS[0])).optimizer.register_step_post_hook(hook)
        return train_engine(engine, Case())

    assert_same_weights(two.run(run)[0], train_plain(hooked(after=normalise_rows), 2))


def on_rank_1(parameters):
    if dist.get_rank():
        parameters[0].data.zero_()


def replace_step(engine):
    step = engine.optimizer.step
    engine.optimizer.step = lambda: step()


@pytest.mark.parametrize(
    ("case", "prepare", "message"),
    [
        (after_accumulation(sign_descent, early=True).but(accumulation=2), id, "may only zero elements"),
        (hooked(after=on_rank_1), id, r"Ranks \[0, 1\] changed different weights"),
        (hooked(lambda parameters: 1 / dist.get_rank()), id, "division by zero"),
        (
            Case(),
            lambda e: e.optimizer.register_step_pre_hook(lambda *_: e.global_steps or e.full_state_dict()),
            "was called in a hook",
        ),
        (Case(), replace_step, "optimizer.step was replaced"),
    ],
)
def test_what_cannot_match_is_an_error_on_all_ranks(two, transport, case, prepare, message):
    def run(rank):
        prepare(engine := start_case(case, 3, rank, transport))
        with pytest.raises((ZerofitError, ZeroDivisionError), match=message):
            train_engine(engine, case)
        assert weights_of(engine.module, engine.full_state_dict())

    two.run(run)


@every_stage
def test_step_that_was_replaced_before_initialize_gets_whole_weights(two, transport, stage):
    def optimizer(parameters):
        made = sgd(parameters)
        step = made.step
        made.step = lambda: (step(), normalise_rows(parameters))
        return made

    assert_matches(two, Case(optimizer=optimizer), stage, transport)


@every_stage
def test_hook_may_average_copy_and_run_the_model(two, transport, stage):
    def watch(model, optimizer, seen):
        def hook(*_):
            average.update_parameters(model)
            with torch.no_grad():
                seen.extend(squares(each, Turn(9, 0, 0)).cpu() for each in (model, copy.deepcopy(model), average))

        average = AveragedModel(Case().build())
        optimizer.register_step_post_hook(hook)

    def run(rank):
        watch((engine := start_case(Case(), stage, rank, transport)).module, engine.optimizer, seen := [])
        train_engine(engine, Case())
        return seen

    model = Case().build()
    watch(model, optimizer := sgd(model.parameters()), expected := [])
    train_plain(Case(lambda: model, optimizer=lambda _: optimizer), 2)
    assert_same_weights(two.run(run), [expected] * 2)


@pytest.mark.parametrize("stage", [1, 3])
def test_hook_may_read_on_one_rank_and_then_wait_for_all(two, stage):
    def log_and_clip(parameters):
        if dist.is_initialized() and dist.get_rank():
            parameters[3].norm()
        parameters[0].grad.mul_(0.5)
        if dist.is_initialized():
            dist.barrier()

    assert_matches(two, hooked(log_and_clip), stage, TRANSPORTS[0])


def test_noise_that_a_hook_adds_is_the_same_in_all_replicas(two):
    def add_noise(parameters):
        for each in parameters:
            each.data.add_(torch.randn_like(each))

    case = hooked(after=add_noise, config={"zero_optimization": {"shard_size": 1}})
    assert_same_bits(*two.run(lambda rank: train_engine(start_case(case, 2, rank, TRANSPORTS[0]), case)))


def test_step_counts_and_can_be_saved_although_a_hook_after_it_raised(two, tmp_path):
    def run(rank):
        engine = start_case(hooked(after=lambda _: 1 / rank), 2, rank, TRANSPORTS[0])
        with pytest.raises((ZeroDivisionError, ZerofitError)):
            train_engine(engine, Case())
        engine.save_checkpoint(tmp_path)
        (engine := start_case(Case(), 2, rank, TRANSPORTS[0])).load_checkpoint(tmp_path)
        return train_engine(engine, Case(), range(engine.global_steps, 3))

    assert_same_weights(two.run(run)[0], train_plain(Case(), 2))


def test_backward_whose_gradient_was_dropped_does_not_count_as_a_second_one(one):
    def run(rank):
        engine = start_case(case := after_accumulation(sign_descent, early=True).but(steps=1), 2, rank, TRANSPORTS[0])
        engine.backward(squares(engine, Turn(7, 0, 0)))
        engine.module.zero_grad()
        assert_same_weights(train_engine(engine, case), on_the_whole_batch(case, 1))

    one.run(run)

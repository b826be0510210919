"""What autograd allows, and what models do with it. Each case must end with plain PyTorch's weights."""

import dataclasses
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import zerofit
from tests.support.models import WIDTH, Block, Stack
from tests.support.parity import (
    Case,
    Turn,
    adamw,
    assert_matches,
    every_stage,
    squares,
    start_case,
)


def in_order(x, *blocks):
    for block in blocks:
        x = block(x)
    return x


def running(run, **options):
    return Case(partial(Stack, run, **options))


def block_with(forward):
    """A block whose forward is `forward(block, x)`."""
    return type("Custom", (Block,), {"forward": forward})


def changed(change, **options):
    def build():
        model = Stack(**options)
        change(model)
        return model

    return build


def checkpointed(order, reentrant):
    return lambda m, x: in_order(x, *(partial(checkpoint, m.blocks[at], use_reentrant=reentrant) for at in order))


class Adapted(Block):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)
        self.adapter = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.adapter(super().forward(x))  # so frozen weights are read after the last trainable one


@dataclasses.dataclass
class Boxed:
    value: torch.Tensor


class Opaque:
    __slots__ = ("get",)

    def __init__(self, value):
        self.get = lambda: value


def wrapped_in(wrap, unwrap):
    block = block_with(lambda self, x: wrap(Block.forward(self, x)))
    return running(lambda m, x: in_order(x, *(f for b in m.blocks for f in (b, unwrap))), block=block)


class Product(torch.autograd.Function):
    """Keeps its weight in one of the ways that custom kernels do."""

    @staticmethod
    def forward(ctx, x, weight, how):
        ctx.save_for_backward(x, weight if how == "saved" else None)
        ctx.weight = {"attribute": weight, "detached": weight.detach()}.get(how)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ (ctx.weight if weight is None else weight), gradient.T @ x, None


def custom_function(how):
    return running(
        lambda m, x: in_order(x, *(lambda x, b=b: b.down(Product.apply(x, b.up.weight, how).tanh()) for b in m.blocks))
    )


def views_leave_their_blocks(m, x):
    views = []
    for block in m.blocks:
        x, view = block(x)
        views.append(view)
    return x * torch.stack(views).prod(0) + sum(views)


def cached_view(self, x):
    if not hasattr(self, "cache"):
        self.cache = self.down.bias.detach()
    return Block.forward(self, x)


def under_hooks(hooks):
    def forward(self, x):
        with hooks():
            return Block.forward(self, x)

    return forward


def force_field(m, x):
    (force,) = torch.autograd.grad(in_order(x, *m.blocks).sum(), x, create_graph=True)
    return force


def gradient_penalty(model, turn):
    x = turn.floats(4, WIDTH).requires_grad_()
    (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return gradient.square().mean() + squares(model, turn)


def parameter_gradient_penalty(model, turn):
    loss = squares(model, turn)
    return loss + sum(g.square().sum() for g in torch.autograd.grad(loss, list(model.parameters()), create_graph=True))


def forward_mode(m, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(in_order(forward_ad.make_dual(x, torch.ones_like(x)), *m.blocks)).tangent


def two_losses(model, turn):
    return [model(turn.floats(4, WIDTH, salt=salt)).square().mean() for salt in "ab"]


def evaluates_another_branch(model, turn):
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            model.eval()(turn.floats(2, WIDTH))
    return squares(model.train(), turn)


def l2_penalty(model, turn):
    gathered = model.gathered if isinstance(model, zerofit.Engine) else torch.enable_grad
    with gathered():
        penalty = sum(p.square().sum() for p in model.parameters())
    return squares(model, turn) + 0.01 * penalty


def clamping(write):
    def forward(self, x):
        with torch.no_grad():
            write(self.up.weight)
        return Block.forward(self, x)

    return running(None, block=block_with(forward))


def recursive(self, x, depth=2):
    x = Block.forward(self, x)
    return self.down(self.up(self(x, depth - 1)).tanh()) if depth else x


def tie(model):
    model.blocks[3].up.weight = model.blocks[0].up.weight


def repeat(model):
    model.blocks[2] = model.blocks[0]


def share_a_norm(model):
    for block in model.blocks:
        block.norm = model.blocks[0].norm


def hook_gradients(model):
    model.blocks[1].up.weight.register_hook(lambda gradient: gradient * 3)
    model.blocks[2].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 2,))


def freezes_for_one_step(module, step):
    module.blocks[1].requires_grad_(step != 1)


CASES = {
    **{
        f"{name}, reentrant={reentrant}": case
        for reentrant in (True, False)
        for name, case in {
            "block used twice under checkpointing": running(checkpointed([0, 1, 1, 2, 0, 3], reentrant)),
            "frozen base with adapters under checkpointing": running(checkpointed(range(4), reentrant), block=Adapted),
            "checkpoint over several blocks": running(
                lambda m, x, r=reentrant: checkpoint_sequential(m.blocks, 2, x, use_reentrant=r)
            ),
            "checkpoint inside a frozen block": running(
                None,
                block=lambda r=reentrant: type(
                    "Inner",
                    (Adapted,),
                    {"forward": lambda s, x: checkpoint(partial(Adapted.forward, s), x, use_reentrant=r)},
                )(),
            ),
            "nested checkpoints": running(
                lambda m, x, r=reentrant: checkpoint(partial(checkpointed(range(4), r), m), x, use_reentrant=r)
            ),
            "frozen weights read directly under a checkpoint": running(
                lambda m, x, r=reentrant: checkpoint(
                    lambda x: in_order(
                        x,
                        *(
                            partial(F.layer_norm, normalized_shape=[WIDTH], weight=b.norm.weight, bias=b.down.bias)
                            for b in m.blocks
                        ),
                    ),
                    x,
                    use_reentrant=r,
                ),
                block=Adapted,
            ),
        }.items()
    },
    "two forwards, one backward": Case(loss=lambda model, turn: sum(two_losses(model, turn))),
    "two forwards, two backwards": Case(loss=two_losses),
    "two forwards, two backwards in reverse": Case(loss=lambda model, turn: two_losses(model, turn)[::-1]),
    "discarded forward": Case(loss=lambda model, turn: two_losses(model, turn)[0]),
    "retained graph": Case(loss=lambda model, turn: [squares(model, turn)] * 2),
    "view that the caller edits in place": wrapped_in(lambda x: x.view(-1, WIDTH), lambda x: x.mul_(0.5)),
    "dict output": wrapped_in(lambda x: {"x": [x, None]}, lambda out: out["x"][0]),
    "dataclass output": wrapped_in(Boxed, lambda out: out.value),
    "opaque output": wrapped_in(Opaque, lambda out: out.get()),
    "tensor passed through every block": running(
        lambda m, x: sum(in_order((x, x.sin()), *m.blocks)),
        block=block_with(lambda s, xs: (Block.forward(s, xs[0] + xs[1]), xs[1])),
    ),
    "evaluation takes another branch": running(
        lambda m, x: in_order(x, *(m.blocks[:3] if m.training else m.blocks[::-1]))
    ).but(loss=evaluates_another_branch),
    "child's weight read without calling it": running(
        lambda m, x: in_order(x, *(lambda x, b=b: F.linear(x, b.up.weight).tanh() @ b.down.weight.T for b in m.blocks))
    ),
    "one operation on several blocks' weights": running(
        lambda m, x: x * torch.stack([b.down.bias for b in m.blocks]).exp().prod(0)
    ),
    "forward called directly": running(lambda m, x: in_order(x, *(b.forward for b in m.blocks))),
    "parts called from outside the model": Case(
        loss=lambda m, turn: m.head(m.blocks[2](m.blocks[0].norm(turn.floats(4, WIDTH)))).square().mean()
    ),
    "view of a weight leaves its block": running(
        views_leave_their_blocks, block=block_with(lambda s, x: (Block.forward(s, x), s.up.weight[0]))
    ),
    "view of a weight kept across steps": running(
        lambda m, x: in_order(x + getattr(m.blocks[2], "cache", 0) * 0, *m.blocks) + m.blocks[0].cache,
        block=block_with(cached_view),
    ),
    "weight tied across blocks": Case(changed(tie)),
    "block listed twice": Case(changed(repeat)),
    "module shared by all blocks": Case(changed(share_a_norm)),
    "block that calls itself": running(None, block=block_with(recursive)),
    "user's gradient hooks": Case(changed(hook_gradients)),
    **{f"custom Function, weight {how}": custom_function(how) for how in ("saved", "attribute", "detached")},
    "save_on_cpu inside a block": running(None, block=block_with(under_hooks(torch.autograd.graph.save_on_cpu))),
    "identity hooks inside a block": running(
        None, block=block_with(under_hooks(lambda: torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t)))
    ),
    "autograd.grad inside forward": running(force_field),
    "gradient penalty on the input": Case(loss=gradient_penalty),
    "gradient penalty on the parameters": Case(loss=parameter_gradient_penalty, clip=1.0),
    "vectorised Jacobian": running(
        lambda m, x: torch.autograd.functional.jacobian(
            lambda x: in_order(x, *m.blocks).sum(0), x, create_graph=True, vectorize=True
        ).sum(0)
    ),
    "forward-mode derivative": running(forward_mode),
    "vmap": running(lambda m, x: torch.vmap(lambda row: in_order(row, *m.blocks))(x)),
    "functional_call": running(
        lambda m, x: in_order(
            x,
            *(
                partial(torch.func.functional_call, m.blocks[0], {n: p * 1 for n, p in b.named_parameters()})
                for b in m.blocks
            ),
        )
    ),
    "penalty on the weights, outside the model": Case(loss=l2_penalty),
    "forward clamps a weight": clamping(lambda weight: weight.clamp_(-0.2, 0.2) if weight.abs().max() > 0.2 else None),
    "forward clamps through .data": clamping(lambda weight: weight.data.clamp_(-0.2, 0.2)),
    "forward assigns .data": clamping(lambda weight: setattr(weight, "data", weight.clamp(-0.2, 0.2))),
    "layer frozen and unfrozen in mid-run": Case(optimizer=adamw, before_step=freezes_for_one_step),
}


@every_stage
@pytest.mark.parametrize("name", CASES)
def test_matches_plain_pytorch(several, transport, stage, name):
    assert_matches(several, CASES[name], stage, transport)


@every_stage
def test_frozen_weights_have_no_gradient_buffer_or_optimizer_state(two, transport, stage):
    def run(rank):
        case = running(None, block=Adapted).but(optimizer=adamw, config={"bf16": {"enabled": True, "auto_cast": True}})
        engine = start_case(case, stage, rank, transport)
        engine.backward(squares(engine, Turn(0, 0, rank)))
        engine.step()
        trainable = [p for p in engine.parameters() if p.requires_grad]
        assert set(engine.optimizer.state) <= set(trainable)
        padded = 4 * (64 + 32) + (64 + 32 + 32 + 32) + 4 * 32  # the adapters, the root, and rounding up for two ranks
        assert {row.kind: row.measured for row in engine.memory_report().rows}["gradients"] <= 4 * (padded + 32)

    two.run(run)


@every_stage
def test_torch_func_grad_matches_or_names_the_block_and_the_way_out(two, transport, stage):
    case = running(
        None, block=block_with(lambda s, x: torch.func.grad(lambda x: Block.forward(s, x).square().sum())(x))
    )
    if stage < 3 or transport == "shared":
        return assert_matches(two, case.but(clip=1.0), stage, transport)
    for raised in two.attempt(lambda rank: squares(start_case(case, stage, rank, transport), Turn(0, 0, rank))):
        assert "uses torch.func.grad" in raised.message and "or stage 2" in raised.message

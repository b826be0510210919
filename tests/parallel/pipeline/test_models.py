"""What a model and a `loss_fn` may do in a pipeline. What they may not is refused, and changes no weight."""

import contextlib
import functools
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.architectures import batch_for, loss_of, trained_model
from tests.support.models import Block, Stack
from tests.support.parity import (
    Case,
    Turn,
    assert_matches,
    assert_same_bits,
    assert_same_weights,
    loss_fn_of,
    start_case,
    train_engine,
    train_plain,
    train_sharded,
)
from tests.support.pipelines import every_schedule, model_case, running, staged, unstaged
from tests.support.ranks import DEVICE, start
from tests.support.sampling import slow
from tests.support.saved_runs import collect_warnings
from tests.support.transports import LATE
from zerofit import ZerofitError


def chain(stack, x):
    for block in stack.blocks:
        x = block(x)
    return x


class WithResidual(Block):
    def forward(self, x, residual):
        return {"hidden": (super().forward(x), None), "residual": residual + x, "count": torch.tensor(3)}


def with_residual(stack, x):
    residual = x
    for block in stack.blocks:
        output = block(x, residual)
        x, residual = output["hidden"][0], output["residual"] / output["count"]
    return x + residual


def in_place_between(stack, x):
    for block in stack.blocks:
        x = block(x).mul_(0.5).relu_()
    return x


def checkpointed(stack, x, reentrant=False):
    for block in stack.blocks:
        x = checkpoint(block, x, use_reentrant=reentrant)
    return x


def narrowing():
    layers = [each for at in range(5) for each in (nn.Linear(7 + 9 * at, 16 + 9 * at), nn.ReLU(inplace=True))]
    return nn.Sequential(*layers, nn.Linear(52, 3))


class TiedByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(9, 7), nn.Parameter(torch.randn(5, 7))
        self.scale, self.blocks = nn.LayerNorm(7), nn.ModuleList(Block() for _ in range(4))

    def forward(self, tokens):
        x = self.embedding(tokens)
        x += self.positions
        for block in self.blocks:
            x = self.scale(block(x))
        return x @ self.embedding.weight.T


def frozen_start():
    (stack := Stack()).first.requires_grad_(False)
    stack.blocks[:2].requires_grad_(False)
    return stack


def spectral():
    for block in (stack := Stack()).blocks:
        nn.utils.parametrizations.spectral_norm(block.up)
    return stack


def two_calls(model, turn):
    with torch.no_grad():
        target = (~(model(turn.floats(2, 7, salt="target")) > 0)).float().mean(0)
    return (model(turn.floats(4, 7)) - target).square().mean() + model(turn.floats(3, 7, salt="more"))[0].sum()


def logged(model, turn):
    loss = model(turn.floats(4, 7)).square().mean()
    if loss.item() > 1e6 or loss.isnan():
        print(f"{loss:.1f}")
    return loss


CHAINS = {
    "several tensors cross": running(with_residual, block=WithResidual),
    "edits in place between blocks": running(in_place_between),
    "its own checkpoints": running(checkpointed),
    "a Sequential whose width changes": Case(narrowing),
    "a weight in the loop, and one tied by hand": Case(TiedByHand, lambda m, t: m(t.tokens(9, 2, 5)).square().mean()),
    "a frozen first stage": Case(frozen_start),
    "loss_fn calls it three times": Case(loss=two_calls),
    "loss_fn reads the loss": Case(loss=logged),
    "loss_fn calls the module": Case(loss=lambda m, t: getattr(m, "module", m)(t.floats(4, 7)).square().mean()),
}


@pytest.mark.parametrize("stage", [*slow(1), 3])
@pytest.mark.parametrize(("stages", "schedule"), [(4, "zero_bubble"), (2, "interleaved")])
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_matches(four, name, stages, schedule, stage):
    assert_matches(four, staged(CHAINS[name], stages, schedule), stage, LATE)


def test_zero_bubble_runs_a_parametrisation_once(two):
    assert_matches(two, staged(Case(spectral), 2, "zero_bubble"), 3, LATE)


@every_schedule
def test_loss_fn_may_change_its_micro_batch_in_place(two, schedule):
    case = Case(loss=lambda model, turn: model(turn.floats(4, 7).div_(3)).square().mean(), steps=1)
    case = staged(case, 2, schedule, {"train_micro_batch_size_per_gpu": 4})

    def run(rank):
        engine, batch = start_case(case, 1, rank, LATE), torch.cat([Turn(0, at, 0).floats(4, 7) for at in range(3)])
        engine.train_batch(batch, lambda engine, x: engine(x.div_(3)).square().mean())
        return engine.full_state_dict()

    assert_same_weights(two.run(run)[0], train_plain(case, 1))


class Conditioned(Stack):
    def __init__(self):
        super().__init__()
        self.condition = nn.Linear(7, 7)

    def forward(self, x):
        x, condition = self.first(x), self.condition(x)
        for block in self.blocks:
            x = block(x * condition)
        return self.head(x)


def test_a_module_that_all_blocks_need_can_be_replicated(four):
    assert_matches(four, staged(Case(Conditioned), 4, replicated="condition"), 3, LATE)


ARCHITECTURES = {
    "OPTForCausalLM": [],
    "MambaForCausalLM": [],
    "Gemma3ForCausalLM": [],
    "ZambaForCausalLM": ["model.embed_tokens"],
    "Gemma4ForCausalLM": ["model.embed_tokens*", "model.per_layer_*"],
    "LlavaForConditionalGeneration": [],
}


@pytest.mark.parametrize("name", slow(*ARCHITECTURES))
def test_other_hub_models_match(two, name):
    case = Case(
        functools.partial(trained_model, name), lambda m, turn: loss_of(m, batch_for(name, turn.micro)), steps=1
    )
    assert_matches(two, staged(case, cuts=[2] if "Causal" in name else None, replicated=ARCHITECTURES[name]), 3, LATE)


def test_all_hidden_states_of_a_hub_model_reach_the_loss(four):
    def loss(model, turn):
        states = model(turn.tokens(50, 2, 5), output_hidden_states=True).hidden_states
        return sum((at + 1) * each.square().mean() for at, each in enumerate(states))

    assert_matches(four, staged(model_case("llama", 4).but(loss=loss), 4), 1, LATE)


def with_statistics():
    stack = Stack(block=lambda: nn.Sequential(Block(), nn.BatchNorm1d(7)))
    stack.first, stack.head = (
        nn.Sequential(stack.first, nn.BatchNorm1d(7)),
        nn.Sequential(nn.BatchNorm1d(7), stack.head),
    )
    return stack


@every_schedule
def test_batch_statistics_come_from_the_stage_that_ran_them(two, one, tmp_path, schedule):
    case = staged(Case(with_statistics, steps=1), 2, schedule)
    plain = case.build()
    for micro in range(case.accumulation):
        case.loss(plain, Turn(0, micro, 0))

    def run(rank):
        engine = start_case(case, 3, rank, LATE)
        engine.train_batch(torch.arange(case.accumulation), loss_fn_of(case, 0))
        engine.save_checkpoint(tmp_path)
        return engine.full_state_dict()

    def load(_rank):
        (engine := start_case(unstaged(case), 0, 0, LATE)).load_checkpoint(tmp_path)
        return engine.full_state_dict()

    expected = {name: buffer.cpu() for name, buffer in plain.named_buffers()}
    for state in (*two.run(run), *one.run(load)):
        assert_same_weights({name: state[name] for name in expected}, expected)


@every_schedule
def test_no_activation_waits_for_the_garbage_collector_even_after_an_error(two, schedule):
    case = staged(Case(), 2, schedule)

    def run(rank):
        engine, outputs = start_case(case, 3, rank, LATE), []
        for block in engine.module.blocks:
            block.register_forward_hook(lambda _, __, output: outputs.append(weakref.ref(output)))
        gc.disable()
        try:
            train_engine(engine, case, [0])
            engine.module.head.register_forward_hook(lambda *_: 1 / 0)
            with contextlib.suppress(ZeroDivisionError, ZerofitError):
                train_engine(engine, case, [1])
            return len(outputs), sum(each() is not None for each in outputs)
        finally:
            gc.enable()

    assert all(count and not alive for count, alive in two.run(run))


def test_a_hook_inside_a_block_gets_a_warning(two):
    def run(rank):
        engine, said = start_case(case := staged(Case()), 1, rank, LATE), collect_warnings()
        engine.module.blocks[0].down.register_forward_hook(lambda *_: None)
        train_engine(engine, case)
        return [each for each in said if "hook on a block's down (Linear)" in each]

    assert list(map(len, two.run(run))) == [1, 0]


@every_schedule
def test_noise_that_loss_fn_draws_is_the_same_in_all_stages_and_new_each_time(two, schedule):
    def run(rank):
        engine, drawn = start_case(staged(Case(), 2, schedule), 1, rank, LATE), set()

        def loss_fn(engine, x):
            noise = torch.randn_like(x)
            drawn.add(float(noise.sum()))
            return engine(x + noise).sum()

        for _ in range(2):
            engine.train_batch(torch.ones(3, 7), loss_fn)
        return drawn

    first, second = two.run(run)
    assert first == second and len(first) == 6


def test_dropout_does_not_depend_on_the_cuts(four, two):
    case = model_case("gpt2", 4, resid_pdrop=0.3, embd_pdrop=0.3).but(accumulation=5)
    in_two = train_sharded(two, staged(case, 2, cuts=[1]), 1, LATE)
    assert_same_weights(
        train_sharded(four, staged(case, 4, config={"activation_checkpointing": {"enabled": True}}), 3, LATE), in_two
    )


# Refusals


def around_the_blocks(stack, x):
    return chain(stack, x).add_(x)


def from_the_first_block(stack, x):
    x = early = stack.blocks[0](x)
    for block in stack.blocks[1:]:
        x = block(x)
    return x + early


class Stashing(Block):
    def forward(self, x, losses=None):
        self.auxiliary = x.square().mean()
        self.by_name = {"balance": self.auxiliary}
        if isinstance(losses, list):
            losses.append(self.auxiliary)
        elif losses is not None:
            losses.total += self.auxiliary
        return super().forward(x)


def into_a_list(stack, x):
    losses = []
    for block in stack.blocks:
        x = block(x, losses)
    return x + sum(losses)


def into_an_object(stack, x):
    losses = SimpleNamespace(total=torch.zeros(()))
    for block in stack.blocks:
        x = block(x, losses)
    return x + losses.total


def in_dicts(model, turn):
    return model(turn.floats(4, 7)).mean() + sum(
        getattr(each, "by_name", {}).get("balance", 0) for each in model.blocks
    )


class Biased(Conditioned):
    def forward(self, x):
        bias = torch.zeros(7)
        bias += self.condition.bias
        x = self.first(x)
        for block in self.blocks:
            x = block(x * bias)
        return self.head(x)


def across_a_cut(stack, x):
    return stack.blocks[3](
        checkpoint(lambda x: stack.blocks[2](stack.blocks[1](x)), stack.blocks[0](x), use_reentrant=False)
    )


def noise_between_calls(model, turn):
    return F.dropout(model(turn.floats(4, 7))).mean() + model(torch.randn(4, 7)).mean()


def stashed(model, turn):
    return model(turn.floats(4, 7)).mean() + sum(getattr(block, "auxiliary", 0) for block in model.blocks)


def with_a_collective(model, turn):
    dist.all_reduce(torch.ones(1, device="cpu"))
    return model(turn.floats(4, 7)).mean()


def with_a_penalty(model, turn):
    output = model(turn.floats(4, 7)).mean()
    return output + torch.autograd.grad(output, model.blocks[-1].norm.weight, create_graph=True)[0].sum()


REFUSED = {
    "around the blocks": (running(around_the_blocks), "passes around a cut.* depends on first.bias, first.weight"),
    "from the first block": (running(from_the_first_block), "the loss depends on the output of blocks.0, of stage 0"),
    "into every block": (Case(Conditioned), "input of blocks.2 depends on the output|condition.weight.*replicated"),
    "in an attribute": (Case(lambda: Stack(block=Stashing), stashed), "a tensor that blocks.0 keeps as an attribute"),
    "in a list": (running(into_a_list, block=Stashing), "blocks.0 writes one into its arguments"),
    "in an object": (running(into_an_object, block=Stashing), "blocks.0 writes one into its arguments"),
    "in a dict": (Case(lambda: Stack(block=Stashing), in_dicts), "a tensor that blocks.0 keeps as an attribute"),
    "added in place": (Case(Biased), "input of blocks.2 depends on condition.bias"),
    "a checkpoint across the cut": (running(across_a_cut), "blocks.. is recomputed together with blocks across"),
    "noise between calls": (Case(loss=noise_between_calls), "make all calls before it reads"),
    "twice through": (running(lambda stack, x: chain(stack, chain(stack, x))), "blocks.0 was called out of turn"),
    "out of order": (running(lambda stack, x: stack.blocks[0](stack.blocks[3](x))), "blocks.3 was called, but not"),
    "its own result": (Case(loss=lambda m, t: m(F.pad(m(t.floats(4, 7)), (0, 4))).mean()), "result of a later block"),
    "reentrant": (running(functools.partial(checkpointed, reentrant=True)), "blocks.1 .* use_reentrant=False"),
    "a collective": (Case(loss=with_a_collective), "its own all_reduce over several pipeline stages"),
    "the engine's": (Case(loss=lambda m, t: m.sum_over_ranks(t.floats(1))), r"sum_over_ranks\(\) needs all ranks"),
    "a penalty": (Case(loss=with_a_penalty), "loss_fn cannot take gradients itself"),
}


@pytest.mark.parametrize("stage", [*slow(1), 3])
@pytest.mark.parametrize("name", REFUSED)
def test_what_a_pipeline_cannot_do_is_refused_on_all_ranks_and_changes_nothing(four, name, stage):
    case, text = REFUSED[name]
    case = staged(case, 2, "zero_bubble", cuts=[2])

    def run(rank):
        engine = start_case(case, stage, rank, LATE)
        with pytest.raises(ZerofitError, match=text):
            train_engine(engine, case)
        return engine.full_state_dict()

    assert_same_bits(four.run(run)[-1], {name: value.cpu() for name, value in case.build().state_dict().items()})


def test_a_frozen_engine_serves_in_loss_fn_unless_it_needs_other_ranks(two):
    teacher = Case().build(seed=5)

    def distilled(teacher):
        return staged(Case(loss=lambda m, turn: (m(turn.floats(4, 7)) - teacher(turn.floats(4, 7)).detach()).norm()))

    def run(rank):
        case = distilled(sharded := start(Case().build(seed=5), {"zero_optimization": {"stage": 3}}))
        engine = start_case(case, 3, rank, LATE)
        with pytest.raises(ZerofitError, match="calls another engine"):
            train_engine(engine, case)
        weights = train_engine(engine, distilled(start(Case().build(seed=5), {})))
        with torch.no_grad():
            return weights, sharded(torch.ones(1, 7)).cpu()

    weights, output = two.run(run)[1]
    assert_same_weights(weights, train_plain(distilled(teacher), 1))
    assert_same_weights(output, teacher(torch.ones(1, 7, device=DEVICE)).detach().cpu())

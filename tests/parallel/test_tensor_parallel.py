import re
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import zerofit
from tests.integrations.test_transformers import SIZES, build, language, llama
from tests.support.mixtures import whole_experts
from tests.support.models import VOCABULARY, Block, Stack, TiedLanguageModel
from tests.support.parity import (
    Case,
    Turn,
    adamw,
    assert_matches,
    assert_same_bits,
    assert_same_weights,
    every_stage,
    squares,
    start_case,
    train_engine,
    train_plain,
)
from tests.support.ranks import DEVICE, Raised, after_task, start
from tests.support.transports import BOTH_KINDS, LATE
from tests.zero.test_user_hooks import centralise, hooked, normalise_rows
from zerofit import ConfigError, ZerofitError
from zerofit.parallel.group import TensorGroup

pytestmark = pytest.mark.filterwarnings("ignore")
MLP = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
even_stack = partial(Stack, block=partial(Block, hidden=20))


def split(size=2, **section):
    return {"tensor_parallel": {"size": size, **section}}


@every_stage
def test_a_llama_with_clipping_matches_plain_pytorch(four, stage):
    assert_matches(four, Case(llama, language, clip=0.3, accumulation=2, config=split()), stage, LATE)


GROUPED = SIZES | {
    "vocab_size": 23,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "pad_token_id": 20,
}
CASES = {
    "tied, with biases": Case(partial(llama, tie_word_embeddings=True, attention_bias=True, mlp_bias=True), language),
    "Qwen3": Case(partial(build, "Qwen3ForCausalLM", **GROUPED), language),
    "Gemma2": Case(partial(build, "Gemma2ForCausalLM", **GROUPED), language),
    "Mixtral": Case(partial(build, "MixtralForCausalLM", **GROUPED, num_local_experts=2), language),
    "reentrant": Case(partial(llama, reentrant=True), language),
    "recomputed": Case(llama, language, config={"activation_checkpointing": {"enabled": True}}),
}


@pytest.mark.parametrize(
    ("name", "stage", "sequence_parallel"),
    [
        *((name, *setting) for setting in [(1, False), (3, True)] for name in CASES if name != "Mixtral"),
        pytest.param("Mixtral", 1, False, marks=whole_experts),
    ],
)
def test_hugging_face_models_follow_their_own_plans(four, name, stage, sequence_parallel):
    """The sequence, 5 long, and the vocabulary, 23, are cut unevenly."""
    config = CASES[name].config | split(sequence_parallel=sequence_parallel)
    assert_matches(four, CASES[name].but(config=config, clip=0.3, steps=2), stage, LATE)


def test_packed_and_gathered_styles_on_a_mesh_of_replicas(four):
    config = split() | {"zero_optimization": {"shard_size": 1}}
    case = Case(partial(build, "Phi3ForCausalLM", **GROUPED), language, adamw, clip=0.3, config=config)
    assert_matches(four, case, 2, BOTH_KINDS[-1])


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(7), nn.Linear(7, 24), nn.Linear(12, 7)

    def forward(self, x):
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(gate.tanh() * value)


def own_language_model():
    model = TiedLanguageModel()
    model.blocks = nn.ModuleList(Gated() for _ in range(2))
    return model


def token_loss(model, turn):
    tokens = turn.tokens(VOCABULARY, 3, 6)
    targets = tokens[:, 1:].masked_fill(tokens[:, :-1] == 0, -100)
    logits = model(tokens[:, :-1]) * 0.5
    if isinstance(model, zerofit.Engine):
        return zerofit.parallel.cross_entropy(logits, targets)
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


OWN_PLAN = {"embedding": "embedding_rowwise", "head": "vocabulary", "*.up": "packed_colwise", "*.down": "rowwise"}


@pytest.mark.parametrize(("size", "sequence_parallel"), [(2, True), (4, False), (4, True)])
def test_the_users_plan_with_a_loss_on_split_logits(four, size, sequence_parallel):
    config = split(size, plan=OWN_PLAN, sequence_parallel=sequence_parallel)
    optimizer = partial(torch.optim.Adagrad, lr=0.1, initial_accumulator_value=0.1)
    assert_matches(four, Case(own_language_model, token_loss, optimizer, clip=0.3, config=config), 3, LATE)


def test_training_never_gathers_logits_and_sums_each_input_once(two):
    def moved(rank):
        engine = start_case(Case(partial(llama, vocab_size=46), config=split()), 1, rank, LATE)
        spy = mock.patch.object(TensorGroup, "redistribute", autospec=True, side_effect=TensorGroup.redistribute)
        calls = after_task(spy).mock_calls
        engine.backward(language(engine, Turn(0, 0, 0)))
        widths = [call.args[1].shape[-1] for call in calls]
        return widths.count(12), widths.count(23), engine.module.lm_head.weight.shape

    # The embedding and the head's input, and for each of 3 blocks two sums forward and two backward.
    assert two.run(moved) == [(2 + 3 * 4, 0, (23, 12))] * 2


def test_evaluation_and_generation_give_whole_logits(two):
    def use(model):
        tokens = Turn(0, 0, 0).tokens(23, 2, 5)
        with torch.no_grad():
            output = model.eval()(input_ids=tokens, labels=tokens)
        return output.logits.cpu(), output.loss.cpu(), model.generate(tokens, max_new_tokens=3, do_sample=False).cpu()

    case = Case(llama, config=split(sequence_parallel=True))
    assert_same_weights(two.run(lambda rank: use(start_case(case, 3, rank, LATE)))[1], use(case.build()))


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_dropout_is_alike_on_what_is_whole_and_differs_on_what_is_split(two, sequence_parallel):
    class Dropping(nn.Module):
        def __init__(self, recomputes):
            super().__init__()
            self.up, self.down, self.masks, self.recomputes = nn.Linear(7, 64), nn.Linear(64, 7), [], recomputes

        def forward(self, x):
            return checkpoint(self.run, x, use_reentrant=True) if self.recomputes == "inside" else self.run(x)

        def run(self, x):
            hidden = self.up(x)
            self.masks.append(inner := F.dropout(torch.ones_like(hidden)))
            output = self.down(hidden * inner)
            self.masks.append(outer := F.dropout(torch.ones_like(output)))
            return x + output * outer

    def train(rank, recomputes):
        config = split(plan=MLP, sequence_parallel=sequence_parallel) | {
            "activation_checkpointing": {"enabled": recomputes is True}
        }
        case = Case(
            partial(Stack, block=partial(Dropping, recomputes)),
            lambda model, turn: model(turn.floats(2, 6, 7)).square().mean(),
            config=config,
        )
        engine = start_case(case, 3, rank, LATE)
        torch.manual_seed(rank)
        return train_engine(engine, case), engine.module.blocks[0].masks[:2]

    (weights, first), (_, second) = two.run(partial(train, recomputes=False))
    assert [torch.equal(*pair) for pair in zip(first, second, strict=True)] == [False, not sequence_parallel]
    for recomputes in (True, "inside"):
        assert_same_weights(two.run(partial(train, recomputes=recomputes))[1][0], weights)


def test_fit_its_loader_and_the_methods_know_the_mesh(four):
    from tests.training.kit import data, engine_for, fit, weights
    from tests.training.test_pruning import Pruned

    def train(_rank):
        engine = engine_for(even_stack, **split(plan=MLP))
        run = fit(engine, data(), steps=4, callbacks=[zerofit.training.Pruning({2: 0.5})], eval_dataset=data(5))
        return weights(engine), run.evaluations[0]["loss"], engine.data_parallel_rank, engine.train_batch_size()

    expected = (plain := Pruned(model=even_stack)).run(4, {2: 0.5})
    inputs, targets = (tensor.to(DEVICE) for tensor in data(5).tensors)
    assert_same_weights(four.run(train)[2], (expected, F.cross_entropy(plain.model(inputs), targets).item(), 1, 12))


@pytest.mark.slow
def test_a_meta_model_compiled_blocks_and_whole_tensors(two, tmp_path):
    from safetensors.torch import save_file

    case = Case(even_stack, steps=1)
    save_file({name: value.cpu() for name, value in case.build().state_dict().items()}, tmp_path / "w.safetensors")

    def train(_rank):
        with torch.device("meta"):
            model = even_stack()
        config = split(plan=MLP) | {"compile": {"backend": "eager"}, "gradient_clipping": 0}
        engine = start(model, config, optimizer=case.optimizer, weights=tmp_path / "w.safetensors")
        trained = train_engine(engine, case)
        engine.set_full_tensor("blocks.0.down.weight", "momentum_buffer", written := torch.arange(140.0).view(7, 20))
        assert_same_bits(engine.full_tensor("blocks.0.down.weight", "momentum_buffer").cpu(), written.cpu())
        for use in (model.state_dict, lambda: engine.gathered().__enter__()):
            with pytest.raises(ZerofitError, match="is split over a tensor-parallel group"):
                use()
        return trained

    assert_same_weights(two.run(train)[1], train_plain(case, 1))


def with_an_unknown_style():
    (model := llama())._tp_plan = {"model.layers.*.mlp": "moe_tp_experts"}
    return model


@pytest.mark.parametrize(
    ("model", "section", "says"),
    [
        (partial(llama, num_attention_heads=3), {}, "does not divide the 3 heads"),
        (partial(llama, num_key_value_heads=1), {}, r"the 1 heads of model.layers.0.self_attn \(num_key_value_heads\)"),
        (Stack, {"plan": MLP}, "does not divide the 19 features of blocks.0.up"),
        (even_stack, {}, "Stack has no plan of its own"),
        (even_stack, {"plan": {"layers.*.up": "colwise"}}, r'"layers.\*.up" names no module'),
        (even_stack, {"plan": {}}, "plan names no module"),
        (even_stack, {"plan": {"*.norm": "colwise"}}, "needs a plain nn.Linear"),
        (TiedLanguageModel, {"plan": {"head": "vocabulary"}}, "embedding and head share a weight"),
        (even_stack, {"plan": {"*.up": "colwise"}}, 'no layer beside it is "rowwise"'),
        (even_stack, {"plan": {"*.down": "rowwise"}}, 'no layer beside it is "colwise"'),
        (partial(llama, lora=True), {}, "Adapters"),
        (with_an_unknown_style, {}, 'has the style "moe_tp_experts"'),
        (
            even_stack,
            {"plan": {"blocks.0.up": "colwise", "blocks.0.down": "rowwise"}, "sequence_parallel": True},
            "blocks.1.up would see",
        ),
    ],
)
def test_a_plan_that_cannot_work_is_refused_and_the_model_stays_whole(two, model, section, says):
    def refuse(_rank):
        made = model()
        shapes = [p.shape for p in made.parameters()]
        with pytest.raises(ConfigError, match=says):
            start(made, split(**section))
        return shapes == [p.shape for p in made.parameters()]

    assert all(two.run(refuse))


def test_an_optimizer_of_whole_matrices_is_refused(two):
    def refuse(_rank):
        with pytest.raises(ConfigError, match="Muon needs whole matrices"):
            start(even_stack(), split(plan=MLP) | {"optimizer": {"type": "Muon"}})
        return True

    assert all(two.run(refuse))


class Scaled(Block):
    """Its `scale` is whole, and is applied to split activations."""

    def __init__(self):
        super().__init__(hidden=20)
        self.scale = nn.PReLU()

    def forward(self, x):
        return x + self.down(self.scale(self.up(x)))


class Intricate(Scaled):
    def __init__(self):
        super().__init__()
        self.gain, self.gate, self.scale = nn.Parameter(torch.tensor(0.7)), nn.Linear(7, 20), nn.Sequential(self.scale)

    def forward(self, x):
        hidden = self.norm(x)
        gate = checkpoint(self.gate, hidden, use_reentrant=True)
        return x + self.down(self.gain * gate * self.scale(self.up(hidden)))


def test_each_partial_gradient_is_added_up_once_and_a_checkpointed_layer_loses_none(two):
    adds_up = dict.fromkeys(("blocks.?", "*.scale*"), "replicated_with_grad_allreduce")
    case = Case(partial(Stack, block=Intricate), config=split(plan=adds_up | MLP | {"*.gate": "colwise"}))
    assert_matches(two, case, 3, LATE)


def test_whole_weights_stay_alike_where_ranks_round_differently(two):
    def train(rank):
        engine = start_case(Case(even_stack, config=split(plan=MLP)), 1, rank, LATE)
        (weight := engine.module.blocks[0].norm.weight).register_hook(lambda gradient: gradient * (1 + rank * 1e-3))
        train_engine(engine, Case(even_stack))
        return weight.detach().cpu().clone()

    assert_same_bits(*two.run(train))


def test_a_single_strided_value_and_a_cache_of_a_ranks_own_heads_are_no_other_batch(two):
    def run(rank):
        model = partial(even_stack, lambda stack, x, *_: stack.blocks[0](x))
        engine = start_case(Case(model, config=split(plan=MLP)), 1, rank, LATE)
        with torch.no_grad():
            return engine(torch.ones(1, 7), torch.arange(6)[None][:, -1], torch.full((2,), rank + 0.5)).cpu()

    assert_same_bits(*two.run(run))


@pytest.mark.parametrize(
    ("model", "loss", "says"),
    [
        (
            even_stack,
            lambda engine: engine(Turn(0, 0, 0).floats(4, 7).roll(engine.rank // 3, 0)),
            "Ranks 2 to 3 .* different batches",
        ),
        (even_stack, lambda engine: engine(torch.ones(2 + (engine.rank == 1), 7)), "Ranks 0 to 1 .* different batches"),
        (
            partial(Stack, block=Scaled),
            lambda engine: engine(Turn(0, 0, 0).floats(4, 7)),
            "different gradients for blocks.0.scale",
        ),
    ],
)
def test_what_would_be_silently_wrong_stops_every_rank(four, model, loss, says):
    def train(rank):
        engine = start_case(Case(model, config=split(plan=MLP)), 3, rank, LATE)
        engine.backward(loss(engine).sum())
        engine.step()

    for raised in four.attempt(train):
        assert isinstance(raised, Raised) and re.search(says, raised.message), raised


def test_an_error_on_one_rank_of_a_group_does_not_leave_the_other_waiting(four):
    def fail(stack, x, rank):
        return stack.blocks[1](stack.blocks[0](x) * (1 / (rank != 1)))

    def train(rank):
        engine = start_case(Case(partial(even_stack, fail), config=split(plan=MLP)), 3, rank, LATE)
        engine.backward(engine(torch.ones(2, 7), rank).sum())

    results = four.attempt(train)
    assert [each.type for each in results] == ["RankError", "ZeroDivisionError", "RankError", "RankError"]
    assert all("Rank 1 stopped after this error: ZeroDivisionError" in each.message for each in results[::2])


def in_forward(read):
    return Case(partial(even_stack, lambda stack, x: stack.blocks[0](x) * read(stack.blocks[0], x)))


PART_READS = {
    "a penalty in forward": in_forward(lambda block, x: block.up.weight.norm()),
    "a scale without a gradient": in_forward(lambda block, x: block.up.weight.detach().abs().max()),
    "a product that goes round the layer": in_forward(lambda block, x: F.linear(x, block.up.weight).mean()),
    "a penalty in the loss": Case(
        even_stack, lambda m, t: squares(m, t) + sum(p.square().sum() for p in m.parameters())
    ),
    "rows picked between steps": Case(
        even_stack, before_step=lambda model, _: model.blocks[0].up.weight.data[:2].zero_()
    ),
}


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("name", PART_READS)
def test_a_part_that_is_taken_for_the_whole_weight_is_named(two, stage, name):
    case = PART_READS[name].but(config=split(plan=MLP))

    def train(rank):
        with pytest.raises(ZerofitError, match=r"blocks.0.up.weight is split over a tensor|weight is sharded across"):
            train_engine(start_case(case, stage, rank, LATE), case)

    two.run(train)


def clamp_all(model, _step):
    for parameter in model.parameters():
        parameter.data.copy_(parameter.data.clamp(-0.3, 0.3) * 0.9)


@pytest.mark.parametrize(
    ("case", "stage"),
    [
        (Case(even_stack, before_step=clamp_all), 1),
        (in_forward(lambda block, x: torch.ones((), dtype=block.up.weight.dtype)), 3),
        (hooked(centralise, normalise_rows, model=even_stack), 3),
    ],
)
def test_edits_by_element_and_step_hooks_work_on_split_weights(four, case, stage):
    assert_matches(four, case.but(config=split(plan=MLP)), stage, LATE)

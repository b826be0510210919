"""The config's `tiling`, on unmodified models."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.engine.blocks.test_graphs import graphs_and_breaks, start_compiled
from tests.integrations.kit import refusal
from tests.support.language_models import (
    FUSED_ATTENTION,
    MODELS,
    RECOMPUTED,
    TILING,
    case_of,
    checkpointing,
    language_model,
    largest_tensor,
    padded,
    with_lora,
)
from tests.support.models import Stack
from tests.support.parity import (
    Case,
    Turn,
    assert_matches,
    assert_same_weights,
    every_stage,
    start_case,
    train_engine,
    train_plain,
    train_sharded,
)
from tests.support.ranks import DEVICE, start
from tests.support.transports import LATE
from zerofit import tiling

pytestmark = pytest.mark.filterwarnings("ignore")
TURN = Turn(0, 0, 0)


@every_stage
@pytest.mark.parametrize("kind", MODELS)
def test_weights_match_though_the_ranks_run_different_numbers_of_tiles(two, kind, stage):
    assert_matches(two, case_of(kind, TILING | (RECOMPUTED if stage % 2 else {})).but(accumulation=2), stage, LATE)


@pytest.mark.parametrize("tied", [False, True])
def test_a_head_that_is_a_unit_of_its_own(two, transport, tied):
    case = case_of(config=TILING | RECOMPUTED, vocab_size=900, tie_word_embeddings=tied)
    assert_matches(two, case, 3, transport)


def test_lora_on_the_mlps_and_on_the_head(two):
    targets = ["up_proj", "down_proj", "lm_head"]
    case = case_of(config=TILING | RECOMPUTED).but(model=lambda: with_lora(language_model(), targets))
    assert_matches(two, case, 3, LATE)


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_the_models_own_checkpoints(two, reentrant):
    assert_matches(two, case_of(config=TILING).but(model=lambda: checkpointing(reentrant)), 3, LATE)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_under_tensor_parallelism(two, sequence_parallel):
    section = {"tensor_parallel": {"size": 2, "sequence_parallel": sequence_parallel}}
    assert_matches(two, case_of(config=TILING | RECOMPUTED | section, vocab_size=62, mlp_bias=True), 3, LATE)


@pytest.mark.parametrize("precision", [{"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "loss_scale": 128}}])
def test_in_16_bits_tiles_are_as_close_to_fp32_as_the_whole_is(two, precision):
    expected = train_plain(case_of(), 2)
    whole, tiled = (train_sharded(two, case_of(config=precision | extra), 3, LATE) for extra in ({}, TILING))
    whole, tiled = (sum((each[key] - expected[key]).square().sum() for key in expected) for each in (whole, tiled))
    assert tiled < 1.5 * whole


def test_compiled_blocks_share_their_graphs(two):
    def one_length(turn):
        return {"input_ids": (tokens := turn.tokens(61, 2, 8)), "labels": tokens, "use_cache": False}

    def train(rank, layers):
        case = case_of(config=TILING | RECOMPUTED, batch=one_length, num_hidden_layers=layers)
        return train_engine(start_compiled(case, 3, rank), case), graphs_and_breaks()[0]

    (_, few), (weights, more) = (two.run(lambda rank, layers=layers: train(rank, layers))[0] for layers in (2, 4))
    assert few == more
    assert_same_weights(weights, train_plain(case_of(batch=one_length, num_hidden_layers=4), 2))


def test_no_tensor_is_as_large_as_the_logits_or_an_mlps_activation(one):
    def largest(_rank, config):
        model = language_model(vocab_size=200, intermediate_size=200, hidden_size=8, use_cache=False, **FUSED_ATTENTION)
        tokens, engine = TURN.tokens(200, 1, 64), start(model, config | {"optimizer": {"type": "SGD"}})
        return largest_tensor(lambda: engine.backward(engine(tokens, labels=tokens).loss))

    assert one.run(lambda rank: (largest(rank, {}), largest(rank, TILING))) == [(64 * 200, 8 * 200)]


def test_logits_that_are_read_are_made_and_have_a_gradient(two):
    def loss(model, turn):
        output = model(**padded(turn))
        with torch.no_grad():
            output.logits.argmax(-1)
        return output.loss + output.logits[:, -3:].logsumexp(-1).mean()

    assert_matches(two, case_of("gemma2", TILING).but(loss=loss), 3, LATE)


def test_the_scripts_own_cross_entropy_of_the_logits_is_tiled_too(two):
    def loss(model, turn):
        batch = padded(turn)
        shifted, targets = model(**batch).logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()
        each = F.cross_entropy(shifted, targets, reduction="none", label_smoothing=0.1)
        assert getattr(shifted, "values_if_made", None) is None
        return (each * turn.floats(len(each))).mean()

    assert_matches(two, case_of("gemma2", TILING).but(loss=loss), 3, LATE)


def test_log_probs_outside_the_engines_forward_at_stage_3(two):
    def loss(model, turn):
        batch, module = padded(turn), getattr(model, "module", model)
        hidden, targets = module.model(batch["input_ids"]).last_hidden_state[:, :-1], batch["labels"][:, 1:]
        if module is model:
            log_probs = -F.cross_entropy(module.lm_head(hidden).transpose(1, 2), targets, reduction="none")
        else:
            log_probs = tiling.log_probs(module.lm_head, hidden, targets, tile_size=5)
        return -F.logsigmoid(log_probs[0].sum() / 9 - log_probs[1].sum() / 9)

    assert_matches(two, case_of().but(loss=loss), 3, LATE)


def test_logits_from_a_call_without_gradients_get_none_later(two):
    def loss(model, turn):
        with torch.no_grad():
            teacher = model(**padded(turn)).logits
        output = model(**padded(turn))
        return output.loss + (output.logits - teacher[:, :1] / 2).square().mean()

    assert_matches(two, case_of(config=TILING).but(loss=loss), 3, LATE)


def test_a_write_to_the_logits_or_to_a_view_of_them_shows_in_both(one):
    def edited(model):
        with torch.no_grad():
            logits = model(**padded(TURN)).logits
            earlier = logits.float().view(-1, 61)
            logits[:, 2:, 50:].fill_(-9)
            return F.cross_entropy(earlier, torch.arange(34, device=DEVICE)), logits.clone()

    (actual,) = one.run(lambda rank: edited(start_case(case_of(config=TILING), 3, rank, LATE)))
    assert_same_weights(actual, edited(case_of().build()))


def test_logits_cannot_be_made_once_the_heads_adapter_is_on_again(one):
    def run(rank):
        case = case_of(config=TILING).but(model=lambda: with_lora(language_model(), ["lm_head"]))
        with torch.no_grad(), (engine := start_case(case, 3, rank, LATE)).disable_adapter():
            logits = engine(**padded(TURN)).logits
        return refusal(logits.sum)

    assert "before its adapters are switched" in one.run(run)[0]


def test_lora_on_a_mixtures_experts(two):
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    case = case_of(config=TILING).but(model=lambda: with_lora(language_model("mixtral"), [], target_parameters=experts))
    assert_matches(two, case, 3, LATE)
    assert_matches(two, case.but(config=TILING | RECOMPUTED), 3, LATE)


class FusedLoss(torch.autograd.Function):
    """In the manner of Liger's: it takes the head's weight, and makes the gradients in forward."""

    @staticmethod
    def forward(context, hidden, weight, targets):
        errors = (logits := hidden @ weight.t()).softmax(-1) - F.one_hot(targets, len(weight))
        context.save_for_backward(errors @ weight / len(targets), errors.t() @ hidden / len(targets))
        return F.cross_entropy(logits, targets)

    @staticmethod
    def backward(context, gradient):
        return *(gradient * each for each in context.saved_tensors), None


@pytest.mark.parametrize("config", [{}, TILING | {"sequence_parallel_size": 2}], ids=["alone", "tiled and split"])
def test_a_fused_loss_that_never_calls_the_head(two, config):
    def model():
        def forward(input_ids, labels, **inputs):
            hidden = model.model(input_ids, **inputs)[0]
            return CausalLMOutput(FusedLoss.apply(hidden.view(-1, 24), model.lm_head.weight, input_ids.flatten()))

        from transformers.modeling_outputs import CausalLMOutput

        model = language_model(vocab_size=900)
        model.forward = forward
        return model

    assert_matches(two, case_of(config=config).but(model=model), 3, LATE)


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda _context, tensor: 2 * tensor)


@every_stage
def test_logits_are_an_error_where_they_could_only_be_wrong(two, stage, transport):
    def run(rank):
        engine = start_case(case_of(config=TILING), stage, rank, transport)
        with torch.inference_mode():
            engine(**padded(TURN))
        output = engine(**padded(TURN))
        engine.backward(output.loss)
        engine.step()
        late = refusal(output.logits.sum)
        return late, refusal(engine.backward, Doubled.apply(engine(**padded(TURN)).logits).sum())

    (late, lost), _ = two.run(run)
    assert "Read them before engine.step()" in late and "tensor.clone()" in lost


class MixingMLP(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden - hidden.mean(-2, keepdim=True))


class CountingMLP(nn.Linear):
    def __init__(self, *shape):
        super().__init__(*shape)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, hidden):
        self.calls += 1
        return super().forward(hidden)


@pytest.mark.parametrize(
    ("model", "key", "says"),
    [
        (Stack, "loss", "tiling.loss needs a Hugging Face language model"),
        (lambda: nn.Sequential(nn.Linear(7, 7)), "mlp", "tiling.mlp finds no module"),
        (lambda: nn.Sequential(MixingMLP(7, 7)), "mlp", "0 (MixingMLP), because its result for a token depends"),
        (lambda: nn.Sequential(CountingMLP(7, 7)), "mlp", "0 (CountingMLP), because it writes to a buffer"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_by_name_before_a_step(one, model, key, says):
    def run():
        start_case(Case(model, config={"tiling": {key: True}}), 3, 0, LATE)(TURN.floats(2, 9, 7))

    assert says in one.run(lambda _: refusal(run))[0]


def test_a_copy_of_the_model_and_the_model_after_the_engine_are_plain(two):
    def run(rank):
        config = TILING | RECOMPUTED | {"sequence_parallel_size": 2}
        engine = start_case(case_of(config=config), 1, rank, LATE)
        loss = engine(**padded(TURN)).loss
        models = [copy.deepcopy(engine.module), pickle.loads(pickle.dumps(engine.module)), engine.module]
        engine.destroy()
        for model in models:
            output = model(**padded(TURN))
            assert type(output.logits) is torch.Tensor and model.model.layers[0].self_attn.config is model.config
            torch.testing.assert_close(output.loss, loss)

    two.run(run)

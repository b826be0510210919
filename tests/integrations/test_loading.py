"""`weights=` against `from_pretrained`."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.integrations.kit import load, lora, on_meta, refusal, refused, rewrite, saved, slow, started
from tests.support.architectures import WIDTH, model_class, tiny_model, trained_model
from tests.support.parity import assert_same_bits
from tests.support.ranks import DEVICE
from tests.zero.plan.test_memory import live_tensor_bytes
from zerofit.zero.storage.flat import Flat

pytestmark = pytest.mark.filterwarnings("ignore")
LLAMA, MIXTRAL, BERT = "LlamaForCausalLM", "MixtralForCausalLM", "BertLMHeadModel"


@pytest.mark.parametrize("form", [slow("zip"), "before torch 1.6", "shards"])
def test_pickled_weights_are_converted_too(one, tmp_path, form):
    expected = saved(MIXTRAL, tmp_path, max_shard_size="100KB" if form == "shards" else "1GB")
    for file in list(tmp_path.glob("model*")):
        pickled = file.with_name(f"pytorch_{file.name}".replace(".safetensors", ".bin"))
        if file.suffix == ".json":
            pickled.write_text(file.read_text().replace('"model-', '"pytorch_model-').replace(".safetensors", ".bin"))
        else:
            torch.save(load_file(file), pickled, _use_new_zipfile_serialization=form != "before torch 1.6")
        file.unlink()
    if form == "before torch 1.6" and torch.__version__ >= "2.16":
        assert "from before torch 1.6" in refused(one, MIXTRAL, tmp_path)
    else:
        assert_same_bits(load(one, MIXTRAL, tmp_path)[0], expected)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_that_would_run_code_is_refused(two, tmp_path):
    state = saved(LLAMA, tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(state | {"trap": Trap(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    assert "without running its code" in refused(two, LLAMA, tmp_path) and not (tmp_path / "ran").exists()


def test_legacy_names_are_read_and_stale_tables_are_passed_over_in_silence(one, tmp_path):
    expected = saved(BERT, tmp_path)

    def aged(state):
        state = {k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v for k, v in state.items()}
        return state | {"bert.embeddings.position_ids": torch.arange(4)}

    rewrite(tmp_path, aged)
    state, said = load(one, BERT, tmp_path)
    assert_same_bits(state, expected)
    assert not said


@pytest.mark.parametrize(
    ("source", "name", "new"),
    [
        (MIXTRAL, "MixtralForSequenceClassification", ["score.weight"]),
        (BERT, "BertForSequenceClassification", ["bert.pooler.dense.weight", "classifier.weight"]),
    ],
)
def test_a_new_head_is_initialised_and_named(two, tmp_path, source, name, new):
    saved(source, tmp_path)
    plain, report = model_class(name).from_pretrained(tmp_path, num_labels=9, output_loading_info=True)
    state, said = load(two, name, tmp_path, num_labels=9)
    for key, value in plain.state_dict().items():
        if key in new:
            assert state[key].std().item() == pytest.approx(value.std().item(), rel=0.3)
        else:
            assert_same_bits(state[key], value)
    assert all(key in said.partition("these are new")[0] for key in report["missing_keys"])


def test_a_classifier_for_other_labels_is_new(one, tmp_path):
    name = "LlamaForSequenceClassification"
    expected = saved(name, tmp_path)
    state, said = load(one, name, tmp_path, num_labels=5)
    assert state.pop("score.weight").shape == (5, WIDTH) and "no values for score.weight" in said
    assert_same_bits(state, {key: expected[key] for key in state})


@pytest.mark.parametrize(
    ("dropped", "message"),
    [
        ("layers.1.self_attn.q_proj", "lacks model.layers.1.self_attn.q_proj.weight"),
        ("model.norm", "lacks model.norm.weight"),
        ("layers.2.block_sparse_moe.experts.3.w2", "layers.2.mlp.experts.down_proj (from"),
        ("layers.2.block_sparse_moe.experts.3.w1", "layers.2.mlp.experts.gate_up_proj cannot be made"),
    ],
)
def test_a_file_that_lacks_part_of_the_body_is_refused(two, tmp_path, dropped, message):
    saved(MIXTRAL, tmp_path)
    rewrite(tmp_path, lambda state: {key: value for key, value in state.items() if dropped not in key})
    assert message in refused(two, MIXTRAL, tmp_path)


def test_another_vocabulary_is_no_new_head(one, tmp_path):
    saved(LLAMA, tmp_path)
    assert "embed_tokens.weight has shape (160, 32), but (170, 32)" in refused(one, LLAMA, tmp_path, vocab_size=170)


def test_a_head_that_was_trained_apart_is_untied_or_refused(two, tmp_path):
    expected = saved(LLAMA, tmp_path)
    kind = model_class(LLAMA)
    assert_same_bits(dict(kind.from_pretrained(tmp_path, tie_word_embeddings=True).state_dict()), expected)

    def run(rank):
        untied, tied = (on_meta(kind, tmp_path, tie_word_embeddings=True) for _ in range(2))
        optimizer = torch.optim.SGD(tied.parameters())
        state = started(untied, weights=tmp_path).full_state_dict()
        return state, refusal(started, tied, weights=tmp_path, optimizer=optimizer)

    state, error = two.run(run)[1]
    assert_same_bits(state, expected)
    assert "ties lm_head.weight to model.embed_tokens.weight, but they differ" in error


def test_a_declared_tie_that_the_model_has_lost_fills_both_weights(one, tmp_path):
    def with_own_head(model):
        model.lm_head.weight = nn.Parameter(torch.empty_like(model.lm_head.weight))
        return model

    expected = saved("GemmaForCausalLM", tmp_path)
    assert_same_bits(load(one, "GemmaForCausalLM", tmp_path, with_own_head)[0], expected)


class Critic(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.value = body, nn.Linear(WIDTH, 1, device=body.device)


def compile_blocks(model):
    for index, block in enumerate(model.model.layers):
        model.model.layers[index] = torch.compile(block)
    return model


@pytest.mark.parametrize("wrap", [slow(torch.compile), compile_blocks, Critic])
def test_a_wrapped_model_loads_the_hubs_folder(one, tmp_path, wrap):
    expected = saved(MIXTRAL, tmp_path)
    state, said = load(one, MIXTRAL, tmp_path, wrap)
    state = {key.replace("_orig_mod.", "").removeprefix("body."): value for key, value in state.items()}
    assert_same_bits({key: state[key] for key in expected}, expected)
    assert ("no values for value.weight, value.bias" in said) == (wrap is Critic)


def test_a_module_around_a_model_loads_its_own_state_dict_only_if_that_is_whole(one, tmp_path):
    saved(MIXTRAL, tmp_path)
    save_file(expected := dict(Critic(trained_model(MIXTRAL)).state_dict()), tmp_path / "model.safetensors")
    assert_same_bits(load(one, MIXTRAL, tmp_path, Critic)[0], expected)
    rewrite(tmp_path, lambda state: {key: value for key, value in state.items() if key != "value.bias"})
    assert "lacks value.bias" in refused(one, MIXTRAL, tmp_path, Critic)


def test_a_lora_model_on_the_meta_device_starts_as_the_pretrained_one(two, tmp_path):
    saved(MIXTRAL, tmp_path)
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    wrap = lora(target_modules=["q_proj", "embed_tokens"], target_parameters=experts, modules_to_save=["lm_head"])
    state, _ = load(two, MIXTRAL, tmp_path, wrap)
    expected = wrap(model_class(MIXTRAL).from_pretrained(tmp_path)).state_dict()
    assert state.keys() == expected.keys()
    for key, value in expected.items():
        if "lora_A" in key or "lora_embedding_B" in key:
            assert state[key].std().item() == pytest.approx(value.std().item(), rel=0.5), key
        else:
            assert_same_bits(state[key], value)


def test_an_adapter_that_starts_from_the_bases_values_is_refused(one, tmp_path):
    saved(LLAMA, tmp_path)
    wrap = lora(target_modules=["q_proj"], use_dora=True)
    (error,) = one.run(lambda rank: refusal(started, wrap(tiny_model(LLAMA)), weights=tmp_path))
    assert "Load the base model with from_pretrained before you add the adapter" in error


@pytest.mark.slow
@pytest.mark.skipif(DEVICE != "cpu", reason="counts host tensors")
@pytest.mark.usefixtures("new_ranks")
def test_experts_are_fused_one_block_at_a_time(two, tmp_path):
    kind, depth = model_class(MIXTRAL), 12
    config = kind.config_class(
        **tiny_model(MIXTRAL).config.to_diff_dict() | {"num_hidden_layers": depth, "intermediate_size": 256}
    )
    (model := kind(config)).save_pretrained(tmp_path)
    block_bytes = sum(parameter.nbytes for parameter in model.model.layers[0].parameters())

    def run(rank):
        before, peaks, place = live_tensor_bytes(), [], Flat._place

        def measuring(flat, *arguments):
            peaks.append(live_tensor_bytes() - before)
            return place(flat, *arguments)

        with mock.patch.object(Flat, "_place", measuring):
            started(on_meta(kind, tmp_path), weights=tmp_path)
        return max(peaks) / block_bytes

    assert all(depth / 2 < peak < depth / 2 + 3 for peak in two.run(run))

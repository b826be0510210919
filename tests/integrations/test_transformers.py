"""Real architectures, small and randomly initialised, with dropout off."""

from functools import partial

import pytest
import torch

from tests.support.parity import Case, Turn, assert_matches, every_stage, start_case, train_engine
from zerofit import ZerofitError

pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = {"hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 3, "num_attention_heads": 2}
SEQ2SEQ = {"vocab_size": 23, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}


def build(name, *, reentrant=None, lora=False, **settings):
    import transformers

    cls = getattr(transformers, name)
    model = cls(cls.config_class(**settings))
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=3, init_lora_weights=False, task_type="CAUSAL_LM"))
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model.train()


def language(model, turn):
    tokens = turn.tokens(23, 2, 5)
    return model(input_ids=tokens, labels=tokens).loss


def images(model, turn):
    return model(pixel_values=turn.floats(4, 3, 16, 16), labels=turn.tokens(2, 4)).loss


def speech(model, turn):
    return model(input_features=turn.floats(2, 6, 10), labels=turn.tokens(23, 2, 4)).loss


llama = partial(build, "LlamaForCausalLM", vocab_size=23, **SIZES)
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
WHISPER = {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 20))
}
CASES = {
    "GPT-2": Case(
        partial(
            build,
            "GPT2LMHeadModel",
            vocab_size=23,
            n_embd=12,
            n_layer=3,
            n_head=2,
            n_positions=16,
            resid_pdrop=0.0,
            embd_pdrop=0.0,
            attn_pdrop=0.0,
        ),
        language,
    ),
    "Llama": Case(llama, language),
    "Llama with checkpointing": Case(partial(llama, reentrant=False), language),
    "LoRA": Case(partial(llama, lora=True), language),
    "LoRA with reentrant checkpointing": Case(partial(llama, lora=True, reentrant=True), language),
    "Mixtral": Case(
        partial(
            build,
            "MixtralForCausalLM",
            vocab_size=23,
            num_key_value_heads=1,
            num_local_experts=16,
            output_router_logits=True,
            **SIZES,
        ),
        language,
    ),
    "T5": Case(
        partial(
            build,
            "T5ForConditionalGeneration",
            d_model=12,
            d_kv=6,
            d_ff=20,
            num_layers=2,
            num_heads=2,
            dropout_rate=0.0,
            **SEQ2SEQ,
        ),
        language,
    ),
    "BERT": Case(partial(build, "BertForMaskedLM", vocab_size=23, **SIZES, **NO_DROPOUT), language),
    "ViT": Case(
        partial(build, "ViTForImageClassification", image_size=16, patch_size=8, **SIZES, **NO_DROPOUT), images
    ),
    "ResNet": Case(
        partial(
            build,
            "ResNetForImageClassification",
            embedding_size=4,
            hidden_sizes=[8, 8],
            depths=[2, 1],
            layer_type="basic",
        ),
        images,
    ),
    "Whisper": Case(
        partial(
            build,
            "WhisperForConditionalGeneration",
            d_model=12,
            num_mel_bins=6,
            max_source_positions=5,
            **WHISPER,
            **SEQ2SEQ,
        ),
        speech,
    ),
}


@every_stage
@pytest.mark.parametrize("name", CASES)
def test_matches_plain_pytorch(several, transport, stage, name):
    assert_matches(several, CASES[name].but(clip=1.0), stage, transport)


@pytest.mark.parametrize("name", ["GPT-2", "LoRA", "T5"])
def test_generate_at_stage_3_gives_the_plain_models_tokens(three, transport, name):
    def run(rank):
        engine, plain = start_case(CASES[name], 3, rank, transport), CASES[name].build()
        train_engine(engine, CASES[name])
        plain.load_state_dict(engine.full_state_dict())
        options = {
            "input_ids": Turn(0, 0, rank).tokens(23, 1, 3),
            "max_new_tokens": 2 + 3 * rank,
            "num_beams": 1 + rank % 2,
        }
        assert torch.equal(engine.eval().generate(**options), plain.eval().generate(**options))
        torch.distributed.barrier()

    three.run(run)


def test_save_pretrained_at_stage_3_saves_real_weights_or_raises(three, transport, tmp_path):
    case = CASES["GPT-2"]

    def run(rank):
        engine = start_case(case, 3, rank, transport)
        trained = train_engine(engine, case)
        if rank == 0 and transport != "shared":
            with pytest.raises(ZerofitError, match="is sharded"):
                engine.module.save_pretrained(tmp_path)
        with engine.gathered():
            if rank == 0:
                engine.module.save_pretrained(tmp_path)
        return trained

    trained = three.run(run)[0]
    torch.testing.assert_close(dict(type(case.build()).from_pretrained(tmp_path).state_dict()), trained, rtol=0, atol=0)

"""Tiny Hugging Face language models, and batches whose real tokens lie unevenly along the sequence."""

import functools

import torch

from tests.support.parity import Case
from tests.support.ranks import DEVICE
from zerofit import torch_internals

VOCABULARY = 61
_SHAPE = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
_GEMMA = {"head_dim": 6, "sliding_window": 5, "final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.5}
MODELS = {
    "llama": _SHAPE,
    "qwen3": _SHAPE | {"head_dim": 8, "num_key_value_heads": 1},
    "gemma2": _SHAPE | _GEMMA | {"attn_implementation": "eager"},
    "gpt2": {
        "n_embd": 24,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 64,
        "resid_pdrop": 0,
        "embd_pdrop": 0,
        "attn_pdrop": 0,
    },
    "mixtral": _SHAPE | _EXPERTS,
}
FUSED_ATTENTION = {"head_dim": 4, "num_key_value_heads": 4}
"""In fp32, a GPU has a fused kernel only for such heads."""
TILING = {"tiling": {"loss": True, "mlp": True, "loss_tile_size": 5, "mlp_tile_size": 4}}
RECOMPUTED = {"activation_checkpointing": {"enabled": True}}


def language_model(kind="llama", **options):
    import transformers

    usual = {
        "vocab_size": VOCABULARY,
        "initializer_range": 0.2,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    config = transformers.AutoConfig.for_model(kind, **usual | MODELS.get(kind, _SHAPE) | options)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def checkpointing(reentrant):
    """With its own switch on, as Trainer sets it."""
    (model := language_model()).gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def with_lora(model, targets="all-linear", **options):
    import peft

    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(model, config)


def padded(turn):
    """Odd and even lengths. The first chunk is all prompt, and one sample ends early."""
    length = 17 + turn.step + 2 * turn.rank
    tokens = turn.tokens(VOCABULARY, 2, length)
    mask, labels = torch.ones_like(tokens), tokens.clone()
    mask[1, -4:], labels[1, -4:], labels[:, :10] = 0, -100, -100
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def packed(turn):
    """Three samples in a row, of which one lies across the chunks."""
    positions = torch.cat([torch.arange(length) for length in (3, 11, 4 + turn.step)]).to(DEVICE)[None]
    tokens = turn.tokens(VOCABULARY, *positions.shape)
    labels = tokens.masked_fill(positions == 0, -100)
    return {"input_ids": tokens, "position_ids": positions, "labels": labels, "use_cache": False}


def case_of(kind="llama", config=None, batch=padded, **options):
    def loss(model, turn):
        return model(**batch(turn)).loss

    return Case(functools.partial(language_model, kind, **options), loss, steps=2, config=config or {})


def largest_tensor(function):
    """The values in the largest tensor that it allocates."""
    sizes = [0]

    class Watch(torch_internals.TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            with torch_internals.unguarded():
                result = operation(*args, **kwargs or {})
            if type(result) is torch.Tensor and not result.is_meta and torch_internals.allocates_outputs(operation):
                sizes.append(result.numel())
            return result

    with Watch():
        function()
    return max(sizes)

"""Tiny mixtures of experts: Hugging Face's families, and one in plain PyTorch whose routes a test can choose."""

import torch
from torch import nn

from tests.support.language_models import MODELS, case_of
from tests.support.parity import Case
from tests.support.sampling import needs

whole_experts = needs("transformers", "5.27", "an older plan for tensor parallelism splits experts, which is refused")
_MIXTRAL = MODELS["mixtral"]
FAMILIES = {
    "mixtral": _MIXTRAL,
    "qwen3_moe": _MIXTRAL
    | {"head_dim": 8, "moe_intermediate_size": 16, "num_local_experts": 8, "norm_topk_prob": True},
    "gpt_oss": _MIXTRAL | {"head_dim": 8, "sliding_window": 5},
    "deepseek_v3": {
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 16,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8),
    },
}


def experts_on(size, **more):
    return {"expert_parallel": {"size": size}, **more}


def with_size(case, size):
    section = case.config["expert_parallel"] | {"size": size} if size > 1 else {}
    return case.but(config=case.config | {"expert_parallel": section})


def family_case(kind, size, config=None, **options):
    return case_of(kind, experts_on(size, **config or {}), **FAMILIES[kind] | options).but(clip=0.5)


class Experts(nn.Module):
    """The documented interface, with a norm that all its experts share."""

    def __init__(self, count=4):
        super().__init__()
        self.num_experts, self.norm = count, nn.LayerNorm(7)
        self.up, self.down = nn.Parameter(torch.randn(count, 7, 5) / 3), nn.Parameter(torch.randn(count, 5, 7) / 3)
        self.gain = nn.Parameter(torch.rand(count))

    def forward(self, hidden_states, top_k_index, top_k_weights):
        output = torch.zeros_like(hidden_states)
        for expert in range(self.num_experts):
            token, slot = torch.where(top_k_index == expert)
            result = self.norm((hidden_states[token] @ self.up[expert]).tanh() @ self.down[expert]) * self.gain[expert]
            output = output.index_add(0, token, (result * top_k_weights[token, slot, None]).to(output.dtype))
        return output


class MixtureBlock(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.mix, self.router, self.experts = nn.Linear(7, 7), nn.Linear(7, count), Experts(count)

    def forward(self, hidden):
        hidden = hidden + self.mix(hidden).tanh()
        scores, chosen = self.router(hidden).softmax(-1).topk(2)
        return hidden + self.experts(hidden, chosen, top_k_weights=scores)


class Mixture(nn.Module):
    def __init__(self, count=4):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(MixtureBlock(count) for _ in range(3)), nn.Linear(7, 3)

    def forward(self, hidden, path=(0, 1, 2)):
        for index in path:
            hidden = self.blocks[index](hidden)
        return self.head(hidden)


def mixture_case(size, config=None, **changes):
    section = {"expert_parallel": {"size": size, "modules": "blocks.*.experts"}}
    return Case(Mixture, config=section | (config or {}), clip=0.5).but(**changes)

"""Muon on a mixture's stacked experts. The oracle is torch's Muon, with each expert's matrix as a parameter."""

import pytest
import torch
from torch import nn

from tests.integrations.test_transformers import SIZES, build
from tests.optim.test_optimizers import built
from tests.support.parity import Case, adamw, assert_matches, assert_same_weights, start_case, train_engine, train_plain
from tests.support.saved_runs import collect_warnings
from tests.support.tiers import offloading, play_a_gpu
from tests.support.transports import TRANSPORTS
from tests.zero.step.test_full_tensors import ADAMW, Linearised, Together, exact_gradients
from zerofit import ConfigError
from zerofit.engine.build import builder

MUON = {"optimizer": {"type": "Muon", "params": ADAMW | {"muon_lr": 0.02}}}


def holding(cls=nn.Module, **members):
    """A module of parameters, each given by its shape, and of other modules."""
    module = cls()
    for name, member in members.items():
        setattr(module, name, nn.Parameter(torch.randn(member)) if isinstance(member, tuple) else member)
    return module


class Mixture(nn.Module):
    forward = Linearised.forward

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            holding(
                mix=nn.Linear(5, 5, bias=False),
                smooth=nn.Conv1d(5, 5, 3, bias=False),
                experts=holding(up=(3, 8, 5), up_bias=(3, 8), down=(3, 5, 8)),
            )
            for _ in range(2)
        )
        self.head = nn.Linear(5, 2)


class EachExpertApart:
    def __init__(self, parameters):
        self.whole = [p for p in parameters if p.shape in ((5, 5), (3, 8, 5), (3, 5, 8))]
        self.matrices = [matrix for p in self.whole for matrix in p.detach().view(-1, *p.shape[-2:])]
        rest = adamw([p for p in parameters if p not in set(self.whole)])
        self.both = Together(torch.optim.Muon(self.matrices, lr=0.02, weight_decay=0.1), rest)

    def step(self):
        gradients = [gradient for p in self.whole for gradient in p.grad.view(-1, *p.shape[-2:])]
        for matrix, gradient in zip(self.matrices, gradients, strict=True):
            matrix.grad = gradient
        self.both.step()

    def zero_grad(self):
        self.both.zero_grad()
        for parameter in self.whole:
            parameter.grad = None


MIXTURE = Case(Mixture, exact_gradients, EachExpertApart, steps=4, config=MUON)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_each_experts_matrix_gets_torchs_update(several, transport, stage):
    assert_matches(several, MIXTURE.but(accumulation=2), stage, transport)


@pytest.mark.parametrize(("state", "weights"), [("cpu", "none"), ("nvme", "nvme")])
def test_it_resumes_between_stages_and_tiers(two, tmp_path, state, weights):
    def run(rank):
        play_a_gpu()
        offloaded = MIXTURE.but(config=MUON | offloading(state, weights, tmp_path))
        for step, (case, stage) in enumerate([(MIXTURE, 1), (offloaded, 3), (offloaded, 3), (MIXTURE, 0)]):
            engine = start_case(case, stage, rank, TRANSPORTS[0])
            engine.load_checkpoint(tmp_path)
            result = train_engine(engine, case, [step])
            engine.save_checkpoint(tmp_path)
        return result

    assert_same_weights(two.run(run)[0], train_plain(MIXTURE, 2))


def under_muon(model, **params):
    """The names of all but plain matrices."""
    part = built("Muon", model, **params).parts[0]
    own = {p for group in part.param_groups for p in group["params"] if isinstance(part, torch.optim.Muon)}
    return [name for name, p in model.named_parameters() if p in own and (p.dim() != 2 or "bias" in name)]


class SparseMoE(nn.Module):
    pass


def test_stacks_are_told_from_kernels_and_tables():
    stack = (4, 6, 5)
    model = holding(
        a=holding(experts=holding(w=stack, bias=(4, 6), scale=(4, 1, 5), position_embedding=stack)),
        b=holding(SparseMoE, w=stack, conv=nn.Conv1d(6, 4, 5), conv_weight=stack),
        c=holding(w=stack, num_experts=4),
        d=holding(w=stack, router=nn.Linear(5, 4)),
        e=holding(ffn=holding(w=stack), gate=nn.Linear(5, 4)),
        gated=holding(filters=(5, 5, 3), gate=nn.Linear(5, 5)),
        experts=nn.ModuleList([nn.Conv1d(6, 4, 5), nn.utils.parametrizations.weight_norm(nn.Conv1d(6, 4, 5))]),
        expert_conv=nn.ConvTranspose1d(4, 6, 5),
        pair=nn.Bilinear(6, 5, 4),
        positions=(1, 6, 5),
        head=nn.Linear(5, 2),
    )
    assert under_muon(model) == ["a.experts.w", "b.w", "c.w", "d.w", "e.ffn.w"]
    assert under_muon(model, expert_parameters="pair.*") == ["a.experts.bias", "pair.weight"]
    assert under_muon(model, adamw_parameters=["[a-d].*"]) == ["e.ffn.w"]
    with pytest.raises(ConfigError, match=r'"head\.\*" names no parameter with three dimensions'):
        under_muon(model, expert_parameters="head.*")


def test_a_hugging_face_mixtures_experts_are_found():
    names = under_muon(build("MixtralForCausalLM", **SIZES, num_local_experts=2))
    assert {name.split(".", 3)[3] for name in names} == {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}


@pytest.mark.parametrize("named", [False, True])
def test_leaving_most_weights_to_adamw_is_said_once(two, named):
    def run(rank):
        builder.say_once.cache_clear()
        warnings = collect_warnings()
        section = {"type": "Muon", "params": {"expert_parameters": "*.w"} if named else {}}
        layers = lambda: [holding(w=(8, 5, 5), mix=nn.Linear(5, 10, bias=False)) for _ in range(2)]  # noqa: E731
        case = Case(lambda: holding(layers=nn.ModuleList(layers())), config={"optimizer": section})
        for _ in range(2):
            start_case(case, 1, rank, TRANSPORTS[0])
        return [text for text in warnings if "AdamW" in text]

    first, second = two.run(run)
    assert len(first) == (not named) and not second
    assert named or "Muon leaves 90% of the trained weights to AdamW:\n  layers.*.w (80%)" in first[0]

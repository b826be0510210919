"""`zero.Init` and `GatheredParameters`. The oracle is the same code without them, on rank 0's seed."""

import contextlib
import copy
import gc
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.integrations.test_transformers import llama
from tests.support.architectures import architectures, model_class, tiny_config
from tests.support.models import Block, Stack
from tests.support.parity import Case, assert_same_bits, assert_same_weights, sgd, train_engine, train_plain
from tests.support.ranks import DEVICE, after_task
from zerofit import RankError, ZerofitError
from zerofit.compat import deepspeed
from zerofit.zero.guard import ShardedByInit
from zerofit.zero.init.zero_init import InitShards

pytestmark = pytest.mark.filterwarnings("ignore")


class Fussy(Stack):
    """Its constructor reaches into its children in each way that real ones do."""

    def __init__(self):
        super().__init__()
        self.apply(lambda module: nn.init.normal_(module.weight, std=0.3) if isinstance(module, nn.Linear) else None)
        row = self.first.weight.data[0]
        self.blocks[0].up.bias.detach().fill_(0.5)
        self.blocks[1].up.weight = self.blocks[0].up.weight
        self.blocks.append(copy.deepcopy(self.blocks[2]))
        self.blocks[3].down = nn.utils.parametrizations.weight_norm(self.blocks[3].down)
        self.empty = nn.Parameter(torch.zeros(0))
        self.scalar = nn.Parameter(self.head.weight.detach().std())
        self.head.bias.requires_grad_(False)
        row.zero_()


def build(rank, model=Stack, **options):
    torch.manual_seed(rank)
    with deepspeed.zero.Init(**options):
        return model()


def on_the_device(model):
    """For the oracle, whose weights must come from the same generator as a rank's."""
    with torch.device(DEVICE):
        return model()


def start(model, stage=3, **options):
    config = {"zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0}, "gradient_clipping": 0}
    engine, *_ = deepspeed.initialize(model=model, config=config, **options)
    after_task(contextlib.ExitStack()).callback(engine.destroy)
    return engine


def values_of(model):
    with deepspeed.zero.GatheredParameters(model.parameters()):
        return {name: value.cpu().clone() for name, value in model.state_dict().items()}


@pytest.mark.parametrize("stage", [0, 3])
def test_a_model_built_in_shards_trains_as_the_plain_one_does(aliased, stage):
    case = Case(lambda: on_the_device(Fussy))
    for actual in aliased(3).run(lambda rank: train_engine(start(build(rank, Fussy), stage, optimizer=sgd), case)):
        assert_same_weights(actual, train_plain(case, 3))


@pytest.mark.parametrize("how", ["constructor", "from_pretrained"])
def test_no_rank_ever_holds_much_more_than_its_share(aliased, tmp_path, how):
    llama(num_hidden_layers=12).save_pretrained(tmp_path)

    def measure(rank):
        import transformers
        from transformers.integrations import HfDeepSpeedConfig

        peak, real_round = [0], InitShards._round

        def counting(self, *arguments):
            shares = sum(home.array.store.size for home in self._homes.values())
            peak[0] = max(peak[0], shares + sum(parameter.numel() for parameter in self._unsharded))
            return real_round(self, *arguments)

        gc.collect()
        after_task(mock.patch.object(InitShards, "_round", counting))
        if how == "constructor":
            model = build(rank, lambda: Stack(depth=12))
        else:
            switch = HfDeepSpeedConfig({"zero_optimization": {"stage": 3}, "train_batch_size": "auto"})
            model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
            del switch
        assert all(isinstance(parameter, ShardedByInit) for parameter in model.parameters())
        return peak[0] / sum(parameter.ds_numel for parameter in model.parameters())

    assert all(0.3 < share < 0.45 for share in aliased(3).run(measure))


def test_nothing_stays_patched_and_later_models_are_plain(aliased):
    def look(rank):
        before = dict(vars(nn.Module)), torch.empty, dict(nn.modules.module._global_parameter_registration_hooks)
        with pytest.raises(ZeroDivisionError), deepspeed.zero.Init():
            _ = 1 / 0
        build(rank)
        after = dict(vars(nn.Module)), torch.empty, dict(nn.modules.module._global_parameter_registration_hooks)
        return (
            before == after,
            hasattr(Block().up.weight, "ds_id"),
            hasattr(build(rank, enabled=False).head.bias, "ds_id"),
        )

    assert aliased(2).run(look) == [(True, False, False)] * 2


@pytest.mark.parametrize("in_engine", [False, True])
@pytest.mark.parametrize("writer", [0, 1])
def test_the_modifiers_write_reaches_all_ranks(aliased, in_engine, writer):
    def write(rank):
        model = build(rank)
        if in_engine:
            start(model)
        bias = model.blocks[1].up.bias
        with deepspeed.zero.GatheredParameters({bias, model.head.weight}, modifier_rank=writer):
            bias.data.fill_(rank + 1)
            status = bias.ds_status.name
        return values_of(model)["blocks.1.up.bias"].unique().tolist(), status, bias.ds_status.name

    assert aliased(2).run(write) == [([writer + 1], "AVAILABLE", "NOT_AVAILABLE")] * 2


def test_rank_0_alone_may_reach_a_weight_that_was_not_gathered(aliased):
    def write(rank):
        model = build(rank)
        with deepspeed.zero.GatheredParameters(model.head.bias, modifier_rank=0):
            if rank == 0:
                nn.init.constant_(model.first.weight, 3)
        return values_of(model)["first.weight"].unique().tolist()

    assert aliased(2).run(write) == [[3]] * 2


def test_a_model_in_shards_can_be_cast_run_and_copied(aliased):
    def use(model):
        model.double()
        with torch.no_grad():
            return model(torch.ones(2, 7, dtype=torch.float64)), values_of(copy.deepcopy(model)), values_of(model)

    torch.manual_seed(0)
    expected = on_the_device(lambda: use(Stack()))
    for actual in aliased(2).run(lambda rank: use(build(rank))):
        assert_same_bits(actual, expected)


def test_the_weights_outlive_the_engine_and_start_the_next(aliased):
    case = Case(lambda: on_the_device(Stack), optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1), steps=4)

    def twice(rank):
        first = start(model := build(rank), optimizer=case.optimizer)
        halfway = train_engine(first, case, range(2))
        first.destroy()
        assert_same_bits(values_of(model), halfway)
        train_engine(start(model, optimizer=case.optimizer), case, range(2, 3))
        return train_engine(start(model, 1, optimizer=case.optimizer), case, range(3, 4))

    assert_same_weights(aliased(3).run(twice)[1], train_plain(case, 3))


def test_a_stage_3_state_dict_has_names_and_shapes_and_refuses_to_be_saved(aliased, tmp_path):
    def look(rank):
        state = start(build(rank)).module.state_dict()
        for use in (
            lambda: torch.save(state, tmp_path / "model.pt"),
            lambda: save_file({"first": state["first.weight"]}, tmp_path / "model.safetensors"),
            lambda: state["first.weight"].detach().sum(),
        ):
            with pytest.raises(ZerofitError, match=r"first\.weight is sharded"):
                use()
        return {name: value.shape for name, value in state.items()}

    assert aliased(2).run(look)[0] == {name: value.shape for name, value in Stack().state_dict().items()}


def test_resizing_the_embeddings_keeps_the_old_rows(aliased, tmp_path):
    (plain := llama(tie_word_embeddings=True)).save_pretrained(tmp_path)

    def resize(_rank):
        import transformers
        from transformers.integrations import HfDeepSpeedConfig

        switch = HfDeepSpeedConfig({"zero_optimization": {"stage": 3}})
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        model.resize_token_embeddings(30)
        del switch
        return start(model).full_state_dict()["lm_head.weight"]

    for weight in aliased(2).run(resize):
        assert weight.shape == (30, 12) and weight.isfinite().all()
        assert_same_bits(weight[:23], plain.lm_head.weight.detach())


def test_ranks_that_build_different_models_are_told_so(aliased):
    def differ(rank):
        with pytest.raises(RankError) as caught:
            build(rank, lambda: nn.Linear(3, 4 + rank))
        return caught.value

    for raised in aliased(2).run(differ):
        assert "(4, 3)" in str(raised) and "(5, 3)" in str(raised)


def test_backward_through_a_frozen_model_that_is_in_no_engine(aliased):
    def gradient(model, inputs):
        return torch.autograd.grad(model.requires_grad_(False)(inputs.requires_grad_()).square().sum(), inputs)[0]

    def compare(rank):
        model, inputs = build(rank), torch.linspace(-1, 1, 14).view(2, 7)
        torch.manual_seed(0)
        plain = gradient(Stack(), inputs)
        return [gradient(model, inputs) for _ in range(2)], [plain] * 2

    assert_same_weights(*aliased(2).run(compare)[1])


@pytest.mark.parametrize("stage", [2, 3])
def test_a_checkpoint_loads_into_the_model_that_trained(aliased, tmp_path, stage):
    def reload(rank):
        model = build(rank)
        engine = start(model, stage, optimizer=sgd(list(model.parameters())))
        saved = train_engine(engine, Case())
        engine.save_checkpoint(tmp_path)
        train_engine(engine, Case())
        loaded = deepspeed.utils.zero_to_fp32.load_state_dict_from_zero_checkpoint(model, tmp_path)
        return dict(loaded.state_dict()), saved

    assert_same_bits(*aliased(2).run(reload)[1])


# Of other kinds than the sweep's: weight_norm, batch statistics, and values that only a constructor sets.
MORE_ARCHITECTURES = ["Wav2Vec2Model", "HubertModel", "ViTModel", "T5Model", "BertModel"]
QUICK_ARCHITECTURES = ["Wav2Vec2Model", "MambaForCausalLM"]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK_ARCHITECTURES else [pytest.mark.slow])
        for name in [*MORE_ARCHITECTURES, *architectures()]
    ],
)
def test_a_model_from_a_config_starts_as_it_does_without_deepspeed(aliased, name):
    def state_of(_rank):
        from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

        def build():
            kind, config = model_class(name), tiny_config(name)
            torch.manual_seed(0)
            model = kind._from_config(config)
            with deepspeed.zero.GatheredParameters(list(model.parameters())):
                tensors = model.state_dict() | dict(model.named_buffers())
                return model, {key: value.clone() for key, value in tensors.items()}

        unset_hf_deepspeed_config()  # an earlier test's Trainer may have left one
        _, plain = build()
        _kept = HfDeepSpeedConfig({"zero_optimization": {"stage": 3}})
        after_task(contextlib.ExitStack()).callback(unset_hf_deepspeed_config)
        model, sharded = build()
        assert any(isinstance(parameter, ShardedByInit) for parameter in model.parameters())
        assert_same_bits(sharded, plain)

    aliased(2).run(state_of)

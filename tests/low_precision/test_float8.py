"""torchao's float8 training, in its emulation, and other trainable subclasses that follow FSDP2's protocol.

The oracle is the model that torchao converts, in one plain process. FP8 turns a last bit of a weight into a whole code,
so the ranks get the same batch, or only one step is compared.
"""

import copy
import dataclasses
import functools
from unittest import mock

import pytest
import torch
from torch import nn

from tests.integrations.kit import refusal, tensors_in
from tests.low_precision.kit import base_model, loss_of, quiet, unsharded_units
from tests.support.language_models import RECOMPUTED
from tests.support.parity import (
    Case,
    Turn,
    assert_same_bits,
    assert_same_weights,
    every_stage,
    start_case,
    train_engine,
    train_plain,
    train_sharded,
)
from tests.support.ranks import DEVICE, after_task, start
from tests.support.tiers import offloading, play_a_gpu
from tests.support.transports import LATE, LateTransport
from zerofit import torch_internals
from zerofit.compat import deepspeed
from zerofit.engine.engine import insides_of
from zerofit.zero.plan.traffic import traffic_of

pytestmark = quiet
FP8 = {"fp8": {"enabled": True, "emulate": True}}


def converted(recipe="tensorwise", gathers=True, build=base_model):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig.from_recipe_name(recipe)
    config = dataclasses.replace(config, emulate=True, enable_fsdp_float8_all_gather=gathers and recipe == "tensorwise")
    return convert_to_float8_training(build(), config=config, module_filter_fn=lambda _, name: name != "lm_head")


def same_batch(model, turn):
    return loss_of(model, Turn(turn.step, turn.micro, 0))


def plain_sgd(parameters):
    """Its update has the same bits in zerofit's kernel and in torch."""
    return torch.optim.SGD(parameters, lr=0.125)


CASE = Case(converted, same_batch, plain_sgd, steps=2)


def oracle(case, ranks=1):
    return {
        name: next(iter(torch_internals.plain_parts(each).values())) for name, each in train_plain(case, ranks).items()
    }


@every_stage
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_a_converted_model_trains_to_the_bit(two, recipe, stage, transport):
    case = CASE.but(model=functools.partial(converted, recipe))
    assert_same_bits(train_sharded(two, case, stage, transport), oracle(case))


def test_so_it_does_with_a_batch_for_each_rank(two):
    case = CASE.but(loss=loss_of, steps=1, accumulation=2, clip=0.5)
    assert_same_weights(train_sharded(two, case, 3, LATE), oracle(case, 2))


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise_with_gw_hp"])
def test_the_config_converts_all_but_the_head(two, recipe):
    case = CASE.but(model=base_model, config={"fp8": FP8["fp8"] | {"recipe": recipe}} | RECOMPUTED)
    assert_same_bits(train_sharded(two, case, 3, LATE), oracle(CASE.but(model=functools.partial(converted, recipe))))


def count_gathers():
    """A list of the bytes that this rank sends, in FP8 and otherwise."""
    sent, gather = [0, 0], LateTransport.all_gather

    def counted(transport, full, shard, activity):
        sent[full.element_size() > 1] += full.nbytes - shard.nbytes
        return gather(transport, full, shard, activity)

    after_task(mock.patch.object(LateTransport, "all_gather", counted))
    return sent


@pytest.mark.skipif(DEVICE != "cpu", reason="it counts in the double")
@pytest.mark.parametrize("precision", [{}, {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "loss_scale": 8}}])
def test_weights_travel_in_fp8_as_planned_and_give_the_bits_of_a_wide_gather(two, tmp_path, precision):
    def run(rank, gathers):
        play_a_gpu()
        config = precision | (offloading("cpu", "cpu", tmp_path) if "bf16" in precision else {})
        case = CASE.but(model=functools.partial(converted, gathers=gathers), loss=loss_of, config=config, steps=3)
        engine = start_case(case, 3, rank, LATE)
        train_engine(engine, case, range(1))
        with engine.gathered():  # the scales follow a write, also one that leaves no trace
            engine.module.model.layers[1].mlp.up_proj.weight.data[-1, -1] = 3
        sent = count_gathers()
        engine.backward(case.loss(engine, Turn(1, 0, rank)))
        planned = traffic_of(insides_of(engine).model.plan, {}, has_host_tier=True).in_a_step("gather", 1)
        counts = [*sent, planned]
        engine.step()
        return train_engine(engine, case, range(2, 3)), counts

    (narrow, (in_fp8, others, planned)), (wide, (none, in_all, _)) = (
        two.run(functools.partial(run, gathers=gathers))[1] for gathers in (True, False)
    )
    assert_same_bits(narrow, wide)
    assert not none and in_fp8 + others == planned < 0.6 * in_all


def test_a_weight_that_another_layer_shares_is_gathered_in_full(two):
    def tied():
        model = converted(build=functools.partial(base_model, vocab_size=64))
        model.model.embed_tokens.weight = model.model.layers[0].self_attn.q_proj.weight
        return model

    assert_same_bits(train_sharded(two, CASE.but(model=tied), 3, LATE), oracle(CASE.but(model=tied)))


class ReadsItsLayer(nn.Module):
    """As a Mamba mixer does."""

    def __init__(self):
        super().__init__()
        self.called, self.read = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return self.called(x) @ self.read.weight


def test_so_is_one_that_the_model_reads_itself(two):
    model = functools.partial(converted, build=lambda: nn.Sequential(ReadsItsLayer(), ReadsItsLayer()))
    case = Case(model, lambda model, _: model(Turn(0, 0, 0).floats(16, 16)).square().mean(), plain_sgd)
    assert_same_bits(train_sharded(two, case, 3, LATE), oracle(case))


def test_it_resumes_on_another_number_of_ranks_and_exports_plain_weights(two, four, tmp_path):
    case = CASE.but(model=base_model, config=FP8, steps=3)

    def save(rank):
        train_engine(engine := start_case(case, 3, rank, LATE), case, range(1))
        engine.save_checkpoint(tmp_path / "run")

    def resume(rank):
        (engine := start_case(case, 3, rank + 1, LATE)).load_checkpoint(tmp_path / "run")
        weights = train_engine(engine, case, range(1, 3))
        engine.export(tmp_path / "model")
        return weights

    four.run(save)
    assert_same_bits(weights := two.run(resume)[1], oracle(CASE.but(steps=3)))
    assert_same_bits(tensors_in(tmp_path / "model"), weights)


def test_a_model_that_was_built_in_shards_can_be_converted(aliased):
    def stack():
        return nn.Sequential(*(nn.Linear(16, 16) for _ in range(4)))

    def in_shards():
        with deepspeed.zero.Init():
            return stack()

    case = Case(
        functools.partial(converted, build=stack),
        lambda model, _: model(Turn(0, 0, 0).floats(16, 16)).square().mean(),
        plain_sgd,
    )

    def run(rank):
        torch.manual_seed(rank)
        config = {"zero_optimization": {"stage": 3}, "gradient_clipping": 0}
        return train_engine(start(converted(build=in_shards), config, optimizer=plain_sgd), case)

    assert_same_bits(aliased(2).run(run)[1], oracle(case))


def with_subclass(kind):
    from torchao.prototype import quantized_training
    from torchao.quantization import quantize_

    quantize_((model := base_model()).model, getattr(quantized_training, kind)())
    return model


@pytest.mark.parametrize("stage", [1, 3])
def test_another_subclass_that_follows_fsdp2_computes_as_itself(two, stage):
    case = CASE.but(model=functools.partial(with_subclass, "bitnet_training"), steps=1)

    def run(rank):
        engine = start_case(case, stage, rank, LATE)
        loss = case.loss(engine, Turn(0, 0, rank))
        assert stage < 3 or unsharded_units(engine) == [0, 3]
        del loss
        weights = train_engine(engine, case)
        if stage < 3:
            assert torch.equal(
                same_batch(copy.deepcopy(engine.module), Turn(0, 0, 0)), same_batch(engine, Turn(0, 0, 0))
            )
        return weights

    assert_same_weights(weights := two.run(run)[1], oracle(case))
    assert any(not torch.allclose(weights[name], each) for name, each in oracle(case.but(model=base_model)).items())


def test_bad_input_is_refused_by_name(two):
    def refused(model, config):
        return two.run(lambda _: refusal(start, model(), config))[0]

    assert "in full precision" in refused(lambda: with_subclass("int8_weight_only_quantized_training"), {})
    assert '"*.routr" matches no module' in refused(base_model, {"fp8": FP8["fp8"] | {"exclude": ["*.routr"]}})
    assert "finds nothing to convert" in refused(base_model, {"fp8": FP8["fp8"] | {"exclude": ["model.layers"]}})
    assert "cannot split" in refused(base_model, FP8 | {"tensor_parallel": {"size": 2}})
    if DEVICE == "cpu":
        assert "set fp8.emulate" in refused(base_model, {"fp8": {"enabled": True}})

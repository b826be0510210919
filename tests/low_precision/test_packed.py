"""Frozen quantised weights in flats. The oracle is the same quantised model in one plain process."""

import copy
import pickle

import pytest
import torch
from torch import nn

from tests.integrations.kit import notices, refusal, slow
from tests.low_precision.kit import (
    NF4,
    base_model,
    case_of,
    every_form,
    logits_of,
    loss_of,
    packed_bytes,
    quantise,
    quiet,
    train,
    train_on,
    unsharded_units,
)
from tests.support.language_models import RECOMPUTED, TILING
from tests.support.parity import Turn, assert_same_bits, assert_same_weights, every_stage, start_case
from tests.support.ranks import DEVICE, start
from tests.support.tiers import offloading, play_a_gpu
from tests.support.transports import LATE
from zerofit.low_precision import packed
from zerofit.training.monitor.flops import FlopCount

pytestmark = quiet


@every_form
@every_stage
def test_lora_on_a_quantised_base_trains_as_in_one_process(two, form, stage, transport):
    case = case_of(form)
    assert_same_weights(train_on(two, case, stage, transport), train(case.build(), case, 2))


@pytest.mark.parametrize(("form", "weights"), [(NF4, "cpu"), ("8-bit", "nvme"), ("torchao nf4", "nvme")])
def test_it_is_offloaded_like_any_other(three, tmp_path, form, weights):
    case = case_of(form, offloading("cpu", weights, tmp_path))

    def run(rank):
        play_a_gpu()
        engine = start_case(case, 3, rank, LATE)
        return train(engine, case), {row.tier for row in engine.memory_report().rows if row.kind == "weights"}

    trained, tiers = three.run(run)[-1]
    assert_same_weights(trained, train(case.build(), case, 3))
    assert tiers == {"host" if weights == "cpu" else "disk"}


OTHER_FEATURES = {
    "recomputation and tiling": RECOMPUTED | TILING,
    "offloaded activations": {"activation_checkpointing": {"offload": {"device": "cpu"}, "keep": "attention"}},
    "persistent parameters": {"zero_optimization": {"stage3_param_persistence_threshold": 10**5}},
    "split sequences": {"sequence_parallel_size": 2},
    "hybrid sharding": {"zero_optimization": {"shard_size": 1}},
}


@pytest.mark.parametrize("feature", OTHER_FEATURES)
@pytest.mark.parametrize("form", [NF4, slow("8-bit"), "torchao nf4"])
def test_it_combines_with_other_features(two, form, feature):
    case = case_of(form, OTHER_FEATURES[feature])
    batches = 2 // case.config.get("sequence_parallel_size", 1)
    assert_same_weights(train_on(two, case, 3, LATE), train(case.build(), case, batches))


def few_compilations():
    torch.compiler.reset()
    return torch._dynamo.config.patch(recompile_limit=3, fail_on_recompile_limit_hit=True)


@pytest.mark.parametrize("form", [NF4, slow("8-bit"), slow("torchao int8")])
def test_equal_blocks_are_compiled_once(two, form):
    case = case_of(form, {"compile": {"backend": "aot_eager"}}, num_hidden_layers=5, use_cache=False)

    def run(rank):
        with few_compilations():
            return train(start_case(case, 3, rank, LATE), case, steps=[0])

    assert_same_weights(two.run(run)[0], train(case.build(), case, 2, steps=[0]))


@every_form
def test_a_rank_keeps_its_share_and_no_graph_keeps_a_block_gathered(three, form):
    case = case_of(form, num_hidden_layers=4, hidden_size=256)

    def run(rank):
        engine = start_case(case, 3, rank, LATE)
        loss = case.loss(engine, Turn(0, 0, rank))
        after_forward = unsharded_units(engine)
        engine.backward(loss)
        engine.step()
        rows = {row.kind: row for row in engine.memory_report().rows}
        return after_forward, unsharded_units(engine), rows

    model = case.build()
    whole = packed_bytes(model) + sum(each.nbytes for each in model.parameters() if not packed.parts_of(each))
    for after_forward, after_step, rows in three.run(run):
        assert (after_forward, after_step) == ([0, 4], [])
        assert rows["weights"].planned == rows["weights"].measured < 1.05 * whole / 3
        assert rows["pool"].measured == (rows["pool"].planned if DEVICE == "cpu" else 0) and "replicated" not in rows


@pytest.mark.parametrize("form", ["fp4, stored as bf16", "8-bit", "torchao int8"])
def test_neither_the_compute_type_nor_quantised_traffic_touches_codes_or_scales(two, form):
    case = case_of(form, {"fp16": {"enabled": True}, "zero_optimization": {"zero_quantized_weights": True}})

    def parts(model):
        weights = model.base_model.model.model.layers[1].parameters()
        return [part.detach().clone().view(torch.uint8) for each in weights for part in packed.parts_of(each).values()]

    def run(rank):
        engine, seen = start_case(case, 3, rank, LATE), []
        block = engine.module.base_model.model.model.layers[1]
        block.mlp.register_forward_hook(lambda *_: seen.extend(parts(engine.module)))
        train(engine, case, steps=[0])
        return seen

    for seen in two.run(run):
        assert_same_bits(seen, parts(case.build()))


@pytest.mark.parametrize("form", [NF4, "8-bit"])
@pytest.mark.parametrize("stage", [2, 3])
def test_a_layer_that_would_cast_its_bias_or_repack_its_weight_does_neither(two, form, stage):
    """bitsandbytes does the first in another type than its own, and the second when it first evaluates on a CPU."""
    case = case_of(form, {"bf16": {"enabled": True}, "torch_autocast": {"enabled": True}}, kind="qwen2")

    def run(rank):
        engine = start_case(case, stage, rank, LATE)
        before = logits_of(engine.eval())
        train(engine.train(), case)
        return before, logits_of(engine.eval())

    (before, after), _ = two.run(run)
    torch.testing.assert_close(before.float(), logits_of(case.build()), atol=0.5, rtol=0)
    assert after.isfinite().all() and not torch.equal(before, after)


@pytest.mark.parametrize("form", [NF4, "8-bit"])
def test_a_model_that_has_run_before_can_be_sharded(two, form):
    def used():
        logits_of((model := case_of(form).build()).eval())
        return model.train()

    case = case_of(form).but(model=used)
    (model := case.build()).state_dict()  # which undoes a CPU's layout, as training needs
    assert_same_weights(train_on(two, case, 3, LATE), train(model, case, 2))


@every_form
def test_outside_a_pass_it_is_refused_unless_gathered(two, form):
    case = case_of(form)

    def values(layer):
        return packed.dequantise(layer.weight, packed.parts_of(layer.weight).values()).cpu()

    def run(rank):
        engine = start_case(case, 3, rank, LATE)
        layer = engine.module.base_model.model.model.layers[1].mlp.up_proj
        assert "up_proj" in repr(engine.module.to(DEVICE))
        assert "is sharded across the ranks" in refusal(values, layer)
        with engine.gathered(layer):
            return values(layer)

    for gathered in two.run(run):
        assert_same_bits(gathered, values(case.build().base_model.model.model.layers[1].mlp.up_proj))


@every_form
def test_its_full_state_dict_loads_into_a_plain_model(two, form):
    case = case_of(form)

    def run(rank):
        train(engine := start_case(case, 3, rank, LATE), case)
        return engine.full_state_dict(), logits_of(engine)

    state, logits = two.run(run)[1]
    model = case.build()
    assert state.keys() == model.state_dict().keys()
    model.load_state_dict(state, strict=False)  # a 4-bit layer takes none of its scales
    torch.testing.assert_close(logits_of(model), logits)


def test_below_stage_3_the_model_can_be_copied_and_is_ordinary_afterwards(one):
    case = case_of(NF4)

    def run(rank):
        engine = start_case(case, 2, rank, LATE)
        model, expected = engine.module, logits_of(engine)
        layer = model.base_model.model.model.layers[0].mlp.up_proj
        copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
        assert all(torch.equal(each(x := torch.ones(2, 64, device=DEVICE)), layer(x)) for each in copies)
        engine.destroy()
        assert "forward" not in vars(layer)
        assert_same_bits(logits_of(model), expected)

    one.run(run)


@every_form
@pytest.mark.parametrize("stage", [2, 3])
def test_a_needless_move_of_the_model_changes_nothing(two, tmp_path, form, stage):
    case = case_of(form)

    def run(rank):
        (engine := start_case(case, stage, rank, LATE)).module.to(engine.device)
        engine.save_checkpoint(tmp_path)
        engine.load_checkpoint(tmp_path)
        return train(engine, case)

    assert_same_weights(two.run(run)[0], train(case.build(), case, 2))


def test_the_monitor_counts_a_quantised_product_as_a_plain_one(one):
    def flops(model):
        count = FlopCount(engine := start(model, {}))
        loss_of(engine, Turn(0, 0, 0))
        count.remove()
        return count.by_phase["forward"]

    quantised, plain = one.run(lambda _: (flops(quantise(base_model(), NF4)), flops(base_model())))[0]
    assert quantised == plain > 0


class Unknown(nn.Parameter):
    pass


def test_what_stays_whole_is_named_with_its_bytes(two):
    def run(_rank):
        said, model = notices(), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        for layer in model:
            layer.codes = Unknown(torch.ones(100), requires_grad=False)
        model.register_buffer("qweight", torch.ones(10, dtype=torch.int32))
        report = start(model, {"zero_optimization": {"stage": 3}}).memory_report()
        return " ".join(said), [row for row in report.rows if row.kind == "replicated"]

    said, rows = two.run(run)[0]
    assert "stay whole on every rank" in said and "*.codes (800 bytes), qweight (40 bytes)" in said
    assert rows == [("replicated", "device", 840, 840)]


def test_what_cannot_work_is_refused_by_name(two):
    def run(rank):
        model = case_of("fp4, stored as bf16").build()
        model.base_model.model.model.layers[0].mlp.up_proj.weight.requires_grad_()
        split = case_of(NF4, {"tensor_parallel": {"size": 2}})
        return refusal(start, model, {}), refusal(start_case, split, 3, rank, LATE)

    trainable, split = two.run(run)[0]
    assert "up_proj.weight is a trainable Params4bit" in trainable and "quantised layers cannot be split" in split

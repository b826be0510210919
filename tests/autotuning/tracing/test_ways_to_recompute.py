"""One plain trace must predict selective recomputation, activation offload and a pipeline's use of both. The oracle
is a trace in which the engine's own code does them."""

import pytest
import torch

from zerofit.autotuning.activations import Load
from zerofit.autotuning.tracing.blueprint import Blueprint
from zerofit.autotuning.tracing.fake_pass import trace_fake_pass
from zerofit.autotuning.tracing.stages import StageTrace
from zerofit.config import load_config
from zerofit.engine.build.sizing import Sizing
from zerofit.optim.kinds import Reach
from zerofit.parallel.pipeline.schedule import Schedule

BLOCKS, HOST = 8, {"device": "cpu"}


def traced(settings, size, fraction, **keywords):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 32}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(num_hidden_layers=BLOCKS, use_cache=False, **sizes)
        )
    sizing = Sizing(model, {torch.optim.AdamW(model.parameters()): Reach.ELEMENT}, 2)
    blueprint, tokens = Blueprint.of(sizing, load_config(settings)), torch.zeros(size, 256, dtype=torch.int64)
    return blueprint, trace_fake_pass(blueprint, ((tokens,), {"labels": tokens} | keywords), fraction, size=size)


@pytest.mark.parametrize(
    ("section", "load", "count"),
    [
        ({"keep": "attention"}, Load(3, "attention"), 6),
        ({"keep": "matmuls"}, Load(3, "matmuls"), BLOCKS),
        ({"offload": HOST}, Load(3, offloads=True), BLOCKS),
    ],
)
def test_what_is_kept_or_offloaded_is_predicted(section, load, count):
    activations = traced({}, 2, 0)[1].timeline.summary([count, BLOCKS])
    real = traced({"activation_checkpointing": section}, 3, count / BLOCKS)[1].timeline.live.sum(1).max()
    assert activations.peak(load, count, sharded=False) == pytest.approx(real, rel=0.05)
    assert activations.peak(Load(3), count, sharded=False) != pytest.approx(real, rel=0.05)


def test_a_trace_with_offload_predicts_a_pass_without():
    timeline = traced({"activation_checkpointing": {"offload": HOST}}, 1, 1)[1].timeline.without_offload()
    real = traced({}, 1, 1)[1].timeline.live.sum(1).max()
    assert timeline.summary([BLOCKS]).peak(Load(1), BLOCKS, sharded=False) == pytest.approx(real, rel=0.05)


@pytest.mark.parametrize("tiling", [False, {"mlp": True, "mlp_tile_size": 64}], ids=["whole", "tiled"])
def test_a_recomputed_trace_predicts_a_pass_that_keeps_all(tiling):
    activations = traced({"tiling": tiling}, 1, 1)[1].timeline.summary([0, BLOCKS])
    real = traced({"tiling": tiling}, 1, 0)[1].timeline.live.sum(1).max()
    assert activations.peak(Load(1), 0, sharded=False) == pytest.approx(real, rel=0.05)


def test_a_pipelines_peak_is_predicted_for_another_size_and_with_recomputation():
    def stages(size, fraction, count):
        blueprint, ran = traced({"pipeline": {"stages": 2}}, size, fraction)
        timeline, schedule = ran.timeline.recomputing(count), Schedule.of(blueprint.config.pipeline, 8)
        return StageTrace(blueprint.sizing.pipeline, blueprint.blocks, timeline, ran.products), schedule

    (trace, schedule), (real, _) = stages(4, 0, BLOCKS), stages(3, 1, BLOCKS)
    for stage, (fixed, per_sample, *_) in enumerate(trace.peaks(schedule, sharded=False)):
        assert fixed + 3 * per_sample == pytest.approx(real.peak(schedule, stage, Load(3), sharded=False)[0], rel=0.05)


def test_a_mask_is_made_only_where_a_real_pass_makes_one():
    ones = torch.ones(1, 256, dtype=torch.int64)
    peaks = [traced({}, 1, 0, attention_mask=mask)[1].timeline.live.sum(1).max() for mask in (None, ones, ones.triu(9))]
    assert peaks[0] == pytest.approx(peaks[1], rel=0.001) and peaks[2] > peaks[0] + 256 * 256

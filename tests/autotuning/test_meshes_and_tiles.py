"""`zerofit autotune` on a Hugging Face model, with the settings that change how its passes run."""

from pathlib import Path

import pytest

from tests.autotuning.conftest import recorded_trials
from zerofit.config import load_config

SETUP = """
import torch, transformers, zerofit
torch.manual_seed(0)
sizes = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2, vocab_size=256)
sizes |= dict(intermediate_size=32, moe_intermediate_size=16, num_experts=4, num_experts_per_tok=2, mlp_only_layers=[0])
model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(use_cache=False, **sizes))
data = torch.randint(256, (64, 32))
config = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "optimizer": {"type": "AdamW"}}
config["autotuning"] = {"start_profile_step": 1, "end_profile_step": 3, "tuner_num_trials": 2}
config["tiling"] = {"loss_tile_size": 16, "mlp_tile_size": 16}
"""
FIT = """
engine = zerofit.initialize(model, config)
zerofit.fit(engine, data, lambda engine, ids: engine(ids, labels=ids).loss, epochs=9)
"""
OWN_BATCHES = """
engine = zerofit.initialize(model, config)
for ids in data[engine.rank :: 2].split(2):
    engine.backward(engine(ids, labels=ids).loss)
    engine.step()
"""
FIXED = "stage shared_memory offload_optimizer offload_param micro_batch recomputation keep offload_activations tiling"
FIXED += " compile tensor_size sequence_size expert_size pipeline_stages"


def flags(*given, free=()):
    names = {*free, *(each.partition("=")[0] for each in given)}
    return [f"--fix={each}" for each in (*given, *(name for name in FIXED.split() if name not in names))]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("given", "has"),
    [
        (["pipeline_stages=2", "expert_size=1", "tiling=all"], lambda c: c.pipeline.stages == 2 and c.tiling.mlp),
        slow(["tensor_size=2", "tiling=loss"], lambda c: c.tensor_parallel.size == 2 and c.tiling.loss),
        slow(["sequence_size=2", "expert_size=2"], lambda c: c.sequence_parallel_size == c.expert_parallel.size == 2),
        slow(
            ["recomputation=1", "keep=attention", "offload_activations=nvme", "stage=3", "unsharded_units=1"],
            lambda c: c.activation_checkpointing.offload.device == "nvme" and c.zero_optimization.unsharded_units == 1,
        ),
    ],
)
def test_winner_has_the_bases_batch_and_losses(script, autotune, forked_launches, given, has):
    code, out, err = autotune(*flags(*given), script(SETUP, FIT))
    assert code == 0 and "Its first losses agree with the starting config's" in out, err
    base, winner = (trial["findings"] for trial in recorded_trials())
    assert winner["losses"] == pytest.approx(base["losses"][:3], rel=1e-5)
    assert base["untraced"] == [] and (base["variants"] or "stage=3" in given)  # which changes no mesh or tiling
    assert has(best := load_config("best.json")) and best.batch_sizes(2).total == 8


@pytest.mark.slow
def test_base_with_a_pipeline_is_timed_and_then_profiled_without_it(script, autotune, forked_launches):
    pipeline = 'config["pipeline"] = {"stages": 2}\nconfig["autotuning"]["tuner_num_trials"] = 3'
    code, _, err = autotune(*flags("micro_batch=1,4"), script(SETUP, pipeline, FIT))
    assert code == 0, err
    runs = [
        (each["candidate"]["sharding"]["mesh"]["pipeline_stages"], each["is_profile"]) for each in recorded_trials()
    ]
    assert runs == [(2, False), (1, True), (2, False)] and load_config("best.json").pipeline.stages == 2


@pytest.mark.slow
def test_pipeline_whose_batch_is_too_small_for_a_profile_stays_as_it_is(script, autotune, forked_launches):
    pipeline = 'config |= {"pipeline": {"stages": 2}, "train_batch_size": 3, "train_micro_batch_size_per_gpu": 1}'
    code, out, _ = autotune(*flags(), script(SETUP, pipeline, FIT))
    assert code == 0 and "No profile could run" in out and len(recorded_trials()) == 1


@pytest.mark.slow
def test_replays_without_recomputation_have_none_where_script_and_config_both_ask(script, autotune, forked_launches):
    both = """
    model.gradient_checkpointing_enable()
    config["activation_checkpointing"] = {"enabled": True}
    layer, log = model.model.layers[0], open("switches", "a", buffering=1)
    layer.mlp.register_forward_pre_hook(lambda _, x: print(layer.gradient_checkpointing, type(x[0]).__name__, file=log))
    """
    assert autotune(*flags(), script(SETUP, both, FIT))[0] == 0
    assert {"True Tensor", "False Tensor"} <= set(Path("switches").read_text().splitlines())


@pytest.mark.slow
def test_script_that_deals_out_its_own_batches_keeps_its_mesh(script, autotune, forked_launches):
    code, out, _ = autotune(*flags(free=["tensor_size", "sequence_size"]), script(SETUP, OWN_BATCHES))
    assert code == 0 and len(recorded_trials()) == 1
    assert "another tensor_size or sequence_size, but the script does not seem to" in out


def test_size_that_the_model_cannot_have_is_refused_with_the_reason(script, autotune, forked_launches):
    code, _, err = autotune(*flags("expert_size=3"), script(SETUP, "config['autotuning']['end_profile_step'] = 2", FIT))
    assert code == 1 and "Nothing is left to search" in err and "does not divide the 4 experts" in err

"""`zerofit plan` for LoRA, quantised bases, 8-bit state and FP8. The oracle is an engine's live buffers."""

import json

import pytest

from tests.low_precision.kit import case_of, quiet, train
from tests.low_precision.test_loading import pretrained, published
from tests.planner.test_planner import plan, row_of  # noqa: F401
from tests.support.ranks import start
from tests.support.transports import LATE, use_transport

pytestmark = quiet
CONFIG = {"bf16": {"enabled": True}, "optimizer": {"type": "AdamW8bit"}, "zero_optimization": {"stage": 3}}
FLAGS = "--world-size=2", "--device-memory=8GiB", "--seq-len=16", "--json"


@pytest.mark.parametrize(
    ("form", "is_packed", "flags"),
    [(None, False, []), ("nf4, double", False, ["--quantize=nf4"]), ("8-bit", True, []), ("torchao int8", True, [])],
)
def test_it_knows_the_bytes_of_qlora(two, plan, tmp_path, form, is_packed, flags):  # noqa: F811
    folder, form = published(tmp_path, form, is_packed=is_packed, hidden_size=256, intermediate_size=512)
    (tmp_path / "ds.json").write_text(json.dumps(CONFIG))
    code, answer = plan(folder, *FLAGS, "--config", tmp_path / "ds.json", "--lora-rank=32", *flags)

    def run(_rank):
        import peft

        model = peft.get_peft_model(pretrained(folder, form), peft.LoraConfig(r=32, target_modules="all-linear"))
        counts = model.get_nb_trainable_parameters()
        train(engine := start(model, CONFIG | {"communication": use_transport(LATE)}), case_of(form))
        return counts, {row.kind: row.measured for row in engine.memory_report().rows}

    (counts, measured), planned = two.run(run)[0], row_of(answer, 3)["device"]
    assert (code, answer["notes"], (answer["trainable_parameters"], answer["parameters"])) == (0, [], counts)
    assert {kind: planned[kind] for kind in measured} == pytest.approx(measured, rel=0.02)
    assert planned["activations"] and planned.get("dequantised", 0) == 256 * 512 * 2 * bool(form or is_packed)


def test_fp8_halves_what_stage_3_gathers(plan, tmp_path):  # noqa: F811
    folder, _ = published(tmp_path, None, is_packed=False, hidden_size=256, num_hidden_layers=8)

    def sent(**settings):
        (tmp_path / "ds.json").write_text(json.dumps({"bf16": {"enabled": True}, **settings}))
        answer = plan(folder, *FLAGS, "--config", tmp_path / "ds.json")[1]
        assert answer["recommended"]
        stage_3, stage_2 = (row_of(answer, stage)["traffic_per_step"]["network"] for stage in (3, 2))
        return stage_3 - stage_2 / 2  # whose other half is the reductions

    assert sent(fp8={"enabled": True}) == pytest.approx(sent() / 2, rel=0.03)


def test_bad_flags_are_refused_and_a_base_without_lora_is_noted(plan, tmp_path):  # noqa: F811
    folder, flags = published(tmp_path, None, is_packed=False)[0], FLAGS[:-1]
    assert "needs --lora-rank" in plan(folder, *flags, "--lora-targets", "q_proj")[1]
    assert "targets that the model has" in plan(folder, *flags, "--lora-rank=2", "--lora-targets", "qq_proj")[1]
    assert "For QLoRA, add --lora-rank" in plan(folder, *flags, "--quantize=int8")[1]

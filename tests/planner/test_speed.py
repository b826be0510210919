"""The planner's speeds and its advice. The oracle for the work is a Llama's arithmetic."""

import json

import pytest
import torch
from transformers import BertConfig, LlamaConfig

from tests.planner.test_planner import plan, row_of  # noqa: F401
from zerofit.cli.arguments import rate
from zerofit.config import load_config
from zerofit.planner.rows import Scenario
from zerofit.planner.table import USUAL_SETTINGS, make_table

WIDTH, INNER, LAYERS, VOCABULARY, TOKENS = 1024, 4096, 4, 8000, 8192
IN_BLOCKS, IN_HEAD = LAYERS * WIDTH * (4 * WIDTH + 3 * INNER), WIDTH * VOCABULARY
ATTENDING = 2 * LAYERS * WIDTH * TOKENS**2  # the causal half of two products
RECOMPUTED = {"activation_checkpointing": {"enabled": True}}


@pytest.fixture
def llama(tmp_path):
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": LAYERS, "vocab_size": VOCABULARY}
    config = LlamaConfig(num_attention_heads=8, architectures=["LlamaForCausalLM"], dtype=torch.bfloat16, **sizes)
    config.save_pretrained(tmp_path)
    return tmp_path


@pytest.fixture
def ask(plan, llama):  # noqa: F811
    def run(settings, *flags, ranks=8, tokens=TOKENS):
        (llama / "ds.json").write_text(json.dumps(USUAL_SETTINGS | settings))
        return plan(llama, f"--world-size={ranks}", f"--seq-len={tokens}", "--config", llama / "ds.json", *flags)

    return run


@pytest.mark.parametrize(
    ("settings", "again", "attention_again", "share"),
    [
        ({}, 0, 0, 1),
        (RECOMPUTED, IN_BLOCKS, 1, 1),
        ({"activation_checkpointing": {"enabled": True, "fraction": 0.5}}, IN_BLOCKS / 2, 0.5, 1),
        ({"tiling": {"loss": True, "mlp": True, "loss_tile_size": 512}}, LAYERS * 3 * WIDTH * INNER, 0, 1),
        ({"sequence_parallel_size": 2}, 0, 0, 0.5),
    ],
    ids=["plain", "recomputed", "half recomputed", "tiled", "split"],
)
def test_the_traced_work_is_that_of_the_formula(llama, settings, again, attention_again, share):
    config = load_config(USUAL_SETTINGS | settings)
    (row,) = make_table(Scenario(str(llama), 2, 2**40, None, (TOKENS,), True, config, as_configured=True)).rows
    work = row.demands[0].work
    assert work.products == pytest.approx(share * TOKENS * (6 * (IN_BLOCKS + IN_HEAD) + 2 * again), rel=0.01)
    assert work.attention == pytest.approx(share * ATTENDING * (3.5 + attention_again), rel=0.01)


def test_one_row_has_the_configs_own_settings_and_its_figures_agree(ask):
    batch = {"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 5}
    settings = batch | RECOMPUTED | {"zero_optimization": {"stage": 2}}
    code, answer = ask(settings, "--device=h100-80gb", "--device-memory=1GiB", "--as-configured", "--json")
    (row,) = answer["rows"]
    assert (code, row["fits"], row["stage"], row["micro_batch"], row["accumulation"]) == (1, False, 2, 3, 5)
    assert row["tokens_per_second"] * row["step_seconds"] == pytest.approx(8 * 15 * TOKENS)
    flops = 15 * (6 * TOKENS * (IN_BLOCKS + IN_HEAD) + 3.5 * ATTENDING)
    assert row["mfu"] == pytest.approx(flops / row["step_seconds"] / 989e12, rel=0.01) and 0.1 < row["mfu"] < 0.6
    assert "other software's published runs" in answer["notes"][-1] and "step_seconds" in answer["estimated"]


def test_a_slow_link_sets_the_step_and_the_advice_keeps_traffic_off_it(ask):
    settings = {"train_batch_size": 128}
    _, answer = ask(settings, "--device=a100-80gb", "--network=1Gbit", "--json", ranks=16)
    row = row_of(answer, 3)
    assert 1 < row["step_seconds"] / (8 * row["sent_to_other_hosts"] / rate("1Gbit")) < 1.3
    assert answer["recommended"]["sent_to_other_hosts"] < row["sent_to_other_hosts"] / 8


def test_the_printed_config_is_the_recommended_row(ask):
    flags = "--device=a100-40gb", "--device-memory=3.6GiB"
    text, best = ask({}, *flags)[1], ask({}, *flags, "--json")[1]["recommended"]
    settings, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
    assert ask(settings, *flags, "--as-configured", "--json")[1]["rows"] == [best]
    assert best["recomputation"] and text.index("It fits.") < text.index("These fit too") and "micro-|" not in text


def test_weights_are_offloaded_only_if_nothing_else_fits_and_it_says_how_many_gpus_avoid_offload(ask):
    rows = ask({}, "--device=l4-24gb", "--json", ranks=1, tokens=128)[1]["rows"]
    peak = min(sum(row["device"].values()) for row in rows if row["offload_param"] == "none")
    flags = "--device=l4-24gb", f"--device-memory={peak / 2**20 + 200:.0f}MiB"
    text = ask({}, *flags, ranks=1, tokens=128)[1]
    assert "optimizer on host" in text and "offload_param" not in text
    ranks = int(text.partition(" such GPUs would need no offload")[0].split()[-1])
    for count, expected in ((ranks, True), (ranks // 2, False)):
        rows = ask({}, *flags, "--network=100Gbit", "--json", ranks=count, tokens=128)[1]["rows"]
        assert any(row["fits"] and row["offload_optimizer"] == "none" for row in rows) == expected


def test_the_longest_sequence_fits_and_one_that_is_a_little_longer_does_not(ask):
    flags = "--device-memory=8GiB", "--as-configured", "--json"
    code, answer = ask(RECOMPUTED, *flags, tokens="longest")
    assert code == 0 and ask(RECOMPUTED, *flags, tokens=int(answer["seq_len"] * 1.03))[0] == 1


@pytest.mark.parametrize("keys", [["bf16"], ["bfloat16", "fp16"]])
def test_auto_precision_is_the_models(plan, ask, llama, keys):  # noqa: F811
    (path := llama / "auto.json").write_text(json.dumps({key: {"enabled": "auto"} for key in keys}))
    flags = "--device-memory=8GiB", "--as-configured", "--json"
    _, answer = plan(llama, "--world-size=8", f"--seq-len={TOKENS}", "--config", path, *flags)
    assert answer["rows"] == ask({}, *flags)[1]["rows"] and "bf16.enabled" in answer["notes"][0]


def test_an_auto_stage_and_micro_batch_are_the_lowest_and_the_largest_that_fit(ask):
    auto = {"train_batch_size": 96, "train_micro_batch_size_per_gpu": "auto"}
    flags = "--as-configured", "--json"
    (row,) = ask(auto, "--device-memory=16GiB", *flags)[1]["rows"]
    larger = min(size for size in (2, 3, 4, 6, 12) if size > row["micro_batch"])
    assert row["fits"] and row["micro_batch"] * row["accumulation"] == 12
    assert ask(auto | {"train_micro_batch_size_per_gpu": larger}, "--device-memory=16GiB", *flags)[0] == 1
    (row,) = ask({"zero_optimization": {"stage": "auto"}}, "--device-memory=1GiB", *flags)[1]["rows"]
    assert row["stage"] == 1  # 83M parameters, of 18 bytes at stage 0 and 7.5 at stage 1


def test_a_model_that_cannot_run_has_no_verdict_and_its_last_position_is_its_longest(plan, tmp_path):  # noqa: F811
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "max_position_embeddings": 512}
    BertConfig(architectures=["BertForMaskedLM"], **sizes).save_pretrained(tmp_path)
    flags = "--world-size=1", "--device=l4-24gb", "--as-configured"
    assert "The state alone fits" in plan(tmp_path, *flags, "--seq-len=600")[1]
    assert plan(tmp_path, *flags, "--seq-len=longest", "--json")[1]["seq_len"] == 512
    assert "Not even 128 tokens" in plan(tmp_path, *flags, "--seq-len=longest", "--device-memory=1GiB")[1]


def test_a_file_of_figures_stands_for_a_gpu(ask, llama):
    figures = (
        "# ours\r\nmemory_gib: 40\r\ntflops: 312\r\nfp32_tflops: 19.5\r\nmemory_gb_per_s: 1555\r\nlink_gb_per_s: 300"
    )
    (path := llama / "gpu.hjson").write_text(figures, encoding="utf-16")
    flags = "--as-configured", "--json"
    assert ask({}, "--device", path, *flags) == ask({}, "--device=A100-40GB", *flags)
    path.write_text(figures.replace("fp32_tflops", "fp32"))
    assert "fp32_tflops: Field required; fp32: Extra inputs" in ask({}, "--device", path)[1]


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ([], "Give --device"),
        (["--device=h100"], "nor one of b200-180gb"),
        (["--device=h100-80gb"], "16 GPUs are 2 hosts of 8. Give the link"),
        (["--device-memory=8G", "--network=1Gbit"], "--network needs --device"),
        (["--device-memory=8G", "--as-configured", "--tensor-size=2"], "from --config"),
    ],
)
def test_missing_figures_are_named(ask, flags, says):
    code, text = ask({}, *flags, ranks=16)
    assert code == 1 and says in text


def test_a_rate_is_in_bits():
    assert {rate(text) for text in ("1600Gbit", "1600 gbit/s", "1.6Tbps", "1600Gb/s")} == {200e9}
    with pytest.raises(Exception, match="not a rate in bits"):
        rate("200GB/s")

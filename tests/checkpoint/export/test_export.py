"""`engine.export` and the `zerofit checkpoint` command."""

import json
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tests.checkpoint.test_resuming import EVERYTHING
from tests.integrations.test_transformers import CASES, build, language
from tests.support.models import TiedLanguageModel, Weights, next_token_loss
from tests.support.parity import Case, Turn, assert_same_bits
from tests.support.ranks import DEVICE
from tests.support.saved_runs import SMALL, flip_byte, refusal, shards, started, trained
from zerofit.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore")
TIED = Case(TiedLanguageModel, next_token_loss)


def command(*arguments):
    return main(["checkpoint", *map(str, arguments)])


def save_and_export(ranks, case, folder, **options):
    """The weights. The engine's export, in `out`, is checked to equal the command's."""

    def run(rank):
        engine = trained(rank, case)
        engine.save_checkpoint(folder / "run", "tag", **options)
        engine.export(folder / "out", **options)
        return engine.full_state_dict()

    weights = ranks.run(run)[0]
    assert command("export", folder / "run", folder / "offline") == 0
    ours, theirs = ({p.name: p.read_bytes() for p in (folder / name).iterdir()} for name in ("out", "offline"))
    assert ours == theirs
    return weights


def test_tied_weights_load_strictly(three, tmp_path):
    weights = save_and_export(three, TIED, tmp_path)
    (model := TIED.build(seed=9).cpu()).load_state_dict(load_file(tmp_path / "out/model.safetensors"), strict=True)
    assert_same_bits(dict(model.state_dict()), weights)


@pytest.mark.parametrize("name", ["GPT-2", "Llama", "Mixtral", "T5", "BERT", "ViT", "ResNet", "Whisper"])
def test_from_pretrained_reads_an_export(two, tmp_path, name):
    weights = save_and_export(two, CASES[name].but(steps=1), tmp_path)
    model, report = type(CASES[name].build()).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()), report
    assert_same_bits(dict(model.state_dict()), weights)


def test_a_lora_run_exports_an_adapter_that_peft_reads(two, tmp_path):
    import peft

    weights = save_and_export(two, CASES["LoRA"], tmp_path, exclude_frozen_parameters=True)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"adapter_config.json", "adapter_model.safetensors"}
    (expected := CASES["LoRA"].build()).load_state_dict(weights)
    model = peft.PeftModel.from_pretrained(CASES["Llama"].build(), tmp_path / "out").to(DEVICE)
    assert_same_bits(language(model, Turn(0, 0, 0)), language(expected, Turn(0, 0, 0)))


def test_a_whole_export_removes_an_earlier_adapter_and_a_partial_one_is_no_model(two, tmp_path):
    def run(rank):
        started(rank, CASES["LoRA"]).export(tmp_path, exclude_frozen_parameters=True)
        started(rank, CASES["Llama"]).export(tmp_path)
        started(rank, EVERYTHING).export(tmp_path, exclude_frozen_parameters=True)

    two.run(run)
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["config", "generation_config", "model", "trainable"]
    names = load_file(tmp_path / "trainable.safetensors").keys()
    assert "blocks.1.up.weight" in names and "blocks.0.up.weight" not in names


def test_a_large_export_has_an_index_and_replaces_an_earlier_one(two, tmp_path):
    weights = save_and_export(two, CASES["Llama"], tmp_path)
    with mock.patch("zerofit.checkpoint.export.writer.LARGEST_FILE_BYTES", 4000):
        assert command("export", tmp_path / "run", tmp_path / "out", "--dtype", "bf16") == 0
    assert len(list((tmp_path / "out").glob("model-*"))) > 1 and not (tmp_path / "out/model.safetensors").exists()
    model = type(CASES["Llama"].build()).from_pretrained(tmp_path / "out")
    assert_same_bits(dict(model.state_dict()), {name: value.bfloat16() for name, value in weights.items()})


def test_only_floating_point_weights_are_cast(two, tmp_path):
    two.run(lambda rank: trained(rank, EVERYTHING).export(tmp_path, dtype=torch.float16))
    dtypes = {name: value.dtype for name, value in load_file(tmp_path / "model.safetensors").items()}
    assert (dtypes["scalar"], dtypes["codes"], dtypes["table"]) == (torch.float16, torch.int8, torch.float32)


def test_an_export_that_would_overflow_is_refused_on_all_ranks_and_keeps_the_last(two, tmp_path):
    def run(rank):
        (engine := started(rank, TIED)).export(tmp_path)
        engine.set_full_tensor("blocks.1.up.bias", "weight", torch.full((19,), 1e6))
        return refusal(engine.export, tmp_path, dtype=torch.float16)

    assert all("blocks.1.up.bias has values too large" in error for error in two.run(run))
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
    assert_same_bits(load_file(tmp_path / "model.safetensors"), dict(TIED.build().cpu().state_dict()))


PEAK_OF_AN_EXPORT = """
import pathlib, re, sys, zerofit.checkpoint.export.from_checkpoint, zerofit.cli.main
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) // 1024
before = peak()
assert zerofit.cli.main.main(["checkpoint", "export", *sys.argv[1:]]) == 0
print(peak() - before)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "mib"), [([], 128), (["--dtype", "bf16"], 64)])
def test_an_export_needs_less_memory_than_one_tensor(one, tmp_path, flags, mib):
    one.run(lambda rank: started(rank, Case(partial(Weights, big=1 << 25)), 0).save_checkpoint(tmp_path / "run"))
    arguments = [sys.executable, "-c", PEAK_OF_AN_EXPORT, tmp_path / "run", tmp_path / "out", *flags]
    extra_mib = int(subprocess.check_output(arguments, text=True).split()[-1])
    assert (tmp_path / "out/model.safetensors").stat().st_size > mib << 20 and extra_mib < 64


@pytest.mark.slow
def test_fused_experts_are_split_in_less_memory_than_they_take(one, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 1, "num_attention_heads": 8}
    case = Case(partial(build, "MixtralForCausalLM", vocab_size=23, num_local_experts=8, **sizes))
    one.run(lambda rank: started(rank, case, 0).save_checkpoint(tmp_path / "run"))
    arguments = [sys.executable, "-c", PEAK_OF_AN_EXPORT, tmp_path / "run", tmp_path / "out"]
    extra_mib = int(subprocess.check_output(arguments, text=True).split()[-1])
    with safe_open(tmp_path / "out/model.safetensors", "pt") as exported:
        assert exported.get_slice("model.layers.0.block_sparse_moe.experts.7.w3.weight").get_shape() == [4096, 512]
    assert extra_mib < 64  # gate_up_proj has 128


def test_inspect_and_verify(two, tmp_path, capsys):
    two.run(lambda rank: trained(rank).save_checkpoint(tmp_path))
    assert command("inspect", tmp_path, "--tensors") == command("verify", tmp_path) == 0
    shown, count = " ".join(capsys.readouterr().out.split()), sum(p.numel() for p in SMALL.build().parameters())
    for expected in ("step 2 ranks 2", f"trainable {count} values", "AdamW", "head.weight: trainable float32 (3, 7)"):
        assert expected in shown

    for path in shards(tmp_path / "global_step2"):
        flip_byte(path, 8 + int.from_bytes(path.read_bytes()[:8], "little"))
    assert command("verify", tmp_path) == 1
    assert all(path.name in errors for errors in [capsys.readouterr().err] for path in tmp_path.glob("*/shard-*"))
    assert command("export", tmp_path, tmp_path / "out") == 1 and not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize("action", ["inspect", "verify"])
def test_a_folder_without_a_checkpoint(tmp_path, capsys, action):
    (tmp_path / "manifest.json").write_text(json.dumps({"name": "a web app"}))
    assert command(action, tmp_path) == 1 and "has no checkpoint" in capsys.readouterr().err

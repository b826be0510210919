import itertools
import json
from unittest import mock

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support.models import Block, Stack
from tests.support.ranks import after_task, start
from tests.support.sampling import slow
from tests.support.tiers import LateDevice, offloading, play_a_gpu
from tests.support.transports import LateTransport, use_transport
from tests.tools.material import write_model
from zerofit.cli.main import main
from zerofit.engine.engine import insides_of

SETTINGS = {"gradient_accumulation_steps": 3, "optimizer": {"type": "AdamW"}}


def stack():
    return Stack(depth=6, block=lambda: Block(64, 1024), width=64)


@pytest.fixture
def plan(capsys):
    def run(model, *flags):
        capsys.readouterr()  # what saving a model has printed
        code = main(["plan", "--model", str(model), *map(str, flags)])
        out, err = capsys.readouterr()
        return code, json.loads(out) if "--json" in flags else out + err

    return run


def row_of(answer, stage, state="none", weights="none", micro_batch=1, recomputation=False):
    keys = "stage", "offload_optimizer", "offload_param", "micro_batch", "recomputation"
    return next(
        r for r in answer["rows"] if [r[key] for key in keys] == [stage, state, weights, micro_batch, recomputation]
    )


@pytest.mark.parametrize(
    ("stage", "state", "weights"),
    [
        *((stage, "none", "none") for stage in range(4)),
        pytest.param(2, "cpu", "none", marks=pytest.mark.slow),
        pytest.param(3, "cpu", "cpu", marks=pytest.mark.slow),
        (3, "nvme", "nvme"),
    ],
)
def test_bytes_and_traffic_are_those_of_a_real_step(two, plan, tmp_path, stage, state, weights):
    (tmp_path / "ds.json").write_text(json.dumps(SETTINGS))
    flags = "--world-size=2", "--device-memory=8GiB", "--input-shape=7", "--config", tmp_path / "ds.json", "--json"
    row = row_of(plan(f"{__name__}:stack", *flags)[1], stage, state, weights)

    def run(rank):
        play_a_gpu()
        config = SETTINGS | offloading(state, weights, tmp_path, stage=stage) | {"communication": use_transport("late")}
        engine, moved = start(stack(), config), []
        swap = engine._model().tiers.swap or mock.Mock(bytes_read=0, bytes_written=0)
        gather, reduce, all_reduce = (
            after_task(mock.patch.object(LateTransport, name, autospec=True, side_effect=getattr(LateTransport, name)))
            for name in ("all_gather", "reduce_scatter", "start_all_reduce")
        )
        for _ in range(3):
            for _ in range(3):
                engine.backward(engine(torch.ones(1, 7)).sum())
                engine.step()
            halves = gather.mock_calls + reduce.mock_calls + 2 * all_reduce.mock_calls
            sent = sum(call.args[1].nbytes for call in halves) // 2
            moved.append(torch.tensor([sent, LateDevice.copied_bytes, swap.bytes_read + swap.bytes_written]))
        return (moved[2] - moved[1]).tolist(), {(r.tier, r.kind): r.measured for r in engine.memory_report().rows}

    (traffic, held), _ = two.run(run)
    assert list(row["traffic_per_step"].values()) == pytest.approx(traffic, rel=0.05)
    for (tier, kind), count in held.items():
        assert kind == "pool" or row[tier][kind] == pytest.approx(count, rel=0.05)


def test_llama_from_its_config_alone(plan, tmp_path):
    width, layers, tokens, vocabulary = 8192, 4, 4096, 32000
    sizes = {"hidden_size": width, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    LlamaConfig(num_hidden_layers=layers, architectures=["LlamaForCausalLM"], **sizes).save_pretrained(tmp_path)
    flags = "--world-size=8", "--device-memory=24GiB", f"--seq-len={tokens}"
    code, answer = plan(tmp_path / "config.json", *flags, "--json")
    parameters = layers * (width * (2 * width + 2 * 1024 + 3 * 28672 + 2)) + width * (2 * vocabulary + 1)
    assert (code, answer["parameters"], answer["notes"]) == (0, parameters, [])
    state = [row_of(answer, 3)["device"][kind] for kind in ("weights", "gradients", "master", "optimizer")]
    assert state == pytest.approx([size * parameters / 8 for size in (2, 4, 4, 8)], rel=1e-4)
    # Of a block, autograd keeps four tensors as wide as the MLP, and about a dozen as wide as the model.
    plain, recomputed = (
        row_of(answer, 1, micro_batch=8, recomputation=on)["device"]["activations"] for on in (False, True)
    )
    assert 4 * 28672 + 8 * width < (plain - recomputed) / ((layers - 1) * 8 * tokens * 2) < 5 * 28672 + 20 * width
    assert not row_of(answer, 0)["fits"] and answer["recommended"]["fits"] and "activations" in answer["estimated"]
    long_pass = row_of(answer, 3, micro_batch=8, recomputation=False)["device"]
    assert long_pass["freed_gradients"] == -long_pass["gradients"]


@pytest.mark.parametrize(
    ("model", "flags", "code", "says"),
    [
        (
            f"{__name__}:stack",
            ["--input-shape=7", "--device-memory=8G"],
            0,
            "It fits. Start with stage 2, micro-batch 8",
        ),
        (f"{__name__}:stack", ["--input-shape=7", "--device-memory=1GB"], 1, "Nothing fits"),
        (f"{__name__}:stack", ["--seq-len=9", "--device-memory=8G"], 0, "Activations are NOT counted"),
        ("absent:model", ["--seq-len=9", "--device-memory=8G"], 1, "cannot be built. ModuleNotFoundError"),
        ("builtins:dict", ["--seq-len=9", "--device-memory=8G"], 1, "it gave a dict"),
    ],
)
def test_it_gives_a_verdict(plan, model, flags, code, says):
    found, text = plan(model, "--world-size=4", *flags)
    assert found == code and says in text


LONG = {
    "recomputed": {},
    "tiled": {"tiling": True},
    "kept attention": {"tiling": True, "activation_checkpointing": {"keep": "attention"}},
    "offloaded": {"tiling": True, "activation_checkpointing": {"offload": {"device": "nvme", "nvme_path": "/tmp"}}},
}


@pytest.mark.parametrize("name", ["offloaded", *slow(*(name for name in LONG if name != "offloaded"))])
def test_bytes_for_a_further_token_are_those_of_a_real_pass(two, plan, tmp_path, name):
    sizes = {"hidden_size": 32, "intermediate_size": 112, "num_attention_heads": 4, "num_key_value_heads": 2}
    llama = LlamaConfig(
        num_hidden_layers=4, vocab_size=64, architectures=["LlamaForCausalLM"], use_cache=False, **sizes
    )
    llama.save_pretrained(tmp_path)
    settings, lengths = {"activation_checkpointing": {"enabled": True}} | SETTINGS | LONG[name], (2048, 3072)
    (tmp_path / "ds.json").write_text(json.dumps(settings))
    flags = "--world-size=2", "--device-memory=8GiB", "--config", tmp_path / "ds.json", "--json"
    rows = [row_of(plan(tmp_path, *flags, f"--seq-len={n}")[1], 1, recomputation=True) for n in lengths]

    def run(rank):
        engine, peaks = start(LlamaForCausalLM(llama), settings), []
        for tokens in (torch.zeros(1, length, dtype=torch.long) for length in lengths):
            peaks.append(peak_bytes(lambda tokens=tokens: engine.backward(engine(tokens, labels=tokens).loss)))
        offload = insides_of(engine).changes.offload
        return peaks[1] - peaks[0], offload.pages.nbytes if offload else 0

    (growth, on_disk), _ = two.run(run)
    assert rows[1]["device"]["activations"] - rows[0]["device"]["activations"] == pytest.approx(growth, rel=0.1)
    assert sum(row["disk"].get("activations", 0) for row in rows) == on_disk


@pytest.mark.slow
def test_a_split_sequence_halves_the_activations_and_sends_what_a_real_pass_does(two, plan, tmp_path):
    """gloo frees its buffers on its own threads, so a real pass's peak is left to the benchmark."""
    sizes = {"hidden_size": 32, "intermediate_size": 112, "num_attention_heads": 4, "num_key_value_heads": 2}
    llama = LlamaConfig(num_hidden_layers=4, vocab_size=64, architectures=["LlamaForCausalLM"], **sizes)
    llama.save_pretrained(tmp_path)
    settings = {"optimizer": {"type": "AdamW"}, "sequence_parallel_size": 2}

    def planned(config):
        (tmp_path / "ds.json").write_text(json.dumps(config))
        flags = "--world-size=2", "--device-memory=8GiB", "--seq-len=1024", "--config", tmp_path / "ds.json", "--json"
        return row_of(plan(tmp_path, *flags)[1], 3)

    def run(rank):
        engine, tokens = start(LlamaForCausalLM(llama), settings), torch.zeros(1, 1024, dtype=torch.long)
        transport = insides_of(engine).model.mesh.sequence
        exchange = after_task(mock.patch.object(transport, "exchange", side_effect=transport.exchange))
        engine.backward(engine(tokens, labels=tokens).loss)
        return sum(call.args[0].nbytes for call in exchange.mock_calls) // 2

    split, whole = planned(settings), planned(settings | {"sequence_parallel_size": 1})
    assert split["device"]["activations"] == pytest.approx(whole["device"]["activations"] / 2, rel=0.1)
    assert split["sent_in_tensor_group"] == two.run(run)[0]


def peak_bytes(function):
    """By the allocator's own events."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def test_images_add_the_activations_of_the_vision_tower(plan, tmp_path):
    import transformers as hf

    write_model(tmp_path)
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path, extra_special_tokens={"image_token": "<image>"})
    pictures = hf.CLIPImageProcessorPil(size={"shortest_edge": 64}, crop_size=64)
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    hf.LlavaProcessor(pictures, tokenizer, **options).save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    vision, text = (
        hf.CLIPVisionConfig(image_size=64, patch_size=8, **sizes),
        LlamaConfig(vocab_size=len(tokenizer), **sizes),
    )
    config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=tokenizer.image_token_id)
    config.architectures = ["LlavaForConditionalGeneration"]
    config.save_pretrained(tmp_path)

    def planned(*flags, length=256):
        return plan(tmp_path, "--world-size", 1, "--device-memory", "8GiB", "--seq-len", length, *flags)[1]

    none, one, two = (planned("--json", *["--images"] * bool(count), *["640x480"] * count) for count in range(3))
    assert "no images" in none["notes"][0] and "Images take 128 of" in two["notes"][0]
    first, second, third = (row_of(each, 0)["device"]["activations"] for each in (none, one, two))
    assert third - second == pytest.approx(second - first, rel=0.2) and second - first > 3 * 65 * 64 * 2
    assert "alone take 128 tokens" in planned("--images", "64x64", "64x64", length=100)
    assert "such as 1024x768" in planned("--images", "3x64x64")

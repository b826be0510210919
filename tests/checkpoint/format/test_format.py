"""docs/checkpoint-format.md, and the checkpoints that every later version must load. Never rewrite a fixture."""

import argparse
import collections
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from safetensors.torch import load_file
from torch import nn

from tests.support.parity import assert_same_bits, assert_same_weights
from tests.support.ranks import DEVICE, start
from tests.support.saved_runs import started, state_of, trained
from zerofit import CheckpointError
from zerofit.checkpoint.format.encoding import decode, encode

FIXTURES = Path(__file__).with_name("fixtures")
CONFIG = {
    "train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.1, "weight_decay": 0.01}},
    "scheduler": {
        "type": "WarmupLR",
        "params": {"warmup_num_steps": 10, "warmup_type": "linear", "warmup_max_lr": 0.1},
    },
    "zero_optimization": {"stage": 3},
}


class FixtureModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.frozen, self.last = (nn.Linear(3, 3) for _ in range(3))
        self.frozen.requires_grad_(False)
        self.last.weight = self.first.weight
        self.register_buffer("shift", torch.randn(3))
        self.note = None

    def forward(self, x):
        return self.last(self.frozen(self.first(x + self.shift)).tanh()).square().mean()

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


def go_on(engine, micro_batches):
    batches = iter(engine.dataloader(torch.arange(72.0, device="cpu").sin().view(24, 3), shuffle=False))
    for _ in range(micro_batches):
        engine.backward(engine(next(batches)))
        engine.step()


@pytest.mark.parametrize("size", [1, 2])
def test_format_1_loads_and_trains_on_as_plain_pytorch_did(ranks_of, size):
    """It was saved on 2 ranks after 5 micro-batches. The expected weights are plain PyTorch's after 8."""

    def run(rank):
        engine = start(FixtureModel().to(DEVICE), CONFIG)
        _, client_state = engine.load_checkpoint(FIXTURES / "format-1")
        assert (client_state, engine.note, engine.global_steps) == ({"best": (math.inf, b"x")}, {1: "one"}, 2)
        drawn = torch.rand(2, device="cpu")
        go_on(engine, 3)
        return {name: value for name, value in engine.full_state_dict().items() if "extra" not in name} | {
            "drawn": drawn
        }

    assert_same_weights(ranks_of(size).run(run)[0], load_file(FIXTURES / "format-1-expected.safetensors"))


def test_a_reader_written_from_the_specification_gets_the_state(three, tmp_path):
    def run(rank):
        (engine := trained(rank)).save_checkpoint(tmp_path)
        return state_of(engine)

    state, folder = three.run(run)[0], tmp_path / (tmp_path / "latest").read_text()
    manifest = json.loads((folder / "manifest.json").read_text())
    checksum = manifest.pop("checksum")
    assert checksum == xxhash.xxh3_64_hexdigest(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
    files = [load_file(folder / shard["name"]) for shard in manifest["shards"]]

    def read(key):
        entry, parts = manifest["tensors"][key], []
        for shard, first, stop, _, checksum in entry["pieces"]:
            parts.append(files[shard][f"{key}[{first}:{stop}]"])
            assert xxhash.xxh3_64_hexdigest(parts[-1].numpy().tobytes()) == checksum
        return torch.cat(parts).view(entry["shape"])

    assert_same_bits(read(manifest["model"]["head.weight"]["tensor"]), state["head.weight"])
    assert_same_bits(
        read(manifest["optimizer"]["state"]["head.weight"]["exp_avg"]["$tensor"]), state["head.weight exp_avg"]
    )
    assert json.loads(read("rank2/record").numpy().tobytes())["engine"]["global_steps"] == 2


VALUES = [
    None,
    {"$tuple": 1, 2: [True, 10**30, -0.0, math.inf, "\udc80é"]},
    (1, {2}, frozenset([3]), b"\xff", bytearray(b"x"), 2j),
    collections.OrderedDict(b=collections.Counter("aab"), a=collections.deque([1], 3)),
    argparse.Namespace(path=Path("a/b"), dtype=torch.bfloat16, device=torch.device("cuda:1"), size=torch.Size([2])),
    [np.arange(6, dtype=np.int16).reshape(2, 3).T, np.float32(0.1), np.bool_(True)],
    [
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.arange(6).view(2, 3).T,
        torch.empty(0, 2),
        torch.eye(2).to_sparse(),
    ],
]


def test_client_state_comes_back_with_its_types(one, tmp_path):
    def run(rank):
        (engine := started(rank)).save_checkpoint(tmp_path, client_state={"values": VALUES})
        return engine.load_checkpoint(tmp_path)[1]["values"]

    assert repr(one.run(run)[0]) == repr(VALUES)


def test_what_would_need_code_to_load_is_refused_both_ways():
    (loop := []).append(loop)
    for value in (object(), np.array([print]), loop, collections.namedtuple("Point", "x")(1)):
        with pytest.raises(CheckpointError, match="client_state"):
            encode(value, "client_state", str)
    with pytest.raises(CheckpointError, match="unknown type"):
        decode({"$print": ["hello"]}, str)

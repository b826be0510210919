"""The reader of torch.save's files gives what was saved, and runs nothing."""

import argparse
import os
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from zerofit.checkpoint.format import manifest
from zerofit.checkpoint.importing.conversion import import_checkpoint
from zerofit.checkpoint.importing.pickles import without_foreign
from zerofit.checkpoint.importing.torch_file import read_torch_file
from zerofit.checkpoint.io.reader import Reader

every_format = pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}], ids=["zip", "4", "legacy"]
)


def through_a_file(value, tmp_path, options):
    torch.save(value, tmp_path / "file.pt", **options)
    return read_torch_file(tmp_path / "file.pt")


@every_format
def test_tensors_come_back_whole_and_by_range(tmp_path, options):
    grid = torch.arange(120.0).view(2, 3, 4, 5)
    marked = torch.ones(3)
    marked.owner = Settings(rate=1)
    tensors = [
        *(grid, grid[1, 1:], grid.transpose(0, 3), grid[..., ::2], grid[0, 0, 0].expand(2, 5), grid[1, 2, 3, 4]),
        *(grid.to(memory_format=torch.channels_last), torch.empty(0, 3), torch.nn.Parameter(grid), marked),
        *(grid.to(dtype) for dtype in (torch.bfloat16, torch.float16, torch.int64, torch.bool, torch.complex64)),
        *([] if "_use_new_zipfile_serialization" in options else [grid.to(torch.uint16)]),
    ]
    for saved, tensor in zip(through_a_file(tensors, tmp_path, options), tensors, strict=True):
        assert saved.dtype == tensor.dtype and torch.equal(saved.load(), tensor)
        expected = tensor.detach().flatten()[2:7]
        saved.read_into(min(2, saved.size), part := torch.empty(len(expected), dtype=tensor.dtype))
        assert torch.equal(part, expected)


@every_format
def test_plain_values_come_back_as_they_were(tmp_path, options):
    values = [
        *(None, 2**70, 1.5, 2j, "é", b"\x00\xff", b"", bytearray(b"ab"), (1, [2]), {1}, frozenset({2})),
        *(OrderedDict(b=1, a=2), Counter([1, 1]), deque([1, 2], maxlen=3), Path("a/b"), np.float32(1.5)),
        *(argparse.Namespace(a=1), SimpleNamespace(a=1), torch.Size([2, 3]), torch.bfloat16, torch.device("cuda", 1)),
    ]
    array = np.arange(6, dtype=">i2").reshape(2, 3).T
    found, found_array, counts = through_a_file((values, array, defaultdict(int, a=1)), tmp_path, options)
    assert [(type(value), value) for value in found] == [(type(value), value) for value in values]
    assert np.array_equal(found_array, array) and counts == {"a": 1}


class Settings(dict):
    pass


class Tracker:
    def __init__(self):
        self.best, self.itself = 0.5, self


Point = namedtuple("Point", "x y")


@every_format
def test_other_objects_come_back_as_their_contents_and_are_named(tmp_path, options):
    value = {"settings": Settings(rate=1), "tracker": Tracker(), "points": [Point(1, 2)], "function": os.getcwd}
    plain = without_foreign(through_a_file(value, tmp_path, options), "state", found := {})
    tracker = SimpleNamespace(best=0.5, itself=None)
    assert plain == {"settings": {"rate": 1}, "tracker": tracker, "points": [(1, 2)], "function": None}
    assert found["state['points'][0]"] == f"{__name__}.Point" and len(found) == 4


class Calls:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@every_format
def test_an_import_runs_nothing_that_a_pickle_names(tmp_path, monkeypatch, options):
    (tmp_path / "marks_when_imported.py").write_text(f"open({str(tmp_path / 'ran-import')!r}, 'w')\nclass Thing: ...")
    monkeypatch.syspath_prepend(tmp_path)
    thing = __import__("marks_when_imported").Thing()
    (tmp_path / "ran-import").unlink()
    calls = [
        Calls(open, str(tmp_path / "ran-open"), "w"),
        Calls(Path.touch, tmp_path / "ran-touch"),
        Calls(exec, f"open({str(tmp_path / 'ran-exec')!r}, 'w')"),
        Calls(subprocess.call, ["touch", str(tmp_path / "ran-command")]),
    ]
    own = {"global_steps": 1, "skipped_steps": 0, "lr_scheduler": None, "buffer_names": [], "optimizer": None}
    (source := tmp_path / "source").mkdir()
    path = source / "mp_rank_00_model_states.pt"
    torch.save({"module": {"w": torch.ones(2)}, "calls": calls, "thing": thing, **own}, path, **options)
    del sys.modules["marks_when_imported"]

    imported = import_checkpoint(source, tmp_path / "new")
    reader = Reader(imported.folder, manifest.read(imported.folder))
    assert reader.tensor("model/w").tolist() == [1, 1] and len(reader.record(0)["client_state"]["calls"]) == 4
    assert not list(tmp_path.glob("ran-*")) and "marks_when_imported.Thing" in imported.notes[0]

    torch.load(path, weights_only=False)  # which shows that each of them would have left its mark
    del sys.modules["marks_when_imported"]
    assert len(list(tmp_path.glob("ran-*"))) == 5

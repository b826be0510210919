"""Which folders an import takes, what it refuses, and what it leaves behind."""

import errno
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch

from tests.checkpoint.importing.runs import FIXTURES
from tests.support.saved_runs import flip_byte, refusal
from zerofit.checkpoint.format import folders, manifest
from zerofit.checkpoint.importing.conversion import import_checkpoint
from zerofit.checkpoint.importing.torch_file import read_torch_file
from zerofit.checkpoint.io.reader import Reader

TAG = "global_step3"
MODEL_FILE, OPTIMIZER_FILE = "mp_rank_00_model_states.pt", "zero_pp_rank_{}_mp_rank_00_optim_states.pt"


def contents_of(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def refused(source, tmp_path):
    before = contents_of(source)
    message = refusal(import_checkpoint, source, tmp_path / "new")
    assert not (tmp_path / "new").exists() and contents_of(source) == before
    return message


def test_other_files_come_along_and_other_checkpoints_do_not(copy_of, tmp_path):
    source = copy_of("stage-2")
    shutil.copytree(source / TAG, source / "global_step1")
    (source / "tokenizer").mkdir()
    for name in ("zero_to_fp32.py", "zero_to_torch.py", "notes.txt", "tokenizer/vocabulary.txt", f"{TAG}/sampler.txt"):
        (source / name).write_text(name)
    before = contents_of(source)
    import_checkpoint(source, tmp_path / "new")
    found = {name: content for name, content in contents_of(tmp_path / "new").items() if "shard-" not in name}
    assert found.pop(f"{TAG}/manifest.json")
    copied = ("latest", "notes.txt", "tokenizer", "tokenizer/vocabulary.txt", TAG, f"{TAG}/sampler.txt")
    assert found == {name: before[name] for name in copied} and contents_of(source) == before


def test_a_tags_folder_is_a_source_and_so_is_a_directory_with_only_one(copy_of, tmp_path, monkeypatch):
    (source := copy_of("stage-2")).joinpath("latest").unlink()
    monkeypatch.chdir(source / TAG)
    for index, path in enumerate((source, source / TAG, type(source)("."))):
        import_checkpoint(path, tmp_path / str(index))
        assert folders.latest_tag(tmp_path / str(index)) == TAG


@pytest.mark.parametrize("inner", ["", "global_step2"])
def test_a_trainers_files_come_along_also_when_only_the_tag_is_named(tmp_path, inner):
    import_checkpoint((source := FIXTURES / "trainer-lora") / inner, tmp_path / "new")
    assert {path.name for path in (tmp_path / "new").iterdir()} == {path.name for path in source.iterdir()}
    for name in ("trainer_state.json", "rng_state.pth"):
        assert (tmp_path / "new" / name).read_bytes() == (source / name).read_bytes()


def test_a_folder_that_names_no_one_checkpoint_is_refused_with_the_choices(copy_of, tmp_path):
    source = copy_of("stage-2")
    assert "does not exist" in refusal(import_checkpoint, tmp_path / "nothing", tmp_path / "new")
    assert "Name one of the folders in it: source" in refusal(import_checkpoint, tmp_path, tmp_path / "new")
    (source / "latest").write_text("gone")
    assert f"no DeepSpeed checkpoint 'gone', which `latest` names. Name one of the folders in it: {TAG}" in refused(
        source, tmp_path
    )
    (source / "latest").unlink()
    shutil.copytree(source / TAG, source / "best")
    assert f"no file `latest`. Name one of the folders in it: best, {TAG}" in refused(source, tmp_path)


def test_a_zerofit_checkpoint_is_recognised(imported, tmp_path):
    assert "is a zerofit checkpoint already" in refused(imported("stage-2"), tmp_path)


def test_the_destination_is_new_or_empty_and_outside_the_source(copy_of, tmp_path):
    source = copy_of("stage-2")
    (tmp_path / "link").symlink_to(source)
    for inside in (source, source / "converted", tmp_path / "link"):
        assert "is or lies in the source" in refusal(import_checkpoint, source, inside)
    (taken := tmp_path / "taken").mkdir()
    (taken / "file").write_text("mine")
    for path in (taken, taken / "file"):
        assert "is not an empty folder" in refusal(import_checkpoint, source, path)
    assert contents_of(source) == contents_of(FIXTURES / "stage-2") and contents_of(taken) == {"file": b"mine"}
    (taken / "file").unlink()
    assert import_checkpoint(source, taken).folder == taken / TAG


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("layer_01-model_00-model_states.pt", "pipeline parallelism"),
        ("mp_rank_01_model_states.pt", "tensor parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "a mixture of experts"),
        ("offloaded_tensors/rank0/0.tensor.swp", "swapped to NVMe"),
        ("zero/gain/fp32.pt", "the universal format"),
        ("bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", "two different saves"),
        ("zero_pp_rank_0_mp_rank_00_model_states.pt", "two different saves"),
    ],
)
def test_other_kinds_of_checkpoint_are_refused_by_name(copy_of, tmp_path, file, message):
    path = copy_of("stage-2") / TAG / file
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    assert message in refused(tmp_path / "source", tmp_path)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("stage-2", OPTIMIZER_FILE.format(0)),
        ("stage-2", OPTIMIZER_FILE.format(2)),
        ("stage-2", MODEL_FILE),
        ("stage-3", f"zero_pp_rank_1_{MODEL_FILE}"),
        ("stage-1-sgd-legacy-files", OPTIMIZER_FILE.format(0)),
    ],
)
def test_a_file_that_is_cut_short_or_missing_is_named(copy_of, tmp_path, name, file):
    path = (source := copy_of(name)) / TAG / file
    whole = path.read_bytes()
    for length in (len(whole) - 30, len(whole) // 2, 0):
        path.write_bytes(whole[:length])
        assert f"{path} is damaged or cut short" in refused(source, tmp_path)
    path.unlink()
    assert f"lacks {file}" in refused(source, tmp_path)


def test_a_flipped_bit_in_a_tensor_is_found(copy_of, tmp_path):
    path = (source := copy_of("stage-2")) / TAG / OPTIMIZER_FILE.format(1)
    partition = read_torch_file(path)["optimizer_state_dict"]["single_partition_of_fp32_groups"][0]
    flip_byte(path, partition.storage.offset + 5)
    assert f"{path} is damaged or cut short (a tensor's checksum" in refused(source, tmp_path)


def test_a_ranks_file_from_another_save_is_refused(copy_of, tmp_path):
    source, file = copy_of("stage-2-offload"), OPTIMIZER_FILE.format(1)
    shutil.copy(FIXTURES / "stage-2-fp16" / TAG / file, source / TAG)
    assert "the optimizer's step is 3 for rank 0, and 1.0 for rank 1" in refused(source, tmp_path)
    shutil.copy(FIXTURES / "stage-2" / TAG / file, source / TAG)
    assert "the number of ranks is 2 for rank 0, and 3 for rank 1" in refused(source, tmp_path)


def test_a_file_of_another_program_is_refused(tmp_path):
    (source := tmp_path / "source").mkdir()
    torch.save({"weights": torch.ones(3)}, source / MODEL_FILE)
    assert "do not hold what DeepSpeed's do" in refused(source, tmp_path)


@pytest.mark.parametrize("step", ["os.pwrite", "shutil.copyfileobj", "pathlib.Path.replace"])
def test_a_full_disk_leaves_nothing(tmp_path, step):
    with mock.patch(step, side_effect=OSError(errno.ENOSPC, "No space left on device")):
        message = refused(FIXTURES / "trainer-lora", tmp_path)
    assert "Nothing was imported" in message and "No space left" in message


def test_nothing_loads_until_every_file_is_there(tmp_path):
    """So a killed import leaves no checkpoint."""
    seen, copy = [], shutil.copyfileobj

    def look_and_copy(*files):
        seen.append(folders.find(tmp_path / "new", None))
        copy(*files)

    with mock.patch("shutil.copyfileobj", look_and_copy):
        import_checkpoint(FIXTURES / "trainer-lora", tmp_path / "new")
    assert set(seen) == {None} and folders.find(tmp_path / "new", None)


def write_checkpoint(folder, size, model=None, state=None, options=None):
    """As stage 2 lays out one parameter on two ranks. Each value is its index, modulo a prime."""
    folder.mkdir()
    counters = {"global_steps": 1, "skipped_steps": 0, "lr_scheduler": None, "buffer_names": [], "optimizer": None}
    saved = {"module": {}, "param_shapes": [{"w": torch.Size([size])}], **counters, **(model or {})}
    torch.save(saved, folder / MODEL_FILE)
    values = (torch.arange(size, dtype=torch.int32) % 8191).float()
    for rank, partition in enumerate(part.clone() for part in values.chunk(2)):
        entries = state(partition) if state else {"momentum_buffer": partition}
        inner = {"state": {0: entries}, "param_groups": [{"params": [0], **(options or {})}]}
        zero = {"partition_count": [2], "single_partition_of_fp32_groups": [partition], "base_optimizer_state": inner}
        torch.save({"optimizer_state_dict": zero}, folder / OPTIMIZER_FILE.format(rank))
    return values


NVME = {"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"mp_world_size": 2}}, "tensor parallelism"),
        ({"model": {"module": None}}, "pipeline parallelism"),
        ({"model": {"ds_config": NVME}}, "swapped to NVMe"),
        ({"model": {"param_shapes": [{"w": torch.Size([4, 4])}]}}, "do not have the size of the parameters"),
        ({"state": lambda part: {"codes": part.byte()}}, "'codes' is neither one number nor one for each weight"),
        ({"state": lambda part: {"scales": part[:1]}}, "'scales' is neither one number nor one for each weight"),
        ({"state": lambda part: {"norm": part.norm()}}, "'norm' belongs to one rank's partition"),
        ({"options": {"use_muon": True}}, "DeepSpeed's Muon"),
    ],
)
def test_contents_that_cannot_be_converted_are_named(tmp_path, changes, message):
    write_checkpoint(tmp_path / "source", 10, **changes)
    assert message in refused(tmp_path / "source", tmp_path)


IMPORT_AND_MEASURE = """
import pathlib, re, sys
sys.modules["deepspeed"] = None  # importing it would raise
from zerofit.checkpoint.importing.conversion import import_checkpoint

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024

small, large, folder = map(pathlib.Path, sys.argv[1:])
import_checkpoint(small, folder / "small")
before = peak()
import_checkpoint(large, folder / "large")
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_an_import_needs_no_deepspeed_and_holds_less_than_one_partition(tmp_path):
    values = write_checkpoint(tmp_path / "source", 2**24 + 6)
    arguments = [FIXTURES / "stage-3", tmp_path / "source", tmp_path]
    growth = int(subprocess.check_output([sys.executable, "-c", IMPORT_AND_MEASURE, *arguments]))
    assert growth < values.nbytes / 4
    reader = Reader(folder := tmp_path / "large" / "source", manifest.read(folder))
    assert all(torch.equal(reader.tensor(key), values) for key in ("model/w", "optimizer/momentum_buffer/w"))

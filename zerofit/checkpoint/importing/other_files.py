"""What a Trainer or a script has saved beside DeepSpeed's files."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import torch

from zerofit.checkpoint.format import folders
from zerofit.checkpoint.format.manifest import MANIFEST, HuggingFace, HuggingFaceFile
from zerofit.checkpoint.importing.source import MODEL_FILES, OPTIMIZER_FILES
from zerofit.checkpoint.importing.torch_file import read_torch_file
from zerofit.checkpoint.io.files import open_synced, sync_folder

TRAINER_STATE = "trainer_state.json"
# The two scripts read only DeepSpeed's format.
_NOT_COPIED = (folders.LATEST, "latest_universal", "zero_to_fp32.py", "zero_to_torch.py", MODEL_FILES, OPTIMIZER_FILES)


def directory_of(path: Path, tag_folder: Path) -> Path:
    """Whose files come along. A Trainer cannot resume without its own, even if only the tag's folder was named."""
    above = tag_folder.resolve().parent
    return above if path == tag_folder and (above / TRAINER_STATE).is_file() else path


def _is_a_checkpoint(path: Path) -> bool:
    return path.is_dir() and (any(path.rglob(MODEL_FILES)) or folders.has_our_manifest(path))


def found_in(folder: Path, *, is_tag: bool) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        is_in_the_way = is_tag and path.name == MANIFEST
        if not (any(map(path.match, _NOT_COPIED)) or is_in_the_way or _is_a_checkpoint(path)):
            yield path


def copy_synced(path: Path, target: Path) -> None:
    """A link is followed, so that the copy outlives the source."""
    if path.is_dir():
        target.mkdir()
        for inner in path.iterdir():
            copy_synced(inner, target / inner.name)
        sync_folder(target)
    elif path.is_file():
        with path.open("rb") as original, open_synced(target) as copy:
            shutil.copyfileobj(original, copy)


def json_in(path: Path) -> dict[str, Any]:
    """Empty if there is no such object."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}


def fit_trainers_scheduler(directory: Path) -> None:
    """Lets the copy of Trainer's scheduler.pt serve an optimizer with an empty group.

    Trainer makes two groups, and with LoRA one is empty. DeepSpeed drops that one and zerofit keeps it, so the saved
    `base_lrs` would be too short. Without them the scheduler keeps its own.
    """
    path = directory / "scheduler.pt"
    if not (path.is_file() and (directory / TRAINER_STATE).is_file()):
        return
    state = read_torch_file(path)
    if isinstance(state, dict) and len(state.get("base_lrs", ())) == 1 and _is_json(state):
        del state["base_lrs"]
        with open_synced(path) as file:
            torch.save(state, file)


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True


def describe_for_hugging_face(directory: Path, trained: list[str]) -> HuggingFace:
    """From the files of a Trainer, what an export needs beside the weights."""
    files = {name: content for name in get_args(HuggingFaceFile) if (content := json_in(directory / name))}
    if "adapter_config.json" in files:
        # PEFT's keys lack the adapter's name, and the one whose files lie at the top is called "default".
        keys = {name.replace(".modules_to_save.default", "").replace(".default", ""): name for name in trained}
        return HuggingFace(files={"adapter_config.json": files["adapter_config.json"]}, adapter=keys)
    # A script's own settings are often in a config.json too.
    return HuggingFace(files=files) if "model_type" in files.get("config.json", {}) else HuggingFace()

"""Finds the files of a DeepSpeed checkpoint, reads them, and refuses the kinds that cannot be converted."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zerofit.checkpoint.format import folders
from zerofit.checkpoint.importing.pickles import without_foreign
from zerofit.checkpoint.importing.torch_file import read_torch_file
from zerofit.errors import CheckpointError, some_of

MODEL_FILES, OPTIMIZER_FILES = "*model_states.pt", "*optim_states.pt"
_ONLY_MODEL_FILE = "mp_rank_00_model_states.pt"
_STAGE_3_MODEL_FILE = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_OPTIMIZER_FILE = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
_BF16_OPTIMIZER_FILE = f"bf16_{_OPTIMIZER_FILE}"

_GATHER = "Under DeepSpeed, save the whole model's weights as safetensors, and start from them with `weights=`."
# By the kind of run: the files that only it writes, and what to do instead.
_REFUSED = {
    "a mixture of experts (deepspeed.moe)": (("*expert_*_model_states.pt", "expp_rank_*"), _GATHER),
    "pipeline parallelism": (("layer_*-model_*states.pt",), _GATHER),
    "tensor parallelism": (("*mp_rank_01_*",), _GATHER),
    "optimizer state swapped to NVMe": (
        ("offloaded_tensors",),
        'Its master weights are in swap files. Import a checkpoint of a run whose offload_optimizer.device is "cpu".',
    ),
    "the universal format": (("zero/*/fp32.pt",), "Import the checkpoint that ds_to_universal.py made it from."),
}


@dataclass(frozen=True)
class Source:
    folder: Path
    models: list[dict[str, Any]]
    """What the model files hold, by rank. Below stage 3 only rank 0 writes one."""
    optimizers: list[dict[str, Any]]
    """The ZeRO optimizer's state_dict, by rank. At stage 0 there is none."""
    shards_weights: bool

    @property
    def model(self) -> dict[str, Any]:
        return self.models[0]

    @property
    def shards_gradients(self) -> bool:
        """The config cannot tell, since of one that was given as a file only the path is saved."""
        stage = self.optimizers[0].get("zero_stage") if self.optimizers else None
        return self.shards_weights or without_foreign(stage, "", {}) == 2

    def setting(self, *path: str) -> Any:
        return _setting(self.model, *path)


def _setting(model: dict[str, Any], *path: str) -> Any:
    """From the run's config, or None."""
    value = without_foreign(model.get("ds_config"), "", {})
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def is_tag_folder(folder: Path) -> bool:
    return any(folder.glob(MODEL_FILES)) or any(folder.glob(OPTIMIZER_FILES))


def find_tag_folder(path: Path) -> Path:
    """`path` is one, or the directory that they were saved in."""
    if not path.is_dir():
        what = "is a file" if path.exists() else "does not exist"
        raise CheckpointError(f"{path} {what}. Name the directory that DeepSpeed saved in, or one tag's folder.")
    if is_tag_folder(path):
        return path
    tags = [folder.name for folder in sorted(path.iterdir()) if is_tag_folder(folder)]
    latest = folders.latest_tag(path)
    if latest in tags or (latest is None and len(tags) == 1):
        return path / (latest or tags[0])
    if folders.has_our_manifest(path / (latest or "")):
        raise CheckpointError(f"{path} is a zerofit checkpoint already. Load it as it is.")
    problem = f"{path} has no file `latest`" if tags else f"{path} has no DeepSpeed checkpoint"
    if latest:
        problem = f"{path} has no DeepSpeed checkpoint {latest!r}, which `latest` names"
    deeper = sorted({file.parent.parent.name for file in path.glob(f"*/*/{MODEL_FILES}")})
    if choices := tags or deeper:
        raise CheckpointError(f"{problem}. Name one of the folders in it: {some_of(choices, 10)}.")
    raise CheckpointError(f"{problem}. Name a folder that holds {MODEL_FILES} files, or the directory above it.")


def _refusal(folder: Path, kind: str) -> CheckpointError:
    return CheckpointError(f"{folder} was saved with {kind}, which cannot be imported. {_REFUSED[kind][1]}")


def _refuse_by_files(folder: Path) -> None:
    for kind, (patterns, _) in _REFUSED.items():
        if any(any(folder.glob(pattern)) for pattern in patterns):
            raise _refusal(folder, kind)


def _refuse_by_contents(folder: Path, model: dict[str, Any]) -> None:
    """The files that would show it may be on other hosts."""
    degrees = model.get("checkpoint_parallel_dimensions") or {"tp_degree": model.get("mp_world_size", 1)}
    if degrees.get("pp_degree", 1) > 1 or model["module"] is None:
        raise _refusal(folder, "pipeline parallelism")
    if degrees["tp_degree"] > 1:
        raise _refusal(folder, "tensor parallelism")
    if model.get("ds_autoep_layers"):
        raise _refusal(folder, "a mixture of experts (deepspeed.moe)")
    if _setting(model, "zero_optimization", "offload_optimizer", "device") == "nvme":
        raise _refusal(folder, "optimizer state swapped to NVMe")


def _naming(folder: Path, pattern: str, usual: str, other: str) -> str:
    """Which of two ways the ranks' files are named in."""
    found = [name for name in (usual, other) if any(folder.glob(name.format("*")))]
    if len(found) > 1:
        raise CheckpointError(
            f"{folder} has {pattern} files of two different saves: {' and '.join(name.format(0) for name in found)}. "
            "Move the older save's away."
        )
    return found[0] if found else usual


def _read_ranks(folder: Path, name: str, ranks: range) -> list[Any]:
    paths = [folder / name.format(rank) for rank in ranks]
    if missing := [path.name for path in paths if not path.exists()]:
        raise CheckpointError(
            f"{folder} lacks {some_of(missing)}. An import needs every rank's files: if they were saved to several "
            "hosts' disks, copy them into one folder."
        )
    return [read_torch_file(path) for path in paths]


def _partition_count(optimizer: dict[str, Any]) -> int:
    count = optimizer["partition_count"]
    return int(max(count) if isinstance(count, list) else count)  # below stage 3 there is one for each group


def _read_optimizers(folder: Path) -> list[dict[str, Any]]:
    name = _naming(folder, OPTIMIZER_FILES, _OPTIMIZER_FILE, _BF16_OPTIMIZER_FILE)
    (first,) = _read_ranks(folder, name, range(1))
    count = _partition_count(first["optimizer_state_dict"])
    optimizers = [file["optimizer_state_dict"] for file in (first, *_read_ranks(folder, name, range(1, count)))]
    check_ranks_agree(folder, "number of ranks", list(map(_partition_count, optimizers)))
    return optimizers


def check_ranks_agree(folder: Path, what: str, by_rank: list[Any]) -> None:
    for rank, value in enumerate(by_rank):
        if value != by_rank[0]:
            raise CheckpointError(
                f"The files in {folder} are of different saves: the {what} is {by_rank[0]} for rank 0, and {value} "
                f"for rank {rank}. Copy them again, or import an earlier save."
            )


def read_source(folder: Path) -> Source:
    _refuse_by_files(folder)
    name = _naming(folder, MODEL_FILES, _ONLY_MODEL_FILE, _STAGE_3_MODEL_FILE)
    models = _read_ranks(folder, name, range(1))
    _refuse_by_contents(folder, models[0])
    shards_weights = name == _STAGE_3_MODEL_FILE
    optimizers = _read_optimizers(folder) if shards_weights or models[0].get("param_shapes") else []
    if shards_weights:
        models += _read_ranks(folder, name, range(1, len(optimizers)))
        check_ranks_agree(folder, "step", [model["global_steps"] for model in models])
    return Source(folder, models, optimizers, shards_weights)

"""`zerofit checkpoint inspect`, `verify`, `export` and `import`."""

import argparse
import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zerofit.errors import CheckpointError

if TYPE_CHECKING:
    from zerofit.checkpoint.io.reader import Reader

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def add_to(commands: Any) -> None:
    parser = commands.add_parser("checkpoint", help="inspect, verify, export or import a checkpoint")
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    def add(name: str, text: str, run: Any) -> Any:
        action = actions.add_parser(name, help=text, description=text)
        action.add_argument("folder", type=Path, metavar="CHECKPOINT", help="one, or their directory for the latest")
        action.set_defaults(run=run)
        return action

    inspect = add("inspect", "print what a checkpoint holds", _inspect)
    inspect.add_argument("--tensors", action="store_true", help="list the model's tensors too")
    add("verify", "check every byte of a checkpoint; exit 1 on damage", _verify)
    export = add("export", "write the weights as safetensors that from_pretrained reads", _export)
    export.add_argument("output", type=Path, metavar="OUT", help="a folder")
    export.add_argument("--dtype", choices=_DTYPES, help="for the weights (default: as saved)")
    export.add_argument("--exclude-frozen-parameters", action="store_true", help="only the trained weights")
    text = "convert a checkpoint that DeepSpeed saved, to resume its run"
    importing = actions.add_parser("import", help=text, description=text)
    importing.add_argument(
        "source", type=Path, metavar="SOURCE", help="a save directory, one tag's folder, or a Trainer's checkpoint-N"
    )
    importing.add_argument("destination", type=Path, metavar="DEST", help="a new or empty folder")
    importing.add_argument("--no-optimizer", action="store_true", help="leave out the optimizer and the scheduler")
    importing.set_defaults(run=_import)


def _read(directory: Path, read: Callable[["Reader"], Any]) -> Any:
    from zerofit.checkpoint.io.reader import read_checkpoint

    return read_checkpoint(directory, None, read)


def _inspect(options: argparse.Namespace) -> int:
    from zerofit.checkpoint.format import folders
    from zerofit.checkpoint.state.matching import ALL_FROZEN

    folder, saved = _read(options.folder, lambda reader: (reader.folder, reader.manifest))
    tensors = saved.tensors | saved.left_out
    model = {name: entry for name, entry in saved.model.items() if name != ALL_FROZEN}
    kinds = {entry.tensor: entry.kind for entry in model.values() if entry.tensor}
    counts: Counter[str] = Counter()
    for key, kind in kinds.items():
        counts[f"{kind}, left out" if key in saved.left_out else kind] += math.prod(tensors[key].shape)
    rows = {
        "checkpoint": folder,
        "saved": f"{saved.saved_at} by {saved.saved_by}",
        "step": saved.global_steps,
        "ranks": len(saved.shards),
        "size": f"{sum(shard.size for shard in saved.shards) / 2**20:,.1f} MiB",
        **{kind: f"{count:,} values" for kind, count in counts.items()},
        **({"frozen, left out": "all"} if ALL_FROZEN in saved.model else {}),
        "optimizer": " and ".join(saved.optimizer.types) if saved.optimizer else "none",
        "scheduler": saved.scheduler or "none",
        "beside it": ", ".join(each.name for each in folders.newest_first(folder.parent) if each != folder) or "none",
    }
    for name, value in rows.items():
        print(f"{name:<18}{value}")
    for name, entry in model.items() if options.tensors else ():
        tensor = tensors.get(entry.tensor or "")
        print(f"{name}: {entry.kind}" + (f" {tensor.dtype} {tuple(tensor.shape)}" if tensor else ""))
    return 0


def _verify(options: argparse.Namespace) -> int:
    from zerofit.checkpoint.format.manifest import Damaged

    def verify(reader: "Reader") -> "Reader":
        if problems := reader.problems():
            raise Damaged("\n".join(problems))
        return reader

    reader = _read(options.folder, verify)
    print(f"{reader.folder} is sound: {len(reader.manifest.tensors)} tensors in {len(reader.manifest.shards)} shards.")
    return 0


def _export(options: argparse.Namespace) -> int:
    import torch

    from zerofit.checkpoint.export.from_checkpoint import export_checkpoint

    dtype = options.dtype and getattr(torch, _DTYPES[options.dtype])

    def export(reader: "Reader") -> "Reader":
        export_checkpoint(reader, options.output, dtype, options.exclude_frozen_parameters)
        return reader

    try:
        reader = _read(options.folder, export)
    except OSError as error:
        raise CheckpointError(f"{error.filename or options.output} cannot be written ({error.strerror}).") from None
    note = " It has no frozen weights, since they were not saved." if reader.manifest.left_out else ""
    print(f"Exported {reader.folder} to {options.output}.{note}")
    return 0


def _import(options: argparse.Namespace) -> int:
    from zerofit.checkpoint.importing.conversion import import_checkpoint

    imported = import_checkpoint(options.source, options.destination, with_optimizer=not options.no_optimizer)
    print(f"Imported {imported.source} to {imported.folder}. Resume from {options.destination}.")
    for note in imported.notes:
        print(note)
    return 0

"""Text for the examples, with no download: a file of yours, or the source of Python's standard library."""

import sysconfig
from pathlib import Path

from torch import Tensor
from torch.utils.data import TensorDataset


def read_text(path: Path | None) -> str:
    files = [path] if path else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    try:
        return "\n".join(file.read_text(encoding="utf-8-sig", errors="replace") for file in files)
    except OSError as error:
        raise SystemExit(f"{error.filename} cannot be read: {error.strerror}.") from None


def windows(tokens: Tensor, length: int) -> TensorDataset:
    """Samples of `length` tokens, each with the tokens that follow them as its targets."""
    count = max(len(tokens) - 1, 0) // length
    return TensorDataset(
        tokens[: count * length].view(count, length), tokens[1 : count * length + 1].view(count, length)
    )

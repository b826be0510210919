"""What the tuner tells a trial's workers, and what they answer.

The trial's spec travels in a variable. Findings travel in the ranks' output, since hosts may share no file
system. Their fields' names are those of the trials file, so they cannot change.
"""

import base64
import json
import os
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from zerofit.autotuning.activations import Activations
from zerofit.autotuning.candidates import Candidate, MeshSizes, Sharding
from zerofit.config.activations import Kept
from zerofit.config.tuning import Tiling

TRIAL_VARIABLE = "ZEROFIT_TRIAL"
_MARK = "@zerofit-trial"
_PIECE = re.compile(rf"{_MARK} (\d+) (\S+?)(\.|,)$".encode())
# A step also waits for memory, so a busy neighbour slows it less than it slows a matrix product.
_SLOWS_WITH_THE_PACE = 0.7
_PIECE_BYTES = 3000  # a pipe keeps a write of this size in one piece


@dataclass(frozen=True)
class TrialSpec:
    candidate: Candidate | None = None
    """None is the base as it stands."""
    batches: int = 1
    """The candidate's data-parallel ranks or groups."""
    profile: bool = False
    memory_limit: int | None = None
    swap_folder: str | None = None
    fixes: dict[str, list[Any] | None] = field(default_factory=dict)
    timed_steps: int | None = None

    def as_variable(self) -> dict[str, str]:
        return {TRIAL_VARIABLE: json.dumps(to_jsonable_python(self))}

    @staticmethod
    def received() -> "TrialSpec | None":
        text = os.environ.get(TRIAL_VARIABLE)
        return TypeAdapter(TrialSpec).validate_json(text) if text else None


@dataclass(frozen=True)
class Footprint:
    """What the engine's plan says of a sharding, for one rank. Shardings that come to the same have equal ones."""

    device: int
    host: int
    disk: int
    per_pass: dict[str, int]
    once: dict[str, int]
    update: dict[str, int]
    """These three are as in zero/plan/traffic.py."""
    shards_gradients: bool
    shares_memory: bool
    prefetches: bool
    updates_on_host: bool
    inside_a_host: bool = False
    """Whether gathers and reductions stay on one of several hosts."""
    freed_gradients: int = 0
    """The part of `device` that activations can use, without accumulation."""


@dataclass(frozen=True)
class Survey:
    settings: dict[str, Any]
    source: str
    candidate: Candidate
    device: str
    ranks: int
    """The data-parallel ones, under the candidate's mesh."""
    blocks: int
    swap_folder: str
    default_limit: int
    host_room: int
    disk_room: int | None
    startup_peak: int
    """Predicted."""
    without_model: int
    """What the process holds at `initialize`, less the model."""
    footprints: list[tuple[Sharding, Footprint]]
    tilings: list[Tiling] = field(default_factory=list)
    """Those that the model can have."""
    refusals: list[str] = field(default_factory=list)
    """Why it cannot have a value that was asked for."""
    script_recomputes: bool = False
    has_host_tier: bool = False
    ranks_per_host: int | None = None

    def batches(self, mesh: MeshSizes) -> int:
        """How many different ones the ranks get at a time."""
        return self.ranks * self.candidate.mesh.ranks_per_batch // mesh.ranks_per_batch


@dataclass(frozen=True)
class InputSize:
    """The largest input of the model's first forward pass."""

    rows: int
    elements: int


@dataclass(frozen=True)
class Timing:
    steps: list[float]
    updates: list[float]
    passes: int
    """Backward passes in a step."""
    startup_peak: int
    steady_peak: int
    paces: list[float]
    """Around each step, the slowest rank's."""
    busy: float = 1.0
    """The share of a step in which the busiest rank computes. Only that depends on the pace."""


def at_pace(seconds: float, pace: float, wanted: float, busy: float = 1.0) -> float:
    """What something would have taken, had the machine been at another pace."""
    return float(seconds * (1 - busy + busy * (wanted / pace) ** _SLOWS_WITH_THE_PACE))


@dataclass(frozen=True)
class Rates:
    """Seconds for one unit of each move in zero/plan/traffic.py."""

    seconds: dict[str, float]
    shared_seconds: dict[str, float]
    """Those that differ in shared memory."""
    host_update_seconds: float
    overlap: float
    """The share of a collective's time that computation hides."""
    near_seconds: dict[str, float] = field(default_factory=dict)
    """Those that differ inside one of several hosts."""


@dataclass(frozen=True)
class Calibration:
    activations: Activations
    overhead: int
    """Memory that is neither the engine's state nor activations."""
    rates: Rates


class Pass(NamedTuple):
    """One forward and backward pass, replayed."""

    micro_batch: int
    recomputes: bool
    seconds: float
    keep: Kept = "none"
    waiting: float | None = None
    """The part of the seconds that went on other ranks and on offload."""


@dataclass(frozen=True)
class Variant:
    """A pass on fake tensors, under one mesh and tiling. Its amounts are those of one rank, and of one sample."""

    mesh: MeshSizes
    tiling: Tiling
    activations: Activations
    flops: float
    flops_again: float
    """With all blocks recomputed."""
    sent: float
    """Bytes of activations, inside a pipeline stage."""
    exchanges: int
    """The collectives that send them, for a micro-batch of any size."""
    largest_share: float = 1.0
    """The above are for all stages together. This share of them is the slowest stage's."""
    sent_between_stages: float = 0.0


@dataclass
class Findings:
    survey: Survey | None = None
    fed: InputSize | None = None
    has_other_engines: bool = False
    steps_made: int = 0
    timing: Timing | None = None
    calibration: Calibration | None = None
    passes: list[Pass] = field(default_factory=list)
    uses_loader: bool = False
    uses_train_batch: bool = False
    weights_checksum: float = 0.0
    losses: list[float | None] = field(default_factory=list)
    """Of the first steps, or their gradients' norms where the engine sees no loss. None is not finite."""
    idle_tilings: list[Tiling] = field(default_factory=list)
    variants: list[Variant] = field(default_factory=list)
    untraced: list[str] = field(default_factory=list)
    """Why a variant is missing."""


_FROM_ALL_RANKS = ("variants", "untraced")


def report(rank: int, /, **findings: Any) -> None:
    # Straight to the descriptor, since a script may have replaced sys.stdout.
    text = base64.b64encode(zlib.compress(json.dumps(to_jsonable_python(findings, fallback=str)).encode())).decode()
    for start in range(0, len(text), _PIECE_BYTES):
        end = start + _PIECE_BYTES
        os.write(1, f"{_MARK} {rank} {text[start:end]}{',' if end < len(text) else '.'}\n".encode())


class Listener:
    """Takes a trial's output, and parts the findings from the rest."""

    _TAIL_BYTES = 1 << 14

    def __init__(self, on_progress: Callable[[str], None] | None = None) -> None:
        self._on_progress = on_progress
        self._found: dict[str, Any] = {}
        self._lines = {"stdout": b"", "stderr": b""}
        self._pieces: dict[bytes, bytes] = {}
        self.tail = b""

    @property
    def findings(self) -> Findings:
        return TypeAdapter(Findings).validate_python(self._found)

    def __call__(self, stream: str, text: bytes) -> None:
        *lines, rest = (self._lines[stream] + text).split(b"\n")
        self._lines[stream] = rest[-self._TAIL_BYTES :]
        for line in lines:
            if not (piece := _PIECE.search(line)):
                self.tail = (self.tail + line + b"\n")[-self._TAIL_BYTES :]
                continue
            rank, part, ending = piece.groups()
            self._pieces[rank] = self._pieces.get(rank, b"") + part
            if ending == b".":
                for name, value in json.loads(zlib.decompress(base64.b64decode(self._pieces.pop(rank)))).items():
                    self._found[name] = self._found.get(name, []) + value if name in _FROM_ALL_RANKS else value
                if self._on_progress:
                    self._on_progress(
                        "profiling" if "timing" in self._found else f"step {self._found.get('steps_made', 0) + 1}"
                    )

"""Shows the workers' output as one stream, each line under its rank.

A traceback is held back for a moment: when one rank fails the others do too, and only the cause is worth reading.
"""

import re
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from zerofit.errors import ZerofitError

# A carriage return starts the line again, as does the "erase line" that progress bars send after it.
_PIECES = re.compile(rb"([^\r\n]*)(\r?\n|\r(?:\x1b\[2K)?|\Z)")
_TRACEBACK = re.compile(rb"^(\[rank\d+\]: )?Traceback \(most recent call last\):", re.MULTILINE)
_TAIL_BYTES = 1 << 14
_HOLD_SECONDS = 5

Sink = Callable[[str, bytes], None]
"""Takes the name of a stream, and text for it."""


class Output:
    def __init__(self, ranks: int, log_dir: Path | None, sink: Sink | None = None, *, interactive: bool) -> None:
        self._ranks, self._log_dir, self._interactive = ranks, log_dir, interactive
        self._emit = sink or _to_own_stream
        self._held: dict[int, tuple[float, bytearray]] = {}
        self._waiting: dict[tuple[int, str], bytes] = defaultdict(bytes)
        self._open_line: tuple[int, str] | None = None
        self.error_tails: dict[int, bytes] = defaultdict(bytes)
        try:
            if log_dir:
                log_dir.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=log_dir).close()
        except OSError as error:
            raise ZerofitError(f"--log-dir {log_dir} cannot be written ({error.strerror}).") from None

    def prefix(self, rank: int) -> bytes:
        return f"[{rank:>{len(str(self._ranks - 1))}}] ".encode() if self._ranks > 1 else b""

    def say(self, text: str) -> None:
        self._end_open_line()
        self._emit("stderr", f"zerofit launch: {text}\n".encode())

    def write(self, rank: int, stream: str, output: bytes) -> None:
        self._log(rank, output)
        if stream == "stderr":
            self.error_tails[rank] = (self.error_tails[rank] + output)[-_TAIL_BYTES:]
            if rank in self._held:
                return self._held[rank][1].extend(output)
            output = self._waiting.pop((rank, stream), b"") + output
            if found := _TRACEBACK.search(output):
                self._held[rank] = time.monotonic(), bytearray(output[found.start() :])
                output = output[: found.start()]
        self._pass(rank, stream, output)

    def holds_traceback(self, rank: int) -> bool:
        return rank in self._held

    def show_traceback(self, rank: int) -> None:
        if rank in self._held:
            self._show((rank, "stderr"), bytes(self._held.pop(rank)[1]))
            self._end_open_line()

    def release_old_tracebacks(self) -> None:
        """Their ranks have lived on."""
        for rank in [rank for rank, (since, _) in self._held.items() if time.monotonic() - since > _HOLD_SECONDS]:
            self._pass(rank, "stderr", bytes(self._held.pop(rank)[1]))

    def _log(self, rank: int, output: bytes) -> None:
        if not self._log_dir:
            return
        try:
            with (self._log_dir / f"rank{rank}.log").open("ab") as file:
                file.write(output)
        except OSError as error:
            self.say(f"{self._log_dir} cannot be written ({error.strerror}). The job goes on without log files.")
            self._log_dir = None

    def _pass(self, rank: int, stream: str, output: bytes) -> None:
        source = rank, stream
        text = self._waiting.pop(source, b"") + output
        # print() writes a line in parts, and other ranks must not get in between. A bar being drawn cannot wait.
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        drawing = self._interactive and (b"\r" in text or b"\x1b" in text or self._open_line == source)
        if not drawing and len(text) < _TAIL_BYTES:
            text, self._waiting[source] = text[:end], text[end:]
        self._show(source, text)

    def finish(self, rank: int, *, keep_traceback: bool) -> None:
        if not keep_traceback:
            self.show_traceback(rank)
        for source in ((rank, "stdout"), (rank, "stderr")):
            self._show(source, self._waiting.pop(source, b""))
            if self._open_line == source:
                self._end_open_line()

    def _end_open_line(self) -> None:
        if self._open_line:
            self._emit(self._open_line[1], b"\n")
        self._open_line = None

    def _show(self, source: tuple[int, str], text: bytes) -> None:
        if not text:
            return
        if self._open_line != source:
            self._end_open_line()
        shown = b""
        for content, ending in _PIECES.findall(text):
            if content and not self._open_line:
                shown, self._open_line = shown + self.prefix(source[0]), source
            shown += content + ending
            if ending:
                self._open_line = None
        self._emit(source[1], shown)


def _to_own_stream(stream: str, text: bytes) -> None:
    file = getattr(sys, stream).buffer
    file.write(text)
    file.flush()

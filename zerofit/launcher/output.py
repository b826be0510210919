"""Shows the workers' output as one stream, each line under its rank."""

import re
import sys
from collections import defaultdict

# A carriage return starts the line again, as does the "erase line" that progress bars send after it.
_PIECES = re.compile(rb"([^\r\n]*)(\r?\n|\r(?:\x1b\[2K)?|\Z)")
_TAIL_BYTES = 1 << 14


class Output:
    def __init__(self, ranks: int, *, interactive: bool) -> None:
        self._ranks, self._interactive = ranks, interactive
        self._waiting: dict[tuple[int, str], bytes] = defaultdict(bytes)
        self._open_line: tuple[int, str] | None = None
        self.error_tails: dict[int, bytes] = defaultdict(bytes)

    def prefix(self, rank: int) -> bytes:
        return f"[{rank:>{len(str(self._ranks - 1))}}] ".encode() if self._ranks > 1 else b""

    def write(self, rank: int, stream: str, output: bytes) -> None:
        if stream == "stderr":
            self.error_tails[rank] = (self.error_tails[rank] + output)[-_TAIL_BYTES:]
        source = rank, stream
        text = self._waiting.pop(source, b"") + output
        # print() writes a line in parts, and other ranks must not get in between. A bar being drawn cannot wait.
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        drawing = self._interactive and (b"\r" in text or b"\x1b" in text or self._open_line == source)
        if not drawing and len(text) < _TAIL_BYTES:
            text, self._waiting[source] = text[:end], text[end:]
        self._show(source, text)

    def finish(self, rank: int) -> None:
        for source in ((rank, "stdout"), (rank, "stderr")):
            self._show(source, self._waiting.pop(source, b""))
            if self._open_line == source:
                self._end_open_line()

    def _end_open_line(self) -> None:
        if self._open_line:
            _emit(self._open_line[1], b"\n")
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
        _emit(source[1], shown)


def _emit(stream: str, text: bytes) -> None:
    file = getattr(sys, stream).buffer
    file.write(text)
    file.flush()

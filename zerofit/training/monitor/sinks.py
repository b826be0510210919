"""Where records go. Each sink has a thread, so that one that is slow, hangs or fails never stops the training."""

import csv
import functools
import json
import logging
import math
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from zerofit.config import Config
from zerofit.config.monitors import FileSinkConfig
from zerofit.errors import summarize
from zerofit.training.monitor import deepspeed_tags

Record = dict[str, float]
Write = Callable[[int, Record], object]
Opener = Callable[[], AbstractContextManager[Write]]

MOST_WAITING, _CLOSING_SECONDS = 10_000, 30
_log = logging.getLogger("zerofit")


def _folder(section: FileSinkConfig) -> Path:
    return Path(section.output_path, section.job_name).expanduser().absolute()


@contextmanager
def _json_lines(folder: Path) -> Iterator[Write]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "metrics.jsonl").open("a", buffering=1, encoding="utf-8") as file:

        def write(step: int, record: Record) -> None:
            finite = {name: value if math.isfinite(value) else None for name, value in record.items()}
            file.write(json.dumps({"step": step} | finite) + "\n")

        yield write


@contextmanager
def _csv(folder: Path) -> Iterator[Write]:
    """One row for each value, since metrics come and go in a run."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "metrics.csv").open("a", newline="", buffering=1, encoding="utf-8") as file:
        rows = csv.writer(file)
        if not file.tell():
            rows.writerow(("step", "metric", "value"))

        def write(step: int, record: Record) -> None:
            for name, value in record.items():
                if name in deepspeed_tags.TAGS:
                    _append_to_deepspeeds_csv(folder, name, step, value)
                else:  # a spreadsheet would run a name that starts like a formula
                    rows.writerow((step, "'" * name.startswith(tuple("=+-@\t\r")) + name, value))

        yield write


def _append_to_deepspeeds_csv(folder: Path, tag: str, samples: int, value: float) -> None:
    with (folder / f"{tag.replace('/', '_')}.csv").open("a", newline="", encoding="utf-8") as file:
        header = [] if file.tell() else [("step", tag.rpartition("/")[2])]
        csv.writer(file).writerows([*header, (samples, value)])


@contextmanager
def _tensorboard(folder: Path) -> Iterator[Write]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder, flush_secs=10) as writer:
        yield lambda step, record: [writer.add_scalar(name, value, step) for name, value in record.items()]


def openers_of(config: Config) -> dict[str, Opener]:
    files = {"jsonl_monitor": _json_lines, "csv_monitor": _csv, "tensorboard": _tensorboard}
    return {
        key: functools.partial(opener, _folder(section))
        for key, opener in files.items()
        if (section := getattr(config, key)).enabled
    }


def warn_of_failure(name: str, error: Exception) -> None:
    fix = f" Run `pip install {error.name}`." if isinstance(error, ModuleNotFoundError) else ""
    _log.warning("zerofit: %s has failed, and training goes on without it. %s%s", name, summarize(error), fix)


class Sink:
    def __init__(self, name: str, opener: Opener) -> None:
        self._name, self._opener, self._is_closed = name, opener, False
        self._waiting: queue.SimpleQueue[tuple[int, Record] | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write_all, name=f"zerofit {name}", daemon=True)
        self._writer.start()
        # Python waits for this one before it runs exit handlers, some of which shut the trackers down.
        threading.Thread(target=self._close_at_exit, name=f"zerofit {name}, exit").start()

    def put(self, step: int, record: Record) -> None:
        if self._writer.is_alive() and self._waiting.qsize() < MOST_WAITING:
            self._waiting.put((step, record))

    def _write_all(self) -> None:
        try:
            with self._opener() as write:
                while entry := self._waiting.get():
                    write(*entry)
        except Exception as error:
            warn_of_failure(self._name, error)

    def _close_at_exit(self) -> None:
        while self._writer.is_alive() and not self._is_closed and threading.main_thread().is_alive():
            self._writer.join(0.5)
        self.close()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._waiting.put(None)
            self._writer.join(_CLOSING_SECONDS)
            if self._writer.is_alive():
                _log.warning(
                    "zerofit: %s did not answer in %d s, so it lacks the last records.", self._name, _CLOSING_SECONDS
                )

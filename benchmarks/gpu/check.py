"""One run of a part: its deadline, its report, and jobs that may fail or hang without ending it."""

import argparse
import contextlib
import multiprocessing
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")
ROOT = Path(__file__).resolve().parents[2]

# A job is forked from a server that has the libraries loaded, and has never touched the GPU.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["torch._dynamo", "zerofit.api", "transformers.models.llama.modeling_llama"])


class JobFailed(Exception):
    pass


def _kill_with_children(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _serve(log: Path, answer: Connection, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        result = function(*arguments)
    except Exception as error:
        traceback.print_exc()
        result = error if isinstance(error, ModuleNotFoundError) else JobFailed(f"{type(error).__name__}: {error}")
    sys.stdout.flush()
    answer.send(result)


class Check:
    def __init__(self, options: argparse.Namespace) -> None:
        self.rehearses, self.profiles, self._only = options.rehearse, options.profile, options.only
        self.device = "cpu" if options.rehearse else "cuda"
        self._start = time.monotonic()
        self._deadline = self._start + 60 * options.minutes
        self.folder: Path = options.out.resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.log = self.folder / f"{options.part}.log"
        self._failed: list[str] = []
        self._not_run: list[str] = []
        self.write(f"# {options.part}{', rehearsed on the CPU: no figure says anything of a GPU' * options.rehearse}\n")

    @property
    def seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def write(self, text: str) -> None:
        print(text, flush=True)
        with (self.folder / "report.md").open("a") as report:
            print(text, file=report)

    def describe_the_machine(self) -> None:
        import torch

        if not (self.rehearses or torch.cuda.is_available()):
            self.write("torch sees no GPU. Add --rehearse to run the same code on the CPU.")
            raise SystemExit(2)
        device = "no GPU" if self.rehearses else torch.cuda.get_device_name()
        host = f"{os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"
        self.write(f"{device}; {host}; torch {torch.__version__}; Python {sys.version.split()[0]}\n")

    def attempt(self, name: str, job: Callable[[], T]) -> T | None:
        """None if the job was left out or failed, which the end of the report then lists."""
        if self._only and not any(fnmatch(name, pattern) for pattern in self._only):
            return None
        if not self.seconds_left:
            self._not_run.append(f"{name}: no time was left")
            return None
        with self.log.open("a") as log:
            print(f"\n=== {name}, at {time.monotonic() - self._start:.0f} s", file=log)
        try:
            return job()
        except ModuleNotFoundError as error:
            self._not_run.append(f"{name}: {error.name} is not installed")
        except JobFailed as error:
            self.fail(name, str(error))
        return None

    def fail(self, name: str, reason: str) -> None:
        first_line = reason.strip().partition("\n")[0]
        self._failed.append(f"{name}: {first_line[:300]}")

    def call(self, function: Callable[..., T], *arguments: Any, seconds: float) -> T:
        """In a process of its own, whose memory and CUDA context end with it."""
        ours, theirs = _processes.Pipe(duplex=False)
        process = _processes.Process(target=_serve, args=(self.log, theirs, function, arguments))
        process.start()
        theirs.close()
        try:
            if not ours.poll(limit := min(seconds, self.seconds_left)):
                raise JobFailed(f"stopped after {limit:.0f} s")
            result: T = ours.recv()
        except EOFError:
            raise JobFailed("its process died") from None
        finally:
            assert process.pid
            _kill_with_children(process.pid)
            process.join()
        if isinstance(result, Exception):
            raise result
        return result

    def python(self, *arguments: object, seconds: float, environment: dict[str, str] | None = None) -> str:
        """Runs Python in the checkout, and gives what it printed."""
        command, limit = [sys.executable, "-u", *map(str, arguments)], min(seconds, self.seconds_left)
        variables = os.environ | (environment or {})
        with subprocess.Popen(
            command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        ) as process:
            try:
                output = process.communicate(timeout=limit)[0]
                problem = process.returncode and output.strip().rpartition("\n")[2]
            except subprocess.TimeoutExpired as expired:
                _kill_with_children(process.pid)
                output, problem = (expired.stdout or b"").decode(errors="replace"), f"stopped after {limit:.0f} s"
        with self.log.open("a") as log:
            log.write(output)
        if process.returncode:
            raise JobFailed(problem)
        return output

    def finish(self) -> int:
        for title, entries in (("Failed", self._failed), ("Not run", self._not_run)):
            if entries:
                self.write(f"\n## {title}\n\n" + "\n".join(f"- {entry}" for entry in entries))
        self.write(f"\nIt took {time.monotonic() - self._start:.0f} s. The output is in {self.log.name}.\n")
        return int(bool(self._failed))

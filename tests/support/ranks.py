"""A long-lived pool of rank processes that runs the same function on each."""

import contextlib
import gc
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from multiprocessing.forkserver import ForkServer
from unittest import mock

import cloudpickle
import torch
import torch.distributed as dist

import zerofit
from zerofit.comm.transports.base import Transport

DEVICE = os.environ.get("ZEROFIT_TEST_DEVICE", "cpu")
GPU_BACKEND = os.environ.get("ZEROFIT_TEST_BACKEND", "nccl")
DEADLINE_SECONDS = 120

_context = multiprocessing.get_context("forkserver")
_cleanups = contextlib.ExitStack()


def fork_server(*modules):
    server = ForkServer()
    server.set_forkserver_preload(["torch._dynamo", "torch.distributed.tensor", "zerofit.api", "pytest", *modules])
    return server


# Imports take seconds, so ranks are forked from a process that has made them. The DeepSpeed layer must be installed
# before transformers is imported, and a tuner's trial measures its own memory, so those take the bare one.
_BARE, _WITH_TRANSFORMERS = fork_server(), fork_server("transformers.models.llama.modeling_llama")


@dataclass
class Raised:
    """What a rank's function raised."""

    type: str
    message: str
    traceback: str = ""


def after_task(context):
    """On a rank: enter the context until the running function ends."""
    return _cleanups.enter_context(context)


def start(model, config, **options):
    """On a rank: an engine with a short deadline, which is destroyed when the running function ends."""
    communication = {"timeout_seconds": 60, "shared_memory": False, **config.get("communication", {})}
    engine = zerofit.initialize(model, {**config, "communication": communication}, **options)
    _cleanups.callback(engine.destroy)
    return engine


def _take_a_gpu(rank, size):
    index = rank % torch.cuda.device_count()
    os.environ.update(LOCAL_RANK=str(index), NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(index)
    torch.set_default_device(f"cuda:{index}")
    if size > torch.cuda.device_count():
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts. They then talk over sockets.
        os.environ.update(NCCL_HOSTID=f"host-of-rank-{rank}", NCCL_NET="Socket")
        # Ranks take turns on the GPU, so each megabyte of the warm-up costs a time slice.
        mock.patch("zerofit.comm.world._WARM_UP_ELEMENTS", 1024).start()
    if GPU_BACKEND == "gloo":
        mock.patch("zerofit.torch_internals.new_nccl_group", _new_gloo_group).start()
        mock.patch("zerofit.torch_internals.abort_nccl_groups").start()
        mock.patch.object(Transport, "_between_two", _through_the_host).start()


def _new_gloo_group(timeout, ranks=None):
    return dist.new_group(ranks, timeout=timeout, backend="gloo")


def _through_the_host(transport, start, tensor, peer, activity, direct=Transport._between_two):
    """gloo's collectives take CUDA tensors, but its sends and receives do not."""
    wait = direct(transport, start, on_host := tensor.cpu(), peer, activity)
    return lambda: (wait(), start is dist.irecv and tensor.copy_(on_host))


def _answer(task, rank):
    """Bytes in and out, so that a task's tensors are gone before the next task counts those in the process."""
    function = cloudpickle.loads(task)
    try:
        with _cleanups:
            result = function(rank)
    except BaseException as error:
        result = Raised(type(error).__name__, str(error), traceback.format_exc())
    return cloudpickle.dumps(result)


def _serve(rank, size, backend, folder, pipe):
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    logging.getLogger("zerofit").setLevel(logging.ERROR)
    store = dist.FileStore(f"{folder}/store", size)
    if DEVICE == "cuda":
        _take_a_gpu(rank, size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=60))
    gc.freeze()  # tests that look for leaks then scan only what they made
    gc.unfreeze = lambda: None  # or each search for views would scan all of torch
    with contextlib.suppress(EOFError):
        while True:
            pipe.send_bytes(_answer(pipe.recv_bytes(), rank))


class Ranks:
    def __init__(self, size, prepare=None, *, bare=False, server=None):
        """`prepare(rank)` runs first in each new process. A bare one has not imported transformers."""
        self.size, self._prepare, self._server = size, prepare, server or (_BARE if bare else _WITH_TRANSFORMERS)
        # Accelerate sends tensors on the GPU through the default group. zerofit makes groups of its own for them.
        self._backend = f"cpu:gloo,cuda:{GPU_BACKEND}" if bare and DEVICE == "cuda" else "gloo"
        self._processes = []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        self._pipes = []
        for rank in range(self.size):
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_serve, args=(rank, self.size, self._backend, self._folder.name, theirs))
            with mock.patch("multiprocessing.forkserver.connect_to_new_process", self._server.connect_to_new_process):
                process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        if self._prepare:
            self.run(self._prepare)

    def attempt(self, function):
        """Each rank's result of `function(rank)`, or its Raised. The pool is rebuilt after any failure."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send_bytes(cloudpickle.dumps(function))
        results = [Raised("Hang", f"no answer in {DEADLINE_SECONDS} s")] * self.size
        waiting, deadline = list(self._pipes), time.monotonic() + DEADLINE_SECONDS
        while waiting and (ready := wait(waiting, deadline - time.monotonic())):
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    results[self._pipes.index(pipe)] = cloudpickle.loads(pipe.recv_bytes())
                except EOFError:
                    results[self._pipes.index(pipe)] = Raised("Died", "the process ended")
        if any(isinstance(result, Raised) for result in results):
            self.close()
        return results

    def run(self, function):
        """Each rank's result of `function(rank)`."""
        results = self.attempt(function)
        failures = [f"rank {r}: {x.traceback or x}" for r, x in enumerate(results) if isinstance(x, Raised)]
        assert not failures, "\n".join(sorted(failures, key=lambda text: "RankError" in text))
        return results

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes = []

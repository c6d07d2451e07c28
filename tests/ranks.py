"""Runs a function on real gloo ranks, forked from a server that has done the slow imports."""

import contextlib
import gc
import io
import multiprocessing
import os
import pickle
import random
import socket
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

TIMEOUT = timedelta(seconds=30)
BACKEND = "gloo"  # Of the ranks to come. The tests in tests/nccl put a stricter one here.
_device = torch.device("cpu")
_idle = None  # Inside `reused()`: the ranks that wait for a case, by backend and size.

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "hypothesis",
        "moe_integrations.checkpoint",
        "moe_integrations.huggingface",
        "moe_integrations.huggingface.trainer.steps",
        "moe_integrations.lightning",
        "moe_recipes.finetune.module",
        "moe_recipes.train",
        "moe_recipes.training.run",
        "peft",
        "pytest",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.pipelining",
        "torch.utils.tensorboard",
    ]
)


def free_port():
    """Below the ports that the system hands out, so no gloo rank takes it before it is used."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := random.SystemRandom().randrange(20000, 32000)))
            return port


def here():
    """The device of a test's models and data: the CPU, or the stand-in under NCCL's rules."""
    return _device


def _join(backend, store, size, rank):
    global _device
    if backend == "gloo":
        dist.init_process_group(backend, store, TIMEOUT, size, rank)
    else:
        from tests.nccl import group  # It needs a newer torch than the oldest that we allow.

        _device = group.join(backend, store, TIMEOUT, size, rank)


def _serve(parent, rank, size, backend, folder, port):
    """Answers one case after another, until the parent ends this process or goes away."""
    gc.freeze()  # A collection would copy every page that this rank shares with the server.
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update({name: str(value) for name, value in (ranks | meeting).items()})
    with contextlib.suppress(EOFError):
        while case := parent.recv_bytes():
            try:
                function, arguments = pickle.loads(case)
                torch.set_num_threads(1)
                torch.manual_seed(0)
                if not dist.is_initialized():
                    _join(backend, f"file://{folder}/store", size, rank)
                dist.barrier()  # A rank that left at once would cut off those still connecting.
                outcome = {"result": function(rank, *arguments)}
                if backend != "gloo":
                    outcome = tree_map_only(torch.Tensor, torch.Tensor.cpu, outcome)
            except BaseException:
                outcome = {"error": traceback.format_exc()}
            torch.save(outcome, saved := io.BytesIO())
            parent.send_bytes(saved.getvalue())


class _Ranks:
    """The processes of one world. They wait for cases until `end`."""

    def __init__(self, size):
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        shared = (size, BACKEND, self._folder.name, free_port())
        for rank in range(size):
            ours, theirs = _context.Pipe()
            with theirs:
                process = _context.Process(target=_serve, args=(theirs, rank, *shared))
                process.start()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, case, may_die, seconds):
        """Each rank's {"result": ...} or {"error": ...}."""
        waiting = {}  # A rank's children may hold its pipe open, so its death is watched too.
        for rank, (pipe, process) in enumerate(zip(self._pipes, self._processes, strict=True)):
            pipe.send_bytes(case)
            waiting |= {pipe: rank, process.sentinel: rank}
        outcomes = [{"error": "did not finish"}] * len(self._pipes)
        deadline = time.monotonic() + seconds
        while waiting and (ready := wait(waiting, max(0, deadline - time.monotonic()))):
            rank = waiting[ready[0]]
            waiting = {sign: other for sign, other in waiting.items() if other != rank}
            outcomes[rank] = self._outcome(rank, rank in may_die)
            if "error" in outcomes[rank]:  # The others get a moment to tell what they saw.
                deadline = min(deadline, time.monotonic() + 1)
        return outcomes

    def _outcome(self, rank, may_die):
        pipe, process = self._pipes[rank], self._processes[rank]
        with contextlib.suppress(EOFError, ConnectionResetError):
            if pipe.poll():
                return torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False)
        process.join()
        return {"result" if may_die else "error": f"exit {process.exitcode}"}

    def end(self):
        for process in self._processes:
            process.kill()
        for pipe, process in zip(self._pipes, self._processes, strict=True):
            process.join()
            pipe.close()
        self._folder.cleanup()


def run_ranks(size, function, *arguments, may_die=(), seconds=120):
    """Returns each rank's `function(rank, *arguments)`. Fails if one raises or hangs."""
    case = pickle.dumps((function, arguments))
    ranks = (_idle or {}).pop((BACKEND, size), None) or _Ranks(size)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(ranks.end)
        outcomes = ranks.run(case, may_die, seconds)
        errors = [f"rank {rank}: {o['error']}" for rank, o in enumerate(outcomes) if "error" in o]
        assert not errors, "\n".join(errors)
        if _idle is not None and not may_die:
            _idle[BACKEND, size] = ranks
            cleanup.pop_all()
    return [outcome["result"] for outcome in outcomes]


@contextlib.contextmanager
def reused():
    """In this block, ranks that have passed a case run the next one of their size.

    They keep their process groups. So a case must finish its collectives and patch nothing.
    """
    global _idle
    _idle = {}
    try:
        yield
    finally:
        for ranks in _idle.values():
            ranks.end()
        _idle = None

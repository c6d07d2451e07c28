"""Starts the ranks of a run and watches over them, unless a launcher such as torchrun has.

Lightning's launcher would run the whole command again for each rank, and with it a whole multirun.
"""

import atexit
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from moe_integrations.collectives.groups import OtherRankError, from_every_rank
from moe_integrations.parallel.launch import local_size
from moe_recipes.errors import is_users_error
from moe_recipes.signals import STOP_SIGNALS, handling_stop_signals, until_second_interrupt

_SECONDS_FOR_THE_CAUSE = 30


def find_gpus() -> dict[str, int]:
    """How many GPUs there are, by device type."""
    counts = {kind: torch.get_device_module(kind).device_count() for kind in ("cuda", "xpu")}
    return {kind: count for kind, count in counts.items() if count}


def choose_device(asked: str) -> str:
    present = [*find_gpus(), "cpu"]
    if asked not in ("auto", *present):
        raise ValueError(f"accelerator.device is {asked!r}; here it must be one of {present}")
    return present[0] if asked == "auto" else asked


def default_precision(device: str) -> str:
    """Collective. bf16 if every rank has a GPU that has it, without emulation."""
    gpu = None if device == "cpu" else torch.get_device_module(device)
    has_bf16 = gpu is not None and gpu.is_bf16_supported(including_emulation=False)
    return "bf16-mixed" if all(from_every_rank(has_bf16, None)) else "32-true"


def launch(function: Callable[[], None], device: str, devices: int | None) -> None:
    """Runs `function` on `devices` ranks: by default every GPU, or two CPU ranks.

    Signals are handed on to them. If one fails, the others are ended and its error is raised here.
    An InterruptedError is for all ranks to raise together, and each then ends in its own time.
    """
    if started := local_size():
        if devices not in (None, started):
            raise ValueError(f"trainer.devices is {devices}; the launcher started {started} a host")
        function()
        return
    gpus = find_gpus().get(device, 0)
    size = devices or gpus or 2
    if 0 < gpus < size:
        raise ValueError(f"trainer.devices is {size}; this machine has {gpus} GPUs")
    # A fork saves each rank the imports, but a GPU's runtime does not survive one.
    forks = sys.platform == "linux" and not find_gpus()
    context: Any = multiprocessing.get_context("fork" if forks else "spawn")
    port, (errors, reporter) = find_free_network_port(), context.Pipe(duplex=False)
    ranks = [
        context.Process(target=_rank, args=(function, rank, size, port, reporter, forks))
        for rank in range(size)
    ]
    for rank in ranks:
        rank.start()
    _supervise(ranks, errors)


def _supervise(ranks: list[Any], errors: Connection) -> None:
    def hand_on(number: int) -> None:
        for rank in filter(lambda rank: rank.is_alive(), ranks):
            os.kill(rank.pid, number)

    def end() -> None:
        raise KeyboardInterrupt

    message = None
    try:
        with handling_stop_signals(until_second_interrupt(hand_on, end)):
            while (running := [r.sentinel for r in ranks if r.exitcode is None]) or errors.poll():
                if errors in wait([errors, *running]):
                    together, message = errors.recv()
                    if not together:
                        raise ValueError(message)
                _require_success(ranks)
        _require_success(ranks)
        if message:
            raise ValueError(message)
    finally:
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.join()


def _require_success(ranks: list[Any]) -> None:
    for index, rank in enumerate(ranks):
        if code := rank.exitcode:
            how = f"failed with code {code}" if code > 0 else f"got {signal.Signals(-code).name}"
            raise ChildProcessError(f"stopped, because rank {index} {how}")


def _rank(
    function: Callable[[], None], rank: int, size: int, port: int, errors: Any, forked: bool
) -> None:
    if forked:
        atexit._clear()  # These are the parent's.
        # This rebuilds torch's thread pool, which the threads of a loader would race to do.
        torch.set_num_threads(torch.get_num_threads())
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in (place | meeting).items()})
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)  # Until training starts there is nothing to save.
    (watch := threading.Thread(target=_end_with_parent, daemon=True)).start()
    try:
        function()
    except InterruptedError as error:
        errors.send((True, str(error)))
    except Exception as error:
        if not is_users_error(error):
            raise
        if isinstance(error, OtherRankError):  # That rank has the message, or the traceback.
            watch.join(_SECONDS_FOR_THE_CAUSE)
        errors.send((False, str(error)))
        watch.join()  # If this rank left now, the others would report a broken connection.
    if forked:  # It would skip them, and loggers such as Weights & Biases write their files there.
        atexit._run_exitfuncs()


def _end_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)

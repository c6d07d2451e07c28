"""Messages between CPU ranks on one Linux host, through shared memory in place of gloo's sockets.

A sender copies rows into a buffer, and names the buffer through a pipe. The receiver sleeps on that
pipe, copies the rows out, and hands the buffer back. Buffers and pipes have no name in any file
system: only a process of the same user can open them, through /proc, and they go with their
processes.
"""

import contextlib
import os
import select
import shutil
import struct
import tempfile
import weakref
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_backends._torch import timeout_of
from moe_integrations.collectives.groups import from_every_rank

SWITCH = "MOE_SHARED_MEMORY"  # In the environment. "0" on any rank leaves everything to gloo.
LARGEST_MESSAGE = 2**25  # Bytes. Buffers are kept for reuse, so larger messages go by gloo.
_FOLDER, _LEAST_ROOM = "/dev/shm", 2**28  # A container often has only 64 MiB there.
_MOST_RANKS = 128  # Each takes two file descriptors.
_NOTE = struct.Struct("4q")  # A message's number, its buffer, and how to open a new buffer.
_RETURN = -1  # In place of a message's number: the buffer is free again.

links_of: "weakref.WeakKeyDictionary[Any, dict[int, Link]]" = weakref.WeakKeyDictionary()


def connect(group: ProcessGroup) -> None:
    """Collective. Links each rank of `group` to the others, if all of them can be."""
    if group in links_of or not 1 < group.size() <= _MOST_RANKS:
        return
    links_of[group], me = {}, group.rank()
    hosts = from_every_rank(
        _host() if "cpu:gloo" in dist.get_backend_config(group) else None, group
    )
    if None in hosts or len(set(hosts)) > 1:
        return
    pipes = {peer: os.pipe() for peer in range(group.size()) if peer != me}
    links, timeout = {}, timeout_of(group, torch.device("cpu")) or timedelta(minutes=30)
    every = from_every_rank((os.getpid(), pipes), group)
    with contextlib.suppress(OSError):  # A sandbox may hide the other processes.
        for peer, (inbox, _) in pipes.items():
            pid, theirs = every[peer]
            outbox = os.open(f"/proc/{pid}/fd/{theirs[me][1]}", os.O_WRONLY)
            links[peer] = Link(
                dist.get_global_rank(group, peer), pid, os.dup(inbox), outbox, timeout
            )
    if all(from_every_rank(len(links) == len(pipes), group)):
        links_of[group] = links
    for end in (end for pipe in pipes.values() for end in pipe):
        os.close(end)  # Only the peer can write now, so its death ends the pipe.


def _host() -> tuple[object, ...] | None:
    """It is the same for ranks that see each other's processes, and have no network in between."""
    try:
        spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")]
        if os.environ.get(SWITCH) == "0" or shutil.disk_usage(_FOLDER).free < _LEAST_ROOM:
            return None
        _new_file(1).close()
        return Path("/proc/sys/kernel/random/boot_id").read_text(), os.getuid(), *spaces
    except OSError:
        return None


class Link:
    """To one peer. Both sides number the messages, so they may wait for them in any order."""

    def __init__(self, rank: int, pid: int, inbox: int, outbox: int, timeout: timedelta) -> None:
        self._rank, self._pid, self._timeout = rank, pid, timeout
        self._inbox, self._outbox = open(inbox, "rb", 0), open(outbox, "wb", 0)  # noqa: SIM115
        self._poll = select.poll()
        self._poll.register(inbox, select.POLLIN)
        self._sent = self._expected = 0
        self._own: list[Tensor] = []  # This rank's buffers, by number,
        self._free: set[int] = set()  # those of them that the peer has handed back,
        self._unopened: dict[int, IO[bytes]] = {}  # and the files of those that it has yet to open.
        self._theirs: dict[int, Tensor] = {}
        self._arrived: dict[int, int] = {}  # The buffer of each message that nobody has read yet.

    def send(self, rows: Tensor) -> Callable[[], None]:
        """Starts sending contiguous `rows`. Call the result to wait until this process may end."""
        size = 1 << max(rows.nbytes - 1, 4095).bit_length()
        while not any(len(self._own[n]) >= size for n in self._free) and self._poll.poll(0):
            self._take_notes()
        fitting = (number for number in self._free if len(self._own[number]) >= size)
        number = min(fitting, key=lambda n: len(self._own[n]), default=len(self._own))
        if number == len(self._own):
            self._unopened[number] = _new_file(size)
            self._own.append(_mapped(os.getpid(), self._unopened[number].fileno(), size))
        file = self._unopened[number].fileno() if number in self._unopened else -1
        self._free.discard(number)
        self._own[number][: rows.nbytes].view(rows.dtype).copy_(rows.view(-1))
        try:
            self._outbox.write(_NOTE.pack(self._sent, number, file, size))
        except BrokenPipeError:
            raise self._ended() from None
        self._sent += 1

        def wait() -> None:
            while number in self._unopened:
                self._take_notes()

        return wait

    def receive(self, into: Tensor) -> Callable[[], None]:
        """Call the result to wait for the next message, which fills the contiguous `into`."""
        message, self._expected = self._expected, self._expected + 1

        def wait() -> None:
            while message not in self._arrived:
                self._take_notes()
            number = self._arrived.pop(message)
            into.view(-1).copy_(self._theirs[number][: into.nbytes].view(into.dtype))
            with contextlib.suppress(BrokenPipeError):  # The peer may have finished and left.
                self._outbox.write(_NOTE.pack(_RETURN, number, -1, 0))

        return wait

    def _take_notes(self) -> None:
        """Sleeps until the peer has written some."""
        if not self._poll.poll(self._timeout.total_seconds() * 1000):
            raise RuntimeError(f"Timed out after {self._timeout} waiting for rank {self._rank}")
        if not (notes := self._inbox.read(64 * _NOTE.size)):
            raise self._ended()
        for message, number, file, size in _NOTE.iter_unpack(notes):
            if message != _RETURN:
                self._arrived[message] = number
                if file >= 0:
                    self._theirs[number] = _mapped(self._pid, file, size)
            else:
                self._free.add(number)
                if number in self._unopened:
                    self._unopened.pop(number).close()

    def _ended(self) -> RuntimeError:
        return RuntimeError(f"Connection closed by rank {self._rank}, whose process has ended")


def _new_file(size: int, folder: str | None = _FOLDER) -> IO[bytes]:
    """Its room is reserved now, since a write to a mapping that finds none kills the process."""
    file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    try:
        os.posix_fallocate(file.fileno(), 0, size)
    except OSError:
        file.close()
        if folder is None:
            raise
        return _new_file(size, None)  # The memory is full, and a file on disk can be shared too.
    return file


def _mapped(pid: int, file: int, size: int) -> Tensor:
    with torch.inference_mode(False):  # A buffer outlives the mode that it was made in.
        path = f"/proc/{pid}/fd/{file}"
        return torch.from_file(path, shared=True, size=size, dtype=torch.uint8, device="cpu")

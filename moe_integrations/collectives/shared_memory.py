"""Messages between CPU ranks on one Linux host, through shared memory in place of gloo's TCP.

A sender copies rows into a buffer, and names the buffer in a note on a Unix socket. The receiver
sleeps on that socket, copies the rows out, and hands the buffer back. Nothing has a name in a file
system, so it all goes with its processes, however they end.
"""

import contextlib
import os
import select
import shutil
import socket
import struct
import sys
import tempfile
import uuid
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import IO, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_backends._torch import outside_selective_checkpointing, timeout_of
from moe_integrations.collectives.groups import from_every_rank

SWITCH = "MOE_SHARED_MEMORY"  # In the environment. "0" on any rank leaves everything to gloo.
LARGEST_MESSAGE = 2**25  # Bytes. Buffers are kept for reuse, so larger messages go by gloo.
_FOLDER, _LEAST_ROOM = "/dev/shm", 2**28  # A container often has only 64 MiB there.
_MOST_RANKS = 128  # Each takes a file descriptor, and a place in the queue of a listening socket.
_NOTE = struct.Struct("2q")  # A message's number, and its buffer's.
_RETURN = -1  # In place of a message's number: the buffer is free again.
_CREDENTIALS = struct.Struct("iII")  # A socket's process, user and group.

links_of: "weakref.WeakKeyDictionary[Any, dict[int, Link]]" = weakref.WeakKeyDictionary()


def connect(group: ProcessGroup) -> None:
    """Collective. Links each rank of `group` to the others, if all of them can be."""
    if group in links_of or not 1 < group.size() <= _MOST_RANKS:
        return
    links_of[group], me = {}, group.rank()
    wanted = os.environ.get(SWITCH) != "0" and "cpu:gloo" in dist.get_backend_config(group)
    if not all(from_every_rank(wanted and sys.platform == "linux", group)):
        return
    sockets: dict[int, socket.socket] = {}
    with socket.socket(socket.AF_UNIX) as listener:
        address = f"\0moe-{uuid.uuid4()}"  # It exists only in this host's network namespace.
        ready = _listen(listener, address)
        every = from_every_rank((os.getpid(), address), group)
        with contextlib.suppress(OSError):
            for peer in range(me):
                sockets[peer] = socket.socket(socket.AF_UNIX)
                sockets[peer].setblocking(False)
                sockets[peer].connect(every[peer][1])
        from_every_rank(None, group)  # Whoever could connect is now in the listener's queue.
        processes = {peer: process for peer, (process, _) in enumerate(every)}
        sockets |= _accepted(listener, {process: peer for peer, process in processes.items()})
    found = {peer: _process_of(one) for peer, one in sockets.items()} | {me: os.getpid()}
    timeout = timeout_of(group, torch.device("cpu")) or timedelta(minutes=30)
    links = {p: Link(dist.get_global_rank(group, p), one, timeout) for p, one in sockets.items()}
    if all(from_every_rank(ready and found == processes, group)):
        links_of[group] = links


def _listen(listener: socket.socket, address: str) -> bool:
    """False if there is little shared memory, or a sandbox forbids what a link needs."""
    try:
        listener.setblocking(False)
        listener.bind(address)
        listener.listen(_MOST_RANKS)
        with _new_file(1) as file:
            _mapped(file.fileno())
        return shutil.disk_usage(_FOLDER).free >= _LEAST_ROOM
    except (OSError, RuntimeError):
        return False


def _accepted(listener: socket.socket, peer_of: dict[int, int]) -> dict[int, socket.socket]:
    """The waiting connections, by peer. Those of any other process are closed."""
    sockets = {}
    with contextlib.suppress(OSError):  # The queue is empty.
        while one := listener.accept()[0]:
            if (process := _process_of(one)) in peer_of:
                sockets[peer_of[process]] = one
            else:
                one.close()
    return sockets


def _process_of(connection: socket.socket) -> int:
    """The process at the other end, as the kernel knows it, or 0 if it is another user's."""
    known = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    process, user, _ = _CREDENTIALS.unpack(known)
    return process if user == os.geteuid() else 0


class Link:
    """To one peer. Both sides number the messages, so they may wait for them in any order.

    A socket holds some 250 unread notes. An exchange has at most two for each of its 8 chunks.
    """

    def __init__(self, rank: int, connection: socket.socket, timeout: timedelta) -> None:
        self._rank, self._socket, self._timeout = rank, connection, timeout
        connection.settimeout(timeout.total_seconds())
        # A forked data loader that kept the socket open would hide the death of this process.
        os.register_at_fork(after_in_child=weakref.finalize(self, connection.close))
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._sent = self._expected = 0
        self._own: list[Tensor] = []  # This rank's buffers, by number,
        self._free: set[int] = set()  # and those of them that the peer has handed back.
        self._theirs: list[Tensor] = []
        self._arrived: dict[int, int] = {}  # The buffer of each message that nobody has read yet.

    def send(self, rows: Tensor) -> None:
        """Sends contiguous `rows`, and does not wait. They arrive even if this process ends."""
        size, files = 1 << max(rows.nbytes - 1, 4095).bit_length(), []
        while not any(len(self._own[n]) >= size for n in self._free) and self._poll.poll(0):
            self._take_notes()
        fitting = (number for number in self._free if len(self._own[number]) >= size)
        number = min(fitting, key=lambda n: len(self._own[n]), default=len(self._own))
        if number == len(self._own):
            files.append(_new_file(size))
            self._own.append(_mapped(files[0].fileno()))
        self._free.discard(number)
        self._own[number][: rows.nbytes].view(rows.dtype).copy_(rows.view(-1))
        try:
            note = _NOTE.pack(self._sent, number)
            socket.send_fds(self._socket, [note], [file.fileno() for file in files])
        except (ConnectionError, TimeoutError) as error:
            raise self._failure(error) from None
        finally:
            for file in files:
                file.close()
        self._sent += 1

    def receive(self, into: Tensor) -> Callable[[], None]:
        """Call the result to wait for the next message, which fills the contiguous `into`."""
        message, self._expected = self._expected, self._expected + 1

        def wait() -> None:
            while message not in self._arrived:
                self._take_notes()
            number = self._arrived.pop(message)
            into.view(-1).copy_(self._theirs[number][: into.nbytes].view(into.dtype))
            with contextlib.suppress(ConnectionError):  # The peer may have finished and left.
                self._socket.sendall(_NOTE.pack(_RETURN, number))

        return wait

    def _take_notes(self) -> None:
        """Sleeps until the peer has written some. A new buffer comes with its first note."""
        try:
            notes, files, *_ = socket.recv_fds(self._socket, 64 * _NOTE.size, 1)
        except (ConnectionError, TimeoutError) as error:
            raise self._failure(error) from None
        if not notes:
            raise self._failure(None)
        for file in files:
            self._theirs.append(_mapped(file))
            os.close(file)
        for message, number in _NOTE.iter_unpack(notes):
            if message == _RETURN:
                self._free.add(number)
            else:
                self._arrived[message] = number

    def _failure(self, error: OSError | None) -> RuntimeError:
        if isinstance(error, TimeoutError):
            return RuntimeError(f"Timed out after {self._timeout} waiting for rank {self._rank}")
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


def _mapped(file: int) -> Tensor:
    """A buffer outlives the call and the mode that it was made in."""
    with torch.inference_mode(False), outside_selective_checkpointing():
        path, size = f"/proc/self/fd/{file}", os.fstat(file).st_size
        return torch.from_file(path, shared=True, size=size, dtype=torch.uint8, device="cpu")

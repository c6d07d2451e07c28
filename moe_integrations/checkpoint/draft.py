"""A checkpoint while it is written.

A save fills a new tensors' folder and then puts the manifest in place, so at any moment the
manifest names a whole checkpoint.
"""

import contextlib
import os
import uuid
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import torch.distributed.checkpoint as dcp
from filelock import FileLock
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.api import CheckpointException

from moe_backends._torch import fsspec_writer
from moe_integrations.checkpoint import folder
from moe_integrations.checkpoint.archives import as_plain_bytes
from moe_integrations.checkpoint.contents import Blocks, BlockSavePlanner, Checksums
from moe_integrations.checkpoint.folder import LOCK, MANIFEST, METADATA, TENSORS
from moe_integrations.checkpoint.location import Location


@contextlib.contextmanager
def new_draft(place: Location) -> Iterator[str]:
    """For one rank: the name of a new tensors' folder, which goes again unless it is committed.

    Another job's save to the same local path waits until the block ends.
    """
    names = place.names()
    foreign = [name for name in names if name != LOCK and not TENSORS.fullmatch(name)]
    if foreign and MANIFEST not in names:
        raise ValueError(
            f"path {str(place)!r} holds {foreign[0]!r} and no checkpoint; give a new folder"
        )
    place.fs.makedirs(place.path, exist_ok=True)
    draft = place / (name := f"tensors-{uuid.uuid4().hex[:8]}")
    with FileLock((place / LOCK).path) if place.is_local else contextlib.nullcontext():
        try:
            place.fs.makedirs(draft.path)
            place.fs.touch((draft / MANIFEST).path)  # An object store has no empty folders.
            yield name
        except BaseException:
            with contextlib.suppress(OSError):
                if _committed(place) != name:
                    draft.remove()
            raise


def write_blocks(
    draft: Location, tensors: dict[str, Blocks], group: ProcessGroup | None
) -> Checksums:
    """Collective. Returns the checksums of the blocks that this rank wrote."""
    # Copying ahead takes a stream of the thread's GPU, and a new thread's is GPU 0 on every rank.
    if draft.is_local:
        writer: Any = dcp.FileSystemWriter(draft.path, per_thread_copy_ahead=0)
    else:
        writer = fsspec_writer(draft.name, sync_files=False, per_thread_copy_ahead=0)
    writer.storage_meta = lambda: None  # It would store the path.
    writer.write_data = _disk_errors_first()(writer.write_data)
    planner = BlockSavePlanner(tensors)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            dcp.save(
                {}, storage_writer=writer, planner=planner, process_group=group, no_dist=not group
            )
    except CheckpointException as failure:  # A BaseException, with every traceback as its message.
        cause = next(iter(failure.failures.values()))[0]
        raise OSError(f"Could not write the checkpoint {str(draft)!r}: {cause}") from cause
    return planner.checksums


@contextlib.contextmanager
def _disk_errors_first() -> Iterator[None]:
    """After a failed write, `torch.save` raises an error of its own that hides the cause."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def commit(place: Location, name: str, contents: dict[str, Any]) -> None:
    """Makes the draft `name` the folder's checkpoint, and removes the one before it."""
    header = {"format": folder.FORMAT, "version": folder.VERSION, "tensors": name}
    header["metadata_checksum"] = zlib.crc32((place / name / METADATA).read_bytes())
    manifest, draft = as_plain_bytes("The manifest", header | contents), place / name / MANIFEST
    # Under the lock, any other folder is a dead save's. At a URL, it may be a running one's.
    outdated = place.names() if place.is_local else [_committed(place)]
    try:
        with draft.open("wb") as file:
            file.write(manifest)
            if place.is_local:
                file.flush()
                os.fsync(file.fileno())
        place.fs.mv(draft.path, (place / MANIFEST).path)
    except OSError as error:
        raise OSError(f"Could not write the checkpoint {str(place)!r}: {error}") from error
    for old in outdated:
        if TENSORS.fullmatch(old) and old != name:
            with contextlib.suppress(FileNotFoundError):
                (place / old).remove()


def _committed(place: Location) -> str:
    """The tensors' folder that the manifest names, if there is one."""
    try:
        return folder.read_manifest(place)["tensors"]
    except ValueError:
        return ""

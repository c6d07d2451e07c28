"""The folder of a checkpoint. docs/checkpoints.md describes it.

    manifest.pt     the version, the name of the tensors' folder, and all that is not a tensor
    tensors-<id>/   a `torch.distributed.checkpoint`

Format 2 adds checksums to the manifest. Nothing that is read here can run code.
"""

import io
import os
import pickle
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from moe_backends._torch import PICKLED_IN_METADATA
from moe_integrations.checkpoint.archives import (
    check_archive,
    check_records,
    checksum,
    from_plain_bytes,
)
from moe_integrations.checkpoint.contents import Blocks, blocks_of
from moe_integrations.checkpoint.location import Location

FORMAT, VERSION = "moe-integrations checkpoint", 2
MANIFEST, METADATA, LOCK = "manifest.pt", ".metadata", ".lock"
TENSORS = re.compile(r"tensors-[0-9a-f]{8}")


class Stored:
    """A checkpoint that has been opened, with all its files there. No method is a collective."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Location.of(path)
        self.manifest = read_manifest(self.path)
        self._folder = self.path / self.manifest["tensors"]
        metadata = _read_metadata(self._folder / METADATA, self.manifest.get("metadata_checksum"))
        self.tensors: dict[str, Any] = metadata.state_dict_metadata
        self._places: dict[MetadataIndex, Any] = metadata.storage_data
        ends: dict[str, int] = defaultdict(int)
        for place in self._places.values():
            ends[place.relative_path] = max(ends[place.relative_path], place.offset + place.length)
        for name, end in ends.items():
            if not (file := self._folder / name).is_file() or "/" in name:
                raise ValueError(f"The checkpoint's file {str(file)!r} is missing")
            if file.size() < end:
                raise ValueError(f"The checkpoint's file {str(file)!r} is truncated")

    def check(self, tensors: dict[str, Blocks]) -> None:
        """Reads what `read_into` would, a block at a time, and raises if any is damaged."""
        for _ in self._copies(tensors, checked=False):
            pass

    def read_into(self, tensors: dict[str, Blocks], checked: bool = False) -> None:
        """`checked` says that `check` has passed, which spares computing the checksums again."""
        for target, source in self._copies(tensors, checked):
            target.copy_(source)

    def weights(self) -> dict[str, Tensor]:
        """The model's tensors, whole, on the CPU."""
        whole = {
            key: torch.empty(stored.size, dtype=stored.properties.dtype)
            for key, stored in self.tensors.items()
            if key.startswith("model.")
        }
        self.read_into({key: blocks_of(key, tensor, None) for key, tensor in whole.items()})
        return {key.removeprefix("model."): tensor for key, tensor in whole.items()}

    def _copies(self, tensors: dict[str, Blocks], checked: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """Where a view of `tensors` overlaps a stored block: that part of each."""
        reads: dict[str, Any] = defaultdict(lambda: defaultdict(list))  # By file and block.
        for key, blocks in tensors.items():
            for read in create_read_items_for_chunk_list(key, self.tensors[key], blocks.chunks()):
                name = self._places[read.storage_index].relative_path
                reads[name][read.storage_index].append(read)
        for name, by_block in reads.items():
            with (self._folder / name).open("rb") as stream:
                for index in sorted(by_block, key=lambda index: self._places[index].offset):
                    block = self._block(stream, index, checked)
                    for read in by_block[index]:
                        view = tensors[index.fqn].views[read.dest_index.offset or torch.Size()]
                        yield (
                            _box(view.detach(), read.dest_offsets, read.lengths),
                            _box(block, read.storage_offsets, read.lengths),
                        )

    def _block(self, stream: Any, index: MetadataIndex, checked: bool) -> Tensor:
        place, checksums = self._places[index], self.manifest.get("checksums")
        stream.seek(place.offset)
        data = stream.read(place.length)
        try:
            block = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
            if checked:
                return block
            if checksums is None:
                check_records(io.BytesIO(data))
            elif checksum(block) != checksums[index.fqn, tuple(index.offset or ())]:
                raise ValueError("the checksums differ")
        except Exception as error:  # Damaged bytes can raise nearly anything.
            file = str(self._folder / place.relative_path)
            raise ValueError(
                f"The checkpoint's file {file!r} is damaged: {index.fqn} is not as it was saved"
            ) from error
        return block


def _box(tensor: Tensor, start: torch.Size, shape: torch.Size) -> Tensor:
    return tensor[tuple(slice(at, at + size) for at, size in zip(start, shape, strict=True))]


def read_manifest(folder: Location) -> dict[str, Any]:
    if not (file := folder / MANIFEST).is_file():
        raise ValueError(f"{str(folder)!r} is not a checkpoint: {str(file)!r} is missing")
    check_archive(file)
    data = file.read_bytes()
    try:
        manifest = from_plain_bytes(data)
    except Exception as error:
        raise ValueError(
            f"{str(file)!r} is damaged, or would run code if it were loaded"
        ) from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{str(file)!r} is not the manifest of a {FORMAT}")
    if manifest["version"] > VERSION:
        raise ValueError(
            f"{str(file)!r} has format {manifest['version']}, and this release reads up to "
            f"{VERSION}; upgrade moe-integrations"
        )
    if not TENSORS.fullmatch(manifest["tensors"]):
        raise ValueError(
            f"{str(file)!r} names {manifest['tensors']!r}, which is no folder of tensors"
        )
    return manifest


class _MetadataUnpickler(pickle.Unpickler):
    """Builds only the records that `torch.distributed.checkpoint` keeps its metadata in."""

    _RECORDS = frozenset(
        {"ChunkStorageMetadata", "Metadata", "MetadataIndex", "StorageMeta"}
        | {"TensorProperties", "TensorStorageMetadata"}
    )
    _OTHERS = PICKLED_IN_METADATA | {"torch.Size"}

    def find_class(self, module: str, name: str) -> Any:
        record = module == Metadata.__module__ and name in self._RECORDS
        dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (record or dtype or f"{module}.{name}" in self._OTHERS):
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return super().find_class(module, name)


def _read_metadata(file: Location, expected_checksum: int | None) -> Any:
    try:
        metadata = _MetadataUnpickler(io.BytesIO(data := file.read_bytes())).load()
        if expected_checksum not in (None, zlib.crc32(data)):
            raise ValueError("it is damaged, since its checksum differs")
        if not all(type(e) is TensorStorageMetadata for e in metadata.state_dict_metadata.values()):
            raise pickle.UnpicklingError("it lists more than tensors")
    except Exception as error:
        raise ValueError(f"Cannot read the checkpoint's file {str(file)!r}: {error}") from error
    return metadata

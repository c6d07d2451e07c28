"""Writing a checkpoint."""

import contextlib
import os
import weakref
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moe_integrations.checkpoint.archives import as_plain_bytes, from_plain_bytes
from moe_integrations.checkpoint.background import finish_background_save, start
from moe_integrations.checkpoint.contents import Blocks, Contents, Optimizers, blocks_of, merged
from moe_integrations.checkpoint.draft import commit, new_draft, write_blocks
from moe_integrations.checkpoint.folder import MANIFEST
from moe_integrations.checkpoint.location import Location
from moe_integrations.collectives.groups import (
    failing_together,
    from_every_rank,
    rank_in,
    require_same,
    size_of,
    world_timeout,
)
from moe_integrations.layer.base import ShardableLayer, layers_in

_groups: "weakref.WeakKeyDictionary[Any, ProcessGroup]" = weakref.WeakKeyDictionary()


def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizers: Optimizers = (),
    *,
    extra: Any = None,
    background: bool = False,
) -> Future[None] | None:
    """Collective of the world. Writes a folder, each rank its own part, on a shared file system.

    A checkpoint that is at `path` stays whole until the new one is.

    Args:
        path: a local path, or an fsspec URL.
        optimizers: one or several.
        extra: rank 0's is stored: tensors, numbers, strings, paths, and containers of those.
        background: copy the state to CPU memory, and return a future while a thread writes it. The
            next save or load waits for it, and raises its error. An error that nobody has asked
            for by the end of the process is printed, and the exit code is 1.
    """
    finish_background_save()
    group = _group()
    with failing_together(group):
        place = Location.of(path)
        tensors, entries = Contents(model, optimizers).to_save()
        own = as_plain_bytes("An optimizer's state or a module's extra state", entries)
        extra_bytes = as_plain_bytes("extra", extra)
    _require_distinct_names(model, group)
    if not background:
        _write(place, tensors, own, extra_bytes, group)
        return None
    copies = {name: blocks.copied_to_cpu() for name, blocks in tensors.items()}
    return start(lambda: _write(place, copies, own, extra_bytes, group))


def save_weights(path: str | os.PathLike[str], weights: dict[str, Tensor]) -> None:
    """Writes a checkpoint of whole tensors, from one process."""
    tensors = {f"model.{name}": blocks_of(name, tensor, None) for name, tensor in weights.items()}
    entries = as_plain_bytes("entries", {"model": {}, "optimizers": []})
    _write(Location.of(path), tensors, entries, as_plain_bytes("extra", None), None)


def _require_distinct_names(model: nn.Module, group: ProcessGroup | None) -> None:
    """Equal names are taken for copies, so different pipeline stages must not share one."""
    layers = layers_in(model, ShardableLayer).items()
    own = {name: layer.placement.ranks[0] for name, layer in layers if layer.placement is not None}
    stages: dict[str, int] = {}
    for theirs in from_every_rank(own, group):
        for name, stage in theirs.items():
            if stages.setdefault(name, stage) != stage:
                raise ValueError(
                    f"The meshes of ranks {stages[name]} and {stage} both have a layer {name!r}; "
                    "give each stage's modules the names that they have in the whole model"
                )


def _group() -> ProcessGroup | None:
    """A group of its own, so that a thread can use it beside the training."""
    if size_of(None) == 1:
        return None
    if dist.group.WORLD not in _groups:
        _groups[dist.group.WORLD] = dist.new_group(timeout=world_timeout(), backend="gloo")
    return _groups[dist.group.WORLD]


def _write(
    place: Location,
    tensors: dict[str, Blocks],
    entries: bytes,
    extra: bytes,
    group: ProcessGroup | None,
) -> None:
    root = rank_in(group) == 0
    require_same("path", dict(enumerate(from_every_rank(os.path.normpath(place.name), group))))
    with contextlib.ExitStack() as stack:
        with failing_together(group):
            name = stack.enter_context(new_draft(place)) if root else ""
        name = from_every_rank(name, group)[0]
        with failing_together(group):
            if not (place / name / MANIFEST).is_file():
                raise ValueError(
                    f"path {str(place)!r} is not on a file system that all ranks share"
                )

        own = entries, write_blocks(place / name, tensors, group)
        every: Any = [own] * size_of(group) if root else None
        if group is not None:
            dist.gather_object(own, every, group=group, group_dst=0)
        with failing_together(group):
            if root:
                distinct = dict.fromkeys(theirs for theirs, _ in every)
                contents = merged([from_plain_bytes(theirs) for theirs in distinct])
                contents["checksums"] = {at: crc for _, sums in every for at, crc in sums.items()}
                commit(place, name, contents | {"extra": from_plain_bytes(extra)})

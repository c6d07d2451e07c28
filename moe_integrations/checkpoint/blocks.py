"""The blocks of a one-process tensor that a rank holds, and the planner that stores them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import (
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)

from moe_integrations.checkpoint.archives import checksum
from moe_integrations.collectives.dtensors import is_dtensor, local
from moe_integrations.experts.expert_map import Shard, ShardSpec
from moe_integrations.parallel.tensors import TensorShard

Checksums = dict[tuple[str, tuple[int, ...]], int]  # By a block's tensor and start.


class Blocks(NamedTuple):
    """Views of a rank's tensor, by where each starts in the one-process tensor of `shape`."""

    shape: torch.Size
    views: dict[torch.Size, Tensor]

    def chunks(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(start, view.shape) for start, view in self.views.items()]

    def copied_to_cpu(self) -> "Blocks":
        return self._replace(
            views={at: view.to("cpu", copy=True) for at, view in self.views.items()}
        )


def blocks_of(name: str, tensor: Any, how: TensorShard | None) -> Blocks:
    """Two cuts may lie on top of each other: the experts' own, then a DTensor's."""
    spec = ShardSpec(tuple(tensor.shape), expert=(0, 1)) if how is None else how.known_spec(name)
    data, views = local(tensor), {}
    origin = tensor.__create_chunk_list__()[0].offsets if is_dtensor(tensor) else [0] * data.ndim
    for in_full, in_own in spec.boxes(Shard(range(1)) if how is None else how.shard):
        start, index = [], []
        for full, own, offset, size in zip(in_full, in_own, origin, data.shape, strict=True):
            low = max(own.start, offset)
            high = max(low, min(own.stop, offset + size))
            start.append(full.start + low - own.start)
            index.append(slice(low - offset, high - offset))
        if (view := data[tuple(index)]).numel() or not math.prod(spec.shape):
            views[torch.Size(start)] = view
    return Blocks(torch.Size(spec.shape), views)


class BlockSavePlanner(DefaultSavePlanner):
    """Of a block that several ranks hold, the lowest rank's copy is written."""

    def __init__(self, tensors: dict[str, Blocks]) -> None:
        super().__init__(dedup_save_to_lowest_rank=True)
        self._tensors = tensors
        self.checksums: Checksums = {}

    def create_local_plan(self) -> SavePlan:
        items = [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(view.dtype), blocks.shape),
            )
            for name, blocks in self._tensors.items()
            for chunk, view in zip(blocks.chunks(), blocks.views.values(), strict=True)
        ]
        return SavePlan(items, planner_data={})

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        start = index.offset or torch.Size()
        block = self._tensors[index.fqn].views[start].contiguous().cpu()
        self.checksums[index.fqn, tuple(start)] = checksum(block)
        return block

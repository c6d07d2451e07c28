"""What a model and its optimizers put in a checkpoint: blocks of one-process tensors, by name."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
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
from torch.optim import Optimizer

from moe_integrations.checkpoint.archives import checksum
from moe_integrations.collectives.dtensors import is_dtensor, local
from moe_integrations.experts.expert_map import Shard, ShardSpec
from moe_integrations.parallel.state import follows, model_state, on_cpu, parameters_of
from moe_integrations.parallel.tensors import TensorShard, held_experts

Checksums = dict[tuple[str, tuple[int, ...]], int]  # By a block's tensor and start.
Optimizers = Optimizer | Iterable[Optimizer]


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


def state_key(optimizer: int, parameter: str, entry: str) -> str:
    return f"optimizer.{optimizer}.{parameter}.{entry}"


class Contents:
    """A rank's view of a model and its optimizers."""

    def __init__(self, model: nn.Module, optimizers: Optimizers) -> None:
        self.optimizers = [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)
        self.state, self.held = model_state(model), held_experts(model)
        self._names = {id(value): name for name, value in reversed(self.state.items())}
        for name, value in self.state.items():
            if isinstance(value, Tensor) and value.is_meta:
                raise ValueError(f"{name} is on the meta device; allocate it first, with to_empty")
        for optimizer in self.optimizers:
            if any(id(parameter) not in self._names for parameter in parameters_of(optimizer)):
                raise ValueError("optimizers hold a parameter that is not in model; give its owner")

    def name_of(self, parameter: Tensor) -> str:
        return self._names[id(parameter)]

    def blocks(self, tensor: Tensor, like: Tensor) -> Blocks:
        """The blocks of `tensor`, which is cut as the model's tensor `like` is."""
        return blocks_of(self.name_of(like), tensor, self.held.get(id(like)))

    def model_blocks(self) -> dict[str, Blocks]:
        tensors = {name: t for name, t in self.state.items() if isinstance(t, Tensor)}
        return {f"model.{name}": self.blocks(t, t) for name, t in tensors.items()}

    def to_save(self) -> tuple[dict[str, Blocks], dict[str, Any]]:
        """The tensors that may be sharded, and this rank's entries for the manifest."""
        tensors, described = self.model_blocks(), []
        for number, optimizer in enumerate(self.optimizers):
            saved = optimizer.state_dict()
            groups = [
                {key: on_cpu(value) for key, value in group.items() if not key.startswith("param")}
                for group in saved["param_groups"]
            ]
            group_of = [i for i, group in enumerate(saved["param_groups"]) for _ in group["params"]]
            entries = {}
            for index, parameter in enumerate(parameters_of(optimizer)):
                name, small, elementwise = self.name_of(parameter), {}, []
                for key, value in saved["state"].get(index, {}).items():
                    if follows(key, value, parameter, self.held.get(id(parameter))):
                        tensors[state_key(number, name, key)] = self.blocks(value, parameter)
                        elementwise.append(key)
                    else:
                        small[key] = on_cpu(value)
                options = groups[group_of[index]]
                entries[name] = {"options": options, "values": small, "tensors": elementwise}
            described.append(entries)
        others = {
            name: value for name, value in self.state.items() if not isinstance(value, Tensor)
        }
        return tensors, {"model": others, "optimizers": described}


def merged(entries: list[dict[str, Any]]) -> dict[str, Any]:
    """The manifest entries of all ranks as one. Pipeline stages, for one, hold different names."""
    model: dict[str, Any] = {}
    optimizers: list[dict[str, Any]] = [
        {} for _ in range(max(len(e["optimizers"]) for e in entries))
    ]
    for entry in entries:
        model = entry["model"] | model
        for known, theirs in zip(optimizers, entry["optimizers"], strict=False):
            for name, state in theirs.items():
                if name not in known or not (known[name]["values"] or known[name]["tensors"]):
                    known[name] = state
                else:  # The 1-bit optimizers keep some entries on one replica only.
                    tensors = known[name]["tensors"] + state["tensors"]
                    known[name]["tensors"] = list(dict.fromkeys(tensors))
    return {"model": model, "optimizers": optimizers}

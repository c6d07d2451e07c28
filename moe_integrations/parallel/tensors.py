"""Tells a model's sharded expert tensors from the rest, by module and never by a tag."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from moe_integrations.exchange.placement import Placement
from moe_integrations.experts.expert_map import ExpertMap, Shard, ShardSpec
from moe_integrations.layer.base import ExpertLayer, ShardableLayer, layers_in


class TensorShard(NamedTuple):
    """How this rank holds a tensor of sharded experts. Tutel's slices have no `spec`."""

    placement: Placement
    expert_map: ExpertMap
    shard: Shard
    spec: ShardSpec | None

    def known_spec(self, name: str) -> ShardSpec:
        if self.spec is None:
            raise ValueError(
                f"{name} was added after sharding, or is sliced in Tutel's way. Add tensors before "
                "sharding. For Tutel's, save each rank's state_dict(), "
                "and join the files with `moe checkpoint` or tutel.checkpoint.gather"
            )
        return self.spec


def sharded_layers(model: nn.Module) -> list[tuple[ExpertLayer, Placement]]:
    layers = layers_in(model, ExpertLayer).values()
    return [(layer, layer.placement) for layer in layers if layer.placement is not None]


def held_experts(model: nn.Module) -> dict[int, TensorShard]:
    """By the id of each tensor."""
    return {
        id(tensor): TensorShard(placement, layer.expert_map, layer.shard, layer.specs.get(name))
        for layer, placement in sharded_layers(model)
        for name, tensor in layer.expert_tensors().items()
        if name in layer.specs or isinstance(tensor, nn.Parameter)
    }


def whole_sizes(model: nn.Module) -> dict[nn.Parameter, int]:
    """How many elements each parameter has in one process."""
    held = held_experts(model)
    specs = ((p, held[id(p)].spec if id(p) in held else None) for p in model.parameters())
    return {p: math.prod(p.shape if spec is None else spec.shape) for p, spec in specs}


def require_plain_experts(layer: ShardableLayer, names: Iterable[str]) -> None:
    """Raises unless the experts still hold the tensors that are cut, under these names."""
    present = {name.replace("_orig_mod.", "") for name in layer.expert_tensors()}
    lost = [name for name in names if name.replace("_orig_mod.", "") not in present]
    if lost:
        raise ValueError(
            f"experts.{lost[0]} is reparametrised, pruned or wrapped, which would take a rank's "
            "part for the whole. Make that permanent before sharding, or build it into an experts "
            "module of your own"
        )

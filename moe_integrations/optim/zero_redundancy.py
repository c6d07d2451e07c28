"""Any element-wise optimizer, with each weight's state on one of the ranks that hold the weight."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from moe_integrations._patching import patch
from moe_integrations.collectives.dtensors import is_dtensor
from moe_integrations.collectives.groups import from_every_rank
from moe_integrations.collectives.rooted import gather_to_rank0
from moe_integrations.optim.bucket import Replicas, replicas_of
from moe_integrations.parallel.guards import experts_that_differ
from moe_integrations.parallel.state import on_cpu, parameters_of
from moe_integrations.parallel.tensors import held_experts
from moe_integrations.parallel.uneven import group_of


class _Owner(NamedTuple):
    replicas: Replicas
    rank: int  # Among them.

    @property
    def is_here(self) -> bool:
        return self.rank == self.replicas.rank


class ZeroRedundancyOptimizer(Optimizer):
    """Like torch's: dense state is spread over all ranks, and the experts' over their replicas.

    The owner of a weight updates it, and broadcasts the result to the ranks that hold a copy.

    Args:
        optimizer_class: such as `torch.optim.AdamW`, which is given `defaults`.
        model: the model that holds `params`, or its DDP wrapper.
    """

    def __init__(
        self, params: ParamsT, optimizer_class: type[Optimizer], model: nn.Module, **defaults: Any
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}; it must be an nn.Module")
        self._model, self._inner = model, optimizer_class(params, **defaults)
        self._known: dict[Tensor, _Owner] = {}
        super().__init__(self._inner.param_groups, self._inner.defaults)
        self.state = self._inner.state
        if any(map(is_dtensor, parameters_of(self))):
            raise ValueError("params holds DTensors, whose state FSDP2 shards; use optimizer_class")

    def _owners(self) -> dict[Tensor, _Owner]:
        """They are chosen on first use, so the model may still be sharded; large weights first."""
        if not (new := [p for p in parameters_of(self) if p not in self._known]):
            return self._known
        held, group = held_experts(self._model), group_of(self._model)
        if not experts_that_differ().isdisjoint(id(p) for p in new if id(p) not in held):
            raise ValueError("params holds sharded experts that are not in model; give their owner")
        if group is None and isinstance(self._model, DistributedDataParallel):
            group = self._model.process_group
        loads: dict[Any, int] = defaultdict(int)
        for parameter in sorted(new, key=Tensor.numel, reverse=True):
            replicas = replicas_of(held.get(id(parameter)), Replicas.of(group))
            rank = min(range(replicas.size), key=lambda r: loads[replicas.group, r])
            loads[replicas.group, rank] += parameter.numel() * parameter.requires_grad
            self._known[parameter] = _Owner(replicas, rank)
            if rank != replicas.rank:
                self.state.pop(parameter, None)  # Adagrad makes its state at once.
        return self._known

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collective."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        owners = self._owners()
        owned = {parameter for parameter, owner in owners.items() if owner.is_here}
        groups = [g | {"params": [p for p in g["params"] if p in owned]} for g in self.param_groups]
        with patch(self._inner, param_groups=groups, state=self.state):
            self._inner.step()
        works = [
            dist.broadcast(p.detach(), group=replicas.group, group_src=rank, async_op=True)
            for p, (replicas, rank) in owners.items()
            if replicas.size > 1 and p.requires_grad and p.numel()
        ]
        for work in works:
            work.wait()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The state of the weights that this rank owns. It is not a collective."""
        owned = self._owned()
        return super().state_dict() | {"owned": owned}

    def gathered_state_dict(self) -> dict[str, Any]:
        """Collective. On the first replica, the state of all, as `optimizer_class` saves it."""
        owners, saved, state = self._owners(), super().state_dict(), {}
        for index, parameter in enumerate(parameters_of(self)):
            if entries := _on_first_replica(self.state.get(parameter, {}), parameter, owners):
                state[index] = entries
        return saved | {"state": state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this rank's own state dict, or one of all weights."""
        owned = self._owned()
        if state_dict.get("owned", owned) != owned:
            raise ValueError(
                "state_dict is the part of another rank or layout; load each rank's own, or use "
                "save_checkpoint"
            )
        state = {index: state_dict["state"][index] for index in set(owned) & {*state_dict["state"]}}
        super().load_state_dict({"state": state, "param_groups": state_dict["param_groups"]})

    def _owned(self) -> list[int]:
        owners = self._owners()
        return [index for index, p in enumerate(parameters_of(self)) if owners[p].is_here]

    def _entry_filter(self) -> Callable[[Tensor, str], bool]:
        """For `load_checkpoint`: whether this rank needs a parameter's entry."""
        return lambda parameter, _: self._owners()[parameter].is_here


def _on_first_replica(
    entries: dict[str, Any], parameter: Tensor, owners: dict[Tensor, _Owner]
) -> dict[str, Any]:
    """Collective. The owner's `entries`, on the first replica's CPU; {} on the others."""
    (group, rank, size), owner = owners[parameter]
    if size == 1:
        return entries
    large = {key: t for key, t in entries.items() if isinstance(t, Tensor) and t.ndim}
    small = {key: on_cpu(value) for key, value in entries.items() if key not in large}
    kinds = {key: (t.shape[1:], t.dtype) for key, t in large.items()}
    whole, kinds = from_every_rank((small, kinds), group)[owner]
    for key, (shape, dtype) in kinds.items():
        rows = large.get(key, parameter.new_empty(0, *shape, dtype=dtype))
        whole[key] = on_cpu(gather_to_rank0(rows, group))
    return {} if rank else whole

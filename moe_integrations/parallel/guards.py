"""Keeps DDP, FSDP2 and optimizers from treating different experts as copies of each other."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from moe_backends._torch import (
    comm_hooks_of,
    ddp_parameters,
    ignored_by_ddp,
    is_fsdp_managed,
    is_joining,
    running_ddp,
)
from moe_integrations.collectives.dtensors import is_dtensor
from moe_integrations.exchange.placement import Placement
from moe_integrations.layer import old_pickles
from moe_integrations.layer.base import ExpertLayer, ShardableLayer
from moe_integrations.parallel.gradients import follower_of
from moe_integrations.parallel.state import parameters_of
from moe_integrations.parallel.tensors import held_experts
from moe_integrations.parallel.watch import watch_copies

_checked: "weakref.WeakKeyDictionary[Any, weakref.WeakSet[Any]]" = weakref.WeakKeyDictionary()
# For each layer that has run: its wrappers and weights, as they were when they last passed.
_have_run: "weakref.WeakKeyDictionary[ExpertLayer, Any]" = weakref.WeakKeyDictionary()
ACCELERATE_ADVICE = (
    "The model's experts are sharded, which transformers' Trainer and accelerate would clip and "
    "save by one rank's part. Use moe_integrations.huggingface.moe_trainer(Trainer), or "
    "parallelize(model) in a loop of your own"
)
_JOIN_ADVICE = (
    "DDP's join() cannot run the experts of a rank that is out of batches. "
    "Use moe_integrations.EvenBatches(loader, model)"
)
stepped_optimizers: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def hide_experts_from_ddp(model: nn.Module) -> None:
    """Puts the sharded experts on the list that a DDP wrapper round `model` leaves alone."""
    held = held_experts(model)
    tensors = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    names = {name for name, tensor in tensors if id(tensor) in held}
    ignored = ignored_by_ddp(model)
    ignored[:] = sorted(names.union(ignored))


def experts_that_differ() -> set[int]:
    """The ids of the tensors, in any layer that has run, of which other ranks hold other parts."""
    held = held_experts(nn.ModuleList(_have_run.keys()))
    return {key for key, how in held.items() if how.placement.exchange_size > 1}


def guard(layer: ExpertLayer) -> None:
    """From now on a wrapper or an optimizer that would mix the layer's experts raises."""
    layer.register_forward_pre_hook(refuse_mixed_experts)
    _guard_optimizers()


@functools.cache
def _guard_optimizers() -> None:
    def before_step(optimizer: Optimizer, *_: object) -> None:
        stepped_optimizers.add(optimizer)
        if hasattr(optimizer, "process_group"):
            refuse_mixing_optimizer(optimizer)

    register_optimizer_step_pre_hook(before_step)


def refuse_mixing_optimizer(optimizer: Optimizer, model: nn.Module | None = None) -> None:
    """One that has a process group broadcasts weights in it. Give `model` if it has yet to run."""
    if not isinstance(group := getattr(optimizer, "process_group", None), dist.ProcessGroup):
        return
    held = held_experts(nn.ModuleList(_have_run.keys()) if model is None else model)
    placements = {held[id(p)].placement for p in parameters_of(optimizer) if id(p) in held}
    if any(_spans_experts(group, placement) for placement in placements):
        raise ValueError(
            f"{type(optimizer).__name__} would copy one rank's experts over another's. Use "
            "moe_integrations.optim.ZeroRedundancyOptimizer(params, optimizer_class, model, ...)"
        )


def _spans_experts(group: Any, placement: Placement) -> bool:
    return len({*dist.get_process_group_ranks(group)} & {*placement.members("exchange")}) > 1


def refuse_mixed_experts(layer: ExpertLayer, _: object) -> None:
    """A forward pre-hook: raises if a wrapper mixes different experts, or leaves replicas apart."""
    if torch.compiler.is_compiling():
        torch.compiler.disable(_check)(layer)
        return
    ddp = running_ddp()
    weights = [(type(p), p.shape, p.requires_grad) for p in layer.experts.parameters()]
    state = ddp and (weakref.ref(ddp), is_joining(ddp)), is_fsdp_managed(layer), weights
    if _have_run.get(layer) != state:
        _check(layer)
        _have_run[layer] = state


old_pickles.alias("parallel.wrappers", refuse_mixed_experts=refuse_mixed_experts)


def _check(layer: ExpertLayer) -> None:
    parameters = [p for module in layer.local_modules() for p in module.parameters()]
    if isinstance(layer, ShardableLayer) and (common := set(layer.common_parameters())):
        parameters = [p for p in parameters if p not in common]
    if layer.placement is None or not parameters:
        return
    _have_run.setdefault(layer, None)
    if isinstance(layer, ShardableLayer):
        _check_count(layer, parameters[0])
    needs_sync = layer.placement.replicas > 1 and any(p.requires_grad for p in parameters)
    ddp = running_ddp()
    if ddp is not None and len(layer.placement.ranks) > 1:
        warn_of_join(ddp)
    if ddp is not None and layer not in _checked.setdefault(ddp, weakref.WeakSet()):
        _check_ddp(ddp, layer.placement, parameters, needs_sync)
        _checked[ddp].add(layer)
        if isinstance(layer, ShardableLayer):  # Tutel's programs clip by one rank's norm.
            watch_copies(ddp)
    _check_fsdp(layer, layer.placement, parameters[0], needs_sync)


def _check_count(layer: ExpertLayer, weight: Any) -> None:
    """A user's experts would index all experts' weights with this rank's numbers, unaware."""
    count = len(layer.shard.experts)
    if isinstance(layer.experts, nn.ModuleList) or count == layer.num_experts:
        return
    if weight.shape[:1] == (layer.num_experts,):
        layer.report_error()
        raise ValueError(
            f"The layer has the weights of all {len(weight)} experts, but this rank holds {count}. "
            "Give whole weights to load_state_dict, which keeps this rank's part"
        )


def _check_ddp(
    ddp: DistributedDataParallel, placement: Placement, experts: list[Any], needs_sync: bool
) -> None:
    is_ours = isinstance(vars(ddp).get("join"), _Join)
    if vars(ddp).get("_is_accelerate_prepared") and not is_ours and len(placement.ranks) > 1:
        raise ValueError(ACCELERATE_ADVICE)
    wrapped = set(map(id, ddp_parameters(ddp)))
    # Programs turn a bias off by freezing it at zero, and copying that loses nothing.
    managed = any(id(p) in wrapped and (p.requires_grad or bool(p.any())) for p in experts)
    if managed and _spans_experts(ddp.process_group, placement):
        raise ValueError(
            "DistributedDataParallel has overwritten this rank's experts with rank 0's. Build "
            "the model again and use parallelize(model), or shard the module that DDP wraps"
        )
    hooks = [getattr(hook, "__name__", None) for hook in comm_hooks_of(ddp)]
    if placement.exchange_size > 1 and "post_localSGD_hook" in hooks:
        raise ValueError(
            "Local SGD averages the weights of all ranks, which hold different experts. Use "
            "ZeroOneAdam, which also takes local steps, or expert_parallel=1"
        )
    if needs_sync and not managed and follower_of(ddp) is None:
        raise ValueError(
            f"The experts have {placement.replicas} replicas, which DistributedDataParallel "
            "does not average. Use parallelize(model), or call layout.sync_replicas(ddp)"
        )


def _check_fsdp(layer: ExpertLayer, placement: Placement, expert: Any, needs_sync: bool) -> None:
    module = layer.local_modules()[0]
    if is_fsdp_managed(module):
        mesh = expert.device_mesh.mesh.flatten().tolist() if is_dtensor(expert) else None
        own_unit = hasattr(module, "unshard") and mesh in (
            None,
            list(placement.members("replicas")),
        )
        fault = (
            "" if own_unit or placement.exchange_size == 1 else "has mixed different ranks' experts"
        )
    else:
        ignored = needs_sync and is_fsdp_managed(layer)
        fault = "does not average the experts' replicas" if ignored else ""
    if fault:
        raise ValueError(
            f"FSDP2 {fault}. Build the model again, and call "
            "layout.fully_shard_experts(model) before fully_shard(model)"
        )


def refuse_uneven_join(ddp: DistributedDataParallel) -> None:
    """From now on `ddp.join()` raises on every rank once one of them is out of batches."""
    vars(ddp)["join"] = _Join(ddp)


def warn_of_join(ddp: DistributedDataParallel) -> None:
    """For a `Join` that was made another way. With even batches it is right."""
    if is_joining(ddp):
        warnings.warn(
            f"Ranks with more batches than others will hang. {_JOIN_ADVICE}.", stacklevel=2
        )


class _Join:
    """It holds `ddp` weakly. In a cycle, a dropped wrapper would keep its buckets and hooks."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp: Any = weakref.ref(ddp)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Join, (self._ddp(),)

    @contextlib.contextmanager
    def __call__(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> Iterator[None]:
        ddp = self._ddp()
        try:
            with type(ddp).join(ddp, divide_by_initial_world_size, enable, True):
                yield
        except RuntimeError as error:
            if throw_on_early_termination or "exhausted" not in str(error):
                raise
            raise ValueError(_JOIN_ADVICE) from error

"""What every layer of experts has, whoever routes for it. Adapters come in here."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from moe_backends import Plan
from moe_backends._torch import in_backward, inside_compiled
from moe_integrations.collectives.dtensors import is_dtensor
from moe_integrations.collectives.groups import device_of
from moe_integrations.collectives.slices import Slices
from moe_integrations.exchange.exchange import Exchange
from moe_integrations.exchange.handshake import DTYPES
from moe_integrations.exchange.placement import Placement
from moe_integrations.experts.builtin import RoutedExperts
from moe_integrations.experts.custom import run_on_rows
from moe_integrations.experts.expert_map import ExpertMap, Shard, ShardSpec
from moe_integrations.experts.mlp import MLP
from moe_integrations.experts.quantization import quantization_of
from moe_integrations.layer import old_pickles
from moe_integrations.layer.adapters import (
    active_updates,
    adapters_round,
    factors_of,
    hash_of_active,
)
from moe_integrations.ops.library import autocast_dtype
from moe_integrations.ops.tokens import sort

Layer = TypeVar("Layer", bound=nn.Module)
SHARD_KEY = "expert_shard"  # In a state dict: which shard the experts' tensors are.
# Those of this process, copies included, in the order in which they came to be.
every_sharded_layer: "weakref.WeakKeyDictionary[Any, None]" = weakref.WeakKeyDictionary()


class ExpertLayer(nn.Module):
    """Holds `experts`, or this rank's `shard` of them and the `exchange` that reaches the rest."""

    experts: nn.Module
    # These are set once the layer is sharded.
    placement: Placement | None = None
    exchange: Exchange | None = None
    expert_map: ExpertMap

    def __init__(self, model_dim: int, num_experts: int, weigh_input: bool, backend: str) -> None:
        super().__init__()
        self.model_dim, self.num_experts = model_dim, num_experts
        self.weigh_input, self.backend = weigh_input, backend
        self.shard = Shard(range(num_experts))
        self.specs: dict[str, ShardSpec] = {}  # By name within `experts`, once they are sharded.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "cuts" in state:
            old_pickles.upgrade(self, ExpertLayer.connect)  # A subclass has its hooks already.
        if self.exchange is not None:
            every_sharded_layer[self] = None

    @property
    def adapters(self) -> list[Any]:
        """PEFT's wrappers round the layer's own experts. Round a user's, they are part of those."""
        adapters = adapters_round(self.experts)
        return adapters if adapters and isinstance(adapters[-1].base_layer, RoutedExperts) else []

    @property
    def adapters_in_use(self) -> int:
        return hash_of_active(self.adapters)

    @property
    def bare_experts(self) -> nn.Module:
        """`experts`, without the `adapters`."""
        if isinstance(experts := self.experts, MLP):  # Every call of the layer asks.
            return experts
        return adapters[-1].get_base_layer() if (adapters := self.adapters) else experts

    @property
    def weight_specs(self) -> dict[str, ShardSpec]:
        """`specs`, as they would be if the experts were not quantised."""
        how = quantization_of(self.bare_experts)
        return how.specs_of_weights(self.specs) if how and self.specs else self.specs

    def connect(self, exchange: Exchange, specs: dict[str, ShardSpec]) -> None:
        """Makes this a sharded layer. The caller cuts the experts' tensors down to its shard."""
        placement = self.placement = exchange.handshake.placement
        self.exchange, self.specs = exchange, specs
        sizes = placement.expert_parallel, placement.expert_slices
        self.follow(ExpertMap.initial(self.num_experts, *sizes))
        exchange.configure(self)
        every_sharded_layer[self] = None

    def follow(self, expert_map: ExpertMap) -> None:
        """From now on the slots hold the experts that `expert_map` says. No tensor moves."""
        assert self.placement is not None
        self.expert_map = expert_map
        self.shard = expert_map.shards[self.placement.position % self.placement.exchange_size]
        if isinstance(experts := self.bare_experts, RoutedExperts):
            experts.shard = self.shard

    def expert_tensors(self) -> dict[str, Tensor]:
        """The parameters and buffers of `experts`, by name."""
        experts = self.bare_experts
        return dict(experts.named_parameters()) | dict(experts.named_buffers())

    def local_modules(self) -> list[nn.Module]:
        """The modules that compute this rank's experts: one for all, or one for each slot."""
        if isinstance(self.experts, nn.ModuleList):
            return [self.experts[expert] for expert in self.shard.experts]
        return [self.bare_experts]

    def mix(self, x: Tensor, ids: Tensor, weights: Tensor, **options: Any) -> Tensor:
        """x [T, D], experts and weights [T, k] -> [T, D_out]. A collective if it is sharded."""
        if self.exchange is None:
            return self.run_experts(x, ids, weights, None, None)
        return self.uncompiled_if_sharded(self.exchange)(self, x, ids, weights, **options)[0]

    def run_experts(
        self, x: Tensor, ids: Tensor, weights: Tensor, rows: int | None, slices: Slices | None
    ) -> Tensor:
        """x [T, D], slots and weights [T, k] -> [T, D_out]. `rows` bounds the live ids."""
        exchange, experts = self.exchange, self.experts
        arrived = exchange is not None and exchange.dispatcher.size > 1
        plan = sort(ids, len(self.shard.experts), None if arrived else rows, self.backend)
        if arrived:  # The handshake has counted the rows, so that bound needs no check.
            plan = plan._replace(order=plan.order[:rows])
        if isinstance(experts, MLP) and not self.weigh_input and self._callee() is experts:
            y = experts(x, plan, weights, slices)
        else:
            y = self._run_other_experts(x, plan, weights, slices)
        if exchange is not None and arrived and not in_backward():
            so_far = exchange.arrivals
            exchange.arrivals = (
                plan.offsets if so_far is None else so_far.to(x.device) + plan.offsets
            )
        return y

    def _run_other_experts(
        self, x: Tensor, plan: Plan, weights: Tensor, slices: Slices | None
    ) -> Tensor:
        callee, updates, adapters = self._callee(), None, self.adapters
        if adapters and all(adapter.parameter_name.startswith("w_") for adapter in adapters):
            callee, updates = self.bare_experts, active_updates(adapters, self, slices)
            if not self.weigh_input:
                return callee(x, plan, weights, slices, updates)
        elif adapters and quantization_of(self.bare_experts):
            raise ValueError("On quantised experts, LoRA can adapt only w_in and w_out")
        return run_on_rows(
            callee, x, plan, weights, slices, self.weigh_input, self.backend, updates
        )

    def _callee(self) -> nn.Module | list[nn.Module]:
        return self.local_modules() if isinstance(self.experts, nn.ModuleList) else self.experts

    def report_error(self) -> None:
        """Tells the other ranks that this one is about to raise instead of exchanging."""
        if self.exchange is not None:
            self.exchange.handshake.fail(
                next((p.device for p in self.parameters()), device_of(None))
            )

    def uncompiled_if_sharded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """An exchange sizes its buffers on the host, so it cannot be compiled."""
        sharded = self.exchange is not None and torch.compiler.is_compiling()
        return torch.compiler.disable(function) if sharded else function


class ShardableLayer(ExpertLayer):
    """A layer that is built whole, and that `shard_experts` spreads over ranks."""

    idle = False  # Set in a filler step, in which every token counts as masked.
    checks_weights = True  # Whether the ranks compare their weights early in training.
    name_suffix = ""  # The end of its module name, if users know it by its parent's.

    def routing_group(self) -> int:
        """If the router limits a token to some groups of consecutive experts, a group's size."""
        return 1

    def slicing(self) -> tuple[int, dict[str, ShardSpec]] | None:
        """The hidden size, and how it cuts each tensor; None if the experts cannot be sliced."""
        if isinstance(experts := self.bare_experts, RoutedExperts):
            return experts.hidden_dim, experts.specs(self.num_experts)
        return None

    def connect(self, exchange: Exchange, specs: dict[str, ShardSpec]) -> None:
        super().connect(exchange, specs)
        self.show_full_shapes()

    def show_full_shapes(self) -> None:
        """PEFT sizes an adapter by this attribute, which it knows from DeepSpeed's shards."""
        specs = self.weight_specs
        for name, tensor in self.expert_tensors().items():
            if name in specs and isinstance(tensor, nn.Parameter):
                tensor.ds_shape = specs[name].shape  # type: ignore[attr-defined]

    def common_parameters(self) -> list[nn.Parameter]:
        """Those that the experts compute with, but that stay whole, like dense weights."""
        return factors_of(self.adapters)


def check_input(x: Tensor, mask: Tensor | None, model_dim: int, experts: nn.Module) -> None:
    if not isinstance(x, Tensor) or x.dtype not in DTYPES:
        given = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"x is a {given}; it must be a tensor of one of {list(DTYPES[1:])}")
    if x.ndim == 0 or x.shape[-1] != model_dim:
        raise ValueError(f"x has shape {list(x.shape)}; it must be [..., {model_dim}]")
    if isinstance(experts, RoutedExperts):
        weight = experts.w_in
        if x.device != weight.device:
            raise ValueError(f"x is on {x.device}; it must be on {weight.device}, as the layer is")
        # FSDP2 keeps its shards in one dtype and may compute in another. Codes serve any.
        fixed = x.dtype != weight.dtype and weight.is_floating_point() and not is_dtensor(weight)
        if fixed and not _will_autocast(x, weight):
            raise TypeError(f"x has dtype {x.dtype}; it must be the layer's {weight.dtype}")
    if mask is not None:
        check_mask("mask", mask, x)


def check_mask(name: str, mask: Tensor, x: Tensor) -> None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        given = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"{name} is a {given}; it must be a bool tensor, True for real tokens")
    if mask.shape != x.shape[:-1] or mask.device != x.device:
        raise ValueError(
            f"{name} has shape {list(mask.shape)} on {mask.device}; "
            f"it must be {list(x.shape[:-1])} on {x.device}"
        )


def _will_autocast(x: Tensor, weight: Tensor) -> bool:
    return autocast_dtype(x.device) is not None and torch.float64 not in (x.dtype, weight.dtype)


def mark_shard(layer: ExpertLayer, state: dict[str, Any], prefix: str, _: object) -> None:
    """A hook after `state_dict`, which makes it name its shard."""
    if not layer.shard.is_whole:
        state[prefix + SHARD_KEY] = torch.tensor(layer.shard.marker, device="cpu")


def keep_own_shard(
    layer: ExpertLayer, state: dict[str, Any], prefix: str, *_: object, within: str = "experts."
) -> None:
    """A hook before `load_state_dict`, which accepts this rank's shard, and cuts full tensors."""
    within += "base_layer." * len(layer.adapters) if within else ""
    if (marker := state.pop(prefix + SHARD_KEY, None)) is not None:
        if (saved := tuple(map(int, marker))) != layer.shard.marker:
            raise ValueError(
                f"{(prefix + within)[:-1]} were saved as the shard "
                f"{Shard.from_marker(saved, layer.num_experts)}, but this layer holds "
                f"{layer.shard}. Use full_state_dict or save_checkpoint to change rank or layout"
            )
        return
    for name, spec in layer.specs.items():
        if (key := prefix + within + name) not in state:
            continue
        if state[key].shape != spec.shape:
            raise ValueError(
                f"{key} has shape {list(state[key].shape)}; it must have the full shape "
                f"{list(spec.shape)}, or come with its shard's {prefix}{SHARD_KEY}"
            )
        if not layer.shard.is_whole:  # Otherwise it may be a DTensor, which torch 2.8 cannot cut.
            state[key] = spec.take(state[key].detach(), layer.shard)


old_pickles.alias("layer.shard_state", mark_shard=mark_shard, keep_own_part=keep_own_shard)


def layers_in(model: nn.Module, kind: type[Layer]) -> dict[str, Layer]:
    """The layers of one kind, under the names that they have in the unwrapped model."""
    return {name: m for name, m in unwrapped(model).named_modules() if isinstance(m, kind)}


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside any DistributedDataParallel and `torch.compile` wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be an nn.Module")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = inside_compiled(model)
    return model if inner is None else unwrapped(inner)

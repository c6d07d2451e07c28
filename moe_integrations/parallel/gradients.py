"""What makes the gradients of sharded experts, their norm and an overflow those of one process."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from moe_backends._torch import ddp_parameters, hooks_of, tensors_in_output
from moe_backends.records import sum_dtype, widest_dtype
from moe_integrations._checks import check_number
from moe_integrations.collectives.all_to_all import all_to_all
from moe_integrations.collectives.dtensors import is_dtensor, local
from moe_integrations.collectives.groups import size_of
from moe_integrations.exchange.placement import Placement
from moe_integrations.layer.base import ShardableLayer, layers_in
from moe_integrations.parallel.state import parameters_of
from moe_integrations.parallel.tensors import held_experts, sharded_layers


class GradientSync:
    """The rules for the gradients of `model`, in the order of a step. Every trainer calls them.

    It keeps no state, so it may be made anew for each call.

    Args:
        placement: the ranks that run `model`, by default those of its first sharded layer.
    """

    def __init__(self, model: nn.Module, placement: Placement | None = None) -> None:
        self.model = model
        self.placement = placement or next((found for _, found in sharded_layers(model)), None)

    # The experts' scale. A layer's exchange keeps it as `grad_scale`, and applies it in backward.

    @staticmethod
    def expert_scale(placement: Placement, reduction: Literal["mean", "sum"] = "mean") -> float:
        """The factor on an expert's gradient, which adds up the tokens of all ranks of an exchange.

        "mean" gives the mean over the ranks' batches, as DDP does for the dense weights. "sum" is
        Tutel's rule.
        """
        return 1.0 if reduction == "sum" else placement.tensor_parallel / placement.exchange_size

    def use_sqrt_scale(self) -> None:
        """The rule of fairseq's `moe` branch: √n times the mean.

        n counts the ranks that would hold different experts in the branch's only layout.
        """
        layers: list[Any] = sharded_layers(self.model)
        for layer, placement in layers:
            factor = math.sqrt(min(len(placement.ranks), layer.num_experts))
            layer.exchange.grad_scale = self.expert_scale(placement) * factor

    @staticmethod
    def common_scale(placement: Placement | None) -> int:
        """Undoes `expert_scale` for a parameter that all experts share, since DDP averages it."""
        return 1 if placement is None else placement.common_scale()

    # The replicas' mean

    def average_replicas_with(self, dense: DistributedDataParallel) -> None:
        """Collective. From now on a second DDP averages the experts whenever `dense` syncs."""
        if self.placement is None or self.placement.replicas == 1:
            return
        layers = layers_in(self.model, ShardableLayer).values()
        modules = [m for layer in layers for m in layer.local_modules()]
        averaged = set(map(id, ddp_parameters(dense)))
        trained = (p for p in nn.ModuleList(modules).parameters() if p.requires_grad)
        parameters = [p for p in trained if id(p) not in averaged]
        if follower_of(dense) is not None or not parameters:
            return
        experts = DistributedDataParallel(
            _Experts(parameters),
            process_group=self.placement.group("replicas"),
            bucket_cap_mb=dense.bucket_bytes_cap / 2**20,
            find_unused_parameters=dense.find_unused_parameters,
            static_graph=dense.static_graph,
            gradient_as_bucket_view=dense.gradient_as_bucket_view,
        )
        dense.register_forward_hook(_Follower(experts))

    def average_replicas(self, experts: Iterable[Any]) -> None:
        """Collective. Averages the gradients of `experts` now, where there is no torch DDP."""
        if self.placement is not None and (replicas := self.placement.replicas) > 1:
            group = self.placement.group("replicas")
            grads = [p.grad.div_(replicas) for p in experts if p.requires_grad]
            for work in [dist.all_reduce(grad, group=group, async_op=True) for grad in grads]:
                work.wait()

    # Overflow

    @torch.no_grad()
    def spread_overflow(self, optimizers: Sequence[Optimizer]) -> None:
        """Collective. If an optimizer has a gradient that is not finite on any rank, it has on all.

        A loss scaler looks only at its own rank, and all ranks must skip the same steps.
        """
        grads_by_optimizer = [
            [p.grad for p in parameters_of(optimizer) if p.grad is not None and p.numel()]
            for optimizer in optimizers
        ]
        largest = [nn.utils.get_total_norm(grads, math.inf) for grads in grads_by_optimizer]
        overflows = torch.stack([~norm.to(self._device).isfinite() for norm in largest]).float()
        dist.all_reduce(overflows, group=self.placement.group("all") if self.placement else None)
        for grads, overflow in zip(grads_by_optimizer, overflows, strict=True):
            if grads:
                grads[0].masked_fill_(overflow > 0, math.inf)

    # The norm

    def norm(
        self, parameters: Sequence[Tensor], norm_type: float, stages: ProcessGroup | None
    ) -> Tensor:
        """Collective. The norm of the averaged gradients, with each shard of each counted once."""
        held = held_experts(self.model)
        # The keys come from the parameters, so that a rank with no gradient still takes part.
        grads_by_groups: dict[tuple[ProcessGroup, ...], list[Tensor]] = defaultdict(list)
        for parameter in parameters:
            groups = _sharding_groups(parameter)
            if id(parameter) in held:
                groups += (held[id(parameter)].placement.group("exchange"),)
            grads_by_groups[groups] += _local_grads([parameter])
        norms, device = [], parameters[0].device
        for groups, grads in grads_by_groups.items():
            norm = nn.utils.get_total_norm(grads, norm_type).to(device, widest_dtype(device))
            norms.append(_norm_over(groups, norm, norm_type))
        own = torch.stack(norms).norm(norm_type)
        dtype = functools.reduce(torch.promote_types, (p.dtype for p in parameters))
        return _norm_over([stages] if stages else [], own, norm_type).to(sum_dtype(dtype))

    def norm_with_experts(self, dense_norm: Tensor, experts: Iterable[Tensor]) -> Tensor:
        """Collective. The 2-norm in fp32, for a trainer that has measured the dense gradients."""
        groups = [self.placement.group("exchange")] if self.placement else []
        of_experts = _norm_over(groups, self._own_norm(experts), 2.0)
        return of_experts.hypot(dense_norm.to(of_experts))

    def norm_before_averaging(self, dense_norm: Tensor, experts: Iterable[Tensor]) -> Tensor:
        """Collective. The same where replicas still differ: the root mean square of their norms."""
        norms = [(dense_norm.to(self._device), size_of(None))]
        if self.placement is not None:
            norms.append((self._own_norm(experts), self.placement.replicas))
        return self.mean_square(norms, None, size_of(None))[0].sqrt()

    @staticmethod
    def mean_square(
        norms: Sequence[tuple[Tensor, int]], group: ProcessGroup | None, ranks: int, *flags: bool
    ) -> Tensor:
        """Collective of the `ranks` in `group`. Returns the square of a norm, then the flags' sums.

        Each of this rank's `norms` comes with the number of replicas that it is averaged over.
        """
        square: Any = sum(norm.square() / replicas for norm, replicas in norms)
        totals = torch.stack([square, *(torch.full_like(square, flag) for flag in flags)])
        if ranks > 1:
            dist.all_reduce(totals, group=group)
        return totals

    def _own_norm(self, parameters: Iterable[Tensor]) -> Tensor:
        norms = [p.grad.norm(dtype=torch.float32) for p in parameters if p.grad is not None]
        return torch.stack([torch.zeros((), device=self._device), *norms]).norm()

    @property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *,
    parameters: Iterable[Tensor] | None = None,
    stages: ProcessGroup | None = None,
) -> Tensor:
    """Collective. torch's `clip_grad_norm_`, with every rank's experts in the norm, each once.

    Args:
        parameters: some of the model's, by default all.
        stages: in a pipeline, the group with one rank from each stage.
    """
    if max_norm != math.inf:
        check_number("max_norm", max_norm, 0)
    if not (norm_type := float(norm_type)) > 0:
        raise ValueError(f"norm_type is {norm_type}; it must be above 0, or inf")
    sync = GradientSync(model)
    parameters = list(model.parameters() if parameters is None else parameters)
    if not parameters:
        return torch.tensor(0.0)
    total = sync.norm(parameters, norm_type, stages)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"The norm of the gradients is {total.item()}, so they cannot be clipped"
        )
    factor = (max_norm / (total + 1e-6)).clamp(max=1)
    for grad in _local_grads(parameters):
        grad.mul_(factor.to(grad.device))
    return total


def _local_grads(parameters: Iterable[Tensor]) -> list[Tensor]:
    grads = (local(p.grad) for p in parameters if p.grad is not None)
    return [grad for grad in grads if grad.numel()]


def _sharding_groups(parameter: Any) -> tuple[ProcessGroup, ...]:
    if not is_dtensor(parameter):
        return ()
    placements = enumerate(parameter.placements)
    return tuple(parameter.device_mesh.get_group(d) for d, p in placements if not p.is_replicate())


def _norm_over(groups: Iterable[ProcessGroup], norm: Tensor, norm_type: float) -> Tensor:
    """The norm of the ranks' norms. Gathering them keeps a NaN, which a maximum might lose."""
    for group in groups:
        ones = [1] * group.size()
        norm = all_to_all(norm.expand(group.size()), ones, ones, group).norm(norm_type)
    return norm


# The replicas' DDP, which runs beside the dense one


class _Experts(nn.Module):
    """Holds the experts' parameters. The dense model has run by now, so it passes the output on."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.experts = nn.ParameterList(parameters)

    def forward(self, output: Any) -> Any:
        return output


class _Follower:
    """A forward hook of the dense DDP, which makes the experts' DDP synchronise when it does."""

    def __init__(self, experts: DistributedDataParallel) -> None:
        self.experts = experts

    def __call__(self, dense: DistributedDataParallel, _: object, output: Any) -> Any:
        outputs = [t for t in tensors_in_output(output) if t.requires_grad]
        self.experts.require_backward_grad_sync = dense.require_backward_grad_sync
        if dense.static_graph:  # Its first backward pass must go through what DDP returns.
            return self.experts(output)
        self.experts(outputs)
        if outputs and not dense.require_backward_grad_sync:
            # A pipeline runs every forward under no_sync, and arms DDP before its last backward.
            def arm(_: Tensor) -> None:
                if dense.require_backward_grad_sync:
                    self.experts.reducer.prepare_for_backward(outputs)

            torch.autograd.graph.register_multi_grad_hook(outputs, arm, mode="any")
        return output


def follower_of(dense: DistributedDataParallel) -> DistributedDataParallel | None:
    """The DDP of the experts' replicas, if `dense` has one."""
    return next((hook.experts for hook in hooks_of(dense) if isinstance(hook, _Follower)), None)

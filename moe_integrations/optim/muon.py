"""Muon, for models whose experts are stacked in one tensor and spread over ranks."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from moe_backends.records import sum_dtype
from moe_integrations._checks import check_choice, check_int, check_number
from moe_integrations.collectives.dtensors import distributed_like, local, whole
from moe_integrations.layer.base import every_sharded_layer
from moe_integrations.parallel.tensors import TensorShard, held_experts

# The factor on the rate, for a matrix [rows, columns].
_RATE_FACTORS: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


class Muon(torch.optim.Optimizer):
    """torch's Muon, which also takes stacked experts [E, rows, columns], each on its own.

    Vectors take AdamW, and so does a group with `"use_muon": False`. Put embeddings, the head,
    convolutions and the experts' biases there. With slices or FSDP2, `step` is a collective.

    Args:
        lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn: as in
            `torch.optim.Muon`. With "match_rms_adamw", AdamW's rate suits both kinds of weight.
        ns_dtype: that of the orthogonalisation. By default it is at least fp32, so that layouts
            agree closely. torch's is always bf16, which is faster on a GPU.
        betas, adamw_eps: AdamW's.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        ns_dtype: torch.dtype | None = None,
        betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
    ) -> None:
        self._ns_dtype = ns_dtype  # Not in the groups, which checkpoints store as plain values.
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "betas": betas,
            "adamw_eps": adamw_eps,
            "use_muon": True,
        }
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_ns_dtype": self._ns_dtype}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        group = self.defaults | param_group
        for name in ("lr", "weight_decay", "eps", "adamw_eps"):
            check_number(name, float(group[name]), 0)
        for name, value in (
            ("momentum", group["momentum"]),
            *(("betas", b) for b in group["betas"]),
        ):
            if not 0 <= value < 1:
                raise ValueError(f"{name} has {value}; it must be at least 0 and below 1")
        check_int("ns_steps", group["ns_steps"])
        check_choice("adjust_lr_fn", group["adjust_lr_fn"], list(_RATE_FACTORS))
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        held = {key: how for one in every_sharded_layer for key, how in held_experts(one).items()}
        due = [(p, g) for g in self.param_groups for p in g["params"] if p.grad is not None]
        for parameter, group in due:
            if group["use_muon"] and parameter.ndim > 1:
                _require_matrices(parameter, held.get(id(parameter)))
        for parameter, group in due:
            if group["use_muon"] and parameter.ndim > 1:
                self._muon(parameter, group, held.get(id(parameter)))
            else:
                self._adamw(parameter, group)
        return loss

    def _muon(self, parameter: Any, group: dict[str, Any], held: TensorShard | None) -> None:
        state, momentum = self.state[parameter], group["momentum"]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        update = state["momentum_buffer"].lerp_(parameter.grad, 1 - momentum)
        update = whole(parameter.grad.lerp(update, momentum) if group["nesterov"] else update)
        update, own_part = _with_all_slices(update, held)
        rate = group["lr"] * _RATE_FACTORS[group["adjust_lr_fn"]](*update.shape[-2:])
        update = update.to(self._ns_dtype or sum_dtype(update.dtype))
        update = orthogonalised(update, group["ns_coefficients"], group["ns_steps"], group["eps"])
        update = distributed_like(parameter, own_part(update).contiguous())
        local(parameter).mul_(1 - group["lr"] * group["weight_decay"]).sub_(
            local(update), alpha=rate
        )

    def _adamw(self, parameter: Any, group: dict[str, Any]) -> None:
        if not (state := self.state[parameter]):
            state["step"] = torch.zeros((), device="cpu")
            state["exp_avg"], state["exp_avg_sq"] = (torch.zeros_like(parameter) for _ in range(2))
        adamw(
            [parameter],
            [parameter.grad],
            [state["exp_avg"]],
            [state["exp_avg_sq"]],
            [],
            [state["step"]],
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["adamw_eps"],
            maximize=False,
        )


def orthogonalised(x: Tensor, coefficients: Any, steps: int, eps: float) -> Tensor:
    """Each matrix of x [..., rows, columns], with singular values near 1, by Newton and Schulz."""
    if x.shape[-2] > x.shape[-1]:  # The products are smaller for a wide matrix.
        return orthogonalised(x.mT, coefficients, steps, eps).mT
    a, b, c = coefficients
    stack = x if x.ndim == 3 else x[None]
    stack = stack / stack.norm(dim=(1, 2), keepdim=True).clamp(min=eps)
    for _ in range(steps):
        gram = stack @ stack.mT
        stack = stack.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), stack, beta=a)
    return stack.view(x.shape)


def _require_matrices(parameter: Tensor, held: TensorShard | None) -> None:
    stacked = held is not None and held.known_spec("A tensor of the experts").expert is None
    if parameter.ndim > 3 or (stacked and parameter.ndim == 2):
        what = "a vector for each expert" if parameter.ndim == 2 else "no matrix or stack of them"
        raise ValueError(
            f"Muon was given a tensor {list(parameter.shape)}, which is {what}; put it in a group "
            'with "use_muon": False'
        )


def _with_all_slices(
    update: Tensor, held: TensorShard | None
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Collective if it is sliced. The whole matrices, and what takes this rank's part back out.

    The halves of a gated layer stay interleaved, since the order of the rows changes nothing.
    """
    if held is None or held.spec is None or held.spec.sliced_dim is None or held.shard.slices == 1:
        return update, lambda joined: joined
    dim, shard = held.spec.sliced_dim, held.shard
    parts = [torch.empty_like(update) for _ in range(shard.slices)]
    dist.all_gather(parts, update.contiguous(), held.placement.group("slices"))
    return torch.cat(parts, dim), lambda joined: joined.chunk(shard.slices, dim)[shard.piece]

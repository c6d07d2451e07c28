"""A model's own balance loss, over the tokens of all ranks."""

import importlib
import inspect
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from moe_backends._torch import hooks_of
from moe_backends.records import widest_dtype
from moe_integrations._patching import Around, Stock, patch
from moe_integrations._toolkit.layers import Balance
from moe_integrations._toolkit.ranks import Placement, sum_over_ranks
from moe_integrations._toolkit.training import sharded_layers
from moe_integrations.huggingface.counting import counted_tokens, ranks_are_in_step

_FUNCTION = "load_balancing_loss_func"  # Each model's file has its own copy, under this name.
_MIXTRAL = "transformers.models.mixtral.modeling_mixtral"
_COVERED = "_balance_loss_covered_all_ranks"  # A call leaves this on the model, for its hook.


def cover_all_ranks(model: nn.Module) -> None:
    """From now on the model's balance loss counts all ranks' tokens. It is safe to repeat."""
    if _homes_of_loss(model):
        patch(model, forward=Around(forward))
    if _warn_of_one_rank not in hooks_of(model):
        model.register_forward_hook(_warn_of_one_rank)


def forward(model: nn.Module, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Without gradients the loss stays this rank's, as an `MoE`'s does, except in a trainer."""
    together = torch.is_grad_enabled() or ranks_are_in_step()
    sharded: list[Any] = sharded_layers(model) if together else []
    if not sharded or sharded[0][0].exchange.handshake.serving:
        return stock(*args, **kwargs)
    first, placement = sharded[0]

    def loss(gate_logits: Any, *rest: Any, **named: Any) -> Tensor | int:
        if not isinstance(gate_logits, tuple):
            return 0
        if any(getattr(layer, "ran_reentrant", False) for layer, _ in sharded):
            warnings.warn(
                "The model's balance loss has no gradient under reentrant checkpointing. Call "
                "model.gradient_checkpointing_enable({'use_reentrant': False}).",
                stacklevel=2,
            )
        vars(model)[_COVERED] = True
        return _loss_of_all_ranks(placement, first.idle, gate_logits, *rest, **named)

    with patch(*_homes_of_loss(model), **{_FUNCTION: loss}):
        return stock(*args, **kwargs)


def _homes_of_loss(model: nn.Module) -> set[object]:
    """The Python modules in which a forward of the model, or of its classes, looks the function up.

    A package that replaces the forward has imported the function into a module of its own.
    TRL's imports Mixtral's in each call, whatever the model.
    """
    forwards = model.forward, *(vars(base).get("forward") for base in type(model).__mro__)
    functions = (inspect.unwrap(forward) for forward in forwards if forward is not None)
    callers = (f for f in functions if hasattr(f, "__code__") and _FUNCTION in f.__code__.co_names)
    modules = {inspect.getmodule(caller) for caller in callers}
    homes: set[object] = {module for module in modules if hasattr(module, _FUNCTION)}
    return homes and homes | {importlib.import_module(_MIXTRAL)}


def _warn_of_one_rank(model: nn.Module, _: object, output: Any) -> None:
    covered, loss = vars(model).pop(_COVERED, False), getattr(output, "aux_loss", None)
    if isinstance(loss, Tensor) and loss.requires_grad and not covered and sharded_layers(model):
        warnings.warn(
            "The model's balance loss covers only this rank's tokens, because its forward was "
            f"replaced after sharding, or does not call transformers' {_FUNCTION}. "
            "Replace it before sharding.",
            stacklevel=2,
        )


def _loss_of_all_ranks(
    placement: Placement,
    idle: bool,
    gate_logits: tuple[Tensor, ...],
    num_experts: int,
    top_k: int = 2,
    attention_mask: Tensor | None = None,
) -> Tensor:
    """Collective. E · Σₑ (assignments of e) · (probability of e) / rows², with layers pooled."""
    device = gate_logits[0].device
    sums = torch.zeros(2 * num_experts + 1, dtype=widest_dtype(device), device=device)
    for logits in gate_logits:
        probs = logits.softmax(-1)
        real = probs.new_full((len(probs), 1), not idle, dtype=torch.bool)
        if (counted := counted_tokens(attention_mask, len(probs), device)) is not None:
            real = real & counted[:, None]
        chosen = torch.zeros_like(probs).scatter_(1, probs.topk(top_k).indices, 1)
        parts = (part.where(real, 0).sum(0, dtype=sums.dtype) for part in (chosen, probs, real))
        sums = sums + torch.cat(list(parts))
    sums = sum_over_ranks(sums, placement.group("all"), placement.tensor_parallel)
    counts, probs, rows = sums.split([num_experts, num_experts, 1])
    # Our formula divides the counts by their sum, and transformers does not: the weight undoes it.
    weight: Any = counts.detach().sum()
    return (Balance().formula(counts, probs, 1, weight) / rows[0].clamp(min=1).square()).float()

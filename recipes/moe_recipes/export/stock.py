"""What both kinds of source share: an `MoE` under transformers' names, and building the model."""

from typing import Any

import torch
import transformers
from torch import Tensor

from moe_integrations import MoE

UNUSED_WIDTH = 32  # Of a shared expert that is all zeros. llama.cpp quantises in blocks of 32.


def routed_weights(layer: MoE) -> dict[str, Tensor]:
    router: Any = layer.router
    experts: Any = layer.experts
    return {
        "gate.weight": router.weight,
        "experts.gate_up_proj": experts.w_in,
        "experts.down_proj": experts.w_out,
    }


def mlp_weights(prefix: str, w_in: Tensor, w_out: Tensor) -> dict[str, Tensor]:
    gate, up = w_in.chunk(2)
    parts = {"gate_proj": gate, "up_proj": up, "down_proj": w_out}
    return {f"{prefix}{name}.weight": weight for name, weight in parts.items()}


def shared_matrices(layer: MoE, width: int) -> tuple[Tensor, Tensor]:
    """The shared expert's w_in and w_out, widened to `width` by hidden units that add nothing."""
    like = next(layer.experts.parameters())
    w_in, w_out = like.new_zeros(2, width, layer.model_dim), like.new_zeros(layer.model_dim, width)
    if (shared := layer.shared) is not None:
        own = shared.w_out.shape[1]
        w_in[:, :own], w_out[:, :own] = shared.w_in.unflatten(0, (2, own)), shared.w_out
    return w_in.flatten(0, 1), w_out


def qwen2_shared_weights(layer: MoE, width: int) -> dict[str, Tensor]:
    """Qwen2-MoE always has a gated shared expert. A gate of zeros halves it, so it is doubled."""
    w_in, w_out = shared_matrices(layer, width)
    gate = {"shared_expert_gate.weight": w_in.new_zeros(1, layer.model_dim)}
    return mlp_weights("shared_expert.", w_in, 2 * w_out) | gate


def build(family: str, head: str, options: dict[str, Any], weights: dict[str, Tensor]) -> Any:
    """A model such as Mixtral + ForCausalLM, that is only fit to be saved."""
    config = getattr(transformers, f"{family}Config")(**options)
    with torch.device("meta"):
        model = getattr(transformers, family + head)(config)
    model.load_state_dict({name: t.detach() for name, t in weights.items()}, assign=True)
    model.tie_weights()
    return model

"""What a model's methods do once it is sharded. Each gets the model's own method as `stock`."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moe_integrations._patching import Stock, patch
from moe_integrations._toolkit.layers import SHARD_KEY, Shard, ShardSpec
from moe_integrations._toolkit.ranks import distributed_like, failing_together, is_dtensor, whole
from moe_integrations._toolkit.training import (
    full_state_dict,
    gathered_part,
    held_experts,
    model_state,
    serve_experts,
    sharded_layers,
)
from moe_integrations.huggingface.layer import layer_of
from moe_integrations.huggingface.quantized import describe_for_saving


def generate(model: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Collective, unless inside `serve_experts`. A rank that has finished serves the others."""
    if not sharded_layers(model):
        return stock(*args, **kwargs)
    draft = inspect.signature(stock).bind(*args, **kwargs).arguments.get("assistant_model")
    with serve_experts(model), contextlib.nullcontext() if draft is None else serve_experts(draft):
        # Under FSDP2, transformers would keep the ranks in step by a collective of its own.
        return stock(*args, **kwargs | {"synced_gpus": False})


def save_pretrained(model: Any, stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Collective, unless it is given a `state_dict`. Rank 0 writes the folder of one process."""
    sharded, call = sharded_layers(model), inspect.signature(stock).bind(*args, **kwargs)
    given = call.arguments.get("state_dict")
    _require_whole(given)
    describe_for_saving(model)
    if given is not None or not sharded:
        with _looking_whole(model):
            stock(*args, **kwargs)
        return
    placement, full = sharded[0][1], full_state_dict(model)
    with failing_together(placement.group("all")):
        if placement.position == 0:
            call.arguments["state_dict"] = _tied_as_in(model, full)
            # transformers writes on the world's rank 0, which a mesh need not hold.
            with _looking_whole(model), patch(model, should_save_on_this_rank=bool):
                stock(*call.args, **call.kwargs)


def save_adapters(model: Any, stock: Stock, *args: Any, **kwargs: Any) -> None:
    """PEFT's `save_pretrained`. It is like the one above if an adapter holds sharded experts."""
    state, held, sharded = model_state(model), held_experts(model), sharded_layers(model)
    adapters = {n: t for n, t in state.items() if model.peft_config.keys() & n.split(".")}
    if not any(id(tensor) in held for tensor in adapters.values()):
        stock(*args, **kwargs)
        return

    def write(full: dict[str, Any]) -> None:
        # PEFT looks up every key of a module's state, so SHARD_KEY must not be among them.
        with patch(*(layer for layer, _ in sharded), shard=Shard(())):
            stock(*args, **kwargs | {"state_dict": full})

    if (given := kwargs.get("state_dict")) is not None:
        _require_whole(given)
        write(given)
        return
    # PEFT may save embeddings too, and would gather those of FSDP2 on rank 0 alone.
    spread = adapters | {n: t for n, t in state.items() if is_dtensor(t) and id(t) not in held}
    placement, gathered = sharded[0][1], gathered_part(model, spread, spread)
    with failing_together(placement.group("all")):
        if placement.position == 0:
            write(model.state_dict() | gathered)


def _require_whole(state: dict[str, Any] | None) -> None:
    if any(name.endswith(SHARD_KEY) for name in state or ()):
        raise ValueError(
            "state_dict holds only this rank's experts; give full_state_dict(model), or leave it "
            "out and call save_pretrained on every rank"
        )


def _tied_as_in(model: nn.Module, full: dict[str, Any]) -> dict[str, Any]:
    """transformers knows tied weights by their shared memory."""
    first: dict[int, Any] = {}
    return {name: first.setdefault(id(t), full[name]) for name, t in model_state(model).items()}


@contextlib.contextmanager
def _looking_whole(model: nn.Module) -> Iterator[None]:
    """Gives the experts their full shapes, by which transformers decides what to transpose."""
    held = held_experts(model)
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if id(parameter) in held:
                    shape = held[id(parameter)].known_spec(name).shape
                    whole = torch.empty(shape, dtype=parameter.dtype, device="meta")
                    module.register_parameter(name, nn.Parameter(whole, requires_grad=False))
                    stack.callback(module.register_parameter, name, parameter)
        yield


@torch.no_grad()
def init_weights(_: object, stock: Stock, module: nn.Module) -> None:
    """Draws one layer's experts whole, as one process would, and keeps this rank's part.

    Under FSDP2 it is a collective.
    """
    with contextlib.ExitStack() as stack:
        for experts in (module, *module.children()):  # Some blocks draw their children's weights.
            if (layer := layer_of(experts)) is None:
                continue
            for name, spec in layer.specs.items():
                parameter = experts.get_parameter(name)
                if not (parameter.is_meta or getattr(parameter, "_is_hf_initialized", False)):
                    stack.enter_context(_drawn_whole(experts, name, spec, layer.shard))
        stock(module)


@contextlib.contextmanager
def _drawn_whole(experts: nn.Module, name: str, spec: ShardSpec, shard: Shard) -> Iterator[None]:
    parameter = experts.get_parameter(name)
    before = whole(parameter)
    full = before.new_zeros(spec.shape)
    for in_full, in_local in spec.boxes(shard):
        full[in_full] = before[in_local]
    experts.register_parameter(name, nn.Parameter(full))
    try:
        yield
        parameter.copy_(distributed_like(parameter, spec.take(experts.get_parameter(name), shard)))
    finally:
        experts.register_parameter(name, parameter)


def text_and_vision_forward(
    block: Any, stock: Stock, hidden_states: Tensor, moe_mm_token_type_ids: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Collective. For a block with experts for text and others for images, as in ERNIE 4.5 VL.

    Its own forward skips the latter in a batch of text. If another rank needs them, this one calls
    them with no tokens.
    """
    exchange = next((layer.exchange for layer, _ in sharded_layers(block.vision_moe)), None)
    kinds = moe_mm_token_type_ids
    if exchange is None:
        return stock(hidden_states, kinds)
    has_images = kinds is not None and bool(kinds.any())
    any_has_images = exchange.most_tokens(hidden_states.new_empty(int(has_images)))
    y, logits = stock(hidden_states, kinds)
    if any_has_images and not has_images:
        y = y + block.vision_moe(hidden_states.flatten()[:0])[0].sum()
    return y, logits

"""What `generate` and `save_pretrained` do once a model is sharded."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from moe_integrations._patching import patch
from moe_integrations.collectives.dtensors import is_dtensor
from moe_integrations.collectives.groups import failing_together
from moe_integrations.experts.cuts import Part
from moe_integrations.layer.shard_state import SHARD_KEY
from moe_integrations.parallel.serve import serve_experts
from moe_integrations.parallel.state import full_state_dict, gathered_part, model_state
from moe_integrations.parallel.tensors import held_experts, sharded_layers


def generate(model: Any, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Collective, unless inside `serve_experts`. A rank that has finished serves the others."""
    if not sharded_layers(model):
        return own(*args, **kwargs)
    draft = inspect.signature(own).bind(*args, **kwargs).arguments.get("assistant_model")
    with serve_experts(model), contextlib.nullcontext() if draft is None else serve_experts(draft):
        # Under FSDP2, transformers would keep the ranks in step by a collective of its own.
        return own(*args, **kwargs | {"synced_gpus": False})


def save_pretrained(model: Any, own: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Collective, unless it is given a `state_dict`. Rank 0 writes the folder of one process."""
    sharded, call = sharded_layers(model), inspect.signature(own).bind(*args, **kwargs)
    given = call.arguments.get("state_dict")
    _require_whole(given)
    if given is not None or not sharded:
        with _looking_whole(model):
            own(*args, **kwargs)
        return
    placement, full = sharded[0][1], full_state_dict(model)
    with failing_together(placement.group("all")):
        if placement.position == 0:
            call.arguments["state_dict"] = _tied_as_in(model, full)
            # transformers writes on the world's rank 0, which a mesh need not hold.
            with _looking_whole(model), patch(model, should_save_on_this_rank=bool):
                own(*call.args, **call.kwargs)


def save_adapters(model: Any, own: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """PEFT's `save_pretrained`. It is like the one above if an adapter holds sharded experts."""
    state, held, sharded = model_state(model), held_experts(model), sharded_layers(model)
    adapters = {n: t for n, t in state.items() if model.peft_config.keys() & n.split(".")}
    if not any(id(tensor) in held for tensor in adapters.values()):
        own(*args, **kwargs)
        return

    def write(full: dict[str, Any]) -> None:
        # PEFT looks up every key of a module's state, so SHARD_KEY must not be among them.
        with patch(*(layer for layer, _ in sharded), part=Part()):
            own(*args, **kwargs | {"state_dict": full})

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
                    shape = held[id(parameter)].known_cut(name).shape
                    whole = nn.Parameter(torch.empty(shape, dtype=parameter.dtype, device="meta"))
                    module.register_parameter(name, whole)
                    stack.callback(module.register_parameter, name, parameter)
        yield

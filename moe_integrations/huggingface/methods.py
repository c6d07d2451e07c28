"""What `generate` and `save_pretrained` do once a model is sharded."""

import inspect
from collections.abc import Callable
from typing import Any

from moe_integrations.collectives.groups import failing_together
from moe_integrations.layer.shard_state import SHARD_KEY
from moe_integrations.parallel.attributes import changed
from moe_integrations.parallel.serve import serve_experts
from moe_integrations.parallel.state import full_state_dict, model_state
from moe_integrations.parallel.tensors import sharded_layers


def generate(model: Any, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Collective, unless inside `serve_experts`. A rank that has finished serves the others."""
    if not sharded_layers(model):
        return own(*args, **kwargs)
    with serve_experts(model):
        # Under FSDP2, transformers would keep the ranks in step by a collective of its own.
        return own(*args, **kwargs | {"synced_gpus": False})


def save_pretrained(model: Any, own: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Collective, unless it is given a `state_dict`. Rank 0 writes the folder of one process."""
    sharded = sharded_layers(model)
    given = inspect.signature(own).bind(*args, **kwargs).arguments.get("state_dict")
    if any(name.endswith(SHARD_KEY) for name in given or ()):
        raise ValueError(
            "state_dict holds only this rank's experts; give full_state_dict(model), or leave it "
            "out and call save_pretrained on every rank"
        )
    if given is not None or not sharded:
        own(*args, **kwargs)
        return
    placement, full = sharded[0][1], full_state_dict(model)
    with failing_together(placement.group("all")):
        if placement.position == 0:
            # transformers knows tied weights by their memory, and would write on global rank 0.
            first: dict[int, Any] = {}
            tied = {
                name: first.setdefault(id(t), full[name]) for name, t in model_state(model).items()
            }
            with changed(model, should_save_on_this_rank=bool):
                own(*args, **kwargs | {"state_dict": tied})

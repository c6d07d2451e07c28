"""A checkpoint is one ordinary file, as one process would have written it."""

import os
import re
from typing import Any

from fairseq import checkpoint_utils
from fairseq.models.ema import EMA
from fairseq.trainer import Trainer

from moe_integrations._patching import Stock, patch
from moe_integrations._toolkit.layers import SHARD_KEY
from moe_integrations._toolkit.training import (
    TensorShard,
    full_optimizer_state,
    full_state_dict,
    gathered_like,
    held_experts,
    own_optimizer_state,
    own_state_dict,
)
from moe_integrations.fairseq.config import Refused
from moe_integrations.fairseq.layer import moe_layers
from moe_integrations.fairseq.training import compresses

KEY, VERSION = "moe_integrations", 1  # Our entry in a checkpoint's extra_state.
_KEY_OF_THE_BRANCH = re.compile(r"\.moe_layer\.(gate\.wg|experts\.0)\.")

# trainer.py replaces these two after it has imported this file.
_stock_state_dict, _stock_read = Trainer.state_dict, checkpoint_utils.load_checkpoint_to_cpu


def has_our_state(trainer: Trainer) -> bool:
    """Whether it has experts, or the error feedback of a 1-bit optimizer."""
    return bool(moe_layers(trainer.get_model())) or compresses(trainer)


def has_state_on_all_ranks(trainer: Trainer) -> bool:
    return trainer.data_parallel_world_size > 1 and has_our_state(trainer)


def own_state(trainer: Trainer) -> dict[str, Any]:
    """A checkpoint's contents, with this rank's experts only."""
    state = _stock_state_dict(trainer)
    state["extra_state"][KEY] = {"version": VERSION, "ranks": trainer.data_parallel_world_size}
    return state


def trained(trainer: Trainer) -> dict[str, Any]:
    """The model's parameters by name, in the optimizer's order."""
    return {name: p for name, p in trainer.get_model().named_parameters() if p.requires_grad}


def _held_by_optimizer(trainer: Trainer) -> dict[int, TensorShard]:
    """Under --fp16 and --bf16 it has fp32 copies. The criterion's parameters come last."""
    held = held_experts(trainer.get_model())
    pairs = zip(trained(trainer).values(), trainer.optimizer.params, strict=False)
    return {id(copy): held[id(parameter)] for parameter, copy in pairs if id(parameter) in held}


def gathered_state(trainer: Trainer, _: Stock) -> dict[str, Any]:
    """Collective. Only rank 0 gets the experts."""
    state, model = own_state(trainer), trainer.get_model()
    if not has_state_on_all_ranks(trainer):
        return state
    state["model"], extra = full_state_dict(model), state["extra_state"]
    for key in ("ema", "ema_fp32_params"):
        if key in extra:
            extra[key] = gathered_like(model, extra[key])
    if "last_optimizer_state" in state:
        optimizer, held = trainer.optimizer.optimizer, _held_by_optimizer(trainer)
        state["last_optimizer_state"] |= full_optimizer_state(model, optimizer, held)
    return state


def save_file(trainer: Trainer, stock: Stock, filename: str, extra_state: Any) -> Any:
    """A rank that crashes may be the only one, so crash.pt has no other rank's experts."""
    if os.path.basename(filename) != "crash.pt":
        return stock(filename, extra_state)
    with patch(trainer, state_dict=lambda: own_state(trainer)):
        return stock(filename, extra_state)


def load_own_moments(trainer: Trainer, _: object, stock: Stock, full: Any, *overrides: Any) -> None:
    """The optimizer's `load_state_dict`, which keeps this rank's part of the `full` state."""
    optimizer, held = trainer.optimizer.optimizer, _held_by_optimizer(trainer)
    stock(own_optimizer_state(trainer.get_model(), optimizer, full, held), *overrides)


def load_own_average(ema: EMA, stock: Stock, state_dict: Any = None) -> None:
    if not (state_dict and moe_layers(ema.model)):
        stock(state_dict)
    elif all(name in state_dict for name, _ in ema.model.named_parameters()):
        stock(own_state_dict(ema.model, state_dict))
    else:  # It is a dense model's, which `ema.model` has just upcycled.
        stock(None)


def build_ema(trainer: Trainer, stock: Stock) -> None:
    """The entries that say which shard a rank holds must not be averaged."""
    stock()
    if trainer._ema is not None:
        names = trainer.get_model().state_dict()
        trainer._ema.skip_keys |= {name for name in names if name.endswith(SHARD_KEY)}


def resume_at_the_same_batch(trainer: Trainer, extra: dict[str, Any] | None) -> None:
    """The place in an epoch is counted in batches of one rank, and the ranks take them in turn."""
    if extra is not None and KEY in extra:
        batches = extra["train_iterator"]["iterations_in_epoch"] * extra[KEY]["ranks"]
        extra["train_iterator"]["iterations_in_epoch"] = batches // trainer.data_parallel_world_size


def read_one_file(path: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
    state = _stock_read(path, *args, **kwargs)
    if (version := state["extra_state"].get(KEY, {}).get("version", VERSION)) > VERSION:
        raise Refused(f"{path!r} has format {version}; upgrade moe-integrations to read it")
    if any(map(_KEY_OF_THE_BRANCH.search, state.get("model", ()))):
        raise Refused(f"{path!r} is of fairseq's moe branch; run `moe checkpoint from-fairseq`")
    return state

"""A checkpoint is one ordinary file, as one process would have written it."""

import os
import re
from typing import Any

from fairseq import checkpoint_utils
from fairseq.models.ema import EMA
from fairseq.trainer import Trainer

from moe_integrations.fairseq.config import Refused
from moe_integrations.fairseq.layer import moe_layers
from moe_integrations.fairseq.patching import Stock, compresses, has_experts, is_sharded, patch
from moe_integrations.layer.shard_state import SHARD_KEY
from moe_integrations.parallel import state as whole
from moe_integrations.parallel.attributes import changed
from moe_integrations.parallel.tensors import Held, held_experts

KEY, VERSION = "moe_integrations", 1  # Our entry in a checkpoint's extra_state.

_stock_state_dict = Trainer.state_dict


def _is_ours(trainer: Trainer, *_: Any, **__: Any) -> bool:
    return has_experts(trainer) or compresses(trainer)


def _is_spread(trainer: Trainer, *_: Any, **__: Any) -> bool:
    """Whether the other ranks have state that rank 0 lacks: experts, or error feedback."""
    return trainer.data_parallel_world_size > 1 and _is_ours(trainer)


def own_state(trainer: Trainer) -> dict[str, Any]:
    """A checkpoint's contents, with this rank's experts only."""
    state = _stock_state_dict(trainer)
    state["extra_state"][KEY] = {"version": VERSION, "ranks": trainer.data_parallel_world_size}
    return state


def trained(trainer: Trainer) -> dict[str, Any]:
    """The model's parameters by name, in the optimizer's order."""
    return {name: p for name, p in trainer.get_model().named_parameters() if p.requires_grad}


def _held_by_optimizer(trainer: Trainer) -> dict[int, Held]:
    """Under --fp16 and --bf16 it has fp32 copies. The criterion's parameters come last."""
    held = held_experts(trainer.get_model())
    pairs = zip(trained(trainer).values(), trainer.optimizer.params, strict=False)
    return {id(copy): held[id(parameter)] for parameter, copy in pairs if id(parameter) in held}


@patch(Trainer, "state_dict", when=_is_ours)
def _gather_experts(_: Stock, trainer: Trainer) -> dict[str, Any]:
    """Collective. Only rank 0 gets the experts."""
    state, model = own_state(trainer), trainer.get_model()
    if not _is_spread(trainer):
        return state
    state["model"], extra = whole.full_state_dict(model), state["extra_state"]
    for key in ("ema", "ema_fp32_params"):
        if key in extra:
            extra[key] = whole.gathered_like(model, extra[key])
    if "last_optimizer_state" in state:
        optimizer, held = trainer.optimizer.optimizer, _held_by_optimizer(trainer)
        state["last_optimizer_state"] |= whole.full_optimizer_state(model, optimizer, held)
    return state


@patch(checkpoint_utils, "save_checkpoint", when=lambda cfg, trainer, *_: _is_spread(trainer))
def _gather_before_saving(stock: Stock, cfg: Any, trainer: Trainer, *args: Any) -> Any:
    """Only rank 0 knows whether a file is due, so the others cannot wait to be asked."""
    if cfg.no_save:
        return stock(cfg, trainer, *args)
    trainer.consolidate_optimizer()
    state = trainer.state_dict()
    with changed(trainer, state_dict=lambda: state):
        return stock(cfg, trainer, *args)


@patch(Trainer, "save_checkpoint", when=_is_spread)
def _crash_alone(stock: Stock, trainer: Trainer, filename: str, extra_state: Any) -> Any:
    """A rank that crashes may be the only one, so crash.pt has no other rank's experts."""
    if os.path.basename(filename) != "crash.pt":
        return stock(trainer, filename, extra_state)
    with changed(trainer, state_dict=lambda: own_state(trainer)):
        return stock(trainer, filename, extra_state)


@patch(Trainer, "_build_optimizer", when=is_sharded)
def _load_own_optimizer_state(stock: Stock, trainer: Trainer) -> None:
    stock(trainer)
    load = trainer.optimizer.load_state_dict

    def load_own_part(full: dict[str, Any], *overrides: Any) -> None:
        optimizer, held = trainer.optimizer.optimizer, _held_by_optimizer(trainer)
        load(whole.own_optimizer_state(trainer.get_model(), optimizer, full, held), *overrides)

    trainer.optimizer.load_state_dict = load_own_part


@patch(EMA, "build_fp32_params", when=lambda ema, state_dict=None: moe_layers(ema.model))
def _load_own_average(stock: Stock, ema: EMA, state_dict: Any = None) -> None:
    stock(ema, state_dict and whole.own_state_dict(ema.model, state_dict))


@patch(Trainer, "_build_ema", when=is_sharded)
def _average_no_marks(stock: Stock, trainer: Trainer) -> None:
    stock(trainer)
    if trainer._ema is not None:
        names = trainer.get_model().state_dict()
        trainer._ema.skip_keys |= {name for name in names if name.endswith(SHARD_KEY)}


@patch(Trainer, "load_checkpoint", when=_is_ours)
def _resume_at_the_same_batch(stock: Stock, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    """The place in an epoch is counted in batches of one rank, and the ranks take them in turn."""
    extra = stock(trainer, *args, **kwargs)
    if extra is not None and KEY in extra:
        batches = extra["train_iterator"]["iterations_in_epoch"] * extra[KEY]["ranks"]
        extra["train_iterator"]["iterations_in_epoch"] = batches // trainer.data_parallel_world_size
    return extra


@patch(checkpoint_utils, "load_checkpoint_to_cpu")
def read_one_file(stock: Stock, path: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
    state = stock(path, *args, **kwargs)
    if (version := state["extra_state"].get(KEY, {}).get("version", VERSION)) > VERSION:
        raise Refused(f"{path!r} has format {version}; upgrade moe-integrations to read it")
    if any(
        re.search(r"\.moe_layer\.(gate\.wg|experts\.0)\.", key) for key in state.get("model", ())
    ):
        raise Refused(f"{path!r} is of fairseq's moe branch; run `moe checkpoint from-fairseq`")
    return state

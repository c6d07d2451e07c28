"""Replaces fairseq's functions in memory. Its files stay as they are."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from fairseq.trainer import Trainer

from moe_integrations.fairseq.layer import moe_layers

Stock = Callable[..., Any]
ONE_BIT_OPTIMIZERS = ("onebit_adam", "onebit_lamb", "zero_one_adam")


def patch(
    owner: Any, name: str, when: Callable[..., object] = lambda *_, **__: True
) -> Callable[[Stock], Stock]:
    """Decorates `replacement(stock, *arguments)`, which takes the calls that `when` accepts."""

    def install(replacement: Stock) -> Stock:
        found = getattr(owner, name)
        stock = found.fget if isinstance(found, property) else found

        @functools.wraps(stock)  # type: ignore[arg-type]
        def patched(*args: Any, **kwargs: Any) -> Any:
            call: Any = functools.partial(replacement, stock) if when(*args, **kwargs) else stock
            return call(*args, **kwargs)

        setattr(owner, name, property(patched) if isinstance(found, property) else patched)
        return patched

    return install


def has_experts(trainer: Trainer, *_: Any, **__: Any) -> bool:
    return bool(moe_layers(trainer.get_model()))


def is_sharded(trainer: Trainer, *_: Any, **__: Any) -> bool:
    return trainer.data_parallel_world_size > 1 and has_experts(trainer)


def compresses(trainer: Trainer, *_: Any, **__: Any) -> bool:
    return getattr(trainer.cfg.optimizer, "_name", None) in ONE_BIT_OPTIMIZERS


def module_with(module: ModuleType, **changes: Any) -> ModuleType:
    """A stand-in for `module`, to give to one module of fairseq."""
    stand_in = ModuleType(module.__name__)
    vars(stand_in).update(changes, __getattr__=functools.partial(getattr, module))
    return stand_in

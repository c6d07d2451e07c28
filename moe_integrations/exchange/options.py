"""The options of a layout. Every entry point and fairseq's flags take them from here."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

import torch

from moe_integrations._checks import check_choice, check_dtype, check_int
from moe_integrations.collectives.compression import EXCHANGE_DTYPES
from moe_integrations.exchange.dispatcher import Dispatcher

MAX_CHUNKS = 8
SLICE_MODES = ("auto", "model", "data")
CHANGEABLE = ("slice_mode", "chunks", "exchange_dtype", "dispatcher")  # In a layer that is sharded.

Result = TypeVar("Result")


def _option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class LayoutOptions:
    """`shard_experts` explains them. Those with a line of help can be flags."""

    expert_parallel: int | str = _option("auto", "ranks that hold different experts")
    expert_slices: int = _option(1, "ranks that share each expert")
    slice_mode: str = _option("auto", f"what travels between slices: {', '.join(SLICE_MODES)}")
    chunks: int = _option(1, "tokens travel in this many pieces")
    two_level: bool = _option(False, "a token crosses to each node once")
    ranks_per_node: int | None = _option(None, "for two levels; by default from the host names")
    exchange_dtype: str | torch.dtype | None = _option(None, "tokens travel as bf16 or fp8")
    dispatcher: type[Dispatcher] | None = None

    def __post_init__(self) -> None:
        if self.expert_parallel != "auto":
            check_int("expert_parallel", self.expert_parallel)
        check_int("expert_slices", self.expert_slices)
        check_call_options(self.chunks, self.slice_mode)
        if self.ranks_per_node is not None:
            check_int("ranks_per_node", self.ranks_per_node)
            check_choice("two_level, when ranks_per_node is given,", self.two_level, [True])
        if self.exchange_dtype is not None:
            name = check_dtype("exchange_dtype", self.exchange_dtype, EXCHANGE_DTYPES)
            object.__setattr__(self, "exchange_dtype", name)
        kind = self.dispatcher
        if kind is not None and not (isinstance(kind, type) and issubclass(kind, Dispatcher)):
            raise TypeError(f"dispatcher is {kind!r}; it must be a subclass of Dispatcher")
        if kind is not None:
            check_choice("two_level, with a dispatcher of your own,", self.two_level, [False])


def check_call_options(chunks: int | None, slice_mode: str | None) -> None:
    """The two that one call of a layer may give. None leaves the choice to the layout."""
    if chunks is not None:
        check_int("chunks", chunks, 1, MAX_CHUNKS)
    if slice_mode is not None:
        check_choice("slice_mode", slice_mode, SLICE_MODES)


def takes_layout_options(function: Callable[..., Result]) -> Callable[..., Result]:
    """Replaces the argument `options` by a keyword for each option that `function` does not name.

    `options` receives only those that the caller gives, so a default is never taken for a wish.
    """
    signature, keyword = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
    added = [
        inspect.Parameter(option.name, keyword, default=option.default, annotation=option.type)
        for option in fields(LayoutOptions)
        if option.name not in signature.parameters
    ]

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Result:
        given = {option.name: kwargs.pop(option.name) for option in added if option.name in kwargs}
        return function(*args, **kwargs, options=given)

    own = signature.parameters.values()
    shown = [new for old in own for new in (added if old.name == "options" else [old])]
    call.__annotations__ = function.__annotations__ | {new.name: new.annotation for new in added}
    call.__signature__ = signature.replace(parameters=shown)  # type: ignore[attr-defined]
    return call

"""Logged values and torchmetrics as one process would have them."""

import contextlib
import copy
import functools
import inspect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torchmetrics import Metric

from moe_backends.records import widest_dtype
from moe_integrations._patching import patch
from moe_integrations._toolkit.ranks import from_every_rank

_LOG = inspect.signature(pl.LightningModule.log)
_NOT_MERGED = ("rank_zero_only", "enable_graph", "sync_dist_group")  # These log at once.


class Entry(NamedTuple):
    """One call of `self.log`. For a torchmetrics object, `options` has its attribute's name."""

    hook: str
    name: str
    value: float | None
    dtype: torch.dtype | None
    batch_size: int
    options: dict[str, Any]


class StepLogs:
    """Holds back what a batch logs, to log it on every rank once the ranks' values are merged.

    So ranks may log different names, or nothing, and Lightning itself has nothing to reduce.
    """

    def __init__(self, module: pl.LightningModule) -> None:
        self._module, self._log = module, module.log
        self._metric_names = {id(m): name for name, m in _metrics_in(module).items()}
        self._held: list[tuple[str, dict[str, Any]]] = []
        self.rows: int | None = None  # Of the batch that is running, or None between batches.

    def log(self, *arguments: Any, **keywords: Any) -> None:
        """Stands in for `LightningModule.log`."""
        options = dict(_LOG.bind(None, *arguments, **keywords).arguments)
        value, hook = options["value"], self._module._current_fx_name
        is_number = value.numel() == 1 if torch.is_tensor(value) else isinstance(value, int | float)
        can_merge = is_number or id(value) in self._metric_names
        if self.rows is None or not hook or not can_merge or any(map(options.get, _NOT_MERGED)):
            if not (self.rows == 0 and options.get("rank_zero_only")):  # A filler has no rows.
                self._log(*arguments, **keywords)
            return
        del options["self"]
        if is_number:
            number = torch.as_tensor(value).detach().clone()
            wide = widest_dtype(self._module.device)
            options["value"] = number if number.is_floating_point() else number.to(wide)
        self._held.append((hook, options))

    def take(self) -> list[Entry]:
        """What this rank has logged since the last time."""
        held, self._held = self._held, []
        return [self._entry(hook, options) for hook, options in held]

    def _entry(self, hook: str, options: dict[str, Any]) -> Entry:
        name, value = options.pop("name"), options.pop("value")
        batch_size = options.pop("batch_size", None)
        batch_size = int(self.rows or 0 if batch_size is None else batch_size)
        if isinstance(value, Metric):
            options["metric_attribute"] = self._metric_names[id(value)]
            return Entry(hook, name, None, None, batch_size, options)
        if callable(reduction := options.get("reduce_fx")):
            options["reduce_fx"] = reduction.__name__
        return Entry(hook, name, value.item(), value.dtype, batch_size, options)

    def publish(self, entries_by_rank: list[list[Entry]]) -> None:
        """Logs the merged entries. Every rank is given the same ones."""
        by_hook: dict[str, dict[Any, list[Entry]]] = defaultdict(lambda: defaultdict(list))
        for entries in entries_by_rank:
            seen = Counter[Any]()
            for entry in entries:
                seen[entry[:2]] += 1
                by_hook[entry.hook][entry.name, seen[entry[:2]]].append(entry)
        for hook, by_name in by_hook.items():
            with patch(self._module, _current_fx_name=hook):
                for entries in by_name.values():
                    self._log_merged(entries)

    def _log_merged(self, entries: list[Entry]) -> None:
        first, batch_size = entries[0], sum(entry.batch_size for entry in entries)
        if first.value is None:
            metric: Any = self._module.get_submodule(first.options["metric_attribute"])
            self._log(first.name, metric, batch_size=batch_size, **first.options)
            return
        values: list[Any] = [entry.value for entry in entries]
        reductions = {"sum": sum, "max": max, "min": min}
        if reduce := reductions.get(first.options.get("reduce_fx", "").lower()):
            value = reduce(values)  # type: ignore[operator]
        else:
            pairs = zip(values, entries, strict=True)
            value = sum(v * e.batch_size / batch_size for v, e in pairs if e.batch_size)
        merged = torch.tensor(value, dtype=first.dtype, device=self._module.device)
        # This pair of options makes Lightning take the value as reduced already.
        reduced: dict[str, Any] = first.options | {"sync_dist": True, "rank_zero_only": True}
        self._log(first.name, merged, batch_size=batch_size, **reduced)


def _metrics_in(module: nn.Module) -> dict[str, Metric]:
    return {name: child for name, child in module.named_modules() if isinstance(child, Metric)}


@contextlib.contextmanager
def metrics_unchanged(module: nn.Module) -> Iterator[None]:
    """Inside, every torchmetrics object works on a copy of its state."""
    with contextlib.ExitStack() as stack:
        for metric in _metrics_in(module).values():
            state: dict[str, Any] = {
                name: value.clone() if isinstance(value, Tensor) else copy.copy(value)
                for name, value in metric.metric_state.items()
            }
            state |= {"_update_count": metric.update_count, "_computed": None}
            stack.enter_context(patch(metric, **state))
        yield
    for metric in _metrics_in(module).values():
        metric._forward_cache = None
        metric._computed = None  # Or only the ranks with real batches would synchronise again.


@contextlib.contextmanager
def metrics_of_any_ranks(
    module: nn.Module, group: ProcessGroup, before: Callable[[], None]
) -> Iterator[None]:
    """Inside, a metric's whole state travels at once.

    torchmetrics itself gathers list states an entry at a time, which unequal ranks get wrong.
    """

    def sync(metric: Any, *_: Any, **__: Any) -> None:
        before()
        states = from_every_rank(move_data_to_device(metric.metric_state, "cpu"), group)
        for name, reduce in metric._reductions.items():
            values = move_data_to_device([state[name] for state in states], metric.device)
            is_list = isinstance(values[0], list)
            joined = list(itertools.chain(*values)) if is_list else torch.stack(values)
            setattr(metric, name, reduce(joined) if reduce and len(joined) else joined)

    with contextlib.ExitStack() as stack:
        for metric in _metrics_in(module).values():
            stock = type(metric)._sync_dist is Metric._sync_dist
            if stock and metric.dist_sync_fn is None and metric.process_group is None:
                stack.enter_context(patch(metric, _sync_dist=_ForThisRun(sync, metric)))
        yield


class _ForThisRun(functools.partial[None]):
    """A method of one metric. A copy or a pickle of the metric gets torchmetrics' own again."""

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (Metric._sync_dist, *self.args)

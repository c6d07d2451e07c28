"""Logged values and torchmetrics as one process would have them."""

import contextlib
import copy
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torchmetrics import Metric

from moe_integrations.collectives.groups import from_every_rank
from moe_integrations.parallel.attributes import changed

_LOG = inspect.signature(pl.LightningModule.log)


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
        self._metric_names = {
            id(m): name for name, m in module.named_modules() if isinstance(m, Metric)
        }
        self._held: list[tuple[str, dict[str, Any]]] = []
        self.rows: int | None = None  # Of the batch that is running, or None between batches.

    def log(self, *arguments: Any, **keywords: Any) -> None:
        """Stands in for `LightningModule.log`."""
        options = dict(_LOG.bind(None, *arguments, **keywords).arguments)
        value, hook = options["value"], self._module._current_fx_name
        is_number = isinstance(value, int | float) or (
            isinstance(value, Tensor) and value.numel() == 1
        )
        as_it_is = any(
            options.get(key) for key in ("rank_zero_only", "enable_graph", "sync_dist_group")
        )
        if (
            self.rows is None
            or not hook
            or as_it_is
            or not (is_number or id(value) in self._metric_names)
        ):
            self._log(*arguments, **keywords)
            return
        del options["self"]
        if is_number:
            number = torch.as_tensor(value).detach().clone()
            options["value"] = number if number.is_floating_point() else number.double()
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
            with changed(self._module, _current_fx_name=hook):
                for entries in by_name.values():
                    self._log_merged(entries)

    def _log_merged(self, entries: list[Entry]) -> None:
        first, batch_size = entries[0], sum(entry.batch_size for entry in entries)
        if first.value is None:
            metric: Any = self._module.get_submodule(first.options["metric_attribute"])
            self._log(first.name, metric, batch_size=batch_size, **first.options)
            return
        values: list[Any] = [entry.value for entry in entries]
        if reduce := {"sum": sum, "max": max, "min": min}.get(
            first.options.get("reduce_fx", "").lower()
        ):
            value = reduce(values)  # type: ignore[operator]
        else:
            pairs = zip(values, entries, strict=True)
            value = sum(v * e.batch_size / batch_size for v, e in pairs if e.batch_size)
        merged = torch.tensor(value, dtype=first.dtype, device=self._module.device)
        # This pair of options makes Lightning take the value as reduced already.
        reduced: dict[str, Any] = first.options | {"sync_dist": True, "rank_zero_only": True}
        self._log(first.name, merged, batch_size=batch_size, **reduced)


def _metrics_in(module: nn.Module) -> list[Metric]:
    return [child for child in module.modules() if isinstance(child, Metric)]


@contextlib.contextmanager
def metrics_unchanged(module: nn.Module) -> Iterator[None]:
    """Inside, every torchmetrics object works on a copy of its state."""
    with contextlib.ExitStack() as stack:
        for metric in _metrics_in(module):
            state = {
                name: value.clone() if isinstance(value, Tensor) else copy.copy(value)
                for name, value in metric.metric_state.items()
            }
            stack.enter_context(
                changed(metric, **state, _update_count=metric.update_count, _computed=None)
            )
        yield
    for metric in _metrics_in(module):
        metric._computed = None  # Or only the ranks with real batches would synchronise again.


@contextlib.contextmanager
def metrics_of_any_ranks(
    module: nn.Module, group: ProcessGroup, before: Callable[[], None]
) -> Iterator[None]:
    """Inside, torchmetrics synchronises even if a rank has no samples, where it would abort."""

    def gather(tensor: Tensor, **_: Any) -> list[Tensor]:
        before()
        tensors = from_every_rank(tensor.cpu(), group)
        return [theirs.to(tensor.device) for theirs in tensors if theirs.numel()] or [tensor]

    with contextlib.ExitStack() as stack:
        for metric in _metrics_in(module):
            if metric.dist_sync_fn is None and metric.process_group is None:
                stack.enter_context(changed(metric, dist_sync_fn=_Uncopied(gather)))
        yield


class _Uncopied:
    """A function that a copy of its owner does without, so that the owner can be pickled."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._function(*arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

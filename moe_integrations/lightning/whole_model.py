"""Where Lightning would take one rank's part for the whole model."""

import contextlib
from typing import Any

from lightning.pytorch.callbacks import ModelSummary
from lightning.pytorch.core import saving

from moe_integrations._patching import Around, Stock, patch
from moe_integrations._toolkit import storage
from moe_integrations._toolkit.training import whole_sizes


def _load_file_or_folder(stock: Stock, path: Any, *args: Any, **kwargs: Any) -> Any:
    """For `load_from_checkpoint`. The weights of a sharded checkpoint come whole, on the CPU."""
    if not _is_folder(path):
        return stock(path, *args, **kwargs)
    stored = storage.Stored(path)
    return stored.manifest["extra"] | {"state_dict": stored.weights()}


def _is_folder(path: Any) -> bool:
    if hasattr(path, "read") or str(path).startswith(("http://", "https://")):
        return False
    return storage.Location.of(path).is_dir()


def counting_all_experts(trainer: Any) -> contextlib.ExitStack:
    """Inside, the summary of the model has the parameters of one process."""
    summaries = [c for c in trainer.callbacks if isinstance(c, ModelSummary) and c._max_depth]
    return patch(*summaries, on_fit_start=Around(_summarise))


def _summarise(callback: ModelSummary, stock: Stock, trainer: Any, module: Any) -> None:
    summary = callback._summary(trainer, module)  # It may call the model, and counts only later.
    with patch(callback, _summary=lambda *_: summary), contextlib.ExitStack() as sizes:
        for parameter, size in whole_sizes(module).items():
            sizes.enter_context(patch(parameter, numel=lambda size=size: size))
        stock(trainer, module)


patch(saving, pl_load=Around(_load_file_or_folder))

"""The tensors in a model's files: which parameter each goes to, and which are a rank's own."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import core_model_loading as loading

from moe_integrations._toolkit.layers import Shard


@contextlib.contextmanager
def opened(files: list[str] | None, open_file: Callable[..., Any]) -> Iterator[dict[str, Any]]:
    """Every stored tensor by its key. One is read when it is indexed."""
    if not files or not all(file.endswith(".safetensors") for file in files):
        raise ValueError(
            f"The weights are in {files}; they must be safetensors files. Load the model with "
            "transformers, and call shard_experts or quantize_experts"
        )
    with contextlib.ExitStack() as stack:
        each = [stack.enter_context(open_file(file, "pt")) for file in files]
        yield {key: file.get_slice(key) for file in each for key in file.keys()}  # noqa: SIM118


def sources_of(
    model: Any, stored: dict[str, Any], transforms: list[Any]
) -> dict[tuple[str, str | None], list[str]]:
    """The stored keys, in order, by the parameter that they go to and the pattern they match."""
    renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]
    state, prefix, sources = model.state_dict(), model.base_model_prefix, defaultdict(list)
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, state)
        sources[(key, None) if key in state and name not in state else (name, pattern)].append(key)
    return sources


def keep_own(stored: dict[str, Any], keys: list[str], own: Shard, total: int) -> None:
    """Leaves the `own` experts of `keys`, in their slots: one stack of all, or a key for each."""
    if len(keys) % total == 0:  # One list may fill several parameters, one after the other.
        tensors = [stored.pop(key) for key in keys]
        for first in range(0, len(keys), total):
            stored |= {keys[first + slot]: tensors[first + e] for slot, e in enumerate(own.experts)}
    elif len(keys) == 1 and stored[keys[0]].get_shape()[0] == total:
        runs = [stored[keys[0]][experts] for experts, _ in own.runs()]
        stored[keys[0]] = runs[0] if len(runs) == 1 else torch.cat(runs)
    else:
        raise ValueError(
            f"The files hold {len(keys)} tensors like {keys[0]}, of shape "
            f"{stored[keys[0]].get_shape()}; the model has {total} experts"
        )

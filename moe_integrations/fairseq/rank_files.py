"""--moe-per-rank-checkpoints: NAME-rank-N.pt holds the dense weights and rank N's experts.

The layout that wrote them reads a file on each rank. Anything else joins them as it reads.
"""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from typing import Any

import torch
from fairseq import checkpoint_utils
from fairseq.file_io import PathManager
from fairseq.trainer import Trainer
from omegaconf import OmegaConf

from moe_integrations._patching import Stock, patch
from moe_integrations._toolkit.layers import SHARD_KEY, Shard, ShardSpec
from moe_integrations._toolkit.ranks import from_every_rank
from moe_integrations._toolkit.training import held_experts
from moe_integrations.fairseq.checkpoints import KEY, own_state, read_one_file, trained
from moe_integrations.fairseq.compat import load_plain_data
from moe_integrations.fairseq.config import Refused
from moe_integrations.fairseq.layer import config_of, moe_layers
from moe_integrations.fairseq.training import is_sharded

_RANK = re.compile(r"-rank-\d+(?=\.pt$)")


def are_wanted(trainer: Trainer) -> bool:
    return is_sharded(trainer) and config_of(trainer.get_model()).moe_per_rank_checkpoints


def own_file_state(trainer: Trainer) -> dict[str, Any]:
    state = own_state(trainer)
    state["extra_state"][KEY]["shards"] = _describe_shards(trainer)
    return state


def saving_own_file(cfg: Any, trainer: Trainer) -> contextlib.ExitStack:
    """For a `with` block, in which every rank saves under a name of its own."""
    os.makedirs(cfg.save_dir, exist_ok=True)
    suffix = f"{trainer.checkpoint_suffix}-rank-{trainer.data_parallel_rank}"
    kind = type(trainer)  # Both names are properties, which only the class can replace.
    return patch(kind, checkpoint_suffix=suffix, should_save_checkpoint_on_current_rank=True)


def _describe_shards(trainer: Trainer) -> dict[str, Any]:
    model: Any = trainer.get_model()
    held = held_experts(model)
    if len({layer.expert_map for layer in moe_layers(model)}) > 1:
        raise Refused("--moe-per-rank-checkpoints cannot be used once experts have moved")
    sharded = {name: held[id(p)] for name, p in model.named_parameters() if id(p) in held}
    return {
        "parts": [shard.marker for shard in moe_layers(model)[0].expert_map.shards],
        "cuts": {n: dataclasses.astuple(how.known_spec(n)) for n, how in sharded.items()},
        "trained": list(trained(trainer)),
    }


def resume_from_the_later_kind(stock: Stock, cfg: Any, trainer: Trainer, **kwargs: Any) -> Any:
    """Takes the one file or the ranks' files, so that a run may change the flag or its size."""
    name = cfg.restore_file
    path = os.path.join(cfg.save_dir, name) if name == "checkpoint_last.pt" else name
    stem = path.removesuffix(".pt") + trainer.checkpoint_suffix
    found = {s: f for s in ("", "-rank-0") if PathManager.isfile(f := f"{stem}{s}.pt")}
    if "-rank-0" not in found or not moe_layers(trainer.get_model()):
        return stock(cfg, trainer, **kwargs)
    later = max(found, key=lambda s: _peek(found[s])["extra_state"]["previous_training_time"])
    if path == name and not trainer.checkpoint_suffix:  # fairseq would add it to every ".pt".
        return stock(OmegaConf.merge(cfg, {"restore_file": found[later]}), trainer, **kwargs)
    with patch(type(trainer), checkpoint_suffix=trainer.checkpoint_suffix + later):
        return stock(cfg, trainer, **kwargs)


@contextlib.contextmanager
def reading_own_file(trainer: Trainer, filename: str) -> Iterator[str]:
    """Collective. Yields the file to load: this rank's own, if this layout wrote `filename`."""
    ours = {}
    if is_sharded(trainer) and _RANK.search(filename) and PathManager.isfile(filename):
        ours = _peek(filename)["extra_state"].get(KEY, {})
    size = trainer.data_parallel_world_size
    if ours.get("ranks") != size or ours.get("shards") != _describe_shards(trainer):
        yield filename
        return
    own = _files(filename, size)[trainer.data_parallel_rank]
    _require_one_update(filename, from_every_rank(_updates(_peek(own)), None))
    trainer.cfg.checkpoint.load_checkpoint_on_all_dp_ranks = True
    with patch(checkpoint_utils, load_checkpoint_to_cpu=read_one_file):
        yield own


def read_and_join(path: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Reads any checkpoint. Given one rank's file, it adds the experts of the other files."""
    state = read_one_file(path, *args, **kwargs)
    if (shards := state["extra_state"].get(KEY, {}).pop("shards", None)) is None:
        return state
    states = [_peek(file) for file in _files(path, len(shards["parts"]))]
    _require_one_update(path, [_updates(one) for one in (state, *states)])
    pieces = [_expert_tensors(one, shards) for one in states]
    for (table, key, spec), *theirs in zip(_expert_tensors(state, shards), *pieces, strict=True):
        parts = [Shard.from_marker(marker, spec.shape[0]) for marker in shards["parts"]]
        table[key] = spec.join(torch.cat([held[key].flatten() for held, *_ in theirs]), parts)
    for weights in _weight_tables(state):
        for name in [name for name in weights if name.endswith(SHARD_KEY)]:
            del weights[name]
    return state


def _weight_tables(state: dict[str, Any]) -> list[dict[str, Any]]:
    extra = state["extra_state"]
    return [state["model"], *(extra[key] for key in ("ema", "ema_fp32_params") if key in extra)]


def _expert_tensors(
    state: dict[str, Any], shards: dict[str, Any]
) -> list[tuple[Any, str, ShardSpec]]:
    """Each as the dict that holds it, its key there, and its cut."""
    specs = {name: ShardSpec(*fields) for name, fields in shards["cuts"].items()}
    found = [(table, name, spec) for table in _weight_tables(state) for name, spec in specs.items()]
    moments = state.get("last_optimizer_state", {}).get("state", {})
    for index, name in enumerate(shards["trained"]):
        entries = moments.get(index, {}) if name in specs else {}
        found += [(entries, k, specs[name]) for k, v in entries.items() if getattr(v, "ndim", 0)]
    return found


def _files(path: str, count: int) -> list[str]:
    files = [_RANK.sub(f"-rank-{rank}", path) for rank in range(count)]
    if not _RANK.search(path):
        raise Refused(f"{path!r} holds one rank's experts; its name must end in -rank-N.pt")
    if missing := [file for file in files if not PathManager.isfile(file)]:
        raise Refused(f"{missing[0]!r} is missing; the checkpoint needs {count} ranks' files")
    return files


def _peek(path: str) -> dict[str, Any]:
    """Reads a tensor only when it is used."""
    return load_plain_data(PathManager.get_local_path(path), map_location="cpu", mmap=True)


def _updates(state: dict[str, Any]) -> int:
    return state["optimizer_history"][-1]["num_updates"]


def _require_one_update(path: str, updates: list[int]) -> None:
    if len(set(updates)) > 1:
        raise Refused(
            f"the ranks' files of {path!r} are from the updates {sorted(set(updates))}; a save "
            "was cut short, so use an earlier checkpoint"
        )

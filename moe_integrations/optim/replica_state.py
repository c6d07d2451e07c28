"""State that differs between replicas, in a state dict.

Replica r of W stores such a tensor as "name@r/W", in its parameter's shape. So the replicas' dicts
merge without a clash, and a checkpoint cuts and joins these entries like any other.
"""

import re
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moe_integrations.collectives.groups import device_of
from moe_integrations.collectives.one_bit import inherited_shares
from moe_integrations.optim.bucket import Bucket, Replicas

Entries = dict[str, Any]
ERRORS = ("worker_error", "server_error")
_KEY = re.compile(r"(\w+)@(\d+)/(\d+)")


def _key(name: str, rank: int, size: int) -> str:
    return f"{name}@{rank}/{size}"


def own_entries(bucket: Bucket, differing: Collection[str]) -> list[Entries]:
    """Each slot's state and errors. The entries called `differing` are this replica's own."""
    states = [dict(slot.state) for slot in bucket.slots]
    for name, error in zip(ERRORS, bucket.errors() or (), strict=False):
        for state, part in zip(states, bucket.split(error), strict=True):
            state[name] = part
    _, rank, size = bucket.replicas
    own = {name: _key(name, rank, size) for name in (*differing, *ERRORS)}
    return [{own.get(name, name): value for name, value in state.items()} for state in states]


def gathered(entries: Entries, replicas: Replicas) -> Entries:
    """Collective. Replica 0 gets the others' entries too, on its CPU."""
    entries, (group, rank, size) = dict(entries), replicas
    for key in sorted(entries) if size > 1 else ():
        if match := _KEY.fullmatch(key):
            own = entries[key].to(device_of(group, entries[key].device.type)).contiguous()
            every = [torch.empty_like(own) for _ in range(size)] if rank == 0 else None
            dist.gather(own, every, group=group, group_dst=0)
            entries |= {_key(match[1], r, size): t.cpu() for r, t in enumerate(every or ())}
    return entries


def is_needed(key: str, replicas: Replicas) -> bool:
    match = _KEY.fullmatch(key)
    return not match or int(match[2]) in inherited_shares(*replicas[1:], int(match[3]))


def inherited(entries: Entries, replicas: Replicas, device: torch.device) -> Entries:
    """This replica's state, in new tensors, from entries of any number of replicas."""
    state, sizes = {}, {}
    for key, value in entries.items():
        if match := _KEY.fullmatch(key):
            sizes[match[1]] = int(match[3])
        else:
            state[key] = value.to(device, copy=True) if isinstance(value, Tensor) else value
    for name, old_size in sizes.items():
        shares = inherited_shares(replicas.rank, replicas.size, old_size)
        weights = {_key(name, rank, old_size): share for rank, share in shares.items()}
        if missing := [key for key in weights if key not in entries]:
            raise ValueError(
                f"state_dict lacks {missing[0]!r}, which replica {replicas.rank} of "
                f"{replicas.size} needs. Load each rank's own, or save with gathered_state_dict() "
                "or save_checkpoint"
            )
        # Server errors add up over the replicas, where all else is averaged.
        factor = old_size / replicas.size if name == "server_error" else 1
        terms = (factor * share * entries[key].to(device) for key, share in weights.items())
        state[name] = sum(terms)
    return state


def lend_errors(bucket: Bucket) -> None:
    """Puts copies of the bucket's errors in the slots' states."""
    for name, error in zip(ERRORS, bucket.errors() or (), strict=False):
        for slot, part in zip(bucket.slots, bucket.split(error), strict=True):
            slot.state[name] = part


def take_errors(bucket: Bucket) -> None:
    """Moves the errors that `inherited` or `lend_errors` left in the states into the bucket."""
    if any(ERRORS[0] in slot.state for slot in bucket.slots):
        worker, server = (torch.zeros_like(bucket.flat) for _ in ERRORS)
        for name, flat in zip(ERRORS, (worker, server), strict=True):
            for slot, part in zip(bucket.slots, bucket.split(flat), strict=True):
                part.copy_(slot.state.pop(name, part))
        bucket.set_errors(worker, server)

"""The net under code that takes a shard for the whole: experts must differ, and copies agree.

A look reads every weight and waits for the device, so only the passes 1, 2, 4, 8... take one.
"""

import functools
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.parametrize import ParametrizationList

from moe_backends._torch import comm_hooks_of, ddp_parameters, hooks_of
from moe_integrations.collectives.dtensors import is_dtensor, local
from moe_integrations.collectives.groups import failing_together, from_every_rank
from moe_integrations.collectives.half import half_hook
from moe_integrations.experts.builtin import has_values
from moe_integrations.layer.base import ShardableLayer, layers_in
from moe_integrations.parallel.facts import require_same_trained
from moe_integrations.parallel.gradients import follower_of
from moe_integrations.parallel.tensors import held_experts, require_plain_experts

_IF_MEANT = "If it is meant, call moe_integrations.skip_weight_checks(model)"
_PASSES_TO_PART = 8  # By then, experts that started equal have met different tokens.
_PIECE = 2**20  # A sum copies its terms to int64, so a tensor goes in pieces.
_FEWEST_PIECES = 4  # A single sum would now and then be the same for different weights.
_INTEGERS = {1: torch.uint8, 2: torch.int16}


def skip_weight_checks(model: nn.Module) -> None:
    """For a sharded model whose experts are made equal, or whose copies differ, on purpose.

    Call it on every rank. The ranks then no longer compare their weights in training.
    """
    for layer in layers_in(model, ShardableLayer).values():
        layer.checks_weights = False


class ExpertWatch:
    """Raises if ranks that hold different experts have come to hold the same weights.

    Weights that were the same when they were sharded or loaded, as after upcycling, may stay so.
    """

    def __init__(self) -> None:
        self.passes = 0
        self.given: dict[str, int] = {}
        self._loading: set[str] = set()

    def follow_loads(self, layer: ShardableLayer) -> None:
        """From now on it trusts each weight that `load_state_dict` gives the layer's experts."""
        here = layer.local_modules()
        for name, module in layer.bare_experts.named_modules():
            if module in here:
                module.register_load_state_dict_pre_hook(self._before_load)
                module.register_load_state_dict_post_hook(functools.partial(self._after_load, name))

    def trust(self, weights: dict[str, Tensor]) -> None:
        weights = {name: p for name, p in weights.items() if p.numel() and has_values(p)}
        self.given |= zip(weights, fingerprints(weights.values()), strict=True)

    def _before_load(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        self._loading = {name for name, _ in module.named_parameters() if prefix + name in state}

    def _after_load(self, path: str, module: nn.Module, _: object) -> None:
        loaded = ((n, p) for n, p in module.named_parameters() if n in self._loading)
        self.trust({f"{path}.{name}" if path else name: p for name, p in loaded})

    def __call__(self, layer: Any) -> None:
        """Collective of the exchange, in each call with gradients."""
        self.passes += layer.checks_weights
        if not layer.checks_weights or self.passes.bit_count() != 1:
            return
        group = layer.placement.group("exchange")
        with failing_together(group):
            _require_independent_experts(layer)
            varied = {name: p for name, p in _weights(layer).items() if not _is_uniform(local(p))}
            prints = zip(varied, fingerprints(varied.values()), strict=True)
            own = {now: (name, self.given.get(name)) for name, now in prints}
        holders: dict[int, tuple[int, int | None]] = {}
        ranks = layer.placement.members("exchange")
        for rank, theirs in zip(ranks, from_every_rank(own, group), strict=True):
            for now, (name, given) in theirs.items():
                first, first_given = holders.setdefault(now, (rank, given))
                if first != rank and (given is None or given != first_given):
                    raise ValueError(
                        f"experts.{name} has become the same on ranks {first} and {rank}, which "
                        "hold different experts. Something has broadcast or averaged it, or drawn "
                        "it from one seed. Do that before sharding, or load the weights with "
                        f"load_state_dict. {_IF_MEANT}"
                    )
                if first != rank and now != given and self.passes >= _PASSES_TO_PART:
                    warnings.warn(
                        f"experts.{name} has changed in the same way on ranks {first} and {rank}, "
                        "which hold different experts. Unless they are idle, something averages "
                        "their gradients.",
                        stacklevel=2,
                    )


def trust_experts(model: nn.Module) -> None:
    """Says that the sharded experts have just been given their weights."""
    for layer in layers_in(model, ShardableLayer).values():
        if isinstance(watch := getattr(layer.exchange, "watch", None), ExpertWatch):
            watch.trust(_weights(layer))


def _weights(layer: ShardableLayer) -> dict[str, Tensor]:
    named = layer.bare_experts.named_parameters()
    return {name: p for name, p in named if name in layer.specs and p.numel() and has_values(p)}


def _is_uniform(weight: Tensor) -> bool:
    """Whether it is alike in all experts here, like a bias of zeros. Then it may be anywhere."""
    if weight.ndim and len(weight) > 1:
        return torch.equal(weight[0], weight[-1])
    return not weight.numel() or bool(weight.amin() == weight.amax())


def _require_independent_experts(layer: ShardableLayer) -> None:
    lists = [m for m in layer.experts.modules() if isinstance(m, ParametrizationList)]
    packages = {type(step).__module__.partition(".")[0] for steps in lists for step in steps}
    if not packages or packages & {"torch", "peft"}:
        require_plain_experts(layer, layer.specs)
    else:  # The user's own may be element-wise, and is then right.
        warnings.warn(
            "The experts are reparametrised after sharding. That sees only this rank's part of "
            "the weights, so it equals one process only if it is element-wise.",
            stacklevel=2,
        )
    if any(isinstance(m, nn.SyncBatchNorm) for m in nn.ModuleList(layer.local_modules()).modules()):
        raise ValueError(
            "The experts hold a SyncBatchNorm, which would mix the statistics of different "
            "experts; leave them out of the conversion"
        )


class _CopyWatch:
    """A forward hook of DDP. It comes after the pass, so that a layer's own errors come first."""

    passes = 0

    def __call__(self, ddp: DistributedDataParallel, *_: object) -> None:
        if torch.compiler.is_compiling():
            torch.compiler.disable(self.__call__)(ddp)
        elif torch.is_grad_enabled() and ddp.require_backward_grad_sync:
            self.passes += 1
            if self.passes.bit_count() == 1:
                self._look(ddp)

    def _look(self, ddp: DistributedDataParallel) -> None:
        if not all(layer.checks_weights for layer in layers_in(ddp, ShardableLayer).values()):
            return
        names = {id(parameter): name for name, parameter in ddp.module.named_parameters()}
        for module in ddp.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
                names.pop(id(module.weight), None)  # Each rank rescales the rows that it looks up.
        for wrapper in filter(None, (ddp, follower_of(ddp))):
            if wrapper.process_group.size() > 1:
                weights = {names[id(p)]: p for p in ddp_parameters(wrapper) if id(p) in names}
                _require_copies(wrapper, weights)


def watch_copies(ddp: DistributedDataParallel) -> None:
    """From now on `ddp` raises if the weights that it or the experts' replicas average differ."""
    if not any(isinstance(hook, _CopyWatch) for hook in hooks_of(ddp)):
        ddp.register_forward_hook(_CopyWatch())


def _require_copies(ddp: DistributedDataParallel, weights: dict[str, Any]) -> None:
    """Collective."""
    trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
    own = dict(zip(trained, fingerprints(trained.values()), strict=True))
    ranks = dist.get_process_group_ranks(ddp.process_group)
    prints = dict(zip(ranks, from_every_rank(own, ddp.process_group), strict=True))
    if not ddp.find_unused_parameters:
        require_same_trained(prints)
    if any(hook is not half_hook for hook in comm_hooks_of(ddp)):
        return  # It may leave the copies apart on purpose.
    for name in weights:
        holders = {theirs[name]: rank for rank, theirs in prints.items() if name in theirs}
        if len(holders) > 1:
            raise ValueError(
                f"{name} differs between ranks {sorted(holders.values())[:2]}, which should hold "
                "copies. Something has changed it by one rank's values. For one, torch's "
                "clip_grad_norm_ sees only this rank's experts; use that of moe_integrations. "
                f"{_IF_MEANT}"
            )


def fingerprints(tensors: Iterable[Tensor]) -> list[int]:
    """A hash of the bits that this rank holds of each tensor. It waits for the device."""
    return [hash(tuple(sums.tolist())) for sums in list(map(_sums, tensors))]


def find_wrong_weight(model: nn.Module, with_experts: bool) -> str | None:
    """Collective. Describes a parameter whose copies differ, or whose experts are all the same."""
    held, own = held_experts(model), {}
    for name, p in model.named_parameters():
        if not is_dtensor(p) and p.numel() and (with_experts or id(p) not in held):
            # Zeros have no fingerprint, since a bias may well be zero in every expert.
            shard = held[id(p)].shard.marker if id(p) in held else None
            own[name] = shard, fingerprints([p])[0] if p.any() else None
    found: dict[str, set[Any]] = defaultdict(set)
    for theirs in from_every_rank(own, None):
        for name, pair in theirs.items():
            found[name].add(pair)
    for name, pairs in found.items():
        shards, prints = map(set, zip(*pairs, strict=True))
        if len(pairs) > len(shards):
            return f"{name} differs between ranks that should hold copies"
        if len(shards) > 1 and len(prints) == 1 and None not in prints:
            return f"{name} is the same on ranks that should hold different experts"
    return None


def _sums(tensor: Tensor) -> Tensor:
    bits = local(tensor).flatten().view(_INTEGERS.get(tensor.element_size(), torch.int32))
    pieces = bits.tensor_split(max(len(bits) // _PIECE, _FEWEST_PIECES))
    return torch.stack([piece.sum() for piece in pieces])

"""Tutel's layer: its arguments, parameters and conventions, on our parts."""

import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moe_backends.records import sum_dtype
from moe_integrations._checks import check_choice, check_int, check_number
from moe_integrations._toolkit import layers as toolkit
from moe_integrations._toolkit.layers import (
    MAX_CHUNKS,
    Exchange,
    ExpertLayer,
    Handshake,
    LayoutOptions,
    Routing,
    ShardSpec,
    autocast,
    autocast_dtype,
    chance_of_choice,
    check_call_options,
    seats,
    top_scores,
    with_noise,
)
from moe_integrations._toolkit.ranks import (
    Placement,
    from_every_rank,
    local_size,
    node_size,
    require_same,
    size_of,
)
from moe_integrations._toolkit.training import GradientSync, refuse_mixed_experts
from moe_integrations.tutel import options
from moe_integrations.tutel.dispatch import local_loss, seat_limit
from moe_integrations.tutel.experts import FusedExpertsNetwork, PaddedExperts, takes_tokens

__all__ = ["MOELayer", "moe_layer"]

_layer_numbers = itertools.count()
_IGNORED_VARIABLES = ("BATCH_PRIO", "CAP_FACTOR", "SKIP_A2A", "SKIP_EXPERT", "SKIP_MOE")


class MOELayer(ExpertLayer):
    """Tutel's `moe_layer`; docs/tutel.md lists the arguments.

    As in Tutel, it builds only this rank's experts, an expert's gradient is the sum over ranks, and
    `l_aux` is this rank's own. Over several ranks, building and calling it are collectives.
    """

    _num_global_experts: Tensor
    skip_moe = False  # If a program sets it, the layer returns its input.

    def __init__(
        self,
        gate_type: Any,
        model_dim: int,
        experts: Any = None,
        scan_expert_func: Callable[[str, nn.Parameter], object] | None = None,
        result_func: Callable[[Tensor], Any] | None = None,
        group: ProcessGroup | None = None,
        seeds: Sequence[int | None] | None = None,
        a2a_ffn_overlap_degree: int = 1,
        is_postscore: bool = True,
        batch_prioritized_routing: bool = False,
        normalize_gate: bool = True,
        is_gshard_loss: bool = True,
        parallel_type: str = "adaptive:1",
        use_2dh: bool = False,
        *,
        fp32_gate: bool | None = None,
        pad_samples: bool | None = None,  # Nothing is ever padded.
    ) -> None:
        count, ranks = options.experts_per_rank(experts), size_of(group)
        local, slices = options.local_and_slices(count, ranks)
        super().__init__(model_dim, local * ranks // slices, not is_postscore, "auto")
        check_int("model_dim", model_dim)
        check_int("a2a_ffn_overlap_degree", a2a_ffn_overlap_degree)
        for name in filter(os.environ.get, _IGNORED_VARIABLES):
            warnings.warn(f"{name} has no effect here; use the layer's arguments", stacklevel=2)
        self.num_local_experts, self.sharded_count, self.world_size = local, slices, ranks
        self.result_func, self.a2a_ffn_overlap_degree = result_func, a2a_ffn_overlap_degree
        self.normalize_gate = normalize_gate
        self.batch_prioritized_routing = batch_prioritized_routing
        self.is_gshard_loss, self.use_2dh = is_gshard_loss, use_2dh
        self._slice_mode = options.slice_mode_of(parallel_type)
        self.adaptive_degree, self.megablocks_size = 1, 0  # What custom experts are run with.
        self._group, self._token_shape = group, torch.Size([model_dim])
        self.l_aux: Tensor | None = None
        self.register_buffer("_num_global_experts", torch.tensor(self.num_experts))

        gate_seed, expert_seed, last_seed = (*(seeds or ()), None, None, None)[:3]
        options.reseed(expert_seed)
        self.experts = options.build_experts(experts, model_dim, local, slices)
        for name, parameter in self.experts.named_parameters():
            if scan_expert_func is not None:
                scan_expert_func(name, parameter)
            parameter._tutel_expert = True  # type: ignore[attr-defined]
        self.gates: Any = options.build_gates(
            gate_type, model_dim, self.num_experts, gate_seed, fp32_gate
        )
        options.reseed(last_seed)
        if not is_gshard_loss and not all(gate.gate_noise > 0 for gate in self.gates):
            raise ValueError(
                "is_gshard_loss is False, which needs a gate_noise above 0 in each gate"
            )
        if ranks > 1:
            self._spread_over(self.group)
        self.register_load_state_dict_pre_hook(MOELayer._accept_state)

    @staticmethod
    def global_expert_count(
        num_local_experts: int | float, group: ProcessGroup | None = None
    ) -> int:
        local, slices = options.local_and_slices(num_local_experts, size_of(group))
        return local * size_of(group) // slices

    @property
    def num_global_experts(self) -> int:
        return self.num_experts

    @property
    def valid_rs(self) -> list[int]:
        """The values that Tutel allows for `adaptive_r`."""
        return [0, *(r for r in range(1, self.sharded_count + 1) if self.sharded_count % r == 0)]

    @property
    def is_postscore(self) -> bool:
        return not self.weigh_input

    @is_postscore.setter
    def is_postscore(self, value: bool) -> None:
        self.weigh_input = not value

    @property
    def group(self) -> Any:
        if self.placement is not None:
            return self.placement.group("exchange")
        return self._group or dist.group.WORLD

    def get_parameter_iterator(self, param_type: str) -> Iterator[tuple[str, nn.Parameter]]:
        check_choice("param_type", param_type, ["gate", "local_experts"])
        return (self.gates if param_type == "gate" else self.experts).named_parameters()

    def forward(
        self,
        input: Tensor,
        gate_index: int = 0,
        capacity_factor: float | None = None,
        top_k: int | None = None,
        a2a_ffn_overlap_degree: int | None = None,
        reserve_dims: int = 1,
        inequivalent_tokens: bool = False,
        adaptive_r: int | None = None,
        megablocks_size: int = 0,
    ) -> Any:
        """input [..., D] -> [..., D_out], with `l_aux`. Options last for this call only."""
        if self.skip_moe:
            input.l_aux = None  # type: ignore[attr-defined]
            return input if self.result_func is None else self.result_func(input)
        try:
            x = self._tokens(input, reserve_dims)
            check_int("gate_index", gate_index, -len(self.gates), len(self.gates) - 1)
            gate, degree = (
                self.gates[gate_index],
                a2a_ffn_overlap_degree or self.a2a_ffn_overlap_degree,
            )
            factor = gate.capacity_factor if capacity_factor is None else capacity_factor
            check_number("capacity_factor", factor)
            mode = (
                self._slice_mode
                if adaptive_r is None
                else options.slice_mode_of(f"adaptive:{adaptive_r}")
            )
            if not (isinstance(self.experts, FusedExpertsNetwork) and takes_tokens(self.experts)):
                mode = "data"  # The others compute with whole experts.
            check_call_options(chunks := min(degree, MAX_CHUNKS), mode)
            routing = self._route(gate, x, min(top_k or gate.top_k, self.num_experts))
        except (ValueError, TypeError):
            self.report_error()
            raise
        ids = routing.ids
        self.dispatch_count = toolkit.count(ids.view(1, -1), self.num_experts)[0]
        if factor != 0:
            uneven = inequivalent_tokens and self.exchange
            tokens = uneven.most_tokens(x) if uneven else len(x)
            alignment = self._alignment(degree, megablocks_size)
            limit = seat_limit(factor, ids.shape[1], tokens, self.num_experts, alignment)
            priority = top_scores(routing) if self.batch_prioritized_routing else None
            ids = ids.where(seats(ids, self.num_experts, priority, self.backend) < limit, -1)

        y = self.mix(x, ids, routing.weights, chunks=chunks, slice_mode=mode)
        y = y.view(*input.shape[:-1], y.shape[1] // self._token_shape[:-1].numel()).to(input.dtype)
        loss = "gshard" if self.is_gshard_loss else "load_importance"
        self.l_aux = y.l_aux = local_loss(loss, routing, self.num_experts)  # type: ignore[attr-defined]
        return y if self.result_func is None else self.result_func(y)

    def _tokens(self, input: Tensor, reserve_dims: int) -> Tensor:
        check_int("reserve_dims", reserve_dims)
        self._token_shape = input.shape[-reserve_dims:]
        if input.ndim <= reserve_dims or self._token_shape.numel() != self.model_dim:
            raise ValueError(
                f"input has shape {list(input.shape)}; its last {reserve_dims} dimensions must "
                f"hold {self.model_dim} values, and follow at least one more"
            )
        x = input.reshape(-1, self.model_dim)
        if autocast_dtype(x.device) is not None:
            return autocast(x)
        return x.to(next(self.experts.parameters(), x).dtype)

    def _route(self, gate: Any, x: Tensor, k: int) -> Routing:
        logits = gate(x)
        logits = logits.to(sum_dtype(logits.dtype))
        noise = gate.gate_noise / self.num_experts
        noisy = with_noise(logits, noise if self.training else 0)
        probs = noisy.softmax(1)
        ids, weights = toolkit.route(probs, k, normalize=self.normalize_gate and k > 1)
        # Tutel compares probabilities with a logit here, and its programs are tuned to that.
        load = None if self.is_gshard_loss else chance_of_choice(logits.softmax(1), noisy, k, noise)
        return Routing(ids, weights, probs, logits, load)

    def _alignment(self, degree: int, megablocks_size: int) -> int:
        blocks_apply = self.num_local_experts > 1 and self.world_size == 1
        block = max(megablocks_size, 1) if blocks_apply and not torch.is_grad_enabled() else 1
        alignment = math.ceil(self.sharded_count * degree / block) * block
        return alignment if alignment <= 256 else math.ceil(alignment / 128) * 128

    def local_modules(self) -> list[nn.Module]:
        """A list holds only this rank's experts."""
        return list(self.experts) if isinstance(self.experts, nn.ModuleList) else [self.experts]

    def _callee(self) -> nn.Module | list[nn.Module]:
        def run(slots: Tensor) -> Tensor:
            return self.experts(slots.unflatten(2, self._token_shape), self)

        ours = isinstance(self.experts, nn.ModuleList) or takes_tokens(self.experts)
        return super()._callee() if ours else PaddedExperts(self.experts, run)

    def _spread_over(self, group: ProcessGroup) -> None:
        ranks, slices = tuple(dist.get_process_group_ranks(group)), self.sharded_count
        shapes = {name: tuple(p.shape) for name, p in self.experts.named_parameters()}
        theirs = from_every_rank((next(_layer_numbers), (self.num_experts, shapes)), group)
        require_same(
            "the experts", {rank: facts for rank, (_, facts) in zip(ranks, theirs, strict=True)}
        )
        node = int(os.environ.get("LOCAL_SIZE", 0)) or local_size() or len(ranks)
        two_levels = node_size((), len(ranks), slices, node) if self.use_2dh else None
        placement = Placement(ranks, dist.get_rank(), len(ranks) // slices, slices, 1, two_levels)
        placement.adopt("exchange", group)
        placement.adopt("all", group)
        placement.make_groups()

        stacked = slices == 1 and not isinstance(self.experts, nn.ModuleList)
        specs = {
            name: ShardSpec((shape[0] * len(ranks), *shape[1:]))
            for name, shape in shapes.items()
            if stacked and shape and not name.startswith("activation_fn.")
        }
        scale = GradientSync.expert_scale(placement, "sum")
        self.connect(Exchange(Handshake(placement), LayoutOptions(), scale, theirs[0][0]), specs)
        self._group = None  # Looked up from now on, so that the layer can be copied.
        self.register_forward_pre_hook(refuse_mixed_experts)

    def _accept_state(self, state: dict[str, Any], prefix: str, *_: object) -> None:
        """Older files lack the count and have biases of [L, 1, H]. Full tensors are cut."""
        saved = int(state.setdefault(f"{prefix}_num_global_experts", self._num_global_experts))
        if saved != self.num_experts:
            raise ValueError(
                f"{prefix}_num_global_experts is {saved} in the state dict; "
                f"this layer has {self.num_experts}"
            )
        state[f"{prefix}_num_global_experts"] = torch.tensor(saved)
        for name, parameter in self.experts.named_parameters():
            if (tensor := state.get(key := f"{prefix}experts.{name}")) is None:
                continue
            if tensor.squeeze().shape == parameter.squeeze().shape:
                state[key] = tensor.reshape(parameter.shape)
            elif name in self.specs and tensor.shape == self.specs[name].shape:
                state[key] = self.specs[name].take(tensor.detach(), self.shard)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"l_aux": None}  # A graph cannot be copied.

    def extra_repr(self) -> str:
        return f"num_global_experts={self.num_experts}, world_size={self.world_size}"


moe_layer = MOELayer

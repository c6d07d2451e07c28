"""What the three optimizers share: their ranks, the frame of a step, and their state dict."""

import contextlib
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from moe_backends._torch import ddp_parameters, hooks_of, leave_scaling_to
from moe_backends.records import sum_dtype
from moe_integrations.optim import options, replica_state
from moe_integrations.optim.bucket import ALONE, Bucket, Kind, Replicas, Spread, replicas_of
from moe_integrations.parallel.gradients import follower_of
from moe_integrations.parallel.guards import experts_that_differ
from moe_integrations.parallel.state import parameters_of
from moe_integrations.parallel.tensors import TensorShard, held_experts
from moe_integrations.parallel.uneven import group_of

_LARGEST_NORM = 1e15  # Above this, the squares that make a scale could overflow.


class CompressedOptimizer(Optimizer):
    """A subclass says which steps are exact, and how a step moves the weights.

    Attributes:
        skipped_steps: how many steps met a gradient that was not finite.
    """

    _format: str  # Its name and version in a state dict.

    def __init__(self, arguments: dict[str, Any]) -> None:
        """`arguments` are those of a subclass's constructor, by name."""
        model, group = arguments["model"], arguments["group"]
        options.check_process_group("group", group)
        self._group, self.skipped_steps = group, 0
        self._given_replicas: dict[Tensor, Replicas] = {}
        self._model: nn.Module | None = None
        self._takeover: Takeover | None = None
        self._spread: Spread | None = None
        self._placed: set[int] = set()  # The ids of the experts that `_spread` knows to be such.
        self._ranks_agree = False
        super().__init__(arguments["params"], options.defaults_among(arguments))
        if model is not None:
            self._attach(model)

    @property
    def steps(self) -> int:
        """How many steps have been taken, those that were skipped aside."""
        return self.param_groups[0]["steps"]

    @property
    def replicas_agree(self) -> bool:
        """False only between two synchronisations of `ZeroOneAdam`."""
        return True

    def _is_exact(self, step: int) -> bool:
        """Whether this step, counted from 1, has the exact mean of the gradients."""
        return step <= self.param_groups[0]["freeze_step"]

    def _leaves_averaging_to_ddp(self) -> bool:
        return self._is_exact(self.steps + 1)

    def _entries_that_differ(self) -> tuple[str, ...]:
        """The names of the state that is not the same on all replicas."""
        return ()

    def _update(self, spread: Spread, step: int) -> None:
        """Collective. Moves the weights, given the gradients on the wire."""
        raise NotImplementedError

    # Ranks and parameters

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """`"replicas"` may name the process group that holds copies of these, or None for none."""
        if self.param_groups and self.steps:
            raise ValueError("A group cannot join after the first step: it would miss the warm-up")
        group = {name: value for name, value in param_group.items() if name != "replicas"}
        options.check_process_group("replicas", replicas := param_group.get("replicas"))
        super().add_param_group(group | {"format": self._format, "steps": 0})
        options.check_group(group := self.param_groups.pop(), self.defaults)
        self.param_groups.append(group)
        if "replicas" in param_group:
            self._place(group["params"], replicas)
        self._spread = None

    def _place(self, parameters: list[Tensor], replicas: ProcessGroup | None) -> None:
        given = ALONE if replicas is None else Replicas.of(replicas)
        self._given_replicas |= dict.fromkeys(parameters, given)

    def _attach(self, model: nn.Module) -> None:
        """From now on it knows the experts of `model`, and takes over from its DDP wrapper."""
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}; it must be an nn.Module")
        ddp = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
        if ddp is not None:
            self._takeover = Takeover(ddp, self, parameters_of(self))
            self._group = self._group or group_of(model) or ddp.process_group
        self._model = model
        self._direct_ddp()

    def _direct_ddp(self) -> None:
        if self._takeover is not None:
            self._takeover.stop(not self._leaves_averaging_to_ddp())

    def _ranks(self) -> Replicas:
        return Replicas.of(self._group or (None if self._model is None else group_of(self._model)))

    def _held_experts(self) -> dict[int, TensorShard]:
        return {} if self._model is None else held_experts(self._model)

    def _replicas(self) -> dict[Tensor, Replicas]:
        held, ranks = self._held_experts(), self._ranks()
        replicas = {p: replicas_of(held.get(id(p)), ranks) for p in parameters_of(self)}
        return replicas | self._given_replicas

    def _laid_out(self) -> Spread:
        """The buffers are made on first use, so the model may still be sharded or moved."""
        if self._spread is None:
            replicas, members = self._replicas(), defaultdict(list)
            in_ddp = set() if self._takeover is None else self._takeover.parameters
            for group in self.param_groups:
                for p in (p for p in group["params"] if p.requires_grad or self.state.get(p)):
                    kind = Kind(replicas[p], id(p) in in_ddp, p.device, sum_dtype(p.dtype))
                    members[kind].append((p, group, self.state[p]))
            if not members:
                raise ValueError("params holds no tensor that requires a gradient")
            self._spread = Spread([Bucket(*item) for item in members.items()], self._ranks())
            self._placed = {*self._held_experts(), *map(id, self._given_replicas)}
            self._ranks_agree = False
        return self._spread

    # A step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collective. If any rank has a gradient that is not finite, no rank changes anything."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            spread, step = self._checked(), self.steps + 1
            for bucket in spread.buckets:
                bucket.load_gradients(getattr(self, "grad_scale", None))  # From GradScaler.
                if self._is_exact(step):
                    bucket.average_exactly(self._leaves_averaging_to_ddp())
            if self._clip_unless_overflowed(spread):
                if self._is_exact(step):
                    spread.forget_variance()
                else:
                    spread.measure_variance()
                self._update(spread, step)
                for group in self.param_groups:
                    group["steps"] = step
                self._direct_ddp()
        return loss

    def _checked(self) -> Spread:
        """Refuses bad gradients. Before a run's first step, the ranks also meet and compare."""
        spread = self._laid_out()
        for parameter in parameters_of(self):
            if parameter.grad is None:
                continue
            if parameter.grad.layout != torch.strided:
                raise TypeError("A gradient is sparse; make it dense, as with sparse=False")
            if parameter.requires_grad and not self.state.get(parameter):
                raise ValueError("A parameter was frozen at the first step, and cannot join later")
        if not self._ranks_agree:
            unknown = experts_that_differ() - self._placed
            if any(id(slot.parameter) in unknown for slot in spread.slots):
                raise ValueError(
                    "params holds sharded experts, which would be mixed; give model= that holds "
                    "them, and shard it before you load the optimizer's state"
                )
            group = self.param_groups[0]
            shared = [name for name in ("format", "steps", *options.SHARED) if name in group]
            spread.require_agreement({name: group[name] for name in shared})
            for bucket in spread.buckets:
                if not (self.steps or bucket.in_ddp):
                    bucket.broadcast_weights()
            self._ranks_agree = True
        return spread

    def _clip_unless_overflowed(self, spread: Spread) -> bool:
        norm, noticed = spread.gradient_norm(bool(getattr(self, "found_inf", False)))
        if 0 < noticed < spread.ranks.size and spread.shards:
            warnings.warn(
                "GradScaler lowers the loss scale on some ranks only, and sharded experts will "
                "mix gradients of different scales; use torch's ShardedGradScaler",
                stacklevel=2,
            )
        if noticed or not norm < _LARGEST_NORM:
            if not hasattr(self, "found_inf"):
                warnings.warn("Skipping a step, because a gradient overflowed", stacklevel=2)
            self.skipped_steps += 1
            return False
        if 0 < (limit := self.param_groups[0]["max_grad_norm"]) < norm + 1e-6:
            for bucket in spread.buckets:
                bucket.flat.mul_(limit / (norm + 1e-6))
        return True

    # State

    @contextlib.contextmanager
    def _all_in_state(self) -> Iterator[None]:
        """For `rebalance_experts`: inside, `state` holds the error feedback too, to be changed."""
        buckets = self._spread.buckets if self._spread else []
        for bucket in buckets:
            replica_state.lend_errors(bucket)
        try:
            yield
        finally:
            for bucket in buckets:
                replica_state.take_errors(bucket)

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, error feedback included. It is not a collective."""
        saved = super().state_dict()
        index = {parameter: i for i, parameter in enumerate(parameters_of(self))}
        saved["state"] = {}
        for bucket in self._spread.buckets if self._spread else ():
            entries = replica_state.own_entries(bucket, self._entries_that_differ())
            for slot, own in zip(bucket.slots, entries, strict=True):
                if slot.wire.numel():
                    saved["state"][index[slot.parameter]] = own
        return saved

    def gathered_state_dict(self) -> dict[str, Any]:
        """Collective. On the first replica, `state_dict()` with what all replicas keep.

        Any rank can load that, in a group of any size.
        """
        saved, replicas = self.state_dict(), list(self._replicas().values())
        state = {i: replica_state.gathered(own, replicas[i]) for i, own in saved["state"].items()}
        return saved | {"state": state}

    def _entry_filter(self) -> Callable[[Tensor, str], bool]:
        """For `load_checkpoint`: whether this rank needs a parameter's entry."""
        replicas = self._replicas()
        return lambda parameter, key: replica_state.is_needed(key, replicas[parameter])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this rank's own state dict, or a gathered one."""
        groups = state_dict["param_groups"]
        if (found := groups[0].get("format")) != self._format:
            raise ValueError(f"state_dict has the format {found!r}; it must be {self._format!r}")
        saved, states = (state_dict["state"].get(i, {}) for g in groups for i in g["params"]), {}
        for (parameter, replicas), entries in zip(self._replicas().items(), saved, strict=False):
            state = states[parameter] = replica_state.inherited(entries, replicas, parameter.device)
            if state and state["exp_avg"].shape != parameter.shape:
                raise ValueError(
                    f"state_dict has the shape {list(state['exp_avg'].shape)} for a parameter of "
                    f"shape {list(parameter.shape)}; load_checkpoint fits it to any layout"
                )
        # torch would round the state to the dtype of the parameters.
        super().load_state_dict(state_dict | {"state": {}})
        for parameter, state in states.items():
            for name, value in state.items():
                dtype = sum_dtype(parameter.dtype)
                self.state[parameter][name] = value.to(dtype) if torch.is_tensor(value) else value
        self._spread = None
        for bucket in self._laid_out().buckets if self.state else ():
            replica_state.take_errors(bucket)
        self._direct_ddp()


def replicas_agree(optimizers: Iterable[Optimizer]) -> bool:
    """Whether copies of a weight should now be the same on all ranks."""
    return all(o.replicas_agree for o in optimizers if isinstance(o, CompressedOptimizer))


class Takeover:
    """Stops `ddp` from averaging the gradients that an optimizer averages itself.

    It is a forward pre-hook, for as long as the optimizer lives and no other takes over.

    Attributes:
        parameters: the ids of those whose gradients DDP averages unless it is stopped.
    """

    def __init__(
        self, ddp: DistributedDataParallel, optimizer: Optimizer, trained: Sequence[Tensor]
    ) -> None:
        wrappers = filter(None, (ddp, follower_of(ddp)))
        self.parameters = {id(p) for w in wrappers for p in ddp_parameters(w) if p.requires_grad}
        left_out = self.parameters - set(map(id, trained))
        if names := [name for name, p in ddp.module.named_parameters() if id(p) in left_out]:
            raise ValueError(
                f"params lacks {names[0]}, whose gradient would no longer be averaged once the "
                "optimizer stops DDP; give it every parameter of model that trains"
            )
        for hook in hooks_of(ddp):
            if isinstance(hook, Takeover):
                hook._release()
        self._ddp = weakref.ref(ddp)  # The model may refer to the optimizer, and keep it alive.
        self.stopped = False
        self._handle = ddp.register_forward_pre_hook(self)
        self._release: Any = weakref.finalize(optimizer, self._hand_back)

    def stop(self, stopped: bool) -> None:
        if stopped != self.stopped and self._release.alive and (ddp := self._ddp()) is not None:
            ddp.require_backward_grad_sync = not stopped
        self.stopped = stopped

    def __call__(self, ddp: DistributedDataParallel, _: object) -> None:
        if self.stopped:  # Leaving no_sync, or a manual step in Lightning, turns it on again.
            ddp.require_backward_grad_sync = False

    def _hand_back(self) -> None:
        if self.stopped and (ddp := self._ddp()) is not None:
            ddp.require_backward_grad_sync = True
        self._handle.remove()


leave_scaling_to(CompressedOptimizer, True)  # A rank that overflowed must still meet the others.

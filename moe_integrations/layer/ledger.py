"""Carries a layer's auxiliary loss from forward to backward, without holding a graph.

Forward books the loss's value here, and ties the loss itself to the layer's output. In backward
the tie asks the ledger for the loss's gradient, which `add_aux_loss` has put there by then. So the
gradient follows any scaling of the total loss, and survives activation checkpointing.
"""

import functools
import itertools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_backends._torch import in_backward, in_reentrant_first_pass
from moe_integrations.routing.balance import Sums

_ledgers: "weakref.WeakValueDictionary[int, Ledger]" = weakref.WeakValueDictionary()
_numbers = itertools.count()

CALLS_WITHOUT_A_STEP = 1000  # After so many, the user has forgotten `balance_on_step`.


class Ledger:
    """One layer's books. A copy of a layer starts with empty ones."""

    def __init__(self, follows_steps: bool) -> None:
        number = next(_numbers)
        _ledgers[number] = self
        # Compiled code finds the ledger by this tensor. A number would be compiled in.
        with torch.inference_mode(False):
            self.handle = torch.tensor(number, device="cpu")
        self.follows_steps = follows_steps
        self._last: tuple[Sums, Tensor | None] | None = None
        self.gradient: Tensor | None = None  # Set for the length of a backward pass.
        self.ties_passed = 0
        # Gives what a trainer will multiply this rank's whole loss by.
        self.later_weight: Callable[[], float] | None = None
        self.step_sums: dict[int, Tensor] = {}  # By router, since the last optimizer step;
        self.earlier_sums: dict[int, Tensor] = {}  # and as the last backward pass left them.
        self._value: Tensor | None = None
        self._ties, self._calls_in_step, self._doubtful, self._warned = 0, 0, False, False

    def __reduce__(self) -> tuple[Any, ...]:
        return Ledger, (self.follows_steps,)

    @property
    def last(self) -> tuple[Tensor, Tensor | None] | None:
        """The last call's packed sums, and the earlier load that its balance loss counted."""
        return self._last and (self._last[0].packed(), self._last[1])

    def note(self, sums: Sums, earlier_load: Tensor | None) -> None:
        """Keeps a call's statistics, which must have no graph."""
        self._last = sums, earlier_load

    def book(
        self,
        value: Tensor,
        sums: Sums,
        earlier_load: Tensor | None,
        router: int,
        training: bool,
        with_grad: bool,
        tied: bool,
    ) -> None:
        """Books one call. A repeat by activation checkpointing books nothing."""
        if in_backward():
            return
        self.note(sums, earlier_load)
        if not (with_grad or in_reentrant_first_pass()):
            return
        # Inside a reentrant checkpoint, torch hides whether gradients were on. In evaluation mode
        # they seldom were, so such calls are forgotten when a certain one follows.
        doubtful = not with_grad and not training
        if self._doubtful and not doubtful:
            self._value = None
        self._doubtful = doubtful and (self._doubtful or self._value is None)
        self._value = value if self._value is None else self._value + value
        self._ties += tied
        if training and self.follows_steps:
            self._count_for_step(sums.packed(), router)

    def _count_for_step(self, sums: Tensor, router: int) -> None:
        self.step_sums[router] = self.step_sums.get(router, 0) + sums
        self._calls_in_step += 1
        if self._calls_in_step == CALLS_WITHOUT_A_STEP:
            warnings.warn(
                "An MoE layer balances by optimizer step, but has seen none in "
                f"{CALLS_WITHOUT_A_STEP} calls. Call balance_on_step(model, optimizer) once.",
                stacklevel=2,
            )

    def close(self) -> tuple[Tensor | None, int]:
        """The sum of the values booked since the last call of this, and how many are tied."""
        closed, self._value, self._ties = (self._value, self._ties), None, 0
        return closed

    def end_backward(self) -> None:
        self.gradient, self.earlier_sums = None, dict(self.step_sums)

    def end_step(self) -> dict[int, Tensor]:
        sums, self.step_sums, self.earlier_sums, self._calls_in_step = self.step_sums, {}, {}, 0
        return sums

    def gradient_on(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """What backward gives the auxiliary loss of each call: a scalar."""
        if self.gradient is not None:
            self.ties_passed += 1
            # A blocking copy from the host would wait for all that the device has yet to do.
            return self.gradient.to(device, dtype, non_blocking=self.gradient.is_cpu, copy=True)
        if not self._warned:
            for ledger in list(_ledgers.values()):  # One warning for the model, not one a layer.
                ledger._warned |= ledger is self or ledger._value is not None
            warnings.warn(
                "This backward pass leaves out the auxiliary loss of an MoE layer. Use "
                "add_aux_loss(model, loss).backward(), or set balance_weight and z_weight to 0.",
                stacklevel=2,
            )
        return torch.zeros((), dtype=dtype, device=device)

    def earlier_load(self, sums: Sums, router: int) -> Tensor:
        """The load [E] of this step's earlier micro-batches."""
        like = sums.detached().packed()
        if torch.compiler.is_compiling():
            return Sums.unpack(_earlier(like, self.handle, router)).load
        return Sums.unpack(self.earlier_sums.get(router, torch.zeros_like(like))).load

    def tie(
        self,
        y: Tensor,
        value: Tensor,
        sums: Sums,
        earlier_load: Tensor | None,
        router: int,
        training: bool,
    ) -> Tensor:
        """Books a call, and returns y with the auxiliary loss `value` tied to it."""
        entry = earlier_load, router, training, torch.is_grad_enabled(), value.requires_grad
        if torch.compiler.is_compiling():
            unique = torch.empty(0)  # The compiler merges equal calls, but never two of `empty`.
            return y + _book(self.handle, value, sums.packed().detach(), *entry, unique).to(y.dtype)
        self.book(value.detach(), sums.detached(), *entry)
        return _Tie.apply(y, value, self) if value.requires_grad else y


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, value: Tensor, ledger: Ledger) -> Tensor:
        ctx.ledger, ctx.dtype = ledger, value.dtype
        return y.detach()  # Neither a copy nor a view, which callers could not change in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.ledger.gradient_on(grad.device, ctx.dtype), None


# Compiled code must reach the ledger when it runs, not when it is traced: hence opaque operators.
# A CUDA graph would replay what they read from Python, so the compiler must leave them out of it.
_opaque = functools.partial(
    torch.library.custom_op, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)


@_opaque("moe_integrations::book")
def _book(
    handle: Tensor,
    value: Tensor,
    sums: Tensor,
    earlier_load: Tensor | None,
    router: int,
    training: bool,
    with_grad: bool,
    tied: bool,
    unique: Tensor,
) -> Tensor:
    """Returns a zero to add to the output, which keeps this call in the graph."""
    # The compiler reuses buffers.
    earlier_load = None if earlier_load is None else earlier_load.clone()
    kept = value.detach().clone(), Sums.unpack(sums.clone()), earlier_load
    _ledgers[int(handle)].book(*kept, router, training, with_grad, tied)
    return torch.zeros_like(value)


@_opaque("moe_integrations::aux_gradient")
def _aux_gradient(grad: Tensor, handle: Tensor) -> Tensor:
    return _ledgers[int(handle)].gradient_on(grad.device, grad.dtype)


@_opaque("moe_integrations::earlier_sums")
def _earlier(sums: Tensor, handle: Tensor, router: int) -> Tensor:
    return _ledgers[int(handle)].earlier_sums.get(router, torch.zeros_like(sums)).clone()


_book.register_fake(lambda handle, value, *_: torch.empty_like(value))
_aux_gradient.register_fake(lambda grad, _: torch.empty_like(grad))
_earlier.register_fake(lambda sums, *_: torch.empty_like(sums))
_book.register_autograd(
    lambda ctx, grad: (None, _aux_gradient(grad, *ctx.saved_tensors), *[None] * 7),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)

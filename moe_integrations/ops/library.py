"""Makes backend methods into `torch.library` operators, which compile and export as one node."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_backends import standard
from moe_backends._torch import autocast_off, exporting, in_forward_mode, is_observed, spelt_out
from moe_backends.registry import cached_select


class Operator:
    """Registers `body` as `moe_integrations::<its name>`. Autocast is off inside it.

    Callers give a backend's name, and `body` gets that backend for its first argument's device.
    Exported programs refer to an operator's name and parameters, so those must not change.
    """

    def __init__(self, body: Callable[..., Any]) -> None:
        self.body, self.name, self.differentiable = body, body.__name__.lstrip("_"), False
        types = body.__annotations__
        self.backend_at = list(types).index("backend") if "backend" in types else None
        body.__annotations__ = types | {"backend": str}
        schema = torch.library.infer_schema(body, mutates_args=())
        self.registered = self.with_autograd = torch.library.custom_op(
            f"moe_integrations::{self.name}", self._dispatched, mutates_args=(), schema=schema
        )
        self.register_fake = self.registered.register_fake

    def __call__(self, *arguments: Any) -> Any:
        tensors = [value for value in arguments if isinstance(value, Tensor)]
        if torch.compiler.is_compiling() or is_observed(tensors):
            call = self._standard if spelt_out(self.differentiable) else self.registered
            return call(*arguments)
        # Nothing needs the dispatcher, which costs more than a small kernel.
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return self.with_autograd(*arguments)
        return self._run(None, *arguments)

    def _run(self, ctx: Any, *arguments: Any) -> Any:
        """Runs the body. Given a `ctx`, this is the forward of an autograd function."""
        given = list(arguments)
        if at := self.backend_at:
            given[at] = cached_select(given[0].device, given[at])
        with autocast_off():
            output = self.body(*given)
        if ctx is not None:
            self.setup_context(ctx, arguments, output)
        return output

    def _dispatched(self, *arguments: Any) -> Any:
        if self.differentiable and in_forward_mode():  # torch would give zeros.
            raise NotImplementedError("an exported layer has no forward mode; use the layer itself")
        return self._run(None, *arguments)

    def _standard(self, *arguments: Any) -> Any:
        if at := self.backend_at:
            return self.body(*arguments[:at], standard, *arguments[at + 1 :])
        return getattr(standard, self.name)(*arguments)

    def register_autograd(self, backward: Any, setup_context: Callable[..., None]) -> None:
        self.registered.register_autograd(backward, setup_context=setup_context)
        methods = {"forward": staticmethod(self._run), "backward": staticmethod(backward)}
        function: Any = type(f"moe_integrations::{self.name}", (torch.autograd.Function,), methods)
        self.differentiable, self.setup_context = True, setup_context
        self.with_autograd = function.apply


def saving(start: int, stop: int, kept: int | None = None, constant: int | None = None) -> Any:
    """A `setup_context` that saves `inputs[start:stop]`, and keeps the later ones in `ctx.rest`.

    Of several outputs, it saves the one at `kept` too, and the one at `constant` has no gradient.
    """

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[start:stop], *([] if kept is None else [output[kept]]))
        ctx.rest = inputs[stop:]
        if constant is not None:
            ctx.mark_non_differentiable(output[constant])
            ctx.set_materialize_grads(False)  # Autograd would fill zeros for each unused output.

    return save


def needs_backward(*inputs: Tensor | None) -> bool:
    """An exported program may be trained, whatever the mode it was traced in."""
    wanted = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    return wanted or exporting() or torch.jit.is_tracing()


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype that autocast asks for on `device`, or None if it is off."""
    kind = device.type
    on = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if on else None


def autocast(tensor: Tensor) -> Tensor:
    """`tensor` as autocast would hand it to a matrix product."""
    dtype = autocast_dtype(tensor.device)
    return tensor if dtype is None or tensor.dtype == torch.float64 else tensor.to(dtype)

"""Shows the routing of a transformers model to `routing_stats` and `record_routing`."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from moe_integrations._toolkit.layers import RoutedLayer
from moe_integrations.huggingface.experts import is_experts
from moe_integrations.huggingface.last_call import last_call_of
from moe_integrations.huggingface.layer import IMPLEMENTATION, layer_of


def routed_experts(model: nn.Module, name: str, module: nn.Module) -> RoutedLayer | None:
    return _RoutedExperts(model, name, module) if is_experts(module) else None


class _RoutedExperts:
    """An experts module, which is called with the choice of a router that is not ours."""

    def __init__(self, model: nn.Module, name: str, experts: Any) -> None:
        self.model, self.name, self.experts = model, name, experts
        layer = layer_of(experts)
        self.num_experts: int = len(experts.down_proj) if layer is None else layer.num_experts

    @property
    def top_k(self) -> int:
        return 0 if (last := last_call_of(self.experts)) is None else last.ids.shape[-1]

    def stats(self) -> dict[str, Any] | None:
        if (name := self.experts.config._experts_implementation) != IMPLEMENTATION:
            warnings.warn(
                f"experts_implementation is {name!r}, which keeps no routing statistics. Call "
                f"model.set_experts_implementation({IMPLEMENTATION!r}).",
                stacklevel=2,
            )
            return None
        if (last := last_call_of(self.experts)) is None:
            return None
        tokens, counts = last.tokens_and_counts(self.num_experts)
        return {"tokens": tokens, "counts": counts, "drops": torch.zeros_like(tokens), "losses": {}}

    def recording(self, take: Callable[[Tensor], None]) -> contextlib.AbstractContextManager[Any]:
        def hook(_: nn.Module, *call: Any) -> None:
            take(self._ids_in(*call))

        return self.experts.register_forward_pre_hook(hook, with_kwargs=True)

    @contextlib.contextmanager
    def replaying(self, next_ids: Callable[[], Tensor]) -> Iterator[None]:
        """The router's own `topk` returns the ids, so that it weighs them by its own rule."""
        choosing, due = contextlib.ExitStack(), list[Tensor]()

        def before_block(*_: object) -> None:
            due[:] = [next_ids()]
            choosing.enter_context(_Chosen(due[0], self.num_experts))

        def before_experts(_: nn.Module, *call: Any) -> None:
            choosing.close()
            ids = self._ids_in(*call)
            if not due or not torch.equal(ids.sort().values, due.pop().to(ids).sort().values):
                raise ValueError(
                    f"{self.name} did not get the replayed ids. They must have a row for each of "
                    f"its {len(ids)} tokens, and its router must choose with topk"
                )

        # PEFT's wrappers stand between the block and its experts.
        block = self.model.get_submodule(self.name.replace(".base_layer", "").rpartition(".")[0])
        with (
            block.register_forward_pre_hook(before_block),
            block.register_forward_hook(lambda *_: choosing.close(), always_call=True),
            self.experts.register_forward_pre_hook(before_experts, with_kwargs=True),
        ):
            yield

    def _ids_in(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Models name the argument differently. Their "no expert" is E."""
        tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        ids = next(tensor for tensor in tensors if not tensor.is_floating_point()).long()
        return ids.masked_fill(ids >= self.num_experts, -1).reshape(-1, ids.shape[-1])


class _Chosen(TorchFunctionMode):
    """Inside, the top k of scores [T, E] are those of `ids` [T, k]."""

    def __init__(self, ids: Tensor, num_experts: int) -> None:
        self.ids, self.num_experts = ids, num_experts

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk):
            return result
        scores, (tokens, k) = args[0] if args else kwargs["input"], self.ids.shape
        fits = scores.shape[-1] == self.num_experts and result.indices.shape[-1] == k
        if not fits or result.indices.numel() != tokens * k:
            return result
        ids = self.ids.to(result.indices).view_as(result.indices).clamp(min=0)
        return type(result)((scores.gather(-1, ids), ids))

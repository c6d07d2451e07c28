"""Routers: logits, then noise, scores, a choice and its weights."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from moe_backends import Gates
from moe_backends._torch import Float32Buffers, spelt_out
from moe_backends.gating import normalized
from moe_integrations._checks import check_backend, check_choice, check_int, check_number
from moe_integrations.ops.gate import gate, precise_linear
from moe_integrations.ops.tokens import checked_ids
from moe_integrations.routing.choice import TopK
from moe_integrations.routing.record import Routing


class Router(Float32Buffers):
    """Scores tokens by x Wᵀ, in at least fp32. A subclass may override `logits`.

    Args:
        scores: "softmax" or "sigmoid" of the logits.
        choice: `TopK()`, `GroupLimited(...)` or `ExpertChoice()`.
        normalize: divide a token's weights by their sum. None does when k > 1.
        scale: multiplies the weights last (DeepSeek's route scale).
        noise: the standard deviation of Gaussian noise on the logits, in training.
        bias_rate: above 0, adds the buffer `selection_bias [E]` to the scores for the choice only.
            Each optimizer step moves it by this much; see `balance_on_step`.
    """

    selection_bias: Tensor | None

    _float32_buffers = ("selection_bias",)  # An update of 1e-3 would vanish in bf16.

    def __init__(
        self,
        model_dim: int,
        num_experts: int,
        *,
        scores: str = "softmax",
        choice: TopK | None = None,
        normalize: bool | None = None,
        scale: float = 1.0,
        noise: float = 0.0,
        bias_rate: float = 0.0,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_int("model_dim", model_dim)
        check_int("num_experts", num_experts)
        check_choice("scores", scores, ["softmax", "sigmoid"])
        check_choice("normalize", normalize, [None, True, False])
        check_backend(backend)
        check_number("scale", scale, 0)
        check_number("noise", noise, 0)
        check_number("bias_rate", bias_rate, 0)
        if not isinstance(choice, TopK | None):
            raise TypeError(f"choice is {choice!r}; it must be a rule such as TopK()")
        self.model_dim, self.num_experts = model_dim, num_experts
        self.scores, self.choice, self.normalize = scores, choice or TopK(), normalize
        self.scale, self.noise, self.bias_rate, self.backend = scale, noise, bias_rate, backend
        self.reach = self.choice.reach(num_experts)
        bias = torch.empty(num_experts, device=device, dtype=torch.float32) if bias_rate else None
        self.register_buffer("selection_bias", bias)
        self._build(lambda *shape: nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
        self.reset_parameters()

    def _build(self, parameter: Callable[..., nn.Parameter]) -> None:
        self.weight = parameter(self.num_experts, self.model_dim)

    def reset_parameters(self) -> None:
        _draw(self.weight)
        if self.selection_bias is not None:
            self.selection_bias.zero_()

    def logits(self, x: Tensor) -> Tensor:
        """x [T, D] -> [T, E]"""
        return precise_linear(x, self.weight, self.backend)

    def forward(
        self, x: Tensor, mask: Tensor | None, top_k: int, ids: Tensor | None = None
    ) -> Routing:
        """x [..., D], mask [...] -> a `Routing` with a row for each token.

        Given `ids [..., k]`, it keeps that choice and weighs it afresh.
        """
        if type(top_k) is not int or not 1 <= top_k <= self.reach:
            check_int("top_k", top_k, 1, self.reach)  # Other kinds of integer pass too.
        logits = self.logits(x if x.ndim == 2 else x.reshape(-1, x.shape[-1]))
        real = None if mask is None else mask.flatten()
        normalize = top_k > 1 if self.normalize is None else self.normalize
        if ids is None and type(self.choice) is TopK and not self.noise and not spelt_out():
            rule = top_k, self.scores == "sigmoid", normalize, self.scale
            gates = Gates(*gate(logits, real, self.selection_bias, *rule, self.backend))
            return Routing(gates.ids, gates.weights, gates.probs, logits, None, None, gates)

        noisy = with_noise(logits, self.noise if self.training else 0)
        scores = noisy.softmax(1) if self.scores == "softmax" else noisy.sigmoid()
        bound = None
        if ids is None:
            biased = scores if self.selection_bias is None else scores + self.selection_bias
            ids = self.choice(biased, real, top_k, self.backend)
            bound = self.choice.max_assignments(scores.shape[0], self.num_experts, top_k)
        else:
            ids = self._replayed(ids, x)

        weights = scores.gather(1, ids.clamp(min=0)).where(ids >= 0, 0)
        if normalize:
            weights = normalized(weights)
        probs = scores if self.scores == "softmax" else normalized(scores)
        load = chance_of_choice(logits, noisy, top_k, self.noise) if self.noise else None
        return Routing(ids, weights * self.scale, probs, logits, load, bound)

    def _replayed(self, ids: Tensor, x: Tensor) -> Tensor:
        tokens = x.numel() // x.shape[-1]
        if ids.is_floating_point() or ids.ndim < 1 or ids.shape[:-1].numel() != tokens:
            raise ValueError(
                f"the replayed ids are {ids.dtype} {list(ids.shape)}; "
                f"they must be integers, with a row for each of the {tokens} tokens"
            )
        ids = ids.reshape(tokens, ids.shape[-1]).to(x.device, torch.int64)
        return checked_ids(ids, self.num_experts)

    def update_bias(self, counts: Tensor) -> None:
        """Raises the bias of experts below the mean of int64 counts [E], and lowers those above."""
        if self.selection_bias is not None:
            self.selection_bias = self.selection_bias.float()  # `assign=True` may have loaded bf16.
            self.selection_bias += self.bias_rate * (counts.sum() - len(counts) * counts).sign()

    def extra_repr(self) -> str:
        return f"{self.model_dim}, {self.num_experts}, scores={self.scores!r}, choice={self.choice}"


class CosineRouter(Router):
    """Logits are cosine(x Pᵀ + b, W) / temperature. The temperature is learned, and at least 0.01.

    Takes `Router`'s options too.
    """

    def __init__(
        self,
        model_dim: int,
        num_experts: int,
        *,
        projection_dim: int = 256,
        temperature: float = 0.5,
        **options: Any,
    ) -> None:
        check_int("projection_dim", projection_dim)
        check_number("temperature", temperature, 0.01)
        self.projection_dim, self.initial_temperature = projection_dim, temperature
        super().__init__(model_dim, num_experts, **options)

    def _build(self, parameter: Callable[..., nn.Parameter]) -> None:
        self.weight = parameter(self.num_experts, self.projection_dim)
        self.projection = parameter(self.projection_dim, self.model_dim)
        self.projection_bias = parameter(self.projection_dim)
        self.log_sharpness = parameter(1)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        _draw(self.projection)
        nn.init.zeros_(self.projection_bias)
        nn.init.constant_(self.log_sharpness, -math.log(self.initial_temperature))

    def logits(self, x: Tensor) -> Tensor:
        projected = precise_linear(x, self.projection, self.backend) + self.projection_bias
        return cosine_logits(projected, self.weight, self.log_sharpness, self.backend)


def _draw(weight: Tensor) -> None:
    bound = weight.shape[1] ** -0.5
    nn.init.uniform_(weight, -bound, bound)


def cosine_logits(x: Tensor, weight: Tensor, log_sharpness: Tensor, backend: str) -> Tensor:
    """x [T, P], weight [E, P] -> their cosines [T, E], times e^log_sharpness, at most 100."""
    cosines = precise_linear(F.normalize(x, dim=1), F.normalize(weight.to(x.dtype), dim=1), backend)
    return cosines * log_sharpness.to(cosines.dtype).clamp(max=math.log(100)).exp()


def with_noise(logits: Tensor, noise: float) -> Tensor:
    return logits + noise * torch.randn_like(logits) if noise else logits


def chance_of_choice(clean: Tensor, noisy: Tensor, k: int, noise: float) -> Tensor:
    """[T, E]: the chance that `clean` plus fresh noise passes a token's k-th largest of `noisy`."""
    threshold = noisy.topk(k, dim=1).values[:, -1:]
    return (1 + torch.erf((clean - threshold) / (noise * math.sqrt(2)))) / 2

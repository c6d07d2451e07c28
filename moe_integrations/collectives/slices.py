"""How the ranks that share an expert use their slices of it in one call."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_integrations.collectives.all_to_all import Route, send_rows


class Slices:
    """This rank holds slice `index` of `count`. With `whole`, it computes the whole expert."""

    def __init__(self, index: int, count: int, whole: bool, group: ProcessGroup) -> None:
        self.index, self.count, self.whole, self.group = index, count, whole, group
        self._gathered: list[Tensor] = []

    def gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Collective and differentiable. Each tensor [...] of every slice -> [count, ...].

        They travel once, however many chunks of the call ask for them.
        """
        if not self._gathered:
            flat, ones = torch.cat([tensor.flatten() for tensor in tensors]), [1] * self.count
            (received,) = send_rows([flat.expand(self.count, -1)], Route(ones, ones), self.group)()
            parts = received.split([tensor.numel() for tensor in tensors], dim=1)
            self._gathered = [
                part.reshape(self.count, *tensor.shape)
                for part, tensor in zip(parts, tensors, strict=True)
            ]
        return self._gathered

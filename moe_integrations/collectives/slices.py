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
            alike: dict[torch.dtype, list[Tensor]] = {}
            # The first of a message must be able to have a gradient, which codes cannot.
            for tensor in sorted(tensors, key=lambda tensor: not tensor.is_floating_point()):
                alike.setdefault(tensor.dtype, []).append(tensor.flatten())
            rows = [torch.cat(flat).expand(self.count, -1) for flat in alike.values()]
            received = send_rows(rows, Route([1] * self.count, [1] * self.count), self.group)()
            parts = {
                dtype: iter(joined.split([len(one) for one in flat], dim=1))
                for (dtype, flat), joined in zip(alike.items(), received, strict=True)
            }
            self._gathered = [next(parts[t.dtype]).reshape(self.count, *t.shape) for t in tensors]
        return self._gathered

"""An all-reduce that sends one bit an element, and carries what it rounds off to the next call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional as F

import moe_backends
from moe_integrations._checks import check_backend, check_int
from moe_integrations.collectives.all_to_all import all_to_all, start_duplex
from moe_integrations.collectives.groups import check_member, rank_in, require_same, size_of

_VERSION = 1


class OneBitAllReduce:
    """Estimates the mean over `group` of a tensor of `numel` elements, with error feedback.

    Each rank adds its worker error to its tensor, and sends rank j the signs of the j-th chunk
    with one scale, the root mean square. Rank j adds its server error to the mean of those, and
    sends all ranks the signs and scale of that. The errors keep what the signs lose, so over any
    run Σ results + mean(worker errors) + joined server errors = Σ true means.

    Args:
        backend: the one that packs the signs.

    Attributes:
        worker_error: float32 [numel].
        server_error: float32, for the elements `chunk`, which is a slice.
    """

    def __init__(
        self, numel: int, group: ProcessGroup | None = None, *, backend: str = "auto"
    ) -> None:
        check_int("numel", numel, 0)
        check_backend(backend)
        check_member(group)
        self.numel, self._group, self._backend = numel, group, backend
        self._rank, self._size = rank_in(group), size_of(group)
        self._width = -(-numel // (8 * self._size))  # The bytes of a chunk's signs.
        self.chunk = slice(*(min(8 * self._width * (self._rank + i), numel) for i in (0, 1)))
        with torch.inference_mode(False):
            self.worker_error = torch.zeros(numel, dtype=torch.float32)
            self.server_error = torch.zeros_like(self.worker_error[self.chunk])
        self._lengths_agree = False

    @torch.no_grad()
    def __call__(self, tensor: Tensor, *, out: Tensor | None = None) -> Tensor:
        """Collective. The estimate, like `tensor`, with the same bits on all ranks.

        `out` receives it, and may be `tensor`. If any rank has an element that is not finite, no
        element of the result is, and the errors stay as they were. A group of one loses nothing.
        """
        self._check(tensor, out)
        out = torch.empty_like(tensor) if out is None else out
        with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors.
            self.worker_error = self.worker_error.to(tensor.device)
            self.server_error = self.server_error.to(tensor.device)
            x = tensor.detach().flatten().float()
            direct = out.is_contiguous() and out.dtype == torch.float32
            mean = out.detach().view(-1) if direct else torch.empty_like(self.worker_error)
            (self._exchange if self._size > 1 and self.numel else self._settle)(x, mean)
        return out if direct else out.copy_(mean.view(out.shape))

    def _exchange(self, x: Tensor, mean: Tensor) -> None:
        """Scales go ahead of their signs, so that each error is fed back while the signs travel."""
        backend, size = moe_backends.select(x.device, self._backend), self._size
        bits, scale = backend.compress_signs(x, self.worker_error)
        arrivals = self._send(scale.expand(size)), self._send(self._in_chunks(bits, size))
        scales = arrivals[0]()
        zero_or_nan = (0 * scales).sum()  # Every rank has every scale, so all see an overflow.
        backend.feed_back(x, self.worker_error, scale + zero_or_nan)

        served = mean[self.chunk]  # It may be part of x, which is no longer needed.
        backend.expand_signs(arrivals[1]()[:, None], scales[:, None] / size, served)
        bits, scale = backend.compress_signs(served, self.server_error)
        scale = scale + zero_or_nan
        arrivals = self._send(scale.expand(size)), self._send(self._in_chunks(bits, 1))
        backend.feed_back(served, self.server_error, scale)
        scales, bits = (arrival() for arrival in arrivals)
        backend.expand_signs(bits[None], scales[None], mean)

    def _in_chunks(self, bits: Tensor, chunks: int) -> Tensor:
        """A row of bytes for each rank: its own chunk, or the only one."""
        if missing := chunks * self._width - len(bits):
            bits = F.pad(bits, (0, missing))
        return bits.view(chunks, self._width).expand(self._size, -1)

    def _send(self, rows: Tensor) -> Callable[[], Tensor]:
        """Starts sending row r to rank r. Call the result for a row from each rank."""
        ones = [1] * self._size
        received, waits = start_duplex(rows, ones, ones, self._group)

        def arrival() -> Tensor:
            for wait in waits:
                wait()
            return received

        return arrival

    def _settle(self, x: Tensor, mean: Tensor) -> None:
        """Nothing travels, so any error that was loaded is paid out whole."""
        finite = x.isfinite().all()
        mean.copy_((x + self.worker_error + self.server_error).where(finite, torch.nan))
        self.worker_error *= ~finite
        self.server_error *= ~finite

    def _check(self, tensor: Tensor, out: Tensor | None) -> None:
        for name, value in {"tensor": tensor, "out": tensor if out is None else out}.items():
            if not isinstance(value, Tensor) or type(value) not in (Tensor, torch.nn.Parameter):
                raise TypeError(f"{name} is a {type(value).__name__}; it must be a plain tensor")
            if value.layout != torch.strided or not value.is_floating_point():
                raise TypeError(f"{name} is {value.layout} {value.dtype}; it must be dense floats")
            if value.numel() != self.numel or value.device != tensor.device:
                raise ValueError(
                    f"{name} has {value.numel()} elements on {value.device}; "
                    f"this reducer needs {self.numel} on {tensor.device}"
                )
        if not self._lengths_agree and self._size > 1:
            ones = [1] * self._size
            own = torch.full((self._size,), self.numel, device=tensor.device)
            require_same(
                "numel", dict(enumerate(all_to_all(own, ones, ones, self._group).tolist()))
            )
            self._lengths_agree = True

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's errors. It is not a collective."""
        errors = {"worker_error": self.worker_error, "server_error": self.server_error}
        place = {"version": _VERSION, "rank": self._rank, "size": self._size}
        return place | {name: error.clone() for name, error in errors.items()}

    def load_state_dict(self, state: dict[str, Any] | list[dict[str, Any]]) -> None:
        """Takes this rank's own state, or a list of all ranks' states from a group of any size."""
        states = [state] if isinstance(state, dict) else state
        for one in states:
            if one["version"] > _VERSION:
                raise ValueError(f"state has format {one['version']}; upgrade moe-integrations")
            if (numel := len(one["worker_error"])) != self.numel:
                raise ValueError(f"state is for {numel} elements; this reducer has {self.numel}")
        places = [(one["rank"], one["size"]) for one in states]
        if places == [(self._rank, self._size)]:
            worker, server = states[0]["worker_error"], states[0]["server_error"]
        elif states and places == [(rank, len(states)) for rank in range(len(states))]:
            shares = inherited_shares(self._rank, self._size, len(states)).items()
            worker = sum(share * states[rank]["worker_error"].cpu() for rank, share in shares)
            server = torch.cat([one["server_error"].cpu() for one in states])[self.chunk]
        else:
            raise ValueError(
                f"state is that of (rank, size) {places}, and this is {self._rank, self._size}; "
                "give this rank's own, or a list of every rank's"
            )
        self.worker_error.copy_(worker)
        self.server_error.copy_(server)


def inherited_shares(rank: int, size: int, old_size: int) -> dict[int, float]:
    """{old rank: weight}: the mix of old ranks' values that `rank` takes, so that the mean stays.

    Old and new ranks each divide the same line equally, and a weight is the overlap. So at the same
    size each rank takes just its own.
    """
    start, end = rank * old_size, (rank + 1) * old_size
    return {
        old: (min(end, (old + 1) * size) - max(start, old * size)) / old_size
        for old in range(start // size, -(-end // size))
    }

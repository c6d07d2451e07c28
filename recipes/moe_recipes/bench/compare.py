"""Runs the layer's benchmark for each combination of the options, and shows each result."""

import itertools
import os
import sys
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist

import moe_backends
from moe_recipes.bench import files, layer, processor, results
from moe_recipes.bench.measure import warm_allocator
from moe_recipes.bench.plot import plot
from moe_recipes.bench.results import Case, Result
from moe_recipes.bench.shapes import shape_of

QUICK_PEERS = ("torch", "transformers", "liger")  # These need no compiler and no process group.


@dataclass(frozen=True)
class Comparison:
    shapes: Sequence[str]
    dtypes: Sequence[str]
    rounds: int
    backend: str
    threads: Sequence[int] = (1,)
    ranks: int = 1
    modes: Sequence[str] = ("training",)  # Decoding is always inference.
    routings: Sequence[str] = ("even",)
    peers: Collection[str] | None = None
    output: Path | None = None
    quantize: Sequence[str | None] = (None,)

    def run(self) -> None:
        """On the GPU, if there is one, in one process and with a backend that is not the CPU's."""
        if uneven := [name for name in self.shapes if shape_of(name).num_experts % self.ranks]:
            raise ValueError(f"--ranks is {self.ranks}; it must divide the experts of {uneven[0]}")
        prepare(self.output)
        if self.ranks == 1:
            self._measure_all(device_for(self.backend), leader=True)
            return
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(
                self._run_rank, (Path(folder, "store").as_uri(),), self.ranks
            )

    def _run_rank(self, rank: int, store: str) -> None:
        if hasattr(os, "sched_setaffinity"):
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, cores[rank :: self.ranks] or cores)
        dist.init_process_group("gloo", store, world_size=self.ranks, rank=rank)
        self._measure_all(torch.device("cpu"), leader=rank == 0)
        dist.destroy_process_group()

    def _cases(self) -> list[Case]:
        cases = []
        axes = self.modes, self.shapes, self.dtypes, self.routings, self.threads, self.quantize
        for mode, name, dtype, routing, threads, format in itertools.product(*axes):
            shape = shape_of(name)
            shape = shape._replace(training=shape.training and mode == "training")
            cases.append(Case(name, shape, dtype, threads, self.ranks, routing == "skewed", format))
        return list(dict.fromkeys(cases))

    def _measure_all(self, device: torch.device, leader: bool) -> None:
        setting, cases, found = setting_of(device, self.backend), self._cases(), []
        if leader:
            legend = "A speed-up is ours over that peer. One that cannot take a shape is left out."
            print(f"{setting}.\n{legend}\n{results.HEADER}", flush=True)
        for number, case in enumerate(cases, start=1):
            if leader and sys.stderr.isatty():
                print(f"{number} of {len(cases)}", end="\r", file=sys.stderr, flush=True)
            found.append(layer.measure(case, device, self.backend, self.rounds, self.peers))
            if leader:
                print(found[-1], flush=True)
        if leader and self.output:
            save(found, setting, self.output)


def device_for(backend: str) -> torch.device:
    device = torch.accelerator.current_accelerator(check_available=True)
    return torch.device("cpu") if device is None or backend.startswith("cpu") else device


def setting_of(device: torch.device, backend: str) -> str:
    """What a run's figures depend on. On a CPU it also warms the allocator."""
    kernels = moe_backends.select(device, backend)
    setting = f"{kernels.name} ({kernels.describe()}), torch {torch.__version__}"
    if device.type != "cpu":
        return setting
    allocator = "warm" if warm_allocator() else "default"
    return f"{setting}, {processor.describe()}, {allocator} allocator"


def prepare(output: Path | None) -> None:
    """Before the run, so that its results are not lost at the end."""
    if output and not find_spec("matplotlib"):
        raise ValueError("--output needs matplotlib; run pip install 'moe-integrations[bench]'")
    if output:
        output.mkdir(parents=True, exist_ok=True)


def save(found: Sequence[Result], setting: str, output: Path) -> None:
    files.write(found, setting, output / "bench.json")
    plot(found, setting, output / "bench.svg")

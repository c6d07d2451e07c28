"""What `moe bench` measures, and how it prints that."""

from dataclasses import dataclass

from moe_recipes.bench.shapes import Shape

_ROW = "  {:<14}{:>10}{:>10}{:>11}{:>10}  {}"
HEADER = _ROW.format("layer", "ms", "speed-up", "saved MiB", "peak MiB", "")
MODEL_HEADER = _ROW.format("experts", "ms", "speed-up", "", "", "").rstrip()


@dataclass(frozen=True)
class Case:
    name: str
    shape: Shape
    dtype: str
    threads: int
    ranks: int
    skewed: bool
    quantize: str | None = None

    @property
    def mode(self) -> str:
        return "training" if self.shape.training else "inference"

    def __str__(self) -> str:
        details = {
            f"{self.threads} threads": self.threads > 1,
            f"{self.ranks} ranks": self.ranks > 1,
            "skewed": self.skewed,
            f"experts in {self.quantize}": self.quantize,
        }
        return ", ".join([self.name, self.dtype, self.mode, *filter(details.get, details)])


@dataclass(frozen=True)
class ModelCase:
    name: str
    mode: str  # "prompt", "generation" or "training"
    tokens: int
    dtype: str
    threads: int

    def __str__(self) -> str:
        threads = f", {self.threads} threads" if self.threads > 1 else ""
        return f"{self.name}, {self.dtype}, {self.mode}, {self.tokens} tokens{threads}"


@dataclass(frozen=True)
class Timing:
    ms: float
    saved_mib: float | None = None  # Memory is measured only for the layer.
    peak_mib: float | None = None


@dataclass(frozen=True)
class Result:
    case: Case | ModelCase
    timings: dict[str, Timing]  # "ours", and each peer.
    least_ms: float | None = None  # At the two limits below.
    peak_gflops: float | None = None
    memory_gb_per_second: float | None = None

    def speed_ups(self) -> dict[str, float]:
        ours = self.timings["ours"].ms
        return {name: timing.ms / ours for name, timing in self.timings.items() if name != "ours"}

    def share_of_limit(self) -> float | None:
        """None if no limit was measured, or if a contender beat it, which proves it wrong."""
        if not self.least_ms or any(timing.ms < self.least_ms for timing in self.timings.values()):
            return None
        return self.least_ms / self.timings["ours"].ms

    def __str__(self) -> str:
        lines, speed_ups = [str(self.case)], self.speed_ups()
        for name, timing in self.timings.items():
            ratio = f"{speed_ups[name]:.2f}x" if name in speed_ups else ""
            sizes = timing.saved_mib, timing.peak_mib
            memory = ["" if size is None else f"{size:.1f}" for size in sizes]
            row = _ROW.format(name, milliseconds(timing.ms), ratio, *memory, self._note(name))
            lines.append(row.rstrip())
        return "\n".join(lines)

    def _note(self, name: str) -> str:
        if not self.least_ms:
            return ""
        rates = f"({self.peak_gflops:.0f} GFLOP/s, {self.memory_gb_per_second:.0f} GB/s)"
        if self.timings[name].ms < self.least_ms:
            return f"beats the limit {rates}, so that was measured too low"
        share = self.share_of_limit()
        return f"{share:.0%} of the limit {rates}" if name == "ours" and share else ""


def milliseconds(ms: float) -> str:
    return f"{ms:.3f}" if ms < 1 else f"{ms:.2f}"

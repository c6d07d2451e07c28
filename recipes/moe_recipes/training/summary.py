"""summary.json: the figures of a complete run."""

import json
import math
import resource
import sys
from pathlib import Path

import torch

from moe_integrations.collectives.groups import from_every_rank
from moe_integrations.parallel.tensors import held_experts
from moe_recipes.files import write_text
from moe_recipes.training.callbacks import Progress
from moe_recipes.training.checkpoint import describe
from moe_recipes.training.module import RecipeModule

FORMAT_VERSION = 1


def write_summary(module: RecipeModule, progress: Progress, backend: str) -> None:
    """Collective."""
    trainer, config = module.trainer, module.config
    peaks = from_every_rank(peak_memory_bytes(trainer.strategy.root_device), None)
    if not trainer.is_global_zero:
        return
    summary = {
        "format_version": FORMAT_VERSION,
        "recipe": config.name,
        **progress.validation,
        **module.figures,
        "steps": trainer.global_step,
        "world_size": trainer.world_size,
        "backend": backend,
        "tokens_per_second": progress.tokens_per_second,
        "peak_memory_bytes": max(peaks),
        "parameters": count_parameters(module),
        "config": describe(config)["config"],
    }
    write_text(Path(config.output_dir, "summary.json"), json.dumps(summary, indent=2) + "\n")
    figures = ", ".join(f"{name} {value:.4f}" for name, value in progress.validation.items())
    print(f"\n{figures}. The run is in {config.output_dir}.")


def count_parameters(model: torch.nn.Module) -> int:
    """Those of one process, however the experts are sharded."""
    held = held_experts(model)
    return sum(
        math.prod(held[id(p)].known_spec(name).shape if id(p) in held else p.shape)
        for name, p in model.named_parameters()
    )


def peak_memory_bytes(device: torch.device) -> int:
    """Tensors on a GPU; on a CPU, the whole process."""
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

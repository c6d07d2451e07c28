"""The `lm` recipe beside a dense model of its active size, and beside transformers' MoE block."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from moe_recipes.bench.measure import saved_bytes
from moe_recipes.bench.peers.blocks import transformers_block
from moe_recipes.bench.shapes import Shape
from moe_recipes.lm.config import LMConfig
from moe_recipes.lm.module import LanguageModel
from moe_recipes.train import compose_recipe
from moe_recipes.training.run import run

_RANKS = 2


class _Ours(LanguageModel):
    def finish(self, folder: Path) -> None:
        """No sample."""


class _WithTransformersBlock(_Ours):
    """The same initial weights, and transformers' balance loss at the same strength."""

    def __init__(self, config: LMConfig) -> None:
        super().__init__(config)
        self.sizes = sizes = config.model
        self.balance_weight = config.router.balance_weight / sizes.top_k  # Theirs is k if balanced.
        self.router_logits: list[Tensor] = []
        shape = Shape(0, sizes.dim, sizes.hidden_dim, sizes.num_experts, sizes.top_k, "swiglu")
        blocks: Any = self.decoder.blocks
        for block in blocks:
            block.moe = transformers_block(block.moe, shape)
            block.moe.gate.register_forward_hook(self._note_logits)

    def _note_logits(self, gate: nn.Module, _: Any, output: tuple[Tensor, ...]) -> None:
        if gate.training:
            self.router_logits.append(output[0])

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss, routing = super().training_step(batch), (self.sizes.num_experts, self.sizes.top_k)
        while self.router_logits:
            balance = load_balancing_loss_func((self.router_logits.pop(),), *routing)
            loss = loss + self.balance_weight * balance
        return loss


_MODELS: dict[str, tuple[type[LanguageModel], str]] = {
    "ours, sharded": (_Ours, "layout=auto"),
    "ours, replicated": (_Ours, "layout=replicated"),
    "transformers": (_WithTransformersBlock, "layout=replicated"),
    "dense": (_Ours, "model.num_experts=0"),
}


def compare(text: Path, steps: int, backend: str) -> None:
    configs, summaries = {}, {}
    for name, (kind, override) in _MODELS.items():
        config = configs[name] = compose_recipe([override, "optimizer=adamw", "logger=none"])
        config.data.path, config.accelerator.backend = str(text), backend
        config.trainer.devices = _RANKS
        config.trainer.max_steps = config.trainer.validate_every = steps
        with tempfile.TemporaryDirectory() as config.output_dir:
            run(kind, config)
            summaries[name] = json.loads(Path(config.output_dir, "summary.json").read_text())

    columns = ("model", "parameters", "val_loss", "tokens/s", "peak MiB", "saved MiB")
    caption = "Memory is a rank's: its peak, and what its forward saves for backward."
    table = Table(*columns, caption=caption, box=None)
    for name, summary in summaries.items():
        data, model = configs[name].data, _MODELS[name][0](configs[name])
        saved = saved_bytes(model, torch.randint(256, (data.batch_size // _RANKS, data.context)))
        table.add_row(
            name,
            f"{summary['parameters']:,}",
            f"{summary['val_loss']:.3f}",
            f"{summary['tokens_per_second']:,.0f}",
            f"{summary['peak_memory_bytes'] / 2**20:.0f}",
            f"{saved / 2**20:.1f}" if name != "ours, sharded" else "-",
        )
    Console(width=120).print(table)

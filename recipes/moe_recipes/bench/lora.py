"""LoRA on one layer of Granite 3.1 1B-A400M: our low-rank products beside PEFT's W + BA."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import peft
import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn
from transformers import GraniteMoeConfig
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeMoE

from moe_integrations.huggingface.layer import IMPLEMENTATION
from moe_recipes.bench import compare as comparing
from moe_recipes.bench.measure import check_outputs, fastest_seconds, saved_bytes

TOKENS, RANK = 128, 8
SIZES = {"hidden_size": 1024, "intermediate_size": 512}
SIZES |= {"num_local_experts": 32, "num_experts_per_tok": 8}
_PEERS = {"ours": IMPLEMENTATION, "PEFT": "grouped_mm"}  # The fastest of transformers' experts.


def adapted_layer(implementation: str, dtype: torch.dtype = torch.float32) -> Any:
    """The same weights and adapters for each `implementation`. No factor is zero."""
    config: Any = dict(SIZES, experts_implementation=implementation)
    block: Any = GraniteMoeMoE(GraniteMoeConfig(**config))
    torch.manual_seed(0)
    for parameter in block.parameters():
        nn.init.uniform_(parameter, -0.03, 0.03)
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(
        r=RANK, target_modules=[], target_parameters=experts, init_lora_weights=False
    )
    return peft.get_peft_model(block.to(dtype), lora)


def compare(dtypes: Sequence[str], threads: Sequence[int], rounds: int) -> None:
    device = comparing.device_for("auto")
    print(f"{comparing.setting_of(device, 'auto')}.")
    columns = "dtype", "threads", "LoRA", "ms", "over ours", "saved MiB"
    table = Table(
        *columns, caption=f"Forward and backward: {TOKENS} tokens, rank {RANK}.", box=None
    )
    for name, count in itertools.product(dtypes, threads):
        torch.set_num_threads(count)
        dtype = getattr(torch, name)
        layers = {peer: adapted_layer(kind, dtype).to(device) for peer, kind in _PEERS.items()}
        x = torch.randn(1, TOKENS, SIZES["hidden_size"]).to(device, dtype).requires_grad_()
        for peer in list(layers)[1:]:
            check_outputs(peer, layers["ours"](x), layers[peer](x), dtype)
        steps = {peer: functools.partial(_step, layer, x) for peer, layer in layers.items()}
        seconds = fastest_seconds(steps, rounds)
        for peer, own in seconds.items():
            figures = 1e3 * own, own / seconds["ours"], saved_bytes(layers[peer], x) / 2**20
            table.add_row(name, str(count), peer, *(f"{figure:.1f}" for figure in figures))
    Console(width=120).print(table)


def _step(layer: nn.Module, x: Tensor) -> None:
    layer(x).square().sum().backward()
    layer.zero_grad()
    torch.get_device_module(x.device).synchronize()

"""The cases that Tutel itself produced."""

import json
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from moe_integrations.tutel import moe_layer
from tests.samples import SAMPLES

FOLDER = SAMPLES / "tutel"
_MORE = Path(__file__).parents[3] / "shared" / "golden" / "tutel"  # Larger ones, if it is there.
CASES = {path.stem: path for folder in (_MORE, FOLDER) for path in sorted(folder.glob("*.json"))}


def settings(name):
    return json.loads(CASES[name].read_text())


def arrays(name, rank=0):
    suffix = f".rank{rank}" if settings(name)["world_size"] > 1 else ""
    stored = np.load(CASES[name].with_name(f"{name}{suffix}.npz"))
    return {key: torch.from_numpy(array) for key, array in stored.items()}


def with_prefix(prefix, tensors):
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}


def build(name, rank=0, fused=True, **changes):
    case = settings(name)
    experts = case["experts"] | changes.pop("experts", {})
    if activation := experts.pop("activation", None):
        function = getattr(F, activation)
        experts["activation_fn"] = function if fused else lambda x: function(x)
    seeds = [rank + 1 if seed == "rank+1" else seed for seed in case["seeds"]]
    layer = moe_layer(
        case["gates"], case["model_dim"], experts, seeds=seeds, **case["layer"] | changes
    )
    return layer.train(case["training"])

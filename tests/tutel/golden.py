"""The cases that Tutel itself produced. They are not part of the repository."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from moe_integrations.tutel import moe_layer

FOLDER = Path(__file__).parents[3] / "shared" / "golden" / "tutel"
CASES = sorted(path.stem for path in FOLDER.glob("*.json"))
needs_golden = pytest.mark.skipif(not CASES, reason="Tutel's results are not in ../shared")


def settings(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def arrays(name, rank=0):
    suffix = f".rank{rank}" if settings(name)["world_size"] > 1 else ""
    return {key: torch.from_numpy(a) for key, a in np.load(FOLDER / f"{name}{suffix}.npz").items()}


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

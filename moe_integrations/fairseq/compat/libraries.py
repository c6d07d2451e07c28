"""fairseq 0.12.2 on today's torch, numpy and Hydra."""

import argparse
import sys
import warnings
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from fairseq import checkpoint_utils, utils
from fairseq.data import data_utils, language_pair_dataset, token_block_dataset
from fairseq.dataclass import utils as dataclass_utils
from fairseq.distributed import utils as distributed_utils
from fairseq.models.transformer import transformer_encoder
from fairseq.modules import transformer_layer

from moe_integrations.fairseq.patching import Stock, module_with, patch

# The flags, and the arrays and scalars of --eval-bleu's meters.
_PLAIN_DATA: list[Any] = [
    argparse.Namespace,
    np.ndarray,
    np.dtype,
    np.zeros(0).__reduce__()[0],
    np.int64().__reduce__()[0],
    *{type(np.dtype(code)) for code in "?bhilqBHILQefd"},
]


def load_plain_data(file: Any, **options: Any) -> Any:
    """`torch.load` for a fairseq checkpoint. It runs no code from the file."""
    with torch.serialization.safe_globals(_PLAIN_DATA):
        return torch.load(file, **options, weights_only=True)


checkpoint_utils.torch = module_with(torch, load=load_plain_data)


@patch(distributed_utils, "_broadcast_object_slow")
def _broadcast_any_object(_: Stock, obj: Any, src_rank: int, group: Any, dist_device: Any) -> Any:
    """The stock one goes through `torch.load`, which now refuses what rank 0 has just loaded."""
    dist.broadcast_object_list(box := [obj], src_rank, group, dist_device)
    return box[0]


@patch(distributed_utils, "all_gather_list")
def _gather_any_object(_: Stock, data: Any, group: Any = None, max_size: int = 0) -> list[Any]:
    """The stock one has a buffer on the GPU, of a fixed size."""
    gathered = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, utils.move_to_cpu(data), group)
    return gathered


@patch(transformer_layer.TransformerEncoderLayerBase, "__init__")
def _no_fast_path(stock: Stock, layer: Any, *args: Any, **kwargs: Any) -> None:
    """It calls a private operator of torch, whose arguments have changed."""
    stock(layer, *args, **kwargs)
    layer.can_use_fastpath = False


@patch(dataclass_utils, "override_module_args")
def _bf16_without_tpu(stock: Stock, args: Any) -> Any:
    """The parser takes --bf16 to mean --tpu."""
    if getattr(args, "bf16", False) and "--tpu" not in sys.argv:
        args.tpu = False
    return stock(args)


def _percentile(*args: Any, interpolation: Any = "linear", **kwargs: Any) -> Any:
    return np.percentile(*args, **{"method": interpolation} | kwargs)


# --num-batch-buckets and --sample-break-mode eos use things that numpy has dropped.
_old_numpy = module_with(np, percentile=_percentile, compat=SimpleNamespace(long=int))
data_utils.np = language_pair_dataset.np = token_block_dataset.np = _old_numpy

# The encoder reads torch's version with int(), which fails on 2.13.0a0. Only the fast path asks.
if not all(part.isdigit() for part in torch.__version__.partition("+")[0].split(".")[:3]):
    transformer_layer.torch = transformer_encoder.torch = module_with(torch, __version__="2.8.0")

# Advice to fairseq's authors, on every run.
warnings.filterwarnings(
    "ignore", r"\s*'\w+' is validated against ConfigStore|'pin_memory' argument"
)
warnings.filterwarnings("ignore", "Support for mismatched key_padding_mask")
warnings.filterwarnings("ignore", module=r"hydra\.|fairseq_cli\.hydra_train")
warnings.filterwarnings("ignore", category=FutureWarning, module=r"(moe_integrations\.)?fairseq\.")

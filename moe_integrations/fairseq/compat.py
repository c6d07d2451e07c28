"""What fairseq needs to run at all, with any model. Each change replaces a crash."""

import argparse
import contextlib
import multiprocessing
import os
import sys
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from fairseq import checkpoint_utils, trainer, utils
from fairseq.data import data_utils, language_pair_dataset, token_block_dataset
from fairseq.dataclass import utils as dataclass_utils
from fairseq.distributed import utils as distributed_utils
from fairseq.models import distributed_fairseq_model
from fairseq.models.transformer import transformer_encoder
from fairseq.modules import transformer_layer
from torch import Tensor, nn
from torch.multiprocessing import start_processes

from moe_backends._torch import COMPILER_MODULE
from moe_integrations._patching import Around, StandIn, Stock, patch

# Today's torch, numpy and Hydra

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


def _broadcast_any_object(obj: Any, src_rank: int, group: Any, dist_device: Any) -> Any:
    """The stock one goes through `torch.load`, which now refuses what rank 0 has just loaded."""
    dist.broadcast_object_list(box := [obj], src_rank, group, dist_device)
    return box[0]


def _gather_any_object(data: Any, group: Any = None, max_size: int = 0) -> list[Any]:
    """The stock one has a buffer on the GPU, of a fixed size."""
    gathered = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, utils.move_to_cpu(data), group)
    return gathered


def _no_fast_path(layer: Any, stock: Stock, *args: Any, **kwargs: Any) -> None:
    """The encoder's fast path calls a private operator of torch, whose arguments have changed."""
    stock(*args, **kwargs)
    layer.can_use_fastpath = False


def _bf16_without_tpu(stock: Stock, args: Any) -> Any:
    """The parser takes --bf16 to mean --tpu."""
    if getattr(args, "bf16", False) and "--tpu" not in sys.argv:
        args.tpu = False
    return stock(args)


def _percentile(*args: Any, interpolation: Any = "linear", **kwargs: Any) -> Any:
    return np.percentile(*args, **{"method": interpolation} | kwargs)


patch(checkpoint_utils, torch=StandIn(torch, load=load_plain_data))
patch(distributed_utils, _broadcast_object_slow=_broadcast_any_object)
patch(distributed_utils, all_gather_list=_gather_any_object)
patch(transformer_layer.TransformerEncoderLayerBase, __init__=Around(_no_fast_path))
patch(dataclass_utils, override_module_args=Around(_bf16_without_tpu))

# --num-batch-buckets and --sample-break-mode eos use things that numpy has dropped.
_old_numpy = StandIn(np, percentile=_percentile, compat=SimpleNamespace(long=int))
patch(data_utils, language_pair_dataset, token_block_dataset, np=_old_numpy)

# The encoder reads torch's version with int(), which fails on 2.13.0a0. Only the fast path asks.
if not all(part.isdigit() for part in torch.__version__.partition("+")[0].split(".")[:3]):
    patch(transformer_layer, transformer_encoder, torch=StandIn(torch, __version__="2.8.0"))

# These warnings are meant for fairseq's authors, and would show on every run.
warnings.filterwarnings("ignore", r"\s*'\w+' is validated against ConfigStore")
warnings.filterwarnings("ignore", "Support for mismatched key_padding_mask|'pin_memory' argument")
warnings.filterwarnings("ignore", module=r"hydra\.|fairseq_cli\.hydra_train")
warnings.filterwarnings("ignore", category=FutureWarning, module=r"(moe_integrations\.)?fairseq\.")

# Where fairseq assumes a GPU


def start_ranks(stock: Stock, cfg: Any, main: Stock, **kwargs: Any) -> None:
    """fairseq's `call_main` starts a rank for each GPU, so on a CPU it would start none."""
    if cfg.common.tpu or (torch.cuda.is_available() and not cfg.common.cpu):
        stock(cfg, main, **kwargs)
        return
    ranks, size = cfg.distributed_training, cfg.distributed_training.distributed_world_size
    if ranks.distributed_backend == "nccl":  # The default.
        ranks.distributed_backend = "gloo"
    cfg.common.fp16_no_flatten_grads |= cfg.common.fp16  # The flat copy is made on a GPU.
    launched = os.environ.keys() >= {"MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK"}
    if size == 1 or launched or ranks.distributed_port > 0 or ranks.distributed_no_spawn:
        stock(cfg, main, **kwargs)
        return
    with tempfile.TemporaryDirectory() as folder:
        ranks.distributed_init_method = ranks.distributed_init_method or Path(folder, "s").as_uri()
        ranks.distributed_rank = None
        multiprocessing.set_forkserver_preload([main.__module__, __name__, COMPILER_MODULE])
        start_processes(_run_rank, (main, cfg, kwargs), size, start_method="forkserver")


def _run_rank(rank: int, main: Stock, cfg: Any, kwargs: dict[str, Any]) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        share = torch.get_num_threads() // cfg.distributed_training.distributed_world_size
        torch.set_num_threads(max(share, 1))
    # Or each data loader's workers would import everything again.
    multiprocessing.set_start_method(None, force=True)
    distributed_utils.distributed_main(rank, main, cfg, kwargs)


def _ddp(module: nn.Module, **options: Any) -> nn.Module:
    if next(module.parameters()).is_cpu:
        options |= {"device_ids": None, "output_device": None}
    return nn.parallel.DistributedDataParallel(module, **options)


patch(distributed_fairseq_model, DistributedDataParallel=_ddp)


class _StaysOnCpu(Tensor):
    def cuda(self, *_: Any, **__: Any) -> Tensor:
        return self.as_subclass(Tensor)


def overflow_on_cpu() -> contextlib.ExitStack:
    """For a `with` block. After an overflow, fairseq's trainer runs `torch.tensor(0.0).cuda()`."""

    def tensor(*args: Any, **kwargs: Any) -> Tensor:
        return torch.tensor(*args, **kwargs).as_subclass(_StaysOnCpu)

    return patch(trainer, torch=StandIn(torch, tensor=tensor))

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
from fairseq.tasks.denoising import DenoisingTask
from torch import Tensor, nn
from torch.multiprocessing import start_processes

from moe_backends._torch import COMPILER_MODULE, ignored_by_ddp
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
# For its fast path, an encoder layer of 0.12.2 has a copy of each weight, which nothing trains.
FAST_PATH_COPIES = [
    f"{part}_{kind}"
    for part in ("in_proj", "out_proj", "fc1", "fc2")
    for kind in ("weight", "bias")
]


def load_plain_data(file: Any, **options: Any) -> Any:
    """`torch.load` for a fairseq checkpoint. It runs no code from the file."""
    torch.serialization.add_safe_globals(_PLAIN_DATA)  # Another's `safe_globals` may have ended.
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


def _mend_parsed_flags(stock: Stock, args: Any) -> Any:
    """The parser takes --bf16 to mean --tpu, and gives lists where the models split a string."""
    for name in ("encoder_layers_to_keep", "decoder_layers_to_keep"):
        if isinstance(kept := getattr(args, name, None), list):
            setattr(args, name, ",".join(map(str, kept)))
    if getattr(args, "bf16", False) and "--tpu" not in sys.argv:
        args.tpu = False
    return stock(args)


def _add_denoising_flags(parser: argparse.ArgumentParser) -> None:
    """BART and its task both add the flags for the longest sequences, which argparse refuses."""

    def add(_: object, stock: Stock, name: str, **options: Any) -> None:
        try:
            stock(name, **options)
        except argparse.ArgumentError:
            parser.set_defaults(**{name[2:].replace("-", "_"): options["default"]})

    with patch(parser, add_argument=Around(add)):
        _stock_denoising_flags(parser)


def _percentile(*args: Any, interpolation: Any = "linear", **kwargs: Any) -> Any:
    return np.percentile(*args, **{"method": interpolation} | kwargs)


torch.serialization.add_safe_globals(_PLAIN_DATA)  # fairseq's scripts call `torch.load` themselves.
patch(checkpoint_utils, torch=StandIn(torch, load=load_plain_data))
patch(distributed_utils, _broadcast_object_slow=_broadcast_any_object)
patch(distributed_utils, all_gather_list=_gather_any_object)
patch(transformer_layer.TransformerEncoderLayerBase, __init__=Around(_no_fast_path))
patch(dataclass_utils, override_module_args=Around(_mend_parsed_flags))
_stock_denoising_flags = DenoisingTask.add_args
patch(DenoisingTask, add_args=staticmethod(_add_denoising_flags))

# --num-batch-buckets, --sample-break-mode eos and --no-mask-overlap use names that numpy dropped.
_old_numpy = StandIn(np, percentile=_percentile, int=int, compat=SimpleNamespace(long=int))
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


def has_launcher(ranks: Any) -> bool:
    """Whether torchrun, Slurm or the user starts the ranks. `ranks` is cfg.distributed_training."""
    torchrun = os.environ.keys() >= {"MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK"}
    slurm = not os.environ.keys().isdisjoint({"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"})
    return torchrun or (slurm and ranks.distributed_port > 0) or ranks.distributed_no_spawn


def start_ranks(stock: Stock, cfg: Any, main: Stock, **kwargs: Any) -> None:
    """fairseq's `call_main` starts a rank for each GPU, so on a CPU it would start none."""
    if cfg.common.tpu or (torch.cuda.is_available() and not cfg.common.cpu):
        stock(cfg, main, **kwargs)
        return
    ranks, size = cfg.distributed_training, cfg.distributed_training.distributed_world_size
    if ranks.distributed_backend == "nccl":  # The default.
        ranks.distributed_backend = "gloo"
    cfg.common.fp16_no_flatten_grads |= cfg.common.fp16  # The flat copy is made on a GPU.
    if size == 1 or has_launcher(ranks):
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
    for name, layer in module.named_modules():  # Or DDP would wait for their gradients.
        if isinstance(layer, transformer_layer.TransformerEncoderLayerBase):
            ignored_by_ddp(module).extend(f"{name}.{copy}" for copy in FAST_PATH_COPIES)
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

"""Flags that cannot give the right answer with experts stop a run at its start, with one line."""

import sys
from pathlib import Path
from typing import Any

from fairseq import models, utils
from fairseq.distributed import utils as distributed_utils
from torch.multiprocessing import ProcessRaisedException

from moe_integrations.fairseq.config import Refused, read_config
from moe_integrations.fairseq.models import WithExperts
from moe_integrations.fairseq.patching import Stock, patch

_NOT_ELEMENT_WISE = ("adafactor", "composite", "cpu_adam", "lamb")


def refuse_flags(cfg: Any) -> None:
    ranks, optimizer = cfg.distributed_training, utils.safe_getattr(cfg.optimizer, "_name")
    never = {
        f"--ddp-backend {ranks.ddp_backend}": ranks.ddp_backend in ("fully_sharded", "slowmo"),
        "--use-bmuf": cfg.optimization.use_bmuf,
        f"--zero-sharding {ranks.zero_sharding}": ranks.zero_sharding != "none",
        "--model-parallel-size": cfg.common.model_parallel_size > 1,
        "--pipeline-model-parallel": ranks.pipeline_model_parallel,
        "--quantization-config-path": cfg.common.quantization_config_path,
        "--tpu": cfg.common.tpu,
    }
    if given := next(filter(never.get, never), None):
        raise Refused(f"{given} does not work with an MoE architecture")
    only_alone = {
        # Ranks would drop different layers, and wait for each other.
        "--encoder-layerdrop": utils.safe_getattr(cfg.model, "encoder_layerdrop"),
        "--decoder-layerdrop": utils.safe_getattr(cfg.model, "decoder_layerdrop"),
        # Its step or its state would depend on which experts a rank holds.
        f"--optimizer {optimizer}": optimizer in _NOT_ELEMENT_WISE,
    }
    if ranks.distributed_world_size > 1 and (given := next(filter(only_alone.get, only_alone), "")):
        raise Refused(f"{given} works with an MoE architecture only in one process")


@patch(distributed_utils, "call_main")
def _refuse_in_one_line(stock: Stock, cfg: Any, *args: Any, **kwargs: Any) -> None:
    command = Path(sys.argv[0]).name
    try:
        model = models.ARCH_MODEL_REGISTRY.get(utils.safe_getattr(cfg.model, "_name"), object)
        if issubclass(model, WithExperts):
            read_config(cfg.model)
            refuse_flags(cfg)
        stock(cfg, *args, **kwargs)
    except Refused as error:
        sys.exit(f"{command}: {error}")
    except ProcessRaisedException as error:  # It holds a rank's traceback, as text.
        kind, _, reason = str(error).splitlines()[-1].partition(": ")
        if not kind.endswith(Refused.__name__):
            raise
        sys.exit(f"{command}: {reason}")

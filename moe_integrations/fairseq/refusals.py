"""Flags that cannot give the right answer with experts stop a run at its start, with one line."""

import argparse
import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fairseq import models, utils
from fairseq.tasks.multilingual_translation import MultilingualTranslationTask
from omegaconf import DictConfig
from torch.multiprocessing import ProcessRaisedException

from moe_integrations.fairseq.config import MoEConfig, Refused, read_config
from moe_integrations.fairseq.models import WITH_EXPERTS, WithExperts
from moe_integrations.fairseq.optimizers import ONE_BIT_OPTIMIZERS

OTHER_DDP_BACKENDS = ("fully_sharded", "slowmo")
_NOT_ELEMENT_WISE = ("adafactor", "composite", "cpu_adam", "lamb")
_OUR_KEYS = {entry.name for entry in dataclasses.fields(MoEConfig)} - {"_name"}


def _other_parallelism(cfg: Any) -> dict[str, Any]:
    """Whether each such flag is given."""
    ranks = cfg.distributed_training
    return {
        f"--ddp-backend {ranks.ddp_backend}": ranks.ddp_backend in OTHER_DDP_BACKENDS,
        "--use-bmuf": cfg.optimization.use_bmuf,
        f"--zero-sharding {ranks.zero_sharding}": ranks.zero_sharding != "none",
        "--model-parallel-size": cfg.common.model_parallel_size > 1,
        "--pipeline-model-parallel": ranks.pipeline_model_parallel,
        "--tpu": cfg.common.tpu,
    }


def _refuse(flags: dict[str, Any], reason: str) -> None:
    if given := next(filter(flags.get, flags), None):
        raise Refused(f"{given} {reason}")


def check_for_experts(cfg: Any) -> None:
    optimizer = utils.safe_getattr(cfg.optimizer, "_name")
    quantizing = {"--quantization-config-path": cfg.common.quantization_config_path}
    _refuse(_other_parallelism(cfg) | quantizing, "does not work with an MoE architecture")
    only_alone = {
        # Ranks would drop different layers, and wait for each other.
        "--encoder-layerdrop": utils.safe_getattr(cfg.model, "encoder_layerdrop"),
        "--decoder-layerdrop": utils.safe_getattr(cfg.model, "decoder_layerdrop"),
        "--layerdrop": utils.safe_getattr(cfg.model, "layerdrop"),
        # Its step or its state would depend on which experts a rank holds.
        f"--optimizer {optimizer}": optimizer in _NOT_ELEMENT_WISE,
    }
    if cfg.distributed_training.distributed_world_size > 1:
        _refuse(only_alone, "works with an MoE architecture only in one process")


def _check_for_compression(cfg: Any) -> None:
    others = {
        "--amp": cfg.common.amp,
        "--memory-efficient-fp16": cfg.common.memory_efficient_fp16,
        "--memory-efficient-bf16": cfg.common.memory_efficient_bf16,
        "--moe-per-rank-checkpoints": utils.safe_getattr(cfg.model, "moe_per_rank_checkpoints"),
    }
    _refuse(_other_parallelism(cfg) | others, "does not work with a 1-bit optimizer")


def check_task(cfg: Any, task: Any) -> None:
    """This one calls each language pair's model directly, so torch's DDP would average nothing."""
    ranks = cfg.distributed_training
    averaged = ranks.distributed_world_size == 1 or ranks.ddp_backend not in ("c10d", "pytorch_ddp")
    averaged = averaged or utils.safe_getattr(cfg.optimizer, "_name") in ONE_BIT_OPTIMIZERS
    if isinstance(task, MultilingualTranslationTask) and not averaged:
        raise Refused("on several ranks, multilingual_translation needs --ddp-backend legacy_ddp")


def how_to_get_experts(option: str, arch: str) -> str:
    """`option` is how the command names its architecture."""
    if arch in WITH_EXPERTS:
        return f"{option}{arch} has no experts; give {option}{WITH_EXPERTS[arch]}"
    model = models.ARCH_MODEL_NAME_REGISTRY.get(arch, arch)
    return (
        f"{option}{arch} has no experts; if it is built from fairseq's transformer layers, call "
        f"moe_integrations.fairseq.register_moe({model!r}) in a --user-dir"
    )


def check_takes_our_keys(node: DictConfig) -> None:
    """Under Hydra, most of fairseq's models ignore a key that they do not know."""
    name = node.get("_name")
    model = models.ARCH_MODEL_REGISTRY.get(name) or models.MODEL_REGISTRY.get(name, object)
    if model.__module__.startswith("fairseq.") and not _OUR_KEYS.isdisjoint(node):
        raise Refused(how_to_get_experts("model._name=", name))


def check_declares_our_keys(node: Any) -> None:
    """The same for a --user-dir's model, which is known only later, and has got no experts.

    It may have an MoE of another library, with flags of its own under our names.
    """
    if not isinstance(node, DictConfig) or not (given := set(filter(node.get, _OUR_KEYS))):
        return
    name = node.get("_name")
    if name not in models.ARCH_MODEL_REGISTRY or name in models.MODEL_DATACLASS_REGISTRY:
        return  # A dataclass refuses a key that it lacks.
    parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS)
    models.ARCH_MODEL_REGISTRY[name].add_args(parser)
    if given - {action.dest for action in parser._actions}:
        raise Refused(how_to_get_experts("model._name=", name))


def check_command(cfg: Any) -> None:
    """Runs before any rank starts."""
    model = models.ARCH_MODEL_REGISTRY.get(utils.safe_getattr(cfg.model, "_name"), object)
    if issubclass(model, WithExperts):
        read_config(cfg.model)
        check_for_experts(cfg)
    if utils.safe_getattr(cfg.optimizer, "_name") in ONE_BIT_OPTIMIZERS:
        _check_for_compression(cfg)


@contextlib.contextmanager
def in_one_line() -> Iterator[None]:
    """A refusal inside, in this process or in a rank that it starts, ends the command."""
    command = Path(sys.argv[0]).name
    try:
        yield
    except Refused as error:
        sys.exit(f"{command}: {error}")
    except ProcessRaisedException as error:  # It holds a rank's traceback, as text.
        kind, _, reason = str(error).splitlines()[-1].partition(": ")
        if not kind.endswith(Refused.__name__):
            raise
        sys.exit(f"{command}: {reason}")

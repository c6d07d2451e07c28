"""What the parsers and Hydra do differently, so that known command lines run or say why not."""

import dataclasses
from argparse import ArgumentParser
from typing import Any

from fairseq import options
from fairseq.dataclass import initialize
from fairseq.optim import fused_adam
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, open_dict

from moe_integrations._patching import Around, Stock, patch
from moe_integrations.fairseq import evaluation, refusals
from moe_integrations.fairseq.config import MoEConfig, Refused, flag

_OUR_FLAGS = {flag(entry.name) for entry in dataclasses.fields(MoEConfig)}


def _get_parser(stock: Stock, *args: Any, **kwargs: Any) -> ArgumentParser:
    evaluation.let_generate_start_ranks()  # By now its module is complete.
    parser = stock(*args, **kwargs)
    parser.add_argument("--is-moe", action="store_true", help="not needed: a checkpoint says so")
    patch(parser, parse_args=Around(_parse_args))
    return parser


def _parse_args(
    parser: ArgumentParser, stock: Stock, args: Any = None, namespace: Any = None
) -> Any:
    """In fairseq's branches the stock architectures took our flags. This lists all to change."""
    given, rest = parser.parse_known_args(args)
    unknown = [word.partition("=")[0] for word in rest if word.startswith("--")]
    if _OUR_FLAGS.isdisjoint(unknown) or not hasattr(given, "max_update"):
        return stock(args, namespace)
    drop = [word for word in unknown if word not in _OUR_FLAGS]
    if given.ddp_backend in refusals.OTHER_DDP_BACKENDS:
        drop.append(f"--ddp-backend {given.ddp_backend}")
    if getattr(given, "fp16_adam_stats", False) and not fused_adam.get_fused_adam_class():
        drop.append("--fp16-adam-stats")
    advice = refusals.how_to_get_experts("--arch ", given.arch)
    with refusals.in_one_line():
        raise Refused(f"{advice}; leave out {', '.join(drop)}" if drop else advice)


def _add_defaults(stock: Stock, cfg: Any) -> None:
    """With `model=NAME/SIZE`, Hydra 1.0 put the file under NAME, which told fairseq the model."""
    if isinstance(model := cfg.get("model"), DictConfig):
        chosen = HydraConfig.initialized() and HydraConfig.get().runtime.choices.get("model")
        if chosen and "/" in chosen and not model.get("_name"):
            with open_dict(model):
                model._name = chosen.partition("/")[0]
        with refusals.in_one_line():
            refusals.check_takes_our_keys(model)
    stock(cfg)


patch(options, get_parser=Around(_get_parser))
patch(initialize, add_defaults=Around(_add_defaults))
evaluation.let_generate_start_ranks()  # Under --user-dir, its parser exists already.

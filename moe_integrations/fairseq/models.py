"""NAME_moe for fairseq's transformer models, each in all the sizes of its stock model."""

import dataclasses
from argparse import ArgumentParser
from typing import Any

import torch
from fairseq import checkpoint_utils, models, utils
from fairseq.dataclass.utils import gen_parser_from_dataclass
from torch import nn

from moe_integrations._patching import patch
from moe_integrations._toolkit.ranks import size_of
from moe_integrations._toolkit.training import materialize
from moe_integrations.fairseq.blocks import add_experts
from moe_integrations.fairseq.config import MoEConfig, Refused, flag, read_config

_NOT_FOR_EXPERTS = ("base_layers", "quant_noise_pq", "scale_fc")
WITH_EXPERTS: dict[str, str] = {}  # Ours, for each stock architecture.


class WithExperts:
    """Builds the stock model that follows it among the bases, then adds the experts."""

    @classmethod
    def hub_models(cls) -> dict[str, str]:
        return {}

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        super().add_args(parser)  # type: ignore[misc]
        gen_parser_from_dataclass(parser, MoEConfig())

    @classmethod
    def build_model(cls, args: Any, task: Any) -> nn.Module:
        config, pretrained = read_config(args), []
        if given := [name for name in _NOT_FOR_EXPERTS if utils.safe_getattr(args, name)]:
            raise Refused(f"{flag(given[0])} does not work with an MoE architecture")

        def load_later(component: nn.Module, *others: Any, **options: Any) -> nn.Module:
            """Or the experts would replace the networks that have just been loaded."""
            pretrained.append((component, others, options))
            return component

        with patch(checkpoint_utils, load_pretrained_component_from_model=load_later):
            model = super().build_model(args, task)  # type: ignore[misc]
        try:
            add_experts(model, args, config)
        except (ValueError, TypeError) as error:
            raise Refused(f"the --moe-* flags do not fit: {error}") from error
        if size_of(None) == 1 or pretrained:  # Else this follows the sharding.
            materialize(model, torch.device("cpu"), None)
        for component, others, options in pretrained:
            checkpoint_utils.load_pretrained_component_from_model(component, *others, **options)
        return model


def register_moe(name: str) -> None:
    """Registers `NAME_moe`: the model `name` with experts in its transformer layers.

    Each of its architectures gets a twin, such as `roberta_moe_large` for `roberta_large`.
    """
    if name not in models.MODEL_REGISTRY:
        raise ValueError(f"name is {name!r}; it must be one of {sorted(models.MODEL_REGISTRY)}")
    stock, ours, schema = models.MODEL_REGISTRY[name], f"{name}_moe", None
    if ours in models.MODEL_REGISTRY:
        return
    if own := models.MODEL_DATACLASS_REGISTRY.get(name):
        schema = dataclasses.make_dataclass(f"{own.__name__}MoE", [], bases=(MoEConfig, own))
        schema.__module__, globals()[schema.__name__] = __name__, schema  # For pickle.
    model = type(f"{stock.__name__}MoE", (WithExperts, stock), {"__module__": __name__})
    globals()[model.__name__] = models.register_model(ours, dataclass=schema)(model)
    for arch in models.ARCH_MODEL_INV_REGISTRY.get(name, []):
        WITH_EXPERTS[arch] = arch.replace(name, ours, 1) if name in arch else f"{arch}_moe"
        _register_size(ours, WITH_EXPERTS[arch], arch)


def _register_size(model: str, arch: str, stock_arch: str) -> None:
    if arch not in models.ARCH_MODEL_REGISTRY:
        models.register_model_architecture(model, arch)(models.ARCH_CONFIG_REGISTRY[stock_arch])


for _name in (
    "transformer",
    "transformer_lm",
    "roberta",
    "bart",
    "multilingual_transformer",
    "s2t_transformer",
    "wav2vec2",
):
    register_moe(_name)
_register_size("transformer_moe", "transformer_moe_base", "transformer")
_register_size("transformer_moe", "transformer_moe_big", "transformer_vaswani_wmt_en_de_big")

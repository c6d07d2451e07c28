"""`transformer_moe` and `transformer_lm_moe`, each in all the sizes of its stock model."""

import copy
import functools
from argparse import ArgumentParser
from dataclasses import dataclass
from typing import Any

import torch
from fairseq import models, options, utils
from fairseq.dataclass.utils import gen_parser_from_dataclass
from fairseq.models.transformer import TransformerModel
from fairseq.models.transformer_lm import TransformerLanguageModel, TransformerLanguageModelConfig
from fairseq.modules.checkpoint_activations import checkpoint_wrapper
from fairseq.modules.transformer_layer import (
    TransformerDecoderLayerBase,
    TransformerEncoderLayerBase,
)
from torch import Tensor, nn

from moe_backends._torch import PlainLoading
from moe_integrations._patching import Around, Stock, patch
from moe_integrations._toolkit.ranks import size_of
from moe_integrations._toolkit.training import materialize
from moe_integrations.fairseq.config import MoEConfig, Refused, flag, read_config
from moe_integrations.fairseq.layer import MoELayer, tag_experts

_NOT_FOR_EXPERTS = ("base_layers", "quant_noise_pq", "scale_fc")
_FUSED_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "swish": "silu"}


class _Block(nn.Module):
    """fairseq computes fc2(dropout(activation(fc1(x)))). Here the MoE is fc2, and does it all."""

    moe_layer: MoELayer

    def replace_feed_forward(self, layer: MoELayer) -> None:
        self.fc1 = self.activation_fn = self.activation_dropout_module = self.fc2 = nn.Identity()
        self.moe_layer = layer

    def _stock_forward(self, padding: Tensor | None, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self, "moe_layer"):
            return super().forward(*args, **kwargs)
        with patch(self, fc2=functools.partial(self.moe_layer, padding=padding)):
            return super().forward(*args, **kwargs)


class EncoderBlock(PlainLoading, _Block, TransformerEncoderLayerBase):
    """0.12.2 keeps an unused copy of each weight for a fast path. DDP would wait for them."""

    def __init__(self, cfg: Any) -> None:
        super().__init__(cfg)
        for name, _ in list(self.named_parameters(recurse=False)):
            delattr(self, name)

    def forward(self, x: Tensor, encoder_padding_mask: Tensor | None, **kwargs: Any) -> Any:
        return self._stock_forward(encoder_padding_mask, x, encoder_padding_mask, **kwargs)


class DecoderBlock(_Block, TransformerDecoderLayerBase):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._stock_forward(kwargs.get("self_attn_padding_mask"), *args, **kwargs)


class WithExperts:
    """Builds the stock model that follows it among the bases, then swaps some layers."""

    @classmethod
    def hub_models(cls) -> dict[str, str]:
        return {}

    @classmethod
    def build_model(cls, args: Any, task: Any) -> nn.Module:
        config = read_config(args)
        if given := [name for name in _NOT_FOR_EXPERTS if utils.safe_getattr(args, name)]:
            raise Refused(f"{flag(given[0])} does not work with an MoE architecture")
        model = super().build_model(args, task)  # type: ignore[misc]
        try:
            _add_experts(model, config)
        except (ValueError, TypeError) as error:
            raise Refused(f"the --moe-* flags do not fit: {error}") from error
        if size_of(None) == 1:  # Else the trainer does this after sharding, or a checkpoint does.
            materialize(model, torch.device("cpu"), None)
        tag_experts(model)
        return model


@models.register_model("transformer_moe")
class TransformerMoE(WithExperts, TransformerModel):
    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        super().add_args(parser)
        gen_parser_from_dataclass(parser, MoEConfig())


@dataclass
class LanguageModelConfig(MoEConfig, TransformerLanguageModelConfig):
    pass


@models.register_model("transformer_lm_moe", dataclass=LanguageModelConfig)
class TransformerLanguageMoE(WithExperts, TransformerLanguageModel):
    pass


def _add_experts(model: nn.Module, config: MoEConfig) -> None:
    stacks = {side: getattr(model, side) for side in ("encoder", "decoder") if hasattr(model, side)}
    sparse = {
        (side, index)
        for side, stack in stacks.items()
        for index in range(len(stack.layers))
        if config.frequency(side) and (index + 1) % config.frequency(side) == 0
    }
    if not sparse and (config.moe_freq != 0 or config.encoder_moe_freq or config.decoder_moe_freq):
        raise ValueError("no layer is an MoE; lower --moe-freq, or set it to 0 for a dense model")
    dense_widths = {
        "encoder": config.alternate_ffn_embed_dim,
        "decoder": config.alternate_decoder_ffn_embed_dim,
    }
    routed = {(side, index) for side, index in sparse if not dense_widths[side]}
    for side, stack in stacks.items():
        for index in range(len(stack.layers)):
            if side == "decoder" and (side, index) not in sparse:
                continue
            cfg = copy.copy(stack.cfg)
            if (side, index) in sparse - routed:
                setattr(cfg, side, copy.copy(getattr(cfg, side)))
                getattr(cfg, side).ffn_embed_dim = dense_widths[side]
            no_encoder = side == "decoder" and stack.layers[index].encoder_attn is None
            block: Any = EncoderBlock(cfg) if side == "encoder" else DecoderBlock(cfg, no_encoder)
            if (side, index) in routed:
                block.replace_feed_forward(_experts_for(block, cfg, config, len(routed)))
            if cfg.checkpoint_activations:
                checkpoint_wrapper(block, cfg.offload_activations)
            stack.layers[index] = block


def _experts_for(block: Any, cfg: Any, config: MoEConfig, layers: int) -> MoELayer:
    activation = config.moe_activation
    if activation == "dense":
        activation = _FUSED_ACTIVATIONS.get(str(cfg.activation_fn), block.activation_fn)
    dims, dropout = (block.embed_dim, block.fc1.out_features), block.activation_dropout_module.p
    return MoELayer(config, *dims, layers, activation=activation, dropout=dropout)


def _register_sizes(stock: str, **aliases: str) -> None:
    """transformer_lm_gpt gives transformer_lm_moe_gpt, and so on."""
    sizes = {name.removeprefix(stock): name for name in models.ARCH_MODEL_INV_REGISTRY[stock]}
    for size, name in (sizes | {f"_{alias}": name for alias, name in aliases.items()}).items():
        if (ours := f"{stock}_moe{size}") not in models.ARCH_MODEL_REGISTRY:
            register = models.register_model_architecture(f"{stock}_moe", ours)
            register(models.ARCH_CONFIG_REGISTRY[name])


_register_sizes("transformer", base="transformer", big="transformer_vaswani_wmt_en_de_big")
_register_sizes("transformer_lm")


def _accept_is_moe(stock: Stock, *args: Any, **kwargs: Any) -> ArgumentParser:
    parser = stock(*args, **kwargs)
    parser.add_argument("--is-moe", action="store_true", help="not needed: a checkpoint says so")
    return parser


patch(options, get_parser=Around(_accept_is_moe))

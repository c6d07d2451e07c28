"""Puts experts into a model that fairseq has built, in each of its lists of transformer layers."""

import functools
import inspect
import logging
from typing import Any

import torch
from fairseq import models, utils
from fairseq.models.wav2vec import wav2vec2
from fairseq.modules import TransformerSentenceEncoderLayer
from fairseq.modules.checkpoint_activations import checkpoint_wrapper, unwrap_checkpoint
from fairseq.modules.transformer_layer import (
    TransformerDecoderLayerBase,
    TransformerEncoderLayerBase,
)
from omegaconf import OmegaConf
from torch import Tensor, nn

from moe_backends._torch import PlainLoading
from moe_integrations._patching import patch
from moe_integrations.fairseq.compat import FAST_PATH_COPIES
from moe_integrations.fairseq.config import MoEConfig, Refused, layer_numbers
from moe_integrations.fairseq.layer import MoELayer

logger = logging.getLogger(__name__)

_STOCK_LAYERS = (
    TransformerEncoderLayerBase,
    TransformerDecoderLayerBase,
    TransformerSentenceEncoderLayer,
    wav2vec2.TransformerSentenceEncoderLayer,
)
_FUSED_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "swish": "silu"}
EXPERT_NAMES = {
    "fc1.weight": "w_in",
    "fc1.bias": "bias_in",
    "fc2.weight": "w_out",
    "fc2.bias": "bias_out",
}


class Block(PlainLoading):
    """Goes in front of a stock layer's class.

    fairseq computes fc2(dropout(activation(fc1(x)))). Here the MoE is fc2, and does it all.
    """

    moe_layer: MoELayer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        stock = super().forward
        if not hasattr(self, "moe_layer"):
            return stock(*args, **kwargs)
        call = inspect.signature(stock).bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments  # In a decoder, the second mask is of the source.
        padding = given.get("self_attn_padding_mask", given.get("encoder_padding_mask"))
        with patch(self, fc2=functools.partial(self.moe_layer, padding=padding)):
            return stock(*args, **kwargs)

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        """Pickle cannot find a class that `_block_class` has made."""
        return _empty_block, (type(self).__bases__[1],), self.__getstate__()


@functools.cache
def _block_class(stock: Any) -> Any:
    return type(stock.__name__, (Block, stock), {})


def _empty_block(stock: type) -> Block:
    return object.__new__(_block_class(stock))


def add_experts(model: nn.Module, args: Any, config: MoEConfig) -> None:
    """In place. `args` is the model's own configuration, and `config` its MoE flags."""
    sparse: dict[Any, str] = {}  # Each layer's side. Languages may share a layer.
    sides, pruned = set(), False
    for stack in [m for m in model.modules() if isinstance(m, nn.ModuleList)]:
        layers = [stack[index] for index in range(len(stack))]  # Iterating would apply LayerDrop.
        if not layers or not all(isinstance(layer, _STOCK_LAYERS) for layer in layers):
            continue
        side = "decoder" if isinstance(layers[0], TransformerDecoderLayerBase) else "encoder"
        sides.add(side)
        kept = _kept_layers(args, side, len(layers))
        chosen = [i for i, was in enumerate(kept or range(len(layers))) if config.has(side, was)]
        if kept:
            pruned = True
            _record_places(args, side, chosen)
        elif max(config.listed(side) or [0]) >= len(layers):
            raise ValueError(f"--{side}-moe-layers must count from 0 to {len(layers) - 1}")
        sparse |= {layers[index]: side for index in chosen}
        for layer in layers:
            _make_block(layer)
    _check_sides(config, sides)
    wanted = config.moe_freq != 0 or config.encoder_moe_freq or config.decoder_moe_freq
    if wanted and not (sparse or pruned or [] in map(config.listed, ("encoder", "decoder"))):
        raise ValueError("no layer is an MoE; lower --moe-freq, or set it to 0 for a dense model")

    widths = {
        "encoder": config.alternate_ffn_embed_dim,
        "decoder": config.alternate_decoder_ffn_embed_dim,
    }
    # A multilingual model's loss is that of one pair of languages.
    one = (
        next(iter(model.models.values())) if isinstance(model, models.FairseqMultiModel) else model
    )
    routed = sum(block in sparse and not widths[sparse[block]] for block in one.modules())
    for block, side in sparse.items():
        if width := widths[side]:
            dim = block.fc1.in_features
            block.fc1, block.fc2 = nn.Linear(dim, width), nn.Linear(width, dim)
        else:
            _replace_feed_forward(block, args, config, routed)


def _check_sides(config: MoEConfig, sides: set[str]) -> None:
    """`sides` are those on which the model has fairseq's transformer layers."""
    if not sides:
        raise ValueError("the model has no list of fairseq's transformer layers to put experts in")
    for side in {"encoder", "decoder"} - sides:
        if config.listed(side):
            raise ValueError(f"the model has no {side} layers; give --{sides.pop()}-moe-layers")


def _kept_layers(args: Any, side: str, count: int) -> list[int] | None:
    """The numbers that the layers have in a checkpoint, if --SIDE-layers-to-keep prunes it."""
    kept = layer_numbers(utils.safe_getattr(args, f"{side}_layers_to_keep") or "")
    return kept if len(kept) == count else None


def _record_places(args: Any, side: str, chosen: list[int]) -> None:
    """fairseq forgets the pruning, and the next checkpoint must know where its experts are."""
    name, value = f"{side}_moe_layers", ",".join(map(str, chosen))
    if OmegaConf.is_config(args):
        OmegaConf.update(args, name, value, force_add=True)
    else:
        setattr(args, name, value)


def _make_block(layer: Any) -> None:
    if isinstance(layer, Block):
        return
    for name in FAST_PATH_COPIES:
        if hasattr(layer, name):
            delattr(layer, name)
    layer.__class__ = _block_class(layer.__class__)
    layer.register_load_state_dict_pre_hook(_accept_dense_weights)
    if hasattr(layer, "precheckpoint_forward"):  # That is the stock class's forward.
        _, offload = layer.forward.args
        del unwrap_checkpoint(layer).forward
        checkpoint_wrapper(layer, offload)


def _replace_feed_forward(block: Any, args: Any, config: MoEConfig, layers: int) -> None:
    activation = config.moe_activation
    if activation == "dense":
        name = str(utils.safe_getattr(args, "activation_fn"))
        activation = _FUSED_ACTIVATIONS.get(name, block.activation_fn)
    is_wav2vec = isinstance(block, wav2vec2.TransformerSentenceEncoderLayer)
    dropout = "dropout2" if is_wav2vec else "activation_dropout_module"
    dims, chance = (block.fc1.in_features, block.fc1.out_features), getattr(block, dropout).p
    for part in ("fc1", "activation_fn", dropout, "fc2"):
        setattr(block, part, nn.Identity())
    block.moe_layer = MoELayer(config, *dims, layers, activation=activation, dropout=chance)


def _accept_dense_weights(block: Block, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A hook before `load_state_dict`, which upcycles: each expert starts as the dense network."""
    for name in FAST_PATH_COPIES:
        state.pop(prefix + name, None)
    if not hasattr(block, "moe_layer") or f"{prefix}fc1.weight" not in state:
        return
    layer = block.moe_layer
    dense = {ours: state.pop(prefix + theirs) for theirs, ours in EXPERT_NAMES.items()}
    width, experts = len(dense["w_in"]), layer.experts
    if (experts.hidden_dim, experts.halves) != (width, 1):
        raise Refused(
            f"to start from a dense checkpoint, the experts need its width, {width}, and an "
            "activation with no gate; leave out --moe-expert-ffn-dim and --moe-activation"
        )
    start = {n: t for n, t in layer.state_dict().items() if n.startswith(("router.", "shared."))}
    start |= {n: torch.zeros_like(t) for n, t in start.items() if n.endswith("_out")}
    start |= {f"experts.{n}": t.expand(layer.num_experts, *t.shape) for n, t in dense.items()}
    state.update({f"{prefix}moe_layer.{name}": tensor for name, tensor in start.items()})
    layer.upcycled = True
    logger.info("each expert of %s starts as the dense network", prefix[:-1])
    if flags := layer.config.unlike_dense():
        logger.warning("with %s, %s may not start with its dense output", flags[0], prefix[:-1])

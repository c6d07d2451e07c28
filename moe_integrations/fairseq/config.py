"""The flags. Those of fairseq's `moe` and `nllb` branches come first, under the same names."""

import math
import re
from dataclasses import dataclass, field, fields, make_dataclass
from typing import Any, Optional

from fairseq.dataclass import FairseqDataclass
from fairseq.utils import safe_getattr
from omegaconf import DictConfig

from moe_backends import ACTIVATIONS
from moe_integrations._toolkit.layers import LayoutOptions


class Refused(ValueError):
    """Flags or files that cannot work. A command prints the message as its one line."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def layer_numbers(text: object) -> list[int]:
    return sorted(map(int, re.findall(r"\d+", str(text))))


def option(default: Any, help: str, most: float = math.inf) -> Any:
    return field(default=default, metadata={"help": help, "most": most})


def _choice(help: str, default: str, *others: str) -> Any:
    choices = (default, *others)
    return field(
        default=default, metadata={"help": f"{help}: {', '.join(choices)}", "among": choices}
    )


# A flag has one type, so these values stand for "auto" and None.
_UNSET = {"expert_parallel": 0, "ranks_per_node": 0, "exchange_dtype": ""}
_LAYOUT = {o: _UNSET.get(o.name, o.default) for o in fields(LayoutOptions) if "help" in o.metadata}
_LayoutFlags: Any = make_dataclass(
    "_LayoutFlags",
    [(f"moe_{o.name}", type(value), option(value, **o.metadata)) for o, value in _LAYOUT.items()],
    bases=(FairseqDataclass,),
)


@dataclass
class MoEConfig(_LayoutFlags):
    moe_expert_count: int = option(8, "experts in a layer, on all ranks together")
    # fairseq's parser does not understand `int | None`.
    moe_freq: Optional[int] = option(None, "every n-th layer is an MoE; 2 with no frequency given")  # noqa: UP045
    encoder_moe_freq: int = option(0, "the same for the encoder; the larger frequency wins")
    decoder_moe_freq: int = option(0, "the same for the decoder")
    moe_expert_ffn_dim: int = option(0, "an expert's hidden width; 0 is that of the dense layers")
    alternate_ffn_embed_dim: int = option(0, "a dense encoder FFN this wide in place of each MoE")
    alternate_decoder_ffn_embed_dim: int = option(0, "the same for the decoder")
    moe_top1_expert: bool = option(False, "the same as --moe-top-k 1")
    moe_second_expert_policy: str = _choice("for the second expert", "all", "sampling", "random")
    moe_normalize_gate_prob_before_dropping: bool = option(False, "instead of after the drops")
    moe_eval_capacity_token_fraction: float = option(
        0.0, "in evaluation, an expert's capacity as a share of the tokens; 0 is as in training"
    )
    moe_batch_prioritized_routing: bool = option(False, "confident tokens get their seats first")
    moe_normalize_expert_grad: str = _choice(
        "what divides the experts' gradients", "world_size", "sqrt_world_size"
    )
    moe_gate_loss_wt: float = option(0.01, "the balance loss's weight, with any criterion")
    moe_gate_loss_combine_method: str = _choice("over the layers", "sum", "average")
    moe_gate_loss_transform: str = _choice("of the combined balance loss", "none", "neg_log")
    moe_eom: float = option(0.0, "the chance that an expert's output for a token is masked", 1)
    moe_fom: float = option(0.0, "the chance that the layer's output for a token is masked", 1)
    moe_gating_use_fp32: bool = option(False, "always so")
    use_moe_pad_mask: bool = option(False, "always so: padding is never routed")
    record_a2a_perf_stats: bool = option(False, "log the host's time in the exchange")
    dummy_a2a: bool = option(False, "refused, since it trains wrong weights")

    encoder_moe_layers: Optional[str] = option(None, "such as 0,3, in place of a frequency")  # noqa: UP045
    decoder_moe_layers: Optional[str] = option(None, "the same for the decoder")  # noqa: UP045
    moe_top_k: int = option(2, "experts for a token")
    moe_capacity_factor: float = option(0.0, "0 is dropless")
    moe_activation: str = _choice("the experts' activation", "dense", *ACTIVATIONS)
    moe_shared_ffn_dim: int = option(0, "adds an expert of this width that every token takes")
    moe_router: str = _choice("how tokens are scored", "softmax", "sigmoid", "cosine")
    moe_router_choice: str = _choice("the rule", "top_k", "group_limited", "expert_choice")
    moe_router_groups: int = option(1, "for group_limited: runs of experts")
    moe_router_top_groups: int = option(1, "for group_limited: the groups that a token may use")
    moe_router_scale: float = option(1.0, "multiplies the routing weights")
    moe_router_noise: float = option(0.0, "the deviation of noise on the logits, in training")
    moe_router_bias_rate: float = option(0.0, "above 0, balances with a selection bias")
    moe_balance_loss: str = _choice("the formula", "switch", "gshard", "load_importance")
    moe_balance_scope: str = _choice("its tokens", "global", "rank", "sequence", "step")
    moe_z_loss_wt: float = option(0.0, "the router z-loss's weight")
    moe_backend: str = option("auto", "the kernels; `moe doctor` lists them")

    moe_rebalance_every: int = option(0, "updates between moves of experts that even the load")
    moe_per_rank_checkpoints: bool = option(False, "each rank saves a file, and nothing is joined")

    @property
    def top_k(self) -> int:
        return 1 if self.moe_top1_expert else self.moe_top_k

    @property
    def layout_options(self) -> dict[str, Any]:
        """Those that are given, as `shard_experts` takes them."""
        values = {o: getattr(self, f"moe_{o.name}") for o in _LAYOUT}
        return {o.name: value for o, value in values.items() if value != _LAYOUT[o]}

    def frequency(self, side: str) -> int:
        """For the "encoder" or the "decoder". 0 leaves it dense."""
        if self.moe_freq is None and not (self.encoder_moe_freq or self.decoder_moe_freq):
            return 2
        return max(self.moe_freq or 0, getattr(self, f"{side}_moe_freq"))

    def listed(self, side: str) -> list[int] | None:
        """The layers that --SIDE-moe-layers names, if it is given."""
        text = getattr(self, f"{side}_moe_layers")
        return None if text is None else layer_numbers(text)

    def has(self, side: str, index: int) -> bool:
        """Whether that layer, counted from 0, is an MoE."""
        if (listed := self.listed(side)) is not None:
            return index in listed
        return self.frequency(side) > 0 and (index + 1) % self.frequency(side) == 0

    def unlike_dense(self) -> list[str]:
        """The given flags with which equal experts do not give the output of one of them."""
        flags = {
            "--moe-top-k 1": self.top_k == 1,
            "--moe-activation": self.moe_activation != "dense",
            "--moe-capacity-factor": self.moe_capacity_factor,
            "--moe-eval-capacity-token-fraction": self.moe_eval_capacity_token_fraction,
            "--moe-router-choice expert_choice": self.moe_router_choice == "expert_choice",
            "--moe-router-scale": self.moe_router_scale != 1,
            "--moe-eom": self.moe_eom,
            "--moe-fom": self.moe_fom,
            "--moe-normalize-gate-prob-before-dropping": (
                self.moe_normalize_gate_prob_before_dropping
                and self.moe_second_expert_policy == "random"
            ),
        }
        return list(filter(flags.get, flags))


def read_config(args: Any) -> MoEConfig:
    """The checked flags of a model's namespace, dataclass or Hydra node."""
    names = {entry.name for entry in fields(MoEConfig)} - {"_name"}
    for key in map(str, args) if isinstance(args, DictConfig) else ():
        if "moe" in key and key not in names:
            raise Refused(f"model.{key} is not an option; `--help` lists them, with dashes")
    given = {name: value for name in names if (value := safe_getattr(args, name)) is not None}
    if given.get("moe_eval_capacity_token_fraction", 0) < 0:  # The branch's way to say 0.
        given["moe_eval_capacity_token_fraction"] = 0.0
    config = MoEConfig(**given)
    for entry in fields(MoEConfig):
        _check_value(flag(entry.name), getattr(config, entry.name), entry.metadata)
    try:
        LayoutOptions(**config.layout_options)
    except ValueError as error:
        names = {o.name for o in _LAYOUT}
        as_flags = re.sub(
            r"\w+", lambda m: flag(f"moe_{m[0]}") if m[0] in names else m[0], str(error)
        )
        raise Refused(as_flags) from error
    _check_combinations(config)
    return config


def _check_value(name: str, value: Any, rules: Any) -> None:
    if "among" in rules and value not in rules["among"]:
        raise Refused(f"{name} is {value!r}; it must be one of {', '.join(rules['among'])}")
    if name.endswith("-layers") and not re.fullmatch(r"[\d,]*", str(value or "")):
        raise Refused(f"{name} is {value!r}; it must be numbers with commas, such as 0,3")
    if type(value) in (int, float) and not (0 <= value <= rules["most"] and math.isfinite(value)):
        wanted = "finite and at least 0" if rules["most"] == math.inf else "from 0 to 1"
        raise Refused(f"{name} is {value}; it must be {wanted}")


def _check_combinations(config: MoEConfig) -> None:
    plain_top_2 = config.top_k == 2 and config.moe_router_choice == "top_k"
    listed = config.listed("decoder")
    in_decoder = config.frequency("decoder") if listed is None else listed
    faults = {
        "--dummy-a2a trains wrong weights; time the exchange with --record-a2a-perf-stats": (
            config.dummy_a2a
        ),
        "--moe-rebalance-every cannot be used with --moe-per-rank-checkpoints": (
            config.moe_rebalance_every and config.moe_per_rank_checkpoints
        ),
        "--moe-top1-expert contradicts --moe-top-k; give one of them": (
            config.moe_top1_expert and config.moe_top_k > 2
        ),
        f"--moe-top-k is {config.top_k}; it must be from 1 to --moe-expert-count": (
            not 1 <= config.top_k <= config.moe_expert_count
        ),
        "--moe-second-expert-policy needs --moe-top-k 2 and --moe-router-choice top_k": (
            config.moe_second_expert_policy != "all" and config.top_k > 1 and not plain_top_2
        ),
        "--moe-router-groups and --moe-router-top-groups need --moe-router-choice group_limited": (
            (config.moe_router_groups, config.moe_router_top_groups) != (1, 1)
            and config.moe_router_choice != "group_limited"
        ),
        "--moe-router-choice expert_choice is not causal; use it with --encoder-moe-freq alone": (
            config.moe_router_choice == "expert_choice" and in_decoder
        ),
        "--moe-gate-loss-transform neg_log cannot be used with --moe-z-loss-wt": (
            config.moe_gate_loss_transform == "neg_log" and config.moe_z_loss_wt > 0
        ),
    }
    if fault := next((message for message, found in faults.items() if found), None):
        raise Refused(fault)

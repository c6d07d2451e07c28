"""--optimizer onebit_adam, onebit_lamb and zero_one_adam, with DeepSpeed's names as flags."""

import ast
from dataclasses import dataclass
from typing import Any

from fairseq.dataclass import FairseqDataclass
from fairseq.optim import FairseqOptimizer, register_optimizer
from omegaconf import II

from moe_integrations._toolkit.training import OneBitAdam, OneBitLamb, ZeroOneAdam
from moe_integrations.fairseq.config import Refused, option

ONE_BIT_OPTIMIZERS = ("onebit_adam", "onebit_lamb", "zero_one_adam")


@dataclass
class _CommonConfig(FairseqDataclass):
    adam_betas: Any = option((0.9, 0.999), "the decay of the two moments")
    adam_eps: float = option(1e-8, "added to the root of the variance")
    weight_decay: float = option(0.0, "as in AdamW")
    lr: list[float] = II("optimization.lr")
    max_grad_norm: float = II("optimization.clip_norm")


@dataclass
class OneBitAdamConfig(_CommonConfig):
    freeze_step: int = option(100_000, "the last step with exact gradients")


@dataclass
class OneBitLambConfig(OneBitAdamConfig):
    min_coeff: float = option(0.01, "the smallest trust ratio")
    max_coeff: float = option(10.0, "the largest trust ratio")
    coeff_beta: float = option(0.9, "the decay of its running mean")
    factor_min: float = option(0.5, "the smallest factor on it, after the freeze")
    factor_max: float = option(4.0, "the largest factor")
    factor_threshold: float = option(0.1, "the factor's largest relative change in a step")


@dataclass
class ZeroOneAdamConfig(_CommonConfig):
    var_freeze_step: int = option(100_000, "the last step that may update the variance")
    var_update_scaler: int = option(16, "the gap between such updates doubles after this many")
    local_step_scaler: int = option(32_678, "the local interval doubles after this many steps")
    local_step_clipper: int = option(16, "the longest local interval")


class _Compressed(FairseqOptimizer):
    kind: Any

    def __init__(self, cfg: Any, params: Any) -> None:
        super().__init__(cfg)
        try:
            self._optimizer = self.kind(params, **self.optimizer_config)
        except (ValueError, TypeError) as error:
            raise Refused(f"--optimizer {self.cfg._name}: {error}") from error

    @property
    def optimizer_config(self) -> dict[str, Any]:
        options = {name: value for name, value in self.cfg.items() if name != "_name"}
        betas, eps = ast.literal_eval(str(options.pop("adam_betas"))), options.pop("adam_eps")
        return options | {"lr": self.cfg.lr[0], "betas": tuple(betas), "eps": eps}


@register_optimizer("onebit_adam", dataclass=OneBitAdamConfig)
class FairseqOneBitAdam(_Compressed):
    kind = OneBitAdam


@register_optimizer("onebit_lamb", dataclass=OneBitLambConfig)
class FairseqOneBitLamb(_Compressed):
    kind = OneBitLamb


@register_optimizer("zero_one_adam", dataclass=ZeroOneAdamConfig)
class FairseqZeroOneAdam(_Compressed):
    kind = ZeroOneAdam

"""fairseq-train, except that after Ctrl-C or SIGTERM it finishes its step, saves and stops.

It also stops, before it saves, at a validation loss that is not finite, and logs each epoch's
routing.
"""

import json
import math
import multiprocessing
import os
import signal
import sys
from typing import Any

import torch
import torch.distributed as dist
from fairseq_cli import train

from moe_recipes.signals import END_AT_ONCE, handling_stop_signals
from moe_recipes.translation.routing import RoutingCounts

_stock_main, _stock_validate_and_save = train.main, train.validate_and_save
_stock_train, _stock_validate = train.train, train.validate


def _train_epoch(cfg: Any, trainer: Any, *arguments: Any) -> Any:
    counts = RoutingCounts(trainer.get_model())
    with trainer.get_criterion().register_forward_hook(counts):
        result = _stock_train(cfg, trainer, *arguments)
    train.logger.info("| routing | %s", json.dumps(counts.figures(trainer.get_num_updates())))
    return result


def _validate(*arguments: Any) -> Any:
    losses = _stock_validate(*arguments)
    if not all(map(math.isfinite, losses)):
        raise FloatingPointError(f"the validation loss is {losses[0]}")
    return losses


def run_rank(cfg: Any) -> None:
    """Saving is a collective, so a signal's handler only takes note."""
    signals: list[int] = []

    def validate_and_save(cfg: Any, trainer: Any, *arguments: Any) -> Any:
        count = torch.tensor(len(signals), device=trainer.device)
        if dist.is_initialized():
            dist.all_reduce(count)
        if count:
            cfg.optimization.max_update = trainer.get_num_updates()
        return _stock_validate_and_save(cfg, trainer, *arguments)

    train.train, train.validate = _train_epoch, _validate
    train.validate_and_save = validate_and_save
    with handling_stop_signals(signals.append):
        _stock_main(cfg)


def _hand_on(_: int) -> None:
    if not (ranks := multiprocessing.active_children()):
        sys.exit(1)  # Until training starts there is nothing to save.
    for rank in ranks:
        rank.terminate()


def _end(*_: Any) -> None:
    for rank in multiprocessing.active_children():
        rank.kill()
    os._exit(1)


def main() -> None:
    signal.signal(END_AT_ONCE, _end)
    train.main = run_rank
    with handling_stop_signals(_hand_on):
        train.cli_main()

"""What fairseq's trainer does differently for experts, in the order of a run.

Each function and method is replaced once, here. A dense model passes through.
"""

import contextlib
import functools
from typing import Any

from fairseq import checkpoint_utils, models
from fairseq.criterions import FairseqCriterion
from fairseq.distributed import LegacyDistributedDataParallel
from fairseq.distributed import utils as distributed_utils
from fairseq.models.ema import EMA
from fairseq.tasks import FairseqTask
from fairseq.trainer import Trainer

from moe_integrations._patching import Around, Stock, patch
from moe_integrations._toolkit.layers import end_balance_step
from moe_integrations.fairseq import (
    checkpoints,
    compat,
    criteria,
    evaluation,
    rank_files,
    refusals,
    training,
)
from moe_integrations.fairseq.checkpoints import has_our_state, has_state_on_all_ranks
from moe_integrations.fairseq.config import Refused
from moe_integrations.fairseq.layer import moe_layers, tag_experts
from moe_integrations.fairseq.training import compresses, is_sharded

# Starting the ranks, and setting up


def _call_main(stock: Stock, cfg: Any, main: Stock, **kwargs: Any) -> None:
    with refusals.in_one_line():
        refusals.check_command(cfg)
        ranks = cfg.distributed_training
        if ranks.distributed_world_size > 1 or compat.has_launcher(ranks):
            main = evaluation.for_ranks(main)
        compat.start_ranks(stock, cfg, main, **kwargs)


def _build_model(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    tag_experts(model := stock(*args, **kwargs))
    return model


def _init(
    _: Trainer, stock: Stock, cfg: Any, task: Any, model: Any, *args: Any, **kwargs: Any
) -> None:
    refusals.check_task(cfg, task)
    if moe_layers(model):
        refusals.check_for_experts(cfg)
        cfg.common.fp16_no_flatten_grads = True  # In a flat copy, experts could not be told apart.
        training.shard(model)
    else:
        refusals.check_declares_our_keys(cfg.model)
    stock(cfg, task, model, *args, **kwargs)


def _build_optimizer(trainer: Trainer, stock: Stock) -> None:
    if compresses(trainer):
        trainer.cfg.common.fp16_no_flatten_grads = True  # Each tensor has a scale of its own.
    stock()
    if is_sharded(trainer):
        load = functools.partial(checkpoints.load_own_moments, trainer)
        patch(trainer.optimizer, load_state_dict=Around(load))
        if compresses(trainer):
            training.tell_optimizer_the_replicas(trainer)


patch(distributed_utils, call_main=Around(_call_main))
patch(
    models, build_model=Around(_build_model), DistributedFairseqModel=Around(training.wrap_in_ddp)
)
patch(
    Trainer,
    __init__=Around(_init),
    # A 1-bit optimizer averages the gradients itself.
    use_distributed_wrapper=Around(lambda *_: False, when=compresses),
    _build_optimizer=Around(_build_optimizer),
    _build_ema=Around(checkpoints.build_ema, when=is_sharded),
)

# Training and validating


def _train_step(trainer: Trainer, stock: Stock, samples: Any, raise_oom: bool = False) -> Any:
    with contextlib.ExitStack() as stack:
        if trainer.cfg.common.fp16 and not trainer.cuda:
            stack.enter_context(compat.overflow_on_cpu())
        if is_sharded(trainer):
            # Dummy batches go first: after a last one, fairseq forgets the size of all the others.
            samples = sorted(samples, key=lambda sample: sample is not None and len(sample) > 0)
            stack.enter_context(patch(trainer.task, train_step=Around(training.train_on_batch)))
            raise_oom = True  # A rank that went on would have skipped an exchange.
        logging_output = stock(samples, raise_oom=raise_oom)
    if moe_layers(trainer.get_model()):
        end_balance_step(trainer.get_model())
    if is_sharded(trainer) and logging_output is not None:  # After an overflow it is None.
        training.rebalance_if_due(trainer)
    return logging_output


patch(FairseqCriterion, __call__=Around(criteria.call_with_aux_loss))
patch(LegacyDistributedDataParallel, all_reduce_grads=Around(training.all_reduce_grads))
patch(FairseqTask, reduce_metrics=Around(criteria.log_routing))
patch(
    Trainer,
    train_step=Around(_train_step),
    clip_grad_norm=Around(training.clip_grad_norm),
    valid_step=Around(training.valid_step, when=is_sharded),
)

# Saving and loading


def _save_checkpoint(stock: Stock, cfg: Any, trainer: Trainer, *args: Any) -> Any:
    """Only rank 0 knows whether a file is due, so all ranks prepare its contents every time."""
    if cfg.no_save or not has_state_on_all_ranks(trainer):
        return stock(cfg, trainer, *args)
    trainer.consolidate_optimizer()
    per_rank = rank_files.are_wanted(trainer)
    state = rank_files.own_file_state(trainer) if per_rank else trainer.state_dict()
    saving = rank_files.saving_own_file(cfg, trainer) if per_rank else contextlib.nullcontext()
    with saving, patch(trainer, state_dict=lambda: state):
        return stock(cfg, trainer, *args)


def _load_checkpoint(
    trainer: Trainer,
    stock: Stock,
    filename: str,
    reset_optimizer: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    with rank_files.reading_own_file(trainer, filename) as file:
        try:
            extra_state = stock(file, reset_optimizer, *args, **kwargs)
        except Exception as error:  # fairseq replaces the reason with "Cannot load".
            if isinstance(error.__context__, Refused):
                raise Refused(f"{filename!r}: {error.__context__}") from None
            layers = moe_layers(trainer.get_model())
            upcycled = any(getattr(layer, "upcycled", False) for layer in layers)
            if upcycled and not reset_optimizer and error.__context__ is None:
                raise Refused(
                    f"{filename!r} has dense layers, and their optimizer state does not fit "
                    "experts; start from it with --finetune-from-model or --reset-optimizer"
                ) from error
            raise
    checkpoints.resume_at_the_same_batch(trainer, extra_state)
    return extra_state


patch(
    checkpoint_utils,
    save_checkpoint=Around(_save_checkpoint),
    load_checkpoint=Around(rank_files.resume_from_the_later_kind),
    load_checkpoint_to_cpu=rank_files.read_and_join,
)
patch(
    Trainer,
    state_dict=Around(checkpoints.gathered_state, when=has_our_state),
    save_checkpoint=Around(checkpoints.save_file, when=has_state_on_all_ranks),
    load_checkpoint=Around(_load_checkpoint, when=has_our_state),
)
patch(EMA, build_fp32_params=Around(checkpoints.load_own_average))

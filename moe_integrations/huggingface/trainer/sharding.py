"""Shards and wraps each model that a trainer gets, in place of accelerate."""

import contextlib
import sys
import warnings
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn
from transformers import PreTrainedModel, Trainer

from moe_integrations._patching import Around, Stock, patch
from moe_integrations._toolkit.layers import ShardableLayer, layers_in
from moe_integrations._toolkit.ranks import is_dtensor, size_of
from moe_integrations._toolkit.training import (
    model_state,
    parallelize,
    shard_experts,
    sharded_layers,
)
from moe_integrations.huggingface.adopt import NoExpertsError
from moe_integrations.huggingface.experts import is_experts
from moe_integrations.huggingface.layer import IMPLEMENTATION
from moe_integrations.huggingface.load import from_pretrained
from moe_integrations.huggingface.upcycling import was_upcycled_in_memory

_TRL_LOADER = "create_model_from_path"  # Each trainer's file in TRL imports it.


class Options(NamedTuple):
    layout: dict[str, Any]
    fsdp: bool
    rebalance_every: int


class Sharding(Trainer):
    moe_options: Options
    model: Any
    optimizer: Any

    @property
    def layout_options(self) -> dict[str, Any]:
        """Those that were given, and for the rest those of the model if it is sharded."""
        model, present = getattr(self, "model", None), {}
        for _, placement in [] if model is None else sharded_layers(model)[:1]:
            present = {
                "expert_parallel": placement.expert_parallel,
                "expert_slices": placement.expert_slices,
                "two_level": placement.ranks_per_node is not None,
                "ranks_per_node": placement.ranks_per_node,
            }
        return present | self.moe_options.layout

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        """accelerate's FSDP would take different ranks' experts for parts of one tensor."""
        batches = kwargs["dataloader_config"]
        if not batches.even_batches:
            warnings.warn(
                "even_batches is False, which would leave ranks waiting for each other, so it is "
                "switched on. The rows that it repeats count for nothing in a loss over tokens.",
                stacklevel=2,
            )
            batches.even_batches = True
        return super()._build_accelerator_args(**kwargs | {"fsdp_plugin": None})

    def create_accelerator_and_postprocess(self) -> None:
        """By now the process group exists, and the model has yet to move to its device."""
        super().create_accelerator_and_postprocess()
        self._refuse_other_layouts()
        patch(self.accelerator, prepare_model=Around(self._prepare_model))
        if self.model is not None:
            self._shard(_with_experts(self.model))

    def call_model_init(self, trial: Any = None) -> nn.Module:
        return self._shard(_with_experts(super().call_model_init(trial)))

    def _shard(self, model: nn.Module) -> nn.Module:
        for part in layers_in(model, PreTrainedModel).values():
            if any(map(is_experts, part.modules())):
                part.set_experts_implementation(IMPLEMENTATION)
        if dist.is_initialized() or self.moe_options.layout:
            shard_experts(model, **self.layout_options)
        return model

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        """FSDP2 replaces the parameters, so it comes before the optimizer."""
        if self._uses_fsdp and not _is_fully_sharded(self.model):
            if self.optimizer is not None:
                raise ValueError("optimizers is given, but FSDP2 replaces its parameters; omit it")
            reshards = (self.args.fsdp_plugin_args or {}).get("reshard_after_forward", True)
            options = {} if reshards else {"reshard_after_forward": False}
            parallelize(self.model, fsdp=True, wrapper_options=options, **self.layout_options)
        model_state(self.model)  # An evaluation may have left weights gathered.
        return super()._prepare_for_training(*args, **kwargs)

    def _prepare_model(
        self,
        accelerator: Any,
        stock: Stock,
        model: nn.Module,
        device_placement: bool | None = None,
        evaluation_mode: bool = False,
    ) -> nn.Module:
        """accelerate keeps autocast and compilation. A reference model comes through here too."""
        if not _has_experts(model):
            return stock(model, device_placement, evaluation_mode)
        if _is_fully_sharded(model):
            return stock(model, device_placement, True)
        model = stock(self._shard(model), device_placement, True)
        if evaluation_mode or not dist.is_initialized():
            return model
        options = accelerator.ddp_handler.to_kwargs()
        return parallelize(model, wrapper_options=options, **self.layout_options)

    @property
    def _uses_fsdp(self) -> bool:
        return bool(self.moe_options.fsdp or self.args.fsdp) and dist.is_initialized()

    def _refuse_other_layouts(self) -> None:
        args: Any = self.args
        if size_of(None) != args.world_size:
            raise ValueError(
                f"The process group has {size_of(None)} ranks, but the Trainer sees "
                f"{args.world_size}; start it with torchrun, and on CPUs give use_cpu=True"
            )
        if args.n_gpu > 1:
            raise ValueError(
                f"The Trainer would copy the model to {args.n_gpu} GPUs with nn.DataParallel; "
                "start it with torchrun, or show it one GPU"
            )
        moves_or_splits = self.moe_options.rebalance_every or self._uses_fsdp
        fsdp = args.fsdp_config if args.fsdp else {}
        unsupported = ("xla", "cpu_offload", "activation_checkpointing", "min_num_params")
        refused = {
            "DeepSpeed": self.is_deepspeed_enabled,
            "the FSDP of accelerate's config (give fsdp=True instead)": self.is_fsdp_enabled,
            "FSDP1": int(fsdp.get("version", 2)) != 2,
            **{f"fsdp_config[{key!r}]": fsdp.get(key) for key in unsupported},
            "parallelism_config": self.accelerator.parallelism_config is not None,
            "distributed_config": getattr(
                self.model, "is_distributed_loading_by_transformers", False
            ),
            "save_on_each_node": args.save_on_each_node,
            # TRL would average the two models slot by slot.
            "sync_ref_model beside rebalance_every or FSDP2": moves_or_splits
            and getattr(args, "sync_ref_model", False),
            "auto_find_batch_size on several ranks": args.auto_find_batch_size
            and args.world_size > 1,
        }
        for what, asked in refused.items():
            if asked:
                raise ValueError(f"moe_trainer does not work with {what}")


def loading_sharded(trainer: Sharding) -> contextlib.ExitStack:
    """Inside, a model that TRL loads by its name is read by our `from_pretrained`."""

    def load(stock: Stock, name: str, *args: Any, **options: Any) -> Any:
        loader = SimpleNamespace(from_pretrained=lambda _, **rest: stock(name, *args, **rest))
        # TRL's "auto" would spread one rank's weights over every device.
        options = {"device_map": None} | options
        try:
            return from_pretrained(name, loader, **trainer.layout_options, **options)
        except NoExpertsError:  # The reference of a model that has just been upcycled.
            return stock(name, *args, **options)

    files = {sys.modules.get(base.__module__) for base in type(trainer).__mro__}
    return patch(*(f for f in files if hasattr(f, _TRL_LOADER)), **{_TRL_LOADER: Around(load)})


def _has_experts(model: nn.Module) -> bool:
    return any(is_experts(m) or isinstance(m, ShardableLayer) for m in model.modules())


def _with_experts(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; this trainer takes an nn.Module")
    if not _has_experts(model):
        raise ValueError(
            f"{type(model).__name__} has no experts that moe_trainer could shard. A dense model "
            "needs upcycle first"
        )
    if getattr(model, "peft_config", None) and was_upcycled_in_memory(model):
        raise ValueError(
            "The adapters would be saved for the dense model, and the new routers nowhere. Call "
            "save_pretrained after upcycle, and load that folder"
        )
    return model


def _is_fully_sharded(model: nn.Module) -> bool:
    return any(map(is_dtensor, model.parameters()))

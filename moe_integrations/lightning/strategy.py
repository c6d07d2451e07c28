"""The strategy. It only calls the library at the right moments."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.overrides.distributed import _register_ddp_comm_hook, prepare_for_backward
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning.pytorch.strategies.launchers.multiprocessing import _MultiProcessingLauncher
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from moe_backends._torch import ignored_by_ddp, leave_scaling_to
from moe_backends.records import widest_dtype
from moe_integrations._checks import check_choice, check_int
from moe_integrations._patching import patch
from moe_integrations._toolkit import storage, training
from moe_integrations._toolkit.layers import LayoutOptions, takes_layout_options, weighted_later
from moe_integrations._toolkit.ranks import (
    Layout,
    failing_together,
    from_every_rank,
    is_dtensor,
    local,
    require_same,
)
from moe_integrations.lightning.callbacks import AuxLoss
from moe_integrations.lightning.loaders import evened, remove_padding
from moe_integrations.lightning.lockstep import Lockstep
from moe_integrations.lightning.refusals import refuse_optimizers, refuse_what_cannot_work
from moe_integrations.lightning.whole_model import counting_all_experts

_FOLDER = "moe_sharded_checkpoint"  # In a loaded checkpoint: where its tensors are.
_FSDP_OPTIONS = ("mp_policy", "offload_policy", "reshard_after_forward")


class MoEStrategy(DDPStrategy):
    """Expert parallelism for every `MoE` layer, with the results of one process.

    Args:
        expert_parallel, expert_slices, slice_mode, chunks, two_level, ranks_per_node,
            exchange_dtype, dispatcher: the layout, as for `shard_experts`.
        reduce_dtype: gradients are averaged in "fp16" or "bf16", on any device.
        fsdp: FSDP2 instead of DDP, for the dense weights and the experts' replicas.
        tensor_parallel: runs of this many ranks get the same batches. The module's `device_mesh`
            is then ("dp", "tp"), for `configure_model`.
        checkpoint: "full", one ordinary file, or "sharded", a folder that each rank writes to.
        count: what a training batch's loss is the mean over; by default its rows.
        pad_samplers: let a DistributedSampler repeat samples to even out the ranks, as under DDP.
        rebalance_every: above 0, it calls `rebalance_experts` after every so many optimizer steps.
        ddp_options: those of `DDPStrategy`. With `fsdp`, also `mp_policy`, `offload_policy` and
            `reshard_after_forward`, for `fully_shard`.
    """

    strategy_name = "moe"

    @takes_layout_options
    def __init__(
        self,
        expert_parallel: int | str = "auto",
        expert_slices: int = 1,
        *,
        options: dict[str, Any],
        reduce_dtype: str | torch.dtype | None = None,
        fsdp: bool = False,
        tensor_parallel: int = 1,
        checkpoint: str = "full",
        count: Callable[[Any], Any] | None = None,
        pad_samplers: bool = False,
        rebalance_every: int = 0,
        **ddp_options: Any,
    ) -> None:
        taken = [name for name in _FSDP_OPTIONS if fsdp and name in ddp_options]
        self._fsdp_options = {name: ddp_options.pop(name) for name in taken}
        super().__init__(**ddp_options)
        check_choice("checkpoint", checkpoint, ["full", "sharded"])
        check_int("tensor_parallel", tensor_parallel)
        check_int("rebalance_every", rebalance_every, 0)
        self._rebalance_every = rebalance_every
        if fsdp and (
            unused := list(self._ddp_kwargs) + ["ddp_comm_hook"] * bool(self._ddp_comm_hook)
        ):
            raise ValueError(
                f"fsdp is True, so there is no DDP to take {unused}. FSDP2 takes "
                "offload_policy=CPUOffloadPolicy() for cpu_offload, mp_policy for mixed_precision, "
                "and reshard_after_forward for sharding_strategy"
            )
        self._reduce_dtype = training.checked_reduce_dtype(reduce_dtype)
        if self._ddp_comm_hook is not None:
            check_choice("reduce_dtype, with a ddp_comm_hook,", reduce_dtype, [None])
        self._layout_options: dict[str, Any] = options | {
            "expert_parallel": expert_parallel,
            "expert_slices": expert_slices,
        }
        LayoutOptions(**self._layout_options)  # It checks them.
        self._fsdp, self._tensor_parallel = fsdp, tensor_parallel
        self._sharded_checkpoints = checkpoint == "sharded"
        self._count, self._pad_samplers = count or training.rows_in, pad_samplers
        self._mesh: DeviceMesh | None = None
        self._lockstep: Lockstep | None = None
        self._callbacks: list[pl.Callback] = []
        self._run: contextlib.ExitStack | None = None
        self.layout: Layout | None = None

    @property
    def is_filler(self) -> bool:
        """Whether this rank's batch only keeps it in step, and counts for nothing."""
        return self._lockstep is not None and self._lockstep.is_filler

    @property
    def _module(self) -> pl.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    # Setting up and tearing down

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        if self._start_method != "popen":
            self._launcher = _GatheringLauncher(self, start_method=self._start_method)

    def setup_environment(self) -> None:
        super().setup_environment()
        size, ranks = self._tensor_parallel, self.world_size
        if ranks % size:
            raise ValueError(f"tensor_parallel is {size}; it must divide the {ranks} ranks")
        if size > 1:
            kind, shape = self.root_device.type, (ranks // size, size)
            self._mesh = self._mesh or init_device_mesh(kind, shape, mesh_dim_names=("dp", "tp"))
            self._module._device_mesh = self._mesh

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        ranks = super().distributed_sampler_kwargs
        return {name: value // self._tensor_parallel for name, value in ranks.items()}

    def _shard(self) -> Layout:
        """Collective, and safe to repeat. It comes before anything is loaded into the module."""
        refuse_what_cannot_work(self._module.trainer, self._fsdp, self._sharded_checkpoints)
        mesh: dict[str, Any] = {"mesh": self._mesh, "tensor_parallel": "tp"} if self._mesh else {}
        for model in (*self._averaged_models(), self._module):
            self.layout = training.shard_experts(model, **self._layout_options | mesh)
        training.materialize(self._module, self.root_device, None)
        assert self.layout is not None
        return self.layout

    def _averaged_models(self) -> list[nn.Module]:
        trainer: Any = self._module.trainer
        averaging = (c for c in trainer.callbacks if isinstance(c, WeightAveraging))
        return [c._average_model.module for c in averaging if c._average_model is not None]

    def setup(self, trainer: Any) -> None:
        self._lockstep = Lockstep(trainer, self._shard(), self._count, self._rebalance_every)
        aux_loss = next((c for c in trainer.callbacks if isinstance(c, AuxLoss)), None)
        self._callbacks = [aux_loss or AuxLoss(), self._lockstep]
        self._run = run = contextlib.ExitStack()
        callbacks = self._missing_callbacks(trainer) + trainer.callbacks
        run.enter_context(patch(trainer, callbacks=callbacks))
        run.enter_context(counting_all_experts(trainer))
        run.enter_context(patch(self.precision_plugin, clip_grad_by_norm=self._clip_by_norm))
        run.enter_context(patch(self.precision_plugin, clip_grad_by_value=self._clip_by_value))
        run.enter_context(self._lockstep.attached())
        if not self._pad_samplers:
            warnings.filterwarnings("ignore", "Using `DistributedSampler` with the dataloaders")
        ignored = ignored_by_ddp(self._module)
        ignored += [name for name, p in self._module.named_parameters() if is_dtensor(p)]
        super().setup(trainer)
        refuse_optimizers(trainer)
        for optimizer in self.optimizers:
            if isinstance(optimizer, training.CompressedOptimizer) and self.model is not None:
                optimizer._attach(self.model)
                # Overflows are spread in `post_backward`, so Lightning may unscale and clip.
                leave_scaling_to(optimizer, False)

    def _missing_callbacks(self, trainer: Any) -> list[pl.Callback]:
        return [ours for ours in self._callbacks if ours not in trainer.callbacks]

    def on_train_start(self) -> None:
        trainer: Any = self._module.trainer
        for callback in self._missing_callbacks(trainer):  # A finder of the Tuner set it aside.
            trainer.callbacks.append(callback)
            callback.on_train_start(trainer, self._module)
        super().on_train_start()

    def configure_ddp(self) -> None:
        assert self.layout is not None
        if not self._fsdp:
            training.refuse_dtensors(self._module)
            training.wrap_in_ddp(
                self._module, self.layout, self._build_ddp, self._ddp_kwargs, self._reduce_dtype
            )
        elif not hasattr(self._module, "unshard"):
            from torch.distributed.fsdp import register_fsdp_forward_method  # Slow to import.

            training.fully_shard_model(
                self._module, self.layout, self._mesh, self._fsdp_options, self._reduce_dtype
            )
            register_fsdp_forward_method(self._module, "training_step")
        else:
            training.repair_averaging(self._module)

    def _build_ddp(self, **options: Any) -> Any:
        with patch(self, _ddp_kwargs=options):
            super().configure_ddp()
        return self.model

    def _register_ddp_hooks(self) -> None:
        """Lightning's own leaves the hook out, without a word, on any device but CUDA."""
        hook = self._ddp_comm_state, self._ddp_comm_hook, self._ddp_comm_wrapper
        _register_ddp_comm_hook(self.model, *hook)  # type: ignore[arg-type]

    def teardown(self) -> None:
        if self._run is not None:
            self._run.close()
        self._run = self._lockstep = None
        super().teardown()

    # Batches and gradients

    def process_dataloader(self, dataloader: object) -> object:
        if not self._pad_samplers:
            remove_padding(dataloader)
        return evened(dataloader, filled=not self._module.trainer.predicting)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return None if self.is_filler else super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return None if self.is_filler else super().test_step(*args, **kwargs)

    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        weight = 1.0 if self._lockstep is None else self._lockstep.weight()
        with weighted_later(self._module, None):
            return super().backward(weight * closure_loss, optimizer, *args, **kwargs)

    def pre_backward(self, closure_loss: Tensor) -> None:
        super().pre_backward(closure_loss)
        # In manual optimisation Lightning arms DDP by hand, so the replicas' DDP needs that too.
        ddp, manual = self.model, not self._module.automatic_optimization
        if (
            manual
            and isinstance(ddp, DistributedDataParallel)
            and (replicas := training.follower_of(ddp))
        ):
            replicas.require_backward_grad_sync = ddp.require_backward_grad_sync
            prepare_for_backward(replicas, closure_loss)

    def post_backward(self, closure_loss: Tensor) -> None:
        if getattr(self.precision_plugin, "scaler", None) is not None:
            training.GradientSync(self._module).spread_overflow(self.optimizers)

    def _clip_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        training.clip_grad_norm_(
            self._module, clip_val, parameters=training.parameters_of(optimizer)
        )

    def _clip_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        for parameter in training.parameters_of(optimizer):
            if parameter.grad is not None:
                local(parameter.grad).clamp_(-clip_val, clip_val)

    # Collectives that user code may call while the experts are being served

    def _before_collective(self) -> None:
        if self._lockstep is not None:
            self._lockstep.before_collective()

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        self._before_collective()
        is_integer = isinstance(tensor, Tensor) and not tensor.is_floating_point()
        if is_integer and reduce_op in ("mean", "avg"):
            # Lightning would cut the mean of integers to an integer.
            tensor = tensor.to(widest_dtype(tensor.device))
        return super().reduce(tensor, group, reduce_op)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        self._before_collective()
        shapes = dict(enumerate(from_every_rank(list(tensor.shape), group)))
        require_same("the shape for all_gather (gather_to_rank0 takes unequal rows)", shapes)
        return super().all_gather(tensor, group, sync_grads)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._before_collective()
        super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        self._before_collective()
        return super().broadcast(obj, src)

    # Checkpoints

    def lightning_module_state_dict(self) -> dict[str, Any]:
        full = {} if self._sharded_checkpoints else training.full_state_dict(self._module)
        # `on_save_checkpoint` runs on every rank, and may look for the keys.
        return full or dict.fromkeys(training.model_state(self._module), torch.empty(0))

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        sharded = self._sharded_checkpoints
        return {} if sharded else training.full_optimizer_state(self._module, optimizer)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if self._sharded_checkpoints:
            check_choice("storage_options, for a sharded checkpoint,", storage_options, [None])
            optimizers = self.optimizers if "optimizer_states" in checkpoint else []
            storage.save_checkpoint(
                self.broadcast(filepath), self._module, optimizers, extra=checkpoint
            )
            return
        for averaged in self._averaged_models():  # The callback has put one rank's part here.
            checkpoint["state_dict"] = training.full_state_dict(averaged)
        with failing_together(None):
            super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_checkpoint(
        self, checkpoint_path: Any, weights_only: bool | None = None
    ) -> dict[str, Any]:
        with failing_together(None):
            if not str(checkpoint_path).startswith(("http://", "https://")):  # Else a download.
                if (place := storage.Location.of(checkpoint_path)).is_dir():
                    extra = storage.Stored(checkpoint_path).manifest["extra"]
                    return extra | {_FOLDER: checkpoint_path}
                if self.is_global_zero and place.is_file():
                    storage.check_archive(place)
            with storage.allowing_harmless_classes():
                return super().load_checkpoint(checkpoint_path, weights_only is not False)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._shard()
        if _FOLDER in checkpoint:
            check_choice("strict_loading, for a sharded checkpoint,", strict, [True])
            storage.load_checkpoint(checkpoint[_FOLDER], self._module)
        else:
            own = training.own_state_dict(self._module, checkpoint["state_dict"])
            super().load_model_state_dict({"state_dict": own}, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if _FOLDER in checkpoint:
            storage.load_checkpoint(checkpoint[_FOLDER], self._module, self.optimizers)
            return
        pairs = zip(self.optimizers, checkpoint["optimizer_states"], strict=True)
        own = [training.own_optimizer_state(self._module, *pair) for pair in pairs]
        super().load_optimizer_state_dict({"optimizer_states": own})


class _GatheringLauncher(_MultiProcessingLauncher):
    """The spawn and fork launchers hand rank 0's weights to the parent. This adds all experts."""

    def _collect_rank_zero_results(self, trainer: pl.Trainer, results: Any) -> Any:
        full = training.full_state_dict(trainer.lightning_module)
        with patch(trainer.lightning_module, state_dict=lambda: full):
            return super()._collect_rank_zero_results(trainer, results)


StrategyRegistry.register("moe", MoEStrategy, "DDP with expert parallelism", override=True)

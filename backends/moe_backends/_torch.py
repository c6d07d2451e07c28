"""Every private name of torch that the project uses. Each has a test, in tests/test_torch.py."""

import contextlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _find_tensors
from torch.utils import _python_dispatch, _pytree
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

# Tensors

autocast_off = torch._C._DisableAutocast  # A context for all devices, quicker than torch.autocast.
assert_on_device = torch._assert_async  # It does not wait for the device.
promise = torch._check  # Tells the compiler a fact about a size that depends on data.
softmax_backward = torch._softmax_backward_data
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only

# Autograd


def in_backward() -> bool:
    """True in a forward pass too, if activation checkpointing is repeating it."""
    return torch._C._current_graph_task_id() != -1


def in_reentrant_first_pass() -> bool:
    """Inside an autograd function's forward, as a reentrant checkpoint's first pass is."""
    # Only an autograd function turns forward gradients off, apart from inference mode.
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return False
    # A compiled graph runs inside one too, but is never run again. Only it replays views.
    return not torch._C._is_view_replay_enabled()


def in_inference() -> bool:
    """No backward pass can follow from this forward pass."""
    return not (torch.is_grad_enabled() or in_reentrant_first_pass() or in_backward())


def in_forward_mode() -> bool:
    """Inside `forward_ad.dual_level`, which `torch.func.jvp` enters too."""
    return forward_ad._current_level >= 0


def in_transform() -> bool:
    """Inside any transform of `torch.func`, or in forward mode."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


will_run_in_backward = torch._C._will_engine_execute_node  # Of a node, in the pass that is running.


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass: calls `callback` when that pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Tracers

COMPILER_MODULE = "torch._dynamo"  # It is slow to import, and every optimizer imports it.
_PLAIN = (Tensor, nn.Parameter)


def is_observed(tensors: list[Tensor]) -> bool:
    """Whether a tracer, a transform, the profiler or a tensor subclass must see a call."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN or tensor.is_meta:
            return True
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or in_transform()
        or torch._C._get_tracing_state()
        or torch.autograd._profiler_enabled()
    )


def exporting() -> bool:
    """torch 2.8 compiles `torch.compiler.is_exporting()` to True, so this reads its flag."""
    return torch.compiler._is_exporting_flag


def spelt_out(differentiable: bool = True) -> bool:
    """Whether an operator of ours must give way to torch's own; see standard.py.

    ONNX has only torch's. Through one of ours that is differentiable, forward mode would give
    zeros, and `torch.func.grad`, `vjp` and `jacrev` would raise.
    """
    if torch.compiler._is_exporting_flag and torch.onnx.is_in_onnx_export():
        return True
    if not differentiable:
        return False
    if (forward_mode := forward_ad._current_level >= 0) or torch.compiler.is_compiling():
        return forward_mode
    functorch = torch._C._functorch
    levels = functorch.get_interpreter_stack() or ()
    return any(level.key() == functorch.TransformType.Grad for level in levels)


# Modules and optimizers


def child(module: nn.Module, name: str) -> Any:
    """A submodule, or None. `getattr` is slow to miss, and wrappers pass it on."""
    return module._modules.get(name)


def inside_compiled(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` wrapped to make `module`, if it did."""
    return module._modules.get("_orig_mod")


def hooks_of(module: nn.Module) -> list[Any]:
    """Its hooks before and after forward, and then those of backward."""
    forward = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    return [*forward, *module._backward_pre_hooks.values(), *module._backward_hooks.values()]


class Float32Buffers(nn.Module):
    """A module whose `_float32_buffers` follow its device, but not its dtype."""

    _float32_buffers: tuple[str, ...] = ()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = {name: getattr(self, name) for name in self._float32_buffers}
        super()._apply(fn, recurse)
        for name, buffer in before.items():
            if buffer is not None and (moved := getattr(self, name)).dtype != torch.float32:
                setattr(self, name, buffer.to(moved.device))
        return self


class PlainLoading(nn.Module):
    """As a first base class, it undoes what the other bases add to `load_state_dict`."""

    _load_from_state_dict = nn.Module._load_from_state_dict


def leave_scaling_to(optimizer: Any, leave: bool) -> None:
    """If so, GradScaler always calls `step`, and sets `grad_scale` and `found_inf` for it.

    `optimizer` may be a class.
    """
    optimizer._step_supports_amp_scaling = leave


CONVERSION = "_apply"  # The method of a module through which `to`, `cuda` and the casts all go.


# Checkpoints


def hooks_before_loading(module: nn.Module) -> list[Callable[..., Any]]:
    return [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]


EXTRA_STATE = "_extra_state"  # The key of `get_extra_state()` in a state dict.
PICKLED_IN_METADATA = frozenset(  # By `torch.distributed.checkpoint`, beside its public records.
    {
        "torch.distributed.checkpoint.filesystem._StorageInfo",
        "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING",
        "torch.serialization._get_layout",
    }
)


def fsspec_writer(url: str, **options: Any) -> Any:
    """A `FileSystemWriter` of `torch.distributed.checkpoint` for any file system of fsspec."""
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

    return FsspecWriter(url, **options)


# Process groups


def timeout_of(group: Any, device: torch.device) -> timedelta | None:
    return getattr(getattr(group._get_backend(device), "options", None), "_timeout", None)


def collectives_so_far(group: Any) -> int:
    return group._get_sequence_number_for_group()


# DistributedDataParallel

tensors_in_output = _find_tensors  # Those that DDP finds in what a model returns.


def running_ddp() -> DistributedDataParallel | None:
    """The wrapper whose forward pass is running."""
    return DistributedDataParallel._active_ddp_module


def ddp_parameters(ddp: DistributedDataParallel) -> list[nn.Parameter]:
    """Those that it does not ignore."""
    return ddp._module_parameters


def comm_hooks_of(ddp: DistributedDataParallel) -> list[Callable[..., Any]]:
    return [hook for hook, _ in ddp._comm_hooks]


def is_joining(ddp: DistributedDataParallel) -> bool:
    """Whether a rank that runs out of batches will go on to shadow DDP's collectives."""
    return ddp._join_config.enable and not ddp._join_config.throw_on_early_termination


def ignored_by_ddp(model: nn.Module) -> list[str]:
    """The names of the tensors that a DDP round `model` will leave alone. Change it in place."""
    names = list(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    model._ddp_params_and_buffers_to_ignore = names  # type: ignore[assignment]
    return names


def sync_buffers(ddp: DistributedDataParallel) -> None:
    """Collective. Broadcasts the buffers, as a forward pass would."""
    ddp._sync_buffers()


# FSDP2


def is_fsdp_managed(module: nn.Module) -> bool:
    """Whether it is a unit of FSDP2, or inside one."""
    return getattr(module, "_is_fsdp_managed_module", False)


def make_fsdp_root(unit: Any) -> None:
    """Otherwise the first unit to run becomes the root."""
    unit._get_fsdp_state()._lazy_init()


def outside_selective_checkpointing() -> Any:
    """A context for operators that are not the same in both passes, as that would need."""
    mode = _python_dispatch._get_current_dispatch_mode()
    is_inside = isinstance(mode, _CachingTorchDispatchMode | _CachedTorchDispatchMode)
    return _python_dispatch._pop_mode_temporarily() if is_inside else contextlib.nullcontext()


def hide_fsdp_from_selective_checkpointing(unit: Any) -> None:
    """FSDP2's hooks do not run the same operators in both passes."""

    def hidden(hook: Callable[..., Any]) -> Any:
        def call(*arguments: Any) -> Any:
            with outside_selective_checkpointing():
                return hook(*arguments)

        return torch.compiler.disable(call)  # As FSDP2's own hooks are.

    state = unit._get_fsdp_state()
    for hooks, handle in (
        (unit._forward_pre_hooks, state._pre_forward_hook_handle),
        (unit._forward_hooks, state._post_forward_hook_handle),
    ):
        hooks[handle.id] = hidden(hooks[handle.id])


def traceless_fsdp_forward(unit: Any) -> Iterator[tuple[object, dict[str, object]]]:
    """Objects and attributes with which a unit's forward neither reshards nor is recorded."""
    state = unit._get_fsdp_state()
    yield state._comm_ctx, {"post_forward_order": []}
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    for group in filter(None, groups):
        yield group, {"post_forward_mesh_info": None, "_post_forward_indices": []}

"""What we rely on each private name of torch to do. If one fails, mend `moe_backends/_torch.py`."""

import ast
import contextlib
import dataclasses
import functools
import importlib
import inspect
import pickletools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from moe_backends import _torch
from moe_integrations._patching import patch
from tests.private_names import is_private
from tests.ranks import TIMEOUT, run_ranks


def test_an_assertion_on_the_device_raises_its_message():
    _torch.assert_on_device(torch.tensor(True), "unseen")
    with pytest.raises(RuntimeError, match="our message"):
        _torch.assert_on_device(torch.tensor(False), "our message")


def test_autocast_is_off_inside_and_on_again_after():
    x = torch.ones(1, 1)
    with torch.autocast("cpu"):
        with _torch.autocast_off():
            assert ((x @ x).dtype, torch.is_autocast_enabled("cpu")) == (torch.float32, False)
        assert (x @ x).dtype == torch.bfloat16


def test_the_compiler_believes_a_promise():
    class Branch(nn.Module):
        def forward(self, x):
            size = x.item()
            _torch.promise(size >= 2)
            return x + 1 if size >= 1 else x - 1

    assert torch.export.export(Branch(), (torch.tensor(5),)).module()(torch.tensor(3)) == 4


def test_softmax_backward_is_the_gradient_of_softmax():
    scores, grad = torch.randn(3, 5).softmax(1), torch.randn(3, 5)
    expected = scores * (grad - (grad * scores).sum(1, keepdim=True))
    torch.testing.assert_close(_torch.softmax_backward(grad, scores, 1, scores.dtype), expected)


def test_trees_reach_into_containers():
    tree = {"a": [1, ("b", 2)]}
    assert _torch.tree_leaves(tree) == [1, "b", 2]
    assert _torch.tree_map_only(int, lambda n: -n, tree) == {"a": [-1, ("b", -2)]}


def test_a_backward_pass_knows_which_nodes_it_will_run():
    x, seen = torch.ones(1, requires_grad=True), []
    used, unused = x.exp(), x.exp()
    (y := used.sin()).register_hook(
        lambda _: seen.extend(_torch.will_run_in_backward(t.grad_fn) for t in (used, unused))
    )
    y.backward()
    assert seen == [True, False]


passes = []


@torch.library.custom_op("test_torch::note_pass", mutates_args=())
def note_pass(x: torch.Tensor) -> torch.Tensor:
    states = {"backward": _torch.in_backward(), "first": _torch.in_reentrant_first_pass()}
    passes.append({name for name, holds in states.items() if holds})
    return x.clone()


note_pass.register_fake(torch.empty_like)


def noted(x):
    return x * note_pass(x.detach())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_plain_call_is_in_no_pass(mode):
    with mode():
        noted(torch.ones(1, requires_grad=True))
        assert _torch.in_inference() == (mode is not torch.enable_grad)
    assert passes.pop() == set()


@pytest.mark.parametrize("reentrant", [True, False])
def test_the_passes_of_a_checkpoint_are_told_apart(reentrant):
    passes.clear()
    checkpoint(noted, torch.ones(1, requires_grad=True), use_reentrant=reentrant).backward()
    assert passes == [{"first"} if reentrant else set(), {"backward"}]


def test_a_compiled_graph_is_told_from_a_reentrant_checkpoint():
    torch.compiler.reset()
    compiled = torch.compile(noted, backend="aot_eager", fullgraph=True)
    x = torch.ones(1, requires_grad=True)
    compiled(x)
    assert passes.pop() == set()
    checkpoint(compiled, x, use_reentrant=True)
    assert passes.pop() == {"first"}


def test_a_callback_runs_when_backward_has_ended():
    x, seen = torch.ones(1, requires_grad=True), []
    (y := 2 * x).register_hook(lambda _: _torch.after_backward(lambda: seen.append(x.grad)))
    y.backward()
    assert seen == [2]


def inside(context):
    def run(function, x):
        with context():
            function(x)

    return run


class Subclass(torch.Tensor):
    pass


OBSERVERS = {
    "a dispatch mode": inside(lambda: FlopCounterMode(display=False)),
    "a function mode": inside(lambda: torch.device("cpu")),
    "forward gradients": inside(torch.autograd.forward_ad.dual_level),
    "the profiler": inside(torch.autograd.profiler.profile),
    "vmap": lambda function, x: torch.vmap(function)(x),
    "jit.trace": lambda function, x: torch.jit.trace(function, x, check_trace=False),
    "make_fx": lambda function, x: make_fx(function)(x),
    "a subclass": lambda function, x: function(x.as_subclass(Subclass)),
    "the meta device": lambda function, x: function(x.to("meta")),
}


@pytest.mark.parametrize("observer", OBSERVERS)
def test_an_observer_is_noticed_for_as_long_as_it_looks(observer):
    seen = []

    def function(x):
        seen.append(_torch.is_observed([x]))
        return x + 1

    OBSERVERS[observer](function, torch.ones(2))
    function(nn.Parameter(torch.ones(2)))
    assert seen == [True, False]


def test_transforms_are_told_apart():
    seen, x = [], torch.ones(2)

    def function(x):
        seen.append((_torch.in_transform(), _torch.in_forward_mode(), _torch.spelt_out()))
        assert not _torch.spelt_out(differentiable=False)
        return x.sum()

    function(x)
    torch.vmap(function)(x)
    torch.func.jvp(function, (x,), (x,))
    torch.func.grad(lambda x: torch.vmap(function)(x).sum())(x)
    assert seen == [(0, 0, 0), (1, 0, 0), (1, 1, 1), (1, 0, 1)]


def test_exporting_is_told_from_compiling():
    class Flag(nn.Module):
        def forward(self, x):
            return x + _torch.exporting()

    x = torch.zeros(())
    assert Flag()(x) == torch.compile(Flag(), backend="eager", fullgraph=True)(x) == 0
    for strict in (True, False):
        assert torch.export.export(Flag(), (x,), strict=strict).module()(x) == 1


def test_the_compiler_has_its_name():
    assert importlib.import_module(_torch.COMPILER_MODULE).reset


def test_submodules_are_found():
    outer = nn.Sequential(inner := nn.ReLU())
    assert (_torch.child(outer, "0"), _torch.child(outer, "training")) == (inner, None)
    assert _torch.inside_compiled(torch.compile(outer, backend="eager")) is outer
    assert _torch.inside_compiled(outer) is None


def test_hooks_are_found():
    module = nn.ReLU()
    module.register_forward_pre_hook(min)
    module.register_forward_hook(max)
    module.register_full_backward_pre_hook(any)
    module.register_full_backward_hook(all)
    assert _torch.hooks_of(module) == [min, max, any, all]


def test_float32_buffers_follow_only_the_device():
    class Kept(_torch.Float32Buffers):
        _float32_buffers = ("kept", "absent")

    module = Kept()
    for name, value in {"kept": torch.tensor(1.001), "cast": torch.ones(1), "absent": None}.items():
        module.register_buffer(name, value)
    nn.Sequential(module).bfloat16()
    assert (module.kept, module.cast.dtype) == (torch.tensor(1.001), torch.bfloat16)
    assert module.to("meta", torch.float16).kept.is_meta


def test_plain_loading_undoes_what_another_base_adds():
    class Plain(_torch.PlainLoading, nn.BatchNorm1d):
        pass

    old = dict(nn.BatchNorm1d(1).state_dict())
    del old["num_batches_tracked"]
    assert nn.BatchNorm1d(1).load_state_dict(old, strict=False).missing_keys == []
    assert Plain(1).load_state_dict(old, strict=False).missing_keys == ["num_batches_tracked"]


@pytest.mark.parametrize("leave", [True, False])
def test_a_scaler_leaves_an_overflow_to_the_optimizer(leave):
    class Recording(torch.optim.SGD):
        def step(self):
            steps.append((self.grad_scale, self.found_inf))

    steps, weight = [], nn.Parameter(torch.ones(()))
    optimizer, scaler = Recording([weight]), torch.amp.GradScaler("cpu", 4.0)
    _torch.leave_scaling_to(optimizer, leave)
    scaler.scale(weight * torch.inf).backward()
    scaler.step(optimizer)
    assert steps == ([(4, 1)] if leave else [])


def test_a_cast_of_the_parent_goes_through_a_module_s_conversion():
    parent, seen = nn.Sequential(nn.Linear(1, 1)), []
    with patch(
        parent[0], **{_torch.CONVERSION: lambda convert: seen.append(convert(torch.ones(1)))}
    ):
        parent.double()
    assert [tensor.dtype for tensor in seen] == [torch.float64]


def test_the_hooks_before_loading_are_listed():
    (module := nn.Module()).register_load_state_dict_pre_hook(print)
    assert _torch.hooks_before_loading(module) == [print]


def test_extra_state_has_its_key():
    class Extra(nn.Module):
        def get_extra_state(self):
            return 7

    assert Extra().state_dict() == {_torch.EXTRA_STATE: 7}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_private_names_in_a_checkpoints_metadata_are_the_listed_ones(tmp_path):
    dcp.save({"weight": torch.ones(2)}, checkpoint_id=tmp_path)
    words = (word for _, word, _ in pickletools.genops((tmp_path / ".metadata").read_bytes()))
    pickled = {word for word in words if is_private(word) and word.isidentifier()}
    assert pickled == {name.rpartition(".")[2] for name in _torch.PICKLED_IN_METADATA}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoint_is_written_through_fsspec(tmp_path):
    writer = _torch.fsspec_writer(tmp_path.as_uri(), sync_files=False, per_thread_copy_ahead=0)
    dcp.save({"a": torch.ones(2)}, storage_writer=writer, no_dist=True)
    dcp.load(loaded := {"a": torch.zeros(2)}, checkpoint_id=tmp_path, no_dist=True)
    assert loaded["a"].tolist() == [1, 1]


def in_a_group(rank):
    assert _torch.timeout_of(dist.group.WORLD, torch.device("cpu")) == TIMEOUT
    before = _torch.collectives_so_far(dist.group.WORLD)
    dist.all_reduce(torch.ones(1))
    assert _torch.collectives_so_far(dist.group.WORLD) == before + 1


def under_ddp(rank):
    model, running = nn.Linear(1, 1), []
    nn.init.constant_(model.bias, rank)
    model.register_buffer("count", torch.zeros(()))
    model.register_forward_hook(lambda *_: running.append(_torch.running_ddp()))
    _torch.ignored_by_ddp(model).append("bias")
    assert _torch.ignored_by_ddp(model) == ["bias"]

    ddp = DistributedDataParallel(model)
    assert model.bias == rank
    assert list(map(id, _torch.ddp_parameters(ddp))) == [id(model.weight)]
    ddp(torch.ones(1))
    model(torch.ones(1))
    assert running == [ddp, None]
    model.count += 1 + rank
    _torch.sync_buffers(ddp)
    assert model.count == 1

    assert (_torch.comm_hooks_of(ddp), _torch.is_joining(ddp)) == ([], False)
    ddp.register_comm_hook(None, allreduce_hook)
    assert _torch.comm_hooks_of(ddp) == [allreduce_hook]
    for options in ({}, {"enable": False}, {"throw_on_early_termination": True}):
        ddp.join(**options)
        assert _torch.is_joining(ddp) == (not options)


def under_fsdp(rank):
    model, x = nn.Sequential(nn.Sequential(nn.Linear(2, 2)), nn.Linear(2, 2)), torch.ones(2)
    assert not _torch.is_fsdp_managed(model[1])
    unit = fully_shard(model[0])
    fully_shard(model)
    assert _torch.is_fsdp_managed(unit)
    assert _torch.is_fsdp_managed(model[1])

    _torch.make_fsdp_root(model)
    with torch.no_grad():
        unit(x)
        model(x)  # It would raise if `unit` had become a root.
    assert isinstance(unit[0].weight, DTensor)

    unit.unshard()
    with contextlib.ExitStack() as stack, torch.no_grad():
        records = []
        for target, values in _torch.traceless_fsdp_forward(unit):
            stack.enter_context(patch(target, **values))
            records += [value for value in values.values() if value is not None]
        before = _torch.collectives_so_far(dist.group.WORLD)
        for _ in range(1 + rank):
            unit(x)
        assert _torch.collectives_so_far(dist.group.WORLD) == before
        assert not isinstance(unit[0].weight, DTensor)
        assert [len(record) for record in records] == [1 + rank] * 2


def under_selective_checkpointing(_):
    def policy(context, operator, *arguments, **named):
        seen.append(operator)
        return operator == torch.ops.aten.mm.default

    def operators(module):
        seen.clear()
        contexts = functools.partial(create_selective_checkpoint_contexts, policy)
        x = torch.ones(1, 2, requires_grad=True)
        checkpoint(module, x, use_reentrant=False, context_fn=contexts).sum().backward()
        return list(seen)

    seen, unit = [], fully_shard(nn.Linear(2, 2, bias=False))
    _torch.hide_fsdp_from_selective_checkpointing(unit)
    assert operators(unit) == operators(nn.Linear(2, 2, bias=False))


@pytest.mark.parametrize(
    "check", [in_a_group, under_ddp, under_fsdp, under_selective_checkpointing]
)
def test_on_two_ranks(check):
    run_ranks(2, check)


def test_tensors_are_found_in_any_output_that_ddp_takes():
    output = dataclasses.make_dataclass("Output", ["logits"])(torch.tensor(1))
    assert list(_torch.tensors_in_output([output, {"a": (torch.tensor(2), None)}])) == [1, 2]


def test_an_operator_may_run_in_only_one_pass_of_selective_checkpointing():
    passes = []

    def block(x):
        with _torch.outside_selective_checkpointing():
            passes.append(x.detach() @ x.detach() if passes else None)
        return (x @ x).sin()

    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    x = torch.randn(2, 2, requires_grad=True)
    y = checkpoint(block, x, use_reentrant=False, context_fn=contexts)
    found, expected = (torch.autograd.grad(one.sum(), x) for one in (y, (x @ x).sin()))
    assert len(passes) == 2
    torch.testing.assert_close(found, expected)


def test_every_name_is_tested_here():
    defined = {
        getattr(node, "name", None) or node.targets[0].id
        for node in ast.parse(inspect.getsource(_torch)).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign)
    }
    nodes = ast.walk(ast.parse(Path(__file__).read_text("utf-8")))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    assert {name for name in defined - used if not is_private(name)} == set()

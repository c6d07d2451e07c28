"""What other people's programs do with Tutel, beyond calling its layer."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from moe_integrations.tutel import dispatch, kernels, moe
from moe_integrations.tutel.experts import FusedExpertsNetwork
from tests.oracle import assert_near
from tests.ranks import free_port, run_ranks
from tests.tutel.layers import FFN, GATE, build


def frozen_bias_in_ddp(rank):
    model, x = nn.Sequential(build(seeds=(1, rank + 1, 1))), torch.randn(5, 4)
    bias = nn.init.zeros_(model[0].experts.batched_fc2_bias).requires_grad_(False)
    model._ddp_params_and_buffers_to_ignore = [
        name for name, p in model.named_parameters() if p.requires_grad and "experts" in name
    ]
    y = model(x)
    assert torch.equal(DistributedDataParallel(model)(x), y)
    bias += 1 + rank
    with pytest.raises(ValueError, match="has overwritten"):
        DistributedDataParallel(model)(x)


def test_ddp_may_copy_a_frozen_bias_only_if_it_is_zero():
    run_ranks(2, frozen_bias_in_ddp)


@pytest.mark.parametrize(("kind", "name"), [("top", "wg"), ("cosine_top", "cosine_projector")])
def test_the_gates_projection_is_called_as_a_module(kind, name):
    layer, x = build(GATE | {"type": kind}), torch.randn(9, 4)
    gate = layer.gates[0]
    linear, logits = getattr(gate, name), gate(x)
    with linear.register_forward_hook(lambda _, __, y: -y):
        assert_near(gate(x), -logits, 1e-6)
    nn.utils.spectral_norm(linear)
    layer(x).square().sum().backward()
    assert linear.weight_orig.grad.any()


def test_a_projection_of_the_programs_own_gets_its_dtype():
    layer, x = build().bfloat16(), torch.randn(9, 4).bfloat16()
    assert layer.gates[0](x).dtype == torch.float32
    own = layer.gates[0].wg = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 4))
    assert torch.equal(layer.gates[0](x), own(x.float()))


class Doubled(FusedExpertsNetwork):
    def __init__(self, model_dim, local_experts, sharded_count, **options):
        super().__init__(
            model_dim, local_experts=local_experts, sharded_count=sharded_count, **options
        )

    def forward(self, x, ctx):
        return 2 * super().forward(x, ctx)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, ctx):
        return 2 * self.inner(x, ctx)


def doubled_experts(rank, count):
    experts, options = FFN | {"count_per_node": count}, {"seeds": (1, rank + 1, rank + 1)}
    plain, wrapped, hooked = (build(experts=experts, **options) for _ in range(3))
    subclassed = build(experts=experts | {"type": "custom", "module": Doubled}, **options)
    wrapped.experts = Wrapper(wrapped.experts)
    hooked.experts.register_forward_hook(lambda _, call, y: 2 * y.view(call[0].shape))
    x = torch.randn(7 * rank + 1, 4)
    (expected := 2 * plain(x)).square().sum().backward()
    for layer in (wrapped, hooked, subclassed):
        (y := layer(x, adaptive_r=layer.valid_rs[-1])).square().sum().backward()
        assert_near(y, expected, 1e-6)
        for ours, theirs in zip(layer.parameters(), plain.parameters(), strict=True):
            assert_near(ours.grad, theirs.grad, 1e-5)
    assert plain.valid_rs == ([0, 1, 2] if count < 0 else [0, 1])


@pytest.mark.parametrize("count", [2, -2])
def test_experts_can_be_wrapped_hooked_and_subclassed(count):
    run_ranks(2, doubled_experts, count)


def test_experts_can_be_called():
    layer, x = build(), torch.randn(4, 3, 4)
    own = layer.experts
    hidden = (x @ own.batched_fc1_w.mT + own.batched_fc1_bias[:, None]).relu()
    assert_near(own(x, layer), hidden @ own.batched_fc2_w + own.batched_fc2_bias[:, None], 1e-6)


def test_the_experts_or_the_whole_layer_can_be_skipped():
    layer, x = build(result_func=lambda y: (y, y.l_aux)), torch.randn(5, 4)
    layer.experts.skip_expert = True
    assert_near(layer(x)[0], x, 1e-6)
    layer.skip_moe = True
    y, l_aux = layer(x)
    assert y is x
    assert l_aux is None


def test_load_importance_loss_is_the_layers():
    layer, x = build(GATE | {"gate_noise": 2.0}, is_gshard_loss=False).eval(), torch.randn(30, 4)
    logits = layer.gates[0](x)
    loss = dispatch.load_importance_loss(logits.softmax(1), logits.topk(2).values, 4, 2.0)
    assert_near(loss, layer(x).l_aux, 1e-6)


def test_each_seat_names_its_token_and_its_choice():
    scores = torch.tensor([[0.6, 0.3, 0.1], [0.5, 0.1, 0.4], [0.4, 0.5, 0.1]])
    routing, _ = moe.top_k_routing(scores, 2)
    assert moe.get_reversed_sample_ids(routing).tolist() == [[0, 1], [2, 0], [1, -1]]
    assert moe.get_reversed_sample_ids(routing, "top_id").tolist() == [[0, 0], [0, 1], [1, -1]]


def test_the_kernels_are_the_dispatcher_and_its_gradients():
    x, buffer = torch.randn(9, 4), torch.randn(3, 2, 4)
    routing, _ = moe.top_k_routing(torch.rand(9, 3), 1, capacity_factor=0.7)
    gates, choice = routing.gates[0].requires_grad_(), (routing.indices[0], routing.locations[0])
    (decoded := moe.fast_decode(buffer, routing)).backward(x)
    results = torch.zeros(6, 4), torch.ones(9, 4), torch.ones(9)
    calls = [(gates, x, results[0]), (gates, results[1], buffer), (results[2], x, buffer)]
    with torch.no_grad():
        for kind, (first, *last) in enumerate(calls):
            kernels.JitCompiler.generate_cpu_kernel(kind)(first, *choice, *last, extra=[9, 4, 2])
    expected = moe.fast_encode(x, routing, False).view(6, 4), decoded, gates.grad
    torch.testing.assert_close(results, expected)
    with pytest.raises(NotImplementedError, match="no CUDA source"):
        kernels.JitCompiler.generate_kernel({}, "")


PARENT = """
import multiprocessing, subprocess, sys
from tutel import net, system
from tutel.experts import ffn, llama_ffn
from tutel.gates import cosine_top, top
from tutel.impls.communicate import TUTEL_GROUPING_CACHE
from tutel.impls.jit_compiler import IS_HIP_EXTENSION
from tutel.impls.losses import load_importance_loss
from tutel.jit_kernels.gating import fast_cumsum_sub_one, torch_cumsum_sub_one
from tutel.jit_kernels.sparse import create_forward

def child():
    classes = top.Gate, cosine_top.Gate, ffn.ExpertModule, llama_ffn.ExpertModule
    print(*(kind.__name__ for kind in classes), flush=True)

if __name__ == "__main__":
    print(*sys.argv[1:], net.create_groups_from_world(1).local_size, flush=True)
    (process := multiprocessing.get_context("spawn").Process(target=child)).start()
    process.join()
    subprocess.run([sys.executable, "-c", "import tutel.net as net; print(net.__name__)"])
"""


@pytest.mark.slow
def test_the_alias_follows_torchs_launcher_into_a_programs_children(tmp_path):
    (program := tmp_path / "program.py").write_text(PARENT)
    (installed := tmp_path / "site" / "tutel").mkdir(parents=True)
    (installed / "__init__.py").write_text("raise AssertionError('the real Tutel')")
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(installed.parent)]))
    command = [sys.executable, "-m", "torch.distributed.launch", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}", "-m", "moe_integrations.tutel", program, "--flag"]
    output = subprocess.check_output(command, text=True, env=os.environ | {"PYTHONPATH": path})
    assert output.splitlines() == [
        "--local-rank=0 --flag 1",
        "LinearTopKGate CosineTopKGate FusedExpertsNetwork LlamaFFNNetwork",
        "moe_integrations.tutel.net",
    ]


@pytest.mark.slow
def test_tutels_commands_run_under_their_own_names():
    command = [sys.executable, "-m", "moe_integrations.tutel", "-m", "tutel.checkpoint.gather"]
    assert "--inputs" in subprocess.check_output([*command, "--help"], text=True)


def test_the_layer_compiles_whole():
    layer, x = build(), torch.randn(5, 4)
    assert_near(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x), 1e-6)

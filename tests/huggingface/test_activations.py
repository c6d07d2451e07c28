"""Which experts are fused, and that those compute what transformers' eager loop does."""

import functools
import importlib
import re
import warnings
from pathlib import Path
from types import MethodType, SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from transformers.activations import ACT2FN

import moe_backends
from moe_integrations.huggingface import activations
from moe_integrations.huggingface.experts import _fused_activation
from tests.huggingface.models import OURS
from tests.operators import Operators
from tests.oracle import assert_near

SLOW = {"ergo", "inkling2", "inkling2_loop", "muse_spark"}  # Norms on the output, and soft caps.
SIZES = {"hidden_size": 6, "intermediate_size": 5, "moe_intermediate_size": 5}

pytestmark = pytest.mark.filterwarnings("ignore:.*unfused path")


class Config(SimpleNamespace):
    """Any model's config, as far as its experts read it: every size not given is 4."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return 4


@functools.cache
def classes():
    """The name of each experts class, by architecture."""
    decorated = re.compile(r"^@use_experts_implementation.*\n(?:[@\s)].*\n)*class (\w+)", re.M)
    files = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    return {f.parent.name: names for f in files if (names := decorated.findall(f.read_text()))}


def default_activations(kind):
    """Those that the architecture's configs name, as in its released models."""
    module = importlib.import_module(f"transformers.models.{kind}.configuration_{kind}")
    configs = [c for c in vars(module).values() if getattr(c, "__module__", "") == module.__name__]
    configs.sort(key=lambda c: any("expert" in name for name in vars(c)))  # The sparse one wins.
    names = "hidden_act", "hidden_activation", "mlp_hidden_act"
    return {n: v for c in configs for n in names if isinstance(v := getattr(c, n, None), str)}


def build(kind, name=None, **options):
    module = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
    experts_class = getattr(module, name or classes()[kind][0])
    limits = {"swiglu_limit": 2.5, "swiglu_limits": [1.5], "swiglu_alpha": 1.3}
    config = Config(**SIZES | limits | default_activations(kind) | options)
    config._experts_implementation = OURS
    by_layer = kind in ("bailing_hybrid", "step3p7")
    experts = experts_class(config, *[0] * by_layer).double()
    generator = torch.Generator().manual_seed(0)
    for parameter in experts.parameters():
        parameter.data.normal_(generator=generator)
    return experts


def inputs(experts):
    generator, count = torch.Generator().manual_seed(1), len(experts.down_proj)
    width = experts.down_proj.shape[2 if experts.is_transposed else 1]
    x = 2 * torch.randn(9, width, dtype=torch.float64, generator=generator)
    weights, ids = torch.rand(9, count, dtype=torch.float64, generator=generator).topk(2)
    return x.requires_grad_(), ids, weights.requires_grad_()


def outcome(experts, implementation, run=None):
    experts.config._experts_implementation = implementation
    x, ids, weights = inputs(experts)
    y = (experts if run is None else run)(x, ids, weights)
    return y, *torch.autograd.grad(y.square().sum(), [x, weights, *experts.parameters()])


def assert_as_eager(experts, fused, tolerance=1e-12):
    with Operators() as operators:
        actual = outcome(experts, OURS)
    assert ("moe_integrations::expert_mlp" in operators.names) == fused
    for mine, right in zip(actual, outcome(experts, "eager"), strict=True):
        assert_near(mine, right, tolerance)
    experts.config._experts_implementation = OURS


@pytest.mark.slow
def test_every_architecture_but_four_is_fused_and_equals_eager():
    assert len(classes()) >= 73
    slow, seen = set(), set()
    for kind, names in classes().items():
        for experts in (build(kind, name) for name in names):
            if (activation := _fused_activation(experts)) is None:
                slow.add(kind)
            elif (key := (activation, experts._apply_gate.__code__.co_code)) not in seen:
                seen.add(key)
                in_fp32 = kind in ("beam", "openai_privacy_filter")  # Their eager loops cast.
                assert_as_eager(experts, True, 1e-5 if in_fp32 else 1e-12)
    assert slow == SLOW
    assert {"swiglu", "geglu_tanh", "relu2"} < {activation for activation, _ in seen}


@pytest.mark.parametrize("kind", ["mixtral", "nemotron_h"])
def test_each_activation_of_transformers(kind):
    fused = {"silu", "swish", "relu", "relu2", "quick_gelu"}
    fused |= {name for name in ACT2FN if name.startswith("gelu")} - {"gelu_10"}
    for name in ACT2FN.keys() - {"xielu"}:
        experts = build(kind, hidden_act=name, mlp_hidden_act=name)
        assert_as_eager(experts, name in fused, 1e-9)  # gelu_fast has ten digits of √(2/π).


def test_an_activation_in_place_is_fused():
    experts = build("mixtral")
    expected = outcome(experts, "eager")
    experts.act_fn = nn.SiLU(inplace=True)  # Stock's own experts cannot train with it.
    for mine, right in zip(outcome(experts, OURS), expected, strict=True):
        assert_near(mine, right, 1e-12)


def like_a_later_release(gate):
    gate.__module__ = "transformers.models.later"
    return lambda experts: setattr(experts, "_apply_gate", MethodType(gate, experts))


def halves(pre):
    return pre.chunk(2, -1)


def swiglu(a, b):
    return F.silu(a) * b


SMALL_THRESHOLD = functools.partial(F.threshold, threshold=1e-3, value=0.0)
CHANGES = {
    "limit": (True, lambda e: setattr(e, "limit", 0.5)),
    "act_fn": (True, lambda e: setattr(e, "act_fn", nn.GELU("tanh"))),
    "same gate": (True, like_a_later_release(lambda _, pre: swiglu(*halves(pre)))),
    "own act_fn": (False, lambda e: setattr(e, "act_fn", nn.Sequential(nn.SiLU(), nn.Tanh()))),
    "parameter": (False, lambda e: setattr(e, "act_fn", nn.PReLU().double())),
    "tensor limit": (False, lambda e: setattr(e, "limit", torch.tensor(0.5))),
    "forward": (False, lambda e: setattr(e.act_fn, "forward", torch.tanh)),
    "backward hook": (
        False,
        lambda e: e.act_fn.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],)),
    ),
    "hook": (False, lambda e: e.act_fn.register_forward_hook(lambda _, __, y: 2 * y)),
    "own gate": (False, lambda e: setattr(e, "_apply_gate", lambda pre: swiglu(*halves(pre)))),
    "swapped": (False, like_a_later_release(lambda _, pre: swiglu(*halves(pre)[::-1]))),
    "far limit": (False, like_a_later_release(lambda _, p: swiglu(*halves(p.clamp(max=5e3))))),
    "small threshold": (
        False,
        lambda e: setattr(e, "act_fn", None) or vars(e).update(act_fn=SMALL_THRESHOLD),
    ),
    "other gradient": (
        False,
        like_a_later_release(lambda _, pre: swiglu(halves(pre)[0], halves(pre)[1].detach())),
    ),
    "new option": (
        False,
        like_a_later_release(lambda e, pre: swiglu(*halves(pre)) * getattr(e, "num_experts", 1)),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_is_followed(change):
    experts, (fused, make) = build("deepseek_v4"), CHANGES[change]
    assert_as_eager(experts, True)
    make(experts)
    assert_as_eager(experts, fused)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt_oss", "deepseek_v4", "gemma4", "nemotron_h", "lfm2_moe"])
def test_the_first_call_may_be_compiled_and_follows_a_change(kind):
    torch.compiler.reset()
    experts, graphs = build(kind, swiglu_limit=2.25), []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend=backend)
    for limit in (2.25, 0.75):
        experts.limit = limit
        for mine, right in zip(
            outcome(experts, OURS, compiled), outcome(experts, "eager"), strict=True
        ):
            assert_near(mine, right, 1e-12)
    assert all("expert_mlp" in code for code in graphs)


def test_the_probe_leaves_the_caller_alone():
    experts, state = build("gpt_oss", swiglu_limit=3.125), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"), Operators() as seen:
        assert "input_limit=3.125" in activations.fused_activation(experts)
    assert not seen.names
    assert torch.equal(torch.get_rng_state(), state)


def test_the_slow_path_says_so_once():
    experts = build("mixtral", hidden_act="mish")
    experts.__class__ = type("Unusual", (type(experts),), {})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            experts(*inputs(experts))
    assert [str(w.message).split(",")[0] for w in caught] == ["Unusual takes the slower"]


def test_a_backend_that_knows_only_the_basic_names(monkeypatch):
    calls = []

    class Basic(moe_backends.Backend):
        name = "basic"

        def expert_mlp(self, x, weights, plan, parameters, activation, save=True):
            calls.append(activation)
            return super().expert_mlp(x, weights, plan, parameters, activation, save)

    monkeypatch.setattr("moe_integrations.ops.library.cached_select", lambda *_: Basic())
    assert_as_eager(build("lfm2_moe"), True)
    with pytest.warns(UserWarning, match="'basic' does not fuse 'relu2'") as caught:
        assert_as_eager(build("nemotron_h"), True)
    assert (calls, len(caught)) == (["swiglu"], 1)

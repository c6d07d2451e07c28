"""The GPU backends run their own kernels on CPU tensors, in Triton's interpreter."""

import copy
import multiprocessing
from unittest import mock

import pytest
import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import moe_backends
from moe_backends import MLPParameters, conformance
from moe_backends.conformance import experts, products
from moe_backends.conformance.guards import Guarded
from moe_backends.cuda import CudaBackend
from moe_backends.triton.torch_products import GroupedMM, OnePerGroup
from moe_backends.xpu import XpuBackend
from moe_integrations import MoE, add_aux_loss, routing_stats
from moe_integrations.experts.lora import LowRank
from moe_integrations.ops.tokens import sort
from tests.gpu.interpreter import interpreting
from tests.oracle import assert_near
from tests.ranks import run_ranks

FAMILIES = ["cuda", "rocm", "xpu"]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def interpreted():
    with interpreting() as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


def outcomes_of(name):
    return dict(conformance.run(moe_backends.registered()[name], CPU))


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_conformance_in_three_dtypes(interpreted, name):
    outcomes, lacking_fp8 = interpreted(outcomes_of, name), 3 * (name == "xpu")
    assert {check: why for check, why in outcomes.items() if why} == {}
    assert len(outcomes) == len(conformance.checks()) - lacking_fp8


def default_products():
    for backend, kind in (
        (CudaBackend(architecture="sm_90"), GroupedMM),
        (XpuBackend(architecture="xe"), OnePerGroup),
    ):
        chosen = []

        def spy(*arguments, choose=backend._products, chosen=chosen):
            chosen.append(choose(*arguments))
            return chosen[-1]

        backend._products, guarded = spy, Guarded(backend, CPU)
        for activation in experts.ACTIVATIONS:
            case = experts.Case(9, 16, 8, 24, 3, 2, activation, kind is OnePerGroup)
            experts.check_case(
                guarded, case._replace(transposed="glu" in activation), torch.bfloat16
            )
        assert {type(products) for products in chosen} == {kind}
        products.check_products(guarded, [5, 0, 9], 16, 24, torch.bfloat16)
        experts.check_case(guarded, experts.Case(9, experts=2), torch.bfloat16)  # Not aligned.


def garbage_for_empty_groups():
    """As torch's `grouped_mm` has left on a B200."""

    def grouped_mm(a, b, offs, sound=F.grouped_mm):
        out = sound(a, b, offs=offs)
        if out.ndim == 3:
            out[offs.diff(prepend=offs.new_zeros(1)) == 0] = torch.nan
        return out

    backend = Guarded(CudaBackend(architecture="sm_90"), CPU)
    with mock.patch.object(F, "grouped_mm", side_effect=grouped_mm) as called:
        products.check_products(backend, [0, 5, 0, 9, 0], 48, 56, torch.bfloat16)
    assert called.call_count == 2


def plan_padded_with_zeros():
    plan = moe_backends.Plan(torch.tensor([0, 1, 0, 0]), torch.tensor([0, 2]), 4, 1)
    rows = torch.randn(4, 16)
    combined = Guarded(moe_backends.registered()["cuda"], CPU).combine(rows, plan)
    assert torch.equal(combined, F.pad(rows[:2], (0, 0, 0, 2)))


def past_two_to_the_31():
    """Untouched pages cost nothing, so only the last token and the last expert take memory."""
    backend, width = moe_backends.registered()["cuda"], 256
    x = torch.empty(2**31 // width + 2, width, dtype=torch.float16)
    x[-1] = torch.randn(width)
    plan = moe_backends.Plan(torch.tensor([len(x) - 1]), torch.tensor([0, 1]), len(x), 1)
    assert torch.equal(backend.gather(x, plan), x[-1:])
    w_in, w_out = torch.randn(1, 16, width).half() / 16, torch.randn(1, 1, 16).half()
    weights, dy = torch.ones(len(x), 1), x.new_ones(len(x), 1)
    arguments = dy, x[-1:] @ w_in[0].T, x, weights, plan, MLPParameters(w_in, w_out), "silu"
    wanted = [False, False, True, False, False, False]
    grads = (
        b.expert_mlp_backward(*arguments, wanted)[2] for b in (backend, moe_backends.Backend())
    )
    assert_near(*grads, 2**-8)


def whole_layer():
    options = {"capacity_factor": 0.8, "seat_by": "score", "z_weight": 0.1, "shared_hidden_dim": 8}
    x, outcomes = torch.randn(2, 9, 16), []
    for name in ("rocm", "reference"):
        torch.manual_seed(0)
        layer, leaf = MoE(16, 8, 4, backend=name, **options), x.clone().requires_grad_()
        add_aux_loss(layer, (y := layer(leaf, x[..., 0] > -1)).square().sum()).backward()
        stats = [t.float() for t in tree_leaves(routing_stats(layer))]  # Their sums are in fp32.
        outcomes.append([y, leaf.grad, [p.grad for p in layer.parameters()], stats])
        assert copy.deepcopy(layer).backend == name
    torch.testing.assert_close(*outcomes)


def low_rank_updates():
    """The factors are views in PEFT's layout. The reference builds W + BA, in fp64."""
    x, dy = torch.randn(2, 9, 16)
    sizes = {"w_in": (16, 16), "w_out": (16, 8)}
    flat = {n: (torch.randn(o, 3, 4), torch.randn(4, 3, i)) for n, (o, i) in sizes.items()}
    leaves = [leaf.requires_grad_() for leaf in (x, *tree_leaves(flat))]
    updates = {name: LowRank(b.permute(2, 0, 1), a) for name, (b, a) in flat.items()}
    plan, weights = sort(torch.randint(-1, 3, (9, 2)), 4, None, "reference"), torch.rand(9, 2)
    ours, plain = (MoE(16, 8, 4, backend=name).experts for name in ("rocm", "reference"))
    sums = {n: getattr(ours, n).double() + (u.b @ u.a).double() for n, u in updates.items()}
    results = (
        ours.requires_grad_(False)(x, plan, weights, None, updates),
        torch.func.functional_call(plain, sums, (x.double(), plan, weights.double())).float(),
    )
    for pair in zip(*((y, *torch.autograd.grad(y, leaves, dy)) for y in results), strict=True):
        assert_near(*pair, 1e-5)


@pytest.mark.slow_except("whole_layer")
@pytest.mark.parametrize(
    "case",
    [
        default_products,
        garbage_for_empty_groups,
        plan_padded_with_zeros,
        past_two_to_the_31,
        whole_layer,
        low_rank_updates,
    ],
)
def test_smaller_cases(interpreted, case):
    interpreted(case)


def train_on_each_backend(_):
    from moe_recipes.lm.module import LanguageModel
    from tests.recipes.tiny_lm import fitted

    class WithSGD(LanguageModel):  # Adam would hide a gradient of the wrong size.
        def configure_optimizers(self):
            self.start = [p.detach().clone() for p in self.parameters()]
            return torch.optim.SGD(self.parameters(), 0.5)

    right = fitted("accelerator.backend=reference", kind=WithSGD)
    for name in FAMILIES:
        moe_backends.registered()[name].checks_itself = False  # Slow here; `whole_layer` has it.
        model = fitted(f"accelerator.backend={name}", kind=WithSGD)
        layer = model.decoder.blocks[0].moe
        assert (layer.backend, len(layer.experts.w_in)) == (name, 2)
        for mine, theirs, start in zip(
            model.parameters(), right.parameters(), right.start, strict=True
        ):
            assert_near(mine - start, theirs - start, 1e-4)
            assert (theirs != start).any()


def recipe_on_two_ranks():
    multiprocessing.set_forkserver_preload([__name__, "tests.recipes.tiny_lm", "torch._dynamo"])
    run_ranks(2, train_on_each_backend, seconds=280)


@pytest.mark.slow
def test_the_lm_recipe_on_two_ranks_equals_reference(interpreted):
    interpreted(recipe_on_two_ranks)

import copy
import pickle

import pytest
import torch
from transformers import AutoModelForCausalLM

from moe_integrations import (
    EvenBatches,
    clip_grad_norm_,
    full_state_dict,
    parallelize,
    serve_experts,
    shard_experts,
)
from moe_integrations.checkpoint import load_checkpoint, save_checkpoint
from moe_integrations.huggingface import from_pretrained
from tests.huggingface.models import SPARSE, assert_same, batch, continued, share, step, tiny
from tests.ranks import run_ranks


def trained_by_stock(kind, clip=None):
    model = tiny(kind, "eager")
    output = model(**batch())
    norm = step(model, output.loss, lambda: clip and clip(model.parameters(), 0.5))
    return model.state_dict(), output, norm


def load_train_save(rank, ranks, folder, options):
    layout = {name: value for name, value in options.items() if name != "fsdp"}
    model = from_pretrained(folder / "before", **layout).train()
    held = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name)
    wrapper = parallelize(model, **options)
    output = wrapper(**batch(share(rank, ranks)))
    step(model, output.loss)
    model.save_pretrained(folder / "after")
    return held, output.logits.detach(), output.loss.detach()


@pytest.mark.slow_except("mixtral-2-options0", "deepseek_v3-2-options4", "gpt_oss-2-options5")
@pytest.mark.parametrize(
    ("kind", "ranks", "options"),
    [
        *((kind, 2, {}) for kind in SPARSE),
        ("mixtral", 4, {"expert_parallel": 2, "expert_slices": 2, "slice_mode": "model"}),
        ("gpt_oss", 2, {"expert_parallel": 1, "expert_slices": 2, "slice_mode": "model"}),
        ("gpt_oss", 2, {"expert_parallel": 1, "expert_slices": 2, "slice_mode": "data"}),
        ("olmoe", 2, {"expert_parallel": 1}),
        ("qwen3_moe", 4, {"expert_parallel": 2, "fsdp": True}),
    ],
)
def test_folder_to_ranks_to_folder_equals_stock_in_one_process(kind, ranks, options, tmp_path):
    before = tiny(kind, "eager")
    before.save_pretrained(tmp_path / "before", max_shard_size="8KB")
    held, logits, losses = zip(
        *run_ranks(ranks, load_train_save, ranks, tmp_path, options), strict=True
    )

    state, output, _ = trained_by_stock(kind)
    whole = sum(p.numel() for name, p in before.named_parameters() if ".experts." in name)
    parts = options.get("expert_parallel", ranks) * options.get("expert_slices", 1)
    assert held == (whole // parts,) * ranks
    assert_same(torch.cat(logits), output.logits)
    assert_same(torch.stack(losses).mean(), output.loss)
    after, info = AutoModelForCausalLM.from_pretrained(tmp_path / "after", output_loading_info=True)
    assert not any(info.values())
    assert_same(after.state_dict(), state)


def in_bf16(rank, folder, fsdp):
    model = from_pretrained(folder, dtype=torch.bfloat16).train()
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16, torch.float32}
    wrapper = parallelize(model, fsdp=fsdp)
    step(model, wrapper(**batch(share(rank, 2))).loss)
    return full_state_dict(model)


def with_each_wrapper(rank, folder):
    return [in_bf16(rank, folder, fsdp) for fsdp in (True, False)]


@pytest.mark.slow
def test_fsdp_takes_a_router_that_stays_in_fp32(tmp_path):
    tiny("deepseek_v3", "eager").save_pretrained(tmp_path)
    torch.testing.assert_close(*run_ranks(2, with_each_wrapper, tmp_path)[0])


def train_checkpointed(rank):
    states = []
    for reentrant in (False, True):
        # A reentrant checkpoint hides the router logits from the model's own loss.
        model = tiny("deepseek_v3" if reentrant else "mixtral")
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        ddp = parallelize(model)
        loss = ddp(**batch(share(rank, 2))).loss
        norm = step(model, loss, lambda: clip_grad_norm_(ddp, 0.5))  # noqa: B023
        states.append((full_state_dict(ddp), norm))
    return states


def test_gradient_checkpointing_and_clipping():
    results = run_ranks(2, train_checkpointed)[0]
    for kind, (state, norm) in zip(["mixtral", "deepseek_v3"], results, strict=True):
        expected, _, expected_norm = trained_by_stock(kind, torch.nn.utils.clip_grad_norm_)
        assert expected_norm > 0.5
        assert_same((state, norm), (expected, expected_norm))


def train_unevenly(rank):
    model, states = tiny("mixtral"), []
    ddp = parallelize(model)
    loader = [[batch(slice(0, 3))], [batch(slice(3, 4)), batch()]][rank]
    for inputs, weight in EvenBatches(loader, ddp):
        step(model, weight * ddp(**inputs).loss)
        states.append(full_state_dict(ddp))
        model.load_state_dict(tiny("mixtral").state_dict())
    return states


def test_the_balance_loss_is_exact_with_unequal_and_missing_batches():
    assert_same(run_ranks(2, train_unevenly)[0], [trained_by_stock("mixtral")[0]] * 2)


def generate(rank, fsdp):
    model = tiny("qwen2_moe", output_router_logits=False).eval()
    parallelize(model, fsdp=fsdp)
    texts = [continued(model, rank, 2 + 3 * rank)]
    with serve_experts(model):
        return texts + [continued(model, row, 3) for row in range(2 * rank)]


@pytest.mark.slow_except("False")
@pytest.mark.parametrize("fsdp", [False, True])
def test_ranks_generate_for_different_lengths_of_time(fsdp):
    stock = tiny("qwen2_moe", "eager", output_router_logits=False).eval()
    assert run_ranks(2, generate, fsdp) == [
        [continued(stock, 0, 2)],
        [continued(stock, 1, 5), continued(stock, 0, 3), continued(stock, 1, 3)],
    ]


def take_steps(model, optimizer, inputs, count):
    for _ in range(count):
        model(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def with_momentum(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def save_after_a_step(rank, path):
    model = tiny("gpt_oss")
    optimizer, ddp = with_momentum(model), parallelize(model, 1, 2)
    take_steps(ddp, optimizer, batch(share(rank, 2)), 1)
    save_checkpoint(path, ddp, optimizer)


def test_a_checkpoint_of_two_ranks_resumes_in_stock(tmp_path):
    run_ranks(2, save_after_a_step, tmp_path / "checkpoint")
    resumed, straight = tiny("gpt_oss", "eager"), tiny("gpt_oss", "eager")
    load_checkpoint(tmp_path / "checkpoint", resumed, optimizer := with_momentum(resumed))
    take_steps(resumed, optimizer, batch(), 1)
    take_steps(straight, with_momentum(straight), batch(), 2)
    assert_same(resumed.state_dict(), straight.state_dict())


def use_copies(rank):
    model = tiny("mixtral")
    shard_experts(model)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for parameter in model.parameters():
        parameter.detach().zero_()
    model.load_state_dict(copies[0].state_dict())
    return [twin(**batch(share(rank, 2))).aux_loss.detach() for twin in copies] + [
        model(**batch()).aux_loss.detach()
    ]


def test_a_sharded_model_can_be_copied():
    assert_same(run_ranks(2, use_copies), [[tiny("mixtral", "eager")(**batch()).aux_loss] * 3] * 2)

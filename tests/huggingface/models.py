"""Tiny random models, batches, and what stock transformers makes of them in one process."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import moe_integrations.huggingface  # noqa: F401

OURS = "moe_integrations"
SMALL = {
    "vocab_size": 48,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ROUTED = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5, "output_router_logits": True}
SPARSE = {
    "mixtral": ROUTED | {"num_local_experts": 4},
    "qwen2_moe": ROUTED
    | {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    "qwen3_moe": ROUTED
    | {"num_experts": 4, "moe_intermediate_size": 8, "tie_word_embeddings": True},
    "olmoe": ROUTED | {"num_experts": 4},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 8,
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 4,
    },
    # Transposed, interleaved, with biases and a gate function of its own.
    "gpt_oss": ROUTED | {"num_local_experts": 4, "head_dim": 8},
}


def tiny(kind, implementation=OURS, **options):
    """The same weights for each `implementation`. No parameter is left at 0 or 1."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SMALL | SPARSE.get(kind, {}) | options)
    model = AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def batch(rows=slice(None)):
    """Four rows that predict equally many tokens, some with padding after those."""
    ids = torch.randint(3, 48, (4, 7), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(7) < torch.tensor([[7], [5], [6], [5]])).long()
    labels = ids.where(torch.arange(7) < 5, -100)
    return {"input_ids": ids[rows], "attention_mask": mask[rows], "labels": labels[rows]}


def share(rank, ranks):
    return slice(rank * 4 // ranks, (rank + 1) * 4 // ranks)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def step(model, loss, clip=lambda: None):
    """One step of SGD, which moves each weight by its gradient."""
    loss.backward()
    norm = clip()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    model.zero_grad()
    return norm


def continued(model, row, tokens):
    prompt = batch(slice(row, row + 1))["input_ids"]
    return model.generate(input_ids=prompt, min_new_tokens=tokens, max_new_tokens=tokens).tolist()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)

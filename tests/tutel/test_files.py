"""Tutel's checkpoint files, at other world sizes and in our format."""

import pytest
import torch
from torch import nn

from moe_integrations import MoE
from moe_integrations.checkpoint import load_checkpoint, save_checkpoint
from moe_integrations.routing import CosineRouter
from moe_integrations.tutel import moe_layer
from moe_integrations.tutel.checkpoint import gather, scatter
from moe_recipes import cli
from tests.oracle import assert_near
from tests.ranks import run_ranks
from tests.tutel import golden
from tests.tutel.golden import with_prefix

SAVED = {
    "ep2_2experts": 2,
    "ep2_llama": 2,
    "ep2_sharded_data": 2,
    "ep2_sharded_model": 2,
    "ep4_sharded_top2": 4,
}


def pattern(name):
    return str(golden.FOLDER / "ckpt" / f"{name}.{{rank}}-of-{{size}}.ckpt")


def files(pattern, size):
    return [
        torch.load(str(pattern).format(rank=r, size=size), weights_only=True) for r in range(size)
    ]


def moe(*arguments):
    cli.main(["checkpoint", *map(str, arguments)])


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def loaded_elsewhere(rank, name, ranks, outputs):
    experts = golden.settings(name)["num_global_experts"]
    count = experts // ranks or -(ranks // experts)
    layer, given = golden.build(name, experts={"count_per_node": count}), golden.arrays(name)
    layer.load_state_dict(with_prefix("moe.", files(outputs, ranks)[rank]))
    assert_near(layer(given["input"]), given["output"], 1e-5)


@pytest.mark.slow_except("ep2_2experts-1", "ep2_llama-1", "ep2_sharded_model-3")
@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *((name, 1) for name in SAVED),
        ("ep2_2experts", 4),
        ("ep2_llama", 8),
        ("ep2_sharded_model", 3),
        ("ep4_sharded_top2", 6),
    ],
)
def test_files_load_at_another_world_size_and_come_back_the_same(name, ranks, tmp_path):
    size, other, back = SAVED[name], tmp_path / "other.{rank}", tmp_path / "back.{rank}"
    moe("from-tutel", pattern(name), tmp_path / "a", "--ranks", size)
    moe("to-tutel", tmp_path / "a", other, "--ranks", ranks)
    run_ranks(ranks, loaded_elsewhere, name, ranks, other)
    moe("from-tutel", other, tmp_path / "b", "--ranks", ranks, "--keep-names")
    moe("to-tutel", tmp_path / "b", back, "--ranks", size)
    assert_equal(files(back, size), files(pattern(name), size))


@pytest.mark.parametrize("name", ["ep2_2experts", "ep2_sharded_data"])
def test_gather_and_scatter_write_what_tutel_s_do(name, tmp_path):
    whole, outputs = str(tmp_path / "whole"), str(tmp_path / "new folder" / "{rank}")
    gather.main(["--inputs", pattern(name), "--input_size", "2", "--output", whole])
    assert_equal(files(whole, 1), files(golden.FOLDER / "ckpt" / f"{name}.gathered.ckpt", 1))
    scatter.main(["--input", whole, "--output_size", "2", "--outputs", outputs])
    assert_equal(files(outputs, 2), files(pattern(name), 2))


@pytest.mark.parametrize(
    ("gate", "experts", "options"),
    [
        ("top", "ffn", {"activation": "relu", "bias": True}),
        ("cosine_top", "llama_ffn", {"router": CosineRouter(4, 2)}),
    ],
)
def test_older_files_become_a_checkpoint_of_our_layer(gate, experts, options, tmp_path):
    gates = {"type": gate, "k": 2, "capacity_factor": 0}
    theirs = moe_layer(
        gates, 4, {"type": experts, "count_per_node": 2, "hidden_size_per_expert": 6}
    )
    for rank in range(2):  # No count, biases of [L, 1, H], and dense weights on rank 0 only.
        state = {k: t for k, t in theirs.state_dict().items() if "gates" in k and rank == 0}
        for key, tensor in theirs.experts.state_dict().items():
            part = tensor.chunk(2)[rank]
            state[f"experts.{key}"] = part[:, None] if "bias" in key else part
        torch.save(
            {"model": {f"mlp.{k}": t for k, t in state.items()}, "epoch": 3},
            tmp_path / f"old.{rank}",
        )
    moe(
        "from-tutel",
        tmp_path / "old.{rank}",
        tmp_path / "new",
        "--ranks",
        2,
        "--namespace",
        "model",
    )
    ours, x = nn.ModuleDict({"mlp": MoE(4, 6, 2, **options)}), torch.randn(7, 4)
    load_checkpoint(tmp_path / "new", ours)
    assert_near(ours["mlp"](x), theirs(x), 1e-5)
    moe("to-tutel", tmp_path / "new", tmp_path / "back", "--ranks", 1, "--namespace", "a/b")
    assert_equal(
        with_prefix("mlp.", files(tmp_path / "back", 1)[0]["a"]["b"]), dict(theirs.state_dict())
    )


def test_mistakes_get_one_line(tmp_path):
    save_checkpoint(tmp_path / "shared", MoE(4, 6, 4, shared_hidden_dim=2))
    save_checkpoint(tmp_path / "ours", MoE(4, 6, 4))
    moe("to-tutel", tmp_path / "ours", outputs := tmp_path / "{rank}", "--ranks", 4)
    torch.save({"code": print}, tmp_path / "code")
    new = tmp_path / "new{rank}"
    for message, *arguments in [
        ("shared.w_.* has no counterpart", "to-tutel", tmp_path / "shared", new, "--ranks", 1),
        ("3 ranks must divide", "to-tutel", tmp_path / "ours", new, "--ranks", 3),
        ("exists", "to-tutel", tmp_path / "ours", outputs, "--ranks", 2),
        ("must hold {rank}", "from-tutel", tmp_path / "0", new, "--ranks", 2),
        ("there is no file", "from-tutel", outputs, new, "--ranks", 8),
        ("would run code", "from-tutel", tmp_path / "code", new, "--ranks", 1),
        ("has no 'model'", "from-tutel", outputs, new, "--ranks", 4, "--namespace", "model"),
    ]:
        with pytest.raises(SystemExit, match=message):
            moe(*arguments)

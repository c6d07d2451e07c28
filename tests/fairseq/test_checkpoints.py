"""A checkpoint is one ordinary file, or one a rank, and neither knows its layout."""

import argparse
import pickle
import shutil
from pathlib import Path

import pytest
import torch

from tests.fairseq.commands import (
    DENSE,
    LM,
    MOE,
    assert_same_weights,
    call,
    load,
    logged,
    run,
    translations,
)

SAMPLES = Path(__file__).parents[1] / "samples"
STATE = "--momentum 0.9 --lr 0.1 --store-ema --ema-fp32 --ema-decay 0.5 --max-epoch 2"
PER_RANK = "--moe-per-rank-checkpoints"
GENERATE = "--cpu --batch-size 2 --beam 2 --max-len-b 6 --required-batch-size-multiple 1 --path"


def assert_same_state(actual, expected, tolerance=1e-5):
    assert_same_weights(actual, expected, tolerance)
    for key in ("ema", "ema_fp32_params"):
        assert_same_weights(actual, expected, tolerance, lambda s, key=key: s["extra_state"][key])
    assert_same_weights(actual, expected, tolerance, lambda s: s["last_optimizer_state"]["state"])


@pytest.mark.slow_except("one-file")
@pytest.mark.parametrize("first", ["", PER_RANK], ids=["one-file", "per-rank"])
def test_four_ranks_resume_on_two_and_generate_on_one(trained, pairs, tmp_path, first):
    """It stops within an epoch."""
    expected = trained(f"{STATE} --update-freq 4")[0]
    shutil.copytree(trained(f"{STATE} {first} --max-update 2", 4)[0], tmp_path, dirs_exist_ok=True)
    output = run("train", pairs, MOE, STATE, "--update-freq 2 --save-dir", tmp_path, ranks=2)
    assert "@ 2 updates)" in output
    assert_same_state(tmp_path, expected)
    ours, theirs = (
        translations(run("generate", pairs, GENERATE, folder / "checkpoint_last.pt"))
        for folder in (tmp_path, expected)
    )
    assert ours == theirs != []


def _note_moves():
    from moe_integrations.parallel import moves

    move = moves.move
    moves.move = lambda *arguments: print("experts moved") or move(*arguments)


@pytest.mark.slow_except("-1e-05")
@pytest.mark.parametrize(("precision", "tolerance"), [("", 1e-5), ("--bf16 --max-update 3", 2e-2)])
def test_experts_move_with_their_state_their_fp32_copies_and_their_average(
    trained, pairs, tmp_path, precision, tolerance
):
    flags = f"{STATE} --moe-expert-count 8 --update-freq 2 {precision}"
    moving = "--moe-rebalance-every 1 --save-dir"
    output = run("train", pairs, MOE, flags, moving, tmp_path, ranks=2, before=_note_moves)
    assert "experts moved" in output
    expected = trained(flags, 2)[0] if precision else trained(f"{flags} --update-freq 4")[0]
    assert_same_state(tmp_path, expected, tolerance)


def _read_only_own_file():
    from moe_integrations.fairseq import rank_files

    rank_files._expert_tensors = None


@pytest.mark.slow
def test_rank_files_resume_in_their_layout_without_being_joined(trained, pairs, tmp_path):
    flags = f"{STATE} {PER_RANK} --moe-expert-slices 2"
    shutil.copytree(trained(f"{flags} --max-update 2", 4)[0], tmp_path, dirs_exist_ok=True)
    run("train", pairs, MOE, flags, "--save-dir", tmp_path, ranks=4, before=_read_only_own_file)
    assert not (tmp_path / "checkpoint_last.pt").exists()
    expected = trained(f"{STATE} --update-freq 4")[0] / "checkpoint_last.pt"
    ours, theirs = (
        run("generate", pairs, GENERATE, path)
        for path in (tmp_path / "checkpoint_last-rank-0.pt", expected)
    )
    assert translations(ours) == translations(theirs)
    own, whole = load(tmp_path / "checkpoint_last-rank-2.pt")["model"], load(expected)["model"]
    name = "encoder.layers.1.moe_layer.experts.w_in"
    torch.testing.assert_close(own[name], whole[name][2:, :12], atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "message"), [("lost", "is missing"), ("stale", "cut short")])
def test_a_broken_set_of_rank_files_is_named(trained, pairs, tmp_path, fault, message):
    shutil.copytree(
        trained(f"{STATE} {PER_RANK} --max-update 2", 4)[0], tmp_path, dirs_exist_ok=True
    )
    state = load(file := tmp_path / "checkpoint_last-rank-3.pt")
    state["optimizer_history"][-1]["num_updates"] = 1
    file.unlink() if fault == "lost" else torch.save(state, file)
    output = run("train", pairs, MOE, STATE, "--save-dir", tmp_path, ranks=2, fails=True)
    assert message in output


@pytest.mark.slow
def test_a_resume_finds_the_later_kind_of_file(trained, pairs, tmp_path):
    folder, flags = tmp_path / "en.pt.run", f"{MOE} {STATE} --save-dir"
    shutil.copytree(trained(f"{STATE} {PER_RANK} --max-update 2", 4)[0], folder)
    named = "--restore-file", folder / "checkpoint_last.pt"
    again = run("train", pairs, flags, folder, *named, "--reset-optimizer --max-update 1")
    assert "Loaded checkpoint" in again
    assert "@ 1 updates)" in run("train", pairs, flags, folder, "--max-update 2")


@pytest.mark.slow
def test_adams_fp32_state_survives_half_precision(trained, pairs, tmp_path):
    flags = "--bf16 --optimizer adam --lr 1e-3"
    first = trained(f"{flags} --max-update 1", 2)[0]
    shutil.copytree(first, tmp_path, dirs_exist_ok=True)
    slow = "--optimizer-overrides \"{'betas': (0.999999999, 0.999999999)}\""
    run("train", pairs, MOE, flags, slow, "--max-update 2 --save-dir", tmp_path, ranks=4)
    before, after = (load(f)["last_optimizer_state"]["state"] for f in (first, tmp_path))
    assert (4, 24, 16) in [entry["exp_avg"].shape for entry in after.values()]
    for index, entry in before.items():
        torch.testing.assert_close(after[index]["exp_avg"], entry["exp_avg"], atol=1e-8, rtol=0)


@pytest.mark.slow
def test_no_rank_waits_when_no_file_is_due(trained):
    folder, _ = trained("--no-last-checkpoints --disable-validation", 2)
    assert list(folder.iterdir()) == []


class _Code:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_loading_runs_no_code(trained, pairs, tmp_path):
    torch.save(load(trained("")[0]) | {"task_state": _Code(tmp_path / "ran")}, tmp_path / "a.pt")
    assert "Weights only" in run("generate", pairs, GENERATE, tmp_path / "a.pt", fails=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_later_format_is_refused(trained, pairs, tmp_path):
    state = load(trained("")[0])
    state["extra_state"]["moe_integrations"]["version"] = 2
    torch.save(state, tmp_path / "checkpoint_last.pt")
    assert "format 2" in run("train", pairs, MOE, "--save-dir", tmp_path, fails=True)


@pytest.mark.parametrize("name", ["fairseq-v1.pt", "fairseq-v1-rank-0.pt"])
def test_format_1_resumes(pairs, tmp_path, name):
    sizes = " ".join(
        f"--{side}-layers 1 --{side}-embed-dim 4 --{side}-ffn-embed-dim 2"
        for side in ("encoder", "decoder")
    )
    flags = f"{sizes} --moe-freq 1 --moe-expert-count 2 --momentum 0.9 --lr 1e-30 --max-update 2"
    output = run(
        "train", pairs, MOE, flags, "--restore-file", SAMPLES / name, "--save-dir", tmp_path
    )
    assert "@ 1 updates)" in output
    assert_same_weights(tmp_path, SAMPLES / "fairseq-v1.pt")


def _as_the_branch_saves(state, stem, ranks):
    """With options that 0.12.2 lacks, and with copies of the experts if the ranks are many."""
    shared, held = {}, [{} for _ in range(ranks)]
    names = {
        "w_in": "fc1.weight",
        "bias_in": "fc1.bias",
        "w_out": "fc2.weight",
        "bias_out": "fc2.bias",
    }
    for key, tensor in state["model"].items():
        layer, _, name = key.partition(".experts.")
        for rank in range(ranks if name else 0):
            local = max(len(tensor) // ranks, 1)
            for slot in range(local):
                expert = (rank * local + slot) % len(tensor)
                held[rank][f"{layer}.experts.{slot}.{names[name]}"] = tensor[expert]
        if not name:
            shared[key.replace(".router.", ".gate.wg.")] = tensor
    model = state["cfg"]["model"]
    is_lm = isinstance(model, dict)
    name = "transformer_lm" if is_lm else "transformer"
    model = {k: v for k, v in (model if is_lm else vars(model)).items() if not k.startswith("moe_")}
    model |= {"_name": name, "arch": name, "moe_freq": 2, "moe_expert_count": 4}
    model |= {"moe_second_expert_policy": "all", "moe_eval_capacity_token_fraction": 1.0}
    model |= {"moe_expert_ffn_dim": 7}
    state["cfg"]["model"] = model if is_lm else argparse.Namespace(**model)
    state["cfg"]["task"]["pad_to_fixed_length"] = False
    state["cfg"]["criterion"] |= {"_name": "moe_cross_entropy", "moe_gate_loss_wt": 0.01}
    del state["extra_state"]["moe_integrations"]
    for name, weights in [("shared", shared), *((f"rank-{r}", held[r]) for r in range(ranks))]:
        torch.save(state | {"model": weights}, f"{stem}-{name}.pt")


def _moe_checkpoint(*arguments):
    from moe_recipes.cli import main

    try:
        return main(["checkpoint", "from-fairseq", *map(str, arguments)])
    except SystemExit as error:
        return error.code


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 8])
def test_the_branchs_files_convert(trained, pairs, tmp_path, ranks):
    original = trained("")[0] / "checkpoint_last.pt"
    _as_the_branch_saves(load(original), tmp_path / "old", ranks)
    assert call(_moe_checkpoint, tmp_path / "old-shared.pt", tmp_path / "new.pt") is None
    assert_same_weights(tmp_path / "new.pt", original, tolerance=0)
    ours, theirs = (run("generate", pairs, GENERATE, p) for p in (tmp_path / "new.pt", original))
    assert translations(ours) == translations(theirs)
    (tmp_path / "old-rank-1.pt").unlink()
    assert "old-rank-1.pt' is missing" in call(_moe_checkpoint, tmp_path / "old", tmp_path / "b.pt")
    (tmp_path / "old-shared.pt").write_bytes(b"PK cut short")
    assert "is damaged" in call(_moe_checkpoint, tmp_path / "old", tmp_path / "b.pt")


@pytest.mark.slow
def test_the_branchs_language_model_converts(sentences, tmp_path):
    flags = f"{LM} --arch transformer_lm_moe --moe-expert-count 4 --max-update 1 --save-dir"
    run("train", sentences, flags, tmp_path)
    _as_the_branch_saves(load(tmp_path), tmp_path / "old", 4)
    assert call(_moe_checkpoint, tmp_path / "old", tmp_path / "new.pt") is None
    evaluate = "eval-lm", sentences, "--cpu --tokens-per-sample 12 --path"
    ours, theirs = (run(*evaluate, tmp_path / name) for name in ("new.pt", "checkpoint_last.pt"))
    assert ours.rpartition("Loss")[2] == theirs.rpartition("Loss")[2] != ours
    assert "from-fairseq" in run(*evaluate, tmp_path / "old-rank-0.pt", fails=True).splitlines()[-1]


@pytest.fixture(scope="module")
def dense(pairs, tmp_path_factory):
    """A checkpoint, and its validation loss."""
    folder = tmp_path_factory.mktemp("dense")
    output = run("train", pairs, DENSE, STATE, "--save-dir", folder)
    return folder / "checkpoint_last.pt", logged(output, "valid")["loss"]


@pytest.mark.slow_except("2-")
@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(2, ""), (1, f"{STATE} --moe-shared-ffn-dim 4"), (2, "--moe-expert-slices 2 --moe-freq 1")],
)
def test_an_upcycled_model_starts_at_the_dense_loss(dense, pairs, tmp_path, ranks, flags):
    path, loss = dense
    start = "--lr 1e-30 --max-update 1 --finetune-from-model", path, "--save-dir", tmp_path
    output = run("train", pairs, MOE, flags, *start, ranks=ranks)
    assert logged(output, "valid")["loss"] == loss
    assert "WARNING" not in output
    before, after = load(path), load(tmp_path)
    tables = [(before["model"], after["model"])]
    tables += (
        [(before["extra_state"]["ema"], after["extra_state"]["ema"])] if "ema" in flags else []
    )
    for theirs, ours in tables:
        expected = theirs["decoder.layers.1.fc2.weight"].expand(4, -1, -1)
        actual = ours["decoder.layers.1.moe_layer.experts.w_out"]
        # The average has taken one step, half way to the weights.
        step = before["model"]["decoder.layers.1.fc2.weight"] - expected
        torch.testing.assert_close(actual, expected + step / 2)


@pytest.mark.slow
def test_upcycling_says_what_changes_the_dense_function(dense, pairs, tmp_path):
    command = "train", pairs, MOE, "--max-update 1 --no-save --finetune-from-model", dense[0]
    command += "--save-dir", tmp_path
    assert "with --moe-top-k 1, decoder.layers.1 may not" in run(*command, "--moe-top1-expert")
    refusal = run(*command, "--moe-expert-ffn-dim 6", fails=True).splitlines()[-1]
    assert "the experts need its width, 24" in refusal


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_restoring_a_dense_file_needs_a_new_optimizer(dense, pairs, tmp_path, ranks):
    path, loss = dense
    command = "train", pairs, MOE, STATE, "--lr 1e-30 --max-epoch 3 --restore-file", path
    command += "--no-save --save-dir", tmp_path
    refusal = run(*command, ranks=ranks, fails=True).splitlines()[-1]
    assert refusal.endswith("with --finetune-from-model or --reset-optimizer")
    assert logged(run(*command, "--reset-optimizer", ranks=ranks), "valid")["loss"] == loss


def _load_as_a_script_does(path):
    return torch.load(path, map_location="cpu")["cfg"]["model"].arch


def test_fairseqs_scripts_can_unpickle_a_checkpoint(trained):
    assert call(_load_as_a_script_does, trained("")[0] / "checkpoint_last.pt") == "transformer_moe"


@pytest.mark.slow
def test_pruned_layers_keep_their_experts_also_in_the_next_checkpoint(trained, pairs, tmp_path):
    deep = "--encoder-layers 4 --max-update 1"
    original = trained(deep)[0] / "checkpoint_last.pt"
    keep = "--encoder-layers-to-keep 1,2,3 --decoder-layers-to-keep 0 --lr 1e-30 --save-dir"
    run("train", pairs, MOE, deep, keep, tmp_path, "--finetune-from-model", original, ranks=2)
    before, after = load(original)["model"], load(tmp_path)["model"]
    name = "encoder.layers.{}.moe_layer.experts.w_in".format
    assert [key for key in after if "w_in" in key] == [name(0), name(2)]
    torch.testing.assert_close([after[name(i)] for i in (0, 2)], [before[name(i)] for i in (1, 3)])
    pruning = "{'encoder_layers_to_keep': '1,2,3', 'decoder_layers_to_keep': '0'}"
    saved = run("generate", pairs, GENERATE, tmp_path / "checkpoint_last.pt")
    pruned = run("generate", pairs, GENERATE, original, f'--model-overrides "{pruning}"')
    assert translations(saved) == translations(pruned) != []


def _copied_model_keeps_its_experts(path):
    from fairseq.checkpoint_utils import load_model_ensemble

    (model,), _ = load_model_ensemble([str(path)])
    tokens = torch.tensor([[4, 5, 2]])
    copied = pickle.loads(pickle.dumps(model.decoder.eval()))
    return torch.equal(copied(tokens)[0], model.decoder(tokens)[0])


def test_a_model_can_be_pickled(trained):
    assert call(_copied_model_keeps_its_experts, trained("")[0] / "checkpoint_last.pt")

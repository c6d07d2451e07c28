"""Command lines that were written for fairseq, or for its `moe` branch."""

import re

import pytest

from tests.fairseq.commands import LM, LOOP, OWN, SIZES, load, logged, run

# The flags of the branch's benchmark, at a small size.
BRANCH = (
    "--ddp-backend fully_sharded --memory-efficient-fp16 --checkpoint-activations --task dummy_lm "
    "--tokens-per-sample 8 --dict-size 60 --dataset-size 8 --arch transformer_lm_gpt "
    f"{SIZES.format('decoder')} --moe-expert-count 4 --moe-freq 2 --moe-gating-use-fp32 "
    "--moe-normalize-expert-grad sqrt_world_size --moe-eval-capacity-token-fraction -1.0 "
    "--max-sentences-valid 1 --num-workers-valid 0 --criterion moe_cross_entropy --optimizer adam "
    "--fp16-adam-stats --lr 5e-4 --batch-size 2 --max-update 2 --log-format json --no-save "
    "--fp16-init-scale 1 --num-workers 0 --disable-validation"
)
SMALL = "layers=2", "embed_dim=16", "ffn_embed_dim=8", "attention_heads=2"


@pytest.mark.slow
def test_the_branchs_command_runs_after_the_changes_that_it_names(fairseq):
    advice = run("train", BRANCH, fails=True).splitlines()[-1]
    ((old, new, drop),) = re.findall(
        "train: (.*) has no experts; give (.*); leave out (.*)", advice
    )
    command = BRANCH.replace(old, new)
    for flag in drop.split(", "):
        command = re.sub(rf"{flag}( \d+)?", "", command)
    figures = logged(run("train", command, ranks=2), "train")
    assert figures["num_updates"] == 2
    assert figures["moe_gate_loss"] > 0


@pytest.mark.parametrize(
    ("arch", "advice"),
    [
        ("roberta_large", "give --arch roberta_moe_large"),
        ("mbart_base", "give --arch mbart_moe_base"),
        ("bert_base", "register_moe('masked_lm') in a --user-dir"),
    ],
)
def test_our_flag_with_a_stock_architecture_names_the_one_to_use(fairseq, arch, advice):
    assert run("train", f"data --arch {arch} --moe-freq=2", fails=True).endswith(f"{advice}\n")


def hydra(data, folder, *options, **kwargs):
    common = f"task=language_modeling task.data={data} optimizer=adam dataset.batch_size=2"
    places = f"checkpoint.save_dir={folder} hydra.run.dir={folder} dataset.num_workers=0"
    return run("hydra-train", common, places, "optimization.max_update=1", *options, **kwargs)


@pytest.mark.parametrize(
    ("model", "ours"),
    [
        ("+model._name=roberta", "roberta_moe"),
        ("model=transformer_lm/transformer_lm_gpt", "transformer_lm_moe"),
    ],
)
def test_our_key_in_a_stock_model_is_refused(sentences, tmp_path, model, ours):
    output = hydra(sentences, tmp_path, model, "+model.moe_freq=2", fails=True)
    assert output.endswith(f"give model._name={ours}\n")


@pytest.mark.slow
def test_our_key_in_a_users_dense_model_is_refused_unless_it_is_its_own(sentences, tmp_path):
    model = "task=masked_lm criterion=masked_lm +model._name=own_dense +model.max_positions=512"
    options = [model, f"common.user_dir={OWN[1]}", *(f"+model.encoder_{size}" for size in SMALL)]
    output = hydra(sentences, tmp_path, *options, "+model.moe_freq=2", fails=True)
    assert output.endswith("register_moe('own_dense') in a --user-dir\n")
    hydra(sentences, tmp_path, *options, "+model.moe_expert_count=2")


def test_experts_in_layers_that_the_model_lacks_are_refused(sentences, pairs, tmp_path):
    lm = f"{LM} --arch transformer_lm_moe --encoder-moe-layers 0 --save-dir"
    output = run("train", sentences, lm, tmp_path, fails=True)
    assert output.endswith("no encoder layers; give --decoder-moe-layers\n")
    output = run("train", pairs, *OWN, LOOP, "--arch lstm_moe --save-dir", tmp_path, fails=True)
    assert "no list of fairseq's transformer layers" in output.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("experts", ["", "+model._name=transformer_lm_moe +model.moe_freq=1"])
def test_a_size_from_fairseqs_own_hydra_folder_trains(sentences, tmp_path, experts):
    sizes = [f"model.decoder_{size}" for size in SMALL]
    hydra(sentences, tmp_path, "model=transformer_lm/transformer_lm_gpt", experts, *sizes)
    state = load(tmp_path)
    assert state["cfg"]["model"]["activation_fn"] == "gelu"
    assert sum("w_in" in name for name in state["model"]) == (2 if experts else 0)

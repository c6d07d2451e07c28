"""Experts in fairseq's other models, and in a user's own."""

import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.fairseq.commands import DENSE, LOOP, OWN, SIZES, assert_same_weights, load, logged, run
from tests.fairseq.conftest import preprocess

ENCODER, BOTH = SIZES.format("encoder"), SIZES.format("encoder") + SIZES.format("decoder")
EXPERTS = f"{LOOP} --moe-expert-count 4 --moe-gate-loss-wt 0 --max-update 2 --attention-dropout 0"
MASKED = f"--task masked_lm --criterion masked_lm --tokens-per-sample 16 --mask-prob 0.4 {ENCODER}"
SPEECH = f"--task speech_to_text --conv-channels 8 --activation-dropout 0 {BOTH}"
MODELS = {
    "roberta_moe_base": ("sentences", MASKED),
    "bart_moe_base": (
        "sentences",
        f"--task denoising --mask 0.3 --replace-length 1 --rotate 0 --tokens-per-sample 24 {BOTH}",
    ),
    "multilingual_transformer_moe": (
        "both_ways",
        "--task multilingual_translation --lang-pairs lo-up,up-lo --share-decoders "
        f"--ddp-backend legacy_ddp {BOTH}",
    ),
    "s2t_transformer_moe_s": ("speech", SPEECH),
    "wav2vec2_moe": (
        "audio",
        f"--task audio_pretraining --criterion wav2vec --infonce {ENCODER} "
        "--conv-feature-layers [(8,4,4)] --conv-pos 4 --conv-pos-groups 2 --num-negatives 3 "
        "--mask-length 2 --no-mask-overlap --mask-prob 0.3 --checkpoint-activations",
    ),
    "transformer_align_moe": ("pairs", f"{BOTH} --alignment-layer 1"),
}


@pytest.fixture(scope="module")
def both_ways(fairseq, text, tmp_path_factory):
    """fairseq reads a pair's files in either direction."""
    return preprocess(text, tmp_path_factory.mktemp("both"), "", "-s lo -t up --joined-dictionary")


@pytest.fixture(scope="module")
def speech(fairseq, text, tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("speech"), np.random.default_rng(0)
    (folder / "dict.txt").write_text("".join(f"{letter} 1\n" for letter in "abcdef"))
    (folder / "config.yaml").write_text("input_feat_per_channel: 4\nvocab_filename: dict.txt\n")
    for split in ("train", "valid"):
        rows = ["id\taudio\tn_frames\ttgt_text"]
        for number, line in enumerate((text / f"{split}.lo").read_text().splitlines()):
            file, frames = folder / f"frames-{split}{number}.npy", 3 * len(line)
            np.save(file, generator.standard_normal((frames, 4), np.float32))
            rows.append(f"{number}\t{file}\t{frames}\t{line}")
        (folder / f"{split}.tsv").write_text("\n".join(rows) + "\n")
    return folder


@pytest.fixture(scope="module")
def audio(fairseq, tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("audio"), np.random.default_rng(0)
    for number in range(24):
        np.save(folder / f"{number}.npy", generator.standard_normal(124, np.float32))
    for split in ("train", "valid"):
        rows = [str(folder), *(f"{number}.npy\t124" for number in range(24))]
        (folder / f"{split}.tsv").write_text("\n".join(rows) + "\n")
    return folder


def _draw_by_batch():
    """wav2vec draws its masks in the model, and BART's data its noise as it is read."""
    from fairseq.criterions.wav2vec_criterion import Wav2vecCriterion
    from fairseq.data import DenoisingDataset

    def seeded(stock, seed_of):
        def call(self, *args):
            np.random.seed(seed := int(seed_of(*args)))
            torch.manual_seed(seed)
            return stock(self, *args)

        return call

    Wav2vecCriterion.forward = seeded(Wav2vecCriterion.forward, lambda _, batch: batch["id"][0])
    DenoisingDataset.__getitem__ = seeded(DenoisingDataset.__getitem__, int)
    sys.modules["soundfile"] = SimpleNamespace(read=lambda file, dtype: (np.load(file), 16_000))


@pytest.mark.slow_except("roberta_moe_base")
@pytest.mark.parametrize("arch", MODELS)
def test_each_model_trains_on_two_ranks_to_the_weights_of_one(request, tmp_path, arch):
    data, flags = MODELS[arch]
    own = OWN if "align" in arch else ()
    command = "train", request.getfixturevalue(data), *own, flags, EXPERTS, f"--arch {arch}"
    # BART's weights start at about 0.02, which steps of the usual size would swamp.
    command += ("--lr 0.05" * ("bart" in arch), "--save-dir")
    run(*command, tmp_path / "one", "--update-freq 2", before=_draw_by_batch)
    output = run(*command, tmp_path / "two", ranks=2, before=_draw_by_batch)
    assert_same_weights(tmp_path / "two", tmp_path / "one")
    assert logged(output, "train")["gnorm"] > 0 < logged(output, "train")["moe_gate_loss"]
    weights = load(tmp_path / "two")["model"]
    assert {value.shape for name, value in weights.items() if "w_in" in name} == {(4, 24, 16)}
    resumed = run(*command, tmp_path / "two", "--max-epoch 2 --max-update 3", before=_draw_by_batch)
    assert logged(resumed, "train")["num_updates"] == 3


@pytest.mark.slow
def test_the_multilingual_task_needs_the_legacy_backend(both_ways, tmp_path):
    flags = f"{MODELS['multilingual_transformer_moe'][1]} {LOOP} --arch multilingual_transformer"
    flags += " --ddp-backend pytorch_ddp --save-dir"
    output = run("train", both_ways, flags, tmp_path, ranks=2, fails=True)
    assert output.endswith("needs --ddp-backend legacy_ddp\n")


@pytest.mark.slow
def test_a_pretrained_encoder_becomes_the_experts(speech, tmp_path):
    flags = f"{SPEECH} {LOOP} --max-update 1 --save-dir"
    run("train", speech, flags, tmp_path, "--arch s2t_transformer_s")
    start = "--arch s2t_transformer_moe_s --lr 1e-30 --load-pretrained-encoder-from"
    run("train", speech, flags, tmp_path / "moe", start, tmp_path / "checkpoint_last.pt", ranks=2)
    dense, sparse = (load(folder)["model"] for folder in (tmp_path, tmp_path / "moe"))
    layer = "encoder.transformer_layers.1"
    expected = dense[f"{layer}.fc1.weight"].expand(8, -1, -1)
    torch.testing.assert_close(sparse[f"{layer}.moe_layer.experts.w_in"], expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "flags"), [("pairs", DENSE), ("sentences", f"{MASKED} {LOOP} --arch roberta")]
)
def test_a_dense_encoder_trains_on_the_default_backend(request, tmp_path, data, flags):
    command = "train", request.getfixturevalue(data), flags, "--attention-dropout 0 --max-update 3"
    run(*command, "--update-freq 2 --save-dir", tmp_path / "one")
    run(*command, "--save-dir", tmp_path / "two", ranks=2)
    assert_same_weights(tmp_path / "two", tmp_path / "one")


def test_a_users_own_layer_is_counted_sharded_and_balanced(pairs, tmp_path):
    flags = f"{DENSE} --arch own --criterion moe_cross_entropy --max-update 1 --clip-norm 0"
    command = "train", pairs, *OWN, flags, "--disable-validation --save-dir"
    run(*command, tmp_path / "one", "--balance 0 --update-freq 2")
    run(*command, tmp_path / "two", "--balance 0", ranks=2)
    assert_same_weights(tmp_path / "two", tmp_path / "one")
    output = run(*command, tmp_path / "balanced", "--balance 0.5", ranks=2)
    assert re.findall(r"num. expert model params: ([\d,]+)", output) == [str(4 * 3 * 8 * 16)]
    figures = logged(output, "train")
    added = 0.5 * figures["moe_gate_loss"] / np.log(2)
    assert figures["loss"] - figures["inner_loss"] == pytest.approx(added, abs=2e-3)
    name = "decoder.layer_norm.router.weight"
    plain, balanced = (load(tmp_path / folder)["model"][name] for folder in ("two", "balanced"))
    assert (plain - balanced).abs().max() > 1e-3

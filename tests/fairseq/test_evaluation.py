"""Several ranks generate and score what one does, each with its own experts."""

import re
import sys
from pathlib import Path

import pytest

from tests.fairseq.commands import DENSE, LM, launch, run

# The 20 sentences make 7 batches.
GENERATE = (
    "--cpu --gen-subset valid --batch-size 3 --required-batch-size-multiple 1 --num-workers 0 "
    "--beam 2 --max-len-b 9"
)
RANKS = "--is-moe --distributed-world-size"
LEARNT = "--optimizer adam --lr 1e-2 --max-epoch 4 --validate-interval 4 --save-interval 4"


def results(output):
    """Each sentence's lines, in order and without their scores, and the totals."""
    lines = re.findall(r"^([STD]-\d+)\t(?:-[\d.e-]+\t)?(.*)", output, re.M)
    return lines, re.findall(r"Translated .*? in|Generate valid.*", output)


def _say_what_is_held():
    from moe_integrations.fairseq.layer import MoELayer

    def forward(layer, *args, **kwargs):
        if not hasattr(layer, "said"):
            layer.said = sys.stderr.write(f"holds {len(layer.experts.w_in)} experts\n")
        return stock(layer, *args, **kwargs)

    stock, MoELayer.forward = MoELayer.forward, forward


@pytest.mark.slow_except("2-")
@pytest.mark.parametrize(("ranks", "flags"), [(2, ""), (4, "--batch-size 8 --prefix-size 1")])
def test_ranks_translate_every_sentence_once_with_the_bleu_of_one(trained, pairs, ranks, flags):
    command = (
        "generate",
        pairs,
        GENERATE,
        flags,
        "--path",
        trained(LEARNT)[0] / "checkpoint_last.pt",
    )
    lines, totals = results(run(*command))
    assert len(lines) == 3 * 20
    assert flags or float(re.findall(r"BLEU4 = ([\d.]+)", totals[1])[0]) > 0
    output = run(*command, f"{RANKS} {ranks}", ranks=ranks, before=_say_what_is_held)
    assert results(output) == (lines, totals)
    assert set(re.findall(r"holds (\d+) experts", output)) == {str(4 // ranks)}


@pytest.mark.slow
def test_generate_starts_its_ranks_for_an_ensemble_with_a_dense_model(trained, pairs, tmp_path):
    run("train", pairs, DENSE, "--max-update 1 --save-dir", tmp_path)
    paths = Path(":".join(str(f / "checkpoint_last.pt") for f in (trained(LEARNT)[0], tmp_path)))
    command = pairs, GENERATE, "--path", paths
    # As in NLLB's script. Only Slurm's ranks would use the port.
    program = Path(sys.executable), "-m fairseq_cli.generate"
    log = launch(*program, *command, f"{RANKS} 2 --distributed-port 1 --results-path", tmp_path)
    written = (tmp_path / "generate-valid.txt").read_text()
    assert results(log + written) == results(run("generate", *command))


@pytest.mark.slow
def test_a_given_rank_translates_its_share_alone(trained, pairs):
    path = "--path", trained(LEARNT)[0] / "checkpoint_last.pt"
    output = run("generate", pairs, GENERATE, *path, f"{RANKS} 2 --distributed-rank 0")
    assert "Translated 11 sentences" in output


def test_ranks_score_with_the_perplexity_of_one(sentences, tmp_path):
    flags = f"{LM} --arch transformer_lm_moe --moe-expert-count 4 --max-update 2 --save-dir"
    run("train", sentences, flags, tmp_path)
    command = "eval-lm", sentences, "--path", tmp_path / "checkpoint_last.pt"
    command += ("--cpu --gen-subset valid --tokens-per-sample 12 --batch-size 4 --num-workers 0",)
    alone = run(*command)
    together = run(*command, f"{RANKS} 2", ranks=2, before=_say_what_is_held)
    ours, theirs = (re.findall(r"Evaluated \d+|Loss .*", output) for output in (together, alone))
    assert ours == theirs
    assert len(ours) == 2
    assert re.findall(r"holds (\d+) experts", together) == ["2", "2"]

"""`moe bench --sharding` and `--rebalance` run what they say. No test looks at a time."""

import re
import shutil

import pytest

from moe_recipes import cli


@pytest.mark.slow
def test_sharding_times_both_pairs_and_the_planning(capsys):
    cli.main(["bench", "--sharding", "--rounds", "1"])
    printed = capsys.readouterr().out
    assert len(re.findall(r"lm with (\w+), sharded +[\d.]+ +\1, replicated +[\d.]+", printed)) == 2
    assert re.search(r"skewed layer, rebalanced +[\d.]+ +in order +[\d.]+", printed)
    assert "Planning 60 layers of 256 experts on 64 ranks" in printed


def test_a_plan_from_one_part_of_a_text_evens_out_another(tokenizer_folder, tmp_path, capsys):
    from tests.huggingface.models import tiny

    tiny("mixtral", "eager", num_local_experts=32, vocab_size=384).save_pretrained(tmp_path)
    shutil.copytree(tokenizer_folder, tmp_path, dirs_exist_ok=True)
    (text := tmp_path / "text.txt").write_text("The quick brown fox jumps over a lazy dog. " * 300)
    cli.main(["bench", "--rebalance", str(tmp_path), str(text)])
    before, after = re.findall(r"(?:in order|rebalanced) +([\d.]+)", capsys.readouterr().out)
    assert 1 <= float(after) < float(before)

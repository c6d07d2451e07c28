"""`moe bench --lora`."""

import os
import shutil

import pytest
import torch

from moe_recipes import cli
from tests.ranks import _context
from tests.recipes.pretrained import write
from tests.recipes.runs import CHAT_TEMPLATE, CHATS

pytest.importorskip("trl")


def test_a_layer_saves_less_than_peft(monkeypatch, capsys):
    from moe_recipes.bench import compare, lora

    monkeypatch.setitem(lora.SIZES, "hidden_size", 256)
    monkeypatch.setitem(lora.SIZES, "intermediate_size", 128)
    monkeypatch.setattr(compare, "warm_allocator", bool)
    cli.main(["bench", "--lora", "--dtypes", "float32", "--rounds", "1"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "float32" in line]
    saved = {row[2]: float(row[-1]) for row in rows}
    assert saved["ours"] < 32 * 3 * 256 * 128 * 4 / 2**20 < saved["PEFT"]  # The weights' size.


def bench(folder):
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    os.chdir(folder)
    os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT), 1)
    cli.main(["bench", "--lora", "model", "chats.jsonl", "--rounds", "1"])


@pytest.mark.slow
def test_the_recipe_and_trl_start_from_the_same_loss(tokenizer_folder, tmp_path):
    from tests.huggingface.models import tiny

    folder = shutil.copytree(tokenizer_folder, tmp_path / "model")
    tiny("granitemoe", None, vocab_size=288, output_router_logits=False).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    write(tmp_path / "chats.jsonl", CHATS)
    (process := _context.Process(target=bench, args=(tmp_path,))).start()
    process.join(200)
    process.kill()
    assert process.exitcode == 0
    lines = (tmp_path / "output").read_text().splitlines()
    losses = [float(line.split()[-3]) for line in lines if "SFT" in line or "moe-train" in line]
    assert losses == [pytest.approx(losses[0], abs=2e-3)] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model", "takes a model and a file of chats"),
        ("--ranks 2", "--ranks does not go with --lora"),
        ("model chats --threads 2", "leave out --dtypes and --threads"),
    ],
)
def test_options_that_would_be_ignored_are_refused(arguments, message):
    with pytest.raises(SystemExit, match=message):
        cli.main(["bench", "--lora", *arguments.split()])

"""Runs the `python` blocks of each page, and then its `sh` blocks, with small sizes added."""

import ast
import functools
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from moe_recipes import cli
from moe_recipes.train import compose_recipe
from tests.fairseq import commands as fairseq_commands
from tests.fairseq.conftest import fairseq, pairs, text  # noqa: F401
from tests.ranks import run_ranks
from tests.recipes import runs
from tests.recipes.conftest import tokenizer_folder  # noqa: F401

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPARSE_HUB_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SHORT = ["trainer.max_steps=2", "logger=csv"]
SMALL_TEXT = ["data.context=16", "data.val_tokens=64"]
SMALL = {"lm": runs.TINY + SMALL_TEXT, "finetune": ["data.context=64"], "vision": []}
# What would be slow to run twice, or needs a GPU, and the file that runs it.
RUN_BY = {
    ".ci/gpu": "tests/gpu/test_stages.py",
    "moe setup fairseq": "Makefile",
    "moe bench": "tests/recipes/test_bench.py",
    "moe-train recipe=translation": "tests/fairseq/test_recipe.py",
    "python -m moe_backends.conformance mine": "tests/backends/test_entry_points.py",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def commands_of(page):
    lines = re.split(r"\n|&&", "".join(blocks(page, "sh")).replace("\\\n", ""))
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def each(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.name)


def stay_local(folder):
    import datasets
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = True  # Or TRL reports each trainer.
    datasets.config.HF_DATASETS_CACHE = folder / "datasets"


def run_code(_, page, folder):
    os.chdir(folder)
    if page.name == "finetuning.md":
        stay_local(folder)
    exec(compile("\n".join(blocks(page, "python")), str(page), "exec"), {"__name__": "example"})


def check_words(program, *arguments):
    """The command's options exist."""
    if program == "make":
        subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)
    elif program == "pip":
        extras = re.fullmatch(r"install \.(?:\[(.+)\])?", " ".join(arguments))[1]
        known = re.findall(r"^(\w+) = \[", (ROOT / "pyproject.toml").read_text("utf-8"), re.M)
        assert set(extras.split(",") if extras else []) <= set(known)
    elif program == "moe-train":
        compose_recipe([word for word in arguments if "=" in word and "," not in word])
    elif program == "moe":
        cli.build_parser().parse_args(arguments)


def run_command(words, request):
    program, *arguments = words
    elsewhere = [file for start, file in RUN_BY.items() if shlex.join(words).startswith(start)]
    if elsewhere or program in ("make", "pip"):  # .ci/run does those two.
        assert all((ROOT / file).is_file() for file in elsewhere)
        check_words(*words)
    elif program == "moe":
        cli.main(arguments)
    elif program == "moe-train":
        if f"model.name={HUB_MODEL}" in arguments:
            stand_in_for_hub_model(request.getfixturevalue("tokenizer_folder"))
        recipe = next((word[7:] for word in arguments if word.startswith("recipe=")), "lm")
        swept = {word.split("=")[0] for word in arguments if "," in word}
        small = [word for word in SHORT + SMALL[recipe] if word.split("=")[0] not in swept]
        outcome = runs.command(*arguments, *small, cwd=os.getcwd())
        assert outcome.code == 0, outcome.errors
    else:
        run_fairseq(shlex.join(words), request.getfixturevalue("pairs"))


def stand_in_for_hub_model(tokenizer):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = AutoConfig.for_model("llama", vocab_size=288, num_attention_heads=1, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(shutil.copytree(tokenizer, HUB_MODEL))


def stand_in_for_sparse_hub_model(tokenizer):
    from tests.huggingface.models import tiny

    folder = shutil.copytree(tokenizer, Path(SPARSE_HUB_MODEL))
    tiny("granitemoe", None, vocab_size=288).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(runs.CHAT_TEMPLATE)
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, runs.CHATS)))


def run_fairseq(line, data):
    """Flags that stand alone are for `fairseq-train`."""
    if line.startswith("--"):
        line = f"fairseq-train data-bin {fairseq_commands.MOE} --save-dir branch {line}"
    command, flags = re.fullmatch(r"fairseq-(\w+) data-bin (.*)", line).groups()
    if command == "train":
        flags += "".join(f" {fairseq_commands.SIZES.format(s)}" for s in ("encoder", "decoder"))
    flags += " --num-workers 0 " + ("--max-update 1" if command == "train" else "--max-len-b 4")
    ranks = 2 if "--distributed-world-size 2" in flags else 1
    enter = functools.partial(os.chdir, os.getcwd())
    fairseq_commands.run(command, data, flags, ranks=ranks, before=enter)


@pytest.mark.slow_except("README.md")
@each(page for page in PAGES if blocks(page, "python") or blocks(page, "sh"))
def test_the_code_and_the_commands_run(page, tmp_path, monkeypatch, request):
    (tmp_path / "book.txt").write_text(runs.TEXT, "utf-8")
    monkeypatch.chdir(tmp_path)
    if any(SPARSE_HUB_MODEL in block for block in blocks(page, "sh")):
        stand_in_for_sparse_hub_model(request.getfixturevalue("tokenizer_folder"))
    if blocks(page, "python"):
        run_ranks(2, run_code, page, tmp_path)
    for words in commands_of(page):
        run_command(words, request)


@each(PAGES)
def test_commands_in_the_text_have_only_options_that_exist(page):
    for line in re.findall(
        r"`((?:make|pip install|moe|moe-train) [^`]+)`", page.read_text("utf-8")
    ):
        words = shlex.split(line)
        is_a_name = words[0] == "moe" and len(words) <= 3 and "--" not in line
        if is_a_name:
            with pytest.raises(SystemExit, match=r"^0$"):
                check_words(*words, "--help")
        elif "--help" not in words and "--config-dir" not in words:
            check_words(*words)


def test_each_one_line_change_is_in_the_code_that_its_page_runs():
    changes = PAGES[0].read_text("utf-8").partition("## One line")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| \[.+?\]\((.+?)\).* \| `(.+)` \|$", changes, re.M)
    assert len(rows) == 6
    for page, change in rows:
        assert change in "".join(blocks(ROOT / page, "(?:python|sh)"))


def test_each_message_in_troubleshooting_is_one_of_ours():
    folders = (ROOT / name for name in ("moe_integrations", "backends", "recipes"))
    trees = (ast.parse(file.read_bytes()) for folder in folders for file in folder.rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    source = "\n".join(str(node.value) for node in nodes)
    page = (ROOT / "docs/troubleshooting.md").read_text("utf-8")
    messages = re.findall(r"^\| `(.+?)` \|", page, re.M)
    assert messages
    assert [message for message in messages if message not in source] == []


@each(PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^):#]+)[#)]", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []

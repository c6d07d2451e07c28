"""Runs the `python` blocks of each page, in order. A `py` block is a fragment, and is not run."""

import os
import re
from pathlib import Path

import pytest

from tests.ranks import run_ranks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


def run_page(_, page, folder):
    os.chdir(folder)
    exec(compile(code_of(page), str(page), "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_examples_run_on_two_ranks(page, tmp_path):
    run_ranks(2, run_page, page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^):#]+)[#)]", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []

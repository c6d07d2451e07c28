"""`moe report`, and its page in a real browser."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from moe_recipes import cli
from moe_recipes.report import charts
from moe_recipes.report.record import Record, Window
from moe_recipes.report.runs import Run, differing_options, read_runs
from tests.recipes.runs import SAMPLES, TINY, moe_train

MARKUP = "<img src=x onerror=console.error(1)> &lt; <b>"
TOKEN = "</script><script>console.error(2)</script>"
HEADLESS = ["--headless", "--disable-gpu", "--no-first-run", "--enable-logging=stderr"]
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking"]
OFFLINE += ["--disable-component-update", "--disable-sync", "--disable-quic"]

# It hovers over the loss, then reports what is on the screen.
PROBE = """<script>addEventListener("load", () => {
  const all = (selector, within = document) => [...within.querySelectorAll(selector)];
  const texts = (selector) => all(selector).map((node) => node.textContent.trim());
  const charts = all(".chart");
  Plotly.Fx.hover(charts[0], { xval: 2 });
  const drawn = charts.map((chart) => [
    chart.parentNode.querySelector("b").textContent,
    all(".scatterlayer .js-line[d^=M], .hm image[*|href^='data:']", chart).length,
  ]);
  const seen = { drawn, runs: texts("h2"), tokens: texts("code"), hover: texts(".legendtext") };
  console.log(JSON.stringify(seen));
})</script>"""


def report(*folders):
    cli.main(["report", *map(str, folders)])
    return folders[0] / "report.html"


def console_of(page, profile):
    """Every message, with the browser's own about errors and blocked requests."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    flags = [*HEADLESS, *OFFLINE, *as_root, f"--user-data-dir={profile}", "--dump-dom"]
    done = subprocess.run([chromium, *flags, page.as_uri()], capture_output=True, timeout=120)
    return re.findall(r':CONSOLE[:(]\d+\)?\] "(.*?)", source: ', done.stderr.decode(), re.S)


@pytest.mark.slow
def test_chromium_draws_every_chart_and_keeps_names_and_tokens_as_text(text, tmp_path):
    moe_train(tmp_path / "real", f"data.path={text}", *TINY, "trainer.max_steps=4")
    record = json.loads((SAMPLES / "record-v1.json").read_text())
    record["preferences"][0][0] = [[TOKEN, 1.0], [" a\n\0", 0.5]]
    (tmp_path / MARKUP).mkdir()
    (tmp_path / MARKUP / "record.json").write_text(json.dumps(record))
    page = report(tmp_path / "real", tmp_path / MARKUP)
    page.write_text(page.read_text("utf-8") + PROBE, "utf-8")

    *errors, last = console_of(page, tmp_path / "profile")
    assert errors == []
    seen = json.loads(last)
    curves = ["Loss", "Throughput", "Busiest expert", "Drops", "Dead experts"]
    maps = ["Load by layer and expert", "Load by rank", "Load by rank over time", "Load over time"]
    assert seen["drawn"] == [[name, 2] for name in curves] + 2 * [[name, 1] for name in maps]
    assert seen["runs"] == ["real", MARKUP]
    assert any(label.startswith(MARKUP) for label in seen["hover"])
    assert {TOKEN, "␣a↵\\x00"} <= set(seen["tokens"])


def test_the_charts_show_the_figures_of_the_record():
    counts = np.array([[6, 2, 0, 0], [2, 2, 2, 2]])
    windows = [Window(2, 2, 0.5, 4, 3.0, 4, counts), Window(4, 2, 2.0, 4, 1.0, 0, counts[::-1])]
    run = Run("run", {}, Record(["a", "b"], 2, 2, 2, windows))
    run.record.use_layout(2, 2)
    assert {c.title: c.figure.data[0].y.tolist() for c in charts.comparisons([run])} == {
        "Loss": [1.5, 0.5],
        "Throughput": [8, 2],
        "Busiest expert": [2, 2],
        "Drops": [0.25, 0],
        "Dead experts": [2, 2],
    }
    assert {c.title: c.figure.data[0].z.tolist() for c in charts.loads(run)} == {
        "Load by layer and expert": [[1, 1, 1, 1], [3, 1, 0, 0]],
        "Load by rank": [[1, 1, 1, 1], [2, 2, 0, 0]],
        "Load by rank over time": [[2, 1], [2, 1], [0, 1], [0, 1]],
        "Load over time": [[3, 1], [1, 1], [0, 1], [0, 1]],
    }


def test_runs_that_lack_records_say_so(text, tmp_path):
    dense = ["model.num_experts=0", "trainer.max_steps=2", "trainer.devices=1"]
    moe_train(tmp_path / "dense", f"data.path={text}", *TINY, *dense)
    for name in ("summary", "unfinished"):
        (tmp_path / name).mkdir()
    (tmp_path / "summary/summary.json").write_text('{"bleu": 31.25, "steps": 9}')
    shutil.copy(SAMPLES / "record-v1.json", tmp_path / "unfinished/record.json")
    for name, charts_drawn, words in (
        ("dense", 2, "no record of routing"),
        ("summary", 0, "<td>31.25</td>"),
        ("unfinished", 9, "has not finished"),
    ):
        page = report(tmp_path / name).read_text("utf-8")
        assert (page.count('<div class="chart"'), words in page) == (charts_drawn, True)


def test_runs_are_told_apart_by_the_options_that_they_share():
    first = {"seed": 0, "output_dir": "a", "model": {"dim": 8, "top_k": 1, "patch": 4}}
    second = {"seed": 0, "output_dir": "b", "model": {"dim": 8, "top_k": 2}}
    runs = [Run("", summary, Record()) for summary in ({}, {"config": first}, {"config": second})]
    assert differing_options(runs) == [[], ["model.top_k=1"], ["model.top_k=2"]]


def test_a_folder_of_runs_stands_for_them(tmp_path):
    for name in ("10", "2", "notes"):
        (tmp_path / name).mkdir()
    for name in ("10", "2"):
        shutil.copy(SAMPLES / "record-v1.json", tmp_path / name / "record.json")
    assert [run.name for run in read_runs([tmp_path])] == ["2", "10"]


@pytest.mark.parametrize(
    ("record", "flags", "message"),
    [
        (None, [], "has no summary.json or record.json"),
        ('{"format_version": 1, "lay', [], "cannot read .*record.json'"),
        ('{"format_version": 1}', [], "it has no 'layers'"),
        ('{"format_version": 3}', [], "its format is 3"),
        ("[]", ["--output", "summary.json"], "must end in .html"),
    ],
)
def test_bad_input_gets_one_line(record, flags, message, tmp_path):
    if record:
        Path(tmp_path, "record.json").write_text(record)
    with pytest.raises(SystemExit, match=f"^moe: .*{message}.*$"):
        report(tmp_path, *flags)
    assert not (tmp_path / "report.html").exists()


@pytest.mark.parametrize("summary", ["[1]", '{"config": "base.yaml"}'])
def test_another_programs_summary_is_named(summary, tmp_path):
    (tmp_path / "summary.json").write_text(summary)
    with pytest.raises(SystemExit, match="summary.json': it is not a summary of moe-train"):
        report(tmp_path)

"""`moe report`: a page about runs, or about how pretrained models route a text."""

from pathlib import Path
from typing import Any

from moe_recipes.arguments import positive
from moe_recipes.files import write_text

_TOKENS = 16384


def add_report(commands: Any) -> None:
    parser = commands.add_parser("report", help="write one HTML page about runs, or about a model")
    what = "a run's output_dir, or a folder of runs; with --text, a transformers model"
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help=what)
    parser.add_argument("--text", type=Path, help="a file, or a folder, for the model to read")
    parser.add_argument("--tokens", type=positive, help=f"how many of it; by default {_TOKENS}")
    where = "by default, report.html in the first DIR; with --text, in the current folder"
    parser.add_argument("--output", type=Path, help=where)
    parser.set_defaults(run=_run)


def _run(folders: list[Path], text: Path | None, tokens: int | None, output: Path | None) -> None:
    from moe_recipes.report.page import render
    from moe_recipes.report.runs import read_runs

    output = output or (folders[0] if text is None else Path()) / "report.html"
    if output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--output is {str(output)!r}; it must end in .html")
    if text is not None:
        from moe_recipes.survey import survey

        runs = [survey(model.as_posix(), text, tokens or _TOKENS) for model in folders]
    elif tokens is not None:
        raise ValueError("--tokens is given, but it counts those of --text")
    else:
        runs = read_runs(folders)
    write_text(output, render(runs))
    print(output)

"""The page: the charts, the tables, and Plotly itself, in one file."""

import json
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np
from plotly.offline import get_plotlyjs

from moe_recipes.report import charts
from moe_recipes.report.runs import Run, differing_options

_WHITE_SPACE = {" ": "␣", "\n": "↵", "\t": "⇥"}


def render(runs: Sequence[Run]) -> str:
    """The template escapes every value, since names and tokens come from users."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("moe_recipes.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "figure": lambda chart: json.loads(chart.figure.to_json()),
        "colour": charts.colour_of,
        "number": _number,
        "visible": _visible,
    }
    results = (name for run in runs for name, value in run.summary.items() if _is_result(value))
    return environment.get_template("page.html").render(
        runs=runs,
        columns=[name for name in dict.fromkeys(results) if name != "format_version"],
        options=differing_options(runs),
        comparisons=charts.comparisons(runs),
        loads=charts.loads,
        dead_experts=lambda run: [np.flatnonzero(row == 0).tolist() for row in run.ending.counts],
        plotly=get_plotlyjs(),
    )


def _is_result(value: Any) -> bool:
    return isinstance(value, str | int | float)


def _number(value: Any, name: str) -> str:
    if isinstance(value, int | float):
        if name.endswith("_bytes"):
            return f"{value / 2**20:,.0f} MiB"
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "" if value is None else str(value)


def _visible(token: str) -> str:
    """White space as symbols, and other characters that do not print as escapes."""
    return "".join(_WHITE_SPACE.get(c, c if c.isprintable() else ascii(c)[1:-1]) for c in token)

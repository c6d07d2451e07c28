"""The report's Plotly figures."""

import html
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from plotly import colors
from plotly import graph_objects as go

from moe_recipes.report.runs import Run, load_of

_PALETTE = colors.qualitative.D3
_AXIS = {"gridcolor": "#e8eaed", "zeroline": False, "automargin": True, "title_standoff": 8}
_LOAD_SCALE = {
    "colorscale": "RdBu_r",
    "zmin": 0,
    "zmax": 2,
    "colorbar": {"thickness": 10, "outlinewidth": 0, "tickvals": [0, 0.5, 1, 1.5, 2]}
    | {"ticktext": ["0", "0.5", "1", "1.5", "≥ 2"]},
}


class Chart(NamedTuple):
    title: str
    caption: str
    figure: go.Figure


def colour_of(index: int) -> str:
    return _PALETTE[index % len(_PALETTE)]


def comparisons(runs: Sequence[Run]) -> list[Chart]:
    """Curves over the steps, with a line for each run that has recorded them."""
    trained = {i: run for i, run in enumerate(runs) if run.record.windows and not run.is_survey}
    routed = {i: run for i, run in trained.items() if run.is_routed}
    loss = _lines(trained, lambda run: run.series("loss") / run.series("batches"), ".4f")
    for index, run in trained.items():
        points = np.array(run.record.validation).reshape(-1, 2)
        marker = {"size": 9, "color": "white", "line": {"width": 2, "color": colour_of(index)}}
        name = f"{html.escape(run.name, quote=False)}, validation"
        loss.add_scatter(x=points[:, 0], y=points[:, 1], name=name, mode="markers", marker=marker)
    speed = _lines(trained, lambda run: run.series("tokens") / run.series("seconds"), ",.0f")
    busiest = _lines(routed, lambda run: load_of(run.series("counts")).max(2).mean(1), ".2f")
    drops = _lines(routed, _drop_rate, ".2%")
    dead = _lines(routed, lambda run: (run.series("counts") == 0).sum((1, 2)), "d")
    speed.update_yaxes(rangemode="tozero")
    drops.update_yaxes(
        tickformat=".1~%", rangemode="nonnegative", autorangeoptions_include=[0, 0.01]
    )
    dead.update_yaxes(rangemode="nonnegative", autorangeoptions_include=[0, 5])
    charts = [
        Chart("Loss", "Lines are training, and rings validation.", loss),
        Chart("Throughput", "Tokens a second on all ranks, without validation.", speed),
        Chart("Busiest expert", "Mean over layers. 1 is even.", busiest),
        Chart("Drops", "Assignments that found no seat.", drops),
        Chart("Dead experts", "Summed over layers.", dead),
    ]
    return [chart for chart in charts if chart.figure.data]


def loads(run: Run) -> list[Chart]:
    """Heat maps of one run that has MoE layers."""
    counts = run.ending.counts
    by_expert = _heat_map(load_of(counts), "expert", "layer")
    if run.is_survey:
        return [Chart("Load by layer and expert", "On the text. 1 is an even share.", by_expert)]
    ending = "In the last tenth of the run. 1 is an even share."
    charts = [Chart("Load by layer and expert", ending, by_expert)]
    if run.record.expert_parallel > 1:
        by_rank = np.repeat(load_of(run.series("by_rank")), run.record.expert_slices, 2)
        at_end = np.repeat(load_of(run.ending.by_rank), run.record.expert_slices, 1)
        charts += [
            Chart(
                "Load by rank",
                "The same, by the rank that holds them.",
                _heat_map(at_end, "rank", "layer"),
            ),
            Chart(
                "Load by rank over time", "Each rank of one layer.", _course(run, by_rank, "rank")
            ),
        ]
    if run.series("moves").any():
        caption = (
            "The line is the busiest rank's load, over layers. Bars count the experts that moved."
        )
        charts.append(Chart("Moves", caption, _moves(run)))
    course = _course(run, load_of(run.series("counts")), "expert")
    return [*charts, Chart("Load over time", "Each expert of one layer.", course)]


def _moves(run: Run) -> go.Figure:
    figure = _lines({0: run}, lambda run: load_of(run.series("by_rank")).max(2).mean(1), ".2f")
    bars = {"x": run.series("step"), "y": run.series("moves"), "name": "moves", "opacity": 0.4}
    figure.update_layout(
        yaxis2={"overlaying": "y", "side": "right", "showgrid": False, "automargin": True}
    )
    return figure.add_bar(**bars, yaxis="y2", marker_color=colour_of(1))


def _drop_rate(run: Run) -> np.ndarray:
    return run.series("drops") / run.series("counts").sum((1, 2)).clip(min=1)


def _figure(x: str, height: int) -> go.Figure:
    layout = {
        "template": "none",
        "height": height,
        "margin": {"l": 8, "r": 8, "t": 8, "b": 8},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#4b5563"},
        "xaxis": _AXIS | {"title_text": x},
        "yaxis": _AXIS,
        "showlegend": False,  # The page's table of runs is the legend.
    }
    return go.Figure(layout=layout)


def _lines(runs: dict[int, Run], values: Callable[[Run], np.ndarray], digits: str) -> go.Figure:
    figure = _figure("step", 230)
    figure.update_layout(hovermode="x unified", hoverlabel_namelength=-1, yaxis_hoverformat=digits)
    for index, run in runs.items():
        figure.add_scatter(
            x=run.series("step"),
            y=values(run),
            name=html.escape(run.name, quote=False),  # Plotly reads some HTML in its labels.
            mode="lines" if len(run.record.windows) > 1 else "markers",
            line={"color": colour_of(index), "width": 1.6},
        )
    return figure


def _heat_map(load: np.ndarray, x: str, y: str, /, **options: Any) -> go.Figure:
    rows, columns = load.shape
    figure = _figure(x, int(np.clip(60 + 18 * rows, 200, 560)))
    figure.update_xaxes(showgrid=False, dtick=None if "x" in options else _tick(columns))
    figure.update_yaxes(showgrid=False, dtick=_tick(rows), title_text=y, autorange="reversed")
    hover = f"{y} %{{y}}, {x} %{{x}}: %{{z:.2f}}<extra></extra>"
    return figure.add_heatmap(z=load.astype("f4"), hovertemplate=hover, **_LOAD_SCALE | options)


def _tick(cells: int) -> int:
    """The power of two that labels at most 16 cells."""
    return 2 ** ((cells - 1) // 16).bit_length()


def _course(run: Run, load: np.ndarray, row: str) -> go.Figure:
    """One heat map for each layer of load [windows, layers, rows], and a menu that shows one."""
    by_layer = load.transpose(1, 2, 0).astype("f4")
    steps = run.series("step")
    edges = np.array([(steps[0] - 1) // run.record.width * run.record.width, *steps])
    figure = _heat_map(by_layer[0], "step", row, x=edges)
    for hidden in by_layer[1:]:
        figure.add_trace(go.Heatmap(figure.data[0], z=hidden, visible=False))
    layers = range(len(by_layer))
    buttons = [
        {"label": f"layer {shown}", "args": ["visible", [layer == shown for layer in layers]]}
        for shown in layers
    ]
    menu = {"buttons": buttons, "x": 0, "xanchor": "left", "y": 1, "yanchor": "bottom"}
    menu |= {"pad": {"b": 6}, "bgcolor": "white"}
    return figure.update_layout(updatemenus=[menu], margin_t=42, height=figure.layout.height + 34)

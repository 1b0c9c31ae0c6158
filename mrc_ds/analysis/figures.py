"""Line charts, bar charts and heat maps in the report's style, as Plotly figures."""

import html
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import plotly.graph_objects as go
from plotly.colors import qualitative

if TYPE_CHECKING:
    from mrc_ds.analysis.insights import Attention

# The first ones avoid green and grey, which mark the gold answer and what belongs to no run.
_COLOURS = ("#1f6fd0", "#e0620d", "#8e44ad", "#0e9aa7", "#d62f7d", "#8c5a2b", "#b89600", *qualitative.Dark24)
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")
_LEGEND_CHARACTERS = 30  # in a line, as fit on a phone
NEUTRAL = "#566173"


class Series(NamedTuple):
    name: str
    colour: str
    x: Sequence[Any]
    y: Sequence[Any]
    dash: int = 0  # tells apart the lines of one colour
    notes: Sequence[str] = ()  # shown when the pointer is over a bar


class Chart(NamedTuple):
    """The page sets the title as text above the figure, where it can wrap and no toolbar covers it."""

    title: str
    figure: Any


def run_colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def _text(value: object) -> str:
    """Plotly reads tags in labels, and users' text must stay text."""
    return html.escape(str(value), quote=False)


def _in_legend(name: str) -> str:
    """Plotly cuts a name that is wider than its chart, and runs mostly differ at the ends of their names."""
    is_wide = any(unicodedata.east_asian_width(character) in "WF" for character in name)
    width = _LEGEND_CHARACTERS // (1 + is_wide)
    return "<br>".join(_text(name[start : start + width]) for start in range(0, len(name), width))


def _figure(traces: Sequence[Any], x: str, y: str, height: int) -> Any:
    axis = {"automargin": True, "gridcolor": "#e9edf2", "zerolinecolor": "#d7dce3", "title_standoff": 6}
    return go.Figure(list(traces)).update_layout(
        xaxis=axis | {"title_text": x},
        yaxis=axis | {"title_text": y},
        legend={"orientation": "h", "x": 0, "xref": "container", "y": 0, "yref": "container", "yanchor": "bottom"},
        template="none",
        height=height,
        margin={"l": 40, "r": 10, "t": 28, "b": 40},
        font={"family": "system-ui, sans-serif", "color": "#1d2430"},
        hoverlabel={"namelength": -1},
    )


def _with_legend(traces: Sequence[Any], x: str, y: str) -> Any:
    height = 290 + sum(10 + 20 * trace.name.count("<br>") for trace in traces)
    return _figure(traces, x, y, height).update_layout(showlegend=True)


def lines(title: str, x: str, y: str, series: Sequence[Series]) -> Chart:
    traces, points = [], [set(zip(line.x, line.y, strict=True)) for line in series]
    for at, line in enumerate(series):
        # A line that later ones mostly cover, as in runs with one schedule, is wider and so shows beside them.
        covering = sum(len(points[at] & later) > len(points[at]) / 2 for later in points[at + 1 :])
        width = 2 + 2.5 * min(covering, 3)
        traces.append(
            go.Scatter(
                x=list(line.x),
                y=list(line.y),
                name=_in_legend(line.name),
                mode="lines" if len(line.x) > 12 else "lines+markers",
                line={"color": line.colour, "width": width, "dash": _DASHES[line.dash % len(_DASHES)]},
                marker={"color": line.colour, "size": width + 3},
            )
        )
    return Chart(title, _with_legend(traces, x, y))


def bars(title: str, x: str, y: str, order: Sequence[str], series: Sequence[Series]) -> Chart:
    traces = [
        go.Bar(
            x=list(bar.x), y=list(bar.y), name=_in_legend(bar.name), marker_color=bar.colour, hovertext=list(bar.notes)
        )
        for bar in series
    ]
    present = [label for label in order if any(label in bar.x for bar in series)]
    figure = _with_legend(traces, x, y).update_yaxes(rangemode="nonnegative")
    return Chart(title, figure.update_xaxes(type="category", categoryarray=present, showgrid=False, tickfont_size=11))


def heat_map(attention: "Attention") -> Chart:
    x, y = ([_text(f"{n} {token}") for n, token in enumerate(tokens)] for tokens in (attention.keys, attention.queries))
    top = float(np.quantile(attention.weights, 0.995))  # a few sinks such as [SEP] would wash out the rest
    trace = go.Heatmap(
        z=attention.weights.astype(np.float32), x=x, y=y, colorscale="Greys", zmin=0, zmax=top, colorbar_thickness=10
    )
    figure = _figure([trace], "reads", "token", 440).update_xaxes(type="category", showgrid=False)
    return Chart(attention.title, figure.update_yaxes(type="category", autorange="reversed", showgrid=False))

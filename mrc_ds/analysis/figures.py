"""The report's charts, as Plotly figures."""

import html
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import plotly.graph_objects as go

if TYPE_CHECKING:
    from mrc_ds.analysis.insights import Attention

Series = Mapping[str, tuple[Sequence[Any], Sequence[Any]]]


def _text(value: object) -> str:
    """Plotly reads tags in labels, and users' text must stay text."""
    return html.escape(str(value), quote=False)


def _figure(traces: Sequence[Any], title: str, x: str, y: str, height: int = 320) -> Any:
    return go.Figure(list(traces)).update_layout(
        title={"text": _text(title), "font": {"size": 15}},
        xaxis={"title": x, "automargin": True},
        yaxis={"title": y, "automargin": True},
        template="plotly_white",
        height=height,
        margin={"l": 50, "r": 15, "t": 45, "b": 45},
        font={"family": "system-ui, sans-serif"},
    )


def lines(title: str, x: str, y: str, series: Series) -> Any:
    traces = [
        go.Scatter(x=list(xs), y=list(ys), name=_text(name), mode="lines" if len(xs) > 30 else "lines+markers")
        for name, (xs, ys) in series.items()
    ]
    return _figure(traces, title, x, y).update_layout(showlegend=True)


def bars(title: str, x: str, y: str, labels: Sequence[str], series: Mapping[str, Sequence[float]]) -> Any:
    traces = [
        go.Bar(x=[_text(label) for label in labels], y=list(values), name=name) for name, values in series.items()
    ]
    return _figure(traces, title, x, y).update_xaxes(type="category")


def segment_bars(segments: Sequence[str], probabilities: np.ndarray) -> Any:
    labels = [_text(f"{number}. {text[:20]}{'…' * (len(text) > 20)}") for number, text in enumerate(segments)]
    traces = [
        go.Bar(
            y=labels, x=probabilities[:, side].tolist(), name=name, orientation="h", hovertext=[*map(_text, segments)]
        )
        for side, name in enumerate(("starts here", "ends here"))
    ]
    figure = _figure(traces, "In which segment is the answer?", "probability", "", 140 + 26 * len(labels))
    figure.update_layout(legend={"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"})
    return figure.update_yaxes(type="category", autorange="reversed")


def heat_map(attention: "Attention") -> Any:
    x, y = ([_text(f"{n} {token}") for n, token in enumerate(tokens)] for tokens in (attention.keys, attention.queries))
    top = float(np.quantile(attention.weights, 0.995))  # a few sinks such as [SEP] would wash out the rest
    trace = go.Heatmap(z=attention.weights.astype(np.float32), x=x, y=y, colorscale="Blues", zmin=0, zmax=top)
    figure = _figure([trace], attention.title, "reads", "token", 560)
    return figure.update_xaxes(type="category").update_yaxes(type="category", autorange="reversed")

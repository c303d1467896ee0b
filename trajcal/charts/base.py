"""Layout and helpers shared by all charts."""

import html
from collections.abc import Iterable
from typing import Any

import plotly.graph_objects as go


def make_figure(
    traces: Iterable[Any], x_label: str = "", y_label: str = "", title: str = "", height: int = 290, **layout: Any
) -> go.Figure:
    """Create a figure with the shared layout.

    Args:
        traces: Plotly traces.
        x_label: Title of the x axis.
        y_label: Title of the y axis.
        title: Figure title.
        height: Height in pixels.
        **layout: Overrides in Plotly's underscore notation, such as `xaxis_type`.
    """
    base_layout = {
        "height": height,
        "margin": {"l": 10, "r": 10, "t": 38 if title else 10, "b": 10},
        "title": {"text": title, "font": {"size": 15}, "x": 0, "y": 1, "yanchor": "top", "pad": {"t": 10, "l": 2}},
        "legend": {"orientation": "h", "y": 1, "yanchor": "bottom", "x": 0.95, "xanchor": "right"},
        "xaxis": {"title": {"text": x_label}, "automargin": True, "fixedrange": True},
        "yaxis": {"title": {"text": y_label}, "automargin": True, "fixedrange": True},
    }
    return go.Figure(list(traces), base_layout).update_layout(**layout)


def escape_labels(labels: Iterable[object]) -> list[str]:
    """Escape HTML, which Plotly would interpret in labels.

    Args:
        labels: User-supplied names or ids.
    """
    return [html.escape(str(label), quote=False) for label in labels]


def make_discrete_colorscale(colors: list[str]) -> list[tuple[float, str]]:
    """Create a Plotly colour scale of equal solid bands.

    Args:
        colors: One colour for each band.
    """
    return [((i + end) / len(colors), color) for i, color in enumerate(colors) for end in (0, 1)]

"""Charts of present population, travel and census coverage."""

import itertools

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import qualitative

from trajcal.charts.base import escape_labels, make_figure
from trajcal.charts.palette import CLEAN_COLOR, MUTED_COLOR, RAW_COLOR
from trajcal.people.tables import TRAVEL_CLASS_EDGES
from trajcal.people.visitors import MAX_NIGHTS

DIVERGING_COLORS = (CLEAN_COLOR, "#F2F2F2", RAW_COLOR)  # below, at and above the baseline
_INTERVAL_COLOR = "rgba(0,114,178,0.18)"
_TRAVEL_AXES = {
    "trips a day": ("Trips a day", "People"),
    "length in km": ("Straight-line length (km)", "Trips"),
    "duration in minutes": ("Estimated duration (minutes)", "Trips"),
    "departure hour": ("Hour of departure", "Trips"),
}
NON_RESIDENT_LABELS = {
    "commuter": "Commuters",
    "overnight_visitor": "Overnight visitors",
    "day_visitor": "Day visitors",
    "through": "Through traffic",
}
TRAVEL_CAPTIONS = {
    "departure hour": "Trips by hour of departure.",
    "length in km": "Trips by length.",
    "trips a day": "People by number of trips a day.",
}


def plot_day_profile(day: pd.DataFrame, day_name: str, selected_hour: int, title: str) -> go.Figure:
    """Plot one day's present population with its interval and seasonal baseline.

    Args:
        day: `hour`, `people`, the interval `low` and `high`, the baseline `usual`, and the flag `incident`.
        day_name: Legend name of the day.
        selected_hour: Hour to mark with a vertical line.
        title: Figure title.
    """
    hour = day["hour"]
    traces: list[go.Scatter] = []
    for _, run in day.dropna(subset="low").groupby(day["low"].isna().cumsum()):
        outline = {"x": [*run["hour"], *run["hour"][::-1]], "y": [*run["low"], *run["high"][::-1]]}
        style = {"fill": "toself", "fillcolor": _INTERVAL_COLOR, "mode": "none", "hoverinfo": "skip"}
        traces.append(go.Scatter(**outline, **style, name="95% interval", showlegend=not traces))
    hover = "%{y:,.0f}"
    baseline_style = {"color": MUTED_COLOR, "dash": "dash"}
    traces.append(
        go.Scatter(x=hour, y=day["usual"], name="Baseline", mode="lines", line=baseline_style, hovertemplate=hover)
    )
    marker_style = {"mode": "lines+markers", "marker": {"size": 4}}
    traces.append(
        go.Scatter(x=hour, y=day["people"], name=day_name, line_color=CLEAN_COLOR, hovertemplate=hover, **marker_style)
    )
    if len(flagged := day[day["incident"]].dropna(subset="people")):
        marker = {"symbol": "circle-open", "size": 9, "color": RAW_COLOR}
        traces.append(
            go.Scatter(
                x=flagged["hour"], y=flagged["people"], name="Incident", mode="markers", marker=marker, hoverinfo="skip"
            )
        )
    chart = make_figure(
        traces, "Hour", "People", escape_labels([title])[0], 330, hovermode="x unified", yaxis_rangemode="tozero"
    )
    chart.update_layout(xaxis_dtick=3, legend={"y": -0.2, "yanchor": "top", "x": 0, "xanchor": "left"})
    chart.update_layout(
        shapes=[
            {
                "type": "line",
                "x0": selected_hour,
                "x1": selected_hour,
                "y0": 0,
                "y1": 1,
                "yref": "paper",
                "opacity": 0.3,
            }
        ]
    )
    return chart


def plot_travel_distribution(travel: pd.DataFrame, measure: str) -> go.Figure:
    """Plot the distribution of one travel measure with its 95% intervals.

    Args:
        travel: The `travel` table, exact or released.
        measure: A key of `TRAVEL_CLASS_EDGES`.
    """
    edges = TRAVEL_CLASS_EDGES[measure]
    rows = travel[travel["measure"] == measure].set_index("at_least").reindex(edges)
    if measure == "departure hour":
        names = [str(hour) for hour in edges]
    else:
        names = [*(f"{low:g}–{high:g}" for low, high in itertools.pairwise(edges)), f"{edges[-1]:g}+"]
    error_bars = {
        "array": rows["high"] - rows["count"],
        "arrayminus": rows["count"] - rows["low"],
        "thickness": 1,
        "width": 0,
    }
    bars = go.Bar(
        x=names,
        y=rows["count"],
        marker_color=CLEAN_COLOR,
        error_y=error_bars,
        hovertemplate="%{x}: %{y:,.0f}<extra></extra>",
    )
    return make_figure([bars], *_TRAVEL_AXES[measure], height=230, xaxis_type="category")


def plot_visitors(visitors: pd.DataFrame) -> go.Figure:
    """Plot the non-residents of each day, stacked by segment. Days with an incident are hatched.

    Args:
        visitors: The `visitors` table by day, exact or released.
    """
    bars = []
    for (segment, label), color in zip(NON_RESIDENT_LABELS.items(), qualitative.Safe, strict=False):
        rows = visitors[visitors["segment"] == segment]
        marker = {"color": color, "pattern": {"shape": np.where(rows["incident"], "/", "").tolist()}}
        bars.append(go.Bar(x=rows["day"], y=rows["people"], name=label, marker=marker, hovertemplate="%{y:,.0f}"))
    chart = make_figure(bars, "", "People", height=290, barmode="stack", hovermode="x unified")
    return chart.update_layout(legend={"orientation": "h", "y": -0.3, "yanchor": "top", "x": 0, "xanchor": "left"})


def plot_nights(nights: pd.DataFrame) -> go.Figure:
    """Plot the overnight visitors by their number of nights.

    Args:
        nights: The `nights` table, exact or released.
    """
    people = nights.set_index("nights")["people"].reindex(range(1, MAX_NIGHTS + 1))
    names = [*map(str, people.index[:-1]), f"{MAX_NIGHTS}+"]
    bars = go.Bar(x=names, y=people, marker_color=CLEAN_COLOR, hovertemplate="%{x}: %{y:,.0f}<extra></extra>")
    return make_figure([bars], "Nights spent", "Overnight visitors", height=210, xaxis_type="category")


def plot_census_coverage(zones: pd.DataFrame) -> go.Figure:
    """Plot users against residents by zone, with a line at the overall sampling rate.

    Args:
        zones: `block_id`, `residents` and `users`.
    """
    x_range = np.array([0, zones["residents"].max()])
    overall_rate = zones["users"].sum() / zones["residents"].sum()
    reference_line = go.Scatter(
        x=x_range,
        y=x_range * overall_rate,
        mode="lines",
        line={"color": MUTED_COLOR, "dash": "dash"},
        name="Even coverage",
    )
    points = go.Scatter(
        x=zones["residents"],
        y=zones["users"],
        text=escape_labels(zones["block_id"]),
        mode="markers",
        marker_color=CLEAN_COLOR,
        name="Blocks",
        hovertemplate="%{text}<br>Users: %{y:,.0f}<br>Residents: %{x:,.0f}<extra></extra>",
    )
    return make_figure([reference_line, points], "Residents in the census", "Users who live there", height=380)

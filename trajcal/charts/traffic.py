"""Charts and tables of cell traffic and its forecasts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from trajcal.base.formatting import format_count
from trajcal.charts.base import escape_labels, make_figure
from trajcal.charts.palette import (
    CLEAN_COLOR,
    FLAGGED_COLOR,
    GOOD_COLOR,
    MUTED_COLOR,
    RAW_COLOR,
    SEQUENTIAL_COLORS,
    to_rgba,
)
from trajcal.traffic.baseline_names import format_last_week_name
from trajcal.traffic.formatting import format_volume
from trajcal.traffic.metrics import compute_alert_scores

_DARK_TEXT = "#262A34"


def plot_volume_forecast(steps: pd.DataFrame, title: str, unit: str, capacity: float | None = None) -> go.Figure:
    """Plot one cell's forecast with its 80% interval, the baselines and the actual counts.

    Args:
        steps: `predicted`, `low`, `high`, `last_week`, `profile` and `actual`, indexed by local time.
        title: Figure title.
        unit: Title of the y axis.
        capacity: Level of a horizontal line, in the unit of the counts.
    """
    local_times = steps.index.tz_localize(None)
    interval_color = "rgba({},{},{},0.35)".format(*to_rgba(CLEAN_COLOR))
    edge_style = {"mode": "lines", "line": {"width": 0.6, "color": CLEAN_COLOR}, "hoverinfo": "skip"}

    def make_line_trace(column: str, name: str, color: str, width: float, dash: str = "solid") -> go.Scatter:
        style = {"color": color, "width": width, "dash": dash}
        mode = "lines" if len(steps) > 8 else "lines+markers"
        return go.Scatter(x=local_times, y=steps[column], name=name, mode=mode, line=style, yhoverformat=",.4~r")

    traces = [
        go.Scatter(x=local_times, y=steps["high"], showlegend=False, **edge_style),
        go.Scatter(
            x=local_times, y=steps["low"], name="80% interval", fill="tonexty", fillcolor=interval_color, **edge_style
        ),
        make_line_trace("last_week", "Last week", MUTED_COLOR, 1.2, "dot"),
        make_line_trace("profile", "Seasonal baseline", MUTED_COLOR, 1.2),
        make_line_trace("predicted", "Forecast", CLEAN_COLOR, 2.4),
        make_line_trace("actual", "Actual", RAW_COLOR, 2),
    ]
    traces = [trace for trace in traces if pd.notna(trace.y).any()]
    chart = make_figure(
        traces, "", unit, escape_labels([title])[0], 400, hovermode="x unified", yaxis_rangemode="tozero"
    )
    chart.update_layout(legend={"y": -0.16, "yanchor": "top", "x": 0, "xanchor": "left", "traceorder": "reversed"})
    if capacity is not None:
        chart.add_hline(
            capacity, line={"color": FLAGGED_COLOR, "width": 1.5, "dash": "dash"}, annotation_text="Capacity"
        )
    return chart


def describe_forecast_errors(summary: Mapping[str, Any]) -> str:
    """Describe the day-ahead error, the last-week baseline's error and the interval coverage.

    Args:
        summary: Summary of the volumes artifact.
    """
    return (
        f"On {format_count(summary['test_days'], 'test day')}, day-ahead forecasts had an error of "
        f"{summary['error_pct']:.1f}%, and {format_last_week_name(summary)} one of "
        f"{summary['last_week']['error_pct']:.1f}%. "
        f"The 80% interval contained {summary['within_interval_pct']:.0f}% of the counts."
    )


def format_time_ranges(table: pd.DataFrame) -> pd.Series:
    """Format each row's time range as "HH:MM–HH:MM".

    Args:
        table: Local times `start` and `end`. An end at midnight becomes 24:00.
    """
    return table["start"].dt.strftime("%H:%M") + "–" + table["end"].dt.strftime("%H:%M").replace("00:00", "24:00")


def build_risks_table(risks: pd.DataFrame) -> pd.DataFrame:
    """Build the display table of the cells that have a capacity.

    Args:
        risks: The `alerts` table, whose row order is kept.
    """
    ranked = risks[risks["chance"].notna()]
    return pd.DataFrame(
        {
            "Cell": ranked["cell_id"],
            "Probability": 100 * ranked["chance"],
            "Alert": np.where(ranked["alert"], "Yes", ""),
            "When": format_time_ranges(ranked).where(ranked["chance"] >= 0.01, ""),
            "Capacity": ranked["capacity"].map(format_volume),
            "Forecast peak": ranked["predicted_peak"].map(format_volume),
        }
    )


def plot_precision_recall(curve: pd.DataFrame, points: pd.DataFrame) -> go.Figure:
    """Plot the alerts' precision against their recall at every threshold, with the chosen one and the baselines.

    Args:
        curve: `threshold`, `hits`, `misses` and `false_alarms`, by ascending threshold.
        points: The same counts for up to three labelled `method`s.
    """

    def make_trace(outcomes: pd.DataFrame, **style: Any) -> go.Scatter:
        scores = pd.DataFrame(map(compute_alert_scores, outcomes.to_dict("records")))
        return go.Scatter(x=scores["recall"], y=scores["precision"], xhoverformat=".0f", yhoverformat=".0f", **style)

    thresholds = curve["threshold"].map("from {:.0%}".format)
    traces = [make_trace(curve, name="Other thresholds", mode="lines", text=thresholds, line_color=CLEAN_COLOR)]
    markers = zip((CLEAN_COLOR, RAW_COLOR, MUTED_COLOR), ("circle", "diamond", "square"), strict=True)
    traces += [
        make_trace(rows, name=name, mode="markers", marker={"color": color, "symbol": symbol, "size": 12})
        for (name, rows), (color, symbol) in zip(points.groupby("method", sort=False), markers, strict=False)
    ]
    return make_figure(traces, "Recall, %", "Precision, %", height=360, xaxis_range=[-3, 103], yaxis_range=[-3, 103])


def plot_traffic_series(
    times: pd.DatetimeIndex, values: np.ndarray, mean: np.ndarray, standardized: np.ndarray, edges: Sequence[float]
) -> list[go.Figure]:
    """Plot a cell's raw series and its standardised series with the class edges (the paper's Figure 2).

    Args:
        times: Local time of each step.
        values: [step], counts.
        mean: [step], seasonal baseline.
        standardized: [step], relative deviation from `mean`.
        edges: Class boundaries, in the unit of `standardized`.
    """
    local_times = times.tz_localize(None)
    counts = [
        go.Scatter(x=local_times, y=values, name="Count", line={"color": RAW_COLOR, "width": 1.2}),
        go.Scatter(x=local_times, y=mean, name="Seasonal baseline", line={"color": MUTED_COLOR, "width": 1.2}),
    ]
    finite = np.where(np.isinf(standardized), np.nan, standardized)
    standardized_chart = make_figure(
        [go.Scatter(x=local_times, y=finite, line={"color": CLEAN_COLOR, "width": 1.2})],
        y_label="Deviation from the baseline",
        title="Standardised, with the class edges",
        yaxis_tickformat="+.0%",
    )
    for edge in edges:
        standardized_chart.add_hline(edge, line={"color": MUTED_COLOR, "width": 1, "dash": "dot"})
    return [make_figure(counts, y_label="Count", title="Raw"), standardized_chart]


def plot_confusion_matrix(matrix: np.ndarray, class_names: Sequence[str], title: str, *, as_shares: bool) -> go.Figure:
    """Plot a confusion matrix with square markers, which emit click events where a heat map does not.

    Args:
        matrix: [true class, predicted class], counts.
        class_names: Axis labels.
        title: Figure title.
        as_shares: Label the entries with row shares instead of counts.
    """
    shares = (matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)).ravel()
    actual, predicted = np.indices(matrix.shape).reshape(2, -1)
    squares = go.Scatter(
        x=predicted,
        y=actual,
        mode="markers+text",
        marker={
            "symbol": "square",
            "size": 230 / len(matrix),
            "color": shares,
            "colorscale": list(SEQUENTIAL_COLORS),
            "cmin": 0,
            "cmax": 1,
        },
        text=[f"{share:.0%}" for share in shares] if as_shares else [f"{count:,}" for count in matrix.ravel()],
        textfont={"color": np.where(shares > 0.55, "white", _DARK_TEXT), "size": 11},
        unselected={"marker": {"opacity": 0.75}, "textfont": {"color": _DARK_TEXT}},
        hoverinfo="none",
    )
    axis = {"tickvals": list(range(len(class_names))), "showgrid": False, "zeroline": False, "constrain": "domain"}
    axis_range = [-0.5, len(matrix) - 0.5]
    return make_figure(
        [squares],
        "Forecast class",
        "True class",
        title,
        370,
        xaxis=axis
        | {"range": axis_range, "ticktext": [name.replace(" ", "<br>") for name in class_names], "tickangle": 0},
        yaxis=axis | {"range": axis_range[::-1], "ticktext": list(class_names), "scaleanchor": "x"},
    )


def plot_predictability_bounds(cells: pd.DataFrame) -> go.Figure:
    """Plot plug-in predictability bounds (the paper's Figure 3) beside held-out estimates.

    Args:
        cells: One row for each cell and conditioning `kind`, with `bound` and `held_out_bound` from 0 to 1.
    """
    boxes = [
        go.Box(x=cells["kind"].str.capitalize(), y=100 * cells[column], name=name, marker_color=color, boxpoints=False)
        for column, name, color in (
            ("bound", "Plug-in, as in the paper", RAW_COLOR),
            ("held_out_bound", "Held-out", CLEAN_COLOR),
        )
    ]
    return make_figure(boxes, "Inputs to the forecast", "Highest possible accuracy %", height=380, boxmode="group")


def plot_rule_effects(effects: pd.DataFrame, target_class: str, reference_class: str) -> go.Figure:
    """Plot the factor by which each rule multiplies the odds of one class against another.

    Args:
        effects: `effect` in log odds, the label `reason`, and the formula `rule`, which is shown on hover.
        target_class: Name of the class that positive effects favour.
        reference_class: Name of the class that negative effects favour.
    """
    effect = effects["effect"].to_numpy()
    factors = np.exp(np.abs(effect).clip(max=10))
    bars = go.Bar(
        y=np.arange(len(effects)),
        x=effect,
        orientation="h",
        marker_color=np.where(effect > 0, GOOD_COLOR, FLAGGED_COLOR),
        text=[f"× {factor:,.1f}" for factor in factors],
        textposition="outside",
        cliponaxis=False,
        hovertext=escape_labels(effects["rule"]),
        hoverinfo="text",
    )
    axis_limit = 1.3 * np.abs(effect).max(initial=0.1)
    return make_figure(
        [bars],
        f"← odds for {reference_class}   ·   odds for {target_class} →",
        height=80 + 32 * len(effects),
        xaxis={"range": [-axis_limit, axis_limit], "showticklabels": False, "zeroline": True},
        yaxis={
            "autorange": "reversed",
            "tickvals": np.arange(len(effects)),
            "ticktext": escape_labels(effects["reason"]),
        },
    )

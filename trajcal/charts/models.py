"""Charts of training and of next-place accuracy."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from trajcal.base.formatting import format_count
from trajcal.charts.base import escape_labels, make_figure
from trajcal.charts.palette import CATEGORICAL_COLORS, CLEAN_COLOR, MUTED_COLOR, interpolate_colors

VIEW_DESCRIPTIONS = {
    "all": "Many of these targets repeat the current block, so predicting no move scores well.",
    "moves": "The current block is removed from every model's ranking.",
    "trusted": "These are the moves between two blocks that the user's records never oscillate between.",
}
_MAX_LABEL_LENGTH = 30  # characters per line of an axis label
_HELD_OUT_COLUMNS = {
    "method": "Method",
    "top1": "Right block %",
    "geo_bleu": "GEO-BLEU",
    "dtw_km": "DTW, km a day",
    "people_error_pct": "Error of people per block and hour %",
}


def assign_method_colors(names: list[str]) -> dict[str, str]:
    """Assign a distinct colour to each method. Beyond the palette, hues repeat, alternately darker and lighter.

    Args:
        names: Method names.
    """
    colors = {}
    for i, name in enumerate(names):
        cycle, hue = divmod(i, len(CATEGORICAL_COLORS))
        blend_color = "#000000" if cycle % 2 else "#FFFFFF"
        blend_weight = 0.5 / ((cycle + 1) // 2) if cycle else 0.0
        colors[name] = interpolate_colors(np.array([blend_weight]), (CATEGORICAL_COLORS[hue], blend_color))[0]
    return colors


def plot_loss_curve(curve: pd.DataFrame, title: str = "") -> go.Figure:
    """Plot training and validation loss.

    Args:
        curve: `round` or `step`, with `loss`, `valid_loss` or both.
        title: Figure title.
    """
    x_column = "round" if "round" in curve else "step"
    lines = [
        go.Scatter(
            x=curve[x_column], y=curve[column], name=name, mode="lines+markers", marker={"color": color, "size": 5}
        )
        for column, name, color in (("loss", "Training", MUTED_COLOR), ("valid_loss", "Validation", CLEAN_COLOR))
        if column in curve
    ]
    return make_figure(
        lines,
        x_column.title(),
        "Loss",
        escape_labels([title])[0],
        260,
        showlegend=True,
        xaxis_dtick=len(curve) // 15 + 1 if x_column == "round" else None,
    )


def plot_validation_curves(curves: Mapping[str, pd.DataFrame], colors: Mapping[str, str]) -> go.Figure:
    """Overlay the loss curves of several runs, with validation loss solid and training loss dotted.

    Args:
        curves: `round`, `loss` and `valid_loss`, by run label.
        colors: Colour by run label.
    """
    lines = [
        go.Scatter(
            x=curve["round"],
            y=curve[column],
            name=escape_labels([label])[0],
            mode=mode,
            line={"color": colors[label], "dash": dash, "width": width},
            hoverlabel_namelength=-1,
        )
        for label, curve in curves.items()
        for column, mode, dash, width in (("loss", "lines", "dot", 1), ("valid_loss", "lines+markers", "solid", 2))
    ]
    title = "Validation loss (solid) and training loss (dotted)"
    tick_step = max(map(len, curves.values())) // 15 + 1
    return make_figure(lines, "Round", "Loss", title, 360, showlegend=False, xaxis_dtick=tick_step)


def plot_metric_intervals(
    names: pd.Series, table: pd.DataFrame, metric: str, x_label: str, colors: Mapping[str, str]
) -> go.Figure:
    """Plot one bar for each method, highest first, with its interval.

    Args:
        names: Method name of each row of `table`.
        table: The columns `metric`, `{metric}_low` and `{metric}_high`.
        metric: Column to plot.
        x_label: Title of the x axis.
        colors: Colour by method name.
    """
    order = np.argsort(table[metric].to_numpy(), kind="stable")
    names = names.iloc[order]
    table = table.iloc[order]
    whiskers = {
        "array": table[f"{metric}_high"] - table[metric],
        "arrayminus": table[metric] - table[f"{metric}_low"],
    }
    bars = go.Bar(
        y=escape_labels(names), x=table[metric], orientation="h", marker_color=[colors[name] for name in names]
    )
    label_lines = [textwrap.wrap(name, _MAX_LABEL_LENGTH) for name in names]
    row_height = max(28, 15 * max(map(len, label_lines)) + 4)
    return make_figure(
        [bars.update(error_x=whiskers | {"thickness": 1.2, "color": MUTED_COLOR})],
        x_label,
        height=max(70 + row_height * len(table), 150),
        yaxis_type="category",
        yaxis_tickvals=bars.y,
        yaxis_ticktext=["<br>".join(escape_labels(lines)) for lines in label_lines],
    )


def plot_method_lines(
    table: pd.DataFrame, x_label: str, y_label: str, title: str, colors: Mapping[str, str]
) -> go.Figure:
    """Plot one line for each method.

    Args:
        table: One column for each method, indexed by the x values.
        x_label: Title of the x axis.
        y_label: Title of the y axis.
        title: Figure title.
        colors: Colour by method name.
    """
    lines = [
        go.Scatter(x=table.index, y=table[name], name=escape_labels([name])[0], line_color=colors[name], mode="lines")
        for name in table
    ]
    return make_figure(lines, x_label, y_label, title, showlegend=False)


def plot_accuracy_by_group(table: pd.DataFrame, x_label: str, title: str, colors: Mapping[str, str]) -> go.Figure:
    """Plot top-1 accuracy as grouped bars.

    Args:
        table: Percentages, with one column for each method and one row for each group.
        x_label: Title of the x axis.
        title: Figure title.
        colors: Colour by method name.
    """
    bars = [
        go.Bar(x=table.index, y=table[name], name=escape_labels([name])[0], marker_color=colors[name]) for name in table
    ]
    return make_figure(bars, x_label, "Top@1 %", title, showlegend=False, xaxis_type="category")


def plot_accuracy_against_time(table: pd.DataFrame, colors: Mapping[str, str]) -> go.Figure:
    """Plot top-1 accuracy against training time.

    Args:
        table: `method`, `training_s` and `top1` in percent.
        colors: Colour by method name.
    """
    marker = {"size": 12, "color": [colors[name] for name in table["method"]]}
    points = go.Scatter(
        x=table["training_s"], y=table["top1"], mode="markers", marker=marker, text=escape_labels(table["method"])
    )
    return make_figure([points], "Training time (s)", "Top@1 %", "Accuracy against training time")


def build_held_out_table(summary: Mapping[str, Any]) -> pd.DataFrame:
    """Build the table of a multi-step forecast's and its baselines' metrics on held-out days.

    Args:
        summary: Summary of a `predict` artifact that has `held_out`.
    """
    table = pd.DataFrame(summary["held_out"], columns=list(_HELD_OUT_COLUMNS)).dropna(axis="columns")
    for name in table.columns.drop("method"):
        table[name] = table[name].map("{:.3f}".format if name == "geo_bleu" else "{:.1f}".format)
    return table.rename(columns=_HELD_OUT_COLUMNS)


def describe_held_out_table(summary: Mapping[str, Any]) -> str:
    """Return the caption of `build_held_out_table`.

    Args:
        summary: Summary of a `predict` artifact that has `held_out`.
    """
    days = "day" if summary["held_out_days"] == 1 else f"{summary['held_out_days']} days"
    return (
        f"The last {days} at the time of the fit, forecast from the days before, "
        f"for {format_count(summary['held_out_users'], 'user')}. The error of people is a root mean square."
    )


def plot_expected_people(hourly_people: pd.Series, title: str) -> go.Figure:
    """Plot the expected people in one block over a forecast's hours.

    Args:
        hourly_people: Values indexed by time-zone-aware local time.
        title: Figure title.
    """
    line = go.Scatter(
        x=hourly_people.index.tz_localize(None),
        y=hourly_people,
        mode="lines",
        line_color=CLEAN_COLOR,
        hovertemplate="%{y:.1f}<extra></extra>",
    )
    return make_figure([line], "", "Expected people", escape_labels([title])[0], 240, yaxis_rangemode="tozero")

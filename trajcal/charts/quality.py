"""Charts of noise, scores, selection and review."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from trajcal.base.formatting import format_count
from trajcal.charts.base import make_figure
from trajcal.charts.palette import CATEGORICAL_COLORS, CLEAN_COLOR, FLAGGED_COLOR, GOOD_COLOR, MUTED_COLOR
from trajcal.quality.selection import PLACE_TYPES

BIN_COUNT = 25


def assign_bins(values: np.ndarray, bin_count: int = BIN_COUNT) -> np.ndarray:
    """Return each value's index among equal-width bins of [0, 1]; -1 for NaN.

    Args:
        values: Values from 0 to 1.
        bin_count: Number of bins.
    """
    return np.where(np.isnan(values), -1, np.minimum(values * bin_count, bin_count - 1)).astype(int)


def compute_histogram(values: Any) -> np.ndarray:
    """Count values in `BIN_COUNT` equal-width bins of [0, 1].

    Args:
        values: Array-like of one share or score for each user. NaN is ignored.
    """
    return np.bincount(assign_bins(np.asarray(values, float)) + 1, minlength=BIN_COUNT + 1)[1:]


def plot_user_histogram(
    counts: np.ndarray,
    x_label: str,
    title: str = "",
    thresholds: tuple[float, float] | None = None,
    color: str = FLAGGED_COLOR,
) -> go.Figure:
    """Plot a histogram of users over [0, 1].

    Args:
        counts: [bin], user counts; NaN for a suppressed bin.
        x_label: Title of the x axis.
        title: Figure title.
        thresholds: Low and high threshold, drawn as lines, which also set the bars' colours.
        color: Colour of the bars without `thresholds`.
    """
    bin_centers = (np.arange(len(counts)) + 0.5) / len(counts)
    colors = (
        np.select([bin_centers < thresholds[0], bin_centers > thresholds[1]], [FLAGGED_COLOR, GOOD_COLOR], MUTED_COLOR)
        if thresholds
        else color
    )
    bars = go.Bar(
        x=bin_centers,
        y=counts,
        width=0.92 / len(counts),
        marker_color=colors,
        hovertemplate="Users: %{y:,}<extra></extra>",
    )
    lines = [
        {
            "type": "line",
            "x0": threshold,
            "x1": threshold,
            "yref": "paper",
            "y0": 0,
            "y1": 1,
            "line": {"dash": "dot", "color": MUTED_COLOR},
        }
        for threshold in thresholds or ()
    ]
    return make_figure([bars], x_label, "Users", title, shapes=lines, xaxis_range=[0, 1])


def plot_score_correlation(sample: pd.DataFrame, column: str, x_label: str, correlation: float) -> go.Figure:
    """Plot users' quality scores against another variable.

    Args:
        sample: One row for each user, with `score` and `column`.
        column: Column for the x axis.
        x_label: Title of the x axis.
        correlation: Rank correlation for the title; NaN if a variable is constant.
    """
    points = go.Scatter(
        x=sample[column],
        y=sample["score"],
        mode="markers",
        marker={"size": 4, "color": CLEAN_COLOR, "opacity": 0.5},
        hoverinfo="skip",
    )
    title = "no variance" if np.isnan(correlation) else f"rank correlation {correlation:+z.2f}"
    return make_figure([points], x_label, "Score", title.capitalize(), height=240)


def plot_daily_share(shares: pd.Series, y_label: str) -> go.Figure:
    """Plot a share by day.

    Args:
        shares: Values from 0 to 1, indexed by date.
        y_label: Title of the y axis.
    """
    line = go.Scatter(x=shares.index, y=shares, mode="lines+markers", line_color=CLEAN_COLOR)
    return make_figure([line], "", y_label, "By day", yaxis_range=[0, 1.02], xaxis_tickformat="%a %d %b")


def plot_selection_funnel(stages: Sequence[Mapping[str, Any]]) -> go.Figure:
    """Plot the user-days that remain after each condition of the strict filter.

    Args:
        stages: The selection summary's `funnel`: `stage`, `users` and `days`.
    """
    table = pd.DataFrame(stages)
    text = [f"{format_count(stage['users'], 'user')}, {format_count(stage['days'], 'user-day')}" for stage in stages]
    bars = go.Bar(
        y=table["stage"].str.capitalize(), x=table["days"], orientation="h", text=text, marker_color=CLEAN_COLOR
    )
    return make_figure([bars], "User-days left", "", "Remaining after each condition", yaxis_autorange="reversed")


def describe_selection_funnel(selection: Mapping[str, Any]) -> str:
    """Return the caption of `plot_selection_funnel`.

    Args:
        selection: Summary of the selection artifact.
    """
    initial_users = format_count(selection["funnel"][0]["users"], "user")
    return f"The strict filter keeps {selection['users']:,} of {initial_users} on the test days."


def describe_mode_shift(selection: Mapping[str, Any]) -> str:
    """Return the caption of `plot_mode_shares`.

    Args:
        selection: Summary of the selection artifact.
    """
    return (
        f"To match all users' distribution of temporal modes, {selection['mode_shift']:.0%} of the selected users "
        "would have to change mode."
    )


def plot_mode_shares(shares: dict[str, list[float]]) -> go.Figure:
    """Plot the distribution of temporal modes before and after selection.

    Args:
        shares: Share of each mode, for all users and then for the selected users.
    """
    bars = [
        go.Bar(
            x=[f"Mode {i + 1}" for i in range(len(values))],
            y=100 * np.array(values),
            name=f"{name.title()} users",
            marker_color=color,
        )
        for (name, values), color in zip(shares.items(), (MUTED_COLOR, GOOD_COLOR), strict=True)
    ]
    return make_figure(bars, "", "% of users", "Temporal modes before and after selection")


def plot_mode_profile(centers: pd.DataFrame, mode: int) -> go.Figure:
    """Plot one temporal mode's shares of home, work and other places by hour.

    Args:
        centers: Cluster centres, as `mode`, `hour`, `where` and `share`.
        mode: Mode index, from 0.
    """
    mode_rows = centers[centers["mode"] == mode]
    bars = [
        go.Bar(x=rows["hour"], y=rows["share"], marker={"color": color, "line_width": 0}, name=location_type)
        for location_type, color in zip(PLACE_TYPES, MODE_LEGEND.values(), strict=True)
        for rows in [mode_rows[mode_rows["where"] == location_type]]
    ]
    return make_figure(
        bars, "Hour", "", f"Mode {mode + 1}", 180, barmode="stack", bargap=0, showlegend=False, yaxis_visible=False
    )


MODE_LEGEND = {"At home": CATEGORICAL_COLORS[0], "At work": CATEGORICAL_COLORS[1], "Elsewhere": MUTED_COLOR}


def build_review_table(results: Mapping[str, Any]) -> pd.DataFrame:
    """Build the table of ratings by sample group (the paper's Tables 2 and 5).

    Args:
        results: Output of `review_results`.
    """
    names = {"group": "Samples", "ratings": "Ratings", "average": "Average"} | {
        f"ratio_{r}": f"{r}-ratio" for r in range(3)
    }
    return pd.DataFrame(results["groups"]).rename(columns=names)


def describe_agreement(results: Mapping[str, Any]) -> str:
    """Describe Fleiss' kappa with its 95% interval, or why it is undefined.

    Args:
        results: Output of `review_results`.
    """
    agreement = results["agreement"]
    if agreement["kappa"] is None:
        return "Fleiss' kappa needs items that two or more reviewers have rated, with some variety in the ratings."
    interval = f"95% interval {agreement['low']:.2f} to {agreement['high']:.2f}"
    return f"Fleiss' kappa is {agreement['kappa']:.2f} ({interval}), over {format_count(agreement['items'], 'item')}."

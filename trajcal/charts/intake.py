"""Text, tables and charts of the intake report."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from trajcal.base.formatting import format_count
from trajcal.charts.base import escape_labels, make_figure
from trajcal.charts.palette import CATEGORICAL_COLORS, MUTED_COLOR, RAW_COLOR
from trajcal.charts.report_figure import ReportFigure
from trajcal.ingest.intake import MACHINE_LABELS
from trajcal.ingest.steps import RecordsSummary
from trajcal.ingest.steps.intake import describe_data_issues
from trajcal.study import Artifact, Study

_HOUR = pd.Timedelta(hours=1)
_DAY = pd.Timedelta(days=1)
_MAX_DAY_TICKS = 10
_USERS_AXIS = {
    "overlaying": "y",
    "side": "right",
    "rangemode": "tozero",
    "showgrid": False,
    "tickmode": "auto",
    "automargin": True,
    "title": {"text": "Users"},
}


def iter_intake_report(
    study: Study, records: Artifact[RecordsSummary], block_count: int | None
) -> Iterator[str | ReportFigure]:
    """Yield the paragraphs and figures of the intake report for the operator. None has counts by location.

    Args:
        study: Study that the records belong to.
        records: Records artifact.
        block_count: Number of blocks, or None if the study has none.
    """
    summary = records.summary
    yield describe_import(summary, study.timezone)
    issues = [_replace_file_names(issue, summary) for issue in describe_data_issues(study, records)]
    yield from issues or ["No data quality issues were found."]
    yield ReportFigure(
        build_files_table(summary).drop(columns="Name"),
        "Each row of each file was either accepted or rejected for the cause shown. Files are numbered in the order of "
        "import, because a name can be a user's id.",
    )
    yield ReportFigure(build_dataset_table(summary, block_count), "Summary of the data set.")
    yield ReportFigure(
        plot_hourly_records(records.read_frame("hours"), study.timezone),
        "Records and users in each hour.",
    )
    yield ReportFigure(
        plot_daily_records(records.read_frame("days")), "Records and users on each day that was delivered."
    )
    yield ReportFigure(
        plot_record_gaps(records.read_frame("gaps")), "Time between records. A trip can go unobserved in a long gap."
    )
    if summary["machine_like_users"]:
        yield ReportFigure(
            build_machines_table(records.read_frame("activity")),
            "Devices classified as machines. Their records are kept.",
        )


def _replace_file_names(message: str, summary: RecordsSummary) -> str:
    """Replace each source's name by its number in the table of files, because a name can be a user's id."""
    numbers = {file["file"]: number for number, file in enumerate(summary["files"], 1) if file["file"] in message}
    if not numbers:
        return message
    names = "|".join(map(re.escape, sorted(numbers, key=len, reverse=True)))
    return re.sub(rf"(?<!\w)({names})(?!\w)", lambda match: f"file {numbers[match[0]]}", message)


def describe_import(summary: RecordsSummary, timezone: str) -> str:
    """Describe the accepted rows, users and period in two sentences.

    Args:
        summary: Summary of the records artifact.
        timezone: Name of the study's time zone.
    """
    period = (
        f"from {summary['first_day']} to {summary['last_day']}" if summary["days"] > 1 else f"on {summary['first_day']}"
    )
    return (
        f"The study accepted {summary['accepted']:,} of {format_count(summary['read'], 'row')}, of "
        f"{format_count(summary['users'], 'user')} {period}. Dates and times are in {timezone}."
    )


def build_dataset_table(summary: RecordsSummary, block_count: int | None) -> pd.DataFrame:
    """Build the table of data set statistics (the paper's Table 1).

    Args:
        summary: Summary of the records artifact.
        block_count: Number of blocks, or None to omit that row.
    """
    rows = {"Duration": f"{summary['first_day']} to {summary['last_day']}", "Days with data": str(summary["days"])}
    counts = {"Users": summary["users"], "Records": summary["accepted"], "Street blocks": block_count}
    if summary["visits"]:
        counts["Places"] = summary["sites"]
    else:
        counts |= {"Towers": summary["towers"], "Sites": summary["sites"]}
    counts |= {
        "Tower rows without an id or position": summary["tower_rows_skipped"],
        "Records in an hour repeated by a clock change": summary["repeated_hour"],
        "Records in an hour skipped by a clock change": summary["skipped_hour"],
    }
    rows |= {name: f"{count:,}" for name, count in counts.items() if count}
    events = pd.Series(summary["events"]).drop("", errors="ignore").nlargest(8)
    rows |= {f"Share of {name} records": f"{count / summary['accepted']:.2%}" for name, count in events.items()}
    return pd.DataFrame(rows.items(), columns=["Measure", "Value"])


def build_files_table(summary: RecordsSummary) -> pd.DataFrame:
    """Build the table of rows read, accepted and rejected by cause for each file.

    Args:
        summary: Summary of the records artifact.
    """
    rows = [
        {"File": number, "Name": file["file"], "Read": file["read"], "Accepted": file["accepted"]}
        | {f"Rejected: {cause}": file["rejected"].get(cause, 0) for cause in summary["rejected"]}
        for number, file in enumerate(summary["files"], 1)
    ]
    return pd.DataFrame(rows)


def build_machines_table(activity: pd.DataFrame) -> pd.DataFrame:
    """Build the table of devices and records for each machine indicator.

    Args:
        activity: The records artifact's table `activity`.
    """
    totals = activity[activity["machine"] > 0].groupby("machine")["records"].agg(["size", "sum"])
    return pd.DataFrame(
        {"Indicator": [MACHINE_LABELS[i] for i in totals.index], "Devices": totals["size"], "Records": totals["sum"]}
    )


def plot_record_gaps(gaps: pd.DataFrame) -> go.Figure:
    """Plot the histogram of the time between a user's consecutive records.

    Args:
        gaps: Each bin's lower edge `from_s`, in seconds, and its count `gaps`.
    """
    labels = [*(f"< {_format_seconds(seconds)}" for seconds in gaps["from_s"][1:]), "longer"]
    shares = 100 * gaps["gaps"] / max(gaps["gaps"].sum(), 1)
    bars = go.Bar(x=labels, y=shares, marker_color=RAW_COLOR)
    return make_figure([bars], "Time since the user's last record", "% of records", "Gaps between records")


def _format_seconds(seconds: int) -> str:
    if seconds < 60:
        return f"{seconds} s"
    return f"{seconds // 60} min" if seconds < 3_600 else f"{seconds // 3_600} h"


def plot_event_shares(events: dict[str, int]) -> go.Figure:
    """Plot the shares of the ten most frequent event types.

    Args:
        events: Record count by event type.
    """
    shares = (100 * pd.Series(events).sort_values() / sum(events.values())).tail(10)
    names = escape_labels(name or "not given" for name in shares.index)
    bars = go.Bar(
        y=names, x=shares, orientation="h", marker_color=RAW_COLOR, text=[f"{share:.1f}%" for share in shares]
    )
    return make_figure([bars], "% of records", "", "Event types", yaxis_type="category")


def plot_hourly_records(hours: pd.DataFrame, timezone: str) -> go.Figure:
    """Plot records and users by hour. Lines are interrupted on days without records.

    Args:
        hours: The records artifact's table `hours`.
        timezone: Time zone name for the axis title.
    """
    hours = hours[hours["records"].groupby(hours["time"].dt.date).transform("sum") > 0]
    breaks = hours[["time"]][hours["time"].diff() > _HOUR] - _HOUR
    points = pd.concat([hours, breaks]).sort_values("time")
    times = points["time"].dt.tz_localize(None)
    mode = "lines" if len(hours) > 48 else "lines+markers"
    traces = [
        go.Scatter(x=times, y=points["records"], name="Records", marker_color=RAW_COLOR, mode=mode),
        go.Scatter(x=times, y=points["users"], name="Users", marker_color=CATEGORICAL_COLORS[0], yaxis="y2", mode=mode),
    ]
    x_range = [times.min() - _HOUR, times.max() + _HOUR]
    layout: dict[str, Any] = {"yaxis2": _USERS_AXIS, "yaxis_rangemode": "tozero", "xaxis_range": x_range}
    return make_figure(traces, f"Time in {timezone}", "Records", "Per hour", **layout)


def plot_daily_records(days: pd.DataFrame) -> go.Figure:
    """Plot records and users by day.

    Args:
        days: The records artifact's table `days`.
    """
    times = pd.DatetimeIndex(days["day"].to_numpy().astype("M8[D]"))
    day_ms = _DAY.total_seconds() * 1_000
    traces = [
        go.Bar(x=times, y=days["records"], name="Records", marker_color=RAW_COLOR, width=0.8 * day_ms),
        go.Scatter(
            x=times, y=days["users"], name="Users", marker_color=CATEGORICAL_COLORS[0], yaxis="y2", mode="markers"
        ),
    ]
    layout: dict[str, Any] = {
        "yaxis2": _USERS_AXIS,
        "yaxis_rangemode": "tozero",
        "xaxis_range": [times[0] - _DAY, times[-1] + _DAY],
    }
    if times[-1] - times[0] < _MAX_DAY_TICKS * _DAY:
        layout |= {"xaxis_tickvals": times, "xaxis_tickformat": "%a %d %b"}
    return make_figure(traces, "", "Records", "Per day", **layout)


def plot_diurnal_profile(hourly_counts: np.ndarray, timezone: str) -> go.Figure:
    """Plot the share of records by local hour, shading the night hours, in which few are expected.

    Args:
        hourly_counts: [24], record counts.
        timezone: Time zone name for the axis title.
    """
    bars = go.Bar(
        x=np.arange(24) + 0.5,
        y=100 * hourly_counts / max(hourly_counts.sum(), 1),
        marker_color=RAW_COLOR,
        hoverinfo="y",
    )
    ticks = np.arange(0, 25, 3)
    layout = {"xaxis_tickvals": ticks, "xaxis_ticktext": [f"{hour:02d}:00" for hour in ticks], "xaxis_range": [0, 24]}
    chart = make_figure([bars], f"Time of day in {timezone}", "% of records", "Over the day", height=480, **layout)
    return chart.add_vrect(
        1, 6, fillcolor=MUTED_COLOR, opacity=0.15, line_width=0, layer="below", annotation_text="usually quiet"
    )

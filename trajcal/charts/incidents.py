"""The calendar of incidents."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from trajcal.base.clock import DAY_US, HOUR_US, to_date, to_wall_time
from trajcal.charts.base import make_figure
from trajcal.charts.palette import CATEGORICAL_COLORS, FLAGGED_COLOR, GOOD_COLOR, RAW_COLOR
from trajcal.incidents.descriptions import KIND_LABELS, describe_loss, format_span
from trajcal.incidents.schedule import (
    MISSING_USERS,
    NO_DELIVERY,
    OUTAGE,
    PARTIAL_DELIVERY,
    UNKNOWN_TOWERS,
    Incident,
    IncidentSchedule,
)

KIND_COLORS = {
    NO_DELIVERY: FLAGGED_COLOR,
    PARTIAL_DELIVERY: CATEGORICAL_COLORS[4],
    MISSING_USERS: CATEGORICAL_COLORS[0],
    OUTAGE: RAW_COLOR,
    UNKNOWN_TOWERS: GOOD_COLOR,
}
_RECORD_COLORS = ("rgba(140,150,160,0.04)", "rgba(140,150,160,0.65)")  # translucent, for both themes
_MAX_DAY_TICKS = 24


def plot_incident_calendar(hours: pd.DataFrame, schedule: IncidentSchedule, timezone: str) -> go.Figure:
    """Plot a column for each day and a row for each hour, shaded by records, with a bar over each incident.

    Consecutive days without records share one column.

    Args:
        hours: The records artifact's table `hours`.
        schedule: The incidents in force.
        timezone: The study's time zone.
    """
    hours = hours[hours["records"] > 0]
    day, hour = np.divmod(to_wall_time(hours["time"].array.as_unit("us").asi8, timezone) // HOUR_US, 24)
    first_days = np.union1d(day, day[day < day.max()] + 1)  # of each column
    day_counts = np.diff(first_days, append=first_days[-1] + 1)
    labels = [
        f"{to_date(first_day):%a %d %b}" if day_count == 1 else f"{day_count} days"
        for first_day, day_count in zip(first_days, day_counts, strict=True)
    ]
    records = np.zeros((24, len(first_days)), np.int64)
    np.add.at(records, (hour, first_days.searchsorted(day)), hours["records"])
    heatmap = go.Heatmap(
        z=records,
        y=np.arange(24) + 0.5,
        zmin=0,
        zmax=records.max(),
        xgap=2 if len(labels) <= 100 else 0,
        colorscale=_RECORD_COLORS,
        colorbar={"title": {"text": "Records"}, "thickness": 10},
        text=[[f"{label}, {row:02d}:00" for label in labels] for row in range(24)],
        hovertemplate="%{text}: %{z:,} records<extra></extra>",
    )
    bars = []
    for kind, color in KIND_COLORS.items():
        pieces = [
            (*piece, f"{format_span(incident, timezone)}: {describe_loss(incident)}")
            for incident in schedule.select_kinds(kind)
            for piece in _iter_column_pieces(incident, first_days, timezone)
        ]
        if pieces:
            column, start_hour, hour_count, text = zip(*pieces, strict=True)
            width = {OUTAGE: 0.6, UNKNOWN_TOWERS: 0.15}.get(kind, 0.92)  # these kinds overlap others
            style = {"name": KIND_LABELS[kind], "marker_color": color, "width": width, "showlegend": True}
            bars.append(go.Bar(x=column, base=start_hour, y=hour_count, hovertext=text, hoverinfo="text", **style))
    tick_step = -(-len(labels) // _MAX_DAY_TICKS)
    hour_ticks = list(range(0, 25, 6))
    return make_figure(
        [heatmap, *bars],
        y_label=f"Time in {timezone}",
        title="Calendar",
        height=380,
        barmode="overlay",
        xaxis_tickvals=np.arange(len(labels))[::tick_step],
        xaxis_ticktext=labels[::tick_step],
        yaxis_tickvals=hour_ticks,
        yaxis_ticktext=[f"{tick:02d}:00" for tick in hour_ticks],
        yaxis_range=[24, 0],
        yaxis_showgrid=False,
    )


def _iter_column_pieces(
    incident: Incident, first_days: np.ndarray, timezone: str
) -> Iterator[tuple[int, float, float]]:
    """Yield the column, the starting hour and the number of hours of each part of an incident."""
    start, end = to_wall_time(np.array([incident.start, incident.end]), timezone)
    start_hours, end_hours = (((time - first_days * DAY_US) / HOUR_US).clip(0, 24) for time in (start, end))
    for column in np.flatnonzero(end_hours > start_hours):
        yield int(column), float(start_hours[column]), float(end_hours[column] - start_hours[column])

"""Charts of one user's trajectory: a diary timeline, a location heat map, a thumbnail and an animation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import shapely

from trajcal.base.clock import to_date
from trajcal.charts.base import make_discrete_colorscale, make_figure
from trajcal.charts.palette import CATEGORICAL_COLORS, CLEAN_COLOR, MUTED_COLOR, RAW_COLOR

MAX_FRAMES = 240
_TRAIL_LENGTH = 5  # previous positions drawn behind a marker
_FRAME_MS = 180
_MARGIN = 0.1
_MIN_SPAN_DEGREES = 0.012
_STEP_MINUTES, _MAX_FILL_MINUTES = 10, 60
_DAY_MINUTES = 1_440
_OTHER_SITE_COLOR = "#A9B0B8"
_HOURS_AXIS = {
    "tickvals": list(range(0, 25, 6)),
    "ticktext": [f"{hour:02d}:00" for hour in range(0, 25, 6)],
    "range": [0, 24],
    "showgrid": False,
    "zeroline": False,
}
PURPOSE_COLORS = {"home": CATEGORICAL_COLORS[0], "work": CATEGORICAL_COLORS[1], "other": CATEGORICAL_COLORS[6]}
PURPOSE_LABELS = {"home": "Home", "work": "Work", "other": "Other place"}
GAP_LABELS = {"outside": "Outside the area", "unknown": "Unknown", "no_delivery": "Not delivered"}
_GAP_PATTERNS = {"outside": ".", "unknown": "/", "no_delivery": "x"}
_INFERRED_OPACITY = 0.4
TIMELINE_CAPTION = (
    "Pale bars are inferred and have no record. Hatched time is unknown, cross-hatched time was not delivered, and "
    "dotted time was spent outside the covered area."
)
TIMELINE_LEGEND = {PURPOSE_LABELS[purpose]: color for purpose, color in PURPOSE_COLORS.items()}
TIMELINE_LEGEND |= {"Trip": CLEAN_COLOR, "Record": MUTED_COLOR, "Record via another site": RAW_COLOR}
SITE_HEATMAP_LEGEND = {
    "Most frequent site": CATEGORICAL_COLORS[0],
    "Second": CATEGORICAL_COLORS[1],
    "Third": CATEGORICAL_COLORS[2],
    "Fourth": CATEGORICAL_COLORS[3],
}
SITE_HEATMAP_LEGEND |= {"Any other site": _OTHER_SITE_COLOR}


@dataclass(frozen=True)
class AnimatedTrack:
    """One marker's colour and its position at each time step."""

    color: str
    lon: np.ndarray
    lat: np.ndarray


def plot_day_animation(
    time_labels: list[str], tracks: Mapping[str, AnimatedTrack], outlines: np.ndarray, height: int = 460
) -> go.Figure:
    """Plot a user's records as a map that the browser animates, with a time slider.

    Args:
        time_labels: Label of each time step. At most `MAX_FRAMES` steps are shown.
        tracks: Markers by legend name.
        outlines: Shapely lines or polygons in degrees, drawn in grey as the background.
        height: Height in pixels.
    """
    frame_indices = np.unique(
        np.linspace(0, len(time_labels) - 1, min(len(time_labels), MAX_FRAMES)).round().astype(int)
    ).tolist()
    static_traces = [_make_outline_trace(outlines), *(_make_path_trace(track) for track in tracks.values())]
    animated_indices = list(range(len(static_traces), len(static_traces) + len(tracks)))
    first_markers = [
        go.Scatter(
            **_make_trail_data(track, 0), name=name, mode="lines+markers", line={"color": track.color}, hoverinfo="name"
        )
        for name, track in tracks.items()
    ]
    chart = make_figure(
        [*static_traces, *first_markers],
        height=height,
        **_make_map_axes(tracks),
        **_make_animation_controls(time_labels, frame_indices),
    )
    chart.frames = [
        {
            "name": str(time_index),
            "traces": animated_indices,
            "data": [_make_trail_data(track, time_index) for track in tracks.values()],
        }
        for time_index in frame_indices
    ]
    return chart


def _make_outline_trace(shapes: np.ndarray) -> go.Scatter:
    is_area = shapely.get_dimensions(shapes) == 2
    lines = shapely.get_parts(np.where(is_area, shapely.boundary(shapes), shapes))
    points, line_index = shapely.get_coordinates(lines, return_index=True)
    coordinates = np.insert(
        points.round(5), np.flatnonzero(np.diff(line_index)) + 1, np.nan, axis=0
    )  # NaN separates lines
    style = {"color": MUTED_COLOR, "width": 0.6}
    return go.Scatter(
        x=coordinates[:, 0],
        y=coordinates[:, 1],
        mode="lines",
        line=style,
        opacity=0.5,
        showlegend=False,
        hoverinfo="skip",
    )


def _make_path_trace(track: AnimatedTrack) -> go.Scatter:
    style = {"color": track.color, "width": 1.2}
    return go.Scatter(
        x=track.lon, y=track.lat, mode="lines", line=style, opacity=0.55, showlegend=False, hoverinfo="skip"
    )


def _make_trail_data(track: AnimatedTrack, time_index: int) -> dict[str, Any]:
    rows = np.maximum(np.arange(time_index - _TRAIL_LENGTH, time_index + 1), 0)
    sizes = [*[4] * _TRAIL_LENGTH, 16]
    return {"x": track.lon[rows].round(5).tolist(), "y": track.lat[rows].round(5).tolist(), "marker": {"size": sizes}}


def _make_map_axes(tracks: Mapping[str, AnimatedTrack]) -> dict[str, Any]:
    lon = np.concatenate([track.lon for track in tracks.values()])
    lat = np.concatenate([track.lat for track in tracks.values()])
    aspect_ratio = 1 / np.cos(np.radians(np.nanmean(lat)))  # length of a degree of latitude over one of longitude
    return {
        "xaxis": {"visible": False, "range": _compute_axis_range(lon), "fixedrange": False},
        "yaxis": {
            "visible": False,
            "range": _compute_axis_range(lat),
            "fixedrange": False,
            "scaleanchor": "x",
            "scaleratio": aspect_ratio,
        },
        "dragmode": "pan",
        "legend": {"x": 0, "xanchor": "left"},
    }


def _compute_axis_range(degrees: np.ndarray) -> list[float]:
    low, high = np.nanquantile(degrees, [0.01, 0.99])
    half_span = (0.5 + _MARGIN) * max(high - low, _MIN_SPAN_DEGREES)
    return [(low + high) / 2 - half_span, (low + high) / 2 + half_span]


def _make_animation_controls(time_labels: list[str], frame_indices: list[int]) -> dict[str, Any]:
    def make_animation_options(duration_ms: int) -> dict[str, Any]:
        return {
            "mode": "immediate",
            "frame": {"duration": duration_ms, "redraw": False},
            "transition": {"duration": 0},
        }

    buttons = [
        {
            "label": "▶ Play",
            "method": "animate",
            "args": [None, make_animation_options(_FRAME_MS) | {"fromcurrent": True}],
        },
        {"label": "Pause", "method": "animate", "args": [[None], make_animation_options(0)]},
    ]
    steps = [
        {"label": time_labels[time_index], "method": "animate", "args": [[str(time_index)], make_animation_options(0)]}
        for time_index in frame_indices
    ]
    menu = {"type": "buttons", "direction": "left", "buttons": buttons, "showactive": False, "bordercolor": MUTED_COLOR}
    return {
        "updatemenus": [menu | {"x": 0, "xanchor": "left", "y": 0, "yanchor": "top", "pad": {"t": 2}}],
        "sliders": [
            {"steps": steps, "y": 0, "pad": {"t": 12}, "minorticklen": 0, "currentvalue": {"xanchor": "right"}}
        ],
    }


def format_day(day: int) -> str:
    """Format a day as "Mon 04 Mar".

    Args:
        day: Local day number since 1970.
    """
    return f"{to_date(day):%a %d %b}"


def format_time_of_day(minute: float) -> str:
    """Format a time of day as HH:MM.

    Args:
        minute: Minutes since midnight.
    """
    return f"{int(minute) // 60:02d}:{int(minute) % 60:02d}"


def format_local_time(minute: float, day: int) -> str:
    """Format a time as HH:MM, prefixed with its date if it is not on `day`.

    Args:
        minute: Local minutes since 1970.
        day: Day number of the day being shown.
    """
    actual_day, minute_of_day = divmod(int(minute), _DAY_MINUTES)
    return (
        format_time_of_day(minute_of_day)
        if actual_day == day
        else f"{format_day(actual_day)} {format_time_of_day(minute_of_day)}"
    )


def format_duration(minutes: float) -> str:
    """Format a duration in minutes, hours or days, according to its length.

    Args:
        minutes: Duration in minutes.
    """
    if minutes < 59.5:
        return f"{minutes:.0f} min"
    return f"{minutes / 60:.1f} h" if minutes < 2 * _DAY_MINUTES else f"{minutes / _DAY_MINUTES:.0f} days"


def plot_diary_timeline(
    stays: pd.DataFrame, trips: pd.DataFrame, gaps: pd.DataFrame, records: pd.DataFrame, days: list[int]
) -> go.Figure:
    """Plot one row for each day, with stays by purpose, trips, patterned gaps, and a tick for each record.

    Args:
        stays: `time` and `end` in local minutes since 1970, `purpose` and `inferred`.
        trips: `time`, `end` and `inferred`, likewise.
        gaps: `time`, `end` and `kind`.
        records: `day`, `minute` of the day, and the raw `site` and `clean` site.
        days: Day numbers of the rows.
    """
    groups = [(stays[stays["purpose"] == name], PURPOSE_LABELS[name], color) for name, color in PURPOSE_COLORS.items()]
    traces = []
    for rows, label, color in (*groups, (trips, "Trip", CLEAN_COLOR)):
        traces.append(_make_interval_bars(rows[~rows["inferred"]], days, label, color=color))
        traces.append(
            _make_interval_bars(
                rows[rows["inferred"]], days, f"{label} (inferred)", color=color, opacity=_INFERRED_OPACITY
            )
        )
    for kind, shape in _GAP_PATTERNS.items():
        pattern = {"shape": shape, "fgcolor": MUTED_COLOR, "bgcolor": "rgba(0,0,0,0)", "size": 6, "solidity": 0.2}
        traces.append(_make_interval_bars(gaps[gaps["kind"] == kind], days, GAP_LABELS[kind], pattern=pattern))
    records = records[records["day"].isin(days)]
    is_corrected = records["site"] != records["clean"]
    for rows, color in ((records[~is_corrected], MUTED_COLOR), (records[is_corrected], RAW_COLOR)):
        ticks = rows[["day"]].assign(hour=(rows["minute"] / 60).round(2)).drop_duplicates()
        marker = {"symbol": "line-ns", "size": 5, "line": {"color": color, "width": 1.5}}
        row = pd.Index(days).get_indexer(ticks["day"]) - 0.4
        traces.append(go.Scatter(x=ticks["hour"], y=row, mode="markers", marker=marker, hoverinfo="skip"))
    day_axis = {"tickvals": list(range(len(days))), "ticktext": list(map(format_day, days))}
    day_axis |= {"range": [len(days) - 0.6, -0.7], "showgrid": False, "zeroline": False}
    height = 50 + 30 * len(days)
    return make_figure(traces, height=height, barmode="overlay", showlegend=False, xaxis=_HOURS_AXIS, yaxis=day_axis)


def _make_interval_bars(rows: pd.DataFrame, days: list[int], name: str, **marker: Any) -> go.Bar:
    """Create a bar for each part of a row's `time` to `end` that falls on one of `days`."""
    midnight = np.array(days)[:, None] * _DAY_MINUTES
    start = (rows["time"].to_numpy() - midnight).clip(0, _DAY_MINUTES)
    end = (rows["end"].to_numpy() - midnight).clip(0, _DAY_MINUTES)
    is_visible = end > start
    return go.Bar(
        y=np.nonzero(is_visible)[0],
        base=start[is_visible] / 60,
        x=(end - start)[is_visible] / 60,
        orientation="h",
        width=0.5,
        name=name,
        marker={**marker, "line": {"width": 0}},
        hovertext=[
            f"{name}, {format_time_of_day(a)}–{format_time_of_day(b)}"
            for a, b in zip(start[is_visible], end[is_visible], strict=True)
        ],
        hoverinfo="text",
    )


def plot_site_heatmap(
    records: pd.DataFrame, days: list[int], columns: tuple[str, ...] = ("site", "clean"), row_px: int = 13
) -> go.Figure:
    """Plot days by time of day, coloured by the site of the latest record within an hour.

    Args:
        records: `day`, `minute` of the day, and `columns`, in time order.
        days: Day numbers of the rows.
        columns: Site columns, each drawn as one band of each day. The last ranks the sites by frequency.
        row_px: Height of a band in pixels.
    """
    top_sites = records[columns[-1]].value_counts().index[: len(SITE_HEATMAP_LEGEND) - 1]
    ends = np.arange(_STEP_MINUTES, _DAY_MINUTES + 1, _STEP_MINUTES)
    times = (records["day"] * _DAY_MINUTES + records["minute"]).cummax().to_numpy()
    step_times = np.array(days)[:, None] * _DAY_MINUTES + ends
    latest_record = np.searchsorted(times, step_times) - 1
    is_observed = (latest_record >= 0) & (step_times - times[latest_record] <= _MAX_FILL_MINUTES)
    ranks = (top_sites.get_indexer(records[name])[latest_record] for name in columns)
    bands = [np.where(is_observed, np.where(rank < 0, len(SITE_HEATMAP_LEGEND) - 1, rank), np.nan) for rank in ranks]
    heights = [1.0] * len(columns) + [0.4]
    grid = np.stack([*bands, np.full(step_times.shape, np.nan)], axis=1).reshape(-1, len(ends))
    heatmap = go.Heatmap(
        z=grid.astype(np.float32),
        x=(ends - _STEP_MINUTES / 2) / 60,
        y=np.append(0, np.cumsum(heights * len(days))),
        colorscale=make_discrete_colorscale(list(SITE_HEATMAP_LEGEND.values())),
        zmin=-0.5,
        zmax=len(SITE_HEATMAP_LEGEND) - 0.5,
        showscale=False,
        hoverinfo="skip",
    )
    ticks = {
        "tickvals": np.arange(len(days)) * sum(heights) + len(columns) / 2,
        "ticktext": list(map(format_day, days)),
    }
    axis_style = {"showgrid": False, "zeroline": False}
    height = int(50 + row_px * sum(heights) * len(days))
    return make_figure(
        [heatmap], height=height, xaxis=_HOURS_AXIS, yaxis=ticks | axis_style | {"autorange": "reversed"}
    )


def plot_trajectory_thumbnail(records: pd.DataFrame, height: int = 170) -> go.Figure:
    """Plot the last 1,500 raw and cleaned positions as a small static map.

    Args:
        records: `raw_lon`, `raw_lat`, and the cleaned `lon` and `lat`.
        height: Height in pixels.
    """
    records = records.tail(1_500)
    lines = [
        go.Scatter(x=records["raw_lon"], y=records["raw_lat"], mode="lines", line={"color": RAW_COLOR, "width": 0.8}),
        go.Scatter(x=records["lon"], y=records["lat"], mode="lines", line={"color": CLEAN_COLOR, "width": 1.5}),
    ]
    y_axis = {"visible": False, "scaleanchor": "x", "scaleratio": 1 / np.cos(np.radians(records["lat"].mean()))}
    return make_figure(lines, height=height, showlegend=False, hovermode=False, xaxis_visible=False, yaxis=y_axis)

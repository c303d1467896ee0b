"""Single-user view of the Trajectories page: one day's map and diary, per-record explanations, and a timeline."""

import datetime as dt
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import shapely
import streamlit as st
from plotly.graph_objects import Figure

from trajcal.base.errors import InputError
from trajcal.base.formatting import format_count
from trajcal.blocks.steps import BLOCKS
from trajcal.charts.map_shapes import make_discs, make_flow_curves, make_sectors
from trajcal.charts.palette import CLEAN_COLOR, RAW_COLOR, to_rgba
from trajcal.charts.trajectories import (
    GAP_LABELS,
    PURPOSE_COLORS,
    PURPOSE_LABELS,
    TIMELINE_CAPTION,
    TIMELINE_LEGEND,
    AnimatedTrack,
    format_day,
    format_duration,
    format_local_time,
    format_time_of_day,
    plot_day_animation,
    plot_diary_timeline,
)
from trajcal.cleaning.coverage import DEFAULT_BEAM_WIDTH_DEG
from trajcal.cleaning.settings import RULE_THRESHOLDS, CleanSettings
from trajcal.cleaning.steps import CleanSummary
from trajcal.mobility.steps import DiariesSummary
from trajcal.mobility.steps.diaries import DiaryBuilder, load_diary_builder
from trajcal.mobility.steps.inspection import UserDiary, load_antennas, load_user_diary
from trajcal.quality.steps import SCORES
from trajcal.release.writers import escape_markdown
from trajcal.study import Artifact, Study
from trajcal.ui import cache, maps
from trajcal.ui.downloads import render_individual_export_button
from trajcal.ui.forms import render_settings_form
from trajcal.ui.jobs import start_job
from trajcal.ui.panels import trajectory
from trajcal.ui.widgets import (
    render_chart,
    render_command_line,
    render_error,
    render_legend,
    render_selectable_table,
    render_url_choice,
)

_DAY_MAP_LEGEND = {PURPOSE_LABELS[purpose]: color for purpose, color in PURPOSE_COLORS.items()}
_TIMELINE_DAYS = 14
_MAX_DISPLAYED_RECORDS = 5_000
_MAP_HEIGHT_PX = 560
_MIN_DEPARTURE_WINDOW_MINUTES = 5
_LAYOUTS = ["Overlaid", "Side by side", "Play the day"]
_PURPOSE_ICONS = {"home": ":material/home:", "work": ":material/work:", "other": ":material/location_on:"}
_GAP_ICONS = {"outside": ":material/logout:", "unknown": ":material/help:", "no_delivery": ":material/cloud_off:"}
_SEGMENT_CLAUSES = {
    "resident": "is a **resident** and ",
    "commuter": "is a **commuter** and ",
    "overnight_visitor": "is an **overnight visitor** and ",
    "day_visitor": "is a **day visitor** and ",
    "through": "is **through traffic** and ",
    "unknown": "",
}
_DAY_MAP_LEGEND |= {"Trip": CLEAN_COLOR, "Serving tower; darker means more records": RAW_COLOR}
_MAX_TOWER_SECTORS = 600
_MAX_PLACE_LABELS = 12


def select_example_day(diary: UserDiary) -> int:
    """Return the day, in days since 1970-01-01, that best combines many stay purposes and many corrected records.

    Args:
        diary: One user's records, stays and trips.
    """
    records = diary.records
    corrected_counts = records["site"].ne(records["clean"]).groupby(records["day"]).sum()
    by_day = records.groupby("day")
    return int((np.log1p(by_day.size() + corrected_counts) * by_day["purpose"].nunique()).idxmax())


def _compute_day_bounds(day: UserDiary) -> maps.BoundingBox:
    """Bound the places, trips and central 92% of raw coordinates, so that one outlier record does not set the zoom."""
    corners = shapely.bounds(make_discs(*(day.stays[name].to_numpy() for name in ("lon", "lat", "radius_m")))).reshape(
        -1, 2
    )
    lon, lat = (
        np.concatenate(
            [
                corners[:, axis],
                day.records[name],
                day.records[f"raw_{name}"].quantile([0.04, 0.96]).dropna(),
                day.trips[f"origin_{name}"],
                day.trips[f"destination_{name}"],
            ]
        )
        for axis, name in enumerate(("lon", "lat"))
    )
    return maps.compute_bounding_box(lon, lat, min_span_degrees=0.02, margin=0.02)


def _build_raw_path_layer(records: pd.DataFrame) -> Any:
    """Build the polyline through the sites of the raw records."""
    lines = [shapely.linestrings(records["raw_lon"], records["raw_lat"])] if len(records) > 1 else []
    return maps.build_path_layer("raw", np.array(lines, object), to_rgba(RAW_COLOR, 190), 1.6)


def build_site_change_layers(records: pd.DataFrame) -> list[Any]:
    """Build one curve per change of site. Repeated changes bend further, so that they do not overlap.

    Args:
        records: One user's records in time order, with `site`, `raw_lon` and `raw_lat`.
    """
    site_changes = records[records["site"].diff().ne(0)]
    coordinates = site_changes[["raw_lon", "raw_lat"]].to_numpy()
    repeat_counts = site_changes.groupby([site_changes["site"].shift(), "site"]).cumcount().to_numpy()[1:]
    curves = make_flow_curves(coordinates[:-1], coordinates[1:], 0.3 + 0.35 * repeat_counts)
    return [
        maps.build_path_layer("jumps", curves, to_rgba(RAW_COLOR, 230), 2),
        maps.build_point_layer("observed", coordinates[:, 0], coordinates[:, 1], 4.5, to_rgba(RAW_COLOR)),
    ]


def _build_sector_layers(records: pd.DataFrame, towers: pd.DataFrame) -> list[Any]:
    """Build a wedge for each serving tower, with opacity increasing with its record count."""
    record_counts = records["tower"].value_counts().head(_MAX_TOWER_SECTORS)
    serving_towers = towers.iloc[record_counts.index].fillna({"beam_width": DEFAULT_BEAM_WIDTH_DEG})
    shapes = make_sectors(
        *(serving_towers[name].to_numpy() for name in ("lon", "lat", "azimuth", "beam_width", "reach_m"))
    )
    fill = [to_rgba(RAW_COLOR, int(25 + 125 * np.sqrt(count / record_counts.max()))) for count in record_counts]
    tooltips = [
        f"Tower {name}: {count} of this day's records. Click to list them."
        for name, count in zip(serving_towers["tower_id"], record_counts, strict=True)
    ]
    return [
        maps.build_polygon_layer(
            "antennas",
            shapes,
            np.array(fill).reshape(-1, 4),
            to_rgba(RAW_COLOR, 170),
            tip=tooltips,
            tower=record_counts.index,
        ),
        maps.build_point_layer("sites", serving_towers["lon"], serving_towers["lat"], 3, to_rgba(RAW_COLOR)),
    ]


def build_diary_layers(day: UserDiary, day_index: int, bbox: maps.BoundingBox) -> list[Any]:
    """Build the layers of one day's trips and places.

    Args:
        day: One user's diary, restricted to the day.
        day_index: The day, in days since 1970-01-01.
        bbox: Map extent in degrees.
    """
    return [*_build_trip_layers(day, day_index, bbox), *_build_place_layers(day.stays, day_index)]


def _build_trip_layers(day: UserDiary, day_index: int, bbox: maps.BoundingBox) -> list[Any]:
    """Build each trip's polyline from its origin through its records to its destination."""
    routes = []
    tooltips = []
    for trip in day.trips.itertuples():
        trip_records = day.records[day.records["time"].between(trip.earliest, trip.end) & day.records["purpose"].eq("")]
        origin = [trip.origin_lon, trip.origin_lat]
        destination = [trip.destination_lon, trip.destination_lat]
        waypoints = (
            trip_records[["lon", "lat"]].to_numpy() if len(trip_records) else _interpolate_curve(origin, destination)
        )
        routes.append(np.vstack([origin, waypoints, destination]))
        tooltips.append(
            f"Trip of {trip.route_m / 1_000:.1f} km, leaving at about {format_local_time(trip.time, day_index)}"
        )
    if not routes:
        return []
    lines = np.array([shapely.linestrings(route) for route in routes], object)
    lon, lat = np.vstack(routes).T
    moving_records = day.records[day.records["purpose"].eq("")].head(maps.MAX_POINTS // 20)
    return [
        maps.build_path_layer("trips", lines, to_rgba(CLEAN_COLOR), 3, tip=tooltips),
        maps.build_arrow_layer("arrows", lon, lat, bbox, to_rgba(CLEAN_COLOR)),
        maps.build_point_layer("on-the-way", moving_records["lon"], moving_records["lat"], 3.5, to_rgba(CLEAN_COLOR)),
    ]


def _interpolate_curve(origin: list[float], destination: list[float]) -> np.ndarray:
    """Return points on a curve that bends to the right, so that outbound and return trips do not overlap."""
    start = complex(*origin)
    fractions = np.linspace(0, 1, 12)[1:-1]
    curve = start + (complex(*destination) - start) * (fractions - 0.3j * fractions * (1 - fractions))
    return np.column_stack([curve.real, curve.imag])


def _build_place_layers(stays: pd.DataFrame, day_index: int) -> list[Any]:
    spans = [
        f"{format_local_time(stay.time, day_index)}–{format_local_time(stay.end, day_index)}"
        for stay in stays.itertuples()
    ]
    places = stays.assign(span=spans, minutes=stays["end"] - stays["time"]).groupby(["lon", "lat"], as_index=False)
    places = places.agg(
        purpose=("purpose", "first"),
        radius_m=("radius_m", "first"),
        span=("span", ", ".join),
        minutes=("minutes", "sum"),
    )
    names = places["purpose"].map(PURPOSE_LABELS)
    colors = places["purpose"].map(PURPOSE_COLORS)
    tooltips = [
        f"{name}, within {place.radius_m:,.0f} m: {place.span}"
        for name, place in zip(names, places.itertuples(), strict=True)
    ]
    shapes = make_discs(*(places[name].to_numpy() for name in ("lon", "lat", "radius_m")))
    labeled_places = places[places["purpose"] != "other"].head(_MAX_PLACE_LABELS)
    return [
        maps.build_polygon_layer(
            "radii", shapes, np.array([to_rgba(color, 95) for color in colors]), [255, 255, 255, 200], 1.5
        ),
        maps.build_point_layer(
            "places", places["lon"], places["lat"], 7, list(map(to_rgba, colors)), [255, 255, 255, 255], tip=tooltips
        ),
        maps.build_text_layer(
            "names",
            labeled_places["lon"],
            labeled_places["lat"],
            names[labeled_places.index],
            maps.get_text_color(),
            get_pixel_offset=[0, -19],
        ),
    ]


@cache.cache_results(2)
def _get_diary_builder(diaries: Artifact[DiariesSummary]) -> DiaryBuilder:
    return load_diary_builder(diaries)


@cache.cache_results(2)
def _get_tower_coverage(diaries: Artifact[DiariesSummary]) -> pd.DataFrame:
    return load_antennas(diaries)


def render_user_trajectory(study: Study, diaries: Artifact[DiariesSummary], user: int) -> None:
    """Render one user's summary, day map, diary and timeline, with a form for previewing other cleaning settings.

    Args:
        study: Study shown on the page.
        diaries: Diaries of all users.
        user: User index.
    """
    cleaned = diaries.load_parent("clean")
    result_container = st.container()
    with st.expander("Try another cleaner on this user"):
        settings = _render_trial_settings(study, cleaned)
    is_trial = settings != CleanSettings.from_options(cleaned.settings)
    trial_builder = replace(_get_diary_builder(diaries), settings=settings) if is_trial else None
    diary = load_user_diary(diaries, cache.load_sites(diaries), user, trial_builder)
    with result_container:
        score = cache.load_user_profiles(diaries, SCORES.get_current(study), BLOCKS.get_current(study)).loc[
            user, "score"
        ]
        badge = " :blue-badge[Trial settings]" if is_trial else ""
        st.markdown(f"**User no. {user}** {_describe_user(diary, score)}{badge}")
        days = diary.records["day"].unique().tolist()
        day, minutes, layout = _render_day_controls(diary, days)
        _render_day(study, diaries, diary.select_interval(day, *minutes), day, f"{user}-{day}", layout)
        st.subheader("Every day", anchor=False)
        render_legend(TIMELINE_LEGEND)
        first_day = max(min(day - _TIMELINE_DAYS // 2, days[-1] + 1 - _TIMELINE_DAYS), days[0])
        timeline_days = list(range(first_day, min(first_day + _TIMELINE_DAYS, days[-1] + 1)))
        render_chart(plot_diary_timeline(diary.stays, diary.trips, diary.gaps, diary.records, timeline_days))
        st.caption(TIMELINE_CAPTION)
    with st.container(horizontal=True):
        render_individual_export_button(study, "Everyone's stays", "stays", run=diaries.id)
        render_individual_export_button(study, "Everyone's trips", "trips", run=diaries.id)
        render_individual_export_button(study, "Everyone's gaps", "gaps", run=diaries.id)
        render_individual_export_button(study, "Everyone's records", "records", run=cleaned.id)
    render_command_line(study, "clean", settings.to_json_dict())


def _render_trial_settings(study: Study, cleaned: Artifact[CleanSummary]) -> CleanSettings:
    key = f"trial-{cleaned.id}"
    values = render_settings_form(CleanSettings, ("method", "max_gap_minutes", "stay_minutes"), key, cleaned.settings)
    if values["method"] == "rules":
        values |= render_settings_form(CleanSettings, RULE_THRESHOLDS, key, cleaned.settings, column_count=5)
    stored_settings = CleanSettings.from_options(cleaned.settings)
    try:
        settings = CleanSettings.from_options(values)
    except InputError as error:
        render_error(str(error))
        return stored_settings
    if st.button("Apply to the whole study", disabled=settings == stored_settings, type="primary"):
        start_job(study, "Cleaning", ("clean", values))
    return settings


def _describe_user(diary: UserDiary, score: float) -> str:
    profile = diary.profile
    records = diary.records
    if profile["machine"]:
        sentences = ["is a **machine**: it is stationary and has no daily rhythm. Population figures exclude it."]
    else:
        inferred_count = diary.trips["inferred"].sum()
        trips = f"**{format_count(len(diary.trips), 'trip')}** in {format_count(profile['days'], 'day')}"
        sentences = [
            f"{_SEGMENT_CLAUSES[profile['segment']]}made {trips}"
            + (f", {inferred_count:,} of them inferred." if inferred_count else "."),
            _describe_home_and_work(profile),
        ]
    corrected_count = int(records["site"].ne(records["clean"]).sum())
    sentences.append(
        f"The cleaner moved **{corrected_count:,} of {format_count(len(records), 'record')}** to another site; "
        f"a typical position is accurate to {records['radius_m'].median():,.0f} m."
    )
    sentences.append(f"Radius of gyration {profile['gyration_km']:.1f} km; entropy {profile['entropy_bits']:.1f} bits.")
    if not np.isnan(score):
        sentences.append(f"Quality score {score:.2f}.")
    return " ".join(sentences)


def _describe_home_and_work(profile: pd.Series) -> str:
    if profile["segment"] == "commuter":
        confidence = _format_confidence(profile["work_confidence"])
        return f"They live outside the area. Their workplace is right with a probability of {confidence}."
    if profile["segment"] not in ("resident", "unknown"):
        return f"They live outside the area, and spent {format_count(profile['nights'], 'night')} in it."
    if np.isnan(profile["home_confidence"]):
        return "Too few nights were observed to infer their home."
    home_sentence = f"Their home is right with a probability of {_format_confidence(profile['home_confidence'])}"
    if np.isnan(profile["work_confidence"]):
        return f"{home_sentence}; no workplace was detected."
    return f"{home_sentence}, and their workplace of {_format_confidence(profile['work_confidence'])}."


def _format_confidence(probability: float) -> str:
    return f"{min(probability, 0.99):.0%}"


def _render_day_controls(diary: UserDiary, days: list[int]) -> tuple[int, tuple[int, int], str]:
    """Render the controls and return the day, the range of minutes after midnight, and the map layout."""
    day_column, time_column, layout_column = st.columns([1.1, 2.4, 2.2], vertical_alignment="center")
    with day_column:
        day = render_url_choice(
            st.selectbox, "Day", "day", days, default=trajectory.select_example_day(diary), format_func=format_day
        )
    full_day = (dt.time(0), dt.time(23, 59))
    start, end = time_column.slider("Time of day", value=full_day, step=dt.timedelta(minutes=15), format="HH:mm")
    with layout_column:
        layout = render_url_choice(st.segmented_control, "Layout", "layout", _LAYOUTS, required=True)
    return day, (start.hour * 60 + start.minute, end.hour * 60 + end.minute + 1), layout


def _render_day(
    study: Study, diaries: Artifact[DiariesSummary], day: UserDiary, day_index: int, key: str, layout: str
) -> None:
    if day.stays.empty and day.trips.empty:
        st.info("There are no stays or trips in this time range.")
        st.markdown("\n\n".join(_format_diary_lines(day, day_index)))
        return
    subsampled_day = replace(day, records=day.records.iloc[:: len(day.records) // _MAX_DISPLAYED_RECORDS + 1])
    towers = _get_tower_coverage(diaries)
    bbox = trajectory._compute_day_bounds(subsampled_day)
    background_layers = maps.build_background_layers(BLOCKS.get_current(study), cache.load_sites(diaries), bbox)
    sector_layers = trajectory._build_sector_layers(day.records, towers)
    trip_and_place_layers = trajectory.build_diary_layers(subsampled_day, day_index, bbox)
    if layout == "Side by side":
        left, right = st.columns(2)
        with left:
            raw_layers = [*background_layers, *sector_layers, trajectory._build_raw_path_layer(subsampled_day.records)]
            clicked_rows = maps.render_map(raw_layers, bbox, f"raw-{key}", height=_MAP_HEIGHT_PX, width=520)
        with right:
            maps.render_map(
                [*background_layers, *trip_and_place_layers], bbox, f"clean-{key}", height=_MAP_HEIGHT_PX, width=520
            )
        diary_container = st.container(border=True, height=_MAP_HEIGHT_PX // 2)
    else:
        left, right = st.columns([2.3, 1])
        with left:
            if layout == "Play the day" and len(subsampled_day.records):
                render_chart(
                    _build_day_animation(
                        subsampled_day.records, maps.select_block_outlines(BLOCKS.get_current(study), bbox)
                    )
                )
                clicked_rows = {}
            else:
                clicked_rows = maps.render_map(
                    [*background_layers, *sector_layers, *trip_and_place_layers],
                    bbox,
                    f"both-{key}",
                    height=_MAP_HEIGHT_PX,
                    width=700,
                )
        diary_container = right.container(border=True, height=_MAP_HEIGHT_PX)
    diary_container.markdown("\n\n".join(_format_diary_lines(day, day_index)))
    if layout != "Play the day":
        render_legend(trajectory._DAY_MAP_LEGEND)
        st.caption("Each disc contains the true location with a probability of 80%.")
    _render_record_table(day.records, towers, clicked_rows.get("antennas"), key)


def _build_day_animation(records: pd.DataFrame, outlines: np.ndarray) -> Figure:
    tracks = {
        "Serving site": AnimatedTrack(RAW_COLOR, records["raw_lon"].to_numpy(), records["raw_lat"].to_numpy()),
        "Phone": AnimatedTrack(CLEAN_COLOR, records["lon"].to_numpy(), records["lat"].to_numpy()),
    }
    return plot_day_animation(records["minute"].map(format_time_of_day).tolist(), tracks, outlines, _MAP_HEIGHT_PX)


def _format_diary_lines(day: UserDiary, day_index: int) -> list[str]:
    """Format the stays, trips and gaps as Markdown, in chronological order."""
    lines = []
    for stay in day.stays.itertuples():
        duration = format_duration(stay.end - stay.time)
        title = f"{_PURPOSE_ICONS[stay.purpose]} **{PURPOSE_LABELS[stay.purpose]}**, {duration}"
        if stay.place < 0 and (stay.entry or stay.exit):
            title = f":material/swap_horiz: **{'Enters' if stay.entry else 'Leaves'} the area**"
        evidence = "inferred, no record" if stay.inferred else format_count(stay.records, "record")
        lines.append((stay.time, stay.end, f"{title}  \n:small[:gray[{_format_span(stay, day_index)} · {evidence}]]"))
    for gap in day.gaps.itertuples():
        title = f"{_GAP_ICONS[gap.kind]} **{GAP_LABELS[gap.kind]}**, {format_duration(gap.end - gap.time)}"
        lines.append((gap.time, gap.end, f"{title}  \n:small[:gray[{_format_span(gap, day_index)}]]"))
    for trip in day.trips.itertuples():
        departure = format_local_time(trip.time, day_index)
        title = f":blue[:material/south: {trip.route_m / 1_000:.1f} km], left at about {departure}"
        title += " (inferred)" if trip.inferred else ""
        bounds = (
            f"between {format_local_time(trip.earliest, day_index)} and {format_local_time(trip.latest, day_index)}"
        )
        if trip.latest - trip.earliest >= _MIN_DEPARTURE_WINDOW_MINUTES:
            title += f"  \n:small[:gray[{bounds}]]"
        lines.append((trip.time, trip.end, title))
    return [line for _, _, line in sorted(lines)]


def _format_span(row: Any, day_index: int) -> str:
    start, end = (format_local_time(minute, day_index) for minute in (row.time, row.end))
    return start if start == end else f"{start} to {end}"


def _render_record_table(
    records: pd.DataFrame, towers: pd.DataFrame, clicked_sector: dict[str, Any] | None, key: str
) -> None:
    """Render the day's records, filtered to the clicked tower if any, and explain the position of one of them."""
    if clicked_sector:
        records = records[records["tower"] == clicked_sector["tower"]]
    if records.empty:
        return
    table = pd.DataFrame(
        {
            "Time": records["minute"].map(format_time_of_day),
            "Tower": towers["tower_id"].to_numpy()[records["tower"]],
            "Reason for the position": records["why"],
            "Distance to site (m)": records["distance_m"].round(),
            "Radius (m)": records["radius_m"].round(),
        }
    ).head(_MAX_DISPLAYED_RECORDS)
    title = format_count(len(records), "record") + (" of the selected tower" if clicked_sector else "")
    with st.expander(f"{title}, with the reason for each position", expanded=bool(clicked_sector)):
        row = render_selectable_table(table, f"records-{key}", height=250)
        if row is None:
            row = table.loc[table["Distance to site (m)"].idxmax()]
        time, tower_id, reason, distance_m, _ = row
        st.write(
            escape_markdown(f"At {time} tower {tower_id} served the phone, {distance_m:,.0f} m from its site. {reason}")
        )

"""Views of the People page: present population by hour, flows, commuting, travel statistics and census coverage."""

import time
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import streamlit as st

from trajcal.base.clock import to_date
from trajcal.base.formatting import format_count
from trajcal.charts import palette
from trajcal.charts.palette import (
    CLEAN_COLOR,
    MUTED_COLOR,
    ChoroplethStyle,
    interpolate_colors,
    make_density_style,
    to_rgba,
)
from trajcal.charts.people import DIVERGING_COLORS, plot_census_coverage, plot_day_profile, plot_travel_distribution
from trajcal.mobility.purposes import PURPOSES
from trajcal.people.baseline_profile import HourlyPopulation
from trajcal.people.limitations import describe_limitations, describe_unresolved_lengths
from trajcal.people.settings import Grouping
from trajcal.people.steps import PeopleSummary
from trajcal.people.steps.counting import MAX_FLOW_LINES, choose_flow_line_districts
from trajcal.people.steps.sampling import load_period
from trajcal.people.tables import TRAVEL_CLASS_EDGES
from trajcal.people.weights import measure_coverage
from trajcal.release.writers import escape_markdown
from trajcal.study import Artifact, Study
from trajcal.ui import cache, maps
from trajcal.ui.forms import render_file_input
from trajcal.ui.jobs import has_active_job, start_job
from trajcal.ui.panels.people_view import (
    MAP_HEIGHT_PX,
    SUPPRESSED_LABEL,
    PeopleView,
    load_exact_rows,
    render_aggregate_download,
    render_segment_selector,
)
from trajcal.ui.selection import SharedSelection
from trajcal.ui.widgets import get_url_option, render_command_line, render_legend, render_metrics, render_url_choice

_PLAYBACK_INTERVAL_S = 0.6
_DEFAULT_HOUR = 12
_PLAYBACK_HOUR_KEY = "played-hour"
_PLAYBACK_SLIDER_KEY = "playing-slider"  # Without a key, each hour leaves a hidden slider in the browser.
_MAX_RELATIVE_CHANGE = 0.5
_MIN_FULL_DAY_SHARE = 0.9
_COLOR_MODES = ("People", "Against a usual day")
_FULL_PERIOD = "The whole period"
_ALL_PURPOSES = "all"
_MAX_DRAWN_LINES = 100
_VISIBLE_ROW_COUNT = 12
_MAX_LINE_WIDTH_PX = 9
_MAX_DISC_RADIUS_PX = 14


class _DayPopulation(NamedTuple):
    label: str
    counts: HourlyPopulation
    rows: np.ndarray  # Indices of the day's hours in `counts`.
    baseline: np.ndarray  # Seasonal baseline, shape (hour_count, block_count).


def render_people_metrics(people: Artifact[PeopleSummary]) -> None:
    """Render the average daily population and trip statistics, and how incidents or rotating ids affect them.

    Args:
        people: Population and trip counts.
    """
    summary = people.summary
    render_metrics(
        {
            "People on an average day" if summary["census"] else "Users on an average day": round(summary["people"]),
            "Trips a day": round(summary["daily_trips"]),
            "Trips a day per person": f"{summary['trips_per_person_day']:.1f}",
            "Unobserved trips": f"{summary['hidden_trips_share']:.0%}",
        }
    )
    if limitations := describe_limitations(load_period(people)):
        st.info(" ".join(limitations), icon=":material/info:")


@cache.cache_results()
def _load_present_population(
    people: Artifact[PeopleSummary], study_path: str, as_recipient: bool, segment: str | None
) -> HourlyPopulation:
    view = PeopleView(Study(study_path), people, as_recipient)
    exact = load_exact_rows(view, "population", Grouping(segment=True)) if segment else people.read_frame("population")
    table = view.get_displayed_rows("population", exact)
    table = table[table["segment"] == segment] if segment else table
    return HourlyPopulation.from_table(
        table, load_period(people), view.get_zoning().ids, np.nan if as_recipient else 0.0
    )


def render_present_population(view: PeopleView) -> None:
    """Render the present population of one day as an animated map and one block's hourly profile.

    Args:
        view: Counts to show, and whether disclosure control is applied to them.
    """
    counts = _load_present_population(view.people, str(view.study.path), view.as_recipient, None)
    dates = [to_date(day) for day in counts.period.days]
    hidden_label = {"label_visibility": "collapsed"}
    with st.container(horizontal=True, vertical_alignment="center"):
        selector_options = {
            "default": dates[_find_first_full_day(counts)],
            "format_func": "{:%a %d %b %Y}".format,
            "width": 190,
        }
        date = render_url_choice(st.selectbox, "Day", "day", dates, **selector_options, **hidden_label)
        color_mode = render_url_choice(
            st.segmented_control, "Colour", "colour", _COLOR_MODES, required=True, **hidden_label
        )
        segment = render_segment_selector(view)
    if segment:
        counts = _load_present_population(view.people, str(view.study.path), view.as_recipient, segment)
    day_index = dates.index(date)
    day = _DayPopulation(
        f"{date:%a %d %b}", counts, counts.get_day_hours(day_index), counts.compute_baseline(day_index)
    )
    st.session_state["playing"] = False  # Any interaction outside the map fragment stops playback.
    _render_map_and_profile(view, day, color_mode != "People")
    render_aggregate_download(view, "population", "Present population", Grouping(segment=bool(segment)))


def _find_first_full_day(counts: HourlyPopulation) -> int:
    """Return the index of the first day with a near-median total. Input files often start partway through a day."""
    daily_totals = np.bincount(counts.period.day_of_hour, np.nansum(counts.people, axis=1))
    return int(np.argmax(daily_totals >= np.median(daily_totals) * _MIN_FULL_DAY_SHARE))


@st.fragment
def _render_map_and_profile(view: PeopleView, day: _DayPopulation, relative_to_baseline: bool) -> None:
    """Animate by rerunning this fragment. A browser timer would send a stale URL and undo a click."""
    clock_hours = day.counts.period.clock_hour[day.rows].tolist()
    block_ids = view.get_zoning().ids.tolist()
    left, right = st.columns([3, 2])
    with right, st.container(horizontal=True, vertical_alignment="center"):
        is_playing = st.toggle("Play", key="playing")
        hour = _render_hour_slider(sorted(set(clock_hours)), is_playing)
    with left:
        if view.check_coordinates():
            _render_population_map(view, day, clock_hours.index(hour), relative_to_baseline)
    with right:
        block = block_ids.index(get_url_option("block", block_ids, block_ids[_find_peak_variance_block(day)]))
        profile = {name: getattr(day.counts, name)[day.rows, block] for name in ("people", "low", "high")}
        table = pd.DataFrame({"hour": clock_hours, "usual": day.baseline[:, block], **profile})
        table["incident"] = day.counts.period.lost_share[day.rows] > 0
        view.render_chart(plot_day_profile(table, day.label, hour, f"Block {block_ids[block]}"), "profile")
        st.caption(
            "Click a block for its hourly profile. The baseline is the mean of the other weekdays, or weekend days."
        )
    if is_playing:
        time.sleep(_PLAYBACK_INTERVAL_S)
        st.rerun(scope="fragment")


def _find_peak_variance_block(day: _DayPopulation) -> int:
    """Return the index of the block whose present population has the highest standard deviation over the day."""
    return int(pd.DataFrame(day.counts.people[day.rows]).std().fillna(-1).argmax())


def _render_hour_slider(hours: list[int], is_playing: bool) -> int:
    """Render the slider and return the hour. Playback keeps it out of the URL and the browser history."""
    default_hour = _DEFAULT_HOUR if _DEFAULT_HOUR in hours else hours[0]
    format_hour = "{:02d}:00".format
    if is_playing:
        previous_hour = st.session_state.get(_PLAYBACK_HOUR_KEY, get_url_option("hour", hours, default_hour))
        st.session_state[_PLAYBACK_HOUR_KEY] = next((hour for hour in hours if hour > previous_hour), hours[0])
        st.session_state[_PLAYBACK_SLIDER_KEY] = st.session_state[_PLAYBACK_HOUR_KEY]
        return st.select_slider("Hour", hours, key=_PLAYBACK_SLIDER_KEY, format_func=format_hour, disabled=True)
    if _PLAYBACK_HOUR_KEY in st.session_state:
        st.query_params["hour"] = str(st.session_state.pop(_PLAYBACK_HOUR_KEY))
    return render_url_choice(st.select_slider, "Hour", "hour", hours, default=default_hour, format_func=format_hour)


def _render_population_map(view: PeopleView, day: _DayPopulation, hour_index: int, relative_to_baseline: bool) -> None:
    row = day.rows[hour_index]
    if day.counts.period.is_missing[row]:
        view.render_map([view.build_block_layer()], "missing-hour-map")
        render_legend({"No counts: too few records were delivered for this hour": MUTED_COLOR})
        return
    people = day.counts.people[row]
    if relative_to_baseline:
        colors, legend_items, title = _map_change_to_colors(people, day.baseline[hour_index])
    else:
        area_km2 = cache.load_geometries(view.blocks, "blocks")["area_km2"].to_numpy()
        colors, legend_items, title = make_density_style(people, day.counts.people[day.rows], area_km2)
    tooltips = [
        f"{name}: {SUPPRESSED_LABEL.lower()}"
        if np.isnan(count)
        else "{}: {} ({} to {})".format(name, *map(palette.format_compact_number, (count, low, high)))
        for name, count, low, high in zip(
            view.get_zoning().ids, people, day.counts.low[row], day.counts.high[row], strict=True
        )
    ]
    selection = SharedSelection("head-counts", "map")
    if clicked := selection.get_clicked_items("map"):
        st.query_params["block"] = view.get_zoning().ids[clicked[0]["block"]]
    view.render_map([view.build_block_layer(colors, tooltips)], selection.get_key("map"))
    render_legend(legend_items | ({SUPPRESSED_LABEL: MUTED_COLOR} if view.as_recipient else {}), title)


def _map_change_to_colors(people: np.ndarray, baseline: np.ndarray) -> ChoroplethStyle:
    change = (people - baseline) / np.maximum(baseline, 1)
    labels = (f"{_MAX_RELATIVE_CHANGE:.0%} fewer", "As usual", f"{_MAX_RELATIVE_CHANGE:.0%} more")
    legend_items = dict(zip(labels, DIVERGING_COLORS, strict=True))
    if np.isnan(baseline).all():
        legend_items = {"No other day of this type for a baseline": MUTED_COLOR}
    return ChoroplethStyle(
        interpolate_colors(0.5 + change / _MAX_RELATIVE_CHANGE / 2, DIVERGING_COLORS), legend_items, ""
    )


def render_flows(view: PeopleView) -> None:
    """Render the largest origin-destination flows for a departure hour and trip purpose.

    Args:
        view: Counts to show, and whether disclosure control is applied to them.
    """
    lines = cache.load_table(view.people, "lines")
    hours = sorted(lines["hour"].dropna().astype(int).unique().tolist())
    with st.container(horizontal=True, vertical_alignment="bottom"):
        departure = render_url_choice(
            st.selectbox, "Departure", "departure", [_FULL_PERIOD, *hours], format_func=_format_departure, width=290
        )
        purpose = render_url_choice(
            st.segmented_control,
            "Going to",
            "purpose",
            [_ALL_PURPOSES, *PURPOSES],
            format_func=str.title,
            required=True,
        )
        segment = render_segment_selector(view)

    by_hour = departure != _FULL_PERIOD
    grouping = Grouping(
        by="weekday-hour" if by_hour else "period",
        purpose=purpose != _ALL_PURPOSES,
        segment=bool(segment),
        districts=choose_flow_line_districts(view.blocks),
    )
    if segment:
        lines = load_exact_rows(view, "flows", grouping)
        lines = lines[lines["segment"] == segment].reindex(columns=lines.columns.union(["hour", "purpose"], sort=False))
    rows = lines[lines["hour"] == departure] if by_hour else lines[lines["hour"].isna()].drop(columns="hour")
    rows = (
        rows[rows["purpose"] == purpose] if grouping.purpose else rows[rows["purpose"].isna()].drop(columns="purpose")
    )
    displayed_rows = view.get_displayed_rows("flows", rows, grouping)[["origin", "destination", "trips", "low", "high"]]
    _render_flow_map_and_table(
        view, displayed_rows, cache.load_table(view.people, "centres").set_index("zone"), "trips"
    )
    render_aggregate_download(view, "flows", "Flows", grouping)


def _format_departure(choice: str | int) -> str:
    return choice if isinstance(choice, str) else f"A typical weekday, {choice:02d}:00 to {choice + 1:02d}:00"


@cache.cache_results()
def _load_largest_commutes(people: Artifact[PeopleSummary]) -> pd.DataFrame:
    return people.read_frame("commuting").nlargest(MAX_FLOW_LINES, "people")


def render_commuting(view: PeopleView) -> None:
    """Render the largest home-to-work flows.

    Args:
        view: Counts to show, and whether disclosure control is applied to them.
    """
    displayed_rows = view.get_displayed_rows("commuting", _load_largest_commutes(view.people))
    _render_flow_map_and_table(
        view, displayed_rows[["home", "work", "people", "low", "high"]], view.get_zoning().get_centers(), "people"
    )
    render_aggregate_download(view, "commuting", "Commuting")


def _render_flow_map_and_table(view: PeopleView, rows: pd.DataFrame, centers: pd.DataFrame, count_column: str) -> None:
    """Render `rows`, whose columns are two zone ids, `count_column`, and its interval bounds `low` and `high`."""
    if rows.empty:
        empty_message = (
            "No row of this table has enough users to be released." if view.as_recipient else f"No {count_column} here."
        )
        st.info(empty_message, icon=":material/info:")
        return
    rows = rows.sort_values(count_column, ascending=False, kind="stable")
    left, right = st.columns([3, 2])
    with left:
        if view.check_coordinates():
            _render_flow_map(view, rows.head(_MAX_DRAWN_LINES), centers, count_column)
    titles = {count_column: count_column.title(), "low": "95% from", "high": "95% to"}
    number_format = "%,.0f" if rows[count_column].max() > 100 else "%.1f"
    columns = {name: st.column_config.NumberColumn(title, format=number_format) for name, title in titles.items()}
    columns |= {name: st.column_config.TextColumn(name.title()) for name in rows.columns[:2]}
    right.dataframe(
        rows, hide_index=True, height=MAP_HEIGHT_PX if len(rows) > _VISIBLE_ROW_COUNT else "auto", column_config=columns
    )


def _render_flow_map(view: PeopleView, rows: pd.DataFrame, centers: pd.DataFrame, count_column: str) -> None:
    start_ids, end_ids = (rows[name] for name in rows.columns[:2])
    starts = centers.loc[start_ids].to_numpy()
    ends = centers.loc[end_ids].to_numpy()
    counts = rows[count_column].to_numpy()
    tooltips = np.array(
        [
            f"{origin} to {destination}\n{count_column.title()}: {palette.format_compact_number(count)}"
            for origin, destination, count in zip(start_ids, end_ids, counts, strict=True)
        ]
    )
    has_coordinates = np.isfinite(starts + ends).all(axis=1)
    is_intrazonal = (start_ids == end_ids).to_numpy() & has_coordinates
    is_interzonal = ~is_intrazonal & has_coordinates

    layers = [view.build_block_layer()]
    if is_intrazonal.any():
        radius = 2 + _MAX_DISC_RADIUS_PX * np.sqrt(counts[is_intrazonal] / counts[is_intrazonal].max())
        lon, lat = starts[is_intrazonal].T
        layers.append(
            maps.build_point_layer(
                "inside", lon, lat, radius.round(1), to_rgba(MUTED_COLOR, 130), tip=tooltips[is_intrazonal]
            )
        )
    if is_interzonal.any():
        width = np.maximum(_MAX_LINE_WIDTH_PX * counts[is_interzonal] / counts[is_interzonal].max(), 0.5).round(1)
        layers.append(
            maps.build_arc_layer(
                "lines",
                starts[is_interzonal],
                ends[is_interzonal],
                to_rgba(CLEAN_COLOR, 150),
                width,
                tip=tooltips[is_interzonal],
            )
        )
    bbox = (
        maps.compute_bounding_box(*np.concatenate([starts[has_coordinates], ends[has_coordinates]]).T)
        if has_coordinates.any()
        else None
    )
    view.render_map(layers, f"lines-{count_column}", bbox)
    render_legend(
        {"Between zones, bending to the right": CLEAN_COLOR, "Inside one zone": MUTED_COLOR},
        f"The {len(rows)} largest:",
    )


def render_travel_statistics(view: PeopleView) -> None:
    """Render the distribution of each travel measure.

    Args:
        view: Counts to show, and whether disclosure control is applied to them.
    """
    displayed_rows = view.get_displayed_rows("travel", cache.load_table(view.people, "travel"))
    for column, measure in zip(st.columns(2) * 2, TRAVEL_CLASS_EDGES, strict=True):
        with column:
            view.render_chart(plot_travel_distribution(displayed_rows, measure), f"travel-{measure}")
    for sentence in describe_unresolved_lengths(view.people.summary["min_length_km"]):
        st.caption(sentence)
    render_aggregate_download(view, "travel", "Travel")


def render_census(view: PeopleView) -> None:
    """Render the sample's coverage of the census, and the form for a census file.

    Args:
        view: Counts whose census weights are shown.
    """
    if view.people.summary["census"]:
        _render_census_coverage(view)
    else:
        st.info(
            "Each user counts as one person. A census weights users up to the residents of their home block.",
            icon=":material/info:",
        )
    with st.expander("Census and settings", expanded=not view.people.summary["census"]):
        _render_census_form(view)
    render_command_line(view.study, "people", view.people.settings)


def _render_census_coverage(view: PeopleView) -> None:
    summary = view.people.summary
    zones = cache.load_table(view.people, "weights").iloc[:-1].assign(block_id=view.get_zoning().ids)
    census_zones = zones.dropna()
    coverage = measure_coverage(census_zones)
    st.markdown(
        f"**{summary['users_with_home_in_census']:,} users represent the "
        f"{census_zones['residents'].sum():,.0f} residents** of {escape_markdown(summary['census'] or '')}, "
        f"which is {coverage.users_per_100:.2g} in 100. They are spread unevenly: "
        f"{coverage.bias:.0%} of them would have to move to match the census. The weights correct for that, but not "
        "for age, income or who carries a phone."
    )
    if coverage.residents_without_users >= 0.01:
        st.warning(
            f"{coverage.residents_without_users:.0%} of residents live in blocks with no user. "
            "Users in other blocks represent them."
        )
    if summary["blocks_not_in_census"]:
        st.warning(
            f"The census lacks {format_count(summary['blocks_not_in_census'], 'block')}. "
            "Their users get the average weight."
        )
    left, right = st.columns([3, 2])
    with left:
        if view.check_coordinates():
            _render_coverage_map(view, zones, coverage.users_per_100)
    with right:
        view.render_chart(plot_census_coverage(census_zones), "coverage")
    render_aggregate_download(view, "homes", "Residents per block")


def _render_coverage_map(view: PeopleView, zones: pd.DataFrame, mean_users_per_100: float) -> None:
    users_per_100 = 100 * zones["users"] / zones["residents"].where(zones["residents"] > 0)
    log2_ratio = np.log2((users_per_100 / mean_users_per_100).clip(lower=0.5)).to_numpy()
    tooltips = [
        f"{zone.block_id}: {format_count(round(zone.users), 'user')}, with a weight of {zone.weight:,.1f}"
        for zone in zones.itertuples()
    ]
    layer = view.build_block_layer(interpolate_colors(0.5 + log2_ratio / 2, DIVERGING_COLORS), tooltips)
    view.render_map([layer], "coverage-map")
    legend_items = dict(zip(("Half the average", "Average", "Twice"), DIVERGING_COLORS, strict=True))
    render_legend(legend_items | {"No residents given": MUTED_COLOR}, "Users per resident:")


def _render_census_form(view: PeopleView) -> None:
    path = render_file_input(
        view.study, "Census", "census", "A table with a block id and a number of residents in each row."
    )
    column = st.text_input("Column of residents", placeholder="Found by its name", width=300).strip()
    encoding = st.text_input("Text encoding", placeholder="utf-8", width=300).strip() or "utf-8"
    impute_trips = st.checkbox("Add the estimated unobserved trips", view.people.settings["hidden_trips"])
    without_census = bool(view.people.summary["census"] and not path) and st.checkbox("Without census")
    label = "Count with this census" if path else "Count again"
    if st.button(label, type="primary" if path else "secondary", disabled=has_active_job(view.study)):
        options: dict[str, Any] = (
            {"census": path, "census_column": column or None, "encoding": encoding} if path else {}
        )
        options["without_census"] = without_census
        start_job(view.study, "Counting people", ("people", options | {"hidden_trips": impute_trips}))

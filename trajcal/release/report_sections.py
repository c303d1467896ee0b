"""The sections of the report. Each yields paragraphs, figures, and the artifacts that they come from."""

from typing import Any

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from trajcal.base.clock import to_day_number
from trajcal.base.errors import InputError
from trajcal.base.formatting import format_count
from trajcal.base.projection import Projection
from trajcal.blocks.steps import BLOCKS
from trajcal.charts import intake, models, palette, quality, traffic
from trajcal.charts.incidents import plot_incident_calendar
from trajcal.charts.map_shapes import make_flow_curves
from trajcal.charts.palette import CLEAN_COLOR, FLAGGED_COLOR, MUTED_COLOR, SEQUENTIAL_COLORS
from trajcal.charts.people import NON_RESIDENT_LABELS, TRAVEL_CAPTIONS, plot_travel_distribution, plot_visitors
from trajcal.charts.report_figure import ReportFigure
from trajcal.charts.svg_map import SvgMap
from trajcal.cleaning.steps import CLEAN, CleanSummary
from trajcal.incidents.descriptions import describe_consequences
from trajcal.incidents.steps import INCIDENTS
from trajcal.incidents.steps.reading import build_incident_table, load_incident_schedule
from trajcal.ingest.steps import RECORDS
from trajcal.people.disclosure_control import MIN_RELEASED_SHARE
from trajcal.people.limitations import describe_limitations, describe_unresolved_lengths
from trajcal.people.settings import MIN_USERS, Grouping
from trajcal.people.steps import PEOPLE, PeopleSummary
from trajcal.people.steps.sampling import load_period
from trajcal.prediction.settings import CompareSettings
from trajcal.prediction.steps import PLACE_FORECAST, RUN
from trajcal.prediction.steps.comparison import VIEW_TITLES, Comparison, compare, format_leaderboard
from trajcal.quality.settings import HIGH_SCORE_THRESHOLD, LOW_SCORE_THRESHOLD, SCORERS
from trajcal.quality.steps import SCORES, SELECTION
from trajcal.release.disclosure import read_released_shares
from trajcal.release.figure_data import prepare_export_quietly, release_user_histogram, to_bin_heights
from trajcal.release.report_context import (
    BACKGROUND_COLOR,
    MAX_TABLE_ROWS,
    SUPPRESSED_LEGEND,
    ReportContext,
    ReportElements,
    add_basemap,
    build_display_table,
    describe_suppression,
    format_long_date,
    is_mappable,
)
from trajcal.release.traffic_disclosure import has_exact_population
from trajcal.review.settings import RoundSettings
from trajcal.review.steps import ROUND
from trajcal.review.steps.rounds import review_results
from trajcal.study import Artifact
from trajcal.traffic.formatting import build_alert_backtest_table, format_minutes, get_class_names
from trajcal.traffic.steps import ALERTS, COUNTS, FORECAST, VOLUMES, AlertsSummary, ForecastSummary, VolumesSummary
from trajcal.traffic.steps.alerts import get_alert_settings, get_backtest_outcomes
from trajcal.traffic.steps.class_forecasts import (
    StoredForecast,
    build_class_scores_table,
    format_forecaster_name,
    label_forecasts,
    list_forecasts,
)
from trajcal.traffic.steps.selection import read_cell_ids
from trajcal.traffic.steps.volumes import build_cell_table, build_volume_errors_table, compute_day_totals, read_volumes

_POPULATION_MAP_HOURS = (3, 14)
_MAX_FLOW_LINES = 100
_MAX_ZONE_LABELS = 40
_HALF_WIDTH_PX = 334  # two maps fit side by side
_FORECAST_MAP_HOUR = 14
_MAX_TOWER_PAIRS = 300
_BLOCK_SOURCES = {"roads": "cut along roads", "zones": "from a file of zones", "voronoi": "drawn around the towers"}


def iter_intake_section(context: ReportContext) -> ReportElements:
    """Yield the intake report and the list of unknown towers.

    Args:
        context: Study and threshold of the report.
    """
    records = RECORDS.get_selected(context.study)
    if records is None:
        return
    blocks = BLOCKS.get_current(context.study)
    yield from intake.iter_intake_report(context.study, records, blocks.summary["blocks"] if blocks else None)
    if "unknown tower" in records.summary["rejected"]:
        unknown = context.load_table("unknown-towers", records)[["tower_id", "records"]]
        yield ReportFigure(
            unknown.set_axis(["Tower", "Records"], axis="columns"),
            "These towers have no position in the tower table. Their numbers of records carry noise, and are left "
            f"blank where {format_count(context.min_users, 'user')} or fewer contributed.",
        )


def iter_incidents_section(context: ReportContext) -> ReportElements:
    """Yield the calendar and the list of incidents, including dismissed ones, unless there is none.

    Args:
        context: Study and threshold of the report.
    """
    incidents = INCIDENTS.get_current(context.study)
    if incidents is None or (table := build_incident_table(incidents)).empty:
        return
    schedule = load_incident_schedule(incidents)
    yield describe_consequences(schedule)
    yield ReportFigure(
        plot_incident_calendar(incidents.load_parent("records").read_frame("hours"), schedule, context.study.timezone),
        "Records in each hour, and the incidents in force. Consecutive days without records share one column.",
    )
    caption = "Each incident was detected, added by the analyst, or detected and then dismissed by the analyst."
    if len(table) > MAX_TABLE_ROWS:
        caption += f" These are the last {MAX_TABLE_ROWS}; the export `incidents` has all that are in force."
    yield ReportFigure(table.tail(MAX_TABLE_ROWS), caption)


def iter_blocks_section(context: ReportContext) -> ReportElements:
    """Yield the map of blocks, or only their description if the shapes are personal data.

    Args:
        context: Study and threshold of the report.
    """
    blocks = BLOCKS.get_selected(context.study)
    if blocks is None or blocks.summary["source"] == "places":
        return
    summary = blocks.summary
    caption = (
        f"People are counted in {format_count(summary['blocks'], 'block')} {_BLOCK_SOURCES[summary['source']]}, "
        f"with a median area of {summary['median_area_km2']:.3g} km²."
    )
    if summary["outer_zones"]:
        caption += f" What lies beyond the map is counted in {format_count(summary['outer_zones'], 'outer zone')}."
    if (zones := context.load_inner_zones(blocks)) is None:
        yield f"{caption} They are not drawn, since their shapes would show where users were."
    else:
        svg_map = SvgMap(zones.to_numpy())
        svg_map.add_polygons(zones.to_numpy(), SEQUENTIAL_COLORS[0], SEQUENTIAL_COLORS[3])
        add_basemap(svg_map, blocks)
        yield ReportFigure(svg_map, caption)
    if blocks.parents["outline"]:
        yield blocks.load_parent("outline")
    yield blocks


def iter_noise_section(context: ReportContext) -> ReportElements:
    """Yield the histogram of users' noise shares, and the tower pairs that oscillate most.

    Args:
        context: Study and threshold of the report.
    """
    cleaned = CLEAN.get_selected(context.study)
    if cleaned is None:
        return
    summary = cleaned.summary
    caption = (
        f"The cleaner labels {summary['changed'] / summary['records']:.1%} of the records as oscillation. Changes of "
        f"site fall from {summary['raw_moves']:,} in the raw records to {summary['moves']:,} in the cleaned ones."
    )
    yield from _iter_user_histogram(context, cleaned, "noise_share", "Noise share of a user's records", caption)
    yield from _iter_tower_swaps(context, cleaned)
    yield cleaned


def _iter_user_histogram(
    context: ReportContext,
    artifact: Artifact[Any],
    column: str,
    x_label: str,
    caption: str,
    thresholds: tuple[float, float] | None = None,
) -> ReportElements:
    bins = release_user_histogram(context.study, artifact, column, context.min_users, context.recipient)
    if bins.empty:
        yield f"{caption} There are too few users for a histogram."
    else:
        yield ReportFigure(
            quality.plot_user_histogram(to_bin_heights(bins), x_label, thresholds=thresholds),
            f"{caption} {describe_suppression(bins)}",
        )


def _iter_tower_swaps(context: ReportContext, cleaned: Artifact[CleanSummary]) -> ReportElements:
    pairs = context.load_table("swaps", cleaned)
    if pairs.empty:
        yield "No pair of oscillating towers has enough users to be released."
        return
    largest = pairs.nlargest(_MAX_TOWER_PAIRS, "records")
    if is_mappable(pairs) and (svg_map := _plot_swaps_map(context, cleaned, largest)):
        yield ReportFigure(
            svg_map, f"Where stationary phones oscillate between two towers. {describe_suppression(pairs)}"
        )
    titles = {"tower_id": "Tower", "other_tower_id": "Other tower", "records": "Records", "users": "Users"}
    yield ReportFigure(
        build_display_table(largest, titles), f"The tower pairs that oscillate most. {describe_suppression(pairs)}"
    )


def _plot_swaps_map(context: ReportContext, cleaned: Artifact[CleanSummary], pairs: pd.DataFrame) -> SvgMap | None:
    towers = context.load_shapes("tower_id", cleaned)
    if towers is None:
        return None
    pairs = pairs[pairs["tower_id"].isin(towers.index) & pairs["other_tower_id"].isin(towers.index)]
    if pairs.empty:
        return None
    starts, ends = (towers.loc[pairs[end], ["lon", "lat"]].to_numpy() for end in ("tower_id", "other_tower_id"))
    curves = make_flow_curves(starts, ends)
    blocks = BLOCKS.get_selected(context.study)
    zones = context.load_inner_zones(blocks) if blocks else None
    svg_map = SvgMap(curves if zones is None else zones.to_numpy())
    if zones is not None:
        svg_map.add_polygons(zones.to_numpy(), BACKGROUND_COLOR)
    add_basemap(svg_map, blocks)
    svg_map.add_points(shapely.points(np.unique(np.vstack([starts, ends]), axis=0)), MUTED_COLOR, 1.5)
    svg_map.add_lines(
        curves, FLAGGED_COLOR, 1 + 4 * np.sqrt(pairs["records"] / max(pairs["records"].max(), 1)).to_numpy(), 0.8
    )
    svg_map.set_legend({f"{format_count(len(pairs), 'pair')} of towers; wider is more records": FLAGGED_COLOR})
    return svg_map


def iter_people_section(context: ReportContext) -> ReportElements:
    """Yield the present population, flows, commutes and travel distributions, all in one zoning.

    Args:
        context: Study and threshold of the report.
    """
    people = PEOPLE.get_selected(context.study)
    if people is None:
        return
    summary = people.summary
    unit = "people, as weighted to the census," if summary["census"] else "users"
    yield (
        f"On an average day {summary['people']:,.0f} {unit} make {summary['trips_per_person_day']:.1f} trips each, "
        f"of which an estimated {summary['hidden_trips_share']:.0%} are unobserved."
        if summary["users"] > 1
        else "The study has one person."
    )
    period = load_period(people)
    yield from describe_limitations(period)
    districts = _choose_districts(people, context.min_users)
    if districts:
        yield f"Blocks are merged into {format_count(districts, 'district')} here, so that fewer rows are suppressed."
    zones = context.load_inner_zones(people, districts)
    if zones is not None:
        yield from _iter_population_maps(context.load_table("population", people, districts=districts), zones)
    flows = context.load_table("flows", people, by="period", districts=districts)
    flows_subject = f"The largest flows of the study's {format_count(int(period.select_sum_days().sum()), 'day')}"
    yield from _iter_od_figures(
        people, flows, zones, {"origin": "From", "destination": "To", "trips": "Trips"}, flows_subject
    )
    commutes = context.load_table("commuting", people, districts=districts)
    titles = {"home": "Home", "work": "Work", "people": "People"}
    yield from _iter_od_figures(people, commutes, zones, titles, "The largest commutes")
    travel = context.load_table("travel", people)
    for measure, caption in TRAVEL_CAPTIONS.items():
        if travel["measure"].eq(measure).any():
            yield ReportFigure(
                plot_travel_distribution(travel, measure),
                f"{caption} Whiskers are 95% intervals; bars of few users are suppressed.",
            )
    yield from describe_unresolved_lengths(summary["min_length_km"])
    if summary["non_residents"]:
        visitors = context.load_table("visitors", people)
        if visitors["segment"].isin(NON_RESIDENT_LABELS).any():
            caption = "People from outside the area. Hatched days have an incident; bars of few users are suppressed."
            yield ReportFigure(plot_visitors(visitors), caption)
    yield people


def _choose_districts(people: Artifact[PeopleSummary], min_users: int) -> int | None:
    """Choose the finest zoning that releases most population and flows. Two zonings would allow differencing."""
    population_shares = read_released_shares("population", people, min_users)
    flow_shares = read_released_shares("flows", people, min_users)
    levels = sorted((grouping.districts for grouping in population_shares), key=lambda count: -(count or np.inf))
    for districts in levels:
        shares = (
            population_shares[Grouping(districts=districts)],
            flow_shares.get(Grouping(by="period", districts=districts), 1),
        )
        if min(shares) >= MIN_RELEASED_SHARE:
            return districts
    return levels[-1] if levels else None


def _iter_population_maps(counts: pd.DataFrame, zones: gpd.GeoSeries) -> ReportElements:
    """Yield night and day maps of the day with the largest released population, preferring a weekday."""
    if not is_mappable(counts):
        yield f"Population counts have too few users each to be mapped. {describe_suppression(counts)}"
        return
    dates = counts["time"].dt.date
    totals = counts["people"].groupby(dates).sum()
    date = max(totals.index, key=lambda day: (day.weekday() < 5, totals[day]))
    day = counts[dates == date]
    by_hour = day.pivot_table("people", day["time"].dt.hour, "block_id", observed=True)
    by_hour = by_hour.reindex(index=range(24), columns=zones.index).to_numpy(float)
    maps = [
        _plot_density_map(zones, by_hour[hour], by_hour, f" at {hour:02d}:00", _HALF_WIDTH_PX)
        for hour in _POPULATION_MAP_HOURS
    ]
    yield ReportFigure(
        maps, f"Where people were on {format_long_date(date)}, by night and by day. {describe_suppression(counts)}"
    )


def _plot_density_map(
    zones: gpd.GeoSeries, people: np.ndarray, hourly_people: np.ndarray, title_suffix: str, width: int = 680
) -> SvgMap:
    shapes = zones.to_numpy()
    area_km2 = shapely.area(Projection.from_geometries(shapes).project_geometry(shapes)) / 1e6
    colors, legend, title = palette.make_density_style(people, hourly_people, area_km2)
    svg_map = SvgMap(shapes, width)
    svg_map.add_polygons(shapes, colors)
    svg_map.set_legend(legend | SUPPRESSED_LEGEND if np.isnan(people).any() else legend, title + title_suffix)
    return svg_map


def _iter_od_figures(
    people: Artifact[PeopleSummary],
    rows: pd.DataFrame,
    zones: gpd.GeoSeries | None,
    titles: dict[str, str],
    subject: str,
) -> ReportElements:
    """Yield a map and table of the largest rows. `titles` has the two zone columns, then the count column."""
    start, end, unit = titles
    if rows.empty:
        yield f"{subject} have too few users each to pass disclosure control."
        return
    largest = rows.nlargest(_MAX_FLOW_LINES, unit)
    if zones is not None and is_mappable(rows):
        mappable = largest[largest[start].isin(zones.index) & largest[end].isin(zones.index)]
        if len(mappable):
            svg_map = _plot_od_map(people, zones, mappable[start], mappable[end], mappable[unit].to_numpy())
            yield ReportFigure(
                svg_map, f"{subject}. A line bends to the right of its direction. {describe_suppression(rows)}"
            )
    table = build_display_table(largest, titles | {"low": "95% from", "high": "95% to"})
    yield ReportFigure(table, f"{subject}, in {unit}. {describe_suppression(rows)}")


def _plot_od_map(
    people: Artifact[PeopleSummary], zones: gpd.GeoSeries, start_ids: pd.Series, end_ids: pd.Series, counts: np.ndarray
) -> SvgMap:
    centers = pd.Series(shapely.point_on_surface(zones.to_numpy()), zones.index)
    starts = centers[start_ids].to_numpy()
    ends = centers[end_ids].to_numpy()
    is_intrazonal = (start_ids == end_ids).to_numpy()
    svg_map = SvgMap(zones.to_numpy())
    svg_map.add_polygons(zones.to_numpy(), BACKGROUND_COLOR, MUTED_COLOR)
    add_basemap(svg_map, people.load_parent("blocks"))
    legend = {}
    if is_intrazonal.any():
        max_count = counts[is_intrazonal].max()
        svg_map.add_points(starts[is_intrazonal], MUTED_COLOR, 2 + 16 * np.sqrt(counts[is_intrazonal] / max_count), 0.5)
        legend[f"Inside one zone; the largest is {palette.format_compact_number(max_count)}"] = MUTED_COLOR
    if not is_intrazonal.all():
        max_count = counts[~is_intrazonal].max()
        curves = make_flow_curves(
            shapely.get_coordinates(starts[~is_intrazonal]), shapely.get_coordinates(ends[~is_intrazonal])
        )
        svg_map.add_lines(curves, CLEAN_COLOR, np.maximum(8 * counts[~is_intrazonal] / max_count, 0.5), 0.6)
        legend[f"Between zones; the widest is {palette.format_compact_number(max_count)}"] = CLEAN_COLOR
    labeled_ids = pd.unique(np.column_stack([start_ids, end_ids]).ravel())[:_MAX_ZONE_LABELS]
    svg_map.add_labels(centers[labeled_ids].to_numpy(), labeled_ids.tolist())
    svg_map.set_legend(legend)
    return svg_map


def iter_scores_section(context: ReportContext) -> ReportElements:
    """Yield each scorer's histogram, and the effect of the strict filter.

    Args:
        context: Study and threshold of the report.
    """
    for scores in filter(None, (SCORES.get_selected(context.study, scorer) for scorer in SCORERS)):
        summary = scores.summary
        caption = (
            f"The {summary['scorer']} scorer puts {summary['share_low']:.1%} of users below {LOW_SCORE_THRESHOLD} and "
            f"{summary['share_high']:.1%} above {HIGH_SCORE_THRESHOLD}."
        )
        yield from _iter_user_histogram(
            context, scores, "score", "Quality score", caption, (LOW_SCORE_THRESHOLD, HIGH_SCORE_THRESHOLD)
        )
        yield scores
    if selection := SELECTION.get_selected(context.study):
        selection_summary = selection.summary
        yield ReportFigure(
            quality.plot_selection_funnel(selection_summary["funnel"]),
            quality.describe_selection_funnel(selection_summary),
        )
        yield ReportFigure(
            quality.plot_mode_shares(selection_summary["mode_shares"]), quality.describe_mode_shift(selection_summary)
        )
        yield selection


def iter_review_section(context: ReportContext) -> ReportElements:
    """Yield the ratings and agreement of each review round that has ratings.

    Args:
        context: Study and threshold of the report.
    """
    for review_round in ROUND.list_artifacts(context.study):
        results = review_results.__wrapped__(context.study, RoundSettings(round=review_round.id))
        if results["ratings"]:
            caption = "Blind ratings of how understandable the trajectories are, from 0 to 2."
            yield ReportFigure(quality.build_review_table(results), f"{caption} {quality.describe_agreement(results)}")
            yield review_round


def iter_prediction_section(context: ReportContext) -> ReportElements:
    """Yield the comparison of next-place methods.

    Args:
        context: Study and threshold of the report.
    """
    run = RUN.get_selected(context.study)
    if run is None:
        return
    comparison = compare.__wrapped__(context.study, CompareSettings())
    for view in comparison.views:
        yield from _iter_comparison_view(comparison, view)
    yield from comparison.verdicts
    yield run.load_parent("split")
    yield from (seeds[0] for seeds in comparison.methods.values())


def _iter_comparison_view(comparison: Comparison, view: str) -> ReportElements:
    rows = comparison.table[comparison.table["view"] == view]
    summary = rows.iloc[0]
    if not summary["targets"]:
        return
    best_method, *others = comparison.rank_methods(view)
    if view == "moves" and others:
        colors = models.assign_method_colors(list(comparison.methods))
        chart = models.plot_metric_intervals(rows["method"], rows, "top1", "Top@1 % on moves", colors)
        yield ReportFigure(chart, "How often each method predicts the block that a user moves to, with 95% intervals.")
    caption = (
        f"{VIEW_TITLES[view]}: {format_count(summary['targets'], 'target')} of "
        f"{format_count(summary['users'], 'user')}, with 95% intervals. {models.VIEW_DESCRIPTIONS[view]} "
        f"{comparison.versus(best_method, others[0], view) if others else ''}"
    )
    yield ReportFigure(format_leaderboard(comparison, view).drop(columns="Training s"), caption)


def iter_multi_step_section(context: ReportContext) -> ReportElements:
    """Yield the multi-step forecast's map of expected people, and its held-out metrics.

    Args:
        context: Study and threshold of the report.
    """
    forecast = PLACE_FORECAST.get_selected(context.study)
    if forecast is None:
        return
    summary = forecast.summary
    yield f"The places of {format_count(summary['users'], 'user')} are forecast from {summary['time'][:10]} on."
    expected = context.load_table("expected", forecast)
    if not is_mappable(expected):
        yield f"Blocks are expected to hold too few users each to be mapped. {describe_suppression(expected)}"
    elif (zones := context.load_inner_zones(forecast)) is not None:
        by_time = expected.pivot_table("people", "time", "block_id", observed=True).reindex(columns=zones.index)
        time = by_time.index[np.argmax(by_time.index.hour >= _FORECAST_MAP_HOUR)]
        svg_map = _plot_density_map(zones, by_time.loc[time].to_numpy(float), by_time.to_numpy(float), "")
        yield ReportFigure(
            svg_map,
            f"Where users are expected on {format_long_date(time)} at {time:%H:%M}. {describe_suppression(expected)}",
        )
    if "held_out" in summary:
        yield ReportFigure(models.build_held_out_table(summary), models.describe_held_out_table(summary))
    yield forecast


def iter_traffic_section(context: ReportContext) -> ReportElements:
    """Yield the volume forecast, capacity alerts and class forecasts.

    Args:
        context: Study and threshold of the report.
    """
    if volumes := VOLUMES.get_selected(context.study):
        yield ReportFigure(
            build_volume_errors_table(volumes),
            traffic.describe_forecast_errors(volumes.summary) + " Brackets are 95% intervals.",
        )
        if has_exact_population(context.study, volumes):
            yield from _iter_released_volumes(context, volumes)
        elif _can_release(context, "volumes", volumes):
            yield from _iter_next_day_volumes(context, volumes)
        yield volumes
    if (alerts := ALERTS.get_selected(context.study)) and _can_release(context, "alerts", alerts):
        yield from _iter_alerts(context, alerts)
    if class_forecast := FORECAST.get_selected(context.study):
        yield from _iter_class_forecasts(context, class_forecast)


def _can_release(context: ReportContext, table_name: str, artifact: Artifact[Any]) -> bool:
    """Return False if the forecast's input counts had no disclosure control, or a lower threshold than the report."""
    if COUNTS.find_ancestor(artifact).parents.get("people") and context.min_users > MIN_USERS:
        return False
    try:
        prepare_export_quietly(context.study, table_name, artifact, {})
    except InputError:
        return False
    return True


def _iter_cell_map(
    context: ReportContext, artifact: Artifact[Any], ids: pd.Series, style: palette.ChoroplethStyle, caption: str
) -> ReportElements:
    cells = context.load_shapes("cell_id", artifact)
    if cells is None:
        return
    cells = cells.reindex(ids)
    is_drawn = cells.geometry.notna().to_numpy()
    if "outer" in cells:
        is_drawn = is_drawn & cells["outer"].eq(False).to_numpy()
    if is_drawn.any():
        shapes = cells.geometry.to_numpy()[is_drawn]
        svg_map = SvgMap(shapes, max_height=360)
        svg_map.add_polygons(shapes, np.array(style.colors)[is_drawn].tolist())
        svg_map.set_legend(style.legend, style.title)
        yield ReportFigure(svg_map, caption)


def _iter_next_day_volumes(context: ReportContext, artifact: Artifact[VolumesSummary]) -> ReportElements:
    volumes = read_volumes(artifact)
    ids = read_cell_ids(artifact)
    date = pd.Timestamp(artifact.summary["next_day"]).date()
    day = to_day_number(date)
    totals = compute_day_totals(volumes, day)
    style = palette.make_volume_change_style(totals["change"].to_numpy())
    caption = f"Each cell's forecast volume on {format_long_date(date)}, against its seasonal baseline."
    yield from _iter_cell_map(context, artifact, ids, style, caption)
    busiest = int(totals["predicted"].argmax())
    steps = build_cell_table(volumes, busiest, day - 2, day, artifact.metadata["timezone"])
    chart = traffic.plot_volume_forecast(steps, "", f"Count in {format_minutes(artifact.summary['step_minutes'])}")
    yield ReportFigure(chart, f"The busiest cell, {ids.iloc[busiest]}. Each day is shown as forecast at its midnight.")


def _iter_released_volumes(context: ReportContext, artifact: Artifact[VolumesSummary]) -> ReportElements:
    if not _can_release(context, "volumes", artifact) or (table := context.load_table("volumes", artifact)).empty:
        return
    table = table[table["issued"] >= table["issued"].drop_duplicates().nlargest(3).min()]
    busiest = table.groupby("cell_id")["predicted"].sum().idxmax()
    step_minutes = artifact.summary["step_minutes"]
    steps = table[table["cell_id"] == busiest].set_index("time").asfreq(f"{step_minutes}min")
    yield ReportFigure(
        traffic.plot_volume_forecast(steps, "", "People present"),
        f"The busiest block, {busiest}, after disclosure control. Each day is shown as forecast at its midnight.",
    )


def _iter_alerts(context: ReportContext, artifact: Artifact[AlertsSummary]) -> ReportElements:
    risks = context.load_table("alerts", artifact)
    summary = artifact.summary
    caption = (
        f"{format_count(summary['alerts'], 'alert')} for {summary['next_day']}. An alert is a probability of "
        f"{get_alert_settings(artifact).threshold:.0%} or more that a cell exceeds its capacity."
    )
    yield from _iter_cell_map(
        context, artifact, risks["cell_id"], palette.make_probability_style(risks["chance"].to_numpy()), caption
    )
    table = traffic.build_risks_table(risks).head(MAX_TABLE_ROWS)
    if len(table):
        probabilities = table["Probability"].map("{:.0f}%".format)
        yield ReportFigure(
            table.assign(Probability=probabilities),
            f"The cells most likely to exceed capacity on {summary['next_day']}.",
        )
    yield ReportFigure(
        build_alert_backtest_table(get_backtest_outcomes(artifact)),
        "Outcomes of such alerts on the test days, in cell-days.",
    )
    yield artifact


def _iter_class_forecasts(context: ReportContext, latest: Artifact[ForecastSummary]) -> ReportElements:
    classes = latest.load_parent("classes")
    summary = classes.summary
    forecasts = label_forecasts(list_forecasts(context.study, classes), latest.settings["horizon"])
    lead_time = format_minutes(latest.settings["horizon"] * summary["step_minutes"])
    yield ReportFigure(
        build_class_scores_table({name: StoredForecast(forecast) for name, forecast in forecasts.items()}),
        f"Forecasts of how far each of {format_count(summary['cells'], 'cell')} lies above its seasonal baseline, "
        f"{lead_time} ahead, tested from {summary['test_from']}. Brackets are 95% intervals.",
    )
    names = get_class_names(classes.settings["edges"])
    chart = traffic.plot_confusion_matrix(np.array(latest.summary["confusion"]), names, "", as_shares=True)
    yield ReportFigure(
        chart, f"What {format_forecaster_name(latest)} forecast for each true class. Rows add up to 100%."
    )
    yield classes
    yield from forecasts.values()

"""Cells and counts view of the Traffic page: count import, one cell's series, and forecast settings."""

from typing import Any

import numpy as np
import pandas as pd
import streamlit as st

from trajcal.base.clock import to_datetime_index
from trajcal.base.errors import InputError
from trajcal.base.settings import split_comma_list
from trajcal.charts.palette import CLEAN_COLOR, MUTED_COLOR
from trajcal.charts.traffic import plot_traffic_series
from trajcal.study import Artifact, Study
from trajcal.traffic.classes import TrafficDataset
from trajcal.traffic.formatting import format_minutes
from trajcal.traffic.settings import CellSettings, ClassSettings, CountImportSettings, CountSettings, VolumeSettings
from trajcal.traffic.steps import CELL_MAP, CLASSES, COUNTS, VOLUMES, CountsSummary
from trajcal.traffic.steps.classes import load_traffic
from trajcal.traffic.steps.counts import get_imported_counts
from trajcal.traffic.steps.selection import select_cell_ids, validate_selection
from trajcal.ui import cache
from trajcal.ui.downloads import render_export_button
from trajcal.ui.forms import render_file_input, render_files_input
from trajcal.ui.jobs import start_job, warn_if_stale
from trajcal.ui.panels.importing import render_timezone_input
from trajcal.ui.panels.traffic_classes import start_class_forecasts
from trajcal.ui.panels.traffic_volumes import start_volume_forecast
from trajcal.ui.panels.traffic_widgets import (
    get_clicked_cell,
    get_last_options,
    render_cell_filter,
    render_cell_map,
    render_cell_selector,
    render_validated_form,
)
from trajcal.ui.selection import SharedSelection
from trajcal.ui.widgets import render_chart, render_command_line, render_error, render_legend, render_metrics

_MAX_PLOTTED_STEPS = 6_000


def render_counts_form(study: Study) -> None:
    """Render the form that imports traffic counts from files or derives them from the study's records.

    Args:
        study: Study shown on the page.
    """
    if st.radio("Counts from", ["Files", "This study's records"], horizontal=True) == "Files":
        _render_count_import_form(study)
    else:
        _render_record_count_form(study)


def _render_record_count_form(study: Study) -> None:
    with st.container(width=260):
        values, settings = render_validated_form(CountSettings, ["step_minutes"], "count", {})
    can_replace = True
    if get_imported_counts(study):
        st.warning("The study has imported counts. The present population would replace them in every forecast.")
        can_replace = st.checkbox("Replace the imported counts")
    if st.button("Count people per block", type="primary", disabled=not (settings and can_replace)):
        start_job(study, "Counting people", ("traffic count", values))
    render_command_line(study, "traffic count", values)


def _render_count_import_form(study: Study) -> None:
    has_cells = bool(CELL_MAP.get_selected(study) or get_imported_counts(study))
    values: dict[str, Any] = {
        "files": render_files_input(study, "Counts", "counts"),
        "cells": render_file_input(study, "Cells, if they have changed" if has_cells else "Cells", "cells"),
        "timezone": render_timezone_input(study),
    }
    with st.expander("How to read the files"):
        parse_options, _ = render_validated_form(
            CountImportSettings, ("sum", "decimal", "encoding", "time_format"), "counts", {}
        )
        extra_fields = ("file_timezone", "cell_id", "cell_layer", "cell_datum")
        parse_options, settings = render_validated_form(CountImportSettings, extra_fields, "counts", parse_options)
        columns = _render_column_mapping_input()
    values |= parse_options | {"column": columns}
    is_ready = values["files"] and values["timezone"] and (values["cells"] or has_cells)
    if st.button("Import counts", type="primary", disabled=not (is_ready and settings and columns is not None)):
        start_job(study, "Importing counts", ("traffic import", values))
    if is_ready:
        render_command_line(study, "traffic import", values)


def _render_column_mapping_input() -> dict[str, str] | None:
    mapping_text = st.text_input(
        "Columns, if their names are unusual", placeholder="time=Period, cell=Square, type=Kind"
    )
    try:
        return dict(CountImportSettings.from_options({"column": split_comma_list(mapping_text)}).column)
    except InputError as error:
        render_error(str(error))
        return None


def render_counts(study: Study) -> None:
    """Render the counts' summary, the cell map, one cell's series, and the forecast settings.

    Args:
        study: Study that has traffic counts.
    """
    counts = COUNTS.get_selected(study)
    assert counts, "the Traffic page stops earlier if there are no counts"
    warn_if_stale(study, COUNTS, counts)
    _render_counts_summary(counts)
    ids = cache.load_table(counts, "cells")["cell_id"]
    options = get_last_options(study, ClassSettings)
    filter_key = f"picked-{counts.id}"
    selected_cells_key = f"{filter_key}-cell"
    volumes, classes = VOLUMES.get_selected(study), CLASSES.get_selected(study)
    if volumes and (not classes or volumes.metadata["created"] > classes.metadata["created"]):
        volume_options = get_last_options(study, VolumeSettings)
        options |= {"cell": volume_options["cell"], "prefix": volume_options.get("prefix", "")}
    st.session_state.setdefault(selected_cells_key, options["cell"])

    selection = SharedSelection(f"cells-{counts.id}", "map")
    left, right = st.columns([2, 3])
    with left, st.container(horizontal=True, vertical_alignment="bottom"):
        toggled = selection.get_clicked_items("map") or selection.get_deselected_items("map")
        if toggled and st.session_state.get("picking"):
            st.session_state[selected_cells_key] = sorted(
                {*st.session_state[selected_cells_key]} ^ {toggled[0]["cell"]}
            )
        cell = render_cell_selector(ids.tolist(), ids.iloc[0], selection, get_clicked_cell(selection))
        st.toggle("Clicks choose cells", key="picking")

    st.subheader("Cells to forecast", anchor=False)
    cell_options = render_cell_filter(counts, filter_key, options)
    try:
        included_ids = select_cell_ids(counts, CellSettings.from_options(cell_options))
    except InputError:
        included_ids = ids[:0]
    if st.button("Forecast volumes", type="primary", disabled=included_ids.empty, help="The other settings are kept."):
        st.query_params["view"] = "Volumes"
        start_volume_forecast(study, get_last_options(study, VolumeSettings) | cell_options)
    st.subheader("Classes of these cells", anchor=False)
    values, settings = render_validated_form(
        ClassSettings,
        ("step_minutes", "test_from", "by_day_type"),
        "classes",
        options | cell_options | {"edges": _render_edges_input(options)},
        lambda class_settings: validate_selection(counts, class_settings),
    )
    if st.button("Forecast classes", disabled=settings is None):
        st.query_params["view"] = "Classes"
        start_class_forecasts(study, [values | {"model": model} for model in ("walk", "mln")])
    render_export_button(study, "Counts of all cells", "counts", run=counts.id)
    with st.expander("Add or replace counts"):
        render_counts_form(study)

    with left:
        is_included = ids.isin(included_ids)
        colors = np.where(is_included, CLEAN_COLOR, MUTED_COLOR).tolist()
        tooltips = np.where(is_included, "forecast", "left out").tolist()
        render_cell_map(study, counts, ids, colors, tooltips, selection.get_key("map"), highlighted_index=cell)
        render_legend({"Forecast": CLEAN_COLOR, "Left out": MUTED_COLOR})
    with right:
        _render_cell_series(study, counts, ids.iloc[cell], settings or ClassSettings())


def _render_counts_summary(counts: Artifact[CountsSummary]) -> None:
    summary = counts.summary
    render_metrics(
        {
            "Cells": summary["cells"],
            "Steps": summary["steps"],
            "Step": format_minutes(summary["step_minutes"]),
            "Missing": f"{summary['missing_share']:.1%}",
        }
    )
    sentences = [f"From {pd.Timestamp(summary['first']):%d %b %Y} to {pd.Timestamp(summary['last']):%d %b %Y}."]
    if summary.get("incident_share"):
        sentences.append(f"{summary['incident_share']:.1%} of the counts lie in incidents, and are missing.")
    if "people_per_user" in summary:
        sentences.append("These counts are exact. Downloads and reports pass disclosure control.")
    if summary.get("summed"):
        sentences.append(f"Added up: {', '.join(summary['summed'])}.")
    if summary.get("left_out"):
        sentences.append(f"Left out: {', '.join(summary['left_out'])}.")
    if summary.get("counts_in_two_files"):
        sentences.append(
            f"Counts that are in two files: {summary['counts_in_two_files']:,}. Those that differ, and have the later "
            f"file's value: {summary['counts_replaced']:,}."
        )
    st.text(" ".join(sentences))


def _render_edges_input(options: dict[str, Any]) -> list[Any]:
    """Render the class edges in percent, like the legends, and return them as fractions; invalid text is unchanged."""
    initial_text = ", ".join(f"{100 * float(edge):g}" for edge in options.get("edges", ClassSettings().edges))
    edges = split_comma_list(st.text_input("Class edges (% above the mean)", initial_text, width=320).replace("%", ""))
    try:
        return [float(edge) / 100 for edge in edges]
    except ValueError:
        return list(edges)


@cache.cache_results(16)
def _load_cell_traffic(counts: Artifact[CountsSummary], options: dict[str, Any], timezone: str) -> TrafficDataset:
    return load_traffic(counts, ClassSettings.from_options(options), timezone)


def _render_cell_series(study: Study, counts: Artifact[CountsSummary], cell_id: str, settings: ClassSettings) -> None:
    try:
        traffic = _load_cell_traffic(
            counts, settings.to_json_dict() | {"cell": [cell_id], "prefix": ""}, study.timezone
        )
    except InputError as error:
        st.info(f"This cell's series cannot be shown with these settings. {error}")
        return
    mean = traffic.compute_baseline()
    latest = slice(-_MAX_PLOTTED_STEPS, None)
    values, baseline, standardized = (
        array[latest, 0] for array in (traffic.values, mean, traffic.compute_relative_deviation(mean))
    )
    times = to_datetime_index(traffic.series.get_timestamps()[latest], study.timezone)
    for figure in plot_traffic_series(times, values, baseline, standardized, traffic.edges):
        render_chart(figure)
    if len(traffic.values) > _MAX_PLOTTED_STEPS:
        st.caption(f"The charts show the last {_MAX_PLOTTED_STEPS:,} of {len(traffic.values):,} steps.")

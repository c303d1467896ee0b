"""Days ahead view of the Compare page: expected population per block, and its accuracy on held-out days."""

from typing import Any

import numpy as np
import pandas as pd
import streamlit as st

from trajcal.base.clock import to_datetime_index
from trajcal.base.formatting import format_count
from trajcal.blocks.steps import BlocksSummary
from trajcal.charts.models import build_held_out_table, describe_held_out_table, plot_expected_people
from trajcal.charts.palette import CLEAN_COLOR, to_rgba
from trajcal.prediction.steps import PLACE_FORECAST, RUN, PlaceForecastSummary, RunSummary
from trajcal.prediction.steps.comparison import format_method_name
from trajcal.release.writers import escape_markdown
from trajcal.study import Artifact, Study
from trajcal.ui import cache, maps
from trajcal.ui.downloads import render_export_button, render_table_with_csv
from trajcal.ui.jobs import start_job, warn_if_stale
from trajcal.ui.panels.experiments import render_model_download, render_pretrained_input
from trajcal.ui.widgets import render_chart, render_command_line, render_legend


def render_location_forecast(study: Study) -> None:
    """Render the selected forecast's map and evaluation, and the form for a new forecast.

    Args:
        study: Study shown on the page.
    """
    forecast = PLACE_FORECAST.get_selected(study)
    if forecast:
        warn_if_stale(study, PLACE_FORECAST, forecast)
        st.markdown(_describe_forecast(study, forecast))
        _render_forecast_map(study, forecast)
        render_export_button(study, "Expected people per block", "expected")
        _render_held_out_evaluation(study, forecast)
    else:
        st.info("No forecast has been made yet. It needs no trained model.", icon=":material/info:")
    with st.expander("A new forecast", expanded=not forecast):
        _render_forecast_form(study)


def _describe_forecast(study: Study, forecast: Artifact[PlaceForecastSummary]) -> str:
    summary = forecast.summary
    start_time = pd.Timestamp(summary["time"])
    if days := forecast.settings.get("days"):
        span = (
            f"on **{start_time:%a %d %b %Y}**" if days == 1 else f"in the **{days} days from {start_time:%a %d %b %Y}**"
        )
    else:
        span = f"in the half hour from **{start_time:%a %d %b %Y, %H:%M}**"
    method = summary.get("method")
    if not method and (run_id := summary["run"]) and study.has_artifact(run_id):
        method = format_method_name(study.load_artifact(run_id))
    source = f", forecast from **{escape_markdown(method)}**" if method else ""
    return f"The expected places of **{format_count(summary['users'], 'user')}** {span}{source}."


def _render_forecast_map(study: Study, forecast: Artifact[PlaceForecastSummary]) -> None:
    expected = cache.load_table(forecast, "expected")
    blocks = forecast.load_parent("slots").load_parent("blocks")
    times = np.unique(expected["time"])
    local_times = to_datetime_index(times, study.timezone)
    time_index = 0
    if len(times) > 1:
        labels = dict(enumerate(local_times.strftime("%a %d %b, %H:%M")))
        # An hour repeats at the end of daylight saving time, and slider labels must be unique.
        labels |= {i: f"{labels[i]} again" for i in np.flatnonzero(local_times.tz_localize(None).duplicated()).tolist()}
        time_index = st.select_slider(
            "Hour", list(labels), min(12, len(times) - 1), labels.__getitem__, key=f"hour-{forecast.id}"
        )
    current_rows = expected[expected["time"] == times[time_index]].nlargest(maps.MAX_POINTS, "people")
    places = pd.DataFrame(cache.load_geometries(blocks, "blocks"))
    displayed_blocks = places.iloc[current_rows["block"]].assign(
        people=current_rows["people"].to_numpy(), block=current_rows["block"].to_numpy()
    )
    left, right = st.columns([3, 1])
    columns: dict[str, Any] = {"block_id": "Block", "people": st.column_config.NumberColumn("People", format="%.1f")}
    right.dataframe(displayed_blocks[list(columns)].head(100), hide_index=True, height=470, column_config=columns)
    block = int(displayed_blocks["block"].iloc[0])
    with left:
        if displayed_blocks["lon"].notna().all():
            block = _render_population_points(blocks, displayed_blocks, expected["people"].max()).get("block", block)
        else:
            st.info("These places have no coordinates, so there is no map.")
    if len(times) > 1:
        people = expected[expected["block"] == block].set_index("time")["people"].reindex(times, fill_value=0)
        render_chart(
            plot_expected_people(
                people.set_axis(local_times), f"Block {places['block_id'].iloc[block]}. Click another on the map."
            )
        )


def _render_population_points(
    blocks: Artifact[BlocksSummary], displayed_blocks: pd.DataFrame, max_population: float
) -> dict[str, Any]:
    """Render the population with one size scale for all hours, and return the clicked block's row."""
    bbox = maps.compute_city_bounds(cache.load_geometries(blocks, "blocks"))
    radius = (20 * np.sqrt(displayed_blocks["people"] / max_population)).round(1)
    tooltips = [
        f"{name}: {people:.1f}"
        for name, people in zip(displayed_blocks["block_id"], displayed_blocks["people"], strict=True)
    ]
    point_layer = maps.build_point_layer(
        "people",
        displayed_blocks["lon"],
        displayed_blocks["lat"],
        radius,
        to_rgba(CLEAN_COLOR, 170),
        tip=tooltips,
        block=displayed_blocks["block"],
    )
    clicked_rows = maps.render_map(
        [*maps.build_background_layers(blocks, displayed_blocks.head(0), bbox), point_layer],
        bbox,
        "expected",
        height=470,
        width=780,
        max_height=470,
    )
    render_legend(
        {f"Expected people per block, by area; the largest dot of any hour is {max_population:,.1f}": CLEAN_COLOR}
    )
    return clicked_rows.get("people", {})


def _render_held_out_evaluation(study: Study, forecast: Artifact[PlaceForecastSummary]) -> None:
    summary = forecast.summary
    if "held_out" not in summary:
        if forecast.settings.get("days"):
            st.caption("This forecast was not evaluated: a held-out evaluation needs at least four days of records.")
        return
    st.subheader("Evaluation on held-out days", anchor=False)
    st.write(describe_held_out_table(summary))
    render_table_with_csv(study, "held-out-days", build_held_out_table(summary))


def _render_forecast_form(study: Study) -> None:
    values: dict[str, Any] = {}
    with st.container(horizontal=True, vertical_alignment="bottom"):
        if st.radio("Span", ["Whole days", "The next slot"], horizontal=True, key="forecast-span") == "Whole days":
            values["days"] = st.number_input("Days", 1, 31, 7, width=140, key="forecast-days")
        elif runs := {run.id: run for run in RUN.list_artifacts(study)[::-1] if "code" not in run.settings}:
            labels = {run_id: _format_run_label(run) for run_id, run in runs.items()}
            values["run"] = st.selectbox("Moves ranked by", list(runs), format_func=labels.__getitem__, width=380)
        values |= render_pretrained_input("forecast")
        is_submitted = st.button("Forecast", type="primary")
        if PLACE_FORECAST.get_selected(study):
            render_model_download(study, "forecast.safetensors", forecast=True)
    if is_submitted:
        start_job(study, "Forecasting", ("predict", values))
    render_command_line(study, "predict", values)


def _format_run_label(run: Artifact[RunSummary]) -> str:
    seed = f", seed {run.settings['seed']}" if "seed" in run.settings else ""
    strict = ", strict" if run.settings["strict"] else ""
    return f"{format_method_name(run)}{seed}{strict} ({run.id[:10]})"

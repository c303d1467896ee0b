"""Volume views of the Traffic page: the next-day forecast, capacity alerts and anomalies."""

from typing import Any

import numpy as np
import pandas as pd
import streamlit as st

from trajcal.base.clock import to_day_number
from trajcal.base.errors import InputError
from trajcal.base.formatting import format_count
from trajcal.charts.palette import CLEAN_COLOR, HEAT_COLORS, make_probability_style, make_volume_change_style
from trajcal.charts.traffic import (
    build_risks_table,
    describe_forecast_errors,
    format_time_ranges,
    plot_volume_forecast,
)
from trajcal.release.writers import escape_markdown
from trajcal.study import Artifact, Study
from trajcal.traffic.capacities import read_capacities
from trajcal.traffic.formatting import build_alert_backtest_table, format_minutes, format_volume
from trajcal.traffic.settings import AlertSettings, VolumeSettings
from trajcal.traffic.steps import ALERTS, COUNTS, VOLUMES, AlertsSummary, VolumesSummary
from trajcal.traffic.steps.alerts import (
    build_anomaly_table,
    get_alert_settings,
    get_backtest_outcomes,
    get_last_test_day,
    list_observed_days,
    read_next_day_risks,
    read_tested_alerts,
)
from trajcal.traffic.steps.selection import read_cell_ids, validate_selection
from trajcal.traffic.steps.volumes import (
    VOLUME_MODEL_NAMES,
    build_cell_table,
    build_volume_errors_table,
    compute_day_totals,
    find_comparable_forecasts,
    read_volumes,
)
from trajcal.traffic.volumes.backtest import VolumeForecast
from trajcal.ui import cache
from trajcal.ui.downloads import render_export_button, render_table_with_csv
from trajcal.ui.forms import render_file_input, render_settings_form, resolve_data_path
from trajcal.ui.jobs import has_active_job, start_job, warn_if_stale
from trajcal.ui.panels.traffic_widgets import (
    MAX_LISTED_ROWS,
    PROBABILITY_COLUMN,
    format_day_name,
    get_clicked_cell,
    get_last_options,
    render_cell_filter,
    render_cell_map,
    render_cell_selector,
    render_validated_form,
)
from trajcal.ui.selection import SharedSelection
from trajcal.ui.widgets import (
    render_chart,
    render_command_line,
    render_error,
    render_legend,
    render_selectable_table,
    render_url_choice,
)

_NORMAL_COLOR = HEAT_COLORS[0]
_ABOVE_FORECAST_COLOR = HEAT_COLORS[3]
_get_cached_risks = cache.cache_results(2)(read_next_day_risks)
_get_cached_alert_outcomes = cache.cache_results(2)(read_tested_alerts)


@cache.cache_results(2)
def _load_cached_volumes(forecast: Artifact[VolumesSummary]) -> VolumeForecast:
    return read_volumes(forecast)


def _require_volume_forecast(study: Study) -> Artifact[VolumesSummary]:
    """Return the selected volume forecast, or stop the page with the form that builds one."""
    if forecast := VOLUMES.get_selected(study):
        return forecast
    if has_active_job(study):
        st.info("The volumes are not forecast yet. This page updates as the running job progresses.")
    else:
        st.info("The next day's volumes have not been forecast yet.", icon=":material/info:")
        _render_volume_form(study)
    st.stop()


def render_volume_forecast(study: Study) -> None:
    """Render a day's volume forecast as a map and one cell's series, with the errors on the test days.

    Args:
        study: Study shown on the page.
    """
    selected_forecast = _require_volume_forecast(study)
    warn_if_stale(study, VOLUMES, selected_forecast)
    headline_container = st.container()
    cell_ids = read_cell_ids(selected_forecast)
    selection = SharedSelection("volumes", "map")
    with st.container(horizontal=True, vertical_alignment="bottom"):
        forecast = _render_volume_model_selector(study, selected_forecast)
        volumes = _load_cached_volumes(forecast)
        days = volumes.days.tolist()[::-1]
        day = render_url_choice(st.selectbox, "Day", "day", days, format_func=format_day_name, width=250)
        totals = compute_day_totals(volumes, day)
        busiest_cell = cell_ids.iloc[totals["predicted"].argmax()]
        cell = render_cell_selector(cell_ids.tolist(), busiest_cell, selection, get_clicked_cell(selection))

    summary = forecast.summary
    total_cell_count = forecast.load_parent("counts").summary["cells"]
    scope = f" of the {total_cell_count:,} that have counts" if summary["cells"] < total_cell_count else ""
    headline_container.markdown(
        f"**{format_day_name(days[0])} is forecast for {format_count(summary['cells'], 'cell')}**{scope}. "
        f"{describe_forecast_errors(summary)}"
    )
    left, right = st.columns([2, 3])
    with left:
        colors, legend_items, title = make_volume_change_style(totals["change"].to_numpy())
        tooltips = [
            f"{format_volume(total)} in the day" + ("" if np.isnan(change) else f", {change:+.0%} against the baseline")
            for total, change in totals.to_numpy()
        ]
        render_cell_map(
            study,
            forecast.load_parent("counts"),
            cell_ids,
            colors,
            tooltips,
            selection.get_key("map"),
            highlighted_index=cell,
        )
        render_legend(legend_items, title)
    with right:
        _render_cell_forecast(forecast, cell, day)

    render_table_with_csv(study, "volume-errors", build_volume_errors_table(forecast))
    st.caption("In brackets: 95% intervals. The last column compares the forecasters on the same days.")
    render_export_button(study, "Volumes of the test days and the next day", "volumes", run=forecast.id)
    with st.expander("Forecast with other settings"):
        _render_volume_form(study)
    render_command_line(
        study, "traffic volumes", forecast.settings | {"weekend": forecast.settings["weekend"] or "none"}
    )


def _render_volume_model_selector(
    study: Study, selected_forecast: Artifact[VolumesSummary]
) -> Artifact[VolumesSummary]:
    forecasts_by_model = find_comparable_forecasts(study, selected_forecast)
    if len(forecasts_by_model) == 1:
        return selected_forecast
    model = render_url_choice(
        st.selectbox,
        "Forecaster",
        "volumes",
        list(forecasts_by_model),
        default=selected_forecast.settings["model"],
        format_func=VOLUME_MODEL_NAMES.get,
        width=220,
    )
    return forecasts_by_model[model]


def _render_cell_forecast(
    forecast: Artifact[VolumesSummary], cell: int, day: int, capacity: float | None = None
) -> None:
    """Render the forecast of the cell at index `cell` for `day` and the two preceding days."""
    steps = build_cell_table(_load_cached_volumes(forecast), cell, day - 2, day, forecast.metadata["timezone"])
    title = f"Cell {read_cell_ids(forecast).iloc[cell]}, each day as forecast at its midnight"
    render_chart(
        plot_volume_forecast(steps, title, f"Count in {format_minutes(forecast.summary['step_minutes'])}", capacity)
    )
    if steps["new_cell"].iloc[-1]:
        st.caption("This cell has no recent counts, so its forecast comes from its neighbours.")


def _render_volume_form(study: Study) -> None:
    counts = COUNTS.get_selected(study)
    assert counts, "the Traffic page stops earlier if there are no counts"
    options = get_last_options(study, VolumeSettings)
    cell_options = render_cell_filter(counts, f"volumes-{counts.id}", options)
    values, settings = render_validated_form(
        VolumeSettings,
        ("model", "step_minutes", "test_from", "holidays", "weekend"),
        "volumes",
        options | cell_options | {"model_folder": None},
        lambda settings: validate_selection(counts, settings),
    )
    if values["model"] == "chronos-2":
        help_text = "Leave it empty to download the model, about 480 MB, from Hugging Face."
        input_path = st.text_input(
            "Model directory", VOLUMES.get_last_settings(study).get("model_folder") or "", help=help_text
        ).strip()
        values["model_folder"] = resolve_data_path(input_path) if input_path else None
    if st.button("Forecast volumes", type="primary", disabled=settings is None):
        start_volume_forecast(study, values)


def start_volume_forecast(study: Study, values: dict[str, Any]) -> None:
    """Start a job that forecasts volumes and then computes or updates the capacity alerts.

    Args:
        study: Study in which the job runs.
        values: Options of the `traffic volumes` command.
    """
    st.query_params.pop("volumes", None)
    st.query_params.setdefault("view", "Volumes")
    alerts_call = ("update", {"only": [ALERTS.kind]}) if ALERTS.get_selected(study) else ("traffic alerts", {})
    start_job(study, "Forecasting volumes and alerts", ("traffic volumes", values), alerts_call)


def render_capacity_alerts(study: Study) -> None:
    """Render each cell's probability of exceeding its capacity on the next day, and the alerts' test results.

    Args:
        study: Study shown on the page.
    """
    forecast = _require_volume_forecast(study)
    alerts = ALERTS.get_selected(study)
    if alerts is None:
        st.info("There are no capacity alerts yet.", icon=":material/info:")
        _render_capacity_form(study, forecast)
        return
    warn_if_stale(study, ALERTS, alerts)
    risks = _get_cached_risks(alerts)
    day = to_day_number(pd.Timestamp(alerts.summary["next_day"]).date())
    st.markdown(_describe_alerts(alerts, risks, day))
    st.caption(_describe_capacities(alerts, len(risks)))
    _render_capacity_form(study, forecast)
    _render_next_day_risks(study, alerts, risks, day)
    _render_alert_evaluation(study, alerts)
    with st.container(horizontal=True):
        render_export_button(study, "Probabilities of all cells", "alerts", run=alerts.id)
        render_export_button(study, "Hits, misses and false alarms", "tested-alerts", run=alerts.id)
    render_command_line(study, "traffic alerts", alerts.settings)


def _render_next_day_risks(study: Study, alerts: Artifact[AlertsSummary], risks: pd.DataFrame, day: int) -> None:
    forecast = alerts.load_parent("volumes")
    cell_ids = read_cell_ids(forecast)
    table = build_risks_table(risks.head(MAX_LISTED_ROWS))
    selection = SharedSelection(f"risks-{alerts.id}", "map", "table")
    left, right = st.columns([3, 2])
    with left:
        render_selectable_table(
            table, selection.get_key("table"), height=350, column_config={"Probability": PROBABILITY_COLUMN}
        )
        cell = render_cell_selector(
            cell_ids.tolist(), risks["cell_id"].iloc[0], selection, get_clicked_cell(selection, table=table)
        )
        if len(risks) > MAX_LISTED_ROWS:
            st.caption(f"The list has the {MAX_LISTED_ROWS} likeliest cells. The download has all.")
    by_cell = risks.set_index("cell_id").loc[cell_ids]
    with right:
        tooltips = [
            "no capacity" if np.isnan(probability) else f"a probability of {probability:.0%}"
            for probability in by_cell["chance"]
        ]
        colors, legend_items, title = make_probability_style(by_cell["chance"].to_numpy())
        render_cell_map(
            study,
            forecast.load_parent("counts"),
            cell_ids,
            colors,
            tooltips,
            selection.get_key("map"),
            highlighted_index=cell,
            height=330,
        )
        render_legend(legend_items, title)
    cell_capacity = by_cell["capacity"].iloc[cell]
    _render_cell_forecast(forecast, cell, day, None if np.isnan(cell_capacity) else cell_capacity)


def _describe_alerts(artifact: Artifact[AlertsSummary], risks: pd.DataFrame, day: int) -> str:
    alert_count = artifact.summary["alerts"]
    highest_risk = risks.iloc[0]
    if np.isnan(highest_risk["chance"]):
        return "No cell has a capacity and recent counts."
    subject = (
        f"{format_count(alert_count, 'cell')} {'has' if alert_count == 1 else 'have'}" if alert_count else "no cell has"
    )
    return (
        f"On {format_day_name(day)}, **{subject} an alert**: a probability of "
        f"{get_alert_settings(artifact).threshold:.0%} or more of exceeding capacity. "
        f"The likeliest is cell **{escape_markdown(highest_risk['cell_id'])}**, with "
        f"**{highest_risk['chance']:.0%}**, around {highest_risk['peak_time']:%H:%M}."
    )


def _describe_capacities(alerts: Artifact[AlertsSummary], cell_count: int) -> str:
    summary = alerts.summary
    explicit_count = summary["cells_with_given_capacity"]
    step_minutes = alerts.load_parent("volumes").summary["step_minutes"]
    step = format_minutes(step_minutes)
    sentences = [f"A capacity is a count in {step}."]
    if explicit_count:
        unit = format_minutes(alerts.settings.get("capacity_minutes") or step_minutes)
        conversion = "" if unit == step else f" as a count in {unit}, and is scaled"
        sentences.append(f"It was given for {format_count(explicit_count, 'cell')}{conversion}.")
    if explicit_count < cell_count:
        share = f"{100 * alerts.settings['quantile']:g}%"
        subject = "the others" if explicit_count else "each cell"
        sentences.append(f"For {subject}, it is the {share} quantile of its counts before the test period.")
    if summary["unknown_cells"]:
        sentences.append(
            f"The file also names {format_count(summary['unknown_cells'], 'cell')} that the forecast lacks."
        )
    return " ".join(sentences)


def _render_alert_evaluation(study: Study, alerts: Artifact[AlertsSummary]) -> None:
    st.subheader("On the test days", anchor=False)
    render_table_with_csv(study, "alert-record", build_alert_backtest_table(get_backtest_outcomes(alerts)))
    cases = _get_cached_alert_outcomes(alerts)
    with st.expander(f"The {format_count(len(cases), 'case')}"):
        displayed_cases = cases.head(MAX_LISTED_ROWS)
        table = pd.DataFrame(
            {
                "Day": displayed_cases["day"],
                "Cell": displayed_cases["cell_id"],
                "Outcome": displayed_cases["outcome"].str.capitalize(),
                "Probability": 100 * displayed_cases["chance"],
                "Capacity": displayed_cases["capacity"].map(format_volume),
                "Highest count": displayed_cases["actual_peak"].map(format_volume),
            }
        )
        st.dataframe(table, hide_index=True, column_config={"Probability": PROBABILITY_COLUMN})
        if len(cases) > len(displayed_cases):
            st.caption(f"These are the latest {MAX_LISTED_ROWS}. The download has all.")


def _render_capacity_form(study: Study, forecast: Artifact[VolumesSummary]) -> None:
    with st.container(border=True):
        _render_capacity_inputs(study, forecast)


def _render_capacity_inputs(study: Study, forecast: Artifact[VolumesSummary]) -> None:
    last_settings: dict[str, Any] = {"capacity_minutes": forecast.summary["step_minutes"]} | ALERTS.get_last_settings(
        study
    )
    stored_capacities = last_settings.pop("listed", {})
    file = render_file_input(study, "Capacities", "capacities", "A table with the columns cell_id and capacity.")
    file_status_container = st.container()
    capacity_fields = ("capacity", "capacity_minutes", "quantile")
    values = last_settings | render_settings_form(AlertSettings, capacity_fields, "alerts", last_settings)
    values, settings = render_validated_form(
        AlertSettings, ("miss_cost", "min_chance", "decimal"), "alerts", values | {"capacities": file}
    )
    with file_status_container:
        if file and settings:
            try:
                cell_count = len(read_capacities(file, settings.decimal))
                st.caption(f"The file has capacities for {format_count(cell_count, 'cell')}.")
            except InputError as error:
                render_error(str(error))
                settings = None
        elif stored_capacities and st.checkbox(
            f"Keep the last file's capacities, for {format_count(len(stored_capacities), 'cell')}", True
        ):
            values["by_cell"] = stored_capacities
    if st.button("Compute alerts", type="primary", disabled=settings is None or has_active_job(study)):
        start_job(study, "Computing alerts", ("traffic alerts", values))


def render_anomalies(study: Study) -> None:
    """Render the cells whose counts on a selected day fell outside the forecast interval.

    Args:
        study: Study shown on the page.
    """
    forecast = _require_volume_forecast(study)
    warn_if_stale(study, VOLUMES, forecast)
    volumes = _load_cached_volumes(forecast)
    cell_ids = read_cell_ids(forecast)
    headline_container = st.container()
    controls = st.container(horizontal=True, vertical_alignment="bottom")
    with controls:
        days = list_observed_days(volumes)[::-1]
        day = render_url_choice(
            st.selectbox, "Day", "day", days, default=get_last_test_day(volumes), format_func=format_day_name, width=250
        )
    anomalies = build_anomaly_table(forecast, volumes, day)
    largest_anomalies = anomalies.drop_duplicates("cell_id").set_index("cell_id")
    headline_container.markdown(
        f"On {format_day_name(day)}, "
        f"**{len(largest_anomalies):,} of {format_count(len(cell_ids), 'cell')}** had counts far from the forecast: "
        "outside its 98% interval for three hours, or far outside it for a step."
    )

    displayed_anomalies = anomalies.head(MAX_LISTED_ROWS)
    table = pd.DataFrame(
        {
            "Cell": displayed_anomalies["cell_id"],
            "When": format_time_ranges(displayed_anomalies),
            "Against the forecast": displayed_anomalies["direction"].str.capitalize(),
            "Counted": displayed_anomalies["actual"].map(format_volume),
            "Forecast": displayed_anomalies["predicted"].map(format_volume),
        }
    )
    selection = SharedSelection(f"unusual-{forecast.id}-{day}", "map", "table")
    with controls:
        default_cell = next(iter(largest_anomalies.index), cell_ids.iloc[0])
        cell = render_cell_selector(
            cell_ids.tolist(), default_cell, selection, get_clicked_cell(selection, table=table)
        )
    left, right = st.columns([3, 2])
    with left:
        if anomalies.empty:
            st.info("No anomaly was detected on this day. Choose another above.", icon=":material/check_circle:")
        else:
            render_selectable_table(table, selection.get_key("table"), height=350)
        if len(anomalies) > len(displayed_anomalies):
            st.caption(f"These are the largest {MAX_LISTED_ROWS} of {len(anomalies):,}. The download has all.")
    with right:
        colors = {"above": _ABOVE_FORECAST_COLOR, "below": CLEAN_COLOR, "as": _NORMAL_COLOR}
        direction = largest_anomalies["direction"].reindex(cell_ids).fillna("as")
        render_cell_map(
            study,
            forecast.load_parent("counts"),
            cell_ids,
            direction.map(colors).tolist(),
            (direction + " forecast").tolist(),
            selection.get_key("map"),
            highlighted_index=cell,
            height=330,
        )
        render_legend({f"{name.capitalize()} forecast": color for name, color in colors.items()})
    _render_cell_forecast(forecast, cell, day)
    render_export_button(study, "Anomalies of all test days", "unusual", run=forecast.id)
    render_command_line(study, "traffic unusual", {"day": np.datetime64(day, "D")})

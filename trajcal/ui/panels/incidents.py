"""Incidents view of the Data page: the calendar, the map, the list and the forms that edit it."""

import datetime as dt
from typing import Any

import numpy as np
import pandas as pd
import streamlit as st

from trajcal.base.formatting import format_count
from trajcal.base.settings import split_comma_list
from trajcal.blocks.steps import BLOCKS
from trajcal.charts.incidents import KIND_COLORS, plot_incident_calendar
from trajcal.charts.palette import MUTED_COLOR, to_rgba
from trajcal.incidents.descriptions import KIND_LABELS, describe_consequences, describe_id_rotation
from trajcal.incidents.schedule import (
    CITYWIDE_KINDS,
    NO_DELIVERY,
    OUTAGE,
    TRANSIENT_KINDS,
    UNKNOWN_TOWERS,
    IncidentSchedule,
)
from trajcal.incidents.steps import INCIDENTS, IncidentsSummary
from trajcal.incidents.steps.reading import (
    ADDED,
    DISMISSED,
    build_incident_table,
    load_incident_schedule,
    read_schedule,
)
from trajcal.ingest.steps import RecordsSummary
from trajcal.study import Artifact, Study
from trajcal.ui import cache, maps
from trajcal.ui.downloads import render_table_download
from trajcal.ui.jobs import has_active_job, render_missing_result_prompt, start_job
from trajcal.ui.widgets import (
    SAMPLE_STUDY_NAME,
    render_chart,
    render_command_line,
    render_legend,
    render_url_choice,
)


def render_incidents(study: Study) -> None:
    """Render when and where records are missing, and the forms that add, dismiss and restore an incident.

    Args:
        study: A study with records.
    """
    if (incidents := INCIDENTS.get_current(study)) is None:
        message = "The current records have not been checked for incidents"
        render_missing_result_prompt(study, message, "Look for incidents", ("incidents", {}))
        return
    records = incidents.load_parent("records")
    schedule = load_incident_schedule(incidents)
    st.write(describe_consequences(schedule))
    if schedule.id_period_days:
        st.warning(describe_id_rotation(schedule.id_period_days, schedule.id_phase_us), icon=":material/autorenew:")
    render_chart(plot_incident_calendar(cache.load_table(records, "hours"), schedule, incidents.metadata["timezone"]))
    table = build_incident_table(incidents)
    is_editable = st.session_state["study"] != SAMPLE_STUDY_NAME
    if not table.empty:
        st.dataframe(table, hide_index=True)
        render_table_download(study, "Incidents in force", "incidents")
        _render_selected_incident(study, incidents, table, is_editable)
    if is_editable:
        with st.expander("Add an incident"):
            _render_addition_form(study, records)


def _render_selected_incident(
    study: Study, incidents: Artifact[IncidentsSummary], table: pd.DataFrame, is_editable: bool
) -> None:
    schedule = read_schedule(incidents)
    labels = {row["Number"]: f"{row['Number']}. {row['Kind']}, {row['Time']}" for row in table.to_dict("records")}
    widest = int(np.bincount(schedule.tower_incident, minlength=len(schedule)).argmax())
    with st.container(horizontal=True, vertical_alignment="bottom"):
        number = render_url_choice(
            st.selectbox, "Incident", "incident", list(labels), format_func=labels.get, default=widest + 1, width=520
        )
        state = table["State"].iloc[number - 1]
        action = {DISMISSED: "Restore", ADDED: "Delete"}.get(state, "Dismiss")
        values = {"restore" if state == DISMISSED else "dismiss": number}
        if is_editable and st.button(action, disabled=has_active_job(study)):
            start_job(study, "Editing the incidents", ("incidents", values))
    _render_incident_map(study, incidents, schedule, number - 1)
    render_command_line(study, "incidents", values if is_editable else None)


def _render_incident_map(
    study: Study, incidents: Artifact[IncidentsSummary], schedule: IncidentSchedule, index: int
) -> None:
    sites = cache.load_sites(incidents)
    located_sites = sites.dropna(subset=["lon", "lat"])
    kind = str(schedule.kind[index])
    affected = sites.iloc[schedule.get_sites(index)]
    if affected.empty:
        st.caption("It affects all towers." if kind in CITYWIDE_KINDS else "Its position is unknown.")
        return
    bbox = maps.compute_city_bounds(located_sites)
    shown = affected.iloc[:: -(-len(affected) // maps.MAX_POINTS)]
    layer = maps.build_point_layer("affected", shown["lon"], shown["lat"], 4, to_rgba(KIND_COLORS[kind]))
    background_layers = maps.build_background_layers(BLOCKS.get_current(study), located_sites, bbox)
    maps.render_map([*background_layers, layer], bbox, f"incident-{index}", height=420)
    relation = "next to the unknown towers" if kind == UNKNOWN_TOWERS else "affected"
    other_sites = {"Other sites": MUTED_COLOR} if len(affected) < len(located_sites) else {}
    render_legend({f"{format_count(len(affected), 'site')} {relation}": KIND_COLORS[kind]} | other_sites)


def _render_addition_form(study: Study, records: Artifact[RecordsSummary]) -> None:
    midnight = dt.datetime.fromisoformat(records.summary["last_day"])
    with st.container(horizontal=True):
        kind = st.selectbox("Kind", TRANSIENT_KINDS, format_func=KIND_LABELS.__getitem__)
        start = st.datetime_input("Start", midnight)
        end = st.datetime_input("End", midnight + dt.timedelta(days=1))
        values: dict[str, Any] = {"add": kind, "start": f"{start:%Y-%m-%d %H:%M}", "end": f"{end:%Y-%m-%d %H:%M}"}
        if kind != NO_DELIVERY:
            values["lost_share"] = st.number_input("Lost share", 0.01, 1.0, 1.0 if kind == OUTAGE else 0.5, 0.05)
    if kind == OUTAGE:
        ids = st.text_area("Towers", help="Ids of the tower table, separated by commas or line breaks.")
        values["towers"] = list(split_comma_list(ids.splitlines()))
    if st.button("Add", type="primary", disabled=has_active_job(study)):
        start_job(study, "Adding an incident", ("incidents", values))
    render_command_line(study, "incidents", values)

"""Data page: importing records, the intake report, incidents and study management."""

import streamlit as st

from trajcal.ingest.steps import RECORDS
from trajcal.ui.panels import importing, incidents, intake, study_management
from trajcal.ui.shell import render_page
from trajcal.ui.widgets import render_view_selector

with render_page("Data") as study:
    records = RECORDS.get_selected(study)
    with st.container(horizontal=True, horizontal_alignment="distribute"):
        view = render_view_selector(*(["Intake report", "Incidents"] if records else []), "Import", "Files", "Study")
        importing.render_new_study_button()
    if records and view == "Intake report":
        intake.render_intake_report(study, records)
    elif view == "Incidents":
        incidents.render_incidents(study)
    elif view == "Files":
        study_management.render_source_files(study)
    elif view == "Study":
        study_management.render_study_settings(study)
    else:
        importing.render_import_form(study)

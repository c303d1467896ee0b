"""Runs page: starting and monitoring training jobs."""

import streamlit as st

from trajcal.ui.jobs import require_records
from trajcal.ui.panels import experiments, runs
from trajcal.ui.shell import render_page
from trajcal.ui.widgets import render_view_selector

FORMS = {
    "Predictor": runs.render_training_form,
    "Sweep": experiments.render_sweep_form,
    "The paper's experiment": experiments.render_reproduction_form,
    "All models": runs.render_benchmark_form,
    "Scorer": runs.render_scoring_form,
    "Split of days": runs.render_split_form,
}

with render_page("Runs") as study:
    require_records(study)
    with st.container():
        runs.render_active_jobs(study)
    with st.container(border=True):
        FORMS[render_view_selector(*FORMS, parameter="launch")](study)
    runs.render_stopped_jobs(study)
    runs.render_finished_runs(study)
    runs.render_finished_scorers(study)

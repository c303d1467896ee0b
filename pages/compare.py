"""Compare page: accuracy of the next-place predictors, and multi-day forecasts."""

import streamlit as st

from trajcal.prediction.steps import RUN
from trajcal.ui.jobs import require_records, require_result
from trajcal.ui.panels import comparison, experiments, location_forecast
from trajcal.ui.shell import render_page
from trajcal.ui.widgets import render_view_selector

PANELS = {
    "Table": comparison.render_ranking,
    "Parameters": experiments.render_parameter_comparison,
    "Breakdowns": comparison.render_breakdowns,
    "Two models": comparison.render_pairwise_comparison,
}

with render_page("Compare") as study:
    require_records(study)
    controls = st.container(horizontal=True, vertical_alignment="center", gap="medium")
    with controls:
        view = render_view_selector(*PANELS, "Days ahead")
    if view in PANELS:
        selected_comparison = comparison.render_test_set_selector(
            study, RUN.get_selected(study) or require_result(study, RUN)
        )
        with controls:
            targets = comparison.render_target_selector(selected_comparison)
        PANELS[view](study, selected_comparison, targets)
    else:
        location_forecast.render_location_forecast(study)

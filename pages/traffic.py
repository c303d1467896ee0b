"""Traffic page: volume and class forecasts per cell."""

import streamlit as st

from trajcal.traffic.steps import COUNTS, FORECAST, VOLUMES
from trajcal.ui.jobs import has_active_job, render_rebuild_prompt
from trajcal.ui.panels import traffic_classes, traffic_counts, traffic_nowcast, traffic_volumes
from trajcal.ui.shell import render_page
from trajcal.ui.widgets import render_url_choice

VIEWS = {
    "Volumes": traffic_volumes.render_volume_forecast,
    "Alerts": traffic_volumes.render_capacity_alerts,
    "Next hours": traffic_nowcast.render_nowcast,
    "Unusual": traffic_volumes.render_anomalies,
    "Classes": traffic_classes.render_class_scores,
    "Maps": traffic_classes.render_class_maps,
    "Rules": traffic_classes.render_rules,
    "Predictability": traffic_classes.render_predictability,
    "Cells and counts": traffic_counts.render_counts,
}

with render_page("Traffic") as study:
    if COUNTS.get_selected(study) is None:
        message = "The counts have not been imported yet." if has_active_job(study) else "This study has no counts yet."
        if not render_rebuild_prompt(study, COUNTS):
            st.info(message, icon=":material/info:")
        traffic_counts.render_counts_form(study)
        st.stop()
    has_only_classes = FORECAST.get_selected(study) and not VOLUMES.get_selected(study)
    view = render_url_choice(
        st.segmented_control,
        "View",
        "view",
        list(VIEWS),
        default="Classes" if has_only_classes else "Volumes",
        label_visibility="collapsed",
        required=True,
    )
    VIEWS[view](study)

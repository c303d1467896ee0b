"""trajcal's dashboard: `streamlit run app.py`. This is its Overview page; the others are in `pages/`."""

import streamlit as st

from trajcal.ui.panels import overview
from trajcal.ui.shell import render_page

with render_page("Overview") as study:
    overview.render_next_action(study)
    overview.render_study_metrics(study)
    left, right = st.columns([3, 2])
    with left:
        overview.render_overview_map(study)
    with right, st.container(key="answers"):
        overview.render_findings(study)
    overview.render_study_actions(study)

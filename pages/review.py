"""Review page: blind rating of trajectories."""

import streamlit as st

from trajcal.cleaning.steps import CLEAN
from trajcal.review.steps import ROUND
from trajcal.ui.jobs import require_records, require_result
from trajcal.ui.panels import review
from trajcal.ui.shell import render_page
from trajcal.ui.signin import is_reviewer
from trajcal.ui.widgets import render_view_selector

with render_page("Review") as study:
    rounds = ROUND.list_artifacts(study)
    if is_reviewer() and not (rounds and CLEAN.get_selected(study)):
        st.info("There is nothing to review yet. Ask the analyst for a link to a round.")
        st.stop()
    require_records(study, needs_towers=True)
    cleaned = require_result(study, CLEAN)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        view = (
            "Rate" if is_reviewer() else render_view_selector("Rate", "Results", "New round") if rounds else "New round"
        )
        review_round = review.render_round_selector(study, rounds) if view != "New round" else None
    if review_round is None:
        review.render_round_form(study)
    elif view == "Rate":
        review.render_rating_view(study, cleaned, review_round)
    else:
        review.render_review_results(study, review_round)

"""Trajectories page: one user's raw and cleaned records, and city-wide oscillation."""

from trajcal.cleaning.steps import CLEAN
from trajcal.mobility.steps import DIARIES
from trajcal.ui.jobs import require_records, require_result
from trajcal.ui.panels import oscillation, trajectory, user_search
from trajcal.ui.shell import render_page
from trajcal.ui.widgets import render_view_selector

with render_page("Trajectories") as study:
    require_records(study, needs_towers=True)
    if CLEAN.get_selected(study) is None:
        require_result(study, CLEAN)
    diaries = require_result(study, DIARIES)
    if render_view_selector("One user", "Hot spots") == "One user":
        trajectory.render_user_trajectory(study, diaries, user_search.render_user_selector(study, diaries))
    else:
        oscillation.render_hot_spots(study, diaries)

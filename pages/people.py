"""People page: present population, flows and their export."""

import streamlit as st

from trajcal.people.steps import PEOPLE
from trajcal.ui.jobs import require_result
from trajcal.ui.panels import people_statistics, people_view, people_visitors
from trajcal.ui.panels.people_view import PeopleView
from trajcal.ui.panels.retention import render_retained_days
from trajcal.ui.shell import render_page
from trajcal.ui.widgets import render_view_selector

VIEWS = {
    "Through the day": people_statistics.render_present_population,
    "Flows": people_statistics.render_flows,
    "Commuting": people_statistics.render_commuting,
    "Visitors": people_visitors.render_visitors,
    "Travel": people_statistics.render_travel_statistics,
    "Census": people_statistics.render_census,
    "Hand over": people_view.render_export_form,
}

with render_page("People") as study:
    render_retained_days(study)
    people = require_result(study, PEOPLE)
    people_statistics.render_people_metrics(people)
    with st.container(horizontal=True, vertical_alignment="center"):
        view_name = render_view_selector(*VIEWS)
        as_recipient = view_name not in {"Census", "Hand over"} and st.toggle(
            "As a recipient would see it",
            key="recipient",
            bind="query-params",
            help="Show the figures after disclosure control: with noise, and without rows that have too few users.",
        )
    VIEWS[view_name](PeopleView(study, people, as_recipient))

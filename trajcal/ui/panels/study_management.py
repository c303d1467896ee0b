"""Files and Study views of the Data page: removing a source file, changing the time zone, renaming and deleting."""

import os

import pandas as pd
import streamlit as st

from trajcal.base.errors import InputError
from trajcal.study import Study
from trajcal.ui.downloads import render_table_with_csv
from trajcal.ui.forms import format_message
from trajcal.ui.jobs import has_active_job, start_job
from trajcal.ui.panels.importing import list_timezones
from trajcal.ui.shell import list_studies
from trajcal.ui.signin import require_analyst
from trajcal.ui.widgets import SAMPLE_STUDY_NAME, render_command_line
from trajcal.workflows.steps import DELETE, RENAME, SOURCES

_COLUMN_TITLES = {
    "source": "File",
    "holds": "Holds",
    "read": "Rows read",
    "accepted": "Accepted",
    "first_day": "First day",
    "last_day": "Last day",
    "imported": "Imported on",
}


def render_source_files(study: Study) -> None:
    """Render the imported files, and the form that removes one from the study.

    Args:
        study: Study shown on the page.
    """
    rows = pd.DataFrame(SOURCES.run(study=study)["sources"], columns=list(_COLUMN_TITLES))
    if rows.empty:
        st.info("This study holds no files yet.", icon=":material/info:")
        return
    column_config = dict.fromkeys(
        (_COLUMN_TITLES["read"], _COLUMN_TITLES["accepted"]), st.column_config.NumberColumn(format="localized")
    )
    render_table_with_csv(
        study,
        "files",
        rows.rename(columns=_COLUMN_TITLES),
        omitted_columns=["File"],
        column_config=column_config,
        placeholder="",
    )
    if st.session_state["study"] == SAMPLE_STUDY_NAME:
        return
    st.subheader("Remove a file", anchor=False)
    name = st.selectbox("File to remove", rows["source"].tolist(), None, width=520)
    if name is None:
        render_command_line(study, "sources")
        return
    st.write(
        format_message(
            f"The study will be as if {name} had never been imported. Results that were made from its records "
            "or counts are deleted, trained models too. The file itself stays, and can be imported again."
        )
    )
    values = {"source": name, "with_ratings": st.checkbox("With ratings", help="Also delete rated review rounds.")}
    if st.button("Remove", type="primary", disabled=has_active_job(study)):
        start_job(study, f"Removing {name}", ("remove", values))
    render_command_line(study, "remove", values)


def render_study_settings(study: Study) -> None:
    """Render the forms that change a study's time zone, rename it and delete it.

    Args:
        study: Study shown on the page. The sample study cannot be changed.
    """
    if st.session_state["study"] == SAMPLE_STUDY_NAME:
        st.info("This is the sample city, which cannot be changed.", icon=":material/info:")
        return
    require_analyst()
    if study.timezone:
        with st.container(border=True):
            _render_timezone_form(study)
    if (startup_path := os.environ.get("TRAJCAL_STUDY")) and Study(startup_path).path == study.path:
        st.info("The app was started on this study. Stop the app, then use `trajcal rename` or `trajcal delete`.")
        return
    with st.container(border=True):
        _render_rename_form(study)
    with st.container(border=True):
        _render_deletion_form(study)


def _render_timezone_form(study: Study) -> None:
    st.subheader("Time zone", anchor=False)
    st.write(
        format_message(
            f"The time zone is {study.timezone}. With another zone, times that were written without an offset are "
            "read again in it, and results are then stale until they are brought up to date."
        )
    )
    with st.container(horizontal=True, vertical_alignment="bottom"):
        timezone = st.selectbox("New time zone", list_timezones(), None, width=320)
        keep_instants = st.checkbox("Keep instants", help="Keep the UTC instants and change only the local time.")
        values = {"timezone": timezone, "keep_instants": keep_instants}
        if st.button("Change the time zone", disabled=timezone in (None, study.timezone) or has_active_job(study)):
            start_job(study, "Changing the time zone", ("timezone", values))
    if timezone:
        render_command_line(study, "timezone", values)


def _render_rename_form(study: Study) -> None:
    st.subheader("Name", anchor=False)
    with st.form("rename", border=False), st.container(horizontal=True, vertical_alignment="bottom"):
        name = st.text_input("New name", width=320).strip()
        if st.form_submit_button("Rename"):
            if name in list_studies() or name == SAMPLE_STUDY_NAME:
                raise InputError(f"A study named {name!r} already exists.")
            RENAME.run(study=study, name=name)
            st.query_params["study"] = name
            st.rerun()


def _render_deletion_form(study: Study) -> None:
    st.subheader("Delete", anchor=False)
    st.write("This permanently deletes the study's directory, with its records, results, ratings and all other files.")
    with st.form("delete", border=False), st.container(horizontal=True, vertical_alignment="bottom"):
        confirmation = st.text_input("Type the study's name to confirm", width=320).strip()
        if st.form_submit_button("Delete the study"):
            if confirmation != study.path.name:
                raise InputError(f"{confirmation!r} is not this study's name, so nothing was deleted.")
            DELETE.run(study=study, yes=True)
            st.session_state.pop("study")
            st.query_params.clear()
            st.rerun()

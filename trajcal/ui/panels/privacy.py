"""Privacy page: stored data, release and erasure logs, erasure, retention and pseudonymized exports."""

from typing import Any

import pandas as pd
import streamlit as st

from trajcal.base.errors import TrajcalError
from trajcal.base.formatting import format_count
from trajcal.catalog import COMMANDS, EXPORTS
from trajcal.people.settings import MIN_USERS
from trajcal.release.audit_log import IMAGE_TABLE_NAME
from trajcal.release.inventory import PrivacyResult, ReleaseEntry
from trajcal.study import Study
from trajcal.ui.downloads import render_individual_export_form, render_table_with_csv
from trajcal.ui.jobs import has_active_job
from trajcal.ui.panels.retention import render_retention_form
from trajcal.ui.widgets import render_error, render_metrics

_SUCCESS_MESSAGE_KEY = "privacy-done"


def render_privacy_metrics(summary: PrivacyResult) -> None:
    """Render the user count, retention period and release counts, after the outcome of the last action.

    Args:
        summary: Result of the `privacy` command.
    """
    message_slot = st.empty()  # always present, since a shift of the later elements would close an open popover
    if message := st.session_state.pop(_SUCCESS_MESSAGE_KEY, None):
        message_slot.success(message)
    release_types = [_classify_release(release) for release in summary["releases"]]
    render_metrics(
        {
            "Users held": summary["users"],
            "Records are kept for": format_count(summary["retention_days"], "day")
            if summary["retention_days"]
            else "No limit",
            "Files released": len(release_types),
            "Of these, without disclosure control": sum(
                release_type not in {"Disclosure-controlled", "Not personal"} for release_type in release_types
            ),
        }
    )
    if summary["users"]:
        st.write(
            f"The study holds {format_count(summary['records'], 'record')} of "
            f"{format_count(summary['users'], 'user')}, from {summary['first_day']} to {summary['last_day']}, "
            "under their original ids. Only its owner can read its directory, which is not encrypted."
        )


def render_privacy_actions(study: Study, summary: PrivacyResult) -> None:
    """Render the popovers for erasure, retention and pseudonymized exports.

    Args:
        study: Study shown on the page.
        summary: Result of the `privacy` command.
    """
    is_disabled = has_active_job(study) or not summary["users"]
    with st.container(horizontal=True):
        with st.popover("Erase a user", disabled=is_disabled):
            _render_erasure_form(study)
        with st.popover("Retention period", disabled=is_disabled):
            render_retention_form(
                study, summary["retention_days"], lambda days: _run_deletion_command(study, "retain", days=days)
            )
        with st.popover("A table under pseudonyms", disabled=not summary["users"]):
            _render_pseudonymized_export_form(study)


def _render_erasure_form(study: Study) -> None:
    with st.form("erase", clear_on_submit=True, border=False):
        st.write("This permanently deletes the user's records and every result computed from records. Settings stay.")
        user_id = st.text_input("The user's original id", type="password", autocomplete="off")
        if st.form_submit_button("Erase permanently", type="primary"):
            _run_deletion_command(study, "erase", ids=user_id)


def _run_deletion_command(study: Study, name: str, **options: Any) -> None:
    """Run a command in this process. A job would store its arguments, which can include user ids."""
    try:
        with st.spinner("Working"):
            result = COMMANDS[name].run(study=study, **options)
    except TrajcalError as error:
        render_error(str(error))
        return
    st.cache_resource.clear()
    st.session_state[_SUCCESS_MESSAGE_KEY] = f"Done. Records erased: {result.get('erased_records', 0):,}."
    st.rerun()


def _render_pseudonymized_export_form(study: Study) -> None:
    tables = [
        name
        for name, (step, export) in EXPORTS.items()
        if export.individual and (export.runs_if_missing or step.get_selected(study))
    ]
    render_individual_export_form(study, st.selectbox("Table", tables))


def render_stored_data(study: Study, summary: PrivacyResult) -> None:
    """Render the table of stored results, with their content and size.

    Args:
        study: Study shown on the page.
        summary: Result of the `privacy` command.
    """
    st.subheader("Stored data", anchor=False)
    column_titles = {"what": "Result", "content": "Contains", "results": "Versions", "mb": "MB"}
    table = pd.DataFrame(summary["holds"], columns=list(column_titles)).rename(columns=column_titles)
    render_table_with_csv(study, "holdings", table, height=250)
    if summary["days_of_kept_aggregates"]:
        days = format_count(summary["days_of_kept_aggregates"], "day")
        st.caption(f"Of {days}, only the released population and flow counts are kept.")
    if summary["erased_ids_remembered"]:
        st.caption(
            f"Keyed hashes of erased ids ({summary['erased_ids_remembered']:,}) keep those users out of later imports. "
            "Anyone who can read the study's directory can test a candidate id against them."
        )


def render_release_log(study: Study, summary: PrivacyResult) -> None:
    """Render the log of exports, downloads and reports.

    Args:
        study: Study shown on the page.
        summary: Result of the `privacy` command.
    """
    st.subheader("Release log", anchor=False)
    if not summary["releases"]:
        st.caption("Nothing yet. Every export, download, report and table taken in Python is listed here.")
        return
    log = pd.DataFrame(summary["releases"])
    columns = {"When (UTC)": _format_timestamps(log["time"]), "Account": log["by"], "Table": log["table"]}
    columns |= {"Form": list(map(_classify_release, summary["releases"])), "Recipient": log["recipient"].fillna("")}
    render_table_with_csv(
        study, "releases", pd.DataFrame(columns | {"Rows": log["rows"], "To": log["to"]}), placeholder=""
    )


def _classify_release(release: ReleaseEntry) -> str:
    export = EXPORTS[release["table"]][1] if release["table"] in EXPORTS else None
    if export and export.individual:
        return "Individuals, under pseudonyms" if release["recipient"] else "Individuals, with their ids"
    if release["table"] == IMAGE_TABLE_NAME:
        return "Image of the screen"
    if release["individual"]:
        return "Exact"
    if release["min_users"] is None or (export and not export.count_columns):
        return "Not personal"
    threshold = int(release["min_users"])
    return (
        "Disclosure-controlled" if threshold >= MIN_USERS else f"Threshold lowered to {format_count(threshold, 'user')}"
    )


def render_erasure_log(study: Study, summary: PrivacyResult) -> None:
    """Render the log of erasures, which contains no user ids.

    Args:
        study: Study shown on the page.
        summary: Result of the `privacy` command.
    """
    st.subheader("Erasure log", anchor=False)
    if not summary["erasures"]:
        st.caption("Nothing has been logged. Each erasure is listed here, without the ids.")
        return
    log = pd.DataFrame(summary["erasures"])
    column_titles = {"time": "When (UTC)", "by": "Account", "reason": "Reason", "users": "Users", "records": "Records"}
    render_table_with_csv(
        study, "erasures", log.assign(time=_format_timestamps(log["time"])).rename(columns=column_titles)
    )


def _format_timestamps(times: pd.Series) -> pd.Series:
    return pd.to_datetime(times, format="ISO8601").dt.strftime("%Y-%m-%d %H:%M")

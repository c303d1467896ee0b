"""The retention form of the Privacy page, and the People page's view of days whose records were deleted."""

from collections.abc import Callable

import plotly.express as px
import streamlit as st

from trajcal.base.errors import InputError
from trajcal.base.formatting import format_count
from trajcal.people.settings import Grouping
from trajcal.release.retained_aggregates import RETAINED_TABLES, list_retained_days, read_retained_table
from trajcal.release.retention import describe_retention_preview, preview_retention
from trajcal.release.settings import RetentionSettings
from trajcal.study import Study
from trajcal.ui.downloads import render_export_button
from trajcal.ui.forms import format_message
from trajcal.ui.widgets import render_error

_HOUR_MS = 3_600_000


def render_retention_form(study: Study, current_days: int | None, set_period: Callable[[int], None]) -> None:
    """Render the retention period and what it would delete. Only the button applies it; Enter does not.

    Args:
        study: Study shown on the page.
        current_days: The period in force, or None.
        set_period: Applies a period in days; 0 ends the rule.
    """
    days = st.number_input("Days to keep, or 0 for no limit", 0, 36_500, current_days or 0)
    try:
        preview = preview_retention(study, RetentionSettings(days=days))
    except InputError as error:
        render_error(str(error))
        return
    label = "Set the period"
    if preview and preview["records"]:
        st.warning(format_message(describe_retention_preview(preview)), icon=":material/delete_forever:")
        label = f"Delete {format_count(preview['records'], 'record')} permanently"
    else:
        st.write("No record is deleted now. With a period, records are permanently deleted as they expire.")
    if st.button(label, type="primary", disabled=days == (current_days or 0), key=f"retain-{days}"):
        set_period(days)


def render_retained_days(study: Study) -> None:
    """Render the hourly totals of the retained population and flows, with their downloads. Without any, render nothing.

    Args:
        study: Study shown on the page.
    """
    if not (days := list_retained_days(study)):
        return
    title = f"{format_count(len(days), 'day')} with deleted records: {days[0]} to {days[-1]}"
    with st.expander(title, expanded=study.get_selected("people") is None):
        st.caption("Only released rows are kept, so the totals omit suppressed ones. The exports include these days.")
        for container, name, column in zip(st.columns(2), RETAINED_TABLES, ("people", "trips"), strict=True):
            table = read_retained_table(study, name, Grouping())
            with container:
                if table is None or table.empty:
                    st.info(f"Disclosure control released no hourly {name} between blocks on these days.")
                    continue
                totals = table.groupby("time", as_index=False)[column].sum()
                labels = {"time": "Local time", column: f"Released {column}"}
                figure = px.bar(totals, x="time", y=column, labels=labels, height=260)
                st.plotly_chart(figure.update_traces(width=_HOUR_MS))
                render_export_button(study, f"Download {name}", name)

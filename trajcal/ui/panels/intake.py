"""Intake report view of the Data page."""

import pandas as pd
import streamlit as st

from trajcal.blocks.steps import BLOCKS
from trajcal.catalog import COMMANDS
from trajcal.charts import intake
from trajcal.ingest.steps import RecordsSummary
from trajcal.ingest.steps.intake import describe_data_issues
from trajcal.release.writers import escape_markdown
from trajcal.study import Artifact, Study
from trajcal.ui import cache
from trajcal.ui.downloads import render_csv_button, render_download_button, render_table_download, render_table_with_csv
from trajcal.ui.widgets import render_chart, render_command_line, render_metrics, render_user_table

_MAX_LISTED_TOWERS = 1_000


def render_intake_report(study: Study, records: Artifact[RecordsSummary]) -> None:
    """Render the imported row counts, their distribution over time, unknown towers and machine-like devices.

    Args:
        study: Study shown on the page.
        records: Imported records.
    """
    summary = records.summary
    blocks = BLOCKS.get_current(study)
    render_metrics(
        {
            "Rows read": summary["read"],
            "Accepted": summary["accepted"],
            "Rejected": summary["read"] - summary["accepted"],
            "Users": summary["users"],
            "Days": summary["days"],
        }
    )
    st.write(escape_markdown(intake.describe_import(summary, study.timezone)))
    if warnings := describe_data_issues(study, records):
        st.warning("\n".join(f"- {escape_markdown(sentence)}" for sentence in warnings))
    render_chart(intake.plot_hourly_records(cache.load_table(records, "hours"), study.timezone))
    render_csv_button(study, "records-by-hour", lambda: cache.load_table(records, "hours"))
    left, right = st.columns(2)
    with left:
        render_table_with_csv(
            study, "data-set", intake.build_dataset_table(summary, blocks.summary["blocks"] if blocks else None)
        )
        if any(summary["events"]):
            render_chart(intake.plot_event_shares(summary["events"]))
            render_csv_button(
                study, "events", lambda: pd.DataFrame(summary["events"].items(), columns=["event", "records"])
            )
    with right:
        render_chart(intake.plot_daily_records(cache.load_table(records, "days")))
        render_csv_button(study, "records-by-day", lambda: _format_day_column(cache.load_table(records, "days")))
        render_chart(intake.plot_record_gaps(cache.load_table(records, "gaps")))
        render_csv_button(study, "gaps", lambda: cache.load_table(records, "gaps"))
    st.subheader("Row counts by file", anchor=False)
    files = intake.build_files_table(summary)
    column_config = dict.fromkeys(files.columns[2:], st.column_config.NumberColumn(format="localized"))
    render_table_with_csv(study, "rows-by-file", files, omitted_columns=["Name"], column_config=column_config)
    left, right = st.columns(2)
    with left:
        _render_unknown_towers(study, records)
    with right:
        _render_machine_devices(study, records)
    with st.container(horizontal=True):
        render_download_button(
            "Report for the operator",
            "intake.html",
            lambda path: COMMANDS["report"].run(study=study, out=path, intake_only=True),
        )
        render_table_download(study, "Rejected rows", "rejects")
    render_command_line(study, "report", {"out": "intake.html", "intake_only": True})


def _format_day_column(days: pd.DataFrame) -> pd.DataFrame:
    return days.assign(day=days["day"].to_numpy().astype("M8[D]").astype(str))


def _render_unknown_towers(study: Study, records: Artifact[RecordsSummary]) -> None:
    st.subheader("Unknown towers", anchor=False)
    unknown_towers = cache.load_table(records, "unknown")
    if unknown_towers.empty:
        st.write("Every tower in the records has a position.")
        return
    st.write(f"Towers without a position: {len(unknown_towers):,}, in {unknown_towers['share'].sum():.2%} of the rows.")
    displayed_towers = unknown_towers.head(_MAX_LISTED_TOWERS)[["tower_id", "records", "share"]]
    st.dataframe(
        displayed_towers.set_axis(["Tower", "Records", "Share"], axis="columns"),
        hide_index=True,
        column_config={"Share": st.column_config.NumberColumn(format="percent")},
    )
    render_table_download(study, "Their ids, for the operator", "unknown-towers")


def _render_machine_devices(study: Study, records: Artifact[RecordsSummary]) -> None:
    st.subheader("Devices that look like machines", anchor=False)
    if not records.summary["machine_like_users"]:
        st.write("No device is stationary and periodic, seen at many locations at once, or excessively active.")
        return
    activity = cache.load_table(records, "activity")
    render_table_with_csv(study, "machines", intake.build_machines_table(activity))
    machines = activity[activity["machine"] > 0].set_index("user")
    render_user_table(machines[["records", "days"]].rename(columns=str.capitalize), "machines")

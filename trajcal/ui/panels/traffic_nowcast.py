"""Next hours view of the Traffic page: volumes and alerts from the latest count, and their backtest by lead time."""

import pandas as pd
import streamlit as st

from trajcal.base.formatting import format_count
from trajcal.charts.palette import make_probability_style
from trajcal.charts.traffic import plot_precision_recall
from trajcal.study import Artifact, Study
from trajcal.traffic.formatting import format_minutes, format_volume
from trajcal.traffic.nowcast import CURVE
from trajcal.traffic.settings import NowcastSettings
from trajcal.traffic.steps import NOWCAST, NowcastSummary
from trajcal.traffic.steps.nowcast import (
    METHOD_NAMES,
    build_lead_alerts_table,
    build_lead_errors_table,
    rank_nowcast_cells,
    read_nowcast,
)
from trajcal.traffic.steps.selection import read_cell_ids
from trajcal.ui.downloads import render_export_button, render_table_with_csv
from trajcal.ui.jobs import has_active_job, render_missing_result_prompt, start_job, warn_if_stale
from trajcal.ui.panels.traffic_widgets import (
    MAX_LISTED_ROWS,
    PROBABILITY_COLUMN,
    render_cell_map,
    render_validated_form,
)
from trajcal.ui.widgets import render_chart, render_command_line, render_legend, render_url_choice


def render_nowcast(study: Study) -> None:
    """Render each cell's probability of overload in the hours after the latest count, and the backtest.

    Args:
        study: Study shown on the page.
    """
    nowcast = NOWCAST.get_selected(study)
    if nowcast is None:
        render_missing_result_prompt(
            study, "The hours after the latest count have not been forecast", "Forecast them", ("traffic nowcast", {})
        )
        return
    warn_if_stale(study, NOWCAST, nowcast)
    _render_next_hours(study, nowcast)
    _render_backtest(study, nowcast)
    render_export_button(study, "Forecasts of the next hours", "nowcast", run=nowcast.id)
    with st.expander("Forecast with other settings"):
        values, settings = render_validated_form(NowcastSettings, ["hours"], "nowcast", nowcast.settings)
        if st.button("Forecast the next hours", type="primary", disabled=settings is None or has_active_job(study)):
            start_job(study, "Forecasting the next hours", ("traffic nowcast", values))
    render_command_line(study, "traffic nowcast", nowcast.settings)


def _render_next_hours(study: Study, nowcast: Artifact[NowcastSummary]) -> None:
    summary = nowcast.summary
    st.markdown(
        f"**{format_count(summary['alerts'], 'alert')}** for the {format_count(nowcast.settings['hours'], 'hour')} "
        f"from {pd.Timestamp(summary['issued']):%A %d %B %H:%M}, when the counts end. An alert is a probability "
        f"of {summary['threshold']:.0%} or more that a cell exceeds its capacity in a step. Both are set under Alerts."
    )
    ranked = rank_nowcast_cells(read_nowcast(nowcast))
    listed = ranked.dropna(subset="chance").head(MAX_LISTED_ROWS)
    columns = {
        "Cell": listed["cell_id"],
        "Probability": 100 * listed["chance"],
        "At": listed["time"].dt.strftime("%H:%M"),
    }
    volume_names = {"capacity": "Capacity", "predicted": "Forecast", "low": "80% from", "high": "80% to"}
    table = pd.DataFrame(columns | {label: listed[name].map(format_volume) for name, label in volume_names.items()})
    left, right = st.columns([3, 2])
    left.dataframe(table, hide_index=True, height=390, column_config={"Probability": PROBABILITY_COLUMN})
    forecast = nowcast.load_parent("alerts").load_parent("volumes")
    ids = read_cell_ids(forecast)
    probabilities = ranked.set_index("cell_id").loc[ids, "chance"]
    colors, legend_items, title = make_probability_style(probabilities.to_numpy())
    tooltips = ["no capacity" if pd.isna(value) else f"a probability of {value:.0%}" for value in probabilities]
    with right:
        render_cell_map(study, forecast.load_parent("counts"), ids, colors, tooltips, "nowcast", height=330)
        render_legend(legend_items, title)


def _render_backtest(study: Study, nowcast: Artifact[NowcastSummary]) -> None:
    st.subheader("On the test days", anchor=False)
    outcomes = nowcast.read_frame("outcomes")
    lead = render_url_choice(
        st.selectbox,
        "Lead time",
        "lead",
        outcomes["lead"].unique().tolist(),
        format_func=lambda steps: format_minutes(steps * nowcast.summary["step_minutes"]),
        width=190,
    )
    outcomes = outcomes[outcomes["lead"] == lead]
    is_curve = outcomes["method"] == CURVE
    left, right = st.columns([3, 2])
    with left:
        render_table_with_csv(study, "nowcast-alerts", build_lead_alerts_table(nowcast, lead))
        render_table_with_csv(study, "nowcast-errors", build_lead_errors_table(nowcast))
    with right:
        render_chart(plot_precision_recall(outcomes[is_curve], outcomes[~is_curve].replace({"method": METHOD_NAMES})))

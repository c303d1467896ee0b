"""The step that forecasts volumes and alerts for the hours after the latest count."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from trajcal.base.clock import HOUR_US, MINUTE_US, to_datetime_index
from trajcal.base.errors import InputError
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.command import OutputLine
from trajcal.study import Artifact, Study
from trajcal.traffic.classes import TrafficDataset
from trajcal.traffic.formatting import build_alert_backtest_table, format_minutes
from trajcal.traffic.nowcast import FULL_LAST_WEEK, FULL_NOW, MODEL, run_nowcast
from trajcal.traffic.settings import NowcastSettings, VolumeSettings
from trajcal.traffic.steps import ALERTS, NOWCAST, NowcastSummary
from trajcal.traffic.steps.alerts import get_alert_settings
from trajcal.traffic.steps.classes import MAX_CLASS_VALUES
from trajcal.traffic.steps.selection import read_cell_ids, select_counts
from trajcal.traffic.steps.volumes import build_calendar, read_volumes

METHOD_NAMES = {MODEL: "These alerts", FULL_NOW: "Full now", FULL_LAST_WEEK: "Full a week earlier"}
_MAX_LEADS = 36
_MAX_LISTED_CELLS = 10


@expose_with_options(NowcastSettings)
def forecast_next_hours(study: Study, settings: NowcastSettings) -> Artifact[NowcastSummary]:
    """Forecast each cell's count and probability of overload for the hours after the latest count, and backtest that.

    The cells, step, calendar and test days are those of the volume forecast; capacities and threshold, of the alerts.

    Args:
        study: Study with counts.
        settings: The options, passed as keywords.
    """
    alerts = ALERTS.get_or_build(study)
    forecast = alerts.load_parent("volumes")

    def write(directory: Path) -> NowcastSummary:
        volume_settings = VolumeSettings.from_options(forecast.settings)
        selection = select_counts(forecast.load_parent("counts"), volume_settings, study.timezone)
        series = selection.series
        lead_count = -(-settings.hours * HOUR_US // series.step)
        if lead_count > _MAX_LEADS or series.values.size > MAX_CLASS_VALUES:
            raise InputError(
                f"--hours {settings.hours} is {lead_count} steps ahead of {series.values.size:,} counts, but the "
                f"limits are {_MAX_LEADS} and {MAX_CLASS_VALUES:,}. Forecast the volumes with longer steps."
            )
        traffic = TrafficDataset(
            series, study.timezone, selection.first_test_row, (), False, selection.neighbors, lead_count
        )
        volumes = read_volumes(forecast)
        rows = (volumes.times - series.start) // series.step
        day_ahead = np.full(traffic.values.shape, np.nan, np.float32)
        day_ahead[rows[rows < len(day_ahead)]] = volumes.predicted[rows < len(day_ahead)]
        capacity = alerts.read_frame("days", ["capacity"])["capacity"].to_numpy()[: traffic.cell_count]
        threshold = get_alert_settings(alerts).threshold
        result = run_nowcast(traffic, build_calendar(volume_settings), day_ahead, capacity, threshold)
        for name, table in vars(result).items():
            table.to_parquet(directory / f"{name}.parquet")
        return {
            "issued": to_datetime_index(result.steps["time"].to_numpy()[:1], study.timezone)[0].isoformat(),
            "step_minutes": series.step // MINUTE_US,
            "threshold": threshold,
            "alerts": result.steps.loc[result.steps["chance"] >= threshold, "cell"].nunique(),
        }

    artifact = NOWCAST.build_artifact(study, write, parents={"alerts": alerts}, settings=settings.to_json_dict())
    return NOWCAST.select_artifact(study, artifact)


def read_nowcast(artifact: Artifact[NowcastSummary]) -> pd.DataFrame:
    """Read the forecast of each cell and step after the latest count.

    Args:
        artifact: Nowcast.
    """
    steps = artifact.read_frame("steps")
    ids = read_cell_ids(artifact.load_parent("alerts").load_parent("volumes")).to_numpy()
    times = to_datetime_index(steps.pop("time").to_numpy(), artifact.metadata["timezone"])
    keys = pd.DataFrame({"cell_id": pd.array(ids[steps.pop("cell")], dtype="str"), "issued": times[0], "time": times})
    return keys.join(steps).assign(alert=steps["chance"] >= artifact.summary["threshold"])


def rank_nowcast_cells(steps: pd.DataFrame) -> pd.DataFrame:
    """Return each cell's step with the highest probability of overload, in descending order of that probability.

    Args:
        steps: Output of `read_nowcast`.
    """
    return steps.sort_values("chance", ascending=False, kind="stable").drop_duplicates("cell_id")


def build_lead_errors_table(artifact: Artifact[NowcastSummary]) -> pd.DataFrame:
    """Format the volume errors of the test days by lead time.

    Args:
        artifact: Nowcast.
    """
    errors = artifact.read_frame("errors")
    leads = (errors.pop("lead") * artifact.summary["step_minutes"]).map(format_minutes)
    names = {
        "error_pct": "Error %",
        "now_error_pct": "Same as now %",
        "day_ahead_error_pct": "Day-ahead forecast %",
        "within_interval_pct": "Within the 80% interval",
    }
    return errors.map("{:.1f}".format).rename(columns=names).set_index(leads.rename("Lead")).reset_index()


def build_lead_alerts_table(artifact: Artifact[NowcastSummary], lead: int) -> pd.DataFrame:
    """Format the outcomes of the alerts and their baselines on the test days, in cell-steps.

    Args:
        artifact: Nowcast.
        lead: Steps between the last count and the forecast one.
    """
    outcomes = artifact.read_frame("outcomes")
    outcomes = outcomes[(outcomes["lead"] == lead) & outcomes["method"].isin(list(METHOD_NAMES))]
    return build_alert_backtest_table({METHOD_NAMES[row["method"]]: row for row in outcomes.to_dict("records")})


def format_nowcast_result(artifact: Artifact[NowcastSummary]) -> Iterator[OutputLine]:
    """Yield the command-line output of `traffic nowcast`.

    Args:
        artifact: Nowcast.
    """
    summary = artifact.summary
    yield f"Cells with an alert after {pd.Timestamp(summary['issued']):%Y-%m-%d %H:%M}: {summary['alerts']:,}"
    for row in rank_nowcast_cells(read_nowcast(artifact)).query("alert").head(_MAX_LISTED_CELLS).itertuples():
        yield row.cell_id, f"{row.chance:.0%}", f"{row.time:%H:%M}"
    errors = build_lead_errors_table(artifact)
    tables = {"Volume errors on the test days:": errors}
    tables |= {
        f"Alerts {errors['Lead'].iloc[lead - 1]} ahead, in cell-steps:": build_lead_alerts_table(artifact, lead)
        for lead in (1, len(errors))
    }
    for title, table in tables.items():
        yield from ("", title, tuple(table.columns))
        yield from table.itertuples(index=False, name=None)

"""Steps for capacity alerts and anomaly detection, both based on the volume forecast."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import PositiveFloat, TypeAdapter

from trajcal.base.clock import to_date, to_datetime_index, to_day_number
from trajcal.base.errors import InputError
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.command import OutputLine
from trajcal.study import Artifact, Study
from trajcal.traffic.baseline_names import get_last_week_share
from trajcal.traffic.capacities import read_capacities
from trajcal.traffic.formatting import build_alert_backtest_table, format_volume
from trajcal.traffic.settings import AlertSettings, UnusualSettings
from trajcal.traffic.steps import ALERTS, VOLUMES, AlertsSummary, AnomaliesResult, VolumesSummary
from trajcal.traffic.steps.selection import get_cell_settings, read_cell_ids, select_counts
from trajcal.traffic.steps.volumes import get_step_us, read_volumes
from trajcal.traffic.volumes import alerts
from trajcal.traffic.volumes.backtest import VolumeForecast

_MAX_SUMMARY_ROWS = 10


@expose_with_options(AlertSettings)
def capacity_alerts(
    study: Study, settings: AlertSettings, by_cell: Mapping[str, float] | None = None
) -> Artifact[AlertsSummary]:
    """Rank the cells by their probability of exceeding capacity on the next day, and backtest the alerts.

    Args:
        study: Study with counts.
        settings: The options, passed as keywords.
        by_cell: Capacity by cell id, in counts per `capacity_minutes`. Ignored if `settings.capacities` names a file.
    """
    if settings.capacities:
        return _build_alerts(study, settings, read_capacities(settings.capacities.expanduser(), settings.decimal))
    try:
        capacity_by_cell = TypeAdapter(dict[str, PositiveFloat]).validate_python(
            {} if by_cell is None else dict(by_cell)
        )
    except TypeError, ValueError:
        raise InputError("`by_cell` must map cell ids, as strings, to capacities above 0.") from None
    return _build_alerts(study, settings, capacity_by_cell)


def rebuild_alerts(study: Study, last_settings: dict[str, Any]) -> Artifact[AlertsSummary]:
    """Rebuild the alerts with the stored capacities, because their file may no longer exist.

    Args:
        study: Study to update.
        last_settings: Stored settings of the previous alerts.
    """
    capacity_by_cell = last_settings.pop("listed", {})
    previous = ALERTS.get_selected(study)
    if previous and previous.revision == 1 and study.has_artifact(str(previous.parents["volumes"])):
        last_settings["capacity_minutes"] = previous.load_parent("volumes").summary["step_minutes"]  # was not stored
    VOLUMES.get_or_build(study)
    try:
        return _build_alerts(study, AlertSettings.from_options(last_settings), capacity_by_cell)
    except InputError as error:
        raise InputError(f"The volume forecast is up to date, but the capacity alerts failed: {error}") from None


def get_alert_settings(artifact: Artifact[AlertsSummary]) -> AlertSettings:
    """Return the settings of stored alerts.

    Args:
        artifact: Capacity alerts.
    """
    return AlertSettings.from_options({name: value for name, value in artifact.settings.items() if name != "listed"})


def get_backtest_outcomes(artifact: Artifact[AlertsSummary]) -> dict[str, dict[str, int]]:
    """Return the hits, misses and false alarms of the alerts, and of the last-week baseline if it has data, by label.

    Args:
        artifact: Capacity alerts.
    """
    outcomes = {"These alerts": artifact.summary["test_days"]}
    if get_last_week_share(artifact.load_parent("volumes").summary):
        outcomes["Full a week earlier"] = artifact.summary["last_week"]
    return outcomes


def _build_alerts(study: Study, settings: AlertSettings, capacity_by_cell: dict[str, float]) -> Artifact[AlertsSummary]:
    forecast = VOLUMES.get_or_build(study)
    ids = read_cell_ids(forecast)
    explicit_capacity = ids.map(capacity_by_cell).to_numpy(float)
    if capacity_by_cell and np.isnan(explicit_capacity).all():
        raise InputError(f"--capacities matches none of the forecast's cells, whose ids look like {ids.iloc[0]!r}.")
    unknown_cell_count = len(capacity_by_cell) - int((~np.isnan(explicit_capacity)).sum())
    explicit_capacity = np.where(np.isnan(explicit_capacity), settings.capacity or np.nan, explicit_capacity)
    step_minutes = forecast.summary["step_minutes"]
    capacity_minutes = settings.capacity_minutes or step_minutes
    explicit_capacity *= step_minutes / capacity_minutes

    def write(directory: Path) -> AlertsSummary:
        volumes = read_volumes(forecast)
        capacity = np.where(
            np.isnan(explicit_capacity), _compute_quantile_capacity(forecast, settings.quantile), explicit_capacity
        ).astype(np.float32)
        days = alerts.compute_capacity_risks(volumes, capacity, settings.threshold, get_step_us(forecast))
        days.to_parquet(directory / "days.parquet")
        next_day_rows = _label_rows(_rank_next_day(days), forecast)
        next_day_rows = next_day_rows[next_day_rows["chance"] >= settings.threshold]
        return {
            "next_day": forecast.summary["next_day"],
            "alerts": len(next_day_rows),
            "likeliest": _to_summary_rows(
                next_day_rows[["cell_id", "chance", "start", "end", "capacity", "predicted_peak"]]
            ),
            "cells_with_given_capacity": int((~np.isnan(explicit_capacity)).sum()),
            "unknown_cells": unknown_cell_count,
            "test_days": alerts.count_outcomes(days["outcome"].to_numpy()),
            "last_week": alerts.count_outcomes(alerts.classify_last_week_outcomes(volumes, capacity)),
        }

    stored_settings = settings.to_json_dict() | {"listed": capacity_by_cell, "capacity_minutes": capacity_minutes}
    identity = stored_settings | {"capacities": None}
    artifact = ALERTS.build_artifact(
        study, write, parents={"volumes": forecast}, settings=stored_settings, identity=identity
    )
    return ALERTS.select_artifact(study, artifact)


def _compute_quantile_capacity(forecast: Artifact[VolumesSummary], quantile: float) -> np.ndarray:
    """Return a quantile of each cell's training counts, or NaN if it has none or the quantile equals their minimum."""
    selection = select_counts(
        forecast.load_parent("counts"), get_cell_settings(forecast), forecast.metadata["timezone"]
    )
    train_counts = pd.DataFrame(selection.series.values[: selection.first_test_row])
    capacity = train_counts.quantile(quantile)
    return capacity.where(capacity > train_counts.min()).to_numpy()


def _rank_next_day(days: pd.DataFrame) -> pd.DataFrame:
    next_day_rows = days[days["day"] == days["day"].max()].drop(columns=["actual_peak", "outcome"])
    next_day_rows = next_day_rows.assign(load=next_day_rows["predicted_peak"] / next_day_rows["capacity"])
    return next_day_rows.sort_values(["chance", "load"], ascending=False).drop(columns="load")


def read_next_day_risks(artifact: Artifact[AlertsSummary]) -> pd.DataFrame:
    """Read every cell's probability of exceeding its capacity on the next day, in descending order.

    Args:
        artifact: Capacity alerts.
    """
    risks = _label_rows(_rank_next_day(artifact.read_frame("days")), artifact.load_parent("volumes"))
    risks.insert(3, "alert", risks["chance"] >= get_alert_settings(artifact).threshold)
    return risks


def read_tested_alerts(artifact: Artifact[AlertsSummary]) -> pd.DataFrame:
    """Read the hits, misses and false alarms of the test days, latest day first.

    Args:
        artifact: Capacity alerts.
    """
    days = artifact.read_frame("days")
    tested = days[days["outcome"].isin([alerts.HIT, alerts.MISS, alerts.FALSE_ALARM])]
    return _label_rows(tested.sort_values(["day", "chance"], ascending=False), artifact.load_parent("volumes"))


def list_observed_days(volumes: VolumeForecast) -> list[int]:
    """List the forecast days that have an observed count, as days since 1970-01-01.

    Args:
        volumes: Volume forecast.
    """
    return np.unique(volumes.day[~np.isnan(volumes.actual).all(axis=1)]).tolist()


def get_last_test_day(volumes: VolumeForecast) -> int:
    """Return the last test day, as days since 1970-01-01. A partly observed next day is used only if no other exists.

    Args:
        volumes: Volume forecast.
    """
    *test_days, next_day = volumes.days.tolist()
    return test_days[-1] if test_days else next_day


def build_anomaly_table(forecast: Artifact[VolumesSummary], volumes: VolumeForecast, day: int) -> pd.DataFrame:
    """Detect one day's anomalies, and label them with cell ids and local times.

    Args:
        forecast: Stored volume forecast.
        volumes: Its arrays, from `read_volumes`.
        day: Local day, as days since 1970-01-01.
    """
    return _label_rows(
        alerts.detect_anomalies(volumes.select_day(day), get_step_us(forecast)).assign(day=day), forecast
    )


@expose_with_options(UnusualSettings)
def unusual_traffic(study: Study, settings: UnusualSettings) -> AnomaliesResult:
    """List the largest periods of a test day in which a cell's counts were outside the forecast's 98% interval.

    The table `unusual` has all such periods, for every test day.

    Args:
        study: Study with counts.
        settings: The options, passed as keywords.

    Returns:
        The `day`, the number of periods (`spells`), and the ten `largest`.
    """
    forecast = VOLUMES.get_or_build(study)
    volumes = read_volumes(forecast)
    days = list_observed_days(volumes)
    day = to_day_number(settings.day) if settings.day else get_last_test_day(volumes)
    if day not in days:
        raise InputError(
            f"--day must be a test day with counts, from {to_date(days[0])} to {to_date(days[-1])}, not {to_date(day)}."
        )
    anomalies = build_anomaly_table(forecast, volumes, day)
    largest = _to_summary_rows(anomalies.drop(columns=["day", "difference"]))
    return {"day": to_date(day).isoformat(), "spells": len(anomalies), "largest": largest}


def _label_rows(table: pd.DataFrame, forecast: Artifact[VolumesSummary]) -> pd.DataFrame:
    """Replace cell indices, day numbers and timestamps with cell ids, dates and local times."""
    timezone = forecast.metadata["timezone"]
    table = table.reset_index(drop=True)
    keys = {
        "cell_id": pd.array(read_cell_ids(forecast).to_numpy()[table.pop("cell")], dtype="str"),
        "day": pd.array(table.pop("day").to_numpy().astype("M8[D]").astype(str), dtype="str"),
    }
    times = {
        name: to_datetime_index(table[name].to_numpy(), timezone)
        for name in ("start", "end", "peak_time")
        if name in table
    }
    return pd.DataFrame(keys).join(table.assign(**times))


def _to_summary_rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the first `_MAX_SUMMARY_ROWS` rows as JSON-serialisable records."""
    table = table.head(_MAX_SUMMARY_ROWS)
    clock_times = {name: table[name].dt.strftime("%H:%M") for name in ("start", "end")}
    numbers = table.select_dtypes("number").astype(float).round(2)
    return table.assign(**clock_times, **numbers).to_dict("records")


def format_alerts_result(artifact: Artifact[AlertsSummary]) -> Iterator[OutputLine]:
    """Yield the command-line output of `traffic alerts`.

    Args:
        artifact: Capacity alerts.
    """
    summary = artifact.summary
    yield f"Alerts for {summary['next_day']}: {summary['alerts']:,}"
    if summary["likeliest"]:
        yield "Cell", "Probability", "Time", "Capacity per step", "Predicted peak per step"
    for row in summary["likeliest"]:
        yield (
            row["cell_id"],
            f"{row['chance']:.0%}",
            f"{row['start']} to {row['end']}",
            format_volume(row["capacity"]),
            format_volume(row["predicted_peak"]),
        )
    if summary["alerts"] > len(summary["likeliest"]):
        yield f"These are the {len(summary['likeliest'])} most probable. Export the table `alerts` for all of them."
    yield ""
    yield f"Backtest in cell-days, with alerts from a probability of {get_alert_settings(artifact).threshold:.0%}:"
    backtest = build_alert_backtest_table(get_backtest_outcomes(artifact))
    yield tuple(backtest.columns)
    yield from backtest.itertuples(index=False, name=None)
    if summary["cells_with_given_capacity"]:
        yield f"Cells with a capacity from --capacities or --capacity: {summary['cells_with_given_capacity']:,}."
    if summary["unknown_cells"]:
        yield f"Cells in --capacities that are not in the volume forecast: {summary['unknown_cells']:,}."


def format_anomalies_result(result: AnomaliesResult) -> Iterator[OutputLine]:
    """Yield the command-line output of `traffic unusual`.

    Args:
        result: Anomalies of one day.
    """
    yield f"Periods of unusual traffic on {result['day']}: {result['spells']:,}"
    if result["largest"]:
        yield "Cell", "Time", "Direction", "Actual total", "Predicted total"
    for row in result["largest"]:
        yield (
            row["cell_id"],
            f"{row['start']} to {row['end']}",
            row["direction"],
            format_volume(row["actual"]),
            format_volume(row["predicted"]),
        )
    if result["spells"] > len(result["largest"]):
        yield f"These are the {len(result['largest'])} largest. Export the table `unusual` for all of them."

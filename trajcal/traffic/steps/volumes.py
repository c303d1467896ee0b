"""The day-ahead volume forecast step, and access to its stored results."""

from collections.abc import Iterator
from pathlib import Path
from typing import cast, get_args

import numpy as np
import pandas as pd
import pyarrow as pa

from trajcal.base.clock import MINUTE_US, to_date, to_datetime_index, to_day_number
from trajcal.base.errors import InputError
from trajcal.base.files import hash_file
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.command import OutputLine
from trajcal.study import Artifact, Study
from trajcal.study.tables import write_table
from trajcal.traffic.baseline_names import format_last_week_name
from trajcal.traffic.formatting import format_minutes, format_with_interval
from trajcal.traffic.settings import VolumeSettings, Weekday
from trajcal.traffic.steps import COUNTS, QUANTILE_COLUMNS, VOLUMES, VolumesSummary
from trajcal.traffic.steps.selection import CountSelection, select_counts
from trajcal.traffic.volumes import models
from trajcal.traffic.volumes.backtest import (
    VolumeForecast,
    VolumeScorer,
    find_forecast_rows,
    find_next_day,
    run_backtest,
)
from trajcal.traffic.volumes.daily_counts import DailyCounts, WorkCalendar, compute_days_and_slots

VOLUME_MODEL_NAMES = {
    "adaptive": "Adaptive",
    "chronos-2": "Chronos-2",
    "profile": "Seasonal baseline",
    "last-week": "Same time last week",
}


def read_volumes(artifact: Artifact[VolumesSummary]) -> VolumeForecast:
    """Read the arrays of a stored volume forecast.

    Args:
        artifact: Volume forecast.
    """
    times = artifact.read_frame("times")

    def read_column(column: str) -> np.ndarray:
        return artifact.read_table("steps", [column])[column].to_numpy().reshape(len(times), -1)

    return VolumeForecast(
        times["time"].to_numpy(),
        times["day"].to_numpy(),
        quantiles=np.stack([read_column(column) for column in QUANTILE_COLUMNS]),
        actual=read_column("actual"),
        last_week=read_column("last_week"),
        profile=read_column("profile"),
        is_new_cell=read_column("new_cell"),
    )


def get_step_us(artifact: Artifact[VolumesSummary]) -> int:
    """Return the time step of a stored volume forecast, in microseconds.

    Args:
        artifact: Volume forecast.
    """
    return artifact.summary["step_minutes"] * MINUTE_US


def find_comparable_forecasts(study: Study, artifact: Artifact[VolumesSummary]) -> dict[str, Artifact[VolumesSummary]]:
    """Find the forecasts that differ from one only in their model, by model name.

    Args:
        study: Study to inspect.
        artifact: Volume forecast, which is included in the result.
    """
    comparable = [
        candidate
        for candidate in VOLUMES.list_artifacts(study)
        if _get_comparison_key(candidate) == _get_comparison_key(artifact)
    ]
    return {candidate.settings["model"]: candidate for candidate in (*comparable, artifact)}


def _get_comparison_key(artifact: Artifact[VolumesSummary]) -> tuple[object, ...]:
    return artifact.parents, artifact.revision, artifact.settings | {"model": None, "model_folder": None}


def build_volume_errors_table(artifact: Artifact[VolumesSummary]) -> pd.DataFrame:
    """Format the errors of a forecast and of the baselines, and their paired differences, with 95% intervals.

    Args:
        artifact: Volume forecast.
    """
    summary = artifact.summary
    baseline_name = format_last_week_name(summary).removeprefix("the ").capitalize()
    names = VOLUME_MODEL_NAMES | {"last-week": baseline_name}
    rows = [(names[summary["model"]], format_with_interval(summary, "error_pct"), "")]
    for model, baseline in (("profile", summary["profile"]), ("last-week", summary["last_week"])):
        if names[model] not in (row[0] for row in rows):
            difference = format_with_interval(baseline, "lead", signed=True)
            rows.append((names[model], format_with_interval(baseline, "error_pct"), difference))
    return pd.DataFrame(rows, columns=["Forecaster", "Volume error %", "Points worse than the forecast"])


def get_forecast_columns(volumes: VolumeForecast) -> dict[str, np.ndarray]:
    """Return the displayed and exported arrays by column name, each of shape [row, cell].

    Args:
        volumes: Volume forecast.
    """
    return {
        "predicted": volumes.predicted,
        "low": volumes.low,
        "high": volumes.high,
        "actual": volumes.actual,
        "last_week": volumes.last_week,
        "profile": volumes.profile,
        "new_cell": volumes.is_new_cell,
    }


def build_cell_table(volumes: VolumeForecast, cell: int, first_day: int, last_day: int, timezone: str) -> pd.DataFrame:
    """Build a table of one cell's forecasts, indexed by local time.

    Args:
        volumes: Volume forecast.
        cell: Cell index.
        first_day: First local day, as days since 1970-01-01.
        last_day: Last local day, inclusive.
        timezone: Time zone of the index.
    """
    rows = (volumes.day >= first_day) & (volumes.day <= last_day)
    columns = {name: values[rows, cell] for name, values in get_forecast_columns(volumes).items()}
    return pd.DataFrame(columns, index=to_datetime_index(volumes.times[rows], timezone))


def compute_day_totals(volumes: VolumeForecast, day: int) -> pd.DataFrame:
    """Compute each cell's `predicted` total for a day, and its relative `change` from the seasonal baseline.

    Args:
        volumes: Volume forecast.
        day: Local day, as days since 1970-01-01.
    """
    forecast = volumes.select_day(day)
    baseline_total = np.nansum(forecast.profile, axis=0)
    comparable_total = np.where(np.isnan(forecast.profile), 0, forecast.predicted).sum(axis=0)
    change = comparable_total / np.where(baseline_total > 0, baseline_total, np.nan) - 1
    return pd.DataFrame({"predicted": forecast.predicted.sum(axis=0), "change": change})


@expose_with_options(VolumeSettings)
def forecast_volumes(study: Study, settings: VolumeSettings) -> Artifact[VolumesSummary]:
    """Forecast each cell's count at every step of the next day with an 80% interval, and backtest on the test days.

    Args:
        study: Study with counts.
        settings: The options, passed as keywords.
    """
    if settings.model_folder and settings.model != "chronos-2":
        raise InputError(f"The model {settings.model} needs no --model-folder. Choose --model chronos-2.")
    counts = COUNTS.get_or_build(study)
    identity = settings.to_json_dict() | {"model_folder": _hash_model_files(settings.model_folder)}

    def write(directory: Path) -> VolumesSummary:
        selection = select_counts(counts, settings, study.timezone)
        volumes = _compute_volumes(selection, settings, study.timezone)
        _write_volumes(directory, volumes)
        return _summarize_volumes(volumes, settings.model, selection.series.step)

    artifact = VOLUMES.build_artifact(
        study, write, parents={"counts": counts}, settings=settings.to_json_dict(), identity=identity
    )
    return VOLUMES.select_artifact(study, artifact)


def _hash_model_files(directory: Path | None) -> list[str] | None:
    if directory is None:
        return None
    weight_files = sorted(directory.expanduser().glob("*.safetensors"))
    if not weight_files:
        raise InputError(f"--model-folder: {directory} must contain Chronos-2's config.json and model.safetensors.")
    return [hash_file(path) for path in weight_files]


def build_calendar(settings: VolumeSettings) -> WorkCalendar:
    """Build the calendar of days off.

    Args:
        settings: Settings of a volume forecast; `holidays` and `weekend` apply.
    """
    return WorkCalendar(
        holidays=[to_day_number(date) for date in settings.holidays],
        weekend=tuple(sorted(get_args(Weekday).index(name) for name in settings.weekend)),
    )


def _compute_volumes(selection: CountSelection, settings: VolumeSettings, timezone: str) -> VolumeForecast:
    series = selection.series
    counts = DailyCounts.from_series(series, timezone, build_calendar(settings))
    day, _ = compute_days_and_slots(series.get_timestamps(), series.step, timezone)
    first_test_day = max(day[selection.first_test_row], counts.days[1])
    days = np.append(counts.days[counts.days >= first_test_day], find_next_day(series, timezone))
    rows = find_forecast_rows(series, timezone, days)
    return run_backtest(_create_forecaster(counts, settings), series, timezone, counts, rows, selection.neighbors)


def _create_forecaster(counts: DailyCounts, settings: VolumeSettings) -> models.VolumeForecaster:
    if settings.model == "chronos-2":
        return models.ChronosForecaster(counts, settings.model_folder and settings.model_folder.expanduser())
    base_models = {
        "adaptive": models.predict_with_network,
        "profile": models.make_baseline_model(models.predict_seasonal_baseline),
        "last-week": models.make_baseline_model(models.predict_last_week),
    }
    return models.CalibratedForecaster(base_models[settings.model], counts)


def _write_volumes(directory: Path, volumes: VolumeForecast) -> None:
    columns = {
        "actual": volumes.actual,
        "last_week": volumes.last_week,
        "profile": volumes.profile,
        **dict(zip(QUANTILE_COLUMNS, volumes.quantiles, strict=True)),
        "new_cell": volumes.is_new_cell,
    }
    write_table(directory / "steps.parquet", pa.table({name: values.ravel() for name, values in columns.items()}))
    pd.DataFrame({"time": volumes.times, "day": volumes.day}).to_parquet(directory / "times.parquet")


def _summarize_volumes(volumes: VolumeForecast, model: str, step: int) -> VolumesSummary:
    scorer = VolumeScorer(volumes)
    has_last_week = ~np.isnan(volumes.last_week)
    last_week = np.where(has_last_week, volumes.last_week, volumes.profile)
    summary = {
        "model": model,
        "cells": volumes.actual.shape[1],
        "step_minutes": step // MINUTE_US,
        "test_from": to_date(volumes.day[0]).isoformat(),
        "test_days": len(np.unique(volumes.day[scorer.rows])),
        "next_day": to_date(volumes.day[-1]).isoformat(),
        **scorer.compute_error(volumes.predicted),
        "within_interval_pct": scorer.compute_coverage_pct(),
        "last_week": scorer.compute_error(last_week) | scorer.compute_error_reduction(last_week),
        "last_week_share": round(has_last_week[~np.isnan(volumes.actual)].mean(), 4),
        "profile": scorer.compute_error(volumes.profile) | scorer.compute_error_reduction(volumes.profile),
        "new_cells": int(volumes.is_new_cell[-1].sum()),
    }
    return cast(VolumesSummary, summary)


def format_volumes_result(artifact: Artifact[VolumesSummary]) -> Iterator[OutputLine]:
    """Yield the command-line output of `traffic volumes`.

    Args:
        artifact: Volume forecast.
    """
    summary = artifact.summary
    yield "Forecast day", summary["next_day"]
    yield "Cells", summary["cells"]
    if summary["new_cells"]:
        yield "Cells without history", summary["new_cells"]
    yield "Time step", format_minutes(summary["step_minutes"])
    yield "Test days", f"{summary['test_days']:,} from {summary['test_from']}"
    yield "Counts within the 80% interval", f"{summary['within_interval_pct']:.1f}%"
    yield ""
    yield "Errors on the test days, with 95% intervals:"
    errors = build_volume_errors_table(artifact)
    yield tuple(errors.columns)
    yield from errors.itertuples(index=False, name=None)

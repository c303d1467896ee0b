"""Accuracy of the traffic forecasters, and their speed at the scale of a province."""

import importlib.util
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args

import geopandas as gpd
import numpy as np
import pandas as pd

import trajcal
from benchmarks.harness import TIMEZONE, BenchmarkContext, Tables, measure_command
from trajcal.simulate.counts import STEPS_PER_DAY, simulate_counts
from trajcal.simulate.output import PROJECTION
from trajcal.study import Study
from trajcal.traffic.formatting import build_alert_backtest_table, format_with_interval
from trajcal.traffic.settings import TrafficModel, VolumeModel
from trajcal.traffic.steps.alerts import get_backtest_outcomes
from trajcal.traffic.steps.class_forecasts import StoredForecast, build_class_scores_table
from trajcal.traffic.steps.nowcast import build_lead_alerts_table, build_lead_errors_table


@dataclass(frozen=True)
class TrafficBenchmarkCase:
    name: str
    study: Study
    test_from: str
    steps_per_hour: int


def _simulate_dataset(
    cell_count: int, day_count: int, peak_count: float, steps_per_hour: int = 4
) -> tuple[pd.DataFrame, gpd.GeoDataFrame]:
    rng = np.random.default_rng(7)
    centers = rng.normal(0, 250 * np.sqrt(cell_count), (cell_count, 2))
    ids = [f"c{cell}" for cell in range(cell_count)]
    quarter_hour_counts = simulate_counts(centers, day_count, rng, peak_count)
    counts = quarter_hour_counts.reshape(-1, STEPS_PER_DAY // 24 // steps_per_hour, cell_count).sum(axis=1)
    times = pd.date_range("2024-03-04", periods=len(counts), freq=f"{60 // steps_per_hour}min")
    cell_id = pd.Categorical.from_codes(np.tile(np.arange(cell_count), len(times)), ids)
    table = pd.DataFrame({"time": times.repeat(cell_count), "cell_id": cell_id, "calls": counts.ravel()})
    points = gpd.points_from_xy(*PROJECTION.to_degrees(*centers.T))
    return table, gpd.GeoDataFrame({"cell_id": ids}, geometry=points, crs=4326)


def _iter_datasets(context: BenchmarkContext) -> Iterator[TrafficBenchmarkCase]:
    def import_dataset(
        name: str, counts: Any, cells: Any, timezone: str, test_from: str, steps_per_hour: int
    ) -> TrafficBenchmarkCase:
        study = context.reset_study("study")
        trajcal.import_counts(study, counts, cells=cells, timezone=timezone)
        return TrafficBenchmarkCase(name, study, test_from, steps_per_hour)

    for directory in context.find_public_data("milan"):
        yield import_dataset(
            "Milan", directory / "counts.csv.gz", directory / "cells.geojson", "Europe/Rome", "2013-11-16", 6
        )
    for name, peak_count in (("Simulated", 400), ("Simulated, low counts", 10)):
        yield import_dataset(name, *_simulate_dataset(25, 30, peak_count), TIMEZONE, "2024-03-19", 4)


def benchmark_classes(context: BenchmarkContext) -> Tables:
    """Evaluate class forecasts one step, two hours and one day ahead."""
    for dataset in _iter_datasets(context):
        for horizon in (1, 2 * dataset.steps_per_hour, 24 * dataset.steps_per_hour):
            forecasts = {
                model: StoredForecast(
                    trajcal.forecast(dataset.study, model=model, horizon=horizon, test_from=dataset.test_from)
                )
                for model in get_args(TrafficModel)
            }
            yield build_class_scores_table(forecasts).rename(
                columns={"Forecaster": f"{dataset.name}, horizon {horizon}"}
            )


def benchmark_volumes(context: BenchmarkContext) -> Tables:
    """Evaluate hourly day-ahead volumes and the default model's alerts. Chronos-2 is included if it is installed."""
    models = [model for model in get_args(VolumeModel) if model != "chronos-2" or importlib.util.find_spec("chronos")]
    for dataset in _iter_datasets(context):
        rows = []
        for model in reversed(models):
            start_time = time.process_time()
            summary = trajcal.forecast_volumes(
                dataset.study, model=model, step_minutes=60, test_from=dataset.test_from
            ).summary
            seconds = round(time.process_time() - start_time, 1)
            rows.append((model, format_with_interval(summary, "error_pct"), summary["within_interval_pct"], seconds))
        yield pd.DataFrame(rows, columns=[dataset.name, "Error %", "Within the interval %", "CPU seconds"])
        yield build_alert_backtest_table(get_backtest_outcomes(trajcal.capacity_alerts(dataset.study)))
        nowcast = trajcal.forecast_next_hours(dataset.study)
        yield build_lead_errors_table(nowcast)
        for lead in (1, 2, 3):
            yield build_lead_alerts_table(nowcast, lead).rename(columns={"Warning": f"Alerts {lead} h ahead"})


def benchmark_province(context: BenchmarkContext) -> Tables:
    """Time classes of 1,419 cells over 61 days at 15 minutes, as in the paper, and hourly volumes of 10,000 cells."""
    rows = [_measure_import(context, *_simulate_dataset(1_419, 61, 400))]
    rows += [_measure_step(context, step, "--test-from", "2024-04-04") for step in ("entropy", "forecast")]
    rows += [_measure_import(context, *_simulate_dataset(10_000, 60, 400, steps_per_hour=1))]
    rows += [_measure_step(context, step) for step in ("volumes", "alerts")]
    yield pd.DataFrame(rows, columns=["trajcal traffic", "Seconds", "Peak GB"]).round(1)


def _measure_import(
    context: BenchmarkContext, counts: pd.DataFrame, cells: gpd.GeoDataFrame
) -> tuple[str, float, float]:
    context.reset_study("study")
    context.work_directory.mkdir(parents=True, exist_ok=True)
    counts.to_parquet(context.work_directory / "counts.parquet")
    cells.to_file(context.work_directory / "cells.geojson")
    return _measure_step(
        context,
        "import",
        context.work_directory / "counts.parquet",
        "--cells",
        context.work_directory / "cells.geojson",
        "--timezone",
        TIMEZONE,
    )


def _measure_step(context: BenchmarkContext, step: str, *options: object) -> tuple[str, float, float]:
    return step, *measure_command("traffic", step, context.work_directory / "study", *options)

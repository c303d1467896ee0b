"""Complete commands on large cities: from a CSV file to trips, the serial share on a cluster, and daily updates."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pyarrow.parquet as pq

import trajcal
from benchmarks.diaries import compute_distances_m, evaluate_diaries, read_true_diaries
from benchmarks.harness import TIMEZONE, BenchmarkContext, Tables, measure_call, measure_command, measure_process
from trajcal.cleaning.steps import CLEAN

_DUCKDB_COPY_SCRIPT = "import duckdb, sys; duckdb.read_csv(sys.argv[1]).write_parquet(sys.argv[2])"
_DOWNSTREAM_COMMANDS = ("people", "slots", "score", "train --model own-markov")
_INITIAL_DAY_COUNT = 60
_EVALUATED_USER_COUNT = 500
_REPEAT_COUNT = 3


def benchmark_commands(context: BenchmarkContext) -> Tables:
    """Measure seconds and peak gigabytes on simulated weeks of about 1, 10 and 100 million records."""
    columns = {}
    for user_count in (2_500, 25_000, 250_000):
        city = context.get_city(user_count, csv=True)
        study = context.reset_study("study").path
        copy_path = context.work_directory / "copy.parquet"
        times = {
            "DuckDB's plain copy to Parquet": measure_process(
                "-c", _DUCKDB_COPY_SCRIPT, city / "records.csv", copy_path
            )
        }
        copy_path.unlink()
        times["import"] = measure_command("import", study, city / "records.csv", *get_import_options(city))
        times["clean"] = measure_command("clean", study)
        times["blocks"] = measure_command("blocks", study, "--roads", city / "roads.geojson", "--count", 700)
        for step in _DOWNSTREAM_COMMANDS:
            name, *options = step.split()
            times[step] = measure_command(name, study, *options)
        record_count = pq.read_metadata(city / "records.parquet").num_rows
        columns[f"{record_count / 1e6:.0f}M records, {user_count:,} users"] = {
            step: f"{seconds:.1f} ({gigabytes:.1f})" for step, (seconds, gigabytes) in times.items()
        }
    yield pd.DataFrame(columns).reset_index(names="Command")


def benchmark_serial_share(context: BenchmarkContext) -> Tables:
    """Measure CPU seconds on the driver and on a worker, for a week in daily files. The smallest city is a warm-up."""
    from distributed import Client, LocalCluster

    columns = {}
    cluster_options = {"host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=1, **cluster_options) as cluster, Client(cluster) as client:

        def get_worker_cpu_seconds() -> float:
            return sum(client.run(time.process_time).values())

        with trajcal.on_cluster(cluster.scheduler_address):
            for user_count in (2_500, 25_000, 250_000):
                rows = {}
                for name, step in _make_steps(context.reset_study("study"), context.get_city(user_count)).items():
                    worker_start_s = get_worker_cpu_seconds()
                    _, driver_s = measure_call(step)
                    rows[name] = f"{driver_s:.1f} / {get_worker_cpu_seconds() - worker_start_s:.1f}"
                columns[f"{user_count:,} users, driver / worker"] = rows
    yield pd.DataFrame(columns).iloc[:, 1:].reset_index(names="Command")


def _make_steps(study: trajcal.Study, city: Path) -> dict[str, Callable[[], object]]:
    files = write_daily_files(city)
    return {
        "import": lambda: trajcal.import_records(study, files, towers=city / "towers.csv", timezone=TIMEZONE),
        "clean": lambda: trajcal.clean(study),
        "blocks": lambda: trajcal.build_blocks(study, roads=city / "roads.geojson"),
        "people": lambda: trajcal.count_people(study),
        "score": lambda: trajcal.score(study),
    }


def get_import_options(city: Path) -> tuple[object, ...]:
    return "--towers", city / "towers.csv", "--timezone", TIMEZONE


def write_daily_files(city: Path) -> list[Path]:
    """Write a city's records as one Parquet file per day."""
    directory = city / "days"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    table = pq.read_table(city / "records.parquet")
    date = table["timestamp"].cast("date32")
    for day in date.unique():
        pq.write_table(table.filter(pc.equal(date, day)), directory / f"{day}.parquet")
    return sorted(directory.iterdir())


def benchmark_updates(context: BenchmarkContext) -> Tables:
    """Time `trajcal run` on 60 daily files and `trajcal update` on later ones, and measure the accuracy lost by
    freezing days.

    Day 75 triggers a cleaning of all days.
    """
    city = context.get_city(4_000, day_count=75)
    files = write_daily_files(city)
    study = context.reset_study("study")
    full_run_s, peak_gb = measure_command(
        "run", study.path, *files[:_INITIAL_DAY_COUNT], *get_import_options(city), "--roads", city / "roads.geojson"
    )
    training_s = sum(run.metadata["seconds"] for run in study.list_artifacts("run"))
    rows = [("Full run on 60 days", f"{full_run_s:.0f}", peak_gb), ("Of which models", f"{training_s:.0f}", np.nan)]
    rows.append(("Day 61", *_measure_update(context, study, files[60])))
    trajcal.update(study, files[60:73])
    rows.append(("Day 74", *_measure_update(context, study, files[73])))
    trajcal.update(study, files[73])
    rows.append(("Day 75", *_measure_update(context, study, files[74])))
    yield pd.DataFrame(rows, columns=["Work", "Seconds", "Peak GB"]).round(1).fillna("")

    first_recent = pd.Timestamp(CLEAN.get_or_build(study).summary["settled"]["before"])
    accuracy = {"After the updates": _evaluate_recent_days(study, city, first_recent)}
    trajcal.clean(study)
    accuracy["All days cleaned together"] = _evaluate_recent_days(study, city, first_recent)
    yield pd.DataFrame(accuracy).T.drop(columns="harmonic mean").reset_index(names="Days 59 to 74")


def _measure_update(context: BenchmarkContext, study: trajcal.Study, file: Path) -> tuple[str, float]:
    """Update copies of the study, and return the median and range of the seconds, and the peak gigabytes."""
    runs = [
        measure_command("update", shutil.copytree(study.path, context.reset_study("copy").path), file)
        for _ in range(_REPEAT_COUNT)
    ]
    seconds, peaks = np.array(runs).T
    return f"{np.median(seconds):.1f} ({seconds.min():.1f}–{seconds.max():.1f})", peaks.max()


def _evaluate_recent_days(study: trajcal.Study, city: Path, since: pd.Timestamp) -> dict[str, Any]:
    true_trips, true_users = read_true_diaries(city)
    true_users = true_users.head(_EVALUATED_USER_COUNT)
    records, trips = (_read_evaluated_rows(study, name, true_users, since) for name in ("records", "trips"))
    is_evaluated = true_trips["user_id"].isin(true_users["user_id"]) & true_trips["time"].between(
        since, records["time"].max()
    )
    truth = pd.read_parquet(city / "records.parquet", columns=["user_id", "timestamp"]).join(
        pd.read_parquet(city / "truth.parquet")
    )
    matched = records.merge(truth.rename(columns={"timestamp": "time"}))
    homes = trajcal.table(study, "users", individual=True)
    return {
        "Median error": f"{np.median(compute_distances_m(matched, '', matched, 'true_')):.0f} m",
        **evaluate_diaries(true_trips[is_evaluated], true_users, trips, homes),
    }


def _read_evaluated_rows(study: trajcal.Study, table: str, users: pd.DataFrame, since: pd.Timestamp) -> pd.DataFrame:
    rows = trajcal.table(study, table, individual=True)
    rows = rows[rows["user_id"].isin(users["user_id"]) & (rows["time"] >= since.tz_localize(TIMEZONE))]
    return rows.assign(time=rows["time"].dt.tz_localize(None))

"""Timing utilities, benchmark data sets and their ground truth."""

import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.csv
import pyarrow.parquet as pq

import trajcal

TIMEZONE = "Asia/Shanghai"
# A child inherits its parent's peak memory, so a small intermediate process launches the measured one.
_MEASURE_SCRIPT = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[1:]], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
Tables = Iterator[pd.DataFrame]


@dataclass(frozen=True)
class BenchmarkContext:
    work_directory: Path
    data_directory: Path | None

    def get_city(self, user_count: int, day_count: int = 7, *, csv: bool = False) -> Path:
        """Return the directory of a cached simulated city. Its seed was not used to tune any default."""
        directory = self.work_directory / f"city-{user_count}-{day_count}"
        if not (directory / "truth_users.csv").exists():
            shutil.rmtree(directory, ignore_errors=True)
            measure_command("simulate", directory, "--users", user_count, "--days", day_count, "--seed", 7, "--parquet")
        if csv and not (directory / "records.csv").exists():
            file, options = pq.ParquetFile(directory / "records.parquet"), {"quoting_style": "none"}
            schema = file.schema_arrow.set(1, pyarrow.field("timestamp", pyarrow.timestamp("s")))
            with pyarrow.csv.CSVWriter(
                directory / "records.csv", schema, write_options=pyarrow.csv.WriteOptions(**options)
            ) as writer:
                for batch in file.iter_batches():
                    writer.write_batch(batch.cast(schema))
        return directory

    def reset_study(self, name: str) -> trajcal.Study:
        shutil.rmtree(self.work_directory / name, ignore_errors=True)
        return trajcal.Study(self.work_directory / name)

    def import_city(self, city: Path, name: str = "study") -> trajcal.Study:
        study = self.reset_study(name)
        trajcal.import_records(study, city / "records.parquet", towers=city / "towers.csv", timezone=TIMEZONE)
        return study

    def find_public_data(self, name: str) -> list[Path]:
        """Return the path of the named public data set in a list, which is empty if it is unavailable."""
        return [self.data_directory / name] if self.data_directory and (self.data_directory / name).exists() else []


def measure_call(function: Callable[[], Any], repeat_count: int = 1) -> tuple[float, float]:
    """Return the minimum wall-clock and CPU seconds of a call."""
    times = []
    for _ in range(repeat_count):
        wall, cpu = time.perf_counter(), time.process_time()
        function()
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    return min(wall for wall, _ in times), min(cpu for _, cpu in times)


def measure_process(*arguments: object) -> tuple[float, float]:
    """Run a Python process, and return its wall-clock seconds and peak gigabytes."""
    seconds, peak = subprocess.check_output(
        [sys.executable, "-c", _MEASURE_SCRIPT, *map(str, arguments)], text=True
    ).split()
    return float(seconds), int(peak) / (1e9 if sys.platform == "darwin" else 1e6)


def measure_command(*arguments: object) -> tuple[float, float]:
    return measure_process("-m", "trajcal.cli", *arguments)


def read_records_with_truth(city: Path) -> pd.DataFrame:
    """Read a city's records and ground truth by user and time, with the compared libraries' column names too."""
    rows = pd.read_parquet(city / "records.parquet").join(pd.read_parquet(city / "truth.parquet"))
    rows = rows.merge(pd.read_csv(city / "towers.csv"), how="left")
    rows = rows.astype(dict.fromkeys(rows.columns.intersection(["tower_id", "true_tower"]), str))
    rows = rows.assign(time=rows["timestamp"].dt.tz_localize(TIMEZONE), datetime=rows["timestamp"].dt.as_unit("ns"))
    rows = rows.sort_values(["user_id", "time"], ignore_index=True)
    return rows.assign(uid=rows["user_id"].factorize()[0], lng=rows["lon"])


def clean_with_method(study: trajcal.Study, rows: pd.DataFrame, method: Any) -> pd.DataFrame:
    trajcal.clean(study, method=method)
    return rows[["user_id", "time"]].merge(trajcal.table(study, "records", individual=True), how="left")

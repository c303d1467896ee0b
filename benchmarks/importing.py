"""CPU seconds of complete import commands, for a week of operator records and for a region's traffic counts."""

import resource
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.harness import TIMEZONE, BenchmarkContext, Tables, measure_command, measure_process

_USER_COUNT = 20_000
_RECORD_COUNT = 5_000_000
_TOWER_COUNT = 5_000
_REPEAT_COUNT = 3
_MONDAY = np.datetime64("2024-03-04", "s")
# The closest equivalent of an import in a general tool: typed, deduplicated, sorted by user and time, in Parquet.
_DUCKDB_SCRIPT = """
import duckdb, sys
duckdb.sql(f'''copy (select distinct user_id, timestamp, tower_id from read_csv('{sys.argv[1]}') as records
    semi join read_csv('{sys.argv[2]}') as towers using (tower_id) order by user_id, timestamp) to '{sys.argv[3]}' ''')
"""


def write_records(directory: Path) -> dict[str, Path]:
    """Write `towers.csv`, and the same random, time-ordered records in three time formats."""
    rng = np.random.default_rng(0)
    towers = {
        "tower_id": np.arange(_TOWER_COUNT),
        "lon": rng.uniform(121, 122, _TOWER_COUNT),
        "lat": rng.uniform(31, 32, _TOWER_COUNT),
    }
    pd.DataFrame(towers).to_csv(directory / "towers.csv", index=False)
    times = pa.array(_MONDAY + np.sort(rng.integers(0, 7 * 86_400, _RECORD_COUNT)))
    time_formats = {
        "2024-03-04 08:00:00": times.cast(pa.string()),
        "2024-03-04T08:00:00+08:00": pc.strftime(times, "%Y-%m-%dT%H:%M:%S+08:00"),
        "04-Mar-2024 08:00:00": pc.strftime(times, "%d-%b-%Y %H:%M:%S"),
    }
    users = 460_001_000_000_000 + rng.integers(0, _USER_COUNT, _RECORD_COUNT)
    tower_ids = rng.integers(0, _TOWER_COUNT, _RECORD_COUNT)
    paths = {}
    for i, (name, text) in enumerate(time_formats.items()):
        paths[name] = directory / f"records-{i}.csv"
        table = pa.table({"user_id": users, "timestamp": text, "tower_id": tower_ids})
        pyarrow.csv.write_csv(table, paths[name], pyarrow.csv.WriteOptions(quoting_style="none"))
    return paths


def measure_cpu_seconds(run: Callable[[], tuple[float, float]], repeat_count: int = _REPEAT_COUNT) -> str:
    """Format the median and range of a process's CPU seconds, and its peak gigabytes."""

    def get_child_cpu_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    seconds = []
    for _ in range(repeat_count):
        before = get_child_cpu_seconds()
        _, gigabytes = run()
        seconds.append(get_child_cpu_seconds() - before)
    return f"{np.median(seconds):.1f} ({min(seconds):.1f}–{max(seconds):.1f}), {gigabytes:.1f} GB"


def benchmark_records(context: BenchmarkContext) -> Tables:
    towers = context.work_directory / "towers.csv"

    def import_file(path: Path) -> tuple[float, float]:
        return measure_command(
            "import", context.reset_study("study").path, path, "--towers", towers, "--timezone", TIMEZONE
        )

    paths = write_records(context.work_directory)
    rows = [{"Times": name, "trajcal": measure_cpu_seconds(partial(import_file, path))} for name, path in paths.items()]
    for row in rows[:2]:  # DuckDB reads the third time format as text.
        row["DuckDB"] = measure_cpu_seconds(
            partial(
                measure_process,
                "-c",
                _DUCKDB_SCRIPT,
                paths[row["Times"]],
                towers,
                context.work_directory / "out.parquet",
            )
        )
    yield pd.DataFrame(rows)


def benchmark_counts(context: BenchmarkContext) -> Tables:
    """Import random counts of the published Milan set's size: 10,000 cells, 62 daily files, 10-minute steps."""
    cells = np.arange(10_000)
    grid = pd.DataFrame({"id": cells, "lon": 9 + cells % 100 * 0.003, "lat": 45.36 + cells // 100 * 0.002})
    grid.to_csv(context.work_directory / "cells.csv", index=False)
    (directory := context.work_directory / "counts").mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    for day in range(62):
        times = np.datetime64("2013-11-01", "ms") + np.timedelta64(10, "m") * (144 * day + np.arange(144))
        table = {
            "cell": cells.repeat(144),
            "time": np.tile(times, len(cells)),
            "calls": rng.integers(0, 500, 144 * len(cells)),
        }
        pq.write_table(pa.table(table), directory / f"{day:02d}.parquet")
    arguments = (
        "traffic",
        "import",
        context.reset_study("study").path,
        directory,
        "--cells",
        context.work_directory / "cells.csv",
        "--timezone",
        "Europe/Rome",
    )
    yield pd.DataFrame(
        [
            {
                "Counts": 62 * 144 * len(cells),
                "trajcal": measure_cpu_seconds(partial(measure_command, *arguments), repeat_count=1),
            }
        ]
    )

"""Run time of each step from Python, on the command line, and as a page's job."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from shlex import split
from typing import Any

import pandas as pd

from benchmarks.harness import TIMEZONE, BenchmarkContext, Tables, measure_call, measure_command
from trajcal import Study
from trajcal.catalog import COMMANDS
from trajcal.pipeline.jobs import CommandCall, list_jobs, submit_job


def _list_calls(city: Path, output_directory: Path) -> list[CommandCall]:
    return [
        ("import", {"files": [city / "records.parquet"], "towers": city / "towers.csv", "timezone": TIMEZONE}),
        ("blocks", {"roads": city / "roads.geojson"}),
        *((name, {}) for name in ("clean", "people", "slots", "score", "select", "review create")),
        ("train", {"rounds": 3}),
        *((name, {}) for name in ("compare", "predict", "status")),
        ("traffic import", {"files": [city / "counts.csv.gz"], "cells": city / "cells.geojson"}),
        ("traffic volumes", {"step_minutes": 60}),
        ("traffic forecast", {"model": "walk"}),
        ("export", {"table": "records", "out": output_directory / "records.parquet", "individual": True}),
        ("report", {"out": output_directory / "report.html"}),
    ]


def _run_in_python(study: Study, name: str, values: dict[str, Any]) -> None:
    COMMANDS[name].run(study=study, **values)


def _run_as_command(study: Study, name: str, values: dict[str, Any]) -> None:
    measure_command(*split(COMMANDS[name].format_command_line({"study": study.path} | values))[1:])


def _run_as_job(study: Study, name: str, values: dict[str, Any]) -> None:
    if not study.exists:
        with study.open_draft("imports"):
            pass
    submit_job(study, name, [(name, values)])
    while (job := list_jobs(study, 1)[0]).is_active:
        time.sleep(0.05)
    if job.state != "done":
        raise RuntimeError(job.message)


def benchmark_steps(context: BenchmarkContext) -> Tables:
    """Measure seconds per step. Python excludes import time; a command and a job each start a process."""
    interfaces: dict[str, Callable[..., None]] = {
        "Python": _run_in_python,
        "command": _run_as_command,
        "page's job": _run_as_job,
    }
    warmup_study, columns = context.reset_study("study"), {}
    for call in _list_calls(context.get_city(200), context.work_directory):
        _run_in_python(warmup_study, *call)
    for user_count in (200, 2_500):
        for interface, run in interfaces.items():
            study, calls = (
                context.reset_study("study"),
                _list_calls(context.get_city(user_count), context.work_directory),
            )
            columns[f"{user_count:,} users, {interface}"] = {
                call[0]: measure_call(partial(run, study, *call))[0] for call in calls
            }
    yield pd.DataFrame(columns).round(1).reset_index(names="Step")
    yield pd.DataFrame({"trajcal --help, seconds": [round(min(measure_command("--help")[0] for _ in range(3)), 2)]})

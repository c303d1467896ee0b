"""The study's audit log of exports, downloads and reports."""

import datetime as dt
import getpass
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import pandas as pd

from trajcal.study import Study

LOG_FILENAME = "exports.log"
IMAGE_TABLE_NAME = "image"  # of a map or chart that a browser saved
_COLUMNS = ["time", "by", "table", "to", "rows", "individual", "recipient", "min_users"]
_is_download = ContextVar("is_download", default=False)


def make_audit_stamp() -> dict[str, str]:
    """Return the current UTC time as `time`, and the operating system account as `by`."""
    return {"time": dt.datetime.now(dt.UTC).isoformat(timespec="seconds"), "by": getpass.getuser()}


@contextmanager
def log_as_download() -> Iterator[None]:
    """Log the files written in this context as downloads, without their temporary paths."""
    token = _is_download.set(True)
    try:
        yield
    finally:
        _is_download.reset(token)


def log_release(study: Study, table_name: str, destination: str, details: Mapping[str, Any]) -> None:
    """Append one JSON line to the audit log.

    Args:
        study: Study that the data left.
        table_name: Name of the table, or `report`.
        destination: Output path, or `Python` for a data frame.
        details: Further fields, such as the settings and row count.
    """
    if _is_download.get():
        destination = f"Download of {Path(destination).name}"
    with (study.path / LOG_FILENAME).open("a", encoding="utf-8") as log:
        print(json.dumps({**details, **make_audit_stamp(), "table": table_name, "to": destination}), file=log)


def read_log_entries(study: Study) -> list[dict[str, Any]]:
    """Read the audit log with all its fields, oldest first, skipping lines that a killed process truncated.

    Args:
        study: Study to inspect.
    """
    path = study.path / LOG_FILENAME
    entries = []
    for line in path.read_text(encoding="utf-8").splitlines() if path.exists() else []:
        try:
            entries.append(json.loads(line))
        except ValueError:
            continue
    return entries


def read_release_log(study: Study) -> pd.DataFrame:
    """Read the audit log as a table, newest first.

    Args:
        study: Study to inspect.
    """
    return pd.DataFrame(reversed(read_log_entries(study)), columns=_COLUMNS)

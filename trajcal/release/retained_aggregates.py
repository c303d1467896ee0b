"""Released population and flows of days whose records were deleted. They have passed disclosure control.

Each day of each table, grouping, zoning and weighting is one Parquet file. Its `attrs` hold the day's record count,
whether its times were read as wall-clock times, and how many changes of the study's time zone preceded it.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trajcal.base.clock import to_date, to_datetime_index
from trajcal.base.files import hash_json, write_atomically
from trajcal.ingest.steps import RECORDS
from trajcal.ingest.steps.reading import list_sources
from trajcal.ingest.times import convert_wall_zone
from trajcal.people.disclosure_control import list_district_counts
from trajcal.people.settings import Grouping
from trajcal.people.steps import PEOPLE, PeopleSummary
from trajcal.people.steps.zoning import build_zoning
from trajcal.release.audit_log import read_log_entries
from trajcal.release.disclosure import apply_disclosure_control, iter_exact_frames
from trajcal.release.settings import ExportSettings
from trajcal.study import Artifact, Study

RETAINED_DIRECTORY = "kept"
RETAINED_TABLES = ("population", "flows")
TIMEZONE_CHANGES_KEY = "timezone_changes"  # manifest key: a list of [old zone, new zone, keep_instants]
_DATED_GROUPINGS = ("hour", "day")
_PROVISIONAL_PREFIX = "provisional-"
_PROVISIONAL_DAYS = 2
_MAX_RECORD_COUNT_CHANGE = 0.05  # of a day, beyond which its provisional rows are discarded


def store_retained_aggregates(study: Study, people: Artifact[PeopleSummary], before_day: int) -> None:
    """Store the released rows of each day that is about to be deleted. A day that is already stored is unchanged.

    The first day of the records lacks the trips whose origin was last observed the day before. So the next days are
    stored provisionally, while their preceding records exist, and those rows become final when the day expires.

    Args:
        study: Study to store them in.
        people: Artifact of the people step.
        before_day: Local day number; earlier days are stored.
    """
    records = RECORDS.find_ancestor(people)
    record_counts = records.read_frame("days").set_index("day")["records"]
    days = people.read_table("days")["day"].to_numpy()
    provisional_days = days[:-1][days[:-1] >= before_day][:_PROVISIONAL_DAYS]  # the last day may be incomplete
    common_attrs = {
        "timezone_changes": len(study.manifest.get(TIMEZONE_CHANGES_KEY, [])),
        "has_wall_times": any(map(_has_wall_times, list_sources(records))),
    }
    for (table_name, grouping), recipient in _list_retained_requests(study, people).items():
        exact = pd.concat(iter_exact_frames(study, table_name, people, grouping))
        settings = ExportSettings(**grouping.model_dump(), recipient=recipient)
        released = apply_disclosure_control(study, table_name, people, exact, settings)
        dates = _get_iso_dates(released)
        directory = _get_retained_directory(study, people, table_name, grouping)
        directory.mkdir(parents=True, exist_ok=True)
        for day in [*days[days < before_day], *provisional_days]:
            path = directory / f"{to_date(day)}.parquet"
            provisional_path = path.with_name(_PROVISIONAL_PREFIX + path.name)
            if path.exists():
                continue
            rows = released[dates == path.stem]
            rows.attrs = common_attrs | {"records": int(record_counts[day])}
            if not _is_provisional_valid(provisional_path, rows.attrs):
                with write_atomically(provisional_path) as temporary_path:
                    rows.to_parquet(temporary_path, index=False)
            if day < before_day:
                provisional_path.replace(path)


def _has_wall_times(source: Artifact[Any]) -> bool:
    is_absolute = source.settings.get("file_timezone") or source.settings["time_format"].startswith("unix")
    return not (is_absolute or source.summary["absolute_times"])


def _list_retained_requests(study: Study, people: Artifact[PeopleSummary]) -> dict[tuple[str, Grouping], str | None]:
    """Return the default, suggested and previously exported groupings, each with its latest recipient."""
    block_count = len(build_zoning(people.load_parent("blocks"), None).ids)
    requests: dict[tuple[str, Grouping], str | None] = {("population", Grouping()): None}
    for districts in (None, *list_district_counts(block_count)):
        requests |= {("flows", Grouping(by=by, districts=districts)): None for by in ("hour", "day")}
    for entry in read_log_entries(study):
        if entry["table"] in RETAINED_TABLES and entry.get("grouped_by") in _DATED_GROUPINGS:
            options = {name: entry[name] for name in Grouping.model_fields if name in entry}
            requests[entry["table"], Grouping(**options | {"by": entry["grouped_by"]})] = entry.get("recipient")
    return requests


def _is_provisional_valid(path: Path, attrs: dict[Any, Any]) -> bool:
    if not path.exists():
        return False
    stored = pd.read_parquet(path).attrs
    has_same_records = abs(stored["records"] - attrs["records"]) <= _MAX_RECORD_COUNT_CHANGE * attrs["records"]
    return has_same_records and stored["timezone_changes"] == attrs["timezone_changes"]


def discard_provisional_days(study: Study) -> None:
    """Delete the provisional rows of days that have not expired, as when a file of records is removed.

    Args:
        study: Study that stores them.
    """
    for path in list((study.path / RETAINED_DIRECTORY).glob(f"*/{_PROVISIONAL_PREFIX}*")):
        path.unlink()


def add_retained_days(
    study: Study, people: Artifact[Any], table_name: str, grouping: Grouping, released: pd.DataFrame
) -> pd.DataFrame:
    """Merge into a released table the retained rows with the same blocks and weighting. They replace their days' rows.

    Args:
        study: Study that stores the retained rows.
        people: Artifact that `released` comes from; other steps have no retained rows.
        table_name: Name of the count table.
        grouping: Grouping of its rows.
        released: Output of `apply_disclosure_control`. Rows retained under a lower threshold are omitted.

    Returns:
        The merged rows. `attrs` gains `kept_days`, and `left_out` if deleted days lack this grouping.
    """
    if people.kind != PEOPLE.kind or table_name not in RETAINED_TABLES or grouping.by not in _DATED_GROUPINGS:
        return released
    attrs = dict(released.attrs)
    directory = _get_retained_directory(study, people, table_name, grouping)
    frames = [frame for frame in _read_days(study, directory) if frame["min_users"].ge(attrs["min_users"]).all()]
    if (missing_count := len(list_retained_days(study)) - len(frames)) > 0:
        attrs["left_out"] = f"{missing_count} deleted days, which were not kept with these settings, blocks and census"
    if frames:
        released = _concatenate_days([*frames, released])
        attrs["kept_days"] = len(frames)
    released.attrs = attrs
    return released


def read_retained_table(study: Study, table_name: str, grouping: Grouping) -> pd.DataFrame | None:
    """Return only the retained rows, of the most recently stored blocks and weighting, or None if there are none.

    Args:
        study: Study that stores the rows. It needs no records.
        table_name: Name of the count table.
        grouping: Grouping of its rows.
    """
    prefix = _get_directory_prefix(table_name, grouping)
    patterns = (f"{prefix}-{unit}-*/2*.parquet" for unit in ("residents", "users"))
    paths = [path for pattern in patterns for path in (study.path / RETAINED_DIRECTORY).glob(pattern)]
    if not paths:
        return None
    frames = _read_days(study, max(paths, key=lambda path: path.name).parent)
    table = _concatenate_days(frames)
    table.attrs = {"kept_days": len(frames)}
    return table


def list_retained_days(study: Study) -> list[str]:
    """List the ISO dates that have retained aggregates.

    Args:
        study: Study to inspect.
    """
    return sorted({path.stem for path in (study.path / RETAINED_DIRECTORY).glob("*/2*.parquet")})


def _read_days(study: Study, directory: Path) -> list[pd.DataFrame]:
    """Read each day's rows, with times converted as `timezone` has since converted the records."""
    changes = study.manifest.get(TIMEZONE_CHANGES_KEY, [])
    frames = []
    for path in sorted(directory.glob("2*.parquet")):
        frame = pd.read_parquet(path)
        if "time" in frame and len(frame):
            zone = study.timezone or str(frame["time"].dt.tz)
            time = frame["time"].dt.as_unit("us").astype(np.int64).to_numpy()
            for old_zone, new_zone, keep_instants in changes[frame.attrs.get("timezone_changes", 0) :]:
                if frame.attrs.get("has_wall_times", True) and not keep_instants:
                    time, delay = convert_wall_zone(time, old_zone, new_zone)
                    frame, time = frame[delay >= 0], time[delay >= 0]  # the new zone skips that hour
            frame = frame.assign(time=to_datetime_index(time, zone))
        frames.append(frame)
    return frames


def _concatenate_days(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate tables. Each hour or day comes from the first table whose time span contains it."""
    column = "day" if "day" in frames[-1] else "time"
    parts: list[pd.DataFrame] = []
    spans: list[tuple[Any, Any]] = []
    for frame in filter(len, frames):
        first, last = frame[column].min(), frame[column].max()
        for start, end in spans:
            if start <= last and end >= first:
                frame = frame[~frame[column].between(start, end)]
        if "time" in frame:
            frame = frame.assign(time=frame["time"].dt.tz_convert((parts or [frame])[0]["time"].dt.tz))
        parts.append(frame)
        spans.append((first, last))
    if not parts:
        return frames[-1]
    table = pd.concat(parts).reindex(columns=frames[-1].columns)
    return table.sort_values(list(table.loc[:, :column]), kind="stable", ignore_index=True)  # by zone, then time


def _get_directory_prefix(table_name: str, grouping: Grouping) -> str:
    options = grouping.model_dump(exclude_defaults=True, exclude={"by"})
    return f"{table_name}-by-{grouping.by}" + "".join(f"-{name}={value}" for name, value in options.items())


def _get_retained_directory(study: Study, people: Artifact[PeopleSummary], table_name: str, grouping: Grouping) -> Path:
    """Return a directory specific to the table, blocks and weighting, so that incompatible counts are never mixed."""
    blocks = people.load_parent("blocks")
    zones = build_zoning(blocks, None)
    is_inner = ~blocks.read_table("blocks", ["outer"])["outer"].to_numpy()
    unit = "residents" if people.summary["census"] else "users"
    zoning_hash = hash_json([zones.ids[is_inner], zones.keys[is_inner]])
    return study.path / RETAINED_DIRECTORY / f"{_get_directory_prefix(table_name, grouping)}-{unit}-{zoning_hash}"


def _get_iso_dates(table: pd.DataFrame) -> pd.Series:
    return table["day"] if "day" in table else table["time"].dt.date.astype(str)

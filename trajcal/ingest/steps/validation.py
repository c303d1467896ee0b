"""Validation of new files against the study before they are stored, and the preview, which runs the same checks."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np
import pandas as pd
import pyarrow as pa

from trajcal.base.clock import DAY_US, HOUR_US, to_datetime_index, to_wall_time
from trajcal.base.errors import InputError
from trajcal.base.formatting import format_count
from trajcal.base.tracks import Tracks
from trajcal.ingest import checks, column_aliases
from trajcal.ingest.columns import find_user_column_candidate
from trajcal.ingest.settings import ImportSettings
from trajcal.ingest.staging import StagedDelivery
from trajcal.ingest.steps import SourceSummary
from trajcal.ingest.steps.inventory import (
    ImportInventory,
    count_rated_rounds,
    find_derived_artifacts,
    group_files_by_day,
)
from trajcal.ingest.steps.planning import ImportPlan, plan_import
from trajcal.ingest.steps.sources import run_parse_task
from trajcal.ingest.steps.towers import find_change_time, merge_tower_tables
from trajcal.ingest.towers import TowerMatcher, count_moved_towers, gather_towers, is_listed
from trajcal.ingest.values import find_indices, is_id_like
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.arguments import Files, find_files, resolve_timezone
from trajcal.pipeline.command import OutputLine
from trajcal.pipeline.step import get_step
from trajcal.study import Artifact, Study

_REPEAT_CHECK_USER_COUNT = 200
_MAX_CATEGORY_COUNT = 12
_MIN_CATEGORY_RECORDS = 50
_MAX_COMPARED_IDS = 10_000
MAX_PREVIEW_ROWS = 3_000_000
_MAX_PREVIEW_DELIVERIES = 31


def check_lost_results(study: Study, plan: ImportPlan, settings: ImportSettings) -> None:
    """Raise `InputError` if reimporting a file with another user column would delete results without confirmation.

    Args:
        study: Target study.
        plan: Plan of the import.
        settings: Import settings; `allow` confirms the deletion, except of rated review rounds.
    """
    if not (remapped_sources := [task.replaces for task in plan.tasks if task.replaces and task.changes_users]):
        return
    artifacts = find_derived_artifacts(study, remapped_sources)
    if count_rated_rounds(study, artifacts):
        raise InputError(
            "Importing a file with another user column deletes every result derived from its earlier import, "
            "including rated review rounds. Remove the file first with `trajcal remove`."
        )
    steps = dict.fromkeys(get_step(artifact.kind) for artifact in artifacts)
    titles = [step.title for step in steps if step.command and not step.missing_input_message]
    if titles and "new-user-ids" not in settings.allow:
        raise InputError(
            f"Importing {remapped_sources[0].summary['file']} with another user column deletes the results that "
            f"contain its earlier ids: {', '.join(titles)}. Pass --allow new-user-ids to confirm; `trajcal update` "
            "then rebuilds them."
        )


def check_tower_table(inventory: ImportInventory, plan: ImportPlan, settings: ImportSettings, zone: str) -> list[str]:
    """Raise `InputError` if the new tower table has swapped coordinates or belongs to another city.

    Args:
        inventory: The study's imported files.
        plan: Plan of the import.
        settings: Import settings; `allow` disables checks.
        zone: Time zone of the study.

    Returns:
        A note on the towers that the table moves, if there are any.
    """
    new_table = plan.new_towers
    if new_table is None:
        return []
    positions = _to_lon_lat(new_table.towers)
    is_added = new_table.settings["order"] == plan.tower_tables[-1].settings["order"] and not settings.correction
    existing_towers = (
        inventory.towers.read_frame("sites")
        if is_added and inventory.towers and not inventory.towers.list_broken_files()
        else None
    )
    if existing_towers is not None and not settings.visits and "other-city" not in settings.allow:
        checks.check_same_city(positions, None, _to_lon_lat(existing_towers), new_table.name, "--tower-column")
    elif "swapped" not in settings.allow:
        checks.check_coordinate_order(positions, zone, new_table.name, "--tower-column")
    if not is_added:
        return []
    since = find_change_time(new_table, inventory.sources)
    moved_count = count_moved_towers(merge_tower_tables(plan.tower_tables[:-1], inventory.sources), new_table.towers)
    if not moved_count or since is None:
        return []
    return [
        f"{new_table.name} moves {moved_count:,} of the study's towers. Unless it dates a move, records up to "
        f"{to_datetime_index(np.array([since]), zone)[0]:%Y-%m-%d %H:%M} keep the earlier position. If that position "
        "was wrong, import the table again with --correction."
    ]


def check_delivery(
    inventory: ImportInventory, plan: ImportPlan, staged: StagedDelivery, settings: ImportSettings, zone: str
) -> list[str]:
    """Raise `InputError` if the user column is implausible, or positions are swapped or belong to another city.

    Args:
        inventory: The study's imported files.
        plan: Plan of the import.
        staged: Parsed delivery.
        settings: Import settings; `allow` disables checks.
        zone: Time zone of the study.

    Returns:
        A note if the diurnal profile appears shifted or the time of day is missing.
    """
    file_name = staged.summary["file"]
    users = staged.users
    sample = staged.sample_rows()
    if not len(sample):
        return []
    if "row-numbers" not in settings.allow and np.ptp(sample["time"]) > 0:
        column = staged.summary["columns"]["user"]
        has_subscriber_header = column_aliases.normalize_header(column) in column_aliases.split_aliases(
            column_aliases.SUBSCRIBER
        )
        record_count = int(users["records"].to_numpy().sum())
        checks.check_not_row_numbers(
            users["user_id"].combine_chunks(), record_count, column, has_subscriber_header, file_name
        )
    positions = locate_keys(staged, plan.listed_towers, settings.visits).dropna()
    if "user-column" not in settings.allow and not settings.visits:
        _check_user_column(plan, staged, positions)
    is_first_import = staged.settings["sha256"] not in {source.settings["sha256"] for source in inventory.sources}
    skips_city_check = settings.visits or settings.correction or "other-city" in settings.allow
    if inventory.records and is_first_import and not skips_city_check:
        existing_towers = (
            inventory.records.load_parent("towers")
            .read_frame("towers")
            .iloc[inventory.records.read_frame("load")["tower"]]
        )
        checks.check_same_city(
            _to_lon_lat(positions), positions["records"].to_numpy(), _to_lon_lat(existing_towers), file_name, "--column"
        )
    elif "swapped" not in settings.allow and positions["listed"].mean() < 0.5:
        checks.check_coordinate_order(_to_lon_lat(positions[~positions["listed"]]), zone, file_name, "--column")
    return [] if settings.visits else _check_diurnal_profile(sample["time"], zone, file_name)


def _check_user_column(plan: ImportPlan, staged: StagedDelivery, positions: pd.DataFrame) -> None:
    """Raise `InputError` if the user column holds a category or the towers. `positions` is indexed by key code."""
    file_name, column = staged.summary["file"], staged.summary["columns"]["user"]
    delivery = next(task.delivery for task in plan.tasks if task.name == file_name)
    if not delivery.roles["user"]:
        return
    sample, keys = staged.sample_rows(), staged.keys
    user_ids = staged.users["user_id"][:_MAX_COMPARED_IDS].to_pandas()
    is_categorical = len(user_ids) <= _MAX_CATEGORY_COUNT and not all(map(is_id_like, user_ids))
    if (
        is_categorical
        and len(sample) >= _MIN_CATEGORY_RECORDS
        and (candidate := find_user_column_candidate(delivery.first_table, delivery.roles, len(user_ids)))
    ):
        raise InputError(
            f"The user column {column} of {file_name} has only {format_count(len(user_ids), 'distinct value')}, and "
            f"{candidate} looks like the subscribers. Pass --column user={candidate}, or --allow user-column if the "
            "column is correct."
        )
    rows = pd.DataFrame({"user": sample["user"], "time": sample["time"]})
    tower_ids = keys["tower_id"][keys["tower_id"] != ""].drop_duplicates()
    if "tower" in delivery.roles and len(tower_ids):
        sampled_keys = keys.iloc[sample["key"]].reset_index(drop=True)
        checks.check_not_exchanged(
            rows.join(sampled_keys.rename(columns={"tower_id": "tower"})),
            user_ids.isin(plan.listed_towers["tower_id"]).mean(),
            is_listed(tower_ids, plan.listed_towers).mean(),
            file_name,
        )
    located = positions[["lon", "lat"]].reindex(sample["key"]).reset_index(drop=True)
    checks.check_plausible_speeds(rows.join(located), column, file_name)


def _to_lon_lat(positions: pd.DataFrame) -> np.ndarray:
    return positions[["lon", "lat"]].dropna().to_numpy()


def locate_keys(staged: StagedDelivery, listed: pd.DataFrame, visits: bool) -> pd.DataFrame:
    """Locate the tower keys that occur in a delivery's sample.

    Args:
        staged: Parsed delivery.
        listed: Towers from the tower tables.
        visits: Whether the delivery contains visits.

    Returns:
        One row per key: `lon` and `lat` (NaN if unknown), the flags `listed` and `known`, and the sampled `records`.
    """
    keys = staged.keys
    towers = gather_towers(listed, [keys], visits=visits)
    first_row, row_count = TowerMatcher(towers, visits=visits).match_keys(keys)
    positions = (
        towers[["lon", "lat", "listed"]]
        .reindex(np.where(row_count > 0, first_row + row_count - 1, -1))
        .reset_index(drop=True)
    )
    positions["listed"] = positions["listed"].eq(True)
    positions["known"] = row_count > 0
    positions["records"] = np.bincount(staged.sample_rows()["key"], minlength=len(keys))
    return positions[positions["records"] > 0]


def count_by_hour(times: np.ndarray, zone: str) -> np.ndarray:
    """Count times by local hour of the day, as an array of shape (24,).

    Args:
        times: Instants in UTC microseconds.
        zone: Time zone of the study.
    """
    return np.bincount(to_wall_time(times, zone) % DAY_US // HOUR_US, minlength=24)


def _check_diurnal_profile(times: np.ndarray, zone: str, file_name: str) -> list[str]:
    if len(times) > 1 and not (to_wall_time(times, zone) % DAY_US).any():
        return [
            f"Every time in {file_name} is midnight, so the time of day seems to be missing. If it is in a column of "
            "its own, join the two with --column time=A+B."
        ]
    return checks.describe_hour_shift(count_by_hour(times, zone), int(np.ptp(times)), file_name)


def check_against_sources(
    staged: StagedDelivery,
    sources: Sequence[Artifact[SourceSummary]],
    users: pa.Table,
    settings: ImportSettings,
    zone: str,
) -> None:
    """Raise `InputError` if a delivery would duplicate stored users or records.

    Args:
        staged: Parsed delivery.
        sources: Stored sources to compare it with.
        users: The study's users, with `user_id` in order of user number.
        settings: Import settings; `allow` disables checks.
        zone: Time zone of the study.
    """
    if "id-prefix" not in settings.allow and len(users):
        ids = staged.users["user_id"].combine_chunks()
        checks.check_same_id_format(ids, users["user_id"].combine_chunks(), staged.summary["file"])
    if "repeats" not in settings.allow:
        _check_repeats(staged, sources, users, zone)


def _check_repeats(
    staged: StagedDelivery, sources: Sequence[Artifact[SourceSummary]], users: pa.Table, zone: str
) -> None:
    """Raise `InputError` if a delivery repeats a stored source at another time precision, judged on 200 users."""
    if not sources or not len(sample := staged.sample_rows()):
        return
    user_numbers = find_indices(staged.users["user_id"].combine_chunks(), users["user_id"].combine_chunks())
    if (user_numbers < 0).all():
        return
    first_user = user_numbers[user_numbers >= 0].min()
    days = set(np.unique(to_wall_time(sample["time"], zone) // DAY_US).tolist())
    overlapping = [source for source in sources if not days.isdisjoint(group_files_by_day(source))]
    if not overlapping:
        return
    rows = staged.read_user_rows((user_numbers >= first_user) & (user_numbers < first_user + _REPEAT_CHECK_USER_COUNT))
    ids = pd.Index(staged.keys["tower_id"].unique())
    tower_by_key = ids.get_indexer(staged.keys["tower_id"])
    rows = rows[np.argsort(user_numbers[rows["user"]], kind="stable")]
    new = Tracks({"user": user_numbers[rows["user"]], "time": rows["time"], "tower": tower_by_key[rows["key"]]})
    for source in overlapping:
        stored = source.read_user_tracks("records", first_user, first_user + _REPEAT_CHECK_USER_COUNT)
        stored = stored.assign(tower=ids.get_indexer(source.read_frame("keys")["tower_id"])[stored["key"]])
        checks.check_not_repeated(new, stored, staged.summary["file"], source.summary["file"])


class PreviewSummary(TypedDict):
    timezone: str
    files: int  # deliveries that are new or would be reimported
    is_new: bool  # whether the import would change the study
    towers_listed: int
    notes: list[str]
    stop: str | None  # the error message that the import would fail with
    # The following keys are present only if records were parsed.
    columns: NotRequired[dict[str, str]]
    time_format: NotRequired[str]
    rows: NotRequired[int]
    is_whole: NotRequired[bool]  # whether every row was parsed
    unreadable_rows: NotRequired[int]
    users: NotRequired[int]
    first: NotRequired[str]
    last: NotRequired[str]
    share_at_known_towers: NotRequired[float]


@dataclass
class Preview:
    """Result of `preview`. Its arrays are computed from a sample of the parsed rows."""

    summary: PreviewSummary
    by_hour: np.ndarray = field(default_factory=lambda: np.zeros(24, np.int64))  # sampled records by local hour
    places: pd.DataFrame = field(default_factory=pd.DataFrame)  # lon, lat, and sampled records


@expose_with_options(ImportSettings)
def preview(study: Study, settings: ImportSettings, files: Files | None = None) -> Preview:
    """Parse the first 3,000,000 rows as the import would and run its checks, without changing the study.

    Args:
        study: Target study, which need not exist.
        settings: The options, passed as keywords.
        files: Files, directories or glob patterns of records.
    """
    zone = resolve_timezone(study, settings.timezone)
    inventory = ImportInventory.from_study(study)
    plan = plan_import(inventory, find_files(files) if files else [], settings, zone)
    with tempfile.TemporaryDirectory() as temporary_directory:
        staged = _parse_first_rows(plan, inventory, Path(temporary_directory), zone)
        result = _build_preview(plan, staged, settings, zone)
        notes = list(plan.notes)
        try:
            check_lost_results(study, plan, settings)
            notes += check_tower_table(inventory, plan, settings, zone)
            for delivery, task in zip(staged, plan.tasks, strict=False):
                notes += check_delivery(inventory, plan, delivery, settings, zone)
                if not task.replaces:
                    check_against_sources(delivery, inventory.sources, inventory.users, settings, zone)
            _check_usable_share(result.summary, settings)
            error_message = None
        except InputError as error:
            error_message = str(error)
    result.summary |= {"notes": notes, "stop": error_message}
    return result


def format_preview_result(result: Preview) -> Iterator[OutputLine]:
    """Yield the detected layout and counts, the notes, and the error that the import would fail with.

    Args:
        result: Result of `preview`.
    """
    summary = result.summary
    yield "Time zone", summary["timezone"]
    yield "Files of records to import", summary["files"]
    yield "Towers listed", summary["towers_listed"]
    if "rows" in summary:
        yield "Columns", ", ".join(f"{role}={header}" for role, header in summary["columns"].items())
        yield "Time format", summary["time_format"]
        yield "Rows" if summary["is_whole"] else "First rows read", summary["rows"]
        yield "Unreadable rows", summary["unreadable_rows"]
        yield "Users", summary["users"]
    if "first" in summary:
        yield "Period", f"{summary['first']} to {summary['last']}"
        yield "Records at a known tower", f"{summary['share_at_known_towers']:.1%}"
    yield from summary["notes"]
    if summary["stop"]:
        yield f"The import would fail: {summary['stop']}"


def _parse_first_rows(
    plan: ImportPlan, inventory: ImportInventory, temporary_directory: Path, zone: str
) -> list[StagedDelivery]:
    staged: list[StagedDelivery] = []
    remaining_rows = MAX_PREVIEW_ROWS
    for task in plan.tasks[:_MAX_PREVIEW_DELIVERIES]:
        if remaining_rows <= 0:
            break
        (directory := temporary_directory / str(len(staged))).mkdir()
        summary = run_parse_task(task, directory, zone, inventory.erased, remaining_rows)
        digest = task.replaces.settings["sha256"] if task.replaces else None
        staged.append(StagedDelivery(directory))
        staged[-1].mark_complete(summary, task.settings | {"sha256": digest})
        remaining_rows -= summary["read"]
    return staged


def _build_preview(plan: ImportPlan, staged: list[StagedDelivery], settings: ImportSettings, zone: str) -> Preview:
    towers = plan.new_towers.towers if plan.new_towers else plan.listed_towers
    summary: PreviewSummary = {
        "timezone": zone,
        "files": len(plan.tasks),
        "is_new": bool(plan.tasks or plan.new_towers),
        "towers_listed": towers["tower_id"].nunique(),
        "notes": [],
        "stop": None,
    }
    result = Preview(summary, places=towers[["lon", "lat"]].assign(records=0))
    if not staged:
        return result
    row_count = sum(delivery.summary["read"] for delivery in staged)
    ids = pa.concat_tables(delivery.users for delivery in staged)["user_id"]
    result.summary |= {
        "columns": staged[0].summary["columns"],
        "time_format": staged[0].summary["time_format"],
        "rows": row_count,
        "is_whole": row_count < MAX_PREVIEW_ROWS and len(staged) == len(plan.tasks),
        "unreadable_rows": sum(delivery.unreadable_count for delivery in staged),
        "users": len(ids.unique()),
    }
    times = np.concatenate([delivery.sample_rows()["time"] for delivery in staged])
    if not len(times):
        return result
    positions = pd.concat([locate_keys(delivery, plan.listed_towers, settings.visits) for delivery in staged])
    first, last = to_datetime_index(np.array([times.min(), times.max()]), zone)
    result.summary |= {
        "first": f"{first:%Y-%m-%d %H:%M}",
        "last": f"{last:%Y-%m-%d %H:%M}",
        "share_at_known_towers": round(positions["records"][positions["known"]].sum() / len(times), 4),
    }
    result.by_hour = count_by_hour(times, zone)
    all_positions = pd.concat([result.places, positions[["lon", "lat", "records"]]])
    result.places = all_positions.groupby(["lon", "lat"], as_index=False).sum()
    return result


def _check_usable_share(summary: PreviewSummary, settings: ImportSettings) -> None:
    if "rows" not in summary:
        return
    readable_share = 1 - summary["unreadable_rows"] / max(summary["rows"], 1)
    known_tower_share = summary.get("share_at_known_towers", 1)
    if readable_share * known_tower_share < 1 - settings.max_rejected_share:
        cause = (
            "have a tower that the tower table lacks"
            if known_tower_share < readable_share
            else "lack a user, a time or a tower"
        )
        raise InputError(
            f"{1 - min(known_tower_share, readable_share):.0%} of the rows {cause}. Check the columns and the time "
            "format, and that both files use the same tower ids."
        )

"""Study management: listing and removing imported files, changing the time zone, renaming and deleting a study."""

import datetime as dt
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any, NotRequired, TypedDict

from trajcal.base.clock import to_date, to_datetime_index
from trajcal.base.errors import InputError
from trajcal.base.files import delete_directory
from trajcal.base.settings import Settings, TimezoneName
from trajcal.blocks.steps.building import restore_blocks
from trajcal.ingest.settings import DeleteSettings, RemoveSettings, TimezoneSettings
from trajcal.ingest.steps import SourceSummary
from trajcal.ingest.steps.importing import assemble_records
from trajcal.ingest.steps.inventory import (
    ImportInventory,
    count_rated_rounds,
    find_derived_artifacts,
    group_files_by_day,
    list_selected_files,
)
from trajcal.ingest.steps.planning import format_name_list
from trajcal.ingest.steps.sources import SourceStack, convert_to_staged
from trajcal.ingest.steps.towers import TowerSource, load_tower_sources
from trajcal.pipeline.api import expose_command, expose_with_options
from trajcal.pipeline.command import OutputLine
from trajcal.pipeline.jobs import list_jobs
from trajcal.release.deletion import complete_pending_deletions, format_deleted_artifacts, run_deletion
from trajcal.release.retained_aggregates import TIMEZONE_CHANGES_KEY, discard_provisional_days
from trajcal.study import Artifact, Study
from trajcal.study.deletion import ArtifactDeletionResult
from trajcal.traffic.steps import COUNT_FILE
from trajcal.traffic.steps.counts import (
    assemble_counts,
    convert_file_timezone,
    get_imported_counts,
)


class _TimezoneArgument(Settings):
    timezone: TimezoneName


class SourceRow(TypedDict):
    source: str
    holds: str  # records, towers or counts
    read: int
    accepted: int
    imported: str  # ISO date
    first_day: NotRequired[str]
    last_day: NotRequired[str]


class SourcesResult(TypedDict):
    timezone: str | None
    sources: list[SourceRow]


class RemoveResult(ArtifactDeletionResult):
    removed: list[str]


class TimezoneResult(TypedDict):
    timezone: str
    read_again: list[str]  # the files whose times were reinterpreted


class RenameResult(TypedDict):
    study: str


class DeleteResult(TypedDict):
    deleted: str


@expose_command
def sources(study: Study) -> SourcesResult:
    """List the imported files of records, towers and counts, under the names that `remove` accepts.

    Args:
        study: Study to inspect.
    """
    inventory = ImportInventory.from_study(study)
    file_counts = inventory.records.summary["files"] if inventory.records else []
    rows = [
        _make_source_row(
            source.summary["file"],
            "records",
            row_counts["read"],
            row_counts["accepted"],
            source,
            _list_source_dates(source),
        )
        for source, row_counts in zip(inventory.sources, file_counts, strict=True)
    ]
    for tower_file in inventory.tower_files:
        name, row_count = tower_file.summary["file"], tower_file.summary["read"]
        rows.append(_make_source_row(name, "towers", row_count, row_count - tower_file.summary["skipped"], tower_file))
    for file in list_selected_files(study, COUNT_FILE):
        summary = file.summary
        dates = to_datetime_index(file.read_table("moments")["time"].to_numpy(), study.timezone).date
        rows.append(
            _make_source_row(
                summary["file"],
                "counts",
                summary["read"],
                summary["read"] - summary["rows_of_unknown_cells"],
                file,
                dates,
            )
        )
    return {"timezone": study.timezone, "sources": rows}


def _list_source_dates(source: Artifact[SourceSummary]) -> list[dt.date]:
    return [to_date(day) for day in sorted(group_files_by_day(source))]


def _make_source_row(
    name: str, content_type: str, read_count: int, accepted_count: int, file: Artifact[Any], dates: Sequence[Any] = ()
) -> SourceRow:
    imported = file.summary.get("imported") or file.metadata["created"]
    row: SourceRow = {
        "source": name,
        "holds": content_type,
        "read": read_count,
        "accepted": accepted_count,
        "imported": imported.partition("T")[0],
    }
    if len(dates):
        row["first_day"], row["last_day"] = str(dates[0]), str(dates[-1])
    return row


def format_sources_result(result: SourcesResult) -> Iterator[OutputLine]:
    """Yield one row per imported file.

    Args:
        result: Result of `sources`.
    """
    if not result["sources"]:
        yield "The study has no imported files."
        return
    yield "Source", "Content", "Rows read", "Accepted", "Days", "Imported"
    for row in result["sources"]:
        days = f"{row['first_day']} to {row['last_day']}" if "first_day" in row else None
        yield row["source"], row["holds"], row["read"], row["accepted"], days, row["imported"]
    yield f"Time zone: {result['timezone']}"


@expose_with_options(RemoveSettings)
def remove(study: Study, source: str, settings: RemoveSettings) -> RemoveResult:
    """Remove an imported file, leaving the study as if it had never been imported.

    The file's rows and user ids are deleted, with every result derived from them.

    Args:
        study: Study to modify.
        source: Name of the file as `sources` lists it. A directory's name selects all the sources in it.
        settings: The options, passed as keywords.
    """
    # A removal renumbers users, so an erasure that was killed while this command awaited the lock must finish first.
    complete_pending_deletions(study)
    names = _resolve_source_names(str(source), [row["source"] for row in sources.__wrapped__(study)["sources"]])
    inventory = ImportInventory.from_study(study)
    removed_files: list[Artifact[Any]] = [
        file for file in inventory.sources + inventory.tower_files if file.summary["file"] in names
    ]
    if removed_files:
        retained_tables = [table for table in load_tower_sources(inventory) if table.name not in names]
        _remove_records_and_towers(study, inventory, names, retained_tables)
    old_counts = get_imported_counts(study)
    files = list_selected_files(study, COUNT_FILE)
    if removed_count_files := [file for file in files if file.summary["file"] in names]:
        assemble_counts(study, [file for file in files if file not in removed_count_files])
        removed_files += [*removed_count_files, *filter(None, [old_counts])]

    artifacts_to_delete = find_derived_artifacts(study, removed_files)
    if (rated_count := count_rated_rounds(study, artifacts_to_delete)) and not settings.with_ratings:
        raise InputError(
            f"The rated review rounds ({rated_count}) that were sampled while {format_name_list(names)} was in the "
            "study would be deleted with it. Export the ratings if you need them, and then pass --with-ratings."
        )
    if not sources.__wrapped__(study)["sources"]:
        study.manifest["timezone"] = None
        study.manifest.pop("synthetic", None)
    if any(file in inventory.sources for file in removed_files):
        discard_provisional_days(study)
    deleted = run_deletion(study, {"artifacts": [artifact.id for artifact in artifacts_to_delete]})
    return {"removed": names, "results_deleted": deleted["results_deleted"], "freed_mb": deleted["freed_mb"]}


def format_remove_result(result: RemoveResult) -> Iterator[OutputLine]:
    """Yield the removed files, and the number and size of the deleted results.

    Args:
        result: Result of `remove`.
    """
    yield "Removed", ", ".join(result["removed"])
    yield from format_deleted_artifacts(result)


def _resolve_source_names(query: str, names: list[str]) -> list[str]:
    """Return the sources that match `query` exactly, else by directory or workbook, else by a unique path suffix."""
    for candidate in (query, PurePath(query).name):
        if matches := [name for name in names if name == candidate]:
            return list(dict.fromkeys(matches))
        if matches := [
            name for name in names if name.startswith((f"{candidate.rstrip('/')}/", f"{candidate}, sheet "))
        ]:
            return matches
        if len(matches := [name for name in names if name.endswith(f"/{candidate}")]) == 1:
            return matches
    raise InputError(f"The study has no source named {query}. It has {format_name_list(names) or 'none'}.")


def _remove_records_and_towers(
    study: Study, inventory: ImportInventory, names: list[str], tables: list[TowerSource]
) -> None:
    stack = SourceStack(study, inventory.sources, inventory.users)
    first_removed = next(
        (i for i, file in enumerate(inventory.sources) if file.summary["file"] in names), len(inventory.sources)
    )
    if later_sources := stack.truncate_sources(first_removed):
        stack.drop_unreferenced_users()
    for source in later_sources:
        if source.summary["file"] not in names:
            stack.add_stored(source)
    visits = inventory.visits and bool(stack.sources)
    try:
        assemble_records(study, stack.sources, stack.users, tables, visits)
    except InputError as error:
        raise InputError(
            f"Without {format_name_list(names)}, the other files give no usable records. Remove those first, or import "
            f"a better tower table with --correction. {error}"
        ) from error
    restore_blocks(study)


@expose_with_options(TimezoneSettings)
def change_timezone(study: Study, timezone: str, settings: TimezoneSettings) -> TimezoneResult:
    """Change a study's time zone, as if its files had been imported with the new one.

    Times without a UTC offset are reinterpreted in the new zone. All others keep their instant.

    Args:
        study: Study to modify.
        timezone: New IANA time zone, such as Europe/Rome.
        settings: The options, passed as keywords.
    """
    old_zone = study.timezone
    new_zone = _TimezoneArgument.from_options({"timezone": timezone}).timezone
    if new_zone == old_zone:
        return {"timezone": new_zone, "read_again": []}
    inventory = ImportInventory.from_study(study)
    files = list_selected_files(study, COUNT_FILE)
    tables = load_tower_sources(inventory)
    local_files = (
        [] if settings.keep_instants else [file for file in inventory.sources + files if _has_local_times(file)]
    )
    study.manifest["timezone"] = new_zone
    if old_zone:  # retained aggregates are converted when they are read
        changes = study.manifest.get(TIMEZONE_CHANGES_KEY, [])
        study.manifest[TIMEZONE_CHANGES_KEY] = [*changes, [old_zone, new_zone, settings.keep_instants]]

    stack = SourceStack(study, users=inventory.users)
    for source in inventory.sources:
        previous_zone = old_zone if source in local_files else None
        stack.add_staged(convert_to_staged(study, source, previous_zone), [source.id, previous_zone])
    if not settings.keep_instants:
        tables = [table.convert_zone(old_zone, new_zone) for table in tables]
    assemble_records(study, stack.sources, stack.users, tables, inventory.visits)
    if files:
        assemble_counts(
            study, [convert_file_timezone(study, file, old_zone) if file in local_files else file for file in files]
        )
    return {"timezone": new_zone, "read_again": [file.summary["file"] for file in local_files]}


def format_timezone_result(result: TimezoneResult) -> Iterator[OutputLine]:
    """Yield the new time zone, and the files whose times were reinterpreted.

    Args:
        result: Result of `change_timezone`.
    """
    yield "Time zone", result["timezone"]
    yield "Files reinterpreted", format_name_list(result["read_again"]) or "none"


def _has_local_times(file: Artifact[Any]) -> bool:
    """Return whether a file's times were parsed as wall-clock times of the study's zone."""
    summary = file.summary
    if file.settings.get("file_timezone") or file.settings["time_format"].startswith("unix"):
        return False
    if summary["local_times"] and summary["absolute_times"]:
        raise InputError(
            f"{summary['file']} has times both with and without an offset, so its stored times cannot be "
            "reinterpreted. Remove it, change the time zone, and import it again."
        )
    return not summary["absolute_times"]


@expose_command
def rename_study(study: Study, name: str) -> RenameResult:
    """Rename a study's directory within its parent directory.

    Args:
        study: Study to rename.
        name: New name: up to 60 letters, digits, spaces, dots, underscores and hyphens.
    """
    if not re.fullmatch(r"\w[\w .-]{0,59}", name):
        raise InputError(f"The study name {name!r} is invalid. Use up to 60 letters, digits, spaces and hyphens.")
    target = study.path.with_name(name)
    if target.exists():
        raise InputError(f"{name} already exists in the study's parent directory. Choose another name.")
    _wait_until_idle(study)
    study.path.rename(target)
    return {"study": str(target)}


def format_rename_result(result: RenameResult) -> Iterator[OutputLine]:
    """Yield the study's new path.

    Args:
        result: Result of `rename_study`.
    """
    yield f"The study is now at {result['study']}."


@expose_with_options(DeleteSettings)
def delete_study(study: Study, settings: DeleteSettings) -> DeleteResult:
    """Permanently delete a study's directory, including its records, results and ratings.

    Args:
        study: Study to delete.
        settings: The options, passed as keywords.
    """
    _wait_until_idle(study)
    if not settings.yes:
        raise InputError(f"This permanently deletes {study.path} and all its content. To confirm, pass --yes.")
    delete_directory(study.path.resolve())
    return {"deleted": str(study.path)}


def format_delete_result(result: DeleteResult) -> Iterator[OutputLine]:
    """Yield the path of the deleted study.

    Args:
        result: Result of `delete_study`.
    """
    yield f"Deleted {result['deleted']}."


def _wait_until_idle(study: Study) -> None:
    """Raise if the directory is not a study or has a live job, and wait until any running command ends."""
    study.manifest  # noqa: B018 - raises if there is no study
    if any(job.is_active for job in list_jobs(study)):
        raise InputError("A job is running on this study. Wait for it to end, or cancel it.")
    with study.open_draft("deletes"):
        pass

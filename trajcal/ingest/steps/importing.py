"""The `import` command, which adds deliveries of records and tower tables to a study."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import pyarrow as pa

from trajcal.base.hashing import hash_user_id
from trajcal.ingest import column_aliases
from trajcal.ingest.record_parser import find_erased_aliases
from trajcal.ingest.settings import ImportSettings
from trajcal.ingest.steps import RECORDS, TOWER_FILE, TOWERS, RecordsSummary, SourceSummary, TowersSummary
from trajcal.ingest.steps.intake import build_records, check_rejected_share, describe_data_issues
from trajcal.ingest.steps.inventory import (
    ImportInventory,
    clear_selection,
    find_derived_artifacts,
    select_files,
)
from trajcal.ingest.steps.planning import ImportPlan, ParseTask, plan_import
from trajcal.ingest.steps.sources import SourceStack, run_parse_tasks
from trajcal.ingest.steps.towers import TowerSource, build_towers
from trajcal.ingest.steps.validation import check_against_sources, check_delivery, check_lost_results, check_tower_table
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.arguments import Files, find_files, mark_if_synthetic, set_timezone
from trajcal.pipeline.command import OutputLine
from trajcal.study import Artifact, Study
from trajcal.study.deletion import (
    PendingDeletion,
    dequeue_deletion,
    discard_artifacts,
    enqueue_deletion,
    remove_from_selection,
)

_MAX_FILE_NOTES = 3

type ImportResult = Artifact[RecordsSummary] | Artifact[TowersSummary]


@expose_with_options(ImportSettings)
def import_records(study: Study, settings: ImportSettings, files: Files | None = None) -> ImportResult:
    """Add files of records, a tower table or both to a study, and create the study if it does not exist.

    A file that is already imported is skipped, unless its settings differ; it then replaces the earlier import.

    Args:
        study: Target study.
        settings: The options, passed as keywords.
        files: Files, directories or glob patterns of records. Optional if a tower table is passed.

    Returns:
        The records, or the towers if the study has no records. `summary["notes"]` lists warnings about the files.
    """
    paths = find_files(files) if files else []
    zone = set_timezone(study, settings.timezone)
    inventory = ImportInventory.from_study(study)
    plan = plan_import(inventory, paths, settings, zone)
    notes = plan.notes + check_tower_table(inventory, plan, settings, zone)
    remapped_sources = [task.replaces for task in plan.tasks if task.replaces and task.changes_users]
    check_lost_results(study, plan, settings)
    _erase_aliases(study, inventory, plan.tasks)

    stack, source_notes = _add_sources(study, inventory, plan, settings)
    visits = inventory.visits if inventory.records else settings.visits
    artifact = assemble_records(study, stack.sources, stack.users, plan.tower_tables, visits)
    assert artifact, "an import has records or towers"
    if stack.sources:
        check_rejected_share(artifact, {task.name for task in plan.tasks}, settings.max_rejected_share)
        source_notes += describe_data_issues(study, artifact) if plan.tasks or plan.new_towers else []
        if plan.tasks and "far_off_dates" in artifact.summary:
            source_notes.append(
                "To keep the rows of those outlier dates, import their file again with --allow far-dates."
            )
    mark_if_synthetic(study, paths)
    _record_user_columns(study, plan.tasks)
    if remapped_sources:
        _delete_replaced_sources(study, remapped_sources)
    # A file's shift is reported both from its sample and from the stored records, possibly with different hours.
    notes_by_subject = {note.partition(" begin at ")[0]: note for note in notes + source_notes}
    return attach_notes(artifact, list(notes_by_subject.values()))


def format_import_result(result: ImportResult) -> Iterator[OutputLine]:
    """Yield the study's totals after an import, followed by the import's notes.

    Args:
        result: Result of `import_records`.
    """
    if result.kind == RECORDS.kind:
        summary = cast(RecordsSummary, result.summary)
        yield "Files", len(summary["files"])
        yield "Rows read", summary["read"]
        yield "Rows accepted", f"{summary['accepted']:,} ({summary['accepted'] / summary['read']:.1%})"
        for cause, row_count in summary["rejected"].items():
            yield f"Rejected: {cause}", row_count
        yield "Users", summary["users"]
        yield "Days", f"{summary['days']:,} ({summary['first_day']} to {summary['last_day']})"
        if summary["machine_like_users"]:
            yield "Machine-like devices", summary["machine_like_users"]
        if daylight_saving_count := summary["repeated_hour"] + summary["skipped_hour"]:
            yield "Rows in a daylight saving transition", daylight_saving_count
    if result.summary["visits"]:
        yield "Places", result.summary["sites"]
    else:
        yield "Towers", result.summary["towers"]
        yield "Sites", result.summary["sites"]
    yield from result.summary.get("notes", [])


def assemble_records(
    study: Study,
    sources: list[Artifact[SourceSummary]],
    users: pa.Table,
    tower_tables: Sequence[TowerSource],
    visits: bool,
) -> Artifact[Any] | None:
    """Select sources and tower tables, and build the towers and records from them.

    Args:
        study: Study to modify.
        sources: Source artifacts in import order.
        users: The study's users, with `user` and `user_id`.
        tower_tables: Tower tables in import order.
        visits: Whether the sources contain visits.

    Returns:
        The records; the towers if there are no sources; None if there are no tower tables either.
    """
    select_files(study, TOWER_FILE, [table.build_artifact(study) for table in tower_tables])
    if not sources:
        clear_selection(study, RECORDS.kind)
    if not (sources or tower_tables):
        clear_selection(study, TOWERS.kind)
        return None
    towers = TOWERS.select_artifact(study, build_towers(study, tower_tables, sources, visits))
    return RECORDS.select_artifact(study, build_records(study, sources, towers, users)) if sources else towers


def attach_notes[Summary](artifact: Artifact[Summary], notes: list[str]) -> Artifact[Summary]:
    """Return a copy of an artifact with `notes` in its summary. The notes are not stored.

    Args:
        artifact: Result of a command.
        notes: Messages for the user.
    """
    return replace(artifact, metadata=artifact.metadata | {"summary": artifact.metadata["summary"] | {"notes": notes}})


def _add_sources(
    study: Study, inventory: ImportInventory, plan: ImportPlan, settings: ImportSettings
) -> tuple[SourceStack, list[str]]:
    """Validate and store the new sources. A reimported source keeps the position of the one that it replaces."""
    staged = run_parse_tasks(study, plan.tasks, study.manifest.get("erased"))
    notes = [
        note for delivery in staged for note in check_delivery(inventory, plan, delivery, settings, study.timezone)
    ]
    pairs = list(zip(plan.tasks, staged, strict=True))
    replacements = {task.replaces.id: delivery for task, delivery in pairs if task.replaces}
    stack = SourceStack(study, inventory.sources, inventory.users)
    first_replaced = next(
        (i for i, source in enumerate(inventory.sources) if source.id in replacements), len(inventory.sources)
    )
    later_sources = [replacements.get(source.id, source) for source in stack.truncate_sources(first_replaced)]
    if any(task.changes_users for task in plan.tasks):
        stack.drop_unreferenced_users()
    for source in [*later_sources, *(delivery for task, delivery in pairs if not task.replaces)]:
        if isinstance(source, Artifact):
            stack.add_stored(source)
            continue
        if source not in replacements.values():
            check_against_sources(source, stack.sources, stack.users, settings, study.timezone)
        stack.add_staged(source, study.manifest.get("erased"))
    return stack, notes[:_MAX_FILE_NOTES]


def _erase_aliases(study: Study, inventory: ImportInventory, tasks: Sequence[ParseTask]) -> None:
    """Erase the current id of each user whose erased id occurs in a former user column."""
    if not (erased := study.manifest.get("erased")):
        return
    for task in tasks:
        previous_user_columns = task.replaces.settings["roles"]["user"] if task.replaces else []
        ids = find_erased_aliases(task.delivery, inventory.user_columns, previous_user_columns, erased)
        erased["hashes"] = sorted({*erased["hashes"], *(hash_user_id(erased["key"], user_id) for user_id in ids)})


def _record_user_columns(study: Study, tasks: Sequence[ParseTask]) -> None:
    tables = (table for task in tasks for table in task.delivery.tables[:1])
    headers = {
        column_aliases.normalize_header(table.names[i])
        for table, roles in tables
        if table.has_header
        for i in roles["user"]
    }
    # `id` is excluded, because it may be a row number in the next file.
    study.manifest["user_columns"] = sorted(headers.union(study.manifest.get("user_columns", [])) - {"id"})


def _delete_replaced_sources(study: Study, replaced: list[Artifact[SourceSummary]]) -> None:
    """Delete the sources that contain the ids of a former user column, and all artifacts derived from them."""
    artifacts_to_delete = find_derived_artifacts(study, replaced)
    deletion: PendingDeletion = {"artifacts": [artifact.id for artifact in artifacts_to_delete]}
    remove_from_selection(study, deletion["artifacts"])
    enqueue_deletion(study, deletion)
    discard_artifacts(study, artifacts_to_delete)  # without the exclusive lock, so unfinished builds must stay
    dequeue_deletion(study, deletion)

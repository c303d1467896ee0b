"""Planning of an import: which deliveries to parse, and with which settings. The preview uses the same plan."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from trajcal.base.errors import InputError
from trajcal.ingest.column_aliases import normalize_header
from trajcal.ingest.columns import RecordFormat, hash_header
from trajcal.ingest.deliveries import (
    Delivery,
    TimeFormatDetector,
    find_deliveries,
    get_default_date_order,
    sample_record_key,
)
from trajcal.ingest.settings import ImportSettings
from trajcal.ingest.steps import SourceSummary
from trajcal.ingest.steps.inventory import ImportInventory, get_import_order, make_unique_name
from trajcal.ingest.steps.towers import (
    TowerSource,
    add_tower_table,
    load_tower_sources,
    make_tower_format,
    merge_tower_tables,
    read_tower_source,
)
from trajcal.ingest.time_columns import parse_header_timezone
from trajcal.ingest.tower_files import RecordKey
from trajcal.ingest.towers import is_listed
from trajcal.study import Artifact

_PARSE_SETTINGS = ("roles", "time_format", "datum", "encoding", "file_timezone", "far_dates")  # these affect parsing
_MAX_NAMES_PER_NOTE = 5


@dataclass(frozen=True)
class ParseTask:
    """A delivery to parse, with the name and settings of the resulting source."""

    delivery: Delivery
    name: str
    settings: dict[str, Any]  # without `sha256`, which is computed during parsing
    replaces: Artifact[SourceSummary] | None  # an earlier import of the same content
    needs_positions: bool = True  # false if the tower tables locate its towers

    @property
    def changes_users(self) -> bool:
        return self.replaces is not None and self.replaces.settings["roles"]["user"] != self.settings["roles"]["user"]


@dataclass(frozen=True)
class ImportPlan:
    """The deliveries and tower tables of an import."""

    tasks: list[ParseTask]
    tower_tables: list[TowerSource]  # all of the study's, after the import
    new_towers: TowerSource | None
    listed_towers: pd.DataFrame  # the merged content of `tower_tables`
    notes: list[str]


def plan_import(inventory: ImportInventory, paths: Sequence[Path], settings: ImportSettings, zone: str) -> ImportPlan:
    """Determine which files to parse and how, without changing the study.

    Args:
        inventory: The study's imported files.
        paths: Files, archives and directories of records.
        settings: Import settings.
        zone: Time zone of the study.
    """
    if not (paths or settings.towers):
        raise InputError("Name at least one file of records, or a tower table with --towers.")
    if paths and inventory.records and inventory.visits != settings.visits:
        advice = "visits; add --visits" if inventory.visits else "tower records; omit --visits"
        raise InputError(f"This study holds {advice}, or start another study.")
    date_order = get_default_date_order([source.settings["time_format"] for source in inventory.sources])

    def read_new_table(record_key: RecordKey | None = None) -> TowerSource | None:
        table_format = make_tower_format(settings, zone, date_order)
        path = settings.towers and settings.towers.expanduser()
        return read_tower_source(path, settings, table_format, inventory.next_order, record_key) if path else None

    new_table = read_new_table()
    old_tables = load_tower_sources(inventory, reimported=new_table)
    ids = [tower_id for table in (*old_tables, new_table) if table for tower_id in table.towers["tower_id"]]
    deliveries, skipped = find_deliveries(
        paths, make_record_format(inventory, settings, pa.array(ids) if ids else None)
    )
    intact_sources = [source for source in inventory.sources if not source.list_broken_files()]
    record_key = sample_record_key(deliveries[0]) if deliveries else _read_stored_record_key(intact_sources)
    if new_table and record_key:
        has_other_ids = "unused_id_headers" in new_table.settings
        if has_other_ids or not is_listed(record_key.ids.to_pandas(), new_table.towers).any():
            new_table = read_new_table(record_key)
    tables = add_tower_table(old_tables, new_table, intact_sources, inventory.file_names) if new_table else old_tables
    for delivery in deliveries:
        if not (tables or settings.visits or "lon" in delivery.roles):
            raise InputError(f"{delivery.name} has no lon and lat columns, so it needs a tower table: --towers FILE.")
        _check_tower_key(delivery, tables)

    listed_towers = merge_tower_tables(tables, intact_sources)
    tasks, notes = _plan_tasks(inventory, deliveries, settings, date_order)
    tasks = [replace(task, needs_positions=not _has_listed_towers(task.delivery, listed_towers)) for task in tasks]
    if skipped:
        notes.append(f"Skipped, because they contain no records: {format_name_list(skipped)}.")
    if new_table and tables is old_tables:
        if not paths:
            notes.append(f"The study already has {new_table.name}, so nothing changed.")
        new_table = None
    return ImportPlan(tasks, tables, new_table, listed_towers, notes)


def _read_stored_record_key(sources: Sequence[Artifact[SourceSummary]]) -> RecordKey | None:
    """Return the tower column of the latest source, for a tower table that is imported without records."""
    if not sources or "tower" not in sources[-1].summary["columns"]:
        return None
    ids = sources[-1].read_table("keys")["tower_id"].cast(pa.string()).unique()
    return RecordKey(sources[-1].summary["columns"]["tower"], ids)


def _check_tower_key(delivery: Delivery, tables: Sequence[TowerSource]) -> None:
    """Raise `InputError` if a tower table that was imported before any records is keyed on another column."""
    label = delivery.get_column_labels().get("tower", "")
    for table in tables:
        if normalize_header(label) in table.settings.get("unused_id_headers", []):
            raise InputError(
                f"{delivery.name} names its towers by {label}, but the tower table {table.name} was imported with "
                "another of its columns as the id. Repeat the import with that table as --towers."
            )


def _has_listed_towers(delivery: Delivery, listed_towers: pd.DataFrame) -> bool:
    """Return whether the tower tables locate most of a delivery's towers, so that its coordinates are not needed."""
    record_key = sample_record_key(delivery) if "lon" in delivery.roles else None
    return record_key is not None and bool(is_listed(record_key.ids.to_pandas(), listed_towers).mean() > 0.5)


def make_record_format(
    inventory: ImportInventory, settings: ImportSettings, tower_ids: pa.Array | None
) -> RecordFormat:
    """Build the parsing options, including the column mappings of earlier imports.

    Args:
        inventory: The study's imported files.
        settings: Import settings.
        tower_ids: Ids in the tower tables, or None.
    """
    columns_by_header = {source.settings["header"]: source.settings["column"] for source in inventory.sources}
    return RecordFormat(settings.column, settings.encoding, settings.visits, tower_ids, columns_by_header)


def format_name_list(names: Sequence[str]) -> str:
    """Join the first five names with commas, and append the count of the rest.

    Args:
        names: Names to list.
    """
    omitted_count = len(names) - _MAX_NAMES_PER_NOTE
    return ", ".join(names[:_MAX_NAMES_PER_NOTE]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def _plan_tasks(
    inventory: ImportInventory, deliveries: list[Delivery], settings: ImportSettings, date_order: str | None
) -> tuple[list[ParseTask], list[str]]:
    """Return a task for each delivery that is new, damaged or has other settings, and notes on the deliveries."""
    by_digest = {source.settings["sha256"]: source for source in inventory.sources}
    sizes = Counter(
        [*(delivery.size_bytes for delivery in deliveries), *(source.summary["bytes"] for source in inventory.sources)]
    )
    detector = TimeFormatDetector([table for delivery in deliveries for table in delivery.tables], date_order)
    names = list(inventory.file_names)
    seen_digests: set[str] = set()
    tasks: list[ParseTask] = []
    repeated: list[str] = []
    notes: list[str] = []
    for delivery in deliveries:
        # Only a delivery whose size equals another's can be a duplicate. Others are hashed later, during parsing.
        digest = delivery.compute_digest() if sizes[delivery.size_bytes] > 1 else delivery.hash_file_stats()
        previous = by_digest.get(digest)
        source_settings, inherited = _resolve_source_settings(
            delivery, settings, detector, previous or _find_source_by_header(delivery, inventory), previous
        )
        has_same_settings = previous and all(
            previous.settings[name] == source_settings[name] for name in _PARSE_SETTINGS
        )
        if digest in seen_digests or (previous and has_same_settings and not previous.list_broken_files()):
            repeated.append(delivery.name)
            continue
        seen_digests.add(digest)
        name = previous.summary["file"] if previous else make_unique_name(delivery.name, names)
        names.append(name)
        order = get_import_order(previous) if previous else inventory.next_order + 1 + len(tasks)
        tasks.append(ParseTask(delivery, name, source_settings | {"order": order}, previous))
        if has_same_settings:
            notes.append(f"The study's copy of {name} was damaged, and is replaced.")
        elif previous:
            notes.append(f"{name} was already imported with other settings. The new import replaces the earlier one.")
        if inherited:
            notes.append(f"Reused the settings of earlier files with the same header: {inherited}.")
    if repeated:
        notes.append(f"The study already has {format_name_list(repeated)}, so nothing was added.")
    return tasks, list(dict.fromkeys(notes))


def _find_source_by_header(delivery: Delivery, inventory: ImportInventory) -> Artifact[SourceSummary] | None:
    """Return the latest source whose file had the same header."""
    header = hash_header(delivery.first_table)
    return next((source for source in reversed(inventory.sources) if source.settings["header"] == header), None)


def _resolve_source_settings(
    delivery: Delivery,
    settings: ImportSettings,
    detector: TimeFormatDetector,
    template: Artifact[SourceSummary] | None,
    previous: Artifact[SourceSummary] | None,
) -> tuple[dict[str, Any], str]:
    """Return the settings of a delivery's source, and a description of those inherited from `template`."""
    template_settings = template.settings if template else {}
    time_format = str(settings.time_format)
    if time_format == "auto":
        has_known_format = previous is not None and previous.settings["roles"]["time"] == delivery.roles["time"]
        time_format = (
            template_settings["time_format"]
            if has_known_format
            else detector.detect_format(delivery.first_table, delivery.roles)
        )
    source_settings: dict[str, Any] = {
        "roles": delivery.roles,
        "time_format": time_format,
        "datum": settings.datum
        if "datum" in settings.model_fields_set
        else template_settings.get("datum", settings.datum),
        "encoding": delivery.first_table.encoding,
        "file_timezone": settings.file_timezone
        or template_settings.get("file_timezone")
        or parse_header_timezone(delivery.first_table, delivery.roles["time"]),
        "far_dates": "far-dates" in settings.allow or bool(previous and previous.settings["far_dates"]),
        "header": hash_header(delivery.first_table),
        "column": settings.column or template_settings.get("column", {}),
    }
    inherited = [
        f"{role} from {name or 'no column'}" for role, name in source_settings["column"].items() if not settings.column
    ]
    if template_settings.get("file_timezone") and not settings.file_timezone:
        inherited.append(f"times in {source_settings['file_timezone']}")
    if source_settings["datum"] != settings.datum:
        inherited.append(f"positions in {source_settings['datum']}")
    return source_settings, ", ".join(inherited)

"""Import of count files. Each file becomes an artifact, and the study's counts are merged from them in order."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import geopandas as gpd
import pandas as pd
import pyarrow as pa

from trajcal.base.errors import InputError
from trajcal.base.files import hash_json
from trajcal.ingest.columns import hash_header
from trajcal.ingest.deliveries import TimeFormatDetector, get_default_date_order, locate_source
from trajcal.ingest.steps.importing import attach_notes
from trajcal.ingest.steps.inventory import get_import_order, list_selected_files, list_source_names, make_unique_name
from trajcal.ingest.steps.planning import format_name_list
from trajcal.ingest.table import InputTable, open_tables
from trajcal.ingest.time_columns import parse_header_timezone
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.arguments import Files, find_files, mark_if_synthetic, set_timezone
from trajcal.study import Artifact, Study
from trajcal.traffic.cell_files import read_cells
from trajcal.traffic.count_files import CountLayout, CountReader, detect_layout, has_times
from trajcal.traffic.settings import CountImportSettings
from trajcal.traffic.steps import CELL_MAP, COUNT_FILE, CountFileSummary, CountsSummary
from trajcal.traffic.steps.counts import (
    assemble_counts,
    read_cell_geometries,
    store_cell_map,
    write_count_file,
)

_INHERITED_SETTINGS = ("column", "sum", "file_timezone")  # defaults from the latest file with the same header


@dataclass(frozen=True)
class _CountSource:
    """One unit of import: a file, an archive member, a sheet, or a partition of a dataset."""

    name: str
    layouts: list[CountLayout]
    settings: CountImportSettings
    header_digest: str

    @cached_property
    def digest(self) -> str:
        digests = [layout.table.part.compute_digest() for layout in self.layouts]
        return digests[0] if len(digests) == 1 else hash_json(digests)


@expose_with_options(CountImportSettings)
def import_counts(study: Study, files: Files, settings: CountImportSettings) -> Artifact[CountsSummary]:
    """Import files of counts into a study, creating the study if it does not exist.

    Rows of one file with the same cell and time are summed. Where files overlap, the later file's count is used.

    Args:
        study: Target study.
        files: Files, directories or archives of counts.
        settings: The options, passed as keywords.

    Returns:
        The counts merged from all of the study's count files.
    """
    paths = find_files(files)
    set_timezone(study, settings.timezone)
    stored_files = list_selected_files(study, COUNT_FILE)
    cells = _update_cells(study, settings)
    cell_ids = pa.array(cells["cell_id"].tolist(), pa.string())
    sources, notes = _find_sources(paths, cell_ids, settings, stored_files)
    tables = [(layout.table, layout.roles) for source in sources for layout in source.layouts]
    formats = TimeFormatDetector(
        tables, get_default_date_order([file.settings["time_format"] for file in stored_files])
    )

    by_digest = {file.settings["sha256"]: file for file in stored_files}
    names = list_source_names(study)
    duplicate_names = []
    for source in sources:
        existing = by_digest.get(source.digest)
        order = (
            get_import_order(existing) if existing else 1 + max(map(get_import_order, by_digest.values()), default=0)
        )
        name = existing.summary["file"] if existing else make_unique_name(source.name, names)
        names.append(name)
        by_digest[source.digest] = file = _import_source(study, source, name, order, cell_ids, formats)
        if file == existing:
            duplicate_names.append(source.name)
        else:
            notes += _build_file_notes(file)
    if duplicate_names:
        notes.append(f"The study already has {format_name_list(duplicate_names)}, so nothing was added from it.")
    counts = assemble_counts(study, list(by_digest.values()))
    assert counts, "an import has files"
    if overlap_count := counts.summary.get("counts_in_two_files"):
        notes.append(
            f"{overlap_count:,} counts are in more than one file, and count once. "
            f"{counts.summary['counts_replaced']:,} of them differ, and have the later file's value."
        )
    mark_if_synthetic(study, paths)
    return attach_notes(counts, list(dict.fromkeys(notes)))


def _update_cells(study: Study, settings: CountImportSettings) -> gpd.GeoDataFrame:
    """Return the study's cells, after merging and storing those of `--cells`."""
    cell_map = CELL_MAP.get_selected(study)
    stored_cells = [read_cell_geometries(cell_map)] if cell_map else []
    new_cells = [read_cells(settings.cells.expanduser(), settings)] if settings.cells else []
    if not (stored_cells or new_cells):
        raise InputError("Name the cells that the counts belong to with --cells FILE.")
    cells = (
        pd.concat(stored_cells + new_cells)
        .drop_duplicates("cell_id", keep="last")
        .sort_values("cell_id", ignore_index=True)
    )
    if new_cells:
        store_cell_map(study, cells, str(settings.cells))
    return cells


def _find_sources(
    paths: Sequence[Path],
    cell_ids: pa.Array,
    settings: CountImportSettings,
    stored_files: Sequence[Artifact[CountFileSummary]],
) -> tuple[list[_CountSource], list[str]]:
    """Return the count sources under `paths`, and a note that lists the skipped files."""
    sources: dict[tuple[Path, str], _CountSource] = {}
    skipped: list[str] = []
    for path in dict.fromkeys(paths):
        tables, unreadable = open_tables(path, settings.encoding)
        skipped += unreadable
        for table in tables:
            table_settings = _resolve_settings(table, settings, stored_files)
            try:
                layout = detect_layout(table, cell_ids, table_settings)
            except InputError:
                if has_times(table) or not any(map(has_times, tables)):
                    raise
                skipped.append(table.name)
                continue
            source_path, name = locate_source(table, path)
            name = name if source_path.is_dir() else table.name
            sources.setdefault(
                (source_path, name), _CountSource(name, [], table_settings, hash_header(table))
            ).layouts.append(layout)
    notes = [f"Left out, since they hold no counts: {format_name_list(skipped)}."] if skipped else []
    return list(sources.values()), notes


def _resolve_settings(
    table: InputTable, settings: CountImportSettings, stored_files: Sequence[Artifact[CountFileSummary]]
) -> CountImportSettings:
    matching_file = next(
        (file for file in reversed(stored_files) if file.settings.get("header") == hash_header(table)), None
    )
    if matching_file is None:
        return settings
    inherited = {name: matching_file.settings[name] for name in _INHERITED_SETTINGS if not getattr(settings, name)}
    return CountImportSettings.from_options(settings.to_json_dict() | inherited)


def _import_source(
    study: Study, source: _CountSource, name: str, order: int, cell_ids: pa.Array, formats: TimeFormatDetector
) -> Artifact[CountFileSummary]:
    settings = source.settings
    first_layout = source.layouts[0]
    time_format = (
        formats.detect_format(first_layout.table, first_layout.roles)
        if settings.time_format == "auto"
        else settings.time_format
    )
    stored_settings: dict[str, Any] = {
        key: settings.to_json_dict()[key] for key in (*_INHERITED_SETTINGS, "decimal", "encoding")
    }
    stored_settings |= {
        "order": order,
        "sha256": source.digest,
        "time_format": time_format,
        "header": source.header_digest,
    }

    def write(directory: Path) -> CountFileSummary:
        timezone = settings.file_timezone or parse_header_timezone(first_layout.table, first_layout.roles["time"])
        reader = CountReader(cell_ids, timezone or study.timezone, settings.decimal)
        for layout in source.layouts:
            reader.read(layout, time_format)
        if 2 * reader.unknown_cell_row_count >= reader.row_count:
            raise InputError(
                f"Most counts in {name} are of cells that the cells file lacks. The cells file's ids look like "
                f"{cell_ids[0].as_py()!r}; choose another of its columns with --cell-id."
            )
        write_count_file(directory, reader.get_counts(), cell_ids)
        return {
            "file": name,
            "read": reader.row_count,
            "summed": first_layout.summed_names,
            "left_out": first_layout.excluded_names,
            "rows_of_unknown_cells": reader.unknown_cell_row_count,
            "label_rows": reader.label_row_count,
            "absent_is_zero": first_layout.absent_is_zero,
            "absolute_times": reader.absolute_time_count,
            "local_times": reader.local_time_count,
        }

    identity = [name, stored_settings, study.timezone, hash_json(cell_ids.to_pylist())]
    return COUNT_FILE.build_artifact(study, write, parents={}, settings=stored_settings, identity=identity)


def _build_file_notes(file: Artifact[CountFileSummary]) -> list[str]:
    summary = file.summary
    notes = [
        f"Added up: {', '.join(summary['summed'])}." if summary["summed"] else "Each column is the counts of one cell."
    ]
    if summary["left_out"]:
        notes[0] += f" Left out: {format_name_list(summary['left_out'])}."
    if summary["absent_is_zero"]:
        notes.append("In Telecom Italia's layout, a blank or an absent row counts as zero.")
    if summary["label_rows"]:
        notes.append(f"Rows of totals, units or headers skipped in {summary['file']}: {summary['label_rows']:,}.")
    if summary["rows_of_unknown_cells"]:
        notes.append(
            f"Rows of cells that the cells file lacks in {summary['file']}: {summary['rows_of_unknown_cells']:,}."
        )
    return notes

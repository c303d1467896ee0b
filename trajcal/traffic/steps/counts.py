"""Storage of count files, and the single count series that is merged from them."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from trajcal.base import progress
from trajcal.base.clock import DAY_US, MINUTE_US, to_date, to_datetime_index, to_wall_time
from trajcal.base.errors import InputError
from trajcal.base.files import hash_json
from trajcal.base.projection import Projection
from trajcal.blocks.zones import find_adjacent_pairs
from trajcal.ingest.checks import find_outlier_days
from trajcal.ingest.column_aliases import normalize_header
from trajcal.ingest.steps.inventory import clear_selection, select_files
from trajcal.ingest.times import convert_wall_zone
from trajcal.pipeline.command import OutputLine
from trajcal.study import Artifact, Study
from trajcal.traffic.formatting import format_minutes
from trajcal.traffic.series import CountMatrix, CountSeries, infer_step
from trajcal.traffic.steps import CELL_MAP, COUNT_FILE, COUNTS, CellMapSummary, CountFileSummary, CountsSummary

_ADJACENCY_TOLERANCE_M = 10.0
_MIN_TIMESTAMPS_TO_INFER_STEP = 4


def write_counts(directory: Path, series: CountSeries, cells: gpd.GeoDataFrame, timezone: str) -> CountsSummary:
    """Write the tables of a counts artifact, including the cell adjacency, and return its summary.

    Args:
        directory: Directory of the artifact being built.
        series: Counts, with one column per row of `cells`.
        cells: Columns `cell_id` and `geometry`.
        timezone: Time zone of the summary's first and last time.
    """
    cells = cells[["cell_id", "geometry"]].reset_index(drop=True)
    cells.to_parquet(directory / "cells.parquet")
    polygons = cells.geometry.to_numpy()
    find_adjacent_pairs(
        Projection.from_geometries(polygons).project_geometry(polygons), _ADJACENCY_TOLERANCE_M
    ).to_parquet(directory / "neighbours.parquet")
    pd.DataFrame({"value": series.values.ravel()}).to_parquet(directory / "values.parquet", use_dictionary=False)
    first, last = to_datetime_index(series.get_timestamps()[[0, -1]], timezone)
    return {
        "cells": len(cells),
        "steps": len(series.values),
        "step_minutes": series.step // MINUTE_US,
        "first": first.isoformat(),
        "last": last.isoformat(),
        "missing_share": round(np.isnan(series.values).mean(), 4),
    }


def read_count_series(counts: Artifact[CountsSummary]) -> CountSeries:
    """Read the count series of all cells.

    Args:
        counts: Stored counts.
    """
    values = counts.read_table("values")["value"].to_numpy().reshape(-1, counts.summary["cells"])
    return CountSeries(
        pd.Timestamp(counts.summary["first"]).value // 1_000, counts.summary["step_minutes"] * MINUTE_US, values
    )


def read_cell_geometries(artifact: Artifact[CellMapSummary] | Artifact[CountsSummary]) -> gpd.GeoDataFrame:
    """Read the `cell_id` and `geometry` of each cell.

    Args:
        artifact: A cell map or counts.
    """
    return gpd.read_parquet(artifact.get_path("cells.parquet"))


def store_cell_map(study: Study, cells: gpd.GeoDataFrame, source_path: str | None) -> None:
    """Store cell geometries and select them as the study's cell map.

    Args:
        study: Target study.
        cells: Columns `cell_id` and `geometry`.
        source_path: File that the cells were read from, recorded in the settings.
    """

    def write(directory: Path) -> CellMapSummary:
        cells.to_parquet(directory / "cells.parquet")
        return {"cells": len(cells)}

    identity = hash_json([cells["cell_id"].tolist(), cells.geometry.to_wkb(hex=True).tolist()])
    CELL_MAP.select_artifact(
        study, CELL_MAP.build_artifact(study, write, parents={}, settings={"cells": source_path}, identity=identity)
    )


def write_count_file(directory: Path, counts: CountMatrix, cell_ids: pa.Array) -> None:
    """Write the tables of a count file artifact.

    Args:
        directory: Directory of the artifact being built.
        counts: Parsed counts.
        cell_ids: The ids that `counts.cells` indexes.
    """
    pq.write_table(pa.table({"time": counts.timestamps}), directory / "moments.parquet")
    pq.write_table(pa.table({"cell_id": cell_ids.take(counts.cells)}), directory / "cells.parquet")
    pq.write_table(pa.table({"value": counts.values.ravel()}), directory / "values.parquet", use_dictionary=False)


def get_imported_counts(study: Study) -> Artifact[CountsSummary] | None:
    """Return the selected counts if they were imported from files; None if absent or computed from records.

    Args:
        study: Study to inspect.
    """
    counts = study.get_selected(COUNTS.kind)
    return counts if counts and not any(counts.parents.values()) else None


def assemble_counts(study: Study, files: Sequence[Artifact[CountFileSummary]]) -> Artifact[CountsSummary] | None:
    """Select some count files, and build the study's counts by merging them.

    Args:
        study: Target study.
        files: Count files in import order. A later file overrides an earlier one.

    Returns:
        The merged counts, or None if `files` is empty.
    """
    select_files(study, COUNT_FILE, files)
    if not files:
        clear_selection(study, CELL_MAP.kind)
        if get_imported_counts(study):
            clear_selection(study, COUNTS.kind)
        return None
    cell_map = CELL_MAP.get_or_build(study)

    def write(directory: Path) -> CountsSummary:
        _validate_compatible_files(files)
        ids = pd.Index(pd.concat([file.read_frame("cells")["cell_id"] for file in files]).unique()).sort_values()
        timestamps = np.unique(np.concatenate([_read_timestamps(file) for file in files]))
        _validate_date_range(timestamps, study.timezone)
        series = CountSeries.from_timestamps(timestamps, len(ids))
        overlap_count, replaced_count = _merge_files(series, files, ids, study.timezone)
        cells = read_cell_geometries(cell_map)
        summary = write_counts(
            directory, series, cells.iloc[pd.Index(cells["cell_id"]).get_indexer(ids)], study.timezone
        )
        summary["summed"] = files[-1].summary["summed"]
        summary["left_out"] = files[-1].summary["left_out"][:20]
        summary["rows_of_unknown_cells"] = sum(file.summary["rows_of_unknown_cells"] for file in files)
        summary["counts_in_two_files"] = overlap_count
        summary["counts_replaced"] = replaced_count
        return summary

    identity = [cell_map.id, [file.id for file in files], study.timezone]
    return COUNTS.select_artifact(
        study, COUNTS.build_artifact(study, write, parents={}, settings=cell_map.settings, identity=identity)
    )


def _merge_files(
    series: CountSeries, files: Sequence[Artifact[CountFileSummary]], ids: pd.Index, timezone: str
) -> tuple[int, int]:
    """Write the files into `series`. Return the number of overlapping counts, and how many of those differed."""
    overlap_count = replaced_count = 0
    cells = [ids.get_indexer(file.read_frame("cells")["cell_id"]) for file in files]
    for i, file in enumerate(files):
        progress.report_progress("Merging the files", i / len(files))
        values = file.read_table("values")["value"].to_numpy().reshape(-1, len(cells[i]))
        overlapping, changed = series.insert_counts(CountMatrix(_read_timestamps(file), cells[i], values))
        if changed:
            _validate_same_measure(file, files[:i])
        overlap_count += overlapping
        replaced_count += changed
    for file, file_cells in zip(files, cells, strict=True):
        if file.summary["absent_is_zero"]:
            # A file that covers the region has no rows for a cell without activity, so all cells are filled.
            series.fill_zeros(
                _read_timestamps(file), np.arange(len(ids)) if 2 * len(file_cells) > len(ids) else file_cells, timezone
            )
    return overlap_count, replaced_count


def _read_timestamps(file: Artifact[CountFileSummary]) -> np.ndarray:
    return file.read_table("moments")["time"].to_numpy()


def _get_summed_names(file: Artifact[CountFileSummary]) -> set[str]:
    return set(map(normalize_header, file.summary["summed"]))


def _validate_compatible_files(files: Sequence[Artifact[CountFileSummary]]) -> None:
    """Raise if the files sum different columns or have different time steps."""
    by_columns = {
        (frozenset(_get_summed_names(file)), frozenset(map(normalize_header, file.summary["left_out"]))): file
        for file in files
    }
    for ((summed, excluded), first), ((other_summed, other_excluded), second) in combinations(by_columns.items(), 2):
        if summed & other_excluded or other_summed & excluded:
            raise InputError(
                f"{first.summary['file']} adds up {', '.join(first.summary['summed'])}, but {second.summary['file']} "
                f"adds up {', '.join(second.summary['summed'])}. Import all the files with the same --sum."
            )
    by_step = {
        infer_step(timestamps) // MINUTE_US: file.summary["file"]
        for file in files
        if len(timestamps := _read_timestamps(file)) >= _MIN_TIMESTAMPS_TO_INFER_STEP
        and not file.summary["absent_is_zero"]
    }
    if len(by_step) > 1:
        steps = ", and ".join(f"{name} every {minutes} minutes" for minutes, name in by_step.items())
        raise InputError(f"The files count over steps of different lengths: {steps}. Import them into two studies.")


def _validate_same_measure(
    file: Artifact[CountFileSummary], earlier_files: Sequence[Artifact[CountFileSummary]]
) -> None:
    """Raise if a file would overwrite counts of a different measure, such as texts with calls."""
    measures = [_get_summed_names(earlier_file) for earlier_file in earlier_files]
    if _get_summed_names(file) and all(measure and measure.isdisjoint(_get_summed_names(file)) for measure in measures):
        raise InputError(
            f"{file.summary['file']} has {', '.join(file.summary['summed'])} for cells and times for which the study "
            f"has {', '.join(earlier_files[-1].summary['summed'])}. To add them up, put them in one file as two "
            "columns. Otherwise import them into two studies."
        )


def _validate_date_range(timestamps: np.ndarray, timezone: str) -> None:
    days, frequencies = np.unique(to_wall_time(timestamps, timezone) // DAY_US, return_counts=True)
    if len(outlier_days := find_outlier_days(days, frequencies)):
        raise InputError(
            f"Some counts are dated {to_date(outlier_days[0])}, far from all the others. Correct or delete those rows."
        )


def convert_file_timezone(
    study: Study, file: Artifact[CountFileSummary], old_timezone: str
) -> Artifact[CountFileSummary]:
    """Build a copy of a count file with its local times reinterpreted in the study's current time zone.

    Args:
        study: Study whose time zone has changed.
        file: Stored count file.
        old_timezone: Time zone in which the file was imported.

    Raises:
        InputError: A daylight-saving change makes the conversion ambiguous.
    """
    timestamps, delay = convert_wall_zone(_read_timestamps(file), old_timezone, study.timezone)
    if delay.any() or (np.diff(timestamps) <= 0).any():
        raise InputError(
            f"The clocks change during {file.summary['file']}, so its times cannot be read again without the file. "
            "Remove it, change the time zone, and import it again."
        )

    def write(directory: Path) -> CountFileSummary:
        ids = file.read_table("cells")["cell_id"].combine_chunks()
        write_count_file(
            directory, CountMatrix(timestamps, np.arange(len(ids)), file.read_table("values")["value"].to_numpy()), ids
        )
        return file.summary

    return COUNT_FILE.build_artifact(
        study, write, parents={}, settings=file.settings, identity=[file.id, study.timezone]
    )


def format_counts_result(artifact: Artifact[CountsSummary]) -> Iterator[OutputLine]:
    """Yield the command-line output of `traffic import` and `traffic count`.

    Args:
        artifact: The study's counts.
    """
    summary = artifact.summary
    yield "Cells", summary["cells"]
    yield "Time steps", f"{summary['steps']:,} of {format_minutes(summary['step_minutes'])}"
    yield "Period", f"{pd.Timestamp(summary['first']):%Y-%m-%d %H:%M} to {pd.Timestamp(summary['last']):%Y-%m-%d %H:%M}"
    yield "Missing counts", f"{summary['missing_share']:.1%}"
    if incident_share := summary.get("incident_share"):
        yield "Missing because of incidents", f"{incident_share:.1%}"
    yield from summary.get("notes", [])

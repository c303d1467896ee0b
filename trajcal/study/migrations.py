"""Migration of a study from an earlier format, so that the rest of the package reads only the current one.

Every operation is idempotent, so a migration resumes after a kill. Names, defaults and sizes are those of the formats
involved, and are deliberately not imported from the steps, which may change later.
"""

import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import safetensors.numpy

from trajcal.base import progress
from trajcal.base.clock import MINUTE_US
from trajcal.base.errors import StudyError
from trajcal.base.files import compute_checksum, delete_directory, hash_json, read_json, sync_file, write_json
from trajcal.base.hashing import compute_user_keys, hash_splitmix64
from trajcal.base.projection import METERS_PER_DEGREE
from trajcal.study.artifact import ARTIFACT_ID_PATTERN, METADATA_BACKUP_FILE, METADATA_FILE, Artifact
from trajcal.study.finalization import list_artifact_files, publish_directory, write_metadata
from trajcal.study.locks import acquire_lock
from trajcal.study.manifest import FORMAT_VERSION, Manifest, read_manifest, write_manifest
from trajcal.study.shards import compute_shard_bounds, get_shard_name
from trajcal.study.tables import read_table, write_by_day, write_table

_KINDS_WITHOUT_TIMEZONE = {"outline", "merges", "blocks"}
# By kind and metadata section: values for the keys that an earlier format did not store.
_METADATA_DEFAULTS: dict[str, dict[str, dict[str, Any]]] = {
    "source": {
        "settings": {"file_timezone": None, "far_dates": False, "header": "", "column": {}, "order": 0},
        "summary": {
            "imported": "",
            "columns": {},
            "parts": [["", 0]],
            "local_times": 0,
            "absolute_times": 0,
            "newest_first": False,
        },
    },
    "countfile": {"summary": {"local_times": 0, "absolute_times": 0}},
    "next": {"summary": {"slots": 1}},
    "people": {"summary": {"length_factors": [1.0] * 5, "min_length_km": 0, "non_residents": 0.0}},
    "habits": {
        "summary": {
            "hourly_activity": [1.0] * 24,
            "activity_rate": 0.1,
            "extents_m": None,
            "home_profile": [0.0] * 24,
            "commuter_share": 1e-6,
        }
    },
    "diaries": {"summary": {"inferred_trips": 0, "segments": {}}},
}
# Input sizes of the routine model, in format 1 and in format 3.
_OLD_COUNT_FEATURE_COUNT = 27
_NEW_COUNT_FEATURE_COUNT = 37
_NEW_CONTEXT_FEATURE_COUNT = 23
_UNSEEN_OFFSET_SCALE = 10
_RESIDENT_SEGMENT, _MACHINE_SEGMENT, _UNKNOWN_SEGMENT = 0, 5, 6


def migrate_study(study_path: Path) -> Manifest:
    """Convert a study to the current format in place, and return its manifest. Every artifact keeps its id.

    Args:
        study_path: The study's directory.
    """
    with acquire_lock(study_path, "commit"):
        manifest = read_manifest(study_path)
        for version, migrate in ((2, _migrate_to_format_2), (FORMAT_VERSION, _migrate_to_format_3)):
            if manifest["format"] < version:
                migrate(study_path, manifest)
                manifest["format"] = version
                write_manifest(study_path, manifest)
        return manifest


def infer_manifest_fields(artifacts: Sequence[Artifact[Any]]) -> Manifest:
    """Return the `format` and `timezone` of a manifest that is rebuilt from a study's artifacts.

    The format is at most 2. A rebuilt manifest selects no tower tables or count files, and the migration to format 3
    recreates them from the merged towers and counts.

    Args:
        artifacts: All readable artifacts, oldest first, in any format.
    """
    timezones = [timezone for artifact in artifacts if (timezone := _get_artifact_timezone(artifact))]
    return {
        "format": 2 if all("revision" in artifact.metadata for artifact in artifacts) else 1,
        "timezone": timezones[-1] if timezones else None,
    }


def _get_artifact_timezone(artifact: Artifact[Any]) -> str | None:
    if "timezone" in artifact.metadata:
        return artifact.metadata["timezone"]
    if artifact.kind == "records":  # Format 1 stored the zone only in this table's timestamp type.
        return artifact.read_table("hours", ["time"])["time"].type.tz
    return artifact.settings.get("timezone")


def _iter_artifact_directories(study_path: Path) -> Iterator[Path]:
    directories = [path for path in sorted(study_path.glob("artifacts/*")) if ARTIFACT_ID_PATTERN.fullmatch(path.name)]
    for index, directory in enumerate(directories):
        progress.report_progress("Converting the study to the current format", index / len(directories))
        yield directory


def _migrate_to_format_2(study_path: Path, manifest: Manifest) -> None:
    """Add checksums, revisions and each role's last settings, and store records by fixed-size shard and day."""
    settings = {}
    for directory in _iter_artifact_directories(study_path):
        try:
            artifact: Artifact[Any] = Artifact(directory, read_json(directory / METADATA_FILE))
            settings[artifact.id] = _convert_artifact(artifact, manifest["timezone"])
        except StudyError as error:
            raise StudyError(
                f"{study_path} cannot be converted from format 1, because a file in {directory.name} is missing or "
                "damaged. Restore that directory from a backup or, unless it is a `source`, move it out of the study."
            ) from error
    manifest["settings"] = {role: settings[name] for role, name in manifest["selected"].items() if name in settings}


def _convert_artifact(artifact: Artifact[Any], timezone: str | None) -> dict[str, Any]:
    """Convert one artifact and return its settings. Old files are deleted only after the new ones are written."""
    if "revision" not in artifact.metadata:
        metadata = artifact.metadata | {
            "revision": 1,
            "timezone": None if artifact.kind in _KINDS_WITHOUT_TIMEZONE else timezone,
        }
        files = {name: artifact.directory / name for name in artifact.metadata["files"]}
        if "origin" in artifact.summary:
            metadata["summary"] = _replace_origin_with_crs(artifact.summary)
        if artifact.kind == "towers":
            _add_antenna_columns(artifact.directory / "towers.parquet")
        if artifact.kind == "source":
            metadata["bounds"] = _partition_by_day(artifact, str(timezone))
            files = {
                name: path for name, path in list_artifact_files(artifact.directory).items() if name.count("/") != 1
            }
        elif artifact.kind != "towers" and artifact.list_broken_files():
            raise StudyError(f"{artifact.id} is damaged.")
        write_metadata(artifact.directory, metadata, files)
    if artifact.kind == "source":
        for path in artifact.directory.glob("records/*.parquet"):
            path.unlink()
    return artifact.settings


def _replace_origin_with_crs(summary: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stored metres in an equirectangular projection about `origin`."""
    lon, lat = summary["origin"]
    radius = math.degrees(METERS_PER_DEGREE)
    crs = f"+proj=eqc +lon_0={lon!r} +lat_0={lat!r} +lat_ts={lat!r} +R={radius!r} +units=m"
    return {name: value for name, value in summary.items() if name != "origin"} | {"crs": crs}


def _add_antenna_columns(path: Path) -> None:
    towers = read_table(path)
    for name in ("azimuth", "beam_width", "range_m"):
        if name not in towers.column_names:
            towers = towers.append_column(name, pa.nulls(len(towers), pa.float64()))
    if "technology" not in towers.column_names:
        towers = towers.append_column("technology", pa.repeat("", len(towers)))
    write_table(path, towers)


def _partition_by_day(source: Artifact[Any], timezone: str) -> list[int]:
    """Rewrite a source's records by fixed-size shard and day, and return the new shard bounds."""
    bounds = compute_shard_bounds(source.shard_bounds[-1])
    for shard in range(len(bounds) - 1):
        directory = source.directory / get_shard_name("records", shard)
        shutil.rmtree(directory, ignore_errors=True)
        write_by_day(
            directory, source.read_user_tracks("records", bounds[shard], bounds[shard + 1]).to_table(), timezone
        )
    return bounds


def _migrate_to_format_3(study_path: Path, manifest: Manifest) -> None:
    """Give the artifacts that format 2 carried over from format 1 the keys, columns and files of new ones.

    Damaged files are skipped, so that `trajcal check --repair` can open the study and rebuild them.
    """
    artifacts = {}
    for directory in _iter_artifact_directories(study_path):
        if directory.name.startswith("flows-"):  # The step no longer exists: `people` computes the flows.
            delete_directory(directory)
        elif artifact := _load_with_backup(directory):
            if artifact.kind == "people":  # Saved with the other defaults.
                artifact.summary.setdefault("daily_trips", artifact.summary["trips"] / artifact.summary["days"])
            _fill_metadata_defaults(artifact)
            if artifact.kind in _FILE_CONVERTERS:
                _convert_file(artifact, *_FILE_CONVERTERS[artifact.kind])
            if artifact.kind == "diaries":
                _convert_diaries(artifact)
            artifacts[artifact.id] = artifact
    for section in ("selected", "settings"):
        manifest[section].pop("flows", None)
    _merge_pending_deletions(manifest)

    selected_kinds = {role.partition("/")[0] for role in manifest["selected"]}
    towers, counts = (artifacts.get(manifest["selected"].get(role)) for role in ("towers", "counts"))
    if towers and "towerfile" not in selected_kinds and _is_file_intact(towers, "towers.parquet"):
        _create_tower_file(manifest, towers)
    if (
        counts
        and not any(counts.parents.values())  # Imported, rather than computed from records.
        and "countfile" not in selected_kinds
        and all(_is_file_intact(counts, name) for name in ("cells.parquet", "values.parquet"))
    ):
        _create_count_file(manifest, counts)


def _merge_pending_deletions(manifest: Manifest) -> None:
    """Replace the two keys in which format 2 recorded an interrupted removal or erasure with one queue."""
    pending = [{"artifacts": manifest.pop("deleting")}] if "deleting" in manifest else []
    if "dropping" in manifest:
        pending.append({"artifacts": [], "records": manifest.pop("dropping")})
    if pending:
        manifest["pending_deletions"] = pending


def _load_with_backup(directory: Path) -> Artifact[Any] | None:
    for name in (METADATA_FILE, METADATA_BACKUP_FILE):
        with suppress(StudyError):
            return Artifact(directory, read_json(directory / name))
    return None


def _save_metadata(artifact: Artifact[Any]) -> None:
    """Store the metadata as it is. Recomputing every checksum would hide earlier damage."""
    for name in (METADATA_BACKUP_FILE, METADATA_FILE):
        write_json(artifact.directory / name, artifact.metadata)


def _fill_metadata_defaults(artifact: Artifact[Any]) -> None:
    filled_sections = {
        section: defaults | artifact.metadata[section]
        for section, defaults in _METADATA_DEFAULTS.get(artifact.kind, {}).items()
        if defaults.keys() - artifact.metadata[section].keys()
    }
    if filled_sections:
        artifact.metadata.update(filled_sections)
        _save_metadata(artifact)


def _is_file_intact(artifact: Artifact[Any], name: str, path: Path | None = None) -> bool:
    """Return whether `path`, by default the artifact's file `name`, has the checksum that is stored for `name`."""
    path = path or artifact.directory / name
    return path.is_file() and compute_checksum(path) == artifact.metadata["checksums"].get(name)


def _convert_file(artifact: Artifact[Any], name: str, convert: Callable[[Artifact[Any], Path], None]) -> None:
    """Replace the file `name` with what `convert` writes to the given path, if it writes anything.

    The metadata is updated before the rename, so after a kill its checksum identifies the valid one of both files.
    """
    converted_path = artifact.directory / f".converted-{name.replace('/', '-')}"
    if not _is_file_intact(artifact, name, converted_path):
        converted_path.unlink(missing_ok=True)
        if _is_file_intact(artifact, name):
            with suppress(StudyError):  # Another file of the artifact is damaged.
                convert(artifact, converted_path)
        if not converted_path.exists():
            return
        sync_file(converted_path)
        artifact.metadata["files"][name] = converted_path.stat().st_size
        artifact.metadata["checksums"][name] = compute_checksum(converted_path)
        _save_metadata(artifact)
    converted_path.replace(artifact.directory / name)


def _add_operator_column(towers: Artifact[Any], output_path: Path) -> None:
    table = towers.read_table("towers")
    if "operator" not in table.column_names:
        write_table(output_path, table.append_column("operator", pa.repeat("", len(table))))


def _add_radius_scale_column(network: Artifact[Any], output_path: Path) -> None:
    table = network.read_table("cells")
    if "radius_scale" not in table.column_names:
        write_table(output_path, table.append_column("radius_scale", pa.repeat(1.0, len(table))))


def _add_road_name_column(outline: Artifact[Any], output_path: Path) -> None:
    table = outline.read_table("roads")
    if "name" not in table.column_names:
        write_table(output_path, table.append_column("name", pa.repeat("", len(table))))


def _add_unknown_tower_keys(records: Artifact[Any], output_path: Path) -> None:
    """Add a `cell_key` that is a hash of the row, as exports of format 2 derived it, so the noise stays the same."""
    table = records.read_table("unknown")
    if "cell_key" not in table.column_names:
        keys = hash_splitmix64(pd.util.hash_pandas_object(table.to_pandas(), index=False).to_numpy())
        write_table(output_path, table.append_column("cell_key", pa.array(keys)))


def _add_expected_time_and_keys(forecast: Artifact[Any], output_path: Path) -> None:
    """Add `time` and `cell_key` to the expected people per block, which format 1 stored for a single slot."""
    table = forecast.read_table("expected")
    if "time" not in table.column_names:
        predictions = forecast.read_frame("next", ["user", "block"])
        keys = np.zeros(len(table), np.int64)
        np.add.at(keys, predictions["block"], compute_user_keys(predictions["user"].to_numpy()))
        times = np.full(len(table), pd.Timestamp(forecast.summary["time"]).value // 1_000)
        write_table(output_path, table.add_column(0, "time", pa.array(times)).append_column("cell_key", pa.array(keys)))


def _convert_routine_weights(run: Artifact[Any], output_path: Path) -> None:
    """Move the place attributes to the front of the routine model's inputs, and give the new inputs zero weight."""
    if run.summary["model"] != "routine" or "code" in run.settings:
        return
    weights = safetensors.numpy.load_file(run.get_path("weights.safetensors"))
    if "unseen_offset" not in weights:
        return
    weights["unseen"] = np.array(weights.pop("unseen_offset") / _UNSEEN_OFFSET_SCALE, np.float32)
    for name in ("place.weight", "direct.weight"):
        boundaries = [_OLD_COUNT_FEATURE_COUNT, 2 * _OLD_COUNT_FEATURE_COUNT]
        logarithms, shares, attributes = np.split(weights[name], boundaries, axis=1)
        padding = np.zeros((len(attributes), _NEW_COUNT_FEATURE_COUNT - _OLD_COUNT_FEATURE_COUNT), np.float32)
        weights[name] = np.hstack([attributes, logarithms, padding, shares, padding])
    context_weight = weights["moment.0.weight"]
    padding_count = _NEW_CONTEXT_FEATURE_COUNT - context_weight.shape[1]
    weights["moment.0.weight"] = np.pad(context_weight, ((0, 0), (0, padding_count)))
    output_path.write_bytes(safetensors.numpy.save(weights))


def _convert_diaries(diaries: Artifact[Any]) -> None:
    """Add the flags, segments and empty `gaps` of format 3. In format 2, a diary had no gap and no inferred row."""
    for name in list(diaries.metadata["files"]):
        _convert_file(diaries, name, partial(_add_diary_columns, name))
        gaps_name = name.replace("stays/", "gaps/")
        if gaps_name not in diaries.metadata["files"]:
            path = diaries.directory / gaps_name
            path.parent.mkdir(exist_ok=True)
            columns = {"user": "int32", "time": "int64", "end": "int64", "kind": "int8", "machine": "bool"}
            write_table(path, pa.schema(columns).empty_table())
            sync_file(path)
            diaries.metadata["files"][gaps_name] = path.stat().st_size
            diaries.metadata["checksums"][gaps_name] = compute_checksum(path)
            _save_metadata(diaries)


def _add_diary_columns(name: str, diaries: Artifact[Any], output_path: Path) -> None:
    table = read_table(diaries.directory / name)
    if "machine" not in table.column_names or {"inferred", "segment", "kind"} & set(table.column_names):
        return
    is_set = np.zeros(len(table), bool)
    columns: dict[str, np.ndarray] = {"inferred": is_set}
    if name.startswith("stays"):
        columns |= {"trip": np.diff(table["user"], prepend=-1) == 0, "entry": is_set, "exit": is_set}
    elif name.startswith("trips"):
        user = table["user"].to_numpy()
        columns["origin_stay"] = (np.arange(len(user)) - user.searchsorted(user)).astype(np.int32)
    else:
        conditions = [table["machine"].to_numpy(), table["home"].to_numpy() >= 0]
        segment = np.select(conditions, [_MACHINE_SEGMENT, _RESIDENT_SEGMENT], _UNKNOWN_SEGMENT).astype(np.int8)
        columns = {"segment": segment, "nights": table["days"].to_numpy() - 1}
    for column_name, values in columns.items():
        table = table.append_column(column_name, pa.array(values))
    write_table(output_path, table)


# By kind: the file that may have the layout of an earlier format, and its converter.
_FILE_CONVERTERS = {
    "towers": ("towers.parquet", _add_operator_column),
    "network": ("cells.parquet", _add_radius_scale_column),
    "outline": ("roads.parquet", _add_road_name_column),
    "records": ("unknown.parquet", _add_unknown_tower_keys),
    "next": ("expected.parquet", _add_expected_time_and_keys),
    "run": ("weights.safetensors", _convert_routine_weights),
}


def _create_tower_file(manifest: Manifest, towers: Artifact[Any]) -> None:
    """Store the listed towers as one imported table. Format 1 kept only the union of the imported tables."""
    table = towers.read_table("towers")
    listed = table.filter(table["listed"]).drop_columns(["listed", "site"]).replace_schema_metadata()
    if len(listed):
        _create_selected_artifact(
            manifest,
            "towerfile/0",
            origin=towers,
            tables={
                "towers": listed,
                "skipped": pa.schema({"line": pa.int64(), "tower_id": pa.string()}).empty_table(),
            },
            settings={"order": 0, "sha256": "", "correction": False},
            summary={"file": "earlier tower tables", "read": len(listed), "skipped": 0},
        )


def _create_count_file(manifest: Manifest, counts: Artifact[Any]) -> None:
    """Store the counts as one imported file and a cell map. Format 1 kept only the merged counts."""
    cells = counts.read_table("cells", ["cell_id", "geometry"])
    values = counts.read_table("values")
    unknown_row_count = counts.summary.get("rows_of_unknown_cells", 0)
    step_us = counts.summary["step_minutes"] * MINUTE_US
    times = pd.Timestamp(counts.summary["first"]).value // 1_000 + step_us * np.arange(counts.summary["steps"])
    _create_selected_artifact(
        manifest,
        "cellmap",
        origin=counts,
        tables={"cells": cells},
        settings={"cells": counts.settings.get("cells")},
        summary={"cells": len(cells)},
    )
    _create_selected_artifact(
        manifest,
        "countfile/0",
        origin=counts,
        tables={
            "moments": pa.table({"time": times}),
            "cells": pa.table({"cell_id": cells["cell_id"]}),
            "values": values,
        },
        settings={"order": 0, "sha256": counts.id, "time_format": counts.settings.get("time_format", "auto")},
        summary={
            "file": "earlier counts",
            "read": len(values) + unknown_row_count,
            "summed": counts.summary.get("summed", []),
            "left_out": [],
            "rows_of_unknown_cells": unknown_row_count,
            "label_rows": 0,
            "absent_is_zero": False,
            **_METADATA_DEFAULTS["countfile"]["summary"],
        },
    )


def _create_selected_artifact(
    manifest: Manifest,
    role: str,
    *,
    origin: Artifact[Any],
    tables: dict[str, pa.Table],
    settings: dict[str, Any],
    summary: dict[str, Any],
) -> None:
    """Store tables derived from `origin` as a parentless artifact with its creation time, and select it in `role`."""
    target = origin.directory.with_name(f"{role.partition('/')[0]}-{hash_json([role, origin.id])}")
    if not target.exists():
        directory = origin.directory.parent.with_name("unfinished") / target.name
        directory.mkdir(parents=True, exist_ok=True)
        for name, table in tables.items():
            write_table(directory / f"{name}.parquet", table)
        metadata = {
            "revision": 1,
            "settings": settings,
            "parents": {},
            "summary": summary,
            "bounds": [],
            "timezone": None,
            "created": origin.metadata["created"],
            "seconds": 0.0,
            "versions": origin.metadata["versions"],
        }
        write_metadata(directory, metadata, list_artifact_files(directory))
        publish_directory(directory, target)
    manifest["selected"][role] = target.name
    manifest["settings"][role] = settings

"""Export of tables to files and data frames, under the rules for personal data."""

import itertools
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import pandas as pd

from trajcal.base.errors import InputError, StaleResultWarning
from trajcal.base.settings import to_flag
from trajcal.ingest.steps import RECORDS
from trajcal.people.disclosure_control import MIN_RELEASED_SHARE, describe_disclosure_control, drop_bound_columns
from trajcal.people.limitations import describe_limitations
from trajcal.people.settings import Grouping
from trajcal.people.steps import PEOPLE
from trajcal.people.steps.sampling import load_period
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.arguments import validate_output_path
from trajcal.pipeline.command import OutputLine
from trajcal.pipeline.step import EXPORTS, find_stale_cause
from trajcal.release.audit_log import log_release
from trajcal.release.disclosure import apply_disclosure_control, describe_coarser_groupings, iter_exact_frames
from trajcal.release.pseudonyms import derive_recipient_key, replace_ids_with_pseudonyms
from trajcal.release.retained_aggregates import add_retained_days, read_retained_table
from trajcal.release.settings import ExportSettings
from trajcal.release.writers import ExportPayload, get_writer
from trajcal.study import Artifact, Study
from trajcal.study.atomic_export import export_atomically
from trajcal.traffic.steps import COUNTS

_MAP_TABLES = ("towers", "blocks", "adjacency")


class ExportResult(TypedDict):
    """The result of `export`. The optional keys are also stored in the file's metadata, if its format has any."""

    table: str
    file: str
    rows: int
    min_users: NotRequired[int]
    noise_sd_users: NotRequired[float]
    version: NotRequired[int]  # the recipient's highest version number of any of the table's days
    released_share: NotRequired[float]  # of the table's first count
    disclosure_control: NotRequired[str]  # the statement for the recipient
    kept_days: NotRequired[int]  # days whose rows come from retained aggregates
    left_out: NotRequired[str]
    limitations: NotRequired[str]  # the effect of incidents and rotating ids
    stale: NotRequired[str]  # the cause


class MostlySuppressedWarning(UserWarning):
    """Disclosure control suppressed more than half of a table."""


@expose_with_options(ExportSettings)
def table(study: Study, table: str, settings: ExportSettings) -> pd.DataFrame:
    """Return a table as one data frame, under the same rules as `export`. Blocks are a GeoDataFrame.

    Args:
        study: Study to read.
        table: Table name, such as `population` or `trips`.
        settings: The options, passed as keywords: grouping, disclosure control, recipient and layout.
    """
    payload = prepare_export(study, table, settings)
    if reason := payload.metadata.get("fully_suppressed"):
        warnings.warn(reason, MostlySuppressedWarning, stacklevel=1)
    frames = list(payload.frames)
    frame = frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=True)
    if settings.layout == "trackintel":
        frame = frame.set_index("id") if "id" in frame else frame.rename_axis("id")
    frame.attrs = dict(payload.metadata)
    log_release(study, table, "Python", _make_log_details(settings, len(frame)))
    return frame


@expose_with_options(ExportSettings)
def export(study: Study, table: str, out: str | Path, settings: ExportSettings) -> ExportResult:
    """Write a table of the most recently requested result to a file, and log the export.

    A stale result is written unchanged, with a warning.

    Args:
        study: Study to read.
        table: Table name, such as `population` or `trips`.
        out: Output file. Its extension selects the format.
        settings: The options, passed as keywords: grouping, disclosure control, recipient and layout.

    Returns:
        The table name, file and row count, any disclosure control parameters, and the cause of staleness as `stale`.
    """
    out = validate_output_path(out)
    write_file = get_writer(out)
    payload = _prepare_nonempty_export(study, table, settings)
    row_count = 0

    def count_rows(frame: pd.DataFrame) -> pd.DataFrame:
        nonlocal row_count
        row_count += len(frame)
        return frame

    with export_atomically(study, out, private=settings.individual) as temporary_path:
        write_file(
            temporary_path, ExportPayload(table, map(count_rows, payload.frames), payload.metadata, payload.load_zones)
        )
        log_release(study, table, str(out), _make_log_details(settings, row_count))
    return cast(ExportResult, {"table": table, "file": str(out), "rows": row_count, **payload.metadata})


def format_export_result(result: ExportResult) -> Iterator[OutputLine]:
    """Yield the command-line output of `export`.

    Args:
        result: Output of `export`.
    """
    yield "Table", result["table"]
    yield "File", result["file"]
    yield "Rows", result["rows"]
    if "released_share" in result:
        yield "Released share", f"{result['released_share']:.0%}"
    if result.get("version", 1) > 1:
        yield "Version", f"{result['version']} of these days for this recipient, with more noise than the first"
    if "kept_days" in result:
        yield "Days from retained aggregates", result["kept_days"]
    if "left_out" in result:
        yield "Omitted", result["left_out"]
    if "limitations" in result:
        yield result["limitations"]
    if "stale" in result:
        yield "Stale", result["stale"]
    if "disclosure_control" in result:
        yield result["disclosure_control"]


def _prepare_nonempty_export(study: Study, table_name: str, settings: ExportSettings) -> ExportPayload:
    """Prepare an export, and raise `InputError` if disclosure control leaves no row of it."""
    payload = prepare_export(study, table_name, settings)
    if reason := payload.metadata.get("fully_suppressed"):
        raise InputError(f"{reason} No file was written.")
    return payload


def _make_log_details(settings: ExportSettings, row_count: int) -> dict[str, Any]:
    details = settings.to_json_dict()
    details["grouped_by"] = details.pop("by")  # the log's `by` field is the account
    return details | {"rows": row_count}


def prepare_export(study: Study, table_name: str, settings: ExportSettings) -> ExportPayload:
    """Prepare a table for release: counts pass disclosure control, and personal data requires `individual`.

    Args:
        study: Study to read.
        table_name: Key of `EXPORTS`.
        settings: Grouping, disclosure control, recipient and layout.
    """
    _validate_request(table_name, settings)
    if "by" not in EXPORTS[table_name][1].grouped_by:  # `--by period` names the only grouping of an undated table
        settings = settings.model_copy(update={"by": Grouping().by})
    if payload := _prepare_retained_export(study, table_name, settings):
        return payload
    artifact = find_export_artifact(study, table_name, settings.run)
    frames = _iter_releasable_frames(study, table_name, artifact, settings)
    first_frame = next(frames)
    metadata = dict(first_frame.attrs)
    if "min_users" in metadata:
        metadata["disclosure_control"] = describe_disclosure_control(settings.min_users)
    if artifact.kind == PEOPLE.kind and (limitations := describe_limitations(load_period(artifact))):
        metadata["limitations"] = " ".join(limitations)
    if staleness := find_stale_cause(study, artifact):
        metadata["stale"] = staleness
        message = f"The table {table_name} is stale: {staleness}. `trajcal update` brings it up to date."
        warnings.warn(message, StaleResultWarning, stacklevel=1)
    frames = itertools.chain([first_frame], frames)
    if settings.layout != "trajcal":
        from trajcal.release.layouts import get_layout_converter

        frames = map(get_layout_converter(settings.layout, table_name), frames)
    return ExportPayload(
        table_name, frames, metadata, partial(_load_export_zones, first_frame.head(0), artifact, settings)
    )


def _prepare_retained_export(study: Study, table_name: str, settings: ExportSettings) -> ExportPayload | None:
    """Return the retained rows if all of the study's records have expired, and otherwise None."""
    if study.get_selected("records") or (rows := read_retained_table(study, table_name, settings.grouping)) is None:
        return None
    if rows.empty or rows["min_users"].lt(settings.min_users).any():
        raise InputError(f"All records have expired, and no retained row of {table_name} passes this threshold.")
    blocks = study.get_selected("blocks")
    metadata = rows.attrs | {"disclosure_control": describe_disclosure_control(int(rows["min_users"].min()))}
    return ExportPayload(
        table_name,
        iter([rows]),
        metadata,
        lambda: _load_export_zones(rows.head(0), blocks, settings) if blocks else None,
    )


def _load_export_zones(table: pd.DataFrame, artifact: Artifact[Any], settings: ExportSettings) -> pd.DataFrame | None:
    from trajcal.release.geometry import load_zone_shapes  # the geometry libraries are slow to import

    return load_zone_shapes(table, artifact, settings)


def _validate_request(table_name: str, settings: ExportSettings) -> None:
    if table_name not in EXPORTS:
        raise InputError(f"There is no table {table_name!r}. Choose from {', '.join(EXPORTS)}.")
    export_spec = EXPORTS[table_name][1]
    if export_spec.individual and not settings.individual:
        raise InputError(
            f"The table {table_name} is about individuals. Add --individual to export it, and --recipient NAME for "
            "pseudonyms in place of their ids."
        )
    for field in settings.grouping.model_dump(exclude_defaults=True):
        is_period_total = field == "by" and settings.by == "period" and export_spec.count_columns
        if field not in export_spec.grouped_by and not is_period_total:
            tables = [other_name for other_name, (_, export) in EXPORTS.items() if field in export.grouped_by]
            raise InputError(f"{to_flag(field)} does not apply to the table {table_name}, only to {', '.join(tables)}.")


def find_export_artifact(study: Study, table_name: str, artifact_id: str | None = None) -> Artifact[Any]:
    """Return the artifact that a table is exported from, building it if the table's declaration allows.

    Args:
        study: Study to read.
        table_name: Key of `EXPORTS`.
        artifact_id: A specific artifact. By default, the step's selected one.
    """
    step, export_spec = EXPORTS[table_name]
    command = step.command.name if step.command else "import"
    if artifact_id:
        if not artifact_id.startswith(f"{step.kind}-"):
            raise InputError(
                f"--run {artifact_id} does not apply to {table_name}, which comes from `trajcal {command}`."
            )
        return study.load_artifact(artifact_id)
    if table_name == "records" and (records := RECORDS.get_selected(study)) and records.summary["visits"]:
        return records  # visits are not cleaned
    if artifact := step.get_selected(study):
        return artifact
    if export_spec.runs_if_missing:
        return step.get_or_build(study)
    raise InputError(f"There is nothing to export yet. Run `trajcal {command}` first.")


def _iter_releasable_frames(
    study: Study, table_name: str, artifact: Artifact[Any], settings: ExportSettings
) -> Iterator[pd.DataFrame]:
    export_spec = EXPORTS[table_name][1]
    frames = iter_exact_frames(study, table_name, artifact, settings.grouping)
    if export_spec.individual and settings.recipient is not None:
        key = derive_recipient_key(study, settings.recipient)
        return (replace_ids_with_pseudonyms(frame, key) for frame in frames)
    if settings.individual:
        return map(drop_bound_columns, frames) if export_spec.count_columns else frames
    if export_spec.count_columns:
        return iter([_release_counts(study, table_name, artifact, pd.concat(frames), settings)])
    if COUNTS.kind in _get_ancestor_kinds(study, artifact) and COUNTS.find_ancestor(artifact).parents.get("clean"):
        raise InputError(
            "These results come from record counts without disclosure control, so they can show one person's "
            "activity. Run `trajcal traffic count` and the forecast again, or add --individual."
        )
    if COUNTS.kind in _get_ancestor_kinds(study, artifact):
        from trajcal.release.traffic_disclosure import TrafficDisclosureControl, has_exact_population

        if has_exact_population(study, artifact):
            return map(TrafficDisclosureControl(study, table_name, artifact, settings).release_frame, frames)
    if table_name == "rejects":  # a file's name can be a user's id
        return (frame.assign(file="file " + frame["file_number"]) for frame in frames)
    if table_name in _MAP_TABLES:
        from trajcal.release.geometry import redact_personal_positions

        return (redact_personal_positions(table_name, frame, artifact) for frame in frames)
    return frames


def _get_ancestor_kinds(study: Study, artifact: Artifact[Any]) -> set[str]:
    return {study.load_artifact(artifact_id).kind for artifact_id in study.collect_lineage([artifact.id])}


def _release_counts(
    study: Study, table_name: str, artifact: Artifact[Any], exact: pd.DataFrame, settings: ExportSettings
) -> pd.DataFrame:
    released = apply_disclosure_control(study, table_name, artifact, exact, settings, record=True)
    share, version = released.attrs["released_share"], released.attrs["version"]
    is_mostly_suppressed = share < MIN_RELEASED_SHARE and len(released) < len(exact)
    released = add_retained_days(study, artifact, table_name, settings.grouping, released)
    if is_mostly_suppressed:
        message = (
            f"Disclosure control suppresses {'all' if released.empty else f'{1 - share:.0%}'} of {table_name}, "
            f"in rows of about {settings.min_users} users or fewer. "
        )
        if version > 1:
            message += (
                f"This is version {version} of these days for this recipient, so its threshold is higher. Use a "
                "coarser grouping or, if it is for someone else, name them with --recipient."
            )
        else:
            message += describe_coarser_groupings(table_name, artifact, settings.grouping, settings.min_users)
        if released.empty:
            released.attrs["fully_suppressed"] = message
        else:
            warnings.warn(message, MostlySuppressedWarning, stacklevel=1)
    return released

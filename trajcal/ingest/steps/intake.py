"""The records step: row counts of every imported file, intake statistics and messages on data quality."""

import re
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from trajcal.base.clock import to_date
from trajcal.base.errors import InputError
from trajcal.base.hashing import compute_user_keys
from trajcal.ingest.intake import classify_machines, count_records, fill_empty_hours
from trajcal.ingest.merge import REJECT_CAUSE_LABELS, RejectCause
from trajcal.ingest.steps import (
    DATA_ISSUE_HOOKS,
    RECORDS,
    TOWER_FILE,
    FileRowCounts,
    RecordsSummary,
    SourceSummary,
    TowersSummary,
)
from trajcal.ingest.steps.inventory import find_outlier_dates, list_selected_files
from trajcal.ingest.steps.planning import format_name_list
from trajcal.ingest.steps.reading import RecordReader, list_sources, read_site_positions
from trajcal.ingest.steps.source_warnings import describe_source_issues
from trajcal.ingest.towers import check_unique_positions, is_listed
from trajcal.ingest.values import is_id_like, mask_text
from trajcal.pipeline.shards import read_shard_outputs, stack_tables, sum_shard_outputs, write_shards
from trajcal.study import Artifact, Study
from trajcal.study.shards import compute_shard_bounds

_REJECT_EXPLANATIONS = {
    "too many fields": "more fields than the header. A value that contains the separator needs quotation marks",
    "no user id": "no user id",
    "unreadable time": "a time that cannot be read",
    "time out of range": "a time before 1990 or after 2099",
    "no tower": "no tower and no position",
    "tower not in service": "a time outside their tower's dates of service. Check those dates in the tower table",
}
_UNKNOWN_TOWERS_SCHEMA = pa.schema(
    {"tower_id": pa.string(), "records": pa.int64(), "users": pa.int64(), "cell_key": pa.int64()}
)
_BENIGN_CAUSES = (REJECT_CAUSE_LABELS[RejectCause.DUPLICATE], REJECT_CAUSE_LABELS[RejectCause.ERASED_USER])


def describe_data_issues(study: Study, records: Artifact[RecordsSummary]) -> list[str]:
    """Return one message per data quality issue: rejected rows, skipped tower rows and incidents.

    Args:
        study: Study that contains the records.
        records: Records artifact.
    """
    rejected = records.summary["rejected"]
    messages = [*_describe_unknown_towers(records), *_describe_skipped_tower_rows(study, records)]
    messages += [
        f"{_format_row_count(rejected[cause])} rejected for having {explanation}."
        for cause, explanation in _REJECT_EXPLANATIONS.items()
        if cause in rejected
    ]
    if not records.summary["visits"]:
        messages += describe_source_issues(records)
    if dates := records.summary.get("far_off_dates"):
        messages.append(
            f"{_format_row_count(rejected.get('far-off date', 0))} rejected for a date far from all others: "
            f"{format_name_list(dates)}."
        )
    return messages + [message for describe in DATA_ISSUE_HOOKS for message in describe(study)]


def _format_row_count(count: int) -> str:
    return "1 row was" if count == 1 else f"{count:,} rows were"


def _describe_unknown_towers(records: Artifact[RecordsSummary]) -> list[str]:
    unknown = records.read_frame("unknown")
    if unknown.empty:
        return []
    return [
        f"{_format_row_count(unknown['records'].sum())} rejected for a tower with no known position: "
        f"{format_name_list(unknown['tower_id'].tolist())}. Import a tower table that lists them to recover the rows."
    ]


def _describe_skipped_tower_rows(study: Study, records: Artifact[RecordsSummary]) -> list[str]:
    """Describe the skipped rows of the last tower table, and of any other whose skipped rows cause rejects."""
    unknown = records.read_frame("unknown")
    files = list_selected_files(study, TOWER_FILE)
    messages = []
    for file in (file for file in files if file.summary["skipped"]):
        skipped = file.read_frame("skipped")
        affected_count = unknown["records"][is_listed(unknown["tower_id"], skipped)].sum()
        if affected_count or file == files[-1]:
            lines = format_name_list([str(line) for line in sorted(skipped["line"])])
            location = f"lines {lines}" if len(skipped) > 1 else f"line {lines}"
            messages.append(
                f"{file.summary['file']} has no id or no readable position on {location}. "
                f"Records rejected for that reason: {affected_count:,}."
            )
    return messages


def build_records(
    study: Study, sources: list[Artifact[SourceSummary]], towers: Artifact[TowersSummary], users: pa.Table
) -> Artifact[RecordsSummary]:
    """Build the records artifact by validating the sources against the towers.

    Args:
        study: Study to build in.
        sources: Source artifacts in import order.
        towers: Towers artifact.
        users: The study's users, with `user` and `user_id`.
    """
    bounds = compute_shard_bounds(len(users))

    def write_tables(directory: Path) -> RecordsSummary:
        outlier_dates = find_outlier_dates(sources)
        reader = RecordReader.from_sources(sources, towers, bounds, outlier_dates, study.timezone)
        check_unique_positions(towers.read_frame("towers"), reader.find_referenced_towers())
        x, y = (values[reader.site] for values in read_site_positions(towers))
        write_shards(
            directory, partial(_count_shard, reader, x, y, study.timezone), len(bounds) - 1, "Checking records"
        )
        pq.write_table(users, directory / "users.parquet")
        summary = _summarize_records(directory, sources, towers, users, reader.events, study.timezone)
        if outlier_dates:
            summary["far_off_dates"] = outlier_dates
        return summary

    parents = {"towers": towers} | {f"source-{i}": source for i, source in enumerate(sources)}
    return RECORDS.build_artifact(study, write_tables, parents=parents, bounds=bounds)


def rebuild_records(study: Study, last_settings: dict[str, Any]) -> Artifact[RecordsSummary]:
    """Rebuild and select the records artifact from the stored sources and towers.

    Args:
        study: Study whose records are rebuilt.
        last_settings: Unused; part of the rebuild signature.
    """
    records, towers = study.get_selected("records"), study.get_selected("towers")
    if records is None or towers is None:
        raise InputError(str(RECORDS.missing_input_message))
    sources = list_sources(records)
    source_users = pd.concat([source.read_frame("users", ["user", "user_id"]) for source in sources]).drop_duplicates(
        "user"
    )
    ids = source_users.set_index("user")["user_id"].reindex(range(records.shard_bounds[-1]))  # erased users leave gaps
    users = pa.table({"user": pa.array(ids.index, pa.int32()), "user_id": pa.array(ids, pa.string())})
    return RECORDS.select_artifact(study, build_records(study, sources, towers, users))


def _count_shard(reader: RecordReader, x: np.ndarray, y: np.ndarray, zone: str, shard: int) -> dict[str, pa.Table]:
    """Return a shard's rejects and its temporary count tables."""
    batches = reader.iter_batches(reader.bounds[shard], reader.bounds[shard + 1])
    batch_results = [(count_records(tracks, x, y, zone), rejects) for tracks, rejects in batches]
    counts = stack_tables(tables for tables, _ in batch_results)
    rejects = pa.concat_tables(rejects for _, rejects in batch_results)
    counts["causes"] = rejects.group_by(["source", "cause"]).aggregate([([], "count_all")])
    counts["unknown"] = _count_unknown_towers(rejects, [source for source, _ in reader.sources])
    temporary_tables = {f".{name}": table for name, table in counts.items()}
    return temporary_tables | {"rejects": rejects.select(["source", "line", "cause"])}


def _count_unknown_towers(rejects: pa.Table, sources: list[Artifact[SourceSummary]]) -> pa.Table:
    is_unknown = rejects["cause"].to_numpy() == RejectCause.UNKNOWN_TOWER
    if not is_unknown.any():
        return _UNKNOWN_TOWERS_SCHEMA.empty_table()
    rows = rejects.filter(is_unknown).to_pandas()
    ids = np.empty(len(rows), object)
    for source, row_indices in rows.groupby("source").indices.items():
        ids[row_indices] = (
            sources[source].read_frame("keys")["tower_id"].to_numpy()[rows["key"].to_numpy()[row_indices]]
        )
    pairs = rows.assign(tower_id=pd.array(ids, "str")).groupby(["tower_id", "user"], as_index=False).size()
    pairs = pairs.assign(records=pairs["size"], users=1, cell_key=compute_user_keys(pairs["user"].to_numpy()))
    counts = pairs.groupby("tower_id", as_index=False)[["records", "users", "cell_key"]].sum()
    return pa.Table.from_pandas(counts, _UNKNOWN_TOWERS_SCHEMA, preserve_index=False)


def _summarize_records(
    directory: Path,
    sources: list[Artifact[SourceSummary]],
    towers: Artifact[TowersSummary],
    users: pa.Table,
    events: list[str],
    zone: str,
) -> RecordsSummary:
    """Aggregate the shards' temporary tables into the stored tables and the summary."""
    causes = sum_shard_outputs(directory, "causes", ["source", "cause"])
    files = [_count_file_rows(source, causes[causes["source"] == i]) for i, source in enumerate(sources)]
    row_count = sum(file_counts["read"] for file_counts in files)
    unknown = _aggregate_unknown_towers(directory, users, row_count)
    activity = read_shard_outputs(directory, ".activity").to_pandas()
    if activity.empty:
        raise _make_rejection_error(files[-1], unknown, towers)
    activity = activity[["user", "records", "days"]].assign(machine=classify_machines(activity))
    days = sum_shard_outputs(directory, "days", ["day"])
    hours = fill_empty_hours(sum_shard_outputs(directory, "hours", ["hour"]), zone)
    tables = {"unknown": unknown, "activity": activity, "days": days, "hours": hours}
    tables |= {
        "gaps": sum_shard_outputs(directory, "gaps", ["from_s"]),
        "load": sum_shard_outputs(directory, "load", ["tower"]),
    }
    for name, table in tables.items():
        table.to_parquet(directory / f"{name}.parquet")
    rejected = {
        cause: sum(file_counts["rejected"].get(cause, 0) for file_counts in files) for cause in REJECT_CAUSE_LABELS
    }
    return {
        "read": row_count,
        "accepted": activity["records"].sum(),
        "rejected": {cause: count for cause, count in rejected.items() if count},
        "users": len(activity),
        "first_day": to_date(days["day"].min()).isoformat(),
        "last_day": to_date(days["day"].max()).isoformat(),
        "days": len(days),
        "towers": towers.summary["towers"],
        "sites": towers.summary["sites"],
        "visits": towers.summary["visits"],
        "tower_rows_skipped": towers.summary["rows_skipped"],
        "events": {
            events[event]: count for event, count in sum_shard_outputs(directory, "events", ["event"]).to_numpy()
        },
        "machine_like_users": (activity["machine"] > 0).sum(),
        "repeated_hour": sum(source.summary["repeated_hour"] for source in sources),
        "skipped_hour": sum(source.summary["skipped_hour"] for source in sources),
        "files": files,
    }


def _count_file_rows(source: Artifact[SourceSummary], causes: pd.DataFrame) -> FileRowCounts:
    counts = np.bincount(
        source.read_table("rejects", ["cause"])["cause"].to_numpy(), minlength=len(REJECT_CAUSE_LABELS)
    )
    np.add.at(counts, causes["cause"], causes["count_all"])
    return {
        "file": source.summary["file"],
        "time_format": source.summary["time_format"],
        "read": source.summary["read"],
        "accepted": source.summary["read"] - int(counts.sum()),
        "rejected": {cause: count for cause, count in zip(REJECT_CAUSE_LABELS, counts.tolist(), strict=True) if count},
    }


def _aggregate_unknown_towers(directory: Path, users: pa.Table, row_count: int) -> pd.DataFrame:
    """Return the unknown towers by descending record count. A user id from a row with shifted fields is masked."""
    unknown = sum_shard_outputs(directory, "unknown", ["tower_id"])
    ids = pa.array(unknown["tower_id"], pa.string())
    is_subscriber = pc.is_in(ids, users["user_id"]).to_numpy(False) & unknown["tower_id"].map(is_id_like).astype(bool)
    unknown.loc[is_subscriber, "tower_id"] = [mask_text(name) for name in unknown["tower_id"][is_subscriber]]
    unknown = unknown.sort_values("records", ascending=False, kind="stable", ignore_index=True)
    return unknown.assign(share=unknown["records"] / row_count)


def check_rejected_share(records: Artifact[RecordsSummary], new_files: Collection[str], max_share: float) -> None:
    """Raise `InputError` if too many rows of a new file are rejected. Duplicates and erased users do not count.

    Args:
        records: Records artifact that includes the new files.
        new_files: Names of the sources to check.
        max_share: Maximum share of rejected rows per file, from 0 to 1.
    """
    for file_counts in (file_counts for file_counts in records.summary["files"] if file_counts["file"] in new_files):
        unusable_count = sum(count for cause, count in file_counts["rejected"].items() if cause not in _BENIGN_CAUSES)
        if unusable_count > max_share * file_counts["read"]:
            raise _make_rejection_error(file_counts, records.read_frame("unknown"), records.load_parent("towers"))


def _make_rejection_error(
    file_counts: FileRowCounts, unknown: pd.DataFrame, towers: Artifact[TowersSummary]
) -> InputError:
    causes = sorted(file_counts["rejected"], key=lambda cause: -file_counts["rejected"][cause])
    cause_list = ", ".join(f"{file_counts['rejected'][cause]:,} {cause}" for cause in causes)
    main_cause = REJECT_CAUSE_LABELS.index(causes[0]) if causes else None
    advice = "Check the columns and the time format."
    if main_cause == RejectCause.UNKNOWN_TOWER:
        advice = _describe_id_mismatch(unknown["tower_id"].iloc[0], towers.read_frame("towers"))
    elif main_cause == RejectCause.FAR_OFF_DATE:
        advice = "Its dates lie far from the study's other records. If they are correct, pass --allow far-dates."
    elif main_cause == RejectCause.TOWER_NOT_IN_SERVICE:
        advice = "Check the tower table's dates of service, or omit them with --tower-column from= --tower-column to=."
    return InputError(
        f"Only {file_counts['accepted']:,} of {file_counts['read']:,} rows of {file_counts['file']} are usable "
        f"({cause_list}). {advice}"
    )


def _describe_id_mismatch(unknown_id: str, towers: pd.DataFrame) -> str:
    listed = towers[towers["listed"]]
    if listed.empty:
        return "Its records need a tower table: --towers FILE."
    # Only the id's pattern is shown, because a wrongly mapped column could contain user ids.
    pattern = re.sub(r"[^\W\d]", "x", re.sub(r"\d", "#", unknown_id))
    advice = f"Its tower ids look like {pattern!r} and the tower table's like {listed['tower_id'].iloc[0]!r}."
    if listed["operator"].nunique() > 1:
        advice += (
            " That table lists several operators, so the records need mcc and mnc columns, or it must list only one."
        )
    return advice


def list_rejects(records: Artifact[RecordsSummary]) -> pd.DataFrame:
    """Return the `file`, `line` and `cause` of every rejected row, and the `file_number` in the order of import.

    The rows of erased users come last and have only a cause, since their lines would locate them in the source files.

    Args:
        records: Records artifact.
    """
    merge_rejects = records.read_frame("rejects")
    frames = []
    for i, source in enumerate(list_sources(records)):
        rows = pd.concat([source.read_frame("rejects"), merge_rejects[merge_rejects["source"] == i]]).sort_values(
            "line"
        )
        names, line_offsets = map(np.array, zip(*source.summary["parts"], strict=True))
        part_index = line_offsets.searchsorted(rows["line"]) - 1
        file_name = names[part_index] if len(names) > 1 else source.summary["file"]
        cause = np.array(REJECT_CAUSE_LABELS)[rows["cause"]]
        line = rows["line"].to_numpy() - line_offsets[part_index]
        number = [f"{i + 1}.{part + 1}" for part in part_index] if len(names) > 1 else str(i + 1)
        frames.append(pd.DataFrame({"file": file_name, "line": line, "cause": cause, "file_number": number}))
    rejects = pd.concat(frames, ignore_index=True).astype(dict.fromkeys(["file", "cause", "file_number"], "str"))
    is_erased = rejects["cause"] == REJECT_CAUSE_LABELS[RejectCause.ERASED_USER]
    if not is_erased.any():
        return rejects
    return pd.concat(
        [rejects[~is_erased].astype({"line": "Int64"}), rejects.loc[is_erased, ["cause"]]], ignore_index=True
    )

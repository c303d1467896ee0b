"""The source step: one artifact per delivery, so that importing a later day does not parse earlier files again."""

import datetime as dt
import hashlib
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from trajcal.base import progress
from trajcal.base.errors import InputError
from trajcal.base.files import delete_directory, hash_json
from trajcal.ingest.record_parser import ErasedIds, parse_to_directory
from trajcal.ingest.staging import ROW_DTYPE, ShardSorter, StagedDelivery, assign_user_numbers
from trajcal.ingest.steps import SOURCE, SourceSummary
from trajcal.ingest.steps.inventory import EMPTY_USERS
from trajcal.ingest.steps.planning import ParseTask
from trajcal.ingest.times import convert_wall_zone, mark_second_occurrence
from trajcal.pipeline.shards import map_shards, process_pending_shards
from trajcal.study import Artifact, Study
from trajcal.study.shards import compute_shard_bounds, get_shard_name
from trajcal.study.tables import read_table, write_by_day


def run_parse_tasks(study: Study, tasks: Sequence[ParseTask], erased: ErasedIds | None) -> list[StagedDelivery]:
    """Parse each delivery into its own workspace directory, which a retry reuses after an interruption.

    Args:
        study: Study that provides the workspaces.
        tasks: Deliveries to parse.
        erased: Keyed hashes of the user ids whose rows are rejected, or None.
    """
    directories = [
        study.create_workspace(
            f"rows-{hash_json([task.delivery.hash_file_stats(), task.name, task.settings, study.timezone, erased])}"
        )
        for task in tasks
    ]
    stage_task = partial(_ensure_staged, tasks, directories, study.timezone, erased)
    if len(tasks) == 1:
        return [stage_task(0)]  # runs in this thread, so that it can report progress within the file
    return list(map_shards(stage_task, range(len(tasks)), "Reading files"))


def _ensure_staged(
    tasks: Sequence[ParseTask], directories: list[Path], zone: str, erased: ErasedIds | None, index: int
) -> StagedDelivery:
    task, staged = tasks[index], StagedDelivery(directories[index])
    if not staged.is_complete:
        with ThreadPoolExecutor(1) as pool:
            digest = pool.submit(task.delivery.compute_digest)
            summary = run_parse_task(task, staged.directory, zone, erased)
        staged.mark_complete(summary, task.settings | {"sha256": digest.result()})
    return staged


def run_parse_task(
    task: ParseTask, directory: Path, zone: str, erased: ErasedIds | None, max_rows: int | None = None
) -> dict[str, Any]:
    """Stage a delivery, and return the summary of its source.

    Args:
        task: Delivery and its parsing settings.
        directory: Existing output directory.
        zone: Time zone of the study.
        erased: Keyed hashes of the user ids whose rows are rejected, or None.
        max_rows: Stop after the batch that reaches this row count. None reads all rows.
    """
    counts = parse_to_directory(
        task.delivery,
        directory,
        zone=task.settings["file_timezone"] or zone,
        time_format=task.settings["time_format"],
        datum=task.settings["datum"],
        erased=erased,
        needs_positions=task.needs_positions,
        max_rows=max_rows,
    )
    now = dt.datetime.now(dt.UTC).isoformat()
    return counts | {
        "file": task.name,
        "bytes": task.delivery.size_bytes,
        "columns": task.delivery.get_column_labels(),
        "imported": task.replaces.summary["imported"] if task.replaces else now,
    }


class SourceStack:
    """An ordered list of sources and their users. The first source that contains a user assigns its number."""

    def __init__(
        self, study: Study, sources: Sequence[Artifact[SourceSummary]] = (), users: pa.Table = EMPTY_USERS
    ) -> None:
        self.sources = list(sources)
        self.users = users
        self._study = study

    def truncate_sources(self, count: int) -> list[Artifact[SourceSummary]]:
        """Truncate the list of sources, and return those that were removed.

        Args:
            count: Number of sources to retain.
        """
        removed = self.sources[count:]
        self.sources = self.sources[:count]
        return removed

    def drop_unreferenced_users(self) -> None:
        """Drop the users that no remaining source contains, so that trailing numbers can be reassigned."""
        user_numbers = [source.read_table("users", ["user"])["user"].to_numpy() for source in self.sources]
        referenced = np.concatenate([np.empty(0, np.int32), *user_numbers])
        users = self.users[: referenced.max(initial=-1) + 1]
        ids = pc.if_else(np.isin(users["user"].to_numpy(), referenced), users["user_id"], None)
        self.users = users.set_column(1, "user_id", ids)

    def add_staged(self, staged: StagedDelivery, origin: Any = None) -> None:
        """Sort staged rows, store them as a source and append it.

        Args:
            staged: Parsed delivery. Its directory is deleted afterwards.
            origin: Any input other than the file and its settings that the rows depend on; part of the artifact's id.
        """
        users = staged.users
        user_numbers = assign_user_numbers(users["user_id"], self.users)
        bounds = compute_shard_bounds(int(user_numbers.max(initial=0)) + 1)
        zone = self._study.timezone

        def write_tables(directory: Path) -> SourceSummary:
            if staged.rows_path.stat().st_size != users["records"].to_numpy().sum() * ROW_DTYPE.itemsize:
                raise InputError(f"An earlier import of {staged.summary['file']} was interrupted. Import it again.")
            sorter = ShardSorter(staged.rows_path, user_numbers, bounds, directory / ".partitions")
            sorter.directory.mkdir(exist_ok=True)
            starts = list(map_shards(sorter.partition_chunk, sorter.chunks, "Sorting by user"))
            store_shard = partial(_store_shard, directory, sorter, starts, zone)
            process_pending_shards(directory, store_shard, len(bounds) - 1, "Storing records")
            pq.write_table(
                users.add_column(0, "user", pa.array(user_numbers)).sort_by("user"), directory / "users.parquet"
            )
            for name in ("keys.parquet", "rejects.parquet"):
                shutil.copyfile(staged.directory / name, directory / name)
            return cast(SourceSummary, staged.summary)

        identity = [
            staged.summary["file"],
            staged.settings,
            zone,
            hashlib.sha256(user_numbers.data).hexdigest(),
            origin,
        ]
        self._append_source(
            SOURCE.build_artifact(
                self._study, write_tables, parents={}, settings=staged.settings, identity=identity, bounds=bounds
            )
        )
        delete_directory(staged.directory)

    def add_stored(self, source: Artifact[SourceSummary]) -> None:
        """Append a stored source, and sort it again if its user numbers have changed.

        Args:
            source: Source artifact.
        """
        users = source.read_table("users")
        if np.array_equal(assign_user_numbers(users["user_id"], self.users), users["user"].to_numpy()):
            self._append_source(source)
        else:
            self.add_staged(convert_to_staged(self._study, source), source.id)

    def _append_source(self, source: Artifact[SourceSummary]) -> None:
        self.sources.append(source)
        source_users = source.read_table("users", ["user", "user_id"]).cast(self.users.schema)
        self.users = pa.concat_tables([self.users, source_users.filter(pc.field("user") >= len(self.users))])


def _store_shard(directory: Path, sorter: ShardSorter, starts: list[np.ndarray], zone: str, shard: int) -> None:
    write_by_day(directory / get_shard_name("records", shard), sorter.sort_shard(starts, shard), zone)


def convert_to_staged(
    study: Study, source: Artifact[SourceSummary], previous_zone: str | None = None
) -> StagedDelivery:
    """Convert a stored source back to staged rows, without its original file.

    Args:
        study: Study that provides the workspace and the current time zone.
        source: Source artifact.
        previous_zone: If set, the wall-clock times in this zone are reinterpreted in the study's zone.
    """
    staged = StagedDelivery(study.create_workspace(f"rows-{hash_json([source.id, previous_zone, study.timezone])}"))
    users = source.read_table("users")
    summary: dict[str, Any] = dict(source.summary)
    if previous_zone:
        summary |= {"repeated_hour": 0, "skipped_hour": 0}
    repeated = [(np.empty(0, ROW_DTYPE), np.empty(0, np.int64))]
    record_counts = np.zeros(len(users), np.int64)
    paths = source.list_table_paths("records")
    with staged.rows_path.open("wb") as rows_file:
        for index, path in enumerate(paths):
            progress.report_progress(f"Reading {summary['file']} again", index / len(paths))
            rows = _to_staged_rows(read_table(path), users["user"].to_numpy())
            record_counts += np.bincount(rows["user"], minlength=len(users))
            if previous_zone:
                rows["time"], delay = convert_wall_zone(rows["time"], previous_zone, study.timezone)
                summary["repeated_hour"] += int((delay > 0).sum())
                summary["skipped_hour"] += int((delay < 0).sum())
                repeated.append((rows[delay > 0], delay[delay > 0]))
                rows = rows[delay <= 0]
            rows_file.write(rows.data)
        rows, delay = map(np.concatenate, zip(*repeated, strict=True))
        file_order = np.argsort(rows["line"])
        rows, delay = rows[file_order], delay[file_order]
        newest_first = summary["newest_first"]
        rows["time"] += delay * mark_second_occurrence(rows["user"], rows["time"], delay, newest_first=newest_first)
        rows_file.write(rows.data)
    pq.write_table(
        pa.table({"user_id": users["user_id"], "records": record_counts}), staged.directory / "users.parquet"
    )
    for name in ("keys.parquet", "rejects.parquet"):
        shutil.copyfile(source.get_path(name), staged.directory / name)
    staged.mark_complete(summary, source.settings)
    return staged


def _to_staged_rows(stored: pa.Table, user_numbers: np.ndarray) -> np.ndarray:
    """Convert stored records to staged rows, whose `user` indexes the source's sorted `user_numbers`."""
    rows = np.empty(len(stored), ROW_DTYPE)
    for name in stored.column_names:
        rows[name] = stored[name].to_numpy()
    rows["user"] = user_numbers.searchsorted(rows["user"])
    return rows

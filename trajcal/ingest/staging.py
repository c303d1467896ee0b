"""Staged deliveries, and their external sort by user and time in memory that is independent of the file size.

Users are numbered, each chunk of the staged file is grouped by shard, and each shard is sorted independently.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from trajcal.base.files import read_json, write_json
from trajcal.base.kernels import kernel
from trajcal.base.tracks import Tracks
from trajcal.ingest.merge import RejectCause
from trajcal.ingest.values import find_indices, normalize_ids

ROW_DTYPE = np.dtype([("user", "i4"), ("time", "i8"), ("key", "i4"), ("event", "i2"), ("line", "i8")])
_MIN_ROWS_PER_CHUNK = 500_000
_ROWS_PER_READ = 2_000  # a chunk contains at least about this many rows of each shard
_SAMPLE_ROWS = 100_000
_SAMPLE_RUNS = 2_000
_SCAN_BATCH_ROWS = 1_000_000


def assign_user_numbers(ids: pa.ChunkedArray, existing_users: pa.Table) -> np.ndarray:
    """Return the study-local number of each user id.

    Existing users keep their numbers. New users follow, ordered by a hash of their id.

    Args:
        ids: Normalised user ids.
        existing_users: The study's users, with `user_id` in order of user number.
    """
    numbers = find_indices(ids, existing_users["user_id"]).copy()
    if (numbers < 0).any():  # a migrated study can contain unnormalised ids, such as `7.0`
        normalized_ids = normalize_ids(existing_users["user_id"].combine_chunks().fill_null(""))
        numbers = np.where(numbers < 0, find_indices(ids, normalized_ids), numbers)
    new_indices = np.flatnonzero(numbers < 0)
    hashes = [
        hashlib.blake2b(user_id.encode(), digest_size=16).digest() for user_id in ids.take(new_indices).to_pylist()
    ]
    numbers[new_indices[np.argsort(np.array(hashes, "S16"))]] = len(existing_users) + np.arange(len(new_indices))
    return numbers


@dataclass(frozen=True)
class ShardSorter:
    """External sort of a staged file, with spill files in `directory`. Chunks, and then shards, can run in parallel."""

    rows_path: Path
    user_numbers: np.ndarray  # study-local number of each of the staged file's users
    bounds: list[int]
    directory: Path

    @property
    def rows_per_chunk(self) -> int:
        return max(_MIN_ROWS_PER_CHUNK, _ROWS_PER_READ * len(self.bounds))

    @property
    def chunks(self) -> range:
        return range(self.rows_path.stat().st_size // ROW_DTYPE.itemsize // self.rows_per_chunk + 1)

    def partition_chunk(self, chunk: int) -> np.ndarray:
        """Write one chunk's rows grouped by shard, with study-local user numbers.

        Args:
            chunk: Index of the chunk.

        Returns:
            The row offset of each shard in the spill file, followed by the row count.
        """
        rows = np.fromfile(
            self.rows_path, ROW_DTYPE, self.rows_per_chunk, offset=chunk * self.rows_per_chunk * ROW_DTYPE.itemsize
        )
        user = self.user_numbers[rows["user"]]
        rows["user"] = user
        grouped, starts = _sort_by_group(rows, user // np.int32(self.bounds[1]), len(self.bounds) - 1)
        grouped.tofile(self.directory / str(chunk))
        return starts

    def sort_shard(self, starts: list[np.ndarray], shard: int) -> pa.Table:
        """Return one shard's rows, sorted by user and time.

        Args:
            starts: Result of `partition_chunk` for each chunk.
            shard: Index of the shard.
        """
        buffers = []
        for chunk, chunk_starts in enumerate(starts):
            first_byte, stop_byte = chunk_starts[shard : shard + 2] * ROW_DTYPE.itemsize
            buffers.append(
                np.fromfile(self.directory / str(chunk), np.uint8, stop_byte - first_byte, offset=first_byte)
            )
        rows = np.concatenate(buffers).view(ROW_DTYPE)
        first, stop = self.bounds[shard : shard + 2]
        rows, user_starts = _sort_by_group(rows, rows["user"] - np.int32(first), stop - first)
        _sort_by_time(rows, user_starts)
        return Tracks({name: np.ascontiguousarray(rows[name]) for name in ROW_DTYPE.names or ()}).to_table()


@kernel
def _sort_by_group(rows: np.ndarray, group: np.ndarray, group_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows in a stable counting sort by `group`, and the offset of each group."""
    starts = np.zeros(
        group_count + 2, np.int64
    )  # counts are offset by two, because the scatter pass shifts them by one
    result = np.empty_like(rows)
    for g in group:
        starts[g + 2] += 1
    for g in range(group_count):
        starts[g + 2] += starts[g + 1]
    for i in range(len(rows)):
        result[starts[group[i] + 1]] = rows[i]
        starts[group[i] + 1] += 1
    return result, starts[:-1]


def _sort_by_time(rows: np.ndarray, starts: np.ndarray) -> None:
    """Sort each user's rows by time, in place. Most files are time-ordered, so only unsorted users are processed."""
    backward_steps = np.flatnonzero((np.diff(rows["time"]) < 0) & (np.diff(rows["user"]) == 0))
    for user in np.unique(starts.searchsorted(backward_steps, "right") - 1):
        user_rows = rows[starts[user] : starts[user + 1]]
        user_rows[:] = user_rows.take(user_rows["time"].argsort())


@dataclass(frozen=True)
class StagedDelivery:
    """A delivery that `parse_to_directory` has parsed into `directory`, and that is not yet sorted or stored."""

    directory: Path

    @property
    def rows_path(self) -> Path:
        return self.directory / "rows"

    @property
    def is_complete(self) -> bool:
        return (self.directory / "staged.json").exists()

    def mark_complete(self, summary: dict[str, Any], settings: dict[str, Any]) -> None:
        """Write the metadata file that marks the staging as complete.

        Args:
            summary: Summary of the future source.
            settings: Settings of the future source.
        """
        write_json(self.directory / "staged.json", {"summary": summary, "settings": settings})

    @cached_property
    def summary(self) -> dict[str, Any]:
        return read_json(self.directory / "staged.json")["summary"]

    @cached_property
    def settings(self) -> dict[str, Any]:
        return read_json(self.directory / "staged.json")["settings"]

    @property
    def users(self) -> pa.Table:
        return pq.read_table(self.directory / "users.parquet")

    @property
    def keys(self) -> pd.DataFrame:
        return pd.read_parquet(self.directory / "keys.parquet")

    @property
    def unreadable_count(self) -> int:
        return int(
            (pq.read_table(self.directory / "rejects.parquet")["cause"].to_numpy() != RejectCause.ERASED_USER).sum()
        )

    def sample_rows(self) -> np.ndarray:
        """Return at most 100,000 rows of `ROW_DTYPE`, as short runs spaced evenly over the file."""
        row_count = self.rows_path.stat().st_size // ROW_DTYPE.itemsize
        if row_count <= _SAMPLE_ROWS:
            return np.fromfile(self.rows_path, ROW_DTYPE)
        run_length = _SAMPLE_ROWS // _SAMPLE_RUNS
        with self.rows_path.open("rb") as file:
            runs = []
            for start in np.linspace(0, row_count - run_length, _SAMPLE_RUNS).astype(np.int64):
                file.seek(int(start) * ROW_DTYPE.itemsize)
                runs.append(file.read(run_length * ROW_DTYPE.itemsize))
        return np.frombuffer(b"".join(runs), ROW_DTYPE)

    def read_user_rows(self, user_mask: np.ndarray) -> np.ndarray:
        """Return the rows of the selected users.

        Args:
            user_mask: Boolean mask over the rows of `users`.
        """
        batches = [np.empty(0, ROW_DTYPE)]
        with self.rows_path.open("rb") as file:
            while len(rows := np.fromfile(file, ROW_DTYPE, _SCAN_BATCH_ROWS)):
                batches.append(rows[user_mask[rows["user"]]])
        return np.concatenate(batches)

"""Columnar storage of many users' time-ordered rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import Self

import numpy as np
import pyarrow as pa

_ROWS_PER_BATCH = 400_000


def mark_run_starts(*keys: np.ndarray) -> np.ndarray:
    """Return a boolean mask of the first row and of each row whose keys differ from the previous row's.

    Args:
        *keys: Arrays of shape (n,).
    """
    starts = np.zeros(len(keys[0]), dtype=bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate the integer ranges `[start, start + length)`.

    Args:
        starts: First value of each range, shape (n,).
        lengths: Length of each range, shape (n,).
    """
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


class Tracks:
    """Columns of equal length, sorted by `user` and then by `time` (UTC microseconds)."""

    def __init__(self, columns: Mapping[str, np.ndarray]) -> None:
        self.columns = dict(columns)

    @classmethod
    def from_table(cls, table: pa.Table) -> Self:
        """Create tracks from an Arrow table.

        Args:
            table: Rows sorted by user and time.
        """
        return cls({name: table[name].to_numpy() for name in table.column_names})

    @classmethod
    def concatenate_parts(cls, parts: Sequence[Self]) -> Self:
        """Concatenate tracks in the given order, as for consecutive shards.

        Args:
            parts: At least one `Tracks`, all with the same columns.
        """
        return cls({name: np.concatenate([part[name] for part in parts]) for name in parts[0].columns})

    @classmethod
    def merge_parts(cls, parts: Sequence[Self]) -> Self:
        """Merge tracks by a stable sort on `user`, so each user's rows follow the order of `parts`.

        Args:
            parts: At least one `Tracks`, all with the same columns. They may share users.
        """
        if len(parts) == 1:
            return parts[0]
        lengths = np.concatenate([part.lengths for part in parts])  # Rows of each user in each part.
        order = np.argsort(np.concatenate([part.users for part in parts]), kind="stable")
        starts = np.empty_like(lengths)
        starts[order] = np.cumsum(lengths[order]) - lengths[order]
        merged = {name: np.empty(lengths.sum(), column.dtype) for name, column in parts[0].columns.items()}
        first_run = 0
        for part in parts:
            rows = concatenate_ranges(starts[first_run : first_run + len(part.users)], part.lengths)
            first_run += len(part.users)
            for name, column in merged.items():
                column[rows] = part[name]
        return cls(merged)

    def to_table(self) -> pa.Table:
        """Convert to an Arrow table. Columns without nulls are declared non-nullable, which cuts Parquet I/O by a
        third.
        """
        table = pa.table(self.columns)
        fields = [field.with_nullable(table[field.name].null_count > 0) for field in table.schema]
        return pa.table(table.columns, schema=pa.schema(fields))

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def __len__(self) -> int:
        return len(self["user"])

    @cached_property
    def offsets(self) -> np.ndarray:
        """Row offsets, shape (users + 1,): the rows of the `i`-th user are `offsets[i]:offsets[i + 1]`."""
        return np.append(np.flatnonzero(mark_run_starts(self["user"])), len(self))

    @property
    def users(self) -> np.ndarray:
        return self["user"][self.offsets[:-1]]

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @cached_property
    def user_index(self) -> np.ndarray:
        """For each row, the index of its user in `users`."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def sum_by_user(self, values: np.ndarray) -> np.ndarray:
        """Sum row values by user, in the order of `users`.

        Args:
            values: Array of shape (rows, ...).
        """
        return np.add.reduceat(values, self.offsets[:-1], axis=0, dtype=np.result_type(values, np.int64))

    def take(self, rows: np.ndarray | slice) -> "Tracks":
        """Return a subset of the rows.

        Args:
            rows: Row indices, boolean mask or slice.
        """
        return Tracks({name: column[rows] for name, column in self.columns.items()})

    def slice_users(self, first_user: int, stop_user: int) -> "Tracks":
        """Return the rows of a range of user numbers.

        Args:
            first_user: First user number, inclusive.
            stop_user: Last user number, exclusive.
        """
        return self.take(slice(*self["user"].searchsorted([first_user, stop_user])))

    def select_users(self, users: np.ndarray) -> "Tracks":
        """Return the rows of the given users.

        Args:
            users: User numbers to keep.
        """
        return self.take(np.repeat(np.isin(self.users, users), self.lengths))

    def drop_users(self, users: np.ndarray) -> "Tracks":
        """Return the rows of all but the given users.

        Args:
            users: User numbers to drop.
        """
        return self.select_users(np.setdiff1d(self.users, users))

    def select(self, names: Iterable[str]) -> "Tracks":
        """Return a subset of the columns.

        Args:
            names: Names of the columns to keep.
        """
        return Tracks({name: self[name] for name in names})

    def assign(self, **columns: np.ndarray) -> "Tracks":
        """Return tracks with columns added or replaced.

        Args:
            **columns: Arrays of shape (rows, ...), by column name.
        """
        return Tracks(self.columns | columns)


def iter_user_batches(parts: Sequence[Tracks]) -> Iterator[list[Tracks]]:
    """Split tracks into batches of about 400,000 rows without splitting a user.

    The allocator reuses arrays of this size, whereas larger ones are memory-mapped anew by each operation.

    Args:
        parts: Tracks that may share users.

    Yields:
        For one range of users, the rows of each part.
    """
    users = np.concatenate([part.users for part in parts])
    cumulative_rows = np.cumsum(np.bincount(users, np.concatenate([part.lengths for part in parts])))
    last_users = np.unique(
        cumulative_rows.searchsorted(np.arange(_ROWS_PER_BATCH, sum(map(len, parts)), _ROWS_PER_BATCH))
    )
    last_users = last_users[last_users < users.max(initial=0)]  # Last user of every batch except the final one.
    bounds = [[0, *part.offsets[part.users.searchsorted(last_users, "right")], len(part)] for part in parts]
    for batch in range(len(last_users) + 1):
        yield [
            part.take(slice(part_bounds[batch], part_bounds[batch + 1]))
            for part, part_bounds in zip(parts, bounds, strict=True)
        ]


def align_batches(batches: Iterable[Tracks], other_tracks: Sequence[Tracks]) -> Iterator[list[Tracks]]:
    """Pair each batch with the rows of other tracks up to its last user. The final batch takes all remaining rows.

    Args:
        batches: Tracks of ascending, disjoint ranges of users.
        other_tracks: Tracks to slice by the same ranges.

    Yields:
        The batch, followed by one slice of each of `other_tracks`.
    """
    first_user = 0
    for batch, next_batch in pairwise(chain(batches, [None])):
        assert batch is not None
        stop_user = (
            int(batch["user"].max(initial=first_user - 1)) + 1 if next_batch is not None else np.iinfo(np.int32).max
        )
        yield [batch, *(rows.slice_users(first_user, stop_user) for rows in other_tracks)]
        first_user = stop_user

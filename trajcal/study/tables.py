"""Parquet storage of a study's tables.

A table is one Parquet file, one file per shard, or one file per shard and local day:

    users.parquet        stays/00003.parquet        records/00003/2024-03-04.parquet
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trajcal.base.files import make_damage_error, write_atomically
from trajcal.base.tracks import Tracks

_ROWS_PER_GROUP = 65_536
_ROWS_PER_READ = 400_000
_DELTA_ENCODED_COLUMNS = ("user", "time", "line")  # Delta encoding is smaller and faster than compression for these.
_MICROSECONDS_PER_DAY = 86_400_000_000


def write_table(path: Path, table: pa.Table) -> None:
    """Write a table to one Parquet file atomically.

    Args:
        path: Output file.
        table: Rows to write.
    """
    with open_table_writer(path, table.schema) as write:
        write(table)


@contextmanager
def open_table_writer(path: Path, schema: pa.Schema) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends rows to a Parquet file, which appears atomically on success.

    Args:
        path: Output file.
        schema: Schema of the rows. Only the first column gets statistics, for selecting row groups.
    """
    delta_columns = [
        field.name for field in schema if field.name in _DELTA_ENCODED_COLUMNS and pa.types.is_integer(field.type)
    ]
    options = {
        "compression": {name: "none" if name in delta_columns else "lz4" for name in schema.names},
        "column_encoding": dict.fromkeys(delta_columns, "DELTA_BINARY_PACKED"),
        "use_dictionary": False,
        "write_statistics": schema.names[:1],
        "write_page_checksum": True,
    }
    with write_atomically(path) as temporary_path, pq.ParquetWriter(temporary_path, schema, **options) as writer:
        yield partial(writer.write_table, row_group_size=_ROWS_PER_GROUP)


def write_by_day(directory: Path, table: pa.Table, timezone: str) -> None:
    """Write one shard as one file per local day. An empty shard gets one empty file, which preserves the schema.

    Args:
        directory: The shard's directory.
        table: Rows sorted by `user` and `time` (UTC microseconds).
        timezone: IANA time zone that defines the days.
    """
    from trajcal.base.clock import to_date, to_wall_time

    directory.mkdir(parents=True, exist_ok=True)
    if not len(table):
        write_table(directory / "none.parquet", table)
        return
    day = to_wall_time(table["time"].to_numpy(), timezone) // _MICROSECONDS_PER_DAY
    first_day = day.min()
    rows_per_day = np.bincount(day - first_day)
    table = table.take(compute_stable_order(day - first_day))
    start = 0
    for offset in np.flatnonzero(rows_per_day):
        path = directory / f"{to_date(first_day + offset)}.parquet"
        write_table(path, table.slice(start, rows_per_day[offset]))
        start += rows_per_day[offset]


def compute_stable_order(keys: np.ndarray) -> np.ndarray:
    """Return the stable argsort of non-negative integers. NumPy radix-sorts keys that fit 16 bits in linear time.

    Args:
        keys: Non-negative integers, shape (n,).
    """
    fits_uint16 = keys.max(initial=0) <= np.iinfo(np.uint16).max
    return np.argsort(keys.astype(np.uint16) if fits_uint16 else keys, kind="stable")


@contextmanager
def _open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            yield file
    except PermissionError:
        raise
    except (OSError, pa.ArrowInvalid) as error:
        raise make_damage_error(path) from error


def read_table(path: Path, columns: list[str] | None = None) -> pa.Table:
    """Read a Parquet file and verify its page checksums. A missing or corrupt file raises `StudyError`.

    Text columns have the type `string`, whichever library wrote them.

    Args:
        path: File to read.
        columns: Columns to read; all by default.
    """
    with _open_parquet(path) as file:
        table = file.read(columns)
    # pandas writes text as `large_string`, which Arrow does not concatenate or join with `string`.
    fields = [field.with_type(pa.string()) if field.type == pa.large_string() else field for field in table.schema]
    schema = pa.schema(fields, table.schema.metadata)
    return table if schema == table.schema else table.cast(schema)


def read_tables(paths: list[Path], columns: list[str] | None = None) -> pa.Table:
    """Read and concatenate Parquet files. Columns that a file lacks are filled with nulls.

    Args:
        paths: Files to read, in order.
        columns: Columns to read; all by default.
    """
    return pa.concat_tables((read_table(path, columns) for path in paths), promote_options="default")


def read_tracks(path: Path, columns: list[str] | None = None) -> Tracks:
    """Read a Parquet file as tracks.

    Args:
        path: File sorted by user and time.
        columns: Columns to read; all by default.
    """
    return Tracks.from_table(read_table(path, columns))


def read_batches(path: Path, columns: list[str] | None = None) -> Iterator[Tracks]:
    """Read a file in batches of about 400,000 rows without splitting a user. At least one batch is yielded.

    Args:
        path: File sorted by user and time.
        columns: Columns to read, including `user`; all by default.
    """
    with _open_parquet(path) as file:
        remaining_rows = file.metadata.num_rows
        buffer = Tracks.from_table(file.read_row_groups([], columns))
        for batch in file.iter_batches(_ROWS_PER_READ, columns=columns):
            buffer = Tracks.concatenate_parts([buffer, Tracks.from_table(batch)])
            remaining_rows -= len(batch)
            if remaining_rows and (last_user_start := buffer["user"].searchsorted(buffer["user"][-1])):
                yield buffer.take(slice(last_user_start))
                buffer = buffer.take(slice(last_user_start, None))
        yield buffer


def read_user_tracks(paths: list[Path], first_user: int, stop_user: int) -> Tracks:
    """Read a range of users from several files, sorted by user and time.

    Args:
        paths: Files in order of shard and day.
        first_user: First user number, inclusive.
        stop_user: Last user number, exclusive.
    """
    return Tracks.merge_parts([Tracks.from_table(read_user_range(path, first_user, stop_user)) for path in paths])


def read_user_range(path: Path, first_user: int, stop_user: int) -> pa.Table:
    """Read a range of users from one file, skipping the row groups outside that range.

    Args:
        path: File whose first column is the sorted `user`.
        first_user: First user number, inclusive.
        stop_user: Last user number, exclusive.
    """
    with _open_parquet(path) as file:
        groups = []
        for group in range(file.num_row_groups):
            statistics = file.metadata.row_group(group).column(0).statistics
            if statistics and statistics.max >= first_user and statistics.min < stop_user:
                groups.append(group)
        table = file.read_row_groups(groups)
    start, end = table["user"].to_numpy().searchsorted([first_user, stop_user])
    return table[start:end]

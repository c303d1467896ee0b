"""Parallel execution of a pure function over the shards of users, in threads or on a cluster."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from trajcal.base import progress
from trajcal.pipeline.cluster import is_on_cluster, submit_shards
from trajcal.study.shards import get_shard_name
from trajcal.study.tables import read_table, write_table

if TYPE_CHECKING:
    import pandas as pd


def get_thread_count() -> int:
    """Return the number of worker threads: `TRAJCAL_THREADS`, or the number of cores up to 8."""
    return int(os.environ.get("TRAJCAL_THREADS") or min(os.cpu_count() or 1, 8))


def map_shards[Result](function: Callable[[int], Result], shards: Sequence[int], stage: str) -> Iterator[Result]:
    """Yield `function(shard)` for each shard, in order, and report progress.

    Args:
        function: A pure function of a shard index. It must be picklable to run on a cluster.
        shards: The shard indices.
        stage: The label of the progress reports.
    """
    progress.report_progress(stage)
    pool = ThreadPoolExecutor(get_thread_count())
    if is_on_cluster():
        futures = deque(submit_shards(function, shards))
    else:
        futures = deque(pool.submit(function, shard) for shard in shards)
    try:
        for index in range(len(shards)):
            yield futures.popleft().result()
            progress.report_progress(stage, (index + 1) / len(shards))
    finally:
        for future in futures:
            future.cancel()
        pool.shutdown()


def write_shards(
    directory: Path, function: Callable[[int], Mapping[str, pa.Table]], shard_count: int, stage: str
) -> None:
    """Write the tables that a function computes for each shard, one Parquet file per table and shard.

    Args:
        directory: The directory of the artifact being built.
        function: Returns a shard's tables by name. A name that starts with a dot marks a temporary table.
        shard_count: The number of shards.
        stage: The label of the progress reports.
    """
    process_pending_shards(directory, partial(_write_shard, directory, function), shard_count, stage)


def process_pending_shards(directory: Path, process_shard: Callable[[int], None], shard_count: int, stage: str) -> None:
    """Process each shard that an interrupted attempt in the same directory has not completed.

    Args:
        directory: The directory of the artifact being built, which holds a marker file per completed shard.
        process_shard: Called with a shard index.
        shard_count: The number of shards.
        stage: The label of the progress reports.
    """
    pending_shards = [shard for shard in range(shard_count) if not _get_marker_path(directory, shard).exists()]
    for _ in map_shards(partial(_process_and_mark_shard, directory, process_shard), pending_shards, stage):
        pass


def _get_marker_path(directory: Path, shard: int) -> Path:
    return directory / f".done-{shard}"


def _process_and_mark_shard(directory: Path, process_shard: Callable[[int], None], shard: int) -> None:
    process_shard(shard)
    _get_marker_path(directory, shard).touch()


def _write_shard(directory: Path, function: Callable[[int], Mapping[str, pa.Table]], shard: int) -> None:
    for name, table in function(shard).items():
        (directory / name).mkdir(exist_ok=True)
        write_table(directory / f"{get_shard_name(name, shard)}.parquet", table)


def stack_tables(batches: Iterable[Mapping[str, pa.Table]]) -> dict[str, pa.Table]:
    """Concatenate the tables of a shard's batches of users.

    Args:
        batches: The tables of each batch by name. There must be at least one batch.
    """
    tables_by_batch = list(batches)
    return {
        name: pa.concat_tables((tables[name] for tables in tables_by_batch), promote_options="permissive")
        for name in tables_by_batch[0]
    }


def read_shard_outputs(directory: Path, name: str) -> pa.Table:
    """Read a small table that `write_shards` has written, over all shards.

    Args:
        directory: The directory of the artifact being built.
        name: The table's name, with the leading dot of a temporary table.
    """
    shards = [read_table(path) for path in sorted((directory / name).glob("[0-9]*.parquet"))]
    return pa.concat_tables(shards, promote_options="permissive")  # NumPy's sums over an empty shard are integers


def sum_shard_outputs(directory: Path, table: str, keys: list[str]) -> pd.DataFrame:
    """Sum a temporary table over all shards.

    Args:
        directory: The directory of the artifact being built.
        table: The table's name, without its leading dot.
        keys: The columns to group by.
    """
    return read_shard_outputs(directory, f".{table}").to_pandas().groupby(keys, as_index=False).sum()

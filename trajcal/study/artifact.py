"""An immutable result in a study. Arrow is imported lazily, because many commands read no table."""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from trajcal.base.errors import StudyError
from trajcal.base.files import make_damage_error, read_json
from trajcal.study.shards import get_shard_name

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

    from trajcal.base.tracks import Tracks

METADATA_FILE = "artifact.json"
METADATA_BACKUP_FILE = "artifact.backup.json"
ARTIFACT_ID_PATTERN = re.compile(r"[a-z]+-[0-9a-f]{16}")


@dataclass(frozen=True)
class Artifact[Summary = Any]:
    """A directory of tables, with metadata that holds its settings, parent artifacts and summary."""

    directory: Path
    metadata: dict[str, Any] = field(compare=False, repr=False)

    @classmethod
    def from_id(cls, artifacts_directory: Path, artifact_id: str) -> Self:
        """Load an artifact's metadata, or raise `StudyError` if it does not exist.

        Args:
            artifacts_directory: The study's `artifacts` directory.
            artifact_id: Id of the form `KIND-HASH`.
        """
        if not ARTIFACT_ID_PATTERN.fullmatch(artifact_id) or not (artifacts_directory / artifact_id).is_dir():
            raise StudyError(f"The study has no result called {artifact_id!r}.")
        return cls(artifacts_directory / artifact_id, read_json(artifacts_directory / artifact_id / METADATA_FILE))

    @property
    def id(self) -> str:
        return self.directory.name

    @property
    def kind(self) -> str:
        """The kind of the step that produced this artifact."""
        return self.id.partition("-")[0]

    @property
    def revision(self) -> int:
        """The revision of that step's method."""
        return self.metadata["revision"]

    @property
    def settings(self) -> dict[str, Any]:
        return self.metadata["settings"]

    @property
    def summary(self) -> Summary:
        """Counts and figures, as `--json` prints them."""
        return self.metadata["summary"]

    @property
    def parents(self) -> dict[str, str | None]:
        """The id of each input, by role."""
        return self.metadata["parents"]

    @property
    def shard_bounds(self) -> list[int]:
        """Shard `i` holds the user numbers from `shard_bounds[i]` up to, but excluding, `shard_bounds[i + 1]`."""
        return self.metadata["bounds"]

    @property
    def shard_count(self) -> int:
        return len(self.shard_bounds) - 1

    @property
    def size_bytes(self) -> int:
        """The total size of the artifact's files."""
        return sum(self.metadata["files"].values())

    def load_parent(self, role: str) -> Artifact[Any]:
        """Load one of the artifact's inputs.

        Args:
            role: Key in `parents`.
        """
        return Artifact.from_id(self.directory.parent, str(self.parents[role]))

    def has_table(self, table: str) -> bool:
        """Return whether the artifact stores a table.

        Args:
            table: Table name.
        """
        return any(name == f"{table}.parquet" or name.startswith(f"{table}/") for name in self.metadata["files"])

    def get_path(self, name: str) -> Path:
        """Return the path of a file, or raise `StudyError` if it is missing or its size differs from the metadata.

        Args:
            name: File name relative to the artifact's directory.
        """
        if not self._is_intact(name):
            raise make_damage_error(self.directory / name)
        return self.directory / name

    def list_broken_files(self) -> list[str]:
        """List the files that are missing or whose size differs from the metadata. Checksums are not verified."""
        return [name for name in self.metadata["files"] if not self._is_intact(name)]

    def _is_intact(self, name: str) -> bool:
        path = self.directory / name
        return path.is_file() and path.stat().st_size == self.metadata["files"].get(name)

    def list_table_paths(self, table: str) -> list[Path]:
        """List a table's files, by shard and day.

        Args:
            table: Table name.
        """
        if f"{table}.parquet" in self.metadata["files"]:
            return [self.get_path(f"{table}.parquet")]
        return [path for shard in range(self.shard_count) for path in self._list_shard_paths(table, shard)]

    def read_table(self, table: str, columns: list[str] | None = None) -> pa.Table:
        """Read all rows of a table as an Arrow table.

        Args:
            table: Table name.
            columns: Columns to read; all by default.
        """
        from trajcal.study.tables import read_tables

        paths = self.list_table_paths(table)
        if not paths:
            raise StudyError(f"The result {self.id} has no table {table!r}.")
        return read_tables(paths, columns)

    def read_frame(self, table: str, columns: list[str] | None = None) -> pd.DataFrame:
        """Read all rows of a table as a DataFrame.

        Args:
            table: Table name.
            columns: Columns to read; all by default.
        """
        return self.read_table(table, columns).to_pandas()

    def read_tracks(self, table: str, shard: int, columns: list[str] | None = None) -> Tracks:
        """Read one shard of a table that has one file per shard.

        Args:
            table: Table name.
            shard: Shard index.
            columns: Columns to read; all by default.
        """
        from trajcal.study.tables import read_tracks

        return read_tracks(self.get_path(f"{get_shard_name(table, shard)}.parquet"), columns)

    def iter_batches(self, table: str, shard: int, columns: list[str] | None = None) -> Iterator[Tracks]:
        """Read one shard in batches of complete users, so that memory does not grow with the number of days.

        Args:
            table: Name of a table that has one file per shard.
            shard: Shard index.
            columns: Columns to read; all by default.
        """
        from trajcal.study.tables import read_batches

        return read_batches(self.get_path(f"{get_shard_name(table, shard)}.parquet"), columns)

    def read_user_tracks(self, table: str, first_user: int, stop_user: int | None = None, since: str = "") -> Tracks:
        """Read the rows of one user or a range of users, sorted by user and time.

        Args:
            table: Name of a sharded table.
            first_user: First user number, inclusive.
            stop_user: Last user number, exclusive; by default `first_user + 1`.
            since: ISO date. For a table stored by day, earlier days are skipped.
        """
        from trajcal.study.tables import read_user_tracks

        stop_user = first_user + 1 if stop_user is None else stop_user
        inner_bounds = self.shard_bounds[1:-1]
        shards = range(bisect.bisect_right(inner_bounds, first_user), bisect.bisect_left(inner_bounds, stop_user) + 1)
        paths = [path for shard in shards for path in self._list_shard_paths(table, shard) if path.stem >= since]
        if not paths:
            return read_user_tracks(self.list_table_paths(table)[:1], 0, 0)  # Empty, but with the table's columns.
        return read_user_tracks(paths, first_user, stop_user)

    def _list_shard_paths(self, table: str, shard: int) -> list[Path]:
        """List a shard's single file, or its daily files in date order."""
        name = get_shard_name(table, shard)
        if f"{name}.parquet" in self.metadata["files"]:
            return [self.get_path(f"{name}.parquet")]
        return [self.get_path(day_file) for day_file in self._day_files.get(name, [])]

    @cached_property
    def _day_files(self) -> dict[str, list[str]]:
        by_shard = defaultdict(list)
        for name in sorted(self.metadata["files"]):
            if name.count("/") == 2:
                by_shard[name.rpartition("/")[0]].append(name)
        return dict(by_shard)

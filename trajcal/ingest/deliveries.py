"""Discovery of the tables of records under the import's paths: their grouping into sources, and their time formats."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import pyarrow as pa

from trajcal.base import progress
from trajcal.base.errors import InputError
from trajcal.base.files import hash_file, hash_json
from trajcal.ingest.columns import (
    FILE_NAME_COLUMN,
    ColumnRoles,
    RecordFormat,
    TableRoles,
    format_column_label,
    has_time_header,
    is_named_after_user,
    list_assigned_columns,
    resolve_record_roles,
)
from trajcal.ingest.containers import TablePart, is_plain_file, is_system_file, list_parts
from trajcal.ingest.table import InputTable, open_part, open_parts
from trajcal.ingest.time_columns import get_time_values
from trajcal.ingest.times import detect_time_format
from trajcal.ingest.tower_files import RecordKey
from trajcal.ingest.values import join_ids

_LATER_TABLE_SAMPLE_ROWS = 50


@dataclass(frozen=True)
class Delivery:
    """The input of one source: a file, an archive, one partition of a dataset, or a directory of per-user files."""

    name: str
    tables: list[TableRoles]

    @property
    def paths(self) -> list[Path]:
        return sorted({table.path for table, _ in self.tables})

    @property
    def first_table(self) -> InputTable:
        table, _ = self.tables[0]
        return table

    @property
    def roles(self) -> ColumnRoles:
        _, roles = self.tables[0]
        return roles

    @property
    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    def hash_file_stats(self) -> str:
        """Return a digest of the files' paths, sizes and modification times, without reading them."""
        return hash_json([[path.absolute(), path.stat().st_size, path.stat().st_mtime_ns] for path in self.paths])

    def compute_digest(self) -> str:
        """Return a digest of the files' content. File names are included only if they are user ids."""
        if not self.roles["user"]:
            return hash_json([[path.name, hash_file(path)] for path in self.paths])
        digests = [hash_file(path) for path in self.paths]
        return digests[0] if len(digests) == 1 else hash_json(digests)

    def get_column_labels(self) -> dict[str, str]:
        """Return the display label of each role's columns."""
        return {
            role: format_column_label(self.first_table, columns) or FILE_NAME_COLUMN
            for role, columns in self.roles.items()
        }


def find_deliveries(paths: Sequence[Path], record_format: RecordFormat) -> tuple[list[Delivery], list[str]]:
    """Find the tables of records under the paths, and group them into deliveries.

    Args:
        paths: Files, archives and directories.
        record_format: Parsing options.

    Returns:
        The deliveries, and the names of the files and sheets that contain no records.
    """
    deliveries: dict[Path, Delivery] = {}
    skipped: list[str] = []
    seen = set()  # a glob pattern can match both a directory and its files
    for path, parts, non_tables in _iter_path_parts(paths, record_format):
        tables, empty = _open_record_parts(parts, path, record_format)
        record_tables, non_record_names = _filter_record_tables(tables, record_format)
        skipped += non_tables + empty + non_record_names
        for table, roles in record_tables:
            if (location := (table.path.absolute(), table.part.member, table.part.content)) in seen:
                continue
            seen.add(location)
            key, name = locate_source(table, path, per_user=not roles["user"])
            members = deliveries.setdefault(key, Delivery(name, [])).tables
            if not roles["user"]:
                table = replace(table, part=replace(table.part, name=f"{name}, file {len(members) + 1}"))
            if members:
                table = replace(table, sample=table.sample[:_LATER_TABLE_SAMPLE_ROWS])
            members.append((table, roles))
    return list(deliveries.values()), skipped


def _iter_path_parts(
    paths: Sequence[Path], record_format: RecordFormat
) -> Iterator[tuple[Path, list[TablePart], list[str]]]:
    """Yield each path with its parts and its non-table files. Per-user files are grouped by directory."""
    paths = [path for path in paths if path.suffix or not is_system_file(path.name) or len(paths) == 1]
    plain_parts = [TablePart(path, path.name) for path in paths if is_plain_file(path)]
    if len(plain_parts) == len(paths) > 1 and _is_per_user_layout(plain_parts, record_format):
        for directory in dict.fromkeys(part.path.parent for part in plain_parts):
            yield directory, [part for part in plain_parts if part.path.parent == directory], []
        return
    for index, path in enumerate(paths):
        progress.report_progress("Opening files", index / len(paths))
        yield path, *list_parts(path)


def _open_record_parts(
    parts: list[TablePart], path: Path, record_format: RecordFormat
) -> tuple[list[InputTable], list[str]]:
    """Return the tables, those with a time header first, and the empty parts. Per-user file names are replaced."""
    if len(parts) > 1 and _is_per_user_layout(parts, record_format):
        parts = [replace(part, name=f"{path.name}, file {i}") for i, part in enumerate(parts, start=1)]
    tables, empty = open_parts(parts, record_format.encoding)
    if not tables:
        raise InputError(f"{path.name} holds no table with rows of data.")
    return sorted(tables, key=lambda table: not has_time_header(table)), empty


def find_first_record_table(path: Path, record_format: RecordFormat) -> InputTable:
    """Return a representative table of records under a path, without opening the later ones.

    Args:
        path: File, archive or directory.
        record_format: Parsing options.
    """
    parts, _ = list_parts(path)
    if table := _find_first_timed_table(parts, record_format):
        return table
    tables, _ = _open_record_parts(parts, path, record_format)
    return tables[0]


def _find_first_timed_table(parts: list[TablePart], record_format: RecordFormat) -> InputTable | None:
    for part in parts:
        with suppress(InputError):
            table = open_part(part, record_format.encoding)
            if has_time_header(table) or (not table.has_header and part.content is None):
                return table
    return None


def _is_per_user_layout(parts: list[TablePart], record_format: RecordFormat) -> bool:
    table = _find_first_timed_table(parts, record_format)
    return (
        is_named_after_user(table, record_format.get_overrides(table))
        if table
        else record_format.columns.get("user") == FILE_NAME_COLUMN
    )


def _filter_record_tables(tables: list[InputTable], record_format: RecordFormat) -> tuple[list[TableRoles], list[str]]:
    """Return the tables of records and the names of the others. Raise if a likely record table has invalid roles."""
    record_tables: list[TableRoles] = []
    failures: list[tuple[InputTable, InputError]] = []
    for table in tables:
        try:
            record_tables.append(
                (table, _get_previous_roles(table, record_tables) or resolve_record_roles(table, record_format))
            )
        except InputError as role_error:
            failures.append((table, role_error))
    widths = {len(table.names) for table, _ in record_tables}
    for table, error in failures:
        has_record_layout = not table.has_header and len(table.names) in widths and table.part.content is None
        if not record_tables or has_record_layout or (has_time_header(table) and len(table.names) > 2):
            raise error
    return record_tables, [table.name for table, _ in failures]


def _get_previous_roles(table: InputTable, previous_tables: list[TableRoles]) -> ColumnRoles | None:
    """Return the previous table's roles if the headers are equal. A directory can contain thousands of tables."""
    if not (previous_tables and table.has_header):
        return None
    previous_table, roles = previous_tables[-1]
    return roles if table.names == previous_table.names else None


def locate_source(table: InputTable, input_path: Path, *, per_user: bool = False) -> tuple[Path, str]:
    """Return the file or directory that identifies a table's source, and the source's display name.

    Args:
        table: Table found under `input_path`.
        input_path: Path that was passed to the import.
        per_user: Whether the table's file name is a user id; its directory is then the source.
    """
    path = table.path.absolute()
    is_standalone_file = table.part.member is None and table.part.content is None
    is_partition = input_path.is_dir() and ("=" in path.parent.name or path.name.startswith("part-"))
    if is_standalone_file and (is_partition or per_user):
        path = path.parent
    if not input_path.is_dir():
        return path, path.resolve().name
    return path, str(PurePosixPath(input_path.resolve().name, path.relative_to(input_path.absolute()).as_posix()))


def sample_record_key(delivery: Delivery) -> RecordKey | None:
    """Return the header and the sampled ids of the first table's tower column, or None if it has none.

    Args:
        delivery: Tables of records.
    """
    if "tower" not in delivery.roles:
        return None
    ids = join_ids([delivery.first_table.get_sample(i) for i in delivery.roles["tower"]]).unique()
    return RecordKey(delivery.get_column_labels()["tower"], ids)


class TimeFormatDetector:
    """Detector of the time formats of one import. One pass over all its tables resolves the order of day and month."""

    def __init__(self, tables: Sequence[TableRoles], default_order: str | None = None) -> None:
        self._tables = tables
        self._default_order = default_order
        self._resolved_order: str | None = None

    def detect_format(self, table: InputTable, roles: ColumnRoles) -> str:
        """Return the format of a table's time column.

        Args:
            table: One of the import's tables.
            roles: Column indices of each role in that table.
        """
        needed_full_scan = False

        def iter_all_times() -> Iterator[pa.Array]:
            nonlocal needed_full_scan
            needed_full_scan = True
            if self._resolved_order:
                yield sample
                return
            for other_table, other_roles in self._tables:
                yield from (
                    get_time_values(other_table, other_roles["time"], batch)
                    for batch in other_table.iter_batches(list_assigned_columns(other_roles))
                )

        sample = get_time_values(table, roles["time"])
        time_format = detect_time_format(
            sample, iter_all_times, table.name, self._resolved_order or self._default_order
        )
        if needed_full_scan:
            self._resolved_order = self._resolved_order or time_format
        return time_format


def get_default_date_order(time_formats: Sequence[str]) -> str | None:
    """Return `day-first` or `month-first` if exactly one of the two is among the formats, else None.

    Args:
        time_formats: Time formats of the study's earlier files.
    """
    orders = set(time_formats) & {"day-first", "month-first"}
    return orders.pop() if len(orders) == 1 else None

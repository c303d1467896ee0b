"""Declarations of a step's stored and exportable tables, and the validation of stored tables against them.

Arrow is imported inside functions, because declaring a step must stay cheap enough for `trajcal --help`.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa


@dataclass(frozen=True)
class Table:
    """The schema of a stored table.

    Attributes:
        columns: The Arrow type name of each column, such as `{"user": "int32", "time": "int64"}`.
        optional: Whether some artifacts of the step lack this table.
        allows_extra_columns: Whether further columns are allowed, because they depend on the data or the settings.
    """

    columns: Mapping[str, str]
    optional: bool = field(default=False, kw_only=True)
    allows_extra_columns: bool = field(default=False, kw_only=True)

    @property
    def schema(self) -> pa.Schema:
        """The declared columns as an Arrow schema."""
        import pyarrow as pa

        return pa.schema({name: pa.type_for_alias(type_name) for name, type_name in self.columns.items()})


@dataclass(frozen=True)
class CountColumns:
    """The column roles of a table of user counts, for disclosure control.

    Each row also has `users`, its number of distinct users. It may have `low` and `high`, the interval of the first
    count; `contributors`, the number of users that the threshold applies to; for a count X, `X_bound`, the most that
    one user adds to `X_clipped`; and `mean_weight_share`, the mean user's weight divided by the largest.

    Attributes:
        key_columns: The columns that identify a row, such as blocks and times. A frame may lack some of them.
        count_columns: The columns that receive noise.
        lists_suppressed_rows: Whether a suppressed row is still listed, without its counts.
        is_presence: Whether a row with a `time` counts the people present, so that one stay spans several rows.
    """

    key_columns: tuple[str, ...]
    count_columns: tuple[str, ...]
    lists_suppressed_rows: bool = False
    is_presence: bool = False


@dataclass(frozen=True)
class Export:
    """An exportable table of a step. Only `trajcal.release` acts on these declarations.

    Attributes:
        iter_frames: `iter_frames(study, artifact)` yields the table as frames, before disclosure control.
        individual: Whether the rows describe individuals.
        count_columns: The column roles, if the rows are counts of users.
        runs_if_missing: Whether a step that has never run is run with its defaults, instead of raising an error.
        grouped_by: The grouping options that apply. If there are any, `iter_frames` also receives the grouping.
    """

    iter_frames: Callable[..., Iterable[pd.DataFrame]]
    individual: bool = False
    count_columns: CountColumns | None = None
    runs_if_missing: bool = False
    grouped_by: tuple[str, ...] = ()


def validate_tables(directory: Path, tables: Mapping[str, Table]) -> list[str]:
    """Compare the Parquet files of a new artifact with their declarations, and cast columns to their declared types.

    Args:
        directory: The directory that the artifact was written to.
        tables: The declared tables by name.

    Returns:
        One clause for each missing or undeclared table or column, sorted. Empty if the artifact conforms.
    """
    from trajcal.study.finalization import list_artifact_files

    stored_names = set()
    errors: set[str] = set()
    for relative_path, path in list_artifact_files(directory).items():
        if path.suffix != ".parquet":
            continue
        name = relative_path.removesuffix(".parquet").partition("/")[0]
        stored_names.add(name)
        if name in tables:
            errors.update(f"in {name}, {error}" for error in _validate_file(path, tables[name]))
        else:
            errors.add(f"{name} is not declared")
    errors.update(
        f"{name} is missing" for name, table in tables.items() if not table.optional and name not in stored_names
    )
    return sorted(errors)


def _validate_file(path: Path, declaration: Table) -> list[str]:
    """Return a file's column errors. Types are cast, because pandas infers others for empty or integral columns."""
    import pyarrow.parquet as pq

    from trajcal.study.tables import read_table, write_table

    schema = pq.read_schema(path)
    names = [name for name in schema.names if name != "__index_level_0__"]  # the index column that pandas adds
    errors = [f"{name} is missing" for name in declaration.columns if name not in names]
    if not declaration.allows_extra_columns:
        errors += [f"{name} is not declared" for name in names if name not in declaration.columns]
    if errors:
        return errors
    if columns := [
        column for column in declaration.schema if _normalize_type(schema.field(column.name).type) != column.type
    ]:
        table = read_table(path)
        for column in columns:
            table = table.set_column(schema.get_field_index(column.name), column, table[column.name].cast(column.type))
        write_table(path, table)
    return []


def _normalize_type(data_type: pa.DataType) -> pa.DataType:
    """Drop the details of a type that vary between equal tables: the offset width and the time zone."""
    import pyarrow as pa

    if pa.types.is_large_string(data_type):
        return pa.string()
    if pa.types.is_large_binary(data_type):
        return pa.binary()
    if pa.types.is_timestamp(data_type):
        return pa.timestamp(data_type.unit)
    return data_type

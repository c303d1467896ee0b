"""Layout detection and parsing for files of aggregated counts: long, wide, or in Telecom Italia's format."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trajcal.base import progress
from trajcal.base.errors import InputError
from trajcal.ingest import column_aliases
from trajcal.ingest.columns import (
    ColumnRoles,
    compute_match_share,
    find_roles,
    get_role_values,
    has_time_header,
    list_assigned_columns,
    require_roles,
    resolve_column,
)
from trajcal.ingest.table import InputTable, RowBatch
from trajcal.ingest.time_columns import get_time_values
from trajcal.ingest.times import RowOrderDetector, is_time_column, mark_second_occurrence, parse_times, to_instants
from trajcal.ingest.values import (
    find_indices,
    is_blank,
    join_ids,
    normalize_digits,
    normalize_ids,
    parse_numbers,
    reject_rounded_ids,
)
from trajcal.traffic.measures import join_split_names, select_default_measures, validate_summed_names
from trajcal.traffic.series import CountMatrix, validate_series_size
from trajcal.traffic.settings import CountImportSettings

_ACTIVITY_PREFIXES = ("smsin", "smsout", "callin", "callout", "internet")
_TELECOM_ITALIA_COLUMNS = ["cell", "time", "country", "sms_in", "sms_out", "call_in", "call_out", "internet"]
_NON_COUNT_COLUMNS = {"country", "countrycode", "mcc", "mnc", "lon", "lng", "lat", "longitude", "latitude", "x", "y"}
_NON_COUNT_COLUMNS |= {"id", "index", "unnamed0", "row", "year", "month", "week", "weekday", "day", "hour", "minute"}
_NUMBER_PATTERN = r"^[-\d.,' ]+([eE].?\d+)?$"
_MAX_SEARCHED_COLUMNS = 20


@dataclass(frozen=True)
class CountLayout:
    """The column roles of a count table. A wide table has no `cell` role: its value columns are headed by cell ids."""

    table: InputTable
    roles: ColumnRoles
    value_columns: list[int]
    absent_is_zero: bool = False  # an absent row or a blank field counts as zero
    types: tuple[str, ...] = ()  # values of the `type` column whose rows are summed
    excluded_types: tuple[str, ...] = ()

    @property
    def is_wide(self) -> bool:
        return "cell" not in self.roles

    @property
    def summed_names(self) -> list[str]:
        """Names of the summed columns or types."""
        return [] if self.is_wide else list(self.types) or [self.table.names[i] for i in self.value_columns]

    @property
    def excluded_names(self) -> list[str]:
        """Names of the unused columns and types."""
        used_columns = {*list_assigned_columns(self.roles), *self.value_columns}
        return [name for i, name in enumerate(self.table.names) if i not in used_columns] + list(self.excluded_types)


def detect_layout(table: InputTable, cell_ids: pa.Array, settings: CountImportSettings) -> CountLayout:
    """Detect the time, cell, type and value columns of a count table.

    Args:
        table: Opened table.
        cell_ids: Ids of all known cells, used to recognise a cell column or a wide header.
        settings: Import settings; `column` and `sum` override the detection.
    """
    if (
        not table.has_header
        and len(table.names) == len(_TELECOM_ITALIA_COLUMNS)
        and is_time_column(table.get_sample(1))
    ):
        table = replace(table, names=_TELECOM_ITALIA_COLUMNS, has_header=True)
    elif not table.has_header and _has_cell_id_header(table, cell_ids):
        header, *sample = table.sample
        unnamed = frozenset(i for i, name in enumerate(header) if not name)
        table = replace(table, names=["time", *header[1:]], has_header=True, unnamed_columns=unnamed)
        table = replace(table, sample=sample, skip_rows=table.skip_rows + 1)
    roles = find_roles(table, column_aliases.COUNTS, settings.column, "--column")
    first_columns = range(min(len(table.names), _MAX_SEARCHED_COLUMNS))
    if "time" not in roles and (time_columns := _find_time_columns(table)):
        roles["time"] = time_columns[:1]
    require_roles(table, roles, ["time"], "--column")
    if "cell" not in roles and (cell_columns := _find_cell_columns(table, cell_ids)):
        return CountLayout(table, {"time": roles["time"]}, cell_columns)
    if "cell" not in settings.column:
        candidates = [*roles.get("cell", []), *(i for i in first_columns if i not in list_assigned_columns(roles))]
        matching = [i for i in candidates if compute_match_share(table.get_sample(i), cell_ids) > 0.5]
        is_row_number = "cell" in roles and column_aliases.normalize_header(table.names[roles["cell"][0]]) == "id"
        if matching and ("cell" not in roles or is_row_number):
            roles["cell"] = matching[:1]
    require_roles(table, roles, ["cell"], "--column")

    activities = [
        i for i, name in enumerate(table.names) if column_aliases.normalize_header(name).startswith(_ACTIVITY_PREFIXES)
    ]
    has_country = any(column_aliases.normalize_header(name).startswith("country") for name in table.names)
    is_telecom_italia = has_country and bool(activities)
    types = _list_types(table, roles["type"]) if "type" in roles else []
    requested = join_split_names(settings.sum, [*table.names, *types])
    headers = set(map(column_aliases.normalize_header, table.names)) - set(map(column_aliases.normalize_header, types))
    column_names = [name for name in requested if not types or column_aliases.normalize_header(name) in headers]
    values = list(dict.fromkeys(i for name in column_names for i in resolve_column(table, name)))
    if not values:
        candidates = activities if is_telecom_italia else _find_value_columns(table, roles)
        default_names = select_default_measures([table.names[i] for i in candidates], table.name)
        values = [i for i in candidates if table.names[i] in default_names]
    validate_summed_names([table.names[i] for i in values])
    layout = CountLayout(table, roles, values, absent_is_zero=is_telecom_italia)
    return _select_types(layout, types, [name for name in requested if name not in column_names]) if types else layout


def has_times(table: InputTable) -> bool:
    """Return whether a table has a time column, by its header or its values. A legend or a list of cells has none.

    Args:
        table: Opened table.
    """
    return has_time_header(table) or bool(_find_time_columns(table))


def _find_time_columns(table: InputTable) -> list[int]:
    return [i for i in range(min(len(table.names), _MAX_SEARCHED_COLUMNS)) if is_time_column(table.get_sample(i))]


def _has_cell_id_header(table: InputTable, cell_ids: pa.Array) -> bool:
    """Test whether the first row is a header of numeric cell ids, with a blank or unrecognised time header."""
    first_field, *headers = table.sample[0]
    return (
        len(table.sample) > 1
        and not re.search(r"\d", first_field)
        and compute_match_share(pa.array(headers), cell_ids) > 0.5
    )


def _find_cell_columns(table: InputTable, cell_ids: pa.Array) -> list[int]:
    reject_rounded_ids(pa.array(table.names), table.name)
    cells = find_indices(normalize_ids(pa.array(table.names)), cell_ids)
    cell_columns = [
        i for i, cell in enumerate(cells) if cell >= 0 and table.has_header and i not in table.unnamed_columns
    ]
    if len(set(cells[cell_columns])) < len(cell_columns):
        raise InputError(f"{table.name} has two columns for one cell. Keep one of them.")
    return cell_columns


def _find_value_columns(table: InputTable, roles: ColumnRoles) -> list[int]:
    """Return the numeric columns, except an unnamed index column and those in `_NON_COUNT_COLUMNS`."""
    unassigned = [
        i
        for i, name in enumerate(table.names)
        if i not in list_assigned_columns(roles) and column_aliases.normalize_header(name) not in _NON_COUNT_COLUMNS
    ]
    named = [i for i in unassigned if not table.has_header or i not in table.unnamed_columns]
    numeric = [
        i
        for i in named
        if pc.any(pc.match_substring_regex(normalize_digits(table.get_sample(i)), _NUMBER_PATTERN)).as_py()
    ]
    if not numeric:
        raise InputError(f"{table.name} has no column of counts. Name one with --sum NAME.")
    return numeric


def _list_types(table: InputTable, type_columns: list[int]) -> list[str]:
    batches = table.iter_batches(type_columns)
    return sorted({name for batch in batches for name in get_role_values(batch, type_columns).unique().to_pylist()})


def _select_types(layout: CountLayout, available: list[str], requested_types: list[str]) -> CountLayout:
    table = layout.table
    requested = {column_aliases.normalize_header(name) for name in requested_types}
    if missing := requested - set(map(column_aliases.normalize_header, available)):
        available_text = ", ".join(available[:20])
        raise InputError(f"--sum: {table.name} has no type {missing.pop()!r}. Its types are {available_text}.")
    selected = [name for name in available if column_aliases.normalize_header(name) in requested]
    selected = selected or select_default_measures(available, table.name)
    validate_summed_names(selected)
    return replace(layout, types=tuple(selected), excluded_types=tuple(sorted({*available} - {*selected})))


@dataclass(frozen=True)
class CountRows:
    """Parsed counts in file order, as parallel arrays."""

    time: np.ndarray
    delay: np.ndarray  # offset to the second occurrence of an ambiguous local time, in microseconds; positive only then
    cell: np.ndarray  # cell index; -1 for a cell that is not in the cells file
    type_index: np.ndarray  # index into the summed types; -1 for an excluded type
    value: np.ndarray  # NaN where missing

    def filter_rows(self, mask: np.ndarray) -> Self:
        """Return a subset of the rows.

        Args:
            mask: True for the rows to keep.
        """
        return self if mask.all() else type(self)(*(getattr(self, field.name)[mask] for field in fields(self)))

    @classmethod
    def concatenate_batches(cls, batches: Sequence[Self]) -> Self:
        """Concatenate the rows of several batches.

        Args:
            batches: At least one batch, in order.
        """
        return cls(*(np.concatenate([getattr(batch, field.name) for batch in batches]) for field in fields(cls)))


class CountReader:
    """Sums the rows of one source's tables by timestamp and cell. Memory use is proportional to the result.

    Args:
        cell_ids: Ids of all known cells.
        timezone: Time zone of timestamps that have no UTC offset.
        decimal: Decimal mark: "point", "comma", or "auto" to detect it.
    """

    def __init__(self, cell_ids: pa.Array, timezone: str, decimal: str) -> None:
        self.row_count = 0
        self.unknown_cell_row_count = 0
        self.label_row_count = 0  # totals, units and repeated headers
        self.absolute_time_count = 0  # rows with a UTC offset or a Unix timestamp
        self.local_time_count = 0
        self._cell_ids = cell_ids
        self._timezone = timezone
        self._decimal = decimal
        self._row_by_timestamp: dict[int, int] = {}
        self._totals = np.zeros((0, len(cell_ids)))
        self._is_present = np.zeros((0, len(cell_ids)), bool)

    def read(self, layout: CountLayout, time_format: str) -> None:
        """Add a table's counts to the totals.

        Rows in the hour repeated by a daylight-saving change are buffered, and then disambiguated by their order.

        Args:
            layout: The table and the roles of its columns.
            time_format: Format of the time column.
        """
        order = RowOrderDetector()
        ambiguous_batches = []
        for rows in self._iter_batches(layout, time_format, order):
            self.row_count += len(rows.cell)
            self.unknown_cell_row_count += int((rows.cell < 0).sum())
            rows = rows.filter_rows((rows.cell >= 0) & (rows.type_index >= 0))
            ambiguous_batches.append(rows.filter_rows(rows.delay > 0))
            unambiguous = rows.filter_rows(rows.delay <= 0)
            self._accumulate_values(unambiguous.time, unambiguous.cell, unambiguous.value)
        ambiguous = CountRows.concatenate_batches(ambiguous_batches)
        series_key = ambiguous.cell.astype(np.int64) * (len(layout.types) + 1) + ambiguous.type_index
        is_later = mark_second_occurrence(series_key, ambiguous.time, ambiguous.delay, newest_first=order.newest_first)
        self._accumulate_values(ambiguous.time + ambiguous.delay * is_later, ambiguous.cell, ambiguous.value)

    def get_counts(self) -> CountMatrix:
        """Return the totals so far, for the cells that have at least one row."""
        timestamps = np.fromiter(self._row_by_timestamp, np.int64)
        rows = np.argsort(timestamps)
        cells = np.flatnonzero(self._is_present.any(axis=0))
        self._totals[~self._is_present] = np.nan
        return CountMatrix(timestamps[rows], cells, self._totals[np.ix_(rows, cells)])

    def _accumulate_values(self, time: np.ndarray, cell: np.ndarray, value: np.ndarray) -> None:
        encoded = pa.array(time).dictionary_encode()
        rows = [
            self._row_by_timestamp.setdefault(timestamp, len(self._row_by_timestamp))
            for timestamp in encoded.dictionary.tolist()
        ]
        if (row_count := len(self._row_by_timestamp)) > len(self._totals):
            validate_series_size(row_count, len(self._cell_ids))
            padding = [(0, row_count + row_count // 4 - len(self._totals)), (0, 0)]
            self._totals = np.pad(self._totals, padding)
            self._is_present = np.pad(self._is_present, padding)
        flat_index = np.array(rows, np.int64)[encoded.indices.to_numpy()] * len(self._cell_ids) + cell
        np.add.at(self._totals.reshape(-1), flat_index, value)
        self._is_present.reshape(-1)[flat_index] = True

    def _iter_batches(self, layout: CountLayout, time_format: str, order: RowOrderDetector) -> Iterator[CountRows]:
        table = layout.table
        mark = detect_decimal_mark(layout, self._decimal)
        for batch in table.iter_batches(sorted({*list_assigned_columns(layout.roles), *layout.value_columns})):
            progress.report_progress(f"Reading {table.name}", batch.progress)
            if len(batch.malformed_lines):
                raise InputError(f"Line {batch.malformed_lines[0]} of {table.name} has more fields than the header.")
            times = parse_times(get_time_values(table, layout.roles["time"], batch), time_format)
            if not times.is_valid.all():
                _validate_label_rows(batch, ~times.is_valid, layout, self._cell_ids)
                self.label_row_count += int((~times.is_valid).sum())
                batch = batch.filter_rows(times.is_valid)
                times = parse_times(get_time_values(table, layout.roles["time"], batch), time_format)
            self.absolute_time_count += int(times.is_absolute.sum())
            self.local_time_count += int((~times.is_absolute).sum())
            utc, delay = to_instants(times, self._timezone)
            order.add_times(utc)
            yield self._parse_batch(layout, batch, utc, delay, _parse_values(batch, layout, mark))

    def _parse_batch(
        self, layout: CountLayout, batch: RowBatch, utc: np.ndarray, delay: np.ndarray, values: np.ndarray
    ) -> CountRows:
        if layout.is_wide:
            column_cells = find_indices(
                normalize_ids(pa.array([layout.table.names[i] for i in layout.value_columns])), self._cell_ids
            )
            cell = np.tile(column_cells, len(utc))
            return CountRows(
                utc.repeat(len(column_cells)),
                delay.repeat(len(column_cells)),
                cell,
                np.zeros_like(cell),
                values.T.ravel(),
            )
        encoded = get_role_values(batch, layout.roles["cell"]).dictionary_encode()
        cell = find_indices(join_ids([encoded.dictionary]), self._cell_ids)[encoded.indices.to_numpy()]
        type_index = np.zeros_like(cell)
        if "type" in layout.roles:
            type_index = find_indices(get_role_values(batch, layout.roles["type"]), pa.array(layout.types, pa.string()))
        return CountRows(
            utc, delay, cell, type_index, np.nansum(values, axis=0) if layout.absent_is_zero else values.sum(axis=0)
        )


def _validate_label_rows(batch: RowBatch, has_no_time: np.ndarray, layout: CountLayout, cell_ids: pa.Array) -> None:
    """Raise for a row without a valid time, unless it is a total, a repeated header or a row without counts."""
    rows = batch.filter_rows(has_no_time)
    times = get_role_values(rows, layout.roles["time"], " ").cast(pa.string()).fill_null("").to_pylist()
    has_count = np.any([np.isfinite(parse_numbers(rows.columns[i])) for i in layout.value_columns[:100]], axis=0)
    has_cell = np.full(len(times), layout.is_wide)
    if not layout.is_wide:
        has_cell = find_indices(normalize_ids(get_role_values(rows, layout.roles["cell"])), cell_ids) >= 0
    for line, time, row_has_count, row_has_cell in zip(rows.lines, times, has_count, has_cell, strict=True):
        is_total = column_aliases.normalize_header(time) in column_aliases.TOTAL_LABELS or not (
            row_has_cell or re.search(r"\d", time)
        )
        is_header = time == layout.table.names[layout.roles["time"][0]]
        if row_has_count and not (is_total or is_header):
            description = (
                f"has the time {time[:40]!r}; expected a time between 1990 and 2100" if time else "has no time"
            )
            raise InputError(f"Line {line} of {layout.table.name} {description}.")


def detect_decimal_mark(layout: CountLayout, decimal: str) -> str:
    """Determine the decimal mark of a table's value columns.

    Args:
        layout: The table, whose sample rows are inspected.
        decimal: "point", "comma", or "auto" to detect the mark.

    Returns:
        "." or ",".

    Raises:
        InputError: The only evidence is an ambiguous number, such as 1,234.
    """
    if decimal != "auto":
        return "," if decimal == "comma" else "."
    text = pa.array([row[i] for row in layout.table.sample for i in layout.value_columns], pa.string())

    def has_match(pattern: str) -> bool:
        return bool(pc.any(pc.match_substring_regex(text, pattern)).as_py())

    if has_match(r",(\d{1,2}|\d{4,})$|^(0|\d{4,}),|\.\d{3},"):
        return ","
    if has_match(r"\d,\d") and not has_match(r"\d\.\d|,.*,"):
        example = text.filter(pc.match_substring_regex(text, r"\d,\d"))[0]
        raise InputError(
            f"In {layout.table.name}, the decimal mark of {example} is ambiguous. "
            "Give --decimal comma or --decimal point."
        )
    return "."


def _parse_values(batch: RowBatch, layout: CountLayout, decimal_mark: str) -> np.ndarray:
    """Return a batch's values as [column, row], with NaN for blanks. Raise for a negative or non-numeric value."""
    text = pa.concat_arrays([batch.columns[i] for i in layout.value_columns])
    values = parse_localized_numbers(text, decimal_mark)
    candidates = np.flatnonzero(~(values >= 0) & pc.not_equal(text, "").to_numpy(False))
    invalid = candidates[~is_blank(text.take(candidates))]
    if not len(invalid):
        return values.reshape(len(layout.value_columns), len(batch.lines))
    first = int(invalid[np.argmin(invalid % len(batch.lines))])
    value = text[first].as_py()[:40]
    location = f"Line {batch.lines[first % len(batch.lines)]} of {layout.table.name}"
    if value.count(".") > 1:
        raise InputError(
            f"{location} has the count {value}: a spreadsheet has replaced decimal points with thousands separators, "
            "so the true values are lost. Export the file again."
        )
    raise InputError(f"{location} has the count {value!r}; expected a number of zero or more.")


def parse_localized_numbers(text: pa.Array, decimal_mark: str) -> np.ndarray:
    """Parse numbers that may contain thousands separators.

    Args:
        text: Strings to parse.
        decimal_mark: "." or ",".

    Returns:
        Floats; NaN where a string is not a finite number.
    """
    if decimal_mark == ".":
        with suppress(pa.ArrowInvalid):
            numbers = pc.if_else(pc.equal(text, ""), None, text).cast(pa.float64()).to_numpy(False)
            return np.where(np.isinf(numbers), np.nan, numbers)
    text = normalize_digits(text)
    thousands = r"[.\p{Zs}'’]" if decimal_mark == "," else r"[,\p{Zs}'’]"
    is_grouped = pc.match_substring_regex(text, rf"^[1-9]\d{{0,2}}({thousands}\d{{3}})+([{decimal_mark}]\d*)?$")
    return parse_numbers(pc.if_else(is_grouped, pc.replace_substring_regex(text, thousands, ""), text))

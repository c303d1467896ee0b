"""Parsing of a census table: block ids and their resident counts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from trajcal.base.errors import InputError
from trajcal.ingest.table import InputTable, open_tables
from trajcal.ingest.values import is_blank, normalize_digits, normalize_ids, parse_numbers

MAX_CENSUS_ROWS = 1_000_000
_RESIDENTS_HEADER_PATTERN = re.compile(
    r"pop|resident|inhabitant|people|person|einwohner|habitant|poblaci|人口", re.IGNORECASE
)
_MAX_EXTRA_HEADER_ROWS = 3
# Each pattern extracts the code from a field that holds more. The first of those that match most blocks is used.
_ID_PATTERNS = (
    "",  # the whole field
    r"^(\S*\d)[ :,;_-]+\D.*$",  # 07101 Name
    r"^\D.*[ (\[](\S*\d)[)\]]?$",  # Name (07101)
    r"^\w*[A-Za-z]_?(\d{3,})$",  # 0500000US07101, DE07101
)
_RATIO_HEADER_PATTERN = re.compile(r"dens|share|percent|pct|%|km", re.IGNORECASE)


@dataclass(frozen=True)
class Census:
    """Resident counts, aligned with the study's blocks."""

    residents: np.ndarray  # [block]; NaN where the census has no value
    unmatched_row_count: int  # rows that match no block, such as totals or zones outside the study area


def read_census(path: Path, block_ids: Sequence[str], column: str | None = None, encoding: str = "utf-8") -> Census:
    """Read the resident count of each block. The id column is the one that matches the most blocks.

    Args:
        path: Census table, in any format that `open_tables` reads. Of several sheets, the best match is used.
        block_ids: Ids of the study's blocks, in block order.
        column: Name of the residents column. By default it is detected from the headers and values.
        encoding: Text encoding of the file.

    Raises:
        InputError: If no column matches the ids, a block is duplicated, or a count is invalid or ambiguous.
    """
    candidates = []
    for table in open_tables(path, encoding)[0]:
        columns, line_numbers = _read_columns(table)
        for pattern in _ID_PATTERNS:
            for id_column, text in enumerate(columns):
                candidates.append((_match_block_ids(text, block_ids, pattern), id_column, table, columns, line_numbers))
    block_index, id_column, table, columns, line_numbers = max(
        candidates, key=lambda candidate: len(np.unique(candidate[0][candidate[0] >= 0]))
    )
    rows = np.flatnonzero(block_index >= 0)
    if not len(rows):
        raise InputError(
            f"No column of {path.name} holds the ids of the study's blocks, which look like {block_ids[0]!r}. "
            "Make the blocks from the census's zones with `trajcal blocks --zones`."
        )
    duplicate_rows = rows[pd.Series(block_index[rows]).duplicated()]
    if len(duplicate_rows):
        raise InputError(
            f"Line {line_numbers[duplicate_rows[0]]} of {path.name} lists the block "
            f"{block_ids[block_index[duplicate_rows[0]]]!r} a second time. Give one row for each block."
        )

    value_columns = {index: text.take(rows) for index, text in enumerate(columns) if index != id_column}
    # Rows above the data that have no id continue the header, such as one date for each column.
    header_rows = np.flatnonzero(is_blank(columns[id_column][: rows[0]]))[-_MAX_EXTRA_HEADER_ROWS:]
    header = [
        "" if index in table.unnamed_columns or not table.has_header else name for index, name in enumerate(table.names)
    ]
    headers = {
        index: [name for name in (header[index], *columns[index].take(header_rows).to_pylist()) if name]
        or [str(index + 1)]
        for index in value_columns
    }
    text = value_columns[_find_residents_column(path, headers, value_columns, column)]
    counts = _parse_counts(text)
    invalid_rows = np.flatnonzero(~(counts >= 0) & ~is_blank(text))
    if len(invalid_rows):
        raise InputError(
            f"Line {line_numbers[rows[invalid_rows[0]]]} of {path.name} has the invalid resident count "
            f"{text[invalid_rows[0]].as_py()[:40]!r}. Use a non-negative number, or leave it blank if it is unknown."
        )
    if not np.nansum(counts):
        raise InputError(f"{path.name} gives no residents for any of the study's blocks.")
    residents = np.full(len(block_ids), np.nan)
    residents[block_index[rows]] = counts
    return Census(residents, unmatched_row_count=int(((block_index < 0) & ~is_blank(columns[id_column])).sum()))


def _read_columns(table: InputTable) -> tuple[list[pa.Array], np.ndarray]:
    indices = list(range(len(table.names)))
    batches = []
    for batch in table.iter_batches(indices):
        if len(batch.malformed_lines):
            raise InputError(
                f"Line {batch.malformed_lines[0]} of {table.name} has more fields than the table has columns."
            )
        batches.append(batch)
        if sum(len(batch.lines) for batch in batches) > MAX_CENSUS_ROWS:
            raise InputError(f"{table.name} has more than {MAX_CENSUS_ROWS:,} rows. Give one row for each block.")
    columns = [pa.concat_arrays([batch.columns[index].cast(pa.string()) for batch in batches]) for index in indices]
    return columns, np.concatenate([batch.lines for batch in batches])


def _match_block_ids(text: pa.Array, block_ids: Sequence[str], pattern: str) -> np.ndarray:
    """Return each row's block index, or -1. Leading zeros, which spreadsheets drop, count only if ids need them."""
    census_ids = pd.Index(normalize_ids(text).to_pylist(), dtype="str")
    study_ids = pd.Index(block_ids, dtype="str")
    if pattern:
        census_ids = census_ids.str.replace(pattern, r"\1", regex=True)
        if (study_codes := study_ids.str.replace(pattern, r"\1", regex=True)).is_unique:
            study_ids = study_codes
    leading_zeros = r"^0+(?=\d+$)"
    if study_ids.str.replace(leading_zeros, "", regex=True).is_unique:
        census_ids = census_ids.str.replace(leading_zeros, "", regex=True)
        study_ids = study_ids.str.replace(leading_zeros, "", regex=True)
    return study_ids.get_indexer(census_ids)


def _find_residents_column(
    path: Path, headers: dict[int, list[str]], value_columns: dict[int, pa.Array], requested_name: str | None
) -> int:
    """Return the index of the residents column. `headers` has each column's entries in all header rows."""
    names = {index: " ".join(entries) for index, entries in headers.items()}
    if requested_name:
        target = requested_name.strip().casefold()
        candidates = [index for index in names if target in map(str.casefold, [names[index], *headers[index]])]
    else:
        header_matches = [index for index in names if _RESIDENTS_HEADER_PATTERN.search(names[index])]
        numeric = [index for index, text in value_columns.items() if _is_mostly_numeric(text)]
        candidates = [index for index in header_matches or numeric if not _RATIO_HEADER_PATTERN.search(names[index])]
    if len(candidates) != 1:
        choices = ", ".join(repr(name[:60]) for name in list(names.values())[:20]) or "none"
        raise InputError(
            f"Cannot identify the residents column of {path.name}. Set --census-column to one of: {choices}."
        )
    return candidates[0]


def _is_mostly_numeric(text: pa.Array) -> bool:
    return pd.Series(text.to_pylist(), dtype="str").str.fullmatch(r"\d[\d.,'’\s]*").mean() > 0.5


def _parse_counts(text: pa.Array) -> np.ndarray:
    """Parse counts. A separator groups thousands if it does so in every value, as in 4.210. Other text becomes NaN."""
    values = pd.Series(normalize_digits(text).to_pylist(), dtype="str").str.replace(r"[\s'’]", "", regex=True)
    numeric_values = values[values.str.contains(r"\d")]
    for separator, decimal in ((",", r"\."), (r"\.", ",")):
        is_grouped = numeric_values.str.fullmatch(rf"(0|[1-9]\d{{0,2}}({separator}\d{{3}})*)({decimal}\d+)?")
        if is_grouped.all() and numeric_values.str.contains(separator).any():
            values = values.str.replace(separator, "", regex=True)
            break
    return parse_numbers(pa.array(values.tolist(), pa.string()))

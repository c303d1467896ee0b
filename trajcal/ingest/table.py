"""Streaming of delimited text, sheets and Parquet as batches of string columns, with delimiter and header detection."""

import codecs
import csv
import dataclasses
import io
import re
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from trajcal.base.errors import InputError
from trajcal.ingest.column_aliases import ALL_HEADERS, TIME_HEADERS, normalize_header
from trajcal.ingest.containers import TablePart, list_parts
from trajcal.ingest.values import to_text

TextRow = list[str]
_SEPARATORS = "\t;|, "
_MAX_TITLE_ROWS = 100
_DETECTION_SAMPLE_LINES = 500
_NUMBER = r"[-+]?\d[\d.,:/ TZ+-]*|[-+]?\d[\d.]*E[-+]?\d+"
_TIME_OF_DAY = r"(?!\D*(?:utc|gmt) *[-+]).*\d:\d\d.*"  # not a header such as `time (UTC+08:00)`
_TEXTUAL_DATE = r"\d+年\d+月\d+.*|(.*[\W\d])?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W+\d{2,4}"
_NUMBER_OR_TIME = re.compile(f"{_NUMBER}|{_TIME_OF_DAY}|{_TEXTUAL_DATE}", re.IGNORECASE)
_MAX_TIME_LENGTH = 60
_CLOCK_INTEGER = r"^\d{1,6}$"
_HEAD_BYTES = 1 << 18
_MIN_HEAD_LINES = 12
_BLOCK_BYTES = 1 << 24
_PREFETCH_BATCHES = 4
_SPACE = ord(" ")
_PARQUET_BATCH_VALUES = 2_000_000
_PARQUET_SAMPLE_VALUES = 40_000
_NO_LINES = np.empty(0, np.int64)


def split_line(line: str, separator: str) -> TextRow:
    """Split one CSV line into trimmed fields.

    Args:
        line: Line without its terminator.
        separator: Field delimiter.
    """
    try:
        fields = next(csv.reader([line], delimiter=separator), [])
    except csv.Error:  # a single field beyond the csv module's limit
        fields = [line]
    return [field.strip() for field in fields]


def pad_row(row: TextRow, width: int) -> TextRow:
    """Return a row padded with empty fields.

    Args:
        row: Fields of one line.
        width: Minimum number of fields.
    """
    return row + [""] * (width - len(row))


def detect_separator(lines: list[str], file_name: str) -> tuple[str, int]:
    """Detect the field delimiter: the first candidate that splits 90% of the lines, else the one that splits most.

    Args:
        lines: First lines of the file.
        file_name: File name for the error message.

    Returns:
        The delimiter and the most frequent number of fields.
    """
    nonblank_lines = [line for line in lines[:_DETECTION_SAMPLE_LINES] if line.strip()]
    best_share = -1.0
    best = None
    for separator in _SEPARATORS:
        widths = Counter(len(split_line(line, separator)) for line in nonblank_lines if separator in line)
        del widths[1]
        share = min(widths.total() / len(nonblank_lines), 0.9)
        if separator == " ":
            share -= 0.5  # spaces also occur inside times and titles
        if widths and share > best_share:
            best_share = share
            best = (separator, max(widths, key=lambda width: (widths[width], width)))
    if best is None:
        raise InputError(f"{file_name} has a single column. Separate columns by commas, semicolons, tabs or bars.")
    return best


def detect_header(rows: list[TextRow], width: int) -> int | None:
    """Return the header's index: the leading row with the most known aliases, else the last full row above the data.

    Args:
        rows: First rows of the file.
        width: Most frequent number of fields.

    Returns:
        The zero-based row index, or None if the file has no header.
    """
    leading_rows = rows[:_MAX_TITLE_ROWS]
    first_data_index = next((i for i, row in enumerate(leading_rows) if _is_data_row(row, width)), None)
    max_alias_count = 0
    header_index = None
    for i, row in enumerate(leading_rows):
        if not _is_full_row(row, width) or len(row) < width - 1:
            continue
        alias_count = len({normalize_header(field) for field in row} & ALL_HEADERS)
        if first_data_index is None:
            is_candidate = alias_count > 0
        elif i < first_data_index:
            is_candidate = alias_count >= 2 or not _is_corrupt_data_row(row, rows[first_data_index:])
        elif i == first_data_index and normalize_header(row[0]) in TIME_HEADERS:
            is_candidate = True  # a header of numeric cell ids resembles data, but starts with the time column's name
        else:
            is_candidate = (
                alias_count >= 2 and not any(_mark_numeric_fields(row)) and not _has_data_above(leading_rows, i, width)
            )
        if is_candidate and (alias_count > max_alias_count or not max_alias_count):
            max_alias_count = alias_count
            header_index = i
    return header_index


def find_first_full_row(rows: list[TextRow], width: int) -> int:
    """Return the index of the first data row of a headerless file, below any title rows.

    Args:
        rows: First rows of the file.
        width: Most frequent number of fields.
    """
    return next((i for i, row in enumerate(rows) if _is_full_row(row, width) or _is_data_row(row, width)), 0)


def _mark_numeric_fields(row: TextRow) -> list[bool]:
    """Return, for each field, whether it is a number or a time."""
    return [len(field) < _MAX_TIME_LENGTH and bool(_NUMBER_OR_TIME.fullmatch(field)) for field in row]


def _is_full_row(row: TextRow, width: int) -> bool:
    return 2 * sum(map(bool, row)) > width


def _is_data_row(row: TextRow, width: int) -> bool:
    """Return whether a row has two numeric fields, or has one and is more than half filled."""
    numeric_count = sum(_mark_numeric_fields(row))
    return numeric_count >= 2 or (numeric_count == 1 and _is_full_row(row, width))


def _is_corrupt_data_row(row: TextRow, data: list[TextRow]) -> bool:
    """Return whether a row is data with a corrupt time: a field matches a value or pattern of its column."""
    for column, field in enumerate(row):
        column_values = {
            data_row[column]
            for data_row in data[:_DETECTION_SAMPLE_LINES]
            if column < len(data_row) and data_row != row
        }
        if field and field in column_values:
            return True
        if re.search(r"\d", field) and _to_field_pattern(field) in set(map(_to_field_pattern, column_values)):
            return True
    return False


def _to_field_pattern(field: str) -> str:
    return re.sub(r"[^\W_]", "x", field) if re.search(r"\d", field) else field


def _has_data_above(rows: list[TextRow], header_index: int, width: int) -> bool:
    """Return whether rows above a header match the data below it, as in concatenated files."""

    def get_signature(row: TextRow) -> list[tuple[bool, bool]]:
        row = pad_row(row, width)
        return list(zip(map(bool, row), _mark_numeric_fields(row), strict=True))

    first_data_row = next((row for row in rows[header_index + 1 :] if _is_data_row(row, width)), None)
    return (
        width > 2
        and first_data_row is not None
        and any(get_signature(row) == get_signature(first_data_row) for row in rows[:header_index])
    )


class NoRowsError(InputError):
    """A file has no data rows. It is skipped if it is one of several."""


@dataclass(frozen=True)
class RowBatch:
    """Rows of a file, with their line numbers. Strings are trimmed, and missing values are empty."""

    columns: dict[int, pa.Array]
    lines: np.ndarray
    malformed_lines: np.ndarray  # lines with more fields than the table has columns
    progress: float  # share of the file read so far, from 0 to 1

    def filter_rows(self, mask: np.ndarray) -> RowBatch:
        """Return a batch with only the selected rows.

        Args:
            mask: Boolean mask over the rows.
        """
        columns = {i: values.filter(mask) for i, values in self.columns.items()}
        return RowBatch(columns, self.lines[mask], self.malformed_lines, self.progress)

    def replace_column(self, column: int, values: pa.Array) -> RowBatch:
        """Return a batch with other values in one column.

        Args:
            column: Zero-based column index.
            values: The new values, one per row.
        """
        return replace(self, columns=self.columns | {column: values})


@dataclass(frozen=True)
class InputTable:
    """An input table with a detected layout. For Parquet, `separator` is None and line numbers are row numbers."""

    part: TablePart
    names: list[str]
    sample: list[list[str]]  # the first rows
    has_header: bool = True
    separator: str | None = None
    encoding: str = "utf-8"
    skip_rows: int = 0  # number of lines above the first data row
    unnamed_columns: frozenset[int] = frozenset()  # columns with a blank header, named by their one-based position
    _clock_digits: dict[int, int] = dataclasses.field(
        default_factory=dict, repr=False, compare=False
    )  # cache, by column

    @property
    def name(self) -> str:
        return self.part.name

    @property
    def path(self) -> Path:
        return self.part.path

    def get_sample(self, column: int) -> pa.Array:
        """Return a column's values in the first rows.

        Args:
            column: Zero-based column index.
        """
        return pa.array([row[column] for row in self.sample], pa.string())

    def get_sample_batch(self, columns: list[int]) -> RowBatch:
        """Return the first rows as a batch, numbered from 1.

        Args:
            columns: Zero-based column indices.
        """
        return RowBatch({i: self.get_sample(i) for i in columns}, np.arange(len(self.sample)) + 1, _NO_LINES, 0.0)

    def detect_clock_digits(self, column: int) -> int:
        """Return the digit count of a time of day that is stored as an integer, whose leading zeros may be lost.

        Args:
            column: Zero-based column index.

        Returns:
            6 for `hhmmss`, 4 for `hhmm` and 2 for `hh`, according to the values; 0 for any other column.
        """
        if column not in self._clock_digits:
            self._clock_digits[column] = self._scan_clock_digits(column)
        return self._clock_digits[column]

    def _scan_clock_digits(self, column: int) -> int:
        sample = self.get_sample(column)
        if pc.mean(pc.match_substring_regex(sample, _CLOCK_INTEGER)).as_py() <= 0.5:
            return 0
        digit_count = 2
        for values in chain([sample], (batch.columns[column] for batch in self.iter_batches([column]))):
            integers = values.filter(pc.match_substring_regex(values, _CLOCK_INTEGER))
            numbers = integers.cast(pa.int64()).to_numpy()
            lengths = pc.utf8_length(integers).to_numpy()
            # A few larger values, such as the placeholder 9999, do not make a column `hhmmss`.
            if ((numbers > 2_400) | (lengths > 4)).sum() > 0.02 * len(numbers):
                return 6
            if ((numbers > 24) | (lengths > 2)).sum() > 0.02 * len(numbers):
                digit_count = 4
        return digit_count

    def iter_batches(self, columns: list[int]) -> Iterator[RowBatch]:
        """Yield batches of the selected columns, without the rows in which all of them are empty.

        Args:
            columns: Zero-based column indices.
        """
        batches = self._iter_text_batches(columns) if self.separator else self._iter_parquet_batches(columns)
        with _translate_read_errors(self.part, self.encoding):
            yield from map(_drop_blank_rows, _prefetch_batches(batches))

    def _iter_parquet_batches(self, columns: list[int]) -> Iterator[RowBatch]:
        with self.part.open_stream() as (raw_stream, _):
            file = pq.ParquetFile(raw_stream)
            batch_size = min(500_000, max(100, _PARQUET_BATCH_VALUES // len(columns)))
            row_count = 0
            for rows in file.iter_batches(batch_size, columns=[self.names[i] for i in columns]):
                stored = {i: rows[self.names[i]] for i in columns}
                values = {i: v if pa.types.is_timestamp(v.type) else to_text(v) for i, v in stored.items()}
                lines = np.arange(len(rows)) + row_count + 1
                row_count += len(rows)
                yield RowBatch(values, lines, _NO_LINES, row_count / file.metadata.num_rows)

    def _iter_text_batches(self, columns: list[int]) -> Iterator[RowBatch]:
        ragged_lines: dict[int, str] = {}  # text of the lines with too few or too many fields, by line number

        def record_ragged_line(row: pyarrow.csv.InvalidRow) -> str:
            ragged_lines[row.number] = row.text
            return "skip"

        # Unselected columns are read as bytes, only to detect an unclosed quote that spans rows.
        types = {str(i): pa.binary() for i in range(len(self.names))} | {str(i): pa.string() for i in columns}
        next_line = self.skip_rows + 1
        with self.part.open_stream() as (raw_stream, size_bytes):
            reader = pyarrow.csv.open_csv(
                pa.input_stream(raw_stream, compression=self.part.compression),
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=_BLOCK_BYTES,
                    skip_rows=self.skip_rows,
                    column_names=list(types),
                    encoding=self.encoding,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.separator,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=record_ragged_line,
                ),
                pyarrow.csv.ConvertOptions(column_types=types),
            )
            for rows in reader:
                lines = np.arange(len(rows) + len(ragged_lines)) + next_line
                if ragged_lines:
                    lines = lines[~np.isin(lines, list(ragged_lines))][: len(rows)]
                next_line = int(lines[-1]) + 1 if len(lines) else next_line
                self._check_quotes(rows, lines, set(columns))
                values = {i: _trim_whitespace(rows.column(i)) for i in columns}
                batch_ragged_lines = {line: ragged_lines.pop(line) for line in list(ragged_lines) if line < next_line}
                yield self._merge_ragged_lines(
                    RowBatch(values, lines, _NO_LINES, raw_stream.tell() / size_bytes), batch_ragged_lines
                )
        if ragged_lines:
            empty_columns = dict.fromkeys(columns, pa.array([], pa.string()))
            yield self._merge_ragged_lines(RowBatch(empty_columns, _NO_LINES, _NO_LINES, 1.0), ragged_lines)

    def _check_quotes(self, rows: pa.RecordBatch, lines: np.ndarray, selected_columns: set[int]) -> None:
        """Raise `InputError` for a line break in a selected column, or for a complete row inside any other value."""
        separator = re.escape(str(self.separator))
        row_pattern = rf"[\r\n]([^\r\n{separator}]*{separator}){{{min(len(self.names) - 1, 20)}}}"
        for i, values in enumerate(rows.columns):
            data_bytes = values.buffers()[-1].to_pybytes() if len(values) else b""
            if b"\n" in data_bytes or b"\r" in data_bytes:
                spans_rows = pc.match_substring_regex(
                    values, r"[\r\n]" if i in selected_columns else row_pattern
                ).to_numpy(False)
                if spans_rows.any():
                    raise self._make_quote_error(lines[spans_rows][0])

    def _make_quote_error(self, line: int) -> InputError:
        return InputError(f"{self.name} has a quotation mark on line {line} that is not closed on that line.")

    def _merge_ragged_lines(self, batch: RowBatch, ragged_lines: dict[int, str]) -> RowBatch:
        """Add ragged lines to a batch. Short lines are padded, and lines with surplus values are marked malformed."""
        if not ragged_lines:
            return batch
        if multiline := [line for line, text in ragged_lines.items() if re.search("[\r\n]", text.strip())]:
            raise self._make_quote_error(min(multiline))
        width = len(self.names)
        rows = {line: pad_row(split_line(text, str(self.separator)), width) for line, text in ragged_lines.items()}
        valid_rows = {line: row for line, row in rows.items() if not any(row[width:])}
        lines = np.concatenate([batch.lines, np.fromiter(valid_rows, np.int64)])
        order = np.argsort(lines)
        columns = {
            i: pa.concat_arrays([values, pa.array([row[i] for row in valid_rows.values()], pa.string())]).take(order)
            for i, values in batch.columns.items()
        }
        return RowBatch(columns, lines[order], np.array(sorted(rows.keys() - valid_rows), np.int64), batch.progress)


def open_table(path: Path, encoding: str = "utf-8") -> InputTable:
    """Open a file's table. Of several sheets or members, choose the one whose header has the most known aliases.

    Args:
        path: File, archive, workbook or directory.
        encoding: Text encoding.
    """
    tables, _ = open_tables(path, encoding)
    return max(tables, key=lambda table: len({normalize_header(name) for name in table.names} & ALL_HEADERS))


def open_tables(path: Path, encoding: str = "utf-8") -> tuple[list[InputTable], list[str]]:
    """Open every table in a file, archive or directory.

    Args:
        path: File, archive, workbook or directory.
        encoding: Text encoding.

    Returns:
        The tables, and the names of the skipped files and sheets.
    """
    parts, skipped = list_parts(path)
    tables, empty = open_parts(parts, encoding)
    if not tables:
        raise InputError(f"{path.name} holds no table with rows of data.")
    return tables, skipped + empty


def open_parts(parts: list[TablePart], encoding: str) -> tuple[list[InputTable], list[str]]:
    """Open the table of each part.

    Args:
        parts: Files, archive members or sheets.
        encoding: Text encoding.

    Returns:
        The tables, and the names of the parts without one: empty files, and sheets of notes.
    """
    tables, empty = [], []
    for part in parts:
        try:
            tables.append(open_part(part, encoding))
        except InputError as error:
            if len(parts) == 1 or not (isinstance(error, NoRowsError) or part.content is not None):
                raise
            empty.append(part.name)
    return tables, empty


def open_part(part: TablePart, encoding: str = "utf-8") -> InputTable:
    """Detect a table's delimiter and header, and sample its first rows.

    Args:
        part: File, archive member or sheet.
        encoding: Text encoding; ignored for sheets and Parquet.
    """
    if part.content is not None:
        encoding = "utf-8"
    with _translate_read_errors(part, encoding):
        if part.is_parquet:
            return _open_parquet(part)
        lines = _read_head_lines(part, encoding)
    if not any(line.strip() for line in lines):
        raise NoRowsError(f"{part.name} is empty.")
    separator, width = detect_separator(lines, part.name)
    rows = [split_line(line, separator) for line in lines]
    header_index = detect_header(rows, width)
    if header_index is None:
        first_data_index, names = find_first_full_row(rows, width), []
    else:
        first_data_index, names = header_index + 1, rows[header_index]
    width = max(width, len(names))
    sample = [pad_row(row, width)[:width] for row in rows[first_data_index:] if any(row)]
    if not sample:
        raise NoRowsError(f"{part.name} has no rows of data.")
    names = pad_row(names, width)
    unnamed = frozenset(i for i, name in enumerate(names) if not name)
    names = [name or str(position) for position, name in enumerate(names, start=1)]
    return InputTable(part, names, sample, header_index is not None, separator, encoding, first_data_index, unnamed)


def _read_head_lines(part: TablePart, encoding: str) -> list[str]:
    """Return complete lines from the start of a text file, at least `_MIN_HEAD_LINES` if it has that many."""
    with part.open_stream() as (raw_stream, _):
        stream = pa.input_stream(raw_stream, compression=part.compression)
        head = chunk = stream.read(_HEAD_BYTES)
        while chunk and len(head.splitlines()) < _MIN_HEAD_LINES and len(head) < _BLOCK_BYTES:
            chunk = stream.read(len(head))
            head += chunk
        is_truncated = bool(stream.read(1))
    text = codecs.getincrementaldecoder(encoding)().decode(head).removeprefix("\ufeff")
    if "\0" in text[:2]:  # UTF-16 without a byte-order mark is also valid UTF-8
        raise UnicodeError
    lines = [line.rstrip("\r\n") for line in io.StringIO(text, newline="")]
    if is_truncated and len(lines) == 1:
        raise InputError(f"The first line of {part.name} is longer than {_BLOCK_BYTES >> 20} MB, so it is not a table.")
    return lines[:-1] if is_truncated else lines


def _open_parquet(part: TablePart) -> InputTable:
    with part.open_stream() as (raw_stream, _):
        file = pq.ParquetFile(raw_stream)
        if not file.metadata.num_rows:
            raise NoRowsError(f"{part.name} has no rows of data.")
        head = next(file.iter_batches(min(2_000, max(10, _PARQUET_SAMPLE_VALUES // len(file.schema_arrow)))))
    columns = [to_text(column).to_pylist() for column in head.columns]
    return InputTable(part, head.schema.names, [list(row) for row in zip(*columns, strict=True)])


@contextmanager
def _translate_read_errors(part: TablePart, encoding: str) -> Iterator[None]:
    """Convert read errors to an `InputError` whose message never quotes a row."""
    try:
        "".encode(encoding)
    except LookupError:
        raise InputError(f"--encoding: {encoding!r} is not an encoding; common ones are gbk and cp1252.") from None
    try:
        yield
    except (UnicodeError, pa.ArrowException, OSError) as error:
        cause = str(error).partition("\n")[0]
        if isinstance(error, UnicodeError) or "invalid UTF8" in cause:
            raise InputError(
                f"{part.name} is not {encoding} text. Name its encoding: --encoding utf-16 for UTF-16 (Excel's "
                "Unicode text), gbk for Chinese, or cp1252 for Western European text."
            ) from None
        if "straddl" in cause or "CSV parse error" in cause:
            raise InputError(f"{part.name} has a quotation mark that is never closed.") from None
        raise InputError(f"{part.name} cannot be read: {cause.replace(str(part.path), part.name)[:150]}") from None


def _prefetch_batches(batches: Iterator[RowBatch]) -> Iterator[RowBatch]:
    """Yield the batches, reading ahead in a background thread."""
    executor = ThreadPoolExecutor(1)
    try:
        futures = deque(executor.submit(next, batches, None) for _ in range(_PREFETCH_BATCHES))
        while batch := futures.popleft().result():
            futures.append(executor.submit(next, batches, None))
            yield batch
    finally:
        executor.shutdown(cancel_futures=True)


def _trim_whitespace(values: pa.Array) -> pa.Array:
    """Trim whitespace. A scan of the raw bytes skips the slower kernel for the many columns that have none."""
    if not len(values) or not values.buffers()[2].size:
        return values
    offsets = np.frombuffer(values.buffers()[1], np.int32, len(values) + 1, 4 * values.offset)
    text = np.frombuffer(values.buffers()[2], np.int8)  # bytes beyond ASCII are negative
    if (
        text.min() > _SPACE
        or min(text.take(edge, mode="clip").min() for edge in (offsets[:-1], offsets[1:] - 1)) > _SPACE
    ):
        return values
    return pc.utf8_trim_whitespace(values)


def _drop_blank_rows(batch: RowBatch) -> RowBatch:
    is_blank_row = np.ones(len(batch.lines), bool)
    for values in batch.columns.values():
        empty = values.is_null() if pa.types.is_timestamp(values.type) else pc.equal(values, "")
        is_blank_row &= empty.to_numpy(False)
        if not is_blank_row.any():
            return batch
    return batch.filter_rows(~is_blank_row)

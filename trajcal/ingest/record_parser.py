"""Parsing of one delivery of records into numeric rows, with dictionary-encoded users and tower keys."""

import math
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from trajcal.base import progress
from trajcal.base.errors import InputError
from trajcal.base.hashing import hash_user_id
from trajcal.ingest.column_aliases import normalize_header
from trajcal.ingest.columns import ColumnRoles, get_role_values, list_assigned_columns
from trajcal.ingest.datum import to_wgs84
from trajcal.ingest.deliveries import Delivery
from trajcal.ingest.merge import RejectCause
from trajcal.ingest.staging import ROW_DTYPE
from trajcal.ingest.table import InputTable, RowBatch
from trajcal.ingest.time_columns import get_time_values
from trajcal.ingest.times import RowOrderDetector, mark_second_occurrence, parse_times, to_instants
from trajcal.ingest.towers import MAX_TOWERS
from trajcal.ingest.values import (
    check_positions_in_range,
    is_id_like,
    join_ids,
    normalize_ids,
    parse_positions,
    reject_rounded_ids,
)

ErasedIds = Mapping[str, Any]  # the `key` and `hashes` of a study's erased user ids
_EMPTY_STRINGS = pa.array([], pa.string())
NO_USER = -1
ERASED_USER = -2
_MAX_BUFFERED_ROWS = 4_000_000
_POSITION_CHECK_KEY_COUNT = 5_000
MAX_EVENT_TYPES = 1_000
REJECTS_SCHEMA = pa.schema({"line": pa.int64(), "cause": pa.int8()})


@dataclass(frozen=True)
class ParsedBatch:
    """Parsed rows whose user ids are not yet encoded."""

    user_ids: pa.Array
    rows: np.ndarray
    delay: np.ndarray  # as returned by `clock.to_utc`


def is_erased(ids: pa.Array, erased: ErasedIds | None) -> np.ndarray:
    """Return a mask of the ids that are erased, in either their raw or their normalised form.

    Args:
        ids: User ids as written in the file.
        erased: Keyed hashes of the study's erased ids, or None.
    """
    if not erased:
        return np.zeros(len(ids), bool)
    hashes = set(erased["hashes"])
    variants = zip(ids.to_pylist(), normalize_ids(ids).to_pylist(), strict=True)
    return np.array(
        [any(hash_user_id(erased["key"], user_id) in hashes for user_id in set(pair)) for pair in variants], bool
    )


class _StringEncoder:
    """Incremental dictionary encoder that numbers strings in order of first appearance."""

    def __init__(self) -> None:
        self.vocabulary = _EMPTY_STRINGS

    def encode_strings(self, *texts: pa.Array) -> tuple[np.ndarray, pa.Array]:
        """Return each string's code, and the strings that are new. Every call rehashes the vocabulary.

        Args:
            *texts: String arrays, encoded as their concatenation.
        """
        previous_size = len(self.vocabulary)
        encoded = pa.concat_arrays([self.vocabulary, *texts]).dictionary_encode()
        self.vocabulary = encoded.dictionary
        return encoded.indices.to_numpy()[previous_size:], self.vocabulary[previous_size:]


class TowerKeyEncoder:
    """Encoder of distinct (tower id, position) keys. Each raw value is normalised once, on first appearance."""

    def __init__(self, file_name: str, needs_positions: bool) -> None:
        self._file_name = file_name
        self._unchecked_positions: list[list[pa.Array]] | None = [] if needs_positions else None
        self._raw_encoder = _StringEncoder()
        self._code_by_raw_index = np.empty(0, np.int32)
        self._codes: dict[tuple[str, float, float], int] = {}
        self._record_counts = np.zeros(0, np.int64)

    def encode_batch(self, roles: ColumnRoles, batch: RowBatch) -> np.ndarray:
        """Return each row's key code, or -1 for a row with neither an id nor a position.

        Args:
            roles: Column indices of each role.
            batch: Rows to encode.
        """
        ids = [batch.columns[i].cast(pa.string()) for i in roles.get("tower", roles.get("place", []))]
        position = [get_role_values(batch, roles[role]).cast(pa.string()) for role in ("lon", "lat") if role in roles]
        fields = ids + position
        raw_indices, new_values = self._raw_encoder.encode_strings(
            pc.binary_join_element_wise(*fields, "\x1f") if fields[1:] else fields[0]
        )
        if len(self._raw_encoder.vocabulary) > MAX_TOWERS:
            raise InputError(f"{self._file_name} has more than {MAX_TOWERS:,} distinct towers or positions.")
        if len(new_values):
            row_by_raw_index = np.empty(len(self._raw_encoder.vocabulary), np.int64)
            row_by_raw_index[raw_indices] = np.arange(len(raw_indices))
            rows = row_by_raw_index[-len(new_values) :]
            tower_ids = join_ids([field.take(rows) for field in ids]) if ids else pa.repeat("", len(new_values))
            codes = self._assign_codes(tower_ids, [field.take(rows) for field in position], needs_id="place" in roles)
            self._code_by_raw_index = np.append(self._code_by_raw_index, codes)
        return self._code_by_raw_index[raw_indices]

    def _assign_codes(self, ids: pa.Array, position: list[pa.Array], *, needs_id: bool) -> np.ndarray:
        reject_rounded_ids(ids, self._file_name)
        lon = lat = np.full(len(ids), np.nan)
        if position:
            lon, lat = parse_positions(*position)
            if self._unchecked_positions is not None:
                self._unchecked_positions.append(position)
                if sum(len(lon_text) for lon_text, _ in self._unchecked_positions) >= _POSITION_CHECK_KEY_COUNT:
                    self._check_positions()
        codes = np.full(len(ids), -1, np.int32)
        for i, (tower_id, x, y) in enumerate(zip(ids.to_pylist(), lon.tolist(), lat.tolist(), strict=True)):
            if not math.isnan(x) and (tower_id or not needs_id):
                codes[i] = self._codes.setdefault((tower_id or f"{x:.6f} {y:.6f}", x, y), len(self._codes))
            elif tower_id:
                codes[i] = self._codes.setdefault((tower_id, np.nan, np.nan), len(self._codes))
        return codes

    def _check_positions(self) -> None:
        """Check the first keys together and once, so that one small part with bad coordinates is not decisive."""
        if self._unchecked_positions:
            lon_text, lat_text = map(pa.concat_arrays, zip(*self._unchecked_positions, strict=True))
            check_positions_in_range(lon_text, lat_text, self._file_name)
        self._unchecked_positions = None

    def count_records(self, codes: np.ndarray) -> None:
        """Add accepted rows to the record count of each key.

        Args:
            codes: Key code of each row.
        """
        self._record_counts = _accumulate_counts(self._record_counts, codes, len(self._codes))

    def to_frame(self, datum: str) -> pd.DataFrame:
        """Return `tower_id`, `lon` and `lat` (WGS 84) for each code.

        A key that occurs only in rejected rows, such as those of an erased user, is blank. An id without a valid
        position takes the one that its other rows agree on.

        Args:
            datum: Datum of the coordinates in the file.
        """
        self._check_positions()
        keys = pd.DataFrame(list(self._codes), columns=["tower_id", "lon", "lat"])
        keys = keys.astype({"tower_id": "str", "lon": float, "lat": float})
        keys["lon"], keys["lat"] = to_wgs84(keys["lon"].to_numpy(), keys["lat"].to_numpy(), datum)
        is_used = np.pad(self._record_counts, (0, len(keys) - len(self._record_counts))) > 0
        keys.loc[~is_used] = ("", np.nan, np.nan)
        if keys["lon"].hasnans:
            unambiguous = keys.dropna().drop_duplicates().drop_duplicates("tower_id", keep=False).set_index("tower_id")
            keys = keys.fillna(unambiguous.reindex(keys["tower_id"]).set_axis(keys.index))
        return keys


class UserEncoder:
    """Encoder of user ids, in order of appearance. Each raw value is normalised once, on first appearance."""

    def __init__(self, file_name: str, erased: ErasedIds | None) -> None:
        self.record_counts = np.zeros(0, np.int64)
        self._file_name = file_name
        self._erased = erased
        self._raw_encoder = _StringEncoder()
        self._id_encoder = _StringEncoder()
        self._code_by_raw_index = np.empty(0, np.int32)

    @property
    def ids(self) -> pa.Array:
        return self._id_encoder.vocabulary

    def encode_batches(self, batches: Iterator[ParsedBatch]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each batch's rows, with `user` set to a code, `NO_USER` or `ERASED_USER`, and their delays.

        Encoding rehashes the vocabulary, so batches are buffered until their rows far outnumber it.

        Args:
            batches: Parsed batches in file order.
        """
        buffer: list[ParsedBatch] = []
        buffered_row_count = 0
        for batch in batches:
            buffer.append(batch)
            buffered_row_count += len(batch.rows)
            if buffered_row_count > min(8 * len(self.ids), _MAX_BUFFERED_ROWS):
                yield from self._encode_buffer(buffer)
                buffer = []
                buffered_row_count = 0
        yield from self._encode_buffer(buffer)

    def count_records(self, codes: np.ndarray) -> None:
        """Add accepted rows to the record count of each user.

        Args:
            codes: User code of each row.
        """
        self.record_counts = _accumulate_counts(self.record_counts, codes, len(self.ids))

    def _encode_buffer(self, batches: list[ParsedBatch]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        raw_indices, new_values = self._raw_encoder.encode_strings(*(batch.user_ids for batch in batches))
        if len(new_values):
            self._code_by_raw_index = np.append(self._code_by_raw_index, self._assign_codes(new_values))
        start = 0
        for batch in batches:
            batch.rows["user"] = self._code_by_raw_index[raw_indices[start : start + len(batch.rows)]]
            start += len(batch.rows)
            yield batch.rows, batch.delay

    def _assign_codes(self, raw_ids: pa.Array) -> np.ndarray:
        reject_rounded_ids(raw_ids, self._file_name)
        ids = normalize_ids(raw_ids)
        codes = np.zeros(len(ids), np.int32)
        codes[is_erased(raw_ids, self._erased)] = ERASED_USER
        codes[pc.equal(ids, "").to_numpy(False)] = NO_USER
        is_user = codes == 0
        codes[is_user], _ = self._id_encoder.encode_strings(ids.filter(is_user))
        return codes


def _accumulate_counts(counts: np.ndarray, codes: np.ndarray, size: int) -> np.ndarray:
    """Return `counts`, padded to `size`, plus the occurrences of each of `codes`."""
    return np.pad(counts, (0, size - len(counts))) + np.bincount(codes, minlength=size)


def parse_to_directory(
    delivery: Delivery,
    directory: Path,
    *,
    zone: str,
    time_format: str,
    datum: str,
    erased: ErasedIds | None,
    needs_positions: bool = True,
    max_rows: int | None = None,
) -> dict[str, Any]:
    """Parse a delivery, in file order, into the file `rows` and the tables `users`, `keys` and `rejects`.

    A row's `user` and `key` index `users` and `keys`. Line numbers are cumulative over the delivery's tables.

    Args:
        delivery: Tables to parse.
        directory: Existing output directory.
        zone: Time zone of times that have no UTC offset.
        time_format: Format of the time column; not `auto`.
        datum: Datum of the records' coordinates.
        erased: Keyed hashes of the user ids whose rows are rejected, or None.
        needs_positions: Whether coordinates that are mostly out of range are an error. False if a tower table lists
            the delivery's towers.
        max_rows: Stop after the batch that reaches this row count. None reads all rows.

    Returns:
        The fields of `SourceSummary` that parsing determines.
    """
    users = UserEncoder(delivery.name, erased)
    with (
        (directory / "rows").open("wb") as rows_file,
        pq.ParquetWriter(directory / "rejects.parquet", REJECTS_SCHEMA) as rejects,
    ):
        parser = _RecordParser(delivery.name, zone, time_format, rejects, needs_positions)
        repeated = [(np.empty(0, ROW_DTYPE), np.empty(0, np.int64))]  # buffered until all repeated-hour rows are read
        for rows, delay in users.encode_batches(parser.parse_delivery(delivery, max_rows)):
            if (has_no_user := rows["user"] < 0).any():
                causes = np.where(rows["user"] == ERASED_USER, RejectCause.ERASED_USER, RejectCause.NO_USER)
                parser.reject_lines(rows["line"][has_no_user], causes[has_no_user])
                rows, delay = rows[~has_no_user], delay[~has_no_user]
            users.count_records(rows["user"])
            parser.key_encoder.count_records(rows["key"])
            if (is_repeated := delay > 0).any():
                repeated.append((rows[is_repeated], delay[is_repeated]))
                rows = rows[~is_repeated]
            rows_file.write(rows.data)
        rows, delay = map(np.concatenate, zip(*repeated, strict=True))
        rows["time"] += delay * mark_second_occurrence(
            rows["user"], rows["time"], delay, newest_first=parser.order_detector.newest_first
        )
        rows_file.write(rows.data)
    pq.write_table(pa.table({"user_id": users.ids, "records": users.record_counts}), directory / "users.parquet")
    parser.key_encoder.to_frame(datum).to_parquet(directory / "keys.parquet")
    return {
        "time_format": time_format,
        "events": list(parser.events),
        "parts": parser.parts,
        "newest_first": parser.order_detector.newest_first,
        **parser.counts,
    }


def find_erased_aliases(
    delivery: Delivery, headers: Collection[str], previous_user_columns: list[int], erased: ErasedIds
) -> set[str]:
    """Return the user ids of the rows that contain an erased id in another column.

    Args:
        delivery: Tables to scan.
        headers: Normalised headers of the columns to scan.
        previous_user_columns: Indices of the columns that held the user in an earlier import of this delivery.
        erased: Keyed hashes of the erased ids.
    """
    aliases: set[str] = set()
    for table, roles in delivery.tables:
        candidates = [[i] for i, name in enumerate(table.names) if normalize_header(name) in headers] + [
            previous_user_columns
        ]
        candidates = [columns for columns in candidates if columns and columns != roles["user"]]
        required_columns = sorted({i for columns in (*candidates, roles["user"]) for i in columns})
        for batch in table.iter_batches(required_columns) if candidates else ():
            for columns in candidates:
                encoded = get_role_values(batch, columns).cast(pa.string()).dictionary_encode()
                is_erased_row = is_erased(encoded.dictionary, erased)[encoded.indices.to_numpy()]
                aliases.update(
                    normalize_ids(get_user_ids(table, roles, batch).filter(is_erased_row).unique()).to_pylist()
                )
    return aliases - {""}


def get_user_ids(table: InputTable, roles: ColumnRoles, batch: RowBatch) -> pa.Array:
    """Return each row's raw user id: the value of the user column, or the file's stem if there is none.

    Args:
        table: Table that the batch was read from.
        roles: Column indices of each role.
        batch: Rows of the table.
    """
    if roles["user"]:
        return get_role_values(batch, roles["user"]).cast(pa.string())
    file_name = table.part.file_name
    uncompressed_name = file_name.with_suffix("") if table.part.compression else file_name
    return pa.repeat(uncompressed_name.stem, len(batch.lines))


def _select_recipients(roles: ColumnRoles, batch: RowBatch) -> tuple[ColumnRoles, RowBatch]:
    """Return the roles and rows of the calls' other parties. A party on another network has no tower, and no record."""
    shared_roles = {role: roles[role] for role in ("time", "event") if role in roles}
    has_tower = pc.not_equal(join_ids([batch.columns[i] for i in roles["recipient_tower"]]), "").to_numpy(False)
    rows = replace(batch.filter_rows(has_tower), malformed_lines=batch.malformed_lines[:0])
    return shared_roles | {"user": roles["recipient"], "tower": roles["recipient_tower"]}, rows


class _RecordParser:
    """Converts a delivery's batches to numeric rows, writes the rejected lines and holds the code tables."""

    def __init__(
        self, name: str, zone: str, time_format: str, rejects: pq.ParquetWriter, needs_positions: bool
    ) -> None:
        self.key_encoder = TowerKeyEncoder(name, needs_positions)
        self.events: dict[str, int] = {}
        self.order_detector = RowOrderDetector()
        self.parts: list[tuple[str, int]] = []  # name and line offset of each table
        self.counts = dict.fromkeys(("read", "local_times", "absolute_times", "repeated_hour", "skipped_hour"), 0)
        self._name = name
        self._zone = zone
        self._time_format = time_format
        self._rejects = rejects

    def parse_delivery(self, delivery: Delivery, max_rows: int | None) -> Iterator[ParsedBatch]:
        """Yield the parsed batches of every table, without the rejected rows.

        Args:
            delivery: Tables to parse.
            max_rows: Stop after the batch that reaches this row count. None reads all rows.
        """
        line_offset = 0
        for table_index, (table, roles) in enumerate(delivery.tables):
            self.parts.append((table.name, line_offset))
            last_line = 0
            for batch in table.iter_batches(list_assigned_columns(roles)):
                progress.report_progress(
                    f"Reading {delivery.name}", (table_index + batch.progress) / len(delivery.tables)
                )
                last_line = max(last_line, batch.lines.max(initial=0), batch.malformed_lines.max(initial=0))
                yield self._parse_batch(table, roles, batch, line_offset)
                if "recipient" in roles:
                    yield self._parse_batch(table, *_select_recipients(roles, batch), line_offset)
                if max_rows and self.counts["read"] >= max_rows:
                    return
            line_offset += int(last_line)

    def reject_lines(self, lines: np.ndarray, causes: np.ndarray) -> None:
        """Append lines to the table of rejects.

        Args:
            lines: Line numbers, cumulative over the delivery's tables.
            causes: `RejectCause` of each line.
        """
        if len(lines):
            self._rejects.write_table(pa.table([lines, causes.astype(np.int8)], schema=REJECTS_SCHEMA))

    def _parse_batch(self, table: InputTable, roles: ColumnRoles, batch: RowBatch, line_offset: int) -> ParsedBatch:
        user_ids = get_user_ids(table, roles, batch)
        times = parse_times(get_time_values(table, roles["time"], batch), self._time_format)
        has_valid_time = times.is_valid
        rows = np.empty(len(user_ids), ROW_DTYPE)
        rows["time"], delay = to_instants(times, self._zone)
        rows["key"] = self.key_encoder.encode_batch(roles, batch)
        rows["event"] = self._encode_events(roles, batch)
        rows["line"] = batch.lines + line_offset

        absolute_count = int((has_valid_time & times.is_absolute).sum())
        self.counts["read"] += len(rows) + len(batch.malformed_lines)
        self.counts["absolute_times"] += absolute_count
        self.counts["local_times"] += int(has_valid_time.sum()) - absolute_count
        self.counts["repeated_hour"] += int((delay > 0).sum())
        self.counts["skipped_hour"] += int((delay < 0).sum())
        self.order_detector.add_times(rows["time"])

        self.reject_lines(
            batch.malformed_lines + line_offset, np.full(len(batch.malformed_lines), RejectCause.TOO_MANY_FIELDS)
        )
        is_valid = has_valid_time & (rows["key"] >= 0)
        if is_valid.all():
            return ParsedBatch(user_ids, rows, delay)
        causes = np.select(
            [~times.is_parsed, ~has_valid_time],
            [RejectCause.UNREADABLE_TIME, RejectCause.TIME_OUT_OF_RANGE],
            RejectCause.NO_TOWER,
        )
        self.reject_lines(rows["line"][~is_valid], causes[~is_valid])
        return ParsedBatch(user_ids.filter(is_valid), rows[is_valid], delay[is_valid])

    def _encode_events(self, roles: ColumnRoles, batch: RowBatch) -> np.ndarray | int:
        columns = roles.get("event", roles.get("split"))
        if columns is None:
            return self.events.setdefault("", len(self.events))
        encoded = get_role_values(batch, columns).cast(pa.string()).dictionary_encode()
        event_types = [
            unicodedata.normalize("NFKC", name).casefold() for name in normalize_ids(encoded.dictionary).to_pylist()
        ]
        # A row with shifted fields can have a user id in this column, and reports display event types.
        codes = [
            self.events.setdefault("other" if is_id_like(event_type) else event_type, len(self.events))
            for event_type in event_types
        ]
        if len(self.events) > MAX_EVENT_TYPES:
            raise InputError(
                f"The event column of {self._name} has over {MAX_EVENT_TYPES:,} distinct values. Omit it with --column "
                "event=."
            )
        return np.array(codes, np.int16)[encoded.indices.to_numpy()]

"""Reading of a table's time role: joining a date with a time of day, and the time zone that a header states."""

import re
from zoneinfo import available_timezones

import pyarrow as pa
import pyarrow.compute as pc

from trajcal.base.errors import InputError
from trajcal.ingest.columns import get_role_values
from trajcal.ingest.table import InputTable, RowBatch

_UTC_HEADER = re.compile(r"(?<![a-z])(?:utc|gmt)(?![a-z]) *(?:(?P<sign>[-+]) *(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?")
_MAX_OFFSET_HOURS = {"+": 14, "-": 12}


def get_time_values(table: InputTable, columns: list[int], batch: RowBatch | None = None) -> pa.Array:
    """Return the values of the time role, with its columns joined by a space.

    A time of day that is stored as an integer, such as 50719 for 05:07:19, is rewritten with colons.

    Args:
        table: Table that contains the columns.
        columns: Column indices of the time role.
        batch: Rows of the table. By default, its sample.
    """
    batch = batch or table.get_sample_batch(columns)
    if len(columns) == 2 and (digit_count := table.detect_clock_digits(columns[1])):
        digits = batch.columns[columns[1]]
        padded = pc.utf8_rpad(pc.utf8_lpad(digits, digit_count, "0"), 6, "0")
        clock = pc.replace_substring_regex(padded, r"^(\d\d)(\d\d)(\d\d)$", r"\1:\2:\3")
        batch = batch.replace_column(columns[1], pc.if_else(pc.equal(digits, ""), "", clock))
    return get_role_values(batch, columns, " ")


def parse_header_timezone(table: InputTable, columns: list[int]) -> str | None:
    """Return the time zone that a time header states, as in `time (UTC)`, `utcTimestamp` or `time [Europe/Rome]`.

    Args:
        table: Table that contains the columns.
        columns: Column indices of the time role.

    Returns:
        An IANA time zone name, or None if the headers state none.

    Raises:
        InputError: If the header states a UTC offset that no fixed time zone has.
    """
    header = " ".join(table.names[i] for i in columns)
    if (name := re.search(r"[A-Z]\w+(?:/[A-Z][\w-]+)+", header)) and name[0] in available_timezones():
        return name[0]
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", header).lower()
    match = _UTC_HEADER.search(words.replace("−", "-"))
    if not match:
        return None
    hours = int(match["hours"] or 0)
    if int(match["minutes"] or 0) or (hours and hours > _MAX_OFFSET_HOURS[match["sign"]]):
        raise InputError(
            f"The time header of {table.name} states the offset {match[0].upper()}. Name its time zone with "
            "--file-timezone, such as Asia/Kolkata."
        )
    # The signs of the Etc zones are inverted.
    return f"Etc/GMT{'-' if match['sign'] == '+' else '+'}{hours}" if hours else "UTC"

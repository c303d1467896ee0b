"""Parsing of timestamps in operators' and spreadsheets' formats, and their conversion to UTC across daylight saving."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import permutations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trajcal.base.clock import DAY_US, HOUR_US, MINUTE_US, SECOND_US, to_utc, to_wall_time
from trajcal.base.errors import InputError
from trajcal.base.tracks import mark_run_starts
from trajcal.ingest.values import normalize_digits, parse_numbers

MIN_TIME_US = np.datetime64("1990", "us").astype(np.int64)
MAX_TIME_US = np.datetime64("2100", "us").astype(np.int64)
_MICROS_PER_UNIT = {"unix-s": SECOND_US, "unix-ms": 1_000, "unix-us": 1, "unix-ns": 0.001, "excel": DAY_US}
_EXCEL_EPOCH_DAYS = 25_569
# field indices of year, month and day
_DATE_ORDERS = {"year-first": (0, 1, 2), "day-first": (2, 1, 0), "month-first": (2, 0, 1)}
_MONTHS = pa.array(["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"])
_COMPACT = r"^(\d{4})(\d\d)(\d\d)[ t_]?(\d\d):?(\d\d):?"
_COMPACT_DATE = r"^(\d{4})(\d\d)(\d\d)($|[ t_]\d\d?[:.])"
# The order of C's `ctime`, which Twitter's and Foursquare's data follow: Mon Apr 15 03:07:19 +0000 2024
_YEAR_LAST = r"^((?:[a-z]+,? )?[a-z]{3,9} +\d\d?),? (\d\d?:\d\d.*) (\d{4})$"
_REDUNDANT_MIDNIGHT = r"[ t]00:00:00(?:\.0+)? (\d\d?:)"  # a date stored as a datetime, joined to a time column
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ][\d:.]+(?P<offset>Z|[-+][\d:]+)?)?")
_DATE = (
    r"^'?(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?P<a>\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?[-/. 年]+(?P<b>\d{1,2}|[a-z]{3,9})(?:st|nd|rd|th)?[-/., 月]+"
    r"(?P<c>\d{1,4})日?"
    r"(?:[t ,_]+(?P<hour>\d{1,2})[:.](?P<minute>\d\d)(?:[:.]?(?P<second>\d\d(?:[.,]\d+)?))?[\s\p{Zs}]*"
    r"(?:(?P<half>[ap])\.?m\.?)?)?"
    r"\s*(?P<zone>(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<zone_hour>\d\d?):?(?P<zone_minute>\d\d)?)?)$"
)
_OUTLIER_RATIO = 100  # rows that contradict a date order are outliers if this many times more rows agree with it


@dataclass(frozen=True)
class ParsedTimes:
    """Microseconds since 1970: UTC where `is_absolute`, else local wall-clock time."""

    micros: np.ndarray
    is_absolute: np.ndarray
    is_parsed: np.ndarray

    @property
    def is_valid(self) -> np.ndarray:
        return self.is_parsed & (self.micros >= MIN_TIME_US) & (self.micros < MAX_TIME_US)


def parse_times(values: pa.Array, time_format: str) -> ParsedTimes:
    """Parse timestamps. A leading four-digit year or a month name overrides the format's date order.

    Args:
        values: Strings or Arrow timestamps.
        time_format: A date order such as `day-first`, `compact`, a `unix-*` unit or `excel`.
    """
    if pa.types.is_timestamp(values.type):
        return _convert_timestamps(values)
    if time_format in _MICROS_PER_UNIT:
        return _parse_numeric_times(values, time_format)
    if len(values) and (iso := _ISO.fullmatch(values[0].as_py())):
        with suppress(pa.ArrowInvalid):  # Arrow's cast is much faster, but requires every value to be ISO 8601
            return _convert_timestamps(values.cast(pa.timestamp("us", "UTC" if iso["offset"] else None)))
    encoded = values.dictionary_encode()
    times = _parse_textual_times(encoded.dictionary, time_format)
    indices = encoded.indices.to_numpy()
    return ParsedTimes(times.micros[indices], times.is_absolute[indices], times.is_parsed[indices])


def _convert_timestamps(values: pa.Array) -> ParsedTimes:
    micros = values.cast(pa.timestamp("us", values.type.tz), safe=False).cast(pa.int64()).fill_null(0).to_numpy()
    return ParsedTimes(micros, np.full(len(values), values.type.tz is not None), values.is_valid().to_numpy(False))


def _parse_numeric_times(values: pa.Array, time_format: str) -> ParsedTimes:
    numbers = parse_numbers(values)
    parsed = np.abs(numbers) * _MICROS_PER_UNIT[time_format] < 2.0**62
    numbers = np.where(parsed, numbers, 0)
    if time_format == "excel":
        micros = np.rint((numbers - _EXCEL_EPOCH_DAYS) * (DAY_US // SECOND_US)).astype(np.int64) * SECOND_US
    else:
        micros = np.rint(numbers * _MICROS_PER_UNIT[time_format]).astype(np.int64)
    return ParsedTimes(micros, np.full(len(values), time_format != "excel"), parsed)


def _parse_textual_times(values: pa.Array, time_format: str) -> ParsedTimes:
    text = pc.replace_substring_regex(pc.utf8_lower(normalize_digits(values)), _COMPACT, r"\1-\2-\3 \4:\5")
    text = pc.replace_substring_regex(text, _COMPACT_DATE, r"\1-\2-\3\4")
    text = pc.replace_substring_regex(text, _YEAR_LAST, r"\1 \3 \2")
    text = pc.replace_substring_regex(text, _REDUNDANT_MIDNIGHT, r" \1")
    matches = pc.extract_regex(text, _DATE)
    groups = {field.name: pc.struct_field(matches, field.name).fill_null("") for field in matches.type}
    numeric = ("a", "b", "c", "hour", "minute", "second", "zone_hour", "zone_minute")
    numbers = {name: _parse_date_field(groups[name]) for name in numeric}
    year, month, day = _resolve_date_fields(groups, numbers, time_format)

    is_am = pc.equal(groups["half"], "a").to_numpy(False)
    is_pm = pc.equal(groups["half"], "p").to_numpy(False)
    hour = np.where(is_am | is_pm, numbers["hour"] % 12 + 12 * is_pm, numbers["hour"])
    time_of_day = hour * HOUR_US + numbers["minute"] * MINUTE_US + np.rint(numbers["second"] * SECOND_US)
    sign = np.where(pc.equal(groups["sign"], "-").to_numpy(False), -1, 1)
    offset = sign * (numbers["zone_hour"] * HOUR_US + numbers["zone_minute"] * MINUTE_US)

    months = ((year - 1970) * 12 + month - 1).astype("M8[M]")
    date = months.astype("M8[D]") + (day - 1)
    parsed = matches.is_valid().to_numpy(False) & (month >= 1) & (month <= 12) & (date.astype("M8[M]") == months)
    parsed &= (time_of_day <= DAY_US) & (numbers["minute"] < 60) & (numbers["second"] < 61)
    micros = date.astype(np.int64) * DAY_US + (time_of_day - offset).astype(np.int64)
    return ParsedTimes(micros, pc.not_equal(groups["zone"], "").to_numpy(False), parsed)


def _parse_date_field(text: pa.Array) -> np.ndarray:
    """Parse a date field, with 0 for invalid values. It has few distinct values, so each is parsed once."""
    encoded = text.dictionary_encode()
    return np.nan_to_num(parse_numbers(encoded.dictionary))[encoded.indices.to_numpy()]


def _parse_month_names(text: pa.Array) -> np.ndarray:
    """Return the number of each named month, or 0."""
    return pc.index_in(pc.utf8_slice_codeunits(text, 0, 3), _MONTHS).fill_null(-1).to_numpy() + 1


def _resolve_date_fields(
    groups: dict[str, pa.Array], numbers: dict[str, np.ndarray], time_format: str
) -> tuple[np.ndarray, ...]:
    """Return year, month and day from the fields `a`, `b` and `c` of each date."""
    month_in_a = _parse_month_names(groups["a"])
    month_in_b = _parse_month_names(groups["b"])
    fields = np.stack([numbers["a"] + month_in_a, numbers["b"] + month_in_b, numbers["c"]]).astype(np.int64)
    order = np.select(
        [numbers["a"] > 99, month_in_a > 0, month_in_b > 0],
        [np.array(_DATE_ORDERS[name])[:, None] for name in ("year-first", "month-first", "day-first")],
        np.array(_DATE_ORDERS.get(time_format, _DATE_ORDERS["year-first"]))[:, None],
    )
    year, month, day = np.take_along_axis(fields, order, axis=0)
    century = np.select([year >= 100, year < 90], [0, 2000], 1900)
    return year + century, month, day


def is_time_column(sample: pa.Array) -> bool:
    """Return whether most values parse as times, other than Excel serial numbers, and span under 1,000 days.

    Args:
        sample: First values of a column.
    """
    for time_format in ("unix-s", "unix-ms", *_DATE_ORDERS):
        times = parse_times(sample, time_format)
        if (
            times.is_valid.mean() > 0.5
            and np.ptp(np.quantile(times.micros[times.is_valid], [0.02, 0.98])) < 1_000 * DAY_US
        ):
            return True
    return False


def detect_time_format(
    sample: pa.Array, read_all: Callable[[], Iterable[pa.Array]], file_name: str, default_order: str | None = None
) -> str:
    """Return the only format in which the times are valid, or raise `InputError` if there is none or several.

    Args:
        sample: First values of the time column.
        read_all: Returns all values in batches. Called only to resolve the order of dates such as 1/3/2015.
        file_name: File name for error messages.
        default_order: Date order of the study's earlier files, used if all values leave the order ambiguous.
    """
    candidates = {time_format: parse_times(sample, time_format) for time_format in (*_DATE_ORDERS, *_MICROS_PER_UNIT)}
    best = max(candidates, key=lambda time_format: candidates[time_format].is_valid.sum())
    if not candidates[best].is_valid.any():
        raise InputError(
            f"The time column of {file_name} does not contain times between 1990 and 2100. "
            "Choose another with --column time=NAME, or specify the format with --time-format."
        )
    if best in _MICROS_PER_UNIT:
        return best
    if all(_is_same_parse(candidates[time_format], candidates[best]) for time_format in _DATE_ORDERS):
        return "compact" if pc.mean(pc.utf8_is_digit(sample)).as_py() > 0.5 else "year-first"
    return _detect_date_order(read_all(), file_name, default_order)


def _is_same_parse(left: ParsedTimes, right: ParsedTimes) -> bool:
    return bool((left.is_valid == right.is_valid).all() and (left.micros == right.micros)[left.is_valid].all())


def _detect_date_order(batches: Iterable[pa.Array], file_name: str, default_order: str | None) -> str:
    pairs = list(permutations(_DATE_ORDERS, 2))
    exclusive_counts = dict.fromkeys(
        pairs, 0
    )  # number of rows that are valid in the first format of a pair and not in the second
    examples: dict[tuple[str, str], str] = {}  # a value that is valid in both formats, with different results
    for values in batches:
        candidates = {time_format: parse_times(values, time_format) for time_format in _DATE_ORDERS}
        for pair in pairs:
            left, right = (candidates[time_format] for time_format in pair)
            exclusive_counts[pair] += int((left.is_valid & ~right.is_valid).sum())
            if (differs := left.is_valid & right.is_valid & (left.micros != right.micros)).any():
                examples.setdefault(pair, values[int(differs.argmax())].as_py())
    best = max(
        _DATE_ORDERS,
        key=lambda time_format: sum(
            count for (valid_format, _), count in exclusive_counts.items() if valid_format == time_format
        ),
    )
    # An alternative remains if it also parses the file, or parses more than a few outliers that the best cannot.
    alternatives = [
        time_format
        for time_format in _DATE_ORDERS
        if time_format != best
        and _OUTLIER_RATIO * exclusive_counts[time_format, best] >= exclusive_counts[best, time_format]
        and ((best, time_format) in examples or exclusive_counts[time_format, best])
    ]
    if not alternatives:
        return best
    if default_order in (best, *alternatives) and not any(
        count for (_, invalid_format), count in exclusive_counts.items() if invalid_format == default_order
    ):
        return str(default_order)
    choices = " or ".join(
        f"--time-format {time_format}" for time_format in _DATE_ORDERS if time_format in (best, *alternatives)
    )
    example_text = f", such as {next(iter(examples.values()))}," if examples else ""
    raise InputError(f"The dates in {file_name}{example_text} are ambiguous. Specify the order with {choices}.")


def to_instants(times: ParsedTimes, zone: str) -> tuple[np.ndarray, np.ndarray]:
    """Convert parsed times to UTC microseconds.

    Args:
        times: Parsed times.
        zone: Time zone of the times that have no UTC offset.

    Returns:
        The earliest instant of each time, and its delay as defined by `clock.to_utc`.
    """
    is_local = times.is_valid & ~times.is_absolute
    if is_local.all():
        return to_utc(times.micros, zone)
    utc = times.micros.copy()
    delay = np.zeros(len(is_local), np.int64)
    utc[is_local], delay[is_local] = to_utc(times.micros[is_local], zone)
    return utc, delay


class RowOrderDetector:
    """Detects whether a file is in reverse chronological order."""

    _ROWS_PER_BATCH = 20_000

    def __init__(self) -> None:
        self._forward_count = 0
        self._backward_count = 0

    def add_times(self, utc: np.ndarray) -> None:
        """Count the forward and backward steps at the start of a batch.

        Args:
            utc: Times of the batch in file order, in microseconds.
        """
        steps = np.diff(utc[: self._ROWS_PER_BATCH])
        self._forward_count += int((steps > 0).sum())
        self._backward_count += int((steps < 0).sum())

    @property
    def newest_first(self) -> bool:
        return self._backward_count > 1.5 * self._forward_count


def mark_second_occurrence(
    series: np.ndarray, utc: np.ndarray, delay: np.ndarray, *, newest_first: bool = False
) -> np.ndarray:
    """Return a mask of the rows that belong to the second occurrence of an hour repeated by daylight saving.

    A time-ordered file steps back once, for all series. Otherwise the second occurrence starts, in each series, where
    its own times step back or repeat.

    Args:
        series: Code of the user or cell of each row, in file order.
        utc: Earliest instant of each row, in microseconds.
        delay: Delay of each row, as defined by `clock.to_utc`.
        newest_first: Whether the file is in reverse chronological order.
    """
    if newest_first:
        return mark_second_occurrence(series[::-1], utc[::-1], delay[::-1])[::-1]
    is_second = np.zeros(len(utc), bool)
    for day in np.unique(utc // DAY_US):
        rows = np.flatnonzero(utc // DAY_US == day)
        backward_steps = np.flatnonzero(np.diff(utc[rows]) < 0)
        is_grouped_by_series = mark_run_starts(series[rows]).sum() == len(np.unique(series[rows]))
        if len(backward_steps) == 1 and not is_grouped_by_series:
            is_second[rows[backward_steps[0] + 1 :]] = True
        else:
            rows = rows[np.argsort(series[rows], kind="stable")]
            is_second[rows] = _mark_after_backward_step(series[rows], utc[rows])
    return is_second & (delay > 0)


def _mark_after_backward_step(series: np.ndarray, utc: np.ndarray) -> np.ndarray:
    """For rows grouped by series, return whether the series' time has stepped back at or before each row."""
    is_first = mark_run_starts(series)
    group = np.cumsum(is_first) - 1
    step = np.diff(utc, prepend=0)
    steps_back = (step < 0) & ~is_first
    # Without a backward step, the only evidence is a series of exactly two rows with equal wall-clock times.
    repeats = (np.bincount(group) == 2)[group] & (step == 0) & ~is_first
    transitions = np.cumsum(steps_back | repeats)
    return transitions > transitions[is_first][group]


def convert_wall_zone(utc: np.ndarray, old_zone: str, new_zone: str) -> tuple[np.ndarray, np.ndarray]:
    """Reinterpret the wall-clock times behind stored instants in another time zone.

    Args:
        utc: Instants in microseconds, parsed as wall-clock times of `old_zone`.
        old_zone: Time zone in which the times were parsed.
        new_zone: Time zone in which to interpret them.

    Returns:
        The instants and delays that `clock.to_utc` returns for `new_zone`.
    """
    return to_utc(_recover_wall_times(utc, old_zone), new_zone)


def _recover_wall_times(utc: np.ndarray, zone: str) -> np.ndarray:
    """Invert `clock.to_utc`, including for the wall-clock times that daylight saving skips."""
    wall = to_wall_time(utc, zone).copy()
    # A skipped time is stored one microsecond before the transition for each second that it precedes the new time.
    candidates = np.flatnonzero(-utc % SECOND_US <= HOUR_US // SECOND_US)
    lead_us = -utc[candidates] % SECOND_US
    after_change = to_wall_time(utc[candidates] + lead_us, zone)
    was_skipped = after_change - wall[candidates] > lead_us
    wall[candidates[was_skipped]] = (after_change - lead_us * SECOND_US)[was_skipped]
    return wall

"""Conversion between UTC and a study's local time.

An *instant* is UTC microseconds since 1970-01-01. A *wall time* is the local clock reading, in the same unit. A
*day number* is a local date, counted from 1970-01-01.
"""

import datetime as dt

import numpy as np
import pandas as pd

SECOND_US = 1_000_000
MINUTE_US = 60 * SECOND_US
HOUR_US = 60 * MINUTE_US
DAY_US = 24 * HOUR_US
NONEXISTENT_TIME = -1  # The repeat delay of a wall time that a daylight saving transition skips.
_QUARTER_HOUR_US = 15 * MINUTE_US  # UTC offsets change only on quarter hours, so one lookup covers a quarter hour.
_EPOCH = dt.date(1970, 1, 1)


def to_datetime_index(utc: np.ndarray, timezone: str) -> pd.DatetimeIndex:
    """Convert instants to timezone-aware timestamps.

    Args:
        utc: Instants in UTC microseconds, shape (n,).
        timezone: IANA time zone name.
    """
    return pd.DatetimeIndex(np.asarray(utc, np.int64).view("M8[us]"), tz="UTC").tz_convert(timezone)


def _list_quarter_hours(times: np.ndarray) -> np.ndarray:
    """Return the start of every quarter hour between the minimum and maximum of `times`."""
    return np.arange(times.min() // _QUARTER_HOUR_US, times.max() // _QUARTER_HOUR_US + 1) * _QUARTER_HOUR_US


def to_wall_time(utc: np.ndarray, timezone: str) -> np.ndarray:
    """Convert instants to local wall times in microseconds.

    Args:
        utc: Instants in UTC microseconds, shape (n,).
        timezone: IANA time zone name.
    """
    if not len(utc):
        return utc
    quarters = _list_quarter_hours(utc)
    offsets = to_datetime_index(quarters, timezone).tz_localize(None).asi8 - quarters
    if (offsets == offsets[0]).all():
        return utc + offsets[0]
    return utc + offsets[(utc - quarters[0]) // _QUARTER_HOUR_US]


def to_utc(wall_times: np.ndarray, timezone: str) -> tuple[np.ndarray, np.ndarray]:
    """Convert local wall times to instants, and flag ambiguous and nonexistent times.

    Args:
        wall_times: Local wall times in microseconds, shape (n,).
        timezone: IANA time zone name.

    Returns:
        The earliest instant of each wall time, and the delay in microseconds until the same wall time recurs. The delay
        is 0 for an unambiguous time, and `NONEXISTENT_TIME` for one that a transition skips. Skipped times map, in
        order, to the microseconds before the transition.
    """
    if not len(wall_times):
        return wall_times, wall_times
    quarters = _list_quarter_hours(wall_times)
    as_summer_time = _convert_to_instants(quarters, timezone, is_dst=True)
    as_winter_time = _convert_to_instants(quarters, timezone, is_dst=False)
    earliest = np.minimum(as_summer_time, as_winter_time)
    quarter_index = (wall_times - quarters[0]) // _QUARTER_HOUR_US
    utc = wall_times + (earliest - quarters)[quarter_index]
    delay = np.abs(as_summer_time - as_winter_time)[quarter_index]
    quarter_was_skipped = to_wall_time(earliest, timezone) != quarters
    skipped = np.flatnonzero(quarter_was_skipped[quarter_index])
    transition = earliest[quarter_index[skipped]]
    seconds_before_transition = (to_wall_time(transition, timezone) - wall_times[skipped] + SECOND_US - 1) // SECOND_US
    utc[skipped] = transition - seconds_before_transition  # One microsecond per second, which preserves the order.
    delay[skipped] = NONEXISTENT_TIME
    return utc, delay


def _convert_to_instants(wall_times: np.ndarray, timezone: str, *, is_dst: bool) -> np.ndarray:
    """Convert wall times to instants. `is_dst` resolves ambiguous times; nonexistent ones map to the transition."""
    naive = pd.DatetimeIndex(wall_times.view("M8[us]"))
    return naive.tz_localize(timezone, ambiguous=np.full(len(wall_times), is_dst), nonexistent="shift_forward").asi8


def get_day_start(day: int, timezone: str) -> int:
    """Return the instant at which a local day begins. If a transition skips midnight, this is the transition.

    Args:
        day: Day number.
        timezone: IANA time zone name.
    """
    midnight = np.array([day * DAY_US])
    return int(
        min(
            _convert_to_instants(midnight, timezone, is_dst=True)[0],
            _convert_to_instants(midnight, timezone, is_dst=False)[0],
        )
    )


def to_day_number(date: dt.date) -> int:
    """Convert a date to days since 1970-01-01.

    Args:
        date: Local date.
    """
    return (date - _EPOCH).days


def to_date(day: int) -> dt.date:
    """Convert a day number to a date.

    Args:
        day: Days since 1970-01-01.
    """
    return _EPOCH + dt.timedelta(days=int(day))

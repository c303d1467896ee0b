"""The counts on which incidents are detected. Those of disjoint sets of users are additive."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from trajcal.base.clock import DAY_US, HOUR_US, MINUTE_US, to_utc, to_wall_time
from trajcal.base.tracks import Tracks, mark_run_starts

QUARTER_US = 15 * MINUTE_US
QUARTERS_PER_DAY = 96
MAX_GAP_HOURS = 28  # longer gaps, and the time before a user's first and after their last record, share this bin
_MAX_CROSSING_GAP_QUARTERS = 2 * QUARTERS_PER_DAY
_MAX_BORDER_GAP_US = HOUR_US


@dataclass(frozen=True)
class FeedGrid:
    """The axes of the counts. Quarters, hours and days are indexed from the first day's midnight on the local clock.

    Attributes:
        days: Sorted numbers of the days that have records.
        tower_count: Number of rows in the tower table.
        timezone: IANA time zone name.
    """

    days: np.ndarray
    tower_count: int
    timezone: str

    @property
    def day_count(self) -> int:
        """The number of calendar days from the first to the last, including those without records."""
        return int(self.days[-1] - self.days[0]) + 1

    @property
    def day_indices(self) -> np.ndarray:
        """The calendar index of each day that has records."""
        return self.days - self.days[0]

    def to_quarters(self, time: np.ndarray) -> np.ndarray:
        """Return the index of the quarter hour of each instant.

        Args:
            time: Instants in UTC microseconds, shape (n,).
        """
        return (to_wall_time(time, self.timezone) - self.days[0] * DAY_US) // QUARTER_US

    def to_instants(self, quarters: np.ndarray) -> np.ndarray:
        """Return the start of each quarter hour in UTC microseconds. A skipped quarter starts at the clock change.

        Args:
            quarters: Indices of quarter hours, shape (n,).
        """
        instants, _ = to_utc(self.days[0] * DAY_US + quarters * QUARTER_US, self.timezone)
        return -(-instants // MINUTE_US) * MINUTE_US

    def mark_delivered_quarters(self) -> np.ndarray:
        """Return a mask of the quarter hours of the days that have records."""
        return np.isin(np.arange(self.day_count), self.day_indices).repeat(QUARTERS_PER_DAY)

    def mark_clock_changes(self) -> np.ndarray:
        """Return a mask of the quarter hours that a daylight saving transition skips or repeats."""
        quarters = np.arange(self.day_count * QUARTERS_PER_DAY)
        return to_utc(self.days[0] * DAY_US + quarters * QUARTER_US, self.timezone)[1] != 0


@dataclass(frozen=True)
class CityCounts:
    """Counts over all towers.

    Attributes:
        records: Records in each quarter hour.
        activity: Users in each quarter hour. Unlike `records`, it is insensitive to bursts of a few devices.
        crossings: Users with records both before and after the start of each quarter hour, at most two days apart.
        next_gaps: Users in each hour, by the hours until their next active hour, shape (hours, `MAX_GAP_HOURS` + 1).
        previous_gaps: The same by the hours since their previous active hour.
        unknown_records: Rows of each calendar day that were rejected for an unknown tower.
        unknown_users: Users with such a row on each calendar day.
        border_users: For each tower, the users who were there directly before or after such a row.
        tower_users: Users of each tower.
    """

    records: np.ndarray
    activity: np.ndarray
    crossings: np.ndarray
    next_gaps: np.ndarray
    previous_gaps: np.ndarray
    unknown_records: np.ndarray
    unknown_users: np.ndarray
    border_users: np.ndarray
    tower_users: np.ndarray

    def __add__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))

    def count_users(self, first_hour: np.ndarray, hour_count: int) -> np.ndarray:
        """Count the distinct users in windows of whole hours.

        Args:
            first_hour: Index of each window's first hour, shape (n,).
            hour_count: Length of the windows, at most `MAX_GAP_HOURS`.
        """
        is_first_in_window = np.arange(MAX_GAP_HOURS + 1) > np.arange(hour_count)[:, None]
        return (self.previous_gaps[first_hour[:, None] + np.arange(hour_count)] * is_first_in_window).sum(axis=(1, 2))


def count_city(grid: FeedGrid, tracks: Tracks, unknown: Tracks) -> CityCounts:
    """Count a batch of complete users over all towers.

    Args:
        grid: The axes of the counts.
        tracks: Accepted records, with `user`, `time` and `tower`.
        unknown: The same users' rows that were rejected for an unknown tower, with `user` and `time`.
    """
    quarter_count = grid.day_count * QUARTERS_PER_DAY
    quarter = grid.to_quarters(tracks["time"])
    is_new_quarter = mark_run_starts(tracks["user"], quarter)
    user, active_quarter = tracks["user"][is_new_quarter], quarter[is_new_quarter]
    is_linked = (np.diff(user) == 0) & (np.diff(active_quarter) <= _MAX_CROSSING_GAP_QUARTERS)
    link_starts, link_ends = (
        np.bincount(quarters[is_linked] + 1, minlength=quarter_count + 1)
        for quarters in (active_quarter[:-1], active_quarter[1:])
    )
    is_new_hour = mark_run_starts(user, active_quarter // 4)
    hour = active_quarter[is_new_hour] // 4
    previous_gap = np.diff(hour, prepend=0).clip(0, MAX_GAP_HOURS)
    previous_gap[mark_run_starts(user[is_new_hour])] = MAX_GAP_HOURS

    def count_gaps(gap: np.ndarray) -> np.ndarray:
        bin_count = MAX_GAP_HOURS + 1
        return np.bincount(hour * bin_count + gap, minlength=quarter_count // 4 * bin_count).reshape(-1, bin_count)

    unknown_day = grid.to_quarters(unknown["time"]) // QUARTERS_PER_DAY
    is_in_grid = (unknown_day >= 0) & (unknown_day < grid.day_count)
    is_new_unknown_day = mark_run_starts(unknown["user"], unknown_day)
    return CityCounts(
        records=np.bincount(quarter, minlength=quarter_count),
        activity=np.bincount(active_quarter, minlength=quarter_count),
        crossings=np.cumsum(link_starts - link_ends)[:-1],
        next_gaps=count_gaps(np.roll(previous_gap, -1)),
        previous_gaps=count_gaps(previous_gap),
        unknown_records=np.bincount(unknown_day[is_in_grid], minlength=grid.day_count),
        unknown_users=np.bincount(unknown_day[is_in_grid & is_new_unknown_day], minlength=grid.day_count),
        border_users=_count_tower_users(grid, tracks.take(_find_adjacent_rows(tracks, unknown))),
        tower_users=_count_tower_users(grid, tracks),
    )


def _count_tower_users(grid: FeedGrid, tracks: Tracks) -> np.ndarray:
    pairs = _sort_distinct(tracks["user"].astype(np.int64) * grid.tower_count + tracks["tower"])
    return np.bincount(pairs % grid.tower_count, minlength=grid.tower_count)


def _sort_distinct(keys: np.ndarray) -> np.ndarray:
    """Return the sorted distinct keys. Dropping consecutive repeats before the sort is faster than `np.unique`."""
    keys = np.sort(keys[mark_run_starts(keys)])
    return keys[mark_run_starts(keys)]


def _find_adjacent_rows(tracks: Tracks, unknown: Tracks) -> np.ndarray:
    """Return the rows of `tracks` that directly precede or follow one of the same user in `unknown`, within an hour."""
    if not (len(tracks) and len(unknown)):
        return np.empty(0, np.int64)
    first_time = min(tracks["time"].min(), unknown["time"].min())
    keys, unknown_keys = (
        (rows["user"].astype(np.int64) << 32) + (rows["time"] - first_time) // 1_000_000 for rows in (tracks, unknown)
    )
    rows = (keys.searchsorted(unknown_keys) + np.array([[-1], [0]])).clip(0, len(tracks) - 1)
    is_close = np.abs(tracks["time"][rows] - unknown["time"]) <= _MAX_BORDER_GAP_US
    return rows[is_close & (tracks["user"][rows] == unknown["user"])]


def count_tower_load(grid: FeedGrid, tracks: Tracks) -> tuple[np.ndarray, np.ndarray]:
    """Count the load of each tower and hour, in users.

    Each user of a tower on a day counts once, spread evenly over the hours in which they were observed there. The load
    of any span is therefore at most its number of users, and one absent person does not look like many absent records.

    Args:
        grid: The axes of the counts.
        tracks: Accepted records of complete users, with `user`, `time` and `tower`.

    Returns:
        Flat indices into an array of shape (days with records, 24, towers), and the values to add there.
    """
    day, hour = np.divmod(grid.to_quarters(tracks["time"]) // 4, 24)
    day_row = np.zeros(grid.day_count, np.int64)
    day_row[grid.day_indices] = np.arange(len(grid.days))
    user_day = tracks.user_index * len(grid.days) + day_row[day]
    user_day_tower, hour = np.divmod(_sort_distinct((user_day * grid.tower_count + tracks["tower"]) * 24 + hour), 24)
    hour_counts = np.diff(np.flatnonzero(mark_run_starts(user_day_tower)), append=len(hour))
    user_day, tower = np.divmod(user_day_tower, grid.tower_count)
    indices = (user_day % len(grid.days) * 24 + hour) * grid.tower_count + tower
    return indices, np.repeat(1 / hour_counts.astype(np.float32), hour_counts)

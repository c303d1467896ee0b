"""Counts arranged by local day and slot (the index of a step within its day)."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from trajcal.base.clock import DAY_US, to_wall_time
from trajcal.base.days import to_weekday
from trajcal.traffic.series import CountSeries

HISTORY_DAYS = 28
SATURDAY_AND_SUNDAY = (5, 6)
_HOLIDAY_WEEKDAY = 7  # weekday index of a holiday if the calendar has no weekend


@dataclass(frozen=True)
class WorkCalendar:
    """Holidays, as days since 1970-01-01, and weekend days, as weekday indices with Monday = 0."""

    holidays: Collection[int] = ()
    weekend: tuple[int, ...] = SATURDAY_AND_SUNDAY

    def is_holiday(self, days: np.ndarray) -> np.ndarray:
        """Test which days are listed holidays.

        Args:
            days: Days since 1970-01-01.
        """
        return np.isin(days, list(self.holidays))

    def is_day_off(self, days: np.ndarray) -> np.ndarray:
        """Test which days are holidays or weekend days.

        Args:
            days: Days since 1970-01-01.
        """
        return np.isin(to_weekday(days), self.weekend) | self.is_holiday(days)

    def get_effective_weekday(self, days: np.ndarray) -> np.ndarray:
        """Return each day's weekday index. A holiday gets the index of the last weekend day.

        Args:
            days: Days since 1970-01-01.
        """
        return np.where(self.is_holiday(days), self.weekend[-1] if self.weekend else _HOLIDAY_WEEKDAY, to_weekday(days))


def compute_days_and_slots(times: np.ndarray, step: int, timezone: str) -> tuple[np.ndarray, np.ndarray]:
    """Compute the local day and slot that contain the midpoint of each step.

    Args:
        times: Start of each step, in microseconds since the epoch.
        step: Time step, in microseconds.
        timezone: Time zone that defines the days.
    """
    midpoint = to_wall_time(times, timezone) + (step - 1) // 2
    return midpoint // DAY_US, midpoint % DAY_US // step


@dataclass(frozen=True)
class DailyCounts:
    """`values[day, slot, cell]` for the `days` that have any count. NaN marks a missing count.

    At a daylight-saving change, skipped slots are missing and repeated slots are averaged.
    """

    days: np.ndarray
    values: np.ndarray
    calendar: WorkCalendar

    @classmethod
    def from_series(cls, series: CountSeries, timezone: str, calendar: WorkCalendar) -> Self:
        """Arrange a series by local day and slot.

        Args:
            series: Counts on a regular time grid.
            timezone: Time zone that defines the days.
            calendar: Holidays and weekend days.
        """
        day, slot = compute_days_and_slots(series.get_timestamps(), series.step, timezone)
        days = np.unique(day[~np.isnan(series.values).all(axis=1)])
        values = np.full((len(days), DAY_US // series.step, series.values.shape[1]), np.nan, np.float32)
        for index, day_number in enumerate(days):
            rows = np.flatnonzero(day == day_number)
            membership = sparse.csr_array(
                (np.ones(len(rows)), (slot[rows], np.arange(len(rows)))), shape=(values.shape[1], len(rows))
            )
            counts = series.values[rows]
            with np.errstate(invalid="ignore"):
                values[index] = (membership @ np.nan_to_num(counts)) / (membership @ ~np.isnan(counts))
        return cls(days, values, calendar)

    @property
    def slot_count(self) -> int:
        return self.values.shape[1]

    @property
    def cell_count(self) -> int:
        return self.values.shape[2]

    @cached_property
    def is_observed(self) -> np.ndarray:
        return ~np.isnan(self.values)

    @cached_property
    def has_counts(self) -> np.ndarray:
        """Whether each cell has any observed count, shape [cell]."""
        return np.asarray(self.is_observed.any(axis=(0, 1)))

    @cached_property
    def has_traffic(self) -> np.ndarray:
        """Whether each cell has any count above zero, shape [cell]."""
        return np.asarray((self.values > 0).any(axis=(0, 1)))

    def select_history(self, day: int, day_count: int = HISTORY_DAYS) -> DailyCounts:
        """Select the most recent days with counts before a day.

        Args:
            day: Day to be forecast, as days since 1970-01-01.
            day_count: Maximum number of days.
        """
        stop = int(np.searchsorted(self.days, day))
        recent = slice(max(stop - day_count, 0), stop)
        return DailyCounts(self.days[recent], self.values[recent], self.calendar)

    def aggregate_slots(self, max_group_size: int) -> DailyCounts:
        """Average consecutive slots in equal groups.

        Args:
            max_group_size: Upper limit on the group size, which is the largest divisor of `slot_count` within it.
        """
        group_size = max(size for size in range(1, max(max_group_size, 1) + 1) if self.slot_count % size == 0)
        shape = (len(self.days), -1, group_size, self.cell_count)
        total = np.nan_to_num(self.values).reshape(shape).sum(axis=2)
        with np.errstate(invalid="ignore"):
            return DailyCounts(
                self.days, total / self.is_observed.reshape(shape).sum(axis=2, dtype=np.float32), self.calendar
            )

    def select_cells(self, cells: np.ndarray) -> DailyCounts:
        """Select a subset of the cells.

        Args:
            cells: Cell indices.
        """
        return DailyCounts(self.days, self.values[:, :, cells], self.calendar)

    def get_day(self, day: int) -> np.ndarray:
        """Return one day's counts [slot, cell], all NaN if the day has none.

        Args:
            day: Days since 1970-01-01.
        """
        matches = np.flatnonzero(self.days == day)
        return self.values[matches[0]] if len(matches) else np.full(self.values.shape[1:], np.nan, np.float32)

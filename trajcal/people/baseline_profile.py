"""Present population as arrays of hours by blocks, and the seasonal baseline of a day."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from trajcal.people.period import StudyPeriod


@dataclass(frozen=True)
class HourlyPopulation:
    """Present population with its 95% interval."""

    period: StudyPeriod
    people: np.ndarray  # [hour of the period, block]
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def from_table(cls, table: pd.DataFrame, period: StudyPeriod, block_ids: np.ndarray, fill_value: float) -> Self:
        """Pivot the hourly `population` table.

        Args:
            table: Rows of `block_id`, `time`, `people`, `low` and `high`.
            period: Period that defines the hours.
            block_ids: Ids in the order of the result's columns.
            fill_value: Value of absent rows: 0 for an exact table, NaN for a released one. Missing hours are NaN.
        """
        hour = period.get_hour_index(table["time"].dt.as_unit("us").astype(np.int64).to_numpy())
        block = pd.Index(block_ids).get_indexer(table["block_id"])
        columns = {}
        for name in ("people", "low", "high"):
            columns[name] = np.full((len(period.hours), len(block_ids)), fill_value, np.float32)
            columns[name][period.is_missing] = np.nan
            columns[name][hour, block] = table[name]
        return cls(period, **columns)

    def get_day_hours(self, day: int) -> np.ndarray:
        """Return the hour indices of one day.

        Args:
            day: Day index in the period.
        """
        return np.flatnonzero(self.period.day_of_hour == day)

    def compute_baseline(self, day: int) -> np.ndarray:
        """Compute the mean of the other complete days of the same type (weekday or weekend), by local hour.

        Args:
            day: Day index in the period.

        Returns:
            [hour of that day, block]; NaN where no other day has a value.
        """
        period = self.period
        is_same_day_type = (period.is_weekday == period.is_weekday[day]) & period.is_complete_day
        is_same_day_type[day] = False
        means = []
        for clock_hour in period.clock_hour[self.get_day_hours(day)]:
            samples = self.people[is_same_day_type[period.day_of_hour] & (period.clock_hour == clock_hour)]
            sample_counts = np.isfinite(samples).sum(axis=0)
            means.append(np.nansum(samples, axis=0) / np.where(sample_counts, sample_counts, np.nan))
        return np.array(means)

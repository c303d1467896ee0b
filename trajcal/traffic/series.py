"""Count series on a regular time grid. NaN marks a missing count, which is distinct from zero."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from trajcal.base.clock import DAY_US, MINUTE_US, to_wall_time
from trajcal.base.errors import InputError

MAX_SERIES_VALUES = 150_000_000
_COUNT_RTOL = 1e-4  # smaller relative differences come from rounding when a file was saved


@dataclass(frozen=True)
class CountMatrix:
    """The counts of one file, not yet aligned to a regular time grid."""

    timestamps: np.ndarray  # sorted, in microseconds since the epoch
    cells: np.ndarray  # indices into a list of cells
    values: np.ndarray  # [timestamp, cell]


@dataclass(frozen=True)
class CountSeries:
    """Counts at the timestamps `start + i × step`, both in microseconds."""

    start: int
    step: int
    values: np.ndarray  # [time, cell]

    @classmethod
    def from_timestamps(cls, timestamps: np.ndarray, cell_count: int) -> Self:
        """Create an all-NaN series on the regular grid that contains some timestamps.

        Args:
            timestamps: At least two sorted timestamps, in microseconds since the epoch.
            cell_count: Number of cells.

        Raises:
            InputError: The timestamps are not on a grid of whole minutes that divides a day, or the series is too
                large.
        """
        if len(timestamps) < 2:
            raise InputError("The counts have a single timestamp. A forecast needs at least two.")
        step = infer_step(timestamps)
        if (np.diff(timestamps) % step).any() or DAY_US % step or step % MINUTE_US:
            raise InputError(
                f"The counts are mostly {step / MINUTE_US:g} minutes apart, but not on one regular grid of whole "
                "minutes that divides a day."
            )
        step_count = (timestamps[-1] - timestamps[0]) // step + 1
        validate_series_size(step_count, cell_count)
        return cls(int(timestamps[0]), step, np.full((step_count, cell_count), np.nan))

    def insert_counts(self, counts: CountMatrix) -> tuple[int, int]:
        """Write counts into the series in place. NaN does not overwrite an existing value.

        Args:
            counts: Counts whose timestamps lie on this series' grid.

        Returns:
            The number of values that were already present, and how many of those changed.
        """
        overlap_count = changed_count = 0
        for row, new in zip((counts.timestamps - self.start) // self.step, counts.values, strict=True):
            old = self.values[row, counts.cells]
            in_both = ~np.isnan(old) & ~np.isnan(new)
            if in_both.any():
                overlap_count += int(in_both.sum())
                changed_count += int((~np.isclose(old[in_both], new[in_both], rtol=_COUNT_RTOL)).sum())
            self.values[row, counts.cells] = np.where(np.isnan(new), old, new)
        return overlap_count, changed_count

    def fill_zeros(self, timestamps: np.ndarray, cells: np.ndarray, timezone: str) -> None:
        """Replace NaN with zero in place, within the span of `timestamps` and on the local days that contain one.

        Args:
            timestamps: Sorted timestamps of a file, in microseconds since the epoch.
            cells: Indices of the cells to fill.
            timezone: Time zone that defines the days.
        """
        times = self.get_timestamps()
        is_covered_day = np.isin(to_wall_time(times, timezone) // DAY_US, to_wall_time(timestamps, timezone) // DAY_US)
        for row in np.flatnonzero(is_covered_day & (times >= timestamps[0]) & (times <= timestamps[-1])):
            self.values[row, cells] = np.nan_to_num(self.values[row, cells])

    def get_timestamps(self, future_row_count: int = 0) -> np.ndarray:
        """Return the start of each step, in microseconds since the epoch.

        Args:
            future_row_count: Number of steps to append after the end of the series.
        """
        return self.start + self.step * np.arange(len(self.values) + future_row_count)

    def resample_counts(self, step: int, timezone: str) -> CountSeries:
        """Sum the counts over longer steps aligned to local midnight. A step with any missing input is missing.

        Args:
            step: New step, in microseconds: a multiple of the current step that divides a day.
            timezone: Time zone of the alignment.
        """
        if step % self.step or DAY_US % step:
            raise InputError(
                f"--step-minutes must be a multiple of the data's {self.step // MINUTE_US} that divides a day, "
                f"not {step // MINUTE_US}."
            )
        ratio = step // self.step
        leading_rows = int(to_wall_time(np.array([self.start]), timezone)[0] % step // self.step)
        padded = np.pad(
            self.values, [(leading_rows, -(leading_rows + len(self.values)) % ratio), (0, 0)], constant_values=np.nan
        )
        return CountSeries(
            self.start - leading_rows * self.step, step, padded.reshape(-1, ratio, padded.shape[1]).sum(axis=1)
        )


def infer_step(timestamps: np.ndarray) -> int:
    """Return the most frequent difference between consecutive timestamps.

    Args:
        timestamps: At least two sorted timestamps.
    """
    gaps, frequencies = np.unique(np.diff(timestamps), return_counts=True)
    return int(gaps[frequencies.argmax()])


def validate_series_size(step_count: int, cell_count: int) -> int:
    """Return the number of values in a series, or raise `InputError` if it exceeds `MAX_SERIES_VALUES`.

    Args:
        step_count: Number of time steps.
        cell_count: Number of cells.
    """
    if step_count * cell_count > MAX_SERIES_VALUES:
        raise InputError(
            f"{step_count:,} steps of {cell_count:,} cells are more than the limit of {MAX_SERIES_VALUES:,} values. "
            "Use a shorter period or fewer cells."
        )
    return int(step_count * cell_count)

"""Traffic classes: counts discretised by their relative deviation from the time-of-day mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from trajcal.base.clock import DAY_US, to_wall_time
from trajcal.traffic.series import CountSeries
from trajcal.traffic.volumes.daily_counts import WorkCalendar

MISSING_CLASS = -1
EDGE_TOLERANCE = 1e-9  # a value on a class edge belongs to the upper class, despite rounding error


@dataclass(frozen=True)
class TrafficDataset:
    """A count series with its train/test split, class edges and cell adjacency.

    Baselines use only the rows before `first_test_row`. `future_row_count` rows of NaN are appended for forecasting.
    """

    series: CountSeries
    timezone: str
    first_test_row: int
    edges: tuple[float, ...]
    by_day_type: bool
    neighbors: np.ndarray  # [pair, 2], each pair in both directions
    future_row_count: int = 0

    @cached_property
    def values(self) -> np.ndarray:
        """Counts [row, cell], including the future rows."""
        return np.pad(self.series.values, [(0, self.future_row_count), (0, 0)], constant_values=np.nan)

    @property
    def cell_count(self) -> int:
        return self.series.values.shape[1]

    @property
    def class_count(self) -> int:
        return len(self.edges) + 1

    @cached_property
    def local_times(self) -> np.ndarray:
        """Local wall-clock time of each row, in microseconds."""
        return to_wall_time(self.series.get_timestamps(self.future_row_count), self.timezone)

    @property
    def day(self) -> np.ndarray:
        return self.local_times // DAY_US

    def compute_baseline(self, *, leave_one_out: bool = False) -> np.ndarray:
        """Compute each cell's mean count at each row's time of day, over the training days.

        Args:
            leave_one_out: Exclude each training value from its own mean, so that training rows are distributed like
                test rows.

        Returns:
            Means [row, cell]; NaN where no training value exists.
        """
        time_of_day = self.local_times % DAY_US
        if self.by_day_type:
            time_of_day = np.where(WorkCalendar().is_day_off(self.day), time_of_day + DAY_US, time_of_day)
        times, group = np.unique(time_of_day, return_inverse=True)
        train_rows = np.arange(self.first_test_row)
        is_observed = ~np.isnan(self.values[: len(train_rows)])
        values = np.nan_to_num(self.values[: len(train_rows)]).astype(float, copy=False)
        membership = sparse.csr_array(
            (np.ones(len(train_rows)), (group[train_rows], train_rows)), (len(times), len(train_rows))
        )
        total = (membership @ values)[group]
        count = (membership @ is_observed).astype(np.float32)[group]
        if leave_one_out:
            total[: len(train_rows)] -= values
            count[: len(train_rows)] -= is_observed
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.where(count > 0, np.maximum(total, 0) / count, np.nan)

    def compute_relative_deviation(self, baseline: np.ndarray) -> np.ndarray:
        """Compute (count − baseline) / baseline.

        Args:
            baseline: Mean counts, shape [row, cell].

        Returns:
            Deviations [row, cell]. Against a baseline of zero, a zero count gives 0 and any other count infinity.
        """
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.where((baseline == 0) & (self.values == 0), 0.0, (self.values - baseline) / baseline)

    @cached_property
    def classes(self) -> np.ndarray:
        """Class indices [row, cell] as defined by Lippi et al. (2018), or `MISSING_CLASS`."""
        return discretize_values(self.compute_relative_deviation(self.compute_baseline()), self.edges)

    def compute_neighbor_mean(self, values: np.ndarray) -> np.ndarray:
        """Average values over each cell's neighbours, ignoring NaN.

        Args:
            values: Shape [row, cell].

        Returns:
            Means [row, cell]; NaN where no neighbour has a value.
        """
        with np.errstate(invalid="ignore"):
            return (np.nan_to_num(values) @ self._adjacency) / (~np.isnan(values) @ self._adjacency)

    @cached_property
    def _adjacency(self) -> sparse.csr_array:
        ones = np.ones(len(self.neighbors), np.float32)
        return sparse.csr_array((ones, self.neighbors.T), (self.cell_count, self.cell_count))


def discretize_values(values: np.ndarray, edges: Sequence[float] | np.ndarray) -> np.ndarray:
    """Assign each value to a bin.

    Args:
        values: Array of any shape.
        edges: Increasing bin edges. A value on an edge belongs to the upper bin.

    Returns:
        Bin indices as int8; `MISSING_CLASS` for NaN.
    """
    bin_index = np.zeros(values.shape, np.int8)
    for edge in edges:
        bin_index += values >= edge - EDGE_TOLERANCE
    bin_index[np.isnan(values)] = MISSING_CLASS
    return bin_index


def sample_rows(rows: np.ndarray, cell_count: int, max_values: int, seed: int) -> np.ndarray:
    """Sample rows without replacement, and sort them.

    Args:
        rows: Candidate row indices.
        cell_count: Number of values in a row.
        max_values: Size limit of the sample, in values. At least 50 rows are kept if available.
        seed: Random seed.
    """
    return np.sort(np.random.default_rng(seed).permutation(rows)[: max(max_values // cell_count, 50)])

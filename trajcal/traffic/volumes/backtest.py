"""Rolling-origin backtest: a forecast issued at each test midnight and for the next day, and its scores."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse
from scipy.special import logit

from trajcal.base import progress
from trajcal.base.clock import DAY_US
from trajcal.base.errors import InputError
from trajcal.traffic.metrics import assign_bootstrap_blocks, compute_bootstrap_sums, compute_confidence_interval
from trajcal.traffic.series import CountSeries
from trajcal.traffic.volumes.daily_counts import DailyCounts, compute_days_and_slots
from trajcal.traffic.volumes.models import VolumeForecaster, predict_seasonal_baseline
from trajcal.traffic.volumes.stats import HIGH_INDEX, LOW_INDEX, MEDIAN_INDEX, QUANTILE_LEVELS

MAX_FORECASTS = 25_000_000
# An 80% interval from 1/3 to 3 times the neighbours' mean.
_NEW_CELL_QUANTILE_FACTORS = np.exp(logit(QUANTILE_LEVELS) / 2)


@dataclass(frozen=True)
class VolumeForecast:
    """Forecasts [row, cell] of the test days and the next day, each issued at the start of its row's local day."""

    times: np.ndarray
    day: np.ndarray
    quantiles: np.ndarray  # [level, row, cell]
    actual: np.ndarray  # NaN where missing or in the future
    last_week: np.ndarray  # NaN where that count is missing
    profile: np.ndarray
    is_new_cell: np.ndarray  # the cell had no recent counts, so its forecast comes from its neighbours

    @property
    def predicted(self) -> np.ndarray:
        return self.quantiles[MEDIAN_INDEX]

    @property
    def low(self) -> np.ndarray:
        return self.quantiles[LOW_INDEX]

    @property
    def high(self) -> np.ndarray:
        return self.quantiles[HIGH_INDEX]

    @property
    def days(self) -> np.ndarray:
        """The test days, followed by the next day."""
        return np.unique(self.day)

    def select_day(self, day: int) -> Self:
        """Return a view of one day's rows.

        Args:
            day: Local day, as days since 1970-01-01.
        """
        rows = slice(*np.searchsorted(self.day, [day, day + 1]))
        by_row = {name: values[rows] for name, values in vars(self).items() if name != "quantiles"}
        return type(self)(quantiles=self.quantiles[:, rows], **by_row)


def find_next_day(series: CountSeries, timezone: str) -> int:
    """Return the day after the last count, or that count's own day if less than half of it has elapsed.

    Args:
        series: Counts.
        timezone: Time zone that defines the days.

    Returns:
        Local day, as days since 1970-01-01.
    """
    last_row = np.flatnonzero(~np.isnan(series.values).all(axis=1))[-1:]
    (day,), (slot,) = compute_days_and_slots(series.get_timestamps()[last_row], series.step, timezone)
    return int(day if 2 * (slot + 1) * series.step < DAY_US else day + 1)


def find_forecast_rows(series: CountSeries, timezone: str, days: np.ndarray) -> np.ndarray:
    """Find the row indices of some days, including rows after the end of the series.

    Args:
        series: Counts.
        timezone: Time zone that defines the days.
        days: Local days, as days since 1970-01-01.

    Raises:
        InputError: The rows hold more than `MAX_FORECASTS` values.
    """
    day, _ = compute_days_and_slots(
        series.get_timestamps(future_row_count=2 * DAY_US // series.step), series.step, timezone
    )
    rows = np.flatnonzero(np.isin(day, days))
    forecast_count = len(rows) * series.values.shape[1]
    if forecast_count > MAX_FORECASTS:
        raise InputError(
            f"The run needs {forecast_count:,} forecasts, but the limit is {MAX_FORECASTS:,}. "
            "Use a longer --step-minutes, a later --test-from, or fewer cells."
        )
    return rows


def run_backtest(
    forecaster: VolumeForecaster,
    series: CountSeries,
    timezone: str,
    counts: DailyCounts,
    rows: np.ndarray,
    neighbors: np.ndarray,
) -> VolumeForecast:
    """Forecast some rows day by day with a model and with both baselines.

    Args:
        forecaster: Model, called once per day in chronological order.
        series: Counts on the regular time grid.
        timezone: Time zone that defines the days.
        counts: The same counts, arranged by local day.
        rows: Row indices to forecast, from `find_forecast_rows`.
        neighbors: Adjacent cells, shape [pair, 2], each pair in both directions. Used for cells without history.
    """
    times = series.start + series.step * rows
    day, slot = compute_days_and_slots(times, series.step, timezone)
    shape = (len(rows), counts.cell_count)
    volumes = VolumeForecast(
        times,
        day,
        quantiles=np.empty((len(QUANTILE_LEVELS), *shape), np.float32),
        actual=np.full(shape, np.nan, np.float32),
        last_week=np.empty(shape, np.float32),
        profile=np.empty(shape, np.float32),
        is_new_cell=np.empty(shape, bool),
    )
    is_past = rows < len(series.values)
    volumes.actual[is_past] = series.values[rows[is_past]]

    for day_index, issue_day in enumerate(volumes.days):
        progress.report_progress("Forecasting volumes", day_index / len(volumes.days))
        is_new = ~counts.select_history(issue_day).has_counts
        quantiles = forecaster(issue_day)
        if is_new.any():
            imputed = _impute_new_cells(quantiles[MEDIAN_INDEX], is_new, neighbors)
            quantiles[:, :, is_new] = imputed * _NEW_CELL_QUANTILE_FACTORS[:, None, None]
        slots = slot[day == issue_day]
        day_forecast = volumes.select_day(issue_day)
        day_forecast.quantiles[:] = quantiles[:, slots]
        day_forecast.last_week[:] = counts.get_day(issue_day - 7)[slots]
        day_forecast.profile[:] = predict_seasonal_baseline(counts, issue_day)[slots]
        day_forecast.is_new_cell[:] = is_new
    return volumes


def _impute_new_cells(forecast: np.ndarray, is_new: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """Return [slot, new cell]: the mean forecast of the neighbours with history, or the regional median without any."""
    adjacency = sparse.csr_array((np.ones(len(neighbors)), neighbors.T), (len(is_new), len(is_new)))
    adjacency = adjacency[~is_new][:, is_new]
    neighbor_counts = adjacency.sum(axis=0)
    existing = forecast[:, ~is_new]
    return np.where(
        neighbor_counts > 0,
        existing @ adjacency / np.maximum(neighbor_counts, 1),
        np.median(existing, axis=1, keepdims=True),
    )


class VolumeScorer:
    """Computes the weighted absolute percentage error, Σ|forecast − actual| / Σ actual, with 95% intervals.

    Where a baseline has no forecast, as for a new cell, the model's forecast is substituted.

    Args:
        volumes: Forecasts and observed counts.
    """

    def __init__(self, volumes: VolumeForecast) -> None:
        self.rows = np.flatnonzero(~np.isnan(volumes.actual).all(axis=1))
        self.volumes = volumes
        self.actual = volumes.actual[self.rows]
        self.block = assign_bootstrap_blocks(volumes.day[self.rows], self.actual.shape[1]).ravel()
        self.total = np.maximum(self._bootstrap_sums(self.actual), 1e-30)

    def compute_error(self, forecast: np.ndarray) -> dict[str, float]:
        """Compute `error_pct` and its `_low` and `_high` bounds.

        Args:
            forecast: Point forecasts, shape [row, cell].
        """
        return compute_confidence_interval(
            "error_pct", self._bootstrap_errors(forecast), self.block.max() + 1, (0, np.inf)
        )

    def compute_error_reduction(self, baseline: np.ndarray) -> dict[str, float]:
        """Compute `lead`, the baseline's error minus the model's in percentage points, and its paired bounds.

        Args:
            baseline: The baseline's forecasts, shape [row, cell].
        """
        reduction = self._bootstrap_errors(baseline) - self._bootstrap_errors(self.volumes.predicted)
        return compute_confidence_interval("lead", reduction, self.block.max() + 1)

    def compute_coverage_pct(self) -> float:
        """Compute the percentage of observed counts within the 80% prediction interval."""
        is_within = (self.volumes.low[self.rows] <= self.actual) & (self.actual <= self.volumes.high[self.rows])
        return round(100 * float(is_within.sum() / (~np.isnan(self.actual)).sum()), 2)

    def _bootstrap_errors(self, forecast: np.ndarray) -> np.ndarray:
        forecast = np.where(np.isnan(forecast), self.volumes.predicted, forecast)[self.rows]
        return np.where(self.total > 1e-30, 100 * self._bootstrap_sums(np.abs(forecast - self.actual)) / self.total, 0)

    def _bootstrap_sums(self, values: np.ndarray) -> np.ndarray:
        return compute_bootstrap_sums(np.bincount(self.block, np.nan_to_num(values).ravel()))

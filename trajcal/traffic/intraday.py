"""Intraday update of the day-ahead volume forecast: the distribution of each count, `horizon` steps ahead.

One regression on the recent residuals of the day-ahead forecast predicts the centre, and two more predict the spread
above and below it. All operate on the scale log(count + offset).
"""

from functools import cached_property

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.signal import lfilter

from trajcal.base import progress
from trajcal.base.clock import DAY_US, HOUR_US
from trajcal.traffic.classes import EDGE_TOLERANCE, TrafficDataset, sample_rows
from trajcal.traffic.volumes.daily_counts import DailyCounts, WorkCalendar, compute_days_and_slots
from trajcal.traffic.volumes.decomposition import SeasonalDecomposition, compute_log_offset
from trajcal.traffic.volumes.features import DayAheadFeatures
from trajcal.traffic.volumes.network import predict_log_quantiles
from trajcal.traffic.volumes.stats import HIGH_INDEX, LOW_INDEX, MEDIAN_INDEX, fit_robust_regression

_MAX_FIT_VALUES = 200_000
_WARM_UP_DAYS = 4
_ERROR_QUANTILE_LEVELS = np.linspace(0, 1, 2_001)


class DayAheadForecasts:
    """Median day-ahead forecasts [row, cell] on the log scale, issued at each row's midnight and at the previous one.

    Steps shorter than an hour are forecast hourly and interpolated.

    Args:
        traffic: Counts to forecast.
        calendar: Holidays and weekend days.
        offset: Offset of the log scale, shape [cell].
        fallback: Log forecasts [row, cell] for cells that have no history yet.
        two_days: Also issue each forecast one day earlier. Otherwise `previous_day` is `same_day`.
    """

    def __init__(
        self,
        traffic: TrafficDataset,
        calendar: WorkCalendar,
        offset: np.ndarray,
        fallback: np.ndarray,
        *,
        two_days: bool,
    ) -> None:
        series = traffic.series
        counts = DailyCounts.from_series(series, traffic.timezone, calendar).aggregate_slots(HOUR_US // series.step)
        self.day, slot = compute_days_and_slots(
            series.get_timestamps(traffic.future_row_count), series.step, traffic.timezone
        )
        self._position = ((slot + 0.5) * counts.slot_count * series.step / DAY_US - 0.5).clip(0, counts.slot_count - 1)
        self._offset = offset
        self.same_day = fallback.copy()
        self.previous_day = fallback.copy() if two_days else self.same_day
        self.interval_width = np.full(fallback.shape, 0.5, np.float32)  # 80% interval of the earlier forecast

        days = np.unique(self.day)
        days = days[days > counts.days[0]]
        for day_index, day in enumerate(days):
            progress.report_progress("Forecasting volumes", day_index / len(days))
            history = SeasonalDecomposition.from_counts(counts.select_history(day))
            self._forecast_day(history, day, self.same_day, store_width=not two_days)
            if two_days:
                self._forecast_day(history, day + 1, self.previous_day, store_width=True)

    def _forecast_day(self, history: SeasonalDecomposition, day: int, output: np.ndarray, *, store_width: bool) -> None:
        rows = np.flatnonzero(self.day == day)
        counts = history.to_counts(
            predict_log_quantiles(DayAheadFeatures(history, day))[[LOW_INDEX, MEDIAN_INDEX, HIGH_INDEX]]
        )
        logs = np.log(counts + self._offset)
        left_slot = self._position[rows].astype(int)
        right_slot = np.minimum(left_slot + 1, logs.shape[1] - 1)
        fraction = (self._position[rows] - left_slot)[:, None]
        low, median, high = logs[:, left_slot] * (1 - fraction) + logs[:, right_slot] * fraction
        output[rows] = np.where(history.counts.has_counts, median, output[rows])
        if store_width:
            self.interval_width[rows] = high - low


class IntradayForecaster:
    """Forecasts the counts `horizon` rows after any origin rows, without using a test value later than the origin.

    Args:
        traffic: Counts to forecast.
        baseline: Mean counts [row, cell] that the class edges are relative to.
        horizon: Forecast horizon, in time steps.
        calendar: Days off. By default, Saturdays and Sundays.
        day_ahead: The `day_ahead` of a forecaster of the same counts with a horizon above 1, to avoid recomputing it.
    """

    def __init__(
        self,
        traffic: TrafficDataset,
        baseline: np.ndarray,
        horizon: int,
        calendar: WorkCalendar | None = None,
        day_ahead: DayAheadForecasts | None = None,
    ) -> None:
        self.traffic = traffic
        self.baseline = baseline
        self.horizon = horizon
        train_values = traffic.values[: traffic.first_test_row]
        self.offset = compute_log_offset(train_values[None])
        self.has_integer_counts = bool((np.nan_to_num(train_values) % 1 == 0).all())
        self.log_counts = np.log(traffic.values + self.offset).astype(np.float32)
        self.log_baseline = np.log(baseline + self.offset).astype(np.float32)
        self.day_ahead = day_ahead or DayAheadForecasts(
            traffic, calendar or WorkCalendar(), self.offset, self.log_baseline, two_days=horizon > 1
        )

    def predict_median(self, origins: np.ndarray) -> np.ndarray:
        """Predict the median count, shape [row, cell].

        Args:
            origins: Row indices of the forecast origins.
        """
        return np.maximum(np.exp(self._predict_center(origins)) - self.offset, 0)

    def predict_counts(
        self, origins: np.ndarray, levels: np.ndarray, capacity: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Predict quantiles of the counts [level, row, cell], and their probability [row, cell] of exceeding capacity.

        Args:
            origins: Row indices of the forecast origins.
            levels: Quantile levels, from 0 to 1.
            capacity: Counts per step, shape [cell]. NaN gives a NaN probability.
        """
        center, spread_features = self._predict_center(origins), self.build_spread_features(origins)
        upper_spread, lower_spread = self._predict_spreads(spread_features)
        errors = np.interp(levels, _ERROR_QUANTILE_LEVELS, self._error_quantiles)[:, None, None]
        quantiles = np.exp(center + errors * np.where(errors > 0, upper_spread, lower_spread)) - self.offset
        limit = np.floor(capacity) + 0.5 if self.has_integer_counts else capacity
        limit_errors = self._standardize_errors(np.log(limit + self.offset) - center, spread_features)
        return np.maximum(quantiles, 0), 1 - np.interp(limit_errors, self._error_quantiles, _ERROR_QUANTILE_LEVELS)

    def predict_class_probabilities(self, origins: np.ndarray) -> np.ndarray:
        """Predict class probabilities from the empirical distribution of the standardised training errors.

        Args:
            origins: Row indices of the forecast origins.

        Returns:
            Probabilities [row, cell, class]; NaN where the cell has no baseline.
        """
        edges = np.array(self.traffic.edges)[:, None, None] - EDGE_TOLERANCE
        thresholds = np.maximum(self.baseline[origins + self.horizon] * (1 + edges), EDGE_TOLERANCE)
        if self.has_integer_counts:
            thresholds = np.ceil(thresholds * (1 - 1e-6)) - 0.5
        errors = self._standardize_errors(
            np.log(thresholds + self.offset) - self._predict_center(origins), self.build_spread_features(origins)
        )
        cdf = np.interp(errors, self._error_quantiles, _ERROR_QUANTILE_LEVELS)
        return np.moveaxis(np.diff(cdf, axis=0, prepend=0, append=1), 0, -1).astype(np.float32)

    def build_center_features(self, origins: np.ndarray) -> np.ndarray:
        """Build the regressors of the centre: recent residuals of the cell, its neighbours and the region, and
        interactions.

        Args:
            origins: Row indices of the forecast origins.

        Returns:
            Shape [feature, row, cell].
        """
        target = origins + self.horizon
        latest = self._get_latest_residuals(origins)
        last = latest[0]
        averages = [self._rebase_residuals(average[origins], origins) for average in self._residual_averages]
        fast, medium, slow, _ = averages
        surge = last - medium
        features = [*latest[:3], *averages, np.median(latest, axis=0), latest[:4].min(axis=0), np.ones_like(last)]
        features += [
            self._get_day_ahead_forecast(origins) - self.day_ahead.same_day[origins],
            self._subhourly_pattern[target],
            self._subhourly_pattern[origins],
        ]
        features += [self.traffic.compute_neighbor_mean(residual) for residual in (last, latest[1], medium)]
        features += [np.broadcast_to(residual.mean(axis=1, keepdims=True), last.shape) for residual in (last, medium)]

        # Positive and negative residuals decay at different rates, and both decay faster at high volatility.
        features += [np.maximum(excess, 0) for excess in (surge, surge - 0.2, last - 0.3, fast - 0.3, -last - 0.3)]
        _, volatility, long_term_volatility = (average[origins] for average in self._change_averages)
        log_volatilities = (
            np.log(volatility / 0.1),
            np.log(volatility / long_term_volatility),
            np.log(volatility / self._mean_absolute_residual[origins]),
        )
        features += [volatility, long_term_volatility]
        features += [
            component * log_volatility
            for component in (surge, medium - slow, slow)
            for log_volatility in log_volatilities
        ]
        angle = (self.traffic.local_times[target, None] % DAY_US * (2 * np.pi / DAY_US)).astype(np.float32)
        features += [component * harmonic(angle) for component in (last, medium) for harmonic in (np.sin, np.cos)]
        return np.nan_to_num(np.stack(features, dtype=np.float32), copy=False)

    def build_spread_features(self, origins: np.ndarray) -> np.ndarray:
        """Build the regressors of the log spread: recent volatility, and typical volatility at the target's time of
        day.

        Args:
            origins: Row indices of the forecast origins.

        Returns:
            Shape [feature, row, cell].
        """
        last = self._get_latest_residuals(origins)[0]
        changes = [average[origins] for average in self._change_averages]
        surge = last - self._rebase_residuals(self._residual_averages[1][origins], origins)
        neighbor_change = self.traffic.compute_neighbor_mean(changes[0])
        scales = [
            *changes,
            self._mean_absolute_residual[origins],
            np.abs(surge) + 0.05,
            np.where(np.isnan(neighbor_change), changes[0], neighbor_change),
        ]
        scales += [
            self.day_ahead.interval_width[origins + self.horizon] + 0.01,
            self._seasonal_change[origins + self.horizon],
        ]
        scales += [self._seasonal_change[origins], self.offset / np.exp(self._get_day_ahead_forecast(origins))]
        features = [np.ones_like(last), np.maximum(last, 0), np.maximum(-last, 0), np.isnan(self.log_counts[origins])]
        return np.nan_to_num(np.stack([*features, *np.log(scales)], dtype=np.float32), copy=False)

    def _predict_center(self, origins: np.ndarray) -> np.ndarray:
        return self._get_day_ahead_forecast(origins) + np.tensordot(
            self._center_weights, self.build_center_features(origins), axes=1
        )

    def _predict_spreads(self, spread_features: np.ndarray) -> np.ndarray:
        return np.exp(np.tensordot(self._spread_weights, spread_features, axes=1))

    def _standardize_errors(self, errors: np.ndarray, spread_features: np.ndarray) -> np.ndarray:
        upper_spread, lower_spread = self._predict_spreads(spread_features)
        return errors / np.where(errors > 0, upper_spread, lower_spread)

    @cached_property
    def _fit_rows(self) -> np.ndarray:
        rows = np.arange(self.traffic.first_test_row - self.horizon)
        return sample_rows(drop_warm_up_rows(rows, self.traffic), self.traffic.cell_count, _MAX_FIT_VALUES, seed=0)

    @cached_property
    def _center_weights(self) -> np.ndarray:
        rows = self._fit_rows
        residuals = self.log_counts[rows + self.horizon] - self._get_day_ahead_forecast(rows)
        is_observed = ~np.isnan(residuals)
        return fit_robust_regression(
            self.build_center_features(rows)[:, is_observed].T, residuals[is_observed], 0.1
        ).astype(np.float32)

    @cached_property
    def _fit_errors(self) -> tuple[np.ndarray, np.ndarray]:
        """Training errors of the centre, and their spread features [feature, error]."""
        rows = self._fit_rows
        errors = self.log_counts[rows + self.horizon] - self._predict_center(rows)
        is_observed = ~np.isnan(errors)
        return errors[is_observed], self.build_spread_features(rows)[:, is_observed]

    @cached_property
    def _spread_weights(self) -> np.ndarray:
        """Coefficients [side, feature] for positive and for non-positive errors."""
        errors, features = self._fit_errors
        log_absolute_errors = np.log(np.abs(errors) + 0.03)
        sides = (errors > 0, errors <= 0)
        return np.array(
            [fit_robust_regression(features[:, side].T, log_absolute_errors[side], 10) for side in sides], np.float32
        )

    @cached_property
    def _error_quantiles(self) -> np.ndarray:
        return np.quantile(np.append(self._standardize_errors(*self._fit_errors), 0), _ERROR_QUANTILE_LEVELS)

    def _get_day_ahead_forecast(self, origins: np.ndarray) -> np.ndarray:
        """Return the latest day-ahead forecast of the target rows: the one issued on the day of row `origins + 1`."""
        target = origins + self.horizon
        is_issued = self.day_ahead.day[origins + 1] == self.day_ahead.day[target]
        return np.where(is_issued[:, None], self.day_ahead.same_day[target], self.day_ahead.previous_day[target])

    @cached_property
    def _revisions(self) -> np.ndarray:
        """Cumulative sum [row, cell] of the day-ahead forecast's discontinuities at midnight."""
        jumps = np.nan_to_num(np.diff(self.day_ahead.same_day, axis=0, prepend=self.day_ahead.same_day[:1]))
        is_midnight = np.diff(self.day_ahead.day, prepend=self.day_ahead.day[0]) > 0
        is_hourly_or_finer = self.traffic.series.step <= HOUR_US
        return np.cumsum(jumps * (is_midnight[:, None] & is_hourly_or_finer), axis=0)

    @cached_property
    def _residuals(self) -> np.ndarray:
        """Log counts minus the day-ahead forecast, with the forecast's midnight discontinuities removed."""
        return self.log_counts - self.day_ahead.same_day + self._revisions

    def _rebase_residuals(self, residuals: np.ndarray, origins: np.ndarray) -> np.ndarray:
        """Express residuals relative to the latest forecast, so that its midnight update is not counted twice."""
        return np.nan_to_num(residuals - self._revisions[origins + 1])

    def _get_latest_residuals(self, origins: np.ndarray) -> np.ndarray:
        """Return the last five residuals [lag, row, cell]. A missing one is imputed with the fastest moving average."""
        latest = self._residuals[np.maximum(origins - np.arange(5)[:, None], 0)]
        return self._rebase_residuals(np.where(np.isnan(latest), self._residual_averages[0][origins], latest), origins)

    @cached_property
    def _residual_averages(self) -> list[np.ndarray]:
        return [compute_moving_average(self._residuals, alpha) for alpha in (0.5, 0.2, 0.05, 0.01)]

    @cached_property
    def _changes(self) -> np.ndarray:
        return np.abs(np.diff(self._residuals, axis=0, prepend=np.float32(np.nan)))

    @cached_property
    def _change_averages(self) -> list[np.ndarray]:
        return [
            np.nan_to_num(compute_moving_average(self._changes, alpha), nan=0.1) + 0.01 for alpha in (0.3, 0.05, 0.005)
        ]

    @cached_property
    def _mean_absolute_residual(self) -> np.ndarray:
        """Moving average [row, cell] of the absolute error of the day-ahead forecast."""
        return (
            np.nan_to_num(compute_moving_average(np.abs(self.log_counts - self.day_ahead.same_day), 0.03), nan=0.1)
            + 0.01
        )

    @cached_property
    def _seasonal_change(self) -> np.ndarray:
        """Mean absolute step-to-step change in the two hours up to each row's time of day, over earlier days."""
        steps_per_day = DAY_US // self.traffic.series.step
        recent = compute_moving_average(self._changes, min(12 / steps_per_day, 1.0))
        day_before = np.pad(recent, [(steps_per_day, 0), (0, 0)], constant_values=np.nan)[: len(recent)]
        padded = np.pad(day_before, [(0, -len(recent) % steps_per_day), (0, 0)])
        by_day = padded.reshape(-1, steps_per_day, self.traffic.cell_count)
        seasonal = compute_moving_average(by_day, 0.1).reshape(-1, self.traffic.cell_count)[: len(recent)]
        return np.nan_to_num(seasonal, nan=0.1) + 0.01

    @cached_property
    def _subhourly_pattern(self) -> np.ndarray:
        """High-pass filtered log baseline: its variation within the hour."""
        is_observed = ~np.isnan(self.log_baseline)
        sigma_steps = HOUR_US / 2 / self.traffic.series.step
        total = gaussian_filter1d(np.nan_to_num(self.log_baseline), sigma_steps, axis=0)
        return self.log_baseline - total / np.maximum(
            gaussian_filter1d(is_observed.astype(np.float32), sigma_steps, axis=0), 1e-6
        )


def drop_warm_up_rows(rows: np.ndarray, traffic: TrafficDataset) -> np.ndarray:
    """Drop the first days, on which the day-ahead forecast has a short history and larger errors than in the test.

    Args:
        rows: Row indices. A third of their days are dropped, up to `_WARM_UP_DAYS`.
        traffic: Dataset that the rows index.
    """
    days = np.unique(traffic.day[rows])
    return rows[traffic.day[rows] >= days[min(len(days) // 3, _WARM_UP_DAYS)]]


def compute_moving_average(values: np.ndarray, alpha: float) -> np.ndarray:
    """Compute the exponential moving average along the first axis, ignoring NaN.

    Args:
        values: Shape [row, ...].
        alpha: Smoothing factor in (0, 1]: the weight of the newest value.

    Returns:
        Averages in the shape of `values`; NaN before the first observation.
    """
    is_observed = ~np.isnan(values)
    total = lfilter([1], [1, alpha - 1], np.where(is_observed, values, 0).T).T
    weight = lfilter([1], [1, alpha - 1], is_observed.T).T
    return np.divide(total, weight, out=np.full(values.shape, np.nan, np.float32), where=weight > 1e-20)

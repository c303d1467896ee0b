"""Input features of the day-ahead network.

A *signal* is a candidate correction of the base forecast, such as yesterday's residual at the same hour. A *shape* is a
day's smoothed residuals. The *context* describes the cell and the time, from which the network weights the signals.
Every array broadcasts to [slot, cell], and signals are on the log scale of `SeasonalDecomposition`. The order of the
features is fixed by the trained weights.
"""

from functools import cached_property

import numpy as np
from scipy.ndimage import gaussian_filter1d

from trajcal.traffic.volumes.daily_counts import HISTORY_DAYS
from trajcal.traffic.volumes.decomposition import (
    SeasonalDecomposition,
    compute_decay_weights,
    compute_nanmedian,
    compute_weighted_sum,
)

FeatureArrays = dict[str, np.ndarray]
_PRINCIPAL_COMPONENT_COUNT = 3
_MAX_SVD_CELLS = 300
_RECENT_WINDOWS_HOURS = ((0, 1), (1, 3), (3, 6), (6, 10), (10, 16), (16, 24))  # hours before midnight


def smooth_slots(values: np.ndarray, sigma_hours: float) -> np.ndarray:
    """Apply a Gaussian filter along the time of day.

    Args:
        values: Shape [..., slot, cell].
        sigma_hours: Standard deviation of the kernel, in hours.
    """
    return gaussian_filter1d(values, sigma_hours * values.shape[-2] / 24, axis=-2, mode="nearest")


class DayAheadFeatures:
    """The signals and context for forecasting one day.

    Args:
        decomposition: Decomposition of the preceding days.
        day: Day to forecast, as days since 1970-01-01.
    """

    def __init__(self, decomposition: SeasonalDecomposition, day: int) -> None:
        self.decomposition = decomposition
        self.day = day
        self.profile = decomposition.get_profile(day)
        self.level = decomposition.estimate_level()
        calendar = decomposition.counts.calendar
        latest_first = np.arange(len(decomposition.counts.days))[::-1]
        is_same_weekday = calendar.get_effective_weekday(decomposition.counts.days) == calendar.get_effective_weekday(
            np.array(day)
        )
        self.recent_days = latest_first
        self.same_type_days = latest_first[decomposition.compute_day_type_weights(day)[latest_first] == 1]
        self.same_weekday_days = latest_first[is_same_weekday[latest_first]]

    @property
    def base_forecast(self) -> np.ndarray:
        """Profile plus level [slot, cell]: the log forecast that the signals correct."""
        return self.profile + self.level

    @cached_property
    def signals(self) -> FeatureArrays:
        profile = self._compute_profile_signals() | self._compute_last_week_signals()
        return profile | self._compute_shape_signals() | self._compute_level_signals() | self._compute_evening_signals()

    @cached_property
    def context(self) -> FeatureArrays:
        return (
            self._compute_time_context()
            | self._compute_history_context()
            | self._compute_noise_context()
            | self._compute_autocorrelation_context()
        )

    def _compute_profile_signals(self) -> FeatureArrays:
        """Return corrections that denoise the profile."""
        decomposition = self.decomposition
        lightly_smoothed = smooth_slots(self.profile, 1 / 3)
        return {
            "light smoothing": lightly_smoothed - self.profile,
            "smoothing": smooth_slots(self.profile, 1) - lightly_smoothed,
            "common shapes": _project_onto_components(self.profile) - lightly_smoothed,
            "other day type": 0.15
            * np.tanh(smooth_slots(decomposition.profiles.sum(axis=0) - 2 * self.profile, 0.5) / 0.15),
            "mean residual on day type": self._compute_mean_residual(self.same_type_days),
        }

    def _compute_last_week_signals(self) -> FeatureArrays:
        """Return the correction from a fit to the last seven days only, which adapts faster to a persistent change."""
        week = SeasonalDecomposition.from_counts(
            self.decomposition.counts.select_history(self.day, day_count=7), self.decomposition.offset
        )
        deviation = np.where(
            week.counts.has_counts, week.get_profile(self.day) + week.estimate_level() - self.base_forecast, 0
        )
        level = deviation.mean(axis=0)
        return {"level from 7 days": level, "shape from 7 days": smooth_slots(deviation - level, 0.5)}

    def _compute_shape_signals(self) -> FeatureArrays:
        """Return the residuals of past days at each time of day."""
        residuals = self.decomposition.residuals
        weekdays = self.same_weekday_days
        shapes = {
            f"shape {lag + 1} days ago": self._compute_mean_residual(self.recent_days[lag : lag + 1])
            for lag in range(3)
        }
        shapes |= {
            f"shape {lag + 1} weeks ago": self._compute_mean_residual(weekdays[lag : lag + 1]) for lag in range(3)
        }
        return shapes | {
            "median shape of 3 days": smooth_slots(compute_nanmedian(residuals[-3:], axis=0), 0.5),
            "median shape of 7 days": smooth_slots(compute_nanmedian(residuals[-7:], axis=0), 0.5),
            "last shape of day type": self._compute_mean_residual(self.same_type_days[:1]),
            "earlier shapes of day type": self._compute_mean_residual(self.same_type_days[1:3]),
            "weekday shape": self._compute_mean_residual(weekdays, sigma_hours=0.3),
            "minmod shape of 2 weeks": _compute_minmod(shapes["shape 1 weeks ago"], shapes["shape 2 weeks ago"]),
            "minmod shape of 2 days": _compute_minmod(shapes["shape 1 days ago"], shapes["shape 2 days ago"]),
            "regional last shape": np.median(shapes["shape 1 days ago"], axis=1, keepdims=True),
            "regional weekday shape": np.median(self._compute_mean_residual(weekdays), axis=1, keepdims=True),
        }

    def _compute_level_signals(self) -> FeatureArrays:
        """Return the differences between past daily levels and the current level."""
        decomposition = self.decomposition
        levels = np.where(decomposition.day_weights > 0, decomposition.levels, np.nan)
        padded = np.pad(levels, [(6, 0), (0, 0)], constant_values=np.nan)
        signals = {f"level {lag} days ago": np.nan_to_num(padded[-lag] - self.level) for lag in range(1, 7)}
        weekly = np.zeros((max(len(self.same_weekday_days), 2), decomposition.counts.cell_count), np.float32)
        for lag, index in enumerate(self.same_weekday_days):
            weekly[lag] = np.nan_to_num(
                levels[index] - compute_nanmedian(levels[max(index - 3, 0) : index + 4], axis=0)
            )
        last_same_type_level = np.nan_to_num(levels[self.same_type_days[:1]] - self.level).sum(axis=0)
        signals |= {
            "median level of 3 days": np.nan_to_num(compute_nanmedian(levels[-3:], axis=0) - self.level),
            "median level of a week": np.nan_to_num(compute_nanmedian(levels[-7:], axis=0) - self.level),
            "median level": np.nan_to_num(compute_nanmedian(levels, axis=0) - self.level),
            "level on day type": decomposition.estimate_level(3, decomposition.compute_day_type_weights(self.day))
            - self.level,
            "last level of day type": last_same_type_level,
            "level a week ago": weekly[0],
            "weekday level": weekly.mean(axis=0),
            "minmod level of 2 weeks": _compute_minmod(weekly[0], weekly[1]),
        }
        regional = ("level 1 days ago", "median level", "weekday level")
        return signals | {f"regional {name}": np.median(signals[name], keepdims=True) for name in regional}

    def _compute_evening_signals(self) -> FeatureArrays:
        """Return the deviations from the base forecast in the hours before midnight."""
        decomposition = self.decomposition
        yesterday = self.day - 1
        signals = {
            f"{start} to {stop} hours ago": self._compute_window_deviation(yesterday, start, stop)
            for start, stop in _RECENT_WINDOWS_HOURS
        }
        return signals | {
            "last step": self._compute_window_deviation(yesterday, 0, 0),
            "last 12 hours": self._compute_window_deviation(yesterday, 0, 12),
            "afternoon before last": self._compute_window_deviation(yesterday - 1, 0, 12),
            "evening before last": self._compute_window_deviation(yesterday - 1, 0, 3),
            "evening a week ago": self._compute_window_deviation(yesterday - 7, 0, 3),
            "regional evening": np.median(self._compute_window_deviation(yesterday, 0, 6), keepdims=True),
            "profile jump at midnight": decomposition.get_profile(yesterday)[-1] - self.profile[-1],
        }

    def _compute_time_context(self) -> FeatureArrays:
        counts = self.decomposition.counts
        hours = (np.arange(counts.slot_count)[:, None] + 0.5) * 24 / counts.slot_count
        is_day_off = counts.calendar.is_day_off(self.day + np.array([-1, 0, 1]))
        centered_profile = self.profile - self.profile.mean(axis=0)
        return {
            "hour": hours / 12 - 1,
            "just after midnight": 2 * np.exp(-hours / 1.5),
            "early": 2 * np.exp(-hours / 6),
            "slots in a day": np.log([counts.slot_count / 24]),
            "yesterday was off": is_day_off[:1],
            "is off": is_day_off[1:2],
            "tomorrow is off": is_day_off[2:],
            "centered profile": 2 * centered_profile,
            "centered profile at midnight": 2 * centered_profile[-1],
            "offset fraction": 3 * np.minimum(self.decomposition.offset / np.exp(self.base_forecast), 1),
        }

    def _compute_history_context(self) -> FeatureArrays:
        decomposition = self.decomposition
        coverage = decomposition.counts.is_observed.mean(axis=1)
        weekday_weights = np.append(decomposition.regional_weights[self.same_weekday_days], [1, 1])
        is_yesterday_observed = decomposition.counts.days[-1] == self.day - 1
        return {
            "observed days": 2 * coverage.sum(axis=0) / HISTORY_DAYS,
            "inverse day count": 3 / (coverage.sum(axis=0) + 1),
            "inverse day type count": 3 / (coverage[self.same_type_days].sum(axis=0) + 1),
            "inverse weekday count": 3 / (coverage[self.same_weekday_days].sum(axis=0) + 1),
            "yesterday was unusual": 2 - 2 * decomposition.regional_weights[-1:],
            "a week ago was unusual": 2 - 2 * weekday_weights[:1],
            "2 weeks ago was unusual": 2 - 2 * weekday_weights[1:2],
            "yesterday coverage": coverage[-1] * is_yesterday_observed,
        }

    def _compute_noise_context(self) -> FeatureArrays:
        decomposition = self.decomposition
        is_observed = decomposition.counts.is_observed
        errors = np.abs(decomposition.residuals)

        def compute_log_noise_ratio(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
            mean = (compute_weighted_sum(weights, values) / decomposition.noise + 0.5) / (
                compute_weighted_sum(weights, is_observed) + 0.5
            )
            return np.log(smooth_slots(mean, 1))

        weights = np.maximum(decomposition.compute_day_type_weights(self.day), 0.4)
        by_slot = compute_log_noise_ratio(errors, weights)
        return {
            "noise": np.log(decomposition.noise / 0.1),
            "regional noise": np.log(np.median(decomposition.noise, keepdims=True) / 0.1),
            "noise of the level": np.log(decomposition.level_noise / decomposition.noise),
            "noise at this time": 2 * by_slot,
            "regional noise at this time": 2 * by_slot.mean(axis=1, keepdims=True),
            "robust noise at this time": 2 * compute_log_noise_ratio(errors * decomposition.robust_weights, weights),
            "recent noise": 2
            * compute_log_noise_ratio(errors, compute_decay_weights(decomposition.counts, 1)).mean(axis=0),
            "skew": 3 * decomposition.residuals.sum(axis=(0, 1)) / (errors.sum(axis=(0, 1)) + 0.01),
        }

    def _compute_autocorrelation_context(self) -> FeatureArrays:
        """Return autocorrelations of the residuals and levels at lags of three hours, a day and a week."""
        decomposition = self.decomposition
        shapes = smooth_slots(decomposition.residuals * np.sqrt(decomposition.robust_weights), 0.7)
        levels = np.tanh((decomposition.levels - decomposition.levels.mean(axis=0)) / 0.3)[:, None]
        three_hour_lag = max(decomposition.counts.slot_count // 8, 1)
        correlations = {
            "shape autocorrelation at 3 hours": _compute_autocorrelation(shapes.swapaxes(0, 1), three_hour_lag),
            "shape autocorrelation at a day": _compute_autocorrelation(shapes, 1),
            "shape autocorrelation at a week": _compute_autocorrelation(shapes, 7),
            "level autocorrelation at a day": _compute_autocorrelation(levels, 1),
        }
        regional = {f"regional {name}": values.mean(keepdims=True) for name, values in correlations.items()}
        return {name: 4 * values for name, values in (correlations | regional).items()}

    def _compute_mean_residual(self, days: np.ndarray, sigma_hours: float = 0.8) -> np.ndarray:
        """Return the smoothed mean residual [slot, cell] of some past days, or 0 if `days` is empty."""
        return smooth_slots(self.decomposition.residuals[days].sum(axis=0) / max(len(days), 1), sigma_hours)

    def _compute_window_deviation(self, day: int, start_hours: float, stop_hours: float) -> np.ndarray:
        """Return the median deviation [cell] from profile plus level, from `stop_hours` to `start_hours` before a day's
        end.
        """
        decomposition = self.decomposition
        matches = np.flatnonzero(decomposition.counts.days == day)
        if not len(matches):
            return np.zeros(decomposition.counts.cell_count, np.float32)
        slot_count = decomposition.counts.slot_count
        stop = slot_count - int(start_hours * slot_count / 24)
        window = slice(min(slot_count - int(stop_hours * slot_count / 24), stop - 1), stop)
        deviation = decomposition.residuals[matches[0], window] + decomposition.levels[matches[0]] - self.level
        return np.nan_to_num(
            compute_nanmedian(np.where(decomposition.counts.is_observed[matches[0], window], deviation, np.nan), axis=0)
        )


def _compute_minmod(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the value of smaller magnitude where the signs agree, otherwise 0."""
    return first.clip(np.minimum(second, 0), np.maximum(second, 0))


def _compute_autocorrelation(values: np.ndarray, lag: int) -> np.ndarray:
    """Return each cell's autocorrelation along the first axis of `values` [a, b, cell], pooled over the second."""
    products = np.einsum("abc,abc->c", values[lag:], values[:-lag])
    return products / (np.einsum("abc,abc->c", values, values) + 0.01)


def _project_onto_components(profile: np.ndarray) -> np.ndarray:
    """Project each cell's profile onto the leading principal components of the region's profiles."""
    mean = profile.mean(axis=0)
    centered = profile - mean
    sample = centered[:, :: centered.shape[1] // _MAX_SVD_CELLS + 1]
    components = np.linalg.svd(sample, full_matrices=False).U[:, :_PRINCIPAL_COMPONENT_COUNT]
    return mean + components @ (components.T @ centered)

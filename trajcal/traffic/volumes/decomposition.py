"""Robust decomposition of recent counts into daily profiles, daily levels and residuals.

All three are on the scale log(count + offset), on which a relative change has the same size in every cell. A day's
*type* is 0 for a working day and 1 for a day off.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from trajcal.traffic.volumes.daily_counts import DailyCounts

_PROFILE_HALF_LIFE_DAYS = 14
_LEVEL_HALF_LIFE_DAYS = 2
_OTHER_DAY_TYPE_WEIGHT = 0.01  # weight of a working day in the day-off profile, and vice versa
_REGION_WEIGHT = 0.001  # shrinkage towards the regional profile; significant only where a cell has no counts
_LEVEL_SHIFT_SCALE = 0.2  # a day whose level differs this much from the current level has half weight
_REGIONAL_SHIFT_SCALE = 0.07  # the same for the regional night-time level
_PRIOR_NOISE = 0.15  # prior mean absolute residual of a cell
_REWEIGHTING_ITERATIONS = 2
_DAY_OFF_GAP_ITERATIONS = 5


@dataclass(frozen=True)
class SeasonalDecomposition:
    """log(count + offset) = profiles[day type] + levels + residuals.

    Spikes are down-weighted. After a persistent level shift, as when a tower is added or re-aimed, the days before the
    shift are down-weighted too.
    """

    counts: DailyCounts
    offset: np.ndarray  # [cell]
    profiles: np.ndarray  # [day type, slot, cell]
    levels: np.ndarray  # [day, cell], 0 where the day is missing
    residuals: np.ndarray  # [day, slot, cell], 0 where the count is missing
    robust_weights: np.ndarray  # [day, slot, cell]: near 1 for a typical count, lower for an outlier, 0 if missing
    day_weights: np.ndarray  # [day, cell]: the same per day
    regional_weights: np.ndarray  # [day]: the same per day, for the region

    @classmethod
    def from_counts(cls, counts: DailyCounts, offset: np.ndarray | None = None) -> Self:
        """Fit the decomposition by iteratively reweighted means and medians.

        Args:
            counts: Recent days.
            offset: Offset of the log scale, shape [cell]. By default it is computed from `counts`.
        """
        is_observed = counts.is_observed
        offset = compute_log_offset(counts.values) if offset is None else offset
        log_counts = np.log(counts.values + offset)
        day_type = counts.calendar.is_day_off(counts.days).astype(int)
        type_weights = np.where(day_type == [[0], [1]], 1, _OTHER_DAY_TYPE_WEIGHT) * compute_decay_weights(
            counts, _PROFILE_HALF_LIFE_DAYS
        )
        regional_weights = _compute_regional_weights(log_counts)
        initial_profiles = _compute_regional_profiles(np.nan_to_num(log_counts), is_observed, day_type, type_weights)
        deviations = log_counts - initial_profiles[day_type]
        coverage = is_observed.mean(axis=1, dtype=np.float32)

        levels = np.zeros_like(coverage)
        robust_weights = is_observed.astype(np.float32)
        day_weights = coverage
        for _ in range(_REWEIGHTING_ITERATIONS + 1):
            weights = robust_weights * day_weights[:, None]
            shapes = np.nan_to_num(deviations - levels[:, None], copy=False)
            shapes = compute_weighted_sum(type_weights, weights * shapes) / (
                compute_weighted_sum(type_weights, weights) + _REGION_WEIGHT
            )
            residuals = deviations - shapes[day_type]
            levels = compute_nanmedian(residuals, axis=1)
            gap = _estimate_day_off_gap(levels, day_type, type_weights[1] * regional_weights)
            shapes[1] += gap
            levels[day_type == 1] -= gap
            residuals[day_type == 1] -= gap
            day_weights = coverage / (
                1 + np.nan_to_num((levels - compute_nanmedian(levels[-3:], axis=0)) / _LEVEL_SHIFT_SCALE) ** 2
            )
            levels = np.nan_to_num(levels)
            residuals = np.nan_to_num(residuals - levels[:, None], copy=False)
            residual_scale = np.abs(residuals).sum(axis=(0, 1)) / np.maximum(is_observed.sum(axis=(0, 1)), 1) + 0.001
            robust_weights = is_observed / np.sqrt(1 + (residuals / residual_scale.astype(np.float32)) ** 2)
        return cls(
            counts, offset, initial_profiles + shapes, levels, residuals, robust_weights, day_weights, regional_weights
        )

    @property
    def is_day_off(self) -> np.ndarray:
        return self.counts.calendar.is_day_off(self.counts.days)

    def compute_day_type_weights(self, day: int) -> np.ndarray:
        """Return a weight per past day: 1 if it has the day type of `day`, otherwise nearly 0.

        Args:
            day: Days since 1970-01-01.
        """
        return np.where(self.is_day_off == self.counts.calendar.is_day_off(np.array(day)), 1, _OTHER_DAY_TYPE_WEIGHT)

    def get_profile(self, day: int) -> np.ndarray:
        """Return the profile [slot, cell] for the day type of `day`.

        Args:
            day: Days since 1970-01-01.
        """
        return self.profiles[int(self.counts.calendar.is_day_off(np.array(day)))]

    def estimate_level(
        self, half_life_days: float = _LEVEL_HALF_LIFE_DAYS, weights: np.ndarray | float = 1.0
    ) -> np.ndarray:
        """Estimate each cell's current level as an exponentially weighted mean of the daily levels, shape [cell].

        Args:
            half_life_days: Half-life of the weights, in days with counts.
            weights: Additional weights, a scalar or shape [day].
        """
        weights = weights * compute_decay_weights(self.counts, half_life_days)
        return compute_weighted_sum(weights, self.day_weights * self.levels) / (
            compute_weighted_sum(weights, self.day_weights) + 1e-9
        )

    @cached_property
    def noise(self) -> np.ndarray:
        """Each cell's typical error on the log scale, combining within-day and between-day variation."""
        observed_counts = self.counts.is_observed.sum(axis=(0, 1))
        prior_count = self.counts.slot_count / 2
        errors = np.abs(self.residuals).clip(max=0.7).sum(axis=(0, 1))
        within_days = (errors + prior_count * _PRIOR_NOISE) / (observed_counts + prior_count)
        return np.hypot(within_days, self.level_noise / 2).astype(np.float32)

    @cached_property
    def level_noise(self) -> np.ndarray:
        """Each cell's mean absolute change in level between consecutive days."""
        is_pair = (self.day_weights[1:] > 0) & (self.day_weights[:-1] > 0)
        changes = np.abs(np.diff(self.levels, axis=0)).clip(max=0.4) * is_pair
        return (changes.sum(axis=0) + _PRIOR_NOISE / 2) / (is_pair.sum(axis=0, dtype=np.float32) + 1)

    def to_log(self, counts: np.ndarray) -> np.ndarray:
        """Transform counts to the log scale.

        Args:
            counts: Shape [..., cell].
        """
        return np.log(counts + self.offset)

    def to_counts(self, log_counts: np.ndarray) -> np.ndarray:
        """Transform log values back to counts. A cell whose history is all zeros gets zero.

        Args:
            log_counts: Shape [..., cell].
        """
        return np.maximum(np.exp(log_counts) - self.offset, 0) * self.counts.has_traffic


def compute_log_offset(values: np.ndarray) -> np.ndarray:
    """Compute the offset of log(count + offset), which bounds the influence of zeros and low counts.

    Args:
        values: Counts, shape [day, slot, cell].

    Returns:
        Shape [cell]: a twentieth of the cell's mean, plus its smallest positive count (often 1) if it has zeros.
    """
    positive = values > 0
    min_positive = np.where(positive, values, np.inf).min(axis=(0, 1))
    mean = np.where(positive, values, 0).sum(axis=(0, 1)) / np.maximum((~np.isnan(values)).sum(axis=(0, 1)), 1)
    offset = mean / 20 + np.where((values == 0).any(axis=(0, 1)), min_positive, 0)
    return np.where(np.isfinite(min_positive), offset, 1).astype(np.float32)


def _compute_regional_profiles(
    log_counts: np.ndarray, is_observed: np.ndarray, day_type: np.ndarray, type_weights: np.ndarray
) -> np.ndarray:
    """Return the mean profile of all cells, shifted to each cell's level, shape [day type, slot, cell]."""
    values_per_cell = np.maximum(is_observed.sum(axis=(0, 1)), 1).astype(np.float32)
    centered = (log_counts - log_counts.sum(axis=(0, 1)) / values_per_cell) * is_observed
    region = compute_weighted_sum(type_weights, centered.sum(axis=2)) / (
        compute_weighted_sum(type_weights, is_observed.sum(axis=2)) + 1e-9
    )
    region = region.astype(np.float32)[..., None]
    cell_level = ((log_counts - region[day_type]) * is_observed).sum(axis=(0, 1)) / values_per_cell
    return region + cell_level


def _compute_regional_weights(log_counts: np.ndarray) -> np.ndarray:
    """Return a weight per day, which is low if the regional level in the lowest-traffic hours was atypical.

    Those hours hardly depend on the day type, so they indicate days on which residents were away.
    """
    median_profile = compute_nanmedian(log_counts, axis=0)
    slot_level = compute_nanmedian(median_profile - compute_nanmedian(median_profile, axis=0), axis=1)
    night_slots = np.argsort(slot_level)[: max(len(median_profile) // 6, 1)]
    night_level = compute_nanmedian(
        (log_counts[:, night_slots] - median_profile[night_slots]).reshape(len(log_counts), -1), axis=1
    )
    deviation = np.nan_to_num(night_level - compute_nanmedian(night_level[-7:], axis=0))
    return np.maximum(1 / (1 + (deviation / _REGIONAL_SHIFT_SCALE) ** 2), 0.1)


def _estimate_day_off_gap(levels: np.ndarray, day_type: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Estimate each cell's level on days off minus its level on the nearest working days.

    The gap is moved into the day-off profile. Comparing nearby days removes level drift, and a day off is down-weighted
    if
    the level shifted around it.
    """
    days_off = np.flatnonzero(day_type == 1)
    working_days = np.flatnonzero(day_type == 0)
    if not len(days_off) or not len(working_days):
        return np.zeros(levels.shape[1], np.float32)
    nearest = working_days[np.argsort(np.abs(working_days - days_off[:, None]), kind="stable")[:, :4]]
    reference_levels = compute_nanmedian(levels[nearest], axis=1)
    gaps = levels[days_off] - reference_levels
    dispersion = np.nan_to_num(np.abs(levels[nearest] - reference_levels[:, None])).mean(axis=1)
    weights = weights[days_off, None] * ~np.isnan(gaps) / (1 + (dispersion / _REGIONAL_SHIFT_SCALE) ** 2)
    gaps = np.nan_to_num(gaps)
    robust_weights = weights
    for _ in range(_DAY_OFF_GAP_ITERATIONS):
        gap = (robust_weights * gaps).sum(axis=0) / (robust_weights.sum(axis=0) + 1e-9)
        robust_weights = weights / (1 + ((gaps - gap) / (2 * _REGIONAL_SHIFT_SCALE)) ** 2)
    return gap.astype(np.float32)


def compute_decay_weights(counts: DailyCounts, half_life_days: float) -> np.ndarray:
    """Compute exponentially decaying weights [day], with 1 for the last day.

    Args:
        counts: Recent days.
        half_life_days: Half-life, in days with counts.
    """
    return 0.5 ** (np.arange(len(counts.days))[::-1] / half_life_days)


def compute_weighted_sum(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Compute a weighted sum over days.

    Args:
        weights: Shape [..., day].
        values: Shape [day, ...].
    """
    return np.tensordot(weights.astype(np.float32), values, axes=1)


def compute_nanmedian(values: np.ndarray, axis: int) -> np.ndarray:
    """Compute the median ignoring NaN. Equivalent to `np.nanmedian`, but much faster.

    Args:
        values: Array of any shape. A slice that is all NaN gives NaN.
        axis: Axis to reduce.
    """
    ordered = np.sort(values, axis=axis)
    count = (~np.isnan(values)).sum(axis=axis, keepdims=True)
    lower = np.take_along_axis(ordered, np.maximum(count - 1, 0) // 2, axis)
    upper = np.take_along_axis(ordered, count // 2, axis)
    return ((lower + upper) / 2).squeeze(axis)

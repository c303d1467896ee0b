"""The test for missing users: phones that fall silent together, and return together.

On a holiday, people use their phones less or stay outside the city, but whoever was there shortly before is still
observed. If a file lacks a share of the users, that share of the phones that were just active is not observed at all.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.ndimage import maximum_filter1d
from scipy.special import rel_entr

from trajcal.incidents.scan import compute_valid_median

MAX_WINDOW_HOURS = 24
SHORT_WINDOW_HOURS = 8  # commuters leave for longer every evening, so their weekend adds no silence in it
_MIN_ONSET_Z_SCORE = 4
_COHORT_HOURS = 3
_MIN_COHORT_USERS = 10
_MIN_TYPICAL_RETENTION = 0.6  # below it, less use of the phones cannot be distinguished from missing users
_MAX_TYPICAL_RETENTION = 0.98  # bounds the evidence of each silent user


@dataclass(frozen=True)
class RetentionLoss:
    """The result of one test.

    Attributes:
        share: Share of the cohort that is silent, beyond the typical share.
        unexplained_share: Share that is silent beyond what less use of the phones would explain.
        cohort_size: Number of users tested.
        evidence: Binomial log-likelihood ratio against that explanation.
    """

    share: float
    unexplained_share: float
    cohort_size: int
    evidence: float


@dataclass(frozen=True)
class RetentionTable:
    """For each full hour, how many users of the preceding three hours are observed again within 1 to 24 hours.

    Attributes:
        cohort: Users in the three hours before the start of each hour, shape (hours,).
        retained: Those of them who are observed within each number of hours from then, shape (hours, 25).
        max_window: Hours from the start of each hour to the first unusable one, at most 24. It is 0 if the cohort's
            hours are unusable. Shape (hours,).
        typical: Median retention by hour of the day and window, shape (24, 25).
        activity: The observed and the typical activity of each hour, shape (2, hours).
    """

    cohort: np.ndarray
    retained: np.ndarray
    max_window: np.ndarray
    typical: np.ndarray
    activity: np.ndarray

    @classmethod
    def from_gaps(cls, gaps: np.ndarray, is_usable: np.ndarray, is_reference: np.ndarray, activity: np.ndarray) -> Self:
        """Build the table. With all arguments reversed in time, it describes the users who return after a span.

        Args:
            gaps: `CityCounts.next_gaps`, for whole days.
            is_usable: Mask of the hours that no other incident affects, shape (hours,).
            is_reference: Mask of the hours from which the typical retention is estimated, shape (hours,).
            activity: The observed and the typical activity of each hour, shape (2, hours).
        """
        cumulative = np.pad(np.cumsum(gaps, axis=1), ((_COHORT_HOURS, 0), (0, 0)))
        cohort, retained = np.zeros(len(gaps), np.int64), np.zeros((len(gaps), MAX_WINDOW_HOURS + 1), np.int64)
        for lag in range(1, _COHORT_HOURS + 1):  # the users whose last active hour is `lag` hours earlier
            earlier = cumulative[_COHORT_HOURS - lag : -lag]
            cohort += earlier[:, -1] - earlier[:, lag - 1]
            retained += earlier[:, lag - 1 : lag + MAX_WINDOW_HOURS] - earlier[:, [lag - 1]]
        is_sample = np.arange(MAX_WINDOW_HOURS + 1) <= _compute_max_windows(is_reference, cohort)[:, None]
        retention = np.where(is_sample, retained / np.maximum(cohort, 1)[:, None], np.nan)
        typical = compute_valid_median(retention.reshape(-1, 24, MAX_WINDOW_HOURS + 1))
        return cls(cohort, retained, _compute_max_windows(is_usable, cohort), typical, activity)

    @cached_property
    def onsets(self) -> np.ndarray:
        """The hours at which the share of users who stay silent for the next eight hours peaks significantly."""
        hours = np.arange(len(self.cohort))
        window = np.minimum(self.max_window, SHORT_WINDOW_HOURS)
        typical = np.nan_to_num(self.typical[hours % 24, window])
        expected = self.cohort * typical
        z_score = (expected - self.retained[hours, window]) / np.sqrt(expected * (1.05 - typical) + 1)
        return np.flatnonzero((z_score >= _MIN_ONSET_Z_SCORE) & (z_score == maximum_filter1d(z_score, 7)))

    def measure_loss(self, hour: int, hour_count: int) -> RetentionLoss | None:
        """Test the users who were active before a span, or return None if too few of them would typically be observed.

        Args:
            hour: Index of the span's first hour.
            hour_count: Length of the span. Only its first 24 hours are tested.
        """
        window = min(hour_count, self.max_window[hour])
        typical = self.typical[hour % 24, window]
        if not typical >= _MIN_TYPICAL_RETENTION:
            return None
        retention = self.retained[hour, window] / self.cohort[hour]
        # If everybody were merely less active, the retention would be that of a shorter window of equal activity.
        observed, expected = self.activity[:, hour : hour + window]
        null_retention = np.interp(
            observed.sum(), np.append(0, expected.cumsum()), self.typical[hour % 24, : window + 1]
        )
        null_retention = np.clip(null_retention, 0.01, _MAX_TYPICAL_RETENTION)
        divergence = rel_entr(retention, null_retention) + rel_entr(1 - retention, 1 - null_retention)
        evidence = self.cohort[hour] * divergence if retention < null_retention else 0.0
        return RetentionLoss(1 - retention / typical, 1 - retention / null_retention, self.cohort[hour], evidence)


def _compute_max_windows(is_usable: np.ndarray, cohort: np.ndarray) -> np.ndarray:
    hours = np.arange(len(is_usable))
    unusable = np.append(np.flatnonzero(~is_usable), len(hours))
    next_unusable = unusable[unusable.searchsorted(hours - _COHORT_HOURS)]
    has_cohort = (hours >= _COHORT_HOURS) & (cohort >= _MIN_COHORT_USERS)
    return np.where(has_cohort, (next_unusable - hours).clip(0, MAX_WINDOW_HOURS), 0)

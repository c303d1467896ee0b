"""The default quality scores: the consistency of a stationary phone's serving site, and the accuracy after cleaning.

The consistency score needs no cleaner and no training. It does not depend on where a user was or how much they moved.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtr

from trajcal.base.clock import HOUR_US
from trajcal.base.kernels import inline_kernel, kernel
from trajcal.base.tracks import Tracks, mark_run_starts

_NEIGHBOR_COUNT = 4  # records on each side
_MAX_NEIGHBOR_GAP_US = 3 * HOUR_US
_MAX_ABSENCE_RECORDS = 3  # a longer absence from a site is a trip
_NONE_BEFORE, _NONE_AFTER = -1, -2  # sentinels for a missing neighbour; distinct, so that they never match
_PRIOR_RECORDS = 2.0  # weight of the city's rate in a user's estimate, in records
_MIN_TYPICAL_RATE = 0.02


def count_outliers(tracks: Tracks) -> Tracks:
    """Count each user's stationary records, and the outliers among them.

    A record is stationary if some site is observed both shortly before and shortly after it. It is an outlier if its
    own site differs from the most frequent such site.

    Args:
        tracks: Records (user, time, site), sorted by user and time.

    Returns:
        One row (user, stationary, outliers) per user.
    """
    stationary_counts, outlier_counts = _count_user_outliers(tracks.offsets, tracks["time"], tracks["site"])
    return Tracks({"user": tracks.users, "stationary": stationary_counts, "outliers": outlier_counts})


@dataclass(frozen=True)
class ConsistencyScale:
    """Maps outlier counts to scores. A user whose outlier rate equals `typical_rate` scores 0.5."""

    typical_rate: float

    @classmethod
    def fit(cls, counts: Tracks) -> Self:
        """Fit the typical rate as the mean outlier rate over users, with a floor of 2%.

        Args:
            counts: Result of `count_outliers`.
        """
        measured = counts.take(counts["stationary"] > 0)
        mean = np.mean(measured["outliers"] / measured["stationary"]) if len(measured) else 0.0
        return cls(max(round(float(mean), 4), _MIN_TYPICAL_RATE))

    def estimate_rates(self, counts: Tracks) -> np.ndarray:
        """Estimate each user's outlier rate, shrunk towards the typical rate where they have few stationary records.

        Args:
            counts: Result of `count_outliers`.
        """
        return (counts["outliers"] + _PRIOR_RECORDS * self.typical_rate) / (counts["stationary"] + _PRIOR_RECORDS)

    def compute_scores(self, counts: Tracks) -> np.ndarray:
        """Compute each user's score, 0.5 ** (outlier rate / typical rate).

        Args:
            counts: Result of `count_outliers`.
        """
        return 0.5 ** (self.estimate_rates(counts) / self.typical_rate)


@kernel
def _count_user_outliers(offsets: np.ndarray, time: np.ndarray, site: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    stationary_counts = np.zeros(len(offsets) - 1)
    outlier_counts = np.zeros(len(offsets) - 1)
    before = np.empty(_NEIGHBOR_COUNT, np.int64)
    after = np.empty(_NEIGHBOR_COUNT, np.int64)
    for user in range(len(offsets) - 1):
        first = offsets[user]
        last = offsets[user + 1] - 1
        for i in range(first, last + 1):
            for step in range(_NEIGHBOR_COUNT):
                earlier = max(i - step - 1, first)
                later = min(i + step + 1, last)
                has_earlier = (i - step > first) & (time[i] - time[earlier] <= _MAX_NEIGHBOR_GAP_US)
                has_later = (i + step < last) & (time[later] - time[i] <= _MAX_NEIGHBOR_GAP_US)
                before[step] = site[earlier] if has_earlier else _NONE_BEFORE
                after[step] = site[later] if has_later else _NONE_AFTER
            stationary_site = _find_stationary_site(before, after)
            stationary_counts[user] += stationary_site >= 0
            outlier_counts[user] += (stationary_site >= 0) & (stationary_site != site[i])
    return stationary_counts, outlier_counts


@inline_kernel
def _find_stationary_site(before: np.ndarray, after: np.ndarray) -> int:
    """Return the most frequent site among those in both `before` and `after` (nearest record first), or -1.

    The loops have fixed lengths and no early exit, because noise makes every branch unpredictable.
    """
    stationary_site = -1
    max_count = 0
    for lag in range(_NEIGHBOR_COUNT - 1, -1, -1):
        observation_count = 0
        return_count = 0
        for step in range(_NEIGHBOR_COUNT):
            observation_count += np.int64(before[step] == before[lag]) + (after[step] == before[lag])
            return_count += (after[step] == before[lag]) & (lag + step < _MAX_ABSENCE_RECORDS)
        if (return_count > 0) & (observation_count > max_count):
            max_count = observation_count
            stationary_site = before[lag]
    return stationary_site


def estimate_error_probability(tracks: Tracks, scale: ConsistencyScale) -> np.ndarray:
    """Estimate the probability that each record's cleaned site is wrong.

    There are two causes of error. The cleaner may select the wrong one of two sites that a user observes about equally
    often at a place. And a record in a short run, such as one in transit, has few neighbours to correct it, so it keeps
    much of the user's raw outlier rate.

    Args:
        tracks: Records (user, time, site, clean) with the observed and the cleaned site, sorted by user and time.
        scale: The city's typical outlier rate.
    """
    starts = np.flatnonzero(mark_run_starts(tracks["user"], tracks["clean"]))
    lengths = np.diff(starts, append=len(tracks))
    user_index = tracks.offsets.searchsorted(starts, "right") - 1
    site_count = max(tracks["site"].max(initial=0), tracks["clean"].max(initial=0)) + np.int64(1)
    place = np.unique(user_index * site_count + tracks["clean"][starts], return_inverse=True)[1]
    residual_noise = scale.estimate_rates(count_outliers(tracks))[user_index] / lengths**2
    ambiguity = _estimate_ambiguity(tracks, np.repeat(place, lengths), site_count)[place]
    return np.repeat(1 - (1 - ambiguity) * (1 - residual_noise), lengths)


def _estimate_ambiguity(tracks: Tracks, place: np.ndarray, site_count: np.int64) -> np.ndarray:
    """For each `place` (a user's cleaned site), estimate the probability that the runner-up site is the true mode."""
    differing = np.flatnonzero(tracks["site"] != tracks["clean"])
    record_counts = np.bincount(place)
    votes = record_counts - np.bincount(place[differing], minlength=len(record_counts))
    alternatives, alternative_votes = np.unique(
        place[differing] * site_count + tracks["site"][differing], return_counts=True
    )
    runner_up = np.zeros(len(votes), np.int64)
    np.maximum.at(runner_up, alternatives // site_count, alternative_votes)
    return ndtr((runner_up - votes) / np.sqrt(votes + runner_up))


def compute_cleaned_scores(tracks: Tracks, scale: ConsistencyScale) -> tuple[Tracks, Tracks]:
    """Compute the expected share of correctly cleaned records.

    Args:
        tracks: Records (user, time, site, clean, day), sorted by user and time.
        scale: The city's typical outlier rate.

    Returns:
        Rows (user, cleaned_score), and rows (user, day, records, cleaned_score).
    """
    correct_probability = 1 - estimate_error_probability(tracks, scale)
    starts = np.flatnonzero(mark_run_starts(tracks["user"], tracks["day"]))
    record_counts = np.diff(starts, append=len(tracks))
    users = {"user": tracks.users, "cleaned_score": tracks.sum_by_user(correct_probability) / tracks.lengths}
    days = {"user": tracks["user"][starts], "day": tracks["day"][starts], "records": record_counts}
    return Tracks(users), Tracks(days | {"cleaned_score": np.add.reduceat(correct_probability, starts) / record_counts})

"""Correction for trips that sparse records do not show, estimated from the records themselves.

A user's *temporal coverage* is the share of daytime quarter hours with a record. Subsampling the records and detecting
trips again shows how the detection rate falls with coverage. A saturation curve fitted to that is extrapolated to full
coverage. The likelihood is conditional on each user's total, so a correlation between travel and phone use does not
bias it.

Short stays are missed far more often than home and work, so each *trip type* has its own curve: none, one or both ends
at another place. Short trips are missed more often than long ones, so further curves, one for each class of length,
distribute the added trips over the lengths. Inferred returns home become more frequent as coverage falls, which would
flatten the curves. They are left out of the fit, count once each, and are subtracted from the trips that it adds.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import xlogy

from trajcal.base.clock import HOUR_US, MINUTE_US
from trajcal.base.hashing import hash_splitmix64
from trajcal.base.tracks import Tracks, mark_run_starts
from trajcal.mobility.purposes import OTHER
from trajcal.people.period import NO_INDEX, StudyPeriod

TRIP_TYPE_COUNT = 3
LENGTH_EDGES_M = (1_000, 2_000, 4_000, 8_000)
LENGTH_CLASS_COUNT = len(LENGTH_EDGES_M) + 1
SUBSAMPLING_RATES = (1.0, 0.7, 0.5)
MAX_EXPANSION_FACTOR = 5.0
_QUARTER_HOUR = 15 * MINUTE_US
_DAYTIME_HOURS = (7, 22)
_MIN_COVERAGE = 0.001
_MIN_TRIPS = 100
_MAX_LENGTH_FACTOR = 4.0
_INCIDENT_HOUR_WEIGHT = 1e-3  # such hours decide the coverage only of a user who has no others


class UnobservedTripModel(NamedTuple):
    """The fitted parameters of the correction."""

    half_saturation: list[float]  # one for each trip type
    length_factors: list[float]  # one for each class of length; scales the trips that are added

    def expand_trips(self, trips: Tracks, coverage: np.ndarray) -> np.ndarray:
        """Compute the trips represented by each detected trip.

        Args:
            trips: Trips with `origin_purpose`, `purpose`, `distance_m` and `inferred`.
            coverage: [trip], temporal coverage of the trip's user.
        """
        added_trips = compute_expansion_factors(coverage, np.array(self.half_saturation)[classify_trips(trips)]) - 1
        added_trips[trips["inferred"]] = 0
        return np.minimum(
            1 + added_trips * np.array(self.length_factors)[classify_lengths(trips)], MAX_EXPANSION_FACTOR
        )


NO_CORRECTION = UnobservedTripModel([0.0] * TRIP_TYPE_COUNT, [1.0] * LENGTH_CLASS_COUNT)


def compute_temporal_coverage(records: Tracks, is_observable: np.ndarray, period: StudyPeriod) -> np.ndarray:
    """Compute each user's share of quarter hours from 07:00 to 22:00 that have a record, on complete days.

    Args:
        records: Records sorted by user and time.
        is_observable: [user, hour], whether the user is in the area.
        period: Period that defines the hours.
    """
    start_hour, end_hour = _DAYTIME_HOURS
    is_daytime = (start_hour <= period.clock_hour) & (period.clock_hour < end_hour)
    is_complete = period.is_complete_day[period.day_of_hour] | (period.lost_share == 0)
    hour_weights = is_daytime * np.where(is_complete, 1, _INCIDENT_HOUR_WEIGHT)
    starts = np.flatnonzero(mark_run_starts(records["user"], records["time"] // _QUARTER_HOUR))
    hour = period.get_hour_index(records["time"][starts])
    observed_quarters = np.bincount(
        records.user_index[starts], np.where(hour != NO_INDEX, hour_weights[hour], 0), minlength=len(records.users)
    )
    total_quarters = is_observable @ hour_weights * (HOUR_US // _QUARTER_HOUR)
    return np.divide(
        observed_quarters, total_quarters, out=np.ones(len(total_quarters)), where=observed_quarters < total_quarters
    )


def subsample_records(records: Tracks, rate: float) -> Tracks:
    """Keep the records of a pseudo-random share of each user's quarter hours, so that bursts stay intact.

    Args:
        records: Records with `user` and `time`.
        rate: Probability of keeping a quarter hour.
    """
    uniform = hash_splitmix64(records["user"].astype(np.int64) << 32 | records["time"] // _QUARTER_HOUR) / 2**32
    return records.take(uniform < rate)


def classify_trips(trips: Tracks) -> np.ndarray:
    """Return each trip's type: the number of its ends, 0 to 2, at neither home nor work.

    Args:
        trips: Trips with `origin_purpose` and `purpose`.
    """
    return (trips["origin_purpose"] == OTHER).astype(int) + (trips["purpose"] == OTHER)


def classify_lengths(trips: Tracks) -> np.ndarray:
    """Return each trip's class of length, by `LENGTH_EDGES_M`.

    Args:
        trips: Trips with `distance_m`.
    """
    return np.searchsorted(LENGTH_EDGES_M, trips["distance_m"], "right")


def count_subsampled_trips(records: Tracks, detect_trips: Callable[[Tracks], Tracks]) -> np.ndarray:
    """Count the trips that are detected at each of `SUBSAMPLING_RATES`.

    Args:
        records: Records sorted by user and time.
        detect_trips: Returns the trips in a set of records.

    Returns:
        [trip type, class of length, user, rate], trip counts.
    """
    counts = np.zeros((TRIP_TYPE_COUNT, LENGTH_CLASS_COUNT, len(records.users), len(SUBSAMPLING_RATES)))
    for column, rate in enumerate(SUBSAMPLING_RATES):
        subsample = subsample_records(records, rate)
        if len(subsample):
            trips = detect_trips(subsample)
            user = records.users.searchsorted(trips["user"])
            np.add.at(counts[..., column], (classify_trips(trips), classify_lengths(trips), user), 1)
    return counts


def compute_detection_rate(coverage: np.ndarray, half_saturation: float | np.ndarray) -> np.ndarray:
    """Evaluate the saturation curve of the share of trips detected: 0 at coverage 0, and 1 at coverage 1.

    Args:
        coverage: Temporal coverage, from 0 to 1.
        half_saturation: Curve parameter; if small, the coverage at which about half of the trips are detected.
    """
    return coverage * (1 + half_saturation) / (coverage + half_saturation)


def compute_expansion_factors(coverage: np.ndarray, half_saturation: np.ndarray) -> np.ndarray:
    """Compute the trips represented by each detected trip: 1 / detection rate, up to `MAX_EXPANSION_FACTOR`.

    Args:
        coverage: [trip], temporal coverage of the trip's user.
        half_saturation: [trip], curve parameter of the trip's type.
    """
    return np.minimum(
        1 / compute_detection_rate(np.maximum(coverage, _MIN_COVERAGE), half_saturation), MAX_EXPANSION_FACTOR
    )


def fit_unobserved_trip_model(
    coverage: np.ndarray, trip_counts: np.ndarray, inferred_count: int = 0
) -> UnobservedTripModel:
    """Fit each trip type's curve, and distribute the trips that these add in proportion to each length's own curve.

    The curves by length do not give the total: a missed stay merges two trips into a longer one, which flattens them.
    The shortest class keeps the factor 1, as its trips are lost to the network's resolution and not to gaps.

    Args:
        coverage: [user], temporal coverage.
        trip_counts: Output of `count_subsampled_trips`, without inferred trips.
        inferred_count: Inferred trips of the same users, which are already among the trips that the curves add.
    """
    half_saturation = [fit_half_saturation(coverage, counts) for counts in trip_counts.sum(axis=1)]
    added_by_type = compute_expansion_factors(coverage, np.array(half_saturation)[:, None]) - 1
    added_counts = (trip_counts[..., 0] * added_by_type[:, None]).sum(axis=(0, 2))
    length_factors = np.ones(LENGTH_CLASS_COUNT)
    for length_class, added_count in enumerate(added_counts[1:], start=1):
        length_counts = trip_counts[:, length_class].sum(axis=0)
        factors = compute_expansion_factors(coverage, np.array(fit_half_saturation(coverage, length_counts)))
        if added_count >= 1 and length_counts[:, 0].sum() >= _MIN_TRIPS:
            length_factors[length_class] = min(length_counts[:, 0] @ (factors - 1) / added_count, _MAX_LENGTH_FACTOR)
    if (scaled_count := length_factors[1:] @ added_counts[1:]) >= 1:
        length_factors[1:] *= added_counts[1:].sum() / scaled_count
    length_factors *= max(0, 1 - inferred_count / max(added_counts.sum(), 1))
    return UnobservedTripModel(half_saturation, length_factors.round(4).tolist())


def fit_half_saturation(coverage: np.ndarray, trip_counts: np.ndarray) -> float:
    """Fit the parameter of `compute_detection_rate` for one trip type, by multinomial maximum likelihood.

    Args:
        coverage: [user], temporal coverage.
        trip_counts: [user, rate], trips detected at each of `SUBSAMPLING_RATES`.

    Returns:
        The parameter; 0, which adds no trips, if there are fewer than `_MIN_TRIPS`.
    """
    trip_counts = trip_counts[coverage > 0]
    if trip_counts[:, 0].sum() < _MIN_TRIPS:
        return 0.0
    subsampled_coverage = np.outer(coverage[coverage > 0], SUBSAMPLING_RATES)

    def compute_negative_log_likelihood(half_saturation: float) -> float:
        detection_rate = compute_detection_rate(subsampled_coverage, half_saturation)
        return -xlogy(trip_counts, detection_rate / detection_rate.sum(axis=1, keepdims=True)).sum()

    return round(float(minimize_scalar(compute_negative_log_likelihood, bounds=(0, 1), method="bounded").x), 4)

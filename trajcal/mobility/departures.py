"""Estimation of departure times, which the records only bound.

Within its bounds, the density of a departure is the product of three factors:

- the city-wide departure profile over the day, for trips between the same two purposes;
- for a trip to or from work, the user's habitual departure time, inferred from their other commutes;
- at an end that is neither home nor work, a decay with the time from the observation there, as such stays are short.
"""

from typing import NamedTuple

import numpy as np

from trajcal.base.clock import DAY_US, MINUTE_US, to_wall_time
from trajcal.base.kernels import inline_kernel, kernel
from trajcal.base.tracks import Tracks
from trajcal.mobility.purposes import OTHER, PURPOSES, WORK

TRIP_TYPE_COUNT = len(PURPOSES) ** 2  # a trip type is a pair of origin and destination purposes, in row-major order
BINS_PER_DAY = 48
_BIN_WIDTH = DAY_US // BINS_PER_DAY
_MEAN_RESIDUAL_STAY = 50 * MINUTE_US  # from an observation at an "other" place to either end of the stay
_IRREGULAR_COMMUTE_SHARE = 0.15  # commutes that do not follow the user's habitual time
# distribution of regular commutes over the bins around that time
_HABIT_KERNEL = np.array([0.06, 0.24, 0.4, 0.24, 0.06])
_EM_ITERATIONS = 12
_PRIOR_TRIPS = 20.0  # pseudo-count that shrinks each trip type's profile towards the pooled one


class _DepartureWindows(NamedTuple):
    """Per trip, the local time interval of its departure, assuming the typical speed."""

    start: np.ndarray
    end: np.ndarray
    origin_purpose: np.ndarray
    purpose: np.ndarray


def fit_departures(trips: Tracks, timezone: str) -> np.ndarray:
    """Fit the city-wide departure profiles by expectation-maximisation over the trips' departure windows.

    Args:
        trips: Trips with the columns earliest, usual_latest, origin_purpose and purpose.
        timezone: IANA name of the local time zone.

    Returns:
        Probabilities of shape (TRIP_TYPE_COUNT, BINS_PER_DAY). Each row sums to 1.
    """
    windows = _build_windows(trips, timezone)
    profiles = np.full((TRIP_TYPE_COUNT, BINS_PER_DAY), 1 / BINS_PER_DAY)
    for _ in range(_EM_ITERATIONS):
        expected = _compute_expected_counts(windows, profiles)
        expected = (np.roll(expected, 1, axis=1) + 6 * expected + np.roll(expected, -1, axis=1)) / 8
        overall = expected.sum(axis=0) + 1
        profiles = expected + _PRIOR_TRIPS * overall / overall.sum()
        profiles /= profiles.sum(axis=1, keepdims=True)
    return profiles


def compute_departure_quantiles(
    trips: Tracks, profiles: np.ndarray, timezone: str, probabilities: np.ndarray
) -> np.ndarray:
    """Compute quantiles of each trip's departure time.

    Args:
        trips: All trips of some users, with the columns user, earliest, usual_latest, origin_purpose and purpose.
        profiles: Result of `fit_departures`.
        timezone: IANA name of the local time zone.
        probabilities: Quantile levels of shape (trips, k).

    Returns:
        UTC times in microseconds, of shape (trips, k).
    """
    delays = _compute_quantile_delays(
        trips.offsets, _build_windows(trips, timezone), profiles, np.ascontiguousarray(probabilities, np.float64)
    )
    return trips["earliest"][:, None] + delays


def _build_windows(trips: Tracks, timezone: str) -> _DepartureWindows:
    start = to_wall_time(trips["earliest"], timezone).copy()
    end = start + trips["usual_latest"] - trips["earliest"]
    return _DepartureWindows(start, end, trips["origin_purpose"].astype(np.int8), trips["purpose"].astype(np.int8))


@inline_kernel
def _get_trip_type(windows: _DepartureWindows, trip: int) -> int:
    return windows.origin_purpose[trip] * len(PURPOSES) + windows.purpose[trip]


@inline_kernel
def _get_bin_range(windows: _DepartureWindows, trip: int) -> range:
    """Return the bins, counted from 1970, that overlap a trip's window."""
    return range(windows.start[trip] // _BIN_WIDTH, windows.end[trip] // _BIN_WIDTH + 1)


@inline_kernel
def _intersect_bin(windows: _DepartureWindows, trip: int, bin_index: int) -> tuple[int, int]:
    return max(bin_index * _BIN_WIDTH, windows.start[trip]), min((bin_index + 1) * _BIN_WIDTH, windows.end[trip] + 1)


@inline_kernel
def _fill_bin_weights(windows: _DepartureWindows, trip: int, profile: np.ndarray, weights: np.ndarray) -> float:
    """Fill `weights` with a trip's unnormalised departure probability per bin, and return their sum."""
    total = 0.0
    is_from_other = windows.origin_purpose[trip] == OTHER
    is_to_other = windows.purpose[trip] == OTHER
    for offset, bin_index in enumerate(_get_bin_range(windows, trip)):
        start, end = _intersect_bin(windows, trip, bin_index)
        weight = profile[bin_index % BINS_PER_DAY] * (end - start)
        if is_from_other or is_to_other:
            middle = (start + end) / 2
            unobserved_time = middle - windows.start[trip] if is_from_other else windows.end[trip] - middle
            if is_from_other and is_to_other:
                unobserved_time = min(unobserved_time, windows.end[trip] - middle)
            weight /= (
                1 + unobserved_time / (4 * _MEAN_RESIDUAL_STAY)
            ) ** 5  # a Lomax tail: some such stays last all day
        weights[offset] = weight
        total += weight
    return total


@kernel
def _allocate_bin_weights(windows: _DepartureWindows) -> np.ndarray:
    max_duration = 0
    for trip in range(len(windows.start)):
        max_duration = max(max_duration, windows.end[trip] - windows.start[trip])
    return np.empty(max_duration // _BIN_WIDTH + 2)


@kernel
def _compute_expected_counts(windows: _DepartureWindows, profiles: np.ndarray) -> np.ndarray:
    expected = np.zeros((TRIP_TYPE_COUNT, BINS_PER_DAY))
    weights = _allocate_bin_weights(windows)
    for trip in range(len(windows.start)):
        if windows.end[trip] - windows.start[trip] < DAY_US:
            trip_type = _get_trip_type(windows, trip)
            total = _fill_bin_weights(windows, trip, profiles[trip_type], weights)
            for offset, bin_index in enumerate(_get_bin_range(windows, trip)):
                expected[trip_type, bin_index % BINS_PER_DAY] += weights[offset] / total
    return expected


@kernel
def _compute_quantile_delays(
    offsets: np.ndarray, windows: _DepartureWindows, profiles: np.ndarray, probabilities: np.ndarray
) -> np.ndarray:
    """Return the quantiles as microseconds from the start of each window."""
    delays = np.zeros(probabilities.shape, np.int64)
    weights = _allocate_bin_weights(windows)
    to_work, from_work, profile, scratch = np.empty((4, BINS_PER_DAY))
    for user in range(len(offsets) - 1):
        trips = range(offsets[user], offsets[user + 1])
        _estimate_habit(windows, trips, windows.purpose, profiles, weights, scratch, to_work)
        _estimate_habit(windows, trips, windows.origin_purpose, profiles, weights, scratch, from_work)
        for trip in trips:
            city_profile = profiles[_get_trip_type(windows, trip)]
            is_commute = WORK in (windows.purpose[trip], windows.origin_purpose[trip])
            if is_commute:
                habit = to_work if windows.purpose[trip] == WORK else from_work
                for bin_index in range(BINS_PER_DAY):
                    profile[bin_index] = (
                        _IRREGULAR_COMMUTE_SHARE * city_profile[bin_index]
                        + (1 - _IRREGULAR_COMMUTE_SHARE) * habit[bin_index]
                    )
            total = _fill_bin_weights(windows, trip, profile if is_commute else city_profile, weights)
            for k in range(probabilities.shape[1]):
                delays[trip, k] = (
                    _invert_cumulative_weight(windows, trip, weights, probabilities[trip, k] * total)
                    - windows.start[trip]
                )
    return delays


@inline_kernel
def _invert_cumulative_weight(windows: _DepartureWindows, trip: int, weights: np.ndarray, target_weight: float) -> int:
    """Return the time at which the cumulative sum of a trip's `weights` reaches `target_weight`."""
    for offset, bin_index in enumerate(_get_bin_range(windows, trip)):
        if target_weight < weights[offset]:
            start, end = _intersect_bin(windows, trip, bin_index)
            return start + int((end - start) * target_weight / weights[offset])
        target_weight -= weights[offset]
    return windows.end[trip]


@inline_kernel
def _estimate_habit(
    windows: _DepartureWindows,
    trips: range,
    purpose: np.ndarray,
    profiles: np.ndarray,
    weights: np.ndarray,
    likelihood: np.ndarray,
    habit: np.ndarray,
) -> None:
    """Fill `habit` with the user's departure profile, from the `trips` whose `purpose` is work.

    The profile is the posterior of the habitual departure time, convolved with `_HABIT_KERNEL`.
    """
    for bin_index in range(BINS_PER_DAY):
        habit[bin_index] = 0.0
    for trip in trips:
        if purpose[trip] == WORK:
            for bin_index in range(BINS_PER_DAY):
                habit[bin_index] += profiles[_get_trip_type(windows, trip), bin_index]
    for trip in trips:
        if purpose[trip] != WORK or windows.end[trip] - windows.start[trip] >= DAY_US:
            continue
        city_profile = profiles[_get_trip_type(windows, trip)]
        total = _fill_bin_weights(windows, trip, city_profile, weights)
        for bin_index in range(BINS_PER_DAY):
            likelihood[bin_index] = _IRREGULAR_COMMUTE_SHARE
        for offset, bin_index in enumerate(_get_bin_range(windows, trip)):
            _add_habit_kernel(
                likelihood,
                bin_index,
                (1 - _IRREGULAR_COMMUTE_SHARE) * weights[offset] / (total * city_profile[bin_index % BINS_PER_DAY]),
            )
        for bin_index in range(BINS_PER_DAY):
            habit[bin_index] *= likelihood[bin_index]
        _normalize_profile(habit)
    _normalize_profile(habit)
    for bin_index in range(BINS_PER_DAY):
        likelihood[bin_index] = habit[bin_index]
        habit[bin_index] = 0.0
    for bin_index in range(BINS_PER_DAY):
        _add_habit_kernel(habit, bin_index, likelihood[bin_index])


@inline_kernel
def _add_habit_kernel(profile: np.ndarray, bin_index: int, amount: float) -> None:
    for offset, share in enumerate(_HABIT_KERNEL):
        profile[(bin_index + offset - len(_HABIT_KERNEL) // 2) % BINS_PER_DAY] += amount * share


@inline_kernel
def _normalize_profile(profile: np.ndarray) -> None:
    total = 1e-300
    for bin_index in range(BINS_PER_DAY):
        total += profile[bin_index]
    for bin_index in range(BINS_PER_DAY):
        profile[bin_index] /= total

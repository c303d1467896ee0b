"""Detection of machines, such as meters: stationary devices without a human daily rhythm."""

from typing import NamedTuple

import numpy as np

from trajcal.base.clock import DAY_US, HOUR_US, SECOND_US
from trajcal.base.kernels import inline_kernel, kernel
from trajcal.base.tracks import Tracks

_QUIET_HOURS = 5  # a person has a period of this length with few records, by night or by day
_MIN_MACHINE_RECORDS = 12
MIN_MACHINE_SPAN, MIN_DAILY_ID_MACHINE_SPAN = 2 * DAY_US, 20 * HOUR_US  # from the first to the last record
_MIN_STATIONARY_SHARE = 0.99  # share of a stationary device's records that are at its main place
# Periodic reporting is stronger evidence, so these lower shares at and near the main place suffice.
_MIN_PERIODIC_AT_PLACE_SHARE, _MIN_PERIODIC_NEAR_PLACE_SHARE, _NEAR_RADII = 0.8, 0.95, 4.0
# A device is periodic if this share of its gaps is within this relative jitter of the previous gap.
_MIN_REGULAR_GAP_SHARE, _MAX_RELATIVE_JITTER = 0.9, 0.02
_MIN_MACHINE_LOG_ODDS = 7.0


class CityActivity(NamedTuple):
    """Reporting pattern of the moving users, the baseline for machine detection."""

    night_share: float  # share of records in the quietest hours
    clockwork_share: float  # share of moving users that report periodically; high if the network polls every phone


def estimate_city_activity(records: Tracks, local_time: np.ndarray, min_span: int) -> CityActivity:
    """Estimate the reporting pattern of the users who move.

    Args:
        records: Cleaned records of a sample of users.
        local_time: Local clock time of each record, in microseconds.
        min_span: Time in microseconds that a device must be observed for to count as stationary.
    """
    features = _extract_features(records, local_time, min_span)
    is_moving = ~features.is_stationary
    night_share = (_count_quietest_window(features.hourly_counts[is_moving].sum(axis=0)) + 1) / (
        records.lengths[is_moving].sum() + 20
    )
    return CityActivity(float(night_share), float(features.is_periodic[is_moving].sum() / max(is_moving.sum(), 1)))


def detect_machines(records: Tracks, local_time: np.ndarray, min_span: int, baseline: CityActivity) -> np.ndarray:
    """Detect stationary devices that report periodically or at all hours.

    Args:
        records: Cleaned records.
        local_time: Local clock time of each record, in microseconds.
        min_span: As in `estimate_city_activity`.
        baseline: Reporting pattern of the moving users. A feature that they share is ignored.

    Returns:
        A boolean mask of shape (users,).
    """
    features = _extract_features(records, local_time, min_span)
    uniform_share = _QUIET_HOURS / 24
    quiet_counts = _count_quietest_window(features.hourly_counts)
    log_odds = quiet_counts * np.log(uniform_share / baseline.night_share)
    log_odds += (records.lengths - quiet_counts) * np.log((1 - uniform_share) / (1 - baseline.night_share))
    # The share of automatic traffic varies between phones, so this test requires a baseline with quiet nights.
    is_uniform = quiet_counts > 0.65 * uniform_share * records.lengths
    is_always_active = is_uniform & (log_odds > _MIN_MACHINE_LOG_ODDS) & (baseline.night_share < uniform_share / 3)
    return features.is_stationary & (is_always_active | (features.is_periodic & (baseline.clockwork_share < 0.5)))


def _count_quietest_window(hourly_counts: np.ndarray) -> np.ndarray:
    """Return the minimum record count in any `_QUIET_HOURS` consecutive hours, which run along the last axis."""
    return np.sum([np.roll(hourly_counts, shift, axis=-1) for shift in range(_QUIET_HOURS)], axis=0).min(axis=-1)


class _DeviceFeatures(NamedTuple):
    is_stationary: np.ndarray
    is_periodic: np.ndarray
    hourly_counts: np.ndarray  # [user, hour of the day]


def _extract_features(records: Tracks, local_time: np.ndarray, min_span: int) -> _DeviceFeatures:
    time, place, x, y, radius = (records[name] for name in ("time", "place", "x", "y", "radius_m"))
    return _DeviceFeatures(*_compute_feature_arrays(records.offsets, local_time, time, place, x, y, radius, min_span))


@kernel
def _compute_feature_arrays(
    offsets: np.ndarray,
    local_time: np.ndarray,
    time: np.ndarray,
    place: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    radius: np.ndarray,
    min_span: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    user_count = len(offsets) - 1
    is_stationary = np.zeros(user_count, np.bool_)
    is_periodic = np.zeros(user_count, np.bool_)
    hourly_counts = np.zeros((user_count, 24), np.int64)
    for user in range(user_count):
        first = offsets[user]
        stop = offsets[user + 1]
        main_row = _find_majority_row(place, first, stop)
        max_distance_squared = (_NEAR_RADII * radius[main_row]) ** 2
        at_main_count = near_main_count = regular_gap_count = 0
        for i in range(first, stop):
            at_main_count += place[i] == place[main_row]
            near_main_count += (
                place[i] == place[main_row]
                or (x[i] - x[main_row]) ** 2 + (y[i] - y[main_row]) ** 2 < max_distance_squared
            )
            hourly_counts[user, local_time[i] % DAY_US // HOUR_US] += 1
            if i >= first + 2:
                gap = time[i] - time[i - 1]
                regular_gap_count += abs(gap - (time[i - 1] - time[i - 2])) <= _MAX_RELATIVE_JITTER * gap + SECOND_US
        has_enough_data = stop - first >= _MIN_MACHINE_RECORDS and time[stop - 1] - time[first] >= min_span
        is_periodic[user] = has_enough_data and regular_gap_count >= _MIN_REGULAR_GAP_SHARE * (stop - first - 2)
        is_mostly_at_main = at_main_count >= _MIN_PERIODIC_AT_PLACE_SHARE * (
            stop - first
        ) and near_main_count >= _MIN_PERIODIC_NEAR_PLACE_SHARE * (stop - first)
        is_periodic_at_main = is_periodic[user] and is_mostly_at_main
        is_stationary[user] = (
            has_enough_data
            and place[main_row] >= 0
            and (is_periodic_at_main or at_main_count >= _MIN_STATIONARY_SHARE * (stop - first))
        )
    return is_stationary, is_periodic, hourly_counts


@inline_kernel
def _find_majority_row(place: np.ndarray, first: int, stop: int) -> int:
    """Return a row at the place that has over half of the records, if one exists (Boyer-Moore majority vote)."""
    row = first
    vote_margin = 0
    for i in range(first, stop):
        if vote_margin == 0:
            row = i
        vote_margin += 1 if place[i] == place[row] else -1
    return row

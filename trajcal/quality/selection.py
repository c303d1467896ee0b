"""The strict filter for test data, and the temporal modes that reveal selection bias (Section 3.6)."""

import numpy as np

from trajcal.base.clock import DAY_US, HOUR_US, SECOND_US
from trajcal.base.tracks import Tracks, mark_run_starts
from trajcal.quality.settings import SelectSettings

CONDITIONS = ("seen on enough training days", "enough hours covered", "little noise", "no impossible speed")
PLACE_TYPES = ("home", "work", "elsewhere")
_MIN_JUMP_M = 5_000


def count_passed_conditions(
    test_records: Tracks, training_day_counts: np.ndarray, x: np.ndarray, y: np.ndarray, settings: SelectSettings
) -> Tracks:
    """Apply the `CONDITIONS` of the strict filter, in order, to each user's test days.

    Args:
        test_records: Cleaned records (user, time, site, clean, wall, day) of the test days.
        training_day_counts: Number of training days with records, for each user in `test_records`.
        x: Easting of each site, in metres.
        y: Northing of each site, in metres.
        settings: Thresholds of the conditions.

    Returns:
        Rows (user, day, passed), where `passed` counts the conditions met before the first failure.
    """
    is_day_start = mark_run_starts(test_records["user"], test_records["day"])
    starts = np.flatnonzero(is_day_start)
    day = np.cumsum(is_day_start) - 1
    distances_m = np.hypot(np.diff(x[test_records["site"]], prepend=0), np.diff(y[test_records["site"]], prepend=0))
    max_distances_m = np.diff(test_records["time"], prepend=0) / SECOND_US * settings.max_speed_kmh / 3.6
    passes = [
        training_day_counts[test_records.user_index[starts]] >= settings.min_training_days,
        np.bincount(day, is_day_start | mark_run_starts(test_records["wall"] // HOUR_US)) >= settings.min_hours,
        np.bincount(day, test_records["clean"] != test_records["site"]) <= settings.max_noise_share * np.bincount(day),
        np.bincount(day, ~is_day_start & (distances_m > np.maximum(max_distances_m, _MIN_JUMP_M))) == 0,
    ]
    passed = np.logical_and.accumulate(passes).sum(axis=0)
    return Tracks({"user": test_records["user"][starts], "day": test_records["day"][starts], "passed": passed})


def compute_hourly_profiles(tracks: Tracks, local_time: np.ndarray, home: np.ndarray, work: np.ndarray) -> np.ndarray:
    """Compute each user's shares of records at home, at work and elsewhere in each hour.

    Args:
        tracks: Records with the column `clean`, sorted by user.
        local_time: Local time of each record, in microseconds.
        home: Home site of each user.
        work: Work site of each user.

    Returns:
        Shares [user, hour, place type]. An hour without records copies the hour before it.
    """
    place_type = np.select(
        [tracks["clean"] == home[tracks.user_index], tracks["clean"] == work[tracks.user_index]], [0, 1], 2
    )
    flat_index = (tracks.user_index * 24 + local_time % DAY_US // HOUR_US) * len(PLACE_TYPES) + place_type
    counts = (
        np.bincount(flat_index, minlength=len(home) * 24 * len(PLACE_TYPES))
        .reshape(-1, 24, len(PLACE_TYPES))
        .astype(np.float32)
    )
    for hour in np.tile(np.arange(24), 2):  # two passes, so that the forward fill wraps around midnight
        is_empty = ~counts[:, hour].any(axis=1)
        counts[is_empty, hour] = counts[is_empty, hour - 1]
    return counts / counts.sum(axis=2, keepdims=True)


def fit_temporal_modes(profiles: np.ndarray, mode_count: int) -> np.ndarray:
    """Cluster hourly profiles by k-means.

    Args:
        profiles: Result of `compute_hourly_profiles`.
        mode_count: Maximum number of clusters.

    Returns:
        The centres [mode, hour, place type], by decreasing cluster size.
    """
    from sklearn.cluster import KMeans  # slow to import

    flat = profiles.reshape(len(profiles), -1)
    kmeans = KMeans(min(mode_count, len(np.unique(flat, axis=0))), n_init=4, random_state=0).fit(flat)
    return kmeans.cluster_centers_[np.argsort(-np.bincount(kmeans.labels_), kind="stable")].reshape(
        -1, 24, len(PLACE_TYPES)
    )


def find_nearest_mode(profiles: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Find the index of the nearest centre for each user, by Euclidean distance.

    Args:
        profiles: Result of `compute_hourly_profiles`.
        centers: Result of `fit_temporal_modes`.
    """
    return np.argmin([((profiles - center) ** 2).sum(axis=(1, 2)) for center in centers], axis=0)

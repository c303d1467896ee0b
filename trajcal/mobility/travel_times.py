"""The shortest, typical and longest duration of travel over a straight-line distance."""

import numpy as np

from trajcal.base.clock import MINUTE_US
from trajcal.base.kernels import inline_kernel, kernel
from trajcal.base.tracks import Tracks
from trajcal.cleaning.stop_classification import TYPICAL_SPEED_M_MIN

_REGIONAL_DISTANCE_M = 50_000.0  # beyond it, the speeds of motorways and aircraft apply
_MAX_SPEED_M_MIN, _MAX_LONG_DISTANCE_SPEED_M_MIN = 2_500.0, 15_000.0  # 150 and 900 km/h
_TYPICAL_LONG_DISTANCE_SPEED_M_MIN = 1_300.0  # 78 km/h
_MIN_SPEED_M_MIN, _MAX_WALK_M = 60.0, 3_000.0  # 3.6 km/h; beyond this distance, half of the typical speed applies
_TRIP_OVERHEAD_MINUTES, _MAX_DELAY_MINUTES = 3.0, 25.0


@inline_kernel
def _compute_min_minutes(distance_m: np.ndarray) -> np.ndarray:
    regional_m = np.minimum(distance_m, _REGIONAL_DISTANCE_M)
    return regional_m / _MAX_SPEED_M_MIN + (distance_m - regional_m) / _MAX_LONG_DISTANCE_SPEED_M_MIN


def _to_microseconds(minutes: np.ndarray) -> np.ndarray:
    return (np.nan_to_num(minutes) * MINUTE_US).astype(np.int64)


def compute_min_duration(distance_m: np.ndarray) -> np.ndarray:
    """Return the duration in microseconds of the fastest possible travel; 0 for a distance of NaN.

    Args:
        distance_m: Distances in metres, shape (n,).
    """
    return _to_microseconds(_compute_min_minutes(distance_m.astype(float)))


def estimate_duration(distance_m: np.ndarray) -> np.ndarray:
    """Return the typical duration in microseconds from door to door.

    Args:
        distance_m: Distances in metres, shape (n,). NaN is treated as 0.
    """
    distance_m = np.nan_to_num(distance_m).astype(float)
    regional_m = np.minimum(distance_m, _REGIONAL_DISTANCE_M)
    minutes = regional_m / TYPICAL_SPEED_M_MIN + (distance_m - regional_m) / _TYPICAL_LONG_DISTANCE_SPEED_M_MIN
    return _to_microseconds(_TRIP_OVERHEAD_MINUTES + minutes)


def compute_max_duration(distance_m: np.ndarray) -> np.ndarray:
    """Return the longest duration in microseconds of travel without a stop.

    Args:
        distance_m: Distances in metres, shape (n,). NaN is treated as 0.
    """
    walk_m = np.minimum(np.nan_to_num(distance_m), _MAX_WALK_M)
    return _to_microseconds(_MAX_DELAY_MINUTES + walk_m / _MIN_SPEED_M_MIN) + 2 * estimate_duration(distance_m - walk_m)


def mark_reachable_records(records: Tracks) -> np.ndarray:
    """Mask the records that can be reached in time from the user's previous reachable record.

    Args:
        records: Records with the columns user, time, x and y.
    """
    return _mark_reachable(records.offsets, records["time"], records["x"], records["y"])


@kernel
def _mark_reachable(offsets: np.ndarray, time: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    is_reachable = np.ones(len(time), np.bool_)
    for user in range(len(offsets) - 1):
        previous = offsets[user]
        for i in range(previous + 1, offsets[user + 1]):
            distance_m = np.sqrt(np.float64(x[i] - x[previous]) ** 2 + np.float64(y[i] - y[previous]) ** 2)
            if _compute_min_minutes(distance_m) * MINUTE_US > time[i] - time[previous]:
                is_reachable[i] = False
            else:
                previous = i
    return is_reachable

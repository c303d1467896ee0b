"""Statistics of the intake report. Count tables of disjoint sets of users are additive."""

import numpy as np
import pandas as pd
import pyarrow as pa

from trajcal.base.clock import DAY_US, HOUR_US, SECOND_US, to_datetime_index, to_wall_time
from trajcal.base.kernels import kernel
from trajcal.base.tracks import Tracks, mark_run_starts

GAP_EDGES_S = np.array([0, 10, 30, 60, 120, 300, 600, 900, 1_200, 1_500, 1_860, 3_600, 7_200, 21_600, 86_400])
_MIN_UNDELIVERED_HOURS = 23  # consecutive empty hours: a full day, including one shortened by daylight saving
_MAX_TOWER_SEPARATION_M = 20_000  # between two towers that serve the same location
_MAX_SPEED_M_PER_S = 280
MACHINE_LABELS = ("", "stationary and periodic", "implausibly fast jumps", "excessive record rate")


def count_records(tracks: Tracks, x: np.ndarray, y: np.ndarray, zone: str) -> dict[str, pa.Table]:
    """Compute per-user activity, and record counts by hour, day, inter-record gap, event and tower.

    Args:
        tracks: Accepted records, with `user`, `time`, `tower` and `event`.
        x: Projected easting of each tower, in metres.
        y: Projected northing of each tower, in metres.
        zone: Time zone that defines days and hours.

    Returns:
        The tables `activity`, `hours`, `days`, `gaps`, `events` and `load`.
    """
    wall_time = to_wall_time(tracks["time"], zone)
    day = wall_time // DAY_US
    hour = tracks["time"] - wall_time % HOUR_US
    is_first = mark_run_starts(tracks["user"])
    is_new_day = is_first | mark_run_starts(day)
    gaps, moves, leaps, steady = _compute_gap_statistics(
        tracks.offsets, tracks["time"], tracks["tower"], x, y, GAP_EDGES_S * SECOND_US
    )
    users = {"user": tracks.users, "records": tracks.lengths, "days": tracks.sum_by_user(is_new_day)}
    return {
        "activity": pa.table(users | {"moves": moves, "leaps": leaps, "steady": steady}),
        "hours": _count_by_key("hour", hour, is_first | mark_run_starts(hour), step=HOUR_US // 4),
        "days": _count_by_key("day", day, is_new_day),
        "gaps": pa.table({"from_s": GAP_EDGES_S, "gaps": gaps}),
        "events": _count_by_key("event", tracks["event"]),
        "load": _count_by_key("tower", tracks["tower"]),
    }


def _count_by_key(name: str, keys: np.ndarray, is_new_user: np.ndarray | None = None, step: int = 1) -> pa.Table:
    """Count records per key, for keys at multiples of `step`, and users too if `is_new_user` marks their first rows."""
    min_key = keys.min() if len(keys) else 0
    bins = (keys - min_key) // step
    records = np.bincount(bins)
    nonempty_bins = np.flatnonzero(records)
    users = (
        {} if is_new_user is None else {"users": np.bincount(bins[is_new_user], minlength=len(records))[nonempty_bins]}
    )
    return pa.table({name: nonempty_bins * step + min_key, "records": records[nonempty_bins], **users})


@kernel
def _compute_gap_statistics(
    offsets: np.ndarray, time: np.ndarray, tower: np.ndarray, x: np.ndarray, y: np.ndarray, edges: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the gap histogram and, per user, the counts of moves, implausibly fast jumps and repeated gaps."""
    user_count = len(offsets) - 1
    histogram = np.zeros(len(edges), np.int64)
    moves = np.zeros(user_count, np.int64)
    jumps = np.zeros(user_count, np.int64)
    periodic = np.zeros(user_count, np.int64)
    for user in range(user_count):
        last_gap = -2 * SECOND_US
        for i in range(offsets[user] + 1, offsets[user + 1]):
            gap = time[i] - time[i - 1]
            bucket = -1
            for edge in edges:
                bucket += gap >= edge
            histogram[bucket] += 1
            distance_m = np.sqrt((x[tower[i]] - x[tower[i - 1]]) ** 2 + (y[tower[i]] - y[tower[i - 1]]) ** 2)
            moves[user] += distance_m > 0
            jumps[user] += distance_m > _MAX_TOWER_SEPARATION_M + _MAX_SPEED_M_PER_S * gap / SECOND_US
            periodic[user] += abs(gap - last_gap) <= SECOND_US
            last_gap = gap
    return histogram, moves, jumps, periodic


def classify_machines(activity: pd.DataFrame) -> np.ndarray:
    """Flag devices that are unlikely to be a person's phone.

    Args:
        activity: The `activity` table of `count_records`, for all users.

    Returns:
        For each user, the index in `MACHINE_LABELS` of the first criterion that is met, or 0.
    """
    records = activity["records"]
    daily_records = records / activity["days"]
    conditions = [
        (activity["moves"] == 0) & (activity["days"] >= 3) & (records >= 50) & (activity["steady"] >= 0.9 * records),
        (records >= 20) & (activity["leaps"] >= 0.25 * records),
        daily_records > max(1_000, 20 * daily_records.median()),
    ]
    return np.select(conditions, [1, 2, 3], 0).astype(np.int8)


def fill_empty_hours(hours: pd.DataFrame, zone: str) -> pd.DataFrame:
    """Complete the hourly counts over the delivered days. Undelivered days are omitted, with adjoining empty hours.

    Args:
        hours: Counts with the columns `hour` (UTC microseconds), `records` and `users`.
        zone: Time zone of the study.

    Returns:
        One row per hour, with the local `time` and the counts.
    """
    grid = np.union1d(np.arange(hours["hour"].min(), hours["hour"].max() + 1, HOUR_US), hours["hour"])
    all_hours = hours.set_index("hour").reindex(grid, fill_value=0).reset_index(drop=True)
    all_hours.insert(0, "time", to_datetime_index(grid, zone))
    is_empty = all_hours["records"] == 0
    empty_run_hours = is_empty.groupby((~is_empty).cumsum()).transform("sum")
    return all_hours[~is_empty | (empty_run_hours < _MIN_UNDELIVERED_HOURS)].reset_index(drop=True)

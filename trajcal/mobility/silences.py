"""Silences between a user's records, and the evidence that the phone spent one outside the covered area.

There are two kinds of evidence. The *surprisal* of a silence is minus the log-probability that a present phone has no
record in it, under a gamma-Poisson model of its active hours. A *crossing* is a record next to the silence that is in
motion or near the boundary of the covered area, at a place where the user was never observed to dwell.
"""

from typing import NamedTuple

import numpy as np

from trajcal.base.clock import HOUR_US, MINUTE_US
from trajcal.base.tracks import Tracks, mark_run_starts
from trajcal.mobility.observation import HOURS_PER_DAY, ObservationPeriod

NO_ROW = -1
MIN_SILENCE = HOUR_US

_RATE_PRIOR_SHAPE = 2.0  # of the gamma distribution of users' activity rates
_PROFILE_PRIOR_HOURS = 2.0  # pseudo-count of active hours per hour of the day
MIN_ABSENCE_EVIDENCE = 8.0  # in nats: a present phone has such a silence once in 3,000
_MIN_UNCROSSED_ABSENCE_HOURS = 18.0  # a shorter silence without a crossing may be a phone that is off for the night
_CROSSING_CUE_EVIDENCE = 2.0  # in nats, for each of motion and nearness to the boundary, on each side of a silence
_MOTION_WINDOW, _MIN_MOTION_M = 20 * MINUTE_US, 1_000.0
_MAX_MOTION_RECORDS = 256
_MAX_DWELL_GAP, _MIN_DWELL_HOURS = 3 * HOUR_US, 1.0
_DIRECTIONS = np.exp(2j * np.pi * np.arange(16) / 16)  # outward normals of the polygon around the covered area
_EXTENT_QUANTILE = 0.999  # ignores a few misplaced towers
_BOUNDARY_WIDTH_SHARE, _MAX_BOUNDARY_WIDTH_M = 0.15, 5_000.0  # the share refers to the area's smallest diameter


class PresenceModel(NamedTuple):
    """When a phone in the covered area has records, and the extent of that area."""

    hourly_activity: np.ndarray  # [hour of the day]: relative probability of a record, with a mean of 1
    activity_rate: float  # a typical user's share of hours with a record
    extents_m: np.ndarray | None  # [direction]: support function of the covered area; None without coordinates


def find_active_hours(records: Tracks) -> np.ndarray:
    """Return the first row of each user in each hour with a record. Counts of these are not inflated by bursts.

    Args:
        records: Records with the columns user and time.
    """
    return np.flatnonzero(mark_run_starts(records["user"], records["time"] // HOUR_US))


def count_by_clock_hour(records: Tracks, rows: np.ndarray, period: ObservationPeriod) -> np.ndarray:
    """Count rows by user and local hour of the day, as an array of shape (users, 24).

    Args:
        records: Records with the columns user and time.
        rows: Indices of the rows to count.
        period: Provides the local time.
    """
    bins = records.user_index[rows] * HOURS_PER_DAY + period.get_clock_hour(records["time"][rows])
    return np.bincount(bins, minlength=len(records.users) * HOURS_PER_DAY).reshape(-1, HOURS_PER_DAY)


def fit_presence_model(records: Tracks, period: ObservationPeriod) -> PresenceModel:
    """Fit the daily activity profile on the users who are observed longest, and measure the covered area.

    Args:
        records: Cleaned records of a sample of users, with the columns user, time, x and y.
        period: The study's period.
    """
    active_rows = find_active_hours(records)
    counts = count_by_clock_hour(records, active_rows, period)
    first, last = records["time"][records.offsets[:-1]], records["time"][records.offsets[1:] - 1]
    is_long = last - first >= np.quantile(last - first, 0.9) / 2
    bounds = np.array([period.start]), np.array([period.end])
    delivered_hours = np.concatenate([period.compute_exposure(*bounds, hour) for hour in np.eye(HOURS_PER_DAY)])
    profile = (counts[is_long].sum(axis=0) + _PROFILE_PRIOR_HOURS) / np.maximum(delivered_hours, 1)
    profile /= profile.mean()
    rates = counts.sum(axis=1) / (period.compute_exposure(first, last, profile) + 1)

    positions = np.unique(records["x"][active_rows] + 1j * records["y"][active_rows])
    positions = positions[np.isfinite(positions)]
    extents = np.quantile(_project_outwards(positions), _EXTENT_QUANTILE, axis=0) if len(positions) else None
    return PresenceModel(profile, float(np.median(rates[is_long])), extents)


def _project_outwards(positions: np.ndarray) -> np.ndarray:
    return (positions[:, None] * _DIRECTIONS.conj()).real


def find_silences(records: Tracks, active_hours: np.ndarray, model: PresenceModel, period: ObservationPeriod) -> Tracks:
    """List each user's silences of at least `MIN_SILENCE`, and the two at the ends of their id's lifetime.

    Args:
        records: Cleaned records with the columns user, time, place_key, x, y and radius_m.
        active_hours: Each user's number of hours with a record, shape (users,).
        model: Result of `fit_presence_model`.
        period: The study's period.

    Returns:
        One row per silence, with at least two for each user, and these columns:

        - `time`, `end`: its bounds; `before`, `after`: the adjacent rows of `records`, or `NO_ROW`.
        - `before_cues`, `after_cues`: how many of motion and nearness to the boundary hold for that record.
        - `evidence`: of absence in nats, from the surprisal and the cues.
        - `is_crossed`: the phone left or entered the area, and a crossing supports that.
        - `is_absent`: the phone was away or off, by a crossing or by the surprisal alone.
    """
    time = records["time"]
    first_rows, last_rows = records.offsets[:-1], records.offsets[1:] - 1
    lifetime_start, lifetime_end = period.compute_id_lifetimes(records)
    is_followed_by_silence = np.append(np.diff(time) >= MIN_SILENCE, True)
    is_followed_by_silence[last_rows] = True
    before = np.flatnonzero(is_followed_by_silence)
    user_index = records.user_index[before]
    after = np.where(before == last_rows[user_index], NO_ROW, before + 1)
    leading = before.searchsorted(first_rows)
    before, after = np.insert(before, leading, NO_ROW), np.insert(after, leading, first_rows)
    user_index = np.insert(user_index, leading, np.arange(len(first_rows)))
    start = np.where(before == NO_ROW, lifetime_start[user_index], time[before])
    end = np.where(after == NO_ROW, lifetime_end[user_index], time[after])

    exposure = period.compute_exposure(start, end, model.hourly_activity)
    other_exposure = period.compute_exposure(time[first_rows], time[last_rows], model.hourly_activity)[user_index]
    other_exposure -= np.where((before == NO_ROW) | (after == NO_ROW), 0, exposure)
    prior_exposure = _RATE_PRIOR_SHAPE / model.activity_rate
    surprisal = (_RATE_PRIOR_SHAPE + active_hours[user_index]) * np.log1p(exposure / (prior_exposure + other_exposure))
    delivered_hours = period.compute_exposure(start, end, np.ones(HOURS_PER_DAY))

    before_cues, after_cues = _count_crossing_cues(records, before, after, model.extents_m)
    evidence = surprisal + _CROSSING_CUE_EVIDENCE * (before_cues + after_cues)
    has_evidence = (evidence >= MIN_ABSENCE_EVIDENCE) & (delivered_hours > 0)
    is_crossed = has_evidence & (before_cues + after_cues >= 2)
    return Tracks(
        {
            "user": records.users[user_index],
            "time": start,
            "end": end,
            "before": before,
            "after": after,
            "before_cues": before_cues,
            "after_cues": after_cues,
            "evidence": evidence,
            "is_crossed": is_crossed,
            "is_absent": is_crossed | (has_evidence & (delivered_hours >= _MIN_UNCROSSED_ABSENCE_HOURS)),
        }
    )


def _count_crossing_cues(
    records: Tracks, before: np.ndarray, after: np.ndarray, extents_m: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of cues, 0 to 2, of the records before and of those after the silences."""
    if extents_m is None:
        return np.zeros(len(before), np.int8), np.zeros(len(after), np.int8)
    is_moving = [_detect_motion(records, rows, step) for rows, step in ((before, -1), (after, 1))]
    key, gap = records["place_key"], np.diff(records["time"])
    is_dwelling = (key[1:] == key[:-1]) & (key[1:] >= 0) & (gap <= _MAX_DWELL_GAP)
    is_dwelling[before[(before != NO_ROW) & (after != NO_ROW) & is_moving[0] & is_moving[1]]] = False
    dwell_hours = np.bincount(key[1:][is_dwelling], gap[is_dwelling], key.max() + 2) / HOUR_US  # index -1 stays 0

    half = len(_DIRECTIONS) // 2
    width_m = min(_BOUNDARY_WIDTH_SHARE * (extents_m[:half] + extents_m[half:]).min(), _MAX_BOUNDARY_WIDTH_M)
    cues = []
    for rows, is_side_moving in zip((before, after), is_moving, strict=True):
        candidates = np.flatnonzero((rows != NO_ROW) & (dwell_hours[key[rows]] < _MIN_DWELL_HOURS))
        positions = records["x"][rows[candidates]] + 1j * records["y"][rows[candidates]]
        depth_m = (extents_m - _project_outwards(positions)).min(axis=1)
        side_cues = np.zeros(len(rows), np.int8)
        side_cues[candidates] = is_side_moving[candidates].astype(np.int8) + (depth_m <= width_m)
        cues.append(side_cues)
    return cues[0], cues[1]


def _detect_motion(records: Tracks, rows: np.ndarray, step: int) -> np.ndarray:
    """Return whether a record within `_MOTION_WINDOW` of each of `rows`, in the direction `step`, is far from it."""
    user, time, x, y, radius = (records[name] for name in ("user", "time", "x", "y", "radius_m"))
    is_moving = np.zeros(len(rows), bool)
    pending = np.flatnonzero(rows != NO_ROW)
    offset = 1
    while len(pending) and offset <= _MAX_MOTION_RECORDS:
        row = rows[pending]
        other = (row + step * offset).clip(0, len(time) - 1)
        is_in_window = (user[other] == user[row]) & (np.abs(time[other] - time[row]) <= _MOTION_WINDOW)
        is_far = np.hypot(x[other] - x[row], y[other] - y[row]) > np.maximum(radius[row], _MIN_MOTION_M)
        is_moving[pending[is_in_window & is_far]] = True
        pending = pending[is_in_window & ~is_far]
        offset += 1 + offset // 4
    return is_moving

"""Stay detection: runs of a user's records at one place, between the breaks in their diary."""

import numpy as np

from trajcal.base.kernels import inline_kernel, kernel
from trajcal.base.tracks import Tracks
from trajcal.cleaning.positions import IN_TRANSIT
from trajcal.mobility.travel_times import compute_max_duration

_MIN_EXCURSION_RADII = 1.5  # distance from a stay at which records in transit imply a trip, in summed error radii


def find_stays(records: Tracks) -> Tracks:
    """Group cleaned records into stays.

    Every trip needs a stay at both ends. A part of a diary that begins or ends in transit therefore gets a
    single-record stay there. So do the farthest point of a round trip without a stop, and a record in transit that the
    next one follows too late for uninterrupted travel. The `place` of such a stay is `IN_TRANSIT`.

    Args:
        records: Cleaned records with the columns user, time, clean, place, x, y, radius_m and is_after_break, which is
            true for each user's first record and for the first one after a gap in their diary.

    Returns:
        One row per stay: its user, `first` and `last` row, place, modal site, position, and the flag `trip`.
    """
    place, x, y, radius = (records[name] for name in ("place", "x", "y", "radius_m"))
    rows = np.flatnonzero((place[:-1] == IN_TRANSIT) & (place[1:] == IN_TRANSIT))
    max_gap = compute_max_duration(np.hypot(x[rows + 1] - x[rows], y[rows + 1] - y[rows]))
    is_stop = place != IN_TRANSIT
    is_stop[rows] = records["time"][rows + 1] - records["time"][rows] > max_gap
    offsets = np.append(np.flatnonzero(records["is_after_break"]), len(records))
    first, last = _split_stays(offsets, place, is_stop, x, y, radius)
    return Tracks(
        {
            "first": first,
            "last": last,
            "site": _find_modal_sites(first, last, records["clean"]),
            "trip": np.diff(offsets.searchsorted(first, "right"), prepend=0) == 0,
            **{name: records[name][first] for name in ("user", "place", "x", "y", "radius_m")},
        }
    )


@kernel
def _split_stays(
    offsets: np.ndarray, place: np.ndarray, is_stop: np.ndarray, x: np.ndarray, y: np.ndarray, radius: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    first = np.empty(len(place), np.int64)
    last = np.empty(len(place), np.int64)
    stay_count = 0
    for part in range(len(offsets) - 1):
        first[stay_count] = last[stay_count] = offsets[part]
        for i in range(offsets[part] + 1, offsets[part + 1]):
            if not is_stop[i] and i + 1 < offsets[part + 1]:
                continue
            stay_row = first[stay_count]
            if IN_TRANSIT in (place[i], place[stay_row]):
                has_moved = _compute_distance_in_radii(x, y, radius, stay_row, i) > _MIN_EXCURSION_RADII
            else:
                has_moved = place[i] != place[stay_row]
            turn_row = -1 if has_moved else _find_turning_point(x, y, radius, last[stay_count], i)
            if turn_row >= 0:
                stay_count += 1
                first[stay_count] = last[stay_count] = turn_row
            if has_moved or turn_row >= 0:
                stay_count += 1
                first[stay_count] = last[stay_count] = i
            elif is_stop[i]:
                last[stay_count] = i
                if place[stay_row] == IN_TRANSIT != place[i]:  # the stay began just outside this place
                    first[stay_count] = i
        stay_count += 1
    return first[:stay_count].copy(), last[:stay_count].copy()


@inline_kernel
def _compute_distance_in_radii(x: np.ndarray, y: np.ndarray, radius: np.ndarray, a: int, b: int) -> float:
    return np.sqrt((x[a] - x[b]) ** 2 + (y[a] - y[b]) ** 2) / (radius[a] + radius[b])


@inline_kernel
def _find_turning_point(x: np.ndarray, y: np.ndarray, radius: np.ndarray, departure_row: int, return_row: int) -> int:
    """Return the farthest row of a round trip, or -1 if fewer than two records are distant: one may be an outlier."""
    turn_row = -1
    max_distance = _MIN_EXCURSION_RADII
    distant_count = 0
    for i in range(departure_row + 1, return_row):
        distance = _compute_distance_in_radii(x, y, radius, departure_row, i)
        distant_count += distance > _MIN_EXCURSION_RADII
        if distance > max_distance:
            turn_row = i
            max_distance = distance
    return turn_row if distant_count > 1 else -1


@kernel
def _find_modal_sites(first: np.ndarray, last: np.ndarray, site: np.ndarray) -> np.ndarray:
    modal_sites = np.empty(len(first), np.int32)
    votes = np.zeros(site.max() + 1 if len(site) else 0, np.int32)
    for stay in range(len(first)):
        modal_sites[stay] = find_mode(site, first[stay], last[stay] + 1, votes)
    return modal_sites


@inline_kernel
def find_mode(values: np.ndarray, start: int, stop: int, votes: np.ndarray) -> int:
    """Return the most frequent value in `values[start:stop]`, the later one on a tie.

    Args:
        values: Non-negative integers.
        start, stop: Bounds of a non-empty slice.
        votes: Scratch array of zeros, longer than the largest value. It is zero again on return.
    """
    best = values[stop - 1]
    if stop - start > 2:
        for i in range(start, stop):
            votes[values[i]] += 1
            if votes[values[i]] >= votes[best]:
                best = values[i]
        for i in range(start, stop):
            votes[values[i]] = 0
    return best

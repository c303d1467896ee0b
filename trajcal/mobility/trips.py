"""Trips between consecutive stays: the bounds that the records put on their times, and the estimates within them."""

import numpy as np

from trajcal.base.tracks import Tracks, concatenate_ranges
from trajcal.mobility.departures import compute_departure_quantiles
from trajcal.mobility.travel_times import compute_max_duration, compute_min_duration, estimate_duration


def build_trip_bounds(records: Tracks, stays: Tracks) -> Tracks:
    """Build one trip per stay that a trip leads to, with the bounds on its times.

    The departure lies between the last record at the origin and the next record minus the travel time to it: at the
    maximum speed for `latest`, and at the typical speed for `usual_latest`. If the next record is in transit, the
    departure precedes it by at most the slowest travel. The arrival follows the last record in transit.

    Args:
        records: The records that `stays` were found in.
        stays: Result of `find_stays`, with the columns purpose, machine and inferred.
    """
    destination = np.flatnonzero(stays["trip"])
    origin = destination - 1
    time = records["time"]
    last_seen, next_row = time[stays["last"][origin]], stays["last"][origin] + 1
    latest_end = time[stays["first"][destination]]
    route_m = _compute_route_lengths(records, stays, destination)

    first_leg = np.hypot(*(stays[axis][origin] - records[axis][next_row] for axis in "xy"))
    min_first_leg = np.maximum(first_leg - stays["radius_m"][origin] - records["radius_m"][next_row], 0)
    latest = np.minimum(
        time[next_row] - compute_min_duration(min_first_leg), latest_end - compute_min_duration(route_m)
    )
    latest = np.maximum(latest, last_seen)
    is_in_transit = next_row < stays["first"][destination]
    slowest_departure = np.clip(time[next_row] - compute_max_duration(first_leg), last_seen, latest)
    earliest = np.where(is_in_transit, slowest_departure, last_seen)
    columns = {
        "user": stays["user"][destination],
        "earliest": earliest,
        "latest": latest,
        "usual_latest": np.clip(time[next_row] - estimate_duration(first_leg), earliest, latest),
        "soonest_end": np.where(is_in_transit, time[stays["first"][destination] - 1], last_seen),
        "latest_end": latest_end,
        "distance_m": np.hypot(*(stays[axis][destination] - stays[axis][origin] for axis in "xy")),
        "route_m": route_m,
        "origin_purpose": stays["purpose"][origin],
        "purpose": stays["purpose"][destination],
        "machine": stays["machine"][destination],
        "inferred": stays["inferred"][origin] | stays["inferred"][destination],
        "origin_stay": (origin - stays.offsets[stays.user_index[origin]]).astype(np.int32),
    }
    for end, rows in (("origin", origin), ("destination", destination)):
        columns |= {f"{end}_{name}": stays[name][rows] for name in ("x", "y", "radius_m")}
    return Tracks(columns)


def estimate_trip_times(trips: Tracks, profiles: np.ndarray, timezone: str) -> Tracks:
    """Add each trip's `time`, the median of its departure's distribution, and its `end`.

    Args:
        trips: Result of `build_trip_bounds`.
        profiles: Result of `fit_departures`.
        timezone: IANA name of the local time zone.
    """
    departure = compute_departure_quantiles(trips, profiles, timezone, np.full((len(trips), 1), 0.5))[:, 0]
    duration = np.maximum(estimate_duration(trips["distance_m"]), compute_min_duration(trips["route_m"]))
    return trips.assign(time=departure, end=np.clip(departure + duration, trips["soonest_end"], trips["latest_end"]))


def _compute_route_lengths(records: Tracks, stays: Tracks, destination: np.ndarray) -> np.ndarray:
    """Return each trip's length in metres, from its origin through its records in transit to its destination."""
    first = stays["last"][destination - 1]
    point_counts = stays["first"][destination] - first + 1
    rows = concatenate_ranges(first, point_counts)
    starts = np.cumsum(point_counts) - point_counts
    position = records["x"][rows] + 1j * records["y"][rows]
    for endpoints, stay in ((starts, destination - 1), (starts + point_counts - 1, destination)):
        position[endpoints] = stays["x"][stay] + 1j * stays["y"][stay]
    leg_lengths = np.abs(np.diff(position, prepend=position[:1]))
    leg_lengths[starts] = 0
    return np.bincount(np.repeat(np.arange(len(point_counts)), point_counts), leg_lengths, len(point_counts)).astype(
        np.float32
    )

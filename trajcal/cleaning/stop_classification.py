"""Classification of stay candidates as stops or as observations in transit.

A *candidate* is a run of records at one place. A long candidate is always a stay. For a short one, hypotheses are
compared by the expected minutes per square metre at its position: passing along the line between the adjacent
candidates, or stopping at a known or new place within the journey's slack time. Between two candidates at the same
place there is a third hypothesis: the phone did not move, and a distant tower overshot.
"""

import numpy as np

from trajcal.base.clock import MINUTE_US
from trajcal.base.kernels import inline_kernel, kernel
from trajcal.cleaning.places import UserPlaces

TYPICAL_SPEED_M_MIN = 400.0  # straight-line speed from door to door: 24 km/h
_FAST_SPEED_M_MIN = 1.5 * TYPICAL_SPEED_M_MIN
_MIN_STOP_MINUTES, _MEAN_STOP_MINUTES = 12.0, 50.0
_STOPS_PER_TRIP = 0.5
_STAY_MINUTES_PER_ROUND_TRIP = 1_000.0  # time at a place per round trip to one other place
_TRAFFIC_DELAY_MINUTES = 2.0  # while crossing one tower's coverage
_NEW_PLACE_SCALE_M = 2_500.0  # the scale of the heavy-tailed distance to a new place
_ROUTE_DEVIATION = 0.1  # a route deviates from the straight line by about half this share of its length
_MAX_TRANSIT_DELAY_MINUTES = 25.0  # a gap that exceeds the slow travel time by this much implies a stop
_DENSE_RECORDS, _MAX_DENSE_DURATION = 6, 2 * MINUTE_US  # a journey is densely sampled at this many records in this time
_MIN_DENSE_STOP_MINUTES = 8.0
_CERTAIN_ODDS = np.inf


@kernel
def classify_stays(
    time: np.ndarray, places: UserPlaces, certain_stay_duration: int, overshoot_rate: float
) -> np.ndarray:
    """Classify each of one user's records as part of a stay or as in transit.

    Args:
        time: UTC time of each record, in microseconds.
        places: The user's places and each record's label.
        certain_stay_duration: Duration in microseconds from which a candidate is always a stay.
        overshoot_rate: Share of the user's stationary records that a distant tower serves.

    Returns:
        A boolean mask of shape (records,) that is true for stays.
    """
    starts = _split_candidates(places.labels)
    candidate_count = len(starts) - 1
    odds = np.zeros(candidate_count)  # of a stay against passing
    stay_counts = np.zeros(len(places.x))
    for candidate in range(candidate_count):
        if time[starts[candidate + 1] - 1] - time[starts[candidate]] >= certain_stay_duration:
            odds[candidate] = _CERTAIN_ODDS
            stay_counts[places.labels[starts[candidate]]] += 1
    new_place_weight = 2 + np.count_nonzero(stay_counts)
    total_weight = new_place_weight + stay_counts.sum()

    for candidate in range(candidate_count):
        first = starts[candidate]
        last = starts[candidate + 1] - 1
        if odds[candidate] == _CERTAIN_ODDS:
            continue
        if candidate in (0, candidate_count - 1):
            odds[candidate] = _compute_boundary_odds(time, places, first, last)
        else:
            return_probability = stay_counts[places.labels[first]] / total_weight
            odds[candidate] = _compute_stay_odds(
                time, places, first, last, return_probability, new_place_weight / total_weight, overshoot_rate
            )
    _infer_stops_in_gaps(time, places, starts, odds)

    is_stay = np.empty(len(time), np.bool_)
    for candidate in range(candidate_count):
        is_stay[starts[candidate] : starts[candidate + 1]] = odds[candidate] > 1
    return is_stay


@inline_kernel
def infer_stops_in_dense_journeys(time: np.ndarray, places: UserPlaces, is_stay: np.ndarray) -> None:
    """Mark a stop where a journey with records every few seconds is silent for minutes, and resumes nearby.

    Args:
        time, places: As in `classify_stays`.
        is_stay: Result of `classify_stays`; modified in place.
    """
    for i in range(_DENSE_RECORDS + 1, len(time) - _DENSE_RECORDS):
        gap_minutes = (time[i] - time[i - 1]) / MINUTE_US
        if gap_minutes < _MIN_DENSE_STOP_MINUTES or is_stay[i - 1] or is_stay[i]:
            continue
        dense_duration = min(time[i - 1] - time[i - 1 - _DENSE_RECORDS], time[i + _DENSE_RECORDS] - time[i])
        travel_minutes = _compute_place_distance(places, places.labels[i - 1], places.labels[i]) / TYPICAL_SPEED_M_MIN
        if dense_duration <= _MAX_DENSE_DURATION and travel_minutes <= gap_minutes / 3:
            is_stay[i] = True
            is_stay[i - 1] = places.labels[i - 1] == places.labels[i]


@kernel
def _split_candidates(place: np.ndarray) -> np.ndarray:
    """Return the first row of each candidate, followed by the row count."""
    starts = np.zeros(len(place) + 1, np.int64)
    candidate_count = 1
    for i in range(1, len(place)):
        if place[i] != place[i - 1]:
            starts[candidate_count] = i
            candidate_count += 1
    starts[candidate_count] = len(place)
    return starts[: candidate_count + 1]


@inline_kernel
def _compute_place_distance(places: UserPlaces, a: int, b: int) -> float:
    return np.sqrt((places.x[a] - places.x[b]) ** 2 + (places.y[a] - places.y[b]) ** 2)


@inline_kernel
def _estimate_min_travel_minutes(places: UserPlaces, a: int, b: int) -> float:
    """Return the time of a fast journey between two places, with their position error taken off the distance."""
    position_error = np.sqrt(places.variance[a] + places.variance[b])
    return max(_compute_place_distance(places, a, b) - position_error, 0.0) / _FAST_SPEED_M_MIN


@inline_kernel
def _compute_boundary_odds(time: np.ndarray, places: UserPlaces, first: int, last: int) -> float:
    """Return the stay odds of a track's first or last candidate, which are low if another place is minutes away."""
    if first == 0 and last == len(time) - 1:
        return _CERTAIN_ODDS
    duration = time[min(last + 1, len(time) - 1)] - time[max(first - 1, 0)]
    return duration / MINUTE_US / _MIN_STOP_MINUTES


@inline_kernel
def _compute_stay_odds(
    time: np.ndarray,
    places: UserPlaces,
    first: int,
    last: int,
    return_probability: float,
    new_place_probability: float,
    overshoot_rate: float,
) -> float:
    """Return the odds that the records `first` to `last` are a stop. The two probabilities refer to the next stay."""
    previous = places.labels[first - 1]
    current = places.labels[first]
    following = places.labels[last + 1]
    observed_minutes = (time[last] - time[first]) / MINUTE_US
    travel_minutes = _estimate_min_travel_minutes(places, previous, current) + _estimate_min_travel_minutes(
        places, current, following
    )
    slack_minutes = max((time[last + 1] - time[first - 1]) / MINUTE_US - travel_minutes, observed_minutes)
    if slack_minutes <= _MIN_STOP_MINUTES:
        return 0.0

    relative_slack = (slack_minutes - _MIN_STOP_MINUTES) / _MEAN_STOP_MINUTES
    # counts only the stops that fit in the slack time
    stop_minutes = _STOPS_PER_TRIP * _MEAN_STOP_MINUTES * (1 - np.exp(-relative_slack) * (1 + relative_slack))
    nearest_distance = min(
        _compute_place_distance(places, previous, current), _compute_place_distance(places, current, following)
    )
    new_place_density = _NEW_PLACE_SCALE_M / (2 * np.pi * (_NEW_PLACE_SCALE_M**2 + nearest_distance**2) ** 1.5)
    known_place_density = return_probability / (4 * np.pi * places.variance[current])

    crossing_minutes = _TRAFFIC_DELAY_MINUTES + 3 * np.sqrt(places.variance[current]) / TYPICAL_SPEED_M_MIN
    transit_density = (
        _compute_route_density(places, previous, current, following) / (1 + observed_minutes / crossing_minutes) ** 2
    )
    if previous == following and observed_minutes < _TRAFFIC_DELAY_MINUTES:
        transit_density += overshoot_rate * _STAY_MINUTES_PER_ROUND_TRIP * _STOPS_PER_TRIP * new_place_density
    return stop_minutes * (new_place_probability * new_place_density + known_place_density) / (transit_density + 1e-30)


@inline_kernel
def _compute_route_density(places: UserPlaces, origin: int, current: int, destination: int) -> float:
    """Return the minutes per square metre that a journey from `origin` to `destination` spends at `current`."""
    route_east = places.x[destination] - places.x[origin]
    route_north = places.y[destination] - places.y[origin]
    east = places.x[current] - places.x[origin]
    north = places.y[current] - places.y[origin]
    length = np.sqrt(route_east**2 + route_north**2) + 1
    route_fraction = min(max((east * route_east + north * route_north) / length**2, 0.0), 1.0)
    offset_squared = (east - route_fraction * route_east) ** 2 + (north - route_fraction * route_north) ** 2
    variance = (
        places.variance[current]
        + (1 - route_fraction) ** 2 * places.variance[origin]
        + route_fraction**2 * places.variance[destination]
    )
    variance += (_ROUTE_DEVIATION * length) ** 2 * route_fraction * (1 - route_fraction)
    width = np.sqrt(2 * np.pi * variance)
    return length / TYPICAL_SPEED_M_MIN / ((length + width) * width) / (1 + offset_squared / (6 * variance)) ** 4


@inline_kernel
def _infer_stops_in_gaps(time: np.ndarray, places: UserPlaces, starts: np.ndarray, odds: np.ndarray) -> None:
    """For each long gap between two transit candidates, mark the one with the higher odds as a stay."""
    for candidate in range(1, len(odds)):
        if odds[candidate - 1] > 1 or odds[candidate] > 1:
            continue
        i = starts[candidate]
        slow_minutes = 2 * _compute_place_distance(places, places.labels[i - 1], places.labels[i]) / TYPICAL_SPEED_M_MIN
        if (time[i] - time[i - 1]) / MINUTE_US > slow_minutes + _MAX_TRANSIT_DELAY_MINUTES:
            odds[candidate if odds[candidate] > odds[candidate - 1] else candidate - 1] = _CERTAIN_ODDS

"""Non-neural next-place models: count-based baselines, the paper's Markov chain and the periodic mobility model."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trajcal.base.errors import InputError
from trajcal.base.kernels import inline_kernel, kernel
from trajcal.base.tracks import Tracks, mark_run_starts
from trajcal.prediction.interface import CityStatistics, compute_chunk_size, find_first_rows, iter_chunks

_EM_ITERATIONS = 25
_MIN_VARIANCE_KM2 = 0.1**2
_MIN_VARIANCE_H2 = 1.0
# Layout of a mixture state: log weight, centre in km, covariance, mean hour, and variance of the hour.
_WEIGHT, _X, _Y, _XX, _XY, _YY, _HOUR, _HH = range(8)


class CountWeights(NamedTuple):
    """The weight of each count in a place's score."""

    current_place: float = 0.0
    city_transitions: float = 0.0
    user_visits: float = 0.0
    user_transitions: float = 0.0


class CountModel:
    """Ranks places by a weighted count, and breaks ties by each place's popularity on the training days."""

    weights = CountWeights()

    def __init__(self, city: CityStatistics) -> None:
        self.city = city

    def predict_scores(self, visits: Tracks, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield log weighted counts [row, place] in chunks.

        Args:
            visits: Visits, sorted by user and time.
            rows: Sorted indices of the visits whose successor is predicted.
        """
        first = find_first_rows(visits, rows)
        for chunk in iter_chunks(len(rows), compute_chunk_size(self.city.places)):
            yield np.log(_compute_weighted_counts(visits["seen"], first[chunk], rows[chunk], self.city, self.weights))


class CurrentPlaceModel(CountModel):
    """Predicts the current place."""

    weights = CountWeights(current_place=100.0)


class CityMarkovModel(CountModel):
    """Predicts the most frequent successor of the current place over all users."""

    weights = CountWeights(city_transitions=1.0)


class ModalPlaceModel(CountModel):
    """Predicts the user's most frequent place."""

    weights = CountWeights(user_visits=1.0)


class UserMarkovModel(CountModel):
    """Predicts the user's own most frequent successor of the current place."""

    weights = CountWeights(user_visits=0.5, user_transitions=1.0)


@kernel
def _compute_weighted_counts(
    place: np.ndarray, first: np.ndarray, rows: np.ndarray, city: CityStatistics, weights: CountWeights
) -> np.ndarray:
    visit_counts = city.visits[:, -1].astype(np.float64)
    popularity = (visit_counts + 1) / (visit_counts.sum() + len(visit_counts) + 1)
    counts = np.empty((len(rows), len(visit_counts)))
    for n, row in enumerate(rows):
        current = place[row]
        # Tie-breaking: a user's visits sum to less than one transition, and popularity to less than one visit.
        visit_weight = weights.user_visits / (row - first[n] + 1) if weights.user_transitions else weights.user_visits
        for p in range(len(popularity)):
            counts[n, p] = popularity[p] * (visit_weight if visit_weight else 1.0)
        counts[n, current] += weights.current_place
        for entry in range(city.start[current], city.start[current + 1]):
            counts[n, city.to[entry]] += weights.city_transitions * city.transitions[entry, -1]
        if visit_weight:
            for i in range(first[n], row + 1):
                follows_current = i > first[n] and place[i - 1] == current
                counts[n, place[i]] += visit_weight + (weights.user_transitions if follows_current else 0.0)
    return counts


class PeriodicMobilityModel:
    """The periodic mobility model of Cho, Myers and Leskovec 2011: two Gaussians, weighted by the time of day.

    It is fitted per user on the visits up to their first query, and evaluated at the current time plus the user's
    median gap between visits.
    """

    def __init__(self, city: CityStatistics) -> None:
        if not np.isfinite(city.xy).all():
            raise InputError("--model pmm needs coordinates for every place, and this study lacks them.")
        self.xy_km = city.xy / 1_000

    def predict_scores(self, visits: Tracks, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield unnormalised log-densities [row, place] in chunks.

        Args:
            visits: Visits, sorted by user and time.
            rows: Sorted indices of the visits whose successor is predicted.
        """
        first = find_first_rows(visits, rows)
        hour = visits["slot"] / 2 + 0.25
        is_first_query = mark_run_starts(first)
        states, gap_hours = _fit_users(
            visits["seen"], hour, first[is_first_query], rows[is_first_query] + 1, self.xy_km
        )
        user_index = np.cumsum(is_first_query) - 1
        for chunk in iter_chunks(len(rows), compute_chunk_size(len(self.xy_km))):
            yield _score_places(states, user_index[chunk], hour[rows[chunk]] + gap_hours[user_index[chunk]], self.xy_km)


@inline_kernel
def _compute_hour_offset(hour: float, state: np.ndarray) -> float:
    """Return the circular difference between `hour` and the state's mean hour, from -12 to 12."""
    return (hour - state[_HOUR] + 12) % 24 - 12


@inline_kernel
def _compute_log_density(state: np.ndarray, x: float, y: float, hour: float) -> float:
    dx = x - state[_X]
    dy = y - state[_Y]
    determinant = state[_XX] * state[_YY] - state[_XY] ** 2
    squared_distance = (state[_YY] * dx * dx - 2 * state[_XY] * dx * dy + state[_XX] * dy * dy) / determinant
    return state[_WEIGHT] - 0.5 * (squared_distance + _compute_hour_offset(hour, state) ** 2 / state[_HH])


@kernel
def _fit_users(
    place: np.ndarray, hour: np.ndarray, first: np.ndarray, stop: np.ndarray, xy_km: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit each user's home and work states by expectation-maximisation. Also return their median gap in hours."""
    states = np.empty((len(first), 2, _HH + 1))
    gap_hours = np.full(len(first), 0.5)
    for user in range(len(first)):
        home = states[user, 0]
        work = states[user, 1]
        points = xy_km[place[first[user] : stop[user]]]
        hours = hour[first[user] : stop[user]]
        work_responsibility = np.where((hours >= 9) & (hours < 18), 0.9, 0.1)
        for _ in range(_EM_ITERATIONS):
            _fit_state(home, 1 - work_responsibility, points, hours)
            _fit_state(work, work_responsibility, points, hours)
            for i, (x, y) in enumerate(points):
                log_odds = _compute_log_density(home, x, y, hours[i]) - _compute_log_density(work, x, y, hours[i])
                work_responsibility[i] = 1 / (1 + np.exp(min(max(log_odds, -20.0), 20.0)))
        if len(hours) > 1:
            gap_hours[user] = np.median((hours[1:] - hours[:-1]) % 24)
    return states, gap_hours


@kernel
def _fit_state(state: np.ndarray, weight: np.ndarray, points: np.ndarray, hour: np.ndarray) -> None:
    """Run the M-step: fit `state` in place to weighted visits."""
    total = weight.sum()
    state[:] = 0.0
    cosine = sine = 0.0
    for i, share in enumerate(weight / total):
        state[_X] += share * points[i, 0]
        state[_Y] += share * points[i, 1]
        cosine += share * np.cos(hour[i] * np.pi / 12)
        sine += share * np.sin(hour[i] * np.pi / 12)
    state[_HOUR] = np.arctan2(sine, cosine) * 12 / np.pi
    state[_XX] = state[_YY] = _MIN_VARIANCE_KM2
    state[_HH] = _MIN_VARIANCE_H2
    for i, share in enumerate(weight / total):
        dx = points[i, 0] - state[_X]
        dy = points[i, 1] - state[_Y]
        state[_XX] += share * dx * dx
        state[_XY] += share * dx * dy
        state[_YY] += share * dy * dy
        state[_HH] += share * _compute_hour_offset(hour[i], state) ** 2
    state[_WEIGHT] = np.log(total) - 0.5 * np.log((state[_XX] * state[_YY] - state[_XY] ** 2) * state[_HH])


@kernel
def _score_places(states: np.ndarray, user_index: np.ndarray, hour: np.ndarray, xy_km: np.ndarray) -> np.ndarray:
    scores = np.empty((len(user_index), len(xy_km)))
    for n in range(len(user_index)):
        home = states[user_index[n], 0]
        work = states[user_index[n], 1]
        for p, (x, y) in enumerate(xy_km):
            scores[n, p] = np.logaddexp(
                _compute_log_density(home, x, y, hour[n]), _compute_log_density(work, x, y, hour[n])
            )
    return scores

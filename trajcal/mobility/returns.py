"""Inference of the time at home within a long silence, from the user's and the city's habits."""

import numpy as np

from trajcal.base.clock import DAY_US, HOUR_US
from trajcal.base.tracks import Tracks
from trajcal.mobility.observation import HOURS_PER_DAY, ObservationPeriod
from trajcal.mobility.silences import NO_ROW
from trajcal.mobility.travel_times import estimate_duration
from trajcal.mobility.user_profiles import NO_PLACE, UserAnchors

MAX_BRIDGED_SILENCE = 2 * DAY_US  # in a longer silence, the user's position is unknown
MIN_OVERNIGHT_SILENCE = 11 * HOUR_US  # a shorter one between two records at one place may be a night spent there
NO_TIME = -1

_MIN_RETURN_SILENCE = 6 * HOUR_US
_MIN_HOME_PROBABILITY = 0.65
_RESIDUAL_STAY = HOUR_US  # kept free next to a record, in addition to the travel time
_CITY_PRIOR_HOURS = 3.0  # weight of the city's profile against a user's own active hours
_DEFAULT_PRIOR_HOURS = 20.0
# The share of people at home by local hour, for a sample that is too small to tell.
DEFAULT_HOME_PROFILE = np.interp(np.arange(HOURS_PER_DAY), [0, 3, 6, 9, 16, 23], [0.88, 0.92, 0.85, 0.35, 0.35, 0.85])


def _smooth_hours(counts: np.ndarray) -> np.ndarray:
    return counts + (np.roll(counts, 1, axis=-1) + np.roll(counts, -1, axis=-1)) / 2


def fit_home_profile(home_counts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Estimate the share of the users with a home who are at it, by local hour; shape (24,).

    Each user has at most a weight of 1 in an hour, as the phones that are active at night are not typical.

    Args:
        home_counts: Active hours at home by user and hour of the day, shape (users, 24).
        counts: All active hours of the same users.
    """
    weights = 1 / np.maximum(counts, 1)
    at_home = _smooth_hours((home_counts * weights).sum(axis=0)) + _DEFAULT_PRIOR_HOURS * DEFAULT_HOME_PROFILE
    return at_home / (_smooth_hours((counts * weights).sum(axis=0)) + _DEFAULT_PRIOR_HOURS)


def estimate_home_probabilities(home_counts: np.ndarray, counts: np.ndarray, city_profile: np.ndarray) -> np.ndarray:
    """Estimate the probability that each user is at home at each local hour; shape (users, 24).

    Args:
        home_counts, counts: As in `fit_home_profile`.
        city_profile: Result of `fit_home_profile`.
    """
    return (_smooth_hours(home_counts) + _CITY_PRIOR_HOURS * city_profile) / (_smooth_hours(counts) + _CITY_PRIOR_HOURS)


def infer_home_times(
    records: Tracks,
    places: Tracks,
    silences: Tracks,
    anchors: UserAnchors,
    home_probabilities: np.ndarray,
    period: ObservationPeriod,
) -> np.ndarray:
    """Find the instants in each long silence at which the user was most probably at home.

    Args:
        records, places: Result of `index_places`.
        silences: Result of `find_silences` for `records`.
        anchors: The users' homes and workplaces.
        home_probabilities: Result of `estimate_home_probabilities`.
        period: The study's period.

    Returns:
        UTC microseconds of shape (silences, 2): the instant in the silence's first 24 hours and the one in its last
        24 hours. Both are `NO_TIME` if the habits support no time at home, or if both records are at home anyway.
    """
    user = silences.user_index
    duration = silences["end"] - silences["time"]
    sides = np.column_stack([silences["before"], silences["after"]])
    key = records["place_key"][sides]
    is_place = (sides != NO_ROW) & (key != NO_PLACE)
    is_home = is_place & (key == anchors.home[user, None])
    is_same_place = is_place.all(axis=1) & (key[:, 0] == key[:, 1]) & (key[:, 0] != anchors.work[user])
    min_duration = np.where(is_home.any(axis=1) | is_same_place, MIN_OVERNIGHT_SILENCE, _MIN_RETURN_SILENCE)
    rows = np.flatnonzero(
        (anchors.home[user] != NO_PLACE)
        & (min_duration <= duration)
        & (duration <= MAX_BRIDGED_SILENCE)
        & ~(is_home | (sides == NO_ROW)).all(axis=1)
        & ~(is_place & (key == anchors.second_home[user, None])).any(axis=1)
    )

    home = anchors.home[user[rows], None]
    distance_m = np.hypot(*(records[axis][sides[rows]] - places[axis][home] for axis in "xy"))
    margin = np.where(sides[rows] == NO_ROW, 0, _RESIDUAL_STAY + estimate_duration(distance_m))
    earliest, latest = silences["time"][rows] + margin[:, 0], silences["end"][rows] - margin[:, 1]
    steps = np.arange(HOURS_PER_DAY) * HOUR_US
    instants = np.stack([earliest[:, None] + steps, latest[:, None] - steps], axis=1)  # [silence, side, hour]
    probability = home_probabilities[user[rows, None, None], period.get_clock_hour(instants)]
    probability *= (earliest[:, None, None] <= instants) & (instants <= latest[:, None, None])
    best = np.take_along_axis(instants, probability.argmax(axis=2, keepdims=True), axis=2)[:, :, 0]
    is_supported = (probability.max(axis=2) >= _MIN_HOME_PROBABILITY).all(axis=1)
    home_times = np.full((len(silences), 2), NO_TIME)
    home_times[rows[is_supported]] = np.sort(best[is_supported], axis=1)
    return home_times

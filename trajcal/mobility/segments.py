"""Classification of users as residents, commuters, visitors or through traffic, and of their silences as time outside.

A user is a resident or `unknown` unless there is evidence of absence: silences that `find_silences` marks, or, on
sparse records, a daytime place with too few evening records for someone who lives in the area.
"""

from typing import NamedTuple

import numpy as np

from trajcal.base.clock import DAY_US, HOUR_US, MINUTE_US
from trajcal.base.tracks import Tracks
from trajcal.mobility.codes import (
    COMMUTER,
    DAY_VISITOR,
    MACHINE,
    OVERNIGHT_VISITOR,
    RESIDENT,
    THROUGH,
    UNKNOWN_SEGMENT,
)
from trajcal.mobility.observation import ObservationPeriod
from trajcal.mobility.silences import NO_ROW

MIN_LONG_ID_LIFETIME = 2 * DAY_US - 2 * HOUR_US  # a shorter lifetime cannot tell a resident from a visitor

_REST_HOURS = (np.arange(20, 23), np.arange(20, 30) % 24)  # the evening, when phones are on; and the whole night
_COMMUTER_REST_ACTIVITY = 1 / 8  # a commuter's activity in those hours, relative to a resident's
_MIN_DAYTIME_VISITOR_LOG_ODDS = 1.5
_MIN_UNBROKEN_WORK_DAYS = 7  # a commuter has a day off in this many days
_MIN_SHIFT_VISITS, _MAX_SHIFT = 3, 16 * HOUR_US
_MAX_VISITOR_NIGHTS = 7
# Shares of the nights. A repeat visitor is one who is observed near both ends of the period.
_MIN_VISITOR_ABSENT_SHARE, _MIN_REPEAT_VISITOR_ABSENT_SHARE = 0.3, 0.6
_MIN_RESIDENT_DAYS = 3  # for a user without a detected home
_MAX_PASS, _MAX_OBSERVED_PASS, _MAX_PASS_DWELL = 90 * MINUTE_US, 6 * HOUR_US, 30 * MINUTE_US
_MIN_OPEN_END = 3 * HOUR_US  # a shorter silence at an end of the period is no sign that a visitor has left
_MIN_EDGE_EVIDENCE, _MIN_ENCLOSURE_EVIDENCE = 3.5, 13.0  # in nats: at each end of a short id, and at both
_EM_ITERATIONS = 50
_COMMUTER_PRIOR_USERS, _RESIDENT_PRIOR_USERS = 0.2, 10.0


class UserEvidence(NamedTuple):
    """What the segments are decided on, with one entry per user."""

    is_machine: np.ndarray
    days: np.ndarray  # with a record
    has_home: np.ndarray
    has_routine: np.ndarray  # a home and a workplace, each on at least three days
    has_daytime_anchor: np.ndarray  # a place with recurring long stays, if the user has no home in the area
    commuter_log_odds: np.ndarray  # from `compute_commuter_log_odds`


def compute_commuter_log_odds(hourly_counts: np.ndarray, hourly_activity: np.ndarray) -> np.ndarray:
    """Compute each user's log-likelihood ratio of spending evenings outside the area, against living in it.

    Args:
        hourly_counts: Active hours by user and hour of the day, shape (users, 24).
        hourly_activity: The city's daily activity profile, shape (24,).
    """
    log_odds = []
    for hours in _REST_HOURS:
        rest_share = hourly_activity[hours].sum() / hourly_activity.sum()
        normalizer = 1 - rest_share * (1 - _COMMUTER_REST_ACTIVITY)
        rest_counts = hourly_counts[:, hours].sum(axis=1)
        log_odds.append(rest_counts * np.log(_COMMUTER_REST_ACTIVITY) - hourly_counts.sum(axis=1) * np.log(normalizer))
    return np.minimum(*log_odds)


def estimate_commuter_share(evidence: UserEvidence) -> float:
    """Estimate by expectation-maximisation the share of commuters among the users with a recurring place.

    It is close to 0 in a closed city, where sparse records then do not turn residents into commuters.

    Args:
        evidence: Evidence on a sample of users.
    """
    odds = np.exp(evidence.commuter_log_odds[evidence.has_daytime_anchor & ~evidence.is_machine].clip(-50, 50))
    share = 0.1
    for _ in range(_EM_ITERATIONS):
        expected_count = (share * odds / (share * odds + 1 - share)).sum()
        share = (expected_count + _COMMUTER_PRIOR_USERS) / (len(odds) + _COMMUTER_PRIOR_USERS + _RESIDENT_PRIOR_USERS)
    return float(share)


def classify_users(
    records: Tracks, silences: Tracks, evidence: UserEvidence, commuter_share: float, period: ObservationPeriod
) -> tuple[np.ndarray, np.ndarray]:
    """Assign a segment to each user, and decide which silences they spent outside the covered area.

    Args:
        records: Cleaned records with the columns user, time and place_key.
        silences: Result of `find_silences`.
        evidence: Evidence on the same users.
        commuter_share: Result of `estimate_commuter_share`.
        period: The study's period.

    Returns:
        Indices into `SEGMENTS` of shape (users,), and the mask of the silences outside.
    """
    leading, trailing = silences.offsets[:-1], silences.offsets[1:] - 1
    is_edge = (silences["before"] == NO_ROW) | (silences["after"] == NO_ROW)
    is_absent, is_crossed = silences["is_absent"], silences["is_crossed"]
    lifetime_start, lifetime_end = silences["time"][leading], silences["end"][trailing]
    is_short_id = lifetime_end - lifetime_start < MIN_LONG_ID_LIFETIME
    silent_nights = period.count_nights(silences["time"], silences["end"])
    lifetime_nights = period.count_nights(lifetime_start, lifetime_end)
    absent_nights = silences.sum_by_user(silent_nights * is_absent)
    nights = lifetime_nights - silences.sum_by_user(silent_nights * (is_absent | is_edge))
    visit_counts = silences.sum_by_user(is_absent & ~is_edge) + 1
    longest_visit = _measure_longest_visits(silences, is_absent | is_edge)

    works_shifts = (
        (visit_counts >= _MIN_SHIFT_VISITS)
        & (longest_visit <= _MAX_SHIFT)
        & (2 * silences.sum_by_user(is_crossed & ~is_edge) >= visit_counts - 1)
    )
    lacks_evenings = (
        (evidence.commuter_log_odds + np.log(commuter_share / (1 - commuter_share)) > 0)
        & evidence.has_daytime_anchor
        & ((evidence.days < lifetime_nights) | (lifetime_nights < _MIN_UNBROKEN_WORK_DAYS))
    )
    is_enclosed = is_absent[leading] & is_absent[trailing]
    has_absent_edge = is_absent[leading] | is_absent[trailing]
    min_absent_share = np.where(has_absent_edge, _MIN_VISITOR_ABSENT_SHARE, _MIN_REPEAT_VISITOR_ABSENT_SHARE)
    is_mostly_away = is_enclosed | (absent_nights >= min_absent_share * np.maximum(lifetime_nights, 1))
    is_visitor = is_mostly_away & (nights <= _MAX_VISITOR_NIGHTS) & ~evidence.has_routine
    is_nonresident = (
        np.where(is_short_id, _detect_enclosed_visits(silences), is_visitor | lacks_evenings | works_shifts)
        & ~evidence.is_machine
    )
    is_through = _detect_through_traffic(records, silences, is_absent | is_edge)
    sleeps_outside = works_shifts | lacks_evenings | (nights == 0) | is_through | is_short_id
    sleeps_outside |= evidence.commuter_log_odds > _MIN_DAYTIME_VISITOR_LOG_ODDS

    is_nonresident_absence = is_absent | (is_edge & (silences["end"] - silences["time"] >= _MIN_OPEN_END))
    is_edge_night = is_edge & ~sleeps_outside[silences.user_index] & (silent_nights <= 1) & ~is_absent
    is_night_away = (silent_nights > 0) & (sleeps_outside & ~works_shifts)[silences.user_index]
    is_outside = np.where(
        is_nonresident[silences.user_index], (is_nonresident_absence & ~is_edge_night) | is_night_away, is_crossed
    )
    is_outside &= ~evidence.is_machine[silences.user_index]

    is_established = ~is_short_id & (evidence.has_home | (evidence.days >= _MIN_RESIDENT_DAYS))
    conditions = {
        MACHINE: evidence.is_machine,
        RESIDENT: ~is_nonresident & is_established,
        UNKNOWN_SEGMENT: ~is_nonresident,
        THROUGH: is_through,
        OVERNIGHT_VISITOR: ~sleeps_outside,
        COMMUTER: evidence.has_daytime_anchor & ~is_short_id,
    }
    return np.select(list(conditions.values()), list(conditions), DAY_VISITOR).astype(np.int8), is_outside


def _detect_enclosed_visits(silences: Tracks) -> np.ndarray:
    """Mask the users whose first and last silence, taken together, show that they entered and left the area."""
    leading, trailing = silences.take(silences.offsets[:-1]), silences.take(silences.offsets[1:] - 1)
    cue_counts = leading["after_cues"] + trailing["before_cues"]
    is_certain = leading["evidence"] + trailing["evidence"] >= _MIN_ENCLOSURE_EVIDENCE
    has_two_ends = np.minimum(leading["evidence"], trailing["evidence"]) >= _MIN_EDGE_EVIDENCE
    return has_two_ends & is_certain & (cue_counts > 0)


def _detect_through_traffic(records: Tracks, silences: Tracks, is_separator: np.ndarray) -> np.ndarray:
    """Mask the users who have a cue of a crossing, dwell nowhere, and whose visits are brief or observed throughout."""
    is_separator = is_separator | (silences["end"] - silences["time"] > _MAX_OBSERVED_PASS)
    max_pass = np.where(silences.sum_by_user(~is_separator) == 0, _MAX_OBSERVED_PASS, _MAX_PASS)
    return (
        (silences.sum_by_user(silences["before_cues"] + silences["after_cues"]) > 0)
        & (_measure_longest_visits(silences, is_separator) <= max_pass)
        & (_measure_longest_dwells(records, silences, is_separator) < _MAX_PASS_DWELL)
    )


def _measure_longest_visits(silences: Tracks, is_separator: np.ndarray) -> np.ndarray:
    """Return each user's longest time between two separating silences, which include the first and the last."""
    separators = silences.take(is_separator)
    durations = np.append(separators["time"][1:] - separators["end"][:-1], 0)
    durations[separators.offsets[1:] - 1] = 0
    return np.maximum.reduceat(durations, separators.offsets[:-1])


def _measure_longest_dwells(records: Tracks, silences: Tracks, is_separator: np.ndarray) -> np.ndarray:
    """Return each user's longest time between the first and last of consecutive records at one place in the area."""
    key = records["place_key"]
    is_start = np.append(True, (key[1:] != key[:-1]) | (key[1:] < 0))
    is_start[silences["after"][is_separator & (silences["after"] != NO_ROW)]] = True
    starts = np.flatnonzero(is_start)
    durations = records["time"][np.append(starts[1:], len(key)) - 1] - records["time"][starts]
    return np.maximum.reduceat(durations, starts.searchsorted(records.offsets[:-1]))

"""Gaps in a diary: the silences across which a user has no stay or trip, with their kind and their bounds."""

import numpy as np

from trajcal.base.clock import HOUR_US
from trajcal.base.tracks import Tracks
from trajcal.mobility.codes import NO_DELIVERY_GAP, OUTSIDE_GAP, UNKNOWN_GAP
from trajcal.mobility.observation import ObservationPeriod
from trajcal.mobility.purposes import HOME
from trajcal.mobility.returns import MAX_BRIDGED_SILENCE, MIN_OVERNIGHT_SILENCE, NO_TIME
from trajcal.mobility.silences import NO_ROW
from trajcal.mobility.user_profiles import NO_PLACE, UserAnchors

NO_GAP = -1

# A stay continues up to an undelivered span that begins or ends within this time of its records.
_MAX_EXTENSION, _MAX_HOME_EXTENSION = 3 * HOUR_US, 12 * HOUR_US
_MAX_RESIDUAL_STAY = 2 * HOUR_US  # from an unobserved entry to the first record, or from the last one to the exit


def classify_silences(
    records: Tracks,
    silences: Tracks,
    is_outside: np.ndarray,
    home_times: np.ndarray,
    anchors: UserAnchors,
    is_machine: np.ndarray,
    period: ObservationPeriod,
) -> tuple[np.ndarray, np.ndarray]:
    """Decide which silences break the diary. The two at the ends of an id's lifetime always do.

    Args:
        records: Records with the column place_key.
        silences: Result of `find_silences`.
        is_outside: Mask of the silences outside the covered area.
        home_times: Result of `infer_home_times`.
        anchors: The users' homes.
        is_machine: Mask of the users that are machines.
        period: The study's period.

    Returns:
        Each silence's index into `GAP_KINDS`, or `NO_GAP`; and `home_times` without those that a gap contradicts.
    """
    user = silences.user_index
    start, end = silences["time"], silences["end"]
    undelivered_start, undelivered_end = period.find_undelivered_spans(start, end)
    is_undelivered = undelivered_end > undelivered_start
    home_times = np.where((is_outside | is_undelivered)[:, None], NO_TIME, home_times)

    key = records["place_key"][np.column_stack([silences["before"], silences["after"]])]
    is_at_a_home = (key != NO_PLACE) & ((key == anchors.home[user, None]) | (key == anchors.second_home[user, None]))
    is_unsupported_night = (
        (end - start >= MIN_OVERNIGHT_SILENCE)
        & (period.count_nights(start, end) > 0)
        & ~is_at_a_home.any(axis=1)
        & (home_times[:, 0] == NO_TIME)
    )
    is_unknown = (is_unsupported_night | (end - start > MAX_BRIDGED_SILENCE)) & ~is_machine[user]
    is_unknown |= (silences["before"] == NO_ROW) | (silences["after"] == NO_ROW)
    kind = np.select([is_outside, is_undelivered, is_unknown], [OUTSIDE_GAP, NO_DELIVERY_GAP, UNKNOWN_GAP], NO_GAP)
    return kind.astype(np.int8), home_times


def build_gaps(breaks: Tracks, stays: Tracks, records: Tracks, period: ObservationPeriod) -> Tracks:
    """Narrow each breaking silence by the time that the adjacent stays plausibly extend into it.

    Args:
        breaks: The silences that break the diaries, with their `kind`.
        stays: Stays with the columns first, last, trip, place and purpose.
        records: The records that `stays` were found in, including the inferred ones.
        period: The study's period.

    Returns:
        `breaks` with new values of `time` and `end`, which may be equal.
    """
    time = records["time"]
    has_previous, has_next = breaks["before"] != NO_ROW, breaks["after"] != NO_ROW
    previous_stay, next_stay = np.zeros((2, len(breaks)), np.int64)
    next_stay[has_next] = np.flatnonzero(~stays["trip"])
    previous_stay[has_previous] = np.append(next_stay[has_next][1:], len(stays)) - 1
    # An inferred stay at an end of the id's lifetime lies within the silence, and lasts to that end.
    start = np.maximum(breaks["time"], np.where(has_previous, time[stays["last"][previous_stay]], breaks["time"]))
    end = np.minimum(breaks["end"], np.where(has_next, time[stays["first"][next_stay]], breaks["end"]))
    start, end = np.where(start > breaks["time"], end, start), np.where(end < breaks["end"], start, end)

    silent_time = breaks.sum_by_user(end - start)
    lifetime = breaks["end"][breaks.offsets[1:] - 1] - breaks["time"][breaks.offsets[:-1]]
    mean_interval = (lifetime - silent_time) // np.maximum(records.lengths - (breaks.lengths - 1), 1)
    residual = np.minimum(np.where(mean_interval > 0, mean_interval, HOUR_US), _MAX_RESIDUAL_STAY)[breaks.user_index]
    undelivered_start, undelivered_end = period.find_undelivered_spans(start, end)
    extensions = []
    for has_stay, stay, cues, delivered in (
        (has_previous, previous_stay, breaks["before_cues"], undelivered_start - start),
        (has_next, next_stay, breaks["after_cues"], end - undelivered_end),
    ):
        is_ordinary = delivered <= np.where(stays["purpose"][stay] == HOME, _MAX_HOME_EXTENSION, _MAX_EXTENSION)
        conditions = [(breaks["kind"] == OUTSIDE_GAP) & (cues == 0), (breaks["kind"] == NO_DELIVERY_GAP) & is_ordinary]
        extension = np.select(conditions, [np.minimum(residual, (end - start) // 3), delivered], 0)
        extensions.append(extension * (has_stay & (stays["place"][stay] >= 0)))
    return breaks.assign(time=start + extensions[0], end=end - extensions[1])

"""Per-user attributes: the use of each place, home, work, and mobility metrics.

Home is the place with the most nights, weighted by its use in daytime. This also finds a night worker's home, and
assumes nothing about weekend days. Work is the other place with recurring long stays, unless it is a second home.
"""

from typing import NamedTuple

import numpy as np

from trajcal.base.clock import DAY_US, HOUR_US
from trajcal.base.kernels import inline_kernel, kernel
from trajcal.base.tracks import Tracks, concatenate_ranges, mark_run_starts

NO_PLACE = -1

_MAX_GAP_CREDIT = 6 * HOUR_US  # maximum part of a gap that is attributed to the place at either end
# By local hour of a record: the evidence that the user spent the night at its place. People work early and late.
_NIGHT_WEIGHTS = np.array([1.0] * 6 + [0.6, 0.1] + [0.0] * 12 + [0.1, 0.5, 0.8, 1.0])
_MAX_OVERNIGHT_GAP = 10 * HOUR_US  # two records at one place that span midnight within this gap are a whole night
_DAYTIME_HOURS = (8, 21)  # a night workplace is empty in these hours, unlike a home
_LATE_END_HOUR = 6
_USAGE_COLUMNS = ("hours", "days", "nights", "night_count", "daytime_days", "late_records")
_MIN_HOME_NIGHTS, _MIN_WORK_DAYS = 2, 2
_MIN_WORK_HOURS_PER_DAY, _MIN_WORK_DAY_SHARE = 3.5, 0.2
_SECOND_HOME_SHARE = 0.75  # of the nights at home
_MIN_SECOND_HOME_DAYTIME_SHARE = 0.5  # relative to home's share of days with a daytime record; excludes night work
# A confidence is a softmax over the places' log-scores and the alternative that the true place was not observed.
# The constants minimise the log loss on simulated calls. Work has an additional Platt scaling of its odds.
_HOME_SHARPNESS, _UNOBSERVED_HOME_ODDS = 3.0, 0.025
_WORK_SHARPNESS, _UNOBSERVED_WORK_ODDS = 2.0, 0.9
_WORK_ODDS_SCALE, _WORK_ODDS_EXPONENT = 2.0, 1.4


class UserAnchors(NamedTuple):
    """One entry per user. Places are rows of the place table, or `NO_PLACE`."""

    home: np.ndarray
    home_confidence: np.ndarray
    second_home: np.ndarray
    work: np.ndarray
    work_confidence: np.ndarray


def index_places(records: Tracks) -> tuple[Tracks, Tracks]:
    """Build the table of users' places, and move every record of a place to one position.

    Args:
        records: Cleaned records with the columns user, time, clean, place, x, y and radius_m.

    Returns:
        `records` with each one's row in the table as `place_key`, or `NO_PLACE` in transit; and the table, with a row
        for each place number up to a user's largest, and the clean, x, y and radius_m of the place's longest visit.
    """
    place = records["place"]
    place_counts = np.maximum(np.maximum.reduceat(place, records.offsets[:-1]) + 1, 1)
    first_keys = np.cumsum(place_counts) - place_counts
    key = np.where(place >= 0, np.repeat(first_keys, records.lengths) + place, NO_PLACE)
    starts = np.flatnonzero(mark_run_starts(key))
    ends = np.append(starts[1:], len(key)) - 1
    by_duration = np.argsort(records["time"][ends] - records["time"][starts], kind="stable")
    rows = np.zeros(place_counts.sum() + 1, np.int64)  # the last entry receives the runs in transit
    rows[key[starts][by_duration]] = (starts + ends)[by_duration] // 2
    columns = {name: records[name][rows[:-1]] for name in ("clean", "x", "y", "radius_m")}
    numbers = concatenate_ranges(np.zeros_like(place_counts), place_counts).astype(np.int32)
    places = Tracks({"user": np.repeat(records.users, place_counts), "place": numbers, **columns})
    positions = {name: np.where(key >= 0, places[name][key], records[name]) for name in ("x", "y", "radius_m")}
    return records.assign(place_key=key, **positions), places


class _PlaceUsage(NamedTuple):
    """One entry per place."""

    hours: np.ndarray
    days: np.ndarray  # with a record at the place
    nights: np.ndarray  # sum over the nights of the largest night weight
    night_count: np.ndarray  # nights with any weight
    daytime_days: np.ndarray  # with a record at the place in `_DAYTIME_HOURS`
    late_records: np.ndarray  # from midnight to `_LATE_END_HOUR`
    last_day: np.ndarray
    last_daytime_day: np.ndarray
    last_night: np.ndarray
    last_night_weight: np.ndarray


def measure_place_usage(
    records: Tracks, places: Tracks, local_time: np.ndarray, is_after_absence: np.ndarray
) -> tuple[Tracks, dict[str, np.ndarray]]:
    """Measure the time that each user spends at each place.

    Args:
        records, places: Result of `index_places`.
        local_time: Local clock time of each record, in microseconds.
        is_after_absence: Mask of the records whose preceding gap is attributed to no place.

    Returns:
        `places` with the `_USAGE_COLUMNS`; and per user days (with a record), gyration_km
        and entropy_bits.
    """
    totals = dict(zip(_USAGE_COLUMNS, np.zeros((len(_USAGE_COLUMNS), len(places))), strict=True))
    last_day, last_daytime_day, last_night = np.full((3, len(places)), -1)
    usage = _PlaceUsage(
        **totals,
        last_day=last_day,
        last_daytime_day=last_daytime_day,
        last_night=last_night,
        last_night_weight=np.zeros(len(places)),
    )
    key, x, y = (records[name] for name in ("place_key", "x", "y"))
    day_counts, gyration_m = _fill_usage(records.offsets, local_time, is_after_absence, key, x, y, usage)
    shares = usage.hours / np.maximum(places.sum_by_user(usage.hours), 1e-12)[places.user_index]
    entropy_bits = places.sum_by_user(shares * np.log2(1 / np.where(shares > 0, shares, 1)))
    metrics = {"days": day_counts, "gyration_km": gyration_m / 1_000, "entropy_bits": entropy_bits}
    return places.assign(**totals), metrics


@kernel
def _fill_usage(
    offsets: np.ndarray,
    local_time: np.ndarray,
    is_after_absence: np.ndarray,
    key: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    usage: _PlaceUsage,
) -> tuple[np.ndarray, np.ndarray]:
    """Fill `usage`, and return each user's number of days with a record and time-weighted radius of gyration."""
    day_counts = np.zeros(len(offsets) - 1, np.int32)
    gyration_m = np.zeros(len(offsets) - 1)
    for user in range(len(offsets) - 1):
        first, stop = offsets[user], offsets[user + 1]
        previous_day = -1
        total = east = north = squares = 0.0
        for i in range(first, stop):
            gap_before = local_time[i] - local_time[i - 1] if i > first and not is_after_absence[i] else 0
            gap_after = local_time[i + 1] - local_time[i] if i + 1 < stop and not is_after_absence[i + 1] else 0
            hours = (_compute_gap_credit(gap_before) + _compute_gap_credit(gap_after) + 1) / HOUR_US
            day = local_time[i] // DAY_US
            day_counts[user] += day != previous_day
            if key[i] >= 0:
                spans_midnight = day != previous_day and 0 < gap_before <= _MAX_OVERNIGHT_GAP and key[i - 1] == key[i]
                _add_record(usage, key[i], local_time[i], hours, spans_midnight)
            previous_day = day
            dx, dy = np.float64(x[i]) - x[first], np.float64(y[i]) - y[first]
            total += hours
            east += hours * dx
            north += hours * dy
            squares += hours * (dx**2 + dy**2)
        gyration_m[user] = np.sqrt(abs(squares / total - (east**2 + north**2) / total**2))
    return day_counts, gyration_m


@inline_kernel
def _compute_gap_credit(gap: int) -> int:
    return min(max(gap, 0) // 2, _MAX_GAP_CREDIT)


@inline_kernel
def _add_record(usage: _PlaceUsage, key: int, local_time: int, hours: float, spans_midnight: bool) -> None:
    day = local_time // DAY_US
    usage.hours[key] += hours
    usage.days[key] += day != usage.last_day[key]
    usage.last_day[key] = day
    hour = local_time % DAY_US // HOUR_US
    usage.late_records[key] += hour < _LATE_END_HOUR
    if _DAYTIME_HOURS[0] <= hour < _DAYTIME_HOURS[1]:
        usage.daytime_days[key] += day != usage.last_daytime_day[key]
        usage.last_daytime_day[key] = day
    weight = 1.0 if spans_midnight else _NIGHT_WEIGHTS[hour]
    if weight > 0:
        night = (local_time + DAY_US // 2) // DAY_US  # a night is numbered by the day on which it ends
        if night != usage.last_night[key]:
            usage.last_night[key] = night
            usage.last_night_weight[key] = 0.0
            usage.night_count[key] += 1
        usage.nights[key] += max(weight - usage.last_night_weight[key], 0.0)
        usage.last_night_weight[key] = max(weight, usage.last_night_weight[key])


def find_anchors(places: Tracks, day_counts: np.ndarray, is_short_id: np.ndarray) -> UserAnchors:
    """Find each user's home, second home and workplace.

    Args:
        places: Result of `measure_place_usage`.
        day_counts: Each user's number of days with a record.
        is_short_id: Mask of the users whose id lasts too briefly to be observed on several days.
    """
    score = (1 + places["nights"]) ** 2 * (1 + places["daytime_days"]) ** 0.5 * places["hours"] ** 0.25
    home, competing_odds = _select_best_places(places, score, _HOME_SHARPNESS)
    confidence = 1 / (competing_odds + _UNOBSERVED_HOME_ODDS / np.sqrt(0.1 + places["nights"][home]))
    home[places["night_count"][home] < np.where(is_short_id, 1, _MIN_HOME_NIGHTS)] = NO_PLACE

    daytime_share = places["daytime_days"] / np.maximum(places["days"], 1)
    own_home = home[places.user_index]
    is_other = (own_home != NO_PLACE) & (own_home != np.arange(len(places)))
    is_slept_at = places["nights"] >= _SECOND_HOME_SHARE * places["nights"][own_home]
    is_slept_at |= places["late_records"] > np.maximum(places["late_records"][own_home], 1)
    is_second_home = (
        is_other
        & ~is_short_id[places.user_index]
        & (places["night_count"] >= _MIN_HOME_NIGHTS)
        & is_slept_at
        & (daytime_share >= _MIN_SECOND_HOME_DAYTIME_SHARE * daytime_share[own_home])
    )
    second_home, _ = _select_best_places(places, score * is_second_home, 1.0)
    return UserAnchors(
        home, confidence, second_home, *find_workplaces(places, is_other & ~is_second_home, day_counts, is_short_id)
    )


def find_workplaces(
    places: Tracks, is_eligible: np.ndarray, day_counts: np.ndarray, is_short_id: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each user's place with the most hours among those with recurring long stays, and its confidence.

    Args:
        places: Result of `measure_place_usage`.
        is_eligible: Mask of the places to consider.
        day_counts, is_short_id: As in `find_anchors`.
    """
    min_days = np.where(is_short_id, 1, np.maximum(_MIN_WORK_DAYS, _MIN_WORK_DAY_SHARE * day_counts))
    is_regular = places["days"] >= min_days[places.user_index]
    has_long_stays = places["hours"] >= _MIN_WORK_HOURS_PER_DAY * places["days"]
    work, _ = _select_best_places(places, places["hours"] * (is_eligible & is_regular & has_long_stays), 1.0)
    work_hours = np.maximum(places["hours"][work], 1e-9)
    competing_odds = places.sum_by_user(
        (places["hours"] * is_eligible / work_hours[places.user_index]) ** _WORK_SHARPNESS
    )
    error_odds = np.maximum(competing_odds - 1, 0) + _UNOBSERVED_WORK_ODDS / (0.1 + work_hours / 8) ** 2
    return work, 1 / (1 + _WORK_ODDS_SCALE * error_odds**_WORK_ODDS_EXPONENT)


def _select_best_places(places: Tracks, score: np.ndarray, sharpness: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each user's first place with the highest positive score, and the sum of (score / highest) ** sharpness."""
    highest = np.maximum.reduceat(score, places.offsets[:-1])[places.user_index]
    rows = np.flatnonzero((score == highest) & (score > 0))[::-1]
    best = np.full(len(places.users), NO_PLACE)
    best[places.user_index[rows]] = rows
    return best, np.maximum(places.sum_by_user((score / np.maximum(highest, 1e-300)) ** sharpness), 1.0)

"""Input features of the `routine` model, for the user's own places and for all other places of the city."""

from enum import IntEnum, auto

import numpy as np

from trajcal.base.kernels import find_sorted, inline_kernel, kernel
from trajcal.prediction.interface import CityStatistics

CANDIDATE_COUNT = 48
MAX_HISTORY_VISITS = 1_000


class CountFeature(IntEnum):
    """Weighted counts of a user's past visits to a place. FROM_CURRENT means directly after the current place."""

    VISITS = 0
    DECAY_FAST = auto()  # this and the next two decay with half-lives of 4, 24 and 150 visits
    DECAY_MEDIUM = auto()
    DECAY_SLOW = auto()
    FROM_CURRENT = auto()
    FROM_CURRENT_RECENT = auto()
    FROM_CURRENT_SIMILAR_TIME = auto()
    FROM_LAST_TWO = auto()
    TO_CURRENT = auto()
    SAME_TIME = auto()
    SAME_DAY_TYPE = auto()
    SAME_WEEKDAY = auto()
    FROM_NEAR_CURRENT = auto()
    TWO_AFTER_LAST_TWO = auto()
    TODAY = auto()
    DUE_SOON = auto()  # this and the next three: binned by the time until the visit's time of day recurs
    DUE_IN_HOURS = auto()
    DUE_TODAY = auto()
    DUE_LATER = auto()
    FROM_CURRENT_SAME_TIME = auto()
    LAST_DAYS = auto()
    LAST_WEEKS = auto()
    FIRST_OF_DAY = auto()
    LAST_OF_DAY = auto()
    ORIGINS = auto()
    AFTER_RECENT_PLACES = auto()
    REPEATS = auto()
    LAST_DEPARTURES = auto()  # this and the next: FROM_CURRENT, decaying with each later departure
    RECENT_DEPARTURES = auto()
    FROM_LAST_THREE = auto()
    SIMILAR_TIME_RECENT = auto()
    FROM_CURRENT_SIMILAR_GAP = auto()
    FROM_CURRENT_SAME_WEEKDAY = auto()
    ANALOGY_FROM_CURRENT = auto()  # this and the next three: see `_count_analogous_step`
    ANALOGY_SIMILAR_FREQUENCY = auto()
    ANALOGY_SIMILAR_TIME = auto()
    ANALOGY_AFTER_PREVIOUS = auto()


class PlaceState(IntEnum):
    """Per-place state that is accumulated while the history is scanned backwards."""

    VISITS = 0
    LAST_ROW = auto()
    FIRST_ROW = auto()
    HOURS = auto()
    DAYS = auto()
    DAY_OF_FIRST_ROW = auto()
    ORIGIN_OF_FIRST_ROW = auto()


COUNT_FEATURE_COUNT = len(CountFeature)
PLACE_ATTRIBUTE_COUNT = 13
# A candidate's features are its attributes, then the logarithm of each count, then each count's share.
CANDIDATE_FEATURE_COUNT = PLACE_ATTRIBUTE_COUNT + 2 * COUNT_FEATURE_COUNT
CONTEXT_FEATURE_COUNT = 23
_STATE_SIZE = len(PlaceState)
_HOUR_US = 3.6e9
_DECAY_FAST, _DECAY_MEDIUM, _DECAY_SLOW = (
    0.5 ** (np.arange(MAX_HISTORY_VISITS + 1) / half_life) for half_life in (4, 24, 150)
)
_SLOT_DISTANCES = np.minimum(np.arange(48), 48 - np.arange(48))
_SAME_TIME = np.exp(-0.5 * (_SLOT_DISTANCES / 1.5) ** 2)
_SIMILAR_TIME = np.exp(-0.5 * (_SLOT_DISTANCES / 5.0) ** 2)
_DUE_FEATURE_BY_LEAD = CountFeature.DUE_SOON + np.searchsorted([3, 8, 20], np.arange(48), side="right")
_PROXIMITY_SCALE_M = 800.0
_FRIDAY, _SATURDAY, _SUNDAY = 4, 5, 6
HistoryColumns = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # place, time, slot and day


@kernel
def compute_candidate_features(
    history: HistoryColumns, first: np.ndarray, rows: np.ndarray, fold: np.ndarray, city: CityStatistics
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Select up to `CANDIDATE_COUNT` of the user's past places for each query, and compute their features.

    Args:
        history: Columns of the visits, sorted by user and time.
        first: Index of the first visit of each query's user.
        rows: Index of each query's current visit.
        fold: Fold of each query's user, which is left out of the city's counts.
        city: Visit and transition counts of the training days.

    Returns:
        The candidates [query, CANDIDATE_COUNT], padded with -1; their features [candidate, CANDIDATE_FEATURE_COUNT], in
        order and without padding; and the context features [query, CONTEXT_FEATURE_COUNT].
    """
    candidates = np.full((len(rows), CANDIDATE_COUNT), -1, np.int64)
    features = np.empty((len(rows) * CANDIDATE_COUNT, CANDIDATE_FEATURE_COUNT), np.float32)
    context = np.empty((len(rows), CONTEXT_FEATURE_COUNT), np.float32)
    local_index = np.full(len(city.xy), -1, np.int32)
    local_places = np.empty(MAX_HISTORY_VISITS, np.int32)
    place_states = np.empty((MAX_HISTORY_VISITS, _STATE_SIZE))
    feature_row = 0
    for n, row in enumerate(rows):
        begin = max(first[n], row - MAX_HISTORY_VISITS + 1)
        place_count = _index_places(history[0], begin, row, local_index, local_places, place_states)
        place_counts = np.zeros((place_count, COUNT_FEATURE_COUNT))
        _scan_history(history, begin, row, city.xy, local_index, place_counts, place_states)
        totals = place_counts.sum(axis=0) + 0.5
        home = local_places[place_counts[:, CountFeature.VISITS.value].argmax()]
        for k, c in enumerate(_select_candidates(place_counts, local_places, city.xy)):
            candidates[n, k] = local_places[c]
            out = features[feature_row]
            _write_place_attributes(
                out, history, begin, row, local_places[c], home, place_counts[c], place_states[c], city, fold[n]
            )
            for t in range(COUNT_FEATURE_COUNT):
                is_nonzero = place_counts[c, t] > 1e-3
                out[PLACE_ATTRIBUTE_COUNT + t] = np.log(np.float32(1 + place_counts[c, t])) if is_nonzero else 0.0
                out[PLACE_ATTRIBUTE_COUNT + COUNT_FEATURE_COUNT + t] = (
                    3 * place_counts[c, t] / totals[t] if is_nonzero else 0.0
                )
            feature_row += 1
        # Numba compiles these element-wise loops one second faster than row assignments.
        for k, feature in enumerate(
            _compute_context_features(history, begin, row, home, place_counts, totals, place_states, city.xy)
        ):
            context[n, k] = feature
        for place in local_places[:place_count]:
            local_index[place] = -1
    return candidates, features[:feature_row], context


@inline_kernel
def _compute_distance_km(xy: np.ndarray, a: int, b: int) -> float:
    """Return the distance between two places, or 0 if either has no coordinates."""
    distance_m = np.sqrt((xy[a, 0] - xy[b, 0]) ** 2 + (xy[a, 1] - xy[b, 1]) ** 2)
    return distance_m / 1_000 if distance_m >= 0 else 0.0


@inline_kernel
def _is_weekend(day: int) -> bool:
    return (day + 3) % 7 >= _SATURDAY


@inline_kernel
def _index_places(
    place: np.ndarray, begin: int, row: int, local_index: np.ndarray, local_places: np.ndarray, place_states: np.ndarray
) -> int:
    """Index the user's places, most recent first, initialise `place_states`, and return the number of places.

    `local_places` maps a local index to its place, and `local_index` is the inverse.
    """
    count = 0
    for i in range(row, begin - 1, -1):
        if local_index[place[i]] < 0:
            local_index[place[i]] = count
            local_places[count] = place[i]
            state = place_states[count]
            state[PlaceState.VISITS] = state[PlaceState.HOURS] = state[PlaceState.DAYS] = 0.0
            state[PlaceState.DAY_OF_FIRST_ROW] = state[PlaceState.ORIGIN_OF_FIRST_ROW] = -1.0
            state[PlaceState.LAST_ROW] = i
            count += 1
        place_states[local_index[place[i]]][PlaceState.VISITS] += 1
    return count


@inline_kernel
def _scan_history(
    history: HistoryColumns,
    begin: int,
    row: int,
    xy: np.ndarray,
    local_index: np.ndarray,
    place_counts: np.ndarray,
    place_states: np.ndarray,
) -> None:
    """Scan backwards from `row` to `begin`, filling `place_counts` and `place_states`."""
    place, time, slot, day = history
    departure_count = 0
    for i in range(row, begin - 1, -1):
        counts = place_counts[local_index[place[i]]]
        state = place_states[local_index[place[i]]]
        state[PlaceState.DAYS] += state[PlaceState.DAY_OF_FIRST_ROW] != day[i]
        state[PlaceState.FIRST_ROW] = i
        state[PlaceState.DAY_OF_FIRST_ROW] = day[i]
        days_ago = (time[row] - time[i]) / _HOUR_US / 24
        counts[CountFeature.VISITS] += 1
        counts[CountFeature.DECAY_FAST] += _DECAY_FAST[row - i]
        counts[CountFeature.DECAY_MEDIUM] += _DECAY_MEDIUM[row - i]
        counts[CountFeature.DECAY_SLOW] += _DECAY_SLOW[row - i]
        counts[CountFeature.TODAY] += day[i] == day[row]
        counts[_DUE_FEATURE_BY_LEAD[(slot[i] - slot[row] + 47) % 48]] += _DECAY_SLOW[row - i] + 0.2
        counts[CountFeature.LAST_DAYS] += 1 / (1 + (days_ago / 2) ** 2)
        counts[CountFeature.LAST_WEEKS] += 1 / (1 + (days_ago / 14) ** 2)
        counts[CountFeature.FIRST_OF_DAY] += i == begin or day[i - 1] != day[i]
        if i < row:
            counts[CountFeature.LAST_OF_DAY] += day[i + 1] != day[i]
            counts[CountFeature.TO_CURRENT] += place[i + 1] == place[row]
            state[PlaceState.HOURS] += min((time[i + 1] - time[i]) / _HOUR_US, 24.0)
        if i == begin:
            break
        counts[CountFeature.ORIGINS] += state[PlaceState.ORIGIN_OF_FIRST_ROW] != place[i - 1]
        state[PlaceState.ORIGIN_OF_FIRST_ROW] = place[i - 1]
        for lag in range(1, min(i - begin, 4) + 1):
            earlier = local_index[place[i - lag]]
            visits_since = row - int(place_states[earlier][PlaceState.LAST_ROW])
            if visits_since <= row - i:
                counts[CountFeature.AFTER_RECENT_PLACES] += _DECAY_FAST[min(3 * visits_since, MAX_HISTORY_VISITS)] / lag
        _count_arrival(counts, history, begin, row, i, departure_count, xy)
        _count_analogous_step(place_counts, place_states, local_index, history, begin, row, i)
        departure_count += place[i - 1] == place[row]


@inline_kernel
def _count_arrival(
    counts: np.ndarray, history: HistoryColumns, begin: int, row: int, i: int, departure_count: int, xy: np.ndarray
) -> None:
    """Add visit `i` to `counts`, weighted by the similarity of its preceding context to the current one.

    `departure_count` is the number of departures from the current place after visit `i`.
    """
    place, time, slot, day = history
    current = place[row]
    previous_place = place[row - 1]
    origin = place[i - 1]
    slot_distance = (slot[i - 1] - slot[row] + 48) % 48
    same_day_type = _is_weekend(day[i - 1]) == _is_weekend(day[row])
    same_weekday = (day[row] - day[i - 1]) % 7 == 0
    two_back = place[i - 2] if i - 2 >= begin else -1
    counts[CountFeature.SAME_TIME] += _SAME_TIME[slot_distance]
    counts[CountFeature.SIMILAR_TIME_RECENT] += _SIMILAR_TIME[slot_distance] * _DECAY_MEDIUM[row - i]
    counts[CountFeature.SAME_DAY_TYPE] += _SIMILAR_TIME[slot_distance] * same_day_type
    counts[CountFeature.SAME_WEEKDAY] += _SIMILAR_TIME[slot_distance] * same_weekday
    counts[CountFeature.REPEATS] += origin == place[i]
    counts[CountFeature.TWO_AFTER_LAST_TWO] += (two_back == previous_place) | (two_back == current)
    if origin != current:
        squared_distance = (xy[origin, 0] - xy[current, 0]) ** 2 + (xy[origin, 1] - xy[current, 1]) ** 2
        if squared_distance >= 0:
            counts[CountFeature.FROM_NEAR_CURRENT] += (0.3 + _SIMILAR_TIME[slot_distance]) / (
                1 + squared_distance / _PROXIMITY_SCALE_M**2
            ) ** 2
        return
    counts[CountFeature.FROM_CURRENT] += 1
    counts[CountFeature.FROM_CURRENT_RECENT] += _DECAY_MEDIUM[row - i]
    counts[CountFeature.FROM_CURRENT_SIMILAR_TIME] += _SIMILAR_TIME[slot_distance] * (1.0 if same_day_type else 0.3)
    counts[CountFeature.FROM_CURRENT_SAME_TIME] += _SAME_TIME[slot_distance]
    counts[CountFeature.FROM_CURRENT_SAME_WEEKDAY] += _SIMILAR_TIME[slot_distance] * same_weekday
    counts[CountFeature.LAST_DEPARTURES] += _DECAY_FAST[min(3 * departure_count, MAX_HISTORY_VISITS)]
    counts[CountFeature.RECENT_DEPARTURES] += _DECAY_MEDIUM[min(3 * departure_count, MAX_HISTORY_VISITS)]
    counts[CountFeature.FROM_LAST_TWO] += two_back == previous_place
    counts[CountFeature.FROM_LAST_THREE] += (
        two_back == previous_place and i - 3 >= begin and place[i - 3] == place[row - 2]
    )
    if two_back >= 0:
        past_gap = (time[i - 1] - time[i - 2]) / _HOUR_US + 0.5
        current_gap = (time[row] - time[row - 1]) / _HOUR_US + 0.5
        counts[CountFeature.FROM_CURRENT_SIMILAR_GAP] += (
            min(past_gap, current_gap) / max(past_gap, current_gap) * _SIMILAR_TIME[slot_distance]
        )


@inline_kernel
def _count_analogous_step(
    place_counts: np.ndarray,
    place_states: np.ndarray,
    local_index: np.ndarray,
    history: HistoryColumns,
    begin: int,
    row: int,
    i: int,
) -> None:
    """Add visit `i` to the counts of the place that the same type of step would lead to from the current place.

    A repeat counts for the current place, and a return counts for the previous place. This captures what a user does
    after a first visit to a place, for which there are no transitions yet.
    """
    place, _, slot, _ = history
    origin = place[i - 1]
    two_back = place[i - 2] if i - 2 >= begin else -1
    analogue = place[row] if place[i] == origin else place[row - 1] if place[i] == two_back else place[i]
    counts = place_counts[local_index[analogue]]
    origin_visits = place_states[local_index[origin]][PlaceState.VISITS]
    current_visits = place_states[0][PlaceState.VISITS]
    frequency_similarity = (min(origin_visits, current_visits) / max(origin_visits, current_visits)) ** 2
    counts[CountFeature.ANALOGY_FROM_CURRENT] += (origin == place[row]) * _DECAY_SLOW[row - i]
    counts[CountFeature.ANALOGY_SIMILAR_FREQUENCY] += frequency_similarity * _DECAY_SLOW[row - i]
    counts[CountFeature.ANALOGY_SIMILAR_TIME] += (
        frequency_similarity * _SIMILAR_TIME[(slot[i - 1] - slot[row] + 48) % 48]
    )
    counts[CountFeature.ANALOGY_AFTER_PREVIOUS] += frequency_similarity * (two_back == place[row - 1])


@kernel
def _select_candidates(place_counts: np.ndarray, local_places: np.ndarray, xy: np.ndarray) -> np.ndarray:
    """Return the candidates' local indices: places that are frequent and near, recent, or linked to the current one."""
    priority = np.empty(len(place_counts))
    for c, counts in enumerate(place_counts):
        proximity = 1 / (1 + _compute_distance_km(xy, local_places[0], local_places[c]) ** 2)
        transitions = 3 * counts[CountFeature.FROM_CURRENT] + counts[CountFeature.TO_CURRENT]
        priority[c] = (
            (counts[CountFeature.DECAY_SLOW] + 0.3) * (0.1 + proximity)
            + 10 * counts[CountFeature.DECAY_FAST]
            + transitions
        )
    return np.argsort(-priority, kind="mergesort")[:CANDIDATE_COUNT]


@inline_kernel
def _write_place_attributes(
    out: np.ndarray,
    history: HistoryColumns,
    begin: int,
    row: int,
    candidate: int,
    home: int,
    counts: np.ndarray,
    state: np.ndarray,
    city: CityStatistics,
    fold: int,
) -> None:
    """Write a candidate's `PLACE_ATTRIBUTE_COUNT` attributes to the start of `out`."""
    place, time, _, _ = history
    current = place[row]
    previous_place = place[max(row - 1, begin)]
    last_row = int(state[PlaceState.LAST_ROW])
    entry = find_sorted(city.to, city.start[current], city.start[current + 1], candidate)
    city_transitions = city.transitions[entry, fold] if entry >= 0 else 0.0
    attributes = (
        np.log(1 + row - state[PlaceState.FIRST_ROW]) / 2,
        np.log(1 + row - last_row) / 2,
        np.log(1 + (time[row] - time[last_row]) / _HOUR_US) / 2,
        np.float64(candidate == current),
        np.float64(candidate == previous_place),
        np.float64(candidate == place[max(row - 2, begin)]),
        np.log(1 + 2 * _compute_distance_km(city.xy, current, candidate)),
        np.log(1 + 2 * _compute_distance_km(city.xy, previous_place, candidate)),
        np.log(1 + 2 * _compute_distance_km(city.xy, home, candidate)),
        np.log(1 + state[PlaceState.HOURS] / counts[CountFeature.VISITS]),
        np.log(1.0 + city.visits[candidate, fold]) / 4,
        np.log(1.0 + city_transitions) / 2,
        np.log(1 + state[PlaceState.DAYS]) / 2,
    )
    for k in range(PLACE_ATTRIBUTE_COUNT):
        out[k] = attributes[k]


@kernel
def _compute_context_features(
    history: HistoryColumns,
    begin: int,
    row: int,
    home: int,
    place_counts: np.ndarray,
    totals: np.ndarray,
    place_states: np.ndarray,
    xy: np.ndarray,
) -> np.ndarray:
    """Compute the features of the time, the current place and the user's exploration rate."""
    place, time, slot, day = history
    current = place[row]
    previous_row = max(row - 1, begin)
    angle = slot[row] * np.pi / 24
    weekday = (day[row] + 3) % 7
    singletons = singletons_from_current = new_places_fast = new_places_medium = revisited_new_places = 0.0
    for c, counts in enumerate(place_counts):
        visits_since_first = row - int(place_states[c][PlaceState.FIRST_ROW])
        is_singleton = counts[CountFeature.VISITS] == 1
        singletons += is_singleton
        singletons_from_current += is_singleton * counts[CountFeature.FROM_CURRENT]
        new_places_fast += _DECAY_FAST[visits_since_first]
        new_places_medium += _DECAY_MEDIUM[visits_since_first]
        revisited_new_places += _DECAY_MEDIUM[visits_since_first] * (not is_singleton)
    current_visits = place_counts[0][CountFeature.VISITS]
    return np.array(
        (
            np.sin(angle),
            np.cos(angle),
            np.sin(2 * angle),
            np.cos(2 * angle),
            np.float64(weekday == _FRIDAY),
            np.float64(weekday == _SATURDAY),
            np.float64(weekday == _SUNDAY),
            np.float64(current == place[previous_row]),
            np.log(1 + (time[row] - time[previous_row]) / _HOUR_US),
            np.log(row - begin + 1) / 3,
            3 * singletons / (row - begin + 1),
            np.log(current_visits) / 2,
            np.log(1 + place_states[0][PlaceState.HOURS] / current_visits),
            np.log(1 + 2 * _compute_distance_km(xy, current, place[previous_row])),
            np.log(1 + 2 * _compute_distance_km(xy, current, home)),
            np.log(totals[CountFeature.TODAY]) / 2,
            new_places_fast / 3,
            3 * singletons_from_current / totals[CountFeature.FROM_CURRENT],
            3 * totals[CountFeature.REPEATS] / totals[CountFeature.VISITS],
            np.log(totals[CountFeature.LAST_DAYS]),
            np.log(totals[CountFeature.LAST_WEEKS]) / 2,
            np.log(1 + new_places_medium) / 2,
            np.log((revisited_new_places + 0.1) / (new_places_medium + 0.5)) / 2,
        )
    )


@kernel
def compute_city_features(
    place: np.ndarray, first: np.ndarray, rows: np.ndarray, fold: np.ndarray, city: CityStatistics
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the inputs for ranking the places that are not candidates.

    Args:
        place: Place of each visit, sorted by user and time.
        first: Index of the first visit of each query's user.
        rows: Index of each query's current visit.
        fold: Fold of each query's user, which is left out of the city's counts.
        city: Visit and transition counts of the training days.

    Returns:
        Anchor points [query, 4, 2] in km: the current place, the previous place, their linear extrapolation, and the
        user's most frequent place. Also other users' log transition counts [query, 2, place] out of the current and the
        previous place.
    """
    anchors_km = np.zeros((len(rows), 4, 2), np.float32)
    log_transitions = np.zeros((len(rows), 2, len(city.xy)), np.float32)
    for n, row in enumerate(rows):
        current = place[row]
        previous_place = place[max(row - 1, first[n])]
        home = np.argmax(np.bincount(place[max(first[n], row - 200) : row + 1]))
        for axis in range(2):
            extrapolated = 2 * city.xy[current, axis] - city.xy[previous_place, axis]
            for k, coordinate_m in enumerate(
                (city.xy[current, axis], city.xy[previous_place, axis], extrapolated, city.xy[home, axis])
            ):
                anchors_km[n, k, axis] = coordinate_m / 1_000
        for k, origin in enumerate((current, previous_place)):
            for entry in range(city.start[origin], city.start[origin + 1]):
                log_transitions[n, k, city.to[entry]] = np.log(1 + city.transitions[entry, fold[n]])
    return anchors_km, log_transitions

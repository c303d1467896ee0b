"""Input features of the multi-step network, computed from each user's visit history."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from trajcal.base.days import SLOTS_PER_DAY, to_weekday
from trajcal.base.tracks import Tracks, concatenate_ranges, mark_run_starts

CANDIDATE_COUNT = 24
OTHER_COLUMN = CANDIDATE_COUNT  # the class of all non-candidate places, after the last candidate
PLACE_FEATURE_COUNT = 59
CONTEXT_FEATURE_COUNT = 24
_SATURDAY = 5
_SHORT_HALF_LIFE_DAYS = 5.0
_LONG_HALF_LIFE_DAYS = 30.0
_PROXIMITY_SCALE_KM = 0.7
_SLOT_DISTANCES = np.abs(
    (np.arange(SLOTS_PER_DAY)[:, None] - np.arange(SLOTS_PER_DAY) + SLOTS_PER_DAY // 2) % SLOTS_PER_DAY
    - SLOTS_PER_DAY // 2
)
_SMOOTHERS = np.exp(
    -np.stack([_SLOT_DISTANCES / 0.7, (_SLOT_DISTANCES / 2.5) ** 2, (_SLOT_DISTANCES / 7) ** 2])
).astype(np.float32)
_COUNT_VARIANTS = 4  # see `_count_visits`
_LONG_DECAY = 0
_SAME_WEEKDAY, _SAME_DAY_TYPE, _ALL_DAYS = range(3)
# Boundaries of the weekday groups of each grouping.
_WEEKDAY_GROUP_EDGES = {_SAME_WEEKDAY: range(8), _SAME_DAY_TYPE: (0, _SATURDAY, 7), _ALL_DAYS: (0, 7)}
_MEDIUM_SMOOTHER = 1


def is_weekend(day: np.ndarray) -> np.ndarray:
    """Test which days are Saturdays or Sundays.

    Args:
        day: Days since 1970-01-01.
    """
    return to_weekday(day) >= _SATURDAY


def to_slot_numbers(slots: Tracks) -> np.ndarray:
    """Convert days and slots to half hours since 1970-01-01 local time.

    Args:
        slots: Rows with the columns `day` and `slot`.
    """
    return slots["day"].astype(np.int64) * SLOTS_PER_DAY + slots["slot"]


def find_occupied_slots(visits: Tracks, *, fill_stays: bool) -> Tracks:
    """Return one row (user, day, slot, place) for each slot in which a user's place is known.

    Args:
        visits: Visits with those four columns. Of several visits in a slot, the last is used.
        fill_stays: Whether to restore the slots inside each stay. Visits derived from tower records hold only its two
            ends. The slots before a visit that is marked `interrupted` are not restored.
    """
    rows = np.lexsort((visits["slot"], visits["day"], visits["user"]))  # an hour repeats when clocks go back
    ordered = Tracks({name: visits[name][rows] for name in ("user", "day", "slot", "place")})
    is_last = np.roll(mark_run_starts(ordered["user"], ordered["day"], ordered["slot"]), -1)
    occupied = ordered.take(is_last)
    if not fill_stays:
        return occupied
    stay_continues = ~np.roll(mark_run_starts(occupied["user"], occupied["day"], occupied["place"]), -1)
    if "interrupted" in visits.columns:
        stay_continues &= ~np.roll(visits["interrupted"][rows][is_last], -1)
    slot = occupied["slot"].astype(np.int64)
    lengths = np.where(stay_continues, np.roll(slot, -1) - slot, 1)
    return occupied.take(np.repeat(np.arange(len(occupied)), lengths)).assign(
        slot=concatenate_ranges(slot, lengths).astype(np.int8)
    )


class QueryFeatures(NamedTuple):
    """Network inputs for a batch of queries. A query is one user in one future slot."""

    place: np.ndarray  # [query, candidate, PLACE_FEATURE_COUNT]
    context: np.ndarray  # [query, CONTEXT_FEATURE_COUNT]
    log_prior: np.ndarray  # [query, candidate]: log share of visits near the slot on similar days; -1e4 for padding


@dataclass(frozen=True)
class VisitProfiles:
    """The most frequent places (candidates) of a batch of users, with visit counts by weekday and slot."""

    users: np.ndarray
    candidates: np.ndarray  # [user, candidate], padded with -1; candidate 0 is the last observed place
    visit_counts: np.ndarray  # [user, weekday, slot, count variant, candidate or other]
    static_features: np.ndarray  # [user, candidate, feature]: features that do not depend on the query slot
    proximity: np.ndarray  # [user, candidate, candidate]
    last_slot_number: np.ndarray  # [user]: the last occupied slot

    @classmethod
    def from_slots(cls, slots: Tracks, xy: np.ndarray) -> Self:
        """Build the profiles of the users in `slots`.

        Args:
            slots: The users' history, from `find_occupied_slots`.
            xy: Place coordinates [place, 2], in metres; NaN where unknown.
        """
        last_rows = slots.offsets[1:] - 1
        age_days = (slots["day"][last_rows][slots.user_index] - slots["day"]).astype(np.int64)
        candidates, column = _select_candidates(slots, 0.5 ** (age_days / _LONG_HALF_LIFE_DAYS), len(xy))
        slot = slots["slot"].astype(np.int64)
        is_day_start = mark_run_starts(slots["user"], slots["day"])
        rows = slots.assign(
            column=column,
            age=age_days,
            since=slot - np.where(is_day_start, -1, np.roll(slot, 1)),
            until=np.where(np.roll(is_day_start, -1), SLOTS_PER_DAY, np.roll(slot, -1)) - slot,
        )
        xy_km = (xy[candidates] / 1_000).astype(np.float32)
        distances_km = np.linalg.norm(xy_km[:, :, None] - xy_km[:, None], axis=3)
        proximity = np.where(
            np.isnan(distances_km),
            np.eye(CANDIDATE_COUNT, dtype=np.float32),
            np.exp(-distances_km / _PROXIMITY_SCALE_KM),
        )
        return cls(
            slots.users,
            candidates,
            _count_visits(rows),
            _compute_static_features(rows),
            proximity,
            to_slot_numbers(slots)[last_rows],
        )

    def find_columns(self, user_index: np.ndarray, place: np.ndarray) -> np.ndarray:
        """Find each place's column among its user's candidates, or `OTHER_COLUMN`.

        Args:
            user_index: Index in `users` for each place.
            place: Places to look up.
        """
        is_match = self.candidates[user_index] == place[:, None]
        return np.where(is_match.any(axis=1), is_match.argmax(axis=1), OTHER_COLUMN)

    def compute_features(self, user_index: np.ndarray, query_slots: np.ndarray) -> QueryFeatures:
        """Compute the network inputs for a batch of queries.

        Args:
            user_index: Index in `users` for each query.
            query_slots: Slot of each query, in half hours since 1970-01-01 local time.
        """
        day, slot = np.divmod(query_slots, SLOTS_PER_DAY)
        counts = self._smooth_counts(user_index, to_weekday(day), slot)
        totals = counts.sum(axis=-1, keepdims=True)
        shares = counts / (totals + 0.3)
        candidate_shares = shares.reshape(len(user_index), -1, OTHER_COLUMN + 1)[..., :OTHER_COLUMN].transpose(0, 2, 1)
        long_decay_shares = shares[:, :, :, _LONG_DECAY].reshape(len(user_index), -1, OTHER_COLUMN + 1)
        nearby_shares = self.proximity[user_index] @ long_decay_shares[..., :OTHER_COLUMN].transpose(0, 2, 1)
        lead_slots = np.maximum(query_slots - self.last_slot_number[user_index], 1)
        persistence = np.zeros((len(user_index), CANDIDATE_COUNT, 3), np.float32)
        persistence[:, 0] = np.exp(-lead_slots[:, None] / np.array([2.0, 8.0, 32.0]))
        place = np.concatenate(
            [np.sqrt(candidate_shares), np.sqrt(nearby_shares), self.static_features[user_index], persistence], axis=2
        )
        angle = 2 * np.pi * slot / SLOTS_PER_DAY
        context = [
            *(wave(harmonic * angle) for wave in (np.sin, np.cos) for harmonic in (1, 2)),
            is_weekend(day),
            np.log(lead_slots) / 4,
            np.log1p(totals[:, :, :, _LONG_DECAY]).reshape(len(user_index), -1) / 2,
            long_decay_shares[..., OTHER_COLUMN],
        ]
        baseline_shares = shares[:, [_SAME_DAY_TYPE, _ALL_DAYS], _MEDIUM_SMOOTHER, _LONG_DECAY, :OTHER_COLUMN].mean(
            axis=1
        )
        log_prior = np.where(self.candidates[user_index] < 0, -1e4, np.log(baseline_shares + 0.003))
        return QueryFeatures(place, np.column_stack(context).astype(np.float32), log_prior.astype(np.float32))

    def _smooth_counts(self, user_index: np.ndarray, weekdays: np.ndarray, slot: np.ndarray) -> np.ndarray:
        """Smooth visit counts around each query's slot: [query, grouping, smoother, variant, candidate or other]."""
        by_weekday = self.visit_counts.reshape(len(self.users), 7, SLOTS_PER_DAY, -1)
        counts = np.empty((len(user_index), _ALL_DAYS + 1, len(_SMOOTHERS), by_weekday.shape[-1]), np.float32)
        for grouping, edges in _WEEKDAY_GROUP_EDGES.items():
            for first, stop in pairwise(edges):
                if not len(queries := np.flatnonzero((first <= weekdays) & (weekdays < stop))):
                    continue
                slots, position = np.unique(slot[queries], return_inverse=True)
                smoothers = _SMOOTHERS[:, slots].reshape(-1, SLOTS_PER_DAY)
                smoothed = smoothers @ by_weekday[:, first:stop].sum(axis=1)
                by_slot = smoothed.reshape(len(self.users), len(_SMOOTHERS), len(slots), -1)
                counts[queries, grouping] = by_slot[user_index[queries], :, position]
        return counts.reshape(*counts.shape[:-1], _COUNT_VARIANTS, OTHER_COLUMN + 1)


def _select_candidates(slots: Tracks, weight: np.ndarray, place_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each user's candidates, and each row's column among them."""
    pairs, pair = np.unique(slots.user_index * place_count + slots["place"], return_inverse=True)
    user_index = pairs // place_count
    is_last = np.zeros(len(pairs), bool)
    is_last[pair[slots.offsets[1:] - 1]] = True
    order = np.lexsort((-np.bincount(pair, weight), ~is_last, user_index))
    rank = np.empty(len(pairs), np.int64)
    rank[order] = np.arange(len(pairs)) - user_index.searchsorted(user_index)
    is_candidate = rank < CANDIDATE_COUNT
    candidates = np.full((len(slots.users), CANDIDATE_COUNT), -1)
    candidates[user_index[is_candidate], rank[is_candidate]] = pairs[is_candidate] % place_count
    return candidates, np.minimum(rank, OTHER_COLUMN)[pair]


def _count_visits(rows: Tracks) -> np.ndarray:
    """Count visits by weekday and slot in four variants.

    The variants are: long decay; short decay; forward-filled to the day's next visit; and back-filled to the day's
    previous visit.
    """
    shape = (len(rows.users), 7, SLOTS_PER_DAY, OTHER_COLUMN + 1)
    slot = rows["slot"].astype(np.int64)
    ones = np.ones(len(rows), np.int64)

    def count_variant(first_slot: np.ndarray, length: np.ndarray, half_life_days: float) -> np.ndarray:
        row = np.repeat(np.arange(len(rows)), length)
        index = (
            rows.user_index[row],
            to_weekday(rows["day"])[row],
            concatenate_ranges(first_slot, length),
            rows["column"][row],
        )
        weight = 0.5 ** (rows["age"] / half_life_days)
        counts = np.bincount(np.ravel_multi_index(index, shape), weight[row], np.prod(shape))
        return counts.astype(np.float32).reshape(shape)

    variants = [
        count_variant(slot, ones, _LONG_HALF_LIFE_DAYS),
        count_variant(slot, ones, _SHORT_HALF_LIFE_DAYS),
        count_variant(slot, rows["until"], _LONG_HALF_LIFE_DAYS),
        count_variant(slot - rows["since"] + 1, rows["since"], _LONG_HALF_LIFE_DAYS),
    ]
    return np.stack(variants, axis=3)


def _compute_static_features(rows: Tracks) -> np.ndarray:
    """Compute each candidate's frequency, recency and mean visit attributes: [user, candidate, feature]."""
    column_count = OTHER_COLUMN + 1
    bin_count = len(rows.users) * column_count
    bin_index = rows.user_index * column_count + rows["column"]
    visit_counts = np.bincount(bin_index, minlength=bin_count)
    span = int(rows["age"].max()) + 1
    day_counts = np.bincount(np.unique(bin_index * span + rows["age"]) // span, minlength=bin_count)
    is_day_start = mark_run_starts(rows["user"], rows["day"])
    min_age = np.full(bin_count, span)
    max_age = np.zeros(bin_count, np.int64)
    np.minimum.at(min_age, bin_index, rows["age"])
    np.maximum.at(max_age, bin_index, rows["age"])
    visit_attributes = (
        ~np.roll(mark_run_starts(rows["user"], rows["place"]), -1),
        is_day_start,
        np.roll(is_day_start, -1),
        is_weekend(rows["day"]),
        np.log(rows["since"]),
        np.log(rows["until"]),
    )
    features = [
        np.log((visit_counts + 0.5) / rows.lengths.repeat(column_count)) / 3,
        day_counts / rows.sum_by_user(is_day_start).repeat(column_count),
        np.log1p(day_counts) / 2,
        np.log1p(min_age) / 2,
        np.log1p(max_age) / 2,
        *(np.bincount(bin_index, values, bin_count) / (visit_counts + 1) for values in visit_attributes),
    ]
    return np.stack(features, axis=1).reshape(len(rows.users), column_count, -1)[:, :OTHER_COLUMN].astype(np.float32)

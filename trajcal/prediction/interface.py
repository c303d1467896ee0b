"""The protocol of next-place models, and the inputs that they share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from trajcal.base.days import TRAIN
from trajcal.base.tracks import Tracks

FOLD_COUNT = 8
_MAX_SCORES_PER_CHUNK = 500_000


class CityStatistics(NamedTuple):
    """Place coordinates, and visit and transition counts on the training days.

    Counts have one column per fold of users, which leaves that fold out, and a last column with all users. The
    transitions out of place `p` are the rows from `start[p]` up to `start[p + 1]`, sorted by `to` (CSR layout).
    """

    xy: np.ndarray  # [place, 2], in metres; NaN where unknown
    visits: np.ndarray  # [place, fold + 1]
    start: np.ndarray  # [place + 1]
    to: np.ndarray  # [transition]
    transitions: np.ndarray  # [transition, fold + 1]

    @property
    def places(self) -> int:
        return len(self.xy)


class NextPlaceModel(Protocol):
    """A model that scores every place as a user's next visit."""

    def predict_scores(self, visits: Tracks, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the logits [row, place] of the next visit, in chunks.

        An implementation may read only the row itself and its user's earlier rows. It must take their places from
        `seen`, because the cleaned `place` depends on later records.

        Args:
            visits: Visits, sorted by user and time.
            rows: Sorted indices of the visits whose successor is predicted.
        """


@dataclass(frozen=True)
class VisitShards:
    """Lazily read shards of visits (user, time, place, seen, day, slot, part, and optionally score and interrupted)."""

    count: int
    read_shard: Callable[[int], Tracks]

    def __iter__(self) -> Iterator[Tracks]:
        return map(self.read_shard, range(self.count))


def find_query_rows(visits: Tracks, is_target: np.ndarray) -> np.ndarray:
    """Find the rows whose next row is a target of the same user. A visit that an incident interrupts is no target.

    Args:
        visits: Visits, sorted by user and time.
        is_target: Mask of the visits to predict.
    """
    if "interrupted" in visits.columns:
        is_target = is_target & ~visits["interrupted"]
    return np.flatnonzero(is_target[1:] & (visits["user"][1:] == visits["user"][:-1]))


def find_first_rows(visits: Tracks, rows: np.ndarray) -> np.ndarray:
    """Find the index of the first visit of each row's user.

    Args:
        visits: Visits, sorted by user and time.
        rows: Indices into `visits`, of any shape.
    """
    return visits.offsets[visits.user_index[rows]]


def compute_chunk_size(place_count: int) -> int:
    """Compute how many rows to score at once, so that the score matrix stays small.

    Args:
        place_count: Number of columns of the score matrix.
    """
    return max(1, min(_MAX_SCORES_PER_CHUNK // place_count, 4_096))


def iter_chunks(item_count: int, max_size: int) -> Iterator[slice]:
    """Yield consecutive slices that cover a sequence.

    Args:
        item_count: Length of the sequence.
        max_size: Length of every slice but the last.
    """
    return (slice(start, min(start + max_size, item_count)) for start in range(0, item_count, max_size))


def compute_city_statistics(shards: VisitShards, xy: np.ndarray) -> CityStatistics:
    """Count the visits and transitions of the training days.

    Args:
        shards: Visits of all users.
        xy: Place coordinates [place, 2], in metres; NaN where unknown.
    """
    place_count = len(xy)
    visit_counts = np.zeros(place_count * FOLD_COUNT)
    keys = np.empty(0, np.int64)  # each encodes an origin, a destination and a fold
    counts: np.ndarray = np.empty(0)
    for shard in shards:
        is_training = shard["part"] == TRAIN
        place = shard["place"].astype(np.int64)
        fold = shard["user"] % FOLD_COUNT
        visit_counts += np.bincount((place * FOLD_COUNT + fold)[is_training], minlength=len(visit_counts))
        rows = find_query_rows(shard, is_training)
        rows = rows[is_training[rows]]
        shard_keys = (place[rows] * place_count + place[rows + 1]) * FOLD_COUNT + fold[rows]
        keys, inverse = np.unique(np.append(keys, shard_keys), return_inverse=True)
        counts = np.bincount(inverse, np.append(counts, np.ones(len(shard_keys))))
    pairs, pair = np.unique(keys // FOLD_COUNT, return_inverse=True)
    by_fold = np.zeros((len(pairs), FOLD_COUNT))
    by_fold[pair, keys % FOLD_COUNT] = counts
    start = np.searchsorted(pairs // place_count, np.arange(place_count + 1))
    return CityStatistics(
        xy,
        _compute_out_of_fold_counts(visit_counts.reshape(place_count, FOLD_COUNT)),
        start,
        pairs % place_count,
        _compute_out_of_fold_counts(by_fold),
    )


def _compute_out_of_fold_counts(by_fold: np.ndarray) -> np.ndarray:
    total = by_fold.sum(axis=1, keepdims=True)
    return np.hstack([total - by_fold, total]).astype(np.float32)

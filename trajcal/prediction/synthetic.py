"""Synthetic visits for checking and timing networks."""

import numpy as np

from trajcal.base.days import TEST, TRAIN, VALID
from trajcal.base.tracks import Tracks
from trajcal.prediction.interface import CityStatistics, VisitShards, compute_city_statistics

_VISITS_PER_DAY = 12
_DAY_COUNT = 10
_TWO_HOURS_US = 7_200_000_000


def make_synthetic_visits(user_count: int, place_count: int) -> tuple[Tracks, VisitShards, CityStatistics]:
    """Generate ten days of visits in which each user cycles through six places, with 20% random visits.

    The ninth day is for validation and the tenth for testing.

    Args:
        user_count: Number of users.
        place_count: Number of places, spread uniformly over a 30 km square.

    Returns:
        The visits, the same visits as a single shard, and their city statistics.
    """
    rng = np.random.default_rng(0)
    step = np.tile(np.arange(_VISITS_PER_DAY * _DAY_COUNT), user_count)
    user = np.arange(user_count, dtype=np.int32).repeat(_VISITS_PER_DAY * _DAY_COUNT)
    day = (step // _VISITS_PER_DAY).astype(np.int32)
    cycle_place = rng.integers(place_count, size=(user_count, 6))[user, step % 6]
    place = np.where(rng.random(len(user)) < 0.2, rng.integers(place_count, size=len(user)), cycle_place).astype(
        np.int32
    )
    visits = Tracks(
        {
            "user": user,
            "time": step * _TWO_HOURS_US,
            "place": place,
            "seen": place,
            "day": day,
            "slot": (step % _VISITS_PER_DAY * 4).astype(np.int8),
            "part": np.select([day == _DAY_COUNT - 1, day == _DAY_COUNT - 2], [TEST, VALID], TRAIN).astype(np.int8),
        }
    )
    shards = VisitShards(1, lambda _: visits)
    return visits, shards, compute_city_statistics(shards, rng.uniform(0, 30_000, (place_count, 2)))

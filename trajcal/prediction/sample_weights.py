"""Sample weights that down-weight low-quality users and moves that look like oscillation between two towers."""

import numpy as np

from trajcal.base.tracks import Tracks, mark_run_starts

_MAX_RETURN_TIME_US = 3_600_000_000  # a round trip is an oscillation if the user returns within an hour of arriving
_OSCILLATION_RELIABILITY = 0.05


def is_move(visits: Tracks) -> np.ndarray:
    """Test which visits have a different place from their user's previous visit.

    Args:
        visits: Visits, sorted by user and time.
    """
    return mark_run_starts(visits["place"]) & ~mark_run_starts(visits["user"])


def compute_move_reliability(visits: Tracks) -> np.ndarray:
    """Compute each visit's reliability in (0, 1], which is 1 unless it is a move on a link where its user oscillates.

    An oscillation is a move that is reversed within an hour. A move's reliability is 1 / (1 + the user's oscillations
    between its two places), and a twentieth of that for the two legs of an oscillation.

    Args:
        visits: Visits, sorted by user and time.
    """
    rows = np.flatnonzero(is_move(visits))
    user = visits["user"][rows].astype(np.int64)
    origin = visits["place"][rows - 1].astype(np.int64)
    destination = visits["place"][rows].astype(np.int64)
    is_return = np.zeros(len(rows), bool)
    is_quick = np.diff(visits["time"][rows]) <= _MAX_RETURN_TIME_US
    is_return[1:] = (user[1:] == user[:-1]) & (destination[1:] == origin[:-1]) & is_quick
    is_leg = is_return | np.roll(is_return, -1)
    place_count = visits["place"].max(initial=0) + np.int64(1)
    pair_key = np.minimum(origin, destination) * place_count + np.maximum(origin, destination)
    link = np.unique(pair_key, return_inverse=True)[1]
    user_link = np.unique(user * len(rows) + link, return_inverse=True)[1]
    oscillation_count = np.bincount(user_link, is_leg)[user_link] / 2
    reliability = np.ones(len(visits))
    reliability[rows] = np.where(is_leg, _OSCILLATION_RELIABILITY, 1.0) / (1 + oscillation_count)
    return reliability


def compute_target_weights(visits: Tracks, strength: float) -> np.ndarray:
    """Compute each visit's weight as a target: (user score * move reliability) ** strength.

    Moves and stays are each normalised to a mean of 1. Moves are wrong far more often, so a model would otherwise be
    biased towards staying.

    Args:
        visits: Visits, with each user's quality in the column `score`.
        strength: Exponent. 0 gives uniform weights.
    """
    weights = np.maximum(visits["score"] * compute_move_reliability(visits), 1e-9) ** strength
    group = is_move(visits).astype(np.int64)
    return weights / (np.bincount(group, weights)[group] / np.bincount(group)[group])

"""Expansion weights from users to census residents, by home block, and the coverage of the census."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from trajcal.base.errors import InputError
from trajcal.base.tracks import Tracks
from trajcal.mobility.codes import RESIDENT, UNKNOWN_SEGMENT
from trajcal.mobility.purposes import HOME
from trajcal.people.sampling import DRAW_COUNT, NO_INDEX

PRIOR_USER_COUNT = 1.0
_HOME_PRIORITY = 1 << 60  # exceeds the duration of any stay in microseconds


class CensusCoverage(NamedTuple):
    """How evenly a study's users cover the residents of a census."""

    users_per_100: float
    bias: float  # index of dissimilarity between the distributions of users and residents
    residents_without_users: float  # share of residents in zones with fewer than one user


def measure_coverage(zones: pd.DataFrame) -> CensusCoverage:
    """Measure the sampling rate and spatial bias of users against a census.

    Args:
        zones: One row for each zone, with its `residents` and the `users` who live in it.
    """
    resident_shares = zones["residents"] / zones["residents"].sum()
    user_shares = zones["users"] / zones["users"].sum()
    return CensusCoverage(
        users_per_100=100 * zones["users"].sum() / zones["residents"].sum(),
        bias=(user_shares - resident_shares).abs().sum() / 2,
        residents_without_users=resident_shares[zones["users"] < 1].sum(),
    )


def find_home_stays(stays: Tracks, segments: np.ndarray, is_long_term: np.ndarray) -> np.ndarray:
    """Find a stay at each resident's home, or their longest stay if no home was detected.

    A user of unknown segment is a resident if they have a home or are long-term. Otherwise they would be counted in
    addition to the census total.

    Args:
        stays: Stays of one shard.
        segments: [user], indices into `SEGMENTS`.
        is_long_term: [user], whether the user is observed on most days, or their id rotates so that this is unknown.

    Returns:
        [user], a row of `stays`, or -1 for a user who is not a resident.
    """
    at_home = stays["purpose"] == HOME
    priority = stays["last_seen"] - stays["first_seen"] + at_home * _HOME_PRIORITY
    best_rows = np.empty(len(stays.users), np.int64)
    rows = np.flatnonzero(priority == np.repeat(np.maximum.reduceat(priority, stays.offsets[:-1]), stays.lengths))
    best_rows[stays.user_index[rows]] = rows  # ties go to the last stay
    is_resident = (segments == RESIDENT) | ((segments == UNKNOWN_SEGMENT) & (at_home[best_rows] | is_long_term))
    return np.where(is_resident, best_rows, -1)


def count_users_by_home(homes: np.ndarray, present_share: np.ndarray, block_count: int) -> np.ndarray:
    """Count the users who live in each block on an average day.

    Args:
        homes: [user, draw], home block indices or `NO_INDEX`.
        present_share: [user], share of the time in which the user is in the sample.
        block_count: Length of the result.
    """
    has_home = homes != NO_INDEX
    draw_weights = np.broadcast_to(present_share[:, None] / DRAW_COUNT, homes.shape)
    return np.bincount(homes[has_home], draw_weights[has_home], minlength=block_count)


@dataclass(frozen=True)
class ExpansionWeights:
    """People represented by one user: `by_block` of the home, or `default` for a user without a home block.

    `default` is the census's residents per resident user, which assumes the same market share among non-residents.
    """

    by_block: np.ndarray
    default: float
    by_epoch: np.ndarray | None = None  # [epoch, block]; replaces `by_block` if ids rotate

    @classmethod
    def make_uniform(cls, block_count: int) -> Self:
        """Create weights of 1, for a study without a census.

        Args:
            block_count: Number of blocks.
        """
        return cls(np.ones(block_count), 1.0)

    @classmethod
    def from_census(cls, residents: np.ndarray, users: np.ndarray, adjacency: np.ndarray) -> Self:
        """Estimate residents per user by block, shrunk towards the neighbourhood's ratio and scaled to the census
        total.

        The prior is `PRIOR_USER_COUNT` pseudo-users at the ratio of the block and its neighbours. A block with many
        users keeps its own ratio, and one with few is close to the neighbourhood's.

        Args:
            residents: [block]; NaN where the census has no value.
            users: [block], from `count_users_by_home`.
            adjacency: [pair, 2], indices of adjacent blocks.
        """
        in_census = np.isfinite(residents)
        residents = np.where(in_census, residents, 0.0)
        users = np.where(in_census, users, 0.0)
        if not users[residents > 0].any():
            raise InputError("No user has a home in a zone with residents, so users cannot be weighted to this census.")

        if residents.sum() < users.sum() / 2:
            raise InputError(
                f"The census has {residents.sum():,.0f} residents where {users.sum():,.0f} users live. Give numbers of "
                "people, not thousands or shares."
            )

        overall_ratio = residents.sum() / users.sum()
        local_ratio = (_sum_neighborhoods(residents, adjacency) + PRIOR_USER_COUNT * overall_ratio) / (
            _sum_neighborhoods(users, adjacency) + PRIOR_USER_COUNT
        )
        weights = (residents + PRIOR_USER_COUNT * local_ratio) / (users + PRIOR_USER_COUNT)
        weights *= residents.sum() / (weights @ users)
        return cls(np.where(in_census, weights, overall_ratio), float(overall_ratio))

    def calibrate_epochs(self, residents: np.ndarray, users: np.ndarray, adjacency: np.ndarray) -> Self:
        """Weight the ids of each epoch to the census separately, as their number varies with the use of phones.

        Args:
            residents: [block]; NaN where the census has no value.
            users: [epoch, block], resident ids.
            adjacency: [pair, 2], indices of adjacent blocks.
        """
        by_epoch = [
            self.from_census(residents, counts, adjacency).by_block if counts[residents > 0].any() else self.by_block
            for counts in users
        ]
        return replace(self, by_epoch=np.array(by_epoch))

    def get_user_weights(self, homes: np.ndarray, epoch: np.ndarray) -> np.ndarray:
        """Return the weight of each draw's home block, so that the night-time population sums to the census total.

        Args:
            homes: [user, draw], home block indices or `NO_INDEX`.
            epoch: [user], the id's epoch.
        """
        if self.by_epoch is None:
            return np.where(homes == NO_INDEX, self.default, self.by_block[homes])
        rows = epoch.clip(0, len(self.by_epoch) - 1)
        return np.where(homes == NO_INDEX, self.default, self.by_epoch[rows[:, None], homes])


def _sum_neighborhoods(values: np.ndarray, adjacency: np.ndarray) -> np.ndarray:
    left, right = adjacency.T
    return values + np.bincount(left, values[right], len(values)) + np.bincount(right, values[left], len(values))

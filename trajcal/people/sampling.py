"""Deterministic sampling of the uncertain positions and departure times in users' diaries.

Each place is sampled at `DRAW_COUNT` points of its uncertainty disc, and each trip at `DRAW_COUNT` times of its
departure window. Draw j of all of a user's places and trips is one possible diary, and a count is the mean over those
diaries. The draws are stratified and seeded by the data alone, so counts are reproducible and independent of the
sharding.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from trajcal.base.hashing import hash_splitmix64
from trajcal.base.kernels import kernel
from trajcal.base.tracks import Tracks
from trajcal.people.period import DONOR_COUNT
from trajcal.people.period import NO_INDEX as NO_INDEX
from trajcal.people.presence import Presence, mask_covered_intervals

DRAW_COUNT = 16
BlockLocator = Callable[[np.ndarray, np.ndarray], np.ndarray]  # maps x and y in metres to block indices
_RADIUS_COVERAGE = 0.8  # probability that the true position is within `radius_m`
_GOLDEN_ANGLE = np.pi * (3 - np.sqrt(5))
_PERMUTATIONS = np.random.default_rng(0).permuted(np.tile(np.arange(DRAW_COUNT), (1024, 1)), axis=1)
_WAYPOINT_COUNT = 6
_MAX_TIME = np.iinfo(np.int64).max


def sample_stratified_quantiles(seeds: np.ndarray) -> np.ndarray:
    """Return [row, draw]: the midpoints of `DRAW_COUNT` equal strata of [0, 1], permuted for each row.

    Args:
        seeds: [row], integers that select the permutation.
    """
    return (_PERMUTATIONS[hash_splitmix64(seeds) % len(_PERMUTATIONS)] + 0.5) / DRAW_COUNT


def sample_blocks(x: np.ndarray, y: np.ndarray, radius_m: np.ndarray, locate: BlockLocator) -> np.ndarray:
    """Sample the blocks of uncertain positions from an isotropic Gaussian. Equal positions get equal draws.

    Args:
        x: [position], projected easting in metres; NaN if unknown.
        y: [position], projected northing in metres.
        radius_m: [position], radius that contains the true position with 80% probability.
        locate: Maps projected coordinates to block indices.

    Returns:
        [position, draw], block indices; `NO_INDEX` for an unknown position.
    """
    blocks = np.full((len(x), DRAW_COUNT), NO_INDEX, np.int32)
    finite_rows = np.flatnonzero(np.isfinite(x))
    x_bits = x[finite_rows].astype(np.float32).view(np.int32).astype(np.int64)
    y_bits = y[finite_rows].astype(np.float32).view(np.uint32)
    seeds, first_index, unique_index = np.unique(x_bits << 32 | y_bits, return_index=True, return_inverse=True)
    rows = finite_rows[first_index]

    offsets = _UNIT_OFFSETS[_PERMUTATIONS[hash_splitmix64(seeds) % len(_PERMUTATIONS)]]
    rotation = np.exp(2j * np.pi * hash_splitmix64(seeds + 1) / 2**32)
    points = (x[rows] + 1j * y[rows])[:, None] + offsets * (rotation * np.nan_to_num(radius_m[rows]))[:, None]
    blocks[finite_rows] = locate(points.real.ravel(), points.imag.ravel()).reshape(-1, DRAW_COUNT)[unique_index]
    return blocks


def _make_golden_spiral() -> np.ndarray:
    """Return equally probable points of an isotropic Gaussian with `radius_m` 1, as complex numbers."""
    quantiles = (np.arange(DRAW_COUNT) + 0.5) / DRAW_COUNT
    distance = np.sqrt(np.log1p(-quantiles) / np.log1p(-_RADIUS_COVERAGE))
    return distance * np.exp(1j * _GOLDEN_ANGLE * np.arange(DRAW_COUNT))


_UNIT_OFFSETS = _make_golden_spiral()


@dataclass(frozen=True)
class SampledDiaries:
    """Stays and the trips between consecutive stays, with their draws. Per-user arrays follow `stays.users`."""

    stays: Tracks
    trips: Tracks
    stay_blocks: np.ndarray  # [stay, draw]
    departures: np.ndarray  # [trip, draw]
    route_blocks: np.ndarray  # [trip, waypoint], evenly spaced along the route
    expansion_factors: np.ndarray  # [trip], trips represented by each observed trip
    homes: np.ndarray  # [user, draw]
    workplaces: np.ndarray  # [user, draw]
    segments: np.ndarray  # [user], indices into `SEGMENTS`
    nights: np.ndarray  # [user], nights spent in the area
    presence: Presence
    weights: np.ndarray  # [user, draw], people represented by the user

    @property
    def origin_stay(self) -> np.ndarray:
        return find_origin_stays(self.stays)

    def map_to_zones(self, zone_of_block: np.ndarray) -> Self:
        """Return a copy whose stays, routes and homes hold zone indices instead of block indices.

        Args:
            zone_of_block: [block], zone indices.
        """
        zone = np.append(zone_of_block, NO_INDEX).astype(np.int32)
        return replace(
            self, stay_blocks=zone[self.stay_blocks], route_blocks=zone[self.route_blocks], homes=zone[self.homes]
        )

    def locate_users(self, instants: np.ndarray, users: slice) -> np.ndarray:
        """Locate users at given instants. In an imputed hour, each draw is the user's position on a donor day.

        Args:
            instants: [instant], ascending UTC times in microseconds, in hours that have counts.
            users: Range of users, in the order of `stays.users`.

        Returns:
            [user, instant, draw], block indices; `NO_INDEX` while the user is absent or outside the covered area.
        """
        period = self.presence.period
        rows = np.arange(len(self.segments))[users]
        blocks = self._locate_in_diaries(instants, rows)
        hour = period.get_hour_index(instants)
        is_imputed = self.presence.is_imputed[users][:, hour]
        for day in np.unique(period.day_of_hour[hour[is_imputed.any(axis=0)]]):
            columns = np.flatnonzero((period.day_of_hour[hour] == day) & is_imputed.any(axis=0))
            imputed_rows = np.flatnonzero(is_imputed[:, columns].any(axis=1))
            row, column = np.nonzero(is_imputed[np.ix_(imputed_rows, columns)])
            for donor, shift in enumerate(period.donor_shifts[day]):
                donor_blocks = self._locate_in_diaries(instants[columns] + shift, rows[imputed_rows])
                draws = slice(donor, None, DONOR_COUNT)
                blocks[imputed_rows[row], columns[column], draws] = donor_blocks[row, column, draws]
        return blocks

    def _locate_in_diaries(self, instants: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return [row, instant, draw]. In a gap, a user is at the nearer stay, or at home if the gap is long."""
        presence = self.presence
        blocks = _locate_users(self.stays.offsets, rows, self.stay_blocks, *self._transitions, instants)
        users, ends = presence.users[rows], instants + 1
        has_home = self.homes[rows, :1] != NO_INDEX
        row, column = np.nonzero(mask_covered_intervals(presence.long_gaps, users, instants, ends) & has_home)
        blocks[row, column] = self.homes[rows[row]]
        is_absent = presence.multiplier[np.ix_(rows, presence.period.get_hour_index(instants))] == 0
        blocks[is_absent | mask_covered_intervals(presence.outside_gaps, users, instants, ends)] = NO_INDEX
        return blocks

    @cached_property
    def _transitions(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The departures, durations and routes between consecutive stays. A gap is a jump at its middle."""
        following = np.flatnonzero(self.stays["user"][:-1] == self.stays["user"][1:]) + 1
        is_trip = self.stays["trip"][following]
        middles = (self.stays["end"][following - 1] + self.stays["time"][following]) // 2
        departures = np.repeat(middles[:, None], self.departures.shape[1], axis=1)
        durations = np.zeros(len(following), np.int64)
        route_blocks = np.zeros((len(following), self.route_blocks.shape[1]), self.route_blocks.dtype)
        departures[is_trip], route_blocks[is_trip] = self.departures, self.route_blocks
        durations[is_trip] = self.trips["end"] - self.trips["time"]
        return departures, durations, route_blocks


def find_origin_stays(stays: Tracks) -> np.ndarray:
    """Return the row of each trip's origin stay. Its destination is the next row.

    Args:
        stays: Stays sorted by user and time.
    """
    return np.flatnonzero(stays["trip"]) - 1


def sample_route_blocks(trips: Tracks, locate: BlockLocator) -> np.ndarray:
    """Return [trip, waypoint]: the blocks at evenly spaced points from each trip's origin to its destination.

    Args:
        trips: Trips with projected origin and destination coordinates, in metres.
        locate: Maps projected coordinates to block indices.
    """
    fractions = (np.arange(_WAYPOINT_COUNT) + 0.5) / _WAYPOINT_COUNT
    x = np.outer(trips["origin_x"], 1 - fractions) + np.outer(trips["destination_x"], fractions)
    y = np.outer(trips["origin_y"], 1 - fractions) + np.outer(trips["destination_y"], fractions)
    return locate(x.ravel(), y.ravel()).reshape(x.shape).astype(np.int32)


@kernel
def _locate_users(
    offsets: np.ndarray,
    users: np.ndarray,
    stay_blocks: np.ndarray,
    departures: np.ndarray,
    durations: np.ndarray,
    route_blocks: np.ndarray,
    instants: np.ndarray,
) -> np.ndarray:
    draw_count = stay_blocks.shape[1]
    blocks = np.empty((len(users), len(instants), draw_count), np.int64)
    stay = np.empty(draw_count, np.int64)
    for row, user in enumerate(users):
        last_stay = offsets[user + 1] - 1
        first_stay = offsets[user]
        while (
            first_stay < last_stay and departures[first_stay - user].max() + durations[first_stay - user] <= instants[0]
        ):
            first_stay += 1
        stay[:] = first_stay
        next_departure = instants[0]  # the earliest of all draws; no location changes before it
        for column, instant in enumerate(instants):
            if instant < next_departure:
                for draw in range(draw_count):
                    blocks[row, column, draw] = blocks[row, column - 1, draw]
                continue
            next_departure = _MAX_TIME
            for draw in range(draw_count):
                trip = stay[draw] - user  # each preceding user has one trip fewer than stays
                while stay[draw] < last_stay and departures[trip, draw] + durations[trip] <= instant:
                    stay[draw] += 1
                    trip += 1
                departure = departures[trip, draw] if stay[draw] < last_stay else _MAX_TIME
                next_departure = min(next_departure, departure)
                if departure < instant:
                    waypoint = (instant - departure) * route_blocks.shape[1] // durations[trip]
                    blocks[row, column, draw] = route_blocks[trip, waypoint]
                else:
                    blocks[row, column, draw] = stay_blocks[stay[draw], draw]
    return blocks

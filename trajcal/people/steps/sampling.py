"""Sampling of a study's stored diaries, one shard at a time."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from trajcal.base.tracks import Tracks
from trajcal.blocks.steps import BlocksSummary
from trajcal.incidents.schedule import IncidentSchedule
from trajcal.incidents.steps.reading import load_incident_schedule
from trajcal.mobility.codes import COMMUTER
from trajcal.mobility.departures import compute_departure_quantiles
from trajcal.mobility.steps import DiariesSummary
from trajcal.mobility.steps.diaries import load_diary_model
from trajcal.mobility.steps.slots import load_block_lookup
from trajcal.people.period import StudyPeriod
from trajcal.people.presence import Presence
from trajcal.people.sampling import (
    DRAW_COUNT,
    NO_INDEX,
    SampledDiaries,
    find_origin_stays,
    sample_blocks,
    sample_route_blocks,
    sample_stratified_quantiles,
)
from trajcal.people.settings import Grouping
from trajcal.people.steps import PeopleSummary
from trajcal.people.steps.zoning import build_zoning
from trajcal.people.tables import TableBins
from trajcal.people.unobserved_trips import UnobservedTripModel
from trajcal.people.weights import ExpansionWeights, find_home_stays
from trajcal.study import Artifact
from trajcal.study.shards import get_shard_name
from trajcal.study.tables import read_tracks


def read_without_machines(diaries: Artifact[DiariesSummary], table_name: str, shard: int) -> Tracks:
    """Read one shard of a diaries table, excluding users classified as machines.

    Args:
        diaries: Diaries artifact.
        table_name: `stays`, `trips`, `gaps` or `users`.
        shard: Shard index.
    """
    rows = diaries.read_tracks(table_name, shard)
    return rows.take(~rows["machine"])


def sample_place_blocks(blocks: Artifact[BlocksSummary], rows: Tracks, prefix: str, site_column: str) -> np.ndarray:
    """Return [row, draw]: sampled block indices of the places in `rows`.

    Args:
        blocks: The study's blocks.
        rows: Stays or users.
        prefix: Prefix of the columns `x`, `y` and `radius_m`.
        site_column: Column that holds the block index in a study of visits.
    """
    if blocks.summary["source"] == "places":
        return np.repeat(rows[site_column].astype(np.int32)[:, None], DRAW_COUNT, axis=1)
    x, y, radius_m = (rows[prefix + name] for name in ("x", "y", "radius_m"))
    return sample_blocks(x, y, radius_m, load_block_lookup(blocks))


def sample_home_blocks(
    blocks: Artifact[BlocksSummary], stays: Tracks, users: Tracks, period: StudyPeriod
) -> np.ndarray:
    """Return [user, draw]: sampled home block indices; `NO_INDEX` for users who are not residents.

    Args:
        blocks: The study's blocks.
        stays: Stays of one shard.
        users: Users of the same shard.
        period: Days that the counts cover.
    """
    is_long_term = (users["days"] > len(period.days) / 2) | (period.incidents.id_period_days > 0)
    rows = find_home_stays(stays, users["segment"], is_long_term)
    return np.where(rows[:, None] < 0, NO_INDEX, sample_place_blocks(blocks, stays.take(rows), "", "site"))


def get_user_epochs(stays: Tracks, period: StudyPeriod) -> np.ndarray:
    """Return [user]: the epoch in which each id is in use.

    Args:
        stays: Stays of one shard.
        period: Period that numbers the epochs.
    """
    return period.get_epochs((stays["first_seen"][stays.offsets[:-1]] + stays["last_seen"][stays.offsets[1:] - 1]) // 2)


def mask_regular_users(users: Tracks, homes: np.ndarray) -> np.ndarray:
    """Return [user]: whether the user is a resident or a commuter.

    Args:
        users: Users of one shard.
        homes: Output of `sample_home_blocks`.
    """
    return (homes[:, 0] != NO_INDEX) | (users["segment"] == COMMUTER)


def load_period(people: Artifact[PeopleSummary]) -> StudyPeriod:
    """Load the days that were counted, with the incidents that the counts are corrected for.

    Args:
        people: Artifact of the people step.
    """
    has_incidents = people.parents.get("incidents")  # not in revision 1
    incidents = load_incident_schedule(people.load_parent("incidents")) if has_incidents else IncidentSchedule()
    return StudyPeriod(people.read_table("days")["day"].to_numpy(), people.metadata["timezone"], incidents)


@dataclass(frozen=True)
class DiarySampler:
    """Samples shards of diaries. `directory` holds the people step's tables that are stored by shard."""

    diaries: Artifact[DiariesSummary]
    blocks: Artifact[BlocksSummary]
    period: StudyPeriod
    weights: ExpansionWeights
    trip_model: UnobservedTripModel
    directory: Path

    @classmethod
    def from_artifact(cls, people: Artifact[PeopleSummary]) -> Self:
        """Restore the sampler that a people artifact was counted with.

        Args:
            people: Artifact of the people step.
        """
        weights = people.read_table("weights")["weight"].to_numpy()
        by_block, default_weight = weights[:-1], weights[-1]
        by_epoch = None
        if people.has_table("epoch_weights"):
            by_epoch = people.read_table("epoch_weights")["weight"].to_numpy().reshape(-1, len(by_block))
        return cls(
            people.load_parent("diaries"),
            people.load_parent("blocks"),
            load_period(people),
            ExpansionWeights(by_block, default_weight, by_epoch),
            UnobservedTripModel(people.summary["half_heard"], people.summary["length_factors"]),
            people.directory,
        )

    def make_bins(self, grouping: Grouping) -> TableBins:
        """Create the bins of a table.

        Args:
            grouping: Time spans, purposes and zones of its rows.
        """
        zones = build_zoning(self.blocks, grouping.districts)
        return TableBins(self.period, grouping.by, zones.zone_of_block, zones.ids, grouping.purpose, grouping.segment)

    def sample_shard(self, shard: int) -> SampledDiaries:
        """Sample the positions and departure times of one shard's users, excluding machines.

        Args:
            shard: Shard index.
        """
        stays, trips, users, gaps = (
            read_without_machines(self.diaries, table, shard) for table in ("stays", "trips", "users", "gaps")
        )
        stay_blocks = sample_place_blocks(self.blocks, stays, "", "site")
        homes = sample_home_blocks(self.blocks, stays, users, self.period)
        quantiles = sample_stratified_quantiles(trips["earliest"] + trips["user"])
        coverage = self._read_shard("users", shard)["heard_share"][stays.user_index[find_origin_stays(stays)]]
        coverage = coverage * (1 - np.append(self.period.thinned_share, 0)[self.period.get_hour_index(trips["time"])])
        absences = self._read_shard("absences", shard)
        present = np.ones((len(users), len(self.period.days)), bool)
        present[users["user"].searchsorted(absences["user"]), absences["day"]] = False
        affected = Tracks({"user": np.empty(0, np.int32), "incident": np.empty(0, np.int32)})
        if len(self.period.incidents):
            affected = self._read_shard("affected", shard)
        epoch = get_user_epochs(stays, self.period)
        is_regular = mask_regular_users(users, homes)
        return SampledDiaries(
            stays=stays,
            trips=trips,
            stay_blocks=stay_blocks,
            departures=compute_departure_quantiles(
                trips, load_diary_model(self.diaries).departures, self.period.timezone, quantiles
            ),
            route_blocks=self._sample_routes(stays, trips, stay_blocks),
            expansion_factors=self.trip_model.expand_trips(trips, coverage),
            homes=homes,
            workplaces=sample_place_blocks(self.blocks, users, "work_", "work"),
            segments=users["segment"],
            nights=users["nights"],
            presence=Presence.from_days(self.period, users["user"], present, epoch, is_regular, gaps, affected),
            weights=self.weights.get_user_weights(homes, epoch),
        )

    def _sample_routes(self, stays: Tracks, trips: Tracks, stay_blocks: np.ndarray) -> np.ndarray:
        """Return [trip, waypoint] blocks. In a study of visits, each half of a trip is assigned to its nearer end."""
        if self.blocks.summary["source"] != "places":
            return sample_route_blocks(trips, load_block_lookup(self.blocks))
        origin = find_origin_stays(stays)
        return np.column_stack([stay_blocks[origin, 0], stay_blocks[origin + 1, 0]])

    def _read_shard(self, table_name: str, shard: int) -> Tracks:
        return read_tracks(self.directory / f"{get_shard_name(table_name, shard)}.parquet")

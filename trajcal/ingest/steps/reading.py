"""Read access to a study's towers, blocks and accepted records."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from trajcal.base.clock import DAY_US, to_utc
from trajcal.base.projection import Projection
from trajcal.base.tracks import Tracks, iter_user_batches
from trajcal.ingest.merge import AcceptanceRules, SourceCodeMap, merge_sources
from trajcal.ingest.steps import RecordsSummary, SourceSummary, TowersSummary
from trajcal.ingest.towers import TowerMatcher
from trajcal.study import Artifact


def list_sources(records: Artifact[RecordsSummary] | None) -> list[Artifact[SourceSummary]]:
    """Return the source artifacts of the records, in import order.

    Args:
        records: Records artifact. None returns an empty list.
    """
    return [records.load_parent(role) for role in records.parents if role.startswith("source")] if records else []


def get_projection(towers: Artifact[TowersSummary]) -> Projection:
    """Return the study's metric projection.

    Args:
        towers: Towers artifact.
    """
    return Projection(towers.summary["crs"])


def read_site_positions(towers: Artifact[TowersSummary]) -> tuple[np.ndarray, np.ndarray]:
    """Return the projected (x, y) of each site, in metres.

    Args:
        towers: Towers artifact.
    """
    sites = towers.read_table("sites", ["x", "y"])
    return sites["x"].to_numpy(), sites["y"].to_numpy()


@dataclass(frozen=True)
class RecordReader:
    """Reader of the accepted records of a range of users, merged over all sources."""

    sources: list[tuple[Artifact[SourceSummary], SourceCodeMap]]
    site: np.ndarray
    rules: AcceptanceRules
    events: list[str]
    bounds: list[int]

    @classmethod
    def from_sources(
        cls,
        sources: list[Artifact[SourceSummary]],
        towers: Artifact[TowersSummary],
        bounds: list[int],
        outlier_dates: list[str],
        zone: str,
    ) -> Self:
        """Create a reader before the records artifact exists.

        Args:
            sources: Source artifacts in import order.
            towers: Towers artifact.
            bounds: First user number of each shard, followed by the user count.
            outlier_dates: ISO dates whose rows are rejected.
            zone: Time zone of those dates.
        """
        table = towers.read_frame("towers")
        events = sorted({event for source in sources for event in source.summary["events"]})
        matcher = TowerMatcher(table, visits=towers.summary["visits"])
        mapped_sources = []
        for source in sources:
            first_row, row_count = matcher.match_keys(source.read_frame("keys"))
            event_codes = np.array([events.index(event) for event in source.summary["events"]], np.int16)
            mapped_sources.append((source, SourceCodeMap(first_row, row_count, event_codes)))
        midnights = np.array(outlier_dates, "M8[us]").astype(np.int64)
        outlier_day_bounds, _ = to_utc(np.column_stack([midnights, midnights + DAY_US]).ravel(), zone)
        blank_event = events.index("") if "" in events else -1
        rules = AcceptanceRules(
            table["valid_from"].to_numpy(), table["valid_to"].to_numpy(), outlier_day_bounds, blank_event
        )
        return cls(mapped_sources, table["site"].to_numpy(), rules, events, bounds)

    @classmethod
    def from_records(cls, records: Artifact[RecordsSummary]) -> Self:
        """Create a reader for a records artifact.

        Args:
            records: Records artifact.
        """
        outlier_dates = records.summary.get("far_off_dates", [])
        zone = records.metadata["timezone"]
        return cls.from_sources(
            list_sources(records), records.load_parent("towers"), records.shard_bounds, outlier_dates, zone
        )

    def find_referenced_towers(self) -> np.ndarray:
        """Return the first row in the tower table of each tower that a source refers to."""
        return np.unique(
            np.concatenate([codes.first_tower_row[codes.tower_row_count > 0] for _, codes in self.sources])
        )

    def iter_batches(self, first_user: int, stop_user: int, since: str = "") -> Iterator[tuple[Tracks, pa.Table]]:
        """Yield the records (user, time, tower, event, site) and the rejects, in batches of complete users.

        Args:
            first_user: First user number.
            stop_user: User number after the last.
            since: First local date to read, in ISO format. Empty reads all days.
        """
        stored = [source.read_user_tracks("records", first_user, stop_user, since) for source, _ in self.sources]
        codes = [codes for _, codes in self.sources]
        for source_batches in iter_user_batches(stored):
            tracks, rejects = merge_sources(list(zip(source_batches, codes, strict=True)), self.rules)
            yield tracks.assign(site=self.site[tracks["tower"]]), rejects

    def iter_shard_batches(self, shard: int) -> Iterator[Tracks]:
        """Yield a shard's records in batches of complete users.

        Args:
            shard: Index of the shard.
        """
        return (tracks for tracks, _ in self.iter_batches(self.bounds[shard], self.bounds[shard + 1]))

    def read_users(self, first_user: int, stop_user: int, since: str = "") -> Tracks:
        """Return the records of a range of users.

        Args:
            first_user: First user number.
            stop_user: User number after the last.
            since: First local date to read, in ISO format. Empty reads all days.
        """
        return Tracks.concatenate_parts([tracks for tracks, _ in self.iter_batches(first_user, stop_user, since)])

    def read_shard(self, shard: int, since: str = "") -> Tracks:
        """Return the records of a shard.

        Args:
            shard: Index of the shard.
            since: First local date to read, in ISO format. Empty reads all days.
        """
        return self.read_users(self.bounds[shard], self.bounds[shard + 1], since)


def sample_records(records: Artifact[RecordsSummary], size: int) -> Tracks:
    """Return all records of the lowest-numbered users, who are a hash-ordered sample, independent of sharding.

    Args:
        records: Records artifact.
        size: Approximate number of records.
    """
    activity = records.read_table("activity", ["user", "records"])
    last_index = min(int(np.cumsum(activity["records"].to_numpy()).searchsorted(size)), len(activity) - 1)
    return RecordReader.from_records(records).read_users(0, activity["user"][last_index].as_py() + 1)


def read_site_blocks(blocks: Artifact[Any]) -> np.ndarray:
    """Return the block index of each site.

    Args:
        blocks: Blocks artifact.
    """
    return blocks.read_table("sites")["block"].to_numpy()


def read_block_ids(blocks: Artifact[Any]) -> np.ndarray:
    """Return the id of each block.

    Args:
        blocks: Blocks artifact.
    """
    return blocks.read_table("blocks", ["block_id"])["block_id"].to_numpy()


def read_block_positions(blocks: Artifact[Any]) -> np.ndarray:
    """Return each block's centre (x, y) in metres, shape (n, 2). NaN for a place without coordinates.

    Args:
        blocks: Blocks artifact.
    """
    centers = blocks.read_table("blocks", ["lon", "lat"])
    return np.column_stack(
        get_projection(blocks.load_parent("towers")).to_meters(*(column.to_numpy() for column in centers))
    )

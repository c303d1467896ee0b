"""The zones of a study's counts: its blocks, or districts of them."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd

from trajcal.base.hashing import hash_splitmix64
from trajcal.base.projection import Projection
from trajcal.blocks.steps import BlocksSummary
from trajcal.people.districts import cluster_blocks, make_district_ids
from trajcal.study import Artifact


@dataclass(frozen=True)
class Zoning:
    """An assignment of blocks to zones, with each zone's id and centre in degrees."""

    zone_of_block: np.ndarray  # [block], zone indices
    ids: np.ndarray
    lon: np.ndarray
    lat: np.ndarray
    keys: np.ndarray  # [zone], a hash that changes with the zone's shape

    def get_centers(self) -> pd.DataFrame:
        """Return `lon` and `lat`, indexed by zone id."""
        return pd.DataFrame({"lon": self.lon, "lat": self.lat}, pd.Index(self.ids, name="zone"))

    def get_zone_indices(self, ids: pd.Series) -> np.ndarray:
        """Return the zone index of each id, or -1.

        Args:
            ids: Zone ids.
        """
        return pd.Index(self.ids).get_indexer(ids)


@lru_cache(maxsize=16)
def build_zoning(blocks: Artifact[BlocksSummary], districts: int | None) -> Zoning:
    """Build a zoning of blocks; the result is cached.

    Args:
        blocks: The study's blocks.
        districts: Number of districts. With None, or at least the block count, each block is a zone.
    """
    table = blocks.read_frame("blocks", ["block_id", "area_km2", "lon", "lat"])
    keys = hash_splitmix64(np.round(table["area_km2"].to_numpy() * 1e6))
    lon = table["lon"].to_numpy()
    lat = table["lat"].to_numpy()
    if districts is None or districts >= len(table):
        return Zoning(np.arange(len(table)), table["block_id"].to_numpy(), lon, lat, keys)

    projection = Projection.from_points(lon, lat)
    x, y = projection.to_meters(lon, lat)
    district = cluster_blocks(x, y, districts)
    member_counts = np.bincount(district)
    centers = projection.to_degrees(np.bincount(district, x) / member_counts, np.bincount(district, y) / member_counts)
    return Zoning(district, make_district_ids(districts), *centers, hash_splitmix64(np.bincount(district, keys)))

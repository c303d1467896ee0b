"""Model of the radio network, fitted once on a sample of users and then applied to any records.

The fit estimates missing azimuths and coverage sizes from handovers, and the frequencies of swaps between sites. A
handover is a pair of consecutive records with different towers, so close in time that the phone has barely moved.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from trajcal.base.clock import MINUTE_US
from trajcal.base.tracks import Tracks
from trajcal.cleaning.arrays import ensure_writable
from trajcal.cleaning.coverage import TowerCoverage, build_coverage, scale_coverage
from trajcal.cleaning.hmm import STAYING, decode_sites
from trajcal.cleaning.hmm_parameters import SwapModel, build_swap_model, compute_site_geometry
from trajcal.cleaning.settings import CleanSettings

FIT_SAMPLE_SIZE = 2_000_000  # records; sufficient for all parameters that are shared between users
ANTENNA_COLUMNS = ["azimuth", "beam_width", "range_m"]

_HANDOVER_GAP = 5 * MINUTE_US
_AZIMUTH_HANDOVER_GAP = 60 * MINUTE_US  # a longer gap still shows the direction, provided that the sites are neighbours
_MAX_NEIGHBOR_SPACINGS = 2.5
_ISOTROPIC_PRIOR_USERS = 1.0  # pseudo-count that shrinks a mean direction towards zero
_MIN_RESULTANT_LENGTH = 0.3  # of the mean unit vector, for a tower to count as directional
_ESTIMATED_BEAM_WIDTH_DEG = 80.0  # wider than a real beam, to allow for the error of the estimated azimuth
# The coverage model treats a sector's azimuth as exact or, if none was estimated, the sector as omnidirectional.
_ESTIMATED_RADIUS_SCALE, _UNDIRECTED_RADIUS_SCALE = 1.1, 1.25
_EXPECTED_SEPARATION_SIGMAS = 1.6  # between the centroids of a handover's towers, if the coverage model is accurate
_SCALE_PRIOR_USERS = 10.0  # pseudo-count that shrinks a tower's variance scale towards the network mean
_SWAP_SATURATION_RECORDS = 30  # a user's swaps at one site have a total weight of n / (n + this)


def find_handovers(tracks: Tracks, max_gap: int) -> pd.DataFrame:
    """Find the pairs of towers that served one phone in consecutive records.

    Args:
        tracks: Records with the columns user, time and tower.
        max_gap: Maximum time between the two records, in microseconds.

    Returns:
        The columns tower and other, with each pair in both orders and once per user.
    """
    tower = tracks["tower"].astype(np.int64)
    is_handover = (np.diff(tracks["user"]) == 0) & (np.diff(tower) != 0) & (np.diff(tracks["time"]) <= max_gap)
    rows = np.flatnonzero(is_handover)
    low = np.minimum(tower[rows], tower[rows + 1])
    high = np.maximum(tower[rows], tower[rows + 1])
    pairs = pd.DataFrame({"user": tracks["user"][rows], "low": low, "high": high}).drop_duplicates()
    return pd.DataFrame(
        {"tower": np.append(pairs["low"], pairs["high"]), "other": np.append(pairs["high"], pairs["low"])}
    )


def estimate_azimuths(tracks: Tracks, towers: pd.DataFrame, sites: pd.DataFrame) -> pd.DataFrame:
    """Estimate missing azimuths as the mean direction of each tower's handovers.

    Only sites with several towers and no azimuth at all are considered.

    Args:
        tracks: Records with the columns user, time and tower.
        towers: One row per tower, with site, azimuth and beam_width.
        sites: One row per site, with x, y and spacing in metres.

    Returns:
        `towers`, with azimuth and beam_width set where the handovers have a dominant direction.
    """
    site = towers["site"].to_numpy()
    is_missing = _mark_missing_azimuths(towers)
    if not is_missing.any():
        return towers
    handovers = find_handovers(tracks, _AZIMUTH_HANDOVER_GAP)
    tower = handovers["tower"].to_numpy()
    position = (sites["x"] + 1j * sites["y"]).to_numpy()[site]
    displacement = position[handovers["other"]] - position[tower]
    is_neighbor = (displacement != 0) & (
        np.abs(displacement) < _MAX_NEIGHBOR_SPACINGS * sites["spacing"].to_numpy()[site[tower]]
    )
    tower = tower[is_neighbor]
    direction = displacement[is_neighbor] / np.abs(displacement[is_neighbor])
    # Subtract the site mean: all towers of a site hand over more often towards the side with more neighbours.
    direction = direction - _compute_group_means(site[tower], direction, len(sites))[site[tower]]
    mean_direction = _compute_group_means(tower, direction, len(towers))
    is_estimated = is_missing & (np.abs(mean_direction) >= _MIN_RESULTANT_LENGTH)
    return towers.assign(
        azimuth=towers["azimuth"].mask(is_estimated, (90 - np.angle(mean_direction, deg=True)) % 360),
        beam_width=towers["beam_width"].mask(is_estimated, _ESTIMATED_BEAM_WIDTH_DEG),
    )


def _mark_missing_azimuths(towers: pd.DataFrame) -> np.ndarray:
    """Mask the towers of the sites that have several towers and no azimuth."""
    site_azimuths = towers.groupby("site")["azimuth"]
    is_sector = site_azimuths.transform("size").gt(1) & towers["beam_width"].ne(360)
    return (is_sector & site_azimuths.transform("count").eq(0)).to_numpy()


def _compute_group_means(group: np.ndarray, direction: np.ndarray, group_count: int) -> np.ndarray:
    total = np.bincount(group, direction.real, group_count) + 1j * np.bincount(group, direction.imag, group_count)
    return total / (np.bincount(group, minlength=group_count) + _ISOTROPIC_PRIOR_USERS)


def estimate_variance_scales(tracks: Tracks, coverage: TowerCoverage) -> np.ndarray:
    """Estimate by what factor each tower's coverage variance exceeds the geometric model, from handover distances.

    Args:
        tracks: Records with the columns user, time and tower.
        coverage: Unscaled coverage from `build_coverage`.

    Returns:
        Factors of at least 1, of shape (towers,).
    """
    handovers = find_handovers(tracks, _HANDOVER_GAP)
    tower = handovers["tower"].to_numpy()
    other = handovers["other"].to_numpy()
    distance = np.hypot(coverage.x[tower] - coverage.x[other], coverage.y[tower] - coverage.y[other])
    separation = distance / np.sqrt(coverage.variance[tower] + coverage.variance[other])
    log_ratio = np.log((separation / _EXPECTED_SEPARATION_SIGMAS).clip(0.5, 2))  # clipped for robustness to outliers
    network_mean = log_ratio.sum() / (len(log_ratio) + _SCALE_PRIOR_USERS)
    tower_count = len(coverage.x)
    log_scale = (np.bincount(tower, log_ratio, tower_count) + _SCALE_PRIOR_USERS * network_mean) / (
        np.bincount(tower, minlength=tower_count) + _SCALE_PRIOR_USERS
    )
    return np.exp(2 * log_scale.clip(0))


class NetworkTables(NamedTuple):
    """The stored form of a fitted network. `cells` has one row per tower."""

    sites: pd.DataFrame  # x, y, spacing, near
    cells: pd.DataFrame  # site, azimuth, beam_width, range_m, overreach, radius_scale
    swaps: pd.DataFrame  # site, other, weight


class RadioNetwork(NamedTuple):
    """A fitted network as arrays for the kernels."""

    swaps: SwapModel
    coverage: TowerCoverage
    radius_scale: np.ndarray  # [tower]: factor on the error radius of the positions that the tower is evidence for


def fit_network(sample: Tracks, towers: pd.DataFrame, site_x: np.ndarray, site_y: np.ndarray) -> NetworkTables:
    """Fit the network model without labels.

    Args:
        sample: Records with the columns user, time, tower and site. If empty, the model follows from geometry alone.
        towers: One row per tower, with site and the `ANTENNA_COLUMNS` (NaN where unknown).
        site_x, site_y: Site coordinates in metres, each of shape (sites,).
    """
    sample = ensure_writable(sample)
    sites = compute_site_geometry(site_x, site_y)
    is_missing = _mark_missing_azimuths(towers)
    towers = estimate_azimuths(sample, towers[["site", *ANTENNA_COLUMNS]], sites)
    conditions = [~is_missing, towers["azimuth"].notna()]
    towers = towers.assign(radius_scale=np.select(conditions, [1, _ESTIMATED_RADIUS_SCALE], _UNDIRECTED_RADIUS_SCALE))
    towers = towers.assign(overreach=estimate_variance_scales(sample, build_coverage(towers, sites)))
    return NetworkTables(sites, towers, estimate_swaps(sample, sites))


def build_network(tables: NetworkTables) -> RadioNetwork:
    """Build the kernels' arrays from a fitted network.

    Args:
        tables: Result of `fit_network`.
    """
    coverage = build_coverage(tables.cells, tables.sites)
    variance_scale = tables.cells["overreach"].to_numpy(float, copy=True)
    return RadioNetwork(
        build_swap_model(tables.sites, tables.swaps),
        scale_coverage(coverage, variance_scale),
        tables.cells["radius_scale"].to_numpy(np.float32),
    )


def estimate_swaps(tracks: Tracks, sites: pd.DataFrame) -> pd.DataFrame:
    """Count which sites are observed while a phone stays at another, by decoding with the distance prior alone.

    Args:
        tracks: Records with the columns user, time and site.
        sites: Result of `compute_site_geometry`.

    Returns:
        The columns site (of the stay), other (observed) and weight. Each user adds a weight of at most 1 per site.
    """
    max_gap = int(CleanSettings().max_gap_minutes * MINUTE_US)
    clean, state, _ = decode_sites(tracks.offsets, tracks["time"], tracks["site"], build_swap_model(sites), max_gap)
    rows = np.flatnonzero((clean != tracks["site"]) & (state == STAYING))
    user_site = tracks.user_index[rows] * len(sites) + clean[rows]
    _, user_site_index, outlier_counts = np.unique(user_site, return_inverse=True, return_counts=True)
    pairs, pair_index = np.unique(clean[rows].astype(np.int64) * len(sites) + tracks["site"][rows], return_inverse=True)
    weight = np.bincount(
        pair_index, 1 / (outlier_counts[user_site_index] + _SWAP_SATURATION_RECORDS), minlength=len(pairs)
    )
    return pd.DataFrame({"site": pairs // len(sites), "other": pairs % len(sites), "weight": weight})

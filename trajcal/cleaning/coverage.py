"""Radio coverage model: the probability that each tower serves a point, and its inverse, the position of a place.

A tower's signal falls by 35 dB per decade of distance, and by 12 dB × (angle / beam width)² off its azimuth. Because of
shadow fading, a tower that is 3.8 dB weaker is modelled as serving 1/e as often. A tower's *strength* is its signal on
that linear scale, and its serving probability at a point is its share of the total strength there.

Integrals use the same sample points around every site, scaled by the local site spacing, so the cost per site does not
depend on the site density.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from trajcal.base.kernels import inline_kernel, kernel

RADIUS_IN_SIGMAS = 1.794  # radius that holds 80% of an isotropic 2D Gaussian, in standard deviations
DEFAULT_BEAM_WIDTH_DEG = 65.0  # half-power beam width of a three-sector antenna

_ANTENNA_HEIGHT_M = 50.0
_BACK_LOBE_DB = 25.0  # maximum attenuation outside the main lobe
_OMNI_LOSS_DB = 3.0  # loss of an omnidirectional antenna relative to boresight
_LOSS_AT_RANGE_DB, _MAX_RANGE_LOSS_DB = 3.0, 30.0  # additional loss at a tower's `range_m`, and its maximum
_SHADOW_DB = 3.8  # with 35 dB per tenfold distance, this makes strength fall with the fourth power of distance
_COMPETING_SITE_COUNT = 16
_UNLISTED_TOWER_SPACINGS = 2.0  # assumed distance to a competing tower that the table does not list
_MIN_SPACING_M = 200.0  # denser sites still cover about this distance
_MAX_EVIDENCE_TOWERS = 4
_MAX_SERVING_PROBABILITY = 0.9  # caps an approximation that can otherwise exceed 1
_VARIANCE_INFLATION = 1.1  # factor on the variance of a place, for model misspecification
_MIN_RELATIVE_PROBABILITY = 0.004  # sample points below this fraction of the maximum are skipped

# Sample points on a golden-angle spiral, denser near the site. Lengths are in site spacings.
_POINT_COUNT, _PATTERN_RADIUS = 96, 2.4
_RANK = (np.arange(_POINT_COUNT) + 0.5) / _POINT_COUNT
_ANGLE = np.arange(_POINT_COUNT) * np.pi * (3 - np.sqrt(5))
_POINT_EAST = _PATTERN_RADIUS * _RANK**0.75 * np.sin(_ANGLE)
_POINT_NORTH = _PATTERN_RADIUS * _RANK**0.75 * np.cos(_ANGLE)
_POINT_AREA = 1.5 * np.pi * _PATTERN_RADIUS**2 * np.sqrt(_RANK) / _POINT_COUNT


class Antennas(NamedTuple):
    """Antenna parameters, as arrays with one entry per tower. Positions are in metres."""

    site: np.ndarray
    x: np.ndarray
    y: np.ndarray
    spacing: np.ndarray  # distance between sites in the neighbourhood
    east: np.ndarray  # unit vector of the azimuth; zero if omnidirectional
    north: np.ndarray
    angular_loss_db: np.ndarray  # dB per squared radian off the azimuth
    inverse_range_squared: np.ndarray  # zero if `range_m` is missing


class TowerCoverage(NamedTuple):
    """Coverage of all towers, evaluated at the sample points around each site. Lengths are in metres."""

    antennas: Antennas
    inverse_total_strength: np.ndarray  # [site, point]: reciprocal of the total strength
    phone_density: np.ndarray  # [site, point]: unnormalised
    x: np.ndarray  # [tower]: centroid of the served phones
    y: np.ndarray
    variance: np.ndarray  # [tower]: per-axis variance of the served phones' positions
    area: np.ndarray  # [tower]: served area in m²
    variance_scale: np.ndarray  # [tower]: factor learned from handovers, already applied to `variance` and `area`


def build_coverage(towers: pd.DataFrame, sites: pd.DataFrame) -> TowerCoverage:
    """Compute the centroid, variance and area of each tower's coverage from the network geometry.

    Args:
        towers: One row per tower, with site, azimuth and beam_width (degrees) and range_m. All but site may be NaN.
        sites: One row per site, with x, y and spacing in metres.
    """
    from scipy.spatial import KDTree  # slow to import

    antennas = build_antennas(towers, sites)
    points = sites[["x", "y"]].to_numpy()
    competitors = KDTree(points).query(points, np.arange(min(_COMPETING_SITE_COUNT, len(sites))) + 1)[1]
    towers_by_site = np.argsort(antennas.site, kind="stable")
    site_start = np.searchsorted(antennas.site[towers_by_site], np.arange(len(sites) + 1))
    inverse_total, density = _sample_sites(antennas, competitors, towers_by_site, site_start)
    x, y, variance, area = _summarize_towers(antennas, inverse_total, density)
    return TowerCoverage(antennas, inverse_total, density, x, y, variance, area, np.ones(len(towers)))


def scale_coverage(coverage: TowerCoverage, variance_scale: np.ndarray) -> TowerCoverage:
    """Enlarge the coverage of towers that serve more distant phones than the geometry predicts.

    Args:
        coverage: Unscaled coverage from `build_coverage`.
        variance_scale: Factor on each tower's variance and area, of shape (towers,).
    """
    return coverage._replace(
        variance=coverage.variance * variance_scale, area=coverage.area * variance_scale, variance_scale=variance_scale
    )


def build_antennas(towers: pd.DataFrame, sites: pd.DataFrame) -> Antennas:
    """Convert the tower table to the antenna arrays that the kernels read.

    Args:
        towers: One row per tower, with site, azimuth and beam_width (degrees) and range_m.
        sites: One row per site, with x, y and spacing in metres.
    """
    site = towers["site"].to_numpy(np.int32, copy=True)
    beam_width = towers["beam_width"].fillna(DEFAULT_BEAM_WIDTH_DEG).to_numpy(float).clip(10, 360)
    azimuth = np.radians(towers["azimuth"].to_numpy(float))
    is_directional = np.isfinite(azimuth) & (beam_width < 360)
    return Antennas(
        site=site,
        x=sites["x"].to_numpy(float)[site],
        y=sites["y"].to_numpy(float)[site],
        spacing=sites["spacing"].to_numpy(float).clip(_MIN_SPACING_M)[site],
        east=np.where(is_directional, np.sin(azimuth), 0.0),
        north=np.where(is_directional, np.cos(azimuth), 0.0),
        angular_loss_db=np.where(is_directional, 12 / np.radians(beam_width) ** 2, 0.0),
        inverse_range_squared=np.nan_to_num(1 / towers["range_m"].to_numpy(float).clip(_ANTENNA_HEIGHT_M) ** 2),
    )


@inline_kernel
def compute_strength(antennas: Antennas, tower: int, x: float, y: float) -> float:
    """Return a tower's strength at a point. Polynomials approximate arccos and exp, so that calling loops vectorise.

    Args:
        antennas: Parameters of all antennas.
        tower: Tower index.
        x, y: The point, in metres.
    """
    east = x - antennas.x[tower]
    north = y - antennas.y[tower]
    distance_squared = east**2 + north**2
    versine = 1 - (east * antennas.east[tower] + north * antennas.north[tower]) / np.sqrt(distance_squared + 1)
    angle_squared = versine * (2 + versine * (1 / 3 + versine * 0.14))  # within 1% up to 100°
    loss_db = min(antennas.angular_loss_db[tower] * angle_squared, _BACK_LOBE_DB)
    loss_db += _OMNI_LOSS_DB if antennas.angular_loss_db[tower] == 0 else 0.0
    loss_db += min(
        _LOSS_AT_RANGE_DB * (distance_squared * antennas.inverse_range_squared[tower]) ** 2, _MAX_RANGE_LOSS_DB
    )
    attenuation = (1 + loss_db / (32 * _SHADOW_DB)) ** 32
    return 1 / (attenuation * (distance_squared + _ANTENNA_HEIGHT_M**2) ** 2)


@inline_kernel
def _get_sample_point(antennas: Antennas, tower: int, point: int) -> tuple[float, float]:
    """Return the coordinates of a sample point around the site of `tower`."""
    spacing = antennas.spacing[tower]
    return antennas.x[tower] + spacing * _POINT_EAST[point], antennas.y[tower] + spacing * _POINT_NORTH[point]


@inline_kernel
def _fill_strengths(antennas: Antennas, tower: int, center_tower: int, out: np.ndarray) -> None:
    """Write the strength of `tower` at each sample point around the site of `center_tower` to `out`."""
    for point in range(_POINT_COUNT):
        x, y = _get_sample_point(antennas, center_tower, point)
        out[point] = compute_strength(antennas, tower, x, y)


@kernel
def _sample_sites(
    antennas: Antennas, competitors: np.ndarray, towers_by_site: np.ndarray, site_start: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `inverse_total_strength` and `phone_density`. Site density serves as a proxy for population density."""
    total = np.zeros((len(competitors), _POINT_COUNT), np.float32)
    density = np.zeros((len(competitors), _POINT_COUNT), np.float32)
    strengths = np.empty(_POINT_COUNT)
    for site in range(len(competitors)):
        center_tower = towers_by_site[site_start[site]]
        unlisted_strength = 1 / (_UNLISTED_TOWER_SPACINGS * antennas.spacing[center_tower]) ** 4
        for competitor in competitors[site]:
            for tower in towers_by_site[site_start[competitor] : site_start[competitor + 1]]:
                _fill_strengths(antennas, tower, center_tower, strengths)
                for point in range(_POINT_COUNT):
                    total[site, point] += strengths[point]
            tower = towers_by_site[site_start[competitor]]
            width_squared = antennas.spacing[tower] ** 2
            for point in range(_POINT_COUNT):
                x, y = _get_sample_point(antennas, center_tower, point)
                distance_squared = (x - antennas.x[tower]) ** 2 + (y - antennas.y[tower]) ** 2
                density[site, point] += (
                    width_squared * antennas.spacing[center_tower] ** 2 / (width_squared + distance_squared) ** 2
                )
        for point in range(_POINT_COUNT):
            total[site, point] = 1 / (total[site, point] + unlisted_strength)
    return total, density


@kernel
def _summarize_towers(
    antennas: Antennas, inverse_total: np.ndarray, density: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    x, y, variance, area = np.zeros((4, len(antennas.site)))
    strengths = np.empty(_POINT_COUNT)
    for tower, site in enumerate(antennas.site):
        _fill_strengths(antennas, tower, tower, strengths)
        share = strengths * inverse_total[site]
        area[tower] = (share * _POINT_AREA).sum() * antennas.spacing[tower] ** 2
        x[tower], y[tower], variance[tower] = _compute_moments(antennas, tower, share * density[site] * _POINT_AREA)
    return x, y, variance, area


@inline_kernel
def _compute_moments(antennas: Antennas, tower: int, probability: np.ndarray) -> tuple[float, float, float]:
    """Return the mean x, mean y and per-axis variance of a distribution over the sample points around `tower`."""
    total = east = north = squares = 0.0
    for point in range(_POINT_COUNT):
        total += probability[point]
        east += probability[point] * _POINT_EAST[point]
        north += probability[point] * _POINT_NORTH[point]
        patch_variance = _POINT_AREA[point] / 6  # second moment of the area that the point represents
        squares += probability[point] * (_POINT_EAST[point] ** 2 + _POINT_NORTH[point] ** 2 + patch_variance)
    east /= total
    north /= total
    spacing = antennas.spacing[tower]
    variance = (squares / total - east**2 - north**2) / 2 * spacing**2
    return antennas.x[tower] + spacing * east, antennas.y[tower] + spacing * north, variance


@inline_kernel
def compute_tower_weight(coverage: TowerCoverage, tower: int, main_tower: int, relative_count: float) -> float:
    """Return the weight of a tower as evidence for the position of a place. The main tower has weight 1.

    Shadow fading is constant over time, so repeated observations are correlated and the weight is the square root of
    the
    count. It decays with distance, so that an overshooting tower has almost no effect.

    Args:
        coverage: Coverage of all towers.
        tower: Index of the tower to weight.
        main_tower: Index of the place's most frequent tower.
        relative_count: Record count of `tower` divided by that of `main_tower`.
    """
    distance_squared = (coverage.x[tower] - coverage.x[main_tower]) ** 2 + (
        coverage.y[tower] - coverage.y[main_tower]
    ) ** 2
    scale_squared = 12 * (coverage.variance[tower] + coverage.variance[main_tower])
    return np.sqrt(relative_count) / (1 + (distance_squared / scale_squared) ** 2)


@kernel
def locate_place(coverage: TowerCoverage, towers: np.ndarray, counts: np.ndarray) -> tuple[float, float, float]:
    """Estimate the position of a place from its serving towers.

    The likelihood of a point is the product of the most frequent towers' serving probabilities, each raised to its
    weight.
    Their summed probability is a further factor, whose weight grows with the record count, because the absence of other
    towers is also evidence.

    Args:
        coverage: Coverage of all towers.
        towers: Indices of the observed towers, by descending count.
        counts: Record count of each of `towers`.

    Returns:
        The posterior mean x and y in metres, and the per-axis variance in m².
    """
    main_tower = towers[0]
    if len(towers) == 1 and counts[0] < 2:
        return coverage.x[main_tower], coverage.y[main_tower], coverage.variance[main_tower]
    antennas = coverage.antennas
    site = antennas.site[main_tower]
    evidence_count = min(len(towers), _MAX_EVIDENCE_TOWERS)
    strengths = np.empty((evidence_count, _POINT_COUNT))
    weights = np.empty(evidence_count)
    for rank in range(evidence_count):
        _fill_strengths(antennas, towers[rank], main_tower, strengths[rank])
        weights[rank] = compute_tower_weight(coverage, towers[rank], main_tower, counts[rank] / counts[0])
    joint_weight = np.log(counts.sum()) / 2

    probability = np.empty(_POINT_COUNT)
    min_probability = 0.0
    for point in range(_POINT_COUNT):
        # squared, as buildings are more concentrated than roads
        prior = coverage.phone_density[site, point] ** 2 * _POINT_AREA[point]
        probability[point] = prior * strengths[0, point] * coverage.inverse_total_strength[site, point]
        min_probability = max(min_probability, _MIN_RELATIVE_PROBABILITY * probability[point])
    for point in range(_POINT_COUNT):
        if probability[point] < min_probability:
            probability[point] = 0.0
            continue
        joint_share = strengths[0, point] * coverage.inverse_total_strength[site, point]
        log_factor = 0.0
        for rank in range(1, evidence_count):
            share = strengths[rank, point] * coverage.inverse_total_strength[site, point]
            log_factor += weights[rank] * np.log(np.float32(share))
            joint_share += share
        log_factor += joint_weight * np.log(np.float32(min(joint_share, 1.0)))
        probability[point] *= np.exp(log_factor)
    x, y, variance = _compute_moments(antennas, main_tower, probability)
    # The excess is largely fast fading, which averages out.
    excess_scale = (coverage.variance_scale[main_tower] - 1) / np.sqrt(counts.sum())
    return x, y, variance * (_VARIANCE_INFLATION + excess_scale)


@inline_kernel
def compute_serving_probability(coverage: TowerCoverage, tower: int, x: float, y: float, variance: float) -> float:
    """Approximate the probability that a tower serves a place, as a heavy-tailed density times the tower's area.

    Args:
        coverage: Coverage of all towers.
        tower: Tower index.
        x, y: Position of the place, in metres.
        variance: Per-axis variance of that position, in m².
    """
    distance_squared = (coverage.x[tower] - x) ** 2 + (coverage.y[tower] - y) ** 2
    width_squared = 4 * (coverage.variance[tower] + variance)
    peak_probability = min(coverage.area[tower] * 3 / (np.pi * width_squared), _MAX_SERVING_PROBABILITY)
    return peak_probability * (width_squared / (width_squared + distance_squared)) ** 4

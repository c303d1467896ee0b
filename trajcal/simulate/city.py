"""Streets, river and sites of a synthetic city, in metres from its centre."""

from dataclasses import dataclass

import numpy as np
import shapely

_RIVER_HALF_WIDTH_M = 160


@dataclass(frozen=True)
class SimulatedCity:
    """Geometry of a synthetic city, in metres."""

    radius: float
    roads: np.ndarray
    road_class: np.ndarray
    river: shapely.Geometry
    bridges: np.ndarray  # [bridge, x / y]
    sites: np.ndarray  # [site, x / y]

    def sample_points(self, rng: np.random.Generator, size: int, relative_spread: float) -> np.ndarray:
        """Sample points on land, of shape (size, 2).

        Args:
            rng: Random generator.
            size: Number of points.
            relative_spread: Mean distance from the centre before truncation, as a fraction of the city's radius.
        """
        return sample_land_points(rng, size, relative_spread * self.radius, self.radius, self.river)

    def find_gateways(self) -> np.ndarray:
        """Return the points where primary roads leave the city, of shape (gateways, 2)."""
        boundary = shapely.Point(0, 0).buffer(0.96 * self.radius).exterior
        return shapely.get_coordinates(shapely.intersection(self.roads[self.road_class == "primary"], boundary))


def compute_river_y(x: np.ndarray, radius: float) -> np.ndarray:
    """Return the y coordinate of the river's centre line, in metres.

    Args:
        x: Eastings in metres.
        radius: Radius of the city in metres.
    """
    return radius * (0.16 * np.sin(3.1 * x / radius + 0.8) + 0.22 * x / radius - 0.2)


def sample_land_points(
    rng: np.random.Generator, size: int, spread: float, radius: float, river: shapely.Geometry
) -> np.ndarray:
    """Sample points within the city and outside the river, with gamma-distributed distances from the centre.

    Args:
        rng: Random generator.
        size: Number of points.
        spread: Mean distance from the centre before truncation, in metres.
        radius: Radius of the city in metres.
        river: Polygon to exclude.

    Returns:
        Coordinates of shape (size, 2).
    """
    points = np.empty((0, 2))
    while len(points) < size:
        candidates = rng.gamma(2, spread / 2, size + 50) * np.exp(2j * np.pi * rng.random(size + 50))
        candidates = candidates[
            (np.abs(candidates) < 0.97 * radius) & ~shapely.contains_xy(river, candidates.real, candidates.imag)
        ]
        points = np.concatenate([points, np.column_stack([candidates.real, candidates.imag])])
    return points[:size]


def build_city(user_count: int, rng: np.random.Generator) -> SimulatedCity:
    """Generate a city whose area and site count grow with its population, up to about the paper's Shanghai.

    Args:
        user_count: Number of simulated users.
        rng: Random generator.
    """
    site_count = int(min(120 + 12 * np.sqrt(user_count), 4_200))
    radius = 380 * np.sqrt(site_count)
    east = np.linspace(-1.1 * radius, 1.1 * radius, 80)
    center_line = shapely.linestrings(east, compute_river_y(east, radius))
    river = center_line.buffer(_RIVER_HALF_WIDTH_M, cap_style="flat")
    shapely.prepare(river)
    roads, road_class = _generate_streets(radius, rng)
    crossing = shapely.intersects(river, roads)
    keep = ~crossing | np.isin(road_class, ["primary", "trunk"])
    bridges = shapely.get_coordinates(shapely.intersection(roads[crossing & keep], center_line))
    banks = [shapely.offset_curve(center_line, side * (_RIVER_HALF_WIDTH_M + 25)) for side in (-1, 1)]
    banks = shapely.get_parts(shapely.intersection(banks, shapely.Point(0, 0).buffer(radius)))
    roads = np.append(roads[keep], banks)
    road_class = np.append(road_class[keep], ["secondary"] * len(banks))
    sites = _subsample_points(sample_land_points(rng, 3 * site_count, 0.6 * radius, radius, river), site_count)
    return SimulatedCity(radius, roads, road_class, river, bridges, sites)


def _generate_streets(radius: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the lines and classes of a warped grid, finer in the centre and with gaps, and a two-lane ring road."""
    half_size = int(radius / 330)
    steps = np.linspace(-1, 1, 2 * half_size + 1)
    grid = radius * (0.6 * steps + 0.4 * steps**3)
    nodes = grid[:, None] + 1j * grid
    jitter = rng.normal(0, 38, (*nodes.shape, 2)) @ [1, 1j]
    nodes = nodes * np.exp(0.22j * (1 - np.abs(nodes) / radius) + 0.15j) + jitter
    nodes += 0.025 * radius * (np.sin(5 * nodes.imag / radius) + 1j * np.sin(4 * nodes.real / radius + 1))
    line = np.arange(len(grid)) - half_size
    line_class = np.select(
        [line % 8 == 0, line % 4 == 0, line % 2 == 0], ["primary", "secondary", "tertiary"], "residential"
    )
    ends = np.concatenate([np.stack([way[:, :-1], way[:, 1:]], axis=-1).reshape(-1, 2) for way in (nodes, nodes.T)])
    segment_class = np.tile(np.repeat(line_class, len(grid) - 1), 2)
    keep = (np.abs(ends).min(axis=1) < radius * 0.97) & (
        (segment_class != "residential") | (rng.random(len(ends)) > 0.3)
    )
    angle = np.linspace(0, 2 * np.pi, 121)
    ring = (0.62 + 0.04 * np.sin(3 * angle)) * radius * np.exp(1j * angle)
    lanes = [shapely.linestrings(lane.real, lane.imag) for lane in (ring, ring * (1 + 22 / np.abs(ring)))]
    streets = shapely.linestrings(np.stack([ends[keep].real, ends[keep].imag], axis=-1))
    return np.append(streets, lanes), np.append(segment_class[keep], ["trunk", "trunk"])


def _subsample_points(points: np.ndarray, count: int) -> np.ndarray:
    """Return the first `count` points, with at most one per 220 m grid square."""
    _, first = np.unique(np.floor(points / 220), axis=0, return_index=True)
    return points[np.sort(first)[:count]]

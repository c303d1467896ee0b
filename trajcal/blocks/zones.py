"""Point-in-zone assignment, Voronoi polygons, outer zones and adjacency. All geometry is in metres."""

import numpy as np
import pandas as pd
import shapely

COMPASS_DIRECTIONS = ("E", "NE", "N", "NW", "W", "SW", "S", "SE")
_EDGE_TOLERANCE_M = 100
_MAX_OUTER_DISTANCE_M = 200_000


def locate_points(x: np.ndarray, y: np.ndarray, polygons: np.ndarray, extent: shapely.Geometry) -> np.ndarray:
    """Return the index of each point's polygon, or -1 for a point more than 100 m outside the extent.

    A point on a border takes the first polygon. A point on water or just outside the extent takes the nearest.

    Args:
        x: Eastings in metres, shape (n,).
        y: Northings in metres, shape (n,).
        polygons: Candidate polygons in metres.
        extent: Outer boundary of the polygons, including water.
    """
    points = shapely.points(x, y)
    tree = shapely.STRtree(polygons)
    unassigned = len(polygons)
    polygon_indices = np.full(len(x), unassigned)
    point, polygon = tree.query(points, "intersects")
    np.minimum.at(polygon_indices, point, polygon)
    shapely.prepare(extent)
    outside = np.flatnonzero(polygon_indices == unassigned)
    near = outside[shapely.dwithin(extent, points[outside], _EDGE_TOLERANCE_M)]
    point, polygon = tree.query_nearest(points[near])
    np.minimum.at(polygon_indices, near[point], polygon)
    return np.where(polygon_indices == unassigned, -1, polygon_indices)


def build_voronoi_polygons(x: np.ndarray, y: np.ndarray, extent: shapely.Geometry | None = None) -> np.ndarray:
    """Build each point's Voronoi polygon, clipped to an extent.

    Args:
        x: Eastings of distinct points in metres, shape (n,).
        y: Northings in metres, shape (n,).
        extent: Clipping polygon; by default the points' convex hull, buffered by 1 km.
    """
    points = shapely.multipoints(np.column_stack([x, y]))
    extent = points.convex_hull.buffer(1_000, quad_segs=4) if extent is None else extent
    if len(x) == 1:
        return np.array([extent])
    polygons = shapely.get_parts(shapely.voronoi_polygons(points, extend_to=extent, ordered=True))
    shapely.prepare(extent)
    crosses_boundary = ~shapely.contains_properly(extent, polygons)
    polygons[crosses_boundary] = shapely.intersection(shapely.make_valid(polygons[crosses_boundary]), extent)
    return polygons


def build_outer_zones(
    x: np.ndarray, y: np.ndarray, extent: shapely.Geometry
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Build up to eight compass sectors around an extent, for the points outside it.

    Args:
        x: Eastings in metres, shape (n,).
        y: Northings in metres, shape (n,).
        extent: Outer boundary of the inner blocks.

    Returns:
        The ids and geometries of the non-empty sectors, and each point's index into them.
    """
    center = complex(*extent.centroid.coords[0])
    offsets = x + 1j * y - center
    sector_angle = 2 * np.pi / len(COMPASS_DIRECTIONS)
    direction = np.round(np.angle(offsets) / sector_angle).astype(int) % len(COMPASS_DIRECTIONS)
    directions, sector = np.unique(direction, return_inverse=True)
    # The zones fill the ring between the extent and the convex hull of the points, whose distances are capped.
    clamped = center + offsets * np.minimum(1, _MAX_OUTER_DISTANCE_M / np.maximum(np.abs(offsets), 1))
    points = shapely.multipoints(np.column_stack([clamped.real, clamped.imag]))
    ring = shapely.union(points, extent.convex_hull).convex_hull.buffer(500, quad_segs=2).difference(extent)
    edges = center + 4 * _MAX_OUTER_DISTANCE_M * np.exp(1j * sector_angle * (directions[:, None] + [-0.5, 0.5]))
    corners = np.column_stack([np.full(len(directions), center), edges])
    wedges = shapely.polygons(np.stack([corners.real, corners.imag], axis=-1))
    return [f"outer-{COMPASS_DIRECTIONS[i]}" for i in directions], shapely.intersection(wedges, ring), sector


def find_adjacent_pairs(polygons: np.ndarray, tolerance_m: float = 1.0) -> pd.DataFrame:
    """Return the sorted index pairs (`a` < `b`) of adjacent polygons.

    Args:
        polygons: Polygons in metres, shape (n,).
        tolerance_m: Maximum gap between adjacent polygons, in metres.
    """
    a, b = shapely.STRtree(polygons).query(polygons, "dwithin", distance=tolerance_m)
    return pd.DataFrame({"a": a[a < b], "b": b[a < b]}).sort_values(["a", "b"], ignore_index=True)

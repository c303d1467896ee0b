"""Polygonisation of roads into faces, the minimal polygons that they enclose. All geometry is in metres.

Points are represented as complex numbers x + iy where they are sorted or compared, which takes one array operation.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import shapely

from trajcal.base.errors import InputError

RIVER_BANK_RANK = 5  # A river bank separates blocks as strongly as a motorway.
_MIN_WATER_AREA_M2 = 20_000
_OVERSHOOT_M = 0.5
_GRID_SIZE = 100  # Along the longer side of the grid that thins the hull's input points.


@dataclass(frozen=True)
class RoadFaces:
    """The `polygons` that cover the land in an `extent`, and the `borders` (a, b, length, rank) between them."""

    polygons: np.ndarray
    borders: pd.DataFrame
    extent: shapely.Geometry


def _to_complex(coordinates: np.ndarray) -> np.ndarray:
    return coordinates.view(complex)[:, 0]


def _to_coordinates(points: np.ndarray) -> np.ndarray:
    return np.stack([points.real, points.imag], axis=-1)


def compute_road_hull(lines: np.ndarray) -> shapely.Geometry:
    """Compute the concave hull of the roads, which closes the faces between dangling roads at the edge.

    Args:
        lines: LineStrings in metres, shape (n,).
    """
    vertices = shapely.get_coordinates(shapely.simplify(lines, 10, preserve_topology=False))
    points = _to_coordinates(np.unique(_to_complex(vertices)))
    hull = shapely.concave_hull(shapely.multipoints(_subsample_interior_points(points)), ratio=0.3)
    if hull.area <= 0:
        raise InputError("The roads lie along one line, so they enclose no area.")
    return hull


def _subsample_interior_points(points: np.ndarray) -> np.ndarray:
    """Keep all points near the edge, which determine the hull, and one point per interior grid square."""
    side_m = np.ptp(points, axis=0).max() + 1
    column, row = ((points - points.min(axis=0)) / side_m * _GRID_SIZE).astype(int).T + 1
    size = _GRID_SIZE + 3  # Includes an empty margin.
    is_filled = np.zeros((size, size), bool)
    is_filled[column, row] = True
    neighbours = [is_filled[column + dx - 1, row + dy - 1] for dx, dy in np.ndindex(3, 3)]
    keep_mask = ~np.all(neighbours, axis=0)
    _, first_in_square = np.unique(column * size + row, return_index=True)
    keep_mask[first_in_square] = True
    return points[keep_mask]


def build_faces(
    lines: np.ndarray, ranks: np.ndarray, extent: shapely.Geometry, water: np.ndarray | None = None
) -> RoadFaces:
    """Split an extent into faces along roads and river banks. Faces are sorted from north to south.

    Args:
        lines: LineStrings in metres, shape (n,).
        ranks: Road rank of each line, from 0 to 5, shape (n,).
        extent: Outer boundary, in metres.
        water: Water polygons and river lines in metres. Polygons of 2 ha or more are excluded from the faces.
    """
    lakes = shapely.Polygon()
    if water is not None:
        lakes, banks = _extract_lakes_and_banks(water)
        lines = np.append(lines, banks)
        ranks = np.append(ranks, np.full(len(banks), RIVER_BANK_RANK))
    lines, ranks = _deduplicate_lines(lines, ranks)
    noded = shapely.union_all([shapely.multilinestrings([*lines, *_extend_dangling_ends(lines)]), extent.boundary])
    polygons = shapely.get_parts(shapely.polygonize(shapely.get_parts(noded)))
    shapely.prepare([extent, lakes])
    x, y = shapely.get_coordinates(shapely.point_on_surface(polygons)).T
    land_indices = np.flatnonzero(shapely.contains_xy(extent, x, y) & ~shapely.contains_xy(lakes, x, y))
    if not len(land_indices):
        raise InputError("--water covers the entire area, so no land is left for blocks.")
    north_to_south = np.lexsort((x[land_indices], -y[land_indices]))
    polygons = polygons[land_indices[north_to_south]]
    return RoadFaces(polygons, _find_borders(polygons, lines, ranks), extent)


def _extract_lakes_and_banks(water: np.ndarray) -> tuple[shapely.Geometry, np.ndarray]:
    """Return the union of the large water polygons, and their shorelines together with the river lines."""
    parts = shapely.get_parts(water)
    lakes = shapely.union_all(parts[shapely.area(parts) >= _MIN_WATER_AREA_M2])
    rivers = parts[shapely.get_dimensions(parts) == 1]
    return lakes, shapely.get_parts([*rivers, lakes.boundary])


def _deduplicate_lines(lines: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each line once, with its highest rank, in a canonical order. Two-way roads often occur twice."""
    highest_rank = pd.Series(ranks).groupby(shapely.to_wkb(shapely.normalize(lines))).max()
    return shapely.from_wkb(highest_rank.index.to_numpy()), highest_rank.to_numpy()


def _extend_dangling_ends(lines: np.ndarray) -> np.ndarray:
    """Return a short extension of each dangling end, which closes the gaps that coordinate rounding leaves."""
    coordinates, line_index = shapely.get_coordinates(lines, return_index=True)
    points = _to_complex(coordinates)
    first = np.flatnonzero(np.diff(line_index, prepend=-1))
    last = np.flatnonzero(np.diff(line_index, append=-1))
    ends = points[np.append(first, last)]
    heading = ends - points[np.append(first + 1, last - 1)]
    sorted_points = np.sort(points)
    occurrence_count = sorted_points.searchsorted(ends, "right") - sorted_points.searchsorted(ends)
    is_dangling = (occurrence_count == 1) & (heading != 0)
    tips = ends[is_dangling] + _OVERSHOOT_M * heading[is_dangling] / np.abs(heading[is_dangling])
    return shapely.linestrings(_to_coordinates(np.column_stack([ends[is_dangling], tips])))


def _find_borders(polygons: np.ndarray, lines: np.ndarray, ranks: np.ndarray) -> pd.DataFrame:
    """Find each pair of adjacent faces. A border takes the rank of the road along its longest segment."""
    midpoint, length, face = _extract_segments(polygons)
    # Adjacent faces share segments exactly, so sorting by midpoint makes each shared segment a consecutive pair.
    order = np.argsort(midpoint, kind="stable")
    duplicates = np.flatnonzero(midpoint[order][1:] == midpoint[order][:-1])
    first_segment = order[duplicates]
    second_segment = order[duplicates + 1]
    shared = pd.DataFrame(
        {"a": face[first_segment], "b": face[second_segment], "length": length[first_segment]}, index=first_segment
    )
    borders = shared.query("a != b").groupby(["a", "b"])["length"].agg(length="sum", longest="idxmax").reset_index()
    query_points = shapely.points(_to_coordinates(midpoint[borders.pop("longest").to_numpy(int)]))
    border, line = shapely.STRtree(lines).query(query_points, "dwithin", distance=0.01)
    rank = np.zeros(len(borders), np.int8)
    np.maximum.at(rank, border, ranks[line].astype(np.int8))
    return borders.assign(rank=rank)


def _extract_segments(polygons: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the midpoint, length and face index of every boundary segment."""
    rings, face_of_ring = shapely.get_rings(polygons, return_index=True)
    coordinates, ring = shapely.get_coordinates(rings, return_index=True)
    points = _to_complex(coordinates)
    same_ring = ring[1:] == ring[:-1]
    start = points[:-1][same_ring]
    end = points[1:][same_ring]
    return (start + end) / 2, np.abs(end - start), face_of_ring[ring[1:][same_ring]]

"""Street blocks from road lines: faces are merged greedily, across the weakest border first."""

import heapq
from collections.abc import Sequence

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from trajcal.base import progress
from trajcal.base.errors import InputError
from trajcal.base.projection import Projection
from trajcal.blocks.faces import RoadFaces, build_faces, compute_road_hull
from trajcal.blocks.readers import extract_open_water, extract_polygons, extract_road_lines
from trajcal.blocks.settings import BlockSettings
from trajcal.blocks.zones import locate_points
from trajcal.ingest.maps import normalize_features

SLIVER_AREA_M2 = 11_000
SLIVER_WIDTH_M = 30
_COST_FACTOR_PER_RANK = 1.7
# Merge priority of a block. A lower value is merged first, regardless of cost.
_SLIVER_PRIORITY = 0
_NO_TOWER_PRIORITY = 1
_REGULAR_PRIORITY = 2

Border = tuple[float, float]  # Length, and length weighted by road rank.
MergeCandidate = tuple[int, float, int, int, int]  # Priority, cost, both blocks, and the sum of their versions.


class _BlockGraph:
    """The adjacency graph of blocks during merging. Each block starts as one face."""

    def __init__(self, faces: RoadFaces, site_counts: np.ndarray | None) -> None:
        self.area: list[float] = shapely.area(faces.polygons).tolist()
        self.perimeter: list[float] = shapely.length(faces.polygons).tolist()
        self.has_tower: list[bool] = [True] * len(self.area) if site_counts is None else (site_counts > 0).tolist()
        self.version = [0] * len(self.area)
        self.priority = [self._compute_priority(block) for block in range(len(self.area))]
        self.borders: list[dict[int, Border]] = [{} for _ in self.area]
        for a, b, length, rank in faces.borders.itertuples(index=False):
            self.borders[a][b] = self.borders[b][a] = (length, length * _COST_FACTOR_PER_RANK**rank)

    def _compute_priority(self, block: int) -> int:
        is_small = self.area[block] < SLIVER_AREA_M2
        is_narrow = 2 * self.area[block] < SLIVER_WIDTH_M * self.perimeter[block]
        if is_small or is_narrow:
            return _SLIVER_PRIORITY
        return _REGULAR_PRIORITY if self.has_tower[block] else _NO_TOWER_PRIORITY

    def make_candidate(self, a: int, b: int) -> MergeCandidate:
        length, weighted_length = self.borders[a][b]
        size = self.area[a] * self.area[b] / (self.area[a] + self.area[b])
        cost = size * weighted_length / length * min(self.perimeter[a], self.perimeter[b]) / length
        return min(self.priority[a], self.priority[b]), cost, a, b, self.version[a] + self.version[b]

    def merge_pair(self, target: int, source: int) -> None:
        shared_length, _ = self.borders[target].pop(source)
        del self.borders[source][target]
        self.area[target] += self.area[source]
        self.perimeter[target] = self.perimeter[target] + self.perimeter[source] - 2 * shared_length
        self.has_tower[target] |= self.has_tower[source]
        for neighbour, (length, weighted_length) in self.borders[source].items():
            del self.borders[neighbour][source]
            target_length, target_weighted_length = self.borders[target].get(neighbour, (0.0, 0.0))
            combined_border = (target_length + length, target_weighted_length + weighted_length)
            self.borders[target][neighbour] = self.borders[neighbour][target] = combined_border
        self.version[target] += 1
        self.version[source] += 1
        self.priority[target] = self._compute_priority(target)


def compute_merge_order(faces: RoadFaces, site_counts: np.ndarray | None) -> pd.DataFrame:
    """Compute the greedy sequence of merges down to one block per island, so that any block count is a prefix of it.

    Slivers are merged first, then blocks without a tower; both kinds of merge are forced. Within each priority the
    cheapest merge comes first: small blocks, separated by a minor road that makes up much of their perimeter.

    Args:
        faces: Faces and their borders, in metres.
        site_counts: Number of sites in each face, shape (faces,), or None if there are no towers.

    Returns:
        One row per merge: block `a` absorbs block `b`, and `forced` tells whether the merge is mandatory.
    """
    graph = _BlockGraph(faces, site_counts)
    candidates = [graph.make_candidate(a, b) for a, neighbours in enumerate(graph.borders) for b in neighbours if a < b]
    heapq.heapify(candidates)
    merges = []
    while candidates:
        priority, _, a, b, version = heapq.heappop(candidates)
        if version != graph.version[a] + graph.version[b]:
            continue  # Stale entry: one of the blocks has been merged since this cost was computed.
        merges.append((a, b, priority < _REGULAR_PRIORITY))
        graph.merge_pair(a, b)
        for neighbour in graph.borders[a]:
            heapq.heappush(candidates, graph.make_candidate(a, neighbour))
    return pd.DataFrame(merges, columns=["a", "b", "forced"]).astype({"a": int, "b": int, "forced": bool})


def assign_faces_to_blocks(
    polygons: np.ndarray, merges: pd.DataFrame, block_count: int, site_counts: np.ndarray | None
) -> np.ndarray:
    """Apply a prefix of the merge order to obtain `block_count` blocks, or fewer if forced merges require it.

    Args:
        polygons: Faces in metres, shape (faces,).
        merges: Result of `compute_merge_order`.
        block_count: Target number of blocks.
        site_counts: Number of sites in each face, shape (faces,), or None if there are no towers.

    Returns:
        For each face, the index of the largest face of its block, which is a stable label. The label is -1 on an island
        that is a sliver or has no tower.
    """
    area = shapely.area(polygons)
    island = _label_components(len(area), merges)
    island_is_kept = (
        np.bincount(island, area) >= SLIVER_AREA_M2 if site_counts is None else np.bincount(island, site_counts) > 0
    )
    face_is_kept = island_is_kept[island]
    forced_merge_count = np.flatnonzero(merges["forced"]).max(initial=-1) + 1
    surplus = face_is_kept.sum() - block_count
    cumulative_merge_count = np.cumsum(face_is_kept[merges["a"]])
    target_merge_count = int(np.searchsorted(cumulative_merge_count, surplus)) + 1 if surplus > 0 else 0
    block = _label_components(len(area), merges[: max(forced_merge_count, target_merge_count)])
    largest_face = pd.Series(area).groupby(block).transform("idxmax").to_numpy()
    return np.where(face_is_kept, largest_face, -1)


def _label_components(face_count: int, merges: pd.DataFrame) -> np.ndarray:
    links = coo_array((np.ones(len(merges)), (merges["a"], merges["b"])), shape=(face_count, face_count))
    _, component = connected_components(links, directed=False)
    return component


def dissolve_faces(polygons: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Dissolve faces by label, and return the sorted labels and the geometry of each.

    Args:
        polygons: Faces that form a coverage, shape (faces,).
        labels: Label of each face, shape (faces,). Faces with a negative label are dropped.
    """
    face_indices = np.flatnonzero(labels >= 0)
    face_indices = face_indices[np.argsort(labels[face_indices], kind="stable")]
    unique_labels, group = np.unique(labels[face_indices], return_inverse=True)
    groups = shapely.multipolygons(polygons[face_indices], indices=group)
    return unique_labels, shapely.coverage_union_all(groups[:, None], axis=1)


def street_blocks(
    roads: gpd.GeoDataFrame,
    *,
    count: int = 300,
    towers: gpd.GeoDataFrame | None = None,
    boundary: gpd.GeoDataFrame | None = None,
    water: gpd.GeoDataFrame | None = None,
    road_class: Sequence[str] | str = (),
) -> gpd.GeoDataFrame:
    """Build the same street blocks as `build_blocks`, from GeoDataFrames in any CRS and without a study.

    Args:
        roads: Road lines, optionally with a class column such as `highway`.
        count: Target number of blocks. Forced merges may leave fewer.
        towers: Tower points. A block without one is merged with a neighbour.
        boundary: Polygons of the area; by default the concave hull of the roads.
        water: Lakes and rivers, whose banks bound blocks as major roads do.
        road_class: Road classes that may bound a block; all by default.

    Returns:
        One row per block, with `block_id`, `area_km2` and its polygon in WGS 84.
    """
    settings = BlockSettings.from_options({"count": count, "road_class": road_class})
    lines = extract_road_lines(normalize_features(roads, "roads"), settings.road_class, "roads")
    area = (
        None if boundary is None else extract_polygons(normalize_features(boundary, "boundary"), "boundary").union_all()
    )
    lakes = None if water is None else extract_open_water(normalize_features(water, "water"), "water")
    projection, faces = build_road_faces(filter_roads(lines, area), area, lakes)
    site_counts = None
    if towers is not None:
        lon, lat = normalize_features(towers, "towers").get_coordinates().drop_duplicates().to_numpy().T
        site_counts = count_sites_per_face(faces, *projection.to_meters(lon, lat))
    block_ids, geometries = merge_faces(faces, compute_merge_order(faces, site_counts), settings.count, site_counts)
    columns = {"block_id": block_ids, "area_km2": shapely.area(geometries) / 1e6}
    return gpd.GeoDataFrame(columns, geometry=projection.unproject_geometry(geometries), crs=4326)


def filter_roads(roads: gpd.GeoDataFrame, boundary: shapely.Geometry | None) -> gpd.GeoDataFrame:
    """Return the roads that intersect a boundary, or raise `InputError` if there are none.

    Args:
        roads: Road lines in degrees.
        boundary: Polygon in degrees, or None to keep all roads.
    """
    if boundary is not None:
        roads = roads.iloc[np.sort(roads.sindex.query(boundary, "intersects"))]
    if roads.empty:
        raise InputError("No road lies within the boundary. Check that --roads and --boundary cover the same area.")
    return roads


def build_road_faces(
    roads: gpd.GeoDataFrame, boundary: shapely.Geometry | None, water: np.ndarray | None
) -> tuple[Projection, RoadFaces]:
    """Create a projection for the roads, and build the faces between them in its metres.

    Args:
        roads: Result of `extract_road_lines`, in degrees.
        boundary: Outer boundary in degrees; the concave hull of the roads if None.
        water: Water polygons and lines in degrees, or None.
    """
    progress.report_progress("Closing roads into faces")
    projection = Projection.from_geometries(roads.geometry.to_numpy())
    lines = projection.project_geometry(roads.geometry.to_numpy())
    cuts = roads["cuts"].to_numpy()
    extent = compute_road_hull(lines) if boundary is None else projection.project_geometry(boundary)
    return projection, build_faces(
        lines[cuts], roads["rank"].to_numpy()[cuts], extent, projection.project_geometry(water)
    )


def count_sites_per_face(faces: RoadFaces, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Count the sites in each face. Sites outside the extent are ignored.

    Args:
        faces: Faces in metres.
        x: Site eastings in metres, shape (sites,).
        y: Site northings in metres, shape (sites,).
    """
    face = locate_points(x, y, faces.polygons, faces.extent)
    return np.bincount(face[face >= 0], minlength=len(faces.polygons))


def merge_faces(
    faces: RoadFaces, merges: pd.DataFrame, block_count: int, site_counts: np.ndarray | None
) -> tuple[list[str], np.ndarray]:
    """Merge faces into blocks, and return the blocks' ids and geometries. Each id derives from the largest face.

    Args:
        faces: Faces in metres.
        merges: Result of `compute_merge_order`.
        block_count: Target number of blocks.
        site_counts: Number of sites in each face, shape (faces,), or None if there are no towers.
    """
    labels = assign_faces_to_blocks(faces.polygons, merges, block_count, site_counts)
    if labels.max() < 0:
        raise InputError("The roads enclose too little land to make a block.")
    largest_faces, geometries = dissolve_faces(faces.polygons, labels)
    digit_count = len(str(len(labels)))
    return [f"B{face:0{digit_count}d}" for face in largest_faces], geometries

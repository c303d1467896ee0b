"""Reader for cell geometries: polygons, or points that are converted to Voronoi polygons."""

from dataclasses import replace
from pathlib import Path

import geopandas as gpd
import numpy as np

from trajcal.base.errors import InputError
from trajcal.base.projection import Projection
from trajcal.blocks.readers import ZONE_THEME, extract_polygons, get_feature_ids
from trajcal.blocks.zones import build_voronoi_polygons
from trajcal.ingest.columns import describe_columns
from trajcal.ingest.containers import is_map_file
from trajcal.ingest.maps import read_map
from trajcal.ingest.tower_files import TowerFormat, find_tower_roles, open_tower_tables, read_tower_rows
from trajcal.traffic.settings import CountImportSettings

_CELL_LAYER = replace(ZONE_THEME, noun="cells", geometries=("Polygon", "Point"), flag="--cell-layer")


def read_cells(path: Path, settings: CountImportSettings) -> gpd.GeoDataFrame:
    """Read the id and polygon of each cell.

    Args:
        path: A map file of polygons or points, or a table with id, lon and lat columns.
        settings: Import settings; `cell_id`, `cell_layer`, `cell_datum` and `encoding` apply.

    Returns:
        Columns `cell_id` and `geometry`, in WGS 84. Cells at the same point share one Voronoi polygon.
    """
    if is_map_file(path):
        features = read_map(path, _CELL_LAYER, settings.cell_datum, settings.cell_layer)
        ids = get_feature_ids(features, settings.cell_id, path.name)
    else:
        features = _read_point_table(path, settings)
        ids = features["id"]
    if (features.geom_type == "Point").all():
        unique_points, point_index = np.unique(features.get_coordinates().to_numpy(), axis=0, return_inverse=True)
        lon, lat = unique_points.T
        projection = Projection.from_points(lon, lat)
        polygons = projection.unproject_geometry(build_voronoi_polygons(*projection.to_meters(lon, lat)))
        features = features.set_geometry(polygons[point_index], crs=4326)
    return extract_polygons(features, path.name).assign(cell_id=ids)[["cell_id", "geometry"]]


def _read_point_table(path: Path, settings: CountImportSettings) -> gpd.GeoDataFrame:
    columns = {"from": "", "to": ""} | ({"id": settings.cell_id} if settings.cell_id else {})
    table_format = TowerFormat(columns=columns, encoding=settings.encoding, datum=settings.cell_datum)
    table, *_ = open_tower_tables(path, table_format)
    roles = find_tower_roles(table, columns)
    if "lon" not in roles or "lat" not in roles:
        raise InputError(f"{table.name} needs columns called lon and lat, in degrees. {describe_columns(table)}")
    if "id" not in roles:
        raise InputError(
            f"{table.name} has no recognisable id column; name it with --cell-id. {describe_columns(table)}"
        )
    rows = read_tower_rows(table, roles, table_format).towers
    if not rows["tower_id"].is_unique:
        duplicate_id = rows["tower_id"][rows["tower_id"].duplicated()].iloc[0]
        raise InputError(
            f"{table.name} lists cell {duplicate_id} at two positions. "
            "Keep one, or name another id column with --cell-id."
        )
    return gpd.GeoDataFrame({"id": rows["tower_id"]}, geometry=gpd.points_from_xy(rows["lon"], rows["lat"]), crs=4326)

"""The outline from which blocks are built: road faces, user-supplied zones, or only a boundary.

It is stored in metres, so that blocks can be rebuilt for another count or other towers without the map files.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely

from trajcal.base import progress
from trajcal.base.errors import InputError
from trajcal.base.files import hash_file
from trajcal.base.projection import Projection
from trajcal.blocks.faces import RoadFaces
from trajcal.blocks.readers import read_boundary, read_roads, read_water, read_zones, reject_overlapping_zones
from trajcal.blocks.settings import MAX_BLOCKS, BlockSettings
from trajcal.blocks.steps import BLOCKS, OUTLINE, OutlineSummary
from trajcal.blocks.streets import build_road_faces, filter_roads
from trajcal.study import Artifact, Study

_SIMPLIFY_TOLERANCE_M = 5
_RESERVED_COLUMNS = {*BLOCKS.tables["blocks"].columns, "shape", "shapes", "path", "fid"}


def build_outline(study: Study, settings: BlockSettings) -> Artifact[OutlineSummary]:
    """Read the map files and store their geometry in metres. The artifact's id depends on the files' content.

    Args:
        study: Draft of the study.
        settings: Source files and options; `count` is ignored.
    """
    stored_settings = settings.to_json_dict()
    del stored_settings["count"]
    files = {name: path.expanduser() for name, path in settings if isinstance(path, Path)}
    identity = stored_settings | {name: _hash_map_files(path) for name, path in files.items()}

    def write_outline(directory: Path) -> OutlineSummary:
        progress.report_progress("Reading the map")
        boundary = None
        if settings.boundary:
            boundary = read_boundary(files["boundary"], settings.boundary_datum, settings.boundary_layer)
        if settings.roads:
            return _write_faces(directory, files, settings, boundary)
        if settings.zones:
            return _write_zones(directory, files["zones"], settings)
        projection = Projection.from_origin(0.0, 0.0) if boundary is None else Projection.from_geometries(boundary)
        return _write_extent(directory, "voronoi", projection, projection.project_geometry(boundary))

    return OUTLINE.build_artifact(study, write_outline, parents={}, settings=stored_settings, identity=identity)


def _hash_map_files(path: Path) -> list[str]:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    sidecars = [path.with_suffix(suffix) for suffix in (".dbf", ".prj")] if path.suffix.lower() == ".shp" else []
    return [hash_file(file) for file in (path, *sidecars) if file.is_file()]


def _write_faces(directory: Path, files: dict[str, Path], settings: BlockSettings, boundary: Any) -> OutlineSummary:
    roads = read_roads(files["roads"], settings.road_class, settings.road_datum, settings.layer)
    roads = filter_roads(roads, boundary)
    water = read_water(files["water"], settings.water_datum, settings.water_layer) if settings.water else None
    projection, faces = build_road_faces(roads, boundary, water)
    faces.borders.to_parquet(directory / "borders.parquet")
    _write_geometries(directory / "faces.parquet", faces.polygons)
    simplified = shapely.simplify(
        projection.project_geometry(roads.geometry.to_numpy()), _SIMPLIFY_TOLERANCE_M, preserve_topology=False
    )
    _write_geometries(directory / "roads.parquet", simplified, rank=roads["rank"].to_numpy(), name=roads["name"].array)
    if water is not None:
        _write_geometries(
            directory / "water.parquet", shapely.simplify(projection.project_geometry(water), _SIMPLIFY_TOLERANCE_M)
        )
    summary = _write_extent(directory, "roads", projection, faces.extent)
    summary["roads"] = len(roads)
    summary["faces"] = len(faces.polygons)
    summary["classes"] = roads["road_class"].value_counts().to_dict()
    return summary


def _write_zones(directory: Path, path: Path, settings: BlockSettings) -> OutlineSummary:
    zones = read_zones(path, settings.zone_id, settings.road_datum, settings.layer)
    if len(zones) > MAX_BLOCKS:
        raise InputError(f"{path.name} has {len(zones):,} zones, more than the limit of {MAX_BLOCKS:,} blocks.")
    reject_overlapping_zones(zones, path.name)
    projection = Projection.from_geometries(zones.geometry.to_numpy())
    geometries = projection.project_geometry(zones.geometry.to_numpy())
    _write_geometries(
        directory / "faces.parquet",
        geometries,
        block_id=zones["block_id"].to_numpy(),
        **_extract_zone_attributes(zones),
    )
    summary = _write_extent(directory, "zones", projection, shapely.union_all(geometries))
    summary["features_without_a_polygon"] = zones.attrs["features_in_file"] - len(zones)
    return summary


def _extract_zone_attributes(zones: pd.DataFrame) -> dict[str, Any]:
    """Return the zones' attribute columns as numbers or strings. Reserved names get the prefix `zone_`."""
    columns = {}
    for name, values in zones.drop(columns=["block_id", "geometry"]).dropna(axis="columns", how="all").items():
        converted = values if pd.api.types.is_numeric_dtype(values) else values.astype("str")
        columns[f"zone_{name}" if name in _RESERVED_COLUMNS else str(name)] = converted.array
    return columns


def _write_extent(directory: Path, source: str, projection: Projection, extent: Any) -> OutlineSummary:
    _write_geometries(directory / "extent.parquet", np.array([extent]))
    return {"source": source, "crs": projection.crs}


def _write_geometries(path: Path, geometries: np.ndarray, **columns: Any) -> None:
    pd.DataFrame({"shape": shapely.to_wkb(geometries), **columns}).to_parquet(path)


def read_geometries(outline: Artifact[OutlineSummary], table: str) -> np.ndarray:
    """Read the geometries of one table of an outline, in metres.

    Args:
        outline: Outline artifact.
        table: "extent", "faces", "roads" or "water".
    """
    return shapely.from_wkb(outline.read_table(table, ["shape"])["shape"].to_numpy())


def read_faces(outline: Artifact[OutlineSummary]) -> RoadFaces:
    """Read an outline's faces, borders and extent, in metres.

    Args:
        outline: Outline built from roads.
    """
    return RoadFaces(
        read_geometries(outline, "faces"), outline.read_frame("borders"), read_geometries(outline, "extent")[0]
    )

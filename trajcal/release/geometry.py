"""Geometry of exported tables: points, lines and zones, without positions that would disclose where users were."""

from typing import Any

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from trajcal.base.errors import InputError
from trajcal.blocks.steps import BLOCKS, BlocksSummary
from trajcal.ingest.steps import TOWERS
from trajcal.people.steps.zoning import build_zoning
from trajcal.release.settings import ExportSettings
from trajcal.study import Artifact
from trajcal.traffic.steps import COUNTS, CountsSummary

_POINT_PREFIXES = ("", "home_")
ZONE_COLUMNS = ("block_id", "cell_id", "actual", "tower_id")
ZONE_PAIRS = (("origin", "destination"), ("home", "work"), ("block_id", "neighbour_id"), ("tower_id", "other_tower_id"))


def attach_geometry(table: pd.DataFrame, zones: gpd.GeoDataFrame | None) -> gpd.GeoDataFrame:
    """Convert a table to a map layer in longitude and latitude.

    Coordinates give a point, or a line for a trip. Otherwise, one zone id gives the zone's shape and attributes, and
    two give a line between the zones with the attributes of both.

    Args:
        table: Exported rows.
        zones: Shapes and attributes indexed by id; None for a table with coordinates.
    """
    if "geometry" in table:
        return table
    if "origin_lon" in table:
        return _make_layer(
            table, _make_lines(_get_coordinates(table, "origin_"), _get_coordinates(table, "destination_"))
        )
    for prefix in _POINT_PREFIXES:
        if f"{prefix}lon" in table:
            return _make_layer(table, _make_points(_get_coordinates(table, prefix)))

    columns = find_zone_columns(table)
    if zones is None or not columns:
        raise InputError(
            "This table has no geometry, as it has no coordinates or zone ids. Export it as .csv or .parquet."
        )
    shapes = zones.geometry.to_numpy()
    attributes = pd.DataFrame(zones.drop(columns="geometry"))
    if len(columns) == 1:
        shape_by_id = pd.Series(shapes, zones.index)
        joined = _join_attributes(table, attributes, columns[0])
        return _make_layer(joined, shape_by_id.reindex(table[columns[0]]).to_numpy(na_value=None))

    interior_points = shapely.point_on_surface(shapes)
    centers = pd.DataFrame({"lon": shapely.get_x(interior_points), "lat": shapely.get_y(interior_points)}, zones.index)
    attributes = attributes.drop(columns=["lon", "lat"], errors="ignore")
    joined = table
    for column in columns:
        joined = _join_attributes(joined, attributes.add_prefix(f"{column.removesuffix('_id')}_"), column)
    return _make_layer(joined, _make_lines(*(centers.reindex(table[column]).to_numpy() for column in columns)))


def has_coordinates(table: pd.DataFrame) -> bool:
    """Return whether a table has its own geometry or coordinates.

    Args:
        table: Exported rows; only the columns are read.
    """
    return any(name in table for name in ("geometry", "origin_lon", *(f"{prefix}lon" for prefix in _POINT_PREFIXES)))


def find_zone_columns(table: pd.DataFrame) -> tuple[str, ...]:
    """Return the names of a table's one or two zone id columns, or an empty tuple.

    Args:
        table: Exported rows; only the columns are read.
    """
    candidates = (*ZONE_PAIRS, *((name,) for name in ZONE_COLUMNS))
    return next((names for names in candidates if set(names) <= set(table.columns)), ())


def _join_attributes(table: pd.DataFrame, attributes: pd.DataFrame, id_column: str) -> pd.DataFrame:
    renames = {name: f"{name}_of_zone" for name in attributes.columns if name in table}
    return table.join(attributes.rename(columns=renames), on=id_column)


def _get_coordinates(table: pd.DataFrame, prefix: str) -> np.ndarray:
    return table[[f"{prefix}lon", f"{prefix}lat"]].to_numpy(float)


def _make_points(coordinates: np.ndarray) -> np.ndarray:
    points = shapely.points(np.nan_to_num(coordinates))
    points[np.isnan(coordinates).any(axis=1)] = None
    return points


def _make_lines(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    coordinates = np.stack([starts, ends], axis=1)
    lines = shapely.linestrings(np.nan_to_num(coordinates))
    lines[np.isnan(coordinates).any(axis=(1, 2))] = None
    return lines


def _make_layer(table: pd.DataFrame, shapes: np.ndarray) -> gpd.GeoDataFrame:
    layer = gpd.GeoDataFrame(table, geometry=gpd.GeoSeries(shapes, table.index, crs=4326))
    layer.attrs = table.attrs
    return layer


def has_personal_positions(blocks: Artifact[BlocksSummary]) -> bool:
    """Return whether any position came from the records instead of a tower table, and so is personal data.

    Args:
        blocks: The study's blocks.
    """
    return bool(blocks.parents["towers"]) and not _read_listed_mask(blocks).all()


def _read_listed_mask(blocks: Artifact[BlocksSummary]) -> np.ndarray:
    return blocks.load_parent("towers").read_table("towers", ["listed"])["listed"].to_numpy()


def redact_personal_positions(table_name: str, table: pd.DataFrame, blocks: Artifact[BlocksSummary]) -> pd.DataFrame:
    """Remove everything derived from positions that came with the records.

    Args:
        table_name: `towers`, `blocks` or `adjacency`.
        table: Its rows.
        blocks: Blocks artifact that they come from.

    Raises:
        InputError: If the entire table is derived from such positions.
    """
    if not has_personal_positions(blocks):
        return table
    if table_name == "towers":
        return _select_listed_towers(table, _read_listed_mask(blocks))
    if blocks.summary["source"] in {"voronoi", "places"}:
        raise InputError(
            "These blocks are drawn around positions taken from the records, so their shapes show where users were. "
            "Make blocks from roads or zones, or add --individual."
        )
    return _redact_blocks(table) if table_name == "blocks" else table


def _select_listed_towers(towers: pd.DataFrame, listed: np.ndarray) -> pd.DataFrame:
    if not listed.any():
        raise InputError(
            "The towers' positions were taken from the records, so they show where users were. Add --individual to "
            "export them."
        )
    # Gaps in the site numbers would disclose the omitted positions.
    selected = towers[listed].drop(columns="site").reset_index(drop=True)
    selected.attrs["left_out"] = "positions taken from the records, which need --individual"
    return selected


def _redact_blocks(blocks: gpd.GeoDataFrame) -> gpd.GeoDataFrame:
    """Remove what depends on the positions in a block: its centre, its tower count, and an outer zone's shape."""
    shapes = np.where(blocks["outer"], None, blocks.geometry.to_numpy())
    interior_points = shapely.point_on_surface(shapes)
    redacted = blocks.drop(columns="towers").set_geometry(shapes, crs=blocks.crs)
    redacted = redacted.assign(lon=shapely.get_x(interior_points), lat=shapely.get_y(interior_points))
    return redacted.assign(area_km2=redacted["area_km2"].mask(redacted["outer"]))


def load_zone_shapes(table: pd.DataFrame, artifact: Artifact[Any], settings: ExportSettings) -> gpd.GeoDataFrame | None:
    """Load the cells, towers, blocks or districts that a table refers to.

    Args:
        table: Exported rows; only the columns are read.
        artifact: Artifact that the table comes from.
        settings: Provides `districts`, and `individual`, which allows personal positions.

    Returns:
        Shapes and attributes indexed by id; None if the table has its own coordinates or no zone column.
    """
    columns = find_zone_columns(table)
    if has_coordinates(table) or not columns:
        return None
    if "cell_id" in columns:
        return _load_cell_shapes(COUNTS.find_ancestor(artifact), settings)
    if "tower_id" in columns:
        towers = TOWERS.find_ancestor(artifact).read_frame("towers", ["tower_id", "lon", "lat", "listed"])
        towers = towers[towers.pop("listed") | settings.individual].drop_duplicates("tower_id", keep="last")
        return attach_geometry(towers, None).set_index("tower_id")
    blocks = BLOCKS.find_ancestor(artifact)
    shapes = _load_block_shapes(blocks, settings)
    if settings.districts:
        shapes = dissolve_districts(shapes, blocks, settings.districts)
    return shapes.set_index("block_id")


def dissolve_districts(
    shapes: gpd.GeoDataFrame, blocks: Artifact[BlocksSummary], district_count: int
) -> gpd.GeoDataFrame:
    """Dissolve block shapes into districts. The column `blocks` lists each district's block ids.

    Args:
        shapes: One row for each block, in block order.
        blocks: Blocks artifact.
        district_count: Number of districts.
    """
    zones = build_zoning(blocks, district_count)
    members = shapes.assign(district=zones.ids[zones.zone_of_block], geometry=shapes.make_valid())
    dissolved = members[["district", "block_id", "geometry"]].dissolve("district", aggfunc=" ".join)
    return dissolved.rename(columns={"block_id": "blocks"}).reset_index(names="block_id")


def _load_block_shapes(blocks: Artifact[BlocksSummary], settings: ExportSettings) -> gpd.GeoDataFrame:
    shapes = gpd.read_parquet(blocks.get_path("blocks.parquet"))
    return shapes if settings.individual else redact_personal_positions("blocks", shapes, blocks)


def _load_cell_shapes(counts: Artifact[CountsSummary], settings: ExportSettings) -> gpd.GeoDataFrame:
    if counts.parents.get("people") or counts.parents.get("blocks"):  # the cells of population counts are blocks
        return _load_block_shapes(BLOCKS.find_ancestor(counts), settings).set_index("block_id")
    return gpd.read_parquet(counts.get_path("cells.parquet")).set_index("cell_id")

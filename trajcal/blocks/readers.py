"""Readers of roads, water, boundaries and zones from map files. All geometry is in WGS 84 degrees."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from trajcal.base.errors import InputError
from trajcal.ingest.maps import LayerSpec, read_map
from trajcal.ingest.values import normalize_ids

# How strongly each road class separates blocks. Other classes, such as paths and service roads, have rank 0.
ROAD_RANKS = {"motorway": 5, "trunk": 5, "primary": 4, "secondary": 3, "tertiary": 2}
ROAD_RANKS |= dict.fromkeys(("residential", "unclassified", "living_street", "road"), 1)
ROAD_RANKS |= {f"{road}_link": 1 for road in ("motorway", "trunk", "primary", "secondary", "tertiary")}
_CLASS_COLUMNS = ("highway", "fclass", "road_class", "class", "type", "kind")
_ID_COLUMNS = ("block_id", "zone_id", "cell_id", "cellid", "square_id", "id", "code", "name")
_UNBUILT_CLASSES = ("proposed", "abandoned", "razed")
_RAILWAY_CLASSES = ("rail", "light_rail", "subway", "tram", "narrow_gauge", "monorail", "funicular")
_OPEN_WATER_CLASSES = (
    "water",
    "bay",
    "strait",
    "reservoir",
    "basin",
    "riverbank",
    "dock",
    "lake",
    "pond",
    "river",
    "canal",
    "coastline",
)
_MINOR_WATER_CLASSES = ("stream", "ditch", "drain", "wetland", "glacier")
_WATER_TAGS = ("natural", "waterway", "landuse", "fclass")
_NON_TUNNEL_VALUES = ("", "no", "0", "0.0", "f", "false", "building_passage")  # Values of the `tunnel` tag.
_LINE_TYPES = ("LineString", "LinearRing", "MultiLineString")
_POLYGON_TYPES = ("Polygon", "MultiPolygon")
_MAX_OVERLAP_SHARE = 0.02  # Share of the smaller zone. Smaller overlaps are treated as digitising errors.


def _has_road_tags(features: gpd.GeoDataFrame) -> bool:
    return bool(_has_tag_value(features, _CLASS_COLUMNS, ROAD_RANKS).any())


def _has_water_tags(features: gpd.GeoDataFrame) -> bool:
    return bool(_has_tag_value(features, (*_WATER_TAGS, *_CLASS_COLUMNS), _OPEN_WATER_CLASSES).any())


ROAD_THEME = LayerSpec(
    noun="road lines",
    geometries=("LineString",),
    layer_names=r"(?<!rail)road|street|highway|edges|道路|路网",
    flag="--layer",
    osm_layers={"lines": "highway IS NOT NULL"},
    fits=_has_road_tags,
)
WATER_THEME = LayerSpec(
    noun="water",
    geometries=("Polygon", "LineString"),
    layer_names="water|river|lake|水",
    flag="--water-layer",
    osm_layers={
        "multipolygons": "natural IS NOT NULL OR landuse IS NOT NULL OR other_tags LIKE '%waterway%'",
        "lines": "waterway IS NOT NULL OR other_tags LIKE '%coastline%'",
    },
    fits=_has_water_tags,
)
ZONE_THEME = LayerSpec(
    noun="polygons",
    geometries=("Polygon",),
    layer_names="zone|block|district|tract|grid|cell",
    flag="--layer",
    osm_layers={"multipolygons": "boundary = 'administrative'"},
)
BOUNDARY_THEME = replace(ZONE_THEME, layer_names="boundar|outline|border|extent|边界", flag="--boundary-layer")


def read_roads(
    path: Path, classes: tuple[str, ...] = (), datum: str = "wgs84", layer: str | None = None
) -> gpd.GeoDataFrame:
    """Read road lines from a map file, with the columns of `extract_road_lines`.

    Args:
        path: Map file.
        classes: Road classes that may bound a block; all by default.
        datum: Coordinate system of the file: "wgs84", "gcj02" or "bd09".
        layer: Layer name; detected by default.
    """
    return extract_road_lines(read_map(path, ROAD_THEME, datum, layer), classes, path.name)


def extract_road_lines(roads: gpd.GeoDataFrame, classes: tuple[str, ...], source_name: str) -> gpd.GeoDataFrame:
    """Extract and classify the road lines among map features.

    Args:
        roads: Map features. Unbuilt roads are dropped, as are railways and waterways unless `classes` names them.
        classes: Road classes that may bound a block; all if empty.
        source_name: Name of the input, for error messages.

    Returns:
        One row per LineString, with `name`, `road_class`, `rank` and `cuts`, which is false for tunnels and for classes
        outside `classes`.
    """
    roads = roads[roads.geom_type.isin(_LINE_TYPES)]
    if "highway" in roads:
        roads = roads[roads["highway"].notna() & ~roads["highway"].isin(_UNBUILT_CLASSES)]
    column = next((name for name in _CLASS_COLUMNS if name in roads), None)
    requested_classes = [name.lower() for name in classes]
    roads = roads[
        ~_get_normalized_text(roads, column).isin(
            {*_RAILWAY_CLASSES, *_OPEN_WATER_CLASSES, *_MINOR_WATER_CLASSES} - set(requested_classes)
        )
    ]
    if roads.empty:
        raise InputError(f"{source_name} holds no road lines.")
    # OSMnx lists several classes for a road that it merged from several ways; use the first.
    road_class = (
        _get_normalized_text(roads, column).str.replace(r"^\[\W*(\w+).*", r"\1", regex=True).replace("", "road")
    )
    if missing := [name for name in requested_classes if not road_class.eq(name).any()]:
        available_classes = ", ".join(road_class.value_counts().index[:15])
        raise InputError(f"{source_name} has no road of class {missing[0]!r}. Its classes are {available_classes}.")
    cuts = ~_is_tunnel(roads)
    if requested_classes:
        cuts &= road_class.isin(requested_classes)
    columns = {"road_class": road_class, "rank": road_class.map(ROAD_RANKS).fillna(0).astype(np.int8), "cuts": cuts}
    columns["name"] = roads["name"].astype("str").fillna("") if "name" in roads else ""
    return gpd.GeoDataFrame(columns, geometry=roads.geometry).explode(ignore_index=True)


def read_water(path: Path, datum: str = "wgs84", layer: str | None = None) -> np.ndarray:
    """Read lakes, rivers, canals and coastlines from a map file, as an array of polygons and lines.

    Args:
        path: Map file.
        datum: Coordinate system of the file: "wgs84", "gcj02" or "bd09".
        layer: Layer name; detected by default.
    """
    return extract_open_water(read_map(path, WATER_THEME, datum, layer), path.name)


def extract_open_water(features: gpd.GeoDataFrame, source_name: str) -> np.ndarray:
    """Extract lakes, rivers, canals and coastlines outside tunnels, as an array of valid polygons and lines.

    Args:
        features: Map features. If they have tags, only those tagged as open water are used.
        source_name: Name of the input, for error messages.
    """
    features = features[features.geom_type.isin(_LINE_TYPES + _POLYGON_TYPES) & ~_is_tunnel(features)]
    if _has_water_tags(features) or any(tag in features for tag in (*_WATER_TAGS, "highway")):
        is_water = _has_tag_value(features, (*_WATER_TAGS, *_CLASS_COLUMNS), _OPEN_WATER_CLASSES)
        features = features[
            is_water
            | _get_normalized_text(features, "other_tags").str.contains(
                '"waterway"=>"(?:riverbank|dock)"|"natural"=>"coastline"'
            )
        ]
    if features.empty:
        raise InputError(f"{source_name} holds no lakes, rivers or canals.")
    return features.make_valid().to_numpy()


def read_boundary(path: Path, datum: str = "wgs84", layer: str | None = None) -> shapely.Geometry:
    """Read the union of all polygons in a map file.

    Args:
        path: Map file.
        datum: Coordinate system of the file: "wgs84", "gcj02" or "bd09".
        layer: Layer name; detected by default.
    """
    return shapely.union_all(
        extract_polygons(read_map(path, BOUNDARY_THEME, datum, layer), path.name).geometry.to_numpy()
    )


def read_zones(
    path: Path, id_column: str | None = None, datum: str = "wgs84", layer: str | None = None
) -> gpd.GeoDataFrame:
    """Read polygons with their attributes, and give each a `block_id`.

    Args:
        path: Map file.
        id_column: Column with unique zone ids; detected by default.
        datum: Coordinate system of the file: "wgs84", "gcj02" or "bd09".
        layer: Layer name; detected by default.
    """
    zones = extract_polygons(read_map(path, ZONE_THEME, datum, layer), path.name)
    return zones.assign(block_id=get_feature_ids(zones, id_column, path.name))


def reject_overlapping_zones(zones: gpd.GeoDataFrame, source_name: str) -> None:
    """Raise `InputError` if two zones overlap by over 2% of the smaller, since a location counts for only one zone.

    Args:
        zones: Polygons with a `block_id` column.
        source_name: Name of the input, for error messages.
    """
    geometries = zones.geometry.to_numpy()
    first, second = shapely.STRtree(geometries).query(geometries, "intersects")
    is_pair = first < second
    first, second = first[is_pair], second[is_pair]
    smaller_area = np.minimum(shapely.area(geometries[first]), shapely.area(geometries[second]))
    share = shapely.area(shapely.intersection(geometries[first], geometries[second])) / smaller_area
    if (overlaps := share > _MAX_OVERLAP_SHARE).any():
        largest_index = share.argmax()
        ids = zones["block_id"].to_numpy()
        suffix = f", and {overlaps.sum() - 1:,} more pairs overlap" if overlaps.sum() > 1 else ""
        raise InputError(
            f"In {source_name}, zones {ids[first[largest_index]]} and {ids[second[largest_index]]} overlap by "
            f"{share[largest_index]:.0%} of the smaller{suffix}. Zones must be disjoint: keep a single level of zones, "
            "or remove the overlaps."
        )


def extract_polygons(features: gpd.GeoDataFrame, source_name: str) -> gpd.GeoDataFrame:
    """Extract the features that have an area, as valid polygons.

    Args:
        features: Map features, at least one of which must be a polygon.
        source_name: Name of the input, for error messages.
    """
    geometries = features.make_valid(method="structure", keep_collapsed=False)
    is_collection = geometries.geom_type == "GeometryCollection"
    geometries[is_collection] = geometries[is_collection].buffer(0)  # keeps only the polygons
    polygons = features.set_geometry(geometries)[geometries.geom_type.isin(_POLYGON_TYPES) & ~geometries.is_empty]
    if polygons.empty:
        raise InputError(f"{source_name} holds no polygons.")
    return polygons


def get_feature_ids(features: gpd.GeoDataFrame, column: str | None, source_name: str) -> pd.Series:
    """Return a unique string id for each feature.

    Args:
        features: Map features with lower-case column names.
        column: Id column. If None, the first conventional id column with unique values, or else row numbers from 1.
        source_name: Name of the input, for error messages.
    """
    if column and column.lower() not in features:
        raise InputError(f"{source_name} has no column {column!r}. Its columns are {', '.join(features.columns[:-1])}.")
    for name in [column.lower()] if column else [name for name in _ID_COLUMNS if name in features]:
        text = pa.array(features[name].convert_dtypes().astype("str").fillna("").tolist(), pa.string())
        ids = pd.Series(normalize_ids(text).to_pylist(), features.index, "str")
        if ids.ne("").all() and ids.is_unique:
            return ids
    if column:
        raise InputError(f"The column {column!r} of {source_name} is empty or repeated for some features.")
    return pd.Series(np.arange(1, len(features) + 1), index=features.index).astype("str")


def _is_tunnel(features: gpd.GeoDataFrame) -> pd.Series:
    other_tag = _get_normalized_text(features, "other_tags").str.extract('(?:^|,)"tunnel"=>"([^"]*)"')[0].fillna("")
    return ~(_get_normalized_text(features, "tunnel").isin(_NON_TUNNEL_VALUES) & other_tag.isin(_NON_TUNNEL_VALUES))


def _has_tag_value(features: gpd.GeoDataFrame, columns: Collection[str], values: Collection[str]) -> np.ndarray:
    """Return a mask of the features that have one of `values` in any of `columns`."""
    return np.any([_get_normalized_text(features, column).isin(list(values)) for column in columns], axis=0)


def _get_normalized_text(features: gpd.GeoDataFrame, column: str | None) -> pd.Series:
    values = features[column] if column in features else pd.Series("", index=features.index)
    return values.astype("str").fillna("").str.strip().str.lower()

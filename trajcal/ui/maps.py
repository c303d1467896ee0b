"""Pydeck layers and maps. No map contacts an external server unless a basemap is configured in `TRAJCAL_TILES`."""

import itertools
import json
import os
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import pydeck
import shapely
import streamlit as st
from pydeck.bindings.json_tools import default_serialize

from trajcal.base.files import hash_json
from trajcal.base.projection import METERS_PER_DEGREE, Projection
from trajcal.blocks.steps import BlocksSummary, OutlineSummary
from trajcal.charts.map_shapes import choose_scale_bar, make_flow_curves, read_outline_layer
from trajcal.charts.palette import MUTED_COLOR, WATER_COLOR, to_rgba
from trajcal.study import Artifact
from trajcal.ui import cache

BoundingBox = tuple[float, float, float, float]  # West, south, east and north, in degrees.

MAX_POLYGONS = 6_000
MAX_POINTS = 8_000
MAX_ROAD_LINES = 12_000
_PIXEL_UNITS = "'pixels'"  # Quoted, because pydeck parses a bare string as an expression.
_ARROWHEAD_VERTICES = np.array([1, -0.8 + 0.75j, -0.8 - 0.75j])  # Complex coordinates of an arrowhead that points east.
_MAX_ROADS = 2_500
_MAX_WATER_BODIES = 300
_MAX_STREET_LABELS = 14
_LABEL_GRID_SIZE = 5  # Rows and columns of a grid with at most one street label per square.
_FRAME_FILL_SHARE = 0.9  # Share of the frame's width or height that the data occupies.
_MAX_HEIGHT_PX = 560  # Height up to which a frame grows for data that is taller than wide.
_DEGREES_PER_PIXEL = 360 / 512  # At zoom level 0.

# The image is the map's canvas on the page background, plus the next legend in the same column.
# A basemap is omitted: it has a separate canvas, which the browser clears after each frame.
_SAVE_IMAGE_SCRIPT = """
window.trajcalSaveMap ??= (document.addEventListener("click", event => {
    const button = event.target.closest?.("[data-save-map]")
    if (!button) return
    const frame = button.closest("[class*=st-key-map-frame]")
    const map = frame.querySelector("canvas#deckgl-overlay") ?? frame.querySelector("canvas")
    const column = frame.closest("[data-testid=stColumn], [data-testid=stMain]")
    const follows = element => frame.compareDocumentPosition(element) & Node.DOCUMENT_POSITION_FOLLOWING
    const legend = [...column.querySelectorAll("[data-legend]")].find(follows)
    const page = getComputedStyle(document.querySelector("[data-testid=stApp]"))
    const scale = map.width / map.clientWidth
    const image = document.createElement("canvas")
    image.width = map.width
    image.height = map.height + (legend ? (legend.offsetHeight + 16) * scale : 0)
    const context = image.getContext("2d")
    context.fillStyle = page.backgroundColor
    context.fillRect(0, 0, image.width, image.height)
    context.drawImage(map, 0, 0)
    context.scale(scale, scale)
    context.textBaseline = "middle"
    const origin = legend?.getBoundingClientRect()
    for (const part of legend?.querySelectorAll("[data-swatch], [data-text]") ?? []) {
        const box = part.getBoundingClientRect()
        const style = getComputedStyle(part)
        const x = 8 + box.left - origin.left
        const y = map.clientHeight + 8 + box.top - origin.top
        context.font = `${style.fontWeight} ${style.fontSize} ${style.fontFamily}`
        context.fillStyle = part.hasAttribute("data-swatch") ? style.backgroundColor : style.color
        if (part.hasAttribute("data-swatch")) context.fillRect(x, y, box.width, box.height)
        else context.fillText(part.textContent, x, y + box.height / 2)
    }
    const link = document.createElement("a")
    link.href = image.toDataURL("image/png")
    link.download = "map.png"
    link.click()
}), true)
"""
_SAVE_IMAGE_STYLE = """
[class*=st-key-map-frame] { position: relative; gap: 0; padding: 0; overflow: hidden }
[class*=st-key-map-frame] > div:has([data-save-map]) {
    position: absolute; right: 0; bottom: 0; width: auto; z-index: 2 }
[data-save-map] { margin: 6px; padding: 1px 9px; font-size: .8rem; color: inherit; cursor: pointer;
                  background: #8c96a033; border: 1px solid #8c96a066; border-radius: 6px }
"""

_load_cached_outline = cache.cache_results()(read_outline_layer)


def _build_layer(layer_type: str, layer_id: str, columns: dict[str, Any], **style: Any) -> pydeck.Layer:
    """Build a layer from per-row `columns`, the only data sent to the browser. A `tip` column makes it pickable."""
    column_lists = {key: values.tolist() if hasattr(values, "tolist") else values for key, values in columns.items()}
    rows = [dict(zip(column_lists, row, strict=True)) for row in zip(*column_lists.values(), strict=True)]
    return pydeck.Layer(
        layer_type, rows, id=layer_id, pickable="tip" in columns, auto_highlight="tip" in columns, **style
    )


def _make_accessor(columns: dict[str, Any], column_name: str, value: Any) -> Any:
    """Return a constant `value` unchanged. Add a per-row `value` to `columns` and return its column name."""
    if np.isscalar(value) or (isinstance(value, list) and value and isinstance(value[0], int)):
        return value
    columns[column_name] = value
    return column_name


def _stack_coordinates(lon: Any, lat: Any) -> np.ndarray:
    return np.column_stack([lon, lat]).round(5)


def _get_vertex_lists(geometries: np.ndarray) -> list[list[list[float]]]:
    points, geometry_indices = shapely.get_coordinates(geometries, return_index=True)
    coordinates = points.round(5).tolist()
    offsets = np.searchsorted(geometry_indices, np.arange(len(geometries) + 1)).tolist()
    return [coordinates[start:end] for start, end in itertools.pairwise(offsets)]


def build_polygon_layer(
    layer_id: str, shapes: np.ndarray, fill_color: Any, line_color: list[int], line_width: float = 1, **columns: Any
) -> pydeck.Layer:
    """Build a polygon layer.

    Args:
        layer_id: Layer id, unique within a map.
        shapes: Shapely polygons or multipolygons in degrees, shape (n,).
        fill_color: One RGBA list, or an array of shape (n, 4).
        line_color: RGBA outline colour.
        line_width: Outline width in pixels.
        **columns: Per-shape values that a click returns. `tip` is the tooltip and makes the layer pickable.
    """
    parts, shape_indices = shapely.get_parts(shapes, return_index=True)
    rings, part_indices = shapely.get_rings(parts, return_index=True)
    vertices = _get_vertex_lists(rings)
    offsets = np.searchsorted(part_indices, np.arange(len(parts) + 1)).tolist()
    fill_accessor = _make_accessor(columns, "fill", fill_color)
    columns = {key: np.asarray(values)[shape_indices] for key, values in columns.items()}
    columns["rings"] = [vertices[start:end] for start, end in itertools.pairwise(offsets)]
    style = {"get_line_color": line_color, "get_line_width": line_width, "line_width_units": _PIXEL_UNITS}
    return _build_layer("PolygonLayer", layer_id, columns, get_polygon="rings", get_fill_color=fill_accessor, **style)


def build_point_layer(
    layer_id: str, lon: Any, lat: Any, radius: Any, fill_color: Any, line_color: list[int] | None = None, **columns: Any
) -> pydeck.Layer:
    """Build a layer of circles whose size does not depend on the zoom.

    Args:
        layer_id: Layer id, unique within a map.
        lon: Longitudes in degrees, shape (n,).
        lat: Latitudes in degrees, shape (n,).
        radius: Radius in pixels, scalar or shape (n,).
        fill_color: One RGBA list, or an array of shape (n, 4).
        line_color: RGBA outline colour, or None for no outline.
        **columns: Per-point values that a click returns. `tip` is the tooltip and makes the layer pickable.
    """
    style = {
        "get_radius": _make_accessor(columns, "r", radius),
        "get_fill_color": _make_accessor(columns, "fill", fill_color),
    }
    style |= {"stroked": True, "get_line_color": line_color, "line_width_min_pixels": 2} if line_color else {}
    return _build_layer(
        "ScatterplotLayer",
        layer_id,
        columns | {"at": _stack_coordinates(lon, lat)},
        get_position="at",
        radius_units=_PIXEL_UNITS,
        **style,
    )


def build_path_layer(layer_id: str, lines: np.ndarray, color: list[int], width: Any, **columns: Any) -> pydeck.Layer:
    """Build a polyline layer.

    Args:
        layer_id: Layer id, unique within a map.
        lines: Shapely line strings in degrees, shape (n,).
        color: RGBA colour.
        width: Line width in pixels, scalar or shape (n,).
        **columns: Per-line values that a click returns. `tip` is the tooltip and makes the layer pickable.
    """
    style = {
        "get_width": _make_accessor(columns, "w", width),
        "width_units": _PIXEL_UNITS,
        "joint_rounded": True,
        "cap_rounded": True,
    }
    return _build_layer(
        "PathLayer", layer_id, columns | {"path": _get_vertex_lists(lines)}, get_path="path", get_color=color, **style
    )


def build_arc_layer(
    layer_id: str, starts: np.ndarray, ends: np.ndarray, color: list[int], width: Any, **columns: Any
) -> pydeck.Layer:
    """Build a layer of curves between pairs of points.

    Args:
        layer_id: Layer id, unique within a map.
        starts: Longitude and latitude of each origin, shape (n, 2).
        ends: Longitude and latitude of each destination, shape (n, 2).
        color: RGBA colour.
        width: Line width in pixels, scalar or shape (n,).
        **columns: Per-curve values that a click returns. `tip` is the tooltip and makes the layer pickable.
    """
    return build_path_layer(layer_id, make_flow_curves(starts, ends), color, width, **columns)


def build_arrow_layer(
    layer_id: str, lon: np.ndarray, lat: np.ndarray, bbox: BoundingBox, color: list[int]
) -> pydeck.Layer:
    """Build a layer of evenly spaced arrowheads along a path.

    Args:
        layer_id: Layer id, unique within a map.
        lon: Longitudes of the path's vertices in degrees, shape (n,).
        lat: Latitudes of the path's vertices in degrees, shape (n,).
        bbox: Map extent in degrees, which sets the size and spacing of the arrowheads.
        color: RGBA colour.
    """
    projection = Projection.from_origin(*bbox[:2])
    size_m = max(projection.to_meters(np.array(bbox[2]), np.array(bbox[3]))) / 60
    points = np.column_stack(projection.to_meters(lon, lat)) @ [1, 1j]
    path_distances_m = np.append(0, np.abs(np.diff(points)).cumsum())
    arrow_distances_m = np.arange(
        5 * size_m, path_distances_m[-1] - 2 * size_m, max(11 * size_m, path_distances_m[-1] / 60)
    )
    segment_indices = np.searchsorted(path_distances_m, arrow_distances_m) - 1
    heading = (points[segment_indices + 1] - points[segment_indices]) / (
        path_distances_m[segment_indices + 1] - path_distances_m[segment_indices]
    )
    centers = points[segment_indices] + heading * (arrow_distances_m - path_distances_m[segment_indices])
    vertices = centers[:, None] + size_m * heading[:, None] * _ARROWHEAD_VERTICES
    shapes = shapely.polygons(np.stack(projection.to_degrees(vertices.real, vertices.imag), axis=-1))
    return build_polygon_layer(layer_id, shapes, color, color)


def build_text_layer(
    layer_id: str, lon: Any, lat: Any, text: Sequence[str], color: list[int], **style: Any
) -> pydeck.Layer:
    """Build a layer of text labels.

    Args:
        layer_id: Layer id, unique within a map.
        lon: Longitudes in degrees, shape (n,).
        lat: Latitudes in degrees, shape (n,).
        text: Text of each label.
        color: RGBA colour.
        **style: Additional properties of deck.gl's `TextLayer`.
    """
    font = {"get_size": 13, "character_set": "'auto'", "font_family": "'sans-serif'", "font_weight": 700}
    style = font | {"get_color": color} | style
    return _build_layer(
        "TextLayer",
        layer_id,
        {"at": _stack_coordinates(lon, lat), "text": list(text)},
        get_position="at",
        get_text="text",
        **style,
    )


def select_nearby_rows(bounds: np.ndarray, bbox: BoundingBox, max_rows: int) -> np.ndarray:
    """Return the indices of the features near a map extent, ordered by distance from its centre.

    Args:
        bounds: West, south, east and north of each feature in degrees, shape (n, 4).
        bbox: Map extent in degrees. Features farther from its centre than twice its longer side are dropped.
        max_rows: Maximum number of indices.
    """
    west, south, east, north = bbox
    center = np.array([west + east, south + north]) / 2
    max_distance = 2 * max(east - west, north - south)
    distances = np.maximum(bounds[:, :2] - center, center - bounds[:, 2:]).max(axis=1)
    rows = np.flatnonzero(distances < max_distance)
    return rows[np.argsort(distances[rows], kind="stable")[:max_rows]]


def build_scale_bar_layers(bbox: BoundingBox, color: list[int]) -> list[pydeck.Layer]:
    """Build a scale bar of a round length in the south-west corner. It is georeferenced, so it is correct at any zoom.

    Args:
        bbox: Visible map extent in degrees.
        color: RGBA colour of the bar and its label.
    """
    west, south, east, north = bbox
    meters_per_degree = METERS_PER_DEGREE * np.cos(np.radians(south))
    length_m, text = choose_scale_bar((east - west) * meters_per_degree)
    left = west + 0.02 * (east - west)
    right = left + length_m / meters_per_degree
    bottom = south + 0.025 * (north - south)
    top = bottom + 0.012 * (north - south)
    bar = shapely.linestrings([[(left, top), (left, bottom), (right, bottom), (right, top)]])
    return [
        build_path_layer("scale", bar, color, 1.5),
        build_text_layer(
            "scale-text", [(left + right) / 2], [bottom], [text], color, get_size=12, get_pixel_offset=[0, -11]
        ),
    ]


def _select_nearby_features(features: pd.DataFrame, bbox: BoundingBox) -> pd.DataFrame:
    return features.iloc[
        select_nearby_rows(features[["west", "south", "east", "north"]].to_numpy(), bbox, len(features))
    ]


def build_water_layers(outline: Artifact[OutlineSummary], bbox: BoundingBox) -> list[pydeck.Layer]:
    """Build the layers of water bodies and rivers near a bounding box.

    Args:
        outline: Map features from which the blocks were built.
        bbox: Map extent in degrees.
    """
    if not outline.has_table("water"):
        return []
    shapes = shapely.get_parts(
        _select_nearby_features(_load_cached_outline(outline, "water"), bbox).nlargest(_MAX_WATER_BODIES, "length")[
            "shape"
        ]
    )
    dimensions = shapely.get_dimensions(shapes)
    return [
        build_polygon_layer("water", shapes[dimensions == 2], to_rgba(WATER_COLOR, 150), to_rgba(WATER_COLOR, 0)),
        build_path_layer("rivers", shapes[dimensions == 1], to_rgba(WATER_COLOR, 200), 2),
    ]


def build_road_layers(
    outline: Artifact[OutlineSummary], bbox: BoundingBox, max_roads: int = _MAX_ROADS
) -> list[pydeck.Layer]:
    """Build the layers of the highest-ranked roads near a bounding box, with a few street names. Width grows with rank.

    Args:
        outline: Map features from which the blocks were built.
        bbox: Map extent in degrees.
        max_roads: Maximum number of road segments.
    """
    if not outline.has_table("roads"):
        return []
    visible_roads = (
        _select_nearby_features(_load_cached_outline(outline, "roads"), bbox)
        .sort_values("rank", ascending=False, kind="stable")
        .head(max_roads)
    )
    widths = (0.5 + 0.4 * visible_roads["rank"].to_numpy()).round(1)
    layers = [build_path_layer("roads", visible_roads["shape"].to_numpy(), to_rgba(MUTED_COLOR, 130), widths)]
    if "name" in visible_roads and len(labeled_roads := _select_street_labels(visible_roads, bbox)):
        layers.append(
            build_text_layer(
                "streets",
                labeled_roads["lon"],
                labeled_roads["lat"],
                labeled_roads["name"],
                to_rgba(MUTED_COLOR),
                get_size=11,
            )
        )
    return layers


def _select_street_labels(roads: pd.DataFrame, bbox: BoundingBox) -> pd.DataFrame:
    """Select the longest segment of each high-ranked named street, spaced so that the labels do not overlap."""
    west, south, east, north = bbox
    named_roads = roads[roads["name"] != ""].sort_values(["rank", "length"], ascending=False)
    midpoints = shapely.line_interpolate_point(named_roads["shape"].to_numpy(), 0.5, normalized=True)
    named_roads = named_roads.assign(lon=shapely.get_x(midpoints), lat=shapely.get_y(midpoints))
    named_roads = named_roads[
        named_roads["lon"].between(west, east) & named_roads["lat"].between(south, north)
    ].drop_duplicates("name")
    column = np.floor((named_roads["lon"] - west) / (east - west) * _LABEL_GRID_SIZE)
    row = np.floor((named_roads["lat"] - south) / (north - south) * _LABEL_GRID_SIZE)
    return named_roads[~(column * _LABEL_GRID_SIZE + row).duplicated()].head(_MAX_STREET_LABELS)


class _CompactDeck(pydeck.Deck):
    """Deck that serializes to JSON without whitespace."""

    def to_json(self) -> str:
        return json.dumps(self, default=default_serialize, separators=(",", ":"))


def compute_bounding_box(lon: Any, lat: Any, min_span_degrees: float = 0.012, margin: float = 0) -> BoundingBox:
    """Compute the bounding box of points, ignoring NaN.

    Args:
        lon: Longitudes in degrees.
        lat: Latitudes in degrees.
        min_span_degrees: Minimum width and height of the box.
        margin: Share of the span added on each side, to leave room for markers and labels.
    """
    west, east = _compute_padded_range(lon, min_span_degrees, margin)
    south, north = _compute_padded_range(lat, min_span_degrees, margin)
    return west, south, east, north


def _compute_padded_range(degrees: Any, min_span: float, margin: float) -> tuple[float, float]:
    low = np.nanmin(degrees)
    high = np.nanmax(degrees)
    padding = max((min_span - (high - low)) / 2, margin * (high - low))
    return low - padding, high + padding


def render_map(
    layers: Sequence[pydeck.Layer],
    bbox: BoundingBox,
    key: str,
    *,
    height: int = 520,
    width: int = 1_000,
    max_height: int = _MAX_HEIGHT_PX,
    savable: bool = True,
) -> dict[str, Any]:
    """Render a map fitted to a bounding box, with a scale bar.

    Args:
        layers: Layers from bottom to top.
        bbox: Extent to show, in degrees.
        key: Widget key.
        height: Minimum height in pixels.
        width: Expected width of the container in pixels, used to choose the zoom.
        max_height: Height in pixels up to which the map grows for a tall extent.
        savable: Whether to offer a PNG export. Reviewers never get one.

    Returns:
        The first selected row of each layer that has a selection, by layer id.
    """
    view, height, visible_bbox = _fit_view_state(bbox, width, height, max_height)
    style_url = os.environ.get("TRAJCAL_TILES")
    basemap = {"map_provider": "carto", "map_style": style_url} if style_url else {"map_provider": None}
    deck = _CompactDeck(
        [*layers, *build_scale_bar_layers(visible_bbox, get_text_color())],
        initial_view_state=view,
        tooltip={"text": "{tip}"},
        **basemap,
    )
    with st.container(border=True, key=f"map-frame-{hash_json(key)}"):
        event = st.pydeck_chart(deck, height=height, on_select="rerun", key=key)
        if savable and st.session_state.get("role") != "reviewer":
            _render_save_image_button()
    if style_url:
        st.caption(f"The basemap comes from `{urlsplit(style_url).hostname}`, which can log the areas that you view.")
    return {layer_id: rows[0] for layer_id, rows in event["selection"]["objects"].items() if rows}


def _render_save_image_button() -> None:
    """Render a client-side PNG export button. Call it after the map, in a container keyed `map-frame-*`."""
    help_text = "Save what is on the screen, with exact figures, as a PNG file without any basemap"
    button = f'<button data-save-map title="{help_text}">Save image</button>'
    st.html(
        f"<div>{button}<style>{_SAVE_IMAGE_STYLE}</style><script>{_SAVE_IMAGE_SCRIPT}</script></div>",
        unsafe_allow_javascript=True,
    )


def _fit_view_state(
    bbox: BoundingBox, width: int, height: int, max_height: int
) -> tuple[pydeck.ViewState, int, BoundingBox]:
    """Return the view state that fits `bbox`, the frame height in pixels, and an extent that is always visible."""
    west, south, east, north = map(float, bbox)
    lon = (west + east) / 2
    lat = (south + north) / 2
    # Length of a degree of latitude relative to one of longitude in Web Mercator.
    mercator_scale = 1 / np.cos(np.radians(lat))
    x_span = max(east - west, 1e-4)
    y_span = max((north - south) * mercator_scale, 1e-4)
    height = int(np.clip(width * y_span / x_span, height, max(height, max_height)))
    pixels_per_degree = _FRAME_FILL_SHARE * min(width / x_span, height / y_span)
    zoom = round(float(np.log2(pixels_per_degree * _DEGREES_PER_PIXEL)), 2)
    half_lon_span = 0.45 * width / pixels_per_degree  # Under half, as the frame may be narrower than `width`.
    half_lat_span = 0.5 * height / pixels_per_degree / mercator_scale
    visible_bbox = (lon - half_lon_span, lat - half_lat_span, lon + half_lon_span, lat + half_lat_span)
    return pydeck.ViewState(longitude=lon, latitude=lat, zoom=zoom), height, visible_bbox


def get_text_color() -> list[int]:
    """Return the RGBA text colour of the active light or dark theme."""
    return [240, 242, 246, 255] if st.context.theme.type == "dark" else [38, 42, 52, 255]


@cache.cache_results()
def load_simplified_shapes(artifact: Artifact[Any], name: str) -> np.ndarray:
    """Load an artifact's polygons, simplified to at most 60,000 vertices plus 6 per polygon to limit the payload.

    Args:
        artifact: The artifact with a GeoParquet table.
        name: Table name.
    """
    shapes = cache.load_geometries(artifact, name).geometry.to_numpy()
    tolerance = 0.00004
    while shapely.get_num_coordinates(simplified := shapely.simplify(shapes, tolerance)).sum() > 60_000 + 6 * len(
        shapes
    ):
        tolerance *= 2
    return simplified


def build_background_layers(
    blocks: Artifact[BlocksSummary] | None, sites: pd.DataFrame, bbox: BoundingBox
) -> list[pydeck.Layer]:
    """Build the layers that give orientation without a basemap: sites, over water and roads or else block outlines.

    Args:
        blocks: Blocks of the study. If None, only the sites are drawn.
        sites: Sites with `lon` and `lat` columns.
        bbox: Map extent in degrees.
    """
    nearby_sites = subsample_points(sites, bbox, MAX_POINTS // 4)
    site_layer = build_point_layer("towers", nearby_sites["lon"], nearby_sites["lat"], 2, to_rgba(MUTED_COLOR, 170))
    if blocks is None or blocks.summary["source"] == "places":
        return [site_layer]
    if blocks.summary["source"] == "roads":
        outline = blocks.load_parent("outline")
        return [*build_water_layers(outline, bbox), *build_road_layers(outline, bbox), site_layer]
    return [
        build_polygon_layer(
            "backdrop", select_block_outlines(blocks, bbox), to_rgba(MUTED_COLOR, 22), to_rgba(MUTED_COLOR, 95)
        ),
        site_layer,
    ]


def subsample_points(points: pd.DataFrame, bbox: BoundingBox, max_points: int) -> pd.DataFrame:
    """Select the points nearest to a map extent, or a uniform sample if the extent alone contains too many.

    Args:
        points: Table with `lon` and `lat` columns.
        bbox: Map extent in degrees.
        max_points: Maximum number of rows returned.
    """
    west, south, east, north = bbox
    inside = points[points["lon"].between(west, east) & points["lat"].between(south, north)]
    if len(inside) > max_points:
        return inside.sample(max_points, random_state=0)
    return points.iloc[select_nearby_rows(points[["lon", "lat", "lon", "lat"]].to_numpy(), bbox, max_points)]


def build_block_water_layers(blocks: Artifact[BlocksSummary], bbox: BoundingBox) -> list[pydeck.Layer]:
    """Build the water layers of the map from which blocks were built, if there is one.

    Args:
        blocks: Blocks of the study.
        bbox: Map extent in degrees.
    """
    return build_water_layers(blocks.load_parent("outline"), bbox) if blocks.parents["outline"] else []


def select_block_outlines(blocks: Artifact[BlocksSummary] | None, bbox: BoundingBox) -> np.ndarray:
    """Return the simplified polygons of the blocks near a map extent, excluding outer zones.

    Args:
        blocks: Blocks of the study. If None or without polygons, the result is empty.
        bbox: Map extent in degrees.
    """
    if blocks is None or blocks.summary["source"] == "places":
        return np.array([], object)
    shapes = load_simplified_shapes(blocks, "blocks")[~cache.load_geometries(blocks, "blocks")["outer"].to_numpy()]
    return shapes[select_nearby_rows(shapely.bounds(shapes), bbox, MAX_POLYGONS // 6)]


def compute_city_bounds(sites: pd.DataFrame) -> BoundingBox:
    """Compute the bounding box of the 1st to 99th percentile of coordinates, so that remote sites do not set the zoom.

    Args:
        sites: Table with `lon` and `lat` columns.
    """
    return compute_bounding_box(sites["lon"].quantile([0.01, 0.99]), sites["lat"].quantile([0.01, 0.99]))

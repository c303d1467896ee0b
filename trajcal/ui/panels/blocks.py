"""Blocks page: the block map and the forms that build blocks."""

from typing import Any

import numpy as np
import pandas as pd
import shapely
import streamlit as st

from trajcal.base.errors import InputError
from trajcal.base.formatting import format_count
from trajcal.blocks.settings import BlockSettings, FetchSettings
from trajcal.blocks.steps import BlocksSummary, OutlineSummary
from trajcal.blocks.steps.building import compute_max_block_count, summarize_blocks
from trajcal.blocks.zones import build_voronoi_polygons
from trajcal.catalog import COMMANDS
from trajcal.charts.palette import GOOD_COLOR, MUTED_COLOR, RAW_COLOR, SEQUENTIAL_COLORS, interpolate_colors, to_rgba
from trajcal.ingest.steps import RECORDS, TOWERS, RecordsSummary, TowersSummary
from trajcal.ingest.steps.reading import get_projection
from trajcal.study import Artifact, Study
from trajcal.ui import cache, maps
from trajcal.ui.downloads import render_export_button
from trajcal.ui.forms import render_file_input, render_settings_form, resolve_data_path
from trajcal.ui.jobs import has_active_job, start_job
from trajcal.ui.widgets import render_command_line, render_legend, render_metrics, render_page_link, render_url_choice

_LAYER_NAMES = ("Blocks", "Towers", "Roads", "Voronoi polygons")
_DEFAULT_LAYER_NAMES = ("Blocks", "Towers")
_COLOR_COLUMNS = {
    "Area": ("area_km2", "Area (km²)"),
    "Towers": ("towers", "Towers"),
    "Activity": ("records", "Records"),
}
_MAX_SLIDER_BLOCK_COUNT = 2_000


@cache.cache_results()
def _get_block_statistics(blocks: Artifact[BlocksSummary], records: Artifact[RecordsSummary] | None) -> pd.DataFrame:
    return summarize_blocks(blocks, records)


@cache.cache_results(12)
def _build_tower_layer(towers: Artifact[TowersSummary], bbox: maps.BoundingBox, *, as_voronoi: bool) -> Any:
    sites = cache.load_table(towers, "sites")
    if as_voronoi:  # Subsampling the sites would change the polygons.
        sites = sites.iloc[
            maps.select_nearby_rows(sites[["lon", "lat", "lon", "lat"]].to_numpy(), bbox, maps.MAX_POLYGONS)
        ]
        voronoi_polygons = get_projection(towers).unproject_geometry(
            build_voronoi_polygons(sites["x"].to_numpy(), sites["y"].to_numpy())
        )
        return maps.build_polygon_layer("voronoi", voronoi_polygons, [0, 0, 0, 0], to_rgba(GOOD_COLOR, 200))
    sites = maps.subsample_points(sites, bbox, maps.MAX_POLYGONS)
    return maps.build_point_layer(
        "towers", sites["lon"], sites["lat"], 2.2 if len(sites) < 1_000 else 1.2, to_rgba(RAW_COLOR)
    )


def _build_block_layer(summary: pd.DataFrame, shapes: np.ndarray, values: pd.Series, bbox: maps.BoundingBox) -> Any:
    rows = maps.select_nearby_rows(shapely.bounds(shapes), bbox, maps.MAX_POLYGONS)
    colors = interpolate_colors(values.rank(pct=True).to_numpy())
    fill = np.array(
        [to_rgba(color, 45 if is_outer else 225) for color, is_outer in zip(colors, summary["outer"], strict=True)]
    )
    tooltips = [_format_block_tooltip(block) for block in summary.iloc[rows].itertuples()]
    return maps.build_polygon_layer("blocks", shapes[rows], fill[rows], [255, 255, 255, 200], tip=tooltips, row=rows)


def _format_block_tooltip(block: Any) -> str:
    block_type = "Outer zone" if block.outer else "Block"
    counts_text = f"{format_count(block.towers, 'tower')}, {format_count(block.records, 'record')}"
    return f"{block_type} {block.block_id}\n{block.area_km2:.2f} km², {counts_text}"


def render_block_map(
    study: Study, blocks: Artifact[BlocksSummary], layer_names: list[str], color_by: str, height: int, width: int
) -> int | None:
    """Render a choropleth map of the blocks, coloured by percentile rank.

    Args:
        study: Study whose records provide each block's activity.
        blocks: Blocks to draw.
        layer_names: Subset of "Blocks", "Towers", "Roads" and "Voronoi polygons".
        color_by: "Area", "Towers" or "Activity". A measure that is zero everywhere falls back to area.
        height: Minimum map height in pixels.
        width: Expected map width in pixels.

    Returns:
        The index of the clicked block, or None.
    """
    statistics = _get_block_statistics(blocks, RECORDS.get_selected(study))
    shapes = maps.load_simplified_shapes(blocks, "blocks")
    column, label = _COLOR_COLUMNS[color_by]
    if not statistics[column].any():
        column, label = _COLOR_COLUMNS["Area"]
    is_inner = ~statistics["outer"].to_numpy()
    values = statistics[column].where(is_inner)
    bbox: maps.BoundingBox = tuple(shapely.total_bounds(shapes[is_inner]))
    outline = blocks.load_parent("outline") if blocks.parents["outline"] else None
    layers = maps.build_block_water_layers(blocks, bbox)
    legend_items = {}
    if "Blocks" in layer_names:
        layers.append(_build_block_layer(statistics, shapes, values, bbox))
        legend_values = values.quantile(np.linspace(0, 1, len(SEQUENTIAL_COLORS)), interpolation="nearest")
        decimals = 2 if column == "area_km2" else 0
        legend_items = {
            f"{value:,.{decimals}f}": shade for value, shade in zip(legend_values, SEQUENTIAL_COLORS, strict=True)
        }
        legend_items |= {} if is_inner.all() else {"Outer zone": MUTED_COLOR}
    if "Roads" in layer_names and outline:
        layers += maps.build_road_layers(outline, bbox, maps.MAX_ROAD_LINES)
    for name, legend_label, color in (
        ("Voronoi polygons", "Voronoi polygon", GOOD_COLOR),
        ("Towers", "Tower", RAW_COLOR),
    ):
        if name in layer_names and blocks.parents["towers"]:
            layers.append(_build_tower_layer(blocks.load_parent("towers"), bbox, as_voronoi=name != "Towers"))
            legend_items[legend_label] = color
    clicked_block = maps.render_map(layers, bbox, f"blocks-{blocks.id}", height=height, width=width).get("blocks")
    render_legend(legend_items, f"{label} per block" if "Blocks" in layer_names else "")
    return clicked_block["row"] if clicked_block else None


def render_blocks(study: Study, selected_blocks: Artifact[BlocksSummary]) -> None:
    """Render the block statistics, the map with its controls, and the downloads.

    Args:
        study: Study shown on the page.
        selected_blocks: The study's selected blocks.
    """
    metrics_container = st.container()
    left, right = st.columns([3, 1])
    with right:
        layer_names = [name for name in _LAYER_NAMES if st.checkbox(name, name in _DEFAULT_LAYER_NAMES)]
        color_by = render_url_choice(st.selectbox, "Colour blocks by", "colour", list(_COLOR_COLUMNS))
        blocks = (
            _preview_block_count(study, selected_blocks)
            if selected_blocks.summary["source"] == "roads"
            else selected_blocks
        )
    with metrics_container:
        render_metrics(
            {
                "Blocks": blocks.summary["blocks"],
                "Median area": f"{blocks.summary['median_area_km2']:.3g} km²",
                "Outer zones": blocks.summary["outer_zones"],
                "Towers beyond the map": blocks.summary["towers_in_outer_zones"],
            }
        )
        for note in blocks.summary.get("notes", []):
            st.warning(note, icon=":material/warning:")
    with left:
        block_index = render_block_map(study, blocks, layer_names, color_by, height=480, width=760)
    with right:
        _render_block_details(study, blocks, block_index, is_selected=blocks == selected_blocks)
    with st.container(horizontal=True):
        render_export_button(study, "GeoPackage", "blocks", "gpkg", run=blocks.id)
        render_export_button(study, "GeoJSON", "blocks", "geojson", run=blocks.id)
    outline_settings = blocks.load_parent("outline").settings if blocks.parents["outline"] else {"voronoi": True}
    render_command_line(study, "blocks", outline_settings | blocks.settings)


@cache.cache_results()
def _get_max_block_count(outline: Artifact[OutlineSummary], towers: Artifact[TowersSummary] | None) -> int:
    return compute_max_block_count(outline, towers)


def _preview_block_count(study: Study, selected_blocks: Artifact[BlocksSummary]) -> Artifact[BlocksSummary]:
    """Render the block count slider and return the blocks to show. A preview does not modify the study."""
    towers = selected_blocks.load_parent("towers") if selected_blocks.parents["towers"] else None
    max_count = min(_get_max_block_count(selected_blocks.load_parent("outline"), towers), _MAX_SLIDER_BLOCK_COUNT)
    current_count = selected_blocks.summary["blocks"]
    count = st.slider(
        "Blocks to make", 1, max(max_count, current_count, 2), current_count, key=f"count-{selected_blocks.id}"
    )
    if count == current_count:
        return selected_blocks
    with st.spinner("Rebuilding blocks"), study.open_trial() as trial_study:
        trial_blocks = COMMANDS["blocks"].run(study=trial_study, count=count)
    st.caption("This preview is visible only to you. Applying it makes all results based on the current blocks stale.")
    if st.button("Use these blocks", type="primary", disabled=has_active_job(study)):
        start_job(study, "Making blocks", ("blocks", {"count": count}))
    return trial_blocks


def _render_block_details(
    study: Study, blocks: Artifact[BlocksSummary], block_index: int | None, *, is_selected: bool
) -> None:
    if block_index is None:
        st.caption("Click a block for its details.")
        return
    block = _get_block_statistics(blocks, RECORDS.get_selected(study)).iloc[block_index]
    neighbor_count = (cache.load_table(blocks, "adjacency") == block_index).to_numpy().sum()
    st.text(f"{_format_block_tooltip(block)}, {format_count(neighbor_count, 'neighbour')}")
    if is_selected:
        render_page_link("Trajectories", "People who live here", order="Living in a block", home=block_index)


def render_blocks_form(study: Study) -> None:
    """Render the form that builds blocks from roads, custom zones or Voronoi polygons.

    Args:
        study: Study shown on the page.
    """
    source = st.radio("From", ["Roads", "My own zones", "The towers' Voronoi polygons"], horizontal=True)
    values: dict[str, Any] = {"voronoi": True}
    if source == "Roads":
        values = {"roads": render_file_input(study, "Roads", "roads", "For a shapefile, upload all of its files.")}
        values |= render_settings_form(
            BlockSettings, ("count", "road_class", "layer", "road_datum"), "roads", column_count=4
        )
    elif source == "My own zones":
        values = {"zones": render_file_input(study, "Zones", "zones")} | render_settings_form(
            BlockSettings, ("zone_id", "layer", "road_datum"), "zones"
        )
    if source != "My own zones" and st.toggle("Use a boundary or water"):
        for name in ("boundary", "water") if source == "Roads" else ("boundary",):
            values |= {name: render_file_input(study, name.title(), name)} | render_settings_form(
                BlockSettings, [f"{name}_layer", f"{name}_datum"], name
            )
    if st.button("Make blocks", type="primary", disabled=not next(iter(values.values()))):
        start_job(study, "Making blocks", ("blocks", values))


def render_road_fetch_form(study: Study) -> None:
    """Render the form that downloads OpenStreetMap roads and builds blocks from them.

    Args:
        study: Study whose towers set the default extent.
    """
    st.warning(
        "This contacts the server below, which receives the area and this machine's IP address. No records are sent."
    )
    towers = TOWERS.get_selected(study)
    bbox = maps.compute_city_bounds(cache.load_table(towers, "sites")) if towers else (0.0, 0.0, 0.0, 0.0)
    bounds = dict(zip(("west", "south", "east", "north"), np.round(bbox, 2).tolist(), strict=True))
    values = render_settings_form(FetchSettings, bounds, "fetch", bounds, column_count=4)
    st.text(f"Server: {FetchSettings.model_fields['server'].default}")
    filename = st.text_input("Save in the data directory as", "osm-roads.gpkg")
    if st.button("Fetch roads and make blocks"):
        if (output_path := resolve_data_path(filename)).exists():
            raise InputError(f"{filename} exists already. Choose another name.")
        start_job(
            study, "Fetching roads", ("fetch-roads", values | {"out": output_path}), ("blocks", {"roads": output_path})
        )

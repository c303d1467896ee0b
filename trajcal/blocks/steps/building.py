"""The step that builds a study's blocks and assigns sites to them, and statistics of its result."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from trajcal.base import progress
from trajcal.base.errors import InputError
from trajcal.base.formatting import format_count
from trajcal.base.projection import Projection
from trajcal.blocks.settings import MAX_BLOCKS, BlockSettings
from trajcal.blocks.steps import BLOCKS, MERGES, OUTLINE, BlocksSummary, MergesSummary, OutlineSummary
from trajcal.blocks.steps.outline import build_outline, read_faces, read_geometries
from trajcal.blocks.streets import assign_faces_to_blocks, compute_merge_order, count_sites_per_face, merge_faces
from trajcal.blocks.zones import build_outer_zones, build_voronoi_polygons, find_adjacent_pairs, locate_points
from trajcal.ingest.steps import RECORDS, TOWERS, RecordsSummary, TowersSummary
from trajcal.ingest.steps.reading import get_projection, read_site_blocks
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.command import OutputLine
from trajcal.study import Artifact, Study

_NO_SITES = pd.DataFrame({"lon": [], "lat": []})


@expose_with_options(BlockSettings)
def build_blocks(study: Study, settings: BlockSettings) -> Artifact[BlocksSummary]:
    """Build blocks from roads, zones or the sites' Voronoi polygons, and assign each tower to one block.

    If `count` is the only option, the study's stored road faces are merged again, without the map files.

    Args:
        study: The study or its directory, which is created if necessary.
        settings: The options, passed as keywords.
    """
    if (records := RECORDS.get_selected(study)) and records.summary["visits"]:
        raise InputError("A study of visits has its own places, and needs no blocks.")
    if settings.roads or settings.zones or settings.voronoi:
        OUTLINE.select_artifact(study, build_outline(study, settings))
    elif settings.model_fields_set != {"count"} or not _has_roads(study):
        raise InputError("Specify the source of the blocks: --roads FILE, --zones FILE or --voronoi.")
    return _build_and_select(study, settings.count)


def format_blocks_result(blocks: Artifact[BlocksSummary]) -> Iterator[OutputLine]:
    """Yield the output of `trajcal blocks`.

    Args:
        blocks: Result of `build_blocks`.
    """
    summary = blocks.summary
    yield "Blocks", summary["blocks"]
    yield "Built from", "Voronoi polygons of sites" if summary["source"] == "voronoi" else summary["source"]
    yield "Median area", f"{summary['median_area_km2']:,.3f} km²"
    if summary["outer_zones"]:
        yield "Outer zones", summary["outer_zones"]
        yield "Towers in outer zones", summary["towers_in_outer_zones"]
    yield from summary.get("notes", [])


def assign_towers_to_blocks(study: Study, last_settings: dict[str, Any]) -> Artifact[BlocksSummary]:
    """Assign the current towers to the selected blocks, which keep their geometry and ids.

    If no blocks were requested, each site's Voronoi polygon becomes a block.

    Args:
        study: Draft of the study.
        last_settings: Stored settings of the last blocks, which supply `count`.
    """
    previous = BLOCKS.get_selected(study)
    outline = OUTLINE.get_selected(study)
    can_reuse = previous and outline and previous.parents["outline"] == outline.id and not previous.list_broken_files()
    return _build_and_select(study, last_settings.get("count", BlockSettings().count), previous if can_reuse else None)


def restore_blocks(study: Study) -> None:
    """After a source is removed, select the earlier blocks of the remaining towers, or rebuild them.

    Args:
        study: Draft of the study, with the remaining towers selected.
    """
    previous = BLOCKS.get_selected(study)
    towers = TOWERS.get_selected(study)
    if previous is None or previous.parents["towers"] == (towers and towers.id):
        return
    parents = {"outline": previous.parents["outline"], "towers": towers and towers.id}
    matching = [
        blocks
        for blocks in BLOCKS.list_artifacts(study)
        if (blocks.parents, blocks.settings) == (parents, previous.settings)
    ]
    if matching:
        BLOCKS.select_artifact(study, matching[-1])
    elif towers or previous.summary["source"] in {"roads", "zones"}:
        _build_and_select(study, previous.settings.get("count", BlockSettings().count))


def _has_roads(study: Study) -> bool:
    outline = OUTLINE.get_selected(study)
    return outline is not None and outline.summary["source"] == "roads"


def _build_and_select(
    study: Study, block_count: int, reused_blocks: Artifact[BlocksSummary] | None = None
) -> Artifact[BlocksSummary]:
    """Build and select blocks with the geometry of `reused_blocks`, or else from the study's outline."""
    outline = OUTLINE.get_selected(study)
    source = outline.summary["source"] if outline else "voronoi"
    towers = TOWERS.get_or_build(study) if source == "voronoi" else TOWERS.get_selected(study)
    sites = towers.read_frame("sites") if towers else _NO_SITES

    def write_blocks(directory: Path) -> BlocksSummary:
        progress.report_progress("Making blocks")
        if towers and towers.summary["visits"]:
            return _write_place_blocks(directory, sites)
        extent = read_geometries(outline, "extent")[0] if outline else None
        projection = get_projection(outline if extent else towers)  # type: ignore[arg-type]
        x, y = projection.to_meters(sites["lon"].to_numpy(), sites["lat"].to_numpy())
        if extent and len(x):
            _reject_distant_towers(sites, projection, extent)
        if reused_blocks:
            inner_blocks = _read_inner_blocks(reused_blocks, projection)
            extent = extent or shapely.union_all(shapely.make_valid(inner_blocks.geometry.to_numpy()))
        elif outline and source == "roads":
            inner_blocks = _build_street_blocks(study, outline, towers, x, y, block_count)
        elif outline and source == "zones":
            inner_blocks = _read_stored_zones(outline)
        else:
            inner_blocks = _build_voronoi_blocks(sites, x, y, extent)
        blocks, block_of_site = _add_outer_zones(inner_blocks, x, y, extent)
        geometries = blocks.geometry.to_numpy()
        find_adjacent_pairs(geometries).to_parquet(directory / "adjacency.parquet")
        blocks.insert(2, "area_km2", shapely.area(geometries) / 1e6)
        blocks = blocks.set_geometry(projection.unproject_geometry(geometries), crs=4326)
        summary = _write_block_tables(directory, blocks, block_of_site, sites, source)
        if outline and (skipped_count := outline.summary.get("features_without_a_polygon")):
            summary["notes"] = [
                f"Left out of the zones for having no readable polygon: {format_count(skipped_count, 'feature')}."
            ]
        return summary

    settings = {"count": block_count} if source == "roads" else {}
    parents: dict[str, Artifact[Any] | None] = {"outline": outline, "towers": towers}
    blocks = BLOCKS.build_artifact(
        study, write_blocks, parents=parents, settings=settings, identity=reused_blocks and [settings, reused_blocks.id]
    )
    return BLOCKS.select_artifact(study, blocks)


def _make_block_frame(block_ids: list[str], geometries: np.ndarray, *, outer: bool = False) -> gpd.GeoDataFrame:
    """Create a frame of blocks from geometries in metres."""
    return gpd.GeoDataFrame({"block_id": pd.array(block_ids, "str"), "outer": outer}, geometry=geometries)


def _read_inner_blocks(blocks: Artifact[BlocksSummary], projection: Projection) -> gpd.GeoDataFrame:
    """Read stored blocks in metres, with their zone attributes and without outer zones or tower-dependent columns."""
    stored = gpd.read_parquet(blocks.get_path("blocks.parquet")).query("~outer")
    attributes = pd.DataFrame(stored).drop(columns=["geometry", "area_km2", "towers", "lon", "lat"])
    return gpd.GeoDataFrame(attributes, geometry=projection.project_geometry(stored.geometry.to_numpy()))


def _read_stored_zones(outline: Artifact[OutlineSummary]) -> gpd.GeoDataFrame:
    """Read the user-supplied zones in metres, with their attributes."""
    faces = outline.read_frame("faces")
    zones = _make_block_frame(faces["block_id"].tolist(), read_geometries(outline, "faces"))
    return zones.join(faces.drop(columns=["shape", "block_id"]).convert_dtypes())


def _build_voronoi_blocks(
    sites: pd.DataFrame, x: np.ndarray, y: np.ndarray, extent: shapely.Geometry | None
) -> gpd.GeoDataFrame:
    is_inside = shapely.intersects_xy(extent, x, y) if extent else np.ones(len(x), bool)
    if is_inside.sum() > MAX_BLOCKS:
        raise InputError(
            f"A block for each of {is_inside.sum():,} tower sites is more than the limit of {MAX_BLOCKS:,}. "
            "Make blocks with `trajcal blocks` from --roads or --zones, or give --voronoi a smaller --boundary."
        )
    return _make_block_frame(
        _make_site_ids(sites[is_inside]), build_voronoi_polygons(x[is_inside], y[is_inside], extent)
    )


def _add_outer_zones(
    inner_blocks: gpd.GeoDataFrame, x: np.ndarray, y: np.ndarray, extent: shapely.Geometry | None
) -> tuple[gpd.GeoDataFrame, np.ndarray]:
    """Append outer zones for the sites outside the blocks, and return the blocks and each site's block index.

    If `extent` is None, the blocks are the Voronoi polygons of the same sites.
    """
    if extent is None:
        return inner_blocks, np.arange(len(x))
    block_of_site = locate_points(x, y, inner_blocks.geometry.to_numpy(), extent)
    is_outside = block_of_site < 0
    if not is_outside.any():
        return inner_blocks, block_of_site
    zone_ids, geometries, sector = build_outer_zones(x[is_outside], y[is_outside], extent)
    block_of_site[is_outside] = len(inner_blocks) + sector
    return pd.concat(
        [inner_blocks, _make_block_frame(zone_ids, geometries, outer=True)], ignore_index=True
    ), block_of_site


def _write_place_blocks(directory: Path, sites: pd.DataFrame) -> BlocksSummary:
    """Write each place of a study of visits as a block with point geometry."""
    points = gpd.points_from_xy(sites["lon"], sites["lat"], crs=4326)
    places = gpd.GeoDataFrame({"block_id": sites["tower_id"], "outer": False, "area_km2": 0.0}, geometry=points)
    return _write_block_tables(directory, places, np.arange(len(sites)), sites, "places")


def _build_street_blocks(
    study: Study,
    outline: Artifact[OutlineSummary],
    towers: Artifact[TowersSummary] | None,
    x: np.ndarray,
    y: np.ndarray,
    block_count: int,
) -> gpd.GeoDataFrame:
    faces = read_faces(outline)
    site_counts = count_sites_per_face(faces, x, y) if towers else None

    def write_merges(directory: Path) -> MergesSummary:
        compute_merge_order(faces, site_counts).to_parquet(directory / "merges.parquet")
        return {}

    merges = MERGES.build_artifact(study, write_merges, parents={"outline": outline, "towers": towers}).read_frame(
        "merges"
    )
    return _make_block_frame(*merge_faces(faces, merges, block_count, site_counts))


def _make_site_ids(sites: pd.DataFrame) -> list[str]:
    """Return each site's first tower id, with a numeric suffix if that tower has been at several sites."""
    occurrence = sites.groupby("tower_id").cumcount()
    return (sites["tower_id"] + (" #" + (occurrence + 1).astype(str)).where(occurrence > 0, "")).tolist()


def _reject_distant_towers(sites: pd.DataFrame, projection: Projection, extent: shapely.Geometry) -> None:
    lon, lat = sites["lon"].to_numpy(), sites["lat"].to_numpy()
    shapely.prepare(extent)
    if shapely.intersects_xy(extent, *projection.to_meters(lon, lat)).any():
        return
    if shapely.intersects_xy(extent, *projection.to_meters(lat, lon)).any():
        raise InputError("The towers fit the map only with latitude and longitude swapped. Swap those two columns.")
    distance_km = shapely.distance(extent.convex_hull, shapely.points(*projection.to_meters(lon, lat))).min() / 1000
    raise InputError(
        f"No tower lies within the roads or zones; the nearest is {distance_km:,.1f} km away. "
        "Check that both cover the same city."
    )


def _write_block_tables(
    directory: Path, blocks: gpd.GeoDataFrame, block_of_site: np.ndarray, sites: pd.DataFrame, source: str
) -> BlocksSummary:
    """Write the blocks with their tower counts and centres: the median site position, or else an interior point."""
    centers = sites[["lon", "lat"]].groupby(block_of_site).median().reindex(blocks.index)
    if blocks["area_km2"].any():
        interior_points = shapely.point_on_surface(blocks.geometry.to_numpy())
        centers = centers.fillna(pd.DataFrame(shapely.bounds(interior_points)[:, :2], columns=["lon", "lat"]))
    tower_counts = np.bincount(block_of_site, sites.get("towers"), minlength=len(blocks)).astype(int)
    blocks.assign(towers=tower_counts, lon=centers["lon"], lat=centers["lat"]).to_parquet(directory / "blocks.parquet")
    pd.DataFrame({"block": block_of_site.astype(np.int32)}).to_parquet(directory / "sites.parquet")
    is_outer = blocks["outer"].to_numpy()
    return {
        "blocks": (~is_outer).sum(),
        "outer_zones": is_outer.sum(),
        "towers_in_outer_zones": tower_counts[is_outer].sum(),
        "median_area_km2": round(blocks["area_km2"][~is_outer].median(), 3),
        "source": source,
    }


def summarize_blocks(blocks: Artifact[BlocksSummary], records: Artifact[RecordsSummary] | None) -> pd.DataFrame:
    """Return each block's id, `outer` flag, area in km², tower count and record count.

    Args:
        blocks: Blocks artifact.
        records: Records artifact. Record counts are 0 if it is None or uses other towers than `blocks`.
    """
    statistics = blocks.read_frame("blocks", ["block_id", "outer", "area_km2", "towers"]).assign(records=0)
    if records and records.parents["towers"] == blocks.parents["towers"]:
        tower_load = records.read_frame("load")
        site = records.load_parent("towers").read_table("towers", ["site"])["site"].to_numpy()
        block = read_site_blocks(blocks)[site[tower_load["tower"]]]
        statistics["records"] = np.bincount(block, tower_load["records"], len(statistics)).astype(int)
    return statistics


def compute_max_block_count(outline: Artifact[OutlineSummary], towers: Artifact[TowersSummary] | None) -> int:
    """Compute the number of blocks that remain after the forced merges of slivers and of blocks without a tower.

    Args:
        outline: Outline built from roads.
        towers: Towers artifact, or None if the study has no towers.
    """
    faces = read_faces(outline)
    site_counts = None
    if towers:
        sites = towers.read_frame("sites", ["lon", "lat"])
        x, y = Projection(outline.summary["crs"]).to_meters(sites["lon"].to_numpy(), sites["lat"].to_numpy())
        face = locate_points(x, y, faces.polygons, faces.extent)
        site_counts = np.bincount(face[face >= 0], minlength=len(faces.polygons))
    labels = assign_faces_to_blocks(
        faces.polygons, compute_merge_order(faces, site_counts), len(faces.polygons), site_counts
    )
    return len(np.unique(labels[labels >= 0]))

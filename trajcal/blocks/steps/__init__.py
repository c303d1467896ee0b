"""Declarations of the steps that build blocks."""

from typing import TYPE_CHECKING, NotRequired, TypedDict

from trajcal.base.formatting import format_count
from trajcal.base.lazy_imports import bind_lazy_imports
from trajcal.blocks.settings import BlockSettings, FetchSettings
from trajcal.ingest.steps import TOWERS
from trajcal.pipeline.command import OUT, Command
from trajcal.pipeline.schema import Export, Table
from trajcal.pipeline.step import Step

if TYPE_CHECKING:
    from trajcal.blocks.steps.building import assign_towers_to_blocks, build_blocks, format_blocks_result
    from trajcal.blocks.steps.exports import export_adjacency, export_blocks, export_towers
    from trajcal.blocks.steps.fetching import fetch_roads, format_fetch_roads_result
else:
    bind_lazy_imports(globals())


class OutlineSummary(TypedDict):
    source: str  # "roads", "zones" or "voronoi".
    crs: str
    roads: NotRequired[int]
    faces: NotRequired[int]
    classes: NotRequired[dict[str, int]]
    features_without_a_polygon: NotRequired[int]


class MergesSummary(TypedDict):
    pass


class BlocksSummary(TypedDict):
    source: str  # The outline's source, or "places" in a study of visits.
    blocks: int
    outer_zones: int
    towers_in_outer_zones: int
    median_area_km2: float
    notes: NotRequired[list[str]]


FETCH_ROADS = Command(
    "fetch-roads",
    fetch_roads,
    "Download roads from OpenStreetMap.",
    FetchSettings,
    (OUT,),
    format_result=format_fetch_roads_result,
)

OUTLINE = Step(
    kind="outline",
    title="roads or zones",
    summary=OutlineSummary,
    uses_timezone=False,
    missing_input_message="Specify the source of the blocks: --roads FILE, --zones FILE or --voronoi.",
    tables={
        "extent": Table({}, allows_extra_columns=True),
        "faces": Table({"shape": "binary"}, optional=True, allows_extra_columns=True),
        "borders": Table({"a": "int64", "b": "int64", "length": "double", "rank": "int8"}, optional=True),
        "roads": Table({"shape": "binary", "rank": "int8", "name": "string"}, optional=True),
        "water": Table({"shape": "binary"}, optional=True),
    },
)

MERGES = Step(
    kind="merges",
    title="order of merges",
    summary=MergesSummary,
    inputs=(OUTLINE, TOWERS),
    uses_timezone=False,
    tables={"merges": Table({}, allows_extra_columns=True)},
)

BLOCKS = Step(
    kind="blocks",
    title="blocks",
    summary=BlocksSummary,
    inputs=(OUTLINE, TOWERS),
    uses_timezone=False,
    command=Command(
        "blocks",
        build_blocks,
        "Make street blocks or other zones.",
        BlockSettings,
        access="imports",
        format_result=format_blocks_result,
    ),
    rebuild_function=assign_towers_to_blocks,
    follows_inputs=lambda study: study.get_selected("blocks") is not None,
    tables={
        "blocks": Table(
            {
                "block_id": "string",
                "outer": "bool",
                "area_km2": "double",
                "geometry": "binary",
                "towers": "int64",
                "lon": "double",
                "lat": "double",
            },
            allows_extra_columns=True,
        ),
        "sites": Table({"block": "int32"}),
        "adjacency": Table({"a": "int64", "b": "int64"}, optional=True),
    },
    exports={
        "blocks": Export(export_blocks),
        "adjacency": Export(export_adjacency),
        "towers": Export(export_towers, runs_if_missing=True),
    },
    page="Blocks",
    format_headline=lambda summary: f"{format_count(summary['blocks'], 'block')} from {summary['source']}",
)

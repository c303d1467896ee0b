"""Export tables of blocks, their adjacency, and towers."""

import geopandas as gpd
import pandas as pd

from trajcal.base.errors import InputError
from trajcal.blocks.steps import BlocksSummary
from trajcal.ingest.steps.exports import FrameIterator
from trajcal.ingest.steps.reading import read_block_ids, read_site_blocks
from trajcal.study import Artifact, Study


def export_blocks(study: Study, artifact: Artifact[BlocksSummary]) -> FrameIterator:
    """Yield the blocks with their geometry in WGS 84.

    Args:
        study: Unused; part of the export interface.
        artifact: Blocks artifact.
    """
    yield gpd.read_parquet(artifact.get_path("blocks.parquet"))


def export_adjacency(study: Study, artifact: Artifact[BlocksSummary]) -> FrameIterator:
    """Yield each pair of adjacent blocks once, as `block_id` and `neighbour_id`.

    Args:
        study: Unused; part of the export interface.
        artifact: Blocks artifact.
    """
    if not artifact.has_table("adjacency"):
        raise InputError("A study of visits has no adjacency table, because its places are points.")
    pairs = artifact.read_frame("adjacency")
    ids = read_block_ids(artifact)
    yield pd.DataFrame({"block_id": ids[pairs["a"]], "neighbour_id": ids[pairs["b"]]})


def export_towers(study: Study, artifact: Artifact[BlocksSummary]) -> FrameIterator:
    """Yield each tower's id, position, site and `block_id`.

    Args:
        study: Unused; part of the export interface.
        artifact: Blocks artifact.
    """
    if not artifact.parents["towers"]:
        raise InputError("The study has no towers yet. Import them with `trajcal import`.")
    table = artifact.load_parent("towers").read_frame("towers", ["tower_id", "lon", "lat", "site"])
    block = read_site_blocks(artifact)[table["site"]]
    yield table.assign(block_id=read_block_ids(artifact)[block])

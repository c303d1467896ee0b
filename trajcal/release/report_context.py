"""Data access for report sections. All counts by location and all shapes go through the export rules."""

import datetime as dt
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from trajcal.base.errors import InputError
from trajcal.blocks.steps import BLOCKS, BlocksSummary
from trajcal.charts.map_shapes import read_outline_layer
from trajcal.charts.palette import MUTED_COLOR, WATER_COLOR
from trajcal.charts.report_figure import ReportFigure
from trajcal.charts.svg_map import SvgMap
from trajcal.release.figure_data import prepare_export_quietly
from trajcal.release.geometry import load_zone_shapes
from trajcal.release.settings import ExportSettings
from trajcal.study import Artifact, Study

type ReportElement = str | ReportFigure | Artifact[Any]  # an artifact contributes its settings and staleness
ReportElements = Iterator[ReportElement]
SUPPRESSED_LEGEND = {"Too few users to show": MUTED_COLOR}
MAX_TABLE_ROWS = 10
BACKGROUND_COLOR = "#F1F4F6"
_MAX_ROADS = 4_000
_MIN_MAPPED_SHARE = 0.2


@dataclass(frozen=True)
class ReportContext:
    """The study of a report, its suppression threshold and its recipient."""

    study: Study
    min_users: int
    recipient: str | None = None

    def load_table(self, table_name: str, artifact: Artifact[Any], **grouping: Any) -> pd.DataFrame:
        """Load a table as it would be exported. For a count table, `attrs` has `released_share`.

        Args:
            table_name: Key of `EXPORTS`.
            artifact: Artifact to export from.
            **grouping: Fields of `Grouping`.
        """
        options = {"min_users": self.min_users, "recipient": self.recipient, **grouping}
        payload = prepare_export_quietly(self.study, table_name, artifact, options)
        rows = pd.concat(payload.frames, ignore_index=True)
        rows.attrs = dict(payload.metadata)
        return rows

    def load_shapes(
        self, id_column: str, artifact: Artifact[Any], districts: int | None = None
    ) -> gpd.GeoDataFrame | None:
        """Load an artifact's blocks, districts, cells or towers by id; None if they are personal data or have no
        shapes.

        Args:
            id_column: `block_id`, `cell_id` or `tower_id`.
            artifact: Artifact whose ancestors hold the shapes.
            districts: Number of districts to dissolve blocks into.
        """
        try:
            shapes = load_zone_shapes(pd.DataFrame(columns=[id_column]), artifact, ExportSettings(districts=districts))
        except InputError:
            return None
        return shapes if shapes is not None and _is_drawable(shapes).any() else None

    def load_inner_zones(self, artifact: Artifact[Any], districts: int | None = None) -> gpd.GeoSeries | None:
        """Load the outlines of blocks or districts by id, without outer zones; None if they cannot be drawn.

        Args:
            artifact: Artifact whose ancestors include blocks.
            districts: Number of districts to dissolve blocks into.
        """
        blocks = self.load_shapes("block_id", artifact)
        if blocks is None or BLOCKS.find_ancestor(artifact).summary["source"] == "places":
            return None
        inner = blocks.geometry[~blocks["outer"] & _is_drawable(blocks)]
        dissolved = self.load_shapes("block_id", artifact, districts) if districts else None
        if dissolved is None:
            return inner
        clipped = dissolved.geometry.intersection(inner.make_valid().union_all())
        return clipped[~clipped.is_empty]


def _is_drawable(shapes: gpd.GeoDataFrame) -> np.ndarray:
    return np.isfinite(shapely.bounds(shapes.geometry.to_numpy())).all(axis=1)


def add_basemap(svg_map: SvgMap, blocks: Artifact[BlocksSummary] | None) -> None:
    """Add water and the main roads from the study's own map files.

    Args:
        svg_map: Map to add the layers to.
        blocks: The study's blocks. Only road-based blocks have these layers.
    """
    if blocks is None or blocks.summary["source"] != "roads":
        return
    outline = blocks.load_parent("outline")
    if outline.has_table("water"):
        water = shapely.get_parts(read_outline_layer(outline, "water")["shape"])
        svg_map.add_polygons(water[shapely.get_dimensions(water) == 2], WATER_COLOR, WATER_COLOR)
        svg_map.add_lines(water[shapely.get_dimensions(water) == 1], WATER_COLOR, 1.5)
    if outline.has_table("roads"):
        roads = read_outline_layer(outline, "roads").nlargest(_MAX_ROADS, "rank")
        svg_map.add_lines(roads["shape"].to_numpy(), MUTED_COLOR, 0.2 + 0.15 * roads["rank"].to_numpy(), 0.45)


def describe_suppression(rows: pd.DataFrame) -> str:
    """Describe the suppressed share of a table; empty if nothing is suppressed.

    Args:
        rows: Released table with `released_share` in `attrs`.
    """
    share = rows.attrs["released_share"]
    return f"Disclosure control suppresses {1 - share:.0%} of this table." if share < 1 else ""


def is_mappable(rows: pd.DataFrame) -> bool:
    """Return whether enough of a table is released for its map not to mislead.

    Args:
        rows: Released table with `released_share` in `attrs`.
    """
    return rows.attrs["released_share"] >= _MIN_MAPPED_SHARE


def format_long_date(date: dt.date) -> str:
    """Format a date as "Monday 4 March 2024".

    Args:
        date: Local date.
    """
    return f"{date:%A} {date.day} {date:%B %Y}"


def build_display_table(rows: pd.DataFrame, titles: dict[str, str]) -> pd.DataFrame:
    """Return the first `MAX_TABLE_ROWS` rows with display headers.

    Args:
        rows: Sorted table.
        titles: Header by column name; other columns are dropped.
    """
    return rows.head(MAX_TABLE_ROWS)[list(titles)].rename(columns=titles)

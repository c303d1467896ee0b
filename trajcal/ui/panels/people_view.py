"""Shared parts of the People page: exact or disclosure-controlled figures, the block map, and exports."""

from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import pandas as pd
import pydeck
import streamlit as st
from plotly.graph_objects import Figure

from trajcal.base.formatting import format_count
from trajcal.blocks.steps import BlocksSummary
from trajcal.catalog import EXPORTS
from trajcal.charts.palette import MUTED_COLOR, to_rgba
from trajcal.charts.people import NON_RESIDENT_LABELS
from trajcal.people.disclosure_control import (
    MIN_RELEASED_SHARE,
    TIME_GROUPING_LABELS,
    describe_disclosure_control,
    describe_grouping,
    find_coarser_groupings,
    list_district_counts,
)
from trajcal.people.settings import MIN_USERS, Grouping, TimeGrouping
from trajcal.people.steps import PeopleSummary
from trajcal.people.steps.zoning import Zoning, build_zoning
from trajcal.release.disclosure import apply_disclosure_control, iter_exact_frames, read_released_shares
from trajcal.release.settings import ExportSettings
from trajcal.release.version_ledger import count_versions
from trajcal.release.writers import escape_markdown
from trajcal.study import Artifact, Study
from trajcal.ui import cache, maps
from trajcal.ui.downloads import (
    find_coarser_download,
    get_released_share,
    render_counts_download,
    render_table_download,
)
from trajcal.ui.widgets import render_chart, render_command_line, render_page_link, render_url_choice

SUPPRESSED_LABEL = "Suppressed: too few users"
MAP_HEIGHT_PX = 480
_MAX_BLOCK_POLYGONS = 1_500
_TABLE_LABELS = {
    "population": "Present population",
    "flows": "Flows",
    "commuting": "Commuting",
    "homes": "Homes",
    "travel": "Travel",
    "visitors": "Visitors",
    "entries": "Entries",
}
_FORMAT_LABELS = {"csv": "CSV", "parquet": "Parquet", "gpkg": "GeoPackage", "geoparquet": "GeoParquet", "omx": "OMX"}
_NO_DISTRICTS = 0
_SPLIT_LABELS = {False: "Combined", True: "Separate"}


@dataclass(frozen=True)
class PeopleView:
    """Data source and display mode of a view of the People page.

    Attributes:
        study: Study shown on the page.
        people: Population and trip counts.
        as_recipient: Whether to show figures with disclosure control applied, as an export has them.
    """

    study: Study
    people: Artifact[PeopleSummary]
    as_recipient: bool

    @property
    def blocks(self) -> Artifact[BlocksSummary]:
        return self.people.load_parent("blocks")

    def get_zoning(self) -> Zoning:
        """Return the zoning with one zone per block."""
        return build_zoning(self.blocks, None)

    def get_displayed_rows(self, name: str, exact_rows: pd.DataFrame, grouping: Grouping | None = None) -> pd.DataFrame:
        """Return a table's rows, with disclosure control applied if `as_recipient` is set.

        Args:
            name: Name of the exported table to which the rows belong.
            exact_rows: Rows without noise or suppression.
            grouping: Grouping of the rows. None selects the default.
        """
        if not self.as_recipient:
            return exact_rows
        settings = ExportSettings(**(grouping or Grouping()).model_dump())
        return apply_disclosure_control(self.study, name, self.people, exact_rows, settings)

    def render_map(self, layers: list[pydeck.Layer], key: str, bbox: maps.BoundingBox | None = None) -> dict[str, Any]:
        """Render a map over the water layers. It can be saved as an image only if `as_recipient` is set.

        Args:
            layers: Layers from bottom to top.
            key: Widget key.
            bbox: Map extent in degrees. None selects the extent of the blocks.

        Returns:
            The first selected row of each layer that has a selection, by layer id.
        """
        bbox = bbox or self._compute_block_bounds()
        layers = [*maps.build_block_water_layers(self.blocks, bbox), *layers]
        return maps.render_map(
            layers, bbox, key, height=MAP_HEIGHT_PX, width=600, max_height=MAP_HEIGHT_PX, savable=self.as_recipient
        )

    def render_chart(self, figure: Figure, key: str) -> None:
        """Render a chart. It can be saved as an image only if `as_recipient` is set.

        Args:
            figure: Figure to render.
            key: Widget key.
        """
        render_chart(figure, key, savable=self.as_recipient)

    def check_coordinates(self) -> bool:
        """Return whether any block has coordinates, and render a notice if none has."""
        if np.isfinite(self.get_zoning().lon).any():
            return True
        st.info("This study's places have no coordinates, so there is no map.", icon=":material/info:")
        return False

    def _compute_block_bounds(self) -> maps.BoundingBox:
        blocks = cache.load_geometries(self.blocks, "blocks")
        inner_blocks = blocks[~blocks["outer"]]
        if self.blocks.summary["source"] in {"zones", "roads"}:
            return tuple(inner_blocks.total_bounds)
        return maps.compute_city_bounds(inner_blocks)

    def build_block_layer(self, colors: list[str] | None = None, tooltips: list[str] | None = None) -> pydeck.Layer:
        """Build the block layer. More than 1,500 blocks are drawn as points, which is fast enough for playback.

        Args:
            colors: Hex colour of each block, or None for grey.
            tooltips: Tooltip of each block, or None for a layer that cannot be clicked.
        """
        blocks = cache.load_geometries(self.blocks, "blocks")
        rows = np.flatnonzero(np.isfinite(blocks["lon"]) & ~blocks["outer"])[: maps.MAX_POINTS]
        fill = [to_rgba(colors[row], 215) for row in rows] if colors else to_rgba(MUTED_COLOR, 25)
        picking_columns: dict[str, Any] = {"tip": [tooltips[row] for row in rows], "block": rows} if tooltips else {}
        if len(rows) > _MAX_BLOCK_POLYGONS or self.blocks.summary["source"] == "places":
            return maps.build_point_layer(
                "blocks", blocks["lon"].iloc[rows], blocks["lat"].iloc[rows], 5, fill, **picking_columns
            )
        return maps.build_polygon_layer(
            "blocks",
            maps.load_simplified_shapes(self.blocks, "blocks")[rows],
            fill,
            to_rgba(MUTED_COLOR, 120),
            **picking_columns,
        )


def load_exact_rows(view: PeopleView, table: str, grouping: Grouping) -> pd.DataFrame:
    """Compute a table that the people step does not store; the result is cached.

    Args:
        view: Counts to aggregate.
        table: Name of the exported table.
        grouping: Aggregation of the rows.
    """
    return _compute_exact_rows(view.people, str(view.study.path), table, grouping.model_dump_json())


@cache.cache_results()
def _compute_exact_rows(people: Artifact[PeopleSummary], study_path: str, table: str, grouping: str) -> pd.DataFrame:
    return pd.concat(iter_exact_frames(Study(study_path), table, people, Grouping.model_validate_json(grouping)))


def render_segment_selector(view: PeopleView) -> str | None:
    """Render the segment filter of a study with non-residents, and return the selected segment or None for all.

    Args:
        view: Counts to filter.
    """
    if not view.people.summary["non_residents"]:
        return None
    labels = {"all": "Everybody", "resident": "Residents", **NON_RESIDENT_LABELS, "unknown": "Unknown segment"}
    options = {"format_func": labels.get, "width": 190, "label_visibility": "collapsed"}
    segment = render_url_choice(st.selectbox, "Segment", "segment", list(labels), **options)
    return None if segment == "all" else segment


def render_aggregate_download(view: PeopleView, table: str, label: str, grouping: Grouping | None = None) -> None:
    """Render a table's CSV download, with the share that passes disclosure control.

    Args:
        view: Counts to export.
        table: Name of the exported table.
        label: Button label.
        grouping: Aggregation of the rows. None selects the default grouping.
    """
    grouping = grouping or Grouping()
    stored_grouping = _find_stored_grouping(view, table, grouping)
    share = get_released_share(view.study, table, view.people, stored_grouping)
    with st.container(horizontal=True, vertical_alignment="center"):
        render_counts_download(
            view.study, label, table, view.people, grouping, share, is_lower_bound=stored_grouping != grouping
        )
        render_page_link(
            "People", "Other formats and coarser tables", view="Hand over", table=table, **_to_query_params(grouping)
        )


def _find_stored_grouping(view: PeopleView, table: str, grouping: Grouping) -> Grouping:
    """Return `grouping` or the next finer one with a stored released share. Any other needs a pass over all users."""
    if grouping.districts is None:
        return grouping
    shares = read_released_shares(table, view.people, MIN_USERS)
    counts = sorted(count for count in list_district_counts(len(view.get_zoning().ids)) if count >= grouping.districts)
    finer_groupings = (grouping.model_copy(update={"districts": count}) for count in [*counts, None])
    return next((candidate for candidate in finer_groupings if candidate in shares), grouping)


def render_export_form(view: PeopleView) -> None:
    """Render the selectors for table, grouping, format and recipient, with the released share and the download.

    Args:
        view: Counts to export.
    """
    with st.container(horizontal=True, vertical_alignment="bottom"):
        table = render_url_choice(
            st.selectbox, "Table", "table", list(_TABLE_LABELS), format_func=_TABLE_LABELS.get, width=170
        )
        grouping = _render_grouping_selectors(view, EXPORTS[table][1].grouped_by)
    share = get_released_share(view.study, table, view.people, grouping)
    share_sentence = (
        f"**About {share:.0%} of {'these trips' if table == 'flows' else 'this table'} would be released.**"
    )
    (st.warning if share < MIN_RELEASED_SHARE else st.success)(
        f"{share_sentence} {describe_disclosure_control(MIN_USERS)}"
    )
    if share < MIN_RELEASED_SHARE:
        _render_coarser_groupings(view, table, grouping)

    with st.container(horizontal=True, vertical_alignment="bottom"):
        extension = render_url_choice(
            st.segmented_control,
            "Format",
            "format",
            _list_export_formats(table),
            format_func=_FORMAT_LABELS.get,
            required=True,
        )
        help_text = "Each further version of the same days that one recipient gets has more noise."
        recipient = st.text_input("Recipient", max_chars=200, help=help_text, width=240).strip()
        options = grouping.to_json_dict() | {"recipient": recipient or None}
        render_table_download(view.study, "Download", table, extension, run=view.people.id, **options)
    if version_count := count_versions(view.study, recipient, table):
        st.caption(
            f"{'This recipient has' if recipient else 'Downloads without a recipient hold'} up to "
            f"{format_count(version_count, 'version')} of this table's days. Repeating one costs nothing; a new one "
            "has more noise and a higher threshold."
        )
    render_command_line(view.study, "export", {"table": table, "out": f"{table}.{extension}", **options})


def _render_grouping_selectors(view: PeopleView, fields: tuple[str, ...]) -> Grouping:
    values = {}
    if "by" in fields:
        values["by"] = render_url_choice(
            st.selectbox, "Time", "by", get_args(TimeGrouping), format_func=_format_time_grouping, width=270
        )
    if "districts" in fields:
        counts = [_NO_DISTRICTS, *list_district_counts(len(view.get_zoning().ids))]
        values["districts"] = (
            render_url_choice(st.selectbox, "Zones", "districts", counts, format_func=_format_zone_grouping, width=170)
            or None
        )
    if "purpose" in fields:
        values["purpose"] = render_url_choice(
            st.selectbox, "Purposes", "purposes", [False, True], format_func=_SPLIT_LABELS.get, width=170
        )
    if "segment" in fields:
        values["segment"] = render_url_choice(
            st.selectbox, "Segments", "segments", [False, True], format_func=_SPLIT_LABELS.get, width=170
        )
    return Grouping(**values)


def _format_time_grouping(by: str) -> str:
    return TIME_GROUPING_LABELS[by].capitalize()


def _format_zone_grouping(district_count: int) -> str:
    return f"{district_count:,} districts" if district_count else "Blocks"


def _render_coarser_groupings(view: PeopleView, table: str, requested_grouping: Grouping) -> None:
    shares_by_grouping = find_coarser_groupings(read_released_shares(table, view.people, MIN_USERS), requested_grouping)
    if not shares_by_grouping and (
        coarser := find_coarser_download(view.study, table, view.people, requested_grouping)
    ):
        shares_by_grouping = dict([coarser])
    if not shares_by_grouping:
        st.caption("Coarser times and zones would not help: the study has too few users.")
    with st.container(horizontal=True):
        for grouping, share in shares_by_grouping.items():
            label = escape_markdown(f"{share:.0%} {describe_grouping(table, grouping)}")
            st.button(
                label, on_click=st.query_params.update, args=(_to_query_params(grouping),), icon=":material/zoom_out:"
            )


def _to_query_params(grouping: Grouping) -> dict[str, str]:
    return {
        "by": grouping.by,
        "districts": str(grouping.districts or _NO_DISTRICTS),
        "purposes": str(grouping.purpose),
        "segments": str(grouping.segment),
    }


def _list_export_formats(table: str) -> list[str]:
    spatial_formats = [] if table in {"travel", "visitors"} else ["gpkg", "geoparquet"]
    matrix_formats = ["omx"] if table in {"flows", "commuting"} else []
    return ["csv", "parquet", *spatial_formats, *matrix_formats]

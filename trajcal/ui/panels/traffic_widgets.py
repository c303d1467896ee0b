"""Widgets shared by the views of the Traffic page: the cell map, the cell selector and validated forms."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import shapely
import streamlit as st

from trajcal.base.clock import to_date
from trajcal.base.errors import InputError
from trajcal.base.formatting import format_count
from trajcal.base.settings import Settings, to_flag
from trajcal.blocks.steps import BLOCKS
from trajcal.charts.palette import to_rgba
from trajcal.study import Artifact, Study
from trajcal.traffic.settings import CellSettings, VolumeSettings
from trajcal.traffic.steps import CLASSES, COUNTS, VOLUMES, CountsSummary
from trajcal.ui import cache, maps
from trajcal.ui.forms import render_settings_form
from trajcal.ui.selection import SharedSelection
from trajcal.ui.widgets import render_error, render_url_choice

MAX_LISTED_ROWS = 500
PROBABILITY_COLUMN = st.column_config.ProgressColumn(format="%.0f%%", min_value=0, max_value=100)
_MAX_STREETS = 700
_MAX_LABEL_CANDIDATES = 150
_HIGHLIGHT_COLOR = [20, 22, 28, 255]  # Dark in both themes, because it is drawn over the cells' fill colours.


def get_last_options(study: Study, model: type[Settings]) -> dict[str, Any]:
    """Return the last-used options of a settings class.

    If only the other type of forecast (classes or volumes) has been run, its cell selection is returned.

    Args:
        study: Study shown on the page.
        model: `VolumeSettings`, or a settings class of the class forecasts.
    """
    classes = CLASSES.get_last_settings(study)
    volumes = VOLUMES.get_last_settings(study)
    primary_settings, fallback_settings = (volumes, classes) if model is VolumeSettings else (classes, volumes)
    options = primary_settings or {
        name: value for name, value in fallback_settings.items() if name in CellSettings.model_fields
    }
    if counts := COUNTS.get_selected(study):  # The counts may have been replaced since.
        ids = cache.load_table(counts, "cells")["cell_id"]
        options["cell"] = ids[ids.isin(options.get("cell", []))].tolist()
        if not ids.str.startswith(options.get("prefix", "")).any():
            del options["prefix"]
    return {name: value for name, value in options.items() if name in model.model_fields}


def render_validated_form[Model: Settings](
    model: type[Model],
    names: Sequence[str],
    key: str,
    initial_values: Mapping[str, Any],
    validate: Callable[[Model], object] = lambda settings: None,
) -> tuple[dict[str, Any], Model | None]:
    """Render a row of settings widgets, with any validation error under the field that it names.

    Args:
        model: Settings class.
        names: Fields to render.
        key: Prefix of the widget keys.
        initial_values: Initial values by field name, which may include fields that are not rendered.
        validate: Additional check of the parsed settings, which raises `InputError`.

    Returns:
        `initial_values` updated with the widget values, and the parsed settings, or None if they are invalid.
    """
    values = dict(initial_values)
    columns = dict(zip(names, st.columns(len(names)), strict=True))
    for name, column in columns.items():
        with column:
            values |= render_settings_form(model, [name], key, initial_values, column_count=1)
    try:
        settings = model.from_options(values)
        validate(settings)
    except InputError as error:
        with next((columns[name] for name in names if to_flag(name) in str(error)), st.container()):
            titles = {to_flag(name): field.title for name, field in model.model_fields.items() if field.title}
            render_error(
                re.sub(r"--[a-z-]+", lambda flag: f"“{titles[flag[0]]}”" if flag[0] in titles else flag[0], str(error))
            )
        return values, None
    return values, settings


def render_cell_filter(counts: Artifact[CountsSummary], key: str, initial_values: Mapping[str, Any]) -> dict[str, Any]:
    """Render the inputs that limit a forecast to some cells, with the number of cells that they select.

    Args:
        counts: The study's counts.
        key: Prefix of the widget keys. The list of cells has the key `{key}-cell`.
        initial_values: Initial `cell` and `prefix`.

    Returns:
        The unvalidated `cell` and `prefix`.
    """
    ids = cache.load_table(counts, "cells")["cell_id"]
    st.session_state.setdefault(f"{key}-cell", list(initial_values.get("cell", [])))
    left, right = st.columns([3, 1])
    cells = left.multiselect("Only these cells", ids, key=f"{key}-cell", placeholder="All")
    with right:
        values = render_settings_form(CellSettings, ["prefix"], key, initial_values, column_count=1)
    selected_count = (ids.isin(cells or ids) & ids.str.startswith(values["prefix"])).sum()
    st.caption(f"This selects {selected_count:,} of {format_count(len(ids), 'cell')}.")
    return values | {"cell": cells}


def get_clicked_cell(selection: SharedSelection, widget: str = "map", table: pd.DataFrame | None = None) -> str | None:
    """Return the id of the cell that was clicked on a map or in a table in this rerun, or None.

    Args:
        selection: Selection shared by the map and the table.
        widget: Name of the map in `selection`.
        table: Displayed table with a `Cell` column, if there is one.
    """
    if clicked_objects := selection.get_clicked_items(widget):
        return clicked_objects[0]["cell"]
    rows = selection.get_clicked_items("table")
    return table["Cell"].iloc[rows[0]] if rows and table is not None and rows[0] < len(table) else None


def render_cell_selector(ids: list[str], default: str, selection: SharedSelection, *clicked_ids: str | None) -> int:
    """Render a cell selector that follows clicks in other widgets, and return the selected cell's index in `ids`.

    Args:
        ids: Ids of the selectable cells.
        default: Id that is selected if the URL names none.
        selection: Selection that is cleared when the selector changes.
        *clicked_ids: Ids clicked in this rerun, or None for a widget without a click.
    """
    for cell in clicked_ids:
        if cell in ids:
            st.query_params["cell"] = cell
    return ids.index(
        render_url_choice(
            st.selectbox, "Cell", "cell", ids, default=default, on_change=selection.clear_selection, width=190
        )
    )


def render_cell_map(
    study: Study,
    counts: Artifact[CountsSummary],
    ids: pd.Series,
    colors: Sequence[str],
    descriptions: Sequence[str],
    key: str,
    *,
    highlighted_index: int | None = None,
    height: int = 380,
    width: int = 420,
) -> None:
    """Render a choropleth map of traffic cells, with the study's streets and as many cell ids as fit.

    Args:
        study: Study whose blocks provide the streets.
        counts: Traffic counts that provide the cell polygons.
        ids: Ids of the cells to draw, indexed by their rows in the `cells` table of `counts`.
        colors: Hex colour of each cell.
        descriptions: Tooltip text of each cell, shown after its id.
        key: Widget key.
        highlighted_index: Position in `ids` of a cell to outline.
        height: Map height in pixels.
        width: Expected map width in pixels.
    """
    shapes = maps.load_simplified_shapes(counts, "cells")[ids.index]
    fill = np.array([to_rgba(color, 235) for color in colors])
    tooltips = [f"{cell}: {description}" for cell, description in zip(ids, descriptions, strict=True)]
    layers = [maps.build_polygon_layer("cells", shapes, fill, [255, 255, 255, 170], tip=tooltips, cell=ids.tolist())]
    bbox = tuple(shapely.total_bounds(shapes))
    if (blocks := BLOCKS.get_selected(study)) and blocks.summary["source"] == "roads":
        layers += maps.build_road_layers(blocks.load_parent("outline"), bbox, _MAX_STREETS)
    if highlighted_index is not None:
        layers.append(
            maps.build_polygon_layer("marked", shapes[[highlighted_index]], [0, 0, 0, 0], _HIGHLIGHT_COLOR, 3)
        )
    layers.append(_build_label_layer(shapes, ids, width, height, highlighted_index))
    maps.render_map(layers, bbox, key, height=height, width=width, max_height=height)


def _build_label_layer(shapes: np.ndarray, ids: pd.Series, width: int, height: int, first_index: int | None) -> Any:
    """Label the cell at `first_index`, then the largest cells, skipping labels that overlap at the initial zoom."""
    lon, lat = shapely.get_coordinates(shapely.point_on_surface(shapes)).T
    west, south, east, north = shapely.total_bounds(shapes)
    x_scale = np.cos(np.radians(south))
    pixels = np.column_stack([lon * x_scale, lat]) * min(width / ((east - west) * x_scale), height / (north - south))
    label_size = np.array([8 * ids.str.len().max() + 6, 20])
    labeled: list[int] = [] if first_index is None else [first_index]
    for index in np.argsort(-shapely.area(shapes))[:_MAX_LABEL_CANDIDATES]:
        if (np.abs(pixels[labeled] - pixels[index]) > label_size).any(axis=1).all():
            labeled.append(index)
    style = {"get_size": 10, "background": True, "get_background_color": [255, 255, 255, 190]}
    return maps.build_text_layer(
        "labels", lon[labeled], lat[labeled], ids.iloc[labeled].tolist(), _HIGHLIGHT_COLOR, **style
    )


def format_day_name(day: int) -> str:
    """Format a day as, for example, "Monday 4 March".

    Args:
        day: Days since 1970-01-01.
    """
    date = to_date(day)
    return f"{date:%A} {date.day} {date:%B}"

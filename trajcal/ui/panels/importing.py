"""Import view of the Data page: file selection, column mapping, a preview with masked ids, and job submission."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args
from zoneinfo import available_timezones

import numpy as np
import pandas as pd
import pyarrow as pa
import streamlit as st

from trajcal.base.errors import InputError
from trajcal.base.files import hash_json
from trajcal.base.settings import TimeFormat
from trajcal.blocks.steps import BLOCKS
from trajcal.charts.intake import plot_diurnal_profile
from trajcal.charts.palette import MUTED_COLOR, RAW_COLOR, to_rgba
from trajcal.ingest import column_aliases
from trajcal.ingest.columns import FILE_NAME_COLUMN, ColumnRoles, find_record_roles, format_column_label
from trajcal.ingest.containers import list_files
from trajcal.ingest.deliveries import find_first_record_table
from trajcal.ingest.settings import CHECKS, ImportSettings
from trajcal.ingest.steps import PREVIEW
from trajcal.ingest.steps.inventory import ImportInventory
from trajcal.ingest.steps.planning import make_record_format
from trajcal.ingest.steps.towers import make_tower_format
from trajcal.ingest.steps.validation import Preview
from trajcal.ingest.table import InputTable
from trajcal.ingest.times import parse_times
from trajcal.ingest.tower_files import find_tower_roles, open_tower_tables
from trajcal.ingest.values import is_id_like, mask_text
from trajcal.study import Study
from trajcal.ui import cache, maps
from trajcal.ui.forms import format_message, render_file_input, render_files_input, render_settings_form
from trajcal.ui.jobs import has_active_job, start_job
from trajcal.ui.shell import create_study
from trajcal.ui.widgets import (
    SAMPLE_STUDY_NAME,
    render_chart,
    render_command_line,
    render_error,
    render_legend,
    render_metrics,
)

ColumnIndices = tuple[int, ...] | None  # A role's columns. An empty tuple selects the filename.
_ROLES_PER_ROW = 6
_MAX_PREVIEW_COLUMNS = 30
_PREVIEW_ROW_COUNT = 5
_MULTI_COLUMN_ROLES = ("time", "tower", "recipient_tower", "id")  # Roles that can combine several columns.
_LOCATION_HEADERS = column_aliases.split_aliases(
    " ".join(column_aliases.RECORDS[role] for role in ("tower", "lon", "lat"))
) | {"mcc", "mnc"}
_CATEGORY_HEADERS = column_aliases.split_aliases(column_aliases.RECORDS["event"]) | {"split"}
_SMALL_MARKER_TOWER_COUNT = 300
_ADVANCED_OPTIONS = (
    *("encoding", "datum", "max_rejected_share"),
    *("tower_encoding", "tower_datum", "tower_crs"),
    *("tower_layer", "correction", "visits"),
)


def render_role_selectors(
    table: InputTable, inferred_roles: ColumnRoles, role_names: Sequence[str], key: str
) -> tuple[dict[str, str], ColumnRoles]:
    """Render a column selector for each role.

    Args:
        table: Input table.
        inferred_roles: Column indices by role, used as the initial selection.
        role_names: Roles to offer.
        key: Prefix of the widget keys.

    Returns:
        The value of the `ROLE=NAME` option, which is empty if inference suffices, and the column indices by role.
    """
    rows = [st.columns(_ROLES_PER_ROW) for _ in range(0, len(role_names), _ROLES_PER_ROW)]
    allow_multiple = st.checkbox("Join several columns, such as date and time, or area and cell", key=f"{key}-join")
    roles = {}
    for container, role in zip((container for row in rows for container in row), role_names, strict=False):
        with container:
            render_selector = (
                _render_multi_column_selector
                if allow_multiple and role in _MULTI_COLUMN_ROLES
                else _render_column_selector
            )
            if (
                selected_columns := render_selector(table, role, inferred_roles.get(role), f"{key}-{role}")
            ) is not None:
                roles[role] = list(selected_columns)
    if roles == inferred_roles and table.has_header:
        return {}, roles
    option = dict.fromkeys(inferred_roles, "") | {
        role: _format_column_option(table, columns) for role, columns in roles.items()
    }
    return option, roles


def replace_column_flags(message: str) -> str:
    """Replace each `--column ROLE=NAME` in a message with the label of the equivalent selector.

    Args:
        message: Message worded for the command line.
    """
    return re.sub(
        r"--(?:tower-)?column (\w+)=(?:NAME|POSITION)",
        lambda match: f"the “{_format_role_label(match[1])}” box",
        message,
    )


def _format_role_label(role: str) -> str:
    return role.replace("_", " ").capitalize()


def _render_column_selector(
    table: InputTable, role: str, inferred_columns: list[int] | None, key: str
) -> ColumnIndices:
    default = None if inferred_columns is None else tuple(inferred_columns)
    single_columns = [(i,) for i in range(len(table.names))]
    options: list[ColumnIndices] = list(
        dict.fromkeys([None, default, *single_columns, *([()] if role == "user" else [])])
    )

    def format_option(choice: ColumnIndices) -> str:
        return "none" if choice is None else format_column_label(table, list(choice)) or "the file's name"

    return st.selectbox(_format_role_label(role), options, options.index(default), format_func=format_option, key=key)


def _render_multi_column_selector(
    table: InputTable, role: str, inferred_columns: list[int] | None, key: str
) -> ColumnIndices:
    selected_columns = st.multiselect(
        _format_role_label(role),
        range(len(table.names)),
        inferred_columns,
        format_func=lambda i: format_column_label(table, [i]),
        key=f"{key}-joined",
    )
    return tuple(selected_columns) or None


def _format_column_option(table: InputTable, columns: list[int]) -> str:
    """Refer to columns by header where it is unambiguous, because a later file may order its columns differently."""

    def format_column(column: int) -> str:
        header = table.names[column]
        is_unambiguous = table.names.count(header) == 1 and "+" not in header and not is_id_like(header)
        return header if is_unambiguous else str(column + 1)

    return "+".join(map(format_column, columns)) or FILE_NAME_COLUMN


def build_masked_preview(table: InputTable, roles: ColumnRoles) -> pd.DataFrame:
    """Return the first rows of a table with every possible user id masked.

    Only times, and columns whose header identifies them as locations or event types, are shown in clear text.

    Args:
        table: Input table.
        roles: Column indices by role. The `user` columns are always masked.
    """
    columns = {}
    for i in range(min(len(table.names), _MAX_PREVIEW_COLUMNS)):
        values = [row[i] for row in table.sample[:_PREVIEW_ROW_COUNT]]
        is_safe = _is_safe_to_display(table, i, roles, values)
        title = f"{i + 1}. {format_column_label(table, [i])}" if table.has_header else table.names[i]
        columns[title] = values if is_safe else list(map(mask_text, values))
    return pd.DataFrame(columns)


def _is_safe_to_display(table: InputTable, column: int, roles: ColumnRoles, values: list[str]) -> bool:
    header = column_aliases.normalize_header(table.names[column])
    if column in roles.get("user", []):
        return False
    if header in _CATEGORY_HEADERS:
        return not any(map(is_id_like, values))
    is_formatted_time = (
        parse_times(table.get_sample(column)[:_PREVIEW_ROW_COUNT], "day-first").is_valid.any()
        and not values[0].isdigit()
    )
    return header in _LOCATION_HEADERS or header in column_aliases.TIME_HEADERS or bool(is_formatted_time)


def render_new_study_button() -> None:
    """Render a popover that creates a study and switches to it."""
    with st.popover("New study", icon=":material/add:"), st.form("new-study", border=False):
        name = st.text_input("Name of the study")
        if st.form_submit_button("Create", type="primary"):
            st.query_params.from_dict({"study": create_study(name.strip()).path.name})
            st.rerun()


def render_timezone_input(study: Study) -> str | None:
    """Return the study's time zone, or render a selector if it has none.

    Args:
        study: Study shown on the page.

    Returns:
        An IANA time zone name, or None until one is selected.
    """
    return study.timezone or st.selectbox(
        "Time zone of the city", list_timezones(), None, placeholder="Such as Asia/Shanghai"
    )


@st.cache_resource
def list_timezones() -> list[str]:
    """Return the sorted IANA time zone names."""
    return sorted(available_timezones())


def render_import_form(study: Study) -> None:
    """Render the file inputs, import options, column selectors and preview.

    Args:
        study: Study to import into. The sample study accepts no imports.
    """
    if st.session_state["study"] == SAMPLE_STUDY_NAME:
        st.info("This is the sample city. For your own records, begin with **New study**.")
        return
    files = render_files_input(
        study, "Records", "records", "CSV, text, Parquet, Excel or zip. A path may be a directory."
    )
    towers = render_file_input(
        study, "Tower table", "towers", "A table or a map of points. Records with lon and lat need none."
    )
    key = hash_json([files, towers])
    options = _render_import_options(study, key)
    if not (files or towers):
        return
    preview_container = st.container()
    tower_ids = _render_tower_columns(towers, options) if towers else None
    if files:
        _render_record_columns(study, files[0], options, tower_ids)
    values = {"files": files or None, "towers": towers, **options}
    with preview_container:
        _render_import_confirmation(study, values)
    render_command_line(study, "import", values)


def _render_import_options(study: Study, key: str) -> dict[str, Any]:
    """Render the options and return those that differ from the default. Earlier imports may supply the rest."""
    options: dict[str, Any] = {}
    with st.container(horizontal=True):
        options["timezone"] = render_timezone_input(study)
        options["file_timezone"] = st.selectbox(
            "File timezone", list_timezones(), None, placeholder="The city's", help=_get_option_help("file_timezone")
        )
        options["time_format"] = st.selectbox("Time format", get_args(TimeFormat), help=_get_option_help("time_format"))
        options["allow"] = tuple(
            st.multiselect("Allow", CHECKS, placeholder="nothing", help=_get_option_help("allow"), key=key)
        )
    with st.expander("Encodings, coordinate systems, corrections and visits"):
        options |= render_settings_form(
            ImportSettings, _ADVANCED_OPTIONS, "import", {"visits": ImportInventory.from_study(study).visits}
        )
    return {name: value for name, value in options.items() if value != ImportSettings.model_fields[name].default}


def _get_option_help(name: str) -> str | None:
    return ImportSettings.model_fields[name].description


def _render_tower_columns(path: Path, options: dict[str, Any]) -> pa.Array | None:
    """Render the tower column selectors, add the selection to `options`, and return a sample of the tower ids."""
    table, *_ = open_tower_tables(path, make_tower_format(ImportSettings.from_options(options), "UTC"))
    inferred_roles = find_tower_roles(table, {})
    is_complete = {"id", "lon", "lat"} <= inferred_roles.keys()
    with st.expander("Columns of the tower table", expanded=not is_complete):
        options["tower_column"], roles = render_role_selectors(
            table, inferred_roles, list(column_aliases.TOWERS), hash_json(["towers", table.names])
        )
    return table.get_sample(roles["id"][0]) if "id" in roles else None


def _render_record_columns(study: Study, path: Path, options: dict[str, Any], tower_ids: pa.Array | None) -> None:
    contents = ImportInventory.from_study(study)
    if tower_ids is None and contents.towers:
        tower_ids = pa.array(cache.load_table(contents.towers, "towers")["tower_id"], pa.string())
    file_format = make_record_format(contents, ImportSettings.from_options(options), tower_ids)
    table = find_first_record_table(path, file_format)
    st.subheader("Columns of the records", anchor=False)
    inferred_roles = find_record_roles(table, file_format)
    role_names = list(column_aliases.VISITS if file_format.visits else column_aliases.RECORDS)
    if "recipient" not in inferred_roles:
        role_names = [role for role in role_names if role not in column_aliases.RECIPIENT_ROLES]
    options["column"], roles = render_role_selectors(
        table, inferred_roles, role_names, hash_json([table.names, inferred_roles])
    )
    st.dataframe(build_masked_preview(table, roles), hide_index=True)
    st.caption("Values that could be ids are masked.")


def _render_import_confirmation(study: Study, values: dict[str, Any]) -> None:
    """Render the preview of the import and the button that starts it."""
    if has_active_job(study):
        st.info("The files are previewed once the running job has ended.", icon=":material/hourglass_top:")
        return
    if "timezone" not in values:
        st.info("Choose the time zone of the city to preview these files.", icon=":material/schedule:")
        return
    try:
        preview = _compute_import_preview(str(study.path), values, _hash_preview_inputs(study, values))
    except InputError as error:
        render_error(replace_column_flags(str(error)))
        return
    summary = preview.summary
    with st.container(horizontal=True, horizontal_alignment="distribute", vertical_alignment="center"):
        st.subheader("Import preview", anchor=False, width="content")
        if st.button("Import", type="primary", disabled=bool(summary["stop"]) or not summary["is_new"], key="import"):
            st.query_params["view"] = "Intake report" if values["files"] else "Files"
            start_job(study, "Importing", ("import", values))
    if summary["stop"]:
        render_error(replace_column_flags(summary["stop"]))
    for note in summary["notes"]:
        st.warning(format_message(note), icon=":material/info:")
    if summary["is_new"]:
        _render_preview_summary(study, preview)


def _hash_preview_inputs(study: Study, values: dict[str, Any]) -> str:
    """Hash the study's manifest and each input file's size and modification time, as a cache key for the preview."""
    input_paths = [*(values["files"] or []), *filter(None, [values["towers"]])]
    files = [file for path in input_paths for file in (list_files(path) if path.is_dir() else [path])]
    return hash_json([study.manifest, [[file, file.stat().st_size, file.stat().st_mtime_ns] for file in files]])


@st.cache_resource(max_entries=4, show_spinner="Reading the files")
def _compute_import_preview(study_path: str, values: dict[str, Any], inputs_hash: str) -> Preview:
    return PREVIEW.run(study=study_path, **values)


def _render_preview_summary(study: Study, preview: Preview) -> None:
    summary = preview.summary
    if "first" not in summary:
        render_metrics(
            {"Towers": summary["towers_listed"], "Sites": len(preview.places[["lon", "lat"]].drop_duplicates())}
        )
        _render_preview_map(study, preview.places, width=1_000)
        return
    render_metrics(
        {
            "Rows" if summary["is_whole"] else "First rows read": summary["rows"],
            "Users": summary["users"],
            "First day": summary["first"][:10],
            "Last day": summary["last"][:10],
            "At a known tower": f"{summary['share_at_known_towers']:.1%}",
        }
    )
    left, right = st.columns(2)
    with left:
        render_chart(plot_diurnal_profile(preview.by_hour, summary["timezone"]))
    with right:
        _render_preview_map(study, preview.places, width=500)


def _render_preview_map(study: Study, locations: pd.DataFrame, width: int) -> None:
    """Render the input files' towers, sized by record count, over the study's blocks and towers."""
    if locations.empty:
        return
    busiest = locations.nlargest(maps.MAX_POINTS, "records")
    towers = ImportInventory.from_study(study).towers
    sites = cache.load_table(towers, "sites").dropna() if towers else locations[:0]
    blocks = BLOCKS.get_selected(study)
    point_sets = [busiest[busiest["records"] > 0] if busiest["records"].any() else busiest, sites]
    if blocks:
        point_sets.append(cache.load_geometries(blocks, "blocks").query("~outer").dropna(subset="lon"))
    point_set_bounds = np.array([maps.compute_city_bounds(points) for points in point_sets if len(points)])
    bbox = (*point_set_bounds[:, :2].min(axis=0), *point_set_bounds[:, 2:].max(axis=0))
    largest_px = 7 if len(busiest) < _SMALL_MARKER_TOWER_COUNT else 3
    radius = largest_px * (0.35 + 0.65 * np.sqrt(busiest["records"] / max(busiest["records"].max(), 1)))
    tower_layer = maps.build_point_layer(
        "new", busiest["lon"], busiest["lat"], radius.round(1).to_numpy(), to_rgba(RAW_COLOR, 200)
    )
    maps.render_map(
        [*maps.build_background_layers(blocks, sites, bbox), tower_layer], bbox, "preview", height=480, width=width
    )
    center_text = f"{busiest['lat'].median():.2f}° N, {busiest['lon'].median():.2f}° E"
    legend_items = {f"These files' towers, around {center_text}": RAW_COLOR}
    render_legend(legend_items | {"The study's blocks and towers": MUTED_COLOR} if blocks or towers else legend_items)

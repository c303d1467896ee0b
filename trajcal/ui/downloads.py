"""Download buttons. Files are sent over the page's authenticated WebSocket connection and never have a URL."""

import base64
import secrets
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import streamlit as st

from trajcal.base.errors import InputError, TrajcalError
from trajcal.catalog import COMMANDS, EXPORTS
from trajcal.people.disclosure_control import MIN_RELEASED_SHARE, describe_grouping
from trajcal.people.settings import MIN_USERS, Grouping
from trajcal.release.audit_log import IMAGE_TABLE_NAME, log_as_download, log_release
from trajcal.release.disclosure import estimate_released_share, find_releasable_grouping
from trajcal.release.figure_data import add_suppressed_bins, release_user_histogram, write_figure_data
from trajcal.release.writers import escape_markdown
from trajcal.study import Artifact, Study
from trajcal.ui import cache
from trajcal.ui.widgets import build_column_tooltips

_MAX_DOWNLOAD_MB = 140  # After Base64 encoding, this fits Streamlit's message size limit of 200 MB.
_FULL_SHARE_THRESHOLD = 0.995  # Shares from this value up are formatted as 100%.
_SAVE_FILE_SCRIPT = """
export default function ({ data }) {
    const saved = (window.trajcalSaved ??= new Set())
    if (saved.has(data.id)) return
    saved.add(data.id)
    const text = atob(data.content)
    const bytes = new Uint8Array(text.length)
    for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i)
    const link = document.createElement("a")
    link.href = URL.createObjectURL(new Blob([bytes]))
    link.download = data.name
    link.click()
    setTimeout(() => URL.revokeObjectURL(link.href), 60000)
}
"""
_IMAGE_LISTENER_SCRIPT = """
export default function ({ setTriggerValue }) {
    const listener = ({ target }) => {
        if (target.closest?.("[data-save-map]")) setTriggerValue("saved", "map.png")
        else if (target.closest?.(".modebar-btn[data-title^=Download]")) setTriggerValue("saved", "chart.png")
    }
    window.trajcalImageListener?.abort()
    window.trajcalImageListener = new AbortController()
    document.addEventListener("click", listener, { capture: true, signal: window.trajcalImageListener.signal })
}
"""


@st.fragment
def log_saved_images(study: Study, page_name: str) -> None:
    """Render an invisible listener that logs each map or chart that the browser saves as an image.

    Args:
        study: Study whose release log records the images.
        page_name: Title of the page.
    """
    listener = st.components.v2.component("trajcal_image_listener", js=_IMAGE_LISTENER_SCRIPT)
    if filename := listener(key="image-listener", on_saved_change=lambda: None, height=0, width=1).saved:
        log_release(study, IMAGE_TABLE_NAME, f"Download of {filename} from {page_name}", {})


def render_download_button(
    label: str, filename: str, write_file: Callable[[Path], object], **button_options: Any
) -> None:
    """Render a download button that generates its file only when it is clicked.

    Args:
        label: Button label.
        filename: Name under which the browser saves the file.
        write_file: Callback that writes the file to the given path.
        **button_options: Passed to `st.button`.
    """
    with st.container(width="content"):
        _render_download_fragment(label, filename, write_file, button_options)


@st.fragment
def _render_download_fragment(
    label: str, filename: str, write_file: Callable[[Path], object], button_options: dict[str, Any]
) -> None:
    if not st.button(label, icon=":material/download:", key=f"download-{label}-{filename}", **button_options):
        return
    try:
        with st.spinner("Preparing the file"):
            content = _generate_file_content(filename, write_file)
    except TrajcalError as error:
        st.error(escape_markdown(str(error)), icon=":material/error:")
        return
    save_component = st.components.v2.component("trajcal_save", js=_SAVE_FILE_SCRIPT)
    save_component(
        data={"id": secrets.token_hex(8), "name": filename, "content": base64.b64encode(content).decode()}, height=0
    )


def _generate_file_content(filename: str, write_file: Callable[[Path], object]) -> bytes:
    with tempfile.TemporaryDirectory() as directory, log_as_download():
        path = Path(directory) / filename
        write_file(path)
        if path.stat().st_size > _MAX_DOWNLOAD_MB * 1e6:
            raise InputError(
                f"{filename} exceeds the download limit of {_MAX_DOWNLOAD_MB} MB. Use `trajcal export` for this table."
            )
        return path.read_bytes()


def render_table_download(study: Study, label: str, table: str, extension: str = "csv", **options: Any) -> None:
    """Render a button that downloads the output of `trajcal export`.

    Args:
        study: Study to export from.
        label: Button label.
        table: Name of the exported table.
        extension: File extension, which selects the format.
        **options: Options of the `export` command.
    """

    def write_file(path: Path) -> None:
        COMMANDS["export"].run(study=study, table=table, out=path, **options)

    render_download_button(label, f"{table}.{extension}", write_file)


def render_export_button(study: Study, label: str, table: str, extension: str = "csv", **options: Any) -> None:
    """Render a table download and, for a table of user counts, the share that passes disclosure control.

    Args:
        study: Study to export from.
        label: Button label.
        table: Name of the exported table.
        extension: File extension, which selects the format.
        **options: Options of the `export` command.
    """
    step, export = EXPORTS[table]
    artifact = study.load_artifact(options["run"]) if options.get("run") else step.get_selected(study)
    if not (export.count_columns and artifact) or options.get("individual"):
        render_table_download(study, label, table, extension, **options)
        return
    with st.container(horizontal=True, vertical_alignment="center"):
        share = get_released_share(study, table, artifact, Grouping())
        render_counts_download(study, label, table, artifact, Grouping(), share, extension=extension)


def render_counts_download(
    study: Study,
    label: str,
    table: str,
    artifact: Artifact[Any],
    grouping: Grouping,
    share: float,
    *,
    is_lower_bound: bool = False,
    extension: str = "csv",
) -> None:
    """Render a count table's download and released share. If most is suppressed, offer the finest grouping that passes.

    Args:
        study: Study to export from.
        label: Button label.
        table: Name of the exported table.
        artifact: The artifact from which the table is exported.
        grouping: The grouping on the screen.
        share: Share of the table that `grouping` releases, from 0 to 1.
        is_lower_bound: Whether the released share may exceed `share`.
        extension: File extension, which selects the format.
    """
    if share < MIN_RELEASED_SHARE:
        if coarser := find_coarser_download(study, table, artifact, grouping):
            (grouping, share), is_lower_bound = coarser, False
            label = f"{label} {describe_grouping(table, grouping)}"
        elif share == 0 and not is_lower_bound and table != "unknown-towers":  # which lists suppressed ids too
            st.caption(f"{label}: no row has enough users to be downloaded, since rows need about {MIN_USERS}.")
            return
    render_table_download(study, label, table, extension, run=artifact.id, **grouping.to_json_dict())
    _render_released_share(share, is_lower_bound=is_lower_bound)


def find_coarser_download(
    study: Study, table: str, artifact: Artifact[Any], grouping: Grouping
) -> tuple[Grouping, float] | None:
    """Return the finest coarser grouping that passes disclosure control, with its share. The value is cached.

    Args:
        study: Study to export from.
        table: Name of the exported table.
        artifact: The artifact from which the table is exported.
        grouping: A grouping that is mostly suppressed.
    """
    return _find_cached_grouping(str(study.path), table, artifact, grouping.model_dump_json())


@cache.cache_results(64)
def _find_cached_grouping(
    study_path: str, table: str, artifact: Artifact[Any], grouping_json: str
) -> tuple[Grouping, float] | None:
    return find_releasable_grouping(Study(study_path), table, artifact, Grouping.model_validate_json(grouping_json))


def render_individual_export_button(study: Study, label: str, table: str, **options: Any) -> None:
    """Render a popover that downloads an individual-level table under recipient-specific pseudonyms.

    Args:
        study: Study to export from.
        label: Popover label.
        table: Name of the exported table.
        **options: Options of the `export` command.
    """
    with st.popover(label, icon=":material/download:"):
        render_individual_export_form(study, table, **options)


def render_individual_export_form(study: Study, table: str, **options: Any) -> None:
    """Render a recipient input and, once it is filled, the download of a pseudonymized individual-level table.

    Args:
        study: Study to export from.
        table: Name of the exported table.
        **options: Options of the `export` command.
    """
    st.write("Pseudonyms differ by recipient. Individual-level rows remain personal data, and the export is logged.")
    placeholder = "Type a name and press Enter"
    if recipient := st.text_input(
        "Recipient", max_chars=200, placeholder=placeholder, key=f"recipient-{table}"
    ).strip():
        render_table_download(study, "Download", table, individual=True, recipient=recipient, **options)


def render_csv_button(study: Study, name: str, get_rows: Callable[[], pd.DataFrame], help_text: str = "") -> None:
    """Render a compact CSV download for a table or chart that `trajcal export` does not offer.

    Args:
        study: Study whose release log records the download.
        name: Filename without the extension.
        get_rows: Callback that returns the rows. It is called when the button is clicked.
        help_text: Tooltip of the button.
    """

    def write_file(path: Path) -> None:
        write_figure_data(study, name, get_rows(), path)

    render_download_button("CSV", f"{name}.csv", write_file, type="tertiary", help=help_text or None)


def render_table_with_csv(
    study: Study, name: str, table: pd.DataFrame, *, omitted_columns: Sequence[str] = (), **dataframe_options: Any
) -> None:
    """Render a table and its CSV download, which bypasses disclosure control.

    Args:
        study: Study whose release log records the download.
        name: Filename without the extension.
        table: Summary statistics. It must identify neither locations nor users.
        omitted_columns: Columns that are shown but not downloaded, such as file names, which may be user ids.
        **dataframe_options: Passed to `st.dataframe`.
    """
    dataframe_options["column_config"] = build_column_tooltips(table) | dataframe_options.get("column_config", {})
    st.dataframe(table, hide_index=True, **dataframe_options)
    help_text = f"Without {', '.join(omitted_columns)}, which may identify a user." if omitted_columns else ""
    render_csv_button(study, name, lambda: table.drop(columns=list(omitted_columns)), help_text)


def render_histogram_download(study: Study, artifact: Artifact[Any], column: str) -> None:
    """Render the CSV download of a histogram of users, with disclosure control applied.

    Args:
        study: Study whose release log records the download.
        artifact: The artifact with a `users` table.
        column: Column of that table to bin.
    """
    help_text = f"With disclosure control: noise is added, and bins of about {MIN_USERS} users or fewer are blank."
    render_csv_button(
        study,
        f"users-by-{column.replace('_', '-')}",
        lambda: add_suppressed_bins(release_user_histogram(study, artifact, column)),
        help_text,
    )


def _render_released_share(share: float, *, is_lower_bound: bool = False) -> None:
    """Render a caption that states how a download differs from the exact figures on the page.

    Args:
        share: Share of the table's total that passes disclosure control, from 0 to 1.
        is_lower_bound: Whether the released share may exceed `share`.
    """
    if share < MIN_RELEASED_SHARE:
        suppressed_text = f"{'up to about ' if is_lower_bound else ''}{1 - share:.0%}"
        st.caption(
            f":orange[The download would suppress {suppressed_text} of the total], as rows need {MIN_USERS} users."
        )
    else:
        released_text = (
            f"about {share:.0%} or more" if is_lower_bound and share < _FULL_SHARE_THRESHOLD else f"{share:.0%}"
        )
        st.caption(f"The download contains {released_text} of the total, with noise. Rows need {MIN_USERS} users.")


def get_released_share(study: Study, table: str, artifact: Artifact[Any], grouping: Grouping) -> float:
    """Return the share of a table's total that passes disclosure control, from 0 to 1. The value is cached.

    Args:
        study: Study to export from.
        table: Name of the exported table.
        artifact: The artifact from which the table is exported.
        grouping: Temporal, spatial and purpose aggregation of the rows.
    """
    with st.spinner("Computing the share that passes disclosure control"):
        return _compute_cached_released_share(str(study.path), table, artifact, grouping.model_dump_json())


@cache.cache_results(64)
def _compute_cached_released_share(study_path: str, table: str, artifact: Artifact[Any], grouping_json: str) -> float:
    return estimate_released_share(Study(study_path), table, artifact, Grouping.model_validate_json(grouping_json))

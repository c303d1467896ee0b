"""Input widgets generated from settings models, and file inputs that accept an upload or a server path."""

import datetime as dt
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import streamlit as st

from trajcal.base.directories import get_data_directory
from trajcal.base.errors import InputError
from trajcal.base.files import delete_directory, hash_json
from trajcal.base.settings import Settings, replace_flags
from trajcal.ingest.containers import SHAPEFILE_SIDECAR_SUFFIXES
from trajcal.pipeline.arguments import find_files
from trajcal.pipeline.jobs import list_jobs
from trajcal.release.writers import escape_markdown
from trajcal.study import Study
from trajcal.ui.signin import is_guest, require_analyst

_LABEL_SUFFIXES = {" kmh": " (km/h)", " km": " (km)", " crs": " CRS"}


def render_settings_form(
    model: type[Settings],
    names: Iterable[str],
    key: str,
    initial_values: Mapping[str, Any] | None = None,
    column_count: int = 3,
) -> dict[str, Any]:
    """Render one input widget per settings field.

    Args:
        model: Settings class that provides each field's type, default and description.
        names: Fields to render, in order.
        key: Prefix of the widget keys.
        initial_values: Initial values by field name. Other fields start at their defaults.
        column_count: Number of widgets per row.

    Returns:
        The unvalidated widget values by field name.
    """
    values = {}
    names = list(names)
    for row_names in (names[i : i + column_count] for i in range(0, len(names), column_count)):
        for column, name in zip(st.columns(column_count, vertical_alignment="bottom"), row_names, strict=False):
            field = model.model_fields[name]
            with column:
                values[name] = _render_field_widget(
                    name, field, (initial_values or {}).get(name, field.default), f"{key}-{name}"
                )
    return values


def _format_field_label(name: str) -> str:
    label = name.replace("_", " ").capitalize()
    return next(
        (label.removesuffix(suffix) + unit for suffix, unit in _LABEL_SUFFIXES.items() if label.endswith(suffix)), label
    )


def _render_field_widget(name: str, field: Any, value: Any, key: str) -> Any:
    label = field.title or _format_field_label(name)
    widget_options = {"help": field.description, "key": key}
    choices = get_args(field.annotation)
    field_types = (field.annotation, *choices)
    if get_origin(field.annotation) is Literal:
        return st.selectbox(label, choices, choices.index(value), **widget_options)
    if field.annotation is bool:
        return st.checkbox(label, value, **widget_options)
    if get_origin(field.annotation) is tuple:
        return st.text_input(label, ", ".join(map(str, value)), **widget_options)
    if dt.date in field_types:
        return st.date_input(
            label, value, min_value=dt.date(1990, 1, 1), max_value=dt.date(2100, 1, 1), **widget_options
        )
    if int in field_types:
        return st.number_input(label, value=value, step=1, placeholder="default", **widget_options)
    if float in field_types:
        value = None if value is None else float(value)
        return st.number_input(label, value=value, format="%g", placeholder="default", **widget_options)
    return st.text_input(label, value or "", **widget_options).strip() or field.default


def format_message(message: str) -> str:
    """Escape a message as Markdown and replace each `--flag` with the label of its widget.

    Args:
        message: Plain-text message worded for the command line.
    """
    return escape_markdown(replace_flags(message, lambda name: f"“{_format_field_label(name)}”"))


class _UploadDirectory:
    """Directory of uploaded files. It exists while a session references this object or a job reads the files."""

    def __init__(self, study: Study, directory: Path) -> None:
        self.directory = directory
        self.release = weakref.finalize(self, _discard_unless_in_use, study, directory)


def _discard_unless_in_use(study: Study, directory: Path) -> None:
    if directory.exists() and not any(job.is_active and directory.name in str(job.calls) for job in list_jobs(study)):
        delete_directory(directory)


def render_files_input(study: Study, label: str, key: str, help_text: str = "") -> list[Path]:
    """Render an uploader for small files and a path input for large files and directories.

    Args:
        study: Study in whose directory uploads are stored temporarily.
        label: Label of both widgets.
        key: Prefix of the widget keys.
        help_text: Tooltip of the uploader.

    Returns:
        The uploaded files, or else the matches of the path pattern inside the data directory. Empty for a guest.
    """
    if is_guest():
        st.info(f"{label}: to import your own files, open the link with a token that the app printed.")
        return []
    left, right = st.columns(2)
    uploader_key = f"{key}-upload-{st.session_state.get(f'{key}-round', 0)}"
    uploads = left.file_uploader(label, accept_multiple_files=True, key=uploader_key, help=help_text or None)
    pattern = right.text_input(
        f"{label}: or a path",
        key=f"{key}-path",
        help=f"For large files and directories. Inside {get_data_directory()}.",
    )
    if uploads:
        return _save_uploads(study, uploads, key)
    if upload_directory := st.session_state.pop(f"{key}-held", None):
        upload_directory.release()
    return find_data_files(pattern.strip()) if pattern.strip() else []


def _save_uploads(study: Study, uploads: list[Any], key: str) -> list[Path]:
    directory = study.path / "unfinished" / f"upload-{hash_json([upload.file_id for upload in uploads])}"
    paths = [directory / Path(upload.name.replace("\\", "/")).name for upload in uploads]
    if len(set(paths)) < len(paths):
        duplicate = next(path.name for path in paths if paths.count(path) > 1)
        raise InputError(f"Two uploaded files have the same name, {duplicate!r}. Rename one.")
    upload_directory = st.session_state.get(f"{key}-held")
    if upload_directory is None or upload_directory.directory != directory:
        if upload_directory:
            upload_directory.release()
        directory.mkdir(parents=True, exist_ok=True)
        st.session_state[f"{key}-held"] = _UploadDirectory(study, directory)
        for path, upload in zip(paths, uploads, strict=True):
            path.write_bytes(upload.getbuffer())
    elif not directory.exists():  # A job has consumed and deleted the files, so reset the uploader.
        st.session_state[f"{key}-round"] = st.session_state.get(f"{key}-round", 0) + 1
        st.rerun()
    return paths


def render_file_input(study: Study, label: str, key: str, help_text: str = "") -> Path | None:
    """Render an input for one file or directory. A shapefile's sidecar files may be uploaded with it.

    Args:
        study: Study in whose directory uploads are stored temporarily.
        label: Label of the widgets.
        key: Prefix of the widget keys.
        help_text: Tooltip of the uploader.

    Raises:
        InputError: If more than one file is given, not counting sidecar files.
    """
    input_paths = render_files_input(study, label, key, help_text)
    paths = [path for path in input_paths if path.suffix.lower() not in SHAPEFILE_SIDECAR_SUFFIXES] or input_paths[:1]
    if len(paths) > 1:
        raise InputError(f"{label}: give one file, not {len(paths)}.")
    return paths[0] if paths else None


def resolve_data_path(input_path: str | Path) -> Path:
    """Join a user-supplied path to the data directory and verify that it stays inside.

    Args:
        input_path: Absolute path, or path relative to the data directory.

    Raises:
        InputError: If the session is a guest's, or the path leaves the data directory once symlinks are resolved.
    """
    require_analyst()
    path = get_data_directory() / input_path
    if "\0" in str(input_path) or not path.resolve().is_relative_to(get_data_directory()):
        raise InputError(
            f"Paths must stay inside {get_data_directory()}. To use another directory, start with "
            "trajcal app --data DIRECTORY."
        )
    return path


def find_data_files(pattern: str) -> list[Path]:
    """Expand a user-supplied glob pattern inside the data directory.

    Args:
        pattern: Path or glob pattern, absolute or relative to the data directory.

    Raises:
        InputError: If a match, or a symlink within a matched directory, resolves outside the data directory.
    """
    paths = find_files(resolve_data_path(pattern))
    for path in paths:
        for entry in (path, *path.rglob("*")):
            resolve_data_path(entry)
    return paths

"""Releasable data of the figures in pages and reports."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trajcal.base.errors import InputError, StaleResultWarning
from trajcal.charts.quality import BIN_COUNT, assign_bins
from trajcal.people.disclosure_control import compute_release_probability
from trajcal.people.settings import MIN_USERS
from trajcal.pipeline.schema import CountColumns
from trajcal.release.audit_log import log_release
from trajcal.release.disclosure import apply_disclosure_control
from trajcal.release.exporting import MostlySuppressedWarning, prepare_export
from trajcal.release.settings import ExportSettings
from trajcal.release.writers import ExportPayload, get_writer
from trajcal.study import Artifact, Study

_PERSONAL_COLUMNS = {"user", "user_id"}
_BIN_COUNTS = (BIN_COUNT, 10, 5)
_MIN_HISTOGRAM_SHARE = 0.9  # of users released
_HISTOGRAM_COLUMNS = CountColumns(key_columns=("at_least", "below"), count_columns=("users",))


def prepare_export_quietly(
    study: Study, table_name: str, artifact: Artifact[Any], options: Mapping[str, Any]
) -> ExportPayload:
    """Prepare an export without the staleness and suppression warnings, which a report states in its own text.

    Args:
        study: Study to read.
        table_name: Key of `EXPORTS`.
        artifact: Artifact to export from.
        options: Further fields of `ExportSettings`.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", MostlySuppressedWarning)
        warnings.simplefilter("ignore", StaleResultWarning)
        return prepare_export(study, table_name, ExportSettings(run=artifact.id, **options))


def release_user_histogram(
    study: Study, artifact: Artifact[Any], column: str, min_users: int = MIN_USERS, recipient: str | None = None
) -> pd.DataFrame:
    """Compute a histogram of users under disclosure control, with the narrowest bins that release about 90% of them.

    Args:
        study: Study that holds the noise key.
        artifact: Artifact with a table `users`.
        column: Column of that table with values from 0 to 1.
        min_users: Suppression threshold.
        recipient: Who gets the histogram.

    Returns:
        The released bins, as `at_least`, `below` and `users`.
    """
    values = artifact.read_frame("users", [column])[column].dropna().to_numpy()
    for bin_count in _BIN_COUNTS:
        users = np.bincount(assign_bins(values, bin_count), minlength=bin_count)
        if users @ compute_release_probability(users, min_users) >= _MIN_HISTOGRAM_SHARE * len(values):
            break
    exact = _make_bin_edges(bin_count).assign(users=users)
    settings = ExportSettings(min_users=min_users, recipient=recipient)
    name = " ".join(filter(None, ["users by", artifact.summary.get("scorer"), column]))
    return apply_disclosure_control(study, name, artifact, exact, settings, record=True, count_spec=_HISTOGRAM_COLUMNS)


def _make_bin_edges(bin_count: int) -> pd.DataFrame:
    return pd.DataFrame(
        {"at_least": np.arange(bin_count) / bin_count, "below": np.arange(1, bin_count + 1) / bin_count}
    )


def add_suppressed_bins(bins: pd.DataFrame) -> pd.DataFrame:
    """List every bin of a released histogram, with `suppressed` and the share of all users that the others hold.

    Args:
        bins: Output of `release_user_histogram`.

    Raises:
        InputError: If no bin was released.
    """
    if bins.empty:
        raise InputError(f"No bin of this histogram has more than about {bins.attrs['min_users']} users to release.")
    all_bins = _make_bin_edges(len(to_bin_heights(bins))).merge(bins.astype({"users": "Int64"}), how="left")
    all_bins.insert(3, "suppressed", all_bins["users"].isna())
    all_bins = all_bins.assign(**{name: bins.attrs[name] for name in ("min_users", "noise_sd_users", "released_share")})
    all_bins.attrs = bins.attrs
    return all_bins


def to_bin_heights(bins: pd.DataFrame) -> np.ndarray:
    """Convert a released histogram to an array of user counts, with NaN for suppressed bins.

    Args:
        bins: Non-empty output of `release_user_histogram`.
    """
    bin_count = round(1 / (bins["below"] - bins["at_least"]).iloc[0])
    heights = np.full(bin_count, np.nan)
    heights[np.rint(bins["at_least"].to_numpy() * bin_count).astype(int)] = bins["users"]
    return heights


def write_figure_data(study: Study, table_name: str, rows: pd.DataFrame, out: Path) -> None:
    """Write and log a table that is not a declared export.

    Args:
        study: Study whose audit log records it.
        table_name: Name for the file's metadata and the log.
        rows: Values without locations or user columns, or a released histogram.
        out: Output file. Its extension selects the format.
    """
    assert _PERSONAL_COLUMNS.isdisjoint(str(column).lower() for column in rows), (
        f"{table_name} has user columns, so it must be a declared export"
    )
    get_writer(out)(out, ExportPayload(table_name, iter([rows]), rows.attrs))
    log_release(study, table_name, str(out), {"rows": len(rows), "min_users": rows.attrs.get("min_users")})

"""Disclosure control applied to a study's count tables."""

import hmac
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from trajcal.base.clock import to_date
from trajcal.base.files import hash_json
from trajcal.base.settings import to_flag
from trajcal.blocks.steps import BLOCKS
from trajcal.incidents.steps import INCIDENTS
from trajcal.incidents.steps.reading import load_incident_schedule
from trajcal.ingest.steps import RECORDS
from trajcal.people.disclosure_control import (
    MIN_RELEASED_SHARE,
    NOISE_SD_USERS,
    PRESENCE_REVISION_SD_USERS,
    DisclosureControl,
    add_missing_bounds,
    compute_released_shares,
    describe_grouping,
    find_coarser_groupings,
    list_district_counts,
)
from trajcal.people.settings import MIN_USERS, Grouping
from trajcal.people.steps.zoning import build_zoning
from trajcal.pipeline.schema import CountColumns
from trajcal.pipeline.step import EXPORTS
from trajcal.release.settings import ExportSettings
from trajcal.release.version_ledger import open_version_ledger
from trajcal.study import Artifact, Study
from trajcal.study.secrets import get_secret_key

_ZONE_COLUMNS = {"block_id", "origin", "home"}
_ALL_DAYS = ""


def apply_disclosure_control(
    study: Study,
    table_name: str,
    artifact: Artifact[Any],
    exact: pd.DataFrame,
    settings: ExportSettings | None = None,
    *,
    record: bool = False,
    count_spec: CountColumns | None = None,
) -> pd.DataFrame:
    """Suppress and perturb rows of a count table, as the recipient would get them now.

    A version of a day is defined by the grouping, the zones, the contribution bounds and that day's records. A table
    without dates is one version of all its days.

    Args:
        study: Study that holds the noise key and the version ledger.
        table_name: Name of a count table. Each has its own versions.
        artifact: Artifact that the rows come from.
        exact: Any subset of the exact table's rows.
        settings: The grouping of `exact`, the threshold and the recipient. None selects the defaults.
        record: Whether the rows leave the study, so that the ledger records their versions.
        count_spec: The column roles of a table that is not in `EXPORTS`.

    Returns:
        The released rows, with no total or remainder. `attrs` holds `min_users`, `noise_sd_users`, the highest
        `version` of any day, and `released_share`, the noisy share of the first count that was released.
    """
    settings = settings or ExportSettings()
    count_spec = count_spec or EXPORTS[table_name][1].count_columns
    assert count_spec, f"{table_name} is not a table of counts"
    labels = [column for column in count_spec.key_columns if column in exact]
    exact = add_missing_bounds(exact, count_spec.count_columns)
    if not {"time", "day"} & set(labels):
        exact["contributors"] = np.minimum(exact["contributors"], exact["users"] / _count_id_periods(study, artifact))
    bounds = [exact[f"{column}_bound"].max() if len(exact) else None for column in count_spec.count_columns]
    layout = [table_name, settings.grouping.to_json_dict(), _hash_zones(artifact, labels), bounds]
    record_counts = {
        to_date(row["day"]).isoformat(): row for row in RECORDS.find_ancestor(artifact).read_table("days").to_pylist()
    }
    control = DisclosureControl(get_secret_key(study, "noise"), artifact.id, min_users=settings.min_users)
    if count_spec.is_presence and "time" in labels:
        control = replace(control, revision_sd_users=PRESENCE_REVISION_SD_USERS)

    frames, versions, suppressed_total = [], [1], 0.0
    with open_version_ledger(study, settings.recipient, table_name, save=record) as ledger:
        for day, rows in _iter_days(exact):
            # A forecast day has no records of its own, and depends on those of all days.
            content = hash_json([layout, day, record_counts.get(day, record_counts)])
            secret = hmac.digest(control.secret, content.encode(), "sha256")
            version_id = hash_json(secret.hex())
            days = [day] if day else list(record_counts)
            version = ledger.find_version_number(version_id, days)
            released, suppressed = replace(control, secret=secret, version=version).release_rows(
                rows, labels, count_spec.count_columns
            )
            if len(released):
                ledger.add_version(version_id, days, version)
            frames.append(released)
            versions.append(version)
            suppressed_total += suppressed

    released = pd.concat(frames).sort_values(labels, ignore_index=True)
    released_total = released[count_spec.count_columns[0]].sum()
    share = float(released_total / (released_total + max(suppressed_total, 0))) if released_total else 0.0
    if count_spec.lists_suppressed_rows:
        released = exact[labels].sort_values(labels).merge(released, how="left", on=labels)
    released.attrs = {
        "min_users": settings.min_users,
        "noise_sd_users": NOISE_SD_USERS,
        "version": max(versions),
        "released_share": round(share, 2),
    }
    return released


def _iter_days(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each local ISO date with its rows; a table without dates or rows is yielded whole, as `_ALL_DAYS`."""
    if table.empty or not {"time", "day"} & set(table):
        yield _ALL_DAYS, table
        return
    days = table["day"] if "day" in table else table["time"].dt.tz_localize(None).dt.normalize()
    for day, rows in table.groupby(days.to_numpy()):
        yield str(day)[:10], rows


def _hash_zones(artifact: Artifact[Any], labels: list[str]) -> str | None:
    """Hash the ids and shapes of the blocks, which an update may store again under another artifact id."""
    if _ZONE_COLUMNS.isdisjoint(labels):
        return None
    zoning = build_zoning(BLOCKS.find_ancestor(artifact), None)
    return hash_json([zoning.ids, zoning.keys, np.nan_to_num([zoning.lon, zoning.lat]).round(6)])


def _count_id_periods(study: Study, artifact: Artifact[Any]) -> int:
    """Return the number of users that one person can be in the artifact's days; 1 unless ids rotate."""
    incidents = INCIDENTS.get_selected(study)
    period_days = load_incident_schedule(incidents).id_period_days if incidents else 0
    return -(-RECORDS.find_ancestor(artifact).read_table("days").num_rows // period_days) if period_days else 1


def iter_exact_frames(
    study: Study, table_name: str, artifact: Artifact[Any], grouping: Grouping
) -> Iterator[pd.DataFrame]:
    """Yield an exportable table in batches, without disclosure control.

    Args:
        study: Study that holds `artifact`.
        table_name: Key of `EXPORTS`.
        artifact: Artifact to export from.
        grouping: Ignored by tables that cannot be grouped.
    """
    export_spec = EXPORTS[table_name][1]
    if export_spec.grouped_by:
        return iter(export_spec.iter_frames(study, artifact, grouping))
    return iter(export_spec.iter_frames(study, artifact))


def read_released_shares(table_name: str, artifact: Artifact[Any], min_users: int) -> dict[Grouping, float]:
    """Return the released share of each grouping in an artifact's release profile; empty if it has none.

    Args:
        table_name: Name of a count table.
        artifact: Artifact to export from.
        min_users: Suppression threshold.
    """
    return (
        compute_released_shares(artifact.read_frame("reach"), table_name, min_users)
        if artifact.has_table("reach")
        else {}
    )


def estimate_released_share(study: Study, table_name: str, artifact: Artifact[Any], grouping: Grouping) -> float:
    """Return the share of a count table that the default threshold releases. Nothing is exported or logged.

    Args:
        study: Study that holds `artifact`.
        table_name: Name of a count table.
        artifact: Artifact to export from.
        grouping: Grouping of the rows.
    """
    profiled_shares = read_released_shares(table_name, artifact, MIN_USERS)
    if grouping in profiled_shares:
        return profiled_shares[grouping]
    exact = pd.concat(iter_exact_frames(study, table_name, artifact, grouping))
    settings = ExportSettings(**grouping.model_dump())
    return apply_disclosure_control(study, table_name, artifact, exact, settings).attrs["released_share"]


def find_releasable_grouping(
    study: Study, table_name: str, artifact: Artifact[Any], requested: Grouping
) -> tuple[Grouping, float] | None:
    """Find the finest grouping that is coarser than `requested` and releases most of a table. Nothing is logged.

    Args:
        study: Study that holds `artifact`.
        table_name: Name of a count table.
        artifact: Artifact to export from.
        requested: A grouping that is mostly suppressed.

    Returns:
        The grouping and its released share, or None if there is none.
    """
    if shares := read_released_shares(table_name, artifact, MIN_USERS):
        return next(iter(find_coarser_groupings(shares, requested).items()), None)
    if "districts" not in EXPORTS[table_name][1].grouped_by:
        return None
    block_count = len(build_zoning(BLOCKS.find_ancestor(artifact), None).ids)
    for district_count in list_district_counts(requested.districts or block_count):
        grouping = requested.model_copy(update={"districts": district_count})
        if (share := estimate_released_share(study, table_name, artifact, grouping)) >= MIN_RELEASED_SHARE:
            return grouping, share
    return None


def describe_coarser_groupings(table_name: str, artifact: Artifact[Any], requested: Grouping, min_users: int) -> str:
    """Describe the coarser groupings that release more of a mostly suppressed table, with their options.

    Args:
        table_name: Name of a count table.
        artifact: Artifact to export from.
        requested: The grouping that the user requested.
        min_users: Suppression threshold.
    """
    shares = read_released_shares(table_name, artifact, min_users)
    if not shares:
        flags = " or ".join(to_flag(name) for name in ("by", "districts") if name in EXPORTS[table_name][1].grouped_by)
        return f"Its rows have too few users each.{f' {flags} merges them.' if flags else ''}"
    suggestions = find_coarser_groupings(shares, requested)
    if not suggestions:
        return "Coarser times and zones would not help: the study has too few users."
    return " ".join(
        f"About {share:.0%} would be released {describe_grouping(table_name, grouping)} "
        f"({_format_grouping_flags(grouping)})."
        for grouping, share in suggestions.items()
    )


def _format_grouping_flags(grouping: Grouping) -> str:
    options = grouping.model_dump(exclude_defaults=True)
    flags = [
        to_flag(option_name) if value is True else f"{to_flag(option_name)} {value}"
        for option_name, value in options.items()
    ]
    return " ".join(flags) or "the default"

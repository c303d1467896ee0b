"""Warnings about individual sources. They are computed from the stored records, so they outlast the import."""

import numpy as np
import pyarrow.parquet as pq

from trajcal.base.clock import DAY_US, HOUR_US
from trajcal.ingest.checks import describe_hour_shift
from trajcal.ingest.steps import RecordsSummary, SourceSummary
from trajcal.ingest.steps.inventory import group_files_by_day
from trajcal.ingest.steps.planning import format_name_list
from trajcal.ingest.steps.reading import list_sources
from trajcal.ingest.towers import strip_radio_suffix
from trajcal.study import Artifact

_MAX_SHIFT_WARNINGS = 3
_MIN_USERS_TO_COMPARE = 5  # a file of fewer users may be one person's export


def describe_source_issues(records: Artifact[RecordsSummary]) -> list[str]:
    """Return warnings on files that appear shifted in time, share no user with earlier files, or lack a radio column.

    Args:
        records: Records artifact of tower records.
    """
    sources = list_sources(records)
    return [*_describe_shifts(records, sources), *_describe_disjoint_users(sources), *_describe_missing_radio(records)]


def _describe_shifts(records: Artifact[RecordsSummary], sources: list[Artifact[SourceSummary]]) -> list[str]:
    """Check the study's hourly counts on each source's days."""
    hours = records.read_frame("hours", ["time", "records"]).query("records > 0")
    wall_us = hours["time"].dt.tz_localize(None).to_numpy("M8[us]").astype(np.int64)
    messages = []
    for source in sources:
        is_covered = np.isin(wall_us // DAY_US, list(group_files_by_day(source)))
        if is_covered.any():
            counts = np.bincount(wall_us[is_covered] % DAY_US // HOUR_US, hours["records"][is_covered], 24)
            messages += describe_hour_shift(counts, int(np.ptp(wall_us[is_covered])) + HOUR_US, source.summary["file"])
    return messages[:_MAX_SHIFT_WARNINGS]


def _describe_disjoint_users(sources: list[Artifact[SourceSummary]]) -> list[str]:
    """New users get the next numbers, so a source is disjoint if its lowest number exceeds all earlier ones."""
    names = []
    max_user = -1
    for source in sources:
        users = pq.read_table(source.get_path("users.parquet"), columns=["user"])["user"].to_numpy()
        if len(users) >= _MIN_USERS_TO_COMPARE and users.min() > max_user >= _MIN_USERS_TO_COMPARE - 1:
            names.append(source.summary["file"])
        max_user = users.max(initial=max_user)
    if not names:
        return []
    return [
        f"No user of {format_name_list(names)} occurs in an earlier file. Unless the operator rotates its ids or the "
        "files cover different people, check that they use the same user column and id format."
    ]


def _describe_missing_radio(records: Artifact[RecordsSummary]) -> list[str]:
    if records.read_table("unknown").num_rows == 0:
        return []
    ids = records.load_parent("towers").read_frame("towers", ["tower_id"])["tower_id"]
    stems = strip_radio_suffix(ids)
    if not (stem_count := stems[stems != ids].nunique()):
        return []
    return [
        f"The tower table lists {stem_count:,} of its ids for several radio technologies at different positions. "
        "Records of those towers need a `radio` column, such as GSM or LTE, and are otherwise rejected as unknown."
    ]

"""Frozen days: days that were cleaned together and whose cleaned records an update reuses unchanged."""

import datetime as dt
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from trajcal.base.clock import get_day_start, to_date, to_day_number
from trajcal.base.days import drop_sparse_days
from trajcal.base.errors import StudyError
from trajcal.base.tracks import Tracks
from trajcal.cleaning.steps import CLEAN, CleanSummary, FrozenDaysMetadata
from trajcal.ingest.steps import RecordsSummary
from trajcal.study import Artifact, Study

_UNFROZEN_DAYS = 2  # the last days of a cleaning are not frozen, because later deliveries often add to them
_LEAD_IN_DAYS = 5
_MIN_FROZEN_DAYS = 21  # fewer days do not determine the users' places well enough
_MAX_RECENT_DAYS = _UNFROZEN_DAYS + 14
_MAX_LATE_RECORDS_PER_USER = 0.25


@dataclass(frozen=True)
class FrozenDays:
    """The frozen days of an update, and access to their cleaned records."""

    metadata: FrozenDaysMetadata
    source: Artifact[CleanSummary]  # cleaned records that contain the frozen days
    current_records: Artifact[RecordsSummary]

    @cached_property
    def end_time(self) -> int:
        """UTC time in microseconds at which the frozen days end."""
        return get_frozen_end_time(self.metadata, self.current_records.metadata["timezone"])

    @cached_property
    def lead_in_start(self) -> int:
        """UTC time in microseconds from which frozen records serve as context for the recent ones."""
        return get_day_start(
            _get_first_recent_day(self.metadata) - _LEAD_IN_DAYS, self.current_records.metadata["timezone"]
        )

    def iter_frozen_records(self, shard: int, late_users: np.ndarray) -> Iterator[Tracks]:
        """Yield batches of a shard's cleaned records on the frozen days.

        Args:
            shard: Shard index.
            late_users: Users to exclude.
        """
        for cleaned in self._read_batches(shard, list(CLEAN.tables["records"].columns)):
            is_of_late_user = np.repeat(np.isin(cleaned.users, late_users), cleaned.lengths)
            yield cleaned.take((cleaned["time"] < self.end_time) & ~is_of_late_user)

    def find_late_users(self, shard: int, recent: Tracks) -> np.ndarray:
        """Return the users who gained records on the frozen days after freezing, detected by their record counts.

        Args:
            shard: Shard index.
            recent: The shard's raw records after the frozen days.
        """
        first, stop = self.current_records.shard_bounds[shard : shard + 2]
        activity = Tracks.from_table(self.current_records.read_table("activity", ["user", "records"])).slice_users(
            first, stop
        )
        unaccounted_counts = np.zeros(stop - first, np.int64)
        unaccounted_counts[activity["user"] - first] = activity["records"]
        unaccounted_counts[recent.users - first] -= recent.lengths
        for cleaned in self._read_batches(shard, ["user", "time"]):
            unaccounted_counts[cleaned.users - first] -= cleaned.sum_by_user(cleaned["time"] < self.end_time)
        return np.union1d(first + np.flatnonzero(unaccounted_counts), read_late_users(self.source, shard)).astype(
            np.int32
        )

    def _read_batches(self, shard: int, columns: list[str]) -> Iterable[Tracks]:
        if shard < self.source.shard_count:
            return self.source.iter_batches("records", shard, columns)
        return [self.source.read_user_tracks("records", 0, 0).select(columns)]  # all of the shard's users are new


def find_frozen_days(
    study: Study, previous: Artifact[CleanSummary], records: Artifact[RecordsSummary]
) -> FrozenDays | None:
    """Return the days that an update can reuse, or None if all days must be cleaned again.

    Args:
        study: The study that holds both artifacts.
        previous: Cleaned records before the update.
        records: Current imported records.
    """
    metadata = get_frozen_metadata(previous)
    is_unchanged = "settled" not in previous.summary and previous.parents["records"] == records.id
    if metadata is None or is_unchanged or previous.revision != CLEAN.revision:
        return None
    first_recent_day = _get_first_recent_day(metadata)
    late_record_count = _count_records_before(records, first_recent_day) - metadata["records"]
    if (_read_full_days(records) >= first_recent_day).sum() > _MAX_RECENT_DAYS:
        return None
    if late_record_count > _MAX_LATE_RECORDS_PER_USER * records.summary["users"]:
        return None
    source = previous
    if source.list_broken_files() and study.has_artifact(metadata["cleaned_in"]):
        source = study.load_artifact(metadata["cleaned_in"])
    return None if source.list_broken_files() else FrozenDays(metadata, source, records)


def get_frozen_metadata(cleaned: Artifact[CleanSummary]) -> FrozenDaysMetadata | None:
    """Return the frozen days that a cleaning reused, or else those that the next update can reuse, or None.

    Args:
        cleaned: Artifact of the cleaning step.
    """
    if "settled" in cleaned.summary:
        return cleaned.summary["settled"]
    records = cleaned.load_parent("records")
    days = _read_full_days(records)
    first_recent_day = int(days[-1]) + 1 - _UNFROZEN_DAYS
    if cleaned.settings["method"] != "hmm" or (days < first_recent_day).sum() < _MIN_FROZEN_DAYS:
        return None
    end_date = to_date(first_recent_day).isoformat()
    return {"cleaned_in": cleaned.id, "before": end_date, "records": _count_records_before(records, first_recent_day)}


def has_same_frozen_days(artifact: Artifact[Any], previous: Artifact[Any]) -> bool:
    """Return whether two artifacts derive from the same frozen days, so that results for those days remain valid.

    Args:
        artifact: Cleaned records of an update, or an artifact derived from them.
        previous: Earlier cleaned records, or an artifact derived from them.
    """
    try:
        cleaned, previous_cleaned = CLEAN.find_ancestor(artifact), CLEAN.find_ancestor(previous)
    except StudyError:  # a study of visits, or the previous records were deleted
        return False
    metadata = cleaned.summary.get("settled")
    if metadata is None:
        return False
    return metadata["cleaned_in"] == previous_cleaned.id or metadata == previous_cleaned.summary.get("settled")


def get_frozen_end_time(metadata: FrozenDaysMetadata, timezone: str) -> int:
    """Return the UTC time in microseconds at which the frozen days end.

    Args:
        metadata: Description of the frozen days.
        timezone: IANA name of the study's time zone.
    """
    return get_day_start(_get_first_recent_day(metadata), timezone)


def read_late_users(cleaned: Artifact[CleanSummary], shard: int) -> np.ndarray:
    """Return the users whose frozen days were cleaned again because of late records.

    Args:
        cleaned: Artifact of the cleaning step.
        shard: Shard index.
    """
    has_table = cleaned.has_table("late") and shard < cleaned.shard_count
    return cleaned.read_tracks("late", shard)["user"] if has_table else np.empty(0, np.int32)


def _get_first_recent_day(metadata: FrozenDaysMetadata) -> int:
    return to_day_number(dt.date.fromisoformat(metadata["before"]))


def _read_full_days(records: Artifact[RecordsSummary]) -> np.ndarray:
    days = records.read_table("days")
    return drop_sparse_days(days["day"].to_numpy(), days["records"].to_numpy())


def _count_records_before(records: Artifact[RecordsSummary], day: int) -> int:
    days = records.read_table("days")
    return int(days["records"].to_numpy()[days["day"].to_numpy() < day].sum())

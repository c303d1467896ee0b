"""Retention: old records are deleted, and their released population and flows are kept."""

import datetime as dt
from collections.abc import Iterator
from contextlib import suppress
from typing import NotRequired, TypedDict
from zoneinfo import ZoneInfo

from trajcal.base.clock import get_day_start, to_date, to_day_number
from trajcal.base.errors import InputError
from trajcal.base.formatting import format_count
from trajcal.ingest.steps import RECORDS
from trajcal.ingest.steps.inventory import ImportInventory, group_files_by_day
from trajcal.people.steps import PEOPLE
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.command import OutputLine
from trajcal.pipeline.step import STEPS
from trajcal.release.deletion import (
    DeletionResult,
    complete_pending_deletions,
    delete_records,
    find_artifacts_to_delete,
)
from trajcal.release.retained_aggregates import list_retained_days, store_retained_aggregates
from trajcal.release.settings import RetentionSettings
from trajcal.study import Study
from trajcal.study.deletion import PENDING_DELETIONS_KEY

RETENTION_KEY = "retention_days"  # manifest key


class RetentionPreview(TypedDict):
    before: str  # ISO date of the first day that stays
    records: int
    results: list[str]  # titles of the steps whose artifacts are deleted
    keeps_aggregates: bool


class RetentionResult(TypedDict):
    preview: NotRequired[RetentionPreview]  # only in a dry run
    retention_days: int | None
    days_of_kept_aggregates: int
    # The following keys are present only if records were deleted.
    erased_users: NotRequired[int]
    erased_records: NotRequired[int]
    results_deleted: NotRequired[int]
    freed_mb: NotRequired[float]


@expose_with_options(RetentionSettings)
def retain(study: Study, settings: RetentionSettings) -> RetentionResult:
    """Set the retention period, or delete the days before a date. With neither, report the current period.

    If people have been counted, the released population and flows of the deleted days are kept.

    Args:
        study: Study to change.
        settings: The options, passed as keywords.

    Returns:
        The period, the number of days with retained aggregates, and the counts of anything deleted.
    """
    preview = preview_retention(study, settings)
    deleted = None
    if not settings.dry_run:
        if settings.days:
            study.manifest[RETENTION_KEY] = settings.days
        elif settings.days == 0:
            study.manifest.pop(RETENTION_KEY, None)
        if preview:
            deleted = _delete_days(study, to_day_number(dt.date.fromisoformat(preview["before"])))
    result: RetentionResult = {
        "retention_days": study.manifest.get(RETENTION_KEY),
        "days_of_kept_aggregates": len(list_retained_days(study)),
    }
    if settings.dry_run and preview:
        result["preview"] = preview
    return {**result, **deleted} if deleted else result


def preview_retention(study: Study, settings: RetentionSettings) -> RetentionPreview | None:
    """Return what `retain` would delete now, or None if the settings have no cutoff. Nothing is changed.

    Args:
        study: Study to inspect.
        settings: The period or date.

    Raises:
        InputError: If the cutoff would delete every record.
    """
    cutoffs = [to_day_number(settings.before)] if settings.before else []
    if settings.days:
        cutoffs.append(_get_today(study) - settings.days)
    if not cutoffs:
        return None
    records = RECORDS.get_or_build(study)
    before = to_date(max(cutoffs)).isoformat()
    if records.summary["last_day"] < before:
        raise InputError(
            f"The cutoff {before} would delete every record, as the last is from {records.summary['last_day']}. "
            "Delete the study instead."
        )
    days = records.read_frame("days")
    record_count = int(days.loc[days["day"] < max(cutoffs), "records"].sum())
    kinds = {artifact.kind for artifact in find_artifacts_to_delete(study)} if record_count else set()
    return {
        "before": before,
        "records": record_count,
        "results": [step.title for step in STEPS.values() if step.kind in kinds - {RECORDS.kind} and step.command],
        "keeps_aggregates": PEOPLE.has_run(study),
    }


def describe_retention_preview(preview: RetentionPreview) -> str:
    """Return the sentences that say what a cutoff deletes and keeps.

    Args:
        preview: Result of `preview_retention`.
    """
    text = f"This permanently deletes {format_count(preview['records'], 'record')} from before {preview['before']}."
    if preview["results"]:
        text += f" These results are deleted too, and an update rebuilds them: {', '.join(preview['results'])}."
    if preview["keeps_aggregates"]:
        return f"{text} The released population and flows of those days stay, by hour and day, as they were exported."
    return f"{text} People have not been counted, so nothing is kept of those days."


def format_retain_result(result: RetentionResult) -> Iterator[OutputLine]:
    """Yield the retention period, and the counts of anything deleted.

    Args:
        result: Result of `retain`.
    """
    if "preview" in result:
        yield f"Dry run; nothing was changed. {describe_retention_preview(result['preview'])}"
    days = result["retention_days"]
    yield "Retention period", format_count(days, "day") if days else "unlimited"
    if "erased_records" in result:
        yield "Records deleted", result["erased_records"]
        yield "Users deleted", result["erased_users"]
        yield "Results deleted", result["results_deleted"]
        yield "Disk space freed", f"{result['freed_mb']:,.1f} MB"
    yield "Deleted days with retained aggregates", result["days_of_kept_aggregates"]


def has_pending_deletion(study: Study) -> bool:
    """Return whether a deletion was interrupted, or records are older than the retention period.

    Args:
        study: Study to inspect.
    """
    manifest = study.manifest
    return PENDING_DELETIONS_KEY in manifest or (
        RETENTION_KEY in manifest and _has_days_before(study, _get_today(study) - manifest[RETENTION_KEY])
    )


def apply_pending_deletions(study: Study) -> None:
    """Complete interrupted deletions and enforce the retention period. Every command and page calls this first.

    Args:
        study: Study that is not yet locked.
    """
    if not has_pending_deletion(study):
        return
    with study.open_draft("deletes") as draft:
        complete_pending_deletions(draft)
        if RETENTION_KEY in draft.manifest:
            _delete_days(draft, _get_today(draft) - draft.manifest[RETENTION_KEY])


def _get_today(study: Study) -> int:
    return to_day_number(dt.datetime.now(ZoneInfo(study.timezone or "UTC")).date())


def _has_days_before(study: Study, day: int) -> bool:
    return any(
        min(group_files_by_day(source), default=day) < day for source in ImportInventory.from_study(study).sources
    )


def _delete_days(study: Study, before_day: int) -> DeletionResult | None:
    if not _has_days_before(study, before_day):
        return None
    if PEOPLE.get_last_settings(study):
        with suppress(InputError):  # expired records are deleted even if the recount fails
            PEOPLE.get_or_build(study)
    if people := PEOPLE.get_selected(study):
        store_retained_aggregates(study, people, before_day)
    return delete_records(
        study, f"retention: days before {to_date(before_day)}", [], get_day_start(before_day, study.timezone)
    )

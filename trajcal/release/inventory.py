"""Inventory of a study's stored data, deletions and exports, for a data protection officer."""

from collections.abc import Iterator
from typing import Any, TypedDict

from trajcal.base.formatting import format_count
from trajcal.ingest.steps import RECORDS, TOWERS
from trajcal.pipeline.api import expose_command
from trajcal.pipeline.command import OutputLine
from trajcal.pipeline.step import STEPS
from trajcal.release.audit_log import read_release_log
from trajcal.release.deletion import DELETION_HISTORY_KEY
from trajcal.release.retained_aggregates import list_retained_days
from trajcal.release.retention import RETENTION_KEY
from trajcal.study import Artifact, Study

_MAX_PRINTED_ENTRIES = 10
_DATA_CATEGORIES = IDS, NUMBERED, POSITIONS, DERIVED, IMPERSONAL = (
    "users' original ids",
    "rows about users, by number",
    "positions taken from records",
    "figures computed from records",
    "nothing from the records",
)


class StoredDataEntry(TypedDict):
    """The stored artifacts of one step."""

    what: str  # the step's title
    content: str  # the most sensitive of `_DATA_CATEGORIES` among them
    results: int
    mb: float


class DeletionEntry(TypedDict):
    """One completed erasure, or deletion of expired days."""

    time: str
    by: str
    reason: str
    users: int
    records: int


class ReleaseEntry(TypedDict):
    """One line of the audit log. A field that does not apply is None."""

    time: str
    by: str
    table: str
    to: str
    rows: float | None
    individual: bool | None
    recipient: str | None
    min_users: float | None


class PrivacyResult(TypedDict):
    """The result of `privacy`. `erasures` and `releases` are sorted newest first."""

    users: int
    records: int
    first_day: str | None
    last_day: str | None
    positions_from_records: int
    retention_days: int | None
    days_of_kept_aggregates: int
    erased_ids_remembered: int
    holds: list[StoredDataEntry]
    erasures: list[DeletionEntry]
    releases: list[ReleaseEntry]


@expose_command
def privacy(study: Study) -> PrivacyResult:
    """List what a study stores, what was erased and what was exported. No user is identified.

    Args:
        study: Study to inspect.
    """
    records = RECORDS.get_selected(study)
    towers = TOWERS.get_selected(study)
    summary = records.summary if records else None
    release_log = read_release_log(study)
    return {
        "users": summary["users"] if summary else 0,
        "records": summary["accepted"] if summary else 0,
        "first_day": summary["first_day"] if summary else None,
        "last_day": summary["last_day"] if summary else None,
        "positions_from_records": int((~towers.read_table("towers", ["listed"])["listed"].to_numpy()).sum())
        if towers
        else 0,
        "retention_days": study.manifest.get(RETENTION_KEY),
        "days_of_kept_aggregates": len(list_retained_days(study)),
        "erased_ids_remembered": len(study.manifest.get("erased", {}).get("hashes", [])),
        "holds": _list_stored_data(study),
        "erasures": study.manifest.get(DELETION_HISTORY_KEY, [])[::-1],
        "releases": release_log.astype(object).where(release_log.notna(), None).to_dict("records"),
    }


def format_privacy_result(result: PrivacyResult) -> Iterator[OutputLine]:
    """Yield the command-line output of `privacy`, with only the latest deletions and releases.

    Args:
        result: Output of `privacy`.
    """
    yield "Users", result["users"]
    yield "Records", result["records"]
    if result["first_day"]:
        yield "Period", f"{result['first_day']} to {result['last_day']}"
    yield "Positions from records", result["positions_from_records"]
    yield "Retention period", format_count(result["retention_days"], "day") if result["retention_days"] else "unlimited"
    yield "Days of retained aggregates", result["days_of_kept_aggregates"]
    yield "Hashes of erased ids", result["erased_ids_remembered"]
    if result["holds"]:
        yield ""
        yield "Stored data", "Contains", "Results", "Size"
        for entry in result["holds"]:
            yield entry["what"], entry["content"], entry["results"], f"{entry['mb']:,.1f} MB"
    if result["erasures"]:
        yield ""
        yield "Deleted at (UTC)", "Account", "Users", "Records", "Reason"
        for deletion in result["erasures"][:_MAX_PRINTED_ENTRIES]:
            time = _format_time(deletion["time"])
            yield time, deletion["by"], deletion["users"], deletion["records"], deletion["reason"]
    if result["releases"]:
        yield ""
        yield "Released at (UTC)", "Account", "Table", "--individual", "Recipient", "Destination"
        for release in result["releases"][:_MAX_PRINTED_ENTRIES]:
            time = _format_time(release["time"])
            individual = "yes" if release["individual"] else None
            yield time, release["by"], release["table"], individual, release["recipient"], release["to"]
    for noun, entry_count in (("deletions", len(result["erasures"])), ("releases", len(result["releases"]))):
        if entry_count > _MAX_PRINTED_ENTRIES:
            yield f"The latest {_MAX_PRINTED_ENTRIES} of {entry_count:,} {noun} are shown. --json lists all."


def _format_time(iso_time: str) -> str:
    return iso_time[:16].replace("T", " ")


def _list_stored_data(study: Study) -> list[StoredDataEntry]:
    """Return one row for each kind of stored artifact, including superseded ones."""
    rows: list[StoredDataEntry] = []
    for step in STEPS.values():
        if artifacts := study.list_artifacts(step.kind):
            megabytes = sum(artifact.size_bytes for artifact in artifacts) / 1e6
            content = min((_classify_artifact(study, artifact) for artifact in artifacts), key=_DATA_CATEGORIES.index)
            rows.append({"what": step.title, "content": content, "results": len(artifacts), "mb": round(megabytes, 1)})
    return sorted(rows, key=lambda row: _DATA_CATEGORIES.index(row["content"]))


def _classify_artifact(study: Study, artifact: Artifact[Any]) -> str:
    tables = STEPS[artifact.kind].tables
    columns = {column for key, table in tables.items() if artifact.has_table(key) for column in table.columns}
    if "user_id" in columns:
        return IDS
    if "user" in columns:
        return NUMBERED
    ancestors = [study.load_artifact(artifact_id) for artifact_id in study.collect_lineage([artifact.id])]
    if any(STEPS[ancestor.kind].has_personal_data for ancestor in ancestors):
        return DERIVED
    towers = [ancestor for ancestor in ancestors if ancestor.kind == TOWERS.kind]
    if not all(tower_artifact.read_table("towers", ["listed"])["listed"].to_numpy().all() for tower_artifact in towers):
        return POSITIONS
    return IMPERSONAL

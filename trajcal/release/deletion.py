"""Permanent deletion of records and artifacts, for erasure, retention and the removal of imported files.

Each deletion is first committed to the manifest's queue. Every stage is idempotent, so the next command or page
completes a deletion whose process was killed.
"""

import numbers
import secrets
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trajcal.base.errors import InputError
from trajcal.base.hashing import hash_user_id
from trajcal.blocks.steps import BLOCKS
from trajcal.incidents.steps import INCIDENTS
from trajcal.ingest.merge import RejectCause
from trajcal.ingest.steps import RECORDS, SOURCE, TOWERS, RecordsSummary, SourceSummary
from trajcal.ingest.steps.importing import assemble_records
from trajcal.ingest.steps.inventory import ImportInventory
from trajcal.ingest.steps.towers import load_tower_sources
from trajcal.ingest.values import normalize_ids
from trajcal.pipeline.api import expose_command
from trajcal.pipeline.command import OutputLine
from trajcal.pipeline.step import get_step
from trajcal.release.audit_log import make_audit_stamp
from trajcal.study import Artifact, Study
from trajcal.study.deletion import (
    PENDING_DELETIONS_KEY,
    ArtifactDeletionResult,
    PendingDeletion,
    RecordDeletionRequest,
    delete_artifacts,
    dequeue_deletion,
    enqueue_deletion,
    remove_from_selection,
)
from trajcal.study.secrets import rotate_secret_key
from trajcal.study.tables import read_table, write_table

DELETION_HISTORY_KEY = "erasures"  # manifest key of the completed requests, without user numbers


class DeletionResult(ArtifactDeletionResult):
    erased_users: int
    erased_records: int


class _RowFilter(NamedTuple):
    """Selects the rows of `users`, and the rows before the UTC time `before`, in microseconds."""

    users: list[int]
    before: int | None

    def match_users(self, table: pa.Table) -> np.ndarray:
        """Return the mask of the rows that belong to `users`.

        Args:
            table: Records with `user`.
        """
        return np.isin(table["user"].to_numpy(), self.users)

    def match_rows(self, table: pa.Table) -> np.ndarray:
        """Return the mask of all rows to delete.

        Args:
            table: Records with `user` and `time`.
        """
        return self.match_users(table) | (self.before is not None and table["time"].to_numpy() < self.before)


def delete_records(study: Study, reason: str, users: list[int], before: int | None = None) -> DeletionResult:
    """Delete records permanently, with every artifact that may be derived from them.

    Args:
        study: Draft that holds the study's exclusive lock.
        reason: Text for the deletion history.
        users: Numbers of the users whose records are deleted.
        before: UTC time in microseconds; all earlier records are deleted too.

    Returns:
        The numbers of users, records and artifacts deleted, and the megabytes freed.
    """
    summary = RECORDS.get_or_build(study).summary
    stamp = make_audit_stamp()
    request: RecordDeletionRequest = {
        "time": stamp["time"],
        "by": stamp["by"],
        "reason": reason,
        "numbers": users,
        "before": before,
        "users": summary["users"],
        "records": summary["accepted"],
    }
    return run_deletion(study, {"artifacts": [], "records": request})


def run_deletion(study: Study, deletion: PendingDeletion) -> DeletionResult:
    """Commit a deletion to the queue together with the draft's other changes, and execute it.

    Args:
        study: Draft that holds the study's exclusive lock.
        deletion: The artifacts or records to delete.
    """
    enqueue_deletion(study, deletion)
    return _execute_deletion(study, deletion)


def complete_pending_deletions(study: Study) -> None:
    """Execute the deletions that killed processes left in the queue, oldest first.

    Args:
        study: Draft that holds the study's exclusive lock.
    """
    for deletion in list(study.manifest.get(PENDING_DELETIONS_KEY, [])):
        _execute_deletion(study, deletion)


def _execute_deletion(study: Study, deletion: PendingDeletion) -> DeletionResult:
    if "records" in deletion:
        result = _delete_requested_records(study, deletion["records"])
    else:
        artifacts = list(map(study.load_artifact, filter(study.has_artifact, deletion["artifacts"])))
        result = {"erased_users": 0, "erased_records": 0, **delete_artifacts(study, artifacts)}
        if RECORDS.get_selected(study) and INCIDENTS.is_deleted(study):  # they are part of an import's result
            INCIDENTS.get_or_build(study)
    dequeue_deletion(study, deletion)
    return result


def _delete_requested_records(study: Study, request: RecordDeletionRequest) -> DeletionResult:
    """Rewrite the sources, delete the derived artifacts, and add the request to the draft's deletion history."""
    # Derived artifacts go first, which frees the disk space that rewriting the sources needs.
    derived = _delete_unused_artifacts(study)
    records = _select_remaining_records(study, _RowFilter(request["numbers"], request["before"]))
    _rebuild_blocks(study)
    replaced = _delete_unused_artifacts(study)
    deleted: ArtifactDeletionResult = {
        "results_deleted": derived["results_deleted"] + replaced["results_deleted"],
        "freed_mb": round(derived["freed_mb"] + replaced["freed_mb"], 1),
    }
    if request["numbers"]:
        # With the same noise, the rows that differ between two releases would locate the erased users.
        rotate_secret_key(study, "noise")
    user_count = request["users"] - (records.summary["users"] if records else 0)
    record_count = request["records"] - (records.summary["accepted"] if records else 0)
    entry = {
        "time": request["time"],
        "by": request["by"],
        "reason": request["reason"],
        "users": user_count,
        "records": record_count,
    }
    study.manifest[DELETION_HISTORY_KEY] = [*study.manifest.get(DELETION_HISTORY_KEY, []), entry]
    return {"erased_users": user_count, "erased_records": record_count, **deleted}


def _delete_unused_artifacts(study: Study) -> ArtifactDeletionResult:
    artifacts = find_artifacts_to_delete(study)
    # Deselected first, because a resumed deletion cannot find the artifacts that are already deleted.
    remove_from_selection(study, {artifact.id for artifact in artifacts})
    study.commit_draft()
    return delete_artifacts(study, artifacts)


def _select_remaining_records(study: Study, row_filter: _RowFilter) -> Artifact[RecordsSummary] | None:
    """Select the remaining records and towers, and return the records."""
    imported = ImportInventory.from_study(study)
    if imported.records is None:
        return None
    sources = list(filter(None, (_filter_source(study, source, row_filter) for source in imported.sources)))
    if sources == imported.sources:
        return imported.records
    remaining = np.concatenate([[], *(source.read_table("users", ["user"])["user"].to_numpy() for source in sources)])
    ids = pc.if_else(np.isin(imported.users["user"].to_numpy(), remaining), imported.users["user_id"], None)
    users = pa.table({"user": imported.users["user"], "user_id": ids})
    assemble_records(study, sources, users, load_tower_sources(imported), imported.visits)
    return RECORDS.get_selected(study)


def _filter_source(
    study: Study, source: Artifact[SourceSummary], row_filter: _RowFilter
) -> Artifact[SourceSummary] | None:
    """Return `source` without the matching rows: unchanged if none matches, and None if all do."""
    record_counts = np.zeros(source.shard_bounds[-1], np.int64)
    is_used = np.zeros(len(source.read_table("keys", ["tower_id"])), bool)
    deleted_count = 0
    for path in source.list_table_paths("records"):
        table = read_table(path, ["user", "time", "key"])
        is_deleted = row_filter.match_rows(table)
        np.add.at(record_counts, table["user"].to_numpy()[~is_deleted], 1)
        is_used[table["key"].to_numpy()[~is_deleted]] = True
        deleted_count += is_deleted.sum()
    if not deleted_count:
        return source
    if not record_counts.any():
        return None
    write_source = partial(_write_filtered_source, source, row_filter, record_counts, is_used)
    identity = [source.id, *row_filter]
    return SOURCE.build_artifact(
        study, write_source, parents={}, settings=source.settings, identity=identity, bounds=source.shard_bounds
    )


def _write_filtered_source(
    source: Artifact[SourceSummary],
    row_filter: _RowFilter,
    record_counts: np.ndarray,
    is_used: np.ndarray,
    directory: Path,
) -> SourceSummary:
    """Write the remaining rows. Erased users' rows become rejects without a line number; unused keys are removed."""
    rejects = [source.read_table("rejects")]
    new_key = (np.cumsum(is_used) - 1).astype(np.int32)
    expired_count = 0
    for path in source.list_table_paths("records"):
        table = read_table(path)
        is_deleted = row_filter.match_rows(table)
        lines = table["line"].filter(row_filter.match_users(table))
        causes = np.full(len(lines), int(RejectCause.ERASED_USER))
        rejects.append(pa.table([np.zeros(len(lines), int), causes], schema=rejects[0].schema))
        expired_count += is_deleted.sum() - len(lines)
        if len(remaining := table.filter(~is_deleted)):
            remaining = remaining.set_column(
                remaining.schema.get_field_index("key"), "key", [new_key[remaining["key"].to_numpy()]]
            )
            target_path = directory / path.relative_to(source.directory)
            target_path.parent.mkdir(parents=True, exist_ok=True)
            write_table(target_path, remaining)

    users = source.read_frame("users")
    users["records"] = record_counts[users["user"]]
    users[users["records"] > 0].to_parquet(directory / "users.parquet", index=False)
    source.read_frame("keys")[is_used].to_parquet(directory / "keys.parquet", index=False)
    pa.concat_tables(rejects).to_pandas().to_parquet(directory / "rejects.parquet", index=False)
    return source.summary | {"read": source.summary["read"] - expired_count}


def _rebuild_blocks(study: Study) -> None:
    """Rebuild the blocks. Voronoi polygons are recomputed, since they would disclose deleted positions."""
    blocks = BLOCKS.get_selected(study)
    if blocks is None or (BLOCKS.get_current(study) and TOWERS.get_selected(study)):
        return
    if blocks.summary["source"] in {"voronoi", "places"}:
        del study.manifest["selected"][BLOCKS.kind]
        if not TOWERS.get_selected(study):
            return
    BLOCKS.rebuild_artifact(study)


def find_artifacts_to_delete(study: Study) -> list[Artifact[Any]]:
    """Return the artifacts that may contain data derived from records, except the selected records and their inputs.

    A review round is kept if the selected records have all of its users.

    Args:
        study: Study to search.
    """
    records = RECORDS.get_selected(study)
    inputs = (records, TOWERS.get_selected(study), BLOCKS.get_selected(study))
    in_use = study.collect_lineage([artifact.id for artifact in inputs if artifact])
    remaining_users = records.read_table("activity", ["user"])["user"].to_numpy() if records else []
    stored = {artifact.id: artifact for artifact in study.list_artifacts("*")}

    def can_contain_deleted_data(artifact_id: str) -> bool:
        if artifact_id not in stored:
            return True
        artifact = stored[artifact_id]
        if artifact.kind == "round":
            return not np.isin(artifact.read_table("items")["user"].to_numpy(), remaining_users).all()
        if artifact.kind == TOWERS.kind:
            return (
                artifact_id not in in_use and not artifact.read_table("towers", ["listed"])["listed"].to_numpy().all()
            )
        return get_step(artifact.kind).has_personal_data or any(
            map(can_contain_deleted_data, filter(None, artifact.parents.values()))
        )

    return [
        artifact
        for artifact_id, artifact in stored.items()
        if artifact_id not in in_use and can_contain_deleted_data(artifact_id)
    ]


@expose_command
def erase(study: Study, ids: str | int | Iterable[str | int]) -> DeletionResult:
    """Permanently delete users' records and ids, and every result computed from any records.

    The study keeps a keyed hash of each id, so that later imports exclude the user. Each step's settings are kept, as
    are blocks, imported counts and the review rounds that did not show these users.

    Args:
        study: Study to erase the users from.
        ids: One original user id, or several.

    Returns:
        The numbers of users, records and results deleted, and the megabytes freed.
    """
    requested_ids = _to_id_strings(ids)
    users = RECORDS.get_or_build(study).read_table("users")
    # A migrated study can contain unnormalised ids, such as `7.0`.
    id_variants = pa.array([*requested_ids, *normalize_ids(pa.array(requested_ids)).to_pylist()])
    matches = users.filter(pc.is_in(users["user_id"], id_variants))
    erased = study.manifest.get("erased") or {"key": secrets.token_hex(32), "hashes": []}

    def hash_ids(user_ids: list[str]) -> set[str]:
        return {
            hash_user_id(erased["key"], user_id)
            for user_id in normalize_ids(pa.array(user_ids, pa.string())).to_pylist()
        }

    hashes = hash_ids(requested_ids)
    if unknown := hashes - set(erased["hashes"]) - hash_ids(matches["user_id"].to_pylist()):
        verb = "is" if len(unknown) == 1 else "are"
        raise InputError(
            f"{len(unknown)} of the {len(hashes)} ids given {verb} not in the study, so nothing was erased."
        )
    if not len(matches):
        return {"erased_users": 0, "erased_records": 0, "results_deleted": 0, "freed_mb": 0.0}
    if pc.all(pc.is_in(RECORDS.get_or_build(study).read_table("activity")["user"], matches["user"])).as_py():
        raise InputError("The ids cover every user of the study. Delete the study instead.")

    study.manifest["erased"] = {"key": erased["key"], "hashes": sorted(hashes.union(erased["hashes"]))}
    return delete_records(study, "erasure", matches["user"].to_pylist())


def format_erase_result(result: DeletionResult) -> Iterator[OutputLine]:
    """Yield the numbers of users, records and results that were deleted.

    Args:
        result: Result of `erase`.
    """
    yield "Users erased", result["erased_users"]
    yield "Records erased", result["erased_records"]
    yield from format_deleted_artifacts(result)


def format_deleted_artifacts(result: ArtifactDeletionResult) -> Iterator[OutputLine]:
    """Yield the number of deleted results and their size.

    Args:
        result: Result of a command that deletes artifacts.
    """
    yield "Results deleted", result["results_deleted"]
    yield "Disk space freed", f"{result['freed_mb']:,.1f} MB"


def _to_id_strings(ids: object) -> list[str]:
    values = list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str | bytes) else [ids]
    if not all(isinstance(value, str | numbers.Integral) for value in values):
        raise InputError("User ids must be text or integers.")
    if texts := sorted({str(value).strip() for value in values} - {""}):
        return texts
    raise InputError("Give at least one user id.")

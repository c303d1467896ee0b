"""Deletion of artifacts, and the manifest's queue of pending deletions.

A removal, an erasure or a retention cutoff is committed to the queue before any file is deleted, and is dequeued
afterwards. `trajcal.release.deletion.complete_pending_deletions` executes the entries that a killed process left.
"""

import shutil
from collections.abc import Collection
from typing import Any, NotRequired, TypedDict

from trajcal.base.files import delete_directory
from trajcal.study.artifact import Artifact
from trajcal.study.ledger import open_ledger
from trajcal.study.locks import LOCKS_DIRECTORY
from trajcal.study.manifest import LABELS_KEY
from trajcal.study.study import Study

PENDING_DELETIONS_KEY = "pending_deletions"  # manifest key; absent if the queue is empty


class RecordDeletionRequest(TypedDict):
    """The records to delete, and the fields of the deletion history."""

    time: str
    by: str
    reason: str
    numbers: list[int]  # of the users whose records are deleted
    before: int | None  # UTC microseconds; all earlier records are deleted too
    users: int  # user count before the deletion
    records: int  # record count before the deletion


class PendingDeletion(TypedDict):
    """An entry of the queue: artifacts to delete by id, or records to delete with every artifact derived from them."""

    artifacts: list[str]  # oldest first
    records: NotRequired[RecordDeletionRequest]


class ArtifactDeletionResult(TypedDict):
    results_deleted: int
    freed_mb: float


def enqueue_deletion(study: Study, deletion: PendingDeletion) -> None:
    """Append a deletion to the queue, and commit the draft.

    Args:
        study: Draft of the study.
        deletion: The deletion that is about to start.
    """
    study.manifest[PENDING_DELETIONS_KEY] = [*study.manifest.get(PENDING_DELETIONS_KEY, []), deletion]
    study.commit_draft()


def dequeue_deletion(study: Study, deletion: PendingDeletion) -> None:
    """Remove a completed deletion from the queue, and commit the draft.

    Args:
        study: Draft of the study.
        deletion: An entry of the queue.
    """
    remove_from_selection(study, deletion["artifacts"])  # including those that an interrupted attempt deleted
    if remaining := [entry for entry in study.manifest.pop(PENDING_DELETIONS_KEY) if entry != deletion]:
        study.manifest[PENDING_DELETIONS_KEY] = remaining
    study.commit_draft()


def delete_artifacts(study: Study, artifacts: list[Artifact[Any]]) -> ArtifactDeletionResult:
    """Delete artifacts, their review ratings and all unfinished builds.

    Args:
        study: Draft that holds the study's exclusive lock.
        artifacts: Artifacts to delete, oldest first.

    Returns:
        `results_deleted`, the number of artifacts, and `freed_mb`, their size in megabytes.
    """
    if rounds := [(artifact.id,) for artifact in artifacts if artifact.kind == "round"]:
        with open_ledger(study) as database:
            database.executemany("DELETE FROM ratings WHERE round = ?", rounds)
    discard_artifacts(study, artifacts)
    for leftover in (*study.path.glob("unfinished"), *study.path.glob("artifacts/.deleted-*")):
        shutil.rmtree(leftover)
    for lock in (study.path / LOCKS_DIRECTORY).glob("build-*.lock"):
        lock.unlink()
    return {
        "results_deleted": len(artifacts),
        "freed_mb": round(sum(artifact.size_bytes for artifact in artifacts) / 1e6, 1),
    }


def discard_artifacts(study: Study, artifacts: list[Artifact[Any]]) -> None:
    """Delete and deselect artifacts. Ratings, unfinished builds and each role's last settings are kept.

    Args:
        study: Draft of the study.
        artifacts: Artifacts to delete, oldest first. They are deleted in reverse order.
    """
    for artifact in reversed(artifacts):
        delete_directory(artifact.directory)
    remove_from_selection(study, {artifact.id for artifact in artifacts})


def remove_from_selection(study: Study, artifact_ids: Collection[str]) -> None:
    """Remove artifacts from the manifest's selection, and drop their names and notes.

    Args:
        study: Draft of the study.
        artifact_ids: Ids to deselect.
    """
    for artifact_id in artifact_ids:
        study.manifest.get(LABELS_KEY, {}).pop(artifact_id, None)
    study.manifest["selected"] = {
        role: artifact_id for role, artifact_id in study.manifest["selected"].items() if artifact_id not in artifact_ids
    }

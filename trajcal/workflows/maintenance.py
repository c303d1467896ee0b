"""Study maintenance: integrity checks, repair, recovery of a lost manifest, and pruning of superseded artifacts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

from trajcal.base.errors import StudyError, TrajcalError
from trajcal.base.files import read_json
from trajcal.pipeline.api import expose_command, expose_with_options
from trajcal.pipeline.command import OutputLine
from trajcal.pipeline.step import STEPS, Step, get_step, is_current
from trajcal.study import Artifact, Study, locks
from trajcal.study.artifact import ARTIFACT_ID_PATTERN, METADATA_FILE
from trajcal.study.deletion import ArtifactDeletionResult, delete_artifacts
from trajcal.study.integrity import (
    DamagedArtifact,
    find_damaged_artifacts,
    find_damaged_files,
    is_ledger_intact,
    rename_damaged_files,
    restore_metadata,
)
from trajcal.study.ledger import LEDGER_FILE
from trajcal.study.manifest import (
    MANIFEST_BACKUP_FILE,
    MANIFEST_FILE,
    Manifest,
    create_manifest,
    has_artifacts,
    write_manifest,
)
from trajcal.workflows.settings import CheckSettings

_REPAIR_ADVICE = "Run `trajcal check STUDY --repair` to repair it."
_MAX_LISTED_FILES = 5


class DamageReport(TypedDict):
    damaged: str  # artifact id, or the name of a file in the study directory
    files: list[str]
    advice: str


class CheckResult(TypedDict):
    sound: bool
    repaired: list[str]
    problems: list[DamageReport]


def is_manifest_lost(study_path: Path) -> bool:
    """Return whether a study has artifacts but a missing or unreadable manifest.

    Args:
        study_path: Directory of the study.
    """
    return has_artifacts(study_path) and _try_read_json(study_path / MANIFEST_FILE) is None


def recover_manifest(study_path: Path) -> str:
    """Restore the manifest from its backup or, failing that, rebuild it from the artifacts.

    Args:
        study_path: Directory of the study.

    Returns:
        A message that says which of the two was done.
    """
    with locks.acquire_use_lock(study_path, exclusive=True), locks.acquire_lock(study_path, "commit"):
        if (study_path / MANIFEST_FILE).exists():
            (study_path / MANIFEST_FILE).replace(study_path / "manifest.damaged.json")
        if backup := _try_read_json(study_path / MANIFEST_BACKUP_FILE):
            write_manifest(study_path, backup)
            return f"{MANIFEST_FILE}: restored from its backup."
        write_manifest(study_path, _rebuild_manifest(study_path))
    return (
        f"{MANIFEST_FILE}: rebuilt from the newest results. The list of erased users is lost, so erase them again "
        "after importing a file that contains them."
    )


def _rebuild_manifest(study_path: Path) -> Manifest:
    """Return a manifest that selects the newest artifact of each step."""
    from trajcal.study.migrations import infer_manifest_fields  # deferred, because it imports pandas

    directories = [
        directory for directory in study_path.glob("artifacts/*") if ARTIFACT_ID_PATTERN.fullmatch(directory.name)
    ]
    artifacts = [
        Artifact(directory, record)
        for directory in directories
        if (record := _try_read_json(directory / METADATA_FILE))
    ]
    artifacts.sort(key=lambda artifact: artifact.metadata["created"])
    manifest = create_manifest() | infer_manifest_fields(artifacts)
    by_id = {artifact.id: artifact for artifact in artifacts}
    for artifact in artifacts:
        step = STEPS.get(artifact.kind)  # None for a kind that the migration deletes
        if step and (step.command or step.rebuild_function):
            inputs = {
                role: artifact_id
                for role, artifact_id in artifact.parents.items()
                if artifact_id and _is_selectable(role)
            }
            manifest["selected"] |= inputs | {artifact.kind: artifact.id}
    manifest["settings"] = {
        role: by_id[artifact_id].settings for role, artifact_id in manifest["selected"].items() if artifact_id in by_id
    }
    return manifest


def _is_selectable(role: str) -> bool:
    """Return whether a role can be selected. Numbered inputs, such as `source-3`, and internal artifacts cannot."""
    step = get_step(role)
    return "-" not in role and bool(step.command or step.rebuild_function or step.missing_input_message)


def _try_read_json(path: Path) -> dict[str, Any] | None:
    try:
        return read_json(path)
    except StudyError:
        return None


@expose_with_options(CheckSettings)
def check(study: Study, settings: CheckSettings) -> CheckResult:
    """Verify every stored file against its checksum, and report each damaged result with a remedy.

    A repair restores the manifest and rebuilds damaged results. It deletes nothing that it cannot replace.

    Args:
        study: Study to check.
        settings: The options, passed as keywords.
    """
    repaired = []
    if is_manifest_lost(study.path):
        if not settings.repair:
            return _make_report([], [{"damaged": MANIFEST_FILE, "files": [MANIFEST_FILE], "advice": _REPAIR_ADVICE}])
        repaired.append(recover_manifest(study.path))
    if settings.repair:
        with study.open_draft("deletes") as draft:
            repaired += _repair_study(draft)
    issues = [
        _describe_damage(study, damage, repair_attempted=settings.repair) for damage in find_damaged_artifacts(study)
    ]
    issues += [
        {"damaged": artifact_id, "files": [], "advice": f"Its directory is missing. {_get_missing_advice(artifact_id)}"}
        for artifact_id in _find_missing_artifacts(study)
    ]
    if not is_ledger_intact(study):
        issues.append(
            {
                "damaged": LEDGER_FILE,
                "files": [LEDGER_FILE],
                "advice": "It contains the ratings. Restore it from a copy.",
            }
        )
    return _make_report(repaired, issues)


def format_check_result(report: CheckResult) -> Iterator[OutputLine]:
    """Yield one line per repair and per remaining issue.

    Args:
        report: Result of `check`.
    """
    yield from report["repaired"]
    for issue in report["problems"]:
        files = f" ({', '.join(issue['files'])})" if issue["files"] else ""
        yield f"{issue['damaged']} is damaged{files}. {issue['advice']}"
    if report["sound"]:
        yield "Every file of the study is intact."


def _make_report(repaired: list[str], issues: list[DamageReport]) -> CheckResult:
    return {"sound": not issues, "repaired": repaired, "problems": issues}


def _repair_study(study: Study) -> list[str]:
    """Restore artifact metadata from its backups, then rebuild damaged and missing artifacts in pipeline order."""
    repaired = []
    damaged = set(_find_missing_artifacts(study))
    for damage in find_damaged_artifacts(study):
        if damage.files == [METADATA_FILE] and restore_metadata(damage.directory):
            repaired.append(f"{damage.directory.name}: its metadata is restored.")
            damage = DamagedArtifact(damage.directory, find_damaged_files(damage.directory))
        if damage.files:
            rename_damaged_files(damage)
            damaged.add(damage.directory.name)
    for step in STEPS.values():
        for role, artifact_id in list(study.manifest["selected"].items()):
            if get_step(role) is step and _needs_rebuild(study, artifact_id, damaged):
                repaired += _rebuild_step(study, step, role.partition("/")[2] or None)
    return repaired


def _needs_rebuild(study: Study, artifact_id: str, damaged: set[str]) -> bool:
    """Return whether a selected artifact or one of its internal parents is damaged. A stale one is not rebuilt."""
    try:
        artifact = study.load_artifact(artifact_id)
        internal_parents = set(artifact.parents.values()) - set(study.manifest["selected"].values())
        is_affected = (artifact_id in damaged and artifact.list_broken_files()) or not damaged.isdisjoint(
            internal_parents
        )
        return bool(is_affected) and is_current(study, artifact)
    except StudyError:
        return artifact_id in damaged


def _rebuild_step(study: Study, step: Step[Any], variant: str | None) -> list[str]:
    if not step.can_rebuild(study, variant):
        return []
    try:
        artifact = step.rebuild_artifact(study, variant)
    except TrajcalError:  # an input is also damaged; the remaining damage is reported afterwards
        return []
    return [] if artifact.list_broken_files() else [f"{artifact.id}: rebuilt."]


def _find_missing_artifacts(study: Study) -> list[str]:
    """Return the ids of the selected artifacts, and of their imported parents, whose directories are missing."""
    expected_ids = list(study.manifest["selected"].values())
    for artifact_id in filter(study.has_artifact, list(expected_ids)):
        if get_step(artifact_id).missing_input_message and (artifact := _try_load_artifact(study, artifact_id)):
            expected_ids += [
                parent for parent in artifact.parents.values() if parent and get_step(parent).missing_input_message
            ]
    return sorted({artifact_id for artifact_id in expected_ids if not study.has_artifact(artifact_id)})


def _try_load_artifact(study: Study, artifact_id: str) -> Artifact[Any] | None:
    try:
        return study.load_artifact(artifact_id)
    except StudyError:
        return None


def _get_missing_advice(artifact_id: str) -> str:
    return "Restore it from a copy of the study." if get_step(artifact_id).missing_input_message else _REPAIR_ADVICE


def _describe_damage(study: Study, damage: DamagedArtifact, *, repair_attempted: bool) -> DamageReport:
    return {
        "damaged": damage.directory.name,
        "files": damage.files[:_MAX_LISTED_FILES],
        "advice": _get_damage_advice(study, damage, repair_attempted=repair_attempted),
    }


def _get_damage_advice(study: Study, damage: DamagedArtifact, *, repair_attempted: bool) -> str:
    artifact = _try_load_artifact(study, damage.directory.name)
    if artifact is None:
        return "Restore its directory from a copy of the study." if repair_attempted else _REPAIR_ADVICE
    step = STEPS[damage.kind]
    if step.missing_input_message and not any(artifact.parents.values()):
        original_file = artifact.summary.get("file") or f"the file of {step.title}"
        prefix = "" if repair_attempted else "Run `trajcal check STUDY --repair`. "
        return f"{prefix}Import {original_file} again, and repair once more. All other files are unaffected."
    if not repair_attempted:
        return _REPAIR_ADVICE
    return "Its inputs are damaged or were replaced. Repair those, or run `trajcal update` and then `trajcal prune`."


@expose_command
def prune(study: Study) -> ArtifactDeletionResult:
    """Delete unfinished work and superseded results.

    Selected results, review rounds, runs and forecasts on the current data, and all their inputs are retained.

    Args:
        study: Study to prune.
    """
    return delete_artifacts(study, find_superseded_artifacts(study))


def format_prune_result(result: ArtifactDeletionResult) -> Iterator[OutputLine]:
    """Yield the number of deleted results and their size.

    Args:
        result: Result of `prune`.
    """
    yield "Results deleted", result["results_deleted"]
    yield "Disk space freed", f"{result['freed_mb']:,.1f} MB"


def find_superseded_artifacts(study: Study) -> list[Artifact[Any]]:
    """Return the artifacts that `prune` would delete.

    Args:
        study: Study to search.
    """
    root_ids = list(study.manifest["selected"].values())
    for step in STEPS.values():
        if step.keeps_all_current:
            root_ids += [artifact.id for artifact in step.list_artifacts(study) if is_current(study, artifact)]
    required_ids = study.collect_lineage(root_ids)
    return [artifact for artifact in study.list_artifacts("*") if artifact.id not in required_ids]

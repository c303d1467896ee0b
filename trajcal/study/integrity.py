"""Integrity checks of a study's files, and restoration of metadata from backups."""

from dataclasses import dataclass
from pathlib import Path

from trajcal.base import progress
from trajcal.base.errors import StudyError
from trajcal.base.files import compute_checksum, read_json, write_json
from trajcal.study.artifact import ARTIFACT_ID_PATTERN, METADATA_BACKUP_FILE, METADATA_FILE, Artifact
from trajcal.study.ledger import LEDGER_FILE, open_ledger
from trajcal.study.study import Study


@dataclass(frozen=True)
class DamagedArtifact:
    """The files of one artifact that are missing or differ from their stored size or checksum."""

    directory: Path
    files: list[str]

    @property
    def kind(self) -> str:
        return self.directory.name.partition("-")[0]


def find_damaged_artifacts(study: Study) -> list[DamagedArtifact]:
    """Verify the size and checksum of every file of every artifact.

    Args:
        study: Study to check.
    """
    directories = [
        directory
        for directory in sorted(study.path.glob("artifacts/*"))
        if ARTIFACT_ID_PATTERN.fullmatch(directory.name)
    ]
    damaged = []
    for index, directory in enumerate(directories):
        progress.report_progress("Checking files", index / len(directories))
        if files := find_damaged_files(directory):
            damaged.append(DamagedArtifact(directory, files))
    return damaged


def find_damaged_files(directory: Path) -> list[str]:
    """Return the names of an artifact's files that fail the size or checksum test.

    Args:
        directory: The artifact's directory. If its metadata file is unreadable, only that file is returned.
    """
    try:
        artifact = Artifact(directory, read_json(directory / METADATA_FILE))
    except StudyError:
        return [METADATA_FILE]
    broken = set(artifact.list_broken_files())
    checksums = artifact.metadata["checksums"]
    return [name for name in checksums if name in broken or compute_checksum(directory / name) != checksums[name]]


def restore_metadata(directory: Path) -> bool:
    """Replace an artifact's metadata with its backup, and return whether the backup was readable.

    Args:
        directory: The artifact's directory.
    """
    try:
        write_json(directory / METADATA_FILE, read_json(directory / METADATA_BACKUP_FILE))
    except StudyError:
        return False
    return True


def rename_damaged_files(damage: DamagedArtifact) -> None:
    """Add the suffix `.damaged` to damaged files, so that they are not read and the artifact is rebuilt.

    Args:
        damage: The artifact and its damaged files. The metadata file keeps its name, and nothing is deleted.
    """
    for name in damage.files:
        path = damage.directory / name
        if name != METADATA_FILE and path.exists():
            path.replace(path.with_name(f"{path.name}.damaged"))


def is_ledger_intact(study: Study) -> bool:
    """Return whether the ledger is absent or passes SQLite's integrity check.

    Args:
        study: Study to check.
    """
    if not (study.path / LEDGER_FILE).exists():
        return True
    try:
        with open_ledger(study) as database:
            return database.execute("PRAGMA integrity_check").fetchone()[0] == "ok"
    except StudyError:
        return False

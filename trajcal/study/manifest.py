"""The manifest: the file that stores a study's format, time zone and selected artifacts."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from trajcal.base.errors import StudyError
from trajcal.base.files import read_json, write_json

FORMAT_VERSION = 3
MANIFEST_FILE = "manifest.json"
MANIFEST_BACKUP_FILE = "manifest.backup.json"
Manifest = dict[str, Any]
LABELS_KEY = "labels"  # names and notes by artifact id; absent if there are none
_ROLE_SECTIONS = ("selected", "settings")


def create_manifest() -> Manifest:
    """Create an empty manifest. `selected` maps each role to an artifact id, and `settings` to its last settings."""
    return {"format": FORMAT_VERSION, "timezone": None, "selected": {}, "settings": {}}


def read_manifest(study_path: Path) -> Manifest:
    """Read a manifest of the current or an earlier format, without migrating it.

    Args:
        study_path: The study's directory.
    """
    if not (study_path / MANIFEST_FILE).is_file():
        raise make_missing_study_error(study_path)
    manifest = read_json(study_path / MANIFEST_FILE)
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        raise StudyError(f"{study_path} is not a trajcal study.")
    if manifest["format"] > FORMAT_VERSION:
        raise StudyError(
            f"{study_path} was written by a newer trajcal (format {manifest['format']}; this release reads "
            f"{FORMAT_VERSION}). Upgrade trajcal to open it."
        )
    return manifest


def has_artifacts(directory: Path) -> bool:
    """Return whether a directory contains any artifact.

    Args:
        directory: A study's directory, with or without a manifest.
    """
    return any(directory.glob("artifacts/*/artifact.json"))


def make_missing_study_error(study_path: Path) -> StudyError:
    """Create the error for a directory without a manifest. It advises a repair if artifacts remain.

    Args:
        study_path: Directory to name in the message.
    """
    if has_artifacts(study_path):
        return StudyError(
            f"{study_path} has lost its {MANIFEST_FILE}. Run `trajcal check STUDY --repair` to rebuild it."
        )
    return StudyError(f"There is no study at {study_path}. `trajcal import` creates one.")


def write_manifest(study_path: Path, manifest: Manifest) -> None:
    """Write the manifest and its backup, each atomically.

    Args:
        study_path: The study's directory.
        manifest: Content to store.
    """
    write_json(study_path / MANIFEST_FILE, manifest)
    write_json(study_path / MANIFEST_BACKUP_FILE, manifest)


def merge_changes(latest: Manifest, base: Manifest, modified: Manifest, implicit_roles: Collection[str]) -> Manifest:
    """Apply one command's changes to the latest manifest, as a three-way merge.

    Args:
        latest: The stored manifest, including other commands' commits.
        base: The manifest when the command started or last committed.
        modified: The command's draft.
        implicit_roles: Roles that the command filled only as dependencies. For these, a concurrent selection wins.
    """
    merged = _apply_changes(latest, base, modified, skipped_keys=_ROLE_SECTIONS)
    if LABELS_KEY in merged:
        merged[LABELS_KEY] = _apply_changes(
            latest.get(LABELS_KEY, {}), base.get(LABELS_KEY, {}), modified.get(LABELS_KEY, {}), skipped_keys=()
        )
    superseded_roles = [role for role in implicit_roles if latest["selected"].get(role) != base["selected"].get(role)]
    for section in _ROLE_SECTIONS:
        merged[section] = _apply_changes(
            latest[section], base[section], modified[section], skipped_keys=superseded_roles
        )
    return merged


def _apply_changes(latest: Manifest, base: Manifest, modified: Manifest, skipped_keys: Collection[str]) -> Manifest:
    merged = dict(latest)
    for key in base | modified:
        if key in skipped_keys or base.get(key) == modified.get(key):
            continue
        if key in modified:
            merged[key] = modified[key]
        else:
            merged.pop(key, None)
    return merged

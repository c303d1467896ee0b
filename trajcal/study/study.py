"""The study directory, and the drafts through which commands modify it."""

import copy
import errno
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from trajcal.base.errors import DiskFullError, InputError, StudyError
from trajcal.base.files import delete_directory
from trajcal.study import locks
from trajcal.study.artifact import ARTIFACT_ID_PATTERN, METADATA_FILE, Artifact
from trajcal.study.finalization import list_artifact_files, publish_directory, write_metadata
from trajcal.study.manifest import (
    FORMAT_VERSION,
    MANIFEST_FILE,
    Manifest,
    create_manifest,
    has_artifacts,
    make_missing_study_error,
    merge_changes,
    read_manifest,
    write_manifest,
)

AccessMode = Literal["derives", "imports", "deletes"]
_LEFTOVER_NAMES = {locks.LOCKS_DIRECTORY, "unfinished", "write.lock"}


@dataclass
class _ManifestDraft:
    """One command's uncommitted copy of the manifest, with the roles that it selected and the paths that it created."""

    committed: Manifest
    manifest: Manifest
    explicit_roles: set[str] = field(default_factory=set)  # Roles that the command was called to fill.
    implicit_roles: set[str] = field(default_factory=set)  # Roles that it filled only as dependencies.
    is_implicit: bool = False
    created_paths: list[Path] = field(default_factory=list)


class Study:
    """A directory that holds one city's data and all artifacts computed from it.

    The manifest *selects* the most recently requested artifact of each role (`records`, `blocks`, `clean` …). Reads
    take
    no lock. A command modifies a draft from `open_draft()`, which is invisible to others until it is committed, so one
    `Study` can be shared between threads.

    Args:
        path: The study's directory. It need not exist yet.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self._draft: _ManifestDraft | None = None

    def __repr__(self) -> str:
        return f"Study({str(self.path)!r})"

    @property
    def exists(self) -> bool:
        return (self.path / MANIFEST_FILE).is_file()

    @property
    def is_draft(self) -> bool:
        return self._draft is not None

    @property
    def manifest(self) -> Manifest:
        if self._draft:
            return self._draft.manifest
        manifest = read_manifest(self.path)
        if manifest["format"] == FORMAT_VERSION:
            return manifest
        from trajcal.study.migrations import migrate_study  # Lazy, because it imports Arrow.

        return migrate_study(self.path)

    @property
    def timezone(self) -> str:
        return self.manifest["timezone"]

    def has_artifact(self, artifact_id: str) -> bool:
        """Return whether an artifact's directory exists.

        Args:
            artifact_id: Id of the form `KIND-HASH`.
        """
        return (self.path / "artifacts" / artifact_id).is_dir()

    def load_artifact(self, artifact_id: str) -> Artifact[Any]:
        """Load an artifact, or raise `StudyError` if it does not exist.

        Args:
            artifact_id: Id of the form `KIND-HASH`.
        """
        self.manifest  # noqa: B018 - migrates an earlier format before any artifact is read
        return Artifact.from_id(self.path / "artifacts", artifact_id)

    def list_artifacts(self, kind: str) -> list[Artifact[Any]]:
        """List the artifacts of one kind, oldest first.

        Args:
            kind: Step kind, or `*` for all kinds.
        """
        self.manifest  # noqa: B018
        directories = [
            directory
            for directory in self.path.glob(f"artifacts/{kind}-*")
            if ARTIFACT_ID_PATTERN.fullmatch(directory.name)
        ]
        artifacts = [Artifact.from_id(directory.parent, directory.name) for directory in directories]
        return sorted(artifacts, key=lambda artifact: artifact.metadata["created"])

    def get_selected(self, role: str) -> Artifact[Any] | None:
        """Return the selected artifact of a role, even if it is stale, or None.

        Args:
            role: Role in the manifest, such as `clean`.
        """
        artifact_id = self.manifest["selected"].get(role)
        if artifact_id is None or not self.has_artifact(artifact_id):
            return None
        return Artifact.from_id(self.path / "artifacts", artifact_id)

    def select_artifact[Summary](self, role: str, artifact: Artifact[Summary]) -> Artifact[Summary]:
        """Select an artifact in this draft, and return it. The role retains its settings even after it is deleted.

        Args:
            role: Role in the manifest, such as `clean`.
            artifact: Artifact to select.
        """
        draft = self._require_draft()
        draft.manifest["selected"][role] = artifact.id
        draft.manifest["settings"][role] = artifact.settings
        (draft.implicit_roles if draft.is_implicit else draft.explicit_roles).add(role)
        return artifact

    def get_replaced_roles(self) -> set[str]:
        """Return the roles whose selection this draft has changed since its last commit."""
        draft = self._require_draft()
        committed_ids = draft.committed["selected"]
        return {
            role for role, artifact_id in draft.manifest["selected"].items() if committed_ids.get(role) != artifact_id
        }

    @contextmanager
    def mark_implicit(self) -> Iterator[None]:
        """Mark the enclosed selections as dependencies, which do not override a concurrent command's selections."""
        draft = self._require_draft()
        was_implicit = draft.is_implicit
        draft.is_implicit = True
        try:
            yield
        finally:
            draft.is_implicit = was_implicit

    @contextmanager
    def open_draft(self, mode: AccessMode = "derives") -> Iterator[Study]:
        """Yield a draft of the study for one command, and commit it on success. A draft yields itself.

        Args:
            mode: "derives" runs concurrently with other commands. "imports" creates the study if necessary and waits
                for other imports. "deletes" waits for exclusive access.
        """
        if self._draft:
            yield self
            return
        with self._start_draft(mode) as study:
            yield study
            study.commit_draft()

    @contextmanager
    def open_trial(self) -> Iterator[Study]:
        """Yield a draft that is never committed, for trying settings without changing the selection."""
        with self._start_draft("derives") as study:
            yield study

    def commit_draft(self) -> None:
        """Merge this draft's changes into the stored manifest, preserving those of concurrent commands."""
        draft = self._require_draft()
        with locks.acquire_lock(self.path, "commit"):
            latest = read_manifest(self.path)
            merged = merge_changes(latest, draft.committed, draft.manifest, draft.implicit_roles - draft.explicit_roles)
            for role in draft.explicit_roles & draft.manifest["selected"].keys():
                merged["selected"][role] = draft.manifest["selected"][role]
                merged["settings"][role] = draft.manifest["settings"][role]
            if merged != latest:
                write_manifest(self.path, merged)
        self._draft = _ManifestDraft(committed=copy.deepcopy(draft.manifest), manifest=draft.manifest)

    def create_workspace(self, name: str) -> Path:
        """Create a directory for an unfinished build. It survives a kill, and is removed on `InputError`.

        Args:
            name: Directory name under `unfinished/`. An existing directory is reused.
        """
        directory = self.path / "unfinished" / name
        self._require_draft().created_paths.append(directory)
        directory.mkdir(parents=True, exist_ok=True)
        return directory

    def build_artifact(self, artifact_id: str, write: Callable[[Path], dict[str, Any]]) -> Artifact[Any]:
        """Return an artifact, building it first unless an intact copy exists.

        Args:
            artifact_id: Id of the form `KIND-HASH`.
            write: Writes the artifact's files to the given directory and returns its metadata. The directory still
                holds the files that an interrupted attempt completed.
        """
        target = self.path / "artifacts" / artifact_id
        if not self._has_intact_artifact(artifact_id):
            with locks.acquire_lock(self.path, f"build-{artifact_id}"):
                if not self._has_intact_artifact(artifact_id):
                    if not target.exists():
                        self._require_draft().created_paths.append(target)
                    directory = self.create_workspace(artifact_id)
                    if not (directory / METADATA_FILE).exists():
                        metadata = write(directory)
                        write_metadata(directory, metadata, list_artifact_files(directory))
                    publish_directory(directory, target)
        return self.load_artifact(artifact_id)

    def _has_intact_artifact(self, artifact_id: str) -> bool:
        try:
            return not self.load_artifact(artifact_id).list_broken_files()
        except StudyError:
            return False

    def _require_draft(self) -> _ManifestDraft:
        if self._draft is None:
            raise RuntimeError("This operation requires the draft that `Study.open_draft()` yields.")
        return self._draft

    @contextmanager
    def _start_draft(self, mode: AccessMode) -> Iterator[Study]:
        study = Study(self.path)
        is_new = mode == "imports" and not self.path.exists()
        try:
            with self._acquire_locks(mode):
                manifest = self.manifest
                study._draft = _ManifestDraft(committed=copy.deepcopy(manifest), manifest=manifest)
                yield study
        except InputError:
            self._discard_created_paths(study._draft.created_paths if study._draft else [], is_new)
            raise
        except OSError as error:
            if error.errno == errno.ENOSPC:
                raise DiskFullError(
                    "The disk is full. Free some space, for example with `trajcal prune STUDY`, and repeat the step; "
                    "nothing is lost."
                ) from error
            raise
        finally:
            study._draft = None

    @contextmanager
    def _acquire_locks(self, mode: AccessMode) -> Iterator[None]:
        while True:
            if mode == "imports":
                self._create_if_missing()
            self.manifest  # noqa: B018 - rejects a missing or unreadable study before a lock file is created in it
            with ExitStack() as stack:
                stack.enter_context(locks.acquire_use_lock(self.path, exclusive=mode == "deletes"))
                if mode == "imports":
                    if not self.exists:
                        continue  # A concurrent first import failed and removed the empty study.
                    stack.enter_context(locks.acquire_lock(self.path, "imports"))
                yield
                return

    def _create_if_missing(self) -> None:
        if self.exists:
            return
        if has_artifacts(self.path):
            raise make_missing_study_error(self.path)
        if self.path.is_file() or (self._has_foreign_files() and not self.exists):
            raise StudyError(f"{self.path} exists and is not a study. Name a study, or a new or empty directory.")
        self.path.mkdir(0o700, parents=True, exist_ok=True)  # On Windows, only the mode of `mkdir` restricts access.
        self.path.chmod(0o700)  # The directory may have existed already.
        with locks.acquire_lock(self.path, "commit"):
            if not self.exists:
                write_manifest(self.path, create_manifest())

    def _has_foreign_files(self) -> bool:
        names = {path.name for path in self.path.glob("*") if not path.name.endswith(f"-{MANIFEST_FILE}")}
        return bool(names - _LEFTOVER_NAMES)

    def _discard_created_paths(self, created_paths: list[Path], is_new: bool) -> None:
        """Roll back a command's paths after an `InputError`, unless another command may use them."""
        if not (created_paths or is_new) or not self.exists:
            return
        with locks.try_exclusive_lock(self.path) as is_exclusive:
            if not is_exclusive:
                return
            selected_ids = self.manifest["selected"].values()
            other_ids = [
                artifact.id for artifact in self.list_artifacts("*") if artifact.directory not in created_paths
            ]
            required_ids = self.collect_lineage([*selected_ids, *other_ids])
            for directory in created_paths:
                if directory.name not in required_ids or directory.parent.name == "unfinished":
                    delete_directory(directory)
            if is_new and not required_ids and not (self.path / "ledger.sqlite").exists():
                with suppress(PermissionError):  # Windows cannot rename a directory that holds an open lock file.
                    delete_directory(self.path)

    def collect_lineage(self, artifact_ids: list[str]) -> set[str]:
        """Return the ids of artifacts and of all their ancestors, omitting those that no longer exist.

        Args:
            artifact_ids: Ids to start from.
        """
        visited: set[str] = set()
        pending = list(artifact_ids)
        while pending:
            artifact_id = pending.pop()
            if artifact_id not in visited and self.has_artifact(artifact_id):
                visited.add(artifact_id)
                pending += filter(None, self.load_artifact(artifact_id).parents.values())
        return visited

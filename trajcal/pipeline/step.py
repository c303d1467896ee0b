"""Steps: each kind of artifact is declared once, and staleness, commands, exports and erasure derive from that."""

import datetime as dt
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from trajcal.base.errors import MissingDataError, StudyError
from trajcal.base.files import hash_json, to_json_value
from trajcal.pipeline.command import PRE_COMMIT_HOOKS, Command
from trajcal.pipeline.schema import Export, Table, validate_tables

if TYPE_CHECKING:
    from trajcal.study import Artifact, Study

STEPS: dict[str, Step[Any]] = {}  # by kind; each step follows its inputs
EXPORTS: dict[str, tuple[Step[Any], Export]] = {}  # by table name
_ID_SCHEME_VERSION = 1  # equal in all study formats, so that the artifacts of a migrated study keep their ids


@dataclass(frozen=True, eq=False, kw_only=True)
class Step[Summary]:
    """The declaration of a step, with methods that query and build its artifacts. Creating one registers it in `STEPS`.

    An artifact is *selected* if it is the one last requested in its role, and *current* if all of its ancestors are
    still selected. Otherwise it is *stale*. A step with several selected artifacts distinguishes them by `variant`.

    Attributes:
        kind: One lowercase word: the prefix of its artifacts' ids, and its role in the manifest.
        title: The name of its result in a sentence, such as "cleaned records".
        summary: The `TypedDict` of an artifact's summary, validated when the artifact is stored.
        inputs: The steps whose artifacts may be parents.
        tables: The stored tables by name, validated when the artifact is stored.
        revision: Incremented when the method changes, which makes earlier artifacts stale.
        readable_from: The oldest revision whose tables can be read. Older artifacts are treated as missing.
        uses_timezone: Whether the artifact depends on the study's time zone.
        has_personal_data: Whether the step stores imported data about individuals. An erasure deletes the affected
            artifacts of such steps and all of their descendants.
        command: The command that builds the artifact.
        rebuild_function: Rebuilds the artifact from `(study, last_settings)`, where repeating the command would not.
        missing_input_message: For data that only the analyst can supply: the error message that requests it.
        follows_inputs: If it returns true for a draft, a command that replaces an input also rebuilds this step.
        is_trained: Whether the artifact is a model that remains usable when stale, so that an update skips it.
        keeps_all_current: Whether `prune` retains every current artifact, because they are compared with each other.
        exports: The exportable tables by name.
        page: The page that the Overview links to.
        format_headline: Formats the summary as one line, for the Overview and `status`.
    """

    kind: str
    title: str
    summary: type[Summary]
    inputs: tuple[Step[Any], ...] = ()
    tables: Mapping[str, Table] = field(default_factory=dict)
    revision: int = 1
    readable_from: int = 1
    uses_timezone: bool = True
    has_personal_data: bool = False
    command: Command | None = None
    rebuild_function: Callable[..., Artifact[Summary]] | None = None
    missing_input_message: str | None = None
    follows_inputs: Callable[[Study], bool] | None = None
    is_trained: bool = False
    keeps_all_current: bool = False
    exports: Mapping[str, Export] = field(default_factory=dict)
    page: str | None = None
    format_headline: Callable[[Summary], str] | None = None

    def __post_init__(self) -> None:
        STEPS[self.kind] = self
        EXPORTS.update({name: (self, export) for name, export in self.exports.items()})
        if self.follows_inputs:
            PRE_COMMIT_HOOKS[self.kind] = self._rebuild_after_input_change

    def _rebuild_after_input_change(self, draft: Study) -> None:
        has_new_input = not draft.get_replaced_roles().isdisjoint(source.kind for source in self.inputs)
        if has_new_input and self.follows_inputs and self.follows_inputs(draft):
            self.get_or_build(draft)

    def get_role(self, variant: str | None = None) -> str:
        """Return the manifest key of the selected artifact, such as `clean` or `scores/paper`.

        Args:
            variant: Distinguishes several selected artifacts of this step.
        """
        return f"{self.kind}/{variant}" if variant else self.kind

    def get_selected(self, study: Study, variant: str | None = None) -> Artifact[Summary] | None:
        """Return the selected artifact, current or stale, or None if there is no readable one.

        Args:
            study: The study to query.
            variant: The variant of the role.

        Raises:
            StudyError: If imported data has another time zone than the manifest.
        """
        artifact = study.get_selected(self.get_role(variant))
        if artifact is None or artifact.revision < self.readable_from:
            return None
        timezone = artifact.metadata["timezone"]
        is_imported = all(get_step(role).missing_input_message for role in artifact.parents)  # counts may be derived
        if self.missing_input_message and is_imported and timezone not in (None, study.timezone):
            raise StudyError(
                f"The manifest of {study.path.name} has the time zone {study.timezone}, but its {self.title} were "
                f"imported in {timezone}. Restore {timezone} in manifest.json, and use `trajcal timezone` to change it."
            )
        return artifact

    def get_current(self, study: Study, variant: str | None = None) -> Artifact[Summary] | None:
        """Return the selected artifact, or None if it is missing or stale.

        Args:
            study: The study to query.
            variant: The variant of the role.
        """
        artifact = self.get_selected(study, variant)
        return artifact if artifact and is_current(study, artifact) else None

    def get_or_build(self, study: Study, variant: str | None = None) -> Artifact[Summary]:
        """Return the current artifact, building it with its last settings, or the defaults if it has never run.

        Args:
            study: The study to query and, if necessary, change.
            variant: The variant of the role.

        Raises:
            MissingDataError: If the step needs data that the analyst has not supplied.
        """
        if artifact := self.get_current(study, variant):
            return artifact
        if not self.can_rebuild(study, variant):
            raise MissingDataError(str(self.missing_input_message))
        with study.open_draft() as draft, draft.mark_implicit():
            return self.rebuild_artifact(draft, variant)

    def can_rebuild(self, study: Study, variant: str | None = None) -> bool:
        """Return whether the artifact can be rebuilt without importing anything.

        Args:
            study: The study to query.
            variant: The variant of the role.
        """
        if self.missing_input_message:
            return bool(self.rebuild_function and self.has_run(study, variant))
        return bool(self.rebuild_function or self.command)

    def has_run(self, study: Study, variant: str | None = None) -> bool:
        """Return whether the study has stored settings of this step, with or without the artifact.

        Args:
            study: The study to query.
            variant: The variant of the role.
        """
        return self.get_role(variant) in study.manifest["settings"]

    def is_deleted(self, study: Study, variant: str | None = None) -> bool:
        """Return whether the artifact is gone, as after an erasure, and its stored settings can rebuild it.

        Args:
            study: The study to query.
            variant: The variant of the role.
        """
        has_settings = self.has_run(study, variant) and self.can_rebuild(study, variant)
        return has_settings and self.get_selected(study, variant) is None

    def rebuild_artifact(self, study: Study, variant: str | None = None) -> Artifact[Summary]:
        """Build and select the artifact from the current inputs and the last settings.

        Args:
            study: A draft of the study.
            variant: The variant of the role.
        """
        settings = self.get_last_settings(study, variant)
        if self.rebuild_function:
            return self.rebuild_function(study, settings, **({"variant": variant} if variant else {}))
        assert self.command, f"The step {self.kind} is built only as part of another step."
        return self.command.run_with_stored_settings(study, settings)

    def get_last_settings(self, study: Study, variant: str | None = None) -> dict[str, Any]:
        """Return the settings of the last selected artifact. The manifest retains them after it is deleted.

        Args:
            study: The study to query.
            variant: The variant of the role.
        """
        return dict(study.manifest["settings"].get(self.get_role(variant), {}))

    def list_artifacts(self, study: Study) -> list[Artifact[Summary]]:
        """Return all readable artifacts of this step, oldest first.

        Args:
            study: The study to query.
        """
        return [artifact for artifact in study.list_artifacts(self.kind) if artifact.revision >= self.readable_from]

    def find_ancestor(self, descendant: Artifact[Any]) -> Artifact[Summary]:
        """Return the nearest artifact of this step in the lineage of another, by breadth-first search.

        Args:
            descendant: The artifact to start from. It is returned if it belongs to this step.

        Raises:
            StudyError: If no ancestor belongs to this step.
        """
        queue = [descendant]
        for artifact in queue:
            if artifact.kind == self.kind:
                return artifact
            if artifact.parents.get(self.kind):
                return artifact.load_parent(self.kind)
            queue += [artifact.load_parent(role) for role, parent_id in artifact.parents.items() if parent_id]
        raise StudyError(f"The result {descendant.id} was not derived from {self.title}.")

    def build_artifact(
        self,
        study: Study,
        write: Callable[[Path], Summary],
        *,
        parents: Mapping[str, Artifact[Any] | None],
        settings: Mapping[str, Any] | None = None,
        identity: Any = None,
        bounds: list[int] | None = None,
    ) -> Artifact[Summary]:
        """Return the artifact of these parents and settings, writing it unless the study already has it.

        Args:
            study: A draft of the study.
            write: Writes the tables into a directory and returns the summary. The directory still contains the files
                of an interrupted attempt.
            parents: The input artifacts by role.
            settings: The settings to store with the artifact.
            identity: A JSON value that is hashed into the id in place of `settings`, such as a file's digest where
                the settings hold its path.
            bounds: The first user number of each shard, and the end of the last. By default, those of the parents.

        Raises:
            TypeError: If a parent or a written table does not match the declaration.
        """
        for role in parents:
            if get_step(role) not in self.inputs:
                raise TypeError(f"The step {self.kind} does not declare {role} as an input.")
        parent_ids = {role: parent.id if parent else None for role, parent in parents.items()}
        inherited_bounds = next(
            (parent.shard_bounds for parent in parents.values() if parent and parent.shard_bounds), []
        )

        def write_artifact(directory: Path) -> dict[str, Any]:
            start_time = time.monotonic()
            summary = to_json_value(write(directory))
            self._summary_validator.validate_python(summary, extra="forbid")
            if errors := validate_tables(directory, self.tables):
                raise TypeError(f"The tables of {self.kind} do not match its declaration: {'; '.join(errors)}.")
            return {
                "revision": self.revision,
                "settings": settings or {},
                "parents": parent_ids,
                "summary": summary,
                "bounds": bounds or inherited_bounds,
                "timezone": study.timezone if self.uses_timezone else None,
                "created": dt.datetime.now(dt.UTC).isoformat(),
                "seconds": round(time.monotonic() - start_time, 3),
                "versions": _get_package_versions(),
            }

        digest = hash_json([_ID_SCHEME_VERSION, self.revision, parent_ids, settings if identity is None else identity])
        return study.build_artifact(f"{self.kind}-{digest}", write_artifact)

    @cached_property
    def _summary_validator(self) -> TypeAdapter[Summary]:
        return TypeAdapter(self.summary)

    def select_artifact(
        self, study: Study, artifact: Artifact[Summary], variant: str | None = None
    ) -> Artifact[Summary]:
        """Select an artifact in this step's role, and return it.

        Args:
            study: A draft of the study.
            artifact: An artifact of this step.
            variant: The variant of the role.
        """
        return study.select_artifact(self.get_role(variant), artifact)


@cache
def _get_package_versions() -> dict[str, str]:
    from importlib.metadata import version  # deferred, so that `trajcal --help` does not import the email parser

    return {package: version(package) for package in ("trajcal", "numpy", "pyarrow", "torch")}


def is_current(study: Study, artifact: Artifact[Any]) -> bool:
    """Return whether all ancestors of an artifact are still selected, and of the present revision and time zone.

    Args:
        study: The study that holds the artifact.
        artifact: The artifact to check.
    """
    return find_stale_cause(study, artifact) is None


def find_stale_cause(study: Study, artifact: Artifact[Any]) -> str | None:
    """Return why an artifact is stale, as a clause such as "the records changed", or None if it is current.

    Of several causes, the earliest in the pipeline is returned. The source files of an import are not traversed.

    Args:
        study: The study that holds the artifact.
        artifact: The artifact to check.
    """
    manifest = study.manifest
    causes_by_kind: dict[str, str] = {}
    queue = [artifact]
    visited_ids = {artifact.id}
    for ancestor in queue:
        step = STEPS[ancestor.kind]
        if ancestor.revision < step.revision:
            causes_by_kind[step.kind] = f"an earlier release of trajcal made the {step.title}"
        elif ancestor.metadata["timezone"] not in (None, manifest["timezone"]):
            causes_by_kind[step.kind] = "the time zone changed"
        for role, parent_id in ancestor.parents.items():
            parent_step = get_step(role)
            if manifest["selected"].get(role, parent_id) != parent_id:
                causes_by_kind[parent_step.kind] = f"the {parent_step.title} changed"
            elif parent_id and not study.has_artifact(parent_id):
                causes_by_kind[parent_step.kind] = f"the {parent_step.title} behind it can no longer be found"
            elif (
                parent_id
                and parent_id not in visited_ids
                and not (step.missing_input_message and parent_step.missing_input_message)
            ):
                visited_ids.add(parent_id)
                queue.append(ancestor.load_parent(role))
    return next((causes_by_kind[kind] for kind in STEPS if kind in causes_by_kind), None)


def get_step(role: str) -> Step[Any]:
    """Return the step that fills a role.

    Args:
        role: A manifest or parent role, such as `clean`, `scores/paper` or `source-3`.
    """
    return STEPS[role.replace("-", "/").partition("/")[0]]

"""A study's imported files: its sources and tower tables, the days that they cover, and the artifacts derived from
them.
"""

import datetime as dt
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trajcal.base.clock import to_date, to_day_number
from trajcal.ingest.checks import find_outlier_days, has_long_gap
from trajcal.ingest.record_parser import ErasedIds
from trajcal.ingest.steps import (
    RECORDS,
    SOURCE,
    TOWER_FILE,
    TOWERS,
    RecordsSummary,
    SourceSummary,
    TowerFileSummary,
    TowersSummary,
)
from trajcal.ingest.steps.reading import list_sources
from trajcal.pipeline.step import Step, get_step
from trajcal.study import Artifact, Study
from trajcal.study.ledger import open_ledger
from trajcal.study.tables import read_table

EMPTY_USERS = pa.schema({"user": pa.int32(), "user_id": pa.string()}).empty_table()


@dataclass(frozen=True)
class ImportInventory:
    """The imported files of a study, and the records and towers that are built from them."""

    records: Artifact[RecordsSummary] | None = None
    towers: Artifact[TowersSummary] | None = None
    sources: list[Artifact[SourceSummary]] = field(default_factory=list)
    tower_files: list[Artifact[TowerFileSummary]] = field(default_factory=list)
    file_names: list[str] = field(default_factory=list)  # of records, towers and counts
    erased: ErasedIds | None = None
    user_columns: list[str] = field(default_factory=list)  # every header that has been mapped to the user role

    @classmethod
    def from_study(cls, study: Study) -> Self:
        """Load the inventory of a study.

        Args:
            study: Study to read. One that does not exist has an empty inventory.
        """
        if not study.exists:
            return cls()
        records = RECORDS.get_selected(study)
        return cls(
            records=records,
            towers=TOWERS.get_selected(study),
            sources=list_sources(records),
            tower_files=list_selected_files(study, TOWER_FILE),
            file_names=list_source_names(study),
            erased=study.manifest.get("erased"),
            user_columns=study.manifest.get("user_columns", []),
        )

    @property
    def users(self) -> pa.Table:
        return self.records.read_table("users") if self.records else EMPTY_USERS

    @property
    def visits(self) -> bool:
        return bool(self.records and self.records.summary["visits"])

    @property
    def next_order(self) -> int:
        return 1 + max(map(get_import_order, self.sources + self.tower_files), default=0)


def get_import_order(source: Artifact[Any]) -> int:
    """Return a file's position in the study's sequence of imports.

    Args:
        source: Artifact of an imported file.
    """
    return source.settings["order"]


def list_selected_files(study: Study, step: Step[Any]) -> list[Artifact[Any]]:
    """Return a step's selected file artifacts in import order.

    Args:
        study: Study to read.
        step: Step that has one role per imported file.
    """
    roles = [role for role in study.manifest["selected"] if role.startswith(f"{step.kind}/")]
    return sorted(filter(None, map(study.get_selected, roles)), key=get_import_order)


def list_source_names(study: Study) -> list[str]:
    """Return the names of all imported files of records, towers and counts.

    Args:
        study: Study to read.
    """
    roles = [role for role in study.manifest["selected"] if role.startswith(("towerfile/", "countfile/"))]
    files = [*list_sources(RECORDS.get_selected(study)), *filter(None, map(study.get_selected, roles))]
    return [file.summary["file"] for file in files]


def select_files(study: Study, step: Step[Any], files: Sequence[Artifact[Any]]) -> None:
    """Replace a step's selected file artifacts.

    Args:
        study: Study to modify.
        step: Step that has one role per imported file.
        files: Artifacts to select.
    """
    for file in list_selected_files(study, step):
        clear_selection(study, step.get_role(str(get_import_order(file))))
    for file in files:
        step.select_artifact(study, file, str(get_import_order(file)))


def clear_selection(study: Study, role: str) -> None:
    """Remove a role's selection and settings from the manifest, if present.

    Args:
        study: Study to modify.
        role: Role in the manifest.
    """
    study.manifest["selected"].pop(role, None)
    study.manifest["settings"].pop(role, None)


def make_unique_name(name: str, existing_names: Sequence[str]) -> str:
    """Return `name`, or the first of `name (2)`, `name (3)` and so on that is unused.

    Args:
        name: Preferred name.
        existing_names: Names in use.
    """
    numbered = (f"{name} ({number})" for number in range(2, len(existing_names) + 2))
    return next(candidate for candidate in (name, *numbered) if candidate not in existing_names)


def group_files_by_day(source: Artifact[SourceSummary]) -> dict[int, list[str]]:
    """Return the relative paths of a source's record files, by local day number.

    Args:
        source: Source artifact.
    """
    files_by_day: dict[int, list[str]] = {}
    for name in source.metadata["files"]:
        if name.startswith("records/") and not name.endswith("/none.parquet"):  # `none.parquet` marks an empty shard
            date = dt.date.fromisoformat(name.rpartition("/")[2].removesuffix(".parquet"))
            files_by_day.setdefault(to_day_number(date), []).append(name)
    return files_by_day


def find_outlier_dates(sources: Sequence[Artifact[SourceSummary]]) -> list[str]:
    """Return the ISO dates that contain only outlier records, except those of sources imported with `far-dates`.

    Args:
        sources: All source artifacts of the study.
    """
    files = [group_files_by_day(source) for source in sources]
    days = np.array(sorted({day for files_by_day in files for day in files_by_day}), np.int64)
    if not has_long_gap(days):
        return []
    record_counts: Counter[int] = Counter()
    allowed_days: set[int] = set()
    for source, files_by_day in zip(sources, files, strict=True):
        for day, names in files_by_day.items():
            record_counts[day] += sum(pq.read_metadata(source.get_path(name)).num_rows for name in names)
        if source.settings["far_dates"]:
            allowed_days.update(files_by_day)
    outlier_days = find_outlier_days(days, np.array([record_counts[day] for day in days]))
    return [to_date(day).isoformat() for day in outlier_days if day not in allowed_days]


def find_last_instant(sources: Sequence[Artifact[SourceSummary]], outlier_dates: Sequence[str]) -> int | None:
    """Return the time of the latest record in UTC microseconds, or None if there is none.

    Args:
        sources: Source artifacts to search.
        outlier_dates: ISO dates to ignore.
    """
    files = [
        (day, source, names)
        for source in sources
        for day, names in group_files_by_day(source).items()
        if to_date(day).isoformat() not in outlier_dates
    ]
    last_day = max((day for day, _, _ in files), default=None)
    paths = [source.get_path(name) for day, source, names in files if day == last_day for name in names]
    times = np.concatenate([np.empty(0, np.int64), *(read_table(path, ["time"])["time"].to_numpy() for path in paths)])
    return int(times.max()) if len(times) else None


def find_derived_artifacts(study: Study, files: Sequence[Artifact[Any]]) -> list[Artifact[Any]]:
    """Return the artifacts to delete with imported files, oldest first.

    These are the files, every unused import of the same content, and all their descendants.

    Args:
        study: Study to search.
        files: Artifacts of the imported files.
    """
    if not files:
        return []
    all_artifacts = study.list_artifacts("*")
    import_ids = [
        artifact_id for role, artifact_id in study.manifest["selected"].items() if role in (RECORDS.kind, TOWERS.kind)
    ]
    in_use = study.collect_lineage(import_ids) - {file.id for file in files}
    digests = {file.settings["sha256"] for file in files if file.kind == SOURCE.kind}
    ids_to_delete = {file.id for file in files}
    ids_to_delete |= {
        artifact.id
        for artifact in all_artifacts
        if artifact.kind == SOURCE.kind and artifact.settings["sha256"] in digests and artifact.id not in in_use
    }
    if sources := [file for file in files if file.kind == SOURCE.kind]:
        ids_to_delete |= _find_parentless_ids(all_artifacts, min(source.summary["imported"] for source in sources))
    if any(file.kind in {SOURCE.kind, TOWER_FILE.kind} for file in files):
        # A towers artifact can contain positions that came only from these files.
        records = [artifact for artifact in all_artifacts if artifact.kind == RECORDS.kind]
        retained_records = [artifact for artifact in records if ids_to_delete.isdisjoint(artifact.parents.values())]
        required_ids = in_use | {artifact.parents[TOWERS.kind] for artifact in retained_records}
        ids_to_delete |= {artifact.id for artifact in all_artifacts if artifact.kind == TOWERS.kind} - required_ids
    ids_to_delete = _add_descendants(all_artifacts, ids_to_delete)
    return [artifact for artifact in all_artifacts if artifact.id in ids_to_delete]


def _find_parentless_ids(all_artifacts: Sequence[Artifact[Any]], since: str) -> set[str]:
    """Return the ids of the artifacts, created at or after `since`, that refer to users by number and have no parents.

    Review rounds and imported per-user data, such as ground truth, outlive the records that numbered their users.
    """
    return {
        artifact.id
        for artifact in all_artifacts
        if artifact.metadata["created"] >= since
        and artifact.kind != SOURCE.kind
        and (artifact.kind == "round" or get_step(artifact.kind).has_personal_data)
        and not any(artifact.parents.values())
    }


def _add_descendants(all_artifacts: Sequence[Artifact[Any]], artifact_ids: set[str]) -> set[str]:
    while (
        child_ids := {artifact.id for artifact in all_artifacts if artifact_ids.intersection(artifact.parents.values())}
        - artifact_ids
    ):
        artifact_ids = artifact_ids | child_ids
    return artifact_ids


def count_rated_rounds(study: Study, artifacts: Sequence[Artifact[Any]]) -> int:
    """Count the artifacts that are review rounds with at least one rating.

    Args:
        study: Study whose ledger is read.
        artifacts: Artifacts of any kind.
    """
    round_ids = {artifact.id for artifact in artifacts if artifact.kind == "round"}
    if not round_ids:
        return 0
    with open_ledger(study) as database:
        return len(
            round_ids.intersection(round_id for (round_id,) in database.execute("SELECT DISTINCT round FROM ratings"))
        )

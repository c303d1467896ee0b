"""The `status` command: which results are current, stale, deleted or missing."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypedDict

from trajcal.pipeline.api import expose_command
from trajcal.pipeline.command import OutputLine
from trajcal.pipeline.step import STEPS, Step, find_stale_cause
from trajcal.study import Artifact, Study
from trajcal.study.deletion import PENDING_DELETIONS_KEY

_SUGGESTED_KINDS = ("clean", "people", "scores", "run")  # these need only the records and default settings


class StatusRow(TypedDict):
    result: str  # step kind
    state: str  # current, stale, deleted or missing
    cause: str | None
    finding: str | None
    command: str | None
    id: str | None


class StatusResult(TypedDict):
    study: str
    timezone: str | None
    has_pending_deletion: bool  # an erasure or retention awaits free disk space
    results: list[StatusRow]


@dataclass(frozen=True)
class StepStatus:
    """A step's selected artifact, if any, and the reason why it is stale, if it is."""

    step: Step[Any]
    artifact: Artifact[Any] | None
    stale_reason: str | None
    is_deleted: bool  # the artifact is gone, and the stored settings can rebuild it

    @property
    def state(self) -> str:
        if self.artifact is None:
            return "deleted" if self.is_deleted else "missing"
        return "stale" if self.stale_reason else "current"

    @property
    def command_line(self) -> str | None:
        """The command that builds the result: for a deleted one, with its stored settings."""
        if self.is_deleted:
            return f"trajcal update --only {self.step.kind}"
        return f"trajcal {self.step.command.name}" if self.step.command else None

    @property
    def finding(self) -> str | None:
        return self.step.format_headline(self.artifact.summary) if self.artifact and self.step.format_headline else None


def list_step_statuses(study: Study) -> list[StepStatus]:
    """Return the status of every step that has a command, in pipeline order.

    Args:
        study: Study to inspect.
    """
    statuses = []
    for step in STEPS.values():
        if step.command:
            artifact = step.get_selected(study)
            stale_reason = find_stale_cause(study, artifact) if artifact else None
            statuses.append(StepStatus(step, artifact, stale_reason, is_rebuildable(study, step)))
    return statuses


def is_rebuildable(study: Study, step: Step[Any], variant: str | None = None) -> bool:
    """Return whether a result was deleted, and the study has the settings and the data to rebuild it.

    Args:
        study: Study to inspect.
        step: Step of the result.
        variant: The variant of the step's role.
    """
    return step.is_deleted(study, variant) and _has_data(study, step)


def _has_data(study: Study, step: Step[Any]) -> bool:
    """Return whether the study has the imported records or counts from which a step's result derives."""
    if step.missing_input_message and step.get_selected(study):
        return True
    if step.missing_input_message and not step.can_rebuild(study):
        return False
    return any(_has_data(study, source) for source in step.inputs[:1])  # the first input is never optional


def find_next_step(study: Study, statuses: list[StepStatus]) -> Step[Any] | None:
    """Return the first step that has a page, has no result and needs no further input files, or None.

    Args:
        study: Study to inspect.
        statuses: Result of `list_step_statuses`.
    """
    records = STEPS["records"].get_selected(study)
    if records is None:
        return None
    missing = [step_status.step for step_status in statuses if step_status.artifact is None]
    candidates = [step for step in missing if step.page and step.kind in _SUGGESTED_KINDS]
    if records.summary["visits"]:
        candidates = [step for step in candidates if step.is_trained]
    return next(iter(candidates), None)


@expose_command
def status(study: Study) -> StatusResult:
    """Return each result's state, the cause if it is stale, and the command that builds it. No step is run.

    Args:
        study: Study to inspect.
    """
    results: list[StatusRow] = [
        {
            "result": step_status.step.kind,
            "state": step_status.state,
            "cause": step_status.stale_reason,
            "finding": step_status.finding,
            "command": step_status.command_line,
            "id": step_status.artifact.id if step_status.artifact else None,
        }
        for step_status in list_step_statuses(study)
    ]
    return {
        "study": str(study.path),
        "timezone": study.timezone,
        "has_pending_deletion": PENDING_DELETIONS_KEY in study.manifest,
        "results": results,
    }


def format_status_result(report: StatusResult) -> Iterator[OutputLine]:
    """Yield one row per result, followed by the commands that update stale ones.

    Args:
        report: Result of `status`.
    """
    yield f"{report['study']} ({report['timezone'] or 'no time zone yet'})"
    for row in report["results"]:
        detail = row["command"] if row["id"] is None else row["cause"] or row["finding"] or ""
        yield row["result"], row["state"], detail
    stale = [STEPS[row["result"]] for row in report["results"] if row["cause"]]
    if any(not step.is_trained for step in stale):
        yield "`trajcal update STUDY` brings stale results up to date."
    if any(row["state"] == "deleted" for row in report["results"]):
        yield "`trajcal update STUDY` rebuilds deleted results with their last settings."
    if report["has_pending_deletion"]:
        yield "A deletion of records is incomplete, because the disk is full. Free some space, and it resumes."
    if any(step.is_trained for step in stale):
        yield "The trained model remains in use. `trajcal update STUDY --refit` retrains it."

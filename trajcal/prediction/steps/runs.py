"""The `runs` commands: list, label and delete the runs of a study."""

from collections.abc import Iterator, Sequence
from typing import Any, TypedDict

import pandas as pd

from trajcal.base.formatting import format_count
from trajcal.pipeline.api import expose_command, expose_with_options
from trajcal.pipeline.command import OutputLine
from trajcal.prediction.settings import LabelSettings
from trajcal.prediction.steps import RUN, RunSummary
from trajcal.prediction.steps.comparison import find_run, format_method_name, read_validation_scores
from trajcal.prediction.steps.labels import get_run_label, update_run_label
from trajcal.study import Artifact, Study
from trajcal.study.deletion import discard_artifacts


class RunRecord(TypedDict):
    id: str
    name: str
    notes: str
    method: str
    settings: dict[str, Any]
    valid_loss: float | None
    valid_top1: float | None
    valid_moves_top1: float | None
    targets: int
    top1: float | None
    moves_top1: float | None


class RunList(TypedDict):
    runs: list[RunRecord]


class RunDeletionResult(TypedDict):
    deleted: list[str]


def describe_run(study: Study, run: Artifact[RunSummary]) -> RunRecord:
    """Collect a run's label, settings, validation scores and test scores. Top@1 is in percent.

    Args:
        study: Study that holds `run`.
        run: A trained run.
    """
    return {
        "id": run.id,
        **get_run_label(study, run.id),
        "method": format_method_name(run),
        "settings": run.settings,
        **read_validation_scores(run),
        "targets": run.summary["all"]["targets"],
        "top1": run.summary["all"]["top1"],
        "moves_top1": run.summary["moves"]["top1"],
    }


def tabulate_parameters(runs: Sequence[Artifact[RunSummary]]) -> pd.DataFrame:
    """Build one row of text per run, with the model and each setting or hyperparameter in which the runs differ.

    Args:
        runs: At least one run. A setting that does not apply to a run is missing in its row.
    """
    rows = [run.settings | run.settings.get("hyperparameters", {}) for run in runs]
    table = pd.DataFrame([{name: str(value) for name, value in row.items()} for row in rows])
    table = table.drop(columns="hyperparameters", errors="ignore").replace("None", "default")
    return table[["model", *(name for name in table if name != "model" and table[name].nunique() > 1)]]


@expose_command
def list_runs(study: Study) -> RunList:
    """List every run, newest first, with its name, notes, settings, validation scores and test scores.

    Args:
        study: Study to read.
    """
    return {"runs": [describe_run(study, run) for run in reversed(RUN.list_artifacts(study))]}


def format_run_list(result: RunList) -> Iterator[OutputLine]:
    """Yield the lines that `trajcal runs list` and `trajcal runs label` print.

    Args:
        result: Result of `list_runs` or `label_run`.
    """
    if not result["runs"]:
        yield "The study has no runs yet. Train a model with `trajcal train`."
        return
    yield "Id", "Method", "Seed", "Valid. Top@1", "Test Top@1", "Targets", "Name and notes"
    for run in result["runs"]:
        scores = (None if score is None else f"{score:.1f}%" for score in (run["valid_top1"], run["top1"]))
        targets = f"{run['targets']:,}" + (", strict" if run["settings"]["strict"] else "")
        label = ": ".join(filter(None, (run["name"], run["notes"])))
        yield run["id"], run["method"], str(run["settings"].get("seed", "-")), *scores, targets, label


@expose_with_options(LabelSettings)
def label_run(study: Study, run: str, settings: LabelSettings) -> RunList:
    """Set a run's name, its notes or both. Comparisons show the name in place of the method's settings.

    Args:
        study: Study that holds the run.
        run: Id of the run.
        settings: The options, passed as keywords.
    """
    artifact = find_run(study, run)
    update_run_label(study, artifact.id, settings)
    return {"runs": [describe_run(study, artifact)]}


@expose_command
def delete_runs(study: Study, runs: str | Sequence[str]) -> RunDeletionResult:
    """Delete runs with their weights and predictions. If one id is unknown, none is deleted.

    Args:
        study: Study that holds the runs.
        runs: One or more run ids.
    """
    artifacts = [find_run(study, run_id) for run_id in dict.fromkeys([runs] if isinstance(runs, str) else runs)]
    discard_artifacts(study, artifacts)
    if not RUN.get_selected(study) and (remaining := RUN.list_artifacts(study)):
        RUN.select_artifact(study, remaining[-1])
    if not RUN.get_selected(study):
        study.manifest["settings"].pop(RUN.kind, None)  # otherwise an update would train it again
    return {"deleted": [run.id for run in artifacts]}


def format_run_deletion(result: RunDeletionResult) -> Iterator[OutputLine]:
    """Yield the line that `trajcal runs delete` prints.

    Args:
        result: Result of `delete_runs`.
    """
    yield f"Deleted {format_count(len(result['deleted']), 'run')}."

"""The names and notes of runs. They are stored in the manifest, because artifacts are immutable."""

from typing import TypedDict

from trajcal.prediction.settings import LabelSettings
from trajcal.study import Study
from trajcal.study.manifest import LABELS_KEY


class RunLabel(TypedDict):
    name: str
    notes: str


def get_run_label(study: Study, run_id: str) -> RunLabel:
    """Return a run's name and notes, which are empty unless they were set.

    Args:
        study: Study that holds the run.
        run_id: Id of the run.
    """
    label = study.manifest.get(LABELS_KEY, {}).get(run_id, {})
    return {"name": label.get("name", ""), "notes": label.get("notes", "")}


def update_run_label(study: Study, run_id: str, settings: LabelSettings) -> None:
    """Set a run's name, its notes or both.

    Args:
        study: Draft of the study.
        run_id: Id of the run.
        settings: The new values. None keeps the stored value, and an empty string clears it.
    """
    values = {"name": settings.name, "notes": settings.notes}
    if changes := {field: text.strip() for field, text in values.items() if text is not None}:
        study.manifest.setdefault(LABELS_KEY, {})[run_id] = dict(get_run_label(study, run_id)) | changes

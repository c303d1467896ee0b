"""Exports of the quality scores and the selected test days."""

from typing import Any

import numpy as np

from trajcal.base.errors import InputError
from trajcal.base.tracks import Tracks
from trajcal.ingest.steps.exports import FrameIterator, iter_user_frames
from trajcal.quality.steps import ScoresSummary, SelectionSummary
from trajcal.study import Artifact, Study


def export_scores(study: Study, artifact: Artifact[ScoresSummary]) -> FrameIterator:
    """Export each user's `score` and `cleaned_score`.

    Args:
        study: Study that holds `artifact`.
        artifact: Result of `score`.
    """

    def build_columns(rows: Tracks) -> dict[str, Any]:
        return {"score": rows["score"], "cleaned_score": rows.columns.get("cleaned_score", np.nan)}

    return iter_user_frames(study, artifact, "users", build_columns)


def export_daily_scores(study: Study, artifact: Artifact[ScoresSummary]) -> FrameIterator:
    """Export the `cleaned_score` and record count of each user and day.

    Args:
        study: Study that holds `artifact`.
        artifact: Result of `score` on a study of tower records.
    """
    if not artifact.has_table("days"):
        raise InputError("These scores have no daily values. Run `trajcal score` on a study of tower records.")

    def build_columns(rows: Tracks) -> dict[str, Any]:
        return {"day": _format_dates(rows), "cleaned_score": rows["cleaned_score"], "records": rows["records"]}

    return iter_user_frames(study, artifact, "days", build_columns)


def export_selection(study: Study, artifact: Artifact[SelectionSummary]) -> FrameIterator:
    """Export the users and test days that pass the strict filter.

    Args:
        study: Study that holds `artifact`.
        artifact: Result of `select`.
    """
    return iter_user_frames(study, artifact, "days", lambda rows: {"day": _format_dates(rows)})


def _format_dates(rows: Tracks) -> np.ndarray:
    return rows["day"].astype("M8[D]").astype(str)

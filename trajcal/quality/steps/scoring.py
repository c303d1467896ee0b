"""The `score` command: estimate the quality of each user's raw and cleaned records."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from trajcal.base.clock import DAY_US, to_wall_time
from trajcal.base.days import TRAIN
from trajcal.base.errors import InputError
from trajcal.base.tracks import Tracks
from trajcal.cleaning.steps import CLEAN, CleanSummary
from trajcal.incidents.schedule import IncidentSchedule
from trajcal.ingest.steps import RECORDS
from trajcal.mobility.steps import SLOTS, SPLIT
from trajcal.mobility.steps.slots import VisitReader, get_split_days, load_major_incidents
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.command import OutputLine
from trajcal.pipeline.shards import read_shard_outputs, write_shards
from trajcal.quality.consistency import ConsistencyScale, compute_cleaned_scores, count_outliers
from trajcal.quality.settings import HIGH_SCORE_THRESHOLD, LOW_SCORE_THRESHOLD, ScoreSettings
from trajcal.quality.steps import SCORES, ScoresSummary
from trajcal.study import Artifact, Study

_MAX_SCALE_USERS = 5_000


@expose_with_options(ScoreSettings)
def score(study: Study, settings: ScoreSettings) -> Artifact[ScoresSummary]:
    """Score every user who has records on the training days, from 0 (noisy) to 1.

    Args:
        study: Study with records or visits.
        settings: The options, passed as keywords.
    """
    scores = SCORES.select_artifact(study, build_scores(study, settings), settings.scorer)
    return SCORES.select_artifact(study, scores)


def format_score_result(scores: Artifact[ScoresSummary]) -> Iterator[OutputLine]:
    """Yield the lines that `trajcal score` prints.

    Args:
        scores: Result of `score`.
    """
    summary = scores.summary
    yield "Scorer", summary["scorer"]
    yield "Users scored", summary["users"]
    yield "Mean score (0 is noisy, 1 is best)", f"{summary['mean']:.2f}"
    yield f"Users below {LOW_SCORE_THRESHOLD}", f"{summary['share_low']:.1%}"
    yield f"Users above {HIGH_SCORE_THRESHOLD}", f"{summary['share_high']:.1%}"
    if summary["held_out_accuracy"] is not None:
        yield "Held-out pairs ranked correctly", f"{summary['held_out_accuracy']:.1%}"
    if "typical_stray_share" in summary:
        yield "Typical outlier rate", f"{summary['typical_stray_share']:.1%} of stationary records"
    if "mean_cleaned_score" in summary:
        yield "Estimated accuracy after cleaning", f"{summary['mean_cleaned_score']:.1%} of a user's records"


def rebuild_scores(study: Study, last_settings: dict[str, Any], variant: str | None = None) -> Artifact[ScoresSummary]:
    """Score the current data with the previous settings.

    Args:
        study: Study to update.
        last_settings: Stored settings of the previous scores.
        variant: Scorer to rebuild. Its scores replace the selected scores only if those are stale or missing. None
            rebuilds the selected scores.
    """
    if variant is None:
        return score.__wrapped__(study, ScoreSettings.from_options(last_settings))
    scores = build_scores(study, ScoreSettings.from_options(last_settings | {"scorer": variant}))
    SCORES.select_artifact(study, scores, variant)
    return scores if SCORES.get_current(study) else SCORES.select_artifact(study, scores)


def get_or_build_run_scores(study: Study, scorer: str, seed: int) -> tuple[str, Artifact[ScoresSummary]]:
    """Get or build the scores that calibrate a run.

    The paper's scorer is retrained for each seed of a run, so that the variance over seeds includes the scorer's.

    Args:
        study: Writable study.
        scorer: `consistency` or `paper`.
        seed: The run's seed.

    Returns:
        The role of the scores among the run's parents, and the scores.
    """
    if scorer == "consistency" or seed == 0:
        return SCORES.get_role(scorer), SCORES.get_or_build(study, scorer)
    last_settings = SCORES.get_last_settings(study, scorer)
    settings = ScoreSettings.from_options(
        last_settings | {"scorer": scorer, "seed": (last_settings.get("seed", 0) + seed) % 2**31}
    )
    return SCORES.get_role(f"{scorer}-{seed}"), build_scores(study, settings)


def build_scores(study: Study, settings: ScoreSettings) -> Artifact[ScoresSummary]:
    """Build scores without selecting them.

    Args:
        study: Writable study.
        settings: The scorer and its options.
    """
    holds_visits = RECORDS.get_or_build(study).summary["visits"]
    if holds_visits and settings.scorer == "consistency":
        raise InputError("This study holds visits, which have no tower noise to measure. Use --scorer paper.")
    split = SPLIT.get_or_build(study)
    cleaned = None if holds_visits else CLEAN.get_or_build(study)
    slots = SLOTS.get_or_build(study) if settings.scorer == "paper" else None
    records = (
        _CleanedRecordReader(cleaned, get_split_days(split, TRAIN), load_major_incidents(split), study.timezone)
        if cleaned
        else None
    )
    external_scale = _load_external_scale(settings.trained_in) if settings.trained_in else None
    stored = {
        name: value for name, value in settings.to_json_dict().items() if slots or name in {"scorer", "trained_in"}
    }

    def write_scores(directory: Path) -> ScoresSummary:
        scale = (external_scale or records.fit_scale()) if records else None
        accuracy = None
        score_raw: Callable[[int], Tracks] | None = None
        if slots:
            from trajcal.quality.steps.paper_scorer import fit_paper_scorer  # imports torch

            score_raw, accuracy = fit_paper_scorer(directory, VisitReader(slots, split), settings)
        write_shards(directory, partial(_score_shard, score_raw, records, scale), split.shard_count, "Scoring")
        return _summarize_scores(read_shard_outputs(directory, "users").to_pandas(), settings.scorer, accuracy, scale)

    inputs = {"split": split, "clean": cleaned, "slots": slots}
    parents = {role: parent for role, parent in inputs.items() if parent}
    identity = stored | {"trained_in": external_scale and external_scale.typical_rate}
    return SCORES.build_artifact(study, write_scores, parents=parents, settings=stored, identity=identity)


@dataclass(frozen=True)
class _CleanedRecordReader:
    """Reads a study's cleaned records, which hold both the observed and the cleaned site."""

    cleaned: Artifact[CleanSummary]
    training_days: np.ndarray
    incidents: IncidentSchedule
    timezone: str

    def iter_batches(self, shard: int) -> Iterator[Tracks]:
        """Yield records (user, time, site, clean, day) in batches of users.

        Args:
            shard: Shard index.
        """
        for tracks in self.cleaned.iter_batches("records", shard, ["user", "time", "site", "clean"]):
            yield tracks.assign(day=to_wall_time(tracks["time"], self.timezone) // DAY_US)

    def count_training_outliers(self, tracks: Tracks) -> Tracks:
        """Count each user's stationary records and outliers on the training days, outside incidents.

        Args:
            tracks: A batch from `iter_batches`.
        """
        on_training_days = np.isin(tracks["day"], self.training_days, kind="table")
        is_used = on_training_days & ~self.incidents.mark_instants(tracks["time"])
        return count_outliers(tracks.select(("user", "time", "site")).take(is_used))

    def fit_scale(self) -> ConsistencyScale:
        """Fit the consistency scale on the first `_MAX_SCALE_USERS` users with records on the training days."""
        batch_counts = []
        for tracks in chain.from_iterable(map(self.iter_batches, range(self.cleaned.shard_count))):
            batch_counts.append(self.count_training_outliers(tracks))
            if sum(map(len, batch_counts)) >= _MAX_SCALE_USERS:
                break
        return ConsistencyScale.fit(Tracks.concatenate_parts(batch_counts).take(slice(_MAX_SCALE_USERS)))


def _load_external_scale(study_path: Path) -> ConsistencyScale:
    scores = SCORES.get_selected(Study(study_path), "consistency")
    if scores and "typical_stray_share" in scores.summary:
        return ConsistencyScale(scores.summary["typical_stray_share"])
    raise InputError(f"The --trained-in study {study_path} has no consistency scale. Run `trajcal score` on it first.")


def _score_shard(
    score_raw: Callable[[int], Tracks] | None,
    records: _CleanedRecordReader | None,
    scale: ConsistencyScale | None,
    shard: int,
) -> dict[str, pa.Table]:
    """Score one shard. `score_raw` is the paper's scorer or None; a study of visits has no `records` or `scale`."""
    if not (records and scale):
        assert score_raw
        users = score_raw(shard)
        return {"users": users.assign(cleaned_score=np.full(len(users), np.nan)).to_table()}
    outlier_counts, by_user, by_day = [], [], []
    for tracks in records.iter_batches(shard):
        if not score_raw:
            outlier_counts.append(records.count_training_outliers(tracks))
        user_scores, day_scores = compute_cleaned_scores(tracks, scale)
        by_user.append(user_scores)
        by_day.append(day_scores)
    if score_raw:
        users = score_raw(shard)
    else:
        counts = Tracks.concatenate_parts(outlier_counts)
        users = Tracks({"user": counts["user"], "score": scale.compute_scores(counts)})
    cleaned_score = Tracks.concatenate_parts(by_user).select_users(users["user"])["cleaned_score"]
    return {
        "users": users.assign(cleaned_score=cleaned_score).to_table(),
        "days": Tracks.concatenate_parts(by_day).to_table(),
    }


def _summarize_scores(
    users: pd.DataFrame, scorer: str, accuracy: float | None, scale: ConsistencyScale | None
) -> ScoresSummary:
    summary: ScoresSummary = {
        "scorer": scorer,
        "users": len(users),
        "mean": round(users["score"].mean(), 4),
        "share_low": round((users["score"] < LOW_SCORE_THRESHOLD).mean(), 4),
        "share_high": round((users["score"] > HIGH_SCORE_THRESHOLD).mean(), 4),
        "held_out_accuracy": accuracy,
    }
    if scale:
        summary["typical_stray_share"] = scale.typical_rate
        summary["mean_cleaned_score"] = round(users["cleaned_score"].mean(), 4)
    return summary

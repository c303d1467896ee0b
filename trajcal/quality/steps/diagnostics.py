"""Diagnostics of quality scores: example users, covariates and the trend over days."""

import numpy as np
import pandas as pd

from trajcal.cleaning.hmm_parameters import compute_site_geometry
from trajcal.ingest.steps import TOWERS
from trajcal.ingest.steps.reading import read_site_positions
from trajcal.mobility.steps import DiariesSummary
from trajcal.quality.steps import ScoresSummary, TruthSummary
from trajcal.study import Artifact

_MAX_SAMPLE_USERS = 20_000


def sample_by_score_quantile(users: pd.DataFrame, max_users: int) -> pd.DataFrame:
    """Select users at evenly spaced quantiles of the score, in increasing order.

    Args:
        users: One row per user, with the column `score`.
        max_users: Maximum number of users to return.
    """
    rows = np.unique(((np.arange(max_users) + 0.5) / max_users * len(users)).astype(int))
    return users.sort_values("score", kind="stable").iloc[rows[: len(users)]]


def read_score_covariates(
    diaries: Artifact[DiariesSummary],
    scores: Artifact[ScoresSummary],
    other_scores: Artifact[ScoresSummary] | None,
    truth: Artifact[TruthSummary] | None,
) -> pd.DataFrame:
    """Join a sample of users' scores with their noise, their activity and the site spacing at their home.

    Args:
        diaries: Diaries, whose `users` table supplies the activity columns and the home site.
        scores: Scores to explain.
        other_scores: Scores of the other scorer, added as the column `other`.
        truth: Known noise shares, added as the column `true_noise`.
    """
    users = scores.read_frame("users").head(_MAX_SAMPLE_USERS).merge(diaries.read_frame("users")).set_index("user")
    spacing = compute_site_geometry(*read_site_positions(TOWERS.find_ancestor(diaries)))["spacing"].to_numpy()
    users["spacing"] = np.where(users["home"] >= 0, spacing[users["home"]], np.nan)
    if other_scores:
        users["other"] = other_scores.read_frame("users").set_index("user")["score"]
    if truth:
        users["true_noise"] = truth.read_frame("users").set_index("user")["true_noise"]
    return users


def compute_daily_cleaned_score(scores: Artifact[ScoresSummary]) -> pd.Series:
    """Compute the expected share of correctly cleaned records per date; NaN for a date without records.

    Args:
        scores: Result of `score` on a study of tower records.
    """
    days = scores.read_frame("days")
    correct_counts = (days["cleaned_score"] * days["records"]).groupby(days["day"]).sum()
    share = correct_counts / days.groupby("day")["records"].sum()
    return share.set_axis(pd.to_datetime(share.index, unit="D")).asfreq("D")

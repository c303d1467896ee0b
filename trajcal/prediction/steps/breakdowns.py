"""Breakdowns of a comparison by k, hour, novelty of the place, user quality, place and user."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from trajcal.base.clock import DAY_US, to_wall_time
from trajcal.base.tracks import Tracks
from trajcal.prediction.evaluation import MAX_TOP_K, VIEW_PREFIXES
from trajcal.prediction.steps import RunSummary
from trajcal.quality.settings import HIGH_SCORE_THRESHOLD, LOW_SCORE_THRESHOLD
from trajcal.quality.steps import ScoresSummary
from trajcal.study import Artifact

RunsByMethod = Mapping[str, Sequence[Artifact[RunSummary]]]  # each method's runs, one per seed


def compute_seed_mean(runs: Sequence[Artifact[RunSummary]], table_name: str) -> pd.DataFrame:
    """Average a table of sums over runs.

    Args:
        runs: Runs with the same test targets.
        table_name: `users`, `hours` or `places`.
    """
    return sum(run.read_frame(table_name).astype(float) for run in runs) / len(runs)


def _compute_top_k_percent(sums: pd.DataFrame | pd.Series, view: str, k: int = 1) -> pd.Series:
    return 100 * sums[f"{VIEW_PREFIXES[view]}top{k}"] / sums[f"{VIEW_PREFIXES[view]}targets"]


def compute_top_k_curves(methods: RunsByMethod, view: str) -> pd.DataFrame:
    """Compute Top@k in percent, with one row per k and one column per method.

    Args:
        methods: Each method's runs.
        view: Subset of targets: `all`, `moves` or `trusted`.
    """
    totals = {name: compute_seed_mean(runs, "hours").sum() for name, runs in methods.items()}
    return pd.DataFrame(
        {
            name: {k: _compute_top_k_percent(sums, view, k) for k in range(1, MAX_TOP_K + 1)}
            for name, sums in totals.items()
        }
    )


def compute_top1_by(key: str, methods: RunsByMethod, view: str) -> pd.DataFrame:
    """Compute Top@1 in percent, with one row per value of `key` and one column per method.

    Args:
        key: `hour` for the target's hour, or `new` for whether its place is new to the user.
        methods: Each method's runs.
        view: Subset of targets: `all`, `moves` or `trusted`.
    """
    sums = {name: compute_seed_mean(runs, "hours").groupby(key).sum() for name, runs in methods.items()}
    return pd.DataFrame({name: _compute_top_k_percent(method_sums, view) for name, method_sums in sums.items()})


def compute_top1_by_quality(methods: RunsByMethod, view: str, scores: Artifact[ScoresSummary]) -> pd.DataFrame:
    """Compute Top@1 in percent among users of low, middle and high quality, with one column per method.

    Args:
        methods: Each method's runs.
        view: Subset of targets: `all`, `moves` or `trusted`.
        scores: Quality scores that assign the users to bands.
    """
    score = scores.read_frame("users").set_index("user")["score"]
    bands = {}
    for name, runs in methods.items():
        users = compute_seed_mean(runs, "users")
        band = pd.cut(
            users["user"].map(score),
            [-np.inf, LOW_SCORE_THRESHOLD, HIGH_SCORE_THRESHOLD, np.inf],
            labels=["Low", "Middle", "High"],
        )
        bands[name] = _compute_top_k_percent(users.groupby(band, observed=True).sum(), view)
    return pd.DataFrame(bands)


def compute_hit_differences(
    first: Sequence[Artifact[RunSummary]], second: Sequence[Artifact[RunSummary]], table_name: str, view: str
) -> pd.DataFrame:
    """Compute the difference in Top@1 hits between two methods, per user or place.

    Args:
        first: Runs of one method.
        second: Runs of the method to subtract.
        table_name: `users` or `places`.
        view: Subset of targets: `all`, `moves` or `trusted`.

    Returns:
        Rows (key, targets, lead), sorted by decreasing absolute `lead`, which is the difference in hits.
    """
    first_sums = compute_seed_mean(first, table_name)
    hit_column = f"{VIEW_PREFIXES[view]}top1"
    key = first_sums["user" if table_name == "users" else "actual"].astype(int)
    lead = first_sums[hit_column] - compute_seed_mean(second, table_name)[hit_column]
    rows = pd.DataFrame({"key": key, "targets": first_sums[f"{VIEW_PREFIXES[view]}targets"], "lead": lead})
    return rows[rows["targets"] > 0].sort_values("lead", key=abs, ascending=False, kind="stable")


def list_user_predictions(
    runs: Mapping[str, Artifact[RunSummary]], user: int, view: str, timezone: str, place_count: int
) -> pd.DataFrame:
    """List one user's targets with each run's best places.

    Args:
        runs: Runs with the same test targets, by label.
        user: User index.
        view: Subset of targets: `all`, `moves` or `trusted`.
        timezone: The study's time zone.
        place_count: Number of places to list per run.

    Returns:
        Rows (day, wall, current, actual, guesses), where `guesses` maps each label to its list of places.
    """
    predictions = {name: run.read_user_tracks("predictions", user) for name, run in runs.items()}
    rows = next(iter(predictions.values()))
    wall = to_wall_time(rows["time"], timezone)
    top_places = [
        {name: _list_top_places(method_rows, i, view)[:place_count] for name, method_rows in predictions.items()}
        for i in range(len(rows))
    ]
    table = pd.DataFrame({"day": wall // DAY_US, "wall": wall, "current": rows["current"], "actual": rows["actual"]})
    is_in_view = rows["trusted"] if view == "trusted" else rows[f"{VIEW_PREFIXES[view]}rank"] > 0
    return table.assign(guesses=top_places)[is_in_view]


def _list_top_places(predictions: Tracks, row: int, view: str) -> list[int]:
    places = (int(predictions[f"top_{k}"][row]) for k in range(1, MAX_TOP_K + 1))
    return [place for place in places if place >= 0 and (view == "all" or place != predictions["current"][row])]

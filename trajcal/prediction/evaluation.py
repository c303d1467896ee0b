"""Evaluation of next-place models: per-target ranks, and Top@k, reciprocal rank and distance error from their sums."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from trajcal.base.kernels import kernel
from trajcal.base.tracks import Tracks
from trajcal.prediction.interface import NextPlaceModel
from trajcal.prediction.sample_weights import compute_move_reliability, is_move

MAX_TOP_K = 10
VIEW_PREFIXES = {"all": "", "moves": "move_", "trusted": "trusted_"}  # column prefix of each subset of targets
METRICS = ("top1", "top5", "top10", "mrr", "error_km")


def evaluate_model(model: NextPlaceModel, visits: Tracks, rows: np.ndarray, xy: np.ndarray) -> Tracks:
    """Rank all places for each target.

    Args:
        model: Model to evaluate. If it has a method `rank_rows`, that replaces `rank_scores`.
        visits: Visits, sorted by user and time.
        rows: Sorted indices of the visits that precede a target.
        xy: Place coordinates [place, 2], in metres.

    Returns:
        One row per target with the ten best places, the target's `rank`, and the distance `error_km` of the best place.
        The `move_` columns rank with the current place removed; `move_rank` is 0 where the target is the current place.
        A move is `trusted` if its user never oscillates between its two places.
    """
    current = visits["place"][rows]
    actual = visits["place"][rows + 1]
    top_places = np.empty((len(rows), MAX_TOP_K), np.int32)
    rank = np.empty(len(rows), np.int32)
    move_rank = np.empty(len(rows), np.int32)
    offset = 0
    for ranking in getattr(model, "rank_rows", partial(rank_scores, model))(visits, rows):
        chunk = slice(offset, offset + len(ranking[0]))
        offset = chunk.stop
        top_places[chunk], rank[chunk], move_rank[chunk] = ranking
    best_move = np.where(top_places[:, 0] == current, top_places[:, 1], top_places[:, 0])
    is_first_visit = np.zeros(len(visits), bool)
    is_first_visit[np.unique(visits.user_index * len(xy) + visits["place"], return_index=True)[1]] = True
    is_trusted = is_move(visits) & (compute_move_reliability(visits) == 1)
    columns = {name: visits[name][rows + 1] for name in ("user", "time", "slot")}
    columns |= {"current": current, "actual": actual, "new": is_first_visit[rows + 1], "trusted": is_trusted[rows + 1]}
    columns |= {"rank": rank, "move_rank": move_rank}
    for name, prediction in (("error_km", top_places[:, 0]), ("move_error_km", best_move)):
        columns[name] = (np.hypot(*(xy[prediction] - xy[actual]).T) / 1_000).astype(np.float32)
    return Tracks(columns | {f"top_{k + 1}": np.ascontiguousarray(top_places[:, k]) for k in range(MAX_TOP_K)})


def rank_scores(model: NextPlaceModel, visits: Tracks, rows: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield the results of `rank_places` for each chunk of a model's scores.

    Args:
        model: Model to evaluate.
        visits: Visits, sorted by user and time.
        rows: Sorted indices of the visits that precede a target.
    """
    for scores in model.predict_scores(visits, rows):
        chunk, rows = np.split(rows, [len(scores)])
        yield rank_places(scores.astype(np.float64), visits["place"][chunk], visits["place"][chunk + 1])


@kernel
def rank_places(
    scores: np.ndarray, current: np.ndarray, actual: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the best places and the target's rank in each row of scores. Ties go to the lower place index.

    Args:
        scores: Scores [row, place].
        current: Current place of each row.
        actual: Target place of each row.

    Returns:
        The best places [row, MAX_TOP_K], padded with -1; the target's 1-based rank; and its rank without the current
        place, which is 0 where the target is the current place.
    """
    top_places = np.full((len(scores), MAX_TOP_K), -1, np.int32)
    rank = np.ones(len(scores), np.int32)
    move_rank = np.zeros(len(scores), np.int32)
    top_scores = np.empty(MAX_TOP_K)
    for n in range(len(scores)):
        target = actual[n]
        target_score = scores[n, target]
        current_outranks = False
        for p in range(scores.shape[1]):
            score = scores[n, p]
            outranks = not (
                score < target_score or (score == target_score and p >= target)
            )  # a NaN counts against the model
            rank[n] += outranks
            current_outranks |= outranks and p == current[n]
            k = MAX_TOP_K
            while k > 0 and (top_places[n, k - 1] < 0 or score > top_scores[k - 1]):
                k -= 1
                if k + 1 < MAX_TOP_K:
                    top_scores[k + 1] = top_scores[k]
                    top_places[n, k + 1] = top_places[n, k]
                top_scores[k] = score
                top_places[n, k] = p
        if target != current[n]:
            move_rank[n] = rank[n] - current_outranks
    return top_places, rank, move_rank


def aggregate_targets(ranked: Tracks, keys: Mapping[str, np.ndarray]) -> pa.Table:
    """Sum per-target results by group, in a form that can be added across users and shards.

    Args:
        ranked: Result of `evaluate_model`.
        keys: Grouping columns by name, with one value per target. The result is sorted by the first.

    Returns:
        Per group and view: `targets`, the hit counts `top1` to `top10`, and the sums of `mrr` and `error_km`.
    """
    ranked = ranked.assign(
        trusted_rank=ranked["move_rank"] * ranked["trusted"], trusted_error_km=ranked["move_error_km"]
    )
    sums = {}
    for prefix in VIEW_PREFIXES.values():
        rank = ranked[f"{prefix}rank"]
        is_in_view = rank > 0
        sums[f"{prefix}targets"] = is_in_view.astype(np.int32)
        sums |= {f"{prefix}top{k}": (is_in_view & (rank <= k)).astype(np.int32) for k in range(1, MAX_TOP_K + 1)}
        sums[f"{prefix}mrr"] = is_in_view / np.maximum(rank, 1)
        sums[f"{prefix}error_km"] = np.where(is_in_view, ranked[f"{prefix}error_km"], 0)
    groups = pa.table({**keys, **sums}).group_by(list(keys), use_threads=False)
    table = groups.aggregate([(name, "sum") for name in sums])
    return table.rename_columns([name.removesuffix("_sum") for name in table.column_names]).sort_by(next(iter(keys)))


def get_metric_scale(metric: str) -> int:
    """Return the factor from a mean to the reported unit: 100 for Top@k, which is in percent, and otherwise 1.

    Args:
        metric: One of `METRICS`.
    """
    return 100 if metric.startswith("top") else 1


def summarize_metrics(user_sums: Any) -> dict[str, dict[str, float | None]]:
    """Compute each view's user count, target count and metrics. Top@k is in percent; an undefined metric is None.

    Args:
        user_sums: Arrow table or data frame from `aggregate_targets`, grouped by user.
    """
    views = {}
    for view, prefix in VIEW_PREFIXES.items():
        targets = np.asarray(user_sums[f"{prefix}targets"])
        metrics: dict[str, float | None] = {"users": int((targets > 0).sum()), "targets": int(targets.sum())}
        for metric in METRICS:
            total = float(np.asarray(user_sums[prefix + metric]).sum())
            is_defined = targets.any() and np.isfinite(total)
            metrics[metric] = round(get_metric_scale(metric) * total / int(targets.sum()), 3) if is_defined else None
        views[view] = metrics
    return views

"""Exports of predictions, comparisons and forecasts."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from trajcal.base.clock import to_datetime_index
from trajcal.base.errors import InputError
from trajcal.base.tracks import Tracks
from trajcal.blocks.steps import BLOCKS
from trajcal.ingest.steps.exports import FrameIterator, decode_labels, iter_user_frames
from trajcal.ingest.steps.reading import read_block_ids
from trajcal.people.settings import Grouping, TimeGrouping
from trajcal.people.steps.zoning import build_zoning
from trajcal.prediction.settings import CompareSettings
from trajcal.prediction.steps import PlaceForecastSummary, RunSummary
from trajcal.prediction.steps.comparison import VIEW_TITLES, Comparison, compare, format_leaderboard
from trajcal.study import Artifact, Study


def export_predictions(study: Study, run: Artifact[RunSummary]) -> FrameIterator:
    """Export each test target with its ranks and ten best blocks.

    Args:
        study: Study that holds `run`.
        run: A trained run.
    """
    ids = read_block_ids(BLOCKS.find_ancestor(run))
    place_columns = ["actual", *(f"top_{k}" for k in range(1, 11)), "current"]

    def build_columns(rows: Tracks) -> dict[str, Any]:
        move_rank = pd.arrays.IntegerArray(rows["move_rank"], mask=rows["move_rank"] == 0)
        trusted = pd.array(rows.columns.get("trusted", [None] * len(rows)), "boolean")
        ranks = {"rank": rows["rank"], "move_rank": move_rank, "trusted": trusted}
        return {name: decode_labels(ids, rows[name]) for name in place_columns} | ranks

    return iter_user_frames(study, run, "predictions", build_columns)


def export_comparison(study: Study, run: Artifact[RunSummary]) -> FrameIterator:
    """Export the metrics and intervals of each method and view.

    Args:
        study: Study that holds `run`.
        run: Run whose test targets select the methods.
    """
    yield _tabulate_metrics(compare.__wrapped__(study, CompareSettings(run=run.id)))


def export_differences(study: Study, run: Artifact[RunSummary]) -> FrameIterator:
    """Export the paired difference in Top@1 of each ordered pair of methods.

    Args:
        study: Study that holds `run`.
        run: Run whose test targets select the methods.
    """
    yield _tabulate_differences(compare.__wrapped__(study, CompareSettings(run=run.id)))


def export_leaderboard(study: Study, run: Artifact[RunSummary]) -> FrameIterator:
    """Export the formatted tables that `trajcal compare` prints.

    Args:
        study: Study that holds `run`.
        run: Run whose test targets select the methods.
    """
    yield _tabulate_leaderboard(compare.__wrapped__(study, CompareSettings(run=run.id)))


def _tabulate_metrics(comparison: Comparison) -> pd.DataFrame:
    return comparison.table.round(3)


def _tabulate_differences(comparison: Comparison) -> pd.DataFrame:
    table = comparison.differences.round(3)
    float_columns = table.select_dtypes(float).columns
    return table.assign(**table[float_columns] + 0.0)  # adding zero turns -0.0 into 0.0


def _tabulate_leaderboard(comparison: Comparison) -> pd.DataFrame:
    views = {VIEW_TITLES[view]: format_leaderboard(comparison, view) for view in comparison.views}
    return pd.concat(views, names=["Targets"]).reset_index("Targets").fillna("–")


COMPARISON_TABLES: dict[str, Callable[[Comparison], pd.DataFrame]] = {
    "comparison": _tabulate_metrics,
    "differences": _tabulate_differences,
    "leaderboard": _tabulate_leaderboard,
}


def export_next_places(study: Study, forecast: Artifact[PlaceForecastSummary]) -> FrameIterator:
    """Export each user's ranked blocks and probabilities per slot.

    Args:
        study: Study that holds `forecast`.
        forecast: Result of `predict`.
    """
    ids = read_block_ids(BLOCKS.find_ancestor(forecast))

    def build_columns(rows: Tracks) -> dict[str, Any]:
        return {"rank": rows["rank"], "block_id": decode_labels(ids, rows["block"]), "probability": rows["probability"]}

    return iter_user_frames(study, forecast, "next", build_columns)


def export_expected_people(study: Study, forecast: Artifact[PlaceForecastSummary], grouping: Grouping) -> FrameIterator:
    """Export the expected people per zone, as the mean over the forecast's periods in each time span.

    Args:
        study: Study that holds `forecast`.
        forecast: Result of `predict`.
        grouping: Time spans and zones of the rows.
    """
    table = forecast.read_frame("expected")
    times, period = np.unique(table["time"], return_inverse=True)
    spans = _label_time_spans(to_datetime_index(times, study.timezone), grouping.by)
    labels = list(spans)
    spans["period_count"] = spans.groupby(labels).transform("size") if labels else len(spans)
    zoning = build_zoning(BLOCKS.find_ancestor(forecast), grouping.districts)
    rows = table[["people", "users"]].assign(zone=zoning.zone_of_block[table["block"]], period=period)
    rows = rows.join(spans, on="period", how="inner")
    rows[["people", "users"]] = rows[["people", "users"]].div(rows["period_count"], axis=0)
    means = rows.groupby([*labels, "zone"], as_index=False)[["people", "users"]].sum()
    means.insert(0, "block_id", pd.array(zoning.ids, "str").take(means.pop("zone").to_numpy()))
    yield means.assign(
        users=means["users"].round().astype(np.int64),
        contributors=np.minimum(means["users"], means["people"]),
        people_clipped=means["people"],
        people_bound=1.0,  # a user's probabilities sum to 1
    )


def _label_time_spans(times: pd.DatetimeIndex, by: TimeGrouping) -> pd.DataFrame:
    """Return the label column of each included time, indexed by its position; no column if all are in one span."""
    labels = {"hour": {"time": times}, "day": {"day": times.strftime("%Y-%m-%d")}, "weekday-hour": {"hour": times.hour}}
    spans = pd.DataFrame(labels.get(by, {}), pd.RangeIndex(len(times)))
    if not by.startswith("weekday"):
        return spans
    is_weekday = times.day_of_week < 5
    if not is_weekday.any():
        raise InputError(f"--by {by} needs a day from Monday to Friday, and the forecast has none.")
    return spans[is_weekday]

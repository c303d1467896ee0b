"""Backtesting of the multi-step forecast on held-out days, against two baselines."""

import numpy as np
import pandas as pd

from trajcal.base.days import SLOTS_PER_DAY
from trajcal.base.tracks import Tracks, mark_run_starts
from trajcal.prediction.multi_step.features import is_weekend, to_slot_numbers
from trajcal.prediction.multi_step.forecast import MultiStepForecaster, compute_fallback_shares, sum_expected_people
from trajcal.prediction.multi_step.metrics import (
    compute_dtw,
    compute_geo_bleu,
    compute_place_distances,
    compute_proximity,
)

_SLOTS_PER_WEEK = 7 * SLOTS_PER_DAY


def run_backtest(model: MultiStepForecaster, slots: Tracks, first_day: int) -> pd.DataFrame:
    """Forecast the days from `first_day` on from the earlier days, and score the slots in which users were observed.

    Args:
        model: Forecaster that was not trained on the held-out days.
        slots: Occupied slots (user, day, slot, place) on both sides of `first_day`.
        first_day: First held-out day, in days since 1970-01-01.

    Returns:
        One row per method with `top1`, `geo_bleu`, `dtw_km` and `people_error_pct`. Empty if no user has slots both
        before and from `first_day`.
    """
    past = slots.take(slots["day"] < first_day)
    actual = slots.take((slots["day"] >= first_day) & np.isin(slots["user"], past.users))
    if not len(actual):
        return pd.DataFrame()
    step = to_slot_numbers(actual) - first_day * SLOTS_PER_DAY
    step_count = (step.max() // SLOTS_PER_DAY + 1) * SLOTS_PER_DAY
    fallback_shares = compute_fallback_shares(past, len(model.xy))
    predicted = np.empty(len(actual), np.int64)
    expected = np.zeros((step_count, len(model.xy)))
    for forecast in model.iter_forecasts(past, first_day * SLOTS_PER_DAY + np.arange(step_count)):
        rows = np.flatnonzero(np.isin(actual["user"], forecast.users))
        user_index = forecast.users.searchsorted(actual["user"][rows])
        predicted[rows] = forecast.selected_places[user_index, step[rows]]
        is_observed = np.zeros(forecast.selected_columns.shape)
        is_observed[user_index, step[rows]] = 1
        expected += sum_expected_people(forecast, fallback_shares, is_observed)

    def count_people(place: np.ndarray) -> np.ndarray:
        return np.bincount(step * len(model.xy) + place, minlength=expected.size).reshape(expected.shape)

    baselines = {
        "Same as last week": predict_last_week(past, actual, first_day),
        "Usual place": predict_modal_place(past, actual),
    }
    methods = {"Forecast": (predicted, expected)} | {
        name: (place, count_people(place)) for name, place in baselines.items()
    }
    actual_people = count_people(actual["place"])
    return pd.DataFrame(
        {
            "method": name,
            **score_days(actual, place, model.xy),
            "people_error_pct": _compute_hourly_error(people, actual_people),
        }
        for name, (place, people) in methods.items()
    )


def predict_last_week(past: Tracks, queries: Tracks, first_day: int) -> np.ndarray:
    """Predict each user's last known place at the same time of the week before `first_day`.

    A user whose history does not reach back to that time gets the same time of the day before `first_day`.

    Args:
        past: Occupied slots before `first_day`.
        queries: Rows (user, day, slot) to predict. Each user must occur in `past`.
        first_day: First forecast day, in days since 1970-01-01.
    """
    start = first_day * SLOTS_PER_DAY
    lead_slots = to_slot_numbers(queries) - start
    first_row = past.offsets[past.users.searchsorted(queries["user"])]
    week_before = start - _SLOTS_PER_WEEK + lead_slots % _SLOTS_PER_WEEK
    has_week = week_before >= past["day"][first_row].astype(np.int64) * SLOTS_PER_DAY
    source_slot = np.where(has_week, week_before, start - SLOTS_PER_DAY + lead_slots % SLOTS_PER_DAY)
    keys = past["user"].astype(np.int64) * start + to_slot_numbers(past)
    row = keys.searchsorted(queries["user"].astype(np.int64) * start + source_slot, "right") - 1
    return past["place"][np.maximum(row, first_row)]


def predict_modal_place(past: Tracks, queries: Tracks) -> np.ndarray:
    """Predict each user's most frequent place for the slot and day type (weekday or weekend).

    Falls back to the slot on any day, and then to any time.

    Args:
        past: Occupied slots to count.
        queries: Rows (user, day, slot) to predict. Each user must occur in `past`.
    """
    past_frame, query_frame = (
        pd.DataFrame(rows.columns).assign(weekend=is_weekend(rows["day"])) for rows in (past, queries)
    )
    place = pd.Series(np.nan, query_frame.index)
    for keys in (["user", "slot", "weekend"], ["user", "slot"], ["user"]):
        modes = past_frame.value_counts([*keys, "place"]).reset_index().drop_duplicates(keys)
        place = place.fillna(query_frame[keys].merge(modes, how="left")["place"])
    return place.to_numpy(np.int64)


def score_days(actual: Tracks, predicted: np.ndarray, xy: np.ndarray) -> dict[str, float | None]:
    """Compute Top@1 over slots, and GEO-BLEU and DTW averaged over each user's days and then over users.

    Args:
        actual: Observed slots (user, day, slot, place).
        predicted: Predicted place for each row of `actual`.
        xy: Place coordinates [place, 2], in metres.

    Returns:
        `top1` in percent, `geo_bleu` and `dtw_km`. The last two are None if a place has no coordinates.
    """
    top1 = 100 * float(np.mean(predicted == actual["place"]))
    if np.isnan(xy[predicted]).any() or np.isnan(xy[actual["place"]]).any():
        return {"top1": top1, "geo_bleu": None, "dtw_km": None}
    starts = np.flatnonzero(mark_run_starts(actual["user"], actual["day"]))
    daily_scores = []
    for day_predicted, day_actual in zip(
        np.split(predicted, starts[1:]), np.split(actual["place"], starts[1:]), strict=True
    ):
        distances_m = compute_place_distances(xy, day_predicted, day_actual)
        daily_scores.append(
            {"geo_bleu": compute_geo_bleu(compute_proximity(distances_m)), "dtw_km": compute_dtw(distances_m / 1_000)}
        )
    return {"top1": top1, **pd.DataFrame(daily_scores).groupby(actual["user"][starts]).mean().mean().to_dict()}


def _compute_hourly_error(predicted: np.ndarray, actual: np.ndarray) -> float:
    """Compute the L2 norm of the error in people per place and hour, in percent of the norm of `actual`."""
    predicted, actual = (counts.reshape(-1, 2, counts.shape[1]).sum(axis=1) for counts in (predicted, actual))
    return float(100 * np.linalg.norm(predicted - actual) / np.linalg.norm(actual))

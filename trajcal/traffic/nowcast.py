"""Forecasts and alerts for the next hours, issued after every count, and their backtest by lead time."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from trajcal.base import progress
from trajcal.base.clock import DAY_US
from trajcal.traffic.classes import TrafficDataset
from trajcal.traffic.intraday import IntradayForecaster
from trajcal.traffic.volumes.daily_counts import WorkCalendar
from trajcal.traffic.volumes.stats import HIGH_INDEX, LOW_INDEX, MEDIAN_INDEX, QUANTILE_LEVELS

CURVE_THRESHOLDS = np.arange(1, 50) / 50
MODEL, FULL_NOW, FULL_LAST_WEEK, CURVE = "model", "full now", "full last week", "curve"
_LEVELS = QUANTILE_LEVELS[[LOW_INDEX, MEDIAN_INDEX, HIGH_INDEX]]
_VALUES_PER_CHUNK = 100_000


@dataclass(frozen=True)
class Nowcast:
    """The latest forecast and the backtest. A `lead` is the number of steps from the last count to the forecast one.

    Attributes:
        steps: A row per lead and cell: `time`, `cell`, `predicted`, `low`, `high`, `capacity` and `chance`.
        errors: A row per lead: the errors in percent of the model, of repeating the last count and of the day-ahead
            forecast, and the coverage of the 80% interval.
        outcomes: A row per lead, `method` and `threshold`: `hits`, `misses` and `false_alarms`, in cell-steps.
    """

    steps: pd.DataFrame
    errors: pd.DataFrame
    outcomes: pd.DataFrame


def run_nowcast(
    traffic: TrafficDataset, calendar: WorkCalendar, day_ahead: np.ndarray, capacity: np.ndarray, threshold: float
) -> Nowcast:
    """Forecast from the last count and from every test step, for each lead up to `traffic.future_row_count`.

    Args:
        traffic: Counts. The regressions are fitted on the rows before the test.
        calendar: Holidays and weekend days.
        day_ahead: Median day-ahead forecast [row, cell] of `traffic.values`; NaN where there is none.
        capacity: Counts per step, shape [cell]; NaN for a cell without one.
        threshold: Probability from which an alert is raised.
    """
    baseline = traffic.compute_baseline(leave_one_out=True).astype(np.float32)
    last_row = np.flatnonzero(~np.isnan(traffic.values).all(axis=1))[-1:]
    shared_forecasts = None
    steps, errors, outcomes = [], [], []
    for lead in range(1, traffic.future_row_count + 1):
        progress.report_progress("Forecasting the next hours", (lead - 1) / traffic.future_row_count)
        forecaster = IntradayForecaster(traffic, baseline, lead, calendar, shared_forecasts)
        shared_forecasts = forecaster.day_ahead if lead > 1 else None  # lead 1 lacks the forecasts of the next day
        (low, median, high), probability = forecaster.predict_counts(last_row, _LEVELS, capacity)
        columns = {
            "predicted": median[0],
            "low": low[0],
            "high": high[0],
            "capacity": capacity,
            "chance": probability[0],
        }
        time = traffic.series.start + traffic.series.step * (last_row[0] + lead)
        steps.append(pd.DataFrame({"time": time, "cell": np.arange(traffic.cell_count)} | columns))
        targets = np.arange(max(traffic.first_test_row, lead), last_row[0] + 1)
        lead_errors, lead_outcomes = _backtest_lead(forecaster, targets, day_ahead, capacity, threshold)
        errors.append({"lead": lead} | lead_errors)
        outcomes.append(lead_outcomes.assign(lead=lead))
    return Nowcast(pd.concat(steps, ignore_index=True), pd.DataFrame(errors), pd.concat(outcomes, ignore_index=True))


def _backtest_lead(
    forecaster: IntradayForecaster, targets: np.ndarray, day_ahead: np.ndarray, capacity: np.ndarray, threshold: float
) -> tuple[dict[str, float], pd.DataFrame]:
    """Score all methods on the same counts: those that every method forecasts, which needs a count at the origin."""
    traffic = forecaster.traffic
    values, week_steps = traffic.values, 7 * DAY_US // traffic.series.step
    thresholds = [threshold, *CURVE_THRESHOLDS]
    error_sums, outcome_counts = np.zeros(3), np.zeros((len(thresholds) + 2, 3), np.int64)
    total = scored_count = covered_count = last_week_count = 0
    for rows in np.array_split(targets, min(len(targets) * traffic.cell_count // _VALUES_PER_CHUNK + 1, len(targets))):
        origins = rows - forecaster.horizon
        (low, median, high), probability = forecaster.predict_counts(origins, _LEVELS, capacity)
        actual, now = values[rows], values[origins]
        last_week = np.where((rows >= week_steps)[:, None], values[np.maximum(rows - week_steps, 0)], np.nan)
        absolute_errors = np.abs(np.array([median, now, day_ahead[rows]]) - actual)
        is_scored = ~np.isnan(absolute_errors).any(axis=0)
        error_sums += absolute_errors[:, is_scored].sum(axis=1)
        total += actual[is_scored].sum()
        scored_count += is_scored.sum()
        covered_count += ((low <= actual) & (actual <= high))[is_scored].sum()
        last_week_count += (~np.isnan(last_week[is_scored])).sum()

        is_tested = is_scored & ~np.isnan(capacity)
        is_full = (actual > capacity)[is_tested]
        is_alert = np.array([*(probability >= level for level in thresholds), now > capacity, last_week > capacity])
        is_alert = is_alert[:, is_tested]
        outcome_counts += np.sum([is_alert & is_full, ~is_alert & is_full, is_alert & ~is_full], axis=2).T

    errors = dict(
        zip(("error_pct", "now_error_pct", "day_ahead_error_pct"), 100 * error_sums / (total or 1), strict=True)
    )
    outcomes = pd.DataFrame(outcome_counts, columns=["hits", "misses", "false_alarms"]).assign(
        method=[MODEL, *[CURVE] * len(CURVE_THRESHOLDS), FULL_NOW, FULL_LAST_WEEK],
        threshold=[*thresholds, np.nan, np.nan],
    )
    errors["within_interval_pct"] = 100 * covered_count / max(scored_count, 1)
    return errors, outcomes if last_week_count else outcomes[:-1]

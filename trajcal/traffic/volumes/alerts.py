"""Probabilities of exceeding capacity, and detection of counts far from their forecast."""

import numpy as np
import pandas as pd
from scipy.linalg import toeplitz
from scipy.optimize import brentq
from scipy.special import expit, logit, ndtri

from trajcal.base.clock import HOUR_US
from trajcal.traffic.volumes.backtest import VolumeForecast
from trajcal.traffic.volumes.stats import compute_exceedance_probability

HIT = "hit"
MISS = "miss"
FALSE_ALARM = "false alarm"
QUIET = "quiet"
UNTESTED = "untested"

_SIMULATED_DAYS = 500
_MIN_SIMULATED_PROBABILITY = 0.002
_PRIOR_CELL_DAYS = 25  # weight of the prior error correlation, in observed cell-days
_RECALIBRATION_PENALTY = 3.0  # L2 penalty on the log-odds shift, in cell-days per unit of log-odds
_MIN_ANOMALY_HOURS = 3
_SINGLE_STEP_FALSE_ALARM_RATE = 0.01  # per cell-day; Bonferroni-corrected over the steps of a day


def compute_capacity_risks(
    volumes: VolumeForecast, capacity: np.ndarray, min_probability: float, step: int
) -> pd.DataFrame:
    """Compute the probability that each cell exceeds its capacity on each day, with the timing and the outcome.

    Args:
        volumes: Volume forecast.
        capacity: Counts per step, shape [cell]. A NaN capacity or a new cell gives a NaN probability.
        min_probability: Alert threshold.
        step: Time step, in microseconds.

    Returns:
        A row per day and cell. `peak_time` is the step most likely to exceed the capacity, and `start` and `end` span
        the steps with at least half its probability. `predicted_peak` and `high_peak` are maxima over the day.
    """
    correlation = _ErrorCorrelation(step)
    cells = np.arange(len(capacity))
    frames = []
    past_probabilities = np.empty(0)
    past_exceeded = np.empty(0, bool)
    for day in volumes.days:
        forecast = volumes.select_day(day)
        is_eligible = ~np.isnan(capacity) & ~forecast.is_new_cell[0]
        step_probabilities = np.where(is_eligible, compute_exceedance_probability(forecast.quantiles, capacity), 0)
        simulated = np.where(
            is_eligible,
            estimate_any_exceedance(step_probabilities, correlation.build_matrix(len(step_probabilities))),
            np.nan,
        )
        probability = recalibrate_probabilities(simulated, past_probabilities, past_exceeded)
        is_at_risk = step_probabilities >= step_probabilities.max(axis=0) / 2
        peak = step_probabilities.argmax(axis=0)
        columns = {
            "day": day,
            "cell": cells,
            "chance": probability,
            "capacity": capacity,
            "start": forecast.times[is_at_risk.argmax(axis=0)],
            "end": forecast.times[::-1][is_at_risk[::-1].argmax(axis=0)] + step,
            "peak_time": forecast.times[peak],
            "predicted_peak": forecast.predicted.max(axis=0),
            "high_peak": forecast.high.max(axis=0),
            "actual_peak": np.fmax.reduce(forecast.actual, axis=0),
        }
        is_tested = is_eligible & (day != volumes.days[-1])
        outcome = classify_outcomes(probability >= min_probability, forecast.actual, capacity, is_tested)
        frames.append(pd.DataFrame(columns | {"outcome": outcome}))

        past_probabilities = np.append(past_probabilities, simulated[outcome != UNTESTED])
        past_exceeded = np.append(past_exceeded, np.isin(outcome[outcome != UNTESTED], [HIT, MISS]))
        correlation.add_day(forecast)
    return pd.concat(frames, ignore_index=True)


def recalibrate_probabilities(
    probabilities: np.ndarray, past_probabilities: np.ndarray, past_exceeded: np.ndarray
) -> np.ndarray:
    """Shift the log-odds so that the expected number of past exceedances matches the observed one, with shrinkage.

    Args:
        probabilities: Probabilities to recalibrate.
        past_probabilities: Uncalibrated probabilities of earlier cell-days.
        past_exceeded: Whether the capacity was exceeded on each of those cell-days.
    """

    def compute_gradient(shift: float) -> float:
        return expit(logit(past_probabilities) + shift).sum() - past_exceeded.sum() + _RECALIBRATION_PENALTY * shift

    max_shift = len(past_probabilities) / _RECALIBRATION_PENALTY + 1
    return expit(logit(probabilities) + brentq(compute_gradient, -max_shift, max_shift))


def classify_outcomes(
    is_alert: np.ndarray, actual: np.ndarray, capacity: np.ndarray, is_tested: np.ndarray
) -> np.ndarray:
    """Classify each cell's day as `HIT`, `MISS`, `FALSE_ALARM`, `QUIET` or `UNTESTED`.

    A day without an exceedance is untested if more than half of its counts are missing.

    Args:
        is_alert: Whether an alert was raised, shape [cell].
        actual: Observed counts, shape [step, cell].
        capacity: Counts per step, shape [cell].
        is_tested: Whether the cell is evaluated, shape [cell].
    """
    exceeded = (actual > capacity).any(axis=0)
    is_tested = is_tested & (exceeded | (np.isnan(actual).mean(axis=0) <= 0.5))
    conditions = [~is_tested, is_alert & exceeded, exceeded, is_alert]
    return np.select(conditions, [UNTESTED, HIT, MISS, FALSE_ALARM], QUIET)


def classify_last_week_outcomes(volumes: VolumeForecast, capacity: np.ndarray) -> np.ndarray:
    """Classify the test cell-days under a baseline that alerts if the capacity was exceeded a week earlier.

    Args:
        volumes: Volume forecast.
        capacity: Counts per step, shape [cell].
    """
    daily_outcomes = [np.empty(0, str)]
    for day in volumes.days[:-1]:
        forecast = volumes.select_day(day)
        is_alert = np.fmax.reduce(forecast.last_week, axis=0) > capacity
        daily_outcomes.append(
            classify_outcomes(is_alert, forecast.actual, capacity, ~np.isnan(capacity) & ~forecast.is_new_cell[0])
        )
    return np.concatenate(daily_outcomes)


def count_outcomes(cell_day_outcomes: np.ndarray) -> dict[str, int]:
    """Count the `hits`, `misses` and `false_alarms`.

    Args:
        cell_day_outcomes: Labels from `classify_outcomes`.
    """
    names = {"hits": HIT, "misses": MISS, "false_alarms": FALSE_ALARM}
    return {name: int((cell_day_outcomes == outcome).sum()) for name, outcome in names.items()}


def estimate_any_exceedance(step_probabilities: np.ndarray, correlation: np.ndarray) -> np.ndarray:
    """Estimate the probability that any step exceeds its threshold, by Monte Carlo simulation of a Gaussian copula.

    Args:
        step_probabilities: Marginal exceedance probabilities, shape [step, cell].
        correlation: Correlation of the errors, shape [step, step].

    Returns:
        Probabilities [cell], clipped to lie between the maximum and the sum of the marginals.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    factor = eigenvectors * np.sqrt(eigenvalues.clip(min=0))
    factor /= np.linalg.norm(factor, axis=1, keepdims=True)
    draws = np.random.default_rng(0).standard_normal((len(factor), _SIMULATED_DAYS // 2))
    errors = (factor @ np.hstack([draws, -draws])).astype(np.float32)

    max_probability = step_probabilities.max(axis=0)
    cells = np.flatnonzero(max_probability > _MIN_SIMULATED_PROBABILITY)
    exceeds = np.zeros((len(cells), _SIMULATED_DAYS), bool)
    for thresholds, step_errors in zip(-ndtri(step_probabilities[:, cells]), errors, strict=True):
        exceeds |= step_errors > thresholds[:, None]
    probability = max_probability.copy()
    probability[cells] = exceeds.mean(axis=1)
    return probability.clip(max_probability, step_probabilities.sum(axis=0))


class _ErrorCorrelation:
    """Running estimate of the within-day autocorrelation of forecast errors, pooled over cells."""

    def __init__(self, step: int) -> None:
        hours = np.arange(26 * HOUR_US // step + 1) * step / HOUR_US
        prior = np.where(hours == 0, 1, 0.15 + 0.6 * np.exp(-hours / 3))
        self.products = prior * _PRIOR_CELL_DAYS
        self.cell_days = np.full(len(hours), float(_PRIOR_CELL_DAYS))

    def build_matrix(self, step_count: int) -> np.ndarray:
        """Build the Toeplitz correlation matrix, shape [step, step].

        Args:
            step_count: Number of steps in the day.
        """
        covariance = self.products / self.cell_days
        return toeplitz(covariance[:step_count] / covariance[0])

    def add_day(self, forecast: VolumeForecast) -> None:
        """Update the estimate with the normal scores of one day's errors.

        Args:
            forecast: Forecasts and observed counts of one day.
        """
        is_usable = ~np.isnan(forecast.actual) & (forecast.low > 0)
        normal_scores = np.where(
            is_usable, -ndtri(compute_exceedance_probability(forecast.quantiles, forecast.actual).clip(0.005, 0.995)), 0
        )
        products = normal_scores @ normal_scores.T
        pair_counts = is_usable.astype(np.float32) @ is_usable.T
        for lag in range(len(normal_scores)):
            self.products[lag] += np.trace(products, lag) / len(normal_scores)
            self.cell_days[lag] += np.trace(pair_counts, lag) / len(normal_scores)


def detect_anomalies(forecast: VolumeForecast, step: int) -> pd.DataFrame:
    """Detect runs of consecutive steps outside the forecast's 98% interval.

    About 2% of steps fall outside at random, so a run must last three hours or contain a step in the far tail.

    Args:
        forecast: Forecasts and observed counts of one day.
        step: Time step, in microseconds.

    Returns:
        A row per run, with `actual` and `predicted` summed over it, in descending order of absolute `difference`.
    """
    lowest, highest = forecast.quantiles[[0, -1]]
    side = (forecast.actual > highest).astype(np.int8) - (forecast.actual < lowest)
    cell, row = np.nonzero((side * ~forecast.is_new_cell).T)
    actual = forecast.actual[row, cell]
    upper_tail = compute_exceedance_probability(forecast.quantiles[:, row, cell], actual)
    steps = pd.DataFrame(
        {
            "cell": cell,
            "row": row,
            "side": side[row, cell],
            "actual": actual,
            "predicted": forecast.predicted[row, cell],
            "tail_probability": np.minimum(upper_tail, 1 - upper_tail),
        }
    )
    is_continuation = (steps["cell"].diff() == 0) & (steps["row"].diff() == 1) & (steps["side"].diff() == 0)
    runs = steps.groupby((~is_continuation).cumsum()).agg(
        cell=("cell", "first"),
        side=("side", "first"),
        first_row=("row", "first"),
        steps=("row", "size"),
        actual=("actual", "sum"),
        predicted=("predicted", "sum"),
        tail_probability=("tail_probability", "min"),
    )
    is_long = runs["steps"] * step >= _MIN_ANOMALY_HOURS * HOUR_US
    runs = runs[is_long | (runs["tail_probability"] < _SINGLE_STEP_FALSE_ALARM_RATE / 2 / len(forecast.times))]
    start = forecast.times[runs["first_row"]]
    anomalies = pd.DataFrame(
        {
            "cell": runs["cell"],
            "start": start,
            "end": start + runs["steps"] * step,
            "direction": np.where(runs["side"] > 0, "above", "below"),
            "actual": runs["actual"],
            "predicted": runs["predicted"],
            "difference": runs["actual"] - runs["predicted"],
        }
    )
    return anomalies.sort_values("difference", key=abs, ascending=False, ignore_index=True)

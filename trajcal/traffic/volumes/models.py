"""Volume forecasters. Each predicts the quantiles [level, slot, cell] of a day's counts from the preceding days."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from scipy.special import logit

from trajcal.base.errors import InputError
from trajcal.traffic.volumes.daily_counts import HISTORY_DAYS, DailyCounts
from trajcal.traffic.volumes.decomposition import SeasonalDecomposition, compute_weighted_sum
from trajcal.traffic.volumes.features import DayAheadFeatures
from trajcal.traffic.volumes.network import predict_log_quantiles
from trajcal.traffic.volumes.stats import HIGH_INDEX, LOW_INDEX, MEDIAN_INDEX, QUANTILE_LEVELS, fit_robust_regression

CHRONOS_MODEL_ID = "amazon/chronos-2"
_CHRONOS_BATCH_SIZE = 64
_MAX_CALIBRATION_CELLS = 200
_CALIBRATION_VALUES_PER_DAY = 2_500
_LOAD_GROUP_COUNT = 3
_RIDGE_PENALTY = 200.0
_PRIOR_EXCEEDANCES = 15  # weight of the uncalibrated quantile, in past errors beyond it
_CALIBRATION_SIGNALS = (
    "light smoothing",
    "smoothing",
    "common shapes",
    "mean residual on day type",
    "shape 1 days ago",
    "median shape of 3 days",
    "weekday shape",
    "level 1 days ago",
    "median level of a week",
    "median level",
    "weekday level",
    "last 12 hours",
)


class ChronosForecaster:
    """Forecasts each cell from its recent counts with Amazon's pretrained Chronos-2. Requires the `chronos` extra.

    Args:
        counts: Counts by day. If its calendar lists holidays, days off are passed as a covariate.
        model_directory: Local copy of the model. By default it is downloaded from Hugging Face.
    """

    def __init__(self, counts: DailyCounts, model_directory: Path | None = None) -> None:
        self.counts = counts
        self.pipeline = _load_chronos_pipeline(model_directory)

    def __call__(self, day: int) -> np.ndarray:
        counts = self.counts
        last_day = counts.select_history(day).days[-1]
        days = np.arange(max(last_day + 1 - HISTORY_DAYS, counts.days[0]), day + 1)
        context = np.concatenate([counts.get_day(past_day) for past_day in days[:-1]])
        inputs: list[Any] = list(np.ascontiguousarray(context.T))
        if counts.calendar.holidays:
            is_day_off = counts.calendar.is_day_off(days).repeat(counts.slot_count).astype(np.float32)
            covariates = {
                "past_covariates": {"day off": is_day_off[: len(context)]},
                "future_covariates": {"day off": is_day_off[len(context) :]},
            }
            inputs = [{"target": series} | covariates for series in inputs]
        per_cell, _ = self.pipeline.predict_quantiles(
            inputs, counts.slot_count, QUANTILE_LEVELS.tolist(), batch_size=_CHRONOS_BATCH_SIZE
        )
        quantiles = np.concatenate([forecast.numpy() for forecast in per_cell]).T
        return np.sort(quantiles.clip(min=0), axis=0)


def _load_chronos_pipeline(model_directory: Path | None) -> Any:
    try:
        from chronos import Chronos2Pipeline
    except ImportError:
        raise InputError('Chronos-2 needs an extra. Install it with: pip install "trajcal[chronos]"') from None
    try:
        return Chronos2Pipeline.from_pretrained(str(model_directory or CHRONOS_MODEL_ID), use_safetensors=True)
    except (OSError, ValueError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        if model_directory:
            raise InputError(f"--model-folder: {model_directory} does not contain Chronos-2: {reason}") from None
        raise InputError(
            f"{CHRONOS_MODEL_ID} could not be downloaded. Give a local copy with --model-folder. {reason}"
        ) from None


class VolumeForecaster(Protocol):
    """Maps a day, as days since 1970-01-01, to the quantiles [level, slot, cell] of its counts."""

    def __call__(self, day: int) -> np.ndarray: ...


def predict_seasonal_baseline(counts: DailyCounts, day: int) -> np.ndarray:
    """Predict the mean per slot over recent days of the same type, or of any type if there are none, shape [slot,
    cell].

    Args:
        counts: Counts by day.
        day: Day to forecast, as days since 1970-01-01.
    """
    history = counts.select_history(day)
    is_same_type = counts.calendar.is_day_off(history.days) == counts.calendar.is_day_off(np.array(day))
    weights = np.where(is_same_type, 1, 1e-9)
    with np.errstate(invalid="ignore"):
        return compute_weighted_sum(weights, np.nan_to_num(history.values)) / compute_weighted_sum(
            weights, history.is_observed
        )


def predict_last_week(counts: DailyCounts, day: int) -> np.ndarray:
    """Predict the counts of seven days earlier, or the seasonal baseline where those are missing, shape [slot, cell].

    Args:
        counts: Counts by day.
        day: Day to forecast, as days since 1970-01-01.
    """
    week_before = counts.get_day(day - 7)
    return np.where(np.isnan(week_before), predict_seasonal_baseline(counts, day), week_before)


@dataclass(frozen=True)
class UncalibratedForecast:
    """A quantile forecast before calibration, on the log scale of its decomposition."""

    decomposition: SeasonalDecomposition
    quantiles: np.ndarray  # [level, slot, cell]
    features: list[np.ndarray]  # regressors for correcting the median; each broadcasts to [slot, cell]

    @property
    def load_group(self) -> np.ndarray:
        """Tercile [slot, cell] of each slot's median within the cell's day, from 0 (lowest) to 2."""
        rank = self.quantiles[MEDIAN_INDEX].argsort(axis=0).argsort(axis=0)
        return rank * _LOAD_GROUP_COUNT // len(rank)


BaseVolumeModel = Callable[[DailyCounts, int], UncalibratedForecast]


def predict_with_network(counts: DailyCounts, day: int) -> UncalibratedForecast:
    """Predict one day's uncalibrated quantiles with the pretrained network.

    Args:
        counts: Counts by day.
        day: Day to forecast, as days since 1970-01-01.
    """
    decomposition = SeasonalDecomposition.from_counts(counts.select_history(day))
    inputs = DayAheadFeatures(decomposition, day)
    quantiles = predict_log_quantiles(inputs)
    baseline_difference = np.nan_to_num(
        decomposition.to_log(predict_seasonal_baseline(counts, day)) - quantiles[MEDIAN_INDEX]
    )
    features = [
        baseline_difference,
        inputs.base_forecast - quantiles[MEDIAN_INDEX],
        *(inputs.signals[name] for name in _CALIBRATION_SIGNALS),
    ]
    return UncalibratedForecast(decomposition, quantiles, features)


def make_baseline_model(baseline: Callable[[DailyCounts, int], np.ndarray]) -> BaseVolumeModel:
    """Wrap a point forecast in logistic quantiles scaled by each cell's noise.

    Args:
        baseline: Maps counts and a day to a forecast of shape [slot, cell].
    """

    def predict(counts: DailyCounts, day: int) -> UncalibratedForecast:
        decomposition = SeasonalDecomposition.from_counts(counts.select_history(day))
        center = decomposition.to_log(baseline(counts, day))
        center = np.where(np.isnan(center), decomposition.get_profile(day) + decomposition.estimate_level(), center)
        return UncalibratedForecast(
            decomposition, center + logit(QUANTILE_LEVELS).astype(np.float32)[:, None, None] * decomposition.noise, []
        )

    return predict


@dataclass(frozen=True)
class _CalibrationSample:
    """Regressors and errors for a sample of one day's forecasts."""

    features: np.ndarray  # [value, feature], in units of the 80% interval's width
    raw_errors: np.ndarray  # [value]: errors of the uncalibrated median, in the same units
    # [level, value]: errors of the corrected median, divided by each quantile's distance from it.
    scaled_errors: np.ndarray
    load_group: np.ndarray  # [value]


class CalibratedForecaster:
    """Calibrates a base model on its errors in this region over the last `HISTORY_DAYS` days.

    A robust regression corrects the median. Each quantile's distance from the median is then scaled to its nominal
    coverage
    of past counts, separately for each load group. Call it with days in chronological order.

    Args:
        base_model: Source of uncalibrated forecasts.
        counts: Counts by day.
    """

    def __init__(self, base_model: BaseVolumeModel, counts: DailyCounts) -> None:
        self.base_model = base_model
        self.counts = counts
        self.rng = np.random.default_rng(0)
        is_large = counts.cell_count > _MAX_CALIBRATION_CELLS
        self.calibration_counts = (
            counts.select_cells(self.rng.permutation(counts.cell_count)[:_MAX_CALIBRATION_CELLS])
            if is_large
            else counts
        )
        self.samples: deque[_CalibrationSample] = deque(maxlen=HISTORY_DAYS)
        self.last_calibrated_day = counts.days[0]
        self.weights = np.zeros(0)
        self.scale_factors = np.ones((len(QUANTILE_LEVELS), _LOAD_GROUP_COUNT), np.float32)
        self.cached_forecasts: dict[int, UncalibratedForecast] = {}

    def __call__(self, day: int) -> np.ndarray:
        for past_day in self.counts.select_history(day).days:
            if past_day > self.last_calibrated_day:
                self._add_calibration_day(past_day)
        raw_forecast = self.base_model(self.counts, day)
        if self.calibration_counts is self.counts:
            self.cached_forecasts = {day: raw_forecast}
        center = self._correct_median(raw_forecast)
        distances = (raw_forecast.quantiles - raw_forecast.quantiles[MEDIAN_INDEX]) * self.scale_factors[
            :, raw_forecast.load_group
        ]
        return np.sort(raw_forecast.decomposition.to_counts(center + distances), axis=0)

    def _correct_median(self, raw_forecast: UncalibratedForecast) -> np.ndarray:
        corrections = (
            float(weight) * feature for weight, feature in zip(self.weights, raw_forecast.features, strict=False)
        )
        return sum(corrections, raw_forecast.quantiles[MEDIAN_INDEX])

    def _add_calibration_day(self, day: int) -> None:
        self.last_calibrated_day = day
        raw_forecast = self.cached_forecasts.get(day) or self.base_model(self.calibration_counts, day)
        actual = raw_forecast.decomposition.to_log(self.calibration_counts.get_day(day))
        is_usable = ~np.isnan(actual) & raw_forecast.decomposition.counts.has_traffic
        is_usable &= self.rng.random(actual.shape) < _CALIBRATION_VALUES_PER_DAY / actual.size
        if not is_usable.any():
            return

        quantiles = raw_forecast.quantiles[:, is_usable]
        width = quantiles[HIGH_INDEX] - quantiles[LOW_INDEX]
        features = [np.broadcast_to(feature, actual.shape)[is_usable] / width for feature in raw_forecast.features]
        distances = quantiles - quantiles[MEDIAN_INDEX]
        distances[MEDIAN_INDEX] = np.inf
        sample = _CalibrationSample(
            features=np.reshape(features, (len(features), len(width))).T,
            raw_errors=(actual[is_usable] - quantiles[MEDIAN_INDEX]) / width,
            scaled_errors=(actual - self._correct_median(raw_forecast))[is_usable] / distances,
            load_group=raw_forecast.load_group[is_usable],
        )
        self.samples.append(sample)
        self._fit_calibration()

    def _fit_calibration(self) -> None:
        features = np.concatenate([sample.features for sample in self.samples])
        errors = np.concatenate([sample.raw_errors for sample in self.samples])
        self.weights = fit_robust_regression(features, errors, delta=0.2, ridge=_RIDGE_PENALTY)

        scaled_errors = np.concatenate([sample.scaled_errors for sample in self.samples], axis=1)
        load_group = np.concatenate([sample.load_group for sample in self.samples])
        for group in np.unique(load_group):
            self.scale_factors[:, group] = _estimate_scale_factors(scaled_errors[:, load_group == group])


def _estimate_scale_factors(scaled_errors: np.ndarray) -> np.ndarray:
    """Return the factor per quantile level that gives nominal coverage of past errors, shrunk towards 1."""
    tail_probabilities = np.minimum(QUANTILE_LEVELS, 1 - QUANTILE_LEVELS)
    empirical_factors = [
        np.quantile(level_errors, 1 - tail_probability)
        for level_errors, tail_probability in zip(scaled_errors, tail_probabilities, strict=True)
    ]
    expected_exceedances = tail_probabilities * scaled_errors.shape[1]
    return (expected_exceedances * np.clip(empirical_factors, 0.3, 5) + _PRIOR_EXCEEDANCES) / (
        expected_exceedances + _PRIOR_EXCEEDANCES
    )

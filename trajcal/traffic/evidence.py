"""The predicates of traffic rules, their constants, and their values `horizon` steps before each forecast."""

from functools import cached_property

import numpy as np

from trajcal.base.clock import DAY_US, HOUR_US
from trajcal.base.days import to_weekday
from trajcal.traffic.classes import TrafficDataset, discretize_values
from trajcal.traffic.intraday import IntradayForecaster, compute_moving_average

# Lower bin edges, which are also the names of the constants. Levels and bands are deviations from the baseline.
LEVEL_EDGES_PCT = (-100, -50, -30, -20, -10, 0, 5, 10, 15, 20, 25, 30, 35, 40, 50, 60, 75, 90, 100, 125, 150, 200)
BAND_EDGES_PCT = (-100, -15, 0, 15, 30, 50, 100)
BASELINE_EDGES = (0, 0.5, 0.8, 1, 1.15, 1.35, 1.6, 2, 2.4, 3, 4, 6, 10, 30, 100, 1000)  # counts per step
PROBABILITY_EDGES_PCT = (
    0, 0.1, 0.3, 0.6, 1, 2, 3, 5, 7, 10, 13, 16, 20, 24, 28, 32, 36, 40, 45, 50, 60, 70, 80, 90, 97
)  # fmt: skip
CONSTANTS = {
    "level": tuple(map(str, LEVEL_EDGES_PCT)),
    "band": tuple(map(str, BAND_EDGES_PCT)),
    "size": tuple(map(str, BASELINE_EDGES)),
    "chance": tuple(map(str, PROBABILITY_EDGES_PCT)),
    "trend": ("Falling", "Steady", "Rising"),
    "noise": ("Calm", "Lively", "Jumpy", "Wild"),
    "day": ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"),
    "part": ("Night", "Morning", "Afternoon", "Evening"),
}
ORDERED_TYPES = ("class", "level", "band", "noise", "chance")
OBSERVED_PREDICATES = {  # not available for the time being forecast
    "Chance": ("cell", "time", "class", "chance"),
    "Outlook": ("cell", "time", "level"),
    "Level": ("cell", "time", "level"),
    "Band": ("cell", "time", "band"),
    "Around": ("cell", "time", "band"),
    "Trend": ("cell", "time", "trend"),
    "Noise": ("cell", "time", "noise"),
}
PREDICATES: dict[str, tuple[str, ...]] = {
    "Class": ("cell", "time", "class"),
    "Next": ("time", "time"),
    "Neighbors": ("cell", "cell"),
    "Link": ("cell", "cell", "link"),
    **OBSERVED_PREDICATES,
    "Usual": ("cell", "time", "size"),
    "Day": ("time", "day"),
    "Part": ("time", "part"),
}
_TREND_EDGES = (-0.15, 0.15)
_NOISE_EDGES = (0.08, 0.16, 0.32)
_NOT_COMPUTED = -2


class TrafficEvidence:
    """Features [row, cell] for any rows of the time grid. No feature depends on the test values of a later row.

    Args:
        traffic: Counts, classes and cell adjacency.
        horizon: Forecast horizon, in time steps.
    """

    def __init__(self, traffic: TrafficDataset, horizon: int) -> None:
        self.traffic = traffic
        self.horizon = horizon
        baseline = traffic.compute_baseline(leave_one_out=True)
        deviation = traffic.compute_relative_deviation(baseline)
        self.classes = discretize_values(deviation, traffic.edges)
        self.baseline = baseline.astype(np.float32)
        self.relative_deviation = deviation.clip(max=10).astype(np.float32)
        # Cache of the codes that need the volume forecast. Pages fill it from storage, and so skip that forecast.
        self.forecast_codes = {
            "Outlook": np.full(baseline.shape, _NOT_COMPUTED, np.int8),
            "Chance": np.full((*baseline.shape, traffic.class_count), _NOT_COMPUTED, np.int8),
        }

    @cached_property
    def intraday_forecaster(self) -> IntradayForecaster:
        return IntradayForecaster(self.traffic, self.baseline, self.horizon)

    @cached_property
    def noise(self) -> np.ndarray:
        """Moving average [row, cell] of the absolute step-to-step change in the relative deviation."""
        change = np.abs(np.diff(self.relative_deviation, axis=0, prepend=np.float32(np.nan))).clip(max=2)
        return np.nan_to_num(compute_moving_average(change, 0.05))

    def compute_trend(self, rows: np.ndarray) -> np.ndarray:
        """Compute the change in the relative deviation over the last two steps, shape [row, cell].

        Args:
            rows: Row indices.
        """
        return self.relative_deviation[rows] - self.relative_deviation[np.maximum(rows - 2, 0)]

    def predict_relative_deviation(self, rows: np.ndarray) -> np.ndarray:
        """Predict the relative deviation `horizon` steps ahead from the median volume forecast, shape [row, cell].

        Args:
            rows: Row indices of the forecast origins.
        """
        baseline = self.baseline[rows + self.horizon]
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.where(
                baseline == 0, 0, (self.intraday_forecaster.predict_median(rows) / baseline - 1).clip(-1, 10)
            )

    def compute_codes(self, predicate: str, rows: np.ndarray) -> np.ndarray:
        """Compute the index of the constant that a predicate's last argument takes.

        Args:
            predicate: A key of `PREDICATES` that has one time argument.
            rows: Row indices.

        Returns:
            Indices, negative where missing. The shape is [row, cell], or [row] for `Day` and `Part`, or [row, cell,
            class]
            for `Chance`.
        """
        match predicate:
            case "Day":
                return to_weekday(self.traffic.day[rows])
            case "Part":
                return self.traffic.local_times[rows] % DAY_US // (6 * HOUR_US)
            case "Class":
                return self.classes[rows]
            case "Usual":
                return discretize_values(self.baseline[rows], BASELINE_EDGES[1:])
            case "Trend":
                return discretize_values(self.compute_trend(rows), _TREND_EDGES)
            case "Noise":
                return discretize_values(self.noise[rows], _NOISE_EDGES)
            case "Level":
                return _discretize_percent(self.relative_deviation[rows], LEVEL_EDGES_PCT)
            case "Band":
                return _discretize_percent(self.relative_deviation[rows], BAND_EDGES_PCT)
            case "Around":
                return _discretize_percent(
                    self.traffic.compute_neighbor_mean(self.relative_deviation[rows]), BAND_EDGES_PCT
                )
            case _:
                return self._get_forecast_codes(predicate, rows)

    def _get_forecast_codes(self, predicate: str, rows: np.ndarray) -> np.ndarray:
        codes = self.forecast_codes[predicate]
        uncached_rows = rows[(codes[rows] == _NOT_COMPUTED).reshape(len(rows), -1).any(axis=1)]
        if len(uncached_rows) and predicate == "Outlook":
            codes[uncached_rows] = _discretize_percent(self.predict_relative_deviation(uncached_rows), LEVEL_EDGES_PCT)
        elif len(uncached_rows):
            codes[uncached_rows] = _discretize_percent(
                self.intraday_forecaster.predict_class_probabilities(uncached_rows), PROBABILITY_EDGES_PCT
            )
        return codes[rows]


def _discretize_percent(fractions: np.ndarray, lower_edges: tuple[float, ...]) -> np.ndarray:
    return discretize_values(fractions, np.array(lower_edges[1:]) / 100)

"""Cost-sensitive decision rule that maps class probabilities to a predicted class.

The argmax of the probabilities is nearly always the majority class, which gives high accuracy and low macro-F1. This
rule maximises expected accuracy + `f1_weight` × macro-F1 instead.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from trajcal.traffic.metrics import compute_accuracy_and_f1, compute_confusion_matrix

_CANDIDATE_F1_WEIGHTS = (0.0, 0.1, 0.2, 0.3, 0.45, 0.65, 1.0, 1.5, 2.2, 3.3, 5.0)
_UTILITY_SCALE_POINTS = 2.0  # the utility of a gain over the random walk saturates on this scale
_MAX_FIT_VALUES = 20_000
_REFITS_PER_DAY = 4
_FIT_ITERATIONS = 10


@dataclass(frozen=True)
class DecisionRule:
    """Predicts the class with the greatest `gain` × probability − `cost`. Both arrays have shape [class]."""

    f1_weight: float
    gain: np.ndarray
    cost: np.ndarray

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        return (probabilities * self.gain - self.cost).argmax(axis=-1).astype(np.int8)

    def __str__(self) -> str:
        return f"the class with the best expected accuracy + {self.f1_weight:g} × macro-F1"

    def predict_adaptively(
        self, probabilities: np.ndarray, prior_probabilities: np.ndarray, rows_per_day: int
    ) -> np.ndarray:
        """Predict consecutive rows, refitting the rule four times a day to the preceding day's probabilities.

        The optimal gains and costs depend on the class frequencies, which vary over time.

        Args:
            probabilities: Shape [row, cell, class], in time order.
            prior_probabilities: Shape [row, cell, class]. A subsample is added to every fit as regularisation.
            rows_per_day: Number of time steps in a day.

        Returns:
            Class indices, shape [row, cell].
        """
        prior_sample = prior_probabilities[:: len(prior_probabilities) // (rows_per_day // 5 + 1) + 1]
        rows_per_fit = max(rows_per_day // _REFITS_PER_DAY, 1)
        predictions = []
        for start in range(0, len(probabilities), rows_per_fit):
            last_day = probabilities[max(start - rows_per_day, 0) : start + 1]
            rule = self.from_probabilities(np.concatenate([prior_sample, last_day]), self.f1_weight)
            predictions.append(rule(probabilities[start : start + rows_per_fit]))
        return np.concatenate(predictions)

    @classmethod
    def from_probabilities(cls, probabilities: np.ndarray, f1_weight: float) -> Self:
        """Fit gains and costs by fixed-point iteration between the rule and its expected per-class F1.

        Args:
            probabilities: Shape [..., class].
            f1_weight: Weight of macro-F1 relative to accuracy.
        """
        class_count = probabilities.shape[-1]
        probabilities = probabilities.reshape(-1, class_count)
        probabilities = probabilities[:: len(probabilities) // _MAX_FIT_VALUES + 1]
        true_rates = probabilities.mean(axis=0) + 1e-6
        predicted_rates = true_rates
        f1 = np.full(class_count, 0.3)
        for _ in range(_FIT_ITERATIONS):
            f1_sensitivity = f1_weight / (class_count * (true_rates + predicted_rates))
            rule = cls(
                f1_weight,
                gain=(1 + 2 * f1_sensitivity).astype(np.float32),
                cost=(f1_sensitivity * f1).astype(np.float32),
            )
            predicted = rule(probabilities)
            new_rates = np.bincount(predicted, minlength=class_count) / len(predicted)
            true_positive_rates = np.bincount(
                predicted, probabilities[np.arange(len(predicted)), predicted], class_count
            ) / len(predicted)
            predicted_rates = (predicted_rates + new_rates) / 2
            f1 = (f1 + 2 * true_positive_rates / (true_rates + new_rates)) / 2
        return rule

    @classmethod
    def from_validation(cls, probabilities: np.ndarray, actual: np.ndarray, walk_predictions: np.ndarray) -> Self:
        """Select the `f1_weight` that most improves on the random walk in accuracy and macro-F1, under a concave
        utility.

        Scores are smoothed over adjacent candidates, because rare classes make a single score noisy.

        Args:
            probabilities: Held-out probabilities, shape [row, cell, class].
            actual: True classes, shape [row, cell]; negative where missing.
            walk_predictions: Classes predicted by the random walk, shape [row, cell].
        """
        class_count = probabilities.shape[-1]
        rules = [cls.from_probabilities(probabilities, f1_weight) for f1_weight in _CANDIDATE_F1_WEIGHTS]
        scores = np.array(
            [
                compute_accuracy_and_f1(compute_confusion_matrix(actual, rule(probabilities), class_count))
                for rule in rules
            ]
        )
        gains = scores - compute_accuracy_and_f1(compute_confusion_matrix(actual, walk_predictions, class_count))
        padded = np.pad(gains, [(1, 1), (0, 0)], mode="edge")
        smoothed = (padded[:-2] + 2 * padded[1:-1] + padded[2:]) / 4
        utility = -np.expm1(-smoothed / _UTILITY_SCALE_POINTS).sum(axis=1)
        return rules[utility.argmax()]

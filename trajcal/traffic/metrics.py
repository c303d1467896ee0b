"""Accuracy and macro-F1, and 95% confidence intervals by a paired block bootstrap."""

from collections.abc import Mapping

import numpy as np
from scipy.special import stdtrit

_MIN_BOOTSTRAP_BLOCKS = 8
_BOOTSTRAP_RESAMPLES = 1_000
CLASS_METRICS = ("accuracy", "macro_f1")


def assign_bootstrap_blocks(day: np.ndarray, cell_count: int) -> np.ndarray:
    """Assign each test value to a bootstrap block.

    A block is one day. A test of fewer than eight days is split into eight equal time spans instead, and a test of
    fewer than eight rows also into groups of cells.

    Args:
        day: Local day of each test row.
        cell_count: Number of cells.

    Returns:
        Block indices, shape [row, cell].
    """
    days, block = np.unique(day, return_inverse=True)
    if len(days) < _MIN_BOOTSTRAP_BLOCKS:
        block = np.arange(len(day)) * min(_MIN_BOOTSTRAP_BLOCKS, len(day)) // len(day)
    cell_group_count = min(-(-_MIN_BOOTSTRAP_BLOCKS // (int(block.max()) + 1)), cell_count)
    return block[:, None] * cell_group_count + np.arange(cell_count) * cell_group_count // cell_count


def compute_bootstrap_sums(block_sums: np.ndarray) -> np.ndarray:
    """Sum over bootstrap resamples of the blocks. The seed is fixed, so that comparisons between models are paired.

    Args:
        block_sums: Additive statistics, shape [block, ...].

    Returns:
        Shape [1 + resample, ...]: the sum over the original blocks, then the sum over each resample.
    """
    block_count = len(block_sums)
    multiplicities = np.random.default_rng(0).multinomial(
        block_count, np.full(block_count, 1 / block_count), _BOOTSTRAP_RESAMPLES
    )
    return np.tensordot(np.vstack([np.ones(block_count), multiplicities]), block_sums, axes=1)


def compute_confidence_interval(
    name: str, scores: np.ndarray, block_count: int, limits: tuple[float, float] = (-np.inf, np.inf)
) -> dict[str, float]:
    """Compute a 95% interval from the bootstrap standard error.

    The interval uses Student's t, because a bootstrap of few blocks underestimates the width.

    Args:
        name: Key of the score in the result.
        scores: The score for each sum of `compute_bootstrap_sums`, shape [1 + resample].
        block_count: Number of bootstrap blocks.
        limits: The range of possible scores, to which the interval is clipped.

    Returns:
        The keys `name`, `{name}_low` and `{name}_high`, rounded to two decimals.
    """
    estimate = scores[0]
    degrees_of_freedom = max(block_count - 1, 1)
    margin = stdtrit(degrees_of_freedom, 0.975) * scores[1:].std() * np.sqrt(block_count / degrees_of_freedom)
    bounds = {name: estimate, f"{name}_low": estimate - margin, f"{name}_high": estimate + margin}
    return {key: round(float(np.clip(value, *limits)), 2) for key, value in bounds.items()}


def compute_confusion_matrix(actual: np.ndarray, predicted: np.ndarray, class_count: int) -> np.ndarray:
    """Count the predictions by [true class, predicted class].

    Args:
        actual: True classes. Negative values are missing and are not counted.
        predicted: Predicted classes, in the shape of `actual`.
        class_count: Number of classes.
    """
    return _compute_block_confusion(actual, predicted, class_count, np.zeros(actual.shape, int))[0]


def _compute_block_confusion(
    actual: np.ndarray, predicted: np.ndarray, class_count: int, block: np.ndarray
) -> np.ndarray:
    flat_index = (block * class_count + actual) * class_count + predicted
    counts = np.bincount(flat_index[actual >= 0], minlength=(block.max(initial=0) + 1) * class_count**2)
    return counts.reshape(-1, class_count, class_count)


def compute_accuracy_and_f1(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute accuracy and macro-F1, in percent. A class that is neither observed nor predicted has an F1 of 0.

    Args:
        matrix: Confusion matrices, shape [..., true class, predicted class].
    """
    true_positives = np.diagonal(matrix, axis1=-2, axis2=-1)
    accuracy = true_positives.sum(axis=-1) / np.maximum(matrix.sum(axis=(-2, -1)), 1)
    f1 = 2 * true_positives / np.maximum(matrix.sum(axis=-1) + matrix.sum(axis=-2), 1)
    return 100 * accuracy, 100 * f1.mean(axis=-1)


def compute_alert_scores(outcomes: Mapping[str, int]) -> dict[str, float]:
    """Compute `precision`, `recall` and `f1` in percent; NaN where a denominator is zero.

    Args:
        outcomes: The numbers of `hits`, `misses` and `false_alarms`.
    """
    hits, misses, false_alarms = (outcomes[name] for name in ("hits", "misses", "false_alarms"))
    totals = {"precision": hits + false_alarms, "recall": hits + misses, "f1": hits + (misses + false_alarms) / 2}
    return {name: 100 * hits / total if total else np.nan for name, total in totals.items()}


class ClassScorer:
    """Scores class predictions, with 95% confidence intervals.

    Args:
        actual: True classes, shape [row, cell]; negative where missing.
        class_count: Number of classes.
        day: Local day of each row.
    """

    def __init__(self, actual: np.ndarray, class_count: int, day: np.ndarray) -> None:
        self.is_scored = (actual >= 0).any(axis=1)
        self.actual = actual[self.is_scored]
        self.class_count = class_count
        self.block = assign_bootstrap_blocks(day[self.is_scored], actual.shape[1])

    def score_predictions(self, predicted: np.ndarray) -> dict[str, float]:
        """Compute `accuracy` and `macro_f1` in percent, each with its `_low` and `_high` bound.

        Args:
            predicted: Predicted classes, shape [row, cell].
        """
        return self._summarize_resamples(self._bootstrap_metrics(predicted), (0, 100))

    def score_difference(self, predicted: np.ndarray, baseline: np.ndarray) -> dict[str, float]:
        """Compute the paired difference `predicted` − `baseline` in each metric, in percentage points, with its bounds.

        Args:
            predicted: The model's classes, shape [row, cell].
            baseline: The baseline's classes, shape [row, cell].
        """
        return self._summarize_resamples(
            self._bootstrap_metrics(predicted) - self._bootstrap_metrics(baseline), (-100, 100)
        )

    def _bootstrap_metrics(self, predicted: np.ndarray) -> np.ndarray:
        matrices = _compute_block_confusion(self.actual, predicted[self.is_scored], self.class_count, self.block)
        return np.array(compute_accuracy_and_f1(compute_bootstrap_sums(matrices)))

    def _summarize_resamples(self, resamples: np.ndarray, limits: tuple[float, float]) -> dict[str, float]:
        summary: dict[str, float] = {}
        for metric, scores in zip(CLASS_METRICS, resamples, strict=True):
            summary |= compute_confidence_interval(metric, scores, self.block.max() + 1, limits)
        return summary

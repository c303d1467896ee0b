"""Quantile representation of a predictive distribution, and robust linear regression."""

import numpy as np
from scipy.special import expit, logit

QUANTILE_LEVELS = np.array([0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99])
LOW_INDEX = 2
MEDIAN_INDEX = 4
HIGH_INDEX = 6


def compute_exceedance_probability(quantiles: np.ndarray, threshold: np.ndarray) -> np.ndarray:
    """Compute P(count > threshold), interpolating the log-odds linearly between quantiles and extrapolating outside.

    Args:
        quantiles: Values at `QUANTILE_LEVELS`, shape [level, ...].
        threshold: Counts that broadcast to `quantiles.shape[1:]`.
    """
    segment = (quantiles[1:-1] <= threshold).sum(axis=0)
    lower = np.take_along_axis(quantiles, segment[None], axis=0)[0]
    upper = np.take_along_axis(quantiles, segment[None] + 1, axis=0)[0]
    with np.errstate(invalid="ignore", divide="ignore"):
        fraction = np.where((upper == lower) & (threshold == lower), np.inf, (threshold - lower) / (upper - lower))
    log_odds = logit(QUANTILE_LEVELS)
    return expit(-(log_odds[segment] + fraction * np.diff(log_odds)[segment])).astype(np.float32)


def fit_robust_regression(
    features: np.ndarray, targets: np.ndarray, delta: float, ridge: np.ndarray | float = 1.0, iterations: int = 4
) -> np.ndarray:
    """Fit a linear model with a pseudo-Huber loss by iteratively reweighted least squares.

    The objective is Σ delta × √(error² + delta²) + Σ ridge × coefficient² / 2.

    Args:
        features: Shape [sample, feature].
        targets: Shape [sample].
        delta: Error size at which the loss changes from quadratic to linear.
        ridge: L2 penalty, a scalar or shape [feature].
        iterations: Number of reweighting iterations.

    Returns:
        Coefficients, shape [feature].
    """
    features = features.astype(float)
    penalty = np.diag(np.broadcast_to(ridge, features.shape[1]))
    sample_weights = np.ones(len(targets))
    for _ in range(iterations):
        weighted = features.T * sample_weights
        coefficients = np.linalg.solve(weighted @ features + penalty, weighted @ targets)
        sample_weights = 1 / np.hypot(1, (targets - features @ coefficients) / delta)
    return coefficients

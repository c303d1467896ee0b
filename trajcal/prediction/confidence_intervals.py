"""95% confidence intervals that cover the variance over users and over training seeds.

One user's targets are not independent, so the user is the sampling unit. The two standard errors are each scaled by
their own Student's t and added in quadrature (Banerjee 1961), which keeps the coverage even with two seeds.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


class IntervalEstimate(NamedTuple):
    """A point estimate with its 95% confidence interval."""

    value: float
    low: float
    high: float


def estimate_ratio(sums: np.ndarray, counts: np.ndarray) -> IntervalEstimate:
    """Estimate a per-target mean, averaged over seeds.

    Args:
        sums: Sum of the metric [seed, user].
        counts: Number of targets [user].
    """
    return _estimate_interval(sums.mean(axis=0), counts, [sums])


def estimate_difference(
    first: np.ndarray, second: np.ndarray, counts: np.ndarray, *, same_seeds: bool
) -> IntervalEstimate:
    """Estimate the per-target mean of `first` minus that of `second`, paired by user.

    Args:
        first: Sum of the metric [seed, user] for one method.
        second: The same for the other method.
        counts: Number of targets [user], which the methods share.
        same_seeds: Whether the methods have the same seeds, so that they are also paired by seed.
    """
    mean_difference = first.mean(axis=0) - second.mean(axis=0)
    return _estimate_interval(mean_difference, counts, [first - second] if same_seeds else [first, second])


def compute_user_margin(sums: np.ndarray, counts: np.ndarray) -> float:
    """Compute the half-width of the 95% interval of `sums.sum() / counts.sum()`; infinite with under two users.

    Args:
        sums: Sum of the metric [user].
        counts: Number, or total weight, of targets [user].
    """
    user_count = int(np.count_nonzero(counts))
    if user_count < 2:
        return np.inf
    residuals = sums - counts * sums.sum() / counts.sum()
    return (
        _compute_t_quantile(user_count)
        * np.sqrt(user_count / (user_count - 1) * np.square(residuals).sum())
        / counts.sum()
    )


def _estimate_interval(sums: np.ndarray, counts: np.ndarray, by_seed: list[np.ndarray]) -> IntervalEstimate:
    if not counts.any():
        return IntervalEstimate(np.nan, np.nan, np.nan)
    margins = [compute_user_margin(sums, counts)]
    for seed_sums in by_seed:
        if len(seed_sums) > 1:
            seed_means = seed_sums.sum(axis=1) / counts.sum()
            margins.append(_compute_t_quantile(len(seed_means)) * seed_means.std(ddof=1) / np.sqrt(len(seed_means)))
    value = float(sums.sum() / counts.sum())
    margin = float(np.linalg.norm(margins))
    return IntervalEstimate(value, value - margin, value + margin)


def _compute_t_quantile(sample_size: int) -> float:
    return float(stdtrit(sample_size - 1, 0.975))

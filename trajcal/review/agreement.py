"""Inter-rater agreement."""

from typing import TypedDict

import numpy as np

_BOOTSTRAP_SAMPLE_COUNT = 2_000


class KappaEstimate(TypedDict):
    kappa: float | None  # None if undefined, as are the bounds
    low: float | None  # this and the next bound the 95% interval
    high: float | None
    items: int  # items with two or more ratings


def compute_fleiss_kappa(counts: np.ndarray) -> np.ndarray:
    """Compute Fleiss' kappa; NaN where it is undefined.

    Args:
        counts: Ratings [..., item, category]. Items may have different numbers of ratings; those with fewer than two
            are ignored.
    """
    rating_counts = counts.sum(axis=-1, keepdims=True)
    is_used = rating_counts >= 2
    with np.errstate(invalid="ignore", divide="ignore"):
        item_count = is_used.sum(axis=(-2, -1))
        agreeing_pairs = counts * (counts - 1) / (rating_counts * (rating_counts - 1))
        observed = np.where(is_used, agreeing_pairs, 0).sum(axis=(-2, -1)) / item_count
        category_shares = np.where(is_used, counts / rating_counts, 0).sum(axis=-2) / item_count[..., None]
        expected = (category_shares**2).sum(axis=-1)
        return (observed - expected) / (1 - expected)


def bootstrap_kappa(counts: np.ndarray) -> KappaEstimate:
    """Compute Fleiss' kappa with a 95% bootstrap interval over items.

    Args:
        counts: Ratings [item, category].
    """
    counts = counts[counts.sum(axis=1) >= 2]
    kappa = compute_fleiss_kappa(counts)
    if np.isnan(kappa):
        return {"kappa": None, "low": None, "high": None, "items": len(counts)}
    resampled_items = np.random.default_rng(0).integers(len(counts), size=(_BOOTSTRAP_SAMPLE_COUNT, len(counts)))
    low, high = np.nanquantile(compute_fleiss_kappa(counts[resampled_items]), [0.025, 0.975])
    return {"kappa": round(float(kappa), 4), "low": round(low, 4), "high": round(high, 4), "items": len(counts)}

"""The scan statistic shared by the detectors: spans in which counts fall short of those of reference days."""

import numpy as np
from scipy.special import xlogy

from trajcal.base.days import to_weekday

_REFERENCE_DAY_COUNTS = (10, 4)  # nearest weekdays, nearest weekend days
_SILENCE_RATIO = 0.02
_LOWER_TERCILE_CHI_SQUARED = 0.186  # with one degree of freedom


def mark_weekend(days: np.ndarray) -> np.ndarray:
    """Return a mask of the Saturdays and Sundays.

    Args:
        days: Day numbers, shape (n,).
    """
    return to_weekday(days) >= 5


def select_reference_days(days: np.ndarray) -> np.ndarray:
    """Select the days with which each day is compared: the nearest other weekdays, and the nearest other weekend days.

    Args:
        days: Sorted numbers of the days that have records, shape (n,).

    Returns:
        A mask of shape (2, n, n), indexed by day type (1 for the weekend), day and reference day.
    """
    is_reference = np.zeros((2, len(days), len(days)), bool)
    for day_type, max_count in enumerate(_REFERENCE_DAY_COUNTS):
        candidates = np.flatnonzero(mark_weekend(days) == day_type)
        distance = np.abs(days[:, None] - days[candidates]).astype(float)
        distance[distance == 0] = np.inf
        nearest = candidates[np.argsort(distance, axis=1, kind="stable")[:, :max_count]]
        np.put_along_axis(is_reference[day_type], nearest, True, axis=1)
    return is_reference & ~np.eye(len(days), dtype=bool)


def compute_valid_median(values: np.ndarray) -> np.ndarray:
    """Return the median over the first axis without NaNs, or NaN, with no warning, where there is no other value.

    Args:
        values: Array of shape (n, ...), where n may be 0.
    """
    if not len(values):
        return np.full(values.shape[1:], np.nan)
    valid_count = (~np.isnan(values)).sum(axis=0)
    middle = np.stack([(valid_count - 1) // 2, valid_count // 2]).clip(0)
    return np.take_along_axis(np.sort(values, axis=0), middle, axis=0).mean(axis=0)


def score_deficit(observed: np.ndarray, expected: np.ndarray, ratio: float) -> np.ndarray:
    """Return the Poisson log-likelihood ratio of the rate `ratio * expected` against the rate `expected`.

    Args:
        observed: Counts.
        expected: Their expectations without an incident, of the same shape.
        ratio: Share of the counts that an incident leaves, above 0 and below 1.
    """
    return observed * float(np.log(ratio)) + (1 - ratio) * expected


def score_silence(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Score next to no counts against `expected`. A clearly active step scores so low that no segment includes it.

    Args:
        observed: Counts.
        expected: Their expectations without an incident, of the same shape.
    """
    return np.where(observed > 0.25 * expected + 2, -1e8, score_deficit(observed, expected, _SILENCE_RATIO))


def compute_deficit_evidence(observed: float, expected: float) -> float:
    """Return `score_deficit` at the ratio that maximises it, or 0 if there is no deficit.

    Args:
        observed: A count.
        expected: Its expectation without an incident.
    """
    return float(xlogy(observed, observed / expected) + expected - observed) if observed < expected else 0.0


def estimate_dispersion(observed: np.ndarray, expected: np.ndarray) -> float:
    """Estimate the ratio of the variance to the mean from the small residuals, which incidents hardly affect.

    Args:
        observed: Counts.
        expected: Their expectations, of the same shape. Those under 3 are ignored.

    Returns:
        At least 1. The upper limit applies to short studies, in which an incident can affect most of the residuals.
    """
    is_used = expected >= 3
    if not is_used.any():
        return 1.0
    residuals = 4 * (np.sqrt(observed[is_used]) - np.sqrt(expected[is_used])) ** 2
    return float(
        np.clip(np.quantile(residuals, 1 / 3) / _LOWER_TERCILE_CHI_SQUARED, 1, 10 + 0.01 * np.median(expected[is_used]))
    )


def compute_max_segment_scores(scores: np.ndarray) -> np.ndarray:
    """Return the highest sum of consecutive scores that ends at each index, or 0 if all are negative (a CUSUM).

    Args:
        scores: Array of shape (time, ...).
    """
    cumulative = np.cumsum(scores, axis=0, dtype=np.float64)
    return cumulative - np.minimum.accumulate(np.minimum(cumulative, 0), axis=0)


def find_runs(mask: np.ndarray) -> list[list[int]]:
    """Return the start and the exclusive stop of each run of true values.

    Args:
        mask: Boolean array of shape (n,).
    """
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()


def find_segments(scores: np.ndarray, min_score: float) -> list[tuple[int, int]]:
    """Find the disjoint segments of maximal sum, each without zeros at its ends.

    Args:
        scores: Array of shape (time,).
        min_score: Positive lower limit of a segment's sum.

    Returns:
        The start and the exclusive stop of each segment, sorted.
    """
    segments = []
    pending = [(0, len(scores))]
    while pending:
        first, last = pending.pop()
        sums = compute_max_segment_scores(scores[first:last])
        if sums.max(initial=0) < min_score:
            continue
        length = int(sums.argmax()) + 1
        start = first + int(np.flatnonzero(np.append(0, sums[:length]) <= 0)[-1])
        segments.append((start, first + length))
        pending += [(first, start), (first + length, last)]
    return sorted(segments)

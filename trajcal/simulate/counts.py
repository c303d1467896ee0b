"""Synthetic traffic counts per cell, with crowd events that spread to neighbouring cells."""

import numpy as np
from scipy.signal import lfilter
from scipy.spatial import KDTree

STEPS_PER_DAY = 96


def simulate_counts(
    centers: np.ndarray, day_count: int, rng: np.random.Generator, peak_rate: float = 400.0
) -> np.ndarray:
    """Simulate Poisson counts per quarter hour, starting at midnight on a Monday.

    Args:
        centers: Cell centres in metres from the city centre, of shape (cells, 2).
        day_count: Number of days.
        rng: Random generator.
        peak_rate: Approximate peak count of a central cell. A small value gives low, noisy counts.

    Returns:
        Counts of shape (day_count * STEPS_PER_DAY, cells).
    """
    step_count, cell_count = day_count * STEPS_PER_DAY, len(centers)
    hour, is_weekend = np.arange(step_count) % STEPS_PER_DAY / 4, np.arange(step_count) // STEPS_PER_DAY % 7 >= 5
    center_distance = np.hypot(*centers.T)
    centrality = 1 / (1 + (center_distance / np.median(center_distance)) ** 2)
    offices = np.exp(-(((hour - 13) / 4.5) ** 2)) * np.where(is_weekend, 0.6, 1)
    homes = 0.5 * np.exp(-(((hour - 10) / 3.5) ** 2)) + 0.8 * np.exp(-(((hour - 19.5) / 3.2) ** 2))
    baseline = 0.12 + np.outer(offices, centrality) + np.outer(homes, 1 - centrality)
    baseline *= peak_rate * centrality * rng.lognormal(0, 0.3, cell_count)

    distance, neighbors = KDTree(centers).query(centers, min(cell_count, 19))
    shocks = rng.normal(0, 0.045, (step_count, cell_count))
    drift = lfilter([1], [1, -0.93], shocks + shocks[:, neighbors[:, 1:7]].mean(axis=2), axis=0)
    crowd = np.zeros((step_count, cell_count))
    for _ in range(rng.poisson(day_count * cell_count / 14)):
        cell, start = rng.integers(cell_count), rng.integers(day_count) * STEPS_PER_DAY + rng.uniform(36, 84)
        rings = distance[cell] / distance[cell, 1:7].mean()
        span = np.arange(max(int(start) - 20, 0), min(int(start) + 40, step_count))
        intensity = np.exp(-(((span[:, None] - start - 2 * rings) / rng.uniform(3, 8)) ** 2))
        crowd[span[:, None], neighbors[cell]] += rng.uniform(0.8, 3) * intensity * np.exp(-0.7 * rings)
    return rng.poisson(baseline * np.exp(drift) * (1 + crowd))

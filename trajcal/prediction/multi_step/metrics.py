"""GEO-BLEU and dynamic time warping, the trajectory similarity metrics of the HuMob challenge."""

import numpy as np

from trajcal.base.kernels import kernel

_GRID_SPACING_M = 500.0  # of the challenge's grid
_DECAY_PER_GRID_STEP = 0.5
_MAX_NGRAM_LENGTH = 3


def compute_place_distances(xy: np.ndarray, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Compute the distance matrix [predicted, actual], in metres.

    Args:
        xy: Place coordinates [place, 2], in metres. A place with NaN coordinates is infinitely far from all others.
        predicted: Place of each matrix row.
        actual: Place of each matrix column.
    """
    distances_m = np.linalg.norm(xy[predicted, None] - xy[actual], axis=2)
    return np.where(predicted[:, None] == actual, 0.0, np.nan_to_num(distances_m, nan=np.inf, posinf=np.inf))


def compute_proximity(distances_m: np.ndarray) -> np.ndarray:
    """Convert distances to GEO-BLEU's similarity: 1 at 0 m, and 0.61 at one grid step.

    Args:
        distances_m: Distances, in metres.
    """
    return np.exp(-_DECAY_PER_GRID_STEP * distances_m / _GRID_SPACING_M)


@kernel
def compute_geo_bleu(proximity: np.ndarray) -> float:
    """Compute the GEO-BLEU (Shimizu et al. 2022) of one day, from 0 to 1.

    Args:
        proximity: Square matrix [predicted slot, actual slot], from `compute_proximity`.
    """
    max_length = min(_MAX_NGRAM_LENGTH, len(proximity))
    ngram_similarity = proximity.copy()
    product = 1.0
    for offset in range(max_length):
        size = len(proximity) - offset
        if offset:
            for i in range(size):
                for j in range(size):
                    ngram_similarity[i, j] *= proximity[i + offset, j + offset]
        product *= _sum_greedy_matching(ngram_similarity, size) / size
    return product ** (1 / max_length)


@kernel
def _sum_greedy_matching(similarity: np.ndarray, size: int) -> float:
    """Match the first `size` rows and columns in order of decreasing similarity, and sum the matched similarities."""
    best = np.full(size, 2.0)  # upper bound on each row's similarity to a free column; -1 once the row is matched
    best_column = np.full(size, size)
    is_matched = np.zeros(size + 1, np.bool_)
    is_matched[size] = True
    total = 0.0
    for _ in range(size):
        row = best.argmax()
        while is_matched[best_column[row]]:
            best[row] = -0.5
            for column in range(size):
                if similarity[row, column] > best[row] and not is_matched[column]:
                    best[row] = similarity[row, column]
                    best_column[row] = column
            row = best.argmax()
        total += best[row]
        is_matched[best_column[row]] = True
        best[row] = -1.0
    return total


@kernel
def compute_dtw(distances: np.ndarray) -> float:
    """Compute the dynamic time warping distance: the minimum sum of distances over monotonic alignments.

    Args:
        distances: Matrix [predicted slot, actual slot]. The result has the same unit.
    """
    row_count, column_count = distances.shape
    cost = np.full((row_count + 1, column_count + 1), np.inf)
    cost[0, 0] = 0.0
    for i in range(row_count):
        for j in range(column_count):
            cost[i + 1, j + 1] = distances[i, j] + min(cost[i, j], cost[i, j + 1], cost[i + 1, j])
    return float(cost[row_count, column_count])

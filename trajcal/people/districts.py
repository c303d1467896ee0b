"""Districts: clusters of nearby blocks, for counts that have too few users to release by block."""

import warnings

import numpy as np

_NEIGHBOR_COUNT = 8


def cluster_blocks(x: np.ndarray, y: np.ndarray, district_count: int) -> np.ndarray:
    """Return each block's district index, by Ward's clustering of block centres.

    Districts depend on the geometry alone, so they disclose nothing about users, and coarser districts are unions of
    finer ones.

    Args:
        x: [block], projected easting in metres.
        y: [block], projected northing in metres.
        district_count: Number of clusters.
    """
    from sklearn.cluster import AgglomerativeClustering  # slow to import
    from sklearn.neighbors import kneighbors_graph

    if district_count >= len(x):
        return np.arange(len(x))
    centers = np.nan_to_num(np.column_stack([x, y]))
    connectivity = kneighbors_graph(centers, min(_NEIGHBOR_COUNT, len(x) - 1))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # warns when it links disconnected components
        return AgglomerativeClustering(district_count, connectivity=connectivity).fit_predict(centers)


def make_district_ids(district_count: int) -> np.ndarray:
    """Return zero-padded ids from `district-1` upwards.

    Args:
        district_count: Number of ids.
    """
    return np.array(
        [f"district-{number:0{len(str(district_count))}d}" for number in range(1, district_count + 1)], object
    )

"""Predictability of each cell's classes: the five entropies of Lippi et al. (2018) and their Fano bounds."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import entr

from trajcal.base import progress
from trajcal.traffic.classes import TrafficDataset

ENTROPY_KINDS = ("random", "uncorrelated", "time", "space", "space and time")
_BACKOFF_PSEUDOCOUNT = 3.0  # weight of the lower-order model, in samples of a context


def compute_fano_bound(entropy: np.ndarray, class_count: int) -> np.ndarray:
    """Compute Fano's upper bound on accuracy: the greatest P with H(P) + (1 − P) log2(class_count − 1) ≥ entropy.

    Args:
        entropy: Entropies, in bits.
        class_count: Number of classes.
    """
    accuracy = np.linspace(1, 1 / class_count, 20_001)
    bits = (entr(accuracy) + entr(1 - accuracy)) / np.log(2) + (1 - accuracy) * np.log2(class_count - 1)
    return np.interp(entropy, bits, accuracy)


def compute_predictability(traffic: TrafficDataset) -> pd.DataFrame:
    """Estimate each cell's entropies and the accuracy bounds that they imply.

    The plug-in estimate is biased towards zero when most contexts occur only once. The held-out estimate scores odd
    days
    with the counts of even days and vice versa, and is biased upwards. The true entropy lies between the two.

    Args:
        traffic: Counts, classes and cell adjacency.

    Returns:
        A row per `cell` and `kind`, with `entropy` and `held_out_entropy` in bits, and `bound` and `held_out_bound`.
    """
    classes = np.ascontiguousarray(traffic.classes.T)
    _, day_number = np.unique(traffic.day, return_inverse=True)
    rows = []
    for cell in range(traffic.cell_count):
        progress.report_progress("Measuring predictability", cell / traffic.cell_count)
        neighbors = traffic.neighbors[traffic.neighbors[:, 0] == cell, 1]
        entropies = _compute_cell_entropies(classes[cell], classes[neighbors], day_number % 2, traffic.class_count)
        rows += [(cell, kind, *bits) for kind, bits in entropies.items()]
    table = pd.DataFrame(rows, columns=["cell", "kind", "entropy", "held_out_entropy"])
    table["bound"] = compute_fano_bound(table["entropy"], traffic.class_count)
    table["held_out_bound"] = compute_fano_bound(table["held_out_entropy"], traffic.class_count)
    return table


class _EntropyEstimate(NamedTuple):
    plug_in_bits: float
    held_out_probabilities: np.ndarray  # of each observed value, estimated from the other fold


def _compute_cell_entropies(
    cell_classes: np.ndarray, neighbor_classes: np.ndarray, fold: np.ndarray, class_count: int
) -> dict[str, tuple[float, float]]:
    """Return one cell's (plug-in, held-out) entropy by kind. `neighbor_classes` has shape [neighbour, row]."""
    rows = np.flatnonzero((cell_classes[1:] >= 0) & (cell_classes[:-1] >= 0)) + 1
    if not len(rows):
        return {}
    previous = cell_classes[rows - 1].astype(np.int64)
    neighbor_context = np.zeros(len(rows), np.int64)
    for count, neighbor in enumerate(neighbor_classes, start=1):
        neighbor_context = neighbor_context * (class_count + 1) + neighbor[rows] + 1
        if count % 8 == 0:  # re-index the contexts to avoid int64 overflow
            _, neighbor_context = np.unique(neighbor_context, return_inverse=True)

    estimate_conditional = partial(
        _estimate_conditional_entropy, cell_classes[rows].astype(np.int64), fold[rows], class_count
    )
    uncorrelated = estimate_conditional(np.zeros_like(previous), np.full(len(rows), 1 / class_count))
    time = estimate_conditional(previous, uncorrelated.held_out_probabilities)
    space = estimate_conditional(neighbor_context, uncorrelated.held_out_probabilities)
    space_time = estimate_conditional(neighbor_context * class_count + previous, time.held_out_probabilities)
    bits = [
        (estimate.plug_in_bits, -np.log2(estimate.held_out_probabilities).mean())
        for estimate in (uncorrelated, time, space, space_time)
    ]
    return dict(zip(ENTROPY_KINDS, [(np.log2(class_count), np.log2(class_count)), *bits], strict=True))


def _estimate_conditional_entropy(
    value: np.ndarray, fold: np.ndarray, class_count: int, context: np.ndarray, backoff_probabilities: np.ndarray
) -> _EntropyEstimate:
    """Estimate H(value | context). Held-out probabilities in rare contexts shrink to `backoff_probabilities`."""
    contexts, context = np.unique(context, return_inverse=True)
    shape = (len(contexts), class_count, 2)
    counts = np.bincount(np.ravel_multi_index((context, value, fold), shape), minlength=np.prod(shape)).reshape(shape)
    totals = counts.sum(axis=1)
    plug_in = np.log2(totals.sum(axis=1)[context] / counts.sum(axis=2)[context, value]).mean()
    other_fold = 1 - fold
    probabilities = (counts[context, value, other_fold] + _BACKOFF_PSEUDOCOUNT * backoff_probabilities) / (
        totals[context, other_fold] + _BACKOFF_PSEUDOCOUNT
    )
    return _EntropyEstimate(plug_in, probabilities)

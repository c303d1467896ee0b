"""A small neural network that combines the signals into quantiles of the next day's counts.

`benchmarks/train_volume_network.py` trained it once, on simulated regions only. Inference uses NumPy.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from trajcal.traffic.volumes.features import DayAheadFeatures
from trajcal.traffic.volumes.stats import MEDIAN_INDEX, QUANTILE_LEVELS

WEIGHTS_FILE = Path(__file__).with_name("network.safetensors")
HIDDEN_LAYER_COUNT = 3
_VALUES_PER_CHUNK = 20_000
_FULL_CORRECTION_DAYS = 6  # with a shorter history, the correction of the median is scaled down linearly


def build_network_inputs(features: DayAheadFeatures, cells: slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
    """Stack the signals, in units of each cell's noise, and the context.

    Args:
        features: Features of the day to forecast.
        cells: Cells to include.

    Returns:
        The signals and the context, each of shape [slot, cell, feature].
    """

    def stack_features(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        columns = [np.broadcast_to(values, features.profile.shape)[:, cells] for values in arrays.values()]
        return np.moveaxis(np.stack(columns, dtype=np.float32), 0, -1)

    return stack_features(features.signals) / features.decomposition.noise[cells, None], stack_features(
        features.context
    )


def forward(weights: Mapping[str, Any], signals: Any, context: Any, array_module: ModuleType = np) -> tuple[Any, Any]:
    """Run the network, which outputs a coefficient per signal for the median, and the gaps between the quantiles.

    Args:
        weights: Matrices and biases by name.
        signals: Shape [row, signal], in units of the cell's noise.
        context: Shape [row, feature].
        array_module: `numpy` or `torch`.

    Returns:
        Quantiles [row, level] of the correction in units of the cell's noise, and each signal's contribution
        [row, signal] to the median.
    """
    hidden = array_module.concatenate([array_module.asinh(signals), context], axis=1)
    for layer in range(HIDDEN_LAYER_COUNT):
        hidden = (hidden @ weights[f"matrix {layer}"] + weights[f"bias {layer}"]).clip(min=0)
    output = hidden @ weights["matrix out"] + weights["bias out"]
    contributions = array_module.tanh(output[:, len(QUANTILE_LEVELS) :]) * signals
    center = contributions.sum(1) + output[:, 0]
    cumulative_gaps = array_module.exp(output[:, : len(QUANTILE_LEVELS)].clip(max=5)).cumsum(1)
    return center[:, None] + cumulative_gaps - cumulative_gaps[:, MEDIAN_INDEX : MEDIAN_INDEX + 1], contributions


def predict_log_quantiles(features: DayAheadFeatures) -> np.ndarray:
    """Predict quantiles [level, slot, cell] on the log scale of the decomposition.

    Args:
        features: Features of the day to forecast.
    """
    slot_count, cell_count = features.profile.shape
    cells_per_chunk = max(_VALUES_PER_CHUNK // slot_count, 1)
    chunks = []
    for start in range(0, cell_count, cells_per_chunk):
        signals, context = build_network_inputs(features, slice(start, start + cells_per_chunk))
        row_count = slot_count * signals.shape[1]
        corrections, _ = forward(_load_weights(), signals.reshape(row_count, -1), context.reshape(row_count, -1))
        chunks.append(corrections.T.reshape(len(QUANTILE_LEVELS), slot_count, -1))
    corrections = np.concatenate(chunks, axis=2)
    observed_days = features.decomposition.counts.is_observed.mean(axis=1, dtype=np.float32).sum(axis=0)
    corrections -= corrections[MEDIAN_INDEX] * np.maximum(1 - observed_days / _FULL_CORRECTION_DAYS, 0)
    return features.base_forecast + corrections * features.decomposition.noise


@cache
def _load_weights() -> dict[str, np.ndarray]:
    return {name: values.astype(np.float32) for name, values in load_file(WEIGHTS_FILE).items()}

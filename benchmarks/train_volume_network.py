"""Train the volume forecaster's network on simulated regions: `python -m benchmarks.train_volume_network`.

Run it after any change to the signals, the context or the simulation. It overwrites the weights in the package.
"""

from itertools import pairwise

import numpy as np
import torch
from safetensors.torch import save_file

from benchmarks.synthetic_volumes import simulate_volumes
from trajcal.traffic.volumes.daily_counts import DailyCounts, WorkCalendar
from trajcal.traffic.volumes.decomposition import SeasonalDecomposition
from trajcal.traffic.volumes.features import DayAheadFeatures
from trajcal.traffic.volumes.network import HIDDEN_LAYER_COUNT, WEIGHTS_FILE, build_network_inputs, forward
from trajcal.traffic.volumes.stats import MEDIAN_INDEX, QUANTILE_LEVELS

REGION_COUNT = 2_400
DAY_COUNT = 36
FORECAST_DAYS_PER_REGION = 12
SLOTS_PER_CELL = 4
SLOT_CHOICES = (1, 4, 12, 48, 96, 144, *[24] * 14)
HIDDEN_SIZE = 128
EPOCH_COUNT = 3
BATCH_SIZE = 1_024
L1_PENALTY = 0.02  # Large contributions that cancel each other generalise badly beyond the simulation.
FIRST_MONDAY = 4


def simulate_examples(rng: np.random.Generator) -> list[tuple[np.ndarray, ...]]:
    """Simulate one region, and return the inputs, target corrections and sample weights of several forecast days."""
    slot_count = int(rng.choice(SLOT_CHOICES))
    cell_count = int(rng.choice([4, 20, 50, 80] if slot_count <= 24 else [4, 30]))
    volumes = simulate_volumes(DAY_COUNT, slot_count, cell_count, rng).astype(np.float32)
    counts = DailyCounts(FIRST_MONDAY + np.arange(DAY_COUNT), volumes, WorkCalendar())
    examples = []
    for day in rng.choice(counts.days[1:], FORECAST_DAYS_PER_REGION, replace=False):
        history = SeasonalDecomposition.from_counts(counts.select_history(day))
        features = DayAheadFeatures(history, day)
        target = (history.to_log(counts.get_day(day)) - features.base_forecast) / history.noise
        # Errors are measured in counts, so busy hours and noisy cells get more weight, damped by the square root.
        weight = np.sqrt(np.exp(features.profile - features.profile.mean(axis=0)) * history.noise / 0.1)
        sample_mask = (
            (rng.random(target.shape) < SLOTS_PER_CELL / slot_count) & ~np.isnan(target) & history.counts.has_counts
        )
        examples.append(
            tuple(array[sample_mask].astype(np.float16) for array in (*build_network_inputs(features), target, weight))
        )
    return examples


def initialize_weights(signal_count: int, context_size: int) -> dict[str, torch.Tensor]:
    weights = {}
    for layer, (input_size, output_size) in enumerate(
        pairwise([signal_count + context_size, *[HIDDEN_SIZE] * HIDDEN_LAYER_COUNT])
    ):
        weights[f"matrix {layer}"] = torch.randn(input_size, output_size) / input_size**0.5
        weights[f"bias {layer}"] = torch.zeros(output_size)
    weights["matrix out"] = torch.zeros(HIDDEN_SIZE, len(QUANTILE_LEVELS) + signal_count)
    weights["bias out"] = torch.zeros(len(QUANTILE_LEVELS) + signal_count)
    return {name: values.requires_grad_() for name, values in weights.items()}


def train_network(
    signals: torch.Tensor, context: torch.Tensor, target: torch.Tensor, sample_weight: torch.Tensor
) -> dict[str, torch.Tensor]:
    """Minimise the quantile loss, with the median weighted four times."""
    weights = initialize_weights(signals.shape[1], context.shape[1])
    optimizer = torch.optim.AdamW(weights.values(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.003, total_steps=EPOCH_COUNT * -(-len(target) // BATCH_SIZE), pct_start=0.1
    )
    levels = torch.tensor(QUANTILE_LEVELS, dtype=torch.float32)
    level_weights = torch.ones(len(QUANTILE_LEVELS))
    level_weights[MEDIAN_INDEX] = 4
    for epoch in range(EPOCH_COUNT):
        total_loss = 0.0
        for rows in torch.randperm(len(target)).split(BATCH_SIZE):
            quantiles, contributions = forward(weights, signals[rows].float(), context[rows].float(), torch)
            errors = target[rows, None] - quantiles
            quantile_loss = torch.maximum(levels * errors, (levels - 1) * errors) @ level_weights
            loss = ((quantile_loss + L1_PENALTY * contributions.abs().sum(1)) * sample_weight[rows]).mean()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights.values(), 2.0)
            optimizer.step()
            schedule.step()
            total_loss += loss.item() * len(rows)
        print(f"Epoch {epoch + 1}: loss {total_loss / len(target):.4f}", flush=True)
    return weights


def main() -> None:
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    examples = [example for _ in range(REGION_COUNT) for example in simulate_examples(rng)]
    weights = train_network(*(torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*examples, strict=True)))
    save_file({name: values.detach().half() for name, values in weights.items()}, WEIGHTS_FILE)


if __name__ == "__main__":
    main()

"""Measurement of training throughput on synthetic visits."""

import time
from functools import cache

import torch

from trajcal.prediction.interface import CityStatistics, VisitShards
from trajcal.prediction.registry import MODELS
from trajcal.prediction.synthetic import make_synthetic_visits
from trajcal.prediction.training import MAX_BATCH_SCALE, Trainer, TrainingConfig
from trajcal.quality.layers import LayerConfig

_USERS_PER_SHARD = 2_048
_SHARD_COUNT = 100
_PLACE_COUNT = 700


@cache
def make_benchmark_data() -> tuple[VisitShards, CityStatistics]:
    """Generate the visits of 200,000 users at 700 places, as copies of one shard in memory."""
    visits, _, city = make_synthetic_visits(_USERS_PER_SHARD, _PLACE_COUNT)
    return VisitShards(_SHARD_COUNT, lambda _: visits), city


def measure_throughput(model: str, device: torch.device, target_count: int) -> float:
    """Measure a network's training targets per second, at the sizes of the paper's Table 4.

    The batch size is that of a large study. The time includes the preparation of batches, but not validation.

    Args:
        model: Name of a neural model.
        device: Device to train on.
        target_count: Number of targets to time. A quarter as many come first, as a warm-up.
    """
    shards, city = make_benchmark_data()
    network = MODELS[model].load_class()(city, LayerConfig()).to(device)
    batch_size = network.batch_size * (1 if device.type == "cpu" else MAX_BATCH_SCALE)
    trainer = Trainer(network, shards, TrainingConfig(batch_size=batch_size))
    trainer.train_steps(target_count // 4, network.learning_rate)
    start_time = time.perf_counter()
    return trainer.train_steps(target_count, network.learning_rate)[0] / (time.perf_counter() - start_time)

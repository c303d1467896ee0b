"""Training throughput against a plain PyTorch loop: `python -m benchmarks.training [DEVICE]`.

It needs only the training libraries, so that it runs on a GPU server.
"""

import sys
import time
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from trajcal.base.devices import describe_device, select_device
from trajcal.prediction.interface import find_query_rows
from trajcal.prediction.network import Batch, VisitWindows
from trajcal.prediction.recurrent import RNN
from trajcal.prediction.registry import NEURAL_MODELS
from trajcal.prediction.throughput import make_benchmark_data, measure_throughput
from trajcal.prediction.training import MAX_BATCH_SCALE
from trajcal.quality.layers import LayerConfig


def measure_plain_loop(device: torch.device, batch_size: int, target_count: int) -> float:
    """Return the targets per second of `rnn` in a textbook loop, on full windows that are prepared in advance."""
    shards, city = make_benchmark_data()
    visits = shards.read_shard(0)
    network = RNN(city, LayerConfig()).to(device)
    windows = VisitWindows.from_rows(find_query_rows(visits, np.ones(len(visits), bool)), visits, network.window)
    windows = windows.select_windows(windows.length == network.window)
    batch, targets = network.prepare_training_batch(visits, windows)
    dataset = TensorDataset(*batch[:4], batch.user, targets.view(-1, network.window))
    step_count = max(target_count // (batch_size * network.window), 4)
    sampler = RandomSampler(dataset, num_samples=2 * step_count * batch_size)
    is_cuda = device.type == "cuda"
    loader = iter(DataLoader(dataset, batch_size, sampler=sampler, num_workers=8 * is_cuda, pin_memory=is_cuda))
    optimizer = torch.optim.Adam(network.parameters(), network.learning_rate)
    positions = torch.arange(batch_size * network.window, device=device)
    for count in (step_count // 4, step_count):  # a warm-up, and the timed steps
        start_time = time.perf_counter()
        for tensors in islice(loader, count):
            place, slot, weekday, gap, user, target = (tensor.to(device, non_blocking=True) for tensor in tensors)
            logits = network(Batch(place, slot, weekday, gap, positions, user))
            loss = nn.functional.cross_entropy(logits, target.flatten())
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 5.0)
            optimizer.step()
        loss.item()
    return step_count * len(positions) / (time.perf_counter() - start_time)


def iter_measurements(device: torch.device) -> Iterator[tuple[str, float]]:
    """Yield the targets per second of each network, and of the plain loop at each batch size."""
    is_cpu = device.type == "cpu"
    target_count = 20_000 if is_cpu else 8_000_000
    for model in NEURAL_MODELS:
        yield model, measure_throughput(model, device, target_count)
    for scale in (1,) if is_cpu else (1, MAX_BATCH_SCALE):
        batch_size = RNN.batch_size * scale
        yield f"rnn, plain loop, batch {batch_size}", measure_plain_loop(device, batch_size, target_count)


if __name__ == "__main__":
    selected_device = select_device(sys.argv[1] if sys.argv[1:] else "auto")
    print(f"{describe_device(selected_device)}, torch {torch.__version__}")
    for name, rate in iter_measurements(selected_device):
        print(f"{name}: {rate:,.0f} targets/s", flush=True)

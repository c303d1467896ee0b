"""Tests of the device loop. They need only the training libraries: `pytest --noconftest` runs them on a GPU server."""

from collections import Counter
from contextlib import nullcontext
from functools import cache
from itertools import count

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trajcal.base.days import TEST
from trajcal.prediction import step_runners, training
from trajcal.prediction.doctor import disable_dropout
from trajcal.prediction.evaluation import rank_places
from trajcal.prediction.interface import find_query_rows
from trajcal.prediction.network import Network, rank_logits
from trajcal.prediction.prefetch import map_with_prefetch
from trajcal.prediction.registry import MODELS, NEURAL_MODELS
from trajcal.prediction.step_runners import GraphRunner, compute_padded_size
from trajcal.prediction.synthetic import make_synthetic_visits
from trajcal.prediction.training import Trainer, TrainingConfig, plan_schedule
from trajcal.quality.layers import LayerConfig

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
SYNCHRONIZING_OPERATIONS = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "aten.equal")


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.calls.append((operation, args, kwargs or {}, result))
        return result


class StandInBackend:
    """Imitates a CUDA graph on the CPU: a replay repeats the recorded operations with their shapes and scalars."""

    use_stream = nullcontext

    def __init__(self, device):
        self.counts = Counter()

    def allocate_pinned(self, byte_count):
        return torch.full((byte_count,), 255, dtype=torch.uint8)

    def limit_queue(self):
        self.counts["steps"] += 1

    def capture_graph(self, function):
        with OperationRecorder() as recorder:
            function()
        calls = [call for call in recorder.calls if call[0].namespace == "aten"]
        assert not [call[0] for call in calls if any(name in str(call[0]) for name in SYNCHRONIZING_OPERATIONS)]
        replay_counts = count()
        values = {}  # the latest value of each recorded result, by id

        @torch.no_grad()
        def replay_calls():
            self.counts["replays"] += 1
            values.clear()
            for operation, args, kwargs, result in calls if next(replay_counts) else ():  # recording ran the first
                args, kwargs = tree_map_only(torch.Tensor, lambda old: values.get(id(old), old), (args, kwargs))
                values.update(zip(map(id, tree_leaves(result)), tree_leaves(operation(*args, **kwargs)), strict=True))

        return replay_calls


get_synthetic_visits = cache(make_synthetic_visits)


def make_trainer(name, device, monkeypatch, *, uses_graphs, rnn_type="gru", network_class=None):
    visits, shards, city = get_synthetic_visits(9, 30)
    if device == "cpu":
        monkeypatch.setattr(step_runners, "CudaBackend", StandInBackend)
    monkeypatch.setattr(training, "can_capture_steps", lambda network: uses_graphs)
    monkeypatch.setattr(training, "count_loader_threads", lambda device: 2 * uses_graphs)
    torch.manual_seed(0)
    network = (network_class or MODELS[name].load_class())(city, LayerConfig(8, 4, 2, cell=rnn_type))
    config = TrainingConfig(batch_size=90 if name == "routine" else 9)  # these are padded to 96 and 10
    weights = np.random.default_rng(0).uniform(0.5, 2, len(visits))
    return Trainer(disable_dropout(network).to(device), shards, config, lambda rows: weights[: len(rows)])


def train_and_predict(trainer):
    pass_count = 2 if trainer.network.window == 1 else 7
    losses = [trainer.train_steps(10**6, 0.004 * 0.7**index, round_index=index)[1] for index in range(pass_count)]
    scores = trainer.averaged_network.predict_scores(trainer.shards.read_shard(0), np.arange(100, 119))
    return np.array(losses), np.concatenate(list(scores))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NEURAL_MODELS)
def test_padded_and_replayed_steps_equal_eager_steps(name, device, monkeypatch):
    expected = train_and_predict(make_trainer(name, device, monkeypatch, uses_graphs=False))
    trainer = make_trainer(name, device, monkeypatch, uses_graphs=True)
    for actual_values, expected_values in zip(train_and_predict(trainer), expected, strict=True):
        np.testing.assert_allclose(actual_values, expected_values, atol=1e-3 if device == "cpu" else 0.03)
    assert trainer.runner.graphs and trainer.runner.can_capture
    assert device == "cuda" or trainer.runner.backend.counts["replays"] > len(trainer.runner.graphs)


@pytest.mark.parametrize("device", DEVICES)
def test_replayed_step_is_one_copy_and_no_other_operation(device, monkeypatch):
    trainer = make_trainer("deepmove", device, monkeypatch, uses_graphs=True)
    staged_steps = []
    run_step = trainer.runner.run_step
    trainer.runner.run_step = lambda step, staged: (staged_steps.append(staged), run_step(step, staged))
    train_and_predict(trainer)
    layout, (buffer, _) = next(iter(trainer.runner.graphs.items()))
    trainer.runner.graphs[layout] = buffer, lambda: None  # the stand-in's replay would be counted too
    with OperationRecorder() as recorder:
        run_step(None, next(staged for staged in staged_steps if staged.layout == layout))
    assert [str(call[0]) for call in recorder.calls] == ["aten.copy_.default"]


class SynchronizingNetwork(Network):
    is_capturable = True

    def __init__(self, city, shape):
        super().__init__(city, shape)
        self.table = nn.Embedding(city.places, city.places)

    def forward(self, batch):
        torch.rand(1, device=self.device).item()
        return self.table(batch.place)


@pytest.mark.parametrize("device", DEVICES)
def test_failed_capture_falls_back_to_eager_steps(device, monkeypatch):
    def fail_capture(self, function):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(StandInBackend, "capture_graph", fail_capture)
    options = {"network_class": SynchronizingNetwork}
    expected = train_and_predict(make_trainer("", device, monkeypatch, uses_graphs=False, **options))
    with pytest.warns(UserWarning, match="continues eagerly") as caught:
        actual = train_and_predict(make_trainer("", device, monkeypatch, uses_graphs=True, **options))
    assert sum("eagerly" in str(warning.message) for warning in caught) == 1
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("place_count", [3, 40])
def test_ranking_on_the_device_equals_the_kernel(place_count, device):
    rng = np.random.default_rng(0)
    scores = rng.integers(5, size=(200, place_count)).astype(np.float64)  # many ties
    current, actual = rng.integers(place_count, size=(2, 200), dtype=np.int32)
    results = rank_logits(*(torch.from_numpy(array).to(device) for array in (scores, current, actual)))
    for result, expected in zip(results, rank_places(scores, current, actual), strict=True):
        np.testing.assert_array_equal(result.cpu(), expected)


@pytest.mark.parametrize(
    ("visit_count", "device", "batch_size", "expected"),
    [
        (900_000, "cpu", None, (128, 4_000, 32_000)),
        (15_360_000, "cpu", None, (128, 4_000, 128_000)),  # 16 times as many as 30 rounds cover
        (50_000, "cuda", None, (128, 4_000, 32_000)),
        (250_000, "cuda", None, (512, 16_000, 128_000)),
        (15_360_000, "cuda", None, (2_048, 64_000, 2_048_000)),
        (250_000, "cuda", 100, (100, 4_000, 32_000)),
    ],
)
def test_schedule_follows_the_data_and_the_device(visit_count, device, batch_size, expected):
    assert plan_schedule(MODELS["routine"].load_class(), visit_count, device, batch_size) == expected


def test_padding_adds_less_than_a_quarter():
    assert [compute_padded_size(size) for size in (1, 7, 9, 512, 513, 14_000)] == [1, 7, 10, 512, 640, 14_336]


def test_prefetching_keeps_the_order_and_a_bounded_lead():
    consumed = []
    results = map_with_prefetch(lambda item: -item, (consumed.append(item) or item for item in range(9)), 2)
    assert (next(results), consumed) == (0, [0, 1, 2])
    assert list(results) == list(range(-1, -9, -1))


@needs_cuda
@pytest.mark.parametrize(("name", "rnn_type"), [*((name, "gru") for name in NEURAL_MODELS), ("rnn", "lstm")])
def test_networks_learn_on_cuda_with_graphs_and_dropout(name, rnn_type):
    visits, shards, city = get_synthetic_visits(200, 100)
    torch.manual_seed(0)
    network = MODELS[name].load_class()(city, LayerConfig(cell=rnn_type)).to("cuda")
    trainer = Trainer(network, shards, TrainingConfig())
    trainer.fit()
    assert isinstance(trainer.runner, GraphRunner) and trainer.runner.graphs
    rows = find_query_rows(visits, visits["part"] == TEST)
    ranks = np.concatenate([chunk[1] for chunk in network.rank_rows(visits, rows)])
    cpu_ranks = np.concatenate([chunk[1] for chunk in network.to("cpu").rank_rows(visits, rows)])
    assert np.mean(ranks == 1) > 0.3 and np.mean(ranks == 1) == pytest.approx(np.mean(cpu_ranks == 1), abs=0.005)

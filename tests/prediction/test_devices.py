"""Tests of device handling and distributed training that need no GPU."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import trajcal
from trajcal.base.devices import move_tensors, select_device
from trajcal.prediction.doctor import check_devices
from trajcal.prediction.network import VisitWindows
from trajcal.prediction.registry import MODELS, NEURAL_MODELS
from trajcal.prediction.synthetic import make_synthetic_visits
from trajcal.quality.layers import LayerConfig
from trajcal.quality.paper_scorer import PaperScorer, assign_day_columns

TWO_RANK_SCRIPT = """
import sys
from datetime import timedelta
import torch.distributed as dist
from trajcal.quality.layers import LayerConfig
from trajcal.prediction.synthetic import make_synthetic_visits
from trajcal.prediction.recurrent import RNN
from trajcal.prediction.training import Trainer, TrainingConfig

rank = int(sys.argv[1])
dist.init_process_group("gloo", sys.argv[2], timedelta(seconds=100), world_size=2, rank=rank)
_, shards, city = make_synthetic_visits(4, 5)
trainer = Trainer(RNN(city, LayerConfig(4, 2, 2)), shards, TrainingConfig(rounds=8))
# Without a broadcast, rank 0 would stop after four rounds and rank 1 would continue.
trainer._compute_validation_metrics = lambda: {"valid_loss": 9.0 - rank * len(trainer.curve)}
print(len(trainer.fit()), sum(weight.sum().item() for weight in trainer.network.parameters()), flush=True)
del trainer
dist.barrier()
"""


class MpsRestrictionMode(TorchDispatchMode):
    """Rejects mixed devices, and the operations and dtypes that MPS lacks in the supported releases of torch."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.dim()]
        if any(tensor.is_meta for tensor in tensors):
            assert all(tensor.is_meta and tensor.dtype != torch.float64 for tensor in tensors), operation
            assert not any(name in str(operation) for name in ("embedding_bag", "index_copy")), operation
            assert "index_add" not in str(operation) or all(tensor.numel() for tensor in tensors)
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("name", [*NEURAL_MODELS, "scorer"])
def test_networks_use_one_device_and_only_portable_operations(name):
    visits, _, city = make_synthetic_visits(2, 60)
    shape = LayerConfig(8, 4, 2)
    network = (PaperScorer(60, 7, shape) if name == "scorer" else MODELS[name].load_class()(city, shape)).to("meta")
    with MpsRestrictionMode():
        if name == "scorer":
            subset = assign_day_columns(visits.take(visits["slot"] < 8), None)
            losses = network.score_pairs(subset, np.arange(2), np.random.default_rng(0))[1]
        else:
            windows = VisitWindows.from_rows(np.arange(60, 61), visits, network.window)  # its target is a candidate
            losses = network.compute_losses(
                move_tensors(network.prepare_training_batch(visits, windows), network.device)
            )
        losses.sum().backward()
    assert all(weight.grad.is_meta for weight in network.parameters())


def test_two_ranks_stop_in_the_same_round(tmp_path):
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", TWO_RANK_SCRIPT, str(rank), Path(tmp_path / "store").as_uri()],
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    first, second = (process.communicate()[0].split() for process in processes)
    assert first == second and first[0] == b"4"


def test_doctor_passes_on_available_devices(monkeypatch):
    monkeypatch.setattr("trajcal.prediction.doctor._TIMED_TARGETS", dict.fromkeys(("cpu", "cuda", "mps"), 4))
    checks = trajcal.doctor()["checks"]
    assert {check["network"] for check in checks if check.get("targets_per_s")} == set(NEURAL_MODELS)
    assert {check["network"] for check in checks} > set(NEURAL_MODELS)
    assert all(check["difference"] < 1e-5 for check in checks if check["device"] == "cpu")


def test_doctor_reports_a_device_that_fails_or_differs():
    def run_workload(device):
        if device.type == "mps":
            raise NotImplementedError("no such operator\nmore")
        return np.array([0.5 if device.type == "cuda" else 0.4])

    messages = [check["problem"] for check in check_devices("x", run_workload, ["cuda", "mps", "cpu"])]
    assert messages == ["differs from the CPU by 0.100", "fails: no such operator", ""]


def test_auto_keeps_a_small_job_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    devices = [select_device(name, is_small_job=is_small) for name in ("auto", "cuda") for is_small in (True, False)]
    assert [device.type for device in devices] == ["cpu", "cuda", "cuda", "cuda"]

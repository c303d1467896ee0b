"""Device self-test: train every network briefly on each available device, and compare its output with the CPU's.

On a server with only the training libraries, run it as `python -m trajcal.prediction.doctor`.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np
import torch
from torch import nn

from trajcal.base import progress
from trajcal.base.days import SLOTS_PER_DAY, TEST
from trajcal.base.devices import describe_device, list_available_devices
from trajcal.base.errors import TrajcalError
from trajcal.prediction.interface import find_query_rows
from trajcal.prediction.multi_step.features import VisitProfiles, find_occupied_slots
from trajcal.prediction.multi_step.network import fit_network
from trajcal.prediction.registry import MODELS, NEURAL_MODELS
from trajcal.prediction.synthetic import make_synthetic_visits
from trajcal.prediction.throughput import measure_throughput
from trajcal.prediction.training import Trainer, TrainingConfig
from trajcal.quality.layers import LayerConfig
from trajcal.quality.paper_scorer import HingeTrainingConfig, PaperScorer, assign_day_columns, fit_with_hinge_loss

_USER_COUNT = 12
_PLACE_COUNT = 40
_TOLERANCE = 0.02  # absolute, per probability or score; GPU rounding differs, and training propagates it
_TIMED_TARGETS = {"cpu": 4_000, "mps": 100_000, "cuda": 2_000_000}
DeviceWorkload = Callable[[torch.device], np.ndarray]


class DeviceCheck(TypedDict):
    network: str
    device: str
    seconds: float
    difference: float | None  # maximum absolute difference from the CPU's output; None if the run failed
    problem: str  # empty if the check passed
    targets_per_s: NotRequired[int]  # training throughput of a next-place model that passed


class DoctorResult(TypedDict):
    torch: str  # version
    devices: list[str]
    device_names: list[str]
    checks: list[DeviceCheck]


def doctor() -> DoctorResult:
    """Train every network briefly on each available device, compare its output with the CPU's, and time it.

    Returns:
        The `torch` version, the `devices`, and one entry in `checks` per network and device.

    Raises:
        TrajcalError: If a check fails or exceeds the tolerance. The message lists all checks.
    """
    checks: list[DeviceCheck] = []
    workloads = _list_workloads()
    devices = list_available_devices()
    for index, (name, workload) in enumerate(workloads.items()):
        progress.report_progress("Checking devices", index / len(workloads))
        with progress.use_callback(lambda *_: None):
            for check in check_devices(name, workload, devices):
                checks.append(check)
                if name in NEURAL_MODELS and not check["problem"]:
                    rate = measure_throughput(name, torch.device(check["device"]), _TIMED_TARGETS[check["device"]])
                    check["targets_per_s"] = round(rate)
    if any(check["problem"] for check in checks):
        lines = [f"{check['network']} on {check['device']}: {_format_outcome(check)}" for check in checks]
        raise TrajcalError("\n".join(["Some device checks failed. Use --device cpu for those networks.", *lines]))
    device_names = [describe_device(torch.device(device)) for device in devices]
    return {"torch": str(torch.__version__), "devices": devices, "device_names": device_names, "checks": checks}


def format_doctor_result(result: DoctorResult) -> Iterator[str | tuple[str, ...]]:
    """Yield the lines that `trajcal doctor` prints.

    Args:
        result: Return value of `doctor`.
    """
    yield f"torch {result['torch']}, with {' and '.join(result['device_names'])}"
    yield "Network", "Device", "Time", "Targets/s", "Result"
    for check in result["checks"]:
        rate = f"{check['targets_per_s']:,}" if "targets_per_s" in check else "-"
        yield check["network"], check["device"], f"{check['seconds']:.1f} s", rate, _format_outcome(check)


def _format_outcome(check: DeviceCheck) -> str:
    if check["difference"] == 0:
        return "passed, identical to the CPU result"
    return check["problem"] or f"passed, within {check['difference']:.0e} of the CPU result"


def check_devices(name: str, workload: DeviceWorkload, devices: list[str]) -> Iterator[DeviceCheck]:
    """Run a workload on the CPU for reference, and then on each device.

    Args:
        name: Network name, copied to the results.
        workload: Trains a network on the given device and returns its output.
        devices: Device types to check, which may include the CPU.

    Yields:
        One result per device. Its `problem` is empty if the check passed.
    """
    reference = workload(torch.device("cpu"))
    for device in devices:
        start_time = time.perf_counter()
        difference = None
        try:
            difference = float(np.abs(workload(torch.device(device)) - reference).max())
            message = "" if difference <= _TOLERANCE else f"differs from the CPU by {difference:.3f}"
        except (RuntimeError, TypeError, TrajcalError) as error:
            message = f"fails: {str(error).partition(chr(10))[0][:200]}"
        seconds = round(time.perf_counter() - start_time, 2)
        yield {"network": name, "device": device, "seconds": seconds, "difference": difference, "problem": message}


def _list_workloads() -> dict[str, DeviceWorkload]:
    predictors: dict[str, DeviceWorkload] = {name: partial(_run_predictor, name, "gru") for name in NEURAL_MODELS}
    auxiliary: dict[str, DeviceWorkload] = {"paper scorer": _run_paper_scorer, "days ahead": _run_multi_step_network}
    return predictors | {"rnn with lstm": partial(_run_predictor, "rnn", "lstm")} | auxiliary


def _run_predictor(name: str, rnn_type: str, device: torch.device) -> np.ndarray:
    """Train one round, resume from the checkpoint for a second, and score in two threads as shard workers do."""
    visits, shards, city = make_synthetic_visits(_USER_COUNT, _PLACE_COUNT)
    with tempfile.TemporaryDirectory() as directory:
        for rounds in (1, 2):
            torch.manual_seed(0)
            network = MODELS[name].load_class()(city, LayerConfig(32, 16, 4, cell=rnn_type))
            disable_dropout(network).to(device)
            batch_size = 8 if network.window > 1 else None  # enough steps for a GPU to capture and replay a graph
            Trainer(network, shards, TrainingConfig(rounds=rounds, batch_size=batch_size)).fit(
                Path(directory) / "checkpoint"
            )
    halves = np.array_split(find_query_rows(visits, visits["part"] == TEST), 2)
    with ThreadPoolExecutor(2) as executor:
        scores = list(executor.map(lambda rows: np.concatenate(list(network.predict_scores(visits, rows))), halves))
    return torch.from_numpy(np.concatenate(scores)).softmax(dim=1).numpy()


def _run_paper_scorer(device: torch.device) -> np.ndarray:
    visits = assign_day_columns(make_synthetic_visits(_USER_COUNT, _PLACE_COUNT)[0], None)
    torch.manual_seed(0)
    scorer = disable_dropout(PaperScorer(_PLACE_COUNT, 7, LayerConfig(32, 16, 4))).to(device)
    fit_with_hinge_loss(scorer, partial(scorer.score_pairs, visits), _USER_COUNT, HingeTrainingConfig(steps=5))
    return scorer.score_users(visits)


def _run_multi_step_network(device: torch.device) -> np.ndarray:
    visits, _, city = make_synthetic_visits(3, _PLACE_COUNT)
    slots = find_occupied_slots(visits, fill_stays=False)
    tomorrow = (int(slots["day"].max()) + 1) * SLOTS_PER_DAY + np.arange(SLOTS_PER_DAY)
    network = fit_network(slots, city.xy, SLOTS_PER_DAY, 0, device)
    return network.predict_probabilities(VisitProfiles.from_slots(slots, city.xy), tomorrow)


def disable_dropout[Module: nn.Module](network: Module) -> Module:
    """Disable dropout in place, because each device has its own random number generator.

    Args:
        network: Module to change and return.
    """
    for layer in network.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
        elif isinstance(layer, nn.MultiheadAttention):
            layer.dropout = 0.0
    return network


if __name__ == "__main__":
    for line in format_doctor_result(doctor()):
        print(line if isinstance(line, str) else "\t".join(line))

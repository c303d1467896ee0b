import json
import pickle
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from unittest.mock import Mock

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import trajcal
from tests.support import TIMEZONE, run_cli, wait_until
from trajcal.base import progress
from trajcal.pipeline.cluster import check_worker_access, serialize_for_cpu
from trajcal.pipeline.shards import map_shards
from trajcal.prediction.steps import distributed

pytest.importorskip("distributed")
LOOPBACK_OPTIONS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture
def cluster(tmp_path):
    """A real scheduler and two worker processes on loopback."""
    from distributed import Client

    with ExitStack() as stack:

        def launch_process(*arguments):
            directory = tempfile.mkdtemp(dir=tmp_path)  # Each process has its own working directory.
            process = subprocess.Popen(
                [sys.executable, "-m", *map(str, arguments), *LOOPBACK_OPTIONS],
                stderr=subprocess.DEVNULL,
                cwd=directory,
            )
            stack.callback(lambda: (process.kill(), process.wait()))
            return process

        launch_process(
            "distributed.cli.dask_scheduler",
            "--port",
            0,
            "--scheduler-file",
            scheduler_file := tmp_path / "scheduler.json",
        )
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().rstrip().endswith("}"))
        address = json.loads(scheduler_file.read_text())["address"]
        workers = [
            launch_process("distributed.cli.dask_worker", address, "--nthreads", 1, "--no-nanny") for _ in range(2)
        ]
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=90)
        yield address, workers


def test_cluster_results_match_local_results_when_a_worker_is_killed(cluster, city, tmp_path, monkeypatch):
    (address, workers), records = cluster, pd.read_csv(city / "records.csv.gz")
    monkeypatch.setattr("trajcal.study.shards.USERS_PER_SHARD", 16)
    for day, rows in records.groupby(records["timestamp"] < "2024-03-08"):
        rows.to_csv(tmp_path / f"days-{day}.csv", index=False)

    monkeypatch.chdir(tmp_path)

    def run_pipeline(study):
        trajcal.import_records(study, "days-*.csv", towers=city / "towers.csv", timezone=TIMEZONE)
        trajcal.score(study, device="cpu", steps=20)
        trajcal.train(study, rounds=1, device="cpu")
        return [trajcal.table(study, name, individual=True) for name in ("records", "slots", "scores", "predictions")]

    def kill_first_worker(stage, fraction, metrics):
        if stage == "Cleaning" and fraction > 0:
            workers[0].kill()

    with trajcal.on_cluster(address), progress.use_callback(kill_first_worker):
        remote = run_pipeline(tmp_path / "remote")
        with pytest.raises(trajcal.InputError, match="cannot write to"):
            check_worker_access(tmp_path / "not mounted")
    assert workers[0].poll() is not None
    for remote_table, local_table in zip(remote, run_pipeline(tmp_path / "local"), strict=True):
        pd.testing.assert_frame_equal(remote_table, local_table)
    process = run_cli("clean", tmp_path / "remote", "--method", "rules", "--scheduler", address, "--json")
    assert json.loads(process.stdout)["changed"] == trajcal.clean(tmp_path / "local", method="rules").summary["changed"]


def test_two_ranks_produce_the_same_weights_as_one(study):
    options = {
        "model": "rnn",
        "calibrate": "consistency",
        "rounds": 2,
        "dropout": 0,
        "width": 16,
        "place_width": 8,
        "batch_size": 7,
        "device": "cpu",
    }
    single_rank_run = trajcal.train(study, **options)
    weights = load_file(single_rank_run.get_path("weights.safetensors"))
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    single_rank_run.directory.rename(study.path / "single-rank-run")
    flags = [argument for name, value in options.items() for argument in (f"--{name.replace('_', '-')}", str(value))]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    process = subprocess.run(
        [*torchrun, "-m", "trajcal.cli", "train", study.path, *flags, "--json"],
        capture_output=True,
        text=True,
        check=False,
        timeout=240,
    )
    assert process.returncode == 0, process.stderr
    two_rank_run = study.load_artifact(json.loads(process.stdout)["id"])
    assert two_rank_run.summary["ranks"] == 2
    torch.testing.assert_close(load_file(two_rank_run.get_path("weights.safetensors")), weights, atol=2e-4, rtol=0)


def test_cluster_without_workers_times_out(monkeypatch):
    from distributed import LocalCluster

    monkeypatch.setattr("trajcal.pipeline.cluster._NO_WORKER_TIMEOUT_S", 0.2)
    monkeypatch.setattr("trajcal.pipeline.cluster._POLL_INTERVAL_S", 0.1)
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as empty_cluster,
        trajcal.on_cluster(empty_cluster.scheduler_address),
        pytest.raises(trajcal.TrajcalError, match="no workers"),
    ):
        list(map_shards(abs, [0], "Testing"))


def test_tensors_are_sent_to_the_cluster_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: torch.ones(tensor.shape))  # meta tensors have no values
    network = torch.nn.GRU(2, 3, device="meta")
    received = pickle.loads(serialize_for_cpu(network))
    assert network.weight_hh_l0.is_meta and isinstance(received.weight_hh_l0, torch.nn.Parameter)
    assert received(torch.ones(4, 2))[0].device.type == "cpu"


@pytest.mark.parametrize(("device", "destroy_count"), [("cpu", 1), ("cuda", 0)])
def test_failing_rank_does_not_wait_for_nccl(device, destroy_count, village, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(torch.cuda, "set_device", Mock())
    monkeypatch.setattr(distributed, "dist", Mock(get_rank=lambda: 0))
    with pytest.raises(ZeroDivisionError):
        distributed.run_distributed(village, device, Mock(side_effect=ZeroDivisionError))
    assert distributed.dist.destroy_process_group.call_count == destroy_count

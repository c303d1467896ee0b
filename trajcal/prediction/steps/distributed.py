"""Training in one process, or in several under `torchrun`. Only rank 0 writes to the study."""

import gc
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from trajcal.base.devices import handle_out_of_memory
from trajcal.base.errors import TrajcalError
from trajcal.prediction.steps import RunSummary
from trajcal.study import Artifact, Study


def run_distributed(
    study: Study, device: str, build_run: Callable[[Study, Callable[..., Any]], Artifact[RunSummary]]
) -> Artifact[RunSummary]:
    """Build a run on rank 0, while all ranks train its networks together.

    Args:
        study: Study to train in.
        device: Device type, which selects the communication backend.
        build_run: Called on rank 0 with the writable study and a function that runs a `TrainingTask` on all ranks.
    """
    with handle_out_of_memory():
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            with study.open_draft() as writable_study:
                return build_run(writable_study, lambda task: task.run())
        if device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        # The other ranks may wait for hours while rank 0 cleans, scores or tests.
        dist.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo", timeout=timedelta(days=1))
        try:
            run = _run_coordinator(study, build_run) if dist.get_rank() == 0 else _run_worker(study)
            gc.collect()  # a DistributedDataParallel that outlives its process group aborts the process at exit
            dist.barrier()
        except BaseException:
            # NCCL's shutdown waits for ranks that are blocked in a collective. Exiting makes torchrun stop them.
            if device != "cuda":
                dist.destroy_process_group()
            raise
        dist.destroy_process_group()
        return run


def _broadcast_message(message: Any = None) -> Any:
    buffer = [message]
    dist.broadcast_object_list(buffer)
    return buffer[0]


def _run_coordinator(
    study: Study, build_run: Callable[[Study, Callable[..., Any]], Artifact[RunSummary]]
) -> Artifact[RunSummary]:
    with study.open_draft() as writable_study:
        run = build_run(writable_study, lambda task: _broadcast_message(task).run())
    _broadcast_message(run.id)
    return run


def _run_worker(study: Study) -> Artifact[RunSummary]:
    try:
        while not isinstance(message := _broadcast_message(), str):
            message.run()
    except RuntimeError as error:
        raise TrajcalError(f"Rank {dist.get_rank()} stopped: {str(error)[:200]}") from error
    return study.load_artifact(message)

"""Execution of shards on a Dask cluster."""

import io
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from trajcal.base import progress
from trajcal.base.errors import InputError, TrajcalError

_CONNECT_TIMEOUT_S = 10
_NO_WORKER_TIMEOUT_S = 120.0  # long enough for a worker to restart
_POLL_INTERVAL_S = 2.0
_client: ContextVar[Any] = ContextVar("client", default=None)


@contextmanager
def on_cluster(scheduler: str) -> Iterator[None]:
    """Run the shards of the enclosed steps on a Dask cluster, whose workers must see the study at the same path.

    Args:
        scheduler: The scheduler's address, such as `tcp://host:8786`.
    """
    try:
        from distributed import Client
    except ImportError:
        raise InputError('A cluster needs the extra `cluster`. Install it with: pip install ".[cluster]"') from None
    try:
        client = Client(scheduler, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {scheduler}.") from error
    token = _client.set(client)
    try:
        yield
    finally:
        _client.reset(token)
        client.close()


def is_on_cluster() -> bool:
    return _client.get() is not None


def check_worker_access(study_path: Path) -> None:
    """Raise `InputError` if a worker of the active cluster cannot write to the study. Without a cluster, do nothing.

    Args:
        study_path: The study directory.
    """
    if not is_on_cluster():
        return
    access_by_worker = _client.get().run(os.access, str(study_path), os.R_OK | os.W_OK | os.X_OK, on_error="ignore")
    if denied_workers := sorted(worker for worker, has_access in access_by_worker.items() if not has_access):
        raise InputError(
            f"The worker {denied_workers[0]} cannot write to {study_path}. A study is private to the account that made "
            "it, so start the workers under that account, on machines that have the directory at this path."
        )


class _ShardFuture:
    """A Dask future whose `result` fails if the cluster stays without workers. Dask itself would wait for ever."""

    def __init__(self, future: Any) -> None:
        self.future = future
        self.cancel = future.cancel

    def result(self) -> Any:
        """Wait for the task, and return its result or raise its exception."""
        last_worker_time = time.monotonic()
        while True:
            try:
                return self.future.result(_POLL_INTERVAL_S)
            except TimeoutError:
                if self.future.done():
                    return self.future.result()
            if self.future.client.nthreads():
                last_worker_time = time.monotonic()
            elif time.monotonic() - last_worker_time > _NO_WORKER_TIMEOUT_S:
                raise TrajcalError(
                    f"The Dask scheduler has had no workers for {_NO_WORKER_TIMEOUT_S:g} s. Start one with "
                    "`dask worker ADDRESS` and repeat the command, which resumes."
                )
            else:
                progress.report_progress("Waiting for a Dask worker")


def submit_shards(function: Callable[[int], Any], shards: Sequence[int]) -> list[Any]:
    """Submit one task per shard to the active cluster, and return the futures.

    The function is transferred once, as the result of a task. Unlike scattered data, Dask can recompute that if the
    workers that hold it fail. It is sent as bytes, because the scheduler unpickles a task's other arguments.

    Args:
        function: Called with a shard index. It may hold a model, which the workers run on their CPUs.
        shards: The shard indices.
    """
    import dask

    client = _client.get()
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "2GB"}):  # a model is meant to be large
        function_future = client.submit(pickle.loads, serialize_for_cpu(function), pure=False)
    return [_ShardFuture(client.submit(_call_on_shard, function_future, shard, pure=False)) for shard in shards]


def serialize_for_cpu(value: object) -> bytes:
    """Pickle a value with all of its torch tensors on the CPU, so that a machine without a GPU can load it.

    Args:
        value: Any picklable value. It is not modified.
    """
    import cloudpickle

    torch = sys.modules.get("torch")

    class CpuPickler(cloudpickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            if torch and isinstance(item, torch.Tensor) and item.device.type != "cpu":
                tensor = item.detach().cpu()
                if isinstance(item, torch.nn.Parameter):
                    tensor = torch.nn.Parameter(tensor, item.requires_grad)
                return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            return super().reducer_override(item)

    buffer = io.BytesIO()
    CpuPickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


def _call_on_shard(function: Callable[[int], Any], shard: int) -> Any:
    return function(shard)

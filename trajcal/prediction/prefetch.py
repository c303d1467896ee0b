"""Preparation of a device's next inputs in background threads."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

_MAX_THREADS = 16


def count_loader_threads(device: torch.device) -> int:
    """Return how many threads should prepare inputs: none for the CPU, whose cores torch already uses.

    Args:
        device: Device that consumes the inputs. The ranks on one machine share its cores.
    """
    cores = int(os.environ.get("TRAJCAL_THREADS") or os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return 0 if device.type == "cpu" else min(max(cores - 1, 1), _MAX_THREADS)


def map_with_prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Generator[Result, None, None]:
    """Yield `function(item)` in order, computing up to `thread_count` later results meanwhile.

    Args:
        function: A thread-safe function.
        items: Consumed lazily, in the calling thread.
        thread_count: Number of background threads. With 0, each result is computed on demand.
    """
    if not thread_count:
        yield from map(function, items)
        return
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(thread_count) as executor:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

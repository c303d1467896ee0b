"""Execution of training steps: eagerly on any device, or as replays of CUDA graphs."""

import math
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from trajcal.base.devices import move_tensors, use_tf32

_ALIGNMENT_BYTES = 256
_WARMUP_STEPS = 2  # eager steps of each layout, which create the optimiser's state and the libraries' workspaces
_MAX_GRAPHS = 64
_MAX_QUEUED_STEPS = 32  # bounds the pinned memory that steps waiting for the GPU hold
Layout = tuple[tuple[torch.dtype, tuple[int, ...]], ...]  # dtype and padded shape of each tensor


class EagerRunner:
    """Runs a step operation by operation.

    A runner does not store the step. In a reference cycle with its trainer, its graphs would be destroyed by the
    garbage collector, possibly during another capture, which CUDA forbids.

    Args:
        device: Device of the network.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Set up the device for a sequence of steps."""
        with use_tf32(self.device):
            yield

    def stage_inputs(self, inputs: Any) -> Any:
        """Do the host's part of a transfer. This may run in any thread.

        Args:
            inputs: The step's argument, as CPU tensors.
        """
        return inputs

    def run_step(self, step: Callable[[Any], None], staged: Any) -> None:
        """Start one step, without waiting for its result.

        Args:
            step: Trains on nested tuples of device tensors. It must be the same function in every call.
            staged: Result of `stage_inputs`.
        """
        step(move_tensors(staged, self.device))


class PackedInputs(NamedTuple):
    """The tensors of one step in one buffer of bytes."""

    buffer: torch.Tensor
    layout: Layout
    structure: Any  # the nesting of the tensors


class GraphRunner(EagerRunner):
    """Runs a step as one asynchronous copy from the host and one replay of a CUDA graph.

    A graph has fixed shapes, so the first dimension of each tensor is padded with zeros to one of four sizes per power
    of two, and one graph is captured for each layout that recurs. Other layouts run eagerly, as do all steps after a
    failed capture. The step must give zeros no effect, and must read its variable inputs only from tensors.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.graphs: dict[Layout, tuple[torch.Tensor, Callable[[], None]]] = {}  # input buffer and replay function
        self.layout_counts: Counter[Layout] = Counter()
        self.can_capture = True
        self.backend = CudaBackend(device)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Set up the device for a sequence of steps."""
        with super().activate(), self.backend.use_stream(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*constructed with capturable=True")  # torch's remark on warm-up steps
            yield

    def stage_inputs(self, inputs: Any) -> PackedInputs:
        """Pad the tensors and pack them into one pinned buffer. This may run in any thread.

        Args:
            inputs: The step's argument, as CPU tensors with at least one dimension.
        """
        tensors, structure = tree_flatten(inputs)
        layout = tuple((tensor.dtype, (compute_padded_size(len(tensor)), *tensor.shape[1:])) for tensor in tensors)
        buffer = self.backend.allocate_pinned(sum(_count_aligned_bytes(*entry) for entry in layout))
        for tensor, view in zip(tensors, _split_buffer(buffer, layout), strict=True):
            array = view.numpy()  # torch's copy would start a pool of threads in each loader thread
            array[: len(tensor)] = tensor.numpy()
            array[len(tensor) :] = 0
        return PackedInputs(buffer, layout, structure)

    def run_step(self, step: Callable[[Any], None], staged: PackedInputs) -> None:
        """Start one step, without waiting for its result.

        Args:
            step: Trains on nested tuples of device tensors. It must be the same function in every call.
            staged: Result of `stage_inputs`.
        """
        self.backend.limit_queue()
        if staged.layout in self.graphs:
            buffer, replay = self.graphs[staged.layout]
            buffer.copy_(staged.buffer, non_blocking=True)
            replay()
            return
        buffer = staged.buffer.to(self.device, non_blocking=True)
        inputs = tree_unflatten(list(_split_buffer(buffer, staged.layout)), staged.structure)
        self.layout_counts[staged.layout] += 1
        if self.can_capture and self.layout_counts[staged.layout] > _WARMUP_STEPS and len(self.graphs) < _MAX_GRAPHS:
            try:
                replay = self.backend.capture_graph(lambda: step(inputs))
            except RuntimeError as error:
                self.can_capture = False
                self.graphs.clear()
                reason = str(error).partition("\n")[0]
                warnings.warn(f"CUDA graph capture failed, so training continues eagerly: {reason}", stacklevel=1)
            else:
                self.graphs[staged.layout] = buffer, replay
                replay()  # a capture only records
                return
        step(inputs)


def compute_padded_size(size: int) -> int:
    """Round a size up to three significant bits, which adds less than a quarter.

    Args:
        size: Length of a tensor's first dimension.
    """
    unit = 1 << max(size.bit_length() - 3, 0)
    return math.ceil(size / unit) * unit


def _count_aligned_bytes(dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    return math.ceil(math.prod(shape) * dtype.itemsize / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def _split_buffer(buffer: torch.Tensor, layout: Layout) -> Iterator[torch.Tensor]:
    offset = 0
    for dtype, shape in layout:
        yield buffer[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
        offset += _count_aligned_bytes(dtype, shape)


class CudaBackend:
    """The CUDA calls of a `GraphRunner`.

    Args:
        device: A CUDA device.
    """

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)  # the default stream cannot be captured
        self.memory_pool = torch.cuda.graph_pool_handle()  # shared, as no graph's output outlives its replay
        self.events: deque[Any] = deque()

    @contextmanager
    def use_stream(self) -> Iterator[None]:
        """Run the enclosed work on the capture stream, in order with the work before and after it."""
        outer_stream = torch.cuda.current_stream()
        self.stream.wait_stream(outer_stream)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            outer_stream.wait_stream(self.stream)

    def allocate_pinned(self, byte_count: int) -> torch.Tensor:
        """Allocate host memory that the GPU can read asynchronously.

        Args:
            byte_count: Size of the buffer.
        """
        return torch.empty(byte_count, dtype=torch.uint8, pin_memory=True)

    def limit_queue(self) -> None:
        """Block if the host is far ahead of the GPU. The GPU itself never waits for this."""
        self.events.append(self.stream.record_event())
        if len(self.events) > _MAX_QUEUED_STEPS:
            self.events.popleft().synchronize()

    def capture_graph(self, function: Callable[[], None]) -> Callable[[], None]:
        """Record the GPU work of a function without running it, and return the function that replays it.

        Args:
            function: Must not synchronise.
        """
        graph = torch.cuda.CUDAGraph()
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        generator_state = generator.clone_state()
        try:
            # Loader threads allocate pinned memory meanwhile, which the default error mode forbids.
            with torch.cuda.graph(graph, self.memory_pool, self.stream, capture_error_mode="thread_local"):
                function()
        except RuntimeError:
            generator.graphsafe_set_state(generator_state)  # a failed capture leaves the old state in capture mode
            raise
        return graph.replay

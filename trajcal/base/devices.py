"""Torch device selection and locking, and tensor serialisation without pickle.

Tensors are float32. On CUDA, recurrent layers and the matrix products of training round their inputs to TF32. Autocast
is not used: it runs cuDNN's recurrent layers in float16 regardless of the requested dtype, and float16 gradients
underflow without loss scaling.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch.utils._pytree import tree_map_only

from trajcal.base.errors import InputError, TrajcalError

_ACCELERATOR_LOCK = threading.RLock()


def list_available_devices() -> list[str]:
    """Return the names of the available torch devices, fastest first."""
    availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    return [name for name, is_available in availability.items() if is_available]


def select_device(name: str, *, is_small_job: bool = False) -> torch.device:
    """Return the named torch device, or raise `InputError` if it is unavailable.

    Args:
        name: "cpu", "cuda", "mps", or "auto" for the fastest available device.
        is_small_job: Whether the CPU would finish in about the time a GPU takes to start. "auto" then selects the CPU.
    """
    available = list_available_devices()
    if name != "auto" and name not in available:
        raise InputError(f"This machine has no {name} device. Set --device to {' or '.join(available)}.")
    return torch.device(available[-1 if is_small_job else 0] if name == "auto" else name)


def describe_device(device: torch.device) -> str:
    """Return a device's type and, for CUDA, its name and memory.

    Args:
        device: An available device.
    """
    if device.type != "cuda":
        return device.type
    properties = torch.cuda.get_device_properties(device)
    return f"cuda ({properties.name}, {properties.total_memory / 2**30:.0f} GiB)"


def measure_gpu_memory(device: torch.device) -> dict[str, float]:
    """Return `gpu_memory_mb`, the memory that this process holds on a GPU. For the CPU, the result is empty.

    Args:
        device: Device in use.
    """
    if device.type == "cpu":
        return {}
    byte_count = torch.cuda.memory_reserved(device) if device.type == "cuda" else torch.mps.driver_allocated_memory()
    return {"gpu_memory_mb": byte_count / 1e6}


@contextmanager
def use_tf32(device: torch.device) -> Iterator[None]:
    """Let the enclosed matrix products use TF32 on CUDA.

    Args:
        device: Device in use. Other types are unaffected.
    """
    if device.type != "cuda":
        yield
        return
    previous_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous_precision)


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """Convert an array to a CPU tensor, sharing its memory if possible.

    Args:
        array: Source array. float64 is cast to float32, because MPS does not support it.
    """
    dtype = np.float32 if array.dtype == np.float64 else array.dtype
    return torch.from_numpy(np.require(array, dtype, requirements=["C", "W"]))


def move_tensors[Tensors](tensors: Tensors, device: torch.device) -> Tensors:
    """Copy CPU tensors to a device. Copies to CUDA are asynchronous.

    Args:
        tensors: A tensor, or nested tuples of tensors.
        device: Target device.
    """

    def move_tensor(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)

    return tensors if device.type == "cpu" else tree_map_only(torch.Tensor, move_tensor, tensors)


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Convert an array to a tensor on a device.

    Args:
        array: Source array. float64 is cast to float32.
        device: Target device.
    """
    return move_tensors(to_tensor(array), device)


def lock_device(device: torch.device) -> AbstractContextManager[object]:
    """Return a context manager that gives one thread exclusive use of a GPU.

    Shards are processed in threads, and torch's MPS backend is not thread-safe.

    Args:
        device: Device to lock. The CPU is never locked.
    """
    return nullcontext() if device.type == "cpu" else _ACCELERATOR_LOCK


@contextmanager
def handle_out_of_memory() -> Iterator[None]:
    """Convert an out-of-memory error on any device to a `TrajcalError` that names the settings to reduce."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        markers = ("out of memory", "can't allocate memory")
        if isinstance(error, MemoryError) or any(marker in str(error) for marker in markers):
            message = "The run ran out of memory. Lower the batch size or the width, or use fewer blocks."
            raise TrajcalError(message) from None
        raise


def save_tensors(path: Path, tensors: Mapping[str, torch.Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write tensors to a safetensors file as CPU tensors, so that any machine can load them.

    Args:
        path: Output file.
        tensors: Tensors by name, on any device.
        metadata: Strings to store in the file header.
    """
    save_file({name: tensor.detach().cpu().clone().contiguous() for name, tensor in tensors.items()}, path, metadata)

"""Background compilation of the kernels, once per installation.

Numba compiles under a global lock, so each core gets a process. The processes share no parent: each takes the next
kernel of `kernel_signatures.json` whose file lock is free, and exits when none is left. A kernel that is missing from
that file, or is called with other types, is compiled at its first call as usual.
"""

import itertools
import json
import os
import pkgutil
import subprocess
import sys
import threading
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

SIGNATURES_PATH = Path(__file__).with_name("kernel_signatures.json")
_MAX_PROCESS_COUNT = 8  # more would not finish sooner, as the slowest kernel takes over a fifth of the total time
_NICENESS = 10


@cache
def start_precompilation(*, reserved_core_count: int = 0) -> bool:
    """Start the background processes at the first call in this process, unless `TRAJCAL_PRECOMPILE` is 0.

    Args:
        reserved_core_count: Cores that the caller keeps busy itself. At least one process is started.

    Returns:
        Whether any kernel was left to compile.
    """
    if os.environ.get("TRAJCAL_PRECOMPILE") == "0" or os.environ.get("NUMBA_DISABLE_JIT", "0") != "0":
        return False
    pending_count = len(list_pending_kernels())
    free_core_count = max(1, (os.process_cpu_count() or 1) - reserved_core_count)
    for index in range(min(pending_count, free_core_count, _MAX_PROCESS_COUNT)):
        # The processes stay in this process group, so Ctrl+C ends them too. They inherit no pipe to keep open.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(index)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            creationflags=getattr(subprocess, "BELOW_NORMAL_PRIORITY_CLASS", 0),
        )
        threading.Thread(target=process.wait, daemon=True).start()
    return pending_count > 0


def read_signatures() -> dict[str, list[list[Any]]]:
    """Read the encoded signatures by the kernel's qualified name, slowest to compile first."""
    return json.loads(SIGNATURES_PATH.read_text(encoding="utf-8"))


def list_pending_kernels() -> list[str]:
    """List the kernels that this installation has not precompiled. It is empty if there is no writable cache."""
    directory = _find_state_directory()
    return [name for name in read_signatures() if not _get_marker_path(directory, name).exists()] if directory else []


def _find_state_directory() -> Path | None:
    from trajcal.base.kernels import find_precompilation_directory  # imports NumPy, which `--help` does not need

    return find_precompilation_directory()


def _get_marker_path(directory: Path, kernel_name: str) -> Path:
    return directory / _compute_installation_id() / kernel_name


@cache
def _compute_installation_id() -> str:
    """Return an id that changes when trajcal, Numba or Python is replaced, without importing Numba."""
    from importlib.util import find_spec

    numba_spec = find_spec("numba")
    assert numba_spec and numba_spec.origin
    modification_times = [path.stat().st_mtime_ns for path in (SIGNATURES_PATH, Path(numba_spec.origin))]
    return f"{zlib.crc32(repr([sys.version, modification_times]).encode()):08x}"


def encode_type(numba_type: Any) -> Any:
    """Convert a Numba type to a JSON value.

    Args:
        numba_type: A scalar, record, array, tuple or named tuple type.

    Returns:
        A name such as `int64` or `float32 2C readonly`, a list for a tuple, or a dictionary for the other types.
    """
    from numba import types
    from numpy.lib.format import dtype_to_descr

    if isinstance(numba_type, types.Array):
        shape = f"{numba_type.ndim}{numba_type.layout}" + ("" if numba_type.mutable else " readonly")
        if isinstance(numba_type.dtype, types.Record):
            return {"record": dtype_to_descr(numba_type.dtype.dtype), "array": shape}
        return f"{numba_type.dtype} {shape}"
    tuple_type: Any = numba_type  # Numba's stubs omit the members of tuple types
    if isinstance(numba_type, types.BaseNamedTuple):
        tuple_class = tuple_type.instance_class
        return {
            "class": f"{tuple_class.__module__}.{tuple_class.__name__}",
            "fields": list(map(encode_type, tuple_type)),
        }
    if isinstance(numba_type, types.BaseTuple):
        return list(map(encode_type, tuple_type))
    if isinstance(numba_type, types.Number | types.Boolean):
        return str(numba_type)
    raise TypeError(f"Cannot encode the Numba type {numba_type}.")


def decode_type(encoded_type: Any) -> Any:
    """Convert a JSON value back to a Numba type.

    Args:
        encoded_type: A result of `encode_type`.
    """
    import numpy as np
    from numba import from_dtype, types
    from numpy.lib.format import descr_to_dtype

    match encoded_type:
        case list():
            return types.BaseTuple.from_types(list(map(decode_type, encoded_type)))
        case {"class": class_name, "fields": fields}:
            return types.BaseTuple.from_types(list(map(decode_type, fields)), pkgutil.resolve_name(class_name))
        case {"record": fields, "array": shape}:
            dtype = descr_to_dtype(fields)
        case _:
            dtype_name, _, shape = encoded_type.partition(" ")
            dtype = np.dtype(dtype_name)
    if not shape:
        return from_dtype(dtype)
    return types.Array(from_dtype(dtype), int(shape[0]), shape[1], readonly=shape.endswith("readonly"))


def compile_pending_kernels(process_index: int) -> None:
    """Compile the pending kernels, first those that no other process has locked.

    Args:
        process_index: This process's slot. If another holds it, this one returns, so commands that start together
            share one process per core.
    """
    from filelock import FileLock, Timeout

    from trajcal.base.kernels import KERNEL_LOCK_TIMEOUT_S

    directory = _find_state_directory()
    if directory is None:
        return
    with suppress(Timeout), FileLock(directory / f"process-{process_index}.lock", blocking=False):
        # The second pass waits for the kernels that were locked in the first, since a command writes no marker.
        for timeout_s, (name, signatures) in itertools.product((0, KERNEL_LOCK_TIMEOUT_S), read_signatures().items()):
            marker_path = _get_marker_path(directory, name)
            with suppress(Timeout), FileLock(directory / f"{name}.lock", timeout=timeout_s):
                if not marker_path.exists():
                    # A failure is not retried: the first real call compiles the kernel, and reports any error.
                    with suppress(Exception):
                        _compile_kernel(name, signatures)
                    marker_path.parent.mkdir(exist_ok=True)
                    marker_path.touch()


def _compile_kernel(name: str, signatures: list[list[Any]]) -> None:
    from trajcal.base.kernels import get_dispatcher

    dispatcher = get_dispatcher(pkgutil.resolve_name(name).__wrapped__)
    for signature in signatures:
        dispatcher.compile(tuple(map(decode_type, signature)))


if __name__ == "__main__":
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    compile_pending_kernels(int(sys.argv[1]))

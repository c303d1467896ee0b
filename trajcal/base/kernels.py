"""Numba compilation of per-user loops, and the on-disk cache of the compiled code."""

import hashlib
import inspect
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any, cast

import numpy as np

_FASTMATH_FLAGS = {"contract", "arcp", "reassoc", "nsz", "afn"}  # all but those that assume no NaN or infinity
_JIT_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": _FASTMATH_FLAGS}
_IMPORT_PATTERN = re.compile(r"^from ([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)
# Each entry is the callable that other kernels refer to, its implementation, and its extra JIT options.
_pending_overloads: list[tuple[Callable[..., Any], Callable[..., Any], dict[str, Any]]] = []
_dispatchers: dict[Callable[..., Any], Any] = {}  # by undecorated function, in order of first use
_dispatcher_lock = threading.Lock()
KERNEL_LOCK_TIMEOUT_S = 30


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function with Numba, cached on disk and without the GIL, so that shards run in parallel threads.

    Numba is slow to import, so it is imported at the first call of any kernel.

    Args:
        function: A module-level function in Numba's nopython subset.

    Returns:
        A wrapper that both Python and other kernels can call.
    """

    @wraps(function)
    def call_kernel(*args: Any, **kwargs: Any) -> Any:
        if function not in _dispatchers:
            _compile_under_lock(function, args)
        return get_dispatcher(function)(*args, **kwargs)

    _pending_overloads.append((call_kernel, function, {}))
    return cast(Function, call_kernel)


def inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Make a function callable from the inner loops of kernels, inlined and without reference counting.

    Args:
        function: A function in Numba's nopython subset that allocates no array.

    Returns:
        `function` itself, which runs uncompiled when Python calls it.
    """
    # `_nrt` is private, so pyproject.toml caps Numba's version. It takes the cleaning kernels from 0.25 to 0.19 CPU
    # seconds on the sample city's 215,000 records (Numba 0.68, median of three runs).
    _pending_overloads.append((function, function, {"forceinline": True, "_nrt": False}))
    return function


def get_dispatcher(function: Callable[..., Any]) -> Any:
    """Return the Numba dispatcher of a kernel, creating it at the first request.

    Args:
        function: The undecorated function, which is the kernel's `__wrapped__`.
    """
    with _dispatcher_lock:
        if function not in _dispatchers:
            _dispatchers[function] = _create_dispatcher(function)
        return _dispatchers[function]


def list_dispatchers() -> list[Any]:
    """List the Numba dispatchers of the kernels that Python has called in this process, in order of first call."""
    with _dispatcher_lock:
        return list(_dispatchers.values())


@cache
def find_cache_directory(package_directory: Path) -> Path | None:
    """Find or create the directory for the compiled kernels of one installed package.

    Args:
        package_directory: The directory of the top-level package.

    Returns:
        The first writable directory under `NUMBA_CACHE_DIR`, the package's `__pycache__` and the user's cache
        directory, or None if none is writable.
    """
    installation = f"{package_directory.name}-{hashlib.sha256(os.fsencode(package_directory)).hexdigest()[:12]}"
    candidates = [package_directory / "__pycache__" / "kernels"]
    if configured_root := os.environ.get("NUMBA_CACHE_DIR"):
        candidates.insert(0, Path(configured_root, installation).absolute())
    with suppress(RuntimeError):  # the account has no home directory
        user_root = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache"
        candidates.append(Path(user_root, "numba", installation))
    return next(filter(_ensure_writable, candidates), None)


def find_precompilation_directory() -> Path | None:
    """Return the directory of the background compilation's locks and markers, or None if there is no writable cache."""
    cache_directory = find_cache_directory(Path(__file__).parents[1])
    return cache_directory and cache_directory / "precompilation"


def _compile_under_lock(function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    """Compile or load a kernel under its file lock, so that this and a background process do not both compile it."""
    directory = find_precompilation_directory()
    if not (directory and directory.is_dir()):
        return
    from filelock import FileLock
    from numba import typeof

    lock_path = directory / f"{function.__module__}.{function.__name__}.lock"
    with suppress(OSError), FileLock(lock_path, timeout=KERNEL_LOCK_TIMEOUT_S):  # a timeout is an OSError
        dispatcher = get_dispatcher(function)
        is_jit_enabled = dispatcher is not function
        if is_jit_enabled and len(args) == function.__code__.co_argcount:
            dispatcher.compile(tuple(map(typeof, args)))


def _ensure_writable(directory: Path) -> bool:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return False
    return True


def _create_dispatcher(function: Callable[..., Any]) -> Any:
    import numba

    while _pending_overloads:
        _register_overload(*_pending_overloads.pop())
    options: dict[str, Any] = _JIT_OPTIONS | {"nogil": True, "no_cfunc_wrapper": True}
    cache_directory = _create_module_cache(function.__module__, Path(inspect.getfile(function)))
    if cache_directory is None:
        return numba.njit(**options)(function)
    with _override_numba_config(CACHE_DIR=str(cache_directory), CACHE_LOCATOR_CLASSES=""):
        return numba.njit(cache=True, **options)(function)


@contextmanager
def _override_numba_config(**settings: str) -> Iterator[None]:
    """Numba reads its cache settings when a function is decorated, so other libraries keep their own."""
    from numba import config

    previous_settings = {name: getattr(config, name) for name in settings}
    vars(config).update(settings)
    try:
        yield
    finally:
        vars(config).update(previous_settings)


def _register_overload(target: Callable[..., Any], implementation: Callable[..., Any], options: dict[str, Any]) -> None:
    """Let kernels call `target`. An overload has no wrapper for Python callers, which saves much compile time."""
    from numba.extending import overload

    jit_options: Any = _JIT_OPTIONS | options
    overload(target, jit_options=jit_options, strict=False)(lambda *args, **kwargs: implementation)


@cache
def _create_module_cache(module_name: str, module_path: Path) -> Path | None:
    """Create the cache directory for the current source of a module, and delete those of its earlier versions.

    Numba validates a cached kernel against its own file only, although it compiles in the kernels and constants that
    the file imports. The directory is therefore named by a digest of all those files.
    """
    package_name = module_name.partition(".")[0]
    import_root = module_path.parents[module_name.count(".")]
    package_cache = find_cache_directory(import_root / package_name if "." in module_name else import_root)
    if package_cache is None:
        return None
    module_cache = package_cache / module_name / _hash_sources(module_path, package_name, import_root)
    if not module_cache.is_dir():
        for outdated_cache in set(module_cache.parent.glob("*")) - {module_cache}:
            shutil.rmtree(outdated_cache, ignore_errors=True)
    return module_cache if _ensure_writable(module_cache) else None


def _hash_sources(module_path: Path, package_name: str, import_root: Path) -> str:
    """Hash a module's file and every file of its package that it imports, directly or transitively."""
    paths = [module_path]
    digest = hashlib.sha256()
    for path in paths:
        source = path.read_text(encoding="utf-8")
        digest.update(source.encode())
        for imported_module, names in _IMPORT_PATTERN.findall(source):
            if imported_module.partition(".")[0] == package_name:
                base = import_root.joinpath(*imported_module.split("."))
                candidates = [base.with_suffix(".py"), *(base / f"{name}.py" for name in re.findall(r"\w+", names))]
                paths += [candidate for candidate in candidates if candidate not in paths and candidate.is_file()]
    return digest.hexdigest()[:16]


@inline_kernel
def find_sorted(values: np.ndarray, low: int, high: int, target_value: int) -> int:
    """Find a value in a sorted range by branch-free binary search.

    Args:
        values: Array of shape (n,), ascending within the range.
        low: First index of the range.
        high: Index after the last of the range.
        target_value: The value to find.

    Returns:
        The index of the value in `values`, or -1 if the range does not hold it.
    """
    if low == high:
        return -1
    size = high - low
    while size > 1:
        half = size // 2
        low += half * (values[low + half] <= target_value)  # a product, as a branch here is mispredicted half the time
        size -= half
    return low if values[low] == target_value else -1

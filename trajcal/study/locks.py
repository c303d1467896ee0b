"""File locks that coordinate concurrent commands on a study. Reads take no lock.

| Lock | Holder | Duration |
|---|---|---|
| commit | the writer of the manifest | the write |
| build-ID | the builder of that artifact | the build |
| imports | a command that changes the study's inputs | the command |
| use | every command that modifies the study: shared, or exclusive if it deletes artifacts | the command |
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, ReadWriteLock, Timeout

from trajcal.base import progress

LOCKS_DIRECTORY = "locks"
_POLL_INTERVAL_S = 0.5


@contextmanager
def acquire_lock(study_path: Path, name: str) -> Iterator[None]:
    """Hold one of the study's exclusive locks for the enclosed block, waiting for it if necessary.

    Args:
        study_path: The study's directory.
        name: Lock name, such as `commit`.
    """
    with _wait_for_lock(FileLock(study_path / LOCKS_DIRECTORY / f"{name}.lock").acquire):
        yield


@contextmanager
def acquire_use_lock(study_path: Path, *, exclusive: bool) -> Iterator[None]:
    """Hold the study's read-write lock, which prevents other commands from deleting artifacts.

    Args:
        study_path: The study's directory.
        exclusive: Wait until no other command holds the lock, and keep them out.
    """
    with (
        closing(_create_use_lock(study_path)) as lock,
        _wait_for_lock(lock.acquire_write if exclusive else lock.acquire_read),
    ):
        yield


@contextmanager
def try_exclusive_lock(study_path: Path) -> Iterator[bool]:
    """Try to hold the read-write lock exclusively without waiting, and yield whether that succeeded.

    Args:
        study_path: The study's directory.
    """
    with closing(_create_use_lock(study_path)) as lock:
        try:
            lock.acquire_write(blocking=False)
        except Timeout:
            yield False
        else:
            yield True


def _create_use_lock(study_path: Path) -> ReadWriteLock:
    (study_path / LOCKS_DIRECTORY).mkdir(exist_ok=True)
    return ReadWriteLock(study_path / LOCKS_DIRECTORY / "use.lock", is_singleton=False)


def _wait_for_lock(acquire: Callable[..., AbstractContextManager[Any]]) -> AbstractContextManager[Any]:
    while True:
        try:
            return acquire(timeout=_POLL_INTERVAL_S)
        except Timeout:
            progress.report_progress("Waiting for another step on this study")

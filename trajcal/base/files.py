"""Atomic file writes and deletions, JSON serialisation, and checksums."""

import hashlib
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trajcal.base.errors import StudyError


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary sibling path, and on success sync it to disk and rename it to `path`.

    Args:
        path: File to create or replace.
    """
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield temporary_path
        sync_file(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def delete_directory(directory: Path) -> None:
    """Delete a directory, if it exists. It is renamed first, so a killed process leaves no partial directory at its
    path.

    Args:
        directory: Directory to delete.
    """
    tombstone = directory.with_name(f".deleted-{uuid.uuid4().hex[:8]}")
    try:
        directory.rename(tombstone)
    except FileNotFoundError:
        return
    shutil.rmtree(tombstone)


def sync_file(path: Path) -> None:
    """Flush a file to disk with `fsync`.

    Args:
        path: Existing file.
    """
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def write_json(path: Path, value: Any) -> None:
    """Write a JSON file atomically.

    Args:
        path: Output file.
        value: Value to serialise. Arrays become lists, and other non-JSON types become strings.
    """
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=1, default=_to_serializable), encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON file of a study, or raise `StudyError` if it is missing or invalid.

    Args:
        path: File to read.
    """
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (FileNotFoundError, ValueError) as error:
        raise make_damage_error(path) from error


def make_damage_error(path: Path) -> StudyError:
    """Create the error for a missing or damaged study file.

    Args:
        path: File to name in the message.
    """
    return StudyError(f"{path} is missing or damaged. Delete nothing, and run `trajcal check STUDY --repair`.")


def to_json_value(value: Any) -> Any:
    """Return a value after a JSON round trip: arrays become lists, and dates and paths become strings.

    Args:
        value: Value to convert.
    """
    return json.loads(json.dumps(value, default=_to_serializable))


def _to_serializable(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def hash_json(value: Any) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of a value's JSON form, with sorted keys.

    Args:
        value: Any value that `write_json` accepts.
    """
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_to_serializable).encode()).hexdigest()[:16]


def hash_file(path: Path) -> str:
    """Return a file's SHA-256 digest in hexadecimal.

    Args:
        path: File to read.
    """
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_checksum(path: Path) -> int:
    """Compute a file's CRC-32, which detects accidental corruption several times faster than SHA-256.

    Args:
        path: File to read.
    """
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            crc = zlib.crc32(chunk, crc)
    return crc

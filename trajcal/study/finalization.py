"""Finalisation of a completed build directory as an artifact."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from trajcal.base.files import compute_checksum, delete_directory, sync_file, write_json
from trajcal.study.artifact import METADATA_BACKUP_FILE, METADATA_FILE


def list_artifact_files(directory: Path) -> dict[str, Path]:
    """Return an artifact's data files by relative name, excluding metadata and scratch paths, which begin with a dot.

    Args:
        directory: Build directory or artifact directory.
    """
    files = {}
    for path in sorted(directory.rglob("*")):
        name = path.relative_to(directory).as_posix()
        is_scratch = name.startswith(".") or "/." in name
        if path.is_file() and not is_scratch and name not in (METADATA_FILE, METADATA_BACKUP_FILE):
            files[name] = path
    return files


def write_metadata(directory: Path, metadata: dict[str, Any], files: dict[str, Path]) -> None:
    """Sync the data files to disk, then write the metadata with their sizes and checksums, which completes the build.

    Args:
        directory: Build directory.
        metadata: Settings, parents, summary and other fields of the artifact.
        files: Data files by relative name.
    """
    with ThreadPoolExecutor() as pool:
        checksums = list(pool.map(_sync_and_checksum, files.values()))
    metadata = metadata | {
        "files": {name: path.stat().st_size for name, path in files.items()},
        "checksums": dict(zip(files, checksums, strict=True)),
    }
    write_json(directory / METADATA_BACKUP_FILE, metadata)
    write_json(directory / METADATA_FILE, metadata)


def _sync_and_checksum(path: Path) -> int:
    sync_file(path)
    return compute_checksum(path)


def publish_directory(directory: Path, target: Path) -> None:
    """Delete a completed build's scratch files and rename its directory to `target`.

    Args:
        directory: Build directory.
        target: The artifact's directory. An existing, damaged one is replaced.
    """
    for scratch in list(directory.rglob(".*")):
        if scratch.is_dir():
            shutil.rmtree(scratch)
        else:
            scratch.unlink(missing_ok=True)
    target.parent.mkdir(exist_ok=True)
    replaced = directory.with_name(f"replaced-{directory.name}")
    delete_directory(replaced)
    if target.exists():
        target.rename(replaced)
    directory.rename(target)
    delete_directory(replaced)

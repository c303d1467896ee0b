"""`make sample`: build the archive of the finished sample study with the public API."""

import io
import json
import sys
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import trajcal
from trajcal.base.directories import get_sample_directory
from trajcal.base.files import to_json_value, write_atomically
from trajcal.release.sample import SAMPLE_ARCHIVE_NAME, SAMPLE_DIRECTORY_PLACEHOLDER, hash_sample_files

BUILD_HEADER = "TRAJCAL.build"  # the archive's PAX header that holds `describe_build()`
SAMPLE_TIMEZONE = "Asia/Shanghai"

# Each entry is a function of the public API and its keywords. A `Path` is relative to the sample files' directory.
BUILD_COMMANDS: list[tuple[Callable[..., Any], dict[str, Any]]] = [
    (
        trajcal.import_records,
        {"files": Path("records.csv.gz"), "towers": Path("towers.csv"), "timezone": SAMPLE_TIMEZONE},
    ),
    (trajcal.build_blocks, {"roads": Path("roads.geojson"), "water": Path("water.geojson"), "count": 120}),
    (trajcal.import_truth, {"file": Path("truth_users.csv")}),
    (trajcal.clean, {}),
    (trajcal.count_people, {}),
    (trajcal.score, {}),
    (trajcal.select, {}),
    (trajcal.create_round, {"size": 10}),
    *((trajcal.train, {"model": model}) for model in ("stay", "markov", "own-markov")),
    *((trajcal.train, {"seed": seed}) for seed in range(3)),
    (trajcal.predict, {"days": 1}),
    (
        trajcal.import_counts,
        {"files": Path("counts.csv.gz"), "cells": Path("cells.geojson"), "timezone": SAMPLE_TIMEZONE},
    ),
    (trajcal.forecast_volumes, {"step_minutes": 60}),
    (trajcal.capacity_alerts, {}),
    (trajcal.forecast_next_hours, {}),
    (trajcal.predictability, {}),
    *((trajcal.forecast, {"model": model}) for model in ("random", "majority", "walk", "mln")),
]


def build_sample_study(study_directory: Path) -> None:
    """Build the sample study.

    Args:
        study_directory: A new or empty directory.
    """
    for function, options in BUILD_COMMANDS:
        print(function.__name__, to_json_value(options), file=sys.stderr)
        keywords = {
            name: get_sample_directory() / value if isinstance(value, Path) else value
            for name, value in options.items()
        }
        function(study_directory, **keywords)


def describe_build() -> dict[str, Any]:
    """Return the build commands and the digests of the sample files. An archive that records other values is stale."""
    commands = [(function.__name__, options) for function, options in BUILD_COMMANDS]
    return to_json_value({"commands": commands, "files": hash_sample_files()})


def pack_study(study_directory: Path, archive_path: Path) -> None:
    """Archive a study's manifest and artifacts, without its keys, ledger, locks, file owners and local paths.

    Args:
        study_directory: A study that was built from the sample files.
        archive_path: The `.tar.xz` file to write.
    """
    paths = [*study_directory.glob("manifest*.json"), *study_directory.glob("artifacts/**/*")]
    local_prefix = json.dumps(str(get_sample_directory() / "_"))[1:-2].encode()  # with the platform's separator
    headers = {BUILD_HEADER: json.dumps(describe_build())}
    with (
        write_atomically(archive_path) as temporary_path,
        tarfile.open(temporary_path, "w:xz", pax_headers=headers) as archive,
    ):
        for path in sorted(filter(Path.is_file, paths)):
            content = path.read_bytes()
            if path.suffix == ".json":
                content = content.replace(local_prefix, f"{SAMPLE_DIRECTORY_PLACEHOLDER}/".encode())
            member = tarfile.TarInfo(path.relative_to(study_directory).as_posix())
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def main() -> None:
    """Build the sample study in a temporary directory, and replace the archive beside the sample files."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        study_directory = Path(temporary_directory, "sample")
        build_sample_study(study_directory)
        pack_study(study_directory, get_sample_directory() / SAMPLE_ARCHIVE_NAME)


if __name__ == "__main__":
    main()

"""The synthetic sample study: unpacking its archive, and telling it from a study that holds other data."""

import json
import tarfile
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from trajcal.base.directories import get_sample_directory
from trajcal.base.errors import StudyError
from trajcal.base.files import hash_file
from trajcal.ingest.steps import SOURCE
from trajcal.study import Artifact, Study
from trajcal.traffic.steps import COUNT_FILE, COUNTS

SAMPLE_ARCHIVE_NAME = "study.tar.xz"
SAMPLE_DIRECTORY_PLACEHOLDER = "$SAMPLE_DIRECTORY"  # stands for the sample files' directory in the archive's JSON
# The sample records of earlier releases. Guests may still open a sample study that was built from them.
_EARLIER_RECORD_DIGESTS = {
    "583530cab9b723b843701d6a4d967eb3c00560d8823284263424e5739e406440",
    "52a724f83a523ff603400f0c3f2355fa97a1b8d9066fadb806bf07c13b862771",
    "a701720b6db921ab7a398d7d761199ef53a2c358df111352e63b7d3024f6864d",
}


def unpack_sample(study: Study) -> None:
    """Unpack the finished sample study, unless its directory already holds anything.

    The study is renamed into place when complete, so concurrent calls are safe. The archive holds no keys: each
    installation generates its own at first use.

    Args:
        study: The study to create.
    """
    if _is_occupied(study.path):
        return
    study.path.parent.mkdir(0o700, parents=True, exist_ok=True)
    archive_path = get_sample_directory() / SAMPLE_ARCHIVE_NAME
    with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=study.path.parent) as temporary_directory:
        staging_directory = Path(temporary_directory, "study")
        staging_directory.mkdir(0o700)
        try:
            with tarfile.open(archive_path, "r|xz") as archive:
                archive.extractall(staging_directory, filter="data")
        except (FileNotFoundError, tarfile.TarError) as error:
            raise StudyError(f"The sample archive {archive_path} is missing or damaged. Reinstall trajcal.") from error
        escaped_directory = json.dumps(get_sample_directory().as_posix())[1:-1]
        for path in staging_directory.rglob("*.json"):
            text = path.read_text(encoding="utf-8")
            if SAMPLE_DIRECTORY_PLACEHOLDER in text:
                path.write_text(text.replace(SAMPLE_DIRECTORY_PLACEHOLDER, escaped_directory), encoding="utf-8")
        try:
            staging_directory.rename(study.path)
        except OSError:
            if not _is_occupied(study.path):  # otherwise a concurrent call finished first
                raise


def _is_occupied(path: Path) -> bool:
    return path.is_file() or any(path.glob("*"))


def is_untouched_sample(study: Study) -> bool:
    """Check that all of a study's records and counts come from the files that ship with trajcal.

    Args:
        study: The study named `sample`. One that does not exist yet passes.
    """
    if not study.exists:
        return True
    sources: list[Artifact[Any]] = [*SOURCE.list_artifacts(study), *COUNT_FILE.list_artifacts(study)]
    sample_digests = _EARLIER_RECORD_DIGESTS.union(hash_sample_files().values())
    if any(source.settings.get("sha256") not in sample_digests for source in sources):
        return False
    imported_counts = [counts for counts in COUNTS.list_artifacts(study) if counts.settings.get("cells")]
    return all(Path(counts.settings["cells"]).parent.name == get_sample_directory().name for counts in imported_counts)


@cache
def hash_sample_files() -> dict[str, str]:
    """Return the SHA-256 digest of each sample file except the archive, by file name."""
    paths = [path for path in sorted(get_sample_directory().glob("[!.]*")) if path.name != SAMPLE_ARCHIVE_NAME]
    return {path.name: hash_file(path) for path in paths}

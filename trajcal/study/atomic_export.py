"""Atomic export of a file, so that a killed process leaves no hidden partial file outside the study."""

import errno
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trajcal.base.files import sync_file
from trajcal.study.study import Study


@contextmanager
def export_atomically(study: Study, output_path: Path, *, private: bool) -> Iterator[Path]:
    """Yield a temporary path inside the study, and on success move the file to `output_path`.

    The next prune or erasure removes what a killed process leaves in the study. Across file systems the file is copied
    to the visible name `NAME.partial` and then renamed.

    Args:
        study: Study whose `unfinished` directory holds the temporary file.
        output_path: Destination file.
        private: Make the file readable only by its owner.
    """
    (study.path / "unfinished").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="export-", dir=study.path / "unfinished") as directory:
        staged_path = Path(directory) / output_path.name
        yield staged_path
        if private:
            staged_path.chmod(0o600)
        sync_file(staged_path)
        try:
            staged_path.replace(output_path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _copy_across_filesystems(staged_path, output_path)


def _copy_across_filesystems(staged_path: Path, output_path: Path) -> None:
    partial_path = output_path.with_name(f"{output_path.name}.partial")
    try:
        partial_path.unlink(missing_ok=True)
        partial_path.touch(staged_path.stat().st_mode)
        shutil.copyfile(staged_path, partial_path)
        sync_file(partial_path)
        partial_path.replace(output_path)
    finally:
        partial_path.unlink(missing_ok=True)

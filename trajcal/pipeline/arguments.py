"""Validation of the paths and the time zone that commands receive."""

import glob
from collections.abc import Iterable
from pathlib import Path

from trajcal.base.errors import InputError
from trajcal.study import Study

type Files = str | Path | Iterable[str | Path]


def validate_output_path(out: str | Path) -> Path:
    """Return the path of an output file, after checking that its directory exists.

    Args:
        out: The path as given. `~` is expanded.
    """
    path = Path(out).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"Cannot write to {out}: the path must be a file in an existing directory.")
    return path


def resolve_timezone(study: Study, requested: str | None) -> str:
    """Return the study's time zone, or the requested one for a study that has none.

    Args:
        study: The study, which need not exist yet.
        requested: The value of `--timezone`, if given.

    Raises:
        InputError: If the two differ, or both are missing.
    """
    stored = study.timezone if study.exists else None
    if stored and requested and requested != stored:
        raise InputError(
            f"This study keeps {stored} time, not {requested}. If only the file's times are in {requested}, use "
            "--file-timezone instead of --timezone. `trajcal timezone` changes the study's time zone."
        )
    if timezone := stored or requested:
        return timezone
    raise InputError("A new study needs the city's time zone, such as --timezone Asia/Shanghai.")


def set_timezone(study: Study, requested: str | None) -> str:
    """Store the time zone of a new study, or check it against that of an existing one, and return it.

    Args:
        study: A draft of the study.
        requested: The value of `--timezone`, if given.
    """
    study.manifest["timezone"] = resolve_timezone(study, requested)
    return study.timezone


def find_files(files: Files) -> list[Path]:
    """Expand paths and glob patterns to the absolute paths of existing files and directories.

    Args:
        files: One path or pattern, or several. Each must match something.
    """
    paths: list[Path] = []
    for pattern in [files] if isinstance(files, str | Path) else files:
        path = Path(pattern).expanduser()
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not matches:
            raise InputError(f"There is no file {pattern}.")
        paths += [match.absolute() for match in matches]  # cluster workers have another working directory
    if not paths:
        raise InputError("At least one input file is required.")
    return paths


def mark_if_synthetic(study: Study, paths: list[Path]) -> None:
    """Mark a study as simulated if an input lies beside a `SYNTHETIC.txt`, so that its pages and report say so.

    Args:
        study: A draft of the study.
        paths: The imported files and directories.
    """
    if any((directory / "SYNTHETIC.txt").exists() for path in paths for directory in (path, path.parent)):
        study.manifest["synthetic"] = True

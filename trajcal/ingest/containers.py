"""Expansion of files, directories, zip archives and workbooks into parts that each contain one table."""

import csv
import datetime as dt
import hashlib
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from trajcal.base.errors import InputError

PARQUET_SUFFIXES = {".parquet", ".pq", ".geoparquet"}
MAP_SUFFIXES = {".shp", ".gpkg", ".geojson", ".json", ".fgb", ".osm", ".pbf"}
WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
SHAPEFILE_SIDECAR_SUFFIXES = {".dbf", ".shx", ".prj", ".cpg", ".qix", ".sbn", ".sbx"}
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_NON_TABLE_SUFFIXES = {
    "a PDF document": {".pdf"},
    "a text document": {".doc", ".docx", ".odt", ".rtf", ".md", ".htm", ".html"},
    "a presentation": {".ppt", ".pptx"},
    "a picture": {".png", ".jpg", ".jpeg", ".gif", ".tif", ".tiff"},
    "JSON or XML": {".json", ".jsonl", ".xml"},
    "a map file": MAP_SUFFIXES | {".kml", ".kmz"},
    "a checksum": {".crc", ".md5", ".sha256"},
    "an archive that must be unpacked first": {".7z", ".rar", ".tar", ".tgz", ".xz", ".zip"},
}
_SYSTEM_FILE = re.compile(r"[._]|~\$|thumbs\.db$|desktop\.ini$", re.IGNORECASE)
_NOTES_FILE = re.compile(r"(readme|licen[cs]e|synthetic)\b", re.IGNORECASE)
_MAX_SHEET_VALUES = 50_000_000
_SPREADSHEET_PRECISION_LIMIT = 1e15  # spreadsheets store 15 significant digits


@dataclass(frozen=True)
class TablePart:
    """The bytes of one table: a file, a `member` of a zip archive, or a sheet's `content` as UTF-8 CSV."""

    path: Path
    name: str  # display name in messages
    member: str | None = None
    content: bytes | None = field(default=None, repr=False)

    @property
    def file_name(self) -> PurePosixPath:
        """The base name of the file or archive member."""
        return PurePosixPath(PurePosixPath(self.member).name if self.member else self.path.name)

    @property
    def is_parquet(self) -> bool:
        return self.content is None and self.file_name.suffix.lower() in PARQUET_SUFFIXES

    @property
    def compression(self) -> str | None:
        return _COMPRESSIONS.get(self.file_name.suffix.lower())

    def compute_digest(self) -> str:
        """Return the SHA-256 of the stored bytes, in hexadecimal."""
        with self.open_stream() as (file, _):
            hasher = hashlib.sha256()
            while block := file.read(1 << 20):
                hasher.update(block)
        return hasher.hexdigest()

    @contextmanager
    def open_stream(self) -> Iterator[tuple[IO[bytes], int]]:
        """Yield a binary stream of the stored bytes and their count. A `.gz` or similar file is not decompressed."""
        if self.content is not None:
            yield pa.BufferReader(self.content), len(self.content)
        elif self.member is None:
            with pa.OSFile(bytes(self.path)) as file:
                yield file, file.size()
        else:
            with _open_archive(self.path) as archive, archive.open(self.member) as member:
                yield member, archive.getinfo(self.member).file_size


def list_parts(path: Path) -> tuple[list[TablePart], list[str]]:
    """List the tables in a file, archive or directory, sorted by name.

    Args:
        path: File, zip archive, workbook or directory.

    Returns:
        The parts, and the names of the contained files that are not tables.
    """
    if path.is_dir():
        return _list_directory_parts(path)
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if not path.stat().st_size:
        raise InputError(f"{path.name} is empty.")
    if path.suffix.lower() == ".zip":
        return _list_archive_parts(path, path.name)
    reject_sidecar_file(path)
    if file_type := _describe_non_table(path.name):
        raise InputError(f"{path.name} is {file_type}, not a table. Pass a CSV, text, Parquet or Excel file.")
    return _list_file_parts(TablePart(path, path.name)), []


def is_plain_file(path: Path) -> bool:
    """Return whether a path is a single file that may be one table: not a directory, archive or workbook.

    Args:
        path: Path to test.
    """
    return path.is_file() and path.suffix.lower() not in WORKBOOK_SUFFIXES and _is_table_candidate(path.name)


def list_files(directory: Path) -> list[Path]:
    """Return the sorted paths of all files under a directory, except system files.

    Args:
        directory: Directory to search recursively.
    """
    files = (path for path in directory.rglob("*") if path.is_file())
    return sorted(path for path in files if not is_system_file(path.relative_to(directory).as_posix()))


def is_map_file(path: Path) -> bool:
    """Return whether a file contains geometry: a vector map format, GeoParquet or a zipped shapefile.

    Args:
        path: Path to test.
    """
    suffix = path.suffix.lower()
    if suffix == ".zip" and zipfile.is_zipfile(path):
        return bool(list_zipped_shapefiles(path))
    if suffix in PARQUET_SUFFIXES and path.is_file():
        with suppress(pa.ArrowException):  # the error is reported when the file is opened as a table
            return b"geo" in (pq.read_schema(path).metadata or {})
    return suffix in MAP_SUFFIXES


def list_zipped_shapefiles(path: Path) -> list[str]:
    """Return the names of the `.shp` members of a zip archive.

    Args:
        path: Zip archive.
    """
    with _open_archive(path) as archive:
        return [name for name in archive.namelist() if name.lower().endswith(".shp") and not is_system_file(name)]


def reject_sidecar_file(path: Path) -> None:
    """Raise `InputError` if a path is a sidecar file of a shapefile, such as its `.dbf`.

    Args:
        path: Path to check.
    """
    if path.suffix.lower() in SHAPEFILE_SIDECAR_SUFFIXES:
        raise InputError(
            f"{path.name} is a shapefile sidecar. Pass {path.stem}.shp, with its sidecar files in the same directory."
        )


def _list_directory_parts(directory: Path) -> tuple[list[TablePart], list[str]]:
    parts: list[TablePart] = []
    skipped: list[str] = []
    for path in list_files(directory):
        name = f"{directory.resolve().name}/{path.relative_to(directory).as_posix()}"
        if path.suffix.lower() == ".zip":
            members, skipped_members = _list_archive_parts(path, name)
            parts += members
            skipped += skipped_members
        elif _is_table_candidate(path.name):
            parts += _list_file_parts(TablePart(path, name))
        else:
            skipped.append(name)
    return parts, skipped


def _list_archive_parts(path: Path, name: str) -> tuple[list[TablePart], list[str]]:
    with _open_archive(path) as archive:
        entries = [entry for entry in archive.infolist() if not (entry.is_dir() or is_system_file(entry.filename))]
    if any(entry.flag_bits & 1 for entry in entries):
        raise InputError(f"{name} is protected by a password. Unpack it first.")
    parts: list[TablePart] = []
    skipped: list[str] = []
    for member in sorted(entry.filename for entry in entries):
        if _is_table_candidate(PurePosixPath(member).name):
            parts += _list_file_parts(TablePart(path, f"{name}/{member}", member))
        else:
            skipped.append(f"{name}/{member}")
    return parts, skipped


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise InputError(
            f"{path.name} is damaged, or is not an ordinary zip archive. Download it again, or unpack it first."
        ) from error


def _list_file_parts(part: TablePart) -> list[TablePart]:
    """Return the visible sheets of a workbook, or else the part itself."""
    if part.file_name.suffix.lower() not in WORKBOOK_SUFFIXES:
        return [part]
    import python_calamine as calamine

    with part.open_stream() as (file, _):
        content = io.BytesIO(file.read())
    try:
        workbook = calamine.CalamineWorkbook.from_filelike(content)
        names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == calamine.SheetVisibleEnum.Visible]
        sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names]
    except calamine.CalamineError as error:
        raise InputError(f"{part.name} cannot be read as a workbook: {str(error)[:150]}") from error
    labels = [part.name] if len(sheets) == 1 else [f"{part.name}, sheet {name}" for name in names]
    return [
        TablePart(part.path, label, part.member, _convert_sheet_to_csv(sheet, label))
        for sheet, label in zip(sheets, labels, strict=True)
    ]


def _convert_sheet_to_csv(sheet: Any, name: str) -> bytes:
    """Return a sheet as UTF-8 CSV whose line numbers equal the sheet's row numbers."""
    if sheet.height * sheet.width > _MAX_SHEET_VALUES:
        raise InputError(f"{name} has more than {_MAX_SHEET_VALUES:,} cells. Save it as CSV.")
    first_row, _ = sheet.start or (0, 0)
    text = io.StringIO()
    text.write("\n" * first_row)
    csv.writer(text).writerows(map(_format_sheet_value, row) for row in sheet.to_python())
    return text.getvalue().encode()


def _format_sheet_value(value: Any) -> str:
    if isinstance(value, float | int) and abs(value) >= _SPREADSHEET_PRECISION_LIMIT:
        return f"{value:.14e}"  # the notation that `reject_rounded_ids` detects
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, dt.datetime):
        return value.isoformat(" ")
    return " ".join(str(value).splitlines())


def _describe_non_table(name: str) -> str | None:
    suffixes = [suffix.lower() for suffix in PurePosixPath(name).suffixes if suffix.lower() not in _COMPRESSIONS]
    return next(
        (
            file_type
            for file_type, type_suffixes in _NON_TABLE_SUFFIXES.items()
            if suffixes and suffixes[-1] in type_suffixes
        ),
        None,
    )


def _is_table_candidate(name: str) -> bool:
    is_sidecar = PurePosixPath(name).suffix.lower() in SHAPEFILE_SIDECAR_SUFFIXES
    return not (_describe_non_table(name) or is_sidecar or _NOTES_FILE.match(name))


def is_system_file(relative_path: str) -> bool:
    """Return whether any component of a path is hidden, or is a marker such as Spark's `_SUCCESS`.

    Args:
        relative_path: POSIX path relative to the directory or archive.
    """
    return any(_SYSTEM_FILE.match(component) for component in PurePosixPath(relative_path).parts)

"""Table writers, selected by file extension, and the escaping of text for each format."""

import gzip
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from trajcal.base.errors import InputError

if TYPE_CHECKING:
    import geopandas as gpd

_MAX_MARKUP_ROWS = 10_000
_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "–": "--",
} | {sign: f"\\{sign}" for sign in "&%$#_{}"}


def escape_markdown(text: str) -> str:
    """Escape text so that a page renders no markup, link, emoji or formula from it.

    Args:
        text: User-supplied text.
    """
    return re.sub(r"([\\`*_\[\]<>|~$:#&!@]|(?<=www)\.)", r"\\\1", text)


def to_markdown(frames: Iterable[pd.DataFrame]) -> str:
    """Render a table as Markdown, escaping its values.

    Args:
        frames: Batches of rows with the same columns; at most 10,000 rows in total.
    """
    header, *rows = _format_rows(frames, _escape_markdown_field)
    rule = ["---"] * len(header)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def to_latex(frames: Iterable[pd.DataFrame]) -> str:
    """Render a table as a LaTeX `tabular`, escaping its values.

    Args:
        frames: Batches of rows with the same columns; at most 10,000 rows in total.
    """
    rows = _format_rows(frames, _escape_latex_field)
    header, *body = (" & ".join(row) + r" \\" for row in rows)
    alignment = "l" * len(rows[0])
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def _escape_markdown_field(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|~$&])", r"\\\1", text)


def _escape_latex_field(text: str) -> str:
    r"""A leading `[` or `*` is prefixed with `{}`, or the previous row's `\\` would parse it as an option."""
    escaped = text.translate(str.maketrans(_LATEX_ESCAPES))
    return "{}" + escaped if escaped.startswith(("[", "*")) else escaped


def _format_rows(frames: Iterable[pd.DataFrame], escape: Callable[[str], str]) -> list[list[str]]:
    """Return the header and the rows as escaped single-line strings."""
    rows: list[list[object]] = []
    for frame in frames:
        if len(rows) + len(frame) > _MAX_MARKUP_ROWS:
            raise InputError(f"Markdown and LaTeX take up to {_MAX_MARKUP_ROWS:,} rows. Export as .csv or .parquet.")
        if not rows:
            rows.append(list(frame.columns))
        rows += frame.astype(object).where(frame.notna(), "").to_numpy().tolist()
    return [[escape(" ".join(str(value).split())) for value in row] for row in rows]


@dataclass(frozen=True)
class ExportPayload:
    """A table to be written in batches. `metadata` is stored in the file if its format supports that."""

    name: str
    frames: Iterator[pd.DataFrame]
    metadata: Mapping[str, Any] = field(default_factory=dict)
    load_zones: Callable[[], gpd.GeoDataFrame | None] = lambda: None  # shapes of the table's zone ids, indexed by id

    def iter_layers(self) -> Iterator[gpd.GeoDataFrame]:
        """Yield the batches with geometry attached."""
        from trajcal.release.geometry import attach_geometry  # the geometry libraries are slow to import

        zones = self.load_zones()
        return (attach_geometry(frame, zones) for frame in self.frames)


TableWriter = Callable[[Path, ExportPayload], None]


def get_writer(path: Path) -> TableWriter:
    """Return the writer for a file's extension.

    Args:
        path: Output file.
    """
    for extension, writer in _WRITERS.items():
        if path.name.lower().endswith(extension):
            return writer
    raise InputError(f"{path.name} has an unsupported extension. Use one of {', '.join(_WRITERS)}.")


def _write_parquet_file(path: Path, payload: ExportPayload) -> None:
    _write_parquet_batches(path, payload.frames, payload.metadata)


def _write_geoparquet(path: Path, payload: ExportPayload) -> None:
    _write_parquet_batches(path, payload.iter_layers(), payload.metadata)


def _write_parquet_batches(path: Path, frames: Iterator[pd.DataFrame], export_metadata: Mapping[str, Any]) -> None:
    first = next(frames)
    schema = _to_arrow(first).schema
    metadata = {**schema.metadata, "trajcal": json.dumps(export_metadata)}
    if "geometry" in first:  # GeoParquet 1.0, whose default reference system is longitude and latitude on WGS 84
        column = {"encoding": "WKB", "geometry_types": []}
        metadata["geo"] = json.dumps(
            {"version": "1.0.0", "primary_column": "geometry", "columns": {"geometry": column}}
        )
        schema = schema.set(schema.get_field_index("geometry"), pa.field("geometry", pa.binary()))
    schema = schema.with_metadata(metadata)
    with pq.ParquetWriter(path, schema) as writer:
        for frame in itertools.chain([first], frames):
            writer.write_table(_to_arrow(frame).cast(schema))


def _to_arrow(frame: pd.DataFrame) -> pa.Table:
    return pa.Table.from_pandas(frame.to_wkb() if "geometry" in frame else frame, preserve_index=False)


def _write_csv(path: Path, payload: ExportPayload) -> None:
    with gzip.open(path, "wb", compresslevel=4) if path.suffix.lower() == ".gz" else path.open("wb") as file:
        for index, frame in enumerate(payload.frames):
            table = pa.Table.from_pandas(frame.to_wkt() if "geometry" in frame else frame, preserve_index=False)
            names = _escape_formulas(pa.chunked_array([table.column_names])).to_pylist()
            table = pa.table([_format_zoned_times(_escape_formulas(column)) for column in table.columns], names)
            pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=index == 0))


def _escape_formulas(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Prefix an apostrophe to text that a spreadsheet would evaluate. Signed numbers are unchanged."""
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return column
    starts_formula = pc.match_substring_regex(column, r"^[=+\-@\t\r]")
    if not pc.any(starts_formula).as_py():
        return column
    needs_escape = pc.and_not(starts_formula, pc.match_substring_regex(column, r"^[-+][\d.]+$"))
    return pc.if_else(needs_escape, pc.utf8_replace_slice(column, 0, 0, "'"), column)


def _format_zoned_times(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Format time-zone-aware times as Arrow does. Formatting local times and offsets separately is much faster."""
    if not (pa.types.is_timestamp(column.type) and column.type.tz) or column.type.tz == "UTC":
        return column
    local_times = pc.local_timestamp(column)
    offset = pc.subtract(local_times.cast(pa.int64()), column.cast(pa.int64()))
    unique_offsets = offset.unique()
    offset_strings = pc.strftime(column.take(pc.index_in(unique_offsets, offset)), "%z")
    return pc.binary_join_element_wise(
        local_times.cast(pa.string()), offset_strings.take(pc.index_in(offset, unique_offsets)), ""
    )


def _write_geopackage(path: Path, payload: ExportPayload) -> None:
    metadata = {name: str(value) for name, value in payload.metadata.items()}
    for index, layer in enumerate(payload.iter_layers()):
        options = {"mode": "a"} if index else {"layer_metadata": metadata}
        _to_geopackage_columns(layer).to_file(
            path, layer=payload.name, driver="GPKG", index=False, use_arrow=True, **options
        )


def _to_geopackage_columns(layer: gpd.GeoDataFrame) -> gpd.GeoDataFrame:
    """Convert times to UTC, and rename columns that collide, ignoring case, with each other, `fid` or `geom`.

    Times are truncated to milliseconds, because GDAL would round some up to a 60th second.
    """
    used_names = {"fid", "geom"}
    names = []
    for name in layer.columns:
        while name.lower() in used_names:
            name += "_"
        used_names.add(name.lower())
        names.append(name)
    times = {name: layer[name].dt.tz_convert("UTC").dt.floor("ms") for name in layer.select_dtypes("datetimetz")}
    return layer.assign(**times).set_axis(names, axis="columns")


def _write_geojson(path: Path, payload: ExportPayload) -> None:
    pd.concat(payload.iter_layers()).to_file(path, layer=payload.name, driver="GeoJSON", index=False)


def _write_omx(path: Path, payload: ExportPayload) -> None:
    from trajcal.release.omx import write_omx  # HDF5 is slow to import

    zones = payload.load_zones()
    write_omx(path, next(payload.frames), [] if zones is None else zones.index, payload.metadata)


def _write_markdown(path: Path, payload: ExportPayload) -> None:
    path.write_text(to_markdown(payload.frames), encoding="utf-8")


def _write_latex(path: Path, payload: ExportPayload) -> None:
    path.write_text(to_latex(payload.frames), encoding="utf-8")


_WRITERS: dict[str, TableWriter] = {
    ".parquet": _write_parquet_file,
    ".csv": _write_csv,
    ".csv.gz": _write_csv,
    ".gpkg": _write_geopackage,
    ".geoparquet": _write_geoparquet,
    ".geojson": _write_geojson,
    ".omx": _write_omx,
    ".md": _write_markdown,
    ".tex": _write_latex,
}

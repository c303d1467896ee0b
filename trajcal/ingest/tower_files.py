"""Reading of tower tables: a table with coordinates, a directory of daily tables, or a map file of points."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trajcal.base.clock import DAY_US, to_utc
from trajcal.base.errors import InputError
from trajcal.ingest import column_aliases
from trajcal.ingest.columns import (
    ColumnRoles,
    find_operator_columns,
    find_roles,
    infer_tower_roles,
    list_assigned_columns,
    read_columns,
    require_roles,
)
from trajcal.ingest.containers import TablePart, is_map_file
from trajcal.ingest.datum import to_wgs84
from trajcal.ingest.table import InputTable, open_part, open_tables
from trajcal.ingest.times import MAX_TIME_US, MIN_TIME_US, ParsedTimes, detect_time_format, parse_times, to_instants
from trajcal.ingest.towers import (
    MAX_TOWERS,
    PLACEMENT_COLUMNS,
    add_radio_suffix,
    merge_tower_history,
    normalize_composite_ids,
    normalize_tower_frame,
)
from trajcal.ingest.values import (
    check_positions_in_range,
    is_blank,
    join_ids,
    normalize_ids,
    parse_numbers,
    parse_positions,
    reject_rounded_ids,
)

_REQUIRED_ROLES = ("id", "lon", "lat")
_DAY_IN_NAME = re.compile(r"year=(\d{4})/month=(\d\d?)/day=(\d\d?)|(?<!\d)(20\d\d)-?([01]\d)-?([0-3]\d)(?!\d)")
_THOUSANDS_SEPARATOR = r"[.,'\p{Zs}]"
_OPENCELLID_HEADERS = {"radio", "mcc", "net", "area", "cell"}
_TIME_OF_DAY = r"\d:\d\d|^\d{8}[ T]?\d{4}"
_FLOWKIT_HEADER = "dateoffirstservice"


@dataclass(frozen=True)
class TowerFormat:
    """Options for parsing a tower table that cannot be detected from the file."""

    zone: str = "UTC"  # of validity dates without an offset
    columns: Mapping[str, str] = field(default_factory=dict)
    encoding: str = "utf-8"
    datum: str = "wgs84"
    crs: str | None = None
    layer: str | None = None
    date_order: str = "auto"
    default_date_order: str | None = None  # date order of the study's records, used for ambiguous dates


@dataclass(frozen=True)
class RecordKey:
    """The tower column of the records, which decides among several id columns of a tower table."""

    header: str
    ids: pa.Array  # distinct values, or a sample of them


@dataclass(frozen=True)
class TowerTable:
    towers: pd.DataFrame  # with the columns `LISTED_COLUMNS`
    skipped: pd.DataFrame  # `line` and `tower_id` of the rows without an id or a readable position
    unused_id_headers: tuple[str, ...] = ()  # normalised headers of the other columns that could be the id


def open_tower_tables(path: Path, tower_format: TowerFormat) -> list[InputTable]:
    """Open the tables that list towers, and skip other sheets and files.

    Args:
        path: Table, archive, directory or map file.
        tower_format: Parsing options.
    """
    if path.is_dir() and len(shapefiles := list(path.glob("*.shp"))) == 1:
        path = shapefiles[0]
    if is_map_file(path):
        return [_open_point_layer(path, tower_format)]
    tables, _ = open_tables(path, tower_format.encoding)
    with_coordinates = [
        table
        for table in tables
        if not column_aliases.split_aliases(column_aliases.TOWERS["lon"]).isdisjoint(
            map(column_aliases.normalize_header, table.names)
        )
    ]
    without_times = [
        table
        for table in with_coordinates
        if column_aliases.TIME_HEADERS.isdisjoint(map(column_aliases.normalize_header, table.names))
    ]
    return without_times or with_coordinates or tables


def read_towers(path: Path, tower_format: TowerFormat, record_key: RecordKey | None = None) -> TowerTable:
    """Read the towers that have an id and a position, in WGS 84.

    A table with a date in its path is a snapshot that is valid from that day.

    Args:
        path: Table, archive, directory or map file.
        tower_format: Parsing options.
        record_key: The records' tower column, used to choose among candidate id columns.
    """
    towers_by_day: dict[int, list[pd.DataFrame]] = {}
    skipped = []
    unused_id_headers: set[str] = set()
    for table in open_tower_tables(path, tower_format):
        roles = find_tower_roles(table, tower_format.columns, record_key)
        if "id" not in tower_format.columns and record_key is None:
            unused_id_headers.update(
                column_aliases.normalize_header(table.names[i]) for i in _list_other_id_columns(table, roles)
            )
        tower_table = read_tower_rows(table, roles, tower_format)
        towers_by_day.setdefault(_parse_snapshot_time(table.name, tower_format.zone), []).append(tower_table.towers)
        skipped.append(tower_table.skipped)
    days = sorted(towers_by_day)
    towers = pd.concat(towers_by_day[days[0]]).drop_duplicates(ignore_index=True)
    for day in days[1:]:
        towers = merge_tower_history(towers, pd.concat(towers_by_day[day]), since=day)
    _check_tower_count(len(towers), path.name)
    return TowerTable(towers, pd.concat(skipped, ignore_index=True), tuple(sorted(unused_id_headers)))


def find_tower_roles(
    table: InputTable, overrides: Mapping[str, str], record_key: RecordKey | None = None
) -> ColumnRoles:
    """Return the roles of a tower table that can be determined, without requiring any.

    Args:
        table: Tower table.
        overrides: Explicit column specification of each role.
        record_key: The records' tower column, used to choose among candidate id columns.
    """
    roles = find_roles(table, column_aliases.TOWERS, overrides, "--tower-column")
    if not table.has_header:
        return infer_tower_roles(table, roles)
    if "id" not in overrides and (id_column := _infer_id_column(table, roles, record_key)) is not None:
        roles["id"] = [id_column]
    if "range" not in overrides and set(map(column_aliases.normalize_header, table.names)) >= _OPENCELLID_HEADERS:
        roles.pop("range", None)  # OpenCelliD's `range` is the uncertainty of the position, not the antenna's reach
    return roles


def _infer_id_column(table: InputTable, roles: ColumnRoles, record_key: RecordKey | None) -> int | None:
    """Return the id column if the aliases match none, or match the site's id instead of the tower's."""
    headers = [column_aliases.normalize_header(name) for name in table.names]
    if _FLOWKIT_HEADER in headers and "id" in headers:
        return headers.index("id")
    unassigned = [i for i in range(len(headers)) if i not in list_assigned_columns(roles)]
    if "id" not in roles:
        distinct = [i for i in unassigned if len(table.get_sample(i).unique()) == len(table.sample)]
        if len(unassigned) == 1 or len(distinct) == 1:
            return (distinct or unassigned)[0]
    if record_key is None or len(roles.get("id", [])) > 1:
        return None
    id_columns = [*roles.get("id", []), *_list_other_id_columns(table, roles)]
    target_ids = set(normalize_composite_ids(record_key.ids.to_pandas()))

    def count_matches(values: pa.Array) -> int:
        return len(target_ids.intersection(normalize_composite_ids(values.to_pandas())))

    if id_columns:
        # Sites and antennas are often numbered in the same range, so a partial match does not settle the key.
        values_by_column = read_columns(table, id_columns, MAX_TOWERS)[0]
        record_header = column_aliases.normalize_header(record_key.header)
        scores = {i: (count_matches(values_by_column[i]), headers[i] == record_header) for i in id_columns}
        best_column = max(id_columns, key=scores.__getitem__)
        if scores[best_column][0]:
            return best_column
    candidates = [i for i in unassigned if 2 * count_matches(table.get_sample(i)) > len(target_ids)]
    return candidates[0] if len(candidates) == 1 else None


def _list_other_id_columns(table: InputTable, roles: ColumnRoles) -> list[int]:
    """Return the unassigned columns whose header is an alias of a single-column id."""
    if len(roles.get("id", [])) > 1:
        return []
    aliases = column_aliases.TOWERS["id"].split()
    assigned = list_assigned_columns(roles)
    return [
        i
        for i, name in enumerate(table.names)
        if i not in assigned and column_aliases.normalize_header(name) in aliases
    ]


def read_tower_rows(table: InputTable, roles: ColumnRoles, tower_format: TowerFormat) -> TowerTable:
    """Parse one table into towers and skipped rows. Raise `InputError` unless most rows have an id and a position.

    Args:
        table: Tower table.
        roles: Column indices of each role.
        tower_format: Parsing options.
    """
    require_roles(table, roles, _REQUIRED_ROLES, "--tower-column")
    operator_indices = [] if "id" in tower_format.columns or len(roles["id"]) == 1 else find_operator_columns(table)
    directionality_indices = [
        i for i, name in enumerate(table.names) if column_aliases.normalize_header(name) == "directionality"
    ]
    columns, lines, malformed_lines = read_columns(
        table, sorted({*list_assigned_columns(roles), *operator_indices, *directionality_indices}), MAX_TOWERS
    )
    _check_tower_count(len(lines), table.name)
    text = {role: columns[indices[0]] for role, indices in roles.items()}
    ids = join_ids([columns[i] for i in roles["id"]])
    reject_rounded_ids(ids, table.name)
    lon, lat = _parse_tower_positions(text["lon"], text["lat"], tower_format, table)
    rows = pd.DataFrame({"line": lines, "tower_id": ids.to_pandas(), "lon": lon, "lat": lat})
    rows["operator"] = (
        normalize_composite_ids(join_ids([columns[i] for i in operator_indices]).to_pandas())
        if operator_indices
        else ""
    )
    rows = rows.assign(**_parse_antennas(table, roles, text, len(rows)))
    if "technology" in roles and len(roles["id"]) > 1:
        rows["tower_id"] = add_radio_suffix(rows)
    if directionality_indices:
        rows.loc[parse_numbers(columns[directionality_indices[0]]) == 0, "azimuth"] = np.nan

    is_tower = ~rows["tower_id"].str.lower().isin(column_aliases.TOTAL_LABELS).to_numpy()
    is_valid = is_tower & np.isfinite(lon) & rows["tower_id"].ne("").to_numpy()
    if 2 * is_valid.sum() <= (row_count := is_tower.sum() + len(malformed_lines)):
        raise InputError(
            f"Only {is_valid.sum():,} of the {row_count:,} rows of {table.name} have an id and a position."
        )
    skipped = pd.concat(
        [rows.loc[is_tower & ~is_valid, ["line", "tower_id"]], pd.DataFrame({"line": malformed_lines, "tower_id": ""})]
    )
    dates: dict[str, pa.Array] = {role: text[role].filter(is_valid) for role in ("from", "to") if role in text}
    towers = _add_validity(rows[is_valid], dates, tower_format, table.name)
    return TowerTable(
        normalize_tower_frame(towers).drop_duplicates(["operator", *PLACEMENT_COLUMNS]),
        skipped.astype({"tower_id": "str"}),
    )


def _check_tower_count(row_count: int, file_name: str) -> None:
    if row_count > MAX_TOWERS:
        raise InputError(f"{file_name} has more than {MAX_TOWERS:,} towers. Restrict it to the study's region.")


def _open_point_layer(path: Path, tower_format: TowerFormat) -> InputTable:
    """Return a map file's attributes as a table, with `lon` and `lat` replaced by each point's WGS 84 position."""
    from trajcal.ingest.maps import (
        LayerSpec,
        read_map,  # GDAL is slow to import, and most tower tables do not need it
    )

    spec = LayerSpec(
        "towers", ("Point",), "tower|cell|site|antenna|mast|基站", "--tower-layer", {"points": "man_made = 'mast'"}
    )
    features = read_map(path, spec, layer=tower_format.layer, crs=tower_format.crs)
    if not features.geom_type.isin(["Point", "MultiPoint"]).all():
        raise InputError(f"{path.name} holds lines or polygons, but a tower table needs a point for each tower.")
    points = features.representative_point()
    coordinate_headers = column_aliases.split_aliases(column_aliases.TOWERS["lon"]) | column_aliases.split_aliases(
        column_aliases.TOWERS["lat"]
    )
    attribute_names = [
        name
        for name in features.columns
        if name != "geometry" and column_aliases.normalize_header(name) not in coordinate_headers
    ]
    rows = pd.DataFrame(features[attribute_names]).assign(lon=points.x, lat=points.y)
    return open_part(TablePart(path, path.name, content=rows.to_csv(index=False).encode()))


def _parse_tower_positions(
    x: pa.Array, y: pa.Array, tower_format: TowerFormat, table: InputTable
) -> tuple[np.ndarray, np.ndarray]:
    if tower_format.crs is None or is_map_file(table.path):
        check_positions_in_range(x, y, table.name)
        return to_wgs84(*parse_positions(x, y), tower_format.datum)
    import pyproj

    east, north = parse_numbers(x), parse_numbers(y)
    crs = pyproj.CRS(tower_format.crs)
    if crs.is_projected and (np.abs(east) <= 180).mean() > 0.5 and (np.abs(north) <= 90).mean() > 0.5:
        raise InputError(
            f"The coordinates in {table.name} look like degrees, not {tower_format.crs}. Omit --tower-crs."
        )
    lon, lat = pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform(east, north)
    is_valid = np.isfinite(lon) & np.isfinite(lat) & ((east != 0) | (north != 0))
    return np.where(is_valid, lon, np.nan), np.where(is_valid, lat, np.nan)


def _parse_antennas(
    table: InputTable, roles: ColumnRoles, text: dict[str, pa.Array], row_count: int
) -> dict[str, np.ndarray]:
    """Parse azimuth, beam width, range and technology. Missing or invalid values become NaN or an empty string."""
    blank = pa.repeat("", row_count)
    azimuth = parse_numbers(text.get("azimuth", blank))
    beam_width = parse_numbers(text.get("beam_width", blank))
    is_in_km = "range" in roles and "km" in table.names[roles["range"][0]].lower()
    range_m = 1_000 * parse_numbers(text["range"]) if is_in_km else _parse_range_m(text.get("range", blank))
    is_directed = (azimuth >= 0) & (azimuth <= 360) & (beam_width != 360)
    return {
        "azimuth": np.where(is_directed, azimuth % 360, np.nan),
        "beam_width": np.where((beam_width > 0) & (beam_width <= 360), beam_width, np.nan),
        "range_m": np.where(range_m > 0, range_m, np.nan),
        "technology": normalize_ids(text.get("technology", blank)).to_numpy(False),
    }


def _parse_range_m(text: pa.Array) -> np.ndarray:
    """Parse ranges in metres. A separator groups thousands if every value that has one looks like 1,200."""
    separated = text.filter(pc.match_substring_regex(text, rf"\d{_THOUSANDS_SEPARATOR}\d"))
    if pc.all(pc.match_substring_regex(separated, rf"^\d\d?{_THOUSANDS_SEPARATOR}\d{{3}}$")).as_py():
        text = pc.replace_substring_regex(text, _THOUSANDS_SEPARATOR, "")
    return parse_numbers(text)


def _add_validity(
    rows: pd.DataFrame, dates: dict[str, pa.Array], tower_format: TowerFormat, file_name: str
) -> pd.DataFrame:
    """Add the half-open interval [`valid_from`, `valid_to`) of each row.

    An end date without a time includes that day, unless another row of the same tower starts on it. One with a
    time, midnight included, is an instant.
    """
    rows = rows.assign(valid_from=MIN_TIME_US, valid_to=MAX_TIME_US)
    dates = {role: pc.if_else(is_blank(text), "", text) for role, text in dates.items()}
    all_dates = pa.concat_arrays([pa.array([], pa.string()), *dates.values()])
    all_dates = all_dates.filter(pc.not_equal(all_dates, ""))
    if not len(all_dates):
        return rows
    time_format = _detect_date_format(all_dates, tower_format, file_name)
    for role, text in dates.items():
        times = parse_times(text, time_format)
        if (is_invalid := pc.not_equal(text, "").to_numpy(False) & ~times.is_parsed).any():
            raise InputError(
                f"Line {rows['line'][is_invalid].iloc[0]} of {file_name} has a validity date that cannot be read."
            )
        instants = _to_clipped_instants(times, tower_format.zone)
        if role == "to":
            starts = pd.MultiIndex.from_frame(rows[["tower_id", "valid_from"]][rows["valid_from"] != instants])
            is_succeeded = pd.MultiIndex.from_arrays([rows["tower_id"], instants]).isin(starts)
            has_time = pc.match_substring_regex(text, _TIME_OF_DAY).to_numpy(False)
            is_full_day = ~times.is_absolute & (times.micros % DAY_US == 0) & ~has_time & ~is_succeeded
            instants = _to_clipped_instants(
                replace(times, micros=times.micros + DAY_US * is_full_day), tower_format.zone
            )
        rows[f"valid_{role}"] = np.where(times.is_parsed, instants, rows[f"valid_{role}"])
    return rows


def _detect_date_format(dates: pa.Array, tower_format: TowerFormat, file_name: str) -> str:
    if tower_format.date_order in {"day-first", "month-first"}:
        return tower_format.date_order
    if (
        parse_times(dates, "year-first").is_parsed.all()
        and pc.all(pc.match_substring_regex(dates, r"^\d{4}\D")).as_py()
    ):
        return "year-first"  # also where every date is a placeholder such as 1970-01-01 or 9999-12-31
    return detect_time_format(dates, lambda: [dates], file_name, tower_format.default_date_order)


def _to_clipped_instants(times: ParsedTimes, zone: str) -> np.ndarray:
    utc, _ = to_instants(times, zone)
    return utc.clip(MIN_TIME_US, MAX_TIME_US)


def _parse_snapshot_time(name: str, zone: str) -> int:
    """Return the first instant of the date in a file's path, or `MIN_TIME_US` if it has none."""
    matches = _DAY_IN_NAME.findall(name)
    midnight = pd.to_datetime("-".join(filter(None, matches[-1])), errors="coerce") if matches else pd.NaT
    if pd.isna(midnight):
        return int(MIN_TIME_US)
    utc, _ = to_utc(np.array([midnight.value // 1_000]), zone)
    return int(utc[0])

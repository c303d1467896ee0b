"""DataFrame interface of the cleaners, for use without a study."""

from typing import Literal

import numpy as np
import pandas as pd

from trajcal.base.errors import InputError
from trajcal.base.projection import Projection
from trajcal.base.settings import replace_flags
from trajcal.base.tracks import Tracks
from trajcal.cleaning.cleaners import clean_tracks
from trajcal.cleaning.corrections import REASONS, get_cleaned_towers
from trajcal.cleaning.network import ANTENNA_COLUMNS, FIT_SAMPLE_SIZE, build_network, fit_network
from trajcal.cleaning.settings import CleanSettings

_DEFAULTS = CleanSettings()
_OUTPUT_COLUMNS = ("clean_tower_id", "tower_lon", "tower_lat", "radius_m", "reason", "place")


def clean_records(
    records: pd.DataFrame,
    towers: pd.DataFrame | None = None,
    *,
    user: str = "user_id",
    time: str = "time",
    tower: str = "tower_id",
    method: Literal["hmm", "rules", "none"] = "hmm",
    stay_minutes: float = _DEFAULTS.stay_minutes,
    max_gap_minutes: float = _DEFAULTS.max_gap_minutes,
    stable_minutes: float = _DEFAULTS.stable_minutes,
    settle_minutes: float = _DEFAULTS.settle_minutes,
    jump_km: float = _DEFAULTS.jump_km,
    speed_kmh: float = _DEFAULTS.speed_kmh,
    cycle_minutes: float = _DEFAULTS.cycle_minutes,
) -> pd.DataFrame:
    """Estimate the phone's position for each record. Row order, index and existing columns are preserved.

    Args:
        records: One row per record, with a user, a datetime, and either a tower id or the tower's `lon` and `lat`.
        towers: One row per tower: its id, `lon` and `lat` or a point geometry, and optionally `azimuth`, `beam_width`
            and `range_m`.
        user, time, tower: The names of those columns. The other keywords are those of `trajcal.clean`.

    Returns:
        The records with the phone's `lon` and `lat`, its 80% error radius `radius_m`, the `reason` for that position,
        the
        user's `place` number (-1 in transit), `tower_lon` and `tower_lat`, and `clean_tower_id` if the records have
        tower ids.
    """
    options = {name: value for name, value in locals().items() if name in CleanSettings.model_fields}
    try:
        settings = CleanSettings.from_options(options)
    except InputError as error:
        raise InputError(replace_flags(str(error), lambda name: f"`{name}`")) from None
    require_columns(records, "records", user, time)
    if conflicts := [name for name in _OUTPUT_COLUMNS if name in records]:
        raise InputError(
            f"`records` already has a column {conflicts[0]!r}, which is an output column. Rename or drop it."
        )
    tower_table, tower_index = (
        _extract_towers(records, tower) if towers is None else _match_towers(records, towers, tower)
    )
    site = tower_table.groupby([tower_table["lon"].round(6), tower_table["lat"].round(6)]).ngroup().to_numpy(np.int32)
    sites = tower_table[["lon", "lat"]].groupby(site).first()
    projection = Projection.from_points(sites["lon"].to_numpy(), sites["lat"].to_numpy())

    tracks = sort_frame(records, user, time, tower=tower_index, site=site[tower_index])
    sample = tracks.take(slice(FIT_SAMPLE_SIZE))
    network = build_network(
        fit_network(sample, tower_table.assign(site=site), *projection.to_meters(*sites.to_numpy().T))
    )
    cleaned = clean_tracks(tracks, network, settings).take(np.argsort(tracks["row"]))

    tower_columns = {
        "tower_lon": tower_table["lon"].to_numpy()[tower_index],
        "tower_lat": tower_table["lat"].to_numpy()[tower_index],
    }
    if tower in tower_table:
        tower_columns["clean_tower_id"] = tower_table[tower].array.take(get_cleaned_towers(cleaned, site))
    lon, lat = projection.to_degrees(cleaned["x"], cleaned["y"])
    reason = pd.array(REASONS, "str").take(cleaned["reason"])
    return records.assign(
        **tower_columns, lon=lon, lat=lat, radius_m=cleaned["radius_m"], reason=reason, place=cleaned["place"]
    )


def require_columns(frame: pd.DataFrame, argument: str, *names: str, non_null: bool = True) -> None:
    """Raise `InputError` unless `frame` is a non-empty DataFrame with the required columns.

    Args:
        frame: The value to validate.
        argument: Name of the caller's parameter, for the error message.
        *names: Required columns.
        non_null: Whether missing values in those columns are an error.
    """
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"`{argument}` must be a DataFrame, not {type(frame).__name__}.")
    for name in names:
        if name not in frame:
            raise InputError(f"`{argument}` has no column {name!r}. It has: {', '.join(map(str, frame.columns))}.")
        if non_null and (null_count := frame[name].isna().sum()):
            raise InputError(f"The column {name!r} of `{argument}` is blank in {null_count:,} rows. Drop them first.")
    if frame.empty:
        raise InputError(f"`{argument}` has no rows.")


def require_degrees(frame: pd.DataFrame, argument: str) -> None:
    """Raise `InputError` unless all non-missing `lon` and `lat` values are numeric and within range.

    Args:
        frame: A table with the columns `lon` and `lat`.
        argument: Name of the caller's parameter, for the error message.
    """
    for name, limit in (("lon", 180), ("lat", 90)):
        if not pd.api.types.is_numeric_dtype(frame[name]) or frame[name].abs().gt(limit).any():
            raise InputError(f"The column {name!r} of `{argument}` must hold degrees from -{limit} to {limit}.")


def sort_frame(records: pd.DataFrame, user: str, time: str, **columns: np.ndarray) -> Tracks:
    """Convert a DataFrame to `Tracks`, sorted by user and time, with each record's original position in `row`.

    Args:
        records: One row per record.
        user, time: Names of the user and datetime columns.
        **columns: Further columns, aligned with `records`. The first breaks ties in time.
    """
    require_columns(records, "records", user, time)
    if not pd.api.types.is_datetime64_any_dtype(records[time]):
        raise InputError(f"The column {time!r} of `records` must hold datetimes. Convert it with pandas.to_datetime.")
    user_index = pd.factorize(records[user], sort=True)[0].astype(np.int32)
    time_us = pd.DatetimeIndex(records[time]).as_unit("us").asi8
    order = np.lexsort((next(iter(columns.values())), time_us, user_index))
    return Tracks({"user": user_index, "time": time_us, "row": np.arange(len(records)), **columns}).take(order)


def _extract_towers(records: pd.DataFrame, tower: str) -> tuple[pd.DataFrame, np.ndarray]:
    """Return a tower table built from the records' own coordinates, and each record's row in it."""
    if not {"lon", "lat"} <= set(records.columns):
        raise InputError("Pass `towers`, or `records` with the tower coordinates in the columns 'lon' and 'lat'.")
    keys = [name for name in (tower, "lon", "lat") if name in records]
    require_columns(records, "records", *keys)
    require_degrees(records, "records")
    groups = records.groupby(keys, observed=True)
    tower_table = groups.size().index.to_frame(index=False).reindex(columns=[*keys, *ANTENNA_COLUMNS])
    return tower_table, groups.ngroup().to_numpy(np.int32)


def _match_towers(records: pd.DataFrame, towers: pd.DataFrame, tower: str) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the validated tower table with all antenna columns, and each record's row in it."""
    if hasattr(towers, "crs") and "lon" not in towers:
        points = towers.to_crs(4326).geometry if towers.crs else towers.geometry
        towers = pd.DataFrame(towers).assign(lon=points.x, lat=points.y)
    require_columns(records, "records", tower)
    require_columns(towers, "towers", tower, "lon", "lat")
    require_degrees(towers, "towers")
    if "lon" in records or "lat" in records:
        raise InputError(
            "`records` has a column 'lon' or 'lat', which is an output column. Rename it, or omit `towers`."
        )
    tower_table = towers.reindex(columns=[tower, "lon", "lat", *ANTENNA_COLUMNS]).drop_duplicates()
    tower_table = tower_table.sort_values(tower, ignore_index=True)
    for name in ANTENNA_COLUMNS:
        if not pd.api.types.is_numeric_dtype(tower_table[name]):
            raise InputError(f"The column {name!r} of `towers` must hold numbers, not {tower_table[name].dtype}.")
        tower_table[name] = tower_table[name].astype(float).where(lambda values: values >= 0)
    tower_table[["beam_width", "range_m"]] = tower_table[["beam_width", "range_m"]].replace(0, np.nan)
    if (is_duplicate := tower_table[tower].duplicated()).any():
        raise InputError(
            f"`towers` lists the tower {tower_table[tower][is_duplicate].iloc[0]} twice, with different values."
        )
    tower_index = pd.Index(tower_table[tower]).get_indexer(records[tower])
    if (is_unknown := tower_index < 0).any():
        example = records[tower][is_unknown].iloc[:1].tolist()[0]
        raise InputError(f"{is_unknown.sum():,} records name a tower that is not in `towers`, such as {example!r}.")
    return tower_table, tower_index.astype(np.int32)

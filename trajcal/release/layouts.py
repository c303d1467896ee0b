"""Conversion to the layouts of trackintel, MovingPandas and scikit-mobility, without importing those libraries."""

from collections.abc import Callable

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from trajcal.base.errors import InputError
from trajcal.release.geometry import attach_geometry

LayoutConverter = Callable[[pd.DataFrame], pd.DataFrame]
_TRACKINTEL_TIME_COLUMNS = {"time": "started_at", "end": "finished_at"}


def get_layout_converter(layout: str, table_name: str) -> LayoutConverter:
    """Return the function that converts a batch of rows. A batch must hold all rows of each of its users.

    Args:
        layout: `trackintel`, `movingpandas` or `scikit-mobility`.
        table_name: Table to convert.
    """
    converters = _CONVERTERS[layout]
    if table_name not in converters:
        raise InputError(f"--layout {layout} supports the tables {', '.join(converters)}, not {table_name}.")
    return converters[table_name]


def _to_located_layer(table: pd.DataFrame) -> gpd.GeoDataFrame:
    layer = attach_geometry(table, None)
    return layer[layer.geometry.notna()]


def _make_stay_ids(user_ids: pd.Series, ordinal: pd.Series) -> np.ndarray:
    """Hash each user id and stay ordinal to an id that matches between stays and trips.

    Ids have 53 bits, so they survive conversion to float64.
    """
    hashes = pd.util.hash_pandas_object(
        pd.DataFrame({"user_id": user_ids, "turn": ordinal.astype(np.int64)}), index=False
    )
    return (hashes.to_numpy() >> np.uint64(11)).astype(np.int64)


def _to_positionfixes(records: pd.DataFrame) -> pd.DataFrame:
    return _to_located_layer(records).rename(columns={"time": "tracked_at", "radius_m": "accuracy"})


def _to_staypoints(stays: pd.DataFrame) -> pd.DataFrame:
    ids = _make_stay_ids(stays["user_id"], stays.groupby("user_id").cumcount())
    return _to_located_layer(stays.assign(id=ids, is_activity=True)).rename(columns=_TRACKINTEL_TIME_COLUMNS)


def _to_trackintel_trips(trips: pd.DataFrame) -> pd.DataFrame:
    origins = _make_stay_ids(trips["user_id"], trips["origin_stay"])
    destinations = _make_stay_ids(trips["user_id"], trips["origin_stay"] + 1)
    layer = _to_located_layer(
        trips.assign(id=origins, origin_staypoint_id=origins, destination_staypoint_id=destinations)
    )
    ends = shapely.multipoints(shapely.get_coordinates(layer.geometry).reshape(-1, 2, 2))
    return layer.set_geometry(ends, crs=layer.crs).rename(columns=_TRACKINTEL_TIME_COLUMNS)


def _to_movingpandas_points(records: pd.DataFrame) -> pd.DataFrame:
    """Add `t` in UTC: MovingPandas drops the time zone, which would misorder the hour that a clock change repeats."""
    return _to_located_layer(records.assign(traj_id=records["user_id"], t=records["time"].dt.tz_convert(None)))


def _to_skmob_points(rows: pd.DataFrame) -> pd.DataFrame:
    """Rename the columns, and convert times to the naive local times that scikit-mobility expects."""
    local_times = {name: rows[name].dt.tz_localize(None) for name in ("time", "end") if name in rows}
    names = {"user_id": "uid", "time": "datetime", "end": "leaving_datetime", "lon": "lng"}
    return rows.assign(**local_times).dropna(subset=["lon", "lat"]).rename(columns=names)


_CONVERTERS: dict[str, dict[str, LayoutConverter]] = {
    "trackintel": {"records": _to_positionfixes, "stays": _to_staypoints, "trips": _to_trackintel_trips},
    "movingpandas": {"records": _to_movingpandas_points, "stays": _to_movingpandas_points},
    "scikit-mobility": {
        "records": _to_skmob_points,
        "stays": _to_skmob_points,
        "flows": lambda flows: flows.rename(columns={"trips": "flow"}),
        "blocks": lambda blocks: blocks.rename(columns={"block_id": "tile_ID"}),
    },
}

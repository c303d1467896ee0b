"""Diaries as DataFrames: the export columns, and the interface for use without a study."""

from typing import Any, NamedTuple
from zoneinfo import available_timezones

import numpy as np
import pandas as pd

from trajcal.base.clock import DAY_US, to_datetime_index, to_wall_time
from trajcal.base.errors import InputError
from trajcal.base.projection import Projection
from trajcal.base.tracks import Tracks
from trajcal.cleaning.frames import require_columns, require_degrees, sort_frame
from trajcal.cleaning.network import FIT_SAMPLE_SIZE
from trajcal.incidents.counts import FeedGrid, count_city, count_tower_load
from trajcal.incidents.detection import detect_incidents
from trajcal.incidents.outages import TowerLayout
from trajcal.incidents.schedule import IncidentSchedule
from trajcal.ingest.times import MAX_TIME_US, MIN_TIME_US
from trajcal.mobility.codes import GAP_KINDS, SEGMENTS
from trajcal.mobility.diaries import build_diaries, convert_visits_to_records, fit_diary_model
from trajcal.mobility.observation import HOURS_PER_DAY, ObservationPeriod
from trajcal.mobility.purposes import PURPOSES

_CLEANING_COLUMNS = ["tower_lon", "tower_lat", "clean_tower_id", "lon", "lat", "radius_m", "reason", "place"]
_TIME_COLUMNS = ["time", "end", "first_seen", "last_seen", "earliest", "latest"]


def format_stays(stays: Tracks, projection: Projection, timezone: str) -> dict[str, Any]:
    """Return the export columns of stays, with coordinates in degrees, local times and purpose labels.

    Args:
        stays: Stays from `build_diaries`.
        projection: Projection of the stays' x and y.
        timezone: IANA time zone of the output times.
    """
    observed_times = _format_times(stays, timezone, "first_seen", "last_seen")
    return {
        **_format_times(stays, timezone, "time", "end"),
        **_format_coordinates(stays, projection),
        "purpose": _format_purposes(stays["purpose"]),
        "radius_m": stays["radius_m"].round(),
        **{name: times.where(~stays["inferred"]) for name, times in observed_times.items()},
        **{name: stays[name] for name in ("records", "place", "trip", "machine", "inferred", "entry", "exit")},
    }


def format_trips(trips: Tracks, projection: Projection, timezone: str) -> dict[str, Any]:
    """Return the export columns of trips, with coordinates in degrees, local times and purpose labels.

    Args:
        trips: Trips from `build_diaries`.
        projection: Projection of the trips' x and y.
        timezone: IANA time zone of the output times.
    """
    return {
        **_format_times(trips, timezone, "time", "end"),
        **_format_coordinates(trips, projection, "origin_"),
        **_format_coordinates(trips, projection, "destination_"),
        **_format_times(trips, timezone, "earliest", "latest"),
        **{name: trips[name].round() for name in ("distance_m", "route_m", "origin_radius_m", "destination_radius_m")},
        **{name: _format_purposes(trips[name]) for name in ("origin_purpose", "purpose")},
        **{name: trips[name] for name in ("inferred", "origin_stay")},
    }


def format_gaps(gaps: Tracks, timezone: str) -> dict[str, Any]:
    """Return the export columns of the gaps in diaries, with local times and kind labels.

    Args:
        gaps: Gaps from `build_diaries`.
        timezone: IANA time zone of the output times.
    """
    return {**_format_times(gaps, timezone, "time", "end"), "kind": pd.array(GAP_KINDS, "str").take(gaps["kind"])}


def format_users(users: Tracks, projection: Projection) -> dict[str, Any]:
    """Return the export columns of users, with home and work in degrees.

    Args:
        users: Users from `build_diaries`.
        projection: Projection of the home and work coordinates.
    """
    unchanged_columns = ("machine", "records", "days", "stays", "trips", "gyration_km", "entropy_bits", "nights")
    return {
        **_format_coordinates(users, projection, "home_"),
        **_format_coordinates(users, projection, "work_"),
        "segment": pd.array(SEGMENTS, "str").take(users["segment"]),
        **{name: users[name].round() for name in ("home_radius_m", "work_radius_m")},
        **{name: users[name].astype(float).round(3) for name in ("home_confidence", "work_confidence")},
        **{name: users[name] for name in unchanged_columns},
    }


def _format_times(rows: Tracks, timezone: str, *names: str) -> dict[str, pd.DatetimeIndex]:
    return {name: to_datetime_index(rows[name], timezone) for name in names}


def _format_coordinates(rows: Tracks, projection: Projection, prefix: str = "") -> dict[str, np.ndarray]:
    lon, lat = np.round(projection.to_degrees(rows[f"{prefix}x"], rows[f"{prefix}y"]), 6)
    return {f"{prefix}lon": lon, f"{prefix}lat": lat}


def _format_purposes(codes: np.ndarray) -> pd.api.extensions.ExtensionArray:
    return pd.array(PURPOSES, "str").take(codes)


class DiaryFrames(NamedTuple):
    """The tables that `find_diaries` returns."""

    stays: pd.DataFrame
    trips: pd.DataFrame
    users: pd.DataFrame


def find_diaries(
    records: pd.DataFrame,
    *,
    timezone: str | None = None,
    user: str = "user_id",
    time: str = "time",
    visits: str | None = None,
) -> DiaryFrames:
    """Find each user's stays, trips, home, work and segment, with the columns of the exports of the same names.

    Missing deliveries and rotating ids are detected as in a study. Other input columns are passed through: a stay gets
    those of its first record, a trip those of the last record at its origin, and a user those that are constant within
    every user. An inferred stay gets those of an adjacent record. A conflicting name gets the suffix `_given`.

    Args:
        records: The result of `trajcal.clean_records`, or visits.
        timezone: IANA name of the local time zone. Defaults to that of the time column; naive times are taken as local.
        user, time: The names of those columns.
        visits: For visits (check-ins, stays), the name of the column of places. `lon` and `lat` are then optional.
    """
    tracks, projection = (
        _convert_visits(records, user, time, visits) if visits else _convert_cleaned_records(records, user, time)
    )
    input_timezone = records[time].dt.tz
    if timezone is not None and timezone not in available_timezones():
        raise InputError(f"`timezone` must be a name such as Europe/Berlin, not {timezone!r}.")
    local_timezone = (timezone or input_timezone) if input_timezone else "UTC"
    days = np.unique(to_wall_time(tracks["time"], local_timezone) // DAY_US)
    incidents = IncidentSchedule() if visits else _detect_citywide_incidents(tracks, days, local_timezone)
    period = ObservationPeriod.from_days(days, local_timezone, incidents)
    stays, trips, users, _ = build_diaries(tracks, fit_diary_model(tracks.take(slice(FIT_SAMPLE_SIZE)), period), period)

    consumed_columns = ["lon", "lat"] if visits else _CLEANING_COLUMNS
    passthrough = pd.DataFrame(records).drop(columns=[time, *consumed_columns], errors="ignore").iloc[tracks["row"]]
    constant_columns = [name for name in passthrough if _is_constant_per_user(passthrough[name], tracks)]
    origins = np.flatnonzero(stays["trip"]) - 1
    frames = DiaryFrames(
        stays=_join_passthrough(
            format_stays(stays, projection, local_timezone), passthrough.iloc[stays["source_row"]], user
        ),
        trips=_join_passthrough(
            format_trips(trips, projection, local_timezone), passthrough.iloc[stays["last_source_row"][origins]], user
        ),
        users=_join_passthrough(
            format_users(users, projection), passthrough[constant_columns].iloc[tracks.offsets[:-1]], user
        ),
    )
    if input_timezone is None:
        for frame in frames:
            for name in frame.columns.intersection(_TIME_COLUMNS):
                frame[name] = frame[name].dt.tz_localize(None)
    return frames


def _detect_citywide_incidents(tracks: Tracks, days: np.ndarray, timezone: str) -> IncidentSchedule:
    """Detect missing deliveries and rotating ids. Cleaned frames have no tower table, so the city is one tower."""
    grid = FeedGrid(days, 1, timezone)
    tracks = tracks.assign(tower=np.zeros(len(tracks), np.int32))
    layout = TowerLayout(np.zeros(1, np.int32), np.zeros((1, 2)), np.array([MIN_TIME_US]), np.array([MAX_TIME_US]))
    load = np.zeros((len(days), HOURS_PER_DAY, 1), np.float32)
    np.add.at(load.ravel(), *count_tower_load(grid, tracks))
    return detect_incidents(grid, count_city(grid, tracks, tracks.take(slice(0))), load, layout)


def _convert_cleaned_records(records: pd.DataFrame, user: str, time: str) -> tuple[Tracks, Projection]:
    require_columns(records, "records")
    if not {"place", "radius_m"} <= set(records.columns):
        raise InputError("`records` must come from trajcal.clean_records. For visits, name their column in `visits`.")
    require_columns(records, "records", "lon", "lat", "radius_m", "place")
    require_degrees(records, "records")
    lon = records["lon"].to_numpy(float)
    lat = records["lat"].to_numpy(float)
    projection = Projection.from_points(lon, lat)
    x, y = np.array(projection.to_meters(lon, lat), np.float32)
    place = records["place"].to_numpy(np.int32)
    no_site = np.zeros(len(records), np.int32)
    radius = records["radius_m"].to_numpy(np.float32)
    tracks = sort_frame(records, user, time, place=place, x=x, y=y, radius_m=radius, site=no_site, clean=no_site)
    return tracks, projection


def _convert_visits(records: pd.DataFrame, user: str, time: str, place: str) -> tuple[Tracks, Projection]:
    require_columns(records, "records", place)
    site = pd.factorize(records[place], sort=True)[0].astype(np.int32)
    positions = pd.DataFrame(records).reindex(columns=["lon", "lat"])
    require_degrees(positions, "records")
    lon, lat = positions.groupby(site).median().to_numpy(float).T
    projection = Projection.from_points(lon, lat)
    return convert_visits_to_records(
        sort_frame(records, user, time, site=site), *projection.to_meters(lon, lat)
    ), projection


def _is_constant_per_user(column: pd.Series, tracks: Tracks) -> bool:
    first_values = column.iloc[np.repeat(tracks.offsets[:-1], tracks.lengths)]
    return first_values.reset_index(drop=True).equals(column.reset_index(drop=True))


def _join_passthrough(computed: dict[str, Any], passthrough: pd.DataFrame, user: str) -> pd.DataFrame:
    """Concatenate the user column, the `computed` columns and the other `passthrough` columns."""
    passthrough = passthrough.reset_index(drop=True)
    renamed = passthrough.drop(columns=user).rename(
        columns={name: f"{name}_given" for name in (*computed, *_TIME_COLUMNS)}
    )
    return pd.concat([passthrough[[user]], pd.DataFrame(computed), renamed], axis=1)

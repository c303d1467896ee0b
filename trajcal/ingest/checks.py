"""Plausibility checks of a delivery. Each error message names the cause and the remedy."""

from functools import cache
from importlib.resources import files

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trajcal.base.clock import DAY_US, HOUR_US, MINUTE_US, SECOND_US
from trajcal.base.errors import InputError
from trajcal.base.projection import METERS_PER_DEGREE
from trajcal.base.tracks import Tracks

LonLatArray = np.ndarray  # shape (n, 2): longitude and latitude in degrees

_EARTH_RADIUS_KM = float(np.degrees(METERS_PER_DEGREE)) / 1_000
_MAX_ZONE_DISTANCE_KM = 800
_SAME_CITY_KM = 50
_MIN_SHARE_IN_CITY = 0.1
_DISTANCE_BATCH_SIZE = 1_000
_PRECISION_NAMES = {HOUR_US: "hour", MINUTE_US: "minute", SECOND_US: "second", 1_000: "millisecond", 1: "microsecond"}
_MIN_REPEAT_COUNT = 3
_MIN_EXCHANGED_COUNT = 5
_MIN_SPEED_PAIR_COUNT = 200
_MAX_SPEED_M_PER_S = 280
_MAX_OSCILLATION_M = 3_000
_PERIOD_GAP_DAYS = 30
_DISTANT_PERIOD_DAYS = 10 * 365
_SPARSE_DAY_SHARE = 0.05  # of the records on a typical day
_TROUGH_HOURS = 4
_PLAUSIBLE_TROUGH_START_HOURS = (23, 0, 1, 2, 3, 4)  # start of a city's four least active hours
_TYPICAL_TROUGH_START_HOUR = 2


def check_coordinate_order(positions: LonLatArray, zone: str, file_name: str, flag: str) -> None:
    """Raise `InputError` if positions are far from their time zone's reference city, but near it when swapped.

    Args:
        positions: Longitude and latitude in degrees, shape (n, 2).
        zone: IANA time zone of the study.
        file_name: File name for the error message.
        flag: Option that maps the file's columns, for the error message.
    """
    city_position = get_zone_position(zone)
    if city_position is None or not len(positions):
        return
    median_position = np.median(positions, axis=0, keepdims=True)
    distance_km = _compute_distances_km(median_position, city_position).item()
    swapped_distance_km = _compute_distances_km(median_position[:, ::-1], city_position).item()
    if (
        distance_km > _MAX_ZONE_DISTANCE_KM
        and swapped_distance_km < 0.4 * distance_km
        and abs(median_position[0, 0]) <= 90
    ):
        raise _make_swap_error(
            file_name,
            f"lie {distance_km:,.0f} km from the main city of {zone}, and {swapped_distance_km:,.0f} km",
            flag,
            "swapped",
        )


def check_same_city(
    positions: LonLatArray, weights: np.ndarray | None, reference_positions: LonLatArray, file_name: str, flag: str
) -> None:
    """Raise `InputError` if under 10% of the positions are within 50 km of the study's.

    Args:
        positions: Longitude and latitude in degrees, shape (n, 2).
        weights: Record count of each position, shape (n,). If None, one position within range is sufficient.
        reference_positions: Positions that the study already contains, shape (m, 2).
        file_name: File name for the error message.
        flag: Option that maps the file's columns, for the error message.
    """
    if not len(positions) or not len(reference_positions):
        return
    share = np.ones(len(positions)) if weights is None else weights / weights.sum()
    distance_km = _compute_nearest_km(positions, reference_positions)
    if share[distance_km < _SAME_CITY_KM].sum() >= _MIN_SHARE_IN_CITY:
        return
    median_km = np.median(distance_km)
    swapped_km = _compute_nearest_km(positions[:, ::-1], reference_positions)
    if share[swapped_km < _SAME_CITY_KM].sum() >= _MIN_SHARE_IN_CITY:
        raise _make_swap_error(
            file_name, f"lie {median_km:,.0f} km from the study's, and among them", flag, "other-city"
        )
    raise InputError(
        f"{file_name} seems to be of another city: its positions are about {median_km:,.0f} km from the study's. "
        "Import it into a separate study, or pass --allow other-city if the study is meant to cover both."
    )


def _make_swap_error(file_name: str, distances: str, flag: str, check: str) -> InputError:
    return InputError(
        f"In {file_name}, latitude and longitude look swapped: its positions {distances} if swapped back. Exchange the "
        f"columns with {flag} lon=NAME {flag} lat=NAME, or pass --allow {check} if they are correct."
    )


@cache
def get_zone_position(zone: str) -> LonLatArray | None:
    """Return the position of a time zone's reference city, from the IANA time zone database.

    Args:
        zone: IANA time zone name or alias.

    Returns:
        Longitude and latitude in whole degrees, shape (1, 2), or None if the zone has no reference city.
    """
    database = files("tzdata") / "zoneinfo"
    links = [line.split() for line in (database / "tzdata.zi").read_text("utf-8").splitlines() if line.startswith("L ")]
    rows = [line.split("\t") for line in (database / "zone.tab").read_text("utf-8").splitlines() if line[0] != "#"]
    coordinates = {name: text for _, text, name, *_ in rows}
    text = coordinates.get(zone) or coordinates.get({alias: name for _, name, alias in links}.get(zone, ""))
    if text is None:
        return None
    split = len(text) // 2  # ±DDMM[SS]±DDDMM[SS]
    return np.array([[float(text[split : split + 4]), float(text[:3])]])  # whole degrees are sufficient


def _to_unit_vectors(positions: LonLatArray) -> np.ndarray:
    lon, lat = np.radians(positions).T
    return np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])


def _compute_distances_km(positions: LonLatArray, other_positions: LonLatArray) -> np.ndarray:
    return _EARTH_RADIUS_KM * np.arccos((_to_unit_vectors(positions) @ _to_unit_vectors(other_positions).T).clip(-1, 1))


def _compute_nearest_km(positions: LonLatArray, reference_positions: LonLatArray) -> np.ndarray:
    """Approximate each position's distance to the nearest reference position, on a 0.1-degree grid."""
    grid_points, grid_index = np.unique(positions.round(1), axis=0, return_inverse=True)
    reference_grid_points = np.unique(reference_positions.round(1), axis=0)
    batches = np.array_split(grid_points, 1 + len(grid_points) // _DISTANCE_BATCH_SIZE)
    return np.concatenate([_compute_distances_km(batch, reference_grid_points).min(axis=1) for batch in batches])[
        grid_index
    ]


def check_not_row_numbers(
    ids: pa.Array, record_count: int, column: str, has_subscriber_header: bool, file_name: str
) -> None:
    """Raise `InputError` if the user column is unique per row, and is named `id` or holds sequential integers.

    Args:
        ids: Distinct values of the user column.
        record_count: Number of records in the delivery.
        column: Header of the user column.
        has_subscriber_header: Whether the header is a known alias for subscribers; the check then needs more records.
        file_name: File name for the error message.
    """
    if len(ids) < 0.99 * record_count or record_count < (50 if has_subscriber_header else 5):
        return
    is_sequential = False
    if pc.all(pc.match_substring_regex(ids, r"^\d{1,18}$")).as_py():
        is_sequential = np.ptp(ids.cast(pa.int64()).to_numpy()) < 10 * record_count
    if is_sequential or column.casefold() == "id":
        raise InputError(
            f"The user column {column} of {file_name} has a distinct value in each of its {record_count:,} rows, so it "
            "is a row number. Name the subscribers' column with --column user=NAME, or pass --allow row-numbers if "
            "each user really has one record."
        )


def check_not_exchanged(
    rows: pd.DataFrame, listed_user_share: float, listed_tower_share: float, file_name: str
) -> None:
    """Raise `InputError` if the user column behaves like the towers, and the tower column does not.

    Args:
        rows: Sampled records with the codes `user` and `tower`, and the file's own `lon` and `lat`, which may be NaN.
        listed_user_share: Share of the distinct users that are ids of the tower table.
        listed_tower_share: The same share of the distinct towers.
        file_name: File name for the error message.
    """
    located = rows.dropna()
    position_counts = {role: located.groupby(role)["lon"].nunique() for role in ("user", "tower")}
    has_fixed_users = (
        len(position_counts["user"]) >= _MIN_EXCHANGED_COUNT
        and position_counts["user"].max() == 1
        and position_counts["tower"].median() > 1
    )
    has_listed_users = (
        rows["user"].nunique() >= _MIN_EXCHANGED_COUNT and listed_user_share > 0.98 and listed_tower_share < 0.8
    )
    if has_fixed_users or has_listed_users:
        evidence = "each has one fixed position" if has_fixed_users else "the tower table lists them"
        raise InputError(
            f"In {file_name}, the user and tower columns look exchanged: the users are towers, as {evidence}. Exchange "
            "them with --column user=NAME --column tower=NAME, or pass --allow user-column if they are correct."
        )


def check_plausible_speeds(rows: pd.DataFrame, column: str, file_name: str) -> None:
    """Raise `InputError` if most consecutive records of a user are too far apart to come from one phone.

    Args:
        rows: Sampled records with `user`, `time` (microseconds), and `lon` and `lat` (NaN if unknown).
        column: Header of the user column.
        file_name: File name for the error message.
    """
    rows = rows.dropna().sort_values(["user", "time"])
    is_same_user = np.diff(rows["user"]) == 0
    steps = np.diff(_to_unit_vectors(rows[["lon", "lat"]].to_numpy()), axis=0)
    distance_m = 1_000 * _EARTH_RADIUS_KM * np.linalg.norm(steps, axis=1)
    is_impossible = distance_m > _MAX_OSCILLATION_M + _MAX_SPEED_M_PER_S * np.diff(rows["time"]) / SECOND_US
    if is_same_user.sum() >= _MIN_SPEED_PAIR_COUNT and (share := is_impossible[is_same_user].mean()) > 0.5:
        raise InputError(
            f"The user column {column} of {file_name} does not identify phones: {share:.0%} of a user's consecutive "
            "records are farther apart than an aircraft could travel. Name the subscribers' column with --column "
            "user=NAME, or pass --allow user-column if it is correct."
        )


def check_same_id_format(ids: pa.Array, stored_ids: pa.Array, file_name: str) -> None:
    """Raise `InputError` if a file's new ids are stored ids with another leading `0` or `+`, as after a spreadsheet.

    Args:
        ids: Distinct user ids of the file.
        stored_ids: User ids of the study, with nulls for erased users.
        file_name: File name for the error message.
    """

    def strip_prefix(values: pa.Array, excluded: pa.Array) -> pa.Array:
        values = values.filter(
            pc.and_(pc.invert(pc.is_in(values, excluded)), pc.match_substring_regex(values, r"^\+?\d+$"))
        )
        return pc.utf8_ltrim(values, "+0")

    ids, stored_ids = ids.cast(pa.string()), stored_ids.cast(pa.string())
    if not len(new_ids := strip_prefix(ids, stored_ids)):
        return
    twin_count = pc.sum(pc.is_in(new_ids, strip_prefix(stored_ids, ids))).as_py()
    if twin_count >= min(_MIN_REPEAT_COUNT, len(ids) / 2):
        raise InputError(
            f"{twin_count:,} user ids of {file_name} differ from ids of the study only by a leading 0 or +, which "
            "spreadsheets remove, so those users would count twice. Export the file again with the ids as text, or "
            "pass --allow id-prefix if they are different users."
        )


def check_not_repeated(new: Tracks, stored: Tracks, new_file: str, stored_file: str) -> None:
    """Raise `InputError` if one file contains the other's records with truncated or rounded times.

    Args:
        new: Records of the new file, with `user`, `time` and `tower`.
        stored: Records of a stored file, with the same columns and codes.
        new_file: Name of the new file, for the error message.
        stored_file: Name of the stored file, for the error message.
    """
    if min(len(new), len(stored)) < _MIN_REPEAT_COUNT or _detect_precision(new) == _detect_precision(stored):
        return
    coarse, fine = sorted((new, stored), key=_detect_precision, reverse=True)
    step = _detect_precision(coarse)
    start_time = max(new["time"].min(), stored["time"].min()) - step
    end_time = min(new["time"].max(), stored["time"].max()) + step
    common_users = np.intersect1d(new.users, stored.users)
    coarse_rows, fine_rows = (_select_rows(tracks, common_users, start_time, end_time) for tracks in (coarse, fine))
    if len(coarse_rows) < _MIN_REPEAT_COUNT or fine_rows.empty:
        return
    for shift in (0, step // 2):  # truncated times, then rounded times
        coarsened = fine_rows.assign(time=(fine_rows["time"] + shift) // step * step).drop_duplicates()
        repeat_count = len(coarsened.merge(coarse_rows))
        if repeat_count >= _MIN_REPEAT_COUNT and 2 * repeat_count > max(len(coarsened), len(coarse_rows)):
            raise InputError(
                f"{new_file} repeats records of {stored_file} at another precision: its times are to the "
                f"{_PRECISION_NAMES[_detect_precision(new)]}, and the other's to the "
                f"{_PRECISION_NAMES[_detect_precision(stored)]}, so they would count twice. Keep one of the two "
                "(`trajcal remove` removes a file), or pass --allow repeats if they are different records."
            )


def _detect_precision(tracks: Tracks) -> int:
    return next(step for step in _PRECISION_NAMES if np.mean(tracks["time"] % step == 0) > 0.99)


def _select_rows(tracks: Tracks, users: np.ndarray, start_time: int, end_time: int) -> pd.DataFrame:
    rows = pd.DataFrame({name: tracks[name] for name in ("user", "time", "tower")})
    return rows[rows["user"].isin(users) & rows["time"].between(start_time, end_time)].drop_duplicates()


def has_long_gap(days: np.ndarray) -> bool:
    """Return whether two consecutive days are more than 30 days apart.

    Args:
        days: Sorted day numbers.
    """
    return bool((np.diff(days) > _PERIOD_GAP_DAYS).any())


def find_outlier_days(days: np.ndarray, record_counts: np.ndarray) -> np.ndarray:
    """Return the days that contain only outlier records, far in time from the rest.

    Days are grouped into periods at gaps of over 30 days. A period is an outlier if its days are sparse and its
    distance from the dense periods exceeds their span, or if it has under half of the records and is ten years from the
    largest period.

    Args:
        days: Sorted day numbers, shape (n,).
        record_counts: Number of records on each day, shape (n,).
    """
    if not len(days):
        return days
    period = np.cumsum(np.diff(days, prepend=days[0]) > _PERIOD_GAP_DAYS)
    sorted_counts = np.sort(record_counts)
    typical_count = sorted_counts[np.cumsum(sorted_counts).searchsorted(record_counts.sum() / 2)]
    periods = pd.DataFrame({"day": days, "records": record_counts}).groupby(period)
    first_day, last_day = periods["day"].min(), periods["day"].max()
    total = periods["records"].sum()

    def compute_gap_days(start: int, end: int) -> pd.Series:
        return np.maximum(first_day - end, start - last_day)

    largest = total.idxmax()
    is_distant = (compute_gap_days(first_day[largest], last_day[largest]) > _DISTANT_PERIOD_DAYS) & (
        2 * total < record_counts.sum()
    )
    is_dense = (periods["records"].max() >= _SPARSE_DAY_SHARE * typical_count) & (total > 2) & ~is_distant
    is_dense[largest] = True
    start, end = first_day[is_dense].min(), last_day[is_dense].max()
    is_outlier = ~is_dense & (compute_gap_days(start, end) > end - start) & (total < 0.1 * record_counts.sum())
    return days[(is_distant | is_outlier).to_numpy()[period]]


def detect_hour_shift(hourly_counts: np.ndarray, span_us: int) -> tuple[int, int] | None:
    """Detect a diurnal profile whose four least active hours are not at night.

    Args:
        hourly_counts: Number of records in each local hour of the day, shape (24,).
        span_us: Time from the first record to the last, in microseconds.

    Returns:
        The hour at which the trough starts and the apparent shift in hours. None if the trough is at night, or if the
        span is too short, the profile too flat or the records too few.
    """
    window_counts = np.sum([np.roll(hourly_counts, -hour) for hour in range(_TROUGH_HOURS)], axis=0)
    mean_count = window_counts.mean()
    if span_us < DAY_US - HOUR_US or hourly_counts.sum() < 200 or window_counts.min() > 0.7 * mean_count:
        return None
    night_count = window_counts[list(_PLAUSIBLE_TROUGH_START_HOURS)].min()
    if night_count <= window_counts.min() + max(0.05 * mean_count, 3 * np.sqrt(window_counts.min())):
        return None
    trough_starts = np.flatnonzero(window_counts == window_counts.min())
    shifts = (trough_starts - _TYPICAL_TROUGH_START_HOUR + 12) % 24 - 12
    median_index = np.argsort(shifts)[len(shifts) // 2]
    return int(trough_starts[median_index]), int(shifts[median_index])


def describe_hour_shift(hourly_counts: np.ndarray, span_us: int, file_name: str) -> list[str]:
    """Return a warning if `detect_hour_shift` finds a shift, and otherwise an empty list.

    Args:
        hourly_counts: Number of records in each local hour of the day, shape (24,).
        span_us: Time from the first record to the last, in microseconds.
        file_name: File name for the message.
    """
    if not (shift := detect_hour_shift(hourly_counts, span_us)):
        return []
    start_hour, shift_hours = shift
    return [
        f"The quietest hours of {file_name} begin at {start_hour:02d}:00, so its day looks about {abs(shift_hours)} "
        f"hours {'early' if shift_hours < 0 else 'late'}. If its times are in another zone, such as UTC, import it "
        "with --file-timezone. If the study's own zone is wrong, change that."
    ]

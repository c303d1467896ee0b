"""Trips and homes of trajcal, trackintel and TransBigData, evaluated against simulated cities' true diaries."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyproj

import trajcal
from benchmarks.harness import TIMEZONE, BenchmarkContext, Tables

_EVALUATED_USER_COUNT = 200  # The compared libraries are too slow for entire cities.
_MAX_ENDPOINT_ERROR_M, _MAX_DEPARTURE_ERROR, _LONG_TRIP_M = 1_000, pd.Timedelta("90min"), 1_500
_BOOTSTRAP_SAMPLE_COUNT = 500
TripsAndHomes = tuple[pd.DataFrame, pd.DataFrame]  # Trips and homes.


def compute_distances_m(a: pd.DataFrame, a_prefix: str, b: pd.DataFrame, b_prefix: str) -> np.ndarray:
    """Compute row-wise geodesic distances between the prefixed `lon` and `lat` columns of two tables."""
    ends = (table[f"{prefix}{axis}"] for table, prefix in ((a, a_prefix), (b, b_prefix)) for axis in ("lon", "lat"))
    return pyproj.Geod(ellps="WGS84").inv(*(end.to_numpy(float) for end in ends))[2]


def benchmark_diaries_accuracy(context: BenchmarkContext) -> Tables:
    """Compare trips and homes. Each other library is shown at the setting with its best F1 score on trips."""
    for city in (
        *context.find_public_data("sector_city"),
        *context.find_public_data("call_city"),
        context.get_city(1_000),
    ):
        towers = pd.read_csv(city / "towers.csv")
        records = pd.read_parquet(city / "records.parquet")
        true_trips, true_users = read_true_diaries(city)
        evaluated_users = true_users["user_id"].head(_EVALUATED_USER_COUNT)
        evaluate = partial(
            evaluate_diaries,
            true_trips[true_trips["user_id"].isin(evaluated_users)],
            true_users.head(_EVALUATED_USER_COUNT),
        )
        table = [
            {city.name: "trajcal", **evaluate(*_run_trajcal(context, records, towers))},
            {
                city.name: "trajcal, azimuths withheld",
                **evaluate(*_run_trajcal(context, records, towers[["tower_id", "lon", "lat"]])),
            },
        ]
        rows = records[records["user_id"].isin(evaluated_users)].merge(towers).sort_values(["user_id", "timestamp"])
        peers: dict[str, dict[str, Callable[[], TripsAndHomes]]] = {
            "trackintel": {
                f"{radius_m} m, {minutes} min": partial(_run_trackintel, rows, radius_m, minutes)
                for radius_m, minutes in ((700, 20), (1_200, 10), (1_200, 30), (2_000, 20))
            },
            "TransBigData": {
                f"{grid} m, {minutes} min": partial(_run_transbigdata, rows, grid, minutes)
                for grid in (500, 1_000, 2_000, 3_000)
                for minutes in (30, 90, 180)
            },
        }
        for peer, settings in peers.items():
            candidates = [
                {city.name: f"{peer}, {name}", **_measure_and_evaluate(detect, evaluate, len(rows))}
                for name, detect in settings.items()
            ]
            table.append(max(candidates, key=lambda row: row["harmonic mean"]))
        yield pd.DataFrame(table).drop(columns="harmonic mean").fillna("")


def benchmark_segments(context: BenchmarkContext) -> Tables:
    """Score segments and the calibration of `home_confidence` in simulated open cities."""
    for name, heartbeat_minutes in (("signalling", 30), ("calls only", 0)):
        city = context.reset_study(f"open-city-{heartbeat_minutes}").path
        trajcal.simulate_city(
            city, heartbeat_minutes=heartbeat_minutes, users=500, days=14, seed=7, visitor_share=0.35, parquet=True
        )
        records = pd.read_parquet(city / "records.parquet")
        cleaned = trajcal.clean_records(records, pd.read_csv(city / "towers.csv"), time="timestamp")
        users = trajcal.find_diaries(cleaned, time="timestamp").users.merge(
            pd.read_csv(city / "truth_users.csv").add_prefix("true_"), left_on="user_id", right_on="true_user_id"
        )
        hit_counts = users["segment"][users["segment"] == users["true_segment"]].value_counts()
        f1 = 2 * hit_counts / (users["segment"].value_counts() + users["true_segment"].value_counts())
        homes = users.dropna(subset=["home_lon", "true_home_lon"])
        max_error_m = np.maximum(_MAX_ENDPOINT_ERROR_M, 1.5 * homes["home_radius_m"])
        row = f1.dropna().to_dict() | {
            "Mean home confidence": homes["home_confidence"].mean(),
            "Homes that are right": (compute_distances_m(homes, "home_", homes, "true_home_") < max_error_m).mean(),
        }
        yield pd.DataFrame([{"Feed": name} | {key: f"{share:.1%}" for key, share in row.items()}])


def _measure_and_evaluate(
    detect: Callable[[], TripsAndHomes], evaluate: Callable[..., dict[str, Any]], record_count: int
) -> dict[str, Any]:
    start_time = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        result = detect()
    speed = f"{record_count / (time.process_time() - start_time):,.0f}"
    return evaluate(*result) | {"Records per CPU second": speed}


def read_true_diaries(city: Path) -> TripsAndHomes:
    if (city / "truth_trips.parquet").exists():
        return pd.read_parquet(city / "truth_trips.parquet"), pd.read_csv(city / "truth_users.csv")
    return _derive_trips(pd.read_parquet(city / "true_stays.parquet")), pd.read_csv(city / "true_users.csv")


def _derive_trips(stays: pd.DataFrame) -> pd.DataFrame:
    """Derive a trip from each pair of consecutive stays (user_id, end, lon, lat) at different points."""
    stays = stays.sort_values(["user_id", "end"], ignore_index=True)
    previous = stays.shift()
    trips = stays[["user_id"]].assign(time=previous["end"], origin_lon=previous["lon"], origin_lat=previous["lat"])
    trips = trips.assign(destination_lon=stays["lon"], destination_lat=stays["lat"])
    has_moved = stays["lon"].ne(previous["lon"]) | stays["lat"].ne(previous["lat"])
    return trips[stays["user_id"].eq(previous["user_id"]) & has_moved]


def _run_trajcal(context: BenchmarkContext, records: pd.DataFrame, towers: pd.DataFrame) -> TripsAndHomes:
    study = context.reset_study("study")
    trajcal.import_records(study, records, towers=towers, timezone=TIMEZONE)
    trips = trajcal.table(study, "trips", individual=True)
    return trips.assign(time=trips["time"].dt.tz_localize(None)), trajcal.table(study, "users", individual=True)


def _run_trackintel(rows: pd.DataFrame, radius_m: int, minutes: int) -> TripsAndHomes:
    """Detect sliding stay points across gaps of up to a day, cluster them, and take the most frequent as home."""
    import geopandas as gpd
    import trackintel

    points = gpd.points_from_xy(rows["lon"], rows["lat"], crs=4326)
    fixes = gpd.GeoDataFrame(
        {"user_id": rows["user_id"], "tracked_at": rows["timestamp"].dt.tz_localize("UTC")}, geometry=points
    )
    _, stays = trackintel.Positionfixes(fixes.reset_index(drop=True)).generate_staypoints(
        dist_threshold=radius_m, time_threshold=minutes, gap_threshold=1_440, include_last=True
    )
    stays, locations = stays.generate_locations(epsilon=radius_m / 2)
    centers = locations["center"].loc[stays["location_id"]]
    labelled = trackintel.analysis.location_identifier(stays, method="FREQ", pre_filter=False)
    table = pd.DataFrame({"user_id": stays["user_id"], "end": stays["finished_at"].dt.tz_localize(None)})
    table = table.assign(lon=centers.x.to_numpy(), lat=centers.y.to_numpy())
    homes = table[labelled["purpose"].eq("home")].drop_duplicates("user_id")
    return _derive_trips(table), homes.rename(columns={"lon": "home_lon", "lat": "home_lat"})


def _run_transbigdata(rows: pd.DataFrame, grid_m: int, minutes: int) -> TripsAndHomes:
    """Apply the drift filter, detect stays on a grid, and take the grid square with the most night time as home."""
    import transbigdata

    columns = ["user_id", "timestamp", "lon", "lat"]
    rows = transbigdata.traj_clean_drift(rows[columns].astype({"timestamp": "M8[ns]"}), col=columns)
    grid = transbigdata.area_to_params([*rows[["lon", "lat"]].min(), *rows[["lon", "lat"]].max()], accuracy=grid_m)
    stays, _ = transbigdata.traj_stay_move(rows, grid, col=columns, activitytime=60 * minutes)
    grid_keys = ["user_id", "LONCOL", "LATCOL"]
    stays[["lon", "lat"]] = stays.groupby(grid_keys)[["lon", "lat"]].transform("mean")
    homes = transbigdata.mobile_identify_home(stays, col=["user_id", "stime", "etime", "lon", "lat"])
    return _derive_trips(stays.rename(columns={"etime": "end"})), homes.rename(
        columns={"lon": "home_lon", "lat": "home_lat"}
    )


def evaluate_diaries(
    true_trips: pd.DataFrame, true_users: pd.DataFrame, trips: pd.DataFrame, homes: pd.DataFrame
) -> dict[str, Any]:
    """Score trips and homes. Trips match one-to-one if they depart within 90 minutes and both ends are within 1 km."""
    actual = true_trips.reset_index(drop=True).add_prefix("true_").reset_index(names="true")
    detected = trips[trips["user_id"].isin(true_users["user_id"])].reset_index(drop=True).reset_index(names="found")
    pairs = detected.merge(actual, left_on="user_id", right_on="true_user_id")
    pairs = pairs.assign(time_error=(pairs["time"] - pairs["true_time"]).abs())
    for end in ("origin_", "destination_"):
        pairs = pairs[compute_distances_m(pairs, end, pairs, f"true_{end}") <= _MAX_ENDPOINT_ERROR_M]
    pairs = (
        pairs[pairs["time_error"] <= _MAX_DEPARTURE_ERROR]
        .sort_values("time_error")
        .drop_duplicates("true")
        .drop_duplicates("found")
    )
    long_trips = actual[compute_distances_m(actual, "true_origin_", actual, "true_destination_") >= _LONG_TRIP_M]
    is_recalled = long_trips["true"].isin(pairs["true"])
    is_matched = detected["found"].isin(pairs["found"])

    people = true_users[true_users["kind"] != "meter"].reset_index(drop=True)
    predicted_homes = people[["user_id"]].merge(homes, how="left")
    is_home_correct = pd.Series(compute_distances_m(people, "home_", predicted_homes, "home_") < 1_000)
    return {
        "Long trips found": _format_hit_rate(is_recalled, long_trips["true_user_id"]),
        "Found trips that are real": _format_hit_rate(is_matched, detected["user_id"]),
        "Homes within 1 km": _format_hit_rate(is_home_correct, people["user_id"]),
        "harmonic mean": 2 * is_recalled.mean() * is_matched.mean() / (is_recalled.mean() + is_matched.mean()),
    }


def _format_hit_rate(hit: pd.Series, user: pd.Series) -> str:
    """Format the hit rate with its 95% interval, bootstrapped over users."""
    hits, case_counts = hit.groupby(user).agg(["sum", "size"]).to_numpy().T
    sample_indices = np.random.default_rng(0).integers(len(hits), size=(_BOOTSTRAP_SAMPLE_COUNT, len(hits)))
    low, high = 100 * np.quantile(
        hits[sample_indices].sum(axis=1) / case_counts[sample_indices].sum(axis=1), [0.025, 0.975]
    )
    return f"{hit.mean():.0%} ({low:.0f}–{high:.0f})"

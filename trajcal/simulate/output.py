"""Simulation of a synthetic city into files in the formats that trajcal imports."""

import gzip
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import shapely

from trajcal.base import progress
from trajcal.base.projection import Projection
from trajcal.blocks.zones import build_voronoi_polygons
from trajcal.simulate.city import SimulatedCity, build_city
from trajcal.simulate.counts import simulate_counts
from trajcal.simulate.incidents import SimulatedIncident, sample_incident
from trajcal.simulate.population import (
    COMMUTER,
    HOME,
    INBOUND_COMMUTER,
    METER,
    SEGMENT_BY_USER_TYPE,
    SHIFT_WORKER,
    USER_TYPES,
    WORK,
    SyntheticPopulation,
    convert_to_visitors,
    generate_population,
)
from trajcal.simulate.settings import SimulateSettings
from trajcal.simulate.signalling import (
    BEAM_WIDTH_DEG,
    EVENTS,
    PhoneStates,
    SimulatedNetwork,
    SimulationScenario,
    build_simulated_network,
    simulate_day,
)

ZONE = "Asia/Shanghai"
PROJECTION = Projection.from_origin(124.5, 30.5)  # in the open sea, so that the city is not mistaken for a real one
FIRST_DAY = np.datetime64("2024-03-04T00:00:00")
_TRAFFIC_CELL_COUNT, _MIN_TRAFFIC_DAYS = 40, 35
_PEOPLE_PER_TASK = 5_000
_NOTICE = f"""Every file in this directory is synthetic. It contains no real person, tower or street.
Times are local to {ZONE}. The truth files hold the true position of each phone, which operator data never has.
truth.parquet matches the records row for row. Its true_tower is at the site with the strongest mean signal: it is
the serving tower if that is at the same site, and otherwise the site's first tower.
"""


class SimulationTotals(NamedTuple):
    """Row counts of the simulated files."""

    tower_count: int
    record_count: int
    wrong_site_count: int  # records whose serving site is not the true site


def write_city(directory: Path, settings: SimulateSettings) -> SimulationTotals:
    """Simulate a city and write its records, towers, roads, traffic counts and ground truth.

    Args:
        directory: An existing output directory.
        settings: Size of the city, duration, reporting interval, visitors, faults and seed.
    """
    (directory / "SYNTHETIC.txt").write_text(_NOTICE, encoding="utf-8")
    rng = np.random.default_rng(settings.seed)
    city = build_city(settings.users, rng)
    _write_map(directory / "roads.geojson", city.roads, highway=city.road_class)
    _write_map(directory / "water.geojson", np.array([city.river]))
    _write_counts(directory, city, max(settings.days, _MIN_TRAFFIC_DAYS), rng)
    people, layout = generate_population(city, settings.users, rng)
    # Separate streams: a seed gives the same city with and without visitors, and the same records before faults.
    visitor_rng, incident_rng = (np.random.default_rng([settings.seed, stream]) for stream in (1, 2))
    convert_to_visitors(people, city, round(settings.visitor_share * settings.users), settings.days, visitor_rng)
    radio = build_simulated_network(city, rng)
    incidents = [sample_incident(spec, radio, settings.users, incident_rng) for spec in settings.parse_incidents()]
    scenario = SimulationScenario(people, layout, radio, settings.heartbeat_minutes * 60 or np.inf)
    tower_ids = _write_towers(directory, radio, incidents)
    daily_batches = _simulate_days(scenario, settings.days, rng)
    if incidents:
        _write_incidents(directory, incidents, tower_ids)
        daily_batches = _drop_lost_records(daily_batches, incidents, incident_rng)
    record_count, wrong_site_count = _write_records(directory, daily_batches, scenario, tower_ids, settings)
    return SimulationTotals(len(tower_ids), record_count, wrong_site_count)


def _write_map(path: Path, shapes: np.ndarray, **columns: Any) -> None:
    gpd.GeoDataFrame(columns, geometry=PROJECTION.unproject_geometry(shapes), crs=4326).to_file(
        path, COORDINATE_PRECISION=6
    )


def _write_counts(directory: Path, city: SimulatedCity, day_count: int, rng: np.random.Generator) -> None:
    centers = city.sites[:_TRAFFIC_CELL_COUNT]
    cell_ids = [f"C{number:02d}" for number in range(_TRAFFIC_CELL_COUNT)]
    outline = shapely.Point(0, 0).buffer(city.radius, quad_segs=12)
    _write_map(
        directory / "cells.geojson", build_voronoi_polygons(centers[:, 0], centers[:, 1], outline), cell_id=cell_ids
    )
    counts = simulate_counts(centers, day_count, rng)
    times = FIRST_DAY + np.arange(len(counts)) * np.timedelta64(15, "m")
    table = pd.DataFrame(
        {"time": times.repeat(len(cell_ids)), "cell_id": np.tile(cell_ids, len(times)), "calls": counts.ravel()}
    )
    table.to_csv(directory / "counts.csv.gz", index=False, compression={"method": "gzip", "mtime": 0})


def _to_degree_columns(x: np.ndarray, y: np.ndarray, prefix: str = "", decimals: int = 5) -> dict[str, np.ndarray]:
    lon, lat = np.round(PROJECTION.to_degrees(x, y), decimals)
    return {f"{prefix}lon": lon, f"{prefix}lat": lat}


def _write_towers(directory: Path, radio: SimulatedNetwork, incidents: list[SimulatedIncident]) -> pa.Array:
    """Write the tower table and return all towers' ids. The towers of site 7 are T0007, T0007-2 and T0007-3."""
    tower_ids = [
        f"T{site:04d}-{tower - radio.first_tower[site] + 1}".removesuffix("-1")
        for tower, site in enumerate(radio.tower_site)
    ]
    x, y = radio.sites[radio.tower_site].T
    antennas = {"azimuth": radio.azimuth, "beam_width": np.where(np.isnan(radio.azimuth), np.nan, BEAM_WIDTH_DEG)}
    table = pd.DataFrame({"tower_id": tower_ids, **_to_degree_columns(x, y, decimals=6), **antennas})
    table = table.astype(dict.fromkeys(antennas, "Int64"))
    is_unknown = np.zeros(len(table), bool)
    for incident in incidents:
        if incident.spec.kind == "unknown_towers":
            is_unknown |= incident.is_tower_affected
    table[~is_unknown].to_csv(directory / "towers.csv", index=False)
    if is_unknown.any():
        table.to_csv(directory / "truth_towers.csv", index=False)
    return pa.array(tower_ids)


def _write_incidents(directory: Path, incidents: list[SimulatedIncident], tower_ids: pa.Array) -> None:
    rows = [
        {
            "time": FIRST_DAY + np.timedelta64(incident.spec.start_s, "s"),
            "end": FIRST_DAY + np.timedelta64(incident.spec.end_s, "s"),
            "kind": incident.spec.kind,
            "share": incident.spec.share,
            "tower_ids": ""
            if incident.is_tower_affected.all()
            else " ".join(tower_ids.filter(incident.is_tower_affected).to_pylist()),
        }
        for incident in incidents
    ]
    pd.DataFrame(rows).to_csv(directory / "truth_incidents.csv", index=False, date_format="%Y-%m-%d %H:%M:%S")


def _drop_lost_records(
    daily_batches: Iterator[tuple[np.ndarray, np.ndarray]], incidents: list[SimulatedIncident], rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for records, trips in daily_batches:
        is_lost = np.any([incident.sample_lost_records(records, rng) for incident in incidents], axis=0)
        yield records[~is_lost], trips


def _generate_rotated_ids(user_count: int, seed: int, period: int) -> pa.Array:
    """Return each user's id in one rotation period. Neither an id nor its sort order links two periods."""
    numbers = np.random.default_rng([seed, 3, period]).integers(2**63, size=user_count)
    return pa.array([f"sim{number:016x}" for number in numbers])


def _simulate_days(
    scenario: SimulationScenario, day_count: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each day's records in time order and its trips, with seconds counted from the first midnight."""
    user_count = len(scenario.people.user_type)
    heartbeat_s = np.where(scenario.people.user_type == METER, 3_600, scenario.heartbeat_s)
    phones = PhoneStates(heartbeat_s * (1 - rng.random(user_count)), np.full(user_count, -1))
    task_starts = range(0, user_count, _PEOPLE_PER_TASK)
    with ThreadPoolExecutor() as pool:
        for day in range(day_count):
            progress.report_progress("Simulating", day / day_count)
            tasks = [
                pool.submit(simulate_day, scenario, phones, first, min(first + _PEOPLE_PER_TASK, user_count), day, seed)
                for first, seed in zip(task_starts, rng.integers(2**31, size=len(task_starts)), strict=True)
            ]
            records, trips = map(np.concatenate, zip(*(task.result() for task in tasks), strict=True))
            for seconds in (records["second"], trips["second"], trips["end_second"]):
                seconds += day * 86_400
            yield records[np.argsort(records["second"], kind="stable")], trips


def _write_records(
    directory: Path,
    daily_batches: Iterator[tuple[np.ndarray, np.ndarray]],
    scenario: SimulationScenario,
    tower_ids: pa.Array,
    settings: SimulateSettings,
) -> tuple[int, int]:
    """Write the records and the ground truth. Return the record count and the count of records at a wrong site."""
    user_count = len(scenario.people.user_type)
    user_ids = pa.array([f"sim{number:07d}" for number in range(user_count)])
    record_counts = np.zeros(user_count, np.int64)
    wrong_site_counts = np.zeros(user_count, np.int64)
    with ExitStack() as stack:
        writers: dict[str, Any] = {}
        delivered_ids = user_ids
        for day, (records, trips) in enumerate(daily_batches):
            if settings.id_period_days and day % settings.id_period_days == 0:
                delivered_ids = _generate_rotated_ids(user_count, settings.seed, day // settings.id_period_days)
            is_true_site = scenario.radio.tower_site[records["tower"]] == records["true_site"]
            true_tower = np.where(is_true_site, records["tower"], scenario.radio.first_tower[records["true_site"]])
            truth = {
                "true_tower": tower_ids.take(true_tower),
                **_to_degree_columns(records["x"], records["y"], "true_"),
            }
            if settings.id_period_days:
                truth["true_user_id"] = user_ids.take(records["person"])
            tables = {
                "records": _build_record_table(records, delivered_ids, tower_ids),
                "truth": pa.table(truth),
                "truth_trips": _build_trip_table(trips, user_ids, scenario.people),
            }
            for name, table in tables.items():
                if name not in writers:
                    writers[name] = stack.enter_context(
                        _open_writer(directory, name, table.schema, settings.parquet, stack)
                    )
                writers[name].write_table(table)
            record_counts += np.bincount(records["person"], minlength=user_count)
            wrong_site_counts += np.bincount(records["person"][~is_true_site], minlength=user_count)
    _write_users(directory, scenario.people, user_ids, wrong_site_counts / np.maximum(record_counts, 1))
    return int(record_counts.sum()), int(wrong_site_counts.sum())


def _to_timestamps(seconds: np.ndarray) -> np.ndarray:
    return FIRST_DAY + seconds.astype("m8[s]")


def _build_record_table(records: np.ndarray, user_ids: pa.Array, tower_ids: pa.Array) -> pa.Table:
    return pa.table(
        {
            "user_id": user_ids.take(records["person"]),
            "timestamp": _to_timestamps(records["second"]),
            "tower_id": tower_ids.take(records["tower"]),
            "event": pc.take(pa.array(EVENTS), records["event"]),
        }
    )


def _build_trip_table(trips: np.ndarray, user_ids: pa.Array, people: SyntheticPopulation) -> pa.Table:
    columns = {"user_id": user_ids.take(trips["person"]), "time": _to_timestamps(trips["second"])}
    columns["end"] = _to_timestamps(trips["end_second"])
    for end in ("origin_", "destination_"):
        columns |= _to_degree_columns(trips[f"{end}x"], trips[f"{end}y"], end)
    if (people.user_type >= INBOUND_COMMUTER).any():
        gateways = people.gateways[trips["person"]].astype(np.float32)
        for index, (name, end) in enumerate((("enters", "origin_"), ("leaves", "destination_"))):
            columns[name] = (np.column_stack([trips[f"{end}x"], trips[f"{end}y"]]) == gateways[:, index]).all(axis=1)
    return pa.table(columns)


def _write_users(directory: Path, people: SyntheticPopulation, user_ids: pa.Array, noise_share: np.ndarray) -> None:
    columns = {"user_id": user_ids.to_pylist(), "kind": np.array(USER_TYPES)[people.user_type]}
    columns["noise_share"] = noise_share.round(4)
    has_workplace = np.isin(people.user_type, [COMMUTER, SHIFT_WORKER, INBOUND_COMMUTER])
    work = np.where(has_workplace[:, None], people.places[:, WORK], np.nan)
    lives_outside = people.user_type >= INBOUND_COMMUTER
    home = np.where(lives_outside[:, None], np.nan, people.places[:, HOME])
    for prefix, (x, y) in (("home_", home.T), ("work_", work.T)):
        columns |= _to_degree_columns(x, y, prefix)
    if lives_outside.any():
        columns["segment"] = np.array(list(SEGMENT_BY_USER_TYPE.values()))[people.user_type]
    pd.DataFrame(columns).to_csv(directory / "truth_users.csv", index=False)


def _open_writer(directory: Path, name: str, schema: pa.Schema, parquet: bool, stack: ExitStack) -> Any:
    if name != "records":
        return pq.ParquetWriter(directory / f"{name}.parquet", schema, compression="zstd")
    if parquet:
        return pq.ParquetWriter(directory / "records.parquet", schema)
    file = stack.enter_context(gzip.GzipFile(directory / "records.csv.gz", "wb", compresslevel=6, mtime=0))
    options = pyarrow.csv.WriteOptions(quoting_style="none", quoting_header="none")
    return pyarrow.csv.CSVWriter(file, schema, write_options=options)

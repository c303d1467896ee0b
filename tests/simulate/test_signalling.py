"""Statistical properties of the simulated records."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial import KDTree

import trajcal
from trajcal.simulate.output import PROJECTION


@pytest.fixture(scope="module")
def rows(city):
    records = pd.read_csv(city / "records.csv.gz", parse_dates=["timestamp"])
    rows = records.join(pd.read_parquet(city / "truth.parquet")).merge(pd.read_csv(city / "towers.csv"))
    return rows.sort_values(["user_id", "timestamp"], ignore_index=True)


def to_complex_position(table, prefix=""):
    x, y = PROJECTION.to_meters(table[f"{prefix}lon"], table[f"{prefix}lat"])
    return x + 1j * y


def test_tower_serves_phones_within_its_sector(rows):
    directional = rows.dropna(subset="azimuth")
    bearing = 90 - np.angle(to_complex_position(directional, "true_") - to_complex_position(directional), deg=True)
    assert (np.abs((bearing - directional["azimuth"] + 180) % 360 - 180) < 63).mean() > 0.98
    assert 0.6 < len(directional) / len(rows) < 1


def test_shadow_fading_is_constant_and_often_overrides_distance(city, rows):
    rows = rows.assign(site=rows["true_tower"].str[:5])
    positions = rows.groupby(["user_id", "true_lon", "true_lat"], as_index=False)["site"].agg(["first", "nunique"])
    assert positions["nunique"].max() == 1
    towers = pd.read_csv(city / "towers.csv")
    sites, phones = (
        np.column_stack([z.real, z.imag])
        for z in (to_complex_position(towers), to_complex_position(positions, "true_"))
    )
    nearest = towers["tower_id"].str[:5].to_numpy()[KDTree(sites).query(phones)[1]]
    assert 0.1 < (nearest != positions["first"]).mean() < 0.5


def test_serving_tower_is_autocorrelated_and_some_users_have_long_gaps(rows):
    by_user = rows.groupby("user_id")
    minutes = by_user["timestamp"].diff() / pd.Timedelta("1min")
    is_stationary = by_user["true_lon"].diff().eq(0)
    changed = rows["tower_id"].ne(rows["tower_id"].shift())
    assert changed[is_stationary & (minutes < 1)].mean() < 0.7 * changed[is_stationary & (minutes > 20)].mean()
    assert 0.2 < minutes.groupby(rows["user_id"]).max().gt(180).mean() < 0.6


def test_true_trips_are_contiguous_and_meters_have_none(city):
    trips = pd.read_parquet(city / "truth_trips.parquet").sort_values(["user_id", "time"])
    previous = trips.groupby("user_id").shift().dropna()
    assert trips["origin_lon"][previous.index].equals(previous["destination_lon"])
    meters = pd.read_csv(city / "truth_users.csv").query("kind == 'meter'")["user_id"]
    assert len(meters) and not trips["user_id"].isin(meters).any()


def test_a_network_with_no_heartbeat_records_only_calls_and_texts(tmp_path):
    trajcal.simulate_city(tmp_path, users=12, days=3, heartbeat_minutes=0, parquet=True)
    people = pd.read_csv(tmp_path / "truth_users.csv").query("kind != 'meter'")
    records = pd.read_parquet(tmp_path / "records.parquet").merge(people)
    assert set(records["event"]) == {"call", "text"}
    assert 5 < len(records) / len(people) / 3 < 15

"""Segments, entries and exits, against the ground truth of a simulated open city."""

import pandas as pd
import pytest

import trajcal

VISITOR_SEGMENTS = ["commuter", "overnight_visitor", "day_visitor", "through"]


@pytest.fixture(scope="module")
def open_city(tmp_path_factory):
    directory = tmp_path_factory.mktemp("open") / "files"
    trajcal.simulate_city(directory, users=120, days=7, seed=5, visitor_share=0.5, parquet=True)
    return directory


def find_city_diaries(directory, transform=lambda records: records):
    """Return the stays, and the users with their `true_segment`."""
    records = pd.read_parquet(directory / "records.parquet").rename(columns={"timestamp": "time"})
    records = transform(records.assign(person=records["user_id"]))
    stays, _, users = trajcal.find_diaries(trajcal.clean_records(records, pd.read_csv(directory / "towers.csv")))
    true_segments = pd.read_csv(directory / "truth_users.csv").set_index("user_id")["segment"]
    return stays, users.assign(true_segment=users["person"].map(true_segments))


def test_segments_and_entries_on_signalling(open_city):
    stays, users = find_city_diaries(open_city)
    recall = users["segment"].eq(users["true_segment"]).groupby(users["true_segment"]).mean()
    assert recall["resident"] == 1 and recall[VISITOR_SEGMENTS].min() >= 0.8
    assert users["home_lon"].notna().equals(users["segment"].eq("resident"))
    assert users.query("segment == 'commuter'")["work_lon"].notna().all()
    nights = users.groupby("segment")["nights"]
    assert (nights.min()["resident"], nights.max()["commuter"], nights.min()["overnight_visitor"]) == (7, 0, 1)

    true_entries = pd.read_parquet(open_city / "truth_trips.parquet").query("enters").sort_values("time")
    entries = stays.query("entry").sort_values("time").astype({"time": true_entries["time"].dtype})
    matches = pd.merge_asof(
        true_entries, entries, on="time", by="user_id", direction="nearest", tolerance=pd.Timedelta("15min")
    )
    assert matches["entry"].count() > 0.9 * max(len(true_entries), len(entries))


def test_sparse_records_keep_residents_and_find_commuters(open_city):
    _, users = find_city_diaries(open_city, lambda records: records.sample(frac=0.3, random_state=0))
    recall = users["segment"].eq(users["true_segment"]).groupby(users["true_segment"]).mean()
    assert recall["resident"] == 1 and recall["commuter"] >= 0.8


def test_daily_ids_do_not_turn_residents_into_visitors(open_city):
    stays, users = find_city_diaries(
        open_city, lambda records: records.assign(user_id=records["user_id"] + records["time"].dt.day.astype(str))
    )
    residents = users.query("true_segment == 'resident'")
    assert residents["segment"].eq("unknown").mean() > 0.97 and residents["home_lon"].notna().mean() > 0.9
    assert stays["entry"][stays["user_id"].isin(residents["user_id"])].mean() < 0.01
    # Within one day, a commuter cannot be told from a day visitor, nor always from a phone that is off at night.
    assert {"day_visitor"} <= set(users.query("true_segment == 'commuter'")["segment"]) <= {"day_visitor", "unknown"}

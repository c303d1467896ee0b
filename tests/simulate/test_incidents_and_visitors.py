"""Faults of the feed, rotating ids and the open city, against the same seed without them."""

import numpy as np
import pandas as pd
import pytest

import trajcal
from trajcal.base.errors import InputError
from trajcal.simulate.output import PROJECTION


def read_records(directory):
    records = pd.read_csv(directory / "records.csv.gz", parse_dates=["timestamp"])
    return records.join(pd.read_parquet(directory / "truth.parquet"))


def test_incidents_remove_only_their_records_and_rotation_changes_only_ids(city, tmp_path):
    incidents = [
        "no_delivery,day=1-2,hours=12-6",
        "partial_delivery,day=3,share=0.3",
        "missing_users,day=4,share=0.25",
        "outage,day=5,hours=9-15.5",
        "unknown_towers",
    ]
    trajcal.simulate_city(tmp_path, users=80, days=8, seed=3, incident=incidents, id_period_days=7)
    delivered, complete = read_records(tmp_path), read_records(city)
    assert (delivered.groupby("true_user_id")["user_id"].nunique() == 2).all()
    assert delivered.query("timestamp < '2024-03-11'")["user_id"].nunique() == 80
    assert delivered["user_id"].nunique() == 160

    delivered["user_id"] = delivered.pop("true_user_id")
    rows = complete.merge(delivered, how="left", indicator=True).set_index("timestamp")
    rows["lost"] = rows["_merge"] == "left_only"
    assert (~rows["lost"]).sum() == len(delivered)
    truth = pd.read_csv(tmp_path / "truth_incidents.csv", index_col="kind")
    assert truth.loc["outage", ["time", "end"]].tolist() == ["2024-03-08 09:00:00", "2024-03-08 15:30:00"]
    first_days = rows.loc[:"2024-03-05"]
    assert (
        first_days["lost"] == ((first_days.index >= "2024-03-04 12:00") & (first_days.index < "2024-03-05 06:00"))
    ).all()
    assert rows.loc["2024-03-06", "lost"].mean() == pytest.approx(0.3, abs=0.03)
    assert rows.loc["2024-03-07"].groupby("user_id")["lost"].mean().value_counts().to_dict() == {0: 60, 1: 20}
    last_days, outage_towers = rows.loc["2024-03-08":], truth.loc["outage", "tower_ids"].split()
    in_span = (last_days.index >= "2024-03-08 09:00") & (last_days.index < "2024-03-08 15:30")
    assert (last_days["lost"] == (in_span & last_days["tower_id"].isin(outage_towers))).all()

    towers = pd.read_csv(city / "towers.csv", index_col="tower_id")
    assert towers.loc[outage_towers, ["lon", "lat"]].var().sum() < 0.6 * towers[["lon", "lat"]].var().sum()
    unknown_towers = towers.index.difference(pd.read_csv(tmp_path / "towers.csv")["tower_id"])
    assert sorted(truth.loc["unknown_towers", "tower_ids"].split()) == list(unknown_towers)
    assert len(unknown_towers) / len(towers) == pytest.approx(0.1, abs=0.02)


def test_visitors_have_records_only_between_entry_and_exit(tmp_path):
    trajcal.simulate_city(tmp_path, users=80, days=8, seed=3, visitor_share=0.75)
    users = pd.read_csv(tmp_path / "truth_users.csv", index_col="user_id")
    visitors = users[users["home_lon"].isna()]
    assert len(visitors) == 60
    assert set(visitors["segment"]) == {"commuter", "overnight_visitor", "day_visitor", "through"}
    records, trips = read_records(tmp_path), pd.read_parquet(tmp_path / "truth_trips.parquet")
    for user_id, segment in visitors["segment"].items():
        times, user_trips = records.loc[records["user_id"] == user_id, "timestamp"], trips[trips["user_id"] == user_id]
        entries, exits = user_trips.query("enters")["time"], user_trips.query("leaves")["end"]
        assert (entries.searchsorted(times, "right") - exits.searchsorted(times) == 1).all()
        assert len(entries) == (6 if segment == "commuter" else 1)
        assert (times.dt.day.nunique() > 1) == (segment in ("commuter", "overnight_visitor"))
        assert (len(user_trips) == 1) == (segment == "through")
    entry_radius = np.hypot(*PROJECTION.to_meters(*trips.query("enters")[["origin_lon", "origin_lat"]].to_numpy().T))
    home_radius = np.hypot(*PROJECTION.to_meters(*users[["home_lon", "home_lat"]].dropna().to_numpy().T))
    assert entry_radius.min() > np.quantile(home_radius, 0.9)


@pytest.mark.parametrize(
    "text", ["flood", "outage,day=15", "outage,day=2,hours=9-8", "outage,share=2", "unknown_towers,day=1"]
)
def test_invalid_incident_is_rejected_before_writing(tmp_path, text):
    with pytest.raises(InputError, match=text):
        trajcal.simulate_city(tmp_path / "city", incident=text)
    assert not (tmp_path / "city").exists()

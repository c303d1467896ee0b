"""Cleaning and diaries on DataFrames, without a study."""

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest

import trajcal
from tests.support import TIMEZONE

TOWERS = pd.DataFrame({"tower_id": ["a", "b", "c"], "lon": [10.0, 10.005, 10.1], "lat": 50.0})
RECORDS = pd.DataFrame(
    {
        "user_id": "u",
        "time": pd.date_range("2024-03-04", periods=72, freq="h"),
        "tower_id": list(("aaabaaaa" + "c" * 9 + "aaaabaa") * 3),
    }
)


def test_rows_keep_their_order_index_and_own_columns():
    records = RECORDS.assign(note=np.arange(72), plan="prepaid", purpose="billing").sample(frac=1, random_state=0)
    records.index = records.index % 5
    cleaned = trajcal.clean_records(records, TOWERS)
    pd.testing.assert_frame_equal(cleaned[records.columns], records)
    assert cleaned["clean_tower_id"].equals(records["tower_id"].replace("b", "a"))

    stays, trips, users = trajcal.find_diaries(cleaned)
    assert stays["note"].tolist() == [0, 8, 17, 32, 41, 56, 65]
    assert trips["note"].tolist() == [7, 16, 31, 40, 55, 64]
    assert stays["purpose"].tolist() == ["home", "work"] * 3 + ["home"]
    assert set(stays["purpose_given"]) == {"billing"}
    assert users["plan"].tolist() == ["prepaid"] and "note" not in users
    assert trips["earliest"][0] == pd.Timestamp("2024-03-04 07:00")


def test_all_tower_input_formats_agree():
    points = gpd.GeoDataFrame(TOWERS[["tower_id"]], geometry=gpd.points_from_xy(TOWERS["lon"], TOWERS["lat"]), crs=4326)
    renamed = {"user_id": "who", "time": "when", "tower_id": "cell"}
    results = [
        trajcal.clean_records(RECORDS, points.to_crs(25832)),
        trajcal.clean_records(RECORDS.merge(TOWERS).drop(columns="tower_id")),
        trajcal.clean_records(
            RECORDS.rename(columns=renamed), TOWERS.rename(columns=renamed), user="who", time="when", tower="cell"
        ),
    ]
    expected = trajcal.clean_records(RECORDS, TOWERS)[["lon", "lat", "radius_m"]]
    for cleaned in results:
        pd.testing.assert_frame_equal(cleaned[expected.columns], expected, rtol=1e-5)


def test_frame_results_equal_study_results(city, tmp_path):
    """Uses a single day, because a study excludes its test days from the fit."""
    records = pd.read_csv(city / "records.csv.gz", parse_dates=["timestamp"]).query("timestamp < '2024-03-05'")
    trajcal.import_records(tmp_path / "study", records, towers=city / "towers.csv", timezone=TIMEZONE)
    records["timestamp"] = records["timestamp"].dt.tz_localize(TIMEZONE).dt.tz_convert("UTC")
    cleaned = trajcal.clean_records(records, pd.read_csv(city / "towers.csv"), time="timestamp")
    trips = trajcal.find_diaries(cleaned, time="timestamp", timezone=TIMEZONE).trips
    stored = trajcal.table(tmp_path / "study", "trips", individual=True).sort_values(["user_id", "time"])
    assert trips["user_id"].tolist() == stored["user_id"].tolist()
    assert np.abs(trips["time"].array - stored["time"].array).max() < pd.Timedelta("10s")
    assert trips["origin_lon"].to_numpy() == pytest.approx(stored["origin_lon"].to_numpy(), abs=1e-4)


def test_visits_need_no_cleaning_and_no_coordinates():
    stays = trajcal.find_diaries(RECORDS.replace({"b": "a"}), visits="tower_id").stays
    assert "".join(stays["tower_id"]) == "acacaca"


def test_one_record_is_one_stay():
    stays, trips, users = trajcal.find_diaries(trajcal.clean_records(RECORDS.head(1), TOWERS.head(1)))
    assert (len(stays), len(trips), users["home_lon"].isna().tolist()) == (1, 0, [True])


@pytest.mark.parametrize(
    ("records", "towers", "options", "message"),
    [
        (RECORDS.drop(columns="time"), TOWERS, {}, "no column 'time'"),
        (RECORDS.astype({"time": str}), TOWERS, {}, "datetimes"),
        (RECORDS.assign(user_id=None), TOWERS, {}, "blank in 72 rows"),
        (RECORDS.head(0), TOWERS, {}, "no rows"),
        (RECORDS, None, {}, "Pass `towers`"),
        (RECORDS, TOWERS.head(2), {}, "27 records name a tower.*'c'"),
        (RECORDS, pd.concat([TOWERS, TOWERS.assign(lat=51.0)]), {}, "twice"),
        (RECORDS, TOWERS.assign(lat=5_500_000), {}, "degrees"),
        (RECORDS, TOWERS.assign(azimuth="north"), {}, "numbers"),
        (RECORDS.assign(place="x"), TOWERS, {}, "already has a column 'place'"),
        (RECORDS, TOWERS, {"stay_minutes": -1}, "^`stay_minutes`"),
        ("records.csv", TOWERS, {}, "DataFrame"),
    ],
)
def test_invalid_frames_raise_an_error_with_the_cause(records, towers, options, message):
    with pytest.raises(trajcal.InputError, match=message):
        trajcal.clean_records(records, towers, **options)


def test_diaries_reject_raw_records_and_unknown_timezones():
    with pytest.raises(trajcal.InputError, match="clean_records"):
        trajcal.find_diaries(RECORDS)
    with pytest.raises(trajcal.InputError, match="`timezone`"):
        trajcal.find_diaries(RECORDS, visits="tower_id", timezone="Berlin")

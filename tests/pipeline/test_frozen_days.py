"""An update keeps the frozen days, and cleans only the recent ones."""

import shutil

import numpy as np
import pandas as pd
import pytest

import trajcal
from tests.support import TIMEZONE
from trajcal.cleaning.causal_positions import estimate_causal_positions
from trajcal.cleaning.cleaners import clean_tracks
from trajcal.cleaning.steps import CLEAN
from trajcal.mobility.steps import SLOTS
from trajcal.people.steps import PEOPLE

INITIAL_DAY_COUNT = 24
FIRST_RECENT_DAY = "2024-03-26"  # The last two initial days are not frozen.
TABLES = ("records", "stays", "trips", "users", "slots", "population", "flows")


@pytest.fixture(scope="module")
def month(tmp_path_factory):
    """A city's records by day, and a study of the initial days."""
    directory = tmp_path_factory.mktemp("month")
    trajcal.simulate_city(directory / "city", users=24, days=28, seed=5)
    records = pd.read_csv(directory / "city/records.csv.gz", dtype=str)
    days = [rows for _, rows in records.groupby(records["timestamp"].str[:10])]
    study = trajcal.Study(directory / "study")
    trajcal.import_records(
        study, pd.concat(days[:INITIAL_DAY_COUNT]), towers=directory / "city/towers.csv", timezone=TIMEZONE
    )
    trajcal.build_blocks(study, roads=directory / "city/roads.geojson", count=20)
    trajcal.count_people(study)
    trajcal.slots(study)
    return days, study


@pytest.fixture
def days(month):
    return month[0]


@pytest.fixture
def copy(month, tmp_path):
    return lambda name="study": trajcal.Study(shutil.copytree(month[1].path, tmp_path / name))


def read_table(study, name):
    return trajcal.table(study, name, individual=True)


def assert_same_tables(actual, expected):
    for name in TABLES:
        pd.testing.assert_frame_equal(read_table(actual, name), read_table(expected, name))


def select_frozen_rows(rows):
    return rows[rows["time"] < pd.Timestamp(FIRST_RECENT_DAY, tz=TIMEZONE)].reset_index(drop=True)


def make_late_records(days, row_count):
    """Make records of one user that arrive weeks after their date."""
    rows = days[3][days[3]["user_id"] == days[3]["user_id"].iloc[0]].head(row_count)
    return rows.assign(timestamp=(pd.to_datetime(rows["timestamp"]) + pd.Timedelta("7s")).astype(str))


def test_new_day_cleans_one_week_and_leaves_frozen_days_unchanged(copy, days, monkeypatch):
    study = copy()
    before = {name: read_table(study, name) for name in ("records", "slots")}
    half_coverage = PEOPLE.get_current(study).summary["half_heard"]
    cleaned_days = set()

    def record_cleaned_days(tracks, *arguments):
        cleaned_days.update(pd.to_datetime(tracks["time"], unit="us", utc=True).tz_convert(TIMEZONE).date)
        return clean_tracks(tracks, *arguments)

    def assert_no_forward_rows(offsets, time, *arguments):
        assert not len(time)
        return estimate_causal_positions(offsets, time, *arguments)

    for module in ("cleaning.cleaners", "cleaning.steps.cleaning", "mobility.steps.diaries"):
        monkeypatch.setattr(f"trajcal.{module}.clean_tracks", record_cleaned_days)
    monkeypatch.setattr("trajcal.mobility.steps.slots.estimate_causal_positions", assert_no_forward_rows)
    trajcal.update(study, days[INITIAL_DAY_COUNT])

    assert len(cleaned_days) == 5 + 2 + 1
    summary = CLEAN.get_current(study).summary
    assert summary["settled"]["before"] == FIRST_RECENT_DAY
    assert summary["records"] == sum(map(len, days[: INITIAL_DAY_COUNT + 1]))
    pd.testing.assert_frame_equal(
        select_frozen_rows(read_table(study, "records")), select_frozen_rows(before["records"])
    )
    visits = [select_frozen_rows(slots.query("visit")) for slots in (read_table(study, "slots"), before["slots"])]
    pd.testing.assert_frame_equal(*visits)
    assert PEOPLE.get_current(study).summary["half_heard"] == half_coverage


def test_daily_updates_match_one_update_with_late_records_and_new_users(copy, days, monkeypatch):
    new_user_rows = days[26][days[26]["user_id"] == days[26]["user_id"].iloc[0]].assign(user_id="newcomer")
    deliveries = [days[24], pd.concat([days[25], make_late_records(days, 3)]), pd.concat([days[26], new_user_rows])]
    daily, batched = copy("daily"), copy("at once")
    for delivery in deliveries:
        trajcal.update(daily, delivery)
        trajcal.prune(daily)
    shutil.rmtree(SLOTS.get_current(batched).directory)  # Forces its slots to be rebuilt for all days.
    monkeypatch.setattr("trajcal.base.tracks._ROWS_PER_BATCH", 5_000)
    monkeypatch.setattr("trajcal.study.tables._ROWS_PER_READ", 3_000)
    trajcal.update(batched, pd.concat(deliveries))

    assert len(CLEAN.get_current(daily).read_table("late")) == 1
    assert CLEAN.get_current(daily).summary["records"] == sum(map(len, [*days[:INITIAL_DAY_COUNT], *deliveries]))
    assert_same_tables(daily, batched)
    assert SLOTS.get_current(daily).read_table("visits") == SLOTS.get_current(batched).read_table("visits")


def test_incident_on_a_frozen_day_gives_the_same_slots_as_a_rebuild(copy, days):
    study = copy()
    trajcal.update(study, days[INITIAL_DAY_COUNT], only="clean,slots")
    trajcal.find_incidents(
        study, add="partial_delivery", start="2024-03-06 10:00", end="2024-03-06 14:00", lost_share=0.5
    )
    trajcal.slots(study)
    trajcal.update(study, days[INITIAL_DAY_COUNT + 1], only="clean,slots")
    visits = SLOTS.get_current(study).read_table("visits")
    shutil.rmtree(SLOTS.get_current(study).directory)
    assert visits == trajcal.slots(study).read_table("visits") and any(visits["interrupted"].to_pylist())


def test_new_users_may_fill_new_shards_and_a_shard_may_have_no_recent_records(days, month, tmp_path, monkeypatch):
    monkeypatch.setattr("trajcal.study.shards.USERS_PER_SHARD", 4)
    study = trajcal.Study(tmp_path / "study")
    active_users = days[0]["user_id"].unique()[:2]
    earlier = pd.concat([*days[:10], *(day[day["user_id"].isin(active_users)] for day in days[10:INITIAL_DAY_COUNT])])
    earlier = earlier[earlier["user_id"].isin(days[0]["user_id"].unique()[:12])]
    trajcal.import_records(study, earlier, towers=month[1].path.parent / "city/towers.csv", timezone=TIMEZONE)
    trajcal.slots(study)
    trajcal.score(study)
    new_day = days[INITIAL_DAY_COUNT][
        ~days[INITIAL_DAY_COUNT]["user_id"].isin(set(earlier["user_id"]) - set(active_users))
    ]
    trajcal.update(study, new_day)
    cleaned = CLEAN.get_current(study)
    assert "settled" in cleaned.summary and cleaned.shard_count > 3
    assert cleaned.summary["records"] == len(earlier) + len(new_day)
    assert set(read_table(study, "slots")["user_id"]) == {*earlier["user_id"], *new_day["user_id"]}


def test_incremental_cleaning_approximates_cleaning_all_days(copy, days):
    study = copy()
    trajcal.update(study, pd.concat(days[INITIAL_DAY_COUNT:]))
    records, stays, users = (read_table(study, name) for name in ("records", "stays", "users"))
    trajcal.clean(study)
    assert "settled" not in CLEAN.get_current(study).summary

    is_recent = records["time"] >= pd.Timestamp(FIRST_RECENT_DAY, tz=TIMEZONE)
    difference_degrees = (
        (records[["lon", "lat"]] - read_table(study, "records")[["lon", "lat"]])[is_recent].abs().max(axis=1)
    )
    assert (difference_degrees < 0.002).mean() > 0.9  # about 200 m

    def count_recent_purposes(stays):
        return stays["purpose"][stays["time"] >= pd.Timestamp(FIRST_RECENT_DAY, tz=TIMEZONE)].value_counts()

    assert np.allclose(
        count_recent_purposes(stays).sort_index(),
        count_recent_purposes(read_table(study, "stays")).sort_index(),
        rtol=0.1,
    )
    assert (
        stays[stays["purpose"] == "home"].groupby("user_id")["lon"].agg(lambda lon: lon.eq(lon.median()).mean()) > 0.9
    ).all()
    assert users["home_lon"].notna().sum() == read_table(study, "users")["home_lon"].notna().sum()


def test_all_days_are_cleaned_together_after_two_weeks_or_many_late_records(copy, days):
    def shift_last_week(weeks):
        rows = pd.concat(days[17:INITIAL_DAY_COUNT])
        return rows.assign(timestamp=(pd.to_datetime(rows["timestamp"]) + pd.Timedelta(weeks=weeks)).astype(str))

    study = copy()
    trajcal.update(study, pd.concat([shift_last_week(1), shift_last_week(2)]), only="clean")
    assert "settled" in CLEAN.get_current(study).summary
    trajcal.update(study, shift_last_week(3).query("timestamp < '2024-04-12'"), only="clean")
    assert "settled" not in CLEAN.get_current(study).summary

    backfilled = copy("backfilled")
    trajcal.update(backfilled, make_late_records(days, 10), only="clean")
    assert "settled" not in CLEAN.get_current(backfilled).summary


def test_update_forecasts_from_the_new_day_without_refitting(copy, days, monkeypatch):
    monkeypatch.setattr("trajcal.prediction.multi_step.network._EXAMPLE_COUNT", 2_000)
    study = copy()
    first = trajcal.predict(study, days=1)
    monkeypatch.delattr("trajcal.prediction.steps.forecasting.fit_network")
    trajcal.update(study, days[INITIAL_DAY_COUNT])
    second = study.get_selected("next")
    assert (first.summary["time"][:10], second.summary["time"][:10]) == ("2024-03-28", "2024-03-29")
    assert second.summary["held_out"] == first.summary["held_out"]


def test_damaged_records_of_an_update_are_rebuilt_identically(copy, days):
    study = copy()
    trajcal.update(study, days[INITIAL_DAY_COUNT])
    cleaned = CLEAN.get_current(study)
    before = read_table(study, "records")
    cleaned.list_table_paths("records")[0].write_bytes(b"")
    assert trajcal.check(study, repair=True)["sound"]
    assert CLEAN.get_current(study).id == cleaned.id and PEOPLE.get_current(study)
    pd.testing.assert_frame_equal(read_table(study, "records"), before)

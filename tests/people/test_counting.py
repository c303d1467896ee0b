"""`trajcal people` on a town with known counts."""

import numpy as np
import pandas as pd
import pytest

import trajcal
from tests.people.town import DAYS, TIMEZONE, ZONE_NAMES, ZONES, build_town_study
from trajcal import InputError
from trajcal.people.steps.counting import format_people_result
from trajcal.traffic.steps.counts import read_count_series

CENSUS = pd.DataFrame({"zone": ZONE_NAMES, "residents": [3_000, 2_000, 100]})


def load_exact_table(study, table_name, **options):
    return trajcal.table(study, table_name, individual=True, **options)


def get_people_at(table, local_time):
    return (
        table[table["time"] == pd.Timestamp(f"{DAYS[1]} {local_time}", tz=TIMEZONE)]
        .set_index("block_id")["people"]
        .to_dict()
    )


def test_population_tracks_commuters_and_conserves_the_total(town):
    table = load_exact_table(town, "population")
    assert get_people_at(table, "03:00") == {"west": 30, "centre": 20, "east": 1}
    assert get_people_at(table, "12:00") == {"centre": 51}
    assert table.groupby("time")["people"].sum().tolist() == [51] * 72
    assert get_people_at(load_exact_table(town, "population", districts=1), "03:00") == {"district-1": 51}
    typical = load_exact_table(town, "population", by="weekday-hour").set_index(["hour", "block_id"])["people"]
    assert typical[3].to_dict() == {"west": 30, "centre": 20, "east": 1}


def test_flows_by_hour_purpose_day_and_period(town):
    hourly = load_exact_table(town, "flows", purpose=True).query("origin == 'west'")
    assert hourly["time"].dt.hour.tolist() == [8, 8, 8] and hourly["trips"].tolist() == [30, 30, 30]
    assert set(hourly["purpose"]) == {"work"} and set(hourly["destination"]) == {"centre"}
    for by, expected_trips in {"day": [30, 30, 30], "weekday": [30], "weekday-hour": [30], "period": [90]}.items():
        table = load_exact_table(town, "flows", by=by).query("origin == 'west'")
        assert table["trips"].tolist() == expected_trips and set(table["users"]) == {30}
    assert load_exact_table(town, "flows", by="period", districts=1)["trips"].tolist() == [
        31 * 6
    ]  # now all inside one zone


def test_commuting_homes_and_travel(town):
    commuting = load_exact_table(town, "commuting").set_index(["home", "work"])["people"]
    assert commuting.to_dict() == {("west", "centre"): 30, ("east", "centre"): 1}
    homes = load_exact_table(town, "homes").set_index("block_id")
    assert homes[["people", "daily_trips"]].loc[list(ZONE_NAMES)].to_numpy().tolist() == [[30, 60], [20, 0], [1, 2]]
    travel = load_exact_table(town, "travel").set_index(["measure", "at_least"])["count"]
    assert travel["trips a day"].to_dict() == {0: 20, 2: 31}
    assert travel["length in km"].to_dict() == {6: 186}


def test_census_weights_are_applied_and_persist_after_erasure(town):
    summary = trajcal.count_people(town, census=CENSUS, hidden_trips=False).summary
    assert summary["people"] == 5_100 and summary["trips"] == pytest.approx(3_100 * 6)
    night = load_exact_table(town, "population").query("block_id == 'west'").iloc[0]
    assert night["people"] == pytest.approx(3_000)
    assert night["high"] - night["people"] == pytest.approx(1.96 * np.sqrt(30 * 100 * 99))

    trajcal.erase(town, "w00")
    trajcal.update(town)
    recounted = trajcal.Study(town).get_selected("people")
    assert (
        recounted.summary["people"] == 5_100
        and recounted.summary["users"] == 50
        and not recounted.settings["hidden_trips"]
    )
    assert trajcal.count_people(town).summary["census"] == summary["census"]
    assert trajcal.count_people(town, without_census=True).summary["people"] == 50


def test_census_is_rejected_for_reshaped_blocks_with_the_same_ids(town):
    trajcal.count_people(town, census=CENSUS, hidden_trips=False)
    trajcal.build_blocks(town, zones=ZONES.set_geometry(ZONES.scale(1, 0.5)), zone_id="name")
    with pytest.raises(InputError, match="given for other blocks"):
        trajcal.update(town)


def test_the_counts_do_not_depend_on_the_shards(town, tmp_path, monkeypatch):
    monkeypatch.setattr("trajcal.study.shards.USERS_PER_SHARD", 20)
    sharded = build_town_study(tmp_path / "sharded")
    assert trajcal.Study(sharded).get_selected("people").shard_count == 3
    for name in ("population", "flows", "commuting"):
        pd.testing.assert_frame_equal(load_exact_table(sharded, name), load_exact_table(town, name))


def test_traffic_counts_are_exact_and_leave_as_the_released_population(town):
    trajcal.count_records(town)
    for individual in (True, False):
        counts = trajcal.table(town, "counts", individual=individual).query("count > 0")
        population = trajcal.table(town, "population", individual=individual).query("people > 0")
        pd.testing.assert_frame_equal(
            counts.astype({"cell_id": str}).pivot(index="time", columns="cell_id", values="count"),
            population.astype({"block_id": str}).pivot(index="time", columns="block_id", values="people"),
            check_names=False,
            check_dtype=False,
        )
        assert ("east" in counts["cell_id"].tolist()) == individual
    assert len(read_count_series(trajcal.count_records(town, step_minutes=30)).values) == 144


def test_traffic_counts_align_to_hours_when_dst_skips_the_first_midnight(tmp_path):
    timezone = "America/Santiago"
    times = pd.date_range("2024-09-08 01:10", "2024-09-09 23:10", freq="h")
    visits = pd.concat(pd.DataFrame({"user": f"u{user}", "time": times, "place": "flat"}) for user in range(40))
    trajcal.import_records(tmp_path, visits, visits=True, timezone=timezone)
    series = read_count_series(trajcal.count_records(tmp_path))
    assert series.start == pd.Timestamp("2024-09-08 04:00Z").timestamp() * 10**6
    assert len(series.values) == 23 + 24 and not np.isnan(series.values).any()


def test_a_study_of_visits_without_coordinates_is_counted_by_place(tmp_path):
    times = pd.to_datetime(
        [f"{day} {clock}" for day in DAYS for clock in ("00:10", "07:20", "07:50", "18:20", "18:50")]
    )
    visits = pd.DataFrame({"user": "one", "time": times, "place": ["flat", "flat", "desk", "desk", "flat"] * 3})
    trajcal.import_records(tmp_path / "study", visits, visits=True, timezone=TIMEZONE)
    table = load_exact_table(tmp_path / "study", "population")
    assert get_people_at(table, "03:00") == {"flat": 1} and get_people_at(table, "12:00") == {"desk": 1}
    assert load_exact_table(tmp_path / "study", "flows", by="period")["trips"].tolist() == [3, 3]


def test_people_command_prints_a_table_with_units(town):
    people = trajcal.count_people(town, census=CENSUS, hidden_trips=False)
    rows = dict(format_people_result(people))
    assert rows["Period"] == "2024-03-04 to 2024-03-06 (3 days)"
    assert rows["People on an average day"] == 5_100
    assert rows["Trips estimated"] == "18,600 (0.0% unobserved)"

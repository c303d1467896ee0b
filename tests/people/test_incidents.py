"""Counts of the test town when its feed has incidents, rotating ids or visitors."""

import numpy as np
import pandas as pd
import pytest

import trajcal
from tests.people.town import DAYS, USERS, build_town_study, make_town_records
from trajcal.base.clock import DAY_US, HOUR_US
from trajcal.base.tracks import Tracks
from trajcal.incidents.schedule import MISSING_USERS, NO_DELIVERY, OUTAGE, IncidentSchedule
from trajcal.mobility.purposes import HOME, OTHER
from trajcal.people.period import StudyPeriod
from trajcal.people.presence import Presence, find_affected_users
from trajcal.people.unobserved_trips import fit_unobserved_trip_model

MONDAY = 4
CENSUS = pd.DataFrame({"zone": ["west", "centre", "east"], "residents": [3_000, 2_000, 100]})


def load_exact_table(study, table_name, **options):
    return trajcal.table(study, table_name, individual=True, **options)


def make_period(kind, share, day_count=3):
    """Return days from a Monday, with an incident at site 7 from 08:00 to 12:00 of the last."""
    start = np.array([(MONDAY + day_count - 1) * DAY_US + 8 * HOUR_US])
    towers = {"tower_incident": np.array([0]), "tower": np.array([7]), "site": np.array([7])}
    incidents = IncidentSchedule(start, start + 4 * HOUR_US, np.array([kind]), np.array([share]), **towers)
    return StudyPeriod(MONDAY + np.arange(day_count), "UTC", incidents)


def test_undelivered_hours_are_omitted_and_missing_users_are_imputed(tmp_path):
    records = make_town_records(days=(*DAYS, "2024-03-07", "2024-03-08"))
    day = records["time"].dt.day
    is_undelivered = (day == 5) & (records["time"].dt.hour >= 12)
    is_missing_user = (day == 7) & records["user_id"].isin([user for user, _, _ in USERS[::2]])
    study = build_town_study(tmp_path / "study", records[~is_undelivered & ~is_missing_user])

    population = load_exact_table(study, "population")
    assert population.groupby("time")["people"].sum().tolist() == [51] * (5 * 24 - 12)
    assert set(population["time"].dt.day[population["incident"]]) == {7}
    noon = population[population["time"].dt.hour == 12]
    noon = noon.set_index(noon["time"].dt.day)
    assert noon["people"].to_dict() == {4: 51, 6: 51, 7: 51, 8: 51}
    assert noon["high"][7] > noon["high"][6]

    daily = load_exact_table(study, "flows", by="day").query("destination == 'west'")
    assert daily[["day", "trips", "incident"]].to_numpy().tolist() == [
        [f"2024-03-0{day}", 30, day == 7] for day in (4, 6, 7, 8)
    ]
    typical = load_exact_table(study, "flows", by="weekday")
    assert typical["trips"].sum() == 62 and not typical["incident"].any()
    assert "only the 3 complete days" in typical.attrs["limitations"]


def test_daily_ids_give_the_same_totals(tmp_path):
    records = make_town_records()
    records["user_id"] += records["time"].dt.day.astype(str)
    records = records[~records["user_id"].isin(["w005", "w015"])]
    study = build_town_study(tmp_path / "study", records)
    trajcal.count_people(study, census=CENSUS, hidden_trips=False)
    population = load_exact_table(study, "population")
    assert population.groupby("time")["people"].sum().tolist() == pytest.approx([5_100] * 72)
    assert "change daily" in population.attrs["limitations"]
    with pytest.raises(trajcal.InputError, match="change daily"):
        trajcal.table(study, "nights")


def test_visitors_are_counted_only_while_inside_and_beside_the_census(open_page, tmp_path):
    days = [f"2024-03-{day:02d}" for day in range(4, 11)]
    visits = make_town_records(days=days[3:4], users=[(f"v{number}", "E", "E") for number in range(20)])
    records = pd.concat([make_town_records(days=days), visits[visits["time"].dt.hour.between(10, 15)]])
    study = build_town_study(tmp_path / "study", records)
    trajcal.count_people(study, census=CENSUS, hidden_trips=False)

    population = load_exact_table(study, "population", segment=True).groupby(["segment", "time"])["people"].sum()
    assert population["resident"].tolist() == pytest.approx([5_100] * 168)
    assert population["day_visitor"].max() == pytest.approx(2_000)
    assert set(population["day_visitor"].index.day) == {7} and len(population["day_visitor"]) <= 9
    visitors = load_exact_table(study, "visitors").query("segment != 'resident'")
    assert visitors[["day", "people"]].to_numpy().tolist() == [[days[3], pytest.approx(2_000)]]
    entries = load_exact_table(study, "entries", by="period")
    assert entries[["block_id", "entries"]].to_numpy().tolist() == [["east", pytest.approx(2_000)]]
    assert set(load_exact_table(study, "flows", segment=True)["segment"]) == {"resident"}
    for params in ({"view": "Visitors"}, {"view": "Visitors", "recipient": "true"}, {"segment": "day_visitor"}):
        assert not open_page("People", study, **params).error


@pytest.mark.quick
def test_hours_are_missing_without_delivery_or_donor_days():
    assert np.flatnonzero(make_period(NO_DELIVERY, 1.0).is_missing).tolist() == [56, 57, 58, 59]
    assert make_period(OUTAGE, 0.1, day_count=1).is_missing.sum() == 4
    assert make_period(OUTAGE, 0.4).is_missing.sum() == 4
    period = make_period(OUTAGE, 0.1)
    assert not period.is_missing.any() and period.select_mean_days().tolist() == [True, True, False]
    assert (period.donor_shifts[2] // DAY_US).tolist() == [-1, -2, -1, -2]
    assert make_period(OUTAGE, 0.002).select_mean_days().all()


@pytest.mark.quick
def test_outage_affects_the_users_of_its_sites_at_that_time_of_donor_days():
    time = MONDAY * DAY_US + np.array([9, 15, 9]) * HOUR_US
    records = Tracks({"user": np.arange(3), "time": time, "site": np.array([7, 7, 2])})
    assert find_affected_users(records, make_period(OUTAGE, 0.1))["user"].tolist() == [0]


@pytest.mark.quick
def test_delivered_visitors_are_scaled_up_for_missing_users():
    affected = Tracks({"user": np.array([0, 2]), "incident": np.zeros(2, int)})
    is_regular = np.array([True, True, False, False])
    presence = Presence.from_days(
        make_period(MISSING_USERS, 0.5),
        np.arange(4),
        np.ones((4, 3), bool),
        np.zeros(4),
        is_regular,
        affected,
        affected,
    )
    assert presence.multiplier[:, 56].tolist() == [1, 1, 0, 2]
    assert presence.is_imputed[:, 56].tolist() == [True, False, False, False]


@pytest.mark.quick
def test_added_trips_go_to_the_lengths_that_subsampling_loses():
    trip_counts = np.zeros((3, 5, 200, 3))
    trip_counts[1, 1] = [4, 3.2, 2.5]
    trip_counts[1, 4] = 4
    model = fit_unobserved_trip_model(np.full(200, 0.2), trip_counts)
    assert model.length_factors[1] == pytest.approx(2, abs=0.01)
    assert model.length_factors[4] == pytest.approx(0, abs=0.01)


@pytest.mark.quick
def test_inferred_trip_counts_once_and_is_not_added_again():
    trip_counts = np.zeros((3, 5, 200, 3))
    trip_counts[1, 1] = [4, 3.2, 2.5]
    trips = Tracks(
        {
            "user": np.zeros(900, np.int32),
            "origin_purpose": np.full(900, HOME),
            "purpose": np.full(900, OTHER),
            "distance_m": np.full(900, 1_500),
            "inferred": np.arange(900) >= 800,
        }
    )
    coverage = np.full(900, 0.2)
    without_inferred = fit_unobserved_trip_model(coverage[:200], trip_counts).expand_trips(trips, coverage)[:800]
    factors = fit_unobserved_trip_model(coverage[:200], trip_counts, 100).expand_trips(trips, coverage)
    assert without_inferred.sum() > 1_000 and (factors[800:] == 1).all()
    assert factors.sum() == pytest.approx(without_inferred.sum(), rel=1e-3)

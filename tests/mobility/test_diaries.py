"""Stays, trips, homes and machines, on letter tracks and against the ground truth of a simulated city."""

import numpy as np
import pandas as pd
import pyproj
import pytest

import trajcal
from tests.cleaning.networks import ROAD, clean_letter_tracks, make_geometric_network, make_letter_tracks
from tests.mobility.letter_diaries import (
    NIGHT_SHIFT,
    UNIFORM_MODEL,
    WORKDAY,
    build_hourly_diaries,
    build_letter_diaries,
    fit_and_build_diaries,
    to_minutes,
)
from tests.support import MONDAY_US, TIMEZONE, format_sites
from trajcal.base.clock import HOUR_US, MINUTE_US
from trajcal.base.tracks import Tracks
from trajcal.cleaning.cleaners import clean_tracks
from trajcal.cleaning.settings import CleanSettings
from trajcal.incidents.schedule import INCIDENT_KINDS, IncidentSchedule
from trajcal.mobility.departures import compute_departure_quantiles, fit_departures
from trajcal.mobility.purposes import HOME, OTHER, WORK


def compute_distance_m(a, a_prefix, b, b_prefix):
    ends = (table[f"{prefix}{axis}"] for table, prefix in ((a, a_prefix), (b, b_prefix)) for axis in ("lon", "lat"))
    return pyproj.Geod(ellps="WGS84").inv(*(end.to_numpy() for end in ends))[2]


def test_silence_of_a_day_neither_splits_a_home_stay_nor_removes_a_trip():
    stays, trips, _, _ = build_letter_diaries("AAAYY", minutes=np.array([0, 30, 1_500, 2_000, 2_030]), method="none")
    assert (format_sites(stays["site"]), stays["records"].tolist()) == ("AY", [3, 2])
    assert trips["distance_m"].tolist() == trips["route_m"].tolist() == [9_600]
    assert to_minutes(trips["earliest"]) == [1_500]
    assert 2_000 - 9_600 / 2_500 <= to_minutes(trips["latest"])[0] < 2_000
    assert to_minutes(trips["end"] - trips["time"] + MONDAY_US) == [3 + 9_600 / 400]


def test_transit_record_bounds_the_trip_but_is_not_a_stay():
    stays, trips, _, _ = build_letter_diaries("AAMYY", minutes=np.array([0, 30, 300, 600, 630]), method="none")
    assert format_sites(stays["site"]) == "AY"
    assert to_minutes(trips["latest"])[0] < 300 <= to_minutes(trips["end"])[0]


@pytest.mark.parametrize(("letters", "ends"), [("ACEGIKMOQSUWY", "AY"), ("ACEGIKMOMKIGECA", "AOA")])
def test_user_observed_only_in_transit_has_trips(letters, ends):
    stays, trips, _, _ = build_letter_diaries(letters, minutes=1)
    assert (format_sites(stays["site"]), len(trips)) == (ends, len(ends) - 1)
    assert trips["route_m"].sum() == pytest.approx(800 * (len(letters) - 1), rel=0.1)


def test_distant_record_is_a_trip_only_at_a_low_overshoot_rate():
    """The gaps around Y allow a short visit. The noisy user has earlier distant records whose gaps allow none."""
    minutes = np.append(np.arange(100) * 2, 200 + np.arange(9) * 42)
    steady, noisy = (
        before + "CCCCYCCCC" for before in ("C" * 100, "".join("C" * 12 + far + "C" * 12 for far in "UVWX"))
    )
    assert build_letter_diaries(steady, noisy, minutes=minutes).users["trips"].tolist() == [2, 0]


@pytest.mark.parametrize(
    ("week", "home", "work"),
    [
        (WORKDAY * 5 + "C" * 48, "C", "W"),
        (NIGHT_SHIFT * 5 + "C" * 48, "C", "W"),
        (("C" * 10 + "WW" + "C" * 12) * 7, "C", ""),  # a short daily stay is not work
        ("W" * 5 + "C" * 14 + "W" * 5, "", ""),  # one night, from noon to noon
    ],
)
def test_home_and_work_are_detected(week, home, work):
    start = 12 * 60 if len(week) == 24 else 0
    stays, _, users, _ = build_letter_diaries(week, minutes=start + np.arange(len(week)) * 60)
    assert [format_sites(users[name][users[name] >= 0]) for name in ("home", "work")] == [home, work]
    assert np.isnan(users["home_confidence"][0]) == (not home)
    assert set(format_sites(stays["site"][stays["purpose"] == HOME])) == set(home)
    assert set(format_sites(stays["site"][stays["purpose"] == WORK])) == set(work)


def test_workplace_with_most_records_is_not_labelled_home():
    hours = np.array([9, 11, 13, 15, 17])
    days = [np.append(hours, 22) if day % 2 else hours for day in range(8)]
    minutes = np.concatenate([60 * (24 * day + record_hours) for day, record_hours in enumerate(days)])
    users = build_letter_diaries("WWWWWWWWWWC" * 4, minutes=minutes).users
    assert (format_sites(users["home"]), format_sites(users["work"])) == ("C", "W")


def test_home_confidence_grows_with_nights_and_falls_with_a_second_candidate():
    tracks = (WORKDAY * 2, WORKDAY * 7, "C" * 84 + "W" * 84)
    two_days, a_week, two_homes = (build_letter_diaries(letters).users["home_confidence"][0] for letters in tracks)
    assert two_homes == pytest.approx(0.5, abs=0.02) and 0.9 < two_days < a_week < 1


def test_late_and_early_work_does_not_count_as_nights():
    """The phone is silent at home, except for one record on each of four nights."""
    day = "......." + "W" * 14 + "..."
    users = build_hourly_diaries((day + "..C" + day[3:]) * 4).users
    assert (format_sites(users["home"]), format_sites(users["work"])) == ("C", "W")


def test_alternating_days_at_two_sites_of_a_sparse_network_are_two_homes():
    network = make_geometric_network(np.array([0.0, 8_800, 4_000, -5_000]), np.array([0.0, 0, 7_000, 6_000]))
    minutes = (np.arange(6)[:, None] * 1_440 + np.array([0, 2, 4, 6, 21, 23]) * 60 + 10).ravel()
    cleaned = clean_tracks(make_letter_tracks("AAAAAABBBBBB" * 3, minutes=minutes), network, CleanSettings())
    stays, trips, users, _ = fit_and_build_diaries(cleaned)
    assert (format_sites(stays["site"]), len(trips), users["work"][0]) == ("ABABAB", 5, -1)
    assert users["home_confidence"][0] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(("pause_minutes", "trip_count"), [(3, 1), (10, 2), (18, 2)])
def test_pause_in_a_densely_recorded_drive_is_a_stop(pause_minutes, trip_count):
    letters = "".join(letter * 6 for letter in "ABCDEFGHIJKLMNOPQRSTUVWX")
    minutes = np.arange(len(letters)) / 12 + pause_minutes * (np.arange(len(letters)) >= 72)
    assert len(build_letter_diaries(letters, minutes=minutes).trips) == trip_count


def test_record_that_cannot_be_reached_in_time_makes_no_trip():
    """Z is 20 km from the road."""
    minutes = np.array([0, 60, 120, 121, 180, 240])
    assert len(build_letter_diaries("AAAZAA", minutes=minutes, method="none").trips) == 0


def test_trip_through_a_record_in_transit_departs_shortly_before_it():
    trips = build_letter_diaries("AAMYY", minutes=np.array([0, 30, 300, 600, 630]), method="none").trips
    # 4,800 m: 25 min of delay, 3,000 m on foot in 50 min, and twice the 7.5 min that the remaining 1,800 m take.
    assert to_minutes(trips["earliest"]) == pytest.approx([300 - 25 - 50 - 15])


def test_gyration_radius_and_entropy_of_two_equal_places():
    users = build_letter_diaries("A" * 12 + "K" * 12, method="none").users
    assert (users["gyration_km"][0], users["entropy_bits"][0]) == pytest.approx((2, 1))


def test_machines_are_marked_and_people_at_home_are_not():
    rng = np.random.default_rng(0)
    periodic = np.arange(200) * 60
    all_hours = np.sort(rng.uniform(0, 14 * 1_440, 200))
    daytime = np.sort(rng.integers(14, size=200) * 1_440 + rng.uniform(420, 1_380, 200))
    results = [
        build_letter_diaries("MMMN" * 50, minutes=minutes) for minutes in (periodic, all_hours, daytime, daytime + 600)
    ]
    assert [result.users["machine"][0] for result in results] == [True, True, False, False]
    assert (len(results[0].trips), results[0].users["home"][0]) == (0, -1)
    assert not build_letter_diaries(WORKDAY * 8).users["machine"][0]


def test_periodicity_is_ignored_if_the_network_polls_all_phones():
    cleaned = clean_letter_tracks(*[WORKDAY * 4] * 5, "M" * 96, minutes=60)
    assert not fit_and_build_diaries(cleaned).users["machine"].any()


def make_trip_windows(hours, user=None, origin=HOME, purpose=WORK):
    """Build trips on successive days, each with a departure window between two clock hours."""
    start, end = MONDAY_US + ((np.array(hours).T + 24 * np.arange(len(hours))) * HOUR_US).astype(np.int64)
    columns = {"origin_purpose": np.full(len(hours), origin), "purpose": np.full(len(hours), purpose)}
    user = np.zeros(len(hours), int) if user is None else user
    return Tracks({"user": user, "earliest": start, "usual_latest": end, **columns})


def compute_departure_hours(trips, profiles, *probabilities):
    return compute_departure_quantiles(trips, profiles, "UTC", np.tile(probabilities, (len(trips), 1))) / HOUR_US % 24


def test_departure_is_uniform_under_a_uniform_profile():
    hours = compute_departure_hours(
        make_trip_windows([(6.25, 10.25)], purpose=HOME), UNIFORM_MODEL.departures, 0, 0.25, 0.5, 1
    )
    assert hours[0] == pytest.approx([6.25, 7.25, 8.25, 10.25], abs=1e-6)


def test_departure_peak_is_recovered_from_wide_windows():
    rng = np.random.default_rng(0)
    true_hours = rng.normal(8, 0.3, 600)
    trips = make_trip_windows(
        np.column_stack([true_hours - rng.uniform(0, 7, 600), true_hours + rng.uniform(0, 2, 600)]), np.arange(600)
    )
    fitted, uniform = (
        compute_departure_hours(trips, profiles, 0.5)[:, 0]
        for profiles in (fit_departures(trips, "UTC"), UNIFORM_MODEL.departures)
    )
    assert np.abs(fitted - true_hours).mean() < 0.45 * np.abs(uniform - true_hours).mean()


def test_habitual_hour_determines_an_unobserved_commute():
    trips = make_trip_windows([(5, 5.4), (4.8, 5.5), (5.1, 5.3), (0, 14)])
    assert compute_departure_hours(trips, UNIFORM_MODEL.departures, 0.5)[-1, 0] == pytest.approx(5.25, abs=0.3)


def test_trip_to_or_from_a_short_stay_is_close_to_its_observation():
    assert (
        16.5
        < compute_departure_hours(make_trip_windows([(6, 18)], purpose=OTHER), UNIFORM_MODEL.departures, 0.5)[0, 0]
        < 18
    )
    assert (
        6
        < compute_departure_hours(
            make_trip_windows([(6, 18)], origin=OTHER, purpose=HOME), UNIFORM_MODEL.departures, 0.5
        )[0, 0]
        < 7.5
    )


@pytest.mark.parametrize("method", ["hmm", "rules", "none"])
@pytest.mark.parametrize("seed", range(4))
def test_any_records_give_a_diary_that_tiles_the_period_at_possible_speeds(method, seed):
    rng = np.random.default_rng(seed)
    letters = [
        "".join(rng.choice(list("AABCHMNYZ"), rng.integers(1, 60)).repeat(rng.integers(1, 4))) for _ in range(60)
    ]
    tracks = make_letter_tracks(*letters)
    gaps = rng.choice([0, 0.1, 2, 30, 600, 50_000], len(tracks), p=[0.1, 0.2, 0.3, 0.2, 0.19, 0.01])
    tracks = tracks.assign(time=MONDAY_US + (gaps.cumsum() * MINUTE_US).astype(np.int64))
    cleaned = clean_tracks(tracks, ROAD, CleanSettings(method=method))
    start = np.sort(rng.integers(tracks["time"].min(), tracks["time"].max(), 40))
    kinds = rng.choice(INCIDENT_KINDS, 40)
    end = start + rng.integers(HOUR_US, 90 * HOUR_US, 40)
    incidents = IncidentSchedule(start=start, end=end, kind=kinds, lost_share=rng.random(40))
    stays, trips, users, gaps = fit_and_build_diaries(cleaned, "Europe/Rome", incidents)
    assert np.isfinite([cleaned["x"], cleaned["y"], cleaned["radius_m"]]).all()
    assert np.array_equal(users["user"], tracks.users)
    origin = np.flatnonzero(stays["trip"]) - 1
    assert np.array_equal(stays["end"][origin], trips["time"])
    assert np.array_equal(stays["time"][origin + 1], trips["end"])
    assert (np.diff([stays[name] for name in ("time", "first_seen", "last_seen", "end")], axis=0) >= 0).all()
    assert (np.diff([trips[name] for name in ("earliest", "time", "latest")], axis=0) >= 0).all()
    assert (trips["route_m"] / 2_500 <= (trips["end"] - trips["time"]) / MINUTE_US + 1e-4).all()
    spans = pd.concat(pd.DataFrame(rows.select(["user", "time", "end"]).columns) for rows in (stays, trips, gaps))
    spans = spans.sort_values(["user", "time", "end"])
    assert (spans["time"] == spans.groupby("user")["end"].shift(fill_value=tracks["time"].min())).all()
    assert (spans.groupby("user")["end"].max() == tracks["time"].max()).all()


def export_table(study, name):
    table = trajcal.table(study, name, individual=True)
    return table.assign(time=table["time"].dt.tz_localize(None)) if "time" in table else table


def test_positions_and_radii_in_a_simulated_city(city, prepared):
    truth = pd.read_csv(city / "records.csv.gz", parse_dates=["timestamp"]).join(
        pd.read_parquet(city / "truth.parquet")
    )
    rows = export_table(prepared, "records").merge(truth.rename(columns={"timestamp": "time"}))
    towers = pd.read_csv(city / "towers.csv").set_index("tower_id").loc[rows["tower_id"]]
    error = compute_distance_m(rows, "", rows, "true_")
    assert np.median(error) < 0.5 * np.median(compute_distance_m(towers, "", rows, "true_"))
    assert 0.7 < (error <= rows["radius_m"]).mean() < 0.92


def test_radius_holds_its_share_of_positions_without_azimuths(city):
    records = pd.read_csv(city / "records.csv.gz", parse_dates=["timestamp"])
    truth, towers = pd.read_parquet(city / "truth.parquet"), pd.read_csv(city / "towers.csv")
    cleaned = trajcal.clean_records(records, towers.drop(columns="azimuth"), time="timestamp")
    assert (compute_distance_m(cleaned, "", truth, "true_") <= cleaned["radius_m"]).mean() == pytest.approx(
        0.8, abs=0.05
    )


def test_trips_homes_and_machines_in_a_simulated_city(city, prepared):
    true_trips = pd.read_parquet(city / "truth_trips.parquet").add_prefix("true_").reset_index(names="true")
    trips = export_table(prepared, "trips").reset_index(names="detected")
    pairs = trips.merge(true_trips, left_on="user_id", right_on="true_user_id")
    pairs = pairs[(pairs["time"] - pairs["true_time"]).abs() < pd.Timedelta("1h")]
    near = [compute_distance_m(pairs, end, pairs, f"true_{end}") < 1_000 for end in ("origin_", "destination_")]
    pairs = pairs[near[0] & near[1]]
    is_long = compute_distance_m(true_trips, "true_origin_", true_trips, "true_destination_") > 1_500
    assert true_trips["true"][is_long].isin(pairs["true"]).mean() > 0.65
    assert trips["detected"].isin(pairs["detected"]).mean() > 0.75

    users = export_table(prepared, "users").merge(
        pd.read_csv(city / "truth_users.csv").add_prefix("true_"), left_on="user_id", right_on="true_user_id"
    )
    assert users["machine"].equals(users["true_kind"].eq("meter")) and users["machine"].any()
    assert set(users["segment"]) == {"resident", "machine"}
    assert users["home_confidence"].mean() > 0.93
    for prefix in ("home_", "work_"):
        with_anchor = users[~users["machine"] & users[f"true_{prefix}lon"].notna()]
        assert (compute_distance_m(with_anchor, prefix, with_anchor, f"true_{prefix}") < 1_000).mean() > 0.93


def test_a_study_of_visits_has_diaries_too(tmp_path):
    times = pd.date_range("2024-03-04", periods=72, freq="h")
    visits = pd.DataFrame({"user_id": "u", "time": times, "place": list(WORKDAY * 3)})
    trajcal.import_records(tmp_path / "study", visits, visits=True, timezone=TIMEZONE)
    stays = export_table(tmp_path / "study", "stays")
    assert "".join(stays["tower_id"]) == "CWCWCWC" and stays["lon"].isna().all()
    assert stays["purpose"].tolist() == ["home", "work"] * 3 + ["home"]
    assert len(export_table(tmp_path / "study", "trips")) == 6
    assert export_table(tmp_path / "study", "users")[["home_tower_id", "work_tower_id"]].iloc[0].tolist() == ["C", "W"]

"""The detectors, on synthetic feeds that all have a holiday, a weekend and a quiet night."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from benchmarks.incidents import MONDAY, Fault, SyntheticFeed, measure_feed, summarize_results
from trajcal.base.clock import DAY_US, HOUR_US, MINUTE_US
from trajcal.base.tracks import Tracks
from trajcal.incidents.counts import FeedGrid, count_city, count_tower_load
from trajcal.incidents.days import split_observed_days
from trajcal.incidents.scan import find_segments
from trajcal.incidents.schedule import Incident, IncidentSchedule

pytestmark = pytest.mark.quick


@pytest.fixture(scope="module")
def feed():
    """A week from Monday, whose Friday is the holiday."""
    return SyntheticFeed.simulate_records(0, user_count=800, has_heartbeat=True)


def list_incidents(feed, timezone="UTC"):
    return [(row.kind, feed.to_hours(row.start), feed.to_hours(row.end)) for row in feed.detect_incidents(timezone)]


def test_seeded_faults_are_found_and_complete_feeds_have_no_incident():
    results = summarize_results([row for seed in range(500, 510) for row in measure_feed(seed, max_users=1_000)])
    faults = results.drop("none")
    assert results.loc["none", "false"] == 0 and faults["false"].mean() < 0.05
    assert faults.loc["no_delivery", "found"] == 1 and faults["found"].min() >= 0.7
    assert faults["right_kind"].mean() > 0.85 and faults["edge_error_h"].max() < 0.75
    assert faults["share_error"].max() < 0.06


@pytest.mark.parametrize(
    "fault",
    [
        Fault("no_delivery", 0, 9.5),
        Fault("no_delivery", 60, 61),
        Fault("no_delivery", 48, 72),
        Fault("no_delivery", 20, 100),
        Fault("no_delivery", 157.25, 168),
        Fault("partial_delivery", 48, 72, 0.6),
        Fault("partial_delivery", 33, 36, 0.9),
        Fault("missing_users", 0, 24, 0.3),
        Fault("missing_users", 32, 44, 0.4),
        Fault("missing_users", 120, 168, 0.3),
        Fault("missing_users", 144, 168, 0.2),
        Fault("outage", 30, 39, 0.25),
        Fault("outage", 120, 168, 0.2),
    ],
    ids=str,
)
def test_fault_is_found_with_its_kind_edges_and_share(feed, fault):
    faulty = feed.apply_fault(fault)
    (incident,) = faulty.detect_incidents()
    assert incident.kind == fault.kind
    assert feed.to_hours(np.array([incident.start, incident.end])) == pytest.approx(fault[1:3], abs=0.25)
    assert incident.lost_share == pytest.approx(1 if fault.kind == "outage" else fault.share, abs=0.05)
    if fault.kind == "outage":
        assert len(np.setxor1d(incident.towers, np.flatnonzero(fault.mark_towers()))) <= 2


def test_several_faults_are_told_apart(feed):
    faults = [Fault("missing_users", 0, 24, 0.4), Fault("outage", 32, 40, 0.2), Fault("no_delivery", 60, 72)]
    for fault in faults:
        feed = feed.apply_fault(fault)
    assert list_incidents(feed) == [fault[:3] for fault in faults]


def test_single_busy_tower_is_an_outage_unless_its_neighbour_takes_over(feed):
    hours, tower = feed.to_hours(feed.tracks["time"]), feed.tracks["tower"]
    tower = np.where(tower % 8 == 0, 65, tower)
    feed = replace(feed, tracks=feed.tracks.assign(tower=tower))
    is_out = (tower == 65) & (hours >= 24) & (hours < 48)
    (incident,) = replace(feed, tracks=feed.tracks.take(~is_out)).detect_incidents()
    assert (incident.kind, incident.towers.tolist()) == ("outage", [65])
    assert not replace(feed, tracks=feed.tracks.assign(tower=np.where(is_out, 66, tower))).detect_incidents()


def test_nights_that_are_always_silent_are_no_incident(feed):
    assert not replace(feed, tracks=feed.tracks.take(feed.to_hours(feed.tracks["time"]) % 24 >= 6)).detect_incidents()


@pytest.mark.parametrize("first_date", ["2024-03-25", "2024-10-21"])
def test_clock_change_is_no_incident_although_it_shifts_the_heartbeats(first_date):
    times = pd.date_range(first_date, periods=12 * 12, freq="2h", tz="Europe/Rome").as_unit("us").asi8
    user = np.arange(300).repeat(len(times))
    tracks = Tracks({"user": user, "time": np.tile(times, 300) + user % 60 * MINUTE_US, "tower": user % 144})
    assert not SyntheticFeed(tracks, times[0], 12).detect_incidents("Europe/Rome")


def test_few_users_have_only_whole_days_reported(feed):
    few = replace(feed, tracks=feed.tracks.slice_users(0, 12))
    few = few.apply_fault(Fault("no_delivery", 8, 20)).apply_fault(Fault("no_delivery", 48, 72))
    assert list_incidents(few) == [("no_delivery", 48, 72)]


@pytest.mark.parametrize(("period_days", "phase_hours"), [(1, 0), (1, 5.5), (7, 48), (7, 99)])
def test_rotating_ids_are_recognised_and_are_no_incident(feed, period_days, phase_hours):
    epoch = ((feed.to_hours(feed.tracks["time"]) - phase_hours) // (24 * period_days)).astype(int)
    rotated = replace(feed, tracks=feed.tracks.assign(user=feed.tracks["user"] * 10 + epoch + 1))
    schedule = rotated.detect_incidents()
    assert (len(schedule), schedule.id_period_days) == (0, period_days)
    assert len(np.unique(schedule.compute_id_epochs(feed.tracks["time"], "UTC") - epoch)) == 1
    is_lost = (feed.tracks["user"] % 5 < 2) & (feed.to_hours(feed.tracks["time"]) // 24 == 1)
    assert list_incidents(replace(rotated, tracks=rotated.tracks.take(~is_lost))) == [("missing_users", 24, 48)]


def test_long_gap_is_not_taken_for_a_rotation(feed):
    assert feed.apply_fault(Fault("no_delivery", 48, 120)).detect_incidents().id_period_days == 0


def test_counts_match_a_grouped_reference(feed):
    tracks = feed.tracks.slice_users(0, 60)
    grid = FeedGrid(MONDAY + np.arange(7), 144, "UTC")
    rows = pd.DataFrame(tracks.columns).assign(hour=feed.to_hours(tracks["time"]).astype(int))
    counts = count_city(grid, tracks, tracks.take(slice(0)))
    for first_hour, hour_count in ((0, 1), (3, 4), (100, 24)):
        expected = rows[rows["hour"].between(first_hour, first_hour + hour_count - 1)]["user"].nunique()
        assert counts.count_users(np.array([first_hour]), hour_count).tolist() == [expected]
    load = np.bincount(*count_tower_load(grid, tracks), minlength=7 * 24 * 144).reshape(7, 24, 144)
    tuesday = rows[rows["hour"] // 24 == 1].groupby("tower")["user"].nunique().reindex(range(144), fill_value=0)
    assert load[1].sum(axis=0) == pytest.approx(tuesday.to_numpy(), abs=1e-4)


def test_segments_are_maximal_and_trimmed():
    assert find_segments(np.array([0, 3, -1, 4, 0, -9, 2, -5, 0, 5.0]), 4) == [(1, 4), (9, 10)]


def test_overlap_matches_a_mask():
    rng = np.random.default_rng(0)
    for incident_count in (0, 1, 2, 5, 9):
        starts, lengths = rng.integers(0, 50, incident_count), rng.integers(1, 10, incident_count)
        incidents = [Incident(start, start + n, "no_delivery", 1, 1) for start, n in zip(starts, lengths, strict=True)]
        schedule = IncidentSchedule.from_incidents(incidents, np.empty(0, int))
        time = np.arange(60)
        mask = ((time[:, None] >= starts) & (time[:, None] < starts + lengths)).any(axis=1)
        assert (schedule.mark_instants(time) == mask).all()
        assert schedule.compute_overlap_us(time, time + 7).tolist() == [mask[i : i + 7].sum() for i in time]


def test_incomplete_last_day_is_not_the_only_test_day():
    days = MONDAY + np.arange(7)

    def split_with_incident(first_hour, kind="no_delivery", city_share=1.0):
        incident = Incident(days[-1] * DAY_US + first_hour * HOUR_US, (days[-1] + 1) * DAY_US, kind, 1, city_share)
        return split_observed_days(days, IncidentSchedule.from_incidents([incident], days[:0]), "UTC").tolist()

    assert split_with_incident(6) == [0, 0, 0, 0, 1, 2, 2]
    assert split_with_incident(20) == split_with_incident(0, "outage", 0.01) == [0, 0, 0, 0, 0, 1, 2]

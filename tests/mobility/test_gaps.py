"""Breaks in diaries, unknown time and inferred returns home, on tracks with one letter per hour."""

import numpy as np
import pandas as pd
import pytest

import trajcal
from tests.mobility.letter_diaries import NIGHT_SHIFT, WORKDAY, build_hourly_diaries, to_minutes
from tests.support import MONDAY_US, TIMEZONE, format_sites
from trajcal.base.clock import HOUR_US
from trajcal.incidents.schedule import MISSING_USERS, NO_DELIVERY, OUTAGE, IncidentSchedule
from trajcal.mobility.codes import GAP_KINDS, RESIDENT


def make_incident(kind, start_hour, end_hour):
    start, end = MONDAY_US + np.array([[start_hour], [end_hour]]) * HOUR_US
    return IncidentSchedule(start=start, end=end, kind=np.array([kind]), lost_share=np.ones(1))


def list_gaps(gaps):
    """Return each gap's kind, and its start and end in hours."""
    hours = (np.array(to_minutes(gaps[name])) / 60 for name in ("time", "end"))
    return list(zip((GAP_KINDS[kind] for kind in gaps["kind"]), *hours, strict=True))


def remove_hours(letters, start_hour, end_hour):
    return letters[:start_hour] + "." * (end_hour - start_hour) + letters[end_hour:]


@pytest.mark.parametrize("kind", [NO_DELIVERY, MISSING_USERS])
def test_diary_breaks_for_exactly_the_undelivered_span(kind):
    letters = remove_hours(WORKDAY * 5, 60, 72)
    stays, trips, users, gaps = build_hourly_diaries(letters, incidents=make_incident(kind, 60, 72))
    assert list_gaps(gaps) == [("no_delivery", 60, 72)]
    assert format_sites(stays["site"][~stays["trip"]]) == "CC" and users["segment"][0] == RESIDENT
    assert len(trips) == 9 and not trips["inferred"].any()


@pytest.mark.parametrize(("kind", "silent_hours"), [(MISSING_USERS, 0), (OUTAGE, 12)])
def test_incident_that_leaves_the_user_observable_does_not_break_the_diary(kind, silent_hours):
    letters = remove_hours(WORKDAY * 5, 60, 60 + silent_hours)
    _, trips, _, gaps = build_hourly_diaries(letters, incidents=make_incident(kind, 60, 72))
    assert (len(gaps), len(trips)) == (0, 10)


@pytest.mark.parametrize(
    ("day", "silence", "home_hour"), [(WORKDAY, (65, 80), 75), (NIGHT_SHIFT, (54, 70), 62)], ids=["day", "night"]
)
def test_silence_between_two_shifts_is_an_inferred_return_home(day, silence, home_hour):
    complete = build_hourly_diaries(day * 5 + "C" * 48)
    stays, trips, _, gaps = build_hourly_diaries(remove_hours(day * 5 + "C" * 48, *silence))
    assert format_sites(stays["site"]) == format_sites(complete.stays["site"]) and not len(gaps)
    inferred = stays.take(stays["inferred"])
    assert (format_sites(inferred["site"]), inferred["records"].tolist(), trips["inferred"].sum()) == ("C", [0], 2)
    assert to_minutes(inferred["time"])[0] < 60 * home_hour < to_minutes(inferred["end"])[0]


def test_silent_night_at_another_place_and_silent_working_day_are_not_returns():
    stays = build_hourly_diaries(WORKDAY * 3 + "C" * 8 + "W.......W" + "CCMMMMM" + "." * 7 + "MM" + "C" * 15).stays
    assert format_sites(stays["site"])[-4:] == "WCMC" and not stays["inferred"].any()


def test_silence_of_over_two_days_is_unknown():
    stays, _, users, gaps = build_hourly_diaries(remove_hours(WORKDAY * 14, 100, 160))
    assert list_gaps(gaps) == [("unknown", 99, 160)]
    assert users["segment"][0] == RESIDENT and not stays["entry"].any()


def test_night_of_a_user_without_a_home_is_unknown_rather_than_spent_at_work():
    stays, trips, _, gaps = build_hourly_diaries("." * 9 + "W..W..W" + "." * 17 + "W..W..W")
    assert (list_gaps(gaps), len(stays), len(trips)) == ([("unknown", 15, 33)], 2, 0)


def test_study_and_frames_break_at_a_missing_day_and_mark_inferred_rows(tmp_path):
    letters = remove_hours(remove_hours(WORKDAY * 7, 48, 72), 113, 128)
    times = pd.date_range("2024-03-04", periods=len(letters), freq="h")
    records = pd.DataFrame({"user_id": "u", "time": times, "tower_id": list(letters)}).query("tower_id != '.'")
    towers = pd.DataFrame({"tower_id": ["C", "D", "W", "X"], "lon": [10.0, 10.005, 10.1, 10.105], "lat": 50.0})
    trajcal.import_records(tmp_path, records, towers=towers, timezone=TIMEZONE)
    gaps = trajcal.table(tmp_path, "gaps", individual=True)
    assert gaps["kind"].tolist() == ["no_delivery", "unknown"]
    assert [gaps[name][0].tz_localize(None) for name in ("time", "end")] == [times[48], times[72]]
    frames = trajcal.find_diaries(trajcal.clean_records(records, towers))
    for stays in (trajcal.table(tmp_path, "stays", individual=True), frames.stays):
        assert np.flatnonzero(~stays["trip"]).tolist() == [0, 5]
        assert np.flatnonzero(stays["inferred"]).tolist() == np.flatnonzero(stays["first_seen"].isna()).tolist() == [9]
    stays, trips = (trajcal.table(tmp_path, name, individual=True, layout="trackintel") for name in ("stays", "trips"))
    assert stays.loc[trips["origin_staypoint_id"], "finished_at"].tolist() == trips["started_at"].tolist()

"""Incidents in a study: the command, the edits, the export, the later steps, the page and the report."""

import shutil

import numpy as np
import pandas as pd
import pytest

import trajcal
from benchmarks.incidents import TOWER_POSITIONS, Fault, SyntheticFeed
from tests.support import MONDAY_US, find_by_label, make_tracks
from trajcal.base.clock import HOUR_US
from trajcal.charts.incidents import plot_incident_calendar
from trajcal.incidents.schedule import Incident, IncidentSchedule
from trajcal.incidents.steps import INCIDENTS
from trajcal.incidents.steps.editing import format_incidents_result
from trajcal.mobility.slots import fill_slots, mark_interruptions, to_slots
from trajcal.prediction.interface import find_query_rows
from trajcal.prediction.multi_step.features import find_occupied_slots
from trajcal.ui.panels import incidents as incidents_panel

TOWERS = pd.DataFrame(
    {
        "tower_id": [f"t{i}" for i in range(144)],
        "lon": TOWER_POSITIONS[:, 0] / 7e4,
        "lat": 51 + TOWER_POSITIONS[:, 1] / 11e4,
    }
)
NOTES = [
    "No records were delivered for 2024-03-10 12:00 to 18:00.",
    "Towers were out for 2024-03-05 08:00 to 17:00",
]


def to_frame(tracks):
    return pd.DataFrame(
        {
            "user_id": tracks["user"].astype(str),
            "time": tracks["time"].view("M8[us]"),
            "tower_id": TOWERS["tower_id"].to_numpy()[tracks["tower"]],
        }
    )


@pytest.fixture(scope="module")
def records():
    """Eight days, with an outage on Tuesday and a silent Sunday afternoon."""
    feed = SyntheticFeed.simulate_records(0, user_count=400, day_count=8, daily_calls=8, has_heartbeat=True)
    return to_frame(feed.apply_fault(Fault("outage", 32, 41, 0.3)).apply_fault(Fault("no_delivery", 156, 162)).tracks)


@pytest.fixture(scope="module")
def imported(records, tmp_path_factory):
    path = tmp_path_factory.mktemp("incidents") / "study"
    return path, trajcal.import_records(path, records[records["time"] < "2024-03-11"], towers=TOWERS, timezone="UTC")


@pytest.fixture
def study(imported, tmp_path):
    return trajcal.Study(shutil.copytree(imported[0], tmp_path / "study"))


def list_states(study):
    return [(row[1], row[4]) for row in list(format_incidents_result(trajcal.find_incidents(study)))[1:]]


def test_import_reports_incidents_and_exports_them_without_users(imported):
    path, result = imported
    assert [note[: len(start)] for note, start in zip(result.summary["notes"], NOTES, strict=True)] == NOTES
    table = trajcal.table(path, "incidents")
    assert list(table) == ["time", "end", "kind", "lost_share", "city_share", "tower_count", "tower_ids", "state"]
    assert table["end"].astype(str).tolist() == ["2024-03-05 17:00:00+00:00", "2024-03-10 18:00:00+00:00"]
    assert "t78" in table["tower_ids"][0].split(",") and table["tower_count"][1] == 0
    findings = {row["result"]: row["finding"] for row in trajcal.status(path)["results"]}
    assert findings["incidents"] == "2 incidents; 15 h are incomplete"


def test_export_omits_towers_made_from_the_records_positions(records, tmp_path):
    positions = records[records["time"] < "2024-03-08"].merge(TOWERS).drop(columns="tower_id")
    trajcal.import_records(tmp_path / "study", positions, timezone="UTC")
    (outage,) = trajcal.table(tmp_path / "study", "incidents").itertuples()
    assert outage.tower_count > 30 and outage.tower_ids == ""


def test_edits_survive_an_update_and_can_be_undone(study, records):
    trajcal.find_incidents(study, dismiss=1)
    trajcal.find_incidents(study, add="outage", start="2024-03-06", end="2024-03-06 06:00", towers="t0,t1")
    trajcal.find_incidents(study, add="missing_users", start="2024-03-07", end="2024-03-08", lost_share=0.1)
    trajcal.update(study, records[records["time"] >= "2024-03-11"])
    edited = [("Outage", "dismissed"), ("Outage", "added"), ("Missing users", "added"), ("No delivery", "detected")]
    assert list_states(study) == edited
    table = trajcal.table(study, "incidents")
    assert (table["tower_ids"][0], table["lost_share"].tolist()) == ("t0,t1", [1, 0.1, 1])
    assert INCIDENTS.get_current(study).summary["affected_hours"] == 30  # the small outage is not major
    trajcal.find_incidents(study, dismiss=3)
    trajcal.find_incidents(study, restore=1)
    assert list_states(study) == [("Outage", "detected"), ("Outage", "added"), ("No delivery", "detected")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dismiss": 3}, "no number 3; the list has 2 incidents"),
        ({"restore": 1}, "is detected, not dismissed"),
        ({"dismiss": 1, "restore": 1}, "only one of"),
        ({"start": "2024-03-05"}, "only with"),
        ({"add": "no_delivery", "start": "2024-03-05"}, "needs `start` and `end`"),
        ({"add": "no_delivery", "start": "2024-03-06", "end": "2024-03-05"}, "must be later"),
        ({"add": "no_delivery", "start": "2024-04-01", "end": "2024-04-02"}, "outside the study's records"),
        ({"add": "no_delivery", "start": "0024-04-01", "end": "2024-04-02"}, "1990 to 2099"),
        ({"add": "missing_users", "start": "2024-03-05", "end": "2024-03-06"}, "needs a `lost_share`"),
        ({"add": "outage", "start": "2024-03-05", "end": "2024-03-06"}, "needs `towers`"),
        ({"add": "outage", "start": "2024-03-05", "end": "2024-03-06", "towers": "t1,x9"}, "has no x9"),
    ],
)
def test_invalid_edit_is_refused_and_changes_nothing(imported, options, message):
    study = trajcal.Study(imported[0])
    manifest = study.manifest
    with pytest.raises(trajcal.InputError, match=message):
        trajcal.find_incidents(study, **options)
    assert study.manifest == manifest


def test_unknown_towers_are_an_incident_until_they_are_imported(records, tmp_path):
    records = records[records["time"].between("2024-03-06", "2024-03-08")]
    trajcal.import_records(tmp_path / "study", records, towers=TOWERS[:120], timezone="UTC")
    (incident,) = trajcal.table(tmp_path / "study", "incidents").itertuples()
    assert (incident.kind, incident.end - incident.time) == ("unknown_towers", pd.Timedelta(days=2))
    assert incident.lost_share == round(records["tower_id"].isin(TOWERS["tower_id"][120:]).mean(), 2)
    assert set(incident.tower_ids.split(",")) <= set(TOWERS["tower_id"][96:])
    trajcal.import_records(tmp_path / "study", towers=TOWERS)
    assert trajcal.table(tmp_path / "study", "incidents").empty


def test_daily_ids_are_noted_at_the_import_and_on_the_page(records, tmp_path, open_page):
    records = records[records["time"].between("2024-03-06", "2024-03-08")]
    rotated = records.assign(user_id=records["user_id"] + "-" + records["time"].dt.day.astype(str))
    (note,) = trajcal.import_records(tmp_path / "study", rotated, towers=TOWERS, timezone="UTC").summary["notes"]
    assert note.startswith("User ids change every day at 00:00") and "cannot be known" in note
    assert open_page("Data", tmp_path / "study", view="Incidents").warning[0].value == note


def test_incident_ends_a_stay_and_the_next_visit_is_no_target():
    tracks = make_tracks("AAAAAAB", "CCC", minutes=30)
    tracks = tracks.assign(time=tracks["time"] + np.array([0, 0, 0, 2, 2, 2, 2, 0, 0, 0]) * HOUR_US)
    incident = Incident(MONDAY_US + 3 * HOUR_US // 2, MONDAY_US + 7 * HOUR_US // 2, "no_delivery", 1, 1)
    schedule = IncidentSchedule.from_incidents([incident], np.empty(0, int))
    visits = mark_interruptions(to_slots(tracks, tracks["site"], tracks["site"], "UTC", schedule), schedule)
    assert visits["slot"].tolist() == [0, 2, 7, 9, 10, 0, 2]
    assert visits["slot"][find_query_rows(visits, np.ones(len(visits), bool)) + 1].tolist() == [2, 9, 10, 2]
    observed_slots = [0, 1, 2, 7, 8, 9, 10, 0, 1, 2]
    assert ((fill_slots(visits)["time"] - MONDAY_US) // (HOUR_US // 2)).tolist() == observed_slots
    assert find_occupied_slots(visits, fill_stays=True)["slot"].tolist() == observed_slots


def test_targets_and_slots_skip_incidents(study):
    trajcal.clean(study, method="none")
    trajcal.train(study, model="stay")
    targets = trajcal.table(study, "predictions", individual=True)
    slots = trajcal.table(study, "slots", individual=True)
    assert not slots["time"].between("2024-03-10 12:00Z", "2024-03-10 17:30Z").any()
    resumed = slots[slots["time"] >= "2024-03-10 18:00Z"].groupby("user_id", as_index=False)["time"].min()
    assert len(resumed) > 300 and len(targets) > 1_000 and targets.merge(resumed).empty
    trajcal.find_incidents(study, dismiss=2)
    trajcal.train(study, model="stay")
    assert len(trajcal.table(study, "predictions", individual=True).merge(resumed)) > 250


def test_scores_equal_those_without_the_records_of_an_incident(records, tmp_path):
    records = records[(records["time"] < "2024-03-08") & (records["user_id"].str.len() == 1)]
    scores = []
    for name, rows in (
        ("all", records),
        ("cut", records[~records["time"].between("2024-03-04 12:00", "2024-03-04 20:00")]),
    ):
        trajcal.import_records(tmp_path / name, rows, towers=TOWERS, timezone="UTC")
        trajcal.clean(tmp_path / name, method="none")
        scores.append(trajcal.score(tmp_path / name).read_frame("users")["score"].tolist())
    trajcal.find_incidents(
        tmp_path / "all", add="partial_delivery", start="2024-03-04 12:00", end="2024-03-04 20:00", lost_share=0.5
    )
    assert trajcal.score(tmp_path / "all").read_frame("users")["score"].tolist() == scores[1] != scores[0]


def test_page_and_report_show_the_incidents(study, open_page, monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(incidents_panel, "start_job", lambda study, title, call: calls.append(call))
    app = open_page("Data", study, view="Incidents", incident="2")
    assert app.dataframe[0].value["Time"].tolist() == ["2024-03-05 08:00 to 17:00", "2024-03-10 12:00 to 18:00"]
    find_by_label(app.button, "Dismiss").click().run()
    find_by_label(app.button, "Add").click().run()
    addition = {"add": "no_delivery", "start": "2024-03-10 00:00", "end": "2024-03-11 00:00"}
    assert calls == [("incidents", {"dismiss": 2}), ("incidents", addition)]
    assert trajcal.report(study, tmp_path / "report.html", intake_only=True)["sections"] == ["Intake", "Incidents"]
    assert "test targets skip 15 h" in (tmp_path / "report.html").read_text("utf-8")


def test_calendar_joins_days_without_records():
    times = pd.to_datetime(["2024-03-04 10:00", "2024-03-09 07:00"], utc=True)
    incident = Incident(MONDAY_US + 11 * HOUR_US, MONDAY_US + 127 * HOUR_US, "no_delivery", 1, 1)
    schedule = IncidentSchedule.from_incidents([incident], np.empty(0, int))
    figure = plot_incident_calendar(pd.DataFrame({"time": times, "records": 5}), schedule, "UTC")
    assert figure.layout.xaxis.ticktext == ("Mon 04 Mar", "4 days", "Sat 09 Mar")
    assert (figure.data[1].base, figure.data[1].y) == ((11, 0, 0), (13, 24, 7))

"""Validation errors and warnings of the import, and the reuse of earlier settings."""

import numpy as np
import pandas as pd
import pytest

import trajcal
from tests.ingest.samples import RECORDS_CSV, TOWERS_CSV, make_records
from tests.support import TIMEZONE, hash_directory
from trajcal import InputError
from trajcal.base.clock import DAY_US
from trajcal.charts import intake
from trajcal.ingest import checks
from trajcal.ingest.steps import RECORDS

BEIJING_TOWERS_CSV = "tower_id,lon,lat\nC,116.4,39.9\nD,116.5,39.9\n"


@pytest.mark.parametrize(
    ("zone", "lon", "lat"),
    [
        ("Europe/Berlin", 11.6, 48.1),
        ("Europe/Madrid", -3.7, 40.4),
        ("Europe/Oslo", 19.0, 69.6),
        ("Europe/Istanbul", 32.8, 39.9),
        ("Europe/Kiev", 30.5, 50.4),
        ("Asia/Calcutta", 72.9, 19.1),
        ("America/Sao_Paulo", -43.2, -22.9),
    ],
)
def test_swapped_coordinates_are_detected_from_time_zone(zone, lon, lat):
    checks.check_coordinate_order(np.array([[lon, lat]]), zone, "towers.csv", "--tower-column")
    with pytest.raises(InputError, match="swapped"):
        checks.check_coordinate_order(np.array([[lat, lon]]), zone, "towers.csv", "--tower-column")


def test_other_city_is_detected_in_towers_and_records(import_file, tmp_path):
    import_file(make_records(), TOWERS_CSV + BEIJING_TOWERS_CSV.partition("\n")[2])
    before = hash_directory(tmp_path / "study")
    other_city_records = make_records("2019-01-16").replace({"A": "C", "B": "D"})
    with pytest.raises(InputError, match=r"seems to be of another city.* 1,1\d\d km"):
        import_file(other_city_records, None)
    with pytest.raises(InputError, match=r"towers\.csv seems to be of another city"):
        import_file(None, "id,lon,lat\nE,113.3,23.1\n")
    assert hash_directory(tmp_path / "study") == before
    assert import_file(other_city_records, None, allow="other-city")["accepted"] == 600


def test_row_number_is_rejected_as_user_column(import_file):
    numbered = make_records().rename(columns={"user_id": "anon"}).reset_index(names="id")
    with pytest.raises(InputError, match="row number"):
        import_file(numbered)
    assert import_file(numbered, column={"user": "anon"})["users"] == 6


@pytest.mark.parametrize("coarsen", [lambda time: time.floor("min"), lambda time: time.round("min")])
@pytest.mark.parametrize("fine_first", [True, False])
def test_repeated_records_at_another_precision_raise(import_file, coarsen, fine_first):
    fine = make_records()
    coarse = fine.assign(timestamp=coarsen(fine["timestamp"].dt))[:150]
    import_file(fine if fine_first else coarse)
    with pytest.raises(InputError, match="another precision"):
        import_file(coarse if fine_first else fine, name="again.csv")


def test_distinct_records_at_another_precision_are_added(import_file):
    import_file(make_records())
    other_records = make_records(seed=1)
    assert (
        import_file(other_records.assign(timestamp=other_records["timestamp"].dt.floor("min")), name="calls.csv")[
            "read"
        ]
        == 600
    )


def test_rows_without_event_duplicate_rows_with_event(import_file):
    import_file(make_records())
    summary = import_file(make_records().assign(event="call"), name="events.csv")
    assert (summary["events"], summary["rejected"]) == ({"call": 300}, {"duplicate": 300})


@pytest.mark.parametrize("role", ["event", "tower"])
def test_user_ids_are_rejected_in_other_roles(import_file, role):
    records = make_records().assign(secret=lambda table: table["user_id"].str[::-1], lon=120.1, lat=30.1)
    with pytest.raises(InputError, match="looks like subscribers' ids") as error_info:
        import_file(records, column={role: "secret"})
    assert "10006" not in str(error_info.value)


def test_shifted_fields_do_not_expose_user_id(import_file):
    records = make_records().assign(event="call")
    records.loc[299, "event"] = records.loc[298, "tower_id"] = records["user_id"][0]
    summary = import_file(records)
    assert summary["rejected"] == {"unknown tower": 1}
    assert "46000" not in str(summary)


def test_outlier_date_is_rejected_unless_allowed(import_file):
    records = make_records()
    records.loc[0, "timestamp"] = pd.Timestamp("2020-01-14 12:00")
    summary = import_file(records)
    assert (summary["last_day"], summary["rejected"]) == ("2019-01-15", {"far-off date": 1})
    assert "far from all others: 2020-01-14" in summary["notes"][0]
    assert import_file(records, allow="far-dates")["last_day"] == "2020-01-14"


@pytest.mark.parametrize(
    ("records_by_day", "expected_days"),
    [
        ({0: 500, 1: 500, 29_000: 1}, [29_000]),
        ({0: 2, 1: 1, 29_000: 1}, [29_000]),
        ({0: 3, 400: 500, 401: 500}, [0]),
        ({0: 500, 1: 500, 40: 400}, []),  # a second delivery, weeks later
        ({0: 500, 1: 500, 20: 1}, []),
        ({0: 500, 100: 1, 300: 500, 400: 1}, []),  # sparse visits over a long time
    ],
)
def test_outlier_days_are_sparse_and_distant(records_by_day, expected_days):
    outlier_days = checks.find_outlier_days(np.array(list(records_by_day)), np.array(list(records_by_day.values())))
    assert outlier_days.tolist() == expected_days


def test_dates_without_times_produce_note(import_file):
    assert (
        "Every time in records.csv is midnight"
        in import_file("user,date,tower\nu,2019-01-14,A\nu,2019-01-15,A\n")["notes"][0]
    )


def test_shifted_diurnal_profile_is_detected():
    hourly_counts = np.array([30, 15, 8, 6, 6, 12, 35, 70] + [100] * 13 + [90, 70, 50]) * 10
    assert [checks.detect_hour_shift(np.roll(hourly_counts, shift), DAY_US) for shift in (0, 1, -8, 6)] == [
        None,
        None,
        (18, -8),
        (8, 6),
    ]
    assert checks.detect_hour_shift(np.full(24, 100), DAY_US) is None


def test_preview_runs_checks_and_stores_nothing(write, tmp_path):
    records = make_records(day_count=3)
    path = write("utc.csv", records.assign(timestamp=records["timestamp"] - pd.Timedelta(hours=8)).to_csv(index=False))
    options = {"towers": write("towers.csv", TOWERS_CSV), "timezone": TIMEZONE}
    summary = trajcal.preview(tmp_path / "study", path, **options).summary
    assert (summary["rows"], summary["users"], summary["columns"]["user"], summary["stop"]) == (450, 6, "user_id", None)
    assert "hours early" in summary["notes"][0]
    assert trajcal.preview(tmp_path / "study", path, file_timezone="UTC", **options).summary["notes"] == []
    options["towers"] = write("other.csv", BEIJING_TOWERS_CSV)
    assert "100% of the rows have a tower" in trajcal.preview(tmp_path / "study", path, **options).summary["stop"]
    assert not (tmp_path / "study").exists()


def test_settings_are_reused_for_same_header(import_file, read_rows):
    first = "who,time,tower\nu,13/1/2019 08:00,A\n"
    import_file(first, column={"user": "who"}, file_timezone="UTC")
    assert "The study already has records.csv, so nothing was added." in import_file(first)["notes"]
    summary = import_file(first.replace("13/1", "1/2"))
    assert "user from who, times in UTC" in summary["notes"][0]
    assert [file["file"] for file in summary["files"]] == ["records.csv", "records.csv (2)"]
    assert read_rows("time") == [("2019-01-13 16:00:00+08:00",), ("2019-02-01 16:00:00+08:00",)]


@pytest.mark.parametrize("by_user", [False, True])
def test_reverse_order_resolves_repeated_hour(import_file, read_rows, by_user):
    lines = [
        f"{u},2013-10-27 {t},A" for t in ("01:50", "02:10", "02:30", "02:50", "02:10", "02:30", "03:10") for u in "uv"
    ]
    lines = sorted(lines, key=lambda line: line[0]) if by_user else lines
    import_file("\n".join(["user,time,tower", *lines]), timezone="Europe/Rome", study="forward")
    assert import_file("\n".join(["user,time,tower", *reversed(lines)]), timezone="Europe/Rome")["accepted"] == 14
    assert read_rows() == read_rows(study="forward")


def test_undelivered_day_is_not_an_outage(import_file):
    records = pd.concat([make_records(day_count=3, seed=seed) for seed in range(6)])
    summary = import_file(records[records["timestamp"].dt.day != 15])
    assert summary["notes"] == ["No records were delivered for 2019-01-15."]


def test_report_shows_zone_unknown_towers_and_every_hour(import_file, tmp_path):
    import_file(RECORDS_CSV + "u,2019-01-14 08:30,C7\n")
    study = trajcal.Study(tmp_path / "study")
    headline, unknown, *_ = intake.iter_intake_report(study, RECORDS.get_selected(study), None)
    assert "from 2019-01-14 to 2019-01-15" in headline and TIMEZONE in headline and "no known position: C7." in unknown
    hours = pd.DataFrame(
        {"time": pd.date_range("2019", periods=5_000, freq="h", tz=TIMEZONE), "records": 9, "users": 1}
    )
    assert len(intake.plot_hourly_records(hours, TIMEZONE).data[0].x) == 5_000
    one_day = intake.plot_daily_records(pd.DataFrame({"day": [17_910], "records": 9, "users": 1}))
    assert (len(one_day.layout.xaxis.tickvals), one_day.layout.xaxis.tickformat) == (1, "%a %d %b")

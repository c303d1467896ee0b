"""Erasure and retention."""

import datetime as dt
import json

import pandas as pd
import pytest

import trajcal
from tests.people.town import DAYS, TIMEZONE, make_town_records
from tests.support import TOWERS, capture_crash_states, make_day_records
from trajcal import InputError


def read_stored_user_ids(study):
    tables = map(pd.read_parquet, study.rglob("*.parquet"))
    return {user_id for table in tables if "user_id" in table for user_id in table["user_id"].dropna()}


def test_erasure_deletes_only_that_user_and_blocks_reimport(town):
    before = trajcal.table(town, "trips", individual=True)
    with pytest.raises(InputError, match="nothing was erased") as error_info:
        trajcal.erase(town, ["loner", "nobody"])
    assert "nobody" not in str(error_info.value)

    assert trajcal.erase(town, "loner")["erased_users"] == 1
    assert "loner" not in read_stored_user_ids(town)
    assert not any("loner" in path.read_text() for path in town.rglob("*.json"))
    after = trajcal.table(town, "trips", individual=True)
    columns = ["user_id", "origin_lon", "destination_lon"]
    assert after[columns].to_numpy().tolist() == before.query("user_id != 'loner'")[columns].to_numpy().tolist()
    assert trajcal.Study(town).get_selected("clean").settings["method"] == "none"

    (entry,) = trajcal.privacy(town)["erasures"]
    assert (entry["users"], entry["records"]) == (1, (make_town_records()["user_id"] == "loner").sum())
    trajcal.import_records(town, make_town_records(["2024-03-07"]))
    assert "loner" not in read_stored_user_ids(town)
    assert trajcal.erase(town, "loner")["erased_users"] == 0


def test_erase_accepts_integer_ids(tmp_path):
    study = tmp_path / "study"
    trajcal.import_records(study, make_day_records(DAYS[0], ("123", "7", "8")), towers=TOWERS, timezone=TIMEZONE)
    assert trajcal.erase(study, [123])["erased_users"] == trajcal.erase(study, 7)["erased_users"] == 1
    for ids, message in (([None], "text or integers"), ([], "at least one"), ([8], "every user")):
        with pytest.raises(InputError, match=message):
            trajcal.erase(study, ids)


def test_the_next_command_completes_an_erasure_that_was_killed(village, monkeypatch):
    copies = capture_crash_states(village.path, lambda: trajcal.erase(village, "bo"), monkeypatch)
    interrupted = [copy for copy in copies if "erased" in json.loads((copy / "manifest.json").read_text())]
    assert len(interrupted) > 10
    for copy in interrupted[:: len(interrupted) // 8]:
        inventory = trajcal.privacy(copy)
        assert read_stored_user_ids(copy) == {"ann", "cy"}
        assert [(entry["users"], entry["records"]) for entry in inventory["erasures"]] == [(1, 48)]


def test_retention_keeps_released_aggregates_of_deleted_days(town):
    before = {name: trajcal.table(town, name) for name in ("population", "flows")}
    assert trajcal.retain(town, before=DAYS[1])["erased_records"] == len(make_town_records()) // 3
    assert set(trajcal.table(town, "records", individual=True)["time"].dt.date.astype(str)) == set(DAYS[1:])
    for name, table in before.items():
        after = trajcal.table(town, name)
        first_days = (rows[rows["time"].dt.day == 4].reset_index(drop=True) for rows in (table, after))
        pd.testing.assert_frame_equal(*first_days)
        assert len(after) == len(table)
    assert trajcal.table(town, "population", individual=True)["time"].dt.day.min() == 5
    with pytest.raises(InputError, match="every record"):
        trajcal.retain(town, days=30)
    assert trajcal.privacy(town)["retention_days"] is None


def test_retention_period_is_enforced_automatically(tmp_path, monkeypatch):
    study = tmp_path / "study"
    today = (dt.date(2024, 3, 6) - dt.date(1970, 1, 1)).days
    monkeypatch.setattr("trajcal.release.retention._get_today", lambda study: today)
    table = pd.concat([make_day_records(DAYS[0], ("early", "ann")), *map(make_day_records, DAYS[1:])])
    trajcal.import_records(study, table, towers=TOWERS, timezone=TIMEZONE)
    assert "erased_records" not in trajcal.retain(study, days=2)

    today += 1
    assert trajcal.privacy(study)["first_day"] == DAYS[1] and read_stored_user_ids(study) == {"ann", "bo", "cy"}
    trajcal.import_records(study, make_day_records("2024-03-01", ("late",)))
    assert read_stored_user_ids(study) == {"ann", "bo", "cy"}
    today += 30
    assert trajcal.privacy(study)["records"] == 0 and read_stored_user_ids(study) == set()


def test_retained_days_survive_imports_a_new_time_zone_and_expiry(town, monkeypatch):
    def read_first_days(name, **options):
        rows = trajcal.table(town, name, **options).query("time.dt.day in (4, 5)")
        return rows.assign(time=rows["time"].dt.tz_localize(None)).reset_index(drop=True)

    requests = [("population", {}), ("population", {"districts": 2}), ("flows", {"purpose": True})]
    expected = [read_first_days(name, **options) for name, options in requests]
    preview = trajcal.retain(town, before=DAYS[1], dry_run=True)["preview"]
    assert preview["records"] == len(make_town_records()) // 3 and "population and flows" in preview["results"]
    assert trajcal.privacy(town)["first_day"] == DAYS[0]

    def expire_all_records():
        monkeypatch.setattr("trajcal.release.retention._get_today", lambda study: 19_000)
        trajcal.retain(town, days=1)
        monkeypatch.setattr("trajcal.release.retention._get_today", lambda study: 30_000)

    trajcal.retain(town, before=DAYS[1])
    trajcal.retain(town, before=DAYS[2])  # the second day is now the first of the records
    for change in (
        lambda: trajcal.update(town, make_town_records(["2024-03-03"])),
        lambda: (trajcal.change_timezone(town, "Asia/Tokyo"), trajcal.update(town)),
        expire_all_records,
    ):
        change()
        for (name, options), rows in zip(requests, expected, strict=True):
            pd.testing.assert_frame_equal(read_first_days(name, **options), rows, check_dtype=False)
    assert trajcal.privacy(town)["records"] == 0

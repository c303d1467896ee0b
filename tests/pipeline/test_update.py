import shutil

import pandas as pd

import trajcal
from tests.support import TIMEZONE, make_day_records
from trajcal.cleaning.steps import CLEAN
from trajcal.mobility.steps import SPLIT
from trajcal.workflows.status import format_status_result


def test_an_update_keeps_settings_and_the_trained_model(village):
    trajcal.split(village, test_from="2024-03-05")
    run = trajcal.train(village, model="stay")
    trajcal.predict(village)
    result = trajcal.update(village, make_day_records("2024-03-06"))
    assert result["aged"] == ["run"] and {"clean", "slots", "split", "next"} <= set(result["updated"])
    assert CLEAN.get_current(village).settings["method"] == "rules"
    assert SPLIT.get_current(village).summary["test"] == ["2024-03-05", "2024-03-06"]
    assert village.get_selected("run") == run
    assert trajcal.table(village, "next", individual=True)["time"].min() > pd.Timestamp("2024-03-06 23:00", tz=TIMEZONE)
    advice = [line for line in format_status_result(trajcal.status(village)) if "trajcal update" in line]
    assert len(advice) == 1 and "--refit" in advice[0]
    refitted = trajcal.update(village, refit=True)
    assert "run" in refitted["updated"] and (refitted["aged"], refitted["notes"]) == ([], [])


def test_forecast_uses_the_latest_run_unless_a_run_was_specified(village):
    first = trajcal.train(village, model="stay")
    trajcal.predict(village)
    trajcal.update(village, make_day_records("2024-03-06"), refit=True)
    second = village.get_selected("run")
    assert second != first and village.get_selected("next").summary["run"] == second.id

    trajcal.predict(village, run=first.id)
    trajcal.update(village, make_day_records("2024-03-07"))
    assert village.get_selected("next").summary["run"] == first.id
    trajcal.prune(village)
    trajcal.update(village, make_day_records("2024-03-08"))
    assert village.get_selected("next").summary["run"] == second.id


def test_daily_updates_match_one_update_with_the_same_fit(city, tmp_path):
    records = pd.read_csv(city / "records.csv.gz")
    days = [rows for _, rows in records.groupby(records["timestamp"].str[:10])]
    daily = trajcal.Study(tmp_path / "daily")
    trajcal.import_records(daily, pd.concat(days[:6]), towers=city / "towers.csv", timezone=TIMEZONE)
    trajcal.build_blocks(daily, roads=city / "roads.geojson", count=20)
    trajcal.count_people(daily)
    fitted = CLEAN.get_current(daily).load_parent("network")
    batched = trajcal.Study(shutil.copytree(daily.path, tmp_path / "at once"))

    for day in days[6:]:
        trajcal.update(daily, day)
    trajcal.update(batched, pd.concat(days[6:]))

    assert CLEAN.get_current(daily).load_parent("network").read_table("swaps") == fitted.read_table("swaps")
    assert CLEAN.get_current(daily).summary["records"] == len(records)
    for name in ("records", "trips", "users", "population", "flows"):
        tables = (trajcal.table(study, name, individual=True) for study in (daily, batched))
        pd.testing.assert_frame_equal(*tables)


def test_network_is_reported_outdated_after_four_weeks_of_new_days(village, monkeypatch):
    monkeypatch.setattr("trajcal.cleaning.steps.network.FIT_SAMPLE_SIZE", 100)  # A real city fills the sample.
    dates = pd.date_range("2024-03-06", periods=40)
    assert trajcal.update(village, pd.concat(map(make_day_records, dates[:20])))["aged"] == []
    later = trajcal.update(village, pd.concat(map(make_day_records, dates[20:])))
    assert later["aged"] == ["network"] and "--refit" in later["notes"][-1]
    assert trajcal.update(village, refit=True)["aged"] == []
    assert CLEAN.get_current(village).settings["method"] == "rules"


def test_update_suggests_prune_when_superseded_artifacts_are_large(village, monkeypatch):
    monkeypatch.setattr("trajcal.workflows.updating._PRUNE_HINT_BYTES", 1)
    assert "trajcal prune" in trajcal.update(village, make_day_records("2024-03-06"))["notes"][-1]
    trajcal.prune(village)
    assert trajcal.update(village)["notes"] == []

"""Removing a file or changing the time zone gives the same study as a correct import."""

import zipfile

import pandas as pd
import pyarrow.parquet as pq
import pytest

import trajcal
from tests.ingest.samples import EXPECTED_ROWS, RECORDS_CSV, TOWERS_CSV, make_records
from tests.support import ROOT, hash_directory
from trajcal import InputError
from trajcal.base.errors import StudyError
from trajcal.blocks.steps import BLOCKS
from trajcal.ingest.steps import RECORDS

ALL_COLUMNS = ("user", "user_id", "time", "tower_id", "lon")


def collect_stored_strings(study):
    """Return every string in every table of a study."""
    tables = (pq.read_table(path).to_pandas() for path in study.rglob("*.parquet"))
    return {text for table in tables for _, column in table.select_dtypes("str").items() for text in column.dropna()}


def list_source_names(study):
    return [row["source"] for row in trajcal.sources(study)["sources"]]


def test_removing_middle_source_equals_never_importing_it(import_file, read_rows, tmp_path, monkeypatch):
    monkeypatch.setattr("trajcal.study.shards.USERS_PER_SHARD", 4)
    unwanted_records = make_records("2019-01-16", users=range(5, 12)).assign(tower_id="own", lon=120.3, lat=30.3)
    files = {
        "a.csv": make_records(),
        "wrong.csv": unwanted_records,
        "c.csv": make_records("2019-01-18", users=range(3, 9)),
    }
    for name, records in files.items():
        import_file(records, name=name)
        if name != "wrong.csv":
            import_file(records, name=name, study="never")
    trajcal.build_blocks(tmp_path / "study", voronoi=True)
    assert trajcal.remove(tmp_path / "study", "wrong.csv")["removed"] == ["wrong.csv"]
    assert read_rows(*ALL_COLUMNS) == read_rows(*ALL_COLUMNS, study="never")
    assert list_source_names(tmp_path / "study") == ["a.csv", "c.csv", "towers.csv"]
    assert collect_stored_strings(tmp_path / "study") == collect_stored_strings(tmp_path / "never")
    assert BLOCKS.get_current(trajcal.Study(tmp_path / "study")).summary["blocks"] == 2


def test_removing_last_source_restores_previous_records(import_file, tmp_path):
    import_file(make_records())
    study = trajcal.Study(tmp_path / "study")
    before = RECORDS.get_selected(study)
    import_file(make_records("2019-01-16"), name="later.csv")
    trajcal.remove(study, tmp_path / "later.csv")
    assert RECORDS.get_selected(study) == before


def test_removing_all_files_leaves_empty_study(import_file, read_rows, write, tmp_path):
    import_file(RECORDS_CSV)
    import_file(None, write("moved.csv", TOWERS_CSV.replace("120.1,", "120.15,")), correction=True)
    trajcal.remove(tmp_path / "study", "moved.csv")
    assert read_rows("lon")[0] == (120.1,)
    before = hash_directory(tmp_path / "study")
    for name, cause in (("towers.csv", "no usable records"), ("other.csv", "It has records.csv, towers.csv")):
        with pytest.raises(InputError, match=cause):
            trajcal.remove(tmp_path / "study", name)
    assert hash_directory(tmp_path / "study") == before
    for name in ("records.csv", "towers.csv"):
        trajcal.remove(tmp_path / "study", name)
    assert trajcal.sources(tmp_path / "study") == {"timezone": None, "sources": []}
    assert not collect_stored_strings(tmp_path / "study")


def test_new_user_column_replaces_ids_and_preserves_erasure(import_file, read_rows, tmp_path):
    records = make_records().assign(msisdn=lambda table: "139" + table["user_id"].str[-8:])
    import_file(records)
    trajcal.erase(tmp_path / "study", "460001234500002")
    assert import_file(records, column={"user": "msisdn"})["users"] == 5
    assert collect_stored_strings(tmp_path / "study") - {"A", "B", ""} == {
        f"1393450000{user}" for user in (0, 1, 3, 4, 5)
    }
    later = make_records("2019-01-16").assign(user_id=lambda table: "139" + table["user_id"].str[-8:])
    assert import_file(later, name="later.csv")["users"] == 5


def test_reimport_repairs_damaged_files(import_file, read_rows, tmp_path):
    import_file(RECORDS_CSV)
    for pattern in ("source-*/records/*/*.parquet", "towerfile-*/towers.parquet", "towers-*/sites.parquet"):
        next((tmp_path / "study/artifacts").glob(pattern)).write_bytes(b"")
    assert "was damaged" in import_file(RECORDS_CSV)["notes"][0]
    assert read_rows() == EXPECTED_ROWS
    assert not any(artifact.list_broken_files() for artifact in trajcal.Study(tmp_path / "study").list_artifacts("*"))


@pytest.mark.parametrize(("old_zone", "new_zone"), [("UTC", "Europe/Rome"), ("Europe/Rome", "Asia/Tokyo")])
def test_timezone_change_equals_import_in_new_zone(import_file, read_rows, tmp_path, old_zone, new_zone):
    times = ["03-31 02:30", "03-31 23:30", *(f"10-27 {time}" for time in ("01:50", "02:10", "02:50", "02:20", "03:10"))]
    files = {
        "local.csv": "user,time,tower\n" + "".join(f"u,2019-{time},A\n" for time in times),
        "absolute.csv": "user,time,tower\nv,2019-10-27T12:00Z,B\n",
    }
    towers = "id,lon,lat,from\nA,120.1,30.1,2019-03-31\nB,120.2,30.2,\n"
    for name, text in files.items():
        import_file(text, towers, name=name, timezone=old_zone, allow="far-dates")
        import_file(text, towers, name=name, timezone=new_zone, allow="far-dates", study="right")
    assert trajcal.change_timezone(tmp_path / "study", new_zone)["read_again"] == ["local.csv"]
    assert read_rows(*ALL_COLUMNS, "valid_from") == read_rows(*ALL_COLUMNS, "valid_from", study="right")
    changed, expected = (RECORDS.get_current(trajcal.Study(tmp_path / name)) for name in ("study", "right"))
    assert changed.summary == expected.summary


def test_remove_and_timezone_change_work_after_erasure(import_file, read_rows, tmp_path):
    import_file(make_records())
    import_file(make_records("2019-01-16"), name="later.csv")
    trajcal.erase(tmp_path / "study", "460001234500002")
    expected = [(user_id, time[:19]) for user_id, time in read_rows("user_id", "time") if time >= "2019-01-16"]
    trajcal.remove(tmp_path / "study", "records.csv")
    trajcal.change_timezone(tmp_path / "study", "UTC")
    assert [(user_id, time[:19]) for user_id, time in read_rows("user_id", "time")] == expected


def test_keep_instants_preserves_utc_times(import_file, read_rows, tmp_path):
    import_file(RECORDS_CSV)
    trajcal.change_timezone(tmp_path / "study", "UTC", keep_instants=True)
    assert read_rows("time")[0] == ("2019-01-14 00:30:00+00:00",)


def test_rename_and_delete_validate_arguments(import_file, read_rows, tmp_path):
    import_file(RECORDS_CSV)
    for name in ("../out", "records.csv"):
        with pytest.raises(InputError, match="name"):
            trajcal.rename_study(tmp_path / "study", name)
    trajcal.rename_study(tmp_path / "study", "January 2019")
    assert read_rows(study="January 2019") == EXPECTED_ROWS
    with pytest.raises(InputError, match="permanently"):
        trajcal.delete_study(tmp_path / "January 2019")
    with pytest.raises(StudyError, match="no study"):
        trajcal.delete_study(tmp_path, yes=True)
    trajcal.delete_study(tmp_path / "January 2019", yes=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["records.csv", "towers.csv"]


def test_format_1_study_supports_import_and_remove(import_file, read_rows, tmp_path):
    with zipfile.ZipFile(ROOT / "tests/fixtures/study-format-1.zip") as archive:
        archive.extractall(tmp_path / "unpacked")
    next((tmp_path / "unpacked").rglob("manifest.json")).parent.rename(tmp_path / "study")
    before, source_names = read_rows(*ALL_COLUMNS), list_source_names(tmp_path / "study")
    _, user, time, tower, _ = max(before, key=lambda row: row[2])
    later = pd.DataFrame({"user": [user], "time": pd.Timestamp(time) + pd.Timedelta(hours=1), "tower": tower})
    assert import_file(later, None, name="later.csv", timezone=None)["accepted"] == len(before) + 1
    trajcal.remove(tmp_path / "study", "later.csv")
    assert (read_rows(*ALL_COLUMNS), list_source_names(tmp_path / "study")) == (before, source_names)
    with pytest.raises(InputError, match="rated review rounds"):
        trajcal.remove(tmp_path / "study", source_names[0])

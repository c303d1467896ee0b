"""Layouts and mistakes that would otherwise be misread in silence or refused."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import trajcal
from tests.ingest.samples import EXPECTED_ROWS, RECORDS_CSV, make_records
from tests.support import TIMEZONE
from trajcal import InputError
from trajcal.ingest.steps import RECORDS
from trajcal.ingest.steps.intake import describe_data_issues
from trajcal.ingest.values import parse_degrees

ANTENNAS_CSV = "tower_id,antenna_id,lon,lat\n2,1,120.1,30.1\n3,2,120.2,30.2\n4,3,120.3,30.3\n"
ANTENNA_RECORDS_CSV = "user_id,time,antenna_id\nu,2019-01-14 08:00,2\nu,2019-01-14 09:00,3\n"
OPENCELLID_CSV = (
    "radio,mcc,net,area,cell,lon,lat,range\nGSM,460,1,41,7,120.1,30.1,1000\nLTE,460,1,41,7,120.2,30.2,1000\n"
    "LTE,460,1,41,8,120.3,30.3,1000\n"
)


def read_issues(study_path):
    study = trajcal.Study(study_path)
    return " ".join(describe_data_issues(study, RECORDS.get_selected(study)))


def test_tower_table_is_keyed_on_the_column_that_the_records_name(import_file, read_rows):
    import_file(ANTENNA_RECORDS_CSV, ANTENNAS_CSV)
    assert read_rows("tower_id", "lon") == [("2", 120.2), ("3", 120.3)]
    import_file(ANTENNA_RECORDS_CSV.replace("antenna_id", "tower_id"), ANTENNAS_CSV, study="sites")
    assert read_rows("tower_id", "lon", study="sites") == [("2", 120.1), ("3", 120.2)]


def test_tower_table_imported_first_with_another_key_is_refused_until_repeated(import_file, read_rows):
    import_file(None, ANTENNAS_CSV)
    with pytest.raises(InputError, match="names its towers by antenna_id"):
        import_file(ANTENNA_RECORDS_CSV, None)
    import_file(ANTENNA_RECORDS_CSV, ANTENNAS_CSV)
    assert read_rows("tower_id", "lon") == [("2", 120.2), ("3", 120.3)]


@pytest.mark.parametrize(
    ("header", "value"),
    [
        ("timestamp (UTC)", "2019-01-13 21:07:09"),
        ("TIME_UTC", "2019-01-13 21:07:09"),
        ("time (GMT+02:00)", "2019-01-13 23:07:09"),
        ("time [America/Lima]", "2019-01-13 16:07:09"),
        ("utcTimestamp", "Sun Jan 13 21:07:09 +0000 2019"),
        ("time", "Mon Jan 14 05:07:09 2019"),
        ("date,time", "20190114,5:07:09"),
        ("date,time", "20190114,50709"),
        ("date,time", "14.01.2019,050709"),
    ],
)
def test_time_spellings_give_the_same_instant(import_file, read_rows, header, value):
    import_file(f"user_id,{header},tower_id\nu,{value},A\n")
    assert read_rows("time") == [("2019-01-14 05:07:09+08:00",)]


@pytest.mark.parametrize(
    ("values", "expected"),
    [([9, 719, 130000], ["00:00:09", "00:07:19", "13:00:00"]), ([9, 719, 1300], ["00:09:00", "07:19:00", "13:00:00"])],
)
def test_integer_time_of_day_is_padded_to_the_columns_width(import_file, read_rows, values, expected):
    import_file(pd.DataFrame({"user_id": "u", "date": 20190114, "time": values, "tower_id": "A"}))
    assert [time[11:19] for (time,) in read_rows("time")] == expected


def test_header_offset_without_a_fixed_zone_asks_for_one(import_file):
    with pytest.raises(InputError, match=r"UTC\+5:30.*file_timezone"):
        import_file("user_id,time (UTC+5:30),tower_id\nu,2019-01-14 08:00,A\n")


@pytest.mark.parametrize("prefix", ["0", "+"])
def test_ids_that_lost_their_prefix_are_refused(import_file, prefix):
    later_day = make_records("2019-01-16", 1)
    import_file(make_records().assign(user_id=lambda rows: prefix + rows["user_id"]))
    with pytest.raises(InputError, match=r"6 user ids of later\.csv differ .* leading 0 or \+"):
        import_file(later_day, name="later.csv")
    assert import_file(later_day, name="later.csv", allow="id-prefix")["users"] == 12


def test_file_that_shares_no_user_is_reported(import_file, tmp_path):
    import_file(make_records())
    import_file(make_records("2019-01-16", 1), name="same.csv")
    assert "No user of" not in read_issues(tmp_path / "study")
    notes = import_file(make_records("2019-01-17", 1, range(10, 16)), name="other.csv")["notes"]
    assert any(note.startswith("No user of other.csv") for note in notes)


def test_shift_warning_outlasts_the_import_until_the_zone_is_corrected(import_file, tmp_path):
    records = make_records(day_count=3)
    records["timestamp"] -= pd.Timedelta(hours=8)
    notes = import_file(records)["notes"]
    assert sum("hours early" in note for note in notes) == 1 and "hours early" in read_issues(tmp_path / "study")
    import_file(records, file_timezone="UTC")
    assert "quietest" not in read_issues(tmp_path / "study")


def test_category_as_the_user_is_refused(import_file):
    records = make_records().rename(columns={"user_id": "anon"})
    records["device"] = np.resize(["phone", "tablet", "modem"], len(records))
    with pytest.raises(InputError, match=r"only 3 distinct values, and anon looks like"):
        import_file(records)
    assert import_file(records, column={"user": "anon"})["users"] == 6


def test_user_that_is_everywhere_at_once_is_refused(import_file):
    times = pd.date_range("2019-01-14", periods=300, freq="s")
    with pytest.raises(InputError, match="does not identify phones: 100%"):
        import_file(pd.DataFrame({"user_id": "x", "time": times, "tower_id": np.resize(["A", "B"], 300)}))


@pytest.mark.parametrize("has_tower_table", [True, False])
def test_exchanged_user_and_tower_are_refused(import_file, has_tower_table):
    rng = np.random.default_rng(0)
    towers = pd.DataFrame({"tower_id": range(8), "lon": 120.1 + np.arange(8) / 100, "lat": 30.1})
    records = towers.iloc[rng.integers(8, size=300)].assign(time=make_records()["timestamp"].to_numpy())
    records = records.rename(columns={"tower_id": "user_id"}).assign(tower_id=rng.integers(12, size=300))
    with pytest.raises(InputError, match="user and tower columns look exchanged"):
        if has_tower_table:
            import_file(records.drop(columns=["lon", "lat"]), towers.to_csv(index=False))
        else:
            import_file(records, None)


def test_row_with_both_parties_gives_two_records(import_file, read_rows):
    calls = (
        "caller_id,recipient_id,time,caller_cell,recipient_cell\n"
        "ann,bo,2019-01-14 08:00,A,B\nann,abroad,2019-01-14 09:00,B,\n"
    )
    summary = import_file(calls)
    assert read_rows("user_id", "tower_id") == [("ann", "A"), ("ann", "B"), ("bo", "B")]
    assert (summary["read"], summary["rejected"]) == (3, {})
    assert import_file(calls, study="callers", column={"recipient": ""})["users"] == 1


def test_degree_spellings():
    text = ["11E33'09.9\"", "11W33'09.9\"", "11 33 09.9 E", "11°33.165'S", "11E61'00\""]
    assert parse_degrees(pa.array(text)) == pytest.approx(
        [11.55275, -11.55275, 11.55275, -11.55275, np.nan], nan_ok=True
    )


@pytest.mark.parametrize("has_tower_table", [True, False])
def test_part_with_impossible_coordinates_is_located_by_its_towers(import_file, read_rows, tmp_path, has_tower_table):
    records = make_records().assign(lon=lambda rows: rows["tower_id"].map({"A": 120.1, "B": 120.2}), lat=30.1)
    (directory := tmp_path / "parts").mkdir()
    records[:1].assign(lat=999).to_parquet(directory / "part-0.parquet")
    records[1:].to_parquet(directory / "part-1.parquet")
    summary = import_file(directory) if has_tower_table else import_file(directory, None)
    assert summary["accepted"] == 300 and set(read_rows("tower_id", "lon")) == {("A", 120.1), ("B", 120.2)}


def test_opencellid_radio_is_part_of_the_key_and_range_is_not_the_reach(import_file, read_rows):
    rows = "u,2019-01-14 08:00,41,7,2G\nu,2019-01-14 09:00,41,7,lte\nu,2019-01-14 10:00,41,8,LTE\n"
    import_file(f"user_id,time,lac,ci,radio\n{rows}", OPENCELLID_CSV)
    assert read_rows("tower_id", "lon") == [("41-7-GSM", 120.1), ("41-7-LTE", 120.2), ("41-8", 120.3)]
    assert np.isnan(read_rows("range_m")).all()


def test_records_without_the_radio_that_their_towers_need_name_the_cause(import_file):
    rows = "u,2019-01-14 08:00,41,7\nu,2019-01-14 09:00,41,8\nu,2019-01-14 10:00,41,8\n"
    summary = import_file(f"user_id,time,lac,ci\n{rows}", OPENCELLID_CSV)
    assert summary["accepted"] == 2 and "need a `radio` column" in " ".join(summary["notes"])


@pytest.mark.parametrize(("end", "row_count"), [("2019-01-15", 3), ("2019-01-15T00:00:00", 2)])
def test_validity_end_with_a_time_is_an_instant(import_file, read_rows, end, row_count):
    import_file(RECORDS_CSV, f"tower_id,lon,lat,valid_to\nA,120.1,30.1,\nB,120.2,30.2,{end}\n")
    assert len(read_rows()) == row_count and set(read_rows()) <= set(EXPECTED_ROWS)


def test_another_user_column_needs_confirmation_if_it_deletes_results(import_file, tmp_path):
    records = make_records().assign(anon=lambda rows: "x" + rows["user_id"])
    import_file(records)
    trajcal.clean(tmp_path / "study", method="none")
    with pytest.raises(InputError, match=r"deletes .*cleaned records"):
        import_file(records, column={"user": "anon"})
    assert trajcal.Study(tmp_path / "study").get_selected("clean")
    import_file(records, column={"user": "anon"}, allow="new-user-ids")
    assert trajcal.Study(tmp_path / "study").get_selected("clean") is None


def test_visits_are_exported_as_records(import_file, tmp_path):
    import_file("userId,venueId,utcTimestamp\nu,v1,Mon Jan 14 00:30:00 +0000 2019\n", None, visits=True)
    visit = trajcal.table(tmp_path / "study", "records", individual=True).iloc[0]
    assert (visit["user_id"], visit["tower_id"]) == ("u", "v1")
    assert visit["time"] == pd.Timestamp("2019-01-14 08:30", tz=TIMEZONE)

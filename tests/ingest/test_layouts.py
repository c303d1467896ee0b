"""Third-party layouts and container formats produce the same records as a plain CSV file."""

import hashlib
import io
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import trajcal
from tests.ingest.samples import EXPECTED_ROWS, RECORDS_CSV, TOWERS_CSV, make_records
from trajcal import InputError
from trajcal.ingest.staging import assign_user_numbers
from trajcal.ingest.table import open_table
from trajcal.ingest.values import normalize_ids, to_text

RECORDS_FRAME = pd.read_csv(io.StringIO(RECORDS_CSV), dtype=str, keep_default_na=False)


def test_partitioned_parquet_in_utc_with_binary_ids(import_file, read_rows, tmp_path):
    utc = pd.to_datetime(RECORDS_FRAME["timestamp"]) - pd.Timedelta(hours=8)
    hashed = [hashlib.sha256(name.encode()).digest() for name in RECORDS_FRAME["user_id"]]
    events = RECORDS_FRAME.assign(
        user_id=hashed, timestamp=utc.astype(str), latitude=np.nan, longitude=np.nan, day=utc.dt.day
    )
    events.to_parquet(tmp_path / "events", partition_cols=["day"])
    (tmp_path / "events/_SUCCESS").touch()
    summary = import_file(tmp_path / "events", file_timezone="UTC")
    assert [file["file"] for file in summary["files"]] == ["events/day=14", "events/day=15"]
    assert read_rows() == sorted((hashlib.sha256(user.encode()).hexdigest(), *rest) for user, *rest in EXPECTED_ROWS)


def test_flowkit_layout_is_parsed(import_file, read_rows):
    calls = "id,datetime,msisdn,msisdn_counterpart,location_id\n"
    calls += "".join(
        f"e{i},{time}+08,{user},x,{tower}\n" for i, (user, time, tower) in enumerate(RECORDS_FRAME.to_numpy())
    )
    towers = "id,site_id,date_of_first_service,date_of_last_service,longitude,latitude\n"
    towers += "A,s1,2018-01-01,,120.1,30.1\nB,s2,2018-01-01,2019-01-15,120.2,30.2\nB,s3,2019-01-15,,120.3,30.2\n"
    import_file(calls, towers)
    assert read_rows() == EXPECTED_ROWS
    assert read_rows("lon") == [(120.1,), (120.2,), (120.3,)]


def test_per_user_file_names_are_never_displayed(import_file, read_rows, write, tmp_path):
    (tmp_path / "users").mkdir()
    header = "interaction,correspondent_id,datetime,antenna_id\n"
    write("users/007.csv", header + "call,x,2019-01-14 08:30:00,A\ntext,x,2019-01-15 18:05:00,B\n")
    write("users/NA.csv", header + "call,x,2019-01-14 09:00:00,B\ncall,x,never,B\n")
    write("users/silent.csv", header)
    summary = import_file(tmp_path / "users")
    assert read_rows() == EXPECTED_ROWS
    assert summary["events"] == {"call": 2, "text": 1}
    assert "silent" not in str(summary)
    assert trajcal.table(tmp_path / "study", "rejects").to_numpy().tolist() == [
        ["file 1.2", 3, "unreadable time", "1.2"]
    ]
    assert "The study already has users" in import_file(tmp_path / "users/*.csv")["notes"][0]
    write("users/4600012345.csv", header + "\N{SNOWMAN}", "utf-16")
    with pytest.raises(InputError, match=r"^users, file 2 is not utf-8"):
        import_file(tmp_path / "users")


def test_zip_is_one_source_and_reports_skipped_members(import_file, read_rows, tmp_path):
    with zipfile.ZipFile(tmp_path / "delivery.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", RECORDS_FRAME[:2].to_csv(index=False))
        archive.writestr("b.parquet", RECORDS_FRAME.iloc[2:, ::-1].to_parquet(index=False))
        archive.writestr("towers.csv", TOWERS_CSV)
        archive.writestr("terms.pdf", "%PDF")
        archive.writestr("__MACOSX/._a.csv", b"\0\5")
    summary = import_file(tmp_path / "delivery.zip", tmp_path / "delivery.zip")
    assert read_rows() == EXPECTED_ROWS
    assert [file["file"] for file in summary["files"]] == ["delivery.zip"]
    assert summary["notes"] == [
        "Skipped, because they contain no records: delivery.zip/terms.pdf, delivery.zip/towers.csv."
    ]


def test_a_workbook_with_notes_towers_and_a_sheet_per_day(import_file, read_rows, tmp_path):
    dated = RECORDS_FRAME.assign(timestamp=pd.to_datetime(RECORDS_FRAME["timestamp"]))
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"Notes": ["January"]}).to_excel(book, sheet_name="About", index=False)
        dated[:2].to_excel(book, sheet_name="Monday", index=False, startrow=2, startcol=1)
        dated[2:].to_excel(book, sheet_name="Tuesday", index=False)
        pd.read_csv(io.StringIO(TOWERS_CSV)).to_excel(book, sheet_name="Towers", index=False)
    import_file(tmp_path / "book.xlsx", tmp_path / "book.xlsx")
    assert read_rows() == EXPECTED_ROWS


def test_chinese_headers(import_file, read_rows):
    import_file(
        RECORDS_CSV.replace("user_id,timestamp,tower_id", "用户标识,时间,基站编号"),
        TOWERS_CSV.replace("tower_id,lon,lat", "基站编号,经度（度）,纬度"),
    )
    assert read_rows() == EXPECTED_ROWS


def test_headerless_file_is_detected_despite_corrupt_first_row(import_file):
    records = make_records()
    records["user_id"] = "k" + records["user_id"]
    records["timestamp"] = records["timestamp"].dt.strftime("%d-%b-%Y %H:%M:%S")
    records.loc[0, "timestamp"] = "unknown"
    text = records.to_csv(index=False, header=False)
    summary = import_file(text)
    assert (summary["read"], summary["rejected"]) == (300, {"unreadable time": 1})
    with pytest.raises(InputError, match="3 columns and no header") as error_info:
        import_file(text, None, study="other")
    assert "46000" not in str(error_info.value)


def test_header_inside_concatenated_file_is_ignored(write):
    header, *lines = RECORDS_CSV.splitlines(keepends=True)
    table = open_table(write("joined.csv", "".join([*lines, header, *lines])))
    assert (table.has_header, table.skip_rows) == (False, 0)


def test_unclosed_quote_in_unused_column_raises(import_file):
    text = RECORDS_CSV.replace("\n", ",note\n")
    assert import_file(text.replace("A,note", 'A,"two\nlines"'))["accepted"] == 3
    with pytest.raises(InputError, match="quotation mark on line 2"):
        import_file(text.replace("A,note", 'A,"open'))


def test_ids_are_normalized():
    raw_ids = ["7.0", "007", "7.5", "NULL", "\\N", "nan", "NA", "e\u0301", "７０５", "a\0"]
    assert normalize_ids(pa.array(raw_ids)).to_pylist() == ["7", "007", "7.5", "", "", "", "NA", "é", "705", "a"]
    floats = pa.array([460001234567891.0, float("nan"), None, 2.5], from_pandas=False)
    assert to_text(floats).to_pylist() == ["460001234567891", "", "", "2.5"]


def test_unnormalized_stored_id_keeps_its_number():
    existing_users = pa.table({"user_id": ["7.0", None, "8"]})
    assert assign_user_numbers(pa.chunked_array([["8", "9", "7"]]), existing_users).tolist() == [2, 3, 0]


def test_float_ids_match_unless_rounded(import_file, tmp_path):
    import_file(make_records())
    later = make_records("2019-01-16").astype({"user_id": float})
    later.loc[0, "user_id"] = np.nan
    later.to_parquet(tmp_path / "later.parquet")
    summary = import_file(tmp_path / "later.parquet")
    assert (summary["users"], summary["rejected"]) == (6, {"no user id": 1})
    later.astype({"user_id": "float32"}).to_parquet(tmp_path / "rounded.parquet")
    with pytest.raises(InputError, match="rounded ids"):
        import_file(tmp_path / "rounded.parquet")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pdf", b"%PDF-1.7", "is a PDF document"),
        ("towers.dbf", b"\3", "shapefile sidecar. Pass towers.shp"),
        ("a.txt", RECORDS_CSV.encode("utf-16"), "utf-16 for UTF-16"),
        ("a.txt", RECORDS_CSV.encode("utf-16-le"), "utf-16 for UTF-16"),
        ("a.zip", b"PK", "damaged"),
        ("a.xlsx", b"PK", "cannot be read as a workbook"),
    ],
)
def test_unsupported_file_error_names_file_type(import_file, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        import_file(tmp_path / name)

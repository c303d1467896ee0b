"""Variants of a record file produce the same records, or an error that names the cause."""

import gzip
import io

import pandas as pd
import pytest

import trajcal
from tests import support
from tests.ingest.samples import EXPECTED_ROWS, RECORDS_CSV, TOWERS_CSV
from tests.support import TIMEZONE, hash_directory, make_day_records
from trajcal import InputError
from trajcal.ingest import table as table_module


@pytest.mark.parametrize(
    "text",
    [
        RECORDS_CSV,
        RECORDS_CSV.replace(",", ";"),
        RECORDS_CSV.replace(",", "\t"),
        RECORDS_CSV.replace(",", " | "),
        RECORDS_CSV.replace("\n", "\r\n"),
        RECORDS_CSV.replace("\n", "\n\n,,\n"),
        "\ufeff" + RECORDS_CSV,
        "Export of January\nRegion: east\n\n" + RECORDS_CSV,
        "Export,,\n" + RECORDS_CSV,
        "Generated,2019-01-20,\nRows,3,\n" + RECORDS_CSV,
        RECORDS_CSV.replace("user_id,timestamp,tower_id", "IMSI,Time Stamp,Cell-ID"),
        RECORDS_CSV.split("\n", 1)[1],
        RECORDS_CSV.replace("A\n", "A,\n").replace("B\n", "B,\n").replace("NA,,", "NA,"),
        RECORDS_CSV.replace("007", '"007"').rstrip(),
        RECORDS_CSV.replace("timestamp", "date,time").replace(" ", ","),
    ],
)
def test_layout_variants_produce_same_records(import_file, read_rows, text):
    assert import_file(text)["rejected"] == {}
    assert read_rows() == EXPECTED_ROWS


def test_gzip_parquet_and_frames_agree(import_file, read_rows, tmp_path):
    (tmp_path / "r.csv.gz").write_bytes(gzip.compress(RECORDS_CSV.encode()))
    frame = pd.read_csv(io.StringIO(RECORDS_CSV), dtype=str, keep_default_na=False)
    frame.assign(timestamp=pd.to_datetime(frame["timestamp"])).to_parquet(tmp_path / "r.parquet")
    import_file(tmp_path / "r.csv.gz")
    import_file(tmp_path / "r.parquet")
    summary = trajcal.import_records(tmp_path / "study", frame).summary
    assert (summary["read"], summary["rejected"]) == (9, {"duplicate": 6})
    assert read_rows() == EXPECTED_ROWS


def test_non_utf8_file_requires_encoding_option(import_file, read_rows, write):
    path = write("gbk.csv", RECORDS_CSV.replace("NA", "张三"), "gbk")
    with pytest.raises(InputError, match="`encoding`"):
        import_file(path)
    import_file(path, encoding="gbk")
    assert read_rows()[-1][0] == "张三"


def test_long_ids_remain_strings_when_column_has_blanks(import_file, read_rows):
    import_file("user,time,tower\n4600012345678901234,1547425800,A\n4600012345678901235,1547425800,A\n,1547425800,A\n")
    assert read_rows("user_id") == [("4600012345678901234",), ("4600012345678901235",)]


def test_opencellid_with_a_composite_key_and_shared_sites(import_file, read_rows):
    towers = (
        "radio,mcc,net,area,cell,lon,lat\nLTE,460,0,7,1,120.1,30.1\nLTE,460,0,7,2,120.1,30.1\n"
        "LTE,460,0,8,1,120.2,30.2\n"
    )
    summary = import_file("imsi,time,lac,ci\nu,1547425800,7,2\nu,1547425900,8,1\n", towers)
    assert (summary["towers"], summary["sites"]) == (3, 2)
    assert read_rows("tower_id", "lon") == [("7-2", 120.1), ("8-1", 120.2)]


def test_decimal_commas_and_inline_coordinates_are_parsed(import_file, read_rows):
    import_file("id;time;lng;lat\nu;1547425800,5;120,25;30,5\n", towers=None)
    assert read_rows("time", "lon", "lat") == [("2019-01-14 08:30:00.500+08:00", 120.25, 30.5)]


def test_tower_validity_periods_apply_to_records(import_file, read_rows):
    towers = "id,lon,lat,valid_from,valid_to\nA,120.1,30.1,,2019-01-14\nA,120.2,30.1,2019-01-15,2019-01-15\n"
    summary = import_file("user,time,tower\nu,2019-01-14 23:59,A\nu,2019-01-15 00:00,A\nu,2019-01-16 00:00,A\n", towers)
    assert summary["rejected"] == {"tower not in service": 1}
    assert read_rows("lon") == [(120.1,), (120.2,)]


@pytest.mark.parametrize("block_bytes", [64, 1 << 20])
def test_rejects_have_line_number_and_cause(import_file, tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(table_module, "_BLOCK_BYTES", block_bytes)
    invalid_lines = [
        ",2019-01-14 08:30,A",
        "",
        "u,soon,A",
        "u,1970-01-01,A",
        "u,2019-01-14 08:30,A,x",
        "u,2019-01-14",
        "u,2019-01-14,Z",
    ]
    summary = import_file(
        "Title\n" + RECORDS_CSV + "\n".join([*invalid_lines, "007,2019-01-14 08:30:00,A"]), max_rejected_share=1
    )
    assert summary["read"] == 10 == summary["accepted"] + sum(summary["rejected"].values())
    rejects = trajcal.table(tmp_path / "study", "rejects", individual=True)
    assert set(rejects["file"]) == {"records.csv"}
    assert dict(zip(rejects["line"], rejects["cause"], strict=True)) == {
        6: "no user id",
        8: "unreadable time",
        9: "time out of range",
        10: "too many fields",
        11: "no tower",
        12: "unknown tower",
        13: "duplicate",
    }


def test_import_is_idempotent_and_append_only(import_file, read_rows, write, tmp_path):
    import_file(RECORDS_CSV)
    before = hash_directory(tmp_path / "study")
    import_file(write("renamed.csv", RECORDS_CSV))
    assert hash_directory(tmp_path / "study") == before
    write("day-1.csv", "user,time,tower\nnew,2019-01-16 08:00,A\n")
    write("day-2.csv", "user,time,tower\n007,2019-01-13 08:00,A\n")
    assert import_file(tmp_path / "day-*.csv", towers=None, timezone=None)["users"] == 3
    after = hash_directory(tmp_path / "study")
    assert all(after[name] == digest for name, digest in before.items() if not name.name.startswith("manifest"))
    assert len(read_rows()) == 5


def test_a_later_tower_table_recovers_unknown_towers(import_file):
    records = RECORDS_CSV + "u,2019-01-14 08:30,C\n"
    assert import_file(records)["rejected"] == {"unknown tower": 1}
    assert import_file(records, "id,lon,lat\nC,120.3,30.3\n")["accepted"] == 4


@pytest.mark.parametrize(
    ("records", "towers", "options", "cause"),
    [
        ("", TOWERS_CSV, {}, "is empty"),
        ("user,time,tower\n", TOWERS_CSV, {}, "no rows"),
        (RECORDS_CSV.replace("user_id", "who"), TOWERS_CSV, {}, "no clear user column"),
        (RECORDS_CSV, TOWERS_CSV, {"column": {"user": "nope"}}, "no column 'nope'"),
        (RECORDS_CSV, TOWERS_CSV, {"column": {"who": "1"}}, "not a role"),
        (RECORDS_CSV, None, {}, "needs a tower table"),
        (RECORDS_CSV, TOWERS_CSV, {"timezone": "Mars/Base"}, "not a time zone"),
        (RECORDS_CSV, TOWERS_CSV, {"timezone": None}, "time zone"),
        (
            RECORDS_CSV,
            TOWERS_CSV.replace("A,", "1,"),
            {"max_rejected_share": 0.2},
            "1 unknown tower.*like 'x' and the tower table's like '1'",
        ),
        (RECORDS_CSV, TOWERS_CSV.replace("A,", "1,").replace("B,", "2,"), {}, "Only 0 of 3"),
        (RECORDS_CSV, TOWERS_CSV.replace("lon,lat", "lat,lon"), {}, "swapped"),
        (RECORDS_CSV, "id,x,y\nA,512000,3350000\nB,513000,3350000\n", {}, "not in degrees"),
        (RECORDS_CSV, TOWERS_CSV + "A,121,31\n", {}, "two positions at once"),
        (RECORDS_CSV.replace("007", "4.60001E+14"), TOWERS_CSV, {}, "rounded ids"),
        (RECORDS_CSV.replace("NA,", '"NA,'), TOWERS_CSV, {}, "quotation mark on line 3"),
        ("user,time,tower\nu,1/3/2015 10:00,A\n", TOWERS_CSV, {}, "day-first or `time_format` month-first"),
    ],
)
def test_bad_input_names_its_cause_and_leaves_no_study(import_file, tmp_path, records, towers, options, cause):
    with pytest.raises(InputError, match=cause):
        import_file(records, towers, **options)
    assert not (tmp_path / "study").exists()


def test_failed_import_leaves_study_unchanged(import_file, write, tmp_path):
    import_file(RECORDS_CSV)
    before = hash_directory(tmp_path / "study")
    for path in (tmp_path / "missing.csv", write("junk.csv", "user,time,tower\nu,2019-01-20,Q\n")):
        with pytest.raises(InputError, match=path.name):
            import_file(path)
    assert hash_directory(tmp_path / "study") == before


@pytest.mark.parametrize("by_user", [False, True])
def test_the_repeated_hour_keeps_order_and_records(import_file, read_rows, by_user):
    lines = [f"{u},2013-10-27 {t},A" for t in ("01:50", "02:10", "02:50", "02:10", "02:50", "03:10") for u in "uv"]
    summary = import_file(
        "user,time,tower\n" + "\n".join(sorted(lines, key=lambda line: line[0] * by_user)), timezone="Europe/Rome"
    )
    assert (summary["accepted"], summary["repeated_hour"]) == (12, 8)
    expected = {"01:50:00+02", "02:10:00+02", "02:50:00+02", "02:10:00+01", "02:50:00+01", "03:10:00+01"}
    assert {time[11:22] for user, time in read_rows("user_id", "time") if user == "v"} == expected


def test_ground_truth_matches_float_formatted_ids(tmp_path, write):
    trajcal.import_records(
        tmp_path / "study", make_day_records("2024-03-04", [7, 8]), towers=support.TOWERS, timezone=TIMEZONE
    )
    truth = write("truth.csv", "user_id,noise_share\n7.0,0.25\n8.0,0.5\n")
    assert sorted(trajcal.import_truth(tmp_path / "study", truth).read_frame("users")["true_noise"]) == [0.25, 0.5]


def test_outages_and_machines_are_reported(import_file, tmp_path):
    hours = pd.date_range("2019-01-14", periods=96, freq="h").delete(36)
    people = [
        f"p{u},{t + pd.Timedelta(seconds=(u * 37 + t.hour**2 * 11) % 3000)},{'AB'[t.hour > 12]}"
        for u in range(40)
        for t in hours
    ]
    summary = import_file("\n".join(["user,time,tower", *people, *(f"meter,{t},A" for t in hours)]))
    assert summary["machine_like_users"] == 1
    report = trajcal.Study(tmp_path / "study").get_selected("records")
    assert summary["notes"] == ["No records were delivered for 2019-01-15 12:00 to 13:00."]
    assert sum(report.read_table("gaps")["gaps"].to_pylist()) == summary["accepted"] - 41


@pytest.mark.parametrize("padded", ["7", " 7", "7\t", "\u30007", "7\u00a0", "a b", "", "é"])
@pytest.mark.parametrize("row", range(3))
def test_whitespace_is_trimmed_in_any_row(write, padded, row):
    values = ["x", "", "y"]
    values[row] = padded
    table = table_module.open_table(
        write("table.csv", "user_id,tower_id\n" + "".join(f"u,{value}\n" for value in values))
    )
    (batch,) = table.iter_batches([0, 1])
    assert batch.columns[1].to_pylist() == [value.strip() for value in values]

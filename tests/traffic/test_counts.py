import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import shapely

import trajcal
from trajcal import InputError
from trajcal.base.clock import MINUTE_US
from trajcal.ingest.table import open_table
from trajcal.traffic.count_files import CountReader, detect_layout
from trajcal.traffic.series import CountSeries, validate_series_size
from trajcal.traffic.settings import CountImportSettings
from trajcal.traffic.steps import COUNTS
from trajcal.traffic.steps.counts import read_count_series

CELLS = gpd.GeoDataFrame(
    {"cellId": [1, 2, 3]}, geometry=[shapely.box(9 + x / 100, 45, 9.01 + x / 100, 45.01) for x in range(3)], crs=4326
)
NAN = np.nan
EXPECTED_COUNTS = [[1.5, 2], [3, NAN], [NAN, NAN], [0, 1_200]]
LONG_CSV = (
    "time,cell,calls\n2015-03-13 00:00,1,1.5\n2015-03-13 00:00,2,2\n2015-03-13 00:15,1,3\n2015-03-13 00:45,1,0\n"
    "2015-03-13 00:45,2,1200\n"
)


@pytest.fixture
def import_text(write, tmp_path):
    def import_text(text, cells=CELLS, name="counts.txt", **options):
        return trajcal.import_counts(
            tmp_path / "study", write(name, text), cells=cells, timezone="Europe/Rome", **options
        )

    return import_text


@pytest.mark.parametrize(
    "text",
    [
        LONG_CSV,
        LONG_CSV.replace("1200", "1.2E+03").replace("1.5", "15E-1"),
        LONG_CSV.replace(",", ";").replace("1.5", "1,5").replace("1200", "1.200"),
        LONG_CSV.replace("1200", '"1,200"').replace("2015-03-13", "13/3/2015"),
        "Calls per cell\n\nTime,1,2\n2015-03-13 00:00,1.5,2\n2015-03-13 00:15,3,NA\n2015-03-13 00:45,0,1200\n",
        LONG_CSV.replace("calls", "type,count").replace(",1,", ",1,SMS In,").replace(",2,", ",2,Call In,")
        + "2015-03-13 00:00,1,Network,9\n",
        LONG_CSV.replace("calls\n", "calls\nlocal,id,per 15 min\n") + "Total,,1206.5\n",
        ",1,2\n2015-03-13 00:00,1.5,2\n2015-03-13 00:15,3,\n2015-03-13 00:45,0,1200\n",
        LONG_CSV.replace(",1,", ",1.0,").replace("1200", "１２００"),
    ],
)
def test_layouts_agree_and_missing_is_not_zero(import_text, text):
    counts = import_text(text)
    np.testing.assert_array_equal(read_count_series(counts).values, EXPECTED_COUNTS)
    assert (counts.summary["first"], counts.summary["step_minutes"]) == ("2015-03-13T00:00:00+01:00", 15)


@pytest.mark.parametrize(
    "header", ["", "Square id\tTime interval\tCountry code\tSMS-in\tSMS-out\tCall-in\tCall-out\tInternet\n"]
)
def test_in_telecom_italias_layout_absent_is_zero(import_text, header):
    text = (
        "1\t1426201200000\t0\t1\t\t\t\t\n1\t1426201200000\t39\t\t0.5\t\t\t7\n2\t1426201200000\t39\t1\t\t\t1\t\n"
        "1\t1426202100000\t39\t3\t\t\t\t\n1\t1426203900000\t39\t\t\t\t\t5\n2\t1426203900000\t39\t600\t\t600\t\t\n"
    )
    counts = import_text(header + text)
    np.testing.assert_array_equal(read_count_series(counts).values, np.nan_to_num(EXPECTED_COUNTS))
    summed, excluded = counts.summary["notes"][0].lower().split("left out")
    assert "sms" in summed and "internet" in excluded


def test_the_whole_milan_set_is_within_the_limit():
    assert validate_series_size(62 * 144, 10_000) == 89_280_000


def test_count_files_are_merged_and_can_be_removed(import_text, tmp_path):
    import_text(LONG_CSV)
    later = "time,cell,calls\n2015-03-13 00:45,1,0\n2015-03-13 00:45,2,7\n2015-03-13 01:00,3,9\n"
    counts = import_text(later, None, "later.txt")
    np.testing.assert_array_equal(
        read_count_series(counts).values[[0, 3, 4]], [[1.5, 2, NAN], [0, 7, NAN], [NAN, NAN, 9]]
    )
    assert (counts.summary["counts_in_two_files"], counts.summary["counts_replaced"]) == (2, 1)
    assert import_text(later, None, "again.txt").id == counts.id
    with pytest.raises(InputError, match="has sms for cells and times"):
        import_text(later.replace("calls", "sms").replace("7", "8"), None, "sms.txt")
    trajcal.remove(tmp_path / "study", "later.txt")
    trajcal.change_timezone(tmp_path / "study", "Asia/Tokyo")
    counts = COUNTS.get_current(trajcal.Study(tmp_path / "study"))
    np.testing.assert_array_equal(read_count_series(counts).values, EXPECTED_COUNTS)
    assert counts.summary["first"] == "2015-03-13T00:00:00+09:00"


def test_wide_file_with_25_000_cells_is_read(write):
    ids = [f"segment-{i}" for i in range(25_000)]
    lines = [["time", *ids], *([f"2015-03-13 0{hour}:00", *map(str, range(hour, 25_000 + hour))] for hour in range(2))]
    table = open_table(write("wide.csv", "\n".join(map(",".join, lines))))
    reader = CountReader(pa.array(ids), "UTC", "auto")
    reader.read(detect_layout(table, pa.array(ids), CountImportSettings()), "year-first")
    np.testing.assert_array_equal(reader.get_counts().values, [np.arange(25_000), np.arange(1, 25_001)])


def test_sum_selects_the_value_columns(import_text):
    text = "time,cell,sms,internet\n2015-03-13 00:00,1,1,10\n2015-03-13 00:15,1,2,20\n"
    assert [
        read_count_series(import_text(text, sum=names)).values.sum() for names in ((), "Internet", "sms,internet")
    ] == [
        3,
        30,
        33,
    ]


def test_adjacency_is_derived_from_polygons_and_points(import_text, write):
    text = LONG_CSV + "2015-03-13 00:00,3,1\n"
    for cells in (CELLS, write("cells.csv", "road_segment,lon,lat\n1,9.0,45\n2,9.01,45\n3,9.02,45\n")):
        assert import_text(text, cells).read_table("neighbours").to_pylist() == [{"a": 0, "b": 1}, {"a": 1, "b": 2}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LONG_CSV.replace("1.5", "9.880.921.898"), "Line 2 .* spreadsheet"),
        (LONG_CSV.replace("1.5", "-4"), "Line 2 .* zero or more"),
        (LONG_CSV.replace("1.5", '"1,500"'), "`decimal`"),
        (LONG_CSV.replace("00:45", "00:52"), "regular grid"),
        (LONG_CSV + "2015-03-13 25:00,1,4\n", "Line 7 .* expected a time"),
        (LONG_CSV + "2099-03-13 00:00,1,4\n", "dated 2099-03-13"),
        (LONG_CSV.replace(",1,", ",8,"), "cells that .* lacks"),
    ],
)
def test_invalid_count_files_are_rejected(import_text, text, message):
    with pytest.raises(InputError, match=message):
        import_text(text)


def test_resampling_follows_the_local_clock_and_keeps_gaps():
    start = pd.Timestamp("2015-03-13 00:30", tz="Asia/Kolkata").value // 1_000
    series = CountSeries(start, 30 * MINUTE_US, np.array([[1], [2], [3], [NAN], [5], [6], [7]])).resample_counts(
        60 * MINUTE_US, "Asia/Kolkata"
    )
    np.testing.assert_array_equal(series.values[:, 0], [NAN, 5, NAN, 13])
    assert series.start == start - 30 * MINUTE_US


KPI_CSV = (
    'time,eNodeBID,cell,"Volume, both ways",PRB use (%),DropRate,Noise (dBm),TAC\n'
    "2015-03-13 00:00,52000,1,3,56,0.1,-104,7\n2015-03-13 01:00,52000,1,4,71,0.2,-104,7\n"
)


@pytest.mark.parametrize("names", [(), "Volume, both ways", ["volume,both ways"]])
def test_identifiers_and_rates_are_not_summed(import_text, tmp_path, names):
    import_text(KPI_CSV, sum=names)
    exported = trajcal.table(tmp_path / "study", "counts")
    assert exported[["cell_id", "count"]].to_numpy().tolist() == [["1", 3], ["1", 4]]
    assert exported["time"].iloc[1] == pd.Timestamp("2015-03-13 01:00+01:00")


@pytest.mark.parametrize(
    ("text", "names", "message"),
    [
        (KPI_CSV.replace("TAC", "Users"), (), "several measures: 'Volume, both ways', 'Users'"),
        (KPI_CSV, "Volume, both ways,DropRate", "'DropRate' is an identifier or a rate"),
        (KPI_CSV.replace("Volume", "Mean speed"), (), "only identifiers and rates"),
        ("time,cell,type,value\n2015-03-13,1,Users,3\n2015-03-13,1,Erlang,4\n", (), "several measures"),
    ],
)
def test_ambiguous_measures_are_rejected(import_text, text, names, message):
    with pytest.raises(InputError, match=message):
        import_text(text, sum=names)


def test_legend_beside_counts_with_an_unknown_time_header_is_skipped(write, tmp_path):
    (tmp_path / "kpi").mkdir()
    write("kpi/hourly.csv", KPI_CSV.replace("time", "Measurement begin"))
    write("kpi/legend.csv", "Counter,Meaning\nK100,Gigabytes carried\n")
    counts = trajcal.import_counts(tmp_path / "study", tmp_path / "kpi", cells=CELLS, timezone="UTC")
    assert read_count_series(counts).values.sum() == 7


def test_time_zone_in_the_header_is_used(import_text):
    assert import_text(LONG_CSV.replace("time", "time (UTC)")).summary["first"] == "2015-03-13T01:00:00+01:00"

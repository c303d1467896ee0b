"""Tower tables: layouts, id matching and tower history."""

import io
import shutil

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import trajcal
from tests.ingest.samples import EXPECTED_ROWS, RECORDS_CSV, TOWERS_CSV
from trajcal import InputError
from trajcal.ingest.times import MAX_TIME_US, MIN_TIME_US
from trajcal.ingest.towers import TowerMatcher, gather_towers, merge_tower_history, normalize_tower_frame
from trajcal.ingest.values import parse_degrees

MOVED_TOWERS_CSV = TOWERS_CSV.replace("120.1,", "120.15,")
LATER_RECORDS_CSV = "user,time,tower\n007,2019-01-16 08:00,A\n"


def test_points_in_a_map_file_and_projected_coordinates(import_file, read_rows, tmp_path):
    table = pd.read_csv(io.StringIO(TOWERS_CSV))
    points = gpd.GeoDataFrame(table, geometry=gpd.points_from_xy(table["lon"], table["lat"]), crs=4326).to_crs(32651)
    (tmp_path / "sites").mkdir()
    points.to_file(tmp_path / "sites/towers.shp")
    shutil.make_archive(tmp_path / "sites", "zip", tmp_path, "sites")
    points.set_geometry(points.buffer(9)).to_file(tmp_path / "city.gpkg", layer="coverage")
    points.to_file(tmp_path / "city.gpkg", layer="2019")
    projected = points[["tower_id"]].assign(x=points.geometry.x, y=points.geometry.y).to_csv(index=False)
    for study, towers in zip(
        "abcd", [tmp_path / "sites", tmp_path / "sites.zip", projected, tmp_path / "city.gpkg"], strict=True
    ):
        import_file(RECORDS_CSV, towers, study=study, tower_crs="EPSG:32651" if study == "c" else None)
        np.testing.assert_allclose(read_rows("lon", "lat", study=study), [(120.1, 30.1), (120.2, 30.2), (120.2, 30.2)])


def test_towers_can_be_imported_before_records(import_file, read_rows):
    assert import_file(None)["towers"] == 2
    import_file(RECORDS_CSV, None)
    assert read_rows() == EXPECTED_ROWS


@pytest.mark.parametrize(("header", "distance"), [("range (km)", "1.500"), ("range", "1.500"), ("range", "1500.0")])
def test_antenna_attributes_are_stored(import_file, tmp_path, header, distance):
    import_file(
        None, f"id,lon,lat,azimuth,beamwidth,{header},radio\nA,120.1,30.1,360,65,{distance},LTE\nB,120.2,30.2,,,0,\n"
    )
    towers = trajcal.Study(tmp_path / "study").get_selected("towers").read_table("towers")
    assert towers.select(["azimuth", "beam_width", "range_m", "technology"]).to_pydict() == {
        "azimuth": [0, None],
        "beam_width": [65, None],
        "range_m": [1500, None],
        "technology": ["LTE", ""],
    }


def test_id_column_is_inferred_from_record_tower_ids(import_file, read_rows):
    import_file(RECORDS_CSV, "site_id,name,lon,lat\n1,A,120.1,30.1\n2,B,120.2,30.2\n")
    assert read_rows() == EXPECTED_ROWS


def test_operator_code_disambiguates_equal_tower_ids(import_file, read_rows):
    towers = "mcc,net,area,cell,lon,lat\n460,0,7,1,120.1,30.1\n460,1,7,1,120.2,30.2\n"
    with pytest.raises(InputError, match="several operators"):
        import_file("imsi,time,lac,ci\nu,1547425800,7,1\n", towers)
    import_file("imsi,time,mcc,mnc,lac,ci\nu,1547425800,460,01,7.0,1.0\n", towers)
    assert read_rows("tower_id", "lon") == [("460-1-7-1", 120.2)]


@pytest.mark.parametrize(
    ("listed_ids", "operator", "record_ids", "expected"),
    [
        (["4100_705", "4100_706"], "", ["4100-706", "4101-705"], ["4100_706", None]),
        (["7-1"], "460-0", ["460-00-7-1", "460-01-7-1"], ["7-1", None]),
        (["7-1"], "", ["460-00-7-1"], ["7-1"]),
        (["7-1", "8-1", "8-2"], "", ["1", "2"], [None, "8-2"]),
        (["1", "2"], "", ["7-1", "7-2"], ["1", "2"]),
        (["1", "2"], "", ["7-1", "8-1"], [None, None]),
        (["7"], "", ["007"], [None]),
    ],
)
def test_composite_ids_match_listed_towers(listed_ids, operator, record_ids, expected):
    table = {
        "tower_id": listed_ids,
        "operator": operator,
        "valid_from": MIN_TIME_US,
        "valid_to": MAX_TIME_US,
        "lon": 1,
        "lat": 1,
    }
    keys = pd.DataFrame({"tower_id": record_ids, "lon": np.nan, "lat": np.nan})
    towers = gather_towers(normalize_tower_frame(pd.DataFrame(table)), [keys], visits=False)
    first, count = TowerMatcher(towers, visits=False).match_keys(keys)
    assert [
        towers["tower_id"][row] if row_count else None for row, row_count in zip(first, count, strict=True)
    ] == expected


def test_coordinate_formats_are_parsed():
    texts = ["３０．５", "30,5", "30.5°N", "30°30'0\"S", "W 30° 30′", "30°75'", "about 30"]
    np.testing.assert_allclose(parse_degrees(pa.array(texts)), [30.5, 30.5, 30.5, -30.5, -30.5, np.nan, np.nan])


def test_skipped_tower_row_is_reported_with_affected_records(import_file):
    summary = import_file(RECORDS_CSV, TOWERS_CSV.replace("120.1", "#REF!") + "C,120.3,30.3\n")
    assert (
        "towers.csv has no id or no readable position on line 2. Records rejected for that reason: 1."
        in summary["notes"]
    )


def test_history_is_preserved_unless_table_is_correction(import_file, read_rows, write):
    import_file(RECORDS_CSV)
    moved = write("moved.csv", MOVED_TOWERS_CSV)
    assert "moves 1 of the study's towers" in import_file(LATER_RECORDS_CSV, moved, name="later.csv")["notes"][0]
    assert [lon for _, tower, lon in read_rows("time", "tower_id", "lon") if tower == "A"] == [120.1, 120.15]
    import_file(None, moved, correction=True)
    assert [lon for tower, lon in read_rows("tower_id", "lon") if tower == "A"] == [120.15, 120.15]


def test_daily_snapshots_apply_from_their_date(import_file, read_rows, write, tmp_path):
    for day, table in ((14, TOWERS_CSV), (15, TOWERS_CSV.replace("120.2,", "120.25,"))):
        (tmp_path / f"network/year=2019/month=1/day={day}").mkdir(parents=True)
        write(f"network/year=2019/month=1/day={day}/part-0.csv", table)
    import_file(RECORDS_CSV, tmp_path / "network")
    assert read_rows("time", "lon")[1:] == [("2019-01-14 09:00:00+08:00", 120.2), ("2019-01-15 18:05:00+08:00", 120.25)]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ([(0, 99, 1, np.nan)], [(0, 99, 2, np.nan)], [(0, 50, 1, np.nan), (50, 99, 2, np.nan)]),  # an undated move
        ([(0, 99, 1, np.nan)], [(20, 99, 2, np.nan)], [(0, 20, 1, np.nan), (20, 99, 2, np.nan)]),  # a dated move
        ([(0, 99, 1, np.nan)], [(0, 99, 1.00001, 90)], [(0, 99, 1, 90)]),  # rounding, and an added azimuth
        ([(0, 99, 1, 30)], [(0, 99, 1, 90)], [(0, 50, 1, 30), (50, 99, 1, 90)]),  # a changed azimuth
        ([(10, 20, 1, 30)], [(0, 99, 1, 30)], [(0, 99, 1, 30)]),  # longer in service
        ([(0, 20, 1, 30), (20, 99, 2, 30)], [(0, 99, 2, 30)], [(0, 20, 1, 30), (20, 99, 2, 30)]),  # no change
    ],
)
def test_later_table_is_merged_into_history(old, new, expected):
    columns = ["valid_from", "valid_to", "lon", "azimuth"]
    old, new = (
        normalize_tower_frame(pd.DataFrame(periods, columns=columns).assign(tower_id="A", lat=0))
        for periods in (old, new)
    )
    np.testing.assert_array_equal(merge_tower_history(old, new, since=50).sort_values("valid_from")[columns], expected)

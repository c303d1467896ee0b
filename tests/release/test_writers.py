import json

import geopandas as gpd
import openmatrix
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyogrio
import pytest
import shapely

from trajcal import InputError
from trajcal.release.writers import ExportPayload, get_writer, to_latex

ZONES = gpd.GeoDataFrame(
    {"name": ["West", "Öst", "Empty"], "NAME": [1, 2, 3], "fid": [7, 7, 7]},
    geometry=[shapely.box(x, 0, x + 2, 2) for x in (0, 2, 4)],
    index=["007", "Ö", "c"],
    crs=4326,
)
TIMES = pd.to_datetime(["2024-10-27 00:00Z", "2024-10-27 01:00Z"]).tz_convert("Europe/Berlin").as_unit("us")
FLOWS = pd.DataFrame({"origin": ["007", "Ö"], "destination": ["Ö", "Ö"], "time": TIMES, "trips": [20.5, 31.0]})
METADATA = {"min_users": 15}


@pytest.fixture
def write_frames(tmp_path):
    def write_frames(extension, *frames):
        path = tmp_path / f"table.{extension}"
        get_writer(path)(path, ExportPayload("table", iter(frames), METADATA, lambda: ZONES))
        return path

    return write_frames


def read_layer(path):
    return gpd.read_file(path) if path.suffix == ".gpkg" else gpd.read_parquet(path)


@pytest.mark.parametrize("extension", ["gpkg", "geoparquet"])
def test_zone_id_joins_shape_and_attributes(write_frames, extension):
    table = pd.DataFrame({"block_id": ["Ö", "007"], "time": TIMES, "people": [20.0, 30.0]})
    layer = read_layer(write_frames(extension, table[:1], table[1:]))
    assert layer["block_id"].tolist() == ["Ö", "007"] and layer["name"].tolist() == ["Öst", "West"]
    assert layer.geometry.tolist() == [shapely.box(2, 0, 4, 2), shapely.box(0, 0, 2, 2)]
    assert layer["time"].tolist() == TIMES.tolist()
    assert layer.crs.equals(4326, ignore_axis_order=True)


@pytest.mark.parametrize("extension", ["gpkg", "geoparquet"])
def test_a_flow_is_a_line_with_the_attributes_of_both_ends(write_frames, extension):
    layer = read_layer(write_frames(extension, FLOWS))
    assert layer.geometry[0] == shapely.LineString([(1, 1), (3, 1)])
    assert layer.loc[0, ["origin_name", "destination_name"]].tolist() == ["West", "Öst"]


@pytest.mark.parametrize("extension", ["gpkg", "geoparquet"])
def test_an_unknown_position_has_no_shape(write_frames, extension):
    users = pd.DataFrame({"user_id": ["a", "b"], "home_lon": [None, 11.5], "home_lat": [None, 48.0]})
    assert read_layer(write_frames(extension, users[:1], users[1:])).geometry.tolist() == [
        None,
        shapely.Point(11.5, 48),
    ]


@pytest.mark.parametrize("extension", ["csv", "parquet", "gpkg", "geoparquet", "geojson", "omx", "md", "tex"])
def test_a_table_with_no_rows_can_be_written(write_frames, extension):
    assert write_frames(extension, FLOWS[:0]).stat().st_size > 0


def test_disclosure_parameters_are_stored_in_file_metadata(write_frames):
    assert json.loads(pq.read_schema(write_frames("parquet", FLOWS)).metadata[b"trajcal"]) == METADATA
    assert pyogrio.read_info(write_frames("gpkg", FLOWS))["layer_metadata"] == {"min_users": "15"}


def test_the_reference_reader_opens_an_omx_file_with_a_matrix_for_each_hour(write_frames):
    with openmatrix.open_file(str(write_frames("omx", FLOWS))) as file:
        assert tuple(file.shape()) == (3, 3)
        assert file.list_matrices() == ["trips_20241027_0200", "trips_20241027_0200b"]
        assert file["trips_20241027_0200"][:].tolist() == [[0, 20.5, 0], [0, 0, 0], [0, 0, 0]]
        assert file["trips_20241027_0200b"][1, 1] == 31
        assert file.mapping("zone") == {1: 0, 2: 1, 3: 2}
        assert [name if isinstance(name, str) else name.decode() for name in file.map_entries("block_id")] == [
            "007",
            "Ö",
            "c",
        ]
    with pytest.raises(InputError, match="flows and commuting"):
        write_frames("omx", pd.DataFrame({"block_id": ["c"]}))


def test_a_latex_row_never_starts_with_an_option_of_the_line_break():
    latex = to_latex([pd.DataFrame({"name": ["[mine]", "*star", "a<b_c"]})])
    assert latex.splitlines()[4:7] == [r"{}[mine] \\", r"{}*star \\", r"a\textless{}b\_c \\"]


@pytest.mark.parametrize("timezone", ["Europe/Berlin", "America/St_Johns", "Asia/Kathmandu", "UTC"])
def test_csv_formats_times_as_arrow_does(write_frames, timezone):
    instants = ["2024-10-27 00:30Z", "2024-10-27 01:30Z", None, "2024-11-03 12:00:00.25Z"]
    times = pd.Series(pd.to_datetime(instants, format="ISO8601").tz_convert(timezone).as_unit("us"))
    frame = pd.DataFrame({"time": times, "row": range(4)})
    path = write_frames("csv", frame.head(0), frame)
    formatted = pd.read_csv(path, dtype=str, keep_default_na=False)["time"]
    assert formatted.tolist() == pa.array(times).cast(pa.string()).fill_null("").to_pylist()


def test_a_geopackage_has_no_sixtieth_second(write_frames):
    layer = read_layer(write_frames("gpkg", FLOWS.assign(time=TIMES - pd.Timedelta("1us"))))
    assert layer["time"].tolist() == (TIMES - pd.Timedelta("1ms")).tolist()

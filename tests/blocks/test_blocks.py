import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely

import trajcal
from tests.support import TIMEZONE, hash_directory
from trajcal import InputError

UTM, ORIGIN = 32651, np.array([300_000, 3_350_000])


def make_geodataframe(geometries, **columns):
    return gpd.GeoDataFrame(columns, geometry=list(shapely.transform(geometries, lambda xy: xy + ORIGIN)), crs=UTM)


def make_roads(*crossings):
    """Build a 2 × 1 km rectangle of primary roads with south-north `crossings`, each (x, class, tunnel)."""
    lines = [shapely.box(0, 0, 2_000, 1_000).exterior.coords, *([(x, 0), (x, 1_000)] for x, _, _ in crossings)]
    return make_geodataframe(
        [shapely.LineString(line) for line in lines],
        highway=["primary", *(crossing[1] for crossing in crossings)],
        tunnel=["no", *(crossing[2] for crossing in crossings)],
    )


def get_block_widths(study):
    blocks = trajcal.table(study, "blocks").query("~outer").to_crs(UTM)
    return (blocks.area[blocks.centroid.x.argsort()] / 1_000).round(-1).tolist()


def add_towers(study, *points):
    towers = make_geodataframe(shapely.points(points), tower_id=[f"T{i}" for i in range(len(points))])
    records = pd.DataFrame(
        {"user": "u", "time": 1_547_425_800 + 3_600 * np.arange(len(points)), "tower": towers["tower_id"]}
    )
    return trajcal.import_records(study, records, towers=towers, timezone=TIMEZONE)


def test_blocks_merge_across_minor_roads_first(tmp_path):
    for order, expected in ((("residential", "primary"), [1_300, 700]), (("primary", "residential"), [700, 1_300])):
        trajcal.build_blocks(tmp_path, roads=make_roads((700, order[0], "no"), (1_300, order[1], "no")), count=2)
        assert get_block_widths(tmp_path) == expected


def test_median_strip_is_merged_and_tunnel_does_not_split_blocks(tmp_path):
    blocks = trajcal.build_blocks(
        tmp_path, roads=make_roads((600, "trunk", "no"), (620, "trunk", "no"), (1_500, "trunk", "yes")), count=9
    )
    assert blocks.summary["blocks"] == 2
    assert get_block_widths(tmp_path) == [620, 1_380]


def test_only_selected_road_classes_split_blocks(tmp_path):
    trajcal.build_blocks(
        tmp_path, roads=make_roads((500, "footway", "no"), (1_500, "primary", "no")), road_class="Primary"
    )
    assert get_block_widths(tmp_path) == [1_500, 500]


def test_every_block_gets_a_tower_and_far_towers_get_outer_zones(tmp_path):
    trajcal.build_blocks(tmp_path, roads=make_roads((700, "primary", "no"), (1_300, "tertiary", "no")), count=3)
    assert add_towers(tmp_path, (300, 500), (1_800, 500), (9_000, 500)).summary["accepted"] == 3
    assert get_block_widths(tmp_path) == [700, 600, 700]
    trajcal.build_blocks(tmp_path, count=3)
    assert get_block_widths(tmp_path) == [700, 1_300]
    assert trajcal.table(tmp_path, "towers")["block_id"].tolist()[-1] == "outer-E"
    assert trajcal.table(tmp_path, "blocks")["towers"].tolist() == [1, 1, 1]


def test_boundary_and_water_clip_blocks(tmp_path):
    area, lake = (
        make_geodataframe([shapely.box(0, 0, 1_600, 1_000)]),
        make_geodataframe([shapely.box(900, -50, 1_100, 1_050)]),
    )
    trajcal.build_blocks(tmp_path, roads=make_roads((400, "primary", "no")), boundary=area, water=lake)
    assert get_block_widths(tmp_path) == [400, 500, 500]


def test_city_blocks_form_a_valid_coverage_with_stable_ids(city, tmp_path):
    roads = gpd.read_file(city / "roads.geojson")
    trajcal.build_blocks(tmp_path / "a", roads=roads, count=60)
    blocks = trajcal.table(tmp_path / "a", "blocks")
    projected = blocks.to_crs(UTM)
    assert len(blocks) == 60 and set(blocks.geom_type) == {"Polygon"} and blocks.is_valid.all()
    assert blocks.is_valid_coverage()
    assert projected.area.min() > 10_000 and (2 * projected.area / projected.length).min() > 25
    assert roads.to_crs(UTM).interpolate(0.5, normalized=True).intersects(projected.union_all().buffer(5)).mean() > 0.99
    touching = {
        (a, b)
        for a, geometry in zip(blocks["block_id"], blocks.geometry, strict=True)
        for b in blocks["block_id"][blocks.intersects(geometry)]
        if a < b
    }
    assert touching <= set(trajcal.table(tmp_path / "a", "adjacency").itertuples(index=False, name=None))

    trajcal.build_blocks(tmp_path / "b", roads=roads.sample(frac=1, random_state=0), count=60)
    assert trajcal.table(tmp_path / "b", "blocks").equals(blocks)
    trajcal.build_blocks(tmp_path / "a", count=59)
    assert set(trajcal.table(tmp_path / "a", "blocks")["block_id"]) < set(blocks["block_id"])


@pytest.mark.parametrize("suffix", ["gpkg", "shp", "geojson"])
def test_roads_are_read_from_each_file_format(tmp_path, suffix):
    make_roads((500, "primary", "no")).to_file(tmp_path / f"roads.{suffix}")
    trajcal.build_blocks(tmp_path / "study", roads=tmp_path / f"roads.{suffix}")
    assert get_block_widths(tmp_path / "study") == [500, 1_500]


def test_custom_zones_and_voronoi_polygons_become_blocks(tmp_path):
    add_towers(tmp_path, (300, 500), (1_800, 500))
    trajcal.build_blocks(
        tmp_path,
        zones=make_geodataframe(
            [shapely.box(0, 0, 500, 1_000), shapely.box(500, 0, 2_000, 1_000)], name=["007", "east"]
        ),
    )
    assert trajcal.table(tmp_path, "towers")["block_id"].tolist() == ["007", "east"]
    trajcal.build_blocks(tmp_path, voronoi=True, boundary=make_geodataframe([shapely.box(0, 0, 2_000, 1_000)]))
    assert get_block_widths(tmp_path) == [1_050, 950]


@pytest.mark.parametrize(("lon", "lat", "message"), [(45.46, 9.19, "swapped"), (12.5, 41.9, "km away")])
def test_towers_outside_the_roads_are_rejected(tmp_path, lon, lat, message):
    trajcal.import_records(
        tmp_path, pd.DataFrame({"user": ["u"], "time": 1_547_425_800, "lon": lon, "lat": lat}), timezone=TIMEZONE
    )
    before = hash_directory(tmp_path)
    with pytest.raises(InputError, match=message):
        trajcal.build_blocks(
            tmp_path, roads=gpd.GeoDataFrame(geometry=[shapely.box(9.1, 45.4, 9.3, 45.5).boundary], crs=4326)
        )
    assert hash_directory(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.geojson", "nonsense", "cannot be read as a map"),
        ("a.geojson", '{"type": "Point", "coordinates": [1, 2]}', "no road lines"),
        ("a.geojson", '{"type": "LineString", "coordinates": [[30, 120], [31, 121]]}', "swapped"),
        ("a.geojson", "<OGRVRTDataSource></OGRVRTDataSource>", "not a map file of a supported type"),
    ],
)
def test_invalid_road_files_are_rejected(write, tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        trajcal.build_blocks(tmp_path / "study", roads=write(name, text))


def test_too_many_roads_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("trajcal.ingest.maps.MAX_FEATURES", 1)
    with pytest.raises(InputError, match="more than 1 features"):
        trajcal.build_blocks(tmp_path, roads=make_roads((500, "primary", "no")))


def test_layer_is_detected_from_content_or_must_be_specified(tmp_path):
    path = tmp_path / "city.gpkg"
    make_roads((1_500, "rail", "no")).rename(columns={"highway": "fclass"})[1:].to_file(path, layer="a")
    make_roads((500, "primary", "no")).to_file(path, layer="b")
    trajcal.build_blocks(tmp_path / "study", roads=path)
    assert get_block_widths(tmp_path / "study") == [500, 1_500]
    make_roads((700, "primary", "no")).to_file(path, layer="c")
    with pytest.raises(InputError, match=r"b, c\. Name one with `layer`"):
        trajcal.build_blocks(tmp_path / "study", roads=path)
    trajcal.build_blocks(tmp_path / "study", roads=path, layer="c")
    assert get_block_widths(tmp_path / "study") == [700, 1_300]


def test_zones_keep_their_attributes_and_must_not_overlap(tmp_path):
    add_towers(tmp_path, (300, 500), (9_000, 500))
    west = shapely.box(0, 0, 501, 1_000)
    zones = make_geodataframe(
        [west, shapely.box(500, 0, 2_000, 1_000)], code=["w", "e"], residents=[7, 8], towers=["x", "y"]
    )
    trajcal.build_blocks(tmp_path, zones=zones)
    blocks = gpd.read_parquet(trajcal.Study(tmp_path).get_selected("blocks").get_path("blocks.parquet"))
    assert blocks[["residents", "zone_towers", "towers"]].to_numpy()[:2].tolist() == [[7, "x", 1], [8, "y", 0]]
    with pytest.raises(InputError, match="zones w and e overlap by 20%"):
        trajcal.build_blocks(
            tmp_path, zones=zones.set_geometry(make_geodataframe([west, shapely.box(400, 0, 2_000, 1_000)]).geometry)
        )


def test_zones_without_a_polygon_are_reported(tmp_path):
    zones = make_geodataframe([shapely.box(0, 0, 500, 1_000), None, shapely.Point(0, 0)])
    assert trajcal.build_blocks(tmp_path, zones=zones).summary["notes"][0].endswith("polygon: 2 features.")


def test_block_limit_applies_to_voronoi_polygons(tmp_path, monkeypatch):
    monkeypatch.setattr("trajcal.blocks.steps.building.MAX_BLOCKS", 1)
    add_towers(tmp_path, (300, 500), (1_800, 500))
    with pytest.raises(InputError, match="2 tower sites is more than the limit of 1"):
        trajcal.build_blocks(tmp_path, voronoi=True)


def test_blocks_from_frames_need_no_study():
    roads = make_roads((700, "primary", "no"), (1_300, "tertiary", "no"))
    towers = make_geodataframe(shapely.points([(300, 500), (1_800, 500)]))
    for tower_frame, expected_km2 in ((None, [0.6, 0.7, 0.7]), (towers, [0.7, 1.3])):
        assert sorted(trajcal.street_blocks(roads, count=3, towers=tower_frame)["area_km2"].round(2)) == expected_km2

"""Slots, the split of days, and the block lookup."""

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely

import trajcal
from tests.support import MONDAY_US, format_sites, make_tracks
from trajcal import InputError
from trajcal.base.days import split_days
from trajcal.mobility.block_lookup import BlockLookup
from trajcal.mobility.slots import fill_slots, to_slots


def compute_slots(tracks, timezone="UTC"):
    visits = to_slots(tracks, tracks["site"], tracks["site"], timezone)
    return format_sites(visits["place"]), visits["slot"].tolist()


def test_slots_keep_the_first_and_last_of_each_stay():
    assert compute_slots(make_tracks("AAAABCCAA")) == ("AABCCAA", [0, 3, 4, 5, 6, 7, 8])


def test_slot_gets_its_modal_block_and_the_later_on_a_tie():
    assert compute_slots(make_tracks("BBACDE", minutes=10)) == ("BE", [0, 1])


def test_stays_are_split_per_day_and_user():
    assert compute_slots(make_tracks("A" * 50, "AAA")) == ("AAAAAA", [0, 47, 0, 1, 0, 2])


def test_filling_restores_slots_within_stays_only():
    tracks = make_tracks("AAAAB", "BB", minutes=90)
    slots = fill_slots(to_slots(tracks, tracks["site"], tracks["site"], "UTC"))
    assert format_sites(slots["place"]) == "A" * 10 + "B" + "B" * 4
    assert ((slots["time"] - MONDAY_US) // 1_800_000_000).tolist() == [*range(10), 12, *range(4)]
    assert np.flatnonzero(slots["visit"]).tolist() == [0, 9, 10, 11, 14]


def test_a_25_hour_day_has_50_slots():
    tracks = make_tracks("AB" * 25)
    tracks = tracks.assign(
        time=tracks["time"] - MONDAY_US + pd.Timestamp("2013-10-27", tz="Europe/Rome").value // 1_000
    )
    assert compute_slots(tracks, "Europe/Rome")[1] == [*range(6), *range(4, 48)]


@pytest.mark.parametrize(("day_count", "expected"), [(2, "02"), (3, "012"), (7, "0000012"), (10, "0000000122")])
def test_default_split_proportions(day_count, expected):
    assert "".join(map(str, split_days(np.arange(day_count) * 3))) == expected


def test_paper_split_explicit_split_and_invalid_splits():
    week = 4 + np.arange(7)  # 1970-01-05 was a Monday
    assert split_days(week, paper=True).tolist() == [0, 0, 0, 0, 2, 0, 2]
    assert split_days(week, test_from=8).tolist() == [0, 0, 0, 1, 2, 2, 2]
    for days, options, message in (
        (week[:1], {}, "single day"),
        (week, {"test_from": 4}, "1970-01-05"),
        (week[:3], {"paper": True}, "Friday"),
    ):
        with pytest.raises(InputError, match=message):
            split_days(days, **options)


@pytest.mark.parametrize("seed", range(3))
def test_the_lookup_agrees_with_the_nearest_polygon(seed):
    rng = np.random.default_rng(seed)
    voronoi_polygons = shapely.get_parts(shapely.voronoi_polygons(shapely.multipoints(rng.uniform(0, 3_000, (40, 2)))))
    lake = shapely.Point(1_500, 1_500).buffer(60)
    polygons = shapely.difference(shapely.clip_by_rect(voronoi_polygons, 0, 0, 3_000, 3_000), lake)
    x, y = rng.uniform(-300, 3_300, (2, 3_000))
    distances = shapely.distance(shapely.points(x, y)[:, None], polygons)
    blocks = BlockLookup.from_polygons(polygons, raster_polygons=polygons[:20])(x, y)
    assert distances[np.arange(len(x)), blocks] == pytest.approx(distances.min(axis=1), abs=1e-9)


def test_slot_is_in_the_block_of_the_phone_not_of_the_site(tmp_path):
    """Both sites are in the western zone, and their beams cross in the eastern one."""
    towers = pd.DataFrame({"tower_id": ["a", "b"], "lon": 9.9995, "lat": [50.0, 50.008], "azimuth": [50, 130]})
    times = pd.date_range("2024-03-04", periods=96, freq="30min")
    records = pd.DataFrame({"user_id": "u", "time": times, "tower_id": list("aaba" * 24)})
    halves = [shapely.box(9.9, 49.9, 10, 50.1), shapely.box(10, 49.9, 10.1, 50.1)]
    gpd.GeoDataFrame({"name": ["west", "east"]}, geometry=halves, crs=4326).to_file(tmp_path / "zones.geojson")
    trajcal.import_records(tmp_path / "study", records, towers=towers, timezone="Europe/Berlin")
    trajcal.build_blocks(tmp_path / "study", zones=tmp_path / "zones.geojson", zone_id="name")
    for method, block in (("none", "west"), ("hmm", "east")):
        trajcal.clean(tmp_path / "study", method=method)
        visits = trajcal.slots(tmp_path / "study").read_frame("visits")
        assert visits["seen"].equals(visits["place"])
        assert set(trajcal.table(tmp_path / "study", "slots", individual=True)["block_id"]) == {block}

"""A test town with analytically known counts: three zones in a row, each 7.5 km wide with a tower at its centre."""

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

import trajcal

TIMEZONE = "Europe/Berlin"
DAYS = ("2024-03-04", "2024-03-05", "2024-03-06")  # Monday to Wednesday
ZONE_NAMES = ("west", "centre", "east")
TOWERS = pd.DataFrame({"tower_id": ["W", "C", "E"], "lon": [11.05, 11.15, 11.25], "lat": 48.05})
ZONES = gpd.GeoDataFrame(
    {"name": ZONE_NAMES, "mayor": ["W. Mayor", "C. Mayor", "E. Mayor"]},
    geometry=[shapely.box(west, 48.0, west + 0.1, 48.1) for west in (11.0, 11.1, 11.2)],
    crs=4326,
)
# 30 commute from the west to the centre, 20 stay in the centre, and one commutes from the east.
USERS = (
    [(f"w{n:02d}", "W", "C") for n in range(30)] + [(f"c{n:02d}", "C", "C") for n in range(20)] + [("loner", "E", "C")]
)


def make_town_records(days=DAYS, users=USERS):
    """A record in most quarter hours. Commuters are at home until 08:15, and at work from 08:45 to 17:15."""
    rng = np.random.default_rng(len(users))
    frames = []
    for user, home, work in users:
        for day in days:
            quarter = np.arange(96)
            is_observed = (quarter >= 28) | (quarter % 4 == 0)
            at_work = (quarter >= 35) & (quarter <= 68)
            in_transit = np.isin(quarter, [33, 34, 69, 70])
            time = pd.Timestamp(day) + pd.to_timedelta(900 * quarter + rng.integers(1, 899, 96), "s")
            frame = pd.DataFrame({"user_id": user, "time": time, "tower_id": np.where(at_work, work, home)})
            frames.append(frame[is_observed & ~in_transit])
    return pd.concat(frames, ignore_index=True)


def build_town_study(path, records=None):
    """Build and count the town's study, with a fixed noise key."""
    offsets = [(east, north) for east in (-2, -1, 0, 1, 2) for north in (-2, -1, 0, 1, 2) if east or north]
    filler_towers = pd.concat(  # unused towers, which keep the Voronoi polygons small
        TOWERS.assign(
            tower_id=TOWERS["tower_id"] + f"{east}/{north}", lon=TOWERS["lon"] + east / 300, lat=48.05 + north / 500
        )
        for east, north in offsets
    )
    records = make_town_records() if records is None else records
    trajcal.import_records(path, records, towers=pd.concat([TOWERS, filler_towers]), timezone=TIMEZONE)
    trajcal.build_blocks(path, zones=ZONES, zone_id="name")
    trajcal.clean(path, method="none")
    trajcal.count_people(path, hidden_trips=False)
    (path / "noise.key").write_bytes(b"the town's key")
    return path

"""Timestamp parsing, time zone conversion and Chinese datums."""

import datetime as dt
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from trajcal import InputError
from trajcal.base.clock import get_day_start, to_day_number, to_utc, to_wall_time
from trajcal.ingest.datum import from_wgs84, to_wgs84
from trajcal.ingest.times import detect_time_format, parse_times, to_instants


def parse_to_utc(*values):
    text = pa.array(values)
    times = parse_times(text, detect_time_format(text[:1], lambda: [text], "file"))
    return [
        str(t) if is_valid else None
        for t, is_valid in zip(
            pd.to_datetime(to_instants(times, "Asia/Shanghai")[0], unit="us"), times.is_valid, strict=True
        )
    ]


@pytest.mark.parametrize(
    "text",
    [
        "1547469000",
        "1547469000.0",
        "1547469000000",
        "20190114203000",
        "2019-01-14 20:30",
        "2019-01-14T12:30:00Z",
        "2019-01-14T07:30:00.000-05:00",
        "2019-01-14 18:00:00+0530",
        "2019-01-14 00:00:00 20:30:00",
        "2019/1/14 20:30:00",
        "14.01.2019 20:30",
        "1/14/2019 8:30:00 PM",
        "14-Jan-2019 20:30",
        "Mon, January 14, 2019 8:30 pm",
        "2019年1月14日 20:30",
        "43479.854166667",
    ],
)
def test_time_formats_parse_to_same_instant(text):
    assert parse_to_utc(text) == ["2019-01-14 12:30:00"]


def test_date_order_is_detected_from_all_rows():
    assert parse_to_utc("1/3/2015 08:00", "13/3/2015 08:00")[0] == "2015-03-01 00:00:00"
    assert parse_to_utc("1/3/2015 08:00", "1/13/2015 08:00")[0] == "2015-01-03 00:00:00"


@pytest.mark.parametrize("values", [["1/3/2015", "2/3/2015"], ["1/3/2015", "13/3/2015", "3/14/2015"], ["14/01/19"]])
def test_ambiguous_dates_raise(values):
    with pytest.raises(InputError, match="--time-format"):
        parse_to_utc(*values)


def test_impossible_dates_are_not_rolled_over():
    assert parse_to_utc("2019-01-14 12:00 am", "2019-02-30 08:00", "2019-01-14 25:00") == [
        "2019-01-13 16:00:00",
        None,
        None,
    ]


@pytest.mark.parametrize("zone", ["Europe/Rome", "America/St_Johns", "Australia/Lord_Howe", "Asia/Kathmandu"])
def test_wall_clock_conversion_matches_zoneinfo(zone):
    utc = np.sort(np.random.default_rng(0).integers(1_672_531_200, 1_704_067_200, 20_000)) * 10**6
    local = [dt.datetime.fromtimestamp(t // 10**6, ZoneInfo(zone)) for t in utc]
    wall = to_wall_time(utc, zone)
    assert wall.tolist() == [
        t + int(moment.utcoffset().total_seconds()) * 10**6 for t, moment in zip(utc, local, strict=True)
    ]
    earliest, delay = to_utc(wall, zone)
    assert (earliest + delay * np.array([moment.fold for moment in local]) == utc).all()


def test_skipped_times_keep_their_order():
    wall = (
        pd.to_datetime([f"2015-03-29 {t}" for t in ("01:59:59", "02:00:00", "02:30:00", "02:59:59", "03:00:00")])
        .as_unit("us")
        .asi8
    )
    utc, delay = to_utc(wall, "Europe/Rome")
    assert (np.diff(utc) > 0).all()
    assert delay.tolist() == [0, -1, -1, -1, 0]


@pytest.mark.parametrize(
    ("zone", "date", "utc"),
    [
        ("Asia/Shanghai", "2024-03-04", "2024-03-03 16:00"),
        ("America/Santiago", "2024-09-08", "2024-09-08 04:00"),  # the clocks go from 00:00 to 01:00
        ("America/Santiago", "2024-04-07", "2024-04-07 04:00"),  # from 00:00 back to 23:00 of the day before
        ("America/Havana", "2024-11-03", "2024-11-03 04:00"),  # from 01:00 back to 00:00
    ],
)
def test_a_day_starts_at_its_first_instant(zone, date, utc):
    assert get_day_start(to_day_number(dt.date.fromisoformat(date)), zone) == pd.Timestamp(utc).timestamp() * 10**6


def test_chinese_datums_match_the_coordtransform_example_and_invert():
    lon, lat = np.array([116.404]), np.array([39.915])
    gcj = from_wgs84(lon, lat, "gcj02")
    assert np.ravel(gcj) == pytest.approx([116.41024449916938, 39.91640428150164], abs=1e-8)
    assert np.ravel(from_wgs84(*to_wgs84(lon, lat, "gcj02"), "bd09")) == pytest.approx(
        [116.41036949371029, 39.92133699351021], abs=1e-7
    )
    assert np.ravel(to_wgs84(*from_wgs84(lon, lat, "bd09"), "bd09")) == pytest.approx([116.404, 39.915], abs=1e-7)
    assert np.ravel(to_wgs84(np.array([9.19]), np.array([45.46]), "gcj02")).tolist() == [9.19, 45.46]

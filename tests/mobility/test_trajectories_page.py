"""The Trajectories page, without a browser."""

import json

import numpy as np
import pandas as pd
import pyproj
import pytest
import shapely

import trajcal
from tests.mobility.letter_diaries import WORKDAY
from tests.support import TIMEZONE
from trajcal.base.clock import to_day_number
from trajcal.charts.map_shapes import make_discs, make_sectors
from trajcal.mobility.steps import DIARIES


def get_markdown(app):
    return "\n".join(element.value for element in app.markdown)


@pytest.mark.parametrize("layout", ["Overlaid", "Side by side", "Play the day"])
def test_page_shows_the_diary_and_an_explanation_per_record(open_page, prepared, layout):
    app = open_page("Trajectories", prepared.path, layout=layout)
    user = int(np.ravel(app.query_params["user"])[0])
    assert f"**{len(DIARIES.get_or_build(prepared).read_user_tracks('trips', user))} trips**" in get_markdown(app)
    assert "**Home**" in get_markdown(app) and "**Work**" in get_markdown(app) and "left at about" in get_markdown(app)
    assert app.dataframe[0].value["Reason for the position"].str.startswith("At home, served by").any()
    assert "sim0" not in get_markdown(app)


def test_timeline_hatches_unknown_time_and_the_diary_marks_an_inferred_return(open_page, tmp_path):
    letters = WORKDAY * 3 + WORKDAY[:17] + "." * 15 + WORKDAY[8:] + "C" + "." * 70 + "C" + WORKDAY * 4
    times = pd.date_range("2024-03-04", periods=len(letters), freq="h")
    records = pd.DataFrame({"user": "u", "time": times, "tower": list(letters), "lat": 50.0}).query("tower != '.'")
    records["lon"] = records["tower"].map({"C": 10.0, "W": 10.1})
    other_user = pd.DataFrame({"user": "v", "time": times[::5], "tower": "D", "lon": 10.01, "lat": 50.0})
    trajcal.import_records(tmp_path, pd.concat([records, other_user]), timezone=TIMEZONE)
    trajcal.clean(tmp_path, method="none")
    app = open_page("Trajectories", tmp_path, order="Most trips first", day=str(to_day_number(times[96].date())))
    assert "2 of them inferred" in get_markdown(app) and "inferred, no record" in get_markdown(app)
    traces = {trace.get("name"): trace for trace in json.loads(app.get("plotly_chart")[-1].proto.spec)["data"]}
    assert traces["Unknown"]["marker"]["pattern"]["shape"] == "/"
    assert (
        traces["Unknown"]["hovertext"][1] == "Unknown, 00:00–24:00" and len(traces["Home (inferred)"]["hovertext"]) == 2
    )


def test_machine_is_labelled(open_page, prepared):
    assert "is a **machine**" in get_markdown(open_page("Trajectories", prepared.path, order="Machines"))


def test_single_record_with_markdown_in_its_tower_id(open_page, tmp_path):
    record = pd.DataFrame({"user": ["u"], "time": "2024-03-04 08:00", "tower": "**[x](y)", "lon": 179.999, "lat": 2.0})
    trajcal.import_records(tmp_path / "one", record, timezone=TIMEZONE)
    trajcal.clean(tmp_path / "one")
    app = open_page("Trajectories", tmp_path / "one")
    assert "**0 trips** in 1 day. Too few nights" in get_markdown(app) and "**[x](y)" not in get_markdown(app)
    app.slider[0].set_value((pd.Timestamp("12:00").time(), pd.Timestamp("13:00").time())).run()
    assert not app.exception and "no stays or trips in this time range" in app.info[0].value


def test_wedges_and_discs_have_their_size_and_direction():
    lon, lat, radius_m = np.array([10.0, 10.0]), np.array([60.0, 60.0]), np.array([1_000.0, 1_000.0])
    east, omni = make_sectors(lon, lat, np.array([90, np.nan]), np.array([60.0, 60.0]), radius_m)
    areas = [
        abs(pyproj.Geod(ellps="WGS84").geometry_area_perimeter(shape)[0])
        for shape in (east, omni, *make_discs(lon, lat, radius_m)[:1])
    ]
    assert areas == pytest.approx(np.pi * 1e6 * np.array([1 / 6, 1 / 4, 1]), rel=0.01)
    assert shapely.contains_xy(east, [10.01, 9.99], 60).tolist() == [True, False]

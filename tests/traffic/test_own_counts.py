"""Counts from the study's own records: incidents, and disclosure control of their forecasts."""

import numpy as np
import pandas as pd
import pytest

import trajcal
from trajcal import InputError
from trajcal.incidents.schedule import NO_DELIVERY, OUTAGE, IncidentSchedule

SITES = {"large": (11.0, 40), "small": (11.1, 4)}  # longitude and users


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    times = pd.date_range("2024-03-04 00:10", periods=5 * 24, freq="h")
    rng, minute = np.random.default_rng(0), np.timedelta64(1, "m")
    records = pd.concat(
        pd.DataFrame(
            {
                "user": f"{site}{user}",
                "time": times + minute * rng.integers(45, size=len(times)),
                "tower": site,
                "lon": lon,
            }
        )
        for site, (lon, user_count) in SITES.items()
        for user in range(user_count)
    )
    records.loc[records["time"].between("2024-03-04 10:00", "2024-03-04 15:00"), ["tower", "lon"]] = ("zoo", 10.95)
    study = tmp_path_factory.mktemp("own") / "study"
    trajcal.import_records(study, records.assign(lat=48.0), timezone="UTC")
    trajcal.build_blocks(study, voronoi=True)
    hours = pd.Timestamp("2024-03-05", tz="UTC").value // 1_000 + np.arange(24) * 3_600_000_000
    one = np.ones(1, np.int32)
    schedule = IncidentSchedule(
        hours[[2, 10]], hours[[4, 13]], np.array([NO_DELIVERY, OUTAGE]), np.ones(2), one, one, one
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trajcal.traffic.steps.population_counts.load_incident_schedule", lambda artifact: schedule)
        trajcal.count_records(study)
    return study


def test_counts_in_incidents_are_missing(study):
    counts = trajcal.table(study, "counts", individual=True).query("time.dt.day == 5")
    by_cell = counts.groupby("cell_id").agg(size=("count", "max"), hours=("time", lambda time: set(time.dt.hour)))
    missing_hours = [set(range(24)) - hours for hours in by_cell.query("size > 0").sort_values("size")["hours"]]
    assert missing_hours == [{2, 3}, {2, 3}, {2, 3, 10, 11, 12}]  # the outage is at the large site


def test_forecasts_use_exact_counts_and_leave_without_small_blocks(study, tmp_path):
    trajcal.forecast_volumes(study, model="profile")
    trajcal.capacity_alerts(study, capacity=30)
    trajcal.forecast(study, model="walk")
    exact, released = (trajcal.table(study, "volumes", individual=flag) for flag in (True, False))
    sizes = exact.groupby("cell_id")["actual"].median().sort_values()
    assert 0 < sizes.iloc[0] < 7 and sizes.sum() == pytest.approx(44, abs=2)
    for name in ("counts", "volumes", "alerts", "tested-alerts", "forecasts", "future"):
        cell_ids = set(trajcal.table(study, name)["cell_id"])
        assert sizes.index[-1] in cell_ids and sizes.index[0] not in cell_ids
    noise = released.merge(exact, on=["cell_id", "time"]).eval("predicted_x - predicted_y")
    assert 4 < noise.std() < 6
    pd.testing.assert_frame_equal(trajcal.table(study, "volumes"), released)
    observed = released.merge(trajcal.table(study, "counts"))
    assert len(observed) and observed["actual"].equals(observed["count"])
    population = trajcal.table(study, "population").rename(columns={"block_id": "cell_id"})
    assert population.merge(trajcal.table(study, "counts"), on=["cell_id", "time"]).eval("people == count").mean() == 1
    with pytest.raises(InputError, match=r"min.users"):
        trajcal.table(study, "volumes", min_users=50)
    trajcal.report(study, tmp_path / "report.html")
    assert "The busiest block" in (tmp_path / "report.html").read_text(encoding="utf-8")

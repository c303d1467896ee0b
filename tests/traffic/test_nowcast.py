"""Forecasts from the latest count."""

import numpy as np
import pandas as pd
import pytest

import trajcal
from trajcal.traffic.steps.nowcast import format_nowcast_result


def test_an_ongoing_burst_raises_an_alert_and_baselines_match_their_definition(
    make_count_study, make_office_counts, tmp_path, open_page
):
    values = make_office_counts(16, cells=6)[:-11]  # the last count is that of 12:00
    rng = np.random.default_rng(1)
    for start, cell in zip(rng.integers(len(values) - 20, size=30), rng.integers(6, size=30), strict=True):
        values[start : start + 6, cell] *= 2
    values[-2:, 1] *= 2
    study = make_count_study(tmp_path, values)
    assert not open_page("Traffic", study, view="Next hours").error
    trajcal.forecast_volumes(study, test_from="2024-03-16")
    trajcal.capacity_alerts(study, capacity=1_500)
    artifact = trajcal.forecast_next_hours(study, hours=2)
    table = trajcal.table(study, "nowcast")
    assert table["time"].unique().tolist() == list(pd.date_range("2024-03-19 13:00Z", periods=2, freq="h"))
    assert set(table.query("alert")["cell_id"]) == {"B"}

    actual, now, last_week = (values[12 * 24 - lag : len(values) - lag] for lag in (0, 2, 168))
    errors = artifact.read_frame("errors").set_index("lead")
    assert errors.loc[2, "now_error_pct"] == pytest.approx(100 * np.abs(now - actual).sum() / actual.sum())
    assert errors.loc[1, "error_pct"] < min(errors.loc[1, ["now_error_pct", "day_ahead_error_pct"]])
    outcomes = artifact.read_frame("outcomes").query("lead == 2").set_index("method")
    for method, reference in (("full now", now), ("full last week", last_week)):
        is_full, is_alert = actual > 1_500, reference > 1_500
        expected = [(is_full & is_alert).sum(), (is_full & ~is_alert).sum(), (~is_full & is_alert).sum()]
        assert outcomes.loc[method, ["hits", "misses", "false_alarms"]].tolist() == expected
    assert list(format_nowcast_result(artifact))[1][0] == "B"
    assert "**1 alert**" in str([text.value for text in open_page("Traffic", study, view="Next hours").markdown])


def test_a_short_study_with_gaps_and_daily_steps_is_forecast(make_count_study, make_office_counts, tmp_path):
    values = make_office_counts(3)
    values[30:40], values[:, 0] = np.nan, 0
    values[:60, 1] = np.nan
    study = make_count_study(tmp_path, values)
    for step_minutes in (60, 1_440):
        trajcal.forecast_volumes(study, step_minutes=step_minutes)
        assert "full last week" not in set(trajcal.forecast_next_hours(study).read_frame("outcomes")["method"])
        assert trajcal.table(study, "nowcast").query("cell_id == 'C'")["predicted"].gt(0).all()

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal, norm

import trajcal
from trajcal import InputError
from trajcal.charts.traffic import describe_forecast_errors
from trajcal.traffic.capacities import read_capacities
from trajcal.traffic.steps.alerts import format_alerts_result, format_anomalies_result
from trajcal.traffic.steps.volumes import format_volumes_result
from trajcal.traffic.volumes.alerts import estimate_any_exceedance, recalibrate_probabilities


@pytest.fixture(scope="module")
def forecast_study(make_count_study, make_office_counts, tmp_path_factory):
    """Tested from Monday 18 to Wednesday 20 March. On the last day, B has a spike and C an outage."""
    values = make_office_counts(17)
    values[16 * 24 + 18 : 16 * 24 + 21, 1] *= 8
    values[16 * 24 + 9 : 16 * 24 + 11, 2] = 0
    study = make_count_study(tmp_path_factory.mktemp("alerts") / "study", values)
    trajcal.forecast_volumes(study, test_from="2024-03-18")
    return study, values


@pytest.fixture
def study(forecast_study, tmp_path):
    return shutil.copytree(forecast_study[0], tmp_path / "study")


@pytest.mark.parametrize("correlation", [0, 0.6, 1])
def test_any_exceedance_probability_matches_scipy(correlation):
    step_probabilities = np.array([0.1, 0.3, 0.2])
    matrix = np.where(np.eye(3), 1, correlation)
    exact = 1 - multivariate_normal(cov=matrix, allow_singular=True, seed=0).cdf(norm.isf(step_probabilities))
    assert estimate_any_exceedance(step_probabilities[:, None], matrix)[0] == pytest.approx(exact, abs=0.04)


def test_recalibration_lowers_overestimated_probabilities():
    probabilities = np.array([0, 0.5, 1])
    assert recalibrate_probabilities(probabilities, np.empty(0), np.empty(0, bool)) == pytest.approx(probabilities)
    lowered = recalibrate_probabilities(probabilities, np.full(1_000, 0.5), np.arange(1_000) < 200)
    assert lowered == pytest.approx([0, 0.2, 1], abs=0.01)


def test_alerts_are_ranked_timed_and_scored(study, write):
    file = write("capacities.csv", "cell_id,capacity\nA,960\nB,1500\nZ,1\n")
    summary = trajcal.capacity_alerts(study, capacities=file, capacity=5_000).summary
    assert (summary["alerts"], summary["cells_with_given_capacity"], summary["unknown_cells"]) == (1, 4, 1)
    assert summary["test_days"] == summary["last_week"] == {"hits": 3, "misses": 1, "false_alarms": 0}
    first = trajcal.table(study, "alerts").iloc[0]
    assert (first["cell_id"], first["day"], first["alert"]) == ("A", "2024-03-21", True)
    assert first["chance"] > 0.95 and (first["start"].hour, first["end"].hour) == (12, 15)
    missed = trajcal.table(study, "tested-alerts").query("outcome == 'miss'")
    assert missed[["cell_id", "day"]].to_numpy().tolist() == [["B", "2024-03-20"]]


def test_a_capacity_from_a_quantile_uses_only_the_days_before_the_test(study, forecast_study):
    trajcal.capacity_alerts(study, quantile=0.9, by_cell={"D": 7})
    capacity = trajcal.table(study, "alerts").set_index("cell_id")["capacity"].sort_index()
    assert capacity.tolist() == pytest.approx([*np.quantile(forecast_study[1][: 14 * 24, :3], 0.9, axis=0), 7])


def test_mean_probability_matches_exceedance_rate(make_count_study, make_office_counts, tmp_path):
    study = make_count_study(tmp_path, make_office_counts(26, cells=20, noise=0.15))
    trajcal.forecast_volumes(study, test_from="2024-03-18")
    days = trajcal.capacity_alerts(study, capacity=1_300).read_frame("days").query("outcome != 'untested'")
    exceeded = days["actual_peak"] > days["capacity"]
    assert 0.1 < exceeded.mean() == pytest.approx(days["chance"].mean(), abs=0.07)


def test_alerts_are_rebuilt_after_the_capacity_file_is_deleted(study, write):
    file = write("capacities.csv", "cell_id,capacity\nA,900\n")
    trajcal.capacity_alerts(study, capacities=file)
    file.unlink()
    trajcal.forecast_volumes(study, model="profile")
    assert "alerts" in trajcal.update(study)["updated"]
    assert trajcal.table(study, "alerts").set_index("cell_id").loc["A", "capacity"] == 900


def test_spike_and_outage_are_detected_as_anomalies(study):
    result = trajcal.unusual_traffic(study)
    anomalies = [(row["cell_id"], row["direction"], row["start"], row["end"]) for row in result["largest"]]
    assert (result["day"], anomalies) == (
        "2024-03-20",
        [("B", "above", "18:00", "21:00"), ("C", "below", "09:00", "11:00")],
    )
    assert trajcal.unusual_traffic(study, day="2024-03-19")["largest"] == []
    assert trajcal.table(study, "unusual")["cell_id"].tolist() == ["B", "C"]
    with pytest.raises(InputError, match="from 2024-03-18 to 2024-03-20"):
        trajcal.unusual_traffic(study, day="2024-03-21")


@pytest.mark.parametrize(
    "text",
    [
        "cell_id,capacity\n007,1200.5\nB,30\nC,\n",
        "\ufeffSite;Cell ID;Capacity\r\nx;007;1.200,5\r\ny;B;30\r\ny;B;30\r\n",
        "limit\tname\n1200.5\t007\n30\tB\n",
    ],
)
def test_capacities_are_read_from_csv_dialects(write, text):
    assert read_capacities(write("capacities.csv", text)) == {"007": 1200.5, "B": 30}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cell_id,capacity\nA,5\nB,lots\n", "Line 3 .* 'lots'"),
        ("cell_id,capacity\nA,-5\n", "Line 2"),
        ("cell_id,capacity\nA,5\nA,6\n", "second, different"),
        ('cell_id,capacity\nA,"1,200"\n', "is ambiguous"),
        ("a,b,c\nA,1,2\n", "needs the columns"),
        ("cell_id,capacity\nZ,5\n", "none of the forecast's cells"),
    ],
)
def test_invalid_capacities_are_rejected(study, write, text, message):
    with pytest.raises(InputError, match=message):
        trajcal.capacity_alerts(study, capacities=write("capacities.csv", text))


def test_constant_cell_has_no_quantile_capacity(make_count_study, make_office_counts, tmp_path):
    counts = make_office_counts(17, cells=2)
    counts[:, 1] = 7.5  # constant, except for one spike
    counts[40, 1] = 20
    study = make_count_study(tmp_path / "flat", counts)
    trajcal.capacity_alerts(study)
    capacity = trajcal.table(study, "alerts").set_index("cell_id")["capacity"].dropna()
    assert capacity.index.tolist() == ["A"]


def test_capacities_accept_a_data_frame(study):
    trajcal.capacity_alerts(study, capacities=pd.DataFrame({"cell_id": ["C"], "capacity": [10.0]}))
    assert trajcal.table(study, "alerts")["cell_id"].iloc[0] == "C"


def test_command_output_has_a_row_per_alert_and_anomaly(study):
    lines = list(format_alerts_result(trajcal.capacity_alerts(study, capacity=5_000, by_cell={"A": 960})))
    assert lines[0] == "Alerts for 2024-03-21: 1"
    assert (lines[2][0], *lines[2][2:4]) == ("A", "12:00 to 15:00", "960")
    _, _, *rows = format_anomalies_result(trajcal.unusual_traffic(study))
    assert [row[:3] for row in rows] == [("B", "18:00 to 21:00", "above"), ("C", "09:00 to 11:00", "below")]


def test_capacities_keep_their_unit_when_the_step_changes(study):
    trajcal.capacity_alerts(study, capacity=900)
    trajcal.forecast_volumes(study, step_minutes=120)
    trajcal.update(study)
    alerts = trajcal.table(study, "alerts")
    assert (alerts["capacity"] == 1_800).all() and alerts["alert"].all()


def test_predicted_peak_is_the_maximum_of_the_forecast(study):
    maximum = trajcal.table(study, "volumes").query("time >= '2024-03-21 00:00Z'").groupby("cell_id")["predicted"].max()
    for capacity in (1, 1e6):
        trajcal.capacity_alerts(study, capacity=capacity)
        assert trajcal.table(study, "alerts").sort_values("cell_id")["predicted_peak"].tolist() == maximum.tolist()


def test_miss_cost_sets_the_threshold(study):
    for miss_cost, threshold in ((0.25, 0.8), (19, 0.05)):
        trajcal.capacity_alerts(study, capacity=1_190, miss_cost=miss_cost)
        alerts = trajcal.table(study, "alerts")
        assert alerts["alert"].tolist() == (alerts["chance"] >= threshold).tolist()
        assert alerts["alert"].any() == (miss_cost == 19)


def test_failed_alerts_are_not_blamed_on_the_volumes(study):
    trajcal.capacity_alerts(study, by_cell={"A": 900})
    trajcal.forecast_volumes(study, prefix="B")
    with pytest.raises(InputError, match="the capacity alerts failed"):
        trajcal.update(study)


def test_short_study_names_the_baseline_that_was_used(make_count_study, make_office_counts, tmp_path):
    study = make_count_study(tmp_path, make_office_counts(7))
    volumes = trajcal.forecast_volumes(study)
    lines = [*format_volumes_result(volumes), *format_alerts_result(trajcal.capacity_alerts(study))]
    text = str([lines, trajcal.status(study), describe_forecast_errors(volumes.summary)])
    assert "seasonal baseline" in text and "last week" not in text and "week earlier" not in text
    assert trajcal.table(study, "volumes").dropna(subset="actual")["last_week"].isna().all()

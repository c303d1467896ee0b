import importlib
import os
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

import trajcal
from trajcal import InputError
from trajcal.simulate.counts import simulate_counts
from trajcal.traffic.volumes.decomposition import compute_nanmedian
from trajcal.traffic.volumes.stats import QUANTILE_LEVELS, compute_exceedance_probability, fit_robust_regression


def run_forecast(study, **options):
    summary = trajcal.forecast_volumes(study, **options).summary
    return summary, trajcal.table(study, "volumes")


def compute_error(table):
    return (table["predicted"] - table["actual"]).abs().sum() / table["actual"].sum()


def test_nanmedian_matches_numpy():
    rng = np.random.default_rng(0)
    values = np.where(rng.random((30, 9)) < 0.4, np.nan, rng.normal(size=(30, 9)))
    values[:, 0] = 1
    np.testing.assert_allclose(compute_nanmedian(values, axis=1), np.nanmedian(values, axis=1))
    assert np.isnan(compute_nanmedian(np.full((2, 1), np.nan), axis=0))


def test_the_regression_ignores_outliers():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(2_000, 2))
    targets = features @ [2, -1] + np.where(rng.random(2_000) < 0.1, 30 * features[:, 0], 0)
    assert fit_robust_regression(features, targets, 0.05, ridge=0.01, iterations=10) == pytest.approx([2, -1], abs=0.02)


def test_exceedance_probability_is_exact_for_logistic_and_constant_distributions():
    thresholds = np.array([20.0, 95, 100, 117, 170])
    quantiles = np.tile(100 + 10 * logit(QUANTILE_LEVELS)[:, None], 5)
    np.testing.assert_allclose(
        compute_exceedance_probability(quantiles, thresholds), expit((100 - thresholds) / 10), rtol=1e-5
    )
    assert compute_exceedance_probability(np.full((len(QUANTILE_LEVELS), 3), 5.0), np.array([4.0, 5, 6])).tolist() == [
        1,
        0,
        0,
    ]


def test_table_and_baselines_match_pandas_reference(make_count_study, make_office_counts, tmp_path):
    values = make_office_counts(17)
    summary, table = run_forecast(make_count_study(tmp_path, values, zone="Asia/Kolkata"), test_from="2024-03-18")
    assert list(table)[:6] == ["cell_id", "issued", "time", "predicted", "low", "high"]
    assert (table["issued"] == table["time"].dt.normalize()).all()
    assert (summary["test_days"], summary["next_day"], len(table)) == (3, "2024-03-21", 4 * 24 * 4)
    assert ((table["low"] < table["predicted"]) & (table["predicted"] < table["high"])).all()

    tested = table.dropna(subset="actual")
    np.testing.assert_allclose(tested["actual"], values[14 * 24 :].ravel(), rtol=1e-6)
    np.testing.assert_allclose(tested["last_week"], values[7 * 24 : 10 * 24].ravel(), rtol=1e-6)
    working_days = values.reshape(17, -1)[[0, 1, 2, 3, 4, 7, 8, 9, 10, 11]]
    np.testing.assert_allclose(tested["profile"][:96], working_days.mean(axis=0), rtol=1e-5)
    assert summary["error_pct"] == pytest.approx(100 * compute_error(tested), abs=0.01)
    last_week_error = 100 * compute_error(tested.assign(predicted=tested["last_week"]))
    assert summary["last_week"]["lead"] == pytest.approx(last_week_error - summary["error_pct"], abs=0.02)


@pytest.mark.parametrize("peak_count", [400, 3])
def test_adaptive_model_beats_baselines_with_calibrated_intervals_out_of_distribution(
    make_count_study, tmp_path, peak_count
):
    rng = np.random.default_rng(1)
    counts = simulate_counts(rng.normal(0, 1_000, (20, 2)), 21, rng, peak_count)
    summary, _ = run_forecast(make_count_study(tmp_path, counts, step="15min"), step_minutes=60, test_from="2024-03-18")
    assert summary["last_week"]["lead_low"] > 0
    assert summary["profile"]["lead"] > 0
    assert 74 < summary["within_interval_pct"] < 86


@pytest.mark.parametrize("model", ["adaptive", "profile", "last-week"])
def test_volume_forecasts_do_not_use_data_after_their_issue_time(make_count_study, make_office_counts, tmp_path, model):
    values = make_office_counts(12)
    altered = np.where(np.arange(len(values))[:, None] >= 10 * 24, 3 * values, values)
    tables = [
        run_forecast(make_count_study(tmp_path / name, counts), model=model, test_from="2024-03-12")[1]
        for name, counts in (("a", values), ("b", altered))
    ]
    before, after = (table.set_index("time")[["predicted", "low", "high"]] for table in tables)
    pd.testing.assert_frame_equal(before[:"2024-03-14"], after[:"2024-03-14"])
    assert not before.loc["2024-03-15"].equals(after.loc["2024-03-15"])


def test_listed_holidays_and_other_weekends_are_days_off(make_count_study, make_office_counts, tmp_path):
    study = make_count_study(tmp_path, make_office_counts(17, days_off=[15], weekend=(4, 5)))
    _, table = run_forecast(study, holidays="2024-03-19, 2024-03-21", weekend="Friday,sat", test_from="2024-03-15")
    assert compute_error(table.dropna()) < 0.06
    assert table.loc[table["actual"].isna(), "predicted"].max() == pytest.approx(300, rel=0.15)
    assert compute_error(run_forecast(study, test_from="2024-03-15")[1].dropna()) > 0.2


def test_forecast_tracks_a_level_shift_and_ignores_a_spike(make_count_study, make_office_counts, tmp_path):
    values = make_office_counts(18)
    values[14 * 24 + 6 :, 0] *= 0.4
    values[15 * 24 + 12 : 15 * 24 + 14, 1] *= 6
    _, table = run_forecast(make_count_study(tmp_path, values), test_from="2024-03-20")
    assert all(compute_error(cell) < 0.1 for _, cell in table.dropna().groupby("cell_id"))


def test_gaps_zeros_and_new_cells_are_forecast(make_count_study, make_office_counts, tmp_path):
    values = make_office_counts(24, cells=6)
    values[5 * 24 : 9 * 24] = np.nan  # the whole region is missing
    values[np.random.default_rng(0).random(len(values)) < 0.3, 0] = np.nan
    values[~np.isnan(values[:, 1]), 1] = 0
    values[(np.arange(len(values)) % 24 < 6) & ~np.isnan(values[:, 2]), 2] = 0
    values[: 21 * 24, 4] = np.nan
    values[:, 4] *= 2
    _, table = run_forecast(make_count_study(tmp_path, values), test_from="2024-03-25")
    assert np.isfinite(table[["predicted", "low", "high"]]).all(axis=None) and (table["low"] >= 0).all()
    cells = dict(list(table.dropna(subset="actual").set_index("time").groupby("cell_id")))
    assert compute_error(cells["A"]) < 0.07 and compute_error(cells["C"]) < 0.07
    assert (cells["B"]["high"] == 0).all()

    first_day = cells["E"].loc["2024-03-25"]
    neighbor_mean = (cells["D"]["predicted"] + cells["F"]["predicted"]).loc["2024-03-25"] / 2
    np.testing.assert_allclose(first_day["predicted"], neighbor_mean, rtol=1e-5)
    assert first_day["new_cell"].all() and (first_day["high"] > first_day["actual"]).all()
    assert compute_error(cells["E"]["2024-03-26":]) < 0.15 and not cells["E"]["2024-03-26":]["new_cell"].any()


@pytest.mark.parametrize(
    ("start", "change", "hours"), [("2024-03-21", "2024-03-31", 23), ("2024-10-17", "2024-10-27", 25)]
)
def test_daylight_saving_days_have_23_or_25_hours(make_count_study, tmp_path, start, change, hours):
    local_hour = pd.date_range(start, periods=12 * 24, freq="1h", tz="Europe/Rome").hour.to_numpy()
    values = np.where(local_hour == 9, 500.0, 100)[:, None] * np.random.default_rng(0).lognormal(0, 0.02, (288, 2))
    _, table = run_forecast(make_count_study(tmp_path, values, start, zone="Europe/Rome"), test_from=change)
    assert len(table.set_index("time").loc[change]) == 2 * hours
    assert compute_error(table.dropna(subset="actual")) < 0.05


@pytest.mark.parametrize(("steps", "step", "rows"), [(2, "24h", 2), (48, "1h", 48), (24 * 3 + 1, "1h", 24)])
def test_the_shortest_series_have_a_next_day_and_intervals(make_count_study, tmp_path, steps, step, rows):
    values = np.random.default_rng(0).poisson(50, (steps, 1)).astype(float)
    _, table = run_forecast(make_count_study(tmp_path, values, step=step))
    assert len(table) == rows
    assert table["predicted"].between(30, 75).all() and (table["high"] > table["low"]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"holidays": "25/12/2024"}, "written like 2024-12-25"),
        ({"weekend": "caturday"}, "`weekend`"),
        ({"step_minutes": 90}, "multiple"),
        ({"test_from": "2024-03-04"}, "`test_from`"),
        ({"model_folder": "."}, "needs no"),
        ({"model": "chronos-2", "model_folder": "nowhere"}, "model.safetensors"),
        ({"model": "chronos-2"}, r"trajcal\[chronos\]"),
    ],
)
def test_invalid_volume_options_are_rejected(
    make_count_study, make_office_counts, tmp_path, monkeypatch, options, message
):
    monkeypatch.setitem(sys.modules, "chronos", None)
    with pytest.raises(InputError, match=message):
        trajcal.forecast_volumes(make_count_study(tmp_path, make_office_counts(3)), **options)


@pytest.fixture
def chronos2():
    """The Chronos-2 module. It is required in CI, and optional elsewhere."""
    return (importlib.import_module if os.environ.get("CI") else pytest.importorskip)("chronos.chronos2")


@pytest.mark.usefixtures("chronos2")
def test_pretrained_chronos_forecasts_the_daily_peak(make_count_study, make_office_counts, tmp_path):
    """Download `amazon/chronos-2` as a user would. With 5% noise, the best attainable error is about 4%."""
    study = make_count_study(tmp_path, make_office_counts(17, cells=2) * [1, 1_000])
    try:
        summary, table = run_forecast(study, model="chronos-2", test_from="2024-03-19")
    except InputError as error:
        if os.environ.get("CI") or "could not be downloaded" not in str(error):
            raise
        pytest.skip(str(error))
    assert all(compute_error(cell) < 0.08 for _, cell in table.dropna(subset="actual").groupby("cell_id"))
    assert 65 < summary["within_interval_pct"] < 97


@pytest.mark.usefixtures("chronos2")
@pytest.mark.parametrize("hangs", [False, True])
def test_failed_chronos_download_is_reported(make_count_study, make_office_counts, tmp_path, monkeypatch, hangs):
    requests, is_finished = [], threading.Event()

    class HubHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            is_finished.wait(30) if hangs else self.send_error(403)

        do_GET = do_HEAD

    def resolve_loopback(host, port, *args, **kwargs):
        assert host == "127.0.0.1", f"The download left the mock for {host}."
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (host, port))]

    study = make_count_study(tmp_path / "study", make_office_counts(3))
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        constants = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 0.05,
        }
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("huggingface_hub.file_download._ETAG_RETRY_TIMEOUT", 0.05, raising=False)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # the back-off between retries
        monkeypatch.setattr("socket.getaddrinfo", resolve_loopback)
        try:
            with pytest.raises(InputError, match=r"could not be downloaded.*model_folder"):
                trajcal.forecast_volumes(study, model="chronos-2")
        finally:
            is_finished.set()
            server.shutdown()
    assert requests and trajcal.forecast_volumes(study).summary["model"] == "adaptive"


def test_chronos_loads_from_a_directory(chronos2, make_count_study, make_office_counts, tmp_path):
    """With all weights at zero, Chronos-2 predicts the mean of its context: the cell's earlier counts."""
    shape = {"context_length": 512, "input_patch_size": 16, "input_patch_stride": 16, "output_patch_size": 16}
    config = chronos2.Chronos2CoreConfig(d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    config.chronos_config = shape | {
        "quantiles": [0.01, *(step / 20 for step in range(1, 20)), 0.99],
        "max_output_patches": 4,
        "use_reg_token": True,
    }
    model = chronos2.Chronos2Model(config)
    for weights in model.parameters():
        weights.data.zero_()
    model.save_pretrained(tmp_path / "model")
    values = make_office_counts(9, cells=2) * [1, 1_000]
    values[-24:] *= 1e6
    options = {"model": "chronos-2", "model_folder": tmp_path / "model", "holidays": "2024-03-06"}
    _, table = run_forecast(make_count_study(tmp_path / "study", values), test_from="2024-03-12", **options)
    means = table.dropna(subset="actual").groupby("cell_id")["predicted"].mean()
    assert means.tolist() == pytest.approx(values[:-24].mean(axis=0), rel=0.001)

import shutil

import numpy as np
import pandas as pd
import pytest

import trajcal
from tests.support import MONDAY_US, TIMEZONE
from trajcal import InputError
from trajcal.base.clock import DAY_US, HOUR_US
from trajcal.traffic.classes import TrafficDataset
from trajcal.traffic.entropy import compute_fano_bound, compute_predictability
from trajcal.traffic.evidence import PROBABILITY_EDGES_PCT, TrafficEvidence
from trajcal.traffic.metrics import ClassScorer, compute_accuracy_and_f1
from trajcal.traffic.rules import DEFAULT_RULES, TrafficRules
from trajcal.traffic.series import CountSeries
from trajcal.traffic.steps.class_forecasts import StoredForecast

EDGES, NO_PAIRS = (0.25, 0.5, 0.75, 1.0), np.empty((0, 2), int)


def import_city_counts(path, city, counts):
    trajcal.import_counts(path, counts, cells=city / "cells.geojson", timezone=TIMEZONE)
    return path


@pytest.fixture(scope="module")
def counts(city):
    return pd.read_csv(city / "counts.csv.gz").query("time < '2024-03-22' and cell_id < 'C16'")


@pytest.fixture(scope="module")
def study(city, counts, tmp_path_factory):
    return import_city_counts(tmp_path_factory.mktemp("traffic"), city, counts)


def test_metrics_reproduce_the_papers_confusion_matrix():
    matrix = [
        [48015, 3738, 931, 437, 976],
        [4257, 1894, 381, 110, 122],
        [951, 418, 568, 103, 145],
        [470, 134, 164, 111, 191],
        [1163, 163, 194, 208, 1546],
    ]
    assert np.round(compute_accuracy_and_f1(np.array(matrix)), 1).tolist() == [77.4, 40.6]


def test_classes_match_manual_calculation():
    """Daily values of three cells. The means, of the first two days alone, are 0.8, 0 and 4."""
    values = np.array([[0.6, 0, np.nan], [1.0, 0, 4], [1.0, 0, 8], [1.39, 3, np.nan]])
    traffic = TrafficDataset(CountSeries(MONDAY_US, DAY_US, values), "UTC", 2, EDGES, False, NO_PAIRS)
    assert traffic.classes[2:].tolist() == [[1, 0, 4], [2, 4, -1]]
    assert traffic.compute_baseline(leave_one_out=True)[:, 0].tolist() == pytest.approx([1.0, 0.6, 0.8, 0.8])


def test_baseline_is_computed_per_day_type():
    values = np.tile([10.0] * 5 + [2.0] * 2, 2)[:, None]
    assert (
        TrafficDataset(CountSeries(MONDAY_US, DAY_US, values), "UTC", 7, EDGES, True, NO_PAIRS)
        .compute_baseline()[:, 0]
        .tolist()
        == values[:, 0].tolist()
    )


def test_fano_bound_and_entropies_match_analytic_values():
    assert compute_fano_bound(np.array([0, 2.0, np.log2(5)]), 5) == pytest.approx([1, 0.5, 0.2], abs=1e-3)
    rng = np.random.default_rng(0)
    values = np.column_stack([np.arange(1_200) // 3 % 2, rng.integers(2, size=(1_200, 9))]) * 9.0 + 1
    values = np.vstack([np.ones((24, 10)), values])
    pairs = np.array([(1, neighbor) for neighbor in range(2, 10)])
    table = compute_predictability(
        TrafficDataset(CountSeries(MONDAY_US, HOUR_US, values), "UTC", 24, EDGES, False, pairs)
    ).set_index(["cell", "kind"])
    assert table.loc[(0, "uncorrelated"), "entropy"] == pytest.approx(1, abs=0.01)
    assert table.loc[(0, "time"), "entropy"] == pytest.approx(0.918, abs=0.02)  # the class changes at one step in three
    random_cell = table.loc[(1, "space and time")]
    assert random_cell["entropy"] < 0.75 and random_cell["held_out_entropy"] > 0.95  # the plug-in estimate overfits


def test_baselines_match_pandas_reference(study, counts):
    trajcal.forecast(study, model="walk", horizon=2, test_from="2024-03-18")
    table = trajcal.table(study, "forecasts")
    is_test, frame = counts["time"] >= "2024-03-18", counts.assign(clock=counts["time"].str[11:])
    mean = frame["calls"].mask(is_test).groupby([frame["cell_id"], frame["clock"]]).transform("mean")
    level = pd.Series(np.digitize(frame["calls"] / mean - 1 + 1e-9, EDGES), frame.index)
    assert table["actual"].tolist() == level[is_test].tolist()
    assert table["predicted"].tolist() == level.groupby(frame["cell_id"]).shift(2)[is_test].tolist()
    assert np.array(trajcal.forecast(study, model="majority").summary["confusion"])[:, 1:].sum() == 0


@pytest.mark.parametrize("sampling_rate", [1, 0.03])
def test_the_default_beats_the_random_walk_on_high_and_on_low_counts(city, counts, tmp_path, sampling_rate):
    thinned = counts.assign(calls=np.random.default_rng(0).binomial(counts["calls"], sampling_rate))
    difference = trajcal.forecast(import_city_counts(tmp_path, city, thinned)).summary["lead_over_walk"]
    assert difference["accuracy_low"] > 0
    assert difference["macro_f1"] > 0


@pytest.mark.parametrize("horizon", [1, 30, 96])
def test_intraday_forecast_does_not_use_rows_after_its_origin(horizon):
    values = np.random.default_rng(0).gamma(20, size=(6 * 96, 3))
    for origin in (4 * 96 - 2, 4 * 96 - 1, 4 * 96 + 70):  # around a midnight, and in an evening
        altered = np.where(np.arange(len(values))[:, None] > origin, 3 * values, values)
        probabilities = []
        for counts in (values, altered):
            traffic = TrafficDataset(
                CountSeries(MONDAY_US, HOUR_US // 4, counts), "UTC", 3 * 96, EDGES, False, NO_PAIRS, horizon
            )
            probabilities.append(
                TrafficEvidence(traffic, horizon).intraday_forecaster.predict_class_probabilities(
                    np.array([origin, origin + 1])
                )
            )
        np.testing.assert_array_equal(probabilities[0][0], probabilities[1][0])
        assert not np.allclose(probabilities[0][1], probabilities[1][1])


@pytest.mark.parametrize("model", ["mln", "paper-mln", "boosted"])
def test_class_forecasts_do_not_leak_future_data(city, counts, tmp_path, model):
    counts, tables = counts.query("time < '2024-03-10' and cell_id < 'C05'"), []
    for name, factor in (("a", 1), ("b", 3)):
        altered = counts.assign(calls=counts["calls"] * np.where(counts["time"] >= "2024-03-09 12:00", factor, 1))
        trajcal.forecast(import_city_counts(tmp_path / name, city, altered), model=model, horizon=4)
        tables.append(trajcal.table(tmp_path / name, "forecasts").set_index("time").filter(regex="^p_|^predicted$"))
    pd.testing.assert_frame_equal(*(table[:"2024-03-09 12:45"] for table in tables))
    assert not tables[0].loc["2024-03-09 13:00"].equals(tables[1].loc["2024-03-09 13:00"])
    np.testing.assert_allclose(tables[0].filter(like="p_").sum(axis=1), 1, atol=1e-5)
    future = trajcal.table(tmp_path / "a", "future")
    assert (len(future), str(future["time"].max())) == (4 * 5, "2024-03-10 00:45:00+08:00")


def test_link_rule_predicts_a_distant_cell(city, counts, tmp_path, write):
    counts = counts.query("cell_id < 'C02'").copy()
    surge = np.random.default_rng(0).random(len(counts) // 2) < 0.1
    counts["calls"] = 100 + 900 * np.column_stack([surge, np.roll(surge, 1)]).ravel()
    rules = write(
        "rules.txt",
        'Class(+c,t,+k)\nLink("C00","C01",Stadium)\nLink(a,b,Stadium) ^ Class4(a,t1) ^ Next(t1,t2) => Class4(b,t2)\n',
    )
    artifact = trajcal.forecast(import_city_counts(tmp_path / "study", city, counts), rules=rules)
    linked_cell = trajcal.table(tmp_path / "study", "forecasts").query("cell_id == 'C01'").reset_index()
    assert (linked_cell["predicted"] == linked_cell["actual"]).all() and (linked_cell["actual"] == 4).sum() > 20
    explanation = StoredForecast(artifact).explain_step(step=linked_cell["actual"].argmax(), cell=1)
    assert explanation.reasons["reason"].iloc[0] == "A cell with the link Stadium is Surging now"
    odds = explanation.probabilities[4] / explanation.probabilities[explanation.alternative_class]
    assert explanation.reasons["effect"].sum() == pytest.approx(np.log(odds))


def test_explanation_reproduces_stored_probabilities_from_cached_evidence(study, monkeypatch):
    stored = StoredForecast(trajcal.forecast(study, prefix="C0", step_minutes=60, horizon=2))
    monkeypatch.delattr("trajcal.traffic.evidence.IntradayForecaster")
    for step, cell in ((0, 0), (40, 7), (len(stored.times) - 1, 3)):
        assert stored.explain_step(step, cell).probabilities == pytest.approx(
            stored.get_probabilities(step, cell), abs=1e-3
        )
    summary = stored.artifact.summary
    assert ("were kept" if summary["all_rules_kept"] else "were left out") in summary["collective_rules"]


def test_prior_weights_reproduce_the_volume_forecast_odds():
    rules = TrafficRules(DEFAULT_RULES, ["a"], 5)
    prior = dict(
        zip([str(constants) for _, constants in rules.program.weights], rules.compute_prior_weights(), strict=True)
    )
    assert prior["{'p': '40'}"] - prior["{'p': '1'}"] == pytest.approx(np.log(42.5 / 1.5))
    assert np.count_nonzero(rules.compute_prior_weights()) == len(PROBABILITY_EDGES_PCT)


def test_day_ahead_mln_beats_the_random_walk_in_both_metrics_and_the_majority_in_f1(study):
    """The models `walk`, `majority`, `random` and `paper-mln` each fail at least one of these assertions."""
    summary = trajcal.forecast(study, step_minutes=60, horizon=24).summary
    assert summary["lead_over_walk"]["accuracy"] > 1
    assert summary["lead_over_walk"]["macro_f1"] > 0
    assert summary["lead_over_majority"]["macro_f1"] > 2


def test_paper_mln_does_not_collapse_to_the_majority_class(study):
    summary = trajcal.forecast(study, model="paper-mln", prefix="C0").summary
    assert summary["lead_over_majority"]["macro_f1_low"] > 0


def test_paired_intervals_cover_the_true_difference_with_one_or_many_days():
    """Two forecasts have 80% and 70% accuracy, with a shared random effect per day."""
    rng = np.random.default_rng(0)
    for day_count in (1, 10):
        day = np.arange(day_count).repeat(24)
        actual = np.zeros((len(day), 5), np.int8)
        scorer = ClassScorer(actual, 2, day)
        covered = []
        for _ in range(100):
            difficulty = rng.random(actual.shape) + rng.uniform(-0.1, 0.1, day_count)[day, None]
            difference = scorer.score_difference(difficulty > 0.8, difficulty > 0.7)
            covered.append(difference["accuracy_low"] < 10 < difference["accuracy_high"])
        assert 0.88 <= np.mean(covered) < 1


def test_cell_step_and_edge_options_apply(study, tmp_path):
    copy = shutil.copytree(study, tmp_path / "study")
    artifact = trajcal.forecast(
        copy, model="paper-mln", prefix="C1", step_minutes=60, edges="-0.1,0.1", by_day_type=True
    )
    assert (artifact.summary["forecasts"], np.shape(artifact.summary["confusion"])) == (6 * 24 * 4, (3, 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 97}, "96 steps"),
        ({"edges": list(range(10))}, "1 to 9 edges"),
        ({"step_minutes": 20}, "multiple"),
        ({"test_from": "2024-03-05", "horizon": 96}, "two days before the test"),
        ({"prefix": "X"}, "begins with"),
        ({"test_from": "2030-01-01"}, "`test_from`"),
        ({"model": "walk", "rules_text": "Class0(c,t)"}, "takes no rules"),
    ],
)
def test_invalid_forecast_options_are_rejected(study, options, message):
    with pytest.raises(InputError, match=message):
        trajcal.forecast(study, **options)

"""Named rule sets, hard rules, observed rates and the limits of intervals."""

import numpy as np
import pytest

import trajcal
from trajcal import InputError
from trajcal.traffic.metrics import ClassScorer
from trajcal.traffic.steps import CLASSES
from trajcal.traffic.steps.class_forecasts import label_forecasts, list_forecasts

RULES = "Class(c,t,+k)\nPart(t,Night) => Class1(c,t)\nPart(t,Night) => !Class1(c,t)"


@pytest.fixture
def study(make_count_study, make_office_counts, tmp_path):
    return trajcal.Study(make_count_study(tmp_path / "study", make_office_counts(5, noise=0.3)))


def test_update_rebuilds_every_forecaster_and_rule_sets_outlive_pruning(study, make_count_study, make_office_counts):
    trajcal.forecast(study, model="paper-mln", rules_text=RULES, rule_set="Stadium nights/v-2")
    trajcal.forecast(study, model="walk")
    trajcal.forecast(study, model="majority")
    make_count_study(study, make_office_counts(1), start="2024-03-09")
    trajcal.update(study)
    forecasts = label_forecasts(list_forecasts(study, CLASSES.get_current(study)), 1)
    assert list(forecasts) == ["Perceptron MLN (Stadium nights/v-2)", "Random walk", "Majority"]
    assert study.get_selected("forecast").settings["model"] == "majority"
    trajcal.prune(study)
    assert trajcal.check(study)["sound"]
    assert trajcal.forecast(study, rule_set="Stadium nights/v-2", horizon=2).settings["rules_text"] == RULES
    with pytest.raises(InputError, match="it has Stadium nights"):
        trajcal.forecast(study, rule_set="other")


@pytest.mark.parametrize(
    "hard_rules",
    [
        "Class0(c,t).\nClass1(c,t).",
        "Part(t,Night) => Class0(c,t).\nDay(t,Tue) => !Class0(c,t).",
        "Class0(c,t).\nNeighbors(a,b) ^ Class0(a,t) => !Class0(b,t).",
    ],
)
def test_contradictory_hard_rules_are_rejected(study, hard_rules):
    with pytest.raises(InputError, match="contradicts"):
        trajcal.forecast(study, rules_text=f"Class(c,t,+k)\n{hard_rules}")
    trajcal.forecast(study, rules_text=f"Class(c,t,+k)\n{hard_rules.splitlines()[1]}")


def test_weights_have_the_observed_rates(make_count_study, tmp_path):
    values = np.full((6, 24, 1), 100.0)
    values[3, :3] = 130  # Fairly busy in 3 of the 24 night hours of the training days after the first
    study = make_count_study(tmp_path, values.reshape(-1, 1))
    trajcal.forecast(study, rules_text=RULES, test_from="2024-03-09")
    rates = trajcal.table(study, "weights").tail(2)[["cases", "observed_rate", "overall_rate"]]
    np.testing.assert_allclose(rates, [[24, 3 / 24, 3 / 96]] * 2)


def test_intervals_stay_within_their_limits():
    actual = np.zeros((16, 1), int)
    actual[0] = 1
    scores = ClassScorer(actual, 2, np.arange(16) // 2).score_predictions(np.zeros_like(actual))
    assert (scores["accuracy"], scores["accuracy_high"]) == (93.75, 100)

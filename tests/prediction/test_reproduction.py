import numpy as np
import pytest

import trajcal
from tests.support import TINY_NETWORK_OPTIONS
from trajcal.workflows.reproduction import estimate_score_distribution, format_reproduction


def test_score_distribution_averages_over_seeds():
    table = estimate_score_distribution([np.array([0.05, 0.55, 0.55, 1.0]), np.array([0.15, 0.55, 0.55, 0.95])])
    assert table["users_pct"].tolist() == [12.5, 12.5, 0, 0, 0, 50, 0, 0, 0, 25]
    assert (table["low"] <= table["users_pct"]).all() and table["high"][2] == 0 and table["high"][5] > 50


def test_reproduction_runs_the_papers_methods_on_its_protocol(study):
    options = {"seeds": 1, "rounds": 1, "steps": 1, **TINY_NETWORK_OPTIONS}
    result = trajcal.reproduce(study, **options)
    runs = [run for (run,) in result.comparison.methods.values()]
    assert {(run.settings["model"], run.settings["calibrate"]) for run in runs} == {
        *((model, "none") for model in ("markov", "pmm", "rnn", "deeptransport", "deepmove")),
        *((model, "paper") for model in ("rnn", "deeptransport", "deepmove")),
    }
    assert all(run.settings["strict"] and run.load_parent("split").settings["paper"] for run in runs)
    assert runs[0].load_parent("slots").load_parent("clean").settings["method"] == "rules"
    assert result.score_distribution["users_pct"].sum() == pytest.approx(100)
    assert sum("Figure 9" in line for line in format_reproduction(result)) == 1
    assert trajcal.reproduce(study, **options).comparison.methods == result.comparison.methods


def test_unsuitable_study_is_left_unchanged(village):
    selected = village.manifest["selected"]
    with pytest.raises(trajcal.InputError):
        trajcal.reproduce(village)  # it has no Friday or Sunday
    assert village.manifest["selected"] == selected

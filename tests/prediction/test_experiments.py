import pytest
from torch import nn

import trajcal
from trajcal import InputError
from trajcal.prediction.settings import SweepSettings
from trajcal.prediction.steps.runs import format_run_list, tabulate_parameters
from trajcal.prediction.steps.sweep import format_sweep_result, plan_sweep


class ScaledTable(trajcal.Network):
    def __init__(self, city, shape, scale=1.0):
        super().__init__(city, shape)
        self.scale = scale
        self.table = nn.Embedding(city.places, city.places)

    def forward(self, batch):
        return self.table(batch.place) * self.scale * self.scale


def test_runs_can_be_named_annotated_and_deleted(study):
    first = trajcal.train(study, model="stay", name="007", notes="lower bound")
    second = trajcal.train(study, model="markov", name="007")
    assert list(trajcal.compare(study).methods) == ["007: markov", "007: stay"]
    assert trajcal.train(study, model="stay") == first  # a label is not a setting, and repeating a run keeps it
    trajcal.label_run(study, second.id, name="")
    assert list(trajcal.compare(study).methods) == ["markov", "007"]
    assert list(trajcal.compare(study, only=["007"]).methods) == ["007"]
    assert list(trajcal.compare(study, only=second.id).methods) == ["markov"]
    assert list(format_run_list(trajcal.list_runs(study)))[-1][-1] == "007: lower bound"
    with pytest.raises(InputError, match="unknown"):
        trajcal.compare(study, only=["unknown"])
    with pytest.raises(trajcal.TrajcalError):
        trajcal.delete_runs(study, [first.id, "run-0"])
    assert trajcal.delete_runs(study, first.id) == {"deleted": [first.id]}
    assert [run["id"] for run in trajcal.list_runs(study)["runs"]] == [study.get_selected("run").id] == [second.id]
    assert "lower bound" not in (study.path / "manifest.json").read_text()


def test_sweep_selects_hyperparameters_by_validation_loss_and_survives_divergence(study, open_page):
    result = trajcal.sweep(study, ScaledTable, vary={"scale": [1e30, 5.0, 0.5]}, seeds=2, rounds=1, notes="winner")
    # An untrained table is noise, so the smallest scale is nearest to the uniform distribution.
    assert [(trial["values"]["scale"], len(trial["runs"])) for trial in result["trials"]] == [
        (0.5, 2),
        (5, 2),
        (1e30, 0),
    ]
    assert "diverged" in list(format_sweep_result(result))[3]
    best_runs = [study.load_artifact(run_id) for run_id in result["best"]["runs"]]
    assert study.get_selected("run") == best_runs[0]
    expected_loss = sum(run.read_frame("curve")["valid_loss"].min() for run in best_runs) / 2
    comparison = trajcal.compare(study)
    best_row = comparison.table.iloc[0]
    assert "scale 0.5" in best_row["method"] and best_row["valid_loss"] == pytest.approx(expected_loss)
    assert list(tabulate_parameters(best_runs)) == ["model", "seed"]
    table = open_page("Compare", study, view="Parameters").dataframe[0].value
    assert table["scale"].tolist() == ["0.5", "0.5", "5.0", "5.0"] and table["Notes"][0] == "winner"
    assert trajcal.predict(study, ScaledTable).summary["run"] == best_runs[0].id


def test_sweep_parses_text_and_drops_equivalent_combinations():
    plan = plan_sweep(SweepSettings.from_options({"vary": ["model=routine,rnn", "place-width=8,16"], "seed": 5}))
    assert [values for values, _ in plan] == [
        {"model": "routine"},
        {"model": "rnn", "place_width": 8},
        {"model": "rnn", "place_width": 16},
    ]
    assert [run.seed for run in plan[0][1]] == [5, 6, 7]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "NAME=VALUE"),
        ({"vary": ["width"]}, "NAME=VALUE"),
        ({"vary": ["width=8,16"]}, "no effect"),
        ({"vary": ["seed=1,2"]}, "cannot change"),
        ({"vary": ["learning_rate=0.1,7"]}, "learning_rate"),
        ({"vary": ["model=rnn,stay"]}, "neural"),
        ({"vary": ["rounds=1,2"], "calibrate": "consistency"}, "not comparable"),
        ({"vary": ["rounds=1,2"], "hyperparameters": {"k": 1}}, "your own network"),
    ],
)
def test_invalid_sweep_trains_nothing(village, options, message):
    with pytest.raises(InputError, match=message):
        trajcal.sweep(village, **options)
    assert not trajcal.list_runs(village)["runs"]


def test_unknown_hyperparameter_is_named(village):
    with pytest.raises(InputError, match="'depth'"):
        trajcal.train(village, ScaledTable, hyperparameters={"depth": 2})

import pandas as pd
import pytest
from torch import nn

import trajcal
from tests.support import TIMEZONE, TINY_NETWORK_OPTIONS
from trajcal import InputError, TrajcalError
from trajcal.base.devices import list_available_devices
from trajcal.pipeline.step import is_current
from trajcal.prediction.steps.comparison import format_comparison, format_leaderboard, get_calibration_scores

VISITS = pd.DataFrame(
    {
        "user": ["a"] * 5 + ["b"] * 2,
        "time": [f"2020-01-01 0{hour}:00" for hour in (1, 2, 3, 4, 5, 1, 2)],
        "place": ["x", "x", "y", "x", "007", "y", "x"],
        "split": ["train", "Train", "valid", "test", "test", "test", "test"],
    }
)


def test_visits_keep_their_own_split_and_repeats(tmp_path):
    trajcal.import_records(tmp_path, VISITS, visits=True, timezone="UTC")
    trajcal.train(tmp_path, model="frequent")
    table = trajcal.table(tmp_path, "predictions", individual=True).sort_values(["user_id", "time"])
    assert table[["user_id", "actual", "top_1"]].to_numpy().tolist() == [
        ["a", "x", "x"],
        ["a", "007", "x"],
        ["b", "x", "y"],
    ]
    assert table["top_4"].isna().all()
    for step, options, message in (
        (trajcal.train, {"model": "pmm"}, "coordinates"),
        (trajcal.clean, {}, "holds visits"),
    ):
        with pytest.raises(InputError, match=message):
            step(tmp_path, **options)


def test_summary_metrics_equal_those_of_the_export(study):
    run = trajcal.train(study, model="own-markov")
    table = trajcal.table(study, "predictions", individual=True)
    hits = table.filter(like="top_").eq(table["actual"], axis=0)
    assert run.summary["all"]["top5"] == pytest.approx(100 * hits.iloc[:, :5].any(axis=1).mean(), abs=1e-3)
    moves = table[table["actual"] != table["current"]]
    best = moves["top_1"].where(moves["top_1"] != moves["current"], moves["top_2"])
    assert run.summary["moves"]["top1"] == pytest.approx(100 * best.eq(moves["actual"]).mean(), abs=1e-3)
    assert run.summary["moves"]["top1"] == pytest.approx(100 * table["move_rank"].dropna().eq(1).mean(), abs=1e-3)
    trusted = table[table["trusted"]]
    assert run.summary["trusted"]["top5"] == pytest.approx(100 * trusted["move_rank"].le(5).mean(), abs=1e-3)
    assert set(table["time"].dt.strftime("%F")) == set(trajcal.split(study).summary["test"])


def test_comparison_averages_seeds_and_needs_two_for_a_verdict(study):
    def train_rnn(scorer, seed, **overrides):
        return trajcal.train(
            study, model="rnn", rounds=1, seed=seed, calibrate=scorer, **TINY_NETWORK_OPTIONS | overrides
        )

    trajcal.score(study, scorer="paper", steps=1, **TINY_NETWORK_OPTIONS)
    runs = {(scorer, 0): train_rnn(scorer, 0) for scorer in ("none", "paper")}
    assert train_rnn("none", 0, device="cpu" if len(list_available_devices()) > 1 else "auto") == runs["none", 0]
    single_seed = trajcal.compare(study)
    assert set(single_seed.effects["outcome"]) == {"needs more seeds"} and single_seed.effects["low"].isna().all()
    assert "no verdict" in single_seed.verdicts[0]

    runs |= {(scorer, 1): train_rnn(scorer, 1) for scorer in ("none", "paper")}
    assert [get_calibration_scores(runs["paper", seed]).settings["seed"] for seed in (0, 1)] == [0, 1]
    assert is_current(study, runs["paper", 0]) and is_current(study, runs["paper", 1])
    compared = trajcal.compare(study)
    top1 = pd.Series({key: run.summary["all"]["top1"] for key, run in runs.items()}).groupby(level=0).mean()
    assert compared.table.query("view == 'all'")["top1"].tolist() == pytest.approx(top1.tolist(), abs=1e-3)
    assert set(compared.table["seeds"]) == {2}
    assert compared.effects.iloc[0]["top1_points"] == pytest.approx(top1["paper"] - top1["none"], abs=2e-3)
    assert "95% interval" in compared.verdicts[0]


def test_any_two_models_get_a_paired_test(study):
    for model in ("stay", "own-markov"):
        trajcal.train(study, model=model)
    compared = trajcal.compare(study)
    assert compared.versus("own-markov", "stay", "moves").startswith("own-markov beats stay on moves: +")
    assert compared.versus("stay", "own-markov", "moves").startswith("stay loses to own-markov")
    assert len(trajcal.table(study, "differences")) == 6


def test_rejected_calibration_equals_the_uncalibrated_run(study):
    options = {"model": "rnn", "rounds": 1, "learning_rate": 1e-9, **TINY_NETWORK_OPTIONS}
    calibrated = trajcal.train(study, calibrate="consistency", **options)
    assert calibrated.summary["strength"] == 0 and len(calibrated.summary["strengths_tried"]) == 2
    compared = trajcal.compare(study)
    assert "left as it was" in compared.verdicts[0]
    assert format_leaderboard(compared, "all")["Seeds"].tolist() == ["1", "1 (0 calibrated)"]
    assert any(line[-1:] == (calibrated.id,) for line in format_comparison(compared))
    assert calibrated.read_table("predictions").equals(trajcal.train(study, **options).read_table("predictions"))


def test_new_blocks_neither_delete_nor_mix_runs(study):
    old = trajcal.train(study, model="markov")
    trajcal.build_blocks(study, count=20)
    assert study.get_selected("run") == old and not is_current(study, old)
    with pytest.raises(InputError, match="other blocks"):
        trajcal.predict(study)
    trajcal.train(study, model="stay")
    compared = trajcal.compare(study)
    assert (list(compared.methods), compared.other_run_count) == (["stay"], 1)
    assert list(trajcal.compare(study, run=old.id).methods) == ["markov"]


def test_repeated_step_is_cached_and_selected(study):
    first = trajcal.train(study, model="markov")
    trajcal.train(study, model="stay")
    repeated = trajcal.train(study, model="markov", seed=4)
    assert repeated.metadata == first.metadata and study.get_selected("run") == first


def test_a_saved_run_predicts_from_a_later_day(city, tmp_path):
    records = pd.read_csv(city / "records.csv.gz")
    trajcal.import_records(
        tmp_path, records.query("timestamp < '2024-03-11'"), towers=city / "towers.csv", timezone=TIMEZONE
    )
    trajcal.train(tmp_path, rounds=2)
    trajcal.import_records(tmp_path, records.query("'2024-03-11' <= timestamp < '2024-03-11 03:00'"))
    assert trajcal.predict(tmp_path).summary["time"] == "2024-03-11T03:00:00+08:00"
    forecast = trajcal.table(tmp_path, "next", individual=True)
    assert forecast.groupby("user_id")["probability"].sum().between(0.8, 1 + 1e-6).all()
    best, last = (
        forecast.query("rank == 1"),
        trajcal.table(tmp_path, "slots", individual=True).groupby("user_id")["block_id"].last(),
    )
    assert best["block_id"].eq(best["user_id"].map(last)).mean() > 0.9  # at night, people stay
    assert trajcal.table(tmp_path, "expected", individual=True)["people"].sum() == pytest.approx(80, abs=1e-3)


class OutOfMemoryNetwork(trajcal.Network):
    def __init__(self, city, shape):
        super().__init__(city, shape)
        self.table = nn.Embedding(city.places, city.places)

    def forward(self, batch):
        return self.table(batch.place).new_empty(1 << 50)


def test_running_out_of_memory_ends_one_run_with_advice(study):
    before = trajcal.train(study, model="stay")
    with pytest.raises(TrajcalError, match=r"out of memory.*batch size"):
        trajcal.train(study, OutOfMemoryNetwork, device="cpu")
    assert study.get_selected("run") == before


def test_invalid_settings_are_rejected(study):
    for options, message in (
        ({"model": "markov", "calibrate": "paper"}, "cannot be calibrated"),
        ({"epochs": 3}, "no such setting"),
        ({"seed": -1}, "`seed`"),
    ):
        with pytest.raises(InputError, match=message):
            trajcal.train(study, **options)


def test_shards_with_no_training_no_test_or_no_accepted_records(city, tmp_path, monkeypatch):
    monkeypatch.setattr("trajcal.study.shards.USERS_PER_SHARD", 16)
    records = pd.read_csv(city / "records.csv.gz").query("user_id < 'sim0000040'")
    groups = {
        "early": records.query("timestamp < '2024-03-06'"),
        "late": records.query("timestamp >= '2024-03-10'"),
        "lost": records[:4_000].assign(tower_id="unlisted"),
    }
    trajcal.import_records(tmp_path, records, towers=city / "towers.csv", timezone=TIMEZONE)
    for name, rows in groups.items():
        trajcal.import_records(tmp_path, rows.assign(user_id=name + rows["user_id"]), max_rejected_share=1)
    assert trajcal.score(tmp_path, steps=5).summary["users"] == 80
    assert trajcal.score(tmp_path, scorer="paper", steps=2, **TINY_NETWORK_OPTIONS).summary["users"] == 80
    assert trajcal.select(tmp_path).summary["funnel"][1]["users"] == 40
    assert trajcal.count_people(tmp_path).summary["users"] > 100
    for options in (
        {"model": "pmm"},
        {"model": "rnn", "rounds": 1, **TINY_NETWORK_OPTIONS},
        {"rounds": 1, "calibrate": "consistency"},
    ):
        assert trajcal.train(tmp_path, **options).summary["all"]["users"] == 80
        assert trajcal.predict(tmp_path).summary["users"] == 120
    assert trajcal.table(tmp_path, "records", individual=True)["user_id"].nunique() == 120

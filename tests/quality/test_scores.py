from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import trajcal
from tests.support import TIMEZONE, TINY_NETWORK_OPTIONS, make_tracks
from trajcal import InputError
from trajcal.base.clock import DAY_US
from trajcal.base.tracks import Tracks
from trajcal.quality.consistency import ConsistencyScale, count_outliers, estimate_error_probability
from trajcal.quality.layers import LayerConfig
from trajcal.quality.paper_scorer import (
    HingeTrainingConfig,
    PaperScorer,
    assign_day_columns,
    compute_hinge_loss,
    fit_with_hinge_loss,
)
from trajcal.quality.selection import (
    compute_hourly_profiles,
    count_passed_conditions,
    find_nearest_mode,
    fit_temporal_modes,
)
from trajcal.quality.settings import SelectSettings


def read_scores(study):
    return trajcal.table(study, "scores", individual=True).set_index("user_id")["score"]


def create_study(path, city, records):
    trajcal.import_records(path, records, towers=city / "towers.csv", timezone=TIMEZONE)
    return path


def test_hinge_loss_matches_known_values():
    assert compute_hinge_loss(
        torch.tensor([0.9, 0.6, 0.2]), torch.tensor([0.1, 0.5, 0.7]), 0.3
    ).tolist() == pytest.approx([0, 0.2, 0.8])


@pytest.mark.parametrize("rnn_type", ["gru", "lstm"])
def test_the_papers_network_equals_equations_1_and_2_with_average_sampling(rnn_type):
    """Two Mondays share slot 16, so their places are averaged. Only Monday and Wednesday exist."""
    columns = {"user": [0, 0, 0, 0, 1], "day": [4, 4, 6, 11, 5], "slot": [16, 30, 2, 16, 7], "place": [1, 2, 3, 4, 0]}
    visits = assign_day_columns(Tracks({name: np.array(values) for name, values in columns.items()}), None)
    network = PaperScorer(5, 7, LayerConfig(6, 4, 3, 0.5, rnn_type)).eval()
    place, time, states = network.place.weight, network.time.weight, torch.zeros(7, 6)
    monday = [torch.cat([(place[1] + place[4]) / 2, time[16]]), torch.cat([place[2], time[30]])]
    states[0], states[2] = (
        network.recur(torch.stack(monday))[0][-1],
        network.recur(torch.cat([place[3], time[2]])[None])[0][-1],
    )
    expected = torch.sigmoid(network.judge[3](torch.tanh(network.judge[1](states.flatten()))))
    assert network.score_users(visits)[0] == pytest.approx(expected.item(), abs=1e-6)
    assert len(network.score_pairs(visits, np.arange(2), np.random.default_rng(0))[0]) == 0  # no day in common to swap


def test_the_papers_network_learns_its_task_on_held_out_users_and_stops():
    """Each user stays at one of four places, so a swapped day is detectable three times in four."""
    user, day = np.divmod(np.arange(600), 2)
    place = np.random.default_rng(0).integers(4, size=300)[user]
    visits = assign_day_columns(Tracks({"user": user, "day": day, "slot": 0 * day, "place": place}), np.arange(2))
    torch.manual_seed(0)
    scorer = PaperScorer(4, 2, LayerConfig(48, 16, 2, 0.0))
    untrained = fit_with_hinge_loss(scorer, partial(scorer.score_pairs, visits), 300, HingeTrainingConfig(steps=1))
    fitted = fit_with_hinge_loss(scorer, partial(scorer.score_pairs, visits), 300, HingeTrainingConfig(batch_size=64))
    assert untrained.accuracy < 0.65 and fitted.accuracy > 0.8
    assert 100 < fitted.curve[-1]["step"] < 2_000


def test_early_stopping_tolerates_an_initial_plateau():
    """On simulated cities the loss is almost constant for about 250 steps, and then falls to near zero."""
    network = torch.nn.Linear(1, 1)
    torch.nn.init.zeros_(network.bias)

    def score_pairs(users, rng):
        flat_then_rising = 0.01 * network.bias + 10 * (network.bias - 0.125).relu()
        return flat_then_rising, torch.zeros(1)

    assert fit_with_hinge_loss(network, score_pairs, 20, HingeTrainingConfig()).curve[-1]["valid_loss"] < 0.01


def test_outlier_counts_and_scores_match_known_values():
    counts = count_outliers(make_tracks("AAAAAA", "AABAAA", "ABCDEF"))
    assert (counts["stationary"].tolist(), counts["outliers"].tolist()) == ([4, 4, 0], [0, 1, 0])
    assert ConsistencyScale.fit(counts).typical_rate == 0.125
    assert ConsistencyScale(0.25).compute_scores(counts).tolist() == pytest.approx([0.5 ** (1 / 3), 0.5, 0.5])
    assert not count_outliers(make_tracks("ABA", minutes=200))["stationary"].any()


def test_ambiguous_site_and_isolated_record_have_high_error_probability():
    tracks = make_tracks("ABABABAB", "AAAAAAAA", "AAAACAAAA")
    error_probability = estimate_error_probability(
        tracks.assign(clean=np.where(tracks["site"] == 1, 0, tracks["site"])), ConsistencyScale(0.2)
    )
    assert error_probability[0] == pytest.approx(0.5, abs=0.01) and error_probability[8] < 0.01
    # one vote to none; 1 outlier in 7 stationary records
    assert error_probability[20] == pytest.approx(1 - 0.8413 * (1 - 1.4 / 9), abs=1e-3)


def test_cleaned_score_correlates_with_cleaning_accuracy(city, study):
    trajcal.score(study)
    truth = pd.read_csv(city / "records.csv.gz").join(pd.read_parquet(city / "truth.parquet"))
    truth["time"] = pd.to_datetime(truth["timestamp"]).dt.tz_localize(TIMEZONE)
    rows = trajcal.table(study, "records", individual=True).merge(truth[["user_id", "time", "true_tower"]])
    is_correct = rows["clean_tower_id"].eq(rows["true_tower"])
    scores = trajcal.table(study, "scores", individual=True).set_index("user_id")
    correlations = scores.corrwith(is_correct.groupby(rows["user_id"]).mean(), method="spearman")
    assert correlations["cleaned_score"] > max(correlations["score"], 0.6)
    days = trajcal.table(study, "daily-scores", individual=True).set_index(["user_id", "day"])
    by_day = is_correct.groupby([rows["user_id"], rows["time"].dt.strftime("%F").rename("day")]).mean()
    assert days["cleaned_score"].corr(by_day, "spearman") > 0.5


def test_scores_as_frames_keep_rows_and_columns():
    towers = list("AABAAA" + "CCCDCC")
    times = pd.date_range("2024-03-04", periods=6, freq="30min").tolist() * 2
    records = pd.DataFrame({"who": list("x" * 6 + "y" * 6), "time": times, "tower_id": towers, "own": range(12)})
    records = records.assign(clean_tower_id=list("A" * 6 + "C" * 6), tower_lat=0.0)
    records = records.assign(tower_lon=records["tower_id"].map({"A": 1.0, "B": 2.0, "C": 3.0, "D": 3.0}))
    shuffled = records.sample(frac=1, random_state=0)
    scored = trajcal.score_records(shuffled, user="who")
    pd.testing.assert_frame_equal(scored[shuffled.columns], shuffled)
    users = scored.drop_duplicates(["who", "score", "cleaned_score"]).set_index("who").sort_index()
    assert users["score"].tolist() == pytest.approx([0.5 ** (5 / 3), 0.5 ** (1 / 3)])  # C and D share a site
    assert users["cleaned_score"].is_monotonic_increasing
    with pytest.raises(InputError, match="no column 'user_id'"):
        trajcal.score_records(records)


def test_consistency_score_detects_noise_and_transfers_to_another_city(city, study, tmp_path):
    trajcal.score(study)
    truth = pd.read_csv(city / "truth_users.csv", index_col="user_id")
    assert read_scores(study).corr(truth["noise_share"], "spearman") < -0.85
    trajcal.simulate_city(other_city := tmp_path / "other", users=60, days=4, seed=9)
    transferred = trajcal.score(
        create_study(tmp_path / "second", other_city, other_city / "records.csv.gz"), trained_in=study.path
    )
    assert transferred.summary["typical_stray_share"] == trajcal.score(study).summary["typical_stray_share"]
    truth = pd.read_csv(other_city / "truth_users.csv", index_col="user_id")
    assert read_scores(tmp_path / "second").corr(truth["noise_share"], "spearman") < -0.85


def test_mobility_and_sparsity_do_not_lower_the_score(city, tmp_path):
    records, user_types = (
        pd.read_csv(city / "records.csv.gz"),
        pd.read_csv(city / "truth_users.csv", index_col="user_id")["kind"],
    )
    noise_free = records.assign(tower_id=pd.read_parquet(city / "truth.parquet")["true_tower"])
    couriers = noise_free[noise_free["user_id"].map(user_types) == "courier"].assign(
        user_id=lambda t: "courier" + t["user_id"]
    )
    sparse = noise_free.sample(frac=0.15, random_state=0).assign(user_id=lambda t: "sparse" + t["user_id"])
    trajcal.score(create_study(tmp_path, city, pd.concat([records, couriers, sparse])))
    scores = read_scores(tmp_path)
    original = scores.filter(regex="^sim")
    truth = pd.read_csv(city / "truth_users.csv", index_col="user_id")["noise_share"]
    rank_error = original.rank(pct=True) - truth.rank(pct=True, ascending=False)
    assert abs(rank_error[user_types == "courier"].mean()) < 0.1
    assert scores.filter(like="courier").median() > original.median()
    assert scores.filter(like="sparse").quantile(0.1) > scores.filter(regex="^sim").median()


@pytest.mark.parametrize("options", [{}, {"scorer": "paper", "steps": 5, **TINY_NETWORK_OPTIONS}])
def test_scorers_read_training_days_only(city, tmp_path, options):
    records = pd.read_csv(city / "records.csv.gz")
    altered = records.assign(tower_id=records["tower_id"].where(records["timestamp"] < "2024-03-10", "T0001"))
    for name, table in (("a", records), ("b", altered)):
        trajcal.clean(create_study(tmp_path / name, city, table), method="none")
        trajcal.score(tmp_path / name, **options)
    pd.testing.assert_series_equal(read_scores(tmp_path / "a"), read_scores(tmp_path / "b"))


@pytest.mark.parametrize("scorer", ["consistency", "paper"])
def test_a_single_day_is_refused(city, tmp_path, scorer):
    with pytest.raises(InputError, match="single day"):
        trajcal.score(create_study(tmp_path, city, pd.read_csv(city / "records.csv.gz", nrows=500)), scorer=scorer)


def test_each_condition_of_the_strict_filter():
    tracks = make_tracks("A" * 12, "A" * 12, "A" * 9, "ABABAAAAAAAB", "AAAAACCCCCCC")
    tracks = tracks.assign(
        wall=tracks["time"], day=tracks["time"] // DAY_US, clean=np.where(tracks["site"] == 1, 0, tracks["site"])
    )
    days = count_passed_conditions(
        tracks, np.array([2, 1, 2, 2, 2]), np.array([0, 400, 150_000.0]), np.zeros(3), SelectSettings()
    )
    assert days["passed"].tolist() == [4, 0, 1, 2, 3]


def test_temporal_modes_separate_day_and_night_workers():
    tracks = make_tracks(*["A" * 9 + "B" * 8 + "A" * 7] * 3, *["B" * 6 + "A" * 18] * 2, minutes=60)
    profiles = compute_hourly_profiles(tracks.assign(clean=tracks["site"]), tracks["time"], np.zeros(5), np.ones(5))
    centers = fit_temporal_modes(profiles, 5)
    assert find_nearest_mode(profiles, centers).tolist() == [0, 0, 0, 1, 1]
    assert centers[0, 12].tolist() == pytest.approx([0, 1, 0], abs=1e-6)


def test_strict_runs_test_on_the_selection_alone(study):
    selection = trajcal.select(study).summary
    assert [stage["days"] for stage in selection["funnel"]][:3] == [160] * 3
    assert 0 < selection["days"] < 160
    trajcal.train(study, model="stay", strict=True)
    targets, selected_days = (trajcal.table(study, name, individual=True) for name in ("predictions", "selection"))
    assert set(zip(targets["user_id"], targets["time"].dt.strftime("%F"), strict=True)) == set(
        selected_days.itertuples(index=False, name=None)
    )

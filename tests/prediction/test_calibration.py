import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from tests.support import make_tracks
from trajcal.mobility.slots import as_visits
from trajcal.prediction.calibration import CalibrationTrial, calibrate_network
from trajcal.prediction.confidence_intervals import estimate_difference, estimate_ratio
from trajcal.prediction.interface import VisitShards, compute_city_statistics
from trajcal.prediction.recurrent import RNN
from trajcal.prediction.sample_weights import compute_move_reliability, compute_target_weights, is_move
from trajcal.prediction.training import Trainer, TrainingConfig
from trajcal.prediction.verdicts import format_calibration_verdict, format_signed
from trajcal.quality.layers import LayerConfig


def test_move_reliability_matches_known_values():
    visits = as_visits(make_tracks("ABAACCCAB", "AB", "A"), "UTC")
    assert compute_move_reliability(visits).tolist() == [1, 0.025, 0.025, 1, 1, 1, 1, 1, 0.5, 1, 1, 1]


@pytest.mark.parametrize("strength", [0, 0.5, 1])
def test_weights_of_moves_and_of_stays_each_average_one(strength):
    visits = as_visits(make_tracks("ABAACCCAB", "AABBC"), "UTC")
    weights = compute_target_weights(visits.assign(score=np.where(visits["user"], 0.9, 0.2)), strength)
    assert weights[is_move(visits)].mean() == pytest.approx(1) == weights[~is_move(visits)].mean()
    assert weights[-1] / weights[1] == pytest.approx((0.9 / 0.2 / 0.025) ** strength)


def test_improvement_requires_significant_gain_on_moves_and_no_significant_loss_overall():
    assert CalibrationTrial(1, 2.0, 1.0, -0.4, 0.5).is_improvement
    assert not CalibrationTrial(1, 0.9, 1.0, 3.0, 0.5).is_improvement
    assert not CalibrationTrial(1, 2.0, 1.0, -0.6, 0.5).is_improvement


def test_calibration_changes_prediction_from_oscillation_to_real_move():
    """Every user oscillates between A and B more often than they move from A to C."""
    rng = np.random.default_rng(0)
    users = ["".join(rng.choice(["AB", "ACCC"], 60, p=[0.7, 0.3]))[:120] for _ in range(30)]
    visits = as_visits(make_tracks(*users), "UTC")
    visits = visits.assign(part=(np.arange(len(visits)) % 120 >= 90).astype(int), score=np.ones(len(visits)))
    shards = VisitShards(1, lambda _: visits)
    torch.manual_seed(0)
    base_network = RNN(compute_city_statistics(shards, np.zeros((3, 2))), LayerConfig(8, 4, 2, 0.0))
    config = TrainingConfig(rounds=4, batch_size=8, learning_rate=0.02)
    Trainer(base_network, shards, config).fit()
    rows_at_a = np.flatnonzero(visits["place"][:119] == 0)

    def find_modal_prediction(network):
        return np.bincount(next(network.predict_scores(visits, rows_at_a)).argmax(axis=1)).argmax()

    result = calibrate_network(base_network, shards, config)
    assert result.strength > 0
    assert (find_modal_prediction(base_network), find_modal_prediction(result.network)) == (1, 2)


def test_interval_over_users_equals_student_t_interval():
    values = np.random.default_rng(0).normal(5, 2, 40)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert estimate_ratio(values[None], np.ones(40)) == pytest.approx((values.mean(), *expected))


@pytest.mark.parametrize("same_seeds", [False, True])
@pytest.mark.parametrize("seed_count", [2, 3])
@pytest.mark.parametrize("seed_std", [0.0, 0.01, 0.1])
def test_false_positive_rate_is_at_most_five_percent(seed_count, same_seeds, seed_std):
    rng = np.random.default_rng(0)
    targets = rng.integers(1, 60, 100)
    accuracy = rng.uniform(0.3, 0.7, 100)

    def sample_hits(advantage=0.0):
        return rng.binomial(targets, np.clip(accuracy + advantage + rng.normal(0, seed_std, (seed_count, 1)), 0, 1))

    estimates = [estimate_difference(sample_hits(), sample_hits(), targets, same_seeds=same_seeds) for _ in range(500)]
    assert np.mean([low > 0 or high < 0 for _, low, high in estimates]) <= 0.05
    if seed_count == 3 and seed_std < 0.1:
        assert estimate_difference(sample_hits(0.15), sample_hits(), targets, same_seeds=same_seeds).low > 0


def test_zero_has_no_sign():
    assert [format_signed(points) for points in (-0.04, 0.0, 0.26, -1.0)] == ["0.0", "0.0", "+0.3", "-1.0"]


def test_verdict_counts_the_seeds_that_were_calibrated():
    row = {"method": "rnn + consistency", "view": "all", "outcome": "better", "top1_points": 2, "low": 1, "high": 3}
    assert "Only 1 of 3 seeds" in format_calibration_verdict(pd.DataFrame([row]), [0, 0.5, 0])
    assert "Only" not in format_calibration_verdict(pd.DataFrame([row]), [1, 0.5, 1])

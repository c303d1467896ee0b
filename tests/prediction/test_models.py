import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from scipy.special import logsumexp

from tests.support import format_sites, make_tracks
from trajcal.base import progress
from trajcal.base.days import TEST
from trajcal.base.devices import list_available_devices
from trajcal.mobility.slots import as_visits
from trajcal.prediction.evaluation import aggregate_targets, evaluate_model, rank_places, summarize_metrics
from trajcal.prediction.interface import VisitShards, compute_city_statistics, find_query_rows
from trajcal.prediction.network import VisitWindows
from trajcal.prediction.registry import MODELS, NEURAL_MODELS
from trajcal.prediction.training import Trainer, TrainingConfig, compute_instance_weights
from trajcal.quality.layers import LayerConfig

XY = np.column_stack([np.arange(12) * 1_000.0, np.zeros(12)])
BASELINE_MODELS = ("stay", "frequent", "own-markov", "markov", "pmm")


def make_visits(*users, minutes=30):
    """Build visits that are split 70/10/20 into training, validation and test within each user."""
    visits = as_visits(make_tracks(*users, minutes=minutes), "UTC")
    return visits.assign(part=np.concatenate([np.digitize(np.arange(len(u)) / len(u), [0.7, 0.8]) for u in users]))


def make_cyclic_visits(seed=0, user_count=12):
    rng = np.random.default_rng(seed)
    cycles = (np.tile(rng.choice(12, 4, replace=False), 40) for _ in range(user_count))
    return make_visits(
        *(format_sites(np.where(rng.random(160) < 0.1, rng.integers(12, size=160), cycle)) for cycle in cycles)
    )


def fit_model(name, visits, device="cpu", rnn_type="gru", checkpoint=None, **config):
    shards = VisitShards(1, lambda _: visits)
    city = compute_city_statistics(shards, XY)
    if not MODELS[name].is_neural:
        return MODELS[name].load_class()(city)
    torch.manual_seed(0)
    network = MODELS[name].load_class()(city, LayerConfig(32, 16, 4, 0.1, rnn_type)).to(device)
    Trainer(network, shards, TrainingConfig(**{"rounds": 2} | config)).fit(checkpoint)
    return network


def predict_rows(model, visits, rows):
    return np.concatenate(list(model.predict_scores(visits, np.asarray(rows))))


@pytest.mark.parametrize(
    ("name", "expected"), [("stay", "BA"), ("frequent", "AB"), ("own-markov", "CA"), ("markov", "DC")]
)
def test_count_models_match_known_rankings(name, expected):
    visits = make_visits("AAAABCABEE", "BDBDAAAAAA")
    assert format_sites(np.argsort(-predict_rows(fit_model(name, visits), visits, [7])[0])[:2]) == expected


def test_pmm_follows_the_time_of_day():
    visits = make_visits(("B" * 9 + "J" * 8 + "B" * 7) * 10, minutes=60)
    assert (
        format_sites(predict_rows(fit_model("pmm", visits), visits, [216 + 2, 216 + 12, 216 + 21]).argmax(axis=1))
        == "BJB"
    )


def test_ranks_and_metrics_match_known_values():
    scores = np.array([[3.0, 1, 2], [3, 1, 2], [5, 5, 0]])
    top, rank, move_rank = rank_places(scores, np.array([0, 0, 2]), np.array([0, 1, 1]))
    assert top[:, :4].tolist() == [[0, 2, 1, -1], [0, 2, 1, -1], [0, 1, 2, -1]]
    assert (rank.tolist(), move_rank.tolist()) == ([1, 3, 2], [0, 2, 2])
    visits = make_visits("AAAAAAAAAD")
    ranked = evaluate_model(fit_model("stay", visits), visits, np.array([7, 8]), XY)
    views = summarize_metrics(aggregate_targets(ranked, {"user": ranked["user"]}))
    assert views["all"] == {
        "users": 1,
        "targets": 2,
        "top1": 50,
        "top5": 100,
        "top10": 100,
        "mrr": 0.625,
        "error_km": 1.5,
    }
    assert (views["moves"]["targets"], views["moves"]["mrr"], views["moves"]["error_km"]) == (1, 0.333, 2)
    assert ranked["new"].tolist() == [False, True]


def test_windows_never_span_users_or_gaps():
    windows = VisitWindows.from_rows(np.array([0, 1, 2, 3, 4, 6, 7, 8]), make_visits("A" * 8, "AAA"), 3)
    assert (windows.start.tolist(), windows.length.tolist()) == ([0, 3, 6, 8], [3, 2, 2, 1])


@pytest.mark.parametrize("name", [*BASELINE_MODELS, *NEURAL_MODELS])
def test_later_visits_change_no_earlier_forecast(name):
    visits, rng = make_cyclic_visits(), np.random.default_rng(1)
    later = np.arange(len(visits)) % 160 > 141
    changed = {
        "place": rng.integers(12, size=len(visits)),
        "slot": rng.integers(48, size=len(visits)),
        "time": visits["time"] + 10**10,
    }
    altered = visits.assign(
        **{n: np.where(later, values, visits[n]).astype(visits[n].dtype) for n, values in changed.items()}
    )
    altered, rows = altered.assign(seen=altered["place"]), find_query_rows(visits, visits["part"] == TEST)
    before, after = (predict_rows(fit_model(name, data), data, rows) for data in (visits, altered))
    np.testing.assert_allclose(before[~later[rows]], after[~later[rows]], atol=1e-5)
    assert not np.allclose(before[later[rows]], after[later[rows]], atol=1e-3)


@pytest.mark.parametrize("name", [*BASELINE_MODELS, *NEURAL_MODELS])
def test_models_read_the_causal_place_column_and_not_the_cleaned_one(name):
    visits, rows = make_cyclic_visits(), np.arange(12) * 160 + 150
    model = fit_model(name, visits, rounds=1)
    revised = (visits["place"] + 1) % 12
    np.testing.assert_array_equal(
        predict_rows(model, visits, rows), predict_rows(model, visits.assign(place=revised), rows)
    )


@pytest.mark.parametrize("device", ["cpu", "cuda", "mps"])
@pytest.mark.parametrize(
    ("name", "rnn_type"),
    [("routine", "gru"), ("rnn", "gru"), ("deeptransport", "lstm"), ("deepmove", "gru"), ("mhsa", "gru")],
)
def test_networks_learn_cyclic_visits(name, rnn_type, device):
    if device not in list_available_devices():
        pytest.skip(f"no {device} device")
    visits = make_cyclic_visits()
    network = fit_model(
        name,
        visits,
        device,
        rnn_type,
        rounds=5 if name == "routine" else 15,
        batch_size=None if name == "routine" else 4,
        learning_rate=None if name == "mhsa" else 0.01,
    ).to("cpu")
    assert (
        evaluate_model(network, visits, find_query_rows(visits, visits["part"] == TEST), XY)["rank"] == 1
    ).mean() > 0.6


def test_routine_generalizes_to_unseen_users_and_its_factorized_loss_is_exact():
    network, unseen_users = fit_model("routine", make_cyclic_visits(), rounds=3), make_cyclic_visits(seed=5)
    rows = find_query_rows(unseen_users, np.ones(len(unseen_users), bool))
    scores, targets = predict_rows(network, unseen_users, rows), unseen_users["place"][rows + 1]
    assert (scores.argmax(axis=1) == targets).mean() > 0.75
    np.testing.assert_allclose(logsumexp(scores, axis=1), 0, atol=1e-4)
    batch = network.prepare_training_batch(unseen_users, VisitWindows.from_rows(rows, unseen_users, 1))
    losses = network.compute_losses(batch).detach().numpy()
    np.testing.assert_allclose(losses, -scores[np.arange(len(rows)), targets], atol=1e-4)
    np.testing.assert_allclose(network.evaluate_rows(unseen_users, rows).loss, losses, atol=1e-4)


def test_instance_weights_follow_equation_6():
    assert compute_instance_weights(np.array([0.2, 0.4, 0.6])).tolist() == pytest.approx([0.5, 1, 1.5])
    assert compute_instance_weights(np.array([0.2, 0.4]), normalize=False).tolist() == [0.2, 0.4]


def has_equal_weights(first, second):
    return all(
        torch.equal(x, y) for x, y in zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    )


@pytest.mark.parametrize("name", ["routine", "rnn"])
def test_equal_scores_reproduce_the_unweighted_run_exactly(name):
    visits = make_cyclic_visits()
    unweighted = fit_model(name, visits)
    assert has_equal_weights(unweighted, fit_model(name, visits.assign(score=np.full(len(visits), 0.37))))
    assert not has_equal_weights(unweighted, fit_model(name, visits.assign(score=0.1 + visits["user"] / 20)))


def test_network_learns_the_transitions_of_highly_weighted_users():
    visits = make_visits(*["AB" * 80, "AC" * 80] * 4)
    visits = visits.assign(part=np.where(visits["part"] == 1, 0, visits["part"]))
    visits = visits.assign(part=np.where(np.arange(len(visits)) % 160 == 126, 1, visits["part"]))
    for weighted_parity in (0, 1):
        network = fit_model(
            "rnn",
            visits.assign(score=np.where(visits["user"] % 2 == weighted_parity, 0.99, 0.01)),
            rounds=20,
            learning_rate=0.02,
        )
        assert predict_rows(network, visits, [0]).argmax() == 1 + weighted_parity


@pytest.mark.parametrize("name", ["routine", "rnn"])
def test_resumed_run_equals_uninterrupted_run(name, tmp_path):
    def stop_in_round_three(stage, fraction, metrics):
        if fraction > 0.6:
            raise KeyboardInterrupt

    visits, rounds = make_cyclic_visits(), []
    with pytest.raises(KeyboardInterrupt), progress.use_callback(stop_in_round_three):
        fit_model(name, visits, checkpoint=tmp_path / "checkpoint", rounds=4)
    with progress.use_callback(lambda stage, fraction, metrics: rounds.append(metrics.get("round"))):
        resumed = fit_model(name, visits, checkpoint=tmp_path / "checkpoint", rounds=4)
    assert rounds[:4] == [1, 2, 3, None]  # the stored rounds are reported before any step, and not trained again
    assert list(filter(None, rounds)) == [1, 2, 3, 4]
    assert has_equal_weights(resumed, fit_model(name, visits, rounds=4))


def test_checkpoint_with_zero_optimizer_state_resumes(tmp_path):
    """Earlier releases stored zero moments and step 0 for each parameter that had not yet received a gradient."""
    checkpoint = tmp_path / "checkpoint"
    fit_model("rnn", make_cyclic_visits(), checkpoint=checkpoint, rounds=1)
    tensors = {name: tensor.clone() for name, tensor in load_file(checkpoint).items()}
    with safe_open(checkpoint, "pt") as file:
        metadata = file.metadata()
    for name in ("0/exp_avg", "0/exp_avg_sq", "0/step"):
        tensors[name].zero_()
    save_file(tensors, checkpoint, metadata)
    fit_model("rnn", make_cyclic_visits(), checkpoint=checkpoint, rounds=2)
    with safe_open(checkpoint, "pt") as file:
        step_count, curve = json.loads(file.metadata()["progress"])
        assert len(curve) == 2 and np.isfinite(curve[-1]["loss"])
        assert 0 < file.get_tensor("0/step") < file.get_tensor("1/step") == step_count


def test_training_needs_only_the_training_libraries():
    blocked_modules = (
        "pandas",
        "pydantic",
        "duckdb",
        "geopandas",
        "shapely",
        "sklearn",
        "scipy",
        "streamlit",
        "filelock",
        "typer",
    )
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked_modules})); import torch; "
        "from trajcal.prediction.doctor import measure_throughput; "
        "print(measure_throughput('rnn', torch.device('cpu'), 4), 'targets/s')"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "targets/s" in process.stdout, process.stderr

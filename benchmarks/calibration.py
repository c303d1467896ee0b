"""The calibration paper's experiment in its original setup: rule-cleaned records, its split, and strict test users."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

import trajcal
from benchmarks.harness import BenchmarkContext, Tables, read_records_with_truth
from trajcal.base.days import SLOT_US, TEST
from trajcal.base.tracks import Tracks
from trajcal.ingest.steps.reading import read_block_ids, read_block_positions
from trajcal.mobility.steps.slots import VisitReader
from trajcal.prediction.calibration import calibrate_network
from trajcal.prediction.confidence_intervals import estimate_difference, estimate_ratio
from trajcal.prediction.evaluation import evaluate_model
from trajcal.prediction.interface import VisitShards, compute_city_statistics, find_query_rows
from trajcal.prediction.network import Network
from trajcal.prediction.recurrent import RNN
from trajcal.prediction.training import Trainer, TrainingConfig
from trajcal.prediction.verdicts import format_signed
from trajcal.quality.layers import LayerConfig

_SEEDS = range(3)
_SMALL_NETWORK_OPTIONS: dict[str, Any] = {"width": 64, "place_width": 32, "dropout": 0.2}
_TRAINING_OPTIONS: dict[str, Any] = {"rounds": 10, "batch_size": 64, "learning_rate": 5e-3}


def prepare_paper_study(context: BenchmarkContext, user_count: int) -> trajcal.Study:
    city = context.get_city(user_count)
    study = context.import_city(city, f"paper-{user_count}")
    trajcal.build_blocks(study, roads=city / "roads.geojson", count=200)
    trajcal.clean(study, method="rules")
    trajcal.split(study, paper=True)
    return study


def benchmark_scorer(context: BenchmarkContext, user_counts: tuple[int, ...] = (1_000, 20_000)) -> Tables:
    """Compare the default scorer with the paper's, after one step and after early stopping on held-out pairs."""
    variants: dict[str, dict[str, Any]] = {
        "paper, untrained": {"scorer": "paper", "steps": 1, **_SMALL_NETWORK_OPTIONS},
        "paper": {"scorer": "paper", **_SMALL_NETWORK_OPTIONS},
        "consistency": {},
    }
    for user_count in user_counts:
        study = prepare_paper_study(context, user_count)
        noise = pd.read_csv(context.get_city(user_count) / "truth_users.csv", index_col="user_id")["noise_share"]
        rows = []
        for name, options in variants.items():
            scores = trajcal.score(study, **options)
            score = trajcal.table(study, "scores", individual=True).set_index("user_id")["score"]
            row = {
                "Users": user_count,
                "Scorer": name,
                "Rank correlation with correct towers": score.corr(-noise, "spearman"),
            }
            if options:
                last_step = scores.read_frame("curve").iloc[-1]
                row |= {"Steps": last_step["step"], "Last training loss": last_step["loss"]}
            rows.append(row | {"Held-out pair accuracy": scores.summary["held_out_accuracy"]})
        yield pd.DataFrame(rows).round(3)


def benchmark_weighting(context: BenchmarkContext, user_count: int = 1_000) -> Tables:
    """Compare each weighting with unweighted training, paired by user and seed, with oracle and shuffled controls."""
    experiment = _WeightingExperiment.from_simulation(context, user_count)
    ranks: dict[str, list[Tracks]] = {}
    for seed in _SEEDS:
        for name, network in experiment.iter_networks(seed):
            ranks.setdefault(name, []).append(
                evaluate_model(network, experiment.visits, experiment.query_rows, network.city.xy)
            )
    baseline = ranks["None"][0]
    subsets = {
        "True moves": ("move_rank", experiment.is_true_move[experiment.query_rows + 1] & (baseline["move_rank"] > 0)),
        "True moves of strict users": (
            "move_rank",
            experiment.is_true_move[experiment.query_rows + 1] & (baseline["move_rank"] > 0) & experiment.is_strict,
        ),
        "All steps of strict users": ("rank", experiment.is_strict),
    }
    table = {}
    for subset, (column, mask) in subsets.items():
        target_counts = np.bincount(baseline["user"], mask)
        hits = {
            name: 100 * np.stack([np.bincount(baseline["user"], mask & (run[column] == 1)) for run in runs])
            for name, runs in ranks.items()
        }
        gains = {
            name: estimate_difference(method_hits, hits["None"], target_counts, same_seeds=True)
            for name, method_hits in hits.items()
        }
        formatted_gains = {name: "{} ({} to {})".format(*map(format_signed, gain)) for name, gain in gains.items()}
        table[subset] = formatted_gains | {
            "None": f"{estimate_ratio(hits['None'], target_counts).value:.1f} of {target_counts.sum():,.0f}"
        }
    yield pd.DataFrame(table).rename_axis("Weights").reset_index()


@dataclass(frozen=True)
class _WeightingExperiment:
    study: trajcal.Study
    visits: Tracks
    xy: np.ndarray
    query_rows: np.ndarray  # Rows from which a test target is predicted.
    is_strict: np.ndarray  # Per query row: whether the strict filter selects the target's day.
    is_true_move: (
        np.ndarray
    )  # Per visit: the phone was in this block, and in the previous visit's block one slot earlier.
    correct_share: np.ndarray  # Per visit: the user's share of visits in a correct block.

    @classmethod
    def from_simulation(cls, context: BenchmarkContext, user_count: int) -> _WeightingExperiment:
        """Build the experiment on a simulated city, which must fit in one shard."""
        study = prepare_paper_study(context, user_count)
        slots = trajcal.slots(study)
        visits = VisitReader(slots, trajcal.split(study, paper=True))(0)
        truth = read_records_with_truth(context.get_city(user_count)).merge(
            slots.load_parent("records").read_frame("users")[["user", "user_id"]]
        )
        block = truth["true_tower"].map(trajcal.table(study, "towers").set_index("tower_id")["block_id"])
        instant = truth["timestamp"].dt.tz_localize(study.timezone).dt.as_unit("us").astype("int64")
        place = pd.Index(read_block_ids(slots.load_parent("blocks"))).get_indexer(block)
        true_presence = pd.MultiIndex.from_arrays([truth["user"], instant // SLOT_US, place])
        slot = visits["time"] // SLOT_US
        has_arrived = pd.MultiIndex.from_arrays([visits["user"], slot, visits["place"]]).isin(true_presence)
        has_departed = pd.MultiIndex.from_arrays([visits["user"], slot - 1, np.roll(visits["place"], 1)]).isin(
            true_presence
        )
        query_rows = find_query_rows(visits, visits["part"] == TEST)
        selected = pd.MultiIndex.from_frame(trajcal.select(study).read_frame("days"))
        is_strict = pd.MultiIndex.from_arrays([visits["user"], visits["day"]]).isin(selected)[query_rows + 1]
        correct_share = (visits.sum_by_user(has_arrived) / visits.lengths)[visits.user_index]
        return cls(
            study,
            visits,
            read_block_positions(slots.load_parent("blocks")),
            query_rows,
            is_strict,
            has_arrived & has_departed,
            correct_share,
        )

    def iter_networks(self, seed: int) -> Iterator[tuple[str, Network]]:
        unweighted = self._train_network(seed, np.ones(len(self.visits)))
        yield "None", unweighted
        yield (
            "The paper's scorer",
            self._train_network(seed, self._compute_scores(scorer="paper", **_SMALL_NETWORK_OPTIONS)),
        )
        oracle_ranks = pd.Series(self.correct_share[self.visits.offsets[:-1]]).rank(pct=True).to_numpy()
        yield "Ceiling: users ranked by the truth", self._train_network(seed, oracle_ranks[self.visits.user_index])
        shuffled = np.random.default_rng(seed).permutation(oracle_ranks)
        yield "Floor: those ranks shuffled", self._train_network(seed, shuffled[self.visits.user_index])
        extended = unweighted.copy()
        Trainer(extended, self._make_shards(np.ones(len(self.visits))), TrainingConfig(seed, **_TRAINING_OPTIONS)).fit()
        yield "Control: ten more rounds with no weights", extended
        yield (
            "`--calibrate consistency`",
            calibrate_network(
                unweighted, self._make_shards(self._compute_scores()), TrainingConfig(seed, **_TRAINING_OPTIONS)
            ).network,
        )

    def _compute_scores(self, **options: Any) -> np.ndarray:
        score = trajcal.score(self.study, **options).read_frame("users").set_index("user")["score"]
        return score.reindex(self.visits["user"], fill_value=score.mean()).to_numpy()

    def _make_shards(self, scores: np.ndarray) -> VisitShards:
        visits = self.visits.assign(score=scores)
        return VisitShards(1, lambda _: visits)

    def _train_network(self, seed: int, scores: np.ndarray) -> Network:
        shards = self._make_shards(scores)
        torch.manual_seed(seed)
        network = RNN(compute_city_statistics(shards, self.xy), LayerConfig(**_SMALL_NETWORK_OPTIONS))
        Trainer(network, shards, TrainingConfig(seed, **_TRAINING_OPTIONS)).fit()
        return network

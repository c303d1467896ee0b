"""Resumable training of any `Network`, with instance weights (the paper's Equations 5 to 7) and early stopping."""

import copy
import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import nn

from trajcal.base import progress
from trajcal.base.days import TRAIN, VALID
from trajcal.base.devices import measure_gpu_memory, save_tensors, to_tensor
from trajcal.base.errors import DivergenceError, InputError
from trajcal.base.tracks import Tracks
from trajcal.prediction.interface import VisitShards, find_query_rows, iter_chunks
from trajcal.prediction.network import Network, VisitWindows
from trajcal.prediction.prefetch import count_loader_threads, map_with_prefetch
from trajcal.prediction.step_runners import EagerRunner, GraphRunner

WeightFunction = Callable[[Tracks], np.ndarray]  # returns each visit's weight as a target
_HOLDOUT_MODULUS = 10  # without validation days, one user in this many is held out
_FIRST_ROUND_TARGETS = 4_000  # doubles each round, up to one pass over the data
_MAX_VALIDATION_TARGETS = 8_000
_EARLY_STOPPING_ROUNDS = 3  # consecutive rounds without improvement
_MIN_LOSS_IMPROVEMENT = 0.001
_MAX_GRADIENT_NORM = 5.0
MAX_BATCH_SCALE = 16  # of a GPU's batch size, relative to the network's default
_MIN_STEPS_PER_PASS = 400  # a GPU's batch grows only while one pass over the data has this many steps
_TARGETS_PER_PREFETCHED_SHARD = 200_000
_MAX_PREFETCHED_SHARDS = 4
TrainingCurve = list[dict[str, float]]


class ValidationOutcomes(NamedTuple):
    """One value per validation target."""

    user: np.ndarray
    weight: np.ndarray
    loss: np.ndarray
    is_move: np.ndarray
    hit: np.ndarray
    move_hit: np.ndarray  # a hit with the current place removed from the ranking


@dataclass(frozen=True)
class ValidationSet:
    """The targets that decide early stopping and the calibration strength. It contains no test visit."""

    shard_queries: list[tuple[Tracks, np.ndarray]]  # each shard's visits and query rows
    holds_out_users: bool  # true if there are no validation days

    @classmethod
    def from_shards(cls, shards: VisitShards, max_targets: int) -> Self:
        """Take the first validation targets, from held-out users if there are no validation days.

        Args:
            shards: Visits of all users.
            max_targets: Maximum number of targets.
        """
        for by_user in (False, True):
            if shard_queries := _take_first_targets(shards, max_targets, by_user):
                return cls(shard_queries, by_user)
        raise InputError("There are no validation days, and too few users to hold some out. Add days or users.")

    def evaluate_network(self, network: Network, weight_function: WeightFunction | None = None) -> ValidationOutcomes:
        """Compute a network's loss and hits on each validation target.

        Args:
            network: Network to evaluate.
            weight_function: Returns each visit's weight as a target. By default, all weights are 1.
        """
        results = []
        for visits, rows in self.shard_queries:
            predictions = network.evaluate_rows(visits, rows)
            target = visits["place"][rows + 1]
            results.append(
                ValidationOutcomes(
                    user=visits["user"][rows],
                    weight=weight_function(visits)[rows + 1] if weight_function else np.ones(len(rows)),
                    loss=predictions.loss,
                    is_move=target != visits["place"][rows],
                    hit=predictions.top_place == target,
                    move_hit=predictions.top_move == target,
                )
            )
        return ValidationOutcomes(*map(np.concatenate, zip(*results, strict=True)))


def is_held_out(visits: Tracks) -> np.ndarray:
    """Test which visits belong to the users that are held out when there are no validation days.

    Args:
        visits: Rows with the column `user`.
    """
    return visits["user"] % _HOLDOUT_MODULUS == _HOLDOUT_MODULUS - 1


def _take_first_targets(shards: VisitShards, remaining_count: int, by_user: bool) -> list[tuple[Tracks, np.ndarray]]:
    shard_queries = []
    for shard in shards:
        visits = shard.take(shard["part"] <= VALID)
        rows = find_query_rows(visits, is_held_out(visits) if by_user else visits["part"] == VALID)[:remaining_count]
        if len(rows):
            shard_queries.append((visits, rows))
        remaining_count -= len(rows)
        if not remaining_count:
            break
    return shard_queries


@dataclass(frozen=True)
class TrainingConfig:
    """Training options, named as in `TrainSettings`. None selects the default of the network's class."""

    seed: int = 0
    rounds: int = 30
    batch_size: int | None = None
    learning_rate: float | None = None
    normalise: bool = True


class TrainingSchedule(NamedTuple):
    """The sizes of steps and rounds."""

    batch_size: int
    first_round_targets: int
    max_round_targets: int


def plan_schedule(
    network: Network | type[Network], visit_count: int, device: str, batch_size: int | None
) -> TrainingSchedule:
    """Size the steps and rounds for the data and the device.

    If the default number of rounds would not cover the data once, rounds grow with the square root of its size. A GPU
    gets larger batches, and rounds that are larger by the same factor, so that the number of steps and the learning
    rate stay those of the CPU.

    Args:
        network: The network or its class, which has the defaults.
        visit_count: Number of visits on the training days.
        device: Device type.
        batch_size: The user's batch size, or None.
    """
    data_scale = max(math.sqrt(visit_count / (TrainingConfig.rounds * network.max_round_targets)), 1)
    steps_per_pass = visit_count / (network.batch_size * network.window)
    batch_scale = 1
    if device != "cpu" and not batch_size:
        batch_scale = min(2 ** int(math.log2(max(steps_per_pass / _MIN_STEPS_PER_PASS, 1))), MAX_BATCH_SCALE)
    return TrainingSchedule(
        batch_size or network.batch_size * batch_scale,
        _FIRST_ROUND_TARGETS * batch_scale,
        round(network.max_round_targets * data_scale * batch_scale),
    )


def can_capture_steps(network: Network) -> bool:
    """Test whether a network's training steps can run as CUDA graphs. Those of several ranks cannot.

    Args:
        network: Network on its training device.
    """
    return network.is_capturable and network.device.type == "cuda" and not dist.is_initialized()


def compute_instance_weights(scores: np.ndarray, normalize: bool = True) -> np.ndarray:
    """Compute the instance weights of the paper's Equation 6. Equal scores normalise to exactly one.

    Args:
        scores: Quality score of each instance in a batch.
        normalize: Whether to divide by the batch's mean score.
    """
    if not normalize:
        return scores
    relative = scores / scores.max() if scores.max() > 0 else np.ones_like(scores)
    return relative / relative.mean()


def compute_on_rank_zero[Value](compute: Callable[[], Value]) -> Value:
    """Compute a value on rank 0 and broadcast it to every rank.

    Every value that controls training must go through this function. Two GPUs round differently, and a rank that
    stopped one round early would deadlock the others.

    Args:
        compute: Returns a picklable value. Without a process group, it is called directly.
    """
    if not dist.is_initialized():
        return compute()
    buffer = [compute() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(buffer)
    return buffer[0]  # type: ignore[return-value]


class _WeightedLoss(nn.Module):
    """The weighted loss as a module, because DistributedDataParallel must wrap the call that gradients flow through."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Any, weights: torch.Tensor) -> torch.Tensor:
        """Compute the weighted sum of the queries' losses.

        Args:
            batch: Result of the network's `prepare_training_batch`, on its device.
            weights: Weight of each query.
        """
        return (self.network.compute_losses(batch) * weights).sum()


class _StepPlan(NamedTuple):
    visits: Tracks
    windows: VisitWindows
    target_count: int
    step_number: int  # counts from 1, since the moving average was reset


class Trainer:
    """Trains a network in rounds, and keeps the moving average of its parameters that has the best validation loss.

    Args:
        network: Network to train in place.
        shards: Visits. Without `weight_function`, a `score` column weights each user as in the paper.
        config: Training options.
        weight_function: Returns each visit's weight as a target, for both training and validation.
        stage: Label of the progress reports.
    """

    def __init__(
        self,
        network: Network,
        shards: VisitShards,
        config: TrainingConfig,
        weight_function: WeightFunction | None = None,
        stage: str = "Training",
    ) -> None:
        self.network = network
        self.shards = shards
        self.config = config
        self.weight_function = weight_function
        self.stage = stage
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.world_size = dist.get_world_size() if dist.is_initialized() else 1
        loss = _WeightedLoss(network)
        self.loss = nn.parallel.DistributedDataParallel(loss) if self.world_size > 1 else loss
        self.averaged_network = network.copy()
        self.best_state = copy.deepcopy(network.state_dict())
        device = network.device
        uses_graphs = can_capture_steps(network)
        self.optimizer = torch.optim.Adam(
            network.parameters(),
            torch.tensor(1e-3, device=device) if uses_graphs else 1e-3,  # set for each round; a graph needs a tensor
            weight_decay=network.weight_decay,
            fused=True,
            capturable=uses_graphs and device.type == "cuda",
        )
        self.total_loss = torch.zeros((), device=device)
        self.runner = (GraphRunner if uses_graphs else EagerRunner)(device)
        visit_count = int(network.city.visits[:, -1].sum(dtype=np.float64))
        self.schedule = plan_schedule(network, visit_count, device.type, config.batch_size)
        self.validation = ValidationSet.from_shards(shards, _MAX_VALIDATION_TARGETS)
        self.curve: TrainingCurve = []
        self.step_count = 0

    def fit(self, checkpoint: Path | None = None) -> TrainingCurve:
        """Train until the validation loss stops improving, and load the best parameters into the network.

        Args:
            checkpoint: File that is written after each round, and resumed from if it exists.

        Returns:
            One row of losses, accuracies and cumulative time per round.
        """
        if checkpoint and checkpoint.exists():
            self._restore_checkpoint(checkpoint)
            for row in self.curve:
                progress.report_progress(self.stage, len(self.curve) / self.config.rounds, **row)
        while len(self.curve) < self.config.rounds and self._count_plateaus()[1] < _EARLY_STOPPING_ROUNDS:
            self._train_and_validate()
            if checkpoint and self.rank == 0:
                self._save_checkpoint(checkpoint)
            progress.report_progress(self.stage, len(self.curve) / self.config.rounds, **self.curve[-1])
        self.network.load_state_dict(self.best_state)
        if self.network.fine_tunes_on_validation_days and not self.weight_function:
            self._refit_with_validation_days()
        return self.curve

    def run_round(self) -> tuple[int, float]:
        """Run one round of gradient steps on the training days, and return its target count and mean loss."""
        max_targets = min(self.schedule.first_round_targets * 2 ** len(self.curve), self.schedule.max_round_targets)
        plateau_count, _ = self._count_plateaus()
        return self.train_steps(max_targets, self._learning_rate * 0.5**plateau_count, TRAIN, len(self.curve))

    @property
    def _learning_rate(self) -> float:
        return self.config.learning_rate or self.network.learning_rate

    def _train_and_validate(self) -> None:
        start_time = time.perf_counter()
        target_count, loss = self.run_round()
        seconds = time.perf_counter() - start_time
        metrics = compute_on_rank_zero(self._compute_validation_metrics)
        if not np.isfinite(loss):
            raise DivergenceError(f"Training diverged at --learning-rate {self._learning_rate:g}. Lower it.")
        if metrics["valid_loss"] < min((row["valid_loss"] for row in self.curve), default=np.inf):
            self.best_state = copy.deepcopy(self.averaged_network.state_dict())
        previous = self.curve[-1] if self.curve else {"seconds": 0.0, "targets": 0}
        totals = {"seconds": previous["seconds"] + seconds, "targets": previous["targets"] + target_count}
        throughput = {"targets_per_s": target_count / seconds} | measure_gpu_memory(self.network.device)
        self.curve.append({"round": len(self.curve) + 1, **totals, "loss": loss, **metrics, **throughput})

    def _refit_with_validation_days(self) -> None:
        """Fine-tune the best parameters on training and validation days, for three rounds at half the learning rate."""
        self.averaged_network.load_state_dict(self.best_state)
        self.step_count = 0
        for round_index in range(3):
            self.train_steps(
                self.schedule.max_round_targets, self._learning_rate / 2, VALID, len(self.curve) + round_index
            )
        self.network.load_state_dict(self.averaged_network.state_dict())

    def train_steps(
        self, max_targets: int, learning_rate: float, last_split: int = TRAIN, round_index: int = 0
    ) -> tuple[int, float]:
        """Take gradient steps. On a GPU, threads prepare the next batches and shards meanwhile.

        Args:
            max_targets: The steps end at this many targets, or after one pass over the data.
            learning_rate: Adam's learning rate.
            last_split: The last part of the split to train on.
            round_index: Selects the random order of the data.

        Returns:
            The number of targets, and their mean loss. Reading it is the only point at which the GPU's queue empties.
        """
        torch.manual_seed(int(np.random.default_rng([self.config.seed, round_index, self.rank]).integers(2**31)))
        self.network.train()
        (group,) = self.optimizer.param_groups
        group["lr"] = group["lr"].fill_(learning_rate) if torch.is_tensor(group["lr"]) else learning_rate
        self.total_loss.zero_()
        target_count = 0
        thread_count = count_loader_threads(self.network.device)
        plans = self._plan_steps(round_index, last_split, max_targets, thread_count)
        with self.runner.activate(), closing(map_with_prefetch(self._prepare_step, plans, thread_count)) as steps:
            for batch_targets, staged in steps:
                self.runner.run_step(self._train_batch, staged)
                self.step_count += 1
                target_count += batch_targets
                progress.report_progress(
                    self.stage, min((round_index + min(target_count / max_targets, 1)) / self.config.rounds, 1)
                )
        self.optimizer.zero_grad()
        if not target_count:
            raise InputError("No user has two visits on the training days, so there is nothing to learn from.")
        if self.world_size > 1:
            dist.all_reduce(self.total_loss)
        return target_count, self.total_loss.item() / target_count / self.world_size

    def _prepare_step(self, plan: _StepPlan) -> tuple[int, Any]:
        # Every rank draws the same batch and trains on a subset, so weights are normalised over the full batch.
        windows = plan.windows
        weights = self._get_row_weights(plan.visits, windows) * self.world_size / windows.length.sum()
        is_local = np.arange(len(windows.start)) % self.world_size == self.rank
        if not is_local.any():
            is_local[0] = True
            weights = np.zeros_like(weights)
        batch = self.network.prepare_training_batch(plan.visits, windows.select_windows(is_local))
        scalars = np.array([plan.target_count, max(12 / (plan.step_number + 12), 0.005)])
        inputs = batch, to_tensor(weights[is_local.repeat(windows.length)]), to_tensor(scalars)
        return plan.target_count, self.runner.stage_inputs(inputs)

    def _train_batch(self, inputs: tuple[Any, torch.Tensor, torch.Tensor]) -> None:
        """Take one step. A CUDA graph may replay it, so all that varies is a tensor, and all state changes in place."""
        batch, weights, (target_count, averaging_rate) = inputs
        self.optimizer.zero_grad()
        loss = self.loss(batch, weights)
        loss.backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), _MAX_GRADIENT_NORM)
        self.optimizer.step()
        for averaged, current in zip(self.averaged_network.parameters(), self.network.parameters(), strict=True):
            averaged.detach().lerp_(current.detach(), averaging_rate)
        self.total_loss.add_(loss.detach() * target_count)

    def _get_row_weights(self, visits: Tracks, windows: VisitWindows) -> np.ndarray:
        if self.weight_function:
            return visits["weight"][windows.rows + 1]
        scores = visits["score"][windows.start] if "score" in visits.columns else np.ones(len(windows.start))
        return compute_instance_weights(scores, self.config.normalise).repeat(windows.length)

    def _plan_steps(
        self, round_index: int, last_split: int, max_targets: int, thread_count: int
    ) -> Iterator[_StepPlan]:
        def read_training_rows(shard: int) -> tuple[Tracks, np.ndarray]:
            visits = self.shards.read_shard(shard)
            visits = visits.take(visits["part"] <= last_split)
            if self.validation.holds_out_users and last_split == TRAIN:
                visits = visits.take(~is_held_out(visits))
            if self.weight_function:
                visits = visits.assign(weight=self.weight_function(visits))
            visits.user_index  # noqa: B018 - cached here, so that the loader threads do not each compute it
            return visits, find_query_rows(visits, np.ones(len(visits), bool))

        rng = np.random.default_rng([self.config.seed, round_index])
        step_number = self.step_count
        prefetch_count = min(thread_count, max_targets // _TARGETS_PER_PREFETCHED_SHARD, _MAX_PREFETCHED_SHARDS)
        shard_order = rng.permutation(self.shards.count).tolist()
        for visits, rows in map_with_prefetch(read_training_rows, shard_order, prefetch_count):
            windows = VisitWindows.from_rows(rows, visits, self.network.window, int(rng.integers(self.network.window)))
            order = rng.permutation(len(windows.start))
            for chunk in iter_chunks(len(order), self.schedule.batch_size):
                batch = windows.select_windows(order[chunk])
                step_number += 1
                plan = _StepPlan(visits, batch, int(batch.length.sum()), step_number)
                yield plan
                max_targets -= plan.target_count
                if max_targets <= 0:
                    return

    def _compute_validation_metrics(self) -> dict[str, float]:
        for averaged, current in zip(self.averaged_network.buffers(), self.network.buffers(), strict=True):
            averaged.copy_(current)
        outcomes = self.validation.evaluate_network(self.averaged_network, self.weight_function)
        move_weights = outcomes.weight * outcomes.is_move
        moves_top1 = 100 * np.average(outcomes.move_hit, weights=move_weights) if move_weights.any() else 0.0
        return {
            "valid_loss": float(np.average(outcomes.loss, weights=outcomes.weight)),
            "valid_top1": float(100 * np.average(outcomes.hit, weights=outcomes.weight)),
            "valid_moves_top1": float(moves_top1),
        }

    def _count_plateaus(self) -> tuple[int, int]:
        """Count the rounds without improvement: in total (each halves the learning rate), and consecutively."""
        best_loss = np.inf
        total = consecutive = 0
        for row in self.curve:
            if row["valid_loss"] < best_loss - _MIN_LOSS_IMPROVEMENT:
                consecutive = 0
            else:
                total += 1
                consecutive += 1
            best_loss = min(best_loss, row["valid_loss"])
        return total, consecutive

    def _save_checkpoint(self, path: Path) -> None:
        groups = {
            "now": self.network.state_dict(),
            "average": self.averaged_network.state_dict(),
            "best": self.best_state,
        }
        groups |= {str(index): state for index, state in self.optimizer.state_dict()["state"].items()}
        tensors = {f"{group}/{name}": tensor for group, state in groups.items() for name, tensor in state.items()}
        temporary_path = path.with_suffix(".tmp")
        save_tensors(temporary_path, tensors, {"progress": json.dumps([self.step_count, self.curve])})
        temporary_path.replace(path)

    def _restore_checkpoint(self, path: Path) -> None:
        groups: dict[str, dict[str, torch.Tensor]] = {}
        with safe_open(path, "pt") as file:
            self.step_count, self.curve = json.loads(file.metadata()["progress"])
            for group, name in (key.split("/") for key in file.keys()):  # noqa: SIM118
                groups.setdefault(group, {})[name] = file.get_tensor(f"{group}/{name}").clone()
        self.network.load_state_dict(groups.pop("now"))
        self.averaged_network.load_state_dict(groups.pop("average"))
        self.best_state = groups.pop("best")
        optimizer_state = {int(index): state for index, state in groups.items()}  # by parameter index
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": optimizer_state})

"""Calibration by consistency: fine-tuning on weighted targets, accepted only if validation accuracy improves."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trajcal.prediction.confidence_intervals import compute_user_margin
from trajcal.prediction.interface import VisitShards
from trajcal.prediction.network import Network
from trajcal.prediction.sample_weights import compute_target_weights
from trajcal.prediction.training import (
    Trainer,
    TrainingConfig,
    TrainingCurve,
    ValidationOutcomes,
    ValidationSet,
    compute_on_rank_zero,
)

STRENGTHS = (0.5, 1.0)
_MAX_ROUNDS = 10
_MAX_VALIDATION_TARGETS = 40_000


class CalibrationTrial(NamedTuple):
    """The change in weighted validation Top@1 at one strength, in percentage points."""

    strength: float
    moves_gain: float
    moves_margin: float  # half-width of the 95% interval
    all_gain: float
    all_margin: float

    @property
    def is_improvement(self) -> bool:
        """Whether Top@1 is significantly better on moves, and not significantly worse on all steps."""
        return self.moves_gain > self.moves_margin and self.all_gain >= -self.all_margin


class CalibrationResult(NamedTuple):
    """The selected network, and the trial of every strength."""

    network: Network
    strength: float  # 0 if no strength is an improvement; `network` is then the base network
    curve: TrainingCurve  # training curve at `strength`
    seconds: float  # training time over all strengths
    trials: list[CalibrationTrial]


def calibrate_network(
    base_network: Network, shards: VisitShards, config: TrainingConfig, checkpoint_directory: Path | None = None
) -> CalibrationResult:
    """Fine-tune a copy of a network at each of `STRENGTHS`, and select the improvement with the best gain on moves.

    Args:
        base_network: Network trained without weights. It is not modified.
        shards: Visits, with each user's quality in the column `score`.
        config: Training configuration. Its rounds are capped at 10.
        checkpoint_directory: Directory for one checkpoint per strength. None disables checkpoints.
    """
    validation = ValidationSet.from_shards(shards, _MAX_VALIDATION_TARGETS)
    validate = partial(validation.evaluate_network, weight_function=partial(compute_target_weights, strength=1.0))
    before = compute_on_rank_zero(partial(validate, base_network))
    tuning_config = replace(config, rounds=min(config.rounds, _MAX_ROUNDS))
    best = CalibrationResult(base_network, 0.0, [], 0.0, [])
    best_gain = 0.0
    trials = []
    seconds = 0.0
    for strength in STRENGTHS:
        network = base_network.copy()
        weight_function = partial(compute_target_weights, strength=strength)
        trainer = Trainer(network, shards, tuning_config, weight_function, stage=f"Training at strength {strength:g}")
        curve = trainer.fit(checkpoint_directory and checkpoint_directory / f".checkpoint-{100 * strength:.0f}")
        seconds += curve[-1]["seconds"]
        trial = compute_trial_gains(strength, before, compute_on_rank_zero(partial(validate, network)))
        trials.append(trial)
        if trial.is_improvement and trial.moves_gain > best_gain:
            best = best._replace(network=network, strength=strength, curve=curve)
            best_gain = trial.moves_gain
    return best._replace(seconds=seconds, trials=trials)


def compute_trial_gains(strength: float, before: ValidationOutcomes, after: ValidationOutcomes) -> CalibrationTrial:
    """Compute the paired gains in weighted Top@1 of a fine-tuned network.

    Args:
        strength: Exponent of the sample weights used in fine-tuning.
        before: Validation outcomes of the base network.
        after: Outcomes of the fine-tuned network on the same targets.
    """
    on_moves = _compute_gain(after.move_hit, before.move_hit, before.weight * before.is_move, before.user)
    return CalibrationTrial(strength, *on_moves, *_compute_gain(after.hit, before.hit, before.weight, before.user))


def _compute_gain(after: np.ndarray, before: np.ndarray, weight: np.ndarray, user: np.ndarray) -> tuple[float, float]:
    """Return the weighted gain in percentage points, and the half-width of its 95% interval."""
    sums = np.bincount(user, 100 * weight * (after.astype(int) - before))
    counts = np.bincount(user, weight)
    gain = sums.sum() / counts.sum() if counts.any() else 0.0
    return round(float(gain), 3), round(min(float(compute_user_margin(sums, counts)), 100.0), 3)

"""Training the paper's scorer on a study's training days."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from trajcal.base.days import TRAIN
from trajcal.base.devices import handle_out_of_memory, save_tensors, select_device
from trajcal.base.errors import InputError
from trajcal.base.tracks import Tracks
from trajcal.mobility.steps.slots import VisitReader, get_split_days, load_major_incidents
from trajcal.quality.layers import LayerConfig
from trajcal.quality.paper_scorer import HingeTrainingConfig, PaperScorer, assign_day_columns, fit_with_hinge_loss
from trajcal.quality.settings import LAYER_OPTIONS, ScoreSettings

_MAX_TRAINING_USERS = 200_000


def fit_paper_scorer(
    directory: Path, reader: VisitReader, settings: ScoreSettings
) -> tuple[Callable[[int], Tracks], float | None]:
    """Train the paper's scorer, and save its weights and training curve.

    Args:
        directory: Directory of the scores artifact.
        reader: Reads the visits of a shard with their split.
        settings: Layer sizes and training options.

    Returns:
        A function from a shard index to its rows (user, score), and the accuracy on held-out pairs.
    """
    days = None if reader.split.summary["given"] else get_split_days(reader.split, TRAIN)
    if days is not None and len(days) < 2:
        raise InputError(f"--scorer paper compares days, so it needs at least two training days; found {len(days)}.")
    if days is not None and np.ptp(days) >= 7:
        days = None  # fold the days into one week
    shard_visits: list[Tracks] = []
    while (
        len(shard_visits) < reader.slots.shard_count
        and sum(len(visits.users) for visits in shard_visits) < _MAX_TRAINING_USERS
    ):
        shard_visits.append(_read_training_visits(reader, days, len(shard_visits)))
    sample = Tracks.concatenate_parts(shard_visits).select(("user", "place", "slot", "column"))
    torch.manual_seed(settings.seed)
    shape = LayerConfig(**{name: getattr(settings, name) for name in LAYER_OPTIONS})
    config = HingeTrainingConfig(settings.steps, settings.batch_size, settings.margin, settings.seed)
    with handle_out_of_memory():
        scorer = PaperScorer(reader.slots.summary["places"], 7 if days is None else len(days), shape)
        scorer.to(select_device(settings.device))
        result = fit_with_hinge_loss(
            scorer, partial(scorer.score_pairs, sample), min(len(sample.users), _MAX_TRAINING_USERS), config
        )
    save_tensors(directory / "weights.safetensors", scorer.state_dict())
    pd.DataFrame(result.curve).to_parquet(directory / "curve.parquet")
    return partial(_score_shard, scorer, reader, days), result.accuracy


def _read_training_visits(reader: VisitReader, days: np.ndarray | None, shard: int) -> Tracks:
    visits = reader(shard)
    is_training = (visits["part"] == TRAIN) & ~load_major_incidents(reader.split).mark_instants(visits["time"])
    return assign_day_columns(visits.take(is_training), days)


def _score_shard(scorer: PaperScorer, reader: VisitReader, days: np.ndarray | None, shard: int) -> Tracks:
    visits = _read_training_visits(reader, days, shard)
    return Tracks({"user": visits.users, "score": scorer.score_users(visits)})

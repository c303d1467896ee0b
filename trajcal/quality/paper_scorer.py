"""The paper's calibration network (Sections 3.2 and 3.3), and its self-supervised training (Equation 3)."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from trajcal.base import progress
from trajcal.base.days import SLOTS_PER_DAY, to_weekday
from trajcal.base.devices import lock_device, to_device, use_tf32
from trajcal.base.errors import InputError
from trajcal.base.tracks import Tracks, concatenate_ranges, mark_run_starts
from trajcal.quality.layers import LayerConfig

PairScorer = Callable[[np.ndarray, np.random.Generator], tuple[torch.Tensor, torch.Tensor]]
_LEARNING_RATE = 5e-4
_WEIGHT_DECAY = 1e-5
_STEPS_PER_VALIDATION = 25
_STEPS_WITHOUT_VALIDATION = 100  # with too few users to hold any out
_MAX_STEPS = 50_000
_EARLY_STOPPING_EPOCHS = 5
_MIN_EARLY_STOPPING_STEPS = 500  # the loss has a plateau for the first few hundred steps
_MIN_LOSS_IMPROVEMENT = 0.002
_HELD_OUT_PAIR_COUNT = 512


class HingeTrainingConfig(NamedTuple):
    """Training options of the paper's scorer."""

    steps: int | None = None  # None stops early on the held-out loss
    batch_size: int = 128
    margin: float = 0.3
    seed: int = 0


class HingeTrainingResult(NamedTuple):
    """The training curve and the held-out accuracy."""

    curve: list[dict[str, float]]
    accuracy: float | None  # share of held-out pairs that the best weights rank correctly


def compute_hinge_loss(real: torch.Tensor, corrupted: torch.Tensor, margin: float) -> torch.Tensor:
    """Compute the hinge loss of each pair (the paper's Equation 3).

    Args:
        real: Scores of the original users.
        corrupted: Scores of their corrupted copies.
        margin: The amount θ by which `real` should exceed `corrupted`.
    """
    return (margin + corrupted - real).clamp(min=0)


def fit_with_hinge_loss(
    network: nn.Module, score_pairs: PairScorer, user_count: int, config: HingeTrainingConfig
) -> HingeTrainingResult:
    """Train a network, without labels, to score users above their corrupted copies.

    With 20 users or more, one in ten is held out. Unless `config.steps` is set, training stops when the held-out loss
    has not improved for five epochs or 500 steps, whichever is longer, and the best weights are kept.

    Args:
        network: Network to train in place.
        score_pairs: Maps user indices and a generator to the scores of those users and of their corrupted copies.
        user_count: Number of users that `score_pairs` accepts.
        config: Training options.
    """
    if user_count < 2:
        raise InputError(
            f"--scorer paper needs at least two users with records on the training days; found {user_count}."
        )
    is_held_out = (np.arange(user_count) % 10 == 9) & (user_count >= 20)
    training_users = np.flatnonzero(~is_held_out)
    held_out = np.flatnonzero(is_held_out)
    stops_early = config.steps is None and is_held_out.any()
    max_steps = _MAX_STEPS if stops_early else config.steps or _STEPS_WITHOUT_VALIDATION
    early_stopping_steps = max(
        _EARLY_STOPPING_EPOCHS * len(training_users) // config.batch_size, _MIN_EARLY_STOPPING_STEPS
    )
    rng = np.random.default_rng(config.seed)
    optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True)
    curve: list[dict[str, float]] = []
    best: dict[str, float] = {}
    for start in range(0, max_steps, _STEPS_PER_VALIDATION):
        step = min(start + _STEPS_PER_VALIDATION, max_steps)
        network.train()
        losses = []
        for _ in range(start, step):
            batch = rng.choice(training_users, min(config.batch_size, len(training_users)), replace=False)
            with use_tf32(next(network.parameters()).device):
                pair_losses = compute_hinge_loss(*score_pairs(batch, rng), config.margin)
                loss = pair_losses.sum() / max(len(pair_losses), 1)
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        network.eval()
        latest = {
            "step": step,
            "loss": torch.stack(losses).mean().item(),
            **_evaluate_held_out_pairs(score_pairs, held_out, config.margin),
        }
        curve.append(latest)
        has_improved = latest.get("valid_loss", np.inf) < best.get("valid_loss", 0) - _MIN_LOSS_IMPROVEMENT
        if has_improved or not (stops_early and best):
            best = latest
            best_weights = copy.deepcopy(network.state_dict())
        last_step = best["step"] + early_stopping_steps if stops_early else max_steps
        progress.report_progress("Training the scorer", min(step / last_step, 1), **latest)
        if step >= last_step:
            break
    network.load_state_dict(best_weights)
    return HingeTrainingResult(curve, best.get("valid_accuracy"))


def _evaluate_held_out_pairs(score_pairs: PairScorer, held_out: np.ndarray, margin: float) -> dict[str, float]:
    """Compute the loss and accuracy on a fixed sample of held-out pairs. Empty if there are none."""
    if not len(held_out):
        return {}
    rng = np.random.default_rng(0)
    with torch.inference_mode():
        draws = range(int(np.clip(_HELD_OUT_PAIR_COUNT // len(held_out), 1, 10)))
        scored = [score_pairs(rng.permutation(held_out)[:_HELD_OUT_PAIR_COUNT], rng) for _ in draws]
        real, corrupted = (torch.cat(scores).cpu() for scores in zip(*scored, strict=True))
    if not len(real):
        return {}
    is_correct = (real > corrupted) + 0.5 * (real == corrupted)
    return {
        "valid_loss": compute_hinge_loss(real, corrupted, margin).mean().item(),
        "valid_accuracy": round(is_correct.mean().item(), 4),
    }


def assign_day_columns(visits: Tracks, days: np.ndarray | None) -> Tracks:
    """Give each visit the `column` of its sub-network, and sort by column and slot within each user.

    Args:
        visits: Rows with the columns `user`, `day` and `slot`.
        days: Sorted days, each of which gets a column. None folds all days into one week (the paper's average
            sampling).
    """
    column = to_weekday(visits["day"]) if days is None else days.searchsorted(visits["day"])
    return visits.assign(column=column).take(np.lexsort((visits["slot"], column, visits["user"])))


class PaperScorer(nn.Module):
    """A shared recurrent layer encodes each day, and an MLP with tanh maps the days' final states to a score."""

    def __init__(self, place_count: int, column_count: int, shape: LayerConfig) -> None:
        super().__init__()
        self.column_count = column_count
        self.width = shape.width
        self.place = nn.Embedding(place_count, shape.place_width)
        self.time = nn.Embedding(SLOTS_PER_DAY, shape.time_width)
        self.recur = shape.build_recurrent_layer(shape.place_width + shape.time_width)
        self.judge = nn.Sequential(
            nn.Dropout(shape.dropout),
            nn.Linear(column_count * shape.width, shape.width),
            nn.Tanh(),
            nn.Linear(shape.width, 1),
            nn.Sigmoid(),
        )

    @property
    def device(self) -> torch.device:
        return self.time.weight.device

    def encode_days(self, visits: Tracks, users: np.ndarray) -> tuple[torch.Tensor, np.ndarray]:
        """Encode each day of some users (Equation 1).

        Args:
            visits: Result of `assign_day_columns`.
            users: Indices into `visits.users`.

        Returns:
            The states [user, column, width], which are zero for a missing day, and the mask [user, column] of days with
            visits.
        """
        lengths = visits.lengths[users]
        rows = concatenate_ranges(visits.offsets[users], lengths)
        day = np.repeat(np.arange(len(users)), lengths) * self.column_count + visits["column"][rows]
        is_slot_start = mark_run_starts(day, visits["slot"][rows])
        steps = self._embed_slots(visits["place"][rows], visits["slot"][rows], is_slot_start)
        observed_days, first, slot_counts = np.unique(day[is_slot_start], return_index=True, return_counts=True)
        states = torch.zeros(len(users) * self.column_count, self.width, device=self.device)
        # Days of similar length are batched, because the backward pass of a packed sequence is several times slower.
        for group in np.array_split(np.argsort(slot_counts, kind="stable"), min(4, len(slot_counts))):
            grid = first[group, None] + np.minimum(np.arange(slot_counts[group].max()), slot_counts[group, None] - 1)
            outputs = self.recur(nn.functional.embedding(to_device(grid, self.device), steps))[0]
            last = to_device(np.arange(len(group)) * grid.shape[1] + slot_counts[group] - 1, self.device)
            final = outputs.flatten(0, 1).index_select(0, last)
            states = states.index_add(0, to_device(observed_days[group], self.device), final)
        has_day = np.isin(np.arange(len(states)), observed_days).reshape(len(users), self.column_count)
        return states.view(len(users), self.column_count, -1), has_day

    def _embed_slots(self, place: np.ndarray, slot: np.ndarray, is_slot_start: np.ndarray) -> torch.Tensor:
        """Return one vector per slot: the mean of its place embeddings, concatenated with its time embedding.

        `EmbeddingBag` computes this mean, but older releases of torch lack it on MPS.
        """
        step = np.cumsum(is_slot_start) - 1
        share = to_device(1 / np.bincount(step)[step, None], self.device)
        places = self.place(to_device(place.astype(np.int64), self.device)) * share
        mean = places.new_zeros(step[-1] + 1, places.shape[1]).index_add(0, to_device(step, self.device), places)
        return torch.cat([mean, self.time(to_device(slot[is_slot_start].astype(np.int64), self.device))], dim=1)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        """Compute each user's score in (0, 1) (Equation 2).

        Args:
            states: Day states [user, column, width].
        """
        return self.judge(states.flatten(1))[:, 0]

    def score_pairs(
        self, visits: Tracks, users: np.ndarray, rng: np.random.Generator
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Score users, and copies in which one day is replaced by the same day of the previous user in the batch.

        Only a day that both users have is replaced, because a missing day is not noise. A user with no such day is
        omitted.

        Args:
            visits: Result of `assign_day_columns`.
            users: Shuffled indices into `visits.users`.
            rng: Selects the day to replace.

        Returns:
            The scores of the original users and of their copies.
        """
        states, has_day = self.encode_days(visits, users)
        priority = rng.random(has_day.shape) * (has_day & np.roll(has_day, 1, axis=0))
        is_swapped = to_device((priority == priority.max(axis=1, keepdims=True)) & (priority > 0), states.device)
        corrupted = torch.where(is_swapped[..., None], states.roll(1, dims=0), states)
        usable = to_device(np.flatnonzero(priority.any(axis=1)), states.device)
        return self(states[usable]), self(corrupted[usable])

    def score_users(self, visits: Tracks) -> np.ndarray:
        """Score every user, from 0 to 1.

        Args:
            visits: Result of `assign_day_columns`.
        """
        users = np.arange(len(visits.users))
        with lock_device(self.device), torch.inference_mode():
            chunks = [self(self.encode_days(visits, users[i : i + 512])[0]).cpu() for i in range(0, len(users), 512)]
        return torch.cat([torch.empty(0), *chunks]).double().numpy()

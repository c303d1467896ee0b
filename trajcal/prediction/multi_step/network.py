"""The network that maps a user's visit profile to place probabilities in a future slot, and its training."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from trajcal.base import progress
from trajcal.base.days import SLOTS_PER_DAY
from trajcal.base.devices import lock_device, to_device
from trajcal.base.tracks import Tracks
from trajcal.prediction.interface import iter_chunks
from trajcal.prediction.multi_step.features import (
    CONTEXT_FEATURE_COUNT,
    OTHER_COLUMN,
    PLACE_FEATURE_COUNT,
    QueryFeatures,
    VisitProfiles,
    to_slot_numbers,
)

_WIDTH = 32
_USERS_PER_BATCH = 128
_QUERIES_PER_BATCH = 4_096
_CUTOFF_COUNT = 2_000  # forecast origins sampled for training, over all users
_MAX_CUTOFFS_PER_USER = 20
_EXAMPLE_COUNT = 48_000
_BATCH_SIZE = 256
_EPOCHS = 5
_LEARNING_RATE = 1.5e-2
_FINE_TUNING_LEARNING_RATE = _LEARNING_RATE / 4
_WEIGHT_DECAY = 0.01


class LabeledQueries(NamedTuple):
    """Training examples: query features with their labels."""

    features: QueryFeatures
    target_column: np.ndarray  # the candidate column of the actual place, or OTHER_COLUMN


class MultiStepNetwork(nn.Module):
    """Learns a residual on the log share of the user's visits near the time of day. The residual starts at zero.

    It has no parameters per user or place.
    """

    def __init__(self) -> None:
        super().__init__()
        self.place = nn.Linear(PLACE_FEATURE_COUNT, _WIDTH)
        self.moment = nn.Linear(CONTEXT_FEATURE_COUNT, _WIDTH)
        self.correction = nn.Linear(_WIDTH, 1, bias=False)
        self.direct = nn.Linear(PLACE_FEATURE_COUNT, 1, bias=False)
        self.elsewhere = nn.Sequential(nn.Linear(CONTEXT_FEATURE_COUNT, _WIDTH), nn.ReLU())
        self.leaving = nn.Linear(_WIDTH, 1)
        for layer in (self.correction, self.direct, self.leaving):
            nn.init.zeros_(layer.weight)
        nn.init.constant_(self.leaving.bias, -2.5)

    @property
    def device(self) -> torch.device:
        return self.place.weight.device

    def forward(self, features: QueryFeatures) -> torch.Tensor:
        """Compute log-probabilities [query, candidate or other].

        Args:
            features: Inputs for a batch of queries.
        """
        place, context, log_prior = (to_device(array, self.device) for array in features)
        hidden = torch.relu(self.place(place) + self.moment(context)[:, None])
        candidate_log_probabilities = (log_prior + (self.correction(hidden) + self.direct(place))[..., 0]).log_softmax(
            dim=1
        )
        return torch.cat([candidate_log_probabilities, self.leaving(self.elsewhere(context))], dim=1).log_softmax(dim=1)

    def predict_probabilities(self, profiles: VisitProfiles, query_slots: np.ndarray) -> np.ndarray:
        """Predict probabilities [user, slot, candidate or other].

        Args:
            profiles: Visit profiles of a batch of users.
            query_slots: Slots to forecast, in half hours since 1970-01-01 local time.
        """
        probabilities = np.empty((len(profiles.users), len(query_slots), OTHER_COLUMN + 1), np.float32)
        for chunk in iter_chunks(len(query_slots), max(_QUERIES_PER_BATCH // len(profiles.users), 1)):
            user_index = np.arange(len(profiles.users)).repeat(len(query_slots[chunk]))
            features = profiles.compute_features(user_index, np.tile(query_slots[chunk], len(profiles.users)))
            with lock_device(self.device), torch.inference_mode():
                probabilities[:, chunk] = (
                    self(features).exp().cpu().numpy().reshape(len(profiles.users), -1, OTHER_COLUMN + 1)
                )
        return probabilities


def iter_user_batches(slots: Tracks) -> Iterator[Tracks]:
    """Yield batches of consecutive users, to bound the memory of their `VisitProfiles`.

    Args:
        slots: Occupied slots, sorted by user.
    """
    for users in iter_chunks(len(slots.users), _USERS_PER_BATCH):
        yield slots.take(slice(slots.offsets[users.start], slots.offsets[users.stop]))


def fit_network(
    slots: Tracks,
    xy: np.ndarray,
    horizon_slots: int,
    seed: int,
    device: torch.device,
    pretrained: MultiStepNetwork | None = None,
) -> MultiStepNetwork:
    """Train the network by truncating users' histories at random cutoffs and predicting the slots that follow.

    Args:
        slots: Training history, from `find_occupied_slots`.
        xy: Place coordinates [place, 2], in metres.
        horizon_slots: Maximum lead time of a training example.
        seed: Seed for initialisation and sampling.
        device: Device to train on.
        pretrained: A network to fine-tune in place, at a lower learning rate. By default, a new one is trained.

    Returns:
        The trained network, or an untrained one if the history yields no example.
    """
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    network = (pretrained or MultiStepNetwork()).to(device)
    examples = list(_sample_examples(slots, xy, horizon_slots, rng))
    if not examples:
        return network
    features = [np.concatenate(arrays) for arrays in zip(*(example.features for example in examples), strict=True)]
    target_column = np.concatenate([example.target_column for example in examples])
    step_count = max(_EPOCHS * len(target_column) // _BATCH_SIZE, 10)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    learning_rate = _FINE_TUNING_LEARNING_RATE if pretrained else _LEARNING_RATE
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, total_steps=step_count)
    for step in range(step_count):
        progress.report_progress("Training the forecast network", step / step_count)
        batch = rng.integers(len(target_column), size=_BATCH_SIZE)
        log_probabilities = network(QueryFeatures(*(array[batch] for array in features)))
        nn.functional.nll_loss(log_probabilities, to_device(target_column[batch], device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return network


def _sample_examples(
    slots: Tracks, xy: np.ndarray, horizon_slots: int, rng: np.random.Generator
) -> Iterator[LabeledQueries]:
    """Sample cutoffs in the last two thirds of each history, at midnight if `horizon_slots` is a day or more."""
    cutoffs_per_user = int(np.clip(_CUTOFF_COUNT // max(len(slots.users), 1), 1, _MAX_CUTOFFS_PER_USER))
    examples_per_cutoff = _EXAMPLE_COUNT / cutoffs_per_user / max(len(slots.users), 1)
    for batch in iter_user_batches(slots):
        row_slots = to_slot_numbers(batch)
        for _ in range(cutoffs_per_user):
            row = batch.offsets[:-1] + (rng.uniform(1 / 3, 1, len(batch.users)) * batch.lengths).astype(np.int64)
            cutoff = (
                row_slots[row] - row_slots[row] % SLOTS_PER_DAY if horizon_slots >= SLOTS_PER_DAY else row_slots[row]
            )
            lead_slots = row_slots - cutoff[batch.user_index]
            past = batch.take(lead_slots < 0)
            target_rows = np.flatnonzero(
                (lead_slots >= 0) & (lead_slots < horizon_slots) & np.isin(batch["user"], past.users)
            )
            target_rows = rng.permutation(target_rows)[: int(examples_per_cutoff * len(batch.users))]
            if len(target_rows):
                profiles = VisitProfiles.from_slots(past, xy)
                user_index = profiles.users.searchsorted(batch["user"][target_rows])
                yield LabeledQueries(
                    profiles.compute_features(user_index, row_slots[target_rows]),
                    profiles.find_columns(user_index, batch["place"][target_rows]),
                )

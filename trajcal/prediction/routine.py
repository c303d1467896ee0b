"""The default next-place model: it ranks the user's places from their history, and all others from city counts."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from trajcal.base.devices import to_tensor
from trajcal.base.tracks import Tracks
from trajcal.prediction.interface import FOLD_COUNT, CityStatistics, find_first_rows, iter_chunks
from trajcal.prediction.network import Network, RowPredictions, VisitWindows
from trajcal.prediction.routine_features import (
    CANDIDATE_COUNT,
    CANDIDATE_FEATURE_COUNT,
    CONTEXT_FEATURE_COUNT,
    compute_candidate_features,
    compute_city_features,
)
from trajcal.quality.layers import LayerConfig

_WIDTH = 64
_MASKED_LOGIT = -1e4
_CITY_FEATURE_COUNT = 8
_OTHER_COLUMN = CANDIDATE_COUNT  # the class of all non-candidate places, after the last candidate
_MAX_CITY_SCORES_PER_STEP = 40_000
_UNSEEN_SCALE = 10  # scales the offset's gradient, because only the few steps on validation days train it


class _CandidateInputs(NamedTuple):
    """The queries' candidates. `places` and `positions` count from 1, so that a zero is padding."""

    places: torch.Tensor  # [row, candidate]
    context: torch.Tensor  # [row, feature]
    covers_all_places: torch.Tensor  # [row, 1]
    positions: torch.Tensor  # this and the rest have one entry per candidate; its position in the flattened `places`
    rows: torch.Tensor
    features: torch.Tensor
    is_unseen: torch.Tensor


class _CityInputs(NamedTuple):
    """The queries for which the non-candidate places are ranked."""

    rows: torch.Tensor
    fold: torch.Tensor
    anchors_km: torch.Tensor
    log_transitions: torch.Tensor


class _TrainingBatch(NamedTuple):
    candidates: _CandidateInputs
    target_column: torch.Tensor  # [row]: the target's candidate, or `_OTHER_COLUMN`
    city: _CityInputs
    city_target: torch.Tensor  # [city row]
    city_scale: torch.Tensor  # [city row]: the number of rows that its loss stands for


class _CandidateRanking(NamedTuple):
    places: torch.Tensor  # as in `_CandidateInputs`
    log_probabilities: torch.Tensor  # [row, candidate or other]
    city_weights: torch.Tensor  # [row, feature]: coefficients for ranking the non-candidate places


class RoutineNetwork(Network):
    """A hierarchical softmax with no parameters per user or place, so it applies to users and places unseen in
    training.

    The first softmax covers the user's candidate places and one class for all others. The second distributes that class
    over the rest of the city. The city's counts leave out the user's own fold, so they cannot leak the target.

    One learned offset applies to candidates that nobody visited on the training days. Only the last rounds, which
    include the validation days, contain such candidates.
    """

    window = 1
    batch_size = 128
    learning_rate = 4e-3
    weight_decay = 5e-4
    max_round_targets = 32_000
    fine_tunes_on_validation_days = True
    is_capturable = True
    km: torch.Tensor
    popularity: torch.Tensor

    def __init__(self, city: CityStatistics, shape: LayerConfig) -> None:
        super().__init__(city, shape)
        self.place = nn.Linear(CANDIDATE_FEATURE_COUNT, _WIDTH)
        self.moment = nn.Sequential(nn.Linear(CONTEXT_FEATURE_COUNT, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH))
        self.rank = nn.Sequential(nn.Linear(_WIDTH, _WIDTH // 2), nn.ReLU(), nn.Linear(_WIDTH // 2, 1))
        self.direct = nn.Linear(CANDIDATE_FEATURE_COUNT, 1, bias=False)
        self.elsewhere = nn.Sequential(
            nn.Linear(2 * _WIDTH, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, 1 + _CITY_FEATURE_COUNT)
        )
        nn.init.zeros_(self.direct.weight)
        self.unseen = nn.Parameter(torch.zeros(()))
        self.register_buffer("km", torch.from_numpy(city.xy.T / 1_000).float().contiguous(), persistent=False)
        self.register_buffer("popularity", torch.from_numpy(np.log1p(city.visits.T)).contiguous(), persistent=False)

    def prepare_batch(self, visits: Tracks, windows: VisitWindows, context_length: int) -> Any:
        """Compute the features of the candidates and of the city, as CPU tensors.

        Args:
            visits: Visits, sorted by user and time.
            windows: Rows to predict from.
            context_length: Unused, since the features cover the user's history.
        """
        rows = windows.rows
        return self._prepare_candidates(visits, rows), self._prepare_city(visits, rows, np.arange(len(rows)))

    def forward(self, batch: tuple[_CandidateInputs, _CityInputs]) -> torch.Tensor:
        """Compute log-probabilities [query, place].

        Args:
            batch: Result of `prepare_batch`.
        """
        ranking = self._rank_candidates(batch[0])
        other_places = ranking.log_probabilities[:, _OTHER_COLUMN:] + self._rank_other_places(batch[1], ranking)
        return _set_candidates(other_places, ranking.places, ranking.log_probabilities[:, :_OTHER_COLUMN])

    def prepare_training_batch(self, visits: Tracks, windows: VisitWindows) -> _TrainingBatch:
        """Compute the features and targets. The city is scored only for rows whose target is not a candidate.

        In training with many places, only a sample of those rows is scored, and its loss is scaled up to all of them.

        Args:
            visits: Visits, sorted by user and time.
            windows: Rows to predict from.
        """
        rows = windows.rows
        candidates = self._prepare_candidates(visits, rows)
        target = visits["place"][rows + 1].astype(np.int64)
        is_target = candidates.places.numpy() == target[:, None] + 1
        target_column = np.where(is_target.any(axis=1), is_target.argmax(axis=1), _OTHER_COLUMN)
        other_rows = np.flatnonzero(target_column == _OTHER_COLUMN)
        max_sample_size = max(_MAX_CITY_SCORES_PER_STEP // self.city.places, 4) * max(len(rows) // self.batch_size, 1)
        sample = other_rows[:max_sample_size] if self.training else other_rows
        if not len(sample):  # empty tensors have crashed `index_add` on MPS, so one row is scored with a scale of 0
            sample = np.zeros(1, np.int64)
        return _TrainingBatch(
            candidates,
            to_tensor(target_column),
            self._prepare_city(visits, rows, sample),
            to_tensor(target[sample]),
            to_tensor(np.full(len(sample), len(other_rows) / len(sample))),
        )

    def compute_losses(self, training_batch: _TrainingBatch) -> torch.Tensor:
        """Compute the cross-entropy of each query, without scoring every place.

        Args:
            training_batch: Result of `prepare_training_batch`, on the network's device.
        """
        return self._compute_row_losses(training_batch, self._rank_candidates(training_batch.candidates))

    def evaluate_rows(self, visits: Tracks, rows: np.ndarray) -> RowPredictions:
        """Compute the loss and the best predictions among the candidates only, which avoids scoring every place.

        Args:
            visits: Visits, sorted by user and time.
            rows: Sorted indices of the visits that precede a target.
        """

        def prepare_chunk(chunk: slice) -> tuple[_TrainingBatch, torch.Tensor]:
            batch = self.prepare_training_batch(visits, VisitWindows(rows[chunk], np.ones_like(rows[chunk])))
            return batch, to_tensor(visits["place"][rows[chunk], None].astype(np.int64))

        def evaluate_chunk(batch: _TrainingBatch, current: torch.Tensor) -> tuple[torch.Tensor, ...]:
            ranking = self._rank_candidates(batch.candidates)
            places = ranking.places - 1
            scores = ranking.log_probabilities[:, :_OTHER_COLUMN]
            move_scores = scores.masked_fill(places == current, -torch.inf)
            top_places = (places.gather(1, values.argmax(dim=1)[:, None])[:, 0] for values in (scores, move_scores))
            return self._compute_row_losses(batch, ranking), *top_places

        chunks = iter_chunks(len(rows), 256 if self.device.type == "cpu" else 1_024)
        results = self._map_chunks(chunks, prepare_chunk, evaluate_chunk)
        return RowPredictions(*map(np.concatenate, zip(*results, strict=True)))

    def _prepare_candidates(self, visits: Tracks, rows: np.ndarray) -> _CandidateInputs:
        history = (visits["seen"], visits["time"], visits["slot"], visits["day"])
        fold = visits["user"][rows] % FOLD_COUNT
        places, features, context = compute_candidate_features(
            history, find_first_rows(visits, rows), rows, fold, self.city
        )
        positions = np.flatnonzero(places >= 0)
        covers_all_places = (places >= 0).sum(axis=1, keepdims=True) == self.city.places
        is_unseen = self.city.visits[places.ravel()[positions], -1] == 0
        by_candidate = positions + 1, positions // CANDIDATE_COUNT, features, is_unseen
        return _CandidateInputs(*map(to_tensor, (places + 1, context, covers_all_places, *by_candidate)))

    def _prepare_city(self, visits: Tracks, rows: np.ndarray, sample: np.ndarray) -> _CityInputs:
        rows = rows[sample]
        fold = visits["user"][rows] % FOLD_COUNT
        features = compute_city_features(visits["seen"], find_first_rows(visits, rows), rows, fold, self.city)
        return _CityInputs(*map(to_tensor, (sample, fold.astype(np.int64), *features)))

    def _compute_row_losses(self, batch: _TrainingBatch, ranking: _CandidateRanking) -> torch.Tensor:
        losses = nn.functional.nll_loss(ranking.log_probabilities, batch.target_column, reduction="none")
        city_log_probabilities = self._rank_other_places(batch.city, ranking)
        city_losses = nn.functional.nll_loss(city_log_probabilities, batch.city_target, reduction="none")
        return losses.index_add(0, batch.city.rows, city_losses * batch.city_scale)

    def _rank_candidates(self, inputs: _CandidateInputs) -> _CandidateRanking:
        context = self.moment(inputs.context)
        hidden = torch.relu(self.place(inputs.features) + context.index_select(0, inputs.rows))
        candidate_logits = (self.rank(hidden) + self.direct(inputs.features))[:, 0]
        candidate_logits = candidate_logits + _UNSEEN_SCALE * self.unseen * inputs.is_unseen
        logits = context.new_full((1 + inputs.places.numel(),), _MASKED_LOGIT)
        logits = logits.scatter(0, inputs.positions, candidate_logits)[1:]
        log_probabilities = logits.view(inputs.places.shape).log_softmax(dim=1)
        probabilities = nn.functional.pad(log_probabilities.detach().exp().flatten(), (1, 0))
        attention = probabilities.index_select(0, inputs.positions)
        pooled = torch.zeros_like(context).index_add(0, inputs.rows, attention[:, None] * hidden)
        state = torch.cat([context, pooled], dim=1)
        # The city's loss is noisy, so its gradient is stopped before the shared layers.
        city_weights = self.elsewhere(state.detach())[:, 1:]
        other_logit = (self.elsewhere(state)[:, :1] - 1).masked_fill(inputs.covers_all_places, _MASKED_LOGIT)
        return _CandidateRanking(
            inputs.places, torch.cat([log_probabilities, other_logit], dim=1).log_softmax(dim=1), city_weights
        )

    def _rank_other_places(self, inputs: _CityInputs, ranking: _CandidateRanking) -> torch.Tensor:
        """Compute the log-probability [row, place] of each place, given that the next place is not a candidate."""
        east = inputs.anchors_km[..., :1] - self.km[0]
        north = inputs.anchors_km[..., 1:] - self.km[1]
        log_proximity = east.square_().add_(north.square_()).nan_to_num_(0.0).add_(0.1).log_().neg_()
        popularity = self.popularity.index_select(0, inputs.fold)
        features = torch.cat(
            [log_proximity, log_proximity[:, :1].exp() / 4, inputs.log_transitions, popularity[:, None]], dim=1
        )
        logits = (ranking.city_weights.index_select(0, inputs.rows)[:, None] @ features)[:, 0]
        places = ranking.places.index_select(0, inputs.rows)
        return _set_candidates(logits, places, logits.new_full(places.shape, _MASKED_LOGIT)).log_softmax(dim=1)


def _set_candidates(scores: torch.Tensor, places: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return `scores` [row, place] with `values` at `places`, which count from 1. Padding goes to a dropped column."""
    return nn.functional.pad(scores, (1, 0)).scatter(1, places, values)[:, 1:]

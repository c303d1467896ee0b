"""Per-user place forecasts for future slots, and their aggregation into expected people per place."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from trajcal.base.days import SLOTS_PER_DAY
from trajcal.base.hashing import compute_user_keys
from trajcal.base.tracks import Tracks
from trajcal.prediction.interface import NextPlaceModel
from trajcal.prediction.multi_step.decoding import decode_days
from trajcal.prediction.multi_step.features import OTHER_COLUMN, VisitProfiles, to_slot_numbers
from trajcal.prediction.multi_step.network import MultiStepNetwork, iter_user_batches

_MAX_SLOTS_SINCE_OBSERVED = 2


class PlaceForecast(NamedTuple):
    """The forecast for a batch of users. Probability mass not given to a candidate belongs to all other places."""

    users: np.ndarray
    places: np.ndarray  # [user, candidate], padded with -1
    probabilities: np.ndarray  # [user, slot, candidate]
    selected_columns: np.ndarray  # [user, slot]: the column in `places` of the rank 1 place

    @property
    def selected_places(self) -> np.ndarray:
        return np.take_along_axis(self.places, self.selected_columns, axis=1)


@dataclass(frozen=True)
class MultiStepForecaster:
    """A trained network with the settings needed to forecast any user from their occupied slots."""

    network: MultiStepNetwork
    xy: np.ndarray  # [place, 2], in metres
    decodes_sequences: bool  # whether the places of a day are selected jointly, by `decode_days`

    def iter_forecasts(self, slots: Tracks, slot_numbers: np.ndarray) -> Iterator[PlaceForecast]:
        """Yield forecasts, one batch of users at a time.

        Args:
            slots: The users' history, from `find_occupied_slots`.
            slot_numbers: Slots to forecast, in half hours since 1970-01-01 local time.
        """
        days = np.unique(slot_numbers // SLOTS_PER_DAY)
        query_slots = (
            (days[:, None] * SLOTS_PER_DAY + np.arange(SLOTS_PER_DAY)).ravel()
            if self.decodes_sequences
            else np.unique(slot_numbers)
        )
        for past in iter_user_batches(slots):
            profiles = VisitProfiles.from_slots(past, self.xy)
            probabilities = self.network.predict_probabilities(profiles, query_slots)[..., :OTHER_COLUMN]
            selected = probabilities.argmax(axis=2)
            for user_index in range(len(past.users) if self.decodes_sequences else 0):
                user_past = past.take(slice(*past.offsets[user_index : user_index + 2]))
                by_day = probabilities[user_index].reshape(len(days), SLOTS_PER_DAY, -1)
                selected[user_index] = decode_days(
                    by_day, days, profiles.candidates[user_index], user_past, self.xy
                ).ravel()
            positions = query_slots.searchsorted(slot_numbers)
            yield PlaceForecast(
                profiles.users, profiles.candidates, probabilities[:, positions], selected[:, positions]
            )


def compute_fallback_shares(slots: Tracks, place_count: int) -> np.ndarray:
    """Compute each place's share of visits to non-candidate places, in proportion to its distinct visitors.

    Args:
        slots: Occupied slots of a sample of users.
        place_count: Number of places in the study.
    """
    visitor_counts = np.bincount(
        np.unique(slots.user_index * place_count + slots["place"]) % place_count, minlength=place_count
    )
    return visitor_counts / visitor_counts.sum()


def rank_forecast_places(forecast: PlaceForecast, times: np.ndarray, rank_count: int) -> Tracks:
    """List each user's top places per slot: the selected place first, then the others by probability.

    Args:
        forecast: Forecast for a batch of users.
        times: Start of each forecast slot, in microseconds since the epoch.
        rank_count: Maximum number of places per user and slot.

    Returns:
        Rows (user, time, rank, block, probability).
    """
    is_selected = forecast.selected_columns[..., None] == np.arange(forecast.places.shape[1])
    column = np.argsort(-(forecast.probabilities + is_selected), axis=2, kind="stable")[..., :rank_count]
    block = np.take_along_axis(forecast.places[:, None], column, axis=2)
    user_index, slot, rank = np.nonzero(block >= 0)
    probability = np.take_along_axis(forecast.probabilities, column, axis=2)[block >= 0].astype(np.float64)
    rows = {"user": forecast.users[user_index], "time": times[slot], "rank": rank + 1}
    return Tracks(rows | {"block": block[block >= 0], "probability": probability})


def sum_expected_people(
    forecast: PlaceForecast, fallback_shares: np.ndarray, is_counted: np.ndarray | None = None
) -> np.ndarray:
    """Sum a forecast's probabilities into expected people [slot, place].

    Args:
        forecast: Forecast for a batch of users.
        fallback_shares: Distribution [place] of the probability of being at no candidate.
        is_counted: Mask [user, slot] of the entries to sum. By default, all.
    """
    is_counted = np.ones(forecast.selected_columns.shape) if is_counted is None else is_counted
    probabilities = forecast.probabilities * is_counted[..., None]
    people = np.outer(np.maximum(is_counted - probabilities.sum(axis=2), 0).sum(axis=0), fallback_shares)
    user_index, column = np.nonzero(forecast.places >= 0)
    np.add.at(people.T, forecast.places[user_index, column], probabilities[user_index, :, column])
    return people


class PopulationAccumulator:
    """Sums forecasts into expected people per place and period, with user counts and keys for disclosure control."""

    def __init__(self, period_starts: np.ndarray, fallback_shares: np.ndarray) -> None:
        """Start with zero counts.

        Args:
            period_starts: For each forecast slot, the start time of the period that contains it.
            fallback_shares: Distribution [place] of the probability of being at no candidate.
        """
        self.times, self.period = np.unique(period_starts, return_inverse=True)
        self.fallback_shares = fallback_shares
        self.people = np.zeros((len(self.times), len(fallback_shares)))
        self.user_counts = np.zeros(self.people.shape, np.int64)
        self.cell_keys = np.zeros(len(fallback_shares), np.int64)

    def add_forecast(self, forecast: PlaceForecast) -> None:
        """Add a batch of users, averaging over the slots of each period.

        Args:
            forecast: Forecast for users that have not been added before.
        """
        slots_in_period = np.bincount(self.period)[self.period, None]
        np.add.at(self.people, self.period, sum_expected_people(forecast, self.fallback_shares) / slots_in_period)
        flat_index = self.period * len(self.fallback_shares) + forecast.selected_places
        user_index = np.arange(len(forecast.users))[:, None]
        np.add.at(
            self.user_counts.ravel(),
            np.unique(user_index * self.user_counts.size + flat_index) % self.user_counts.size,
            1,
        )
        user_index, column = np.nonzero(forecast.places >= 0)
        np.add.at(self.cell_keys, forecast.places[user_index, column], compute_user_keys(forecast.users)[user_index])

    def to_frame(self) -> pd.DataFrame:
        """Return rows (time, block, people, users, cell_key). `users` counts the users with that block at rank 1."""
        period, block = np.nonzero(self.people)
        counts = {"people": self.people[period, block], "users": self.user_counts[period, block]}
        return pd.DataFrame({"time": self.times[period], "block": block, **counts, "cell_key": self.cell_keys[block]})


def refine_next_slot(
    forecast: PlaceForecast, model: NextPlaceModel, visits: Tracks, slot_number: int, model_index: np.ndarray
) -> PlaceForecast:
    """Distribute the probability of moving with a next-place model, for users observed in the last hour.

    Other users may have moved more than once since their last record, so their forecast is unchanged.

    Args:
        forecast: Forecast of one slot.
        model: Trained next-place model.
        visits: Visits of at least the users in `forecast`.
        slot_number: The forecast slot, in half hours since 1970-01-01 local time.
        model_index: Index in `model` of each current place, or -1 for a place added after training. Visits to those are
            omitted from the model's history.
    """
    batch_visits = visits.take(np.isin(visits["user"], forecast.users))
    is_last = np.zeros(len(batch_visits), bool)
    is_last[batch_visits.offsets[1:] - 1] = True
    is_in_model = (model_index[batch_visits["place"]] >= 0) & (model_index[batch_visits["seen"]] >= 0)
    history = batch_visits.assign(
        place=model_index[batch_visits["place"]], seen=model_index[batch_visits["seen"]]
    ).take(is_in_model)
    rows = np.flatnonzero(
        (is_last & (slot_number - to_slot_numbers(batch_visits) <= _MAX_SLOTS_SINCE_OBSERVED))[is_in_model]
    )
    model_places = np.flatnonzero(model_index >= 0)
    if not len(rows) or len(model_places) < 2:
        return forecast
    scores = np.concatenate(list(model.predict_scores(history, rows)))[:, model_index[model_places]].astype(np.float64)
    user_index = forecast.users.searchsorted(history["user"][rows])
    scores[model_places == forecast.places[user_index, :1]] = -np.inf  # candidate 0 is the user's last observed place
    alternative_count = min(forecast.places.shape[1], len(model_places)) - 1
    top_columns = np.argsort(-scores, axis=1, kind="stable")[:, :alternative_count]
    places = forecast.places.copy()
    probabilities = forecast.probabilities.copy()
    places[user_index, 1:] = -1
    probabilities[user_index, 0, 1:] = 0
    places[user_index, 1 : alternative_count + 1] = model_places[top_columns]
    move_probability = 1 - probabilities[user_index, 0, :1]
    probabilities[user_index, 0, 1 : alternative_count + 1] = move_probability * np.take_along_axis(
        softmax(scores, axis=1), top_columns, axis=1
    )
    return PlaceForecast(forecast.users, places, probabilities, probabilities.argmax(axis=2))

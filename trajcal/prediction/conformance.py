"""Conformance checks of a user-defined network against the contract that training and evaluation rely on."""

from collections.abc import Callable

import numpy as np
import torch

from trajcal.base.days import SLOTS_PER_DAY, TEST
from trajcal.base.errors import InputError
from trajcal.base.tracks import Tracks
from trajcal.prediction.interface import find_query_rows
from trajcal.prediction.network import Network
from trajcal.prediction.synthetic import make_synthetic_visits
from trajcal.prediction.training import Trainer, TrainingConfig
from trajcal.quality.layers import LayerConfig

_USER_COUNT = 8
_PLACE_COUNT = 23
_LAYER_CONFIG = LayerConfig(width=16, place_width=8, time_width=4)


def check_network(network: type, **hyperparameters: object) -> None:
    """Train a network briefly on synthetic visits, and check that it meets the contract of `trajcal.Network`.

    It must return a finite score for every place, reduce its loss, and return the same scores on a second call and
    after its weights are reloaded. Its scores must not depend on later visits, on the cleaned `place` column (which
    uses later records), or on other users in the batch.

    Args:
        network: A subclass of `trajcal.Network`.
        **hyperparameters: Keyword arguments for its constructor.

    Raises:
        InputError: At the first violation, which the message names.
    """
    if not (isinstance(network, type) and issubclass(network, Network)):
        raise InputError(f"`network` must be a subclass of trajcal.Network, and not an instance; got {network!r:.80}.")
    visits, shards, city = make_synthetic_visits(_USER_COUNT, _PLACE_COUNT)
    rows = find_query_rows(visits, visits["part"] == TEST)

    def require_condition(condition: bool | np.bool_, violation: str) -> None:
        if not condition:
            raise InputError(f"{network.__name__} {violation}.")

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = network(city, _LAYER_CONFIG, **hyperparameters)
        require_condition(any(weight.requires_grad for weight in model.parameters()), "has no parameters to train")
        untrained = _predict_all_scores(model, visits, rows)
        expected_shape = (len(rows), _PLACE_COUNT)
        require_condition(
            untrained.shape == expected_shape, f"returned scores of shape {untrained.shape}; expected {expected_shape}"
        )
        require_condition(np.isfinite(untrained).all(), "returned scores that are not finite")
        loss = model.evaluate_rows(visits, rows).loss.mean()
        Trainer(model, shards, TrainingConfig(rounds=3, batch_size=max(model.batch_size // 8, 1))).fit()
        require_condition(
            model.evaluate_rows(visits, rows).loss.mean() < loss, "does not learn: its loss did not decrease"
        )
        reloaded = network(city, _LAYER_CONFIG, **hyperparameters)
        reloaded.load_state_dict(model.state_dict())
    scores = _predict_all_scores(model, visits, rows)
    require_condition(
        _is_close(scores, _predict_all_scores(model, visits, rows)),
        "returns different scores each time; disable randomness unless `self.training`",
    )
    require_condition(
        _is_close(scores, _predict_all_scores(reloaded, visits, rows)),
        "returns different scores once stored and reloaded; keep all state in parameters or buffers",
    )
    perturbations: dict[str, Callable[[Tracks], np.ndarray]] = {
        "depends on other users in the batch": lambda visits: visits["user"] > 0,
        "depends on later visits, which leaks the target": lambda visits: np.arange(len(visits)) > rows[0],
    }
    for violation, select_rows in perturbations.items():
        is_unchanged = ~select_rows(visits)[rows]
        require_condition(
            _is_close(
                scores[is_unchanged],
                _predict_all_scores(model, _perturb_visits(visits, select_rows(visits)), rows)[is_unchanged],
            ),
            violation,
        )
    relabeled = visits.assign(place=(visits["place"] + 1) % _PLACE_COUNT)
    require_condition(
        _is_close(scores, _predict_all_scores(model, relabeled, rows)),
        "reads the cleaned `place` column, which uses later records; read `seen`",
    )


def _predict_all_scores(model: Network, visits: Tracks, rows: np.ndarray) -> np.ndarray:
    return np.concatenate(list(model.predict_scores(visits, rows)))


def _is_close(first: np.ndarray, second: np.ndarray) -> bool:
    return np.allclose(first, second, rtol=1e-4, atol=1e-5)


def _perturb_visits(visits: Tracks, mask: np.ndarray) -> Tracks:
    """Return a copy of `visits` with different places and times in the rows of `mask`."""
    place = np.where(mask, (visits["place"] + 1) % _PLACE_COUNT, visits["place"])
    slot = np.where(mask, (visits["slot"] + 1) % SLOTS_PER_DAY, visits["slot"])
    return visits.assign(place=place, seen=place, slot=slot, time=visits["time"] + mask * 10**10)

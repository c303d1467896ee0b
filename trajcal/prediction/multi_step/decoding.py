"""Sequence decoding: joint selection of a day's places to maximise the expected GEO-BLEU.

The per-slot argmax favours the user's most frequent place: a stop made every morning, but at a varying time, never
ranks first. Among places of similar probability, the decoder selects those that raise the day's GEO-BLEU against the
user's own past days.
"""

import numpy as np

from trajcal.base.days import SLOTS_PER_DAY
from trajcal.base.kernels import kernel
from trajcal.base.tracks import Tracks, mark_run_starts
from trajcal.prediction.multi_step.features import is_weekend
from trajcal.prediction.multi_step.metrics import compute_geo_bleu, compute_place_distances, compute_proximity

_GEO_BLEU_WEIGHT = 4.0  # expected correct slots that one unit of a day's GEO-BLEU is worth
_MAX_REFERENCE_DAYS = 32
_SLOT_SHIFTS = (-1, 0, 1)  # each reference day is also used one slot earlier and one later
_HALF_LIFE_DAYS = 30.0
_OTHER_DAY_TYPE_WEIGHT = 0.25  # of a weekday as a reference for a weekend day, and the reverse
_MAX_ALTERNATIVES = 4
_MAX_PROBABILITY_GAP = 0.25  # between an alternative and the slot's most probable place


def decode_days(
    probabilities: np.ndarray, days: np.ndarray, candidates: np.ndarray, past: Tracks, xy: np.ndarray
) -> np.ndarray:
    """Select one user's place in every slot of the forecast days.

    Args:
        probabilities: Forecast probabilities [day, slot, candidate].
        days: Forecast days, in days since 1970-01-01.
        candidates: Place of each candidate column.
        past: The user's occupied slots.
        xy: Place coordinates [place, 2], in metres.

    Returns:
        The selected candidate column [day, slot].
    """
    places, place = np.unique(past["place"], return_inverse=True)
    place_proximity = compute_proximity(compute_place_distances(xy, candidates, places))
    starts = np.flatnonzero(mark_run_starts(past["day"]))
    past_days = past["day"][starts]
    diary = np.full((len(starts), SLOTS_PER_DAY + 2), -1)  # padded by one slot at each end for _SLOT_SHIFTS
    diary[past_days.searchsorted(past["day"]), past["slot"] + 1] = place
    selected = np.empty(probabilities.shape[:2], np.int64)
    for weekend in np.unique(is_weekend(days)):
        weight = 0.5 ** ((past_days[-1] - past_days) / _HALF_LIFE_DAYS)
        weight *= np.where(is_weekend(past_days) == weekend, 1.0, _OTHER_DAY_TYPE_WEIGHT)
        reference_days = np.argsort(-weight)[:_MAX_REFERENCE_DAYS]
        references = np.concatenate(
            [diary[reference_days, 1 + shift : 1 + shift + SLOTS_PER_DAY] for shift in _SLOT_SHIFTS]
        )
        is_day_type = is_weekend(days) == weekend
        gains = _compute_gains(
            probabilities[is_day_type].mean(axis=0),
            place_proximity,
            references,
            np.tile(weight[reference_days], len(_SLOT_SHIFTS)),
        )
        selected[is_day_type] = (probabilities[is_day_type] + gains).argmax(axis=2)
    return selected


def _compute_gains(
    probabilities: np.ndarray, place_proximity: np.ndarray, references: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Compute each candidate's weighted GEO-BLEU gain [slot, candidate], fixing the slots greedily in time order."""
    day = probabilities.argmax(axis=1)
    gains = np.zeros(probabilities.shape)
    for slot in range(SLOTS_PER_DAY):
        alternatives = np.argsort(-probabilities[slot])[:_MAX_ALTERNATIVES]
        alternatives = alternatives[
            probabilities[slot][alternatives] > max(probabilities[slot].max() - _MAX_PROBABILITY_GAP, 0.0)
        ]
        observed = np.flatnonzero(references[:, slot] >= 0)
        if len(alternatives) < 2 or len(observed) == 0:
            continue
        similarity = weights[observed] @ _score_alternatives(
            day, slot, alternatives, place_proximity, references[observed]
        )
        similarity *= _GEO_BLEU_WEIGHT / weights[observed].sum()
        gains[slot][alternatives] = similarity - similarity.min()
        day[slot] = (probabilities[slot] + gains[slot]).argmax()
    return gains


@kernel
def _score_alternatives(
    day: np.ndarray, slot: int, alternatives: np.ndarray, place_proximity: np.ndarray, references: np.ndarray
) -> np.ndarray:
    """Compute GEO-BLEU [reference, alternative] of `day`, with each alternative in `slot`, on observed slots."""
    similarity = np.empty((len(references), len(alternatives)))
    for n, reference in enumerate(references):
        observed = [index for index in range(SLOTS_PER_DAY) if reference[index] >= 0]
        pairs = np.empty((len(observed), len(observed)))
        for i in range(len(observed)):
            for j in range(len(observed)):
                pairs[i, j] = place_proximity[day[observed[i]], reference[observed[j]]]
        row = observed.index(slot)
        for k, alternative in enumerate(alternatives):
            for j in range(len(observed)):
                pairs[row, j] = place_proximity[alternative, reference[observed[j]]]
            similarity[n, k] = compute_geo_bleu(pairs)
    return similarity

"""Quality scoring of a data frame, without a study."""

import numpy as np
import pandas as pd

from trajcal.base.errors import InputError
from trajcal.cleaning.frames import require_columns, sort_frame
from trajcal.quality.consistency import ConsistencyScale, count_outliers, estimate_error_probability

_CLEAN_TOWER_COLUMN = "clean_tower_id"
_SITE_COLUMNS = ["tower_lon", "tower_lat"]


def score_records(
    records: pd.DataFrame, *, user: str = "user_id", time: str = "time", tower: str = "tower_id"
) -> pd.DataFrame:
    """Add each user's quality scores to their records. The rows keep their order, index and existing columns.

    All rows are used, so pass only training days if the scores will weight a model.

    Args:
        records: One row per record, with a user, a datetime and a tower id: raw, or from `clean_records`. Towers with
            the same `tower_lon` and `tower_lat`, if those columns exist, count as one site.
        user: Name of the user column.
        time: Name of the time column.
        tower: Name of the tower column.

    Returns:
        The records with the user's consistency `score`, from 0 (noisy) to 1. If they have a `clean_tower_id`, also with
        `chance_right`, the probability that it is correct, and `cleaned_score`, the user's mean of that.
    """
    require_columns(records, "records", user, time, tower)
    if conflicts := [name for name in ("score", "cleaned_score", "chance_right") if name in records]:
        raise InputError(f"`records` already has a column {conflicts[0]!r}, which scoring adds. Rename or drop it.")
    keys = _SITE_COLUMNS if set(_SITE_COLUMNS) <= set(records.columns) else [tower]
    site = records.groupby(keys, dropna=False, observed=True).ngroup().to_numpy(np.int32)
    tracks = sort_frame(records, user, time, site=site)
    input_order = np.argsort(tracks["row"])
    counts = count_outliers(tracks)
    scale = ConsistencyScale.fit(counts)
    new_columns = {"score": scale.compute_scores(counts)[tracks.user_index]}
    if _CLEAN_TOWER_COLUMN in records:
        require_columns(records, "records", _CLEAN_TOWER_COLUMN)
        clean = _map_towers_to_sites(records[_CLEAN_TOWER_COLUMN], records[tower], site)
        correct_probability = 1 - estimate_error_probability(tracks.assign(clean=clean[tracks["row"]]), scale)
        new_columns |= {
            "cleaned_score": (tracks.sum_by_user(correct_probability) / tracks.lengths)[tracks.user_index],
            "chance_right": correct_probability,
        }
    return records.assign(**{name: values[input_order] for name, values in new_columns.items()})


def _map_towers_to_sites(target_towers: pd.Series, observed_towers: pd.Series, site: np.ndarray) -> np.ndarray:
    """Return the site of each of `target_towers`. A tower that was never observed gets a new site index."""
    tower_index, towers = pd.factorize(np.concatenate([observed_towers, target_towers]))
    site_of_tower = site.max() + 1 + np.arange(len(towers))
    site_of_tower[tower_index[: len(observed_towers)]] = site
    return site_of_tower[tower_index[len(observed_towers) :]]

"""Export tables of the cleaning step."""

from typing import Any

import numpy as np
import pyarrow as pa

from trajcal.base.tracks import Tracks, mark_run_starts
from trajcal.cleaning.corrections import REASONS, get_cleaned_towers
from trajcal.cleaning.steps import CleanSummary
from trajcal.ingest.steps import RECORDS, TOWERS
from trajcal.ingest.steps.exports import FrameIterator, decode_labels, export_visits, iter_user_frames
from trajcal.ingest.steps.reading import get_projection
from trajcal.study import Artifact, Study

_SWAP_BOUND_QUANTILE = 0.95  # of a user's records at one pair; disclosure control clips the rest


def export_records(study: Study, cleaned: Artifact[Any]) -> FrameIterator:
    """Return batches of cleaned records with tower ids, coordinates in degrees and reason labels.

    Args:
        study: The study that holds the user ids.
        cleaned: Artifact of the cleaning step, or the records of a study of visits, which are not cleaned.
    """
    if cleaned.kind == RECORDS.kind:
        return export_visits(study, cleaned)
    towers = TOWERS.find_ancestor(cleaned)
    table = towers.read_frame("towers")
    tower_ids = pa.array(table["tower_id"])
    projection = get_projection(towers)

    def build_columns(rows: Tracks) -> dict[str, Any]:
        is_new = mark_run_starts(rows["x"], rows["y"])  # a stay repeats its position many times
        lon, lat = np.round(projection.to_degrees(rows["x"][is_new], rows["y"][is_new]), 6)[:, np.cumsum(is_new) - 1]
        return {
            "tower_id": decode_labels(tower_ids, rows["tower"]),
            "clean_tower_id": decode_labels(tower_ids, get_cleaned_towers(rows, table["site"].to_numpy())),
            "lon": lon,
            "lat": lat,
            "radius_m": rows["radius_m"].round(),
            "reason": decode_labels(REASONS, rows["reason"]),
        }

    return iter_user_frames(study, cleaned, "records", build_columns)


def export_noise_shares(study: Study, cleaned: Artifact[CleanSummary]) -> FrameIterator:
    """Yield each user's number of records, and the share of them that the cleaner changed.

    Args:
        study: The study that holds the user ids.
        cleaned: Artifact of the cleaning step.
    """
    users = cleaned.read_frame("users", ["user", "records", "noise_share"])
    ids = RECORDS.find_ancestor(cleaned).read_table("users")["user_id"].combine_chunks()
    users.insert(0, "user_id", decode_labels(ids, users.pop("user").to_numpy()))
    yield users


def export_swaps(study: Study, cleaned: Artifact[CleanSummary]) -> FrameIterator:
    """Yield the table of swapped site pairs, by descending record count.

    Args:
        study: Unused; part of the signature of every export.
        cleaned: Artifact of the cleaning step.
    """
    pairs = cleaned.read_frame("pairs").sort_values("records", ascending=False)
    if len(pairs):
        swaps = cleaned.read_frame("swaps")
        bound = 2 ** np.ceil(np.log2(swaps["records"].quantile(_SWAP_BOUND_QUANTILE)))
        clipped = swaps["records"].clip(upper=bound).groupby([swaps["a"], swaps["b"]]).sum()
        pairs = pairs.join(clipped.rename("records_clipped"), on=["a", "b"]).assign(records_bound=bound)
    tower_ids = TOWERS.find_ancestor(cleaned).read_table("sites")["tower_id"].to_numpy()
    yield pairs.assign(tower_id=tower_ids[pairs["a"]], other_tower_id=tower_ids[pairs["b"]])

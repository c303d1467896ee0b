"""Export tables of the diary and slot steps."""

from typing import Any

import numpy as np
import pandas as pd

from trajcal.base import progress
from trajcal.base.clock import to_datetime_index
from trajcal.base.tracks import Tracks
from trajcal.ingest.steps import RECORDS, TOWERS
from trajcal.ingest.steps.exports import FrameIterator, decode_labels, iter_user_frames
from trajcal.ingest.steps.reading import get_projection, read_block_ids
from trajcal.mobility.frames import format_gaps, format_stays, format_trips, format_users
from trajcal.mobility.slots import fill_slots
from trajcal.mobility.steps import DiariesSummary, SlotsSummary
from trajcal.study import Artifact, Study


def export_stays(study: Study, diaries: Artifact[DiariesSummary]) -> FrameIterator:
    """Return batches of stays, each with the id of a tower at its most frequent site.

    Args:
        study: The study that holds the user ids and time zone.
        diaries: Artifact of the diaries step.
    """
    towers = TOWERS.find_ancestor(diaries)
    tower_ids = towers.read_table("sites")["tower_id"]

    def build_columns(rows: Tracks) -> dict[str, Any]:
        return format_stays(rows, get_projection(towers), study.timezone) | {
            "tower_id": decode_labels(tower_ids, rows["site"])
        }

    return iter_user_frames(study, diaries, "stays", build_columns)


def export_trips(study: Study, diaries: Artifact[DiariesSummary]) -> FrameIterator:
    """Return batches of trips.

    Args:
        study: The study that holds the user ids and time zone.
        diaries: Artifact of the diaries step.
    """
    projection = get_projection(TOWERS.find_ancestor(diaries))
    return iter_user_frames(study, diaries, "trips", lambda rows: format_trips(rows, projection, study.timezone))


def export_gaps(study: Study, diaries: Artifact[DiariesSummary]) -> FrameIterator:
    """Return batches of the spans in which a user is outside the covered area or has no known position.

    Args:
        study: The study that holds the user ids and time zone.
        diaries: Artifact of the diaries step.
    """
    return iter_user_frames(study, diaries, "gaps", lambda rows: format_gaps(rows, study.timezone))


def export_users(study: Study, diaries: Artifact[DiariesSummary]) -> FrameIterator:
    """Return batches of user profiles, with their noise share and their home and work towers.

    Args:
        study: The study that holds the user ids.
        diaries: Artifact of the diaries step.
    """
    towers = TOWERS.find_ancestor(diaries)
    tower_ids = towers.read_table("sites")["tower_id"]

    def build_columns(rows: Tracks) -> dict[str, Any]:
        anchor_towers = {f"{name}_tower_id": decode_labels(tower_ids, rows[name]) for name in ("home", "work")}
        noise = {name: rows[name] for name in ("changed", "noise_share")}
        return format_users(rows, get_projection(towers)) | noise | anchor_towers

    return iter_user_frames(study, diaries, "users", build_columns)


def export_slots(study: Study, artifact: Artifact[SlotsSummary]) -> FrameIterator:
    """Yield, per shard, every half hour in which a user's block is known. A study of visits yields only its visits.

    Args:
        study: The study that holds the user ids and time zone.
        artifact: Artifact of the slots step.
    """
    user_ids = RECORDS.get_or_build(study).read_table("users")["user_id"].combine_chunks()
    ids = read_block_ids(artifact.load_parent("blocks"))
    for shard in range(artifact.shard_count):
        progress.report_progress("Exporting", shard / artifact.shard_count)
        visits = artifact.read_tracks("visits", shard)
        rows = fill_slots(visits) if artifact.parents["clean"] else visits.assign(visit=np.ones(len(visits), bool))
        yield pd.DataFrame(
            {
                "user_id": decode_labels(user_ids, rows["user"]),
                "time": to_datetime_index(rows["time"], study.timezone),
                "block_id": decode_labels(ids, rows["place"]),
                "visit": rows["visit"],
            }
        )

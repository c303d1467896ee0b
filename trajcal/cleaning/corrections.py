"""Reason codes of the cleaners' corrections, and counts of corrections per user and per pair of sites.

The reason "kept" applies only to a record that is positioned at its own site.
"""

import numpy as np
import pandas as pd

from trajcal.base.tracks import Tracks, mark_run_starts

REASONS = ("kept", "oscillation", "jump", "stable period", "impossible speed", "cycle", "place", "route")
KEPT, OSCILLATION, JUMP, STABLE, SPEED, CYCLE, PLACE, ROUTE = range(len(REASONS))

_EXPLANATIONS = {
    "kept": "{where}, left at the serving site.",
    "oscillation": "{where}, served by a neighbouring tower.",
    "jump": "{where}, served briefly by a distant tower.",
    "stable period": "{where}: a brief deviation next to a stable period at another site.",
    "impossible speed": "{where}: a round trip to that site would require an implausible speed.",
    "cycle": "{where}: the phone returned to another site within minutes.",
    "place": "{where}, served by the main site, and positioned where the observed towers overlap.",
    "route": "{where}, positioned within the tower's coverage and smoothed with the adjacent records.",
}
_LOCATION_LABELS = {"home": "At home", "work": "At work", "other": "At a place", "": "In transit"}


def explain_reason(reason: str, purpose: str) -> str:
    """Return a one-sentence explanation of a record's position.

    Args:
        reason: One of `REASONS`.
        purpose: Purpose of the record's stay, or "" in transit.
    """
    return _EXPLANATIONS[reason].format(where=_LOCATION_LABELS[purpose])


def get_cleaned_towers(cleaned: Tracks, site_of_tower: np.ndarray) -> np.ndarray:
    """Return each record's own tower if its site is unchanged, and otherwise the first tower of its cleaned site.

    Args:
        cleaned: Records with the columns tower, site and clean.
        site_of_tower: Site index of each tower.
    """
    first_tower = np.unique(site_of_tower, return_index=True)[1]
    return np.where(cleaned["clean"] == cleaned["site"], cleaned["tower"], first_tower[cleaned["clean"]])


def count_changes(cleaned: Tracks) -> Tracks:
    """Count each user's records whose site the cleaner changed.

    Args:
        cleaned: Records with the columns user, site and clean.

    Returns:
        One row per user, with user, records, changed and noise_share (changed / records).
    """
    changed = cleaned.sum_by_user(cleaned["clean"] != cleaned["site"])
    columns = {"records": cleaned.lengths, "changed": changed, "noise_share": changed / cleaned.lengths}
    return Tracks({"user": cleaned.users, **columns})


def count_moves(tracks: Tracks, column: str) -> int:
    """Count the changes of site between consecutive records of the same user.

    Args:
        tracks: Records sorted by user and time.
        column: Name of the column of sites.
    """
    return int(mark_run_starts(tracks["user"], tracks[column]).sum()) - len(tracks.users)


def count_swaps(cleaned: Tracks) -> pd.DataFrame:
    """Count the records that the cleaner moved between each pair of sites, in either direction.

    Args:
        cleaned: Records with the columns user, site and clean.

    Returns:
        One row per user and pair, with user, a, b (a < b) and records.
    """
    rows = np.flatnonzero(cleaned["clean"] != cleaned["site"])
    observed = cleaned["site"][rows]
    clean = cleaned["clean"][rows]
    site_count = int(cleaned["site"].max(initial=0)) + 1
    pair = np.minimum(observed, clean).astype(np.int64) * site_count + np.maximum(observed, clean)
    key = np.sort(cleaned.user_index[rows] * site_count**2 + pair)
    starts = np.flatnonzero(mark_run_starts(key))
    user_index, pair = np.divmod(key[starts], site_count**2)
    columns = {"a": (pair // site_count).astype(np.int32), "b": (pair % site_count).astype(np.int32)}
    return pd.DataFrame({"user": cleaned.users[user_index], **columns, "records": np.diff(starts, append=len(key))})

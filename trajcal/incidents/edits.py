"""The analyst's edits, stored in a form that still applies after the records or the tower table change."""

from typing import TypedDict

import numpy as np
import pandas as pd

from trajcal.base.projection import METERS_PER_DEGREE
from trajcal.incidents.schedule import OUTAGE, Incident

_MIN_DISMISSED_SHARE = 0.5  # of a detected incident's duration
_MAX_CENTER_SHIFT_M = 1_500


class Addition(TypedDict):
    """An added incident. Times are UTC microseconds, and towers are ids."""

    start: int
    end: int
    kind: str
    lost_share: float
    towers: list[str]


class Dismissal(TypedDict):
    """A dismissed incident. `center` is the approximate longitude and latitude of an outage, and otherwise empty."""

    start: int
    end: int
    kind: str
    center: list[float]


def resolve_addition(addition: Addition, towers: pd.DataFrame) -> Incident:
    """Convert an addition to an incident. Ids that the tower table no longer has are ignored.

    Args:
        addition: The stored edit.
        towers: The tower table, with `tower_id` and each row's number of `records`.
    """
    rows = np.flatnonzero(towers["tower_id"].isin(addition["towers"]))
    load_share = towers["records"].iloc[rows].sum() / towers["records"].sum() if addition["kind"] == OUTAGE else 1
    lost_share = addition["lost_share"]
    return Incident(addition["start"], addition["end"], addition["kind"], lost_share, lost_share * load_share, rows)


def make_dismissal(incident: Incident, towers: pd.DataFrame) -> Dismissal:
    """Create the edit that dismisses an incident.

    Args:
        incident: A detected incident.
        towers: The tower table, with `lon` and `lat`.
    """
    center = towers[["lon", "lat"]].iloc[incident.towers].median().round(2).tolist() if incident.kind == OUTAGE else []
    return {"start": incident.start, "end": incident.end, "kind": incident.kind, "center": center}


def is_dismissed_by(incident: Incident, dismissal: Dismissal, towers: pd.DataFrame) -> bool:
    """Return whether a dismissal applies to a detected incident, whose edges may have moved with new records.

    Args:
        incident: A detected incident.
        dismissal: The stored edit.
        towers: The tower table, with `lon` and `lat`.
    """
    overlap_us = min(incident.end, dismissal["end"]) - max(incident.start, dismissal["start"])
    if incident.kind != dismissal["kind"] or overlap_us < _MIN_DISMISSED_SHARE * (incident.end - incident.start):
        return False
    if incident.kind != OUTAGE:
        return True
    (lon, lat), (other_lon, other_lat) = make_dismissal(incident, towers)["center"], dismissal["center"]
    shift_degrees = np.hypot((lon - other_lon) * np.cos(np.radians(lat)), lat - other_lat)
    return bool(shift_degrees * METERS_PER_DEGREE <= _MAX_CENTER_SHIFT_M)

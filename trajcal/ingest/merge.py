"""Merging of several sources into one track per user, and the causes for which a row is rejected."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pyarrow as pa

from trajcal.base.kernels import kernel
from trajcal.base.tracks import Tracks, mark_run_starts

_BLANK_EVENT_SORT_KEY = np.iinfo(np.int16).max


class RejectCause(IntEnum):
    """Reason for rejecting a row. The values are stored in studies, so new members must be appended."""

    TOO_MANY_FIELDS = 0
    NO_USER = 1
    UNREADABLE_TIME = 2
    TIME_OUT_OF_RANGE = 3
    NO_TOWER = 4
    UNKNOWN_TOWER = 5
    TOWER_NOT_IN_SERVICE = 6
    DUPLICATE = 7
    ERASED_USER = 8
    FAR_OFF_DATE = 9


REJECT_CAUSE_LABELS = (
    "too many fields",
    "no user id",
    "unreadable time",
    "time out of range",
    "no tower",
    "unknown tower",
    "tower not in service",
    "duplicate",
    "erased user",
    "far-off date",
)


_UNKNOWN_TOWER = int(RejectCause.UNKNOWN_TOWER)
_NOT_IN_SERVICE = int(RejectCause.TOWER_NOT_IN_SERVICE)


@dataclass(frozen=True)
class SourceCodeMap:
    """Mapping from one source's tower keys and event codes to those of the study."""

    first_tower_row: np.ndarray  # for each tower key, its first row in the tower table
    tower_row_count: np.ndarray  # for each tower key, its number of rows in the tower table
    event_codes: np.ndarray


@dataclass(frozen=True)
class AcceptanceRules:
    """Criteria for accepting a row as a record. Times are UTC microseconds."""

    valid_from: np.ndarray  # for each row of the tower table
    valid_to: np.ndarray
    outlier_day_bounds: np.ndarray  # start and end of each outlier day, interleaved and sorted
    blank_event: int  # code of the empty event type, or -1


def merge_sources(sources: list[tuple[Tracks, SourceCodeMap]], rules: AcceptanceRules) -> tuple[Tracks, pa.Table]:
    """Merge the rows of several sources into one time-ordered track per user.

    Simultaneous records are ordered by tower and event, so the result is independent of the order of rows and files.

    Args:
        sources: Rows of the same users from each source, with that source's code map.
        rules: Tower validity periods and outlier days.

    Returns:
        The accepted records (user, time, tower, event) and the rejected rows (user, time, source, line, key, cause).
    """
    mapped_tracks = [
        source_tracks.assign(
            tower=_find_active_towers(
                source_tracks["key"],
                source_tracks["time"],
                code_map.first_tower_row,
                code_map.tower_row_count,
                rules.valid_from,
                rules.valid_to,
            ),
            event=code_map.event_codes[source_tracks["event"]],
            source=np.full(len(source_tracks), source_index, np.int16),
        )
        for source_index, (source_tracks, code_map) in enumerate(sources)
    ]
    rows = Tracks.merge_parts(mapped_tracks)
    if len(mapped_tracks) > 1 and ((np.diff(rows["time"]) < 0) & (np.diff(rows["user"]) == 0)).any():
        rows = rows.take(np.lexsort((rows["time"], rows["user"])))
    if len(rules.outlier_day_bounds):
        is_outlier_day = rules.outlier_day_bounds.searchsorted(rows["time"], "right") % 2 == 1
        rows["tower"][is_outlier_day] = -RejectCause.FAR_OFF_DATE
    accepted_indices, cause = _resolve_ties(rows, rules.blank_event)
    rejected = np.flatnonzero(cause)
    rejects = pa.table(
        {name: rows[name][rejected] for name in ("user", "time", "source", "line", "key")} | {"cause": cause[rejected]}
    )
    return Tracks({name: rows[name][accepted_indices] for name in ("user", "time", "tower", "event")}), rejects


@kernel
def _find_active_towers(
    key: np.ndarray,
    time: np.ndarray,
    first_row: np.ndarray,
    row_count: np.ndarray,
    valid_from: np.ndarray,
    valid_to: np.ndarray,
) -> np.ndarray:
    """Return each record's row in the tower table, or the negated `RejectCause` if it has none."""
    tower = np.empty(len(key), np.int32)
    for i in range(len(key)):
        tower[i] = -_NOT_IN_SERVICE if row_count[key[i]] else -_UNKNOWN_TOWER
        for row in range(first_row[key[i]], first_row[key[i]] + row_count[key[i]]):
            if valid_from[row] <= time[i] < valid_to[row]:
                tower[i] = row
    return tower


def _resolve_ties(rows: Tracks, blank_event: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the accepted rows in final order, and each row's reject cause (0 if accepted).

    Of duplicates, the first in file order is retained. A row without an event duplicates a row that has one.
    """
    cause = np.maximum(-rows["tower"], 0).astype(np.int8)
    starts_instant = mark_run_starts(rows["user"], rows["time"])
    tied = np.flatnonzero(~(starts_instant & np.roll(starts_instant, -1)))
    event = np.where(rows["event"][tied] == blank_event, _BLANK_EVENT_SORT_KEY, rows["event"][tied])
    instant = np.cumsum(starts_instant[tied])
    tower = rows["tower"][tied]
    order = np.lexsort((rows["line"][tied], rows["source"][tied], event, tower, instant))
    event, tower = event[order], tower[order]
    repeats_tower = ~mark_run_starts(instant, tower) & (tower >= 0)
    is_duplicate = repeats_tower & (~mark_run_starts(event) | (event == _BLANK_EVENT_SORT_KEY))
    cause[tied[order][is_duplicate]] = RejectCause.DUPLICATE
    ordered = np.arange(len(rows))
    ordered[tied] = tied[order]
    return (ordered[cause[ordered] == 0] if cause.any() else ordered), cause

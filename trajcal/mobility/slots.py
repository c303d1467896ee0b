"""Discretisation of records as in the paper: one block per half hour, keeping the first and last slot of each stay."""

import numpy as np

from trajcal.base.clock import DAY_US, to_wall_time
from trajcal.base.days import SLOT_US
from trajcal.base.kernels import kernel
from trajcal.base.tracks import Tracks, concatenate_ranges, mark_run_starts
from trajcal.incidents.schedule import IncidentSchedule
from trajcal.mobility.stays import find_mode


def to_slots(
    tracks: Tracks,
    block: np.ndarray,
    causal_block: np.ndarray,
    timezone: str,
    incidents: IncidentSchedule | None = None,
) -> Tracks:
    """Discretise records into half-hour visits.

    Each local day is a separate trajectory, so a stay that spans midnight has a first and last slot on both days.
    So has a stay on both sides of an incident's start or end.

    Args:
        tracks: Records with the columns user and time.
        block: Block of each record.
        causal_block: Block of each record, estimated without later records.
        timezone: IANA name of the local time zone.
        incidents: The incidents that interrupt stays.

    Returns:
        Visits with the columns user, time, place, seen, day and slot. `place` is the slot's most frequent `block`, the
        later one on a tie, and `seen` is the same for `causal_block`.
    """
    local_time = to_wall_time(tracks["time"], timezone)
    block_count = max(block.max(initial=0), causal_block.max(initial=0)) + 1
    offsets = tracks.offsets
    if incidents:
        slot_start = tracks["time"] - local_time % SLOT_US
        span_start, span_end = incidents.merge_spans()
        edge_count = span_start.searchsorted(slot_start + SLOT_US) + span_end.searchsorted(slot_start, "right")
        offsets = np.append(np.flatnonzero(mark_run_starts(tracks["user"], edge_count)), len(tracks))
    rows, place, causal_place = _select_slots(
        offsets, tracks["time"], local_time, block, causal_block, np.zeros(block_count, np.int32)
    )
    return _build_visits(
        tracks["user"][rows], tracks["time"][rows] - local_time[rows] % SLOT_US, local_time[rows], place, causal_place
    )


def as_visits(tracks: Tracks, timezone: str) -> Tracks:
    """Give imported visits the columns that `to_slots` returns, without discretising them.

    Args:
        tracks: Visits with the columns user, time and site.
        timezone: IANA name of the local time zone.
    """
    return _build_visits(
        tracks["user"], tracks["time"], to_wall_time(tracks["time"], timezone), tracks["site"], tracks["site"]
    )


def mark_interruptions(visits: Tracks, incidents: IncidentSchedule) -> Tracks:
    """Add the column `interrupted`, unless there is no incident.

    It marks the visits in an incident, and each user's first visit after one. What preceded such a visit is unknown, so
    it is no prediction target, and the time before it is no stay.

    Args:
        visits: Visits with the columns user and time.
        incidents: The incidents that interrupt stays.
    """
    if not incidents:
        return visits
    previous_time = np.where(mark_run_starts(visits["user"]), visits["time"], np.roll(visits["time"], 1))
    return visits.assign(interrupted=incidents.compute_overlap_us(previous_time, visits["time"] + SLOT_US) > 0)


def _build_visits(
    user: np.ndarray, time: np.ndarray, local_time: np.ndarray, place: np.ndarray, causal_place: np.ndarray
) -> Tracks:
    calendar_columns = {
        "day": (local_time // DAY_US).astype(np.int32),
        "slot": (local_time % DAY_US // SLOT_US).astype(np.int8),
    }
    return Tracks({"user": user, "time": time, "place": place, "seen": causal_place, **calendar_columns})


@kernel
def _select_slots(
    offsets: np.ndarray,
    time: np.ndarray,
    local_time: np.ndarray,
    block: np.ndarray,
    causal_block: np.ndarray,
    votes: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the first row, the block and the causal block of each retained slot."""
    rows = np.empty(len(time), np.int64)
    place = np.empty(len(time), np.int32)
    causal_place = np.empty(len(time), np.int32)
    visit_count = 0
    for user in range(len(offsets) - 1):
        start = offsets[user]
        day = -1
        slots_in_stay = 0
        while start < offsets[user + 1]:
            slot_end = time[start] - local_time[start] % SLOT_US + SLOT_US
            stop = start + 1
            while stop < offsets[user + 1] and time[stop] < slot_end:
                stop += 1
            slot_block = find_mode(block, start, stop, votes)
            is_same_stay = local_time[start] // DAY_US == day and place[visit_count - 1] == slot_block
            slots_in_stay = slots_in_stay + 1 if is_same_stay else 1
            if slots_in_stay <= 2:  # from a stay's third slot on, each slot overwrites the previous one
                visit_count += 1
            rows[visit_count - 1] = start
            place[visit_count - 1] = slot_block
            causal_place[visit_count - 1] = find_mode(causal_block, start, stop, votes)
            day = local_time[start] // DAY_US
            start = stop
    return rows[:visit_count], place[:visit_count], causal_place[:visit_count]


def fill_slots(visits: Tracks) -> Tracks:
    """Expand visits to every slot between two visits to the same place that are at most a day apart.

    The slots before an interrupted visit are not filled.

    Args:
        visits: Visits with the columns user, time and place, and optionally interrupted.

    Returns:
        Slots with the same columns, and `visit`, which is true for the input rows.
    """
    gap = np.diff(visits["time"], append=0)
    is_same_stay = np.append(~mark_run_starts(visits["user"], visits["place"])[1:], False) & (gap <= DAY_US)
    if "interrupted" in visits.columns:
        is_same_stay &= ~np.roll(visits["interrupted"], -1)
    slot_counts = np.where(is_same_stay, np.maximum(gap // SLOT_US, 1), 1)
    slot_offset = concatenate_ranges(np.zeros(len(slot_counts), np.int64), slot_counts)
    columns = {name: visits[name].repeat(slot_counts) for name in ("user", "time", "place")}
    return Tracks(columns | {"time": columns["time"] + slot_offset * SLOT_US, "visit": slot_offset == 0})

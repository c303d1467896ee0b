"""Detection of all kinds of incident, in the order in which one can conceal another."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from trajcal.base.clock import HOUR_US
from trajcal.incidents.counts import QUARTERS_PER_DAY, CityCounts, FeedGrid
from trajcal.incidents.deliveries import Deficit, DeliveryDetector
from trajcal.incidents.outages import Outage, OutageDetector, TowerLayout
from trajcal.incidents.rotation import detect_id_rotation
from trajcal.incidents.scan import find_runs
from trajcal.incidents.schedule import MAJOR_CITY_SHARE, OUTAGE, UNKNOWN_TOWERS, Incident, IncidentSchedule

MIN_DAILY_USERS = 20  # with fewer, a silence may be the users' own, and a reported one would describe individuals
_MIN_UNKNOWN_SHARE = 0.005
_MIN_LISTED_USERS = 10
_MIN_BORDER_SHARE = 0.25


def detect_incidents(grid: FeedGrid, counts: CityCounts, load: np.ndarray, layout: TowerLayout) -> IncidentSchedule:
    """Detect the incidents of a feed, and whether its ids rotate.

    Args:
        grid: The axes of the counts.
        counts: Sum of `count_city` over all users.
        load: Sum of `count_tower_load`, shape (days with records, 24, towers).
        layout: The towers.
    """
    period_days, phase_us = detect_id_rotation(grid, counts)
    is_usable = grid.mark_delivered_quarters() & ~grid.mark_clock_changes()
    if np.quantile(counts.count_users(grid.day_indices * 24, 24), 0.75) < MIN_DAILY_USERS:
        is_usable[:] = False  # leaves only the days without any record
    rotation_hours = np.empty(0, np.int64)
    if period_days:
        first_hour = (phase_us // HOUR_US - 24 * grid.days[0]) % (24 * period_days)
        rotation_hours = np.arange(first_hour, 24 * grid.day_count, 24 * period_days)
    detector = DeliveryDetector(grid, counts, is_usable, is_usable, rotation_hours)
    # Each detector runs twice, the second time without its own findings among the references.
    if deficits := detector.find_silences():
        deficits = replace(detector, is_reference=_exclude_spans(is_usable, deficits)).find_silences()
    incidents = []
    if (is_usable := _exclude_spans(is_usable, deficits)).any():
        outages = OutageDetector(grid, load, layout, is_usable).find_outages()
        incidents += [
            Incident(*_to_instants(grid, outage), OUTAGE, outage.lost_share, outage.city_share, outage.towers)
            for outage in outages
        ]
        incidents += _iter_unknown_tower_incidents(grid, counts)
        is_usable = _exclude_spans(is_usable, (outage for outage in outages if outage.city_share >= MAJOR_CITY_SHARE))
        detector = replace(detector, is_usable=is_usable, is_reference=is_usable)
        if found := detector.find_deficits():
            deficits += replace(detector, is_reference=_exclude_spans(is_usable, found)).find_deficits()
    incidents += [
        Incident(*_to_instants(grid, deficit), deficit.kind, deficit.lost_share, deficit.lost_share)
        for deficit in deficits
    ]
    return IncidentSchedule.from_incidents(incidents, layout.site, period_days, phase_us)


def _exclude_spans(mask: np.ndarray, spans: Iterable[Deficit | Outage]) -> np.ndarray:
    mask = mask.copy()
    for span in spans:
        mask[max(span.start, 0) : span.stop] = False
    return mask


def _to_instants(grid: FeedGrid, span: Deficit | Outage) -> tuple[int, int]:
    start, end = grid.to_instants(np.array([span.start, span.stop]))
    return int(start), int(end)


def _iter_unknown_tower_incidents(grid: FeedGrid, counts: CityCounts) -> Iterator[Incident]:
    """Yield one incident for each run of delivered days on which many rows name a tower that has no position."""
    unknown = counts.unknown_records[grid.day_indices]
    rows = unknown + counts.records.reshape(-1, QUARTERS_PER_DAY).sum(axis=1)[grid.day_indices]
    is_affected = (unknown >= _MIN_UNKNOWN_SHARE * rows) & (counts.unknown_users[grid.day_indices] >= _MIN_LISTED_USERS)
    border = np.flatnonzero(
        counts.border_users >= np.maximum(_MIN_BORDER_SHARE * counts.tower_users, _MIN_LISTED_USERS)
    )
    for start, stop in find_runs(is_affected):
        share = unknown[start:stop].sum() / rows[start:stop].sum()
        days = np.array([grid.day_indices[start], grid.day_indices[stop - 1] + 1])
        first_time, end_time = grid.to_instants(days * QUARTERS_PER_DAY)
        yield Incident(int(first_time), int(end_time), UNKNOWN_TOWERS, share, share, border)

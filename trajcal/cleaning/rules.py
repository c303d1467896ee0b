"""Rule-based cleaning: the heuristics of Wu et al. 2014 and the cycle window of Wang and Chen 2018."""

from typing import NamedTuple

import numpy as np

from trajcal.base.clock import MINUTE_US, SECOND_US
from trajcal.base.kernels import inline_kernel, kernel
from trajcal.base.tracks import Tracks
from trajcal.cleaning.corrections import CYCLE, KEPT, SPEED, STABLE
from trajcal.cleaning.settings import CleanSettings


class _RuleRecords(NamedTuple):
    """Records whose `site` and `reason` the rules modify in place."""

    offsets: np.ndarray
    time: np.ndarray
    site: np.ndarray
    reason: np.ndarray


def apply_rules(tracks: Tracks, x: np.ndarray, y: np.ndarray, settings: CleanSettings) -> tuple[np.ndarray, np.ndarray]:
    """Apply the stable-period, speed and cycle rules in sequence, each to the output of the previous one.

    Args:
        tracks: Records with the columns user, time and site.
        x, y: Site coordinates in metres.
        settings: Thresholds of the rules.

    Returns:
        The cleaned site and the reason code of each record.
    """
    records = _RuleRecords(tracks.offsets, tracks["time"], tracks["site"].copy(), np.zeros(len(tracks), np.int8))
    jump_m = settings.jump_km * 1_000.0
    _apply_stable_period_rule(
        records, x, y, int(settings.stable_minutes * MINUTE_US), int(settings.settle_minutes * MINUTE_US), jump_m
    )
    _apply_speed_rule(records, x, y, settings.speed_kmh / 3.6 / SECOND_US, jump_m)
    returns = _find_returns(records, len(x), int(min(settings.cycle_minutes, settings.max_gap_minutes) * MINUTE_US))
    _apply_cycle_rule(records, returns, len(x))
    records.reason[records.site == tracks["site"]] = KEPT
    return records.site, records.reason


@inline_kernel
def _compute_site_distance(x: np.ndarray, y: np.ndarray, a: int, b: int) -> float:
    return np.sqrt((x[a] - x[b]) ** 2 + (y[a] - y[b]) ** 2)


@inline_kernel
def _assign_site(records: _RuleRecords, start: int, stop: int, site: int, reason: int) -> None:
    for i in range(start, stop):
        records.site[i] = site
        records.reason[i] = reason


@kernel
def _apply_stable_period_rule(
    records: _RuleRecords, x: np.ndarray, y: np.ndarray, min_duration: int, margin: int, jump_m: float
) -> None:
    """Reassign brief runs between two stable periods at one site, and distant runs just after a stable period."""
    offsets, time, site, _ = records
    for user in range(len(offsets) - 1):
        stop = offsets[user + 1]
        start = offsets[user]  # of the run of records at one site
        stable_end = -1  # the last record of the latest stable period
        for i in range(offsets[user], stop):
            if i + 1 < stop and site[i + 1] == site[i]:
                continue
            is_stable = time[i] - time[start] >= min_duration
            if stable_end >= 0 and time[start] - time[stable_end] <= margin:
                if is_stable and site[i] == site[stable_end]:
                    _assign_site(records, stable_end + 1, start, site[stable_end], STABLE)
                elif (
                    time[i] - time[stable_end] <= margin
                    and _compute_site_distance(x, y, site[i], site[stable_end]) > jump_m
                ):
                    _assign_site(records, start, i + 1, site[stable_end], STABLE)
            if is_stable:
                stable_end = i
            start = i + 1


@kernel
def _apply_speed_rule(records: _RuleRecords, x: np.ndarray, y: np.ndarray, max_speed: float, jump_m: float) -> None:
    """Reassign a distant excursion that ends near its start and whose round trip would exceed `max_speed`."""
    offsets, time, site, _ = records
    for user in range(len(offsets) - 1):
        start = offsets[user]
        for i in range(offsets[user] + 1, offsets[user + 1]):
            if site[i] == site[i - 1]:
                continue
            inbound_m = _compute_site_distance(x, y, site[start], site[i])
            if start > offsets[user] and inbound_m > jump_m:
                outbound_m = _compute_site_distance(x, y, site[start - 1], site[start])
                returns_nearby = 2 * _compute_site_distance(x, y, site[start - 1], site[i]) < min(outbound_m, inbound_m)
                if (
                    returns_nearby
                    and outbound_m > jump_m
                    and outbound_m + inbound_m > max_speed * (time[i] - time[start - 1])
                ):
                    _assign_site(records, start, i, site[start - 1], SPEED)
            start = i


@kernel
def _find_returns(records: _RuleRecords, site_count: int, window: int) -> np.ndarray:
    """Return, per record, the row at which the phone returns to its site within `window`, or 0."""
    offsets, time, site, _ = records
    latest = np.full(site_count, -1)
    returns = np.zeros(len(site), np.int32)
    for user in range(len(offsets) - 1):
        for i in range(offsets[user], offsets[user + 1]):
            previous_row = latest[site[i]]
            if offsets[user] <= previous_row < i - 1 and time[i] - time[previous_row] <= window:
                returns[previous_row] = i
            latest[site[i]] = i
    return returns


@kernel
def _apply_cycle_rule(records: _RuleRecords, returns: np.ndarray, site_count: int) -> None:
    """Assign each chain of overlapping cycles to its most frequent site, the earlier one on a tie."""
    site = records.site
    site_counts = np.zeros(site_count, np.int32)
    i = 0
    while i < len(site):
        start = i
        end = returns[i]
        while i < end:
            i += 1
            end = max(end, returns[i])
        best = site[start]
        for j in range(start, end + 1):
            site_counts[site[j]] += 1
            if site_counts[site[j]] > site_counts[best]:
                best = site[j]
        for j in range(start, end + 1):
            site_counts[site[j]] = 0
            if site[j] != best:
                _assign_site(records, j, j + 1, best, CYCLE)
        i += 1

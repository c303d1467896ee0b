"""Entry points of the cleaning methods, for complete tracks and for incremental updates.

An incremental update cleans the recent records together with a lead-in, the last few frozen days. It then matches each
resulting place to the user's frozen places, so that a place keeps its number and position from one update to the next.
"""

from typing import NamedTuple

import numpy as np

from trajcal.base.clock import MINUTE_US
from trajcal.base.kernels import inline_kernel, kernel
from trajcal.base.tracks import Tracks
from trajcal.cleaning.arrays import ensure_writable
from trajcal.cleaning.corrections import KEPT, OSCILLATION, PLACE, ROUTE
from trajcal.cleaning.coverage import RADIUS_IN_SIGMAS, TowerCoverage
from trajcal.cleaning.hmm import decode_sites
from trajcal.cleaning.network import RadioNetwork
from trajcal.cleaning.places import UserPlaces
from trajcal.cleaning.positions import DecodedRecords, estimate_positions, label_site_places
from trajcal.cleaning.rules import apply_rules
from trajcal.cleaning.settings import CleanSettings

_MATCH_DISTANCE_RADII = 0.4  # two places match within this fraction of their radii, added in quadrature
_UNMATCHED = -1


def clean_tracks(tracks: Tracks, network: RadioNetwork, settings: CleanSettings) -> Tracks:
    """Assign a cleaned site, a position and a reason to each record. No record is dropped.

    Args:
        tracks: Records with the columns user, time, tower and site.
        network: Fitted model of the radio network.
        settings: Cleaning method and its thresholds.

    Returns:
        `tracks` with these additional columns:

        - `clean`: the estimated site of the phone.
        - `causal`: the same estimate without later records. Forecasts use it, because `clean` depends on future
        records.
        - `x`, `y`, `radius_m`: the position and its 80% error radius, in metres.
        - `place`: the user's place number, or `IN_TRANSIT`.
        - `reason`: an index into `REASONS`.
    """
    tracks = ensure_writable(tracks)
    site = tracks["site"]
    swap_model = network.swaps
    certain_stay_duration = int(settings.stay_minutes * MINUTE_US)
    if settings.method == "hmm":
        max_gap = int(settings.max_gap_minutes * MINUTE_US)
        clean, state, causal = decode_sites(tracks.offsets, tracks["time"], site, swap_model, max_gap)
        decoded = DecodedRecords(tracks["time"], tracks["tower"], clean, state)
        positions = estimate_positions(
            tracks.offsets, decoded, network.coverage, swap_model.x, swap_model.y, certain_stay_duration
        )
        if (network.radius_scale != 1).any():
            positions.radius_m[:] *= _average_by_place(tracks, positions.place, network.radius_scale[tracks["tower"]])
        return tracks.assign(clean=clean, causal=causal, **positions._asdict())

    if settings.method == "rules":
        clean, reason = apply_rules(tracks, swap_model.x, swap_model.y, settings)
    else:
        clean, reason = site.copy(), np.full(len(site), KEPT, np.int8)
    variance = _compute_site_variances(network.coverage)
    zeros = np.zeros(len(variance), np.int32)
    site_places = UserPlaces(zeros, swap_model.x, swap_model.y, variance, zeros)
    return tracks.assign(
        clean=clean,
        causal=site,
        place=label_site_places(tracks.offsets, tracks["time"], clean, site_places, certain_stay_duration),
        x=swap_model.x.astype(np.float32)[clean],
        y=swap_model.y.astype(np.float32)[clean],
        radius_m=(RADIUS_IN_SIGMAS * np.sqrt(variance)).astype(np.float32)[clean],
        reason=reason,
    )


def _average_by_place(tracks: Tracks, place: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Replace the value of each record at a place by the mean over the user's records there."""
    key = tracks.offsets[tracks.user_index] + tracks.user_index + place + 1  # a user has at most one place per record
    means = np.bincount(key, values) / np.maximum(np.bincount(key), 1)
    return np.where(place >= 0, means[key], values)


def _compute_site_variances(coverage: TowerCoverage) -> np.ndarray:
    """Return, per site, the per-axis variance of the served phones' positions around the site, in m²."""
    antennas = coverage.antennas
    offset_squared = (coverage.x - antennas.x) ** 2 + (coverage.y - antennas.y) ** 2
    return np.bincount(antennas.site, coverage.variance + offset_squared / 2) / np.bincount(antennas.site)


class _PositionedRecords(NamedTuple):
    """Columns of cleaned records. The rows of user `i` are `first[i]:stop[i]`."""

    first: np.ndarray
    stop: np.ndarray
    place: np.ndarray
    x: np.ndarray
    y: np.ndarray
    radius_m: np.ndarray
    reason: np.ndarray

    @classmethod
    def from_tracks(cls, cleaned: Tracks, users: np.ndarray) -> _PositionedRecords:
        bounds = (cleaned["user"].searchsorted(users, side) for side in ("left", "right"))
        return cls(*bounds, *(cleaned[name] for name in cls._fields[2:]))


def clean_recent_records(
    frozen: Tracks, recent: Tracks, lead_in_start: int, network: RadioNetwork, settings: CleanSettings
) -> Tracks:
    """Clean new records consistently with earlier ones, without cleaning those again.

    Args:
        frozen: Cleaned records of the frozen days.
        recent: Raw records that follow `frozen`.
        lead_in_start: UTC time in microseconds from which `frozen` records are included as context.
        network: Fitted model of the radio network.
        settings: Cleaning method and its thresholds.

    Returns:
        `recent` with the columns that `clean_tracks` adds, and with the place numbers of `frozen` where places match.
    """
    lead_in = frozen.take(np.flatnonzero(frozen["time"] >= lead_in_start)).select(recent.columns)
    parts = [
        lead_in.assign(is_recent=np.zeros(len(lead_in), bool)),
        recent.assign(is_recent=np.ones(len(recent), bool)),
    ]
    window = clean_tracks(Tracks.merge_parts(parts), network, settings)
    is_recent = window.columns.pop("is_recent")
    lead_in_lengths = window.sum_by_user(~is_recent)
    _match_places(
        _PositionedRecords.from_tracks(frozen, window.users),
        _PositionedRecords.from_tracks(window, window.users),
        lead_in_lengths,
    )
    return window.take(is_recent)


@kernel
def _match_places(frozen: _PositionedRecords, window: _PositionedRecords, lead_in_lengths: np.ndarray) -> None:
    """Relabel each place in `window` with the number and position of its frozen match, or with an unused number."""
    for user, lead_in_length in enumerate(lead_in_lengths):
        frozen_rows, frozen_counts = _index_places(frozen, user)
        window_rows, _ = _index_places(window, user)
        match = np.full(len(window_rows), _UNMATCHED)
        _match_by_lead_in(frozen, window, user, lead_in_length, match, np.zeros(len(window_rows), np.int64))
        for place, row in enumerate(window_rows):
            if row >= 0 and match[place] == _UNMATCHED:
                match[place] = _match_by_position(frozen, frozen_rows, frozen_counts, window, row)
        for i in range(window.first[user], window.stop[user]):
            place = window.place[i]
            if place < 0:
                continue
            if match[place] == _UNMATCHED:
                window.place[i] = len(frozen_rows) + place
                continue
            window.place[i] = match[place]
            if window.reason[i] != ROUTE:
                row = frozen_rows[match[place]]
                window.x[i] = frozen.x[row]
                window.y[i] = frozen.y[row]
                window.radius_m[i] = frozen.radius_m[row]


@kernel
def _index_places(records: _PositionedRecords, user: int) -> tuple[np.ndarray, np.ndarray]:
    """Return, per place number of `user`, a row that holds its position (-1 if unused) and its record count."""
    rows = range(records.first[user], records.stop[user])
    place_count = 0
    for i in rows:
        place_count = max(place_count, records.place[i] + 1)
    representative_rows = np.full(place_count, -1)
    record_counts = np.zeros(place_count, np.int64)
    for i in rows:
        place = records.place[i]
        if place >= 0:
            record_counts[place] += 1
            if representative_rows[place] < 0 or records.reason[i] == PLACE or records.reason[i] == OSCILLATION:
                representative_rows[place] = i
    return representative_rows, record_counts


@inline_kernel
def _match_by_lead_in(
    frozen: _PositionedRecords,
    window: _PositionedRecords,
    user: int,
    lead_in_length: int,
    match: np.ndarray,
    vote_margin: np.ndarray,
) -> None:
    """Fill `match` by Boyer-Moore majority vote of the lead-in records, which have both a frozen and a window place."""
    for offset in range(lead_in_length):
        place = window.place[window.first[user] + offset]
        frozen_place = frozen.place[frozen.stop[user] - lead_in_length + offset]
        if place >= 0 and frozen_place >= 0:
            if vote_margin[place] == 0:
                match[place] = frozen_place
            vote_margin[place] += 1 if frozen_place == match[place] else -1


@inline_kernel
def _match_by_position(
    frozen: _PositionedRecords, frozen_rows: np.ndarray, record_counts: np.ndarray, window: _PositionedRecords, row: int
) -> int:
    """Return the frozen place with the most records within the match distance of `row`, or `_UNMATCHED`."""
    best = _UNMATCHED
    for place, frozen_row in enumerate(frozen_rows):
        if frozen_row < 0:
            continue
        distance_squared = (frozen.x[frozen_row] - window.x[row]) ** 2 + (frozen.y[frozen_row] - window.y[row]) ** 2
        max_distance_squared = _MATCH_DISTANCE_RADII**2 * (frozen.radius_m[frozen_row] ** 2 + window.radius_m[row] ** 2)
        if distance_squared <= max_distance_squared and (
            best == _UNMATCHED or record_counts[place] > record_counts[best]
        ):
            best = place
    return best

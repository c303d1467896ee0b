"""Agglomerative clustering of one user's records into places, each a point with a serving-tower distribution.

A *segment* is a run of records with one cleaned site, and starts as a place of its own. In descending order of size, a
place is merged into a larger one nearby if that raises the marginal likelihood, which has three factors:

- towers: a place's serving-tower distribution has a Dirichlet prior centred on the coverage model's prediction;
- durations: each place has its own departure rate, so a trip within a short gap is unlikely;
- returns: a trip leads to a known place in proportion to its visit count, or else to a new place.
"""

from math import lgamma
from typing import NamedTuple

import numpy as np

from trajcal.base.clock import HOUR_US, MINUTE_US
from trajcal.base.kernels import inline_kernel, kernel
from trajcal.cleaning.coverage import TowerCoverage, compute_serving_probability, compute_tower_weight, locate_place
from trajcal.cleaning.hmm import OUTLIER, STAYING

_MAX_HISTOGRAM_TOWERS = 16  # when full, a new tower replaces the least frequent one
_REPEAT_WEIGHT, _FADING_TIME = 0.5, 8.0 * MINUTE_US

_MAX_MERGE_ROUNDS = 4
_SEGMENT_GAP = 30 * MINUTE_US  # after this gap, another tower of the same site starts a new segment
_DIRICHLET_CONCENTRATION = 1.5  # weight of the coverage model, in records
# The prior of a new place is uniform over the towers within this radius, plus this many more for sparse networks.
_NEW_PLACE_RADIUS_M, _NEW_PLACE_EXTRA_TOWERS = 3_500.0, 40.0
_SHORT_TRIP_ODDS = 2.7  # odds of a trip to a nearby place against one to any equally visited place
_MAX_MERGE_SIGMAS_SQUARED = 16.0  # places are compared only within four standard deviations of their main towers
_PRIOR_STAY_H = 1.0  # prior mean stay at a place, with the weight of one visit
_MIN_EXCLUSIVE_STAY_H, _MIN_EXCLUSIVE_WEIGHT = 8.0, 2.4  # means per visit; the weight is that of about four records
_MAX_GAP_H, _MIN_GAP_H = 3.0, 0.03
# A phone that is already travelling needs no additional trip to be observed elsewhere within this gap.
_TRANSIT_GAP_H, _TRANSIT_LOG_ODDS = 1 / 6, 2.0


class TowerHistograms(NamedTuple):
    """The serving-tower distribution of each place, in fixed-capacity arrays."""

    tower: np.ndarray  # [place, entry], by descending weight
    weight: np.ndarray  # [place, entry]: record count, with fast repeats discounted
    size: np.ndarray  # [place]: entries in use
    total: np.ndarray  # [place]: sum of the weights


@kernel
def allocate_histograms(place_count: int) -> TowerHistograms:
    """Allocate empty histograms.

    Args:
        place_count: Number of histograms.
    """
    tower = np.empty((place_count, _MAX_HISTOGRAM_TOWERS), np.int32)
    return TowerHistograms(
        tower, np.empty((place_count, _MAX_HISTOGRAM_TOWERS)), np.zeros(place_count, np.int32), np.zeros(place_count)
    )


@inline_kernel
def compute_repeat_weight(gap: int) -> float:
    """Return the weight of a record that repeats the previous tower. Slow fading correlates such records.

    Args:
        gap: Time since the previous record, in microseconds.
    """
    return _REPEAT_WEIGHT * gap / (gap + _FADING_TIME)


@inline_kernel
def add_to_histogram(histograms: TowerHistograms, place: int, tower: int, weight: float) -> None:
    """Add weight to a tower in place, keeping the entries sorted.

    Args:
        histograms: Histograms of all places.
        place: Index of the histogram to update.
        tower: Tower index.
        weight: Discounted record count to add.
    """
    entry = 0
    while entry < histograms.size[place] and histograms.tower[place, entry] != tower:
        entry += 1
    new_weight = weight
    if entry < histograms.size[place]:
        new_weight += histograms.weight[place, entry]
    elif entry < _MAX_HISTOGRAM_TOWERS:
        histograms.size[place] += 1
    else:
        entry -= 1
        histograms.total[place] -= histograms.weight[place, entry]
    while entry > 0 and histograms.weight[place, entry - 1] < new_weight:
        histograms.tower[place, entry] = histograms.tower[place, entry - 1]
        histograms.weight[place, entry] = histograms.weight[place, entry - 1]
        entry -= 1
    histograms.tower[place, entry] = tower
    histograms.weight[place, entry] = new_weight
    histograms.total[place] += weight


@inline_kernel
def get_histogram_weight(histograms: TowerHistograms, place: int, tower: int) -> float:
    """Return a tower's discounted record count at a place, or 0.

    Args:
        histograms: Histograms of all places.
        place: Histogram index.
        tower: Tower index.
    """
    for entry in range(histograms.size[place]):
        if histograms.tower[place, entry] == tower:
            return histograms.weight[place, entry]
    return 0.0


@inline_kernel
def estimate_histogram_centroid(
    histograms: TowerHistograms, place: int, coverage: TowerCoverage
) -> tuple[float, float, float]:
    """Approximate a place's x, y and variance by the towers' centroids, weighted by evidence and precision.

    Args:
        histograms: Histograms of all places.
        place: Histogram index.
        coverage: Coverage of all towers.
    """
    main_tower = histograms.tower[place, 0]
    east = north = precision = 0.0
    for entry in range(histograms.size[place]):
        tower = histograms.tower[place, entry]
        weight = compute_tower_weight(
            coverage, tower, main_tower, histograms.weight[place, entry] / histograms.weight[place, 0]
        )
        weight /= coverage.variance[tower]
        east += weight * coverage.x[tower]
        north += weight * coverage.y[tower]
        precision += weight
    return east / precision, north / precision, 1 / precision


@kernel
def locate_histogram(histograms: TowerHistograms, place: int, coverage: TowerCoverage) -> tuple[float, float, float]:
    """Return a place's posterior x, y and variance, as computed by `locate_place`.

    Args:
        histograms: Histograms of all places.
        place: Histogram index.
        coverage: Coverage of all towers.
    """
    size = histograms.size[place]
    return locate_place(coverage, histograms.tower[place, :size], histograms.weight[place, :size])


class _PlaceClusters(NamedTuple):
    """Cluster statistics with one entry per segment. An entry is valid while its segment is the root of a place."""

    histograms: TowerHistograms
    x: np.ndarray
    y: np.ndarray
    variance: np.ndarray
    visit_counts: np.ndarray
    hours: np.ndarray


class _SegmentLinks(NamedTuple):
    """Cluster membership, as one linked list of segments per place."""

    place: np.ndarray
    next_member: np.ndarray  # the next segment of the same place, or -1
    last_member: np.ndarray  # of the place whose root is this segment
    log_gap: np.ndarray  # log of the hours available for a trip to this segment


class _PlaceAdjacency(NamedTuple):
    """Per place, the transitions between its segments and those of the query place."""

    transition_counts: np.ndarray
    log_gaps: np.ndarray


class _MergeTargets(NamedTuple):
    """The places retained so far in a round, by descending size.

    Stored as parallel arrays, because one user can have thousands of places.
    """

    place: np.ndarray
    main_tower: np.ndarray
    x: np.ndarray
    y: np.ndarray
    tower_variance: np.ndarray
    is_candidate: np.ndarray  # for the query place


class UserPlaces(NamedTuple):
    """A user's places by descending record weight. `labels` holds the place of each record."""

    labels: np.ndarray
    x: np.ndarray
    y: np.ndarray
    variance: np.ndarray
    main_tower: np.ndarray


@kernel
def find_places(
    time: np.ndarray, tower: np.ndarray, clean: np.ndarray, state: np.ndarray, coverage: TowerCoverage
) -> UserPlaces:
    """Cluster one user's records into places, and estimate each place's position and variance.

    Args:
        time: UTC time of each record, in microseconds.
        tower: Serving tower of each record.
        clean: Cleaned site of each record.
        state: Decoded state of each record.
        coverage: Coverage of all towers.
    """
    starts = _split_segments(time, tower, clean, state)
    places, segments = _init_clusters(time, tower, state, starts, coverage)
    roots = np.arange(len(starts) - 1)
    for round_index in range(_MAX_MERGE_ROUNDS):
        previous_count = len(roots)
        roots = _run_merge_round(places, segments, roots, round_index == 0, coverage)
        if round_index > 0 and len(roots) == previous_count:
            break

    place_by_root = np.empty(len(segments.place), np.int32)
    x, y, variance = np.empty((3, len(roots)))
    main_tower = np.empty(len(roots), np.int32)
    for place, root in enumerate(roots):
        place_by_root[root] = place
        x[place], y[place], variance[place] = locate_histogram(places.histograms, int(root), coverage)
        main_tower[place] = places.histograms.tower[root, 0]
    labels = np.empty(len(time), np.int32)
    for segment, root in enumerate(segments.place):
        for i in range(starts[segment], starts[segment + 1]):
            labels[i] = place_by_root[root]
    return UserPlaces(labels, x, y, variance, main_tower)


@kernel
def _split_segments(time: np.ndarray, tower: np.ndarray, clean: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Return the first row of each segment, followed by the row count."""
    starts = np.zeros(len(time) + 1, np.int64)
    segment_count = 1
    for i in range(1, len(time)):
        is_late_tower_change = tower[i] != tower[i - 1] and time[i] - time[i - 1] > _SEGMENT_GAP
        if state[i] != OUTLIER and (clean[i] != clean[i - 1] or is_late_tower_change):
            starts[segment_count] = i
            segment_count += 1
    starts[segment_count] = len(time)
    return starts[: segment_count + 1]


@kernel
def _init_clusters(
    time: np.ndarray, tower: np.ndarray, state: np.ndarray, starts: np.ndarray, coverage: TowerCoverage
) -> tuple[_PlaceClusters, _SegmentLinks]:
    segment_count = len(starts) - 1
    places = _PlaceClusters(
        allocate_histograms(segment_count),
        np.empty(segment_count),
        np.empty(segment_count),
        np.empty(segment_count),
        np.ones(segment_count),
        np.zeros(segment_count),
    )
    segments = _SegmentLinks(
        np.arange(segment_count), np.full(segment_count, -1), np.arange(segment_count), np.zeros(segment_count)
    )
    for segment in range(segment_count):
        first = starts[segment]
        last = starts[segment + 1] - 1
        _count_towers(places.histograms, segment, time, tower, state, first, last)
        places.x[segment], places.y[segment], places.variance[segment] = estimate_histogram_centroid(
            places.histograms, segment, coverage
        )
        places.hours[segment] = (time[last] - time[first]) / HOUR_US
        if segment > 0:
            gap = (time[first] - time[first - 1]) / HOUR_US
            places.hours[segment - 1] += min(gap / 2, _MAX_GAP_H)
            places.hours[segment] += min(gap / 2, _MAX_GAP_H)
            segments.log_gap[segment] = np.log((gap + _MIN_GAP_H) / (1 + gap / _MAX_GAP_H))
            if state[first - 1] != STAYING and state[first] != STAYING and gap < _TRANSIT_GAP_H:
                segments.log_gap[segment] += _TRANSIT_LOG_ODDS
    return places, segments


@inline_kernel
def _count_towers(
    histograms: TowerHistograms,
    place: int,
    time: np.ndarray,
    tower: np.ndarray,
    state: np.ndarray,
    first: int,
    last: int,
) -> None:
    weight = 1.0
    for i in range(first, last + 1):
        if i < last and tower[i + 1] == tower[i]:
            weight += compute_repeat_weight(time[i + 1] - time[i])
            continue
        if state[i] != OUTLIER or histograms.size[place] == 0:
            add_to_histogram(histograms, place, tower[i], weight)
        weight = 1.0


@kernel
def _run_merge_round(
    places: _PlaceClusters, segments: _SegmentLinks, roots: np.ndarray, first_round: bool, coverage: TowerCoverage
) -> np.ndarray:
    """Merge each place into its best larger target, if any, and return the roots of the remaining places.

    The first round merges only places with the same main tower. Otherwise the daily segments of a workplace near home
    would
    be merged into home one by one, before their pooled evidence could separate them.
    """
    by_size = roots[np.argsort(-places.histograms.total[roots] - 1e-3 * places.hours[roots])]
    adjacency = _PlaceAdjacency(np.zeros(len(segments.place)), np.zeros(len(segments.place)))
    # Users with many places visit new ones more often. In the first round, most segments are not distinct places.
    new_place_weight = 2 + len(roots) * (0.125 if first_round else 0.5)
    visits = places.visit_counts[roots].sum() * (0.6 if first_round else 1.0)
    log_new_place_weight = np.log(new_place_weight)
    log_total_weight = np.log((visits + new_place_weight) / _SHORT_TRIP_ODDS)
    capacity = len(roots)
    targets = _MergeTargets(
        by_size.copy(),
        np.empty(capacity, np.int32),
        np.empty(capacity),
        np.empty(capacity),
        np.empty(capacity),
        np.empty(capacity, np.bool_),
    )
    retained_count = 0
    for place in by_size:
        _store_target(targets, retained_count, places, place, coverage)
        best_entry = retained_count
        if _mark_candidates(targets, retained_count, first_round):
            _count_transitions(segments, place, adjacency)
            best_entry = _select_target(
                places, targets, retained_count, adjacency, log_new_place_weight, log_total_weight, coverage
            )
            transition_count = adjacency.transition_counts[targets.place[best_entry]]
            _clear_transitions(segments, place, adjacency)
            if best_entry != retained_count:
                _merge_places(places, segments, place, targets.place[best_entry], transition_count, coverage)
                _store_target(targets, best_entry, places, targets.place[best_entry], coverage)
        retained_count += best_entry == retained_count
    return targets.place[:retained_count]


@inline_kernel
def _store_target(
    targets: _MergeTargets, entry: int, places: _PlaceClusters, place: int, coverage: TowerCoverage
) -> None:
    main_tower = places.histograms.tower[place, 0]
    targets.place[entry] = place
    targets.main_tower[entry] = main_tower
    targets.x[entry] = places.x[place]
    targets.y[entry] = places.y[place]
    targets.tower_variance[entry] = coverage.variance[main_tower]


@inline_kernel
def _mark_candidates(targets: _MergeTargets, query_entry: int, require_same_main_tower: bool) -> int:
    """Mark and count the merge candidates among the entries before `query_entry`. The loop is branch-free."""
    x = targets.x[query_entry]
    y = targets.y[query_entry]
    variance = targets.tower_variance[query_entry]
    main_tower = targets.main_tower[query_entry]
    candidate_count = 0
    for entry in range(query_entry):
        distance_squared = (x - targets.x[entry]) ** 2 + (y - targets.y[entry]) ** 2
        is_near = distance_squared <= _MAX_MERGE_SIGMAS_SQUARED * (variance + targets.tower_variance[entry])
        is_candidate = is_near & ((targets.main_tower[entry] == main_tower) | (not require_same_main_tower))
        targets.is_candidate[entry] = is_candidate
        candidate_count += is_candidate
    return candidate_count


@inline_kernel
def _count_transitions(segments: _SegmentLinks, place: int, adjacency: _PlaceAdjacency) -> None:
    segment = place
    while segment >= 0:
        if segment > 0:
            adjacency.transition_counts[segments.place[segment - 1]] += 1
            adjacency.log_gaps[segments.place[segment - 1]] += segments.log_gap[segment]
        if segment + 1 < len(segments.place):
            adjacency.transition_counts[segments.place[segment + 1]] += 1
            adjacency.log_gaps[segments.place[segment + 1]] += segments.log_gap[segment + 1]
        segment = segments.next_member[segment]


@inline_kernel
def _clear_transitions(segments: _SegmentLinks, place: int, adjacency: _PlaceAdjacency) -> None:
    segment = place
    while segment >= 0:
        for neighbor in (max(segment - 1, 0), min(segment + 1, len(segments.place) - 1)):
            adjacency.transition_counts[segments.place[neighbor]] = 0
            adjacency.log_gaps[segments.place[neighbor]] = 0
        segment = segments.next_member[segment]


@inline_kernel
def _select_target(
    places: _PlaceClusters,
    targets: _MergeTargets,
    query_entry: int,
    adjacency: _PlaceAdjacency,
    log_new_place_weight: float,
    log_total_weight: float,
    coverage: TowerCoverage,
) -> int:
    """Return the candidate entry with the highest merged likelihood, or `query_entry` if no merge improves it."""
    place = targets.place[query_entry]
    best = query_entry
    best_score = _score_new_place(places, place, coverage) + log_new_place_weight
    for entry in range(query_entry):
        if not targets.is_candidate[entry]:
            continue
        target = targets.place[entry]
        if _is_exclusive_of(places, place, target, coverage) and _is_exclusive_of(places, target, place, coverage):
            continue
        trip_penalty = adjacency.transition_counts[target] * log_total_weight - adjacency.log_gaps[target]
        score = _score_merged_place(places, place, target, adjacency.transition_counts[target], coverage) + trip_penalty
        if score > best_score:
            best = entry
            best_score = score
    return best


@inline_kernel
def _is_exclusive_of(places: _PlaceClusters, place: int, other: int, coverage: TowerCoverage) -> bool:
    """Return whether `place` has several long visits in which the main site of `other` never served.

    Oscillation interleaves the towers of one place. The Dirichlet likelihood ignores the order of records, and on a
    sparse network would explain whole days at two distant sites as such oscillation.
    """
    histograms, site = places.histograms, coverage.antennas.site
    visits = places.visit_counts[place]
    if visits < 2 or places.hours[place] < _MIN_EXCLUSIVE_STAY_H * visits:
        return False
    for entry in range(histograms.size[place]):
        if site[histograms.tower[place, entry]] == site[histograms.tower[other, 0]]:
            return False
    return histograms.total[place] >= _MIN_EXCLUSIVE_WEIGHT * visits


@inline_kernel
def _score_new_place(places: _PlaceClusters, place: int, coverage: TowerCoverage) -> float:
    """Return the log-likelihood of a place's records as a new place that was first observed through its main tower."""
    histograms = places.histograms
    main_tower = histograms.tower[place, 0]
    score = -np.log(np.pi * _NEW_PLACE_RADIUS_M**2 / coverage.area[main_tower] + _NEW_PLACE_EXTRA_TOWERS)
    if histograms.total[place] > 1:
        score += lgamma(_DIRICHLET_CONCENTRATION + 1) - lgamma(_DIRICHLET_CONCENTRATION + histograms.total[place])
        for entry in range(histograms.size[place]):
            tower = histograms.tower[place, entry]
            probability = compute_serving_probability(
                coverage, tower, coverage.x[main_tower], coverage.y[main_tower], coverage.variance[main_tower] / 2
            )
            conditioned_count = 1.0 if tower == main_tower else 0.0
            score += _compute_log_rising_factorial(
                _DIRICHLET_CONCENTRATION * probability + conditioned_count,
                histograms.weight[place, entry] - conditioned_count,
            )
    visits = places.visit_counts[place]
    return score + _score_stays(0.0, 0.0, visits, places.hours[place]) + _compute_log_rising_factorial(1.0, visits - 1)


@inline_kernel
def _score_merged_place(
    places: _PlaceClusters, place: int, target: int, transition_count: float, coverage: TowerCoverage
) -> float:
    """Return the log-likelihood of the records of `place` as further records of `target`."""
    histograms = places.histograms
    score = -_compute_log_rising_factorial(_DIRICHLET_CONCENTRATION + histograms.total[target], histograms.total[place])
    for entry in range(histograms.size[place]):
        tower = histograms.tower[place, entry]
        probability = compute_serving_probability(
            coverage, tower, places.x[target], places.y[target], places.variance[target] / 2
        )
        pseudo_count = _DIRICHLET_CONCENTRATION * probability + get_histogram_weight(histograms, target, tower)
        score += _compute_log_rising_factorial(pseudo_count, histograms.weight[place, entry])
    visits = places.visit_counts[target]
    added_visits = places.visit_counts[place] - transition_count
    return_score = _compute_log_rising_factorial(visits, added_visits)
    return score + return_score + _score_stays(visits, places.hours[target], added_visits, places.hours[place])


@inline_kernel
def _score_stays(visits: float, hours: float, added_visits: float, added_hours: float) -> float:
    """Return the log-likelihood of additional stays at a place, with the departure rate marginalised out."""
    visits += 1
    hours += _PRIOR_STAY_H
    score = _compute_log_rising_factorial(visits, added_visits)
    return score + visits * np.log(hours) - (visits + added_visits) * np.log(hours + added_hours)


@inline_kernel
def _compute_log_rising_factorial(start: float, steps: float) -> float:
    """Return log(start × (start + 1) × … × (start + steps - 1)), extended to real `steps`."""
    if steps == 0:
        return 0.0
    if steps == 1:
        return np.log(start)
    return lgamma(start + steps) - lgamma(start)


@inline_kernel
def _merge_places(
    places: _PlaceClusters,
    segments: _SegmentLinks,
    place: int,
    target: int,
    transition_count: float,
    coverage: TowerCoverage,
) -> None:
    histograms = places.histograms
    for entry in range(histograms.size[place]):
        add_to_histogram(histograms, target, histograms.tower[place, entry], histograms.weight[place, entry])
    places.visit_counts[target] += places.visit_counts[place] - transition_count
    places.hours[target] += places.hours[place]
    places.x[target], places.y[target], places.variance[target] = estimate_histogram_centroid(
        histograms, target, coverage
    )
    segment = place
    while segment >= 0:
        segments.place[segment] = target
        segment = segments.next_member[segment]
    segments.next_member[segments.last_member[target]] = place
    segments.last_member[target] = segments.last_member[place]

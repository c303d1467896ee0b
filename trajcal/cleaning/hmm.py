"""Hidden Markov model of stays and travel, decoded by Viterbi beam search. docs/cleaning.md has the equations.

The search keeps one hypothesis for each plausible stay, one for travel, and one for an outlier record during travel.
Time and memory are linear in a user's records and independent of their number of towers. The first pass is causal and
yields the causal sites. Later passes use parameters estimated from all of the user's records.

Scores are probabilities, rescaled at every record. A stay can be entered only from the best stay or from travel, so
paths are stored as linked *nodes*: one per record and state, with the best stay representing all stays.
"""

from typing import NamedTuple

import numpy as np

from trajcal.base.clock import SECOND_US
from trajcal.base.kernels import inline_kernel, kernel
from trajcal.cleaning.hmm_parameters import (
    OUTLIER,
    STAYING,
    TRAVELLING,
    SiteIndex,
    SwapModel,
    UserModel,
    UserSequence,
    compute_swap_probability,
    fit_user_model,
    index_user_sites,
)

_STATE_COUNT = 3
_MAX_REFINEMENT_PASSES = 2
_CONVERGENCE_SHARE = 0.03  # refinement stops when a pass changes less than this share of a user's records
_FIRST_REFIT_RECORDS = 8  # the causal pass refits the user model at this record count and at each doubling
_BEAM_WIDTH, _PRUNE_RATIO, _MIN_EXIT_SCORE = 8, 1e-3, 1e-5
_EMISSION_PRIOR_RECORDS = 10.0  # weight of the network's swap model against the user's own records at a site
_MEDIAN_TRIP_S = 2_400.0  # the gap after which half of trips have ended
_RESET_GAP_S = 1e6  # substituted for gaps over `max_gap`, across which nothing is inferred
_HYSTERESIS_S = 45.0  # a phone keeps its tower for about this long, so a faster repeat is not independent evidence
_VEHICLE_SPEED_M_S, _MAX_SPEED_M_S, _TRIP_SCALE_M = 8.0, 40.0, 7_000.0
_WALK_SHARE = 0.4  # of displacements
_WALK_RANGE_RATIO = 0.2  # range on foot relative to a vehicle's
# Removing a real move costs more than keeping an outlier, so outliers are penalised, further at the ends of a stay.
_OUTLIER_PENALTY, _BOUNDARY_PENALTY = 0.8, 0.4
_TRAVEL_OUTLIER_RATIO = 0.1  # outlier rate during travel, relative to the user's noise rate
# Such an outlier is spread over about this many sites, at this squared distance scale.
_OUTLIER_SITE_COUNT, _OUTLIER_SPACINGS_SQUARED = 120.0, 40.0


class _ViterbiBeam(NamedTuple):
    """Hypotheses and backpointers of one decoding pass."""

    stay_site: np.ndarray  # [stay in the beam]
    stay_score: np.ndarray
    stay_backpointer: np.ndarray  # the node from which the stay was entered
    exit_site: np.ndarray  # [state]: the best hypothesis at the previous record
    exit_score: np.ndarray
    node_site: np.ndarray  # [node]
    node_backpointer: np.ndarray  # the last node before this node's run of records


class _GapTransition(NamedTuple):
    """Transition probabilities for the time gap before a record."""

    seconds: float
    is_reset: bool  # the gap exceeds `max_gap`, or the record is the user's first
    stay_end_probability: float
    trip_end_probability: float
    reselect_probability: float  # that the phone selected its tower independently of the previous one
    hold_probability: float  # the complement if the record repeats the previous site, else 0
    range_squared: float  # squared scale of the displacement, in m²


@kernel
def decode_sites(
    offsets: np.ndarray, time: np.ndarray, site: np.ndarray, swaps: SwapModel, max_gap: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Decode the most probable sequence of sites and states for each user.

    Args:
        offsets: First row of each user, then the row count; shape (users + 1,).
        time: UTC time of each record, in microseconds.
        site: Observed site of each record.
        swaps: Emission model of the network.
        max_gap: Gap in microseconds across which nothing is inferred.

    Returns:
        Per record: the cleaned site, the state (`STAYING`, `TRAVELLING` or `OUTLIER`), and the causal site, which is
        estimated without later records.
    """
    clean = site.copy()
    state = np.full(len(site), TRAVELLING, np.int8)
    causal = site.copy()
    columns, rows_by_site, arrivals = np.zeros((3, len(swaps.x)), np.int32)
    index = SiteIndex(columns, rows_by_site, arrivals)
    for user in range(len(offsets) - 1):
        rows = slice(offsets[user], offsets[user + 1])
        _decode_user(
            UserSequence(time[rows], site[rows], clean[rows], state[rows], causal[rows]), index, swaps, max_gap
        )
    return clean, state, causal


@kernel
def _decode_user(track: UserSequence, index: SiteIndex, swaps: SwapModel, max_gap: int) -> None:
    record_count = len(track.site)
    sites = index_user_sites(track.site, index)
    beam = _allocate_beam(record_count)
    first = 0
    beam_size = 0
    pass_count = 0
    while pass_count <= _MAX_REFINEMENT_PASSES:
        is_causal = pass_count == 0
        stop = min(max(2 * first, _FIRST_REFIT_RECORDS), record_count) if is_causal else record_count
        model = fit_user_model(track, first if is_causal else record_count, is_causal, sites, index, swaps, max_gap)
        beam_size = _advance_beam(track, first, stop, beam_size, is_causal, beam, model, swaps, max_gap)
        changed_count = _decode_best_path(track, stop, beam)
        if not is_causal and changed_count < _CONVERGENCE_SHARE * record_count:
            break
        first = stop % record_count
        pass_count += stop == record_count
    for site in sites:
        index.row[site] = 0
        index.arrival_counts[site] = 0
    _reset_unsupported_sites(track, index.row, max_gap)
    for site in sites:
        index.column[site] = 0
        index.row[site] = 0


@kernel
def _allocate_beam(record_count: int) -> _ViterbiBeam:
    capacity = _BEAM_WIDTH + 3  # each record may add three stays before the beam is pruned
    return _ViterbiBeam(
        stay_site=np.empty(capacity, np.int32),
        stay_score=np.empty(capacity),
        stay_backpointer=np.empty(capacity, np.int32),
        exit_site=np.empty(_STATE_COUNT, np.int32),
        exit_score=np.empty(_STATE_COUNT),
        node_site=np.empty(_STATE_COUNT * record_count, np.int32),
        node_backpointer=np.empty(_STATE_COUNT * record_count, np.int32),
    )


@inline_kernel
def _advance_beam(
    track: UserSequence,
    first: int,
    stop: int,
    beam_size: int,
    is_causal: bool,
    beam: _ViterbiBeam,
    model: UserModel,
    swaps: SwapModel,
    max_gap: int,
) -> int:
    """Advance the search over the records `first:stop`, and return the new `beam_size`."""
    if first == 0:
        for state in range(_STATE_COUNT):
            beam.exit_site[state] = track.site[0]
            beam.exit_score[state] = 1.0 if state == TRAVELLING else 0.0
    for i in range(first, stop):
        observed_site = track.site[i]
        gap = _compute_transition(track, i, model.mean_stay_s, max_gap)
        if gap.is_reset:
            beam_size = 0
        for stay in range(beam_size):
            beam.stay_score[stay] *= 1 - gap.stay_end_probability

        # A stay may begin at the observed site, at the anchor that best explains it as an outlier, or at the next site.
        anchor = model.best_anchor[model.sites.column[observed_site]]
        next_site = observed_site if is_causal else track.site[min(i + 1, stop - 1)]
        beam_size = _start_stay(observed_site, i, beam_size, gap, track, beam, model, swaps)
        if anchor >= 0 and anchor != observed_site:
            beam_size = _start_stay(anchor, i, beam_size, gap, track, beam, model, swaps)
        if next_site not in (observed_site, anchor):
            beam_size = _start_stay(next_site, i, beam_size, gap, track, beam, model, swaps)

        travel_score, outlier_score = _score_travel(i, gap, track, beam, model.noise_rate, swaps)
        best_stay = _apply_stay_emissions(i, beam_size, gap, track, beam, model, swaps)
        scale = _store_exits(i, best_stay, travel_score, outlier_score, beam)
        if is_causal:
            track.causal[i] = beam.exit_site[_select_best_state(beam)]
        if i < len(track.site) - 1 and beam.exit_site[STAYING] != observed_site:
            beam.exit_score[STAYING] *= _BOUNDARY_PENALTY
        beam_size = _prune_beam(beam_size, _PRUNE_RATIO * beam.stay_score[best_stay], scale, beam)
    return beam_size


@inline_kernel
def _compute_transition(track: UserSequence, i: int, mean_stay_s: float, max_gap: int) -> _GapTransition:
    is_reset = i == 0 or track.time[i] - track.time[i - 1] > max_gap
    seconds = _RESET_GAP_S if is_reset else (track.time[i] - track.time[i - 1]) / SECOND_US + 1.0
    hold_probability = 1 / (1 + (seconds / _HYSTERESIS_S) ** 2)
    vehicle_range_squared = (_VEHICLE_SPEED_M_S * seconds) ** 2
    return _GapTransition(
        seconds=seconds,
        is_reset=is_reset,
        stay_end_probability=seconds / (seconds + mean_stay_s),
        trip_end_probability=seconds / (seconds + _MEDIAN_TRIP_S),
        reselect_probability=1 - hold_probability,
        hold_probability=hold_probability if i > 0 and track.site[i] == track.site[i - 1] else 0.0,
        range_squared=vehicle_range_squared * _TRIP_SCALE_M**2 / (vehicle_range_squared + _TRIP_SCALE_M**2),
    )


@inline_kernel
def _get_node_index(record: int, state: int) -> int:
    return _STATE_COUNT * record + state


@inline_kernel
def _compute_squared_distance(swaps: SwapModel, a: int, b: int) -> float:
    return (swaps.x[a] - swaps.x[b]) ** 2 + (swaps.y[a] - swaps.y[b]) ** 2


@inline_kernel
def _start_stay(
    site: int,
    i: int,
    beam_size: int,
    gap: _GapTransition,
    track: UserSequence,
    beam: _ViterbiBeam,
    model: UserModel,
    swaps: SwapModel,
) -> int:
    """Start a stay at `site` at record `i`, if it outscores an ongoing stay there. Return the new `beam_size`."""
    stay = 0
    while stay < beam_size and beam.stay_site[stay] != site:
        stay += 1
    if stay == beam_size:
        beam.stay_site[stay] = site
        beam.stay_score[stay] = 0.0
        beam.stay_backpointer[stay] = -1
        beam_size += 1
    # A single arrival is discounted almost to zero.
    return_probability = max(model.sites.arrival_counts[site] - 0.9, 0.0) / model.total_arrivals
    arrival_probability = (
        gap.trip_end_probability if site == track.site[i] else gap.trip_end_probability * _BOUNDARY_PENALTY
    )
    for state in (STAYING, _select_transit_state(beam)):
        origin = beam.exit_site[state]
        exit_probability = (
            beam.exit_score[state] * arrival_probability * (gap.stay_end_probability if state == STAYING else 1.0)
        )
        is_continuation = state == STAYING and origin == site and not gap.is_reset
        if is_continuation or exit_probability * (0.5 + return_probability) <= beam.stay_score[stay]:
            continue
        distance_squared = _compute_squared_distance(swaps, origin, site)
        max_distance_squared = (_MAX_SPEED_M_S * gap.seconds) ** 2 + 4 * swaps.spacing_squared[site]
        feasibility = 1 / (1 + (distance_squared / max_distance_squared) ** 2)
        score = exit_probability * (
            0.5 * _compute_move_probability(swaps, origin, site, distance_squared, gap.range_squared)
            + return_probability * feasibility
        )
        if score > beam.stay_score[stay]:
            beam.stay_score[stay] = score
            beam.stay_backpointer[stay] = _get_node_index(i - 1, state)
    return beam_size


@inline_kernel
def _score_travel(
    i: int, gap: _GapTransition, track: UserSequence, beam: _ViterbiBeam, noise_rate: float, swaps: SwapModel
) -> tuple[float, float]:
    """Fill the travel and outlier nodes of record `i`, and return their scores."""
    observed_site = track.site[i]
    travel_node = _get_node_index(i, TRAVELLING)
    outlier_node = _get_node_index(i, OUTLIER)
    beam.node_site[travel_node] = observed_site
    beam.node_site[outlier_node] = beam.exit_site[TRAVELLING]
    beam.node_backpointer[travel_node] = _get_node_index(i - 1, TRAVELLING)
    beam.node_backpointer[outlier_node] = _get_node_index(i - 1, TRAVELLING)
    travel_score = 0.0
    outlier_score = 0.0
    for state in range(_STATE_COUNT):
        if beam.exit_score[state] < _MIN_EXIT_SCORE:
            continue
        origin = beam.exit_site[state]
        distance_squared = _compute_squared_distance(swaps, origin, observed_site)
        continuation = (
            beam.exit_score[state]
            * (1 - gap.trip_end_probability)
            * (gap.stay_end_probability if state == STAYING else 1.0)
        )
        score = continuation * (
            gap.hold_probability
            + gap.reselect_probability
            * _compute_move_probability(swaps, origin, observed_site, distance_squared, gap.range_squared)
        )
        is_repeated_outlier = state == OUTLIER and gap.hold_probability > 0.5
        if score > travel_score and not is_repeated_outlier:
            travel_score = score
            beam.node_backpointer[travel_node] = _get_node_index(i - 1, state)
        if state == STAYING or origin == observed_site or gap.is_reset:
            continue
        outlier_probability = 1 / (
            _OUTLIER_SITE_COUNT
            * (1 + distance_squared / (_OUTLIER_SPACINGS_SQUARED * swaps.spacing_squared[origin])) ** 2
        )
        hold_probability = gap.hold_probability if state == OUTLIER else 0.0
        score = continuation * (
            hold_probability + gap.reselect_probability * _TRAVEL_OUTLIER_RATIO * noise_rate * outlier_probability
        )
        if score > outlier_score:
            outlier_score = score
            beam.node_site[outlier_node] = origin
            beam.node_backpointer[outlier_node] = _get_node_index(i - 1, state)
    return travel_score, outlier_score


@inline_kernel
def _apply_stay_emissions(
    i: int,
    beam_size: int,
    gap: _GapTransition,
    track: UserSequence,
    beam: _ViterbiBeam,
    model: UserModel,
    swaps: SwapModel,
) -> int:
    """Multiply each stay's score by the emission probability of record `i`, and return the index of the best stay."""
    observed_site = track.site[i]
    column = model.sites.column[observed_site]
    best_stay = 0
    for stay in range(beam_size):
        site = beam.stay_site[stay]
        row = model.sites.row[site]
        if site == observed_site:
            emission = 1 - model.noise_rate
        elif row > 0:
            emission = model.noise_rate * model.swap_probability[row, column]
        else:
            emission = model.noise_rate * compute_swap_probability(swaps, site, observed_site)
        if row > 0:
            own_count = 1.0 if track.state[i] == STAYING and track.clean[i] == site else 0.0  # leave-one-out
            emission = model.emission_counts[row, column] - own_count + _EMISSION_PRIOR_RECORDS * emission
            emission /= model.stay_record_counts[row] - own_count + _EMISSION_PRIOR_RECORDS
        if site != observed_site:
            emission *= _OUTLIER_PENALTY
        beam.stay_score[stay] *= gap.hold_probability + gap.reselect_probability * emission
        if beam.stay_score[stay] > beam.stay_score[best_stay]:
            best_stay = stay
    return best_stay


@inline_kernel
def _store_exits(i: int, best_stay: int, travel_score: float, outlier_score: float, beam: _ViterbiBeam) -> float:
    """Store the best stay's node and each state's exit, and return the factor that scales the best score to 1."""
    beam.node_site[_get_node_index(i, STAYING)] = beam.stay_site[best_stay]
    beam.node_backpointer[_get_node_index(i, STAYING)] = beam.stay_backpointer[best_stay]
    scale = 1 / max(beam.stay_score[best_stay], travel_score, outlier_score, 1e-300)
    beam.exit_score[STAYING] = beam.stay_score[best_stay] * scale
    beam.exit_score[TRAVELLING] = travel_score * scale
    beam.exit_score[OUTLIER] = outlier_score * scale
    for state in range(_STATE_COUNT):
        beam.exit_site[state] = beam.node_site[_get_node_index(i, state)]
    return scale


@inline_kernel
def _prune_beam(beam_size: int, min_score: float, scale: float, beam: _ViterbiBeam) -> int:
    """Drop stays below `min_score` or beyond the beam width, scale the others, and return their count."""
    retained_count = 0
    for stay in range(beam_size):
        if beam.stay_score[stay] >= min_score:
            _move_stay(beam, stay, retained_count)
            beam.stay_score[retained_count] *= scale
            retained_count += 1
    while retained_count > _BEAM_WIDTH:
        worst = 0
        for stay in range(retained_count):
            if beam.stay_score[stay] < beam.stay_score[worst]:
                worst = stay
        retained_count -= 1
        _move_stay(beam, retained_count, worst)
    return retained_count


@inline_kernel
def _move_stay(beam: _ViterbiBeam, source: int, target: int) -> None:
    beam.stay_site[target] = beam.stay_site[source]
    beam.stay_score[target] = beam.stay_score[source]
    beam.stay_backpointer[target] = beam.stay_backpointer[source]


@inline_kernel
def _decode_best_path(track: UserSequence, stop: int, beam: _ViterbiBeam) -> int:
    """Write the best path to `clean` and `state` before `stop`, and return the number of changed sites."""
    node = _get_node_index(stop - 1, _select_best_state(beam))
    changed_count = 0
    for i in range(stop - 1, -1, -1):
        if i <= beam.node_backpointer[node] // _STATE_COUNT:
            node = beam.node_backpointer[node]
        changed_count += track.clean[i] != beam.node_site[node]
        track.clean[i] = beam.node_site[node]
        track.state[i] = node % _STATE_COUNT
    return changed_count


@inline_kernel
def _select_transit_state(beam: _ViterbiBeam) -> int:
    return OUTLIER if beam.exit_score[OUTLIER] > beam.exit_score[TRAVELLING] else TRAVELLING


@inline_kernel
def _select_best_state(beam: _ViterbiBeam) -> int:
    transit_state = _select_transit_state(beam)
    return transit_state if beam.exit_score[transit_state] > beam.exit_score[STAYING] else STAYING


@inline_kernel
def _compute_move_probability(
    swaps: SwapModel, origin: int, site: int, distance_squared: float, range_squared: float
) -> float:
    """Return the probability that a moving phone's next record is at `site`: a heavy-tailed density times its area."""
    spacings = swaps.spacing_squared[origin] + swaps.spacing_squared[site]
    vehicle_scale = range_squared + spacings
    walk_scale = range_squared * _WALK_RANGE_RATIO**2 + spacings / 2
    density = (1 - _WALK_SHARE) * vehicle_scale**2 / (
        vehicle_scale + distance_squared
    ) ** 3 + _WALK_SHARE * walk_scale**2 / (walk_scale + distance_squared) ** 3
    return density * swaps.spacing_squared[site] * (2 / 3)


@inline_kernel
def _reset_unsupported_sites(track: UserSequence, last_segment: np.ndarray, max_gap: int) -> None:
    """Restore the observed site of any record whose cleaned site was not observed between the same two long gaps."""
    start = 0
    for stop in range(1, len(track.site) + 1):
        last_segment[track.site[stop - 1]] = start + 1
        if stop == len(track.site) or track.time[stop] - track.time[stop - 1] > max_gap:
            for i in range(start, stop):
                if last_segment[track.clean[i]] != start + 1:
                    track.clean[i] = track.site[i]
            start = stop

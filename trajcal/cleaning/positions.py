"""Position and error radius of each record: at one of the user's places, or on a smoothed route between them.

Routes are smoothed by a constant-velocity Kalman filter and a Rauch–Tung–Striebel pass.
"""

from typing import NamedTuple

import numpy as np

from trajcal.base.clock import MINUTE_US, SECOND_US
from trajcal.base.kernels import inline_kernel, kernel
from trajcal.cleaning.corrections import JUMP, OSCILLATION, PLACE, ROUTE
from trajcal.cleaning.coverage import RADIUS_IN_SIGMAS, TowerCoverage
from trajcal.cleaning.hmm import OUTLIER, TRAVELLING
from trajcal.cleaning.places import UserPlaces, find_places
from trajcal.cleaning.stop_classification import classify_stays, infer_stops_in_dense_journeys

IN_TRANSIT = -1  # place number of a record that belongs to no stay

_PROCESS_NOISE_M2_S3 = 0.5  # spectral density of the white-noise acceleration
_INITIAL_SPEED_STD_M_S = 15.0
_IRREDUCIBLE_VARIANCE_SHARE = 0.5  # share of a tower's variance that smoothing cannot remove

_MAX_ROUTE_GAP = 10 * MINUTE_US  # records further apart are positioned independently
_MAX_OVERSHOOT_DURATION = 2 * MINUTE_US
_OVERSHOOT_SIGMAS = 5.0
_OVERSHOOT_RECALL = 0.4  # share of overshoots that are detectable from the adjacent records
_OVERSHOOT_PRIOR_RECORDS = 600  # prior: one detected overshoot in this many records
_ROUTE_ERROR_M = 300.0
_REPEAT_PENALTY, _HYSTERESIS_TIME = 7.0, 1 * MINUTE_US  # a fast repeat of a tower is less informative than a handover
_JUMP_PENALTY = 100.0
_MIN_JUMP_M = 2_000.0  # a record this far from its cleaned site is treated as an outlier on the route
_TRANSIT_VARIANCE_SCALE = 1.2  # handovers lag, so a moving phone is farther from its tower than a stationary one


class _KalmanState(NamedTuple):
    """Position and velocity, with the covariance that both axes share."""

    x: float
    y: float
    velocity_x: float
    velocity_y: float
    position_variance: float
    covariance: float
    velocity_variance: float


@kernel
def smooth_route(
    time: np.ndarray, x: np.ndarray, y: np.ndarray, variance: np.ndarray, measurement_variance: np.ndarray
) -> None:
    """Smooth the positions of consecutive records in place.

    Args:
        time: UTC time of each record, in microseconds.
        x, y: Measured positions in metres; overwritten with the smoothed ones.
        variance: Per-axis variance of each position in m²; reduced in place.
        measurement_variance: Measurement noise that the filter assumes for each record, in m².
    """
    state = _KalmanState(x[0], y[0], 0.0, 0.0, 1e10, 0.0, _INITIAL_SPEED_STD_M_S**2)
    filtered = []
    for i in range(len(time)):
        gap_s = (time[i] - time[max(i - 1, 0)]) / SECOND_US
        state = _update_state(_predict_state(state, gap_s), x[i], y[i], measurement_variance[i])
        filtered.append(state)
    for i in range(len(time) - 1, -1, -1):
        if i < len(time) - 1:
            state = _smooth_state(filtered[i], state, (time[i + 1] - time[i]) / SECOND_US)
        x[i] = state.x
        y[i] = state.y
        variance_ratio = filtered[i].position_variance / measurement_variance[i]
        variance[i] *= _IRREDUCIBLE_VARIANCE_SHARE + (1 - _IRREDUCIBLE_VARIANCE_SHARE) * variance_ratio


@inline_kernel
def _predict_state(state: _KalmanState, gap_s: float) -> _KalmanState:
    return _KalmanState(
        state.x + state.velocity_x * gap_s,
        state.y + state.velocity_y * gap_s,
        state.velocity_x,
        state.velocity_y,
        state.position_variance
        + gap_s * (2 * state.covariance + gap_s * state.velocity_variance)
        + _PROCESS_NOISE_M2_S3 * gap_s**3 / 3,
        state.covariance + gap_s * state.velocity_variance + _PROCESS_NOISE_M2_S3 * gap_s**2 / 2,
        state.velocity_variance + _PROCESS_NOISE_M2_S3 * gap_s,
    )


@inline_kernel
def _update_state(predicted: _KalmanState, x: float, y: float, measurement_variance: float) -> _KalmanState:
    gain = predicted.position_variance / (predicted.position_variance + measurement_variance)
    velocity_gain = predicted.covariance / (predicted.position_variance + measurement_variance)
    innovation_x = x - predicted.x
    innovation_y = y - predicted.y
    return _KalmanState(
        predicted.x + gain * innovation_x,
        predicted.y + gain * innovation_y,
        predicted.velocity_x + velocity_gain * innovation_x,
        predicted.velocity_y + velocity_gain * innovation_y,
        predicted.position_variance * (1 - gain),
        predicted.covariance * (1 - gain),
        predicted.velocity_variance - velocity_gain * predicted.covariance,
    )


@inline_kernel
def _smooth_state(state: _KalmanState, next_state: _KalmanState, gap_s: float) -> _KalmanState:
    """Apply one Rauch–Tung–Striebel step from the smoothed `next_state`. The covariance is not updated."""
    predicted = _predict_state(state, gap_s)
    determinant = max(predicted.position_variance * predicted.velocity_variance - predicted.covariance**2, 1e-9)
    x, velocity_x = _smooth_axis(
        state, predicted, next_state.x - predicted.x, next_state.velocity_x - predicted.velocity_x, gap_s
    )
    y, velocity_y = _smooth_axis(
        state, predicted, next_state.y - predicted.y, next_state.velocity_y - predicted.velocity_y, gap_s
    )
    return _KalmanState(
        state.x + x / determinant,
        state.y + y / determinant,
        state.velocity_x + velocity_x / determinant,
        state.velocity_y + velocity_y / determinant,
        state.position_variance,
        state.covariance,
        state.velocity_variance,
    )


@inline_kernel
def _smooth_axis(
    state: _KalmanState, predicted: _KalmanState, position_residual: float, velocity_residual: float, gap_s: float
) -> tuple[float, float]:
    """Return the position and velocity corrections on one axis, times the determinant of the predicted covariance."""
    position_term = predicted.velocity_variance * position_residual - predicted.covariance * velocity_residual
    velocity_term = predicted.position_variance * velocity_residual - predicted.covariance * position_residual
    position = (state.position_variance + gap_s * state.covariance) * position_term + state.covariance * velocity_term
    velocity = (
        state.covariance + gap_s * state.velocity_variance
    ) * position_term + state.velocity_variance * velocity_term
    return position, velocity


class RecordPositions(NamedTuple):
    """Position estimates, as arrays with one entry per record. Lengths are in metres."""

    place: np.ndarray
    x: np.ndarray
    y: np.ndarray
    radius_m: np.ndarray
    reason: np.ndarray


class DecodedRecords(NamedTuple):
    """Records with the cleaned site and state from `decode_sites`."""

    time: np.ndarray
    tower: np.ndarray
    clean: np.ndarray
    state: np.ndarray


@kernel
def estimate_positions(
    offsets: np.ndarray,
    records: DecodedRecords,
    coverage: TowerCoverage,
    site_x: np.ndarray,
    site_y: np.ndarray,
    certain_stay_duration: int,
) -> RecordPositions:
    """Estimate each record's place, position, 80% error radius and reason.

    Args:
        offsets: First row of each user, then the row count; shape (users + 1,).
        records: Decoded records of all users.
        coverage: Coverage of all towers.
        site_x, site_y: Site coordinates in metres.
        certain_stay_duration: Duration in microseconds from which time at one place is always a stay.
    """
    record_count = len(records.time)
    x, y, radius = np.empty((3, record_count), np.float32)
    positions = RecordPositions(np.empty(record_count, np.int32), x, y, radius, np.empty(record_count, np.int8))
    for user in range(len(offsets) - 1):
        first = offsets[user]
        rows = slice(first, offsets[user + 1])
        time = records.time[rows]
        places = find_places(time, records.tower[rows], records.clean[rows], records.state[rows], coverage)
        overshoot_rate = _estimate_overshoot_rate(records.tower[rows], places, coverage)
        is_stay = classify_stays(time, places, certain_stay_duration, overshoot_rate)
        _merge_overshoots(time, places.labels, is_stay)
        _mark_approaches(time, records.state[rows], places.labels, is_stay)
        infer_stops_in_dense_journeys(time, places, is_stay)
        _assign_place_positions(records, first, places, is_stay, coverage, positions)
        is_stationary = _find_stationary_records(time, places.labels, is_stay, certain_stay_duration)
        start = 0
        while start < len(time):
            stop = start + 1
            if not is_stationary[start]:
                while stop < len(time) and not is_stationary[stop] and time[stop] - time[stop - 1] <= _MAX_ROUTE_GAP:
                    stop += 1
                _assign_route_positions(records, first + start, first + stop, coverage, site_x, site_y, positions)
            start = stop
    return positions


@inline_kernel
def _is_overshoot(tower: int, place: int, places: UserPlaces, coverage: TowerCoverage) -> bool:
    """Return whether `place` lies far outside the coverage of a `tower` that served it."""
    distance_squared = (coverage.x[tower] - places.x[place]) ** 2 + (coverage.y[tower] - places.y[place]) ** 2
    return distance_squared > _OVERSHOOT_SIGMAS**2 * (coverage.variance[tower] + places.variance[place])


@inline_kernel
def _estimate_overshoot_rate(tower: np.ndarray, places: UserPlaces, coverage: TowerCoverage) -> float:
    """Estimate the share of a user's records that are overshoots, from the detected ones."""
    overshoot_count = 0
    for i, place in enumerate(places.labels):
        overshoot_count += _is_overshoot(tower[i], place, places, coverage)
    return (overshoot_count + 1) / (_OVERSHOOT_RECALL * (len(tower) + _OVERSHOOT_PRIOR_RECORDS))


@inline_kernel
def _merge_overshoots(time: np.ndarray, place: np.ndarray, is_stay: np.ndarray) -> None:
    """Assign a brief non-stay between two stays at the same place to that place."""
    previous_stay_row = -1  # the last record of the latest stay
    for row in range(len(time)):
        if not is_stay[row]:
            continue
        if (
            0 <= previous_stay_row < row - 1
            and place[previous_stay_row] == place[row]
            and time[row - 1] - time[previous_stay_row + 1] <= _MAX_OVERSHOOT_DURATION
        ):
            for i in range(previous_stay_row + 1, row):
                place[i] = place[row]
                is_stay[i] = True
        previous_stay_row = row


@inline_kernel
def _mark_approaches(time: np.ndarray, state: np.ndarray, place: np.ndarray, is_stay: np.ndarray) -> None:
    """Mark travelling records at either end of a stay as in transit, if they are within minutes of the rest of it."""
    for i in range(1, len(time) - 1):
        is_arriving = not is_stay[i - 1] and place[i + 1] == place[i] and time[i + 1] - time[i] <= _MAX_ROUTE_GAP
        if is_arriving and state[i] == TRAVELLING:
            is_stay[i] = False
    for i in range(len(time) - 2, 0, -1):
        is_leaving = not is_stay[i + 1] and place[i - 1] == place[i] and time[i] - time[i - 1] <= _MAX_ROUTE_GAP
        if is_leaving and state[i] == TRAVELLING and is_stay[i - 1]:
            is_stay[i] = False


@kernel
def _find_stationary_records(
    time: np.ndarray, place: np.ndarray, is_stay: np.ndarray, certain_stay_duration: int
) -> np.ndarray:
    """Mask the stay records, except short stops in a densely sampled journey, where smoothing is more accurate."""
    is_stationary = is_stay.copy()
    first = 0
    for last in range(len(time) - 1):
        if place[last + 1] == place[last] and is_stay[last + 1] == is_stay[last]:
            continue
        is_densely_sampled = (
            first > 0 and max(time[first] - time[first - 1], time[last + 1] - time[last]) <= _MAX_ROUTE_GAP
        )
        if is_densely_sampled and time[last] - time[first] < certain_stay_duration:
            is_stationary[first : last + 1] = False
        first = last + 1
    return is_stationary


@inline_kernel
def _assign_place_positions(
    records: DecodedRecords,
    first: int,
    places: UserPlaces,
    is_stay: np.ndarray,
    coverage: TowerCoverage,
    positions: RecordPositions,
) -> None:
    site = coverage.antennas.site
    for row, place in enumerate(places.labels):
        i = first + row
        positions.place[i] = place if is_stay[row] else IN_TRANSIT
        if is_stay[row]:
            positions.x[i] = places.x[place]
            positions.y[i] = places.y[place]
            positions.radius_m[i] = RADIUS_IN_SIGMAS * np.sqrt(places.variance[place])
            if _is_overshoot(records.tower[i], place, places, coverage):
                positions.reason[i] = JUMP
            elif site[records.tower[i]] == site[places.main_tower[place]] == records.clean[i]:
                positions.reason[i] = PLACE
            else:
                positions.reason[i] = OSCILLATION


@kernel
def _assign_route_positions(
    records: DecodedRecords,
    first: int,
    stop: int,
    coverage: TowerCoverage,
    site_x: np.ndarray,
    site_y: np.ndarray,
    positions: RecordPositions,
) -> None:
    antennas = coverage.antennas
    x, y, variance, measurement_variance = np.empty((4, stop - first))
    for row, i in enumerate(range(first, stop)):
        tower = records.tower[i]
        clean = records.clean[i]
        # An omnidirectional tower's coverage is asymmetric, but the roads that it serves are centred on its site.
        is_directional = antennas.angular_loss_db[tower] > 0
        x[row] = coverage.x[tower] if is_directional else antennas.x[tower]
        y[row] = coverage.y[tower] if is_directional else antennas.y[tower]
        variance[row] = _TRANSIT_VARIANCE_SCALE * coverage.variance[tower]
        measurement_variance[row] = _ROUTE_ERROR_M**2
        if row > 0 and tower == records.tower[i - 1]:
            measurement_variance[row] *= 1 + _REPEAT_PENALTY / (
                1 + ((records.time[i] - records.time[i - 1]) / _HYSTERESIS_TIME) ** 2
            )
        positions.reason[i] = ROUTE
        correction_squared = (antennas.x[tower] - site_x[clean]) ** 2 + (antennas.y[tower] - site_y[clean]) ** 2
        if records.state[i] == OUTLIER or correction_squared > _MIN_JUMP_M**2:
            x[row] = site_x[clean]
            y[row] = site_y[clean]
            measurement_variance[row] *= _JUMP_PENALTY
            positions.reason[i] = JUMP
    if stop - first > 1:
        smooth_route(records.time[first:stop], x, y, variance, measurement_variance)
    for row, i in enumerate(range(first, stop)):
        positions.x[i] = x[row]
        positions.y[i] = y[row]
        positions.radius_m[i] = RADIUS_IN_SIGMAS * np.sqrt(variance[row])


@kernel
def label_site_places(
    offsets: np.ndarray, time: np.ndarray, site: np.ndarray, site_places: UserPlaces, certain_stay_duration: int
) -> np.ndarray:
    """Label each record with a place number or `IN_TRANSIT`, treating every site as one place.

    Args:
        offsets: First row of each user, then the row count; shape (users + 1,).
        time: UTC time of each record, in microseconds.
        site: Cleaned site of each record.
        site_places: Position and variance of every site of the network.
        certain_stay_duration: Duration in microseconds from which time at one place is always a stay.
    """
    place = np.empty(len(site), np.int32)
    for user in range(len(offsets) - 1):
        rows = slice(offsets[user], offsets[user + 1])
        sites = np.unique(site[rows])
        labels = np.searchsorted(sites, site[rows]).astype(np.int32)
        user_places = UserPlaces(
            labels,
            site_places.x[sites],
            site_places.y[sites],
            site_places.variance[sites],
            site_places.main_tower[sites],
        )
        is_stay = classify_stays(time[rows], user_places, certain_stay_duration, 0.0)
        infer_stops_in_dense_journeys(time[rows], user_places, is_stay)
        place[rows] = np.where(is_stay, labels, IN_TRANSIT)
    return place

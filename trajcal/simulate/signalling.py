"""Simulation of signalling records: when a phone creates one, and which tower serves it.

A phone creates a record for each call and text, and periodically while it is idle and switched on. The mean signal
includes path loss, the antenna pattern and shadow fading, which is constant over time. Site load and autocorrelated
fading are added to it. A phone keeps its tower until another exceeds it by a margin. The parameters are typical of
urban macro sites.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from trajcal.base.kernels import kernel
from trajcal.simulate.city import SimulatedCity
from trajcal.simulate.population import (
    METER,
    CityLayout,
    Itinerary,
    SyntheticPopulation,
    allocate_itinerary,
    find_presence_span,
    interpolate_position,
    plan_day,
)

CANDIDATE_SITE_COUNT = 10  # nearest sites among which a phone chooses
BEAM_WIDTH_DEG = 70.0
_SECTOR_COUNT, _SECTORED_SHARE = 3, 0.85
_PATH_LOSS_DB = 37.6  # per decade of distance
_ANTENNA_HEIGHT_M = 60.0
_BACK_LOBE_DB, _OMNI_LOSS_DB = 20.0, 4.0
# Standard deviation of shadow fading, size of a patch, and period of the pattern in patches.
_SHADOW_DB, _SHADOW_M, _SHADOW_TILE = 5.0, 150.0, 64
_HANDOVER_MARGIN_DB = 2.0
_GRID_M = 100.0
_OVERSHOOT_M = 4_000.0

EVENTS = ("heartbeat", "call", "text")
_HEARTBEAT, _CALL, _TEXT = range(len(EVENTS))
_HOUR_S, _DAY_S = 3_600, 86_400
_SLEEP_HOURS = 7.5
_CALLS_AND_TEXTS_PER_DAY = 9.25
_CALL_SHARE = 8.13 / (8.13 + 7.62)
_FOLLOW_UP_SHARE, _NIGHT_ACTIVITY = 0.25, 0.06
_FADING_CORRELATION_S = 300.0
_OVERSHOOTS_PER_DB_SQUARED = 0.00013  # probability that a distant tower serves a record, per dB² of fading
_MAX_CALLS_PER_DAY, _MAX_TRIPS_PER_DAY = 112, 40

RECORD_DTYPE = np.dtype(
    [(name, np.int32) for name in ("person", "second", "event", "tower", "true_site")]
    + [(name, np.float32) for name in ("x", "y")]
)
TRIP_DTYPE = np.dtype(
    [(name, np.int32) for name in ("person", "second", "end_second")]
    + [(name, np.float32) for name in ("origin_x", "origin_y", "destination_x", "destination_y")]
)


class SimulatedNetwork(NamedTuple):
    """Sites, towers and propagation parameters of the simulated radio network."""

    sites: np.ndarray  # [site, x / y]
    first_tower: np.ndarray  # [site], followed by the tower count
    tower_site: np.ndarray
    azimuth: np.ndarray  # [tower], in degrees clockwise from north; NaN if omnidirectional
    gain_db: np.ndarray  # [site]: transmit power, relative to the mean
    peak_load_db: np.ndarray  # [site]: penalty on its signal at peak load
    peak_hour: np.ndarray
    shadow_db: np.ndarray  # [column, row]: periodic tile of patches, which each site shifts differently
    shadow_shift: np.ndarray  # [site, x / y], in patches
    nearest_sites: np.ndarray  # [grid column, grid row, rank]
    grid_origin: float


class Reception(NamedTuple):
    """Signals at one point, with one entry per candidate site for its strongest tower."""

    site: np.ndarray
    tower: np.ndarray
    mean_db: np.ndarray
    fading_db: np.ndarray


def build_simulated_network(city: SimulatedCity, rng: np.random.Generator) -> SimulatedNetwork:
    """Sample the sectors, power, load and shadow fading of each site.

    Args:
        city: Geometry of the city, including its sites.
        rng: Random generator.
    """
    grid_origin = -1.3 * city.radius
    site_count = len(city.sites)
    axis = np.arange(grid_origin, -grid_origin, _GRID_M) + _GRID_M / 2
    grid = np.stack(np.meshgrid(axis, axis, indexing="ij"), axis=-1)
    is_sectored = rng.random(site_count) < _SECTORED_SHARE
    first_tower = np.append(0, np.where(is_sectored, _SECTOR_COUNT, 1).cumsum())
    tower_site = np.repeat(np.arange(site_count), np.diff(first_tower))
    sector = np.arange(len(tower_site)) - first_tower[tower_site]
    azimuth = rng.integers(360 // _SECTOR_COUNT, size=site_count)[tower_site] + sector * 360 / _SECTOR_COUNT
    is_central = np.hypot(*city.sites.T) < 0.4 * city.radius
    return SimulatedNetwork(
        sites=city.sites,
        first_tower=first_tower,
        tower_site=tower_site,
        azimuth=np.where(is_sectored[tower_site], azimuth, np.nan),
        gain_db=rng.normal(0, 0.6, site_count),
        peak_load_db=rng.exponential(1.2, site_count),
        peak_hour=np.where(is_central, 13.0, 20.0) + rng.normal(0, 1.5, site_count),
        shadow_db=rng.normal(0, _SHADOW_DB, (_SHADOW_TILE, _SHADOW_TILE)),
        shadow_shift=rng.uniform(0, _SHADOW_TILE, (site_count, 2)),
        nearest_sites=KDTree(city.sites).query(grid, CANDIDATE_SITE_COUNT)[1],
        grid_origin=grid_origin,
    )


@kernel
def allocate_reception() -> Reception:
    """Allocate a zeroed `Reception`."""
    return Reception(
        np.zeros(CANDIDATE_SITE_COUNT, np.int64),
        np.zeros(CANDIDATE_SITE_COUNT, np.int64),
        np.zeros(CANDIDATE_SITE_COUNT),
        np.zeros(CANDIDATE_SITE_COUNT),
    )


@kernel
def fill_reception(radio: SimulatedNetwork, x: float, y: float, reception: Reception) -> None:
    """Compute the candidate sites, their towers and their mean signals at a point.

    Args:
        radio: The simulated network.
        x, y: The point, in metres.
        reception: Output buffer. Its `fading_db` is left unchanged.
    """
    for entry, site in enumerate(_get_nearest_sites(radio, x, y)):
        site_x, site_y = radio.sites[site]
        tower, antenna_db = _find_facing_tower(radio, site, x - site_x, y - site_y)
        path_db = _PATH_LOSS_DB / 2 * np.log10((x - site_x) ** 2 + (y - site_y) ** 2 + _ANTENNA_HEIGHT_M**2)
        reception.site[entry] = site
        reception.tower[entry] = tower
        reception.mean_db[entry] = (
            radio.gain_db[site] - path_db - antenna_db - _interpolate_shadow_db(radio, site, x, y)
        )


@kernel
def _get_nearest_sites(radio: SimulatedNetwork, x: float, y: float) -> np.ndarray:
    last = len(radio.nearest_sites) - 1
    column = min(max(int((x - radio.grid_origin) / _GRID_M), 0), last)
    row = min(max(int((y - radio.grid_origin) / _GRID_M), 0), last)
    return radio.nearest_sites[column, row]


@kernel
def _find_facing_tower(radio: SimulatedNetwork, site: int, east: float, north: float) -> tuple[int, float]:
    """Return the tower of `site` whose azimuth is closest to the direction (`east`, `north`), and its loss in dB."""
    best = radio.first_tower[site]
    if np.isnan(radio.azimuth[best]):
        return best, _OMNI_LOSS_DB
    bearing = np.degrees(np.arctan2(east, north))
    min_angle = np.inf
    for tower in range(radio.first_tower[site], radio.first_tower[site + 1]):
        angle = abs((bearing - radio.azimuth[tower] + 180) % 360 - 180)
        if angle < min_angle:
            best = tower
            min_angle = angle
    return best, min(12 * (min_angle / BEAM_WIDTH_DEG) ** 2, _BACK_LOBE_DB)


@kernel
def _interpolate_shadow_db(radio: SimulatedNetwork, site: int, x: float, y: float) -> float:
    """Interpolate the four patches around a point, with weights that preserve their variance."""
    shift_x, shift_y = radio.shadow_shift[site]
    column, east = divmod(x / _SHADOW_M + shift_x, 1.0)
    row, north = divmod(y / _SHADOW_M + shift_y, 1.0)
    shadow = 0.0
    for right, width in enumerate((1 - east, east)):
        for up, height in enumerate((1 - north, north)):
            patch = radio.shadow_db[(int(column) + right) % _SHADOW_TILE, (int(row) + up) % _SHADOW_TILE]
            shadow += np.sqrt(width * height) * patch
    return shadow


@kernel
def choose_tower(radio: SimulatedNetwork, reception: Reception, hour: float, serving_tower: int) -> int:
    """Return the tower with the strongest signal after load and fading.

    Args:
        radio: The simulated network.
        reception: Signals at the phone's position.
        hour: Local hour of the day, which determines the load.
        serving_tower: Current tower, which gets the handover margin, or -1.
    """
    best = 0
    best_db = -np.inf
    for entry, site in enumerate(reception.site):
        load_db = radio.peak_load_db[site] / (1 + ((hour - radio.peak_hour[site]) / 3) ** 2)
        signal_db = reception.mean_db[entry] + reception.fading_db[entry] - load_db
        if reception.tower[entry] == serving_tower:
            signal_db += _HANDOVER_MARGIN_DB
        if signal_db > best_db:
            best = entry
            best_db = signal_db
    return reception.tower[best]


@kernel
def sample_overshooting_tower(radio: SimulatedNetwork, x: float, y: float) -> int:
    """Sample a tower that faces the phone from several kilometres away.

    Args:
        radio: The simulated network.
        x, y: Position of the phone, in metres.
    """
    site = _get_nearest_sites(radio, x + np.random.normal(0, _OVERSHOOT_M), y + np.random.normal(0, _OVERSHOOT_M))[0]
    site_x, site_y = radio.sites[site]
    return _find_facing_tower(radio, site, x - site_x, y - site_y)[0]


class SimulationScenario(NamedTuple):
    """The constant inputs of a simulation."""

    people: SyntheticPopulation
    layout: CityLayout
    radio: SimulatedNetwork
    heartbeat_s: float  # infinite if idle phones never report


class PhoneStates(NamedTuple):
    """The state of each phone that persists from one day to the next."""

    next_heartbeat: np.ndarray  # in seconds after the next midnight
    serving_tower: np.ndarray


def simulate_day(
    scenario: SimulationScenario, phones: PhoneStates, first: int, stop: int, day: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Simulate one day for a range of users.

    Args:
        scenario: Population, city and radio network.
        phones: State of all phones; updated in place.
        first, stop: Half-open range of users.
        day: Index of the day. Day 0 is a Monday.
        seed: Seed of Numba's random generator.

    Returns:
        Records (`RECORD_DTYPE`) and true trips (`TRIP_DTYPE`). A record's `true_site` has the strongest mean signal, so
        it would serve the phone without fading or load.
    """
    max_records = _MAX_CALLS_PER_DAY + int(2 * _DAY_S / min(scenario.heartbeat_s, _HOUR_S))
    records = np.empty(max_records * (stop - first), RECORD_DTYPE)
    trips = np.empty(_MAX_TRIPS_PER_DAY * (stop - first), TRIP_DTYPE)
    record_count, trip_count = _fill_day(scenario, phones, first, stop, day, seed, records, trips)
    return records[:record_count].copy(), trips[:trip_count].copy()


@kernel
def _fill_day(
    scenario: SimulationScenario,
    phones: PhoneStates,
    first: int,
    stop: int,
    day: int,
    seed: int,
    records: np.ndarray,
    trips: np.ndarray,
) -> tuple[int, int]:
    np.random.seed(seed)
    path = allocate_itinerary()
    max_records = len(records) // (stop - first)
    record_count = trip_count = 0
    for person in range(first, stop):
        waypoint_count = plan_day(scenario.people, person, day, scenario.layout, path)
        entry_s, exit_s = find_presence_span(scenario.people.gateways[person], path, waypoint_count)
        user_records = records[record_count : record_count + max_records]
        user_records = user_records[: _schedule_events(scenario, phones, person, entry_s, exit_s, user_records)]
        _assign_towers(scenario, phones, person, path, waypoint_count, user_records)
        record_count += len(user_records)
        for departure in range(1, waypoint_count, 3):
            arrival = departure + 2
            trip = trips[trip_count]
            trip["person"] = person
            trip["second"] = path.second[departure]
            trip["end_second"] = path.second[arrival]
            trip["origin_x"] = path.x[departure]
            trip["origin_y"] = path.y[departure]
            trip["destination_x"] = path.x[arrival]
            trip["destination_y"] = path.y[arrival]
            trip_count += 1
    return record_count, trip_count


@kernel
def _schedule_events(
    scenario: SimulationScenario, phones: PhoneStates, person: int, entry_s: float, exit_s: float, records: np.ndarray
) -> int:
    """Fill the times and event types of one person's records from `entry_s` to `exit_s`, and return their count."""
    people = scenario.people
    is_meter = people.user_type[person] == METER
    heartbeat = phones.next_heartbeat[person]
    if entry_s > 0 and np.isfinite(scenario.heartbeat_s):
        heartbeat = entry_s  # a phone reports when it enters the network's area
    activity = np.inf if is_meter else _sample_next_activity(people, person, entry_s)
    now = -1.0
    record_count = 0
    while record_count < len(records) and max(min(heartbeat, activity), now + 1) < min(exit_s, _DAY_S):
        now = max(np.floor(min(heartbeat, activity)), now + 1)
        event = _HEARTBEAT
        if activity < heartbeat:
            event = _CALL if np.random.random() < _CALL_SHARE else _TEXT
            activity = _sample_next_activity(people, person, now)
        heartbeat = now + (
            _HOUR_S if is_meter else scenario.heartbeat_s * (1 - min(np.random.exponential(1 / 12), 0.5))
        )
        if not (people.switches_off[person] and _is_asleep(people, person, now)):
            records[record_count]["person"] = person
            records[record_count]["second"] = now
            records[record_count]["event"] = event
            record_count += 1
    phones.next_heartbeat[person] = max(heartbeat - _DAY_S, 0)
    return record_count


@kernel
def _is_asleep(people: SyntheticPopulation, person: int, second: float) -> bool:
    return (second / _HOUR_S - people.bed_hour[person]) % 24 < _SLEEP_HOURS


@kernel
def _sample_next_activity(people: SyntheticPopulation, person: int, now: float) -> float:
    """Return the time of the next call or text. Events are rare during sleep and often occur in bursts."""
    if now > 0 and np.random.random() < _FOLLOW_UP_SHARE:
        return now + np.random.uniform(10, 240)
    base_rate_per_day = (1 - _FOLLOW_UP_SHARE) * _CALLS_AND_TEXTS_PER_DAY * people.activity_scale[person]
    while True:
        now += np.random.exponential((24 - _SLEEP_HOURS) * _HOUR_S / base_rate_per_day)
        if not _is_asleep(people, person, now) or np.random.random() < _NIGHT_ACTIVITY:
            return now


@kernel
def _assign_towers(
    scenario: SimulationScenario,
    phones: PhoneStates,
    person: int,
    path: Itinerary,
    waypoint_count: int,
    records: np.ndarray,
) -> None:
    """Fill the position, serving tower and true site of each of one person's records."""
    fading_std_db = scenario.people.fading_db[person]
    reception = allocate_reception()
    previous_second = -np.inf
    x = y = np.nan
    for record in records:
        last_position = (x, y)
        x, y = interpolate_position(path, waypoint_count, record["second"])
        if (x, y) != last_position:
            fill_reception(scenario.radio, x, y, reception)
        correlation = np.exp((previous_second - record["second"]) / _FADING_CORRELATION_S)
        previous_second = record["second"]
        for entry in range(CANDIDATE_SITE_COUNT):
            innovation_db = np.sqrt(1 - correlation**2) * fading_std_db * np.random.randn()
            reception.fading_db[entry] = correlation * reception.fading_db[entry] + innovation_db
        tower = choose_tower(scenario.radio, reception, record["second"] / _HOUR_S, phones.serving_tower[person])
        phones.serving_tower[person] = tower
        if np.random.random() < _OVERSHOOTS_PER_DB_SQUARED * fading_std_db**2:
            tower = sample_overshooting_tower(scenario.radio, x, y)
        record["tower"] = tower
        record["true_site"] = reception.site[np.argmax(reception.mean_db)]
        record["x"] = x
        record["y"] = y

"""Population of the synthetic city, and each person's daily itinerary."""

from typing import NamedTuple

import numpy as np

from trajcal.base.kernels import kernel
from trajcal.simulate.city import SimulatedCity, compute_river_y

SEGMENT_BY_USER_TYPE = {
    "commuter": "resident",
    "shift worker": "resident",
    "courier": "resident",
    "homebody": "resident",
    "meter": "machine",
    "inbound commuter": "commuter",
    "overnight visitor": "overnight_visitor",
    "day visitor": "day_visitor",
    "through traffic": "through",
}
USER_TYPES = tuple(SEGMENT_BY_USER_TYPE)
COMMUTER, SHIFT_WORKER, COURIER, NON_WORKER, METER = range(5)
INBOUND_COMMUTER, OVERNIGHT_VISITOR, DAY_VISITOR, THROUGH_TRAFFIC = range(5, len(USER_TYPES))
HOME, WORK, _NEAR_HOME, _NEAR_WORK = range(4)  # indices into a person's places; two shared venues follow
_LEISURE_PLACE_COUNT = 4
_USER_TYPE_SHARES = (0.61, 0.14, 0.08, 0.15, 0.02)
_VISITOR_TYPE_SHARES = (0.3, 0.25, 0.25, 0.2)
_MEAN_VISITOR_NIGHTS = 2.5
_SHIFT_START_HOURS, _MIN_NIGHT_SHIFT_HOUR = (5.5, 13.5, 21.5), 20.0
_OFF_AT_NIGHT_SHARE = 0.4  # share of people who switch their phone off while they sleep
_HOUR_S = 3_600.0
_MAX_WAYPOINTS, _WAYPOINTS_PER_TRIP = 120, 3
_compute_river_y = kernel(compute_river_y)


class SyntheticPopulation(NamedTuple):
    """Attributes of the simulated users, as arrays with one entry per user."""

    user_type: np.ndarray
    places: np.ndarray  # [person, place, x / y]
    start_hour: np.ndarray
    bed_hour: np.ndarray
    fading_db: np.ndarray  # standard deviation of the phone's fading
    activity_scale: np.ndarray  # rate of calls and texts, relative to the mean
    switches_off: np.ndarray
    gateways: np.ndarray  # [person, entry / exit, x / y]; NaN for those who live in the city
    visit_days: np.ndarray  # [person, first / last]: the days on which the person can be in the city


class CityLayout(NamedTuple):
    """The city geometry that itineraries depend on, in metres."""

    radius: float
    bridges: np.ndarray
    venues: np.ndarray  # shared destinations, by descending popularity


class Itinerary(NamedTuple):
    """One person's day as waypoints. After the first, each trip has three: departure, turn and arrival."""

    second: np.ndarray
    x: np.ndarray
    y: np.ndarray


def generate_population(
    city: SimulatedCity, user_count: int, rng: np.random.Generator
) -> tuple[SyntheticPopulation, CityLayout]:
    """Sample each user's type, places, daily schedule and phone behaviour, and the city's shared venues.

    Args:
        city: Geometry of the city.
        user_count: Number of users.
        rng: Random generator.
    """
    user_type = rng.choice(len(_USER_TYPE_SHARES), user_count, p=_USER_TYPE_SHARES)
    venues = city.sample_points(rng, 60, 0.45)
    offices = city.sample_points(rng, max(len(city.sites) // 4, 1), 0.4)
    home = city.sample_points(rng, user_count, 0.75)
    work = offices[(len(offices) * rng.random(user_count) ** 1.5).astype(int)] + rng.normal(0, 150, (user_count, 2))
    nearby_places = [anchor + rng.normal(0, 900, (user_count, 2)) for anchor in (home, work)]
    shared_venues = [venues[(len(venues) * rng.random(user_count) ** 2).astype(int)] for _ in range(2)]
    start_hour = np.where(
        user_type == SHIFT_WORKER, rng.choice(_SHIFT_START_HOURS, user_count), rng.normal(7.9, 0.7, user_count)
    )
    people = SyntheticPopulation(
        user_type=user_type,
        places=np.stack([home, work, *nearby_places, *shared_venues], axis=1),
        start_hour=start_hour,
        bed_hour=np.where(start_hour > _MIN_NIGHT_SHIFT_HOUR, 7.5, np.minimum(start_hour, 8.5) + 15.8) % 24,
        fading_db=0.5 + 11 * rng.beta(1.3, 2.2, user_count),
        activity_scale=rng.gamma(4, 0.25, user_count),
        switches_off=(rng.random(user_count) < _OFF_AT_NIGHT_SHARE) & (user_type != METER),
        gateways=np.full((user_count, 2, 2), np.nan),
        visit_days=np.tile([0, np.iinfo(np.int64).max], (user_count, 1)),
    )
    return people, CityLayout(city.radius, city.bridges, venues)


def convert_to_visitors(
    people: SyntheticPopulation, city: SimulatedCity, visitor_count: int, day_count: int, rng: np.random.Generator
) -> None:
    """Turn the last users into people who live outside the city, in place.

    An inbound commuter comes on every weekday, and the others come once. Through traffic leaves by a gateway on the far
    side, and the others by the one where they entered. An overnight visitor's `HOME` is a hotel.

    Args:
        people: The population.
        city: Geometry of the city.
        visitor_count: Number of users to convert.
        day_count: Number of simulated days.
        rng: Random generator.
    """
    visitors = slice(len(people.user_type) - visitor_count, None)
    user_type = INBOUND_COMMUTER + rng.choice(len(_VISITOR_TYPE_SHARES), visitor_count, p=_VISITOR_TYPE_SHARES)
    gateways = city.find_gateways()
    entry = rng.choice(gateways, visitor_count)
    far_side = gateways[
        (entry @ gateways.T + rng.normal(0, city.radius**2 / 4, (visitor_count, len(gateways)))).argmin(1)
    ]
    is_overnight = user_type == OVERNIGHT_VISITOR
    first_day = rng.integers(np.maximum(day_count - is_overnight, 1))
    last_day = first_day + is_overnight * rng.geometric(1 / _MEAN_VISITOR_NIGHTS, visitor_count)
    hotels = rng.choice(city.sample_points(rng, 12, 0.35), visitor_count)
    people.user_type[visitors] = user_type
    people.gateways[visitors, 0] = entry
    people.gateways[visitors, 1] = np.where((user_type == THROUGH_TRAFFIC)[:, None], far_side, entry)
    people.visit_days[visitors] = np.where(
        (user_type == INBOUND_COMMUTER)[:, None], people.visit_days[visitors], np.column_stack([first_day, last_day])
    )
    people.places[visitors, HOME] = np.where(is_overnight[:, None], hotels, entry)
    anchor = np.where(is_overnight[:, None], hotels, people.places[visitors, WORK])
    people.places[visitors, _NEAR_HOME] = anchor + rng.normal(0, 900, (visitor_count, 2))
    people.start_hour[visitors] = rng.normal(7.9, 0.7, visitor_count)
    people.bed_hour[visitors] = (np.minimum(people.start_hour[visitors], 8.5) + 15.8) % 24


@kernel
def allocate_itinerary() -> Itinerary:
    """Allocate an uninitialised itinerary of the maximum length."""
    return Itinerary(np.empty(_MAX_WAYPOINTS), np.empty(_MAX_WAYPOINTS), np.empty(_MAX_WAYPOINTS))


@kernel
def plan_day(people: SyntheticPopulation, person: int, day: int, layout: CityLayout, path: Itinerary) -> int:
    """Sample one person's itinerary for a day, and return its waypoint count.

    Args:
        people: The population.
        person: Index into `people`.
        day: Index of the day. Day 0 is a Monday.
        layout: Bridges and venues of the city.
        path: Output buffer for the waypoints.
    """
    user_type = people.user_type[person]
    if user_type >= INBOUND_COMMUTER:
        return _plan_visit(people, person, day, layout, path)
    places = people.places[person]
    start_hour = people.start_hour[person]
    schedule_day = day + person if user_type == SHIFT_WORKER else day
    is_rest_day = schedule_day % 7 >= (6 if user_type == COURIER else 5)
    works_nights = start_hour > _MIN_NIGHT_SHIFT_HOUR
    worked_last_night = works_nights and (schedule_day + 6) % 7 < 5
    path.second[0] = 0.0
    path.x[0], path.y[0] = places[WORK if worked_last_night else HOME]
    waypoint_count = 1
    if worked_last_night:
        waypoint_count = _append_trip(path, waypoint_count, np.random.normal(6, 0.2) * _HOUR_S, places[HOME], layout)
    if user_type == METER:
        return waypoint_count
    if user_type == COURIER and not is_rest_day:
        return _plan_deliveries(path, waypoint_count, start_hour, places, layout)
    if user_type != NON_WORKER and not is_rest_day and not works_nights:
        return _plan_work(path, waypoint_count, start_hour, user_type == COMMUTER, places, layout)
    for hour in (10.0, 15.5):
        is_asleep = works_nights and hour < 15
        if not is_asleep and np.random.random() < (0.4 if user_type == NON_WORKER or works_nights else 0.65):
            waypoint_count = _append_trip(
                path, waypoint_count, np.random.normal(hour, 1) * _HOUR_S, _sample_leisure_place(places, layout), layout
            )
            waypoint_count = _append_trip(
                path, waypoint_count, _sample_departure(path, waypoint_count, 0.7, 2.8), places[HOME], layout
            )
    if works_nights and not is_rest_day:
        waypoint_count = _append_trip(
            path, waypoint_count, np.random.normal(start_hour, 0.15) * _HOUR_S, places[WORK], layout
        )
    return waypoint_count


@kernel
def _plan_visit(people: SyntheticPopulation, person: int, day: int, layout: CityLayout, path: Itinerary) -> int:
    """Plan the day of someone who lives outside. The itinerary stays at a gateway while they are not in the city."""
    user_type, places = people.user_type[person], people.places[person]
    first_day, last_day = people.visit_days[person]
    entry_gateway, exit_gateway = people.gateways[person, 0], people.gateways[person, 1]
    x, y = places[HOME] if first_day < day <= last_day else entry_gateway
    _set_waypoint(path, 0, 0.0, x, y)
    if not first_day <= day <= last_day or (user_type == INBOUND_COMMUTER and day % 7 >= 5):
        return 1
    if user_type == INBOUND_COMMUTER:
        return _plan_work(path, 1, people.start_hour[person], True, places, layout)
    if user_type == THROUGH_TRAFFIC:
        return _append_trip(path, 1, np.random.uniform(6, 21) * _HOUR_S, exit_gateway, layout)
    checks_in = user_type == OVERNIGHT_VISITOR and day == first_day
    departure_s = (np.random.uniform(12, 18) if checks_in else np.random.uniform(8.5, 12.5)) * _HOUR_S
    waypoint_count = 1
    if checks_in:
        waypoint_count = _append_trip(path, waypoint_count, departure_s, places[HOME], layout)
        departure_s = _sample_departure(path, waypoint_count, 0.7, 1.5)
    for _ in range(1 if checks_in else np.random.randint(1, 4)):
        venue = layout.venues[int(len(layout.venues) * np.random.random() ** 2)]
        if venue[0] != path.x[waypoint_count - 1]:
            waypoint_count = _append_trip(path, waypoint_count, departure_s, venue, layout)
        departure_s = _sample_departure(path, waypoint_count, 1.0, 2.5)
    return _append_trip(path, waypoint_count, departure_s, exit_gateway if day == last_day else places[HOME], layout)


@kernel
def find_presence_span(gateways: np.ndarray, path: Itinerary, waypoint_count: int) -> tuple[float, float]:
    """Return the seconds of the day at which a person enters and leaves the city: 0 and infinity if they do neither.

    Args:
        gateways: The person's entry and exit gateway, of shape (2, 2).
        path: The day's itinerary.
        waypoint_count: Number of waypoints in use.
    """
    last = waypoint_count - 1
    starts_outside = path.x[0] == gateways[0, 0] and path.y[0] == gateways[0, 1]
    if starts_outside and last == 0:
        return 0.0, 0.0
    ends_outside = path.x[last] == gateways[1, 0] and path.y[last] == gateways[1, 1]
    return np.ceil(path.second[1]) if starts_outside else 0.0, np.floor(path.second[last]) if ends_outside else np.inf


@kernel
def _plan_deliveries(
    path: Itinerary, waypoint_count: int, start_hour: float, places: np.ndarray, layout: CityLayout
) -> int:
    waypoint_count = _append_trip(
        path, waypoint_count, np.random.normal(start_hour, 0.3) * _HOUR_S, places[WORK], layout
    )
    while (
        path.second[waypoint_count - 1] < 18.5 * _HOUR_S and waypoint_count + 2 * _WAYPOINTS_PER_TRIP <= _MAX_WAYPOINTS
    ):
        stop = places[WORK] + np.random.normal(0, 0.25 * layout.radius, 2)
        waypoint_count = _append_trip(
            path, waypoint_count, _sample_departure(path, waypoint_count, 0.08, 0.67), stop, layout
        )
    return _append_trip(path, waypoint_count, _sample_departure(path, waypoint_count, 0.2, 0.3), places[HOME], layout)


@kernel
def _plan_work(
    path: Itinerary, waypoint_count: int, start_hour: float, in_office: bool, places: np.ndarray, layout: CityLayout
) -> int:
    waypoint_count = _append_trip(
        path, waypoint_count, np.random.normal(start_hour, 0.25) * _HOUR_S, places[WORK], layout
    )
    if in_office and np.random.random() < 0.3:
        waypoint_count = _append_trip(
            path, waypoint_count, np.random.normal(12, 0.2) * _HOUR_S, places[_NEAR_WORK], layout
        )
        waypoint_count = _append_trip(
            path, waypoint_count, _sample_departure(path, waypoint_count, 0.6, 1.1), places[WORK], layout
        )
    departure_s = np.random.normal(start_hour + (9.7 if in_office else 8.5), 0.4) * _HOUR_S
    if np.random.random() < 0.35 and start_hour < 12:
        waypoint_count = _append_trip(path, waypoint_count, departure_s, _sample_leisure_place(places, layout), layout)
        departure_s = _sample_departure(path, waypoint_count, 0.7, 2.2)
    return _append_trip(path, waypoint_count, departure_s, places[HOME], layout)


@kernel
def _sample_departure(path: Itinerary, waypoint_count: int, min_hours: float, max_hours: float) -> float:
    """Return a departure time in seconds, uniform between `min_hours` and `max_hours` after the last arrival."""
    return path.second[waypoint_count - 1] + np.random.uniform(min_hours, max_hours) * _HOUR_S


@kernel
def _sample_leisure_place(places: np.ndarray, layout: CityLayout) -> np.ndarray:
    if np.random.random() < 0.2:
        return layout.venues[int(len(layout.venues) * np.random.random() ** 2)]
    return places[_NEAR_HOME + int(_LEISURE_PLACE_COUNT * np.random.random() ** 1.5)]


@kernel
def _append_trip(
    path: Itinerary, waypoint_count: int, departure_s: float, destination: np.ndarray, layout: CityLayout
) -> int:
    """Append a trip, via the best bridge if it crosses the river, and return the new waypoint count."""
    x = path.x[waypoint_count - 1]
    y = path.y[waypoint_count - 1]
    to_x, to_y = destination
    via_x = (x + 3 * to_x) / 4
    via_y = (3 * y + to_y) / 4
    if (y > _compute_river_y(x, layout.radius)) != (to_y > _compute_river_y(to_x, layout.radius)):
        shortest = np.inf
        for bridge_x, bridge_y in layout.bridges:
            detour = np.hypot(bridge_x - x, bridge_y - y) + np.hypot(bridge_x - to_x, bridge_y - to_y)
            if detour < shortest:
                shortest = detour
                via_x = bridge_x
                via_y = bridge_y
    first_leg = np.hypot(via_x - x, via_y - y)
    length = first_leg + np.hypot(to_x - via_x, to_y - via_y)
    speed = min(1.3 + length / 1_200, 7.0) * np.random.uniform(0.8, 1.2)
    departure_s = max(departure_s, path.second[waypoint_count - 1] + 1)
    _set_waypoint(path, waypoint_count, departure_s, x, y)
    _set_waypoint(path, waypoint_count + 1, departure_s + first_leg / speed + 1, via_x, via_y)
    _set_waypoint(path, waypoint_count + 2, departure_s + length / speed + 2, to_x, to_y)
    return waypoint_count + _WAYPOINTS_PER_TRIP


@kernel
def _set_waypoint(path: Itinerary, waypoint: int, second: float, x: float, y: float) -> None:
    path.second[waypoint] = second
    path.x[waypoint] = x
    path.y[waypoint] = y


@kernel
def interpolate_position(path: Itinerary, waypoint_count: int, second: float) -> tuple[float, float]:
    """Return the x and y of an itinerary at a given time, in metres.

    Args:
        path: The itinerary.
        waypoint_count: Number of waypoints in use.
        second: Seconds since midnight.
    """
    leg = 0
    while leg + 1 < waypoint_count and path.second[leg + 1] <= second:
        leg += 1
    if leg + 1 == waypoint_count:
        return path.x[leg], path.y[leg]
    fraction = (second - path.second[leg]) / (path.second[leg + 1] - path.second[leg])
    return path.x[leg] + fraction * (path.x[leg + 1] - path.x[leg]), path.y[leg] + fraction * (
        path.y[leg + 1] - path.y[leg]
    )

"""Travel diaries: each user's stays, the trips between them, the gaps in which they have no position, and a profile."""

from typing import NamedTuple

import numpy as np

from trajcal.base.clock import to_wall_time
from trajcal.base.tracks import Tracks, mark_run_starts
from trajcal.cleaning.arrays import ensure_writable
from trajcal.cleaning.corrections import count_changes
from trajcal.cleaning.positions import IN_TRANSIT
from trajcal.mobility.codes import COMMUTER, OUTSIDE_GAP, OVERNIGHT_VISITOR, RESIDENT, UNKNOWN_SEGMENT
from trajcal.mobility.departures import fit_departures
from trajcal.mobility.gaps import NO_GAP, build_gaps, classify_silences
from trajcal.mobility.machines import (
    MIN_DAILY_ID_MACHINE_SPAN,
    MIN_MACHINE_SPAN,
    CityActivity,
    detect_machines,
    estimate_city_activity,
)
from trajcal.mobility.observation import ObservationPeriod
from trajcal.mobility.purposes import HOME, OTHER, WORK
from trajcal.mobility.returns import NO_TIME, estimate_home_probabilities, fit_home_profile, infer_home_times
from trajcal.mobility.segments import (
    MIN_LONG_ID_LIFETIME,
    UserEvidence,
    classify_users,
    compute_commuter_log_odds,
    estimate_commuter_share,
)
from trajcal.mobility.silences import (
    MIN_ABSENCE_EVIDENCE,
    NO_ROW,
    PresenceModel,
    count_by_clock_hour,
    find_active_hours,
    find_silences,
    fit_presence_model,
)
from trajcal.mobility.stays import find_stays
from trajcal.mobility.travel_times import mark_reachable_records
from trajcal.mobility.trips import build_trip_bounds, estimate_trip_times
from trajcal.mobility.user_profiles import (
    NO_PLACE,
    UserAnchors,
    find_anchors,
    find_workplaces,
    index_places,
    measure_place_usage,
)

_MIN_ROUTINE_DAYS = 3
_DIARY_COLUMNS = ("user", "time", "clean", "place", "x", "y", "radius_m")


class DiaryModel(NamedTuple):
    """Parameters shared between users, fitted once on a sample and then applied to any records."""

    departures: np.ndarray  # [trip type, half hour of the day]
    activity: CityActivity
    presence: PresenceModel
    home_profile: np.ndarray  # [hour of the day]: share of users at home
    commuter_share: float


class Diaries(NamedTuple):
    """A user's stays, trips and gaps cover the lifetime of their id without overlap.

    Trip `i` leads to the `i`-th stay whose column `trip` is true, from the stay in the preceding row.
    """

    stays: Tracks
    trips: Tracks
    users: Tracks
    gaps: Tracks


class _UserAnalysis(NamedTuple):
    """The results that do not depend on the city's habits."""

    records: Tracks  # the reachable ones, with `place_key` and their input row in `source_row`
    places: Tracks
    silences: Tracks
    metrics: dict[str, np.ndarray]
    anchors: UserAnchors  # on the assumption that the user sleeps in the area
    commuter_anchors: UserAnchors  # on the assumption that they do not
    evidence: UserEvidence
    home_counts: np.ndarray  # [user, hour of the day]: active hours at home
    hourly_counts: np.ndarray  # [user, hour of the day]: all active hours


def fit_diary_model(sample: Tracks, period: ObservationPeriod) -> DiaryModel:
    """Fit the city's profiles of activity, time at home and departures, and its share of commuters.

    Args:
        sample: Cleaned records of a sample of users.
        period: The study's period, time zone and incidents.
    """
    sample = ensure_writable(sample)
    activity = estimate_city_activity(sample, to_wall_time(sample["time"], period.timezone), _get_machine_span(period))
    presence = fit_presence_model(sample, period)
    analysis = _analyze_users(sample, activity, presence, period)
    has_home = analysis.evidence.has_home & (analysis.evidence.commuter_log_odds < 0)
    home_profile = fit_home_profile(analysis.home_counts[has_home], analysis.hourly_counts[has_home])
    commuter_share = estimate_commuter_share(analysis.evidence)
    records, stays, _, _ = _build_stays(analysis, home_profile, commuter_share, period)
    departures = fit_departures(build_trip_bounds(records, stays), period.timezone)
    return DiaryModel(departures, activity, presence, home_profile, commuter_share)


def build_diaries(records: Tracks, model: DiaryModel, period: ObservationPeriod) -> Diaries:
    """Build each user's stays, trips, gaps and profile.

    Args:
        records: Cleaned records with the columns user, time, site, clean, place, x, y and radius_m.
        model: Result of `fit_diary_model`.
        period: The study's period, time zone and incidents.

    Returns:
        The diaries. A stay's `source_row` and `last_source_row` are rows of `records`: its first and last record, or
        for an inferred stay an adjacent one.
    """
    analysis = _analyze_users(ensure_writable(records), model.activity, model.presence, period)
    diary_records, stays, silences, users = _build_stays(analysis, model.home_profile, model.commuter_share, period)
    trips = estimate_trip_times(build_trip_bounds(diary_records, stays), model.departures, period.timezone)
    gaps = build_gaps(silences, stays, diary_records, period)

    start, end = np.empty((2, len(stays)), np.int64)
    is_last = np.append(~stays["trip"][1:], True)
    start[stays["trip"]], end[~is_last] = trips["end"], trips["time"]
    precedes_stay, follows_stay = gaps["after"] != NO_ROW, gaps["before"] != NO_ROW
    start[~stays["trip"]], end[is_last] = gaps["end"][precedes_stay], gaps["time"][follows_stay]
    is_entry, is_exit = np.zeros((2, len(stays)), bool)
    is_outside = (gaps["kind"] == OUTSIDE_GAP) & (gaps["end"] > gaps["time"])
    is_entry[~stays["trip"]], is_exit[is_last] = is_outside[precedes_stay], is_outside[follows_stay]
    stays = stays.assign(time=start, end=end, entry=is_entry, exit=is_exit)

    outside_nights = gaps.sum_by_user(period.count_nights(gaps["time"], gaps["end"]) * is_outside)
    lifetime_nights = period.count_nights(gaps["time"][gaps.offsets[:-1]], gaps["end"][gaps.offsets[1:] - 1])
    users = users.assign(
        **count_changes(records).columns,
        nights=(lifetime_nights - outside_nights).astype(np.int32),
        stays=stays.lengths,
        trips=stays.sum_by_user(stays["trip"]),
    )
    gaps = gaps.assign(machine=users["machine"][gaps.user_index])
    return Diaries(stays, trips, users, gaps.take(gaps["end"] > gaps["time"]))


def convert_visits_to_records(visits: Tracks, site_x: np.ndarray, site_y: np.ndarray) -> Tracks:
    """Convert visits to cleaned records, each a stay at its site with a radius of 0.

    Args:
        visits: Visits with the columns user, time and site.
        site_x, site_y: Site coordinates in metres.
    """
    site = visits["site"]
    user_site_keys, place = np.unique(visits.user_index * len(site_x) + site, return_inverse=True)
    place -= np.searchsorted(user_site_keys, visits.user_index * len(site_x))
    x = site_x.astype(np.float32)[site]
    y = site_y.astype(np.float32)[site]
    return visits.assign(clean=site, place=place.astype(np.int32), x=x, y=y, radius_m=np.zeros(len(x), np.float32))


def _get_machine_span(period: ObservationPeriod) -> int:
    return MIN_DAILY_ID_MACHINE_SPAN if period.incidents.id_period_days == 1 else MIN_MACHINE_SPAN


def _analyze_users(
    records: Tracks, activity: CityActivity, presence: PresenceModel, period: ObservationPeriod
) -> _UserAnalysis:
    local_time = to_wall_time(records["time"], period.timezone)
    is_machine = detect_machines(records, local_time, _get_machine_span(period), activity)
    # A machine has one place, regardless of its serving towers.
    place = np.where(np.repeat(is_machine, records.lengths), np.int32(0), records["place"])
    records, places = index_places(records.select(_DIARY_COLUMNS).assign(place=place))
    reachable_rows = np.flatnonzero(mark_reachable_records(records))
    records = records.take(reachable_rows).assign(source_row=reachable_rows)

    active_rows = find_active_hours(records)
    hourly_counts = count_by_clock_hour(records, active_rows, period)
    silences = find_silences(records, hourly_counts.sum(axis=1), presence, period)
    _mark_crossings_in_transit(records, silences, len(places))
    is_after_absence = np.zeros(len(records), bool)
    is_after_absence[silences["after"][silences["is_crossed"] & (silences["after"] != NO_ROW)]] = True
    places, metrics = measure_place_usage(records, places, local_time[reachable_rows], is_after_absence)

    lifetime = silences["end"][silences.offsets[1:] - 1] - silences["time"][silences.offsets[:-1]]
    is_short_id = (lifetime < MIN_LONG_ID_LIFETIME) & (period.incidents.id_period_days > 0)
    anchors = find_anchors(places, metrics["days"], is_short_id)
    daytime_anchor, confidence = find_workplaces(places, np.ones(len(places), bool), metrics["days"], is_short_id)
    no_place = np.full(len(is_machine), NO_PLACE)
    has_routine = (anchors.work != NO_PLACE) & (places["days"][anchors.work] >= _MIN_ROUTINE_DAYS)
    evidence = UserEvidence(
        is_machine=is_machine,
        days=metrics["days"],
        has_home=(anchors.home != NO_PLACE) & ~is_machine,
        has_routine=has_routine & (places["nights"][anchors.home] >= _MIN_ROUTINE_DAYS),
        has_daytime_anchor=daytime_anchor != NO_PLACE,
        commuter_log_odds=compute_commuter_log_odds(hourly_counts, presence.hourly_activity),
    )
    is_at_home = records["place_key"][active_rows] == anchors.home[records.user_index[active_rows]]
    home_counts = count_by_clock_hour(records, active_rows[is_at_home], period)
    commuter_anchors = anchors._replace(
        home=no_place, second_home=no_place, work=daytime_anchor, work_confidence=confidence
    )
    return _UserAnalysis(
        records, places, silences, metrics, anchors, commuter_anchors, evidence, home_counts, hourly_counts
    )


def _mark_crossings_in_transit(records: Tracks, silences: Tracks, place_count: int) -> None:
    """Relabel, in place, the places that look like stays only because the user's records end or resume there."""
    has_evidence = silences["evidence"] >= MIN_ABSENCE_EVIDENCE
    is_gateway = np.zeros(place_count + 1, bool)
    for side in ("before", "after"):
        is_gateway[records["place_key"][silences[side][has_evidence & (silences[f"{side}_cues"] > 0)]]] = True
    rows = is_gateway[records["place_key"]]
    records["place"][rows], records["place_key"][rows] = IN_TRANSIT, NO_PLACE


def _build_stays(
    analysis: _UserAnalysis, home_profile: np.ndarray, commuter_share: float, period: ObservationPeriod
) -> tuple[Tracks, Tracks, Tracks, Tracks]:
    """Return the records with the inferred ones, the stays, the silences that break the diaries, and the users."""
    records, places, silences = analysis.records, analysis.places, analysis.silences
    segment, is_outside = classify_users(records, silences, analysis.evidence, commuter_share, period)
    is_local = np.isin(segment, (RESIDENT, UNKNOWN_SEGMENT))
    sleeps_in_area = is_local | (segment == OVERNIGHT_VISITOR)
    alternatives = zip(analysis.anchors, analysis.commuter_anchors, strict=True)
    anchors = UserAnchors(*(np.where(sleeps_in_area, local, commuter) for local, commuter in alternatives))

    probabilities = estimate_home_probabilities(analysis.home_counts, analysis.hourly_counts, home_profile)
    home_times = infer_home_times(records, places, silences, anchors, probabilities, period)
    is_machine = analysis.evidence.is_machine
    kind, home_times = classify_silences(records, silences, is_outside, home_times, anchors, is_machine, period)
    records = _insert_inferred_records(records, places, silences.assign(kind=kind), anchors.home, home_times)

    stays = find_stays(records)
    key = records["place_key"][stays["first"]]
    home = np.where(is_local, anchors.home, NO_PLACE)  # an overnight visitor's accommodation is not a home
    work = np.where(is_local | (segment == COMMUTER), anchors.work, NO_PLACE)
    conditions = [key == NO_PLACE, key == home[stays.user_index], key == work[stays.user_index]]
    stays = stays.assign(
        purpose=np.select(conditions, [OTHER, HOME, WORK], OTHER).astype(np.int8),
        machine=is_machine[stays.user_index],
        **_summarize_observations(records, stays),
    )
    columns = {"user": records.users, "machine": is_machine, "segment": segment, **analysis.metrics}
    columns |= _describe_anchor(stays, "home", HOME, anchors.home_confidence)
    columns |= _describe_anchor(stays, "work", WORK, anchors.work_confidence)
    return records, stays, silences.assign(kind=kind).take(kind != NO_GAP), Tracks(columns)


def _insert_inferred_records(
    records: Tracks, places: Tracks, silences: Tracks, home: np.ndarray, home_times: np.ndarray
) -> Tracks:
    """Insert a record at home for each of `home_times`, and add the columns `is_observed` and `is_after_break`."""
    is_after_break = np.zeros(len(records), bool)
    is_after_break[
        silences["after"][(silences["kind"] != NO_GAP) & (silences["before"] != NO_ROW) & (silences["after"] != NO_ROW)]
    ] = True
    records = records.assign(is_observed=np.ones(len(records), bool), is_after_break=is_after_break)
    silence, side = np.nonzero(home_times != NO_TIME)
    before, after = silences["before"][silence], silences["after"][silence]
    key = home[silences.user_index[silence]]
    inferred = places.take(key).assign(
        time=home_times[silence, side],
        place_key=key,
        source_row=records["source_row"][np.where(before == NO_ROW, after, before)],
        is_observed=np.zeros(len(key), bool),
        is_after_break=np.zeros(len(key), bool),
    )
    rows = np.where(before == NO_ROW, after, before + 1)
    columns = {name: np.insert(column, rows, inferred[name]) for name, column in records.columns.items()}
    columns["is_after_break"] |= mark_run_starts(columns["user"])
    return Tracks(columns)


def _summarize_observations(records: Tracks, stays: Tracks) -> dict[str, np.ndarray]:
    """Count each stay's observed records, and find the first and last. An inferred stay keeps its inferred ones."""
    observed_rows = np.flatnonzero(records["is_observed"])
    start, stop = observed_rows.searchsorted(stays["first"]), observed_rows.searchsorted(stays["last"], "right")
    is_inferred = start == stop
    first = np.where(is_inferred, stays["first"], observed_rows.take(start, mode="clip"))
    last = np.where(is_inferred, stays["last"], observed_rows[stop - 1])
    return {
        "records": (stop - start).astype(np.int32),
        "inferred": is_inferred,
        "first_seen": records["time"][first],
        "last_seen": records["time"][last],
        "source_row": records["source_row"][first],
        "last_source_row": records["source_row"][last],
    }


def _describe_anchor(stays: Tracks, name: str, purpose: int, confidence: np.ndarray) -> dict[str, np.ndarray]:
    """Return the users' columns of home or work, from their stay there with the most records."""
    rows = np.flatnonzero(stays["purpose"] == purpose)
    rows = rows[np.argsort(stays["records"][rows], kind="stable")]
    best_stay = np.full(len(confidence), -1)
    best_stay[stays.user_index[rows]] = rows  # the last assignment wins
    is_known = best_stay >= 0
    values = {column: stays[column][best_stay] for column in ("x", "y", "radius_m")} | {"confidence": confidence}
    columns = {f"{name}_{key}": np.where(is_known, value, np.nan).astype(np.float32) for key, value in values.items()}
    return {name: np.where(is_known, stays["site"][best_stay], np.int32(-1)), **columns}

"""Sentences about incidents and rotating ids, shared by the import's notes, the pages and the reports."""

import calendar
from collections.abc import Iterator

import numpy as np

from trajcal.base.clock import DAY_US, MINUTE_US, to_datetime_index
from trajcal.base.days import to_weekday
from trajcal.base.formatting import format_count
from trajcal.incidents.schedule import (
    MISSING_USERS,
    NO_DELIVERY,
    OUTAGE,
    PARTIAL_DELIVERY,
    UNKNOWN_TOWERS,
    Incident,
    IncidentSchedule,
)

KIND_LABELS = {
    NO_DELIVERY: "No delivery",
    PARTIAL_DELIVERY: "Partial delivery",
    MISSING_USERS: "Missing users",
    OUTAGE: "Outage",
    UNKNOWN_TOWERS: "Unknown towers",
}
_NOTE_PREFIXES = {
    NO_DELIVERY: "No records were delivered for",
    PARTIAL_DELIVERY: "Records were only partly delivered for",
    MISSING_USERS: "Users are missing for",
    OUTAGE: "Towers were out for",
}
_MAX_LISTED_SPANS = 5


def format_span(incident: Incident, timezone: str) -> str:
    """Format an incident's time: whole days by their dates, inclusive, and other spans by their start and end.

    Args:
        incident: The incident.
        timezone: The study's time zone.
    """
    start, end, last = to_datetime_index(np.array([incident.start, incident.end, incident.end - 1]), timezone)
    is_single_day = start.date() == last.date()
    ends_at_midnight = end.date() != last.date()
    if ends_at_midnight and f"{start:%H:%M}" == "00:00":
        return f"{start:%Y-%m-%d}" if is_single_day else f"{start:%Y-%m-%d} to {last:%Y-%m-%d}"
    end_time = "24:00" if ends_at_midnight else f"{end:%H:%M}"
    return f"{start:%Y-%m-%d %H:%M} to " + (end_time if is_single_day else f"{last:%Y-%m-%d} {end_time}")


def describe_loss(incident: Incident) -> str:
    """Describe what an incident loses, as in "40% of the users".

    Args:
        incident: The incident.
    """
    if incident.kind == NO_DELIVERY:
        return "all records"
    if incident.kind == OUTAGE:
        share = f"{incident.city_share:.0%}" if incident.city_share >= 0.01 else "under 1%"
        return f"{format_count(len(incident.towers), 'tower')}, {share} of the load"
    return f"{incident.lost_share:.0%} of the {'users' if incident.kind == MISSING_USERS else 'records'}"


def describe_id_rotation(period_days: int, phase_us: int) -> str:
    """Say when ids rotate, and what cannot be known from them.

    Args:
        period_days: 1 or 7.
        phase_us: Local wall time of the rotation, modulo the period.
    """
    day, minute = phase_us // DAY_US, phase_us % DAY_US // MINUTE_US
    clock_time = f"{minute // 60:02d}:{minute % 60:02d}"
    if period_days == 1:
        return (
            f"User ids change every day at {clock_time}, so a user is one person on one day. Totals by day or hour can "
            "be estimated. The number of distinct people over several days, nights spent, returning visitors and a "
            "person's routine cannot be known, and homes, workplaces and predictions rest on a single day."
        )
    weekday = calendar.day_name[int(to_weekday(np.array(day)))]
    return (
        f"User ids change every {weekday} at {clock_time}, so a user is one "
        "person in one week. Totals by day or hour can be estimated. The number of distinct people over several "
        "weeks, and visits and routines that span two weeks, cannot be known."
    )


def iter_incident_notes(schedule: IncidentSchedule, timezone: str) -> Iterator[str]:
    """Yield a sentence for each kind of transient incident, and one if ids rotate. The intake names unknown towers.

    Args:
        schedule: The study's incidents.
        timezone: The study's time zone.
    """
    for kind, prefix in _NOTE_PREFIXES.items():
        incidents = list(schedule.select_kinds(kind))
        spans = [
            format_span(incident, timezone) + ("" if kind == NO_DELIVERY else f" ({describe_loss(incident)})")
            for incident in incidents[-_MAX_LISTED_SPANS:]
        ]
        if earlier_count := len(incidents) - len(spans):
            spans.append(f"and {format_count(earlier_count, 'earlier span')}")
        if spans:
            yield f"{prefix} {', '.join(spans)}."
    if schedule.id_period_days:
        yield describe_id_rotation(schedule.id_period_days, schedule.id_phase_us)


def describe_consequences(schedule: IncidentSchedule) -> str:
    """Say how many incidents a study has, and how the later steps treat them.

    Args:
        schedule: The incidents in force.
    """
    if not schedule:
        return "No incident is in force, so all time counts as observed. Holidays and quiet nights are not incidents."
    sentences = [f"Records are missing in {format_count(len(schedule), 'incident')}."]
    if hour_count := schedule.select_major().count_hours():
        sentences.append(
            f"Quality scores, training and test targets skip {hour_count:,g} h. Population and trip figures for "
            "affected time are corrected and flagged, or left out."
        )
    if schedule.select_kinds(UNKNOWN_TOWERS):
        sentences.append("Import a tower table that lists the unknown towers to recover their records.")
    return " ".join(sentences)

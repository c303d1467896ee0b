"""The `incidents` command: the detected incidents, with the analyst's additions and dismissals applied."""

import datetime as dt
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trajcal.base.clock import MINUTE_US, get_day_start, to_utc
from trajcal.base.errors import InputError
from trajcal.base.formatting import format_count
from trajcal.incidents.descriptions import describe_id_rotation
from trajcal.incidents.edits import Addition, Dismissal, is_dismissed_by, make_dismissal, resolve_addition
from trajcal.incidents.schedule import IncidentSchedule
from trajcal.incidents.settings import IncidentSettings
from trajcal.incidents.steps import INCIDENTS, IncidentsSummary
from trajcal.incidents.steps.detecting import build_detection
from trajcal.incidents.steps.reading import (
    ADDED,
    DETECTED,
    DISMISSED,
    build_incident_table,
    read_schedule,
    read_states,
    write_schedule,
)
from trajcal.ingest.steps import RECORDS, RecordsSummary
from trajcal.ingest.steps.planning import format_name_list
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.command import OutputLine
from trajcal.study import Artifact, Study


@expose_with_options(IncidentSettings)
def find_incidents(study: Study, settings: IncidentSettings) -> Artifact[IncidentsSummary]:
    """Find the spans in which records are missing, and optionally add, dismiss or restore one.

    Edits are stored in the study, and apply again after every import. `trajcal.table(study, "incidents")` returns the
    incidents in force.

    Args:
        study: A study with records.
        settings: The options, passed as keywords.
    """
    incidents = INCIDENTS.get_or_build(study)
    records = incidents.load_parent("records")
    additions: list[Addition] = incidents.settings["added"]
    dismissals: list[Dismissal] = incidents.settings["dismissed"]
    if settings.add:
        if (addition := _make_addition(settings, records)) not in additions:
            additions = [*additions, addition]
    elif number := settings.dismiss or settings.restore:
        states = read_states(incidents)
        if number > len(states):
            flag = "--dismiss" if settings.dismiss else "--restore"
            raise InputError(
                f"{flag}: there is no number {number}; the list has {format_count(len(states), 'incident')}."
            )
        incident, state, towers = list(read_schedule(incidents))[number - 1], states[number - 1], _read_towers(records)
        if settings.restore and state != DISMISSED:
            raise InputError(f"--restore: incident {number} is {state}, not dismissed.")
        if settings.restore:
            dismissals = [dismissal for dismissal in dismissals if not is_dismissed_by(incident, dismissal, towers)]
        elif state == ADDED:
            deleted = sorted(additions, key=_get_addition_key)[(states[: number - 1] == ADDED).sum()]
            additions = [addition for addition in additions if addition != deleted]
        elif state == DETECTED:
            dismissals = [*dismissals, make_dismissal(incident, towers)]
    return rebuild_incidents(study, {"added": additions, "dismissed": dismissals})


def rebuild_incidents(study: Study, last_settings: dict[str, Any]) -> Artifact[IncidentsSummary]:
    """Build and select the incidents of the current records.

    Args:
        study: A draft of the study.
        last_settings: The edits, as the lists `added` and `dismissed`. Both are empty by default.
    """
    records = RECORDS.get_or_build(study)
    detection = build_detection(study, records)
    edits = {"added": last_settings.get("added", []), "dismissed": last_settings.get("dismissed", [])}

    def write_tables(directory: Path) -> IncidentsSummary:
        towers = _read_towers(records)
        state_by_incident = {
            incident: DISMISSED
            if any(is_dismissed_by(incident, edit, towers) for edit in edits["dismissed"])
            else DETECTED
            for incident in read_schedule(detection)
        }
        state_by_incident |= {resolve_addition(addition, towers): ADDED for addition in edits["added"]}
        ordered = sorted(state_by_incident, key=lambda incident: incident.sort_key)
        states = np.array([state_by_incident[incident] for incident in ordered], str)
        schedule = IncidentSchedule.from_incidents(ordered, towers["site"].to_numpy())
        write_schedule(directory, schedule, state=states)
        return {
            "incidents": (states != DISMISSED).sum(),
            "dismissed": (states == DISMISSED).sum(),
            "affected_hours": schedule.select_incidents(states != DISMISSED).select_major().count_hours(),
            **detection.summary,
        }

    parents: dict[str, Artifact[Any]] = {"records": records, "detection": detection}
    return INCIDENTS.select_artifact(
        study, INCIDENTS.build_artifact(study, write_tables, parents=parents, settings=edits)
    )


def format_incidents_result(incidents: Artifact[IncidentsSummary]) -> Iterator[OutputLine]:
    """Yield the output of `trajcal incidents`.

    Args:
        incidents: The result of `find_incidents`.
    """
    table = build_incident_table(incidents)
    if table.empty:
        yield "No incident was found."
    else:
        yield tuple(table.columns)
        yield from table.itertuples(index=False, name=None)
    if incidents.summary["id_period_days"]:
        yield describe_id_rotation(incidents.summary["id_period_days"], incidents.summary["id_phase_us"])


def _get_addition_key(addition: Addition) -> tuple[int, int, str]:
    """Return the `Incident.sort_key` of an addition."""
    return addition["start"], addition["end"], addition["kind"]


def _read_towers(records: Artifact[RecordsSummary]) -> pd.DataFrame:
    """Read the tower table, with each row's number of `records`."""
    towers = records.load_parent("towers").read_frame("towers", ["tower_id", "lon", "lat", "site"])
    load = records.read_frame("load")
    return towers.assign(records=np.bincount(load["tower"], load["records"], len(towers)))


def _make_addition(settings: IncidentSettings, records: Artifact[RecordsSummary]) -> Addition:
    assert settings.add, "the settings' validator requires a start and an end with it"
    assert settings.start
    assert settings.end
    timezone = records.metadata["timezone"]
    start, end = _to_instant(settings.start, timezone), _to_instant(settings.end, timezone)
    if start >= end:
        raise InputError(f"--end must be later than --start; got {settings.start} to {settings.end}.")
    days = records.read_table("days")["day"].to_numpy()
    if end <= get_day_start(days[0], timezone) or start >= get_day_start(days[-1] + 1, timezone):
        raise InputError(
            f"--start and --end, {settings.start} to {settings.end}, lie outside the study's records, which span "
            f"{records.summary['first_day']} to {records.summary['last_day']}."
        )
    if unknown_ids := sorted(set(settings.towers) - set(_read_towers(records)["tower_id"])):
        raise InputError(f"--towers: the tower table has no {format_name_list(unknown_ids)}.")
    lost_share = settings.lost_share or 1.0
    return {
        "start": start,
        "end": end,
        "kind": settings.add,
        "lost_share": lost_share,
        "towers": sorted(set(settings.towers)),
    }


def _to_instant(time: dt.datetime, timezone: str) -> int:
    """Convert a time to UTC microseconds, rounded up to a minute. One without an offset is on the study's clock."""
    if not 1990 <= time.year < 2100:
        raise InputError(f"--start and --end must lie in the years 1990 to 2099; got {time}.")
    microseconds = pd.Timestamp(time).value // 1_000
    instant = microseconds if time.tzinfo else int(to_utc(np.array([microseconds]), timezone)[0][0])
    return -(-instant // MINUTE_US) * MINUTE_US

"""Storage of a study's incidents, and their views: the schedule, the list, the export and the notes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trajcal.base.clock import to_datetime_index
from trajcal.incidents.descriptions import KIND_LABELS, describe_loss, format_span, iter_incident_notes
from trajcal.incidents.schedule import IncidentSchedule
from trajcal.incidents.steps import INCIDENTS, IncidentsSummary
from trajcal.study import Artifact, Study

DETECTED, ADDED, DISMISSED = "detected", "added", "dismissed"


def write_schedule(directory: Path, schedule: IncidentSchedule, **columns: Any) -> None:
    """Write the tables `incidents` and `towers`.

    Args:
        directory: The directory of the artifact being built.
        schedule: The incidents to store.
        **columns: Further columns with one value per incident.
    """
    spans = {"time": schedule.start, "end": schedule.end, "kind": schedule.kind}
    shares = {"lost_share": schedule.lost_share, "city_share": schedule.city_share}
    pd.DataFrame(spans | shares | columns).to_parquet(directory / "incidents.parquet")
    towers = {"incident": schedule.tower_incident, "tower": schedule.tower, "site": schedule.site}
    pd.DataFrame(towers).to_parquet(directory / "towers.parquet")


def read_schedule(artifact: Artifact[Any]) -> IncidentSchedule:
    """Return all incidents that an artifact stores, including the dismissed ones.

    Args:
        artifact: Detection or incidents artifact.
    """
    spans, towers = artifact.read_frame("incidents"), artifact.read_frame("towers")
    return IncidentSchedule(
        start=spans["time"].to_numpy(),
        end=spans["end"].to_numpy(),
        kind=spans["kind"].to_numpy(str),
        lost_share=spans["lost_share"].to_numpy(),
        tower_incident=towers["incident"].to_numpy(),
        tower=towers["tower"].to_numpy(),
        site=towers["site"].to_numpy(),
        id_period_days=artifact.summary["id_period_days"],
        id_phase_us=artifact.summary["id_phase_us"],
        outage_city_share=spans["city_share"].to_numpy(),
    )


def read_states(incidents: Artifact[IncidentsSummary]) -> np.ndarray:
    """Return `DETECTED`, `ADDED` or `DISMISSED` for each incident of `read_schedule`.

    Args:
        incidents: Incidents artifact.
    """
    return incidents.read_frame("incidents", ["state"])["state"].to_numpy(str)


def load_incident_schedule(incidents: Artifact[IncidentsSummary]) -> IncidentSchedule:
    """Return the incidents that are in force: those detected or added, without those dismissed.

    Args:
        incidents: Incidents artifact.
    """
    return read_schedule(incidents).select_incidents(read_states(incidents) != DISMISSED)


def build_incident_table(incidents: Artifact[IncidentsSummary]) -> pd.DataFrame:
    """Build the list for display, with the numbers by which incidents are dismissed and restored.

    Args:
        incidents: Incidents artifact.
    """
    timezone = incidents.metadata["timezone"]
    rows = [
        (number, KIND_LABELS[incident.kind], format_span(incident, timezone), describe_loss(incident), str(state))
        for number, (incident, state) in enumerate(
            zip(read_schedule(incidents), read_states(incidents), strict=True), 1
        )
    ]
    return pd.DataFrame(rows, columns=["Number", "Kind", "Time", "Missing", "State"])


def describe_incidents(study: Study) -> list[str]:
    """Return the notes on the current incidents. Only a draft, as during an import, detects them if necessary.

    Args:
        study: A study with records.
    """
    incidents = INCIDENTS.get_or_build(study) if study.is_draft else INCIDENTS.get_current(study)
    if incidents is None:
        return ["The records have not been checked for incidents. `trajcal incidents` does that."]
    return list(iter_incident_notes(load_incident_schedule(incidents), study.timezone))


def export_incidents(study: Study, incidents: Artifact[IncidentsSummary]) -> Iterator[pd.DataFrame]:
    """Yield the incidents in force.

    The table has no count of users, and shares have two decimals. It names only towers of the tower table, as one that
    was made from a record's coordinates can be a person's position.

    Args:
        study: Unused; part of the export signature.
        incidents: Incidents artifact.
    """
    schedule, states = load_incident_schedule(incidents), read_states(incidents)
    towers = incidents.load_parent("records").load_parent("towers").read_frame("towers", ["tower_id", "listed"])
    listed_ids = towers["tower_id"].where(towers["listed"])
    timezone = incidents.metadata["timezone"]
    yield pd.DataFrame(
        {
            "time": to_datetime_index(schedule.start, timezone),
            "end": to_datetime_index(schedule.end, timezone),
            "kind": pd.array(schedule.kind, "str"),
            "lost_share": schedule.lost_share.round(2),
            "city_share": schedule.city_share.round(2),
            "tower_count": np.bincount(schedule.tower_incident, minlength=len(schedule)),
            "tower_ids": pd.array(
                [",".join(listed_ids.iloc[incident.towers].dropna().unique()) for incident in schedule], "str"
            ),
            "state": pd.array(states[states != DISMISSED], "str"),
        }
    )

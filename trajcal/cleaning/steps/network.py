"""The network step: fit the radio network model, and reuse the fit when records are added."""

import shutil
from pathlib import Path

import numpy as np

from trajcal.base import progress
from trajcal.base.clock import DAY_US, to_wall_time
from trajcal.base.days import TEST
from trajcal.base.errors import InputError
from trajcal.cleaning.network import (
    ANTENNA_COLUMNS,
    FIT_SAMPLE_SIZE,
    NetworkTables,
    RadioNetwork,
    build_network,
    fit_network,
)
from trajcal.cleaning.steps import CLEAN, NETWORK, CleanSummary, NetworkSummary
from trajcal.incidents.days import split_observed_days
from trajcal.incidents.schedule import IncidentSchedule
from trajcal.incidents.steps import INCIDENTS
from trajcal.incidents.steps.reading import load_incident_schedule
from trajcal.ingest.steps import RecordsSummary
from trajcal.ingest.steps.reading import list_sources, read_site_positions, sample_records
from trajcal.study import Artifact, Study

_STALE_AFTER_DAYS = 28


def fit_study_network(study: Study, records: Artifact[RecordsSummary]) -> Artifact[NetworkSummary]:
    """Fit the network model on a sample of users, excluding test days.

    Args:
        study: The study that stores the fit and defines the split.
        records: Imported tower records.
    """
    days = _select_fit_days(study, records)

    def write_artifact(directory: Path) -> NetworkSummary:
        progress.report_progress("Fitting the radio network model")
        towers = records.load_parent("towers")
        antennas = towers.read_frame("towers", ["site", *ANTENNA_COLUMNS])
        sample = sample_records(records, FIT_SAMPLE_SIZE)
        is_fit_day = np.isin(to_wall_time(sample["time"], study.timezone) // DAY_US, days, kind="table")
        tables = fit_network(sample.take(is_fit_day), antennas, *read_site_positions(towers))
        for name, table in tables._asdict().items():
            table.to_parquet(directory / f"{name}.parquet")
        return {
            "days": days.tolist(),
            "test_days": np.setdiff1d(_read_days(records), days).tolist(),
            "sampled_records": len(sample),
            "pairs": len(tables.swaps),
            "learned_azimuths": tables.cells["azimuth"].count() - antennas["azimuth"].count(),
        }

    return NETWORK.build_artifact(
        study, write_artifact, parents={"records": records}, identity=[days.tolist(), study.timezone]
    )


def can_reuse_network(study: Study, previous: Artifact[CleanSummary], records: Artifact[RecordsSummary]) -> bool:
    """Return whether an earlier network fit is still valid: no record was removed, and its sample could not yet double.

    Args:
        study: The study that holds both artifacts.
        previous: Earlier cleaned records, whose network is checked.
        records: Current imported records.
    """
    if not all(study.has_artifact(str(name)) for name in previous.parents.values()):
        return False
    network = previous.load_parent("network")
    previous_records = previous.load_parent("records")
    sources = {source.id for source in list_sources(records)}
    return (
        network.revision == NETWORK.revision
        and network.metadata["timezone"] == study.timezone
        and not network.list_broken_files()
        and previous_records.parents["towers"] == records.parents["towers"]
        and all(name in sources for role, name in previous_records.parents.items() if role.startswith("source"))
        and 2 * network.summary["sampled_records"] > min(records.summary["accepted"], FIT_SAMPLE_SIZE)
        and is_fitted_for_split(study, network, records)
    )


def copy_network(
    study: Study, network: Artifact[NetworkSummary], records: Artifact[RecordsSummary]
) -> Artifact[NetworkSummary]:
    """Return an artifact with the same fit as `network` and with `records` as its parent.

    Args:
        study: The study that stores the copy.
        network: The fit to reuse.
        records: Current imported records.
    """
    if network.parents["records"] == records.id:
        return network

    def write_artifact(directory: Path) -> NetworkSummary:
        for name in NetworkTables._fields:
            shutil.copyfile(network.get_path(f"{name}.parquet"), directory / f"{name}.parquet")
        return network.summary

    return NETWORK.build_artifact(study, write_artifact, parents={"records": records}, identity=network.id)


def is_network_stale(study: Study) -> bool:
    """Return whether a new fit would use at least 28 days that the current fit did not.

    Args:
        study: The study to check.
    """
    cleaned = CLEAN.get_current(study)
    if cleaned is None:
        return False
    new_days = np.setdiff1d(
        _select_fit_days(study, cleaned.load_parent("records")), cleaned.load_parent("network").summary["days"]
    )
    return len(new_days) >= _STALE_AFTER_DAYS


def is_fitted_for_split(study: Study, network: Artifact[NetworkSummary], records: Artifact[RecordsSummary]) -> bool:
    """Return whether the network was fitted on the days that the current split selects, and on no test day.

    Args:
        study: The study that defines the split.
        network: The fit to check.
        records: Imported records, whose days are split.
    """
    fit_days = network.summary["days"]
    excluded_days = network.summary.get("test_days")  # None if an earlier release made the fit
    if excluded_days and _select_test_days(study, np.union1d(fit_days, excluded_days)).tolist() != excluded_days:
        return False
    return not np.isin(fit_days, _select_test_days(study, _read_days(records))).any()


def load_cleaning_network(cleaned: Artifact[CleanSummary]) -> RadioNetwork:
    """Load the network model that a cleaning used.

    Args:
        cleaned: Artifact of the cleaning step.
    """
    return load_network(cleaned.load_parent("network"))


def load_network(network: Artifact[NetworkSummary]) -> RadioNetwork:
    """Load a stored network model.

    Args:
        network: Artifact of the network step.
    """
    return build_network(NetworkTables(*(network.read_frame(name) for name in NetworkTables._fields)))


def _select_test_days(study: Study, days: np.ndarray) -> np.ndarray:
    """Return the test days of the last requested split, or of the default one; empty if `days` cannot be split."""
    split = study.manifest["settings"].get("split", {})
    test_from = int(np.datetime64(split["test_from"], "D").astype(int)) if split.get("test_from") else None
    incidents = INCIDENTS.get_or_build(study) if study.is_draft else INCIDENTS.get_current(study)
    schedule = load_incident_schedule(incidents) if incidents else IncidentSchedule()
    try:
        return days[split_observed_days(days, schedule, study.timezone, test_from, split.get("paper", False)) == TEST]
    except InputError:
        return days[:0]


def _read_days(records: Artifact[RecordsSummary]) -> np.ndarray:
    return records.read_table("days")["day"].to_numpy()


def _select_fit_days(study: Study, records: Artifact[RecordsSummary]) -> np.ndarray:
    return np.setdiff1d(_read_days(records), _select_test_days(study, _read_days(records)))

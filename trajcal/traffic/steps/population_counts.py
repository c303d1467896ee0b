"""Traffic counts computed from the study's present population per block."""

from functools import partial
from pathlib import Path
from typing import Any

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from trajcal.base.clock import MINUTE_US, get_day_start, to_datetime_index
from trajcal.base.errors import InputError
from trajcal.base.projection import Projection
from trajcal.incidents.schedule import OUTAGE, TRANSIENT_KINDS
from trajcal.incidents.steps import INCIDENTS
from trajcal.incidents.steps.reading import load_incident_schedule
from trajcal.ingest.steps import TOWERS
from trajcal.people.period import StudyPeriod
from trajcal.people.sampling import SampledDiaries
from trajcal.people.settings import Grouping
from trajcal.people.steps import PEOPLE, PeopleSummary
from trajcal.people.steps.exports import aggregate_all_shards
from trajcal.people.steps.sampling import DiarySampler
from trajcal.people.steps.zoning import build_zoning
from trajcal.people.tables import TableBins, aggregate_presence, build_presence_table
from trajcal.pipeline.api import expose_with_options
from trajcal.study import Artifact, Study
from trajcal.traffic.series import CountSeries, validate_series_size
from trajcal.traffic.settings import CountSettings
from trajcal.traffic.steps import COUNTS, CountsSummary
from trajcal.traffic.steps.counts import write_counts


@expose_with_options(CountSettings)
def count_records(study: Study, settings: CountSettings) -> Artifact[CountsSummary]:
    """Build the study's counts from its records: the present population of each block at the start of each step.

    The counts are exact, and pass disclosure control when they or their forecasts are exported. Counts during an
    incident are missing: everywhere, or for an outage, in the blocks that its sites serve.

    Args:
        study: Study with records and blocks.
        settings: The options, passed as keywords.
    """
    people = PEOPLE.get_or_build(study)
    blocks = people.load_parent("blocks")

    incidents = INCIDENTS.get_or_build(study)

    def write(directory: Path) -> CountsSummary:
        sampler = DiarySampler.from_artifact(people)
        series, presence = _count_presence(people, sampler.period, settings.step_minutes * MINUTE_US)
        cells = gpd.read_parquet(blocks.get_path("blocks.parquet")).rename(columns={"block_id": "cell_id"})
        is_affected = _mask_incidents(incidents, series.get_timestamps(), cells.geometry.to_numpy())
        series.values[is_affected] = np.nan
        presence.drop(columns=["low", "high"]).to_parquet(directory / "presence.parquet", index=False)
        return write_counts(directory, series, cells, study.timezone) | {
            "people_per_user": sampler.weights.default,
            "incident_share": round(is_affected.mean(), 4),
        }

    parents = {"people": people, "incidents": incidents}
    return COUNTS.select_artifact(
        study, COUNTS.build_artifact(study, write, parents=parents, settings=settings.to_json_dict())
    )


def rebuild_counts(study: Study, last_settings: dict[str, Any]) -> Artifact[CountsSummary]:
    """Rebuild counts that were computed from records. Imported counts raise `InputError`, since they need their files.

    Args:
        study: Study to update.
        last_settings: Stored settings of the previous counts.
    """
    if "cells" in last_settings:
        raise InputError("The imported counts cannot be used. Import their files again with `trajcal traffic import`.")
    return count_records.__wrapped__(study, CountSettings.from_options(last_settings))


def _mask_incidents(incidents: Artifact[Any], timestamps: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Return whether each count [step, block] lies in an incident.

    An outage affects the blocks that contain one of its sites or whose nearest site is one of them.
    """
    schedule = load_incident_schedule(incidents).select_kinds(*TRANSIENT_KINDS)
    is_affected = np.zeros((len(timestamps), len(blocks)), bool)
    for index, kind in enumerate(schedule.kind):
        rows = slice(*timestamps.searchsorted([schedule.start[index], schedule.end[index]]))
        is_affected[
            rows, _find_served_blocks(incidents, schedule.get_sites(index), blocks) if kind == OUTAGE else ...
        ] = True
    return is_affected


def _find_served_blocks(incidents: Artifact[Any], sites: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    positions = TOWERS.find_ancestor(incidents).read_frame("sites", ["lon", "lat"])
    projection = Projection.from_geometries(blocks)
    points = shapely.points(*projection.to_meters(positions["lon"].to_numpy(), positions["lat"].to_numpy()))
    block, site = shapely.STRtree(points).query_nearest(projection.project_geometry(blocks))
    return block[np.isin(site, sites)]


def _count_presence(
    people: Artifact[PeopleSummary], period: StudyPeriod, step: int
) -> tuple[CountSeries, pd.DataFrame]:
    """Return the exact counts of all blocks, as a series and as the rows that disclosure control reads."""
    zones = build_zoning(people.load_parent("blocks"), None)
    start = get_day_start(period.days[0], period.timezone)
    steps = np.arange(start, get_day_start(period.days[-1] + 1, period.timezone), step)
    validate_series_size(len(steps), len(zones.ids))
    has_records = period.get_day_index(steps) >= 0
    timestamps = steps[has_records]

    aggregates, layout = aggregate_all_shards(people, Grouping(), partial(_count_presence_at, timestamps))
    exact = build_presence_table(aggregates, layout, timestamps)
    values = np.full((len(steps), len(zones.ids)), np.nan)
    values[has_records] = 0
    row = to_datetime_index(steps, period.timezone).get_indexer(exact["time"])
    values[row, zones.get_zone_indices(exact["block_id"])] = exact["people"]
    return CountSeries(start, step, values), exact


def _count_presence_at(timestamps: np.ndarray, diaries: SampledDiaries, layout: TableBins) -> pd.DataFrame:
    return aggregate_presence(diaries, layout, timestamps, np.arange(len(timestamps)))

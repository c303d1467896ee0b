"""The detection step: one pass over the shards' records, and the detectors on the summed counts."""

from functools import partial, reduce
from operator import add
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from trajcal.base.tracks import Tracks
from trajcal.incidents.counts import CityCounts, FeedGrid, count_city, count_tower_load
from trajcal.incidents.detection import detect_incidents
from trajcal.incidents.outages import TowerLayout
from trajcal.incidents.schedule import IncidentSchedule
from trajcal.incidents.steps import DETECTION, DetectionSummary
from trajcal.incidents.steps.reading import write_schedule
from trajcal.ingest.merge import RejectCause
from trajcal.ingest.steps import RecordsSummary
from trajcal.ingest.steps.reading import RecordReader, read_site_positions
from trajcal.pipeline.shards import map_shards
from trajcal.study import Artifact, Study


def build_detection(study: Study, records: Artifact[RecordsSummary]) -> Artifact[DetectionSummary]:
    """Detect the incidents of the records. Visits are irregular, so a study of visits has none.

    Args:
        study: A draft of the study.
        records: Records artifact.
    """

    def write_tables(directory: Path) -> DetectionSummary:
        schedule = IncidentSchedule() if records.summary["visits"] else _detect_in_records(records, study.timezone)
        write_schedule(directory, schedule)
        return {"id_period_days": schedule.id_period_days, "id_phase_us": schedule.id_phase_us}

    return DETECTION.build_artifact(study, write_tables, parents={"records": records})


def _detect_in_records(records: Artifact[RecordsSummary], timezone: str) -> IncidentSchedule:
    reader = RecordReader.from_records(records)
    grid = FeedGrid(records.read_table("days")["day"].to_numpy(), len(reader.site), timezone)
    load = np.zeros((len(grid.days), 24, grid.tower_count), np.float32)
    counts = None
    for shard_counts, shard_loads in map_shards(
        partial(_count_shard, reader, grid), range(records.shard_count), "Looking for incidents"
    ):
        counts = counts + shard_counts if counts else shard_counts
        for indices, values in shard_loads:
            np.add.at(load.ravel(), indices, values)
    assert counts, "records have at least one shard"
    positions = np.column_stack(read_site_positions(records.load_parent("towers")))
    layout = TowerLayout(reader.site, positions, reader.rules.valid_from, reader.rules.valid_to)
    return detect_incidents(grid, counts, load, layout)


def _count_shard(
    reader: RecordReader, grid: FeedGrid, shard: int
) -> tuple[CityCounts, list[tuple[np.ndarray, np.ndarray]]]:
    counts, loads = [], []
    for tracks, rejects in reader.iter_batches(reader.bounds[shard], reader.bounds[shard + 1]):
        unknown = rejects.filter(pc.field("cause") == RejectCause.UNKNOWN_TOWER.value).select(["user", "time"])
        counts.append(count_city(grid, tracks, Tracks.from_table(unknown)))
        loads.append(count_tower_load(grid, tracks))
    return reduce(add, counts), loads

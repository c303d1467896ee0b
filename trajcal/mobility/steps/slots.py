"""The slots and split steps: the visits that scorers and predictors read, and the division of their days."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from trajcal.base.clock import DAY_US, to_date, to_day_number, to_wall_time
from trajcal.base.days import TEST, TRAIN, VALID
from trajcal.base.errors import InputError
from trajcal.base.tracks import Tracks
from trajcal.blocks.steps import BLOCKS, BlocksSummary
from trajcal.cleaning.causal_positions import estimate_causal_positions, find_last_site_positions, lookup_site_positions
from trajcal.cleaning.coverage import TowerCoverage
from trajcal.cleaning.steps import CLEAN, CleanSummary
from trajcal.cleaning.steps.cleaning import exclude_test_days
from trajcal.cleaning.steps.frozen_days import (
    get_frozen_end_time,
    get_frozen_metadata,
    has_same_frozen_days,
    read_late_users,
)
from trajcal.cleaning.steps.network import load_cleaning_network
from trajcal.incidents.days import split_observed_days
from trajcal.incidents.schedule import IncidentSchedule
from trajcal.incidents.steps import INCIDENTS
from trajcal.incidents.steps.reading import load_incident_schedule
from trajcal.ingest.steps import RECORDS
from trajcal.ingest.steps.reading import RecordReader, get_projection, read_block_ids, read_site_blocks
from trajcal.mobility.settings import SplitSettings
from trajcal.mobility.slots import as_visits, mark_interruptions, to_slots
from trajcal.mobility.steps import SLOTS, SPLIT, SlotsSummary, SplitSummary
from trajcal.pipeline.api import expose_command, expose_with_options
from trajcal.pipeline.command import OutputLine
from trajcal.pipeline.shards import sum_shard_outputs, write_shards
from trajcal.study import Artifact, Study

if TYPE_CHECKING:
    from trajcal.mobility.block_lookup import BlockLookup

_POSITION_COLUMNS = ["user", "time", "tower", "causal", "x", "y"]
_SPLIT_LABELS = {"train": TRAIN, "training": TRAIN, "valid": VALID, "val": VALID, "validation": VALID, "test": TEST}
_PART_NAMES = {TRAIN: "Training", VALID: "Validation", TEST: "Test"}


@dataclass(frozen=True)
class PositionSlotBuilder:
    """Callable that builds a shard's slots from `hmm` positions, reusing the visits of frozen days.

    It returns the table `visits` and, if there are frozen days, `told`: the last causal position of each user's sites.
    """

    cleaned: Artifact[CleanSummary]
    coverage: TowerCoverage
    lookup_block: BlockLookup
    incidents: IncidentSchedule
    frozen_end_time: int | None  # of the days that are frozen, or that the next update will freeze
    previous: Artifact[SlotsSummary] | None  # slots with the same blocks, frozen days and incidents on them

    @classmethod
    def from_study(
        cls,
        study: Study,
        cleaned: Artifact[CleanSummary],
        blocks: Artifact[BlocksSummary],
        lookup_block: BlockLookup,
        incidents: IncidentSchedule,
    ) -> Self:
        """Create a builder that reuses the study's previous slots where possible.

        Args:
            study: The study that may hold previous slots.
            cleaned: Records cleaned with `hmm`.
            blocks: Artifact of the blocks step.
            lookup_block: Lookup for `blocks`.
            incidents: The major incidents.
        """
        metadata = get_frozen_metadata(cleaned)
        frozen_end_time = get_frozen_end_time(metadata, study.timezone) if metadata else None
        return cls(
            cleaned,
            load_cleaning_network(cleaned).coverage,
            lookup_block,
            incidents,
            frozen_end_time,
            _find_reusable_slots(study, cleaned, blocks, incidents, frozen_end_time),
        )

    def __call__(self, shard: int) -> dict[str, Tracks]:
        batches = self.cleaned.iter_batches("records", shard, _POSITION_COLUMNS)
        if "settled" not in self.cleaned.summary:
            batch_tables = [self._build_from_scratch(records) for records in batches]
        else:
            late_users = read_late_users(self.cleaned, shard)
            frozen_tables = self._read_frozen_tables(shard, late_users)
            batch_tables = [self._build_incrementally(records, frozen_tables, late_users) for records in batches]
        return {name: Tracks.concatenate_parts([tables[name] for tables in batch_tables]) for name in batch_tables[0]}

    def _read_frozen_tables(self, shard: int, late_users: np.ndarray) -> dict[str, Tracks] | None:
        """Return the previous slots' tables for the frozen days, without `late_users`."""
        if self.previous is None:
            return None
        first, stop = self.cleaned.shard_bounds[shard : shard + 2]
        visits, site_positions = (
            self.previous.read_user_tracks(name, first, stop).drop_users(late_users) for name in ("visits", "told")
        )
        visits = visits.select(name for name in visits.columns if name != "interrupted")
        return {"visits": visits.take(visits["time"] < self.frozen_end_time), "told": site_positions}

    def _build_incrementally(
        self, records: Tracks, frozen_tables: dict[str, Tracks] | None, late_users: np.ndarray
    ) -> dict[str, Tracks]:
        uncached = records if frozen_tables is None else records.select_users(late_users)
        frozen = self._build_from_scratch(uncached.take(uncached["time"] < self.frozen_end_time))
        if frozen_tables is not None and len(records):
            first, stop = records["user"][0], records["user"][-1] + 1
            frozen = {
                name: Tracks.merge_parts([frozen_tables[name].slice_users(first, stop), frozen[name]])
                for name in frozen_tables
            }
        recent = records.take(np.flatnonzero(records["time"] >= self.frozen_end_time))
        visits = self._build_visits(recent, *lookup_site_positions(recent, frozen["told"], self.coverage))
        return frozen | {"visits": Tracks.merge_parts([frozen["visits"], visits])}

    def _build_from_scratch(self, records: Tracks) -> dict[str, Tracks]:
        x, y = estimate_causal_positions(
            records.offsets, records["time"], records["tower"], records["causal"], self.coverage
        )
        tables = {"visits": self._build_visits(records, x, y)}
        if self.frozen_end_time is not None:
            is_frozen = records["time"] < self.frozen_end_time
            tables["told"] = find_last_site_positions(
                records.take(is_frozen), x[is_frozen], y[is_frozen], self.coverage
            )
        return tables

    def _build_visits(self, records: Tracks, causal_x: np.ndarray, causal_y: np.ndarray) -> Tracks:
        block = self.lookup_block(records["x"], records["y"])
        return to_slots(
            records, block, self.lookup_block(causal_x, causal_y), self.cleaned.metadata["timezone"], self.incidents
        )


def _find_reusable_slots(
    study: Study,
    cleaned: Artifact[CleanSummary],
    blocks: Artifact[BlocksSummary],
    incidents: IncidentSchedule,
    frozen_end_time: int | None,
) -> Artifact[SlotsSummary] | None:
    previous = SLOTS.get_selected(study)
    if previous is None or previous.revision != SLOTS.revision or previous.parents["blocks"] != blocks.id:
        return None
    is_usable = previous.has_table("told") and not previous.list_broken_files()
    if not (
        is_usable and has_same_frozen_days(cleaned, previous) and study.has_artifact(str(previous.parents["incidents"]))
    ):
        return None
    edges = (np.column_stack(schedule.merge_spans()) for schedule in (load_major_incidents(previous), incidents))
    previous_edges, current_edges = (times[times < (frozen_end_time or 0)] for times in edges)
    return previous if np.array_equal(previous_edges, current_edges) else None


def load_major_incidents(artifact: Artifact[Any]) -> IncidentSchedule:
    """Return the incidents that slots, scores and predictors skip.

    Args:
        artifact: Slots or a split.
    """
    return load_incident_schedule(artifact.load_parent("incidents")).select_major()


@expose_command
def slots(study: Study) -> Artifact[SlotsSummary]:
    """Assign the cleaned records to blocks in half-hour slots. Imported visits are passed through unchanged.

    Args:
        study: A study of tower records or visits.
    """
    records = RECORDS.get_or_build(study)
    cleaned = None if records.summary["visits"] else CLEAN.get_or_build(study)
    blocks = BLOCKS.get_or_build(study)
    incidents = INCIDENTS.get_or_build(study)
    place_count = len(read_block_ids(blocks))
    timezone = study.timezone

    def write_artifact(directory: Path) -> SlotsSummary:
        major = load_incident_schedule(incidents).select_major()
        if cleaned and cleaned.settings["method"] == "hmm":
            process_shard = partial(
                _build_position_shard,
                PositionSlotBuilder.from_study(study, cleaned, blocks, load_block_lookup(blocks), major),
            )
        elif cleaned:
            process_shard = partial(_build_site_shard, cleaned, read_site_blocks(blocks), timezone, major)
        else:
            process_shard = partial(_build_visit_shard, RecordReader.from_records(records), timezone, major)
        write_shards(directory, process_shard, records.shard_count, "Building slots")
        return {"visits": sum_shard_outputs(directory, "count", ["all"])["visits"].sum(), "places": place_count}

    parents = {"records": records, "clean": cleaned, "blocks": blocks, "incidents": incidents}
    return SLOTS.select_artifact(study, SLOTS.build_artifact(study, write_artifact, parents=parents))


def format_slots_result(artifact: Artifact[SlotsSummary]) -> Iterator[OutputLine]:
    """Yield the output of `trajcal slots`.

    Args:
        artifact: The result of `slots`.
    """
    yield "Visits", artifact.summary["visits"]
    yield "Places", artifact.summary["places"]
    yield from describe_skipped_incidents(artifact)


def describe_skipped_incidents(artifact: Artifact[Any]) -> Iterator[str]:
    """Yield a sentence on the time that incidents exclude, if there is any.

    Args:
        artifact: Slots or a split.
    """
    if "incidents" in artifact.parents and (hour_count := load_major_incidents(artifact).count_hours()):
        yield f"Incidents cover {hour_count:,g} h. Visits in them, and a user's first visit after one, are not targets."


def _to_tables(
    visits: Tracks, incidents: IncidentSchedule, site_positions: Tracks | None = None
) -> dict[str, pa.Table]:
    tables = {
        "visits": mark_interruptions(visits, incidents).to_table(),
        ".count": pa.table({"all": [0], "visits": [len(visits)]}),
    }
    return tables if site_positions is None else tables | {"told": site_positions.to_table()}


@lru_cache(maxsize=2)
def load_block_lookup(blocks: Artifact[BlocksSummary]) -> BlockLookup:
    """Build the cached lookup from positions, in the study's metres, to block indices.

    Args:
        blocks: Blocks with geometry. A study of visits has none, because its blocks are its sites.
    """
    import shapely  # slow to import, and not needed to read slots

    from trajcal.mobility.block_lookup import BlockLookup

    table = blocks.read_table("blocks", ["geometry", "outer"])
    polygons = get_projection(blocks.load_parent("towers")).project_geometry(
        shapely.from_wkb(table["geometry"].to_numpy())
    )
    return BlockLookup.from_polygons(polygons, raster_polygons=polygons[~table["outer"].to_numpy()])


def _build_position_shard(builder: PositionSlotBuilder, shard: int) -> dict[str, pa.Table]:
    tables = builder(shard)
    return _to_tables(tables["visits"], builder.incidents, tables.get("told"))


def _build_site_shard(
    cleaned: Artifact[CleanSummary], block: np.ndarray, timezone: str, incidents: IncidentSchedule, shard: int
) -> dict[str, pa.Table]:
    tracks = cleaned.read_tracks("records", shard, ["user", "time", "clean", "causal"])
    return _to_tables(to_slots(tracks, block[tracks["clean"]], block[tracks["causal"]], timezone, incidents), incidents)


def _build_visit_shard(
    reader: RecordReader, timezone: str, incidents: IncidentSchedule, shard: int
) -> dict[str, pa.Table]:
    tracks = reader.read_shard(shard)
    part_by_event = np.array([_SPLIT_LABELS.get(name, -1) for name in reader.events], np.int8)
    return _to_tables(as_visits(tracks, timezone).assign(given=part_by_event[tracks["event"]]), incidents)


@expose_with_options(SplitSettings)
def split(study: Study, settings: SplitSettings) -> Artifact[SplitSummary]:
    """Divide the days into training, validation and test days. By default, visits with a split column keep that split.

    Args:
        study: A study of tower records or visits.
        settings: The options, passed as keywords.
    """
    records = RECORDS.get_or_build(study)
    incidents = INCIDENTS.get_or_build(study)
    labels = records.summary["events"] if records.summary["visits"] else {}

    def write_artifact(directory: Path) -> SplitSummary:
        if any(labels) and settings == SplitSettings():
            if invalid_labels := [label for label in labels if label not in _SPLIT_LABELS]:
                raise InputError(f"The split column must say train, valid or test, not {invalid_labels[0]!r}.")
            return {"given": True, "visits": labels}
        days = records.read_table("days")["day"].to_numpy()
        test_from = to_day_number(settings.test_from) if settings.test_from else None
        parts = split_observed_days(days, load_incident_schedule(incidents), study.timezone, test_from, settings.paper)
        pd.DataFrame({"day": days, "part": parts.astype(np.int8)}).to_parquet(directory / "days.parquet")
        train, valid, test = ([to_date(day).isoformat() for day in days[parts == i]] for i in (TRAIN, VALID, TEST))
        return {"given": False, "train": train, "valid": valid, "test": test}

    artifact = SPLIT.select_artifact(
        study,
        SPLIT.build_artifact(
            study,
            write_artifact,
            parents={"records": records, "incidents": incidents},
            settings=settings.to_json_dict(),
        ),
    )
    exclude_test_days(study)
    return artifact


def format_split_result(artifact: Artifact[SplitSummary]) -> Iterator[OutputLine]:
    """Yield the output of `trajcal split`.

    Args:
        artifact: The result of `split`.
    """
    summary = artifact.summary
    if summary["given"]:
        yield "The visits keep the split from their imported split column."
        yield "Part", "Visits"
        for part, name in _PART_NAMES.items():
            yield name, sum(count for label, count in summary["visits"].items() if _SPLIT_LABELS[label] == part)
        return
    yield "Part", "Days", "First", "Last"
    for part, dates in ((TRAIN, summary["train"]), (VALID, summary["valid"]), (TEST, summary["test"])):
        yield _PART_NAMES[part], len(dates), min(dates, default=None), max(dates, default=None)
    yield from describe_skipped_incidents(artifact)


def get_split_days(split: Artifact[SplitSummary], part: int) -> np.ndarray:
    """Return the local day numbers of one part of a split.

    Args:
        split: Artifact of the split step.
        part: `TRAIN`, `VALID` or `TEST`.
    """
    days = split.read_table("days")
    return days["day"].to_numpy()[days["part"].to_numpy() == part]


def select_days(tracks: Tracks, days: np.ndarray, timezone: str) -> Tracks:
    """Return the records of some local days, with the additional columns `wall` (local time in microseconds) and `day`.

    Args:
        tracks: Records with a time column.
        days: Local day numbers since 1970.
        timezone: IANA name of the local time zone.
    """
    local_time = to_wall_time(tracks["time"], timezone)
    day = local_time // DAY_US
    return tracks.assign(wall=local_time, day=day).take(np.isin(day, days, kind="table"))


@dataclass(frozen=True)
class VisitReader:
    """Callable that returns a shard's visits, with their part of the split in the column `part`."""

    slots: Artifact[SlotsSummary]
    split: Artifact[SplitSummary]

    def __call__(self, shard: int) -> Tracks:
        visits = self.slots.read_tracks("visits", shard)
        if self.split.summary["given"]:
            return visits.assign(part=visits["given"])
        days = self.split.read_table("days")
        return visits.assign(part=days["part"].to_numpy()[days["day"].to_numpy().searchsorted(visits["day"])])

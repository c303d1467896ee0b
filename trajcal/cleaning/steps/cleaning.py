"""The cleaning step: assign a cleaned site, a position and a reason to each record."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from trajcal.base.errors import InputError
from trajcal.base.hashing import compute_user_keys
from trajcal.base.tracks import Tracks, align_batches
from trajcal.cleaning.cleaners import clean_recent_records, clean_tracks
from trajcal.cleaning.corrections import REASONS, count_changes, count_moves, count_swaps
from trajcal.cleaning.network import RadioNetwork
from trajcal.cleaning.settings import RULE_THRESHOLDS, CleanSettings
from trajcal.cleaning.steps import CLEAN, CleanSummary, NetworkSummary
from trajcal.cleaning.steps.frozen_days import FrozenDays, find_frozen_days
from trajcal.cleaning.steps.network import (
    can_reuse_network,
    copy_network,
    fit_study_network,
    is_fitted_for_split,
    load_network,
)
from trajcal.ingest.steps import RECORDS, RecordsSummary
from trajcal.ingest.steps.reading import RecordReader
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.command import OutputLine
from trajcal.pipeline.shards import read_shard_outputs, stack_tables, sum_shard_outputs, write_shards
from trajcal.study import Artifact, Study
from trajcal.study.shards import get_shard_name
from trajcal.study.tables import open_table_writer

_RAW_COLUMNS = ("user", "time", "tower", "site")


@expose_with_options(CleanSettings)
def clean(study: Study, settings: CleanSettings) -> Artifact[CleanSummary]:
    """Assign a cleaned tower, a position and an error radius to each record. The raw records are not modified.

    Args:
        study: A study of tower records.
        settings: The options, passed as keywords.
    """
    records = require_tower_records(study, "cleaned")
    return _build_cleaned_records(study, records, fit_study_network(study, records), settings)


def format_clean_result(cleaned: Artifact[CleanSummary]) -> Iterator[OutputLine]:
    """Yield the output of `trajcal clean`.

    Args:
        cleaned: The result of `clean`.
    """
    summary = cleaned.summary
    record_count = summary["records"]
    yield "Method", summary["method"]
    yield "Records", record_count
    yield "Moved to another site", f"{summary['changed']:,} ({summary['changed'] / record_count:.1%})"
    yield "Changes of site", f"{summary['raw_moves']:,} before cleaning, {summary['moves']:,} after"
    yield "Mean error radius", f"{summary['mean_radius_m']:,.0f} m"
    for reason, count in sorted(summary["reasons"].items(), key=lambda item: -item[1]):
        yield f"Reason: {reason}", f"{count:,} ({count / record_count:.1%})"


def update_cleaning(study: Study, last_settings: Mapping[str, Any]) -> Artifact[CleanSummary]:
    """Update the cleaned records. If records were only added, reuse the network fit and the frozen days.

    Args:
        study: A study of tower records.
        last_settings: Stored settings of the previous cleaning.
    """
    records = require_tower_records(study, "cleaned")
    settings = CleanSettings.from_options(last_settings)
    previous = CLEAN.get_selected(study)
    if not (previous and can_reuse_network(study, previous, records)):
        return _build_cleaned_records(study, records, fit_study_network(study, records), settings)
    network = copy_network(study, previous.load_parent("network"), records)
    return _build_cleaned_records(study, records, network, settings, find_frozen_days(study, previous, records))


def exclude_test_days(study: Study) -> None:
    """Refit the network and clean again if the fit was made for another split.

    Args:
        study: The study to check. Nothing happens if it has no current cleaned records.
    """
    cleaned = CLEAN.get_current(study)
    if cleaned and not is_fitted_for_split(study, cleaned.load_parent("network"), cleaned.load_parent("records")):
        clean.__wrapped__(study, CleanSettings.from_options(cleaned.settings))


def require_tower_records(study: Study, verb: str) -> Artifact[RecordsSummary]:
    """Return the study's records, or raise `InputError` if they are visits.

    Args:
        study: The study to read.
        verb: Past participle of the requested operation, for the error message.
    """
    records = RECORDS.get_or_build(study)
    if records.summary["visits"]:
        raise InputError(f"This study holds visits, not tower records, so it cannot be {verb} this way.")
    return records


def _build_cleaned_records(
    study: Study,
    records: Artifact[RecordsSummary],
    network: Artifact[NetworkSummary],
    settings: CleanSettings,
    frozen_days: FrozenDays | None = None,
) -> Artifact[CleanSummary]:
    def write_artifact(directory: Path) -> CleanSummary:
        cleaner = _ShardCleaner(RecordReader.from_records(records), load_network(network), settings)
        clean_shard = partial(cleaner.clean_recent_days, frozen_days) if frozen_days else cleaner.clean_all_days
        write_shards(directory, partial(clean_shard, directory), records.shard_count, "Cleaning")
        summary = _summarize_shards(directory, settings)
        if frozen_days:
            summary["settled"] = frozen_days.metadata
        return summary

    unused_settings = () if settings.method == "rules" else RULE_THRESHOLDS
    stored_settings = {name: value for name, value in settings.to_json_dict().items() if name not in unused_settings}
    parents = {"records": records, "network": network}
    identity = [stored_settings, frozen_days.metadata] if frozen_days else None
    return CLEAN.select_artifact(
        study, CLEAN.build_artifact(study, write_artifact, parents=parents, settings=stored_settings, identity=identity)
    )


@dataclass(frozen=True)
class _ShardCleaner:
    """Each public method writes a shard's cleaned records to `directory` and returns its aggregate tables."""

    reader: RecordReader
    network: RadioNetwork
    settings: CleanSettings

    def clean_all_days(self, directory: Path, shard: int) -> dict[str, pa.Table]:
        """Clean all records of a shard.

        Args:
            directory: Output directory of the artifact.
            shard: Shard index.
        """
        return _store_records(directory, shard, map(self._clean_raw_tracks, self.reader.iter_shard_batches(shard)))

    def clean_recent_days(self, frozen_days: FrozenDays, directory: Path, shard: int) -> dict[str, pa.Table]:
        """Clean a shard's recent records, and all records of users with late records on frozen days.

        Args:
            frozen_days: Days whose cleaned records are reused.
            directory: Output directory of the artifact.
            shard: Shard index.
        """
        recent = self.reader.read_shard(shard, since=frozen_days.metadata["before"]).select(_RAW_COLUMNS)
        late_users = frozen_days.find_late_users(shard, recent)
        raw_tracks = [recent.drop_users(late_users)]
        if len(late_users):
            raw_tracks.append(
                Tracks.concatenate_parts(
                    [raw.select_users(late_users) for raw in self.reader.iter_shard_batches(shard)]
                )
            )

        def clean_batch(frozen: Tracks, recent: Tracks, *late_user_tracks: Tracks) -> Tracks:
            cleaned = clean_recent_records(frozen, recent, frozen_days.lead_in_start, self.network, self.settings)
            return Tracks.merge_parts([frozen, cleaned, *map(self._clean_raw_tracks, late_user_tracks)])

        batches = starmap(clean_batch, align_batches(frozen_days.iter_frozen_records(shard, late_users), raw_tracks))
        return _store_records(directory, shard, batches) | {"late": pa.table({"user": late_users})}

    def _clean_raw_tracks(self, raw: Tracks) -> Tracks:
        return clean_tracks(raw.select(_RAW_COLUMNS), self.network, self.settings)


def _store_records(directory: Path, shard: int, batches: Iterable[Tracks]) -> dict[str, pa.Table]:
    schema = pa.schema(field.with_nullable(False) for field in CLEAN.tables["records"].schema)
    (directory / "records").mkdir(exist_ok=True)
    aggregates = []
    with open_table_writer(directory / f"{get_shard_name('records', shard)}.parquet", schema) as write_batch:
        for tracks in batches:
            write_batch(pa.table(tracks.columns, schema=schema))
            aggregates.append(_aggregate_batch(tracks))
    return stack_tables(aggregates)


def _aggregate_batch(tracks: Tracks) -> dict[str, pa.Table]:
    swaps = count_swaps(tracks)
    pairs = swaps.assign(users=1, cell_key=compute_user_keys(swaps["user"].to_numpy())).drop(columns="user")
    totals = dict(zip(REASONS, np.bincount(tracks["reason"], minlength=len(REASONS)).tolist(), strict=True))
    totals |= {"raw_moves": count_moves(tracks, "site"), "moves": count_moves(tracks, "clean")}
    totals["radius_m"] = int(tracks["radius_m"].sum(dtype=np.int64))
    return {
        "users": count_changes(tracks).to_table(),
        "swaps": pa.Table.from_pandas(swaps),
        ".pairs": pa.Table.from_pandas(pairs.groupby(["a", "b"], as_index=False).sum()),
        ".totals": pa.Table.from_pandas(pd.DataFrame([totals])),
    }


def _summarize_shards(directory: Path, settings: CleanSettings) -> CleanSummary:
    """Sum the shards' temporary tables into the `pairs` table and the summary."""
    sum_shard_outputs(directory, "pairs", ["a", "b"]).to_parquet(directory / "pairs.parquet")
    users = read_shard_outputs(directory, "users").to_pandas()
    totals = read_shard_outputs(directory, ".totals").to_pandas().sum()
    return {
        "method": settings.method,
        "records": users["records"].sum(),
        "changed": users["changed"].sum(),
        "raw_moves": totals["raw_moves"],
        "moves": totals["moves"],
        "mean_noise_share": round(users["noise_share"].mean(), 4),
        "mean_radius_m": round(totals["radius_m"] / users["records"].sum(), 1),
        "reasons": {reason: totals[reason] for reason in REASONS if totals[reason]},
    }

"""The tower steps: one artifact per tower table, and the study's towers, merged from the tables in import order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from trajcal.base.files import hash_file, hash_json
from trajcal.base.projection import Projection
from trajcal.ingest.containers import list_files
from trajcal.ingest.settings import ImportSettings
from trajcal.ingest.steps import TOWER_FILE, TOWERS, SourceSummary, TowerFileSummary, TowersSummary
from trajcal.ingest.steps.inventory import (
    ImportInventory,
    find_last_instant,
    find_outlier_dates,
    get_import_order,
    make_unique_name,
)
from trajcal.ingest.times import MAX_TIME_US, MIN_TIME_US, convert_wall_zone
from trajcal.ingest.tower_files import RecordKey, TowerFormat, read_towers
from trajcal.ingest.towers import (
    PLACEMENT_COLUMNS,
    gather_towers,
    merge_tower_history,
    normalize_tower_frame,
    replace_towers,
)
from trajcal.study import Artifact, Study


@dataclass(frozen=True)
class TowerSource:
    """One parsed tower table, which may not be stored yet."""

    name: str
    settings: dict[str, Any]  # `order`, `sha256`, `correction`, and `file_timezone` if its dates are not local
    towers: pd.DataFrame
    skipped: pd.DataFrame

    @classmethod
    def from_artifact(cls, file: Artifact[TowerFileSummary], reimported: Self | None = None) -> Self:
        """Load a stored tower table.

        Args:
            file: Artifact of the table.
            reimported: Newly parsed table, used instead if the artifact is damaged and has the same digest.
        """
        if reimported and reimported.settings["sha256"] == file.settings["sha256"] and file.list_broken_files():
            return replace(reimported, name=file.summary["file"], settings=file.settings)
        return cls(
            file.summary["file"],
            file.settings,
            normalize_tower_frame(file.read_frame("towers")),
            file.read_frame("skipped"),
        )

    def build_artifact(self, study: Study) -> Artifact[TowerFileSummary]:
        """Store the table, and return its artifact.

        Args:
            study: Study to build in.
        """

        def write_tables(directory: Path) -> TowerFileSummary:
            self.towers.to_parquet(directory / "towers.parquet", index=False)
            self.skipped.to_parquet(directory / "skipped.parquet", index=False)
            return {"file": self.name, "read": len(self.towers) + len(self.skipped), "skipped": len(self.skipped)}

        identity = [self.name, self.settings, _hash_frame(self.towers), _hash_frame(self.skipped)]
        return TOWER_FILE.build_artifact(study, write_tables, parents={}, settings=self.settings, identity=identity)

    def convert_zone(self, old_zone: str, new_zone: str) -> Self:
        """Return the table with its validity dates reinterpreted in another time zone, unless it has its own zone.

        Args:
            old_zone: Time zone in which the dates were parsed.
            new_zone: Time zone in which to interpret them.
        """
        if self.settings.get("file_timezone"):
            return self
        towers = self.towers.copy()
        for column in ("valid_from", "valid_to"):
            is_dated = towers[column].between(MIN_TIME_US, MAX_TIME_US, "neither")
            towers.loc[is_dated, column], _ = convert_wall_zone(towers[column][is_dated].to_numpy(), old_zone, new_zone)
        return replace(self, towers=towers)


def load_tower_sources(inventory: ImportInventory, reimported: TowerSource | None = None) -> list[TowerSource]:
    """Return the study's tower tables in import order.

    Args:
        inventory: The study's imported files.
        reimported: Newly parsed table, which replaces a damaged copy of the same file.
    """
    return [TowerSource.from_artifact(file, reimported) for file in inventory.tower_files]


def make_tower_format(settings: ImportSettings, zone: str, default_date_order: str | None = None) -> TowerFormat:
    """Build the parsing options of a tower table.

    Args:
        settings: Import settings.
        zone: Time zone of the study.
        default_date_order: Date order of the study's records, used for ambiguous validity dates.
    """
    return TowerFormat(
        zone=settings.file_timezone or zone,
        columns=settings.tower_column,
        encoding=settings.tower_encoding or settings.encoding,
        datum=settings.tower_datum,
        crs=settings.tower_crs,
        layer=settings.tower_layer,
        date_order=settings.time_format,
        default_date_order=default_date_order,
    )


def read_tower_source(
    path: Path,
    settings: ImportSettings,
    table_format: TowerFormat,
    order: int,
    record_key: RecordKey | None = None,
) -> TowerSource:
    """Parse a tower table and compute the digest of its files.

    Args:
        path: Table, archive, directory or map file.
        settings: Import settings.
        table_format: Parsing options.
        order: Position of the table in the study's sequence of imports.
        record_key: The records' tower column, used to choose among candidate id columns.
    """
    table = read_towers(path, table_format, record_key)
    sidecars = [path.with_suffix(".dbf")] if path.suffix.lower() == ".shp" else []
    files = list_files(path) if path.is_dir() else [file for file in (path, *sidecars) if file.is_file()]
    source_settings: dict[str, Any] = {
        "order": order,
        "sha256": hash_json([hash_file(file) for file in files]),
        "correction": settings.correction,
        "file_timezone": settings.file_timezone,
    }
    if table.unused_id_headers:
        source_settings["unused_id_headers"] = list(table.unused_id_headers)
    return TowerSource(path.resolve().name, source_settings, table.towers, table.skipped)


def add_tower_table(
    tables: list[TowerSource],
    new_table: TowerSource,
    sources: Sequence[Artifact[SourceSummary]],
    existing_names: Sequence[str],
) -> list[TowerSource]:
    """Return the tower tables after a new one is imported, or `tables` itself if it changes nothing.

    A file that is already imported, but is now parsed differently, replaces its earlier import. Any other is appended.

    Args:
        tables: Current tower tables in import order.
        new_table: Newly parsed table.
        sources: Source artifacts, which date the table's undated changes.
        existing_names: Names of the study's imported files, which the new name must differ from.
    """
    for i, old_table in enumerate(tables):
        if old_table.settings["sha256"] != new_table.settings["sha256"]:
            continue
        becomes_correction = (
            new_table.settings["correction"] and not old_table.settings["correction"] and old_table is tables[-1]
        )
        confirms_key = "unused_id_headers" in old_table.settings and "unused_id_headers" not in new_table.settings
        if becomes_correction or confirms_key or _hash_frame(old_table.towers) != _hash_frame(new_table.towers):
            replacement = replace(
                new_table, name=old_table.name, settings=new_table.settings | {"order": old_table.settings["order"]}
            )
            return [*tables[:i], replacement, *tables[i + 1 :]]
        if old_table is tables[-1]:
            return tables
    extended = [*tables, replace(new_table, name=make_unique_name(new_table.name, existing_names))]
    is_reimport = new_table.settings["sha256"] in {table.settings["sha256"] for table in tables}
    if is_reimport and _hash_frame(merge_tower_tables(extended, sources)) == _hash_frame(
        merge_tower_tables(tables, sources)
    ):
        return tables
    return extended


def merge_tower_tables(tables: Sequence[TowerSource], sources: Sequence[Artifact[SourceSummary]]) -> pd.DataFrame:
    """Merge tower tables into one frame with `LISTED_COLUMNS`.

    A table's undated changes apply after the last record that was imported before it, unless it is a correction.

    Args:
        tables: Tower tables in import order.
        sources: All source artifacts of the study.
    """
    listed = normalize_tower_frame()
    for table in tables:
        since = None if listed.empty or table.settings["correction"] else find_change_time(table, sources)
        listed = (
            replace_towers(listed, table.towers)
            if since is None
            else merge_tower_history(listed, table.towers, since=since)
        )
    return normalize_tower_frame(listed).sort_values(["operator", *PLACEMENT_COLUMNS], ignore_index=True)


def find_change_time(table: TowerSource, sources: Sequence[Artifact[SourceSummary]]) -> int | None:
    """Return the UTC microsecond at which a table's undated changes apply, or None if no records preceded it.

    Args:
        table: Tower table.
        sources: All source artifacts of the study.
    """
    earlier_sources = [source for source in sources if get_import_order(source) < table.settings["order"]]
    last_time = find_last_instant(earlier_sources, find_outlier_dates(sources))
    return None if last_time is None else last_time + 1


def build_towers(
    study: Study, tables: Sequence[TowerSource], sources: Sequence[Artifact[SourceSummary]], visits: bool
) -> Artifact[TowersSummary]:
    """Build the towers artifact from the tower tables and from the positions in the records.

    Args:
        study: Study to build in.
        tables: Tower tables in import order.
        sources: All source artifacts of the study.
        visits: Whether the sources contain visits.
    """
    towers = gather_towers(
        merge_tower_tables(tables, sources), [source.read_frame("keys") for source in sources], visits=visits
    )
    skipped_count = len(tables[-1].skipped) if tables else 0

    def write_tables(directory: Path) -> TowersSummary:
        sites = towers.drop_duplicates("site").sort_values("site")[["tower_id", "lon", "lat"]].reset_index(drop=True)
        projection = Projection.from_points(sites["lon"].to_numpy(), sites["lat"].to_numpy())
        sites["x"], sites["y"] = projection.to_meters(sites["lon"].to_numpy(), sites["lat"].to_numpy())
        sites["towers"] = np.bincount(towers["site"])
        towers.to_parquet(directory / "towers.parquet")
        sites.to_parquet(directory / "sites.parquet")
        return {
            "towers": towers["tower_id"].nunique(),
            "sites": len(sites),
            "rows_skipped": skipped_count,
            "crs": projection.crs,
            "visits": visits,
        }

    return TOWERS.build_artifact(study, write_tables, parents={}, identity=[_hash_frame(towers), skipped_count, visits])


def _hash_frame(table: pd.DataFrame) -> str:
    return hash_json(pd.util.hash_pandas_object(table, index=False).to_numpy().tobytes().hex())

"""Exports of the import, and helpers for all per-user exports."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from trajcal.base import progress
from trajcal.base.clock import to_datetime_index
from trajcal.base.tracks import Tracks
from trajcal.ingest.steps import RECORDS, RecordsSummary
from trajcal.ingest.steps.intake import list_rejects
from trajcal.ingest.steps.reading import RecordReader
from trajcal.study import Artifact, Study

FrameIterator = Iterator[pd.DataFrame]


def decode_labels(names: Any, codes: np.ndarray) -> pd.api.extensions.ExtensionArray:
    """Map integer codes to strings. A negative code becomes missing.

    Args:
        names: Label of each code, as a sequence or an Arrow array.
        codes: Indices into `names`.
    """
    names = names if isinstance(names, pa.Array | pa.ChunkedArray) else pa.array(names, pa.string())
    return pd.array(names.take(pa.array(codes, mask=codes < 0)), dtype="str")


def iter_user_frames(
    study: Study, artifact: Artifact[Any], table: str, make_columns: Callable[[Tracks], dict[str, Any]]
) -> FrameIterator:
    """Yield one frame per shard of a table: the original `user_id`, the local `time` if present, and further columns.

    Args:
        study: Study that contains the artifact.
        artifact: Artifact with a sharded table.
        table: Name of the table.
        make_columns: Returns the further columns for a shard's rows.
    """
    ids = RECORDS.get_or_build(study).read_table("users")["user_id"].combine_chunks()
    for shard in range(artifact.shard_count):
        progress.report_progress("Exporting", shard / artifact.shard_count)
        rows = artifact.read_tracks(table, shard)
        time = {"time": to_datetime_index(rows["time"], study.timezone)} if "time" in rows.columns else {}
        yield pd.DataFrame({"user_id": decode_labels(ids, rows["user"]), **time, **make_columns(rows)})


def export_visits(study: Study, records: Artifact[RecordsSummary]) -> FrameIterator:
    """Yield the accepted rows of a study of visits, with each place's id as `tower_id` and its position if known.

    Args:
        study: Study that contains the records.
        records: Records artifact of visits.
    """
    ids = records.read_table("users")["user_id"].combine_chunks()
    places = records.load_parent("towers").read_frame("towers", ["tower_id", "lon", "lat"])
    reader = RecordReader.from_records(records)
    for shard in range(records.shard_count):
        rows = reader.read_shard(shard)
        visits = pd.DataFrame(
            {"user_id": decode_labels(ids, rows["user"]), "time": to_datetime_index(rows["time"], study.timezone)}
        )
        yield visits.join(places.iloc[rows["tower"]].reset_index(drop=True))


def export_rejects(study: Study, records: Artifact[RecordsSummary]) -> FrameIterator:
    """Yield the file, line and cause of every rejected row.

    Args:
        study: Unused; part of the export signature.
        records: Records artifact.
    """
    yield list_rejects(records)


def export_unknown_towers(study: Study, records: Artifact[RecordsSummary]) -> FrameIterator:
    """Yield the tower ids that have no position, with their record and user counts.

    Args:
        study: Unused; part of the export signature.
        records: Records artifact.
    """
    yield records.read_frame("unknown")

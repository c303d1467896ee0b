"""Open Matrix (OMX) files, which transport models read: origin-destination matrices in HDF5."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trajcal.base.errors import InputError

MAX_ZONE_COUNT = 5_000
MAX_VALUE_COUNT = 2_000_000_000
_MATRIX_COLUMNS = (("origin", "destination", "trips"), ("home", "work", "people"))
_GROUP_COLUMNS = ("time", "day", "hour", "purpose", "segment")


def write_omx(path: Path, table: pd.DataFrame, zone_ids: Sequence[str], metadata: Mapping[str, Any]) -> None:
    """Write one matrix for each combination of time and purpose in `table`.

    The lookup `block_id` holds the zone ids as text, and `zone` numbers them from 1 for programs that need integers.

    Args:
        path: The file to write.
        table: The table `flows` or `commuting`.
        zone_ids: All zones, in the order of the matrices' rows and columns.
        terms: Metadata, stored as JSON in the file attribute `trajcal`.
    """
    try:
        import h5py
    except ImportError as error:
        raise InputError(
            "The OMX export needs h5py, which is not installed; trajcal requires it only up to Python 3.14. Use Python "
            "3.14, install h5py if it has a build for your Python, or export as .csv or .parquet."
        ) from error

    columns = next((names for names in _MATRIX_COLUMNS if set(names) <= set(table.columns)), None)
    if columns is None:
        raise InputError("Only the tables flows and commuting are matrices. Export this one as .csv or .parquet.")
    origin, destination, value_column = columns
    zones = pd.Index(zone_ids)
    matrices = _group_by_matrix(table, value_column)
    if len(zones) > MAX_ZONE_COUNT or len(matrices) * len(zones) ** 2 > MAX_VALUE_COUNT:
        raise InputError(
            f"{len(matrices):,} matrices of {len(zones):,} zones are too large for OMX, which takes {MAX_ZONE_COUNT:,} "
            f"zones and {MAX_VALUE_COUNT:,} values. Aggregate the flows over a longer interval or by district."
        )

    with h5py.File(path, "w") as file:
        file.attrs["OMX_VERSION"] = np.bytes_("0.2")
        file.attrs["OMX_CREATED_WITH"] = np.bytes_("trajcal")
        file.attrs["SHAPE"] = np.array([len(zones), len(zones)], np.int32)
        file.attrs["trajcal"] = np.bytes_(json.dumps(metadata))
        file["lookup/block_id"] = np.array([name.encode() for name in zones])
        file["lookup/zone"] = np.arange(1, len(zones) + 1, dtype=np.int32)
        for name, rows in matrices.items():
            matrix = np.zeros((len(zones), len(zones)))
            matrix[zones.get_indexer(rows[origin]), zones.get_indexer(rows[destination])] = rows[value_column]
            file.create_dataset(f"data/{name}", data=matrix, compression="gzip", compression_opts=1)


def _group_by_matrix(table: pd.DataFrame, value_column: str) -> dict[str, pd.DataFrame]:
    keys = [name for name in _GROUP_COLUMNS if name in table]
    if not keys or table.empty:
        return {value_column: table}
    return {"_".join([value_column, *map(_format_label, labels)]): rows for labels, rows in table.groupby(keys)}


def _format_label(label: Any) -> str:
    if isinstance(label, pd.Timestamp):
        is_repeated_hour = label.fold  # at the end of daylight saving time
        return label.strftime("%Y%m%d_%H%Mb" if is_repeated_hour else "%Y%m%d_%H%M")
    return label.replace("-", "") if isinstance(label, str) else f"{label:02d}"

"""Reader for tables of cell capacities."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from trajcal.base.errors import InputError
from trajcal.ingest import column_aliases
from trajcal.ingest.columns import describe_columns, find_roles
from trajcal.ingest.table import open_table
from trajcal.ingest.values import is_blank, normalize_ids
from trajcal.traffic.count_files import CountLayout, detect_decimal_mark, parse_localized_numbers

_COLUMN_ALIASES = {"cell": column_aliases.COUNTS["cell"], "capacity": "capacity limit max maximum threshold 容量"}


def read_capacities(path: Path, decimal: str = "auto") -> dict[str, float]:
    """Read a table of cell ids and capacities.

    Args:
        path: Table with a cell id column and a capacity column.
        decimal: Decimal mark: "point", "comma", or "auto" to detect it.

    Returns:
        Capacity by cell id, in counts per time step. Cells with a blank capacity are omitted.
    """
    table = open_table(path)
    roles = find_roles(table, _COLUMN_ALIASES, {}, "--capacities")
    if len(table.names) == 2:  # with two columns, identifying either one determines the other
        (cell_column,) = roles.get("cell", [1 if roles.get("capacity") == [0] else 0])
        roles = {"cell": [cell_column], "capacity": [1 - cell_column]}
    if len(roles) < 2:
        raise InputError(f"{table.name} needs the columns cell_id and capacity. {describe_columns(table)}")
    (cell_column,) = roles["cell"]
    (capacity_column,) = roles["capacity"]

    batches = list(table.iter_batches([cell_column, capacity_column]))
    if malformed_lines := [line for batch in batches for line in batch.malformed_lines]:
        raise InputError(f"Line {malformed_lines[0]} of {table.name} has more fields than the table has columns.")
    text = pa.concat_arrays([batch.columns[capacity_column] for batch in batches])
    rows = pd.DataFrame(
        {
            "line": np.concatenate([batch.lines for batch in batches]),
            "cell": normalize_ids(pa.concat_arrays([batch.columns[cell_column] for batch in batches])).to_pylist(),
            "text": text.to_pylist(),
            "capacity": parse_localized_numbers(
                text, detect_decimal_mark(CountLayout(table, roles, [capacity_column]), decimal)
            ),
        }
    )
    rows = rows[~is_blank(text)].drop_duplicates(["cell", "capacity"])
    for row in rows[~(rows["capacity"] > 0)].itertuples():
        raise InputError(f"Line {row.line} of {table.name} has capacity {row.text[:40]!r}; expected a number above 0.")
    for row in rows[rows["cell"].duplicated()].itertuples():
        raise InputError(f"Line {row.line} of {table.name} gives cell {row.cell[:40]} a second, different capacity.")
    if rows.empty:
        raise InputError(f"{table.name} has no capacities.")
    return dict(zip(rows["cell"], rows["capacity"].tolist(), strict=True))

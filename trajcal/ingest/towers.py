"""The study's towers and sites, their history over successive tower tables, and the matching of records' tower ids."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trajcal.base.errors import InputError
from trajcal.base.projection import METERS_PER_DEGREE
from trajcal.ingest.times import MAX_TIME_US, MIN_TIME_US
from trajcal.ingest.values import find_indices, normalize_ids

MAX_TOWERS = 2_000_000
# `operator` is "mcc-mnc" if the table has these columns beside a composite id, else empty
TOWER_KEY_COLUMNS = ["operator", "tower_id"]
PLACEMENT_COLUMNS = ["tower_id", "valid_from", "valid_to", "lon", "lat"]
ANTENNA_COLUMNS = ["azimuth", "beam_width", "range_m", "technology"]
LISTED_COLUMNS = ["operator", *PLACEMENT_COLUMNS, *ANTENNA_COLUMNS]  # the columns of a parsed tower table
_COLUMN_DTYPES: dict[str, Any] = dict.fromkeys(LISTED_COLUMNS, float) | {"valid_from": np.int64, "valid_to": np.int64}
_COLUMN_DTYPES |= dict.fromkeys(("operator", "tower_id", "technology"), "str")
_STATE_COLUMNS = ["lon", "lat", *ANTENNA_COLUMNS]
_POSITION_TOLERANCE_M = 10  # a smaller difference is rounding, not a move
_COMPOSITE_KEY = r"\d+([-_:/ ]\d+)+"
_RADIO_BY_NAME = {"2G": "GSM", "3G": "UMTS", "WCDMA": "UMTS", "4G": "LTE", "5G": "NR"}
_RADIO_BY_NAME |= {name: name for name in ("GSM", "UMTS", "LTE", "NR", "CDMA", "NBIOT")}
RADIO_SUFFIX = f"-({'|'.join(dict.fromkeys(_RADIO_BY_NAME.values()))})$"  # see `add_radio_suffix`


def normalize_tower_frame(towers: pd.DataFrame | None = None) -> pd.DataFrame:
    """Return towers with exactly `LISTED_COLUMNS` and their dtypes. Missing columns are blank.

    Args:
        towers: Towers with any of these columns. None returns an empty frame.
    """
    towers = (pd.DataFrame() if towers is None else towers).reindex(columns=LISTED_COLUMNS)
    return towers.astype(_COLUMN_DTYPES).fillna({"operator": "", "technology": ""})


def gather_towers(listed: pd.DataFrame, source_keys: list[pd.DataFrame], *, visits: bool) -> pd.DataFrame:
    """Combine the listed towers with those whose positions come only from the records, and assign sites.

    Towers at one position share a `site`. If several operators are listed, each id is prefixed with its operator.

    Args:
        listed: Towers from the tower tables, with `LISTED_COLUMNS`.
        source_keys: The `keys` table (`tower_id`, `lon`, `lat`) of each source.
        visits: Whether the sources contain visits. Each place is then a site, with or without a position.

    Returns:
        The towers, sorted by `PLACEMENT_COLUMNS`, with the additional columns `listed` and `site`.
    """
    listed = listed.assign(listed=True)
    if listed["operator"][listed["operator"] != ""].nunique() > 1:
        listed["tower_id"] = _add_operator_prefix(listed)
    unlisted = pd.concat(
        [normalize_tower_frame(), *(_select_unlisted_keys(keys, listed, visits) for keys in source_keys)]
    )
    if visits:
        unlisted = unlisted.groupby("tower_id", as_index=False)[["lon", "lat"]].median()
    unlisted = normalize_tower_frame(unlisted.assign(valid_from=MIN_TIME_US, valid_to=MAX_TIME_US)).assign(listed=False)
    towers = (
        pd.concat([listed, unlisted])
        .drop_duplicates(PLACEMENT_COLUMNS)
        .sort_values(PLACEMENT_COLUMNS, ignore_index=True)
    )
    if len(towers) > MAX_TOWERS:
        raise InputError(f"The records have more than {MAX_TOWERS:,} distinct positions, too many to be towers.")
    site = towers.index if visits else towers.groupby([towers["lon"].round(6), towers["lat"].round(6)]).ngroup()
    return towers[[*PLACEMENT_COLUMNS, *ANTENNA_COLUMNS, "operator", "listed"]].assign(site=np.asarray(site, np.int32))


def _select_unlisted_keys(keys: pd.DataFrame, listed: pd.DataFrame, visits: bool) -> pd.DataFrame:
    """Return the keys of a source that become additional towers."""
    if visits:
        return keys[keys["tower_id"].ne("") & ~_match_ids(keys["tower_id"], listed["tower_id"])]
    if keys["lon"].isna().all():
        return keys.iloc[:0]
    return keys[keys["lon"].notna().to_numpy() & ~is_listed(keys["tower_id"], listed)]


class TowerMatcher:
    """Matches a source's tower keys to the rows of the study's `towers`."""

    def __init__(self, towers: pd.DataFrame, *, visits: bool) -> None:
        rows = towers.assign(row=np.arange(len(towers)))
        self._visits = visits
        self._named = rows[rows["listed"] | visits]
        self._by_id = self._named.groupby("tower_id")["row"].agg(["min", "size"])
        self._unlisted = rows[~rows["listed"]]

    def match_keys(self, keys: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return each key's first row in `towers` and its number of rows there, which is 0 for an unknown tower.

        Args:
            keys: A source's keys, with `tower_id`, `lon` and `lat`.
        """
        ids = keys["tower_id"] if self._visits else _resolve_tower_ids(keys["tower_id"], self._named)
        first_row, row_count = self._by_id.reindex(ids).to_numpy(float, copy=True).T
        is_unmatched = np.isnan(first_row)
        if is_unmatched.any():
            key_columns = ["tower_id", "lon", "lat"]
            first_row[is_unmatched] = keys.loc[is_unmatched, key_columns].merge(
                self._unlisted, on=key_columns, how="left"
            )["row"]
            row_count[is_unmatched] = np.isfinite(first_row[is_unmatched])
        return np.nan_to_num(first_row).astype(np.int32), row_count.astype(np.int32)


def is_listed(ids: pd.Series, listed: pd.DataFrame) -> np.ndarray:
    """Return a mask of the ids that match a tower of a table.

    Args:
        ids: Tower ids of one source.
        listed: Towers, with `tower_id` and optionally `operator`.
    """
    return _resolve_tower_ids(ids, listed).notna().to_numpy()


def normalize_composite_ids(ids: pd.Series) -> pd.Series:
    """Normalise keys of several numbers: `262_01_4100_705` becomes `262-1-4100-705`.

    Args:
        ids: Tower ids.
    """
    text = normalize_ids(pa.array(ids.to_numpy(), pa.string()))
    keys = pc.replace_substring_regex(pc.replace_substring_regex(text, "[_:/ ]", "-"), r"\b0+(\d)", r"\1")
    is_key = pc.match_substring_regex(text, f"^{_COMPOSITE_KEY}$")
    return pd.Series(pd.array(pc.if_else(is_key, keys, text), "str"), ids.index)


def add_radio_suffix(towers: pd.DataFrame) -> pd.Series:
    """Return the tower ids, with the technology appended where technologies use one id at different positions.

    Each radio technology numbers its areas and cells independently, so `4100-705-GSM` and `4100-705-LTE` can be two
    towers.

    Args:
        towers: Towers with `TOWER_KEY_COLUMNS`, `technology`, `lon` and `lat`.
    """
    radio = towers["technology"].str.upper().map(_RADIO_BY_NAME)
    distinct_counts = (
        towers.assign(radio=radio).groupby(TOWER_KEY_COLUMNS)[["radio", "lon", "lat"]].transform("nunique")
    )
    is_ambiguous = radio.notna() & (distinct_counts["radio"] > 1) & (distinct_counts[["lon", "lat"]].max(axis=1) > 1)
    return towers["tower_id"].mask(is_ambiguous, towers["tower_id"] + "-" + radio.fillna(""))


def strip_radio_suffix(ids: pd.Series) -> pd.Series:
    """Return tower ids without the suffix that `add_radio_suffix` appends.

    Args:
        ids: Tower ids.
    """
    return ids.str.replace(RADIO_SUFFIX, "", regex=True)


def _resolve_tower_ids(ids: pd.Series, listed: pd.DataFrame) -> pd.Series:
    """Return the listed tower id that matches each of `ids`, or NaN. Ids with a radio suffix need the technology."""
    listed_stems = strip_radio_suffix(listed["tower_id"])
    if listed_stems.equals(listed["tower_id"]):
        return _resolve_plain_ids(ids, listed)
    fields = ids.reset_index(drop=True).str.extract(r"^(.*?)(?:-(\d?[A-Za-z]+))?$")
    stems = _resolve_plain_ids(fields[0], listed.assign(tower_id=listed_stems))
    matches = ids.reset_index(drop=True)
    for candidates in (stems + "-" + fields[1].str.upper().map(_RADIO_BY_NAME).fillna(""), stems, None):
        matches = matches.where(_match_ids(matches.fillna(""), listed["tower_id"]), candidates)
    return matches


def _resolve_plain_ids(ids: pd.Series, listed: pd.DataFrame) -> pd.Series:
    """Return the listed tower id that matches each of `ids`, or NaN.

    Ids are matched exactly, then in normalised form. If none matches, the shorter key is compared with the suffix of
    the longer: for example area and cell identity against operator, area and cell identity.
    """
    ids = ids.reset_index(drop=True)
    matches = ids.where(_match_ids(ids, listed["tower_id"]))
    if (matches.notna() | ids.eq("")).all() or listed.empty:
        return matches
    listed = listed.drop_duplicates("tower_id")
    record_keys = normalize_composite_ids(ids)
    table_keys = normalize_composite_ids(_add_operator_prefix(listed))
    matches = matches.fillna(_lookup_tower_ids(record_keys, table_keys, listed["tower_id"]))
    if matches.notna().any():
        return matches
    record_field_count, table_field_count = _count_key_fields(record_keys), _count_key_fields(table_keys)
    if record_field_count < table_field_count:
        return _lookup_tower_ids(record_keys, _take_last_fields(table_keys, record_field_count), listed["tower_id"])
    shortened = _take_last_fields(record_keys, table_field_count)
    is_unique = shortened.nunique() == record_keys.nunique()
    if table_field_count < record_field_count and (is_unique or table_field_count > 1):
        return _lookup_tower_ids(shortened, table_keys, listed["tower_id"])
    return matches


def _match_ids(ids: pd.Series, reference_ids: pd.Series) -> np.ndarray:
    """Vectorised `isin`. For strings, pandas iterates over `reference_ids` in Python."""
    return find_indices(pa.array(ids, pa.large_string()), pa.array(reference_ids, pa.large_string())) >= 0


def _add_operator_prefix(listed: pd.DataFrame) -> pd.Series:
    """Prefix each id with its operator, unless the operator is unknown or already included."""
    if "operator" not in listed:
        return listed["tower_id"]
    needs_prefix = listed["operator"].ne("") & (strip_radio_suffix(listed["tower_id"]).str.count("-") < 2)
    return listed["tower_id"].mask(needs_prefix, listed["operator"] + "-" + listed["tower_id"])


def _lookup_tower_ids(query_keys: pd.Series, table_keys: pd.Series, tower_ids: pd.Series) -> pd.Series:
    """Return the tower id of each query key, or NaN if it matches no tower or several."""
    is_unique = ~table_keys.duplicated(keep=False).to_numpy()
    id_by_key = pd.Series(tower_ids.to_numpy()[is_unique], table_keys.to_numpy()[is_unique], dtype="str")
    return id_by_key.reindex(query_keys).set_axis(query_keys.index)


def _count_key_fields(ids: pd.Series) -> int:
    """Return the most frequent number of fields in the ids."""
    return int(ids.str.count("-").where(ids.str.fullmatch(_COMPOSITE_KEY), 0).mode().iloc[0]) + 1


def _take_last_fields(ids: pd.Series, field_count: int) -> pd.Series:
    return ids.str.replace(rf"^(?:\d+-)*(\d+(?:-\d+){{{field_count - 1}}})$", r"\1", regex=True)


def check_unique_positions(towers: pd.DataFrame, used_rows: np.ndarray) -> None:
    """Raise `InputError` if a tower that records refer to has two positions in overlapping validity periods.

    Args:
        towers: The study's towers, as returned by `gather_towers`.
        used_rows: Index of one row of each tower that records refer to.
    """
    rows = towers[towers["listed"] & _match_ids(towers["tower_id"], towers["tower_id"].iloc[used_rows])]
    previous = rows.shift()
    previous_end = rows.groupby("tower_id")["valid_to"].cummax().shift()
    is_conflict = (
        rows["tower_id"].eq(previous["tower_id"])
        & rows["site"].ne(previous["site"])
        & (rows["valid_from"] < previous_end)
    )
    if is_conflict.any():
        raise InputError(
            f"The tower table puts tower {rows['tower_id'][is_conflict].iloc[0]} at two positions at once. Give its "
            "rows validity dates, or make the id unique, as in --tower-column id=lac+cell."
        )


def replace_towers(old: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """Apply a correction: the new rows replace a tower's entire history, and other towers are unchanged.

    Args:
        old: Current towers, with `LISTED_COLUMNS`.
        new: Corrected towers, with the same columns.
    """
    return pd.concat([old[~_match_rows(old, new, TOWER_KEY_COLUMNS)], new], ignore_index=True)


def merge_tower_history(old: pd.DataFrame, new: pd.DataFrame, *, since: int) -> pd.DataFrame:
    """Merge a later tower table into an earlier one, so that past records keep their positions.

    The old rows apply until a tower changes, and the new rows from then on. The new rows also fill any time before and
    after the old ones. An antenna attribute that only one table has applies to both.

    Args:
        old: Current towers, with `LISTED_COLUMNS`.
        new: Later table, with the same columns.
        since: Time, in UTC microseconds, of the changes for which `new` has no date.
    """
    in_both = _match_rows(old, new, TOWER_KEY_COLUMNS)
    is_new_tower = ~_match_rows(new, old, TOWER_KEY_COLUMNS)
    before, after = _align_positions(old[in_both], new[~is_new_tower])

    periods = before.groupby(TOWER_KEY_COLUMNS).agg(
        first=("valid_from", "min"), latest=("valid_from", "max"), end=("valid_to", "max")
    )
    dated = after[~_match_rows(after, before, TOWER_KEY_COLUMNS + _STATE_COLUMNS)].merge(
        periods.reset_index(), on=TOWER_KEY_COLUMNS
    )
    dated = dated[dated["valid_from"] > dated["latest"]].groupby(TOWER_KEY_COLUMNS)["valid_from"].min()
    periods["change"] = dated.reindex(periods.index, fill_value=since)

    before = before.merge(periods.reset_index(), on=TOWER_KEY_COLUMNS)
    after = after.merge(periods.reset_index(), on=TOWER_KEY_COLUMNS)
    segments = [
        after.assign(valid_to=after[["valid_to", "first", "change"]].min(axis=1)),
        before.assign(valid_to=before[["valid_to", "change"]].min(axis=1)),
        after.assign(valid_from=np.maximum(after["valid_from"], after[["change", "end"]].min(axis=1))),
    ]
    changed = _merge_periods(pd.concat(segments).query("valid_from < valid_to")[LISTED_COLUMNS])
    return pd.concat([old[~in_both], changed, new[is_new_tower]], ignore_index=True)


def count_moved_towers(old: pd.DataFrame, new: pd.DataFrame) -> int:
    """Count the existing towers for which the new table has a position that they never had.

    Args:
        old: Current towers, with `LISTED_COLUMNS`.
        new: Later table, with the same columns.
    """
    before, after = _align_positions(
        old[_match_rows(old, new, TOWER_KEY_COLUMNS)], new[_match_rows(new, old, TOWER_KEY_COLUMNS)]
    )
    return len(
        after[~_match_rows(after, before, [*TOWER_KEY_COLUMNS, "lon", "lat"])].drop_duplicates(TOWER_KEY_COLUMNS)
    )


def _match_rows(rows: pd.DataFrame, reference_rows: pd.DataFrame, columns: list[str]) -> np.ndarray:
    matched = rows[columns].merge(reference_rows[columns].drop_duplicates(), how="left", indicator=True)
    return matched["_merge"].eq("both").to_numpy()


def _align_positions(old: pd.DataFrame, new: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Snap unmoved new rows to the old coordinates, and fill each table's missing antenna attributes from the other."""
    new = new.reset_index(drop=True)
    pairs = new.reset_index().merge(
        old[[*TOWER_KEY_COLUMNS, "lon", "lat"]], on=TOWER_KEY_COLUMNS, suffixes=("_new", "")
    )
    east = (pairs["lon"] - pairs["lon_new"]) * np.cos(np.radians(pairs["lat"]))
    distance_m = np.hypot(east, pairs["lat"] - pairs["lat_new"]) * METERS_PER_DEGREE
    new.update(pairs[distance_m < _POSITION_TOLERANCE_M].drop_duplicates("index").set_index("index")[["lon", "lat"]])

    combined = pd.concat([old, new], ignore_index=True)
    combined["technology"] = combined["technology"].where(combined["technology"] != "")
    combined[ANTENNA_COLUMNS] = combined.groupby([*TOWER_KEY_COLUMNS, "lon", "lat"])[ANTENNA_COLUMNS].ffill()
    combined[ANTENNA_COLUMNS] = combined.groupby([*TOWER_KEY_COLUMNS, "lon", "lat"])[ANTENNA_COLUMNS].bfill()
    combined["technology"] = combined["technology"].fillna("")
    return combined.iloc[: len(old)], combined.iloc[len(old) :]


def _merge_periods(rows: pd.DataFrame) -> pd.DataFrame:
    """Merge adjacent or overlapping periods in which a tower's state is unchanged."""
    rows = rows.assign(state=rows.groupby(TOWER_KEY_COLUMNS + _STATE_COLUMNS, dropna=False).ngroup()).sort_values(
        ["state", "valid_from"]
    )
    period_end = rows.groupby("state")["valid_to"].cummax()
    continues = rows["state"].eq(rows["state"].shift()) & (rows["valid_from"] <= period_end.shift(fill_value=0))
    run = (~continues).cumsum().to_numpy()
    return rows.assign(valid_to=period_end.groupby(run).transform("max").to_numpy())[~continues.to_numpy()][
        LISTED_COLUMNS
    ]

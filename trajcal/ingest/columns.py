"""Assignment of a table's columns to roles such as user, time and tower."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trajcal.base.errors import InputError
from trajcal.base.files import hash_json
from trajcal.ingest import column_aliases
from trajcal.ingest.column_aliases import OPERATOR, RECIPIENT_ROLES, normalize_header
from trajcal.ingest.table import InputTable, RowBatch
from trajcal.ingest.times import is_time_column
from trajcal.ingest.towers import RADIO_SUFFIX
from trajcal.ingest.values import is_id_like, mask_text, normalize_ids, parse_numbers

ColumnRoles = dict[str, list[int]]  # zero-based column indices of each role
_MAX_EVENT_CATEGORIES = 12
FILE_NAME_COLUMN = "filename"  # `--column user=filename`: each file contains one user, whose id is the file's stem
_BANDICOOT_HEADERS = {"interaction", "correspondentid", "datetime"}
_MIN_USERS_TO_COMPARE = 5
TableRoles = tuple[InputTable, ColumnRoles]  # an empty list of user columns means that the file name is the user id


def find_roles(table: InputTable, aliases: Mapping[str, str], overrides: Mapping[str, str], flag: str) -> ColumnRoles:
    """Assign columns to roles, from explicit overrides first and from header aliases otherwise.

    Args:
        table: Table whose header is matched.
        aliases: Space-separated header aliases of each role, in order of preference.
        overrides: Column specification of each role, as for `resolve_column`. An empty string omits the role.
        flag: Option that supplied `overrides`, for error messages.
    """
    if unknown_roles := [role for role in overrides if role not in aliases]:
        raise InputError(f"{flag}: {unknown_roles[0]!r} is not a role; choose from {', '.join(aliases)}.")
    roles = {role: resolve_column(table, name) for role, name in overrides.items() if name}
    headers = [normalize_header(name) for name in table.names]
    for role in (role for role in aliases if role not in overrides):
        assigned = set(list_assigned_columns(roles))
        unassigned_headers = ["" if i in assigned else header for i, header in enumerate(headers)]
        if key := _match_alias(aliases[role], set(unassigned_headers)):
            if duplicates := [name for name in key if unassigned_headers.count(name) > 1]:
                raise InputError(f"{table.name} has two columns named {duplicates[0]}. Pass {flag} {role}=POSITION.")
            roles[role] = [unassigned_headers.index(name) for name in key]
    return roles


def _match_alias(aliases: str, headers: set[str]) -> list[str]:
    keys = (name.split("+") for name in aliases.split())
    return next((key for key in keys if headers.issuperset(key)), [])


def find_operator_columns(table: InputTable) -> list[int]:
    """Return the indices of the mobile country code and network code columns, or [] unless both exist.

    Args:
        table: Table whose header is matched.
    """
    headers = [normalize_header(name) for name in table.names]
    return [headers.index(name) for name in _match_alias(OPERATOR, set(headers))]


def resolve_column(table: InputTable, name: str) -> list[int]:
    """Return the zero-based indices of the columns that a specification selects.

    Args:
        table: Table whose header is matched.
        name: A header, a one-based position, or several of these joined as `A+B`.
    """
    if name in table.names:
        return [table.names.index(name)]
    if "+" in name:
        return [i for component in name.split("+") for i in resolve_column(table, component.strip())]
    headers = [normalize_header(header) for header in table.names]
    if normalize_header(name) in headers:
        return [headers.index(normalize_header(name))]
    if name.isdecimal() and 1 <= int(name) <= len(table.names):
        return [int(name) - 1]
    raise InputError(f"{table.name} has no column {name!r}. {describe_columns(table)}")


def require_roles(table: InputTable, roles: ColumnRoles, required: Collection[str], flag: str) -> None:
    """Raise `InputError` if a required role has no column.

    Args:
        table: Table that the roles belong to.
        roles: Column indices of each role.
        required: Roles that must be present.
        flag: Option that maps columns, for the error message.
    """
    if missing := [role for role in required if role not in roles]:
        suggestion = " ".join(f"{flag} {role}={'NAME' if table.has_header else 'POSITION'}" for role in missing)
        raise InputError(
            f"{table.name} has no clear {' or '.join(missing)} column; pass {suggestion}. {describe_columns(table)}"
        )


def describe_columns(table: InputTable) -> str:
    """Return a sentence that lists up to 20 headers, for error messages.

    Args:
        table: Table to describe.
    """
    if not table.has_header:
        return f"It has {len(table.names)} columns and no header."
    return f"Its columns are {', '.join(format_column_label(table, [i]) for i in range(min(len(table.names), 20)))}."


def format_column_label(table: InputTable, columns: list[int]) -> str:
    """Return the display label of columns, with any header that may be a user id masked.

    Args:
        table: Table that contains the columns.
        columns: Zero-based column indices.
    """
    headers = (table.names[i][:40] for i in columns)
    return "+".join(mask_text(header) if is_id_like(header) else header for header in headers)


def list_assigned_columns(roles: ColumnRoles) -> list[int]:
    """Return the sorted indices of the columns that have a role.

    Args:
        roles: Column indices of each role.
    """
    return sorted({i for columns in roles.values() for i in columns})


def infer_record_roles(table: InputTable, roles: ColumnRoles, tower_ids: pa.Array | None) -> ColumnRoles:
    """Infer the missing roles of a headerless table of records from its values.

    The time column parses as times, and the tower column matches the tower table. The user is the only remaining
    column, apart from categorical ones such as event types.

    Args:
        table: Table without a header.
        roles: Roles that are already assigned; not modified.
        tower_ids: Ids in the tower table, or None if there is none.
    """
    roles, degree_columns = _infer_coordinate_roles(table, roles)
    _assign_if_unique(roles, "time", _filter_columns(table, is_time_column))
    if tower_ids is not None:
        _assign_if_unique(
            roles, "tower", _filter_columns(table, lambda values: compute_match_share(values, tower_ids) > 0.5)
        )
    categorical_columns = _filter_columns(table, _is_categorical_column)
    _assign_if_unique(
        roles, "user", [i for i in _filter_columns(table, bool) if i not in categorical_columns + degree_columns]
    )
    _assign_if_unique(roles, "event" if "user" in roles else "user", categorical_columns)
    return roles


def infer_tower_roles(table: InputTable, roles: ColumnRoles) -> ColumnRoles:
    """Infer the coordinates of a headerless tower table, and take the only remaining column as the id.

    Args:
        table: Table without a header.
        roles: Roles that are already assigned; not modified.
    """
    roles, degree_columns = _infer_coordinate_roles(table, roles)
    _assign_if_unique(roles, "id", [i for i in _filter_columns(table, bool) if i not in degree_columns])
    return roles


def compute_match_share(values: pa.Array, ids: pa.Array) -> float:
    """Return the share of values, from 0 to 1, that occur among `ids` after normalisation.

    Args:
        values: Raw strings.
        ids: Normalised ids.
    """
    return float(pc.mean(pc.is_in(normalize_ids(values), ids)).as_py())


def _infer_coordinate_roles(table: InputTable, roles: ColumnRoles) -> tuple[ColumnRoles, list[int]]:
    """Return the roles and the degree-valued columns. Of exactly two, the one beyond ±90° is `lon`."""
    roles = dict(roles)
    degree_columns = _filter_columns(table, _is_degree_column)
    if len(degree_columns) == 2:
        _assign_if_unique(
            roles, "lon", [i for i in degree_columns if np.nanmedian(np.abs(parse_numbers(table.get_sample(i)))) > 90]
        )
        _assign_if_unique(roles, "lat", degree_columns)
    return roles, degree_columns


def _assign_if_unique(roles: ColumnRoles, role: str, candidates: list[int]) -> None:
    """Assign `role`, if it is missing, when exactly one of `candidates` is unassigned."""
    unassigned = [i for i in candidates if i not in list_assigned_columns(roles)]
    if role not in roles and len(unassigned) == 1:
        roles[role] = unassigned


def _filter_columns(table: InputTable, predicate: Callable[[pa.Array], bool]) -> list[int]:
    """Return the indices of the non-empty columns whose sample satisfies `predicate`."""
    samples = (table.get_sample(i) for i in range(len(table.names)))
    return [i for i, values in enumerate(samples) if pc.any(pc.not_equal(values, "")).as_py() and predicate(values)]


def _is_degree_column(values: pa.Array) -> bool:
    magnitudes = np.abs(parse_numbers(values))
    return bool(np.mean((magnitudes <= 180) & (magnitudes % 1 > 0)) > 0.8)


def _is_categorical_column(values: pa.Array) -> bool:
    return pc.mean(pc.utf8_is_alpha(values)).as_py() > 0.9 and len(values.unique()) < _MAX_EVENT_CATEGORIES


def get_role_values(batch: RowBatch, columns: list[int], separator: str = "-") -> pa.Array:
    """Return a role's values. A composite key is joined, and is empty where any of its fields is.

    Args:
        batch: Rows of a table.
        columns: Column indices of the role.
        separator: String between the fields of a composite key.
    """
    fields = [batch.columns[i] for i in columns]
    if len(fields) == 1:
        return fields[0]
    fields = [field.cast(pa.string()) for field in fields]
    fields = [pc.if_else(pc.equal(field, ""), None, field) for field in fields]
    return pc.binary_join_element_wise(*fields, separator).fill_null("")


def read_columns(
    table: InputTable, columns: list[int], max_rows: int
) -> tuple[dict[int, pa.Array], np.ndarray, np.ndarray]:
    """Read columns of a table into memory as strings.

    Args:
        table: Table to read.
        columns: Zero-based column indices.
        max_rows: Stop after the batch that exceeds this row count.

    Returns:
        The values by column index, the line number of each row, and the lines that have too many fields.
    """
    batches = []
    for batch in table.iter_batches(columns):
        batches.append(batch)
        if sum(len(batch.lines) for batch in batches) > max_rows:
            break
    text = {i: pa.concat_arrays([batch.columns[i].cast(pa.string()) for batch in batches]) for i in columns}
    return text, np.concatenate([b.lines for b in batches]), np.concatenate([b.malformed_lines for b in batches])


@dataclass(frozen=True)
class RecordFormat:
    """Options for parsing record files that cannot be detected from the files."""

    columns: Mapping[str, str]
    encoding: str = "utf-8"
    visits: bool = False
    tower_ids: pa.Array | None = None  # ids in the tower table, used to infer the roles of a headerless file
    # `columns` of earlier imports, by `hash_header`
    columns_by_header: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    def get_overrides(self, table: InputTable) -> Mapping[str, str]:
        """Return the explicit column mapping, or else that of an earlier import with the same header.

        Args:
            table: Table of records.
        """
        return self.columns or self.columns_by_header.get(hash_header(table), {})


def hash_header(table: InputTable) -> str:
    """Return a digest of a table's column names.

    Args:
        table: Table whose header is hashed.
    """
    return hash_json(table.names)


def has_time_header(table: InputTable) -> bool:
    """Return whether any header is an alias of the time role.

    Args:
        table: Table whose header is matched.
    """
    return not column_aliases.TIME_HEADERS.isdisjoint(map(column_aliases.normalize_header, table.names))


def is_named_after_user(table: InputTable, overrides: Mapping[str, str]) -> bool:
    """Return whether the file name is the user id, as in bandicoot's layout or with `--column user=filename`.

    Args:
        table: Table of records.
        overrides: Explicit column specification of each role.
    """
    headers = set(map(column_aliases.normalize_header, table.names))
    if "user" in overrides:
        return overrides["user"] == FILE_NAME_COLUMN and FILE_NAME_COLUMN not in headers
    return headers >= _BANDICOOT_HEADERS and headers.isdisjoint(column_aliases.split_aliases(column_aliases.SUBSCRIBER))


def resolve_record_roles(table: InputTable, record_format: RecordFormat) -> ColumnRoles:
    """Return the roles of a table of records, and raise `InputError` if they are incomplete or would expose user ids.

    Args:
        table: Table of records.
        record_format: Parsing options.
    """
    roles = find_record_roles(table, record_format)
    _require_record_roles(table, roles, record_format)
    return roles


def find_record_roles(table: InputTable, record_format: RecordFormat) -> ColumnRoles:
    """Return the roles of a table of records that can be determined, without requiring any.

    Args:
        table: Table of records.
        record_format: Parsing options.
    """
    overrides = record_format.get_overrides(table)
    if is_per_user := is_named_after_user(table, overrides):
        overrides = {**overrides, "user": ""}
    roles = find_roles(
        table, column_aliases.VISITS if record_format.visits else column_aliases.RECORDS, overrides, "--column"
    )
    if is_per_user:
        roles["user"] = []
    if not table.has_header:
        inferred = infer_record_roles(table, roles, record_format.tower_ids)
        roles = {role: columns for role, columns in inferred.items() if role in roles or role not in overrides}
    for role in ("tower", "recipient_tower"):
        if role not in overrides and len(roles.get(role, [])) > 1:
            roles[role] = find_operator_columns(table) + roles[role] + _find_radio_columns(table, record_format)
    requests_one_party = "tower" in overrides and overrides.keys().isdisjoint(RECIPIENT_ROLES)
    if requests_one_party or not all(role in roles for role in RECIPIENT_ROLES):
        roles = {role: columns for role, columns in roles.items() if role not in RECIPIENT_ROLES}
    if "event" in roles and "event" not in overrides and _contains_user_ids(table, roles, "event"):
        del roles["event"]  # such as an `event_id` that is a serial number, not an event type
    return roles


def _find_radio_columns(table: InputTable, record_format: RecordFormat) -> list[int]:
    """Return the index of the radio technology column, if the tower table needs it to distinguish towers."""
    ids = record_format.tower_ids
    if ids is None or not pc.any(pc.match_substring_regex(ids, RADIO_SUFFIX)).as_py():
        return []
    return find_roles(table, {"radio": column_aliases.TOWERS["technology"]}, {}, "--column").get("radio", [])


def _require_record_roles(table: InputTable, roles: ColumnRoles, record_format: RecordFormat) -> None:
    """Raise `InputError` if a required role is missing, or if a role that reports display contains user ids."""
    has_coordinates = "lon" in roles or "lat" in roles
    required = ["user", "time"]
    if record_format.visits:
        required += ["place"]
    elif not has_coordinates:
        required += ["tower"]
    if has_coordinates:
        required += ["lon", "lat"]
    require_roles(table, roles, required, "--column")
    for role in ("event", "split", "tower", "recipient_tower", "place"):
        if role in roles and _contains_user_ids(table, roles, role):
            raise InputError(
                f"The column {format_column_label(table, roles[role])} of {table.name} looks like subscribers' ids, so "
                f"it cannot be the {role}, whose values are shown in reports. Choose another with --column "
                f"{role}=NAME, or none with --column {role}=."
            )


def _contains_user_ids(table: InputTable, roles: ColumnRoles, role: str) -> bool:
    """Return whether a role's column contains user ids, based on its header and its sample."""
    headers = {column_aliases.normalize_header(table.names[i]) for i in roles[role]}
    if headers & column_aliases.split_aliases(column_aliases.SUBSCRIBER) or set(roles[role]) & set(
        roles.get("user", [])
    ):
        return True
    values = pd.Series(_get_role_sample(table, roles[role]).to_pandas())
    users = _get_role_sample(table, roles["user"]).to_pandas() if roles.get("user") else pd.Series("", values.index)
    pairs = pd.DataFrame({"value": values, "user": users})[values != ""].drop_duplicates()
    distinct = pairs["value"].drop_duplicates()
    has_id_pattern = 2 * sum(map(is_id_like, distinct.head(200))) > min(len(distinct), 200)
    is_one_per_user = len(distinct) == len(pairs) == pairs["user"].nunique() >= _MIN_USERS_TO_COMPARE
    if role in {
        "tower",
        "recipient_tower",
        "place",
    }:  # long ids are common for these roles, and a stationary user has only one
        aliases = [
            column_aliases.RECORDS["tower"],
            column_aliases.RECORDS["recipient_tower"],
            column_aliases.VISITS["place"],
        ]
        has_known_header = headers <= column_aliases.split_aliases(" ".join(aliases))
        return has_id_pattern and is_one_per_user and not has_known_header
    return has_id_pattern or (is_one_per_user and len(values) >= 2 * len(pairs))


def find_user_column_candidate(table: InputTable, roles: ColumnRoles, user_count: int) -> str | None:
    """Return the label of an unassigned column that looks more like the subscribers than the user column does.

    Args:
        table: Table of records.
        roles: Column indices of each role.
        user_count: Number of distinct values in the user column.
    """
    assigned = list_assigned_columns(roles)
    subscriber_headers = column_aliases.split_aliases(column_aliases.SUBSCRIBER)
    recipient_headers = column_aliases.split_aliases(column_aliases.RECORDS["recipient"])
    for column, name in enumerate(table.names):
        header = normalize_header(name)
        if column in assigned or header in recipient_headers or re.search("counterpart|correspondent|other", header):
            continue
        values = table.get_sample(column)
        distinct = values.unique().to_pylist()
        has_ids = header in subscriber_headers or 2 * sum(map(is_id_like, distinct)) > len(distinct)
        if has_ids and user_count < len(distinct) < len(values) / 2 and not is_time_column(values):
            return format_column_label(table, [column])
    return None


def _get_role_sample(table: InputTable, columns: list[int]) -> pa.Array:
    """Return the sampled values of a role, with the fields of a composite key joined by a space.

    Args:
        table: Table that contains the columns.
        columns: Column indices of the role.
    """
    return pc.binary_join_element_wise(*(table.get_sample(i) for i in columns), " ")

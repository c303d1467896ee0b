"""Choice of the columns or types of a count table that are summed."""

import re
import unicodedata
from collections.abc import Collection, Sequence

from trajcal.base.errors import InputError
from trajcal.ingest.column_aliases import TOTAL_LABELS, normalize_header

_IDENTIFIER_PATTERN = re.compile(
    r"\b(id|ids|identifier|code|key|no|nr|lac|tac|rac|ci|eci|nci|e?cgi|pci|psc|bsic|(e|u|nr)?arfcn)\s*$"
    r"|^(e ?node ?b|g ?node ?b|node ?b|enb|gnb|bts|bsc|rnc|site|sector|cell|band|carrier|plmn|azimuth) ?(id|number)?$"
    r"|^id\b|编号|标识"
)
_RATE_PATTERN = re.compile(
    r"[%‰率]|平均|\b(pct|percent|percentage|rate|ratio|share|avg|average|mean|median|utili[sz]ation|availability"
    r"|latency|throughput|speed|dbm?|[kmg]?bps|[kmg]?bit/s|ms|cqi|rsrp|rsrq|rssi|sinr)\b"
)
# Calls and texts are both counts of events, so their sum is a measure too.
_EVENT_PATTERN = re.compile(
    r"((in|out)(coming|going|bound)?)?(calls?|sms|texts?)((in|out)(coming|going|bound)?)?(activity)?"
)
_DATA_TRAFFIC_PREFIXES = ("internet", "network")


def is_additive(name: str) -> bool:
    """Return False if a name denotes an identifier, or a rate, mean or level, whose sum has no meaning.

    Args:
        name: Header of a column, or value of the `type` column.
    """
    words = re.sub(r"[_.]", " ", unicodedata.normalize("NFKC", name)).strip()
    spellings = (words.casefold(), re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|ID)", " ", words).casefold())  # dBm; DropRate
    return not any(pattern.search(text) for pattern in (_IDENTIFIER_PATTERN, _RATE_PATTERN) for text in spellings)


def select_default_measures(names: Sequence[str], table_name: str) -> list[str]:
    """Select the only additive measure, or calls and texts together.

    Totals and data traffic are selected only if there is no other measure.

    Args:
        names: Headers of the numeric columns, or values of the `type` column.
        table_name: Name of the table, for error messages.

    Raises:
        InputError: If no measure or several unrelated measures remain.
    """
    additive = [name for name in names if is_additive(name)]
    totals = [name for name in additive if normalize_header(name) in TOTAL_LABELS]
    parts = [
        name
        for name in additive
        if name not in totals and not normalize_header(name).startswith(_DATA_TRAFFIC_PREFIXES)
    ]
    selected = parts or totals[:1] or additive
    if not selected:
        raise InputError(
            f"{table_name} has only identifiers and rates: {_quote_names(names)}. Name a measure with --sum."
        )
    if len(selected) == 1 or all(_EVENT_PATTERN.fullmatch(normalize_header(name)) for name in selected):
        return selected
    raise InputError(
        f"{table_name} has several measures: {_quote_names(additive)}. "
        "Name one with --sum, or several that have the same unit."
    )


def join_split_names(requested: Sequence[str], available: Collection[str]) -> list[str]:
    """Rejoin the consecutive items of `--sum` that are parts of one name containing commas.

    Args:
        requested: The option's value, split at each comma.
        available: The table's headers and types. The longest match is preferred.
    """
    name_by_parts = {
        tuple(part.strip().casefold() for part in name.split(",") if part.strip()): name for name in available
    }
    names, start = [], 0
    while start < len(requested):
        parts = tuple(part.casefold() for part in requested[start:])
        length = next((length for length in range(len(parts), 1, -1) if parts[:length] in name_by_parts), 1)
        names.append(name_by_parts[parts[:length]] if length > 1 else requested[start])
        start += length
    return names


def validate_summed_names(names: Sequence[str]) -> None:
    """Raise `InputError` if an identifier or a rate would be added to another measure.

    Args:
        names: The selected columns or types.
    """
    if len(names) > 1 and (invalid := [name for name in names if not is_additive(name)]):
        raise InputError(f"--sum: {invalid[0]!r} is an identifier or a rate, so it cannot be added to other measures.")


def _quote_names(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:20]))

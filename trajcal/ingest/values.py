"""Parsing and normalisation of field values: strings, ids, numbers and coordinates."""

import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trajcal.base.errors import InputError

# Missing-value markers of databases and pandas. `NA` is excluded, because it is also a valid name.
_MISSING_IDS = pa.array(
    ["NULL", "null", "Null", "(null)", "\\N", "nan", "NaN", "None", "<NA>", "N/A", "n/a", "#N/A", "-"]
)
_PADDING = "\0\ufeff\u200b \u00a0"
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_ID_LIKE = re.compile(r"(\d[- ]?){7}|(?=[a-f]*\d)[0-9a-f]{8}|(?=(\D*\d){3})[a-z0-9+/=]{10}|\S@\S+\.", re.IGNORECASE)
MISSING_VALUE_MARKERS = pa.array(
    ["", "-", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n"]
)  # in lower case
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_ANGLE = (  # the hemisphere may precede the angle, follow it, or replace the degree sign
    r"^(?P<before>[-NSEW]?) *(?P<degrees>\d+(?:[.,]\d+)?) *(?:[°OD度:]|(?P<inside>[NSEW]))? *"
    r"(?:(?P<minutes>\d\d?(?:[.,]\d+)?)(?: *['′’M分: ] *(?:(?P<seconds>\d\d?(?:[.,]\d+)?) *[\"”′'秒]*)?)?)?"
    r" *(?P<after>[NSEW]?)$"
)


def normalize_ids(ids: pa.Array) -> pa.Array:
    """Return ids in canonical form: `7.0` becomes `7`, accents are composed, and markers such as `NULL` become empty.

    Leading zeros and case are preserved, so `007` and `7` differ.

    Args:
        ids: Raw ids as strings.
    """
    is_non_ascii = ~pc.string_is_ascii(ids).to_numpy(False)
    if is_non_ascii.any():
        composed = [
            unicodedata.normalize("NFC", name).translate(_FULL_WIDTH) for name in ids.filter(is_non_ascii).tolist()
        ]
        ids = pc.replace_with_mask(ids, is_non_ascii, pa.array(composed, ids.type))
    ids = pc.utf8_trim(ids, _PADDING)
    if pc.any(pc.match_substring(ids, ".0")).as_py():
        ids = pc.replace_substring_regex(ids, r"^(-?\d+)\.0+$", r"\1")
    return pc.if_else(pc.is_in(ids, _MISSING_IDS), "", ids)


def join_ids(fields: list[pa.Array]) -> pa.Array:
    """Join the normalised fields of a composite key with `-`. The id is empty where any field is.

    Args:
        fields: Equal-length arrays, such as the location area code and the cell identity.
    """
    fields = [normalize_ids(field.cast(pa.string())) for field in fields]
    fields = [pc.if_else(pc.equal(field, ""), None, field) for field in fields]
    return pc.binary_join_element_wise(*fields, "-").fill_null("")


def reject_rounded_ids(ids: pa.Array, file_name: str) -> None:
    """Raise `InputError` for ids in scientific notation, such as 4.60001E+14, which would merge users or towers.

    Args:
        ids: Ids as strings.
        file_name: File name for the error message.
    """
    if pc.any(pc.match_substring_regex(ids, r"(^|-)\d([.,]\d+)?[eE]\+\d+($|-)")).as_py():
        raise InputError(
            f"{file_name} has rounded ids, in a form like 4.6E+14: a spreadsheet or a column of floats has dropped "
            "their last digits, so they are no longer unique. Export the file again with the ids as text."
        )


def is_id_like(text: str) -> bool:
    """Return whether text may be a phone number, an IMSI, a hash or an e-mail address, and so must not be displayed.

    Args:
        text: Header or value.
    """
    return bool(_ID_LIKE.search(text[:200]))


def mask_text(text: str) -> str:
    """Replace every letter and digit with a bullet.

    Args:
        text: Text that may be a user id.
    """
    return re.sub(r"\w", "•", text)


def find_indices(ids: pa.Array | pa.ChunkedArray, reference_ids: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return the index of each id in `reference_ids`, or -1 if it is absent.

    Args:
        ids: Ids to look up.
        reference_ids: Ids to search.
    """
    return pc.index_in(ids, reference_ids).fill_null(-1).to_numpy()


def to_text(values: pa.Array) -> pa.Array:
    """Convert an Arrow column to trimmed strings, as a text file would contain it. Nulls become empty.

    Args:
        values: Array of any Arrow type.
    """
    if pa.types.is_dictionary(values.type):
        return to_text(values.dictionary).take(values.indices).fill_null("")
    if pa.types.is_nested(values.type):
        return pa.repeat("", len(values))
    if isinstance(values.type, pa.BaseExtensionType):
        return to_text(values.storage)
    if pa.types.is_floating(values.type):
        return _format_floats(values)
    if "binary" in str(values.type):
        encoded = values.dictionary_encode()
        strings = pa.array([_decode_bytes(value) for value in encoded.dictionary.to_pylist()], pa.string())
        return strings.take(encoded.indices).fill_null("")
    return pc.utf8_trim_whitespace(values.cast(pa.string()).fill_null(""))


def _format_floats(values: pa.Array) -> pa.Array:
    """Format integral floats as integers, and those too large to be exact in scientific notation."""
    numbers = values.to_numpy(False)
    is_rounded = np.isfinite(numbers) & (np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1))
    is_integer = np.isfinite(numbers) & (numbers == np.floor(numbers)) & ~is_rounded
    is_fractional = ~(is_integer | is_rounded | np.isnan(numbers))
    text = pa.array(numbers, mask=~is_fractional).cast(pa.string())
    if is_integer.any():
        text = pc.replace_with_mask(text, is_integer, pa.array(numbers[is_integer].astype(np.int64)).cast(pa.string()))
    if is_rounded.any():
        text = pc.replace_with_mask(text, is_rounded, pa.array(np.char.mod("%.16e", numbers[is_rounded]), pa.string()))
    return text.fill_null("")


def _decode_bytes(value: bytes) -> str:
    """Decode printable UTF-8 as text, and any other value, such as a hash, as hexadecimal."""
    text = value.decode(errors="replace")
    return text.strip() if text.isprintable() and "\ufffd" not in text else value.hex()


def normalize_digits(text: pa.Array) -> pa.Array:
    """Replace full-width digits and punctuation with their ASCII forms.

    Args:
        text: String array.
    """
    return text if pc.all(pc.string_is_ascii(text)).as_py() else pc.utf8_normalize(text, "NFKC")


def is_blank(text: pa.Array) -> np.ndarray:
    """Return a mask of the values that are empty or a missing-value marker, ignoring case.

    Args:
        text: String array.
    """
    return pc.is_in(pc.utf8_lower(text), MISSING_VALUE_MARKERS).to_numpy(False)


def parse_numbers(text: pa.Array) -> np.ndarray:
    """Parse floats with a decimal point or comma. Invalid and non-finite values become NaN.

    Args:
        text: String array.
    """
    text = pc.if_else(pc.equal(text, ""), None, text)
    try:
        numbers = text.cast(pa.float64())
    except pa.ArrowInvalid:
        text = pc.replace_substring(normalize_digits(text), ",", ".")
        text = pc.utf8_trim(pc.replace_substring(text, "−", "-"), "'°")
        numbers = pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None).cast(pa.float64())
    values = numbers.to_numpy(False)
    return np.where(np.isfinite(values), values, np.nan)


def parse_degrees(text: pa.Array) -> np.ndarray:
    """Parse angles such as `48.1457`, `48.1457 N`, `48°08'44.7"N` or `48N08'44.7"` to signed degrees, or NaN.

    Args:
        text: String array.
    """
    angles = parse_numbers(text)
    unparsed = np.flatnonzero(np.isnan(angles))
    matches = pc.extract_regex(pc.utf8_upper(normalize_digits(text.take(unparsed))), _ANGLE)
    groups = {field.name: pc.struct_field(matches, field.name).fill_null("") for field in matches.type}
    minutes = np.nan_to_num(parse_numbers(groups["minutes"]))
    seconds = np.nan_to_num(parse_numbers(groups["seconds"]))
    magnitude = parse_numbers(groups["degrees"]) + minutes / 60 + seconds / 3_600
    hemisphere = pc.binary_join_element_wise(groups["before"], groups["inside"], groups["after"], "")
    is_negative = pc.match_substring_regex(hemisphere, "[-SW]").to_numpy(False)
    angles[unparsed] = np.where((minutes < 60) & (seconds < 60), np.where(is_negative, -magnitude, magnitude), np.nan)
    return angles


def parse_positions(lon_text: pa.Array, lat_text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Parse longitudes and latitudes to degrees.

    Args:
        lon_text: Longitudes as strings.
        lat_text: Latitudes as strings.

    Returns:
        (lon, lat). Both are NaN where either is missing or out of range, or both are the placeholder 0.
    """
    lon, lat = parse_degrees(lon_text), parse_degrees(lat_text)
    is_valid = _is_present(lon, lat) & _is_in_range(lon, lat)
    return np.where(is_valid, lon, np.nan), np.where(is_valid, lat, np.nan)


def check_positions_in_range(lon_text: pa.Array, lat_text: pa.Array, file_name: str) -> None:
    """Raise `InputError` if most positions are out of range, because they are swapped or are not in degrees.

    Args:
        lon_text: Longitudes as strings.
        lat_text: Latitudes as strings.
        file_name: File name for the error message.
    """
    lon, lat = parse_degrees(lon_text), parse_degrees(lat_text)
    is_present = _is_present(lon, lat)
    lon, lat = lon[is_present], lat[is_present]
    if 2 * _is_in_range(lon, lat).sum() >= len(lon) or len(lon) <= min(len(is_present) // 2, 10):
        return
    if _is_in_range(np.median(np.abs(lat)), np.median(np.abs(lon))):
        raise InputError(
            f"In {file_name}, latitudes lie beyond ±90°: the lon and lat columns look swapped. "
            "Exchange the columns that are mapped to lon and lat."
        )
    raise InputError(
        f"In {file_name}, lon and lat are not in degrees. Convert them, or name a tower table's coordinate system, "
        "as in --tower-crs EPSG:25832."
    )


def _is_present(lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    return np.isfinite(lon) & np.isfinite(lat) & ((lon != 0) | (lat != 0))


def _is_in_range(lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    return (np.abs(lon) <= 180) & (np.abs(lat) <= 90)

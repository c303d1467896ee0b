"""The base class, field declaration and field types shared by every step's settings."""

import datetime as dt
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from trajcal.base.errors import InputError


class Converted[Stored, Accepted]:
    """The type of an option whose validator converts an `Accepted` value to a `Stored` one.

    Type checkers treat it as a descriptor, so callers may pass either type. At run time it evaluates to `Stored`.
    """

    if TYPE_CHECKING:

        def __get__(self, instance: object, owner: type) -> Stored: ...
        def __set__(self, instance: object, value: Stored | Accepted) -> None: ...
    else:

        def __class_getitem__(cls, type_arguments: tuple[Any, Any]) -> Any:
            return type_arguments[0]


class Settings(BaseModel):
    """Immutable, typed settings. Flags, forms, artifact metadata and the reference page are derived from the fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Validate options, and raise `InputError` with the flag of the first invalid one.

        Args:
            options: Values by field name. Omitted fields take their defaults.
        """
        try:
            return cls.model_validate(dict(options))
        except ValidationError as error:
            first_error = error.errors()[0]
            message = first_error["msg"].removeprefix("Value error, ").rstrip(".")
            if first_error["type"] == "extra_forbidden":
                message = f"no such setting; choose from {', '.join(cls.model_fields)}"
            prefix = f"{to_flag(str(first_error['loc'][0]))}: " if first_error["loc"] else ""
            raise InputError(f"{prefix}{message}.") from None

    def to_json_dict(self) -> dict[str, Any]:
        """Return the settings as JSON-compatible values, as stored in an artifact's metadata."""
        return self.model_dump(mode="json")


def to_flag(name: str) -> str:
    """Convert a setting's name to its command-line flag.

    Args:
        name: Field name, such as `test_from`.
    """
    return "--" + name.replace("_", "-")


def replace_flags(message: str, format_name: Callable[[str], str]) -> str:
    """Replace each `--flag` in a message, except inside backticks.

    Args:
        message: Text that names settings by their flags.
        format_name: Maps a setting's field name to its replacement text.
    """

    def replace_match(match: re.Match[str]) -> str:
        return format_name(match["flag"].replace("-", "_")) if match["flag"] else match[0]

    return re.sub(r"`[^`]*`|(?<![\w/.-])--(?P<flag>[a-z]+(?:-[a-z]+)*)", replace_match, message)


def option(default: Any, description: str, **constraints: Any) -> Any:
    """Declare a field of a `Settings` class.

    Args:
        default: Default value, or `...` for a required option.
        description: Help text for the command line, the forms and the reference page.
        **constraints: Keyword arguments of `pydantic.Field`, such as `ge` and `le`.
    """
    return Field(default, description=description, **constraints)


def _validate_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone; use a name such as Asia/Shanghai or Europe/Rome") from None
    return name


def _parse_column_mapping(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value
    if invalid_items := [item for item in value if "=" not in item]:
        raise ValueError(f"{invalid_items[0]!r} should be written ROLE=NAME")
    return {role.strip().lower(): name for role, name in (item.split("=", 1) for item in value)}


def split_comma_list(value: Any) -> Any:
    """Split comma-separated strings into one tuple of stripped, non-empty names.

    Args:
        value: A string, or an iterable of values that are converted to strings.
    """
    items = [value] if isinstance(value, str) else value
    return tuple(name.strip() for item in items for name in str(item).split(",") if name.strip())


TimezoneName = Annotated[str, AfterValidator(_validate_timezone)]
OptionalFile = Converted[Path | None, str | Any]  # `Any` stands for a pandas or GeoPandas frame
OptionalDate = Converted[dt.date | None, str]
ColumnMapping = Converted[Annotated[dict[str, str], BeforeValidator(_parse_column_mapping)], Iterable[str]]
NameList = Converted[Annotated[tuple[str, ...], BeforeValidator(split_comma_list)], Iterable[str]]
Datum = Literal["wgs84", "gcj02", "bd09"]
Device = Literal["auto", "cpu", "cuda", "mps"]
TimeFormat = Literal[
    "auto", "year-first", "day-first", "month-first", "compact", "unix-s", "unix-ms", "unix-us", "unix-ns", "excel"
]

"""Settings of the import and of the study management commands."""

from pydantic import field_validator

from trajcal.base.settings import (
    ColumnMapping,
    Datum,
    NameList,
    OptionalFile,
    Settings,
    TimeFormat,
    TimezoneName,
    option,
)

CHECKS = ("swapped", "other-city", "row-numbers", "user-column", "id-prefix", "repeats", "far-dates", "new-user-ids")


class TableSettings(Settings):
    timezone: TimezoneName | None = option(None, "The local time zone, such as Asia/Shanghai. Required once per study.")
    file_timezone: TimezoneName | None = option(
        None, "Time zone of times without a UTC offset, such as UTC, if it differs from the study's."
    )
    encoding: str = option("utf-8", "Text encoding of the files, such as gbk or utf-16.")
    time_format: TimeFormat = option("auto", "Format of the times. Required only if they are ambiguous.")


class ImportSettings(TableSettings):
    towers: OptionalFile = option(
        None, "Tower table with id, lon and lat: a table, a directory of tables, or a map of points."
    )
    correction: bool = option(
        False, "The tower table corrects earlier ones, so its positions also apply to past records."
    )
    visits: bool = option(False, "The files contain visits (check-ins, stays), which skip cleaning and time slots.")
    column: ColumnMapping = option(
        {},
        "ROLE=NAME for user, time, tower, lon, lat, event, recipient, recipient_tower, place or split. NAME is a "
        "header, a position or A+B.",
    )
    tower_column: ColumnMapping = option(
        {}, "ROLE=NAME for id, lon, lat, from, to, azimuth, beam_width, range or technology in the tower table."
    )
    tower_encoding: str | None = option(None, "Text encoding of the tower table, where it differs from the records'.")
    tower_crs: str | None = option(
        None, "Coordinate system of a tower table with projected x and y, such as EPSG:25832."
    )
    tower_layer: str | None = option(None, "Layer of the towers, if their map file has several point layers.")
    datum: Datum = option("wgs84", "Datum of the records' own lon and lat.")
    tower_datum: Datum = option("wgs84", "Datum of the tower table.")
    max_rejected_share: float = option(0.5, "Maximum share of a file's rows that may be rejected.", ge=0, le=1)
    allow: NameList = option((), f"Checks to skip, for files that are known to be correct: {', '.join(CHECKS)}.")

    @field_validator("allow")
    @classmethod
    def _validate_checks(cls, checks: tuple[str, ...]) -> tuple[str, ...]:
        if unknown := [check for check in checks if check not in CHECKS]:
            raise ValueError(f"{unknown[0]!r} is not a check; choose from {', '.join(CHECKS)}")
        return checks

    @field_validator("tower_crs")
    @classmethod
    def _validate_crs(cls, name: str | None) -> str | None:
        if name is None:
            return None
        import pyproj

        try:
            crs = pyproj.CRS(name)
        except pyproj.exceptions.CRSError:
            crs = None
        if crs is None or not (crs.is_projected or crs.is_geographic):
            raise ValueError(
                f"{name!r} is not a projected or geographic coordinate system; use a code such as EPSG:25832"
            )
        return name


class RemoveSettings(Settings):
    with_ratings: bool = option(
        False, "Also delete the rated review rounds that were sampled while the file was in the study."
    )


class TimezoneSettings(Settings):
    keep_instants: bool = option(
        False, "Keep every stored instant. By default, times without a UTC offset are reinterpreted in the new zone."
    )


class DeleteSettings(Settings):
    yes: bool = option(False, "Confirm deletion of the study, with all its records, results and ratings.")

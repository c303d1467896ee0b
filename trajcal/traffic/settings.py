"""Settings of the traffic steps."""

import datetime as dt
import itertools
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, field_validator

from trajcal.base.settings import (
    ColumnMapping,
    Converted,
    Datum,
    NameList,
    OptionalDate,
    OptionalFile,
    Settings,
    option,
    split_comma_list,
)
from trajcal.ingest.settings import TableSettings

TrafficModel = Literal["mln", "paper-mln", "boosted", "walk", "majority", "random"]
VolumeModel = Literal["adaptive", "chronos-2", "profile", "last-week"]
Weekday = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
DecimalMark = Literal["auto", "point", "comma"]
MAX_CLASS_COUNT = 10


class CountImportSettings(TableSettings):
    cells: OptionalFile = option(
        None, "Cell geometries: a map file of polygons or points, or a table of id, lon and lat. Needed once per study."
    )
    cell_layer: str | None = option(None, "Layer of the cells file, if it has several.")
    cell_id: str | None = option(None, "Id column of the cells file.")
    cell_datum: Datum = option("wgs84", "Coordinate system of the cells.")
    column: ColumnMapping = option({}, "Column mapping as ROLE=NAME, for the roles time, cell and type.")
    sum: NameList = option((), "Value columns or types to sum. By default the only measure, or calls and texts.")
    decimal: DecimalMark = option("auto", "Decimal mark, for ambiguous numbers such as 1,234.")


class CountSettings(Settings):
    step_minutes: int = option(
        60, "Length of a time step, in minutes. It must divide a day.", ge=1, le=1_440, title="Step (minutes)"
    )

    @field_validator("step_minutes")
    @classmethod
    def _validate_step(cls, minutes: int) -> int:
        if 1_440 % minutes:
            raise ValueError(f"the step must divide a day (1,440 minutes), and {minutes} does not")
        return minutes


class CellSettings(Settings):
    """Selection of the cells, time step and test days."""

    test_from: OptionalDate = option(
        None, "First test day. By default, the last fifth of the days are test days.", title="First test day"
    )
    step_minutes: int | None = option(
        None,
        "Sum the counts over steps of this many minutes. By default, the step of the data.",
        ge=1,
        le=1_440,
        title="Step (minutes)",
    )
    prefix: str = option("", "Keep only the cells whose id begins with this.", title="Cell id prefix")
    cell: NameList = option((), "Keep only these cells.")


class ClassSettings(CellSettings):
    by_day_type: bool = option(
        False, "Compute separate means for weekdays and weekends.", title="Separate means for weekends"
    )
    edges: Converted[Annotated[tuple[float, ...], BeforeValidator(split_comma_list)], Iterable[object]] = option(
        (0.25, 0.5, 0.75, 1.0), "Class boundaries, as relative deviations from the cell's mean."
    )

    @field_validator("edges")
    @classmethod
    def _validate_edges(cls, edges: tuple[float, ...]) -> tuple[float, ...]:
        if not 0 < len(edges) < MAX_CLASS_COUNT or any(a >= b for a, b in itertools.pairwise(edges)):
            raise ValueError(f"give 1 to {MAX_CLASS_COUNT - 1} edges in increasing order, not {list(edges)}")
        return edges


class ForecastSettings(ClassSettings):
    model: TrafficModel = option("mln", "Forecasting model.")
    rules: OptionalFile = option(None, "File of rules that replace the built-in rules of mln or paper-mln.")
    rule_set: str | None = option(
        None, "Name under which the given rules are stored, or of stored rules to use.", min_length=1, max_length=60
    )
    horizon: int = option(1, "Forecast horizon in time steps, up to one day.", ge=1, le=1_440, title="Horizon (steps)")
    seed: int = option(0, "Seed of the random baseline and of the training sample of a large region.", ge=0, lt=2**31)


def _parse_weekdays(names: Any) -> tuple[str, ...]:
    return tuple(name[:3].lower() for name in split_comma_list(names) if name.lower() != "none")


def _parse_dates(dates: Any) -> tuple[str, ...]:
    texts = split_comma_list([dates] if isinstance(dates, dt.date) else dates)
    if invalid := [text for text in texts if not re.match(r"\d{4}-\d\d-\d\d", text)]:
        raise ValueError(f"{invalid[0][:30]!r} should be a date written like 2024-12-25")
    return tuple(sorted(set(texts)))


class VolumeSettings(CellSettings):
    model: VolumeModel = option("adaptive", "Forecasting model.")
    holidays: Converted[Annotated[tuple[dt.date, ...], BeforeValidator(_parse_dates)], Iterable[object]] = option(
        (), "Past and future dates to treat as days off, such as 2024-12-25,2024-12-26."
    )
    weekend: Converted[Annotated[tuple[Weekday, ...], BeforeValidator(_parse_weekdays)], Iterable[object]] = option(
        ("sat", "sun"), "Weekly days off, or none."
    )
    model_folder: OptionalFile = option(
        None, "Directory with the Chronos-2 model files. By default, they are downloaded."
    )


class AlertSettings(Settings):
    capacities: OptionalFile = option(None, "Table of cell_id and capacity.")
    capacity: float | None = option(
        None, "Capacity of every cell that the table does not list.", gt=0, title="Capacity of every other cell (count)"
    )
    capacity_minutes: int | None = option(
        None,
        "The given capacities are counts in this many minutes. By default, the step of the present volume forecast.",
        title="Capacities are counts in (minutes)",
        ge=1,
        le=1_440,
    )
    quantile: float = option(
        0.99,
        "Default capacity, as a quantile of the cell's counts before the first test day.",
        ge=0.5,
        le=1,
        title="Otherwise, quantile of past counts (0.5 to 1)",
    )
    miss_cost: float = option(
        3,
        "Cost of a missed overload, in false alarms. It sets the alert threshold.",
        gt=0,
        le=1_000,
        title="Cost of a miss (false alarms)",
    )
    min_chance: float | None = option(
        None,
        "Minimum probability of exceeding the capacity for an alert. By default 1 / (1 + miss cost).",
        gt=0,
        lt=1,
        title="Or alert from a probability of (0 to 1)",
    )
    decimal: DecimalMark = option(
        "auto", "Decimal mark of the capacities, for ambiguous numbers such as 1,234.", title="Decimal mark of the file"
    )

    @property
    def threshold(self) -> float:
        """The probability from which an alert is raised. At the default, alert and silence have equal expected cost."""
        return self.min_chance or 1 / (1 + self.miss_cost)


class NowcastSettings(Settings):
    hours: int = option(3, "Hours to forecast after the latest count.", ge=1, le=24, title="Hours ahead")


class UnusualSettings(Settings):
    day: OptionalDate = option(None, "Test day of the volume forecast. By default, the last one.")

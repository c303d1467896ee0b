"""Settings of the simulator."""

import re
from collections.abc import Iterable
from typing import Annotated, NamedTuple, Self

from pydantic import BeforeValidator, model_validator

from trajcal.base.settings import Converted, Settings, option

_DEFAULT_SHARES = {
    "no_delivery": 1.0,
    "partial_delivery": 0.5,
    "missing_users": 0.4,
    "outage": 0.25,
    "unknown_towers": 0.1,
}
_INCIDENT_PATTERN = re.compile(
    r"(?P<kind>\w+)(?:,day=(?P<day>\d+)(?:-(?P<last_day>\d+))?)?"
    r"(?:,hours=(?P<start_hour>\d+(?:\.\d+)?)-(?P<end_hour>\d+(?:\.\d+)?))?(?:,share=(?P<share>\d*\.?\d+))?"
)


class IncidentSpec(NamedTuple):
    """A parsed `--incident`. The half-open span is in seconds from the first midnight."""

    kind: str
    start_s: int
    end_s: int
    share: float


def parse_incident(text: str, day_count: int) -> IncidentSpec:
    """Parse `KIND[,day=FIRST[-LAST]][,hours=START-END][,share=SHARE]`.

    Args:
        text: The option's value. Days count from 1. The span runs from `START` on the first day to `END` on the last.
        day_count: Number of simulated days, all of which an incident without `day` covers.

    Raises:
        ValueError: If the text is malformed or a value is out of range.
    """
    match = _INCIDENT_PATTERN.fullmatch(text.replace(" ", ""))
    if not match or match["kind"] not in _DEFAULT_SHARES:
        raise ValueError(
            f"--incident {text!r} must have the form KIND,day=3,hours=9-15,share=0.25, in that order, "
            f"with KIND one of {', '.join(_DEFAULT_SHARES)}"
        )
    kind = match["kind"]
    first_day, last_day = int(match["day"] or 1), int(match["last_day"] or match["day"] or day_count)
    start_hour, end_hour = float(match["start_hour"] or 0), float(match["end_hour"] or 24)
    start_s, end_s = (
        round(3_600 * (24 * (day - 1) + hour)) for day, hour in ((first_day, start_hour), (last_day, end_hour))
    )
    share = float(match["share"] or _DEFAULT_SHARES[kind])
    if kind == "unknown_towers" and (match["day"] or match["start_hour"]):
        raise ValueError(f"--incident {text!r} takes no day or hours, because the tower table covers all days")
    if not (first_day >= 1 and last_day <= day_count and max(start_hour, end_hour) <= 24 and start_s < end_s):
        raise ValueError(f"--incident {text!r} must end after it starts, within days 1-{day_count} and hours 0-24")
    if match["share"] and (kind == "no_delivery" or not 0 < share < 1):
        raise ValueError(f"--incident {text!r} needs a share above 0 and below 1, and no_delivery takes none")
    return IncidentSpec(kind, start_s, end_s, share)


_TextList = Annotated[tuple[str, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)]


class SimulateSettings(Settings):
    users: int = option(400, "Number of users. The city's area and tower count grow with it.", ge=1, le=5_000_000)
    days: int = option(14, "Number of days, starting on a Monday.", ge=1, le=366)
    heartbeat_minutes: float = option(
        30,
        "Reporting interval of an idle phone. With 0, only calls and texts create records.",
        ge=0,
        le=1_440,
    )
    visitor_share: float = option(
        0,
        "Share of the users who live outside the city: commuters, overnight and day visitors, and through traffic.",
        ge=0,
        le=1,
    )
    incident: Converted[_TextList, Iterable[str]] = option(
        (),
        "A fault of the feed, such as outage,day=3,hours=9-15,share=0.25. The kinds are "
        f"{', '.join(_DEFAULT_SHARES)}. Repeat the option for several.",
    )
    id_period_days: int = option(0, "Give all users new ids after this many days. With 0, ids are stable.", ge=0)
    seed: int = option(0, "Random seed. The same seed gives the same city.", ge=0)
    parquet: bool = option(False, "Write the records as Parquet rather than gzipped CSV.")

    def parse_incidents(self) -> list[IncidentSpec]:
        """Return the parsed values of `incident`."""
        return [parse_incident(text, self.days) for text in self.incident]

    @model_validator(mode="after")
    def _validate_incidents(self) -> Self:
        self.parse_incidents()
        return self

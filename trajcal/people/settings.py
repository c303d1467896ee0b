"""Settings of population and flow estimates."""

from typing import Literal

from trajcal.base.settings import OptionalFile, Settings, option

MIN_USERS = 15
TimeGrouping = Literal["hour", "day", "weekday-hour", "weekday", "period"]


class PeopleSettings(Settings):
    """Options of `trajcal people`."""

    census: OptionalFile = option(
        None, "A table of block ids and their residents. By default, the study's last census, if it has one."
    )
    census_column: str | None = option(None, "The census's residents column. By default it is detected.")
    encoding: str = option("utf-8", "Text encoding of the census, such as cp1252 or gbk.")
    without_census: bool = option(False, "Discard the study's census, so that each user counts as one person.")
    hidden_trips: bool = option(True, "Correct for unobserved trips, which fall in gaps between records.")


class Grouping(Settings):
    """The grouping by time, purpose, segment and zone of the tables of counts."""

    by: TimeGrouping = option(
        "hour", "For population and flows: each hour, each day, a typical weekday or the whole period."
    )
    purpose: bool = option(False, "For flows: group trips by the purpose of their destination.")
    segment: bool = option(False, "For population, flows and entries: split into residents, commuters and visitors.")
    districts: int | None = option(
        None, "For population, flows and commuting: merge blocks into this many districts.", ge=1
    )

"""Declarations of the census and people steps."""

from typing import TYPE_CHECKING, TypedDict

from trajcal.base.lazy_imports import bind_lazy_imports
from trajcal.blocks.steps import BLOCKS
from trajcal.incidents.steps import INCIDENTS
from trajcal.mobility.steps import DIARIES
from trajcal.people.settings import PeopleSettings
from trajcal.pipeline.command import Command
from trajcal.pipeline.schema import CountColumns, Export, Table
from trajcal.pipeline.step import Step

if TYPE_CHECKING:
    from trajcal.people.steps.counting import count_people, format_people_result, rebuild_people
    from trajcal.people.steps.exports import (
        export_commuting,
        export_entries,
        export_flows,
        export_homes,
        export_nights,
        export_population,
        export_travel,
        export_visitors,
    )
else:
    bind_lazy_imports(globals())


class CensusSummary(TypedDict):
    file: str
    blocks: int
    residents: float
    other_rows: int


class PeopleSummary(TypedDict):
    users: int
    machines_left_out: int
    first_day: str
    last_day: str
    days: int
    people: float  # present on an average complete day
    trips_found: int
    trips: float  # weighted, including unobserved trips
    daily_trips: float  # on an average complete day
    hidden_trips_share: float
    trips_per_person_day: float
    half_heard: list[float]  # half-saturation parameter of each trip type; see `people.unobserved_trips`
    length_factors: list[float]  # of the added trips in each class of length
    min_length_km: int  # shorter trips are omitted from the distribution of lengths
    non_residents: float  # among `people`
    census: str | None
    users_with_home_in_census: int
    blocks_not_in_census: int
    census_rows_not_used: int


def _make_count_table_schema(*label_columns: str) -> Table:
    counts = {"low": "double", "high": "double", "users": "int64"}
    return Table(dict.fromkeys(label_columns, "string") | counts, allows_extra_columns=True)


CENSUS = Step(
    kind="census",
    title="census",
    summary=CensusSummary,
    uses_timezone=False,
    missing_input_message="The study has no census. Give one with `trajcal people --census FILE`.",
    tables={"residents": Table({"block_id": "string", "residents": "double", "zone_key": "int64"})},
)

_TIME_COLUMNS = ("time", "day", "hour")
PEOPLE = Step(
    kind="people",
    title="population and flows",
    summary=PeopleSummary,
    inputs=(DIARIES, BLOCKS, CENSUS, INCIDENTS),
    revision=2,
    command=Command(
        "people",
        count_people,
        "Estimate the present population, flows and commuting.",
        PeopleSettings,
        sharded=True,
        format_result=format_people_result,
    ),
    rebuild_function=rebuild_people,
    tables={
        "days": Table({"day": "int64"}),
        "users": Table({"user": "int32", "heard_share": "double"}),
        "absences": Table({"user": "int32", "day": "int32"}),
        "affected": Table({"user": "int32", "incident": "int32"}),
        "epoch_weights": Table({"weight": "double"}, optional=True),  # by epoch and block, if ids rotate
        "weights": Table({"residents": "double", "users": "double", "weight": "double"}),
        "population": _make_count_table_schema("block_id"),
        "commuting": _make_count_table_schema("home", "work"),
        "homes": _make_count_table_schema("block_id"),
        "travel": _make_count_table_schema("measure"),
        "lines": _make_count_table_schema("origin", "destination"),
        "centres": Table({"zone": "string", "lon": "double", "lat": "double"}),  # of the zones in `lines`
        "reach": Table(
            {"table": "string", "by": "string", "purpose": "bool", "districts": "int64"}
            | {"users": "int64", "value": "double"}
        ),
    },
    exports={
        "population": Export(
            export_population,
            count_columns=CountColumns(
                key_columns=("block_id", *_TIME_COLUMNS, "segment", "incident"),
                count_columns=("people",),
                is_presence=True,
            ),
            grouped_by=("by", "segment", "districts"),
            runs_if_missing=True,
        ),
        "flows": Export(
            export_flows,
            count_columns=CountColumns(
                key_columns=("origin", "destination", *_TIME_COLUMNS, "purpose", "segment", "incident"),
                count_columns=("trips",),
            ),
            grouped_by=("by", "purpose", "segment", "districts"),
            runs_if_missing=True,
        ),
        "commuting": Export(
            export_commuting,
            count_columns=CountColumns(key_columns=("home", "work"), count_columns=("people",)),
            grouped_by=("districts",),
            runs_if_missing=True,
        ),
        "homes": Export(
            export_homes,
            count_columns=CountColumns(key_columns=("block_id",), count_columns=("people", "daily_trips")),
            grouped_by=("districts",),
            runs_if_missing=True,
        ),
        "travel": Export(
            export_travel,
            count_columns=CountColumns(key_columns=("measure", "at_least"), count_columns=("count",)),
            runs_if_missing=True,
        ),
        "visitors": Export(
            export_visitors,
            count_columns=CountColumns(key_columns=("segment", "day", "incident"), count_columns=("people",)),
            grouped_by=("by",),
            runs_if_missing=True,
        ),
        "nights": Export(
            export_nights,
            count_columns=CountColumns(key_columns=("nights",), count_columns=("people",)),
            runs_if_missing=True,
        ),
        "entries": Export(
            export_entries,
            count_columns=CountColumns(
                key_columns=("block_id", *_TIME_COLUMNS, "segment", "incident"), count_columns=("entries",)
            ),
            grouped_by=("by", "segment", "districts"),
            runs_if_missing=True,
        ),
    },
    page="People",
    format_headline=lambda summary: (
        f"{summary['trips_per_person_day']:.1f} trips a day per person, in a population of {summary['people']:,.0f}"
    ),
)

"""Declarations of the diary, slot and split steps."""

from typing import TYPE_CHECKING, NotRequired, TypedDict

from trajcal.base.formatting import format_count
from trajcal.base.lazy_imports import bind_lazy_imports
from trajcal.blocks.steps import BLOCKS
from trajcal.cleaning.steps import CLEAN
from trajcal.incidents.steps import INCIDENTS
from trajcal.ingest.steps import RECORDS
from trajcal.mobility.settings import SplitSettings
from trajcal.pipeline.command import Command
from trajcal.pipeline.schema import Export, Table
from trajcal.pipeline.step import Step

if TYPE_CHECKING:
    from trajcal.mobility.steps.diaries import diaries, format_diaries_result
    from trajcal.mobility.steps.exports import export_gaps, export_slots, export_stays, export_trips, export_users
    from trajcal.mobility.steps.slots import format_slots_result, format_split_result, slots, split
else:
    bind_lazy_imports(globals())


class HabitsSummary(TypedDict):
    night_share: float
    clockwork_share: float
    hourly_activity: list[float]
    activity_rate: float
    extents_m: list[float] | None  # None without coordinates
    home_profile: list[float]
    commuter_share: float


class DiariesSummary(TypedDict):
    """Counts of a diaries artifact. All fields except `machines` exclude machines."""

    people: int
    machines: int
    stays: int
    trips: int
    user_days: int
    homes: int
    workplaces: int
    inferred_trips: int
    segments: dict[str, int]


class SlotsSummary(TypedDict):
    visits: int
    places: int


class SplitSummary(TypedDict):
    given: bool  # the imported visits have a split column
    visits: NotRequired[dict[str, int]]
    train: NotRequired[list[str]]
    valid: NotRequired[list[str]]
    test: NotRequired[list[str]]


def _declare_position_columns(prefix: str = "") -> dict[str, str]:
    return {f"{prefix}{name}": "float" for name in ("x", "y", "radius_m")}


HABITS = Step(
    kind="habits",
    title="departure and activity profiles",
    summary=HabitsSummary,
    inputs=(RECORDS, INCIDENTS, CLEAN),
    revision=2,
    tables={"departures": Table({"kind": "int8", "half_hour": "int8", "share": "double"})},
)

DIARIES = Step(
    kind="diaries",
    title="stays, trips and homes",
    summary=DiariesSummary,
    inputs=(RECORDS, INCIDENTS, CLEAN, HABITS),
    revision=3,
    command=Command(
        "diaries",
        diaries,
        "Find each user's stays, trips, home and work.",
        sharded=True,
        format_result=format_diaries_result,
    ),
    follows_inputs=lambda study: CLEAN.kind in study.get_replaced_roles(),
    tables={
        "stays": Table(
            {
                "user": "int32",
                **dict.fromkeys(("time", "end", "first_seen", "last_seen"), "int64"),
                **dict.fromkeys(("records", "place", "site"), "int32"),
                **_declare_position_columns(),
                "purpose": "int8",
                **dict.fromkeys(("machine", "inferred", "trip", "entry", "exit"), "bool"),
            }
        ),
        "trips": Table(
            {
                "user": "int32",
                **dict.fromkeys(("time", "end", "earliest", "latest", "usual_latest"), "int64"),
                **_declare_position_columns("origin_"),
                **_declare_position_columns("destination_"),
                "distance_m": "float",
                "route_m": "float",
                "origin_purpose": "int8",
                "purpose": "int8",
                "machine": "bool",
                "inferred": "bool",
                "origin_stay": "int32",
            }
        ),
        "gaps": Table({"user": "int32", "time": "int64", "end": "int64", "kind": "int8", "machine": "bool"}),
        "users": Table(
            {
                "user": "int32",
                "machine": "bool",
                "segment": "int8",
                "days": "int32",
                "nights": "int32",
                **dict.fromkeys(("records", "changed", "stays", "trips"), "int64"),
                **dict.fromkeys(("noise_share", "gyration_km", "entropy_bits"), "double"),
                "home": "int32",
                **_declare_position_columns("home_"),
                "home_confidence": "float",
                "work": "int32",
                **_declare_position_columns("work_"),
                "work_confidence": "float",
            }
        ),
    },
    exports={
        "stays": Export(export_stays, individual=True, runs_if_missing=True),
        "trips": Export(export_trips, individual=True, runs_if_missing=True),
        "gaps": Export(export_gaps, individual=True, runs_if_missing=True),
        "users": Export(export_users, individual=True, runs_if_missing=True),
    },
    page="Trajectories",
    format_headline=lambda summary: (
        f"{format_count(summary['trips'], 'trip')}; "
        f"a home for {summary['homes']:,} of {format_count(summary['people'], 'user')}"
    ),
)

SLOTS = Step(
    kind="slots",
    title="slots",
    summary=SlotsSummary,
    inputs=(RECORDS, INCIDENTS, CLEAN, BLOCKS),
    revision=2,
    command=Command(
        "slots",
        slots,
        "Assign cleaned records to blocks in half-hour slots.",
        sharded=True,
        format_result=format_slots_result,
    ),
    tables={
        "visits": Table(
            {"user": "int32", "time": "int64", "place": "int32", "seen": "int32", "day": "int32", "slot": "int8"},
            allows_extra_columns=True,  # `given` in a study of visits, and `interrupted` in one with incidents
        ),
        # For updates: the last causal position of each user's sites at the end of the frozen days.
        "told": Table({"user": "int32", "site": "int32", "x": "float", "y": "float"}, optional=True),
    },
    exports={"slots": Export(export_slots, individual=True, runs_if_missing=True)},
)

SPLIT = Step(
    kind="split",
    title="split of days",
    summary=SplitSummary,
    inputs=(RECORDS, INCIDENTS),
    revision=2,
    command=Command(
        "split", split, "Choose training, validation and test days.", SplitSettings, format_result=format_split_result
    ),
    tables={"days": Table({"day": "int64", "part": "int8"}, optional=True)},
)

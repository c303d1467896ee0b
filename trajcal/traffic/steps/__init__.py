"""Declarations of the traffic steps, from per-cell counts to forecasts and alerts."""

from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

from trajcal.base.lazy_imports import bind_lazy_imports
from trajcal.incidents.steps import INCIDENTS
from trajcal.people.steps import PEOPLE
from trajcal.pipeline.command import FILES, STUDY, Argument, Command
from trajcal.pipeline.schema import Export, Table
from trajcal.pipeline.step import Step
from trajcal.traffic.baseline_names import format_last_week_name
from trajcal.traffic.settings import (
    AlertSettings,
    ClassSettings,
    CountImportSettings,
    CountSettings,
    ForecastSettings,
    NowcastSettings,
    UnusualSettings,
    VolumeSettings,
)

if TYPE_CHECKING:
    from trajcal.traffic.steps.alerts import (
        capacity_alerts,
        format_alerts_result,
        format_anomalies_result,
        rebuild_alerts,
        unusual_traffic,
    )
    from trajcal.traffic.steps.class_forecasts import forecast, format_forecast_result, rebuild_forecast
    from trajcal.traffic.steps.classes import (
        format_entropy_result,
        predictability,
        rebuild_classes,
        rebuild_predictability,
    )
    from trajcal.traffic.steps.count_import import import_counts
    from trajcal.traffic.steps.counts import format_counts_result
    from trajcal.traffic.steps.exports import (
        export_alerts,
        export_anomalies,
        export_counts,
        export_entropy,
        export_forecasts,
        export_future,
        export_nowcast,
        export_tested_alerts,
        export_volumes,
        export_weights,
    )
    from trajcal.traffic.steps.nowcast import forecast_next_hours, format_nowcast_result
    from trajcal.traffic.steps.population_counts import count_records, rebuild_counts
    from trajcal.traffic.steps.volumes import forecast_volumes, format_volumes_result
else:
    bind_lazy_imports(globals())


class CountsSummary(TypedDict):
    cells: int
    steps: int
    step_minutes: int
    first: str
    last: str
    missing_share: float
    summed: NotRequired[list[str]]
    rows_of_unknown_cells: NotRequired[int]
    people_per_user: NotRequired[float]  # of counts from the study's records: the default weight of a user
    incident_share: NotRequired[float]
    left_out: NotRequired[list[str]]
    counts_in_two_files: NotRequired[int]
    counts_replaced: NotRequired[int]  # the counts in two files whose values differed
    notes: NotRequired[list[str]]  # returned by an import, and not stored


class CellMapSummary(TypedDict):
    cells: int


class CountFileSummary(TypedDict):
    file: str
    read: int
    summed: list[str]
    left_out: list[str]
    rows_of_unknown_cells: int
    label_rows: int
    absent_is_zero: bool
    local_times: int
    absolute_times: int


class ClassesSummary(TypedDict):
    cells: int
    step_minutes: int
    test_from: str
    class_shares: list[float]


class EntropySummary(TypedDict):
    medians: list[dict[str, Any]]


class RuleSetSummary(TypedDict):
    name: str


class ForecastSummary(TypedDict):
    model: str
    horizon: int
    forecasts: int
    accuracy: float
    accuracy_low: float
    accuracy_high: float
    macro_f1: float
    macro_f1_low: float
    macro_f1_high: float
    walk: dict[str, float]
    majority: NotRequired[dict[str, float]]
    lead_over_walk: NotRequired[dict[str, float]]
    lead_over_majority: NotRequired[dict[str, float]]
    decision: NotRequired[str]
    all_rules_kept: NotRequired[bool]
    collective_rules: NotRequired[str]  # a sentence on their effect on the validation log-loss
    classes: NotRequired[list[str]]
    confusion: list[list[int]]  # [true class, predicted class]


class VolumesSummary(TypedDict):
    model: str
    cells: int
    step_minutes: int
    test_from: str
    test_days: int
    next_day: str
    error_pct: float
    error_pct_low: float
    error_pct_high: float
    within_interval_pct: float
    last_week: dict[str, float]  # the baseline's error, and its excess over the model's in percentage points
    last_week_share: NotRequired[float]  # of the scored counts; for the others, `last_week` is the seasonal baseline
    profile: dict[str, float]
    new_cells: int  # cells without history, whose next-day forecast comes from their neighbours


class AlertsSummary(TypedDict):
    next_day: str
    alerts: int
    likeliest: list[dict[str, Any]]
    cells_with_given_capacity: int
    unknown_cells: int  # in the capacity table but not in the volume forecast
    test_days: dict[str, int]  # hits, misses and false alarms, in cell-days
    last_week: dict[str, int]  # the same for a baseline that alerts if the capacity was exceeded a week earlier


class NowcastSummary(TypedDict):
    issued: str  # the end of the latest count's step
    step_minutes: int
    threshold: float
    alerts: int  # cells with an alert in any of the next steps


class AnomaliesResult(TypedDict):
    day: str
    spells: int  # number of anomalies on that day
    largest: list[dict[str, Any]]


CELL_MAP = Step(
    kind="cellmap",
    title="cells",
    summary=CellMapSummary,
    uses_timezone=False,
    missing_input_message="Name the cells that the counts belong to with --cells FILE.",
    tables={"cells": Table({"cell_id": "string", "geometry": "binary"})},
)

COUNT_FILE = Step(
    kind="countfile",
    title="files of counts",
    summary=CountFileSummary,
    uses_timezone=False,
    missing_input_message="The study has no count files. Import them with `trajcal traffic import`.",
    tables={
        "moments": Table({"time": "int64"}),
        "cells": Table({"cell_id": "string"}),
        "values": Table({"value": "double"}),  # a row per timestamp and cell, timestamp-major
    },
)

COUNTS = Step(
    kind="counts",
    title="counts",
    summary=CountsSummary,
    inputs=(PEOPLE, INCIDENTS),
    missing_input_message="The study has no counts yet. Create them with `trajcal traffic import` or `traffic count`.",
    rebuild_function=rebuild_counts,
    command=Command(
        "traffic import",
        import_counts,
        "Import aggregated counts.",
        CountImportSettings,
        (STUDY, FILES),
        access="imports",
        format_result=format_counts_result,
    ),
    tables={
        "cells": Table({"cell_id": "string", "geometry": "binary"}),
        "neighbours": Table({"a": "int64", "b": "int64"}),
        "values": Table({"value": "double"}),
        "presence": Table({"block_id": "string"}, optional=True, allows_extra_columns=True),  # of counts from records
    },
    exports={"counts": Export(export_counts)},
)

COUNT_RECORDS = Command(
    "traffic count",
    count_records,
    "Compute counts per block from the study's own records.",
    CountSettings,
    sharded=True,
    format_result=format_counts_result,
)

CLASSES = Step(
    kind="classes",
    title="traffic classes",
    summary=ClassesSummary,
    inputs=(COUNTS,),
    rebuild_function=rebuild_classes,
)

ENTROPY = Step(
    kind="entropy",
    title="predictability of cells",
    summary=EntropySummary,
    inputs=(CLASSES,),
    command=Command(
        "traffic entropy",
        predictability,
        "Estimate the entropy and predictability of each cell's classes.",
        ClassSettings,
        format_result=format_entropy_result,
    ),
    rebuild_function=rebuild_predictability,
    tables={
        "cells": Table(
            {"cell_id": "string", "kind": "string"}
            | dict.fromkeys(("entropy", "held_out_entropy", "bound", "held_out_bound"), "double")
        )
    },
    exports={"entropy": Export(export_entropy)},
)

RULE_SET = Step(kind="ruleset", title="rule set", summary=RuleSetSummary, uses_timezone=False)  # a variant per name

FORECAST = Step(
    kind="forecast",
    title="traffic forecast",
    summary=ForecastSummary,
    revision=2,
    inputs=(CLASSES,),
    command=Command(
        "traffic forecast",
        forecast,
        "Forecast each cell's class.",
        ForecastSettings,
        (STUDY, Argument("rules_text", "python", "Rules as text, instead of a file.", optional=True)),
        format_result=format_forecast_result,
    ),
    rebuild_function=rebuild_forecast,
    tables={
        "steps": Table({"actual": "int8", "predicted": "int8", "walk": "int8"}, allows_extra_columns=True),
        "times": Table({"time": "int64"}),
        "weights": Table(
            {"line": "int64", "rule": "string", "values": "string", "weight": "double"},
            optional=True,
            allows_extra_columns=True,
        ),
        "evidence": Table({"outlook": "int8"}, optional=True, allows_extra_columns=True),
    },
    exports={
        "forecasts": Export(export_forecasts),
        "future": Export(export_future),
        "weights": Export(export_weights),
    },
    keeps_all_current=True,
    page="Traffic",
    format_headline=lambda summary: (
        f"{summary['model']} is {summary['accuracy']:.1f}% accurate; "
        f"the random walk, {summary['walk']['accuracy']:.1f}%"
    ),
)

QUANTILE_COLUMNS = ("q01", "q05", "q10", "q25", "q50", "q75", "q90", "q95", "q99")

VOLUMES = Step(
    kind="volumes",
    title="volume forecast",
    summary=VolumesSummary,
    revision=2,
    inputs=(COUNTS,),
    command=Command(
        "traffic volumes",
        forecast_volumes,
        "Forecast each cell's volume for the next day.",
        VolumeSettings,
        format_result=format_volumes_result,
    ),
    tables={
        "steps": Table(  # a row per time step and cell, time-major
            dict.fromkeys(("actual", "last_week", "profile", *QUANTILE_COLUMNS), "float") | {"new_cell": "bool"}
        ),
        "times": Table({"time": "int64", "day": "int64"}),
    },
    exports={
        "volumes": Export(export_volumes),
        "unusual": Export(export_anomalies),
    },
    keeps_all_current=True,
    page="Traffic",
    format_headline=lambda summary: (
        f"Day-ahead volume error is {summary['error_pct']:.1f}%; "
        f"for {format_last_week_name(summary)}, {summary['last_week']['error_pct']:.1f}%"
    ),
)

ALERTS = Step(
    kind="alerts",
    title="capacity alerts",
    summary=AlertsSummary,
    revision=2,
    inputs=(VOLUMES,),
    command=Command(
        "traffic alerts",
        capacity_alerts,
        "List the cells that are likely to exceed their capacity.",
        AlertSettings,
        (STUDY, Argument("by_cell", "python", "Capacities by cell id, instead of a file.", optional=True)),
        format_result=format_alerts_result,
    ),
    rebuild_function=rebuild_alerts,
    tables={
        "days": Table(  # a row per forecast day and cell, day-major
            {"day": "int64", "cell": "int32", "outcome": "string"}
            | dict.fromkeys(("start", "end", "peak_time"), "int64")
            | dict.fromkeys(("chance", "capacity", "predicted_peak", "high_peak", "actual_peak"), "float")
        ),
    },
    exports={
        "alerts": Export(export_alerts),
        "tested-alerts": Export(export_tested_alerts),
    },
    page="Traffic",
    format_headline=lambda summary: f"Alerts for {summary['next_day']}: {summary['alerts']:,}",
)

NOWCAST = Step(
    kind="nowcast",
    title="forecast of the next hours",
    summary=NowcastSummary,
    inputs=(ALERTS,),
    command=Command(
        "traffic nowcast",
        forecast_next_hours,
        "Forecast volumes and alerts for the hours after the latest count.",
        NowcastSettings,
        format_result=format_nowcast_result,
    ),
    tables={
        "steps": Table(
            {"time": "int64", "cell": "int32"}
            | dict.fromkeys(("predicted", "low", "high", "capacity", "chance"), "double")
        ),
        "errors": Table(
            {"lead": "int64"}
            | dict.fromkeys(("error_pct", "now_error_pct", "day_ahead_error_pct", "within_interval_pct"), "double")
        ),
        "outcomes": Table(
            dict.fromkeys(("lead", "hits", "misses", "false_alarms"), "int64")
            | {"method": "string", "threshold": "double"}
        ),
    },
    exports={"nowcast": Export(export_nowcast)},
    page="Traffic",
    format_headline=lambda summary: f"Alerts after {summary['issued'][:16].replace('T', ' ')}: {summary['alerts']:,}",
)

UNUSUAL = Command(
    "traffic unusual",
    unusual_traffic,
    "List the periods of a test day in which counts were far from their forecast.",
    UnusualSettings,
    format_result=format_anomalies_result,
)

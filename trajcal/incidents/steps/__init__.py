"""Declarations of the detection of incidents, and of the incidents that result from it and the analyst's edits."""

from typing import TYPE_CHECKING, TypedDict

from trajcal.base.formatting import format_count
from trajcal.base.lazy_imports import bind_lazy_imports
from trajcal.incidents.settings import IncidentSettings
from trajcal.ingest.steps import DATA_ISSUE_HOOKS, RECORDS
from trajcal.pipeline.command import Command
from trajcal.pipeline.schema import Export, Table
from trajcal.pipeline.step import Step

if TYPE_CHECKING:
    from trajcal.incidents.steps.editing import find_incidents, format_incidents_result, rebuild_incidents
    from trajcal.incidents.steps.reading import describe_incidents, export_incidents
else:
    bind_lazy_imports(globals())


class DetectionSummary(TypedDict):
    id_period_days: int  # 0 for stable ids
    id_phase_us: int


class IncidentsSummary(DetectionSummary):
    incidents: int  # in force
    dismissed: int
    affected_hours: float  # in major incidents


def _format_headline(summary: IncidentsSummary) -> str:
    parts = [format_count(summary["incidents"], "incident") if summary["incidents"] else "No incident"]
    if summary["affected_hours"]:
        parts.append(f"{summary['affected_hours']:,g} h are incomplete")
    if summary["id_period_days"]:
        parts.append(f"ids change {'daily' if summary['id_period_days'] == 1 else 'weekly'}")
    return "; ".join(parts)


_SPAN_COLUMNS = {"time": "int64", "end": "int64", "kind": "string", "lost_share": "double", "city_share": "double"}
_TOWERS_TABLE = Table({"incident": "int32", "tower": "int32", "site": "int32"})

DETECTION = Step(
    kind="detection",
    title="detected incidents",
    summary=DetectionSummary,
    inputs=(RECORDS,),
    tables={"incidents": Table(_SPAN_COLUMNS), "towers": _TOWERS_TABLE},
)

INCIDENTS = Step(
    kind="incidents",
    title="incidents",
    summary=IncidentsSummary,
    inputs=(RECORDS, DETECTION),
    revision=2,
    readable_from=2,
    command=Command(
        "incidents",
        find_incidents,
        "List the spans in which records are missing, or add or dismiss one.",
        IncidentSettings,
        sharded=True,
        format_result=format_incidents_result,
    ),
    rebuild_function=rebuild_incidents,
    follows_inputs=lambda study: RECORDS.get_current(study) is not None,
    # `state` is `detected`, `added` or `dismissed`.
    tables={"incidents": Table(_SPAN_COLUMNS | {"state": "string"}), "towers": _TOWERS_TABLE},
    exports={"incidents": Export(export_incidents, runs_if_missing=True)},
    page="Data",
    format_headline=_format_headline,
)

DATA_ISSUE_HOOKS.append(describe_incidents)

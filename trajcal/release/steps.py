"""Declarations of the export, report and privacy commands."""

from typing import TYPE_CHECKING

from trajcal.base.lazy_imports import bind_lazy_imports
from trajcal.pipeline.command import MAINTENANCE_HOOKS, OUT, STUDY, Argument, Command
from trajcal.release.settings import ExportSettings, ReportSettings, RetentionSettings

if TYPE_CHECKING:
    from trajcal.release.deletion import erase, format_erase_result
    from trajcal.release.exporting import export, format_export_result, table
    from trajcal.release.inventory import format_privacy_result, privacy
    from trajcal.release.report import format_report_result, report
    from trajcal.release.retention import apply_pending_deletions, format_retain_result, retain
else:
    bind_lazy_imports(globals())


_TABLE = Argument("table", "text", "records, blocks, scores, predictions, forecasts, or another from the reference.")

EXPORT = Command(
    "export",
    export,
    "Write a table to a file.",
    ExportSettings,
    (STUDY, _TABLE, OUT),
    access="reads",
    format_result=format_export_result,
)
TABLE = Command(
    "",
    table,
    "Return a table as one frame.",
    ExportSettings,
    (STUDY, _TABLE),
    access="reads",
)
REPORT = Command(
    "report",
    report,
    "Write one HTML file of aggregates.",
    ReportSettings,
    (STUDY, OUT),
    access="reads",
    format_result=format_report_result,
)
ERASE = Command(
    "erase",
    erase,
    "Erase users, and all that was derived from them.",
    arguments=(STUDY, Argument("ids", "texts", "The users' original ids.")),
    access="deletes",
    format_result=format_erase_result,
)
RETAIN = Command(
    "retain",
    retain,
    "Delete old records, and keep their released population and flows.",
    RetentionSettings,
    access="deletes",
    format_result=format_retain_result,
)
PRIVACY = Command(
    "privacy",
    privacy,
    "List what the study stores, what was erased and what was exported.",
    access="reads",
    format_result=format_privacy_result,
)

MAINTENANCE_HOOKS.update(pending_deletions=apply_pending_deletions, retention_days=apply_pending_deletions)

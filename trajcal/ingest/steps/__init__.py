"""Step declarations of the import: sources, tower tables, the combined towers and the accepted records."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NotRequired, TypedDict

from trajcal.base.formatting import format_count
from trajcal.base.lazy_imports import bind_lazy_imports
from trajcal.ingest.settings import ImportSettings
from trajcal.pipeline.command import FILES, STUDY, Command
from trajcal.pipeline.schema import CountColumns, Export, Table
from trajcal.pipeline.step import Step

if TYPE_CHECKING:
    from trajcal.ingest.steps.exports import export_rejects, export_unknown_towers
    from trajcal.ingest.steps.importing import format_import_result, import_records
    from trajcal.ingest.steps.intake import rebuild_records
    from trajcal.ingest.steps.validation import format_preview_result, preview
    from trajcal.study import Study
else:
    bind_lazy_imports(globals())


# Later areas append functions whose messages about the selected records join the notes of an import and its report.
DATA_ISSUE_HOOKS: list[Callable[[Study], list[str]]] = []
_NO_RECORDS_MESSAGE = "The study has no records yet. Add some with `trajcal import`."
_OPTIONAL_FILES = replace(
    FILES, help="Files, directories or glob patterns. Optional if --towers is passed.", optional=True
)


class SourceSummary(TypedDict):
    file: str
    time_format: str
    events: list[str]
    read: int
    repeated_hour: int
    skipped_hour: int
    bytes: int
    imported: str  # time of the import in ISO 8601, or empty if unknown
    columns: dict[str, str]  # header of each role's column
    parts: list[tuple[str, int]]  # name and line offset of each table
    local_times: int
    absolute_times: int
    newest_first: bool


class TowerFileSummary(TypedDict):
    file: str
    read: int
    skipped: int


class TowersSummary(TypedDict):
    towers: int
    sites: int
    rows_skipped: int
    crs: str
    visits: bool
    notes: NotRequired[list[str]]  # only in the result of an import; not stored


class FileRowCounts(TypedDict):
    file: str
    time_format: str
    read: int
    accepted: int
    rejected: dict[str, int]


class RecordsSummary(TypedDict):
    read: int
    accepted: int
    rejected: dict[str, int]
    users: int
    first_day: str
    last_day: str
    days: int
    towers: int
    sites: int
    visits: bool
    tower_rows_skipped: int
    events: dict[str, int]
    outage_hours: NotRequired[int]  # only in formats 1 and 2
    machine_like_users: int
    repeated_hour: int
    skipped_hour: int
    files: list[FileRowCounts]
    far_off_dates: NotRequired[list[str]]
    notes: NotRequired[list[str]]  # only in the result of an import; not stored


_TOWER_COLUMN_TYPES = {
    "tower_id": "string",
    "operator": "string",
    "valid_from": "int64",
    "valid_to": "int64",
    "lon": "double",
    "lat": "double",
    "azimuth": "double",
    "beam_width": "double",
    "range_m": "double",
    "technology": "string",
}


SOURCE = Step(
    kind="source",
    has_personal_data=True,
    title="imported files",
    summary=SourceSummary,
    missing_input_message=_NO_RECORDS_MESSAGE,
    tables={
        "records": Table({"user": "int32", "time": "int64", "key": "int32", "event": "int16", "line": "int64"}),
        "users": Table({"user": "int32", "user_id": "string", "records": "int64"}),
        "keys": Table({"tower_id": "string", "lon": "double", "lat": "double"}),
        "rejects": Table({"line": "int64", "cause": "int8"}),
    },
)

TOWER_FILE = Step(
    kind="towerfile",
    title="tower tables",
    summary=TowerFileSummary,
    uses_timezone=False,
    missing_input_message=_NO_RECORDS_MESSAGE,
    tables={"towers": Table(_TOWER_COLUMN_TYPES), "skipped": Table({"line": "int64", "tower_id": "string"})},
)

TOWERS = Step(
    kind="towers",
    title="towers",
    uses_timezone=False,
    summary=TowersSummary,
    missing_input_message=_NO_RECORDS_MESSAGE,
    tables={
        "towers": Table(_TOWER_COLUMN_TYPES | {"listed": "bool", "site": "int32"}),
        "sites": Table(
            {"tower_id": "string", "lon": "double", "lat": "double", "x": "double", "y": "double", "towers": "int64"}
        ),
    },
)

RECORDS = Step(
    kind="records",
    has_personal_data=True,
    title="records",
    summary=RecordsSummary,
    inputs=(SOURCE, TOWERS),
    missing_input_message=_NO_RECORDS_MESSAGE,
    rebuild_function=rebuild_records,
    command=Command(
        "import",
        import_records,
        "Add files of records, a tower table, or both.",
        ImportSettings,
        (STUDY, _OPTIONAL_FILES),
        access="imports",
        sharded=True,
        format_result=format_import_result,
    ),
    tables={
        "users": Table({"user": "int32", "user_id": "string"}),
        "activity": Table({"user": "int32", "records": "int64", "days": "int64", "machine": "int8"}),
        "days": Table({"day": "int64", "records": "int64", "users": "int64"}),
        "hours": Table(
            {"time": "timestamp[us]", "records": "int64", "users": "int64"},
            allows_extra_columns=True,  # `outage`, in formats 1 and 2
        ),
        "gaps": Table({"from_s": "int64", "gaps": "int64"}),
        "load": Table({"tower": "int64", "records": "int64"}),
        "unknown": Table(
            {"tower_id": "string", "records": "int64", "users": "int64", "cell_key": "int64", "share": "double"}
        ),
        "rejects": Table({"source": "int16", "line": "int64", "cause": "int8"}),
    },
    exports={
        "rejects": Export(export_rejects),
        "unknown-towers": Export(
            export_unknown_towers,
            count_columns=CountColumns(
                key_columns=("tower_id",), count_columns=("records", "share"), lists_suppressed_rows=True
            ),
        ),
    },
    page="Data",
    format_headline=lambda summary: (
        f"{summary['accepted']:,} of {format_count(summary['read'], 'row')} accepted, "
        f"over {format_count(summary['days'], 'day')}"
    ),
)

PREVIEW = Command(
    "preview",
    preview,
    "Show how files would be parsed, and run the import's checks.",
    ImportSettings,
    (STUDY, _OPTIONAL_FILES),
    access="reads",
    format_result=format_preview_result,
)

"""Declarations of the commands that operate on a study as a whole."""

from dataclasses import replace
from typing import TYPE_CHECKING

from trajcal.base.lazy_imports import bind_lazy_imports
from trajcal.ingest.settings import DeleteSettings, RemoveSettings, TimezoneSettings
from trajcal.pipeline.command import FILES, OUT, STUDY, Argument, Command
from trajcal.workflows.settings import (
    CheckSettings,
    ModelExportSettings,
    ReproduceSettings,
    RunSettings,
    UpdateSettings,
)

if TYPE_CHECKING:
    from trajcal.prediction.steps.comparison import format_comparison
    from trajcal.workflows.full_run import run
    from trajcal.workflows.maintenance import check, format_check_result, format_prune_result, prune
    from trajcal.workflows.model_export import export_model, format_model_export
    from trajcal.workflows.reproduction import format_reproduction, reproduce
    from trajcal.workflows.status import format_status_result, status
    from trajcal.workflows.study_management import (
        change_timezone,
        delete_study,
        format_delete_result,
        format_remove_result,
        format_rename_result,
        format_sources_result,
        format_timezone_result,
        remove,
        rename_study,
        sources,
    )
    from trajcal.workflows.updating import format_update_result, update
else:
    bind_lazy_imports(globals())


RUN_ALL = Command(
    "run",
    run,
    "Run every step, with defaults.",
    RunSettings,
    (STUDY, FILES),
    access="reads",  # each step locks the study separately
    sharded=True,
    format_result=format_comparison,
)
REPRODUCE = Command(
    "reproduce",
    reproduce,
    "Select the paper's cleaner and split, and run its experiment.",
    ReproduceSettings,
    access="reads",  # each step locks the study separately
    sharded=True,
    format_result=format_reproduction,
)
EXPORT_MODEL = Command(
    "runs export",
    export_model,
    "Write a model that another study can apply or fine-tune.",
    ModelExportSettings,
    (STUDY, replace(OUT, help="The output file, ending in .safetensors.")),
    access="reads",
    format_result=format_model_export,
)
STATUS = Command(
    "status",
    status,
    "Show which results are current, stale or missing.",
    access="reads",
    accepts_full_disk=True,
    format_result=format_status_result,
)
UPDATE = Command(
    "update",
    update,
    "Import any new files, and rebuild stale and deleted results.",
    UpdateSettings,
    (STUDY, replace(FILES, optional=True)),
    access="reads",  # each step locks the study separately
    sharded=True,
    format_result=format_update_result,
)
CHECK = Command(
    "check",
    check,
    "Find damaged files, and repair those that can be rebuilt.",
    CheckSettings,
    accepts_damaged_study=True,
    access="reads",  # it must run on a study whose manifest is lost
    format_result=format_check_result,
)
PRUNE = Command(
    "prune",
    prune,
    "Delete results that are no longer in use.",
    access="deletes",
    accepts_full_disk=True,
    format_result=format_prune_result,
)
SOURCES = Command(
    "sources",
    sources,
    "List a study's imported files.",
    access="reads",
    format_result=format_sources_result,
)
REMOVE = Command(
    "remove",
    remove,
    "Remove an imported file and every result derived from it.",
    RemoveSettings,
    (STUDY, Argument("source", "text", "The file's name, as `trajcal sources` lists it.")),
    access="deletes",
    sharded=True,
    format_result=format_remove_result,
)
TIMEZONE = Command(
    "timezone",
    change_timezone,
    "Change a study's time zone.",
    TimezoneSettings,
    (STUDY, Argument("timezone", "text", "The new time zone, such as Europe/Rome.")),
    access="deletes",
    sharded=True,
    format_result=format_timezone_result,
)
RENAME = Command(
    "rename",
    rename_study,
    "Rename a study's directory.",
    arguments=(STUDY, Argument("name", "text", "The new name.")),
    access="reads",  # it moves the directory, so it cannot use a draft inside it
    format_result=format_rename_result,
)
DELETE = Command(
    "delete",
    delete_study,
    "Delete a study permanently.",
    DeleteSettings,
    accepts_damaged_study=True,
    access="reads",  # it deletes the directory, so it cannot use a draft inside it
    format_result=format_delete_result,
)

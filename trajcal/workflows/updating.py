"""The `update` command, which imports new files and rebuilds stale results."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypedDict

from trajcal.base.errors import CustomNetworkError, InputError, MissingDataError
from trajcal.cleaning.steps import CLEAN, NETWORK
from trajcal.cleaning.steps.network import is_network_stale
from trajcal.ingest.steps.inventory import ImportInventory
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.arguments import Files
from trajcal.pipeline.command import COMMANDS, OutputLine
from trajcal.pipeline.step import STEPS, Step, get_step
from trajcal.prediction.steps import PLACE_FORECAST
from trajcal.study import Study
from trajcal.workflows.maintenance import find_superseded_artifacts
from trajcal.workflows.settings import UpdateSettings

_PRUNE_HINT_BYTES = 1e9


class UpdateResult(TypedDict):
    updated: list[str]  # roles of the rebuilt artifacts, usually the kinds of their steps
    aged: list[str]  # kinds of the steps whose fits predate the current data
    notes: list[str]


@expose_with_options(UpdateSettings)
def update(study: Study, settings: UpdateSettings, files: Files | None = None) -> UpdateResult:
    """Import any files, then rebuild each stale or deleted result with its last settings.

    Unless `refit` is set, the fitted network model and trained models are reused for the new days. A model that an
    erasure deleted is trained again. Each step is committed when it ends, and one that fails does not stop the others.

    Args:
        study: Study to update.
        settings: The options, passed as keywords.
        files: Files, directories or glob patterns of records to import first.
    """
    roles = _select_roles(study, settings)
    notes = _import_files(study, files) if files else []
    updated = []
    failures: dict[str, list[str]] = defaultdict(list)  # step titles by error message
    skipped: dict[str, list[str]] = defaultdict(list)
    pinned_run = PLACE_FORECAST.get_last_settings(study).get("run")
    for role in roles:
        try:
            if _update_role(study, role, settings.refit):
                updated.append(role)
        except InputError as error:
            if settings.only:
                raise
            is_expected = isinstance(error, CustomNetworkError | MissingDataError)
            (skipped if is_expected else failures)[str(error)].append(get_step(role).title)
    if failures:
        raise InputError(" ".join([*_describe_failures(failures), "All other results are up to date."]))
    notes += _describe_failures(skipped)
    if pinned_run and not PLACE_FORECAST.get_last_settings(study).get("run"):
        notes.append(f"The forecast's run {pinned_run} was deleted, so it now uses the most recently trained model.")
    if outdated := find_outdated_fits(study):
        notes.append(f"{describe_outdated_fits(outdated)} `trajcal update STUDY --refit` refits on the current data.")
    return {"updated": updated, "aged": [step.kind for step in outdated], "notes": notes + _describe_disk_usage(study)}


def format_update_result(result: UpdateResult) -> Iterator[OutputLine]:
    """Yield the names of the updated results, followed by the notes.

    Args:
        result: Result of `update`.
    """
    yield f"Updated: {', '.join(result['updated'])}." if result["updated"] else "No result was rebuilt."
    yield from result["notes"]


def _describe_failures(titles_by_error: dict[str, list[str]]) -> list[str]:
    return [f"Not updated: {', '.join(titles)}. {error}" for error, titles in titles_by_error.items()]


def _update_role(study: Study, role: str, refit: bool) -> bool:
    """Rebuild a role's artifact if it is stale, deleted or must be refitted, and return whether it was rebuilt."""
    step, variant = get_step(role), role.partition("/")[2] or None
    if step is CLEAN and refit:
        COMMANDS["clean"].run_with_stored_settings(study, CLEAN.get_last_settings(study))
        return True
    if step.get_current(study, variant):
        return False
    with study.open_draft() as draft:
        step.get_or_build(draft, variant)
    return True


def _import_files(study: Study, files: Files) -> list[str]:
    """Import files as the study's record type (tower records or visits), and return the import's notes."""
    has_visits = ImportInventory.from_study(study).visits
    return COMMANDS["import"].run(study=study, files=files, visits=has_visits).summary.get("notes", [])


def _select_roles(study: Study, settings: UpdateSettings) -> list[str]:
    steps = [step for step in STEPS.values() if step.has_run(study) and step.can_rebuild(study)]
    if not settings.only:
        return [
            step.kind
            for step in steps
            if step.inputs and (settings.refit or not step.is_trained or step.is_deleted(study))
        ]
    roles = [role for step in steps for role in study.manifest["settings"] if role.partition("/")[0] == step.kind]
    if unknown := set(settings.only) - set(roles):
        raise InputError(
            f"--only: the study has no result {unknown.pop()!r} to update. It has {', '.join(roles) or 'none'}."
        )
    return [role for role in roles if role in settings.only]


def find_outdated_fits(study: Study) -> list[Step[Any]]:
    """Return the steps whose fitted models predate the current data. An update without `refit` reuses them.

    Args:
        study: Study to inspect.
    """
    trained = [step for step in STEPS.values() if step.is_trained and step.get_selected(study)]
    outdated = [step for step in trained if step.get_current(study) is None]
    return [NETWORK, *outdated] if is_network_stale(study) else outdated


def describe_outdated_fits(outdated: list[Step[Any]]) -> str:
    """Return a sentence that names the outdated fits.

    Args:
        outdated: Result of `find_outdated_fits`.
    """
    return f"Fitted on earlier data: the {' and the '.join(step.title for step in outdated)}."


def _describe_disk_usage(study: Study) -> list[str]:
    size_bytes = sum(artifact.size_bytes for artifact in find_superseded_artifacts(study))
    if size_bytes < _PRUNE_HINT_BYTES:
        return []
    return [f"Superseded results take {size_bytes / 1e9:,.1f} GB. `trajcal prune STUDY` deletes them."]

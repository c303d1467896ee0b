"""The `run` command, which runs the pipeline from the import to the model comparison."""

from typing import Any

from trajcal.base import progress
from trajcal.base.settings import Settings
from trajcal.blocks.settings import BlockSettings
from trajcal.ingest.settings import ImportSettings
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.arguments import Files
from trajcal.pipeline.command import COMMANDS
from trajcal.prediction.steps.comparison import Comparison
from trajcal.study import Study
from trajcal.workflows.settings import RunSettings

_MODELS = ("stay", "markov", "own-markov", "routine")


@expose_with_options(RunSettings)
def run(study: Study, files: Files, settings: RunSettings) -> Comparison:
    """Import, build blocks, clean, count people, score, train the default model and three baselines, and compare them.

    Each step is committed when it ends.

    Args:
        study: Target study; created if it does not exist.
        files: Files, directories or glob patterns of records.
        settings: The options of `import_records` and `build_blocks`, passed as keywords.
    """
    with study.open_draft("imports") as draft:
        COMMANDS["import"].run(study=draft, files=files, **_get_explicit_options(settings, ImportSettings))
        if block_options := _get_explicit_options(settings, BlockSettings):
            COMMANDS["blocks"].run(study=draft, **block_options)
    if not settings.visits:
        for name in ("clean", "people", "score"):
            COMMANDS[name].run(study=study)
    for model in _MODELS:
        progress.report_progress(f"Training {model}")
        COMMANDS["train"].run(study=study, model=model)
    return COMMANDS["compare"].run(study=study)


def _get_explicit_options(settings: RunSettings, settings_type: type[Settings]) -> dict[str, Any]:
    """Return the options of `settings_type` that the caller set explicitly."""
    return {name: getattr(settings, name) for name in settings_type.model_fields if name in settings.model_fields_set}

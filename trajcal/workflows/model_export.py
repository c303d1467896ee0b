"""The `runs export` command, which writes a model that another study can apply or fine-tune."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

from safetensors.numpy import load_file

from trajcal.base.errors import InputError
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.command import OutputLine
from trajcal.prediction.model_files import write_model_file
from trajcal.prediction.steps import FORECAST_WEIGHTS_FILE, PLACE_FORECAST, RUN_WEIGHTS_FILE, RunSummary
from trajcal.prediction.steps.comparison import find_run
from trajcal.release.audit_log import log_release
from trajcal.study import Artifact, Study
from trajcal.study.atomic_export import export_atomically
from trajcal.workflows.settings import ModelExportSettings


class ModelExportResult(TypedDict):
    file: str
    kind: str
    source: str  # id of the run or forecast
    parameters: int


def is_transferable(run: Artifact[RunSummary]) -> bool:
    """Test whether a run's model has no parameters per user or place.

    Args:
        run: A trained run.
    """
    return run.settings["model"] == "routine" and "code" not in run.settings


@expose_with_options(ModelExportSettings)
def export_model(study: Study, out: str | Path, settings: ModelExportSettings) -> ModelExportResult:
    """Write the weights of a `routine` run or of the forecast's network, and log the export.

    The file holds no id, position or count. Another study takes it as `pretrained` in `train` or `predict`.

    Args:
        study: Study that holds the model.
        out: Output file, ending in `.safetensors`.
        settings: The options, passed as keywords.
    """
    path = Path(out).expanduser().absolute()
    if path.suffix != ".safetensors":
        raise InputError(f"The name of a model file must end in .safetensors; got {path.name!r}.")
    source: Artifact[Any] | None
    if settings.forecast:
        source = PLACE_FORECAST.get_selected(study)
        if source is None or FORECAST_WEIGHTS_FILE not in source.metadata["files"]:
            raise InputError("The study has no forecast with a stored network. Run `trajcal predict` first.")
        kind, filename = "days-ahead" if source.settings.get("days") else "next-slot", FORECAST_WEIGHTS_FILE
    else:
        source = find_run(study, settings.run)
        if not is_transferable(source):
            raise InputError(
                f"{source.settings['model']} is tied to this study's places. Set --run to a run of the model routine."
            )
        kind, filename = "routine", RUN_WEIGHTS_FILE
    weights = load_file(source.get_path(filename))
    with export_atomically(study, path, private=False) as staged_path:
        write_model_file(staged_path, kind, weights)
    log_release(study, f"{kind} model", str(path), {"rows": 0, "individual": False, "run": source.id})
    parameter_count = sum(array.size for array in weights.values())
    return {"file": str(path), "kind": kind, "source": source.id, "parameters": parameter_count}


def format_model_export(result: ModelExportResult) -> Iterator[OutputLine]:
    """Yield the lines that `trajcal runs export` prints.

    Args:
        result: Result of `export_model`.
    """
    yield "Model", f"{result['kind']}, from {result['source']}"
    yield "Parameters", result["parameters"]
    yield "File for --pretrained", result["file"]

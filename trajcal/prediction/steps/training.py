"""The `train` command: fit one next-place model and rank every test target. torch is imported only for networks."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa
from safetensors.numpy import load_file, save_file

from trajcal.base.days import TEST
from trajcal.base.errors import CustomNetworkError, InputError
from trajcal.base.files import hash_file, hash_json
from trajcal.base.formatting import format_count
from trajcal.base.tracks import Tracks
from trajcal.cleaning.arrays import ensure_writable
from trajcal.ingest.steps import RECORDS
from trajcal.ingest.steps.reading import read_block_positions
from trajcal.mobility.steps import SLOTS, SPLIT
from trajcal.mobility.steps.slots import VisitReader, describe_skipped_incidents
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.command import COMMANDS, OutputLine
from trajcal.pipeline.shards import read_shard_outputs, sum_shard_outputs, write_shards
from trajcal.prediction.evaluation import aggregate_targets, evaluate_model, summarize_metrics
from trajcal.prediction.interface import (
    CityStatistics,
    NextPlaceModel,
    VisitShards,
    compute_city_statistics,
    find_query_rows,
)
from trajcal.prediction.model_files import check_model_file, load_model_file
from trajcal.prediction.registry import MODELS
from trajcal.prediction.settings import TrainSettings
from trajcal.prediction.steps import RUN, RUN_WEIGHTS_FILE, RunSummary
from trajcal.prediction.steps.comparison import VIEW_TITLES, format_method_name
from trajcal.prediction.steps.labels import update_run_label
from trajcal.quality.settings import LAYER_OPTIONS
from trajcal.quality.steps import SELECTION, ScoresSummary, SelectionSummary
from trajcal.quality.steps.scoring import get_or_build_run_scores
from trajcal.study import Artifact, Study

_CITY_FILE = "city.safetensors"
_MIN_RECORDS_FOR_GPU = 10_000  # the CPU trains on fewer in a few seconds


@dataclass(frozen=True)
class TrainingTask:
    """The picklable inputs for training one network. Under torchrun, every rank receives a copy."""

    directory: Path
    network: type | None
    settings: TrainSettings
    reader: VisitReader
    scores: Artifact[ScoresSummary] | None
    base_run: Artifact[RunSummary] | None  # the uncalibrated run that calibration by consistency starts from

    def run(self) -> dict[str, Any]:
        """Train the network, save its weights and training curve, and return the fields for the run's summary."""
        import torch.distributed as dist

        from trajcal.base.devices import save_tensors
        from trajcal.prediction.calibration import calibrate_network
        from trajcal.prediction.training import Trainer, TrainingConfig

        config = TrainingConfig(**{field.name: getattr(self.settings, field.name) for field in fields(TrainingConfig)})
        shards = VisitShards(self.reader.slots.shard_count, lru_cache(4)(self._read_shard))
        summary: dict[str, Any] = {}
        is_first_rank = not dist.is_initialized() or dist.get_rank() == 0
        if self.base_run:
            base_network = _load_network(self.base_run.directory, self.settings, self.network)
            calibration = calibrate_network(base_network, shards, config, self.directory)
            network = calibration.network
            curve = pd.DataFrame(calibration.curve) if calibration.strength else self.base_run.read_frame("curve")
            seconds = self.base_run.summary["training_s"] + calibration.seconds
            summary = {
                "strength": calibration.strength,
                "strengths_tried": [trial._asdict() for trial in calibration.trials],
            }
        else:
            network = _create_network(_load_city_statistics(self.directory), self.settings, self.network)
            if self.settings.pretrained:
                load_model_file(network, self.settings.pretrained)
            if not self.settings.fine_tune:
                if is_first_rank:
                    save_tensors(self.directory / RUN_WEIGHTS_FILE, network.state_dict())
                return {"device": network.device.type}
            curve = pd.DataFrame(Trainer(network, shards, config).fit(self.directory / ".checkpoint"))
            seconds = curve["seconds"].iloc[-1]
        if is_first_rank:
            save_tensors(self.directory / RUN_WEIGHTS_FILE, network.state_dict())
            curve.to_parquet(self.directory / "curve.parquet")
        return summary | {
            "rounds": len(curve),
            "training_s": round(seconds, 2),
            "device": network.device.type,
            "ranks": dist.get_world_size() if dist.is_initialized() else 1,
        }

    def _read_shard(self, shard: int) -> Tracks:
        visits = self.reader(shard)
        if not self.scores:
            return visits
        user_scores = self.scores.read_tracks("users", shard)
        mean_score = self.scores.summary["mean"]  # for users with no record on the training days
        score = pd.Series(user_scores["score"], user_scores["user"]).reindex(visits.users, fill_value=mean_score)
        return visits.assign(score=score.to_numpy()[visits.user_index])


def save_city_statistics(directory: Path, city: CityStatistics) -> None:
    """Save the city statistics of a run.

    Args:
        directory: The run's directory.
        city: Statistics to save.
    """
    save_file({name: np.ascontiguousarray(array) for name, array in city._asdict().items()}, directory / _CITY_FILE)


def load_model(directory: Path, settings: TrainSettings, network: type | None) -> NextPlaceModel:
    """Load the fitted model of a run.

    Args:
        directory: The run's directory.
        settings: The run's settings, with the device to load onto.
        network: The user-defined network class, or None for a built-in model.
    """
    entry = MODELS[settings.model]
    if network or entry.is_neural:
        return _load_network(directory, settings, network)
    return entry.load_class()(_load_city_statistics(directory))


def _load_city_statistics(directory: Path) -> CityStatistics:
    return CityStatistics(**load_file(directory / _CITY_FILE))


def _create_network(city: CityStatistics, settings: TrainSettings, network: type | None) -> Any:
    import torch

    from trajcal.base.devices import select_device
    from trajcal.quality.layers import LayerConfig

    torch.manual_seed(settings.seed)
    shape = LayerConfig(**{name: getattr(settings, name) for name in LAYER_OPTIONS})
    network_class = network or MODELS[settings.model].load_class()
    return network_class(city, shape, **settings.hyperparameters).to(select_device(settings.device))


def _load_network(directory: Path, settings: TrainSettings, network: type | None) -> Any:
    from safetensors.torch import load_file as load_tensors

    fitted = _create_network(_load_city_statistics(directory), settings, network)
    fitted.load_state_dict(load_tensors(directory / RUN_WEIGHTS_FILE))
    return fitted


TaskRunner = Callable[[TrainingTask], dict[str, Any]]


@expose_with_options(TrainSettings)
def train(study: Study, settings: TrainSettings, network: type | None = None) -> Artifact[RunSummary]:
    """Train and test one next-place model. Repeating an interrupted call resumes from its last round.

    Args:
        study: Study with records or visits.
        settings: The options, passed as keywords.
        network: A user-defined subclass of `trajcal.Network`, which replaces the built-in model.
    """
    check_network_argument(settings, network)
    if not (network or MODELS[settings.model].is_neural):
        with study.open_draft() as writable_study:
            return _build_and_select_run(None, settings, writable_study, None)

    from trajcal.base.devices import select_device
    from trajcal.prediction.steps.distributed import run_distributed

    records = RECORDS.get_selected(study)
    is_small_job = records is not None and records.summary["accepted"] < _MIN_RECORDS_FOR_GPU
    settings = settings.model_copy(update={"device": select_device(settings.device, is_small_job=is_small_job).type})
    return run_distributed(study, settings.device, partial(_build_and_select_run, network, settings))


def check_network_argument(settings: TrainSettings, network: object) -> None:
    """Raise `InputError` unless `network` is None or a network class that accepts the hyperparameters.

    Args:
        settings: Training options.
        network: The value that the caller passed.
    """
    if isinstance(network, str):
        raise InputError(f"The second argument is for your own network class. Pass model={network!r} instead.")
    if network is None:
        if settings.hyperparameters:
            raise InputError("`hyperparameters` go to the constructor of your own network, and none was passed.")
        return

    from trajcal.prediction.network import Network

    if settings.pretrained:
        raise InputError("--pretrained works only with the model routine, and not with your own network.")
    if not (isinstance(network, type) and issubclass(network, Network)):
        raise InputError(f"`network` must be a subclass of trajcal.Network, and not an instance; got {network!r:.80}.")
    try:
        inspect.signature(network).bind("city", "shape", **settings.hyperparameters)
    except TypeError as error:
        raise InputError(f"`hyperparameters` do not fit the constructor of {network.__name__}: {error}.") from None


def format_train_result(run: Artifact[RunSummary]) -> Iterator[OutputLine]:
    """Yield the lines that `trajcal train` prints.

    Args:
        run: Result of `train`.
    """
    summary = run.summary
    yield "Model", format_method_name(run)
    yield "Id for --run", run.id
    if "rounds" in summary:
        yield "Training", f"{format_count(summary['rounds'], 'round')} in {summary['training_s']:,.1f} s"
        process_count = summary.get("ranks", 1)
        yield "Device", summary["device"] + (f", {process_count} processes" if process_count > 1 else "")
    if "strength" in summary:
        strength = summary["strength"]
        yield "Calibration", f"strength {strength:g}" if strength else "not applied; no gain on the validation days"
    yield ""
    yield "Test targets", "Count", "Users", "Top@1", "Top@5", "Top@10", "MRR", "Mean error"
    views = {"all": summary["all"], "moves": summary["moves"], "trusted": summary.get("trusted")}
    for view, metrics in views.items():
        if metrics:
            top_k = (_format_metric("{:.1f}%", value) for value in (metrics["top1"], metrics["top5"], metrics["top10"]))
            mrr = _format_metric("{:.3f}", metrics["mrr"])
            error = _format_metric("{:,.2f} km", metrics["error_km"])
            yield VIEW_TITLES[view], metrics["targets"], metrics["users"], *top_k, mrr, error
    yield from describe_skipped_incidents(run.load_parent("split"))


def _format_metric(template: str, value: float | None) -> str | None:
    return None if value is None else template.format(value)


def rebuild_run(study: Study, last_settings: dict[str, Any]) -> Artifact[RunSummary]:
    """Train a built-in model again on the current data.

    Args:
        study: Study to update.
        last_settings: Stored settings of the previous run.

    Raises:
        CustomNetworkError: If that run used a user-defined network, whose class the study does not store.
    """
    if "code" in last_settings:
        raise CustomNetworkError("To train your own network again, pass `network=` to trajcal.train.")
    return COMMANDS["train"].run_with_stored_settings(study, last_settings)


def _build_and_select_run(
    network: type | None, settings: TrainSettings, study: Study, run_task: TaskRunner | None
) -> Artifact[RunSummary]:
    run = _build_run(network, settings, study, run_task)
    update_run_label(study, run.id, settings)
    return RUN.select_artifact(study, run)


def _build_run(
    network: type | None, settings: TrainSettings, study: Study, run_task: TaskRunner | None
) -> Artifact[RunSummary]:
    split = SPLIT.get_or_build(study)
    slots = SLOTS.get_or_build(study)
    parents: dict[str, Artifact[Any]] = {"split": split, "slots": slots}
    if settings.strict:
        parents["selection"] = SELECTION.get_or_build(study)
    test_set = hash_json([parent.id for parent in parents.values()])
    scores = base_run = None
    if settings.calibrate != "none":
        role, scores = get_or_build_run_scores(study, settings.calibrate, settings.seed)
        parents[role] = scores
    reader = VisitReader(slots, split)

    @cache
    def compute_city() -> CityStatistics:
        xy = read_block_positions(slots.load_parent("blocks"))
        city = compute_city_statistics(VisitShards(slots.shard_count, reader), xy)
        if not city.visits.any():
            raise InputError("The training split has no visits, so there is nothing to learn from.")
        return city

    stored = filter_relevant_settings(settings, network)
    run_identity = None
    if network:
        from trajcal.prediction.fingerprint import compute_fingerprint

        reference_settings = settings.model_copy(update={"seed": 0, "device": "cpu"})
        stored["code"], state = compute_fingerprint(_create_network(compute_city(), reference_settings, network))
        run_identity = stored | {"state": state}
    if settings.calibrate == "consistency":
        base_run = _build_run(network, settings.model_copy(update={"calibrate": "none"}), study, run_task)

    def write_run(directory: Path) -> RunSummary:
        city = compute_city()
        save_city_statistics(directory, city)
        training_summary = (
            run_task(TrainingTask(directory, network, settings, reader, scores, base_run)) if run_task else {}
        )
        test_shard = partial(
            _test_shard, load_model(directory, settings, network), reader, parents.get("selection"), city.xy
        )
        write_shards(directory, test_shard, slots.shard_count, "Testing")
        users = read_shard_outputs(directory, "users").to_pandas()
        if users.empty:
            raise InputError("There is nothing to test on: no selected test visit follows an earlier one of its user.")
        for name, keys in (("hours", ["hour", "new"]), ("places", ["actual"])):
            sum_shard_outputs(directory, name, keys).to_parquet(directory / f"{name}.parquet")
        identity = {"model": stored["model"], "calibrate": settings.calibrate}
        return cast(RunSummary, identity | summarize_metrics(users) | training_summary | {"test_set": test_set})

    return RUN.build_artifact(study, write_run, parents=parents, settings=stored, identity=run_identity)


def filter_relevant_settings(settings: TrainSettings, network: type | None) -> dict[str, Any]:
    """Return only the settings that affect the result, so that equivalent runs get the same id.

    Args:
        settings: Training options.
        network: The user-defined network class, or None for a built-in model.
    """
    stored = settings.to_json_dict()
    del stored["name"], stored["notes"]
    if settings.pretrained:
        check_model_file(settings.pretrained, "routine")
        stored |= {"pretrained": str(settings.pretrained.absolute()), "weights": hash_file(settings.pretrained)}
    else:
        del stored["pretrained"], stored["fine_tune"]
    if not settings.fine_tune:
        del stored["seed"], stored["rounds"], stored["batch_size"], stored["learning_rate"]
    if settings.hyperparameters:
        stored["hyperparameters"] = dict(sorted(settings.hyperparameters.items()))
    if settings.calibrate != "paper":
        del stored["normalise"]
    if network:
        return stored | {"model": network.__name__}
    entry = MODELS[settings.model]
    if not entry.is_neural:
        return {name: stored[name] for name in ("model", "calibrate", "strict")}
    return {name: value for name, value in stored.items() if entry.uses_layer_config or name not in LAYER_OPTIONS}


def _test_shard(
    model: NextPlaceModel, reader: VisitReader, selection: Artifact[SelectionSummary] | None, xy: np.ndarray, shard: int
) -> dict[str, pa.Table]:
    visits = ensure_writable(reader(shard))
    is_target = visits["part"] == TEST
    if selection:
        selected_days = selection.read_tracks("days", shard)
        is_target &= np.isin(*((rows["user"].astype(np.int64) << 20) + rows["day"] for rows in (visits, selected_days)))
    ranked = evaluate_model(model, visits, find_query_rows(visits, is_target), xy)
    return {
        "predictions": ranked.to_table(),
        "users": aggregate_targets(ranked, {"user": ranked["user"]}),
        ".places": aggregate_targets(ranked, {"actual": ranked["actual"]}),
        ".hours": aggregate_targets(ranked, {"hour": ranked["slot"] // 2, "new": ranked["new"]}),
    }

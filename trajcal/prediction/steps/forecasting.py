"""The `predict` command: forecast each user's place in the next slot, or in every slot of the coming days."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from safetensors.torch import load_file

from trajcal.base import progress
from trajcal.base.clock import DAY_US, HOUR_US, get_day_start, to_datetime_index, to_wall_time
from trajcal.base.days import SLOT_US, SLOTS_PER_DAY
from trajcal.base.devices import handle_out_of_memory, save_tensors, select_device
from trajcal.base.errors import CustomNetworkError, InputError
from trajcal.base.files import hash_file
from trajcal.base.formatting import format_count
from trajcal.base.tracks import Tracks
from trajcal.blocks.steps import BlocksSummary
from trajcal.cleaning.steps.frozen_days import has_same_frozen_days
from trajcal.ingest.steps.reading import read_block_positions
from trajcal.mobility.steps import SLOTS as SLOTTED
from trajcal.mobility.steps import SlotsSummary
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.command import OutputLine
from trajcal.pipeline.shards import map_shards, sum_shard_outputs, write_shards
from trajcal.prediction.evaluation import MAX_TOP_K
from trajcal.prediction.interface import NextPlaceModel
from trajcal.prediction.model_files import check_model_file, load_model_file
from trajcal.prediction.multi_step.backtest import run_backtest
from trajcal.prediction.multi_step.features import find_occupied_slots
from trajcal.prediction.multi_step.forecast import (
    MultiStepForecaster,
    PopulationAccumulator,
    compute_fallback_shares,
    rank_forecast_places,
    refine_next_slot,
)
from trajcal.prediction.multi_step.network import MultiStepNetwork, fit_network
from trajcal.prediction.settings import PredictSettings, TrainSettings
from trajcal.prediction.steps import FORECAST_WEIGHTS_FILE, PLACE_FORECAST, RUN, PlaceForecastSummary, RunSummary
from trajcal.prediction.steps.comparison import find_run, format_method_name
from trajcal.prediction.steps.training import load_model
from trajcal.study import Artifact, Study

_MAX_TRAINING_USERS = 2_000
_MAX_BACKTEST_USERS = 1_000
_MAX_BACKTEST_USERS_WITH_DECODING = 100
_NEXT_SLOT_HORIZON_SLOTS = 12  # many users were last observed hours before the study's last record
_MULTI_DAY_RANK_COUNT = 5


@expose_with_options(PredictSettings)
def predict(study: Study, settings: PredictSettings, network: type | None = None) -> Artifact[PlaceForecastSummary]:
    """Forecast each user's blocks in the slots after the study's last record, and the expected people per block.

    With `days`, the forecast is also backtested on the study's last days. Without, it covers one slot, and the last
    trained run, if there is one, ranks the moves.

    Args:
        study: Study with records or visits.
        settings: The options, passed as keywords.
        network: The class of a run of a user-defined network. It must be passed again, because a study stores no code.
    """
    return _build_forecast(study, settings, network)


def format_predict_result(forecast: Artifact[PlaceForecastSummary]) -> Iterator[OutputLine]:
    """Yield the lines that `trajcal predict` prints.

    Args:
        forecast: Result of `predict`.
    """
    summary = forecast.summary
    yield "Users", summary["users"]
    yield "First slot", f"{pd.Timestamp(summary['time']):%Y-%m-%d %H:%M} local time"
    yield "Half-hour slots", summary["slots"]
    if "method" in summary:
        yield "Method", summary["method"]
    if "held_out" not in summary:
        return
    days = format_count(summary["held_out_days"], "held-out day")
    yield ""
    yield f"Backtest on {days} of {format_count(summary['held_out_users'], 'user')}:"
    yield "Method", "Top@1", "GEO-BLEU", "DTW", "Error of people"
    for row in summary["held_out"]:
        geo_bleu = None if pd.isna(row["geo_bleu"]) else f"{row['geo_bleu']:.3f}"
        dtw = None if pd.isna(row["dtw_km"]) else f"{row['dtw_km']:,.1f} km"
        yield row["method"], f"{row['top1']:.1f}%", geo_bleu, dtw, f"{row['people_error_pct']:.1f}%"


def rebuild_forecast(study: Study, last_settings: dict[str, Any]) -> Artifact[PlaceForecastSummary]:
    """Forecast from the current records with the previous settings.

    The previous network and its backtest are reused while the frozen days and the blocks are unchanged.

    Args:
        study: Study to update.
        last_settings: Stored settings of the previous forecast.
    """
    previous = PLACE_FORECAST.get_selected(study)
    run_id = last_settings.get("run")
    if run_id and not study.has_artifact(run_id):  # superseded and pruned: use the latest run
        last_settings = last_settings | {"run": None}
    settings = PredictSettings.from_options(last_settings)
    if previous is None or FORECAST_WEIGHTS_FILE not in previous.metadata["files"] or previous.list_broken_files():
        return _build_forecast(study, settings)
    slot_artifact = SLOTTED.get_or_build(study)
    can_reuse = (
        has_same_frozen_days(slot_artifact, previous)
        and slot_artifact.parents["blocks"] == previous.load_parent("slots").parents["blocks"]
    )
    return _build_forecast(study, settings, reused_forecast=previous if can_reuse else None)


def _build_forecast(
    study: Study,
    settings: PredictSettings,
    network: type | None = None,
    reused_forecast: Artifact[PlaceForecastSummary] | None = None,
) -> Artifact[PlaceForecastSummary]:
    """Build and select a forecast. With `reused_forecast`, load its network instead of training one."""
    slot_artifact = SLOTTED.get_or_build(study)
    blocks = slot_artifact.load_parent("blocks")
    if not (settings.days or settings.run) and RUN.is_deleted(study):  # an erasure deletes trained models
        RUN.get_or_build(study)
    uses_run = not settings.days and (settings.run or RUN.get_selected(study))
    run = find_run(study, settings.run) if uses_run else None
    is_custom_run = run and "code" in run.settings
    if is_custom_run and not network:
        raise CustomNetworkError("To forecast with your own network, pass `network=` to trajcal.predict.")
    if network and not is_custom_run:
        raise InputError("Pass `network=` to trajcal.predict only for the next slot of a run of your own network.")
    model_index = _map_blocks_to_run(blocks, run) if run else None
    device = select_device(settings.device)
    holds_visits = slot_artifact.load_parent("records").summary["visits"]

    def write_forecast(directory: Path) -> PlaceForecastSummary:
        times = _compute_slot_times(slot_artifact, settings.days, study.timezone)
        sample = _read_first_users(slot_artifact, _MAX_TRAINING_USERS, holds_visits)
        xy = read_block_positions(blocks)
        with handle_out_of_memory():
            if reused_forecast:
                model, backtest_summary = _load_forecaster(reused_forecast, xy, device)
            else:
                model, backtest_summary = _fit_and_backtest(sample, xy, settings, holds_visits, device)
            save_tensors(directory / FORECAST_WEIGHTS_FILE, model.network.state_dict())
            task = _ForecastTask(
                slot_artifact, holds_visits, model, compute_fallback_shares(sample, len(xy)), times, study.timezone
            )
            if run:
                task = replace(task, next_place_model=_load_run(run, network, device.type), model_index=model_index)
            write_shards(directory, task.forecast_shard, slot_artifact.shard_count, "Predicting")
        sum_shard_outputs(directory, "expected", ["time", "block"]).to_parquet(directory / "expected.parquet")
        summary = {
            "run": run and run.id,
            "method": f"habits and {format_method_name(run)}" if run else "habits",
            "time": to_datetime_index(times[:1], study.timezone)[0].isoformat(),
            "slots": len(times),
            "users": sum_shard_outputs(directory, "count", ["all"])["users"].sum(),
        }
        return cast(PlaceForecastSummary, summary | backtest_summary)

    stored = settings.to_json_dict()
    identity = stored | {"run": run and run.id, "device": device.type}
    if reused_forecast:
        identity["weights"] = reused_forecast.metadata["checksums"][FORECAST_WEIGHTS_FILE]
    elif settings.pretrained:
        check_model_file(settings.pretrained, "days-ahead" if settings.days else "next-slot")
        stored["pretrained"] = str(settings.pretrained.absolute())
        identity["weights"] = hash_file(settings.pretrained)
    return PLACE_FORECAST.select_artifact(
        study,
        PLACE_FORECAST.build_artifact(
            study, write_forecast, parents={"slots": slot_artifact}, settings=stored, identity=identity
        ),
    )


def _fit_and_backtest(
    sample: Tracks, xy: np.ndarray, settings: PredictSettings, holds_visits: bool, device: torch.device
) -> tuple[MultiStepForecaster, dict[str, Any]]:
    """Train the forecaster without the last days, and return it with its backtest summary on those days."""
    days = np.unique(sample["day"])
    held_out_days = min(settings.days or 0, len(days) // 4)
    past = sample.take(sample["day"] < days[-held_out_days]) if held_out_days else sample
    horizon_slots = settings.days * SLOTS_PER_DAY if settings.days else _NEXT_SLOT_HORIZON_SLOTS
    trained_network = None
    if settings.pretrained:
        trained_network = MultiStepNetwork().to(device)
        load_model_file(trained_network, settings.pretrained)
    if trained_network is None or settings.fine_tune:
        trained_network = fit_network(past, xy, horizon_slots, settings.seed, device, trained_network)
    model = MultiStepForecaster(
        trained_network, xy, decodes_sequences=bool(settings.days and settings.sequences and holds_visits)
    )
    return model, _summarize_backtest(model, sample, days[-held_out_days:]) if held_out_days else {}


def _load_forecaster(
    previous: Artifact[PlaceForecastSummary], xy: np.ndarray, device: torch.device
) -> tuple[MultiStepForecaster, dict[str, Any]]:
    trained_network = MultiStepNetwork()
    trained_network.load_state_dict(load_file(previous.get_path(FORECAST_WEIGHTS_FILE)))
    backtest_summary = {name: value for name, value in previous.summary.items() if name.startswith("held_out")}
    return MultiStepForecaster(trained_network.to(device), xy, decodes_sequences=False), backtest_summary


@dataclass(frozen=True)
class _ForecastTask:
    """The inputs for forecasting one shard."""

    slot_artifact: Artifact[SlotsSummary]
    holds_visits: bool
    model: MultiStepForecaster
    fallback_shares: np.ndarray
    times: np.ndarray
    timezone: str
    next_place_model: NextPlaceModel | None = None
    model_index: np.ndarray | None = None

    def forecast_shard(self, shard: int) -> dict[str, pa.Table]:
        """Forecast the users of one shard.

        Args:
            shard: Shard index.

        Returns:
            The table `next`, and the partial sums of expected people and of the user count.
        """
        visits = self.slot_artifact.read_tracks("visits", shard)
        wall = to_wall_time(self.times, self.timezone)
        is_single_slot = len(self.times) == 1
        population = PopulationAccumulator(
            self.times if is_single_slot else self.times - wall % HOUR_US, self.fallback_shares
        )
        tables = [PLACE_FORECAST.tables["next"].schema.empty_table()]
        for forecast in self.model.iter_forecasts(
            find_occupied_slots(visits, fill_stays=not self.holds_visits), wall // SLOT_US
        ):
            if self.next_place_model and self.model_index is not None:
                forecast = refine_next_slot(
                    forecast, self.next_place_model, visits, wall[0] // SLOT_US, self.model_index
                )
            population.add_forecast(forecast)
            ranked = rank_forecast_places(forecast, self.times, MAX_TOP_K if is_single_slot else _MULTI_DAY_RANK_COUNT)
            tables.append(ranked.to_table().cast(tables[0].schema))
        return {
            "next": pa.concat_tables(tables),
            ".expected": pa.Table.from_pandas(population.to_frame()),
            ".count": pa.table({"all": [0], "users": [len(visits.users)]}),
        }


def _compute_slot_times(slot_artifact: Artifact[SlotsSummary], days: int | None, timezone: str) -> np.ndarray:
    """Return the start time of each forecast slot. A day with a clock change has more or fewer than 48."""
    latest = np.array(
        [max(map_shards(partial(_find_latest_time, slot_artifact), range(slot_artifact.shard_count), "Reading slots"))]
    )
    wall = to_wall_time(latest, timezone)
    if not days:
        return latest - wall % SLOT_US + SLOT_US
    first_day = int(wall[0] // DAY_US) + 1
    return np.arange(get_day_start(first_day, timezone), get_day_start(first_day + days, timezone), SLOT_US)


def _find_latest_time(slot_artifact: Artifact[SlotsSummary], shard: int) -> int:
    return slot_artifact.read_tracks("visits", shard, ["user", "time"])["time"].max(initial=0)


def _read_first_users(slot_artifact: Artifact[SlotsSummary], user_count: int, holds_visits: bool) -> Tracks:
    """Read the occupied slots of the `user_count` users with the lowest indices."""
    shard_slots: list[Tracks] = []
    while len(shard_slots) < slot_artifact.shard_count and sum(len(shard.users) for shard in shard_slots) < user_count:
        shard_slots.append(
            find_occupied_slots(slot_artifact.read_tracks("visits", len(shard_slots)), fill_stays=not holds_visits)
        )
    slots = Tracks.concatenate_parts(shard_slots)
    return slots.take(slots.user_index < user_count)


def _summarize_backtest(model: MultiStepForecaster, sample: Tracks, days: np.ndarray) -> dict[str, Any]:
    """Backtest `model` on the held-out `days`, and return the summary fields."""
    progress.report_progress("Checking on held-out days")
    sample = sample.take(
        sample.user_index < (_MAX_BACKTEST_USERS_WITH_DECODING if model.decodes_sequences else _MAX_BACKTEST_USERS)
    )
    metrics = run_backtest(model, sample, int(days[0]))
    if metrics.empty:
        return {}
    return {
        "held_out_days": len(days),
        "held_out_users": len(sample.users),
        "held_out": metrics.round({"top1": 2, "geo_bleu": 4, "dtw_km": 2, "people_error_pct": 2}).to_dict("records"),
    }


def _map_blocks_to_run(blocks: Artifact[BlocksSummary], run: Artifact[RunSummary]) -> np.ndarray:
    """Return each current block's index in `run`, matched by id; -1 for a block added since."""
    columns = ["block_id", "area_km2", "outer"]
    current_blocks = blocks.read_frame("blocks", columns)
    run_blocks = run.load_parent("slots").load_parent("blocks").read_frame("blocks", columns)
    model_index = pd.Index(run_blocks["block_id"]).get_indexer(current_blocks["block_id"])
    # Rebuilt blocks reuse ids for other polygons, so compare areas. Outer zones change whenever towers are added.
    inner_blocks = run_blocks[~run_blocks["outer"]]
    current_area = inner_blocks["block_id"].map(current_blocks.set_index("block_id")["area_km2"])
    is_unchanged = np.isclose(inner_blocks["area_km2"], current_area, rtol=0.01)
    if 2 * is_unchanged.sum() < len(inner_blocks) or model_index.max() < 0:
        raise InputError(f"Run {run.id} was trained on other blocks than the study has now. Train it again.")
    return model_index.astype(np.int32)  # the dtype of stored places, for which the kernels are already compiled


def _load_run(run: Artifact[RunSummary], network: type | None, device: str) -> NextPlaceModel:
    for name in run.metadata["files"]:
        run.get_path(name)  # raises if the file is damaged
    stored = {name: value for name, value in run.settings.items() if name in TrainSettings.model_fields}
    if network:
        del stored["model"]
    return load_model(run.directory, TrainSettings.from_options(stored | {"device": device}), network)

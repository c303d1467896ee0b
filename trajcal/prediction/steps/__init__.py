"""The steps that train next-place models and apply them."""

from typing import TYPE_CHECKING, NotRequired, TypedDict

from trajcal.base.formatting import format_count
from trajcal.base.lazy_imports import bind_lazy_imports
from trajcal.mobility.steps import SLOTS, SPLIT
from trajcal.pipeline.command import STUDY, Argument, Command
from trajcal.pipeline.schema import CountColumns, Export, Table
from trajcal.pipeline.step import Step
from trajcal.prediction.settings import CompareSettings, LabelSettings, PredictSettings, SweepSettings, TrainSettings
from trajcal.quality.steps import SCORES, SELECTION

if TYPE_CHECKING:
    from trajcal.prediction.doctor import doctor, format_doctor_result
    from trajcal.prediction.steps.comparison import compare, format_comparison
    from trajcal.prediction.steps.exports import (
        export_comparison,
        export_differences,
        export_expected_people,
        export_leaderboard,
        export_next_places,
        export_predictions,
    )
    from trajcal.prediction.steps.forecasting import format_predict_result, predict, rebuild_forecast
    from trajcal.prediction.steps.runs import delete_runs, format_run_deletion, format_run_list, label_run, list_runs
    from trajcal.prediction.steps.sweep import format_sweep_result, sweep
    from trajcal.prediction.steps.training import format_train_result, rebuild_run, train
else:
    bind_lazy_imports(globals())


RUN_WEIGHTS_FILE = "weights.safetensors"
FORECAST_WEIGHTS_FILE = "habits.safetensors"
_NETWORK_ARGUMENT = Argument("network", "python", "Your own subclass of `trajcal.Network`.", optional=True)


class RankingMetrics(TypedDict):
    users: int
    targets: int
    top1: float | None
    top5: float | None
    top10: float | None
    mrr: float | None
    error_km: float | None


class CalibrationTrialSummary(TypedDict):
    strength: float
    moves_gain: float
    moves_margin: float
    all_gain: float
    all_margin: float


class RunSummary(TypedDict):
    model: str
    calibrate: str
    all: RankingMetrics
    moves: RankingMetrics
    trusted: NotRequired[RankingMetrics]
    strength: NotRequired[float]  # of calibration by consistency; 0 if no strength improved validation
    strengths_tried: NotRequired[list[CalibrationTrialSummary]]
    rounds: NotRequired[int]
    training_s: NotRequired[float]
    device: NotRequired[str]
    ranks: NotRequired[int]
    test_set: str  # digest of the inputs that determine the test targets


class BacktestMetrics(TypedDict):
    method: str
    top1: float
    geo_bleu: float | None
    dtw_km: float | None
    people_error_pct: float


class PlaceForecastSummary(TypedDict):
    run: str | None  # the run that ranked the next slot's moves
    method: NotRequired[str]
    time: str  # the first slot's start
    slots: int
    users: int
    held_out_days: NotRequired[int]
    held_out_users: NotRequired[int]
    held_out: NotRequired[list[BacktestMetrics]]


_SUM_COLUMNS = (
    {"targets": "int64"} | {f"top{k}": "int64" for k in range(1, 11)} | {"mrr": "double", "error_km": "double"}
)
_SUM_COLUMNS |= {f"{view}_{name}": dtype for view in ("move", "trusted") for name, dtype in _SUM_COLUMNS.items()}

RUN = Step(
    kind="run",
    title="trained model",
    summary=RunSummary,
    inputs=(SLOTS, SPLIT, SCORES, SELECTION),
    revision=3,
    command=Command(
        "train",
        train,
        "Train and test a next-place model.",
        TrainSettings,
        (STUDY, _NETWORK_ARGUMENT),
        access="reads",  # under torchrun, only the first rank opens the study for changes
        sharded=True,
        format_result=format_train_result,
    ),
    rebuild_function=rebuild_run,
    tables={
        "predictions": Table(
            {
                "user": "int32",
                "time": "int64",
                "slot": "int8",
                "current": "int32",
                "actual": "int32",
                "new": "bool",
                "trusted": "bool",
                "rank": "int32",
                "move_rank": "int32",
                "error_km": "float",
                "move_error_km": "float",
            }
            | {f"top_{k}": "int32" for k in range(1, 11)}
        ),
        "users": Table({"user": "int32"} | _SUM_COLUMNS),
        "hours": Table({"hour": "int8", "new": "bool"} | _SUM_COLUMNS),
        "places": Table({"actual": "int32"} | _SUM_COLUMNS),
        "curve": Table(
            {"round": "int64", "seconds": "double", "loss": "double"}, optional=True, allows_extra_columns=True
        ),
    },
    exports={
        "predictions": Export(export_predictions, individual=True),
        "comparison": Export(export_comparison),
        "differences": Export(export_differences),
        "leaderboard": Export(export_leaderboard),
    },
    is_trained=True,
    keeps_all_current=True,
    page="Compare",
    format_headline=lambda summary: (
        f"{summary['model']} predicts {summary['all']['top1']:.1f}% of next places correctly"
    ),
)

COMPARE = Command(
    "compare",
    compare,
    "Compare the runs that share test targets.",
    CompareSettings,
    access="reads",
    format_result=format_comparison,
)

SWEEP = Command(
    "sweep",
    sweep,
    "Train a grid of settings, and select the best on validation.",
    SweepSettings,
    (STUDY, _NETWORK_ARGUMENT),
    access="reads",  # each run locks the study separately
    sharded=True,
    format_result=format_sweep_result,
)

LIST_RUNS = Command(
    "runs list", list_runs, "List the runs with their ids and scores.", access="reads", format_result=format_run_list
)

LABEL_RUN = Command(
    "runs label",
    label_run,
    "Set a run's name or notes.",
    LabelSettings,
    (STUDY, Argument("run", "text", "The run's id, as `trajcal runs list` shows it.")),
    format_result=format_run_list,
)

DELETE_RUNS = Command(
    "runs delete",
    delete_runs,
    "Delete runs permanently.",
    arguments=(STUDY, Argument("runs", "texts", "Run ids, as `trajcal runs list` shows them.")),
    access="deletes",
    format_result=format_run_deletion,
)

DOCTOR = Command(
    "doctor",
    doctor,
    "Train every network briefly on each device, and compare with the CPU.",
    arguments=(),
    access="reads",
    format_result=format_doctor_result,
)

PLACE_FORECAST = Step(
    kind="next",
    title="forecast of places",
    summary=PlaceForecastSummary,
    inputs=(SLOTS,),
    revision=2,
    command=Command(
        "predict",
        predict,
        "Forecast where each user will be, in the next slot or for days ahead.",
        PredictSettings,
        (STUDY, _NETWORK_ARGUMENT),
        sharded=True,
        format_result=format_predict_result,
    ),
    rebuild_function=rebuild_forecast,
    tables={
        "next": Table({"user": "int32", "time": "int64", "rank": "int64", "block": "int32", "probability": "double"}),
        "expected": Table(
            {"time": "int64", "block": "int64", "people": "double", "users": "int64", "cell_key": "int64"}
        ),
    },
    exports={
        "next": Export(export_next_places, individual=True),
        "expected": Export(
            export_expected_people,
            count_columns=CountColumns(("block_id", "time", "day", "hour"), ("people",), is_presence=True),
            grouped_by=("by", "districts"),
        ),
    },
    format_headline=lambda summary: (
        f"The places of {format_count(summary['users'], 'user')} are forecast from {summary['time'][:10]}"
    ),
    page="Compare",
)

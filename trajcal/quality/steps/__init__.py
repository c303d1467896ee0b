"""The steps that score the quality of users' records and select test data."""

from typing import TYPE_CHECKING, NotRequired, TypedDict

from trajcal.base.lazy_imports import bind_lazy_imports
from trajcal.cleaning.steps import CLEAN
from trajcal.ingest.steps import RECORDS
from trajcal.mobility.steps import SLOTS, SPLIT
from trajcal.pipeline.command import STUDY, Argument, Command
from trajcal.pipeline.schema import Export, Table
from trajcal.pipeline.step import Step
from trajcal.quality.settings import ScoreSettings, SelectSettings

if TYPE_CHECKING:
    from trajcal.quality.steps.exports import export_daily_scores, export_scores, export_selection
    from trajcal.quality.steps.ground_truth import format_truth_result, import_truth
    from trajcal.quality.steps.scoring import format_score_result, rebuild_scores, score
    from trajcal.quality.steps.selection import format_select_result, select
else:
    bind_lazy_imports(globals())


class TruthSummary(TypedDict):
    users: int


class ScoresSummary(TypedDict):
    scorer: str
    users: int
    mean: float
    share_low: float
    share_high: float
    held_out_accuracy: float | None  # the paper's scorer only
    typical_stray_share: NotRequired[float]  # this and the next, in a study of tower records
    mean_cleaned_score: NotRequired[float]


class FunnelStage(TypedDict):
    stage: str
    users: int
    days: int


class SelectionSummary(TypedDict):
    users: int
    days: int
    funnel: list[FunnelStage]
    mode_shares: dict[str, list[float]]
    mode_shift: float


TRUTH = Step(
    kind="truth",
    has_personal_data=True,
    title="known noise shares",
    summary=TruthSummary,
    uses_timezone=False,
    missing_input_message="The study has no known noise shares. Add them with `trajcal truth`.",
    command=Command(
        "truth",
        import_truth,
        "Add each user's known noise share.",
        arguments=(STUDY, Argument("file", "file", "A table of user_id and noise_share.")),
        format_result=format_truth_result,
    ),
    tables={"users": Table({"user": "int32", "true_noise": "double"})},
)

# Each scorer is a variant, so that a run can be calibrated by one scorer while another is selected.
SCORES = Step(
    kind="scores",
    title="scores",
    summary=ScoresSummary,
    inputs=(RECORDS, CLEAN, SLOTS, SPLIT),
    revision=2,
    command=Command(
        "score",
        score,
        "Score each user's data quality.",
        ScoreSettings,
        sharded=True,
        format_result=format_score_result,
    ),
    rebuild_function=rebuild_scores,
    tables={
        "users": Table({"user": "int32", "score": "double", "cleaned_score": "double"}),
        "days": Table({"user": "int32", "day": "int64", "records": "int64", "cleaned_score": "double"}, optional=True),
        "curve": Table({"step": "int64", "loss": "double"}, optional=True, allows_extra_columns=True),
    },
    exports={
        "scores": Export(export_scores, individual=True),
        "daily-scores": Export(export_daily_scores, individual=True),
    },
    page="Quality",
    format_headline=lambda summary: (
        f"{summary['share_low']:.0%} of users score low and {summary['share_high']:.0%} high"
    ),
)

SELECTION = Step(
    kind="selection",
    title="selection of test data",
    summary=SelectionSummary,
    inputs=(CLEAN, SPLIT),
    command=Command(
        "select",
        select,
        "Select reliable test users and days.",
        SelectSettings,
        sharded=True,
        format_result=format_select_result,
    ),
    tables={
        "users": Table({"user": "int32", "mode": "int64", "selected": "bool"}),
        "days": Table({"user": "int32", "day": "int64"}),
        "centres": Table({"mode": "int64", "hour": "int64", "where": "string", "share": "float"}),
    },
    exports={"selection": Export(export_selection, individual=True)},
)

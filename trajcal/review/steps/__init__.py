"""The steps of a blind review."""

from typing import TYPE_CHECKING, TypedDict

from trajcal.base.lazy_imports import bind_lazy_imports
from trajcal.pipeline.command import Command
from trajcal.pipeline.schema import Export, Table
from trajcal.pipeline.step import Step
from trajcal.review.settings import ReviewSettings, RoundSettings

if TYPE_CHECKING:
    from trajcal.review.steps.rounds import (
        create_round,
        export_ratings,
        format_ratings_result,
        format_round_result,
        review_results,
    )
else:
    bind_lazy_imports(globals())


class RoundSummary(TypedDict):
    groups: dict[str, int]
    days: list[str]


# A round stores a copy of the scores and has no inputs, so that its ratings never become stale.
ROUND = Step(
    kind="round",
    title="review round",
    summary=RoundSummary,
    uses_timezone=False,
    command=Command(
        "review create", create_round, "Draw a blind review round.", ReviewSettings, format_result=format_round_result
    ),
    tables={"items": Table({"user": "int32", "group": "string", "score": "double"})},
    exports={"ratings": Export(export_ratings, individual=True)},
    keeps_all_current=True,
    page="Review",
    format_headline=lambda summary: f"A round of {sum(summary['groups'].values())} users is open",
)

RESULTS = Command(
    "review results",
    review_results,
    "Report a round's ratings.",
    RoundSettings,
    access="reads",
    format_result=format_ratings_result,
)

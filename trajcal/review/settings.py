"""Settings of review rounds."""

from typing import Literal, Self

from pydantic import model_validator

from trajcal.base.settings import Settings, option
from trajcal.quality.settings import HIGH_SCORE_THRESHOLD, LOW_SCORE_THRESHOLD


class ReviewSettings(Settings):
    groups: Literal["scores", "selection"] = option("scores", "High against low scores, or all against selected users.")
    size: int = option(20, "Maximum number of users in each of the two groups.", ge=1, le=1_000)
    low: float = option(LOW_SCORE_THRESHOLD, "Users who score below this form the low group.", ge=0, le=1)
    high: float = option(HIGH_SCORE_THRESHOLD, "Users who score above this form the high group.", ge=0, le=1)
    seed: int = option(0, "Random seed for sampling users.", ge=0)

    @model_validator(mode="after")
    def _check_threshold_order(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"--low {self.low:g} cannot be above --high {self.high:g}")
        return self


class RoundSettings(Settings):
    round: str | None = option(None, "A review round's id. By default, the last one drawn.")

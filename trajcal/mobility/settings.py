"""Settings of the split into training, validation and test days."""

from typing import Self

from pydantic import model_validator

from trajcal.base.settings import OptionalDate, Settings, option


class SplitSettings(Settings):
    test_from: OptionalDate = option(None, "The first test day. By default, the last fifth of the days.")
    paper: bool = option(False, "The paper's split: test on Fridays and Sundays.")

    @model_validator(mode="after")
    def _validate_exclusive_options(self) -> Self:
        if self.test_from and self.paper:
            raise ValueError("Choose only one of --test-from and --paper")
        return self

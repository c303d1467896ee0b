"""Settings of exports, reports and retention."""

from typing import Literal

from trajcal.base.settings import OptionalDate, Settings, option
from trajcal.people.settings import MIN_USERS, Grouping


class DisclosureSettings(Settings):
    min_users: int = option(MIN_USERS, "A count is released if its noisy number of users exceeds this.", ge=0)
    recipient: str | None = option(
        None,
        "Who gets the file. The study logs it, and gives each recipient their own pseudonyms and versions of counts.",
        max_length=200,
    )


class ExportSettings(Grouping, DisclosureSettings):
    run: str | None = option(None, "The id of a run, forecast or review round. By default, the last one requested.")
    individual: bool = option(False, "Allow a table about individuals, and give counts exactly. The study logs it.")
    layout: Literal["trajcal", "trackintel", "movingpandas", "scikit-mobility"] = option(
        "trajcal", "Name and type the columns as this library expects."
    )

    @property
    def grouping(self) -> Grouping:
        return Grouping(by=self.by, purpose=self.purpose, segment=self.segment, districts=self.districts)


class ReportSettings(DisclosureSettings):
    intake_only: bool = option(False, "Write only the intake report, to send back to the operator.")


class RetentionSettings(Settings):
    days: int | None = option(
        None, "From now on, keep only the records of today and this many days before. 0 ends the rule.", ge=0, le=36_500
    )
    before: OptionalDate = option(None, "Delete the records of the days before this one, once.")
    dry_run: bool = option(False, "Only report the date, records and results that would be deleted.")

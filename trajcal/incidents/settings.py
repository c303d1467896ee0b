"""Options of the incidents command."""

import datetime as dt
from typing import Literal, Self

from pydantic import model_validator

from trajcal.base.settings import Converted, NameList, Settings, option, to_flag

OptionalTime = Converted[dt.datetime | None, str]


class IncidentSettings(Settings):
    """Options of `trajcal incidents`. Without any, the command only lists the incidents."""

    add: Literal["no_delivery", "partial_delivery", "missing_users", "outage"] | None = option(
        None, "Add an incident of this kind, from --start to --end."
    )
    start: OptionalTime = option(None, "For --add: the first moment on the study's clock, as in '2024-04-10 12:00'.")
    end: OptionalTime = option(None, "For --add: the first moment after the incident.")
    lost_share: float | None = option(
        None, "For --add: the share of the records or users that is missing. An outage has 1 by default.", gt=0, le=1
    )
    towers: NameList = option((), "For --add outage: the ids of the affected towers.")
    dismiss: int | None = option(None, "Dismiss the incident with this number. An added one is deleted.", ge=1)
    restore: int | None = option(None, "Put the dismissed incident with this number back in force.", ge=1)

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if sum(value is not None for value in (self.add, self.dismiss, self.restore)) > 1:
            raise ValueError("Pass only one of --add, --dismiss and --restore, as each edit can change the numbers")
        if self.add is None:
            if names := [name for name in ("start", "end", "lost_share", "towers") if getattr(self, name)]:
                raise ValueError(f"{to_flag(names[0])} applies only with --add")
        elif self.start is None or self.end is None:
            raise ValueError("--add needs --start and --end")
        elif (self.add == "outage") != bool(self.towers):
            raise ValueError("An outage needs --towers, and no other kind of incident takes them")
        elif self.add in ("partial_delivery", "missing_users") and self.lost_share in (None, 1):
            raise ValueError(f"--add {self.add} needs a --lost-share above 0 and below 1, such as 0.4")
        elif self.add == "no_delivery" and self.lost_share not in (None, 1):
            raise ValueError(f"A --lost-share of {self.lost_share} is a partial_delivery, not a no_delivery")
        return self

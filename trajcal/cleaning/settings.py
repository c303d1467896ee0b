"""Settings of the cleaners."""

from typing import Literal

from trajcal.base.settings import Settings, option

RULE_THRESHOLDS = ("stable_minutes", "settle_minutes", "jump_km", "speed_kmh", "cycle_minutes")


class CleanSettings(Settings):
    method: Literal["hmm", "rules", "none"] = option("hmm", "Hidden Markov model, published rules, or no correction.")
    stable_minutes: float = option(10, "Rules: minimum duration of a stable period at one site.", gt=0, le=1_440)
    settle_minutes: float = option(
        2, "Rules: time after a stable period in which deviations are corrected.", ge=0, le=240
    )
    jump_km: float = option(5, "Rules: minimum distance of a jump.", ge=0, le=1_000)
    speed_kmh: float = option(200, "Rules: maximum plausible speed of a round trip.", gt=0, le=10_000)
    cycle_minutes: float = option(5, "Rules: maximum duration of a cycle that returns to a site.", ge=0, le=240)
    max_gap_minutes: float = option(
        180, "Longest gap between records across which a tower is corrected.", gt=0, le=10_080
    )
    stay_minutes: float = option(
        20,
        "Time at one place that always counts as a stay. Shorter stops are classified by likelihood.",
        gt=0,
        le=1_440,
    )
